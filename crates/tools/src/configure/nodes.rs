//! The sessions with all nodes of a group or a cluster, and their current settings, users and roles.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use kvd_config::{Endpoint, SentinelSettings, Settings, UserDefinition};
use kvd_resp::Value;

use super::ConfigureError;
use super::acl_roles::{AclRoles, parse_acl_roles};
use crate::admin::fields::ReplyFields;
use crate::admin::report::{NodeState, Role};
use crate::admin::survey::SentinelClient;
use crate::cluster::survey::ClusterClient;
use crate::connect::Connector;
use crate::session::Session;
use crate::{Error, join_with_commas};

/// Storing a change waits for the disk.
const MIN_REPLY_TIMEOUT: Duration = Duration::from_secs(15);
/// The options of `SENTINEL SET` that `SENTINEL MASTER` returns.
const READABLE_GROUP_OPTIONS: [&str; 4] =
    ["quorum", "down-after-milliseconds", "failover-timeout", "parallel-syncs"];

pub(super) fn is_group_option(name: &str) -> bool {
    READABLE_GROUP_OPTIONS.contains(&name) || ["auth-user", "auth-pass"].contains(&name)
}

pub(super) fn is_sentinel_setting(name: &str) -> bool {
    is_group_option(name) || SentinelSettings::default().iter_mutable_values().any(|(known, _)| known == name)
}

pub(super) fn is_per_node(name: &str) -> bool {
    Settings::is_per_node(name) || ["announce-ip", "announce-port"].contains(&name)
}

