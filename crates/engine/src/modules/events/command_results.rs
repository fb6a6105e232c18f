//! Reports the result of each command to the modules that have subscribed to it.

use kvd_resp::Args;

use crate::acl::{AclRequest, Denial};
use crate::dispatch::table::CommandId;
use crate::{Engine, Error};

/// A request that has run or was rejected.
pub struct CommandResult<'a> {
    /// The command's full name, if it exists.
    pub name: Option<String>,
    /// The request.
    pub args: Args<'a>,
    /// What became of it.
    pub outcome: CommandOutcome<'a>,
    /// How long it ran.
    pub elapsed_nanos: u64,
    /// How many changes it made.
    pub change_count: u64,
    /// The CLIENT ID of its client.
    pub client_number: u64,
    /// Whether a module has called it.
    pub is_from_module: bool,
}

/// What became of a request.
#[derive(Debug, Clone, Copy)]
pub enum CommandOutcome<'a> {
    /// It has run.
    Succeeded,
    /// It has run, and replied with an error.
    Failed,
    /// It was rejected with this error, for a reason other than permissions.
    Rejected(&'a str),
    /// Its client has not authenticated.
    Unauthenticated,
    /// The user may not run the command.
    CommandDenied,
    /// The user may not access this key.
    KeyDenied(&'a [u8]),
    /// The user may not access this channel.
    ChannelDenied(&'a [u8]),
    /// The user may not access the database.
    DatabaseDenied,
}

impl Engine {
    /// Reports a command of the running client that has just returned.
    #[cold]
    pub(crate) fn report_command_result(&mut self, id: CommandId, args: Args, elapsed_nanos: u64) {
        let has_failed = self.stats.last_failed_command.take() == Some(id);
        let outcome = if has_failed { CommandOutcome::Failed } else { CommandOutcome::Succeeded };
        let counts = &mut self.sessions.module_events.reported_change_counts;
        let depth = self.cx.get_depth().min(counts.len() - 1);
        let change_count = self.cx.db.change_count - counts[depth];
        counts[depth..].fill(self.cx.db.change_count);
        let result =
            CommandResult { elapsed_nanos, change_count, ..self.build_result(Some(id), args, outcome) };
        self.emit_result(&result);
    }

    /// Reports a request of the running client that admission has rejected with `error`.
    #[cold]
    pub(crate) fn report_rejection(&mut self, id: Option<CommandId>, args: Args, error: &Error) {
        if !self.stats.reports_results {
            return;
        }
        let denial = id
            .filter(|_| error.code() == "NOPERM")
            .and_then(|id| self.client().find_denial(&AclRequest::new(&self.cx, &self.table, id, args)));
        let outcome = match denial {
            Some(Denial::Command) => CommandOutcome::CommandDenied,
            Some(Denial::Key(index)) => CommandOutcome::KeyDenied(args.get_required(index)),
            Some(Denial::Channel(index)) => CommandOutcome::ChannelDenied(args.get_required(index)),
            Some(Denial::Database(_)) => CommandOutcome::DatabaseDenied,
            None if error.code() == "NOAUTH" => CommandOutcome::Unauthenticated,
            None => CommandOutcome::Rejected(error.text()),
        };
        let result = self.build_result(id, args, outcome);
        self.emit_result(&result);
    }

    fn build_result<'a>(
        &self,
        id: Option<CommandId>,
        args: Args<'a>,
        outcome: CommandOutcome<'a>,
    ) -> CommandResult<'a> {
        CommandResult {
            name: id.map(|id| self.table.entry(id).full_name.to_string()),
            args,
            outcome,
            elapsed_nanos: 0,
            change_count: 0,
            client_number: self.client().number,
            is_from_module: self.client().is_internal,
        }
    }

    fn emit_result(&mut self, result: &CommandResult) {
        if let Some(handler) = self.sessions.module_events.handler {
            // The callbacks' own calls are not reported, or they would recurse.
            self.stats.reports_results = false;
            let is_outermost = !self.cx.is_in_command() && !self.client().is_internal;
            self.cx.add_depth(2);
            handler.handle_command_result(self, result);
            self.cx.add_depth(-2);
            if is_outermost {
                self.finish_notifications();
                self.end_unit();
            }
            self.stats.reports_results = self.sessions.module_events.interest.has_command_results;
        }
    }
}
