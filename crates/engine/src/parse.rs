//! Argument parsers that return Redis's error replies.

use std::borrow::Cow;
use std::ops::{Deref, Range, RangeInclusive};

use kvd_resp::{Args, parse_f64, parse_i64};

use crate::{Error, ExpiryClock, Result, err};

/// Parses a 64-bit integer.
#[inline]
pub fn parse_int(arg: &[u8]) -> Result<i64> {
    parse_i64(arg).ok_or(Error::NOT_INTEGER)
}

/// Parses an integer that must be in `range`.
pub fn parse_int_in_range(arg: &[u8], range: RangeInclusive<i64>) -> Result<i64> {
    Some(parse_int(arg)?).filter(|number| range.contains(number)).ok_or_else(|| {
        err!("value is out of range, value must between {} and {}", range.start(), range.end())
    })
}

/// Parses an integer of at least `min`. Any other input returns `error`.
#[inline]
pub fn parse_count_at_least(arg: &[u8], min: usize, error: Error) -> Result<usize> {
    parse_i64(arg).and_then(|number| usize::try_from(number).ok()).filter(|&count| count >= min).ok_or(error)
}

/// Parses a floating-point number.
#[inline]
pub fn parse_float(arg: &[u8]) -> Result<f64> {
    parse_f64(arg).ok_or(Error::NOT_FLOAT)
}

/// Removes and returns an option's value, which is the next argument. It is a syntax error if there is none.
#[inline]
pub fn take_option_value<'a>(options: &mut Args<'a>) -> Result<&'a [u8]> {
    options.pop_front().ok_or(Error::SYNTAX)
}

/// Returns whether `options` is the keyword `flag`. Anything else but no options is a syntax error.
#[inline]
pub fn parse_trailing_flag(options: Args, flag: &[u8]) -> Result<bool> {
    match options.len() {
        0 => Ok(false),
        1 if options[0].eq_ignore_ascii_case(flag) => Ok(true),
        _ => Err(Error::SYNTAX),
    }
}

/// Converts `arg` to lower case, for `match &*to_keyword(arg) { b"nx" => ... }`. The result is empty if `arg`
/// is too long to be a keyword.
#[inline]
pub fn to_keyword(arg: &[u8]) -> impl Deref<Target = [u8]> + use<> {
    struct Keyword([u8; 24], usize);
    impl Deref for Keyword {
        type Target = [u8];
        fn deref(&self) -> &[u8] {
            &self.0[..self.1]
        }
    }
    let mut lowercase = [0; 24];
    lowercase.iter_mut().zip(arg).for_each(|(lowercase, byte)| *lowercase = byte.to_ascii_lowercase());
    Keyword(lowercase, if arg.len() <= lowercase.len() { arg.len() } else { 0 })
}

/// Returns the first 128 bytes of `arg`, for an error message.
pub fn truncate_for_error(arg: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&arg[..arg.len().min(128)])
}

/// Resolves the inclusive range from `start` to `stop`, where negative indexes count from `len`.
#[inline]
pub fn resolve_index_range(start: i64, stop: i64, len: usize) -> Range<usize> {
    let resolve = |index: i64| if index < 0 { index + len as i64 } else { index };
    let start = resolve(start).max(0);
    let end = resolve(stop).saturating_add(1).min(len as i64);
    if start < end { start as usize..end as usize } else { 0..0 }
}

/// Parses a `numkeys` argument, which must be positive.
pub fn parse_key_count(arg: &[u8]) -> Result<usize> {
    parse_count_at_least(arg, 1, Error::new("ERR numkeys should be greater than 0"))
}

/// Parses the number of elements to pop or move, which must be positive.
pub fn parse_positive_count(arg: &[u8]) -> Result<usize> {
    parse_count_at_least(arg, 1, Error::new("ERR count should be greater than 0"))
}

/// Parses `numkeys key [key ...] end [COUNT count]` into the keys, the end and the count.
pub fn parse_multi_pop<'a, E>(
    args: Args<'a>,
    parse_end: fn(&[u8]) -> Result<E>,
) -> Result<(Args<'a>, E, usize)> {
    let key_count = parse_key_count(&args[0])?;
    let mut options = args.skip(1 + key_count);
    let end = parse_end(take_option_value(&mut options)?)?;
    let mut count = 1;
    if options.len() > 1 && options[0].eq_ignore_ascii_case(b"count") {
        count = parse_positive_count(&options[1])?;
        options = options.skip(2);
    }
    if options.is_empty() { Ok((args.slice(1..1 + key_count), end, count)) } else { Err(Error::SYNTAX) }
}

/// Parses a blocking command's timeout in seconds into a deadline. Zero is `None`: no timeout.
pub fn parse_timeout_seconds(arg: &[u8], now: u64) -> Result<Option<u64>> {
    let seconds = parse_f64(arg).ok_or(Error::new("ERR timeout is not a float or out of range"))?;
    compute_deadline((seconds * 1000.0).ceil() as i64, now)
}

