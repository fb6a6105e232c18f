//! Checks that no server of the first site replies: to this command, to a sentinel, or to a replica.

use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use tokio::time::sleep;

use super::SiteError;
use super::servers::{SiteServer, fetch_site};
use crate::admin::fields::{RESPONSE_TIMEOUT_MS, ReplyFields};
use crate::admin::report::{Report, Server};
use crate::admin::survey::SentinelClient;
use crate::{Error, NodeError};

/// The sentinels and the replicas take this long to notice a loss that has just happened.
const DETECTION_TIMEOUT: Duration = Duration::from_millis(2 * RESPONSE_TIMEOUT_MS);
const POLL_PERIOD: Duration = Duration::from_millis(200);

/// Returns the state of `site` once the first site is found to be lost. A server refuses `REPLICAOF` until its link
/// to the master has timed out, so that is awaited too, for up to `link_timeout`.
pub(super) async fn check_first_site_lost(
    sentinels: &SentinelClient,
    group: &str,
    site: &[SiteServer],
    link_timeout: Duration,
) -> Result<Vec<SiteServer>, Error> {
    let build_error = |evidence| SiteError::FirstSiteUp { group: group.into(), evidence }.into();
    let mut report = sentinels.fetch_report(Some(group)).await?;
    let first_site = Vec::from_iter(iter_first_site(&report, site).map(|server| &server.address));
    let replies = sentinels.connector.call_servers(first_site.iter().copied(), &["PING"]).await;
    for (address, reply) in first_site.into_iter().zip(replies) {
        if let Ok(_)
        | Err(Error::Node { cause: NodeError::ErrorReply(_) | NodeError::PasswordRequired, .. }) = reply
        {
            return Err(build_error(format!("{address} replies")));
        }
    }
    let addresses: Vec<Endpoint> = site.iter().map(|server| server.address.clone()).collect();
    let started_at = Instant::now();
    loop {
        let is_final = started_at.elapsed() >= DETECTION_TIMEOUT;
        report = sentinels.fetch_report(Some(group)).await?;
        let (site, _) = fetch_site(&sentinels.connector, &addresses).await?;
        let master_address = &report.reported_master().address;
        let has_master = iter_first_site(&report, &site).any(|server| server.address == *master_address);
        let linked_server = site.iter().find(|server| has_master && server.has_master_link());
        match (find_evidence(&report, &site), linked_server) {
            (None, None) => return Ok(site),
            (None, Some(server)) if started_at.elapsed() >= link_timeout => {
                return Err(build_error(format!("{} has a link to the master", server.address)));
            }
            (Some(evidence), _) if is_final => return Err(build_error(evidence)),
            _ => sleep(POLL_PERIOD).await,
        }
    }
}

/// The servers outside `site` that are master, or could be.
fn iter_first_site<'a>(report: &'a Report, site: &'a [SiteServer]) -> impl Iterator<Item = &'a Server> {
    report.servers.iter().filter(|server| {
        !server.is_asynchronous
            && (server.priority != Some(0) || server.is_member == Some(true))
            && !site.iter().any(|site_server| site_server.is_same_server(server))
    })
}

fn find_evidence(report: &Report, site: &[SiteServer]) -> Option<String> {
    let is_replying = |node: &ReplyFields| {
        (node.get("runid").is_some() || node.get("login-refused").is_some())
            && node.is_reachable()
            && !node.is_unresponsive()
    };
    let observed = iter_first_site(report, site).find_map(|server| {
        let sentinel = *server.observations.filter_observers(is_replying).first()?;
        Some(format!("{} replies to sentinel {sentinel}", server.address))
    });
    observed.or_else(|| {
        let has_recent_reply = |server: &&SiteServer| {
            server.info.get_number("master_last_reply_ms_ago").is_some_and(|age| age < RESPONSE_TIMEOUT_MS)
        };
        site.iter().find(has_recent_reply).map(|server| format!("the master replies to {}", server.address))
    })
}
