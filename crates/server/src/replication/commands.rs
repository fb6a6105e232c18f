//! The commands that set replication up.

use std::sync::Arc;
use std::time::Instant;

use kvd_config::Endpoint;
use kvd_engine::parse::{self, to_keyword, truncate_for_error};
use kvd_engine::{ClientKind, Command, DaemonCommand, Engine, Error, Result, Role, err};
use kvd_failover::{GroupId, RunId};
use kvd_resp::Args;

use super::asynchronous::{PROBE_OPTION, ReplicaMode};
use super::history::FullSyncReason;
use super::hooks::{RUN_ID_OPTION, SHARD_ID_OPTION};
use super::master_usage::SwitchoverBlocker;
use super::replica_format::ReplicaFormat;
use super::rewind::RewindJob;
use super::sender::{self, FullSync, SyncMode};
use super::stream_source::{AofCursor, StreamSource};
use super::{Replica, ReplicaAdmission, ReplicaLink, ReplicaPhase, ReplicationState, info, rewind, wait};
use crate::Server;
use crate::aof::Aof;
use crate::snapshot::SnapshotContents;

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[
    Command::daemon("replicaof", 3, replicaof).admin().no_script().stale().doc("<host port | NO ONE>", "Makes the server a replica, or a master."),
    Command::daemon("slaveof", 3, replicaof).admin().no_script().stale().doc("<host port | NO ONE>", "The old name of REPLICAOF."),
    Command::daemon("role", 1, info::role).no_script().allow_loading_and_stale().fast().dangerous().doc("", "Returns the server's replication role."),
    Command::daemon("replconf", -1, replconf).admin().no_script().allow_loading_and_stale().allow_busy()
        .doc("[option value [option value ...]]", "Sets an option of a replication link."),
    Command::daemon("psync", -3, psync).admin().no_script().no_multi().stale()
        .doc("replicationid offset [FAILOVER]", "Turns this connection into a replica's link, resuming if possible."),
    Command::daemon("sync", 1, psync).admin().no_script().no_multi().doc("", "Turns this connection into a replica's link."),
    Command::daemon("wait", 3, wait::wait).blocking().doc("numreplicas timeout", "Waits until replicas have this connection's writes."),
    Command::daemon("waitaof", 4, wait::waitaof).blocking()
        .doc("numlocal numreplicas timeout", "Waits until this connection's writes are synced to the AOFs here and on replicas."),
];

/// Host names end up in INFO, in the config file and in sentinels' messages.
fn parse_host_name(arg: &[u8]) -> Result<String> {
    let is_valid = (1..=255).contains(&arg.len())
        && arg.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_:%".contains(byte));
    is_valid
        .then(|| String::from_utf8_lossy(arg).into())
        .ok_or_else(|| err!("'{}' is not a host name or address", truncate_for_error(arg)))
}

fn parse_port(arg: &[u8]) -> Option<u16> {
    kvd_resp::parse_i64(arg)?.try_into().ok()
}

/// Also logs the reason, because the sender may be a sentinel or a master that shows it to nobody.
fn refuse_switchover(request: &str, blocker: &SwitchoverBlocker) -> Error {
    tracing::warn!("refusing {request}: {blocker}");
    err!("{request} is refused, as {blocker}")
}

