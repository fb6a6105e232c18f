//! The times and offsets that name a moment of the history.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

pub(super) const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// A time, which is displayed and serialised in RFC 3339 syntax.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnixNanos(pub u64);

impl UnixNanos {
    pub fn to_millis(self) -> u64 {
        self.0 / 1_000_000
    }

    pub(super) fn add_nanos(self, nanos: u64) -> Self {
        Self(self.0.saturating_add(nanos))
    }
}

impl Display for UnixNanos {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(self.0)).fmt(f)
    }
}

impl Serialize for UnixNanos {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The first write that a restore leaves out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Time(UnixNanos),
    /// A replication offset.
    Offset(u64),
}

/// An invalid value of `--until`. clap adds the flag's name and value to the message.
#[derive(Debug, thiserror::Error)]
#[error(
    "expected an offset, or an RFC 3339 time with a zone, such as 2027-01-08T14:30:00Z or 2027-01-08T15:30:00+01:00"
)]
pub struct UntilError;

/// humantime reads only UTC, so the zone is applied here.
fn parse_time(text: &str) -> Option<UnixNanos> {
    let text = text.to_ascii_uppercase().replacen(' ', "T", 1);
    let (local_time, zone_seconds) = match text.strip_suffix('Z') {
        Some(local_time) => (local_time, 0),
        None => {
            let (local_time, zone) = text.split_at_checked(text.len().checked_sub(6)?)?;
            let &[sign @ (b'+' | b'-'), h1, h2, b':', m1, m2] = zone.as_bytes() else { return None };
            let [h1, h2, m1, m2] = [h1, h2, m1, m2].map(|digit| char::from(digit).to_digit(10));
            let (hours, minutes) = (h1? * 10 + h2?, m1? * 10 + m2?);
            let seconds = (hours < 24 && minutes < 60).then_some(i64::from(hours * 3600 + minutes * 60))?;
            (local_time, if sign == b'+' { seconds } else { -seconds })
        }
    };
    // humantime would ignore what follows another zone.
    let fraction = local_time.get("2027-01-08T14:30:00".len()..)?;
    let is_digits = |digits: &str| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    if !fraction.is_empty() && !fraction.strip_prefix('.').is_some_and(is_digits) {
        return None;
    }
    let since_epoch = humantime::parse_rfc3339(&format!("{local_time}Z")).ok()?.duration_since(UNIX_EPOCH);
    let nanos = u64::try_from(since_epoch.ok()?.as_nanos()).ok()?;
    nanos.checked_sub_signed(zone_seconds * NANOS_PER_SECOND as i64).map(UnixNanos)
}

impl FromStr for Until {
    type Err = UntilError;

    fn from_str(text: &str) -> Result<Self, UntilError> {
        let text = text.trim();
        text.parse().ok().map(Self::Offset).or_else(|| parse_time(text).map(Self::Time)).ok_or(UntilError)
    }
}

impl Display for Until {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Time(time) => time.fmt(f),
            Self::Offset(offset) => offset.fmt(f),
        }
    }
}

/// A point between two writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Moment {
    pub time: Option<UnixNanos>,
    pub offset: u64,
}

impl Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.time {
            Some(time) => write!(f, "{time} (offset {})", self.offset),
            None => write!(f, "offset {}", self.offset),
        }
    }
}

/// An interval in which every moment can be restored, including both ends. If it has no times, only an offset or the
/// exact time of a write selects a moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct CoveredRange {
    pub start: Moment,
    pub end: Moment,
}

impl Display for CoveredRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} to {}", self.start, self.end)
    }
}
