//! The second site's servers: which one to promote, and what it may lack.

use std::time::{Duration, UNIX_EPOCH};

use kvd_config::Endpoint;
use kvd_resp::Value;
use serde::Serialize;

use super::SiteError;
use crate::Error;
use crate::admin::fields::ReplyFields;
use crate::admin::report::{Report, Server};
use crate::connect::Connector;

/// A server of the second site that replies.
pub(super) struct SiteServer {
    pub address: Endpoint,
    pub info: ReplyFields,
}

impl SiteServer {
    pub fn new(address: Endpoint, info: &Value) -> Self {
        Self { address, info: ReplyFields::from_info(info) }
    }

    pub fn is_asynchronous(&self) -> bool {
        self.info.get("replica_asynchronous").is_some()
    }

    pub fn is_delayed(&self) -> bool {
        self.info.get("replica_delay_paused").is_some()
    }

    /// Whether its control link to a master is open. Without heartbeats, that closes after twice `sync-timeout`.
    pub fn has_master_link(&self) -> bool {
        self.info.get_text("role") == "slave" && self.info.get_text("protection") != "waiting"
    }

    /// Whether it is the group's master, even one that cannot commit and so reports the role of a replica.
    fn is_leader(&self) -> bool {
        self.info.get("commit_offset").is_some()
    }

    fn get_received_offset(&self) -> Option<u64> {
        self.info.get_number("slave_read_repl_offset")
    }

    fn is_described_by(&self, node: &ReplyFields) -> bool {
        node.get("runid").is_some_and(|run_id| run_id == self.info.get_text("run_id"))
    }

    /// The sentinels may know it by another address.
    pub fn is_same_server(&self, server: &Server) -> bool {
        server.observations.0.iter().any(|(_, node)| self.is_described_by(node))
    }

    pub fn find_in<'a>(&self, report: &'a Report) -> Option<&'a Server> {
        report.servers.iter().find(|server| self.is_same_server(server))
    }

    /// Whether every sentinel that replies has reached it.
    pub fn is_known_to_all(&self, report: &Report) -> bool {
        report.views().all(|(_, view)| view.servers().any(|node| self.is_described_by(node)))
    }

    pub fn is_master_of(&self, report: &Report) -> bool {
        self.info.get_text("role") == "master" && self.is_same_server(report.reported_master())
    }

    fn find_ineligible_reason(&self, needs_delay: bool) -> Option<String> {
        let reason = if let Some(cause) = self.info.get("replication_halted") {
            format!("has stopped replicating: {cause}")
        } else if self.info.get_text("loading") == "1" {
            "is loading its data".into()
        } else if self.get_received_offset().unwrap_or(0) == 0 && self.info.count_keys() == 0 {
            "has received no data".into()
        } else if needs_delay && !self.is_delayed() {
            "has no replica-delay, which --until needs".into()
        } else {
            return None;
        };
        Some(format!("{} {reason}", self.address))
    }
}

/// Returns the servers at `addresses` that reply, and a warning for each that does not.
pub(super) async fn fetch_site(
    connector: &Connector,
    addresses: &[Endpoint],
) -> Result<(Vec<SiteServer>, Vec<String>), Error> {
    let (mut site, mut warnings) = (Vec::new(), Vec::new());
    for (address, reply) in addresses.iter().zip(connector.call_servers(addresses, &["INFO"]).await) {
        match reply.map(|info| SiteServer::new(address.clone(), &info)) {
            Ok(server) if server.info.get("failover_epoch").is_none() => {
                return Err(SiteError::NotEnrolled(server.address).into());
            }
            Ok(server) => site.push(server),
            Err(error @ Error::Node { .. }) if !error.is_authentication_failure() => {
                warnings.push(format!("leaving out {error}"))
            }
            Err(error) => return Err(error),
        }
    }
    if site.is_empty() {
        Err(SiteError::NoCandidate(warnings.join("; ")).into())
    } else {
        Ok((site, warnings))
    }
}

