//! XREAD and XREADGROUP.

use std::ops::RangeInclusive;

use kvd_resp::{Args, OwnedArgs, Reply, parse_i64};
use kvd_storage::Kind;
use kvd_storage::types::Stream;
use kvd_storage::types::stream::{EntryLog, Id, Record};
use ref_cast::RefCast;
use smallvec::SmallVec;

use super::consumer_context::{ConsumerContext, ConsumerRef};
use super::read_limits::{ReadBudget, ReadLimits};
use super::{ids, make_no_key_or_group_error, write_entry, write_id_and_fields};
use crate::db::BlockOptions;
use crate::parse::{self, to_keyword};
use crate::{Context, Db, Error, Result, err};

pub fn find_key_positions(args: Args) -> Vec<usize> {
    let mut index = 1;
    while let Some(option) = args.get(index) {
        index += match &*to_keyword(option) {
            b"noack" => 1,
            b"count" | b"maxcount" | b"maxsize" | b"block" | b"claim" => 2,
            b"group" => 3,
            b"streams" if (args.len() - index) % 2 == 1 => {
                return (index + 1..=index + (args.len() - index) / 2).collect();
            }
            _ => break,
        };
    }
    Vec::new()
}

struct ReadRequest<'a> {
    limits: ReadLimits,
    /// The argument of CLAIM.
    min_idle_ms: Option<u64>,
    /// `Some` with BLOCK. The inner value is the deadline, or `None` to block indefinitely.
    block: Option<Option<u64>>,
    /// The arguments of GROUP.
    group_and_consumer: Option<(&'a [u8], &'a [u8])>,
    needs_ack: bool,
    keys: Args<'a>,
    ids: Args<'a>,
}

impl<'a> ReadRequest<'a> {
    #[inline]
    fn parse(args: Args<'a>, now: u64, is_group: bool) -> Result<Self> {
        let make_group_only_error =
            |option| err!("The {option} option is only supported by XREADGROUP. You called XREAD instead.");
        let mut limits = ReadLimits::default();
        let mut min_idle_ms = None;
        let mut block = None;
        let mut group_and_consumer = None;
        let mut needs_ack = true;
        let mut remaining_args = args.skip(1);
        loop {
            match &*to_keyword(parse::take_option_value(&mut remaining_args)?) {
                b"streams" if !remaining_args.is_empty() => break,
                b"count" => {
                    let requested_count = parse::parse_int(parse::take_option_value(&mut remaining_args)?)?;
                    limits.count = (requested_count > 0).then_some(requested_count as usize);
                }
                b"maxcount" => limits.max_count = Some(take_positive_value(&mut remaining_args, "MAXCOUNT")?),
                b"maxsize" => limits.max_size = Some(take_positive_value(&mut remaining_args, "MAXSIZE")?),
                b"claim" if is_group => {
                    let value = parse_i64(parse::take_option_value(&mut remaining_args)?)
                        .ok_or(Error::new("ERR min-idle-time is not an integer or out of range"))?;
                    min_idle_ms =
                        Some(value.try_into().map_err(|_| err!("min-idle-time must be a positive integer"))?);
                }
                b"claim" if !remaining_args.is_empty() => return Err(make_group_only_error("CLAIM")),
                b"block" => {
                    block = Some(parse::parse_timeout_millis(
                        parse::take_option_value(&mut remaining_args)?,
                        now,
                    )?)
                }
                b"group" if is_group => {
                    group_and_consumer = Some((
                        parse::take_option_value(&mut remaining_args)?,
                        parse::take_option_value(&mut remaining_args)?,
                    ))
                }
                b"group" if remaining_args.len() >= 2 => return Err(make_group_only_error("GROUP")),
                b"noack" if is_group => needs_ack = false,
                b"noack" => return Err(make_group_only_error("NOACK")),
                _ => return Err(Error::SYNTAX),
            }
        }
        if !remaining_args.len().is_multiple_of(2) {
            let (name, special_id) = if is_group { ("xreadgroup", '>') } else { ("xread", '$') };
            return Err(err!(
                "Unbalanced '{name}' list of streams: for each stream key an ID or '{special_id}' must be specified."
            ));
        }
        let stream_count = remaining_args.len() / 2;
        if is_group && group_and_consumer.is_none() {
            return Err(err!("Missing GROUP option for XREADGROUP"));
        }
        limits.validate()?;
        Ok(Self {
            limits,
            min_idle_ms,
            block,
            group_and_consumer,
            needs_ack,
            keys: remaining_args.slice(0..stream_count),
            ids: remaining_args.skip(stream_count),
        })
    }

