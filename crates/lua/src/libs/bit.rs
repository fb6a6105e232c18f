//! `bit`: operations on 32-bit integers.

use crate::arguments::NativeResult;
use crate::sandbox::push_library;
use crate::state::LuaError;
use crate::vm::{Slot, Stack};

pub fn push_bit_library(stack: &mut Stack) -> Result<Slot, LuaError> {
    push_library(
        stack,
        &[
            ("tobit", |stack| apply_unary(stack, |bits| bits)),
            ("bnot", |stack| apply_unary(stack, |bits| !bits)),
            ("bswap", |stack| apply_unary(stack, u32::swap_bytes)),
            ("band", |stack| fold_arguments(stack, |left, right| left & right)),
            ("bor", |stack| fold_arguments(stack, |left, right| left | right)),
            ("bxor", |stack| fold_arguments(stack, |left, right| left ^ right)),
            ("lshift", |stack| apply_shift(stack, u32::wrapping_shl)),
            ("rshift", |stack| apply_shift(stack, u32::wrapping_shr)),
            ("arshift", |stack| {
                apply_shift(stack, |bits, shift_count| (bits as i32).wrapping_shr(shift_count) as u32)
            }),
            ("rol", |stack| apply_shift(stack, u32::rotate_left)),
            ("ror", |stack| apply_shift(stack, u32::rotate_right)),
            ("tohex", tohex),
        ],
    )
}

/// Rounds to even and wraps: adding 2^52 + 2^51 leaves the integer in the low bits of the mantissa.
#[inline(always)]
pub fn to_bits(number: f64) -> u32 {
    (number + (3u64 << 51) as f64).to_bits() as u32
}

fn check_bits(stack: &Stack, slot: Slot) -> Result<u32, LuaError> {
    stack.check_number(slot).map(to_bits)
}

fn apply_unary(stack: &mut Stack, operation: fn(u32) -> u32) -> NativeResult {
    stack.return_number(operation(check_bits(stack, 1)?) as i32)
}

fn apply_shift(stack: &mut Stack, operation: fn(u32, u32) -> u32) -> NativeResult {
    stack.return_number(operation(check_bits(stack, 1)?, check_bits(stack, 2)?) as i32)
}

fn fold_arguments(stack: &mut Stack, operation: fn(u32, u32) -> u32) -> NativeResult {
    let mut result = check_bits(stack, 1)?;
    for slot in (2..=stack.top()).rev() {
        result = operation(result, check_bits(stack, slot)?);
    }
    stack.return_number(result as i32)
}

/// A negative digit count selects upper case.
fn tohex(stack: &mut Stack) -> NativeResult {
    let value = check_bits(stack, 1)?;
    let digit_count = if stack.top() < 2 { 8 } else { check_bits(stack, 2)? as i32 };
    let text = if digit_count < 0 { format!("{value:08X}") } else { format!("{value:08x}") };
    stack.return_string(&text[8 - digit_count.unsigned_abs().min(8) as usize..])
}
