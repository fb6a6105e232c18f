//! Strings as arrays of bits.

mod bitfield;
mod bits;

use std::ops::Range;

use kvd_resp::{Args, Reply, parse_i64};
use kvd_storage::types::Str;

use crate::parse::{self, to_keyword, truncate_for_error};
use crate::{Change, Command, Context, Error, KeyAccess, KeyspaceEvent, Result, err};
use bits::Operation;

const BITOP_SYNTAX: &str = "<AND | OR | XOR | NOT | DIFF | DIFF1 | ANDOR | ONE> destination key [key ...]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("setbit", 4, setbit).key(1, KeyAccess::READ_UPDATE).deny_oom().batch_timed()
        .doc("key offset value", "Sets or clears a bit, and returns its previous value."),
    Command::read("getbit", 3, getbit).key(1, KeyAccess::READ).fast()
        .doc("key offset", "Returns a bit."),
    Command::read("bitcount", -2, bitcount).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key [start [end [BYTE | BIT]]]", "Counts the bits that are set."),
    Command::read("bitpos", -3, bitpos).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key bit [start [end [BYTE | BIT]]]", "Returns the position of the first set or clear bit."),
    Command::write("bitop", -4, bitop).key(2, KeyAccess::OVERWRITE).keys(3, -1, 1, KeyAccess::READ).deny_oom()
        .doc(BITOP_SYNTAX, "Applies a bitwise operation to strings and stores the result."),
    Command::write("bitroarop", -4, bitroarop).key(2, KeyAccess::OVERWRITE).keys(3, -1, 1, KeyAccess::READ).deny_oom().no_script()
        .doc(BITOP_SYNTAX, "BITOP, as Redis replicates it for compressed bitmaps."),
    Command::write("bitconvert", 2, bitconvert).key(1, KeyAccess::READ_UPDATE).deny_oom().no_script()
        .doc("key", "Creates an empty string unless the key exists. Redis replicates it for compressed bitmaps."),
    Command::read("bitrangeintarray", -4, bitrangeintarray).key(1, KeyAccess::READ)
        .doc("key start end [BYTE | BIT] [LIMIT count] [ZEROS]", "Returns the positions of the set or clear bits in a range."),
    Command::write("bitfield", -2, bitfield::bitfield).key(1, KeyAccess::READ_UPDATE).with_access_resolver(bitfield::get_key_access).deny_oom().batch_timed()
        .doc("key [GET encoding offset | SET encoding offset value | INCRBY encoding offset increment | OVERFLOW <WRAP | SAT | FAIL> ...]",
            "Reads, sets and increments integers of any width within a string."),
    Command::read("bitfield_ro", -2, bitfield::bitfield_ro).key(1, KeyAccess::READ).fast()
        .doc("key [GET encoding offset ...]", "Reads integers of any width within a string."),
];

/// Parses an offset in units of `width` bits and returns it in bits. It must be within the maximum string
/// length.
#[inline]
fn parse_bit_offset(cx: &Context, arg: &[u8], width: usize) -> Result<usize> {
    let offset = parse_i64(arg).and_then(|offset| usize::try_from(offset).ok()?.checked_mul(width));
    offset
        .filter(|offset| offset / 8 < cx.get_max_string_len())
        .ok_or(Error::new("ERR bit offset is not an integer or out of range"))
}

fn setbit(cx: &mut Context, args: Args) -> Result {
    let bit = parse_bit_offset(cx, &args[2], 1)?;
    let value = match &args[3] {
        b"0" => false,
        b"1" => true,
        _ => return Err(Error::new("ERR bit is not an integer or out of range")),
    };
    let old_bit = cx.db.upsert(&args[1], |string: &mut Str| {
        let old_bit = bits::get_bit(string.bytes(), bit);
        if old_bit == value && bit / 8 < string.bytes().len() {
            return Ok((old_bit, Change::NONE));
        }
        string.range_mut(bit / 8..bit / 8 + 1)[0] ^= if old_bit == value { 0 } else { bits::make_mask(bit) };
        Ok((old_bit, Change::new("setbit")))
    })?;
    cx.reply.write_flag(old_bit);
    Ok(())
}

fn getbit(cx: &mut Context, args: Args) -> Result {
    let bit = parse_bit_offset(cx, &args[2], 1)?;
    let string = cx.db.read::<Str>(&args[1])?;
    cx.reply.write_flag(string.is_some_and(|string| bits::get_bit(string.bytes(), bit)));
    Ok(())
}

/// Parses `BYTE` or `BIT`, and returns the number of bits per index.
fn parse_range_unit(arg: Option<&[u8]>) -> Result<usize> {
    match &*to_keyword(arg.unwrap_or(b"byte")) {
        b"byte" => Ok(8),
        b"bit" => Ok(1),
        _ => Err(Error::SYNTAX),
    }
}

/// Unlike in a list range, an `end` before the start of the string is clamped to the first unit.
fn resolve_bit_range(start: i64, end: i64, unit: usize, bytes: &[u8]) -> Range<usize> {
    let len = bytes.len() * 8 / unit;
    let range = parse::resolve_index_range(start, end.max(-(len as i64)), len);
    range.start * unit..range.end * unit
}

fn bitcount(cx: &mut Context, args: Args) -> Result {
    let (start, end, unit) = match args.len() {
        2 => (0, -1, 8),
        3 => (parse::parse_int(&args[2])?, -1, 8),
        4 | 5 => (parse::parse_int(&args[2])?, parse::parse_int(&args[3])?, parse_range_unit(args.get(4))?),
        _ => return Err(Error::SYNTAX),
    };
    let bytes = cx.db.read::<Str>(&args[1])?.map_or(&[][..], Str::bytes);
    let is_reversed = end < start && start < 0;
    cx.reply.write_count(if is_reversed {
        0
    } else {
        bits::count_set_bits(bytes, resolve_bit_range(start, end, unit, bytes))
    });
    Ok(())
}

