//! HyperLogLogs: strings that estimate a count of distinct elements, byte-compatible with Redis's.
//!
//! ```text
//! "HYLL" | 0 for dense, 1 for sparse | unused: 3 | last estimate: 8, stale if its top bit is set | registers
//! ```
//!
//! Clients can write any bytes into a string, so all input is validated.

mod dense;
mod estimate;
mod sparse;

use std::borrow::Cow;

pub use sparse::Run;

use self::estimate::RegisterStats;
use crate::types::Str;

const INDEX_BITS: u32 = 14;
const REGISTER_COUNT: usize = 1 << INDEX_BITS;
const HEADER_LEN: usize = 16;
const ENCODING_OFFSET: usize = 4;
const ESTIMATE_RANGE: std::ops::Range<usize> = 8..HEADER_LEN;
const DENSE: u8 = 0;
const SPARSE: u8 = 1;
const STALE_FLAG: u8 = 0x80;

/// A HyperLogLog without elements.
pub const EMPTY: &[u8] = b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\x80\x7f\xff";

/// The reason why a string is not a valid HyperLogLog.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The string has no valid HyperLogLog header.
    #[error("the string has no valid HyperLogLog header")]
    WrongType,
    /// The runs of the sparse encoding do not add up to the number of registers.
    #[error("the sparse runs do not cover exactly {REGISTER_COUNT} registers")]
    Corrupt,
}

/// A failure of [`run_self_test`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SelfTestError {
    /// A value that the test built is not a valid HyperLogLog.
    #[error(transparent)]
    InvalidValue(#[from] Error),
    /// The registers differ from the expected ones after this many elements.
    #[error("the registers are wrong after {0} elements")]
    RegisterMismatch(u64),
    /// The estimate for this many elements is inaccurate.
    #[error("the estimate for {0} elements is not within six standard errors")]
    InaccurateEstimate(u64),
}

/// A string whose header is that of a HyperLogLog.
#[derive(Debug, Clone, Copy)]
pub struct HyperLogLog<'a>(&'a [u8]);

impl<'a> HyperLogLog<'a> {
    /// Validates the header of `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Result<Self, Error> {
        match bytes.split_first_chunk::<HEADER_LEN>() {
            Some(([b'H', b'Y', b'L', b'L', SPARSE, ..], _)) => Ok(Self(bytes)),
            Some(([b'H', b'Y', b'L', b'L', DENSE, ..], body)) if body.len() == dense::BODY_LEN => {
                Ok(Self(bytes))
            }
            _ => Err(Error::WrongType),
        }
    }

    /// Whether the encoding is dense rather than sparse.
    #[inline]
    pub fn is_dense(self) -> bool {
        self.0[ENCODING_OFFSET] == DENSE
    }

    /// The runs of the sparse encoding, or `None` if the encoding is dense.
    pub fn runs(self) -> Option<impl Iterator<Item = Run>> {
        (!self.is_dense()).then(|| sparse::iter_runs(&self.0[HEADER_LEN..]))
    }

    /// The estimate in the header, if the registers have not changed since.
    #[inline]
    pub fn cached_estimate(self) -> Option<u64> {
        let bytes = self.0[ESTIMATE_RANGE].first_chunk()?;
        (bytes[7] & STALE_FLAG == 0).then(|| u64::from_le_bytes(*bytes))
    }

    /// Computes the cardinality estimate from the registers.
    pub fn estimate(self) -> Result<u64, Error> {
        if self.is_dense() {
            let mut registers = Registers::default();
            return registers.merge(self).map(|()| registers.estimate());
        }
        let mut stats = RegisterStats::default();
        sparse::visit_runs(&self.0[HEADER_LEN..], |range, value| stats.add(value, range.len()))?;
        Ok(stats.estimate())
    }
}

/// Records an estimate in a HyperLogLog's header.
pub fn cache_estimate(string: &mut Str, estimate: u64) {
    string.bytes_mut()[ESTIMATE_RANGE].copy_from_slice(&estimate.to_le_bytes());
}

fn invalidate_estimate(bytes: &mut [u8]) {
    bytes[HEADER_LEN - 1] |= STALE_FLAG;
}

/// Adds `elements`, and returns whether a register changed. An error changes nothing. A sparse value that
/// would exceed `max_sparse_len` bytes becomes dense.
#[inline]
pub fn add<'a>(
    string: &mut Str,
    elements: impl Iterator<Item = &'a [u8]>,
    max_sparse_len: usize,
) -> Result<bool, Error> {
    update_registers(string, elements.map(estimate::hash_element), max_sparse_len)
}

/// Raises each register, given as `(index, value)`, to at least that value.
#[inline]
fn update_registers(
    string: &mut Str,
    mut registers: impl Iterator<Item = (usize, u8)>,
    max_sparse_len: usize,
) -> Result<bool, Error> {
    let mut is_changed = false;
    if !HyperLogLog::new(string.bytes())?.is_dense() {
        let mut bytes = Cow::Borrowed(string.bytes());
        for (index, value) in registers.by_ref() {
            if !sparse::update_register(&mut bytes, index, value, max_sparse_len)? {
                bytes = Registers::from_hyperloglog(HyperLogLog(&bytes))?.to_dense(&bytes).into();
                dense::update_register(&mut bytes.to_mut()[HEADER_LEN..], index, value);
                break;
            }
        }
        let Cow::Owned(bytes) = bytes else { return Ok(false) };
        string.set_owned(bytes);
        is_changed = true;
    }
    let bytes = string.bytes_mut();
    registers.for_each(|(index, value)| {
        is_changed |= dense::update_register(&mut bytes[HEADER_LEN..], index, value)
    });
    if is_changed {
        invalidate_estimate(bytes);
    }
    Ok(is_changed)
}

