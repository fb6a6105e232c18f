//! The keys of a large sorted set's tree, and the searches over them.

use std::cmp::Ordering;

use super::ScoredMember;
use crate::types::tree::Search;
use crate::{Entry, Key, Kind, Position, Table};

/// The longest member that is stored inline in the tree.
const MAX_INLINE_LEN: usize = 14;
/// A table entry stores the score's top three bytes in its access bits. Its payload has the other five and,
/// for a long member, a discriminator byte that distinguishes members with the same hash.
const SCORE_PAYLOAD_LEN: usize = 5;

/// The discriminator, and the 48 hash bits that a table of up to 2^24 segments uses.
type MemberId = [u8; 7];

#[derive(Clone, Copy)]
pub struct TreeKey {
    pub score: f64,
    member: Member,
}

#[derive(Clone, Copy)]
enum Member {
    /// Padded with zeros.
    Short { len: u8, bytes: [u8; MAX_INLINE_LEN] },
    /// Stored only in the table. The member starts with `prefix_len` bytes of the [`CommonPrefix`], followed
    /// by `infix`, which decides most comparisons without a table lookup.
    Long { id: MemberId, prefix_len: u8, infix: [u8; 7] },
}

/// The start of a set's first long member, and the length that all long members have shared with it so far.
#[derive(Clone, Default)]
pub struct CommonPrefix {
    bytes: Box<[u8]>,
    shared_len: u8,
}

impl CommonPrefix {
    #[inline]
    fn count_common_bytes(&self, member: &[u8]) -> usize {
        self.bytes.iter().zip(member).take_while(|(prefix_byte, other)| prefix_byte == other).count()
    }
}

/// Returns seven bytes of `member` from `prefix_len` on, padded with zeros.
#[inline]
fn extract_infix(member: &[u8], prefix_len: u8) -> [u8; 7] {
    let suffix = &member[prefix_len.into()..];
    suffix
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|index| suffix.get(index).map_or(0, |&byte| byte)))
}

/// Returns an integer that orders short members lexicographically.
#[inline]
fn compute_short_order(len: u8, bytes: &[u8; MAX_INLINE_LEN]) -> u128 {
    let mut number = [len; 16];
    number[..MAX_INLINE_LEN].copy_from_slice(bytes);
    u128::from_be_bytes(number)
}

#[inline]
fn pad_member(member: &[u8]) -> Option<[u8; MAX_INLINE_LEN]> {
    let mut bytes = [0; MAX_INLINE_LEN];
    bytes.get_mut(..member.len())?.copy_from_slice(member);
    Some(bytes)
}

/// Adds a new member to the table. Returns its position there, and its key for the tree.
#[inline]
pub fn add(
    table: &mut Table,
    prefix: &mut CommonPrefix,
    Key { bytes: member, hash }: Key,
    score: f64,
) -> (Position, TreeKey) {
    let build_entry = |suffix: &[u8]| {
        let mut entry = Entry::from_parts(Kind::SortedSet, member, [0; SCORE_PAYLOAD_LEN], suffix);
        set_score(&mut entry, score);
        entry
    };
    if let Some(bytes) = pad_member(member) {
        let position = table.insert_new(hash, build_entry(b""));
        return (position, TreeKey { score, member: Member::Short { len: member.len() as u8, bytes } });
    }
    let id = (0..=u8::MAX)
        .map(|discriminator| build_member_id(hash, discriminator))
        .find(|id| table.find_by(hash, |entry| has_id(entry, id)).is_none())
        .expect("fewer than 256 members share 48 bits of a keyed hash");
    let position = table.insert_new(hash, build_entry(&id[..1]));
    if prefix.bytes.is_empty() {
        *prefix =
            CommonPrefix { bytes: member[..member.len().min(u8::MAX.into())].into(), shared_len: u8::MAX };
    }
    prefix.shared_len = prefix.shared_len.min(prefix.count_common_bytes(member) as u8);
    let prefix_len = prefix.shared_len;
    let infix = extract_infix(member, prefix.shared_len);
    (position, TreeKey { score, member: Member::Long { id, prefix_len, infix } })
}

#[inline]
pub fn decode_scored_member(entry: &Entry) -> ScoredMember<'_> {
    let &[a, b, c, d, e] = entry.packed().and_then(<[u8]>::first_chunk).expect("every member has a score");
    (
        entry.key(),
        f64::from_bits(u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]) | u64::from(entry.access()) << 40),
    )
}

