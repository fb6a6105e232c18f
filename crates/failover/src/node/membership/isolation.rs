//! A master that has lost every other member either continues alone, or transfers its role to replicas that
//! still reach each other.
//!
//! Removing the members cannot be undone, so the master first sends a [`ConnectivityQuery`]. It starts to do so
//! before their timeout, and so normally has the result when it would remove them. The result only selects the
//! proposal: as in a switchover, safety depends on the next members being members now.

use std::cmp::Reverse;
use std::time::Duration;

use super::connectivity::VOTER_SILENCE_TIMEOUT;
use super::{CONTROL_LINK_ROUND_TRIPS, ReplicaProgress};
use crate::node::leader::LeaderState;
use crate::node::{LogEvent, Node};
use crate::time::ms;
use crate::{
    ConnectivityQuery, ConnectivityReport, GroupConfiguration, Member, MembershipStatus, RunId, SentinelView,
    Term, Time,
};

const MAX_QUERY_PERIOD: Duration = ms(200);
/// How long the members have to return before the role moves. After a loss of up to 500 ms, TCP retransmits
/// within this time. A replica has also noticed by then which voters it has lost.
const TRANSFER_DELAY: Duration = VOTER_SILENCE_TIMEOUT.saturating_add(ms(50));

/// A master's state while no other member responds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::node) struct IsolationCheck {
    first_query_at: Time,
    last_query_at: Time,
    /// When a majority of the voters had received a query. Until then, no member could be removed anyway.
    relayed_at: Option<Time>,
    /// The furthest that any pair of replicas has got.
    progress: Progress,
    verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Progress {
    /// The sentinels have links to both replicas, which may be stale.
    Listed,
    /// Both have responded to a query.
    Responding,
    /// They have reached each other.
    Connected,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Verdict {
    /// The members stay for now.
    Pending,
    /// No pair of replicas can replace this server.
    Remove,
    /// The next master, and the other members that it reaches.
    Transfer(Member, Vec<Member>),
}

/// A member that could be master, and a replica that could be its member.
struct Pair<'a> {
    successor: &'a Member,
    partner: RunId,
    progress: Progress,
}

impl IsolationCheck {
    fn new(now: Time) -> Self {
        IsolationCheck {
            first_query_at: now,
            last_query_at: now,
            relayed_at: None,
            progress: Progress::Listed,
            verdict: Verdict::Pending,
        }
    }

    /// Excludes a stall of the master from the timeouts.
    pub fn extend_deadlines(&mut self, stall: Duration) {
        self.relayed_at = self.relayed_at.map(|relayed_at| relayed_at + stall);
    }
}

impl LeaderState {
    pub fn get_connectivity_query(&self) -> Option<ConnectivityQuery> {
        let check = self.isolation_check.as_ref()?;
        Some(ConnectivityQuery { term: self.term, sent_at: check.last_query_at })
    }

    /// Whether the members must stay, although they have faults, unless another replica joins.
    pub(super) fn defers_removals(&self) -> bool {
        self.isolation_check.as_ref().is_some_and(|check| check.verdict != Verdict::Remove)
    }

    pub(super) fn build_transfer_proposal(
        &self,
        configuration: &GroupConfiguration,
    ) -> Option<GroupConfiguration> {
        let Verdict::Transfer(master, partners) = &self.isolation_check.as_ref()?.verdict else {
            return None;
        };
        // An only member must sync every write first. The next master does that before it removes this server.
        let replicas =
            if partners.is_empty() { vec![configuration.master.clone()] } else { partners.clone() };
        Some(GroupConfiguration {
            epoch: configuration.epoch.saturating_add(1),
            master: master.clone(),
            replicas,
            ..configuration.to_next_version()
        })
    }

    /// Whether the link of `run_id` has closed, or it has missed heartbeats for two fifths of `sync_timeout`.
    fn has_lost_contact(&self, run_id: RunId, now: Time, sync_timeout: Duration) -> bool {
        self.replicas.get(&run_id).is_none_or(|replica| replica.is_silent(now, sync_timeout * 2 / 5))
    }
}

impl Node {
    pub(super) fn advance_isolation_check(
        &mut self,
        configuration: &GroupConfiguration,
        leader: &mut LeaderState,
    ) {
        let now = self.clock.now;
        let is_isolated = configuration.version.is_active
            && leader.reconfiguration.is_none()
            && !configuration.replicas.is_empty()
            && (configuration.replicas.iter())
                .all(|member| leader.has_lost_contact(member.run_id, now, configuration.sync_timeout));
        let previous_check = leader.isolation_check.take();
        if !is_isolated {
            return;
        }
        let mut check = previous_check.unwrap_or_else(|| IsolationCheck::new(now));
        let query_period = (configuration.sync_timeout / 5).min(MAX_QUERY_PERIOD);
        if now >= check.last_query_at + query_period {
            check.last_query_at = now;
        }
        self.clock.arm_timer(check.last_query_at + query_period);
        let verdict = self.evaluate_reports(configuration, leader, &mut check, query_period);
        if let Verdict::Transfer(successor, _) = &verdict
            && verdict != check.verdict
        {
            self.log(LogEvent::TransferringRole(successor.addr.clone()));
        }
        leader.isolation_check = Some(IsolationCheck { verdict, ..check });
    }

