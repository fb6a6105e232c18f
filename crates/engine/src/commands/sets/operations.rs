//! Intersections, unions and differences.

use std::collections::HashSet;

use foldhash::fast::RandomState;
use kvd_resp::Args;
use kvd_storage::types::{Element, ExpiringElements, Set, UnexpiredMembers};

use super::read_all_members;
use crate::{Context, Result};

/// Returns each member of the result once. In the input, a missing key is `None`.
pub type SetOperation = for<'a> fn(Vec<Option<UnexpiredMembers<'a>>>) -> Vec<Element<'a>>;

/// Counts up to `limit` members of the intersection, and appends them to `out` if it is provided.
pub fn find_common_members<'a>(
    sets: Vec<Option<UnexpiredMembers<'a>>>,
    limit: usize,
    out: Option<&mut Vec<Element<'a>>>,
) -> usize {
    let mut sets: Vec<UnexpiredMembers<'_>> = sets.into_iter().collect::<Option<_>>().unwrap_or_default();
    sets.sort_by_key(|set| set.stored_len());
    let Some((smallest, others)) = sets.split_first() else { return 0 };
    if let Some(integers) = smallest.integers() {
        let mut common_members: Vec<_> = integers.collect();
        others.iter().for_each(|set| set.retain_by_membership(&mut common_members, true));
        common_members.truncate(limit);
        if let Some(out) = out {
            out.extend(common_members.iter().copied().map(Element::from_integer));
        }
        return common_members.len();
    }
    let common_members =
        smallest.iter().filter(|member| others.iter().all(|set| set.contains(member))).take(limit);
    let Some(out) = out else { return common_members.count() };
    out.reserve(smallest.stored_len().min(512));
    out.extend(common_members);
    out.len()
}

pub fn compute_intersection(sets: Vec<Option<UnexpiredMembers<'_>>>) -> Vec<Element<'_>> {
    let mut members = Vec::new();
    find_common_members(sets, usize::MAX, Some(&mut members));
    members
}

pub fn compute_union(sets: Vec<Option<UnexpiredMembers<'_>>>) -> Vec<Element<'_>> {
    let iter_sets = || sets.iter().copied().flatten();
    let capacity = 2 * iter_sets().map(UnexpiredMembers::stored_len).max().unwrap_or(0);
    if iter_sets().all(|set| set.integers().is_some()) {
        let mut all_integers = Vec::with_capacity(capacity);
        iter_sets().filter_map(UnexpiredMembers::integers).for_each(|integers| all_integers.extend(integers));
        all_integers.sort();
        all_integers.dedup();
        return all_integers.into_iter().map(Element::from_integer).collect();
    }
    let mut seen = HashSet::with_capacity_and_hasher(capacity, RandomState::default());
    let mut members = Vec::with_capacity(capacity);
    iter_sets().for_each(|set| members.extend(set.iter().filter(|&member| seen.insert(member))));
    members
}

pub fn compute_difference(sets: Vec<Option<UnexpiredMembers<'_>>>) -> Vec<Element<'_>> {
    let Some(first) = sets[0] else { return Vec::new() };
    if let Some(integers) = first.integers() {
        let mut retained: Vec<_> = integers.collect();
        sets[1..].iter().flatten().for_each(|set| set.retain_by_membership(&mut retained, false));
        return retained.into_iter().map(Element::from_integer).collect();
    }
    iter_difference(first, &sets[1..], first.stored_len()).collect()
}

/// Yields the members of `first` that are in none of `others`. It scans the sets with fewer than
/// `expected_probe_count` members, and probes the others for each member of `first`.
pub fn iter_difference<'a>(
    first: UnexpiredMembers<'a>,
    others: &[Option<UnexpiredMembers<'a>>],
    expected_probe_count: usize,
) -> impl Iterator<Item = Element<'a>> + use<'a> {
    let (scanned_sets, probed_sets): (Vec<UnexpiredMembers<'_>>, Vec<UnexpiredMembers<'_>>) =
        others.iter().copied().flatten().partition(|other| other.stored_len() < expected_probe_count);
    let excluded: HashSet<_, RandomState> =
        scanned_sets.into_iter().flat_map(UnexpiredMembers::iter).collect();
    first.iter().filter(move |member| {
        !excluded.contains(member) && !probed_sets.iter().any(|set| set.contains(member))
    })
}

pub fn reply_with_result(cx: &mut Context, args: Args, operation: SetOperation) -> Result {
    let members = operation(read_all_members(&mut cx.db, args.skip(1))?);
    cx.reply.begin_set(members.len());
    members.iter().for_each(|member| cx.reply.write_bulk(member));
    Ok(())
}

/// A stored member keeps its expiry. If it has one in several sources, `merge_expiries` chooses among them.
pub fn store_result(
    cx: &mut Context,
    args: Args,
    operation: SetOperation,
    merge_expiries: fn(u64, u64) -> u64,
    event: &'static str,
) -> Result {
    let encoding_limits = cx.db.encoding_limits;
    args.skip(2).iter().for_each(|key| cx.db.expire_all_elements::<Set>(key));
    let sources = read_all_members(&mut cx.db, args.skip(2))?;
    let complete_sources = sources.iter().flatten().filter_map(|source| source.as_complete_set());
    let expiring_sources: Vec<&Set> = complete_sources.filter(|source| source.has_expiries()).collect();
    let members = operation(sources);
    let mut set = Set::from_distinct(&args[1], &members, &encoding_limits);
    for source in expiring_sources {
        let mut merge_expiry = |member: &[u8], expiry: Option<u64>| {
            if let Some(expiry) = expiry
                && let Some(old_expiry) = set.get_expiry(member)
            {
                let expiry = old_expiry.map_or(expiry, |old_expiry| merge_expiries(old_expiry, expiry));
                set.insert_with_expiry(member, Some(expiry), &encoding_limits);
            }
        };
        if source.len() <= members.len() {
            source.for_each_with_expiry(merge_expiry);
        } else {
            members.iter().for_each(|member| merge_expiry(member, source.get_expiry(member).flatten()));
        }
    }
    cx.reply.write_count(set.len());
    cx.db.store_result(&args[1], set, event);
    Ok(())
}
