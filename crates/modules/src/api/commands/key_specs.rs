//! Key specifications: the rules by which the keys of a request are found.

use std::ptr::null_mut;
use std::sync::OnceLock;

use kvd_engine::{KeyAccess, KeyLookupError, ModuleKeys};
use kvd_resp::{Args, OwnedArgs, Reply, parse_u64};

use super::info::write_status_set;
use crate::api::memory::allocate_copy;
use crate::prelude::*;

/// In the order of the bits.
const FLAG_NAMES: [&str; 11] = [
    "RO",
    "RW",
    "OW",
    "RM",
    "access",
    "update",
    "insert",
    "delete",
    "not_key",
    "incomplete",
    "variable_flags",
];
/// `RW`, `access` and `update`.
pub(super) const FULL_ACCESS: u64 = 1 << 1 | 1 << 4 | 1 << 5;
const NOT_KEY: u64 = 1 << 8;
const INCOMPLETE: u64 = 1 << 9;
const VARIABLE_FLAGS: u64 = 1 << 10;

pub(super) fn to_key_access(flags: u64) -> KeyAccess {
    const COMBINATION_COUNT: usize = 1 << FLAG_NAMES.len();
    static NAME_LISTS: [OnceLock<Vec<&str>>; COMBINATION_COUNT] =
        [const { OnceLock::new() }; COMBINATION_COUNT];
    KeyAccess(NAME_LISTS[flags as usize % COMBINATION_COUNT].get_or_init(|| {
        FLAG_NAMES
            .into_iter()
            .enumerate()
            .filter(|(bit, _)| flags & 1 << bit != 0)
            .map(|(_, name)| name)
            .collect()
    }))
}

fn to_flags(access: KeyAccess) -> c_int {
    FLAG_NAMES.iter().enumerate().map(|(bit, name)| c_int::from(access.0.contains(name)) << bit).sum()
}

/// Where the search for keys begins.
#[derive(Debug, Clone)]
pub(super) enum SearchStart {
    Unknown,
    Index(i64),
    /// After `keyword`, which is searched from `start_index`: backwards from the end if that is negative.
    Keyword {
        keyword: Vec<u8>,
        start_index: i64,
    },
}

/// Which arguments are keys. Offsets are relative to the [`SearchStart`].
#[derive(Debug, Clone, Copy)]
pub(super) enum KeyPattern {
    Unknown,
    /// A negative `last_offset` counts from the end, or from the end of the first `1/divisor` of the arguments.
    Range {
        last_offset: i64,
        step: i64,
        divisor: i64,
    },
    Counted {
        count_offset: i64,
        first_offset: i64,
        step: i64,
    },
}

#[derive(Debug, Clone)]
pub(super) struct KeySpec {
    pub notes: Option<Vec<u8>>,
    pub flags: u64,
    pub start: SearchStart,
    pub pattern: KeyPattern,
}

impl KeySpec {
    /// Converts the first index, the last index and the step that a command is created with.
    pub fn from_range(range: [c_int; 3], has_key_callback: bool) -> Option<Self> {
        let [first_index, last_index, step] = range.map(i64::from);
        let last_offset = if last_index < 0 { last_index } else { (last_index - first_index).max(0) };
        (first_index > 0).then_some(Self {
            notes: None,
            flags: if has_key_callback { FULL_ACCESS | VARIABLE_FLAGS } else { FULL_ACCESS },
            start: SearchStart::Index(first_index),
            pattern: KeyPattern::Range { last_offset, step, divisor: 0 },
        })
    }

    /// Returns the first index, the last index and the step, if they are constant.
    fn find_range(&self) -> Option<[i64; 3]> {
        let (SearchStart::Index(index), KeyPattern::Range { last_offset, step, .. }) =
            (&self.start, self.pattern)
        else {
            return None;
        };
        Some([*index, if last_offset < 0 { last_offset } else { index + last_offset }, step])
    }

    /// Returns the form in which the engine finds and prefetches the keys itself, if there is one.
    pub fn to_simple_range(&self) -> Option<ModuleKeys> {
        let is_divided = matches!(self.pattern, KeyPattern::Range { divisor: 2.., .. });
        let [first_index, last_index, step] = self.find_range()?;
        (!is_divided && self.flags & NOT_KEY == 0 && first_index > 0).then(|| ModuleKeys::Range {
            first_index: first_index as usize,
            last_index: last_index as isize,
            step: step.max(1) as usize,
            access: to_key_access(self.flags),
        })
    }

    /// Returns the one range that COMMAND INFO gives for `specs`, and whether it covers all keys.
    pub fn merge_ranges(specs: &[Self]) -> ([i64; 3], bool) {
        let mut merged: Option<[i64; 3]> = None;
        let mut is_complete = specs.iter().all(|spec| spec.flags & INCOMPLETE == 0);
        for spec in specs {
            match (merged, spec.find_range()) {
                (None, Some(range)) if range[2] == 1 || specs.len() == 1 => merged = Some(range),
                (Some([first_index, end_index, _]), Some([next_index, last_index, 1]))
                    if next_index == end_index + 1 =>
                {
                    merged = Some([first_index, last_index, 1]);
                }
                _ => is_complete = false,
            }
        }
        (merged.unwrap_or_default(), is_complete)
    }

