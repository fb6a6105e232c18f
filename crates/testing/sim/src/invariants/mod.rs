//! The invariants of a protected group, checked from outside: against replies, disks and the voters'
//! responses.

mod branches;
mod cluster;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kvd_failover::{
    Acceptor, AcceptorId, Ballot, ConfigurationVersion, Epoch, GroupConfiguration, GroupId, Member,
    PaxosResponse, PromoteRequest, PromotionMode, RunId, Term, Time, VoterState,
};

use self::branches::{BranchHistory, is_data_loss};
use self::cluster::ClusterChecker;
use crate::kvd::{ClientReply, CommandKind};
use crate::ms;
use crate::simulation::{GROUP, Node, Sim};
use crate::write_history::Write;

/// The tolerance for equal clocks, and a round trip, on either side.
const MAX_CLOCK_STEP_MS: i64 = 1000;

#[derive(Default)]
pub(crate) struct InvariantChecker {
    /// The last write that was acknowledged or shown to a client. No write up to it may be lost.
    pub acknowledged: Write,
    /// The latest decided configuration, even if no process knows of the decision.
    latest_configuration: Option<GroupConfiguration>,
    configurations: BTreeMap<(GroupId, ConfigurationVersion), GroupConfiguration>,
    acceptances: BTreeMap<(GroupId, ConfigurationVersion, Ballot), BTreeSet<AcceptorId>>,
    /// The highest epoch in which a reply was sent, and when the first one was.
    serving_epoch: (Epoch, Time),
    /// The terms that an operator has forced a server to end.
    forced_promotions: Vec<(Term, Node)>,
    branches: BranchHistory,
    /// The servers that have reported themselves ineligible since the last change of master.
    pub ineligible_servers: BTreeSet<Node>,
    /// The index of the first event after the last change of master.
    first_event_index: usize,
    /// The invariants do not cover earlier versions, or commands that were sent before this time.
    invariants_reset: Option<(ConfigurationVersion, Time)>,
    leases_invalid_until: Time,
    /// The last write that each process had when it exited.
    final_writes: BTreeMap<RunId, Write>,
    loss_count: usize,
    /// The last acknowledged write before each loss, since protection began.
    last_writes_before_loss: Vec<Write>,
    /// How far the last master's expiry clock was ahead of the global time.
    expiry_clock_error_ms: Option<i64>,
    unprotected_write_count: usize,
    cluster: ClusterChecker,
}

impl Sim {
    /// No lease survives a jump of the clock of the server that granted it.
    pub(crate) fn invalidate_leases(&mut self) {
        let configurations =
            self.invariants.latest_configuration.iter().chain(self.iter_shard_configurations());
        let sync_timeout = configurations.map(|configuration| configuration.sync_timeout).max();
        self.invariants.leases_invalid_until = self.now + sync_timeout.unwrap_or(ms(0)) * 11 / 10;
    }

    /// The latest configuration, if it is enabled and active.
    pub fn configuration(&self) -> Option<&GroupConfiguration> {
        self.invariants.latest_configuration.as_ref().filter(|configuration| is_protecting(configuration))
    }

    pub fn members(&self) -> Vec<Node> {
        self.configuration()
            .into_iter()
            .flat_map(GroupConfiguration::members)
            .map(|member| Node::from_addr(&member.addr))
            .collect()
    }

    /// Whether a voter has accepted a value for the next version of the configuration.
    pub fn has_undecided_value(&self) -> bool {
        let is_latest = |(group_id, version, _): &(GroupId, ConfigurationVersion, Ballot)| {
            self.configuration().is_some_and(|configuration| {
                (configuration.group_id, configuration.version) == (*group_id, *version)
            })
        };
        self.invariants.acceptances.keys().any(is_latest)
    }

    /// How many writes have been acknowledged, and not lost since.
    pub fn acknowledged_write_count(&self) -> u64 {
        self.invariants.acknowledged.offset
    }

    /// How often acknowledged writes were lost in a case that the guarantees exclude.
    pub fn loss_count(&self) -> usize {
        self.invariants.loss_count
    }

    /// How many writes were acknowledged by servers that did not know the current group.
    pub fn unprotected_write_count(&self) -> usize {
        self.invariants.unprotected_write_count
    }

    pub(crate) fn has_all_writes(&self, node: Node) -> bool {
        self.write_history.contains(self.kvd(node).get_last_write(), self.invariants.acknowledged)
    }

