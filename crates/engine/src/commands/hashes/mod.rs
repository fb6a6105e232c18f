//! Hashes.

mod expiry;
pub mod import;
mod random;

use kvd_resp::{Args, Reply, parse_i64};
use kvd_storage::types::{Field, Hash};

use super::element_expiry::{
    edit_elements, get_expiries, parse_element_names, prioritize_type_error, remove_expiries,
    replicate_removal, set_expiries,
};
use super::scan::ScanOptions;
use crate::commands::long_double::LongDouble;
use crate::parse::ExpiryFormat;
use crate::{Change, Command, Context, Db, Error, KeyAccess, Result, parse};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("hset", -4, hset).key(1, KeyAccess::UPDATE).deny_oom().fast().prefetch_second_last_arg()
        .doc("key field value [field value ...]", "Sets fields, clears their expiry, and counts the new ones."),
    Command::write("hmset", -4, hmset).key(1, KeyAccess::UPDATE).deny_oom().fast().prefetch_second_last_arg()
        .doc("key field value [field value ...]", "Like HSET, but replies OK."),
    Command::write("hsetnx", 4, hsetnx).key(1, KeyAccess::INSERT).deny_oom().fast().prefetch_second_last_arg()
        .doc("key field value", "Sets a field unless it exists."),
    Command::write("hsetex", -6, expiry::hsetex).key(1, KeyAccess::UPDATE).deny_oom().fast()
        .doc("key [NX | XX] [FNX | FXX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL] FIELDS numfields field value [field value ...]",
            "Sets fields together with their expiry."),
    Command::write("hincrby", 4, hincrby).key(1, KeyAccess::READ_UPDATE).deny_oom().fast().prefetch_second_last_arg()
        .doc("key field increment", "Adds an integer to a field."),
    Command::write("hincrbyfloat", 4, hincrbyfloat).key(1, KeyAccess::READ_UPDATE).deny_oom().fast().prefetch_second_last_arg()
        .doc("key field increment", "Adds a decimal number to a field."),
    Command::write("hdel", -3, hdel).key(1, KeyAccess::DELETE).fast().prefetch_last_arg()
        .doc("key field [field ...]", "Deletes fields and counts them."),
    Command::write("hgetdel", -5, hgetdel).key(1, KeyAccess::POP).fast()
        .doc("key FIELDS numfields field [field ...]", "Deletes fields and returns their values."),
    Command::write("hgetex", -5, expiry::hgetex).key(1, KeyAccess::READ_UPDATE).fast()
        .doc("key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST] FIELDS numfields field [field ...]",
            "Returns the values of fields and changes their expiry."),
    Command::read("hget", 3, hget).key(1, KeyAccess::READ).fast().prefetch_last_arg()
        .doc("key field", "Returns a field's value."),
    Command::read("hmget", -3, hmget).key(1, KeyAccess::READ).fast().prefetch_last_arg()
        .doc("key field [field ...]", "Returns the values of fields."),
    Command::read("hexists", 3, hexists).key(1, KeyAccess::METADATA).fast().prefetch_last_arg()
        .doc("key field", "Checks whether a field exists."),
    Command::read("hstrlen", 3, hstrlen).key(1, KeyAccess::METADATA).fast().prefetch_last_arg()
        .doc("key field", "Returns the length of a field's value."),
    Command::read("hlen", 2, hlen).key(1, KeyAccess::METADATA).fast()
        .doc("key", "Counts a hash's fields."),
    Command::read("hkeys", 2, hkeys).key(1, KeyAccess::READ).batch_timed()
        .doc("key", "Returns the names of all fields."),
    Command::read("hvals", 2, hvals).key(1, KeyAccess::READ).batch_timed()
        .doc("key", "Returns the values of all fields."),
    Command::read("hgetall", 2, hgetall).key(1, KeyAccess::READ).batch_timed()
        .doc("key", "Returns all fields with their values."),
    Command::read("hrandfield", -2, random::hrandfield).key(1, KeyAccess::READ).batch_timed()
        .doc("key [count [WITHVALUES]]", "Returns random fields; with a negative count they may repeat."),
    Command::read("hscan", -3, hscan).key(1, KeyAccess::READ)
        .doc("key cursor [MATCH pattern] [COUNT count] [NOVALUES]", "Iterates over the fields of a hash."),
    Command::write("hexpire", -6, |cx, args| set_expiries::<Hash>(cx, args, ExpiryFormat::Seconds)).key(1, KeyAccess::UPDATE).fast()
        .doc("key seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets the time to live of fields in seconds."),
    Command::write("hpexpire", -6, |cx, args| set_expiries::<Hash>(cx, args, ExpiryFormat::Millis)).key(1, KeyAccess::UPDATE).fast()
        .doc("key milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets the time to live of fields in milliseconds."),
    Command::write("hexpireat", -6, |cx, args| set_expiries::<Hash>(cx, args, ExpiryFormat::UnixSeconds)).key(1, KeyAccess::UPDATE).fast()
        .doc("key unix-time-seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets the expiry of fields to a Unix time in seconds."),
    Command::write("hpexpireat", -6, |cx, args| set_expiries::<Hash>(cx, args, ExpiryFormat::UnixMillis)).key(1, KeyAccess::UPDATE).fast()
        .doc("key unix-time-milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets the expiry of fields to a Unix time in milliseconds."),
    Command::write("hpersist", -5, remove_expiries::<Hash>).key(1, KeyAccess::UPDATE).fast()
        .doc("key FIELDS numfields field [field ...]", "Removes the expiry of fields."),
    Command::read("httl", -5, |cx, args| get_expiries::<Hash>(cx, args, ExpiryFormat::Seconds)).key(1, KeyAccess::READ).fast()
        .doc("key FIELDS numfields field [field ...]", "Returns the time to live of fields in seconds."),
    Command::read("hpttl", -5, |cx, args| get_expiries::<Hash>(cx, args, ExpiryFormat::Millis)).key(1, KeyAccess::READ).fast()
        .doc("key FIELDS numfields field [field ...]", "Returns the time to live of fields in milliseconds."),
    Command::read("hexpiretime", -5, |cx, args| get_expiries::<Hash>(cx, args, ExpiryFormat::UnixSeconds)).key(1, KeyAccess::READ).fast()
        .doc("key FIELDS numfields field [field ...]", "Returns when fields expire, in Unix seconds."),
    Command::read("hpexpiretime", -5, |cx, args| get_expiries::<Hash>(cx, args, ExpiryFormat::UnixMillis)).key(1, KeyAccess::READ).fast()
        .doc("key FIELDS numfields field [field ...]", "Returns when fields expire, in Unix milliseconds."),
];

