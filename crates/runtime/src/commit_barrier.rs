//! The commit barrier: a reply is sent once the replication stream is committed up to the offset that it
//! depends on.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Poll, Waker};
use std::time::Duration;

use nix::time::ClockId;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Writers wait while more of the stream than this is uncommitted.
const MAX_UNCOMMITTED_BYTES: u64 = 64 * 1024 * 1024;
/// Above this total, a connection that has a held reply runs no more requests.
const MAX_TOTAL_HELD_BYTES: usize = 64 * 1024 * 1024;
const UNLIMITED: u64 = u64::MAX;

/// The two offsets that a reply may wait for: that of the AOF, and that of the members.
#[derive(Debug, Clone, Copy)]
pub enum CommitLimit {
    /// The offset that the AOF has written, or synced if `appendfsync` requires that.
    Aof,
    /// The offset that the members of a protected group have acknowledged.
    Members,
}

/// Reads the clock that leases use, which keeps running while the machine is suspended.
pub fn read_boot_time() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().expect("Linux always has CLOCK_BOOTTIME").into()
}

/// Identifies a waiting connection.
pub(crate) type WaiterId = u64;

#[derive(Debug, Default)]
struct Waiters {
    offset_waiters: BTreeMap<(u64, WaiterId), Waker>,
    lease_waiters: BTreeMap<WaiterId, Waker>,
    write_waiters: BTreeMap<WaiterId, Waker>,
}

/// Holds replies until the writes that they depend on are committed. It starts with no limits. Any thread may
/// update it.
#[derive(Debug)]
pub struct CommitBarrier {
    limits: [AtomicU64; 2],
    /// In nanoseconds of [`read_boot_time`].
    lease_deadline: AtomicU64,
    /// The latest time, in the same unit, beyond which a reply has needed the lease to extend.
    awaited_lease_time: AtomicU64,
    lease_awaited: Notify,
    has_used_lease: AtomicBool,
    write_limit: AtomicU64,
    is_throttled: AtomicBool,
    /// Counts the calls of [`CommitBarrier::discard_held_replies`].
    generation: AtomicU64,
    /// The stream's end offset when the engine was last unlocked.
    stream_end: AtomicU64,
    held_bytes: AtomicUsize,
    waiters: Mutex<Waiters>,
}

impl Default for CommitBarrier {
    fn default() -> Self {
        Self {
            limits: [UNLIMITED; 2].map(AtomicU64::new),
            lease_deadline: UNLIMITED.into(),
            awaited_lease_time: 0.into(),
            lease_awaited: Notify::new(),
            has_used_lease: false.into(),
            write_limit: UNLIMITED.into(),
            is_throttled: false.into(),
            generation: 0.into(),
            stream_end: 0.into(),
            held_bytes: 0.into(),
            waiters: Mutex::default(),
        }
    }
}

impl CommitBarrier {
    /// Holds the replies that depend on more than `offset`, which must be the end of a unit of the stream.
    /// `u64::MAX` removes the limit.
    pub fn set_limit(&self, limit: CommitLimit, offset: u64) {
        if self.limits[limit as usize].swap(offset, SeqCst) != offset {
            self.wake_ready_waiters();
        }
    }

    /// Returns the offset that [`CommitBarrier::set_limit`] last set.
    pub fn get_limit(&self, limit: CommitLimit) -> u64 {
        self.limits[limit as usize].load(SeqCst)
    }

    /// A reply that contains data is sent only if [`read_boot_time`] was read as less than `deadline` after
    /// the reply was produced, which may be before this call. With `None`, no lease is needed.
    pub fn set_lease(&self, deadline: Option<Duration>) {
        self.lease_deadline.store(
            deadline.map_or(UNLIMITED, |deadline| deadline.as_nanos().try_into().unwrap_or(UNLIMITED)),
            SeqCst,
        );
        let wakers = std::mem::take(&mut self.waiters.lock().lease_waiters);
        wakers.into_values().for_each(Waker::wake);
    }

    /// Waits until a reply has found the lease expired. Returns the time beyond which it must be renewed.
    pub async fn wait_for_lease_demand(&self) -> Duration {
        self.lease_awaited.notified().await;
        Duration::from_nanos(self.awaited_lease_time.load(SeqCst))
    }

    /// Returns whether a reply has needed the lease since the last call.
    pub fn take_lease_usage(&self) -> bool {
        self.has_used_lease.load(Relaxed) && self.has_used_lease.swap(false, Relaxed)
    }

    #[inline]
    pub(crate) fn record_lease_usage(&self) {
        if !self.has_used_lease.load(Relaxed) {
            self.has_used_lease.store(true, Relaxed);
        }
    }

    pub(crate) fn lease_deadline(&self) -> Duration {
        Duration::from_nanos(self.lease_deadline.load(SeqCst))
    }

    /// Flow control: writers wait while the stream ends after `offset`. It holds no reply. `u64::MAX` removes
    /// the limit.
    pub fn set_write_limit(&self, offset: u64) {
        if self.write_limit.swap(offset, SeqCst) < offset {
            self.wake_ready_waiters();
        }
    }

    /// Writers wait while `is_throttled` is set, whatever the stream's offset.
    pub fn set_throttled(&self, is_throttled: bool) {
        if self.is_throttled.swap(is_throttled, SeqCst) && !is_throttled {
            self.wake_ready_waiters();
        }
    }

