//! Statistics: the counters of INFO, command timing, the command logs, hot keys and the latency monitor.

pub(crate) mod command_log;
pub(crate) mod hot_keys;
pub(crate) mod latency;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use hdrhistogram::Histogram;
use kvd_config::Settings;
use kvd_resp::Args;

use self::command_log::{CommandLogs, LogKind};
use self::hot_keys::HotKeys;
use self::latency::LatencyMonitor;
use crate::dispatch::table::{CommandEntry, CommandId};
use crate::{Client, Clock, CommandFlags, CommandTable, Context, Db, Error, TrafficCounters};

/// Scripts can return arbitrary error codes, so the number that are counted by name is limited.
const MAX_ERROR_CODES: usize = 128;
const RATE_SAMPLE_COUNT: usize = 16;
/// A command whose request or reply is larger than this may be slow, so it is measured individually.
pub(crate) const LARGE_MESSAGE_BYTES: usize = 4096;

/// A command that has run and was measured individually.
#[derive(Clone, Copy)]
pub(crate) struct FinishedCall<'a> {
    pub client: &'a Client,
    pub entry: &'a CommandEntry,
    pub args: Args<'a>,
}

#[derive(Default)]
pub(crate) struct CommandStats {
    pub call_count: u64,
    pub total_nanos: u64,
    pub rejected_count: u64,
    pub failed_count: u64,
    /// In nanoseconds, up to a second.
    pub histogram: Option<Box<Histogram<u64>>>,
}

struct RateSample {
    unix_millis: u64,
    /// Calls, bytes read and bytes written.
    totals: [u64; 3],
}

#[derive(Default)]
pub(crate) struct Stats {
    pub started_at: u64,
    pub commands: Vec<CommandStats>,
    pub error_counts: BTreeMap<String, u64>,
    pub error_replies: u64,
    pub replication_errors: u64,
    pub connection_count: u64,
    pub rejected_connections: u64,
    pub output_limit_disconnections: u64,
    pub evicted_clients: u64,
    pub evicted_scripts: u64,
    /// The entries that defragmentation has moved, and those that it has visited and not moved.
    pub defrag_hits: u64,
    pub defrag_misses: u64,
    pub call_count: u64,
    pub startup_memory: usize,
    pub peak_memory: usize,
    rate_samples: VecDeque<RateSample>,
    pub timer: CallTimer,
    /// HOTKEYS is active, or a command log's threshold is so low that every command must be measured.
    pub is_timing_every_command: bool,
    /// A module has subscribed to the results of commands.
    pub reports_results: bool,
    pub last_failed_command: Option<CommandId>,
    command_logs: CommandLogs,
    pub hot_keys: HotKeys,
    latency: LatencyMonitor,
}

/// The counters of INFO `commandstats`, and `total_commands_processed`.
pub struct CallCounters {
    commands: Vec<CommandStats>,
    call_count: u64,
}

impl crate::Engine {
    /// Sets the counters of calls to zero, and returns their values for [`Self::restore_call_counters`].
    pub fn take_call_counters(&mut self) -> CallCounters {
        let zeroed_commands = self.stats.commands.iter().map(|_| CommandStats::default()).collect();
        CallCounters {
            commands: std::mem::replace(&mut self.stats.commands, zeroed_commands),
            call_count: std::mem::take(&mut self.stats.call_count),
        }
    }

    /// Discards the calls since `counters` were taken.
    pub fn restore_call_counters(&mut self, counters: CallCounters) {
        // A module may have added commands meanwhile.
        self.stats.commands.iter_mut().zip(counters.commands).for_each(|(current, saved)| *current = saved);
        self.stats.call_count = counters.call_count;
    }
}

impl Stats {
    pub fn new(table: &CommandTable, now: u64) -> Self {
        let commands = table.entries().iter().map(|_| CommandStats::default()).collect();
        Self {
            started_at: now,
            commands,
            startup_memory: kvd_storage::memory::used_bytes(),
            ..Self::default()
        }
    }

