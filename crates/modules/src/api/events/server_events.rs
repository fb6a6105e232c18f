//! Subscriptions to server events, and the C form of each event's data.

use std::ffi::CString;
use std::ptr;
use std::time::Instant;

use kvd_engine::{
    CommandOutcome, CommandResult, LoadingPhase, LoadingSource, PersistencePhase, RemovalCause,
    ReplicationState, ServerEvent, TICK_INTERVAL,
};
use parking_lot::Mutex;

use super::scheduler::{run_in_background, wake_scheduler};
use super::{timers, update_interest};
use crate::api::keys::KeyHandle;
use crate::prelude::*;

const ROLE_CHANGED: u64 = 0;
const PERSISTENCE: u64 = 1;
const FLUSH: u64 = 2;
const LOADING: u64 = 3;
const CLIENT_CHANGE: u64 = 4;
const SHUTDOWN: u64 = 5;
const REPLICA_CHANGE: u64 = 6;
const MASTER_LINK_CHANGE: u64 = 7;
const CRON: u64 = 8;
const MODULE_CHANGE: u64 = 9;
const LOADING_PROGRESS: u64 = 10;
const SWAP_DB: u64 = 11;
pub(super) const EVENT_LOOP: u64 = 15;
const CONFIG: u64 = 16;
pub(super) const KEY: u64 = 17;
/// From this id on, the numbers are Valkey's. Redis uses three of them for events that kvd never sends.
const AUTHENTICATION: u64 = 18;
const COMMAND_SUCCEEDED: u64 = 20;
const COMMAND_FAILED: u64 = 21;
const COMMAND_REJECTED: u64 = 22;
const COMMAND_DENIED: u64 = 23;
pub(super) const COMMAND_RESULTS: std::ops::RangeInclusive<u64> = COMMAND_SUCCEEDED..=COMMAND_DENIED;
const REDIS_EVENT_COUNT: u64 = 21;

/// For each id that both peers have, the number of its subevents.
const SUBEVENT_COUNTS: [u64; 18] = [2, 6, 2, 5, 2, 0, 2, 2, 0, 2, 2, 0, 0, 2, 3, 2, 1, 4];
/// The version of every event's data.
const VERSION: u64 = 1;
const HZ: i32 = (1000 / TICK_INTERVAL.as_millis()) as i32;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Event {
    id: u64,
    version: u64,
}

type EventCallback = unsafe extern "C" fn(&Context, Event, u64, *const c_void);

#[derive(Clone, Copy)]
struct Subscription {
    module: &'static Module,
    event: Event,
    callback: EventCallback,
}

static SUBSCRIPTIONS: Mutex<Vec<Subscription>> = Mutex::new(Vec::new());
static POSTED_EVENTS: Mutex<Vec<ServerEvent>> = Mutex::new(Vec::new());
/// `None` while the cron event has no subscriber.
static CRON_DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);

/// The data of an event: its version, and then up to two fields.
#[repr(C)]
struct EventData<A, B = ()>(u64, A, B);

#[repr(C)]
struct ReplicationData {
    version: u64,
    is_master: c_int,
    master_host: *const c_char,
    master_port: c_int,
    ids: [*const c_char; 2],
    offsets: [u64; 2],
}

#[repr(C)]
struct AuthenticationData {
    version: u64,
    client_number: u64,
    user_name: *const c_char,
    module_name: *const c_char,
    is_denied: c_int,
}

#[repr(C)]
struct CommandResultData {
    version: u64,
    name: *const c_char,
    elapsed_micros: i64,
    change_count: i64,
    client_number: u64,
    is_from_module: c_int,
    arg_count: c_int,
    argv: *const *mut ModuleString,
    rejection_context: *const c_char,
}

