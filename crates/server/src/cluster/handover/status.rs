//! Describes handovers in the formats of Redis and Valkey.

use kvd_cluster::{HandoverDirection, HandoverError, HandoverState, HandoverStatus, NodeId};
use kvd_failover::Time;
use kvd_resp::Reply;

use super::transfer::Progress;
use crate::Server;
use crate::failover::read_clock;

/// A handover in which this process takes or took part.
pub struct HandoverReport {
    pub status: HandoverStatus,
    own_node_id: NodeId,
    progress: Progress,
}

/// Lists the handovers, the newest first. Call it under the engine lock.
pub fn list_handovers(server: &Server) -> Vec<HandoverReport> {
    let driver = server.cluster();
    let (own_node_id, statuses) = {
        let core = &driver.state.lock().core;
        (core.node_id(), Vec::from_iter(core.iter_handovers().cloned()))
    };
    let transfers = driver.handovers.transfers.lock();
    let mut reports = Vec::from_iter(statuses.into_iter().rev().map(|mut status| {
        // The engine has yet to get the routing that follows from the result.
        if has_ended(&status.state) && transfers.running.contains_key(&status.id) {
            status.state = HandoverState::Committing;
        }
        HandoverReport { progress: transfers.get_progress(status.id), status, own_node_id }
    }));
    reports.sort_by_key(|report| std::cmp::Reverse(report.status.started_at));
    reports
}

pub fn has_ended(state: &HandoverState) -> bool {
    matches!(state, HandoverState::Completed | HandoverState::Failed(_))
}

fn to_unix_millis(time: Time) -> i64 {
    kvd_net::unix_millis() as i64 - read_clock().duration_since(time).as_millis() as i64
}

enum Field {
    Text(String),
    Integer(i64),
    Percentage(f64),
}

fn to_text(value: impl ToString) -> Field {
    Field::Text(value.to_string())
}

fn write_fields<const N: usize>(reply: &mut Reply, fields: [(&str, Field); N]) {
    reply.begin_map(N);
    for (name, value) in fields {
        reply.write_bulk(name);
        match value {
            Field::Text(text) => reply.write_bulk(text),
            Field::Integer(number) => reply.write_int(number),
            Field::Percentage(number) => reply.write_double(number),
        }
    }
}

impl HandoverReport {
    pub fn is_export(&self) -> bool {
        self.status.direction == HandoverDirection::Export
    }

    /// Returns the first argument on the source, and the second on the target.
    fn select_by_side<T>(&self, on_source: T, on_target: T) -> T {
        if self.is_export() { on_source } else { on_target }
    }

    fn get_source_id(&self) -> NodeId {
        self.select_by_side(self.own_node_id, self.status.peer_node_id)
    }

    pub fn get_target_id(&self) -> NodeId {
        self.select_by_side(self.status.peer_node_id, self.own_node_id)
    }

    /// valkey-cli finds its migration by this text, in which a single slot is a range too.
    fn format_slots(&self) -> String {
        let ranges = self.status.slots.ranges().map(|range| format!("{}-{}", range.start(), range.end()));
        Vec::from_iter(ranges).join(" ")
    }

    fn format_error(&self) -> String {
        if let HandoverState::Failed(error) = &self.status.state { error.to_string() } else { String::new() }
    }

    /// Writes an element of `CLUSTER MIGRATION STATUS`.
    pub fn write_redis_status(&self, reply: &mut Reply) {
        let Self { status, progress, .. } = self;
        let is_completed = status.state == HandoverState::Completed;
        let state = match status.state {
            HandoverState::Pending => "connecting",
            HandoverState::Transferring if progress.is_snapshot_complete => {
                self.select_by_side("send-stream", "wait-stream-eof")
            }
            HandoverState::Transferring => self.select_by_side("send-bulk-and-stream", "accumulate-buffer"),
            HandoverState::Committing => self.select_by_side("stream-eof", "takeover"),
            HandoverState::Completed => "completed",
            // Redis retries a task that is `failed`, so redis-cli would wait for it for an hour.
            HandoverState::Failed(_) => "canceled",
        };
        let snapshot_ratio = match progress.is_snapshot_complete {
            true => 1.0,
            false => progress.sent_key_count as f64 / progress.total_key_count.max(1) as f64,
        };
        let start_time = to_unix_millis(status.started_at);
        let end_time = if has_ended(&status.state) { to_unix_millis(status.updated_at) } else { -1 };
        let fields = [
            ("id", to_text(status.id)),
            ("slots", to_text(self.format_slots())),
            ("source", to_text(self.get_source_id())),
            ("dest", to_text(self.get_target_id())),
            ("operation", to_text(self.select_by_side("migrate", "import"))),
            ("state", to_text(state)),
            ("last_error", to_text(self.format_error())),
            ("retries", Field::Integer(0)),
            ("create_time", Field::Integer(start_time)),
            ("start_time", Field::Integer(start_time)),
            ("end_time", Field::Integer(end_time)),
            ("write_pause_ms", Field::Integer(progress.blocked_duration.as_millis() as i64)),
            ("phase", to_text(if progress.is_snapshot_complete { "incremental" } else { "snapshot" })),
            ("snapshot_progress_perc", Field::Percentage(100.0 * snapshot_ratio)),
            ("incremental_progress_perc", Field::Percentage(if is_completed { 100.0 } else { 0.0 })),
            ("snapshot_total_keys", Field::Integer(progress.total_key_count as i64)),
            ("snapshot_processed_keys", Field::Integer(progress.sent_key_count as i64)),
            ("incremental_lag_bytes", Field::Integer(self.get_lag_bytes())),
        ];
        write_fields(reply, fields);
    }

    fn get_lag_bytes(&self) -> i64 {
        if self.status.state == HandoverState::Transferring { self.progress.lag_bytes as i64 } else { 0 }
    }

    /// Writes an element of `CLUSTER GETSLOTMIGRATIONS`.
    pub fn write_valkey_status(&self, reply: &mut Reply) {
        let Self { status, progress, .. } = self;
        let state = match status.state {
            HandoverState::Pending => self.select_by_side("connecting", "waiting-for-ack"),
            HandoverState::Transferring if progress.is_snapshot_complete => {
                self.select_by_side("replicating", "waiting-for-paused")
            }
            HandoverState::Transferring => self.select_by_side("snapshotting", "receiving-snapshot"),
            HandoverState::Committing => "failover-granted",
            HandoverState::Completed => "success",
            HandoverState::Failed(HandoverError::Cancelled) => "cancelled",
            HandoverState::Failed(_) => "failed",
        };
        let to_unix_seconds = |time| Field::Integer(to_unix_millis(time) / 1000);
        let fields = [
            ("name", to_text(status.id)),
            ("operation", to_text(self.select_by_side("EXPORT", "IMPORT"))),
            ("slot_ranges", to_text(self.format_slots())),
            ("target_node", to_text(self.get_target_id())),
            ("source_node", to_text(self.get_source_id())),
            ("create_time", to_unix_seconds(status.started_at)),
            ("last_update_time", to_unix_seconds(status.updated_at)),
            ("last_ack_time", to_unix_seconds(status.updated_at)),
            ("state", to_text(state)),
            ("message", to_text(self.format_error())),
            ("cow_size", Field::Integer(0)),
            ("remaining_repl_size", Field::Integer(self.get_lag_bytes())),
        ];
        write_fields(reply, fields);
    }
}
