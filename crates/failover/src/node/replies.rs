//! When a reply may be sent.
//!
//! A reply that depends on data waits for two conditions, which may be met at different times: its offset is
//! committed, and the lease extends beyond a time after the command ran. A demotion discards it.
//!
//! A reply that depends on a write that has yet to be sent needs no lease: by acknowledging that write, the
//! members confirm that they had no other master after the request arrived.

use std::collections::VecDeque;

use crate::Time;

/// The limits that the group sets for replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CommitWatermark {
    /// The offset that every member has acknowledged.
    pub offset: u64,
    /// The end of the first member's lease to expire.
    pub lease_deadline: Time,
}

impl CommitWatermark {
    /// Releases every reply.
    pub const UNLIMITED: CommitWatermark = CommitWatermark { offset: u64::MAX, lease_deadline: Time::MAX };
    /// Releases no reply.
    pub const BLOCKED: CommitWatermark = CommitWatermark { offset: 0, lease_deadline: Time::ZERO };

    /// The updates that take a commit barrier from `previous` to this watermark. A shorter lease is applied before
    /// the offset and a longer one after it, so that no reply is released in between.
    #[inline]
    pub fn iter_updates(self, previous: CommitWatermark) -> impl Iterator<Item = BarrierUpdate> {
        let lease = BarrierUpdate::LeaseDeadline(self.lease_deadline);
        let shorter_lease = (self.lease_deadline < previous.lease_deadline).then_some(lease);
        let longer_lease = (self.lease_deadline > previous.lease_deadline).then_some(lease);
        [shorter_lease, Some(BarrierUpdate::Offset(self.offset)), longer_lease].into_iter().flatten()
    }

    /// Applies one update.
    pub fn apply_update(&mut self, update: BarrierUpdate) {
        match update {
            BarrierUpdate::Offset(offset) => self.offset = offset,
            BarrierUpdate::LeaseDeadline(deadline) => self.lease_deadline = deadline,
        }
    }
}

/// A change of one field of a commit barrier's [`CommitWatermark`]. Replies may be released after each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarrierUpdate {
    /// Sets the offset that every member has acknowledged.
    Offset(u64),
    /// Sets the end of the lease.
    LeaseDeadline(Time),
}

/// A connection's view of the commit barrier. Other threads may change the values between two calls.
pub trait BarrierView {
    /// The offset that both the AOF and the members have reached.
    fn committed_offset(&self) -> u64;

    /// The end of the stream that replicas can have been sent.
    fn stream_end(&self) -> u64;

    /// Increases whenever the pending replies of all connections are discarded.
    fn generation(&self) -> u64;
}

/// The calls to the commit barrier that may make a connection wait.
pub trait BarrierWaiter {
    /// `Ok` if the lease is valid, and otherwise the current time.
    fn check_lease(&self) -> Result<(), Time>;

    /// Returns the lease's deadline. Unless that is after `ran_at`, it requests a renewal, and another poll of the
    /// connection when the deadline changes.
    fn poll_lease(&self, ran_at: Time) -> Time;

    /// Requests another poll of the connection once `offset` is committed.
    fn wait_for_offset(&self, offset: u64);
}

/// A commit barrier at one instant, for a caller that has one thread and polls after every change.
#[derive(Clone, Copy, Debug)]
pub struct BarrierSnapshot {
    /// The current time.
    pub now: Time,
    /// The limits that the group sets.
    pub watermark: CommitWatermark,
    /// The limit that the AOF sets.
    pub aof_offset: u64,
    /// See [`BarrierView::stream_end`].
    pub stream_end: u64,
    /// See [`BarrierView::generation`].
    pub generation: u64,
}

impl BarrierView for BarrierSnapshot {
    fn committed_offset(&self) -> u64 {
        self.watermark.offset.min(self.aof_offset)
    }

    fn stream_end(&self) -> u64 {
        self.stream_end
    }

    fn generation(&self) -> u64 {
        self.generation
    }
}

impl BarrierWaiter for BarrierSnapshot {
    fn check_lease(&self) -> Result<(), Time> {
        if self.now < self.watermark.lease_deadline { Ok(()) } else { Err(self.now) }
    }

    fn poll_lease(&self, _: Time) -> Time {
        self.watermark.lease_deadline
    }

    fn wait_for_offset(&self, _: u64) {}
}

