//! Queries all sentinels concurrently. No server is contacted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_resp::Value;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::POLL_INTERVAL;
use super::fields::ReplyFields;
use super::merge::build_report;
use super::report::Report;
use crate::connect::Connector;
use crate::session::Session;
use crate::{Error, InputError, NodeError};

/// How long to wait for a sentinel that the others already report as unresponsive.
const UNRESPONSIVE_GRACE_PERIOD: Duration = Duration::from_millis(250);
const UNRESPONSIVE_AFTER_MS: u64 = 1000;
const MAX_SENTINELS: usize = 256;

/// One sentinel's view of one group.
#[derive(Clone, Default)]
pub(crate) struct GroupView {
    pub master: ReplyFields,
    pub replicas: Vec<ReplyFields>,
    pub peers: Vec<ReplyFields>,
    /// The servers' last `INFO`s.
    pub infos: Vec<ReplyFields>,
    /// The ids of the voters of a protected group. Empty for an unprotected one.
    pub voters: Vec<String>,
}

impl GroupView {
    pub fn servers(&self) -> impl Iterator<Item = &ReplyFields> {
        std::iter::once(&self.master).chain(&self.replicas)
    }

    pub fn epoch(&self) -> u64 {
        self.master.get_number("config-epoch").unwrap_or(0)
    }

    pub fn is_paused(&self) -> bool {
        self.master.get_text("paused") == "1"
    }
}

/// The replies of one sentinel to a survey.
#[derive(Clone, Default)]
pub(crate) struct SentinelResponse {
    /// The address at which the sentinel replied.
    pub address: Endpoint,
    /// `None` before Redis 6.2, which added `SENTINEL MYID`.
    pub id: Option<String>,
    pub info: ReplyFields,
    pub group_names: Vec<String>,
    pub views: BTreeMap<String, GroupView>,
}

impl SentinelResponse {
    pub fn is_same_sentinel(&self, peer: &ReplyFields) -> bool {
        self.id.as_ref().map_or(self.address == peer.get_address(), |id| id == peer.get_text("runid"))
    }

    pub fn is_kvsentinel(&self) -> bool {
        self.views.values().any(|view| view.master.get("protection").is_some())
    }

    fn peers(&self) -> impl Iterator<Item = &ReplyFields> {
        self.views.values().flat_map(|view| &view.peers)
    }
}

/// The replies and failures of all sentinels that were queried.
#[derive(Default)]
pub(crate) struct Survey {
    pub seed_addresses: Vec<Endpoint>,
    /// One per sentinel, even if it replied at several addresses.
    pub responses: Vec<SentinelResponse>,
    pub failures: BTreeMap<Endpoint, NodeError>,
}

impl Survey {
    pub fn build_reports(&self) -> Vec<Report> {
        let group_names =
            BTreeSet::from_iter(self.responses.iter().flat_map(|response| response.views.keys()));
        group_names.into_iter().filter_map(|name| build_report(self, name)).collect()
    }

    fn is_unlikely_to_respond(&self, address: &Endpoint) -> bool {
        let mut peers = self
            .responses
            .iter()
            .flat_map(SentinelResponse::peers)
            .filter(|peer| peer.get_address() == *address);
        peers.any(|peer| {
            !peer.is_reachable()
                || peer.get_number("last-ping-sent") > Some(UNRESPONSIVE_AFTER_MS)
                || self.responses.iter().any(|response| response.is_same_sentinel(peer))
        })
    }
}

/// Queries the sentinels at `seed_addresses`, and those that they know.
#[derive(Clone)]
pub(crate) struct SentinelClient {
    pub connector: Connector,
    pub seed_addresses: Vec<Endpoint>,
}

