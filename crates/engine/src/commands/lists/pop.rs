//! Commands that pop elements from lists, with and without blocking.

use kvd_resp::{Args, Reply};
use kvd_storage::Kind;
use kvd_storage::types::{End, List};

use super::make_push_change;
use crate::db::BlockOptions;
use crate::{Change, Context, Error, Result, parse};

/// Returns the name of both the pop command and its keyspace event.
pub fn get_pop_name(end: End) -> &'static str {
    if end == End::Front { "lpop" } else { "rpop" }
}

pub fn parse_end(arg: &[u8]) -> Result<End> {
    match &*parse::to_keyword(arg) {
        b"left" => Ok(End::Front),
        b"right" => Ok(End::Back),
        _ => Err(Error::SYNTAX),
    }
}

/// Pops up to `count` elements and writes them after calling `write_header` with their number. Returns that
/// number, or `None` if the list does not exist.
#[inline]
fn pop_elements(
    cx: &mut Context,
    key: &[u8],
    end: End,
    count: usize,
    write_header: impl FnOnce(&mut Reply, usize),
) -> Result<Option<usize>> {
    cx.db.update(key, |list: &mut List| {
        let count = count.min(list.len());
        write_header(&mut cx.reply, count);
        list.pop(end, count, |element| cx.reply.write_bulk(element));
        Ok((count, Change::with_count(get_pop_name(end), count)))
    })
}

/// Blocks on `keys`, or calls `write_empty_reply` if the command may not block.
pub fn block_or_reply(
    cx: &mut Context,
    args: Args,
    keys: Args,
    deadline: Option<u64>,
    write_empty_reply: fn(&mut Reply),
) {
    if cx.can_block() {
        cx.block_on_keys(args, keys, BlockOptions { kind: Kind::List, unblocks_on_delete: false, deadline });
    } else {
        write_empty_reply(&mut cx.reply);
    }
}

pub fn pop(cx: &mut Context, args: Args, end: End) -> Result {
    match args.len() {
        2 => {
            if pop_elements(cx, &args[1], end, 1, |_, _| ())?.is_none() {
                cx.reply.write_null();
            }
        }
        3 => {
            let count = parse::parse_count_at_least(&args[2], 0, Error::NOT_POSITIVE)?;
            if pop_elements(cx, &args[1], end, count, Reply::begin_array)?.is_none() {
                cx.reply.write_null_array();
            }
        }
        _ => return Err(Error::wrong_arity(get_pop_name(end))),
    }
    Ok(())
}

fn write_key_header(reply: &mut Reply, key: &[u8]) {
    reply.begin_array(2);
    reply.write_bulk(key);
}

pub fn pop_or_block(cx: &mut Context, args: Args, end: End) -> Result {
    let deadline = parse::parse_timeout_seconds(&args[args.len() - 1], cx.db.now)?;
    let keys = args.slice(1..args.len() - 1);
    for key in keys.iter() {
        if pop_elements(cx, key, end, 1, |reply, _| write_key_header(reply, key))?.is_some() {
            cx.db.replicate([get_pop_name(end).as_bytes(), key]);
            return Ok(());
        }
    }
    block_or_reply(cx, args, keys, deadline, Reply::write_null_array);
    Ok(())
}

/// Returns whether any of the lists exists.
fn pop_from_first_list(cx: &mut Context, keys: Args, end: End, count: usize) -> Result<bool> {
    for key in keys.iter() {
        let write_header = |reply: &mut Reply, count| {
            write_key_header(reply, key);
            reply.begin_array(count);
        };
        if let Some(count) = pop_elements(cx, key, end, count, write_header)? {
            cx.db.replicate([
                get_pop_name(end).as_bytes(),
                key,
                itoa::Buffer::new().format(count).as_bytes(),
            ]);
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn lmpop(cx: &mut Context, args: Args) -> Result {
    let (keys, end, count) = parse::parse_multi_pop(args.skip(1), parse_end)?;
    if !pop_from_first_list(cx, keys, end, count)? {
        cx.reply.write_null_array();
    }
    Ok(())
}

pub fn blmpop(cx: &mut Context, args: Args) -> Result {
    let (keys, end, count) = parse::parse_multi_pop(args.skip(2), parse_end)?;
    let deadline = parse::parse_timeout_seconds(&args[1], cx.db.now)?;
    if !pop_from_first_list(cx, keys, end, count)? {
        block_or_reply(cx, args, keys, deadline, Reply::write_null_array);
    }
    Ok(())
}

/// Moves an element from the request's first key to its second, and replies with it.
/// Returns whether there was one.
fn move_element(cx: &mut Context, args: Args, from: End, to: End) -> Result<bool> {
    let Some(element) =
        cx.db.read_for_write::<List>(&args[1])?.and_then(|list| list.iter_from(from, 0).next())
    else {
        return Ok(false);
    };
    // Read the element back from the reply, which ends the borrow of the source list.
    let reply_range = cx.reply.write_bulk_with_range(&element);
    let element = &cx.reply.bytes[reply_range];
    let encoding_limits = cx.db.encoding_limits;
    // Push before popping, so that a rotated list is never empty and keeps its expiry.
    cx.db.upsert(&args[2], |list: &mut List| {
        list.push(to, element, &encoding_limits);
        Ok(((), make_push_change(to, 1)))
    })?;
    cx.db.update(&args[1], |list: &mut List| {
        list.discard(from, 1);
        Ok(((), Change::new(get_pop_name(from))))
    })?;
    // A move counts once towards the `save` rules.
    cx.db.change_count -= 1;
    Ok(true)
}

fn move_or_reply_null(cx: &mut Context, args: Args, from: End, to: End) -> Result {
    if !move_element(cx, args, from, to)? {
        cx.reply.write_null();
    }
    Ok(())
}

/// `nonblocking_command` is the equivalent command without a timeout, which is what gets replicated.
fn move_or_block(cx: &mut Context, args: Args, from: End, to: End, nonblocking_command: &[u8]) -> Result {
    let timeout_index = args.len() - 1;
    let deadline = parse::parse_timeout_seconds(&args[timeout_index], cx.db.now)?;
    if move_element(cx, args, from, to)? {
        cx.db.replicate(std::iter::once(nonblocking_command).chain(args.slice(1..timeout_index).iter()));
    } else {
        block_or_reply(cx, args, args.slice(1..2), deadline, Reply::write_null);
    }
    Ok(())
}

pub fn lmove(cx: &mut Context, args: Args) -> Result {
    move_or_reply_null(cx, args, parse_end(&args[3])?, parse_end(&args[4])?)
}

pub fn rpoplpush(cx: &mut Context, args: Args) -> Result {
    move_or_reply_null(cx, args, End::Back, End::Front)
}

pub fn blmove(cx: &mut Context, args: Args) -> Result {
    move_or_block(cx, args, parse_end(&args[3])?, parse_end(&args[4])?, b"LMOVE")
}

pub fn brpoplpush(cx: &mut Context, args: Args) -> Result {
    move_or_block(cx, args, End::Back, End::Front, b"RPOPLPUSH")
}
