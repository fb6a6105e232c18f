//! The functions for hash keys.

use std::ffi::VaList;

use kvd_storage::Kind;
use kvd_storage::types::{Field, Hash};
use libc::{EINVAL, ENOENT};

use super::NO_EXPIRY;
use super::handle::{KeyHandle, WRITE_MODE};
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "HashSet" => set_fields,
        "HashGet" => get_fields,
        "HashFieldMinExpire" => get_earliest_field_expiry,
        "HashSetStringRef" => set_field_from_buffer,
        "HashHasStringRef" => has_field_reference,
    },
    ..Subject::EMPTY
};

const ONLY_NEW_FLAG: c_int = 1;
const ONLY_EXISTING_FLAG: c_int = 1 << 1;
const C_NAMES_FLAG: c_int = 1 << 2;
const EXISTS_FLAG: c_int = 1 << 3;
const COUNT_ALL_FLAG: c_int = 1 << 4;
const EXPIRY_FLAG: c_int = 1 << 5;

/// The address that stands for a value in order to delete a field.
const DELETE_MARKER: usize = 1;

/// Returns the next field name, or `None` at the null that ends the arguments.
///
/// # Safety
/// The next argument is null, or the kind of string that `flags` declares.
unsafe fn take_field_name<'a>(args: &mut VaList, flags: c_int) -> Option<&'a [u8]> {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let name = args.next_arg::<*const c_char>();
        match flags & C_NAMES_FLAG {
            _ if name.is_null() => None,
            0 => Some((*name.cast::<ModuleString>()).as_bytes()),
            _ => Some(borrow_c_string(name)),
        }
    }
}

unsafe extern "C" fn set_fields(key: Option<&KeyHandle>, flags: c_int, mut args: ...) -> c_int {
    let mut fields = Vec::new();
    // SAFETY: the module passes pairs of a name and a module string or the marker, and then null.
    unsafe {
        while let Some(name) = take_field_name(&mut args, flags) {
            let value = args.next_arg::<*const ModuleString>();
            fields.push((name, (value.addr() != DELETE_MARKER).then(|| (*value).as_bytes())));
        }
    }
    let key =
        key.filter(|_| flags & !(ONLY_NEW_FLAG | ONLY_EXISTING_FLAG | C_NAMES_FLAG | COUNT_ALL_FLAG) == 0);
    match key.ok_or(EINVAL).and_then(|key| write_fields(key, flags, &fields)) {
        Ok(0) => set_errno(ENOENT),
        Ok(field_count) => return field_count,
        Err(errno) => set_errno(errno),
    }
    0
}

/// Sets each field, or without a value deletes it. Returns how many existed, or with `COUNT_ALL_FLAG` were changed.
fn write_fields(key: &KeyHandle, flags: c_int, fields: &[(&[u8], Option<&[u8]>)]) -> Result<c_int, c_int> {
    if key.has_mode(WRITE_MODE) {
        key.with_db(|db, name| db.expire_hash_fields(name, fields.iter().map(|field| field.0)));
    }
    key.edit(|hash: &mut Hash, limits| {
        let (mut existing_count, mut added_count) = (0, 0);
        for &(name, value) in fields {
            let excluding_flag = || if hash.get(name).is_some() { ONLY_NEW_FLAG } else { ONLY_EXISTING_FLAG };
            match value {
                _ if flags & (ONLY_NEW_FLAG | ONLY_EXISTING_FLAG) != 0 && flags & excluding_flag() != 0 => {}
                None => existing_count += c_int::from(hash.remove(name)),
                Some(value) if hash.insert(Field::new(name, value), limits) => added_count += 1,
                Some(_) => existing_count += 1,
            }
        }
        let changed_count = existing_count + added_count;
        (if flags & COUNT_ALL_FLAG == 0 { existing_count } else { changed_count }, changed_count > 0)
    })
}

/// Runs `read` on the field `name`, if the key has it and it has not expired.
fn read_field<R>(key: Option<&KeyHandle>, name: &[u8], read: impl FnOnce(Field) -> R) -> Option<R> {
    let now = key?.get_element_expiry_time();
    key?.read(|hash: &Hash| hash.get(name).filter(|field| !field.is_expired(now)).map(read))?
}

fn convert_expiry(key: Option<&KeyHandle>, expiry: Option<u64>) -> c_longlong {
    let convert = |(key, expiry): (&KeyHandle, u64)| {
        key.with_db(|db, _| db.get_expiry_clock().convert_to_client(expiry))
    };
    key.zip(expiry).and_then(convert).map_or(NO_EXPIRY, |unix_ms| unix_ms as c_longlong)
}

unsafe extern "C" fn get_fields(key: Option<&KeyHandle>, flags: c_int, mut args: ...) -> c_int {
    let has_other_type = key.and_then(|key| key.get_state().kind).is_some_and(|kind| kind != Kind::Hash);
    if has_other_type || flags & EXISTS_FLAG != 0 && flags & EXPIRY_FLAG != 0 {
        return ERR;
    }
    // SAFETY: the module passes pairs of a name and the kind of output that `flags` declares, and then null.
    unsafe {
        while let Some(name) = take_field_name(&mut args, flags) {
            if flags & EXISTS_FLAG != 0 {
                write_optional(args.next_arg::<*mut c_int>(), read_field(key, name, |_| 1).unwrap_or(0));
            } else if flags & EXPIRY_FLAG != 0 {
                let expiry = read_field(key, name, |field| field.expiry).flatten();
                write_optional(args.next_arg::<*mut c_longlong>(), convert_expiry(key, expiry));
            } else {
                let value = key.zip(read_field(key, name, |field| OwnedString::new(field.value)));
                let value = value.map_or(std::ptr::null_mut(), |(key, value)| {
                    key.context().adopt_string(value.into_raw())
                });
                write_optional(args.next_arg::<*mut *mut ModuleString>(), value);
            }
        }
    }
    OK
}

extern "C" fn get_earliest_field_expiry(key: Option<&KeyHandle>) -> c_longlong {
    let find_expiry =
        |hash: &Hash| hash.has_expiries().then(|| hash.iter().filter_map(|field| field.expiry).min())?;
    convert_expiry(key, key.and_then(|key| key.read(find_expiry)?))
}

/// In Valkey an existing field then refers to `bytes`, which saves memory. kvd copies them.
unsafe extern "C" fn set_field_from_buffer(
    key: Option<&KeyHandle>,
    name: Option<&ModuleString>,
    bytes: *const c_char,
    len: usize,
) -> c_int {
    let Some((key, name)) = key.zip(name).filter(|_| !bytes.is_null()) else { return ERR };
    // SAFETY: the module passes `len` readable bytes.
    let (name, value) = (name.as_bytes(), unsafe { borrow_bytes(bytes, len) });
    let Some((expiry, is_equal)) = read_field(Some(key), name, |field| (field.expiry, field.value == value))
    else {
        return ERR;
    };
    let write = |hash: &mut Hash, limits: &_| (_ = hash.insert(Field { name, value, expiry }, limits), true);
    to_status(is_equal || key.edit(write).is_ok())
}

/// No field refers to a module's memory.
extern "C" fn has_field_reference() -> c_int {
    0
}