impl SentinelClient {
    /// Queries the seed sentinels and all that they know. Fails if no sentinel replies, or no group matches
    /// `group_filter`.
    pub async fn run_survey(&self, group_filter: Option<&str>) -> Result<Survey, Error> {
        let mut survey = Survey { seed_addresses: self.seed_addresses.clone(), ..Survey::default() };
        let mut queried = BTreeSet::new();
        let mut pending = BTreeSet::new();
        let mut tasks = JoinSet::new();
        let mut discovered = self.seed_addresses.clone();
        loop {
            for address in discovered.drain(..) {
                if queried.len() < MAX_SENTINELS && queried.insert(address.clone()) {
                    pending.insert(address.clone());
                    let connector = self.connector.clone();
                    let group_filter = group_filter.map(str::to_owned);
                    tasks.spawn(async move {
                        (query_sentinel(&connector, &address, group_filter).await, address)
                    });
                }
            }
            let next_result = match pending.iter().all(|address| survey.is_unlikely_to_respond(address)) {
                true => timeout_at(Instant::now() + UNRESPONSIVE_GRACE_PERIOD, tasks.join_next())
                    .await
                    .ok()
                    .flatten(),
                false => tasks.join_next().await,
            };
            let Some(next_result) = next_result else { break };
            let (result, address) = next_result.map_err(std::io::Error::other)?;
            pending.remove(&address);
            match result {
                Ok(response) => {
                    discovered.extend(response.peers().map(ReplyFields::get_address));
                    if response.id.is_none()
                        || survey.responses.iter().all(|existing| existing.id != response.id)
                    {
                        survey.responses.push(response);
                    }
                }
                Err(Error::Node { cause, .. }) => drop(survey.failures.insert(address, cause)),
                Err(error) => return Err(error),
            }
        }
        survey.failures.extend(pending.into_iter().map(|address| (address, NodeError::Unresponsive)));
        survey.responses.sort_by(|a, b| a.address.cmp(&b.address));

        if survey.responses.is_empty() {
            return Err(match survey.failures.values().any(NodeError::is_authentication_failure) {
                true => Error::SentinelAuthentication(survey.failures),
                false => Error::NoSentinel(survey.failures),
            });
        }
        if survey.responses.iter().all(|response| response.views.is_empty()) {
            let monitored_groups =
                BTreeSet::from_iter(survey.responses.into_iter().flat_map(|response| response.group_names));
            return Err(match group_filter.filter(|_| !monitored_groups.is_empty()) {
                Some(name) => Error::UnknownGroup { name: name.into(), monitored_groups },
                None => Error::NoGroups,
            });
        }
        Ok(survey)
    }

    /// Returns the report of the group `name`, or of the only group.
    pub async fn fetch_report(&self, name: Option<&str>) -> Result<Report, Error> {
        match <[Report; 1]>::try_from(self.run_survey(name).await?.build_reports()) {
            Ok([report]) => Ok(report),
            Err(reports) => {
                Err(InputError::AmbiguousGroup(reports.into_iter().map(|report| report.name).collect())
                    .into())
            }
        }
    }

