//! XINFO and XPENDING.

use std::ops::RangeInclusive;

use kvd_resp::{Args, Reply};
use kvd_storage::types::Stream;
use kvd_storage::types::stream::{Consumer, ConsumerGroup, EntryLog, Id, PendingEntry, Producers};

use super::{ids, make_no_group_error, make_no_key_or_group_error, write_array, write_entry};
use crate::{Context, Error, ExpiryClock, Result, parse};

const DEFAULT_FULL_COUNT: usize = 10;

/// Writes a map key, and returns `reply` for writing the value.
fn write_key<'a>(reply: &'a mut Reply, name: &str) -> &'a mut Reply {
    reply.write_bulk(name);
    reply
}

fn write_int_or_null(reply: &mut Reply, number: Option<i64>) {
    match number {
        Some(number) => reply.write_int(number),
        None => reply.write_null(),
    }
}

fn compute_elapsed_ms(started_at: u64, now: u64) -> i64 {
    now.saturating_sub(started_at) as i64
}

fn iter_consumer_pending<'a>(
    group: &'a ConsumerGroup,
    consumer: &'a Consumer,
    ids: RangeInclusive<Id>,
) -> impl Iterator<Item = (Id, &'a PendingEntry)> {
    consumer.pending(ids).filter_map(|id| Some((id, group.get_pending(id)?)))
}

fn write_pending(reply: &mut Reply, id: Id, pending: &PendingEntry, time: i64) {
    reply.begin_array(4);
    reply.write_bulk(id.to_text());
    reply.write_bulk(pending.owner().unwrap_or_default());
    reply.write_int(time);
    reply.write_int(pending.delivery_count as i64);
}

struct PendingQuery<'a> {
    min_idle_ms: i64,
    ids: RangeInclusive<Id>,
    count: usize,
    consumer: Option<&'a [u8]>,
}

impl<'a> PendingQuery<'a> {
    fn parse(remaining_args: Args<'a>) -> Result<Self> {
        if !(3..=6).contains(&remaining_args.len()) {
            return Err(Error::SYNTAX);
        }
        let has_idle = remaining_args[0].eq_ignore_ascii_case(b"idle");
        let (min_idle_ms, remaining_args) = if has_idle {
            (parse::parse_int(&remaining_args[1])?, remaining_args.skip(2))
        } else {
            (0, remaining_args)
        };
        let count = parse::parse_int(remaining_args.get(2).ok_or(Error::SYNTAX)?)?.max(0) as usize;
        Ok(Self {
            min_idle_ms,
            ids: ids::parse_interval(&remaining_args[0], &remaining_args[1])?,
            count,
            consumer: remaining_args.get(3),
        })
    }

    fn write<'g>(&self, reply: &mut Reply, entries: impl Iterator<Item = (Id, &'g PendingEntry)>, now: u64) {
        let compute_idle_ms =
            |pending: &PendingEntry| pending.owner().map(|_| compute_elapsed_ms(pending.delivered_at(), now));
        // A released entry has no idle time, and matches every IDLE.
        let entries = entries.filter(|(_, pending)| {
            compute_idle_ms(pending).is_none_or(|idle_ms| idle_ms >= self.min_idle_ms)
        });
        write_array(reply, entries.take(self.count), |reply, (id, pending)| {
            write_pending(reply, id, pending, compute_idle_ms(pending).unwrap_or(-1))
        });
    }
}

pub fn xpending(cx: &mut Context, args: Args) -> Result {
    let query = (args.len() > 3).then(|| PendingQuery::parse(args.skip(3))).transpose()?;
    let reply = &mut cx.reply;
    let now = cx.db.expiry_now;
    let group = cx.db.read::<Stream>(&args[1])?.and_then(|stream| stream.get_group(&args[2]));
    let group = group.ok_or_else(|| make_no_key_or_group_error(&args[1], &args[2]))?;
    match query {
        None => write_summary(reply, group),
        Some(query) => match query.consumer.map(|name| group.get_consumer(name)) {
            None => query.write(reply, group.pending(query.ids.clone()), now),
            Some(Some(consumer)) => {
                query.write(reply, iter_consumer_pending(group, consumer, query.ids.clone()), now)
            }
            Some(None) => reply.begin_array(0),
        },
    }
    Ok(())
}

fn write_summary(reply: &mut Reply, group: &ConsumerGroup) {
    reply.begin_array(4);
    reply.write_count(group.pending_count());
    for boundary_entry in [group.pending(Id::ALL).next(), group.pending(Id::ALL).next_back()] {
        reply.write_bulk_or_null(boundary_entry.map(|(id, _)| id.to_text()));
    }
    if group.pending_count() == 0 {
        return reply.write_null_array();
    }
    let owners = group.consumers().filter(|(_, consumer)| consumer.pending_count() > 0);
    write_array(reply, owners, |reply, (name, consumer)| {
        reply.write_bulk_array([name, itoa::Buffer::new().format(consumer.pending_count()).as_bytes()]);
    });
}

