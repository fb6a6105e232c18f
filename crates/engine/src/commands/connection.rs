//! Authentication, and commands on the state of the calling connection.

use kvd_resp::{Args, Protocol, parse_i64};

use super::client::{define_connection_command, parse_printable_name};
use super::databases::parse_database_index;
use crate::acl::{AuthenticationOutcome, DEFAULT_USER, WRONG_PASSWORD_ERROR};
use crate::dispatch::command::EngineHandler;
use crate::parse::{to_keyword, truncate_for_error};
use crate::session::clients::ReplyMode;
use crate::{Command, Context, Engine, EngineMode, Error, KVD_VERSION, REDIS_VERSION, Result, Role, err};

/// Declares a command that is allowed in every state of the connection and the server.
const fn define_unrestricted_command(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    define_connection_command(name, arity, handler).fast().no_auth().allow_busy().sentinel()
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::engine("ping", -1, ping).preserves_admission().fast().allow_subscribed().sentinel().doc("[message]", "Checks that the server responds."),
    Command::data("echo", 2, echo).fast().allow_loading_and_stale().doc("message", "Returns its argument."),
    Command::engine("select", 2, select).preserves_admission().fast().allow_loading_and_stale().doc("index", "Switches to another database."),
    define_unrestricted_command("auth", -2, auth).secret_args(|args| (1..args.len()).collect()).doc("[username] password", "Authenticates the connection."),
    define_unrestricted_command("hello", -1, hello).secret_args(find_hello_secret_positions)
        .doc("[protover [AUTH username password] [SETNAME clientname]]", "Selects the protocol version, and describes the server."),
    define_unrestricted_command("quit", -1, quit).no_queue().allow_subscribed().doc("", "Closes the connection."),
    define_unrestricted_command("reset", 1, reset).no_queue().allow_subscribed().doc("", "Resets the connection's state."),
];

fn ping(engine: &mut Engine, args: Args) -> Result {
    match args.get(1) {
        _ if args.len() > 2 => return Err(Error::wrong_arity("ping")),
        message
            if !engine.cx.reply.is_resp3()
                && engine.client().is_subscribed()
                && !engine.cx.is_in_script() =>
        {
            engine.cx.reply.write_bulk_array([b"pong", message.unwrap_or_default()]);
        }
        Some(message) => engine.cx.reply.write_bulk(message),
        None => engine.cx.reply.write_raw(b"+PONG\r\n"),
    }
    Ok(())
}

fn echo(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_bulk(&args[1]);
    Ok(())
}

fn select(engine: &mut Engine, args: Args) -> Result {
    engine.cx.db.index = parse_database_index(&engine.cx, &args[1], "SELECT")?;
    if !engine.cx.is_in_script() {
        engine.client_mut().db = engine.cx.db.index;
    }
    engine.cx.reply.write_ok();
    Ok(())
}

/// Returns false if a module has blocked the client.
fn authenticate(engine: &mut Engine, request: Args, user_name: &[u8], password: &[u8]) -> Result<bool> {
    let outcome = engine
        .modules
        .authenticator
        .map(|modules| modules.authenticate(engine, request, user_name, password));
    let (module_name, result) = match outcome {
        Some(AuthenticationOutcome::Blocked) => return Ok(false),
        Some(AuthenticationOutcome::Accepted(name)) => (Some(name), Ok(())),
        Some(AuthenticationOutcome::Denied(name, error)) => {
            (Some(name), Err(error.unwrap_or(WRONG_PASSWORD_ERROR)))
        }
        Some(AuthenticationOutcome::NotHandled) | None => {
            let client = &mut engine.sessions.clients[engine.cx.client_id()];
            (
                None,
                engine.acl.authenticate(&engine.cx, &engine.table, client, &request[0], user_name, password),
            )
        }
    };
    if engine.has_event_subscribers() {
        let (client_number, user_name) = (engine.client().number, user_name.into());
        let is_granted = result.is_ok();
        engine.emit_event(crate::ServerEvent::Authentication {
            client_number,
            user_name,
            module_name,
            is_granted,
        });
    }
    result.map(|()| true)
}

impl Engine {
    /// Runs the AUTH or HELLO `request` again, for the running client, which a module has blocked. Returns whether the
    /// reply is an error.
    pub fn resume_login(&mut self, request: Args) -> bool {
        let is_hello =
            self.table.find(request).is_some_and(|id| self.table.entry(id).command.name == "hello");
        let result = if is_hello { hello(self, request) } else { auth(self, request) };
        if let Err(error) = &result {
            self.cx.reply.write_error(error.text());
            self.stats.count_error(error);
        }
        result.is_err()
    }
}

