//! Strings and counters.

mod conditions;
mod increx;

use kvd_resp::{Args, parse_i64};
use kvd_storage::types::Str;
use kvd_storage::{Entry, Kind};
use ref_cast::RefCast;

use self::conditions::{Comparison, Condition};
use super::expire::expire_at;
use crate::commands::long_double::LongDouble;
use crate::parse::{self, ExpiryFormat, to_keyword};
use crate::{Change, Command, Context, Db, Error, KeyAccess, KeyspaceEvent, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("get", 2, get).key(1, KeyAccess::READ).fast()
        .doc("key", "Returns a string."),
    Command::write("set", -3, set).key(1, KeyAccess::READ_UPDATE).with_access_resolver(get_set_key_access).deny_oom().batch_timed()
        .doc("key value [NX | XX | IFEQ value | IFNE value | IFDEQ digest | IFDNE digest] [GET] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]",
             "Stores a string, replacing any value."),
    Command::write("setnx", 3, setnx).key(1, KeyAccess::CREATE).deny_oom().fast()
        .doc("key value", "Stores a string unless the key exists."),
    Command::write("setex", 4, |cx, args| setex(cx, args, ExpiryFormat::Seconds)).key(1, KeyAccess::OVERWRITE).deny_oom().batch_timed()
        .doc("key seconds value", "Stores a string with a time to live in seconds."),
    Command::write("psetex", 4, |cx, args| setex(cx, args, ExpiryFormat::Millis)).key(1, KeyAccess::OVERWRITE).deny_oom().batch_timed()
        .doc("key milliseconds value", "Stores a string with a time to live in milliseconds."),
    Command::write("getset", 3, getset).key(1, KeyAccess::READ_UPDATE).deny_oom().fast()
        .doc("key value", "Stores a string and returns the old one."),
    Command::write("getdel", 2, getdel).key(1, KeyAccess::POP).fast()
        .doc("key", "Returns a string and deletes it."),
    Command::write("delex", -2, conditions::delex).key(1, KeyAccess::DELETE).with_access_resolver(conditions::get_delex_key_access).fast()
        .doc("key [IFEQ value | IFNE value | IFDEQ digest | IFDNE digest]", "Deletes a key if its string satisfies a condition."),
    Command::write("delifeq", 3, conditions::delifeq).key(1, KeyAccess::REMOVE).fast()
        .doc("key value", "Deletes a string if it equals a value."),
    Command::read("digest", 2, conditions::digest).key(1, KeyAccess::READ).fast()
        .doc("key", "Returns a string's 64-bit XXH3 hash, for IFDEQ and IFDNE."),
    Command::write("getex", -2, getex).key(1, KeyAccess::READ_UPDATE).fast()
        .doc("key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST]",
             "Returns a string and changes its expiry."),
    Command::read("mget", -2, mget).keys(1, -1, 1, KeyAccess::READ).fast()
        .doc("key [key ...]", "Returns several strings."),
    Command::write("mset", -3, mset).keys(1, -1, 2, KeyAccess::OVERWRITE).deny_oom().batch_timed()
        .doc("key value [key value ...]", "Stores several strings atomically."),
    Command::write("msetnx", -3, msetnx).keys(1, -1, 2, KeyAccess::CREATE).deny_oom().batch_timed()
        .doc("key value [key value ...]", "Stores several strings, unless any of the keys exists."),
    Command::write("msetex", -4, msetex).dynamic_keys(find_msetex_key_positions, KeyAccess::OVERWRITE).deny_oom().batch_timed()
        .doc("numkeys key value [key value ...] [NX | XX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]",
             "Stores several strings with one expiry."),
    Command::read("strlen", 2, strlen).key(1, KeyAccess::METADATA).fast()
        .doc("key", "Returns a string's length."),
    Command::write("append", 3, append).key(1, KeyAccess::INSERT).deny_oom().fast()
        .doc("key value", "Appends to a string."),
    Command::read("getrange", 4, getrange).key(1, KeyAccess::READ).batch_timed()
        .doc("key start end", "Returns a substring."),
    Command::read("substr", 4, getrange).key(1, KeyAccess::READ).batch_timed()
        .doc("key start end", "The old name of GETRANGE."),
    Command::write("setrange", 4, setrange).timed_by_value_size().key(1, KeyAccess::UPDATE).deny_oom()
        .doc("key offset value", "Overwrites part of a string, padding it with zeros."),
    Command::write("incr", 2, |cx, args| increment_counter(cx, &args[1], 1)).key(1, KeyAccess::READ_UPDATE).deny_oom().fast()
        .doc("key", "Increments a counter by one."),
    Command::write("decr", 2, |cx, args| increment_counter(cx, &args[1], -1)).key(1, KeyAccess::READ_UPDATE).deny_oom().fast()
        .doc("key", "Decrements a counter by one."),
    Command::write("incrby", 3, |cx, args| increment_counter(cx, &args[1], parse::parse_int(&args[2])?)).key(1, KeyAccess::READ_UPDATE).deny_oom().fast()
        .doc("key increment", "Increments a counter by an integer."),
    Command::write("decrby", 3, decrby).key(1, KeyAccess::READ_UPDATE).deny_oom().fast()
        .doc("key decrement", "Decrements a counter by an integer."),
    Command::write("incrbyfloat", 3, incrbyfloat).key(1, KeyAccess::READ_UPDATE).deny_oom().fast()
        .doc("key increment", "Increments a counter by a decimal number."),
    Command::write("increx", -2, increx::increx).key(1, KeyAccess::READ_UPDATE).deny_oom().fast()
        .doc("key [NX | XX] [BYINT increment | BYFLOAT increment] [SATURATE] [LBOUND min] [UBOUND max] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST] [ENX]",
             "Increments a counter within bounds, and changes its expiry."),
];

