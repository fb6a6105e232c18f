//! A data server's part in a protected group.
//!
//! An input only updates the state. `Node::advance` then applies every rule to the new state. The server acts
//! only on decided configurations, and on a new term only once that is in its state file.
//!
//! The code around a [`Node`] has three rules of its own, which the server, the simulator and the model share:
//! [`PendingReplies`] for releasing replies, [`Role::plan_change`] for changing the role, and [`Shutdown`].

mod bootstrap;
mod discovery;
mod dropped_data;
mod durability;
mod follower;
mod health;
mod heartbeat;
mod identity;
mod io;
mod leader;
mod lease;
mod links;
mod log_event;
mod membership;
mod persistent_state;
mod promotion;
mod proposal;
mod reconfiguration;
mod recovery;
mod replies;
mod requests;
mod role;
mod shard;
mod shutdown;
mod status;
mod switchover;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::discovery::Discovery;
use self::durability::AofSyncState;
use self::follower::FollowerState;
pub use self::io::{Action, ClientAccess, Input, LinkInitiator, ServerState, SyncPermission};
use self::leader::LeaderState;
use self::lease::GrantedLeases;
use self::links::Link;
pub use self::log_event::{LogEvent, OffsetSource};
pub use self::membership::ReplicaFault;
pub use self::persistent_state::PersistentState;
use self::promotion::PendingPromotion;
use self::proposal::ConfigurationChange;
pub use self::replies::{
    BarrierSnapshot, BarrierUpdate, BarrierView, BarrierWaiter, CommitWatermark, PendingReplies,
};
use self::requests::RoleRequest;
pub use self::requests::RoleRequestError;
pub use self::role::{Role, RoleChange};
pub use self::shard::{ShardGoal, ShardRequest, ShardStatus};
pub use self::shutdown::Shutdown;
use crate::time::{Clock, ms};
use crate::{
    BootId, BootstrapRequest, DatasetId, Epoch, GroupConfiguration, GroupId, IneligibleReason, LinkId,
    Member, Message, NodeId, NodeStatus, ProtectionStatus, ReplicationId, ReplicationPosition, RunId, Time,
};

/// While it has links or is master, the node runs at least this often, so that a longer gap shows a stall of
/// its process.
const TICK_PERIOD: Duration = ms(50);
/// How long a master waits at its start, so that sentinels that keep reconnecting to its address can enrol it
/// before it serves.
const ENROLMENT_DELAY: Duration = ms(250);

/// The failover state machine of one server process.
///
/// After every input, apply [`Node::commit_watermark`] and [`Node::client_access`], drain
/// [`Node::poll_action`], and schedule [`Input::Deadline`] for [`Node::next_deadline`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    run_id: RunId,
    boot_id: BootId,
    seed: u64,
    started_at: Time,
    clock: Clock,
    server_state: ServerState,
    /// The latest configuration that is known to be decided.
    configuration: Option<GroupConfiguration>,
    /// A later one that it must not apply, because it has sealed the generation.
    deferred_configuration: Option<GroupConfiguration>,
    /// The group from the `failover-group` setting, until a configuration arrives.
    expected_group_id: Option<GroupId>,
    former_group_id: Option<GroupId>,
    /// What the state file is to contain.
    persistent_state: PersistentState,
    /// What is being written to the state file.
    storing_state: Option<PersistentState>,
    /// What the state file contains.
    stored_state: PersistentState,
    store_started_at: Time,
    /// Known once the data is loaded.
    dataset_id: Option<DatasetId>,
    aof_sync: AofSyncState,
    has_started_empty: bool,
    /// It has dropped its data from memory for a full sync.
    is_data_dropped: bool,
    /// The dropped data cannot be reloaded.
    is_data_lost: bool,
    /// On the master's clock: since when it has committed with another process that has this directory.
    original_alive_since: Option<Time>,
    /// Why it must not be master or member.
    ineligible_reason: Option<IneligibleReason>,
    /// A clean shutdown has started.
    is_leaving: bool,
    /// A clean shutdown has reached its last step, the sync of the AOF.
    is_stopping: bool,
    role_request: Option<RoleRequest>,
    is_awaiting_enrolment: bool,
    /// It was enrolled at its start, so the caller has made it a replica without a master.
    starts_idle: bool,
    role: Role,
    pending_role: Option<Role>,
    /// A master has accepted it as a replica since it started or last was master.
    is_accepted_as_replica: bool,
    bootstrap_request: Option<BootstrapRequest>,
    /// Set in a cluster.
    shard_goal: Option<Box<ShardGoal>>,
    /// The dataset ids that it had in the shards that it has left.
    abandoned_dataset_ids: Vec<DatasetId>,
    leader: Option<LeaderState>,
    follower: Option<FollowerState>,
    discovery: Option<Discovery>,
    is_recovering: bool,
    /// The longest round trip between the last master and a member.
    expected_round_trip: Duration,
    granted_leases: GrantedLeases,
    pending_promotion: Option<PendingPromotion>,
    configuration_change: ConfigurationChange,
    links: BTreeMap<LinkId, Link>,
    last_link_id: LinkId,
    /// The status that the sentinels were last sent, without its offsets.
    last_sent_status: Option<NodeStatus>,
    last_logged_protection: Option<ProtectionStatus>,
    actions: VecDeque<Action>,
}

