//! Opens the listening sockets, and accepts connections on them.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::{BUS_PORT_OFFSET, BindAddress, Settings};
use kvd_engine::Task;
use kvd_net::Socket;
use nix::unistd::{Gid, Group};
use socket2::{Domain, SockAddr, SockRef, Type};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::AbortHandle;

use crate::descriptors::SocketPermit;
use crate::{Daemon, StartError, connection};

/// What the connections of a listener are for.
#[derive(Clone, Copy, PartialEq)]
enum Service {
    PlainClients,
    TlsClients,
    /// It uses TLS while `tls-cluster` is set.
    ClusterBus,
}

/// Serves one connection to the cluster bus, after any TLS handshake.
pub(crate) type BusHandler = Box<dyn Fn(Socket) -> Task<()> + Send + Sync>;

/// A TCP address to listen on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ListenAddress {
    address: SocketAddr,
    service: Service,
    is_optional: bool,
}

/// Returns the TCP addresses to listen on. Fails if there is none, and no Unix socket either.
pub(crate) fn resolve_listen_addresses(settings: &Settings) -> Result<Vec<ListenAddress>, StartError> {
    if settings.port != 0 && settings.port == settings.tls_port {
        return Err(StartError::new(
            "listen",
            format_args!("port and tls-port are both {}; for TLS alone, set port 0", settings.port),
        ));
    }
    let mut addresses = Vec::new();
    for (port, service) in [
        (settings.port, Service::PlainClients),
        (settings.tls_port, Service::TlsClients),
        (resolve_bus_port(settings)?, Service::ClusterBus),
    ] {
        for BindAddress { host, is_optional } in settings.bind.addresses.iter().filter(|_| port != 0) {
            match resolve_bind_address(host, port) {
                Ok(address) => addresses.push(ListenAddress { address, service, is_optional: *is_optional }),
                Err(error) if *is_optional => {
                    tracing::debug!("not listening on optional bind address {host} port {port}: {error}")
                }
                Err(error) => {
                    return Err(StartError::new(format_args!("listen on {host} port {port}"), error));
                }
            }
        }
    }
    if addresses.is_empty() && settings.unixsocket.is_none() {
        Err(create_no_address_error())
    } else {
        Ok(addresses)
    }
}

/// Returns 0 without cluster mode.
fn resolve_bus_port(settings: &Settings) -> Result<u16, StartError> {
    let cause = match settings.get_bus_port() {
        _ if !settings.cluster_enabled => return Ok(0),
        _ if settings.get_link_port() == 0 || settings.bind.addresses.is_empty() => {
            "a cluster node needs a TCP port for its replicas: port, or tls-port with tls-replication".into()
        }
        _ if settings.tls_cluster && settings.tls_port == 0 => "tls-cluster is yes, but tls-port is 0".into(),
        Some(port) if [settings.port, settings.tls_port].contains(&port) => {
            format!("its port, {port}, is also port or tls-port; set another cluster-port")
        }
        Some(port) => return Ok(port),
        None => format!(
            "the client port plus {BUS_PORT_OFFSET} exceeds 65535; use a lower port, or set cluster-port"
        ),
    };
    Err(StartError::new("open the cluster bus", cause))
}

fn create_no_address_error() -> StartError {
    StartError::new("listen", "bind, port, tls-port and unixsocket leave no address")
}

fn resolve_bind_address(host: &str, port: u16) -> io::Result<SocketAddr> {
    let host = match host {
        "*" => "0.0.0.0",
        "::*" => "::",
        host => host,
    };
    (host, port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::AddrNotAvailable.into())
}

/// The TCP listeners, which CONFIG SET can change.
#[derive(Default)]
pub(crate) struct Listeners(Vec<ActiveListener>);

struct ActiveListener {
    listen_address: ListenAddress,
    listener: Arc<TcpListener>,
    task: AbortHandle,
}

impl Drop for ActiveListener {
    fn drop(&mut self) {
        self.task.abort();
        // This frees the port at once; the task closes the socket only later.
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
    }
}

impl Listeners {
    /// Listens on the addresses in `settings`. On an error, it restores the previous listeners.
    pub fn apply_settings(&mut self, daemon: &Arc<Daemon>, settings: &Settings) -> Result<(), StartError> {
        let old_addresses: Vec<_> = self.0.iter().map(|active| active.listen_address).collect();
        let result = self.rebind(daemon, &resolve_listen_addresses(settings)?, settings);
        if result.is_err()
            && !old_addresses.is_empty()
            && let Err(error) = self.rebind(daemon, &old_addresses, settings)
        {
            tracing::error!("cannot restore the previous listeners: {error}");
        }
        result
    }

