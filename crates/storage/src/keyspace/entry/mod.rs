//! A key, its expiry and a small value in one allocation.
//!
//! ```text
//! flags | access: 3 | payload length: 1 | key length: 1 | [long key length: 4] | [expiry: 8] | key | [wide: 1] | payload
//! ```
//!
//! `wide` is the high byte of the payload's length. It follows the key, so it does not affect the key's
//! offset in a lookup. A key that is exempt from eviction has a long key length of 0 and then its real length, so
//! that other entries need no bit for the exemption.
//!
//! The `unsafe` code relies on the pool never allocating one block twice, and on two invariants that only
//! this file can break:
//! 1. An entry owns a block of `compute_capacity(kind, size)` bytes. The first `size` are initialised, and
//!    the header gives their layout.
//! 2. With `LARGE_FLAG`, the payload is a pointer from `Arc::into_raw` that owns one strong count. No `Weak`
//!    to it exists, and the payload is never exposed as bytes.
#![allow(unsafe_code)]

pub(crate) mod copies;

use std::mem::ManuallyDrop;
use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use crate::memory::pool::{self, allocate_bytes, deallocate_bytes};
use crate::memory::slabs::{MAX_BLOCK_SIZE, round_to_block_size};
use crate::memory::{prefetch, round_to_size_class, round_up};
use crate::{Kind, LargeValue, NEVER};

const KIND_MASK: u8 = 0b111;
const LARGE_FLAG: u8 = 1 << 3;
const EXPIRY_FLAG: u8 = 1 << 4;
const SNAPSHOT_FLAG: u8 = 1 << 5;
const ELEMENT_EXPIRY_FLAG: u8 = 1 << 6;
const WIDE_LENGTH_FLAG: u8 = 1 << 7;

const HEADER_LEN: usize = 6;
const PAYLOAD_LEN_OFFSET: usize = 4;
const KEY_LEN_OFFSET: usize = 5;
const LONG_KEY_MARKER: u8 = u8::MAX;
/// The size of the two long key lengths of a key that is exempt from eviction.
const NO_EVICT_FIELD_LEN: usize = 8;

type LargePointer = *const dyn LargeValue;

/// A key with its value, or an element of a large collection with its own payload.
///
/// It is a 48-bit address, so that nine fit in a bucket. It owns its bytes and changes them only through
/// `&mut`, and a `LargeValue` is `Send + Sync`, so the automatic `Send` and `Sync` are sound.
#[repr(C, packed(2))]
pub struct Entry {
    low: u32,
    high: NonZero<u16>,
}

/// Inverted in a stored address, so that `high` is zero only for a range that the kernel does not map unless
/// asked to.
const TOP_BIT: u64 = 1 << 47;

/// Returns the block size for an entry of `size` bytes. Collections grow in small steps, so they use fewer
/// size classes. Each result is valid for [`allocate_bytes`].
#[inline]
fn compute_capacity(kind: Kind, size: usize) -> usize {
    match size {
        ..=128 => round_to_block_size(size),
        _ if size > MAX_BLOCK_SIZE => round_to_size_class(size),
        _ if kind == Kind::String => round_to_block_size(size),
        _ => round_up(size, 3),
    }
}

/// The C library copies anything longer with `rep movsb`. On AMD's Zen 3 that is 25 times slower if the target's
/// offset in its page is 1 to 31 more than the source's, as a payload's is after its header and a short key.
const MAX_COPY_LEN: usize = 2048;

impl Entry {
    /// The longest packed payload. Anything longer is a [`LargeValue`].
    pub const MAX_PACKED: usize = u16::MAX as usize;

    /// Creates an entry without an expiry. Panics if `payload` is longer than [`Entry::MAX_PACKED`].
    #[inline]
    pub fn new(kind: Kind, key: &[u8], payload: &[u8]) -> Self {
        Self::with_expiry(kind, key, payload, None)
    }

