//! Functions that Valkey has not added to its API yet. Modules link to them in the server's executable, and do not
//! load without them. The root package's `build.rs` exports each name.

use super::call_handlers::ReplyHandlers;
use super::events::promises::{PendingCall, abort_call};
use crate::prelude::*;

/// Appends a reply that is already encoded.
#[unsafe(export_name = "VM_ReplyRaw")]
unsafe extern "C" fn write_encoded_reply(ctx: &Context, bytes: *const c_char, len: usize) -> c_int {
    // SAFETY: the ABI contract.
    let bytes = unsafe { borrow_bytes(bytes, len) };
    super::replies::write_reply(ctx, |reply| {
        if reply.reserve_element(bytes.len()) {
            reply.write_raw(bytes);
        }
    })
}

/// `CallArgv`, with the flag that lets the command block.
#[unsafe(export_name = "moduleCallArgv")]
unsafe extern "C" fn call_with_blocking(
    ctx: &Context,
    argv: *const &ModuleString,
    argc: c_int,
    flags: c_int,
    handlers: *const ReplyHandlers,
    handler_data: *mut c_void,
) -> c_int {
    // SAFETY: the ABI contract.
    unsafe { super::call::call_with_arguments::<true>(ctx, argv, argc, flags, handlers, handler_data) }
}

#[unsafe(export_name = "VM_CallArgvAbort")]
unsafe extern "C" fn abort_blocked_call(call: *const PendingCall) -> c_int {
    // SAFETY: the ABI contract.
    unsafe { abort_call(call) }
}
