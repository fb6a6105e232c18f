//! INFO. The engine, the platform and the host each add their fields to a section.

use std::fmt::{self, Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use kvd_resp::{Args, FloatText};

use super::memory::MemoryBreakdown;
use crate::maintenance::count_exempt_memory;
use crate::session::pubsub::SubscriptionKind;
use crate::stats::CommandStats;
use crate::{ClientKind, Command, Engine, EngineMode, KVD_VERSION, REDIS_VERSION, Result};

pub const COMMANDS: &[Command] = &[Command::engine("info", -1, info)
    .allow_loading_and_stale()
    .dangerous()
    .sentinel()
    .doc("[section [section ...]]", "Describes the server's state.")];

struct Section {
    title: &'static str,
    is_default: bool,
    /// `None` if both the server and the sentinel have this section.
    required_mode: Option<EngineMode>,
    write: fn(&Engine, &mut Info),
}

const fn define_section(
    title: &'static str,
    required_mode: Option<EngineMode>,
    write: fn(&Engine, &mut Info),
) -> Section {
    Section { title, is_default: true, required_mode, write }
}

const SERVER_ONLY: Option<EngineMode> = Some(EngineMode::Server);

const SECTIONS: &[Section] = &[
    define_section("Server", None, write_server_section),
    define_section("Clients", None, write_clients_section),
    define_section("Memory", SERVER_ONLY, write_memory_section),
    define_section("Persistence", SERVER_ONLY, |engine, info| {
        info.add_integer("loading", u8::from(engine.is_loading()))
    }),
    define_section("Stats", None, write_stats_section),
    define_section("Replication", SERVER_ONLY, |_, _| ()),
    define_section("CPU", None, |_, _| ()),
    define_section("Hotkeys", SERVER_ONLY, |engine, info| engine.stats.hot_keys.write_info(info)),
    define_section("Modules", SERVER_ONLY, |engine, info| {
        engine.modules.host.inspect(|host| host.write_module_lines(info));
    }),
    Section { is_default: false, ..define_section("Commandstats", SERVER_ONLY, write_command_stats_section) },
    define_section("Errorstats", SERVER_ONLY, write_error_stats_section),
    Section { is_default: false, ..define_section("Latencystats", SERVER_ONLY, write_latency_stats_section) },
    define_section("Cluster", SERVER_ONLY, |engine, info| {
        info.add_integer("cluster_enabled", u8::from(engine.router.is_some()))
    }),
    define_section("Keyspace", SERVER_ONLY, write_keyspace_section),
    define_section("Sentinel", Some(EngineMode::Sentinel), |_, _| ()),
];

/// The text of INFO.
#[derive(Default)]
pub struct Info(String);

impl Info {
    /// Begins a section.
    pub fn add_section(&mut self, title: &str) {
        if !self.0.is_empty() {
            self.0.push_str("\r\n");
        }
        self.add_line(format_args!("# {title}"));
    }

    /// Appends `name:value`.
    pub fn add_field(&mut self, name: impl Display, value: impl Display) {
        self.add_line(format_args!("{name}:{value}"));
    }

    /// Like [`Info::add_field`], and several times as fast.
    pub fn add_integer(&mut self, name: &'static str, value: impl itoa::Integer) {
        self.add_trusted_field(name, itoa::Buffer::new().format(value));
    }

    /// Neither `name` nor `value` has a line break.
    fn add_trusted_field(&mut self, name: &str, value: &str) {
        self.0.push_str(name);
        self.0.push(':');
        self.0.push_str(value);
        self.0.push_str("\r\n");
    }

    /// Line breaks in `line` become spaces, so that a value cannot inject a field.
    fn add_line(&mut self, line: fmt::Arguments) {
        let start = self.0.len();
        let _ = self.0.write_fmt(line);
        if memchr::memchr2(b'\r', b'\n', &self.0.as_bytes()[start..]).is_some() {
            let line = self.0.split_off(start);
            self.0.push_str(&line.replace(['\r', '\n'], " "));
        }
        self.0.push_str("\r\n");
    }

    /// Appends the fields `name` and `name_human`.
    pub fn add_bytes_field(&mut self, name: &'static str, bytes: usize) {
        self.add_integer(name, bytes);
        self.0.push_str(name);
        self.add_trusted_field("_human", &format_human_bytes(bytes));
    }
}

/// Formats a size as INFO's `*_human` fields do, for example `1.50M`.
pub fn format_human_bytes(bytes: usize) -> String {
    match bytes.checked_ilog2().unwrap_or(0) / 10 {
        0 => format!("{bytes}B"),
        power => format!(
            "{:.2}{}",
            bytes as f64 / (1u64 << (10 * power)) as f64,
            &"BKMGTPE"[power as usize..][..1]
        ),
    }
}

fn info(engine: &mut Engine, args: Args) -> Result {
    let text = engine.build_info_reply(&Vec::from_iter(args.skip(1).iter()));
    engine.cx.reply.write_text(text);
    Ok(())
}

/// The sections that modules add to INFO.
pub trait ModuleInfoSource: Sync {
    /// Appends each section whose title, or whose module's name, satisfies `is_selected`.
    fn write_sections(&self, engine: &mut Engine, is_selected: &dyn Fn(&str) -> bool, info: &mut Info);

    /// Returns the memory that modules have allocated by other means and reported.
    fn get_external_bytes(&self) -> usize;
}

impl Engine {
    /// Returns the text of INFO with these arguments.
    pub fn build_info_reply(&mut self, names: &[&[u8]]) -> String {
        let is_requested = |title: &str| names.iter().any(|name| name.eq_ignore_ascii_case(title.as_bytes()));
        let includes_all = is_requested("all") || is_requested("everything");
        let includes_default = names.is_empty() || is_requested("default");
        let is_default =
            |title: &str| SECTIONS.iter().any(|section| section.title == title && section.is_default);
        let mut info = Info(self.build_info_text(|title| {
            includes_all || (includes_default && is_default(title)) || is_requested(title)
        }));
        let includes_modules = is_requested("everything") || is_requested("modules");
        let is_builtin = |name: &&[u8]| {
            let mut titles = SECTIONS.iter().map(|section| section.title).chain(["all", "default"]);
            titles.any(|title| name.eq_ignore_ascii_case(title.as_bytes()))
        };
        // A module's callback may be slow, or may itself request a built-in section.
        if let Some(source) =
            self.modules.info_source.filter(|_| includes_modules || !names.iter().all(is_builtin))
        {
            source.write_sections(self, &|title| includes_modules || is_requested(title), &mut info);
            if is_requested("debug") && !self.list_modules().is_empty() {
                info.add_section("Debug");
                info.add_integer("used_memory_module_external", source.get_external_bytes());
            }
        }
        info.0
    }
}

pub(crate) fn build_info_text(engine: &Engine, is_selected: impl Fn(&str) -> bool) -> String {
    let mut info = Info(String::with_capacity(4096));
    for section in SECTIONS {
        if section.required_mode.is_none_or(|mode| mode == engine.table.mode) && is_selected(section.title) {
            info.add_section(section.title);
            let name = section.title.to_lowercase();
            (section.write)(engine, &mut info);
            engine.platform.process.write_info(&name, &mut info);
            if let Some(source) = engine.host.info_source() {
                source.write_info(engine, &name, &mut info);
            }
        }
    }
    info.0
}

fn write_server_section(engine: &Engine, info: &mut Info) {
    let uptime = engine.cx.db.now.saturating_sub(engine.stats.started_at) / 1000;
    info.add_field("redis_version", REDIS_VERSION);
    info.add_field("server_name", "kvd");
    info.add_field("kvd_version", KVD_VERSION);
    info.add_field("redis_mode", engine.get_mode_name());
    info.add_integer("arch_bits", usize::BITS);
    info.add_field("run_id", engine.run_id());
    info.add_integer("tcp_port", engine.cx.settings.get_main_port());
    info.add_integer("server_time_usec", engine.stats.timer.started_at / 1000);
    info.add_integer("uptime_in_seconds", uptime);
    info.add_integer("uptime_in_days", uptime / 86400);
    info.add_integer("hz", 1000 / crate::TICK_INTERVAL.as_millis());
    if !engine.cx.settings.availability_zone.is_empty() {
        info.add_field("availability_zone", engine.cx.settings.availability_zone.escape_ascii());
    }
}

fn write_clients_section(engine: &Engine, info: &mut Info) {
    let [mut connected_count, mut blocked_count, mut subscribed_count, mut watching_count] = [0; 4];
    let [mut max_input_bytes, mut max_output_bytes] = [0; 2];
    for client in engine.sessions.clients.iter_unordered() {
        connected_count += usize::from(matches!(client.kind, ClientKind::Normal | ClientKind::Master));
        blocked_count += usize::from(engine.admission.is_counted_as_blocked(client));
        subscribed_count += usize::from(client.is_subscribed());
        watching_count += usize::from(client.watched.len() > 0);
        max_input_bytes = client.input_capacity.max(max_input_bytes);
        max_output_bytes = client.mailbox.count_pending_bytes().max(max_output_bytes);
    }
    let (blocking_keys, blocking_keys_on_nokey) = engine.cx.db.blocked_keys.count_keys();
    info.add_integer("connected_clients", connected_count);
    info.add_integer("maxclients", engine.cx.settings.maxclients);
    info.add_integer("client_recent_max_input_buffer", max_input_bytes);
    info.add_integer("client_recent_max_output_buffer", max_output_bytes);
    info.add_integer("blocked_clients", blocked_count);
    info.add_integer("tracking_clients", engine.sessions.tracking.client_count);
    info.add_integer("pubsub_clients", subscribed_count);
    info.add_integer("watching_clients", watching_count);
    info.add_integer("total_watched_keys", engine.cx.db.watchers.key_count());
    info.add_integer("total_blocking_keys", blocking_keys);
    info.add_integer("total_blocking_keys_on_nokey", blocking_keys_on_nokey);
}

fn write_memory_section(engine: &Engine, info: &mut Info) {
    let memory = MemoryBreakdown::from_engine(engine);
    let resident_bytes = engine.platform.process.get_resident_bytes();
    let lazy_free_counters = &engine.cx.db.lazy_free.counters;
    info.add_bytes_field("used_memory", memory.used_bytes);
    info.add_bytes_field("used_memory_rss", resident_bytes);
    info.add_bytes_field("used_memory_peak", memory.peak_bytes);
    info.add_field("used_memory_peak_perc", format_args!("{:.2}%", memory.compute_peak_percentage()));
    info.add_integer("used_memory_overhead", memory.overhead_bytes);
    info.add_integer("used_memory_startup", memory.startup_bytes);
    info.add_integer("used_memory_dataset", memory.dataset_bytes);
    info.add_field("used_memory_dataset_perc", format_args!("{:.2}%", memory.compute_dataset_percentage()));
    engine.scripting.write_memory_info(info);
    info.add_bytes_field("maxmemory", engine.cx.settings.maxmemory as usize);
    info.add_field("maxmemory_policy", engine.cx.settings.maxmemory_policy);
    info.add_field(
        "mem_fragmentation_ratio",
        format_args!("{:.2}", resident_bytes as f64 / memory.used_bytes.max(1) as f64),
    );
    info.add_integer("mem_fragmentation_bytes", resident_bytes as i64 - memory.used_bytes as i64);
    info.add_integer("mem_not_counted_for_evict", count_exempt_memory(&engine.cx.db, &engine.host));
    info.add_integer("mem_replication_backlog", memory.backlog_bytes);
    info.add_integer("mem_total_replication_buffers", memory.backlog_bytes + memory.replica_bytes);
    info.add_integer("mem_clients_slaves", memory.replica_bytes);
    info.add_integer("mem_clients_normal", memory.client_bytes);
    info.add_field("mem_allocator", "jemalloc");
    info.add_integer("allocator_frag_bytes", kvd_storage::memory::reclaimable_bytes());
    info.add_integer("active_defrag_running", u8::from(engine.cx.db.is_defragmenting()));
    info.add_integer("lazyfree_pending_objects", lazy_free_counters.pending_objects.load(Relaxed));
    info.add_integer("lazyfreed_objects", lazy_free_counters.freed_objects.load(Relaxed));
}

fn write_stats_section(engine: &Engine, info: &mut Info) {
    let stats = &engine.stats;
    let key_stats = &engine.cx.db.stats;
    let (tracked_keys, tracked_items, tracked_prefixes) = engine.sessions.tracking.count_entries();
    info.add_integer("total_connections_received", stats.connection_count);
    info.add_integer("total_commands_processed", stats.call_count);
    let [calls, read_rate, write_rate] = stats.compute_rates();
    let traffic = engine.platform.process.traffic();
    info.add_integer("instantaneous_ops_per_sec", calls);
    for (direction, total, rate) in
        [("input", &traffic.bytes_read, read_rate), ("output", &traffic.bytes_written, write_rate)]
    {
        info.add_field(format_args!("total_net_{direction}_bytes"), total.load(Relaxed));
        info.add_field(
            format_args!("instantaneous_{direction}_kbps"),
            format_args!("{:.2}", rate as f64 / 1024.0),
        );
    }
    info.add_integer("rejected_connections", stats.rejected_connections);
    info.add_integer("expired_subkeys", key_stats.expired_fields);
    info.add_integer("expired_keys", key_stats.expired_keys);
    info.add_field("expired_stale_perc", format_args!("{:.2}", key_stats.stale_fraction * 100.0));
    info.add_integer("evicted_keys", key_stats.evicted_keys);
    let databases = engine.cx.db.keyspace().databases().iter();
    info.add_integer(
        "blessed_keys",
        databases.map(|database| database.count_visible_keys().no_evict).sum::<usize>(),
    );
    info.add_integer("evicted_clients", stats.evicted_clients);
    info.add_integer("evicted_scripts", stats.evicted_scripts);
    info.add_integer("active_defrag_hits", stats.defrag_hits);
    info.add_integer("active_defrag_misses", stats.defrag_misses);
    info.add_integer("active_defrag_key_hits", key_stats.defrag_key_hits);
    info.add_integer("active_defrag_key_misses", key_stats.defrag_key_misses);
    info.add_integer("keyspace_hits", key_stats.hits);
    info.add_integer("keyspace_misses", key_stats.misses);
    info.add_integer(
        "pubsub_channels",
        engine.sessions.subscribers.iter_names(SubscriptionKind::Channel).len(),
    );
    info.add_integer(
        "pubsub_patterns",
        engine.sessions.subscribers.iter_names(SubscriptionKind::Pattern).len(),
    );
    info.add_integer(
        "pubsubshard_channels",
        engine.sessions.subscribers.iter_names(SubscriptionKind::Shard).len(),
    );
    info.add_integer("tracking_total_keys", tracked_keys);
    info.add_integer("tracking_total_items", tracked_items);
    info.add_integer("tracking_total_prefixes", tracked_prefixes);
    info.add_integer("unexpected_error_replies", stats.replication_errors);
    info.add_integer("total_error_replies", stats.error_replies);
    info.add_integer("client_output_buffer_limit_disconnections", stats.output_limit_disconnections);
    let denial_fields = [
        "acl_access_denied_auth",
        "acl_access_denied_cmd",
        "acl_access_denied_key",
        "acl_access_denied_channel",
        "acl_access_denied_db",
    ];
    for (name, count) in denial_fields.into_iter().zip(engine.acl.denial_counts()) {
        info.add_integer(name, count);
    }
}

fn iter_command_stats(engine: &Engine) -> impl Iterator<Item = (&str, &CommandStats)> {
    engine
        .table
        .entries()
        .iter()
        .map(|command_entry| command_entry.full_name.as_str())
        .zip(&engine.stats.commands)
}

fn write_command_stats_section(engine: &Engine, info: &mut Info) {
    for (
        name,
        &CommandStats {
            call_count: calls,
            total_nanos: nanos,
            rejected_count: rejected,
            failed_count: failed,
            ..
        },
    ) in iter_command_stats(engine)
    {
        if calls + rejected + failed > 0 {
            let micros = nanos / 1000;
            let micros_per_call = nanos as f64 / 1000.0 / calls.max(1) as f64;
            info.add_field(
                format_args!("cmdstat_{}", name.replace([':', '#'], "_")),
                format_args!("calls={calls},usec={micros},usec_per_call={micros_per_call:.2},rejected_calls={rejected},failed_calls={failed}"),
            );
        }
    }
}

fn write_error_stats_section(engine: &Engine, info: &mut Info) {
    for (code, count) in &engine.stats.error_counts {
        info.add_field(
            format_args!("errorstat_{}", code.replace([':', '#'], "_")),
            format_args!("count={count}"),
        );
    }
}

fn write_latency_stats_section(engine: &Engine, info: &mut Info) {
    let percentiles = &engine.cx.settings.latency_tracking_info_percentiles;
    for (name, stats) in
        iter_command_stats(engine).filter(|_| engine.cx.settings.latency_tracking && !percentiles.is_empty())
    {
        let Some(histogram) = &stats.histogram else { continue };
        let format_percentile = |&percentile: &f64| {
            let micros = histogram.value_at_percentile(percentile) as f64 / 1000.0;
            format!("p{}={micros:.3}", FloatText::new(percentile).escape_ascii())
        };
        info.add_field(
            format_args!("latency_percentiles_usec_{name}"),
            Vec::from_iter(percentiles.iter().map(format_percentile)).join(","),
        );
    }
}

fn write_keyspace_section(engine: &Engine, info: &mut Info) {
    for (db, database) in engine
        .cx
        .db
        .keyspace()
        .databases()
        .iter()
        .enumerate()
        .filter(|(_, database)| database.count_visible_keys().total > 0)
    {
        let kvd_storage::KeyCounts { total: key_count, expiring: expiring_key_count, .. } =
            database.count_visible_keys();
        let ttl = database.average_ttl(engine.cx.db.expiry_now);
        let keys_with_expiring_fields = database.element_expiry_key_count();
        info.add_field(
            format_args!("db{db}"),
            format_args!("keys={key_count},expires={expiring_key_count},avg_ttl={ttl},subexpiry={keys_with_expiring_fields}"),
        );
    }
}