    /// The replies held so far are never sent, whatever the limits become, and their connections close.
    pub fn discard_held_replies(&self) {
        self.generation.fetch_add(1, SeqCst);
        let Waiters { offset_waiters, lease_waiters, write_waiters } =
            std::mem::take(&mut *self.waiters.lock());
        offset_waiters
            .into_values()
            .chain(lease_waiters.into_values())
            .chain(write_waiters.into_values())
            .for_each(Waker::wake);
    }

    /// Waits until the stream is committed up to `offset`. Returns false once [`CommitBarrier::generation`] is
    /// no longer `generation`, because the server has stepped down and the offset may never be committed.
    pub async fn wait_for_commit(&self, offset: u64, generation: u64) -> bool {
        // Client numbers count up from 1.
        static NEXT_WAITER_ID: AtomicU64 = AtomicU64::new(WaiterId::MAX);
        let waiter_id = NEXT_WAITER_ID.fetch_sub(1, Relaxed);
        std::future::poll_fn(|context| {
            let mut is_committed = self.committed_offset() >= offset;
            if !is_committed {
                self.register_offset_waiter(offset, waiter_id, context.waker());
                is_committed = self.committed_offset() >= offset;
            }
            let is_current = self.generation() == generation;
            if is_committed || !is_current { Poll::Ready(is_current) } else { Poll::Pending }
        })
        .await
    }

    fn wake_ready_waiters(&self) {
        let mut waiters = self.waiters.lock();
        let committed_offset = self.committed_offset();
        let mut wakers = Vec::new();
        while let Some(entry) =
            waiters.offset_waiters.first_entry().filter(|entry| entry.key().0 <= committed_offset)
        {
            wakers.push(entry.remove());
        }
        if !waiters.write_waiters.is_empty() && self.can_accept_writes() {
            wakers.extend(std::mem::take(&mut waiters.write_waiters).into_values());
        }
        drop(waiters);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Replies that depend on no later offset may be sent.
    #[inline]
    pub fn committed_offset(&self) -> u64 {
        self.limits[0].load(SeqCst).min(self.limits[1].load(SeqCst))
    }

    #[inline]
    pub(crate) fn has_members(&self) -> bool {
        self.limits[CommitLimit::Members as usize].load(Relaxed) != UNLIMITED
    }

    /// Whether replies with data may be sent now. It reads the clock only if there is a lease.
    #[inline]
    pub(crate) fn has_valid_lease(&self) -> bool {
        let deadline = self.lease_deadline.load(SeqCst);
        deadline == UNLIMITED || read_boot_time().as_nanos() < deadline.into()
    }

    /// Counts the calls of [`CommitBarrier::discard_held_replies`].
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    /// The stream's end offset when the engine was last unlocked.
    #[inline]
    pub fn stream_end(&self) -> u64 {
        self.stream_end.load(SeqCst)
    }

    #[inline]
    pub(crate) fn set_stream_end(&self, offset: u64) {
        self.stream_end.store(offset, std::sync::atomic::Ordering::Release);
    }

    /// Whether neither uncommitted bytes, flow control nor a snapshot's throttle blocks writers.
    #[inline]
    pub fn can_accept_writes(&self) -> bool {
        self.stream_end()
            <= self
                .committed_offset()
                .saturating_add(MAX_UNCOMMITTED_BYTES)
                .min(self.write_limit.load(SeqCst))
            && !self.is_throttled.load(SeqCst)
    }

    pub(crate) fn can_hold_more_replies(&self) -> bool {
        self.held_bytes.load(Relaxed) <= MAX_TOTAL_HELD_BYTES
    }

    pub(crate) fn update_held_bytes(&self, old_bytes: usize, new_bytes: usize) {
        self.held_bytes.fetch_add(new_bytes.wrapping_sub(old_bytes), Relaxed);
    }

    // After registering a waiter, check the condition again: it may have changed first.

    pub(crate) fn register_offset_waiter(&self, offset: u64, waiter_id: WaiterId, waker: &Waker) {
        let mut waiters = self.waiters.lock();
        if offset > self.committed_offset() {
            waiters.offset_waiters.entry((offset, waiter_id)).or_insert_with(|| waker.clone());
        } else {
            waker.wake_by_ref();
        }
    }

    pub(crate) fn register_lease_waiter(&self, ran_at: Duration, waiter_id: WaiterId, waker: &Waker) {
        self.waiters.lock().lease_waiters.insert(waiter_id, waker.clone());
        let ran_at = ran_at.as_nanos() as u64;
        if self.awaited_lease_time.fetch_max(ran_at, SeqCst) < ran_at {
            self.lease_awaited.notify_one();
        }
    }

    pub(crate) fn register_write_waiter(&self, waiter_id: WaiterId, waker: &Waker) {
        self.waiters.lock().write_waiters.insert(waiter_id, waker.clone());
    }

    /// Removes the wakers of a closed connection, which may have been waiting for `offset`.
    pub(crate) fn unregister_waiter(&self, waiter_id: WaiterId, offset: Option<u64>) {
        let mut waiters = self.waiters.lock();
        offset.and_then(|offset| waiters.offset_waiters.remove(&(offset, waiter_id)));
        waiters.lease_waiters.remove(&waiter_id);
        waiters.write_waiters.remove(&waiter_id);
    }
}
