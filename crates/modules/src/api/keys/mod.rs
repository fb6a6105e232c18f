//! The functions that open a key, and those for a key of any type.

mod handle;
pub(super) mod hashes;
pub(super) mod lists;
pub(super) mod scan;
pub(super) mod sorted_sets;
pub(super) mod streams;
pub(super) mod strings;

use kvd_engine::{ExpiryClock, OpenKeyOptions};
use kvd_storage::rdb::AccessStats;
use kvd_storage::{Entry, Kind};

pub(crate) use self::handle::KeyHandle;
use self::handle::{ALL_MODES, WRITE_MODE};
use super::data_types::{DataType, ModuleValue};
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "OpenKey" => open_key,
        "CloseKey" => close_key,
        "GetOpenKeyModesAll" => get_all_modes,
        "KeyExists" => key_exists,
        "KeyType" => get_key_type,
        "ValueLength" => get_value_len,
        "DeleteKey" => delete_key,
        "UnlinkKey" => delete_key,
        "SignalModifiedKey" => signal_modified_key,
        "GetKeyNameFromModuleKey" => get_key_name,
        "GetDbIdFromModuleKey" => get_key_db,
        "GetExpire" => get_ttl,
        "GetAbsExpire" => get_deadline,
        "SetExpire" => set_ttl,
        "SetAbsExpire" => set_deadline,
        "GetLRU" => get_idle_time,
        "SetLRU" => set_idle_time,
        "GetLFU" => get_frequency,
        "SetLFU" => set_frequency,
        "ModuleTypeGetType" => get_module_type,
        "ModuleTypeGetValue" => get_module_value,
        "ModuleTypeSetValue" => set_module_value,
        "ModuleTypeReplaceValue" => replace_module_value,
        "DbSize" => count_keys,
        "RandomKey" => choose_random_key,
    },
    ..Subject::EMPTY
};

const NO_EXPIRY: c_longlong = -1;

/// Converts a result whose error is an `errno` to a status.
fn report_result(result: Result<(), c_int>) -> c_int {
    result.map_or_else(fail_with, |()| OK)
}

/// Converts a result whose error is an `errno` to a string of the context of `key`, or to null.
fn report_string(
    key: Option<&KeyHandle>,
    read: impl FnOnce(&KeyHandle) -> Result<OwnedString, c_int>,
) -> *mut ModuleString {
    match key.ok_or(libc::EINVAL).and_then(|key| Ok(key.context().adopt_string(read(key)?.into_raw()))) {
        Ok(string) => string,
        Err(errno) => {
            set_errno(errno);
            std::ptr::null_mut()
        }
    }
}

pub(crate) extern "C" fn open_key(ctx: &Context, name: &ModuleString, mode: c_int) -> *mut KeyHandle {
    let Some(key) = KeyHandle::open(ctx, name, mode) else { return std::ptr::null_mut() };
    let key = Box::into_raw(Box::new(key));
    ctx.add_auto(key.cast(), release_key);
    key
}

/// # Safety
/// `key` is a result of [`open_key`] that is not used again.
unsafe fn release_key(key: *mut c_void) {
    // SAFETY: guaranteed by the caller.
    drop(unsafe { Box::from_raw(key.cast::<KeyHandle>()) });
}

pub(crate) unsafe extern "C" fn close_key(key: *mut KeyHandle) {
    // SAFETY: the module passes null or an open key, and does not use it again.
    unsafe {
        if let Some(handle) = key.as_ref() {
            handle.context().remove_auto(key.cast());
            release_key(key.cast());
        }
    }
}

extern "C" fn get_all_modes() -> c_int {
    ALL_MODES
}

extern "C" fn key_exists(ctx: &Context, name: &ModuleString) -> c_int {
    let exists = ctx.with_engine(|engine| engine.db_mut().lookup_metadata(name.as_bytes()).is_some());
    exists.unwrap_or(false).into()
}