fn bitpos(cx: &mut Context, args: Args) -> Result {
    let bit_value = match parse::parse_int(&args[2])? {
        bit @ 0..=1 => bit == 1,
        _ => return Err(Error::new("ERR The bit argument must be 1 or 0.")),
    };
    if args.len() > 6 {
        return Err(Error::SYNTAX);
    }
    let start = args.get(3).map_or(Ok(0), parse::parse_int)?;
    let unit = parse_range_unit(args.get(5))?;
    let end = args.get(4).map(parse::parse_int).transpose()?;
    let position = match cx.db.read::<Str>(&args[1])?.map(Str::bytes) {
        None => (!bit_value).then_some(0),
        Some(bytes) => {
            let range = resolve_bit_range(start, end.unwrap_or(-1), unit, bytes);
            // Without an explicit end, the string is treated as zero-padded.
            let padding_position = (!bit_value && end.is_none() && !range.is_empty()).then_some(range.end);
            bits::find_bit(bytes, range, bit_value).or(padding_position)
        }
    };
    cx.reply.write_int(position.map_or(-1, |position| position as i64));
    Ok(())
}

fn bitrangeintarray(cx: &mut Context, args: Args) -> Result {
    let start = parse::parse_int(&args[2])?;
    let end = parse::parse_int(&args[3])?;
    let mut unit = 8;
    let mut limit = usize::MAX;
    let mut bit_value = true;
    let mut options = args.skip(4);
    while let Some(option) = options.pop_front() {
        match &*to_keyword(option) {
            b"zeros" => bit_value = false,
            b"limit" => {
                let count = parse::parse_int(parse::take_option_value(&mut options)?)?;
                limit = count.try_into().or(Err(Error::new("ERR LIMIT can't be negative")))?;
            }
            _ => unit = parse_range_unit(Some(option))?,
        }
    }
    let bytes = cx.db.read::<Str>(&args[1])?.map_or(&[][..], Str::bytes);
    let is_empty = limit == 0 || (end < start && start < 0);
    let mut range = if is_empty { 0..0 } else { resolve_bit_range(start, end, unit, bytes) };
    let header = cx.reply.defer_header();
    let mut position_count = 0;
    while !cx.reply.is_truncated()
        && let Some(position) = bits::find_bit(bytes, range.clone(), bit_value)
    {
        // The bits up to the end of the word are tested here, which is faster in a dense bitmap.
        for position in bits::iter_positions_in_word(bytes, position, bit_value) {
            if position < range.end {
                cx.reply.write_count(position);
                position_count += 1;
                // A page ends with a complete unit, so that the next one can start at the following unit.
                if position_count == limit {
                    range.end = (position + 1).next_multiple_of(unit);
                }
            }
        }
        range.start = (position + 1).next_multiple_of(64).min(range.end);
    }
    cx.reply.finish_header(header, position_count, Reply::begin_array);
    Ok(())
}

/// kvd has no compressed bitmaps, so an existing string needs no conversion.
fn bitconvert(cx: &mut Context, args: Args) -> Result {
    if cx.db.read_for_write::<Str>(&args[1])?.is_none() {
        cx.db.upsert(&args[1], |_: &mut Str| Ok(((), Change::without_event())))?;
        cx.db.replicate([b"SET", &args[1], b""]);
    }
    cx.reply.write_ok();
    Ok(())
}

fn bitroarop(cx: &mut Context, args: Args) -> Result {
    let change_count = cx.db.change_count;
    bitop(cx, args)?;
    if cx.db.change_count != change_count {
        cx.db.replicate([&b"BITOP"[..]].into_iter().chain(args.skip(1).iter()));
    }
    Ok(())
}

fn bitop(cx: &mut Context, args: Args) -> Result {
    let destination = &args[2];
    let keys = args.skip(3);
    let (operation, min_sources) = match &*to_keyword(&args[1]) {
        b"and" => (Operation::And, 1),
        b"or" => (Operation::Or, 1),
        b"xor" => (Operation::Xor, 1),
        b"not" if keys.len() == 1 => (Operation::Not, 1),
        b"not" => return Err(Error::new("ERR BITOP NOT must be called with a single source key.")),
        b"diff" => (Operation::OnlyFirst, 2),
        b"diff1" => (Operation::OnlyOthers, 2),
        b"andor" => (Operation::FirstAndOthers, 2),
        b"one" => (Operation::One, 1),
        _ => return Err(Error::SYNTAX),
    };
    if keys.len() < min_sources {
        let name = truncate_for_error(&args[1]).to_uppercase();
        return Err(err!("BITOP {name} must be called with at least two source keys."));
    }
    let sources = cx.db.read_all::<Str>(keys)?;
    let sources: Vec<&[u8]> = sources.into_iter().map(|source| source.map_or(&[][..], Str::bytes)).collect();
    let result = bits::combine_sources(operation, sources[0], &sources[1..]);
    cx.reply.write_count(result.len());
    if result.is_empty() {
        cx.db.remove(destination, KeyspaceEvent::DEL);
    } else {
        cx.db.store_result(destination, Str::from_vec(destination, result), "set");
    }
    // Not every replica knows the other operations.
    if !matches!(operation, Operation::And | Operation::Or | Operation::Xor | Operation::Not) {
        cx.db.replicate_value(destination);
    }
    Ok(())
}
