//! BLESS, which exempts keys from eviction.

use kvd_resp::Args;
use kvd_storage::Entry;

use super::scan::ScanOptions;
use crate::{Command, Context, Error, KeyAccess, Result, parse};

/// Changes neither the value nor the expiry.
const FLAG_ACCESS: KeyAccess = KeyAccess(&["RW"]);
const DEFAULT_SCAN_COUNT: usize = 1024;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("bless", &[
    Command::write("set", 4, |cx, args| set_flag(cx, args, true)).key(2, FLAG_ACCESS).deny_oom().fast().dangerous()
        .doc("key NO-EVICT", "Exempts a key from eviction."),
    Command::write("clear", 4, |cx, args| set_flag(cx, args, false)).key(2, FLAG_ACCESS).fast().dangerous()
        .doc("key NO-EVICT", "Removes a key's exemption from eviction."),
    Command::data("get", 3, get_flags).key(2, KeyAccess::METADATA).fast()
        .doc("key", "Lists the flags that BLESS has set on a key."),
    Command::data("scan", -4, scan)
        .doc("cursor NO-EVICT [COUNT count]", "Iterates over the keys that are exempt from eviction."),
]).doc("", "Exempts keys from eviction.")];

fn check_flag_name(arg: &[u8]) -> Result {
    arg.eq_ignore_ascii_case(b"no-evict").then_some(()).ok_or(Error::SYNTAX)
}

fn set_flag(cx: &mut Context, args: Args, is_no_evict: bool) -> Result {
    check_flag_name(&args[3])?;
    cx.reply.write_flag(cx.db.set_no_evict(&args[2], is_no_evict).ok_or(Error::NO_SUCH_KEY)?);
    Ok(())
}

fn get_flags(cx: &mut Context, args: Args) -> Result {
    let is_no_evict = cx.db.lookup_metadata(&args[2]).ok_or(Error::NO_SUCH_KEY)?.is_no_evict();
    cx.reply.write_bulk_array(is_no_evict.then_some("NO-EVICT"));
    Ok(())
}

fn scan(cx: &mut Context, args: Args) -> Result {
    let cursor = ScanOptions::parse_cursor(&args[2])?;
    check_flag_name(&args[3])?;
    let count = match args.len() {
        4 => DEFAULT_SCAN_COUNT,
        6 if args[4].eq_ignore_ascii_case(b"count") => {
            parse::parse_int_in_range(&args[5], 1..=i64::MAX)? as usize
        }
        _ => return Err(Error::SYNTAX),
    };
    let db = &cx.db;
    db.pending_writes.depend_on_all_keys();
    let index = db.keyspace().databases()[db.index].no_evict_keys();
    ScanOptions::with_count(count).write_reply(&mut cx.reply, cursor, |cursor, page| {
        let visit = |entry: &Entry| {
            if !db.is_hidden(entry.key()) && db.peek_entry(entry.key()).is_some() {
                page.add(entry.key(), None)
            } else {
                page.skip()
            }
        };
        index.map_or(0, |index| index.scan(cursor, visit))
    });
    Ok(())
}
