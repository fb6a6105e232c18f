//! Lists: pushes, reads and edits in place.

mod move_many;
mod pop;

use kvd_resp::Args;
use kvd_storage::types::{End, List};

use crate::{Change, Command, Context, Error, KeyAccess, Result, parse};

const PUSH_SYNTAX: &str = "key element [element ...]";

pub const COMMANDS: &[Command] = &[
    with_push_flags(Command::write("lpush", -3, |cx, args| push(cx, args, End::Front)))
        .doc(PUSH_SYNTAX, "Adds elements at the head of a list."),
    with_push_flags(Command::write("rpush", -3, |cx, args| push(cx, args, End::Back)))
        .doc(PUSH_SYNTAX, "Adds elements at the tail of a list."),
    with_push_flags(Command::write("lpushx", -3, |cx, args| push_if_exists(cx, args, End::Front)))
        .doc(PUSH_SYNTAX, "Adds elements at the head of a list that exists."),
    with_push_flags(Command::write("rpushx", -3, |cx, args| push_if_exists(cx, args, End::Back)))
        .doc(PUSH_SYNTAX, "Adds elements at the tail of a list that exists."),
    Command::read("llen", 2, llen)
        .fast()
        .key(1, KeyAccess::METADATA)
        .doc("key", "Counts the elements of a list."),
    Command::read("lindex", 3, lindex).timed_by_value_size()
        .key(1, KeyAccess::READ)
        .doc("key index", "Returns the element at an index."),
    Command::read("lrange", 4, lrange).timed_by_value_size()
        .key(1, KeyAccess::READ)
        .doc("key start stop", "Returns the elements from one index to another."),
    Command::read("lpos", -3, lpos).timed_by_value_size()
        .key(1, KeyAccess::READ)
        .doc("key element [RANK rank] [COUNT matches] [MAXLEN len]", "Finds the indexes of an element."),
    Command::write("lset", 4, lset).timed_by_value_size()
        .deny_oom()
        .key(1, KeyAccess::UPDATE)
        .doc("key index element", "Replaces the element at an index."),
    Command::write("linsert", 5, linsert).timed_by_value_size()
        .deny_oom()
        .key(1, KeyAccess::INSERT)
        .doc("key <BEFORE | AFTER> pivot element", "Inserts an element before or after another."),
    Command::write("lrem", 4, lrem).timed_by_value_size()
        .key(1, KeyAccess::DELETE)
        .doc("key count element", "Removes occurrences of an element from a list."),
    Command::write("ltrim", 4, ltrim).timed_by_value_size()
        .key(1, KeyAccess::DELETE)
        .doc("key start stop", "Keeps only the elements from one index to another."),
    Command::write("lpop", -2, |cx, args| pop::pop(cx, args, End::Front))
        .fast()
        .key(1, KeyAccess::POP)
        .doc("key [count]", "Pops elements from the head of a list."),
    Command::write("rpop", -2, |cx, args| pop::pop(cx, args, End::Back))
        .fast()
        .key(1, KeyAccess::POP)
        .doc("key [count]", "Pops elements from the tail of a list."),
    Command::write("blpop", -3, |cx, args| pop::pop_or_block(cx, args, End::Front)).batch_timed()
        .blocking()
        .keys(1, -2, 1, KeyAccess::POP)
        .doc("key [key ...] timeout", "Pops the head of the first list that has one, or waits for it."),
    Command::write("brpop", -3, |cx, args| pop::pop_or_block(cx, args, End::Back)).batch_timed()
        .blocking()
        .keys(1, -2, 1, KeyAccess::POP)
        .doc("key [key ...] timeout", "Pops the tail of the first list that has one, or waits for it."),
    Command::write("lmpop", -4, pop::lmpop).counted_keys(1, KeyAccess::POP).doc(
        "numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
        "Pops elements from the first list that has any.",
    ),
    Command::write("blmpop", -5, pop::blmpop).blocking().counted_keys(2, KeyAccess::POP).doc(
        "timeout numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
        "Pops elements from the first list that has any, or waits for them.",
    ),
    with_move_flags(Command::write("lmove", 5, pop::lmove).batch_timed()).doc(
        "source destination <LEFT | RIGHT> <LEFT | RIGHT>",
        "Moves an element from one list to another.",
    ),
    with_move_flags(Command::write("blmove", 6, pop::blmove).batch_timed()).blocking().doc(
        "source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout",
        "Moves an element from one list to another, or blocks until there is one.",
    ),
    with_move_flags(Command::write("lmovem", -5, move_many::lmovem)).doc(
        "source destination <LEFT | RIGHT> <LEFT | RIGHT> [<COUNT count | EXACTLY count> <OBO | BULK>]",
        "Moves several elements from one list to another.",
    ),
    with_move_flags(Command::write("blmovem", -6, move_many::blmovem)).blocking().doc(
        "source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout [<COUNT count | EXACTLY count> <OBO | BULK>]",
        "Moves several elements from one list to another, or blocks until there are enough.",
    ),
    with_move_flags(Command::write("rpoplpush", 3, pop::rpoplpush).batch_timed())
        .doc("source destination", "Moves the tail of one list to the head of another."),
    with_move_flags(Command::write("brpoplpush", 4, pop::brpoplpush).batch_timed()).blocking().doc(
        "source destination timeout",
        "Moves the tail of one list to the head of another, or blocks until there is one.",
    ),
];

