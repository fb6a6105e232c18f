//! Reads the replication stream back from the files that `aof-retention` has kept.

use std::collections::VecDeque;
use std::fs::File;
use std::io;

use kvd_storage::aof::{Reader, ReaderItem};

use super::Aof;
use super::stream_reader::{MAX_READ_BYTES, get_unix_micros};

/// The files may also have writes that a failover has dropped, so it reads only those of one history. Use and drop
/// it only where blocking is allowed.
pub struct RetainedReader {
    readers: VecDeque<Reader<File>>,
    /// The history's replication ids, each with the offset at which it ends.
    id_ends: Vec<(String, u64)>,
    /// Where the history leaves the id that the file has now. 0 if that id is not in it.
    end_offset: u64,
    offset: u64,
}

fn find_end_offset(id_ends: &[(String, u64)], id: &str) -> u64 {
    id_ends.iter().find(|(other_id, _)| other_id == id).map_or(0, |(_, end_offset)| *end_offset)
}

impl Aof {
    /// Returns `None` if no retained file begins at or before `offset`. It blocks.
    pub fn open_retained_reader(&self, offset: u64, id_ends: Vec<(String, u64)>) -> Option<RetainedReader> {
        let directory = self.state.lock().directory.clone()?;
        let paths = directory.history.list_paths();
        let mut readers = VecDeque::new();
        for path in paths.iter().rev().filter(|path| path.to_string_lossy().ends_with(".incr.aof")) {
            let open_reader = || Reader::new(File::open(path).ok()?, 0).ok();
            readers.push_front(open_reader()?);
            if matches!(open_reader()?.next_item(), Ok(Some(ReaderItem::Position(start, _))) if start.offset <= offset)
            {
                return Some(RetainedReader { readers, id_ends, end_offset: 0, offset });
            }
        }
        None
    }
}

impl RetainedReader {
    /// Like [`super::StreamReader::read_spans`]. It visits nothing if the files lack the next byte.
    pub fn read_spans(&mut self, mut visit: impl FnMut(&[u8], Option<u64>)) -> io::Result<()> {
        let max_offset = self.offset + MAX_READ_BYTES;
        while let Some(reader) = self.readers.front_mut().filter(|_| self.offset < max_offset) {
            match reader.next_item().map_err(io::Error::other)? {
                None => {
                    self.readers.pop_front();
                    self.end_offset = 0;
                }
                Some(ReaderItem::Position(position, _)) => {
                    self.end_offset = find_end_offset(&self.id_ends, &position.replication_id)
                }
                Some(ReaderItem::Commands(units)) => {
                    let Some(start) = units.stream_offset.filter(|_| units.is_checksummed) else { continue };
                    let end = self.end_offset.min(start + units.bytes.len() as u64);
                    if (start..end).contains(&self.offset) {
                        let bytes = &units.bytes[(self.offset - start) as usize..(end - start) as usize];
                        visit(bytes, get_unix_micros(&units));
                        self.offset = end;
                    }
                }
            }
        }
        Ok(())
    }
}