impl Node {
    /// `boot_id` identifies this boot of the kernel, and `expected_group_id` is the `failover-group` setting.
    /// `now` is when the server began to listen.
    pub fn start(
        now: Time,
        run_id: RunId,
        boot_id: BootId,
        stored_state: PersistentState,
        expected_group_id: Option<GroupId>,
        seed: u64,
    ) -> Self {
        let mut node = Node {
            run_id,
            boot_id,
            seed,
            started_at: now,
            clock: Clock::new(now),
            server_state: ServerState::default(),
            configuration: stored_state.configuration.clone(),
            expected_group_id: expected_group_id.filter(|_| stored_state.configuration.is_none()),
            deferred_configuration: None,
            former_group_id: None,
            persistent_state: stored_state.clone(),
            storing_state: None,
            stored_state,
            store_started_at: now,
            dataset_id: None,
            aof_sync: AofSyncState::Off,
            has_started_empty: false,
            is_data_dropped: false,
            is_data_lost: false,
            original_alive_since: None,
            ineligible_reason: None,
            is_leaving: false,
            is_stopping: false,
            role_request: None,
            is_awaiting_enrolment: true,
            starts_idle: false,
            role: Role::Unmanaged,
            pending_role: None,
            is_accepted_as_replica: false,
            bootstrap_request: None,
            shard_goal: None,
            abandoned_dataset_ids: Vec::new(),
            leader: None,
            follower: None,
            discovery: None,
            is_recovering: false,
            expected_round_trip: Duration::ZERO,
            granted_leases: GrantedLeases::new(now),
            pending_promotion: None,
            configuration_change: ConfigurationChange::default(),
            links: BTreeMap::new(),
            last_link_id: 0,
            last_sent_status: None,
            last_logged_protection: None,
            actions: VecDeque::new(),
        };
        node.starts_idle = node.group_id().is_some();
        node
    }

