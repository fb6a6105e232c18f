//! Scans over the keys of a database and the elements of a key. Each step copies its items before it calls the
//! module, which may then change them.

use std::cell::Cell;

use kvd_resp::FloatText;
use kvd_storage::types::{Hash, Set, SortedSet, UnexpiredMembers};
use kvd_storage::{Entry, Kind};
use ref_cast::RefCast;

use super::handle::{KeyHandle, NO_EFFECTS_MODE, READ_MODE};
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "ScanCursorCreate" => create_cursor,
        "ScanCursorRestart" => restart_cursor,
        "ScanCursorDestroy" => destroy_cursor,
        "Scan" => scan_keys,
        "ScanKey" => scan_elements,
        "ScanKeyRawBorrowed" => scan_element_bytes,
    },
    ..Subject::EMPTY
};

/// `None` once the scan is complete.
struct ScanCursor(Cell<Option<u64>>);

/// A name, with a hash field's value or a member's score.
type Element = (OwnedString, Option<OwnedString>);

impl ScanCursor {
    /// Runs `step`, which returns the next cursor or an `errno`. Returns whether the scan continues.
    fn advance(&self, step: impl FnOnce(u64) -> Result<u64, c_int>) -> c_int {
        let result = self.0.get().ok_or(libc::ENOENT).and_then(step);
        if let Ok(cursor) = result {
            self.0.set(Some(cursor).filter(|&cursor| cursor != 0));
        }
        set_errno(result.err().unwrap_or(0));
        result.is_ok_and(|cursor| cursor != 0).into()
    }
}

extern "C" fn create_cursor() -> Box<ScanCursor> {
    Box::new(ScanCursor(Cell::new(Some(0))))
}

extern "C" fn restart_cursor(cursor: &ScanCursor) {
    cursor.0.set(Some(0));
}

extern "C" fn destroy_cursor(_cursor: Option<Box<ScanCursor>>) {}

unsafe extern "C" fn scan_keys(
    ctx: &Context,
    cursor: &ScanCursor,
    visit: unsafe extern "C" fn(&Context, *mut ModuleString, &KeyHandle, *mut c_void),
    data: *mut c_void,
) -> c_int {
    cursor.advance(|cursor| {
        let mut names = Vec::new();
        let next_cursor = ctx.with_engine(|engine| {
            let add_name = |entry: &Entry| names.push(OwnedString::new(entry.key()));
            engine.db().database().scan(cursor, &(0..=kvd_slots::LAST_SLOT), add_name)
        });
        for key in names.iter().filter_map(|name| KeyHandle::open(ctx, name, READ_MODE | NO_EFFECTS_MODE)) {
            // SAFETY: the module has passed this callback with its `data`.
            unsafe { visit(ctx, key.name.as_ptr(), &key, data) };
        }
        next_cursor.ok_or(libc::EINVAL)
    })
}

/// Returns the next cursor and the elements of one step, unless `entry` has a type without such a scan.
fn collect_elements(entry: &Entry, cursor: u64, now: u64) -> Option<(u64, Vec<Element>)> {
    let mut elements = Vec::new();
    let mut add = |name: &[u8], value: Option<&[u8]>| {
        elements.push((OwnedString::new(name), value.map(OwnedString::new)))
    };
    let next_cursor = match entry.kind() {
        Kind::Hash => Hash::ref_cast(entry).scan(cursor, |field| {
            if !field.is_expired(now) {
                add(field.name, Some(field.value));
            }
        }),
        Kind::Set => UnexpiredMembers::new(Set::ref_cast(entry), now)
            .scan(cursor, |member| member.into_iter().for_each(|member| add(&member, None))),
        Kind::SortedSet => SortedSet::ref_cast(entry)
            .scan(cursor, |(member, score)| add(member, Some(&FloatText::new(score)))),
        _ => return None,
    };
    Some((next_cursor, elements))
}

fn visit_elements(
    key: Option<&KeyHandle>,
    cursor: &ScanCursor,
    visit: impl Fn(&KeyHandle, &Element),
) -> c_int {
    cursor.advance(|cursor| {
        let key = key.ok_or(libc::EINVAL)?;
        let now = key.get_element_expiry_time();
        let (next_cursor, elements) =
            key.read_entry(|entry| collect_elements(entry, cursor, now)).flatten().ok_or(libc::EINVAL)?;
        elements.iter().for_each(|element| visit(key, element));
        Ok(next_cursor)
    })
}

unsafe extern "C" fn scan_elements(
    key: Option<&KeyHandle>,
    cursor: &ScanCursor,
    visit: unsafe extern "C" fn(&KeyHandle, *mut ModuleString, *mut ModuleString, *mut c_void),
    data: *mut c_void,
) -> c_int {
    visit_elements(key, cursor, |key, (name, value)| {
        // SAFETY: the module has passed this callback with its `data`.
        unsafe {
            visit(key, name.as_ptr(), value.as_ref().map_or(std::ptr::null_mut(), OwnedString::as_ptr), data)
        }
    })
}

unsafe extern "C" fn scan_element_bytes(
    key: Option<&KeyHandle>,
    cursor: &ScanCursor,
    visit: unsafe extern "C" fn(&KeyHandle, *const u8, usize, *const u8, usize, *mut c_void),
    data: *mut c_void,
) -> c_int {
    visit_elements(key, cursor, |key, (name, value)| {
        let (name, value) = (name.as_bytes(), value.as_ref().map(|value| value.as_bytes()));
        let (value_start, value_len) =
            value.map_or((std::ptr::null(), 0), |value| (value.as_ptr(), value.len()));
        // SAFETY: the module has passed this callback with its `data`.
        unsafe { visit(key, name.as_ptr(), name.len(), value_start, value_len, data) }
    })
}
