//! The functions that modules call, in one file for each subject.

pub(crate) mod call;
mod call_handlers;
pub(crate) mod call_reply;
mod clients;
mod cluster;
pub(crate) mod commands;
pub(crate) mod config;
pub(crate) mod data_types;
pub(crate) mod defrag;
mod dictionary;
pub(crate) mod environment;
pub(crate) mod events;
pub(crate) mod filters;
pub(crate) mod info;
pub(crate) mod keys;
mod linked_symbols;
pub(crate) mod log;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod long_double;
pub(crate) mod memory;
mod rdb_files;
mod replies;
mod server_info;
pub(crate) mod shared_functions;
mod strings;
mod unsupported;
pub(crate) mod users;

use std::cell::RefCell;

use crate::prelude::*;

#[rustfmt::skip]
pub(crate) const SUBJECTS: &[Subject] = &[
    call::SUBJECT,
    call_reply::SUBJECT,
    clients::SUBJECT,
    cluster::SUBJECT,
    commands::SUBJECT,
    config::SUBJECT,
    data_types::SUBJECT,
    data_types::DIGEST_SUBJECT,
    data_types::IO_SUBJECT,
    data_types::KEY_CONTEXT_SUBJECT,
    defrag::SUBJECT,
    dictionary::SUBJECT,
    environment::SUBJECT,
    events::SUBJECT,
    filters::SUBJECT,
    info::SUBJECT,
    keys::SUBJECT,
    keys::hashes::SUBJECT,
    keys::lists::SUBJECT,
    keys::scan::SUBJECT,
    keys::sorted_sets::SUBJECT,
    keys::streams::SUBJECT,
    keys::strings::SUBJECT,
    log::SUBJECT,
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    long_double::SUBJECT,
    memory::SUBJECT,
    rdb_files::SUBJECT,
    replies::SUBJECT,
    server_info::SUBJECT,
    shared_functions::SUBJECT,
    strings::SUBJECT,
    unsupported::SUBJECT,
    users::SUBJECT,
];

/// In the order in which a library's entry points are looked up.
pub(crate) const PREFIXES: [&str; 2] = ["ValkeyModule_", "RedisModule_"];

type Hook<R> = fn(&mut Engine, &'static Module) -> R;

/// A group of API functions, with its part in loading and unloading a module.
pub(crate) struct Subject {
    /// A name without a prefix is served under both.
    pub exports: &'static [(&'static str, *const c_void)],
    /// Called after `OnLoad` has succeeded. An error fails the load.
    pub check_loaded: Hook<Result<(), String>>,
    /// Called once the module is listed.
    pub on_loaded: Hook<()>,
    /// An error prevents the unload.
    pub check_unload: Hook<Result<(), String>>,
    /// Must forget the module's callbacks. It is also called after a failed load.
    pub on_unload: Hook<()>,
}

impl Subject {
    pub const EMPTY: Self = Self {
        exports: &[],
        check_loaded: |_, _| Ok(()),
        on_loaded: |_, _| (),
        check_unload: |_, _| Ok(()),
        on_unload: |_, _| (),
    };
}

/// Builds [`Subject::exports`] from `"Name" => function` pairs.
macro_rules! exports {
    ($($name:expr => $function:expr),* $(,)?) => { &[$(($name, $function as *const std::ffi::c_void)),*] };
}
pub(crate) use exports;

thread_local! {
    static MISSING_NAMES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Returns the names that this thread has requested in vain since the last call.
pub(crate) fn take_missing_names() -> Vec<String> {
    let mut names = MISSING_NAMES.take();
    names.sort_unstable();
    names.dedup();
    names
}

fn find_export(name: &str) -> Option<*const c_void> {
    SUBJECTS.iter().flat_map(|subject| subject.exports).find(|export| export.0 == name).map(|export| export.1)
}

/// Stores the function called `name` in `function`. For an unknown name that stays null, which modules test for.
pub(crate) unsafe extern "C" fn get_api(name: *const c_char, function: *mut *const c_void) -> c_int {
    // SAFETY: the ABI contract.
    let name = String::from_utf8_lossy(unsafe { borrow_c_string(name) });
    let Some(short_name) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) else { return ERR };
    let Some(address) = find_export(&name).or_else(|| find_export(short_name)) else {
        MISSING_NAMES.with_borrow_mut(|names| names.push(short_name.into()));
        return ERR;
    };
    // SAFETY: the ABI contract.
    unsafe { write_optional(function, address) };
    OK
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_name_is_exported_twice() {
        let mut names = std::collections::BTreeSet::new();
        for (name, _) in super::SUBJECTS.iter().flat_map(|subject| subject.exports) {
            assert!(names.insert(name), "{name} is exported twice");
        }
    }
}
