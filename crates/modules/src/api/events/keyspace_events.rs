//! Keyspace events, and post-notification jobs.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvd_config::EventClasses;
use kvd_engine::KeyNotification;
use parking_lot::Mutex;

use super::{ContextState, PrivateData, update_interest};
use crate::api::unsupported::report_unsupported_call;
use crate::prelude::*;

const OPTION_ALLOW_NESTED_NOTIFICATIONS: c_int = 1 << 3;
const LOADED_BIT: c_int = 1 << 12;
/// The bits that mean the same to Redis and Valkey.
const COMMON_BITS: c_int = (1 << 15) - 1;
const REDIS_BITS: c_int = (1 << 17) - 1;

/// Each class, and the number of its bit in the ABI.
const CLASS_BITS: [(EventClasses, u32); 16] = [
    (EventClasses::KEYSPACE, 0),
    (EventClasses::KEYEVENT, 1),
    (EventClasses::GENERIC, 2),
    (EventClasses::STRING, 3),
    (EventClasses::LIST, 4),
    (EventClasses::SET, 5),
    (EventClasses::HASH, 6),
    (EventClasses::ZSET, 7),
    (EventClasses::EXPIRED, 8),
    (EventClasses::EVICTED, 9),
    (EventClasses::STREAM, 10),
    (EventClasses::KEY_MISS, 11),
    (EventClasses::MODULE, 13),
    (EventClasses::NEW, 14),
    (EventClasses::OVERWRITTEN, 15),
    (EventClasses::TYPE_CHANGED, 16),
];

type NotificationCallback = unsafe extern "C" fn(&Context, c_int, *const c_char, &ModuleString) -> c_int;
type SubkeyCallback =
    unsafe extern "C" fn(&Context, c_int, *const c_char, &ModuleString, *const *mut ModuleString, c_int);
type JobCallback = unsafe extern "C" fn(&Context, PrivateData);

#[derive(Clone, Copy)]
enum Callback {
    Plain(NotificationCallback),
    WithSubkeys(SubkeyCallback),
}

impl Callback {
    fn address(self) -> usize {
        match self {
            Self::Plain(callback) => callback as usize,
            Self::WithSubkeys(callback) => callback as usize,
        }
    }
}

struct Subscriber {
    module: &'static Module,
    mask: c_int,
    callback: Callback,
    is_running: AtomicBool,
}

static SUBSCRIBERS: Mutex<Vec<Arc<Subscriber>>> = Mutex::new(Vec::new());

fn to_classes(mask: c_int) -> EventClasses {
    let classes = CLASS_BITS.iter().filter(|(_, bit)| mask & 1 << bit != 0);
    classes.fold(EventClasses::NONE, |classes, &(class, _)| classes | class)
}

fn to_mask(classes: EventClasses) -> c_int {
    CLASS_BITS.iter().filter(|(class, _)| classes.contains(*class)).map(|(_, bit)| 1 << bit).sum()
}

/// Returns the classes that any module has subscribed to, or `None` if there is no subscriber.
pub(super) fn collect_classes() -> Option<EventClasses> {
    SUBSCRIBERS.lock().iter().map(|subscriber| subscriber.mask).reduce(|all, mask| all | mask).map(to_classes)
}

pub(super) fn remove_subscribers(module: &Module) {
    SUBSCRIBERS.lock().retain(|subscriber| subscriber.module.id != module.id);
}

fn add_subscriber(ctx: &Context, mask: c_int, callback: Option<Callback>) -> c_int {
    let Some(callback) = callback else { return ERR };
    let subscriber = Subscriber { module: ctx.module(), mask, callback, is_running: false.into() };
    SUBSCRIBERS.lock().push(Arc::new(subscriber));
    with_engine(update_interest);
    OK
}

fn remove_subscriber(ctx: &Context, mask: c_int, callback: Option<Callback>) -> c_int {
    let is_match = |subscriber: &mut Arc<Subscriber>| {
        subscriber.module.id == ctx.module().id
            && subscriber.mask == mask
            && callback.is_some_and(|callback| callback.address() == subscriber.callback.address())
    };
    let removed_count = SUBSCRIBERS.lock().extract_if(.., is_match).count();
    with_engine(update_interest);
    to_status(removed_count > 0)
}

pub(super) extern "C" fn subscribe(
    ctx: &Context,
    mask: c_int,
    callback: Option<NotificationCallback>,
) -> c_int {
    add_subscriber(ctx, mask, callback.map(Callback::Plain))
}

pub(super) extern "C" fn subscribe_for_valkey(
    ctx: &Context,
    mask: c_int,
    callback: Option<NotificationCallback>,
) -> c_int {
    subscribe(ctx, mask & COMMON_BITS, callback)
}

/// The events of built-in commands have no subkeys, so a subscriber that requires them would miss those events.
pub(super) extern "C" fn subscribe_with_subkeys(
    ctx: &Context,
    mask: c_int,
    flags: c_int,
    callback: Option<SubkeyCallback>,
) -> c_int {
    if flags != 0 {
        report_unsupported_call("SubscribeToKeyspaceEventsWithSubkeys with SUBKEYS_REQUIRED");
        return fail_with(libc::ENOTSUP);
    }
    add_subscriber(ctx, mask, callback.map(Callback::WithSubkeys))
}

pub(super) extern "C" fn unsubscribe(
    ctx: &Context,
    mask: c_int,
    callback: Option<NotificationCallback>,
) -> c_int {
    remove_subscriber(ctx, mask, callback.map(Callback::Plain))
}

