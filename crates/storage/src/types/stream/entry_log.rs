//! A stream's entries, and its counters of added and deleted entries.

use std::ops::{Range, RangeInclusive};

use smallvec::SmallVec;

use super::node::{FieldNames, Node, Record};
use super::{Id, estimate_sum};
use crate::CompactionStats;
use crate::memory::pool_arc::PoolArc;
use crate::types::EncodingLimits;
use crate::types::packed;
use crate::types::tree::Tree;

/// The typical size of the varints that precede an entry's fields.
const ENTRY_HEADER_LEN: usize = 3;

/// A node shrinks when a removal leaves it less full than this. The tail needs room to grow.
const MIN_SEALED_LOAD_PERCENT: usize = 75;
const MIN_TAIL_LOAD_PERCENT: usize = 25;

/// The entries that a trim retains.
#[derive(Debug, Clone, Copy)]
pub enum Retention {
    /// This many of the newest entries (`MAXLEN`).
    MaxLen(usize),
    /// The entries with this ID or a greater one (`MINID`).
    MinId(Id),
}

/// Holds exactly one node.
type SealedNode = PoolArc<Node>;

/// An iterator that owns the nodes of a log.
#[derive(Default)]
pub(crate) struct Nodes {
    sealed: Tree<Id, SealedNode>,
    tail: Option<Node>,
}

impl Iterator for Nodes {
    type Item = Node;

    fn next(&mut self) -> Option<Node> {
        self.sealed.remove_at(0).map(|(_, node)| node[0].clone()).or_else(|| self.tail.take())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.sealed.len() + usize::from(self.tail.is_some());
        (len, Some(len))
    }
}

impl ExactSizeIterator for Nodes {}

/// The entries of a stream, in ID order.
#[derive(Clone, Default)]
pub struct EntryLog {
    /// Full nodes, by their base ID. No node is empty.
    sealed: Tree<Id, SealedNode>,
    /// The node that new entries are appended to.
    tail: Option<Node>,
    len: usize,
    first_id: Id,
    /// No entry has a greater ID, and every new entry must.
    pub last_id: Id,
    /// The greatest ID that [`EntryLog::remove`] deleted, or zero.
    pub max_deleted_id: Id,
    /// The number of entries ever added.
    pub entries_added: u64,
}

impl EntryLog {
    /// The number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no entries.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The ID of the first entry, or zero.
    #[inline]
    pub fn first_id(&self) -> Id {
        self.first_id
    }

    /// The number of nodes.
    pub fn node_count(&self) -> usize {
        self.sealed.len() + usize::from(self.tail.is_some())
    }