/// A read-only view of a hash that hides fields that have expired but are not removed yet.
#[derive(Clone, Copy)]
struct UnexpiredFields<'a> {
    hash: Option<&'a Hash>,
    now: u64,
}

impl<'a> UnexpiredFields<'a> {
    #[inline]
    fn read(db: &'a mut Db, key: &[u8]) -> Result<Self> {
        Ok(Self { now: db.get_element_expiry_time(), hash: db.read(key)? })
    }

    #[inline]
    fn get(self, name: &[u8]) -> Option<Field<'a>> {
        self.hash?.get(name).filter(|field| !field.is_expired(self.now))
    }

    #[inline]
    fn get_value(self, name: &[u8]) -> Option<&'a [u8]> {
        self.get(name).map(|field| field.value)
    }

    fn iter(self) -> impl Iterator<Item = Field<'a>> {
        self.hash.into_iter().flat_map(Hash::iter).filter(move |field| !field.is_expired(self.now))
    }

    /// Takes constant time, and so includes expired fields.
    fn stored_len(self) -> usize {
        self.hash.map_or(0, Hash::len)
    }
}

/// Returns how many of the fields are new.
#[inline]
fn set_fields(db: &mut Db, command: &str, args: Args) -> Result<usize> {
    if args.len() % 2 == 1 {
        return Err(Error::wrong_arity(command));
    }
    let key = &args[1];
    let pairs = args.skip(2).iter_pairs();
    let encoding_limits = db.encoding_limits;
    db.expire_elements::<Hash>(key, pairs.clone().map(|(name, _)| name));
    db.upsert(key, |hash: &mut Hash| {
        let change = Change::with_count("hset", pairs.len());
        Ok((
            pairs.filter(|(name, value)| hash.insert(Field::new(name, value), &encoding_limits)).count(),
            change,
        ))
    })
}

