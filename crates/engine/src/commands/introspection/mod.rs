//! COMMAND and HELP, which read the command table.

mod key_search;
mod syntax;
mod tips;

use kvd_resp::{Args, Reply};

use self::key_search::{KeySearch, list_key_searches, write_key_search};
use crate::acl::iter_categories;
use crate::dispatch::command::EngineHandler;
use crate::dispatch::table::{CommandEntry, CommandId};
use crate::{Command, CommandTable, Engine, Error, Glob, Result};

const fn define_introspection_command(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    Command::engine(name, arity, handler).allow_loading_and_stale()
}

/// Every container gets this subcommand.
pub const HELP: Command = define_introspection_command("help", 2, help).doc("", "Shows this text.");

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[define_introspection_command("command", -1, info).sentinel().doc("", "Describes all commands.").subcommands(&[
    define_introspection_command("count", 2, count).doc("", "Counts the commands."),
    define_introspection_command("info", -2, info).doc("[command-name [command-name ...]]", "Returns the arity, flags and keys of commands."),
    define_introspection_command("docs", -2, docs).doc("[command-name [command-name ...]]", "Returns the summary and arguments of commands."),
    define_introspection_command("list", -2, list).doc("[FILTERBY <MODULE module-name | ACLCAT category | PATTERN pattern>]", "Lists the names of commands."),
    define_introspection_command("getkeys", -3, |engine, args| getkeys(engine, args, false)).secret_args(list_inner_argument_positions)
        .doc("command [arg [arg ...]]", "Returns the keys of a request."),
    define_introspection_command("getkeysandflags", -3, |engine, args| getkeys(engine, args, true)).secret_args(list_inner_argument_positions)
        .doc("command [arg [arg ...]]", "Returns the keys of a request and their access flags."),
])];

/// Marks all arguments of the inspected request as secret: it may be a MIGRATE with a password.
fn list_inner_argument_positions(args: Args) -> Vec<usize> {
    (3..args.len()).collect()
}

fn help(engine: &mut Engine, args: Args) -> Result {
    let container = engine.table.entry(engine.table.find_by_name(&args[0]).ok_or(Error::SYNTAX)?);
    engine.cx.reply.begin_array(1 + 2 * container.subcommands.len());
    engine.cx.reply.write_status(format!(
        "{} <subcommand> [<arg> ...]. Subcommands are:",
        container.full_name.to_uppercase()
    ));
    for Command { name, syntax, summary, .. } in
        container.subcommands.iter().map(|&id| engine.table.entry(id).command)
    {
        engine.cx.reply.write_status(format!("{} {syntax}", name.to_uppercase()).trim_end());
        engine.cx.reply.write_status(format!("    {summary}"));
    }
    Ok(())
}

fn count(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_count(engine.table.iter_top_level().count());
    Ok(())
}

/// Returns the commands that the request names, or all top-level commands if it names none.
fn find_requested_commands(table: &CommandTable, args: Args) -> Vec<Option<CommandId>> {
    match args.skip(2) {
        names if names.is_empty() => table.iter_top_level().map(Some).collect(),
        names => names.iter().map(|name| table.find_by_full_name(name)).collect(),
    }
}

fn write_status_set(reply: &mut Reply, names: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let names = Vec::from_iter(names);
    reply.begin_set(names.len());
    names.into_iter().for_each(|name| reply.write_status(name));
}

fn info(engine: &mut Engine, args: Args) -> Result {
    let ids = find_requested_commands(&engine.table, args);
    engine.cx.reply.begin_array(ids.len());
    for id in ids {
        match id {
            _ if engine.cx.reply.is_truncated() => break,
            Some(id) => write_info(&mut engine.cx.reply, &engine.table, id),
            None => engine.cx.reply.write_null(),
        }
    }
    Ok(())
}

fn write_info(reply: &mut Reply, table: &CommandTable, id: CommandId) {
    let command_entry = table.entry(id);
    let categories = Vec::from_iter(iter_categories(table, command_entry).map(|name| format!("@{name}")));
    reply.begin_array(10);
    match command_entry.command.get_module_command() {
        Some(command) => command.write_info(reply, &categories),
        None => write_builtin_info(reply, command_entry, &categories),
    }
    reply.begin_set(command_entry.subcommands.len());
    command_entry.subcommands.iter().for_each(|&id| write_info(reply, table, id));
}

