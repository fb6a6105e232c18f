//! The fields of INFO, as modules read them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::str::FromStr;

use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "GetServerInfo" => collect_server_info,
        "FreeServerInfo" => free_server_info,
        "ServerInfoGetField" => get_string_field,
        "ServerInfoGetFieldC" => get_c_string_field,
        "ServerInfoGetFieldSigned" => parse_field::<i64>,
        "ServerInfoGetFieldUnsigned" => parse_field::<u64>,
        "ServerInfoGetFieldDouble" => parse_field::<f64>,
    },
    ..Subject::EMPTY
};

struct ServerInfo(BTreeMap<Vec<u8>, CString>);

impl ServerInfo {
    /// # Safety
    /// `name` is a C string.
    unsafe fn find_field(&self, name: *const c_char) -> Option<&CString> {
        // SAFETY: the caller guarantees it.
        self.0.get(unsafe { borrow_c_string(name) })
    }
}

/// The result is empty in a callback that has no access to the engine.
unsafe extern "C" fn collect_server_info(ctx: Option<&Context>, section: *const c_char) -> *mut ServerInfo {
    // SAFETY: `section` is a C string unless it is null.
    let sections = Vec::from_iter((!section.is_null()).then(|| unsafe { borrow_c_string(section) }));
    let text = with_engine(|engine| engine.build_info_reply(&sections)).unwrap_or_default();
    let fields = text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (name, value) = line.split_once(':')?;
        Some((name.into(), CString::new(value).ok()?))
    });
    // Of fields with the same name, the first is kept.
    into_module_object(ctx, ServerInfo(fields.rev().collect()))
}

unsafe extern "C" fn free_server_info(ctx: Option<&Context>, info: *mut ServerInfo) {
    // SAFETY: `collect_server_info` returned it, and the module does not use it again.
    unsafe { free_module_object(ctx, info) }
}

unsafe extern "C" fn get_string_field(
    ctx: Option<&Context>,
    info: &ServerInfo,
    name: *const c_char,
) -> *mut ModuleString {
    // SAFETY: `name` is a C string.
    unsafe { info.find_field(name) }.map_or_default(|value| create_string(ctx, value.as_bytes()))
}

unsafe extern "C" fn get_c_string_field(info: &ServerInfo, name: *const c_char) -> *const c_char {
    // SAFETY: `name` is a C string.
    unsafe { info.find_field(name) }.map_or_default(|value| value.as_ptr())
}

unsafe extern "C" fn parse_field<T: FromStr + Default>(
    info: &ServerInfo,
    name: *const c_char,
    status: *mut c_int,
) -> T {
    // SAFETY: `name` is a C string.
    let number = unsafe { info.find_field(name) }.and_then(|value| value.to_str().ok()?.parse().ok());
    // SAFETY: `status` is null or writable.
    unsafe { write_optional(status, to_status(number.is_some())) };
    number.unwrap_or_default()
}