fn hset(cx: &mut Context, args: Args) -> Result {
    set_fields(&mut cx.db, "hset", args).map(|added_count| cx.reply.write_count(added_count))
}

fn hmset(cx: &mut Context, args: Args) -> Result {
    set_fields(&mut cx.db, "hmset", args).map(|_| cx.reply.write_ok())
}

fn hsetnx(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let name = &args[2];
    let encoding_limits = cx.db.encoding_limits;
    cx.db.expire_elements::<Hash>(key, [name].into_iter());
    let is_new = cx.db.upsert(key, |hash: &mut Hash| {
        let is_new = hash
            .update(name, &encoding_limits, |old_value| old_value.map_or(Ok(&args[3]), |_| Err(())))
            .is_ok();
        Ok((is_new, Change::with_count("hset", is_new.into())))
    })?;
    cx.reply.write_flag(is_new);
    Ok(())
}

/// Replaces the value of the field in `args` by `add(value)`. A missing field counts as `0`.
#[inline]
fn increment_field<V: AsRef<[u8]>>(
    db: &mut Db,
    args: Args,
    event: &'static str,
    add: impl FnOnce(&[u8]) -> Result<V>,
) -> Result<V> {
    let key = &args[1];
    let name = &args[2];
    let encoding_limits = db.encoding_limits;
    db.expire_elements::<Hash>(key, [name].into_iter());
    db.upsert(key, |hash: &mut Hash| {
        Ok((
            hash.update(name, &encoding_limits, |old_value| add(old_value.unwrap_or(b"0")))?,
            Change::new(event),
        ))
    })
}

fn hincrby(cx: &mut Context, args: Args) -> Result {
    let increment = parse::parse_int(&args[3])?;
    let mut sum = 0;
    let mut buffer = itoa::Buffer::new();
    let text_buffer = &mut buffer;
    let total = &mut sum;
    increment_field(&mut cx.db, args, "hincrby", move |old_value| {
        let old_value = parse_i64(old_value).ok_or(Error::new("ERR hash value is not an integer"))?;
        *total = old_value.checked_add(increment).ok_or(Error::OVERFLOW)?;
        Ok({ text_buffer }.format(*total))
    })?;
    cx.reply.write_int(sum);
    Ok(())
}

fn hincrbyfloat(cx: &mut Context, args: Args) -> Result {
    let increment = LongDouble::parse(&args[3]).ok_or(Error::NOT_FLOAT)?;
    if !increment.is_finite() {
        return Err(Error::new("ERR value is NaN or Infinity"));
    }
    let sum = increment_field(&mut cx.db, args, "hincrbyfloat", |old_value| {
        LongDouble::parse(old_value)
            .ok_or(Error::new("ERR hash value is not a float"))?
            .add_and_format(increment)
    })?;
    cx.db.replicate([b"HSETEX", &args[1], b"KEEPTTL", b"FIELDS", b"1", &args[2], &sum]);
    cx.reply.write_bulk(sum);
    Ok(())
}

fn delete_fields<'a>(db: &mut Db, key: &[u8], names: impl Iterator<Item = &'a [u8]>) -> Result<usize> {
    let deleted_count = db.update(key, |hash: &mut Hash| {
        let deleted_count = names.filter(|name| hash.remove(name)).count();
        Ok((deleted_count, Change::with_count("hdel", deleted_count)))
    })?;
    Ok(deleted_count.unwrap_or(0))
}

fn hdel(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let names = args.skip(2);
    cx.db.expire_elements::<Hash>(key, names.iter());
    delete_fields(&mut cx.db, key, names.iter()).map(|deleted_count| cx.reply.write_count(deleted_count))
}

