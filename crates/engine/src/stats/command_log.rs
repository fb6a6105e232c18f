//! COMMANDLOG and SLOWLOG: the most recent commands that were slow, or had a large request or reply.

use std::collections::VecDeque;

use kvd_config::Settings;
use kvd_resp::Args;

use super::FinishedCall;
use crate::dispatch::command::EngineHandler;
use crate::parse::to_keyword;
use crate::{Command, CommandFlags, Context, Engine, Error, Result};

const fn define_log_command(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    Command::engine(name, arity, handler).admin().allow_loading_and_stale()
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::container("slowlog", &[
        define_log_command("get", -2, slowlog_get).doc("[count]", "Lists the latest slow commands; -1 lists all."),
        define_log_command("len", 2, |engine, _| count_entries(engine, LogKind::Slow)).doc("", "Counts the entries of the slow log."),
        define_log_command("reset", 2, |engine, _| clear_entries(engine, LogKind::Slow)).doc("", "Empties the slow log."),
    ]).doc("", "Reads the log of slow commands."),
    Command::container("commandlog", &[
        define_log_command("get", 4, |engine, args| list_entries(engine, parse_entry_count(&args[2])?, LogKind::parse(&args[3])?))
            .doc("count <SLOW | LARGE-REQUEST | LARGE-REPLY>", "Lists the latest entries of a log; -1 lists all."),
        define_log_command("len", 3, |engine, args| count_entries(engine, LogKind::parse(&args[2])?))
            .doc("<SLOW | LARGE-REQUEST | LARGE-REPLY>", "Counts the entries of a log."),
        define_log_command("reset", 3, |engine, args| clear_entries(engine, LogKind::parse(&args[2])?))
            .doc("<SLOW | LARGE-REQUEST | LARGE-REPLY>", "Empties a log."),
    ]).doc("", "Reads the logs of slow commands, large requests and large replies."),
];

#[derive(Clone, Copy)]
pub(crate) enum LogKind {
    Slow,
    LargeRequest,
    LargeReply,
}

impl LogKind {
    const ALL: [Self; 3] = [Self::Slow, Self::LargeRequest, Self::LargeReply];

    fn parse(arg: &[u8]) -> Result<Self> {
        match &*to_keyword(arg) {
            b"slow" => Ok(Self::Slow),
            b"large-request" => Ok(Self::LargeRequest),
            b"large-reply" => Ok(Self::LargeReply),
            _ => Err(Error::new("ERR type should be one of the following: slow, large-request, large-reply")),
        }
    }

    /// Returns the microseconds or bytes from which a call is logged. The setting's -1 becomes `u64::MAX`.
    #[inline]
    pub fn get_threshold(self, settings: &Settings) -> u64 {
        match self {
            Self::Slow => settings.slowlog_log_slower_than,
            Self::LargeRequest => settings.commandlog_request_larger_than,
            Self::LargeReply => settings.commandlog_reply_larger_than,
        }
        .cast_unsigned()
    }

    fn get_max_len(self, settings: &Settings) -> usize {
        match self {
            Self::Slow => settings.slowlog_max_len,
            Self::LargeRequest => settings.commandlog_large_request_max_len,
            Self::LargeReply => settings.commandlog_large_reply_max_len,
        }
    }
}

struct LogEntry {
    id: usize,
    unix_seconds: u64,
    /// Microseconds or bytes.
    measurement: u64,
    args: Vec<Vec<u8>>,
    address: String,
    client_name: String,
}

#[derive(Default)]
struct CommandLog {
    /// The newest is first.
    entries: VecDeque<LogEntry>,
    next_id: usize,
}

/// Indexed by [`LogKind`].
#[derive(Default)]
pub(crate) struct CommandLogs([CommandLog; 3]);

impl CommandLogs {
    pub fn apply_settings(&mut self, settings: &Settings) {
        for kind in LogKind::ALL {
            self.0[kind as usize].entries.truncate(kind.get_max_len(settings));
        }
    }

    /// Logs `call` if `measurement`, in microseconds or bytes, reaches the threshold of `kind`.
    #[inline]
    pub fn record(&mut self, cx: &Context, kind: LogKind, call: &FinishedCall, measurement: u64) {
        if measurement >= kind.get_threshold(&cx.settings) {
            self.add_entry(cx, kind, call, measurement);
        }
    }

    #[cold]
    fn add_entry(&mut self, cx: &Context, kind: LogKind, call: &FinishedCall, measurement: u64) {
        let FinishedCall { client, entry, args } = *call;
        if entry.command.flags.intersects(CommandFlags::SKIP_SLOWLOG) {
            return;
        }
        let max_arg_count = cx.settings.slowlog_entry_max_argc;
        let mut logged_args: Vec<_> = entry
            .iter_redacted_args(args)
            .take(max_arg_count)
            .map(|arg| abbreviate_arg(arg, cx.settings.slowlog_entry_max_string_len))
            .collect();
        if args.len() > max_arg_count {
            logged_args[max_arg_count - 1] =
                format!("... ({} more arguments)", args.len() - max_arg_count + 1).into_bytes();
        }
        let log = &mut self.0[kind as usize];
        log.entries.push_front(LogEntry {
            id: log.next_id,
            unix_seconds: cx.db.now / 1000,
            measurement,
            args: logged_args,
            address: client.peer.address.clone(),
            client_name: client.name.clone(),
        });
        log.next_id += 1;
        log.entries.truncate(kind.get_max_len(&cx.settings));
    }
}

/// Returns the first `max_len` bytes of `arg`, and the number of the others if there are any.
pub(super) fn abbreviate_arg(arg: &[u8], max_len: usize) -> Vec<u8> {
    match arg.split_at_checked(max_len) {
        Some((prefix, excess @ [_, ..])) => {
            [prefix, format!("... ({} more bytes)", excess.len()).as_bytes()].concat()
        }
        _ => arg.to_vec(),
    }
}

fn parse_entry_count(arg: &[u8]) -> Result<usize> {
    match kvd_resp::parse_i64(arg) {
        Some(count @ -1..) => Ok(usize::try_from(count).unwrap_or(usize::MAX)),
        _ => Err(Error::new("ERR count should be greater than or equal to -1")),
    }
}

fn slowlog_get(engine: &mut Engine, args: Args) -> Result {
    if args.len() > 3 {
        return Err(Error::subcommand_syntax(args));
    }
    list_entries(engine, args.get(2).map_or(Ok(10), parse_entry_count)?, LogKind::Slow)
}

fn list_entries(engine: &mut Engine, max_count: usize, kind: LogKind) -> Result {
    let entries = engine.stats.command_logs.0[kind as usize].entries.iter().take(max_count);
    let reply = &mut engine.cx.reply;
    reply.begin_array(entries.len());
    for entry in entries {
        reply.begin_array(6);
        reply.write_count(entry.id);
        reply.write_int(entry.unix_seconds as i64);
        reply.write_int(entry.measurement as i64);
        reply.write_bulk_array(&entry.args);
        reply.write_bulk(&entry.address);
        reply.write_bulk(&entry.client_name);
    }
    Ok(())
}

fn count_entries(engine: &mut Engine, kind: LogKind) -> Result {
    engine.cx.reply.write_count(engine.stats.command_logs.0[kind as usize].entries.len());
    Ok(())
}

fn clear_entries(engine: &mut Engine, kind: LogKind) -> Result {
    engine.stats.command_logs.0[kind as usize].entries.clear();
    engine.cx.reply.write_ok();
    Ok(())
}
