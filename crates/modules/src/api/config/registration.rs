//! The functions with which a module defines its settings.

use std::ffi::{CString, c_uint};
use std::sync::{Arc, OnceLock};

use kvd_config::{ModuleSyntax, ModuleValue, Settings, is_module_config_name};

use super::setting::*;
use super::{SETTINGS, find_setting};
use crate::prelude::*;

const COMMON_FLAGS: c_uint = IMMUTABLE | SENSITIVE | HIDDEN | PROTECTED | DENY_LOADING | UNPREFIXED;

/// `type_flags` are the flags that only this type of setting accepts.
///
/// # Safety
/// `name` is a C string.
unsafe fn register_setting(
    ctx: &Context,
    name: *const c_char,
    type_flags: c_uint,
    definition: Definition,
) -> c_int {
    let module = ctx.module();
    // SAFETY: the caller guarantees it.
    let name = String::from_utf8_lossy(unsafe { borrow_c_string(name) });
    let (names, callback_name) = match definition.flags & UNPREFIXED {
        0 => (vec![format!("{}.{name}", module.name)], &*name),
        _ => (name.splitn(2, '|').map(String::from).collect(), name.split('|').next().unwrap_or_default()),
    };
    let is_taken = |name: &String| {
        find_setting(name.as_bytes()).is_some() || !Settings::can_module_register(name.as_bytes())
    };
    let (errno, cause) = if !module.is_loading() {
        return fail_with(libc::EBUSY);
    } else if definition.flags & !(COMMON_FLAGS | type_flags) != 0 {
        (libc::EINVAL, "its flags are invalid for its type")
    } else if callback_name.is_empty() || !names.iter().all(|name| is_module_config_name(name)) {
        (libc::EINVAL, "a name must consist of letters, digits, '.', '-' and '_'")
    } else if names.iter().any(is_taken) {
        (libc::EALREADY, "the name is in use")
    } else {
        let callback_name = CString::new(callback_name).unwrap_or_default();
        let setting =
            Setting { module, names, callback_name, definition, initial_directive: OnceLock::new() };
        SETTINGS.lock().push(Arc::new(setting));
        return OK;
    };
    tracing::warn!("module {} cannot register the setting {name:?}: {cause}", module.name);
    fail_with(errno)
}

pub(super) unsafe extern "C" fn register_boolean(
    ctx: &Context,
    name: *const c_char,
    default: c_int,
    flags: c_uint,
    get: Getter<c_int>,
    set: Setter<c_int>,
    apply: Option<ApplyCallback>,
    private_data: *mut c_void,
) -> c_int {
    let definition = Definition {
        syntax: ModuleSyntax::Boolean,
        default: ModuleValue::Number(default.into()),
        flags,
        accessors: Accessors::Int(get, set),
        apply,
        private_data: private_data.expose_provenance(),
    };
    // SAFETY: `name` is a C string.
    unsafe { register_setting(ctx, name, 0, definition) }
}

pub(super) unsafe extern "C" fn register_string(
    ctx: &Context,
    name: *const c_char,
    default: *const c_char,
    flags: c_uint,
    get: Getter<*mut ModuleString>,
    set: Setter<*mut ModuleString>,
    apply: Option<ApplyCallback>,
    private_data: *mut c_void,
) -> c_int {
    let definition = Definition {
        syntax: ModuleSyntax::Text,
        // SAFETY: `default` is null or a C string.
        default: ModuleValue::Text(unsafe { borrow_c_string(default) }.into()),
        flags,
        accessors: Accessors::String(get, set),
        apply,
        private_data: private_data.expose_provenance(),
    };
    // SAFETY: `name` is a C string.
    unsafe { register_setting(ctx, name, 0, definition) }
}

pub(super) unsafe extern "C" fn register_enumeration(
    ctx: &Context,
    name: *const c_char,
    default: c_int,
    flags: c_uint,
    value_names: *const *const c_char,
    values: *const c_int,
    value_count: c_int,
    get: Getter<c_int>,
    set: Setter<c_int>,
    apply: Option<ApplyCallback>,
    private_data: *mut c_void,
) -> c_int {
    let read_choice = |index| {
        // SAFETY: both arrays have `value_count` elements, and the names are C strings.
        let (name, value) = unsafe { (borrow_c_string(*value_names.add(index)), *values.add(index)) };
        (String::from_utf8_lossy(name).into_owned(), value.into())
    };
    let choices = (0..value_count.max(0) as usize).map(read_choice).collect();
    let definition = Definition {
        syntax: match flags & BIT_FLAGS {
            0 => ModuleSyntax::Enumeration(choices),
            _ => ModuleSyntax::Flags(choices),
        },
        default: ModuleValue::Number(default.into()),
        flags,
        accessors: Accessors::Int(get, set),
        apply,
        private_data: private_data.expose_provenance(),
    };
    // SAFETY: `name` is a C string.
    unsafe { register_setting(ctx, name, BIT_FLAGS, definition) }
}

pub(super) unsafe extern "C" fn register_signed<const IS_VALKEY: bool>(
    ctx: &Context,
    name: *const c_char,
    default: i64,
    flags: c_uint,
    min: i64,
    max: i64,
    get: Getter<i64>,
    set: Setter<i64>,
    apply: Option<ApplyCallback>,
    private_data: *mut c_void,
) -> c_int {
    let range = min.into()..=max.into();
    let definition = Definition {
        syntax: if flags & MEMORY != 0 { ModuleSyntax::Size(range) } else { ModuleSyntax::Signed(range) },
        default: ModuleValue::Number(default.into()),
        flags: if IS_VALKEY { flags & !UNSIGNED } else { flags },
        accessors: Accessors::Signed(get, set),
        apply,
        private_data: private_data.expose_provenance(),
    };
    // SAFETY: `name` is a C string.
    unsafe { register_setting(ctx, name, MEMORY, definition) }
}

pub(super) unsafe extern "C" fn register_unsigned(
    ctx: &Context,
    name: *const c_char,
    default: u64,
    flags: c_uint,
    min: u64,
    max: u64,
    get: Getter<u64>,
    set: Setter<u64>,
    apply: Option<ApplyCallback>,
    private_data: *mut c_void,
) -> c_int {
    let range = min.into()..=max.into();
    let definition = Definition {
        syntax: if flags & MEMORY != 0 { ModuleSyntax::Size(range) } else { ModuleSyntax::Unsigned(range) },
        default: ModuleValue::Number(default.into()),
        flags: flags & !UNSIGNED,
        accessors: Accessors::Unsigned(get, set),
        apply,
        private_data: private_data.expose_provenance(),
    };
    // SAFETY: `name` is a C string.
    unsafe { register_setting(ctx, name, MEMORY, definition) }
}
