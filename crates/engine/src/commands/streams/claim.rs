//! XACK, XCLAIM and XAUTOCLAIM: acknowledge pending entries, or transfer them to another consumer.

use kvd_resp::{Args, Reply, parse_i64};
use kvd_storage::types::Stream;
use kvd_storage::types::stream::Id;

use super::consumer_context::{ConsumerContext, ConsumerRef};
use super::entries::remove_each;
use super::{ids, make_no_key_or_group_error, write_entry};
use crate::parse::{self, to_keyword, truncate_for_error};
use crate::{Change, Context, Error, Result, err};

const DEFAULT_COUNT: usize = 100;
const MAX_COUNT: usize = i64::MAX as usize / 16;
/// XAUTOCLAIM examines at most COUNT times this many pending entries.
const ATTEMPTS_PER_CLAIM: usize = 10;

pub fn xack(cx: &mut Context, args: Args) -> Result {
    let acknowledged_count = cx.db.update(&args[1], |stream: &mut Stream| {
        let outcome =
            stream.update_group(&args[2], |_, group| remove_each(args.skip(3), |id| group.acknowledge(id)));
        let count = outcome.unwrap_or(Ok(0))?;
        Ok((count, Change::unobserved(count)))
    })?;
    cx.reply.write_count(acknowledged_count.unwrap_or(0));
    Ok(())
}

#[derive(Default)]
struct ClaimOptions {
    min_idle_ms: u64,
    delivered_at: u64,
    delivery_count: Option<u64>,
    /// FORCE: also claim entries that are not pending.
    is_forced: bool,
    just_id: bool,
}

#[derive(PartialEq)]
enum ClaimOutcome {
    Claimed,
    Deleted,
    Skipped,
}

impl ClaimOptions {
    fn new(args: Args, command: &str, now: u64) -> Result<Self> {
        let min_idle_ms =
            parse_i64(&args[4]).ok_or_else(|| err!("Invalid min-idle-time argument for {command}"))?;
        Ok(Self { min_idle_ms: min_idle_ms.max(0) as u64, delivered_at: now, ..Self::default() })
    }

    /// Claims the entry `id` if it is eligible, and then writes the entry or its ID.
    fn try_claim(&self, context: &mut ConsumerContext, reply: &mut Reply, id: Id) -> ClaimOutcome {
        let Some(entry) = context.entry_log.get(id) else {
            context.remove_pending(id);
            return ClaimOutcome::Deleted;
        };
        let previous_count = match context.group.get_pending(id) {
            Some(pending)
                if pending.owner().is_none()
                    || context.now.saturating_sub(pending.delivered_at()) >= self.min_idle_ms =>
            {
                pending.delivery_count
            }
            None if self.is_forced => 1,
            _ => return ClaimOutcome::Skipped,
        };
        let delivery_count =
            self.delivery_count.unwrap_or(previous_count.saturating_add((!self.just_id).into()));
        context.assign(id, self.delivered_at, delivery_count);
        context.mark_active();
        if self.just_id {
            reply.write_bulk(id.to_text())
        } else {
            write_entry(reply, entry)
        }
        ClaimOutcome::Claimed
    }
}

