//! A master process: what it knows, and what the shipped rules make it do.

use std::sync::Arc;

use kvd_cluster::{HandoverId, SlotRules};
use kvd_failover::{GroupConfiguration, ShardSlots, SlotAssignments};
use kvd_slots::SlotSet;

use super::{Keys, Mutation, NO_KEYS};
use crate::build_id;
use crate::shared::Shared;

pub(super) type Configuration = Shared<GroupConfiguration>;

pub(super) fn get_slots(configuration: &GroupConfiguration) -> &Arc<ShardSlots> {
    configuration.slots.as_ref().expect("a shard's configuration has slots")
}

pub(super) fn build_slot_set() -> SlotSet {
    SlotSet::from(0..=0)
}

fn build_handover_id(index: usize) -> HandoverId {
    build_id("handover", index, 0)
}

/// How far one side of a handover has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    ExportPending,
    Exporting,
    /// The source has blocked the slot, and sent the end marker.
    Blocked,
    /// The source knows that the target is ready.
    Releasing,
    ImportPending,
    Importing,
    /// The target has every key in its memory.
    Received,
    Ready,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Master {
    pub configuration: Configuration,
    /// The latest configuration of the other shard that it knows.
    pub peer_configuration: Configuration,
    pub slot_map: Shared<SlotAssignments>,
    /// It is in the state file, and stays there until it is decided or the term ends.
    pub proposal: Option<Shared<ShardSlots>>,
    /// The index of its handover, and the phase.
    pub job: Option<(usize, Phase)>,
    /// Its memory, which may be ahead of the other members'.
    pub keys: Keys,
}

impl Master {
    /// It knows of the other shard only `peer_configuration`, which may be outdated.
    pub fn start(configuration: Configuration, peer_configuration: Configuration, keys: Keys) -> Master {
        let slot_map = get_slots(&peer_configuration).assignments.clone().into();
        let mut master = Master {
            configuration: configuration.clone(),
            peer_configuration,
            slot_map,
            proposal: None,
            job: None,
            keys,
        };
        master.merge_configuration(&configuration);
        master
    }

    fn rules(&self) -> SlotRules<'_> {
        SlotRules { shard_id: self.configuration.group_id, slot_map: &self.slot_map }
    }

    pub fn phase(&self) -> Option<Phase> {
        self.job.map(|(_, phase)| phase)
    }

    pub fn has_slot(&self) -> bool {
        !self.rules().collect_served_slots(get_slots(&self.configuration)).is_empty()
    }

    pub fn is_blocked(&self) -> bool {
        matches!(self.phase(), Some(Phase::Blocked | Phase::Releasing))
    }

    pub fn merge_configuration(&mut self, configuration: &Configuration) {
        let mut slot_map = SlotAssignments::clone(&self.slot_map);
        if slot_map.merge(&get_slots(configuration).assignments) {
            self.slot_map = slot_map.into();
        }
        if configuration.supersedes(&self.peer_configuration) {
            self.peer_configuration = configuration.clone();
        }
    }

    pub fn apply_configuration(&mut self, configuration: Configuration) {
        self.merge_configuration(&configuration);
        self.proposal.take_if(|proposal| proposal.revision <= get_slots(&configuration).revision);
        self.configuration = configuration;
    }

    /// Takes every step that needs no message. `can_propose` is false until it has fenced its predecessor.
    pub fn advance(&mut self, can_propose: bool, mutation: Option<Mutation>) {
        let current = get_slots(&self.configuration).clone();
        if let Some((index, phase)) = self.job {
            let id = build_handover_id(index);
            let next_phase = match (phase, current.has_export(id) || current.has_import(id)) {
                (Phase::ExportPending, true) => Some(Phase::Exporting),
                (Phase::ImportPending, true) => {
                    self.keys = NO_KEYS;
                    Some(Phase::Importing)
                }
                (Phase::ExportPending | Phase::ImportPending, false) | (_, true) => Some(phase),
                (_, false) => None,
            };
            self.job = next_phase.map(|phase| (index, phase));
        }
        if !can_propose {
            return;
        }
        if !self.rules().collect_obsolete_slots(&current).is_empty() {
            self.keys = NO_KEYS;
        }
        if self.proposal.is_none() {
            let next = self.build_next_slots(&current, mutation);
            self.proposal =
                (next != *current).then(|| ShardSlots { revision: next.revision + 1, ..next }.into());
        }
    }

    fn build_next_slots(&self, current: &ShardSlots, mutation: Option<Mutation>) -> ShardSlots {
        let rules = self.rules();
        let mut next = current.clone();
        let job = self.job.map(|(index, phase)| (build_handover_id(index), phase));
        let is_job = |id: HandoverId| job.is_some_and(|(job_id, _)| job_id == id);
        rules.adopt_released_slots(&mut next);
        rules.drop_superseded_slots(&mut next);
        rules.end_aborted_imports(&mut next, |_| Some(&self.peer_configuration));
        next.exports.retain(|export| is_job(export.id));
        if mutation == Some(Mutation::TargetEndsImportByItself) {
            next.imports.retain(|import| is_job(import.id));
        }
        let peer_id = self.peer_configuration.group_id;
        match job {
            Some((id, Phase::ExportPending)) => {
                _ = rules.add_export(current, &mut next, id, &build_slot_set(), peer_id)
            }
            Some((id, Phase::Releasing)) => rules.release_export(current, &mut next, id),
            Some((id, Phase::ImportPending)) => _ = rules.add_import(&mut next, id, &self.peer_configuration),
            _ => {}
        }
        next
    }
}
