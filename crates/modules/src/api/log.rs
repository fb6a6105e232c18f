//! Logging, assertions and latency samples.

use std::collections::BTreeSet;
use std::ffi::VaList;

use parking_lot::Mutex;

use crate::format::format_text;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! { "Log" => log_for_context, "_Assert" => fail_assertion, "LatencyAddSample" => add_latency_sample },
    ..Subject::EMPTY
};

/// An unknown `level` counts as `verbose`.
///
/// # Safety
///
/// `level` is a C string, and `format` is a `printf` format for `arguments`.
pub(crate) unsafe fn log_message(
    module: Option<&Module>,
    level: *const c_char,
    format: *const c_char,
    arguments: VaList,
) {
    let name = &module.unwrap_or(Module::get_placeholder()).name;
    // SAFETY: the caller's guarantee. It runs only if the level is enabled.
    let build_text =
        || String::from_utf8_lossy(&unsafe { format_text(format, arguments.clone()) }).into_owned();
    // SAFETY: the caller's guarantee.
    match &*kvd_engine::parse::to_keyword(unsafe { borrow_c_string(level) }) {
        // RedisBloom logs why it cannot load as "error".
        b"warning" | b"error" => tracing::warn!("<{name}> {}", build_text()),
        b"notice" => tracing::info!("<{name}> {}", build_text()),
        b"debug" => tracing::trace!("<{name}> {}", build_text()),
        _ => tracing::debug!("<{name}> {}", build_text()),
    }
}

unsafe extern "C" fn log_for_context(
    ctx: Option<&Context>,
    level: *const c_char,
    format: *const c_char,
    arguments: ...
) {
    // SAFETY: the ABI contract.
    unsafe { log_message(ctx.map(Context::module), level, format, arguments) }
}

/// Ends the process, because a panic cannot leave a C function.
unsafe extern "C" fn fail_assertion(condition: *const c_char, file: *const c_char, line_number: c_int) {
    // SAFETY: the ABI contract.
    let [condition, file] =
        [condition, file].map(|text| String::from_utf8_lossy(unsafe { borrow_c_string(text) }));
    panic!("a module's assertion has failed at {file}:{line_number}: {condition}");
}

unsafe extern "C" fn add_latency_sample(event: *const c_char, millis: c_longlong) {
    /// The latency monitor keeps each name for the life of the process.
    static EVENT_NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    // SAFETY: the ABI contract.
    let event = String::from_utf8_lossy(unsafe { borrow_c_string(event) });
    let mut names = EVENT_NAMES.lock();
    let name = names.get(&*event).copied().unwrap_or_else(|| event.into_owned().leak());
    names.insert(name);
    with_engine(|engine| engine.record_module_latency(name, millis.try_into().unwrap_or(0)));
}
