//! The inputs and actions of a [`Monitor`](super::Monitor).

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use super::{Hello, HelloPayload, SentinelState, ServerInfo, Vote};
use crate::{
    CallError, Endpoint, Epoch, Event, GroupConfiguration, LinkId, Message, Revision, SentinelId, Time,
};

/// Something that has happened outside the monitor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// The result of an [`Action::SendRequest`].
    CallCompleted(Call, Result<Reply, CallError>),
    /// The connection for calls to a server has closed.
    LinkLost {
        /// The name of the server's group.
        group: String,
        /// The address of the server.
        server: Endpoint,
    },
    /// A hello that an authorised client has published on this sentinel.
    DirectHello(Hello),
    /// A hello that was received through a server, where any client may have published it.
    IndirectHello(Hello),
    /// A server has replied to the subscription to its hellos.
    Subscribed {
        /// The name of the server's group.
        group: String,
        /// The address of the server.
        server: Endpoint,
        /// Its error reply, if an ACL has denied the subscription.
        error: Option<String>,
    },
    /// Something has happened on a control link.
    Control {
        /// The name of the link's group.
        group: String,
        /// The id from [`Action::OpenLink`].
        link: LinkId,
        /// What has happened.
        event: ControlEvent,
    },
    /// An [`Action::Store`] has reached the disk.
    Stored(Revision),
    /// A host name from [`Action::StartResolving`] has a new address.
    Resolved(String, IpAddr),
    /// [`Monitor::next_deadline`](super::Monitor::next_deadline) has passed.
    Deadline,
}

/// An event on a control link. Every variant but `Opened` and `Received` ends the link.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ControlEvent {
    /// The link is open. The address is this sentinel's, as the server would reach it.
    Opened(Endpoint),
    /// The server has sent a message.
    Received(Message),
    /// Nothing listens at the address.
    ConnectionRefused,
    /// The server has rejected the link with this error.
    Denied(String),
    /// The link has closed, or has failed to open for another reason.
    Closed,
}

/// Something that the shell must do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Open a control link to a server.
    OpenLink {
        /// The name of the server's group.
        group: String,
        /// The id of the new link.
        link: LinkId,
        /// The address of the server.
        address: Endpoint,
    },
    /// Send a message on a control link.
    SendMessage(LinkId, Message),
    /// Close a control link after its queued messages. It may have ended already.
    CloseLink(LinkId),
    /// Send a request after any earlier one to the same node, and report exactly one [`Input::CallCompleted`].
    SendRequest(Call),
    /// Write and sync the state, retrying until that succeeds. No other is issued before [`Input::Stored`].
    Store(Revision, SentinelState),
    /// Resolve this host name periodically, and report its address with [`Input::Resolved`].
    StartResolving(String),
    /// Stop resolving this host name.
    StopResolving(String),
    /// Log the event, and publish it to subscribers.
    Publish(Event),
    /// Run the group's `client-reconfig-script`.
    MasterSwitched(MasterSwitch),
}

/// A change of a group's master.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MasterSwitch {
    /// The name of the group.
    pub group: String,
    /// This sentinel has led the failover.
    pub is_leader: bool,
    /// The address of the previous master.
    pub old_master: Endpoint,
    /// The address of the new master.
    pub new_master: Endpoint,
}

/// A request with its recipient and timeout.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// The name of the group on whose behalf it is sent.
    pub group: String,
    /// The address of the recipient.
    pub address: Endpoint,
    /// The recipient is a sentinel rather than a server.
    pub is_to_sentinel: bool,
    /// What to send.
    pub request: Request,
    /// When the monitor issued the call.
    pub sent_at: Time,
    /// How long to wait for the reply before closing the connection.
    pub timeout: Duration,
}

/// A request to a server or sentinel. The shell encodes it as one or more commands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Request {
    /// `PING`.
    Ping,
    /// `INFO`.
    Info,
    /// Publish a [`Hello`]. The sender's address depends on the connection, so the shell adds it.
    Hello(HelloPayload),
    /// Replicate from this master, or become one if it is `None`. Also rewrite the config and close clients.
    ReplicaOf(Option<Endpoint>),
    /// `SENTINEL IS-MASTER-DOWN-BY-ADDR`.
    IsMasterDown(MasterDownRequest),
    /// `SENTINEL GET-MASTER-ADDR-BY-NAME`.
    GetMasterAddress,
    /// Fetch a sentinel's [`PeerInfo`] for the group.
    GetPeerInfo,
    /// `SENTINEL RECORD`.
    GetConfiguration,
    /// `CLIENT PAUSE ... WRITE` for this long, followed by `INFO`.
    PauseWrites(Duration),
    /// `CLIENT UNPAUSE`.
    UnpauseWrites,
    /// `SCRIPT KILL` and `FUNCTION KILL`.
    KillScript,
    /// Check whether a server lacks the password that it would need as a replica.
    IsMasterAuthMissing,
    /// Read a server's `min-replicas-to-write`.
    GetMinReplicas,
}

/// The reply to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reply {
    /// A reply without a value.
    Ok,
    /// The server's error reply to [`Request::ReplicaOf`] or [`Request::PauseWrites`].
    Rejected(String),
    /// The reply to [`Request::Info`] or [`Request::PauseWrites`].
    Info(Box<ServerInfo>),
    /// The reply to [`Request::IsMasterDown`].
    MasterDown(MasterDownResponse),
    /// The reply to [`Request::GetMasterAddress`]. `None` if the sentinel does not monitor the group.
    MasterAddress(Option<Endpoint>),
    /// The reply to [`Request::GetPeerInfo`].
    PeerInfo(PeerInfo),
    /// The reply to [`Request::GetConfiguration`].
    Configuration(Box<GroupConfiguration>),
    /// The reply to [`Request::IsMasterAuthMissing`].
    Boolean(bool),
    /// The reply to [`Request::GetMinReplicas`].
    Integer(u64),
}

/// What another sentinel reports about itself and one group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PeerInfo {
    /// Its id. `None` if it lacks `SENTINEL MYID`.
    pub id: Option<SentinelId>,
    /// The address of its master.
    pub master: Endpoint,
    /// The epoch in which that master was promoted.
    pub config_epoch: Epoch,
    /// The identity of its process. `None` from Redis, Valkey and release 0.1.0.
    pub process: Option<ProcessIdentity>,
    /// The group configuration lists its acceptor id.
    pub is_voter: bool,
}

/// Distinguishes running sentinels that have the same id. The one that started first compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessIdentity {
    /// The Unix time at which the process started.
    pub start_time_ms: u64,
    /// A random number.
    pub nonce: u64,
}

impl ProcessIdentity {
    /// Parses the value of the field `sentinel-process`.
    pub fn parse(text: &str) -> Option<ProcessIdentity> {
        let (start_time_ms, nonce) = text.split_once('-')?;
        Some(ProcessIdentity { start_time_ms: start_time_ms.parse().ok()?, nonce: nonce.parse().ok()? })
    }
}

impl fmt::Display for ProcessIdentity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.start_time_ms, self.nonce)
    }
}

/// The arguments of `SENTINEL IS-MASTER-DOWN-BY-ADDR`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MasterDownRequest {
    /// The address of the master.
    pub master: Endpoint,
    /// The epoch of the election, or else the sender's current epoch.
    pub epoch: Epoch,
    /// The sender's id, if it requests a vote.
    pub candidate: Option<SentinelId>,
}

/// The response to a [`MasterDownRequest`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MasterDownResponse {
    /// The responder finds the master down.
    pub is_down: bool,
    /// The responder's latest vote, if one was requested and it is on disk.
    pub vote: Vote,
}
