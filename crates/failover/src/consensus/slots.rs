//! The part of a configuration that only a cluster's shards have. The rules that change it are in `kvd-cluster`.

use std::collections::BTreeMap;

use kvd_slots::{LAST_SLOT, SlotRange, SlotSet};
use rangemap::RangeInclusiveMap;
use serde::{Deserialize, Serialize};

use crate::{ConfigurationVersion, Epoch, GroupId, HandoverId};

/// A shard's slots. They are decided with its members, so they are ordered with its failovers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShardSlots {
    /// Increases by one with each change.
    pub revision: u64,
    /// The slots that it owns, has given away or imports. No entry is ever removed, so that a master with an
    /// outdated view of the cluster cannot take a slot back.
    pub assignments: SlotAssignments,
    /// The unassigned slots that it takes once every other shard has confirmed that they are free.
    pub claims: SlotSet,
    /// The handovers that it may still release.
    pub exports: Vec<Handover>,
    /// The handovers whose keys it must keep.
    pub imports: Vec<Handover>,
    /// A replica has the keys of every imported slot once its stream has reached this offset.
    pub min_read_offset: u64,
    /// The epoch that clients see. No rule depends on it.
    pub config_epoch: u64,
    /// The group's epoch when `config_epoch` was set.
    pub base_epoch: Epoch,
}

impl ShardSlots {
    /// The slots of all imports.
    pub fn collect_imported_slots(&self) -> SlotSet {
        self.imports.iter().flat_map(|import| import.slots.ranges()).collect()
    }

    /// Whether the shard with `shard_id`, whose slots these are, owns or imports a slot.
    pub fn may_have_keys(&self, shard_id: GroupId) -> bool {
        !self.imports.is_empty() || !self.assignments.select_shard(shard_id).is_empty()
    }

    /// How many slot ranges it has in all, which determines its encoded size.
    pub fn count_ranges(&self) -> usize {
        let handover_slots = self.exports.iter().chain(&self.imports).map(|handover| &handover.slots);
        self.assignments.0.len() + handover_slots.chain([&self.claims]).flat_map(SlotSet::ranges).count()
    }

    /// Whether an export has `id`.
    pub fn has_export(&self, id: HandoverId) -> bool {
        self.exports.iter().any(|export| export.id == id)
    }

    /// Whether an import has `id`.
    pub fn has_import(&self, id: HandoverId) -> bool {
        self.imports.iter().any(|import| import.id == id)
    }
}

/// One side's entry for a move of slots between two shards.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Handover {
    /// It is the same on both sides.
    pub id: HandoverId,
    /// The slots to move.
    pub slots: SlotSet,
    /// The other side.
    pub peer_shard_id: GroupId,
    /// In an import: a version of the source's configuration that has the export.
    pub source_version: Option<ConfigurationVersion>,
}

/// The owner of a slot. Of two owners of one slot, the greater one is valid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SlotOwner {
    /// Increases whenever the slot changes its owner.
    pub version: u64,
    /// `None` if the slot is unassigned.
    pub shard_id: Option<GroupId>,
}

/// An owner for every slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(SlotOwner, SlotSet)>", into = "Vec<(SlotOwner, SlotSet)>")]
pub struct SlotAssignments(RangeInclusiveMap<u16, SlotOwner>);

impl Default for SlotAssignments {
    fn default() -> Self {
        Self(RangeInclusiveMap::from_iter([(0..=LAST_SLOT, SlotOwner::default())]))
    }
}

impl SlotAssignments {
    /// The maximal ranges with one owner, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = (SlotRange, SlotOwner)> {
        self.0.iter().map(|(range, owner)| (range.clone(), *owner))
    }

    /// The same, for the slots in `bounds`.
    pub fn iter_within(&self, bounds: &SlotRange) -> impl Iterator<Item = (SlotRange, SlotOwner)> + use<'_> {
        let (first, last) = (*bounds.start(), *bounds.end());
        let ranges = self.0.overlapping(first..=last);
        ranges.map(move |(range, owner)| (first.max(*range.start())..=last.min(*range.end()), *owner))
    }

    /// The same, for `slots`.
    pub fn iter_slots(&self, slots: &SlotSet) -> impl Iterator<Item = (SlotRange, SlotOwner)> {
        slots.ranges().flat_map(|range| self.iter_within(&range))
    }

    /// Each range with its owner here, and its owner in `other`.
    pub fn iter_pairs(&self, other: &Self) -> impl Iterator<Item = (SlotRange, SlotOwner, SlotOwner)> {
        self.iter().flat_map(|(range, owner)| {
            other.iter_within(&range).map(move |(range, other_owner)| (range, owner, other_owner))
        })
    }

    /// The slots whose owner satisfies `predicate`.
    pub fn select(&self, predicate: impl Fn(&SlotOwner) -> bool) -> SlotSet {
        self.iter().filter(|(_, owner)| predicate(owner)).map(|(range, _)| range).collect()
    }

    /// The slots of the shard `id`.
    pub fn select_shard(&self, id: GroupId) -> SlotSet {
        self.select(|owner| owner.shard_id == Some(id))
    }

    /// Sets the owner of `slots`.
    pub fn assign(&mut self, slots: &SlotSet, owner: SlotOwner) {
        self.0.extend(slots.ranges().map(|range| (range, owner)));
    }

    /// Gives `slots` to `shard_id`, each with the version after its version in `base`.
    pub fn assign_next_version(&mut self, slots: &SlotSet, shard_id: Option<GroupId>, base: &Self) {
        let to_next_owner =
            |owner: SlotOwner| SlotOwner { version: owner.version.saturating_add(1), shard_id };
        self.0.extend(base.iter_slots(slots).map(|(range, owner)| (range, to_next_owner(owner))));
    }

    /// Takes each owner of `other` that is greater. Returns whether there was one.
    pub fn merge(&mut self, other: &Self) -> bool {
        let mut updates = Vec::new();
        for (range, owner) in other.iter().filter(|(_, owner)| *owner != SlotOwner::default()) {
            let outdated = self.iter_within(&range).filter(|(_, existing)| *existing < owner);
            updates.extend(outdated.map(|(range, _)| (range, owner)));
        }
        let has_changed = !updates.is_empty();
        self.0.extend(updates);
        has_changed
    }
}

impl From<Vec<(SlotOwner, SlotSet)>> for SlotAssignments {
    fn from(entries: Vec<(SlotOwner, SlotSet)>) -> Self {
        let mut assignments = Self::default();
        entries.iter().for_each(|(owner, slots)| assignments.assign(slots, *owner));
        assignments
    }
}

/// Grouped by owner, so that even interleaved slots fit in a message.
impl From<SlotAssignments> for Vec<(SlotOwner, SlotSet)> {
    fn from(assignments: SlotAssignments) -> Self {
        let mut slots_by_owner: BTreeMap<SlotOwner, SlotSet> = BTreeMap::new();
        for (range, owner) in assignments.iter().filter(|(_, owner)| *owner != SlotOwner::default()) {
            slots_by_owner.entry(owner).or_default().insert(range);
        }
        slots_by_owner.into_iter().collect()
    }
}
