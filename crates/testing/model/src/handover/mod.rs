//! Two shards hand one slot back and forth under the shipped [`SlotRules`](kvd_cluster::SlotRules), in every
//! interleaving.
//!
//! A shard is what the other two models show it to be: a register of configurations, and data that survives a
//! failover once it is committed. Any message can be delayed without limit, and gossip arrives in any order.

mod master;

use std::sync::Arc;
use std::time::Duration;

use kvd_failover::{
    ConfigurationVersion, GroupConfiguration, Member, ShardSlots, SlotAssignments, SlotOwner,
};
use stateright::{Model, Property};

use self::master::{Configuration, Master, Phase, build_slot_set, get_slots};
use crate::shared::Shared;
use crate::{Report, build_addr, build_checker, build_id};

pub const ONE_SHARD_SERVES: &str = "at most one shard serves the slot";
pub const NO_STALE_READ: &str = "a master that serves the slot has every acknowledged write";
pub const NO_LOST_WRITE: &str = "the slot's owner has committed every acknowledged write";
pub const NO_REPAIR: &str =
    "once nothing is in progress, the slot is served, and no handover or copy is left";

pub const SLOT_RETURNS: &str = "the slot moves to the other shard and back";
pub const SUCCESSOR_ADOPTS: &str = "the successor of a target that was ready owns the slot";
pub const RELEASE_IS_FORCED: &str = "a forced reconfiguration decides a release";
pub const IMPORT_IS_ABORTED: &str = "a target that was ready learns that the source has aborted";

/// The number of writes in a copy of the slot.
type Keys = u8;
const NO_KEYS: Keys = 0;

/// The total number of each event.
#[derive(Clone, Copy, Debug)]
pub struct HandoverModel {
    pub handover_count: usize,
    pub write_count: u8,
    pub failover_count: u8,
    pub reconfiguration_count: u8,
    pub mutation: Option<Mutation>,
}

/// An injected bug in the code around the rules, which a check must detect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mutation {
    ReadsBlockedSlot,
    SourceTimesOutAfterProposingRelease,
    ProposesBeforeFencing,
    ReportsReadyBeforeCommit,
    TargetEndsImportByItself,
    FailoverEndsExport,
    ReconfigurationDropsProposal,
    DropsGossipAfterExport,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    shards: [Shard; 2],
    transfers: Vec<Transfer>,
    acknowledged: Keys,
    failover_count: u8,
    reconfiguration_count: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Shard {
    /// Every configuration that was decided, including those that a forced reconfiguration has superseded.
    history: Vec<Configuration>,
    master: Master,
    /// The previous master, for as long as its lease lets it answer reads.
    deposed_master: Option<Master>,
    /// What every member has.
    committed_keys: Keys,
    /// The members have sealed the generation, so they apply no change of master.
    is_sealed: bool,
}

/// The messages in transit on one transfer link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Transfer {
    offer: Option<Configuration>,
    /// The keys, and the end marker.
    keys: Option<Keys>,
    is_ready: bool,
}

/// A step of one shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    StartExport,
    Write,
    /// The successor may have the old master's uncommitted keys.
    FailOver {
        keeps_uncommitted_keys: bool,
    },
    Seal,
    /// The voters decide a change of master that no member applies.
    DecideDeferredFailover,

    DecideProposal,
    LearnDecision,
    Fence,
    /// The master or the next process on its directory starts a new generation.
    Reconfigure {
        has_restarted: bool,
    },
    /// The index of a shard, and of a configuration in its history.
    ReceiveGossip(usize, usize),
    ReceiveOffer(usize),
    Block,
    ReceiveKeys,
    Commit,
    ReportReady,
    ReceiveReady,
    /// A timeout, a closed link or an operator's request.
    Cancel,
}

impl Shard {
    fn latest_configuration(&self) -> &Configuration {
        self.history.last().expect("a shard has a configuration")
    }

    fn decide(&mut self, configuration: GroupConfiguration) -> Configuration {
        self.history.push_mut(configuration.into()).clone()
    }

    fn is_master_current(&self) -> bool {
        self.master.configuration == *self.latest_configuration()
    }

    /// The masters that would answer a read of the slot.
    fn iter_readers(&self, mutation: Option<Mutation>) -> impl Iterator<Item = &Master> {
        let reader = self.deposed_master.as_ref().unwrap_or(&self.master);
        let is_open = !reader.is_blocked() || mutation == Some(Mutation::ReadsBlockedSlot);
        (is_open && reader.has_slot()).then_some(reader).into_iter()
    }
}