    fn rebind(
        &mut self,
        daemon: &Arc<Daemon>,
        addresses: &[ListenAddress],
        settings: &Settings,
    ) -> Result<(), StartError> {
        self.0.retain(|active| addresses.contains(&active.listen_address));
        for &listen_address in addresses {
            if self.0.iter().any(|active| active.listen_address == listen_address) {
                continue;
            }
            let host = listen_address.address.ip();
            let port = listen_address.address.port();
            match open_tcp(listen_address.address, settings).map(Arc::new) {
                Ok(listener) => {
                    let task = tokio::spawn(accept_connections(
                        daemon.clone(),
                        Listener::Tcp(listener.clone()),
                        listen_address.service,
                    ));
                    self.0.push(ActiveListener { listen_address, listener, task: task.abort_handle() });
                }
                Err(error) if listen_address.is_optional && error.kind() != ErrorKind::AddrInUse => {
                    tracing::debug!("not listening on optional bind address {host} port {port}: {error}")
                }
                Err(error) => {
                    return Err(StartError::new(format_args!("listen on {host} port {port}"), error));
                }
            }
        }
        if self.0.is_empty() && settings.unixsocket.is_none() {
            Err(create_no_address_error())
        } else {
            Ok(())
        }
    }
}

fn open_tcp(address: SocketAddr, settings: &Settings) -> io::Result<TcpListener> {
    TcpListener::from_std(bind_tcp(address, settings)?)
}

pub(crate) fn bind_tcp(address: SocketAddr, settings: &Settings) -> io::Result<std::net::TcpListener> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(start_listening(socket, settings)?.into())
}

/// The group that `unixsocketgroup` names.
pub(crate) fn find_socket_group(settings: &Settings) -> io::Result<Option<Gid>> {
    let name = String::from_utf8_lossy(&settings.unixsocketgroup);
    if name.is_empty() {
        return Ok(None);
    }
    let group =
        Group::from_name(&name)?.ok_or_else(|| io::Error::other(format!("there is no group {name}")))?;
    Ok(Some(group.gid))
}

pub(crate) fn listen_on_unix(daemon: &Arc<Daemon>, path: &Path, settings: &Settings) -> io::Result<()> {
    // A killed server leaves its socket file behind. One that accepts connections belongs to another process.
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    let group = find_socket_group(settings)?;
    let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    group.map(|group| std::os::unix::fs::chown(path, None, Some(group.as_raw()))).transpose()?;
    if settings.unixsocketperm != 0 {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(settings.unixsocketperm))?;
    }
    let listener =
        UnixListener::from_std(std::os::fd::OwnedFd::from(start_listening(socket, settings)?).into())?;
    tokio::spawn(accept_connections(daemon.clone(), Listener::Unix(listener), Service::PlainClients));
    Ok(())
}

fn start_listening(socket: socket2::Socket, settings: &Settings) -> io::Result<socket2::Socket> {
    socket.set_nonblocking(true)?;
    socket.listen(settings.tcp_backlog as i32)?;
    Ok(socket)
}

enum Listener {
    Tcp(Arc<TcpListener>),
    Unix(UnixListener),
}

impl Listener {
    async fn accept(&self) -> Socket {
        let mut has_warned = false;
        loop {
            let accepted = match self {
                Self::Tcp(listener) => listener.accept().await.map(|(stream, _)| {
                    let _ = stream.set_nodelay(true);
                    Socket::Tcp(stream)
                }),
                Self::Unix(listener) => listener.accept().await.map(|(stream, _)| Socket::Unix(stream)),
            };
            match accepted {
                Ok(socket) => return socket,
                // `InvalidInput` comes from a listener that has just been closed.
                Err(error)
                    if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::InvalidInput) =>
                {
                    tokio::task::yield_now().await
                }
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("cannot accept connections, retrying every 100 ms: {error}");
                    }
                    // Most likely out of file descriptors, so an immediate retry would spin.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

async fn accept_connections(daemon: Arc<Daemon>, listener: Listener, service: Service) {
    loop {
        let socket = listener.accept().await;
        let daemon = daemon.clone();
        let permit = daemon.process.descriptors.acquire_permit().await;
        let is_tls = match service {
            Service::ClusterBus => daemon.create_migration_dialer().uses_tls(),
            _ => service == Service::TlsClients,
        };
        match socket {
            Socket::Tcp(stream) if is_tls => {
                let handshake_permit = daemon.handshakes.acquire_permit().await;
                let tls_context = daemon.process.tls.current();
                tokio::spawn(async move {
                    let socket = daemon.handshakes.accept(tls_context, stream).await;
                    drop(handshake_permit);
                    if let Some(socket) = socket {
                        spawn_connection(daemon, socket, service, permit);
                    }
                });
            }
            socket => spawn_connection(daemon, socket, service, permit),
        }
    }
}

fn spawn_connection(daemon: Arc<Daemon>, socket: Socket, service: Service, permit: SocketPermit) {
    tokio::spawn(async move {
        match daemon.bus_handler.get() {
            _ if service != Service::ClusterBus => connection::serve_connection(daemon, socket).await,
            Some(serve_bus_link) => serve_bus_link(socket).await,
            None => {}
        }
        drop(permit);
    });
}