    /// Creates an entry with a payload of `len` zeros, which `fill` overwrites.
    #[inline]
    pub(crate) fn from_fn(kind: Kind, key: &[u8], len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        static ZEROS: [u8; Entry::MAX_PACKED] = [0; Entry::MAX_PACKED];
        let mut entry = Self::new(kind, key, &ZEROS[..len]);
        fill(entry.packed_mut().unwrap_or_default());
        entry
    }

    /// Creates an entry whose payload is `head` followed by `body`.
    #[inline]
    pub(crate) fn from_parts<const N: usize>(kind: Kind, key: &[u8], head: [u8; N], body: &[u8]) -> Self {
        Self::from_fn(kind, key, N + body.len(), |payload| {
            payload[..N].copy_from_slice(&head);
            payload[N..].copy_from_slice(body);
        })
    }

    /// Like [`Entry::new`], with an optional expiry in Unix milliseconds.
    #[inline]
    pub fn with_expiry(kind: Kind, key: &[u8], payload: &[u8], expiry: Option<u64>) -> Self {
        let [low, high] = u16::try_from(payload.len())
            .expect("the payload is at most Entry::MAX_PACKED bytes")
            .to_le_bytes();
        let key_len = u32::try_from(key.len()).expect("keys are shorter than 4 GiB");
        let short_len = key_len.min(LONG_KEY_MARKER.into()) as u8;
        let flags = kind as u8
            | if expiry.is_some() { EXPIRY_FLAG } else { 0 }
            | if high > 0 { WIDE_LENGTH_FLAG } else { 0 };
        let header = [flags, 0, 0, 0, low, short_len];
        let long_len = (short_len == LONG_KEY_MARKER).then(|| key_len.to_le_bytes());
        let expiry = expiry.map(u64::to_le_bytes);
        let optional_len = long_len.map_or(0, |_| 4) + expiry.map_or(0, |_| 8) + usize::from(high > 0);
        let size = HEADER_LEN + optional_len + key.len() + payload.len();
        // SAFETY: the capacity is computed for `size`, and the parts written add up to `size`.
        unsafe {
            let start = allocate_bytes(compute_capacity(kind, size));
            let mut cursor = start;
            let mut write = |part: &[u8]| {
                cursor.copy_from_nonoverlapping(part.as_ptr(), part.len());
                cursor = cursor.add(part.len());
            };
            write(&header);
            long_len.inspect(|bytes| write(&bytes[..]));
            expiry.inspect(|bytes| write(&bytes[..]));
            write(key);
            if high > 0 {
                write(&[high]);
            }
            payload.chunks(MAX_COPY_LEN).for_each(write);
            Self::from_raw(start)
        }
    }

    /// # Safety
    /// The block meets the invariants, and has no other owner. For a result that is never changed or dropped, a
    /// borrowed copy of a packed entry suffices.
    #[inline]
    unsafe fn from_raw(start: *mut u8) -> Self {
        let address = start.expose_provenance() as u64 ^ TOP_BIT;
        let high = u16::try_from(address >> 32).ok().and_then(NonZero::new);
        Self { low: address as u32, high: high.expect("addresses have 48 bits") }
    }

    #[inline(always)]
    fn as_ptr(&self) -> *mut u8 {
        let address = (u64::from({ self.high }.get()) << 32 | u64::from(self.low)) ^ TOP_BIT;
        std::ptr::with_exposed_provenance_mut(address as usize)
    }

    #[inline]
    fn capacity(&self) -> usize {
        compute_capacity(self.kind(), self.size())
    }

    /// Moves the entry to another block if that helps to empty a slab. Returns the bytes moved.
    #[inline]
    pub(crate) fn relocate(&mut self) -> usize {
        let old_start = self.as_ptr();
        let size = self.size();
        let block_size = self.capacity();
        let copy_to = |address| {
            let start = std::ptr::with_exposed_provenance_mut::<u8>(address);
            // SAFETY: the new block has the same size and takes ownership of the contents. The pool frees the
            // old block.
            unsafe {
                start.copy_from_nonoverlapping(old_start, size);
                std::ptr::write(self, Self::from_raw(start));
            }
        };
        // SAFETY: at this size the entry's block came from the pool. `copy_to` replaces the only pointer to it.
        let is_moved =
            block_size <= MAX_BLOCK_SIZE && unsafe { pool::relocate(block_size, old_start.addr(), copy_to) };
        if is_moved { block_size } else { 0 }
    }

