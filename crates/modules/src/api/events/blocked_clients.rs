//! The clients that modules block, with or without keys.
//!
//! The engine's wait ends when the client is served, times out or disconnects. The module's handle lasts until the
//! module unblocks it, or, for a wait on keys, until that wait ends.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvd_engine::{BlockError, BlockRequest, ClientId, WaitResult};
use kvd_resp::{OwnedArgs, Protocol};
use parking_lot::Mutex;

use super::scheduler::{compute_deadline, run_in_background, wake_scheduler};
use super::{CallbackKind, ContextState, PrivateData};
use crate::prelude::*;
use crate::string::ArgumentVector;

const BLOCK_UNBLOCK_DELETED: c_int = 1;

type CommandCallback = unsafe extern "C" fn(&Context, *const *mut ModuleString, c_int) -> c_int;
type DisconnectCallback = unsafe extern "C" fn(&Context, &BlockedClient);
pub(crate) type FreeCallback = unsafe extern "C" fn(&Context, PrivateData);

/// Continues a request once its client is unblocked. It runs as that client, writes to [`Engine::reply`], may
/// block the client again, and returns whether the reply is an error. It gets no data after `AbortBlock`.
pub(crate) type Continuation =
    Box<dyn FnOnce(&mut Engine, &BlockedClient, Option<PrivateData>) -> bool + Send>;

/// How a module blocks a client.
#[derive(Default)]
pub(crate) struct BlockOptions {
    pub on_reply: Option<CommandCallback>,
    pub on_timeout: Option<CommandCallback>,
    pub free_data: Option<FreeCallback>,
    pub continuation: Option<Continuation>,
    /// 0 for no timeout.
    pub timeout_ms: i64,
    pub keys: Option<OwnedArgs>,
    pub unblocks_on_delete: bool,
    pub data: PrivateData,
}

/// The module's handle for a blocked client. Any thread may use it.
pub(crate) struct BlockedClient {
    pub module: &'static Module,
    handle: u64,
    db: usize,
    client_number: u64,
    protocol: Protocol,
    /// The command comes from the master or the AOF, which cannot wait for it.
    is_replicated: bool,
    has_keys: bool,
    argv: Vec<OwnedString>,
    /// What thread-safe contexts have replied.
    reply: Arc<Mutex<ReplyBuffer>>,
    state: Mutex<WaitState>,
}

#[derive(Default)]
struct WaitState {
    /// The client has blocked, and the end of the engine's wait has not been handled.
    is_waiting: bool,
    options: BlockOptions,
    on_disconnect: Option<DisconnectCallback>,
    deadline: Option<Instant>,
    is_unblocked: bool,
    is_aborted: bool,
    measurement_start: Option<Instant>,
    background_time: Duration,
    /// The array that the module's command has received.
    command_argv: Option<ArgumentVector>,
}

/// It owns each handle until the module has finished with it.
static BLOCKED_CLIENTS: Mutex<BTreeMap<u64, Arc<BlockedClient>>> = Mutex::new(BTreeMap::new());
static UNBLOCKED_HANDLES: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static DEADLINES: Mutex<BTreeSet<(Instant, u64)>> = Mutex::new(BTreeSet::new());
static LAST_HANDLE: AtomicU64 = AtomicU64::new(0);

fn find_blocked_client(handle: u64) -> Option<Arc<BlockedClient>> {
    BLOCKED_CLIENTS.lock().get(&handle).cloned()
}

pub(super) fn has_blocked_clients(module: &Module) -> bool {
    BLOCKED_CLIENTS.lock().values().any(|blocked| blocked.module.id == module.id)
}

/// Blocks the running client. If that is not possible in a command, the client gets an error, and the module still
/// gets a handle, because few modules check for null.
pub(crate) fn block_client(ctx: &Context, options: BlockOptions) -> *const BlockedClient {
    let blocked = with_engine(|engine| create_blocked_client(engine, ctx, options));
    blocked.unwrap_or(Err(libc::EINVAL)).unwrap_or_else(|errno| {
        set_errno(errno);
        ptr::null()
    })
}

