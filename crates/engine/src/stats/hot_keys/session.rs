//! Redis's form of HOTKEYS: ranks keys by CPU time and by network bytes, from START to STOP.

use std::ops::RangeInclusive;
use std::time::Duration;

use kvd_resp::{Args, Reply, parse_i64};
use kvd_slots::{SLOT_COUNT, SlotSet, compute_slot};
use kvd_storage::{Key, Prng};
use rand::RngExt;

use super::top_keys::TopKeys;
use crate::commands::cluster::parse_slot;
use crate::parse::{take_option_value, to_keyword};
use crate::{Error, ProcessStats, Result, err};

#[derive(Clone, Copy)]
pub enum Metric {
    CpuNanos,
    NetworkBytes,
}

#[derive(Default)]
struct MetricTotals {
    /// `None` unless HOTKEYS START named the metric.
    top_keys: Option<TopKeys>,
    /// Of all commands with keys.
    total: u64,
    /// Of the commands in the selected slots.
    selected_total: u64,
    /// Of the sampled commands among those.
    sampled_total: u64,
}

#[derive(Clone, Copy)]
pub struct UsageSample {
    unix_millis: u64,
    /// The process's user and system time.
    cpu_times: [Duration; 2],
}

impl UsageSample {
    pub fn take(unix_millis: u64, process: &dyn ProcessStats) -> Self {
        Self { unix_millis, cpu_times: process.get_cpu_times() }
    }
}

pub struct Session {
    /// Indexed by [`Metric`].
    metrics: [MetricTotals; 2],
    /// One in this many commands is ranked.
    sample_ratio: u32,
    /// The SLOTS option.
    selected_slots: Option<SlotSet>,
    /// In Unix milliseconds.
    pub deadline: Option<u64>,
    start: UsageSample,
    /// `None` while it is active.
    pub end: Option<UsageSample>,
}

fn parse_in_range(arg: &[u8], range: RangeInclusive<i64>, error: &'static str) -> Result<u32> {
    parse_i64(arg)
        .filter(|number| range.contains(number))
        .map(|number| number as u32)
        .ok_or(Error::new(error))
}

/// Removes `METRICS count metric...` from `options`. Returns whether each [`Metric`] is named.
fn take_metrics(options: &mut Args) -> Result<[bool; 2]> {
    if options.len() < 2 || !take_option_value(options)?.eq_ignore_ascii_case(b"metrics") {
        return Err(Error::new("ERR METRICS parameter is required"));
    }
    let mut is_named = [false; 2];
    for _ in 0..parse_in_range(take_option_value(options)?, 1..=2, "ERR METRICS count must be > 0 and <= 2")?
    {
        let arg = options
            .pop_front()
            .ok_or(Error::new("ERR METRICS count does not match number of metric types provided"))?;
        let (metric, name) = match &*to_keyword(arg) {
            b"cpu" => (Metric::CpuNanos, "CPU"),
            b"net" => (Metric::NetworkBytes, "NET"),
            // Redis skips a metric that it does not know.
            _ => continue,
        };
        if std::mem::replace(&mut is_named[metric as usize], true) {
            return Err(err!("METRICS {name} defined more than once!"));
        }
    }
    if !is_named.contains(&true) {
        return Err(Error::new("ERR METRICS no valid metrics passed. Supported: CPU|NET"));
    }
    Ok(is_named)
}

/// Removes the `count` slots of the SLOTS option from `options`.
fn take_slots(options: &mut Args, count: &[u8], shard_slots: &SlotSet) -> Result<SlotSet> {
    let slot_count =
        parse_in_range(count, 1..=SLOT_COUNT as i64, "ERR SLOTS count must be between 1 and 16384")?;
    if options.len() < slot_count as usize {
        return Err(Error::new("ERR not enough slot numbers provided"));
    }
    let mut slots = SlotSet::default();
    for _ in 0..slot_count {
        match parse_slot(take_option_value(options)?)? {
            slot if !shard_slots.contains(slot) => return Err(err!("slot {slot} not handled by this node")),
            slot if slots.contains(slot) => return Err(Error::new("ERR duplicate slot number")),
            slot => slots.insert(slot..=slot),
        }
    }
    Ok(slots)
}