fn hgetdel(cx: &mut Context, args: Args) -> Result {
    let names = prioritize_type_error::<Hash, _>(&mut cx.db, &args[1], parse_element_names::<Hash>(args))?;
    get_and_delete(cx, &args[1], names)
}

fn get_and_delete(cx: &mut Context, key: &[u8], names: Args) -> Result {
    let has_changed =
        edit_elements::<Hash>(cx, key, names, "hdel", Reply::write_null, |hash, name, reply| {
            reply.write_bulk(hash.get(name)?.value);
            Some(hash.remove(name))
        })?;
    if has_changed {
        replicate_removal::<Hash>(&mut cx.db, key, names.iter());
    }
    Ok(())
}

fn hget(cx: &mut Context, args: Args) -> Result {
    UnexpiredFields::read(&mut cx.db, &args[1])
        .map(|hash| cx.reply.write_bulk_or_null(hash.get_value(&args[2])))
}

fn hmget(cx: &mut Context, args: Args) -> Result {
    get_values(cx, &args[1], args.skip(2))
}

fn get_values(cx: &mut Context, key: &[u8], names: Args) -> Result {
    let hash = UnexpiredFields::read(&mut cx.db, key)?;
    cx.reply.begin_array(names.len());
    for name in names.iter() {
        cx.reply.write_bulk_or_null(hash.get_value(name));
    }
    Ok(())
}

fn hexists(cx: &mut Context, args: Args) -> Result {
    UnexpiredFields::read(&mut cx.db, &args[1]).map(|hash| cx.reply.write_flag(hash.get(&args[2]).is_some()))
}

fn hstrlen(cx: &mut Context, args: Args) -> Result {
    UnexpiredFields::read(&mut cx.db, &args[1])
        .map(|hash| cx.reply.write_count(hash.get_value(&args[2]).map_or(0, <[u8]>::len)))
}

fn hlen(cx: &mut Context, args: Args) -> Result {
    UnexpiredFields::read(&mut cx.db, &args[1]).map(|hash| cx.reply.write_count(hash.stored_len()))
}

#[inline]
fn write_all_fields(
    cx: &mut Context,
    key: &[u8],
    write_header: fn(&mut Reply, usize),
    write_field: impl Fn(&mut Reply, Field),
) -> Result {
    let fields = UnexpiredFields::read(&mut cx.db, key)?;
    let may_have_expired_fields = fields.hash.is_some_and(|hash| hash.may_have_expired_fields(fields.now));
    write_header(
        &mut cx.reply,
        if may_have_expired_fields { fields.iter().count() } else { fields.stored_len() },
    );
    fields.iter().for_each(|field| write_field(&mut cx.reply, field));
    Ok(())
}

fn hkeys(cx: &mut Context, args: Args) -> Result {
    write_all_fields(cx, &args[1], Reply::begin_array, |reply, field| reply.write_bulk(field.name))
}

fn hvals(cx: &mut Context, args: Args) -> Result {
    write_all_fields(cx, &args[1], Reply::begin_array, |reply, field| reply.write_bulk(field.value))
}

fn hgetall(cx: &mut Context, args: Args) -> Result {
    write_all_fields(cx, &args[1], Reply::begin_map, |reply, field| {
        reply.write_bulk(field.name);
        reply.write_bulk(field.value);
    })
}

fn hscan(cx: &mut Context, args: Args) -> Result {
    let cursor = ScanOptions::parse_cursor(&args[2])?;
    let UnexpiredFields { hash, now } = UnexpiredFields::read(&mut cx.db, &args[1])?;
    // If the key does not exist, Redis does not validate the options.
    let scan = ScanOptions::parse(args.skip(if hash.is_some() { 3 } else { args.len() }), b"novalues")?;
    scan.write_reply(&mut cx.reply, cursor, |cursor, page| {
        let visit = |field: Field| {
            if field.is_expired(now) { page.skip() } else { page.add(field.name, Some(field.value)) }
        };
        hash.map_or(0, |hash| hash.scan(cursor, visit))
    });
    Ok(())
}