fn auth(engine: &mut Engine, args: Args) -> Result {
    let is_complete = match args.len() {
        2 if engine.acl.users.default_user().accepts_any_password() => Err(Error::new(
            "ERR AUTH <password> called without any password configured for the default user. \
             Are you sure your configuration is correct?",
        )),
        2 => authenticate(engine, args, DEFAULT_USER, &args[1]),
        3 => authenticate(engine, args, &args[1], &args[2]),
        _ => Err(Error::SYNTAX),
    }?;
    if is_complete {
        engine.cx.reply.write_ok();
    }
    Ok(())
}

/// All arguments after AUTH are secret, except a trailing SETNAME and its value.
fn find_hello_secret_positions(args: Args) -> Vec<usize> {
    let Some(auth_index) = args.iter().position(|arg| arg.eq_ignore_ascii_case(b"auth")) else {
        return Vec::new();
    };
    let ends_with_setname =
        args.len() >= auth_index + 5 && args[args.len() - 2].eq_ignore_ascii_case(b"setname");
    (auth_index + 1..args.len() - if ends_with_setname { 2 } else { 0 }).collect()
}

fn set_protocol(engine: &mut Engine, protocol: Protocol) {
    engine.cx.reply.protocol = protocol;
    engine.client_mut().outbox.protocol = protocol;
}

fn hello(engine: &mut Engine, args: Args) -> Result {
    let protocol = match args.get(1).map(parse_i64) {
        None => engine.cx.reply.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err(Error::new("NOPROTO unsupported protocol version")),
        Some(None) => return Err(Error::new("ERR Protocol version is not an integer or out of range")),
    };
    let mut options = args.skip(2);
    let mut credentials = None;
    let mut name = None;
    while let Some(option) = options.pop_front() {
        match &*to_keyword(option) {
            b"auth" if options.len() >= 2 => credentials = options.pop_front().zip(options.pop_front()),
            b"setname" if !options.is_empty() => {
                name =
                    options.pop_front().map(|name| parse_printable_name(name, "Client names")).transpose()?
            }
            // Do not echo the option: it may be part of an unquoted password.
            _ if credentials.is_some() => {
                return Err(Error::new("ERR Syntax error in HELLO option after AUTH"));
            }
            _ => return Err(err!("Syntax error in HELLO option '{}'", truncate_for_error(option))),
        }
    }
    if let Some((user, password)) = credentials
        && !authenticate(engine, args, user, password)?
    {
        return Ok(());
    }
    if !engine.acl.is_authenticated(engine.client()) {
        return Err(Error::new(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> AUTH \
             <user> <pass> option can be used to authenticate the client and select the RESP protocol version at the same time",
        ));
    }
    if let Some(name) = name {
        engine.client_mut().name = name;
    }
    set_protocol(engine, protocol);
    write_hello_reply(engine);
    Ok(())
}

fn write_hello_reply(engine: &mut Engine) {
    let is_server = engine.table.mode == EngineMode::Server;
    let client_id = engine.client().number;
    let mode = engine.get_mode_name();
    let zone = &engine.cx.settings.availability_zone;
    let reply = &mut engine.cx.reply;
    reply.begin_map(8 + usize::from(is_server) + usize::from(!zone.is_empty()));
    ["server", "redis", "version", REDIS_VERSION, "proto"]
        .into_iter()
        .for_each(|text| reply.write_bulk(text));
    reply.write_int(if reply.is_resp3() { 3 } else { 2 });
    reply.write_bulk("id");
    reply.write_int(client_id as i64);
    ["mode", mode].into_iter().for_each(|text| reply.write_bulk(text));
    if is_server {
        // As in ROLE, a server that is waiting for its protected group reports itself as a replica.
        let is_master = engine.admission.role() == Role::Master
            && engine.admission.mode() != crate::AdmissionMode::Reject;
        reply.write_bulk("role");
        reply.write_bulk(if is_master { "master" } else { "replica" });
    }
    reply.write_bulk("modules");
    crate::modules::write_module_list(reply, &engine.modules.loaded, false);
    if !zone.is_empty() {
        reply.write_bulk("availability_zone");
        reply.write_bulk(zone);
    }
    ["server_name", "kvd", "kvd_version", KVD_VERSION].into_iter().for_each(|text| reply.write_bulk(text));
}

fn quit(engine: &mut Engine, _: Args) -> Result {
    engine.cx.close_after_reply();
    engine.cx.reply.write_ok();
    Ok(())
}

fn reset(engine: &mut Engine, _: Args) -> Result {
    let id = engine.cx.client_id();
    engine.sessions.reset_session(&mut engine.cx.db, id);
    set_protocol(engine, Protocol::Resp2);
    engine.cx.db.index = 0;
    let client = &mut engine.sessions.clients[engine.cx.client_id()];
    client.db = 0;
    client.reply_mode = ReplyMode::On;
    engine.acl.reset_authentication(client);
    client.is_no_evict = false;
    client.is_no_touch = false;
    client.reads_from_replicas = false;
    client.name = String::new();
    engine.cx.reply.write_status("RESET");
    Ok(())
}
