//! MIGRATE. It holds the engine lock until the target has replied, so no client sees a key on both servers or
//! on neither. In a cluster, it hands over the whole slot if that is migrating to the target.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::iter::once;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_engine::parse::{self, to_keyword};
use kvd_engine::{Command, DaemonCommand, Engine, Error, KeyAccess, KeyspaceEvent, Result, err};
use kvd_net::{BlockingSocket, Dialer};
use kvd_resp::{Args, Value, encode_request, parse_i64};
use kvd_slots::compute_slot;
use kvd_storage::rdb::payload;
use parking_lot::Mutex;

use crate::Server;
use crate::cluster::OpenSlotMigration;

const KEY_INDEX: usize = 3;
const FIRST_OPTION_INDEX: usize = 6;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 64;

/// Requests are sent until either limit is reached, and their replies are read before more follow.
const BATCH_KEYS: usize = 1024;
const BATCH_BYTES: usize = 1024 * 1024;

/// The replies that MIGRATE asks for are one short line each.
const MAX_REPLY_BYTES: usize = 64 * 1024;

pub const COMMANDS: &[DaemonCommand<Server>] = &[Command::daemon("migrate", -6, migrate).writes().long_running()
    .dangerous()
    .dynamic_keys(find_key_positions, KeyAccess::POP)
    .secret_args(find_secret_positions)
    .doc(
        "host port key db timeout [COPY] [REPLACE] [AUTH password] [AUTH2 username password] [KEYS key [key ...]]",
        "Moves keys to another server.",
    )];

/// Yields the position and the arguments of each option. It does not stop at a syntax error.
fn iter_options(args: Args<'_>) -> impl Iterator<Item = (usize, Args<'_>)> {
    let mut next_index = FIRST_OPTION_INDEX;
    std::iter::from_fn(move || {
        let len = match &*to_keyword(args.get(next_index)?) {
            b"auth" => 1,
            b"auth2" => 2,
            b"keys" => args.len(),
            _ => 0,
        };
        let position = next_index;
        next_index = args.len().min(position + 1 + len);
        Some((position, args.slice(position + 1..next_index)))
    })
}

fn find_option_arguments(args: Args, names: &[&[u8]]) -> Vec<usize> {
    let matching_options =
        iter_options(args).filter(|(position, _)| names.contains(&&*to_keyword(&args[*position])));
    matching_options.flat_map(|(position, option_args)| position + 1..=position + option_args.len()).collect()
}

fn find_key_positions(args: Args) -> Vec<usize> {
    Some(find_option_arguments(args, &[b"keys"]))
        .filter(|positions| !positions.is_empty())
        .unwrap_or(vec![KEY_INDEX])
}

fn find_secret_positions(args: Args) -> Vec<usize> {
    find_option_arguments(args, &[b"auth", b"auth2"])
}

struct MigrateRequest<'a> {
    keys: Args<'a>,
    db: i64,
    timeout: Duration,
    keeps_source: bool,
    replaces_target: bool,
    /// The arguments of AUTH.
    credentials: Option<Args<'a>>,
}

