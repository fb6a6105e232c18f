//! The input of a coordinator: the servers' statuses, and its owner's failure verdicts.

use std::time::Duration;

use crate::voter::Voter;
use crate::{DnsCache, Endpoint, GroupConfiguration, LinkId, NodeStatus, ProtectionState, Time};

/// A protected group at one instant, as the owner of a [`Coordinator`](super::Coordinator) sees it.
#[derive(Clone, Debug)]
pub struct GroupView<'a> {
    /// The name of the group, for messages to operators.
    pub name: &'a str,
    /// The owner's voter, which has the group's replication ids and commit point.
    pub voter: &'a Voter,
    /// The voter's current configuration.
    pub configuration: &'a GroupConfiguration,
    /// The failure verdict on the master.
    pub master: MasterView<'a>,
    /// Every known server, including the master.
    pub servers: Vec<ServerView<'a>>,
    /// Decides whether two addresses are those of one server.
    pub dns_cache: &'a DnsCache,
    /// How long to wait for a server that does not reply, and may have more data than the candidates.
    pub down_after: Duration,
    /// How long to wait for non-members after every member has lost writes.
    pub failover_timeout: Duration,
}

/// The failure verdict on the master.
#[derive(Clone, Copy, Debug)]
pub struct MasterView<'a> {
    /// Its address among [`GroupView::servers`].
    pub address: &'a Endpoint,
    /// Since when it has been down, if it is.
    pub down_since: Option<Time>,
    /// When the oldest ping that it has not replied to was sent.
    pub unanswered_since: Option<Time>,
    /// The process in the configuration has certainly exited or stopped serving.
    pub has_failed: bool,
    /// Its last known replication id.
    pub replication_id: Option<&'a str>,
}

/// One server of the group.
#[derive(Clone, Copy, Debug)]
pub struct ServerView<'a> {
    /// Its address.
    pub address: &'a Endpoint,
    /// The control link to it, if that is open.
    pub link: Option<LinkId>,
    /// When that link was opened.
    pub link_opened_at: Time,
    /// The last status that it has sent on that link.
    pub status: Option<&'a NodeStatus>,
    /// `status` was requested after [`Coordinator::start`](super::Coordinator::start).
    pub is_status_current: bool,
    /// The failure verdict on it.
    pub is_down: bool,
    /// It is known not to be a kvd, or not to belong to the group.
    pub is_excluded: bool,
}

impl<'a> GroupView<'a> {
    pub(super) fn find_server(&self, address: &Endpoint) -> Option<&ServerView<'a>> {
        self.servers.iter().find(|server| server.address == address)
    }

    pub(super) fn get_status(&self, address: &Endpoint) -> Option<&'a NodeStatus> {
        self.find_server(address)?.status
    }

    pub(super) fn is_master_down(&self) -> bool {
        self.master.down_since.is_some()
    }

    /// Whether the master is running, but does not serve.
    pub(super) fn is_master_waiting(&self) -> bool {
        let status = self.get_status(self.master.address);
        status.is_some_and(|status| status.protection.state == ProtectionState::Waiting)
    }
}
