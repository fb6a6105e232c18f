//! Reads a part back from the repository, and checks it. It holds one value at a time.

use std::io::{self, BufRead, Cursor, Read};

use futures_util::TryStreamExt;
use kvd_slots::{SlotSet, compute_slot};
use kvd_storage::rdb::{RdbError, Reader, Record, ValueOptions};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::catalog::{Part, format_hex};
use super::error::BackupError;
use super::repository::{Repository, format_part_file};
use super::task::{Progress, run_blocking};
use crate::Error;

struct ChannelReader {
    chunks: mpsc::Receiver<Vec<u8>>,
    chunk: Cursor<Vec<u8>>,
}

impl BufRead for ChannelReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.chunk.fill_buf()?.is_empty() {
            self.chunk = Cursor::new(self.chunks.blocking_recv().unwrap_or_default());
        }
        self.chunk.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.chunk.consume(len);
    }
}

impl Read for ChannelReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.chunk.read(out)
    }
}

/// Passes the part's bytes to `consume`, and then compares their checksum.
pub(super) async fn read_part(
    repository: &Repository,
    backup_id: &str,
    part: &Part,
    progress: &Progress,
    mut consume: impl AsyncFnMut(Vec<u8>) -> Result<(), Error>,
) -> Result<(), Error> {
    let path = repository.get_backup_path(backup_id, &format_part_file(part.index));
    let mut chunks = std::pin::pin!(repository.read_chunks(&path, part.size_bytes));
    let mut hasher = Sha256::new();
    while let Some(chunk) = chunks.try_next().await? {
        hasher.update(&chunk);
        progress.add_bytes(chunk.len());
        consume(chunk).await?;
    }
    if format_hex(&hasher.finalize()) != part.sha256 {
        let file = repository.format_path(&path);
        return Err(BackupError::Damaged { file, problem: "it does not match its checksum" }.into());
    }
    Ok(())
}

fn count_keys(source: &mut dyn BufRead, slots: &SlotSet) -> Result<u64, RdbError> {
    let mut reader = Reader::new(source, ValueOptions::default())?;
    let mut key_count = 0;
    loop {
        match reader.next_record()? {
            Record::Key(entry, _) => key_count += u64::from(slots.contains(compute_slot(entry.key()))),
            Record::End => return Ok(key_count),
            _ => {}
        }
    }
}

/// Compares the checksum and decodes every value. Returns the number of keys in the part's slots.
pub(super) async fn verify_part(
    repository: &Repository,
    backup_id: &str,
    part: &Part,
    progress: &Progress,
) -> Result<u64, Error> {
    let (sender, chunks) = mpsc::channel(2);
    let slots = part.slots.clone();
    let decode =
        run_blocking(move || Ok(count_keys(&mut ChannelReader { chunks, chunk: Cursor::default() }, &slots)));
    // If the decoder has stopped, its error is reported below.
    let read = read_part(repository, backup_id, part, progress, async move |chunk| {
        Ok(drop(sender.send(chunk).await))
    });
    let (result, ()) = tokio::try_join!(decode, read)?;
    result.map_err(|cause| {
        let file =
            repository.format_path(&repository.get_backup_path(backup_id, &format_part_file(part.index)));
        BackupError::InvalidSnapshot { file, cause: cause.into() }.into()
    })
}
