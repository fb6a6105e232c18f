//! `kvsentinel rollback`: makes a Redis or Valkey replica the master again, without losing a write.

use std::pin::pin;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_engine::CommandUsage;
use kvd_resp::Value;
use kvd_storage::rdb::Version;
use tokio::time::sleep;

use super::failover::{FailoverError, FailoverRequest, FailoverResult, request_failover};
use super::fields::ReplyFields;
use super::report::{NodeState, Report};
use super::survey::SentinelClient;
use super::{GroupOptions, Output, POLL_INTERVAL};
use crate::connect::{Connector, parse_endpoint, parse_seconds};
use crate::session::Session;
use crate::{Error, NodeError, escape_line, join_with_commas, listen_for_shutdown_signal};

pub(super) const HELP: &str = "\
It checks that the replica has every command in use, gives it a full sync, ends the group's protection,
and switches over. If it cannot, the master and the protection stay as they are.

Exit codes: 0 Redis or Valkey is the master, 1 refused or aborted, 2 no master serves, 3 no sentinel replies.";

const PROTECTION_SETTING: &str = "lossless-failover";
/// The commands of kvd's failover protocol, which only kvd and kvsentinel send.
const PROTOCOL_COMMANDS: &[u8] = b"group|*";

/// Why a rollback did not complete.
#[derive(Debug, thiserror::Error)]
pub enum RollbackError {
    #[error(
        "nothing was changed: no replica of {master} runs Redis or Valkey; start one with `replicaof {} {}`, and run this command again",
        .master.host, .master.port
    )]
    NoPeerReplica { master: Endpoint },
    #[error("nothing was changed: {target} is not a Redis or Valkey replica of the group")]
    InvalidTarget { target: Endpoint },
    #[error("nothing was changed: {}", format_defects(.0))]
    NoEligibleReplica(Vec<(Endpoint, ReplicaDefect)>),
    #[error("nothing was changed: only kvsentinel switches over without losing writes, and none replies")]
    NoKvsentinel,
    #[error("the master is unchanged: {target} cannot take over: {defect}")]
    FailedTarget { target: Endpoint, defect: ReplicaDefect },
    #[error(
        "the group is still protected after {timeout:?} (--wait), so the master is unchanged: {problems}"
    )]
    StillProtected { timeout: Duration, problems: String },
    #[error("interrupted before the switchover, so the master is unchanged")]
    Interrupted,
    #[error("{new_master} is the master, but it may lack writes that {old_master} had: {defect}")]
    Diverged { old_master: Endpoint, new_master: Endpoint, defect: ReplicaDefect },
}

/// Why a Redis or Valkey replica cannot take over.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaDefect {
    #[error("it cannot be queried: {0}")]
    Unreachable(Box<Error>),
    #[error(
        "it has no link to the master, whose data needs RDB version {rdb_version} or later. If that lasts, the logs of both say why"
    )]
    NotLinked { rdb_version: Version },
    #[error(
        "its release cannot hold the master's {}, which need RDB version {rdb_version}. Delete or convert them",
        .rdb_version.describe_data()
    )]
    UnsupportedData { rdb_version: Version },
    #[error("it has replica-priority 0")]
    PriorityZero,
    #[error(
        "it has rejected commands from its master (unexpected_error_replies is {0}), so its data may differ. Its log names them. Once they have stopped, send it CONFIG RESETSTAT"
    )]
    RejectedWrites(u64),
    #[error(
        "it lacks commands that the master's clients use: {}. Once they have stopped, send CONFIG RESETSTAT to the master. To proceed anyway, pass them to --ignore-commands",
        join_with_commas(.0)
    )]
    MissingCommands(Vec<CommandUsage>),
    #[error("it refuses the commands that force a full sync: {0}")]
    SyncRefused(Box<Error>),
    #[error(
        "it has not completed a full sync after {0:?} (--wait) without a transfer. The logs of both say why"
    )]
    SyncTimedOut(Duration),
    #[error("it has restarted since its full sync began, so it may have rejected commands unnoticed")]
    Restarted,
    #[error(
        "{version} would crash when it reads the master's stream fields or values of exactly 16378, 2097146 or 268435450 bytes. Upgrade it to the latest patch release"
    )]
    AmbiguousLength { version: String },
}

impl From<Error> for ReplicaDefect {
    fn from(error: Error) -> Self {
        Self::Unreachable(Box::new(error))
    }
}

fn format_defects(defects: &[(Endpoint, ReplicaDefect)]) -> String {
    Vec::from_iter(defects.iter().map(|(address, defect)| format!("{address} cannot take over: {defect}")))
        .join("; ")
}