    pub(crate) fn check_members_in_sync(&self) {
        let Some(configuration) = self.configuration() else { return };
        for node in self.servers() {
            let Some(process) = &self.kvd(node).process else { continue };
            if !self.has_all_writes(node) {
                assert!(
                    !configuration.has_member(process.run_id),
                    "member {node:?} lacks an acknowledged write"
                );
                let is_recovered_member =
                    process.dataset_id.is_some_and(|dataset_id| configuration.has_dataset(dataset_id));
                assert!(
                    !is_recovered_member || self.is_rolled_back(node),
                    "recovered member {node:?} lacks an acknowledged write"
                );
            }
        }
    }

    pub(crate) fn check_reply(
        &mut self,
        node: Node,
        ClientReply { command, last_write, visible_write, .. }: ClientReply,
    ) {
        let Some(group_id) = self.configuration().map(|configuration| configuration.group_id) else { return };
        let Some(local_configuration) = self
            .get_node(node)
            .configuration()
            .filter(|local_configuration| local_configuration.group_id == group_id)
        else {
            return self.invariants.unprotected_write_count +=
                usize::from(command.kind == CommandKind::Write);
        };
        let is_recovery = local_configuration.recovery_epoch == local_configuration.epoch;
        let clock_error_ms = self.get_expiry_clock_error_ms(node);
        let version = local_configuration.version;
        let epoch = local_configuration.epoch;
        let invariants = &mut self.invariants;
        if invariants.invariants_reset.is_some_and(|(reset_version, _)| version < reset_version) {
            // This master is superseded already. Its writes will be lost, and must then be preserved.
            let writes = &mut invariants.last_writes_before_loss;
            writes.retain(|write| !self.write_history.contains(visible_write, *write));
            return writes.push(visible_write);
        }
        let has_lease =
            command.kind == CommandKind::Write || command.sent_at >= invariants.leases_invalid_until;
        if has_lease && invariants.invariants_reset.is_none_or(|(_, reset_at)| command.sent_at > reset_at) {
            assert!(
                self.write_history.contains(last_write, command.last_acknowledged),
                "{node:?} answers from stale data"
            );
            let is_outdated =
                epoch < invariants.serving_epoch.0 && command.sent_at > invariants.serving_epoch.1;
            assert!(!is_outdated, "{node:?} answers while a later master does");
        }
        if epoch > invariants.serving_epoch.0 {
            invariants.serving_epoch = (epoch, self.now);
            let step_ms =
                invariants.expiry_clock_error_ms.replace(clock_error_ms).map(|old| old - clock_error_ms);
            // A server that was no member may never have received the clock offset.
            assert!(
                is_recovery || step_ms.is_none_or(|step_ms| step_ms.abs() <= MAX_CLOCK_STEP_MS),
                "every TTL changes by {step_ms:?} ms as {node:?} is promoted"
            );
        }
        if !self.write_history.contains(invariants.acknowledged, visible_write) {
            assert!(
                self.write_history.contains(visible_write, invariants.acknowledged),
                "{node:?} loses an acknowledged write"
            );
            invariants.acknowledged = visible_write;
        }
    }

    /// Call it when a full sync replaces the data set that ends in `old`, without preserving it.
    pub(crate) fn check_discarded_data(&self, node: Node, old: Write, new: Write) {
        let Some(configuration) =
            self.get_node(node).configuration().filter(|configuration| is_protecting(configuration))
        else {
            return;
        };
        for lost_write in self
            .invariants
            .last_writes_before_loss
            .iter()
            .filter(|_| Some(configuration.group_id) == self.configuration().map(|other| other.group_id))
        {
            let acknowledged = self.write_history.find_common_ancestor(old, *lost_write);
            assert!(
                self.write_history.contains(new, acknowledged),
                "{node:?} discards an acknowledged write, and keeps no copy"
            );
        }
    }

    pub(crate) fn check_replica(&self, master: Node, replica: Node) {
        assert!(Some(replica) != self.get_clone(), "a clone of a directory replicates from {master:?}");
        assert!(Some(master) != self.get_clone(), "{replica:?} replicates from a clone of a directory");
    }

    pub(crate) fn record_promote_request(&mut self, request: &PromoteRequest, target: Node) {
        if matches!(request.mode, PromotionMode::Forced | PromotionMode::ForcedWithoutQuorum) {
            self.invariants.forced_promotions.push((request.term, target));
            if self.is_loss_reported() {
                self.invariants.branches.announced_targets.insert(target);
            }
        }
    }

