//! The work on a connection's requests that needs no engine lock: parsing, command lookup and key hashing.

use std::sync::Arc;

use kvd_resp::{Limits, ProtocolError, RequestBatch};
use kvd_storage::KeyLayout;

use crate::commands::pubsub::HELLO_CHANNEL;
use crate::db::PREFETCH_WINDOW;
use crate::dispatch::admission::DataAccess;
use crate::dispatch::table::CommandId;
use crate::{Attachment, CommandFlags, CommandTable, CommitDependency};

const WRITE_FLAGS: CommandFlags =
    CommandFlags::WRITE.with(CommandFlags::RUNS_SCRIPT).with(CommandFlags::MAY_REPLICATE);

/// The results of looking up and hashing one request.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RequestPlan {
    pub command: Option<CommandId>,
    /// Set if the arity is valid, and the command may take the fast path.
    pub data_access: Option<DataAccess>,
    /// The index of the request's first key, or 0 if it has none.
    pub key_index: usize,
    pub hash: u64,
}

/// A connection's requests, from its read buffer to [`crate::Engine::run_pipeline`].
#[derive(Debug)]
pub struct Pipeline {
    /// The read buffer and the requests parsed from it.
    pub batch: RequestBatch,
    /// One plan for each request of the last parse, including the consumed ones.
    plans: Vec<RequestPlan>,
    /// Replaces the daemon's table once a module has been loaded.
    table: Option<Arc<CommandTable>>,
    /// The version of the table that `plans` were made with.
    table_version: u64,
    /// The index of the first request in the prefetcher's current batch.
    pub(crate) batch_index: Option<usize>,
    /// What the replies of the last run must wait for.
    pub dependency: CommitDependency,
    /// The large strings that the output of the last run refers to.
    pub attachments: Vec<Attachment>,
    has_long_running_command: bool,
    has_writes: bool,
    pub(crate) has_element_lookups: bool,
    pub(crate) has_module_commands: bool,
    /// The engine updates the limits after each run.
    pub(crate) limits: Limits,
    pub(crate) max_buffered_bytes: usize,
    pub(crate) max_unsent_bytes: usize,
    pub(crate) key_layout: KeyLayout,
}

impl Pipeline {
    pub(crate) fn new() -> Self {
        Self {
            batch: RequestBatch::default(),
            plans: Vec::new(),
            table: None,
            table_version: 0,
            batch_index: None,
            dependency: None,
            attachments: Vec::new(),
            has_long_running_command: false,
            has_writes: false,
            has_element_lookups: false,
            has_module_commands: false,
            limits: Limits::NONE,
            max_buffered_bytes: 0,
            max_unsent_bytes: 0,
            key_layout: KeyLayout::Single,
        }
    }

    /// Parses the buffered input unless parsed requests remain. Returns whether there are requests to run.
    pub fn parse(&mut self, table: &CommandTable) -> Result<bool, ProtocolError> {
        if self.batch.is_empty() {
            self.batch.parse(self.limits)?;
            self.batch.share_if_large();
            self.plan_requests(table);
        }
        Ok(!self.batch.is_empty())
    }

    /// Makes the pipeline use the engine's current `table`, also for the requests that are already parsed.
    #[inline]
    pub(crate) fn update_table(&mut self, table: &Arc<CommandTable>) {
        if self.table_version != table.version {
            self.replace_table(table);
        }
    }

    #[cold]
    fn replace_table(&mut self, table: &Arc<CommandTable>) {
        self.table = Some(table.clone());
        self.plan_requests(table);
    }

