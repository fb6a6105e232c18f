//! A TLS connection that behaves like a plain one: a write that succeeded has reached the kernel, and
//! the end of input is no error.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use rustls::{AlertDescription, CertificateError, Error, InvalidMessage};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// A TCP connection on which a TLS handshake has completed.
#[derive(Debug)]
pub struct TlsStream {
    inner: tokio_rustls::TlsStream<TcpStream>,
    /// The count of bytes that are encrypted but not yet reported as written. The caller will pass them
    /// again.
    unreported_len: usize,
    /// What `tls-auth-clients-user` found in a client's certificate.
    pub(crate) certificate_user_names: Vec<String>,
}

impl TlsStream {
    pub(crate) fn new(inner: impl Into<tokio_rustls::TlsStream<TcpStream>>) -> Box<Self> {
        Box::new(Self { inner: inner.into(), unreported_len: 0, certificate_user_names: Vec::new() })
    }

    pub(crate) fn get_peer_certificate(&self) -> Option<&[u8]> {
        Some(self.inner.get_ref().1.peer_certificates()?.first()?)
    }

    pub(crate) fn get_tcp_stream(&self) -> &TcpStream {
        self.inner.get_ref().0
    }

    pub(crate) fn move_to_this_runtime(&mut self) -> io::Result<()> {
        let duplicate_fd = self.get_tcp_stream().as_fd().try_clone_to_owned()?;
        *self.inner.get_mut().0 = TcpStream::from_std(duplicate_fd.into())?;
        Ok(())
    }

    /// Returns the plaintext that is not yet consumed. It is empty at the end of input.
    pub(crate) fn poll_peek(&mut self, context: &mut Context) -> Poll<io::Result<&[u8]>> {
        Pin::new(&mut self.inner).poll_fill_buf(context).map(|result| match result {
            // Many clients close without `close_notify`. RESP's own framing detects truncation.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(&[][..]),
            result => result.map_err(describe_tls_error),
        })
    }

    /// Appends to the spare capacity of `buffer`.
    #[inline(never)]
    pub(crate) fn poll_receive(
        &mut self,
        context: &mut Context,
        buffer: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        let plaintext = ready!(self.poll_peek(context))?;
        let len = plaintext.len().min(buffer.capacity() - buffer.len());
        buffer.extend_from_slice(&plaintext[..len]);
        Pin::new(&mut self.inner).consume(len);
        Poll::Ready(Ok(len))
    }

    #[inline(never)]
    pub(crate) fn poll_send(&mut self, context: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        if self.unreported_len == 0 {
            self.unreported_len = ready!(Pin::new(&mut self.inner).poll_write_vectored(context, slices))?;
        }
        ready!(Pin::new(&mut self.inner).poll_flush(context))?;
        let len = self.unreported_len.min(slices.iter().map(|slice| slice.len()).sum());
        self.unreported_len -= len;
        Poll::Ready(Ok(len))
    }
}

/// Sends `close_notify`, without which OpenSSL reports an error to the peer.
impl Drop for TlsStream {
    fn drop(&mut self) {
        let _ = Pin::new(&mut self.inner).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }
}

impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let plaintext = ready!(self.poll_peek(context))?;
        let len = plaintext.len().min(buffer.remaining());
        buffer.put_slice(&plaintext[..len]);
        Pin::new(&mut self.inner).consume(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TlsStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_send(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(context, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}

/// Replaces a rustls error by a message that says what to fix. Other errors pass unchanged.
pub fn describe_tls_error(error: io::Error) -> io::Error {
    use {AlertDescription as Alert, CertificateError as Problem};
    let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) else { return error };
    let text = match cause {
        Error::InvalidCertificate(problem) => {
            let problem = match problem {
                Problem::UnknownIssuer => "is not signed by a trusted CA that is still valid".into(),
                Problem::Expired => "has expired".into(),
                Problem::NotValidYet => "is not valid yet".into(),
                Problem::BadSignature => {
                    "has a signature that is invalid, or made by an RSA key below 2048 bits".into()
                }
                Problem::InvalidPurpose => "is not valid for its role as a client or a server".into(),
                Problem::Other(reason) => reason.to_string(),
                other => format!("is not valid ({other})"),
            };
            format!("the peer's certificate {problem}")
        }
        Error::NoCertificatesPresented => "the peer sent no certificate (tls-auth-clients is 'yes')".into(),
        Error::InvalidMessage(InvalidMessage::InvalidContentType) => "the peer does not use TLS".into(),
        Error::AlertReceived(Alert::CertificateRequired) => "the peer requires a client certificate".into(),
        Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate),
        ) => format!("the peer rejects this side's certificate ({alert:?})"),
        other => other.to_string(),
    };
    io::Error::new(ErrorKind::InvalidData, format!("TLS failed: {text}"))
}
