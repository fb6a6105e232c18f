//! A voter of a protected group: the Paxos acceptor, and the state that it persists.
//!
//! Servers propose each version of the group configuration, and a majority of the voters decides it. A
//! voter detects no failure and starts nothing. Its owner:
//!
//! - keeps a control link to each server, with a [`VoterLink`] for each
//! - passes on the configurations, statuses and Paxos requests that arrive
//! - sends the messages that [`VoterLink::collect_messages`] returns
//! - writes [`Voter::export_state`] to disk when the [`RevisionTracker`] has a change

mod link;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::link::VoterLink;
use crate::time::ms;
use crate::{
    Acceptor, AcceptorId, Ballot, BootstrapRequest, CommitPoint, ConfigurationVersion, GroupConfiguration,
    Member, NodeStatus, PaxosRequest, ReachableReplica, ReplicationId, Revision, RevisionTracker, SentinelId,
    Time,
};

const MAX_REPLICATION_IDS: usize = 32;
/// With each configuration, a promise for this round is stored in advance, so that a promise for a lower round
/// needs no write. A voter that restarts keeps the stored promise, which only rejects more.
const RESERVED_ROUND: u64 = 1000;
/// The periods of all groups are aligned, so that they share one write of the state file.
const COMMIT_POINT_STORE_PERIOD: Duration = ms(10_000);

/// The persistent state of a [`Voter`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VoterState {
    /// The identity of `acceptor`. It is replaced whenever promises are discarded.
    #[serde(rename = "seat")]
    pub acceptor_id: Option<AcceptorId>,
    /// The latest configuration that is known to be decided.
    #[serde(rename = "record")]
    pub configuration: Option<GroupConfiguration>,
    /// The promise and the accepted value for the version after `configuration`.
    pub acceptor: Acceptor,
    /// The master may have completed this bootstrap, so the owner must not join an unprotected failover.
    #[serde(rename = "consent")]
    pub acknowledged_bootstrap: Option<BootstrapRequest>,
    /// The group's latest replication ids, which identify a server that has an old copy of its data.
    #[serde(rename = "streams")]
    pub replication_ids: Vec<ReplicationId>,
    /// The master's last commit point, which reveals a restarted member whose files were rolled back.
    /// It is stored periodically, and when the master has failed.
    #[serde(default)]
    pub commit_point: Option<CommitPoint>,
}

/// One voter of one group. See the [module documentation](self).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Voter {
    state: VoterState,
    /// No promise or acknowledgement is sent before this revision is stored.
    state_revision: Revision,
    /// The promise that `state_revision` contains, if the acceptor's own is lower.
    reserved_ballot: Option<Ballot>,
    /// The first revision that contains the current acceptor id.
    acceptor_id_revision: Revision,
    commit_point_stored_at: Time,
    is_commit_point_dirty: bool,
    /// The voters that an operator has asked to remove from the configuration.
    removed_acceptor_ids: Vec<AcceptorId>,
}

impl Voter {
    /// Creates a voter from its stored `state`. If that has no acceptor id, one is generated from `seed`.
    pub fn restore(
        now: Time,
        mut state: VoterState,
        revisions: &mut RevisionTracker,
        seed: &mut u64,
    ) -> Self {
        let acceptor_id_revision = if state.acceptor_id.is_some() { 0 } else { revisions.mark_dirty() };
        state.acceptor_id.get_or_insert_with(|| AcceptorId::generate(seed));
        Voter {
            state,
            state_revision: acceptor_id_revision,
            reserved_ballot: None,
            acceptor_id_revision,
            commit_point_stored_at: now,
            is_commit_point_dirty: false,
            removed_acceptor_ids: Vec::new(),
        }
    }

    /// The current state.
    pub fn state(&self) -> &VoterState {
        &self.state
    }

    /// Returns the state to persist.
    pub fn export_state(&self) -> VoterState {
        let mut state = self.state.clone();
        state.acceptor.promised = state.acceptor.promised.max(self.reserved_ballot);
        state
    }

    /// The latest configuration, unless protection has ended or never started.
    pub fn configuration(&self) -> Option<&GroupConfiguration> {
        self.state.configuration.as_ref().filter(|configuration| configuration.is_enabled())
    }

    /// The voters that an operator has asked to remove, and that the configuration still has.
    pub fn removed_acceptor_ids(&self) -> &[AcceptorId] {
        &self.removed_acceptor_ids
    }

    /// Whether the current configuration lists this voter.
    pub fn is_in_configuration(&self) -> bool {
        self.configuration().is_some_and(|configuration| self.is_listed_in(configuration))
    }

    fn is_listed_in(&self, configuration: &GroupConfiguration) -> bool {
        self.state.acceptor_id.is_some_and(|acceptor_id| configuration.has_acceptor(acceptor_id))
    }