const fn with_push_flags(command: Command) -> Command {
    command.deny_oom().fast().key(1, KeyAccess::INSERT)
}

const fn with_move_flags(command: Command) -> Command {
    command.deny_oom().key(1, KeyAccess::POP).key(2, KeyAccess::INSERT)
}

/// Returns the name of both the push command and its keyspace event.
#[inline]
fn get_push_name(end: End) -> &'static str {
    if end == End::Front { "lpush" } else { "rpush" }
}

#[inline]
fn make_push_change(end: End, count: usize) -> Change {
    Change::with_count(get_push_name(end), count)
}

/// Returns the edit that pushes the request's elements. The edit returns the list's new length.
#[inline]
fn make_push_edit<'a>(
    cx: &Context,
    args: Args<'a>,
    end: End,
) -> impl FnOnce(&mut List) -> Result<(usize, Change)> + use<'a> {
    let elements = args.skip(2);
    let encoding_limits = cx.db.encoding_limits;
    move |list| {
        elements.iter().for_each(|element| list.push(end, element, &encoding_limits));
        Ok((list.len(), make_push_change(end, elements.len())))
    }
}

fn push(cx: &mut Context, args: Args, end: End) -> Result {
    let len = cx.db.upsert(&args[1], make_push_edit(cx, args, end))?;
    cx.reply.write_count(len);
    Ok(())
}

fn push_if_exists(cx: &mut Context, args: Args, end: End) -> Result {
    let len = cx.db.update(&args[1], make_push_edit(cx, args, end))?;
    cx.reply.write_count(len.unwrap_or(0));
    Ok(())
}

fn llen(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_count(cx.db.read(&args[1])?.map_or(0, List::len));
    Ok(())
}

/// Parses an index, which counts from the tail if negative. Returns `None` if it is out of range.
fn parse_element_index(arg: &[u8], list: &List) -> Result<Option<usize>> {
    let index = parse::parse_int(arg)?;
    let index = if index < 0 { index + list.len() as i64 } else { index };
    Ok(usize::try_from(index).ok().filter(|&index| index < list.len()))
}

fn lindex(cx: &mut Context, args: Args) -> Result {
    let element = match cx.db.read(&args[1])? {
        Some(list) => parse_element_index(&args[2], list)?.and_then(|index| list.get(index)),
        None => None,
    };
    cx.reply.write_bulk_or_null(element);
    Ok(())
}

fn lrange(cx: &mut Context, args: Args) -> Result {
    let start = parse::parse_int(&args[2])?;
    let stop = parse::parse_int(&args[3])?;
    match cx.db.read::<List>(&args[1])? {
        Some(list) => {
            let range = parse::resolve_index_range(start, stop, list.len());
            cx.reply.write_bulk_array(list.iter_from(End::Front, range.start).take(range.len()));
        }
        None => cx.reply.begin_array(0),
    }
    Ok(())
}

/// Parses a count whose sign selects the end to start from.
fn parse_directed_count(arg: &[u8]) -> Result<(End, usize)> {
    let count = parse::parse_int_in_range(arg, -i64::MAX..=i64::MAX)?;
    Ok((if count < 0 { End::Back } else { End::Front }, count.unsigned_abs() as usize))
}

