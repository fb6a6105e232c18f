//! The channel from the engine to a connection that is not running a command.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use crate::CommitDependency;

/// What the engine has posted to a connection since the last [`Mailbox::take_update`].
#[derive(Debug, Default)]
pub struct MailboxUpdate {
    /// Encoded messages and replies.
    pub bytes: Vec<u8>,
    /// What `bytes` must wait for before they are sent.
    pub dependency: CommitDependency,
    /// The client was blocked or paused, and can continue.
    pub is_resumed: bool,
    /// The connection must close. It discards its unsent output unless `bytes` has a final reply.
    pub is_closed: bool,
}

/// Counts the bytes that have passed through sockets.
#[derive(Debug, Default)]
pub struct TrafficCounters {
    /// Bytes received.
    pub bytes_read: AtomicU64,
    /// Bytes sent.
    pub bytes_written: AtomicU64,
}

#[derive(Debug, Default)]
struct MailboxState {
    update: MailboxUpdate,
    waker: Option<Waker>,
}

/// State that a connection and the engine share without the engine's lock.
#[derive(Debug, Default)]
pub struct Mailbox {
    state: Mutex<MailboxState>,
    has_update: AtomicBool,
    /// Bytes that the connection has buffered and not yet written to its socket.
    unsent_bytes: AtomicUsize,
    /// The memory of the connection's read buffer.
    input_bytes: AtomicUsize,
    /// The connection is waiting for a task to produce its reply. It clears this without the engine's lock.
    has_task: AtomicBool,
    /// The connection's traffic.
    pub traffic: TrafficCounters,
}

impl Mailbox {
    pub(crate) fn post_update(&self, modify: impl FnOnce(&mut MailboxUpdate)) {
        let mut state = self.state.lock();
        modify(&mut state.update);
        let waker = (!self.has_update.swap(true, Ordering::AcqRel)).then(|| state.waker.clone()).flatten();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Registers the task to wake on each update. One call is sufficient.
    pub fn register_waker(&self, waker: &Waker) {
        self.state.lock().waker = Some(waker.clone());
    }

    /// Whether [`Self::take_update`] would return an update.
    #[inline]
    pub fn has_update(&self) -> bool {
        self.has_update.load(Ordering::Acquire)
    }

    /// Takes the pending update. It takes no lock if there is none.
    #[inline]
    pub fn take_update(&self) -> Option<MailboxUpdate> {
        self.has_update().then(|| {
            let mut state = self.state.lock();
            self.has_update.store(false, Ordering::Release);
            let update = std::mem::take(&mut state.update);
            state.update.is_closed = update.is_closed;
            update
        })
    }

    /// Polls until the connection must close, and discards any messages.
    pub fn poll_closed(&self, context: &mut Context) -> Poll<()> {
        self.register_waker(context.waker());
        if self.take_update().is_some_and(|update| update.is_closed) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Reports how many bytes the connection has buffered and not yet written.
    #[inline]
    pub fn set_unsent_bytes(&self, bytes: usize) {
        self.unsent_bytes.store(bytes, Ordering::Relaxed);
    }

    /// Reports the memory of the connection's read buffer.
    #[inline]
    pub fn set_input_bytes(&self, bytes: usize) {
        self.input_bytes.store(bytes, Ordering::Relaxed);
    }

    pub(crate) fn get_input_bytes(&self) -> usize {
        self.input_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn begin_task(&self) {
        self.has_task.store(true, Ordering::Relaxed);
    }

    /// Reports that the task of [`crate::Flow::Await`] has produced its reply.
    pub fn end_task(&self) {
        self.has_task.store(false, Ordering::Relaxed);
    }

    pub(crate) fn has_task(&self) -> bool {
        self.has_task.load(Ordering::Relaxed)
    }

    /// Returns the bytes in the mailbox plus those that the connection has buffered.
    #[inline]
    pub(crate) fn count_pending_bytes(&self) -> usize {
        let queued_bytes = if self.has_update() { self.state.lock().update.bytes.len() } else { 0 };
        queued_bytes + self.unsent_bytes.load(Ordering::Relaxed)
    }
}
