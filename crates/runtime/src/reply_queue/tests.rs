use std::io::Write;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::*;
use crate::CommitLimit;

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct Connection {
    queue: ReplyQueue,
    wake_flag: Arc<WakeFlag>,
}

impl Connection {
    fn new(barrier: &Arc<CommitBarrier>, waiter_id: WaiterId, replies: &[(&str, CommitDependency)]) -> Self {
        let mut queue = ReplyQueue::new(barrier.clone(), waiter_id);
        replies.iter().for_each(|&(reply, dependency)| queue.append_bytes(reply.into(), dependency));
        Self { queue, wake_flag: Arc::default() }
    }

    /// `None` if the connection closes.
    fn send_released(&mut self) -> Option<String> {
        let waker = Waker::from(self.wake_flag.clone());
        let mut socket = Vec::new();
        let write = |_: &mut Context, slices: &[IoSlice]| Poll::Ready(socket.write_vectored(slices));
        let poll = self.queue.poll_send(&mut Context::from_waker(&waker), false, write);
        (!matches!(poll, Poll::Ready(Err(_)))).then(|| String::from_utf8(socket).unwrap())
    }

    fn can_run_requests(&self, may_write: bool) -> bool {
        self.queue.can_run_requests(&Context::from_waker(&self.wake_flag.clone().into()), may_write)
    }

    fn take_wakeup(&self) -> bool {
        self.wake_flag.0.swap(false, Relaxed)
    }
}

fn create_barrier(offset: u64) -> Arc<CommitBarrier> {
    let barrier = Arc::new(CommitBarrier::default());
    barrier.set_limit(CommitLimit::Members, offset);
    barrier
}

#[test]
fn replies_are_sent_in_order_once_committed() {
    let barrier = create_barrier(10);
    let replies = [("a", Some(10)), ("b", Some(20)), ("c", None), ("", Some(30)), ("d", None)];
    let mut connection = Connection::new(&barrier, 1, &replies);
    for (committed_offset, expected) in [(10, "a"), (19, ""), (25, "bc"), (30, "d")] {
        barrier.set_limit(CommitLimit::Members, committed_offset);
        assert_eq!(connection.send_released().unwrap(), expected);
    }
}

#[test]
fn acknowledgement_wakes_only_released_connections() {
    let barrier = create_barrier(0);
    let mut connections =
        [10, 20, 30].map(|offset| Connection::new(&barrier, offset, &[("a", Some(offset))]));
    connections.iter_mut().for_each(|connection| assert_eq!(connection.send_released().unwrap(), ""));
    barrier.set_limit(CommitLimit::Members, 20);
    assert_eq!(connections.each_ref().map(Connection::take_wakeup), [true, true, false]);
}

#[test]
fn data_reply_needs_a_valid_lease_after_the_read() {
    let barrier = create_barrier(0);
    barrier.set_lease(Some(read_boot_time()));
    let mut connection = Connection::new(&barrier, 1, &[("a", None), ("b", Some(0)), ("c", Some(10))]);
    assert_eq!(connection.send_released().unwrap(), "a");
    barrier.set_lease(Some(read_boot_time() + Duration::from_hours(1)));
    assert!(connection.take_wakeup());
    assert_eq!(connection.send_released().unwrap(), "b");
    barrier.set_lease(Some(Duration::ZERO));
    barrier.set_limit(CommitLimit::Members, 10);
    connection.queue.append_bytes("d".into(), Some(0));
    assert_eq!(connection.send_released().unwrap(), "c");
}

#[test]
fn expired_lease_releases_only_replies_that_ran_before_its_deadline() {
    let barrier = create_barrier(0);
    barrier.set_lease(Some(Duration::ZERO));
    let mut connection = Connection::new(&barrier, 1, &[("a", Some(0))]);
    assert_eq!(connection.send_released().unwrap(), "");
    let Poll::Ready(ran_at) =
        pin!(barrier.wait_for_lease_demand()).poll(&mut Context::from_waker(Waker::noop()))
    else {
        panic!("the reply has requested no renewal");
    };
    while read_boot_time() <= ran_at {}
    connection.queue.append_bytes("b".into(), Some(0));
    barrier.set_lease(Some(ran_at));
    assert_eq!(connection.send_released().unwrap(), "");
    barrier.set_lease(Some(ran_at + Duration::from_nanos(1)));
    assert_eq!(connection.send_released().unwrap(), "a");
}

#[test]
fn write_needs_an_acknowledgement_but_no_lease() {
    let barrier = create_barrier(0);
    barrier.set_lease(Some(Duration::ZERO));
    let mut connection = Connection::new(&barrier, 1, &[("a", Some(10))]);
    barrier.set_stream_end(10);
    assert_eq!(connection.send_released().unwrap(), "");
    connection.queue.append_bytes("b".into(), Some(10));
    barrier.set_limit(CommitLimit::Members, 10);
    assert_eq!(connection.send_released().unwrap(), "a");
}

#[test]
fn discarded_replies_are_never_sent() {
    let barrier = create_barrier(0);
    let [mut held_client, mut late_client, mut idle_client] = [(1, Some(10)), (2, None), (3, None)]
        .map(|(waiter_id, dependency)| Connection::new(&barrier, waiter_id, &[("", dependency)]));
    assert_eq!(held_client.send_released().unwrap(), "");
    barrier.discard_held_replies();
    barrier.set_limit(CommitLimit::Members, u64::MAX);
    assert!(held_client.take_wakeup());
    late_client.queue.append_bytes("a message made earlier".into(), Some(10));
    idle_client.queue.refresh_generation();
    idle_client.queue.append_bytes("new".into(), Some(10));
    assert_eq!(
        [
            held_client.send_released(),
            held_client.send_released(),
            late_client.send_released(),
            idle_client.send_released()
        ],
        [None, None, None, Some("new".into())]
    );
}

#[test]
fn held_bytes_are_bounded_without_blocking_other_connections() {
    let barrier = create_barrier(0);
    let chunk = "x".repeat(MAX_HELD_BYTES);
    let [idle_client, mut small_client, mut large_client] =
        [1, 2, 3].map(|waiter_id| Connection::new(&barrier, waiter_id, &[]));
    small_client.queue.append_bytes("a".into(), Some(1));
    small_client.send_released();
    for (chunk_count, expected) in [(2, [true, true, false]), (64, [true, false, false])] {
        large_client.queue.append_bytes(chunk.repeat(chunk_count).into(), Some(1));
        large_client.send_released();
        assert_eq!(
            [&idle_client, &small_client, &large_client].map(|connection| connection.can_run_requests(true)),
            expected
        );
    }
    drop(large_client);
    assert!(small_client.can_run_requests(true));

    barrier.set_stream_end(1 << 30);
    assert_eq!(
        [
            idle_client.can_run_requests(false),
            idle_client.can_run_requests(true),
            small_client.can_run_requests(false)
        ],
        [true, false, false]
    );
    barrier.set_limit(CommitLimit::Members, 1 << 30);
    assert!(idle_client.take_wakeup() && idle_client.can_run_requests(true));
}

#[test]
fn write_waits_for_a_member_that_joins_before_it_is_published() {
    let barrier = create_barrier(u64::MAX);
    let mut connection = Connection::new(&barrier, 1, &[("a", Some(10))]);
    barrier.set_limit(CommitLimit::Members, 0);
    barrier.set_stream_end(10);
    assert_eq!(connection.send_released().unwrap(), "");
    barrier.set_limit(CommitLimit::Members, 10);
    assert_eq!(connection.send_released().unwrap(), "a");
}
