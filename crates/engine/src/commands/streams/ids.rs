//! Parses stream entry IDs and ID intervals.

use std::ops::RangeInclusive;

use kvd_resp::Args;
use kvd_storage::types::stream::Id;
use smallvec::SmallVec;

use crate::{Error, Result};

const INVALID_ID: Error = Error::new("ERR Invalid stream ID specified as stream command argument");
const MAX_ID_LEN: usize = 127;

/// Unlike other integers, the parts of an ID may have leading spaces, a plus sign and leading zeros.
#[inline]
fn parse_id_part(text: &[u8]) -> Option<u64> {
    kvd_resp::parse_u64(text).or_else(|| str::from_utf8(text.trim_ascii_start()).ok()?.parse().ok())
}

/// Returns the milliseconds and the unparsed text after the dash.
#[inline]
fn split_id(arg: &[u8]) -> Result<(u64, Option<&[u8]>)> {
    let mut parts = arg.splitn(2, |&byte| byte == b'-');
    let ms = parts.next().filter(|_| arg.len() <= MAX_ID_LEN).and_then(parse_id_part).ok_or(INVALID_ID)?;
    Ok((ms, parts.next()))
}

#[inline]
fn parse_with_default_seq(arg: &[u8], default: u64) -> Result<Id> {
    let (ms, seq) = split_id(arg)?;
    Ok(Id { ms, seq: seq.map_or(Some(default), parse_id_part).ok_or(INVALID_ID)? })
}

/// Parses `ms-seq`, or `ms` with the sequence number 0.
#[inline]
pub fn parse_exact(arg: &[u8]) -> Result<Id> {
    parse_with_default_seq(arg, 0)
}

/// Applies [`parse_exact`] to each of `args`.
pub fn parse_list(args: Args) -> Result<SmallVec<Id, 8>> {
    args.iter().map(parse_exact).collect()
}

/// Also accepts `-` and `+`.
pub fn parse_bound(arg: &[u8], default_seq: u64) -> Result<Id> {
    match arg {
        b"-" => Ok(Id::MIN),
        b"+" => Ok(Id::MAX),
        _ => parse_with_default_seq(arg, default_seq),
    }
}

/// Parses the first ID of an interval. A `(` prefix excludes the ID.
pub fn parse_start(arg: &[u8]) -> Result<Id> {
    match arg {
        [b'(', id @ ..] => parse_exact(id)?.next().ok_or(Error::new("ERR invalid start ID for the interval")),
        _ => parse_bound(arg, 0),
    }
}

pub fn parse_interval(first: &[u8], last: &[u8]) -> Result<RangeInclusive<Id>> {
    let first = parse_start(first)?;
    let last = match last {
        [b'(', id @ ..] => parse_with_default_seq(id, u64::MAX)?.previous(),
        _ => Some(parse_bound(last, u64::MAX)?),
    };
    Ok(first..=last.ok_or(Error::new("ERR invalid end ID for the interval"))?)
}

/// Returns the range of all IDs greater than `id`, which may be empty.
#[inline]
pub fn make_range_after(id: Id) -> RangeInclusive<Id> {
    id.next().map_or(Id::MAX..=Id::MIN, |next| next..=Id::MAX)
}

/// The ID argument of XADD: `*`, `ms-*` or `ms-seq`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NewId {
    /// `*`.
    Automatic,
    /// `ms-*`.
    InMillisecond(u64),
    /// `ms-seq`.
    Exact(Id),
}

impl NewId {
    #[inline]
    pub(super) fn parse(arg: &[u8]) -> Result<Self> {
        match arg {
            b"*" => Ok(Self::Automatic),
            [.., b'-', b'*'] => match split_id(arg)? {
                (ms, Some(b"*")) => Ok(Self::InMillisecond(ms)),
                _ => Err(INVALID_ID),
            },
            _ => parse_exact(arg).map(Self::Exact),
        }
    }

    /// Returns the ID of the entry that follows `last_id` at the time `now`.
    #[inline]
    pub fn resolve(self, last_id: Id, now: u64) -> Result<Id> {
        const EXHAUSTED: Error =
            Error::new("ERR The stream has exhausted the last possible ID, unable to add more items");
        const TOO_SMALL: Error =
            Error::new("ERR The ID specified in XADD is equal or smaller than the target stream top item");
        let min_id = last_id.next().ok_or(EXHAUSTED)?;
        match self {
            Self::Automatic => Ok(min_id.max(Id { ms: now, seq: 0 })),
            Self::InMillisecond(ms) if ms >= min_id.ms => Ok(min_id.max(Id { ms, seq: 0 })),
            Self::Exact(id) if id >= min_id => Ok(id),
            _ => Err(TOO_SMALL),
        }
    }
}