    /// Appends an entry with at least one field. Panics unless `id` is greater than [`EntryLog::last_id`].
    #[inline]
    pub fn append<'a>(
        &mut self,
        id: Id,
        fields: impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone,
        limits: &EncodingLimits,
    ) {
        let names = fields.clone().map(|field| field.0);
        let values = fields.clone().map(|field| field.1);
        let values_size = values.clone().map(packed::encoded_len).sum();
        let shared_names =
            self.tail.as_ref().map(Node::names).filter(|shared_names| shared_names.iter().eq(names.clone()));
        let names_size =
            if shared_names.is_some() { 0 } else { names.clone().map(packed::encoded_len).sum() };
        if !self.has_capacity(id, names_size + values_size, limits) {
            let names = shared_names.cloned().unwrap_or_else(|| {
                let mut bytes = Vec::with_capacity(names_size);
                names.for_each(|name| packed::push(&mut bytes, name));
                FieldNames::new(&bytes)
            });
            self.begin_node(id, names, values_size);
        } else if shared_names.is_none() {
            let items = fields.clone().flat_map(|(name, value)| [name, value]);
            return self.push(id, fields.len(), names_size + values_size, items);
        }
        self.push(id, 0, values_size, values);
    }

    /// Like [`EntryLog::append`], with packed `values`. Its cost does not depend on `names`.
    pub(crate) fn append_values(
        &mut self,
        id: Id,
        names: &FieldNames,
        values: &[u8],
        limits: &EncodingLimits,
    ) {
        if !self.has_capacity(id, values.len(), limits)
            || !self.tail.iter().all(|tail| tail.names().ptr_eq(names))
        {
            self.begin_node(id, names.clone(), values.len());
        }
        self.push(id, 0, values.len(), packed::Items::new(values));
    }

    #[inline]
    fn has_capacity(&self, id: Id, size: usize, limits: &EncodingLimits) -> bool {
        let is_within = |value, max_value| value <= max_value || max_value == 0;
        self.tail.as_ref().is_some_and(|tail| {
            let bytes = tail.size() + ENTRY_HEADER_LEN + size;
            is_within(tail.added_count() + 1, limits.max_stream_node_entries)
                && is_within(bytes, limits.max_stream_node_bytes)
                && bytes <= Node::MAX_BYTES
                && tail.can_encode(id)
        })
    }

    #[cold]
    fn begin_node(&mut self, base: Id, names: FieldNames, size: usize) {
        // Size the new node like the previous one, which it will probably resemble.
        let (entry_count, bytes) =
            self.tail.as_ref().map_or((0, 0), |tail| (tail.added_count(), tail.size()));
        self.seal_tail();
        self.tail = Some(Node::new(base, names, entry_count, bytes.max(ENTRY_HEADER_LEN + size)));
    }

    fn seal_tail(&mut self) {
        if let Some(mut node) = self.tail.take() {
            node.shrink();
            self.sealed.push(node.base(), SealedNode::from_fn(1, |_| node.clone()));
        }
    }

    #[inline]
    fn push<'a>(
        &mut self,
        id: Id,
        inline_field_count: usize,
        size: usize,
        items: impl Iterator<Item = &'a [u8]>,
    ) {
        assert!(id > self.last_id, "id must be greater than last_id");
        let tail = self.tail.as_mut().expect("the caller created a tail node");
        tail.push(id, inline_field_count, size, items);
        if tail.size() > Node::MAX_BYTES {
            self.seal_tail();
        }
        if self.len == 0 {
            self.first_id = id;
        }
        self.len += 1;
        self.last_id = id;
        self.entries_added = self.entries_added.wrapping_add(1);
    }

    /// The index of the node that would hold `id`. The tail follows the sealed nodes.
    #[inline]
    fn find_node_index(&self, id: Id) -> usize {
        match &self.tail {
            Some(tail) if tail.base() <= id => self.sealed.len(),
            _ if id <= self.first_id => 0,
            _ => self.sealed.find_rank(|base| *base <= id).saturating_sub(1),
        }
    }

    #[inline]
    fn get_node(&self, index: usize) -> Option<&Node> {
        if index == self.sealed.len() { self.tail.as_ref() } else { Some(&self.sealed.get(index)?.1[0]) }
    }

    #[inline]
    pub(crate) fn nodes(&self, indexes: Range<usize>) -> impl DoubleEndedIterator<Item = &Node> {
        let tail = self.tail.as_ref().filter(|_| indexes.contains(&self.sealed.len()));
        self.sealed.range(indexes).map(|(_, node)| &node[0]).chain(tail)
    }

    /// Iterates over the entries within `ids`.
    #[inline]
    pub fn range(&self, ids: RangeInclusive<Id>) -> impl DoubleEndedIterator<Item = Record<'_>> {
        let (start, end) = ids.into_inner();
        let exclusive_end = end.next().filter(|_| end < self.last_id);
        let nodes =
            self.find_node_index(start)..exclusive_end.map_or(usize::MAX, |_| self.find_node_index(end) + 1);
        self.nodes(nodes).flat_map(move |node| {
            node.records(
                node.find_position(start)..exclusive_end.map_or(node.len(), |id| node.find_position(id)),
            )
        })
    }

    /// Iterates over all entries.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Record<'_>> {
        self.range(Id::ALL)
    }

    #[inline]
    fn find(&self, id: Id) -> Option<(usize, usize, Record<'_>)> {
        let index = self.find_node_index(id);
        let node = self.get_node(index)?;
        let position = node.find_position(id);
        let record = node.records(position..position + 1).next().filter(|record| record.id == id)?;
        Some((index, position, record))
    }

    /// Returns the entry `id`.
    #[inline]
    pub fn get(&self, id: Id) -> Option<Record<'_>> {
        self.find(id).map(|(_, _, record)| record)
    }

    /// Removes the entry `id`. Returns whether it existed.
    pub fn remove(&mut self, id: Id) -> bool {
        let Some((index, position, _)) = self.find(id) else { return false };
        self.remove_from_node(index, position..position + 1);
        self.max_deleted_id = self.max_deleted_id.max(id);
        true
    }

    /// Removes old entries, and returns how many.
    pub fn trim(&mut self, retention: Retention) -> usize {
        let removed_count = self.trim_nodes(retention, usize::MAX);
        let partial_count = self.count_excess(retention).map_or(0, |(excess, _)| excess);
        if partial_count > 0 {
            self.remove_from_node(0, 0..partial_count);
        }
        removed_count + partial_count
    }

    /// Like [`EntryLog::trim`], but removes only entire nodes, and at most `max_count` entries.
    #[inline]
    pub fn trim_nodes(&mut self, retention: Retention, max_count: usize) -> usize {
        let mut removed_count = 0;
        while let Some((excess, len)) = self.count_excess(retention)
            && excess == len
            && len <= max_count - removed_count
        {
            self.remove_from_node(0, 0..len);
            removed_count += len;
        }
        removed_count
    }

    /// Removes the entries up to `max_id` that `retention` excludes and for which `should_remove` returns true.
    /// Stops before a node that could raise their number above `max_count`.
    pub(super) fn trim_matching(
        &mut self,
        retention: Retention,
        max_id: Id,
        max_count: usize,
        mut should_remove: impl FnMut(Id) -> bool,
    ) {
        let initial_len = self.len;
        let mut index = 0;
        let mut is_done = false;
        while !is_done
            && index < self.node_count()
            && let Some(node) = self.get_node(index)
            && node.len() <= max_count - (initial_len - self.len)
        {
            let mut positions = SmallVec::<usize, 16>::new();
            for (position, record) in node.records(0..node.len()).enumerate() {
                is_done = record.id > max_id
                    || match retention {
                        Retention::MaxLen(max_len) => self.len - positions.len() <= max_len,
                        Retention::MinId(min_id) => record.id >= min_id,
                    };
                if is_done {
                    break;
                }
                if should_remove(record.id) {
                    positions.push(position);
                }
            }
            let is_node_retained = positions.len() < node.len();
            for run in positions.chunk_by(|position, next| position + 1 == *next).rev() {
                self.remove_from_node(index, run[0]..run[0] + run.len());
            }
            index += usize::from(is_node_retained);
        }
    }

    /// If `retention` excludes any entries, returns how many of them are in the first node, and that node's
    /// length.
    #[inline]
    fn count_excess(&self, retention: Retention) -> Option<(usize, usize)> {
        match retention {
            Retention::MaxLen(max_len) if self.len > max_len => {
                self.get_node(0).map(|node| (node.len().min(self.len - max_len), node.len()))
            }
            Retention::MinId(id) if self.first_id < id => {
                self.get_node(0).map(|node| (node.find_position(id), node.len()))
            }
            _ => None,
        }
    }

    fn remove_from_node(&mut self, index: usize, positions: Range<usize>) {
        self.len -= positions.len();
        let removes_first = index == 0 && positions.start == 0;
        let removes_node = self.get_node(index).is_some_and(|node| node.len() == positions.len());
        if index == self.sealed.len() {
            match &mut self.tail {
                Some(tail) if !removes_node => tail.remove(positions, MIN_TAIL_LOAD_PERCENT),
                tail => *tail = None,
            }
        } else if removes_node {
            self.sealed.remove_at(index);
        } else if let Some((_, node)) = self.sealed.get_mut(index) {
            node.make_mut()[0].remove(positions, MIN_SEALED_LOAD_PERCENT);
        }
        if removes_first {
            let first = self.get_node(0).and_then(|node| node.records(0..1).next());
            self.first_id = first.map_or(Id::MIN, |record| record.id);
        }
    }

    /// Whether an entry with `id` or a greater ID may have been deleted from the middle of the stream.
    #[inline]
    pub(super) fn has_gap_from(&self, id: Id) -> bool {
        self.len > 0 && self.max_deleted_id != Id::MIN && id <= self.max_deleted_id
    }

    /// Returns the number of entries ever added up to `id`, if it can be computed without a scan.
    pub fn count_added_up_to(&self, id: Id) -> Option<u64> {
        if self.entries_added == 0 || (self.len == 0 && id <= self.last_id) {
            return Some(self.entries_added);
        }
        if id != Id::MIN && id < self.max_deleted_id {
            return None;
        }
        if id >= self.last_id {
            return (id == self.last_id).then_some(self.entries_added);
        }
        let removed_count = self.entries_added.wrapping_sub(self.len as u64);
        (id <= self.first_id && self.max_deleted_id < self.first_id)
            .then(|| removed_count.wrapping_add((id == self.first_id).into()))
    }

    /// Removes the nodes, and leaves the counters and IDs as they are.
    pub(super) fn take_nodes(&mut self) -> Nodes {
        Nodes { sealed: std::mem::take(&mut self.sealed), tail: self.tail.take() }
    }

    /// Compacts one part of the nodes. Returns whether another part follows.
    pub(super) fn compact(&mut self, part_index: usize, stats: &mut CompactionStats) -> bool {
        self.tail.iter_mut().filter(|_| part_index == 0).for_each(|tail| tail.compact(stats));
        self.sealed.compact(part_index, stats, |node, stats| {
            stats.visit_chunk(node);
            if let Some([node]) = node.get_mut_if_unshared() {
                node.compact(stats);
            }
        })
    }

    pub(super) fn memory_usage(&self, sample_count: usize) -> usize {
        let sealed = self.sealed.iter().map(|(_, node)| node.memory_usage() + node[0].memory_usage());
        self.sealed.memory_usage()
            + estimate_sum(sealed, sample_count)
            + self.tail.as_ref().map_or(0, Node::memory_usage)
    }
}
