//! The inputs and outputs of a [`Cluster`](crate::Cluster).

use std::time::Duration;

use kvd_failover::node::ShardRequest;
use kvd_failover::{DirectoryId, Endpoint, LinkId, Message};
use kvd_slots::SlotSet;

use crate::{
    BusMessage, HandoverId, HandoverStatus, LogEvent, NodeAddress, NodeId, PersistentState, Request,
    RequestError, RequestId, TermRouting, TransferOffer,
};

/// What the server's configuration says about this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// What it announces. If `ip` is empty, the local address of a bus link is used.
    pub address: NodeAddress,
    /// The port to which its replicas connect.
    pub replication_port: u16,
    /// `cluster-node-timeout`.
    pub node_timeout: Duration,
    /// `cluster-require-full-coverage`.
    pub requires_full_coverage: bool,
    /// Identifies `dir`. Voter state from another directory is a copy, and is not used.
    pub directory_id: Option<DirectoryId>,
}

/// What a bus link that the core opens is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// It carries [`BusMessage`]s. The other end calls [`Cluster::accept_link`](crate::Cluster::accept_link).
    Gossip,
    /// It carries control [`Message`]s. The other end accepts it as a sentinel's link to its `Node`. If that
    /// end has another node id than this one, the attempt must end with [`Input::Refused`].
    Voter(NodeId),
}

/// An event for [`Cluster::handle`](crate::Cluster::handle).
#[derive(Clone, Debug)]
pub enum Input {
    /// A link from [`Action::Connect`] or [`Action::ConnectToSelf`] is open. The text is its local IP address.
    Opened(LinkId, String),
    /// A link has closed, or could not be opened.
    Closed(LinkId),
    /// A link could not be opened, because the node's process is not at that address.
    Refused(LinkId),
    /// A link could not be opened, because the login or the TLS handshake has failed for this reason.
    Denied(LinkId, String),
    /// A message has arrived on a gossip link.
    Received(LinkId, BusMessage),
    /// A message has arrived on a voter link that this node has opened.
    ReceivedControl(LinkId, Message),
    /// The data has been loaded, and has keys in these slots. A new node takes them as its own.
    Loaded(SlotSet),
    /// An operator's command. Exactly one [`Action::Respond`] follows, within five seconds.
    Request(RequestId, Request),
    /// A transfer link has brought an offer. [`Action::StartImport`] accepts it, and [`Action::StopTransfer`]
    /// rejects it.
    TransferOffered(Box<TransferOffer>),
    /// On the target: the end marker is committed, and the source is about to be told.
    /// On the source: the slots are blocked, and the target has said so.
    TransferReady(HandoverId),
    /// A transfer has failed for this reason. It is ignored after [`Input::TransferReady`].
    TransferFailed(HandoverId, String),
    /// [`Action::StoreNodes`] is complete.
    NodesStored,
    /// [`Action::StoreState`] is complete.
    StateStored,
    /// The settings have changed.
    SettingsChanged(Box<Settings>),
    /// [`ShardStatus::has_changed_since`](kvd_failover::node::ShardStatus::has_changed_since) is true.
    ShardChanged,
    /// The time from `next_deadline` has come.
    Deadline,
}

/// What the core asks its caller to do. `SetRouting`, `StartExport`, `StartImport`, `StopTransfer` and `Respond`
/// must take effect in their order.
#[derive(Clone, Debug)]
pub enum Action {
    /// Open a link to this bus address. No message is sent before [`Input::Opened`].
    Connect(LinkId, LinkKind, Endpoint),
    /// Open a voter link to this process's own `Node`.
    ConnectToSelf(LinkId),
    /// Send a message on a gossip link.
    Send(LinkId, BusMessage),
    /// Send a message on a voter link.
    SendControl(LinkId, Message),
    /// Close a link, after sending what is queued on it.
    Close(LinkId),
    /// Call [`Node::handle_shard_request`](kvd_failover::node::Node::handle_shard_request).
    UpdateNode(ShardRequest),
    /// Apply this to the engine, after [`TermRouting::restrict_to_term`].
    SetRouting(Box<TermRouting>),
    /// Open a transfer link to this bus address, send the offer, and then the keys of its slots.
    StartExport(Box<TransferOffer>, Endpoint),
    /// Remove any keys in these slots, and then accept those of the offer with this id.
    StartImport(HandoverId, SlotSet),
    /// A handover has ended with this status. Close its transfer link, and unblock its slots.
    StopTransfer(Box<HandoverStatus>),
    /// Replace `cluster-config-file` with this text, retrying until that succeeds. No other is issued before
    /// [`Input::NodesStored`].
    StoreNodes(String),
    /// Write and sync the state file, retrying until that succeeds. No other is issued before
    /// [`Input::StateStored`]. Failovers wait for it.
    StoreState(Box<PersistentState>),
    /// The result of an [`Input::Request`].
    Respond(RequestId, Result<(), RequestError>),
    /// Write a line to the log.
    Log(LogEvent),
    /// Exit, because an older process at this bus address has the same node id.
    ExitAsDuplicate(Endpoint),
}
