//! Streams and their consumer groups.

mod add;
mod claim;
mod consumer_context;
mod deletion;
mod entries;
mod groups;
mod idempotency;
mod ids;
mod info;
mod read;
mod read_limits;
mod release;
mod trim;

pub use add::MAX_ENTRY_BYTES;
pub use ids::{NewId, parse_bound};
pub use trim::compute_default_trim_limit;

use kvd_resp::Reply;
use kvd_storage::types::stream::Record;

use crate::parse::truncate_for_error;
use crate::{Command, Error, KeyAccess};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xadd", -5, add::xadd).key(1, KeyAccess::UPDATE).deny_oom().fast().doc(
        "key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] [IDMPAUTO pid | IDMP pid iid] \
         [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> field value [field value ...]",
        "Adds an entry to the end of a stream, and may trim its start."),
    Command::write("xtrim", -4, trim::xtrim).key(1, KeyAccess::DELETE).doc(
        "key <MAXLEN | MINID> [= | ~] threshold [LIMIT count] [KEEPREF | DELREF | ACKED]", "Removes a stream's oldest entries."),
    Command::write("xdel", -3, entries::xdel).key(1, KeyAccess::DELETE).fast().doc(
        "key id [id ...]", "Removes entries by their IDs."),
    Command::write("xdelex", -5, deletion::xdelex).key(1, KeyAccess::DELETE).fast().doc(
        "key [KEEPREF | DELREF | ACKED] IDS numids id [id ...]",
        "Removes entries by their IDs, and chooses what happens to those that groups refer to."),
    Command::write("xackdel", -6, deletion::xackdel).key(1, KeyAccess(&["RW", "update", "delete"])).fast().doc(
        "key group [KEEPREF | DELREF | ACKED] IDS numids id [id ...]",
        "Acknowledges pending entries, and removes them from the stream."),
    Command::write("xcfgset", -2, idempotency::xcfgset).key(1, KeyAccess::UPDATE).fast().doc(
        "key [IDMP-DURATION duration] [IDMP-MAXSIZE maxsize]",
        "Sets how long a stream stores idempotent IDs, and how many for each producer."),
    Command::write("xidmprecord", 5, idempotency::xidmprecord).key(1, KeyAccess::UPDATE).deny_oom().fast().doc(
        "key pid iid stream-id", "Stores a producer's idempotent ID for an existing entry."),
    Command::write("xsetid", -3, entries::xsetid).key(1, KeyAccess::UPDATE).deny_oom().fast().doc(
        "key last-id [ENTRIESADDED entries-added] [MAXDELETEDID max-deleted-id]",
        "Sets a stream's last ID and its counters."),
    Command::read("xlen", 2, entries::xlen).key(1, KeyAccess::METADATA).fast().doc(
        "key", "Counts a stream's entries."),
    Command::read("xrange", -4, entries::xrange).key(1, KeyAccess::READ).doc(
        "key start end [COUNT count]", "Returns the entries between two IDs, oldest first."),
    Command::read("xrevrange", -4, entries::xrevrange).key(1, KeyAccess::READ).doc(
        "key end start [COUNT count]", "Returns the entries between two IDs, newest first."),
    Command::read("xread", -4, read::xread).dynamic_keys(read::find_key_positions, KeyAccess::READ).blocking().doc(
        "[COUNT count] [MAXCOUNT maxcount] [MAXSIZE maxsize] [BLOCK milliseconds] STREAMS key [key ...] id [id ...]",
        "Returns the entries after an ID from each stream, and may block until there are some."),
    Command::write("xreadgroup", -7, read::xreadgroup).dynamic_keys(read::find_key_positions, KeyAccess::READ).blocking().doc(
        "GROUP group consumer [COUNT count] [MAXCOUNT maxcount] [MAXSIZE maxsize] [BLOCK milliseconds] \
         [CLAIM min-idle-time] [NOACK] STREAMS key [key ...] id [id ...]",
        "Delivers new entries to a consumer of a group, or redelivers its pending entries."),
    Command::write("xack", -4, claim::xack).key(1, KeyAccess::UPDATE).fast().doc(
        "key group id [id ...]", "Removes processed entries from a group's pending list."),
    Command::write("xnack", -7, release::xnack).key(1, KeyAccess::UPDATE).fast().doc(
        "key group <SILENT | FAIL | FATAL> IDS numids id [id ...] [RETRYCOUNT count] [FORCE]",
        "Releases pending entries from their consumers, so that any consumer can claim them at once."),
    Command::write("xclaim", -6, claim::xclaim).key(1, KeyAccess::UPDATE).fast().doc(
        "key group consumer min-idle-time id [id ...] [IDLE ms] [TIME unix-time-milliseconds] [RETRYCOUNT count] \
         [FORCE] [JUSTID] [LASTID lastid]",
        "Transfers the named pending entries to a consumer."),
    Command::write("xautoclaim", -6, claim::xautoclaim).key(1, KeyAccess::DELETE).fast().doc(
        "key group consumer min-idle-time start [COUNT count] [JUSTID]",
        "Transfers idle pending entries to a consumer."),
    Command::read("xpending", -3, info::xpending).key(1, KeyAccess::READ).doc(
        "key group [[IDLE min-idle-time] start end count [consumer]]",
        "Summarizes or lists the entries that a group has not acknowledged."),
    Command::container("xgroup", &[
        Command::write("create", -5, groups::create).key(2, KeyAccess::INSERT).deny_oom().doc(
            "key group <id | $> [MKSTREAM] [ENTRIESREAD entries-read]", "Creates a consumer group that reads the entries after an ID."),
        Command::write("setid", -5, groups::set_id).key(2, KeyAccess::UPDATE).doc(
            "key group <id | $> [ENTRIESREAD entries-read]", "Sets a group's last delivered ID."),
        Command::write("destroy", 4, groups::destroy).key(2, KeyAccess::DELETE).doc(
            "key group", "Removes a group with its consumers and pending list."),
        Command::write("createconsumer", 5, groups::create_consumer).key(2, KeyAccess::INSERT).deny_oom().doc(
            "key group consumer", "Adds a consumer to a group."),
        Command::write("delconsumer", 5, groups::delete_consumer).key(2, KeyAccess::DELETE).doc(
            "key group consumer", "Removes a consumer and its pending entries."),
    ]).doc("", "Manages consumer groups."),
    Command::container("xinfo", &[
        Command::read("stream", -3, info::stream).key(2, KeyAccess::READ).doc(
            "key [FULL [COUNT count]]", "Describes a stream."),
        Command::read("groups", 3, info::groups).key(2, KeyAccess::READ).doc(
            "key", "Describes a stream's groups."),
        Command::read("consumers", 4, info::consumers).key(2, KeyAccess::READ).doc(
            "key group", "Describes a group's consumers."),
    ]).doc("", "Describes streams, groups and consumers."),
];

