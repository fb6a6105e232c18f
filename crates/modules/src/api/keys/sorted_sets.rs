//! The functions for sorted set keys.

use std::ops::Range;

use kvd_engine::collections::{AddOptions, resolve_member_range, resolve_score_range};
use kvd_storage::types::SortedSet;

use super::handle::KeyHandle;
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "ZsetAdd" => add_member,
        "ZsetIncrby" => increment_score,
        "ZsetRem" => remove_member,
        "ZsetScore" => get_score,
        "ZsetFirstInScoreRange" => start_score_range::<false>,
        "ZsetLastInScoreRange" => start_score_range::<true>,
        "ZsetFirstInLexRange" => start_member_range::<false>,
        "ZsetLastInLexRange" => start_member_range::<true>,
        "ZsetRangeCurrentElement" => get_current_member,
        "ZsetRangeNext" => advance_range::<1>,
        "ZsetRangePrev" => advance_range::<-1>,
        "ZsetRangeEndReached" => is_range_exhausted,
        "ZsetRangeStop" => stop_range,
    },
    ..Subject::EMPTY
};

const ONLY_EXISTING_FLAG: c_int = 1;
const ONLY_NEW_FLAG: c_int = 1 << 1;
const ADDED_FLAG: c_int = 1 << 2;
const UPDATED_FLAG: c_int = 1 << 3;
const SKIPPED_FLAG: c_int = 1 << 4;
const ONLY_GREATER_FLAG: c_int = 1 << 5;
const ONLY_LESS_FLAG: c_int = 1 << 6;

/// A position in a range of ranks that is not empty.
#[derive(Clone, Copy)]
pub(super) struct RangeIterator {
    first_rank: usize,
    last_rank: usize,
    rank: usize,
    /// The last step would have left the range.
    is_exhausted: bool,
}

/// Replaces the options in `flags` with the outcome. Returns the new score, unless the options exclude the update.
fn update_member(
    key: Option<&KeyHandle>,
    score: f64,
    member: &ModuleString,
    flags: Option<&mut c_int>,
    is_increment: bool,
) -> Result<Option<f64>, ()> {
    let has_flag = |flag| flags.as_ref().is_some_and(|flags| **flags & flag != 0);
    let options = AddOptions {
        only_new: has_flag(ONLY_NEW_FLAG),
        only_existing: has_flag(ONLY_EXISTING_FLAG),
        only_greater: has_flag(ONLY_GREATER_FLAG),
        only_less: has_flag(ONLY_LESS_FLAG),
        counts_changed: false,
        is_increment,
    };
    let update = |set: &mut SortedSet, limits: &_| {
        let scores = set
            .update(member.as_bytes(), limits, |old_score| options.compute_new_score(old_score, score))
            .ok();
        (scores, scores.is_some_and(|(old_score, new_score)| new_score.is_some() && new_score != old_score))
    };
    let scores = key.filter(|_| !score.is_nan()).and_then(|key| key.edit(update).ok()?);
    if let Some(flags) = flags {
        *flags = match scores {
            Some((_, None)) => SKIPPED_FLAG,
            Some((None, _)) => ADDED_FLAG,
            Some((old_score, new_score)) if old_score != new_score => UPDATED_FLAG,
            _ => 0,
        };
    }
    scores.map(|(_, new_score)| new_score).ok_or(())
}

extern "C" fn add_member(
    key: Option<&KeyHandle>,
    score: f64,
    member: &ModuleString,
    flags: Option<&mut c_int>,
) -> c_int {
    to_status(update_member(key, score, member, flags, false).is_ok())
}

extern "C" fn increment_score(
    key: Option<&KeyHandle>,
    increment: f64,
    member: &ModuleString,
    flags: Option<&mut c_int>,
    new_score: Option<&mut f64>,
) -> c_int {
    let result = update_member(key, increment, member, flags, true);
    if let (Ok(Some(score)), Some(output)) = (result, new_score) {
        *output = score;
    }
    to_status(result.is_ok())
}

