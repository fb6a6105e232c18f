//! A replica's response to a master's [`ConnectivityQuery`].

use std::collections::BTreeMap;
use std::time::Duration;

use crate::node::Node;
use crate::node::links::{Link, RemoteRole};
use crate::time::ms;
use crate::{AcceptorId, ConnectivityQuery, ConnectivityReport, MembershipStatus, Time};

/// A sentinel sends a probe twice a second. Its link stays open for much longer after a partition.
pub(super) const VOTER_SILENCE_TIMEOUT: Duration = ms(600);

impl Node {
    /// The latest query of this replica's master that a sentinel relays.
    pub(in crate::node) fn find_relayed_query(&self) -> Option<ConnectivityQuery> {
        let term = self.configuration().filter(|_| self.leader.is_none())?.term();
        let queries = self.iter_views().filter_map(|view| view.connectivity_query);
        queries.filter(|query| query.term == term).max_by_key(|query| query.sent_at)
    }

    pub(in crate::node) fn build_connectivity_report(&self) -> Option<ConnectivityReport> {
        let query = self.find_relayed_query()?;
        let configuration = self.configuration()?;
        let mut peers = BTreeMap::new();
        for (_, state) in self.iter_peers() {
            let report = state.status.connectivity_report.as_ref();
            if let Some(report) = report.filter(|report| report.query.term == query.term) {
                let sent_at = peers.entry(state.status.run_id).or_insert(Time::ZERO);
                *sent_at = report.query.sent_at.max(*sent_at);
            }
        }
        let active_voters =
            configuration.voters.iter().filter(|voter| self.is_voter_active(voter.acceptor_id));
        // A former master must first have been a replica, so that the role does not move back and forth across
        // one partition.
        let is_promotable = self.is_accepted_as_replica
            && !self.is_degraded()
            && active_voters.count() >= configuration.majority_size();
        Some(ConnectivityReport { query, peers: peers.into_iter().collect(), is_promotable })
    }

    pub(in crate::node) fn is_voter_active(&self, acceptor_id: AcceptorId) -> bool {
        self.links.values().any(|Link { remote, last_received_at, .. }| {
            let RemoteRole::Sentinel(sentinel) = remote else { return false };
            self.clock.now < *last_received_at + VOTER_SILENCE_TIMEOUT
                && sentinel.view.as_ref().is_some_and(|view| {
                    view.voter.acceptor_id == acceptor_id && view.membership == MembershipStatus::InGroup
                })
        })
    }
}
