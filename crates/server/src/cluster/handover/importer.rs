//! The target's side of a transfer.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_cluster::Input;
use kvd_engine::{ImportApplier, Role, SlotSnapshot, WriteRejection};
use kvd_net::unix_millis;
use kvd_runtime::EngineGuard;

use super::error::{Result, TransferError};
use super::frame::{Frame, Message};
use super::link::{Link, Waiter};
use super::transfer::Phase;
use crate::Server;
use crate::snapshot::SystemLimits;

/// A client's write is committed after everything before it in the stream, so the import stays this close to the
/// commit offset.
const MAX_UNCOMMITTED_BYTES: u64 = 512 * 1024;

/// How often a paused or throttled target checks whether it can write again.
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// The limits of the cgroup and the host are read after this many bytes of commands, which is well within their
/// reserve.
const MEMORY_CHECK_BYTES: usize = 2 << 20;

struct Importer<'a> {
    server: &'a Arc<Server>,
    waiter: &'a Waiter,
    applier: ImportApplier,
    stream_id: String,
    barrier_generation: u64,
    /// The stream's offset after the last imported command.
    end_offset: u64,
    unchecked_bytes: usize,
}

/// Once the core has accepted the offer, empties the slots and applies the source's frames until the transfer is
/// stopped or fails.
pub fn run_import(server: &Arc<Server>, waiter: &Waiter, link: &mut Link) -> Result<!> {
    waiter.block_on(async { Ok(waiter.transfer.wait_for_phase(|phase| *phase == Phase::Running).await) })?;
    let mut engine = server.daemon.engine.blocking_lock();
    if engine.role() != Role::Master {
        return Err(TransferError::NotMaster("target"));
    }
    let stream_id = server.start_recording(&mut engine);
    let mut importer = Importer {
        server,
        waiter,
        applier: ImportApplier::new(&engine, waiter.transfer.slots.clone()),
        stream_id,
        barrier_generation: server.daemon.barrier.generation(),
        end_offset: engine.db().stream().offset(),
        unchecked_bytes: 0,
    };
    let own_clock_offset_ms = engine.db().get_clock_offset_ms();
    let has_old_keys = SlotSnapshot::count_keys(&engine, &waiter.transfer.slots) > 0;
    drop(engine);
    if has_old_keys {
        let mut engine = importer.lock_engine_for_write()?;
        engine.delete_slots(&waiter.transfer.slots);
        importer.end_offset = engine.db().stream().offset();
    }

    let mut reply = Some(Message::Accepted);
    loop {
        if let Some(message) = reply.take() {
            waiter.block_on(link.send_message(message))?;
        }
        match waiter.block_on(link.receive_frame())? {
            Frame::Commands(commands) => importer.apply_commands(&commands)?,
            Frame::Message(Message::GetTime) => {
                reply = Some(Message::Time(unix_millis().saturating_add_signed(own_clock_offset_ms)))
            }
            Frame::Message(Message::ClockOffset(offset_ms)) => importer.applier.clock_offset_ms = offset_ms,
            Frame::Message(Message::Progress { sent_key_count, total_key_count }) => {
                let progress = &mut *waiter.transfer.progress.lock();
                progress.sent_key_count = sent_key_count;
                progress.total_key_count = total_key_count;
            }
            Frame::Message(Message::Commit { is_end_marker }) => {
                waiter.transfer.progress.lock().is_snapshot_complete = true;
                importer.commit_commands(is_end_marker)?;
                reply = Some(Message::Committed);
            }
            Frame::Message(_) => return Err(TransferError::UnexpectedFrame),
        }
    }
}

impl<'a> Importer<'a> {
    fn lock_engine(&self) -> Result<EngineGuard<'a>> {
        self.waiter.transfer.lock_engine(self.server, &self.stream_id, "target")
    }

    /// Waits until a client's write would run. That evicts keys of other slots if `maxmemory` requires it.
    fn lock_engine_for_write(&self) -> Result<EngineGuard<'a>> {
        self.wait_for_commit(self.end_offset.saturating_sub(MAX_UNCOMMITTED_BYTES))?;
        let started_at = Instant::now();
        loop {
            let mut engine = self.lock_engine()?;
            let has_timed_out = started_at.elapsed() > self.waiter.timeout;
            match engine.check_accepts_writes() {
                Ok(()) if self.server.daemon.barrier.can_accept_writes() => return Ok(engine),
                Ok(()) if has_timed_out => return Err(TransferError::TimedOut(self.waiter.timeout)),
                Ok(()) => {}
                Err(WriteRejection::Paused | WriteRejection::WaitingForGroup) if !has_timed_out => {}
                Err(rejection) => return Err(TransferError::WritesRejected(rejection)),
            }
            drop(engine);
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    /// Fails before the kernel would kill this process, which `maxmemory` prevents only if it is set.
    fn check_system_memory(&mut self, added_bytes: usize) -> Result {
        self.unchecked_bytes += added_bytes;
        if self.unchecked_bytes < MEMORY_CHECK_BYTES {
            return Ok(());
        }
        self.unchecked_bytes = 0;
        match SystemLimits::find(Path::new("/proc")).read_headroom() {
            Some(headroom) if headroom.free_bytes == 0 => Err(TransferError::OutOfMemory(headroom)),
            _ => Ok(()),
        }
    }

    fn apply_commands(&mut self, commands: &[u8]) -> Result {
        self.check_system_memory(commands.len())?;
        self.applier.add_input(commands)?;
        while self.applier.parse_batch()? {
            let mut engine = self.lock_engine_for_write()?;
            self.applier.apply_batch(&mut engine)?;
            self.end_offset = engine.db().stream().offset();
        }
        Ok(())
    }

    fn wait_for_commit(&self, offset: u64) -> Result {
        self.waiter.block_on(async {
            let is_committed =
                self.server.daemon.barrier.wait_for_commit(offset, self.barrier_generation).await;
            if is_committed { Ok(()) } else { Err(TransferError::NotMaster("target")) }
        })
    }

    /// Waits until every later master of this shard is certain to have the imported commands.
    fn commit_commands(&mut self, is_end_marker: bool) -> Result {
        if self.applier.has_partial_command() {
            return Err(TransferError::UnexpectedFrame);
        }
        self.wait_for_commit(self.end_offset)?;
        // The source will delete its copy, so `appendfsync` must not decide whether these keys survive.
        if self.server.failover.count_member_replicas().is_none_or(|replica_count| replica_count == 0) {
            self.waiter.block_on(async { self.server.aof.flush().await.map_err(TransferError::Aof) })?;
        }
        let _engine = self.lock_engine()?;
        if is_end_marker {
            self.server.handle_cluster_input(Input::TransferReady(self.waiter.transfer.id));
        }
        Ok(())
    }
}
