//! TIME, MONITOR and LOLWUT.

use kvd_resp::Args;

use super::client::define_connection_command;
use crate::{Command, Context, Engine, Error, KVD_VERSION, REDIS_VERSION, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::engine("time", 1, time).fast().allow_loading_and_stale().doc("", "Returns the Unix time in seconds and microseconds."),
    define_connection_command("monitor", 1, monitor).admin().doc("", "Streams every command that the server executes."),
    Command::read("lolwut", -1, lolwut).fast().doc("[VERSION version]", "Returns the server's name and version."),
    crate::modules::MODULE_COMMAND,
    // A web page can make a browser send commands in the body of an HTTP request to a local port.
    define_connection_command("post", -1, reject_http).no_auth().allow_busy().no_queue().allow_subscribed().sentinel().hidden(),
    define_connection_command("host:", -1, reject_http).no_auth().allow_busy().no_queue().allow_subscribed().sentinel().hidden(),
];

fn time(engine: &mut Engine, _: Args) -> Result {
    // The time is constant within a script or a transaction.
    let micros = if engine.cx.is_nested() {
        engine.stats.timer.started_at
    } else {
        engine.platform.clock.unix_nanos()
    } / 1000;
    engine
        .cx
        .reply
        .write_bulk_array([micros / 1_000_000, micros % 1_000_000].map(|number| number.to_string()));
    Ok(())
}

fn monitor(engine: &mut Engine, _: Args) -> Result {
    if !engine.can_block() {
        return Err(Error::new("ERR MONITOR isn't allowed for DENY BLOCKING client"));
    }
    if engine.sessions.add_monitor(engine.cx.client_id()) {
        engine.cx.reply.write_ok();
    }
    Ok(())
}

fn lolwut(cx: &mut Context, _: Args) -> Result {
    cx.reply.write_text(format!("kvd {KVD_VERSION}, speaking Redis ver. {REDIS_VERSION}\n"));
    Ok(())
}

fn reject_http(engine: &mut Engine, _: Args) -> Result {
    tracing::warn!(
        "closing connection {}: it sent an HTTP request to the RESP port",
        engine.client().peer.address
    );
    engine.cx.close_after_reply();
    Ok(())
}