    /// Whether `+data-loss` has been published since the last change of master.
    fn is_loss_reported(&self) -> bool {
        self.events[self.invariants.first_event_index..].iter().any(|(_, event)| is_data_loss(event))
    }

    pub(crate) fn record_process_exit(&mut self, run_id: RunId, last_write: Write) {
        self.invariants.final_writes.insert(run_id, last_write);
    }

    pub(crate) fn check_power_cut(&self, node: Node, had_all_writes: bool) {
        let Some(configuration) =
            self.configuration().filter(|configuration| configuration.replicas.is_empty())
        else {
            return;
        };
        let disk = &self.kvd(node).disk;
        if had_all_writes
            && !self.is_rolled_back(node)
            && disk.aof_id.is_some()
            && disk.persistent_state.dataset_id == Some(configuration.master.dataset_id)
        {
            assert!(
                self.has_all_writes(node),
                "the only member {node:?} had not synced an acknowledged write"
            );
        }
    }

    pub(crate) fn check_paxos_response(
        &self,
        voter: Node,
        base_version: ConfigurationVersion,
        response: &PaxosResponse,
    ) {
        let reported = Acceptor::from(response.clone());
        // A higher promise includes the reported one.
        let is_stored = |state: &VoterState| {
            state.configuration.as_ref().is_some_and(|configuration| configuration.version == base_version)
                && state.acceptor.accepted == reported.accepted
                && state.acceptor.promised >= reported.promised
        };
        let is_on_disk = match voter {
            Node::Sentinel(index) => self.sentinels[index]
                .disk
                .groups
                .get(GROUP)
                .is_some_and(|group| is_stored(&group.voter_state)),
            Node::Server(_) => self.kvd(voter).cluster_files.state.voters.values().any(is_stored),
        };
        assert!(is_on_disk, "the Paxos response of {voter:?} is not on its disk");
    }

    pub(crate) fn check_heartbeat_response(&self, node: Node, term: Term) {
        let stored_state =
            self.kvd(node).disk.persistent_state.configuration.as_ref().map(GroupConfiguration::term);
        assert!(
            stored_state == Some(term),
            "the term in the heartbeat response of {node:?} is not on its disk"
        );
    }

    /// A value is decided as soon as a majority has it on disk.
    pub(crate) fn record_voter_state(&mut self, voter_state: &VoterState) {
        let (Some(acceptor_id), Some(base)) = (voter_state.acceptor_id, &voter_state.configuration) else {
            return;
        };
        self.record_decision(base);
        if let Some((ballot, value)) = &voter_state.acceptor.accepted {
            let acceptor_ids =
                self.invariants.acceptances.entry((base.group_id, base.version, *ballot)).or_default();
            if acceptor_ids.insert(acceptor_id) && acceptor_ids.len() == base.majority_size() {
                self.record_decision(value);
            }
        }
    }

    pub(crate) fn record_node_configuration(&mut self, node: Node) {
        if let Some(configuration) = self
            .get_node(node)
            .configuration()
            .filter(|&configuration| Some(configuration) != self.invariants.latest_configuration.as_ref())
        {
            self.record_decision(&configuration.clone());
        }
        if let Some(version) = self.get_node(node).configuration().map(|configuration| configuration.version)
        {
            let run_id = self.process(node).run_id;
            self.invariants.branches.record_process(run_id, version.get_branch_id());
        }
    }

    pub(crate) fn record_decision(&mut self, configuration: &GroupConfiguration) {
        if let Some(existing) =
            self.invariants.configurations.get(&(configuration.group_id, configuration.version))
        {
            return assert!(
                existing == configuration,
                "two values for one version: {existing:?} and {configuration:?}"
            );
        }
        self.invariants
            .configurations
            .insert((configuration.group_id, configuration.version), configuration.clone());
        self.trace(format_args!("decided: {}", fmt::from_fn(|f| format_configuration(f, configuration))));
        self.critical_step_count += 1;
        if self.is_cluster() {
            return self.record_shard_decision(configuration);
        }
        self.invariants.branches.record_decision(configuration);
        match self.invariants.latest_configuration.clone() {
            Some(old)
                if old.group_id == configuration.group_id
                    && old.version > configuration.version
                    && !self.is_forced(configuration) =>
            {
                return;
            }
            // A forced generation did not know the latest configuration, and replaces it only if that is on
            // no disk.
            Some(old)
                if old.group_id == configuration.group_id
                    && old.version > configuration.version
                    && self.is_generation_on_disk(&old) =>
            {
                return self.reset_invariants(&old, self.invariants.acknowledged);
            }
            Some(old) if old.group_id != configuration.group_id && self.is_known_to_sentinels(&old) => return,
            Some(old) if old.group_id != configuration.group_id => {
                self.reset_invariants(configuration, Write::default())
            }
            Some(old) if is_protecting(&old) && old.term() == configuration.term() => {
                self.check_new_members(&old, configuration)
            }
            Some(old) if is_protecting(&old) => self.check_master_change(&old, configuration),
            _ => self.reset_invariants(configuration, Write::default()),
        }
        self.invariants.latest_configuration = Some(configuration.clone());
        self.end_rollbacks(configuration);
    }