#[inline]
pub fn set_score(entry: &mut Entry, score: f64) {
    entry
        .splice(0..SCORE_PAYLOAD_LEN, SCORE_PAYLOAD_LEN)
        .copy_from_slice(&score.to_le_bytes()[..SCORE_PAYLOAD_LEN]);
    entry.set_access((score.to_bits() >> 40) as u32);
}

#[inline]
fn build_member_id(hash: u64, discriminator: u8) -> MemberId {
    let [tag, _, _, a, b, c, d, e] = hash.to_le_bytes();
    [discriminator, tag, a, b, c, d, e]
}

#[inline]
fn extract_hash(&[_, tag, a, b, c, d, e]: &MemberId) -> u64 {
    u64::from_le_bytes([tag, 0, 0, a, b, c, d, e])
}

/// Returns `None` for a short member.
#[inline]
fn extract_id(hash: u64, entry: &Entry) -> Option<MemberId> {
    entry.packed()?.get(SCORE_PAYLOAD_LEN).map(|&discriminator| build_member_id(hash, discriminator))
}

fn has_id(entry: &Entry, expected_id: &MemberId) -> bool {
    extract_id(Key::new(entry.key()).hash, entry) == Some(*expected_id)
}

impl TreeKey {
    #[inline]
    pub fn with_score(self, score: f64) -> Self {
        Self { score, ..self }
    }

    #[inline]
    pub fn hash(&self) -> u64 {
        match &self.member {
            Member::Short { len, bytes } => Key::new(&bytes[..usize::from(*len)]).hash,
            Member::Long { id, .. } => extract_hash(id),
        }
    }

    /// Finds the member's table entry. `hash` is the result of [`TreeKey::hash`].
    #[inline]
    pub fn find<'a>(&self, table: &'a Table, hash: u64) -> (Position, &'a Entry) {
        let found = match &self.member {
            Member::Short { len, bytes } => table.find(Key { bytes: &bytes[..usize::from(*len)], hash }),
            Member::Long { id, .. } => table.find_existing(hash, |entry| has_id(entry, id)),
        };
        found.expect("the table and the tree have the same members")
    }

    #[inline(always)]
    pub fn resolve_member<'a>(&'a self, table: &'a Table) -> &'a [u8] {
        match &self.member {
            Member::Short { len, bytes } => &bytes[..usize::from(*len)],
            Member::Long { id, .. } => self.find(table, extract_hash(id)).1.key(),
        }
    }

    /// The hash that [`TreeKey::resolve_member`] looks up, or `None` if it needs no lookup.
    #[inline]
    fn lookup_hash(&self) -> Option<u64> {
        if let Member::Long { id, .. } = &self.member { Some(extract_hash(id)) } else { None }
    }
}

/// The position after the scores for which a predicate is true.
pub struct ByScore<F>(pub F);

impl<F: Fn(f64) -> bool> Search<TreeKey> for ByScore<F> {
    /// Uses two rounds of independent loads, and does not branch on a score.
    #[inline]
    fn find_position<T>(&mut self, items: &[T], key: impl Fn(&T) -> &TreeKey) -> usize {
        const BLOCK_LEN: usize = 6;
        let precedes = |item: &T| usize::from(self.0(key(item).score));
        let (blocks, _) = items.as_chunks::<BLOCK_LEN>();
        let start = BLOCK_LEN * blocks.iter().map(|[.., last]| precedes(last)).sum::<usize>();
        start + items[start..].iter().take(BLOCK_LEN - 1).map(precedes).sum::<usize>()
    }
}

/// The position of a name among members with equal scores.
#[derive(Clone, Copy)]
pub struct ByMember<'a> {
    table: &'a Table,
    name: &'a [u8],
    /// Whether the position is after a member equal to `name`, rather than before it.
    is_after: bool,
    short_order: Option<u128>,
    id: Option<MemberId>,
    /// The length that `name` shares with the common prefix.
    common_len: usize,
    /// The order of the common prefix relative to `name`, at the first byte that differs.
    prefix_order: Ordering,
}

impl<'a> ByMember<'a> {
    #[inline]
    pub fn new(table: &'a Table, prefix: &CommonPrefix, name: &'a [u8], is_after: bool) -> Self {
        let short_order = pad_member(name).map(|bytes| compute_short_order(name.len() as u8, &bytes));
        let common_len = prefix.count_common_bytes(name);
        Self {
            table,
            name,
            is_after,
            short_order,
            id: None,
            common_len,
            prefix_order: prefix.bytes.get(common_len).cmp(&name.get(common_len)),
        }
    }

