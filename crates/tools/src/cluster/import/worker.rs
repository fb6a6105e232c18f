//! Copies one master of the source, on a thread of its own.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read};
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_resp::{RequestBatch, Value};
use kvd_storage::rdb::{Reader, Record, ValueOptions};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval};

use super::error::SourceError;
use super::link::{IDLE_TIMEOUT, Link};
use super::router::{DatabaseMap, Router};
use super::source::{Source, SourceMaster};
use super::target::{Target, TargetWriter};
use super::verify::verify_values;
use crate::session::Session;
use crate::{Error, build_runtime};

/// The snapshot's keys are sent to the target after about this many of its bytes.
const SNAPSHOT_BATCH_BYTES: u64 = 128 * 1024;
const DEFERRED_BATCH_LEN: usize = 64;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// Valkey sends its oldest RDB version to a replica that announces no release, and fails if the data needs a
/// later one.
const CLAIMED_VALKEY_VERSION: &str = "9.2.0";

/// What the target has acknowledged.
#[derive(Clone, Default)]
pub(super) struct Progress {
    pub key_count: u64,
    pub write_count: u64,
    /// The offset in the source's stream. `None` until the snapshot is complete.
    pub offset: Option<u64>,
    pub deferred_count: u64,
    pub cross_slot_commands: BTreeSet<String>,
    /// The number of verified values, once the worker has finished.
    pub verified_count: Option<u64>,
}

pub(super) struct Worker {
    pub source: Source,
    pub master: SourceMaster,
    pub target: Target,
    pub databases: DatabaseMap,
    pub progress: watch::Sender<Progress>,
    /// Becomes true once the source is fenced and its streams are drained.
    pub should_finish: watch::Receiver<bool>,
}

impl Worker {
    /// A failure is sent before `progress` closes.
    pub fn spawn(mut self, failures: mpsc::UnboundedSender<Error>) -> io::Result<()> {
        let runtime = build_runtime()?;
        let run = move || {
            if let Err(error) = self.copy_master(&runtime) {
                let _ = failures.send(error);
            }
        };
        std::thread::Builder::new().spawn(run).map(drop)
    }

    fn copy_master(&mut self, runtime: &Runtime) -> Result<(), Error> {
        let mut router = Router::new(self.target.build_outbox(), self.master.slots.clone(), self.databases);
        let mut writer = runtime.block_on(self.target.open_writer())?;
        let mut link = Link::new(runtime, runtime.block_on(self.connect_as_replica())?);
        let offset = self.copy_snapshot(runtime, &mut link, &mut router, &mut writer)?;
        runtime.block_on(async {
            self.follow_stream(&mut link, offset, &mut router, &mut writer).await?;
            let mut session = self.source.connector.connect_to_server(&self.master.address).await?;
            copy_deferred_keys(&mut session, &mut router, &mut writer).await?;
            let verified_count = verify_values(&mut session, &router, &mut writer).await?;
            writer.send_keepalives().await?;
            self.progress.send_modify(|progress| progress.verified_count = Some(verified_count));
            Ok(())
        })
    }

    async fn connect_as_replica(&self) -> Result<Session, Error> {
        let mut session = self.source.connector.connect_to_server(&self.master.address).await?;
        session.call(&["REPLCONF", "capa", "eof"]).await?;
        session.try_call(&["REPLCONF", "version", CLAIMED_VALKEY_VERSION]).await?;
        Ok(session)
    }

    fn report_progress(&self, router: &Router, offset: Option<u64>) {
        self.progress.send_replace(Progress {
            key_count: router.key_count,
            write_count: router.write_count,
            offset,
            deferred_count: router.deferred_keys.len() as u64,
            cross_slot_commands: router.cross_slot_commands.clone(),
            verified_count: None,
        });
    }

