//! The cluster, group or server that is imported.

use std::collections::BTreeMap;

use kvd_config::Endpoint;
use kvd_engine::Libraries;
use kvd_resp::Value;
use kvd_slots::SlotSet;

use super::error::{ImportError, SourceError};
use crate::admin::fields::ReplyFields;
use crate::admin::report::NodeState;
use crate::admin::survey::SentinelClient;
use crate::cluster::survey::query_topology;
use crate::connect::Connector;
use crate::session::Session;
use crate::{Error, NodeError, join_with_commas};

#[derive(Clone)]
pub(super) enum SourceSeed {
    /// A node of a cluster, or a master.
    Server(Endpoint),
    Sentinels {
        addresses: Vec<Endpoint>,
        group: Option<String>,
    },
}

#[derive(Clone, PartialEq)]
pub(super) struct SourceMaster {
    pub address: Endpoint,
    /// All slots, unless the source is a cluster.
    pub slots: SlotSet,
}

#[derive(Clone)]
pub(super) struct Source {
    pub connector: Connector,
    seed: SourceSeed,
    is_cluster: bool,
    pub masters: Vec<SourceMaster>,
    pub replicas: Vec<Endpoint>,
    /// The masters of a cluster that have no slots.
    empty_masters: Vec<Endpoint>,
    /// Nodes that the cluster reports as failed. They cannot be fenced.
    pub failed_nodes: Vec<Endpoint>,
}

impl Source {
    pub async fn discover(connector: &Connector, seed: &SourceSeed) -> Result<Self, Error> {
        let mut source = Self {
            connector: connector.clone(),
            seed: seed.clone(),
            is_cluster: false,
            masters: Vec::new(),
            replicas: Vec::new(),
            empty_masters: Vec::new(),
            failed_nodes: Vec::new(),
        };
        let address = match seed {
            SourceSeed::Server(address) => address.clone(),
            SourceSeed::Sentinels { addresses, group } => {
                source.add_group_replicas(addresses, group.as_deref()).await?
            }
        };
        let mut session = connector.connect_to_server(&address).await?;
        let info = ReplyFields::from_info(&session.call(&["INFO"]).await?);
        if info.get("cluster_enabled") == Some("1") {
            source.is_cluster = true;
            source.add_cluster_nodes(&mut session).await?;
        } else if info.get("sentinel_masters").is_some() {
            return Err(ImportError::SourceIsSentinel(address).into());
        } else if info.get("role") != Some("master") {
            return Err(SourceError::NotMaster.with_address(&address));
        } else {
            info.iter_attached_replicas().for_each(|replica| source.add_replica(replica.get_address(), true));
            source.masters.push(SourceMaster { address, slots: SlotSet::all() });
        }
        Ok(source)
    }

    fn add_replica(&mut self, address: Endpoint, is_up: bool) {
        // The links of backup tools and imports announce no port.
        if address.port != 0 && !self.replicas.contains(&address) {
            self.failed_nodes.retain(|other| *other != address);
            if is_up { self.replicas.push(address) } else { self.failed_nodes.push(address) }
        }
    }

    /// Returns the master, on which all sentinels that reply must agree.
    async fn add_group_replicas(
        &mut self,
        sentinels: &[Endpoint],
        group: Option<&str>,
    ) -> Result<Endpoint, Error> {
        let client = SentinelClient { connector: self.connector.clone(), seed_addresses: sentinels.into() };
        let report = client.fetch_report(group).await?;
        if report.master.is_none() {
            return Err(report.to_no_master_error());
        } else if report.iter_disagreeing_views().next().is_some() {
            return Err(ImportError::SentinelsDisagree.into());
        }
        for replica in report.replicas() {
            self.add_replica(
                replica.address.clone(),
                !matches!(replica.state, NodeState::Down | NodeState::Unreachable),
            );
        }
        Ok(report.reported_master().address.clone())
    }

