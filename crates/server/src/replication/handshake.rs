//! How a replica's link starts: the handshake.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::{Endpoint, Settings};
use kvd_failover::RunId;
use kvd_net::Client;
use kvd_resp::Value;
use tokio::time::timeout;

use super::Position;
use super::error::LinkError;
use super::hooks::{RUN_ID_OPTION, SHARD_ID_OPTION};
use super::master_usage::fetch_sample;
use super::replica_format::CLAIMED_VALKEY_VERSION;
use super::rewind::{self, BRANCH_POINTS_OPTION, RewindRequest};
use crate::Server;

/// A host that is down does not respond at all. A new attempt connects sooner once it is back.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// After this many requests for a rewind in a row, a replica requests a full sync.
pub(super) const MAX_REWIND_ATTEMPTS: u32 = 3;

/// The master's reply to PSYNC.
pub enum PsyncReply {
    /// With the stream's id, if it has changed.
    Continue(Option<String>),
    FullResync {
        id: String,
        offset: u64,
    },
    /// The master accepts this request, and a patch follows.
    Rewind(RewindRequest),
}

/// A completed handshake.
pub struct Handshake {
    pub client: Client,
    pub psync_reply: PsyncReply,
    /// The major and minor `redis_version` of a Redis or Valkey master, if it permits `INFO`.
    pub master_release: Option<(u32, u32)>,
}

pub fn get_announced_port(settings: &Settings) -> u16 {
    Some(settings.replica_announce_port).filter(|&port| port != 0).unwrap_or(settings.get_link_port())
}

/// Waits up to `repl-timeout` for the reply to `request`.
pub(super) async fn wait_for_reply<T>(
    settings: &Settings,
    request: &'static str,
    reply: impl Future<Output = io::Result<T>>,
) -> Result<T, LinkError> {
    let repl_timeout = Duration::from_secs(settings.repl_timeout);
    Ok(timeout(repl_timeout, reply)
        .await
        .or(Err(LinkError::ReplyTimeout { request, timeout: repl_timeout }))??)
}