    /// Calls `read` with each stream's key and ID. `read` writes the entries and returns whether the stream
    /// belongs in the reply. Returns false, having written nothing, if no stream does.
    #[inline]
    fn read_streams(
        &self,
        cx: &mut Context,
        mut read: impl FnMut(&mut Db, &mut Reply, &mut ReadBudget, &[u8], &[u8]) -> Result<bool>,
    ) -> Result<bool> {
        let reply = &mut cx.reply;
        let mut served_count = 0;
        let mut budget = ReadBudget::new(self.limits, reply);
        let header = reply.defer_header();
        for (key, id) in self.keys.iter().zip(self.ids.iter()) {
            if !budget.begin_stream(reply) {
                break;
            }
            let start = reply.bytes.len();
            if !reply.is_resp3() {
                reply.begin_array(2);
            }
            reply.write_bulk(key);
            if read(&mut cx.db, reply, &mut budget, key, id)? {
                served_count += 1
            } else {
                reply.bytes.truncate(start)
            }
            // A request may repeat one large stream any number of times, so stop at the reply's size limit.
            if served_count > 0 && reply.is_truncated() {
                break;
            }
        }
        if served_count > 0 {
            reply.finish_header(
                header,
                served_count,
                if reply.is_resp3() { Reply::begin_map } else { Reply::begin_array },
            );
        }
        Ok(served_count > 0)
    }

    /// Returns the condition to block on after an empty read, or `None` to reply immediately.
    fn get_wait(&self, cx: &Context) -> Option<BlockOptions> {
        let deadline = self.block.filter(|_| cx.can_block())?;
        Some(BlockOptions {
            kind: Kind::Stream,
            unblocks_on_delete: self.group_and_consumer.is_some(),
            deadline,
        })
    }
}

fn take_positive_value(options: &mut Args, name: &str) -> Result<usize> {
    let value = parse::parse_int(parse::take_option_value(options)?)?;
    if value > 0 { Ok(value as usize) } else { Err(err!("{name} must be a positive integer")) }
}

/// Returns the entries of `key` and the range of them that XREAD's argument `id` selects, unless it is empty.
#[inline]
fn find_range<'a>(
    db: &'a mut Db,
    key: &[u8],
    id: &[u8],
) -> Result<Option<(&'a EntryLog, RangeInclusive<Id>)>> {
    const GROUP_ONLY: Error = Error::new(
        "ERR The > ID can be specified only when calling XREADGROUP using the GROUP <group> <consumer> option.",
    );
    let entry_log = db.read::<Stream>(key)?.map(Stream::log);
    let ids = match id {
        b">" => return Err(GROUP_ONLY),
        b"$" => None,
        b"+" => entry_log.and_then(|entry_log| entry_log.iter().next_back()).map(|last| last.id..=Id::MAX),
        _ => Some(ids::make_range_after(ids::parse_exact(id)?)),
    };
    Ok(entry_log.zip(ids))
}

