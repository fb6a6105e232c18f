//! `kvsentinel failover`: requests a failover from one sentinel, and waits for the outcome.

use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_failover::{FailoverOutcome, MonitorError};
use kvd_resp::Value;
use serde::Serialize;
use tokio::time::sleep;

use super::format::format_sentinel_command;
use super::history::{HistoryEntry, Step};
use super::report::{NodeState, Report, Sentinel, Server};
use super::survey::SentinelClient;
use super::{GroupOptions, Output, POLL_INTERVAL, to_millis};
use crate::connect::{parse_endpoint, parse_seconds};
use crate::session::Session;
use crate::{Error, join_with_commas};

pub(super) const HELP: &str = "\
Writes pause until the new master has all of them, so none is lost. If the switchover fails, the
master does not change.

Examples:
  kvsentinel failover orders
  kvsentinel failover orders --to 10.0.0.2:6379

Exit codes: 0 the new master serves, 1 rejected, aborted or timed out, 2 no such group,
3 no sentinel replies.";

const NON_KVD_MASTER_HINT: &str = "only kvd can be the master of a protected group; `kvsentinel rollback` \
                                   disables protection and switches over";

/// `--force` often runs right after a server starts, before the sentinel has connected to it.
const FORCE_RETRY_TIMEOUT: Duration = Duration::from_secs(2);
const FORCE_RETRY_PERIOD: Duration = Duration::from_millis(100);

/// Why a requested failover did not complete.
#[derive(Debug, thiserror::Error)]
pub enum FailoverError {
    #[error(
        "the sentinels are not kvsentinel, so a failover may lose writes and cannot have a target; to proceed, use `failover --force` without --to"
    )]
    RequiresForce,
    #[error("nothing was changed: {reason}; see {}", format_sentinel_command(&["status", .group]))]
    Rejected { group: String, reason: RejectionReason },
    /// `outcome` is the text of the leader's history entry.
    #[error("the failover ended without a new master ({outcome}); see `status`")]
    Aborted { outcome: String },
    #[error("the outcome is unknown, so check `status` and `history`: {0}")]
    LeaderUnavailable(Box<Error>),
    #[error(
        "the outcome is unknown, so check `status` and `history`: sentinel {leader} is still running the failover after {timeout:?} (--wait)"
    )]
    StillInProgress { leader: Endpoint, timeout: Duration },
    #[error("no new master serves after {timeout:?} (--wait): {problems}")]
    NoNewMaster { timeout: Duration, problems: String },
    #[error(
        "{new_master} was promoted, but the group has not converged after {timeout:?} (--wait): {problems}"
    )]
    NotConverged { new_master: String, timeout: Duration, problems: String },
}

/// Why the sentinel rejected `SENTINEL FAILOVER`, as far as the report explains its error reply.
#[derive(Debug, thiserror::Error)]
pub enum RejectionReason {
    #[error("{target} is not among the replicas: {}", join_with_commas(.replicas))]
    UnknownTarget { target: Endpoint, replicas: Vec<Endpoint> },
    #[error("{target} has stopped replicating: {cause}")]
    TargetHalted { target: Endpoint, cause: String },
    #[error("{target} runs {version}, and {NON_KVD_MASTER_HINT}")]
    TargetNotKvd { target: Endpoint, version: String },
    #[error("{target} has replica-priority 0")]
    TargetPriorityZero { target: Endpoint },
    #[error("every replica runs Redis or Valkey, and {NON_KVD_MASTER_HINT}")]
    NoKvdReplica,
    #[error("no replica is eligible for promotion: {problems}")]
    NoEligibleReplica { problems: String },
    #[error("{0}")]
    ErrorReply(String),
}

#[derive(clap::Args)]
pub struct Options {
    /// The replica to promote, as `status` shows it [default: the best candidate]. If it is already the master, nothing changes
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint)]
    to: Option<Endpoint>,
    /// Do not wait for the master, or for a replica that has every write. Writes may be lost
    #[arg(long)]
    force: bool,
    /// Switch over even to a replica that would refuse the master's load or users
    #[arg(long)]
    ignore_drift: bool,
    /// How long to wait for the outcome
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    pub(super) target: GroupOptions,
}

pub(super) struct FailoverRequest<'a> {
    pub target: Option<&'a Endpoint>,
    pub is_forced: bool,
    pub ignores_drift: bool,
    pub timeout: Duration,
}

#[derive(Default, Serialize)]
pub(super) struct FailoverResult {
    group: String,
    #[serde(rename = "changed")]
    is_changed: bool,
    old_master: String,
    pub new_master: String,
    /// The time until the new master served and the sentinels agreed.
    duration_ms: u64,
    /// Describes the writes that are or may be lost.
    data_loss: Option<String>,
    steps: Vec<Step>,
}

impl FailoverResult {
    pub fn new_unchanged(report: &Report) -> Self {
        let master = report.reported_master().address.to_string();
        Self { group: report.name.clone(), old_master: master.clone(), new_master: master, ..Self::default() }
    }
}

