//! Visits a stream's allocations for defragmentation, one part at a time.

use super::StreamContents;
use crate::types::tree::Tree;
use crate::{CompactionStats, PartCursor};

impl StreamContents {
    /// The cursor's `group_number` is 0 for the stream's own trees, and then counts its groups from 1. Within a
    /// group, `consumer_number` does the same for the consumers.
    pub(super) fn compact_part(&mut self, cursor: &mut PartCursor, stats: &mut CompactionStats) -> bool {
        let PartCursor { part_index, group_number, consumer_number } = *cursor;
        let has_more_parts = if group_number == 0 {
            self.log.compact(part_index, stats)
                | self.groups.compact(part_index, stats)
                | self.producers.as_mut().is_some_and(|producers| producers.compact(part_index, stats))
        } else {
            let group = self.groups.get_mut_if_unshared(group_number - 1);
            group.is_some_and(|group| group.compact(consumer_number, part_index, stats))
        };
        let group = group_number.checked_sub(1).and_then(|rank| Tree::get(&self.groups, rank));
        *cursor = if has_more_parts {
            PartCursor { part_index: part_index + 1, ..*cursor }
        } else if group.is_some_and(|(_, group)| consumer_number < group.consumers().len()) {
            PartCursor { part_index: 0, group_number, consumer_number: consumer_number + 1 }
        } else {
            PartCursor { part_index: 0, group_number: group_number + 1, consumer_number: 0 }
        };
        cursor.group_number <= self.groups.len()
    }
}