pub const STRING_TOO_LONG: Error = Error::new("ERR string exceeds maximum allowed size (proto-max-bulk-len)");

#[derive(Default)]
struct SetOptions<'a> {
    /// XX or NX.
    must_exist: Option<bool>,
    condition: Option<Condition<'a>>,
    returns_old_value: bool,
    /// KEEPTTL, or for GETEX, PERSIST.
    has_ttl_flag: bool,
    deadline: Option<u64>,
}

impl<'a> SetOptions<'a> {
    /// Accepts the expiry options and those in `allowed_options`.
    #[inline]
    fn parse(
        args: Args<'a>,
        first_option_index: usize,
        allowed_options: &[&[u8]],
        cx: &Context,
    ) -> Result<Self> {
        let mut options = Self::default();
        let mut remaining_args = args.skip(first_option_index);
        let mut expiry = None::<(ExpiryFormat, &[u8])>;
        while let Some(arg) = remaining_args.pop_front() {
            let arg = to_keyword(arg);
            match (&*arg, ExpiryFormat::from_keyword(&arg)) {
                (_, Some(unit))
                    if !options.has_ttl_flag
                        && expiry.is_none_or(|(previous_unit, _)| previous_unit == unit) =>
                {
                    expiry = Some((unit, parse::take_option_value(&mut remaining_args)?));
                }
                (arg, _) if !allowed_options.contains(&arg) => return Err(Error::SYNTAX),
                (keyword @ (b"nx" | b"xx"), _) => {
                    let must_exist = keyword == b"xx";
                    // Redis 8.8 accepts NX or XX after a condition, and replicates both.
                    let has_conflict = options.condition.is_some() && !cx.is_from_stream();
                    if options.must_exist.replace(must_exist) == Some(!must_exist) || has_conflict {
                        return Err(Error::SYNTAX);
                    }
                }
                (b"get", _) => options.returns_old_value = true,
                (keyword, _)
                    if let Some(comparison) = Comparison::from_keyword(keyword)
                        && options.must_exist.is_none()
                        && options.condition.is_none_or(|previous| previous.comparison == comparison) =>
                {
                    let operand = parse::take_option_value(&mut remaining_args)?;
                    options.condition = Some(Condition { comparison, operand });
                }
                (b"keepttl" | b"persist", _) if expiry.is_none() => options.has_ttl_flag = true,
                _ => return Err(Error::SYNTAX),
            }
        }
        options.deadline = expiry
            .map(|(unit, amount)| unit.parse_deadline(amount, cx.db.get_expiry_clock(), &args[0]))
            .transpose()?;
        Ok(options)
    }

