//! Archives the committed writes of each shard, and takes a backup whenever the archive cannot continue.
//!
//! The repository is its only state, so a restarted archiver continues where the last segment ends.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use kvd_resp::{Limits, RequestBatch, Value};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use super::catalog::{Backup, Catalog, Part, Position, Segment, format_time};
use super::create::BackupJob;
use super::deployment::{Layout, RETRY_INTERVAL};
use super::error::BackupError;
use super::segment::{Frame, SegmentBuilder};
use super::task::log_line;
use crate::session::Session;
use crate::{Error, NodeError, listen_for_shutdown_signal};

const MAX_SEGMENT_BYTES: usize = 16 << 20;
const MAX_QUEUED_SEGMENTS: usize = 2;
/// A master sends a keepalive ten times a second, but one frame may be a value of 512 MiB.
const FRAME_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// After a signal, the link stays open for this long, so that it delivers the writes from before.
const DRAIN_DURATION: Duration = Duration::from_millis(300);
/// A resharding moves slots in many steps, and each would need another backup.
const SETTLE_DURATION: Duration = Duration::from_secs(2);
const LAYOUT_LIFETIME: Duration = Duration::from_secs(60);

/// Why a chain cannot continue.
struct ChainEnd {
    position: Position,
    reason: String,
}

pub(super) struct Archiver<'a> {
    job: BackupJob<'a>,
    interval: Duration,
    /// Until a master has accepted a link, errors are fatal, since they suggest a wrong configuration.
    has_connected: Cell<bool>,
    last_problem: RefCell<String>,
}

/// Whether `units` remove a slot's keys. Its later writes are then in another shard's stream.
fn has_slot_removal(units: &[u8]) -> bool {
    let mut batch = RequestBatch::default();
    batch.get_input().extend_from_slice(units);
    while batch.parse(Limits::NONE).is_ok() && !batch.is_empty() {
        if (0..batch.len())
            .any(|index| batch.get(index).get(0).is_some_and(|name| name.eq_ignore_ascii_case(b"trimslots")))
        {
            return true;
        }
        batch.consume(batch.len());
    }
    false
}

fn parse_frame(reply: &Value) -> Option<Frame<'_>> {
    let [time, flag, units] = reply.as_list()? else { return None };
    Some(Frame {
        unix_micros: time.as_i64()?.try_into().ok()?,
        is_time_imprecise: flag.as_i64()? != 0,
        units: units.as_bytes()?,
    })
}

fn has_segments(catalog: &Catalog, backup: &Backup) -> bool {
    backup.parts.iter().any(|part| catalog.archive.find_last_segment(&part.position).is_some())
}

/// Prefers to continue the archive, even if there is a later backup, so that no point in between is lost.
fn select_backup<'a>(catalog: &'a Catalog, dead_ends: &HashSet<Position>) -> Option<&'a Backup> {
    let archived = catalog.backups.iter().rfind(|backup| has_segments(catalog, backup));
    let can_continue = |backup: &&Backup| {
        !backup.parts.iter().any(|part| dead_ends.contains(catalog.archive.find_end(part)))
    };
    archived.into_iter().chain(catalog.backups.last()).find(can_continue)
}

async fn wait_until_set(flag: &watch::Sender<bool>) {
    let _ = flag.subscribe().wait_for(|is_set| *is_set).await;
}

impl<'a> Archiver<'a> {
    pub fn new(job: BackupJob<'a>, interval: Duration) -> Self {
        Self { job, interval, has_connected: Cell::new(false), last_problem: RefCell::default() }
    }

    /// Runs until a signal.
    pub async fn run(&self) -> Result<(), Error> {
        let signal = listen_for_shutdown_signal()?;
        let is_stopping = &watch::Sender::new(false);
        let stop_on_signal = async {
            signal.await;
            is_stopping.send_replace(true);
            sleep(FLUSH_TIMEOUT).await;
            Err(BackupError::FlushTimeout(FLUSH_TIMEOUT).into())
        };
        let archive = async {
            let mut dead_ends = HashSet::new();
            while !*is_stopping.borrow() {
                match self.advance(&mut dead_ends, is_stopping).await {
                    Ok(()) | Err(Error::Backup(BackupError::Interrupted)) => {}
                    Err(error) if !self.has_connected.get() => return Err(error),
                    Err(error) => {
                        self.log_problem(&error);
                        let _ = tokio::time::timeout(MAX_RETRY_DELAY, wait_until_set(is_stopping)).await;
                    }
                }
            }
            Ok(())
        };
        tokio::select! {
            result = archive => result,
            result = stop_on_signal => result,
        }
    }