fn create_blocked_client(
    engine: &mut Engine,
    ctx: &Context,
    mut options: BlockOptions,
) -> Result<*const BlockedClient, c_int> {
    let ContextState { callback, is_notification, .. } = ctx.events.get();
    if ctx.client.get() != Some(engine.get_running_client_id()) {
        return Err(libc::EINVAL);
    }
    let handle = LAST_HANDLE.fetch_add(1, Relaxed) + 1;
    let keys = options.keys.take();
    let is_replicated = engine.get_execution_state().is_from_master;
    let error = if options.timeout_ms.checked_add(engine.db().now() as i64).is_none() {
        Some("ERR timeout is out of range")
    } else if callback != CallbackKind::Other {
        Some("ERR Blocking module command called from a Reply callback context")
    } else {
        let no_keys = OwnedArgs::default();
        let request = BlockRequest {
            handle,
            keys: keys.as_ref().unwrap_or(&no_keys).as_args(),
            unblocks_on_delete: options.unblocks_on_delete,
            can_time_out: options.on_timeout.is_some(),
        };
        match engine.block_for_module(request) {
            Ok(()) => None,
            Err(BlockError::Unsupported) if is_notification || !is_replicated => return Err(libc::ENOTSUP),
            Err(_) if is_notification => return Err(libc::EINVAL),
            Err(BlockError::InScript) => Some("ERR Blocking module command called from Lua script"),
            Err(BlockError::InTransaction) => Some("ERR Blocking module command called from transaction"),
            Err(BlockError::Nested | BlockError::Unsupported) => {
                Some("ERR Blocking module command called from a context that cannot block")
            }
            Err(BlockError::CrossSlot) => {
                Some("ERR Blocking on keys outside the command slot is not allowed in cluster mode")
            }
        }
    };
    if let Some(error) = error.filter(|_| !is_replicated) {
        ctx.with_reply(|buffer| {
            buffer.reply.write_error(error);
            buffer.record_error(error.as_bytes(), false);
        });
    }
    let is_waiting = error.is_none();
    // As in Redis, a timeout elapses only once its last millisecond has passed.
    let deadline = (is_waiting && options.timeout_ms != 0).then(|| compute_deadline(options.timeout_ms + 1));
    let protocol = engine.reply().protocol;
    let blocked = Arc::new(BlockedClient {
        module: ctx.module(),
        handle,
        db: ctx.db.get(),
        client_number: ctx.client_number.get(),
        protocol,
        is_replicated,
        has_keys: keys.is_some(),
        // SAFETY: the strings of a context's request are valid while its callback runs.
        argv: ctx.argv().iter().map(|&string| OwnedString::retain(unsafe { &*string })).collect(),
        reply: Arc::new(Mutex::new(ReplyBuffer::new(protocol))),
        state: Mutex::new(WaitState { is_waiting, options, ..WaitState::default() }),
    });
    blocked.set_deadline(deadline);
    ctx.events.update(|state| ContextState { created_wait: NonZeroU64::new(handle), ..state });
    let pointer = Arc::as_ptr(&blocked);
    BLOCKED_CLIENTS.lock().insert(handle, blocked);
    Ok(pointer)
}

/// Keeps `argv` valid until the wait `handle` is released. In Redis it belongs to the client, so modules use it from
/// their threads and callbacks without copying it.
#[cold]
pub(crate) fn keep_command_arguments(handle: NonZeroU64, argv: ArgumentVector) {
    if let Some(blocked) = find_blocked_client(handle.get()) {
        blocked.state.lock().command_argv = Some(argv);
    }
}

impl BlockedClient {
    /// Makes the thread-safe `ctx` reply to this client.
    pub(super) fn bind_thread_context(&self, ctx: &Context) {
        self.bind_context(ctx, CallbackKind::Other);
        ctx.reply.replace(ReplyTarget::Shared(self.reply.clone()));
    }

    /// Gives `ctx` this client's database, and access to the module's data.
    pub(crate) fn bind_context(&self, ctx: &Context, callback: CallbackKind) {
        ctx.db.set(self.db);
        ctx.client_number.set(self.client_number);
        ctx.events.set(ContextState {
            callback,
            blocked_client: Some(NonNull::from_ref(self)),
            data: self.state.lock().options.data,
            is_replicated: self.is_replicated,
            ..ContextState::default()
        });
    }

    fn set_deadline(&self, deadline: Option<Instant>) {
        let old_deadline = std::mem::replace(&mut self.state.lock().deadline, deadline);
        if let Some(old_deadline) = old_deadline {
            DEADLINES.lock().remove(&(old_deadline, self.handle));
        }
        if let Some(deadline) = deadline {
            DEADLINES.lock().insert((deadline, self.handle));
            wake_scheduler();
        }
    }

