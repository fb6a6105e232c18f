//! A group as it is shown to clients and operators.

use std::fmt;
use std::time::Duration;

use super::context::Context;
use super::group::Group;
use super::probing::{Link, find_write_blocker, is_responsive};
use super::topology::{Server, Topology};
use super::{FailoverHistory, GroupOptions, ProcessIdentity, ServerInfo, Upstream, Vote};
use crate::{
    Diagnostic, Endpoint, Epoch, GroupConfiguration, HelloError, NodeStatus, Obstacle, ProtectionReason,
    ProtectionState, SentinelId, Time, WriteBlocker,
};

/// One sentinel's view of a group.
#[derive(Clone, Debug)]
pub struct GroupStatus<'a> {
    /// The name of the group.
    pub name: &'a str,
    /// The options in effect.
    pub options: GroupOptions,
    /// The epoch in which the master was promoted.
    pub config_epoch: Epoch,
    /// This sentinel's latest vote.
    pub vote: &'a Vote,
    /// `SENTINEL PAUSE` has disabled automatic failover.
    pub is_paused: bool,
    /// The latest failovers.
    pub failover_history: &'a FailoverHistory,
    /// The senders of hellos that could not be verified.
    pub unconfirmed_hellos: Vec<(&'a Endpoint, &'a HelloError)>,
    /// The addresses of other sentinels that have this one's id.
    pub duplicate_id_addresses: Vec<&'a Endpoint>,
    /// The identity of this sentinel's process.
    pub process: ProcessIdentity,
    /// The group configuration lists this sentinel's acceptor id.
    pub is_voter: bool,
    /// Why the master would not acknowledge a write, as it last reported.
    pub write_blocker: Option<WriteBlocker>,
    /// The master replies to pings, serves, and has no `write_blocker`.
    pub is_writable: bool,
    /// For how long a quorum has found the master down.
    pub odown_duration: Option<Duration>,
    /// The phase of a failover that this sentinel has started, until the master is replaced.
    pub failover_state: Option<FailoverState>,
    /// This sentinel has voted for another's failover or accepted another master, and awaits the outcome.
    pub is_successor_pending: bool,
    /// How many votes are a majority.
    pub majority_size: usize,
    /// How many voters are reachable, including this sentinel.
    pub usable_voter_count: usize,
    /// Whether a failover would keep every acknowledged write.
    pub protection: GroupProtection<'a>,
    /// The latest group configuration, even if it has ended the protection.
    pub configuration: Option<&'a GroupConfiguration>,
    /// The offset that all members have, as the master last reported it.
    pub commit_offset: Option<u64>,
    /// The master.
    pub master: ServerStatus<'a>,
    /// All other servers.
    pub replicas: Vec<ServerStatus<'a>>,
    /// The other sentinels.
    pub sentinels: Vec<PeerStatus<'a>>,
}

/// The phase of a sentinel's failover. `Display` writes the value of the field `failover-state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverState {
    /// It requests votes.
    Electing,
    /// It selects the new master.
    Selecting,
    /// It waits for the target of a switchover to reach the master's offset.
    CatchingUp,
    /// It waits for the selected server to become master.
    Promoting,
}

impl fmt::Display for FailoverState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            FailoverState::Electing => "wait_start",
            FailoverState::Selecting => "select_slave",
            FailoverState::CatchingUp => "wait_catch_up",
            FailoverState::Promoting => "wait_promotion",
        })
    }
}

/// The protection of a group, as a sentinel sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupProtection<'a> {
    /// The value of the field `protection`.
    pub state: ProtectionState,
    /// The value of the field `protection-reason`.
    pub reason: GroupProtectionReason<'a>,
}

/// Why a group has its [`ProtectionState`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupProtectionReason<'a> {
    /// The master reports this.
    Reported(&'a ProtectionReason),
    /// The master is down, and the failover is blocked.
    Blocked(&'a Obstacle),
    /// The master is down, and nothing is known to block the failover.
    FailingOver,
    /// The master is Redis or Valkey.
    MasterNotKvd,
    /// This sentinel has no status from the master.
    NoControlLink,
}

impl fmt::Display for GroupProtectionReason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Reported(reason) => reason.fmt(f),
            Self::Blocked(obstacle) => obstacle.fmt(f),
            Self::FailingOver => f.write_str("the master is being replaced"),
            Self::MasterNotKvd => f.write_str("the master is not a kvd"),
            Self::NoControlLink => f.write_str("this sentinel has no control link to the master"),
        }
    }
}

