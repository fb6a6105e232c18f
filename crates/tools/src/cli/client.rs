//! Sends the user's commands, prints the replies, and tracks the connection state to restore on a reconnect.

use std::time::Duration;

use kvd_config::Endpoint;
use kvd_resp::Value;

use super::Options;
use super::format::OutputFormat;
use crate::connect::{Connector, Credentials};
use crate::session::{Address, Session};
use crate::{Error, InputError, NodeError};

/// These commands reply with multi-line text, which quoting would put on one line.
const TEXT_REPLY_COMMANDS: [&str; 8] = [
    "info",
    "lolwut",
    "client list",
    "client info",
    "memory doctor",
    "memory malloc-stats",
    "latency doctor",
    "latency graph",
];
/// After these commands, the server no longer sends one reply per request.
const UNSUPPORTED_COMMANDS: [&str; 4] = ["sync", "psync", "client reply off", "client reply skip"];

const MAX_REDIRECTS: usize = 16;

enum Target {
    Server(Address),
    Master { sentinels: Vec<Endpoint>, group: Option<String> },
}

/// A `MOVED` or `ASK` reply.
struct Redirect {
    address: Endpoint,
    is_ask: bool,
}

impl Redirect {
    /// An empty host stands for that of `sender`.
    fn parse(reply: &Value, sender: &Address) -> Option<Self> {
        let Value::Error(error) = reply else { return None };
        let [code @ ("MOVED" | "ASK"), _, address] = Vec::from_iter(error.split(' '))[..] else {
            return None;
        };
        let (host, port) = address.rsplit_once(':')?;
        let sender_host = sender.to_endpoint().host;
        let host = if host.is_empty() { &sender_host } else { host.trim_matches(['[', ']']) };
        Some(Self { address: Endpoint::parse(host, port)?, is_ask: code == "ASK" })
    }
}

pub(super) struct Client {
    connector: Connector,
    target: Target,
    session: Option<Session>,
    timeout: Duration,
    db: u32,
    is_resp3: bool,
    follows_redirects: bool,
    in_transaction: bool,
    is_watching: bool,
    /// For each command queued in the transaction, the database index if it is a SELECT.
    queued_selects: Vec<Option<u32>>,
    pub format: OutputFormat,
    pub has_error_reply: bool,
}

/// Whether `args` begins with the space-separated words of `command`, ignoring case.
pub(super) fn starts_with(args: &[Vec<u8>], command: &str) -> bool {
    let mut args = args.iter();
    command
        .split(' ')
        .all(|expected| args.next().is_some_and(|arg| arg.eq_ignore_ascii_case(expected.as_bytes())))
}

impl Client {
    pub fn new(options: &Options) -> Result<Self, Error> {
        let target = match (&options.socket, &options.sentinel[..]) {
            (Some(path), _) => Target::Server(Address::Unix(path.clone())),
            (None, []) => {
                Target::Server(Address::Tcp(Endpoint { host: options.host.clone(), port: options.port }))
            }
            (None, sentinels) => Target::Master { sentinels: sentinels.into(), group: options.group.clone() },
        };
        Ok(Client {
            connector: options.connection.build_connector()?,
            target,
            session: None,
            timeout: options.connection.timeout.unwrap_or(Duration::MAX),
            db: options.db,
            is_resp3: options.resp3 || (options.connection.json && !options.resp2),
            follows_redirects: options.cluster,
            in_transaction: false,
            is_watching: false,
            queued_selects: Vec::new(),
            format: options.select_output_format(),
            has_error_reply: false,
        })
    }

    pub fn format_prompt(&self) -> String {
        let Some(session) = &self.session else { return "not connected> ".into() };
        let db = if self.db == 0 { String::new() } else { format!("[{}]", self.db) };
        format!("{}{db}{}> ", session.address, if self.in_transaction { "(TX)" } else { "" })
    }

    /// Returns the session, and connects first if there is none.
    pub async fn get_or_connect(&mut self) -> Result<&mut Session, Error> {
        let session = match self.session.take() {
            Some(session) => session,
            None => self.connect().await?,
        };
        Ok(self.session.insert(session))
    }

    async fn connect(&self) -> Result<Session, Error> {
        let mut session = match &self.target {
            Target::Server(address) => self.connector.connect_to_server(address.clone()).await?,
            Target::Master { sentinels, group } => {
                self.connector.connect_to_master(sentinels, group.as_deref()).await?
            }
        };
        if self.is_resp3 {
            session.call(&["HELLO", "3"]).await?;
        }
        if self.db != 0 {
            session.call(&["SELECT", &self.db.to_string()]).await?;
        }
        Ok(session)
    }

    /// Makes the next command connect to `address`.
    pub fn switch_server(&mut self, address: &Endpoint) {
        self.target = Target::Server(address.into());
        self.disconnect();
    }

    pub fn disconnect(&mut self) {
        self.session = None;
        self.in_transaction = false;
        self.is_watching = false;
        self.queued_selects.clear();
    }