fn build_initial_configuration(index: usize) -> Configuration {
    let mut assignments = SlotAssignments::default();
    if index == 0 {
        assignments
            .assign(&build_slot_set(), SlotOwner { version: 1, shard_id: Some(build_id("shard", 0, 0)) });
    }
    let run_id = build_id("run", index, 0);
    let configuration = GroupConfiguration {
        group_id: build_id("shard", index, 0),
        version: ConfigurationVersion { generation: 0, is_active: true, creator_run_id: run_id, sequence: 0 },
        epoch: 0,
        master: Member {
            run_id,
            dataset_id: build_id("data", index, 0),
            addr: build_addr(index),
            node_id: None,
        },
        replicas: Vec::new(),
        voters: Vec::new(),
        sync_timeout: Duration::ZERO,
        recovery_epoch: 0,
        slots: Some(ShardSlots { assignments, ..ShardSlots::default() }.into()),
    };
    configuration.into()
}

fn get_owner(assignments: &SlotAssignments) -> SlotOwner {
    assignments.iter().next().map(|(_, owner)| owner).unwrap_or_default()
}

fn to_slots(proposal: &Shared<ShardSlots>) -> Option<Arc<ShardSlots>> {
    Some(ShardSlots::clone(proposal).into())
}

impl State {
    /// The highest version of the slot that was ever decided.
    fn find_owner(&self) -> SlotOwner {
        let configurations = self.shards.iter().flat_map(|shard| &shard.history);
        configurations.map(|known| get_owner(&get_slots(known).assignments)).max().unwrap_or_default()
    }

    fn get_owner_shard(&self) -> &Shard {
        &self.shards[usize::from(self.find_owner().shard_id != Some(self.shards[0].history[0].group_id))]
    }
}

impl HandoverModel {
    pub fn check(self) -> Report {
        Report::from_checker(build_checker(self).spawn_dfs())
    }

    /// The steps that clients, operators and faults cause.
    fn list_external_steps(&self, state: &State, index: usize) -> impl Iterator<Item = Step> {
        let shard @ Shard { master, .. } = &state.shards[index];
        let is_fenced = shard.deposed_master.is_none();
        let can_fail_over = is_fenced && !shard.is_sealed && state.failover_count < self.failover_count;
        let has_deferred_failover = shard.latest_configuration().epoch != master.configuration.epoch;
        let steps = [
            (
                Step::StartExport,
                state.transfers.len() < self.handover_count && master.job.is_none() && master.has_slot(),
            ),
            (
                Step::Write,
                state.acknowledged <= self.write_count
                    && is_fenced
                    && master.has_slot()
                    && !master.is_blocked(),
            ),
            (Step::FailOver { keeps_uncommitted_keys: false }, can_fail_over),
            (
                Step::FailOver { keeps_uncommitted_keys: true },
                can_fail_over && master.keys != shard.committed_keys,
            ),
            (
                Step::Seal,
                is_fenced && state.reconfiguration_count < self.reconfiguration_count && !shard.is_sealed,
            ),
            (Step::DecideDeferredFailover, shard.is_sealed && !has_deferred_failover),
        ];
        steps.into_iter().filter_map(|(step, is_enabled)| is_enabled.then_some(step))
    }