fn write_builtin_info(reply: &mut Reply, command_entry: &CommandEntry, categories: &[String]) {
    let specs = list_key_searches(command_entry);
    let ranges = specs.iter().filter_map(|(search, _)| match *search {
        KeySearch::Range { first_index, last_index, step } => Some([first_index, last_index, step]),
        _ => None,
    });
    let has_movable_keys = ranges.clone().count() < specs.len();
    reply.write_bulk(&command_entry.full_name);
    reply.write_int(command_entry.command.arity as i64);
    write_status_set(
        reply,
        command_entry.command.flags.iter_names().chain(has_movable_keys.then_some("movablekeys")),
    );
    let key_range = ranges.reduce(|[first, ..], [_, last, step]| [first, last, step]);
    key_range.unwrap_or_default().into_iter().for_each(|number| reply.write_int(number));
    write_status_set(reply, categories);
    let tips = tips::list_tips(&command_entry.full_name);
    reply.begin_set(tips.len());
    tips.into_iter().for_each(|tip| reply.write_bulk(tip));
    reply.begin_set(specs.len());
    for (search, access) in specs {
        reply.begin_map(3);
        reply.write_bulk("flags");
        write_status_set(reply, access.0);
        write_key_search(reply, search);
    }
}

fn docs(engine: &mut Engine, args: Args) -> Result {
    write_docs(
        &mut engine.cx.reply,
        &engine.table,
        &Vec::from_iter(find_requested_commands(&engine.table, args).into_iter().flatten()),
    );
    Ok(())
}

fn write_docs(reply: &mut Reply, table: &CommandTable, ids: &[CommandId]) {
    reply.begin_map(ids.len());
    for command_entry in ids.iter().map(|&id| table.entry(id)) {
        if reply.is_truncated() {
            return;
        }
        reply.write_bulk(&command_entry.full_name);
        let header = reply.defer_header();
        let field_count = match command_entry.command.get_module_command() {
            Some(command) => command.write_docs(reply),
            None => write_builtin_docs(reply, command_entry),
        };
        reply.finish_header(
            header,
            field_count + usize::from(!command_entry.subcommands.is_empty()),
            Reply::begin_map,
        );
        if !command_entry.subcommands.is_empty() {
            reply.write_bulk("subcommands");
            write_docs(reply, table, &command_entry.subcommands);
        }
    }
}

/// Returns the number of map entries that it has written.
fn write_builtin_docs(reply: &mut Reply, command_entry: &CommandEntry) -> usize {
    let arguments = syntax::parse(command_entry.command.syntax);
    ["summary", command_entry.command.summary, "group", command_entry.group]
        .into_iter()
        .for_each(|text| reply.write_bulk(text));
    if !arguments.is_empty() {
        reply.write_bulk("arguments");
        syntax::write_arguments(reply, &arguments);
    }
    2 + usize::from(!arguments.is_empty())
}

fn list(engine: &mut Engine, args: Args) -> Result {
    let table = &*engine.table;
    let filter_args: Vec<_> = args.skip(2).iter().take(4).map(<[u8]>::to_ascii_lowercase).collect();
    let filter: Box<dyn Fn(&CommandEntry) -> bool> = match &filter_args[..] {
        [] => Box::new(|_| true),
        [filter_by, kind, value] if filter_by == b"filterby" => match &kind[..] {
            b"module" => Box::new(move |command_entry| {
                let command = command_entry.command.get_module_command();
                command
                    .is_some_and(|command| command.get_module_name().as_bytes().eq_ignore_ascii_case(value))
            }),
            b"aclcat" => Box::new(move |command_entry| {
                iter_categories(table, command_entry).any(|name| name.as_bytes() == value)
            }),
            b"pattern" => {
                let pattern = Glob::new(value);
                Box::new(move |command_entry| {
                    pattern.matches(command_entry.full_name.to_ascii_lowercase().as_bytes())
                })
            }
            _ => return Err(Error::SYNTAX),
        },
        _ => return Err(Error::SYNTAX),
    };
    let names: Vec<_> = engine
        .table
        .iter_listed()
        .filter(|command_entry| filter(command_entry))
        .map(|command_entry| &command_entry.full_name)
        .collect();
    engine.cx.reply.write_bulk_array(names);
    Ok(())
}

fn getkeys(engine: &mut Engine, args: Args, with_flags: bool) -> Result {
    let request = args.skip(2);
    let command_entry = engine
        .table
        .entry(engine.table.find_exposed(request).ok_or(Error::new("ERR Invalid command specified"))?);
    // A command that is valid without arguments, such as EXEC, has no keys then.
    if command_entry.command.keys[0].is_none()
        || (request.len() == 1 && command_entry.command.accepts_arg_count(1))
    {
        return Err(Error::new("ERR The command has no key arguments"));
    } else if !command_entry.command.accepts_arg_count(request.len()) {
        return Err(Error::new("ERR Invalid number of arguments specified for command"));
    }
    let keys = command_entry
        .command
        .find_key_indexes(request)
        .filter(|keys| !keys.is_empty() || command_entry.group == "scripting");
    let keys = keys.ok_or(Error::new("ERR Invalid arguments specified for command"))?;
    engine.cx.reply.begin_array(keys.len());
    for (position, access) in keys {
        if with_flags {
            engine.cx.reply.begin_array(2);
        }
        engine.cx.reply.write_bulk(&request[position]);
        if with_flags {
            write_status_set(&mut engine.cx.reply, access.0);
        }
    }
    Ok(())
}