    /// If the server has closed the connection, makes the next command reconnect. Fails if a transaction was
    /// open.
    pub async fn check_connection(&mut self) -> Result<(), Error> {
        let Some(session) = &mut self.session else { return Ok(()) };
        if session.is_closed().await {
            if self.in_transaction || self.is_watching {
                return Err(session.build_error(NodeError::TransactionDiscarded));
            }
            self.disconnect();
        }
        Ok(())
    }

    /// Sends a command and prints its reply. A subscription or MONITOR runs until the future is dropped. No
    /// command is retried, except after a redirect.
    pub async fn execute(&mut self, args: &[Vec<u8>]) -> Result<(), Error> {
        // A transaction cannot continue on another connection.
        let may_redirect = self.follows_redirects && !self.in_transaction && !self.is_watching;
        let mut redirect_count = 0;
        while let Some(redirect) =
            self.execute_once(args, may_redirect && redirect_count < MAX_REDIRECTS).await?
        {
            redirect_count += 1;
            self.switch_server(&redirect.address);
            if redirect.is_ask {
                self.get_or_connect().await?.call(&["ASKING"]).await?;
            }
        }
        Ok(())
    }

    /// If `may_redirect` is true, returns a redirect instead of printing it.
    async fn execute_once(
        &mut self,
        args: &[Vec<u8>],
        may_redirect: bool,
    ) -> Result<Option<Redirect>, Error> {
        let matches_any = |commands: &[&str]| commands.iter().any(|command| starts_with(args, command));
        if args.is_empty() {
            return Ok(None);
        }
        if let Some(command) = UNSUPPORTED_COMMANDS.iter().find(|command| starts_with(args, command)) {
            return Err(InputError::UnsupportedCommand(command).into());
        }
        let is_subscribe = matches_any(&["subscribe", "psubscribe", "ssubscribe"]);
        let is_unsubscribe = matches_any(&["unsubscribe", "punsubscribe", "sunsubscribe"]);
        let format = self.format;
        let timeout = self.timeout;
        let is_queued = self.in_transaction;
        let session = self.get_or_connect().await?;
        session.timeout = timeout;
        session.send(args).await?;
        let reply = loop {
            match session.receive().await {
                Ok(push @ Value::Push(_)) if !is_subscribe && !is_unsubscribe => format.print(&push)?,
                Ok(Value::Bulk(text)) if matches_any(&TEXT_REPLY_COMMANDS) => break Value::Verbatim(text),
                Err(_) if matches_any(&["shutdown"]) && session.is_closed().await => {
                    self.disconnect();
                    return Ok(None);
                }
                reply => break reply?,
            }
        };
        if may_redirect && let Some(redirect) = Redirect::parse(&reply, &session.address) {
            return Ok(Some(redirect));
        }
        format.print(&reply)?;
        let is_error = matches!(reply, Value::Error(_));
        if !is_error && !is_queued {
            if is_subscribe || matches_any(&["monitor"]) {
                session.timeout = Duration::MAX;
                loop {
                    format.print(&session.receive().await?)?;
                }
            }
            // Each channel gets a reply of its own.
            for _ in args.iter().skip(2).filter(|_| is_unsubscribe) {
                format.print(&session.receive().await?)?;
            }
        }
        let is_failure = |value: &Value| matches!(value, Value::Error(_));
        self.has_error_reply |=
            is_error || reply.as_list().is_some_and(|replies| replies.iter().any(is_failure));
        self.update_state(args, &reply);
        Ok(None)
    }

    fn update_state(&mut self, args: &[Vec<u8>], reply: &Value) {
        let is_command = |command| starts_with(args, command);
        let selected_db =
            args.get(1).filter(|_| is_command("select")).and_then(|db| str::from_utf8(db).ok()?.parse().ok());
        if self.in_transaction && (is_command("exec") || is_command("discard")) {
            let results = self.queued_selects.drain(..).zip(reply.as_list().unwrap_or_default());
            let mut selected_dbs =
                results.filter_map(|(db, result)| db.filter(|_| !matches!(result, Value::Error(_))));
            self.db = selected_dbs.next_back().unwrap_or(self.db);
            self.in_transaction = false;
            self.is_watching = false;
        } else if matches!(reply, Value::Error(_)) {
        } else if is_command("reset") {
            self.db = 0;
            self.is_resp3 = false;
            self.in_transaction = false;
            self.is_watching = false;
            self.queued_selects.clear();
            self.connector.credentials = Credentials::default();
        } else if is_command("quit") {
            self.disconnect();
        } else if self.in_transaction {
            self.queued_selects.push(selected_db);
        } else if is_command("multi") {
            self.in_transaction = true;
        } else if is_command("watch") || is_command("unwatch") {
            self.is_watching = is_command("watch");
        } else if is_command("auth") {
            self.store_credentials(&args[1..]);
        } else if is_command("hello") {
            self.is_resp3 = matches!(reply, Value::Map(_));
            let auth_option = args.windows(3).find(|option| starts_with(option, "auth"));
            auth_option.into_iter().for_each(|option| self.store_credentials(&option[1..]));
        } else if let Some(db) = selected_db {
            self.db = db;
        }
    }

    fn store_credentials(&mut self, args: &[Vec<u8>]) {
        if let [user @ .., password] = args {
            self.connector.credentials = Credentials { user: user.concat(), password: password.clone() };
        }
    }
}
