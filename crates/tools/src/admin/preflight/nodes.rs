//! Finds the nodes of a group, and checks their versions.

use std::collections::VecDeque;

use kvd_config::Endpoint;
use kvd_resp::Value;

use super::outcome::{Check, Findings, NodeSummary, Outcome};
use crate::admin::fields::ReplyFields;
use crate::admin::report::Role;
use crate::admin::survey::{SentinelClient, into_node_error};
use crate::connect::Connector;
use crate::session::Session;
use crate::{Error, NodeError};

const MAX_SERVERS: usize = 256;
/// The major and minor version of the latest releases whose commands and formats kvd knows.
const LATEST_KNOWN_RELEASES: [(&str, Release); 2] = [("redis", (8, 12)), ("valkey", (9, 2))];
/// The first Redis release with `CLIENT PAUSE ... WRITE`.
const WRITE_PAUSE_RELEASE: Release = (6, 2);
/// The first Redis release that loads RDB version 11, the oldest that kvd writes.
const ROLLBACK_RELEASE: Release = (7, 2);

type Release = (u32, u32);

/// A server or sentinel that has replied to `INFO`.
pub(super) struct Node<'a> {
    connector: &'a Connector,
    pub address: Endpoint,
    pub role: Role,
    pub info: ReplyFields,
    /// Whether it runs on this host, so that the paths that it reports can be opened.
    pub is_local: bool,
    /// For a sentinel: its reply to `SENTINEL MASTER`.
    pub group_fields: ReplyFields,
}

impl<'a> Node<'a> {
    async fn fetch(connector: &'a Connector, address: &Endpoint, role: Role) -> Result<Self, NodeError> {
        let mut node = Self {
            connector,
            address: address.clone(),
            role,
            info: ReplyFields::default(),
            is_local: false,
            group_fields: ReplyFields::default(),
        };
        let mut session = node.connect().await?;
        node.info = ReplyFields::from_info(&send_request(&mut session, &["INFO"]).await?);
        node.is_local = session.is_local();
        node.role = match node.info.get("role") {
            Some("master") => Role::Master,
            Some(_) => Role::Replica,
            None if node.info.get("sentinel_masters").is_some() => Role::Sentinel,
            None => return Err(NodeError::UnexpectedReply { command: "INFO".into() }),
        };
        Ok(node)
    }

    pub async fn connect(&self) -> Result<Session, NodeError> {
        let session = match self.role {
            Role::Sentinel => self.connector.connect_to_sentinel(&self.address).await,
            Role::Master | Role::Replica => self.connector.connect_to_server(&self.address).await,
        };
        session.map_err(into_node_error)
    }

    /// Uses a new connection, so that a request that timed out does not affect the next check.
    pub async fn call(&self, args: &[&str]) -> Result<Value, NodeError> {
        send_request(&mut self.connect().await?, args).await
    }

    pub async fn call_for_text(&self, args: &[&str]) -> Result<String, NodeError> {
        Ok(String::from_utf8_lossy(self.call(args).await?.as_bytes().unwrap_or_default()).into_owned())
    }

    /// Returns the fields of each line of `CLIENT LIST`.
    pub async fn fetch_clients(&self) -> Result<Vec<ReplyFields>, NodeError> {
        let list = self.call_for_text(&["CLIENT", "LIST"]).await?;
        Ok(list.lines().map(|line| ReplyFields::from_pairs(line.split(' '), '=')).collect())
    }

    /// Whether it predates the Redis release `release`. Valkey reports itself as Redis 7.2.
    pub fn is_older_than(&self, release: Release) -> bool {
        self.info.find_release("redis").is_some_and(|own_release| own_release < release)
    }
}

/// Names the request in an error reply.
pub(super) async fn send_request(session: &mut Session, args: &[&str]) -> Result<Value, NodeError> {
    session.call(args).await.map_err(|error| match into_node_error(error) {
        NodeError::ErrorReply(reply) => NodeError::ErrorReply(format!("{} failed: {reply}", args[0])),
        cause => cause,
    })
}

pub(super) fn is_sentinel_client(client: &ReplyFields) -> bool {
    client.get_text("name").starts_with("sentinel-")
}

fn add_node<'a>(
    result: Result<Node<'a>, NodeError>,
    address: &Endpoint,
    expected_role: Role,
    outcome: &mut Outcome,
) -> Option<Node<'a>> {
    let (role, version) =
        result.as_ref().map_or((expected_role, None), |node| (node.role, node.info.find_version()));
    outcome.nodes.push(NodeSummary { address: address.to_string(), role, version });
    let mut findings = outcome.record_at(Check::Nodes, address);
    let node = result.inspect_err(|cause| findings.add_failure(cause)).ok()?;
    if let Some(cause) = node.info.get("replication_halted") {
        findings.add_blocker(
            "replication_halted",
            format_args!("a kvd replica has stopped replicating: {cause}"),
            "remove the cause on the master, and send REPLICAOF to the replica",
        );
    }
    Some(node)
}

