//! The values that the metrics and the status page derive from a group's status.

use kvd_failover::{
    FailoverRecord, GroupStatus, LinkStatus, PeerStatus, ProtectionState, ServerStatus, Upstream,
    UpstreamLinkState,
};

/// One node of a group.
#[derive(Clone, Copy)]
pub(super) enum Node<'a> {
    Master(&'a GroupStatus<'a>),
    Replica(&'a ServerStatus<'a>),
    Sentinel(&'a PeerStatus<'a>),
}

impl<'a> Node<'a> {
    /// The value of the label `role`.
    pub fn role(self) -> &'static str {
        match self {
            Node::Master(_) => "master",
            Node::Replica(_) => "replica",
            Node::Sentinel(_) => "sentinel",
        }
    }

    pub fn link(self) -> &'a LinkStatus<'a> {
        match self {
            Node::Master(group) => &group.master.link,
            Node::Replica(replica) => &replica.link,
            Node::Sentinel(peer) => &peer.link,
        }
    }

    pub fn as_server(self) -> Option<&'a ServerStatus<'a>> {
        match self {
            Node::Master(group) => Some(&group.master),
            Node::Replica(replica) => Some(replica),
            Node::Sentinel(_) => None,
        }
    }

    /// Whether it replies. A server that is flagged as down so that clients avoid it may still do so.
    pub fn is_up(self) -> bool {
        let link = self.link();
        self.as_server().is_some_and(|server| server.is_responsive)
            || link.sdown_duration.is_none() && (!link.is_disconnected || link.login_error.is_some())
    }

    /// Formats the faults that it has although it may reply. The master has those of the group too.
    pub fn format_faults(self) -> Vec<String> {
        let mut faults = Vec::from_iter(self.link().login_error.map(String::from));
        faults.extend(self.link().diagnostics.iter().map(ToString::to_string));
        if let Node::Master(group) = self {
            faults
                .extend(group.unconfirmed_hellos.iter().map(|(sender, error)| format!("{sender}: {error}")));
        }
        faults
    }
}

/// Iterates over all nodes but this sentinel.
pub(super) fn iter_nodes<'a>(group: &'a GroupStatus) -> impl Iterator<Item = Node<'a>> {
    let replicas = group.replicas.iter().map(Node::Replica);
    [Node::Master(group)].into_iter().chain(replicas).chain(group.sentinels.iter().map(Node::Sentinel))
}

/// Degraded and waiting groups are protected too: they lose no write.
pub(super) fn is_protected(group: &GroupStatus) -> bool {
    group.protection.state != ProtectionState::Unprotected
}

/// Whether `replica` is up, and has a replication link.
pub(super) fn is_replicating(replica: &ServerStatus) -> bool {
    Node::Replica(replica).is_up()
        && replica.link.sdown_duration.is_none()
        && replica.upstream().is_some_and(|upstream| upstream.link_state == UpstreamLinkState::Up)
}

pub(super) fn get_priority(replica: &ServerStatus) -> u32 {
    replica.upstream().map_or(Upstream::DEFAULT_PRIORITY, |upstream| upstream.priority)
}

pub(super) fn count_promotable_replicas(group: &GroupStatus) -> usize {
    group.replicas.iter().filter(|replica| is_replicating(replica) && get_priority(replica) != 0).count()
}

/// Counts this sentinel too.
pub(super) fn count_usable_sentinels(group: &GroupStatus) -> usize {
    1 + group.sentinels.iter().filter(|peer| peer.link.is_usable).count()
}

pub(super) fn count_required_sentinels(group: &GroupStatus) -> usize {
    group.options.quorum.max(group.majority_size)
}

/// Returns the time from the first step of a failover to its switch.
pub(super) fn compute_switch_duration_ms(record: &FailoverRecord) -> Option<u64> {
    Some(record.find_switch_step()?.unix_time_ms.saturating_sub(record.steps.first()?.unix_time_ms))
}