    /// Processes `input`, and applies every rule that it may have enabled.
    pub fn handle(&mut self, now: Time, server_state: ServerState, input: Input) {
        let elapsed = now.duration_since(self.clock.now);
        self.clock.now = self.clock.now.max(now);
        self.server_state = server_state;
        self.adjust_state_for_dropped_data();
        if elapsed > 2 * TICK_PERIOD {
            self.links
                .values_mut()
                .for_each(|link| link.last_received_at = link.last_received_at + (elapsed - TICK_PERIOD));
            self.leader.iter_mut().for_each(|leader| leader.extend_deadlines(elapsed - TICK_PERIOD));
            self.store_started_at = self.store_started_at + (elapsed - TICK_PERIOD);
        }
        if let Some(leader) = self.leader.as_mut().filter(|_| self.server_state.has_served_read) {
            leader.lease_policy.record_read(self.clock.now);
        }
        // Leases are renewed often, and no other rule depends on them.
        let is_lease_input = match input {
            Input::Received(_, Message::LeaseRequest(_) | Message::LeaseGrant(_))
            | Input::LeaseAwaited(_) => true,
            Input::Deadline => self.leader.is_some() && now < self.clock.next_deadline,
            _ => false,
        };
        match input {
            Input::Received(link, message) => self.handle_message(link, message),
            Input::Opened(link, local_addr) => self.handle_link_opened(link, local_addr),
            Input::Closed(link) => self.handle_link_closed(link),
            Input::ReplicaDisconnected(run_id) => {
                self.leader.iter_mut().for_each(|leader| leader.handle_replica_disconnected(run_id, now))
            }
            Input::Stored => self.handle_state_stored(),
            Input::RoleApplied => self.role = self.pending_role.take().unwrap_or_else(|| self.role.clone()),
            Input::AofSynced => self.aof_sync = AofSyncState::On,
            Input::LeaseAwaited(ran_at) => {
                self.leader.iter_mut().for_each(|leader| leader.lease_policy.record_waiting_reply(ran_at))
            }
            Input::Deadline | Input::ServerChanged => {}
        }
        if !is_lease_input {
            self.advance();
        }
        self.request_leases();
    }

    /// When [`Input::Deadline`] is next needed.
    pub fn next_deadline(&self) -> Time {
        self.clock.next_deadline.min(self.get_next_renewal_time())
    }

    /// Takes the next action to execute.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The current configuration, unless protection is disabled.
    pub fn configuration(&self) -> Option<&GroupConfiguration> {
        self.configuration.as_ref().filter(|configuration| configuration.is_enabled())
    }

    /// The group in which this server is enrolled. While there is one, only the configuration sets its role.
    pub fn group_id(&self) -> Option<GroupId> {
        let configuration =
            self.persistent_state.configuration.as_ref().filter(|configuration| configuration.is_enabled());
        configuration
            .or(self.configuration())
            .map(|configuration| configuration.group_id)
            .or(self.expected_group_id)
    }

    /// `GROUP LEAVE`. That group cannot enrol the server again until it restarts. Like the other commands, it
    /// takes effect with the next input.
    pub fn leave_group(&mut self) {
        self.former_group_id = self.group_id().or(self.former_group_id);
        self.configuration = None;
        self.expected_group_id = None;
        self.persistent_state.configuration = None;
        self.dataset_id = self.dataset_id.map(|_| DatasetId::generate(&mut self.seed));
        self.role_request = None;
        self.clear_membership_history();
        self.reset_term_state();
    }

    /// Whether it is in no group, according to its state file too.
    pub fn is_unmanaged(&self) -> bool {
        self.group_id().is_none()
            && self.stored_state.configuration.is_none()
            && self.has_applied_role(&Role::Unmanaged)
    }

    /// Which data commands the server may run.
    pub fn client_access(&self) -> ClientAccess {
        match (&self.leader, self.configuration().is_some() || self.expected_group_id.is_some()) {
            (Some(leader), _) => leader.client_access(),
            (None, true) if self.is_accepted_as_replica || self.keeps_unmanaged_link() => ClientAccess::Open,
            (None, true) => ClientAccess::Reject,
            (None, false) if self.is_awaiting_enrolment && self.server_state.replicaof.is_none() => {
                ClientAccess::PauseAll
            }
            (None, false) => ClientAccess::Open,
        }
    }

    /// Which replies the server may send.
    pub fn commit_watermark(&self) -> CommitWatermark {
        let is_master = |role: &Role| match role {
            Role::Master(_) => true,
            Role::Unmanaged => self.server_state.replicaof.is_none(),
            _ => false,
        };
        let is_managed = self.configuration().is_some() || self.shard_goal.is_some();
        match (self.configuration(), &self.leader) {
            (Some(configuration), Some(leader)) => {
                leader.compute_watermark(configuration, self.configuration_change.proposed_value())
            }
            // Until it has stepped down, its engine may still accept writes.
            _ if is_managed && (is_master(&self.role) || self.pending_role.iter().any(is_master)) => {
                CommitWatermark::BLOCKED
            }
            _ => CommitWatermark::UNLIMITED,
        }
    }