extern "C" fn remove_member(
    key: Option<&KeyHandle>,
    member: &ModuleString,
    is_removed: Option<&mut c_int>,
) -> c_int {
    let remove = |set: &mut SortedSet, _: &_| {
        let existed = set.remove(member.as_bytes());
        (existed, existed)
    };
    let existed = key.and_then(|key| key.edit(remove).ok());
    if let (Some(existed), Some(output)) = (existed, is_removed) {
        *output = existed.into();
    }
    to_status(existed.is_some())
}

extern "C" fn get_score(key: Option<&KeyHandle>, member: &ModuleString, output: &mut f64) -> c_int {
    let score = key.and_then(|key| key.read(|set: &SortedSet| set.get_score(member.as_bytes()))?);
    to_status(score.map(|score| *output = score).is_some())
}

fn start_range(
    key: Option<&KeyHandle>,
    is_at_end: bool,
    resolve: impl FnOnce(&SortedSet) -> Option<Range<usize>>,
) -> c_int {
    let Some(key) = key else { return ERR };
    let ranks = key.read(resolve).flatten();
    key.range_iterator.set(ranks.clone().filter(|ranks| !ranks.is_empty()).map(|ranks| {
        let (first_rank, last_rank) = (ranks.start, ranks.end - 1);
        RangeIterator {
            first_rank,
            last_rank,
            rank: if is_at_end { last_rank } else { first_rank },
            is_exhausted: false,
        }
    }));
    to_status(ranks.is_some())
}

extern "C" fn start_score_range<const IS_AT_END: bool>(
    key: Option<&KeyHandle>,
    min: f64,
    max: f64,
    excludes_min: c_int,
    excludes_max: c_int,
) -> c_int {
    start_range(key, IS_AT_END, |set| match min <= max {
        true => Some(resolve_score_range(set, (min, excludes_min != 0), (max, excludes_max != 0))),
        // That includes a bound that is NaN.
        false => Some(0..0),
    })
}

extern "C" fn start_member_range<const IS_AT_END: bool>(
    key: Option<&KeyHandle>,
    min: &ModuleString,
    max: &ModuleString,
) -> c_int {
    start_range(key, IS_AT_END, |set| resolve_member_range(set, min.as_bytes(), max.as_bytes()).ok())
}

extern "C" fn get_current_member(
    key: Option<&KeyHandle>,
    score_output: Option<&mut f64>,
) -> *mut ModuleString {
    let read = |key: &KeyHandle| {
        let rank = key.range_iterator.get()?.rank;
        let (member, score) = key.read(|set: &SortedSet| {
            // The module may have removed members meanwhile.
            let (member, score) = (rank < set.len()).then(|| set.range(rank..rank + 1).next())??;
            Some((OwnedString::new(member), score))
        })??;
        score_output.into_iter().for_each(|output| *output = score);
        Some(key.context().adopt_string(member.into_raw()))
    };
    key.and_then(read).unwrap_or_default()
}

/// Returns 0, and stays at its member, at the end of the range.
extern "C" fn advance_range<const STEP: isize>(key: Option<&KeyHandle>) -> c_int {
    let Some((key, iterator)) = key.and_then(|key| Some((key, key.range_iterator.get()?))) else { return 0 };
    let rank = iterator
        .rank
        .checked_add_signed(STEP)
        .filter(|rank| (iterator.first_rank..=iterator.last_rank).contains(rank));
    key.range_iterator.set(Some(RangeIterator {
        rank: rank.unwrap_or(iterator.rank),
        is_exhausted: rank.is_none(),
        ..iterator
    }));
    rank.is_some().into()
}

extern "C" fn is_range_exhausted(key: Option<&KeyHandle>) -> c_int {
    key.and_then(|key| key.range_iterator.get()).is_none_or(|iterator| iterator.is_exhausted).into()
}

extern "C" fn stop_range(key: Option<&KeyHandle>) {
    key.inspect(|key| key.range_iterator.set(None));
}
