//! Receives the stream on a link that is up, and acknowledges it.

use std::future::poll_fn;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_engine::Mailbox;
use kvd_net::Socket;
use kvd_resp::encode_request;
use kvd_runtime::CommitLimit;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::timeout;

use super::error::LinkError;
use super::unit_splitter::UnitSplitter;
use super::wait::get_synced_offset;
use super::{ReplicaMode, ReplicationState, flow_control};
use crate::Server;
use crate::aof::Aof;

/// If the engine lock takes longer, the bytes are appended to the backlog and applied later.
const ENGINE_LOCK_TIMEOUT: Duration = Duration::from_millis(2);
/// Larger input is appended first, so that applying it delays no acknowledgement.
const MAX_DIRECT_APPLY_BYTES: usize = 1024 * 1024;
/// With this many bytes unapplied, or unwritten to the AOF, nothing more is read.
const MAX_PENDING_BYTES: u64 = 128 * 1024 * 1024;

/// Where a link puts the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// The engine, the backlog and the AOF.
    Engine,
    DelayLog,
}

/// Fails if REPLICAOF has changed the master since `master_watch` was last read.
pub fn check_master_unchanged(master_watch: &watch::Receiver<Option<Endpoint>>) -> Result<(), LinkError> {
    let is_replaced = master_watch.has_changed().unwrap_or(true);
    if is_replaced { Err(LinkError::MasterChanged) } else { Ok(()) }
}

fn is_aof_behind(aof: &Aof, end_offset: u64) -> bool {
    end_offset.saturating_sub(aof.written_offset()) > MAX_PENDING_BYTES
}

/// The stream offsets that an acknowledgement reports.
#[derive(Default, Clone, Copy)]
struct AckOffsets {
    /// Written to the AOF, and synced too if the AOF syncs every write.
    written: u64,
    /// `None` without an AOF.
    synced: Option<u64>,
}

impl AckOffsets {
    fn has_advanced(self, last_acked: Self, requested_offset: u64) -> bool {
        (last_acked.written < requested_offset && self.written > last_acked.written)
            || self.synced > last_acked.synced
    }

    /// `PACED` means that a replica of this one throttles it. Redis ignores that option.
    fn encode(self, LinkStatus { is_throttled, mode, .. }: LinkStatus, request: &mut Vec<u8>) {
        let [mut written_text, mut synced_text] = [itoa::Buffer::new(); 2];
        let synced = self.synced.map(|synced| ["FACK", synced_text.format(synced)]);
        let options = synced.into_iter().chain(is_throttled.then_some(["PACED", "1"])).flatten();
        let options = options.chain(mode.to_arguments());
        request.clear();
        encode_request(
            request,
            ["REPLCONF", "ACK", written_text.format(self.written)].into_iter().chain(options),
        );
    }
}

/// The reasons for which a link reads nothing more for now.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Backpressure {
    is_engine_behind: bool,
    is_aof_behind: bool,
    /// A replica of this one is behind.
    exceeds_write_limit: bool,
}

/// The state of a link after it has stored its input.
#[derive(Clone, Copy)]
struct LinkStatus {
    end_offset: u64,
    backpressure: Backpressure,
    is_throttled: bool,
    acks_every_batch: bool,
    mode: ReplicaMode,
}

impl LinkStatus {
    fn can_read(self) -> bool {
        self.backpressure == Backpressure::default()
    }
}

impl ReplicationState {
    fn get_link_status(&self, aof: &Aof) -> Result<LinkStatus, LinkError> {
        if self.upstream.halt_reason.is_some() {
            return Err(LinkError::ClosedLocally);
        }
        let end_offset = self.end_offset();
        let unapplied_bytes =
            self.upstream.unapplied_from.map_or(0, |start_offset| end_offset - start_offset);
        Ok(LinkStatus {
            end_offset,
            backpressure: Backpressure {
                is_engine_behind: unapplied_bytes > MAX_PENDING_BYTES,
                is_aof_behind: is_aof_behind(aof, end_offset),
                exceeds_write_limit: self.write_limit.is_some_and(|write_limit| end_offset > write_limit),
            },
            is_throttled: self.write_limit.is_some(),
            acks_every_batch: self.upstream.acks_every_batch,
            mode: self.declared_mode,
        })
    }

    /// Fails after `repl-timeout` without activity.
    fn check_idle_time(&mut self, is_active: bool) -> Result<(), LinkError> {
        let now = Instant::now();
        if is_active {
            self.upstream.last_received_at = now;
        }
        let idle_time = now.saturating_duration_since(self.upstream.last_received_at);
        let timeout = self.timeout;
        if idle_time > timeout { Err(LinkError::IdleTimeout { idle_time, timeout }) } else { Ok(()) }
    }
}

pub struct StreamReceiver<'a> {
    pub server: &'a Server,
    pub master_watch: &'a watch::Receiver<Option<Endpoint>>,
    pub destination: Destination,
}

