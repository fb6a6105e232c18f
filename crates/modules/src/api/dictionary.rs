//! Dictionaries: ordered maps from bytes to a module's pointers.
//!
//! An iterator remembers only its key, so it stays valid when the dictionary changes.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ptr;

use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "CreateDict" => create_dictionary,
        "FreeDict" => free_dictionary,
        "DictSize" => count_entries,
        "MallocSizeDict" => estimate_memory,
        "DictSetC" => insert_bytes,
        "DictSet" => insert_string,
        "DictReplaceC" => replace_bytes,
        "DictReplace" => replace_string,
        "DictGetC" => get_bytes,
        "DictGet" => get_string,
        "DictDelC" => remove_bytes,
        "DictDel" => remove_string,
        "DictIteratorStartC" => start_iterator_at_bytes,
        "DictIteratorStart" => start_iterator_at_string,
        "DictIteratorStop" => stop_iterator,
        "DictIteratorReseekC" => seek_bytes,
        "DictIteratorReseek" => seek_string,
        "DictNextC" => advance_to_bytes::<true>,
        "DictPrevC" => advance_to_bytes::<false>,
        "DictNext" => advance_to_string::<true>,
        "DictPrev" => advance_to_string::<false>,
        "DictCompareC" => compare_bytes,
        "DictCompare" => compare_string,
    },
    ..Subject::EMPTY
};

#[derive(Default)]
pub(super) struct Dictionary {
    pub entries: BTreeMap<Box<[u8]>, *mut c_void>,
    key_bytes: usize,
}

impl Dictionary {
    /// Returns `ERR` if `key` existed, even if its value is replaced.
    fn insert(&mut self, key: &[u8], value: *mut c_void, replaces: bool) -> c_int {
        match self.entries.get_mut(key) {
            Some(stored_value) if replaces => *stored_value = value,
            Some(_) => {}
            None => {
                self.entries.insert(key.into(), value);
                self.key_bytes += key.len();
                return OK;
            }
        }
        ERR
    }

    fn get(&self, key: &[u8], is_missing: Option<&mut c_int>) -> *mut c_void {
        let value = self.entries.get(key).copied();
        if let Some(is_missing) = is_missing {
            *is_missing = value.is_none().into();
        }
        value.unwrap_or_default()
    }

    fn remove(&mut self, key: &[u8], old_value: Option<&mut *mut c_void>) -> c_int {
        let Some(value) = self.entries.remove(key) else { return ERR };
        self.key_bytes -= key.len();
        if let Some(old_value) = old_value {
            *old_value = value;
        }
        OK
    }