/// Connects to `master`, logs in, and sends REPLCONF and PSYNC. Without a `position`, it requests a full sync.
pub async fn run_handshake(
    server: &Arc<Server>,
    master: &Endpoint,
    settings: &Settings,
    run_id: &str,
    position: Option<&Position>,
) -> Result<Handshake, LinkError> {
    let mut client =
        timeout(CONNECT_TIMEOUT, Client::connect(&server.daemon.create_dialer(), &master.host, master.port))
            .await
            .or(Err(LinkError::ConnectTimeout(CONNECT_TIMEOUT)))??;
    if let Some(error) =
        wait_for_reply(settings, "AUTH", client.authenticate(&settings.masteruser, &settings.masterauth))
            .await?
    {
        return Err(LinkError::LoginRefused(error));
    }
    let port = get_announced_port(settings).to_string();
    let options = [
        ("listening-port", &*port),
        ("capa", "eof"),
        ("capa", "psync2"),
        ("version", CLAIMED_VALKEY_VERSION),
    ];
    let host = settings.replica_announce_ip.as_deref().map(|host| ("ip-address", host));
    let may_rewind = server.failover.is_in_group()
        && server.replication.state.lock().upstream.rewind_attempt_count < MAX_REWIND_ATTEMPTS;
    let rewind_option = may_rewind.then_some((BRANCH_POINTS_OPTION, "1"));
    let shard_id = server.failover.get_shard_id();
    let shard_option = shard_id.as_ref().map(|id| (SHARD_ID_OPTION, id.as_str()));
    let extensions = [host, rewind_option, shard_option, Some((RUN_ID_OPTION, run_id))];
    let options = Vec::from_iter(options.into_iter().chain(extensions.into_iter().flatten()));
    for (option, value) in &options {
        client.send(&["REPLCONF", option, value]).await?;
    }
    // A master may not know an option.
    let mut master_run_id = None;
    let mut branch_points = None;
    let mut is_master_kvd = true;
    for &(option, _) in &options {
        match wait_for_reply(settings, "REPLCONF", client.receive()).await? {
            Value::Error(error) if error.starts_with("NOAUTH") => {
                return Err(LinkError::SyncRefused(error));
            }
            Value::Error(_) => is_master_kvd &= option != RUN_ID_OPTION,
            reply if option == BRANCH_POINTS_OPTION => branch_points = Some(reply),
            reply => master_run_id = reply.as_bytes().and_then(RunId::parse),
        }
    }
    if !server.replication.hooks().accept_master(master, master_run_id) {
        return Err(LinkError::UnexpectedRunId);
    }
    let (master_release, sample) = match is_master_kvd {
        true => (None, None),
        false => (
            wait_for_reply(settings, "INFO", fetch_release(&mut client)).await?,
            Some(wait_for_reply(settings, "INFO", fetch_sample(&mut client, server)).await?),
        ),
    };
    server.replication.master_usage.start_watch(server, master, sample);
    let (id, next_offset) =
        position.map_or(("?", "-1".into()), |position| (&position.id, (position.offset + 1).to_string()));
    let master_offset = branch_points.as_ref().and_then(|reply| reply.as_list()?.last()?.as_i64());
    server.aof.record_master_offset(master_offset.and_then(|offset| offset.try_into().ok()));
    let mut rewind_request = match position.zip(branch_points) {
        Some((position, points)) => rewind::prepare_rewind(server, master, settings, position, &points).await,
        None => None,
    };
    let mut request = Vec::from_iter(["PSYNC", id, &next_offset].map(Vec::from));
    request.extend(rewind_request.iter_mut().flat_map(RewindRequest::take_psync_options));
    let has_rewind_request = rewind_request.is_some();
    if has_rewind_request {
        server.replication.state.lock().upstream.rewind_attempt_count += 1;
    }
    wait_for_reply(settings, "PSYNC", client.send(&request)).await?;
    // Any byte resets the timeout, including keepalive newlines.
    while wait_for_reply(settings, "PSYNC", client.fill_buffer()).await?.iter().all(|&byte| byte == b'\n') {}
    let reply = wait_for_reply(settings, "PSYNC", client.receive()).await?;
    let psync_reply = parse_psync_reply(&reply, rewind_request)
        .filter(|psync_reply| position.is_some() || matches!(psync_reply, PsyncReply::FullResync { .. }));
    match (psync_reply, reply) {
        (Some(psync_reply), _) => Ok(Handshake { client, psync_reply, master_release }),
        (_, Value::Error(error)) => {
            // An error such as NOMASTERLINK, LOADING or BUSY would refuse a full sync too.
            if has_rewind_request && !error.starts_with("ERR") {
                server.replication.state.lock().upstream.rewind_attempt_count -= 1;
            }
            Err(LinkError::SyncRefused(error))
        }
        _ => Err(LinkError::InvalidPsyncReply),
    }
}

async fn fetch_release(client: &mut Client) -> io::Result<Option<(u32, u32)>> {
    client.send(&["INFO", "server"]).await?;
    let info = client.receive().await?;
    let mut lines = info.as_bytes().unwrap_or_default().split(|&byte| byte == b'\n');
    Ok(lines.find_map(|line| kvd_engine::parse_release(line.strip_prefix(b"redis_version:")?)))
}

fn parse_psync_reply(reply: &Value, rewind_request: Option<RewindRequest>) -> Option<PsyncReply> {
    Some(match Vec::from_iter(reply.as_bytes()?.split(|&byte| byte == b' '))[..] {
        [b"CONTINUE"] => PsyncReply::Continue(None),
        [b"CONTINUE", id] => PsyncReply::Continue(Some(Position::parse_id(id)?)),
        [b"REWIND"] => PsyncReply::Rewind(rewind_request?),
        [b"FULLRESYNC", id, offset] => {
            PsyncReply::FullResync { id: Position::parse_id(id)?, offset: Position::parse_offset(offset)? }
        }
        _ => return None,
    })
}