impl<'a> MigrateRequest<'a> {
    fn parse(args: Args<'a>) -> Result<Self> {
        let mut keys = args.slice(KEY_INDEX..KEY_INDEX + 1);
        let mut keeps_source = false;
        let mut replaces_target = false;
        let mut credentials = None;
        for (position, option_args) in iter_options(args) {
            match (&*to_keyword(&args[position]), option_args.len()) {
                (b"copy", _) => keeps_source = true,
                (b"replace", _) => replaces_target = true,
                (b"auth", 1) | (b"auth2", 2) => credentials = Some(option_args),
                (b"keys", _) if args[KEY_INDEX].is_empty() => keys = option_args,
                (b"keys", _) => {
                    return Err(err!(
                        "When using MIGRATE KEYS option, the key argument must be set to the empty string"
                    ));
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        let millis = parse::parse_int(&args[5])?;
        let db = parse::parse_int(&args[4])?;
        let timeout = if millis > 0 { Duration::from_millis(millis as u64) } else { DEFAULT_TIMEOUT };
        Ok(Self { keys, db, timeout, keeps_source, replaces_target, credentials })
    }
}

fn migrate(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let request = MigrateRequest::parse(args)?;
    // The keys of a slot that has moved to the target may still be here, but are hidden.
    let is_visible =
        |engine: &Engine, key| server.cluster.is_none() || engine.count_keys_in_slot(compute_slot(key)) > 0;
    let existing_keys: Vec<&[u8]> = request
        .keys
        .iter()
        .filter(|key| is_visible(engine, key) && engine.db_mut().lookup(key).is_some())
        .collect();
    if existing_keys.is_empty() {
        engine.reply().write_status("NOKEY");
        return Ok(());
    }
    let slot_migration = OpenSlotMigration::find(server, existing_keys[0]).filter(|_| !request.keeps_source);
    if let Some(migration) =
        slot_migration.as_ref().filter(|migration| migration.has_address(&args[1], &args[2]))
    {
        return migration.run(server, engine);
    }
    engine.platform().scheduler.enter_blocking_section();
    let target = (args[1].to_vec(), args[2].to_vec());
    let mut connection = server
        .migrations
        .check_out(&server.daemon.create_migration_dialer(), &target, request.timeout)
        .or(Err(WRITE_FAILED))?;
    if let Some(migration) = slot_migration
        && connection.is_cluster_node(&request, migration.target.id.as_str())?
    {
        server.migrations.check_in(target, connection);
        return migration.run(server, engine);
    }
    let mut migrated_keys = Vec::new();
    let result = connection.transfer_keys(engine, &request, &existing_keys, &mut migrated_keys);
    if result.is_ok() {
        server.migrations.check_in(target, connection);
    }
    // Even after a failure, the keys that the target has confirmed are deleted here.
    migrated_keys.retain(|key| !request.keeps_source && engine.db_mut().remove(key, KeyspaceEvent::DEL));
    if !migrated_keys.is_empty() {
        engine.db_mut().replicate(once(&b"DEL"[..]).chain(migrated_keys));
    }
    match result? {
        Some(error_reply) => return Err(err!("Target instance replied with error: {error_reply}")),
        None => engine.reply().write_ok(),
    }
    Ok(())
}

const WRITE_FAILED: Error = Error::new("IOERR error or timeout writing to target instance");
const READ_FAILED: Error = Error::new("IOERR error or timeout reading to target instance");

/// A host and a port, as the client gave them.
type Target = (Vec<u8>, Vec<u8>);

/// Connections kept for the next MIGRATE to the same target, with the time of their last use.
#[derive(Default)]
pub struct ConnectionPool(Mutex<HashMap<Target, (Connection, Instant)>>);

impl ConnectionPool {
    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    fn check_out(&self, dialer: &Dialer, target: &Target, timeout: Duration) -> io::Result<Connection> {
        let pooled =
            self.0.lock().remove(target).map(|(connection, _)| connection).filter(Connection::is_reusable);
        let pooled = pooled.filter(|connection| connection.socket.uses_tls() == dialer.uses_tls());
        let connection = pooled.map_or_else(|| Connection::open(dialer, target, timeout), Ok)?;
        connection.socket.tcp().set_read_timeout(Some(timeout))?;
        connection.socket.tcp().set_write_timeout(Some(timeout))?;
        Ok(connection)
    }

    fn check_in(&self, target: Target, connection: Connection) {
        let mut pool = self.0.lock();
        if pool.len() < MAX_CONNECTIONS {
            pool.insert(target, (connection, Instant::now()));
        }
    }
}

/// Starts a task that closes idle connections.
pub fn start_idle_reaper(server: &Arc<Server>) {
    let server = server.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT / 10).await;
            server.migrations.0.lock().retain(|_, (_, last_used_at)| last_used_at.elapsed() < IDLE_TIMEOUT);
        }
    });
}

struct Connection {
    socket: BlockingSocket,
    input: Vec<u8>,
    /// The database that is selected.
    db: Option<i64>,
}

/// The target's first error reply, if there was one.
type ErrorReply = Option<String>;

impl Connection {
    fn open(dialer: &Dialer, (host, port): &Target, timeout: Duration) -> io::Result<Self> {
        let host = str::from_utf8(host).map_err(io::Error::other)?;
        let port =
            parse_i64(port).and_then(|port| u16::try_from(port).ok()).ok_or(ErrorKind::InvalidInput)?;
        let socket = dialer.connect_blocking(host, port, timeout)?;
        Ok(Self { socket, input: Vec::new(), db: None })
    }

