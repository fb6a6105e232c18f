//! A blocking RESP client with assertions on replies.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use crate::render::matches_pattern;
use crate::{TlsClient, Value, get_timeout, poll_until_timeout, render_reply};

/// A blocking connection. A command given as one string is split with redis-cli's quoting rules.
///
/// An error reply is a value like any other. A broken connection or a timeout fails the test, except
/// in the `try_` methods.
#[derive(Debug)]
pub struct Client {
    socket: Socket,
    session: Option<Box<rustls::ClientConnection>>,
    read_buffer: Vec<u8>,
    /// Set by [`crate::Server::connect`], so that the client can reconnect.
    connector: Option<Connector>,
}

/// The parameters for opening an authenticated connection to one daemon.
#[derive(Debug, Clone)]
pub(crate) struct Connector {
    pub address: SocketAddr,
    pub tls: Option<TlsClient>,
    pub password: Option<String>,
}

impl Connector {
    /// Makes one attempt, for a server that may be down.
    pub fn try_connect(&self) -> io::Result<Client> {
        let mut client = self.tls.iter().fold(Client::try_connect(self.address)?, Client::with_tls);
        if let Some(password) = &self.password {
            client.try_call_args(&["AUTH", password])?;
        }
        Ok(client)
    }

    /// Retries `AUTH` up to `MAX_ATTEMPTS` times, because a role change may close the connection.
    #[track_caller]
    pub fn connect(&self) -> Client {
        let mut attempt_count = 0;
        loop {
            let mut client = self.tls.iter().fold(Client::connect(self.address), Client::with_tls);
            client.connector = Some(self.clone());
            let Some(password) = &self.password else { return client };
            attempt_count += 1;
            match client.try_call_args(&["AUTH", password]) {
                Err(error) if !is_timeout(&error) && attempt_count < MAX_ATTEMPTS => {}
                reply => {
                    assert_eq!(unwrap_io(reply, "authenticating"), Value::Status("OK".into()));
                    return client;
                }
            }
        }
    }
}

/// One failover changes a server's role at most twice.
const MAX_ATTEMPTS: usize = 3;

