//! Calls commands, and replicates a module's effects.

use std::sync::atomic::Ordering::Relaxed;

use kvd_engine::{CallErrorKind, CallOptions, CallOutcome, CallUser, Error};
use kvd_resp::{Args, OwnedArgs, Protocol};

use super::call_handlers::ReplyHandlers;
use super::call_reply::CallReply;
use super::events::PrivateData;
use super::events::promises::PendingCall;
use crate::format::{FormatFlags, parse_format};
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "Call" => call_with_format,
        "CallArgv" => call_with_arguments::<false>,
        "Replicate" => replicate_with_format,
        "ReplicateVerbatim" => replicate_request,
    },
    ..Subject::EMPTY
};

/// The module option with which `Replicate` accepts any command name.
const SKIPS_COMMAND_VALIDATION: c_int = 1 << 4;

/// The `errno` of a call that has not run, and its error reply.
type Rejection = (c_int, Error);

fn to_errno(kind: CallErrorKind) -> c_int {
    match kind {
        CallErrorKind::UnknownCommand => libc::ENOENT,
        CallErrorKind::WrongArity => libc::EINVAL,
        CallErrorKind::NoUser => libc::ENOTSUP,
        CallErrorKind::PermissionDenied => libc::EACCES,
        CallErrorKind::WriteForbidden => libc::ENOSPC,
        CallErrorKind::ScriptMode => libc::ESPIPE,
        CallErrorKind::SlotNotServed => libc::EPERM,
        CallErrorKind::ClusterDown => libc::ENETDOWN,
        CallErrorKind::ClusterReadOnly => libc::EROFS,
    }
}

/// `A` and `R` are ignored, because the AOF and the replicas share one stream.
fn build_options(ctx: &Context, flags: FormatFlags) -> CallOptions {
    let user = match &*ctx.user.borrow() {
        _ if !flags.has(b'C') => CallUser::Unrestricted,
        Some((key, _)) => CallUser::Explicit(key.clone()),
        None => CallUser::Caller,
    };
    let is_resp3 = flags.has(b'3') || (flags.has(b'0') && ctx.get_protocol() == Protocol::Resp3);
    CallOptions {
        caller: ctx.client.get(),
        db: ctx.db.get(),
        protocol: if is_resp3 { Protocol::Resp3 } else { Protocol::Resp2 },
        user,
        is_replicated: flags.has(b'!'),
        is_script_mode: flags.has(b'S'),
        forbids_writes: flags.has(b'W'),
        checks_memory: flags.has(b'M'),
        is_dry_run: flags.has(b'D'),
        allows_blocking: flags.has(b'K'),
    }
}

/// Runs `operation` in a scope, in case the callback that calls it has none.
fn with_scope<R>(operation: impl FnOnce(&mut Engine) -> R) -> Option<R> {
    with_engine(|engine| {
        let scope = engine.begin_module_scope();
        let result = operation(engine);
        engine.end_module_scope(scope);
        result
    })
}

fn run_call(ctx: &Context, request: Args, flags: FormatFlags) -> Result<CallOutcome, Rejection> {
    let options = build_options(ctx, flags);
    ctx.module().call_depth.fetch_add(1, Relaxed);
    let result = with_scope(|engine| engine.call_for_module(request, &options));
    ctx.module().call_depth.fetch_sub(1, Relaxed);
    let no_access_error = Error::new("ERR a module cannot call commands from this thread or callback");
    result.ok_or((libc::ENOTSUP, no_access_error))?.map_err(|error| (to_errno(error.kind), error.error))
}

/// Returns the reply, if there is one, and the value for `errno`.
fn run_call_for_reply(ctx: &Context, request: Args, flags: FormatFlags) -> (Option<Box<CallReply>>, c_int) {
    match run_call(ctx, request, flags) {
        Ok(CallOutcome::Replied(bytes)) => (Some(CallReply::parse(ctx, bytes, flags.has(b'X'))), 0),
        Ok(CallOutcome::Checked) => (None, 0),
        Ok(CallOutcome::Blocked(client, flow)) => {
            (Some(CallReply::from_promise(ctx, PendingCall::start(ctx, client, flow, flags.has(b'X')))), 0)
        }
        Err((errno, error)) => (Some(CallReply::from_rejection(ctx, &error)), errno),
    }
}

