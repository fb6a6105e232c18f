//! The history of client operations, and its linearizability check.
#![allow(dead_code, reason = "each test target uses its own part")]

use std::collections::{BTreeMap, BTreeSet};

/// Microseconds since the workload began.
pub type Time = u64;

/// The end of a write whose outcome is unknown: it may take effect at any later time, or not at all.
pub const UNKNOWN_END: Time = Time::MAX;
/// The value of a register before its first write.
pub const INITIAL_VALUE: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub start: Time,
    pub end: Time,
}

#[derive(Clone, Debug, Default)]
pub struct Register {
    /// Keyed by value, which is unique. Rejected writes are omitted.
    pub writes: BTreeMap<u64, Interval>,
    pub reads: Vec<(u64, Interval)>,
}

/// The time range of a write and the reads of its value. In any linearization they are contiguous, with the
/// write first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Zone {
    value: u64,
    min_end: Time,
    max_start: Time,
}

/// Why no correct server could have produced a history.
#[derive(Debug, PartialEq)]
pub enum Violation {
    /// `read` returned `value` before any write of it had started.
    ReadBeforeWrite {
        value: u64,
        read: Interval,
    },
    /// Each of the two values must precede the other.
    ConflictingOrder(Zone, Zone),
    LockHeldTwice(Interval, Interval),
}

impl Register {
    /// Checks linearizability exactly. With unique values this needs no search: a linearization exists unless
    /// a read ends before its write starts, or two zones must each precede the other.
    pub fn check_linearizability(&self) -> Result<(), Violation> {
        let writes = self.writes.iter().chain([(&INITIAL_VALUE, &Interval { start: 0, end: 0 })]);
        let mut zones: BTreeMap<_, _> = writes
            .map(|(&value, write)| (value, Zone { value, min_end: write.end, max_start: write.start }))
            .collect();
        for (value, read) in &self.reads {
            let is_early = self.writes.get(value).is_some_and(|write| read.end < write.start);
            let Some(zone) = zones.get_mut(value).filter(|_| !is_early) else {
                return Err(Violation::ReadBeforeWrite { value: *value, read: *read });
            };
            zone.min_end = zone.min_end.min(read.end);
            zone.max_start = zone.max_start.max(read.start);
        }

        // All operations of a backward zone can be linearized at one instant, so two such zones never
        // conflict.
        let (mut forward_zones, backward_zones): (Vec<_>, Vec<_>) =
            zones.into_values().partition(|zone| zone.min_end < zone.max_start);
        forward_zones.sort_by_key(|zone| zone.min_end);
        let adjacent_pairs =
            forward_zones.array_windows().map(|&[earlier_zone, later_zone]| (earlier_zone, later_zone));
        let enclosing_pairs = backward_zones.into_iter().filter_map(|zone| {
            let predecessor_count =
                forward_zones.partition_point(|other_zone| other_zone.min_end < zone.max_start);
            Some((*forward_zones[..predecessor_count].last()?, zone))
        });
        match adjacent_pairs
            .chain(enclosing_pairs)
            .find(|(first_zone, second_zone)| second_zone.min_end < first_zone.max_start)
        {
            Some((first_zone, second_zone)) => Err(Violation::ConflictingOrder(first_zone, second_zone)),
            None => Ok(()),
        }
    }
}

#[derive(Debug, Default)]
pub struct History {
    pub registers: [Register; 4],
    /// Each interval runs from the reply that granted the lock until its holder released it.
    pub lock_holds: Vec<Interval>,
    /// Acknowledged additions to a set. Unlike a register, a set reveals a lost write at any later read.
    pub set_additions: BTreeSet<u64>,
}

impl History {
    /// Returns the index of the first register that is not linearizable, with its violation.
    pub fn check_registers(&self) -> Result<(), (usize, Violation)> {
        let mut registers = self.registers.iter().enumerate();
        registers.try_for_each(|(index, register)| {
            register.check_linearizability().map_err(|violation| (index, violation))
        })
    }

    pub fn check_lock(&self) -> Result<(), Violation> {
        let mut lock_holds = self.lock_holds.clone();
        lock_holds.sort_by_key(|hold| (hold.start, hold.end));
        match lock_holds.windows(2).find(|pair| pair[1].start < pair[0].end) {
            Some(pair) => Err(Violation::LockHeldTwice(pair[0], pair[1])),
            None => Ok(()),
        }
    }

    /// The counts of acknowledged writes, reads, grants and additions.
    pub fn count_operations(&self) -> [usize; 4] {
        let writes = self.registers.iter().flat_map(|register| register.writes.values());
        let read_count = self.registers.iter().map(|register| register.reads.len()).sum();
        [
            writes.filter(|write| write.end != UNKNOWN_END).count(),
            read_count,
            self.lock_holds.len(),
            self.set_additions.len(),
        ]
    }
}