extern "C" fn get_key_type(key: Option<&KeyHandle>) -> c_int {
    match key.and_then(|key| key.get_state().kind) {
        None => 0,
        Some(Kind::String) => 1,
        Some(Kind::List) => 2,
        Some(Kind::Hash) => 3,
        Some(Kind::Set) => 4,
        Some(Kind::SortedSet) => 5,
        Some(Kind::Stream) => 7,
        Some(_) => 6,
    }
}

extern "C" fn get_value_len(key: Option<&KeyHandle>) -> usize {
    // A Bloom filter has the key type of a module's value, which has no length.
    let get_len = |entry: &Entry| if entry.kind() == Kind::Bloom { 0 } else { entry.count_elements() };
    key.and_then(|key| key.read_entry(get_len)).unwrap_or(0)
}

extern "C" fn delete_key(key: Option<&KeyHandle>) -> c_int {
    to_status(key.is_some_and(|key| key.replace(|_| None)))
}

extern "C" fn signal_modified_key(ctx: &Context, name: &ModuleString) -> c_int {
    to_status(
        ctx.with_engine(|engine| engine.db_mut().record_module_write(name.as_bytes(), false, true)).is_some(),
    )
}

extern "C" fn get_key_name(key: Option<&KeyHandle>) -> *mut ModuleString {
    key.map_or(std::ptr::null_mut(), |key| key.name.as_ptr())
}

extern "C" fn get_key_db(key: Option<&KeyHandle>) -> c_int {
    key.map_or(-1, |key| key.db as c_int)
}

/// Returns the key's expiry, as `convert` presents it.
fn read_expiry(key: Option<&KeyHandle>, convert: fn(ExpiryClock, u64) -> u64) -> c_longlong {
    let read = |key: &KeyHandle| {
        let expiry = key.read_entry(Entry::expiry)??;
        Some(convert(key.with_db(|db, _| db.get_expiry_clock())?, expiry).min(i64::MAX as u64) as c_longlong)
    };
    key.and_then(read).unwrap_or(NO_EXPIRY)
}

extern "C" fn get_ttl(key: Option<&KeyHandle>) -> c_longlong {
    read_expiry(key, |clock, expiry| expiry.saturating_sub(clock.now))
}

extern "C" fn get_deadline(key: Option<&KeyHandle>) -> c_longlong {
    read_expiry(key, ExpiryClock::convert_to_client)
}

/// Sets the key's expiry to the deadline that `convert` computes from `time`.
fn write_expiry(
    key: Option<&KeyHandle>,
    time: c_longlong,
    convert: fn(ExpiryClock, i64) -> Option<i64>,
) -> c_int {
    let write = |db: &mut kvd_engine::Db, name: &[u8]| {
        let expiry = match time {
            NO_EXPIRY => None,
            ..0 => return None,
            _ => Some(convert(db.get_expiry_clock(), time)? as u64),
        };
        db.set_module_key_expiry(name, expiry).then_some(())
    };
    to_status(key.filter(|key| key.has_mode(WRITE_MODE)).and_then(|key| key.with_db(write)?).is_some())
}

extern "C" fn set_ttl(key: Option<&KeyHandle>, ttl_ms: c_longlong) -> c_int {
    write_expiry(key, ttl_ms, |clock, ttl_ms| ttl_ms.checked_add_unsigned(clock.now))
}

extern "C" fn set_deadline(key: Option<&KeyHandle>, unix_ms: c_longlong) -> c_int {
    write_expiry(key, unix_ms, |clock, unix_ms| Some(clock.convert_from_client(unix_ms)))
}

/// Stores in `output` the statistic that `select` chooses, or -1 if the eviction policy does not keep it.
fn read_access(
    key: Option<&KeyHandle>,
    output: Option<&mut c_longlong>,
    select: fn(AccessStats) -> Option<u64>,
) -> c_int {
    let read = |key: &KeyHandle| {
        let access_bits = key.read_entry(Entry::access)?;
        key.with_db(|db, _| db.decode_access(access_bits))
    };
    let stats = key.and_then(read);
    if let Some(output) = output {
        *output = stats.and_then(select).map_or(-1, |number| number as c_longlong);
    }
    to_status(stats.is_some())
}

