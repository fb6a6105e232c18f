//! Commands that move members to another sorted set. They are replicated as ZADD and a removal, which every
//! replica knows.

use std::ops::Range;

use kvd_resp::Args;
use kvd_storage::Kind;
use kvd_storage::types::SortedSet;

use super::ReplyLayout;
use super::pop::{End, parse_end};
use super::range::{Bounds, RangeKind};
use crate::commands::moved_elements::MovedElements;
use crate::db::BlockOptions;
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Db, Error, FastMap, KeyspaceEvent, Result};

/// Which members of the source are moved.
enum Selection<'a> {
    End {
        end: End,
        max_count: usize,
    },
    Scores {
        bounds: Bounds<'a>,
        max_count: usize,
    },
    /// With XX or NX, `must_exist` is a condition on each member's presence in the destination.
    Members {
        names: Args<'a>,
        must_exist: Option<bool>,
    },
}

impl Selection<'_> {
    /// Copies the selected members in the order of the reply. Returns their ranks if they are a range.
    fn copy_members(&self, set: &SortedSet, members: &mut MovedElements<f64>) -> Option<Range<usize>> {
        let ranks = match self {
            Self::End { end, max_count } => end.select_ranks(set, *max_count),
            Self::Scores { bounds, max_count } => {
                let ranks = bounds.resolve_ranks(set);
                ranks.start..ranks.start + ranks.len().min(*max_count)
            }
            Self::Members { names, .. } => {
                let mut seen_names = FastMap::default();
                for name in
                    names.iter().filter(|&name| names.len() == 1 || seen_names.insert(name, ()).is_none())
                {
                    set.get_score(name).inspect(|&score| members.push(name, score));
                }
                return None;
            }
        };
        set.range(ranks.clone()).for_each(|(member, score)| members.push(member, score));
        if matches!(self, Self::End { end: End::Max, .. }) {
            members.reverse();
        }
        Some(ranks)
    }
}

/// Adds `members` to `key`, and removes those that `must_exist` rejects from `members`. Returns whether the
/// sorted set changed. The caller publishes the event.
fn add_members(
    db: &mut Db,
    key: &[u8],
    members: &mut MovedElements<f64>,
    must_exist: Option<bool>,
) -> Result<bool> {
    let encoding_limits = db.encoding_limits;
    db.upsert(key, |set: &mut SortedSet| {
        let mut has_changed = false;
        members.retain(|member, score| {
            let Ok((old_score, new_score)) = set.update(member, &encoding_limits, |old_score| {
                Ok::<_, !>(must_exist.is_none_or(|expected| expected == old_score.is_some()).then_some(score))
            });
            has_changed |= new_score.is_some() && new_score != old_score;
            new_score.is_some()
        });
        Ok((has_changed, if has_changed { Change::without_event() } else { Change::NONE }))
    })
}

/// Moves members from the request's first key to its second, and replies with them. Returns false, without a
/// reply, if none was moved.
fn move_members(cx: &mut Context, args: Args, selection: &Selection) -> Result<bool> {
    let source = &args[1];
    let destination = &args[2];
    let mut members = MovedElements::default();
    let Some(set) = cx.db.read_for_write::<SortedSet>(source)?.filter(|_| source != destination) else {
        return Ok(false);
    };
    let ranks = selection.copy_members(set, &mut members);
    let (event, must_exist) = match *selection {
        Selection::End { end, .. } => (end.get_command_name(), None),
        Selection::Scores { .. } => ("zrem", None),
        Selection::Members { must_exist, .. } => ("zrem", must_exist),
    };
    let has_destination_changed = add_members(&mut cx.db, destination, &mut members, must_exist)?;
    if members.len() == 0 {
        return Ok(false);
    }
    cx.db.update(source, |set: &mut SortedSet| {
        match ranks.clone() {
            Some(ranks) => set.remove_range(ranks),
            None => members.iter().for_each(|(member, _)| _ = set.remove(member)),
        }
        Ok(((), Change::with_count(event, members.len())))
    })?;
    if has_destination_changed {
        cx.db.notify_event(destination, KeyspaceEvent::for_kind(Kind::SortedSet, "zadd"));
    }
    ReplyLayout::Pairs.write_all(&mut cx.reply, members.iter());
    if cx.db.is_replicating() {
        cx.db.replicate_elements(b"ZREM", source, members.iter().map(|(member, _)| (member, None)));
        cx.db.replicate_elements(
            b"ZADD",
            destination,
            members.iter().map(|(member, score)| (member, Some(score))),
        );
    }
    Ok(true)
}

fn move_or_reply_null(cx: &mut Context, args: Args, selection: &Selection) -> Result {
    if !move_members(cx, args, selection)? {
        cx.reply.write_null_array();
    }
    Ok(())
}

/// Parses `[COUNT count]`.
fn parse_count_option(options: Args, default_count: usize) -> Result<usize> {
    match options.len() {
        0 => Ok(default_count),
        2 if options[0].eq_ignore_ascii_case(b"count") => parse::parse_positive_count(&options[1]),
        _ => Err(Error::SYNTAX),
    }
}

pub fn zmove(cx: &mut Context, args: Args) -> Result {
    let selection = if !args[3].eq_ignore_ascii_case(b"byscore") {
        Selection::End { end: parse_end(&args[3])?, max_count: parse_count_option(args.skip(4), 1)? }
    } else if let (Some(min), Some(max)) = (args.get(4), args.get(5)) {
        let bounds = Bounds::parse(RangeKind::Score, min, max, false)?;
        Selection::Scores { bounds, max_count: parse_count_option(args.skip(6), usize::MAX)? }
    } else {
        return Err(Error::wrong_arity("zmove"));
    };
    move_or_reply_null(cx, args, &selection)
}

pub fn bzmove(cx: &mut Context, args: Args) -> Result {
    let end = parse_end(&args[3])?;
    let deadline = parse::parse_timeout_seconds(&args[4], cx.db.now)?;
    let selection = Selection::End { end, max_count: parse_count_option(args.skip(5), 1)? };
    match move_members(cx, args, &selection)? {
        true => {}
        // A move within one key never succeeds, so it does not block.
        false if cx.can_block() && args[1] != args[2] => {
            let options = BlockOptions { kind: Kind::SortedSet, unblocks_on_delete: false, deadline };
            cx.block_on_keys(args, args.slice(1..2), options);
        }
        false => cx.reply.write_null_array(),
    }
    Ok(())
}

pub fn zmovemember(cx: &mut Context, args: Args) -> Result {
    let mut options = args.skip(3);
    let mut names = None;
    let mut has_nx = false;
    let mut has_xx = false;
    while let Some(option) = options.pop_front() {
        match &*to_keyword(option) {
            b"nx" if !has_nx => has_nx = true,
            b"xx" if !has_xx => has_xx = true,
            b"members" if names.is_none() => {
                let invalid_count_error = Error::new("ERR Number of members must be a positive integer");
                let count = parse::parse_count_at_least(
                    parse::take_option_value(&mut options)?,
                    1,
                    invalid_count_error,
                )?;
                if count > options.len() {
                    return Err(Error::new(
                        "ERR The `num-members` parameter must match the number of arguments",
                    ));
                }
                names = Some(options.slice(0..count));
                options = options.skip(count);
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let names = names.ok_or(Error::new("ERR Mandatory argument MEMBERS is missing"))?;
    if has_nx && has_xx {
        return Err(Error::new("ERR XX and NX options at the same time are not compatible"));
    }
    move_or_reply_null(
        cx,
        args,
        &Selection::Members { names, must_exist: (has_nx || has_xx).then_some(has_xx) },
    )
}
