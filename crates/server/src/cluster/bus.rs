//! The cluster bus: how its links are opened, accepted and authenticated.
//!
//! A link starts with one RESP request, `KVDBUS version kind node-id user password`, and its reply. What follows
//! depends on the kind.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use kvd_cluster::NodeId;
use kvd_config::{Endpoint, Settings};
use kvd_engine::{Engine, NodeLogin};
use kvd_net::{Client, Socket};
use kvd_resp::Value;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{handover, pubsub};
use crate::Server;

const LOGIN_COMMAND: &[u8] = b"KVDBUS";
/// Incremented when the messages of any kind of link change incompatibly.
const BUS_VERSION: &[u8] = b"1";
const MAX_LOGIN_BYTES: usize = 32 * 1024;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const WRONG_NODE_ERROR: &str = "WRONGNODE This node has another id";

/// What a link carries. One with a node id is accepted only by that node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// JSON lines of [`kvd_cluster::BusMessage`].
    Gossip,
    /// JSON lines of [`kvd_failover::Message`], between a voter and a server of its shard.
    Voter(NodeId),
    /// Pub/sub messages, in one direction.
    Publish(NodeId),
    /// The keys of a slot handover.
    Transfer,
}

impl LinkKind {
    fn parse(name: &[u8], node_id: &[u8]) -> Option<Self> {
        match name {
            b"gossip" => Some(Self::Gossip),
            b"voter" => NodeId::parse(node_id).map(Self::Voter),
            b"publish" => NodeId::parse(node_id).map(Self::Publish),
            b"transfer" => Some(Self::Transfer),
            _ => None,
        }
    }

    fn get_fields(&self) -> [&str; 2] {
        match self {
            Self::Gossip => ["gossip", ""],
            Self::Voter(node_id) => ["voter", node_id.as_str()],
            Self::Publish(node_id) => ["publish", node_id.as_str()],
            Self::Transfer => ["transfer", ""],
        }
    }
}

/// The user and the password with which this node logs in to others.
#[derive(Clone)]
pub struct Credentials {
    user_name: Vec<u8>,
    password: Vec<u8>,
}

impl Credentials {
    pub fn from_settings(settings: &Settings) -> Self {
        if settings.masterauth.is_empty() {
            Self { user_name: Vec::new(), password: settings.requirepass.clone() }
        } else {
            Self { user_name: settings.masteruser.clone(), password: settings.masterauth.clone() }
        }
    }
}

/// The login of each accepted link. Dropping its sender closes the link.
pub type AcceptedLogins = Vec<(NodeLogin, oneshot::Sender<()>)>;

/// Why a link could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the connection was refused, or another node has that address")]
    NodeAbsent,
    #[error("{0}")]
    Denied(String),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::NodeAbsent,
            ErrorKind::InvalidData => Self::Denied(format!("{error}; see tls-cluster and the certificates")),
            _ => Self::Io(error),
        }
    }
}

/// Why the first request on a link is rejected. It never quotes the request, which may have a password.
#[derive(Debug, thiserror::Error)]
enum LoginError {
    #[error("ERR This port is the cluster bus of a kvd, and serves no clients")]
    NotLogin,
    #[error("ERR This node supports only version {} of the cluster bus", BUS_VERSION.escape_ascii())]
    UnsupportedVersion,
    #[error("ERR Unknown kind of bus link")]
    UnknownKind,
    #[error("{WRONG_NODE_ERROR}")]
    WrongNode,
    #[error("{}", .0.text())]
    Rejected(kvd_engine::Error),
}

fn parse_login(request: &Value) -> Result<(LinkKind, Credentials), LoginError> {
    let args =
        request.as_list().and_then(|args| args.iter().map(Value::as_bytes).collect::<Option<Vec<_>>>());
    match args.as_deref() {
        Some(&[LOGIN_COMMAND, BUS_VERSION, kind_name, node_id, user_name, password]) => {
            let credentials = Credentials { user_name: user_name.into(), password: password.into() };
            Ok((LinkKind::parse(kind_name, node_id).ok_or(LoginError::UnknownKind)?, credentials))
        }
        Some(&[LOGIN_COMMAND, version, ..]) if version != BUS_VERSION => Err(LoginError::UnsupportedVersion),
        _ => Err(LoginError::NotLogin),
    }
}

