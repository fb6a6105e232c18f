//! The parsed reply of a call.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use kvd_engine::Error;
use kvd_resp::{Reply, parse_i64};

use super::events::promises::PendingCall;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "FreeCallReply" => free_reply,
        "CallReplyType" => get_type,
        "CallReplyLength" => get_length,
        "CallReplyProto" => get_encoding,
        "CallReplyStringPtr" => get_string,
        "CallReplyInteger" => get_integer,
        "CallReplyDouble" => get_double,
        "CallReplyBool" => get_boolean,
        "CallReplyBigNumber" => get_big_number,
        "CallReplyVerbatim" => get_verbatim,
        "CallReplyArrayElement" => get_element::<b'*'>,
        "CallReplySetElement" => get_element::<b'~'>,
        "CallReplyMapElement" => get_pair::<b'%'>,
        "CallReplyAttributeElement" => get_pair::<b'|'>,
        "CallReplyAttribute" => get_attribute,
        "CreateStringFromCallReply" => create_string_from_reply,
        "ReplyWithCallReply" => forward_reply,
    },
    ..Subject::EMPTY
};

/// A reply or one of its elements. Its slices point into the `buffer` of the outermost one.
pub(crate) struct CallReply {
    /// The first byte of its RESP type.
    pub(super) marker: u8,
    /// It is a null in RESP2's form of a string or an array.
    pub(super) is_null: bool,
    /// Its encoding, including its attribute.
    encoding: *const [u8],
    /// The contents of a string, or the rest of the line of any other type.
    text: *const [u8],
    /// The keys and values of a map alternate.
    pub(super) elements: Vec<CallReply>,
    pub(super) attribute: Option<Box<CallReply>>,
    /// Simple strings and null arrays have types of their own.
    has_exact_types: bool,
    /// It is the error of a call that has not run, which `errorstats` has not counted.
    is_rejection: bool,
    /// The context whose automatic memory management frees it, or null.
    owner: *const Context,
    /// Set if the call has blocked, and has no reply yet.
    pub(super) promise: Option<Arc<PendingCall>>,
    /// `None` in an element.
    buffer: Option<Vec<u8>>,
}

impl CallReply {
    /// Parses the first reply in `bytes`, which the engine has encoded.
    pub fn parse(ctx: &Context, mut bytes: Vec<u8>, has_exact_types: bool) -> Box<Self> {
        // Modules pass a reply's text to C's string functions.
        bytes.push(0);
        let encoding = &bytes[..bytes.len() - 1];
        let owner = if ctx.has_auto_memory.get() { std::ptr::from_ref(ctx) } else { null() };
        let mut reply = Box::new(Self::parse_element(&mut { encoding }, owner, has_exact_types));
        // A module's command may have written several replies, which are forwarded together.
        reply.encoding = encoding;
        reply.buffer = Some(bytes);
        reply
    }

    pub fn from_promise(ctx: &Context, call: Arc<PendingCall>) -> Box<Self> {
        let mut reply = Self::parse(ctx, Vec::new(), false);
        reply.promise = Some(call);
        reply
    }

    pub fn from_rejection(ctx: &Context, error: &Error) -> Box<Self> {
        let mut encoded = Reply::default();
        encoded.write_error(error.text());
        let mut reply = Self::parse(ctx, encoded.bytes, false);
        reply.is_rejection = true;
        reply
    }

