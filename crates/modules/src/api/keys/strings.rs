//! The functions for string keys.

use kvd_storage::Kind;
use kvd_storage::types::{Str, ValueType};

use super::handle::{KeyHandle, WRITE_MODE};
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "StringSet" => set_string,
        "StringDMA" => borrow_string,
        "StringTruncate" => resize_string,
    },
    ..Subject::EMPTY
};

const MAX_RESIZED_LEN: usize = 512 << 20;

extern "C" fn set_string(key: Option<&KeyHandle>, value: &ModuleString) -> c_int {
    to_status(
        key.is_some_and(|key| key.replace(|name| Some(Str::new(name, value.as_bytes(), None).into_entry()))),
    )
}

/// Returns the address of the stored bytes. The ABI lets the module use it until it next writes the key.
extern "C" fn borrow_string(key: Option<&KeyHandle>, len: &mut usize, mode: c_int) -> *const u8 {
    let bytes: Option<*const [u8]> = match key.map(|key| (key, key.get_state().kind)) {
        None | Some((_, None)) => Some(c"".to_bytes()),
        Some((key, Some(Kind::String))) if mode & WRITE_MODE != 0 => {
            let borrow =
                |string: &mut Str, _: &_| (std::ptr::from_mut(string.bytes_mut()).cast_const(), true);
            key.with_db(|db, name| db.edit_module_key(name, false, borrow)).flatten()
        }
        Some((key, _)) => {
            key.with_db(|db, name| db.pin_entry(name));
            key.read(|string: &Str| std::ptr::from_ref(string.bytes()))
        }
    };
    bytes.map_or(std::ptr::null(), |bytes| {
        *len = bytes.len();
        bytes.cast()
    })
}

extern "C" fn resize_string(key: Option<&KeyHandle>, len: usize) -> c_int {
    let resize = |string: &mut Str, _: &_| {
        let old_len = string.bytes().len();
        if len < old_len {
            string.set_owned(string.bytes()[..len].to_vec());
        } else {
            string.grow(len);
        }
        ((), len != old_len)
    };
    to_status(len <= MAX_RESIZED_LEN && key.is_some_and(|key| key.edit(resize).is_ok()))
}