    /// Compares a member with `name`. Returns `None` if that needs a table lookup.
    #[inline(always)]
    fn compare_inline(&self, other: &TreeKey) -> Option<Ordering> {
        let to_number = |[a, b, c, d, e, f, g]: [u8; 7]| u64::from_be_bytes([0, a, b, c, d, e, f, g]);
        match &other.member {
            Member::Short { len, bytes } => Some(match self.short_order {
                Some(name_order) => compute_short_order(*len, bytes).cmp(&name_order),
                None => bytes[..usize::from(*len)].cmp(self.name),
            }),
            Member::Long { prefix_len, .. } if self.common_len < usize::from(*prefix_len) => {
                Some(self.prefix_order)
            }
            Member::Long { id, prefix_len, infix: other } => {
                let order = to_number(*other).cmp(&to_number(extract_infix(self.name, *prefix_len)));
                (order.is_ne() || self.id == Some(*id)).then_some(order)
            }
        }
    }

    #[inline]
    fn precedes(&self, order: Ordering) -> bool {
        order.is_lt() || order.is_eq() && self.is_after
    }

    #[inline]
    fn compare_by_lookup(&self, other: &TreeKey) -> Ordering {
        other.resolve_member(self.table).cmp(self.name)
    }

    /// A binary search that prefetches the members for its next few steps together.
    fn find_position_by_lookups<T>(&self, items: &[T], key: impl Fn(&T) -> &TreeKey) -> usize {
        const BLOCK_LEN: usize = 7;
        let mut start = 0;
        for (step, max_count) in [(BLOCK_LEN, usize::MAX), (1, BLOCK_LEN - 1)] {
            let probe = |index: usize| key(&items[start + (index + 1) * step - 1]);
            let mut low = 0;
            let mut high = max_count.min((items.len() - start) / step);
            self.table.prefetch((low..high).map(probe).filter_map(TreeKey::lookup_hash));
            while low < high {
                let middle = low.midpoint(high);
                if self.precedes(self.compare_by_lookup(probe(middle))) {
                    low = middle + 1
                } else {
                    high = middle
                }
            }
            start += low * step;
        }
        start
    }
}

impl Search<TreeKey> for ByMember<'_> {
    #[inline]
    fn find_position<T>(&mut self, items: &[T], key: impl Fn(&T) -> &TreeKey) -> usize {
        let mut low = 0;
        let mut high = items.len();
        while low < high {
            let middle = low.midpoint(high);
            let order = match self.compare_inline(key(&items[middle])) {
                Some(order) => order,
                // If the first member is also undecided, the infixes cannot distinguish this range.
                None if middle > low && self.compare_inline(key(&items[low])).is_none() => {
                    return low + self.find_position_by_lookups(&items[low..high], key);
                }
                None => self.compare_by_lookup(key(&items[middle])),
            };
            (low, high) = if self.precedes(order) { (middle + 1, high) } else { (low, middle) };
        }
        low
    }
}

/// The position of an element, or its insertion point.
#[derive(Clone, Copy)]
pub struct ByElement<'a> {
    score: f64,
    member: ByMember<'a>,
}

impl<'a> ByElement<'a> {
    /// `entry` is the element's table entry, and `hash` is the hash of its member.
    #[inline]
    pub fn new(table: &'a Table, prefix: &CommonPrefix, hash: u64, entry: &'a Entry) -> Self {
        let (name, score) = decode_scored_member(entry);
        Self {
            score,
            member: ByMember { id: extract_id(hash, entry), ..ByMember::new(table, prefix, name, false) },
        }
    }

    #[inline]
    pub fn with_score(self, score: f64) -> Self {
        Self { score, ..self }
    }
}

impl Search<TreeKey> for ByElement<'_> {
    #[inline]
    fn find_position<T>(&mut self, items: &[T], key: impl Fn(&T) -> &TreeKey) -> usize {
        let is_tie = |item: &T| key(item).score == self.score;
        if items.first().is_some_and(is_tie) && items.last().is_some_and(is_tie) {
            return self.member.find_position(items, key);
        }
        let start = ByScore(|score| score < self.score).find_position(items, &key);
        let tie_count = items[start..].iter().take_while(|item| is_tie(item)).count();
        start + self.member.find_position(&items[start..start + tie_count], key)
    }
}
