//! Buffered random access to a file.

use std::io::{self, Read, Seek, SeekFrom};

/// Small enough to stay in the CPU cache from the read through checksumming and parsing.
const READ_SIZE: u64 = 256 * 1024;

pub(super) struct Window<R> {
    source: R,
    /// The length of the file when it was opened. Bytes appended later are ignored.
    pub len: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl<R: Read + Seek> Window<R> {
    pub fn new(mut source: R) -> io::Result<Self> {
        Ok(Self { len: source.seek(SeekFrom::End(0))?, source, start: 0, bytes: Vec::new() })
    }

    /// Returns at least `min_len` bytes from `offset` on, or fewer at the end of the file.
    #[inline]
    pub fn read_at(&mut self, offset: u64, min_len: u64) -> io::Result<&[u8]> {
        let offset = offset.min(self.len);
        let remaining_bytes = self.len - offset;
        if offset < self.start || offset + min_len.min(remaining_bytes) > self.start + self.bytes.len() as u64
        {
            self.start = offset;
            self.bytes.resize(min_len.max(READ_SIZE).min(remaining_bytes) as usize, 0);
            self.source.seek(SeekFrom::Start(offset))?;
            self.source.read_exact(&mut self.bytes)?;
        }
        Ok(&self.bytes[(offset - self.start) as usize..])
    }

    /// Returns the offset of the first byte in `start_offset..end_offset` that `find_in_chunk` matches.
    pub fn find(
        &mut self,
        mut start_offset: u64,
        end_offset: u64,
        find_in_chunk: impl Fn(&[u8]) -> Option<usize>,
    ) -> io::Result<Option<u64>> {
        let end_offset = end_offset.min(self.len);
        while start_offset < end_offset {
            let chunk = self.read_at(start_offset, 1)?;
            let chunk = &chunk[..chunk.len().min((end_offset - start_offset) as usize)];
            if let Some(index) = find_in_chunk(chunk) {
                return Ok(Some(start_offset + index as u64));
            }
            start_offset += chunk.len() as u64;
        }
        Ok(None)
    }
}
