//! Turns the positions and units of an AOF into the points at which a restore can stop. It does no I/O.
//!
//! A unit is a command or a transaction. The units that share a stamp get consecutive nanoseconds, so that each has
//! a time of its own.

use kvd_storage::aof::{Stamp, StreamPosition, WriteTime};

use super::time::{CoveredRange, Moment, NANOS_PER_SECOND, UnixNanos};

/// How much to replay: a generation's files up to `file_index`, and this many command bytes of that file.
#[derive(Debug, Clone, Copy, Default)]
pub struct Location {
    pub generation_index: usize,
    pub file_index: usize,
    pub command_bytes: u64,
}

/// The data between two units.
#[derive(Debug, Clone, Copy, Default)]
pub struct Point {
    pub location: Location,
    pub offset: u64,
    /// Points with the same number and offset have the same data.
    pub stream_number: u64,
    /// The first and the last time at which this was the data.
    pub times: Option<[UnixNanos; 2]>,
    /// False at the end of a range.
    pub has_next_unit: bool,
    pub next_unit_time: Option<UnixNanos>,
    /// The previous unit's time is rounded down, so it may have run at any time before this one.
    pub imprecise_until: Option<UnixNanos>,
    pub is_replica: bool,
}

/// Where a position is in the files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PositionKind {
    /// The first of a generation. `is_reached` means that the previous generation has the stream up to it.
    GenerationStart {
        is_reached: bool,
    },
    /// The first of a later incremental file.
    FileStart,
    Other,
}

pub struct Timeline<F> {
    visit_point: F,
    /// The point after the last unit, without its times.
    cursor: Point,
    /// The first time at which the cursor's data is known to be current.
    earliest_time: Option<UnixNanos>,
    /// Whether the cursor is a point that has not been visited.
    is_pending: bool,
    /// `None` while offsets only count command bytes, because the files have no position.
    replication_id: Option<String>,
    /// The last stamp, and the last time that was derived from it.
    last_times: Option<[UnixNanos; 2]>,
    /// A replica received the units before this offset late.
    catch_up_offset: u64,
    /// A later sync has dropped the current file's units from this offset on.
    pub dropped_from: Option<u64>,
    open_range: Option<CoveredRange>,
    ranges: Vec<CoveredRange>,
}

impl<F: FnMut(&Point)> Timeline<F> {
    pub fn new(visit_point: F) -> Self {
        Self {
            visit_point,
            cursor: Point::default(),
            earliest_time: None,
            is_pending: false,
            replication_id: None,
            last_times: None,
            catch_up_offset: 0,
            dropped_from: None,
            open_range: None,
            ranges: Vec::new(),
        }
    }

    pub fn get_offset(&self) -> u64 {
        self.cursor.offset
    }

    pub fn has_same_id(&self, position: &StreamPosition) -> bool {
        self.replication_id.as_ref() == Some(&position.replication_id)
    }

    pub fn is_at(&self, position: &StreamPosition) -> bool {
        self.cursor.offset == position.offset && self.has_same_id(position)
    }

    /// Whether the next unit was dropped.
    pub fn is_dropped(&self) -> bool {
        self.dropped_from.is_some_and(|offset| self.cursor.offset >= offset)
    }

    /// Call it for commands that another program has appended.
    pub fn clear_replication_id(&mut self) {
        self.replication_id = None;
    }

    fn assign_time(&mut self, time: WriteTime) -> UnixNanos {
        let stamp = UnixNanos(match time {
            WriteTime::Micros(micros) => micros.saturating_mul(1000),
            WriteTime::Seconds(seconds) => seconds.saturating_mul(NANOS_PER_SECOND),
        });
        let assigned_time = match self.last_times {
            Some([last_stamp, last_time]) if (last_stamp..=last_time).contains(&stamp) => {
                last_time.add_nanos(1)
            }
            _ => stamp,
        };
        self.last_times = Some([stamp, assigned_time]);
        assigned_time
    }

    /// Makes the cursor the point that follows an event with the stamp `time`, and the time `assigned_time`.
    fn begin_point(&mut self, time: Option<WriteTime>, assigned_time: Option<UnixNanos>) {
        self.is_pending = self.dropped_from.is_none_or(|offset| self.cursor.offset <= offset);
        self.earliest_time = assigned_time
            .filter(|_| self.cursor.offset >= self.catch_up_offset)
            .map(|time| time.add_nanos(1));
        self.cursor.imprecise_until = match time {
            Some(WriteTime::Seconds(seconds)) => {
                Some(UnixNanos(seconds.saturating_add(1).saturating_mul(NANOS_PER_SECOND)))
            }
            _ => None,
        };
    }