/// The state of the connection to a server or sentinel.
#[derive(Clone, Debug)]
pub struct LinkStatus<'a> {
    /// The node's address, as it is announced to clients.
    pub addr: Endpoint,
    /// For how long this sentinel has found the node down.
    pub sdown_duration: Option<Duration>,
    /// Several consecutive pings have failed.
    pub is_disconnected: bool,
    /// The error with which the node rejects the login.
    pub login_error: Option<&'a str>,
    /// Why the last ping has failed.
    pub ping_error: Option<&'a str>,
    /// The faults that the node has although it replies.
    pub diagnostics: Vec<&'a Diagnostic>,
    /// The node is neither down nor disconnected, and accepts the login.
    pub is_usable: bool,
    /// A ping is in flight.
    pub is_ping_pending: bool,
    /// The time since the oldest unanswered ping, or zero.
    pub unanswered_ping_age: Duration,
    /// The time since the last reply to a ping.
    pub last_reply_age: Duration,
}

/// A master or replica.
#[derive(Clone, Debug)]
pub struct ServerStatus<'a> {
    /// The connection to it.
    pub link: LinkStatus<'a>,
    /// Its last reply to `INFO`.
    pub info: Option<&'a ServerInfo>,
    /// The group configuration lists its running process.
    pub is_member: bool,
    /// It replies to pings. A server that is down for another reason may do so.
    pub is_responsive: bool,
    /// Why it has stopped applying its master's stream.
    pub halt_cause: Option<&'a str>,
    /// The time since `info` was received.
    pub info_age: Duration,
    /// The time since it first reported its current role.
    pub role_age: Duration,
}

/// Another sentinel.
#[derive(Clone, Debug)]
pub struct PeerStatus<'a> {
    /// The connection to it.
    pub link: LinkStatus<'a>,
    /// Its id.
    pub id: SentinelId,
    /// Its vote counts: it is in the group configuration, or the group is unprotected.
    pub is_voter: bool,
    /// The time since its last hello.
    pub last_hello_age: Duration,
    /// It finds the master down.
    pub reports_master_down: bool,
    /// The latest vote that it has reported.
    pub vote: &'a Vote,
}

impl<'a> GroupStatus<'a> {
    /// Counts the servers that have every acknowledged write. An unprotected group has none.
    pub fn count_members(&self) -> usize {
        let configuration = self.configuration.filter(|configuration| configuration.is_enabled());
        configuration.map_or(0, |configuration| configuration.members().count())
    }

    pub(super) fn new(now: Time, cx: &'a Context, group: &'a Group) -> Self {
        let topology = group.topology();
        let failover = group.failover();
        let master = topology.master();
        let master_status = ServerStatus::new(now, cx, topology, &topology.master_address, master);
        let protection = GroupProtection::new(topology, failover.obstacle());
        let write_blocker = find_write_blocker(master);
        let is_writable = master_status.is_responsive
            && master.link.is_usable()
            && protection.state != ProtectionState::Waiting
            // The status on the control link is more recent than the last INFO.
            && (protection.state == ProtectionState::Protected || master.info.upstream().is_none())
            && write_blocker.is_none();
        let sentinels = topology.peers.iter().map(|(address, peer)| PeerStatus {
            link: LinkStatus::new(now, cx, address, &peer.link),
            id: peer.id,
            is_voter: topology.is_voter(peer.id),
            last_hello_age: now.duration_since(peer.last_hello_at),
            reports_master_down: peer.master_down_poll.reports_master_down(),
            vote: peer.master_down_poll.vote(),
        });
        let replicas = topology
            .iter_replicas()
            .map(|(address, server)| ServerStatus::new(now, cx, topology, address, server));
        let serving_status = master.control.status().filter(|status| status.master_term.is_some());
        GroupStatus {
            name: &topology.name,
            options: topology.options,
            config_epoch: topology.config_epoch,
            vote: failover.election().vote(),
            is_paused: failover.is_paused(),
            failover_history: &cx.histories[&topology.name],
            unconfirmed_hellos: topology.pending_hellos.iter_errors().collect(),
            duplicate_id_addresses: group.duplicate_ids().iter_duplicates().collect(),
            process: cx.process,
            is_voter: topology.voter.is_in_configuration(),
            write_blocker,
            is_writable,
            odown_duration: group.detector().odown_since().map(|since| now.duration_since(since)),
            failover_state: failover.state(),
            is_successor_pending: topology.voter.has_accepted_successor()
                || failover.election().has_recent_leader(now),
            majority_size: topology.compute_majority_size(),
            usable_voter_count: topology.count_usable_voters(cx),
            protection,
            configuration: topology.voter.state().configuration.as_ref(),
            commit_offset: serving_status.map(|status| status.commit_offset),
            master: master_status,
            replicas: replicas.collect(),
            sentinels: sentinels.collect(),
        }
    }
}

