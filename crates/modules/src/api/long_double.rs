//! The functions that take or return a C `long double`, which Rust has no type for.
//!
//! Naked functions convert between the platform's calling convention and a pointer to the value's bytes. On x86-64
//! an argument is on the stack and a result in `st(0)`. On AArch64 both are in `q0`.

use std::arch::naked_asm;
use std::ffi::CStr;

use super::data_types::io::Io;
use super::replies::write_reply;
use crate::format::collect_printed;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "CreateStringFromLongDouble" => create_string_by_value,
        "ReplyWithLongDouble" => write_reply_by_value,
        "SaveLongDouble" => save_by_value,
        "LoadLongDouble" => load_by_value,
        "StringToLongDouble" => parse_string,
    },
    ..Subject::EMPTY
};

#[repr(C, align(16))]
#[derive(Default)]
struct LongDouble([u8; 16]);

unsafe extern "C" {
    /// Only its address is used.
    fn strtold();
}

/// Defines a naked function with one body for each architecture.
macro_rules! define_naked {
    (fn $name:ident($($parameter:ty),*) $(-> $result:ty)?, $target:path, $x86_64:expr, $aarch64:expr) => {
        #[unsafe(naked)]
        unsafe extern "C" fn $name($(_: $parameter),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            naked_asm!($x86_64, sym $target);
            #[cfg(target_arch = "aarch64")]
            naked_asm!($aarch64, sym $target);
        }
    };
}

/// Defines `$name`, which takes a `long double` and passes its address to `$target` in the given register: that
/// of the argument after the other ones.
macro_rules! define_by_value {
    ($name:ident, $target:path, $x86_64:literal, $aarch64:literal) => {
        define_naked!(
            fn $name(),
            $target,
            concat!("lea ", $x86_64, ", [rsp + 8]; jmp {}"),
            concat!("stp x29, x30, [sp, -32]!; str q0, [sp, 16]; add ", $aarch64, ", sp, 16; bl {}; ldp x29, x30, [sp], 32; ret")
        );
    };
}

define_by_value!(create_string_by_value, create_string_by_reference, "rdx", "x2");
define_by_value!(write_reply_by_value, write_reply_by_reference, "rsi", "x1");
define_by_value!(save_by_value, save_by_reference, "rsi", "x1");

define_naked!(
    fn load_by_value(),
    load_by_reference,
    "sub rsp, 24; mov rsi, rsp; call {}; fld tbyte ptr [rsp]; add rsp, 24; ret",
    "stp x29, x30, [sp, -32]!; add x1, sp, 16; bl {}; ldr q0, [sp, 16]; ldp x29, x30, [sp], 32; ret"
);

define_naked!(
    fn call_snprintf(*mut c_char, usize, *const c_char, &LongDouble) -> c_int,
    libc::snprintf,
    "sub rsp, 24; movups xmm0, [rcx]; movups [rsp], xmm0; xor eax, eax; call {}@PLT; add rsp, 24; ret",
    "ldr q0, [x3]; b {}"
);

define_naked!(
    fn call_strtold(*const c_char, &mut *const c_char, &mut LongDouble),
    strtold,
    "push rdx; call {}@PLT; pop rdx; fstp tbyte ptr [rdx]; ret",
    "stp x2, x30, [sp, -16]!; bl {}; ldp x2, x30, [sp], 16; str q0, [x2]; ret"
);

impl LongDouble {
    /// `format` has one conversion, for a `long double`.
    fn format(&self, format: &CStr) -> Vec<u8> {
        // SAFETY: `buffer` has `capacity` bytes, and `format` matches the argument.
        let text = collect_printed(|buffer, capacity| unsafe {
            call_snprintf(buffer, capacity, format.as_ptr(), self)
        });
        if text == b"-nan" { b"nan".into() } else { text }
    }

    /// Formats it with up to 17 decimals and no exponent.
    fn format_decimal(&self) -> Vec<u8> {
        let mut text = self.format(c"%.17Lf");
        if text.contains(&b'.') {
            while text.pop_if(|byte| *byte == b'0').is_some() {}
            text.pop_if(|byte| *byte == b'.');
        }
        if text == b"-0" { b"0".into() } else { text }
    }

    /// Rejects NaN, surrounding text, and numbers that overflow or underflow.
    fn parse(text: &[u8]) -> Option<Self> {
        let c_text = std::ffi::CString::new(text).ok()?;
        let mut number = Self::default();
        let mut end = std::ptr::null();
        set_errno(0);
        // SAFETY: `c_text` is a C string.
        unsafe { call_strtold(c_text.as_ptr(), &mut end, &mut number) };
        let is_inexact = nix::errno::Errno::last_raw() == libc::ERANGE;
        let is_complete =
            !text.first()?.is_ascii_whitespace() && end == c_text.as_ptr().wrapping_add(text.len());
        let is_valid = match number.format(c"%Lg").as_slice() {
            b"nan" => false,
            b"inf" | b"-inf" | b"0" | b"-0" => !is_inexact,
            _ => true,
        };
        (is_complete && is_valid).then_some(number)
    }
}

extern "C" fn create_string_by_reference(
    ctx: Option<&Context>,
    is_decimal: c_int,
    number: &LongDouble,
) -> *mut ModuleString {
    create_string(ctx, &if is_decimal != 0 { number.format_decimal() } else { number.format(c"%.17Lg") })
}

extern "C" fn write_reply_by_reference(ctx: &Context, number: &LongDouble) -> c_int {
    write_reply(ctx, |reply| reply.write_double_text(&number.format_decimal()))
}

/// The hexadecimal form is exact, and does not depend on the architecture's format.
extern "C" fn save_by_reference(io: &Io, number: &LongDouble) {
    io.save_string(&number.format(c"%La"));
}

extern "C" fn load_by_reference(io: &Io, output: &mut std::mem::MaybeUninit<LongDouble>) {
    output.write(io.load_string().and_then(LongDouble::parse).unwrap_or_default());
}

unsafe extern "C" fn parse_string(string: &ModuleString, output: *mut LongDouble) -> c_int {
    // SAFETY: the ABI contract.
    to_status(
        LongDouble::parse(string.as_bytes())
            .map(|number| unsafe { write_optional(output, number) })
            .is_some(),
    )
}
