//! Applies a master's replication stream, or an AOF.

use kvd_resp::ProtocolError;

use super::reentry::run_reentrant;
use crate::{ClientId, ClientKind, Engine, Error, Flow, PeerInfo, Pipeline};

/// The state of a stream's consumer between two units.
#[derive(Debug)]
pub struct StreamApplier {
    /// The database that the stream has selected.
    pub db: usize,
    /// The client that the commands run as, while there is a link to a master.
    pub client_id: Option<ClientId>,
    pipeline: Pipeline,
    replies: Vec<u8>,
}

impl Default for StreamApplier {
    fn default() -> Self {
        Self { db: 0, client_id: None, pipeline: Pipeline::new(), replies: Vec::new() }
    }
}

/// Why a master's stream or an AOF cannot be applied.
#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    /// The stream is not valid RESP.
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    /// A command returned an error.
    #[error("cannot apply {command}: {cause}")]
    CommandFailed {
        /// The command's full name.
        command: String,
        /// The error that it returned.
        cause: Error,
    },
    /// The command table has no such command or subcommand.
    #[error("cannot apply a command: {cause}")]
    UnknownCommand {
        /// The request's first argument, truncated.
        name: String,
        /// The error reply, which quotes no data.
        cause: Error,
    },
    /// The result of the described command depends on the implementation.
    #[error("the master's result may differ for {0}")]
    UnspecifiedResult(&'static str),
    /// A command such as QUIT ended the connection.
    #[error("a command in the stream closes the connection")]
    LinkClosed,
}

impl ApplyError {
    /// Returns the name of the command if it is unknown, and has the dot by which modules prefix theirs.
    pub fn find_module_command(&self) -> Option<&str> {
        let Self::UnknownCommand { name, .. } = self else { return None };
        name.contains('.').then_some(name.as_str())
    }

    /// Whether a full sync repairs the failure, so that replication need not halt.
    pub fn needs_full_sync(&self) -> bool {
        matches!(self, Self::UnspecifiedResult(_))
    }
}

impl Engine {
    /// Runs complete `units`, even from inside a command, and advances the stream's offset past each. It stops
    /// at the first unit that fails, which may be partially applied.
    pub fn apply_stream(&mut self, applier: &mut StreamApplier, units: &[u8]) -> Result<(), ApplyError> {
        let link_client_id = applier.client_id.filter(|&id| !self.sessions.clients[id].is_closed);
        let id = link_client_id
            .unwrap_or_else(|| self.sessions().add_client(PeerInfo::default(), ClientKind::Master));
        let client = &mut self.sessions.clients[id];
        client.db = applier.db;
        client.update_pipeline_limits(&self.acl, &self.cx.settings, &mut applier.pipeline);
        applier.pipeline.batch.get_input().extend_from_slice(units);
        let result = if self.cx.is_in_command() {
            run_reentrant(self, |engine| applier.run_units(engine, id))
        } else {
            applier.run_units(self, id)
        };
        applier.db = self.sessions.clients[id].db;
        if result.is_err() {
            applier.pipeline = Pipeline::new();
            self.cx.db.stream.discard_partial_transaction();
            self.sessions.reset_session(&mut self.cx.db, id);
        }
        // Frees the buffer of a large value.
        applier.pipeline.batch.get_input();
        if link_client_id.is_none() {
            self.sessions().unregister_client(id);
        }
        result
    }
}

impl StreamApplier {
    fn run_units(&mut self, engine: &mut Engine, id: ClientId) -> Result<(), ApplyError> {
        while self.pipeline.parse(&engine.table)? {
            let flow = engine.run_pipeline(id, &mut self.pipeline, &mut self.replies);
            self.replies.clear();
            if let Some(error) = engine.cx.call.failure.take() {
                return Err(error);
            } else if matches!(flow, Flow::Close) {
                return Err(ApplyError::LinkClosed);
            }
        }
        Ok(())
    }
}