/// Like [`parse_timeout_seconds`], for an integer number of milliseconds.
pub fn parse_timeout_millis(arg: &[u8], now: u64) -> Result<Option<u64>> {
    compute_deadline(parse_i64(arg).ok_or(Error::new("ERR timeout is not an integer or out of range"))?, now)
}

fn compute_deadline(millis: i64, now: u64) -> Result<Option<u64>> {
    match millis {
        ..0 => Err(Error::new("ERR timeout is negative")),
        0 => Ok(None),
        _ => {
            Ok(Some(millis.checked_add(now as i64).ok_or(Error::new("ERR timeout is out of range"))? as u64))
        }
    }
}

/// The unit of an expiry argument, and whether it is relative or absolute.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExpiryFormat {
    /// EX: seconds from now.
    Seconds,
    /// PX: milliseconds from now.
    Millis,
    /// EXAT: a Unix time in seconds.
    UnixSeconds,
    /// PXAT: a Unix time in milliseconds.
    UnixMillis,
}

impl ExpiryFormat {
    /// Converts EX, PX, EXAT or PXAT, in lower case.
    #[inline]
    pub fn from_keyword(keyword: &[u8]) -> Option<Self> {
        match keyword {
            b"ex" => Some(Self::Seconds),
            b"px" => Some(Self::Millis),
            b"exat" => Some(Self::UnixSeconds),
            b"pxat" => Some(Self::UnixMillis),
            _ => None,
        }
    }

    /// Converts `amount` to Unix milliseconds on the expiry clock. Returns `None` on overflow.
    #[inline]
    pub fn resolve_deadline(self, amount: i64, clock: ExpiryClock) -> Option<i64> {
        match self {
            Self::Seconds => amount.checked_mul(1000)?.checked_add(clock.now as i64),
            Self::Millis => amount.checked_add(clock.now as i64),
            Self::UnixSeconds => Some(clock.convert_from_client(amount.checked_mul(1000)?)),
            Self::UnixMillis => Some(clock.convert_from_client(amount)),
        }
    }

    /// Converts `deadline` to this format, as TTL, PTTL, EXPIRETIME and PEXPIRETIME return it.
    pub fn convert_deadline(self, deadline: u64, clock: ExpiryClock) -> i64 {
        let millis = if matches!(self, Self::Seconds | Self::Millis) {
            deadline.saturating_sub(clock.now)
        } else {
            clock.convert_to_client(deadline)
        };
        (if matches!(self, Self::Seconds | Self::UnixSeconds) { (millis + 500) / 1000 } else { millis })
            as i64
    }

    /// Parses an amount that must be positive into a deadline. `command` is for the error message.
    #[inline]
    pub fn parse_deadline(self, arg: &[u8], clock: ExpiryClock, command: &[u8]) -> Result<u64> {
        let deadline = Some(parse_int(arg)?)
            .filter(|&amount| amount > 0)
            .and_then(|amount| self.resolve_deadline(amount, clock));
        deadline.map(|deadline| deadline as u64).ok_or_else(|| Self::build_invalid_time_error(command))
    }

    /// Creates the error for an expiry argument of `command` that is out of range.
    pub fn build_invalid_time_error(command: &[u8]) -> Error {
        err!("invalid expire time in '{}' command", truncate_for_error(command).to_lowercase())
    }
}

/// The count argument of SRANDMEMBER, HRANDFIELD and ZRANDMEMBER.
#[derive(Debug, Clone, Copy)]
pub enum SampleCount {
    /// A positive count: each element is returned at most once.
    Distinct(usize),
    /// A negative count: an element may be returned more than once.
    WithRepeats(usize),
}

impl SampleCount {
    /// The collection's size does not bound a sample with repeats, so it needs a limit.
    const MAX_REPEATS: usize = 1 << 24;

    /// Parses a signed count.
    pub fn parse(arg: &[u8]) -> Result<Self> {
        match parse_int_in_range(arg, -i64::MAX..=i64::MAX)? {
            count @ 0.. => Ok(Self::Distinct(count as usize)),
            count if count.unsigned_abs() <= Self::MAX_REPEATS as u64 => {
                Ok(Self::WithRepeats(-count as usize))
            }
            _ => Err(err!(
                "value is out of range, at most {} elements can be drawn with repeats",
                Self::MAX_REPEATS
            )),
        }
    }

    /// Parses `count [option]`, and returns whether `option` is present. The option doubles the length of the
    /// reply.
    pub fn parse_with_option(args: Args, option: &[u8]) -> Result<(Self, bool)> {
        let magnitude = parse_int_in_range(&args[0], -i64::MAX..=i64::MAX)?.abs();
        let has_option = parse_trailing_flag(args.skip(1), option)?;
        if has_option && magnitude > i64::MAX / 2 {
            return Err(Error::new("ERR value is out of range"));
        }
        Ok((Self::parse(&args[0])?, has_option))
    }
}
