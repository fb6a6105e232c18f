//! Leases, which keep a replaced master from serving stale reads.
//!
//! A lease is a member's guarantee not to serve as master before some time. A master replies with data only if
//! every member's lease covers the time at which the command ran, and a new master first waits for the leases
//! that it has granted. So a lease is short, and one that has expired only delays a read until the next renewal.
//!
//! A member renews its lease with each response to a heartbeat or a lease request, and with each acknowledgement
//! of a write. The master counts it from a time before the message that caused the renewal was sent.

mod granted;
mod held;

use std::time::Duration;

pub(super) use self::granted::GrantedLeases;
pub(super) use self::held::{HeldLease, LeasePolicy};
use super::leader::{LeaderState, OffsetSample};
use super::{CommitWatermark, Node};
use crate::{GroupConfiguration, LeaseRenewal, LinkId, Message, RunId, Time};

impl LeaderState {
    /// The replicas that a write waits for: every member, and every replica that may have become one without
    /// this server's knowledge.
    pub fn iter_required_replicas<'a>(
        &'a self,
        configuration: &'a GroupConfiguration,
        proposed: Option<&'a GroupConfiguration>,
    ) -> impl Iterator<Item = RunId> {
        let members =
            configuration.replicas.iter().chain(proposed.into_iter().flat_map(GroupConfiguration::members));
        let joining = self
            .replicas
            .iter()
            .filter(|(_, replica)| replica.join_state.is_some())
            .map(|(run_id, _)| *run_id);
        members.map(|member| member.run_id).chain(joining).filter(|run_id| *run_id != self.term.master_run_id)
    }

    /// The lowest acknowledged offset and the earliest lease deadline of the replicas that a write waits for.
    pub fn compute_watermark(
        &self,
        configuration: &GroupConfiguration,
        proposed: Option<&GroupConfiguration>,
    ) -> CommitWatermark {
        if !self.is_serving() {
            return CommitWatermark::BLOCKED;
        }
        // A member that restarts forgets its lease, and waits for `sync_timeout` instead.
        let max_duration = match self.lease_policy.duration() {
            Duration::ZERO => Duration::ZERO,
            _ => proposed.unwrap_or(configuration).sync_timeout.min(configuration.sync_timeout),
        };
        let mut watermark = CommitWatermark::UNLIMITED;
        for run_id in self.iter_required_replicas(configuration, proposed) {
            let replica = self.replicas.get(&run_id).filter(|replica| replica.last_response.is_some());
            let Some((replica, offset)) =
                replica.zip(replica.and_then(|replica| replica.acknowledged_offset))
            else {
                return CommitWatermark::BLOCKED;
            };
            watermark.offset = watermark.offset.min(offset);
            watermark.lease_deadline = watermark.lease_deadline.min(replica.lease.get_deadline(max_duration));
        }
        watermark
    }
}

impl Node {
    /// On a master, the duration of the leases that it requests.
    pub fn get_lease_duration(&self) -> Option<Duration> {
        self.leader.as_ref().map(|leader| leader.lease_policy.duration())
    }

    /// Records that the replica `run_id` has acknowledged `offset`. `end_offset` is the end of the stream, read
    /// after `now`. It causes no action, only a new watermark and possibly an earlier deadline.
    pub fn acknowledge(&mut self, run_id: RunId, offset: u64, now: Time, end_offset: u64) {
        let Some(leader) = &mut self.leader else { return };
        leader.acknowledge(run_id, offset, OffsetSample { offset: end_offset, sampled_at: now });
        // The sentinels were told that the stream ends at the commit point.
        let commit_point = self.last_sent_status.as_ref().and_then(|status| status.commit_point);
        if commit_point.is_some_and(|point| point.offset < offset) || leader.is_draining() {
            self.clock.next_deadline = self.clock.now;
        }
    }

    /// Whether this replica may acknowledge the stream of the master with `run_id`. If so, that renews its lease.
    /// Read `now` after the bytes to acknowledge have arrived.
    pub fn permit_acknowledgement(&mut self, run_id: Option<RunId>, now: Time) -> bool {
        let is_permitted = self.can_replicate_from(run_id);
        if let Some(run_id) = run_id.filter(|_| is_permitted) {
            self.granted_leases.renew(run_id, now);
        }
        is_permitted
    }

    /// An earlier master serves reads only under this server's lease, which this server's previous process
    /// may have renewed until it exited. An earlier master that responds to a heartbeat of this term has
    /// stepped down.
    pub(super) fn advance_fence(&mut self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        if leader.is_fenced {
            return;
        }
        self.granted_leases.retain(|master_run_id| leader.get_last_response(master_run_id).is_none());
        leader.is_fenced =
            self.clock.poll_deadline(self.granted_leases.get_expiry(configuration.sync_timeout));
    }

    /// Each replica that a reply waits for, and when its lease is to be renewed.
    fn iter_renewals(&self) -> impl Iterator<Item = (RunId, LinkId, Time)> {
        let serving_leader = self.leader.as_ref().filter(|leader| leader.is_serving());
        serving_leader.zip(self.configuration()).into_iter().flat_map(|(leader, configuration)| {
            let proposed = self.configuration_change.proposed_value();
            leader.iter_required_replicas(configuration, proposed).filter_map(|run_id| {
                let replica = leader.replicas.get(&run_id)?;
                Some((run_id, replica.link?, replica.lease.get_renewal_time(&leader.lease_policy)?))
            })
        })
    }

    pub(super) fn get_next_renewal_time(&self) -> Time {
        self.iter_renewals().map(|(.., renewal_time)| renewal_time).min().unwrap_or(Time::MAX)
    }

    pub(super) fn request_leases(&mut self) {
        let now = self.clock.now;
        let mut renewals =
            Vec::from_iter(self.iter_renewals().filter(|(.., renewal_time)| *renewal_time <= now));
        renewals.sort_unstable();
        renewals.dedup();
        for (run_id, link, _) in renewals {
            let Some(leader) = &mut self.leader else { return };
            leader.replicas.entry(run_id).and_modify(|replica| replica.lease.record_request(now));
            let duration = leader.lease_policy.duration();
            let request = LeaseRenewal { term: leader.term, sent_at: now, duration };
            self.send(link, Message::LeaseRequest(request));
        }
    }

    /// Call it when the configuration's master has shown that it serves.
    pub(super) fn handle_serving_master(&mut self) {
        if self.configuration().is_some_and(|configuration| configuration.has_member(self.run_id)) {
            self.granted_leases.discard_previous_process();
        }
    }

    pub(super) fn handle_lease_request(&mut self, link: LinkId, request: LeaseRenewal) {
        if self.configuration().is_some_and(|configuration| configuration.term() == request.term) {
            self.handle_serving_master();
            self.granted_leases.extend(request.term.master_run_id, self.clock.now + request.duration);
            self.send(link, Message::LeaseGrant(request));
        }
    }

    pub(super) fn handle_lease_grant(&mut self, link: LinkId, grant: LeaseRenewal) {
        let leader = self.leader.as_mut().filter(|leader| leader.term == grant.term);
        let mut replicas = leader.into_iter().flat_map(|leader| leader.replicas.values_mut());
        if let Some(replica) = replicas.find(|replica| replica.link == Some(link)) {
            replica.lease.renew(grant.sent_at, grant.duration);
        }
    }
}
