//! A connection's replies, from the engine through the commit barrier to the socket.

mod output_buffer;

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use kvd_engine::{Attachment, CommitDependency};
use kvd_failover::Time;
use kvd_failover::node::{BarrierView, BarrierWaiter, PendingReplies};

use self::output_buffer::OutputBuffer;
use crate::commit_barrier::WaiterId;
use crate::{CommitBarrier, read_boot_time};

/// A connection with more held bytes than this runs no more requests.
const MAX_HELD_BYTES: usize = 1024 * 1024;
/// Held bytes count towards the barrier's total in these units, so that a small reply causes no write to
/// shared memory.
const ACCOUNTING_UNIT_BYTES: usize = 4096;

pub struct ReplyQueue {
    barrier: Arc<CommitBarrier>,
    waiter_id: WaiterId,
    output: OutputBuffer,
    /// The conditions that the replies in `output` wait for.
    pending: PendingReplies,
    accounted_bytes: usize,
}

impl Drop for ReplyQueue {
    fn drop(&mut self) {
        self.barrier.update_held_bytes(self.accounted_bytes, 0);
        self.barrier.unregister_waiter(self.waiter_id, self.pending.awaited_offset());
    }
}

impl ReplyQueue {
    pub fn new(barrier: Arc<CommitBarrier>, waiter_id: WaiterId) -> Self {
        let pending = PendingReplies::new(barrier.generation());
        Self { barrier, waiter_id, output: OutputBuffer::default(), pending, accounted_bytes: 0 }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.output.len()
    }

    /// Replies that CLIENT REPLY suppresses can be held too, and then block those that follow.
    #[inline]
    pub fn has_held_replies(&self) -> bool {
        self.pending.is_holding()
    }

    /// Adopts the barrier's current generation. Call it only when no earlier reply is still in the mailbox.
    #[inline]
    pub fn refresh_generation(&mut self) {
        self.pending.refresh_generation(&*self.barrier);
    }

    /// `write` appends replies, and returns what they depend on.
    #[inline]
    pub fn append_replies(&mut self, write: impl FnOnce(&mut Vec<u8>) -> CommitDependency) {
        let start = self.output.end_position();
        let Some(offset) = write(self.output.buffer_mut()) else { return };
        self.pending.add_reply(start, offset, &*self.barrier);
    }

    /// Adds an attachment to a reply of the last [`ReplyQueue::append_replies`].
    pub fn attach(&mut self, attachment: Attachment) {
        self.output.attach(attachment);
    }

    pub fn append_bytes(&mut self, mut new_bytes: Vec<u8>, dependency: CommitDependency) {
        self.append_replies(|bytes| {
            if bytes.is_empty() && new_bytes.len() > bytes.capacity() {
                *bytes = new_bytes
            } else {
                bytes.append(&mut new_bytes)
            }
            dependency
        });
    }

    /// Whether the connection may run more requests. If not, its task is woken when that may have changed.
    #[inline]
    pub fn can_run_requests(&self, context: &Context, may_write: bool) -> bool {
        if self.has_held_replies()
            && (self.accounted_bytes > MAX_HELD_BYTES || !self.barrier.can_hold_more_replies())
        {
            return false;
        }
        !(may_write || self.has_held_replies()) || self.barrier.can_accept_writes() || {
            self.barrier.register_write_waiter(self.waiter_id, context.waker());
            self.barrier.can_accept_writes()
        }
    }

    /// Removes the holds whose offsets are committed. Returns the position of the first reply that is still
    /// held.
    #[inline]
    fn release_holds(&mut self, context: &Context, has_valid_lease: bool) -> usize {
        let barrier = &*self.barrier;
        let waiter = Waiter { barrier, waiter_id: self.waiter_id, waker: context.waker(), has_valid_lease };
        let end = self.pending.release(barrier, &waiter).unwrap_or(self.output.end_position());
        let held_bytes = self.output.len_from(end) / ACCOUNTING_UNIT_BYTES * ACCOUNTING_UNIT_BYTES;
        if held_bytes != self.accounted_bytes {
            barrier.update_held_bytes(std::mem::replace(&mut self.accounted_bytes, held_bytes), held_bytes);
        }
        end
    }

    /// Sends the replies that the barrier releases. Ready once none remains. `has_valid_lease` means that the
    /// lease was checked after the last reply was produced.
    #[inline]
    pub fn poll_send(
        &mut self,
        context: &mut Context,
        has_valid_lease: bool,
        send: impl FnMut(&mut Context, &[IoSlice]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<()>> {
        if let Some(removed_bytes) = self.output.compact() {
            self.pending.shift_positions(removed_bytes);
        }
        let end = if self.has_held_replies() {
            self.release_holds(context, has_valid_lease)
        } else {
            self.output.end_position()
        };
        if self.pending.is_discarded() {
            return Poll::Ready(Err(io::Error::other(
                "its held replies were discarded, because this server is no longer the master",
            )));
        }
        ready!(self.output.poll_send(context, end, send))?;
        if self.has_held_replies() {
            return Poll::Pending;
        }
        self.output.recycle();
        Poll::Ready(Ok(()))
    }

    /// Whether [`ReplyQueue::poll_send`] has anything to do.
    #[inline]
    pub fn has_pending_output(&self) -> bool {
        self.unsent_bytes() > 0 || self.has_held_replies() || self.pending.is_discarded()
    }
}

impl BarrierView for CommitBarrier {
    #[inline]
    fn committed_offset(&self) -> u64 {
        CommitBarrier::committed_offset(self)
    }

    #[inline]
    fn stream_end(&self) -> u64 {
        CommitBarrier::stream_end(self)
    }

    #[inline]
    fn generation(&self) -> u64 {
        CommitBarrier::generation(self)
    }
}

/// Registers a connection's task with the barrier.
struct Waiter<'a> {
    barrier: &'a CommitBarrier,
    waiter_id: WaiterId,
    waker: &'a Waker,
    /// The lease was checked after the last reply was produced.
    has_valid_lease: bool,
}

impl BarrierWaiter for Waiter<'_> {
    #[inline]
    fn check_lease(&self) -> Result<(), Time> {
        self.barrier.record_lease_usage();
        let is_valid = self.has_valid_lease || self.barrier.has_valid_lease();
        if is_valid { Ok(()) } else { Err(Time::ZERO + read_boot_time()) }
    }

    #[cold]
    fn poll_lease(&self, ran_at: Time) -> Time {
        let ran_at = ran_at.duration_since(Time::ZERO);
        let mut deadline = self.barrier.lease_deadline();
        if deadline <= ran_at {
            self.barrier.register_lease_waiter(ran_at, self.waiter_id, self.waker);
            deadline = self.barrier.lease_deadline();
        }
        Time::ZERO + deadline
    }

    #[inline]
    fn wait_for_offset(&self, offset: u64) {
        self.barrier.register_offset_waiter(offset, self.waiter_id, self.waker);
    }
}

#[cfg(test)]
mod tests;
