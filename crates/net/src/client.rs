//! A RESP client for the daemons' own links and for the tools.

use std::io;
use std::net::SocketAddr;

use bytes::{Buf, BytesMut};
use kvd_resp::{FrameScanner, Value, encode_request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Dialer, Socket};

/// Far above the size of any reply to the daemons' requests.
const MAX_REPLY_BYTES: usize = 64 * 1024 * 1024;

/// A RESP client. It has no timeouts: wrap calls in `tokio::time::timeout`.
#[derive(Debug)]
pub struct Client {
    stream: Socket,
    input: BytesMut,
    frame: FrameScanner,
    max_reply_bytes: usize,
}

impl Client {
    /// Wraps a connected socket.
    pub fn new(socket: Socket) -> Self {
        Self {
            stream: socket,
            input: BytesMut::new(),
            frame: FrameScanner::default(),
            max_reply_bytes: MAX_REPLY_BYTES,
        }
    }

    /// Removes the limit on reply size, for commands that a user supplies.
    pub fn without_reply_limit(self) -> Self {
        Self { max_reply_bytes: usize::MAX, ..self }
    }

    /// Fails a [`Client::receive`] once more than `max_reply_bytes` of an incomplete value have arrived.
    pub fn with_reply_limit(self, max_reply_bytes: usize) -> Self {
        Self { max_reply_bytes, ..self }
    }

    /// Connects to `host` and `port` with the options of `dialer`.
    pub async fn connect(dialer: &Dialer, host: &str, port: u16) -> io::Result<Self> {
        dialer.connect(host, port).await.map(Self::new)
    }

    /// Returns the connection's local address. Fails for a Unix socket.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.stream.local_address()
    }

    /// Sends one request, without waiting for its reply.
    pub async fn send(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<()> {
        let mut bytes = Vec::new();
        encode_request(&mut bytes, args);
        self.send_raw(&bytes).await
    }

    /// Sends requests that are already encoded.
    pub async fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await
    }

    /// Returns the next reply or push message; an error reply is a value. It is cancel-safe.
    pub async fn receive(&mut self) -> io::Result<Value> {
        loop {
            if let Some(value) = self.take_buffered_value()? {
                return Ok(value);
            }
            self.fill_buffer().await?;
        }
    }

    /// Returns the next value if all of it has been read from the socket.
    pub fn take_buffered_value(&mut self) -> io::Result<Option<Value>> {
        // A master that is preparing a snapshot sends bare newlines as keepalives.
        self.input.advance(self.input.iter().take_while(|&&byte| byte == b'\n').count());
        if !self.frame.scan_for_end(&self.input) {
            return Ok(None);
        }
        let parsed = Value::parse(&self.input).map_err(io::Error::other)?;
        Ok(parsed.map(|(value, len)| {
            self.input.advance(len);
            value
        }))
    }

    /// Reads more bytes for the next [`Client::receive`]. Returns all buffered bytes.
    pub async fn fill_buffer(&mut self) -> io::Result<&[u8]> {
        if self.input.len() > self.max_reply_bytes {
            return Err(io::Error::other(format!("the reply is longer than {} bytes", self.max_reply_bytes)));
        }
        self.input.reserve(self.input.len().max(4096));
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
            _ => Ok(&self.input),
        }
    }

    /// Sends one request, and returns the next reply.
    pub async fn call(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<Value> {
        self.send(args).await?;
        self.receive().await
    }

    /// Sends AUTH, unless `password` is empty. Returns the error reply, if any, in a form that is safe to
    /// log.
    pub async fn authenticate(&mut self, user: &[u8], password: &[u8]) -> io::Result<Option<String>> {
        self.authenticate_with_command(b"AUTH", user, password).await
    }

    /// As [`Client::authenticate`], for a node on which AUTH has another name.
    pub async fn authenticate_with_command(
        &mut self,
        auth_command: &[u8],
        user: &[u8],
        password: &[u8],
    ) -> io::Result<Option<String>> {
        if password.is_empty() {
            return Ok(None);
        }
        let request =
            Vec::from_iter([auth_command, user, password].into_iter().filter(|arg| !arg.is_empty()));
        Ok(match self.call(&request).await? {
            // The rest of this error quotes the arguments, which include the password.
            Value::Error(error) if error.starts_with("ERR unknown command") => {
                Some("ERR unknown command 'AUTH'".into())
            }
            Value::Error(error) => Some(error),
            _ => None,
        })
    }

    /// Returns the socket, and the bytes that were read from it but not parsed.
    pub fn into_parts(self) -> (Socket, Vec<u8>) {
        (self.stream, self.input.into())
    }
}