pub(super) extern "C" fn unsubscribe_with_subkeys(
    ctx: &Context,
    mask: c_int,
    flags: c_int,
    callback: Option<SubkeyCallback>,
) -> c_int {
    remove_subscriber(ctx, mask, callback.filter(|_| flags == 0).map(Callback::WithSubkeys))
}

pub(super) extern "C" fn get_redis_flags() -> c_int {
    REDIS_BITS
}

pub(super) extern "C" fn get_valkey_flags() -> c_int {
    COMMON_BITS
}

pub(super) extern "C" fn get_configured_classes() -> c_int {
    with_engine(|engine| to_mask(engine.settings().notify_keyspace_events)).unwrap_or(0)
}

fn collect_subscribers(mask: c_int) -> Vec<Arc<Subscriber>> {
    SUBSCRIBERS.lock().iter().filter(|subscriber| subscriber.mask & mask != 0).cloned().collect()
}

/// Calls `subscribers` with the event `name` of the classes in `mask`.
fn call_subscribers(
    engine: &mut Engine,
    subscribers: &[Arc<Subscriber>],
    (mask, name): (c_int, &[u8]),
    (db, key): (usize, &[u8]),
    subkeys: &[*mut ModuleString],
) {
    let name = CString::new(name).unwrap_or_default();
    let key = OwnedString::new(key);
    let client = engine.get_running_client_id();
    let client_number = engine.client().number;
    for Subscriber { module, callback, is_running, .. } in subscribers.iter().map(Arc::as_ref) {
        let was_running = is_running.swap(true, Relaxed);
        if !module.is_unloaded() && (!was_running || module.has_option(OPTION_ALLOW_NESTED_NOTIFICATIONS)) {
            run_callback(engine, module, |ctx| {
                ctx.db.set(db);
                ctx.client.set(Some(client));
                ctx.client_number.set(client_number);
                ctx.events.set(ContextState { is_notification: true, ..ContextState::default() });
                // SAFETY: the module is loaded, and the name, the key and the subkeys outlive the call.
                unsafe {
                    match callback {
                        Callback::Plain(callback) => _ = callback(ctx, mask, name.as_ptr(), &key),
                        Callback::WithSubkeys(callback) => {
                            let array = if subkeys.is_empty() { std::ptr::null() } else { subkeys.as_ptr() };
                            callback(ctx, mask, name.as_ptr(), &key, array, subkeys.len() as c_int);
                        }
                    }
                }
            });
        }
        is_running.store(was_running, Relaxed);
    }
}

pub(super) fn handle_notification(
    engine: &mut Engine,
    KeyNotification { db, class, name, key }: KeyNotification,
) {
    let mask = to_mask(class);
    call_subscribers(engine, &collect_subscribers(mask), (mask, name), (db, key), &[]);
}

/// Sends the `loaded` event of every key to the modules that have subscribed to it.
pub(super) fn notify_loaded_keys(engine: &mut Engine) {
    let subscribers = collect_subscribers(LOADED_BIT);
    if !subscribers.is_empty() {
        let scope = engine.begin_module_scope();
        engine.for_each_stored_key(|engine, db, key| {
            call_subscribers(engine, &subscribers, (LOADED_BIT, b"loaded"), (db, key), &[]);
        });
        engine.end_module_scope(scope);
    }
}

pub(super) unsafe extern "C" fn notify(
    ctx: Option<&Context>,
    mask: c_int,
    name: *const c_char,
    key: &ModuleString,
) -> c_int {
    // SAFETY: the arguments are the module's.
    unsafe { notify_with_subkeys(ctx, mask, name, key, std::ptr::null(), 0) }
}

/// Only modules get the subkeys.
pub(super) unsafe extern "C" fn notify_with_subkeys(
    ctx: Option<&Context>,
    mask: c_int,
    name: *const c_char,
    key: &ModuleString,
    subkeys: *const *mut ModuleString,
    subkey_count: c_int,
) -> c_int {
    // SAFETY: the module passes `subkey_count` strings, or null.
    let subkeys = unsafe { borrow_slice(subkeys, subkey_count.try_into().unwrap_or(0)) };
    let Some(db) = ctx.map(|ctx| ctx.db.get()) else { return ERR };
    let result = with_engine(|engine| {
        if engine.has_key_observers() {
            // SAFETY: the module passes a C string.
            let (name, key) = (unsafe { borrow_c_string(name) }, key.as_bytes());
            engine.publish_notification(KeyNotification { db, class: to_classes(mask), name, key });
            let subscribers = collect_subscribers(mask);
            if !subscribers.is_empty() {
                call_subscribers(engine, &subscribers, (mask, name), (db, key), subkeys);
            }
        }
    });
    to_status(result.is_some())
}

/// A replica gets a job's writes from its master, and the AOF has them.
pub(super) extern "C" fn add_post_notification_job(
    ctx: &Context,
    callback: JobCallback,
    data: PrivateData,
    free_data: Option<unsafe extern "C" fn(PrivateData)>,
) -> c_int {
    let (module, db) = (ctx.module(), ctx.db.get());
    let run_job = move |engine: &mut Engine| {
        if !module.is_unloaded() {
            run_callback(engine, module, |ctx| {
                ctx.db.set(db);
                // SAFETY: the module is loaded, and has passed `data` for these callbacks.
                unsafe {
                    callback(ctx, data);
                    free_data.inspect(|free_data| free_data(data));
                }
            });
        }
    };
    let is_added = with_engine(|engine| {
        let is_allowed = !engine.is_loading() && !engine.is_read_only_replica();
        is_allowed.then(|| engine.add_post_notification_job(Box::new(run_job)))
    });
    to_status(is_added.flatten().is_some())
}