    pub fn apply_settings(&mut self, settings: &Settings, now: u64) {
        self.command_logs.apply_settings(settings);
        self.hot_keys.apply_settings(settings, now);
        self.update_timing_mode(settings);
    }

    pub fn update_timing_mode(&mut self, settings: &Settings) {
        self.is_timing_every_command = self.hot_keys.is_active()
            || self.reports_results
            || LogKind::Slow.get_threshold(settings) < 1000
            || LogKind::LargeRequest.get_threshold(settings) <= LARGE_MESSAGE_BYTES as u64
            || LogKind::LargeReply.get_threshold(settings) <= LARGE_MESSAGE_BYTES as u64;
    }

    /// For CONFIG RESETSTAT. The command logs, hot keys and the latency monitor have their own reset commands.
    pub fn reset_counters(&mut self, table: &CommandTable) {
        let Self {
            startup_memory,
            timer,
            is_timing_every_command,
            reports_results,
            command_logs,
            hot_keys,
            latency,
            started_at,
            ..
        } = std::mem::take(self);
        *self = Self {
            startup_memory,
            timer,
            is_timing_every_command,
            reports_results,
            command_logs,
            hot_keys,
            latency,
            ..Self::new(table, started_at)
        };
    }

    /// Reports a call that took `nanos` to the latency monitor, the slow log and HOTKEYS.
    #[inline]
    pub fn record_call_duration(&mut self, cx: &mut Context, call: &FinishedCall, nanos: u64) {
        if cx.settings.latency_monitor_threshold > 0 {
            let is_fast = call.entry.command.flags.intersects(CommandFlags::FAST);
            self.record_latency(cx, if is_fast { "fast-command" } else { "command" }, nanos);
        }
        self.command_logs.record(cx, LogKind::Slow, call, nanos / 1000);
        if self.is_timing_every_command {
            self.hot_keys.record_duration(cx, call, nanos);
        }
    }

    /// Reports the sizes of a call's request and reply to their command logs and to HOTKEYS.
    #[inline]
    pub fn record_call_sizes(
        &mut self,
        cx: &mut Context,
        call: &FinishedCall,
        request_len: u64,
        reply_len: u64,
    ) {
        self.command_logs.record(cx, LogKind::LargeRequest, call, request_len);
        self.command_logs.record(cx, LogKind::LargeReply, call, reply_len);
        if self.is_timing_every_command {
            self.hot_keys.record_traffic(cx, call, request_len + reply_len);
        }
    }

    /// Reads the clock, for timing and as the time of `db`. Returns Unix nanoseconds.
    #[inline]
    pub fn start_timer(&mut self, db: &mut Db, clock: &dyn Clock) -> u64 {
        self.timer.started_at = clock.unix_nanos();
        db.set_time(self.timer.started_at / 1_000_000);
        self.timer.started_at
    }

    /// Divides the time since the last clock reading evenly among the calls since then. Returns that time in
    /// nanoseconds.
    #[inline]
    pub fn attribute_elapsed_time(&mut self, cx: &mut Context, clock: &dyn Clock) -> u64 {
        if self.timer.called_ids.is_empty() {
            return 0;
        }
        let started_at = self.timer.started_at;
        let elapsed_nanos = self.start_timer(&mut cx.db, clock).saturating_sub(started_at);
        let nanos_per_call = elapsed_nanos / self.timer.count_calls();
        while let Some((id, call_count)) = self.timer.pop_calls() {
            self.count_timed_calls(id, call_count, nanos_per_call, cx.settings.latency_tracking);
        }
        elapsed_nanos
    }

    #[inline]
    fn command_mut(&mut self, id: CommandId) -> &mut CommandStats {
        &mut self.commands[usize::from(id.0)]
    }