    /// Returns the snapshot's offset in the stream.
    fn copy_snapshot(
        &self,
        runtime: &Runtime,
        link: &mut Link,
        router: &mut Router,
        writer: &mut TargetWriter,
    ) -> Result<u64, Error> {
        let address = &self.master.address;
        let (offset, marker_len) = link.request_snapshot().map_err(attribute_to(address))?;
        let mut reader = Reader::new(link, ValueOptions::default()).map_err(attribute_to(address))?;
        let mut db = 0;
        let mut flushed_offset = 0;
        loop {
            match reader.next_record().map_err(attribute_to(address))? {
                Record::Select(index) => db = index as usize,
                Record::Key(entry, access) => {
                    router.add_entry(db, &entry, access).map_err(attribute_to(address))?
                }
                Record::ModuleAux(aux) if !aux.is_empty() => {
                    return Err(SourceError::ModuleAuxData(aux.record.type_id).with_address(address));
                }
                Record::End => break,
                _ => {}
            }
            if reader.offset() - flushed_offset >= SNAPSHOT_BATCH_BYTES {
                flushed_offset = reader.offset();
                runtime.block_on(writer.flush(&mut router.outbox))?;
                self.report_progress(router, None);
            }
        }
        drop(reader);
        io::copy(&mut link.take(marker_len), &mut io::sink()).map_err(attribute_to(address))?;
        Ok(offset)
    }

    async fn follow_stream(
        &mut self,
        link: &mut Link<'_>,
        mut offset: u64,
        router: &mut Router,
        writer: &mut TargetWriter,
    ) -> Result<(), Error> {
        let address = &self.master.address;
        let mut stream = RequestBatch::default();
        let mut keepalive_timer = interval(KEEPALIVE_INTERVAL);
        keepalive_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_received_at = Instant::now();
        loop {
            writer.flush(&mut router.outbox).await?;
            self.report_progress(router, Some(offset));
            tokio::select! {
                biased;
                // The sender is dropped if the import has failed.
                result = self.should_finish.changed() => return Ok(result.map_err(io::Error::other)?),
                _ = keepalive_timer.tick() => {
                    link.send_keepalive().await.map_err(attribute_to(address))?;
                    writer.send_keepalives().await?;
                }
                bytes = link.receive() => {
                    let bytes = bytes.map_err(attribute_to(address))?;
                    let len = bytes.len();
                    stream.get_input().extend_from_slice(bytes);
                    link.consume(len);
                    offset += len as u64;
                    last_received_at = Instant::now();
                    router.add_stream(&mut stream).map_err(attribute_to(address))?;
                }
                () = tokio::time::sleep_until((last_received_at + IDLE_TIMEOUT).into()) => {
                    return Err(attribute_to(address)(io::Error::from(io::ErrorKind::TimedOut)));
                }
            }
        }
    }
}

fn attribute_to<E: Into<SourceError>>(address: &Endpoint) -> impl Fn(E) -> Error {
    move |error| error.into().with_address(address)
}

/// Copies the current values of the deferred keys. The source must be fenced.
async fn copy_deferred_keys(
    source: &mut Session,
    router: &mut Router,
    writer: &mut TargetWriter,
) -> Result<(), Error> {
    let all_keys = Vec::from_iter(&router.deferred_keys);
    let keys_by_db = all_keys.chunk_by(|left, right| left.source_db == right.source_db);
    for keys in keys_by_db.flat_map(|keys| keys.chunks(DEFERRED_BATCH_LEN)) {
        source.call(&["SELECT", &keys[0].source_db.to_string()]).await?;
        let requests = keys.iter().flat_map(|key| [[&b"DUMP"[..], &key.name], [b"PTTL", &key.name]]);
        let replies = source.pipeline(requests).await?;
        for (key, replies) in keys.iter().zip(replies.as_chunks().0) {
            match replies {
                [Value::Null, _] | [_, Value::Int(-2 | 0)] => {
                    router.outbox.add_request(key.target_db, &[b"DEL", &key.name])
                }
                [Value::Bulk(payload), Value::Int(ttl_ms)] => {
                    let ttl_ms = ttl_ms.max(&0).to_string();
                    router.outbox.add_request(
                        key.target_db,
                        &[b"RESTORE", &key.name, ttl_ms.as_bytes(), payload, b"REPLACE"],
                    );
                }
                [Value::Error(_), _] => return Err(source.build_reply_error("DUMP", &replies[0])),
                [_, reply] => return Err(source.build_reply_error("PTTL", reply)),
            }
        }
        writer.flush(&mut router.outbox).await?;
    }
    Ok(())
}