#[derive(clap::Args)]
pub struct Options {
    /// The Redis or Valkey replica to promote [default: the eligible one with the lowest replica-priority]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint)]
    to: Option<Endpoint>,
    /// Commands in use that the replica may lack, as comma-separated glob patterns
    #[arg(long, value_name = "PATTERNS", default_value = "", hide_default_value = true)]
    ignore_commands: String,
    /// How long to wait for each step. The transfer of the full sync does not count
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    pub(super) target: GroupOptions,
}

pub(super) async fn run(sentinels: &SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    let report = sentinels.fetch_report(options.target.group.as_deref()).await?;
    let sentinels = &sentinels.with_discovered(&report);
    let connector = &sentinels.connector;
    let master = &report.reported_master().address;
    if report.master.is_none() {
        return Err(report.to_no_master_error());
    }
    let mut session = connector.connect_to_server(master).await?;
    if !ReplyFields::from_info(&session.call(&["INFO", "server"]).await?).is_kvd() {
        output.print_text(format_args!(
            "{master}, the master of {}, already runs Redis or Valkey.",
            report.name
        ));
        output.print_json(FailoverResult::new_unchanged(&report));
        return Ok(0);
    } else if !report.sentinels.iter().any(|sentinel| sentinel.is_kvsentinel) {
        return Err(RollbackError::NoKvsentinel.into());
    }
    let stats = session.call(&["INFO", "commandstats"]).await?;
    let mut usages = stats.as_str().and_then(CommandUsage::parse_info).unwrap_or_default();
    usages.retain(|usage| {
        !usage.is_administrative()
            && !usage.matches_any(PROTOCOL_COMMANDS)
            && !usage.matches_any(options.ignore_commands.as_bytes())
    });
    let target = &select_target(connector, &report, options.to.as_ref(), &usages).await?;

    let mut shutdown_signal = pin!(listen_for_shutdown_signal()?);
    output.print_text(format_args!("Giving {target} a full sync."));
    let run_id = &tokio::select! {
        result = force_full_sync(connector, master, target, options.wait) => {
            result.map_err(|defect| RollbackError::FailedTarget { target: target.clone(), defect })?
        }
        () = &mut shutdown_signal => return Err(RollbackError::Interrupted.into()),
    };

    // The first connection may have reached the master's idle timeout during the sync.
    let mut session = connector.connect_to_server(master).await?;
    let setting = session.call(&["CONFIG", "GET", PROTECTION_SETTING]).await?;
    let was_protection_enabled = setting.get_field(PROTECTION_SETTING).and_then(Value::as_str) == Some("yes");
    session.call(&["CONFIG", "SET", PROTECTION_SETTING, "no"]).await?;
    output.print_text(format_args!("Ending the protection of {}.", report.name));
    let result =
        switch_over(sentinels, &report.name, target, run_id, options.wait, output, shutdown_signal).await;
    if was_protection_enabled
        && let Err(error) = restore_protection(connector, master, &result, options.wait).await
    {
        eprintln!("kvsentinel: {PROTECTION_SETTING} may still be no on {master}: {}", escape_line(error));
    }
    let result = result?;
    // It may have rejected a write between the check and the pause.
    if let Some(defect) = find_divergence(&fetch_info(connector, target).await?, run_id) {
        return Err(RollbackError::Diverged {
            old_master: master.clone(),
            new_master: target.clone(),
            defect,
        }
        .into());
    }
    output.print_json(result);
    Ok(0)
}

async fn fetch_info(connector: &Connector, server: &Endpoint) -> Result<ReplyFields, Error> {
    Ok(ReplyFields::from_info(&connector.connect_to_server(server).await?.call(&["INFO"]).await?))
}

async fn select_target(
    connector: &Connector,
    report: &Report,
    requested_target: Option<&Endpoint>,
    usages: &[CommandUsage],
) -> Result<Endpoint, RollbackError> {
    let master = &report.reported_master().address;
    let mut replicas = Vec::from_iter(report.replicas());
    replicas.retain(|replica| requested_target.is_none_or(|target| *target == replica.address));
    replicas.sort_by_key(|replica| replica.priority);
    let mut defects = Vec::new();
    for replica in replicas {
        // The sentinels' view may be from before the server was replaced.
        let result = match fetch_info(connector, &replica.address).await {
            Ok(info) if info.is_kvd() => continue,
            Ok(info) => check_replica(connector, &replica.address, &info, report, usages).await,
            Err(_) if replica.info.is_kvd() => continue,
            Err(error) => Err(error.into()),
        };
        match result {
            Ok(()) => return Ok(replica.address.clone()),
            Err(defect) => defects.push((replica.address.clone(), defect)),
        }
    }
    Err(match requested_target {
        _ if !defects.is_empty() => RollbackError::NoEligibleReplica(defects),
        Some(target) => RollbackError::InvalidTarget { target: target.clone() },
        None => RollbackError::NoPeerReplica { master: master.clone() },
    })
}