    /// How to answer a `PSYNC` from the replica with `run_id` and `shard_id`, if it sent them.
    pub fn get_sync_permission(&self, run_id: Option<RunId>, shard_id: Option<GroupId>) -> SyncPermission {
        match (&self.leader, self.configuration()) {
            // The replicas of a shard that this server has left know it by its run id, and may still follow it.
            _ if shard_id.is_some_and(|id| Some(id) != self.shard_id()) => SyncPermission::Denied,
            (Some(leader), _) if leader.accepts_replicas() => SyncPermission::Allowed,
            (None, Some(configuration))
                if self.role == Role::Idle && run_id == Some(configuration.master.run_id) =>
            {
                SyncPermission::PartialOnly
            }
            (None, _) if self.client_access() == ClientAccess::Open && self.role != Role::Idle => {
                SyncPermission::Allowed
            }
            _ => SyncPermission::Denied,
        }
    }

    /// Whether this server may apply and acknowledge the stream of the master with `run_id`, if it sent one.
    pub fn can_replicate_from(&self, run_id: Option<RunId>) -> bool {
        let Some(configuration) = self.configuration() else { return self.expected_group_id.is_none() };
        match self.pending_role.as_ref().unwrap_or(&self.role) {
            Role::Replica(term, _) => *term == configuration.term() && run_id == Some(term.master_run_id),
            Role::CatchUp(source_run_id, _) => run_id == Some(*source_run_id) && self.leader.is_some(),
            Role::Unmanaged => self.keeps_unmanaged_link() && run_id == Some(configuration.master.run_id),
            Role::Idle | Role::Master(_) => false,
        }
    }

    fn advance(&mut self) {
        let is_idle = self.links.is_empty() && self.leader.is_none();
        self.clock.next_deadline = if is_idle { Time::MAX } else { self.clock.now + TICK_PERIOD };
        self.close_idle_links();
        self.advance_identity();
        self.advance_health();
        self.expire_role_request();
        if self.dataset_id.is_some() {
            self.update_enrolment_wait();
            self.advance_bootstrap();
            self.advance_shard_bootstrap();
            self.advance_promotion();
            self.advance_leader();
            self.advance_configuration_change();
            self.advance_follower();
            self.advance_recovery();
            self.advance_discovery();
            self.advance_role();
            self.advance_durability();
        }
        self.persist_state();
        self.broadcast_status();
        self.log_protection();
    }

    fn update_enrolment_wait(&mut self) {
        self.is_awaiting_enrolment &= self.server_state.is_protection_enabled
            && !self.server_state.cannot_be_enrolled
            && (!self.clock.poll_deadline(self.started_at + ENROLMENT_DELAY)
                || self.is_membership_undecided());
    }

    /// Applies a decided configuration, unless it is outdated or another group's.
    fn learn_configuration(&mut self, configuration: GroupConfiguration) {
        let is_newer = match &self.persistent_state.configuration {
            Some(existing) if existing.group_id == configuration.group_id => {
                configuration.supersedes(existing)
            }
            Some(_) if !configuration.is_enabled() => false,
            _ => self.group_id().is_none_or(|group_id| group_id == configuration.group_id),
        };
        // A sentinel of release 0.1.0 forwards a configuration without `recovery_epoch`.
        for existing in
            [&mut self.configuration, &mut self.persistent_state.configuration].into_iter().flatten()
        {
            if (existing.group_id, existing.version) == (configuration.group_id, configuration.version) {
                existing.recovery_epoch = existing.recovery_epoch.max(configuration.recovery_epoch);
            }
        }
        if !is_newer
            || self.former_group_id == Some(configuration.group_id)
            || self.has_abandoned_membership(&configuration)
        {
            return;
        }
        if self.is_blocked_by_seal(&configuration) && !self.is_forcing_configuration() {
            self.configuration_change = ConfigurationChange::default();
            if self.deferred_configuration.as_ref().is_none_or(|deferred| configuration.supersedes(deferred))
            {
                self.deferred_configuration = Some(configuration);
            }
        } else {
            self.persistent_state.configuration = Some(configuration.clone());
            self.apply_configuration(configuration);
        }
    }