pub fn xread(cx: &mut Context, args: Args) -> Result {
    let request = ReadRequest::parse(args, cx.db.now, false)?;
    // The streams that the reply does not reach must be valid too.
    if request.limits.has_total_limit() && request.keys.len() > 1 {
        for (key, id) in request.keys.iter().zip(request.ids.iter()) {
            find_range(&mut cx.db, key, id)?;
        }
    }
    let is_served = request.read_streams(cx, |db, reply, budget, key, id| {
        let Some((entry_log, ids)) = find_range(db, key, id)? else { return Ok(false) };
        let header = reply.defer_header();
        let entry_count = budget.write_entries(reply, entry_log.range(ids), write_entry);
        reply.finish_header(header, entry_count, Reply::begin_array);
        Ok(budget.has_entries())
    })?;
    if is_served {
        return Ok(());
    }
    match request.get_wait(cx) {
        Some(wait) => {
            cx.block_on_keys(resolve_last_ids(&cx.db, args, &request).as_args(), request.keys, wait)
        }
        None => cx.reply.write_null_array(),
    }
    Ok(())
}

/// Returns the request with each `$` replaced by the stream's current last ID.
fn resolve_last_ids(db: &Db, args: Args, request: &ReadRequest) -> OwnedArgs {
    let mut resolved_args = OwnedArgs::from(args.slice(0..args.len() - request.ids.len()));
    for (key, id) in request.keys.iter().zip(request.ids.iter()) {
        let get_last_id =
            || db.peek_entry(key).map_or(Id::MIN, |entry| Stream::ref_cast(entry).log().last_id);
        if id == b"$" { resolved_args.push(&get_last_id().to_text()) } else { resolved_args.push(id) }
    }
    resolved_args
}

pub fn xreadgroup(cx: &mut Context, args: Args) -> Result {
    let request = ReadRequest::parse(args, cx.db.now, true)?;
    let (group, consumer) = request.group_and_consumer.expect("parsing requires GROUP for XREADGROUP");
    let make_missing_group_error = |key: &[u8]| {
        Error::from_string(format!(
            "{} in XREADGROUP with GROUP option",
            make_no_key_or_group_error(key, group)
        ))
    };
    // Validate all streams before changing any. A single read of new entries cannot fail after it starts.
    if request.ids.len() > 1 || &request.ids[0] != b">" {
        for (key, id) in request.keys.iter().zip(request.ids.iter()) {
            cx.db
                .read::<Stream>(key)?
                .and_then(|stream| stream.get_group(group))
                .ok_or_else(|| make_missing_group_error(key))?;
            parse_history_start(id)?;
        }
    }
    let mut min_idle_ms = request.min_idle_ms;
    // For each stream with CLAIM, the earliest time at which one of its entries can be claimed.
    let mut claim_times = Vec::new();
    let is_served = request.read_streams(cx, |db, reply, budget, key, id| {
        let history_start = parse_history_start(id)?;
        // As in Redis, a read of the history also disables CLAIM for the streams that follow it.
        min_idle_ms.take_if(|_| history_start.is_some());
        let is_served = ConsumerRef { key, group, consumer }.with_context(db, |context| {
            let header = reply.defer_header();
            let entry_count = match (history_start, min_idle_ms) {
                (Some(id), _) => redeliver_pending(context, reply, budget, consumer, id),
                (None, None) => deliver_new_entries(context, reply, budget, request.needs_ack, write_entry),
                (None, Some(min_idle_ms)) => {
                    let (claimed_count, claim_time) = claim_idle_entries(context, reply, budget, min_idle_ms);
                    claim_times.extend(request.block.map(|_| claim_time));
                    let write_new_entry =
                        |reply: &mut Reply, entry: Record| write_claim_entry(reply, entry, 0, 0);
                    claimed_count
                        + deliver_new_entries(context, reply, budget, request.needs_ack, write_new_entry)
                }
            };
            reply.finish_header(header, entry_count, Reply::begin_array);
            history_start.is_some() || budget.has_entries()
        })?;
        is_served.ok_or_else(|| make_missing_group_error(key))
    })?;
    if is_served {
        return Ok(());
    }
    match request.get_wait(cx) {
        Some(wait) => {
            for (key, claim_time) in request.keys.iter().zip(claim_times) {
                cx.db.blocked_keys.schedule_retry(cx.db.index, key, claim_time);
            }
            cx.block_on_keys(args, request.keys, wait)
        }
        None => cx.reply.write_null_array(),
    }
    Ok(())
}

