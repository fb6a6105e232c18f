//! Writes replies. These functions need no access to the engine.

use kvd_resp::Reply;

use crate::context::Purpose;
use crate::format::format_text;
use crate::prelude::*;
use crate::reply_buffer::HeaderWriter;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "WrongArity" => write_arity_error,
        "ReplyWithError" => write_error,
        "ReplyWithErrorFormat" => write_formatted_error,
        "ReplyWithCustomErrorFormat" => write_custom_error,
        "ReplyWithSimpleString" => write_status,
        "ReplyWithLongLong" => write_integer,
        "ReplyWithDouble" => write_double,
        "ReplyWithBool" => write_boolean,
        "ReplyWithBigNumber" => write_big_number,
        "ReplyWithNull" => write_null,
        "ReplyWithNullArray" => write_null_array,
        "ReplyWithString" => write_string,
        "ReplyWithStringBuffer" => write_bytes,
        "ReplyWithCString" => write_c_string,
        "ReplyWithEmptyString" => write_empty_string,
        "ReplyWithVerbatimString" => write_text,
        "ReplyWithVerbatimStringType" => write_verbatim,
        "ReplyWithEmptyArray" => write_empty_array,
        "ReplyWithArray" => begin_collection::<ARRAY>,
        "ReplyWithMap" => begin_collection::<MAP>,
        "ReplyWithSet" => begin_collection::<SET>,
        "ReplyWithAttribute" => begin_collection::<ATTRIBUTE>,
        "ReplySetArrayLength" => set_length::<ARRAY>,
        "ReplySetMapLength" => set_length::<MAP>,
        "ReplySetSetLength" => set_length::<SET>,
        "ReplySetAttributeLength" => set_length::<ATTRIBUTE>,
    },
    ..Subject::EMPTY
};

// Indexes into `HEADER_WRITERS`.
const ARRAY: usize = 0;
const MAP: usize = 1;
const SET: usize = 2;
const ATTRIBUTE: usize = 3;

const HEADER_WRITERS: [HeaderWriter; 4] =
    [Reply::begin_array, Reply::begin_map, Reply::begin_set, |reply, len| {
        reply.write_raw(format!("|{len}\r\n").as_bytes())
    }];

#[inline]
pub(super) fn write_reply(ctx: &Context, write: impl FnOnce(&mut Reply)) -> c_int {
    ctx.with_reply(|buffer| write(&mut buffer.reply));
    OK
}

fn write_error_text(ctx: &Context, mut text: &[u8], updates_stats: bool) -> c_int {
    while let [prefix @ .., b'\r' | b'\n'] = text {
        text = prefix;
    }
    ctx.with_reply(|buffer| {
        buffer.reply.write_error(text);
        if updates_stats {
            buffer.record_error(text, false);
        }
    });
    OK
}

extern "C" fn write_arity_error(ctx: &Context) -> c_int {
    let name = match ctx.purpose {
        Purpose::Command(command) => command.full_name.to_string_lossy(),
        // SAFETY: the strings of `argv` outlive the context's use.
        _ => String::from_utf8_lossy(ctx.argv().first().map_or(b"", |&name| unsafe { &*name }.as_bytes())),
    };
    write_error_text(ctx, kvd_engine::Error::wrong_arity(&name).text().as_bytes(), true)
}

unsafe extern "C" fn write_error(ctx: &Context, text: *const c_char) -> c_int {
    // SAFETY: the ABI contract.
    write_error_text(ctx, unsafe { borrow_c_string(text) }, true)
}

unsafe extern "C" fn write_formatted_error(ctx: &Context, format: *const c_char, arguments: ...) -> c_int {
    // SAFETY: the ABI contract.
    write_error_text(ctx, &unsafe { format_text(format, arguments) }, true)
}

unsafe extern "C" fn write_custom_error(
    ctx: &Context,
    updates_stats: c_int,
    format: *const c_char,
    arguments: ...
) -> c_int {
    // SAFETY: the ABI contract.
    write_error_text(ctx, &unsafe { format_text(format, arguments) }, updates_stats != 0)
}

