//! Runs the work that no client has requested: timers, unblocked clients and one-shot callbacks.
//!
//! None of it passes admission, so it is deferred while a client's write would wait, and it must not change a
//! replica's data.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvd_engine::{BackgroundScope, Engine};
use kvd_runtime::Daemon;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::{blocked_clients, event_loop, server_events, timers};
use crate::prelude::*;

/// How often deferred work checks whether it may run.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Makes a replica take a full sync, for the given cause.
pub type FullSyncRequest = Box<dyn Fn(&mut Engine, &str) + Send + Sync>;

pub(super) struct Scheduler {
    pub daemon: Arc<Daemon>,
    pub runtime: Handle,
    request_full_sync: FullSyncRequest,
}

static SCHEDULER: OnceLock<Scheduler> = OnceLock::new();
static WAKEUP: Notify = Notify::const_new();

/// Enables timers, threads, blocked clients and events. Call it in the runtime, before any module is loaded.
pub fn start_scheduler(daemon: Arc<Daemon>, engine: &mut Engine, request_full_sync: FullSyncRequest) {
    engine.set_module_event_handler(&super::EventHandler);
    if SCHEDULER.set(Scheduler { daemon, runtime: Handle::current(), request_full_sync }).is_ok() {
        tokio::spawn(run_scheduler());
    }
}

pub(super) fn get_scheduler() -> &'static Scheduler {
    SCHEDULER.get().expect("start_scheduler is called before any module is loaded")
}

/// Makes the scheduler look for new work and new deadlines. Any thread may call it.
pub(crate) fn wake_scheduler() {
    WAKEUP.notify_one();
}

/// Whether neither a pause nor flow control makes writers wait.
pub(super) fn can_run_background_work(engine: &mut Engine) -> bool {
    engine.can_run_background_work()
        && (engine.is_read_only_replica() || get_scheduler().daemon.barrier.can_accept_writes())
}

/// Ends `scope`, in which `module` has run. If that has changed a replica's data, this starts a full sync and
/// returns true.
pub(super) fn end_background_scope(engine: &mut Engine, scope: BackgroundScope, module: &Module) -> bool {
    let has_diverged = engine.end_background_scope(scope);
    if has_diverged {
        let cause = format!("module {} has changed this replica's data outside a command", module.name);
        (get_scheduler().request_full_sync)(engine, &cause);
    }
    has_diverged
}

/// Runs `operation` for `module` as one unit. If that changes a replica's data, the module's timers and periodic
/// events are suspended on replicas, so that one full sync is enough.
pub(super) fn run_in_background<R>(
    engine: &mut Engine,
    module: &Module,
    operation: impl FnOnce(&mut Engine) -> R,
) -> R {
    let scope = engine.begin_background_scope();
    let result = operation(engine);
    if end_background_scope(engine, scope, module) {
        timers::suspend_on_replicas(module);
    }
    result
}

async fn run_scheduler() {
    let mut deadline = None;
    loop {
        match deadline {
            Some(deadline) => _ = tokio::time::timeout_at(Instant::into(deadline), WAKEUP.notified()).await,
            None => WAKEUP.notified().await,
        }
        deadline = run_due_work(&mut *get_scheduler().daemon.engine.lock().await);
        tokio::task::yield_now().await;
    }
}

/// Returns when to call it again, unless the scheduler is woken first.
fn run_due_work(engine: &mut Engine) -> Option<Instant> {
    let now = Instant::now();
    crate::api::users::remove_freed_users(engine);
    server_events::send_posted_events(engine);
    let can_write = can_run_background_work(engine);
    if can_write {
        timers::run_due_timers(engine, now);
        event_loop::run_one_shot_callbacks(engine);
        server_events::run_cron_if_due(engine, now);
    }
    // A client that a timer has unblocked gets its reply, even if its timeout is due too.
    blocked_clients::finish_unblocked_clients(engine, can_write);
    blocked_clients::expire_waits(engine, now);
    let has_queued_work = event_loop::has_one_shot_callbacks() || blocked_clients::has_unblocked_clients();
    let write_deadline = [
        timers::find_next_deadline(engine),
        server_events::get_cron_deadline(),
        has_queued_work.then_some(now),
    ];
    let earliest_time = if can_write { now } else { now + RETRY_INTERVAL };
    let write_deadline =
        write_deadline.into_iter().flatten().min().map(|deadline| deadline.max(earliest_time));
    write_deadline.into_iter().chain(blocked_clients::find_next_deadline()).min()
}

/// Returns the time `millis` from now. A negative delay is none, and one of over a century is shortened.
pub(super) fn compute_deadline(millis: i64) -> Instant {
    const MAX_DELAY_MS: i64 = 1 << 42;
    Instant::now() + Duration::from_millis(millis.clamp(0, MAX_DELAY_MS) as u64)
}