pub(super) async fn run(sentinels: &SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    let report = sentinels.fetch_report(options.target.group.as_deref()).await?;
    let request = FailoverRequest {
        target: options.to.as_ref(),
        is_forced: options.force,
        ignores_drift: options.ignore_drift,
        timeout: options.wait,
    };
    output
        .print_json(request_failover(&sentinels.with_discovered(&report), &report, &request, output).await?);
    Ok(0)
}

pub(super) async fn request_failover(
    sentinels: &SentinelClient,
    report: &Report,
    request: &FailoverRequest<'_>,
    output: Output,
) -> Result<FailoverResult, Error> {
    let name = &report.name;
    let old_master = report.reported_master().address.to_string();
    let mut result = FailoverResult::new_unchanged(report);
    if report.master.is_some() && request.target.is_some_and(|target| target.to_string() == old_master) {
        output.print_text(format_args!("{old_master} is already the master of {name}."));
        return Ok(result);
    }
    let (leader, address) = select_leader(report, request)?;
    result.data_loss = describe_data_loss_risk(report, leader, request);
    result.data_loss.iter().for_each(|risk| output.print_text(format_args!("Warning: {risk}.")));
    output.print_text(format_args!(
        "Asking sentinel {} to replace {old_master}, the master of {name}.",
        leader.address
    ));

    let started_at = Instant::now();
    let mut session = sentinels.connector.connect_to_sentinel(address).await?;
    let target = request.target.map(Endpoint::to_string);
    // kvsentinel 0.1.0 has neither the check nor the option.
    let drift_flag =
        (request.ignores_drift && leader.is_kvsentinel && leader.version.as_deref() != Some("kvd 0.1.0"))
            .then_some("IGNORE-DRIFT");
    let force_flag = (request.is_forced && leader.is_kvsentinel).then_some("FORCE");
    let args = Vec::from_iter(
        ["SENTINEL", "FAILOVER", name]
            .into_iter()
            .chain(force_flag)
            .chain(drift_flag)
            .chain(target.as_deref()),
    );
    while let Value::Error(error_reply) = session.try_call(&args).await.map_err(to_unknown_outcome_error)? {
        if !request.is_forced
            || MonitorError::from_reply(&error_reply) != Some(MonitorError::NoGoodReplica)
            || started_at.elapsed() > FORCE_RETRY_TIMEOUT
        {
            let reason = find_rejection_reason(error_reply, report, request);
            return Err(FailoverError::Rejected { group: name.clone(), reason }.into());
        }
        tokio::time::sleep(FORCE_RETRY_PERIOD).await;
    }
    let mut promoted_address = None;
    if leader.is_kvsentinel {
        let failover = wait_for_outcome(&mut session, leader, name, request.timeout).await?;
        failover.format_timeline().for_each(|line| output.print_text(line));
        if failover.new_master.is_none() {
            return Err(FailoverError::Aborted { outcome: failover.outcome.to_string() }.into());
        }
        result.data_loss =
            failover.find_step("+data-loss").map(|step| step.detail.clone()).or(result.data_loss);
        promoted_address = failover.new_master;
        result.steps = failover.steps;
    }

    let is_complete = |current_report: &Report| {
        let has_new_master = current_report.epoch > report.epoch
            && (promoted_address.is_some() || current_report.master.as_ref() != Some(&old_master));
        has_new_master
            && current_report.master.is_some()
            && current_report.iter_disagreeing_views().next().is_none()
    };
    let current_report = sentinels
        .poll_report_until(name, request.timeout.saturating_sub(started_at.elapsed()), is_complete)
        .await?;
    let Some(master) = current_report.master.clone().filter(|_| is_complete(&current_report)) else {
        let timeout = request.timeout;
        let problems = current_report.format_problems();
        return Err(Error::Failover(match promoted_address {
            Some(new_master) => FailoverError::NotConverged { new_master, timeout, problems },
            None => FailoverError::NoNewMaster { timeout, problems },
        }));
    };
    let result = FailoverResult {
        is_changed: true,
        new_master: master,
        duration_ms: to_millis(started_at.elapsed()),
        ..result
    };
    output.print_text(format_args!(
        "{} is the master of {name}, after {} ms.",
        result.new_master, result.duration_ms
    ));
    Ok(result)
}

/// Returns the sentinel that is best suited to lead the failover, and the address at which it replied.
fn select_leader<'a>(
    report: &'a Report,
    request: &FailoverRequest,
) -> Result<(&'a Sentinel, &'a Endpoint), Error> {
    let best_view = report.views().max_by_key(|(sentinel, view)| {
        let reachable_count = view.servers().chain(&view.peers).filter(|node| node.is_usable()).count();
        (sentinel.is_kvsentinel, view.epoch(), sentinel.is_voter, !sentinel.is_tilted, reachable_count)
    });
    match best_view.and_then(|(sentinel, _)| Some((sentinel, sentinel.connected_address.as_ref()?))) {
        Some(leader) if leader.0.is_kvsentinel || request.is_forced && request.target.is_none() => Ok(leader),
        _ => Err(FailoverError::RequiresForce.into()),
    }
}

