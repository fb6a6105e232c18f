//! XNACK: releases pending entries from their consumers.

use kvd_resp::Args;
use kvd_storage::types::Stream;
use kvd_storage::types::stream::{ConsumerGroup, EntryLog};

use super::{ids, make_no_key_or_group_error};
use crate::parse::{self, to_keyword, truncate_for_error};
use crate::{Change, Context, Error, Result, err};

/// How a release changes an entry's delivery count.
#[derive(Clone, Copy)]
enum CountUpdate {
    Decrement,
    Keep,
    Set(u64),
}

struct ReleaseRequest<'a> {
    count_update: CountUpdate,
    /// FORCE: also release entries that are not pending.
    is_forced: bool,
    id_args: Args<'a>,
}

impl<'a> ReleaseRequest<'a> {
    fn parse(args: Args<'a>) -> Result<Self> {
        const INVALID_COUNT: Error = Error::new("ERR numids must be a positive integer");
        let mut count_update = match &*to_keyword(&args[3]) {
            b"silent" => CountUpdate::Decrement,
            b"fail" => CountUpdate::Keep,
            b"fatal" => CountUpdate::Set(i64::MAX as u64),
            _ => return Err(err!("mode must be SILENT, FAIL, or FATAL")),
        };
        let mut is_forced = false;
        let mut id_args = None;
        let mut options = args.skip(4);
        while let Some(option) = options.pop_front() {
            match &*to_keyword(option) {
                b"force" => is_forced = true,
                b"ids" if !options.is_empty() => {
                    let count_arg = parse::take_option_value(&mut options)?;
                    let id_count = parse::parse_int_in_range(count_arg, 1..=i32::MAX.into())
                        .or(Err(INVALID_COUNT))? as usize;
                    if id_count > options.len() {
                        return Err(err!("number of IDs doesn't match numids"));
                    }
                    id_args = Some(options.slice(0..id_count));
                    options = options.skip(id_count);
                }
                b"retrycount" if !options.is_empty() => {
                    let count = u64::try_from(parse::parse_int(parse::take_option_value(&mut options)?)?);
                    count_update =
                        CountUpdate::Set(count.map_err(|_| err!("Invalid RETRYCOUNT value, must be >= 0"))?);
                }
                _ => return Err(err!("Unrecognized XNACK option '{}'", truncate_for_error(option))),
            }
        }
        let id_args = id_args.ok_or(Error::new("ERR syntax error, expected IDS keyword"))?;
        Ok(Self { count_update, is_forced, id_args })
    }

    /// Returns the number of entries released. If any ID is malformed, none is.
    fn release_entries(&self, entry_log: &EntryLog, group: &mut ConsumerGroup) -> Result<usize> {
        let mut released_count = 0;
        for id in ids::parse_list(self.id_args)? {
            let previous_count = match group.get_pending(id) {
                Some(pending) => pending.delivery_count,
                None if self.is_forced && entry_log.get(id).is_some() => 0,
                None => continue,
            };
            let delivery_count = match self.count_update {
                CountUpdate::Decrement => previous_count.saturating_sub(1),
                CountUpdate::Keep => previous_count,
                CountUpdate::Set(count) => count,
            };
            group.release(id, delivery_count);
            released_count += 1;
        }
        Ok(released_count)
    }
}

pub fn xnack(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let make_missing_group_error = || make_no_key_or_group_error(key, &args[2]);
    let outcome = cx.db.update(key, |stream: &mut Stream| {
        let outcome = stream.update_group(&args[2], |entry_log, group| {
            ReleaseRequest::parse(args)?.release_entries(entry_log, group)
        });
        let released_count = outcome.ok_or_else(make_missing_group_error)??;
        Ok((released_count, Change::unobserved(released_count)))
    })?;
    let released_count = outcome.ok_or_else(make_missing_group_error)?;
    if released_count > 0 {
        // Wake the consumers that are blocked in XREADGROUP with CLAIM.
        cx.db.blocked_keys.signal_key_ready(cx.db.index, key);
    }
    cx.reply.write_count(released_count);
    Ok(())
}
