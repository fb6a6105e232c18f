//! Presents a group and a cluster alike: a group is one shard with all slots.

use std::time::Duration;

use kvd_config::Endpoint;
use kvd_slots::SlotSet;
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::catalog::Position;
use super::error::BackupError;
use crate::Error;
use crate::admin::fields::ReplyFields;
use crate::admin::report::NodeState;
use crate::admin::survey::SentinelClient;
use crate::cluster::survey::ClusterClient;
use crate::connect::Connector;

const CLUSTER_NAME: &str = "cluster";
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How long a failover may take before a tool fails.
pub(super) const FAILOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// What is backed up or restored.
pub(crate) enum Deployment {
    Group { sentinels: SentinelClient, name: Option<String> },
    Cluster(ClusterClient),
}

#[derive(Clone)]
pub(super) struct Shard {
    pub master: Endpoint,
    pub is_serving: bool,
    /// Those that replicate from the master now, members first.
    pub linked_replicas: Vec<Endpoint>,
    /// All that reply, including the master.
    pub running_servers: Vec<Endpoint>,
    pub slots: SlotSet,
}

pub(super) struct Layout {
    pub name: String,
    /// Those with slots, in the order of their slots.
    pub shards: Vec<Shard>,
    /// Why a shard does not serve.
    problems: String,
    /// Empty for a group.
    node_ids: Vec<String>,
}

/// A master's state at a time at which it was certain to be the master.
pub(super) struct MasterState {
    pub position: Position,
    pub unix_micros: u64,
    pub info: ReplyFields,
}

/// A slot's version increases whenever it changes its owner.
#[derive(Deserialize)]
pub(super) struct SlotVersion {
    pub slots: SlotSet,
    pub version: u64,
}

impl Layout {
    pub fn build_no_master_error(&self) -> Error {
        Error::NoMaster { group: self.name.clone(), problems: self.problems.clone() }
    }

    /// Fails unless every slot is served.
    fn check_serving(self) -> Result<Self, Error> {
        let unassigned_slots =
            self.shards.iter().fold(SlotSet::all(), |slots, shard| slots.difference(&shard.slots));
        if !self.shards.iter().all(|shard| shard.is_serving) {
            Err(self.build_no_master_error())
        } else if !unassigned_slots.is_empty() {
            Err(BackupError::UnassignedSlots(unassigned_slots).into())
        } else {
            Ok(self)
        }
    }

    pub fn iter_running_servers(&self) -> impl Iterator<Item = &Endpoint> {
        self.shards.iter().flat_map(|shard| &shard.running_servers)
    }
}

/// Repeats `attempt` until it succeeds or `timeout` expires. Rejected credentials are not retried.
pub(super) async fn retry_until_timeout<T>(
    timeout: Duration,
    mut attempt: impl AsyncFnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let started_at = Instant::now();
    loop {
        match attempt().await {
            Err(error) if started_at.elapsed() < timeout && !error.is_authentication_failure() => {
                sleep(RETRY_INTERVAL).await
            }
            result => return result,
        }
    }
}

