//! Reads a generation from its base up to a location.

use std::io::BufRead;
use std::path::Path;

use kvd_storage::aof::{self, AofError, CommandBatch, ReadError, Visitor, VisitorError};
use kvd_storage::rdb::RdbError;

use super::RestoreError;
use super::source::Generation;
use super::timeline::Location;

struct PrefixVisitor<'a> {
    inner: &'a mut dyn Visitor,
    end: Location,
    next_file_index: usize,
    /// The command bytes up to `end`, once its file has begun.
    remaining_bytes: Option<u64>,
}

impl Visitor for PrefixVisitor<'_> {
    fn begin_file(&mut self, path: &Path) {
        self.remaining_bytes =
            (self.next_file_index == self.end.file_index).then_some(self.end.command_bytes);
        self.next_file_index += 1;
        self.inner.begin_file(path);
    }

    fn visit_snapshot(&mut self, source: &mut dyn BufRead) -> Result<(), RdbError> {
        self.inner.visit_snapshot(source)
    }

    fn visit_commands(&mut self, batch: CommandBatch) -> Result<(), VisitorError> {
        let Some(remaining_bytes) = &mut self.remaining_bytes else {
            return self.inner.visit_commands(batch);
        };
        let len = (batch.bytes.len() as u64).min(*remaining_bytes);
        self.inner.visit_commands(CommandBatch { bytes: &batch.bytes[..len as usize], ..batch })?;
        *remaining_bytes -= len;
        // Only an error stops the read.
        if *remaining_bytes == 0 { Err("the end location is reached".into()) } else { Ok(()) }
    }
}

/// Passes everything before `end` to `visitor`. Damage after `end` is ignored.
pub fn read_prefix(
    generation: &Generation,
    end: Location,
    visitor: &mut dyn Visitor,
) -> Result<(), RestoreError> {
    let paths = &generation.paths[..generation.paths.len().min(end.file_index + 1)];
    let mut visitor = PrefixVisitor { inner: visitor, end, next_file_index: 0, remaining_bytes: None };
    match (
        aof::read_files_with(paths, |index| generation.open_file(index), &mut visitor),
        visitor.remaining_bytes,
    ) {
        (Err(AofError { cause: ReadError::Rejected { .. } | ReadError::Corrupt { .. }, .. }), Some(0)) => {
            Ok(())
        }
        (Err(error), _) => Err(error.into()),
        (Ok(_), Some(1..)) => Err(RestoreError::FileChanged(paths[end.file_index].clone())),
        // No crash truncates a base file.
        (Ok(end_state), None) => end_state.torn_tail.map_or(Ok(()), |torn_tail| {
            let cause =
                ReadError::Corrupt { offset: torn_tail.offset, cause: aof::Corruption::MalformedCommand };
            Err(AofError { path: paths[0].clone(), cause }.into())
        }),
        (Ok(_), Some(0)) => Ok(()),
    }
}
