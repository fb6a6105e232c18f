//! The source's side of a transfer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kvd_cluster::TransferOffer;
use kvd_engine::{Role, SlotSnapshot, WriteFilter};
use kvd_net::unix_millis;
use kvd_runtime::EngineGuard;

use super::error::{Result, TransferError};
use super::frame::{Frame, Message};
use super::link::{Link, Waiter};
use crate::Server;
use crate::replication::{CatchUpLimit, StreamCursor};

/// Clocks that differ by less count as equal, so that deadlines keep their exact values.
const CLOCK_TOLERANCE_MS: u64 = 50;

/// The transfer fails if the unsent writes reach no new minimum for this long.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the slots stay blocked without the target's reply, in successive attempts. Requests are held for at
/// least 2 s, so none of them fails.
const BLOCK_TIMEOUTS_MS: [u64; 6] = [250, 500, 1000, 1000, 1000, 1000];

struct Exporter<'a> {
    server: &'a Arc<Server>,
    waiter: &'a Waiter,
    link: &'a mut Link,
    stream_id: String,
    cursor: StreamCursor,
    filter: WriteFilter,
}

/// Returns once the slots are blocked and the target has committed all of their data.
pub fn run_export(
    server: &Arc<Server>,
    waiter: &Waiter,
    link: &mut Link,
    offer: Box<TransferOffer>,
) -> Result {
    waiter.block_on(link.send_message(Message::Offer(offer)))?;
    let Frame::Message(Message::Accepted) = waiter.block_on(link.receive_frame())? else {
        return Err(TransferError::UnexpectedFrame);
    };
    let mut engine = server.daemon.engine.blocking_lock();
    if engine.role() != Role::Master {
        return Err(TransferError::NotMaster("source"));
    }
    let stream_id = server.start_recording(&mut engine);
    let cursor = StreamCursor::open(server, &mut engine);
    let mut exporter =
        Exporter { server, waiter, link, stream_id, cursor, filter: WriteFilter::new(&engine) };
    let total_key_count = SlotSnapshot::count_keys(&engine, &waiter.transfer.slots);
    let own_clock_offset_ms = engine.db().get_clock_offset_ms();
    drop(engine);

    let clock_offset_ms = exporter.send_clock_offset(own_clock_offset_ms)?;
    exporter.send_snapshots(total_key_count as u64, clock_offset_ms != 0)?;
    for block_timeout_ms in BLOCK_TIMEOUTS_MS {
        exporter.catch_up()?;
        if exporter.send_end_marker(Duration::from_millis(block_timeout_ms))? {
            return Ok(());
        }
    }
    Err(TransferError::SlowCommit(BLOCK_TIMEOUTS_MS.len() as u32))
}

/// Returns how far the target's clock is ahead. It read `target_time` between the source's two times.
fn estimate_clock_offset(sent_at: u64, target_time: u64, received_at: u64) -> i64 {
    let plausible_times = sent_at.saturating_sub(CLOCK_TOLERANCE_MS)..=received_at + CLOCK_TOLERANCE_MS;
    if plausible_times.contains(&target_time) {
        0
    } else {
        (target_time as i64).saturating_sub(sent_at.midpoint(received_at) as i64)
    }
}

