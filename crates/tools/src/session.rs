//! A connection with a timeout on every operation, whose errors name the node.

use std::fmt::{self, Display};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_net::{Client, Dialer, Socket};
use kvd_resp::Value;
use tokio::net::UnixStream;

use crate::connect::Credentials;
use crate::{Error, NodeError};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Address {
    Tcp(Endpoint),
    Unix(PathBuf),
}

impl From<&Endpoint> for Address {
    fn from(endpoint: &Endpoint) -> Self {
        Self::Tcp(endpoint.clone())
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(endpoint) => endpoint.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl Address {
    /// A Unix socket has the port 0.
    pub fn to_endpoint(&self) -> Endpoint {
        match self {
            Self::Tcp(endpoint) => endpoint.clone(),
            Self::Unix(_) => Endpoint::new("localhost", 0),
        }
    }

    fn build_error(&self, cause: NodeError) -> Error {
        Error::Node { address: self.to_string(), cause }
    }

    async fn run_with_timeout<T>(
        &self,
        timeout: Duration,
        future: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Error> {
        match tokio::time::timeout(timeout, future).await {
            Ok(result) => result.map_err(|error| self.build_error(error.into())),
            Err(_) => Err(self.build_error(NodeError::Timeout(timeout))),
        }
    }
}

/// A connection to one server or sentinel.
pub(crate) struct Session {
    pub address: Address,
    /// Applies to connecting and to each reply.
    pub timeout: Duration,
    client: Client,
    /// Kept until the first reply, which shows whether the node is at `maxclients`.
    replay: Option<ReplayState>,
}

/// The state needed to repeat the session's first requests on a reserved connection.
struct ReplayState {
    dialer: Dialer,
    credentials: Credentials,
    requests: Vec<u8>,
}

impl Session {
    pub async fn dial(dialer: &Dialer, address: Address, timeout: Duration) -> Result<Self, Error> {
        let socket = async {
            match &address {
                Address::Tcp(Endpoint { host, port }) => dialer.connect(host, *port).await,
                Address::Unix(path) => UnixStream::connect(path).await.map(Socket::Unix),
            }
        };
        let client = Client::new(address.run_with_timeout(timeout, socket).await?).without_reply_limit();
        let replay =
            ReplayState { dialer: dialer.clone(), credentials: Credentials::default(), requests: Vec::new() };
        Ok(Session { address, timeout, client, replay: Some(replay) })
    }

    /// Returns the first reply. A node that refuses a connection has run none of its requests. The name is
    /// sent only now, since a proxy or an ACL may reject `CLIENT SETNAME`.
    async fn reconnect_as_operator(&mut self, replay: ReplayState) -> Result<Value, Error> {
        let mut session = Self::dial(&replay.dialer, self.address.clone(), self.timeout).await?;
        let attempt = async {
            session.client.call(&["CLIENT", "SETNAME", kvd_engine::OPERATOR_CLIENT_NAME]).await?;
            session.client.authenticate(&replay.credentials.user, &replay.credentials.password).await?;
            session.client.send_raw(&replay.requests).await?;
            session.client.receive().await
        };
        let reply = self.address.run_with_timeout(self.timeout, attempt).await?;
        self.client = session.client;
        Ok(reply)
    }

    pub async fn send_raw(&mut self, requests: &[u8]) -> Result<(), Error> {
        self.replay.iter_mut().for_each(|replay| replay.requests.extend_from_slice(requests));
        self.address.run_with_timeout(self.timeout, self.client.send_raw(requests)).await
    }

    pub fn build_error(&self, cause: NodeError) -> Error {
        self.address.build_error(cause)
    }

    /// Returns the error for a `reply` to `command` that is an error, or has an unexpected type.
    pub fn build_reply_error(&self, command: &str, reply: &Value) -> Error {
        self.build_error(match reply {
            Value::Error(error) => NodeError::ErrorReply(error.clone()),
            _ => NodeError::UnexpectedReply { command: command.into() },
        })
    }

    /// Returns the socket, and the bytes that were read from it but not parsed.
    pub fn into_parts(self) -> (Socket, Vec<u8>) {
        self.client.into_parts()
    }

    pub async fn authenticate(&mut self, credentials: &Credentials) -> Result<(), Error> {
        self.replay.iter_mut().for_each(|replay| replay.credentials = credentials.clone());
        let attempt = self.client.authenticate(&credentials.user, &credentials.password);
        let auth_error = self.address.run_with_timeout(self.timeout, attempt).await?;
        auth_error.map_or(Ok(()), |reply| Err(self.build_error(NodeError::ErrorReply(reply))))
    }

    /// Like [`Self::call`], but returns an error reply as a value.
    pub async fn try_call(&mut self, args: &[impl AsRef<[u8]>]) -> Result<Value, Error> {
        self.send(args).await?;
        self.receive().await
    }

    pub async fn send(&mut self, args: &[impl AsRef<[u8]>]) -> Result<(), Error> {
        let mut request = Vec::new();
        kvd_resp::encode_request(&mut request, args);
        self.send_raw(&request).await
    }

    pub async fn receive(&mut self) -> Result<Value, Error> {
        let reply = self.address.run_with_timeout(self.timeout, self.client.receive()).await?;
        match (self.replay.take(), &reply) {
            (Some(replay), Value::Error(error)) if error == kvd_engine::MAX_CLIENTS_ERROR => {
                let result = self.reconnect_as_operator(replay).await;
                result.map_err(|cause| self.build_error(NodeError::ReservedConnection(Arc::new(cause))))
            }
            _ => Ok(reply),
        }
    }

    /// Sends all the requests, and then reads their replies.
    pub async fn pipeline<'a, const N: usize>(
        &mut self,
        requests: impl Iterator<Item = [&'a [u8]; N]>,
    ) -> Result<Vec<Value>, Error> {
        let mut bytes = Vec::new();
        let request_count = requests.fold(0, |request_count, request| {
            kvd_resp::encode_request(&mut bytes, &request);
            request_count + 1
        });
        self.send_raw(&bytes).await?;
        let mut replies = Vec::with_capacity(request_count);
        for _ in 0..request_count {
            replies.push(self.receive().await?);
        }
        Ok(replies)
    }

    pub async fn call(&mut self, args: &[impl AsRef<[u8]>]) -> Result<Value, Error> {
        let cause = match self.try_call(args).await? {
            Value::Error(error) if error.starts_with("NOAUTH") => NodeError::PasswordRequired,
            Value::Error(error) if error.to_lowercase().starts_with("err unknown command 'sentinel'") => {
                NodeError::NotSentinel
            }
            Value::Error(error) => NodeError::ErrorReply(error),
            value => return Ok(value),
        };
        Err(self.build_error(cause))
    }

    pub async fn call_for_array(&mut self, args: &[&str]) -> Result<Vec<Value>, Error> {
        match self.call(args).await? {
            Value::Array(items) => Ok(items),
            _ => Err(self.build_error(NodeError::UnexpectedReply { command: args.join(" ") })),
        }
    }

    /// Waits for the next pub/sub message, with no timeout.
    pub async fn receive_message(&mut self) -> io::Result<Value> {
        self.client.receive().await
    }

    /// Whether the node runs on this host, judging by the addresses.
    pub fn is_local(&self) -> bool {
        let Address::Tcp(Endpoint { host, .. }) = &self.address else { return true };
        self.client
            .local_address()
            .is_ok_and(|local| local.ip().is_loopback() || host.parse() == Ok(local.ip()))
    }

    /// Whether the peer is known to have closed the connection.
    pub async fn is_closed(&mut self) -> bool {
        matches!(tokio::time::timeout(Duration::from_millis(1), self.client.fill_buffer()).await, Ok(Err(_)))
    }

    /// Asks this sentinel for the address of the master of `group`.
    pub async fn query_master_address(&mut self, group: &str) -> Result<Endpoint, Error> {
        let reply = self.call(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", group]).await?;
        let parse_address = || {
            let [host, port] = reply.as_list()? else { return None };
            Some(Endpoint { host: host.as_str()?.into(), port: port.as_str()?.parse().ok()? })
        };
        parse_address().ok_or_else(|| self.build_error(NodeError::UnknownGroup(group.into())))
    }

    /// Returns the name of this sentinel's only group.
    pub async fn query_only_group(&mut self) -> Result<String, Error> {
        let masters = self.call_for_array(&["SENTINEL", "MASTERS"]).await?;
        let names = Vec::from_iter(masters.iter().filter_map(|master| master.get_field("name")?.as_str()));
        match names[..] {
            [name] => Ok(name.into()),
            [] => Err(self.build_error(NodeError::NoGroups)),
            _ => {
                Err(self
                    .build_error(NodeError::AmbiguousGroup(names.into_iter().map(String::from).collect())))
            }
        }
    }
}
