//! ROLE, and replication's part of INFO.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_engine::{Engine, Info, Result, VisibleRole};
use kvd_resp::Args;

use super::{LinkState, ReplicaPhase, Replication, SyncCounts};
use crate::Server;

/// `None` on a master. A replica without a master reports the host `?`, as a sentinel does for an unknown
/// one.
fn get_visible_master(engine: &Engine) -> Option<Endpoint> {
    let create_placeholder = || Endpoint { host: "?".into(), port: 0 };
    let is_master = engine.admission().get_visible_role() == VisibleRole::Master;
    (!is_master).then(|| engine.settings().replicaof.clone().unwrap_or_else(create_placeholder))
}

pub fn role(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let offset = engine.db().stream().offset() as i64;
    let master = get_visible_master(engine);
    let state = server.replication.state.lock();
    let reply = engine.reply();
    if let Some(master) = master {
        reply.begin_array(5);
        reply.write_bulk("slave");
        reply.write_bulk(&master.host);
        reply.write_int(master.port.into());
        reply.write_bulk(match state.upstream.state {
            LinkState::Connect => "connect",
            LinkState::Connecting => "connecting",
            LinkState::Sync => "sync",
            LinkState::Connected => "connected",
        });
        reply.write_int(if state.upstream.state == LinkState::Connected { offset } else { -1 });
    } else {
        reply.begin_array(3);
        reply.write_bulk("master");
        reply.write_int(offset);
        reply.begin_array(state.iter_online_replicas().count());
        for replica in state.iter_online_replicas() {
            reply.write_bulk_array([
                &replica.host,
                &replica.port.to_string(),
                &replica.acknowledged_offset.unwrap_or(0).to_string(),
            ]);
        }
    }
    Ok(())
}

/// A replica's link to its master, for the health paths.
#[derive(Clone, Copy)]
pub struct MasterLinkStatus {
    pub state: LinkState,
    pub is_halted: bool,
    /// The time since the master last sent anything.
    pub idle_time: Duration,
    pub unapplied_bytes: u64,
}

/// The memory that the backlog uses.
pub struct BacklogMemory {
    /// The part that is within `repl-backlog-size`.
    pub retained_bytes: usize,
    /// The remainder, which has not been sent to a replica or applied yet.
    pub excess_bytes: usize,
}

impl Replication {
    /// Returns `None` if the server reports itself as a master.
    pub fn get_link_status(&self, engine: &Engine) -> Option<MasterLinkStatus> {
        get_visible_master(engine)?;
        let state = self.state.lock();
        Some(MasterLinkStatus {
            state: state.upstream.state,
            is_halted: state.upstream.halt_reason.is_some(),
            idle_time: state.upstream.last_received_at.elapsed(),
            unapplied_bytes: state.end_offset().saturating_sub(engine.db().stream().offset()),
        })
    }