impl<'a> Exporter<'a> {
    fn lock_engine(&self) -> Result<EngineGuard<'a>> {
        self.waiter.transfer.lock_engine(self.server, &self.stream_id, "source")
    }

    fn send_message(&mut self, message: Message) -> Result {
        self.waiter.block_on(self.link.send_message(message))
    }

    fn receive_committed(&mut self) -> Result {
        match self.waiter.block_on(self.link.receive_frame())? {
            Frame::Message(Message::Committed) => Ok(()),
            _ => Err(TransferError::UnexpectedFrame),
        }
    }

    fn send_clock_offset(&mut self, own_clock_offset_ms: i64) -> Result<i64> {
        let read_clock = || unix_millis().saturating_add_signed(own_clock_offset_ms);
        let sent_at = read_clock();
        self.send_message(Message::GetTime)?;
        let Frame::Message(Message::Time(target_time)) = self.waiter.block_on(self.link.receive_frame())?
        else {
            return Err(TransferError::UnexpectedFrame);
        };
        let clock_offset_ms = estimate_clock_offset(sent_at, target_time, read_clock());
        self.send_message(Message::ClockOffset(clock_offset_ms))?;
        Ok(clock_offset_ms)
    }

    fn filter_chunks(&mut self, chunks: Vec<Bytes>) -> Result {
        chunks.iter().try_for_each(|chunk| self.filter.add_stream(chunk))?;
        let lag_bytes = self.filter.get_output_len() as u64;
        self.waiter.transfer.progress.lock().lag_bytes = lag_bytes;
        let limit_bytes = self.cursor.get_limit_bytes();
        if lag_bytes > limit_bytes { Err(TransferError::LagLimit(limit_bytes)) } else { Ok(()) }
    }

    /// Lets the backlog free the writes to other slots.
    fn filter_new_writes(&mut self) -> Result {
        let chunks = self.cursor.read_chunks()?;
        self.filter_chunks(chunks)
    }

    fn send_writes(&mut self) -> Result {
        self.link.send_commands(self.waiter, &self.filter.take_output())
    }

    /// Copies and sends a few slots at a time, so that writers copy only those. A slot's writes follow its keys.
    fn send_snapshots(&mut self, total_key_count: u64, has_clock_offset: bool) -> Result {
        let transfer = &self.waiter.transfer;
        let mut remaining_slots = transfer.slots.clone();
        let mut sent_key_count = 0;
        while !remaining_slots.is_empty() {
            let total_key_count = total_key_count.max(sent_key_count);
            transfer.progress.lock().total_key_count = total_key_count;
            self.send_message(Message::Progress { sent_key_count, total_key_count })?;
            let engine = self.lock_engine()?;
            let earlier_chunks = self.cursor.read_chunks()?;
            let snapshot = SlotSnapshot::capture(&engine, &remaining_slots);
            drop(engine);
            self.filter_chunks(earlier_chunks)?;
            self.send_writes()?;
            self.filter.add_slots(snapshot.slots());
            snapshot.encode(has_clock_offset, |commands| {
                self.link.send_commands(self.waiter, commands)?;
                self.filter_new_writes()
            })?;
            remaining_slots = remaining_slots.difference(snapshot.slots());
            sent_key_count += snapshot.key_count() as u64;
            transfer.progress.lock().sent_key_count = sent_key_count;
        }
        transfer.progress.lock().finish_snapshot(sent_key_count);
        self.send_message(Message::Progress { sent_key_count, total_key_count: sent_key_count })
    }

    /// Sends writes until so few arrive during one round trip that the slots can be blocked for the rest.
    fn catch_up(&mut self) -> Result {
        let mut limit = CatchUpLimit::INITIAL;
        let mut min_lag_bytes = u64::MAX;
        let mut improved_at = Instant::now();
        loop {
            self.send_writes()?;
            self.send_message(Message::Commit { is_end_marker: false })?;
            self.receive_committed()?;
            self.filter_new_writes()?;
            let lag_bytes = self.filter.get_output_len() as u64;
            limit.update(lag_bytes);
            if lag_bytes <= limit.max_bytes {
                return Ok(());
            } else if lag_bytes < min_lag_bytes {
                min_lag_bytes = lag_bytes;
                improved_at = Instant::now();
            } else if improved_at.elapsed() > CONVERGENCE_TIMEOUT {
                return Err(TransferError::NotConverging(CONVERGENCE_TIMEOUT));
            }
        }
    }

    /// Blocks the slots, and sends their last writes. Returns whether the target has committed those within
    /// `block_timeout`. If not, the slots are served again, and this waits for the target.
    fn send_end_marker(&mut self, block_timeout: Duration) -> Result<bool> {
        let Self { server, waiter, .. } = *self;
        let mut engine = self.lock_engine()?;
        waiter.transfer.block_slots(&mut engine);
        let last_chunks = self.cursor.read_chunks()?;
        drop(engine);
        // This thread cannot unblock them while it waits for the socket.
        let (server, transfer) = (server.clone(), waiter.transfer.clone());
        let (cancel_timer, timer_cancelled) = tokio::sync::oneshot::channel::<()>();
        let timer = waiter.runtime.spawn(async move {
            let has_expired = tokio::time::timeout(block_timeout, timer_cancelled).await.is_err();
            if has_expired {
                transfer.unblock_slots(&mut *server.daemon.engine.lock().await);
            }
            has_expired
        });
        self.filter_chunks(last_chunks)?;
        self.send_writes()?;
        self.send_message(Message::Commit { is_end_marker: true })?;
        self.receive_committed()?;
        drop(cancel_timer);
        Ok(waiter.runtime.block_on(timer).is_ok_and(|has_expired| !has_expired))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clock_offset_is_zero_unless_it_exceeds_the_round_trip_and_the_tolerance() {
        let offsets =
            [950, 1100, 1250, 949, 6100].map(|target_time| estimate_clock_offset(1000, target_time, 1200));
        assert_eq!(offsets, [0, 0, 0, -151, 5000]);
    }
}