    fn evaluate_reports(
        &mut self,
        configuration: &GroupConfiguration,
        leader: &LeaderState,
        check: &mut IsolationCheck,
        query_period: Duration,
    ) -> Verdict {
        let now = self.clock.now;
        let response_timeout = (query_period * 5 / 2).max(query_period + self.expected_round_trip);
        let connect_timeout = response_timeout + self.expected_round_trip * CONTROL_LINK_ROUND_TRIPS;
        let views = self.collect_voter_views(configuration);
        // A sentinel of release 0.1.0 relays nothing.
        let has_query = |view: &&&SentinelView| {
            view.reachable_replicas.is_none()
                || (view.connectivity_query)
                    .is_some_and(|query| query.term == leader.term && query.sent_at >= check.first_query_at)
        };
        if views.iter().filter(has_query).count() >= configuration.majority_size() {
            check.relayed_at.get_or_insert(now);
        }
        let is_lost = |run_id| leader.has_lost_contact(run_id, now, configuration.sync_timeout);
        // A replica that seems about to join may have been lost a moment ago.
        let may_join = |replica: &ReplicaProgress| {
            replica.join_state.is_some()
                || replica.can_join(now, self.server_state.offset, configuration.sync_timeout)
        };
        let mut pairs = find_pairs(configuration, leader.term, &views, now, connect_timeout);
        pairs
            .retain(|pair| is_lost(pair.partner) || leader.replicas.get(&pair.partner).is_some_and(may_join));
        let Some(progress) = pairs.iter().map(|pair| pair.progress).max() else { return Verdict::Remove };
        check.progress = check.progress.max(progress);
        let Some(relayed_at) = check.relayed_at else { return Verdict::Pending };

        pairs.retain(|pair| pair.progress == Progress::Connected && is_lost(pair.partner));
        if let Some(transfer) = select_successor(configuration, leader, &pairs) {
            let is_due = self.clock.poll_deadline(relayed_at + TRANSFER_DELAY)
                && leader.is_fenced
                && !configuration.replicas.iter().any(|member| leader.is_healthy(member.run_id));
            return if is_due { transfer } else { Verdict::Pending };
        }
        let timeout = match check.progress {
            Progress::Listed => response_timeout,
            Progress::Responding => connect_timeout,
            Progress::Connected => TRANSFER_DELAY + connect_timeout,
        };
        if self.clock.poll_deadline(relayed_at + timeout) { Verdict::Remove } else { Verdict::Pending }
    }

    /// The view of each connected voter, from its newest link.
    fn collect_voter_views(&self, configuration: &GroupConfiguration) -> Vec<&SentinelView> {
        let views = self.iter_views().filter(|view| view.membership == MembershipStatus::InGroup);
        (configuration.voters.iter())
            .filter_map(|voter| {
                views.clone().filter(|view| view.voter.acceptor_id == voter.acceptor_id).last()
            })
            .collect()
    }
}

/// The pairs that a majority of the voters may reach. A report counts for
/// `max_report_age` after its query.
fn find_pairs<'a>(
    configuration: &'a GroupConfiguration,
    term: Term,
    views: &[&SentinelView],
    now: Time,
    max_report_age: Duration,
) -> Vec<Pair<'a>> {
    let replicas = views.iter().flat_map(|view| view.reachable_replicas.iter().flatten());
    let mut partners = Vec::from_iter(replicas.clone().map(|replica| replica.run_id));
    partners.sort();
    partners.dedup();

    let is_recent = |sent_at: Time| now < sent_at + max_report_age;
    let iter_reports = |run_id: RunId| {
        (replicas.clone().filter(move |replica| replica.run_id == run_id))
            .filter_map(|replica| replica.report.as_ref())
            .filter(|report| report.query.term == term && is_recent(report.query.sent_at))
    };
    let has_peer = |report: &ConnectivityReport, peer: RunId| {
        report.peers.iter().any(|(run_id, sent_at)| *run_id == peer && is_recent(*sent_at))
    };
    let mut pairs = Vec::new();
    for successor in &configuration.replicas {
        for partner in partners.iter().copied().filter(|partner| *partner != successor.run_id) {
            let run_ids = [successor.run_id, partner];
            let lists_both = |view: &&&SentinelView| {
                let replicas = view.reachable_replicas.iter().flatten();
                run_ids.iter().all(|run_id| replicas.clone().any(|replica| replica.run_id == *run_id))
            };
            let listing_count = views.iter().filter(lists_both).count();
            // A voter that this server has lost may still reach the pair.
            let unknown_count = configuration.voters.len() - views.len();
            if listing_count == 0 || listing_count + unknown_count < configuration.majority_size() {
                continue;
            }
            let is_connected = iter_reports(successor.run_id)
                .any(|report| report.is_promotable && has_peer(report, partner))
                && iter_reports(partner).any(|report| has_peer(report, successor.run_id));
            let progress = if is_connected {
                Progress::Connected
            } else if run_ids.iter().all(|run_id| iter_reports(*run_id).next().is_some()) {
                Progress::Responding
            } else {
                Progress::Listed
            };
            pairs.push(Pair { successor, partner, progress });
        }
    }
    pairs
}

/// Prefers a successor that keeps another member, and then the usual rank.
fn select_successor(
    configuration: &GroupConfiguration,
    leader: &LeaderState,
    pairs: &[Pair],
) -> Option<Verdict> {
    let best_pair = pairs.iter().min_by_key(|Pair { successor, partner, .. }| {
        (Reverse(configuration.has_member(*partner)), leader.compute_rank(successor.run_id), successor.run_id)
    })?;
    let is_partner = |member: &&Member| {
        pairs.iter().any(|pair| pair.successor == best_pair.successor && pair.partner == member.run_id)
    };
    let partners = configuration.replicas.iter().filter(is_partner).cloned().collect();
    Some(Verdict::Transfer(best_pair.successor.clone(), partners))
}