fn write_access(key: Option<&KeyHandle>, stats: Option<AccessStats>) -> c_int {
    let key = key.filter(|key| key.get_state().kind.is_some());
    let is_set =
        key.zip(stats).and_then(|(key, stats)| key.with_db(|db, name| db.set_access_stats(name, stats)));
    to_status(is_set == Some(true))
}

extern "C" fn get_idle_time(key: Option<&KeyHandle>, idle_ms: Option<&mut c_longlong>) -> c_int {
    read_access(key, idle_ms, |stats| {
        if let AccessStats::IdleSeconds(seconds) = stats { Some(seconds * 1000) } else { None }
    })
}

extern "C" fn set_idle_time(key: Option<&KeyHandle>, idle_ms: c_longlong) -> c_int {
    write_access(key, u64::try_from(idle_ms).ok().map(|idle_ms| AccessStats::IdleSeconds(idle_ms / 1000)))
}

extern "C" fn get_frequency(key: Option<&KeyHandle>, frequency: Option<&mut c_longlong>) -> c_int {
    read_access(key, frequency, |stats| {
        if let AccessStats::Frequency(count) = stats { Some(count.into()) } else { None }
    })
}

extern "C" fn set_frequency(key: Option<&KeyHandle>, frequency: c_longlong) -> c_int {
    write_access(key, u8::try_from(frequency).ok().map(AccessStats::Frequency))
}

extern "C" fn get_module_type(key: Option<&KeyHandle>) -> Option<&'static DataType> {
    Some(key?.get_state().module_value?.0)
}

extern "C" fn get_module_value(key: Option<&KeyHandle>) -> *mut c_void {
    key.and_then(|key| key.get_state().module_value).map_or(std::ptr::null_mut(), |(_, pointer)| pointer)
}

unsafe extern "C" fn set_module_value(
    key: Option<&KeyHandle>,
    data_type: &'static DataType,
    value: *mut c_void,
) -> c_int {
    // SAFETY: the module passes the ownership of a value of that type, unless the call fails.
    let create_entry =
        |name: &[u8]| Some(Entry::from_module_object(name, unsafe { ModuleValue::new(data_type, value) }));
    to_status(key.is_some_and(|key| key.replace(create_entry)))
}

unsafe extern "C" fn replace_module_value(
    key: Option<&KeyHandle>,
    data_type: &'static DataType,
    new_value: *mut c_void,
    old_value: *mut *mut c_void,
) -> c_int {
    let replace = |db: &mut kvd_engine::Db, name: &[u8]| {
        let entry = db.open_module_key(name, OpenKeyOptions::default())?;
        let value =
            ModuleValue::from_entry(entry).filter(|value| std::ptr::eq(value.data_type, data_type))?;
        // SAFETY: the module passes the ownership of a value of that type, and `old_value` is null or writable.
        unsafe { write_optional(old_value, value.replace_pointer(new_value)) };
        db.record_module_write(name, true, false);
        Some(())
    };
    to_status(key.filter(|key| key.has_mode(WRITE_MODE)).and_then(|key| key.with_db(replace)?).is_some())
}

extern "C" fn count_keys(ctx: &Context) -> c_ulonglong {
    ctx.with_engine(|engine| engine.db().database().count_visible_keys().total).unwrap_or(0) as c_ulonglong
}

extern "C" fn choose_random_key(ctx: &Context) -> *mut ModuleString {
    let key = ctx.with_engine(|engine| engine.choose_random_key(OwnedString::new)).flatten();
    key.map_or(std::ptr::null_mut(), |key| ctx.adopt_string(key.into_raw()))
}