    /// A server that has become a member again has every acknowledged write.
    fn end_rollbacks(&mut self, configuration: &GroupConfiguration) {
        for member in configuration.members() {
            let server_model = self.kvd_mut(Node::from_addr(&member.addr));
            if server_model.process.as_ref().is_some_and(|process| process.run_id == member.run_id) {
                server_model.disk.offset_before_rollback = None;
            }
        }
    }

    /// If the latest generation is on no disk any more, the servers that never knew it continue. The
    /// invariants cover their writes only if the lost generation was neither forced nor disabled.
    pub(crate) fn discard_lost_generation(&mut self) {
        let Some(lost_configuration) =
            self.invariants.latest_configuration.clone().filter(|latest| !self.is_generation_on_disk(latest))
        else {
            return;
        };
        let mut older_configurations = self
            .invariants
            .configurations
            .values()
            .rev()
            .filter(|configuration| configuration.group_id == lost_configuration.group_id);
        let Some(configuration) =
            older_configurations.find(|configuration| self.is_generation_on_disk(configuration)).cloned()
        else {
            return;
        };
        if !is_protecting(&lost_configuration)
            || lost_configuration.version.get_branch_id() != configuration.version.get_branch_id()
        {
            self.reset_invariants(&configuration, Write::default());
        }
        self.invariants.latest_configuration = Some(configuration);
    }

    /// A group that no sentinel knows does not prevent the bootstrap of another.
    fn is_known_to_sentinels(&self, configuration: &GroupConfiguration) -> bool {
        let stored_groups = self.sentinels.iter().filter_map(|sentinel| sentinel.disk.groups.get(GROUP));
        let mut existing = stored_groups.filter_map(|group| group.voter_state.configuration.as_ref());
        configuration.is_enabled() && existing.any(|existing| existing.group_id == configuration.group_id)
    }

    fn is_generation_on_disk(&self, configuration: &GroupConfiguration) -> bool {
        let stored_groups = self.sentinels.iter().filter_map(|sentinel| sentinel.disk.groups.get(GROUP));
        let stored_state = stored_groups.map(|group| &group.voter_state.configuration).chain(
            self.kvd_servers.iter().map(|server_model| &server_model.disk.persistent_state.configuration),
        );
        let get_generation_key = |configuration: &GroupConfiguration| {
            (configuration.group_id, configuration.version.generation, configuration.version.creator_run_id)
        };
        stored_state
            .flatten()
            .any(|existing| get_generation_key(existing) == get_generation_key(configuration))
    }

    fn is_forced(&self, configuration: &GroupConfiguration) -> bool {
        let master = Node::from_addr(&configuration.master.addr);
        self.invariants
            .forced_promotions
            .iter()
            .any(|(term, target)| *target == master && term.epoch < configuration.epoch)
    }

    /// Whether `member` is in sync or, if every member has lost its dataset id, is eligible and can show that
    /// it has the most data.
    fn could_prevent_loss(
        &self,
        member: Node,
        configuration: &GroupConfiguration,
        acknowledged: Write,
    ) -> bool {
        let disk = &self.kvd(member).disk;
        let is_in_sync =
            disk.persistent_state.dataset_id.is_some_and(|dataset_id| configuration.has_dataset(dataset_id))
                && self
                    .kvd(member)
                    .process
                    .as_ref()
                    .is_none_or(|process| process.dataset_id == disk.persistent_state.dataset_id);
        let knows_epoch = disk.persistent_state.stream_epoch.map(|(stream, _)| stream)
            == disk.get_written_data().map(|data| data.replication_id);
        let is_eligible = !self.invariants.ineligible_servers.contains(&member);
        self.write_history.contains(self.kvd(member).get_last_write(), acknowledged)
            && (is_in_sync || knows_epoch && is_eligible)
    }