    /// Logs `problem` unless it was the last one.
    fn log_problem(&self, problem: &Error) {
        let problem = problem.to_string();
        if self.last_problem.replace(problem.clone()) != problem {
            log_line(format_args!("archiving is interrupted, and is retried: {problem}"));
        }
    }

    /// Either takes a backup, or archives until a chain ends.
    async fn advance(
        &self,
        dead_ends: &mut HashSet<Position>,
        is_stopping: &watch::Sender<bool>,
    ) -> Result<(), Error> {
        let BackupJob { deployment, repository, .. } = self.job;
        let catalog = repository.read_catalog().await?;
        let Some(backup) = select_backup(&catalog, dead_ends) else {
            if deployment.is_cluster() && !dead_ends.is_empty() {
                super::task::run_until_signal(wait_until_set(is_stopping), self.wait_until_settled()).await?;
            }
            log_line("Taking a backup for the archive to start from.");
            log_line(self.job.run(wait_until_set(is_stopping)).await?);
            return Ok(());
        };
        let should_finish = &watch::Sender::new(false);
        let archived_micros = Vec::from_iter(backup.parts.iter().map(|_| Cell::new(0)));
        let chains = backup.parts.iter().zip(&archived_micros).map(|(part, archived_micros)| {
            self.archive_chain(part, catalog.archive.find_end(part).clone(), archived_micros, should_finish)
        });
        let finish_on_signal = async {
            wait_until_set(is_stopping).await;
            sleep(DRAIN_DURATION).await;
            should_finish.send_replace(true);
            std::future::pending().await
        };
        let chain_ends = tokio::select! {
            chain_ends = try_join_all(chains) => chain_ends?,
            never = finish_on_signal => never,
            never = self.report_progress(&archived_micros) => never,
        };
        let had_archive = has_segments(&catalog, backup) || archived_micros.iter().any(|time| time.get() > 0);
        for ChainEnd { position, reason } in chain_ends.into_iter().flatten() {
            if had_archive {
                log_line(format_args!(
                    "The archive has a GAP from offset {} to the next backup: {reason}",
                    position.offset
                ));
                if let Ok(layout) = deployment.fetch_layout().await {
                    deployment
                        .report_event(&layout, repository.get_name(), "GAP", kvd_net::unix_millis() * 1000)
                        .await;
                }
            }
            dead_ends.insert(position);
        }
        Ok(())
    }

    async fn wait_until_settled(&self) -> Result<(), Error> {
        let mut old_slots = Vec::new();
        loop {
            let layout = self.job.deployment.fetch_serving_layout().await?;
            let slots = Vec::from_iter(layout.shards.into_iter().map(|shard| shard.slots));
            if slots == old_slots {
                return Ok(());
            }
            old_slots = slots;
            sleep(SETTLE_DURATION).await;
        }
    }

    /// Tells the servers up to which time every shard is archived.
    async fn report_progress(&self, archived_micros: &[Cell<u64>]) -> ! {
        let BackupJob { deployment, repository, .. } = self.job;
        let mut cached_layout: Option<(Layout, Instant)> = None;
        let mut reported_micros = 0;
        loop {
            sleep(self.interval).await;
            let unix_micros = archived_micros.iter().map(Cell::get).min().unwrap_or(0);
            if unix_micros / 1_000_000 <= reported_micros / 1_000_000 {
                continue;
            }
            if cached_layout.as_ref().is_none_or(|(_, fetched_at)| fetched_at.elapsed() > LAYOUT_LIFETIME) {
                cached_layout = deployment.fetch_layout().await.ok().map(|layout| (layout, Instant::now()));
            }
            if let Some((layout, _)) = &cached_layout {
                deployment.report_event(layout, repository.get_name(), "ARCHIVE", unix_micros).await;
                reported_micros = unix_micros;
            }
        }
    }

    /// Archives from `position` on. Once the chain ends, it sets `should_finish`, which also stops the others.
    async fn archive_chain(
        &self,
        part: &Part,
        position: Position,
        archived_micros: &Cell<u64>,
        should_finish: &watch::Sender<bool>,
    ) -> Result<Option<ChainEnd>, Error> {
        let (sender, queue) = mpsc::channel(MAX_QUEUED_SEGMENTS);
        let receive = async move {
            let mut builder = SegmentBuilder::new(position);
            let reason = tokio::select! {
                reason = self.follow_masters(part, &mut builder, &sender) => Some(reason?),
                () = wait_until_set(should_finish) => None,
            };
            should_finish.send_replace(true);
            builder.close_segment();
            queue_segments(&mut builder, &sender).await;
            Ok(reason.map(|reason| ChainEnd { position: builder.end, reason }))
        };
        let store = async { Ok(self.store_segments(queue, archived_micros).await) };
        tokio::try_join!(receive, store).map(|(chain_end, ())| chain_end)
    }

