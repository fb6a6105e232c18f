//! Removals that take into account which groups still refer to an entry.

use smallvec::SmallVec;

use super::sorted_map::SortedMap;
use super::{ConsumerGroup, Id, Name, Retention, Stream};

fn is_referenced_by(groups: &SortedMap<Name, ConsumerGroup>, id: Id) -> bool {
    groups.iter().any(|(_, group)| group.last_id < id || group.get_pending(id).is_some())
}

impl Stream {
    /// Whether any group has yet to read the entry `id`, or to acknowledge it.
    pub fn is_referenced(&self, id: Id) -> bool {
        is_referenced_by(&self.contents().groups, id)
    }

    /// Removes `id` from all pending lists, and calls `on_removed` with the name of each group that had it.
    pub fn remove_references(&mut self, id: Id, mut on_removed: impl FnMut(Name)) {
        let groups = self.contents().groups.iter();
        let names: SmallVec<Name, 4> = groups
            .filter(|(_, group)| group.get_pending(id).is_some())
            .map(|(name, _)| name.clone())
            .collect();
        for name in names {
            self.update_group(&name, |_, group| group.acknowledge(id));
            on_removed(name);
        }
    }

    /// Removes up to `max_count` of the entries that `retention` excludes, and returns their IDs in ascending
    /// order. With `retains_referenced`, it skips the entries for which [`Stream::is_referenced`] holds.
    pub fn trim_listing_ids(
        &mut self,
        retention: Retention,
        max_count: usize,
        retains_referenced: bool,
    ) -> Vec<Id> {
        let contents = self.contents_mut();
        let groups = &contents.groups;
        // Some group has yet to read each later entry, so the trim need not examine them.
        let last_read_ids = groups.iter().filter(|_| retains_referenced).map(|(_, group)| group.last_id);
        let mut removed_ids = Vec::new();
        contents.log.trim_matching(retention, last_read_ids.min().unwrap_or(Id::MAX), max_count, |id| {
            let should_remove = !(retains_referenced && is_referenced_by(groups, id));
            removed_ids.extend(should_remove.then_some(id));
            should_remove
        });
        removed_ids
    }
}
