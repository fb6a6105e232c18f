//! What the handler of a data command can access.

use bytes::Bytes;
use kvd_config::Settings;
use kvd_resp::{Args, Reply};
use kvd_storage::Prng;

use super::admission::DataAccess;
use super::table::CommandId;
use crate::db::BlockOptions;
use crate::session::blocking::BlockedRequest;
use crate::{ApplyError, ClientId, ClientKind, Db, Flow};

/// An upper bound on the header and the line terminator of a bulk string.
const MAX_FRAMING_LEN: usize = 32;

/// A large string that is sent from where it is stored, so that it is not copied under the engine's lock.
#[derive(Debug)]
pub struct Attachment {
    /// The offset in the connection's output at which `bytes` are inserted.
    pub output_offset: usize,
    /// The string.
    pub bytes: Bytes,
}

/// The running command, and its requests to the dispatcher.
#[derive(Default)]
pub(crate) struct CallState {
    pub client: ClientId,
    pub client_kind: ClientKind,
    /// It is set only for engine and daemon handlers.
    pub command: CommandId,
    /// 1 in a top-level command, and more inside a transaction or script.
    pub depth: u8,
    pub is_in_script: bool,
    /// EXEC is running its queued commands.
    pub is_in_transaction: bool,
    /// The command comes from the AOF.
    pub is_replaying: bool,
    /// Set while a blocked client's request runs again, and cleared if it blocks again.
    pub is_retrying: bool,
    /// What requests may do without another check of the state. Whatever may change that clears it.
    pub fast_path_access: Option<DataAccess>,
    /// Set by a command that ends the run.
    pub flow: Option<Flow>,
    /// Set together with [`Flow::Wait`] by a command that blocks on keys.
    pub blocked_request: Option<Box<BlockedRequest>>,
    /// Why a master's command has failed, which also ends the run.
    pub failure: Option<ApplyError>,
    /// The output goes directly to a client's connection.
    pub accepts_attachments: bool,
    pub attachments: Vec<Attachment>,
    pub attached_len: usize,
}

impl CallState {
    /// The state of a module's callback outside any command, which runs as the internal `client`.
    pub fn for_module_scope(client: ClientId) -> Self {
        Self { client, depth: 2, ..Self::default() }
    }
}

/// The argument of a data command's handler, which reads and modifies `db` and writes to `reply`. It gives
/// no access to clients, users, scripts or the daemon.
pub struct Context {
    pub(crate) db: Db,
    pub(crate) reply: Reply,
    /// Fast, and not cryptographic.
    pub(crate) rng: Prng,
    /// Only [`crate::Engine::update_settings`] changes them.
    pub(crate) settings: Settings,
    /// The major and minor `redis_version` of the master. `None` if it is a kvd or does not report one.
    pub(crate) master_release: Option<(u32, u32)>,
    pub(super) call: CallState,
}

impl Context {
    pub(crate) fn new(db: Db, rng: Prng, settings: Settings) -> Self {
        Self { db, reply: Reply::default(), rng, settings, master_release: None, call: CallState::default() }
    }

    /// The client whose command is running.
    #[inline]
    pub(crate) fn client_id(&self) -> ClientId {
        self.call.client
    }

    /// The running command. It is valid only in an engine or daemon handler.
    #[inline]
    pub(crate) fn command_id(&self) -> CommandId {
        self.call.command
    }

    /// Whether a handler is running, as opposed to background work or a call from the daemon.
    pub(crate) fn is_in_command(&self) -> bool {
        self.call.depth > 0
    }

    /// Whether the running command is part of a transaction or script.
    pub(crate) fn is_nested(&self) -> bool {
        self.call.depth > 1
    }

    pub(crate) fn is_in_script(&self) -> bool {
        self.call.is_in_script
    }

    pub(crate) fn set_in_script(&mut self, is_in_script: bool) {
        self.call.is_in_script = is_in_script;
    }

    pub(crate) fn is_in_transaction(&self) -> bool {
        self.call.is_in_transaction
    }

    pub(crate) fn set_in_transaction(&mut self, is_in_transaction: bool) {
        self.call.is_in_transaction = is_in_transaction;
    }

    pub(crate) fn replace_call(&mut self, call: CallState) -> CallState {
        std::mem::replace(&mut self.call, call)
    }

    /// Makes the internal `client` the running one, and returns the state for [`Context::end_module_call`].
    pub(crate) fn begin_module_call(&mut self, client: ClientId, allows_blocking: bool) -> CallState {
        let CallState { client_kind, is_in_script, is_in_transaction, is_replaying, .. } = self.call;
        let depth = u8::from(!allows_blocking);
        self.replace_call(CallState {
            client,
            client_kind,
            depth,
            is_in_script,
            is_in_transaction,
            is_replaying,
            ..CallState::default()
        })
    }

    /// The module handles the error reply of its call, but cannot repair a result that differs from the master's.
    pub(crate) fn end_module_call(&mut self, outer_call: CallState) {
        let failure = self.replace_call(outer_call).failure.filter(ApplyError::needs_full_sync);
        self.call.failure = self.call.failure.take().or(failure);
    }

    pub(crate) fn get_depth(&self) -> usize {
        self.call.depth.into()
    }

    /// Makes the code that follows count as nested in `count` more commands.
    pub(crate) fn add_depth(&mut self, count: i8) {
        self.call.depth = self.call.depth.wrapping_add_signed(count);
    }

    /// Whether the running command has blocked, or ends the run in another way.
    pub(crate) fn has_flow(&self) -> bool {
        self.call.flow.is_some()
    }

    pub(crate) fn take_flow(&mut self) -> Option<Flow> {
        self.call.flow.take()
    }

