//! EVAL, EVALSHA and SCRIPT.

use kvd_lua::{Flags, Interpreter, Kind, compute_sha1_hex};
use kvd_resp::Args;
use rand::RngExt;

use super::cache::{Sha, parse_sha};
use super::run::{self, ScriptInvocation};
use super::{MEMORY_LIMIT_BYTES, parse_async_option, split_shebang};
use crate::parse::{self, truncate_for_error};
use crate::{Command, Engine, Error, Result, err};

#[rustfmt::skip]
pub const SUBCOMMANDS: &[Command] = &[
    Command::engine("debug", 3, debug).no_script().doc("NO", "Confirms that scripts run without a debugger."),
    Command::engine("exists", -3, exists).no_script().doc("sha1 [sha1 ...]", "Checks whether scripts are cached."),
    Command::engine("flush", -2, flush).no_script().doc("[ASYNC | SYNC]", "Empties the cache of scripts."),
    Command::engine("kill", 2, |engine, _| run::kill_script(engine, Kind::Scripts)).no_script().allow_busy()
        .doc("", "Stops the running script, unless it has written."),
    Command::engine("load", 3, load).no_script().stale().doc("script", "Caches a script and returns its SHA-1."),
    Command::engine("show", 3, show).no_script().stale().doc("sha1", "Returns the source of a cached script."),
];

const NO_SCRIPT_ERROR: Error = Error::new("NOSCRIPT No matching script. Please use EVAL.");

pub fn eval(engine: &mut Engine, args: Args, is_read_only: bool) -> Result {
    engine.sessions().send_running_command_to_monitors(args);
    let keys_and_args = run::split_keys_and_args(args, Error::NOT_INTEGER)?;
    let sha = compile_script(engine, &args[1])?;
    engine.stats.evicted_scripts += u64::from(engine.scripting.cache.evict_lru());
    run_cached_script(engine, args, &sha, keys_and_args, is_read_only)
}

pub fn evalsha(engine: &mut Engine, args: Args, is_read_only: bool) -> Result {
    engine.sessions().send_running_command_to_monitors(args);
    let sha = parse_sha(&args[1]).ok_or(NO_SCRIPT_ERROR)?;
    run_cached_script(engine, args, &sha, run::split_keys_and_args(args, Error::NOT_INTEGER)?, is_read_only)
}

#[inline]
fn run_cached_script(
    engine: &mut Engine,
    request: Args,
    sha: &Sha,
    (keys, arguments): (Args, Args),
    is_read_only: bool,
) -> Result {
    let (code, declared_flags) = engine.scripting.cache.touch(sha).ok_or(NO_SCRIPT_ERROR)?;
    let mut interpreter =
        engine.scripting.cache.interpreter.take().ok_or(run::build_busy_error(Kind::Scripts))?;
    let call = kvd_lua::Call { code, name: sha, keys, arguments };
    let result = run::run_script(
        engine,
        &mut interpreter,
        ScriptInvocation { request, call, declared_flags, is_read_only, kind: Kind::Scripts },
    );
    engine.scripting.cache.interpreter = Some(interpreter);
    result
}

/// Returns the declared flags, if `source` has a shebang, and the code.
pub fn parse_shebang(source: &[u8]) -> Result<(Option<Flags>, &[u8])> {
    if !source.starts_with(b"#!") {
        return Ok((None, source));
    }
    let (tokens, code) = split_shebang(source).ok_or(Error::new("ERR Invalid script shebang"))?;
    if tokens[0] != b"#!lua" {
        return Err(err!("Unexpected engine in script shebang: {}", truncate_for_error(&tokens[0])));
    }
    let mut flags = Flags::default();
    for token in &tokens[1..] {
        let flag_names = token
            .strip_prefix(b"flags=")
            .ok_or_else(|| err!("Unknown lua shebang option: {}", truncate_for_error(token)))?;
        for name in flag_names.split(|&byte| byte == b',').filter(|_| !flag_names.is_empty()) {
            flags = flags
                .with_flag(name)
                .ok_or_else(|| err!("Unexpected flag in script shebang: {}", truncate_for_error(name)))?;
        }
    }
    Ok((Some(flags), code))
}

/// Compiles `source` unless it is cached, and returns its SHA-1.
fn compile_script(engine: &mut Engine, source: &[u8]) -> Result<Sha> {
    let sha = compute_sha1_hex(source);
    if !engine.scripting.cache.contains(&sha) {
        let (declared_flags, code) = parse_shebang(source)?;
        let cache = &mut engine.scripting.cache;
        let create_interpreter =
            || Interpreter::new(Kind::Scripts, engine.cx.rng.random(), MEMORY_LIMIT_BYTES);
        let compiled = cache.interpreter.get_or_insert_with(create_interpreter).compile(code);
        cache.insert(
            sha,
            source,
            compiled.map_err(|cause| err!("Error compiling script (new function): {cause}"))?,
            declared_flags,
        );
    }
    Ok(sha)
}

fn load(engine: &mut Engine, args: Args) -> Result {
    let sha = compile_script(engine, &args[2])?;
    engine.scripting.cache.pin(&sha);
    engine.cx.reply.write_bulk(sha);
    Ok(())
}

fn show(engine: &mut Engine, args: Args) -> Result {
    let source = parse_sha(&args[2]).and_then(|sha| engine.scripting.cache.get_source(&sha));
    engine.cx.reply.write_bulk(source.ok_or(NO_SCRIPT_ERROR)?);
    Ok(())
}

fn exists(engine: &mut Engine, args: Args) -> Result {
    engine.cx.reply.begin_array(args.len() - 2);
    for token in args.skip(2).iter() {
        engine.cx.reply.write_flag(parse_sha(token).is_some_and(|sha| engine.scripting.cache.contains(&sha)));
    }
    Ok(())
}

fn flush(engine: &mut Engine, args: Args) -> Result {
    let is_async = parse_async_option(args.skip(2))
        .ok_or(Error::new("ERR SCRIPT FLUSH only support SYNC|ASYNC option"))?;
    let old_cache = std::mem::take(&mut engine.scripting.cache);
    if is_async {
        engine.cx.db.lazy_free.push(old_cache.count_memory(), old_cache.len(), Box::new(old_cache));
    }
    engine.cx.reply.write_ok();
    Ok(())
}

fn debug(engine: &mut Engine, args: Args) -> Result {
    match &*parse::to_keyword(&args[2]) {
        b"no" => engine.cx.reply.write_ok(),
        b"yes" | b"sync" => return Err(Error::new("ERR This server has no Lua debugger")),
        _ => return Err(Error::new("ERR Use SCRIPT DEBUG YES/SYNC/NO")),
    }
    Ok(())
}