fn treat_zero_as_unlimited(count: usize) -> usize {
    if count == 0 { usize::MAX } else { count }
}

fn lpos(cx: &mut Context, args: Args) -> Result {
    const ZERO_RANK: Error = Error::new(
        "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second ... \
         or use negative to start from the end of the list",
    );
    let mut start_end = End::Front;
    let mut rank = 1;
    let mut count = None;
    let mut max_len = 0;
    let mut options = args.skip(3);
    while let Some(option) = options.pop_front() {
        let value = parse::take_option_value(&mut options)?;
        match &*parse::to_keyword(option) {
            b"rank" => {
                (start_end, rank) =
                    Some(parse_directed_count(value)?).filter(|(_, rank)| *rank > 0).ok_or(ZERO_RANK)?
            }
            b"count" => {
                count =
                    Some(parse::parse_count_at_least(value, 0, Error::new("ERR COUNT can't be negative"))?)
            }
            b"maxlen" => {
                max_len = parse::parse_count_at_least(value, 0, Error::new("ERR MAXLEN can't be negative"))?
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let list = cx.db.read::<List>(&args[1])?;
    let mut positions = list
        .into_iter()
        .flat_map(|list| {
            list.find_positions(args.get_required(2), start_end, treat_zero_as_unlimited(max_len))
        })
        .skip(rank - 1);
    if let Some(count) = count {
        let header = cx.reply.defer_header();
        let match_count = positions
            .take(treat_zero_as_unlimited(count))
            .inspect(|&index| cx.reply.write_count(index))
            .count();
        cx.reply.finish_header(header, match_count, kvd_resp::Reply::begin_array);
    } else if let Some(index) = positions.next() {
        cx.reply.write_count(index);
    } else {
        cx.reply.write_null();
    }
    Ok(())
}

fn lset(cx: &mut Context, args: Args) -> Result {
    let encoding_limits = cx.db.encoding_limits;
    let outcome = cx.db.update(&args[1], |list: &mut List| {
        let index = parse_element_index(&args[2], list)?.ok_or(Error::new("ERR index out of range"))?;
        list.set(index, &args[3], &encoding_limits);
        Ok(((), Change::new("lset")))
    })?;
    outcome.map(|()| cx.reply.write_ok()).ok_or(Error::NO_SUCH_KEY)
}

fn linsert(cx: &mut Context, args: Args) -> Result {
    let offset = match &*parse::to_keyword(&args[2]) {
        b"before" => 0,
        b"after" => 1,
        _ => return Err(Error::SYNTAX),
    };
    let encoding_limits = cx.db.encoding_limits;
    let len = cx.db.update(&args[1], |list: &mut List| {
        let Some(pivot) = list.find_positions(&args[3], End::Front, usize::MAX).next() else {
            return Ok((-1, Change::NONE));
        };
        list.insert(pivot + offset, &args[4], &encoding_limits);
        Ok((list.len() as i64, Change::new("linsert")))
    })?;
    cx.reply.write_int(len.unwrap_or(0));
    Ok(())
}

fn lrem(cx: &mut Context, args: Args) -> Result {
    let (start_end, count) = parse_directed_count(&args[2])?;
    let encoding_limits = cx.db.encoding_limits;
    let removed_count = cx.db.update(&args[1], |list: &mut List| {
        let removed_count =
            list.remove(&args[3], start_end, treat_zero_as_unlimited(count), &encoding_limits);
        Ok((removed_count, Change::with_count("lrem", removed_count)))
    })?;
    cx.reply.write_count(removed_count.unwrap_or(0));
    Ok(())
}

fn ltrim(cx: &mut Context, args: Args) -> Result {
    let start = parse::parse_int(&args[2])?;
    let stop = parse::parse_int(&args[3])?;
    cx.db.update(&args[1], |list: &mut List| {
        let len = list.len();
        let retained_range = parse::resolve_index_range(start, stop, len);
        list.discard(End::Back, len - retained_range.end);
        list.discard(End::Front, retained_range.start);
        // As in Redis, the key counts as modified even if no element was removed.
        Ok(((), Change::with_count("ltrim", (len - retained_range.len()).max(1))))
    })?;
    cx.reply.write_ok();
    Ok(())
}
