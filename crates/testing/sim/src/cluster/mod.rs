//! A cluster of servers. Each shard replicates one history of writes, as a group does, and each of those writes
//! changes the keys of some model slots.

mod clients;
mod convergence;
mod fault_injection;
mod operator;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvd_cluster::{HandoverStatus, RequestError, RequestId};
use kvd_slots::{SLOT_COUNT, Slot, SlotRange, SlotSet};

use self::clients::SlotClients;
pub use self::traffic::Traffic;
use crate::write_history::{Write, WriteHistory};
use crate::{Node, Settings, Sim, Topology, ms};

/// Each model slot stands for an equal range of hash slots, and has the keys of the first of those.
pub const MODEL_SLOT_COUNT: usize = 8;

/// The last write of each model slot.
pub(crate) type SlotData = [Write; MODEL_SLOT_COUNT];

#[derive(Clone, Copy, Debug)]
pub struct ClusterLayout {
    pub shard_count: usize,
    /// For each shard.
    pub replica_count: usize,
    /// The last few model slots have no owner at first.
    pub unassigned_slot_count: usize,
    pub node_timeout: Duration,
    pub requires_full_coverage: bool,
    /// Otherwise a node learns its IP from its links.
    pub announces_ip: bool,
    pub announces_hostname: bool,
    pub settings: Settings,
}

impl Default for ClusterLayout {
    fn default() -> Self {
        ClusterLayout {
            shard_count: 3,
            replica_count: 1,
            unassigned_slot_count: 0,
            node_timeout: ms(1000),
            requires_full_coverage: true,
            announces_ip: false,
            announces_hostname: false,
            settings: Settings::default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct ClusterModel {
    /// `None` if the servers are a group.
    layout: Option<ClusterLayout>,
    /// The writes of all model slots.
    pub slot_history: WriteHistory,
    /// The keys after each write of a shard, by its index.
    pub slot_data: Vec<SlotData>,
    pub request_count: RequestId,
    pub responses: BTreeMap<RequestId, Result<(), RequestError>>,
    pub ended_handovers: Vec<HandoverStatus>,
    /// Set while traffic is measured.
    pub traffic: Option<Traffic>,
    /// A state file has been deleted.
    pub has_lost_files: bool,
    /// Nodes have been added or removed, or have lost their ids.
    pub has_membership_change: bool,
    /// The servers that the operator has removed, or that have lost their ids.
    pub removed_nodes: BTreeSet<Node>,
    /// The model slot of the operator's last request.
    busy_slot_index: usize,
    clients: [SlotClients; MODEL_SLOT_COUNT],
}

/// Part `index` of `count` equal parts of the hash slots.
fn compute_slot_range(index: usize, count: usize) -> SlotRange {
    (index * SLOT_COUNT / count) as Slot..=((index + 1) * SLOT_COUNT / count - 1) as Slot
}

pub(crate) fn get_first_slot(slot_index: usize) -> Slot {
    *compute_slot_range(slot_index, MODEL_SLOT_COUNT).start()
}

/// The hash slots of these model slots.
pub fn to_slot_set(slot_indexes: impl IntoIterator<Item = usize>) -> SlotSet {
    slot_indexes.into_iter().map(|index| compute_slot_range(index, MODEL_SLOT_COUNT)).collect()
}

impl Sim {
    /// Running servers that do not know each other yet.
    pub fn new_cluster_nodes(seed: u64, layout: ClusterLayout) -> Sim {
        let topology = Topology {
            server_count: layout.shard_count * (1 + layout.replica_count),
            sentinel_count: 0,
            kvd_settings: Some(layout.settings),
            ..Topology::default()
        };
        let mut sim = Sim::new(seed, topology);
        sim.cluster.layout = Some(layout);
        sim.cluster.slot_data.push(SlotData::default());
        sim.clear_faults();
        sim
    }

    /// A converged cluster. The first servers are the masters, and the others their replicas in rotation.
    pub fn new_cluster(seed: u64, layout: ClusterLayout) -> Sim {
        let mut sim = Sim::new_cluster_nodes(seed, layout);
        sim.create_cluster();
        sim.run_until_converged(ms(30_000));
        sim
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.cluster.layout.is_some()
    }

    pub(crate) fn get_cluster_layout(&self) -> ClusterLayout {
        self.cluster.layout.expect("the servers are in cluster mode")
    }

    pub(crate) fn get_slot_data(&self, last_write: Write) -> &SlotData {
        &self.cluster.slot_data[last_write.index()]
    }

    pub(crate) fn iter_slots_with_keys(&self, last_write: Write) -> impl Iterator<Item = usize> {
        let data = self.get_slot_data(last_write);
        (0..MODEL_SLOT_COUNT).filter(|index| data[*index] != Write::default())
    }

    pub(crate) fn has_keys(&self, last_write: Write) -> bool {
        if self.is_cluster() {
            self.iter_slots_with_keys(last_write).next().is_some()
        } else {
            last_write.offset > 0
        }
    }

    /// Each handover that has ended, once for each side.
    pub fn get_ended_handovers(&self) -> &[HandoverStatus] {
        &self.cluster.ended_handovers
    }
}
