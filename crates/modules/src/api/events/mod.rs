//! What modules do outside their own commands: timers, threads, blocked clients and event subscriptions.

pub(crate) mod blocked_clients;
mod event_loop;
mod keyspace_events;
mod loading;
pub(crate) mod promises;
mod reply_buffers;
mod scheduler;
mod server_events;
mod threads;
mod timers;

use std::num::NonZeroU64;
use std::ptr::{self, NonNull};

use kvd_engine::{ClientId, CommandResult, EventInterest, KeyNotification, ModuleEventHandler, ServerEvent};

use self::blocked_clients::BlockedClient;
pub use self::loading::{clear_keyspace, report_loading};
pub(crate) use self::scheduler::wake_scheduler;
pub use self::scheduler::{FullSyncRequest, start_scheduler};
pub use self::server_events::post_event;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "AbortBlock" => blocked_clients::abort_block,
        "BlockClient" => blocked_clients::block,
        "BlockClientGetPrivateData" => blocked_clients::get_private_data,
        "BlockClientOnKeys" => blocked_clients::block_on_keys,
        "BlockClientOnKeysWithFlags" => blocked_clients::block_on_keys_with_flags,
        "BlockClientSetPrivateData" => blocked_clients::set_private_data,
        "BlockedClientMeasureTimeEnd" => blocked_clients::end_measurement,
        "BlockedClientMeasureTimeStart" => blocked_clients::start_measurement,
        "SetDisconnectCallback" => blocked_clients::set_disconnect_callback,
        "SignalKeyAsReady" => blocked_clients::signal_key_as_ready,
        "UnblockClient" => blocked_clients::unblock,
        "BlockedClientDisconnected" => is_client_disconnected,
        "GetBlockedClientHandle" => get_blocked_client,
        "GetBlockedClientPrivateData" => get_private_data,
        "GetBlockedClientReadyKey" => get_ready_key,
        "IsBlockedReplyRequest" => is_reply_callback,
        "IsBlockedTimeoutRequest" => is_timeout_callback,
        "EventLoopAdd" => event_loop::add_descriptor,
        "EventLoopAddOneShot" => event_loop::add_one_shot,
        "EventLoopDel" => event_loop::delete_descriptor,
        "AddPostNotificationJob" => keyspace_events::add_post_notification_job,
        "GetNotifyKeyspaceEvents" => keyspace_events::get_configured_classes,
        "NotifyKeyspaceEvent" => keyspace_events::notify,
        "NotifyKeyspaceEventWithSubkeys" => keyspace_events::notify_with_subkeys,
        "SubscribeToKeyspaceEventsWithSubkeys" => keyspace_events::subscribe_with_subkeys,
        "UnsubscribeFromKeyspaceEventsWithSubkeys" => keyspace_events::unsubscribe_with_subkeys,
        "RedisModule_GetKeyspaceNotificationFlagsAll" => keyspace_events::get_redis_flags,
        "ValkeyModule_GetKeyspaceNotificationFlagsAll" => keyspace_events::get_valkey_flags,
        "RedisModule_SubscribeToKeyspaceEvents" => keyspace_events::subscribe,
        "ValkeyModule_SubscribeToKeyspaceEvents" => keyspace_events::subscribe_for_valkey,
        "UnsubscribeFromKeyspaceEvents" => keyspace_events::unsubscribe,
        "IsSubEventSupported" => server_events::is_subevent_supported,
        "RedisModule_SubscribeToServerEvent" => server_events::subscribe_for_redis,
        "ValkeyModule_SubscribeToServerEvent" => server_events::subscribe,
        "CallArgvAbort" => promises::abort_call,
        "CallReplyPromiseAbort" => promises::abort_promise,
        "CallReplyPromiseSetUnblockHandler" => promises::set_unblock_handler,
        "CreateReplyBufferContext" => reply_buffers::create_buffer,
        "ReplyWithBufferedReply" => reply_buffers::move_replies,
        "ResetReplyBuffer" => reply_buffers::reset_buffer,

        "FreeThreadSafeContext" => threads::free_thread_safe_context,
        "GetDetachedThreadSafeContext" => threads::get_detached_thread_safe_context,
        "GetThreadSafeContext" => threads::get_thread_safe_context,
        "ThreadSafeContextLock" => threads::lock_context,
        "ThreadSafeContextTryLock" => threads::try_lock_context,
        "ThreadSafeContextUnlock" => threads::unlock_context,
        "Yield" => threads::yield_to_server,
        "CreateTimer" => timers::create_timer,
        "GetTimerInfo" => timers::get_timer_info,
        "StopTimer" => timers::stop_timer,
    },
    on_loaded: |engine, module| server_events::send_module_change(engine, module, true),
    check_unload,
    on_unload: forget_module,
    ..Subject::EMPTY
};