fn replicaof(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if server.cluster.is_some() {
        return Err(Error::new("ERR REPLICAOF not allowed in cluster mode."));
    }
    let master = match (&*to_keyword(&args[1]), &*to_keyword(&args[2])) {
        (b"no", b"one") => None,
        _ => Some(Endpoint {
            port: parse_port(&args[2]).ok_or(Error::new("ERR Invalid master port"))?,
            host: parse_host_name(&args[1])?,
        }),
    };
    if engine.client().kind == ClientKind::Master {
        return Err(Error::new("ERR a master cannot send REPLICAOF"));
    }
    let replication = &server.replication;
    if let Some(result) = crate::failover::request_role(server, engine, master.as_ref()) {
        return result;
    }
    replication.master_usage.cancel_deferred_promotion(engine.settings());
    let client_address = &engine.client().peer.address;
    let is_current_master = !replication.is_halted() && master == *replication.master.borrow();
    match master {
        None if engine.role() == Role::Master => {}
        None if server.is_data_dropped() => {
            return Err(err!(
                "REPLICAOF NO ONE is refused, as this replica has lost its data in a failed full sync. Give it \
                 a master, or restart it to load its files"
            ));
        }
        None if replication.delay.has_pending_writes() => {
            return Err(err!(
                "REPLICAOF NO ONE is refused, as this replica has delayed writes. First apply them with DELAY APPLY, \
                 or leave them out with DELAY PAUSE"
            ));
        }
        None if let Some(blocker) = replication.master_usage.find_promotion_blocker(engine) => {
            replication.master_usage.defer_promotion(engine);
            return Err(refuse_switchover("REPLICAOF NO ONE", &blocker));
        }
        None => {
            tracing::info!("becoming a master, as client {client_address} requests with REPLICAOF NO ONE");
            replication.become_master(engine);
        }
        Some(_) if is_current_master => {
            return Ok(engine.reply().write_status("OK Already connected to specified master"));
        }
        Some(master) => {
            tracing::info!(
                "becoming a replica of {master}, as client {client_address} requests with REPLICAOF"
            );
            replication.become_replica(engine, Some(master));
        }
    }
    // This ends the wait of a master that has just started.
    server.sample_engine(engine);
    server.apply_access(engine);
    engine.reply().write_ok();
    Ok(())
}

fn replconf(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    for (option, value) in args.skip(1).iter_pairs() {
        let handshake = &mut engine.client_mut().handshake;
        match &*to_keyword(option) {
            b"listening-port" => handshake.port = parse_port(value).ok_or(Error::NOT_INTEGER)?,
            b"ip-address" => handshake.host = Some(parse_host_name(value)?),
            b"capa" => handshake.supports_eof_marker |= value.eq_ignore_ascii_case(b"eof"),
            b"rdb-only" => handshake.is_rdb_only = parse::parse_int_in_range(value, 0..=1)? == 1,
            b"rdb-filter-only" => {
                handshake.functions_only_filter = match &*to_keyword(value) {
                    b"functions" => Some(true),
                    _ if value.is_empty() => Some(false),
                    _ => {
                        return Err(err!(
                            "Unsupported rdb-filter-only option: {}",
                            truncate_for_error(value)
                        ));
                    }
                }
            }
            b"version" => handshake.valkey_version = kvd_engine::parse_release(value),
            name if name == RUN_ID_OPTION.as_bytes() => {
                handshake.run_id = Some(RunId::parse(value).ok_or(Error::SYNTAX)?.as_str().into());
                let run_id = engine.run_id().to_owned();
                return Ok(engine.reply().write_bulk(run_id));
            }
            name if name == SHARD_ID_OPTION.as_bytes() => {
                handshake.shard_id = Some(GroupId::parse(value).ok_or(Error::SYNTAX)?.as_str().into());
            }
            name if name == rewind::BRANCH_POINTS_OPTION.as_bytes() => {
                return Ok(rewind::reply_with_branch_points(&server.replication, engine));
            }
            name if name == PROBE_OPTION.as_bytes() => {
                let run_id = RunId::parse(value).ok_or(Error::SYNTAX)?;
                server.replication.handle_probe(run_id, ReplicaMode::from_request(args));
                let offset = engine.db().stream().offset();
                return Ok(engine.reply().write_int(offset as i64));
            }
            // These two belong on a replication link, and get no reply anywhere.
            b"ack" | b"getack" => return Ok(()),
            _ => return Err(err!("Unrecognized REPLCONF option: {}", truncate_for_error(option))),
        }
    }
    engine.reply().write_ok();
    Ok(())
}

