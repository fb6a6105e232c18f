//! The commands that a client has queued since MULTI.

use kvd_resp::{Args, OwnedArgs};
use kvd_storage::Key;

use super::Sessions;
use crate::CommandFlags;
use crate::dispatch::context::Context;
use crate::dispatch::table::CommandId;
use crate::stats::LARGE_MESSAGE_BYTES;

/// A transaction has these flags if any of its commands has them.
const ANY_COMMAND_FLAGS: CommandFlags = CommandFlags::WRITE
    .with(CommandFlags::DENY_OOM)
    .with(CommandFlags::MAY_REPLICATE)
    .with(CommandFlags::READ)
    .with(CommandFlags::MODULE)
    .with(CommandFlags::RUNS_SCRIPT);
/// A transaction has these flags only if all of its commands have them.
const ALL_COMMAND_FLAGS: CommandFlags = CommandFlags::STALE.with(CommandFlags::LOADING);

struct QueuedCommand {
    id: CommandId,
    arg_count: u32,
    /// The index of the first key, or 0 if no key was hashed while parsing.
    key_index: u16,
    key_hash: u64,
}

pub(crate) struct Transaction {
    /// The arguments of all requests, concatenated.
    queued_args: OwnedArgs,
    commands: Vec<QueuedCommand>,
    flags: CommandFlags,
    has_slow_command: bool,
    /// A command was rejected instead of queued, so EXEC fails.
    pub is_aborted: bool,
    /// The database of the last queued SELECT, against which ACL checks the commands that are queued after it.
    pub selected_db: Option<usize>,
}

impl Transaction {
    /// `queued_args` and `commands` are empty.
    fn from_buffers(queued_args: OwnedArgs, commands: Vec<QueuedCommand>) -> Self {
        Self {
            queued_args,
            commands,
            flags: ALL_COMMAND_FLAGS,
            has_slow_command: false,
            is_aborted: false,
            selected_db: None,
        }
    }

    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn estimate_bytes(&self) -> usize {
        self.queued_args.byte_len()
            + self.queued_args.as_args().len() * 8
            + self.commands.len() * size_of::<QueuedCommand>()
    }

    /// Whether EXEC can share a clock reading with the adjacent requests.
    pub fn is_batch_timed(&self) -> bool {
        !self.has_slow_command && self.estimate_bytes() <= LARGE_MESSAGE_BYTES
    }

    /// `first_key` is the index and the hash of the request's first key.
    pub fn enqueue(
        &mut self,
        id: CommandId,
        flags: CommandFlags,
        args: Args,
        first_key: Option<(usize, u64)>,
    ) {
        self.has_slow_command |= !flags.is_batch_timed();
        self.flags =
            self.flags.with(flags.intersect(ANY_COMMAND_FLAGS)).intersect(flags.with(ANY_COMMAND_FLAGS));
        if !self.is_aborted {
            args.iter().for_each(|arg| self.queued_args.push(arg));
            let (key_index, key_hash) = first_key.unwrap_or_default();
            let key_index = key_index.try_into().unwrap_or(0);
            self.commands.push(QueuedCommand { id, arg_count: args.len() as u32, key_index, key_hash });
        }
    }

    /// Returns the flags by which a command with `command_flags` is admitted while this transaction is open.
    #[inline]
    pub fn get_admission_flags(&self, command_flags: CommandFlags) -> CommandFlags {
        if command_flags.intersects(CommandFlags::RUNS_TRANSACTION) { self.flags } else { command_flags }
    }

    /// Yields each queued command with its request.
    pub fn iter_requests(&self) -> impl Iterator<Item = (CommandId, Args<'_>)> {
        self.iter_hashed_requests().map(|(id, request, _)| (id, request))
    }

    /// Like [`Self::iter_requests`], with each request's first key if that has been hashed.
    pub fn iter_hashed_requests(&self) -> impl Iterator<Item = (CommandId, Args<'_>, Option<Key<'_>>)> {
        let mut remaining_args = self.queued_args.as_args();
        self.commands.iter().map(move |&QueuedCommand { id, arg_count, key_index, key_hash }| {
            let request = remaining_args.slice(0..arg_count as usize);
            remaining_args = remaining_args.skip(arg_count as usize);
            (
                id,
                request,
                (key_index != 0)
                    .then(|| Key { bytes: request.get_required(key_index.into()), hash: key_hash }),
            )
        })
    }
}

impl Sessions {
    /// Returns an empty transaction, with the buffers of an earlier one if there are any.
    pub fn create_transaction(&mut self) -> Transaction {
        self.spare_transaction.take().unwrap_or_else(|| {
            Transaction::from_buffers(OwnedArgs::with_capacity(256, 16), Vec::with_capacity(4))
        })
    }

    /// Keeps the buffers of a finished `transaction` for the next one, unless they are large.
    pub fn recycle_transaction(&mut self, transaction: Transaction) {
        if transaction.estimate_bytes() <= LARGE_MESSAGE_BYTES {
            let Transaction { mut queued_args, mut commands, .. } = transaction;
            queued_args.clear();
            commands.clear();
            self.spare_transaction = Some(Transaction::from_buffers(queued_args, commands));
        }
    }

    /// Ends the running client's transaction and watches, and returns the transaction.
    pub fn take_transaction(&mut self, cx: &mut Context) -> Option<Transaction> {
        let id = cx.client_id();
        let client = &mut self.clients[id];
        cx.db.watchers.unwatch_all(id, &mut client.watched);
        client.transaction.take()
    }
}
