//! DELAY.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use kvd_engine::parse::{to_keyword, truncate_for_error};
use kvd_engine::{Command, DaemonCommand, Engine, Result, Role, err};
use kvd_resp::{Args, parse_u64};

use super::DelayError;
use super::log::ApplyLimit;
use crate::Server;

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[
    Command::container("delay", &[
        Command::daemon("apply", 3, apply).admin().no_script().no_multi().stale()
            .doc("<ALL | time | offset>", "Applies the received writes before a point at once, and pauses there."),
        Command::daemon("pause", 2, |server, engine, _| set_paused(server, engine, true)).admin().no_script().no_multi().stale()
            .doc("", "Stops applying writes. They are still received."),
        Command::daemon("resume", 2, |server, engine, _| set_paused(server, engine, false)).admin().no_script().no_multi().stale()
            .doc("", "Applies writes again when their delay has passed."),
    ]).admin().doc("", "Controls a delayed replica."),
];

#[derive(Debug, thiserror::Error)]
enum CommandError {
    #[error(
        "the replica is paused, but has already applied the stream up to offset {offset}, which arrived at {time}"
    )]
    AlreadyApplied { offset: u64, time: humantime::Rfc3339Timestamp },
    #[error("the replica is paused, but has received the stream only up to offset {0}")]
    NotReceived(u64),
    #[error("the replica has no delay log that continues its data; see its log")]
    NoLog,
    #[error(transparent)]
    Delay(#[from] DelayError),
}

/// Runs `operation` on the link's thread, to completion even if the client disconnects.
fn run_on_link_thread(
    server: &Server,
    engine: &mut Engine,
    operation: impl Future<Output = std::result::Result<(), CommandError>> + Send + 'static,
) -> Result {
    let delay = &server.replication.delay;
    let runtime = delay.runtime.get().filter(|_| engine.role() != Role::Master && delay.is_active());
    let task = runtime.ok_or(err!("This server is not a replica with replica-delay"))?.spawn(operation);
    crate::reply_when_done(engine, async move {
        task.await.map_err(|error| CommandError::Delay(std::io::Error::from(error).into()))?
    })
}

fn set_paused(server: &Arc<Server>, engine: &mut Engine, is_paused: bool) -> Result {
    let client_address = engine.client().peer.address.clone();
    let owner = server.clone();
    run_on_link_thread(server, engine, async move {
        let delay = &owner.replication.delay;
        let _guard = delay.cursor_lock.lock().await;
        let action = if is_paused { "pausing" } else { "resuming" };
        tracing::info!("{action} the delayed stream, as client {client_address} requests");
        Ok(delay.set_paused(is_paused).map_err(DelayError::from)?)
    })
}

fn parse_limit(arg: &[u8]) -> Result<ApplyLimit> {
    let all = ApplyLimit { time_ms: u64::MAX, offset: u64::MAX };
    let parse_time =
        || humantime::parse_rfc3339(str::from_utf8(arg).ok()?).ok()?.duration_since(UNIX_EPOCH).ok();
    if &*to_keyword(arg) == b"all" {
        Ok(all)
    } else if let Some(offset) = parse_u64(arg) {
        Ok(ApplyLimit { offset, ..all })
    } else if let Some(time) = parse_time() {
        // A write that was made at `time` is left out.
        Ok(ApplyLimit { time_ms: (time.as_millis() as u64).saturating_sub(1), ..all })
    } else {
        Err(err!(
            "'{}' is not ALL, an offset, or a time in UTC such as 2027-01-08T14:30:00Z",
            truncate_for_error(arg)
        ))
    }
}

fn apply(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let limit = parse_limit(&args[2])?;
    let request =
        format!("DELAY APPLY {} from {}", truncate_for_error(&args[2]), engine.client().peer.address);
    let owner = server.clone();
    run_on_link_thread(server, engine, async move {
        let delay = &owner.replication.delay;
        let _guard = delay.cursor_lock.lock().await;
        delay.set_paused(true).map_err(DelayError::from)?;
        owner.reconcile_delay_log().await?;
        let (cursor, summary) =
            delay.with_log(|log| log.get_cursor().zip(log.summarize())).ok_or(CommandError::NoLog)?;
        if cursor.offset > limit.offset || cursor.time_ms > limit.time_ms {
            let time = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(cursor.time_ms));
            return Err(CommandError::AlreadyApplied { offset: cursor.offset, time });
        } else if limit.offset != u64::MAX
            && limit.offset > summary.end_offset
            && !summary.has_unapplied_snapshot
        {
            return Err(CommandError::NotReceived(summary.end_offset));
        }
        // The link may continue to append.
        let end = delay.with_log(|log| log.get_end_location());
        while delay.with_log(|log| log.is_unapplied(end)) && owner.apply_next_change(limit).await? {
            tokio::task::yield_now().await;
        }
        let cursor = delay.with_log(|log| log.get_cursor()).ok_or(CommandError::NoLog)?;
        tracing::info!("the delayed stream is paused at offset {}, after {request}", cursor.offset);
        Ok(())
    })
}
