//! Idempotent production: the IDMP and IDMPAUTO options of XADD, XCFGSET and XIDMPRECORD.
//!
//! A stream takes the server's default limits as its own when it first needs any. They are replicated then,
//! because a replica's defaults may differ.

use std::ops::RangeInclusive;

use kvd_resp::Args;
use kvd_storage::types::Stream;
use kvd_storage::types::stream::{ProducerLimits, Producers};
use xxhash_rust::xxh3::Xxh3Default;

use super::ids;
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Db, Error, Result, err};

/// The IDMP or IDMPAUTO option of XADD.
#[derive(Clone, Copy)]
pub struct IdempotencyOption<'a> {
    pub producer: &'a [u8],
    /// `None` for IDMPAUTO, which uses [`hash_fields`].
    pub idempotent_id: Option<&'a [u8]>,
}

impl<'a> IdempotencyOption<'a> {
    /// If `keyword` is this option, consumes its values from `remaining_args`, stores it in `option` and
    /// returns true.
    pub fn parse_into(
        option: &mut Option<Self>,
        keyword: &[u8],
        remaining_args: &mut Args<'a>,
    ) -> Result<bool> {
        let (name, value_count) = match keyword {
            b"idmpauto" if !remaining_args.is_empty() => ("IDMPAUTO", 1),
            b"idmp" if remaining_args.len() >= 2 => ("IDMP", 2),
            _ => return Ok(false),
        };
        let values = remaining_args.slice(0..value_count);
        *remaining_args = remaining_args.skip(value_count);
        match option.replace(Self { producer: values.get_required(0), idempotent_id: values.get(1) }) {
            Some(_) => Err(err!("syntax error, IDMP/IDMPAUTO specified multiple times")),
            None if values[0].is_empty() => {
                Err(err!("syntax error, {name} requires a non-empty producer ID"))
            }
            None if values.get(1).is_some_and(<[u8]>::is_empty) => {
                Err(err!("syntax error, IDMP requires a non-empty idempotent ID"))
            }
            None => Ok(true),
        }
    }
}

/// Returns the idempotent ID for IDMPAUTO, which does not depend on the order of `fields`. It must equal
/// Redis's, so that a duplicate is detected after a migration.
pub fn hash_fields(fields: Args) -> [u8; 16] {
    let mut hasher = Xxh3Default::new();
    // The low and the high half of each.
    let mut sums = [0u64; 2];
    let mut parities = [0u64; 2];
    for (name, value) in fields.iter_pairs() {
        hasher.reset();
        [name, &(name.len() as u64).to_le_bytes(), value].into_iter().for_each(|part| hasher.update(part));
        let hash = hasher.digest128();
        for (index, half) in [hash as u64, (hash >> 64) as u64].into_iter().enumerate() {
            sums[index] = sums[index].wrapping_add(half);
            parities[index] ^= half;
        }
    }
    let [low, high] = [0, 1].map(|index| u128::from(sums[index] ^ parities[1 - index].rotate_left(1)));
    (high << 64 | low).to_le_bytes()
}

pub fn replicate_limits(db: &mut Db, key: &[u8], limits: ProducerLimits) {
    let [mut duration_buffer, mut count_buffer] = [itoa::Buffer::new(); 2];
    let duration = duration_buffer.format(limits.duration_seconds).as_bytes();
    let id_count = count_buffer.format(limits.max_id_count).as_bytes();
    db.replicate([b"XCFGSET", key, b"IDMP-DURATION", duration, b"IDMP-MAXSIZE", id_count]);
}

/// Returns `limits` with the changes that `options` specify.
fn parse_limits(mut options: Args, limits: ProducerLimits) -> Result<ProducerLimits> {
    if options.is_empty() {
        return Err(err!("At least one parameter must be specified"));
    }
    let mut duration_seconds = None;
    let mut max_id_count = None;
    while let Some(option) = options.pop_front() {
        let arg = parse::take_option_value(&mut options)?;
        let parse_value = |previous: Option<u64>, name, range: RangeInclusive<u64>, unit| {
            if previous.is_some() {
                return Err(err!("{name} specified multiple times"));
            }
            let value = u64::try_from(parse::parse_int(arg)?).ok().filter(|value| range.contains(value));
            value
                .map(Some)
                .ok_or_else(|| err!("{name} must be between {} and {} {unit}", range.start(), range.end()))
        };
        match &*to_keyword(option) {
            b"idmp-duration" => {
                duration_seconds =
                    parse_value(duration_seconds, "IDMP-DURATION", ProducerLimits::DURATIONS, "seconds")?
            }
            b"idmp-maxsize" => {
                max_id_count =
                    parse_value(max_id_count, "IDMP-MAXSIZE", ProducerLimits::ID_COUNTS, "entries")?
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok(ProducerLimits {
        duration_seconds: duration_seconds.unwrap_or(limits.duration_seconds),
        max_id_count: max_id_count.unwrap_or(limits.max_id_count),
    })
}

pub fn xcfgset(cx: &mut Context, args: Args) -> Result {
    let default_limits = cx.db.encoding_limits.producer_limits;
    let outcome = cx.db.update(&args[1], |stream: &mut Stream| {
        let old_limits = stream.producers().map(Producers::limits);
        let limits = parse_limits(args.skip(2), old_limits.unwrap_or(default_limits))?;
        stream.producers_mut(limits).set_limits(limits);
        let is_changed = old_limits != Some(limits);
        Ok((is_changed.then_some(limits), Change::unobserved(is_changed.into())))
    })?;
    if let Some(limits) = outcome.ok_or(Error::NO_SUCH_KEY)? {
        replicate_limits(&mut cx.db, &args[1], limits);
    }
    cx.reply.write_ok();
    Ok(())
}

pub fn xidmprecord(cx: &mut Context, args: Args) -> Result {
    let [key, producer, idempotent_id] = [1, 2, 3].map(|index| args.get_required(index));
    let entry_id = ids::parse_exact(&args[4])?;
    if producer.is_empty() {
        return Err(err!("producer ID must be non-empty"));
    }
    if idempotent_id.is_empty() {
        return Err(err!("idempotent ID must be non-empty"));
    }
    let default_limits = cx.db.encoding_limits.producer_limits;
    let is_from_stream = cx.is_from_stream();
    let outcome = cx.db.update(key, |stream: &mut Stream| {
        stream.log().get(entry_id).ok_or(Error::new("ERR No such message in stream"))?;
        let has_new_limits = stream.producers().is_none();
        let producers = stream.producers_mut(default_limits);
        match producers.get_entry_id(producer, idempotent_id) {
            Some(stored_id) if stored_id == entry_id => return Ok((false, Change::NONE)),
            // On the master, the stored ID has expired.
            Some(_) if !is_from_stream => {
                return Err(err!("IID already exists for this producer with a different stream ID"));
            }
            _ => producers.insert(producer, idempotent_id, entry_id),
        }
        Ok((has_new_limits, Change::unobserved(1)))
    })?;
    if outcome.ok_or(Error::NO_SUCH_KEY)? {
        replicate_limits(&mut cx.db, key, default_limits);
        cx.db.replicate(args.iter());
    }
    cx.reply.write_ok();
    Ok(())
}
