//! Clients that are blocked on keys or paused. A client that blocks on keys keeps its request, which
//! [`crate::dispatch::unblock`] runs again.

use kvd_resp::{Args, OwnedArgs};

use super::Sessions;
use super::manager::SessionManager;
use crate::db::BlockOptions;
use crate::dispatch::context::Context;
use crate::dispatch::table::CommandId;
use crate::modules::events::ModuleWait;
use crate::{ClientId, Db, Error};

pub(crate) enum WaitState {
    Keys(Box<BlockedRequest>),
    Pause,
}

impl WaitState {
    pub fn estimate_bytes(&self) -> usize {
        match self {
            Self::Keys(blocked) => blocked.request.byte_len() + blocked.keys.byte_len(),
            Self::Pause => 0,
        }
    }
}

pub(crate) struct BlockedRequest {
    pub options: BlockOptions,
    pub command: CommandId,
    pub request: OwnedArgs,
    pub expects_reply: bool,
    /// The request is a module's call that is not replicated.
    pub is_suppressed: bool,
    /// Set if a module serves the client, instead of the request running again. It may have no keys.
    pub module_wait: Option<ModuleWait>,
    keys: OwnedArgs,
    /// The client's position in the queue of each key.
    sequence_number: u64,
}

impl BlockedRequest {
    /// [`Sessions::block_client`] sets the other fields.
    pub fn new(request: Args, keys: Args, options: BlockOptions) -> Self {
        Self {
            options,
            command: CommandId::default(),
            request: request.into(),
            expects_reply: true,
            is_suppressed: false,
            module_wait: None,
            keys: keys.into(),
            sequence_number: 0,
        }
    }

    pub fn first_key(&self) -> Option<&[u8]> {
        self.keys.as_args().get(0)
    }
}

impl Sessions {
    /// Blocks the running client, whose `command` has called [`Context::block_on_keys`] or was blocked by a
    /// module while it ran `args`.
    #[cold]
    pub fn block_client(
        &mut self,
        cx: &mut Context,
        command: CommandId,
        args: Args,
        mut blocked: Box<BlockedRequest>,
    ) {
        let id = cx.client_id();
        let client = &mut self.clients[id];
        blocked.command = command;
        if let Some(wait) = &blocked.module_wait {
            blocked.request = args.into();
            self.module_events.waiting_clients.insert(wait.handle, id);
        }
        blocked.expects_reply = client.expects_reply();
        blocked.sequence_number =
            cx.db.blocked_keys.add_waiter(cx.db.index, blocked.keys.as_args(), id, blocked.options);
        client.wait_state = Some(WaitState::Keys(blocked));
    }

    /// Ends the wait of client `id`, if it has one, and removes it from the queue of each key.
    pub fn remove_waiter(&mut self, db: &mut Db, id: ClientId) -> Option<WaitState> {
        let client = &mut self.clients[id];
        let wait_state = client.wait_state.take()?;
        if let WaitState::Keys(blocked) = &wait_state {
            let keys = blocked.keys.as_args();
            db.blocked_keys.remove_waiter(client.db, keys, blocked.sequence_number, blocked.options);
            if let Some(wait) = &blocked.module_wait {
                self.module_events.end_wait(wait.handle);
            }
        }
        Some(wait_state)
    }
}

impl SessionManager<'_> {
    /// Ends the wait of client `id` with `error`, or with the timeout reply for `None`. The client resumes
    /// through its mailbox.
    pub fn unblock_client(&mut self, id: ClientId, error: Option<Error>) {
        let Some(wait_state) = self.sessions.remove_waiter(&mut self.cx.db, id) else { return };
        let clients = &mut self.sessions.clients;
        if let WaitState::Keys(blocked) = wait_state {
            self.stats.count_call(blocked.command, error.as_ref());
            match error {
                _ if !blocked.expects_reply => {}
                Some(error) => clients.get_outbox(id).write_error(error.text()),
                None => clients.get_outbox(id).write_null_array(),
            }
        }
        clients.resume(id);
    }

    /// Ends the wait of client `id` without a reply.
    pub fn cancel_wait(&mut self, id: ClientId) {
        self.sessions.remove_waiter(&mut self.cx.db, id);
    }

    /// Makes every paused client submit its request for admission again.
    pub(crate) fn resume_paused_clients(&mut self) {
        for id in
            self.sessions.clients.collect_ids(|client| matches!(client.wait_state, Some(WaitState::Pause)))
        {
            self.unblock_client(id, None);
        }
    }
}
