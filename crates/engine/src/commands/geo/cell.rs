//! Points, and the geohash grid. A point's score is the Morton code of its cell.

use std::ops::Range;

use crate::{Result, err, parse};

const MAX_LONGITUDE: f64 = 180.0;
/// The edge of the Web Mercator map.
pub const MAX_LATITUDE: f64 = 85.051_128_78;
/// The depth of the grid that scores use: the number of bits per axis.
pub const MAX_DEPTH: u32 = 26;

/// In degrees.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Point {
    pub longitude: f64,
    pub latitude: f64,
}

impl Point {
    pub fn parse(longitude: &[u8], latitude: &[u8]) -> Result<Self> {
        let longitude = parse::parse_float(longitude)?;
        let latitude = parse::parse_float(latitude)?;
        if longitude.abs() > MAX_LONGITUDE || latitude.abs() > MAX_LATITUDE {
            return Err(err!("invalid longitude,latitude pair {longitude:.6},{latitude:.6}"));
        }
        Ok(Self { longitude, latitude })
    }

    /// Returns the center of the score's cell. `score` can be any number, because ZADD can set it.
    #[inline]
    pub fn from_score(score: f64) -> Self {
        let bits = score as i64 as u64;
        let cell =
            Cell { column: extract_even_bits(bits >> 1), row: extract_even_bits(bits), depth: MAX_DEPTH };
        let compute_midpoint =
            |range: Range<f64>, max: f64| ((range.start + range.end) / 2.0).clamp(-max, max);
        Self {
            longitude: compute_midpoint(cell.to_longitude_range(), MAX_LONGITUDE),
            latitude: compute_midpoint(cell.to_latitude_range(), MAX_LATITUDE),
        }
    }

    pub fn to_score(self) -> f64 {
        Cell::from_point(self, MAX_DEPTH).to_morton_code() as f64
    }

    /// Returns the standard geohash, whose latitude range is -90 to 90. A score has too few bits for the last
    /// character.
    pub fn to_geohash(self) -> [u8; 11] {
        const BASE32_ALPHABET: &[u8; 32] = b"0123456789bcdefghjkmnpqrstuvwxyz";
        let bits = Cell {
            row: compute_axis_index(self.latitude, 90.0, MAX_DEPTH),
            ..Cell::from_point(self, MAX_DEPTH)
        }
        .to_morton_code();
        std::array::from_fn(|position| {
            if position < 10 { BASE32_ALPHABET[(bits >> (47 - 5 * position)) as usize % 32] } else { b'0' }
        })
    }
}

/// A rectangle of the grid that halves each axis `depth` times.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cell {
    column: u32,
    row: u32,
    depth: u32,
}

/// Returns the index of the interval that contains `degrees`, on an axis from `-max` to `max`. For `max`
/// itself, the index is one past the last.
fn compute_axis_index(degrees: f64, max: f64, depth: u32) -> u32 {
    ((degrees + max) / (2.0 * max) * f64::from(1 << depth)) as u32
}

#[inline]
fn compute_axis_range(index: u32, max: f64, depth: u32) -> Range<f64> {
    let compute_boundary = |index: f64| -max + index / f64::from(1 << depth) * (2.0 * max);
    compute_boundary(index.into())..compute_boundary(f64::from(index) + 1.0)
}

/// Masks of alternating runs of 1, 2, 4, 8, 16 and 32 set and clear bits.
const INTERLEAVE_MASKS: [u64; 6] =
    [u64::MAX / 3, u64::MAX / 5, u64::MAX / 17, u64::MAX / 257, u64::MAX / 65537, u32::MAX as u64];

/// Moves bit `i` to position `2 * i`.
fn spread_bits(bits: u32) -> u64 {
    (0..5).rfold(bits.into(), |bits: u64, level| (bits | bits << (1 << level)) & INTERLEAVE_MASKS[level])
}

/// Undoes [`spread_bits`].
#[inline]
fn extract_even_bits(bits: u64) -> u32 {
    (0..5).fold(bits & INTERLEAVE_MASKS[0], |bits, level| {
        (bits | bits >> (1 << level)) & INTERLEAVE_MASKS[level + 1]
    }) as u32
}

impl Cell {
    pub fn from_point(point: Point, depth: u32) -> Self {
        Self {
            column: compute_axis_index(point.longitude, MAX_LONGITUDE, depth),
            row: compute_axis_index(point.latitude, MAX_LATITUDE, depth),
            depth,
        }
    }

    fn to_morton_code(self) -> u64 {
        spread_bits(self.column) << 1 | spread_bits(self.row)
    }

    /// Returns the range of scores of the points in this cell.
    pub fn to_score_range(self) -> Range<f64> {
        let shift_to_score = |morton_code: u64| (morton_code << (2 * (MAX_DEPTH - self.depth))) as f64;
        shift_to_score(self.to_morton_code())..shift_to_score(self.to_morton_code() + 1)
    }

    #[inline]
    pub fn to_longitude_range(self) -> Range<f64> {
        compute_axis_range(self.column, MAX_LONGITUDE, self.depth)
    }

    #[inline]
    pub fn to_latitude_range(self) -> Range<f64> {
        compute_axis_range(self.row, MAX_LATITUDE, self.depth)
    }

    /// The grid wraps around at its edges.
    pub fn translate(self, east: i32, north: i32) -> Self {
        let add_wrapping = |index: u32, delta: i32| {
            if delta == 0 { index } else { index.wrapping_add_signed(delta) % (1 << self.depth) }
        };
        Self { column: add_wrapping(self.column, east), row: add_wrapping(self.row, north), ..self }
    }
}
