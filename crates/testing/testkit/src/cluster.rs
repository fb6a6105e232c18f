//! A cluster of real processes, formed with the standard `CLUSTER` commands.

use std::collections::BTreeSet;

use kvd_slots::{SLOT_COUNT, Slot, SlotRange, SlotSet, compute_slot};

use crate::{Client, ClusterClient, Server, ServerBuilder, Signal, TIMEOUT, poll_until_timeout, wait_for};

/// One line of `CLUSTER NODES`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeLine {
    pub id: String,
    pub port: u16,
    pub flags: Vec<String>,
    pub master_id: Option<String>,
    pub epoch: u64,
    pub slots: SlotSet,
}

impl NodeLine {
    fn parse(line: &str) -> Option<Self> {
        let fields = Vec::from_iter(line.split(' '));
        let [id, address, flags, master_id, _, _, epoch, _, ranges @ ..] = &fields[..] else { return None };
        let ranges = Vec::from_iter(ranges.iter().copied().filter(|range| !range.starts_with('[')));
        Some(Self {
            id: id.to_string(),
            port: address.split_once('@')?.0.rsplit_once(':')?.1.parse().ok()?,
            flags: flags.split(',').map(String::from).collect(),
            master_id: (*master_id != "-").then(|| master_id.to_string()),
            epoch: epoch.parse().ok()?,
            slots: ranges.join(" ").parse().ok()?,
        })
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.iter().any(|candidate| candidate == flag)
    }
}

/// Sends `CLUSTER NODES`, and returns its lines in the order of their ids.
#[track_caller]
pub fn read_cluster_nodes(client: &mut Client) -> Vec<NodeLine> {
    parse_node_lines(&client.call_text("CLUSTER NODES"))
}

fn parse_node_lines(text: &str) -> Vec<NodeLine> {
    let parse_line = |line| NodeLine::parse(line).unwrap_or_else(|| panic!("invalid node line: {line}"));
    let mut lines = Vec::from_iter(text.lines().map(parse_line));
    lines.sort_by(|left, right| left.id.cmp(&right.id));
    lines
}

/// Cluster nodes, which are addressed by their index in `nodes`.
#[derive(Debug)]
pub struct Cluster {
    pub nodes: Vec<Server>,
    /// A restarted node has another pid.
    frozen_pids: BTreeSet<u32>,
}

impl Cluster {
    /// Starts `node_count` nodes that do not know each other. `prepare_node` must enable cluster mode.
    #[track_caller]
    pub fn start_nodes(node_count: usize, prepare_node: impl Fn(usize) -> ServerBuilder) -> Self {
        let mut nodes = Vec::from_iter((0..node_count).map(|index| prepare_node(index).spawn()));
        nodes.iter_mut().for_each(Server::wait_until_ready);
        Self { nodes, frozen_pids: BTreeSet::new() }
    }