/// Returns why the failover may lose writes, or `None` if it cannot.
fn describe_data_loss_risk(report: &Report, leader: &Sentinel, request: &FailoverRequest) -> Option<String> {
    let is_eligible = |address: &Endpoint| request.target.is_none_or(|target| target == address);
    let mut eligible_replicas = report
        .replicas()
        .iter()
        .filter(|replica| replica.state == NodeState::Up && is_eligible(&replica.address));
    let offsets = eligible_replicas
        .clone()
        .filter_map(|replica| Some(format!("{} has {}", replica.address, replica.offset?)));
    let master_offset =
        report.reported_master().offset.map(|offset| format!("the master was last seen at {offset}"));
    let offsets = join_with_commas(master_offset.into_iter().chain(offsets));
    let master = report.reported_master();
    let is_master_eligible =
        master.state == NodeState::Waiting && master.is_member == Some(true) && is_eligible(&master.address);
    match report.member_count {
        Some(_) if !request.is_forced => None,
        Some(_) if is_master_eligible || eligible_replicas.any(|replica| replica.is_member == Some(true)) => {
            (report.views().count() < report.required_votes).then(|| {
                "without a majority of the sentinels, the list of members may be stale; the writes of a \
                 master in another partition may be lost"
                    .into()
            })
        }
        Some(_) => Some(format!(
            "no member is available for promotion, so the acknowledged writes that the new master lacks are \
             permanently lost (offsets: {offsets})"
        )),
        None if leader.is_kvsentinel && !request.is_forced && report.master.is_some() => None,
        None => Some(format!(
            "writes that have not reached the new master are lost, and so are those that the old master accepts \
             until it is demoted (offsets: {offsets})"
        )),
    }
}

fn to_unknown_outcome_error(error: Error) -> FailoverError {
    FailoverError::LeaderUnavailable(Box::new(error))
}

fn find_rejection_reason(error_reply: String, report: &Report, request: &FailoverRequest) -> RejectionReason {
    let replicas = report.replicas();
    let error = MonitorError::from_reply(&error_reply);
    let target = request
        .target
        .map(|target| (target.clone(), replicas.iter().find(|replica| replica.address == *target)));
    let is_redis_or_valkey = |replica: &Server| {
        report.member_count.is_some() && replica.version.is_some() && !replica.info.is_kvd()
    };
    let problems = report.format_problems();
    match target {
        Some((target, None)) if error == Some(MonitorError::UnknownNode) => {
            let replicas = replicas.iter().map(|replica| replica.address.clone()).collect();
            RejectionReason::UnknownTarget { target, replicas }
        }
        _ if error != Some(MonitorError::NoGoodReplica) => RejectionReason::ErrorReply(error_reply),
        Some((target, Some(replica))) if replica.state == NodeState::Halted => {
            RejectionReason::TargetHalted {
                target,
                cause: replica.get_halt_cause().unwrap_or_default().into(),
            }
        }
        Some((target, Some(replica))) if is_redis_or_valkey(replica) => {
            RejectionReason::TargetNotKvd { target, version: replica.version.clone().unwrap_or_default() }
        }
        None if !replicas.is_empty() && replicas.iter().all(is_redis_or_valkey) => {
            RejectionReason::NoKvdReplica
        }
        Some((target, Some(replica))) if replica.priority == Some(0) => {
            RejectionReason::TargetPriorityZero { target }
        }
        _ if problems.is_empty() => RejectionReason::ErrorReply(error_reply),
        _ => RejectionReason::NoEligibleReplica { problems },
    }
}

async fn wait_for_outcome(
    session: &mut Session,
    leader: &Sentinel,
    name: &str,
    timeout: Duration,
) -> Result<HistoryEntry, Error> {
    let started_at = Instant::now();
    let mut requested_at_ms = None;
    loop {
        let reply = session.call(&["SENTINEL", "HISTORY", name]).await.map_err(to_unknown_outcome_error)?;
        let mut failovers = HistoryEntry::parse_history(&reply, leader).into_iter().rev();
        let failover = failovers.find(|failover| {
            failover.find_step("+failover-requested").is_some()
                && failover.at_ms == *requested_at_ms.get_or_insert(failover.at_ms)
        });
        match failover {
            Some(failover) if failover.outcome != FailoverOutcome::InProgress => return Ok(failover),
            _ if started_at.elapsed() >= timeout => {
                return Err(FailoverError::StillInProgress { leader: leader.address.clone(), timeout }.into());
            }
            _ => sleep(POLL_INTERVAL / 5).await,
        }
    }
}