fn parse_consumer_ref(args: Args<'_>) -> ConsumerRef<'_> {
    ConsumerRef { key: args.get_required(1), group: args.get_required(2), consumer: args.get_required(3) }
}

/// Returns the options, the IDs to claim and the LASTID.
fn parse_claim(cx: &Context, args: Args) -> Result<(ClaimOptions, Vec<Id>, Id)> {
    let now = cx.db.expiry_now;
    let mut claim = ClaimOptions::new(args, "XCLAIM", now)?;
    let ids: Vec<Id> = args.skip(5).iter().map_while(|arg| ids::parse_exact(arg).ok()).collect();
    let mut options = args.skip(5 + ids.len());
    let mut time = now as i64;
    let mut last_id = Id::MIN;
    while let Some(option) = options.pop_front() {
        let make_unknown_option_error =
            || err!("Unrecognized XCLAIM option '{}'", truncate_for_error(option));
        let mut parse_number = |name| {
            let value = options.pop_front().ok_or_else(make_unknown_option_error)?;
            parse_i64(value).ok_or_else(|| err!("Invalid {name} option argument for XCLAIM"))
        };
        match &*to_keyword(option) {
            b"force" => claim.is_forced = true,
            b"justid" => claim.just_id = true,
            b"idle" => time = (now as i64).saturating_sub(parse_number("IDLE")?),
            b"time" => time = cx.db.get_expiry_clock().convert_from_client(parse_number("TIME")?),
            b"retrycount" => claim.delivery_count = parse_number("RETRYCOUNT")?.try_into().ok(),
            b"lastid" => {
                last_id = ids::parse_exact(options.pop_front().ok_or_else(make_unknown_option_error)?)?
            }
            _ => return Err(make_unknown_option_error()),
        }
    }
    // The client's clock may be skewed, so a negative or future time is replaced by `now`.
    claim.delivered_at =
        u64::try_from(time).ok().filter(|&time| time <= now || cx.is_from_stream()).unwrap_or(now);
    Ok((claim, ids, last_id))
}

pub fn xclaim(cx: &mut Context, args: Args) -> Result {
    let consumer_ref = parse_consumer_ref(args);
    let make_missing_group_error = || make_no_key_or_group_error(&args[1], &args[2]);
    let (claim, ids, last_id) = parse_claim(cx, args).or_else(|error| {
        // A missing group is reported first.
        cx.db
            .read::<Stream>(consumer_ref.key)?
            .and_then(|stream| stream.get_group(consumer_ref.group))
            .ok_or_else(make_missing_group_error)?;
        Err(error)
    })?;
    let reply = &mut cx.reply;
    let outcome = consumer_ref.with_context(&mut cx.db, |context| {
        context.group.last_id = context.group.last_id.max(last_id);
        let header = reply.defer_header();
        let claimed_count =
            ids.iter().filter(|&&id| claim.try_claim(context, reply, id) == ClaimOutcome::Claimed).count();
        reply.finish_header(header, claimed_count, Reply::begin_array);
    })?;
    outcome.ok_or_else(make_missing_group_error)
}

pub fn xautoclaim(cx: &mut Context, args: Args) -> Result {
    const INVALID_COUNT: Error = Error::new("ERR COUNT must be > 0");
    let mut claim = ClaimOptions::new(args, "XAUTOCLAIM", cx.db.expiry_now)?;
    let start = ids::parse_start(&args[5])?;
    let mut options = args.skip(6);
    let mut count = DEFAULT_COUNT;
    while let Some(option) = options.pop_front() {
        match &*to_keyword(option) {
            b"justid" => claim.just_id = true,
            b"count" => {
                count =
                    parse::parse_count_at_least(parse::take_option_value(&mut options)?, 1, INVALID_COUNT)?
            }
            _ => return Err(Error::SYNTAX),
        }
        if count > MAX_COUNT {
            return Err(INVALID_COUNT);
        }
    }
    let reply = &mut cx.reply;
    let outcome = parse_consumer_ref(args).with_context(&mut cx.db, |context| {
        reply.begin_array(3);
        let header = reply.defer_header();
        let mut claimed_count = 0;
        let mut deleted_ids = Vec::new();
        let mut remaining_attempts = count * ATTEMPTS_PER_CLAIM;
        let mut cursor = context.group.find_first_pending(start);
        while let Some(id) =
            cursor.filter(|_| remaining_attempts > 0 && claimed_count + deleted_ids.len() < count)
        {
            match claim.try_claim(context, reply, id) {
                ClaimOutcome::Claimed => claimed_count += 1,
                ClaimOutcome::Deleted => deleted_ids.push(id),
                ClaimOutcome::Skipped => {}
            }
            remaining_attempts -= 1;
            cursor = id.next().and_then(|next| context.group.find_first_pending(next));
        }
        reply.finish_header(header, claimed_count, |reply, claimed_count| {
            reply.write_bulk(cursor.unwrap_or(Id::MIN).to_text());
            reply.begin_array(claimed_count);
        });
        reply.write_bulk_array(deleted_ids.into_iter().map(Id::to_text));
    })?;
    outcome.ok_or_else(|| make_no_key_or_group_error(&args[1], &args[2]))
}
