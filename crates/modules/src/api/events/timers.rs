//! Timers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::PrivateData;
use super::scheduler::{compute_deadline, run_in_background, wake_scheduler};
use crate::prelude::*;

/// After this time, the remaining timers that are due let clients run first.
const TIME_SLICE: Duration = Duration::from_millis(1);

type TimerCallback = unsafe extern "C" fn(&Context, PrivateData);

#[derive(Clone, Copy)]
struct Timer {
    module: &'static Module,
    db: usize,
    deadline: Instant,
    callback: TimerCallback,
    data: PrivateData,
}

struct Timers {
    by_id: BTreeMap<u64, Timer>,
    deadlines: BTreeSet<(Instant, u64)>,
    last_id: u64,
    /// The modules whose timers have changed a replica's data.
    suspended_module_ids: BTreeSet<u64>,
}

static TIMERS: Mutex<Timers> = Mutex::new(Timers {
    by_id: BTreeMap::new(),
    deadlines: BTreeSet::new(),
    last_id: 0,
    suspended_module_ids: BTreeSet::new(),
});

impl Timers {
    /// Returns the id of the timer that fires next, and that timer.
    fn find_next(&self, engine: &Engine) -> Option<(u64, Timer)> {
        let mut timers = self.deadlines.iter().map(|&(_, id)| (id, self.by_id[&id]));
        timers.find(|(_, timer)| {
            !(engine.is_read_only_replica() && self.suspended_module_ids.contains(&timer.module.id))
        })
    }

    fn find_owned(&self, ctx: &Context, id: u64) -> Option<Timer> {
        self.by_id.get(&id).copied().filter(|timer| timer.module.id == ctx.module().id)
    }

    fn remove(&mut self, id: u64) {
        if let Some(timer) = self.by_id.remove(&id) {
            self.deadlines.remove(&(timer.deadline, id));
        }
    }
}

pub(super) extern "C" fn create_timer(
    ctx: &Context,
    period_ms: i64,
    callback: TimerCallback,
    data: PrivateData,
) -> u64 {
    let deadline = compute_deadline(period_ms);
    let mut timers = TIMERS.lock();
    timers.last_id += 1;
    let id = timers.last_id;
    timers.by_id.insert(id, Timer { module: ctx.module(), db: ctx.db.get(), deadline, callback, data });
    timers.deadlines.insert((deadline, id));
    if timers.deadlines.first() == Some(&(deadline, id)) || !timers.suspended_module_ids.is_empty() {
        wake_scheduler();
    }
    id
}

pub(super) extern "C" fn stop_timer(ctx: &Context, id: u64, data: Option<&mut PrivateData>) -> c_int {
    let status = get_timer_info(ctx, id, None, data);
    if status == OK {
        TIMERS.lock().remove(id);
    }
    status
}

pub(super) extern "C" fn get_timer_info(
    ctx: &Context,
    id: u64,
    remaining_ms: Option<&mut u64>,
    data: Option<&mut PrivateData>,
) -> c_int {
    let Some(timer) = TIMERS.lock().find_owned(ctx, id) else { return ERR };
    if let Some(remaining_ms) = remaining_ms {
        *remaining_ms = timer.deadline.saturating_duration_since(Instant::now()).as_millis() as u64;
    }
    if let Some(data) = data {
        *data = timer.data;
    }
    OK
}

/// Runs the timers that are due at `now`, each as one unit.
pub(super) fn run_due_timers(engine: &mut Engine, now: Instant) {
    // A callback may pause writes.
    while engine.can_run_background_work() {
        let next_timer = TIMERS.lock().find_next(engine).filter(|(_, timer)| timer.deadline <= now);
        let Some((id, Timer { module, db, callback, data, .. })) = next_timer else { return };
        run_in_background(engine, module, |engine| {
            run_callback(engine, module, |ctx| {
                ctx.db.set(db);
                // SAFETY: a module with a timer cannot be unloaded, and it has passed `data` for this callback.
                unsafe { callback(ctx, data) }
            })
        });
        // Until here, its callback can query or stop it.
        TIMERS.lock().remove(id);
        if now.elapsed() >= TIME_SLICE {
            return;
        }
    }
}

pub(super) fn find_next_deadline(engine: &Engine) -> Option<Instant> {
    TIMERS.lock().find_next(engine).map(|(_, timer)| timer.deadline)
}

pub(super) fn suspend_on_replicas(module: &Module) {
    if TIMERS.lock().suspended_module_ids.insert(module.id) {
        tracing::warn!(
            "module {} writes on a replica, so its timers and periodic events now run only on a master",
            module.name
        );
    }
}

pub(super) fn is_suspended(engine: &Engine, module: &Module) -> bool {
    engine.is_read_only_replica() && TIMERS.lock().suspended_module_ids.contains(&module.id)
}

pub(super) fn list_timer_ids(module: &Module) -> Vec<u64> {
    let timers = TIMERS.lock();
    timers.by_id.iter().filter(|(_, timer)| timer.module.id == module.id).map(|(&id, _)| id).collect()
}

pub(super) fn remove_timers(module: &Module) {
    list_timer_ids(module).into_iter().for_each(|id| TIMERS.lock().remove(id));
}
