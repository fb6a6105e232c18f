//! A set of slots, stored as ranges.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use rangemap::RangeInclusiveSet;
use serde::{Deserialize, Serialize};

use crate::{LAST_SLOT, Slot};

/// Consecutive slots. It must not be empty, or end after [`LAST_SLOT`].
pub type SlotRange = RangeInclusive<Slot>;

/// A set of slots. Its text form is that of `CLUSTER NODES`: `0-5 7 9-12`.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SlotSet(RangeInclusiveSet<Slot>);

/// The text is neither a slot nor a range of slots.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a slot from 0 to {LAST_SLOT}, or an ascending range of them")]
pub struct InvalidSlotRange(String);

impl SlotSet {
    /// The set of all slots.
    pub fn all() -> Self {
        Self::from(0..=LAST_SLOT)
    }

    /// The number of slots.
    pub fn len(&self) -> usize {
        self.ranges().map(|range| range.len()).sum()
    }

    /// Whether it has no slot.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it has `slot`.
    pub fn contains(&self, slot: Slot) -> bool {
        self.0.contains(&slot)
    }

    /// The lowest slot.
    pub fn first(&self) -> Option<Slot> {
        self.0.first().map(|range| *range.start())
    }

    /// The maximal ranges, in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = SlotRange> {
        self.0.iter().cloned()
    }

    /// The slots, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        self.ranges().flatten()
    }

    /// Adds the slots of `range`.
    pub fn insert(&mut self, range: SlotRange) {
        self.0.insert(range);
    }

    /// The slots that are in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    /// The slots that are in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        // The library scans both sets, which is quadratic for a caller that intersects each range with a large set.
        let (smaller, larger) = if self.0.len() <= other.0.len() { (self, other) } else { (other, self) };
        let iter_overlaps = |bounds: SlotRange| {
            let (first, last) = (*bounds.start(), *bounds.end());
            larger.0.overlapping(bounds).map(move |range| first.max(*range.start())..=last.min(*range.end()))
        };
        smaller.ranges().flat_map(iter_overlaps).collect()
    }

    /// The slots that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        let mut result = self.clone();
        other.ranges().for_each(|range| result.0.remove(range));
        result
    }

    /// Whether a slot is in both sets.
    pub fn intersects(&self, other: &Self) -> bool {
        other.ranges().any(|range| self.0.overlaps(&range))
    }
}

impl From<SlotRange> for SlotSet {
    fn from(range: SlotRange) -> Self {
        Self::from_iter([range])
    }
}

impl FromIterator<SlotRange> for SlotSet {
    fn from_iter<I: IntoIterator<Item = SlotRange>>(ranges: I) -> Self {
        Self(ranges.into_iter().collect())
    }
}

impl FromIterator<Slot> for SlotSet {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        // Inserting a run of consecutive slots costs as much as inserting one slot.
        let slots = Vec::from_iter(slots);
        let runs = slots.chunk_by(|&slot, &next_slot| slot + 1 == next_slot);
        runs.map(|run| run[0]..=run[run.len() - 1]).collect()
    }
}

impl FromStr for SlotSet {
    type Err = InvalidSlotRange;

    /// Accepts spaces or commas between the ranges.
    fn from_str(text: &str) -> Result<Self, InvalidSlotRange> {
        let parse_range = |word: &str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            let (first, last): (Slot, Slot) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last && last <= LAST_SLOT).then_some(first..=last)
        };
        let words = text.split([' ', ',']).filter(|word| !word.is_empty());
        words.map(|word| parse_range(word).ok_or_else(|| InvalidSlotRange(word.into()))).collect()
    }
}

impl TryFrom<String> for SlotSet {
    type Error = InvalidSlotRange;

    fn try_from(text: String) -> Result<Self, InvalidSlotRange> {
        text.parse()
    }
}

impl From<SlotSet> for String {
    fn from(slots: SlotSet) -> String {
        slots.to_string()
    }
}

impl fmt::Display for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, range) in self.ranges().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { " " }, range.start())?;
            if range.start() != range.end() {
                write!(f, "-{}", range.end())?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_form_merges_ranges_and_rejects_invalid_ones() {
        let slots: SlotSet = "7 0-3,4-5 16383".parse().unwrap();
        assert_eq!((slots.to_string().as_str(), slots.len()), ("0-5 7 16383", 8));
        assert_eq!(slots.difference(&(2..=7).into()).to_string(), "0-1 16383");
        assert_eq!(slots.intersection(&(2..=7).into()).to_string(), "2-5 7");
        assert_eq!(
            "1 3-9 11-16383".parse::<SlotSet>().unwrap().intersection(&slots).to_string(),
            "1 3-5 7 16383"
        );
        assert_eq!(SlotSet::from_iter([7, 8, 9, 1, 3, 2, 8]).to_string(), "1-3 7-9");
        for text in ["16384", "5-4", "1-", "-1", "x"] {
            assert_eq!(text.parse::<SlotSet>(), Err(InvalidSlotRange(text.into())));
        }
    }
}