    /// A module's command may have written fewer elements than it has announced. The collection then ends early.
    fn parse_element(input: &mut &[u8], owner: *const Context, has_exact_types: bool) -> Self {
        let start = *input;
        let line_len = start.iter().position(|&byte| byte == b'\r').unwrap_or(start.len());
        let (&marker, mut text) = start[..line_len].split_first().unwrap_or((&b'_', &[]));
        *input = start.get(line_len + 2..).unwrap_or_default();
        let len = matches!(marker, b'$' | b'=' | b'*' | b'~' | b'>' | b'%' | b'|')
            .then(|| parse_i64(text))
            .flatten();
        let count = len.and_then(|len| usize::try_from(len).ok()).unwrap_or(0);
        let mut elements = Vec::new();
        if !matches!(marker, b'$' | b'=') {
            let element_count = if matches!(marker, b'%' | b'|') { count.saturating_mul(2) } else { count };
            elements.reserve_exact(element_count.min(input.len()));
            while elements.len() < element_count && !input.is_empty() {
                elements.push(Self::parse_element(input, owner, has_exact_types));
            }
        } else if len >= Some(0) {
            text = input.get(..count).unwrap_or_default();
            *input = input.get(count + 2..).unwrap_or_default();
        }
        let mut reply = Self {
            marker: if marker == b'>' { b'*' } else { marker },
            is_null: len == Some(-1),
            encoding: &start[..start.len() - input.len()],
            text,
            elements,
            attribute: None,
            has_exact_types,
            is_rejection: false,
            owner,
            promise: None,
            buffer: None,
        };
        if marker == b'|' {
            let attribute = std::mem::replace(&mut reply, Self::parse_element(input, owner, has_exact_types));
            reply.attribute = Some(Box::new(attribute));
            reply.encoding = &start[..start.len() - input.len()];
        }
        reply
    }

    /// Returns the pointer that the module, or the automatic memory management of `ctx`, frees.
    pub fn give_to_module(self: Box<Self>, ctx: &Context) -> *mut Self {
        let pointer = Box::into_raw(self);
        // SAFETY: it is the box from above, and `free_reply` removes it from the context.
        ctx.add_auto(pointer.cast(), |pointer| drop(unsafe { Box::from_raw(pointer.cast::<Self>()) }));
        pointer
    }

    pub(super) fn text(&self) -> &[u8] {
        // SAFETY: the outermost reply owns both the buffer and this element.
        unsafe { &*self.text }
    }

    pub(super) fn encoding(&self) -> &[u8] {
        // SAFETY: as in `text`.
        unsafe { &*self.encoding }
    }

    pub(super) fn parse_double(&self) -> f64 {
        str::from_utf8(self.text()).ok().and_then(|text| text.parse().ok()).unwrap_or(f64::NAN)
    }

    /// Returns the format and the text of a verbatim string.
    pub(super) fn split_verbatim(&self) -> (&[u8], &[u8]) {
        self.text().split_at_checked("txt:".len()).unwrap_or_default()
    }

    fn find_string(&self) -> Option<&[u8]> {
        (matches!(self.marker, b'$' | b'+' | b'-') && !self.is_null).then(|| self.text())
    }

    fn needs_resp3(&self) -> bool {
        !matches!(self.marker, b'$' | b'+' | b'-' | b':' | b'*')
            || self.attribute.is_some()
            || self.elements.iter().any(Self::needs_resp3)
    }
}

/// An element is freed with its outermost reply.
unsafe extern "C" fn free_reply(pointer: *mut CallReply) {
    // SAFETY: by the ABI contract it is null or a live reply, whose owner frees it before that context ends.
    unsafe {
        if let Some(reply) = pointer.as_ref().filter(|reply| reply.buffer.is_some()) {
            reply.owner.as_ref().map(|ctx| ctx.remove_auto(pointer.cast()));
            drop(Box::from_raw(pointer));
        }
    }
}

extern "C" fn get_type(reply: Option<&CallReply>) -> c_int {
    let Some(reply) = reply else { return -1 };
    match reply.marker {
        _ if reply.promise.is_some() => 12,
        b'*' if reply.is_null && reply.has_exact_types => 14,
        b'+' if reply.has_exact_types => 13,
        _ if reply.is_null => 4,
        b'+' => 0,
        // The index of each marker is the ABI's number of its type.
        marker => {
            b"$-:*_%~#,(=|".iter().position(|&other| other == marker).map_or(-1, |index| index as c_int)
        }
    }
}

extern "C" fn get_length(reply: Option<&CallReply>) -> usize {
    match reply {
        Some(reply) if matches!(reply.marker, b'%' | b'|') => reply.elements.len() / 2,
        Some(reply) => reply.find_string().map_or(reply.elements.len(), <[u8]>::len),
        None => 0,
    }
}