unsafe extern "C" fn write_status(ctx: &Context, text: *const c_char) -> c_int {
    // SAFETY: the ABI contract.
    write_reply(ctx, |reply| reply.write_status(unsafe { borrow_c_string(text) }))
}

extern "C" fn write_integer(ctx: &Context, number: c_longlong) -> c_int {
    write_reply(ctx, |reply| reply.write_int(number))
}

extern "C" fn write_double(ctx: &Context, number: f64) -> c_int {
    write_reply(ctx, |reply| reply.write_double(number))
}

extern "C" fn write_boolean(ctx: &Context, flag: c_int) -> c_int {
    write_reply(ctx, |reply| reply.write_boolean(flag != 0))
}

unsafe extern "C" fn write_big_number(ctx: &Context, digits: *const c_char, len: usize) -> c_int {
    // SAFETY: the ABI contract.
    write_reply(ctx, |reply| reply.write_big_number(unsafe { borrow_bytes(digits, len) }))
}

extern "C" fn write_null(ctx: &Context) -> c_int {
    write_reply(ctx, Reply::write_null)
}

extern "C" fn write_null_array(ctx: &Context) -> c_int {
    write_reply(ctx, Reply::write_null_array)
}

extern "C" fn write_string(ctx: &Context, string: &ModuleString) -> c_int {
    write_reply(ctx, |reply| reply.write_bulk(string.as_bytes()))
}

unsafe extern "C" fn write_bytes(ctx: &Context, bytes: *const c_char, len: usize) -> c_int {
    // SAFETY: the ABI contract.
    write_reply(ctx, |reply| reply.write_bulk(unsafe { borrow_bytes(bytes, len) }))
}

unsafe extern "C" fn write_c_string(ctx: &Context, text: *const c_char) -> c_int {
    // SAFETY: the ABI contract.
    let text = (!text.is_null()).then(|| unsafe { borrow_c_string(text) });
    write_reply(ctx, |reply| reply.write_bulk_or_null(text))
}

extern "C" fn write_empty_string(ctx: &Context) -> c_int {
    write_reply(ctx, |reply| reply.write_bulk(""))
}

unsafe extern "C" fn write_text(ctx: &Context, text: *const c_char, len: usize) -> c_int {
    // SAFETY: the ABI contract.
    write_reply(ctx, |reply| reply.write_text(unsafe { borrow_bytes(text, len) }))
}

unsafe extern "C" fn write_verbatim(
    ctx: &Context,
    text: *const c_char,
    len: usize,
    format: *const c_char,
) -> c_int {
    // SAFETY: the ABI contract. `format` has three characters, unless a NUL ends it earlier.
    let (text, format) = unsafe { (borrow_bytes(text, len), borrow_bytes(format, libc::strnlen(format, 3))) };
    let padded_format = std::array::from_fn(|index| format.get(index).copied().unwrap_or(b' '));
    write_reply(ctx, |reply| reply.write_verbatim(&padded_format, text))
}

extern "C" fn write_empty_array(ctx: &Context) -> c_int {
    write_reply(ctx, |reply| reply.begin_array(0))
}

/// A negative `len` postpones the length.
extern "C" fn begin_collection<const KIND: usize>(ctx: &Context, len: c_long) -> c_int {
    let status = ctx.with_reply(|buffer| {
        if KIND == ATTRIBUTE && !buffer.reply.is_resp3() {
            return ERR;
        }
        match usize::try_from(len) {
            Ok(len) => HEADER_WRITERS[KIND](&mut buffer.reply, len),
            Err(_) => buffer.postpone_header(),
        }
        OK
    });
    status.unwrap_or(OK)
}

extern "C" fn set_length<const KIND: usize>(ctx: &Context, len: c_long) {
    let len = usize::try_from(len).unwrap_or(0);
    if ctx.with_reply(|buffer| buffer.finish_header(len, HEADER_WRITERS[KIND])) == Some(false) {
        tracing::warn!(
            "the module {} has set the length of a reply that it has not postponed",
            ctx.module().name
        );
    }
}
