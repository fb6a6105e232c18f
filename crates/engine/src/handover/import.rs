//! Runs the commands that another master sends for the slots that it hands over.

use std::sync::Arc;

use kvd_resp::{Args, ProtocolError, parse_i64};
use kvd_slots::{SlotSet, compute_slot};

use crate::dispatch::command::Handler;
use crate::dispatch::table::CommandId;
use crate::parse::truncate_for_error;
use crate::{ApplyError, CommandFlags, CommandTable, Engine, Pipeline};

/// The parser counts positions in 32 bits.
const MAX_COMMAND_BYTES: usize = 3 << 30;

/// Why the commands of a transfer cannot be applied.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    /// The input is not valid RESP.
    #[error("the transferred commands are not valid RESP: {0}")]
    Protocol(#[from] ProtocolError),
    /// One command exceeds the parser's limit.
    #[error("a transferred command is larger than {} GiB", MAX_COMMAND_BYTES >> 30)]
    CommandTooLarge,
    /// The command with this name is unknown, or is no write to the imported slots.
    #[error("the transferred command {0} is not a write to the imported slots")]
    UnexpectedCommand(String),
    /// The source has keys in a database that this server lacks.
    #[error("the slots have keys in database {db}, but cluster-databases is {database_count} on the target")]
    MissingDatabase {
        /// The database's index.
        db: usize,
        /// The target's number of databases.
        database_count: usize,
    },
    /// A command returned an error.
    #[error(transparent)]
    Apply(#[from] ApplyError),
}

/// One parsed command, other than SELECT.
pub(crate) struct ImportedCommand {
    /// Its index in the pipeline's batch.
    pub index: usize,
    pub id: CommandId,
    pub db: usize,
}

/// Parses and checks a transfer's commands without the engine, and then runs them in batches.
pub struct ImportApplier {
    table: Arc<CommandTable>,
    database_count: usize,
    slots: SlotSet,
    pipeline: Pipeline,
    commands: Vec<ImportedCommand>,
    db: usize,
    /// How far this server's expiry clock is ahead of the source's. It is added to the times in arguments.
    pub clock_offset_ms: i64,
}

impl ImportApplier {
    /// Creates an applier that accepts only writes to `slots`.
    pub fn new(engine: &Engine, slots: SlotSet) -> Self {
        Self {
            table: engine.table.clone(),
            database_count: engine.db().keyspace().databases().len(),
            slots,
            pipeline: Pipeline::new(),
            commands: Vec::new(),
            db: 0,
            clock_offset_ms: 0,
        }
    }

    /// Adds the next bytes, which may end within a command.
    pub fn add_input(&mut self, bytes: &[u8]) -> Result<(), ImportError> {
        if self.pipeline.batch.buffered_bytes() + bytes.len() > MAX_COMMAND_BYTES {
            return Err(ImportError::CommandTooLarge);
        }
        self.pipeline.batch.get_input().extend_from_slice(bytes);
        Ok(())
    }

    /// Returns whether there are commands for [`ImportApplier::apply_batch`], which must then follow.
    pub fn parse_batch(&mut self) -> Result<bool, ImportError> {
        self.commands.clear();
        let has_commands = self.pipeline.parse(&self.table)?;
        for (index, plan) in self.pipeline.plans().iter().enumerate() {
            let args = self.pipeline.batch.get(index);
            let create_error = || {
                ImportError::UnexpectedCommand(
                    truncate_for_error(args.get(0).unwrap_or_default()).to_string(),
                )
            };
            let id = plan.command.filter(|&id| self.table.entry(id).command.accepts_arg_count(args.len()));
            let id = id.ok_or_else(create_error)?;
            if self.table.entry(id).full_name == "select" {
                let db = parse_i64(&args[1]).and_then(|db| db.try_into().ok()).ok_or_else(create_error)?;
                if db >= self.database_count {
                    return Err(ImportError::MissingDatabase { db, database_count: self.database_count });
                }
                self.db = db;
            } else if self.is_write_to_slots(id, args) {
                self.commands.push(ImportedCommand { index, id, db: self.db });
            } else {
                return Err(create_error());
            }
        }
        Ok(has_commands)
    }

    /// Whether the input ends within a command. Call it once [`ImportApplier::parse_batch`] has returned false.
    pub fn has_partial_command(&mut self) -> bool {
        !self.pipeline.batch.get_input().is_empty()
    }

    fn is_write_to_slots(&self, id: CommandId, args: Args) -> bool {
        let command = self.table.entry(id).command;
        let mut slots = command.iter_key_indexes(args).map(|index| compute_slot(&args[index]));
        let is_write = match command.handler {
            Some(Handler::Data(_)) => {
                command.flags.intersects(CommandFlags::WRITE.with(CommandFlags::MAY_REPLICATE))
            }
            // Some modules replicate commands that they declare as read-only.
            Some(Handler::Module(command)) => !command.has_key_callback(),
            _ => false,
        };
        is_write
            && slots.next().is_some_and(|slot| self.slots.contains(slot))
            && slots.all(|slot| self.slots.contains(slot))
    }

    /// Runs and replicates the parsed commands. As on a replica, no key expires meanwhile.
    pub fn apply_batch(&mut self, engine: &mut Engine) -> Result<(), ImportError> {
        let batch = &mut self.pipeline.batch;
        let result = engine.run_imported_commands(batch, &self.commands, self.clock_offset_ms);
        batch.consume(batch.len());
        Ok(result?)
    }
}
