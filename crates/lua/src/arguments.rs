//! Argument checks and return helpers for native functions, with the conversions and error messages of Lua's
//! standard library.

use crate::state::LuaError;
use crate::vm::{NativeExit, Slot, Stack, Value};

pub type NativeResult = Result<NativeExit, LuaError>;

impl Value<'_> {
    pub fn is_truthy(self) -> bool {
        !matches!(self, Value::Nil | Value::Boolean(false))
    }

    pub fn type_name(self) -> &'static str {
        match self {
            Value::Nil => "nil",
            Value::Boolean(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Table => "table",
            Value::Function => "function",
            Value::Coroutine => "thread",
            Value::Null => "userdata",
        }
    }
}

/// Truncates toward zero. An out-of-range `number` gives `i64::MIN`, as C's cast does in Redis and Valkey on
/// x86-64.
pub fn to_integer(number: f64) -> i64 {
    if number < -(i64::MIN as f64) { number as i64 } else { i64::MIN }
}

impl<'a> Stack<'a> {
    #[cold]
    pub fn make_type_error(&self, slot: Slot, expected: &str) -> LuaError {
        let actual_type = if slot > self.top() { "no value" } else { self.get(slot).type_name() };
        LuaError::for_argument(slot, format!("{expected} expected, got {actual_type}"))
    }

    #[inline]
    pub fn is_nil(&self, slot: Slot) -> bool {
        matches!(self.get(slot), Value::Nil)
    }

    pub fn check_argument_present(&self, slot: Slot) -> Result<(), LuaError> {
        if slot <= self.top() { Ok(()) } else { Err(LuaError::for_argument(slot, "value expected")) }
    }

    #[inline]
    pub fn check_string(&mut self, slot: Slot) -> Result<&'a [u8], LuaError> {
        self.pin_string(slot).ok_or_else(|| self.make_type_error(slot, "string"))
    }

    #[inline]
    pub fn check_number(&self, slot: Slot) -> Result<f64, LuaError> {
        self.to_number(slot).ok_or_else(|| self.make_type_error(slot, "number"))
    }

    #[inline]
    pub fn check_integer(&self, slot: Slot) -> Result<i64, LuaError> {
        self.check_number(slot).map(to_integer)
    }

    #[inline]
    pub fn check_optional_integer(&self, slot: Slot, default: i64) -> Result<i64, LuaError> {
        if self.is_nil(slot) { Ok(default) } else { self.check_integer(slot) }
    }

    pub fn return_number(&mut self, number: impl Into<f64>) -> NativeResult {
        self.push_number(number.into());
        Ok(NativeExit::Return(1))
    }

    pub fn return_string(&mut self, text: impl AsRef<[u8]>) -> NativeResult {
        self.push_string(text);
        Ok(NativeExit::Return(1))
    }

    pub fn return_boolean(&mut self, boolean: bool) -> NativeResult {
        self.push_boolean(boolean);
        Ok(NativeExit::Return(1))
    }
}