    /// Records that the engine's wait ends. Returns false if it had already ended.
    fn detach_client(&self) -> bool {
        self.set_deadline(None);
        std::mem::take(&mut self.state.lock().is_waiting)
    }

    /// Returns the client, if it is still blocked.
    fn find_client(&self, engine: &Engine) -> Option<ClientId> {
        engine.find_waiting_client(self.handle)
    }

    /// Calls `callback` with the request, as the running client. Returns its status and its reply.
    fn run_command_callback(
        &self,
        engine: &mut Engine,
        callback: CommandCallback,
        kind: CallbackKind,
    ) -> (c_int, ReplyBuffer) {
        let argv = Vec::from_iter(self.argv.iter().map(OwnedString::as_ptr));
        let client = engine.get_running_client_id();
        run_callback(engine, self.module, |ctx| {
            self.bind_context(ctx, kind);
            ctx.client.set(Some(client));
            ctx.reply.replace(ReplyTarget::Owned(ReplyBuffer::new(self.protocol)));
            // SAFETY: `argv` and its strings outlive the context. A module with a blocked client is loaded.
            let status = unsafe {
                ctx.set_argv(&raw const argv[..]);
                callback(ctx, argv.as_ptr(), argv.len() as c_int)
            };
            match ctx.reply.replace(ReplyTarget::Discarded) {
                ReplyTarget::Owned(buffer) => (status, buffer),
                _ => (status, ReplyBuffer::new(self.protocol)),
            }
        })
    }

    /// Appends `buffer` to the running client's reply, and returns whether it has an error.
    fn send_reply(&self, engine: &mut Engine, mut buffer: ReplyBuffer) -> bool {
        let (mut reply, has_error) = buffer.finish(engine, self.module);
        engine.reply().bytes.append(&mut reply.bytes);
        has_error
    }

    /// Also sends what thread-safe contexts have replied.
    fn complete_wait(&self, engine: &mut Engine, has_error: bool) -> Option<WaitResult> {
        let buffer = std::mem::replace(&mut *self.reply.lock(), ReplyBuffer::new(self.protocol));
        let has_error = self.send_reply(engine, buffer) | has_error;
        self.build_result(has_error)
    }

    fn build_result(&self, has_error: bool) -> Option<WaitResult> {
        self.detach_client();
        Some(WaitResult { has_error, background_nanos: self.state.lock().background_time.as_nanos() as u64 })
    }

    /// Replies to `client` through the timeout callback, or with a null if there is none.
    fn time_out(&self, engine: &mut Engine, client: ClientId) {
        engine.serve_module_wait(client, |engine| {
            let Some(on_timeout) = self.state.lock().options.on_timeout else {
                engine.reply().write_null();
                return self.build_result(false);
            };
            let (_, buffer) = self.run_command_callback(engine, on_timeout, CallbackKind::Timeout);
            let has_error = self.send_reply(engine, buffer);
            self.build_result(has_error)
        });
    }

    /// Serves the client, if it is still blocked, because the module has unblocked it.
    fn reply_after_unblock(&self, engine: &mut Engine) {
        let mut state = self.state.lock();
        let is_aborted = state.is_aborted;
        let on_reply = state.options.on_reply.filter(|_| !is_aborted);
        let (continuation, data) = (state.options.continuation.take(), state.options.data);
        drop(state);
        match self.find_client(engine) {
            Some(client) if self.has_keys => self.time_out(engine, client),
            Some(client) => engine.serve_module_wait(client, |engine| {
                let mut has_error = false;
                if let Some(continuation) = continuation {
                    has_error = continuation(engine, self, (!is_aborted).then_some(data));
                } else if let Some(on_reply) = on_reply {
                    let (_, buffer) = self.run_command_callback(engine, on_reply, CallbackKind::Reply);
                    has_error = self.send_reply(engine, buffer);
                }
                self.complete_wait(engine, has_error)
            }),
            None => {
                // The callback may do the write that the master has replicated.
                if let Some(on_reply) = on_reply.filter(|_| self.is_replicated && !self.has_keys) {
                    self.run_command_callback(engine, on_reply, CallbackKind::Reply);
                }
            }
        }
    }