    /// # Safety
    /// `range` is ordered, and lies within the entry's `size` bytes.
    #[inline]
    unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: by invariant 1, the entry owns these bytes and they are initialised.
        unsafe { std::slice::from_raw_parts(self.as_ptr().add(range.start), range.end - range.start) }
    }

    /// # Safety
    /// As for [`Entry::bytes`]. The caller's writes must maintain both invariants.
    #[inline]
    unsafe fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr().add(range.start), range.end - range.start) }
    }

    /// # Safety
    /// `start..start + N` lies within the entry's `size` bytes.
    #[inline]
    unsafe fn read_array<const N: usize>(&self, start: usize) -> [u8; N] {
        // SAFETY: guaranteed by the caller.
        unsafe { self.bytes(start..start + N) }.try_into().expect("the range has N bytes")
    }

    #[inline]
    fn header(&self) -> &[u8; HEADER_LEN] {
        // SAFETY: every entry starts with a header.
        unsafe { self.bytes(0..HEADER_LEN) }.try_into().expect("the range has HEADER_LEN bytes")
    }

    #[inline]
    fn has_flag(&self, flag: u8) -> bool {
        self.header()[0] & flag != 0
    }

    /// # Safety
    /// With the new value of `flag`, the header describes the entry's bytes as both invariants require.
    #[inline]
    unsafe fn set_flag(&mut self, flag: u8, is_set: bool) {
        // SAFETY: every entry starts with its flags, and the caller guarantees the invariants.
        let flags = unsafe { &mut self.bytes_mut(0..1)[0] };
        *flags = if is_set { *flags | flag } else { *flags & !flag };
    }

    #[inline]
    fn set_metadata_flag<const FLAG: u8>(&mut self, is_set: bool) {
        const { assert!(FLAG == SNAPSHOT_FLAG || FLAG == ELEMENT_EXPIRY_FLAG) };
        // SAFETY: neither flag affects the layout or the ownership of the entry's bytes.
        unsafe { self.set_flag(FLAG, is_set) };
    }

    /// Returns the offset at which the expiry is or would be stored, and the key's length.
    #[inline]
    fn locate_expiry_and_key(&self) -> (usize, usize) {
        match self.header()[KEY_LEN_OFFSET] {
            LONG_KEY_MARKER => {
                // SAFETY: with this marker, the key's length follows the header.
                match u32::from_le_bytes(unsafe { self.read_array(HEADER_LEN) }) {
                    0 => {
                        std::hint::cold_path();
                        // SAFETY: the real length follows a length of 0.
                        let len_bytes = unsafe { self.read_array(HEADER_LEN + 4) };
                        (HEADER_LEN + NO_EVICT_FIELD_LEN, u32::from_le_bytes(len_bytes) as usize)
                    }
                    len => (HEADER_LEN + 4, len as usize),
                }
            }
            len => (HEADER_LEN, len.into()),
        }
    }

    #[inline]
    fn locate_key(&self) -> Range<usize> {
        let (expiry_start, len) = self.locate_expiry_and_key();
        let start = expiry_start + if self.has_flag(EXPIRY_FLAG) { 8 } else { 0 };
        start..start + len
    }

    #[inline]
    fn locate_payload(&self) -> Range<usize> {
        let key_end = self.locate_key().end;
        let low = self.header()[PAYLOAD_LEN_OFFSET];
        let (start, [high]) = if self.has_flag(WIDE_LENGTH_FLAG) {
            // SAFETY: with `WIDE_LENGTH_FLAG`, the high byte of the length follows the key.
            (key_end + 1, unsafe { self.read_array(key_end) })
        } else {
            (key_end, [0])
        };
        start..start + usize::from(u16::from_le_bytes([low, high]))
    }

    #[inline]
    fn size(&self) -> usize {
        self.locate_payload().end
    }

    /// Makes `range` `len` bytes long and moves what follows. Added bytes are zero.
    ///
    /// # Safety
    /// The range lies within the entry, and the caller updates the header to match before any other use.
    #[inline]
    unsafe fn resize(&mut self, range: Range<usize>, len: usize) {
        let old_size = self.size();
        let new_size = old_size - range.len() + len;
        let old_start = self.as_ptr();
        let old_block_size = self.capacity();
        let block_size = compute_capacity(self.kind(), new_size);
        // SAFETY: each copy lies within the old size where it reads, and the new size where it writes.
        // The old block is freed only after its last use.
        unsafe {
            let start = if block_size == old_block_size { old_start } else { allocate_bytes(block_size) };
            if range.end < old_size {
                old_start.add(range.end).copy_to(start.add(range.start + len), old_size - range.end);
            }
            if new_size > old_size {
                start.add(range.end).write_bytes(0, new_size - old_size);
            }
            if block_size != old_block_size {
                start.copy_from_nonoverlapping(old_start, range.end.min(range.start + len));
                std::ptr::write(self, Self::from_raw(start));
                deallocate_bytes(old_start, old_block_size);
            }
        }
    }

    /// The data type of the value.
    #[inline]
    pub fn kind(&self) -> Kind {
        Kind::ALL[usize::from(self.header()[0] & KIND_MASK)]
    }

    /// The key, or the name of a collection's element.
    #[inline]
    pub fn key(&self) -> &[u8] {
        // SAFETY: the header describes this range.
        unsafe { self.bytes(self.locate_key()) }
    }

    /// The same value and expiry under another key. A large value is shared, not copied.
    pub fn with_key(&self, key: &[u8]) -> Self {
        let mut entry = Self::with_expiry(self.kind(), key, self.packed().unwrap_or_default(), self.expiry());
        if let Some(shared) = self.as_shared() {
            entry.set_shared(Arc::clone(&shared));
        }
        entry.set_metadata_flag::<ELEMENT_EXPIRY_FLAG>(self.has_flag(ELEMENT_EXPIRY_FLAG));
        entry.inherit_eviction_state(self);
        entry
    }

    /// Copies the access bits and the exemption from eviction of `other`.
    #[inline]
    pub fn inherit_eviction_state(&mut self, other: &Self) {
        self.set_access(other.access());
        if other.is_no_evict() {
            self.set_no_evict(true);
        }
    }

    /// Whether BLESS has exempted the key from eviction.
    #[inline]
    pub fn is_no_evict(&self) -> bool {
        self.locate_expiry_and_key().0 == HEADER_LEN + NO_EVICT_FIELD_LEN
    }

    /// Sets or clears the exemption. For a stored key, use [`crate::Keyspace::set_no_evict`].
    #[cold]
    pub fn set_no_evict(&mut self, is_no_evict: bool) {
        let (expiry_start, key_len) = self.locate_expiry_and_key();
        let mut long_lengths = [0; NO_EVICT_FIELD_LEN];
        long_lengths[4..].copy_from_slice(&(key_len as u32).to_le_bytes());
        let (short_len, field) = match u8::try_from(key_len) {
            _ if is_no_evict => (LONG_KEY_MARKER, &long_lengths[..]),
            Ok(len) if len < LONG_KEY_MARKER => (len, &[][..]),
            _ => (LONG_KEY_MARKER, &long_lengths[4..]),
        };
        // SAFETY: the range holds the long key lengths, and both they and the short length are rewritten next.
        unsafe {
            self.resize(HEADER_LEN..expiry_start, field.len());
            let header = self.bytes_mut(0..HEADER_LEN + field.len());
            header[KEY_LEN_OFFSET] = short_len;
            header[HEADER_LEN..].copy_from_slice(field);
        }
    }

    /// Returns a point-in-time copy that can only be written to an RDB, once. The entry is in database `db`.
    pub fn freeze(&self, db: usize) -> Self {
        if let Some(copy) = self.serialize_module_object(db) {
            return copy;
        }
        let mut copy = self.clone();
        self.large_value().and_then(LargeValue::freeze).into_iter().for_each(|value| copy.set_large(value));
        copy
    }

    /// The key's expiry, in Unix milliseconds.
    #[inline]
    pub fn expiry(&self) -> Option<u64> {
        self.has_flag(EXPIRY_FLAG).then(|| {
            // SAFETY: with `EXPIRY_FLAG`, the entry has eight bytes at this offset.
            u64::from_le_bytes(unsafe { self.read_array(self.locate_expiry_and_key().0) })
        })
    }

    /// Whether the key's expiry is before `now`.
    #[inline]
    pub fn is_expired(&self, now: u64) -> bool {
        self.expiry().is_some_and(|expiry| expiry < now)
    }

    /// Sets or removes the key's expiry.
    #[inline]
    pub fn set_expiry(&mut self, expiry: Option<u64>) {
        let start = self.locate_expiry_and_key().0;
        if self.has_flag(EXPIRY_FLAG) != expiry.is_some() {
            let (old_len, len) = if expiry.is_some() { (0, 8) } else { (8, 0) };
            // SAFETY: the range is the expiry field, and the flag that describes it is set next.
            unsafe {
                self.resize(start..start + old_len, len);
                self.set_flag(EXPIRY_FLAG, expiry.is_some());
            }
        }
        if let Some(expiry) = expiry {
            // SAFETY: `EXPIRY_FLAG` is now set, so the range is the expiry field, which may have any value.
            unsafe { self.bytes_mut(start..start + 8) }.copy_from_slice(&expiry.to_le_bytes());
        }
    }

    /// No element of the value expires before this time.
    #[inline]
    pub fn element_deadline(&self) -> u64 {
        if !self.may_have_element_deadline() {
            return NEVER;
        }
        match self.packed() {
            Some(payload) => payload.first_chunk().map_or(NEVER, |&bytes| u64::from_le_bytes(bytes)),
            None => self.large_value().map_or(NEVER, LargeValue::earliest_deadline),
        }
    }

    /// If false, [`Entry::element_deadline`] is [`NEVER`]. It reads only the header.
    #[inline(always)]
    pub(crate) fn may_have_element_deadline(&self) -> bool {
        self.has_flag(LARGE_FLAG | ELEMENT_EXPIRY_FLAG)
            && (self.has_expiry_header() || matches!(self.kind(), Kind::Hash | Kind::Set | Kind::Stream))
    }

    /// Whether the payload's first eight bytes are its [`Entry::element_deadline`].
    #[inline]
    pub(crate) fn has_expiry_header(&self) -> bool {
        self.has_flag(ELEMENT_EXPIRY_FLAG)
    }

    /// The flag stays set until the value is replaced.
    pub(crate) fn set_expiry_header_flag(&mut self) {
        self.set_metadata_flag::<ELEMENT_EXPIRY_FLAG>(true);
    }

    /// Neither the entry nor an element of it expires before this time.
    #[inline]
    pub fn earliest_deadline(&self) -> u64 {
        self.expiry().unwrap_or(NEVER).min(self.element_deadline())
    }

    /// The 24 bits in which the eviction policy records accesses.
    #[inline]
    pub fn access(&self) -> u32 {
        // SAFETY: the header is longer than four bytes.
        u32::from_le_bytes(unsafe { self.read_array(0) }) >> 8
    }

    /// Stores the low 24 bits of `access`.
    #[inline]
    pub fn set_access(&mut self, access: u32) {
        // SAFETY: the range is the header's access field, which may have any value.
        unsafe { self.bytes_mut(1..4) }.copy_from_slice(&access.to_le_bytes()[..3]);
    }

    /// The parity bit by which a snapshot recognises the entries that it has saved.
    #[inline]
    pub(crate) fn snapshot_bit(&self) -> bool {
        self.has_flag(SNAPSHOT_FLAG)
    }

    #[inline]
    pub(crate) fn set_snapshot_bit(&mut self, snapshot_bit: bool) {
        self.set_metadata_flag::<SNAPSHOT_FLAG>(snapshot_bit);
    }

    /// The payload, unless the value is large.
    #[inline]
    pub fn packed(&self) -> Option<&[u8]> {
        // SAFETY: the header describes this range.
        (!self.has_flag(LARGE_FLAG)).then(|| unsafe { self.bytes(self.locate_payload()) })
    }

    /// The mutable payload, unless the value is large.
    #[inline]
    pub fn packed_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the header describes this range. Without `LARGE_FLAG`, the payload may have any value.
        (!self.has_flag(LARGE_FLAG)).then(|| unsafe { self.bytes_mut(self.locate_payload()) })
    }

    /// Makes `range` of the payload `len` bytes long and returns it to be filled. Added bytes are zero.
    /// Panics if the value is large, the range is out of bounds, or the payload would pass [`Entry::MAX_PACKED`].
    #[inline]
    pub fn splice(&mut self, range: Range<usize>, len: usize) -> &mut [u8] {
        let payload = self.locate_payload();
        assert!(!self.has_flag(LARGE_FLAG) && range.start <= range.end && range.end <= payload.len());
        let mut payload_start = payload.start;
        if len != range.len() {
            let total_len = u16::try_from((payload.len() - range.len()).saturating_add(len));
            let [low, high] =
                total_len.expect("the payload is at most Entry::MAX_PACKED bytes").to_le_bytes();
            if high > 0 && !self.has_flag(WIDE_LENGTH_FLAG) {
                // SAFETY: the added zero is the high byte of the present length, as the flag says next.
                unsafe {
                    self.resize(payload_start..payload_start, 1);
                    self.set_flag(WIDE_LENGTH_FLAG, true);
                }
                payload_start += 1;
            }
            // SAFETY: the range was checked, and the length that describes it is set next.
            unsafe {
                self.resize(payload_start + range.start..payload_start + range.end, len);
                self.bytes_mut(0..HEADER_LEN)[PAYLOAD_LEN_OFFSET] = low;
                if self.has_flag(WIDE_LENGTH_FLAG) {
                    self.bytes_mut(payload_start - 1..payload_start)[0] = high;
                }
            }
        }
        // SAFETY: the range lies within the resized payload, which is packed and may have any value.
        unsafe { self.bytes_mut(payload_start + range.start..payload_start + range.start + len) }
    }

    /// Replaces the value, packed or large, with `payload`.
    #[inline]
    pub fn set_packed(&mut self, payload: &[u8]) {
        self.release_large();
        self.set_metadata_flag::<ELEMENT_EXPIRY_FLAG>(false);
        let parts = self.splice(0..self.locate_payload().len(), payload.len()).chunks_mut(MAX_COPY_LEN);
        parts.zip(payload.chunks(MAX_COPY_LEN)).for_each(|(part, source)| part.copy_from_slice(source));
    }

    /// Replaces the value, packed or large, with a large value.
    pub fn set_large(&mut self, value: impl LargeValue) {
        self.set_shared(Arc::new(value));
    }

    fn set_shared(&mut self, value: Arc<dyn LargeValue>) {
        self.set_packed(&[0; size_of::<LargePointer>()]);
        let start = self.locate_payload().start;
        // SAFETY: the payload has exactly the size of the pointer. This establishes invariant 2.
        unsafe {
            self.as_ptr().add(start).cast::<LargePointer>().write_unaligned(Arc::into_raw(value));
            self.set_flag(LARGE_FLAG, true);
        }
    }

    #[inline]
    fn large_pointer(&self) -> Option<LargePointer> {
        // SAFETY: invariant 2.
        self.has_flag(LARGE_FLAG).then(|| unsafe {
            self.as_ptr().add(self.locate_payload().start).cast::<LargePointer>().read_unaligned()
        })
    }

    #[inline]
    fn as_shared(&self) -> Option<ManuallyDrop<Arc<dyn LargeValue>>> {
        // SAFETY: invariant 2. `ManuallyDrop` leaves the count with the entry.
        self.large_pointer().map(|pointer| ManuallyDrop::new(unsafe { Arc::from_raw(pointer) }))
    }

    #[inline]
    fn release_large(&mut self) {
        if let Some(shared) = self.as_shared() {
            // SAFETY: without the flag, the payload is plain bytes. Its strong count passes to `shared`.
            unsafe { self.set_flag(LARGE_FLAG, false) };
            drop(ManuallyDrop::into_inner(shared));
        }
    }

    /// The value, if it is large.
    #[inline]
    pub fn large_value(&self) -> Option<&dyn LargeValue> {
        // SAFETY: invariant 2 keeps the value alive, and only `&mut self` can change or release it.
        self.large_pointer().map(|pointer| unsafe { &*pointer })
    }

    /// The value, if it is large and a `T`.
    #[inline]
    pub fn large<T: LargeValue>(&self) -> Option<&T> {
        T::from_large_ref(self.large_value()?.as_large_ref())
    }

    /// Like [`Entry::large`]. A value that is shared is cloned first.
    #[inline]
    pub fn large_mut<T: LargeValue + Clone>(&mut self) -> Option<&mut T> {
        let value = self.large::<T>()?;
        if Arc::strong_count(&*self.as_shared()?) > 1 {
            self.set_large(value.clone());
        }
        // Synchronises with the release decrement of the last other owner.
        fence(Ordering::Acquire);
        // SAFETY: the value is a `T`. This entry is its only owner, and is borrowed exclusively.
        Some(unsafe { &mut *self.large_pointer()?.cast::<T>().cast_mut() })
    }

    /// The value, if it is large and no other entry shares it.
    pub fn large_value_if_unshared(&mut self) -> Option<&mut dyn LargeValue> {
        if Arc::strong_count(&*self.as_shared()?) > 1 {
            return None;
        }
        fence(Ordering::Acquire);
        // SAFETY: as in `large_mut`.
        Some(unsafe { &mut *self.large_pointer()?.cast_mut() })
    }

    /// Heap bytes, as [`LargeValue::memory_usage`] estimates them.
    pub fn memory_usage(&self, sample_count: usize) -> usize {
        let large_size = |value: &dyn LargeValue| {
            round_to_size_class(16 + size_of_val(value)) + value.memory_usage(sample_count)
        };
        self.capacity() + self.large_value().map_or(0, large_size)
    }

    /// Where the entry starts, for prefetching.
    #[inline]
    pub(crate) fn address(&self) -> *const u8 {
        self.as_ptr()
    }

    /// Starts loading the entry's first 64 bytes, without waiting for its header.
    #[inline]
    pub fn prefetch(&self) {
        prefetch(self.as_ptr());
        prefetch(self.as_ptr().wrapping_add(47));
    }
}

impl Clone for Entry {
    fn clone(&self) -> Self {
        let size = self.size();
        // SAFETY: the copy has the same bytes, in a block of the same capacity, and adds a strong count to
        // a large value.
        unsafe {
            let copy = allocate_bytes(self.capacity());
            copy.copy_from_nonoverlapping(self.as_ptr(), size);
            self.large_pointer().inspect(|&pointer| Arc::increment_strong_count(pointer));
            Self::from_raw(copy)
        }
    }
}

impl Drop for Entry {
    #[inline]
    fn drop(&mut self) {
        self.release_large();
        // SAFETY: invariant 1.
        unsafe { deallocate_bytes(self.as_ptr(), self.capacity()) };
    }
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.kind().name(), self.key().escape_ascii())
    }
}

#[cfg(test)]
pub(super) mod tests;
