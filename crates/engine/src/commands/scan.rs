//! SCAN and KEYS, and the options and reply format that HSCAN, SSCAN and ZSCAN share.

use kvd_resp::{Args, Reply};
use kvd_slots::{LAST_SLOT, Slot, SlotRange};
use kvd_storage::Entry;

use super::cluster::parse_slot;
use crate::parse::{self, to_keyword};
use crate::{Command, Context, Error, Glob, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("scan", -2, scan).doc("cursor [MATCH pattern] [COUNT count] [TYPE type]", "Iterates over the keys."),
    Command::read("keys", 2, keys).dangerous().doc("pattern", "Lists all keys that match a pattern."),
];

/// The options of a scan.
pub struct ScanOptions<'a> {
    pattern: Option<Glob>,
    count: usize,
    kind: Option<&'a [u8]>,
    /// NOVALUES or NOSCORES.
    omits_values: bool,
    /// CLUSTERSCAN's SLOT.
    pub slot: Option<Slot>,
}

impl<'a> ScanOptions<'a> {
    pub fn parse_cursor(arg: &[u8]) -> Result<u64> {
        str::from_utf8(arg).ok().and_then(|text| text.parse().ok()).ok_or(Error::new("ERR invalid cursor"))
    }

    /// Creates the options of a scan that returns every element.
    pub fn with_count(count: usize) -> Self {
        Self { pattern: None, count, kind: None, omits_values: false, slot: None }
    }

    /// Accepts MATCH, COUNT and `extra_option`, which is `type`, `novalues`, `noscores` or empty. With `slot`, it
    /// accepts TYPE too.
    pub fn parse(mut options: Args<'a>, extra_option: &[u8]) -> Result<Self> {
        let mut scan = Self::with_count(10);
        while let Some(option) = options.pop_front() {
            match &*to_keyword(option) {
                b"match" => scan.pattern = Some(Glob::new(parse::take_option_value(&mut options)?)),
                b"count" => {
                    let count = parse::parse_int(parse::take_option_value(&mut options)?)?;
                    scan.count =
                        usize::try_from(count).ok().filter(|&count| count > 0).ok_or(Error::SYNTAX)?;
                }
                b"slot" if scan.slot.is_some() => {
                    return Err(Error::new("ERR SLOT option can only be specified once"));
                }
                b"slot" if extra_option == b"slot" => {
                    scan.slot = Some(parse_slot(parse::take_option_value(&mut options)?)?)
                }
                b"type" if matches!(extra_option, b"type" | b"slot") => {
                    scan.kind = Some(parse::take_option_value(&mut options)?)
                }
                keyword @ (b"novalues" | b"noscores") if keyword == extra_option => scan.omits_values = true,
                b"novalues" => return Err(Error::new("ERR NOVALUES option can only be used in HSCAN")),
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(scan)
    }

    /// Writes the complete reply. `scan_step` takes a cursor, adds some elements to the page and returns the
    /// next cursor.
    pub fn write_reply(
        &self,
        reply: &mut Reply,
        cursor: u64,
        scan_step: impl FnMut(u64, &mut ScanPage) -> u64,
    ) {
        self.write_reply_with(reply, cursor, write_numeric_cursor, scan_step);
    }

    fn write_reply_with(
        &self,
        reply: &mut Reply,
        mut cursor: u64,
        write_cursor: impl Fn(&mut Reply, u64),
        mut scan_step: impl FnMut(u64, &mut ScanPage) -> u64,
    ) {
        let header = reply.defer_header();
        let mut page = ScanPage { scan: self, reply, visited_count: 0, written_count: 0 };
        for _ in 0..self.count.saturating_mul(10) {
            cursor = scan_step(cursor, &mut page);
            if cursor == 0 || page.visited_count >= self.count {
                break;
            }
        }
        let written_count = page.written_count;
        reply.finish_header(header, written_count, |reply, written_count| {
            reply.begin_array(2);
            write_cursor(reply, cursor);
            reply.begin_array(written_count);
        });
    }

    /// Returns the slot of all keys that match the pattern, if there is one.
    pub fn find_pattern_slot(&self) -> Option<Slot> {
        self.pattern.as_ref()?.find_slot()
    }
}

fn write_numeric_cursor(reply: &mut Reply, cursor: u64) {
    reply.write_bulk(itoa::Buffer::new().format(cursor));
}

/// Collects the elements of one reply to a scan.
pub struct ScanPage<'a> {
    scan: &'a ScanOptions<'a>,
    reply: &'a mut Reply,
    visited_count: usize,
    written_count: usize,
}

impl ScanPage<'_> {
    /// Adds an element to the reply if its name matches the pattern.
    #[inline]
    pub fn add(&mut self, name: &[u8], value: Option<&[u8]>) {
        self.visited_count += 1;
        if self.scan.pattern.as_ref().is_none_or(|pattern| pattern.matches(name)) {
            for item in std::iter::once(name).chain(value.filter(|_| !self.scan.omits_values)) {
                self.reply.write_bulk(item);
                self.written_count += 1;
            }
        }
    }

    /// Counts a visited element that is not returned, so that COUNT bounds the scan's work.
    #[inline]
    pub fn skip(&mut self) {
        self.visited_count += 1;
    }
}

fn scan(cx: &mut Context, args: Args) -> Result {
    let cursor = ScanOptions::parse_cursor(&args[1])?;
    let scan = ScanOptions::parse(args.skip(2), b"type")?;
    let slot = cx.settings.cluster_enabled.then(|| scan.find_pattern_slot()).flatten();
    scan_keys(cx, &scan, cursor, slot.map_or(0..=LAST_SLOT, |slot| slot..=slot), write_numeric_cursor);
    Ok(())
}

/// Replies with the next keys. In cluster mode they are those of `slots`.
pub fn scan_keys(
    cx: &mut Context,
    scan: &ScanOptions,
    cursor: u64,
    slots: SlotRange,
    write_cursor: impl Fn(&mut Reply, u64),
) {
    let has_kind =
        |entry: &Entry| scan.kind.is_none_or(|kind| kind.eq_ignore_ascii_case(entry.type_name().as_bytes()));
    let mut expired_keys = Vec::new();
    scan.write_reply_with(&mut cx.reply, cursor, write_cursor, |cursor, page| {
        cx.db.database().scan(cursor, &slots, |entry| {
            if !cx.db.is_live(entry) {
                expired_keys.push(entry.key().to_vec());
            } else if has_kind(entry) {
                return page.add(entry.key(), None);
            }
            page.skip();
        })
    });
    expired_keys.iter().for_each(|key| cx.db.remove_expired_key(key));
}

fn keys(cx: &mut Context, args: Args) -> Result {
    let pattern = Glob::new(&args[1]);
    let tables = cx.db.database().iter_visible_tables(pattern.find_slot());
    let header = cx.reply.defer_header();
    let mut match_count = 0;
    let mut write_if_matching = |entry: &Entry| {
        if cx.db.is_live(entry) && pattern.matches(entry.key()) {
            cx.reply.write_bulk(entry.key());
            match_count += 1;
        }
    };
    match pattern.to_literal() {
        Some(key) if cx.db.is_hidden(&key) => {}
        Some(key) => cx.db.get_stored_entry(&key).into_iter().for_each(&mut write_if_matching),
        None => tables.for_each(|table| table.iter().for_each(&mut write_if_matching)),
    }
    cx.reply.finish_header(header, match_count, Reply::begin_array);
    Ok(())
}