    /// Frees the module's data and its handle.
    fn release(&self, engine: &mut Engine, is_disconnected: bool) {
        self.detach_client();
        let BlockOptions { free_data, data, .. } = self.state.lock().options;
        if let Some(free_data) = free_data.filter(|_| !data.0.is_null()) {
            run_callback(engine, self.module, |ctx| {
                self.bind_context(ctx, CallbackKind::Other);
                ctx.events.update(|state| ContextState { is_disconnected, ..state });
                // SAFETY: a module with a blocked client is loaded, and each handle is released once.
                unsafe { free_data(ctx, data) }
            });
        }
        BLOCKED_CLIENTS.lock().remove(&self.handle);
    }

    /// A wait on keys needs no `UnblockClient`, but the module may have called it.
    fn release_if_on_keys(&self, engine: &mut Engine, is_disconnected: bool) {
        if self.has_keys && !std::mem::replace(&mut self.state.lock().is_unblocked, true) {
            self.release(engine, is_disconnected);
        }
    }
}

pub(super) fn has_unblocked_clients() -> bool {
    !UNBLOCKED_HANDLES.lock().is_empty()
}

/// Serves the clients that modules have unblocked. A reply callback may write, so it waits for `can_write`.
pub(super) fn finish_unblocked_clients(engine: &mut Engine, can_write: bool) {
    let handles = std::mem::take(&mut *UNBLOCKED_HANDLES.lock());
    for blocked in handles.into_iter().filter_map(find_blocked_client) {
        let is_connected = blocked.find_client(engine).is_some();
        let has_reply_callback = blocked.state.lock().options.on_reply.is_some();
        if !can_write && has_reply_callback && (is_connected || blocked.is_replicated) {
            UNBLOCKED_HANDLES.lock().push(blocked.handle);
            continue;
        }
        let finish = |engine: &mut Engine| {
            blocked.reply_after_unblock(engine);
            blocked.release(engine, !is_connected);
        };
        if blocked.is_replicated {
            let scope = engine.begin_module_scope();
            finish(engine);
            engine.end_module_scope(scope);
        } else {
            run_in_background(engine, blocked.module, finish);
        }
    }
}

pub(super) fn find_next_deadline() -> Option<Instant> {
    DEADLINES.lock().first().map(|&(deadline, _)| deadline)
}

/// Times out the clients whose deadline has passed at `now`.
pub(super) fn expire_waits(engine: &mut Engine, now: Instant) {
    while find_next_deadline().is_some_and(|deadline| deadline <= now) {
        let first_deadline = DEADLINES.lock().pop_first();
        let Some(blocked) = first_deadline.and_then(|(_, handle)| find_blocked_client(handle)) else {
            continue;
        };
        let is_unblocked = blocked.state.lock().is_unblocked;
        if let Some(client) = blocked.find_client(engine).filter(|_| !is_unblocked) {
            run_in_background(engine, blocked.module, |engine| {
                blocked.time_out(engine, client);
                blocked.release_if_on_keys(engine, true);
            });
        }
    }
}

pub(super) fn schedule_timeout(handle: u64) {
    find_blocked_client(handle).inspect(|blocked| blocked.set_deadline(Some(Instant::now())));
}

pub(super) fn handle_ready_key(engine: &mut Engine, handle: u64, key: &[u8]) {
    let Some(blocked) = find_blocked_client(handle) else { return };
    let on_reply = Some(blocked.state.lock())
        .filter(|state| !state.is_unblocked)
        .and_then(|state| state.options.on_reply);
    let Some((on_reply, client)) = on_reply.zip(blocked.find_client(engine)) else { return };
    let key = OwnedString::new(key);
    engine.serve_module_wait(client, |engine| {
        let (status, buffer) =
            blocked.run_command_callback(engine, on_reply, CallbackKind::ReadyKey(key.as_ptr()));
        let has_error = blocked.send_reply(engine, buffer);
        let result = (status == OK).then(|| blocked.complete_wait(engine, has_error)).flatten();
        result.inspect(|_| blocked.release_if_on_keys(engine, false))
    });
}

pub(super) fn handle_wait_end(engine: &mut Engine, handle: u64) {
    let Some(blocked) = find_blocked_client(handle).filter(|blocked| blocked.detach_client()) else {
        return;
    };
    let on_disconnect = blocked.state.lock().on_disconnect.take();
    run_in_background(engine, blocked.module, |engine| {
        if let Some(on_disconnect) = on_disconnect {
            run_callback(engine, blocked.module, |ctx| {
                blocked.bind_context(ctx, CallbackKind::Other);
                // SAFETY: a module with a blocked client is loaded.
                unsafe { on_disconnect(ctx, &blocked) }
            });
        }
        blocked.release_if_on_keys(engine, true);
    });
}