    fn apply_configuration(&mut self, configuration: GroupConfiguration) {
        self.log(LogEvent::ConfigurationApplied(configuration.clone().into()));
        self.record_former_members(&configuration);
        self.record_divergence(&configuration);
        let is_same_term = configuration.is_enabled()
            && self.configuration().map(GroupConfiguration::term) == Some(configuration.term());
        self.persistent_state.has_lost_synced_writes &= is_same_term;
        // A restarted master may have proposed them for a later version than this one.
        self.persistent_state
            .proposed_members
            .retain(|candidate| is_same_term && !configuration.has_member(candidate.run_id));
        let revision = configuration.slots.as_ref().map(|slots| slots.revision);
        self.persistent_state
            .proposed_slots
            .take_if(|slots| !is_same_term || Some(slots.revision) <= revision);
        // A shard's master learns its own address from its first link.
        let has_master_moved = configuration.slots.is_some()
            && self.configuration().is_some_and(|previous| previous.master.addr != configuration.master.addr);
        if has_master_moved && !self.is_master_connected() {
            self.stop_following();
        }
        self.configuration = Some(configuration);
        self.expected_group_id = None;
        self.configuration_change = ConfigurationChange::default();
        let configuration = &self.configuration;
        self.deferred_configuration
            .take_if(|deferred| configuration.as_ref().is_none_or(|current| !deferred.supersedes(current)));
        if !is_same_term {
            self.reset_term_state();
        }
    }

    fn reset_term_state(&mut self) {
        self.is_accepted_as_replica &= self.leader.is_none();
        let is_bootstrap = self.bootstrap_request.take().is_some();
        self.pending_promotion = None;
        self.configuration_change = ConfigurationChange::default();
        self.is_awaiting_enrolment = false;
        self.deferred_configuration = None;
        self.original_alive_since = None;
        self.stop_following();
        self.stop_discovery();
        let configuration =
            self.configuration().filter(|configuration| configuration.master.run_id == self.run_id);
        self.leader = configuration.map(|configuration| {
            LeaderState::new(configuration, self.clock.now, is_bootstrap, self.expected_round_trip)
        });
        self.clock.next_deadline = self.clock.now;
    }

    /// This process as a member, once it has loaded its data and a sentinel has told it its address.
    fn to_member(&self) -> Option<Member> {
        Some(Member {
            run_id: self.run_id,
            dataset_id: self.dataset_id?,
            addr: self.get_local_addr()?,
            node_id: self.node_id(),
        })
    }

    fn node_id(&self) -> Option<NodeId> {
        self.shard_goal.as_ref().map(|goal| goal.node_id)
    }

    fn compute_position(&self) -> ReplicationPosition {
        let stream_epoch = self
            .persistent_state
            .stream_epoch
            .filter(|(id, _)| self.server_state.replication_ids.contains(id));
        let get_epoch = |(replication_id, epoch): (ReplicationId, Epoch)| {
            // A member replicated from the next master, and exited before it had stored that master's epoch.
            let has_newer_stream = self.server_state.replication_ids.first() != Some(&replication_id)
                && self.is_in_sync()
                && self.configuration().is_some_and(|configuration| configuration.epoch > epoch);
            epoch + Epoch::from(has_newer_stream)
        };
        ReplicationPosition {
            epoch: stream_epoch.map(get_epoch),
            offset: self.server_state.offset,
            has_keys: self.server_state.has_keys,
        }
    }

    fn log(&mut self, event: LogEvent) {
        self.actions.push_back(Action::Log(event));
    }
}
