//! Elects the one sentinel that may replace the master in an epoch.
//!
//! For safety, a sentinel votes once per epoch, a vote is on disk before it is counted, and a leader needs
//! a majority. For speed, candidates start in the order of their ids, so that votes seldom split.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::Vote;
use super::context::Context;
use super::probing::Link;
use super::topology::Topology;
use crate::time::ms;
use crate::{Epoch, Event, NodeEvent, Revision, SentinelId, Time};

/// The delay between the starts of successive candidates: enough to store a vote and request the others.
const CANDIDACY_STAGGER: Duration = ms(60);
/// The same in a protected group, where a candidate requests votes while it stores its own.
const PROTECTED_CANDIDACY_STAGGER: Duration = ms(10);
/// The additional delay of a sentinel that expects its failover to fail, so that the others try first.
const CANDIDACY_BACKOFF: Duration = ms(1000);
/// How long the first attempt waits for votes. Each further attempt doubles it.
const VOTE_TIMEOUT: Duration = ms(500);
/// The same, if there is another candidate.
const CONTESTED_VOTE_TIMEOUT: Duration = ms(40);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Election {
    vote: Vote,
    /// The first revision that contains `vote`.
    vote_revision: Revision,
    /// How many attempts have failed since the master went down.
    failure_count: u32,
    retry_at: Time,
    /// The sentinel that is presumed to be leading a failover, and since when.
    presumed_leader: Option<(SentinelId, Time)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ElectionResult {
    Pending,
    Won,
    Lost,
}

impl Election {
    pub fn new(vote: Vote) -> Self {
        Election { vote, vote_revision: 0, failure_count: 0, retry_at: Time::ZERO, presumed_leader: None }
    }

    pub fn vote(&self) -> &Vote {
        &self.vote
    }

    pub fn vote_revision(&self) -> Revision {
        self.vote_revision
    }

    /// Whether this sentinel has just voted for another one, whose failover may be in progress.
    pub fn has_recent_leader(&self, now: Time) -> bool {
        self.presumed_leader.is_some_and(|(_, since)| now < since + VOTE_TIMEOUT)
    }

    pub fn is_vote_stored(&self, cx: &Context) -> bool {
        cx.revisions.is_stored(self.vote_revision)
    }

    /// Clears everything but the vote.
    pub fn reset(&mut self) {
        self.failure_count = 0;
        self.retry_at = Time::ZERO;
        self.presumed_leader = None;
    }

    pub fn handle_master_up(&mut self) {
        self.failure_count = 0;
    }

    /// Whether this sentinel should become a candidate now. `can_succeed` says whether it expects to be
    /// elected and to find a server to promote.
    pub fn poll_candidacy(
        &self,
        cx: &mut Context,
        topology: &Topology,
        odown_since: Time,
        can_succeed: bool,
    ) -> bool {
        // One failed attempt tells the operator what is missing. More would only consume epochs.
        if !can_succeed && self.failure_count > 0 || self.poll_other_leader(cx, topology) {
            return false;
        }
        let rank =
            topology.iter_usable_peers().filter(|peer| peer.id < cx.id && topology.is_voter(peer.id)).count();
        let step = match topology.is_protected() {
            true => PROTECTED_CANDIDACY_STAGGER + 2 * get_majority_latency(topology, Link::round_trip_time),
            false => CANDIDACY_STAGGER + 2 * get_majority_latency(topology, Link::get_excess_latency),
        };
        let stagger = step * rank as u32;
        let backoff = if can_succeed { Duration::ZERO } else { CANDIDACY_BACKOFF };
        cx.poll_deadline(odown_since.max(self.retry_at) + stagger + backoff)
    }

    /// Votes for this sentinel in a new epoch, and returns that epoch.
    pub fn start(&mut self, cx: &mut Context, topology: &Topology) -> Epoch {
        let epoch = cx.current_epoch.saturating_add(1);
        cx.raise_epoch(epoch);
        topology.publish(cx, NodeEvent::ElectionStarted);
        self.presumed_leader = None;
        self.cast_vote(cx, topology, cx.id, epoch);
        epoch
    }

    pub fn can_vote_for(
        &self,
        cx: &Context,
        topology: &Topology,
        candidate: SentinelId,
        epoch: Epoch,
    ) -> bool {
        topology.is_voter(candidate)
            && epoch > self.vote.epoch.max(topology.config_epoch)
            && epoch <= cx.current_epoch
    }

    pub fn vote_for(&mut self, cx: &mut Context, topology: &Topology, candidate: SentinelId, epoch: Epoch) {
        self.cast_vote(cx, topology, candidate, epoch);
        self.presumed_leader = Some((candidate, cx.now()));
    }

    fn cast_vote(&mut self, cx: &mut Context, topology: &Topology, leader: SentinelId, epoch: Epoch) {
        cx.publish(Event::VoteForLeader { group: topology.name.clone(), leader, epoch });
        self.vote = Vote { epoch, leader: Some(leader) };
        self.vote_revision = cx.mark_dirty();
    }

    /// Counts the votes in `epoch`, which this sentinel has been requesting since `started_at`.
    pub fn count_votes(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        epoch: Epoch,
        started_at: Time,
        is_operator_request: bool,
    ) -> ElectionResult {
        let votes = topology.peers.values().map(|peer| peer.master_down_poll.vote());
        // A candidate has voted for itself, whether or not it has reported that.
        let is_elected = |id: SentinelId| {
            let other_votes =
                topology.peers.values().filter(|peer| peer.id != id).map(|peer| peer.master_down_poll.vote());
            let vote_count =
                1 + other_votes.filter(|vote| vote.epoch == epoch && vote.leader == Some(id)).count();
            vote_count >= topology.count_required_votes()
        };
        let is_contested = votes.clone().any(|vote| vote.epoch >= epoch && vote.leader != Some(cx.id));
        let timeout = self.scale_timeout(
            cx,
            topology,
            if is_contested { CONTESTED_VOTE_TIMEOUT } else { VOTE_TIMEOUT },
        );
        let has_timed_out = cx.poll_deadline(started_at + timeout);
        // An operator's failover proceeds without a majority, but not against another candidate.
        if is_elected(cx.id) || is_operator_request && has_timed_out && !is_contested {
            if self.is_vote_stored(cx) {
                return ElectionResult::Won;
            } else if is_operator_request || !has_timed_out {
                return ElectionResult::Pending;
            }
        }
        let winner = votes.filter_map(|vote| vote.leader).find(|id| *id != cx.id && is_elected(*id));
        if !has_timed_out && winner.is_none() {
            return ElectionResult::Pending;
        }
        self.presumed_leader = winner.map(|id| (id, cx.now()));
        ElectionResult::Lost
    }

    /// Delays the next candidacy by a random time, after the attempt in `epoch` was aborted.
    pub fn back_off(&mut self, cx: &Context, topology: &Topology, epoch: Epoch) {
        let max_delay = self.scale_timeout(cx, topology, CONTESTED_VOTE_TIMEOUT);
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(cx.seed ^ epoch);
        self.retry_at = cx.now() + max_delay.mul_f64(rng.random_range(0.0..1.0));
        self.failure_count = self.failure_count.saturating_add(1);
    }

    /// Whether another sentinel may be in the middle of a failover. Sets a deadline for when that ends.
    pub fn poll_other_leader(&self, cx: &mut Context, topology: &Topology) -> bool {
        let Some((leader, since)) = &self.presumed_leader else { return false };
        let is_leader_down =
            topology.peers.values().any(|peer| peer.id == *leader && peer.link.down_since.is_some());
        // In a protected group, two concurrent leaders are safe.
        let timeout = if topology.is_protected() {
            self.scale_timeout(cx, topology, VOTE_TIMEOUT)
        } else {
            get_max_timeout(cx, topology)
        };
        !is_leader_down && !cx.poll_deadline(*since + timeout)
    }

    /// Doubles `initial_timeout` for each failed attempt, and extends it for distant sentinels.
    pub fn scale_timeout(&self, cx: &Context, topology: &Topology, initial_timeout: Duration) -> Duration {
        let latency = get_majority_latency(topology, Link::get_excess_latency);
        let timeout = initial_timeout * (1 << self.failure_count.min(10)) + 3 * latency;
        timeout.min(get_max_timeout(cx, topology))
    }
}

/// Returns the latency of the most distant sentinel whose vote is needed.
fn get_majority_latency(topology: &Topology, get_latency: fn(&Link) -> Duration) -> Duration {
    let voters = topology.iter_usable_peers().filter(|peer| topology.is_voter(peer.id));
    let mut latencies = Vec::from_iter(voters.map(|peer| get_latency(&peer.link)));
    latencies.sort_unstable();
    latencies.into_iter().take(topology.count_required_votes() - 1).max().unwrap_or_default()
}

fn get_max_timeout(cx: &Context, topology: &Topology) -> Duration {
    topology.options.failover_timeout.clamp(VOTE_TIMEOUT, cx.timing.election_timeout.max(VOTE_TIMEOUT))
}