    fn get_last_write_of(&self, member: &Member) -> Write {
        let final_write = self.invariants.final_writes.get(&member.run_id).copied();
        final_write.unwrap_or(self.kvd(Node::from_addr(&member.addr)).get_last_write())
    }

    fn check_master_change(&mut self, old: &GroupConfiguration, new: &GroupConfiguration) {
        let master = Node::from_addr(&new.master.addr);
        let last_write = self.get_last_write_of(&new.master);
        // A FORCE may take effect after a change of master that it does not know of.
        let is_announced_branch = new.version.get_branch_id() != old.version.get_branch_id()
            && self.invariants.branches.announced_targets.remove(&master);
        let is_forced = self.is_forced(new) || is_announced_branch;
        // Only FORCE promotes a server whose AOF is failing, and it guarantees only what that AOF has.
        let is_failing = is_forced && self.kvd(master).disk_fault.is_some();
        let last_write =
            self.kvd(master).disk.get_written_data().filter(|_| is_failing).map_or(last_write, |other| {
                self.write_history.find_common_ancestor(last_write, other.last_write)
            });
        let is_loss_reported = self.is_loss_reported() || is_announced_branch;
        let last_retained_write =
            self.write_history.find_common_ancestor(last_write, self.invariants.acknowledged);
        if last_retained_write != self.invariants.acknowledged {
            let mut members = old.members().map(|member| Node::from_addr(&member.addr));
            let in_sync_member = members
                .find(|&member| self.could_prevent_loss(member, old, self.invariants.acknowledged))
                .filter(|_| !is_forced);
            assert_eq!(
                in_sync_member, None,
                "{master:?} is made master without an acknowledged write that a member has"
            );
            // A rollback of an only member's last writes is undetectable if no other process saw them.
            let is_undetectable =
                old.members().any(|member| self.is_rolled_back(Node::from_addr(&member.addr)));
            // A recovery that only replaces the voters promotes nobody. Its master has exited, and is an earlier
            // one if the configuration was outdated. The loss is checked when the new voters replace that master.
            let replaces_only_voters = new.version.generation > old.version.generation
                && new.epoch < old.epoch
                && self.invariants.final_writes.contains_key(&new.master.run_id);
            if replaces_only_voters && !is_loss_reported && !is_undetectable {
                return;
            }
            assert!(
                is_loss_reported || is_undetectable,
                "{master:?} is made master without an acknowledged write, and +data-loss is not published"
            );
            self.invariants.loss_count += 1;
            self.invariants.last_writes_before_loss.push(self.invariants.acknowledged);
        }
        if last_retained_write != self.invariants.acknowledged || is_forced && is_loss_reported {
            self.reset_invariants(new, last_retained_write);
        }
        self.invariants.forced_promotions.retain(|(term, _)| term.epoch >= new.epoch);
        self.invariants.first_event_index = self.events.len();
        self.invariants.ineligible_servers.clear();
        self.clients.fast_until = self.now + ms(60);
        self.next_traffic_at = self.now;
    }

    fn reset_invariants(&mut self, configuration: &GroupConfiguration, last_retained_write: Write) {
        let invariants = &mut self.invariants;
        invariants.invariants_reset = Some((configuration.version, self.now));
        invariants.acknowledged = last_retained_write;
        invariants.serving_epoch = (0, self.now);
        invariants.expiry_clock_error_ms = None;
        if !is_protecting(configuration) {
            invariants.last_writes_before_loss.clear();
        }
    }
}

fn is_protecting(configuration: &GroupConfiguration) -> bool {
    configuration.is_enabled() && configuration.version.is_active
}

fn format_configuration(f: &mut fmt::Formatter, configuration: &GroupConfiguration) -> fmt::Result {
    let members =
        Vec::from_iter(configuration.members().map(|member| (Node::from_addr(&member.addr), member.run_id)));
    let voters = Vec::from_iter(configuration.voters.iter().map(|voter| Node::from_addr(&voter.addr)));
    let GroupConfiguration {
        group_id: group,
        version: ConfigurationVersion { generation, is_active, sequence, .. },
        epoch,
        ..
    } = configuration;
    let kind = if *is_active { "" } else { " pending" };
    write!(f, "{group:.8} {generation}.{sequence}{kind}, epoch {epoch}, {members:?}, {voters:?}")?;
    configuration.slots.iter().try_for_each(|slots| cluster::format_slots(f, slots))
}