/// Unlike kvd, Redis and Valkey skip a command from their master that fails, and keep replicating.
fn find_rejected_writes(info: &ReplyFields) -> Option<ReplicaDefect> {
    info.get_number("unexpected_error_replies").filter(|&count| count > 0).map(ReplicaDefect::RejectedWrites)
}

/// `run_id` is the replica's at the start of its full sync.
fn find_divergence(info: &ReplyFields, run_id: &str) -> Option<ReplicaDefect> {
    if info.get_text("run_id") == run_id {
        find_rejected_writes(info)
    } else {
        Some(ReplicaDefect::Restarted)
    }
}

/// Returns the server's version if it misreads the snapshots that `rdb_ambiguous_snapshots` counts.
fn find_ambiguous_length_version(info: &ReplyFields) -> Option<String> {
    let version = info.find_version()?;
    let (product, number) = version.split_once(' ')?;
    let numbers: Vec<u32> = number.split('.').map_while(|part| part.parse().ok()).collect();
    let is_affected = matches!(
        (product, &numbers[..]),
        ("redis", [8, 8, ..=4] | [8, 10, ..=3]) | ("valkey", [8, 0, 8] | [9, 1, ..=2])
    );
    is_affected.then_some(version)
}

/// Replaces the data of `target` with that of `master`, because a restart or `CONFIG RESETSTAT` clears a replica's
/// count of rejected writes, and it then resumes without them. Returns the run id of `target`.
async fn force_full_sync(
    connector: &Connector,
    master: &Endpoint,
    target: &Endpoint,
    timeout: Duration,
) -> Result<String, ReplicaDefect> {
    let count_ambiguous_snapshots =
        async || fetch_info(connector, master).await.map(|info| info.get_number("rdb_ambiguous_snapshots"));
    let ambiguous_count = count_ambiguous_snapshots().await?;
    let mut session = connector.connect_to_server(target).await?;
    let info = ReplyFields::from_info(&session.call(&["INFO"]).await?);
    let run_id = info.get_text("run_id");
    reset_replication_id(&mut session, &info.get_endpoint("master_host", "master_port"))
        .await
        .map_err(|error| ReplicaDefect::SyncRefused(Box::new(error)))?;
    let mut transfer_duration = Duration::ZERO;
    let started_at = Instant::now();
    let synced_info = loop {
        let polled_at = Instant::now();
        // It may not reply while it frees its old data.
        let info = fetch_info(connector, target).await.unwrap_or_default();
        if info.get("master_link_status") == Some("up") {
            break info;
        }
        sleep(POLL_INTERVAL).await;
        if info.get("master_sync_in_progress") == Some("1") {
            transfer_duration += polled_at.elapsed();
        } else if polled_at - started_at >= timeout.saturating_add(transfer_duration) {
            return Err(ReplicaDefect::SyncTimedOut(timeout));
        }
    };
    if let Some(defect) = find_divergence(&synced_info, run_id) {
        return Err(defect);
    } else if let Some(version) = find_ambiguous_length_version(&info)
        && count_ambiguous_snapshots().await? != ambiguous_count
    {
        return Err(ReplicaDefect::AmbiguousLength { version });
    }
    Ok(run_id.into())
}

/// A promotion gives the replica an id that `master` does not know. In a transaction, no client sees that role.
async fn reset_replication_id(session: &mut Session, master: &Endpoint) -> Result<(), Error> {
    session.call(&["MULTI"]).await?;
    session.call(&["SLAVEOF", "NO", "ONE"]).await?;
    session.call(&["SLAVEOF", &master.host, &master.port.to_string()]).await?;
    let mut replies = session.call_for_array(&["EXEC"]).await?.into_iter();
    match replies.find(|reply| matches!(reply, Value::Error(_))) {
        Some(Value::Error(error)) => Err(session.build_error(NodeError::ErrorReply(error))),
        _ => Ok(()),
    }
}

/// Returns the latest of Redis's RDB versions whose kinds of data the server can hold.
fn find_max_data_version(info: &ReplyFields) -> Version {
    match (info.find_release("valkey"), info.find_release("redis")) {
        (Some((9.., _)), _) => Version::FIELD_TTLS,
        (None, Some(release)) if release >= (8, 12) => Version::MEMBER_TTLS,
        (None, Some(release)) if release >= (8, 8) => Version::STREAM_IDEMPOTENT,
        (None, Some(release)) if release >= (8, 6) => Version::STREAM_PRODUCERS,
        (None, Some(release)) if release >= (7, 4) => Version::FIELD_TTLS,
        _ => Version::PORTABLE,
    }
}