/// A module's pointer, which is only passed back to it.
#[derive(Debug, Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct PrivateData(pub *mut c_void);

// SAFETY: the server never dereferences it.
unsafe impl Send for PrivateData {}

/// Which callback of a blocked client is running.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum CallbackKind {
    #[default]
    Other,
    Reply,
    /// The reply callback, because this key is ready.
    ReadyKey(*mut ModuleString),
    Timeout,
}

/// What a context knows about its blocked client or its event.
#[derive(Clone, Copy, Default)]
pub(crate) struct ContextState {
    callback: CallbackKind,
    blocked_client: Option<NonNull<BlockedClient>>,
    data: PrivateData,
    is_disconnected: bool,
    /// The blocked client is the master or the AOF.
    is_replicated: bool,
    is_notification: bool,
    /// `CreateReplyBufferContext` has created it.
    is_reply_buffer: bool,
    /// The handle of the wait that its command has begun.
    pub created_wait: Option<NonZeroU64>,
}

extern "C" fn is_client_disconnected(ctx: &Context) -> c_int {
    ctx.events.get().is_disconnected.into()
}

extern "C" fn get_blocked_client(ctx: &Context) -> Option<NonNull<BlockedClient>> {
    ctx.events.get().blocked_client
}

extern "C" fn get_private_data(ctx: &Context) -> PrivateData {
    ctx.events.get().data
}

extern "C" fn get_ready_key(ctx: &Context) -> *mut ModuleString {
    if let CallbackKind::ReadyKey(key) = ctx.events.get().callback { key } else { ptr::null_mut() }
}

extern "C" fn is_reply_callback(ctx: &Context) -> c_int {
    matches!(ctx.events.get().callback, CallbackKind::Reply | CallbackKind::ReadyKey(_)).into()
}

extern "C" fn is_timeout_callback(ctx: &Context) -> c_int {
    (ctx.events.get().callback == CallbackKind::Timeout).into()
}

fn check_unload(_: &mut Engine, module: &'static Module) -> Result<(), String> {
    if blocked_clients::has_blocked_clients(module) || promises::has_pending_calls(module) {
        Err("the module has blocked clients. Please wait for them to be unblocked and try again".into())
    } else if !timers::list_timer_ids(module).is_empty() {
        Err("the module holds timer that is not fired. Please stop the timer or wait until it fires.".into())
    } else {
        Ok(())
    }
}

fn forget_module(engine: &mut Engine, module: &'static Module) {
    timers::remove_timers(module);
    keyspace_events::remove_subscribers(module);
    server_events::remove_subscriptions(module);
    update_interest(engine);
    if !module.is_loading() {
        server_events::send_module_change(engine, module, false);
    }
}

/// Tells `engine` which events have subscribers.
fn update_interest(engine: &mut Engine) {
    use server_events::{COMMAND_RESULTS, EVENT_LOOP, KEY, has_subscription};
    let key_classes = keyspace_events::collect_classes();
    engine.set_event_interest(EventInterest {
        has_subscribers: key_classes.is_some() || has_subscription(|_| true),
        key_classes: key_classes.unwrap_or_default(),
        has_removals: has_subscription(|id| id == KEY),
        has_command_results: has_subscription(|id| COMMAND_RESULTS.contains(&id)),
        has_iterations: has_subscription(|id| id == EVENT_LOOP),
    });
}

struct EventHandler;

impl ModuleEventHandler for EventHandler {
    fn handle_server_event(&self, engine: &mut Engine, event: &ServerEvent) {
        if let ServerEvent::RoleChanged(state) = event {
            // A promotion resumes suspended timers.
            scheduler::wake_scheduler();
            if !state.is_master {
                promises::fail_pending_calls(engine);
            }
        }
        server_events::handle_server_event(engine, event);
    }

    fn handle_command_result(&self, engine: &mut Engine, result: &CommandResult) {
        server_events::handle_command_result(engine, result);
    }

    fn handle_notification(&self, engine: &mut Engine, notification: KeyNotification) {
        keyspace_events::handle_notification(engine, notification);
    }

    fn handle_ready_key(&self, engine: &mut Engine, handle: u64, key: &[u8]) {
        blocked_clients::handle_ready_key(engine, handle, key);
    }

    fn schedule_timeout(&self, handle: u64) {
        blocked_clients::schedule_timeout(handle);
    }

    fn handle_wait_end(&self, engine: &mut Engine, handle: u64) {
        blocked_clients::handle_wait_end(engine, handle);
    }

    fn handle_call_reply(&self, engine: &mut Engine, client: ClientId, reply: Vec<u8>) {
        promises::complete_call(engine, client, reply);
    }
}
