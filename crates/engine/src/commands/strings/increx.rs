//! INCREX: an increment with bounds and an expiry, as rate limiters need it. It is replicated as SET.

use kvd_resp::{Args, Reply, parse_i64};
use kvd_storage::types::Str;

use crate::commands::expire::expire_at;
use crate::commands::long_double::{DecimalText, LongDouble};
use crate::parse::{self, ExpiryFormat, to_keyword};
use crate::{Change, Context, Error, Result, err};

/// The arithmetic of BYINT or of BYFLOAT.
trait Counter: Copy + PartialOrd {
    const ZERO: Self;
    /// The keyspace event.
    const EVENT: &str;
    /// Completes "the argument is not ..." in errors.
    const DESCRIPTION: &str;
    const DIFFERENCE_OVERFLOW: Error;

    fn get_limits() -> [Self; 2];
    fn parse(text: &[u8]) -> Option<Self>;
    fn parse_stored(text: &[u8]) -> Result<Self>;
    fn checked_add(self, other: Self) -> Option<Self>;
    fn checked_sub(self, other: Self) -> Option<Self>;
    fn to_text(self) -> DecimalText;
    fn write_reply(self, reply: &mut Reply);

    /// `name` is the subject of the error.
    fn parse_argument(text: &[u8], name: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| err!("{name} is not {}", Self::DESCRIPTION))
    }
}

impl Counter for i64 {
    const ZERO: Self = 0;
    const EVENT: &str = "incrby";
    const DESCRIPTION: &str = "an integer or out of range";
    const DIFFERENCE_OVERFLOW: Error = Error::new("ERR applied increment would overflow");

    fn get_limits() -> [Self; 2] {
        [Self::MIN, Self::MAX]
    }

    fn parse(text: &[u8]) -> Option<Self> {
        parse_i64(text)
    }

    fn parse_stored(text: &[u8]) -> Result<Self> {
        parse::parse_int(text)
    }

    fn checked_add(self, other: Self) -> Option<Self> {
        i64::checked_add(self, other)
    }

    fn checked_sub(self, other: Self) -> Option<Self> {
        i64::checked_sub(self, other)
    }

    fn to_text(self) -> DecimalText {
        itoa::Buffer::new().format(self).as_bytes().into()
    }

    fn write_reply(self, reply: &mut Reply) {
        reply.write_int(self);
    }
}

impl Counter for LongDouble {
    const ZERO: Self = LongDouble::ZERO;
    const EVENT: &str = "incrbyfloat";
    const DESCRIPTION: &str = "a valid float";
    const DIFFERENCE_OVERFLOW: Error = Error::new("ERR applied increment would be Infinity");

    fn get_limits() -> [Self; 2] {
        [-Self::largest(), Self::largest()]
    }

    fn parse(text: &[u8]) -> Option<Self> {
        LongDouble::parse(text)
    }

    fn parse_stored(text: &[u8]) -> Result<Self> {
        let value = LongDouble::parse(text).ok_or(Error::NOT_FLOAT)?;
        value.is_finite().then_some(value).ok_or(Error::new("ERR value cannot be Infinity"))
    }

    fn checked_add(self, other: Self) -> Option<Self> {
        LongDouble::checked_add(self, other)
    }

    fn checked_sub(self, other: Self) -> Option<Self> {
        LongDouble::checked_add(self, -other)
    }

    fn to_text(self) -> DecimalText {
        self.format()
    }

    fn write_reply(self, reply: &mut Reply) {
        reply.write_double_text(&self.format());
    }
}

enum Increment {
    Integer(i64),
    Float(LongDouble),
}

