//! The keys that a type's callback is called for.

use std::cell::OnceCell;

use kvd_storage::types::module::KeyLocation;

use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "GetKeyNameFromOptCtx" => get_key_name,
        "GetToKeyNameFromOptCtx" => get_target_key_name,
        "GetDbIdFromOptCtx" => get_db,
        "GetToDbIdFromOptCtx" => get_target_db,
    },
    ..Subject::EMPTY
};

/// A key, if the callback has one. Its name becomes a module string only on request.
#[derive(Default)]
pub(crate) struct CallbackKey<'a> {
    location: Option<KeyLocation<'a>>,
    name: OnceCell<OwnedString>,
}

impl<'a> CallbackKey<'a> {
    pub fn new(location: KeyLocation<'a>) -> Self {
        Self { location: Some(location), name: OnceCell::new() }
    }

    /// Returns null without a key.
    pub fn get_name(&self) -> *mut ModuleString {
        let create_name =
            |location: KeyLocation| self.name.get_or_init(|| OwnedString::new(location.key)).as_ptr();
        self.location.map_or(std::ptr::null_mut(), create_name)
    }

    /// Returns -1 without a key.
    pub fn get_db(&self) -> c_int {
        self.location.map_or(-1, |location| location.db as c_int)
    }
}

/// The ABI's `KeyOptCtx`.
pub(super) struct KeyContext<'a> {
    pub source: CallbackKey<'a>,
    /// The destination of a copy.
    pub target: CallbackKey<'a>,
}

impl<'a> KeyContext<'a> {
    pub fn new(location: KeyLocation<'a>) -> Self {
        Self { source: CallbackKey::new(location), target: CallbackKey::default() }
    }
}

extern "C" fn get_key_name(context: &KeyContext) -> *mut ModuleString {
    context.source.get_name()
}

extern "C" fn get_target_key_name(context: &KeyContext) -> *mut ModuleString {
    context.target.get_name()
}

extern "C" fn get_db(context: &KeyContext) -> c_int {
    context.source.get_db()
}

extern "C" fn get_target_db(context: &KeyContext) -> c_int {
    context.target.get_db()
}
