//! One connection on which calls are pipelined, so that each takes a single round trip.

use std::collections::VecDeque;
use std::io;

use kvd_failover::{Call, CallError, Endpoint, Reply, Request};
use kvd_net::Client;
use kvd_resp::{Value, encode_request};
use tokio::time::{Instant, timeout, timeout_at};

use super::codec;

pub(super) type CallResult = Result<Reply, CallError>;

pub(super) struct Connection {
    pub client: Client,
    pub announced_address: Endpoint,
    renamed_commands: Vec<(String, Vec<u8>)>,
    /// The error that `AUTH` returned, if any. A node that requires no password still serves the connection.
    pub login_error: Option<String>,
    /// Oldest first.
    pub pending_calls: VecDeque<PendingCall>,
    /// The replies received so far for the first of `pending_calls`.
    replies: Vec<Value>,
    /// The node has rejected the login, which is retried only on a new connection.
    pub must_reconnect: bool,
}

pub(super) struct PendingCall {
    pub call: Call,
    pub deadline: Instant,
    reply_count: usize,
}

impl Connection {
    pub fn new(
        client: Client,
        announced_address: Endpoint,
        renamed_commands: Vec<(String, Vec<u8>)>,
        login_error: Option<String>,
    ) -> Self {
        Self {
            client,
            announced_address,
            renamed_commands,
            login_error,
            pending_calls: VecDeque::new(),
            replies: Vec::new(),
            must_reconnect: false,
        }
    }

    /// Sends as many of `unsent_calls` as can be pipelined.
    pub async fn send_calls(&mut self, unsent_calls: &mut VecDeque<Call>) -> io::Result<()> {
        // A role change can take more than one round trip, and later calls must see its effect.
        let is_role_change = |pending: &PendingCall| matches!(pending.call.request, Request::ReplicaOf(_));
        let mut commands = Vec::new();
        while !self.must_reconnect
            && !self.pending_calls.back().is_some_and(is_role_change)
            && let Some(call) = unsent_calls.pop_front()
        {
            let call_commands = codec::encode_call(&call, &self.announced_address);
            self.pending_calls.push_back(PendingCall {
                deadline: Instant::now() + call.timeout,
                reply_count: call_commands.len(),
                call,
            });
            commands.extend(call_commands);
        }
        match self.pending_calls.front().filter(|_| !commands.is_empty()) {
            Some(oldest_call) => timeout_at(oldest_call.deadline, self.send_commands(&commands)).await?,
            None => Ok(()),
        }
    }

    /// Returns the call that `reply` completes, if it completes one.
    pub async fn handle_reply(&mut self, reply: Value) -> io::Result<Option<(Call, CallResult)>> {
        let oldest_call = self
            .pending_calls
            .front()
            .ok_or_else(|| io::Error::other("received a reply with no request pending"))?;
        self.replies.push(reply);
        if self.replies.len() < oldest_call.reply_count {
            return Ok(None);
        }
        let mut replies = std::mem::take(&mut self.replies);
        if let (Request::ReplicaOf(master), Some(Value::Error(_))) =
            (&oldest_call.call.request, replies.last())
        {
            let master = master.clone();
            replies =
                timeout(2 * oldest_call.call.timeout, self.change_role_without_transaction(master.as_ref()))
                    .await??;
        }
        let Some(PendingCall { call, .. }) = self.pending_calls.pop_front() else { return Ok(None) };
        let result = match (codec::decode_replies(&call.request, &replies), &self.login_error) {
            // The reply to AUTH is more specific than NOAUTH.
            (Err(CallError::LoginRefused(_)), Some(error)) => Err(CallError::LoginRefused(error.clone())),
            (result, _) => result,
        };
        self.must_reconnect |=
            matches!(call.request, Request::Ping | Request::Hello(_) | Request::GetPeerInfo)
                && matches!(result, Err(CallError::LoginRefused(_)));
        Ok(Some((call, result)))
    }

    /// Sends the role change without `MULTI`, for a server that rejects the transaction because `CONFIG` is
    /// renamed or forbidden.
    async fn change_role_without_transaction(&mut self, master: Option<&Endpoint>) -> io::Result<Vec<Value>> {
        self.send_commands([&codec::build_role_command(master)]).await?;
        let replies = self.receive_replies(1).await?;
        if !matches!(replies[..], [Value::Error(_)]) {
            let follow_up_commands = codec::build_follow_up_commands();
            self.send_commands(&follow_up_commands).await?;
            self.receive_replies(follow_up_commands.len()).await?;
        }
        Ok(replies)
    }

    async fn send_commands(
        &mut self,
        commands: impl IntoIterator<Item = &codec::CommandArgs>,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        for args in commands {
            let remaining_args = args[1..].iter().map(String::as_bytes);
            let args: Vec<_> = [get_command_name(&self.renamed_commands, &args[0])]
                .into_iter()
                .chain(remaining_args)
                .collect();
            encode_request(&mut bytes, &args);
        }
        self.client.send_raw(&bytes).await
    }

    async fn receive_replies(&mut self, reply_count: usize) -> io::Result<Vec<Value>> {
        let mut replies = Vec::with_capacity(reply_count);
        for _ in 0..reply_count {
            replies.push(self.client.receive().await?);
        }
        Ok(replies)
    }
}

pub(super) fn get_command_name<'a>(renamed_commands: &'a [(String, Vec<u8>)], command: &'a str) -> &'a [u8] {
    renamed_commands
        .iter()
        .find(|(original_name, _)| original_name == command)
        .map_or(command.as_bytes(), |(_, new_name)| new_name)
}
