//! The Redis Modules ABI: loads shared libraries, and gives them the functions that they request by name.
//!
//! All of the ABI's unsafe code is here. The engine and the storage offer safe hooks, and do not depend on this
//! crate.
//!
//! # Safety
//!
//! A module is trusted code. Every function in `api` relies on the **ABI contract**: pointers are valid for their
//! documented use and lifetime, a context is used by one thread at a time, and a module's callbacks have their
//! documented signatures. What the contract does not cover, `access` ensures: no `&mut Engine` is usable while a
//! module's code runs.

#![allow(unsafe_code)]
#![warn(missing_docs)]

mod access;
mod api;
mod context;
mod ffi;
mod format;
mod loader;
mod missing_functions;
mod module;
mod object;
mod reply_buffer;
mod string;

pub use self::api::data_types::persistence::{ModuleDataError, load_module_data, save_aux_records};
pub use self::api::events::{FullSyncRequest, clear_keyspace, post_event, report_loading, start_scheduler};
pub use self::loader::{StartupError, install, load_configured_modules};

/// What most files of API functions need.
mod prelude {
    pub(crate) use std::ffi::{c_char, c_int, c_long, c_longlong, c_ulonglong, c_void};

    pub(crate) use kvd_engine::Engine;

    pub(crate) use crate::access::{lend_engine, run_callback, set_thread_engine, with_engine};
    pub(crate) use crate::api::{Subject, exports};
    pub(crate) use crate::context::{Context, ReplyTarget, create_string};
    pub(crate) use crate::ffi::{
        ERR, OK, borrow_bytes, borrow_c_string, borrow_slice, fail_with, set_errno, to_status, write_optional,
    };
    pub(crate) use crate::module::{Module, find_module, list_modules};
    pub(crate) use crate::object::{free_module_object, into_module_object, take_error_message};
    pub(crate) use crate::reply_buffer::ReplyBuffer;
    pub(crate) use crate::string::{ModuleString, OwnedString};
}