    /// Whether the acceptor id has reached the disk.
    pub fn is_acceptor_id_stored(&self, revisions: &RevisionTracker) -> bool {
        revisions.is_stored(self.acceptor_id_revision)
    }

    /// Whether the server with `status` is enrolled in this group.
    pub fn is_enrolled(&self, status: &NodeStatus) -> bool {
        self.configuration().is_some_and(|configuration| status.group_id == Some(configuration.group_id))
    }

    /// Whether the server with `status` has data of this group, of any age.
    pub fn has_group_data(&self, status: &NodeStatus) -> bool {
        status.replication_ids.iter().any(|id| self.state.replication_ids.contains(id))
    }

    /// Whether a decided `configuration` is to be applied. A group's first one must list this voter,
    /// unless it comes from a trusted sender.
    pub fn is_newer_configuration(
        &self,
        configuration: &GroupConfiguration,
        is_sender_trusted: bool,
    ) -> bool {
        match &self.state.configuration {
            Some(current) if current.group_id == configuration.group_id => configuration.supersedes(current),
            _ => {
                self.configuration().is_none()
                    && configuration.is_enabled()
                    && (is_sender_trusted || self.is_listed_in(configuration))
            }
        }
    }

    /// Applies a decided `configuration`, which starts the Paxos instance for the next version.
    pub fn apply_configuration(
        &mut self,
        configuration: GroupConfiguration,
        revisions: &mut RevisionTracker,
        seed: &mut u64,
    ) {
        if !configuration.is_enabled() {
            // Another group may be bootstrapped next. A server that has missed both changes must not count
            // this voter under a configuration whose promises are discarded.
            self.replace_acceptor_id(revisions, seed);
        }
        self.removed_acceptor_ids.retain(|acceptor_id| configuration.has_acceptor(*acceptor_id));
        self.reserved_ballot = Some(Ballot { round: RESERVED_ROUND, run_id: configuration.master.run_id });
        self.state.configuration = Some(configuration);
        self.state.acceptor = Acceptor::default();
        self.state.acknowledged_bootstrap = None;
        self.state_revision = revisions.mark_dirty();
    }

    /// Discards all promises, and continues as a new voter.
    pub fn replace_acceptor_id(&mut self, revisions: &mut RevisionTracker, seed: &mut u64) {
        self.state.acceptor_id = Some(AcceptorId::generate(seed));
        self.state.acceptor = Acceptor::default();
        self.state_revision = revisions.mark_dirty();
        self.acceptor_id_revision = self.state_revision;
    }

    /// Handles a prepare or accept `request` from the server with `status`. The response is sent on `link`
    /// once it is stored. A request for another version, or from another group, is ignored.
    pub fn handle_paxos_request(
        &mut self,
        link: &mut VoterLink,
        status: &NodeStatus,
        request: PaxosRequest,
        revisions: &mut RevisionTracker,
    ) {
        let is_current =
            self.configuration().is_some_and(|configuration| configuration.version == request.base_version());
        if !is_current || !self.is_enrolled(status) || !self.is_in_configuration() {
            return;
        }
        let is_reserved =
            matches!(request, PaxosRequest::Prepare { ballot, .. } if Some(ballot) <= self.reserved_ballot);
        if self.state.acceptor.handle_request(request) && !is_reserved {
            self.state_revision = revisions.mark_dirty();
        }
        link.queue_response();
    }

    /// Acknowledges a master's bootstrap `request`, or withdraws the acknowledgement if it is `None`.
    pub fn acknowledge_bootstrap(
        &mut self,
        request: Option<BootstrapRequest>,
        revisions: &mut RevisionTracker,
    ) {
        if self.state.acknowledged_bootstrap != request {
            self.state.acknowledged_bootstrap = request;
            self.state_revision = revisions.mark_dirty();
        }
    }

    /// Discards the acknowledged bootstrap, because another server has become master. The caller marks
    /// the state as dirty.
    pub fn discard_bootstrap(&mut self) {
        self.state.acknowledged_bootstrap = None;
    }

    /// Requests that the master remove the voter with `sentinel_id` from the configuration.
    pub fn request_voter_removal(&mut self, sentinel_id: SentinelId) {
        let voters = self.state.configuration.iter().flat_map(|configuration| &configuration.voters);
        self.removed_acceptor_ids
            .extend(voters.filter(|voter| voter.sentinel_id == sentinel_id).map(|voter| voter.acceptor_id));
    }

    /// The replicas of the accepted value. They may be members without any voter knowing of the decision.
    pub fn accepted_replicas(&self) -> &[Member] {
        self.state.acceptor.accepted.as_ref().map_or(&[], |(_, value)| &value.replicas)
    }

