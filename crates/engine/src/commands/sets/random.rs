//! Commands that choose members at random.

use std::collections::HashSet;

use foldhash::fast::RandomState;
use kvd_resp::{Args, OwnedArgs, Reply};
use kvd_storage::types::{Element, Set, UnexpiredMembers};
use kvd_storage::{Kind, Prng};
use rand::seq::{IndexedRandom, SliceRandom};

use super::{read_members, write_members};
use crate::parse::{self, SampleCount};
use crate::{Change, Context, Error, KeyspaceEvent, Result};

pub fn spop(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let count = match args.len() {
        2 => None,
        3 => Some(parse::parse_count_at_least(&args[2], 0, Error::NOT_POSITIVE)?),
        _ => return Err(Error::SYNTAX),
    };
    cx.db.expire_all_elements::<Set>(key);
    if let Some(count) = count {
        let set = cx.db.read_for_write::<Set>(key)?;
        if set.is_none_or(|set| set.len() <= count) {
            write_members(&mut cx.reply, set);
            if set.is_some() {
                cx.db.notify_event(key, KeyspaceEvent::for_kind(Kind::Set, "spop"));
                cx.db.remove(key, KeyspaceEvent::DEL);
                cx.db.replicate([b"DEL", key]);
            }
            return Ok(());
        }
        cx.reply.begin_set(count);
    }
    if !pop_members(cx, key, count.unwrap_or(1))? {
        cx.reply.write_null();
    }
    Ok(())
}

/// Pops and writes `count` members, which must not exceed the set's size. Returns whether the set exists.
fn pop_members(cx: &mut Context, key: &[u8], count: usize) -> Result<bool> {
    /// Bounds the size of each replicated SREM, because a replica limits the size of a request.
    const BATCH_BYTES: usize = 64 * 1024;

    let is_replicating = cx.db.is_replicating();
    let mut batches: Vec<OwnedArgs> = Vec::new();
    let mut on_pop = |member: &[u8]| {
        cx.reply.write_bulk(member);
        match batches.last_mut() {
            Some(batch) if batch.byte_len() < BATCH_BYTES => batch.push(member),
            _ if is_replicating => batches.push([member].into_iter().collect()),
            _ => {}
        }
    };
    let outcome = cx.db.update(key, |set: &mut Set| {
        (0..count).for_each(|_| set.pop(&mut cx.rng, &mut on_pop));
        Ok(((), Change::with_count("spop", count)))
    })?;
    for batch in &batches {
        cx.db.replicate([b"SREM", key].into_iter().chain(batch.as_args().iter()));
    }
    Ok(outcome.is_some())
}

pub fn srandmember(cx: &mut Context, args: Args) -> Result {
    let sample_mode = match args.len() {
        2 => None,
        3 => Some(SampleCount::parse(&args[2])?),
        _ => return Err(Error::SYNTAX),
    };
    match (read_members(&mut cx.db, &args[1])?, sample_mode) {
        (set, None) => cx.reply.write_bulk_or_null(set.and_then(|set| set.choose_random(&mut cx.rng))),
        (None, Some(_)) => cx.reply.begin_array(0),
        (Some(set), Some(SampleCount::Distinct(count))) => {
            write_distinct_sample(set, count, &mut cx.rng, &mut cx.reply)
        }
        (Some(set), Some(SampleCount::WithRepeats(count))) => {
            write_sample_with_repeats(set, count, &mut cx.rng, &mut cx.reply)
        }
    }
    Ok(())
}

/// One random sample costs about as much as iterating over 16 members.
fn should_collect_members(set: UnexpiredMembers, count: usize) -> bool {
    count > set.stored_len() / 16
}

fn collect_members(set: UnexpiredMembers<'_>) -> Vec<Element<'_>> {
    let mut members = Vec::with_capacity(set.stored_len());
    members.extend(set.iter());
    members
}

fn write_sample_with_repeats(set: UnexpiredMembers, count: usize, rng: &mut Prng, reply: &mut Reply) {
    let mut all_members = should_collect_members(set, count).then(|| collect_members(set));
    let samples = std::iter::from_fn(|| {
        let sampled = all_members.is_none().then(|| set.sample_member(rng, |_| true)).flatten();
        sampled.or_else(|| all_members.get_or_insert_with(|| collect_members(set)).choose(rng).copied())
    });
    let mut samples = samples.take(count).peekable();
    reply.begin_array(samples.peek().map_or(0, |_| count));
    samples.for_each(|member| reply.write_bulk(member));
}

fn write_distinct_sample(set: UnexpiredMembers, count: usize, rng: &mut Prng, reply: &mut Reply) {
    if let Some(set) = set.as_complete_set().filter(|set| count >= set.len()) {
        return reply.write_bulk_array(set.iter());
    }
    if !should_collect_members(set, count) {
        let mut seen = HashSet::with_capacity_and_hasher(count, RandomState::default());
        let samples = (0..count).map(|_| set.sample_member(rng, |member| seen.insert(member)));
        if let Some(members) = samples.collect::<Option<Vec<_>>>() {
            return reply.write_bulk_array(members);
        }
    }
    reply.write_bulk_array(&*collect_members(set).partial_shuffle(rng, count).0);
}