    /// Returns the first report that satisfies `predicate`, or the last one before `timeout`.
    pub async fn poll_report_until(
        &self,
        name: &str,
        timeout: Duration,
        predicate: impl Fn(&Report) -> bool,
    ) -> Result<Report, Error> {
        let started_at = Instant::now();
        loop {
            let report = self.fetch_report(Some(name)).await;
            if report.as_ref().is_ok_and(&predicate) || started_at.elapsed() >= timeout {
                return report;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Adds the sentinels of `report` as seeds, so that later surveys survive a failure of the original
    /// seeds.
    pub fn with_discovered(&self, report: &Report) -> Self {
        let mut client = self.clone();
        let discovered = report.sentinels.iter().filter_map(|sentinel| sentinel.connected_address.clone());
        client.seed_addresses.extend(discovered.filter(|address| !self.seed_addresses.contains(address)));
        client
    }

    /// Sends `args` to all `addresses` concurrently, and returns the replies in the same order.
    pub async fn call_all(&self, addresses: &[Endpoint], args: &[&str]) -> Vec<Result<Value, NodeError>> {
        let args = Vec::from_iter(args.iter().map(|arg| arg.to_string()));
        let mut calls = JoinSet::new();
        for (index, address) in addresses.iter().cloned().enumerate() {
            let connector = self.connector.clone();
            let args = args.clone();
            let call = async move { connector.connect_to_sentinel(&address).await?.call(&args).await };
            calls.spawn(async move { (index, call.await.map_err(into_node_error)) });
        }
        BTreeMap::from_iter(calls.join_all().await).into_values().collect()
    }
}

/// Removes the node's address from `error`.
pub(crate) fn into_node_error(error: Error) -> NodeError {
    match error {
        Error::Node { cause, .. } => cause,
        other => std::io::Error::other(other).into(),
    }
}

async fn query_sentinel(
    connector: &Connector,
    address: &Endpoint,
    group_filter: Option<String>,
) -> Result<SentinelResponse, Error> {
    let mut sentinel = connector.connect_to_sentinel(address).await?;
    let masters = query_nodes(&mut sentinel, &["SENTINEL", "MASTERS"]).await?;
    let id = sentinel.try_call(&["SENTINEL", "MYID"]).await?;
    let mut response = SentinelResponse {
        address: address.clone(),
        id: id.as_str().filter(|_| !matches!(id, Value::Error(_))).map(Into::into),
        info: ReplyFields::from_info(&sentinel.try_call(&["INFO"]).await?),
        ..SentinelResponse::default()
    };
    for master in masters {
        let name = master.get_text("name").to_owned();
        if group_filter.as_ref().is_none_or(|group_filter| *group_filter == name) {
            response.views.insert(name.clone(), query_group_view(&mut sentinel, &name, master).await?);
        }
        response.group_names.push(name);
    }
    Ok(response)
}

async fn query_nodes(sentinel: &mut Session, args: &[&str]) -> Result<Vec<ReplyFields>, Error> {
    Ok(sentinel.call_for_array(args).await?.iter().map(ReplyFields::from_reply).collect())
}

async fn query_group_view(
    sentinel: &mut Session,
    name: &str,
    master: ReplyFields,
) -> Result<GroupView, Error> {
    let mut replicas = query_nodes(sentinel, &["SENTINEL", "SLAVES", name]).await?;
    if master.get_number("num-slaves") > Some(replicas.len() as u64) {
        // Other sentinels, and kvsentinel 0.1.0, reply with an error.
        let reply = sentinel.try_call(&["SENTINEL", "ASYNCHRONOUS-REPLICAS", name]).await?;
        for replica in reply.as_list().unwrap_or_default().iter().map(ReplyFields::from_reply) {
            if replicas.iter().all(|listed| listed.get_address() != replica.get_address()) {
                replicas.push(replica);
            }
        }
    }
    let peers = query_nodes(sentinel, &["SENTINEL", "SENTINELS", name]).await?;
    let cache = sentinel.try_call(&["SENTINEL", "INFO-CACHE", name]).await?;
    let cache_entries = cache.as_list().and_then(|pair| pair.get(1)?.as_list()).unwrap_or_default();
    let infos = cache_entries
        .iter()
        .filter_map(|entry| entry.as_list()?.get(1))
        .map(ReplyFields::from_info)
        .collect();
    let mut voters = Vec::new();
    if master.get_number("voters") > Some(0) {
        let configuration = sentinel.try_call(&["SENTINEL", "RECORD", name]).await?;
        let configuration: serde_json::Value =
            serde_json::from_slice(configuration.as_bytes().unwrap_or_default()).unwrap_or_default();
        let voter_entries = configuration["voters"].as_array().into_iter().flatten();
        voters.extend(voter_entries.filter_map(|voter| voter["sentinel"].as_str().map(Into::into)));
    }
    Ok(GroupView { master, replicas, peers, infos, voters })
}