    /// False if the target has closed the connection, or has sent unexpected bytes.
    fn is_reusable(&self) -> bool {
        self.input.is_empty()
            && self.socket.tcp().set_nonblocking(true).is_ok()
            && self.socket.tcp().peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            && self.socket.tcp().set_nonblocking(false).is_ok()
    }

    fn send(&mut self, requests: &[u8]) -> Result {
        self.socket.write_all(requests).and_then(|()| self.socket.flush()).or(Err(WRITE_FAILED))
    }

    fn receive(&mut self) -> Result<ErrorReply> {
        match self.receive_value()? {
            Value::Error(text) => Ok(Some(text)),
            Value::Status(text) if text == "OK" => Ok(None),
            _ => Err(READ_FAILED),
        }
    }

    fn receive_value(&mut self) -> Result<Value> {
        loop {
            if let Some((reply, len)) = Value::parse(&self.input).or(Err(READ_FAILED))? {
                self.input.drain(..len);
                return Ok(reply);
            }
            let mut chunk = [0; 1024];
            match self.socket.read(&mut chunk) {
                Ok(len @ 1..) if self.input.len() < MAX_REPLY_BYTES => {
                    self.input.extend_from_slice(&chunk[..len])
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                _ => return Err(READ_FAILED),
            }
        }
    }

    fn call<'a>(
        &mut self,
        name: &'a str,
        args: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<ErrorReply> {
        let mut request = Vec::new();
        encode_request(&mut request, once(name.as_bytes()).chain(args));
        self.send(&request)?;
        self.receive()
    }

    /// No key is sent until both steps have succeeded, or it could land in the wrong database.
    fn authenticate_and_select(&mut self, request: &MigrateRequest) -> Result<ErrorReply> {
        if let Some(credentials) = request.credentials
            && let Some(error_reply) = self.call("AUTH", credentials.iter())?
        {
            return Ok(Some(error_reply));
        }
        if self.db != Some(request.db) {
            if let Some(error_reply) = self.call("SELECT", once(request.db.to_string().as_bytes()))? {
                return Ok(Some(error_reply));
            }
            self.db = Some(request.db);
        }
        Ok(None)
    }

    /// Whether the target is the node `node_id`, under an address that it does not announce.
    fn is_cluster_node(&mut self, request: &MigrateRequest, node_id: &str) -> Result<bool> {
        if self.authenticate_and_select(request)?.is_some() {
            return Ok(false);
        }
        self.send(b"*2\r\n$7\r\nCLUSTER\r\n$4\r\nMYID\r\n")?;
        Ok(self.receive_value()?.as_str() == Some(node_id))
    }

    /// Adds to `confirmed_keys` each key that the target confirms.
    fn transfer_keys<'a>(
        &mut self,
        engine: &Engine,
        request: &MigrateRequest,
        keys: &[&'a [u8]],
        confirmed_keys: &mut Vec<&'a [u8]>,
    ) -> Result<ErrorReply> {
        if let Some(error_reply) = self.authenticate_and_select(request)? {
            return Ok(Some(error_reply));
        }
        let mut requests = Vec::new();
        let mut pending_keys = Vec::new();
        let mut first_error = None;
        let mut entries = keys.iter().filter_map(|&key| Some((key, engine.db().peek_entry(key)?))).peekable();
        while let Some((key, entry)) = entries.next() {
            let ttl = entry
                .expiry()
                .map_or(0, |expiry| expiry.saturating_sub(engine.db().expiry_now()).max(1))
                .to_string();
            let restore_args = [
                b"RESTORE",
                key,
                ttl.as_bytes(),
                &payload::dump(
                    &entry.to_serializable(engine.db().selected_index()),
                    engine.settings().rdbcompression,
                ),
                b"REPLACE",
            ];
            encode_request(&mut requests, &restore_args[..4 + usize::from(request.replaces_target)]);
            pending_keys.push(key);
            if pending_keys.len() == BATCH_KEYS || requests.len() >= BATCH_BYTES || entries.peek().is_none() {
                self.send(&std::mem::take(&mut requests))?;
                for key in pending_keys.drain(..) {
                    match self.receive()? {
                        Some(error_reply) => _ = first_error.get_or_insert(error_reply),
                        None => confirmed_keys.push(key),
                    }
                }
            }
        }
        Ok(first_error)
    }
}
