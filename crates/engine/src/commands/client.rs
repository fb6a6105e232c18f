//! CLIENT: naming, listing, closing and pausing connections.

use kvd_resp::{Args, parse_i64};

use super::client_filter::ClientFilter;
use crate::dispatch::command::EngineHandler;
use crate::parse::{self, to_keyword, truncate_for_error};
use crate::session::blocking::WaitState;
use crate::session::clients::ReplyMode;
use crate::{Client, Command, Engine, Error, Result, err};

/// Declares a command that acts on the connection or the server, and not on the data.
pub const fn define_connection_command(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    Command::engine(name, arity, handler).no_script().allow_loading_and_stale()
}

/// Expands to `$prefix` and the syntax of a [`ClientFilter`].
macro_rules! filter_syntax {
    ($prefix:literal) => {
        concat!($prefix, "[ID client-id [client-id ...]] [TYPE <NORMAL | MASTER | PRIMARY | REPLICA | SLAVE | PUBSUB>] [USER username] [ADDR ip:port] [LADDR ip:port] \
         [SKIPME <YES | NO>] [MAXAGE seconds] [IDLE seconds] [NAME name] [FLAGS flags] [LIB-NAME libname] [LIB-VER libver] [DB index] [CAPA capa] [IP ip] \
         [NOT-ID client-id [client-id ...]] [NOT-TYPE <NORMAL | MASTER | PRIMARY | REPLICA | SLAVE | PUBSUB>] [NOT-USER username] [NOT-ADDR ip:port] [NOT-LADDR ip:port] \
         [NOT-NAME name] [NOT-FLAGS flags] [NOT-LIB-NAME libname] [NOT-LIB-VER libver] [NOT-DB index] [NOT-CAPA capa] [NOT-IP ip]")
    };
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("client", &[
    define_connection_command("id", 2, id).batch_timed().doc("", "Returns this connection's ID."),
    define_connection_command("getname", 2, getname).batch_timed().doc("", "Returns this connection's name."),
    define_connection_command("setname", 3, setname).batch_timed().doc("connection-name", "Sets this connection's name."),
    define_connection_command("setinfo", 4, setinfo).batch_timed().doc("<LIB-NAME libname | LIB-VER libver>", "Sets the name or version of the client library."),
    define_connection_command("info", 2, info).doc("", "Describes this connection."),
    define_connection_command("capa", -3, capa).allow_busy().doc("capability [capability ...]", "Declares what the client library supports."),
    define_connection_command("list", -2, list).admin().doc(filter_syntax!(""), "Describes the connections that match all filters."),
    define_connection_command("kill", -3, kill).admin().doc(filter_syntax!("[ip:port] "), "Closes the connections that match all filters."),
    define_connection_command("reply", 3, reply).doc("<ON | OFF | SKIP>", "Turns replies on or off."),
    define_connection_command("no-evict", 3, |engine, args| set_client_flag(engine, args, |client| &mut client.is_no_evict)).admin()
        .doc("<ON | OFF>", "Exempts this connection from maxmemory-clients."),
    define_connection_command("no-touch", 3, |engine, args| set_client_flag(engine, args, |client| &mut client.is_no_touch))
        .doc("<ON | OFF>", "Stops this connection's commands from updating LRU and LFU data."),
    define_connection_command("import-source", 3, import_source).admin()
        .doc("<ON | OFF>", "Declares that this connection replays another server's writes, and suspends expiry."),
    define_connection_command("pause", -3, pause).admin().doc("timeout [WRITE | ALL]", "Pauses clients' commands for a time in milliseconds."),
    define_connection_command("unpause", 2, unpause).admin().doc("", "Resumes command processing after CLIENT PAUSE."),
    define_connection_command("unblock", -3, unblock).admin().doc("client-id [TIMEOUT | ERROR]", "Unblocks a connection that is in a blocking command."),
]).sentinel().doc("", "Manages connections.")];

/// Accepts only printable ASCII without spaces, so that a name cannot inject fields or lines into CLIENT
/// LIST.
pub fn parse_printable_name(name: &[u8], description: &str) -> Result<String> {
    let text = str::from_utf8(name).ok().filter(|_| name.iter().all(u8::is_ascii_graphic));
    text.map(String::from)
        .ok_or_else(|| err!("{description} cannot contain spaces, newlines or special characters."))
}

fn id(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_int(engine.client().number as i64);
    Ok(())
}

fn getname(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_bulk_or_null(
        Some(&engine.sessions.clients[engine.cx.client_id()].name).filter(|name| !name.is_empty()),
    );
    Ok(())
}

fn setname(engine: &mut Engine, args: Args) -> Result {
    engine.client_mut().name = parse_printable_name(&args[2], "Client names")?;
    engine.cx.reply.write_ok();
    Ok(())
}

fn setinfo(engine: &mut Engine, args: Args) -> Result {
    let option = truncate_for_error(&args[2]);
    let client = engine.client_mut();
    let field = match &*to_keyword(&args[2]) {
        b"lib-name" => &mut client.library_name,
        b"lib-ver" => &mut client.library_version,
        _ => return Err(err!("Unrecognized option '{option}'")),
    };
    *field = parse_printable_name(&args[3], &option)?;
    engine.cx.reply.write_ok();
    Ok(())
}

fn info(engine: &mut Engine, _: Args) -> Result {
    let mut text = String::new();
    engine.client().write_info(&engine.table, engine.cx.db.now, &mut text);
    engine.cx.reply.write_text(text);
    Ok(())
}