impl<'a> GroupProtection<'a> {
    fn new(topology: &'a Topology, obstacle: Option<&'a Obstacle>) -> Self {
        use GroupProtectionReason::{Blocked, FailingOver, MasterNotKvd, NoControlLink, Reported};

        let master = topology.master();
        let get_reported =
            |status: &'a NodeStatus| (status.protection.state, Reported(&status.protection.reason));
        let (state, reason) = match (topology.configuration(), master.control.status()) {
            (Some(_), _) if topology.is_master_down() => {
                (ProtectionState::Waiting, obstacle.map_or(FailingOver, Blocked))
            }
            (_, Some(status)) if topology.is_protected() == status.group_id.is_some() => get_reported(status),
            (Some(configuration), _) if configuration.version.is_active => {
                (ProtectionState::Degraded, NoControlLink)
            }
            (None, _) if master.info.is_not_kvd() => (ProtectionState::Unprotected, MasterNotKvd),
            (None, Some(status)) if status.protection.state == ProtectionState::Waiting => {
                get_reported(status)
            }
            _ => (ProtectionState::Unprotected, NoControlLink),
        };
        GroupProtection { state, reason }
    }
}

impl<'a> ServerStatus<'a> {
    /// `None` unless the server has reported the replica role.
    pub fn upstream(&self) -> Option<&'a Upstream> {
        self.info?.upstream.as_ref()
    }

    fn new(now: Time, cx: &Context, topology: &Topology, address: &Endpoint, server: &'a Server) -> Self {
        let mut link = LinkStatus::new(now, cx, address, &server.link);
        let halt = server.info.replication_halt();
        // Clients skip a replica that is shown as down. It stays usable here, so that it is reconfigured.
        if let Some(halt) = halt.filter(|_| *address != topology.master_address) {
            link.sdown_duration.get_or_insert(now.duration_since(halt.first_reported_at));
        }
        ServerStatus {
            link,
            info: server.info.latest(),
            is_member: topology.configuration().is_some_and(|configuration| match server.control.status() {
                Some(status) => configuration.has_member(status.run_id),
                None => configuration.members().any(|member| cx.is_same_endpoint(&member.addr, address)),
            }),
            is_responsive: is_responsive(now, server, topology.options.down_after),
            halt_cause: halt.map(|halt| halt.cause.as_str()),
            info_age: now.duration_since(server.info.received_at()),
            role_age: now.duration_since(server.info.role_since()),
        }
    }
}

impl<'a> LinkStatus<'a> {
    fn new(now: Time, cx: &Context, address: &Endpoint, link: &'a Link) -> Self {
        LinkStatus {
            addr: cx.dns_cache.get_announced_address(address),
            sdown_duration: link.down_since.map(|since| now.duration_since(since)),
            is_disconnected: link.is_disconnected(),
            login_error: link.login_error(),
            ping_error: link.ping_error(),
            diagnostics: link.diagnostics.iter().collect(),
            is_usable: link.is_usable(),
            is_ping_pending: link.is_ping_pending(),
            unanswered_ping_age: now.duration_since(link.unanswered_since().unwrap_or(now)),
            last_reply_age: now.duration_since(link.last_reply_at()),
        }
    }
}
