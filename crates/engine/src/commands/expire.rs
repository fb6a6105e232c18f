//! Setting and reading the expiry of keys.

use kvd_resp::Args;
use kvd_storage::Entry;

use crate::dispatch::command::DataHandler;
use crate::parse::{self, ExpiryFormat, to_keyword, truncate_for_error};
use crate::{Command, Context, Db, Error, KeyAccess, KeyspaceEvent, Result, err};

const fn define_expiry_write_command(name: &'static str, handler: DataHandler) -> Command {
    Command::write(name, -3, handler).key(1, KeyAccess::UPDATE).fast()
}

const fn define_expiry_read_command(name: &'static str, handler: DataHandler) -> Command {
    Command::read(name, 2, handler).key(1, KeyAccess::READ).fast()
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    define_expiry_write_command("expire", |cx, args| expire(cx, args, ExpiryFormat::Seconds))
        .doc("key seconds [NX | XX | GT | LT]", "Sets a key's time to live in seconds."),
    define_expiry_write_command("pexpire", |cx, args| expire(cx, args, ExpiryFormat::Millis))
        .doc("key milliseconds [NX | XX | GT | LT]", "Sets a key's time to live in milliseconds."),
    define_expiry_write_command("expireat", |cx, args| expire(cx, args, ExpiryFormat::UnixSeconds))
        .doc("key unix-time-seconds [NX | XX | GT | LT]", "Sets a key's expiry to a Unix time in seconds."),
    define_expiry_write_command("pexpireat", |cx, args| expire(cx, args, ExpiryFormat::UnixMillis))
        .doc("key unix-time-milliseconds [NX | XX | GT | LT]", "Sets a key's expiry to a Unix time in milliseconds."),
    define_expiry_read_command("ttl", |cx, args| ttl(cx, args, ExpiryFormat::Seconds)).doc("key", "Returns the seconds until a key expires."),
    define_expiry_read_command("pttl", |cx, args| ttl(cx, args, ExpiryFormat::Millis)).doc("key", "Returns the milliseconds until a key expires."),
    define_expiry_read_command("expiretime", |cx, args| ttl(cx, args, ExpiryFormat::UnixSeconds)).doc("key", "Returns a key's expiry in Unix seconds."),
    define_expiry_read_command("pexpiretime", |cx, args| ttl(cx, args, ExpiryFormat::UnixMillis)).doc("key", "Returns a key's expiry in Unix milliseconds."),
    Command::write("persist", 2, persist).key(1, KeyAccess::UPDATE).fast().doc("key", "Removes a key's expiry."),
];

/// Sets the key's expiry to `deadline`, or deletes the key if `deadline` has passed. Returns whether the key
/// existed.
pub fn expire_at(db: &mut Db, key: &[u8], deadline: i64) -> bool {
    let has_passed = db.has_passed(deadline);
    let existed = if has_passed {
        db.remove(key, KeyspaceEvent::DEL)
    } else {
        db.set_expiry(key, Some(deadline.max(0) as u64))
    };
    if existed && has_passed {
        db.replicate([db.expiry_command, key]);
    } else if existed && db.is_replicating() {
        db.replicate([b"PEXPIREAT", key, itoa::Buffer::new().format(deadline).as_bytes()]);
    }
    existed
}

fn expire(cx: &mut Context, args: Args, unit: ExpiryFormat) -> Result {
    let mut has_nx = false;
    let mut has_xx = false;
    let mut has_gt = false;
    let mut has_lt = false;
    for arg in args.skip(3).iter() {
        match &*to_keyword(arg) {
            b"nx" => has_nx = true,
            b"xx" => has_xx = true,
            b"gt" => has_gt = true,
            b"lt" => has_lt = true,
            _ => return Err(err!("Unsupported option {}", truncate_for_error(arg))),
        }
    }
    if has_nx && (has_xx || has_gt || has_lt) {
        return Err(Error::new("ERR NX and XX, GT or LT options at the same time are not compatible"));
    } else if has_gt && has_lt {
        return Err(Error::new("ERR GT and LT options at the same time are not compatible"));
    }
    let deadline = unit
        .resolve_deadline(parse::parse_int(&args[2])?, cx.db.get_expiry_clock())
        .ok_or_else(|| ExpiryFormat::build_invalid_time_error(&args[0]))?;
    let should_apply = cx.db.lookup_for_write(&args[1]).is_some_and(|entry| match entry.expiry() {
        Some(old_deadline) => {
            !(has_nx
                || (has_gt && deadline <= old_deadline as i64)
                || (has_lt && deadline >= old_deadline as i64))
        }
        None => !(has_xx || has_gt),
    });
    cx.reply.write_flag(should_apply && expire_at(&mut cx.db, &args[1], deadline));
    Ok(())
}

fn ttl(cx: &mut Context, args: Args, unit: ExpiryFormat) -> Result {
    let expiry = cx.db.lookup_metadata(&args[1]).map(Entry::expiry);
    cx.reply.write_int(expiry.map_or(-2, |expiry| {
        expiry.map_or(-1, |deadline| unit.convert_deadline(deadline, cx.db.get_expiry_clock()))
    }));
    Ok(())
}

fn persist(cx: &mut Context, args: Args) -> Result {
    let has_expiry = cx.db.lookup_for_write(&args[1]).and_then(Entry::expiry).is_some();
    cx.reply.write_flag(has_expiry && cx.db.set_expiry(&args[1], None));
    Ok(())
}