/// Converts `text` up to its first NUL.
fn to_c_string(text: impl AsRef<[u8]>) -> CString {
    CString::new(text.as_ref().split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

fn as_nullable(text: &Option<CString>) -> *const c_char {
    text.as_ref().map_or(ptr::null(), |text| text.as_ptr())
}

fn erase_type<T>(data: &T) -> *const c_void {
    ptr::from_ref(data).cast()
}

pub(super) fn has_subscription(is_match: impl Fn(u64) -> bool) -> bool {
    SUBSCRIPTIONS.lock().iter().any(|subscription| is_match(subscription.event.id))
}

pub(super) fn remove_subscriptions(module: &Module) {
    SUBSCRIPTIONS.lock().retain(|subscription| subscription.module.id != module.id);
}

pub(super) extern "C" fn subscribe(ctx: &Context, event: Event, callback: Option<EventCallback>) -> c_int {
    let module = ctx.module();
    if event.id > COMMAND_DENIED || event.version > VERSION || ptr::eq(module, Module::get_placeholder()) {
        return ERR;
    }
    let mut subscriptions = SUBSCRIPTIONS.lock();
    subscriptions.retain(|other| other.module.id != module.id || other.event.id != event.id);
    subscriptions.extend(callback.map(|callback| Subscription { module, event, callback }));
    drop(subscriptions);
    if event.id == CRON {
        CRON_DEADLINE.lock().get_or_insert_with(Instant::now);
        wake_scheduler();
    }
    with_engine(update_interest);
    OK
}

pub(super) extern "C" fn subscribe_for_redis(
    ctx: &Context,
    event: Event,
    callback: Option<EventCallback>,
) -> c_int {
    if event.id < AUTHENTICATION {
        subscribe(ctx, event, callback)
    } else {
        to_status(event.id < REDIS_EVENT_COUNT)
    }
}

pub(super) extern "C" fn is_subevent_supported(event: Event, subevent: u64) -> c_int {
    let subevent_count = match event.id {
        COMMAND_REJECTED => 1,
        COMMAND_DENIED => 5,
        id => SUBEVENT_COUNTS.get(id as usize).copied().unwrap_or(0),
    };
    (subevent < subevent_count).into()
}

/// Calls each subscriber of event `id` with database `db` selected. `call` gets its context and a function that
/// calls it with the event's data, which must be valid for that call.
fn for_each_subscriber(
    engine: &mut Engine,
    (id, subevent): (u64, u64),
    db: usize,
    call: impl Fn(&Context, &dyn Fn(*const c_void)),
) {
    let subscriptions =
        Vec::from_iter(SUBSCRIPTIONS.lock().iter().copied().filter(|other| other.event.id == id));
    for Subscription { module, event, callback } in subscriptions {
        let run = |engine: &mut Engine| {
            run_callback(engine, module, |ctx| {
                ctx.db.set(db);
                // SAFETY: the module is loaded, and the callers pass the data that belongs to `event`.
                call(ctx, &|data| unsafe { callback(ctx, event, subevent, data) });
            })
        };
        match id {
            _ if module.is_unloaded() => {}
            CRON | EVENT_LOOP if timers::is_suspended(engine, module) => {}
            // A replica's master has no such event at this offset.
            CRON | EVENT_LOOP | ROLE_CHANGED | MASTER_LINK_CHANGE | REPLICA_CHANGE | CLIENT_CHANGE => {
                run_in_background(engine, module, run)
            }
            _ => run(engine),
        }
    }
}

fn send_event(engine: &mut Engine, id: u64, subevent: impl Into<u64>, data: *const c_void) {
    for_each_subscriber(engine, (id, subevent.into()), 0, |_, call| call(data));
}

pub(super) fn handle_server_event(engine: &mut Engine, event: &ServerEvent) {
    match *event {
        ServerEvent::RoleChanged(ref state) => send_role_change(engine, state),
        ServerEvent::MasterLinkChanged { is_up } => {
            send_event(engine, MASTER_LINK_CHANGE, !is_up, ptr::null())
        }
        ServerEvent::ReplicaChanged { is_online } => {
            send_event(engine, REPLICA_CHANGE, !is_online, ptr::null())
        }
        ServerEvent::Persistence(phase) => {
            let subevent: u64 = match phase {
                // The other subevents say that the callback runs in a forked process.
                PersistencePhase::Started { is_aof: false } => 2,
                PersistencePhase::Ended { is_ok: true } => 3,
                PersistencePhase::Ended { is_ok: false } => 4,
                PersistencePhase::Started { is_aof: true } => 5,
            };
            send_event(engine, PERSISTENCE, subevent, ptr::null());
        }
        ServerEvent::Loading(phase) => {
            let subevent: u64 = match phase {
                LoadingPhase::Started(LoadingSource::Snapshot) => 0,
                LoadingPhase::Started(LoadingSource::Aof) => 1,
                LoadingPhase::Started(LoadingSource::Master) => 2,
                LoadingPhase::Ended { is_ok: true } => 3,
                LoadingPhase::Ended { is_ok: false } => 4,
            };
            send_event(engine, LOADING, subevent, ptr::null());
        }
        ServerEvent::LoadingProgress { is_aof, fraction } => {
            let data = EventData(VERSION, HZ, (fraction * 1024.0) as i32);
            send_event(engine, LOADING_PROGRESS, is_aof, erase_type(&data));
        }
        ServerEvent::Flush { db, is_async, is_done } => {
            let data = EventData(VERSION, i32::from(!is_async), db.map_or(-1, |db| db as i32));
            for_each_subscriber(engine, (FLUSH, is_done.into()), db.unwrap_or(0), |_, call| {
                call(erase_type(&data))
            });
        }
        ServerEvent::DatabasesSwapped([first_db, second_db]) => {
            send_event(
                engine,
                SWAP_DB,
                0u64,
                erase_type(&EventData(VERSION, first_db as i32, second_db as i32)),
            );
        }
        ServerEvent::KeyRemoved { db, ref key, cause } => send_removal(engine, db, key, cause),
        ServerEvent::ClientChanged { client, is_connected } => {
            let data = crate::api::clients::ClientInfo::new(&engine.get_client_details(client));
            let client_number = engine.get_client(client).number;
            for_each_subscriber(engine, (CLIENT_CHANGE, (!is_connected).into()), 0, |ctx, call| {
                ctx.client.set(Some(client));
                ctx.client_number.set(client_number);
                call(erase_type(&data));
            });
        }
        ServerEvent::Authentication { client_number, ref user_name, ref module_name, is_granted } => {
            let (user_name, module_name) = (to_c_string(user_name), module_name.as_ref().map(to_c_string));
            let data = AuthenticationData {
                version: VERSION,
                client_number,
                user_name: user_name.as_ptr(),
                module_name: as_nullable(&module_name),
                is_denied: (!is_granted).into(),
            };
            send_event(engine, AUTHENTICATION, 0u64, erase_type(&data));
        }
        ServerEvent::SettingsChanged(ref names) => {
            let names = Vec::from_iter(names.iter().map(to_c_string));
            let pointers = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
            send_event(
                engine,
                CONFIG,
                0u64,
                erase_type(&EventData(VERSION, names.len() as u32, pointers.as_ptr())),
            );
        }
        ServerEvent::Iteration if engine.can_run_background_work() => {
            (0..2u64).for_each(|subevent| send_event(engine, EVENT_LOOP, subevent, ptr::null()));
        }
        ServerEvent::Iteration => {}
        ServerEvent::Shutdown => send_event(engine, SHUTDOWN, 0u64, ptr::null()),
    }
}

fn send_role_change(
    engine: &mut Engine,
    ReplicationState { is_master, master, current, previous }: &ReplicationState,
) {
    let host = to_c_string(master.as_ref().map_or("", |master| &master.host));
    // Redis gives the first offset that the previous stream lacks, or -1.
    let previous = previous.as_ref().map(|(id, offset)| (id.clone(), offset + 1));
    let (previous_id, previous_offset) = previous.unwrap_or_else(|| ("0".repeat(40), u64::MAX));
    let ids = [&current.0, &previous_id].map(to_c_string);
    let data = ReplicationData {
        version: VERSION,
        is_master: (*is_master).into(),
        master_host: host.as_ptr(),
        master_port: master.as_ref().map_or(0, |master| master.port.into()),
        ids: ids.each_ref().map(|id| id.as_ptr()),
        offsets: [current.1, previous_offset],
    };
    send_event(engine, ROLE_CHANGED, !is_master, erase_type(&data));
}

fn send_removal(engine: &mut Engine, db: usize, key: &[u8], cause: RemovalCause) {
    let subevent = match cause {
        RemovalCause::Deleted => 0,
        RemovalCause::Expired => 1,
        RemovalCause::Evicted => 2,
        RemovalCause::Overwritten => 3,
    };
    let name = OwnedString::new(key);
    for_each_subscriber(engine, (KEY, subevent), db, |ctx, call| {
        if let Some(key) = KeyHandle::open_stored(ctx, &name) {
            call(erase_type(&EventData(VERSION, &key, ())));
        }
    });
}

pub(super) fn handle_command_result(engine: &mut Engine, result: &CommandResult) {
    let (id, subevent, context) = match result.outcome {
        CommandOutcome::Succeeded => (COMMAND_SUCCEEDED, 0u64, None),
        CommandOutcome::Failed => (COMMAND_FAILED, 0, None),
        CommandOutcome::Rejected(error) => (COMMAND_REJECTED, 0, Some(error.as_bytes())),
        CommandOutcome::Unauthenticated => (COMMAND_DENIED, 0, None),
        CommandOutcome::CommandDenied => (COMMAND_DENIED, 1, None),
        CommandOutcome::KeyDenied(key) => (COMMAND_DENIED, 2, Some(key)),
        CommandOutcome::ChannelDenied(channel) => (COMMAND_DENIED, 3, Some(channel)),
        CommandOutcome::DatabaseDenied => (COMMAND_DENIED, 4, None),
    };
    if !has_subscription(|subscribed_id| subscribed_id == id) {
        return;
    }
    let (name, context) = (result.name.as_ref().map(to_c_string), context.map(to_c_string));
    let args = Vec::from_iter(result.args.iter().map(OwnedString::new));
    let argv = Vec::from_iter(args.iter().map(OwnedString::as_ptr));
    let data = CommandResultData {
        version: VERSION,
        name: as_nullable(&name),
        elapsed_micros: (result.elapsed_nanos / 1000) as i64,
        change_count: result.change_count as i64,
        client_number: result.client_number,
        is_from_module: result.is_from_module.into(),
        arg_count: argv.len() as c_int,
        argv: argv.as_ptr(),
        rejection_context: as_nullable(&context),
    };
    send_event(engine, id, subevent, erase_type(&data));
}

/// Tells the other modules that `module` was loaded or unloaded.
pub(super) fn send_module_change(engine: &mut Engine, module: &Module, is_loaded: bool) {
    let name = to_c_string(&module.name);
    let data = EventData(VERSION, name.as_ptr(), module.version);
    for_each_subscriber(engine, (MODULE_CHANGE, (!is_loaded).into()), 0, |ctx, call| {
        if ctx.module().id != module.id {
            call(erase_type(&data));
        }
    });
}

pub(super) fn get_cron_deadline() -> Option<Instant> {
    *CRON_DEADLINE.lock()
}

pub(super) fn run_cron_if_due(engine: &mut Engine, now: Instant) {
    if get_cron_deadline().is_some_and(|deadline| deadline <= now) {
        *CRON_DEADLINE.lock() = has_subscription(|id| id == CRON).then(|| now + TICK_INTERVAL);
        send_event(engine, CRON, 0u64, erase_type(&EventData(VERSION, HZ, ())));
    }
}

/// Sends `event` soon, for a caller that does not have the engine.
pub fn post_event(event: ServerEvent) {
    if has_subscription(|_| true) {
        POSTED_EVENTS.lock().push(event);
        wake_scheduler();
    }
}

pub(super) fn send_posted_events(engine: &mut Engine) {
    let events = std::mem::take(&mut *POSTED_EVENTS.lock());
    events.into_iter().for_each(|event| engine.emit_event(event));
}
