//! The replication backlog: the most recent part of the replication stream, in chunks that all readers share.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

const CHUNK_SIZE: usize = 64 * 1024;

/// A range of the replication stream. An offset is the number of stream bytes before a position.
#[derive(Debug, Default)]
pub struct Backlog {
    /// Each chunk with the offset of its first byte.
    chunks: VecDeque<(u64, Bytes)>,
    /// Bytes that no reader has requested yet. Buffering them creates one chunk per read instead of one per
    /// write.
    tail: BytesMut,
    start: u64,
    end: u64,
}

impl Backlog {
    /// Creates an empty backlog that starts at `offset`.
    pub fn with_start_offset(offset: u64) -> Self {
        Self { start: offset, end: offset, ..Self::default() }
    }

    /// The offset of the first byte in the backlog.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The offset after the last byte in the backlog.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Moves the contents of `bytes` to the end of the stream.
    pub fn append(&mut self, bytes: &mut Vec<u8>) {
        let len = bytes.len();
        if len > self.tail.capacity() - self.tail.len() {
            self.seal_tail();
            if len >= CHUNK_SIZE {
                bytes.shrink_to_fit();
                self.chunks.push_back((self.end, std::mem::take(bytes).into()));
            } else {
                self.tail = BytesMut::with_capacity(CHUNK_SIZE);
            }
        }
        self.tail.extend_from_slice(bytes);
        self.end += len as u64;
        bytes.clear();
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push_back((self.end - self.tail.len() as u64, self.tail.split().freeze()));
        }
    }

    /// The stream from `offset` on, or `None` if the backlog does not hold that offset.
    pub fn read(&mut self, offset: u64) -> Option<impl Iterator<Item = Bytes>> {
        if !(self.start..=self.end).contains(&offset) {
            return None;
        }
        self.seal_tail();
        let first_index = self.chunks.partition_point(|(start, chunk)| start + chunk.len() as u64 <= offset);
        Some(
            self.chunks
                .range(first_index..)
                .map(move |(start, chunk)| chunk.slice(offset.saturating_sub(*start) as usize..)),
        )
    }

    /// Drops the chunks that end at or before `offset`.
    pub fn trim(&mut self, offset: u64) {
        while let Some((_, chunk)) = self.chunks.front()
            && self.start + chunk.len() as u64 <= offset
        {
            self.start += chunk.len() as u64;
            self.chunks.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn read_returns_all_untrimmed_bytes(steps in vec((0..3u8, prop_oneof![0..99usize, 0..99_999usize]), 0..30)) {
            let mut backlog = Backlog::with_start_offset(7);
            let mut stream = vec![0; 7];
            let mut trim_offset = 7;
            for (step, size) in steps {
                let offset = trim_offset + size % (stream.len() - trim_offset + 1);
                match step {
                    0 => {
                        let mut bytes = (size as u32).to_le_bytes().repeat(size / 4);
                        stream.extend_from_slice(&bytes);
                        backlog.append(&mut bytes);
                    }
                    1 => {
                        trim_offset = offset;
                        backlog.trim(offset as u64);
                    }
                    _ => prop_assert!(Vec::from_iter(backlog.read(offset as u64).unwrap()).concat() == stream[offset..]),
                }
            }
            prop_assert!(backlog.read(6).is_none() && backlog.read(stream.len() as u64 + 1).is_none());
        }
    }
}
