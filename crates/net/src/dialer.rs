//! How outgoing connections are made.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use kvd_config::Settings;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};
use socket2::{Domain, Type};
use tokio::net::TcpSocket;
use tokio_rustls::TlsConnector;

use crate::Socket;
use crate::staggered_connect::connect_staggered;
use crate::tls::{TlsManager, TlsStream, describe_tls_error};

/// Opens outgoing connections. It is cheap to clone. The default one makes plain TCP connections.
#[derive(Clone, Default)]
pub struct Dialer(OptionsSource);

#[derive(Clone)]
enum OptionsSource {
    Fixed(ConnectOptions),
    /// Follows a daemon's current settings. The function returns whether they require TLS.
    Daemon(Arc<TlsManager>, fn(&Settings) -> bool),
}

impl Default for OptionsSource {
    fn default() -> Self {
        Self::Fixed(ConnectOptions::default())
    }
}

/// The options for one connection.
#[derive(Clone, Default)]
struct ConnectOptions {
    tls: Option<Arc<ClientConfig>>,
    server_name: Option<String>,
    source_address: Option<IpAddr>,
}

impl ConnectOptions {
    fn create_socket(&self, target: SocketAddr) -> io::Result<socket2::Socket> {
        let socket = socket2::Socket::new(Domain::for_address(target), Type::STREAM, None)?;
        socket.set_tcp_nodelay(true)?;
        if let Some(source_address) =
            self.source_address.filter(|source_address| source_address.is_ipv4() == target.is_ipv4())
        {
            socket.bind(&SocketAddr::new(source_address, 0).into())?;
        }
        Ok(socket)
    }

    fn get_server_name(&self, host: &str) -> io::Result<ServerName<'static>> {
        let name = self.server_name.as_deref().unwrap_or(host);
        ServerName::try_from(name.to_owned())
            .map_err(|_| io::Error::other(format!("'{name}' is not a valid TLS server name")))
    }
}

fn fail_without_address<T>(host: &str) -> io::Result<T> {
    Err(io::Error::other(format!("host {host} resolves to no address")))
}

impl Dialer {
    pub(crate) fn with_tls_config(config: Arc<ClientConfig>, server_name: Option<String>) -> Self {
        Self(OptionsSource::Fixed(ConnectOptions { tls: Some(config), server_name, source_address: None }))
    }

    /// Creates a dialer that follows a daemon's current settings. `uses_tls` reads from them whether to use TLS.
    pub fn from_settings(tls: Arc<TlsManager>, uses_tls: fn(&Settings) -> bool) -> Self {
        Self(OptionsSource::Daemon(tls, uses_tls))
    }

    fn get_options(&self) -> ConnectOptions {
        match &self.0 {
            OptionsSource::Fixed(options) => options.clone(),
            OptionsSource::Daemon(tls, uses_tls) => {
                let tls_context = tls.current();
                let tls = tls_context.client.clone().filter(|_| uses_tls(&tls_context.settings));
                ConnectOptions {
                    tls,
                    server_name: None,
                    source_address: tls_context.settings.bind_source_addr,
                }
            }
        }
    }

    /// Whether its next connection will use TLS.
    pub fn uses_tls(&self) -> bool {
        self.get_options().tls.is_some()
    }

    /// Makes staggered attempts on the host's addresses, and takes the first that connects. The caller sets
    /// the timeout.
    pub async fn connect(&self, host: &str, port: u16) -> io::Result<Socket> {
        let options = self.get_options();
        let targets =
            Vec::from_iter(crate::resolve_host(host).await?.into_iter().map(|ip| SocketAddr::new(ip, port)));
        let start_attempt = |target| {
            let socket = options.create_socket(target);
            async move {
                let socket = socket?;
                socket.set_nonblocking(true)?;
                TcpSocket::from_std_stream(socket.into()).connect(target).await
            }
        };
        let stream =
            connect_staggered(&targets, start_attempt).await.unwrap_or_else(|| fail_without_address(host))?;
        let Some(config) = options.tls.clone() else { return Ok(Socket::Tcp(stream)) };
        let stream = TlsConnector::from(config).connect(options.get_server_name(host)?, stream).await;
        Ok(Socket::Tls(TlsStream::new(stream.map_err(describe_tls_error)?)))
    }

    /// For a caller that holds the engine lock. The TLS handshake happens in the first write.
    pub fn connect_blocking(&self, host: &str, port: u16, timeout: Duration) -> io::Result<BlockingSocket> {
        let options = self.get_options();
        let mut result = fail_without_address(host);
        for address in crate::dns::resolve_host_blocking(host, timeout)? {
            let target = SocketAddr::new(address, port);
            result = options
                .create_socket(target)
                .and_then(|socket| socket.connect_timeout(&target.into(), timeout).map(|()| socket));
            if result.is_ok() {
                break;
            }
        }
        let start_session =
            |config| ClientConnection::new(config, options.get_server_name(host)?).map_err(io::Error::other);
        Ok(BlockingSocket {
            tcp: result?.into(),
            session: options.tls.clone().map(start_session).transpose()?,
        })
    }
}

/// A blocking TCP or TLS connection. Flush it after writing.
pub struct BlockingSocket {
    tcp: std::net::TcpStream,
    session: Option<ClientConnection>,
}

impl BlockingSocket {
    /// The underlying stream, for setting socket options only.
    pub fn tcp(&self) -> &std::net::TcpStream {
        &self.tcp
    }

    /// Whether the connection uses TLS.
    pub fn uses_tls(&self) -> bool {
        self.session.is_some()
    }

    fn with_stream<T>(&mut self, operation: impl FnOnce(&mut dyn Duplex) -> io::Result<T>) -> io::Result<T> {
        match &mut self.session {
            Some(session) => {
                operation(&mut rustls::Stream::new(session, &mut self.tcp)).map_err(describe_tls_error)
            }
            None => operation(&mut self.tcp),
        }
    }
}

trait Duplex: Read + Write {}

impl<T: Read + Write> Duplex for T {}

impl Read for BlockingSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.with_stream(|stream| stream.read(buffer))
    }
}

impl Write for BlockingSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with_stream(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.with_stream(|stream| stream.flush())
    }
}
