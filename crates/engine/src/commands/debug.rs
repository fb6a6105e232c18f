//! DEBUG: commands for tests, disabled unless `enable-debug-command` allows them.

use kvd_resp::Args;

use super::digest;
use super::memory::get_encoding;
use crate::db::AccessTracker;
use crate::parse::{self, truncate_for_error};
use crate::{Command, Context, Engine, Error, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("debug", &[
    Command::data("digest", 2, digest::digest).debug_subcommand().doc("", "Returns a checksum of all data."),
    Command::data("digest-value", -2, digest::digest_value).debug_subcommand().doc("[key ...]", "Returns a checksum of each value."),
    Command::data("log", 3, log).debug_subcommand().doc("message", "Writes a line to the log."),
    Command::data("object", 3, object).debug_subcommand().doc("key", "Describes how a value is stored."),
    Command::engine("populate", -3, populate).debug_subcommand().writes().deny_oom().doc("count [prefix [size]]", "Creates string keys."),
    Command::data("protocol", 3, protocol).debug_subcommand().doc("type", "Returns a sample reply of a RESP3 type."),
    Command::engine("set-active-expire", 3, set_active_expire).debug_subcommand().doc("<0 | 1>", "Disables or enables active expiry."),
]).admin().no_script().allow_loading_and_stale().protected().doc("", "Provides subcommands for testing.")];

fn log(cx: &mut Context, args: Args) -> Result {
    tracing::warn!("DEBUG LOG: {}", args[2].escape_ascii());
    cx.reply.write_ok();
    Ok(())
}

fn object(cx: &mut Context, args: Args) -> Result {
    let entry = cx.db.get_stored_entry(&args[2]).ok_or(Error::NO_SUCH_KEY)?;
    let encoding = get_encoding(entry);
    let access = entry.access();
    let memory_bytes = entry.memory_usage(usize::MAX);
    let idle_seconds = AccessTracker::decode_idle_seconds(access, cx.db.now);
    cx.reply.write_status(format!(
        "Value at:0 refcount:1 encoding:{encoding} memory:{memory_bytes} lru:{access} lru_seconds_idle:{idle_seconds}"
    ));
    Ok(())
}

/// In cluster mode it omits the keys of slots that this node does not serve.
fn populate(Engine { cx, router, .. }: &mut Engine, args: Args) -> Result {
    let key_count = parse::parse_count_at_least(&args[2], 0, Error::NOT_POSITIVE)?;
    let value_size = args
        .get(4)
        .map(|value_size| parse::parse_int_in_range(value_size, 0..=cx.get_max_string_len() as i64))
        .transpose()?;
    let prefix = truncate_for_error(args.get(3).unwrap_or(b"key"));
    for index in 0..key_count {
        let key = format!("{prefix}:{index}");
        let mut value = format!("value:{index}").into_bytes();
        value_size
            .filter(|&value_size| value_size > 0)
            .inspect(|&value_size| value.resize(value_size as usize, 0));
        let is_served =
            router.as_ref().is_none_or(|router| router.is_served(kvd_slots::compute_slot(key.as_bytes())));
        if is_served && cx.db.lookup_for_write(key.as_bytes()).is_none() {
            cx.db.put_string(key.as_bytes(), &value, None);
            cx.db.replicate([b"SET", key.as_bytes(), &value]);
        }
    }
    cx.reply.write_ok();
    Ok(())
}

/// The tests of clients and modules expect exactly these samples.
fn protocol(Context { reply, .. }: &mut Context, args: Args) -> Result {
    match &*parse::to_keyword(&args[2]) {
        b"string" => reply.write_bulk("Hello World"),
        b"integer" => reply.write_int(12345),
        b"double" => reply.write_double_text(b"3.141"),
        b"bignum" => reply.write_big_number(b"1234567999999999999999999999999999999"),
        b"null" => reply.write_null(),
        b"true" => reply.write_boolean(true),
        b"false" => reply.write_boolean(false),
        b"verbatim" => reply.write_text("This is a verbatim\nstring"),
        b"array" => {
            reply.begin_array(3);
            (0..3).for_each(|number| reply.write_int(number));
        }
        b"set" => {
            reply.begin_set(3);
            (0..3).for_each(|number| reply.write_int(number));
        }
        b"map" => {
            reply.begin_map(3);
            for number in 0..3 {
                reply.write_int(number);
                reply.write_boolean(number == 1);
            }
        }
        b"attrib" => {
            if reply.is_resp3() {
                reply.write_raw(b"|1\r\n");
                reply.write_bulk("key-popularity");
                reply.begin_array(2);
                reply.write_bulk("key:123");
                reply.write_int(90);
            }
            reply.write_bulk("Some real reply following the attribute");
        }
        b"push" if reply.is_resp3() => {
            reply.write_bulk("Some real reply following the push reply");
            reply.begin_push(2);
            reply.write_bulk("server-cpu-usage");
            reply.write_int(42);
        }
        b"push" => return Err(Error::new("ERR RESP2 is not supported by this command")),
        _ => {
            return Err(Error::new(
                "ERR Wrong protocol type name. Please use one of the following: \
                 string|integer|double|bignum|null|array|set|map|attrib|push|verbatim|true|false",
            ));
        }
    }
    Ok(())
}

fn set_active_expire(engine: &mut Engine, args: Args) -> Result {
    engine.cx.db.is_active_expiry_enabled = parse::parse_int(&args[2])? != 0;
    engine.cx.reply.write_ok();
    Ok(())
}