/// Converts to the dense encoding. Returns whether the HyperLogLog was sparse.
pub fn make_dense(string: &mut Str) -> Result<bool, Error> {
    let old = HyperLogLog::new(string.bytes())?;
    if old.is_dense() {
        return Ok(false);
    }
    string.set_owned(Registers::from_hyperloglog(old)?.to_dense(old.0));
    Ok(true)
}

/// Returns the union of HyperLogLogs with the header of the first, or `None` unless all are dense. It is faster than
/// [`Registers`], because it unpacks nothing.
pub fn merge_dense(sources: &[HyperLogLog]) -> Option<Vec<u8>> {
    let (first, others) = sources.split_first().filter(|_| sources.iter().all(|source| source.is_dense()))?;
    let mut bytes = first.0.to_vec();
    others.iter().for_each(|other| dense::merge_packed(&mut bytes[HEADER_LEN..], &other.0[HEADER_LEN..]));
    invalidate_estimate(&mut bytes);
    Some(bytes)
}

/// The union of HyperLogLogs, at a byte per register.
pub struct Registers {
    /// Boxed, because each move of the array would cost as much as a merge.
    values: Box<[u8; REGISTER_COUNT]>,
    has_dense_source: bool,
}

impl Default for Registers {
    fn default() -> Self {
        Self { values: Box::new([0; REGISTER_COUNT]), has_dense_source: false }
    }
}

impl Registers {
    /// Decodes the registers of `source`.
    pub fn from_hyperloglog(source: HyperLogLog) -> Result<Self, Error> {
        let mut registers = Self::default();
        registers.merge(source).map(|()| registers)
    }

    /// The value of each register.
    pub fn values(&self) -> &[u8] {
        &*self.values
    }

    /// Adds one element to the union.
    #[inline]
    pub fn add(&mut self, element: &[u8]) {
        let (index, value) = estimate::hash_element(element);
        self.values[index] = self.values[index].max(value);
    }

    /// Adds `source` to the union.
    pub fn merge(&mut self, source: HyperLogLog) -> Result<(), Error> {
        let body = &source.0[HEADER_LEN..];
        if source.is_dense() {
            self.has_dense_source = true;
            dense::merge(&mut self.values, body);
            return Ok(());
        }
        sparse::visit_runs(body, |range, value| {
            if value != 0 {
                self.values[range].iter_mut().for_each(|old| *old = value.max(*old));
            }
        })
    }

    /// Computes the cardinality estimate of the union.
    pub fn estimate(&self) -> u64 {
        estimate::compute_stats(&self.values).estimate()
    }

    /// Writes the union into a HyperLogLog that is one of its sources.
    pub fn store(&self, string: &mut Str, max_sparse_len: usize) -> Result<(), Error> {
        if self.has_dense_source {
            string.set_owned(self.to_dense(HyperLogLog::new(string.bytes())?.0));
        } else {
            // Each update searches the sparse runs, so only the registers that change are updated.
            const BLOCK_LEN: usize = 32;
            let old = Self::from_hyperloglog(HyperLogLog::new(string.bytes())?)?;
            let blocks =
                self.values.as_chunks::<BLOCK_LEN>().0.iter().zip(old.values.as_chunks::<BLOCK_LEN>().0);
            let changed_blocks = blocks.enumerate().filter(|(_, (new, old))| new != old);
            let changed_indexes = changed_blocks
                .flat_map(|(block_index, _)| block_index * BLOCK_LEN..(block_index + 1) * BLOCK_LEN)
                .filter(|&index| self.values[index] > old.values[index]);
            update_registers(
                string,
                changed_indexes.map(|index| (index, self.values[index])),
                max_sparse_len,
            )?;
        }
        invalidate_estimate(string.bytes_mut());
        Ok(())
    }

    /// Returns the dense encoding, with the other header fields copied from `old`.
    fn to_dense(&self, old: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; HEADER_LEN + dense::BODY_LEN];
        bytes[..HEADER_LEN].copy_from_slice(&old[..HEADER_LEN]);
        bytes[ENCODING_OFFSET] = DENSE;
        dense::pack(&self.values, &mut bytes[HEADER_LEN..]);
        bytes
    }
}

/// Checks that both encodings store registers correctly, and that estimates are within six standard errors.
pub fn run_self_test(seed: u64) -> Result<(), SelfTestError> {
    let [mut initially_sparse, mut dense] = [(); 2].map(|()| Str::new(b"", EMPTY, None));
    let mut expected = Registers::default();
    make_dense(&mut dense)?;
    for element_count in 1..=100_000u64 {
        let element = (element_count ^ seed).to_le_bytes();
        let (index, value) = estimate::hash_element(&element);
        expected.values[index] = value.max(expected.values[index]);
        for string in [&mut initially_sparse, &mut dense] {
            add(string, [&element[..]].into_iter(), 3000)?;
            if element_count.is_power_of_two() {
                let parsed = HyperLogLog::new(string.bytes())?;
                if Registers::from_hyperloglog(parsed)?.values != expected.values {
                    return Err(SelfTestError::RegisterMismatch(element_count));
                }
                // The constant 3 allows for register collisions at small counts.
                let max_error =
                    3 + (6.0 * 1.04 / (REGISTER_COUNT as f64).sqrt() * element_count as f64) as u64;
                if parsed.estimate()?.abs_diff(element_count) > max_error {
                    return Err(SelfTestError::InaccurateEstimate(element_count));
                }
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