pub fn stream(cx: &mut Context, args: Args) -> Result {
    let clock = cx.db.get_expiry_clock();
    let default_limits = cx.db.encoding_limits.producer_limits;
    let reply = &mut cx.reply;
    let stream = cx.db.read::<Stream>(&args[2])?.ok_or(Error::NO_SUCH_KEY)?;
    let is_keyword = |index: usize, keyword: &[u8]| args[index].eq_ignore_ascii_case(keyword);
    let full_count = match args.len() {
        3 => None,
        4 if is_keyword(3, b"full") => Some(DEFAULT_FULL_COUNT),
        6 if is_keyword(3, b"full") && is_keyword(4, b"count") => Some(match parse::parse_int(&args[5])? {
            0 => usize::MAX,
            count => count.try_into().unwrap_or(DEFAULT_FULL_COUNT),
        }),
        _ => return Err(Error::subcommand_syntax(args)),
    };
    let entry_log = stream.log();
    reply.begin_map(if full_count.is_some() { 15 } else { 16 });
    write_key(reply, "length").write_count(entry_log.len());
    // There is no radix tree. These fields report the number of entry nodes, without and with a root.
    write_key(reply, "radix-tree-keys").write_count(entry_log.node_count());
    write_key(reply, "radix-tree-nodes").write_count(entry_log.node_count() + 1);
    write_key(reply, "last-generated-id").write_bulk(entry_log.last_id.to_text());
    write_key(reply, "max-deleted-entry-id").write_bulk(entry_log.max_deleted_id.to_text());
    write_key(reply, "entries-added").write_int(entry_log.entries_added as i64);
    write_key(reply, "recorded-first-entry-id").write_bulk(entry_log.first_id().to_text());
    write_producers(reply, stream.producers().unwrap_or(&Producers::new(default_limits)));
    if let Some(count) = full_count {
        write_array(write_key(reply, "entries"), entry_log.iter().take(count), write_entry);
        write_key(reply, "groups").begin_array(stream.groups().len());
        stream
            .groups()
            .for_each(|(name, group)| write_full_group(reply, entry_log, name, group, count, clock));
        return Ok(());
    }
    write_key(reply, "groups").write_count(stream.groups().len());
    for (name, entry) in
        [("first-entry", entry_log.iter().next()), ("last-entry", entry_log.iter().next_back())]
    {
        match entry {
            Some(entry) => write_entry(write_key(reply, name), entry),
            None => write_key(reply, name).write_null(),
        }
    }
    Ok(())
}

fn write_producers(reply: &mut Reply, producers: &Producers) {
    write_key(reply, "idmp-duration").write_int(producers.limits().duration_seconds as i64);
    write_key(reply, "idmp-maxsize").write_int(producers.limits().max_id_count as i64);
    write_key(reply, "pids-tracked").write_count(producers.producer_count());
    write_key(reply, "iids-tracked").write_count(producers.id_count());
    write_key(reply, "iids-added").write_int(producers.added_count as i64);
    write_key(reply, "iids-duplicates").write_int(producers.duplicate_count as i64);
}

fn write_progress(reply: &mut Reply, entry_log: &EntryLog, group: &ConsumerGroup) {
    write_key(reply, "last-delivered-id").write_bulk(group.last_id.to_text());
    write_int_or_null(write_key(reply, "entries-read"), group.entries_read.map(|count| count as i64));
    write_int_or_null(write_key(reply, "lag"), group.compute_lag(entry_log));
}

fn write_full_group(
    reply: &mut Reply,
    entry_log: &EntryLog,
    name: &[u8],
    group: &ConsumerGroup,
    count: usize,
    clock: ExpiryClock,
) {
    let to_client_time = |time| clock.convert_to_client(time) as i64;
    reply.begin_map(8);
    write_key(reply, "name").write_bulk(name);
    write_progress(reply, entry_log, group);
    write_key(reply, "pel-count").write_count(group.pending_count());
    write_key(reply, "nacked-count").write_count(group.released_count());
    write_array(write_key(reply, "pending"), group.pending(Id::ALL).take(count), |reply, (id, pending)| {
        write_pending(
            reply,
            id,
            pending,
            pending.owner().map_or(0, |_| to_client_time(pending.delivered_at())),
        );
    });
    write_key(reply, "consumers").begin_array(group.consumers().len());
    for (name, consumer) in group.consumers() {
        reply.begin_map(5);
        write_key(reply, "name").write_bulk(name);
        write_key(reply, "seen-time").write_int(to_client_time(consumer.seen_at));
        write_key(reply, "active-time").write_int(consumer.active_at.map_or(-1, to_client_time));
        write_key(reply, "pel-count").write_count(consumer.pending_count());
        write_array(
            write_key(reply, "pending"),
            iter_consumer_pending(group, consumer, Id::ALL).take(count),
            |reply, (id, pending)| {
                reply.begin_array(3);
                reply.write_bulk(id.to_text());
                reply.write_int(to_client_time(pending.delivered_at()));
                reply.write_int(pending.delivery_count as i64);
            },
        );
    }
}

pub fn groups(cx: &mut Context, args: Args) -> Result {
    let reply = &mut cx.reply;
    let stream = cx.db.read::<Stream>(&args[2])?.ok_or(Error::NO_SUCH_KEY)?;
    reply.begin_array(stream.groups().len());
    for (name, group) in stream.groups() {
        reply.begin_map(6);
        write_key(reply, "name").write_bulk(name);
        write_key(reply, "consumers").write_count(group.consumers().len());
        write_key(reply, "pending").write_count(group.pending_count());
        write_progress(reply, stream.log(), group);
    }
    Ok(())
}

pub fn consumers(cx: &mut Context, args: Args) -> Result {
    let reply = &mut cx.reply;
    let now = cx.db.expiry_now;
    let stream = cx.db.read::<Stream>(&args[2])?.ok_or(Error::NO_SUCH_KEY)?;
    let group = stream.get_group(&args[3]).ok_or_else(|| make_no_group_error(&args[2], &args[3]))?;
    reply.begin_array(group.consumers().len());
    for (name, consumer) in group.consumers() {
        reply.begin_map(4);
        write_key(reply, "name").write_bulk(name);
        write_key(reply, "pending").write_count(consumer.pending_count());
        write_key(reply, "idle").write_int(compute_elapsed_ms(consumer.seen_at, now));
        write_key(reply, "inactive")
            .write_int(consumer.active_at.map_or(-1, |time| compute_elapsed_ms(time, now)));
    }
    Ok(())
}
