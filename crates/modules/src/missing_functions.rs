//! Reports the functions of a module's header that kvd does not know.
//!
//! Their pointers stay null, because that is how a module detects an older server. A module that calls one without
//! that test crashes, so a signal handler then prints the names.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// Null, or a leaked text.
static CRASH_MESSAGE: AtomicPtr<String> = AtomicPtr::new(std::ptr::null_mut());
static PREVIOUS_ACTION: OnceLock<SigAction> = OnceLock::new();

fn get_crash_message() -> &'static str {
    // SAFETY: the pointer is null, or its text is never changed or freed.
    unsafe { CRASH_MESSAGE.load(Ordering::Acquire).as_ref() }.map_or("", String::as_str)
}

/// A module requests every function of its header, whether it calls it or not. Call it under the engine's lock.
pub(crate) fn report_missing_functions(module_name: &str, names: &[String]) {
    if names.is_empty() {
        return;
    }
    let names = names.join(", ");
    tracing::warn!(
        "the header of the module {module_name} declares functions that kvd lacks, which the module must not call: {names}"
    );
    let line = format!(
        "kvd has crashed on a null pointer. The module {module_name} may have called a function that kvd lacks: {names}\n"
    );
    if !get_crash_message().contains(&line) {
        let message = Box::new(get_crash_message().to_owned() + &line);
        CRASH_MESSAGE.store(Box::into_raw(message), Ordering::Release);
    }
    PREVIOUS_ACTION.get_or_init(|| {
        let action =
            SigAction::new(SigHandler::SigAction(handle_fault), SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler is async-signal-safe.
        unsafe { sigaction(Signal::SIGSEGV, &action) }.expect("SIGSEGV can have a handler")
    });
}

/// It writes to standard error, because the log needs locks. When it returns, the fault repeats under the previous
/// action.
extern "C" fn handle_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let message = get_crash_message();
    // SAFETY: the kernel passes a valid `info`, and these system calls are async-signal-safe.
    unsafe {
        if (*info).si_addr().is_null() {
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        }
        match PREVIOUS_ACTION.get() {
            Some(action) => _ = sigaction(Signal::SIGSEGV, action),
            None => _ = libc::signal(signal, libc::SIG_DFL),
        }
    }
}