fn returns_errors_as_replies(flags: FormatFlags) -> bool {
    flags.has(b'E') || flags.has(b'D')
}

unsafe extern "C" fn call_with_format(
    ctx: &Context,
    name: *const c_char,
    format: *const c_char,
    mut arguments: ...
) -> *mut CallReply {
    // SAFETY: the ABI contract.
    let Some((request, flags)) = (unsafe { parse_format(borrow_c_string(name), format, &mut arguments) })
    else {
        set_errno(libc::EBADF);
        return std::ptr::null_mut();
    };
    let (reply, errno) = run_call_for_reply(ctx, request.as_args(), flags);
    let reply = reply.filter(|_| errno == 0 || returns_errors_as_replies(flags));
    let reply = reply.map_or(std::ptr::null_mut(), |reply| reply.give_to_module(ctx));
    drop(request);
    set_errno(errno);
    reply
}

pub(super) unsafe extern "C" fn call_with_arguments<const CAN_BLOCK: bool>(
    ctx: &Context,
    argv: *const &ModuleString,
    argc: c_int,
    flags: c_int,
    handlers: *const ReplyHandlers,
    handler_data: *mut c_void,
) -> c_int {
    let flags = FormatFlags(flags);
    // SAFETY: the ABI contract.
    let (arguments, handlers) =
        unsafe { (borrow_slice(argv, argc.try_into().unwrap_or(0)), ReplyHandlers::borrow(handlers)) };
    let byte_len: usize = arguments.iter().map(|argument| argument.as_bytes().len()).sum();
    let is_valid = !arguments.is_empty()
        && byte_len <= OwnedArgs::MAX_BYTES
        && !flags.has_unknown_bits()
        && (CAN_BLOCK || !flags.has(b'K'));
    let Some(handlers) = handlers.filter(|_| is_valid) else { return fail_with(libc::EBADF) };
    let request: OwnedArgs = arguments.iter().map(|argument| argument.as_bytes()).collect();
    let (reply, errno) = run_call_for_reply(ctx, request.as_args(), flags);
    if let Some(call) = reply.as_ref().and_then(|reply| reply.promise.as_ref()) {
        // SAFETY: the ABI contract.
        unsafe { call.set_reply_handlers(ctx, handlers, PrivateData(handler_data)) };
    } else if let Some(reply) = reply {
        let is_visible = errno == 0 || returns_errors_as_replies(flags);
        set_errno(errno);
        // SAFETY: the ABI contract.
        unsafe { handlers.deliver_reply(ctx, is_visible.then_some(&reply), handler_data) };
    }
    set_errno(errno);
    to_status(errno == 0 || returns_errors_as_replies(flags))
}

/// It also replicates while writes are paused: the data has already changed.
unsafe extern "C" fn replicate_with_format(
    ctx: &Context,
    name: *const c_char,
    format: *const c_char,
    mut arguments: ...
) -> c_int {
    // SAFETY: the ABI contract.
    let name = unsafe { borrow_c_string(name) };
    // SAFETY: the ABI contract.
    let Some((request, _)) = (unsafe { parse_format(name, format, &mut arguments) }) else { return ERR };
    let replicate = |engine: &mut Engine| {
        let is_valid = ctx.module().has_option(SKIPS_COMMAND_VALIDATION) || engine.has_command(name);
        is_valid.then(|| engine.replicate_for_module(ctx.db.get(), request.as_args().iter()))
    };
    to_status(with_scope(replicate).flatten().is_some())
}

extern "C" fn replicate_request(ctx: &Context) -> c_int {
    // SAFETY: the strings of `argv` outlive the context's use.
    let request = ctx.argv().iter().map(|&argument| unsafe { &*argument }.as_bytes());
    to_status(
        request.len() > 0
            && with_engine(|engine| engine.replicate_for_module(ctx.db.get(), request)).is_some(),
    )
}