#[track_caller]
fn unwrap_io<T>(result: io::Result<T>, context: &str) -> T {
    match result {
        Ok(value) => value,
        Err(error) if is_timeout(&error) => panic!("{context}: timed out"),
        Err(error) => panic!("{context}: {error}"),
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

fn encode_request(args: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    kvd_resp::encode_request(&mut bytes, args);
    bytes
}

#[track_caller]
pub(crate) fn split_command(command: &str) -> Vec<Vec<u8>> {
    unwrap_io(kvd_resp::split_args(command.as_bytes()).map_err(io::Error::other), command)
}

#[track_caller]
pub(crate) fn assert_reply_matches(context: &str, actual: &Value, expected: &str) {
    let actual = render_reply(actual);
    assert!(matches_pattern(&actual, expected), "{context}\n  expected: {expected}\n       got: {actual}");
}

impl Client {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        unwrap_io(Self::try_connect(address), &format!("connecting to {address}"))
    }

    pub fn try_connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        Ok(Self::new(stream.into()))
    }

    #[track_caller]
    pub fn connect_unix(path: impl AsRef<Path>) -> Self {
        let socket = unwrap_io(Socket::new(Domain::UNIX, Type::STREAM, None), "opening a socket");
        unwrap_io(SockAddr::unix(path).and_then(|address| socket.connect(&address)), "connecting");
        Self::new(socket)
    }

    /// Wraps a connected socket, such as one that a mock master accepted.
    pub fn new(socket: Socket) -> Self {
        let mut client = Self { socket, session: None, read_buffer: Vec::new(), connector: None };
        client.set_timeout(get_timeout());
        client
    }

    /// Starts a TLS session. If the handshake fails, the first call returns the error.
    pub fn with_tls(mut self, tls_client: &TlsClient) -> Self {
        let _ = self.session.insert(Box::new(tls_client.create_session())).complete_io(&mut self.socket);
        self
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(session) = self.session.as_deref_mut() else { return self.socket.write_all(bytes) };
        let mut stream = rustls::Stream::new(session, &mut self.socket);
        stream.write_all(bytes).and_then(|()| stream.flush())
    }

    /// Switches to RESP3.
    #[track_caller]
    pub fn with_resp3(mut self) -> Self {
        self.assert_reply("HELLO 3", "{...'proto': 3...}");
        self
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        // This fails only on a closed connection, which the next read or write reports.
        let _ = self.socket.set_read_timeout(Some(timeout)).and(self.socket.set_write_timeout(Some(timeout)));
    }

    #[track_caller]
    pub fn call(&mut self, command: &str) -> Value {
        unwrap_io(self.try_call(command), command)
    }

    #[track_caller]
    pub fn call_args(&mut self, args: &[impl AsRef<[u8]>]) -> Value {
        unwrap_io(self.try_call_args(args), "calling a command")
    }

    #[track_caller]
    pub fn try_call(&mut self, command: &str) -> io::Result<Value> {
        self.try_call_args(&split_command(command))
    }

    pub fn try_call_args(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<Value> {
        self.write_all(&encode_request(args))?;
        self.try_receive()
    }

    /// Sends `command` and returns its reply, which must be an integer or a decimal string.
    #[track_caller]
    pub fn call_int(&mut self, command: &str) -> i64 {
        let reply = self.call(command);
        unwrap_io(reply.as_i64().ok_or_else(|| io::Error::other(render_reply(&reply))), command)
    }

    /// Sends `command` and returns its reply, which must be a string.
    #[track_caller]
    pub fn call_text(&mut self, command: &str) -> String {
        let reply = self.call(command);
        let bytes =
            unwrap_io(reply.as_bytes().ok_or_else(|| io::Error::other(render_reply(&reply))), command);
        String::from_utf8_lossy(bytes).into_owned()
    }

    /// Sends the commands in batches and returns their replies.
    #[track_caller]
    pub fn call_pipeline(&mut self, commands: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Value> {
        unwrap_io(self.try_call_pipeline(commands), "running a pipeline")
    }

    #[track_caller]
    pub fn try_call_pipeline(
        &mut self,
        commands: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> io::Result<Vec<Value>> {
        let requests: Vec<_> =
            commands.into_iter().map(|command| encode_request(&split_command(command.as_ref()))).collect();
        let mut replies = Vec::new();
        for batch in requests.chunks(256) {
            self.write_all(&batch.concat())?;
            for _ in batch {
                replies.push(self.try_receive()?);
            }
        }
        Ok(replies)
    }

    #[track_caller]
    pub fn send(&mut self, command: &str) {
        self.send_args(&split_command(command));
    }

    #[track_caller]
    pub fn send_args(&mut self, args: &[impl AsRef<[u8]>]) {
        self.send_raw(encode_request(args));
    }

    #[track_caller]
    pub fn send_raw(&mut self, bytes: impl AsRef<[u8]>) {
        unwrap_io(self.write_all(bytes.as_ref()), "sending");
    }

    pub fn try_send_raw(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.write_all(bytes.as_ref())
    }

    #[track_caller]
    pub fn receive(&mut self) -> Value {
        unwrap_io(self.try_receive(), "receiving a reply")
    }

    pub fn try_receive(&mut self) -> io::Result<Value> {
        loop {
            if let Some((value, len)) = Value::parse(&self.read_buffer).map_err(io::Error::other)? {
                self.read_buffer.drain(..len);
                return Ok(value);
            }
            self.fill_read_buffer()?;
        }
    }

    /// Returns `None` if no reply arrives within `timeout`.
    #[track_caller]
    pub fn receive_with_timeout(&mut self, timeout: Duration) -> Option<Value> {
        self.set_timeout(timeout);
        let result = self.try_receive();
        self.set_timeout(get_timeout());
        if result.as_ref().is_err_and(is_timeout) {
            None
        } else {
            Some(unwrap_io(result, "receiving a reply"))
        }
    }

    /// Reads exactly `len` bytes.
    #[track_caller]
    pub fn receive_raw(&mut self, len: usize) -> Vec<u8> {
        while self.read_buffer.len() < len {
            unwrap_io(self.fill_read_buffer(), "receiving bytes");
        }
        self.read_buffer.drain(..len).collect()
    }

    /// Reads until the data ends with `terminator`, after which the server must send nothing.
    #[track_caller]
    pub fn receive_until(&mut self, terminator: &[u8]) -> Vec<u8> {
        while !self.read_buffer.ends_with(terminator) {
            unwrap_io(self.fill_read_buffer(), "receiving bytes");
        }
        std::mem::take(&mut self.read_buffer)
    }

    /// Reads the next line, and strips its line terminator.
    #[track_caller]
    pub fn receive_line(&mut self) -> String {
        loop {
            if let Some(newline_index) = self.read_buffer.iter().position(|&byte| byte == b'\n') {
                return String::from_utf8_lossy(&self.receive_raw(newline_index + 1))
                    .trim_end_matches(['\r', '\n'])
                    .into();
            }
            unwrap_io(self.fill_read_buffer(), "receiving a line");
        }
    }

    /// Waits until the server closes the connection, and returns the bytes that were not yet consumed.
    #[track_caller]
    pub fn wait_until_closed(&mut self) -> Vec<u8> {
        loop {
            match self.fill_read_buffer() {
                Err(error) if !is_timeout(&error) => return std::mem::take(&mut self.read_buffer),
                result => unwrap_io(result, "waiting for the server to close the connection"),
            }
        }
    }

    fn fill_read_buffer(&mut self) -> io::Result<()> {
        // The read size grows with the buffer, so that a large reply is parsed only a few times.
        let len = self.read_buffer.len();
        self.read_buffer.resize(len + len.clamp(4096, 4 << 20), 0);
        let result = match self.session.as_deref_mut() {
            Some(session) => {
                rustls::Stream::new(session, &mut self.socket).read(&mut self.read_buffer[len..])
            }
            None => self.socket.read(&mut self.read_buffer[len..]),
        };
        self.read_buffer.truncate(len + result.as_ref().unwrap_or(&0));
        match result {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the server closed the connection")),
            Err(error) if error.kind() != ErrorKind::Interrupted => Err(error),
            _ => Ok(()),
        }
    }

    /// Asserts that the [`render_reply`] text of the reply matches `expected`, in which `...` matches any
    /// text.
    #[track_caller]
    pub fn assert_reply(&mut self, command: &str, expected: &str) {
        assert_reply_matches(command, &self.call(command), expected);
    }

    /// Like [`Self::assert_reply`], but sorts the reply's items by their rendered text first.
    #[track_caller]
    pub fn assert_sorted_reply(&mut self, command: &str, expected: &str) {
        let mut reply = self.call(command);
        match &mut reply {
            Value::Array(items) | Value::Set(items) => items.sort_by_key(render_reply),
            Value::Map(pairs) => pairs.sort_by_key(|(key, _)| render_reply(key)),
            _ => {}
        }
        assert_reply_matches(command, &reply, expected);
    }

    /// Like [`Self::call`], but on a new connection if the server has closed this one.
    #[track_caller]
    fn call_with_reconnect(&mut self, command: &str) -> Value {
        for _ in 1..MAX_ATTEMPTS {
            match (self.try_call(command), self.connector.clone()) {
                (Err(error), Some(connector)) if !is_timeout(&error) => *self = connector.connect(),
                (reply, _) => return unwrap_io(reply, command),
            }
        }
        self.call(command)
    }

    /// Repeats `command` until its reply matches `expected`. It reconnects after a role change.
    #[track_caller]
    pub fn wait_for_reply(&mut self, command: &str, expected: &str) {
        if poll_until_timeout(|| {
            matches_pattern(&render_reply(&self.call_with_reconnect(command)), expected).then_some(())
        })
        .is_none()
        {
            assert_reply_matches(command, &self.call_with_reconnect(command), expected);
        }
    }

    /// Asserts that the next reply or message matches `expected`, without sending anything.
    #[track_caller]
    pub fn assert_next_reply(&mut self, expected: &str) {
        assert_reply_matches("the next reply", &self.receive(), expected);
    }

    /// Runs and asserts each line of the form `COMMAND => EXPECTED`. Blank lines and `#` comments are
    /// skipped.
    #[track_caller]
    pub fn assert_transcript(&mut self, lines: &str) {
        for line in lines.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let Some((command, expected)) = line.split_once(" => ") else { panic!("no ' => ' in: {line}") };
            self.assert_reply(command.trim_end(), expected.trim_start());
        }
    }

    /// Returns the fields of `INFO sections`; `sections` may be empty. It reconnects after a role change.
    #[track_caller]
    pub fn get_info_fields(&mut self, sections: &str) -> BTreeMap<String, String> {
        let reply = self.call_with_reconnect(&format!("INFO {sections}"));
        let text = unwrap_io(reply.as_bytes().ok_or_else(|| io::Error::other(render_reply(&reply))), "INFO");
        String::from_utf8_lossy(text)
            .lines()
            .filter_map(|line| line.split_once(':'))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// Returns one field of `INFO everything`, or `""` if it is absent.
    #[track_caller]
    pub fn get_info_field(&mut self, field: &str) -> String {
        self.get_info_fields("everything").remove(field).unwrap_or_default()
    }

    /// Returns a field of `INFO everything` that must be an integer.
    #[track_caller]
    pub fn get_info_int(&mut self, field: &str) -> i64 {
        unwrap_io(self.get_info_field(field).parse().map_err(io::Error::other), field)
    }
}