    /// Whether the accepted value has another master than the configuration.
    pub fn has_accepted_successor(&self) -> bool {
        let accepted = self.state.acceptor.accepted.as_ref();
        accepted.zip(self.configuration()).is_some_and(|((_, value), current)| value.term() != current.term())
    }

    /// Returns the current version if the accepted value adds the server with `status` as a member. If the
    /// master has failed just as it proposed that, this server may be the one to promote.
    pub fn find_undecided_base_version(&self, status: &NodeStatus) -> Option<ConfigurationVersion> {
        let configuration = self.configuration()?;
        let is_added = self.accepted_replicas().iter().any(|member| member.run_id == status.run_id)
            && !configuration.has_member(status.run_id);
        is_added.then_some(configuration.version)
    }

    /// The servers with `statuses` that could replace the master, with their connectivity reports.
    pub fn list_reachable_replicas<'a>(
        &self,
        statuses: impl Iterator<Item = &'a NodeStatus>,
    ) -> Vec<ReachableReplica> {
        let master_run_id = self.configuration().map(|configuration| configuration.master.run_id);
        let is_eligible = |status: &&NodeStatus| {
            self.is_enrolled(status)
                && Some(status.run_id) != master_run_id
                && status.dataset_id.is_some()
                && status.priority > 0
                && status.ineligible_reason.is_none()
        };
        let to_replica = |status: &NodeStatus| ReachableReplica {
            run_id: status.run_id,
            report: status.connectivity_report.clone(),
        };
        statuses.filter(is_eligible).map(to_replica).collect()
    }

    /// Records the replication ids and the commit point in a server's `status`.
    pub fn handle_status(&mut self, now: Time, status: &NodeStatus, revisions: &mut RevisionTracker) {
        if self.is_enrolled(status) && status.position.epoch.is_some() {
            status.replication_ids.iter().for_each(|id| self.record_replication_id(*id, revisions));
        }
        let term = self.configuration().map(GroupConfiguration::term);
        if let Some(commit_point) = status.commit_point.filter(|point| Some(point.term) == term) {
            self.record_commit_point(now, commit_point, revisions);
        }
    }

    fn record_replication_id(&mut self, id: ReplicationId, revisions: &mut RevisionTracker) {
        if !self.state.replication_ids.contains(&id) {
            self.state.replication_ids.insert(0, id);
            self.state.replication_ids.truncate(MAX_REPLICATION_IDS);
            revisions.mark_dirty();
        }
    }

    fn record_commit_point(&mut self, now: Time, reported: CommitPoint, revisions: &mut RevisionTracker) {
        let was_final = self.get_final_commit_offset().is_some();
        let previous = self.state.commit_point.filter(|point| point.term == reported.term);
        let previous_offset = previous.map(|point| point.offset);
        // While a replica joins, the master reports less than it has committed.
        let offset = reported.offset.max(previous_offset.unwrap_or(0));
        self.state.commit_point = Some(CommitPoint { offset, is_idle: false, ..reported });
        self.is_commit_point_dirty |= was_final || previous_offset != Some(offset);
        let get_period_index =
            |time: Time| time.duration_since(Time::ZERO).as_secs() / COMMIT_POINT_STORE_PERIOD.as_secs();
        if was_final || get_period_index(now) != get_period_index(self.commit_point_stored_at) {
            self.store_commit_point(now, revisions);
        }
    }

    /// Handles the close of the link to the master. If its `last_status` was idle, it has committed nothing more.
    pub fn handle_master_link_closed(&mut self, last_status: &NodeStatus) {
        if let (Some(reported), Some(recorded)) = (last_status.commit_point, &mut self.state.commit_point)
            && reported.term == recorded.term
        {
            recorded.is_idle = reported.is_idle;
            self.is_commit_point_dirty = true;
        }
    }

    /// Stores the commit point if it has changed. Call this while a failover is blocked anyway, so that
    /// no promise waits behind the write.
    pub fn store_commit_point(&mut self, now: Time, revisions: &mut RevisionTracker) {
        if std::mem::take(&mut self.is_commit_point_dirty) {
            self.commit_point_stored_at = now;
            revisions.mark_dirty();
        }
    }

    /// Returns the end of the current term's committed stream, if this voter knows it exactly.
    pub fn get_final_commit_offset(&self) -> Option<u64> {
        let commit_point = self.state.commit_point.filter(|point| point.is_idle)?;
        (self.configuration()?.term() == commit_point.term).then_some(commit_point.offset)
    }

    /// Returns the commit point if the server with `status` needs it, which only a restarted member does.
    pub fn get_commit_point_for(&self, status: &NodeStatus) -> Option<CommitPoint> {
        let configuration = self.configuration()?;
        let is_restarted_member = !configuration.has_member(status.run_id)
            && status.dataset_id.is_some_and(|id| configuration.has_dataset(id));
        self.state.commit_point.filter(|_| is_restarted_member)
    }
}
