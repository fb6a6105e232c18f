//! ACL LOG: the most recent denials.

use std::collections::VecDeque;

use kvd_resp::Args;

use crate::{Client, CommandTable, Context, Engine, Error, Result, parse};

/// A denial is merged into an equal one among this many recent entries, if that is within `MERGE_WINDOW_MS`.
const MERGE_WINDOW_ENTRY_COUNT: usize = 10;
const MERGE_WINDOW_MS: u64 = 60_000;
/// The denied client chooses the key name, so its length must be bounded.
const MAX_TEXT_BYTES: usize = 1024;

/// What a client was denied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DenialReason {
    /// A login.
    Authentication,
    /// A command.
    Command,
    /// Access to a key.
    Key,
    /// Access to a channel.
    Channel,
    /// Access to a database.
    Database,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DenialContext {
    TopLevel,
    Multi,
    Script,
    Module,
}

#[derive(PartialEq)]
pub(super) struct DenialKey {
    reason: DenialReason,
    context: DenialContext,
    object: Vec<u8>,
    user: Vec<u8>,
}

impl DenialKey {
    pub fn new(reason: DenialReason, context: DenialContext, object: &[u8], user: &[u8]) -> Self {
        Self { reason, context, object: truncate_text(object), user: truncate_text(user) }
    }
}

fn truncate_text(text: &[u8]) -> Vec<u8> {
    text[..text.len().min(MAX_TEXT_BYTES)].to_vec()
}

struct AclLogEntry {
    denial: DenialKey,
    id: usize,
    denial_count: usize,
    created_at: u64,
    updated_at: u64,
    client_info: Vec<u8>,
}

#[derive(Default)]
pub struct AclLog {
    /// The newest is first.
    entries: VecDeque<AclLogEntry>,
    next_id: usize,
    /// Indexed by [`DenialReason`].
    pub(super) denial_counts: [u64; 5],
}

impl AclLog {
    pub(super) fn record(&mut self, cx: &Context, table: &CommandTable, client: &Client, denial: DenialKey) {
        self.denial_counts[denial.reason as usize] += 1;
        let now = cx.db.now;
        let mut client_info = String::new();
        client.write_info(table, now, &mut client_info);
        let client_info = truncate_text(client_info.trim_end().as_bytes());
        let is_duplicate =
            |entry: &AclLogEntry| entry.denial == denial && now.abs_diff(entry.updated_at) <= MERGE_WINDOW_MS;
        let duplicate_index = self.entries.iter().take(MERGE_WINDOW_ENTRY_COUNT).position(is_duplicate);
        let entry = match duplicate_index.and_then(|index| self.entries.remove(index)) {
            Some(entry) => {
                AclLogEntry { denial_count: entry.denial_count + 1, updated_at: now, client_info, ..entry }
            }
            None => {
                self.next_id += 1;
                AclLogEntry {
                    denial,
                    id: self.next_id - 1,
                    denial_count: 1,
                    created_at: now,
                    updated_at: now,
                    client_info,
                }
            }
        };
        self.entries.push_front(entry);
        self.entries.truncate(cx.settings.acllog_max_len);
    }
}

pub fn acl_log(engine: &mut Engine, args: Args) -> Result {
    let max_entries = match args.get(2) {
        _ if args.len() > 3 => return Err(Error::subcommand_syntax(args)),
        Some(text) if text.eq_ignore_ascii_case(b"reset") => {
            engine.acl.log.entries.clear();
            return Ok(engine.cx.reply.write_ok());
        }
        Some(text) => parse::parse_int(text)?.try_into().unwrap_or(0),
        None => 10,
    };
    let entries = engine.acl.log.entries.iter().take(max_entries);
    let reply = &mut engine.cx.reply;
    reply.begin_array(entries.len());
    for AclLogEntry { denial, id, denial_count, created_at, updated_at, client_info } in entries {
        reply.begin_map(10);
        reply.write_bulk("count");
        reply.write_count(*denial_count);
        let reason = ["auth", "command", "key", "channel", "database"][denial.reason as usize];
        let context = ["toplevel", "multi", "lua", "module"][denial.context as usize];
        ["reason", reason, "context", context, "object"].into_iter().for_each(|text| reply.write_bulk(text));
        [&denial.object[..], b"username", &denial.user, b"age-seconds"]
            .into_iter()
            .for_each(|text| reply.write_bulk(text));
        reply.write_double(engine.cx.db.now.saturating_sub(*updated_at) as f64 / 1000.0);
        reply.write_bulk("client-info");
        reply.write_bulk(client_info);
        for (name, number) in [
            ("entry-id", *id as u64),
            ("timestamp-created", *created_at),
            ("timestamp-last-updated", *updated_at),
        ] {
            reply.write_bulk(name);
            reply.write_int(number as i64);
        }
    }
    Ok(())
}
