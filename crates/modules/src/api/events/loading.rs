//! The events with which all keys are replaced.

use kvd_engine::{Engine, LoadingPhase, LoadingSource, ServerEvent};

use super::keyspace_events::notify_loaded_keys;

/// Runs `flush` between the two events of a flush of all databases. As in Redis, there are none at startup.
fn report_flush(engine: &mut Engine, flush: impl FnOnce(&mut Engine)) {
    let is_reported = !engine.is_loading() || engine.db().keyspace().key_count() > 0;
    let emit_event = |engine: &mut Engine, is_done| {
        if is_reported {
            engine.emit_event(ServerEvent::Flush { db: None, is_async: false, is_done });
        }
    };
    emit_event(engine, false);
    flush(engine);
    emit_event(engine, true);
}

/// Deletes all keys, without replicating that.
pub fn clear_keyspace(engine: &mut Engine) {
    report_flush(engine, |engine| {
        let empty_keyspace = engine.create_keyspace();
        engine.replace_keyspace(empty_keyspace);
    });
}

/// Runs `install`, which replaces all keys with those of a snapshot from `source`. The events of an AOF as a whole
/// are left to its replay.
pub fn report_loading<E>(
    engine: &mut Engine,
    source: LoadingSource,
    install: impl FnOnce(&mut Engine) -> Result<(), E>,
) -> Result<(), E> {
    if source != LoadingSource::Aof {
        // The old keys stay until the new ones are complete.
        report_flush(engine, |_| ());
        engine.emit_event(ServerEvent::Loading(LoadingPhase::Started(source)));
    }
    let result = install(engine);
    // After a failure, this lets modules rebuild their state for the old keys.
    notify_loaded_keys(engine);
    if source != LoadingSource::Aof {
        engine.emit_event(ServerEvent::LoadingProgress { is_aof: false, fraction: 1.0 });
        engine.emit_event(ServerEvent::Loading(LoadingPhase::Ended { is_ok: result.is_ok() }));
    }
    result
}
