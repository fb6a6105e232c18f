//! Commands on entire databases.

use std::ops::Range;

use kvd_resp::Args;

use crate::parse::{self, to_keyword};
use crate::{Command, Context, Engine, Error, Result, ServerEvent, err};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("dbsize", 1, dbsize).fast().doc("", "Counts the keys of the selected database."),
    Command::engine("flushdb", -1, |engine, args| flush_databases(engine, args, engine.cx.db.index..engine.cx.db.index + 1)).writes().dangerous()
        .doc("[ASYNC | SYNC]", "Deletes all keys of the selected database."),
    Command::engine("flushall", -1, flushall).writes().dangerous()
        .doc("[ASYNC | SYNC]", "Deletes all keys of all databases."),
    Command::engine("swapdb", 3, swapdb).writes().fast().dangerous().doc("index1 index2", "Swaps two databases."),
];

fn parse_i32(arg: &[u8]) -> Result<i64> {
    parse::parse_int_in_range(arg, i32::MIN.into()..=i32::MAX.into())
}

/// With a cluster's default of one database, the error is Redis's, which names the `operation`.
pub fn parse_database_index(cx: &Context, arg: &[u8], operation: &str) -> Result<usize> {
    let database_count = cx.settings.get_database_count();
    match usize::try_from(parse_i32(arg)?) {
        Ok(index) if index < database_count => Ok(index),
        _ if cx.settings.cluster_enabled && database_count == 1 => {
            Err(err!("{operation} is not allowed in cluster mode"))
        }
        _ => Err(Error::new("ERR DB index is out of range")),
    }
}

fn dbsize(cx: &mut Context, _: Args) -> Result {
    cx.reply.write_count(cx.db.database().count_visible_keys().total);
    Ok(())
}

fn flushall(engine: &mut Engine, args: Args) -> Result {
    flush_databases(engine, args, 0..engine.cx.settings.get_database_count())?;
    if let Some(listener) = engine.host.listener() {
        listener.on_flush_all(engine);
    }
    Ok(())
}

fn flush_databases(engine: &mut Engine, args: Args, databases: Range<usize>) -> Result {
    let is_async = match (args.len(), args.get(1).map(to_keyword).as_deref()) {
        (1, _) | (2, Some(b"sync")) => false,
        (2, Some(b"async")) => true,
        _ => return Err(Error::SYNTAX),
    };
    let db = (args[0].eq_ignore_ascii_case(b"flushdb")).then_some(databases.start);
    engine.emit_event(ServerEvent::Flush { db, is_async, is_done: false });
    for db in databases {
        engine.cx.db.flush_database(db, is_async, |id| engine.sessions.clients.mark_dirty(id));
    }
    engine.sessions.invalidate_tracked_keys();
    engine.emit_event(ServerEvent::Flush { db, is_async, is_done: true });
    // Without ASYNC, the reply is deferred until the memory is freed. Other clients are not blocked.
    let Some(garbage) =
        (!is_async && engine.can_block()).then(|| engine.cx.db.lazy_free.take_garbage()).flatten()
    else {
        return Ok(engine.cx.reply.write_ok());
    };
    let free_completion = engine.platform.scheduler.drop_in_background(garbage);
    engine.defer_reply(|mut reply| {
        Box::pin(async move {
            free_completion.await;
            reply.write_ok();
            reply
        })
    });
    Ok(())
}

fn swapdb(engine: &mut Engine, args: Args) -> Result {
    if engine.cx.settings.cluster_enabled {
        return Err(Error::new("ERR SWAPDB is not allowed in cluster mode"));
    }
    parse_i32(&args[1]).map_err(|_| Error::new("ERR invalid first DB index"))?;
    parse_i32(&args[2]).map_err(|_| Error::new("ERR invalid second DB index"))?;
    let db_indexes = [
        parse_database_index(&engine.cx, &args[1], "SWAPDB")?,
        parse_database_index(&engine.cx, &args[2], "SWAPDB")?,
    ];
    engine.cx.db.swap_databases(db_indexes, |id| engine.sessions.clients.mark_dirty(id));
    if db_indexes[0] != db_indexes[1] {
        engine.sessions.invalidate_tracked_keys();
    }
    engine.emit_event(ServerEvent::DatabasesSwapped(db_indexes));
    engine.cx.reply.write_ok();
    Ok(())
}