#[derive(Default)]
struct IncrexOptions<'a> {
    increment: Option<Increment>,
    /// LBOUND and UBOUND. Their type is that of the increment, which may follow them.
    bounds: [Option<&'a [u8]>; 2],
    saturates: bool,
    /// XX or NX.
    must_exist: Option<bool>,
    expiry: Option<(ExpiryFormat, &'a [u8])>,
    /// ENX.
    keeps_existing_expiry: bool,
    persists: bool,
}

impl<'a> IncrexOptions<'a> {
    fn parse(mut remaining_args: Args<'a>) -> Result<Self> {
        let mut options = Self::default();
        while let Some(arg) = remaining_args.pop_front() {
            let mut take_value = || parse::take_option_value(&mut remaining_args);
            let has_expiry_option = options.expiry.is_some() || options.persists;
            match &*to_keyword(arg) {
                b"byint" if options.increment.is_none() => {
                    options.increment =
                        Some(Increment::Integer(i64::parse_argument(take_value()?, "Increment")?));
                }
                b"byfloat" if options.increment.is_none() => {
                    let increment = LongDouble::parse_argument(take_value()?, "Increment")?;
                    if !increment.is_finite() {
                        return Err(Error::new("ERR BYFLOAT increment cannot be Infinity"));
                    }
                    options.increment = Some(Increment::Float(increment));
                }
                b"lbound" if options.bounds[0].is_none() => options.bounds[0] = Some(take_value()?),
                b"ubound" if options.bounds[1].is_none() => options.bounds[1] = Some(take_value()?),
                b"saturate" if !options.saturates => options.saturates = true,
                keyword @ (b"nx" | b"xx") if options.must_exist.is_none() => {
                    options.must_exist = Some(keyword == b"xx");
                }
                b"enx" if !options.keeps_existing_expiry && !options.persists => {
                    options.keeps_existing_expiry = true
                }
                b"persist" if !has_expiry_option && !options.keeps_existing_expiry => options.persists = true,
                keyword => {
                    let unit = ExpiryFormat::from_keyword(keyword).filter(|_| !has_expiry_option);
                    options.expiry = Some((unit.ok_or(Error::SYNTAX)?, take_value()?));
                }
            }
        }
        Ok(options)
    }

    fn parse_bounds<N: Counter>(&self) -> Result<[N; 2]> {
        let [lowest, highest] = N::get_limits();
        let min = self.bounds[0].map_or(Ok(lowest), |text| N::parse_argument(text, "LBOUND"))?;
        let max = self.bounds[1].map_or(Ok(highest), |text| N::parse_argument(text, "UBOUND"))?;
        if min > max { Err(Error::new("ERR LBOUND can't be greater than UBOUND")) } else { Ok([min, max]) }
    }

    /// Returns the new value, or `None` if it is out of bounds without SATURATE.
    fn add_within_bounds<N: Counter>(&self, value: N, increment: N, [min, max]: [N; 2]) -> Option<N> {
        let violated_bound = match value.checked_add(increment) {
            Some(sum) if sum > max => max,
            Some(sum) if sum < min => min,
            Some(sum) => return Some(sum),
            None if increment < N::ZERO => min,
            None => max,
        };
        self.saturates.then_some(violated_bound)
    }
}

pub fn increx(cx: &mut Context, args: Args) -> Result {
    let options = IncrexOptions::parse(args.skip(2))?;
    match options.increment {
        None => increment_counter(cx, args, &options, 1),
        Some(Increment::Integer(increment)) => increment_counter(cx, args, &options, increment),
        Some(Increment::Float(increment)) => increment_counter(cx, args, &options, increment),
    }
}

fn increment_counter<N: Counter>(
    cx: &mut Context,
    args: Args,
    options: &IncrexOptions,
    increment: N,
) -> Result {
    let key = &args[1];
    let bounds = options.parse_bounds::<N>()?;
    if options.keeps_existing_expiry && options.expiry.is_none() {
        return Err(Error::new("ERR ENX flag requires an expiration"));
    }
    let clock = cx.db.get_expiry_clock();
    let deadline =
        options.expiry.map(|(unit, amount)| unit.parse_deadline(amount, clock, &args[0])).transpose()?;
    let string = cx.db.read_for_write::<Str>(key)?;
    let old_value = string.map_or(Ok(N::ZERO), |string| N::parse_stored(string.bytes()))?;
    let should_apply = options.must_exist.is_none_or(|expected| expected == string.is_some());
    let new_value = options.add_within_bounds(old_value, increment, bounds).filter(|_| should_apply);
    let value = new_value.unwrap_or(old_value);
    let applied_increment = value.checked_sub(old_value).ok_or(N::DIFFERENCE_OVERFLOW)?;
    cx.reply.begin_array(2);
    value.write_reply(&mut cx.reply);
    applied_increment.write_reply(&mut cx.reply);
    if new_value.is_none() {
        return Ok(());
    }

    let has_expiry = cx.db.peek_entry(key).is_some_and(|entry| entry.expiry().is_some());
    let deadline = deadline.filter(|_| !(options.keeps_existing_expiry && has_expiry));
    if let Some(deadline) = deadline.filter(|&deadline| cx.db.has_passed(deadline as i64)) {
        expire_at(&mut cx.db, key, deadline as i64);
        return Ok(());
    }
    let text = value.to_text();
    cx.db.upsert(key, |string: &mut Str| Ok((string.set(&text), Change::new(N::EVENT))))?;
    if deadline.is_some() || (options.persists && has_expiry) {
        cx.db.set_expiry(key, deadline);
        // The command counts once towards the `save` rules.
        cx.db.change_count -= 1;
    }
    match deadline {
        Some(deadline) => {
            cx.db.replicate([b"SET", key, &text, b"PXAT", itoa::Buffer::new().format(deadline).as_bytes()]);
        }
        None if options.persists => cx.db.replicate([b"SET", key, &text]),
        None => cx.db.replicate([b"SET", key, &text, b"KEEPTTL"]),
    }
    Ok(())
}