impl Session {
    /// Creates a session from the `options` of HOTKEYS START. `shard_slots` is set in cluster mode.
    pub fn parse(mut options: Args, start: UsageSample, shard_slots: Option<&SlotSet>) -> Result<Self> {
        let is_named = take_metrics(&mut options)?;
        let mut key_count = 10;
        let mut seconds = 0;
        let mut sample_ratio = 1;
        let mut selected_slots = None;
        while let Some(option) = options.pop_front() {
            let value = take_option_value(&mut options)?;
            match &*to_keyword(option) {
                b"count" => key_count = parse_in_range(value, 1..=64, "ERR COUNT must be between 1 and 64")?,
                b"duration" => {
                    seconds =
                        parse_in_range(value, 0..=1_000_000, "ERR DURATION must be between 0 and 1000000")?
                }
                b"sample" => {
                    sample_ratio =
                        parse_in_range(value, 1..=i32::MAX.into(), "ERR SAMPLE ratio must be positive")?
                }
                b"slots" if selected_slots.is_some() => {
                    return Err(Error::new("ERR SLOTS parameter already specified"));
                }
                b"slots" => {
                    let shard_slots = shard_slots
                        .ok_or(Error::new("ERR SLOTS parameter cannot be used in non-cluster mode"))?;
                    selected_slots = Some(take_slots(&mut options, value, shard_slots)?);
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        let metrics = is_named.map(|is_named| MetricTotals {
            top_keys: is_named.then(|| TopKeys::new(key_count as usize)),
            ..MetricTotals::default()
        });
        let deadline = (seconds > 0).then(|| start.unix_millis + u64::from(seconds) * 1000);
        Ok(Self { metrics, sample_ratio, selected_slots, deadline, start, end: None })
    }

    pub fn is_active(&self) -> bool {
        self.end.is_none()
    }

    /// Divides a command's `amount` evenly among its `keys`. The database is not part of a key's identity.
    pub fn record(&mut self, metric: Metric, amount: u64, keys: &[&[u8]], rng: &mut Prng) {
        let Some(amount_per_key) = amount.checked_div(keys.len() as u64) else { return };
        let totals = &mut self.metrics[metric as usize];
        totals.total += amount;
        if self.selected_slots.as_ref().is_some_and(|slots| !slots.contains(compute_slot(keys[0]))) {
            return;
        }
        totals.selected_total += amount;
        if let Some(top_keys) = &mut totals.top_keys
            && rng.random_ratio(1, self.sample_ratio)
        {
            totals.sampled_total += amount;
            keys.iter().for_each(|key| top_keys.add_weight(0, Key::new(key), amount_per_key));
        }
    }

    /// Writes the reply of HOTKEYS GET. Without the SLOTS option, it lists `shard_slots` as selected.
    pub fn write_report(&self, reply: &mut Reply, now: UsageSample, shard_slots: &SlotSet) {
        let [cpu, network] = &self.metrics;
        let end = self.end.unwrap_or(now);
        let has_selection = self.selected_slots.is_some();
        let has_sampled_selection = has_selection && self.sample_ratio > 1;
        let totals = [
            has_sampled_selection.then_some(("sampled-commands-selected-slots-us", cpu.sampled_total / 1000)),
            has_selection.then_some(("all-commands-selected-slots-us", cpu.selected_total / 1000)),
            Some(("all-commands-all-slots-us", cpu.total / 1000)),
            has_sampled_selection
                .then_some(("net-bytes-sampled-commands-selected-slots", network.sampled_total)),
            has_selection.then_some(("net-bytes-all-commands-selected-slots", network.selected_total)),
        ];
        let mut fields = Vec::from_iter(totals.into_iter().flatten());
        fields.extend([
            ("net-bytes-all-commands-all-slots", network.total),
            ("collection-start-time-unix-ms", self.start.unix_millis),
            ("collection-duration-ms", end.unix_millis.saturating_sub(self.start.unix_millis)),
        ]);
        let mut rankings = Vec::new();
        if let Some(top_keys) = &cpu.top_keys {
            let [user_millis, system_millis] = [0, 1].map(|index| {
                end.cpu_times[index].saturating_sub(self.start.cpu_times[index]).as_millis() as u64
            });
            fields
                .extend([("total-cpu-time-user-ms", user_millis), ("total-cpu-time-sys-ms", system_millis)]);
            rankings.push(("by-cpu-time-us", top_keys.list_top(), 1000));
        }
        if let Some(top_keys) = &network.top_keys {
            fields.push(("total-net-bytes", network.sampled_total));
            rankings.push(("by-net-bytes", top_keys.list_top(), 1));
        }
        reply.begin_array(1);
        reply.begin_map(3 + fields.len() + rankings.len());
        reply.write_bulk("tracking-active");
        reply.write_flag(self.is_active());
        reply.write_bulk("sample-ratio");
        reply.write_int(self.sample_ratio.into());
        reply.write_bulk("selected-slots");
        let slots = self.selected_slots.as_ref().unwrap_or(shard_slots);
        reply.begin_array(slots.ranges().count());
        for range in slots.ranges() {
            let bounds = &[*range.start(), *range.end()][..range.len().min(2)];
            reply.begin_array(bounds.len());
            bounds.iter().for_each(|&slot| reply.write_int(slot.into()));
        }
        for (name, value) in fields {
            reply.write_bulk(name);
            reply.write_int(value as i64);
        }
        for (name, counters, divisor) in rankings {
            reply.write_bulk(name);
            reply.begin_array(2 * counters.len());
            for counter in counters {
                reply.write_bulk(&counter.name);
                reply.write_int(counter.weight.div_ceil(divisor) as i64);
            }
        }
    }
}
