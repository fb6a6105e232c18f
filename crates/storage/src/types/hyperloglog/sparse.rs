//! The sparse encoding: runs of equal registers.
//!
//! ```text
//! 00nnnnnn            n + 1 zeros
//! 01nnnnnn nnnnnnnn   n + 1 zeros
//! 1vvvvvnn            n + 1 registers of value v + 1
//! ```

use std::borrow::Cow;
use std::ops::Range;

use super::{Error, HEADER_LEN, REGISTER_COUNT};

const MAX_VALUE: u8 = 32;
const MAX_VALUE_RUN: usize = 4;
const MAX_SHORT_ZERO_RUN: usize = 64;

/// Consecutive registers with the same value.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    /// The value of the registers.
    pub value: u8,
    /// The number of registers.
    pub len: usize,
    /// Whether the run is encoded in two bytes rather than one.
    pub is_long: bool,
}

impl Run {
    #[inline]
    fn new(value: u8, len: usize) -> Self {
        Self { value, len, is_long: len > MAX_SHORT_ZERO_RUN }
    }

    /// Decodes the run at the start of `bytes`. Returns `None` if they are truncated.
    #[inline]
    fn read(bytes: &[u8]) -> Option<Self> {
        Some(match *bytes.first()? {
            byte @ 0..0x40 => Self::new(0, usize::from(byte) + 1),
            byte @ 0x80.. => Self::new((byte >> 2 & 0x1f) + 1, usize::from(byte & 3) + 1),
            high => {
                let len = usize::from(u16::from_be_bytes([high & 0x3f, *bytes.get(1)?])) + 1;
                Self { value: 0, len, is_long: true }
            }
        })
    }

    #[inline]
    fn size(self) -> usize {
        1 + usize::from(self.is_long)
    }

    fn encode(self) -> impl Iterator<Item = u8> + Clone {
        let [high, low] = (self.len as u16 - 1).to_be_bytes();
        let first = match self.value {
            0 if self.is_long => 0x40 | high,
            0 => low,
            value => 0x80 | (value - 1) << 2 | low,
        };
        [first, low].into_iter().take(self.size())
    }
}

pub fn iter_runs(mut body: &[u8]) -> impl Iterator<Item = Run> {
    std::iter::from_fn(move || Run::read(body).inspect(|run| body = &body[run.size()..]))
}

/// Calls `visit` with each run's range of registers and their value.
#[inline]
pub fn visit_runs(body: &[u8], mut visit: impl FnMut(Range<usize>, u8)) -> Result<(), Error> {
    let mut start = 0;
    let mut size = 0;
    for run in iter_runs(body) {
        if start + run.len > REGISTER_COUNT {
            return Err(Error::Corrupt);
        }
        visit(start..start + run.len, run.value);
        start += run.len;
        size += run.size();
    }
    if start == REGISTER_COUNT && size == body.len() { Ok(()) } else { Err(Error::Corrupt) }
}

/// Returns the number of registers that `bytes` cover, if each byte is a one-byte run.
#[inline]
fn count_short_run_registers(bytes: [u8; 8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 0xff;
    let word = u64::from_le_bytes(bytes);
    let is_zeros = !word >> 7 & ONES;
    let lens = word & ((3 * ONES) | (is_zeros * 0x3c));
    // Sums of four stay within a byte, so one multiplication adds up each half.
    let sums = lens.wrapping_mul(0x0101_0101).to_le_bytes();
    (word >> 6 & is_zeros == 0).then(|| usize::from(sums[3]) + usize::from(sums[7]) + 8)
}

struct RunLocation {
    run: Run,
    offset: usize,
    /// The offset of the previous run, or `offset` for the first run.
    previous_offset: usize,
    /// The index of the register within the run.
    index_in_run: usize,
}

#[inline]
fn find_run(bytes: &[u8], index: usize) -> Option<RunLocation> {
    let mut previous_offset = HEADER_LEN;
    let mut offset = HEADER_LEN;
    let mut index_in_run = index;
    loop {
        if let Some(register_count) =
            bytes[offset..].first_chunk().and_then(|&word| count_short_run_registers(word))
            && register_count <= index_in_run
        {
            previous_offset = offset + 7;
            offset += 8;
            index_in_run -= register_count;
            continue;
        }
        for _ in 0..4 {
            let run = Run::read(&bytes[offset..])?;
            if index_in_run < run.len {
                return Some(RunLocation { run, offset, previous_offset, index_in_run });
            }
            previous_offset = offset;
            offset += run.size();
            index_in_run -= run.len;
        }
    }
}

/// Raises register `index` to `value`. `bytes` is the complete string, which is copied only if it changes.
/// Returns false, and changes nothing, if the result needs the dense encoding.
#[inline]
pub fn update_register(
    bytes: &mut Cow<[u8]>,
    index: usize,
    value: u8,
    max_len: usize,
) -> Result<bool, Error> {
    if value > MAX_VALUE {
        return Ok(false);
    }
    let RunLocation { run, offset, previous_offset, index_in_run } =
        find_run(bytes, index).ok_or(Error::Corrupt)?;
    if run.value >= value {
        return Ok(true);
    }
    let parts = [
        Run::new(run.value, index_in_run),
        Run::new(value, 1),
        Run::new(run.value, run.len - index_in_run - 1),
    ];
    let encoded = parts.into_iter().filter(|part| part.len > 0).flat_map(Run::encode);
    let len = bytes.len() - run.size() + encoded.clone().count();
    if len > bytes.len().max(max_len) {
        return Ok(false);
    }
    bytes.to_mut().splice(offset..offset + run.size(), encoded);
    merge_runs(bytes.to_mut(), previous_offset);
    Ok(true)
}

/// Merges adjacent runs of equal value after a change. Five steps cover up to three new runs and one on each
/// side.
fn merge_runs(bytes: &mut Vec<u8>, mut offset: usize) {
    for _ in 0..5 {
        let mut following_runs = iter_runs(&bytes[offset..]);
        let (Some(run), Some(next)) = (following_runs.next(), following_runs.next()) else { return };
        drop(following_runs);
        if run.value != 0 && run.value == next.value && run.len + next.len <= MAX_VALUE_RUN {
            bytes.splice(offset..offset + 2, Run::new(run.value, run.len + next.len).encode());
        } else {
            offset += run.size();
        }
    }
}
