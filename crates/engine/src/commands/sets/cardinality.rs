//! The sizes of intersections, unions and differences.

use std::collections::HashSet;

use foldhash::fast::RandomState;
use kvd_resp::Args;
use kvd_storage::types::UnexpiredMembers;
use kvd_storage::types::hyperloglog::Registers;

use super::operations::{find_common_members, iter_difference};
use super::read_all_members;
use crate::parse::{self, to_keyword};
use crate::{Context, Error, Result};

/// An estimate costs about as much as adding this many members.
const MIN_MEMBERS_PER_ESTIMATE: usize = 1024;

/// `numkeys key [key ...] [APPROX] [LIMIT limit]`.
struct CardinalityQuery<'a> {
    keys: Args<'a>,
    limit: usize,
    is_approximate: bool,
}

impl<'a> CardinalityQuery<'a> {
    fn parse(args: Args<'a>, allows_approx: bool) -> Result<Self> {
        let key_count = parse::parse_key_count(&args[1])?;
        if key_count > args.len() - 2 {
            return Err(Error::new("ERR Number of keys can't be greater than number of args"));
        }
        let mut query = Self { keys: args.slice(2..2 + key_count), limit: usize::MAX, is_approximate: false };
        let mut options = args.skip(2 + key_count);
        while let Some(option) = options.pop_front() {
            match &*to_keyword(option) {
                b"approx" if allows_approx => query.is_approximate = true,
                b"limit" => {
                    let value = parse::take_option_value(&mut options)?;
                    let limit =
                        parse::parse_count_at_least(value, 0, Error::new("ERR LIMIT can't be negative"))?;
                    query.limit = if limit == 0 { usize::MAX } else { limit };
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(query)
    }
}

pub fn sintercard(cx: &mut Context, args: Args) -> Result {
    let query = CardinalityQuery::parse(args, false)?;
    cx.reply.write_count(find_common_members(read_all_members(&mut cx.db, query.keys)?, query.limit, None));
    Ok(())
}

pub fn sdiffcard(cx: &mut Context, args: Args) -> Result {
    let CardinalityQuery { keys, limit, .. } = CardinalityQuery::parse(args, false)?;
    let sets = read_all_members(&mut cx.db, keys)?;
    // With few sets, probing each is cheaper than building a table of their members.
    let count_members = |first: UnexpiredMembers<'_>| {
        iter_difference(first, &sets[1..], if sets.len() <= 3 { 0 } else { first.stored_len() })
            .take(limit)
            .count()
    };
    cx.reply.write_count(sets[0].map_or(0, count_members));
    Ok(())
}

pub fn sunioncard(cx: &mut Context, args: Args) -> Result {
    let CardinalityQuery { keys, limit, is_approximate } = CardinalityQuery::parse(args, true)?;
    let sets = read_all_members(&mut cx.db, keys)?.into_iter().flatten().collect();
    cx.reply.write_count(if is_approximate {
        estimate_union_len(sets, limit)
    } else {
        count_union(sets, limit)
    });
    Ok(())
}

/// The members of the largest set are only counted, so that they take no time or memory.
fn count_union(mut sets: Vec<UnexpiredMembers<'_>>, limit: usize) -> usize {
    sets.sort_unstable_by_key(|set| set.stored_len());
    let Some(largest) = sets.pop() else { return 0 };
    let mut seen = HashSet::<_, RandomState>::default();
    let other_members = sets
        .iter()
        .flat_map(|set| set.iter())
        .filter(|member| !largest.contains(member) && (sets.len() == 1 || seen.insert(*member)));
    let largest_count = largest.count_up_to(limit);
    largest_count + other_members.take(limit - largest_count).count()
}

/// Uses a HyperLogLog, so the estimate equals that of Redis and needs constant memory.
fn estimate_union_len(sets: Vec<UnexpiredMembers<'_>>, limit: usize) -> usize {
    let mut registers = Registers::default();
    let mut members = sets.into_iter().flat_map(UnexpiredMembers::iter).peekable();
    let mut estimate = 0;
    while estimate < limit && members.peek().is_some() {
        let batch_len = (limit - estimate).max(MIN_MEMBERS_PER_ESTIMATE);
        members.by_ref().take(batch_len).for_each(|member| registers.add(&member));
        estimate = registers.estimate() as usize;
    }
    estimate.min(limit)
}
