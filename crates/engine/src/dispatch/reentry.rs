//! Runs other requests in the middle of a command.

use std::mem::take;

use crate::{Engine, Error};

/// For a busy script: lets each waiting client run once. Most of their commands get `busy_error`.
pub(crate) fn yield_to_clients(engine: &mut Engine, busy_error: Error) {
    engine.admission.set_busy_error(Some(busy_error));
    run_reentrant(engine, |engine| engine.platform.scheduler.clone().yield_to_clients(engine));
    engine.admission.set_busy_error(None);
}

/// Saves the running command's state, runs `operation`, and restores the state.
pub(super) fn run_reentrant<R>(engine: &mut Engine, operation: impl FnOnce(&mut Engine) -> R) -> R {
    let call = take(&mut engine.cx.call);
    let reply = take(&mut engine.cx.reply);
    let timer = take(&mut engine.stats.timer);
    let prefetcher = take(&mut engine.prefetcher);
    let db = &engine.cx.db;
    let db_index = db.index;
    let now = db.now;
    let expiry_policy = db.expiry_policy;
    let dependency = db.pending_writes.take_dependency();
    let has_hidden_expired = db.pending_writes.has_hidden_expired.get();

    let result = operation(engine);

    engine.cx.call = call;
    engine.cx.reply = reply;
    engine.stats.timer = timer;
    engine.prefetcher = prefetcher;
    let db = &mut engine.cx.db;
    db.index = db_index;
    db.set_time(now);
    db.expiry_policy = expiry_policy;
    db.pending_writes.add_dependency(dependency);
    db.pending_writes.has_hidden_expired.set(has_hidden_expired);
    result
}