/// # Safety
///
/// `len` is null or valid for writing.
unsafe fn return_bytes(bytes: Option<&[u8]>, len: *mut usize) -> *const c_char {
    // SAFETY: the caller's guarantee.
    unsafe { write_optional(len, bytes.map_or(0, <[u8]>::len)) };
    bytes.map_or(null(), |bytes| bytes.as_ptr().cast())
}

fn filter_by_marker(reply: Option<&CallReply>, marker: u8) -> Option<&CallReply> {
    reply.filter(|reply| reply.marker == marker)
}

unsafe extern "C" fn get_encoding(reply: Option<&CallReply>, len: *mut usize) -> *const c_char {
    // SAFETY: the ABI contract.
    unsafe { return_bytes(reply.map(CallReply::encoding), len) }
}

unsafe extern "C" fn get_string(reply: Option<&CallReply>, len: *mut usize) -> *const c_char {
    // SAFETY: the ABI contract.
    unsafe { return_bytes(reply.and_then(CallReply::find_string), len) }
}

extern "C" fn get_integer(reply: Option<&CallReply>) -> c_longlong {
    filter_by_marker(reply, b':').and_then(|reply| parse_i64(reply.text())).unwrap_or(c_longlong::MIN)
}

extern "C" fn get_double(reply: Option<&CallReply>) -> f64 {
    filter_by_marker(reply, b',').map_or(c_longlong::MIN as f64, CallReply::parse_double)
}

extern "C" fn get_boolean(reply: Option<&CallReply>) -> c_int {
    filter_by_marker(reply, b'#').map_or(c_int::MIN, |reply| (reply.text() == b"t").into())
}

unsafe extern "C" fn get_big_number(reply: Option<&CallReply>, len: *mut usize) -> *const c_char {
    // SAFETY: the ABI contract.
    unsafe { return_bytes(filter_by_marker(reply, b'(').map(CallReply::text), len) }
}

unsafe extern "C" fn get_verbatim(
    reply: Option<&CallReply>,
    len: *mut usize,
    format: *mut *const c_char,
) -> *const c_char {
    let (format_bytes, text) = filter_by_marker(reply, b'=').map(CallReply::split_verbatim).unzip();
    // SAFETY: the ABI contract.
    unsafe {
        write_optional(format, return_bytes(format_bytes, null_mut()));
        return_bytes(text, len)
    }
}

extern "C" fn get_element<const MARKER: u8>(reply: Option<&CallReply>, index: usize) -> Option<&CallReply> {
    filter_by_marker(reply, MARKER)?.elements.get(index)
}

unsafe extern "C" fn get_pair<const MARKER: u8>(
    reply: Option<&CallReply>,
    index: usize,
    key_output: *mut *const CallReply,
    value_output: *mut *const CallReply,
) -> c_int {
    let pair = filter_by_marker(reply, MARKER).and_then(|reply| reply.elements.as_chunks().0.get(index));
    let Some([key, value]) = pair else { return ERR };
    // SAFETY: the ABI contract.
    unsafe {
        write_optional(key_output, std::ptr::from_ref(key));
        write_optional(value_output, std::ptr::from_ref(value));
    }
    OK
}

extern "C" fn get_attribute(reply: Option<&CallReply>) -> Option<&CallReply> {
    reply?.attribute.as_deref()
}

extern "C" fn create_string_from_reply(reply: Option<&CallReply>) -> *mut ModuleString {
    let Some(reply) = reply.filter(|reply| reply.marker == b':' || reply.find_string().is_some()) else {
        return null_mut();
    };
    // SAFETY: the owner frees the reply before that context ends.
    create_string(unsafe { reply.owner.as_ref() }, reply.text())
}

extern "C" fn forward_reply(ctx: &Context, reply: &CallReply) -> c_int {
    let status = ctx.with_reply(|buffer| {
        if !buffer.reply.is_resp3() && reply.needs_resp3() {
            return ERR;
        }
        if buffer.reply.reserve_element(reply.encoding().len()) {
            buffer.reply.write_raw(reply.encoding());
        }
        if reply.marker == b'-' {
            buffer.record_error(reply.text(), !reply.is_rejection);
        }
        OK
    });
    status.unwrap_or(OK)
}
