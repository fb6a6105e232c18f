//! Staggered connection attempts.
//!
//! The kernel retransmits a dropped SYN only after a second, which is longer than a restarted server waits
//! to be enrolled. Overlapping attempts notice a restored path sooner, and still allow a long round trip.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

const ATTEMPT_INTERVAL: Duration = Duration::from_millis(100);
/// For each attempt on a target but the first, which has no timeout so that any round trip can succeed.
const REPEATED_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts an attempt every [`ATTEMPT_INTERVAL`], on each of `targets` in turn, until one connects or each
/// target has failed. Returns the first connection or the last error, and `None` if `targets` is empty.
pub(crate) async fn connect_staggered<
    T: Send + 'static,
    F: Future<Output = io::Result<T>> + Send + 'static,
>(
    targets: &[SocketAddr],
    mut start_attempt: impl FnMut(SocketAddr) -> F,
) -> Option<io::Result<T>> {
    let mut queue = VecDeque::from_iter(targets.iter().map(|&target| (target, Duration::MAX)));
    let mut attempts = JoinSet::new();
    loop {
        let (target, attempt_timeout) = queue.pop_front()?;
        queue.push_back((target, REPEATED_ATTEMPT_TIMEOUT));
        let attempt = timeout(attempt_timeout, start_attempt(target));
        attempts.spawn(async move { (target, attempt.await) });
        let next_start = Instant::now() + ATTEMPT_INTERVAL;
        loop {
            tokio::select! {
                biased;
                Some(Ok((target, result))) = attempts.join_next() => match result {
                    Ok(Ok(connection)) => return Some(Ok(connection)),
                    Ok(Err(error)) => {
                        queue.retain(|(queued_target, _)| *queued_target != target);
                        if queue.is_empty() {
                            return Some(Err(error));
                        }
                        break;
                    }
                    Err(_elapsed) => {}
                },
                () = sleep_until(next_start) => break,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How a simulated attempt ends.
    enum AttemptBehavior {
        Dropped,
        Refused,
        RoundTripMs(u64),
    }

    /// Returns the port and index of the attempt that connected. `get_behavior` is given those of each
    /// attempt.
    async fn connect(
        ports: &[u16],
        get_behavior: impl Fn(u16, usize) -> AttemptBehavior,
    ) -> Option<(u16, usize)> {
        let targets = Vec::from_iter(ports.iter().map(|&port| SocketAddr::from(([127, 0, 0, 1], port))));
        let mut attempt_count = 0;
        let start_attempt = |target: SocketAddr| {
            let index = attempt_count;
            let behavior = get_behavior(target.port(), attempt_count);
            attempt_count += 1;
            async move {
                match behavior {
                    AttemptBehavior::Dropped => std::future::pending().await,
                    AttemptBehavior::Refused => return Err(io::ErrorKind::ConnectionRefused.into()),
                    AttemptBehavior::RoundTripMs(millis) => {
                        tokio::time::sleep(Duration::from_millis(millis)).await
                    }
                }
                Ok((target.port(), index))
            }
        };
        connect_staggered(&targets, start_attempt).await.unwrap().ok()
    }

    #[tokio::test]
    async fn later_attempt_connects_while_earlier_ones_are_pending() {
        let get_behavior =
            |_, index| if index == 3 { AttemptBehavior::RoundTripMs(600) } else { AttemptBehavior::Dropped };
        assert_eq!(connect(&[1], get_behavior).await, Some((1, 3)));
    }

    #[tokio::test]
    async fn first_attempt_has_no_timeout() {
        let get_behavior =
            |_, index| if index == 0 { AttemptBehavior::RoundTripMs(1300) } else { AttemptBehavior::Dropped };
        assert_eq!(connect(&[1], get_behavior).await, Some((1, 0)));
    }

    #[tokio::test]
    async fn each_address_is_tried() {
        let get_behavior = |port, _| match port {
            1 => AttemptBehavior::Refused,
            2 => AttemptBehavior::Dropped,
            _ => AttemptBehavior::RoundTripMs(0),
        };
        assert_eq!(connect(&[1, 2, 3], get_behavior).await, Some((3, 2)));
        assert_eq!(connect(&[1], get_behavior).await, None);
    }
}
