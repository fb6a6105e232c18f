//! Flow control: keeps a replica's unsent bytes within their limit, by reading them from the AOF and by
//! throttling writers.
//!
//! Dropping a replica that is only slow would start a full sync, which the same write load would abort again.
//! So only a replica that has stopped reading is dropped. On a replica, the writer is its master.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_net::unix_millis;

use super::stream_source::StreamSource;
use super::{Replica, Replication, ReplicationState};
use crate::Server;

pub(super) const THROTTLE_INTERVAL: Duration = Duration::from_millis(10);
/// Each interval grants the remaining budget divided by this, so writers slow down rather than stop.
const BUDGET_DIVISOR: u64 = 500;
/// A replica that reads nothing for this long no longer throttles writers.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// A replica that is loading its snapshot, or is throttled by its own replica, may report that only once a
/// second.
const LOADING_STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// A large value keeps a replica busy for longer, so the timeout grows by 1 ms for this many unsent bytes.
const BYTES_PER_MILLI: u64 = 100_000;

/// The minimum budget of a replica that is served from the AOF.
const AOF_BUDGET_BYTES: u64 = 4 << 30;

pub struct FlowControl {
    /// Writers may advance the stream up to this offset.
    allowed_offset: u64,
    /// When it last read bytes, or had none to read.
    pub last_progress_at: Instant,
    /// When it last reported that its own replica throttles it.
    pub throttle_reported_at: Option<Instant>,
    over_soft_limit_since: Option<u64>,
}

impl Default for FlowControl {
    fn default() -> Self {
        Self {
            allowed_offset: 0,
            last_progress_at: Instant::now(),
            throttle_reported_at: None,
            over_soft_limit_since: None,
        }
    }
}

impl Replica {
    fn get_budget(&self, memory_budget: u64) -> u64 {
        if self.source.is_aof() { memory_budget.max(AOF_BUDGET_BYTES) } else { memory_budget }
    }

    fn is_progressing(&self, unsent_bytes: u64) -> bool {
        let (last_progress_at, stall_timeout) = match self.acknowledged_offset {
            Some(_) => (self.flow_control.last_progress_at, STALL_TIMEOUT),
            None => (self.last_received_at.max(self.flow_control.last_progress_at), LOADING_STALL_TIMEOUT),
        };
        last_progress_at.elapsed() < stall_timeout + Duration::from_millis(unsent_bytes / BYTES_PER_MILLI)
            || self
                .flow_control
                .throttle_reported_at
                .is_some_and(|reported_at| reported_at.elapsed() < LOADING_STALL_TIMEOUT)
    }
}

pub async fn run_flow_control(server: Arc<Server>) {
    let replication = &server.replication;
    loop {
        replication.throttle_started.notified().await;
        while replication.advance_write_limit() {
            tokio::time::sleep(THROTTLE_INTERVAL).await;
        }
    }
}

impl ReplicationState {
    /// The most unsent bytes that a replica may have.
    pub(super) fn get_budget(&self) -> u64 {
        let limit =
            [self.buffer_limit.hard_bytes, self.buffer_limit.soft_bytes].into_iter().find(|&limit| limit > 0);
        limit.map_or(u64::MAX / 2, |limit| limit.max(self.backlog_size))
    }

    /// Up to this many unsent bytes need no flow control.
    pub(super) fn get_lag_threshold(&self) -> u64 {
        self.get_budget() / 4
    }
}

impl Replication {
    /// Returns whether writers are still throttled.
    fn advance_write_limit(&self) -> bool {
        let state = &mut *self.state.lock();
        let end_offset = state.end_offset();
        let budget = state.get_budget();
        for replica in state.replicas.values_mut() {
            let budget = replica.get_budget(budget);
            let Replica { sent_offset, flow_control, .. } = replica;
            if let Some(sent_offset) = sent_offset.filter(|_| flow_control.allowed_offset <= end_offset) {
                flow_control.allowed_offset +=
                    (sent_offset + budget).saturating_sub(flow_control.allowed_offset) / BUDGET_DIVISOR;
            }
        }
        self.update_flow_control(state);
        state.write_limit.is_some()
    }

    /// Call it when the stream's end or a replica's offset has changed.
    pub(super) fn update_flow_control(&self, state: &mut ReplicationState) {
        let end_offset = state.end_offset();
        let budget = state.get_budget();
        let lag_threshold = state.get_lag_threshold();
        let mut write_limit = u64::MAX;
        let ReplicationState { replicas, buffer_limit, backlog_size, last_append_len, history, .. } = state;
        replicas.retain(|_, replica| {
            let Some(sent_offset) = replica.sent_offset else { return true };
            let unsent_bytes = end_offset - sent_offset;
            if unsent_bytes > lag_threshold && !replica.source.is_aof() {
                // To read a large write back would take twice its size in memory, for each replica.
                let is_large = *last_append_len > lag_threshold;
                let buffered_chunks = history
                    .backlog
                    .as_mut()
                    .filter(|_| is_large)
                    .and_then(|backlog| backlog.read(sent_offset));
                let buffered_chunks = buffered_chunks.into_iter().flatten().collect();
                replica.source = StreamSource::from_aof(&self.aof, sent_offset, buffered_chunks)
                    .unwrap_or(StreamSource::Backlog);
            }
            let budget = replica.get_budget(budget);
            // An asynchronous replica throttles nobody, so it counts as stalled once it is beyond its budget.
            let is_asynchronous = replica.mode.is_asynchronous();
            if unsent_bytes > lag_threshold
                && replica.is_progressing(unsent_bytes)
                && (!is_asynchronous || unsent_bytes <= budget)
            {
                replica.flow_control.over_soft_limit_since = None;
                if unsent_bytes > budget / 4 && !is_asynchronous {
                    replica.flow_control.allowed_offset =
                        replica.flow_control.allowed_offset.max(sent_offset + budget / 2);
                    write_limit = write_limit.min(replica.flow_control.allowed_offset);
                }
                return true;
            }
            // The newest write does not count, or one that is larger than the limit could never be sent.
            let lag_bytes = unsent_bytes.saturating_sub(*last_append_len);
            let over_limit_since = &mut replica.flow_control.over_soft_limit_since;
            if lag_bytes <= *backlog_size {
                *over_limit_since = None;
            } else if buffer_limit.update_and_check(lag_bytes, over_limit_since, unix_millis()) {
                let Replica { host, port, wakeup, .. } = replica;
                tracing::warn!(
                    "dropping replica {host}:{port}: {lag_bytes} unsent bytes exceed \
                     client-output-buffer-limit replica (hard limit {} bytes, soft limit {} bytes)",
                    buffer_limit.hard_bytes,
                    buffer_limit.soft_bytes
                );
                wakeup.notify_one();
                return false;
            }
            true
        });
        let was_throttling =
            std::mem::replace(&mut state.write_limit, (write_limit != u64::MAX).then_some(write_limit))
                .is_some();
        if was_throttling || state.write_limit.is_some() {
            self.barrier.set_write_limit(write_limit);
        }
        if state.write_limit.is_some() && !was_throttling {
            self.throttle_started.notify_one();
        }
        state.trim_backlog();
    }
}