#[inline]
fn write_entry(reply: &mut Reply, entry: Record) {
    reply.begin_array(2);
    write_id_and_fields(reply, entry);
}

#[inline]
fn write_id_and_fields(reply: &mut Reply, entry: Record) {
    reply.write_bulk(entry.id.to_text());
    reply.begin_array(2 * entry.fields.len());
    for (name, value) in entry.fields {
        reply.write_bulk(name);
        reply.write_bulk(value);
    }
}

/// Writes an array whose length is not known in advance, and returns that length.
#[inline]
fn write_array<T>(
    reply: &mut Reply,
    items: impl Iterator<Item = T>,
    mut write_item: impl FnMut(&mut Reply, T),
) -> usize {
    let header = reply.defer_header();
    let count = items.fold(0, |count, item| {
        write_item(reply, item);
        count + 1
    });
    reply.finish_header(header, count, Reply::begin_array);
    count
}

fn make_no_key_or_group_error(key: &[u8], group: &[u8]) -> Error {
    Error::from_string(format!(
        "NOGROUP No such key '{}' or consumer group '{}'",
        truncate_for_error(key),
        truncate_for_error(group)
    ))
}

fn make_no_group_error(key: &[u8], group: &[u8]) -> Error {
    Error::from_string(format!(
        "NOGROUP No such consumer group '{}' for key name '{}'",
        truncate_for_error(group),
        truncate_for_error(key)
    ))
}
