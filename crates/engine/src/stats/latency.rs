//! LATENCY: spikes by kind of event, and histograms by command.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;

use kvd_resp::Args;

use super::Stats;
use crate::dispatch::command::EngineHandler;
use crate::dispatch::table::CommandId;
use crate::parse::truncate_for_error;
use crate::{Command, Context, Engine, Result, err};

const MAX_SAMPLE_COUNT: usize = 160;

const fn define_subcommand(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    Command::engine(name, arity, handler).admin().no_script().allow_loading_and_stale()
}

pub const COMMANDS: &[Command] = &[Command::container(
    "latency",
    &[
        define_subcommand("doctor", 2, doctor).doc("", "Returns a readable report on latency spikes."),
        define_subcommand("graph", 3, graph).doc("event", "Draws an event's spikes as text."),
        define_subcommand("histogram", -2, histogram)
            .doc("[command [command ...]]", "Returns the latency distribution of commands."),
        define_subcommand("history", 3, history).doc("event", "Lists an event's spikes."),
        define_subcommand("latest", 2, latest).doc("", "Lists the latest and worst spike of each event."),
        define_subcommand("reset", -2, reset).doc("[event [event ...]]", "Deletes recorded spikes."),
    ],
)
.doc("", "Reports on latency.")];

/// The highest latency of one second.
#[derive(Clone, Copy, Default)]
struct LatencySample {
    unix_seconds: u64,
    millis: u64,
}

#[derive(Default)]
struct LatencyHistory {
    samples: VecDeque<LatencySample>,
    max_millis: u64,
}