    pub fn write_info(&self, engine: &Engine, info: &mut Info) {
        let settings = engine.settings();
        let offset = engine.db().stream().offset();
        let good_replica_count = engine.count_good_replicas();
        let state = &mut *self.state.lock();
        let to_age_seconds = |time: Option<Instant>| time.map_or(-1, |time| time.elapsed().as_secs() as i64);
        info.add_field("role", if get_visible_master(engine).is_none() { "master" } else { "slave" });
        if let Some(master) = get_visible_master(engine) {
            let upstream = &state.upstream;
            let is_up = state.upstream.state == LinkState::Connected;
            info.add_field("master_host", &master.host);
            info.add_integer("master_port", master.port);
            info.add_field("master_link_status", if is_up { "up" } else { "down" });
            info.add_integer(
                "master_last_io_seconds_ago",
                to_age_seconds(is_up.then_some(upstream.last_received_at)),
            );
            info.add_integer("master_sync_in_progress", u8::from(upstream.state == LinkState::Sync));
            info.add_integer(
                "slave_read_repl_offset",
                self.delay.get_received_offset().unwrap_or(offset.max(state.end_offset())),
            );
            info.add_integer("slave_repl_offset", offset);
            if !is_up {
                info.add_integer("master_link_down_since_seconds", to_age_seconds(upstream.down_since));
            }
            if let Some(cause) = &upstream.halt_reason {
                info.add_field("replication_halted", cause);
            }
            if let Some(blocker) = self.master_usage.find_switchover_blocker(settings) {
                info.add_field("switchover_blocker", blocker);
            }
            info.add_integer(
                "slave_priority",
                if upstream.halt_reason.is_some() || engine.is_loading() {
                    0
                } else {
                    settings.get_replica_priority()
                },
            );
            info.add_integer("slave_read_only", u8::from(settings.replica_read_only));
            info.add_integer(
                "replica_announced",
                u8::from(settings.replica_announced && !self.delay.is_active()),
            );
            self.write_asynchronous_info(state, info);
        }
        info.add_integer("connected_slaves", state.replicas.len());
        if settings.min_replicas_to_write > 0 && settings.min_replicas_max_lag > 0 {
            info.add_integer("min_slaves_good_slaves", good_replica_count);
        }
        for (index, replica) in state.replicas.values().enumerate() {
            let phase = match replica.phase {
                ReplicaPhase::WaitingForSnapshot => "wait_bgsave",
                ReplicaPhase::Syncing => "send_bulk",
                ReplicaPhase::Online => "online",
            };
            let host = &replica.host;
            let port = replica.port;
            let offset = replica.acknowledged_offset.unwrap_or(0);
            let mode = replica.mode.get_name().map(|name| format!(",mode={name}")).unwrap_or_default();
            let lag = to_age_seconds(Some(replica.last_received_at));
            info.add_field(
                format_args!("slave{index}"),
                format_args!("ip={host},port={port},state={phase},offset={offset},lag={lag}{mode}"),
            );
        }
        let previous = state.history.previous.as_ref();
        let backlog = state.history.backlog.as_ref();
        info.add_field("master_replid", &state.history.id);
        info.add_field("master_replid2", previous.map_or("0".repeat(40), |(id, _)| id.clone()));
        info.add_integer("master_repl_offset", offset);
        info.add_integer("second_repl_offset", previous.map_or(-1, |(_, end)| *end as i64 + 1));
        info.add_integer("repl_backlog_active", u8::from(backlog.is_some()));
        info.add_integer("repl_backlog_size", state.backlog_size);
        info.add_integer("repl_backlog_first_byte_offset", backlog.map_or(0, |backlog| backlog.start() + 1));
        info.add_integer(
            "repl_backlog_histlen",
            backlog.map_or(0, |backlog| offset.max(backlog.end()) - backlog.start()),
        );
    }

    pub fn write_stats(&self, info: &mut Info) {
        let sync_counts = &self.state.lock().sync_counts;
        info.add_integer("sync_full", sync_counts.full_syncs);
        info.add_integer("sync_partial_ok", sync_counts.partial_syncs);
        info.add_integer("sync_partial_err", sync_counts.refused_partial_syncs);
        info.add_integer("sync_rewind", sync_counts.served_rewinds);
        info.add_integer("total_rewinds", sync_counts.completed_rewinds);
        info.add_integer("total_rewound_bytes", sync_counts.rewound_bytes);
    }

    pub fn reset_stats(&self) {
        self.state.lock().sync_counts = SyncCounts::default();
    }

    pub fn get_backlog_memory(&self) -> BacklogMemory {
        let state = self.state.lock();
        let held_bytes = state.history.backlog.as_ref().map_or(0, |backlog| backlog.end() - backlog.start());
        BacklogMemory {
            retained_bytes: held_bytes.min(state.backlog_size) as usize,
            excess_bytes: held_bytes.saturating_sub(state.backlog_size) as usize,
        }
    }
}
