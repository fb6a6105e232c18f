//! The contents of a segment. It does no I/O.
//!
//! A segment is a sequence of frames. Each has its time in Unix microseconds (8 bytes), a flag (1 byte) and its
//! length (8 bytes), in little-endian order, and then complete units of the replication stream.

use std::collections::VecDeque;

use super::catalog::{Position, Segment};

/// Writes with one time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Frame<'a> {
    pub unix_micros: u64,
    /// The writes happened at any time since the frame before.
    pub is_time_imprecise: bool,
    pub units: &'a [u8],
}

/// Removes the first frame from `contents`. Returns `None` if that is incomplete.
pub(super) fn take_frame<'a>(contents: &mut &'a [u8]) -> Option<Frame<'a>> {
    let (time, remainder) = contents.split_first_chunk()?;
    let (flag, remainder) = remainder.split_first()?;
    let (len, remainder) = remainder.split_first_chunk()?;
    let (units, remainder) = remainder.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
    *contents = remainder;
    Some(Frame { unix_micros: u64::from_le_bytes(*time), is_time_imprecise: *flag != 0, units })
}

/// Collects frames into segments, and ends one wherever the replication id changes.
pub(super) struct SegmentBuilder {
    start: Position,
    /// The position after the last frame.
    pub end: Position,
    end_micros: u64,
    contents: Vec<u8>,
    /// Each later replication id, after the offset at which it begins.
    pub later_ids: VecDeque<(u64, String)>,
    pub complete_segments: Vec<(Segment, Vec<u8>)>,
}

impl SegmentBuilder {
    pub fn new(position: Position) -> Self {
        Self {
            start: position.clone(),
            end: position,
            end_micros: 0,
            contents: Vec::new(),
            later_ids: VecDeque::new(),
            complete_segments: Vec::new(),
        }
    }

    pub fn count_open_bytes(&self) -> usize {
        self.contents.len()
    }

    pub fn add_frame(&mut self, mut frame: Frame) {
        // An id is adopted only with a committed write, because the next master may not know one that has none.
        while !frame.units.is_empty() {
            while let Some((_, id)) = self.later_ids.pop_front_if(|(offset, _)| *offset <= self.end.offset) {
                self.close_segment();
                self.end.replication_id = id;
            }
            let max_len = self.later_ids.front().map_or(u64::MAX, |(offset, _)| offset - self.end.offset);
            let units;
            (units, frame.units) = frame.units.split_at((frame.units.len() as u64).min(max_len) as usize);
            self.contents.extend(frame.unix_micros.to_le_bytes());
            self.contents.push(frame.is_time_imprecise.into());
            self.contents.extend((units.len() as u64).to_le_bytes());
            self.contents.extend_from_slice(units);
            self.end.offset += units.len() as u64;
            self.end_micros = self.end_micros.max(frame.unix_micros);
        }
    }

    /// Moves the open segment to `complete_segments`, unless it is empty.
    pub fn close_segment(&mut self) {
        if !self.contents.is_empty() {
            let contents = std::mem::take(&mut self.contents);
            let start = std::mem::replace(&mut self.start, self.end.clone());
            let checksum = Segment::compute_checksum(&contents);
            let end_micros = std::mem::take(&mut self.end_micros);
            self.complete_segments
                .push((Segment { end_micros, start, end: self.end.clone(), checksum }, contents));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frame_is_split_where_the_id_changes_and_an_id_without_writes_is_skipped() {
        let mut builder = SegmentBuilder::new(Position { replication_id: "a".into(), offset: 10 });
        builder.later_ids = [(12, "b".into()), (12, "c".into()), (15, "d".into())].into();
        builder.add_frame(Frame { unix_micros: 7, is_time_imprecise: true, units: b"12345" });
        builder.close_segment();
        let describe = |(Segment { start, end, .. }, contents): &(Segment, Vec<u8>)| {
            let units = take_frame(&mut &contents[..]).unwrap().units.escape_ascii().to_string();
            format!("{}{} {}{} {units}", start.replication_id, start.offset, end.replication_id, end.offset)
        };
        assert_eq!(
            Vec::from_iter(builder.complete_segments.iter().map(describe)),
            ["a10 a12 12", "a12 c15 345"]
        );
    }
}
