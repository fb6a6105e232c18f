//! Queries a cluster's nodes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::error::ClusterError;
use super::node_status::NodeStatus;
use super::report::{ClusterReport, NodeResponse};
use super::topology::{ClusterNode, Topology};
use crate::admin::POLL_INTERVAL;
use crate::admin::fields::ReplyFields;
use crate::admin::survey::into_node_error;
use crate::connect::{Connector, MAX_CONCURRENT_SESSIONS};
use crate::session::Session;
use crate::{Error, NodeError};

/// How long to wait for a node that the cluster already reports as down.
const DOWN_NODE_TIMEOUT: Duration = Duration::from_millis(500);
/// How many discovered nodes are kept as further seeds.
const MAX_SEED_COUNT: usize = 8;
const MIN_ID_PREFIX_LEN: usize = 4;

pub(crate) async fn query_topology(session: &mut Session) -> Result<Topology, Error> {
    let reply = session.call(&["CLUSTER", "NODES"]).await?;
    let topology = reply.as_str().and_then(|text| Topology::parse(text, &session.address.to_endpoint().host));
    topology.ok_or_else(|| session.build_reply_error("CLUSTER NODES", &reply))
}

pub(super) async fn query_node(connector: &Connector, address: &Endpoint) -> Result<NodeResponse, Error> {
    let mut session = connector.connect_to_server(address).await?;
    let reply = session.call(&["CLUSTER", "STATUS"]).await?;
    Ok(NodeResponse {
        status: reply
            .as_bytes()
            .and_then(NodeStatus::parse)
            .ok_or_else(|| session.build_reply_error("CLUSTER STATUS", &reply))?,
        info: ReplyFields::from_info(&session.call(&["INFO"]).await?),
        cluster_info: ReplyFields::from_info(&session.call(&["CLUSTER", "INFO"]).await?),
        topology: query_topology(&mut session).await?,
    })
}

/// Reaches a cluster through any of `seed_addresses`.
#[derive(Clone)]
pub(crate) struct ClusterClient {
    pub connector: Connector,
    pub seed_addresses: Vec<Endpoint>,
}

impl ClusterClient {
    /// Returns the view of the first seed that replies.
    pub async fn fetch_topology(&self) -> Result<Topology, Error> {
        let mut errors = Vec::new();
        for address in &self.seed_addresses {
            match async { query_topology(&mut self.connector.connect_to_server(address).await?).await }.await
            {
                Ok(topology) => return Ok(topology),
                Err(error @ Error::Node { .. }) => errors.push(error),
                Err(error) => return Err(error),
            }
        }
        Err(ClusterError::NoNode(errors).into())
    }

    /// Queries every node concurrently.
    pub async fn fetch_report(&self) -> Result<ClusterReport, Error> {
        let topology = self.fetch_topology().await?;
        let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_SESSIONS));
        let mut queries = JoinSet::new();
        for node in topology.nodes.iter().cloned() {
            let is_down = node.has_flag("fail") || node.has_flag("fail?");
            let connector =
                if is_down { self.connector.with_timeout(DOWN_NODE_TIMEOUT) } else { self.connector.clone() };
            let permits = permits.clone();
            queries.spawn(async move {
                let _permit = permits.acquire().await;
                let response = query_node(&connector, &node.address).await.map_err(into_node_error);
                let response =
                    response.and_then(|response| match response.topology.own_node().id == node.id {
                        true => Ok(response),
                        false => Err(NodeError::OtherNodeId),
                    });
                (node.id, response)
            });
        }
        Ok(ClusterReport::build(topology, queries.join_all().await.into_iter().collect()))
    }

    /// Returns the first report that satisfies `predicate`.
    pub async fn wait_until(
        &self,
        condition: &'static str,
        timeout: Duration,
        predicate: impl Fn(&ClusterReport) -> bool,
    ) -> Result<ClusterReport, Error> {
        let started_at = Instant::now();
        loop {
            let survey_started_at = Instant::now();
            match self.fetch_report().await {
                Ok(report) if predicate(&report) => return Ok(report),
                report if started_at.elapsed() >= timeout => {
                    return Err(ClusterError::Timeout {
                        condition,
                        timeout,
                        problems: report?.format_problems(),
                    }
                    .into());
                }
                // A survey of a large or loaded cluster takes at most half of the time.
                _ => sleep(POLL_INTERVAL.max(survey_started_at.elapsed())).await,
            }
        }
    }

    /// Replaces the seeds with nodes of `report` that have replied and satisfy `filter`, so that later surveys
    /// survive the failure or removal of a seed.
    pub fn with_discovered(&self, report: &ClusterReport, filter: impl Fn(&ClusterNode) -> bool) -> Self {
        let nodes = report.iter_nodes().filter(|node| node.is_up() && filter(&node.entry));
        let seed_addresses = nodes.map(|node| node.entry.address.clone()).take(MAX_SEED_COUNT).collect();
        Self { connector: self.connector.clone(), seed_addresses }
    }

    /// Sends one request on a new connection.
    pub async fn call_node(
        &self,
        address: &Endpoint,
        args: &[impl AsRef<[u8]>],
    ) -> Result<kvd_resp::Value, Error> {
        self.connector
            .with_min_timeout(super::COMMAND_TIMEOUT)
            .connect_to_server(address)
            .await?
            .call(args)
            .await
    }

    /// Finds the node that `name` identifies: its address, or its id or a prefix of that.
    pub async fn resolve_node<'a>(
        &self,
        topology: &'a Topology,
        name: &str,
    ) -> Result<&'a ClusterNode, Error> {
        let mut nodes = topology.nodes.iter();
        let node = match name.parse::<Endpoint>() {
            Ok(address) => match nodes.find(|node| node.has_address(&address)) {
                Some(node) => Some(node),
                // The cluster may know it by another of its addresses.
                None => {
                    let reply = self.call_node(&address, &["CLUSTER", "MYID"]).await.ok();
                    reply.and_then(|id| topology.find_by_id(id.as_str()?))
                }
            },
            Err(_) => {
                let mut matches =
                    nodes.filter(|node| name.len() >= MIN_ID_PREFIX_LEN && node.id.starts_with(name));
                let first_match = matches.next();
                if matches.next().is_some() {
                    return Err(ClusterError::AmbiguousNode(name.into()).into());
                }
                first_match
            }
        };
        node.ok_or_else(|| ClusterError::UnknownNode(name.into()).into())
    }
}