/// With `needs_delay`, selects the server that has applied the least. Otherwise selects the one that has received the
/// most, and among those the master or an undelayed one.
pub(super) fn select_target<'a>(
    site: &'a [SiteServer],
    requested: Option<&Endpoint>,
    needs_delay: bool,
) -> Result<&'a SiteServer, SiteError> {
    let servers = site.iter().filter(|server| requested.is_none_or(|address| *address == server.address));
    let candidates = servers.clone().filter(|server| server.find_ineligible_reason(needs_delay).is_none());
    let target = match needs_delay {
        true => candidates.min_by_key(|server| server.info.get_number("slave_repl_offset")),
        false => candidates
            .max_by_key(|server| (server.get_received_offset(), server.is_leader(), !server.is_delayed())),
    };
    target.ok_or_else(|| {
        let reasons = Vec::from_iter(servers.filter_map(|server| server.find_ineligible_reason(needs_delay)));
        SiteError::NoCandidate(match requested {
            Some(address) if reasons.is_empty() => format!("{address} does not reply"),
            _ => reasons.join("; "),
        })
    })
}

/// What the promoted server may lack.
#[derive(Serialize)]
pub(super) struct MissingWrites {
    received_offset: Option<u64>,
    /// The offset at which the old master was last seen.
    master_offset: Option<u64>,
    /// The stream that the old master is known to have had, and that did not arrive.
    known_bytes: Option<u64>,
    /// Every write from before this time has arrived.
    complete_until: Option<String>,
    /// The value of `--until`.
    until: Option<String>,
    /// On a delayed replica, once its log is applied.
    pub applied_offset: Option<u64>,
}

impl MissingWrites {
    pub fn from_server(server: &SiteServer, until: Option<String>) -> Self {
        let received_offset = server.get_received_offset();
        let master_offset = server.info.get_number("master_last_seen_offset");
        // The formatter handles only the years up to 9999.
        let complete_until_ms =
            server.info.get_number("replica_complete_until_ms").filter(|&ms| ms < 1 << 47);
        let format_time =
            |ms| humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(ms)).to_string();
        Self {
            received_offset,
            master_offset,
            known_bytes: master_offset.zip(received_offset).map(|(end, start)| end.saturating_sub(start)),
            complete_until: complete_until_ms.map(format_time),
            until,
            applied_offset: None,
        }
    }

    pub fn format_lines(&self) -> impl Iterator<Item = String> {
        let offset = self.received_offset.unwrap_or(0);
        let extent = match &self.complete_until {
            Some(time) => format!(
                "MAY BE MISSING: writes after {time}. It has received every earlier write, and the stream up to \
                 offset {offset}."
            ),
            None => format!(
                "MAY BE MISSING: writes after offset {offset}. Their time is unknown, since it has not caught up \
                 with a master since it started."
            ),
        };
        let known_loss =
            self.known_bytes.zip(self.master_offset).filter(|(bytes, _)| *bytes > 0).map(|(bytes, end)| {
                format!(
                    "MISSING: at least {bytes} bytes of the stream. The master was last seen at offset {end}."
                )
            });
        let omission = self.until.as_ref().map(|until| {
            let stop = self.applied_offset.map(|offset| format!(", after offset {offset}")).unwrap_or_default();
            format!("LEFT OUT: the writes from {until} on{stop}. The server keeps them in a preserved-* directory.")
        });
        [extent].into_iter().chain(known_loss).chain(omission)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn master_that_cannot_commit_is_preferred_to_its_replica() {
        let create_server = |port, fields: &str| {
            let info = format!("role:slave\r\nslave_read_repl_offset:9\r\n{fields}");
            SiteServer::new(Endpoint::new("host", port), &Value::Bulk(info.into()))
        };
        let site = [create_server(1, "commit_offset:5\r\n"), create_server(2, "")];
        assert_eq!(select_target(&site, None, false).unwrap().address.port, 1);
    }
}
