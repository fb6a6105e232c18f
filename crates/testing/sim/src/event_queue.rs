//! Events in the order of their times, and in the order of insertion if those are equal.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use kvd_failover::Time;

pub(crate) struct EventQueue<T> {
    /// The time, the sequence number and the index into `entries` of each event.
    heap: BinaryHeap<Reverse<(Time, u32, u32)>>,
    entries: Vec<Option<T>>,
    free_indexes: Vec<u32>,
    push_count: u32,
}

impl<T> Default for EventQueue<T> {
    fn default() -> Self {
        EventQueue { heap: BinaryHeap::new(), entries: Vec::new(), free_indexes: Vec::new(), push_count: 0 }
    }
}

impl<T> EventQueue<T> {
    /// `Time::MAX` if the queue is empty.
    pub fn get_next_time(&self) -> Time {
        self.heap.peek().map_or(Time::MAX, |Reverse((time, ..))| *time)
    }

    pub fn push(&mut self, time: Time, entry: T) {
        let index = self.free_indexes.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() as u32 - 1
        });
        self.entries[index as usize] = Some(entry);
        self.push_count += 1;
        self.heap.push(Reverse((time, self.push_count, index)));
    }

    pub fn pop(&mut self) -> Option<T> {
        let Reverse((.., index)) = self.heap.pop()?;
        self.free_indexes.push(index);
        self.entries[index as usize].take()
    }
}