/// Returns the ID after which pending entries are redelivered, or `None` for `>`, which reads new entries.
#[inline]
fn parse_history_start(arg: &[u8]) -> Result<Option<Id>> {
    match arg {
        b">" => Ok(None),
        b"$" | b"+" => Err(err!(
            "The {0} ID is meaningless in the context of XREADGROUP: you want to read the history of this \
             consumer by specifying a proper ID, or use the > ID to get new messages. The {0} ID would just \
             return an empty result set.",
            char::from(arg[0])
        )),
        _ => ids::parse_exact(arg).map(Some),
    }
}

/// Returns the number of entries delivered.
#[inline]
fn deliver_new_entries(
    context: &mut ConsumerContext,
    reply: &mut Reply,
    budget: &mut ReadBudget,
    needs_ack: bool,
    write_entry: impl Fn(&mut Reply, Record),
) -> usize {
    let entries = context.entry_log.range(ids::make_range_after(context.group.last_id));
    let delivered_count = budget.write_entries(reply, entries, |reply, entry| {
        context.group.advance(context.entry_log, entry.id);
        if needs_ack {
            context.assign(entry.id, context.now, 1);
        }
        write_entry(reply, entry);
    });
    if delivered_count > 0 && needs_ack {
        context.mark_active();
    }
    delivered_count
}

/// Returns the number of entries written.
fn redeliver_pending(
    context: &mut ConsumerContext,
    reply: &mut Reply,
    budget: &mut ReadBudget,
    consumer: &[u8],
    after_id: Id,
) -> usize {
    let owner = context.group.get_consumer(consumer);
    let pending_ids = owner.into_iter().flat_map(|owner| owner.pending(ids::make_range_after(after_id)));
    let mut delivered_ids = SmallVec::<Id, 16>::new();
    let entry_count = budget.write_entries(reply, pending_ids, |reply, id| {
        if let Some(entry) = context.entry_log.get(id) {
            delivered_ids.push(id);
            write_entry(reply, entry);
        } else {
            reply.begin_array(2);
            reply.write_bulk(id.to_text());
            reply.write_null_array();
        }
    });
    delivered_ids.into_iter().for_each(|id| context.redeliver(id));
    entry_count
}

/// Writes an entry in the format of CLAIM, with its idle time and its number of previous deliveries.
fn write_claim_entry(reply: &mut Reply, entry: Record, idle_ms: u64, delivery_count: u64) {
    reply.begin_array(4);
    write_id_and_fields(reply, entry);
    reply.write_int(idle_ms as i64);
    reply.write_int(delivery_count as i64);
}

/// Claims the pending entries that have been idle for `min_idle_ms`, longest first. Returns their number, and
/// the time before which no entry is idle for that long.
fn claim_idle_entries(
    context: &mut ConsumerContext,
    reply: &mut Reply,
    budget: &mut ReadBudget,
    min_idle_ms: u64,
) -> (usize, u64) {
    context.group.build_claim_index();
    let ConsumerContext { entry_log, now, .. } = *context;
    let group = &*context.group;
    let mut next_delivered_at = now;
    let idle_entries = group.iter_claim_order().take_while(|&(_, delivered_at)| {
        let is_idle = now.saturating_sub(delivered_at) >= min_idle_ms;
        if !is_idle {
            next_delivered_at = delivered_at.min(now);
        }
        is_idle
    });
    // An entry that was deleted from the stream stays pending.
    let entries = idle_entries.filter_map(|(id, _)| entry_log.get(id).zip(group.get_pending(id)));
    let mut claimed_ids = SmallVec::<Id, 16>::new();
    let claimed_count = budget.write_entries(reply, entries, |reply, (entry, pending)| {
        claimed_ids.push(entry.id);
        write_claim_entry(reply, entry, now.saturating_sub(pending.delivered_at()), pending.delivery_count);
    });
    claimed_ids.into_iter().for_each(|id| context.redeliver(id));
    if claimed_count > 0 {
        context.mark_active();
    }
    (claimed_count, next_delivered_at.saturating_add(min_idle_ms))
}
