//! HOTKEYS. Redis measures during a [`Session`] that a command starts, and Valkey in [`Windows`] that a setting
//! enables. Both can be active at once.
//!
//! While either is active, the dispatcher measures every command individually and reports it here. Otherwise
//! its fast path never reaches this module.

mod session;
mod top_keys;
mod windows;

use kvd_config::Settings;
use kvd_resp::Args;
use kvd_slots::SlotSet;
use smallvec::SmallVec;

use self::session::{Metric, Session, UsageSample};
use self::windows::{WindowOptions, Windows};
use super::FinishedCall;
use crate::{Command, CommandFlags, Context, Engine, Error, Info, ProcessStats, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("hotkeys", &[
    Command::engine("start", -2, start).admin().no_script()
        .doc("METRICS count [CPU] [NET] [COUNT k] [DURATION seconds] [SAMPLE ratio] [SLOTS count slot [slot ...]]", "Starts to rank keys by CPU time or network bytes."),
    Command::engine("stop", 2, stop).admin().no_script().doc("", "Stops ranking keys, and keeps the results."),
    Command::engine("get", 2, get).admin().no_script().doc("", "Returns the keys with the highest load."),
    Command::engine("reset", 2, reset).admin().no_script().doc("", "Discards the results."),
]).doc("", "Finds the keys with the highest load.")];

#[derive(Default)]
pub(crate) struct HotKeys {
    session: Option<Session>,
    windows: Option<Windows>,
}

impl HotKeys {
    pub fn apply_settings(&mut self, settings: &Settings, now: u64) {
        let options = WindowOptions::from_settings(settings);
        if options != self.windows.as_ref().map(|windows| windows.options) {
            self.windows = options.map(|options| Windows::new(options, now));
        }
    }

    pub fn is_active(&self) -> bool {
        self.windows.is_some() || self.session.as_ref().is_some_and(Session::is_active)
    }

    fn find_active_session(&mut self) -> Option<&mut Session> {
        self.session.as_mut().filter(|session| session.is_active())
    }

    /// Completes the current window, and ends a session whose DURATION has elapsed.
    pub fn advance_time(&mut self, now: u64, process: &dyn ProcessStats) {
        if let Some(windows) = &mut self.windows {
            windows.advance_time(now);
        }
        if let Some(session) = self.find_active_session()
            && session.deadline.is_some_and(|deadline| now >= deadline)
        {
            session.end = Some(UsageSample::take(now, process));
        }
    }

    /// A session attributes a script's time to its declared keys, and a window counts the script's commands.
    #[inline(never)]
    pub fn record_duration(&mut self, cx: &mut Context, call: &FinishedCall, nanos: u64) {
        if !cx.is_in_script() {
            self.record_metric(cx, call, Metric::CpuNanos, nanos);
        }
        if let Some(windows) = &mut self.windows
            && !cx.is_from_master()
            && !call.entry.command.flags.intersects(CommandFlags::RUNS_SCRIPT)
            && windows.should_sample(&mut cx.rng)
        {
            windows.count_accesses(cx.db.index, &collect_keys(call));
        }
    }

    pub fn record_traffic(&mut self, cx: &mut Context, call: &FinishedCall, byte_count: u64) {
        self.record_metric(cx, call, Metric::NetworkBytes, byte_count);
    }

    #[inline(never)]
    fn record_metric(&mut self, cx: &mut Context, call: &FinishedCall, metric: Metric, amount: u64) {
        if let Some(session) = self.find_active_session().filter(|_| !cx.is_replaying()) {
            session.record(metric, amount, &collect_keys(call), &mut cx.rng);
        }
    }

    pub fn write_info(&self, info: &mut Info) {
        if let Some(session) = &self.session {
            info.add_field("hotkeys-tracking-active", u8::from(session.is_active()));
        }
    }
}

fn collect_keys<'a>(call: &FinishedCall<'a>) -> SmallVec<&'a [u8], 4> {
    let args = call.args;
    call.entry.command.iter_key_indexes(args).map(|index| args.get_required(index)).collect()
}

fn take_usage_sample(engine: &Engine) -> UsageSample {
    UsageSample::take(engine.cx.db.now, &*engine.platform.process)
}

fn start(engine: &mut Engine, args: Args) -> Result {
    if engine.stats.hot_keys.find_active_session().is_some() {
        return Err(Error::new("ERR hotkey tracking session already in progress"));
    }
    let shard_slots = engine.router.as_ref().map(|router| router.collect_shard_slots());
    engine.stats.hot_keys.session =
        Some(Session::parse(args.skip(2), take_usage_sample(engine), shard_slots.as_ref())?);
    engine.stats.update_timing_mode(&engine.cx.settings);
    engine.cx.reply.write_ok();
    Ok(())
}

fn stop(engine: &mut Engine, _: Args) -> Result {
    let now = take_usage_sample(engine);
    let Some(session) = engine.stats.hot_keys.find_active_session() else {
        return Ok(engine.cx.reply.write_null());
    };
    session.end = Some(now);
    engine.stats.update_timing_mode(&engine.cx.settings);
    engine.cx.reply.write_ok();
    Ok(())
}

fn get(engine: &mut Engine, _: Args) -> Result {
    let now = take_usage_sample(engine);
    match &engine.stats.hot_keys {
        HotKeys { session: Some(session), .. } => {
            let shard_slots =
                engine.router.as_ref().map_or_else(SlotSet::all, |router| router.collect_shard_slots());
            session.write_report(&mut engine.cx.reply, now, &shard_slots)
        }
        HotKeys { windows: Some(windows), .. } => windows.write_report(&mut engine.cx.reply),
        _ => engine.cx.reply.write_null(),
    }
    Ok(())
}

fn reset(engine: &mut Engine, _: Args) -> Result {
    let hot_keys = &mut engine.stats.hot_keys;
    if hot_keys.find_active_session().is_some() {
        return Err(Error::new("ERR hotkey tracking session in progress, stop tracking first"));
    }
    *hot_keys = HotKeys::default();
    hot_keys.apply_settings(&engine.cx.settings, engine.cx.db.now);
    engine.cx.reply.write_ok();
    Ok(())
}
