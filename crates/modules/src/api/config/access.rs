//! The functions with which a module reads and changes any setting, including the server's.

use std::ffi::CString;

use kvd_config::{ModuleSyntax, Settings, ValueType};

use super::find_setting;
use crate::prelude::*;

/// The names stay allocated until the iterator is freed.
pub(super) struct NameIterator {
    names: Vec<CString>,
    next_index: usize,
}

pub(super) unsafe extern "C" fn create_iterator(
    ctx: Option<&Context>,
    pattern: *const c_char,
) -> *mut NameIterator {
    // SAFETY: `pattern` is a C string unless it is null.
    let pattern = if pattern.is_null() { b"*" } else { unsafe { borrow_c_string(pattern) } };
    let pairs = with_engine(|engine| engine.get_settings(&[pattern])).unwrap_or_default();
    let names = pairs.into_iter().filter_map(|(name, _)| CString::new(name).ok()).collect();
    into_module_object(ctx, NameIterator { names, next_index: 0 })
}

pub(super) extern "C" fn advance_iterator(iterator: &mut NameIterator) -> *const c_char {
    iterator.next_index += 1;
    iterator.names.get(iterator.next_index - 1).map_or_default(|name| name.as_ptr())
}

pub(super) unsafe extern "C" fn free_iterator(ctx: Option<&Context>, iterator: *mut NameIterator) {
    // SAFETY: `create_iterator` returned it, and the module does not use it again.
    unsafe { free_module_object(ctx, iterator) }
}

fn find_type(name: &[u8]) -> Option<ValueType> {
    let Some(setting) = find_setting(name) else { return Settings::find_value_type(name) };
    Some(match setting.definition.syntax {
        ModuleSyntax::Boolean => ValueType::Boolean,
        ModuleSyntax::Signed(_) | ModuleSyntax::Unsigned(_) | ModuleSyntax::Size(_) => ValueType::Number,
        ModuleSyntax::Enumeration(_) | ModuleSyntax::Flags(_) => ValueType::Enumeration,
        ModuleSyntax::Text => ValueType::Text,
    })
}

pub(super) unsafe extern "C" fn get_type(name: *const c_char, output: *mut c_int) -> c_int {
    // SAFETY: `name` is a C string.
    let code = find_type(unsafe { borrow_c_string(name) }).map(|value_type| match value_type {
        ValueType::Text => 0,
        ValueType::Enumeration => 1,
        ValueType::Number => 2,
        ValueType::Boolean => 3,
    });
    // SAFETY: `output` is null or writable.
    unsafe { write_result(output, code) }
}

/// # Safety
/// `output` is null or writable.
unsafe fn write_result<T>(output: *mut T, value: Option<T>) -> c_int {
    // SAFETY: the caller guarantees it.
    to_status(value.map(|value| unsafe { write_optional(output, value) }).is_some())
}

/// Returns the text of the setting `name`, if it has `expected_type` or none is expected.
///
/// # Safety
/// `name` is a C string.
unsafe fn read_value(name: *const c_char, expected_type: Option<ValueType>) -> Option<Vec<u8>> {
    // SAFETY: the caller guarantees it.
    let name = unsafe { borrow_c_string(name) };
    find_type(name).filter(|value_type| expected_type.is_none_or(|expected| expected == *value_type))?;
    Some(with_engine(|engine| engine.get_settings(&[name]))?.pop()?.1)
}

pub(super) unsafe extern "C" fn get_string(
    ctx: Option<&Context>,
    name: *const c_char,
    output: *mut *mut ModuleString,
) -> c_int {
    // SAFETY: `name` is a C string, and `output` is writable.
    unsafe { write_result(output, read_value(name, None).map(|text| create_string(ctx, &text))) }
}

pub(super) unsafe extern "C" fn get_enumeration(
    ctx: Option<&Context>,
    name: *const c_char,
    output: *mut *mut ModuleString,
) -> c_int {
    // SAFETY: `name` is a C string, and `output` is writable.
    unsafe {
        let text = read_value(name, Some(ValueType::Enumeration));
        write_result(output, text.map(|text| create_string(ctx, &text)))
    }
}

pub(super) unsafe extern "C" fn get_boolean(
    _: Option<&Context>,
    name: *const c_char,
    output: *mut c_int,
) -> c_int {
    // SAFETY: `name` is a C string, and `output` is null or writable.
    unsafe {
        write_result(output, read_value(name, Some(ValueType::Boolean)).map(|text| (text == b"yes").into()))
    }
}

pub(super) unsafe extern "C" fn get_number(
    _: Option<&Context>,
    name: *const c_char,
    output: *mut i64,
) -> c_int {
    // SAFETY: `name` is a C string, and `output` is null or writable.
    unsafe {
        let text = read_value(name, Some(ValueType::Number));
        write_result(output, text.and_then(|text| kvd_resp::parse_i64(&text)))
    }
}

/// # Safety
/// `name` is a C string, and `message` is null or writable.
unsafe fn write_value(
    ctx: &Context,
    name: *const c_char,
    expected_type: Option<ValueType>,
    text: &[u8],
    message: *mut *mut ModuleString,
) -> c_int {
    // SAFETY: the caller guarantees it.
    let name = unsafe { borrow_c_string(name) };
    if expected_type.is_some_and(|expected| find_type(name).is_some_and(|actual| actual != expected)) {
        return ERR;
    }
    match with_engine(|engine| engine.set_settings(&[(name, text)], ctx.client.get())) {
        Some(Ok(())) => OK,
        Some(Err(error)) if !message.is_null() => {
            // SAFETY: the caller guarantees it.
            unsafe { message.write(ctx.create_string(error.text().trim_start_matches("ERR ").as_bytes())) };
            ERR
        }
        _ => ERR,
    }
}

pub(super) unsafe extern "C" fn set_string(
    ctx: &Context,
    name: *const c_char,
    value: &ModuleString,
    message: *mut *mut ModuleString,
) -> c_int {
    // SAFETY: `name` is a C string, and `message` is null or writable.
    unsafe { write_value(ctx, name, None, value.as_bytes(), message) }
}

pub(super) unsafe extern "C" fn set_enumeration(
    ctx: &Context,
    name: *const c_char,
    value: &ModuleString,
    message: *mut *mut ModuleString,
) -> c_int {
    // SAFETY: `name` is a C string, and `message` is null or writable.
    unsafe { write_value(ctx, name, Some(ValueType::Enumeration), value.as_bytes(), message) }
}

pub(super) unsafe extern "C" fn set_boolean(
    ctx: &Context,
    name: *const c_char,
    value: c_int,
    message: *mut *mut ModuleString,
) -> c_int {
    let text = if value == 0 { "no" } else { "yes" };
    // SAFETY: `name` is a C string, and `message` is null or writable.
    unsafe { write_value(ctx, name, Some(ValueType::Boolean), text.as_bytes(), message) }
}

pub(super) unsafe extern "C" fn set_number(
    ctx: &Context,
    name: *const c_char,
    value: i64,
    message: *mut *mut ModuleString,
) -> c_int {
    // SAFETY: `name` is a C string, and `message` is null or writable.
    unsafe { write_value(ctx, name, Some(ValueType::Number), value.to_string().as_bytes(), message) }
}
