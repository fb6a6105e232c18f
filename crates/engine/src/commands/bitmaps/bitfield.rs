//! BITFIELD: integers of any width, anywhere in a string, most significant bit first.

use kvd_resp::{Args, Reply, parse_i64};
use kvd_storage::types::Str;
use smallvec::SmallVec;

use super::parse_bit_offset;
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Error, KeyAccess, Result};

#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

#[derive(Clone, Copy)]
struct BitField {
    offset: usize,
    width: usize,
    is_signed: bool,
}

impl BitField {
    fn parse(cx: &Context, encoding: &[u8], offset_arg: &[u8]) -> Result<Self> {
        let (is_signed, width) = match encoding.split_first().map(|(sign, width)| (sign, parse_i64(width))) {
            Some((b'i', Some(width @ 1..=64))) => (true, width as usize),
            Some((b'u', Some(width @ 1..=63))) => (false, width as usize),
            _ => {
                return Err(Error::new(
                    "ERR Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is.",
                ));
            }
        };
        let (offset_arg, unit) =
            offset_arg.strip_prefix(b"#").map_or((offset_arg, 1), |index| (index, width));
        Ok(Self { offset: parse_bit_offset(cx, offset_arg, unit)?, width, is_signed })
    }

    /// The minimum string length, in bytes, that contains the field.
    fn compute_required_len(self) -> usize {
        (self.offset + self.width).div_ceil(8)
    }

    /// Returns the bytes that contain the field as one big-endian integer, and the field's shift within it.
    fn load_window(self, bytes: &[u8]) -> (u128, usize) {
        let get_byte = |index: usize| u128::from(bytes.get(index).copied().unwrap_or(0));
        let window = (self.offset / 8..self.compute_required_len())
            .fold(0, |window, index| window << 8 | get_byte(index));
        (window, self.compute_required_len() * 8 - self.offset - self.width)
    }

    /// Truncates `bits` to the field's width, and sign-extends the result if the field is signed.
    fn wrap_to_width(self, bits: u64) -> i64 {
        let unused_bits = 64 - self.width;
        if self.is_signed {
            (bits << unused_bits) as i64 >> unused_bits
        } else {
            (bits << unused_bits >> unused_bits) as i64
        }
    }

    fn read(self, bytes: &[u8]) -> i64 {
        let (window, shift) = self.load_window(bytes);
        self.wrap_to_width((window >> shift) as u64)
    }

    fn write(self, string: &mut Str, value: i64) {
        let (window, shift) = self.load_window(string.bytes());
        let mask = ((1 << self.width) - 1) << shift;
        let window = window & !mask | (value as u128) << shift & mask;
        let bytes = string.range_mut(self.offset / 8..self.compute_required_len());
        bytes.copy_from_slice(&window.to_be_bytes()[16 - bytes.len()..]);
    }

    fn apply_overflow(self, unbounded_value: i128, overflow: Overflow) -> Option<i64> {
        let max = (1 << (self.width - usize::from(self.is_signed))) - 1;
        let min = if self.is_signed { -max - 1 } else { 0 };
        match overflow {
            Overflow::Wrap => Some(self.wrap_to_width(unbounded_value as u64)),
            Overflow::Saturate => Some(unbounded_value.clamp(min, max) as i64),
            Overflow::Fail => (min..=max).contains(&unbounded_value).then_some(unbounded_value as i64),
        }
    }
}

#[derive(Clone, Copy)]
enum Action {
    Get,
    Set(i64),
    Add(i64),
}

struct Operation {
    field: BitField,
    action: Action,
    overflow: Overflow,
}

impl Operation {
    fn is_write(&self) -> bool {
        !matches!(self.action, Action::Get)
    }

