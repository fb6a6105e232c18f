//! One run of a script or function: its admission, the commands that it calls, and how it is stopped.

use std::mem;

use kvd_lua::{Call, Interpreter, InvalidRequest, Kind, StopReason};
use kvd_resp::{Args, OwnedArgs, Reply, parse_i64};

use super::merge_declared_flags;
use crate::acl::AclRequest;
use crate::dispatch::admission::{Origin, admit, routing};
use crate::dispatch::reentry;
use crate::dispatch::table::CommandId;
use crate::session::clients::limits;
use crate::{CommandFlags, Engine, Error, Result, Role};

/// After this time, sockets and timers move off the script's thread.
const BLOCKING_SECTION_THRESHOLD_MS: u64 = 2;
/// The effects of a script are checked against their limit only once they are longer than this.
const UNCHECKED_EFFECTS_LEN: usize = 64 * 1024;

pub struct ScriptInvocation<'a> {
    pub request: Args<'a>,
    pub call: Call<'a>,
    /// `None` for a script without a shebang, whose commands are admitted individually.
    pub declared_flags: Option<kvd_lua::Flags>,
    pub is_read_only: bool,
    pub kind: Kind,
}

/// The state of a busy script, for FUNCTION STATS and the KILL commands.
pub struct RunningScript {
    pub kind: Kind,
    pub name: Vec<u8>,
    pub request: OwnedArgs,
    pub elapsed_ms: u64,
    is_killable: bool,
    is_killed: bool,
}

pub const fn build_busy_error(kind: Kind) -> Error {
    Error::new(match kind {
        Kind::Scripts => {
            "BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE."
        }
        Kind::Functions => {
            "BUSY Redis is busy running a script. You can only call FUNCTION KILL or SHUTDOWN NOSAVE."
        }
    })
}

/// Splits the arguments after `numkeys` into keys and other arguments.
#[inline]
pub fn split_keys_and_args(request: Args, invalid_count_error: Error) -> Result<(Args, Args)> {
    let key_count = parse_i64(&request[2]).ok_or(invalid_count_error)?;
    match usize::try_from(key_count) {
        Ok(key_count) if key_count <= request.len() - 3 => {
            Ok((request.slice(3..3 + key_count), request.skip(3 + key_count)))
        }
        Ok(_) => Err(Error::new("ERR Number of keys can't be greater than number of args")),
        Err(_) => Err(Error::new("ERR Number of keys can't be negative")),
    }
}

#[inline]
pub fn run_script(
    engine: &mut Engine,
    interpreter: &mut Interpreter,
    invocation: ScriptInvocation,
) -> Result {
    let is_from_master = engine.cx.is_from_master();
    if !is_from_master {
        admit_script(engine, &invocation)?;
    }
    let mut reply = mem::take(&mut engine.cx.reply);
    let db = engine.cx.db.index;
    let reply_start = reply.bytes.len();
    engine.cx.set_in_script(true);
    let mut session = ScriptSession {
        engine,
        invocation: &invocation,
        is_from_master,
        has_written: false,
        is_replication_suppressed: false,
        clock: None,
    };
    interpreter.run(invocation.call, &mut session, &mut reply);
    engine.cx.set_in_script(false);
    // The script's SELECT ends with it.
    engine.cx.db.index = db;
    engine.scripting.running = None;
    engine.scripting.fieldsets = None;
    if reply.bytes.get(reply_start) == Some(&b'-') {
        engine.stats.count_failure(engine.cx.command_id());
    }
    engine.cx.reply = reply;
    Ok(())
}

#[inline]
fn admit_script(engine: &mut Engine, invocation: &ScriptInvocation) -> Result {
    routing::begin_script(engine, invocation.declared_flags, invocation.call.keys)?;
    let no_flags = CommandFlags::default();
    let flags = invocation
        .declared_flags
        .map_or(no_flags, |declared_flags| merge_declared_flags(no_flags, declared_flags));
    let id = engine.cx.command_id();
    if invocation.is_read_only && flags.intersects(CommandFlags::WRITE) {
        // In Redis's order, this error comes after those for writes and before the one for stale data.
        admit(engine, Origin::ScriptStart, id, flags.with(CommandFlags::STALE), invocation.request)?;
        return Err(Error::new("ERR Can not execute a script with write flag using *_ro command."));
    }
    admit(engine, Origin::ScriptStart, id, flags, invocation.request).map_err(|error| {
        // In Redis only a module's call gets this far on a read-only replica.
        if error == Error::READ_ONLY && engine.client().is_internal {
            return Error::new("READONLY Can not run script with write flag on readonly replica");
        }
        error
    })
}

