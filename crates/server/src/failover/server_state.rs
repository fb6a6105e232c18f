//! Builds the node's view of the server. The engine's part is sampled periodically, so the node never waits
//! for the engine.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::{Endpoint, Fsync};
use kvd_engine::{AdmissionMode, Engine, Role, TICK_INTERVAL};
use kvd_failover::node::ServerState;
use kvd_failover::{
    AofId, BootId, DirectoryId, HELLO_CHANNEL, IneligibleReason, ReplicationId, RunId, SentinelId, Time,
    WriteBlocker,
};
use kvd_runtime::CommitLimit;

use super::{NodeState, read_clock};
use crate::Server;
use crate::aof::{AofFailure, identify_directory};
use crate::replication::{LinkState, get_announced_port};

#[derive(Default)]
pub struct ObservedState {
    engine_state: ServerState,
    /// The engine counts as hung if it has not been sampled again by then.
    hang_deadline: Time,
    /// The last master that was accepted, with its run id if it sent one.
    pub upstream: Option<(Endpoint, Option<RunId>)>,
    /// `masteruser` and `masterauth`.
    pub credentials: (Vec<u8>, Vec<u8>),
    /// The last rejected login that was logged.
    pub last_login_error: Option<String>,
    pub store_failure: Option<String>,
    pub cannot_be_enrolled: bool,
    /// `replica-announce-ip`, and the port that is announced to other servers.
    pub announced_address: (Option<String>, u16),
}

pub fn read_directory_id(directory: &Path) -> Option<DirectoryId> {
    DirectoryId::parse(format!("{:016x}", identify_directory(&std::fs::metadata(directory).ok()?)))
}

/// A cause that a switchover can resolve comes first. The node adds a failure of the AOF.
fn get_write_blocker(engine: &Engine) -> Option<WriteBlocker> {
    let blockers = [
        (engine.is_blocked_by_failed_save(), WriteBlocker::SnapshotFailed),
        (engine.admission().is_out_of_memory(), WriteBlocker::OutOfMemory),
        (engine.role() == Role::Master && engine.has_too_few_replicas(), WriteBlocker::TooFewReplicas),
        (engine.is_paused_by_operator(), WriteBlocker::Paused),
    ];
    blockers.into_iter().find_map(|(is_blocking, blocker)| is_blocking.then_some(blocker))
}

pub fn read_boot_id() -> Option<BootId> {
    BootId::parse(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().replace('-', ""))
}

pub async fn run_engine_sampling(server: Arc<Server>) {
    loop {
        server
            .failover
            .wait_for_state(|state| state.node.group_id().is_some() || !state.links.is_empty())
            .await;
        tokio::time::sleep(TICK_INTERVAL).await;
        server.sample_engine(&*server.daemon.engine.lock().await);
    }
}

impl Server {
    /// Call it whenever the node must learn of a change at once.
    pub fn sample_engine(self: &Arc<Self>, engine: &Engine) {
        let settings = engine.settings();
        // Every sentinel implementation names its connections `sentinel-ID-...`.
        let parse_sentinel_id =
            |name: &str| SentinelId::parse(name.strip_prefix("sentinel-")?.split('-').next()?);
        let required_replica_count =
            if settings.min_replicas_max_lag > 0 { settings.min_replicas_to_write } else { 0 };
        let server_state = ServerState {
            is_loaded: !engine.is_loading(),
            has_keys: engine.db().keyspace().key_count() > 0,
            sentinel_id_prefixes: engine
                .iter_subscriber_names(HELLO_CHANNEL.as_bytes())
                .filter_map(parse_sentinel_id)
                .collect(),
            aof_id: self.aof.continuity_id().and_then(|id| AofId::parse(format!("{id:x}"))),
            is_fsync_always: settings.appendfsync == Fsync::Always,
            priority: settings.get_replica_priority(),
            write_blocker: get_write_blocker(engine),
            directory_id: self.failover.directory_id,
            min_members: settings.sync_min_members.max(required_replica_count.saturating_add(1)),
            is_protection_enabled: settings.lossless_failover,
            sync_timeout: Duration::from_millis(settings.sync_timeout),
            read_lease: Duration::from_millis(settings.sync_read_lease),
            are_replies_drained: engine.admission().mode() == AdmissionMode::PauseWrites
                && !engine.has_unsent_replies(),
            max_members: settings.sync_max_members,
            module_names: engine.list_modules().iter().map(|module| module.name.clone()).collect(),
            ..ServerState::default()
        };
        let hang_deadline =
            read_clock() + Duration::from_millis(settings.busy_reply_threshold).max(2 * TICK_INTERVAL);
        let credentials = (settings.masteruser.clone(), settings.masterauth.clone());
        self.update_node(|NodeState { observed, .. }| {
            observed.announced_address = (settings.replica_announce_ip.clone(), get_announced_port(settings));
            observed.engine_state = server_state;
            observed.hang_deadline = hang_deadline;
            observed.credentials = credentials;
        });
    }

    /// `DEBUG SLEEP` simulates a hang in failover tests, so `busy-reply-threshold` does not apply to it.
    pub fn simulate_hang(self: &Arc<Self>) {
        self.update_node(|state| state.observed.hang_deadline = Time::ZERO);
    }

    pub(super) fn build_server_state(
        &self,
        NodeState { observed, replication_links, last_master, .. }: &NodeState,
    ) -> ServerState {
        let status = self.replication.get_status();
        let upstream = observed
            .upstream
            .as_ref()
            .filter(|(upstream_addr, _)| status.master.as_ref() == Some(upstream_addr));
        let previous_id = status.previous.map(|(id, _)| id);
        let failure = self.aof.subscribe_to_failure().borrow().clone();
        ServerState {
            // The kernel may have dropped what it could not sync.
            aof_id: observed.engine_state.aof_id.filter(|_| !matches!(failure, Some(AofFailure::Sync(_)))),
            replicaof: status.master,
            last_master: last_master.clone(),
            upstream_run_id: upstream.and_then(|(_, run_id)| *run_id),
            is_link_up: status.link_state == LinkState::Connected,
            replication_ids: [status.id]
                .into_iter()
                .chain(previous_id)
                .filter_map(ReplicationId::parse)
                .collect(),
            offset: status.received_offset,
            aof_offset: self.daemon.barrier.get_limit(CommitLimit::Aof),
            disk_stall: self.aof.get_stall_duration(),
            engine_stall: self.daemon.engine.get_client_hold_time(),
            wall_clock_ms: kvd_net::unix_millis() as i64,
            ineligible_reason: failure
                .map(|failure| IneligibleReason::AofFailed(failure.to_string()))
                .or(status.halt_reason.map(|reason| IneligibleReason::ReplicationHalted(reason.to_string())))
                .or_else(|| observed.store_failure.clone().map(IneligibleReason::StateFileFailed)),
            is_hung: read_clock() >= observed.hang_deadline,
            has_served_read: self.daemon.barrier.take_lease_usage(),
            cannot_be_enrolled: observed.cannot_be_enrolled,
            replicas: status.replicas,
            has_kvd_replica: !replication_links.is_empty(),
            ..observed.engine_state.clone()
        }
    }
}