    /// Stores one string. Its expiry is replicated as an absolute time, so that replicas agree on it.
    #[inline]
    fn store(&self, db: &mut Db, key: &[u8], value: &[u8]) {
        let Some(deadline) = self.deadline else {
            let retained_expiry =
                if self.has_ttl_flag { db.lookup_for_write(key).and_then(Entry::expiry) } else { None };
            return db.put_string(key, value, retained_expiry);
        };
        if db.has_passed(deadline as i64) {
            expire_at(db, key, deadline as i64);
            return;
        }
        db.put_string(key, value, Some(deadline));
        db.notify_event(key, KeyspaceEvent::generic("expire"));
        if db.is_replicating() {
            db.replicate([b"SET", key, value, b"PXAT", itoa::Buffer::new().format(deadline).as_bytes()]);
        }
    }
}

fn get(cx: &mut Context, args: Args) -> Result {
    let string = cx.db.read::<Str>(&args[1])?;
    match string.and_then(Str::to_shared_bytes) {
        Some(bytes) => cx.reply_with_shared_bytes(bytes),
        None => cx.reply.write_bulk_or_null(string.map(Str::bytes)),
    }
    Ok(())
}

fn copy_to_reply(cx: &mut Context, key: &[u8]) -> Result {
    cx.reply.write_bulk_or_null(cx.db.read::<Str>(key)?.map(Str::bytes));
    Ok(())
}

fn get_set_key_access(args: Args) -> KeyAccess {
    if args.skip(3).iter().any(|arg| arg.eq_ignore_ascii_case(b"get")) {
        KeyAccess::READ_UPDATE
    } else if conditions::has_condition(args.skip(3)) {
        KeyAccess::UPDATE
    } else {
        KeyAccess::OVERWRITE
    }
}

fn set(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let value = &args[2];
    if args.len() == 3 {
        cx.db.put_string(key, value, None);
        return Ok(cx.reply.write_ok());
    }
    let allowed_options: &[&[u8]] = &[b"nx", b"xx", b"get", b"keepttl", b"ifeq", b"ifne", b"ifdeq", b"ifdne"];
    let options = SetOptions::parse(args, 3, allowed_options, cx)?;
    if options.returns_old_value {
        copy_to_reply(cx, &args[1])?;
    }
    let should_apply = match options.condition {
        None => options.must_exist.is_none_or(|expected| cx.db.lookup_for_write(key).is_some() == expected),
        // Redis and Valkey replicate a condition only if it was satisfied.
        Some(_) if cx.is_from_stream() => true,
        Some(condition) => condition.is_satisfied(cx.db.read_for_write::<Str>(key)?.map(Str::bytes))?,
    };
    if should_apply {
        options.store(&mut cx.db, key, value);
        if options.condition.is_some() && options.deadline.is_none() {
            // Not every replica knows every condition.
            let keepttl_arg = options.has_ttl_flag.then_some(&b"KEEPTTL"[..]);
            cx.db.replicate([b"SET", key, value].into_iter().chain(keepttl_arg));
        }
    }
    match (options.returns_old_value, should_apply) {
        (true, _) => {}
        (false, true) => cx.reply.write_ok(),
        (false, false) => cx.reply.write_null(),
    }
    Ok(())
}

fn setnx(cx: &mut Context, args: Args) -> Result {
    let is_absent = cx.db.lookup_for_write(&args[1]).is_none();
    if is_absent {
        cx.db.put_string(&args[1], &args[2], None);
    }
    cx.reply.write_flag(is_absent);
    Ok(())
}

fn setex(cx: &mut Context, args: Args, unit: ExpiryFormat) -> Result {
    let deadline = Some(unit.parse_deadline(&args[2], cx.db.get_expiry_clock(), &args[0])?);
    SetOptions { deadline, ..SetOptions::default() }.store(&mut cx.db, &args[1], &args[3]);
    cx.reply.write_ok();
    Ok(())
}