    /// Counts a call that was not timed.
    #[inline]
    pub fn count_call(&mut self, id: CommandId, error: Option<&Error>) {
        self.call_count += 1;
        self.command_mut(id).call_count += 1;
        if let Some(error) = error {
            self.count_failure(id);
            self.count_error(error);
        }
    }

    #[inline]
    pub fn count_timed_calls(
        &mut self,
        id: CommandId,
        call_count: u64,
        nanos_per_call: u64,
        is_histogram_enabled: bool,
    ) {
        self.call_count += call_count;
        let stats = self.command_mut(id);
        stats.call_count += call_count;
        stats.total_nanos += call_count * nanos_per_call;
        if is_histogram_enabled {
            let create_histogram = || {
                Box::new(
                    Histogram::new_with_bounds(1, 1_000_000_000, 2)
                        .expect("the histogram bounds are constant and valid"),
                )
            };
            stats
                .histogram
                .get_or_insert_with(create_histogram)
                .saturating_record_n(nanos_per_call.max(1), call_count);
        }
    }

    pub fn count_failure(&mut self, id: CommandId) {
        self.command_mut(id).failed_count += 1;
        self.last_failed_command = Some(id);
    }

    pub fn count_rejection(&mut self, id: CommandId) {
        self.command_mut(id).rejected_count += 1;
    }

    pub fn count_error(&mut self, error: &Error) {
        self.error_replies += 1;
        let code = error.code();
        if let Some(count) = self.error_counts.get_mut(code) {
            *count += 1;
        } else if self.error_counts.len() < MAX_ERROR_CODES && code.len() <= 32 {
            self.error_counts.insert(code.to_owned(), 1);
        }
    }

    pub fn record_sample(&mut self, now: u64, traffic: &TrafficCounters) {
        self.peak_memory = self.peak_memory.max(kvd_storage::memory::used_bytes());
        if self.rate_samples.len() == RATE_SAMPLE_COUNT {
            self.rate_samples.pop_front();
        }
        let totals = [self.call_count, traffic.bytes_read.load(Relaxed), traffic.bytes_written.load(Relaxed)];
        self.rate_samples.push_back(RateSample { unix_millis: now, totals });
    }

    /// Calls, bytes read and bytes written, each per second.
    pub fn compute_rates(&self) -> [u64; 3] {
        let (Some(first_sample), Some(last_sample)) = (self.rate_samples.front(), self.rate_samples.back())
        else {
            return [0; 3];
        };
        let millis = last_sample.unix_millis.saturating_sub(first_sample.unix_millis);
        std::array::from_fn(|index| {
            (last_sample.totals[index].saturating_sub(first_sample.totals[index]) * 1000)
                .checked_div(millis)
                .unwrap_or(0)
        })
    }
}

/// The calls since the clock was last read.
#[derive(Default)]
pub(crate) struct CallTimer {
    /// Unix nanoseconds.
    pub started_at: u64,
    /// The commands whose entry in `call_counts` is not 0.
    called_ids: Vec<CommandId>,
    /// Indexed by [`CommandId`].
    call_counts: Vec<u64>,
}

impl CallTimer {
    #[inline]
    pub fn add(&mut self, id: CommandId) {
        match self.call_counts.get_mut(usize::from(id.0)) {
            Some(count @ 1..) => *count += 1,
            _ => self.add_first_call(id),
        }
    }

    fn add_first_call(&mut self, id: CommandId) {
        let index = usize::from(id.0);
        if index >= self.call_counts.len() {
            self.call_counts.resize(index + 1, 0);
        }
        self.call_counts[index] = 1;
        self.called_ids.push(id);
    }

    fn count_calls(&self) -> u64 {
        self.called_ids.iter().map(|id| self.call_counts[usize::from(id.0)]).sum()
    }

    /// Removes the calls of one command, and returns it with their number.
    fn pop_calls(&mut self) -> Option<(CommandId, u64)> {
        let id = self.called_ids.pop()?;
        Some((id, std::mem::take(&mut self.call_counts[usize::from(id.0)])))
    }
}