    /// The steps that happen sooner or later.
    fn list_internal_steps(&self, state: &State, index: usize) -> Vec<Step> {
        let shard @ Shard { master, .. } = &state.shards[index];
        let phase = master.phase();
        let transfer = master.job.map(|(job_index, _)| &state.transfers[job_index]);
        let is_committed = master.keys == shard.committed_keys;
        let is_past_cancellation = phase == Some(Phase::Ready)
            && self.mutation != Some(Mutation::TargetEndsImportByItself)
            || phase == Some(Phase::Releasing)
                && self.mutation != Some(Mutation::SourceTimesOutAfterProposingRelease);
        let steps = [
            (Step::DecideProposal, master.proposal.is_some() && shard.is_master_current()),
            (
                Step::LearnDecision,
                !shard.is_master_current()
                    && shard.latest_configuration().epoch == master.configuration.epoch,
            ),
            (Step::Fence, shard.deposed_master.is_some()),
            (Step::Reconfigure { has_restarted: false }, shard.is_sealed),
            (Step::Reconfigure { has_restarted: true }, shard.is_sealed),
            (
                Step::Block,
                phase == Some(Phase::Exporting)
                    && state.shards[1 - index].master.job
                        == master.job.map(|(job_index, _)| (job_index, Phase::Importing)),
            ),
            (
                Step::ReceiveKeys,
                phase == Some(Phase::Importing) && transfer.is_some_and(|link| link.keys.is_some()),
            ),
            (Step::Commit, !is_committed),
            (
                Step::ReportReady,
                phase == Some(Phase::Received)
                    && (is_committed || self.mutation == Some(Mutation::ReportsReadyBeforeCommit)),
            ),
            (Step::ReceiveReady, phase == Some(Phase::Blocked) && transfer.is_some_and(|link| link.is_ready)),
            (Step::Cancel, phase.is_some() && !is_past_cancellation),
        ];
        let mut steps =
            Vec::from_iter(steps.into_iter().filter_map(|(step, is_enabled)| is_enabled.then_some(step)));
        for (transfer_index, transfer) in state.transfers.iter().enumerate() {
            let is_recipient =
                transfer.offer.as_ref().is_some_and(|offer| offer.group_id != master.configuration.group_id);
            steps.extend(is_recipient.then_some(Step::ReceiveOffer(transfer_index)));
        }
        for (shard_index, other) in state.shards.iter().enumerate() {
            for (history_index, configuration) in other.history.iter().enumerate() {
                let is_known =
                    configuration.version <= master.peer_configuration.version || shard_index == index;
                let is_new = !is_known
                    || get_owner(&master.slot_map) < get_owner(&get_slots(configuration).assignments);
                let is_dropped = self.mutation == Some(Mutation::DropsGossipAfterExport)
                    && get_slots(configuration).exports.is_empty();
                steps.extend(
                    (is_new && !is_dropped).then_some(Step::ReceiveGossip(shard_index, history_index)),
                );
            }
        }
        steps
    }

    fn build_failover(&self, shard: &Shard) -> GroupConfiguration {
        let mut next = shard.latest_configuration().to_next_version();
        next.epoch += 1;
        if self.mutation == Some(Mutation::FailoverEndsExport) {
            next.slots.iter_mut().for_each(|slots| Arc::make_mut(slots).exports.clear());
        }
        next
    }

    fn apply_step(&self, state: &mut State, index: usize, step: Step) {
        let initial_peer = state.shards[1 - index].history[0].clone();
        let gossip = match step {
            Step::ReceiveGossip(shard_index, history_index) => {
                Some(state.shards[shard_index].history[history_index].clone())
            }
            Step::ReceiveOffer(transfer_index) => state.transfers[transfer_index].offer.take(),
            _ => None,
        };
        let shard = &mut state.shards[index];
        let job_index = shard.master.job.map_or(0, |(job_index, _)| job_index);
        let set_phase = |master: &mut Master, phase| master.job = Some((job_index, phase));
        gossip.inspect(|configuration| shard.master.merge_configuration(configuration));
        match step {
            Step::StartExport => {
                shard.master.job = Some((state.transfers.len(), Phase::ExportPending));
                state.transfers.push(Transfer::default());
            }
            Step::Write => {
                shard.master.keys += 1;
                shard.committed_keys = shard.master.keys;
                state.acknowledged += 1;
            }
            Step::FailOver { keeps_uncommitted_keys } => {
                state.failover_count += 1;
                let configuration = shard.decide(self.build_failover(shard));
                let keys = if keeps_uncommitted_keys { shard.master.keys } else { shard.committed_keys };
                let successor = Master::start(configuration, initial_peer, keys);
                shard.deposed_master = Some(std::mem::replace(&mut shard.master, successor));
            }
            Step::Seal => {
                state.reconfiguration_count += 1;
                shard.is_sealed = true;
            }
            Step::DecideDeferredFailover => _ = shard.decide(self.build_failover(shard)),
            Step::DecideProposal => {
                let slots = shard.master.proposal.as_ref().and_then(to_slots);
                shard.decide(GroupConfiguration { slots, ..shard.master.configuration.to_next_version() });
            }
            Step::LearnDecision => shard.master.apply_configuration(shard.latest_configuration().clone()),
            Step::Fence => shard.deposed_master = None,
            Step::Reconfigure { has_restarted } => {
                let mut next = shard.master.configuration.to_next_version();
                next.version.generation += 1;
                next.epoch += u64::from(has_restarted);
                let proposal = shard.master.proposal.as_ref();
                let kept_proposal =
                    proposal.filter(|_| self.mutation != Some(Mutation::ReconfigurationDropsProposal));
                next.slots = kept_proposal.and_then(to_slots).or(next.slots);
                let configuration = shard.decide(next);
                match has_restarted {
                    true => shard.master = Master::start(configuration, initial_peer, shard.committed_keys),
                    false => shard.master.apply_configuration(configuration),
                }
                shard.is_sealed = false;
            }
            Step::ReceiveGossip(..) => {}
            Step::ReceiveOffer(transfer_index) => {
                _ = shard.master.job.get_or_insert((transfer_index, Phase::ImportPending))
            }
            Step::Block => {
                state.transfers[job_index].keys = Some(shard.master.keys);
                set_phase(&mut shard.master, Phase::Blocked);
            }
            Step::ReceiveKeys => {
                shard.master.keys = state.transfers[job_index].keys.take().unwrap_or(NO_KEYS);
                set_phase(&mut shard.master, Phase::Received);
            }
            Step::Commit => shard.committed_keys = shard.master.keys,
            Step::ReportReady => {
                state.transfers[job_index].is_ready = true;
                set_phase(&mut shard.master, Phase::Ready);
            }
            Step::ReceiveReady => set_phase(&mut shard.master, Phase::Releasing),
            Step::Cancel => shard.master.job = None,
        }
        let was_pending = shard.master.phase() == Some(Phase::ExportPending);
        let can_propose =
            shard.deposed_master.is_none() || self.mutation == Some(Mutation::ProposesBeforeFencing);
        shard.master.advance(can_propose, self.mutation);
        if let (true, Some((job_index, Phase::Exporting))) = (was_pending, shard.master.job) {
            state.transfers[job_index].offer = Some(shard.master.configuration.clone());
        }
    }

