//! The functions with which a type's callback contributes to DEBUG DIGEST.

use std::cell::RefCell;

use kvd_engine::ModuleDigest;

use super::key_context::CallbackKey;
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "DigestAddStringBuffer" => add_string,
        "DigestAddLongLong" => add_integer,
        "DigestEndSequence" => end_sequence,
        "GetKeyNameFromDigest" => get_key_name,
        "GetDbIdFromDigest" => get_db,
    },
    ..Subject::EMPTY
};

pub(super) struct Digest<'a> {
    pub key: CallbackKey<'a>,
    pub state: RefCell<ModuleDigest>,
}

unsafe extern "C" fn add_string(digest: &Digest, bytes: *const c_char, len: usize) {
    // SAFETY: the module passes `len` readable bytes.
    digest.state.borrow_mut().add_string(unsafe { borrow_bytes(bytes, len) });
}

extern "C" fn add_integer(digest: &Digest, number: c_longlong) {
    digest.state.borrow_mut().add_integer(number);
}

extern "C" fn end_sequence(digest: &Digest) {
    digest.state.borrow_mut().end_sequence();
}

extern "C" fn get_key_name(digest: &Digest) -> *mut ModuleString {
    digest.key.get_name()
}

extern "C" fn get_db(digest: &Digest) -> c_int {
    digest.key.get_db()
}
