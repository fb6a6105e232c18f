//! Passes the reply of `CallArgv` to a module's callbacks, one for each type.

use kvd_resp::parse_i64;

use super::call_reply::CallReply;
use crate::prelude::*;

type Handler = Option<unsafe extern "C" fn(*mut c_void)>;
type ValueHandler<T> = Option<unsafe extern "C" fn(*mut c_void, T)>;
type BytesHandler = Option<unsafe extern "C" fn(*mut c_void, *const u8, usize)>;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct CollectionHandlers {
    begin: ValueHandler<usize>,
    end: Handler,
}

/// Version 1 of the ABI's structure. Any callback may be null.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct ReplyHandlers {
    version: u64,
    null: Handler,
    null_string: Handler,
    null_array: Handler,
    bulk_string: BytesHandler,
    simple_string: BytesHandler,
    verbatim_string: Option<unsafe extern "C" fn(*mut c_void, *const u8, usize, *const u8)>,
    error: BytesHandler,
    integer: ValueHandler<c_longlong>,
    double: ValueHandler<f64>,
    big_number: BytesHandler,
    boolean: ValueHandler<c_int>,
    attribute: CollectionHandlers,
    array: CollectionHandlers,
    map: CollectionHandlers,
    set: CollectionHandlers,
    parse_error: Handler,
    /// Receives the handle of a call that has blocked.
    pub on_blocked: Option<unsafe extern "C" fn(*mut c_void, &Context, *const c_void)>,
    /// Receives the encoded reply first. It returns 0 to skip the other callbacks.
    on_encoded: Option<unsafe extern "C" fn(*mut c_void, &Context, *const u8, usize) -> c_int>,
}

impl ReplyHandlers {
    /// Returns `None` for an unknown version, and no callbacks for a null pointer.
    ///
    /// # Safety
    ///
    /// `pointer` is null, or points to a structure of the version in its first field.
    pub unsafe fn borrow(pointer: *const Self) -> Option<Self> {
        if pointer.is_null() {
            Some(Self::default())
        } else {
            // SAFETY: the caller's guarantee.
            unsafe { (pointer.cast::<u64>().read() == 1).then(|| *pointer) }
        }
    }

    /// `None` stands for an empty encoding, which is a parse error.
    ///
    /// # Safety
    ///
    /// The callbacks accept `data`.
    pub unsafe fn deliver_reply(&self, ctx: &Context, reply: Option<&CallReply>, data: *mut c_void) {
        let encoding = reply.map_or(c"".to_bytes(), CallReply::encoding);
        // SAFETY: the caller's guarantee.
        unsafe {
            if self
                .on_encoded
                .is_none_or(|handler| handler(data, ctx, encoding.as_ptr(), encoding.len()) != 0)
            {
                match reply {
                    Some(reply) => self.visit_element(reply, data),
                    None => _ = self.parse_error.map(|handler| handler(data)),
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`ReplyHandlers::deliver_reply`].
    unsafe fn visit_element(&self, reply: &CallReply, data: *mut c_void) {
        let text = reply.text();
        // SAFETY: the caller's guarantee. Each pointer is passed with its length.
        unsafe {
            let pass_text =
                |handler: BytesHandler| handler.map(|handler| handler(data, text.as_ptr(), text.len()));
            let visit_collection = |handlers: CollectionHandlers, elements_per_item: usize| {
                handlers.begin.inspect(|handler| handler(data, reply.elements.len() / elements_per_item));
                reply.elements.iter().for_each(|element| self.visit_element(element, data));
                handlers.end.map(|handler| handler(data))
            };
            reply.attribute.as_ref().inspect(|attribute| self.visit_element(attribute, data));
            match reply.marker {
                b'$' if reply.is_null => self.null_string.map(|handler| handler(data)),
                b'*' if reply.is_null => self.null_array.map(|handler| handler(data)),
                b'_' => self.null.map(|handler| handler(data)),
                b'$' => pass_text(self.bulk_string),
                b'+' => pass_text(self.simple_string),
                b'-' => pass_text(self.error),
                b'(' => pass_text(self.big_number),
                b'=' => self.verbatim_string.map(|handler| {
                    let (format, text) = reply.split_verbatim();
                    handler(data, text.as_ptr(), text.len(), format.as_ptr())
                }),
                b':' => self.integer.zip(parse_i64(text)).map(|(handler, number)| handler(data, number)),
                b',' => self.double.map(|handler| handler(data, reply.parse_double())),
                b'#' => self.boolean.map(|handler| handler(data, (text == b"t").into())),
                b'*' => visit_collection(self.array, 1),
                b'~' => visit_collection(self.set, 1),
                b'%' => visit_collection(self.map, 2),
                b'|' => visit_collection(self.attribute, 2),
                _ => self.parse_error.map(|handler| handler(data)),
            };
        }
    }
}
