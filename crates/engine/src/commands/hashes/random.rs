//! HRANDFIELD.

use std::collections::HashSet;

use kvd_resp::{Args, Reply};
use kvd_storage::Prng;
use kvd_storage::types::Field;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};

use super::UnexpiredFields;
use crate::parse::SampleCount;
use crate::{Context, Result};

/// After this many consecutive rejected samples, collecting all unexpired fields is cheaper.
const MAX_SAMPLE_ATTEMPTS: usize = 64;

pub fn hrandfield(cx: &mut Context, args: Args) -> Result {
    if args.len() == 2 {
        let hash = UnexpiredFields::read(&mut cx.db, &args[1])?;
        let field = sample_field(hash, &mut cx.rng, |_| true).or_else(|| hash.iter().choose(&mut cx.rng));
        cx.reply.write_bulk_or_null(field.map(|field| field.name));
        return Ok(());
    }
    let (sample_mode, with_values) = SampleCount::parse_with_option(args.skip(2), b"withvalues")?;
    let hash = UnexpiredFields::read(&mut cx.db, &args[1])?;
    let reply = &mut cx.reply;
    let rng = &mut cx.rng;
    let items_per_field = if with_values && !reply.is_resp3() { 2 } else { 1 };
    match sample_mode {
        SampleCount::Distinct(count) => {
            let fields = sample_distinct_fields(hash, count, rng);
            reply.begin_array(fields.len() * items_per_field);
            fields.into_iter().for_each(|field| write_field(reply, field, with_values));
        }
        SampleCount::WithRepeats(count) => {
            let mut all_fields = should_collect_fields(hash, count).then(|| hash.iter().collect::<Vec<_>>());
            let mut fields = std::iter::from_fn(|| {
                let sampled = all_fields.is_none().then(|| sample_field(hash, rng, |_| true)).flatten();
                sampled
                    .or_else(|| all_fields.get_or_insert_with(|| hash.iter().collect()).choose(rng).copied())
            })
            .take(count)
            .peekable();
            reply.begin_array(fields.peek().map_or(0, |_| count * items_per_field));
            for field in fields {
                write_field(reply, field, with_values);
            }
        }
    }
    Ok(())
}

fn write_field(reply: &mut Reply, field: Field, with_values: bool) {
    if with_values && reply.is_resp3() {
        reply.begin_array(2);
    }
    reply.write_bulk(field.name);
    if with_values {
        reply.write_bulk(field.value);
    }
}

/// Whether to collect all fields instead of sampling. Each sample of a packed hash takes linear time.
fn should_collect_fields(hash: UnexpiredFields, count: usize) -> bool {
    count > hash.stored_len() / 3 || hash.hash.is_some_and(|hash| hash.is_packed())
}

/// Samples an unexpired field that satisfies `predicate`. Returns `None` after `MAX_SAMPLE_ATTEMPTS`
/// rejections.
fn sample_field<'a>(
    hash: UnexpiredFields<'a>,
    rng: &mut Prng,
    mut predicate: impl FnMut(&Field) -> bool,
) -> Option<Field<'a>> {
    let sampled = std::iter::from_fn(|| hash.hash?.choose_random(rng));
    sampled.take(MAX_SAMPLE_ATTEMPTS).find(|field| !field.is_expired(hash.now) && predicate(field))
}

fn sample_distinct_fields<'a>(hash: UnexpiredFields<'a>, count: usize, rng: &mut Prng) -> Vec<Field<'a>> {
    if !should_collect_fields(hash, count) {
        let mut seen = HashSet::with_capacity_and_hasher(count, foldhash::fast::RandomState::default());
        let sampled = (0..count).map(|_| sample_field(hash, rng, |field| seen.insert(field.name.as_ptr())));
        if let Some(fields) = sampled.collect() {
            return fields;
        }
    }
    let mut fields = Vec::with_capacity(hash.stored_len());
    hash.iter().for_each(|field| fields.push(field));
    if count < fields.len() { fields.partial_shuffle(rng, count).0.to_vec() } else { fields }
}