    /// Writes the operation's reply. Returns the field's old and new values, or `None` if the field is not
    /// modified.
    fn execute(&self, bytes: &[u8], reply: &mut Reply) -> Option<(i64, i64)> {
        let old_value = self.field.read(bytes);
        let unbounded_value = match self.action {
            Action::Get => {
                reply.write_int(old_value);
                return None;
            }
            Action::Set(value) if self.field.is_signed => value.into(),
            // For an unsigned field, Redis reinterprets a negative value as a `u64`.
            Action::Set(value) => (value as u64).into(),
            Action::Add(increment) => i128::from(old_value) + i128::from(increment),
        };
        let new_value = self.field.apply_overflow(unbounded_value, self.overflow);
        match (new_value, self.action) {
            (None, _) => reply.write_null(),
            (Some(new_value), Action::Add(_)) => reply.write_int(new_value),
            _ => reply.write_int(old_value),
        }
        Some((old_value, new_value?))
    }
}

/// Returns the key access that the request needs. An invalid request counts as a write.
pub fn get_key_access(args: Args) -> KeyAccess {
    let mut remaining_args = args.skip(2);
    while let Some(arg) = remaining_args.pop_front() {
        remaining_args = match &*to_keyword(arg) {
            b"get" if remaining_args.len() >= 2 => remaining_args.skip(2),
            b"overflow" if !remaining_args.is_empty() => remaining_args.skip(1),
            _ => return KeyAccess::READ_UPDATE,
        };
    }
    KeyAccess::READ
}

fn parse_operations(cx: &Context, mut remaining_args: Args) -> Result<SmallVec<Operation, 4>> {
    let mut operations = SmallVec::new();
    let mut overflow = Overflow::Wrap;
    while let Some(arg) = remaining_args.pop_front() {
        let name = to_keyword(arg);
        let operand_count = match &*name {
            b"get" if remaining_args.len() >= 2 => 2,
            b"set" | b"incrby" if remaining_args.len() >= 3 => 3,
            b"overflow" => {
                overflow = match &*to_keyword(parse::take_option_value(&mut remaining_args)?) {
                    b"wrap" => Overflow::Wrap,
                    b"sat" => Overflow::Saturate,
                    b"fail" => Overflow::Fail,
                    _ => return Err(Error::new("ERR Invalid OVERFLOW type specified")),
                };
                continue;
            }
            _ => return Err(Error::SYNTAX),
        };
        let field = BitField::parse(cx, &remaining_args[0], &remaining_args[1])?;
        let action = match &*name {
            b"get" => Action::Get,
            b"set" => Action::Set(parse::parse_int(&remaining_args[2])?),
            _ => Action::Add(parse::parse_int(&remaining_args[2])?),
        };
        operations.push(Operation { field, action, overflow });
        remaining_args = remaining_args.skip(operand_count);
    }
    Ok(operations)
}

fn read_fields(cx: &mut Context, key: &[u8], operations: &[Operation]) -> Result {
    let bytes = cx.db.read::<Str>(key)?.map_or(&[][..], Str::bytes);
    cx.reply.begin_array(operations.len());
    operations.iter().for_each(|operation| cx.reply.write_int(operation.field.read(bytes)));
    Ok(())
}

pub fn bitfield_ro(cx: &mut Context, args: Args) -> Result {
    let operations = parse_operations(cx, args.skip(2))?;
    if operations.iter().any(Operation::is_write) {
        return Err(Error::new("ERR BITFIELD_RO only supports the GET subcommand"));
    }
    read_fields(cx, &args[1], &operations)
}

pub fn bitfield(cx: &mut Context, args: Args) -> Result {
    let operations = parse_operations(cx, args.skip(2))?;
    let Some(required_len) = operations
        .iter()
        .filter(|operation| operation.is_write())
        .map(|operation| operation.field.compute_required_len())
        .max()
    else {
        return read_fields(cx, &args[1], &operations);
    };
    cx.reply.begin_array(operations.len());
    cx.db.upsert(&args[1], |string: &mut Str| {
        let is_growing = string.bytes().len() < required_len;
        let mut change_count = 0;
        string.grow(required_len);
        for operation in &operations {
            if let Some((old_value, new_value)) = operation.execute(string.bytes(), &mut cx.reply) {
                operation.field.write(string, new_value);
                change_count += usize::from(is_growing || old_value != new_value);
            }
        }
        // The string grows even if every write fails, and replicas must see that too.
        Ok((
            (),
            if is_growing && change_count == 0 {
                Change::without_event()
            } else {
                Change::with_count("setbit", change_count)
            },
        ))
    })
}