/// It depends only on `name`, so that it also covers the settings of modules, Redis and Valkey.
pub(super) fn is_secret(name: &str) -> bool {
    name == "masterauth"
        || name.ends_with("pass")
        || name.ends_with("key")
        || ["password", "secret", "token", "credential"].iter().any(|word| name.contains(word))
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum NodeSelection {
    #[default]
    Servers,
    Sentinels,
    All,
}

impl NodeSelection {
    pub(super) fn includes(self, role: Role) -> bool {
        self == Self::All || (self == Self::Sentinels) == (role == Role::Sentinel)
    }
}

/// How the nodes are discovered.
#[derive(Clone, Copy)]
pub(crate) enum NodeSource<'a> {
    Group(&'a SentinelClient, Option<&'a str>),
    Cluster(&'a ClusterClient),
}

pub(super) struct Node {
    pub address: Endpoint,
    pub role: Role,
    pub session: Session,
    pub info_text: String,
    pub info: ReplyFields,
    /// By canonical name.
    pub settings: BTreeMap<String, Vec<u8>>,
    pub users: BTreeMap<Vec<u8>, UserDefinition>,
    pub acl_roles: AclRoles,
}

impl Node {
    async fn connect(
        connector: &Connector,
        address: &Endpoint,
        role: Role,
        group: &str,
    ) -> Result<Self, Error> {
        let mut session = match role {
            Role::Sentinel => connector.connect_to_sentinel(address).await?,
            _ => connector.connect_to_server(address).await?,
        };
        let reply = session.call(&["INFO"]).await?;
        session.timeout = session.timeout.max(MIN_REPLY_TIMEOUT);
        let (info_text, info) = (reply.as_str().unwrap_or_default().into(), ReplyFields::from_info(&reply));
        let (settings, users, acl_roles) = Default::default();
        let mut node =
            Self { address: address.clone(), role, session, info_text, info, settings, users, acl_roles };
        node.refresh(group).await?;
        Ok(node)
    }

    pub async fn refresh(&mut self, group: &str) -> Result<(), Error> {
        let request = ["SENTINEL", "CONFIG", "GET", "*"];
        let reply = self.session.call(&request[usize::from(!self.is_sentinel())..]).await?;
        let parse_pair = |[name, value]: &[Value; 2]| {
            Some((
                Settings::get_canonical_name(name.as_bytes()?),
                value.as_bytes().unwrap_or_default().to_vec(),
            ))
        };
        self.settings =
            reply.as_list().unwrap_or_default().as_chunks().0.iter().filter_map(parse_pair).collect();
        if self.is_sentinel() {
            self.settings.retain(|name, _| is_sentinel_setting(name));
            let master = ReplyFields::from_reply(&self.session.call(&["SENTINEL", "MASTER", group]).await?);
            self.settings
                .extend(READABLE_GROUP_OPTIONS.map(|name| (name.into(), master.get_text(name).into())));
        }
        let acl_list = self.session.call(&["ACL", "LIST"]).await?;
        self.users = parse_users(&acl_list);
        self.acl_roles = parse_acl_roles(&acl_list);
        Ok(())
    }

    pub fn is_sentinel(&self) -> bool {
        self.role == Role::Sentinel
    }

    pub fn get_setting(&self, name: &str) -> &[u8] {
        self.settings.get(name).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn parse_users(acl_list: &Value) -> BTreeMap<Vec<u8>, UserDefinition> {
    parse_definitions(acl_list, b"user ")
}

/// Parses the lines of `acl_list` that begin with `prefix` and a name.
pub(super) fn parse_definitions(acl_list: &Value, prefix: &[u8]) -> BTreeMap<Vec<u8>, UserDefinition> {
    let parse_line = |line: &Value| {
        let mut tokens = line.as_bytes()?.strip_prefix(prefix)?.split(|&byte| byte == b' ');
        Some((tokens.next()?.to_vec(), UserDefinition::parse(tokens)))
    };
    acl_list.as_list().unwrap_or_default().iter().filter_map(parse_line).collect()
}

/// A node that does not reply.
pub(super) struct AbsentNode {
    pub address: Endpoint,
    pub role: Role,
    pub error: Error,
}

pub(super) struct NodeSet {
    /// Empty for a cluster.
    pub group: String,
    /// The masters are last, so that a value is refused before it reaches one.
    pub nodes: Vec<Node>,
    pub absent_nodes: Vec<AbsentNode>,
}

impl NodeSet {
    /// Connects to the nodes of `selection`. A node that is up, but rejects the login, is an error.
    pub async fn connect(node_source: NodeSource<'_>, selection: NodeSelection) -> Result<Self, Error> {
        let (connector, group, mut pending) = match node_source {
            NodeSource::Group(sentinels, name) => {
                let report = sentinels.fetch_report(name).await?;
                let servers = report.servers.iter().filter(|server| server.state != NodeState::Foreign);
                let mut pending = Vec::from_iter(servers.map(|server| (server.address.clone(), server.role)));
                pending.extend(report.sentinels.iter().map(|sentinel| {
                    (sentinel.connected_address.as_ref().unwrap_or(&sentinel.address).clone(), Role::Sentinel)
                }));
                (sentinels.connector.clone(), report.name, pending)
            }
            NodeSource::Cluster(cluster) => {
                let nodes = cluster.fetch_topology().await?.nodes.into_iter();
                let get_role = |is_master| if is_master { Role::Master } else { Role::Replica };
                let pending = nodes.map(|node| (node.address.clone(), get_role(node.is_master())));
                (cluster.connector.clone(), String::new(), pending.collect())
            }
        };
        let (mut nodes, mut absent_nodes, mut seen) = (Vec::<Node>::new(), Vec::new(), BTreeSet::new());
        while !pending.is_empty() {
            let mut targets = std::mem::take(&mut pending);
            targets.retain(|(address, role)| {
                selection.includes(*role) && address.port != 0 && seen.insert(address.clone())
            });
            let attempts =
                targets.iter().map(|(address, role)| Node::connect(&connector, address, *role, &group));
            for (result, (address, role)) in join_all(attempts).await.into_iter().zip(targets) {
                match result {
                    Ok(node)
                        if nodes.iter().any(|other| other.info.get("run_id") == node.info.get("run_id")) => {}
                    Ok(node) => {
                        // The sentinels do not list a replica with `replica-announced no`.
                        let replicas = node.info.iter_attached_replicas().filter(|_| !group.is_empty());
                        pending.extend(replicas.map(|replica| (replica.get_address(), Role::Replica)));
                        nodes.push(node);
                    }
                    Err(error) if error.is_authentication_failure() => return Err(error),
                    Err(error) => absent_nodes.push(AbsentNode { address, role, error }),
                }
            }
        }
        if nodes.is_empty() {
            return Err(ConfigureError::NoNode(join_with_commas(
                absent_nodes.iter().map(|node| &node.error),
            ))
            .into());
        }
        nodes.sort_by_key(|node| (node.role == Role::Master, node.address.clone()));
        Ok(Self { group, nodes, absent_nodes })
    }
}