    pub(crate) fn has_blocked_request(&self) -> bool {
        self.call.blocked_request.is_some()
    }

    pub(crate) fn set_blocked_request(&mut self, request: Box<BlockedRequest>) {
        self.call.flow = Some(Flow::Wait(request.options.deadline));
        self.call.blocked_request = Some(request);
    }

    /// If a module has blocked the client, withholds the output from `reply_start` on until it is unblocked.
    pub(crate) fn hold_reply_if_blocked(&mut self, reply_start: usize) {
        let has_attachment =
            self.call.attachments.last().is_some_and(|last| last.output_offset > reply_start);
        let wait = self.call.blocked_request.as_mut().and_then(|request| request.module_wait.as_mut());
        if let Some(wait) = wait.filter(|_| !has_attachment) {
            wait.held_reply = self.reply.bytes.split_off(reply_start);
        }
    }

    pub(crate) fn take_blocked_request(&mut self) -> Option<Box<BlockedRequest>> {
        self.call.blocked_request.take()
    }

    /// Makes the next request check the state again. Call it before running code that may change admission.
    #[inline]
    pub(crate) fn close_fast_path(&mut self) {
        self.call.fast_path_access = None;
    }

    /// Leaves the remaining requests of the running pipeline to its next run.
    pub(crate) fn end_run(&mut self) {
        if self.is_in_command() {
            self.call.flow.get_or_insert(Flow::Continue);
        }
    }

    /// Whether the running command comes from a master or from the AOF.
    #[inline]
    pub(crate) fn is_from_master(&self) -> bool {
        self.call.client_kind == ClientKind::Master
    }

    /// Whether another server has already run the command: it comes from a master, the AOF or an import.
    #[inline]
    pub(crate) fn is_from_stream(&self) -> bool {
        self.is_from_master() || self.db.expiry_policy == crate::db::ExpiryPolicy::Keep
    }

    /// Whether the running command comes directly from a Redis master older than `release`. Valkey counts as
    /// Redis 7.2.
    pub(crate) fn is_from_master_before(&self, release: (u32, u32)) -> bool {
        self.is_from_master()
            && !self.is_replaying()
            && self.master_release.is_some_and(|master_release| master_release < release)
    }

    /// Whether the running command comes from the AOF. Subscribers and monitors saw it when it first ran.
    pub(crate) fn is_replaying(&self) -> bool {
        self.call.is_replaying
    }

    /// Call it when the running client's kind changes.
    pub(crate) fn set_client_kind(&mut self, kind: ClientKind) {
        self.call.client_kind = kind;
    }

    /// Returns the maximum length to which a command may grow a string. A master has applied its own limit.
    pub(crate) fn get_max_string_len(&self) -> usize {
        if self.is_from_master() { u32::MAX as usize } else { self.settings.proto_max_bulk_len }
    }

    /// Whether the running command can block. In a transaction or script it must reply immediately.
    #[inline]
    pub(crate) fn can_block(&self) -> bool {
        self.call.depth == 1 && self.call.client_kind == ClientKind::Normal
    }

    /// Instead of replying, blocks until one of `keys` changes, and then runs `request`. Check
    /// [`Context::can_block`] first.
    pub(crate) fn block_on_keys(&mut self, request: Args, keys: Args, options: BlockOptions) {
        // A retried request keeps its position in the queues.
        if !std::mem::take(&mut self.call.is_retrying) {
            self.set_blocked_request(Box::new(BlockedRequest::new(request, keys, options)));
        }
    }

    /// Closes the running client's connection after its replies so far.
    pub(crate) fn close_after_reply(&mut self) {
        self.call.flow = Some(Flow::Close);
    }

    /// Replies with a bulk string, without copying it if possible. It must be the command's entire reply.
    #[cold]
    pub(crate) fn reply_with_shared_bytes(&mut self, bytes: Bytes) {
        let is_sent_to_socket = self.call.accepts_attachments && self.call.depth == 1;
        if is_sent_to_socket && self.output_len() + bytes.len() + MAX_FRAMING_LEN <= self.reply.max_len {
            let output_offset = self.reply.write_bulk_placeholder(bytes.len());
            self.call.attached_len += bytes.len();
            self.call.attachments.push(Attachment { output_offset, bytes });
        } else {
            self.reply.write_bulk(bytes);
        }
    }

    /// Call it after storing at `key` a list or sorted set that another implementation might have computed
    /// differently, such as the order of ties in `SORT ... STORE`. `cause` names the command and the reason.
    ///
    /// Redis and Valkey replicate such a request verbatim, although their result depends on the C library's
    /// `qsort` and on hash table order. A replica cannot reproduce that, so it takes a full sync. As a master,
    /// kvd replicates the stored value instead of the request.
    #[cold]
    pub(crate) fn handle_unspecified_result(&mut self, key: &[u8], cause: &'static str) {
        if !self.is_from_master() {
            self.db.replicate_value(key);
        } else if !self.is_replaying() && self.call.failure.is_none() {
            self.call.failure = Some(ApplyError::UnspecifiedResult(cause));
        }
    }

    /// The length of the output, including attachments.
    #[inline]
    pub(super) fn output_len(&self) -> usize {
        self.reply.bytes.len() + self.call.attached_len
    }

    /// Discards the output from `reply_start` on, including attachments.
    #[cold]
    pub(super) fn discard_reply(&mut self, reply_start: usize) {
        self.reply.bytes.truncate(reply_start);
        while let Some(attachment) = self.call.attachments.pop_if(|last| last.output_offset > reply_start) {
            self.call.attached_len -= attachment.bytes.len();
        }
    }
}
