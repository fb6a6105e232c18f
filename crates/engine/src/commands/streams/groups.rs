//! XGROUP.

use kvd_resp::Args;
use kvd_storage::types::Stream;
use kvd_storage::types::stream::{ConsumerGroup, EntryLog, Id};

use super::consumer_context::replicate_position;
use super::{ids, make_no_group_error};
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Error, Result, err};

const NO_KEY: Error = Error::new(
    "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use the \
     MKSTREAM option to create an empty stream automatically.",
);

/// The options of CREATE and SETID.
struct GroupOptions<'a> {
    args: Args<'a>,
    may_create: bool,
    entries_read: Option<u64>,
    /// Whether `entries_read` is limited to the number of entries added.
    is_clamped: bool,
}

impl<'a> GroupOptions<'a> {
    fn parse(cx: &Context, args: Args<'a>, is_create: bool) -> Result<Self> {
        let mut remaining_args = args.skip(5);
        let mut may_create = false;
        let mut entries_read = None;
        while let Some(option) = remaining_args.pop_front() {
            match &*to_keyword(option) {
                b"mkstream" if is_create => may_create = true,
                b"entriesread" if !remaining_args.is_empty() => {
                    match parse::parse_int(parse::take_option_value(&mut remaining_args)?)? {
                        ..-1 => return Err(err!("value for ENTRIESREAD must be positive or -1")),
                        count => entries_read = count.try_into().ok(),
                    }
                }
                _ => return Err(Error::subcommand_syntax(args)),
            }
        }
        // Redis and Valkey replicate the request, not the stored count.
        Ok(Self { args, may_create, entries_read, is_clamped: !cx.is_from_master_before((8, 2)) })
    }

    /// Returns the group's last ID and its count of entries read.
    fn resolve_position(
        &self,
        entry_log: &EntryLog,
        parse_id: impl Fn(&[u8]) -> Result<Id>,
    ) -> Result<(Id, Option<u64>)> {
        const MAX_ARGS: usize = 8;
        if self.args.len() > MAX_ARGS {
            return Err(Error::subcommand_syntax(self.args));
        }
        let id = if &self.args[4] == b"$" { entry_log.last_id } else { parse_id(&self.args[4])? };
        let max_entries_read = if self.is_clamped { entry_log.entries_added } else { u64::MAX };
        Ok((id, self.entries_read.map(|count| count.min(max_entries_read))))
    }
}

fn make_group_change(event: &'static str, is_changed: bool) -> Change {
    Change::unobserved(is_changed.into()).with_second_event(event)
}

/// Applies `edit` to the group that the request names. Fails if the key or the group does not exist.
fn update_group<R>(
    cx: &mut Context,
    args: Args,
    edit: impl FnOnce(&EntryLog, &mut ConsumerGroup) -> Result<(R, Change)>,
) -> Result<R> {
    let outcome = cx.db.update(&args[2], |stream: &mut Stream| {
        stream.update_group(&args[3], edit).ok_or_else(|| make_no_group_error(&args[2], &args[3]))?
    })?;
    outcome.ok_or(NO_KEY)
}

pub fn create(cx: &mut Context, args: Args) -> Result {
    let key = args.get_required(2);
    let name = args.get_required(3);
    let options = GroupOptions::parse(cx, args, true)?;
    let add = |stream: &mut Stream| {
        let position = options.resolve_position(stream.log(), ids::parse_exact)?;
        if !stream.add_group(name, ConsumerGroup::new(position.0, position.1)) {
            return Err(Error::new("BUSYGROUP Consumer Group name already exists"));
        }
        // Creating the key invalidates WATCH and tracking. Adding a group to an existing stream does not.
        let is_new_stream = options.may_create && stream.log().is_empty() && stream.groups().len() == 1;
        Ok((
            position,
            if is_new_stream {
                Change::new("xgroup-create")
            } else {
                make_group_change("xgroup-create", true)
            },
        ))
    };
    let position =
        if options.may_create { cx.db.upsert(key, add)? } else { cx.db.update(key, add)?.ok_or(NO_KEY)? };
    replicate_position(
        &mut cx.db,
        [b"CREATE", key, name],
        position,
        options.may_create.then_some(b"MKSTREAM"),
    );
    cx.reply.write_ok();
    Ok(())
}

pub fn set_id(cx: &mut Context, args: Args) -> Result {
    let options = GroupOptions::parse(cx, args, false)?;
    let position = update_group(cx, args, |entry_log, group| {
        let position = options.resolve_position(entry_log, |arg| ids::parse_bound(arg, 0))?;
        (group.last_id, group.entries_read) = position;
        Ok((position, make_group_change("xgroup-setid", true)))
    })?;
    replicate_position(&mut cx.db, [b"SETID", &args[2], &args[3]], position, None);
    cx.reply.write_ok();
    Ok(())
}

pub fn destroy(cx: &mut Context, args: Args) -> Result {
    let was_removed = cx.db.update(&args[2], |stream: &mut Stream| {
        let was_removed = stream.remove_group(&args[3]);
        Ok((was_removed, make_group_change("xgroup-destroy", was_removed)))
    })?;
    cx.reply.write_flag(was_removed.ok_or(NO_KEY)?);
    // Wake the group's blocked consumers, which then get an error.
    cx.db.blocked_keys.signal_key_ready(cx.db.index, &args[2]);
    Ok(())
}

pub fn create_consumer(cx: &mut Context, args: Args) -> Result {
    let now = cx.db.expiry_now;
    let is_new = update_group(cx, args, |_, group| {
        let is_new = group.get_consumer(&args[4]).is_none() && group.touch_consumer(&args[4], now).1;
        Ok((is_new, make_group_change("xgroup-createconsumer", is_new)))
    })?;
    cx.reply.write_flag(is_new);
    Ok(())
}

pub fn delete_consumer(cx: &mut Context, args: Args) -> Result {
    let pending_count = update_group(cx, args, |_, group| {
        let pending_count = group.remove_consumer(&args[4]);
        Ok((pending_count, make_group_change("xgroup-delconsumer", pending_count.is_some())))
    })?;
    cx.reply.write_count(pending_count.unwrap_or(0));
    Ok(())
}