fn getset(cx: &mut Context, args: Args) -> Result {
    copy_to_reply(cx, &args[1])?;
    cx.db.put_string(&args[1], &args[2], None);
    cx.db.replicate([b"SET", &args[1], &args[2]]);
    Ok(())
}

fn getdel(cx: &mut Context, args: Args) -> Result {
    copy_to_reply(cx, &args[1])?;
    if cx.db.remove(&args[1], KeyspaceEvent::DEL) {
        cx.db.replicate([b"DEL", &args[1]]);
    }
    Ok(())
}

fn getex(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let options = SetOptions::parse(args, 2, &[b"persist"], cx);
    // An invalid expiry time is an error only if the key exists.
    if options.as_ref().is_err_and(|error| *error == Error::SYNTAX) {
        return Err(Error::SYNTAX);
    }
    let Some(string) = cx.db.read::<Str>(key)? else { return Ok(cx.reply.write_null()) };
    let options = options?;
    cx.reply.write_bulk(string.bytes());
    if let Some(deadline) = options.deadline {
        expire_at(&mut cx.db, key, deadline as i64);
    } else if options.has_ttl_flag && cx.db.peek_entry(key).and_then(Entry::expiry).is_some() {
        cx.db.set_expiry(key, None);
        cx.db.replicate([b"PERSIST", key]);
    }
    Ok(())
}

fn mget(cx: &mut Context, args: Args) -> Result {
    let keys = args.skip(1);
    cx.reply.begin_array(keys.len());
    cx.db.for_each_key(keys, 1, |db, index| {
        let string = db.lookup(&keys[index]).filter(|entry| entry.kind() == Kind::String);
        cx.reply.write_bulk_or_null(string.map(|entry| Str::ref_cast(entry).bytes()));
    });
    Ok(())
}

/// Stores all pairs or none, and returns whether they were stored.
fn store_pairs(db: &mut Db, pairs: Args, options: &SetOptions) -> bool {
    let mut should_apply = true;
    if let Some(expected) = options.must_exist {
        db.for_each_key(pairs, 2, |db, index| {
            should_apply &= db.lookup_for_write(&pairs[index]).is_some() == expected
        });
    }
    if should_apply {
        db.for_each_key(pairs, 2, |db, index| options.store(db, &pairs[index], &pairs[index + 1]));
    }
    should_apply
}

fn parse_pairs<'a>(args: Args<'a>, name: &str) -> Result<Args<'a>> {
    if args.len() % 2 == 1 { Ok(args.skip(1)) } else { Err(Error::wrong_arity(name)) }
}

fn mset(cx: &mut Context, args: Args) -> Result {
    store_pairs(&mut cx.db, parse_pairs(args, "mset")?, &SetOptions::default());
    cx.reply.write_ok();
    Ok(())
}

fn msetnx(cx: &mut Context, args: Args) -> Result {
    let options = SetOptions { must_exist: Some(false), ..SetOptions::default() };
    cx.reply.write_flag(store_pairs(&mut cx.db, parse_pairs(args, "msetnx")?, &options));
    Ok(())
}

/// Returns the index of the first argument after the key-value pairs.
fn find_msetex_pairs_end(args: Args) -> Result<usize> {
    let invalid_error = Error::new("ERR invalid numkeys value");
    let key_count = parse_i64(&args[1])
        .filter(|key_count| (1..=i32::MAX.into()).contains(key_count))
        .ok_or(invalid_error)?;
    Some(2 + 2 * key_count as usize)
        .filter(|&end| end <= args.len())
        .ok_or(Error::new("ERR wrong number of key-value pairs"))
}

fn find_msetex_key_positions(args: Args) -> Vec<usize> {
    (2..find_msetex_pairs_end(args).unwrap_or(0)).step_by(2).collect()
}

