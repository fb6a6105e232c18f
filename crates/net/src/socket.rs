//! A connected socket of any kind.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, SendFlags};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use crate::tls::TlsStream;

/// A TCP, Unix or TLS connection. Writes need no flush. After a write that did not complete, pass the same
/// bytes again, or drop the socket.
#[derive(Debug)]
pub enum Socket {
    /// A plain TCP connection.
    Tcp(TcpStream),
    /// A connection on a Unix socket.
    Unix(UnixStream),
    /// A TLS connection over TCP.
    Tls(Box<TlsStream>),
}

impl Socket {
    /// Registers the socket with the calling task's runtime instead of the previous one.
    pub fn move_to_this_runtime(self) -> io::Result<Self> {
        Ok(match self {
            Self::Tcp(stream) => Self::Tcp(TcpStream::from_std(stream.into_std()?)?),
            Self::Unix(stream) => Self::Unix(UnixStream::from_std(stream.into_std()?)?),
            Self::Tls(mut stream) => {
                // This needs a free descriptor. Without one, the old runtime keeps delivering the wake-ups.
                let _ = stream.move_to_this_runtime();
                Self::Tls(stream)
            }
        })
    }

    /// Returns the underlying TCP stream. Fails for a Unix socket.
    pub fn get_tcp_stream(&self) -> io::Result<&TcpStream> {
        match self {
            Self::Tcp(stream) => Ok(stream),
            Self::Tls(stream) => Ok(stream.get_tcp_stream()),
            Self::Unix(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Returns the connection's local address. Fails for a Unix socket.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.get_tcp_stream()?.local_addr()
    }

    /// Ready when a read would return bytes, or the end of input.
    #[inline]
    pub fn poll_readable(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        match self {
            Self::Tcp(stream) => stream.poll_read_ready(context),
            Self::Unix(stream) => stream.poll_read_ready(context),
            Self::Tls(stream) => stream.poll_peek(context).map_ok(drop),
        }
    }

    /// Appends to the spare capacity of `buffer`.
    #[inline]
    pub fn poll_receive(&mut self, context: &mut Context, buffer: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        match self {
            Self::Tcp(stream) => poll_receive_plain(stream, context, buffer),
            Self::Unix(stream) => poll_receive_plain(stream, context, buffer),
            Self::Tls(stream) => stream.poll_receive(context, buffer),
        }
    }

    /// Writes as much of `slices` as the kernel takes, and returns that count of bytes.
    #[inline]
    pub fn poll_send(&mut self, context: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        match self {
            Self::Tcp(stream) => poll_send_plain(stream, context, slices),
            Self::Unix(stream) => poll_send_plain(stream, context, slices),
            Self::Tls(stream) => stream.poll_send(context, slices),
        }
    }

    /// Makes the kernel accept no more output while `max_bytes` are waiting for the TCP window.
    pub fn limit_unsent_bytes(&self, max_bytes: u32) {
        if let Ok(stream) = self.get_tcp_stream() {
            let _ = SockRef::from(stream).set_tcp_notsent_lowat(max_bytes);
        }
    }

    /// Enables TCP keepalive probes after `seconds` of idle time; 0 leaves them off.
    pub fn set_keepalive(&self, seconds: u64) {
        if let (Ok(stream), 1..) = (self.get_tcp_stream(), seconds) {
            let [idle_time, interval] = [seconds, seconds.div_ceil(3)].map(Duration::from_secs);
            let _ = SockRef::from(stream).set_tcp_keepalive(
                &TcpKeepalive::new().with_time(idle_time).with_interval(interval).with_retries(3),
            );
        }
    }

    /// Returns the certificate that the other end has presented, as DER.
    pub fn get_peer_certificate(&self) -> Option<&[u8]> {
        match self {
            Self::Tls(stream) => stream.get_peer_certificate(),
            _ => None,
        }
    }

    /// The user names in the client's certificate, as `tls-auth-clients-user` selects them.
    pub fn certificate_user_names(&self) -> &[String] {
        match self {
            Self::Tls(stream) => &stream.certificate_user_names,
            _ => &[],
        }
    }
}

/// What tokio's two streams have in common.
trait PlainStream: AsFd {
    fn poll_ready(&self, interest: Interest, context: &mut Context) -> Poll<io::Result<()>>;
    fn try_operation<R>(
        &self,
        interest: Interest,
        operation: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<R>;
}

macro_rules! impl_plain_stream {
    ($($stream:ty),*) => {$(
        impl PlainStream for $stream {
            #[inline]
            fn poll_ready(&self, interest: Interest, context: &mut Context) -> Poll<io::Result<()>> {
                if interest.is_readable() { self.poll_read_ready(context) } else { self.poll_write_ready(context) }
            }

            #[inline]
            fn try_operation<R>(&self, interest: Interest, call: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
                self.try_io(interest, call)
            }
        }
    )*};
}
impl_plain_stream!(TcpStream, UnixStream);

/// Like [`poll_send_plain`], it makes the system call directly: the C library's wrappers spend 1% of a
/// request's time on thread cancellation.
#[inline]
fn poll_receive_plain(
    stream: &impl PlainStream,
    context: &mut Context,
    buffer: &mut Vec<u8>,
) -> Poll<io::Result<usize>> {
    let spare_len = buffer.capacity() - buffer.len();
    loop {
        ready!(stream.poll_ready(Interest::READABLE, context))?;
        let mut received_len = None;
        let result = stream.try_operation(Interest::READABLE, || {
            let (bytes, _) = rustix::net::recv(stream, spare_capacity(buffer), RecvFlags::empty())?;
            received_len = Some(bytes);
            // A short read has emptied the socket. Reporting `WouldBlock` saves the system call that would
            // discover that.
            if (1..spare_len).contains(&bytes) { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
        match (received_len, result) {
            (Some(bytes), _) => return Poll::Ready(Ok(bytes)),
            (None, Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            _ => {}
        }
    }
}

#[inline]
fn poll_send_plain(
    stream: &impl PlainStream,
    context: &mut Context,
    slices: &[IoSlice],
) -> Poll<io::Result<usize>> {
    let operation = || match slices {
        [bytes] => rustix::net::send(stream, bytes, SendFlags::NOSIGNAL),
        _ => rustix::net::sendmsg(stream, slices, &mut Default::default(), SendFlags::NOSIGNAL),
    };
    loop {
        match stream.try_operation(Interest::WRITABLE, || Ok(operation()?)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return Poll::Ready(result),
        }
        ready!(stream.poll_ready(Interest::WRITABLE, context))?;
    }
}

macro_rules! forward_call {
    ($socket:expr, $($call:tt)*) => {
        match $socket.get_mut() {
            Socket::Tcp(stream) => Pin::new(stream).$($call)*,
            Socket::Unix(stream) => Pin::new(stream).$($call)*,
            Socket::Tls(stream) => Pin::new(&mut **stream).$($call)*,
        }
    };
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        forward_call!(self, poll_read(context, buffer))
    }
}

impl AsyncWrite for Socket {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        forward_call!(self, poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        forward_call!(self, poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        forward_call!(self, poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        forward_call!(self, poll_shutdown(context))
    }
}