    async fn add_cluster_nodes(&mut self, session: &mut Session) -> Result<(), Error> {
        for node in query_topology(session).await?.nodes {
            if !node.slots.is_empty() {
                // A master's own view of its slots is the current one.
                let topology =
                    query_topology(&mut self.connector.connect_to_server(&node.address).await?).await?;
                match topology.own_node() {
                    own_node if own_node.has_open_slot => {
                        return Err(SourceError::Resharding.with_address(&node.address));
                    }
                    own_node if !own_node.is_master() => {
                        return Err(SourceError::NotMaster.with_address(&node.address));
                    }
                    own_node => self
                        .masters
                        .push(SourceMaster { address: node.address, slots: own_node.slots.clone() }),
                }
            } else if node.has_flag("fail") || node.has_flag("noaddr") {
                self.failed_nodes.push(node.address);
            } else if node.is_master() {
                self.empty_masters.push(node.address);
            } else {
                self.replicas.push(node.address);
            }
        }
        Ok(())
    }

    /// Returns the source's current nodes. Fails if its masters or their slots have changed.
    pub async fn rediscover(&self) -> Result<Self, Error> {
        let mut current = Self::discover(&self.connector, &self.seed).await?;
        if current.masters != self.masters {
            let (old_layout, new_layout) = (self.format_layout(), current.format_layout());
            return Err(ImportError::SourceChanged { old_layout, new_layout }.into());
        }
        // A master does not list a replica that has been promoted.
        for address in self.replicas.iter().filter(|_| !self.is_cluster) {
            if !current.replicas.contains(address) {
                current.add_replica(address.clone(), self.connector.connect_to_server(address).await.is_ok());
            }
        }
        Ok(current)
    }

    /// Fails if a replica has been promoted, which the old master may not know yet.
    pub async fn check_replica_roles(&self) -> Result<(), Error> {
        let replies = self.connector.call_servers(&self.replicas, &["INFO", "replication"]).await;
        for (address, reply) in self.replicas.iter().zip(replies) {
            if ReplyFields::from_info(&reply?).get("role") == Some("master") {
                return Err(SourceError::Promoted.with_address(address));
            }
        }
        Ok(())
    }

    fn format_layout(&self) -> String {
        join_with_commas(
            self.masters.iter().map(|master| format!("{} (slots {})", master.address, master.slots)),
        )
    }

    pub fn iter_master_addresses(&self) -> impl Iterator<Item = &Endpoint> {
        self.masters.iter().map(|master| &master.address)
    }

    /// Every node that could accept a write, now or after a failover.
    pub fn iter_addresses(&self) -> impl Iterator<Item = &Endpoint> {
        self.iter_master_addresses().chain(&self.replicas).chain(&self.empty_masters)
    }

    /// Returns each master's reply.
    pub async fn call_masters(&self, args: &[&str]) -> Result<Vec<Value>, Error> {
        self.connector.call_servers(self.iter_master_addresses(), args).await.into_iter().collect()
    }

    /// Returns `section` of each master's `INFO`.
    pub async fn fetch_infos(&self, section: &str) -> Result<Vec<ReplyFields>, Error> {
        Ok(self.call_masters(&["INFO", section]).await?.iter().map(ReplyFields::from_info).collect())
    }

    /// Returns the source code of every master's function libraries. Fails if kvd cannot load them.
    pub async fn fetch_libraries(&self) -> Result<Vec<Vec<u8>>, Error> {
        let mut code_by_name = BTreeMap::new();
        for reply in
            self.connector.call_servers(self.iter_master_addresses(), &["FUNCTION", "LIST", "WITHCODE"]).await
        {
            let reply = match reply {
                // Redis has functions since 7.0.
                Err(Error::Node { cause: NodeError::ErrorReply(reply), .. })
                    if reply.starts_with("ERR unknown command") =>
                {
                    continue;
                }
                reply => reply?,
            };
            for library in reply.as_list().unwrap_or_default() {
                let get_field =
                    |name| library.get_field(name).and_then(Value::as_bytes).unwrap_or_default().to_vec();
                let (name, code) = (get_field("library_name"), get_field("library_code"));
                if code_by_name
                    .insert(name.clone(), code.clone())
                    .is_some_and(|other_code| other_code != code)
                {
                    return Err(ImportError::ConflictingLibraries(String::from_utf8_lossy_owned(name)).into());
                }
            }
        }
        let libraries = Vec::from_iter(code_by_name.into_values());
        Libraries::load(libraries.clone(), 0).map_err(ImportError::InvalidLibrary)?;
        Ok(libraries)
    }
}