fn msetex(cx: &mut Context, args: Args) -> Result {
    let end = find_msetex_pairs_end(args)?;
    let options = SetOptions::parse(args, end, &[b"nx", b"xx", b"keepttl"], cx)?;
    cx.reply.write_flag(store_pairs(&mut cx.db, args.slice(2..end), &options));
    Ok(())
}

fn strlen(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_count(cx.db.read::<Str>(&args[1])?.map_or(0, |string| string.bytes().len()));
    Ok(())
}

/// Writes `value` at `offset`, or at the end if it is `None`. Returns the new length.
fn write_at(
    cx: &mut Context,
    key: &[u8],
    offset: Option<usize>,
    value: &[u8],
    event: &'static str,
) -> Result<usize> {
    let max_len = cx.get_max_string_len();
    cx.db.upsert(key, |string: &mut Str| {
        let start = offset.unwrap_or(string.bytes().len());
        let end = start.checked_add(value.len()).filter(|&end| end <= max_len).ok_or(STRING_TOO_LONG)?;
        string.range_mut(start..end).copy_from_slice(value);
        Ok((string.bytes().len(), Change::new(event)))
    })
}

fn append(cx: &mut Context, args: Args) -> Result {
    let len = write_at(cx, &args[1], None, &args[2], "append")?;
    cx.reply.write_count(len);
    Ok(())
}

fn setrange(cx: &mut Context, args: Args) -> Result {
    let offset =
        usize::try_from(parse::parse_int(&args[2])?).map_err(|_| Error::new("ERR offset is out of range"))?;
    let len = match &args[3] {
        [] => cx.db.read_for_write::<Str>(&args[1])?.map_or(0, |string| string.bytes().len()),
        value => write_at(cx, &args[1], Some(offset), value, "setrange")?,
    };
    cx.reply.write_count(len);
    Ok(())
}

fn getrange(cx: &mut Context, args: Args) -> Result {
    let start = parse::parse_int(&args[2])?;
    let end = parse::parse_int(&args[3])?;
    let bytes = cx.db.read::<Str>(&args[1])?.map_or(&[][..], Str::bytes);
    // Unlike in other ranges, an `end` before the first byte is clamped to the first byte.
    let is_reversed = start < 0 && end < start;
    let range = if is_reversed {
        0..0
    } else {
        parse::resolve_index_range(start, end.max(-(bytes.len() as i64)), bytes.len())
    };
    cx.reply.write_bulk(&bytes[range]);
    Ok(())
}

#[inline]
fn increment_counter(cx: &mut Context, key: &[u8], increment: i64) -> Result {
    let updated = cx.db.update(key, |string: &mut Str| {
        let sum = parse::parse_int(string.bytes())?.checked_add(increment).ok_or(Error::OVERFLOW)?;
        string.set(itoa::Buffer::new().format(sum).as_bytes());
        Ok((sum, Change::new("incrby")))
    })?;
    if updated.is_none() {
        let counter = Entry::new(Kind::String, key, itoa::Buffer::new().format(increment).as_bytes());
        cx.db.put_entry(key, counter, KeyspaceEvent::for_kind(Kind::String, "incrby"));
    }
    cx.reply.write_int(updated.unwrap_or(increment));
    Ok(())
}

fn decrby(cx: &mut Context, args: Args) -> Result {
    let increment =
        parse::parse_int(&args[2])?.checked_neg().ok_or(Error::new("ERR decrement would overflow"))?;
    increment_counter(cx, &args[1], increment)
}

fn incrbyfloat(cx: &mut Context, args: Args) -> Result {
    let parse_number = |text: &[u8]| LongDouble::parse(text).ok_or(Error::NOT_FLOAT);
    let old = cx
        .db
        .read_for_write::<Str>(&args[1])?
        .map_or(Ok(LongDouble::ZERO), |old| parse_number(old.bytes()))?;
    let sum = old.add_and_format(parse_number(&args[2])?)?;
    cx.db.upsert(&args[1], |string: &mut Str| Ok((string.set(&sum), Change::new("incrbyfloat"))))?;
    cx.db.replicate([b"SET", &args[1], &sum, b"KEEPTTL"]);
    Ok(cx.reply.write_bulk(sum))
}
