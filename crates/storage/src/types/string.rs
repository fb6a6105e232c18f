//! Strings, which also carry counters, bitmaps and HyperLogLogs.

use std::ops::Range;

use bytes::Bytes;
use ref_cast::RefCast;

use super::ValueType;
use crate::keyspace::frozen::FrozenValue;
use crate::memory::round_to_size_class;
use crate::memory::shared_slice::{SharedSlice, SliceView};
use crate::{Entry, Kind, LargeValue};

/// Longer strings are shared with snapshots and replies rather than copied for them.
const MAX_PACKED_LEN: usize = 16 * 1024 - 1;

/// A string value.
#[derive(Debug, Clone, RefCast)]
#[repr(transparent)]
pub struct Str(Entry);

/// The number of bytes that a writer copies at a time for a snapshot.
const COPY_UNIT_LEN: usize = 1024;

pub type StringView = SliceView<u8, COPY_UNIT_LEN>;

#[derive(Clone)]
pub struct LargeString(SharedSlice<u8, COPY_UNIT_LEN>);

impl AsRef<[u8]> for LargeString {
    fn as_ref(&self) -> &[u8] {
        self.0.get()
    }
}

impl LargeValue for LargeString {
    fn drop_cost(&self) -> usize {
        self.0.get().len() / MAX_PACKED_LEN
    }

    fn memory_usage(&self, _sample_count: usize) -> usize {
        round_to_size_class(self.0.capacity())
    }

    fn freeze(&self) -> Option<FrozenValue> {
        Some(FrozenValue::String(self.0.create_view()))
    }
}

/// A string that is still in the buffer of the request that set it. The first change converts it to a
/// [`LargeString`].
#[derive(Clone)]
pub struct ReceivedString {
    bytes: Bytes,
    request_len: usize,
}

impl LargeValue for ReceivedString {
    fn drop_cost(&self) -> usize {
        self.bytes.len() / MAX_PACKED_LEN
    }

    fn memory_usage(&self, _sample_count: usize) -> usize {
        round_to_size_class(self.request_len)
    }
}

impl ValueType for Str {
    const KIND: Kind = Kind::String;

    fn empty(key: &[u8]) -> Self {
        Self::new(key, b"", None)
    }

    fn into_entry(self) -> Entry {
        self.0
    }

    fn should_delete_key(&self) -> bool {
        false
    }
}

impl Str {
    /// Creates a string with a copy of `value`.
    #[inline]
    pub fn new(key: &[u8], value: &[u8], expiry: Option<u64>) -> Self {
        if value.len() <= MAX_PACKED_LEN {
            return Self(Entry::with_expiry(Kind::String, key, value, expiry));
        }
        let mut string = Self(Entry::with_expiry(Kind::String, key, b"", expiry));
        string.set(value);
        string
    }

    /// Creates a string without an expiry. `value` is not copied if it is large.
    pub fn from_vec(key: &[u8], value: Vec<u8>) -> Self {
        if value.len() <= MAX_PACKED_LEN {
            return Self::new(key, &value, None);
        }
        let mut string = Self::empty(key);
        string.set_owned(value);
        string
    }

    /// Like [`Str::new`], but retains `request` instead of copying `value`, if `value` is nearly all of it.
    #[cold]
    pub fn from_request(request: &Bytes, key: &[u8], value: &[u8], expiry: Option<u64>) -> Self {
        let is_inside = request.as_ptr_range().contains(&value.as_ptr());
        if !is_inside || value.len() < request.len() - request.len() / 64 {
            return Self::new(key, value, expiry);
        }
        let mut entry = Entry::with_expiry(Kind::String, key, b"", expiry);
        entry.set_large(ReceivedString { bytes: request.slice_ref(value), request_len: request.len() });
        Self(entry)
    }

    /// The contents.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.packed().unwrap_or_else(|| match self.0.large::<ReceivedString>() {
            Some(received) => &received.bytes,
            None => self.0.large::<LargeString>().map_or(&[], |large| large.0.get()),
        })
    }

    /// Returns the contents of a large string without copying. A change while the result is alive copies the
    /// string.
    #[inline]
    pub fn to_shared_bytes(&self) -> Option<Bytes> {
        self.0.large_value()?;
        let received = self.0.large::<ReceivedString>().map(|received| received.bytes.clone());
        received.or_else(|| self.0.large::<LargeString>().cloned().map(Bytes::from_owner))
    }

    /// `None` if it is packed.
    #[inline]
    fn large_mut(&mut self) -> Option<&mut SharedSlice<u8, COPY_UNIT_LEN>> {
        if let Some(received) = self.0.large::<ReceivedString>() {
            self.0.set_large(LargeString(SharedSlice::new(received.bytes.to_vec())));
        }
        self.0.large_mut().map(|LargeString(bytes)| bytes)
    }

    /// The contents, for modification. A running snapshot copies all of them, so prefer [`Str::range_mut`].
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.range_mut(0..self.bytes().len())
    }

    /// Returns `range` for modification, first padding the string with zeros if it is too short. Request only
    /// the bytes that will change, because a running snapshot copies them.
    #[inline]
    pub fn range_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.grow(range.end);
        if self.0.packed().is_some() {
            &mut self.0.packed_mut().unwrap_or_default()[range]
        } else {
            self.large_mut().map_or(&mut [], |bytes| bytes.range_mut(range))
        }
    }

    /// Replaces the contents with a copy of `value`.
    #[inline]
    pub fn set(&mut self, value: &[u8]) {
        if value.len() <= MAX_PACKED_LEN { self.0.set_packed(value) } else { self.set_owned(value.to_vec()) }
    }

    /// Replaces the contents with `value`, which is not copied if it is large.
    pub fn set_owned(&mut self, value: Vec<u8>) {
        if value.len() <= MAX_PACKED_LEN {
            self.0.set_packed(&value)
        } else {
            self.0.set_large(LargeString(SharedSlice::new(value)))
        }
    }

    /// Pads the string with zeros to at least `len` bytes.
    #[inline]
    pub fn grow(&mut self, len: usize) {
        let old_len = self.bytes().len();
        if len > old_len {
            if len <= MAX_PACKED_LEN {
                self.0.splice(old_len..old_len, len - old_len);
            } else if let Some(bytes) = self.large_mut() {
                bytes.grow(len, round_to_size_class(len), 0);
            } else {
                let mut bytes = vec![0; len];
                bytes[..old_len].copy_from_slice(self.bytes());
                self.set_owned(bytes);
            }
        }
    }

    /// The name that OBJECT ENCODING returns.
    pub fn encoding(&self) -> &'static str {
        match self.bytes() {
            bytes if kvd_resp::parse_i64(bytes).is_some() => "int",
            bytes if bytes.len() <= 44 => "embstr",
            _ => "raw",
        }
    }
}