impl StreamReceiver<'_> {
    /// `input` has the bytes that were read after the sync.
    pub async fn run(self, mut socket: Socket, input: Vec<u8>, mailbox: &Mailbox) -> Result<!, LinkError> {
        let Server { replication, aof, drift, .. } = self.server;
        let mut splitter = UnitSplitter::default();
        splitter.input_mut().extend(input);
        let mut ack_timer = tokio::time::interval(Duration::from_secs(1));
        ack_timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut request = Vec::new();
        let mut should_ack = true;
        let mut is_active = true;
        // The master waits for an acknowledgement of `requested_offset`. `last_acked` was sent, or suppressed
        // by the failover protocol.
        let mut requested_offset = replication.state.lock().end_offset();
        let mut last_acked = AckOffsets::default();
        loop {
            let split_result = splitter.split_input();
            if !splitter.complete_units.is_empty() {
                self.store_units(&mut splitter.complete_units).await?;
            }
            split_result?;
            let status = self.get_status()?;
            let LinkStatus { end_offset, backpressure, .. } = status;
            replication.state.lock().check_idle_time(std::mem::take(&mut is_active) || !status.can_read())?;
            if std::mem::take(&mut splitter.is_ack_requested) || status.acks_every_batch {
                requested_offset = end_offset;
            }
            if std::mem::take(&mut splitter.is_sync_requested) && self.destination == Destination::Engine {
                aof.sync_now();
            }
            let offsets = self.get_ack_offsets(end_offset);
            if std::mem::take(&mut should_ack) || offsets.has_advanced(last_acked, requested_offset) {
                last_acked = offsets;
                if replication.hooks().permit_acknowledgement() {
                    offsets.encode(status, &mut request);
                    let repl_timeout = replication.get_timeout();
                    drift.append_report(&mut request);
                    timeout(repl_timeout, socket.write_all(&request))
                        .await
                        .or(Err(LinkError::AckTimeout(repl_timeout)))??;
                }
            }
            let has_advanced =
                |_: &Aof| self.get_ack_offsets(end_offset).has_advanced(last_acked, requested_offset);
            tokio::select! {
                biased;
                () = poll_fn(|context| mailbox.poll_closed(context)) => return Err(LinkError::ClosedLocally),
                read_result = socket.read_buf(splitter.input_mut()), if status.can_read() => {
                    if read_result? == 0 {
                        return Err(LinkError::ClosedByMaster);
                    }
                    is_active = true;
                    should_ack = poll_fn(|context| ack_timer.poll_tick(context).is_ready().into()).await;
                }
                () = aof.wait_until(has_advanced) => {}
                _ = ack_timer.tick() => should_ack = true,
                () = drift.report_ready.notified() => should_ack = true,
                () = replication.ack_signal.notified() => should_ack = true,
                () = replication.chunk_applied.notified(), if backpressure.is_engine_behind => is_active = true,
                () = aof.wait_until(|aof| !is_aof_behind(aof, end_offset)), if backpressure.is_aof_behind => is_active = true,
                () = async { tokio::time::sleep(flow_control::THROTTLE_INTERVAL).await }, if backpressure.exceeds_write_limit => {
                    is_active = true;
                    should_ack = true;
                }
            }
        }
    }

    fn get_status(&self) -> Result<LinkStatus, LinkError> {
        let replication = &self.server.replication;
        match self.destination {
            Destination::Engine => replication.state.lock().get_link_status(&replication.aof),
            Destination::DelayLog => Ok(LinkStatus {
                end_offset: replication.delay.get_link_offset()?,
                backpressure: Backpressure::default(),
                is_throttled: false,
                acks_every_batch: false,
                mode: ReplicaMode::Delayed,
            }),
        }
    }

    fn get_ack_offsets(&self, end_offset: u64) -> AckOffsets {
        let Server { aof, daemon, .. } = self.server;
        match self.destination {
            Destination::Engine => AckOffsets {
                written: daemon.barrier.get_limit(CommitLimit::Aof).min(end_offset),
                synced: get_synced_offset(aof).map(|synced| synced.min(end_offset)),
            },
            Destination::DelayLog => AckOffsets { written: end_offset, synced: None },
        }
    }

    /// Moves `units` to the destination, except for those that cannot be applied.
    async fn store_units(&self, units: &mut Vec<u8>) -> Result<(), LinkError> {
        let Server { replication, aof, daemon, .. } = self.server;
        if self.destination == Destination::DelayLog {
            return Ok(replication.delay.append_units(units)?);
        }
        let is_behind = replication.state.lock().upstream.unapplied_from.is_some();
        if !is_behind
            && units.len() <= MAX_DIRECT_APPLY_BYTES
            && let Ok(mut engine) = timeout(ENGINE_LOCK_TIMEOUT, daemon.engine.lock()).await
        {
            check_master_unchanged(self.master_watch)?;
            // Catching up may have ended in a halt.
            if replication.state.lock().upstream.halt_reason.is_none() {
                replication.apply_and_append(&mut engine, units);
            }
            return Ok(());
        }
        let mut state = replication.state.lock();
        check_master_unchanged(self.master_watch)?;
        if state.upstream.halt_reason.is_none() {
            let end_offset = state.end_offset();
            state.upstream.unapplied_from.get_or_insert(end_offset);
            replication.append_to(&mut state, units);
            drop(state);
            replication.unapplied_added.notify_one();
            aof.write_appended();
        }
        Ok(())
    }
}
