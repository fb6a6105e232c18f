//! Calls that block, such as BLPOP with the `K` flag. The module gets their reply through a callback.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvd_engine::{ClientId, DEMOTION_REPLY, Flow, Task};
use kvd_resp::Reply;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::PrivateData;
use super::scheduler::{RETRY_INTERVAL, can_run_background_work, get_scheduler, run_in_background};
use crate::api::call_handlers::ReplyHandlers;
use crate::api::call_reply::CallReply;
use crate::prelude::*;

type UnblockCallback = unsafe extern "C" fn(&Context, *mut CallReply, PrivateData);

/// What receives the reply of a call.
enum Receiver {
    /// It owns the reply.
    Callback(UnblockCallback),
    Handlers(Box<ReplyHandlers>),
}

/// A call that has blocked an internal client.
pub(crate) struct PendingCall {
    module: &'static Module,
    client: ClientId,
    db: usize,
    has_exact_types: bool,
    receiver: Mutex<(Option<Receiver>, PrivateData)>,
    /// The task that waits for its timeout, or for its reply.
    task: Mutex<Option<AbortHandle>>,
}

static PENDING_CALLS: Mutex<BTreeMap<ClientId, Arc<PendingCall>>> = Mutex::new(BTreeMap::new());

impl PendingCall {
    /// Registers the call of `ctx` that has blocked `client` with `flow`.
    pub fn start(ctx: &Context, client: ClientId, flow: Flow, has_exact_types: bool) -> Arc<Self> {
        let call = Arc::new(Self {
            module: ctx.module(),
            client,
            db: ctx.db.get(),
            has_exact_types,
            receiver: Mutex::default(),
            task: Mutex::default(),
        });
        let reply_task = match flow {
            Flow::Await { task, .. } => Some(task),
            Flow::Wait(Some(deadline)) => with_engine(|engine| create_timeout_task(engine, client, deadline)),
            _ => None,
        };
        let spawn_task =
            |task| get_scheduler().runtime.spawn(call.clone().wait_for_reply(task)).abort_handle();
        *call.task.lock() = reply_task.map(spawn_task);
        PENDING_CALLS.lock().insert(client, call.clone());
        call
    }

    /// Makes `handlers` receive the reply, and tells them that the call has blocked.
    ///
    /// # Safety
    ///
    /// The callbacks accept `data`.
    pub(in crate::api) unsafe fn set_reply_handlers(
        self: &Arc<Self>,
        ctx: &Context,
        handlers: ReplyHandlers,
        data: PrivateData,
    ) {
        *self.receiver.lock() = (Some(Receiver::Handlers(Box::new(handlers))), data);
        // SAFETY: the caller's guarantee. The handle is valid until the call ends.
        handlers.on_blocked.inspect(|handler| unsafe { handler(data.0, ctx, Arc::as_ptr(self).cast()) });
    }

    async fn wait_for_reply(self: Arc<Self>, task: Task<Reply>) {
        let reply = task.await;
        loop {
            let mut engine = get_scheduler().daemon.engine.lock().await;
            if can_run_background_work(&mut engine) {
                return self.end_with_reply(&mut engine, reply.bytes);
            }
            drop(engine);
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Removes the call from those that are pending. Returns `None` if it has already ended.
    fn unregister(&self) -> Option<Arc<Self>> {
        let mut calls = PENDING_CALLS.lock();
        calls.get(&self.client).filter(|call| std::ptr::eq(self, call.as_ref()))?;
        self.task.lock().take().inspect(AbortHandle::abort);
        calls.remove(&self.client)
    }

    /// Ends the engine's wait, and delivers `reply` instead of the command's.
    fn end_with_reply(&self, engine: &mut Engine, reply: Vec<u8>) {
        if self.unregister().is_some() {
            engine.cancel_blocked_call(self.client);
            run_in_background(engine, self.module, |engine| self.deliver_reply(engine, reply));
        }
    }

    fn deliver_reply(&self, engine: &mut Engine, reply: Vec<u8>) {
        let (Some(receiver), data) = std::mem::take(&mut *self.receiver.lock()) else { return };
        run_callback(engine, self.module, |ctx| {
            ctx.db.set(self.db);
            let reply = CallReply::parse(ctx, reply, self.has_exact_types);
            // SAFETY: a module with a pending call is loaded, and it has passed `data` for this receiver.
            unsafe {
                match receiver {
                    Receiver::Callback(callback) => callback(ctx, Box::into_raw(reply), data),
                    Receiver::Handlers(handlers) => handlers.deliver_reply(ctx, Some(&reply), data.0),
                }
            }
        });
    }

    /// Returns the module's data, or `None` if the call has already ended.
    fn abort(call: &Self) -> Option<PrivateData> {
        let call =
            with_engine(|engine| call.unregister().inspect(|call| engine.cancel_blocked_call(call.client)))??;
        Some(std::mem::take(&mut *call.receiver.lock()).1)
    }
}

/// Returns a task that produces the timeout reply of `client` at `deadline`, in Unix milliseconds.
fn create_timeout_task(engine: &Engine, client: ClientId, deadline: u64) -> Task<Reply> {
    let timeout = Duration::from_millis(deadline.saturating_sub(engine.db().now()));
    let mut reply = Reply::new(engine.get_client_protocol(client));
    reply.write_null_array();
    Box::pin(async move {
        tokio::time::sleep(timeout).await;
        reply
    })
}

pub(super) fn has_pending_calls(module: &Module) -> bool {
    PENDING_CALLS.lock().values().any(|call| call.module.id == module.id)
}

/// Delivers the `reply` with which the engine has served `client`.
pub(super) fn complete_call(engine: &mut Engine, client: ClientId, reply: Vec<u8>) {
    let call = PENDING_CALLS.lock().get(&client).cloned();
    if let Some(call) = call.and_then(|call| call.unregister()) {
        call.deliver_reply(engine, reply);
    }
}

/// Call it after a demotion.
pub(super) fn fail_pending_calls(engine: &mut Engine) {
    let calls = Vec::from_iter(PENDING_CALLS.lock().values().cloned());
    calls.iter().for_each(|call| call.end_with_reply(engine, DEMOTION_REPLY.into()));
}

pub(super) extern "C" fn set_unblock_handler(
    reply: &CallReply,
    callback: Option<UnblockCallback>,
    data: PrivateData,
) {
    if let Some(call) = &reply.promise {
        *call.receiver.lock() = (callback.map(Receiver::Callback), data);
    }
}

pub(super) unsafe extern "C" fn abort_promise(reply: &CallReply, data_output: *mut PrivateData) -> c_int {
    let data = reply.promise.as_deref().and_then(PendingCall::abort);
    // SAFETY: the ABI contract.
    to_status(data.map(|data| unsafe { write_optional(data_output, data) }).is_some())
}

/// The handle is a raw pointer, because this frees it.
pub(crate) unsafe extern "C" fn abort_call(call: *const PendingCall) -> c_int {
    if call.is_null() {
        return ERR;
    }
    // SAFETY: by the ABI contract the call is pending, so `PENDING_CALLS` has a reference to it.
    let call = unsafe {
        Arc::increment_strong_count(call);
        Arc::from_raw(call)
    };
    to_status(PendingCall::abort(&call).is_some())
}