/// Unknown capabilities are ignored, so that a client can declare them to any version.
fn capa(engine: &mut Engine, args: Args) -> Result {
    engine.client_mut().supports_redirect |=
        args.skip(2).iter().any(|name| name.eq_ignore_ascii_case(b"redirect"));
    engine.cx.reply.write_ok();
    Ok(())
}

fn list(engine: &mut Engine, args: Args) -> Result {
    let clients = &engine.sessions.clients;
    let starts_with_ids = args.len() > 3 && args[2].eq_ignore_ascii_case(b"id");
    let client_numbers: Option<Vec<i64>> =
        starts_with_ids.then(|| args.skip(3).iter().map(parse_i64).collect()).flatten();
    let selected_clients: Vec<&Client> = match client_numbers {
        // As in Redis, a plain list of IDs determines the order, and may have any integers.
        Some(numbers) => numbers
            .into_iter()
            .filter_map(|number| clients.find_by_number(number as u64))
            .map(|id| &clients[id])
            .collect(),
        None => {
            let filter = ClientFilter::parse(engine, args.skip(2), false).map_err(|error| {
                let has_invalid_id =
                    starts_with_ids && (error == Error::SYNTAX || parse_i64(&args[3]).is_none());
                if has_invalid_id { Error::new("ERR Invalid client ID") } else { error }
            })?;
            clients.iter().map(|(_, client)| client).filter(|client| filter.matches(client)).collect()
        }
    };
    let mut text = String::new();
    for client in selected_clients {
        // A request may repeat a client ID any number of times, so stop at the reply's size limit.
        if text.len() <= engine.cx.reply.max_len {
            client.write_info(&engine.table, engine.cx.db.now, &mut text);
        }
    }
    engine.cx.reply.write_text(text);
    Ok(())
}

fn kill(engine: &mut Engine, args: Args) -> Result {
    if args.len() == 3 {
        return match engine.sessions().close_clients(|client| client.peer.address.as_bytes() == &args[2]) {
            0 => Err(Error::new("ERR No such client")),
            _ => Ok(engine.cx.reply.write_ok()),
        };
    }
    let filter = ClientFilter::parse(engine, args.skip(2), true)?;
    let closed_count = engine.sessions().close_clients(|client| filter.matches(client));
    engine.cx.reply.write_count(closed_count);
    Ok(())
}

fn reply(engine: &mut Engine, args: Args) -> Result {
    let mode = &mut engine.client_mut().reply_mode;
    *mode = match &*to_keyword(&args[2]) {
        b"on" => ReplyMode::On,
        b"skip" if *mode != ReplyMode::Off => ReplyMode::Skip(2),
        b"off" | b"skip" => ReplyMode::Off,
        _ => return Err(Error::SYNTAX),
    };
    engine.cx.reply.write_ok();
    Ok(())
}

pub fn parse_on_off(arg: &[u8]) -> Result<bool> {
    match &*to_keyword(arg) {
        b"on" => Ok(true),
        b"off" => Ok(false),
        _ => Err(Error::SYNTAX),
    }
}

fn set_client_flag(engine: &mut Engine, args: Args, select_flag: fn(&mut Client) -> &mut bool) -> Result {
    *select_flag(engine.client_mut()) = parse_on_off(&args[2])?;
    engine.cx.reply.write_ok();
    Ok(())
}

/// A key may pass its deadline here before a delayed command that extends it arrives.
fn import_source(engine: &mut Engine, args: Args) -> Result {
    engine.sessions.set_import_source(engine.cx.client_id(), parse_on_off(&args[2])?);
    engine.cx.reply.write_ok();
    Ok(())
}

fn pause(engine: &mut Engine, args: Args) -> Result {
    let is_write_only = match (args.get(3).map(to_keyword).as_deref(), args.len()) {
        (None | Some(b"all"), ..=4) => false,
        (Some(b"write"), 4) => true,
        (_, 4) => return Err(Error::new("ERR CLIENT PAUSE mode must be WRITE or ALL")),
        _ => return Err(Error::subcommand_syntax(args)),
    };
    let deadline = parse::parse_timeout_millis(&args[2], engine.cx.db.now)?.unwrap_or(engine.cx.db.now);
    engine.admission.pause_clients(deadline, is_write_only, engine.cx.db.now);
    engine.cx.reply.write_ok();
    Ok(())
}

fn unpause(engine: &mut Engine, _: Args) -> Result {
    engine.admission.clear_client_pause();
    engine.sessions().resume_paused_clients();
    engine.cx.reply.write_ok();
    Ok(())
}

fn unblock(engine: &mut Engine, args: Args) -> Result {
    let error = match (args.get(3).map(to_keyword).as_deref(), args.len()) {
        (None | Some(b"timeout"), ..=4) => None,
        (Some(b"error"), 4) => Some(Error::new("UNBLOCKED client unblocked via CLIENT UNBLOCK")),
        (_, 4) => return Err(Error::new("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
        _ => return Err(Error::subcommand_syntax(args)),
    };
    let id = engine.sessions.clients.find_by_number(parse::parse_int(&args[2])? as u64);
    if let Some(is_unblocked) = id.and_then(|id| engine.interrupt_module_wait(id, error.as_ref())) {
        return Ok(engine.cx.reply.write_flag(is_unblocked));
    }
    let blocked_id =
        id.filter(|&id| matches!(engine.sessions.clients[id].wait_state, Some(WaitState::Keys(_))));
    blocked_id.into_iter().for_each(|id| engine.sessions().unblock_client(id, error.clone()));
    let is_unblocked_by_host =
        id.and_then(|id| engine.sessions.clients[id].unblock.take()).is_some_and(|unblock| unblock(error));
    engine.cx.reply.write_flag(blocked_id.is_some() || is_unblocked_by_host);
    Ok(())
}
