//! FCALL and FUNCTION.

use std::sync::Arc;
use std::time::Duration;

use kvd_lua::Kind;
use kvd_resp::{Args, Reply};
use kvd_storage::rdb::payload::{Payload, dump_functions};
use rand::RngExt;

use super::libraries::Library;
use super::run::{self, ScriptInvocation};
use super::{Libraries, parse_async_option};
use crate::parse::{self, truncate_for_error};
use crate::{Command, Engine, Error, Glob, Result, err};

/// These two limits apply to clients, but not to a master or a snapshot.
const LOAD_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_LIBRARY_COUNT: usize = 10_000;

const ENGINE_NAME: &str = "LUA";

#[rustfmt::skip]
pub const SUBCOMMANDS: &[Command] = &[
    Command::engine("delete", 3, delete).writes().no_script().doc("library-name", "Removes a library and its functions."),
    Command::engine("dump", 2, dump).no_script().doc("", "Returns all libraries in the form that RESTORE takes."),
    Command::engine("flush", -2, flush).writes().no_script().doc("[ASYNC | SYNC]", "Removes all libraries."),
    Command::engine("kill", 2, |engine, _| run::kill_script(engine, Kind::Functions)).no_script().allow_busy()
        .doc("", "Stops the running function, unless it has written."),
    Command::engine("list", -2, list).no_script()
        .doc("[LIBRARYNAME pattern] [WITHCODE]", "Describes the libraries and their functions."),
    Command::engine("load", -3, load).writes().deny_oom().no_script()
        .doc("[REPLACE] function-code", "Adds a library and returns its name."),
    Command::engine("restore", -3, restore).writes().deny_oom().no_script()
        .doc("serialized-value [FLUSH | APPEND | REPLACE]", "Adds the libraries of a dump, all or none."),
    Command::engine("stats", 2, stats).no_script().allow_busy()
        .doc("", "Shows the running function, and counts libraries and functions."),
];

pub fn fcall(engine: &mut Engine, request: Args, is_read_only: bool) -> Result {
    engine.sessions().send_running_command_to_monitors(request);
    let (library, index) = engine
        .scripting
        .libraries
        .find_function(&request[1])
        .ok_or(Error::new("ERR Function not found"))?
        .clone();
    let (keys, arguments) = run::split_keys_and_args(request, Error::new("ERR Bad number of keys provided"))?;
    let function = &library.functions[index];
    let mut interpreter = library.interpreter.try_lock().ok_or(run::build_busy_error(Kind::Functions))?;
    let call =
        kvd_lua::Call { code: function.compiled.id(), name: function.name.as_bytes(), keys, arguments };
    let declared_flags = Some(function.flags);
    run::run_script(
        engine,
        &mut interpreter,
        ScriptInvocation { request, call, declared_flags, is_read_only, kind: Kind::Functions },
    )
}

/// Loads a library in addition to `library_count` existing ones.
fn load_library(engine: &mut Engine, source: Vec<u8>, library_count: usize) -> Result<Arc<Library>> {
    let is_limited = !engine.cx.is_from_master();
    if is_limited && library_count >= MAX_LIBRARY_COUNT {
        return Err(err!("There can be at most {MAX_LIBRARY_COUNT} libraries"));
    }
    Library::load(source, engine.cx.rng.random(), is_limited.then_some(LOAD_TIMEOUT))
}

fn load(engine: &mut Engine, args: Args) -> Result {
    let options = args.slice(2..args.len() - 1);
    let source = args.get_required(args.len() - 1);
    if let Some(unknown_option) = options.iter().find(|option| !option.eq_ignore_ascii_case(b"replace")) {
        return Err(err!("Unknown option given: {}", truncate_for_error(unknown_option)));
    }
    let (name, _) = Library::parse_shebang(source)?;
    let exists = engine.scripting.libraries.contains(&name);
    if exists && options.is_empty() {
        return Err(err!("Library '{name}' already exists"));
    }
    let library = load_library(
        engine,
        source.to_vec(),
        engine.scripting.libraries.library_count() - usize::from(exists),
    )?;
    engine.scripting.libraries.insert(library)?;
    engine.cx.db.count_changes(1);
    engine.cx.reply.write_bulk(name);
    Ok(())
}

fn delete(engine: &mut Engine, args: Args) -> Result {
    if !str::from_utf8(&args[2]).is_ok_and(|name| engine.scripting.libraries.remove(name)) {
        return Err(Error::new("ERR Library not found"));
    }
    finish_change(engine)
}

fn finish_change(engine: &mut Engine) -> Result {
    engine.cx.db.count_changes(1);
    engine.cx.reply.write_ok();
    Ok(())
}

fn flush(engine: &mut Engine, args: Args) -> Result {
    if args.len() > 3 {
        return Err(Error::subcommand_syntax(args));
    }
    if parse_async_option(args.skip(2))
        .ok_or(Error::new("ERR FUNCTION FLUSH only supports SYNC|ASYNC option"))?
    {
        engine.replace_libraries(Libraries::default());
    } else {
        engine.scripting.libraries = Libraries::default();
    }
    finish_change(engine)
}