    #[inline(always)]
    fn plan_requests(&mut self, default_table: &CommandTable) {
        let table = self.table.as_deref().unwrap_or(default_table);
        self.table_version = table.version;
        self.plans.clear();
        self.has_long_running_command = false;
        self.has_writes = false;
        self.has_element_lookups = false;
        self.has_module_commands = false;
        // Pipelines mostly repeat one command, and comparing with the previous name is faster than a
        // lookup.
        let mut previous_name = None;
        let mut previous_arg_count = 0;
        let mut plan = RequestPlan { command: None, data_access: None, key_index: 0, hash: 0 };
        for (args, _) in self.batch.iter() {
            let is_repeated = args.len() == previous_arg_count
                && previous_name
                    .zip(args.get(0))
                    .is_some_and(|(last_name, arg): (&[u8], _)| last_name.iter().eq(arg));
            if !is_repeated {
                plan.command = table.find(args);
                let entry = plan.command.map(|id| table.entry(id));
                previous_name = args.get(0).filter(|_| entry.is_some_and(|entry| entry.is_simple_command));
                previous_arg_count = args.len();
                plan.key_index =
                    entry.map(|entry| entry.first_key_index).filter(|&index| index < args.len()).unwrap_or(0);
                plan.data_access = entry
                    .filter(|entry| entry.command.accepts_arg_count(args.len()))
                    .and_then(|entry| DataAccess::from_flags(entry.command.flags));
                self.has_module_commands |=
                    entry.is_some_and(|entry| entry.command.flags.intersects(CommandFlags::MODULE));
                self.has_long_running_command |= entry.is_some_and(|entry| entry.is_long_running);
                self.has_writes |= entry.is_some_and(|entry| entry.command.flags.intersects(WRITE_FLAGS))
                    && args.get(1) != Some(HELLO_CHANNEL);
                self.has_element_lookups |=
                    self.batch.len() > 1 && entry.is_some_and(|entry| entry.element_index_from_end != 0);
            }
            let hash =
                if plan.key_index == 0 { 0 } else { self.key_layout.hash_key(&args[plan.key_index]).hash };
            self.plans.push(RequestPlan { hash, ..plan });
        }
    }

    /// Whether a request may run so long that the connection must not be batched with others.
    pub fn has_long_running_command(&self) -> bool {
        self.has_long_running_command
    }

    /// Whether a request may append to the replication stream.
    #[inline]
    pub fn has_writes(&self) -> bool {
        self.has_writes
    }

    /// Whether requests must wait until the client has read some replies. The caller keeps reading input,
    /// because many clients read nothing until they have sent everything. Requests still run while the input
    /// is larger than `unsent_bytes`.
    #[inline]
    pub fn is_backpressured(&self, unsent_bytes: usize) -> bool {
        unsent_bytes > self.max_unsent_bytes
            && unsent_bytes > self.batch.unparsed_bytes()
            && self.batch.has_more()
    }

    /// Returns the buffer to read into.
    #[inline]
    pub fn get_input(&mut self) -> &mut Vec<u8> {
        self.batch.get_input_within(self.max_buffered_bytes)
    }

    /// The client's limit on buffered input, less the size of the commands that its transaction has queued.
    pub fn max_buffered_bytes(&self) -> usize {
        self.max_buffered_bytes
    }

    /// Whether the buffered input exceeds the client's limit.
    pub fn exceeds_input_limit(&self) -> bool {
        self.batch.buffered_bytes() > self.max_buffered_bytes
    }

    /// Yields the key hash and the element name of each request in one prefetch window from `start_index`.
    pub(crate) fn iter_element_lookups(
        &self,
        start_index: usize,
        table: &CommandTable,
    ) -> impl Iterator<Item = (u64, &[u8])> {
        self.plans().iter().zip(self.batch.iter()).skip(start_index).take(PREFETCH_WINDOW).filter_map(
            |(plan, (args, _))| {
                let index_from_end = table.entry(plan.command?).element_index_from_end.checked_sub(1)?;
                Some((plan.hash, args.get(args.len().checked_sub(index_from_end + 1)?)?))
            },
        )
    }

    /// The plans of the requests that have not run yet.
    #[inline]
    pub(crate) fn plans(&self) -> &[RequestPlan] {
        &self.plans[self.plans.len() - self.batch.len()..]
    }
}
