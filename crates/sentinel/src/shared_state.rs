//! The state that the commands and the driver share.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::{Config, GroupSettings, SentinelSettings};
use kvd_engine::{Engine, Info, InfoSource};
use kvd_failover::{Monitor, Revision, SentinelState, Time};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};

use crate::asynchronous_replicas::ReplicaModes;
use crate::commands::lookup::DelayedLookups;
use crate::conversions::{DEFAULT_DOWN_AFTER, to_group_definition};
use crate::disk_writer::DiskWriter;
use crate::loopback::LoopbackMapping;
use crate::password_proof::Proofs;
use crate::scripts::ScriptQueue;

pub(crate) struct Sentinel {
    /// Commands lock this while they hold the engine, so never lock the engine while holding it.
    core: Mutex<Core>,
    pub disk: DiskWriter,
    pub proofs: Proofs,
    /// Random bytes from which the padding of proofs is derived.
    pub padding_secret: [u8; 32],
    /// Wakes the driver after a command has changed the monitor.
    pub change_notifier: Notify,
    /// The last stored revision that has been passed to the monitor.
    pub applied_revision: watch::Sender<Revision>,
    /// Notified by `SHUTDOWN`.
    pub shutdown_notifier: Notify,
    started_at: Instant,
}

pub(crate) struct Core {
    pub monitor: Monitor,
    /// The settings of each monitored group, as they are written to the config file.
    pub groups: BTreeMap<String, GroupSettings>,
    /// The current settings. Their `groups` field keeps its value from startup.
    pub settings: SentinelSettings,
    pub scripts: ScriptQueue,
    pub replica_modes: ReplicaModes,
    pub delayed_lookups: DelayedLookups,
    /// For groups that `SENTINEL MONITOR` adds.
    pub default_down_after: Duration,
    pub default_failover_timeout: Duration,
    /// One bit for each entry of [`crate::commands::debug::SIMULATED_FAILURES`].
    pub simulated_failures: u8,
    pub tilt_count: u64,
}

impl Core {
    pub fn create_loopback_mapping(&self, engine: &Engine) -> LoopbackMapping {
        LoopbackMapping::new(&engine.client().peer, self.settings.announce_ip.as_deref())
    }
}

impl Sentinel {
    pub fn new(config: &Config, stored_state: SentinelState, disk: DiskWriter) -> Self {
        let groups = &config.sentinel.groups;
        let monitor_config = kvd_failover::MonitorConfig {
            groups: groups.iter().map(to_group_definition).collect(),
            announce_hostnames: config.sentinel.announce_hostnames,
        };
        let mut monitor = Monitor::restore(Time::ZERO, monitor_config, stored_state, rand::random());
        // Synchronises the state file and the config file, either of which may have changed while the
        // sentinel was stopped.
        monitor.checkpoint();
        let groups = groups.iter().map(|group| (group.name.clone(), group.clone())).collect();
        let defaults = GroupSettings::new("", Default::default(), 1);
        Sentinel {
            core: Mutex::new(Core {
                monitor,
                groups,
                settings: config.sentinel.clone(),
                scripts: ScriptQueue::new(config.settings.dir.clone()),
                replica_modes: ReplicaModes::default(),
                default_down_after: DEFAULT_DOWN_AFTER,
                default_failover_timeout: Duration::from_millis(defaults.failover_timeout),
                delayed_lookups: DelayedLookups::default(),
                simulated_failures: 0,
                tilt_count: 0,
            }),
            disk,
            proofs: Proofs::default(),
            padding_secret: rand::random(),
            change_notifier: Notify::new(),
            applied_revision: watch::Sender::new(0),
            shutdown_notifier: Notify::new(),
            started_at: Instant::now(),
        }
    }

    /// Locks the core, and returns it with the time at which the lock was acquired.
    pub fn lock(&self) -> (MutexGuard<'_, Core>, Time) {
        let core = self.core.lock();
        (core, Time::ZERO + self.started_at.elapsed())
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Core, Time) -> T) -> T {
        let (mut core, now) = self.lock();
        self.change_notifier.notify_one();
        change(&mut core, now)
    }
}

impl InfoSource for Sentinel {
    fn write_info(self: Arc<Self>, _engine: &Engine, section: &str, info: &mut Info) {
        if section != "sentinel" {
            return;
        }
        let (core, now) = self.lock();
        let tilt_started_at = core.monitor.tilt_started_at();
        info.add_field("sentinel_masters", core.groups.len());
        info.add_field("sentinel_tilt", u8::from(tilt_started_at.is_some()));
        info.add_field(
            "sentinel_tilt_since_seconds",
            tilt_started_at.map_or(-1, |started_at| now.duration_since(started_at).as_secs() as i64),
        );
        info.add_field("sentinel_total_tilt", core.tilt_count);
        info.add_field("sentinel_running_scripts", core.scripts.count_running());
        info.add_field("sentinel_scripts_queue_length", core.scripts.jobs().len());
        info.add_field("sentinel_simulate_failure_flags", core.simulated_failures);
        for (index, group) in core.monitor.iter_group_statuses(now).enumerate() {
            let status = match (group.odown_duration, group.master.link.sdown_duration) {
                (Some(_), _) => "odown",
                (None, Some(_)) => "sdown",
                (None, None) => "ok",
            };
            let master = &group.master.link.addr;
            let mut line =
                format!("name={},status={status},address={}:{}", group.name, master.host, master.port);
            let _ = write!(line, ",slaves={},sentinels={}", group.replicas.len(), group.sentinels.len() + 1);
            info.add_field(format_args!("master{index}"), line);
        }
    }
}