fn dump(engine: &mut Engine, _: Args) -> Result {
    engine
        .cx
        .reply
        .write_bulk(dump_functions(engine.scripting.libraries.iter().map(|library| &library.source)));
    Ok(())
}

fn restore(engine: &mut Engine, args: Args) -> Result {
    if args.len() > 4 {
        return Err(Error::subcommand_syntax(args));
    }
    let (mut libraries, can_replace) = match args.get(3).map(parse::to_keyword).as_deref() {
        None | Some(b"append") => (engine.scripting.libraries.clone(), false),
        Some(b"replace") => (engine.scripting.libraries.clone(), true),
        Some(b"flush") => (Libraries::default(), false),
        Some(_) => {
            return Err(Error::new(
                "ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE.",
            ));
        }
    };
    let payload =
        Payload::verify(&args[2]).ok_or(Error::new("ERR DUMP payload version or checksum are wrong"))?;
    let sources = payload.decode_functions(engine.cx.get_max_string_len());
    let sources = sources.map_err(|error| err!("Bad function payload: {error}"))?;
    // Removes all replaced libraries first, because a function may have moved between libraries.
    for source in &sources {
        let (name, _) = Library::parse_shebang(source)?;
        if libraries.remove(&name) && !can_replace {
            return Err(err!("Library {name} already exists"));
        }
    }
    let portable_payload = (!payload.is_portable()).then(|| dump_functions(&sources));
    for source in sources {
        libraries.insert(load_library(engine, source, libraries.library_count())?)?;
    }
    engine.scripting.libraries = libraries;
    if let Some(portable_payload) = portable_payload {
        engine.cx.db.replicate([&args[0], &args[1], &portable_payload].into_iter().chain(args.get(3)));
    }
    finish_change(engine)
}

fn list(engine: &mut Engine, args: Args) -> Result {
    let mut options = args.skip(2);
    let mut includes_code = false;
    let mut pattern = None;
    while let Some(option) = options.pop_front() {
        match &*parse::to_keyword(option) {
            b"withcode" if !includes_code => includes_code = true,
            b"libraryname" if pattern.is_none() => {
                let pattern_arg =
                    options.pop_front().ok_or(Error::new("ERR library name argument was not given"))?;
                pattern = Some(Glob::new(&pattern_arg.to_ascii_lowercase()));
            }
            _ => return Err(err!("Unknown argument {}", truncate_for_error(option))),
        }
    }
    let matches_pattern = |library: &&Arc<Library>| {
        pattern.as_ref().is_none_or(|pattern| pattern.matches(library.name.to_ascii_lowercase().as_bytes()))
    };
    let matching_libraries: Vec<_> = engine.scripting.libraries.iter().filter(matches_pattern).collect();
    engine.cx.reply.begin_array(matching_libraries.len());
    matching_libraries
        .into_iter()
        .for_each(|library| write_library(&mut engine.cx.reply, library, includes_code));
    Ok(())
}

fn write_library(reply: &mut Reply, library: &Library, includes_code: bool) {
    reply.begin_map(3 + usize::from(includes_code));
    for text in ["library_name", &library.name, "engine", ENGINE_NAME, "functions"] {
        reply.write_bulk(text);
    }
    reply.begin_array(library.functions.len());
    for function in &library.functions {
        reply.begin_map(3);
        for text in ["name", &function.name, "description"] {
            reply.write_bulk(text);
        }
        reply.write_bulk_or_null(function.description.as_ref());
        reply.write_bulk("flags");
        reply.begin_set(function.flags.iter_names().count());
        function.flags.iter_names().for_each(|name| reply.write_status(name));
    }
    if includes_code {
        reply.write_bulk("library_code");
        reply.write_bulk(&library.source);
    }
}

fn stats(engine: &mut Engine, _: Args) -> Result {
    let reply = &mut engine.cx.reply;
    let scripting = &engine.scripting;
    reply.begin_map(2);
    reply.write_bulk("running_script");
    match &scripting.running {
        None => reply.write_null(),
        Some(running) if running.kind == Kind::Scripts => return Err(run::build_busy_error(Kind::Scripts)),
        Some(running) => {
            reply.begin_map(3);
            reply.write_bulk("name");
            reply.write_bulk(&running.name);
            reply.write_bulk("command");
            reply.write_bulk_array(running.request.as_args().iter());
            reply.write_bulk("duration_ms");
            reply.write_count(running.elapsed_ms as usize);
        }
    }
    reply.write_bulk("engines");
    reply.begin_map(1);
    reply.write_bulk(ENGINE_NAME);
    reply.begin_map(2);
    reply.write_bulk("libraries_count");
    reply.write_count(scripting.libraries.library_count());
    reply.write_bulk("functions_count");
    reply.write_count(scripting.libraries.function_count());
    Ok(())
}
