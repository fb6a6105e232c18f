//! One setting of a module, and the calls of its callbacks.

use std::ffi::{CString, c_uint};
use std::ptr;
use std::sync::OnceLock;

use kvd_config::{DirectiveError, ModuleSyntax, ModuleValue};

use crate::prelude::*;

pub(super) const IMMUTABLE: c_uint = 1;
pub(super) const SENSITIVE: c_uint = 1 << 1;
pub(super) const HIDDEN: c_uint = 1 << 4;
pub(super) const PROTECTED: c_uint = 1 << 5;
pub(super) const DENY_LOADING: c_uint = 1 << 6;
pub(super) const MEMORY: c_uint = 1 << 7;
pub(super) const BIT_FLAGS: c_uint = 1 << 8;
/// Redis's meaning of this bit.
pub(super) const UNPREFIXED: c_uint = 1 << 9;
/// Valkey's meaning of this bit, for numbers only.
pub(super) const UNSIGNED: c_uint = 1 << 9;

pub(super) type Getter<T> = unsafe extern "C" fn(*const c_char, *mut c_void) -> T;
pub(super) type Setter<T> =
    unsafe extern "C" fn(*const c_char, T, *mut c_void, *mut *mut ModuleString) -> c_int;
pub(super) type ApplyCallback = unsafe extern "C" fn(&Context, *mut c_void, *mut *mut ModuleString) -> c_int;

pub(super) enum Accessors {
    Int(Getter<c_int>, Setter<c_int>),
    Signed(Getter<i64>, Setter<i64>),
    Unsigned(Getter<u64>, Setter<u64>),
    String(Getter<*mut ModuleString>, Setter<*mut ModuleString>),
}

/// What the module passes to a `Register...Config` function, besides the name.
pub(super) struct Definition {
    pub syntax: ModuleSyntax,
    pub default: ModuleValue,
    pub flags: c_uint,
    pub accessors: Accessors,
    pub apply: Option<ApplyCallback>,
    /// The address of the module's private data.
    pub private_data: usize,
}

pub(super) struct Setting {
    pub module: &'static Module,
    /// The full name, and then any alias.
    pub names: Vec<String>,
    /// The name that the callbacks receive.
    pub callback_name: CString,
    pub definition: Definition,
    /// The name and the text with which the config file or `MODULE LOADEX` has set it.
    pub initial_directive: OnceLock<(String, Vec<u8>)>,
}

impl Setting {
    pub fn has_flag(&self, flag: c_uint) -> bool {
        self.definition.flags & flag != 0
    }

    pub fn has_name(&self, name: &[u8]) -> bool {
        self.names.iter().any(|candidate| name.eq_ignore_ascii_case(candidate.as_bytes()))
    }

    fn get_callback_arguments(&self) -> (*const c_char, *mut c_void) {
        (self.callback_name.as_ptr(), ptr::with_exposed_provenance_mut(self.definition.private_data))
    }

    pub fn get_value(&self) -> ModuleValue {
        let (name, data) = self.get_callback_arguments();
        // SAFETY: the module is loaded, and has registered the getter with these arguments. It keeps the ownership of
        // a string that it returns.
        unsafe {
            match self.definition.accessors {
                Accessors::Int(get, _) => ModuleValue::Number(get(name, data).into()),
                Accessors::Signed(get, _) => ModuleValue::Number(get(name, data).into()),
                Accessors::Unsigned(get, _) => ModuleValue::Number(get(name, data).into()),
                Accessors::String(get, _) => ModuleValue::Text(
                    get(name, data).as_ref().map_or_default(|text| text.as_bytes().to_vec()),
                ),
            }
        }
    }

    pub fn format_value(&self) -> Vec<u8> {
        self.definition.syntax.format(&self.get_value())
    }

    /// `value` is valid for the setting's syntax, so a number fits the setter's type.
    pub fn set_value(&self, engine: &mut Engine, value: &ModuleValue) -> Result<(), DirectiveError> {
        let (name, data) = self.get_callback_arguments();
        let (number, text) = match value {
            ModuleValue::Number(number) => (*number, &[][..]),
            ModuleValue::Text(text) => (0, &text[..]),
        };
        let text = OwnedString::new(text);
        let mut message = ptr::null_mut();
        // SAFETY: the module is loaded, and has registered the setter with these arguments.
        let status = lend_engine(engine, || unsafe {
            match self.definition.accessors {
                Accessors::Int(_, set) => set(name, number as c_int, data, &mut message),
                Accessors::Signed(_, set) => set(name, number as i64, data, &mut message),
                Accessors::Unsigned(_, set) => set(name, number as u64, data, &mut message),
                Accessors::String(_, set) => set(name, text.as_ptr(), data, &mut message),
            }
        });
        // SAFETY: the setter passes the ownership of its message.
        check_status(status, unsafe { take_error_message(None, message) })
    }

    /// Settings with equal keys need only one call of [`Self::apply`].
    pub fn get_apply_key(&self) -> (Option<usize>, usize) {
        (self.definition.apply.map(|callback| callback as usize), self.definition.private_data)
    }

    pub fn apply(&self, engine: &mut Engine) -> Result<(), DirectiveError> {
        let Some(callback) = self.definition.apply else { return Ok(()) };
        run_callback(engine, self.module, |ctx| {
            let mut message = ptr::null_mut();
            // SAFETY: the module is loaded, and the callback passes the ownership of its message.
            unsafe {
                let status = callback(ctx, self.get_callback_arguments().1, &mut message);
                check_status(status, take_error_message(Some(ctx), message))
            }
        })
    }
}

fn check_status(status: c_int, message: Option<String>) -> Result<(), DirectiveError> {
    match status {
        OK => Ok(()),
        _ => Err(DirectiveError::Module(message.unwrap_or_else(|| "the module rejected the value".into()))),
    }
}
