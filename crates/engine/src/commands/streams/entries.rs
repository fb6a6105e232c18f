//! Removes and lists entries, and sets the counters of a stream.

use std::ops::RangeInclusive;

use kvd_resp::Args;
use kvd_storage::types::Stream;
use kvd_storage::types::stream::Id;

use super::consumer_context::replicate_position;
use super::{ids, write_array, write_entry};
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Error, Result, err};

/// Calls `remove` with each ID and counts the calls that return true. If any ID is malformed, `remove` is not
/// called.
#[inline]
pub fn remove_each(remaining_args: Args, mut remove: impl FnMut(Id) -> bool) -> Result<usize> {
    remaining_args.skip(1).iter().try_for_each(|arg| ids::parse_exact(arg).map(drop))?;
    remaining_args.iter().map(|arg| Ok(usize::from(remove(ids::parse_exact(arg)?)))).sum()
}

pub fn xdel(cx: &mut Context, args: Args) -> Result {
    let removed_count = cx.db.update(&args[1], |stream: &mut Stream| {
        let entry_log = stream.log_mut();
        let removed_count = remove_each(args.skip(2), |id| entry_log.remove(id))?;
        Ok((removed_count, Change::with_count("xdel", removed_count)))
    })?;
    cx.reply.write_count(removed_count.unwrap_or(0));
    Ok(())
}

pub fn xsetid(cx: &mut Context, args: Args) -> Result {
    let make_too_small_error =
        |lower_bound| Err(err!("The ID specified in XSETID is smaller than {lower_bound}"));
    let id = ids::parse_exact(&args[2])?;
    let mut options = args.skip(3);
    let mut entries_added = None;
    let mut max_deleted_id = Id::MIN;
    while let Some(option) = options.pop_front() {
        let value = parse::take_option_value(&mut options)?;
        match &*to_keyword(option) {
            b"entriesadded" => {
                let count = u64::try_from(parse::parse_int(value)?);
                entries_added = Some(count.map_err(|_| err!("entries_added must be positive"))?);
            }
            b"maxdeletedid" => max_deleted_id = ids::parse_exact(value)?,
            _ => return Err(Error::SYNTAX),
        }
        if id < max_deleted_id {
            return make_too_small_error("the provided max_deleted_entry_id");
        }
    }
    let changes_groups = !cx.is_from_master_before((8, 12));
    let outcome = cx.db.update(&args[1], |stream: &mut Stream| {
        let entry_log = stream.log_mut();
        if id < entry_log.max_deleted_id {
            make_too_small_error("current max_deleted_entry_id")?;
        }
        if entry_log.iter().next_back().is_some_and(|last| id < last.id) {
            make_too_small_error("the target stream top item")?;
        }
        if entries_added.is_some_and(|count| count < entry_log.len() as u64) {
            return Err(err!(
                "The entries_added specified in XSETID is smaller than the target stream length"
            ));
        }
        let lowered_count = entries_added.filter(|&count| changes_groups && count < entry_log.entries_added);
        entry_log.last_id = id;
        entry_log.entries_added = entries_added.unwrap_or(entry_log.entries_added);
        if max_deleted_id != Id::MIN {
            entry_log.max_deleted_id = max_deleted_id;
        }
        let limited_groups = lowered_count.map_or_else(Vec::new, |count| limit_entries_read(stream, count));
        Ok((limited_groups, Change::unobserved(1).with_second_event("xsetid")))
    })?;
    let limited_groups = outcome.ok_or(Error::NO_SUCH_KEY)?;
    cx.db.replicate(args.iter());
    // Before Redis 8.12, XSETID does not change the groups.
    for (name, last_id) in limited_groups {
        replicate_position(&mut cx.db, [b"SETID", &args[1], &name], (last_id, entries_added), None);
    }
    cx.reply.write_ok();
    Ok(())
}

/// Lowers each group's count of entries read to `max_count`. Returns the name and last ID of each changed group.
fn limit_entries_read(stream: &mut Stream, max_count: u64) -> Vec<(Vec<u8>, Id)> {
    let groups = stream.groups().filter(|(_, group)| group.entries_read > Some(max_count));
    let groups: Vec<_> = groups.map(|(name, group)| (name.to_vec(), group.last_id)).collect();
    for (name, _) in &groups {
        stream.update_group(name, |_, group| group.entries_read = Some(max_count));
    }
    groups
}

pub fn xlen(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_count(cx.db.read::<Stream>(&args[1])?.map_or(0, |stream| stream.log().len()));
    Ok(())
}

pub fn xrange(cx: &mut Context, args: Args) -> Result {
    write_range(cx, args, ids::parse_interval(&args[2], &args[3])?, false)
}

pub fn xrevrange(cx: &mut Context, args: Args) -> Result {
    write_range(cx, args, ids::parse_interval(&args[3], &args[2])?, true)
}

fn write_range(cx: &mut Context, args: Args, ids: RangeInclusive<Id>, is_reversed: bool) -> Result {
    let mut options = args.skip(4);
    let mut count = usize::MAX;
    while let Some(option) = options.pop_front() {
        if !option.eq_ignore_ascii_case(b"count") {
            return Err(Error::SYNTAX);
        }
        count = parse::parse_int(parse::take_option_value(&mut options)?)?.max(0) as usize;
    }
    let reply = &mut cx.reply;
    match cx.db.read::<Stream>(&args[1])?.map(|stream| stream.log().range(ids)) {
        None => reply.begin_array(0),
        Some(_) if count == 0 => reply.write_null_array(),
        Some(entries) if is_reversed => _ = write_array(reply, entries.rev().take(count), write_entry),
        Some(entries) => _ = write_array(reply, entries.take(count), write_entry),
    }
    Ok(())
}
