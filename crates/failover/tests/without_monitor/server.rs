//! A minimal shell around a `Node`.

use std::time::Duration;

use kvd_failover::node::{Input, Node, PersistentState, Role, ServerState, SyncPermission};
use kvd_failover::{AofId, BootId, Endpoint, RunId, Time};

use crate::{NODE_COUNT, build_server_address, get_server_index};

pub struct Server {
    pub node: Node,
    pub is_running: bool,
    /// The end of its replication stream.
    pub offset: u64,
    pub priority: u32,
    run_id: RunId,
    replicaof: Option<Endpoint>,
    upstream_run_id: Option<RunId>,
}

impl Server {
    /// The first server is the master, and the others are its replicas.
    pub fn start(index: usize) -> Self {
        let mut seed = index as u64;
        let run_id = RunId::generate(&mut seed);
        let boot_id = BootId::generate(&mut seed);
        Server {
            node: Node::start(Time::ZERO, run_id, boot_id, PersistentState::default(), None, seed),
            is_running: true,
            offset: 0,
            priority: 100,
            run_id,
            replicaof: (index > 0).then(|| build_server_address(0)),
            upstream_run_id: None,
        }
    }

    pub fn handle(&mut self, now: Time, input: Input) {
        let state = ServerState {
            is_loaded: true,
            replicaof: self.replicaof.clone(),
            upstream_run_id: self.upstream_run_id,
            is_link_up: self.upstream_run_id.is_some(),
            offset: self.offset,
            aof_offset: u64::MAX,
            aof_id: AofId::parse("aof"),
            has_kvd_replica: self.replicaof.is_none(),
            priority: self.priority,
            is_protection_enabled: true,
            sync_timeout: Duration::from_millis(200),
            read_lease: Duration::from_millis(20),
            max_members: NODE_COUNT,
            min_members: 2,
            ..ServerState::default()
        };
        self.node.handle(now, state, input);
    }

    pub fn apply_role(&mut self, role: Role) {
        self.replicaof = match role {
            Role::Unmanaged => return,
            Role::Replica(_, address) | Role::CatchUp(_, address) => Some(address),
            Role::Idle | Role::Master(_) => None,
        };
        self.upstream_run_id = None;
    }

    /// Whether a reply that shows all of its writes may be sent at `now`.
    pub fn is_committed(&self, now: Time) -> bool {
        let watermark = self.node.commit_watermark();
        watermark.offset >= self.offset && watermark.lease_deadline > now
    }
}

/// Copies its master's stream to the server at `index`, and acknowledges it, if both nodes allow that.
pub fn replicate(servers: &mut [Server], index: usize, now: Time) {
    let Some(master_index) = servers[index].replicaof.as_ref().map(get_server_index) else { return };
    let [replica, master] =
        servers.get_disjoint_mut([index, master_index]).expect("no server is its own master");
    let is_linked = replica.is_running
        && master.is_running
        && master.node.get_sync_permission(Some(replica.run_id), None) != SyncPermission::Denied
        && replica.node.permit_acknowledgement(Some(master.run_id), now);
    replica.upstream_run_id = is_linked.then_some(master.run_id);
    if is_linked {
        replica.offset = master.offset;
        master.node.acknowledge(replica.run_id, replica.offset, now, master.offset);
    }
}