impl Deployment {
    pub(super) fn get_connector(&self) -> &Connector {
        match self {
            Self::Group { sentinels, .. } => &sentinels.connector,
            Self::Cluster(cluster) => &cluster.connector,
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    /// Returns the name, if it is known without a query.
    pub(super) fn get_name(&self) -> Option<&str> {
        match self {
            Self::Group { name, .. } => name.as_deref(),
            Self::Cluster(_) => Some(CLUSTER_NAME),
        }
    }

    /// Returns a deployment that survives the failure of the first seeds, and its name.
    pub(super) async fn discover(self) -> Result<(Self, String), Error> {
        Ok(match self {
            Self::Group { sentinels, name } => {
                let report = sentinels.fetch_report(name.as_deref()).await?;
                let sentinels = sentinels.with_discovered(&report);
                (Self::Group { sentinels, name: Some(report.name.clone()) }, report.name)
            }
            Self::Cluster(mut cluster) => {
                let discovered = cluster.with_discovered(&cluster.fetch_report().await?, |_| true);
                cluster.seed_addresses.extend(discovered.seed_addresses);
                (Self::Cluster(cluster), CLUSTER_NAME.into())
            }
        })
    }

    pub(super) async fn fetch_layout(&self) -> Result<Layout, Error> {
        match self {
            Self::Group { sentinels, name } => {
                let report = sentinels.fetch_report(name.as_deref()).await?;
                let running_servers = report.servers.iter().filter(|server| server.state == NodeState::Up);
                let mut replicas = Vec::from_iter(report.replicas());
                replicas.retain(|replica| replica.state == NodeState::Up && replica.is_linked);
                // A delayed replica has old data, and loads a restore only after its delay.
                replicas.retain(|replica| !replica.is_delayed());
                replicas.sort_by_key(|replica| replica.is_member != Some(true));
                let shard = Shard {
                    master: report.reported_master().address.clone(),
                    is_serving: report.master.is_some(),
                    linked_replicas: replicas.iter().map(|replica| replica.address.clone()).collect(),
                    running_servers: running_servers.map(|server| server.address.clone()).collect(),
                    slots: SlotSet::all(),
                };
                let problems = report.format_problems();
                Ok(Layout { name: report.name, shards: vec![shard], problems, node_ids: Vec::new() })
            }
            Self::Cluster(cluster) => {
                let report = cluster.fetch_report().await?;
                let shards = report.shards.iter().filter(|shard| !shard.slots.is_empty()).map(|shard| {
                    let mut replicas =
                        Vec::from_iter(shard.iter_replicas().filter(|replica| replica.is_linked));
                    replicas.sort_by_key(|replica| !replica.is_member);
                    let running_nodes = shard.nodes.iter().filter(|node| node.is_up());
                    Shard {
                        master: shard.address().clone(),
                        is_serving: shard.master.is_some(),
                        linked_replicas: replicas
                            .iter()
                            .map(|replica| replica.entry.address.clone())
                            .collect(),
                        running_servers: running_nodes.map(|node| node.entry.address.clone()).collect(),
                        slots: shard.slots.clone(),
                    }
                });
                Ok(Layout {
                    name: CLUSTER_NAME.into(),
                    shards: shards.collect(),
                    problems: report.format_problems(),
                    node_ids: report.iter_nodes().map(|node| node.id.clone()).collect(),
                })
            }
        }
    }

    /// Waits for a failover that is in progress.
    pub(super) async fn fetch_serving_layout(&self) -> Result<Layout, Error> {
        retry_until_timeout(FAILOVER_TIMEOUT, async || self.fetch_layout().await?.check_serving()).await
    }

    /// Returns the ids that tell this deployment from another with its name. An unprotected group has none.
    pub(super) async fn fetch_source_ids(&self, layout: &Layout) -> Result<Vec<String>, Error> {
        let Self::Group { sentinels, .. } = self else { return Ok(layout.node_ids.clone()) };
        let replies =
            sentinels.call_all(&sentinels.seed_addresses, &["SENTINEL", "RECORD", &layout.name]).await;
        let configurations = replies.iter().flatten().filter_map(|reply| {
            serde_json::from_slice::<kvd_failover::GroupConfiguration>(reply.as_bytes()?).ok()
        });
        let newest = configurations.max_by_key(|configuration| configuration.version);
        Ok(Vec::from_iter(newest.map(|configuration| configuration.group_id.to_string())))
    }

    pub(super) async fn query_master(&self, address: &Endpoint) -> Result<MasterState, Error> {
        let mut session = self.get_connector().connect_to_server(address).await?;
        // Unlike INFO, a read waits for the lease, so a master that has been replaced does not reply to it.
        session.call(&["DBSIZE"]).await?;
        let reply = session.call(&["INFO"]).await?;
        let info = ReplyFields::from_info(&reply);
        if info.get("role") != Some("master") {
            return Err(BackupError::NotServing(address.clone()).into());
        }
        let fields = info.get_number("master_repl_offset").zip(info.get_number("server_time_usec"));
        let (offset, unix_micros) = fields.ok_or_else(|| session.build_reply_error("INFO", &reply))?;
        let position = Position { replication_id: info.get_text("master_replid").into(), offset };
        Ok(MasterState { position, unix_micros, info })
    }

    /// Returns the slots that the master at `address` owns.
    pub(super) async fn query_slot_versions(&self, address: &Endpoint) -> Result<Vec<SlotVersion>, Error> {
        if !self.is_cluster() {
            return Ok(vec![SlotVersion { slots: SlotSet::all(), version: 0 }]);
        }
        let mut session = self.get_connector().connect_to_server(address).await?;
        let reply = session.call(&["CLUSTER", "STATUS"]).await?;
        let status = serde_json::from_slice::<serde_json::Value>(reply.as_bytes().unwrap_or_default());
        let versions =
            status.and_then(|mut status| serde_json::from_value(status["local"]["slot_versions"].take()));
        versions.map_err(|_| session.build_reply_error("CLUSTER STATUS", &reply))
    }

    /// Tells the running servers of `layout` the time of an `event` of the backup `name`, for their metrics.
    /// Returns the first error.
    pub(super) async fn report_event(
        &self,
        layout: &Layout,
        name: &str,
        event: &str,
        unix_micros: u64,
    ) -> Option<Error> {
        let request = ["DATASET", "REPORT", name, event, &(unix_micros / 1_000_000).to_string()];
        let replies = self.get_connector().call_servers(layout.iter_running_servers(), &request).await;
        replies.into_iter().find_map(Result::err)
    }
}