#[derive(Default)]
pub(crate) struct LatencyMonitor(BTreeMap<&'static str, LatencyHistory>);

impl LatencyMonitor {
    fn get(&self, event: &[u8]) -> Option<&LatencyHistory> {
        self.0.get(str::from_utf8(event).ok()?)
    }
}

impl Stats {
    /// Records an event that reached `latency-monitor-threshold`.
    pub fn record_latency(&mut self, cx: &Context, event: &'static str, nanos: u64) {
        let millis = nanos / 1_000_000;
        let threshold = cx.settings.latency_monitor_threshold;
        if threshold == 0 || millis < threshold {
            return;
        }
        let event_history = self.latency.0.entry(event).or_default();
        let unix_seconds = cx.db.now / 1000;
        event_history.max_millis = event_history.max_millis.max(millis);
        match event_history.samples.back_mut() {
            Some(sample) if sample.unix_seconds == unix_seconds => sample.millis = sample.millis.max(millis),
            _ => event_history.samples.push_back(LatencySample { unix_seconds, millis }),
        }
        if event_history.samples.len() > MAX_SAMPLE_COUNT {
            event_history.samples.pop_front();
        }
    }
}

fn latest(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.begin_array(engine.stats.latency.0.len());
    for (event, event_history) in &engine.stats.latency.0 {
        let LatencySample { unix_seconds, millis } =
            event_history.samples.back().copied().unwrap_or_default();
        engine.cx.reply.begin_array(4);
        engine.cx.reply.write_bulk(event);
        [unix_seconds, millis, event_history.max_millis]
            .into_iter()
            .for_each(|number| engine.cx.reply.write_int(number as i64));
    }
    Ok(())
}

fn history(engine: &mut Engine, args: Args) -> Result {
    let event_history = engine.stats.latency.get(&args[2]);
    engine.cx.reply.begin_array(event_history.map_or(0, |event_history| event_history.samples.len()));
    for &LatencySample { unix_seconds, millis } in
        event_history.into_iter().flat_map(|event_history| &event_history.samples)
    {
        engine.cx.reply.begin_array(2);
        engine.cx.reply.write_int(unix_seconds as i64);
        engine.cx.reply.write_int(millis as i64);
    }
    Ok(())
}

fn reset(engine: &mut Engine, args: Args) -> Result {
    let event_count = engine.stats.latency.0.len();
    let event_names = args.skip(2);
    engine.stats.latency.0.retain(|event, _| {
        !event_names.is_empty() && event_names.iter().all(|name| name != event.as_bytes())
    });
    engine.cx.reply.write_count(event_count - engine.stats.latency.0.len());
    Ok(())
}

fn format_summary(event: &str, event_history: &LatencyHistory) -> String {
    let millis = event_history.samples.iter().map(|sample| sample.millis);
    let max_sample = millis.clone().max().unwrap_or(0);
    let min_sample = millis.min().unwrap_or(0);
    format!(
        "{event} - high {max_sample} ms, low {min_sample} ms (all time high {} ms)\n",
        event_history.max_millis
    )
}

fn graph(engine: &mut Engine, args: Args) -> Result {
    let event = truncate_for_error(&args[2]);
    let event_history =
        engine.stats.latency.get(&args[2]).ok_or_else(|| err!("No samples available for event '{event}'"))?;
    let mut text = format_summary(&event, event_history);
    for &LatencySample { unix_seconds, millis } in &event_history.samples {
        let age = (engine.cx.db.now / 1000).saturating_sub(unix_seconds);
        let bar = "#".repeat((millis * 50).div_ceil(event_history.max_millis) as usize);
        let _ = writeln!(text, "{age:>7} s ago {millis:>6} ms {bar}");
    }
    engine.cx.reply.write_text(text);
    Ok(())
}

fn doctor(engine: &mut Engine, _: Args) -> Result {
    let event_history: String = engine
        .stats
        .latency
        .0
        .iter()
        .map(|(event, event_history)| format_summary(event, event_history))
        .collect();
    engine
        .cx
        .reply
        .write_text(match (event_history.is_empty(), engine.cx.settings.latency_monitor_threshold) {
        (true, 0) => {
            "Latency monitoring is off. Turn it on with CONFIG SET latency-monitor-threshold MILLISECONDS.\n"
                .into()
        }
        (true, threshold) => format!("No event has reached latency-monitor-threshold ({threshold} ms).\n"),
        (false, _) => format!(
            "{event_history}SLOWLOG GET lists the slow commands, and LATENCY GRAPH shows the time of each spike.\n"
        ),
    });
    Ok(())
}

fn histogram(engine: &mut Engine, args: Args) -> Result {
    let command_ids: Vec<CommandId> = match args.skip(2) {
        names if names.is_empty() => engine.table.iter_top_level().collect(),
        names => names.iter().filter_map(|name| engine.table.find_by_full_name(name)).collect(),
    };
    let ids =
        command_ids.iter().flat_map(|id| std::iter::once(id).chain(&engine.table.entry(*id).subcommands));
    let histograms: BTreeMap<_, _> = ids
        .filter_map(|&id| {
            Some((
                &engine.table.entry(id).full_name,
                engine.stats.commands[usize::from(id.0)].histogram.as_ref()?,
            ))
        })
        .collect();
    engine.cx.reply.begin_map(histograms.len());
    for (name, histogram) in histograms {
        let mut cumulative_count = 0;
        let buckets = histogram.iter_log(1024, 2.0).filter(|bucket| bucket.count_since_last_iteration() > 0);
        let buckets: Vec<_> = buckets
            .map(|bucket| (bucket.value_iterated_to() / 1000, bucket.count_since_last_iteration()))
            .collect();
        engine.cx.reply.write_bulk(name);
        engine.cx.reply.begin_map(2);
        engine.cx.reply.write_bulk("calls");
        engine.cx.reply.write_int(histogram.len() as i64);
        engine.cx.reply.write_bulk("histogram_usec");
        engine.cx.reply.begin_map(buckets.len());
        for (micros, call_count) in buckets {
            cumulative_count += call_count;
            engine.cx.reply.write_int(micros as i64);
            engine.cx.reply.write_int(cumulative_count as i64);
        }
    }
    Ok(())
}