    fn is_repaired(&self, state: &State) -> bool {
        let is_clean = |shard: &Shard| {
            let slots = get_slots(shard.latest_configuration());
            slots.exports.is_empty()
                && slots.imports.is_empty()
                && shard.master.job.is_none()
                && shard.master.has_slot() == (shard.committed_keys != NO_KEYS)
        };
        state.shards.iter().all(is_clean) && state.get_owner_shard().master.has_slot()
    }
}

impl Model for HandoverModel {
    type State = State;
    type Action = (usize, Step);

    fn init_states(&self) -> Vec<State> {
        let configurations = [0, 1].map(build_initial_configuration);
        let build_shard = |index: usize| {
            let keys = Keys::from(index == 0);
            Shard {
                history: vec![configurations[index].clone()],
                master: Master::start(configurations[index].clone(), configurations[1 - index].clone(), keys),
                deposed_master: None,
                committed_keys: keys,
                is_sealed: false,
            }
        };
        let shards = [0, 1].map(build_shard);
        vec![State {
            shards,
            transfers: Vec::new(),
            acknowledged: 1,
            failover_count: 0,
            reconfiguration_count: 0,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<(usize, Step)>) {
        for index in 0..2 {
            let steps = self
                .list_internal_steps(state, index)
                .into_iter()
                .chain(self.list_external_steps(state, index));
            actions.extend(steps.map(|step| (index, step)));
        }
    }

    fn next_state(&self, previous: &State, (index, step): (usize, Step)) -> Option<State> {
        let mut state = previous.clone();
        self.apply_step(&mut state, index, step);
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(ONE_SHARD_SERVES, |model: &Self, state: &State| {
                state.shards.iter().flat_map(|shard| shard.iter_readers(model.mutation)).count() <= 1
            }),
            Property::always(NO_STALE_READ, |model: &Self, state: &State| {
                let mut readers = state.shards.iter().flat_map(|shard| shard.iter_readers(model.mutation));
                readers.all(|reader| reader.keys == state.acknowledged)
            }),
            Property::always(NO_LOST_WRITE, |_, state: &State| {
                state.get_owner_shard().committed_keys == state.acknowledged
            }),
            Property::always(NO_REPAIR, |model: &Self, state: &State| {
                (0..2).any(|index| !model.list_internal_steps(state, index).is_empty())
                    || model.is_repaired(state)
            }),
            Property::sometimes(SLOT_RETURNS, |_, state: &State| state.find_owner().version == 3),
            Property::sometimes(SUCCESSOR_ADOPTS, |_, state: &State| {
                let target = &state.shards[1];
                target.deposed_master.as_ref().is_some_and(|old| old.phase() == Some(Phase::Ready))
                    && target.master.has_slot()
            }),
            Property::sometimes(RELEASE_IS_FORCED, |_, state: &State| {
                let [.., previous, latest] = &state.shards[0].history[..] else { return false };
                latest.version.generation > previous.version.generation
                    && get_slots(latest).assignments != get_slots(previous).assignments
            }),
            Property::sometimes(IMPORT_IS_ABORTED, |_, state: &State| {
                let target = &state.shards[1].master;
                target.phase() == Some(Phase::Ready) && target.proposal.is_some() && !target.has_slot()
            }),
        ]
    }
}
