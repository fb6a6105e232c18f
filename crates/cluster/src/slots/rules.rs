//! The safety rules of a handover, as pure functions of what a master knows.
//!
//! The source decides an export, and the target an import. Once the target has committed every key, the source
//! decides the release, which is the commit point. The target then serves, and decides that it owns the slots.

use kvd_failover::{GroupConfiguration, Handover, ShardSlots, SlotAssignments, SlotOwner};
use kvd_slots::{SlotRange, SlotSet};

use crate::{HandoverId, ShardId};

/// What a master knows, besides its own shard's configuration.
#[derive(Clone, Copy, Debug)]
pub struct SlotRules<'a> {
    /// Its shard.
    pub shard_id: ShardId,
    /// The highest version of each slot in every configuration that it has seen, including its own and any that
    /// is passed to these functions.
    pub slot_map: &'a SlotAssignments,
}

impl SlotRules<'_> {
    /// The slots that its configuration owns, and of which no later version is known.
    pub fn collect_owned_slots(&self, own: &ShardSlots) -> SlotSet {
        let own_ranges = own.assignments.iter().filter(|(_, owner)| owner.shard_id == Some(self.shard_id));
        let current_ranges = own_ranges.flat_map(|(range, owner)| {
            self.slot_map.iter_within(&range).filter(move |(_, latest)| *latest == owner)
        });
        current_ranges.map(|(range, _)| range).collect()
    }

    /// The slots that the master serves. The source's release is enough to serve an import.
    pub fn collect_served_slots(&self, own: &ShardSlots) -> SlotSet {
        let released_slots =
            own.collect_imported_slots().intersection(&self.slot_map.select_shard(self.shard_id));
        self.collect_owned_slots(own).union(&released_slots)
    }

    /// The slots whose keys the master removes: those that it has released, or whose import has been aborted.
    pub fn collect_obsolete_slots(&self, own: &ShardSlots) -> SlotSet {
        let slots = own.assignments.select(|owner| owner.shard_id.is_some_and(|id| id != self.shard_id));
        slots.difference(&own.collect_imported_slots()).difference(&self.slot_map.select_shard(self.shard_id))
    }

    /// Takes the slots that were released to this shard. Returns whether there are any.
    pub fn adopt_released_slots(&self, next: &mut ShardSlots) -> bool {
        let is_released = |(_, latest, own): &(SlotRange, SlotOwner, SlotOwner)| {
            latest.shard_id == Some(self.shard_id) && latest.version > own.version
        };
        let own_ranges = self.slot_map.iter().filter(|(_, latest)| latest.shard_id == Some(self.shard_id));
        let pairs = own_ranges.flat_map(|(range, latest)| {
            next.assignments.iter_within(&range).map(move |(range, own)| (range, latest, own))
        });
        let released_ranges = Vec::from_iter(pairs.filter(is_released));
        for (range, latest, _) in &released_ranges {
            let slots = SlotSet::from(range.clone());
            next.assignments.assign(&slots, *latest);
            next.imports.retain(|import| !import.slots.intersects(&slots));
        }
        !released_ranges.is_empty()
    }

    /// Unassigns the slots that another shard has in a later version without a release in this configuration, as
    /// after a forced promotion. Their keys are kept. Returns those slots.
    pub fn drop_superseded_slots(&self, next: &mut ShardSlots) -> SlotSet {
        let slots = next
            .assignments
            .select_shard(self.shard_id)
            .difference(&self.slot_map.select_shard(self.shard_id));
        for (range, latest) in self.slot_map.iter_slots(&slots) {
            next.assignments.assign(&range.into(), SlotOwner { shard_id: None, ..latest });
        }
        slots
    }

    /// Makes the slots unassigned that only a nodes.conf gives to this shard, as after a forced promotion from an
    /// older configuration. No shard would serve or claim them. An owner in any configuration still prevails.
    pub fn unassign_unconfirmed_slots(&self, next: &mut ShardSlots) {
        let unconfirmed_owner = SlotOwner { version: 0, shard_id: Some(self.shard_id) };
        let slots = self.slot_map.select(|owner| *owner == unconfirmed_owner);
        next.assignments.assign(&slots, SlotOwner { version: 1, shard_id: None });
    }

    /// Ends each import that its source has aborted. `get_source` returns the latest known configuration of a shard.
    /// Call [`SlotRules::adopt_released_slots`] first.
    pub fn end_aborted_imports<'b>(
        &self,
        next: &mut ShardSlots,
        get_source: impl Fn(ShardId) -> Option<&'b GroupConfiguration>,
    ) {
        next.imports.retain(|import| {
            get_source(import.peer_shard_id).is_none_or(|source| {
                Some(source.version) <= import.source_version
                    || source.slots.as_ref().is_none_or(|slots| slots.has_export(import.id))
            })
        });
    }

    /// Ends each import whose source has no node left. Its release may still become known, so the keys are kept.
    pub fn end_orphaned_imports(&self, next: &mut ShardSlots, is_removed: impl Fn(ShardId) -> bool) {
        for import in next.imports.extract_if(.., |import| is_removed(import.peer_shard_id)) {
            for (range, owner) in Vec::from_iter(next.assignments.iter_slots(&import.slots)) {
                next.assignments.assign(&range.into(), SlotOwner { shard_id: None, ..owner });
            }
        }
    }

    /// Adds an export. Returns false unless `current` owns the slots, and they are in no other export.
    pub fn add_export(
        &self,
        current: &ShardSlots,
        next: &mut ShardSlots,
        id: HandoverId,
        slots: &SlotSet,
        target_id: ShardId,
    ) -> bool {
        let is_allowed = slots.difference(&self.collect_owned_slots(current)).is_empty()
            && next.exports.iter().all(|export| !export.slots.intersects(slots))
            && slots.difference(&next.assignments.select_shard(self.shard_id)).is_empty();
        if is_allowed {
            next.exports.push(Handover {
                id,
                slots: slots.clone(),
                peer_shard_id: target_id,
                source_version: None,
            });
        }
        is_allowed
    }

    /// Adds the import of the export `id` in `source`, which is the latest known configuration of that shard.
    /// Returns false unless that shard owns the slots, and they are in no other import.
    pub fn add_import(&self, next: &mut ShardSlots, id: HandoverId, source: &GroupConfiguration) -> bool {
        let mut exports = source.slots.iter().flat_map(|slots| &slots.exports);
        let Some(export) = exports.find(|export| export.id == id && export.peer_shard_id == self.shard_id)
        else {
            return false;
        };
        let is_allowed = !next.collect_imported_slots().intersects(&export.slots)
            && self
                .slot_map
                .iter_slots(&export.slots)
                .all(|(_, owner)| owner.shard_id == Some(source.group_id));
        if is_allowed {
            // A later master may know an older slot map, in which this shard owns the slots.
            for (range, owner) in self.slot_map.iter_slots(&export.slots) {
                next.assignments.assign(&range.into(), owner);
            }
            let source_version = Some(source.version);
            next.imports.push(Handover { peer_shard_id: source.group_id, source_version, ..export.clone() });
        }
        is_allowed
    }

    /// Ends the export `id`, and gives its slots to the target unless this shard has lost one of them. The slots
    /// must be blocked, and the target ready.
    pub fn release_export(&self, current: &ShardSlots, next: &mut ShardSlots, id: HandoverId) {
        for export in next.exports.extract_if(.., |export| export.id == id) {
            if export.slots.difference(&self.collect_owned_slots(current)).is_empty() {
                next.assignments.assign_next_version(
                    &export.slots,
                    Some(export.peer_shard_id),
                    self.slot_map,
                );
            }
        }
    }
}
