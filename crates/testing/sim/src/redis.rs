//! A model of a Redis server: its role, replication id and offset.

use std::time::Duration;

use kvd_failover::{ServerInfo, Time, Upstream, UpstreamLinkState};

use crate::ms;
use crate::simulation::{Node, Sim};

const REPLICATION_TICK: Duration = ms(20);

#[derive(Clone, Debug)]
pub struct RedisModel {
    pub replicaof: Option<Node>,
    pub priority: u32,
    pub offset: u64,
    /// How long it takes to sync with a master that it can reach.
    pub sync_time: Duration,
    /// Whether it accepts the sentinels' password.
    pub accepts_sentinel_login: bool,
    /// Whether a new role survives a restart.
    pub rewrites_config: bool,
    pub(crate) writes_paused_until: Time,
    configured_master: Option<Node>,
    run_id: String,
    replication_id: String,
    previous_replication_id: String,
    link: LinkState,
    syncing_since: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum LinkState {
    NeverUp,
    Up,
    DownSince(Time),
}

impl RedisModel {
    pub(crate) fn new(replicaof: Option<Node>) -> Self {
        RedisModel {
            replicaof,
            priority: Upstream::DEFAULT_PRIORITY,
            offset: 0,
            sync_time: Duration::ZERO,
            accepts_sentinel_login: true,
            rewrites_config: true,
            writes_paused_until: Time::ZERO,
            configured_master: replicaof,
            replication_id: String::new(),
            run_id: String::new(),
            previous_replication_id: String::new(),
            link: LinkState::NeverUp,
            syncing_since: None,
        }
    }

    pub fn is_synced(&self) -> bool {
        self.link == LinkState::Up
    }

    pub(crate) fn restart(&mut self, run_id: String) {
        self.replicaof = self.configured_master;
        self.link = LinkState::NeverUp;
        self.syncing_since = None;
        if self.replicaof.is_none() || self.replication_id.is_empty() {
            self.change_replication_id(run_id.clone());
        }
        self.run_id = run_id;
        self.writes_paused_until = Time::ZERO;
    }

    /// REPLICAOF. `new_id` is the replication id after a promotion.
    pub(crate) fn replicate_from(&mut self, now: Time, master: Option<Node>, new_id: String) {
        if self.replicaof != master {
            self.disconnect(now);
            if master.is_none() {
                self.change_replication_id(new_id);
                self.link = LinkState::NeverUp;
            }
        }
        self.replicaof = master;
        if self.rewrites_config {
            self.configured_master = master;
        }
    }

    fn change_replication_id(&mut self, id: String) {
        self.previous_replication_id = std::mem::replace(&mut self.replication_id, id);
    }

    fn disconnect(&mut self, now: Time) {
        self.syncing_since = None;
        if self.is_synced() {
            self.link = LinkState::DownSince(now);
        }
    }
}

impl Sim {
    pub fn server(&self, node: Node) -> &RedisModel {
        &self.redis_servers[node.index()]
    }

    pub fn server_mut(&mut self, node: Node) -> &mut RedisModel {
        &mut self.redis_servers[node.index()]
    }

    /// Each master executes a write, and each replica copies from its master if that is reachable.
    pub(crate) fn step_replication(&mut self) {
        let now = self.now;
        self.next_traffic_at = now + REPLICATION_TICK;
        for node in self.servers() {
            if !self.is_running(node) {
                continue;
            }
            let Some(master) = self.server(node).replicaof else {
                let server = self.server_mut(node);
                server.offset += u64::from(now >= server.writes_paused_until);
                continue;
            };
            let source = self.server(master);
            let can_serve_sync =
                self.is_running(master) && (source.replicaof.is_none() || source.is_synced());
            // Replicas that form a cycle have nothing to copy.
            let mut chain = std::iter::successors(Some(node), |&node| self.server(node).replicaof);
            let has_cycle = chain.nth(self.topology.server_count).is_some();
            let is_connected = can_serve_sync
                && !has_cycle
                && self.is_reachable(node, master)
                && self.is_reachable(master, node);
            let replication_id = source.replication_id.clone();
            let offset = source.offset;
            let server = self.server_mut(node);
            if !is_connected {
                server.disconnect(now);
            } else if now >= *server.syncing_since.get_or_insert(now) + server.sync_time {
                server.link = LinkState::Up;
                server.replication_id = replication_id;
                server.offset = offset;
            }
        }
    }

    pub(crate) fn build_report(&self, node: Node) -> ServerInfo {
        let server = self.server(node);
        let is_attached = |&other: &Node| {
            self.is_running(other)
                && self.server(other).replicaof == Some(node)
                && self.server(other).is_synced()
        };
        ServerInfo {
            run_id: server.run_id.clone(),
            upstream: server.replicaof.map(|master| Upstream {
                master: master.addr(),
                link_state: match server.link {
                    LinkState::NeverUp => UpstreamLinkState::NeverUp,
                    LinkState::Up => UpstreamLinkState::Up,
                    LinkState::DownSince(lost_at) => {
                        UpstreamLinkState::DownFor(self.now.duration_since(lost_at))
                    }
                },
                priority: server.priority,
                is_announced: true,
            }),
            offset: server.offset,
            replication_id: server.replication_id.clone(),
            previous_replication_id: server.previous_replication_id.clone(),
            replicas: self.servers().filter(is_attached).map(Node::addr).collect(),
            ..ServerInfo::default()
        }
    }
}