    async fn store_segments(
        &self,
        mut queue: mpsc::Receiver<(Segment, Vec<u8>)>,
        archived_micros: &Cell<u64>,
    ) {
        let repository = self.job.repository;
        while let Some((segment, contents)) = queue.recv().await {
            let path = repository.get_segment_path(&segment);
            let mut delay = RETRY_INTERVAL;
            while let Err(error) = repository.write_file(&path, contents.clone()).await {
                self.log_problem(&error);
                sleep(delay).await;
                delay = MAX_RETRY_DELAY.min(2 * delay);
            }
            if !self.last_problem.take().is_empty() {
                log_line(format_args!("Archived up to {}.", format_time(segment.end_micros)));
            }
            archived_micros.set(segment.end_micros);
        }
    }

    /// Follows one master after another. Returns why the chain ends.
    async fn follow_masters(
        &self,
        part: &Part,
        builder: &mut SegmentBuilder,
        sender: &mpsc::Sender<(Segment, Vec<u8>)>,
    ) -> Result<String, Error> {
        let mut delay = RETRY_INTERVAL;
        loop {
            let result = match self.open_link(part, builder).await {
                Ok(session) => {
                    delay = RETRY_INTERVAL;
                    self.receive_frames(session, builder, sender).await
                }
                Err(error) => Err(error),
            };
            match result {
                Ok(reason) => return Ok(reason),
                Err(Error::Node { address, cause: NodeError::ErrorReply(ref reply) })
                    if let Some(reason) = reply.strip_prefix("NOHISTORY ") =>
                {
                    return Ok(format!("the master {address} cannot continue it: {reason}"));
                }
                Err(error) if !self.has_connected.get() => return Err(error),
                Err(error) => self.log_problem(&error),
            }
            builder.close_segment();
            queue_segments(builder, sender).await;
            sleep(delay).await;
            delay = (2 * delay).min(Duration::from_secs(2));
        }
    }

    async fn open_link(&self, part: &Part, builder: &mut SegmentBuilder) -> Result<Session, Error> {
        let deployment = self.job.deployment;
        let layout = deployment.fetch_layout().await?;
        let owners = layout.shards.iter().filter(|shard| shard.slots.intersects(&part.slots));
        let shard = owners.max_by_key(|shard| shard.slots.intersection(&part.slots).len());
        let master =
            &shard.filter(|shard| shard.is_serving).ok_or_else(|| layout.build_no_master_error())?.master;
        let mut session = deployment.get_connector().connect_to_server(master).await?;
        let Position { replication_id, offset } = &builder.end;
        let reply = session.call(&["DATASET", "FOLLOW", replication_id, &offset.to_string()]).await;
        let reply = reply.map_err(|error| super::explain_unknown_command(master, error))?;
        let pairs = reply.as_list().unwrap_or_default().as_chunks().0.iter();
        let later_ids =
            pairs.map(|[offset, id]| Some((offset.as_i64()?.try_into().ok()?, id.as_str()?.into())));
        let later_ids = later_ids.collect::<Option<_>>();
        log_line(format_args!("Archiving from {master} at offset {offset}."));
        builder.later_ids = later_ids.ok_or_else(|| session.build_reply_error("DATASET FOLLOW", &reply))?;
        session.timeout = session.timeout.max(FRAME_TIMEOUT);
        self.has_connected.set(true);
        Ok(session)
    }

    async fn receive_frames(
        &self,
        mut session: Session,
        builder: &mut SegmentBuilder,
        sender: &mpsc::Sender<(Segment, Vec<u8>)>,
    ) -> Result<String, Error> {
        let mut closed_at = Instant::now();
        loop {
            let reply = session.receive().await?;
            let frame =
                parse_frame(&reply).ok_or_else(|| session.build_reply_error("DATASET FOLLOW", &reply))?;
            // No segment has such a command, so no chain leads past one.
            if self.job.deployment.is_cluster() && has_slot_removal(frame.units) {
                return Ok(format!("slots have moved on {}", session.address));
            }
            builder.add_frame(frame);
            let open_bytes = builder.count_open_bytes();
            if open_bytes >= MAX_SEGMENT_BYTES || open_bytes > 0 && closed_at.elapsed() >= self.interval {
                builder.close_segment();
                closed_at = Instant::now();
            }
            queue_segments(builder, sender).await;
        }
    }
}

/// It is cancel-safe.
async fn queue_segments(builder: &mut SegmentBuilder, sender: &mpsc::Sender<(Segment, Vec<u8>)>) {
    while !builder.complete_segments.is_empty()
        && let Ok(permit) = sender.reserve().await
    {
        permit.send(builder.complete_segments.remove(0));
    }
}