    /// Extends the open range to the cursor, which is current until `last_time`, and returns the cursor.
    fn extend_range(&mut self, last_time: Option<UnixNanos>) -> Point {
        let times = self.earliest_time.zip(last_time).map(<[_; 2]>::from);
        let [start, end] =
            [0, 1].map(|index| Moment { time: times.map(|times| times[index]), offset: self.cursor.offset });
        self.ranges.extend(self.open_range.take_if(|range| range.end.time.is_some() != times.is_some()));
        self.open_range.get_or_insert(CoveredRange { start, end }).end = end;
        Point { times, ..self.cursor }
    }

    /// Call it where the history is interrupted.
    pub fn end_range(&mut self) {
        if std::mem::take(&mut self.is_pending) {
            let point = self.extend_range(self.earliest_time);
            (self.visit_point)(&point);
        }
        self.ranges.extend(self.open_range.take());
    }

    /// Starts a generation that has no position. Its offsets count from 0.
    pub fn handle_base(&mut self, base_time: Option<WriteTime>, location: Location) {
        self.end_range();
        self.cursor = Point { location, stream_number: self.cursor.stream_number + 1, ..Point::default() };
        (self.replication_id, self.last_times, self.catch_up_offset) = (None, None, 0);
        let assigned_time = base_time.map(|time| self.assign_time(time));
        self.begin_point(base_time, assigned_time);
    }

    /// `default_time` is used if the position has no stamp.
    pub fn handle_position(
        &mut self,
        (position, stamp): (&StreamPosition, Option<Stamp>),
        kind: PositionKind,
        default_time: Option<WriteTime>,
        location: Location,
    ) {
        let time = stamp.map(|stamp| WriteTime::Micros(stamp.unix_micros)).or(default_time);
        let stamp = stamp.unwrap_or_default();
        let is_data_replaced = position.offset != self.cursor.offset
            || kind == PositionKind::GenerationStart { is_reached: false }
            || kind != PositionKind::Other && stamp.follows_gap;
        let is_gap = is_data_replaced || stamp.follows_gap;
        if is_gap {
            // A range without units adds nothing to one that starts with the same data.
            self.is_pending &= is_data_replaced || self.open_range.is_some();
            self.end_range();
        }
        let is_same_stream = self.has_same_id(position) || stamp.dropped_from.is_some();
        self.cursor.stream_number += u64::from(is_data_replaced && !is_same_stream);
        (self.cursor.location, self.cursor.offset) = (location, position.offset);
        self.cursor.is_replica = stamp.is_replica;
        self.replication_id = Some(position.replication_id.clone());
        self.catch_up_offset = stamp.master_offset.unwrap_or(0);
        // A generation's times must not change when an earlier one is removed.
        self.last_times.take_if(|_| kind != PositionKind::Other);
        let assigned_time = time.map(|time| self.assign_time(time));
        if is_gap {
            self.begin_point(time, assigned_time);
        }
    }

    /// Visits the point before a unit with the stamp `time`, and returns the unit's own time.
    pub fn begin_unit(&mut self, time: Option<WriteTime>) -> Option<UnixNanos> {
        let unit_time = time.map(|time| self.assign_time(time));
        if self.is_dropped() {
            self.end_range();
            return unit_time;
        }
        let last_time = unit_time.filter(|_| self.cursor.offset >= self.catch_up_offset);
        if self.earliest_time.is_some() && last_time < self.earliest_time {
            // The clock has stepped back, or the unit has no time.
            self.end_range();
            (self.earliest_time, self.cursor.imprecise_until) = (None, None);
        }
        self.earliest_time = self.earliest_time.or(last_time);
        let point = Point { has_next_unit: true, next_unit_time: unit_time, ..self.extend_range(last_time) };
        (self.visit_point)(&point);
        self.is_pending = false;
        unit_time
    }

    /// `time` is what [`Self::begin_unit`] has received, and `unit_time` what it has returned.
    pub fn end_unit(
        &mut self,
        time: Option<WriteTime>,
        unit_time: Option<UnixNanos>,
        len: u64,
        location: Location,
    ) {
        self.cursor.offset = self.cursor.offset.saturating_add(len);
        self.cursor.location = location;
        self.begin_point(time, unit_time);
    }

    pub fn finish(mut self) -> Vec<CoveredRange> {
        self.end_range();
        self.ranges
    }
}
