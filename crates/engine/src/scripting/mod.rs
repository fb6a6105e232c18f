//! Lua scripts and functions. The interpreter itself is in `kvd-lua`.

mod cache;
mod eval;
mod functions;
mod libraries;
mod run;

use kvd_lua::Flags as Declared;
use kvd_resp::Args;

use self::cache::ScriptCache;
pub use self::libraries::Libraries;
use self::run::RunningScript;
use crate::dispatch::command::EngineHandler;
use crate::{Command, CommandFlags, Db, Info, KeyAccess};

/// The limit for each interpreter: the one for scripts, and the one of each library.
const MEMORY_LIMIT_BYTES: usize = 1 << 30;

const fn define_script_command(name: &'static str, handler: EngineHandler) -> Command {
    Command::engine(name, -3, handler).runs_script().no_script().stale().skip_monitor()
}

const fn define_write_script_command(name: &'static str, handler: EngineHandler) -> Command {
    define_script_command(name, handler).may_replicate().counted_keys(2, KeyAccess::READ_UPDATE)
}

const fn define_read_script_command(name: &'static str, handler: EngineHandler) -> Command {
    define_script_command(name, handler).reads().counted_keys(2, KeyAccess::READ)
}

const EVAL_SYNTAX: &str = "script numkeys [key [key ...]] [arg [arg ...]]";
const EVALSHA_SYNTAX: &str = "sha1 numkeys [key [key ...]] [arg [arg ...]]";
const FCALL_SYNTAX: &str = "function numkeys [key [key ...]] [arg [arg ...]]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    define_write_script_command("eval", |engine, args| eval::eval(engine, args, false)).doc(EVAL_SYNTAX, "Runs a Lua script."),
    define_read_script_command("eval_ro", |engine, args| eval::eval(engine, args, true)).doc(EVAL_SYNTAX, "Runs a Lua script that may not write."),
    define_write_script_command("evalsha", |engine, args| eval::evalsha(engine, args, false)).doc(EVALSHA_SYNTAX, "Runs a cached script."),
    define_read_script_command("evalsha_ro", |engine, args| eval::evalsha(engine, args, true))
        .doc(EVALSHA_SYNTAX, "Runs a cached script that may not write."),
    define_write_script_command("fcall", |engine, args| functions::fcall(engine, args, false)).doc(FCALL_SYNTAX, "Runs a library's function."),
    define_read_script_command("fcall_ro", |engine, args| functions::fcall(engine, args, true))
        .doc(FCALL_SYNTAX, "Runs a library's function that is declared no-writes."),
    Command::container("script", eval::SUBCOMMANDS).doc("", "Manages the cache of Lua scripts."),
    Command::container("function", functions::SUBCOMMANDS).doc("", "Manages libraries of Lua functions."),
];

#[derive(Default)]
pub(crate) struct Scripting {
    cache: ScriptCache,
    libraries: Libraries,
    /// Set once a script has exceeded `busy-reply-threshold`.
    running: Option<RunningScript>,
    /// The HIMPORT fieldsets of the running script.
    pub fieldsets: Option<Box<crate::commands::Fieldsets>>,
}

impl Scripting {
    pub fn collect_library_sources(&self) -> Vec<Vec<u8>> {
        self.libraries.iter().map(|library| library.source.clone()).collect()
    }

    /// Replaces all libraries, and frees the old ones in the background.
    pub fn replace_libraries(&mut self, libraries: Libraries, db: &mut Db) {
        let old_libraries = std::mem::replace(&mut self.libraries, libraries);
        if old_libraries.library_count() > 0 {
            db.lazy_free.push(
                old_libraries.count_memory(),
                old_libraries.function_count(),
                Box::new(old_libraries),
            );
        }
    }

    pub fn write_memory_info(&self, info: &mut Info) {
        let script_bytes = self.cache.count_memory();
        let function_bytes = self.libraries.count_memory();
        info.add_field("used_memory_lua", script_bytes);
        info.add_field("used_memory_vm_eval", script_bytes);
        info.add_field("used_memory_vm_functions", function_bytes);
        info.add_field("used_memory_vm_total", script_bytes + function_bytes);
        info.add_field("number_of_cached_scripts", self.cache.len());
        info.add_field("number_of_functions", self.libraries.function_count());
        info.add_field("number_of_libraries", self.libraries.library_count());
    }

    /// Returns the flags of a command that runs a script, merged with the flags that the script declares.
    #[cold]
    pub fn resolve_flags(&self, command: &Command, args: Args) -> CommandFlags {
        let declared_flags = match command.name {
            "eval" | "eval_ro" => {
                eval::parse_shebang(&args[1]).ok().and_then(|(declared_flags, _)| declared_flags)
            }
            "evalsha" | "evalsha_ro" => self.cache.get_declared_flags(&args[1]),
            _ => {
                self.libraries.find_function(&args[1]).map(|(library, index)| library.functions[*index].flags)
            }
        };
        declared_flags
            .map_or(command.flags, |declared_flags| merge_declared_flags(command.flags, declared_flags))
    }
}

fn merge_declared_flags(command_flags: CommandFlags, declared_flags: Declared) -> CommandFlags {
    let can_write = !declared_flags.forbids_writes();
    [
        (can_write, CommandFlags::WRITE),
        (can_write && !declared_flags.allows_oom(), CommandFlags::DENY_OOM),
        (declared_flags.allows_stale(), CommandFlags::STALE),
    ]
    .into_iter()
    .filter(|(applies, _)| *applies)
    .fold(command_flags.without(CommandFlags::MAY_REPLICATE.with(CommandFlags::STALE)), |flags, (_, flag)| {
        flags.with(flag)
    })
}

/// Splits off a first line that starts with `#!`. The code keeps the line break, which preserves line
/// numbers.
fn split_shebang(source: &[u8]) -> Option<(Vec<Vec<u8>>, &[u8])> {
    let (line, code) = source.split_at(memchr::memchr(b'\n', source)?);
    Some((kvd_resp::split_args(line).ok()?, code))
}

/// Returns whether the option of SCRIPT FLUSH or FUNCTION FLUSH is ASYNC, or `None` if it is invalid.
fn parse_async_option(options: Args) -> Option<bool> {
    match options.get(0).map(crate::parse::to_keyword).as_deref() {
        None => Some(false),
        Some(b"async") if options.len() == 1 => Some(true),
        Some(b"sync") if options.len() == 1 => Some(false),
        Some(_) => None,
    }
}
