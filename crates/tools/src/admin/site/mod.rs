//! `kvsentinel promote-site`: makes an asynchronous replica the master, after the first site is lost.

mod first_site;
mod servers;

use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use serde::Serialize;

use self::servers::{MissingWrites, SiteServer};
use super::failover::{FailoverRequest, request_failover};
use super::format::format_sentinel_command;
use super::report::Report;
use super::survey::SentinelClient;
use super::{GroupOptions, Output};
use crate::connect::{parse_endpoint, parse_seconds};
use crate::restore::Until;
use crate::{Error, join_with_commas};

pub(super) const HELP: &str = "\
Make sure first that the first site stays down: this command sees only what it can reach. Pass the
sentinels of the second site in --sentinel, and the servers' password too.

Examples:
  kvsentinel promote-site orders --server 10.1.0.1:6379,10.1.0.2:6379 --dry-run
  kvsentinel promote-site orders --server 10.1.0.1:6379,10.1.0.2:6379
  kvsentinel promote-site orders --until 2027-01-08T14:30:00Z

Exit codes: 0 the new master serves, 1 refused or failed, 2 no such group, 3 no sentinel replies.";

/// Sentinels that have just started learn the group from a replica within this time.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// The other servers may need a full sync, which the command does not wait for.
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the second site was not promoted.
#[derive(Debug, thiserror::Error)]
pub enum SiteError {
    #[error(
        "nothing was changed, because the first site is not lost: {evidence}. To move the master while it serves, \
         set replica-asynchronous no on the target and run {}; if no master serves, add --force",
        format_sentinel_command(&["failover", .group, "--to", "HOST:PORT"])
    )]
    FirstSiteUp { group: String, evidence: String },
    #[error(
        "the sentinels have no group configuration for {0}. Their `sentinel monitor` must name a running replica of \
         a protected group; in an unprotected group, use REPLICAOF NO ONE"
    )]
    NotProtected(String),
    #[error("the sentinels know no asynchronous replica of {0}; pass the second site's servers in --server")]
    NoAsynchronousReplica(String),
    #[error("{0} is in no protected group; leave it out of --server, and add it after the promotion")]
    NotEnrolled(Endpoint),
    #[error("no server of the second site can be promoted: {0}")]
    NoCandidate(String),
    #[error("the sentinels have not discovered {}; check that they belong to this group", join_with_commas(.0))]
    Undiscovered(Vec<Endpoint>),
    #[error("{0} is the master already, so --until and --to cannot be applied")]
    AlreadyPromoted(Endpoint),
}

#[derive(clap::Args)]
pub struct Options {
    /// The second site's servers [default: the asynchronous replicas that the sentinels know]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint, value_delimiter = ',')]
    server: Vec<Endpoint>,
    /// The server to promote [default: the one that has received the most]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint)]
    to: Option<Endpoint>,
    /// Promote a delayed replica without the writes from this time (RFC 3339) or offset on
    #[arg(long, value_name = "TIME|OFFSET")]
    until: Option<Until>,
    /// Run the checks and print what may be missing, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for each step
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    pub(super) target: GroupOptions,
}

#[derive(Serialize)]
struct PromotionResult {
    group: String,
    #[serde(rename = "changed")]
    is_changed: bool,
    old_master: String,
    new_master: String,
    /// `None` if the new master was promoted earlier.
    missing: Option<MissingWrites>,
    /// The number of members at the end, including the master.
    sync_members: Option<u64>,
    warnings: Vec<String>,
}

pub(super) async fn run(sentinels: &SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    let name = sentinels.fetch_report(options.target.group.as_deref()).await?.name;
    let is_discovered =
        |report: &Report| report.member_count.is_some() && !list_site_addresses(report, options).is_empty();
    let report =
        sentinels.poll_report_until(&name, DISCOVERY_TIMEOUT.min(options.wait), is_discovered).await?;
    let addresses = list_site_addresses(&report, options);
    if report.member_count.is_none() {
        return Err(SiteError::NotProtected(name).into());
    } else if addresses.is_empty() {
        return Err(SiteError::NoAsynchronousReplica(name).into());
    }
    let sentinels = &sentinels.with_discovered(&report);
    let (site, warnings) = servers::fetch_site(&sentinels.connector, &addresses).await?;
    warnings.iter().for_each(|warning| output.print_text(format_args!("Warning: {warning}.")));
    let old_master = report.reported_master().address.to_string();
    let mut result = PromotionResult {
        group: name,
        is_changed: false,
        new_master: old_master.clone(),
        old_master,
        missing: None,
        sync_members: report.member_count,
        warnings,
    };
    // An earlier run may have been interrupted after the promotion.
    let master_address = match site.iter().find(|server| server.is_master_of(&report)) {
        Some(master)
            if options.until.is_some() || options.to.as_ref().is_some_and(|to| *to != master.address) =>
        {
            return Err(SiteError::AlreadyPromoted(master.address.clone()).into());
        }
        Some(master) => {
            output.print_text(format_args!("{} is already the master of {}.", master.address, report.name));
            master.address.clone()
        }
        None => promote_server(sentinels, &site, options, &mut result, output).await?,
    };
    if options.dry_run {
        output.print_text("Nothing was changed (--dry-run).");
    } else {
        form_group(sentinels, &site, &master_address, &mut result, output).await?;
    }
    output.print_json(result);
    Ok(0)
}