pub fn kill_script(engine: &mut Engine, kind: Kind) -> Result {
    let running =
        engine.scripting.running.as_mut().ok_or(Error::new("NOTBUSY No scripts in execution right now."))?;
    if !running.is_killable {
        return Err(Error::new(
            "UNKILLABLE The script has written, or came from the master, so stopping it would leave it \
             partially applied. Wait for it, or use SHUTDOWN NOSAVE.",
        ));
    }
    if running.kind != kind {
        return Err(build_busy_error(running.kind));
    }
    running.is_killed = true;
    engine.cx.reply.write_ok();
    Ok(())
}

/// In Unix milliseconds.
struct ScriptClock {
    started_at: u64,
    last_poll_at: u64,
}

struct ScriptSession<'a> {
    engine: &'a mut Engine,
    invocation: &'a ScriptInvocation<'a>,
    /// The script came from the master.
    is_from_master: bool,
    has_written: bool,
    is_replication_suppressed: bool,
    /// Set by the first poll, so that short scripts never read the clock.
    clock: Option<ScriptClock>,
}

impl ScriptSession<'_> {
    /// Applies the rules for calls from scripts, and admits the call.
    #[inline]
    fn admit_call(&mut self, id: CommandId, request: Args) -> Result {
        let command = self.engine.table.entry(id).command;
        if !command.accepts_arg_count(request.len()) {
            return Err(Error::new("ERR Wrong number of args calling Redis command from script"));
        }
        let flags = command.flags;
        if flags.intersects(CommandFlags::NO_SCRIPT) {
            return Err(Error::new("ERR This Redis command is not allowed from script"));
        }
        let ScriptInvocation { is_read_only, declared_flags, .. } = *self.invocation;
        let is_read_only = is_read_only || declared_flags.is_some_and(|flags| flags.forbids_writes());
        let is_write = flags.intersects(CommandFlags::WRITE);
        // Only the first write can be rejected, because a later rejection would leave the script partially applied.
        // A script with a shebang was admitted as a write when it started.
        let admission_flags = if is_write && !is_read_only && !self.has_written && declared_flags.is_none() {
            flags
        } else {
            flags.without(CommandFlags::WRITE.with(CommandFlags::DENY_OOM))
        };
        admit(self.engine, Origin::ScriptCall, id, admission_flags, request)?;
        if !flags.intersects(CommandFlags::WRITE.with(CommandFlags::MAY_REPLICATE)) {
            return Ok(());
        }
        if is_read_only {
            return Err(Error::new("ERR Write commands are not allowed from read-only scripts."));
        }
        self.has_written |= is_write;
        if self.engine.cx.db.stream.get_unit_len() > UNCHECKED_EFFECTS_LEN {
            return self.reserve_effects(request);
        }
        Ok(())
    }

    /// A script can overwrite one key indefinitely, and all its effects stay in memory until it returns.
    #[cold]
    fn reserve_effects(&mut self, request: Args) -> Result {
        let max_len = limits::get_max_reply_len(&self.engine.cx.settings);
        if self.is_replication_suppressed {
            return Ok(());
        }
        let exceeded_limit = match self.engine.cx.db.stream.reserve_request(request, max_len) {
            Ok(true) => return Ok(()),
            Ok(false) => format!("{} MiB", max_len >> 20),
            Err(_) => "the memory that can be allocated".into(),
        };
        Err(crate::err!("the script's effects would exceed {exceeded_limit}; its earlier writes remain"))
    }

    /// Lets other clients run, and returns whether one of them has killed the script.
    fn yield_to_clients(&mut self, elapsed_ms: u64) -> bool {
        let ScriptInvocation { kind, call, request, .. } = *self.invocation;
        let threshold_ms = self.engine.cx.settings.busy_reply_threshold;
        let running = self.engine.scripting.running.get_or_insert_with(|| {
            let name = String::from_utf8_lossy(call.name);
            tracing::warn!("script {name} has run for {elapsed_ms} ms (busy-reply-threshold is {threshold_ms} ms); other \
                 clients get BUSY until it ends");
            let name = call.name.to_vec();
            let request = request.into();
            RunningScript { kind, name, request, elapsed_ms, is_killable: true, is_killed: false }
        });
        running.elapsed_ms = elapsed_ms;
        running.is_killable = !self.has_written && !self.is_from_master;
        reentry::yield_to_clients(self.engine, build_busy_error(kind));
        self.engine.scripting.running.as_ref().is_some_and(|running| running.is_killed)
    }
}

