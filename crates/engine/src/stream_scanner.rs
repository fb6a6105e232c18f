//! Reads commands from a replication stream, and collects commands for another server.

use std::sync::Arc;

use kvd_resp::{Args, Limits, RequestBatch, encode_request};

use crate::parse::truncate_for_error;
use crate::stream_effect::Effect;
use crate::{CommandTable, Engine, RewindError};

/// Parses a stream that arrives in arbitrary chunks.
pub struct StreamScanner {
    table: Arc<CommandTable>,
    database_count: usize,
    batch: RequestBatch,
    db: usize,
}

fn build_unsupported_error(args: Args) -> RewindError {
    RewindError::UnsupportedCommand(truncate_for_error(args.get(0).unwrap_or_default()).to_string())
}

impl StreamScanner {
    /// Creates a scanner for a stream that starts with database `db` selected.
    pub fn new(engine: &Engine, db: usize) -> Self {
        let database_count = engine.settings().get_database_count();
        Self { table: engine.table.clone(), database_count, batch: RequestBatch::default(), db }
    }

    /// Returns a scanner for another stream, which starts with database `db` selected.
    pub fn restart(self, db: usize) -> Self {
        Self { batch: RequestBatch::default(), db, ..self }
    }

    pub fn get_selected_db(&self) -> usize {
        self.db
    }

    /// Calls `visit` with the selected database, the encoding and the effect of each complete command. It
    /// returns whether it supports the command.
    pub fn scan(
        &mut self,
        bytes: &[u8],
        mut visit: impl FnMut(usize, &[u8], Effect) -> bool,
    ) -> Result<(), RewindError> {
        self.batch.get_input().extend_from_slice(bytes);
        loop {
            self.batch.parse(Limits::NONE)?;
            if self.batch.is_empty() {
                return Ok(());
            }
            for index in 0..self.batch.len() {
                let args = self.batch.get(index);
                let effect = self.table.classify_command(args, self.db, self.database_count);
                let effect = effect.ok_or_else(|| build_unsupported_error(args))?;
                if let Effect::Select(db) = effect {
                    self.db = db;
                } else if !visit(self.db, self.batch.get_raw_bytes(index), effect) {
                    return Err(build_unsupported_error(args));
                }
            }
            self.batch.consume(self.batch.len());
        }
    }
}

/// Encoded commands, with a SELECT wherever the database changes.
#[derive(Default)]
pub struct CommandBuffer {
    bytes: Vec<u8>,
    selected_db: Option<usize>,
}

impl CommandBuffer {
    /// Returns the buffer for a command in database `db`.
    pub fn select_database(&mut self, db: usize) -> &mut Vec<u8> {
        if self.selected_db.replace(db) != Some(db) {
            encode_request(&mut self.bytes, ["SELECT", itoa::Buffer::new().format(db)]);
        }
        &mut self.bytes
    }

    /// Returns the buffer for a command that belongs to no database.
    pub fn get_bytes_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Empties the buffer. The next commands select their database again, so other commands may precede them.
    pub fn take_commands(&mut self) -> Vec<u8> {
        std::mem::take(self).bytes
    }
}
