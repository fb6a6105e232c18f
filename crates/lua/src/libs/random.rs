//! `math.random`, with the sequence of POSIX's `lrand48`, so that a seed produces the same numbers as in
//! Redis.

use crate::arguments::NativeResult;
use crate::state::LuaError;
use crate::vm::{NativeExit, Stack};

pub struct Lrand48(u64);

impl Lrand48 {
    pub fn new(state: u64) -> Self {
        Self(state)
    }

    /// Returns the next number in `[0, 1)`.
    fn next_fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(0x5_DEEC_E66D).wrapping_add(11) & ((1 << 48) - 1);
        f64::from((self.0 >> 17) as i32 % i32::MAX) / f64::from(i32::MAX)
    }
}

pub fn random(stack: &mut Stack) -> NativeResult {
    let state = stack.state();
    let fraction = state.run.seeded_rng.as_mut().unwrap_or(&mut state.rng).next_fraction();
    let (min, max) = match stack.top() {
        0 => return stack.return_number(fraction),
        1 => (1.0, stack.check_integer(1)? as f64),
        2 => (stack.check_integer(1)? as f64, stack.check_integer(2)? as f64),
        _ => return Err(LuaError::from_message("wrong number of arguments")),
    };
    if min > max {
        return Err(LuaError::for_argument(stack.top(), "interval is empty"));
    }
    stack.return_number((fraction * (max - min + 1.0)).floor() + min)
}

pub fn randomseed(stack: &mut Stack) -> NativeResult {
    let seed = stack.check_integer(1)? as u32;
    stack.state().run.seeded_rng = Some(Lrand48(u64::from(seed) << 16 | 0x330E));
    Ok(NativeExit::Return(0))
}