pub(super) extern "C" fn block(
    ctx: &Context,
    on_reply: Option<CommandCallback>,
    on_timeout: Option<CommandCallback>,
    free_data: Option<FreeCallback>,
    timeout_ms: i64,
) -> *const BlockedClient {
    block_client(ctx, BlockOptions { on_reply, on_timeout, free_data, timeout_ms, ..BlockOptions::default() })
}

pub(super) unsafe extern "C" fn block_on_keys_with_flags(
    ctx: &Context,
    on_reply: Option<CommandCallback>,
    on_timeout: Option<CommandCallback>,
    free_data: Option<FreeCallback>,
    timeout_ms: i64,
    keys: *const &ModuleString,
    key_count: c_int,
    data: PrivateData,
    flags: c_int,
) -> *const BlockedClient {
    // SAFETY: the module passes `key_count` strings, or null.
    let get_key = |index| unsafe { *keys.add(index) }.as_bytes();
    let keys = (!keys.is_null()).then(|| (0..key_count.max(0) as usize).map(get_key).collect());
    let unblocks_on_delete = flags & BLOCK_UNBLOCK_DELETED != 0;
    let options = BlockOptions {
        on_reply,
        on_timeout,
        free_data,
        continuation: None,
        timeout_ms,
        keys,
        unblocks_on_delete,
        data,
    };
    block_client(ctx, options)
}

pub(super) unsafe extern "C" fn block_on_keys(
    ctx: &Context,
    on_reply: Option<CommandCallback>,
    on_timeout: Option<CommandCallback>,
    free_data: Option<FreeCallback>,
    timeout_ms: i64,
    keys: *const &ModuleString,
    key_count: c_int,
    data: PrivateData,
) -> *const BlockedClient {
    // SAFETY: the arguments are the module's.
    unsafe {
        block_on_keys_with_flags(ctx, on_reply, on_timeout, free_data, timeout_ms, keys, key_count, data, 0)
    }
}

/// The handle is a raw pointer, because the scheduler may free it before this returns.
pub(super) unsafe extern "C" fn unblock(blocked: *const BlockedClient, data: PrivateData) -> c_int {
    // SAFETY: the handle is valid until it is queued.
    let Some(blocked) = (unsafe { blocked.as_ref() }) else { return fail_with(libc::EINVAL) };
    let mut state = blocked.state.lock();
    if blocked.has_keys && state.is_waiting && state.options.on_timeout.is_none() {
        return fail_with(libc::ENOTSUP);
    }
    if !std::mem::replace(&mut state.is_unblocked, true) {
        if !blocked.has_keys {
            state.options.data = data;
        }
        drop(state);
        let handle = blocked.handle;
        UNBLOCKED_HANDLES.lock().push(handle);
        wake_scheduler();
    }
    OK
}

pub(super) unsafe extern "C" fn abort_block(blocked: *const BlockedClient) -> c_int {
    // SAFETY: the handle is valid until `unblock` queues it.
    unsafe {
        if let Some(mut state) = blocked.as_ref().map(|blocked| blocked.state.lock()) {
            state.is_aborted = true;
            state.on_disconnect = None;
        }
        unblock(blocked, PrivateData::default())
    }
}

pub(super) extern "C" fn set_disconnect_callback(
    blocked: &BlockedClient,
    callback: Option<DisconnectCallback>,
) {
    blocked.state.lock().on_disconnect = callback;
}

pub(super) extern "C" fn get_private_data(blocked: &BlockedClient) -> PrivateData {
    blocked.state.lock().options.data
}

pub(super) extern "C" fn set_private_data(blocked: &BlockedClient, data: PrivateData) {
    blocked.state.lock().options.data = data;
}

pub(super) extern "C" fn start_measurement(blocked: &BlockedClient) -> c_int {
    blocked.state.lock().measurement_start = Some(Instant::now());
    OK
}

pub(super) extern "C" fn end_measurement(blocked: &BlockedClient) -> c_int {
    let mut state = blocked.state.lock();
    let Some(started_at) = state.measurement_start else { return ERR };
    state.background_time += started_at.elapsed();
    OK
}

pub(super) extern "C" fn signal_key_as_ready(ctx: &Context, key: &ModuleString) {
    with_engine(|engine| engine.signal_key_for_modules(ctx.db.get(), key.as_bytes()));
}