    /// Returns the entry that is nearest to `start` in the given direction.
    fn find_nearest(&self, start: Bound<&[u8]>, is_forward: bool) -> Option<(&[u8], *mut c_void)> {
        let entry = match is_forward {
            true => self.entries.range::<[u8], _>((start, Unbounded)).next(),
            false => self.entries.range::<[u8], _>((Unbounded, start)).next_back(),
        };
        entry.map(|(key, value)| (&**key, *value))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum IteratorState {
    /// The next step in either direction returns the current key.
    Seeked,
    Stepped,
    Exhausted,
}

struct DictionaryIterator {
    dictionary: *const Dictionary,
    key: Vec<u8>,
    state: IteratorState,
}

impl DictionaryIterator {
    fn get_dictionary<'a>(&self) -> &'a Dictionary {
        // SAFETY: a module stops its iterators before it frees their dictionary, and does not change it from another
        // thread during a call.
        unsafe { &*self.dictionary }
    }

    fn move_to(&mut self, entry: Option<(&[u8], *mut c_void)>, state: IteratorState) -> Option<*mut c_void> {
        self.state = IteratorState::Exhausted;
        let (key, value) = entry?;
        key.clone_into(&mut self.key);
        self.state = state;
        Some(value)
    }

    /// Returns whether `operator` is valid.
    fn seek(&mut self, operator: &[u8], key: &[u8]) -> bool {
        let dictionary = self.get_dictionary();
        let entry = match operator {
            b"^" => dictionary.find_nearest(Unbounded, true),
            b"$" => dictionary.find_nearest(Unbounded, false),
            b">" => dictionary.find_nearest(Excluded(key), true),
            b">=" => dictionary.find_nearest(Included(key), true),
            b"<" => dictionary.find_nearest(Excluded(key), false),
            b"<=" => dictionary.find_nearest(Included(key), false),
            b"=" | b"==" => dictionary.entries.get(key).map(|value| (key, *value)),
            _ => {
                self.state = IteratorState::Exhausted;
                return false;
            }
        };
        self.move_to(entry, IteratorState::Seeked);
        true
    }

    fn advance(&mut self, is_forward: bool, value_output: Option<&mut *mut c_void>) -> Option<&[u8]> {
        let start = match self.state {
            IteratorState::Seeked => Included(&self.key[..]),
            IteratorState::Stepped => Excluded(&self.key[..]),
            IteratorState::Exhausted => return None,
        };
        let entry = self.get_dictionary().find_nearest(start, is_forward);
        let value = self.move_to(entry, IteratorState::Stepped)?;
        if let Some(value_output) = value_output {
            *value_output = value;
        }
        Some(&self.key)
    }

    fn compare(&self, operator: &[u8], key: &[u8]) -> c_int {
        let ordering = self.key[..].cmp(key);
        let is_true = match operator {
            b">" => ordering.is_gt(),
            b">=" => ordering.is_ge(),
            b"<" => ordering.is_lt(),
            b"<=" => ordering.is_le(),
            b"==" => ordering.is_eq(),
            _ => false,
        };
        to_status(is_true && self.state != IteratorState::Exhausted)
    }
}

extern "C" fn create_dictionary(ctx: Option<&Context>) -> *mut Dictionary {
    into_module_object(ctx, Dictionary::default())
}

unsafe extern "C" fn free_dictionary(ctx: Option<&Context>, dictionary: *mut Dictionary) {
    // SAFETY: `create_dictionary` returned it, and the module does not use it again.
    unsafe { free_module_object(ctx, dictionary) }
}

extern "C" fn count_entries(dictionary: &Dictionary) -> u64 {
    dictionary.entries.len() as u64
}

/// The nodes of a B-tree are about two thirds full.
extern "C" fn estimate_memory(dictionary: &Dictionary) -> usize {
    let entry_bytes = size_of::<(Box<[u8]>, *mut c_void)>() * 3 / 2;
    size_of::<Dictionary>() + dictionary.entries.len() * entry_bytes + dictionary.key_bytes
}

unsafe extern "C" fn insert_bytes(
    dictionary: &mut Dictionary,
    key: *const c_char,
    len: usize,
    value: *mut c_void,
) -> c_int {
    // SAFETY: `key` has `len` bytes.
    dictionary.insert(unsafe { borrow_bytes(key, len) }, value, false)
}

extern "C" fn insert_string(dictionary: &mut Dictionary, key: &ModuleString, value: *mut c_void) -> c_int {
    dictionary.insert(key.as_bytes(), value, false)
}

unsafe extern "C" fn replace_bytes(
    dictionary: &mut Dictionary,
    key: *const c_char,
    len: usize,
    value: *mut c_void,
) -> c_int {
    // SAFETY: `key` has `len` bytes.
    dictionary.insert(unsafe { borrow_bytes(key, len) }, value, true)
}

extern "C" fn replace_string(dictionary: &mut Dictionary, key: &ModuleString, value: *mut c_void) -> c_int {
    dictionary.insert(key.as_bytes(), value, true)
}

unsafe extern "C" fn get_bytes(
    dictionary: &Dictionary,
    key: *const c_char,
    len: usize,
    is_missing: Option<&mut c_int>,
) -> *mut c_void {
    // SAFETY: `key` has `len` bytes.
    dictionary.get(unsafe { borrow_bytes(key, len) }, is_missing)
}

extern "C" fn get_string(
    dictionary: &Dictionary,
    key: &ModuleString,
    is_missing: Option<&mut c_int>,
) -> *mut c_void {
    dictionary.get(key.as_bytes(), is_missing)
}

unsafe extern "C" fn remove_bytes(
    dictionary: &mut Dictionary,
    key: *const c_char,
    len: usize,
    old_value: Option<&mut *mut c_void>,
) -> c_int {
    // SAFETY: `key` has `len` bytes.
    dictionary.remove(unsafe { borrow_bytes(key, len) }, old_value)
}

extern "C" fn remove_string(
    dictionary: &mut Dictionary,
    key: &ModuleString,
    old_value: Option<&mut *mut c_void>,
) -> c_int {
    dictionary.remove(key.as_bytes(), old_value)
}

unsafe extern "C" fn start_iterator_at_bytes(
    dictionary: *const Dictionary,
    operator: *const c_char,
    key: *const c_char,
    len: usize,
) -> Box<DictionaryIterator> {
    let mut iterator =
        Box::new(DictionaryIterator { dictionary, key: Vec::new(), state: IteratorState::Exhausted });
    // SAFETY: the module's arguments are passed on unchanged.
    unsafe { seek_bytes(&mut iterator, operator, key, len) };
    iterator
}

unsafe extern "C" fn start_iterator_at_string(
    dictionary: *const Dictionary,
    operator: *const c_char,
    key: Option<&ModuleString>,
) -> Box<DictionaryIterator> {
    let key = key.map_or(&[][..], ModuleString::as_bytes);
    // SAFETY: `operator` is a C string, and `key` is a slice.
    unsafe { start_iterator_at_bytes(dictionary, operator, key.as_ptr().cast(), key.len()) }
}

extern "C" fn stop_iterator(_: Option<Box<DictionaryIterator>>) {}

/// Returns 1 for a valid `operator` and 0 otherwise, as Redis and Valkey do despite their documentation.
unsafe extern "C" fn seek_bytes(
    iterator: &mut DictionaryIterator,
    operator: *const c_char,
    key: *const c_char,
    len: usize,
) -> c_int {
    // SAFETY: `operator` is a C string, and `key` has `len` bytes.
    let (operator, key) = unsafe { (borrow_c_string(operator), borrow_bytes(key, len)) };
    // After a deletion, `key` usually points into the iterator.
    let key = key.to_vec();
    iterator.seek(operator, &key).into()
}

unsafe extern "C" fn seek_string(
    iterator: &mut DictionaryIterator,
    operator: *const c_char,
    key: Option<&ModuleString>,
) -> c_int {
    // SAFETY: `operator` is a C string.
    iterator.seek(unsafe { borrow_c_string(operator) }, key.map_or(&[], ModuleString::as_bytes)).into()
}

/// The returned key is valid until the iterator moves.
extern "C" fn advance_to_bytes<const IS_FORWARD: bool>(
    iterator: &mut DictionaryIterator,
    len: Option<&mut usize>,
    value: Option<&mut *mut c_void>,
) -> *const u8 {
    let Some(key) = iterator.advance(IS_FORWARD, value) else { return ptr::null() };
    if let Some(len) = len {
        *len = key.len();
    }
    key.as_ptr()
}

extern "C" fn advance_to_string<const IS_FORWARD: bool>(
    ctx: Option<&Context>,
    iterator: &mut DictionaryIterator,
    value: Option<&mut *mut c_void>,
) -> *mut ModuleString {
    iterator.advance(IS_FORWARD, value).map_or_default(|key| create_string(ctx, key))
}

unsafe extern "C" fn compare_bytes(
    iterator: &DictionaryIterator,
    operator: *const c_char,
    key: *const c_char,
    len: usize,
) -> c_int {
    // SAFETY: `operator` is a C string, and `key` has `len` bytes.
    unsafe { iterator.compare(borrow_c_string(operator), borrow_bytes(key, len)) }
}

unsafe extern "C" fn compare_string(
    iterator: &DictionaryIterator,
    operator: *const c_char,
    key: &ModuleString,
) -> c_int {
    // SAFETY: `operator` is a C string.
    iterator.compare(unsafe { borrow_c_string(operator) }, key.as_bytes())
}
