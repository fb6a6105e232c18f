//! The client's side of `DATASET REPLACE`. Every master loads its snapshot before any of them replaces its data.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use kvd_config::Endpoint;
use kvd_net::Socket;
use serde::Serialize;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::Barrier;

use super::deployment::{Deployment, Shard};
use super::download::RawLink;
use super::error::BackupError;
use super::partition::ShardFile;
use super::task::{Progress, run_until_signal};
use crate::check::to_file_error;
use crate::{Error, join_with_commas};

const CHUNK_BYTES: usize = 256 * 1024;
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(250);

/// Where a master keeps the data that was replaced.
#[derive(Serialize)]
pub(super) struct PreservedCopy {
    pub server: String,
    pub directory: String,
}

/// A master that holds its writes, and keeps its old data until `COMMIT`. Dropping it cancels the restore.
struct RestoreLink {
    reader: RawLink<ReadHalf<Socket>>,
    writer: WriteHalf<Socket>,
}

impl RestoreLink {
    async fn open(deployment: &Deployment, shard: &Shard) -> Result<Self, Error> {
        let mut session = deployment.get_connector().connect_to_server(&shard.master).await?;
        let slots = deployment.is_cluster().then(|| shard.slots.to_string());
        let request = Vec::from_iter(["DATASET", "REPLACE"].into_iter().chain(slots.as_deref()));
        session.call(&request).await.map_err(|error| super::explain_unknown_command(&shard.master, error))?;
        let RawLink { address, socket, input } = RawLink::new(session);
        let (socket, writer) = tokio::io::split(socket);
        Ok(Self { reader: RawLink { address, socket, input }, writer })
    }

    /// Returns once all masters of `barrier` have loaded their snapshots.
    async fn load_snapshot(
        &mut self,
        snapshot: &ShardFile,
        barrier: &Barrier,
        progress: &Progress,
    ) -> Result<(), Error> {
        let Self { reader, writer } = self;
        let to_error = to_file_error(&snapshot.path);
        let mut file = File::open(&snapshot.path).map_err(&to_error)?;
        let mut chunk = format!("${}\r\n", file.metadata().map_err(&to_error)?.len()).into_bytes();
        let send = async {
            // If a write fails, the reply has the cause.
            while writer.write_all(&chunk).await.is_ok() && writer.flush().await.is_ok() {
                progress.add_bytes(chunk.len());
                chunk.clear();
                if (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).map_err(&to_error)? == 0 {
                    tokio::time::sleep(KEEPALIVE_INTERVAL).await;
                    chunk.push(b'\n');
                }
            }
            std::future::pending().await
        };
        let wait = async {
            reader.read_line("+LOADED").await?;
            barrier.wait().await;
            Ok(())
        };
        tokio::select! {
            result = wait => result,
            result = send => result,
        }
    }

    async fn commit(mut self) -> Result<Option<PreservedCopy>, Error> {
        let send = async { self.writer.write_all(b"COMMIT\r\n").await.and(self.writer.flush().await) };
        send.await.map_err(|cause| self.reader.build_error(cause))?;
        let directory = self.reader.read_line("+REPLACED").await?;
        Ok((!directory.is_empty())
            .then(|| PreservedCopy { server: self.reader.address.to_string(), directory }))
    }
}

/// Returns once each shard has committed its snapshot. `signal` has no effect after the first `COMMIT`.
pub(super) async fn replace_data(
    deployment: &Deployment,
    shards: &[Shard],
    snapshots: &[ShardFile],
    signal: impl Future<Output = ()>,
) -> Result<Vec<PreservedCopy>, Error> {
    let progress = &Progress::default();
    let barrier = &Barrier::new(shards.len());
    let load = try_join_all(shards.iter().zip(snapshots).map(async |(shard, snapshot)| {
        let mut link = RestoreLink::open(deployment, shard).await?;
        link.load_snapshot(snapshot, barrier, progress).await.map(|()| link)
    }));
    let total_bytes =
        snapshots.iter().filter_map(|snapshot| snapshot.path.metadata().ok()).map(|file| file.len()).sum();
    let load = progress.report_during("loading the snapshot", Some(total_bytes), load);
    let links =
        run_until_signal(signal, load).await.map_err(|cause| BackupError::NotRestored(cause.into()))?;

    let mut copies = Vec::new();
    let mut failures: Vec<(&Endpoint, Error)> = Vec::new();
    for (shard, result) in shards.iter().zip(join_all(links.into_iter().map(RestoreLink::commit)).await) {
        match result {
            Ok(copy) => copies.extend(copy),
            Err(error) => failures.push((&shard.master, error)),
        }
    }
    let uncertain = join_with_commas(failures.iter().map(|(master, _)| format!("the group of {master}")));
    let restored_count = shards.len() - failures.len();
    match failures.pop() {
        None => Ok(copies),
        Some((_, cause)) => {
            Err(BackupError::Incomplete { cause: cause.into(), uncertain, restored_count }.into())
        }
    }
}
