//! The generator's non-blocking sockets: TCP, Unix or TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, bail};
use kvd_testkit::{Server, TlsClient};
use mio::event::Source;
use mio::net::{TcpStream, UnixStream};
use rustls::{ClientConnection, StreamOwned};

/// The address and transport of a server.
#[derive(Clone)]
pub enum Target {
    Tcp(SocketAddr),
    Unix(PathBuf),
    Tls(SocketAddr, TlsClient),
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp(address)
    }
}

impl From<&Server> for Target {
    fn from(server: &Server) -> Self {
        server.address().into()
    }
}

pub enum ClientSocket {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

impl ClientSocket {
    pub fn open(target: &Target) -> io::Result<Self> {
        let connect = |address, session: Option<&mut ClientConnection>| {
            let mut stream = std::net::TcpStream::connect(address)?;
            stream.set_nodelay(true)?;
            session.map(|session| session.complete_io(&mut stream)).transpose()?;
            stream.set_nonblocking(true).map(|()| TcpStream::from_std(stream))
        };
        Ok(match target {
            Target::Tcp(address) => Self::Tcp(connect(address, None)?),
            Target::Unix(path) => Self::Unix(UnixStream::connect(path)?),
            Target::Tls(address, client) => {
                let mut session = client.create_session();
                let stream = connect(address, Some(&mut session))?;
                Self::Tls(Box::new(StreamOwned::new(session, stream)))
            }
        })
    }

    pub fn source(&mut self) -> &mut dyn Source {
        match self {
            Self::Tcp(stream) => stream,
            Self::Unix(stream) => stream,
            Self::Tls(stream) => &mut stream.sock,
        }
    }

    /// Returns the number of bytes written. Keep calling it, even with empty `bytes`, until the replies
    /// arrive: TLS may have buffered data to flush.
    pub fn send(&mut self, bytes: &[u8]) -> Result<usize> {
        match self {
            Self::Tls(stream) if bytes.is_empty() => check_transferred(stream.flush().map(|()| 1)).map(|_| 0),
            _ if bytes.is_empty() => Ok(0),
            Self::Tcp(stream) => check_transferred(stream.write(bytes)),
            Self::Unix(stream) => check_transferred(stream.write(bytes)),
            // rustls accepts no bytes while its buffer is full.
            Self::Tls(stream) => match stream.write(bytes) {
                Ok(0) => Ok(0),
                result => check_transferred(result),
            },
        }
    }

    /// Returns the number of bytes read, and whether more may be readable without a new event.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<(usize, bool)> {
        let (len, full_read_len) = match self {
            Self::Tcp(stream) => (stream.read(buffer), buffer.len()),
            Self::Unix(stream) => (stream.read(buffer), buffer.len()),
            Self::Tls(stream) => (stream.read(buffer), 1),
        };
        check_transferred(len).map(|len| (len, len >= full_read_len))
    }
}

fn check_transferred(result: io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => bail!("the server closed a connection"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => Ok(other?),
    }
}