/// The last step of FAILOVER on a Redis or Valkey master, which aborts it on an error.
fn accept_failover(server: &Arc<Server>, engine: &mut Engine, replication_id: &[u8]) -> Result {
    let status = server.replication.get_status();
    if engine.role() == Role::Master {
        return Err(Error::new("ERR PSYNC FAILOVER can't be sent to a master."));
    } else if status.id.as_bytes() != replication_id {
        return Err(Error::new("ERR PSYNC FAILOVER replid must match my replid."));
    } else if let Some(cause) = status.halt_reason {
        return Err(err!("PSYNC FAILOVER is refused, as this replica has stopped replicating: {cause}"));
    } else if server.replication.delay.is_active() {
        return Err(err!("PSYNC FAILOVER is refused, as this replica has replica-delay"));
    } else if server.failover.is_in_group() {
        return Err(err!(
            "PSYNC FAILOVER is refused, as this server takes its role from its protected group"
        ));
    } else if let Some(blocker) = server.replication.master_usage.find_switchover_blocker(engine.settings()) {
        return Err(refuse_switchover("PSYNC FAILOVER", &blocker));
    }
    tracing::info!("becoming a master, as {} requests with PSYNC FAILOVER", engine.client().peer.address);
    server.become_unprotected_master(engine);
    Ok(())
}

/// Finds where the stream from `offset` on can be read. The backlog begins at `start_offset`.
fn find_stream_source(
    state: &ReplicationState,
    aof: &Aof,
    start_offset: u64,
    offset: u64,
) -> std::result::Result<StreamSource, FullSyncReason> {
    if offset >= start_offset {
        return Ok(StreamSource::Backlog);
    }
    let cursor =
        AofCursor::open(aof, offset, Default::default()).or_else(|| state.clone_retained_cursor(offset));
    cursor.map(|cursor| StreamSource::Aof(Some(cursor))).ok_or(FullSyncReason::BeforeBacklog {
        offset,
        start_offset,
        backlog_size: state.backlog_size,
    })
}