/// What one connection's replies wait for. A position is an index into its output, which is sent in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PendingReplies {
    /// Each position from which on replies depend on an offset that was not committed, with that offset.
    holds: VecDeque<(usize, u64)>,
    /// The position of the first reply that depends on data, and for which the lease has not been checked.
    lease_check_position: Option<usize>,
    /// Each position from which on replies found the lease expired, with a time after their commands ran.
    lease_waits: VecDeque<(usize, Time)>,
    /// The barrier's generation when no reply was last pending.
    generation: u64,
    is_discarded: bool,
}

impl PendingReplies {
    /// For a new connection, with the barrier's current generation.
    pub fn new(generation: u64) -> Self {
        PendingReplies { generation, ..PendingReplies::default() }
    }

    /// Whether any reply waits.
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.holds.is_empty() || self.lease_check_position.is_some() || !self.lease_waits.is_empty()
    }

    /// Whether the connection must close without sending anything more.
    #[inline]
    pub fn is_discarded(&self) -> bool {
        self.is_discarded
    }

    /// The offset that the first held reply waits for.
    pub fn awaited_offset(&self) -> Option<u64> {
        self.holds.front().map(|&(_, offset)| offset)
    }

    /// The time beyond which the lease must extend to release every reply that has found it expired.
    pub fn awaited_lease_time(&self) -> Option<Time> {
        self.lease_waits.back().map(|&(_, ran_at)| ran_at)
    }

    /// Call it before commands run, if every earlier reply has been added. Only later demotions then discard
    /// the new replies.
    #[inline]
    pub fn refresh_generation(&mut self, barrier: &impl BarrierView) {
        if !self.is_holding() {
            self.generation = barrier.generation();
        }
    }

    /// Records that the replies from `position` on depend on the data up to `offset`.
    #[inline]
    pub fn add_reply(&mut self, position: usize, offset: u64, barrier: &impl BarrierView) {
        // An offset that is not published yet may be unknown to a member that is joining just now.
        if offset <= barrier.stream_end() {
            self.lease_check_position.get_or_insert(position);
            if offset <= barrier.committed_offset() {
                return;
            }
        }
        // The barrier has the offset of the first hold, for waking the connection.
        let is_awaited = self.holds.len() == 1;
        match self.holds.back_mut() {
            Some((_, last_offset)) if offset <= *last_offset => {}
            Some((last_position, last_offset)) if *last_position == position && !is_awaited => {
                *last_offset = offset
            }
            _ => self.holds.push_back((position, offset)),
        }
    }

    /// Releases the replies whose conditions are met, and returns the position of the first that still waits.
    /// Check [`PendingReplies::is_discarded`] before sending any.
    #[inline]
    pub fn release(&mut self, barrier: &impl BarrierView, waiter: &impl BarrierWaiter) -> Option<usize> {
        if let Some(position) = self.lease_check_position.take() {
            match waiter.check_lease() {
                Ok(()) => self.lease_waits.clear(),
                Err(now) => self.lease_waits.push_back((position, now)),
            }
        }
        if let Some(last_ran_at) = self.awaited_lease_time() {
            let lease_deadline = waiter.poll_lease(last_ran_at);
            while self.lease_waits.pop_front_if(|(_, ran_at)| *ran_at < lease_deadline).is_some() {}
        }
        let committed_offset = barrier.committed_offset();
        while self.holds.front().is_some_and(|&(_, offset)| offset <= committed_offset) {
            self.holds.pop_front();
        }
        let mut first_held = self.lease_waits.front().map(|&(position, _)| position);
        if let Some(&(position, offset)) = self.holds.front() {
            waiter.wait_for_offset(offset);
            first_held = Some(first_held.map_or(position, |lease_position| lease_position.min(position)));
        }
        // This is read last, because limits that change after a demotion say nothing about these replies.
        self.is_discarded |= barrier.generation() != self.generation;
        first_held
    }

    /// Call it when the first `len` positions have been removed from the output.
    #[inline]
    pub fn shift_positions(&mut self, len: usize) {
        let positions = (self.holds.iter_mut().map(|(position, _)| position))
            .chain(self.lease_waits.iter_mut().map(|(position, _)| position))
            .chain(&mut self.lease_check_position);
        positions.for_each(|position| *position -= len);
    }
}