impl kvd_lua::Host for ScriptSession<'_> {
    #[inline]
    fn call(&mut self, request: Args, reply: &mut Reply) {
        let filtered_request = self.engine.filter_request(request);
        let request = filtered_request.as_ref().map_or(request, OwnedArgs::as_args);
        let table = &self.engine.table;
        let command_id = if self.is_from_master { table.find(request) } else { table.find_exposed(request) };
        let build_unknown_error = || Error::new("ERR Unknown Redis command called from script");
        let admission = command_id
            .ok_or_else(build_unknown_error)
            .and_then(|id| self.admit_call(id, request).map(|()| id));
        let engine = &mut *self.engine;
        match admission {
            Ok(id) => {
                if engine.role() != Role::Master {
                    engine.configure_lookups(engine.table.entry(id).command.flags);
                }
                reply.max_len = limits::get_max_reply_len(&engine.cx.settings);
                reply.min_max_len = 0;
                mem::swap(&mut engine.cx.reply, reply);
                // A module may have called the script without replication.
                let was_suppressed = engine.cx.db.stream.is_suppressed;
                engine.cx.db.stream.is_suppressed |= self.is_replication_suppressed;
                engine.execute_nested(id, request);
                engine.cx.db.stream.is_suppressed = was_suppressed;
                if engine.cx.reply.is_truncated() {
                    engine.sessions().replace_truncated_reply(id, 0);
                }
                mem::swap(&mut engine.cx.reply, reply);
            }
            Err(error) => {
                command_id.inspect(|&id| engine.stats.count_rejection(id));
                engine.stats.count_error(&error);
                reply.write_error(error.text());
            }
        }
    }

    fn is_permitted(&mut self, request: Args) -> std::result::Result<bool, InvalidRequest> {
        let id = self.engine.table.find_exposed(request).ok_or(InvalidRequest::UnknownCommand)?;
        let has_valid_arity = self.engine.table.entry(id).command.accepts_arg_count(request.len());
        let request = AclRequest::new(&self.engine.cx, &self.engine.table, id, request);
        has_valid_arity
            .then(|| self.engine.client().find_denial(&request).is_none())
            .ok_or(InvalidRequest::WrongArity)
    }

    fn set_replicated(&mut self, is_replicated: bool) {
        self.is_replication_suppressed = !is_replicated;
    }

    fn count_error(&mut self, text: &[u8]) {
        self.engine
            .stats
            .count_error(&Error::from_string(crate::parse::truncate_for_error(text).into_owned()));
    }

    fn poll(&mut self) -> std::result::Result<(), StopReason> {
        let now = self.engine.platform.clock.unix_millis();
        let clock = self.clock.get_or_insert(ScriptClock { started_at: now, last_poll_at: now });
        let previous_elapsed_ms = mem::replace(&mut clock.last_poll_at, now).saturating_sub(clock.started_at);
        let elapsed_ms = now.saturating_sub(clock.started_at);
        if previous_elapsed_ms < BLOCKING_SECTION_THRESHOLD_MS && elapsed_ms >= BLOCKING_SECTION_THRESHOLD_MS
        {
            self.engine.platform.scheduler.enter_blocking_section();
        }
        if elapsed_ms != previous_elapsed_ms {
            self.engine.platform.scheduler.notify_watchdog();
        }
        let threshold = self.engine.cx.settings.busy_reply_threshold;
        let is_busy = threshold > 0 && elapsed_ms >= threshold.max(BLOCKING_SECTION_THRESHOLD_MS);
        if is_busy && elapsed_ms != previous_elapsed_ms && self.yield_to_clients(elapsed_ms) {
            return Err(StopReason::Killed);
        }
        Ok(())
    }
}
