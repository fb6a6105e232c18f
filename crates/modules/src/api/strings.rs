//! Creates, converts and frees strings.

use kvd_resp::{FloatText, parse_f64, parse_i64};

use crate::format::format_text;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "CreateString" => create_from_bytes,
        "CreateStringFromLongLong" => create_from_signed,
        "CreateStringFromULongLong" => create_from_unsigned,
        "CreateStringFromDouble" => create_from_double,
        "CreateStringFromString" => create_copy,
        "CreateStringPrintf" => create_formatted,
        "FreeString" => free_string,
        "RetainString" => retain_string,
        "HoldString" => hold_string,
        "StringPtrLen" => get_bytes,
        "StringToLongLong" => parse_signed,
        "StringToULongLong" => parse_unsigned,
        "StringToDouble" => parse_double,
        "StringCompare" => compare_strings,
        "StringAppendBuffer" => append_bytes,
        "TrimStringAllocation" => trim_allocation,
        "MallocSizeString" => count_allocated_bytes,
    },
    ..Subject::EMPTY
};

unsafe extern "C" fn create_from_bytes(
    ctx: Option<&Context>,
    bytes: *const c_char,
    len: usize,
) -> *mut ModuleString {
    if bytes.is_null() {
        return create_string(ctx, &vec![0; len]);
    }
    // SAFETY: the ABI contract.
    create_string(ctx, unsafe { borrow_bytes(bytes, len) })
}

extern "C" fn create_from_signed(ctx: Option<&Context>, number: c_longlong) -> *mut ModuleString {
    create_string(ctx, itoa::Buffer::new().format(number).as_bytes())
}

extern "C" fn create_from_unsigned(ctx: Option<&Context>, number: c_ulonglong) -> *mut ModuleString {
    create_string(ctx, itoa::Buffer::new().format(number).as_bytes())
}

extern "C" fn create_from_double(ctx: Option<&Context>, number: f64) -> *mut ModuleString {
    create_string(ctx, &FloatText::new(number))
}

extern "C" fn create_copy(ctx: Option<&Context>, string: &ModuleString) -> *mut ModuleString {
    create_string(ctx, string.as_bytes())
}

unsafe extern "C" fn create_formatted(
    ctx: Option<&Context>,
    format: *const c_char,
    arguments: ...
) -> *mut ModuleString {
    // SAFETY: the ABI contract.
    create_string(ctx, &unsafe { format_text(format, arguments) })
}

unsafe extern "C" fn free_string(ctx: Option<&Context>, string: *mut ModuleString) {
    if !string.is_null() {
        ctx.map(|ctx| ctx.remove_auto(string.cast()));
        // SAFETY: by the ABI contract, the module owns a reference.
        unsafe { ModuleString::release(string) }
    }
}

/// The module takes over the reference of automatic memory management, if there is one.
extern "C" fn retain_string(ctx: Option<&Context>, string: &ModuleString) {
    if !ctx.is_some_and(|ctx| ctx.remove_auto(std::ptr::from_ref(string).cast_mut().cast())) {
        OwnedString::retain(string).into_raw();
    }
}

extern "C" fn hold_string(ctx: Option<&Context>, string: &ModuleString) -> *mut ModuleString {
    let string = OwnedString::retain(string).into_raw();
    ctx.map_or(string, |ctx| ctx.adopt_string(string))
}

unsafe extern "C" fn get_bytes(string: Option<&ModuleString>, len: *mut usize) -> *const c_char {
    let bytes = string.map_or(c"(NULL string reply referenced in module)".to_bytes(), ModuleString::as_bytes);
    // SAFETY: the ABI contract.
    unsafe { write_optional(len, bytes.len()) };
    bytes.as_ptr().cast()
}

/// # Safety
///
/// `output` is null or valid for writing.
unsafe fn store_parsed<T>(value: Option<T>, output: *mut T) -> c_int {
    // SAFETY: the caller's guarantee.
    to_status(value.map(|value| unsafe { write_optional(output, value) }).is_some())
}

unsafe extern "C" fn parse_signed(string: &ModuleString, output: *mut c_longlong) -> c_int {
    // SAFETY: the ABI contract.
    unsafe { store_parsed(parse_i64(string.as_bytes()), output) }
}

/// Like `strtoull`, it accepts leading white space, a plus sign and leading zeros.
unsafe extern "C" fn parse_unsigned(string: &ModuleString, output: *mut c_ulonglong) -> c_int {
    let number = str::from_utf8(string.as_bytes().trim_ascii_start()).ok().and_then(|text| text.parse().ok());
    // SAFETY: the ABI contract.
    unsafe { store_parsed(number, output) }
}

unsafe extern "C" fn parse_double(string: &ModuleString, output: *mut f64) -> c_int {
    // SAFETY: the ABI contract.
    unsafe { store_parsed(parse_f64(string.as_bytes()), output) }
}

extern "C" fn compare_strings(left: &ModuleString, right: &ModuleString) -> c_int {
    left.as_bytes().cmp(right.as_bytes()) as c_int
}

unsafe extern "C" fn append_bytes(
    _: Option<&Context>,
    string: &ModuleString,
    bytes: *const c_char,
    len: usize,
) -> c_int {
    // SAFETY: the ABI contract. The copy ends the borrow, since `bytes` may be a part of `string`.
    let suffix = unsafe { borrow_bytes(bytes, len) }.to_vec();
    // SAFETY: by the ABI contract, the module owns a reference and expects the bytes to move.
    let is_appended = unsafe {
        string.modify(|buffer| {
            buffer.pop();
            buffer.extend_from_slice_copy(&suffix);
            buffer.push(0);
        })
    };
    if !is_appended {
        tracing::warn!("a module has called StringAppendBuffer on a string with several references");
    }
    to_status(is_appended)
}

unsafe extern "C" fn trim_allocation(string: Option<&ModuleString>) {
    // SAFETY: as in `append_bytes`.
    string.map(|string| unsafe { string.modify(|buffer| buffer.shrink_to_fit()) });
}

extern "C" fn count_allocated_bytes(string: &ModuleString) -> usize {
    string.count_allocated_bytes()
}