fn psync(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if !engine.can_block() {
        return Err(Error::new("ERR this connection cannot become a replica's link"));
    }
    // PSYNC gives the offset of the next byte, counting from one.
    let requested_offset = args
        .get(2)
        .map(parse::parse_int)
        .transpose()?
        .and_then(|next_offset| u64::try_from(next_offset).ok()?.checked_sub(1));
    let is_failover = args.get(3).is_some_and(|option| option.eq_ignore_ascii_case(b"failover"));
    if is_failover {
        accept_failover(server, engine, &args[1])?;
    }
    let rewind_job = RewindJob::parse(engine, args.skip(3))?;
    let client = engine.client();
    let wakeup = Arc::default();
    let client_number = client.number;
    let handshake = client.handshake.clone();
    let peer_host =
        client.peer.address.rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']);
    let host = handshake.host.unwrap_or_else(|| peer_host.into());
    let run_id = handshake.run_id.and_then(RunId::parse);
    let format = ReplicaFormat::from_handshake(handshake.valkey_version, run_id.is_some());
    let shard_id = handshake.shard_id.and_then(GroupId::parse);
    let link = ReplicaLink { client_number, host: host.clone(), port: handshake.port, run_id, shard_id };
    // A refusal after the promotion would leave two masters.
    let admission =
        if is_failover { ReplicaAdmission::Allow } else { server.replication.hooks().admit_replica(&link) };

    let mut state = server.replication.state.lock();
    let find_source =
        |start_offset, offset| find_stream_source(&state, &server.replication.aof, start_offset, offset);
    let mut source = match requested_offset {
        _ if handshake.is_rdb_only => Err(FullSyncReason::SnapshotOnly),
        Some(offset) => state
            .history
            .check_position(&args[1], offset)
            .and_then(|start_offset| find_source(start_offset, offset)),
        None => Err(FullSyncReason::NoOffset),
    };
    let resume_offset = requested_offset.filter(|_| source.is_ok());
    let rewind_job = rewind_job
        .filter(|_| resume_offset.is_none() && !handshake.is_rdb_only && engine.role() == Role::Master);
    if let Some(RewindJob { start, .. }) = &rewind_job {
        let start_offset = state.history.check_rewind_point(start);
        source = start_offset.and_then(|start_offset| find_source(start_offset, start.offset));
    }
    let rewind_job = rewind_job.filter(|_| source.is_ok());
    let rewind_offset = rewind_job.as_ref().map(|job| job.start.offset);
    match admission {
        ReplicaAdmission::Refuse(error) => return Err(Error::from_string(error)),
        ReplicaAdmission::AllowWithoutMasterLink
            if resume_offset.is_some() && state.upstream.halt_reason.is_none() => {}
        _ if engine.role() == (Role::Replica { is_link_up: false }) => {
            return Err(Error::new("NOMASTERLINK Can't SYNC while not connected with my master"));
        }
        _ => {}
    }
    // The replica chose not to rewind, or where to, from the history before this server's promotion.
    if source.is_err() && handshake.reported_replication_id.is_some_and(|id| id != state.history.id) {
        return Err(Error::new("TRYAGAIN The replication id has changed since REPLCONF kvd-branch-points"));
    }
    let port = handshake.port;
    match (&source, resume_offset.or(rewind_offset).unwrap_or(0)) {
        (Ok(_), offset) if rewind_job.is_some() => {
            tracing::info!("rewind for replica {host}:{port}: sending a patch from offset {offset}")
        }
        (Ok(StreamSource::Backlog), offset) => tracing::info!(
            "partial sync for replica {host}:{port}: resuming at offset {offset}, from the backlog"
        ),
        (Ok(StreamSource::Aof(_)), offset) => tracing::info!(
            "partial sync for replica {host}:{port}: resuming at offset {offset}, from the AOF"
        ),
        (Err(reason), _) => tracing::info!("full sync for replica {host}:{port}: {reason}"),
    }
    let sync_mode = if let Some(job) = rewind_job {
        state.sync_counts.served_rewinds += 1;
        SyncMode::Rewind(state.history.id.clone(), job.into())
    } else if source.is_ok() {
        state.sync_counts.partial_syncs += 1;
        SyncMode::Partial(state.history.id.clone())
    } else {
        state.sync_counts.full_syncs += 1;
        state.sync_counts.refused_partial_syncs += u64::from(args.get(1).is_some_and(|id| id != b"?"));
        let to_filtered_contents = |includes_functions| {
            if includes_functions { SnapshotContents::FunctionsOnly } else { SnapshotContents::Empty }
        };
        let contents = handshake.functions_only_filter.map_or(SnapshotContents::Full, to_filtered_contents);
        // A replica without the data must not count as one. `redis-cli --replica` sends SYNC, and only prints
        // the stream.
        let has_stream = !handshake.is_rdb_only && (contents == SnapshotContents::Full || args.len() == 1);
        SyncMode::Full(FullSync {
            contents,
            format,
            is_psync: args.len() > 1,
            supports_eof_marker: handshake.supports_eof_marker,
            has_stream,
        })
    };
    let replica = Replica {
        host,
        port,
        format,
        mode: ReplicaMode::Ordinary,
        run_id,
        is_reported_incompatible: false,
        phase: match sync_mode {
            SyncMode::Partial(_) => ReplicaPhase::Online,
            SyncMode::Rewind(..) => ReplicaPhase::Syncing,
            SyncMode::Full(_) => ReplicaPhase::WaitingForSnapshot,
        },
        has_stream: !matches!(sync_mode, SyncMode::Full(FullSync { has_stream: false, .. })),
        sent_offset: resume_offset.or(rewind_offset),
        source: source.unwrap_or(StreamSource::Backlog),
        acknowledged_offset: resume_offset,
        synced_offset: None,
        last_received_at: Instant::now(),
        flow_control: Default::default(),
        wakeup: Arc::clone(&wakeup),
    };
    state.replicas.insert(client_number, replica);
    drop(state);
    engine.sessions().set_client_kind(ClientKind::Replica);
    let sender = sender::ReplicaSender { server: server.clone(), link, wakeup, is_online: false.into() };
    server.daemon.detach_connection(engine, move |connection| Box::pin(sender.run(connection, sync_mode)));
    Ok(())
}