    /// Appends the keys that it finds in `args`. Returns false if there may be others, or other flags may apply.
    pub fn collect_keys(&self, args: Args, keys: &mut Vec<(usize, KeyAccess)>) -> bool {
        let is_exact = self.flags & (INCOMPLETE | VARIABLE_FLAGS) == 0;
        let arg_count = args.len() as i64;
        let get_argument = |index: i64| args.get(usize::try_from(index).ok()?);
        let start_index = match self.start {
            _ if self.flags & NOT_KEY != 0 => None,
            SearchStart::Unknown => return false,
            SearchStart::Index(index) => Some(index),
            SearchStart::Keyword { ref keyword, start_index } => {
                let is_keyword =
                    |&index: &i64| get_argument(index).is_some_and(|arg| arg.eq_ignore_ascii_case(keyword));
                let keyword_index = match start_index {
                    1.. => (start_index..arg_count - 1).find(is_keyword),
                    _ => (1..=arg_count + start_index).rfind(is_keyword),
                };
                keyword_index.map(|index| index + 1)
            }
        };
        let Some(start_index) = start_index.filter(|&index| index < arg_count) else { return is_exact };
        let (first_index, last_index, step) = match self.pattern {
            KeyPattern::Unknown => return false,
            KeyPattern::Range { last_offset: offset @ 0.., step, .. } => {
                (start_index, start_index + offset, step)
            }
            KeyPattern::Range { last_offset, step, divisor } => {
                (start_index, start_index + (arg_count - start_index) / divisor.max(1) + last_offset, step)
            }
            KeyPattern::Counted { count_offset, first_offset, step } => {
                let Some(key_count) = get_argument(start_index + count_offset).and_then(parse_u64) else {
                    return false;
                };
                let first_index = start_index + first_offset;
                (first_index, first_index + (key_count.min(arg_count as u64) as i64 - 1) * step.max(1), step)
            }
        };
        // ACL must still check the keys of a request that has too few arguments.
        let indexes = (first_index..=last_index.min(arg_count - 1)).step_by(step.max(1) as usize);
        keys.extend(
            indexes.filter(|&index| index > 0).map(|index| (index as usize, to_key_access(self.flags))),
        );
        is_exact && last_index < arg_count
    }

    /// Writes its map for COMMAND INFO.
    pub fn write_description(&self, reply: &mut Reply) {
        reply.begin_map(3 + usize::from(self.notes.is_some()));
        if let Some(notes) = &self.notes {
            reply.write_bulk("notes");
            reply.write_bulk(notes);
        }
        reply.write_bulk("flags");
        write_status_set(reply, to_key_access(self.flags).0);
        reply.write_bulk("begin_search");
        match self.start {
            SearchStart::Unknown => write_step(reply, "unknown", None, &[]),
            SearchStart::Index(index) => write_step(reply, "index", None, &[("index", index)]),
            SearchStart::Keyword { ref keyword, start_index } => {
                write_step(reply, "keyword", Some(keyword), &[("startfrom", start_index)]);
            }
        }
        reply.write_bulk("find_keys");
        match self.pattern {
            KeyPattern::Unknown => write_step(reply, "unknown", None, &[]),
            KeyPattern::Range { last_offset, step, divisor } => {
                write_step(
                    reply,
                    "range",
                    None,
                    &[("lastkey", last_offset), ("keystep", step), ("limit", divisor)],
                );
            }
            KeyPattern::Counted { count_offset, first_offset, step } => {
                let fields = [("keynumidx", count_offset), ("firstkey", first_offset), ("keystep", step)];
                write_step(reply, "keynum", None, &fields);
            }
        }
    }
}

fn write_step(reply: &mut Reply, kind: &str, keyword: Option<&[u8]>, fields: &[(&str, i64)]) {
    reply.begin_map(2);
    ["type", kind, "spec"].into_iter().for_each(|text| reply.write_bulk(text));
    reply.begin_map(fields.len() + usize::from(keyword.is_some()));
    if let Some(keyword) = keyword {
        reply.write_bulk("keyword");
        reply.write_bulk(keyword);
    }
    for &(name, number) in fields {
        reply.write_bulk(name);
        reply.write_int(number);
    }
}

pub(super) unsafe extern "C" fn find_request_keys(
    ctx: Option<&Context>,
    argv: *const &ModuleString,
    argc: c_int,
    key_count: *mut c_int,
) -> *mut c_int {
    // SAFETY: the ABI contract.
    unsafe { find_request_keys_with_flags(ctx, argv, argc, key_count, null_mut()) }
}

/// Returns the indexes, in an array that the module frees, as it does that of the flags.
pub(super) unsafe extern "C" fn find_request_keys_with_flags(
    _: Option<&Context>,
    argv: *const &ModuleString,
    argc: c_int,
    key_count: *mut c_int,
    flags_output: *mut *mut c_int,
) -> *mut c_int {
    // SAFETY: the ABI contract.
    let arguments = unsafe { borrow_slice(argv, argc.try_into().unwrap_or(0)) };
    let request: OwnedArgs = arguments.iter().map(|argument| argument.as_bytes()).collect();
    let (keys, errno) = match with_engine(|engine| engine.find_request_keys(request.as_args())) {
        Some(Ok(keys)) => (keys, 0),
        Some(Err(KeyLookupError::UnknownCommand)) => (Vec::new(), libc::ENOENT),
        Some(Err(KeyLookupError::WrongArity)) => (Vec::new(), libc::EINVAL),
        None => (Vec::new(), libc::ENOTSUP),
    };
    let (indexes, flags): (Vec<_>, Vec<_>) =
        keys.iter().map(|&(index, access)| (index as c_int, to_flags(access))).unzip();
    // SAFETY: the ABI contract.
    unsafe { write_optional(key_count, keys.len() as c_int) };
    set_errno(errno);
    if keys.is_empty() {
        return null_mut();
    }
    if !flags_output.is_null() {
        // SAFETY: the ABI contract.
        unsafe { flags_output.write(allocate_copy(&flags)) };
    }
    allocate_copy(&indexes)
}