/// Follows the replication links from `addresses` in both directions.
async fn discover_servers<'a>(
    connector: &'a Connector,
    addresses: impl IntoIterator<Item = Endpoint>,
    outcome: &mut Outcome,
) -> Vec<Node<'a>> {
    let mut nodes = Vec::<Node>::new();
    let mut pending = VecDeque::from_iter(addresses);
    let mut visited = Vec::new();
    while let Some(address) = pending.pop_front() {
        if visited.contains(&address) {
            continue;
        } else if visited.len() == MAX_SERVERS {
            let mut findings = outcome.record_at(Check::Nodes, &address);
            findings.add_omission(format_args!("there are more than {MAX_SERVERS} servers"), "use --server");
            break;
        }
        visited.push(address.clone());
        let result = Node::fetch(connector, &address, Role::Replica).await;
        // One server may be known by a host name and by an IP address.
        let run_id = result.as_ref().ok().and_then(|node| node.info.get("run_id"));
        if run_id.is_some() && nodes.iter().any(|node| node.info.get("run_id") == run_id) {
            continue;
        }
        let Some(node) = add_node(result, &address, Role::Replica, outcome) else { continue };
        if node.role == Role::Replica {
            pending.push_front(node.info.get_endpoint("master_host", "master_port"));
        }
        pending.extend(node.info.iter_attached_replicas().map(|replica| replica.get_address()));
        // Tools such as `redis-cli --rdb` attach without a port.
        pending.retain(|address| address.port != 0);
        nodes.push(node);
    }
    if !nodes.iter().any(|node| node.role == Role::Master) {
        outcome.add_missing_master(&visited[0]);
    }
    nodes
}

pub(super) async fn discover_from_sentinels<'a>(
    sentinels: &'a SentinelClient,
    group: Option<&str>,
    outcome: &mut Outcome,
) -> Result<Vec<Node<'a>>, Error> {
    let report = sentinels.fetch_report(group).await?;
    let addresses = report.servers.iter().map(|server| server.address.clone());
    let mut nodes = discover_servers(&sentinels.connector, addresses, outcome).await;
    if let Some(summary) = outcome.nodes.first_mut().filter(|summary| summary.version.is_none()) {
        summary.role = Role::Master;
    }
    for sentinel in &report.sentinels {
        let address = sentinel.connected_address.as_ref().unwrap_or(&sentinel.address);
        let result = match &sentinel.error {
            Some(cause) => Err(cause.clone()),
            None => Node::fetch(&sentinels.connector, address, Role::Sentinel).await,
        };
        let group_fields = sentinel.view.as_ref().map(|view| view.master.clone()).unwrap_or_default();
        nodes.extend(
            add_node(result, address, Role::Sentinel, outcome).map(|node| Node { group_fields, ..node }),
        );
    }
    Ok(nodes)
}

pub(super) async fn discover_from_server<'a>(
    connector: &'a Connector,
    address: &Endpoint,
    outcome: &mut Outcome,
) -> Vec<Node<'a>> {
    let nodes = discover_servers(connector, [address.clone()], outcome).await;
    if let Some(master) = nodes.iter().find(|node| node.role == Role::Master)
        && master.fetch_clients().await.is_ok_and(|clients| clients.iter().any(is_sentinel_client))
    {
        let mut findings = outcome.record(Check::Nodes, master);
        findings.add_omission("sentinels monitor this master", "use --sentinel instead of --server");
    }
    nodes
}

pub(super) fn check_version(node: &Node, findings: &mut Findings) {
    let version = node.info.find_version().unwrap_or_default();
    let mut releases = LATEST_KNOWN_RELEASES.iter().rev();
    let Some((release, latest_release)) = releases
        .find_map(|(product, latest_release)| Some((node.info.find_release(product)?, *latest_release)))
    else {
        return findings.add_omission("INFO has no version of Redis or Valkey", "check the address");
    };
    if release > latest_release {
        findings.add_warning(
            &version,
            format_args!("{version} is newer than the releases that this kvd was tested with"),
            "add a kvd replica first, and make sure that it syncs",
        );
    }
    if node.role == Role::Sentinel {
        return;
    }
    if node.info.get("cluster_enabled") == Some("1") {
        findings.add_blocker(
            "cluster",
            "the server is in cluster mode, and kvd cannot join its cluster",
            "create a kvd cluster, and run `kvd cluster import`",
        );
    }
    if node.is_older_than(WRITE_PAUSE_RELEASE) {
        findings.add_blocker(
            &version,
            format_args!("{version} cannot pause writes, so a switchover would lose some"),
            "upgrade it to Redis 7.2 or later",
        );
    } else if node.is_older_than(ROLLBACK_RELEASE) {
        findings.add_warning(
            &version,
            format_args!("{version} cannot load kvd's snapshots, so it cannot take a full sync from kvd"),
            "keep Redis 7.2 or later at hand for a rollback",
        );
    }
}