async fn check_replica(
    connector: &Connector,
    address: &Endpoint,
    info: &ReplyFields,
    report: &Report,
    usages: &[CommandUsage],
) -> Result<(), ReplicaDefect> {
    // kvd 0.1.0 does not report it, and writes version 11 or 12.
    let rdb_version = report.reported_master().info.get("rdb_required_version");
    let rdb_version = rdb_version.and_then(|text| text.parse().ok()).map_or(Version::PORTABLE, Version);
    if info.get("master_link_status") != Some("up") {
        return Err(ReplicaDefect::NotLinked { rdb_version });
    } else if info.get_number("slave_priority") == Some(0) {
        return Err(ReplicaDefect::PriorityZero);
    } else if let Some(defect) = find_rejected_writes(info) {
        return Err(defect);
    } else if rdb_version > find_max_data_version(info) {
        return Err(ReplicaDefect::UnsupportedData { rdb_version });
    }
    let missing = find_missing_commands(&mut connector.connect_to_server(address).await?, usages).await?;
    if missing.is_empty() { Ok(()) } else { Err(ReplicaDefect::MissingCommands(missing)) }
}

/// Returns the `usages` of commands that `server` lacks.
pub(crate) async fn find_missing_commands(
    server: &mut Session,
    usages: &[CommandUsage],
) -> Result<Vec<CommandUsage>, Error> {
    let request = ["COMMAND", "INFO"].into_iter().chain(usages.iter().map(|usage| &*usage.name));
    let entries = server.call_for_array(&Vec::from_iter(request)).await?;
    let missing = usages.iter().zip(entries).filter(|(_, entry)| entry.as_list().is_none());
    Ok(missing.map(|(usage, _)| usage.clone()).collect())
}

/// Waits until the protection has ended, since only a kvd can be the master of a protected group. The
/// sentinels cannot cancel a switchover, so `shutdown_signal` ends only that wait.
async fn switch_over(
    sentinels: &SentinelClient,
    name: &str,
    target: &Endpoint,
    run_id: &str,
    timeout: Duration,
    output: Output,
    shutdown_signal: impl Future<Output = ()>,
) -> Result<FailoverResult, Error> {
    let is_unprotected = |report: &Report| {
        let servers = report.servers.iter().filter(|server| server.state == NodeState::Up);
        let mut fields =
            report.views().map(|(_, view)| &view.master).chain(servers.map(|server| &server.info));
        fields.all(|fields| matches!(fields.get("protection"), None | Some("unprotected")))
    };
    // Any sentinel may lead the switchover, and its view may be from during the full sync.
    let is_outdated = |node: &ReplyFields| {
        node.get("runid") == Some(run_id) && node.is_usable() && node.get("master-link-status") != Some("ok")
    };
    let is_ready = |report: &Report| {
        is_unprotected(report)
            && !report.views().flat_map(|(_, view)| view.servers()).any(is_outdated)
            && report.replicas().iter().any(|replica| replica.address == *target && replica.is_candidate())
    };
    let report = tokio::select! {
        report = sentinels.poll_report_until(name, timeout, is_ready) => report?,
        () = shutdown_signal => return Err(RollbackError::Interrupted.into()),
    };
    if !is_unprotected(&report) {
        return Err(RollbackError::StillProtected { timeout, problems: report.format_problems() }.into());
    }
    let info = fetch_info(&sentinels.connector, target).await;
    if let Some(defect) = info.map_or_else(|error| Some(error.into()), |info| find_divergence(&info, run_id))
    {
        return Err(RollbackError::FailedTarget { target: target.clone(), defect }.into());
    }
    request_failover(
        sentinels,
        &report,
        &FailoverRequest { target: Some(target), is_forced: false, ignores_drift: false, timeout },
        output,
    )
    .await
}

/// Enables protection on the old master again, so that the group is protected whenever that server leads it.
async fn restore_protection(
    connector: &Connector,
    old_master: &Endpoint,
    result: &Result<FailoverResult, Error>,
    timeout: Duration,
) -> Result<(), Error> {
    let is_master_unchanged = matches!(
        result,
        Err(Error::Rollback(_)
            | Error::Failover(FailoverError::Rejected { .. } | FailoverError::Aborted { .. }))
    );
    // As a master, it would begin to protect the group again in the middle of the switchover.
    let started_at = Instant::now();
    while !is_master_unchanged
        && !fetch_info(connector, old_master).await.is_ok_and(|info| info.get("role") == Some("slave"))
        && started_at.elapsed() < timeout
    {
        sleep(POLL_INTERVAL).await;
    }
    let mut session = connector.connect_to_server(old_master).await?;
    session.call(&["CONFIG", "SET", PROTECTION_SETTING, "yes"]).await?;
    if !is_master_unchanged {
        // The sentinel's CONFIG REWRITE has stored `no`, unless it failed as this one then does.
        session.try_call(&["CONFIG", "REWRITE"]).await?;
    }
    Ok(())
}