/// Serves one accepted connection until it closes.
pub async fn serve_connection(server: Arc<Server>, socket: Socket) {
    let Ok(peer) = kvd_runtime::describe_peer(&socket) else { return };
    let peer_address = peer.address.clone();
    let serve = async {
        socket.set_keepalive(server.daemon.config().settings.tcp_keepalive);
        let mut client = Client::new(socket).with_reply_limit(MAX_LOGIN_BYTES);
        let request = timeout(LOGIN_TIMEOUT, client.receive()).await??;
        let login = server.check_bus_login(peer, &request).await;
        let reply = login.as_ref().map_or_else(|error| format!("-{error}\r\n"), |_| "+OK\r\n".into());
        client.send_raw(reply.as_bytes()).await?;
        let (kind, login_end) = login.map_err(io::Error::other)?;
        let revocation = async { drop(login_end.await) };
        match kind {
            LinkKind::Gossip => server.serve_gossip_link(client, revocation).await,
            LinkKind::Voter(_) => server.serve_voter_link(client.into(), revocation).await,
            LinkKind::Publish(_) => tokio::select! {
                biased;
                () = revocation => Ok(()),
                result = pubsub::receive_messages(&server, client) => result,
            },
            LinkKind::Transfer => Ok(handover::serve_link(server.clone(), client, revocation).await),
        }
    };
    if let Err(error) = serve.await {
        tracing::debug!("the cluster bus connection from {peer_address} ended: {error}");
    }
}

impl Server {
    pub fn close_revoked_bus_links(&self, engine: &Engine) {
        if let Some(driver) = &self.cluster {
            driver.accepted_logins.lock().retain(|(login, _)| !engine.is_login_revoked(login));
        }
    }

    /// The returned channel closes if the login is revoked.
    async fn check_bus_login(
        &self,
        peer: kvd_engine::PeerInfo,
        request: &Value,
    ) -> Result<(LinkKind, oneshot::Receiver<()>), LoginError> {
        let (kind, Credentials { user_name, password }) = parse_login(request)?;
        let (sender, login_end) = oneshot::channel();
        {
            let mut engine = self.daemon.lock_engine_for_login().await;
            let login =
                engine.authenticate_node(peer, &user_name, &password).map_err(LoginError::Rejected)?;
            let logins = &mut *self.cluster().accepted_logins.lock();
            logins.retain(|(_, sender)| !sender.is_closed());
            logins.push((login, sender));
        }
        match kind {
            LinkKind::Voter(node_id) | LinkKind::Publish(node_id)
                if node_id != self.build_cluster_view().node_id =>
            {
                Err(LoginError::WrongNode)
            }
            _ => Ok((kind, login_end)),
        }
    }

    /// Connects to the bus at `address` and logs in, on the calling runtime. It fails within a few seconds.
    pub(super) async fn log_in_to_bus(
        &self,
        address: &Endpoint,
        kind: LinkKind,
    ) -> Result<Client, LinkError> {
        let Credentials { user_name, password } = self.cluster().credentials.lock().clone();
        let dialer = self.daemon.create_migration_dialer();
        let [kind_name, node_id] = kind.get_fields().map(str::as_bytes);
        let log_in = async {
            let socket = timeout(CONNECT_TIMEOUT, dialer.connect(&address.host, address.port)).await??;
            socket.set_keepalive(self.daemon.config().settings.tcp_keepalive);
            let mut client = Client::new(socket).with_reply_limit(MAX_LOGIN_BYTES);
            let request = [LOGIN_COMMAND, BUS_VERSION, kind_name, node_id, &user_name, &password];
            io::Result::Ok((timeout(LOGIN_TIMEOUT, client.call(&request)).await??, client))
        };
        let error = match log_in.await? {
            (Value::Error(error), _) => error,
            (_, client) => return Ok(client),
        };
        Err(match error.split(' ').next() {
            _ if error == WRONG_NODE_ERROR => LinkError::NodeAbsent,
            // Redis quotes the arguments of an unknown command, which include the password.
            _ if error.starts_with("ERR unknown command") => {
                LinkError::Denied("it is a port for clients".into())
            }
            Some("NOAUTH" | "WRONGPASS") => LinkError::Denied(format!(
                "{} The login uses masteruser and masterauth, or else requirepass",
                error.replace(char::is_control, " ")
            )),
            _ => LinkError::Denied(error.replace(char::is_control, " ")),
        })
    }
}
