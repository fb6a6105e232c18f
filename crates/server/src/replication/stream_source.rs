//! Serves a replica from the AOF's files, so that the backlog need not keep the bytes that it lacks.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;

use crate::aof::{Aof, StreamReader};

/// Where a replica's unsent bytes are read from.
pub enum StreamSource {
    Backlog,
    /// The sender takes the cursor out when it next runs.
    Aof(Option<AofCursor>),
}

/// Reads the stream from the AOF. It keeps those files open until it is dropped.
#[derive(Clone)]
pub struct AofCursor {
    /// The bytes before the reader's first byte.
    buffered_chunks: VecDeque<Bytes>,
    reader: Option<StreamReader>,
    offset: u64,
}

impl Drop for AofCursor {
    fn drop(&mut self) {
        // Closing a large file that has been removed takes long.
        if let Some(reader) = self.reader.take() {
            let _ = std::thread::Builder::new().name("free".into()).spawn(|| drop(reader));
        }
    }
}

impl StreamSource {
    /// A source for the stream from `offset` on, which begins with `buffered_chunks`. `None` if the AOF does
    /// not have the bytes after them.
    pub fn from_aof(aof: &Aof, offset: u64, buffered_chunks: VecDeque<Bytes>) -> Option<Self> {
        AofCursor::open(aof, offset, buffered_chunks).map(|cursor| Self::Aof(Some(cursor)))
    }

    /// Takes back the `cursor` that a sender took out, if any.
    pub fn restore_cursor(&mut self, cursor: Option<AofCursor>) {
        if cursor.is_some() {
            *self = Self::Aof(cursor);
        }
    }

    pub fn is_aof(&self) -> bool {
        matches!(self, Self::Aof(_))
    }
}

impl AofCursor {
    /// Opens the cursor of [`StreamSource::from_aof`].
    pub fn open(aof: &Aof, offset: u64, buffered_chunks: VecDeque<Bytes>) -> Option<Self> {
        let reader =
            aof.create_reader(offset + buffered_chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>())?;
        Some(Self { buffered_chunks, reader: Some(reader), offset })
    }

    /// Returns the next bytes from `requested_offset` on, which must not precede the last read.
    pub async fn read(&mut self, aof: &Aof, requested_offset: u64) -> io::Result<Bytes> {
        loop {
            let bytes = match self.buffered_chunks.pop_front() {
                Some(chunk) => chunk,
                None => self.read_aof(aof, requested_offset).await?,
            };
            let start_offset = self.offset;
            self.offset += bytes.len() as u64;
            if self.offset > requested_offset {
                return Ok(bytes.slice((requested_offset - start_offset) as usize..));
            }
        }
    }

    async fn read_aof(&mut self, aof: &Aof, requested_offset: u64) -> io::Result<Bytes> {
        let create_unavailable_error =
            || io::Error::other(format!("the AOF no longer has stream offset {requested_offset}"));
        aof.wait_until(|aof| aof.written_offset() > requested_offset).await;
        let mut reader = self.reader.take().ok_or_else(create_unavailable_error)?;
        let (bytes, reader) = tokio::task::spawn_blocking(|| (reader.read(), reader)).await?;
        self.reader = Some(reader);
        Some(Bytes::from(bytes?)).filter(|bytes| !bytes.is_empty()).ok_or_else(create_unavailable_error)
    }
}