fn list_site_addresses(report: &Report, options: &Options) -> Vec<Endpoint> {
    let mut addresses = options.server.clone();
    if addresses.is_empty() {
        let replicas = report.replicas().iter().filter(|replica| replica.is_asynchronous);
        addresses.extend(replicas.map(|replica| replica.address.clone()));
    }
    addresses.extend(options.to.clone());
    addresses.sort();
    addresses.dedup();
    addresses
}

/// Returns the address of the promoted server, as the options give it.
async fn promote_server(
    sentinels: &SentinelClient,
    site: &[SiteServer],
    options: &Options,
    result: &mut PromotionResult,
    output: Output,
) -> Result<Endpoint, Error> {
    let site = &first_site::check_first_site_lost(sentinels, &result.group, site, options.wait).await?;
    let target = servers::select_target(site, options.to.as_ref(), options.until.is_some())?;
    let until = options.until.map(|until| match until {
        Until::Time(time) => time.to_string(),
        Until::Offset(offset) => offset.to_string(),
    });
    let mut missing = MissingWrites::from_server(target, until.clone());
    result.new_master = target.address.to_string();
    output.print_text(format_args!("No server of the first site replies. Selected {}.", target.address));
    if options.dry_run {
        missing.format_lines().for_each(|line| output.print_text(line));
        result.missing = Some(missing);
        return Ok(target.address.clone());
    }
    let report = introduce_servers(sentinels, &result.group, site, options.wait).await?;
    if target.is_delayed() {
        output.print_text(format_args!("Applying the delayed writes on {}.", target.address));
        let mut session = sentinels.connector.connect_to_server(&target.address).await?;
        session.timeout = options.wait;
        session.call(&["DELAY", "APPLY", until.as_deref().unwrap_or("ALL")]).await?;
        let applied = SiteServer::new(target.address.clone(), &session.call(&["INFO"]).await?);
        missing.applied_offset = applied.info.get_number("slave_repl_offset");
    }
    missing.format_lines().for_each(|line| output.print_text(line));
    result.missing = Some(missing);
    let known_address = target.find_in(&report).map(|server| &server.address);
    let request = FailoverRequest {
        target: known_address,
        is_forced: true,
        ignores_drift: true,
        timeout: options.wait,
    };
    result.new_master = request_failover(sentinels, &report, &request, output).await?.new_master;
    result.is_changed = true;
    Ok(target.address.clone())
}

/// Makes the sentinels discover all of `site`. New sentinels know only the replica that their config names.
async fn introduce_servers(
    sentinels: &SentinelClient,
    group: &str,
    site: &[SiteServer],
    timeout: Duration,
) -> Result<Report, Error> {
    let list_unknown = |report: &Report| {
        let unknown_servers = site.iter().filter(|server| !server.is_known_to_all(report));
        Vec::from_iter(unknown_servers.map(|server| server.address.clone()))
    };
    let mut report = sentinels.fetch_report(Some(group)).await?;
    let started_at = Instant::now();
    while !list_unknown(&report).is_empty() {
        if started_at.elapsed() > DISCOVERY_TIMEOUT.min(timeout) {
            return Err(SiteError::Undiscovered(list_unknown(&report)).into());
        }
        // In a group without a master, this only makes the two servers connect. They report each other.
        if let Some(known) = site.iter().find_map(|server| server.find_in(&report)) {
            let others = site.iter().filter(|server| server.find_in(&report).is_none());
            let request = ["REPLICAOF", &known.address.host, &known.address.port.to_string()];
            let replies =
                sentinels.connector.call_servers(others.map(|server| &server.address), &request).await;
            replies.into_iter().try_for_each(|reply| reply.map(drop))?;
        }
        let is_complete = |report: &Report| list_unknown(report).is_empty();
        report = sentinels.poll_report_until(group, Duration::from_secs(1), is_complete).await?;
    }
    Ok(report)
}

/// Lets the master and the undelayed servers of `site` be members.
async fn form_group(
    sentinels: &SentinelClient,
    site: &[SiteServer],
    master_address: &Endpoint,
    result: &mut PromotionResult,
    output: Output,
) -> Result<(), Error> {
    let servers = site.iter().filter(|server| server.address == *master_address || !server.is_delayed());
    for server in servers.clone() {
        let address = &server.address;
        let mut session = sentinels.connector.connect_to_server(address).await?;
        session.call(&["CONFIG", "SET", "replica-asynchronous", "no", "replica-delay", "0"]).await?;
        output.print_text(format_args!("{address} is no longer asynchronous."));
        result.is_changed |= server.is_asynchronous();
        if let Err(error) = session.call(&["CONFIG", "STORE", "replica-asynchronous", "replica-delay"]).await
        {
            let warning = format!(
                "remove replica-asynchronous and replica-delay from the config of {address}, or a restart sets them \
                 again ({error})"
            );
            output.print_text(format_args!("Warning: {warning}."));
            result.warnings.push(warning);
        }
    }
    let has_replica = servers.count() > 1;
    let is_complete = |report: &Report| !has_replica || report.member_count > Some(1);
    let report = sentinels.poll_report_until(&result.group, MEMBERSHIP_TIMEOUT, is_complete).await?;
    result.sync_members = report.member_count;
    output.print_text(match report.member_count {
        Some(member_count @ 2..) => format!("{member_count} members hold every acknowledged write."),
        _ if has_replica => "The master is the only member, until another server has synced.".into(),
        _ => "The master is the only member. Add a replica, so that the group can fail over.".into(),
    });
    output.print_text(
        "When the first site reaches this one again, its servers keep their data in preserved-* directories, and \
         become replicas.",
    );
    Ok(())
}
