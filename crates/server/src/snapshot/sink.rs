//! Where a snapshot's bytes go. One traversal of the keyspace serves the file and any number of replicas.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use kvd_atomic_file::{AtomicWriteFile, create_replacement};
use kvd_storage::rdb::Version;
use tokio::sync::mpsc;

use super::replica_sink::{ReplicaSink, Spool};
use super::{SaveError, WriteBehind};
use crate::replication::ReplicaFormat;

/// What a replica or backup tool requests in its snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotContents {
    Full,
    FunctionsOnly,
    Empty,
}

/// A request for a snapshot over a connection.
pub struct TransferRequest {
    /// The client's number.
    pub client_number: u64,
    /// The replica's host and port, for the log.
    pub address: String,
    pub format: ReplicaFormat,
    pub contents: SnapshotContents,
    /// PSYNC announces the snapshot's replication id and offset. SYNC does not.
    pub announces_position: bool,
    /// The replica can find the end by a marker, and so needs no length in advance.
    pub supports_eof_marker: bool,
    /// Gets all bytes for the socket. An empty chunk signals the end.
    pub chunk_sender: mpsc::Sender<Bytes>,
}

impl TransferRequest {
    /// Returns the RDB version to send, for data that needs `version`. Returns `None` after it has refused the
    /// request.
    pub fn select_version(&self, version: Version) -> Option<Version> {
        let to_refusal = |cause| {
            tracing::error!("the full sync for replica {} is refused: {cause}", self.address);
            drop(self.chunk_sender.try_send(format!("-ERR {cause}\r\n").into()));
        };
        self.format.select_version(version).map_err(to_refusal).ok()
    }

    /// Call as the snapshot begins. Logs if the replica will not, or may not, load `version`.
    pub fn log_version(&self, version: Version) {
        let address = &self.address;
        match self.format {
            ReplicaFormat::Unknown if version > Version::PORTABLE => tracing::warn!(
                "the full sync for replica {address} has RDB version {version}, as there are {}. It fails if the \
                 replica does not load that version",
                version.describe_data()
            ),
            format => {
                if let Err(cause) = format.check_version(version) {
                    tracing::error!("replica {address} cannot load all of its full sync: {cause}");
                }
            }
        }
    }
}

/// Lets BGSAVE CANCEL stop the writing of a snapshot file.
#[derive(Clone, Default)]
pub struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// One destination of a snapshot.
pub enum Sink {
    File {
        path: PathBuf,
        file: AtomicWriteFile,
        write_behind: WriteBehind,
        cancel_token: CancelToken,
    },
    EofDelimited {
        replica_sink: ReplicaSink,
        marker: String,
    },
    /// The snapshot is spooled to a file to learn its length.
    LengthPrefixed {
        replica_sink: ReplicaSink,
        spool: Spool,
    },
}

impl Sink {
    pub fn for_file(path: PathBuf, cancel_token: CancelToken) -> io::Result<Self> {
        // Resolves a symlink, which would otherwise be replaced, moving the data off its volume.
        let path = path.canonicalize().unwrap_or(path);
        Ok(Self::File {
            file: create_replacement(&path)?,
            write_behind: WriteBehind::for_replacement(path.clone()),
            path,
            cancel_token,
        })
    }

    /// `preamble` is sent first. `marker` is 40 random characters that end the snapshot, so a client cannot
    /// put them in the data.
    pub fn for_replica(
        request: TransferRequest,
        preamble: String,
        marker: String,
        dir: &Path,
    ) -> io::Result<Self> {
        let TransferRequest { chunk_sender, supports_eof_marker, announces_position, .. } = request;
        let mut replica_sink = ReplicaSink::new(chunk_sender, dir.into());
        if announces_position {
            replica_sink.send(preamble.as_bytes())?;
        }
        if !supports_eof_marker {
            return Ok(Self::LengthPrefixed { replica_sink, spool: Spool::new(dir)? });
        }
        replica_sink.send(format!("$EOF:{marker}\r\n").as_bytes())?;
        Ok(Self::EofDelimited { replica_sink, marker })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::File { cancel_token, .. } if cancel_token.is_cancelled() => {
                Err(io::Error::other(SaveError::Cancelled))
            }
            Self::File { file, write_behind, .. } => {
                file.write_all(bytes).map(|()| write_behind.record_write(file, bytes.len()))
            }
            Self::EofDelimited { replica_sink, .. } => replica_sink.send(bytes),
            Self::LengthPrefixed { replica_sink, spool } => {
                replica_sink.send_keepalive().and_then(|()| spool.append(bytes))
            }
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::File { path, file, .. } => {
                file.commit().inspect(|()| tracing::info!("saved a snapshot to {}", path.display()))
            }
            Self::EofDelimited { mut replica_sink, marker } => {
                replica_sink.send(marker.as_bytes()).and_then(|()| replica_sink.finish())
            }
            Self::LengthPrefixed { replica_sink, spool } => replica_sink.finish_with_spool(spool),
        }
    }
}

/// Writes to several sinks. One that fails drops out with its error; writing fails when all have.
pub struct MultiSink(pub Vec<io::Result<Sink>>);

impl Write for MultiSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for slot in &mut self.0 {
            if let Ok(Err(error)) = slot.as_mut().map(|sink| sink.write(bytes)) {
                *slot = Err(error);
            }
        }
        if self.0.iter().any(Result::is_ok) {
            Ok(bytes.len())
        } else {
            Err(io::Error::other("every destination of the snapshot has failed"))
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
