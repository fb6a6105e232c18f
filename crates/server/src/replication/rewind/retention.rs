//! Keeps the parts of the stream that a rewind needs: a server's uncommitted tail, and what a new master has
//! written since its promotion.

use std::time::{Duration, Instant};

use bytes::Bytes;
use kvd_engine::{Engine, Role};
use kvd_runtime::CommitLimit;
use kvd_storage::backlog::Backlog;

use super::{MAX_PATCH_BYTES, MAX_TAIL_BYTES};
use crate::Server;
use crate::replication::stream_source::AofCursor;
use crate::replication::{LinkState, Replication, ReplicationState};

/// The field of an AOF's base file with the part of the stream, up to `repl-offset`, that may be uncommitted.
pub const TAIL_AUX_FIELD: &str = "kvd-repl-tail";

/// How long a new master waits for the servers of the previous term.
const RETENTION_PERIOD: Duration = Duration::from_mins(5);

/// The stream since this server's promotion.
pub struct RetainedStream {
    start_offset: u64,
    /// Keeps the AOF's files across rewrites. Without it the backlog keeps the stream.
    aof_cursor: Option<AofCursor>,
    aof_generation: u64,
    expires_at: Instant,
}

impl ReplicationState {
    /// Yields the offsets from which the backlog must keep the stream.
    #[inline]
    pub(in crate::replication) fn iter_rewind_offsets(&self) -> impl Iterator<Item = u64> + use<> {
        let is_within = |offset: u64, max_len: u64| self.end_offset().saturating_sub(offset) <= max_len;
        let retained_offset = self
            .retained_stream
            .as_ref()
            .filter(|stream| stream.aof_cursor.is_none())
            .map(|stream| stream.start_offset)
            .filter(|&offset| is_within(offset, self.get_lag_threshold().min(MAX_PATCH_BYTES)));
        self.tail_start.filter(|&offset| is_within(offset, MAX_TAIL_BYTES)).into_iter().chain(retained_offset)
    }

    /// Returns a cursor that reaches `offset`, which the AOF's current files may lack.
    pub(in crate::replication) fn clone_retained_cursor(&self, offset: u64) -> Option<AofCursor> {
        let stream = self.retained_stream.as_ref().filter(|stream| stream.start_offset <= offset)?;
        stream.aof_cursor.clone()
    }
}

impl Replication {
    /// Call it before each append. The value remains once a master has stepped down.
    #[inline]
    pub(in crate::replication) fn update_tail_start(&self, state: &mut ReplicationState) {
        state.tail_start = match self.barrier.get_limit(CommitLimit::Members) {
            u64::MAX => None,
            // The limit is 0 while the master cannot commit.
            commit_offset => Some(commit_offset.max(state.tail_start.unwrap_or(0))),
        };
    }

    /// Call it at a promotion.
    pub(in crate::replication) fn retain_stream(&self, engine: &Engine) {
        let start_offset = engine.db().stream().offset();
        let state = &mut *self.state.lock();
        state.tail_start = Some(start_offset);
        state.retained_stream = Some(RetainedStream {
            start_offset,
            aof_cursor: AofCursor::open(&self.aof, start_offset, Default::default()),
            aof_generation: self.aof.get_generation(),
            expires_at: Instant::now() + RETENTION_PERIOD,
        });
    }

    /// Replaces the empty backlog of a server that has just loaded its AOF by the end of that AOF's stream.
    pub fn restore_tail(&self, tail: Backlog) {
        let state = &mut *self.state.lock();
        if state.end_offset() == tail.end() {
            state.tail_start = Some(tail.start());
            state.history.backlog = Some(tail);
        }
    }
}

impl Server {
    /// Releases the stream since the promotion once no server can use it, or the disk may be full.
    pub(in crate::replication) fn expire_retained_stream(&self, engine: &Engine) {
        let has_all_members = self
            .failover
            .count_member_replicas()
            .is_none_or(|replica_count| replica_count + 1 >= engine.settings().sync_max_members);
        let is_unneeded = has_all_members || self.aof.subscribe_to_failure().borrow().is_some();
        let aof_generation = self.aof.get_generation();
        let state = &mut *self.replication.state.lock();
        let end_offset = state.end_offset();
        state.retained_stream.take_if(|stream| {
            is_unneeded
                || stream.aof_cursor.is_some() && stream.aof_generation != aof_generation
                || stream.expires_at <= Instant::now()
                || end_offset.saturating_sub(stream.start_offset) > MAX_PATCH_BYTES
        });
    }

    /// Returns the part of the stream that the next master may lack, for [`TAIL_AUX_FIELD`].
    pub fn collect_uncommitted_tail(&self, engine: &Engine) -> Vec<u8> {
        if !self.failover.is_in_group() {
            return Vec::new();
        }
        let replication = &self.replication;
        let state = &mut *replication.state.lock();
        if engine.role() == Role::Master {
            replication.update_tail_start(state);
        }
        let start_offset = match engine.role() {
            Role::Master => state.tail_start,
            _ if state.upstream.state == LinkState::Connected || state.upstream.halt_reason.is_some() => None,
            _ => state.tail_start.or(Some(0)),
        };
        let chunks = start_offset.zip(state.history.backlog.as_mut()).and_then(|(start_offset, backlog)| {
            let start_offset = start_offset.max(backlog.start());
            let is_usable = backlog.end() == engine.db().stream().offset()
                && backlog.end().saturating_sub(start_offset) <= MAX_TAIL_BYTES;
            backlog.read(start_offset).filter(|_| is_usable).map(Vec::<Bytes>::from_iter)
        });
        chunks.unwrap_or_default().concat()
    }
}