    /// Forms a stable cluster. The first `shard_count` nodes are masters with equal ranges of slots, and the node
    /// at any later `index` replicates the one at `index % shard_count`.
    #[track_caller]
    pub fn start(
        shard_count: usize,
        replicas_per_shard: usize,
        prepare_node: impl Fn(usize) -> ServerBuilder,
    ) -> Self {
        let mut cluster = Self::start_nodes(shard_count * (1 + replicas_per_shard), prepare_node);
        for index in 0..shard_count {
            let (first, last) = Self::compute_slot_range(index, shard_count).into_inner();
            let mut client = cluster.connect(index);
            // Masters with equal epochs would propose new ones after a delay, when the cluster seems stable.
            client.assert_reply(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1), "OK");
            client.assert_reply(&format!("CLUSTER ADDSLOTSRANGE {first} {last}"), "OK");
        }
        (1..cluster.nodes.len()).for_each(|index| cluster.meet(index, 0));
        (shard_count..cluster.nodes.len()).for_each(|index| cluster.replicate(index, index % shard_count));
        cluster.wait_until_stable();
        cluster
    }

    /// Returns the slots that [`Self::start`] assigns to the shard at `shard_index`.
    pub fn compute_slot_range(shard_index: usize, shard_count: usize) -> SlotRange {
        let [start, end] =
            [shard_index, shard_index + 1].map(|index| (index * SLOT_COUNT / shard_count) as Slot);
        start..=end - 1
    }

    /// Returns a key that hashes to `slot`, and is a hash tag, so that any suffix may follow it.
    pub fn find_key_in_slot(slot: Slot) -> String {
        let mut keys = (0..).map(|number| format!("{{{number}}}"));
        keys.find(|key| compute_slot(key.as_bytes()) == slot).expect("every slot has a key")
    }

    /// Starts a node, which joins as a master without slots. Returns its index.
    #[track_caller]
    pub fn add_node(&mut self, builder: ServerBuilder) -> usize {
        let seed_index = self.list_live_indexes()[0];
        self.nodes.push(builder.start());
        self.meet(self.nodes.len() - 1, seed_index);
        self.nodes.len() - 1
    }

    #[track_caller]
    pub fn meet(&self, index: usize, other_index: usize) {
        let command = format!("CLUSTER MEET 127.0.0.1 {}", self.nodes[other_index].port());
        self.connect(index).assert_reply(&command, "OK");
    }

    /// Sends `CLUSTER REPLICATE` once the node at `index` knows its new master.
    #[track_caller]
    pub fn replicate(&self, index: usize, master_index: usize) {
        let master_id = self.get_node_id(master_index);
        let mut client = self.connect(index);
        client.wait_for_reply(&format!("CLUSTER REPLICAS {master_id}"), "[...]");
        client.assert_reply(&format!("CLUSTER REPLICATE {master_id}"), "OK");
    }

    #[track_caller]
    pub fn connect(&self, index: usize) -> Client {
        self.nodes[index].connect()
    }

    /// Returns a client that follows redirects among the current nodes.
    pub fn create_client(&self) -> ClusterClient {
        ClusterClient::new(self.nodes.iter().map(Server::create_connector).collect())
    }

    #[track_caller]
    pub fn get_node_id(&self, index: usize) -> String {
        self.connect(index).call_text("CLUSTER MYID")
    }

    /// Sends SIGSTOP. The waits skip that node until [`Self::resume_node`].
    pub fn freeze_node(&mut self, index: usize) {
        self.nodes[index].signal(Signal::SIGSTOP);
        self.frozen_pids.insert(self.nodes[index].pid());
    }

    pub fn resume_node(&mut self, index: usize) {
        self.nodes[index].signal(Signal::SIGCONT);
        self.frozen_pids.remove(&self.nodes[index].pid());
    }

    /// The nodes that are running and not frozen.
    pub fn list_live_indexes(&mut self) -> Vec<usize> {
        let is_live = |node: &mut Server| !self.frozen_pids.contains(&node.pid()) && node.is_running();
        self.nodes
            .iter_mut()
            .map(is_live)
            .zip(0..)
            .filter_map(|(is_live, index)| is_live.then_some(index))
            .collect()
    }

    /// Sends `commands` on one new connection, and returns their text replies.
    fn try_call_texts<const N: usize>(
        &self,
        index: usize,
        commands: [&str; N],
    ) -> Result<[String; N], String> {
        let client = self.nodes[index].create_connector().try_connect();
        let replies = client.and_then(|mut client| client.try_call_pipeline(commands));
        let replies = replies.map_err(|error| format!("{commands:?} failed on node {index}: {error}"))?;
        let texts = Vec::from_iter(replies.iter().filter_map(|reply| reply.as_str().map(String::from)));
        texts.try_into().map_err(|_| format!("node {index} replied {replies:?} to {commands:?}"))
    }

    /// Waits until all live nodes name one live node as the master of `slot`, and returns its index.
    #[track_caller]
    pub fn find_master(&mut self, slot: Slot) -> usize {
        wait_for(&format!("the live nodes agree on a live master of slot {slot}"), || {
            let live_indexes = self.list_live_indexes();
            let find_port = |&index: &usize| {
                let [text] = self.try_call_texts(index, ["CLUSTER NODES"]).ok()?;
                let lines = parse_node_lines(&text);
                Some(lines.iter().find(|line| line.slots.contains(slot))?.port)
            };
            let ports = BTreeSet::from_iter(live_indexes.iter().map(find_port));
            live_indexes.into_iter().find(|&index| ports == BTreeSet::from([Some(self.nodes[index].port())]))
        })
    }

    /// Waits until the live nodes know each other and agree on the topology, every slot is served, and each
    /// live replica is a member of its shard. With three nodes or more, its shard must also be protected.
    #[track_caller]
    pub fn wait_until_stable(&mut self) {
        if poll_until_timeout(|| self.check_stable().ok()).is_none()
            && let Err(reason) = self.check_stable()
        {
            panic!("the cluster is not stable after {TIMEOUT:?}: {reason}");
        }
    }

    fn check_stable(&mut self) -> Result<(), String> {
        let live_indexes = self.list_live_indexes();
        let mut previous_topology = None;
        for &index in &live_indexes {
            let [text, cluster_info, replication_info] =
                self.try_call_texts(index, ["CLUSTER NODES", "CLUSTER INFO", "INFO replication"])?;
            let lines = parse_node_lines(&text);
            let mut topology = Vec::new();
            for port in live_indexes.iter().map(|&index| self.nodes[index].port()) {
                let is_live =
                    |line: &&NodeLine| line.port == port && !line.has_flag("fail") && !line.has_flag("fail?");
                let line =
                    lines.iter().find(is_live).ok_or(format!("node {index} lacks port {port}:\n{text}"))?;
                topology.push((line.id.clone(), line.master_id.clone(), line.slots.clone()));
            }
            if topology.iter().map(|(.., slots)| slots.len()).sum::<usize>() != SLOT_COUNT
                || *previous_topology.get_or_insert_with(|| topology.clone()) != topology
            {
                return Err(format!(
                    "node {index} has this topology, instead of {previous_topology:?}:\n{text}"
                ));
            }
            let own_line = lines.iter().find(|line| line.has_flag("myself")).ok_or("no line is myself")?;
            let is_replica = own_line.master_id.is_some();
            let info = cluster_info + &replication_info;
            // A peer's cluster has no members.
            let is_kvd = info.contains("sync_member:");
            let is_member = info.contains("sync_member:1") && !info.contains("sync_members:1\r");
            for (is_required, field) in [
                (true, "cluster_state:ok"),
                (is_replica, "master_link_status:up"),
                (is_kvd && is_replica && !info.contains("slave_priority:0"), "sync_member:1"),
                (is_kvd && is_member && live_indexes.len() >= 3, "protection:protected"),
                (is_kvd, "cluster_shards_changing_voters:0"),
            ] {
                if is_required && !info.contains(field) {
                    return Err(format!("node {index} does not report {field}:\n{info}"));
                }
            }
        }
        Ok(())
    }
}
