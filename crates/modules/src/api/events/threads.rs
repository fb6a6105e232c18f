//! Thread-safe contexts, the lock for modules' threads, and `Yield`.

use std::cell::{Cell, RefCell};
use std::ptr;

use kvd_engine::{BackgroundScope, Error, ModuleScope};
use kvd_runtime::EngineGuard;
use tokio::runtime::EnterGuard;

use super::blocked_clients::BlockedClient;
use super::scheduler::{RETRY_INTERVAL, can_run_background_work, end_background_scope, get_scheduler};
use crate::prelude::*;

const YIELD_FLAG_CLIENTS: c_int = 1 << 1;

enum LockScope {
    Background(BackgroundScope),
    /// The thread continues a command of the master or the AOF, so it may write on a replica.
    Replicated(ModuleScope),
}

/// The engine, while a module's thread holds its lock. The effects of that interval are one unit.
struct HeldLock {
    engine: EngineGuard<'static>,
    scope: LockScope,
    module: &'static Module,
    /// The commands that the thread calls may spawn tasks.
    _runtime: EnterGuard<'static>,
}

thread_local! {
    static HELD_LOCK: RefCell<Option<HeldLock>> = const { RefCell::new(None) };
    /// How often the thread has taken the lock while it already had the engine.
    static NESTED_LOCK_COUNT: Cell<usize> = const { Cell::new(0) };
    /// The thread has changed a replica's data.
    static HAS_DIVERGED: Cell<bool> = const { Cell::new(false) };
}

pub(super) extern "C" fn get_thread_safe_context(blocked: Option<&BlockedClient>) -> Box<Context> {
    let ctx = Context::new(blocked.map_or(Module::get_placeholder(), |blocked| blocked.module));
    blocked.inspect(|blocked| blocked.bind_thread_context(&ctx));
    Box::new(ctx)
}

pub(super) extern "C" fn get_detached_thread_safe_context(ctx: &Context) -> Box<Context> {
    Box::new(Context::new(ctx.module()))
}

pub(super) extern "C" fn free_thread_safe_context(_ctx: Option<Box<Context>>) {}

/// Keeps `engine` locked for the thread, unless its work must be deferred. Returns whether it has.
fn keep_lock(ctx: Option<&Context>, mut engine: EngineGuard<'static>) -> bool {
    let state = ctx.map(|ctx| ctx.events.get()).unwrap_or_default();
    // It would cause one full sync after another. A client's request is never deferred for that long.
    let is_suspended = HAS_DIVERGED.get() && engine.is_read_only_replica() && state.blocked_client.is_none();
    if is_suspended || !can_run_background_work(&mut engine) {
        return false;
    }
    let _runtime = get_scheduler().runtime.enter();
    let scope = match state.is_replicated {
        true => LockScope::Replicated(engine.begin_module_scope()),
        false => LockScope::Background(engine.begin_background_scope()),
    };
    // SAFETY: the engine is inside its mutex, so it does not move with the guard. The guard is not used until
    // `unlock_context` has cleared the pointer.
    unsafe { set_thread_engine(ptr::from_mut::<Engine>(&mut engine)) };
    let module = ctx.map_or(Module::get_placeholder(), Context::module);
    HELD_LOCK.set(Some(HeldLock { engine, scope, module, _runtime }));
    true
}

pub(super) extern "C" fn lock_context(ctx: Option<&Context>) {
    if with_engine(|_| ()).is_some() {
        return NESTED_LOCK_COUNT.update(|count| count + 1);
    }
    while !keep_lock(ctx, get_scheduler().daemon.engine.blocking_lock()) {
        std::thread::sleep(RETRY_INTERVAL);
    }
}

pub(super) extern "C" fn try_lock_context(ctx: Option<&Context>) -> c_int {
    let is_locked = get_scheduler().daemon.engine.try_lock().is_some_and(|engine| keep_lock(ctx, engine));
    if is_locked { OK } else { fail_with(libc::EBUSY) }
}

/// The context is not used, because some modules have already freed it.
pub(super) extern "C" fn unlock_context(_ctx: *const Context) {
    if NESTED_LOCK_COUNT.get() > 0 {
        return NESTED_LOCK_COUNT.update(|count| count - 1);
    }
    let Some(HeldLock { mut engine, scope, module, _runtime }) = HELD_LOCK.take() else { return };
    // SAFETY: a null pointer gives the thread no access.
    unsafe { set_thread_engine(ptr::null_mut()) };
    match scope {
        LockScope::Replicated(scope) => engine.end_module_scope(scope),
        LockScope::Background(scope) => {
            let has_diverged = end_background_scope(&mut engine, scope, module);
            HAS_DIVERGED.update(|had_diverged| had_diverged || has_diverged);
        }
    }
    drop(engine);
}

pub(super) unsafe extern "C" fn yield_to_server(
    _ctx: *const Context,
    flags: c_int,
    busy_reply: *const c_char,
) {
    // SAFETY: the module passes a C string, or null.
    let text = String::from_utf8_lossy(unsafe { borrow_c_string(busy_reply) });
    let text = if text.is_empty() { "Redis is busy running a module command." } else { &text };
    let busy_error = (flags & YIELD_FLAG_CLIENTS != 0).then(|| Error::from_string(format!("BUSY {text}")));
    let _runtime = tokio::runtime::Handle::try_current().is_err().then(|| get_scheduler().runtime.enter());
    with_engine(|engine| engine.yield_for_module(busy_error));
}
