//! The subcommands of DEBUG that need a thread, a file or the replication state.

use std::sync::Arc;
use std::time::Duration;

use kvd_engine::{Command, DaemonCommand, Engine, Error, Result, parse};
use kvd_resp::Args;

use crate::{Server, aof, snapshot};

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[Command::container("debug", &[
    Command::daemon("sleep", 3, sleep).debug_subcommand().long_running().doc("seconds", "Blocks the server for the given time."),
    Command::daemon("reload", -2, reload).debug_subcommand().doc("[NOSAVE]", "Saves a snapshot, and replaces the data with the contents of that file."),
    Command::daemon("loadaof", 2, load_aof).debug_subcommand().doc("", "Replaces the data with the contents of the AOF."),
    Command::daemon("change-repl-id", 2, change_repl_id).debug_subcommand().doc("", "Starts a new replication history."),
])];

fn sleep(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let duration =
        Duration::try_from_secs_f64(parse::parse_float(&args[2])?).map_err(|_| Error::NOT_POSITIVE)?;
    server.simulate_hang();
    engine.platform().scheduler.enter_blocking_section();
    std::thread::sleep(duration);
    engine.reply().write_ok();
    Ok(())
}

fn reload(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let should_save = match args.get(2).map(parse::to_keyword).as_deref() {
        None => true,
        Some(b"nosave") if args.len() == 3 => false,
        _ => return Err(Error::SYNTAX),
    };
    check_idle(engine)?;
    let server = server.clone();
    let save_future = should_save.then(|| server.snapshots.queue_save());
    crate::reply_when_done(engine, async move {
        if let Some(save_future) = save_future {
            save_future.await?;
        }
        snapshot::reload_snapshot(&server, should_save).await
    })
}

fn load_aof(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    check_idle(engine)?;
    // Spawned, so that it continues if the client disconnects.
    let reload_task = tokio::spawn(aof::reload_aof(server.clone()));
    crate::reply_when_done(engine, async { reload_task.await.map_err(aof::AofReloadError::Task)? })
}

fn check_idle(engine: &Engine) -> Result {
    let is_idle = engine.can_block() && !engine.is_loading();
    if is_idle {
        Ok(())
    } else {
        Err(Error::new("ERR data cannot be reloaded inside a transaction or while loading"))
    }
}

fn change_repl_id(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    server.replication.reset_replication_id(engine);
    engine.reply().write_ok();
    Ok(())
}
