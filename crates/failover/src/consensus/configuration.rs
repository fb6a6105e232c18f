//! The value that Paxos decides, and its versions.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AcceptorId, DatasetId, Endpoint, Epoch, GroupId, NodeId, RunId, SentinelId, ShardSlots};

/// The value that Paxos decides. Every member that it names holds every acknowledged write.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupConfiguration {
    /// Identifies the group across all versions and generations.
    #[serde(rename = "group")]
    pub group_id: GroupId,
    /// Orders the configurations of the group.
    #[serde(rename = "stamp")]
    pub version: ConfigurationVersion,
    /// Increases whenever a process becomes master.
    pub epoch: Epoch,
    /// The master, which is a member too.
    pub master: Member,
    /// The members other than the master.
    pub replicas: Vec<Member>,
    /// The acceptors of the next version. Empty if protection has been disabled.
    pub voters: Vec<VoterInfo>,
    /// `sync-timeout`: how long a member may fail to respond. It is also the longest lease.
    #[serde(deserialize_with = "crate::time::deserialize_timeout")]
    #[serde(rename = "lease")]
    pub sync_timeout: Duration,
    /// The latest epoch whose master had restarted or was no member, and so may have lacked writes.
    #[serde(default)]
    pub recovery_epoch: Epoch,
    /// Set if the group is a shard of a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slots: Option<Arc<ShardSlots>>,
}

/// Orders the configurations of a group, by its fields in the order of their declaration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConfigurationVersion {
    /// Increases with each bootstrap and each forced reconfiguration, which bypass Paxos.
    #[serde(rename = "founding")]
    pub generation: u64,
    /// Whether the guarantees apply. Until then the configuration is pending, and must not prevent a failover
    /// that the group could have made without one.
    #[serde(rename = "is_firm")]
    pub is_active: bool,
    /// The process that started this generation.
    #[serde(rename = "founder")]
    pub creator_run_id: RunId,
    /// Increases by one with each Paxos decision.
    #[serde(rename = "version")]
    pub sequence: u64,
}

/// A server process that holds every acknowledged write.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    /// Identifies the process.
    #[serde(rename = "run")]
    pub run_id: RunId,
    /// Identifies its data. After a restart, the next process keeps this id only if no acknowledged write can
    /// be missing. It is then a recovered member.
    #[serde(rename = "copy")]
    pub dataset_id: DatasetId,
    /// The address at which the sentinels reach it.
    pub addr: Endpoint,
    /// Its id in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_id: Option<NodeId>,
}

impl Member {
    /// Whether a server with `dataset_id` and `former_dataset_ids` runs on this member's data directory, even if
    /// it has lost writes.
    pub fn shares_directory_with(
        &self,
        dataset_id: Option<DatasetId>,
        former_dataset_ids: &[DatasetId],
    ) -> bool {
        dataset_id == Some(self.dataset_id) || former_dataset_ids.contains(&self.dataset_id)
    }
}

/// A sentinel that is a Paxos acceptor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VoterInfo {
    /// Identifies the durable acceptor state. A sentinel that loses that state gets a new id.
    #[serde(rename = "seat")]
    pub acceptor_id: AcceptorId,
    /// The id from `SENTINEL MYID`.
    #[serde(rename = "sentinel")]
    pub sentinel_id: SentinelId,
    /// The address at which the other sentinels reach it.
    pub addr: Endpoint,
}

/// The period in which one process is master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Term {
    /// The epoch of the configuration that made it master.
    pub epoch: Epoch,
    /// The master's process.
    #[serde(rename = "master")]
    pub master_run_id: RunId,
}

impl GroupConfiguration {
    /// The master, then the other members.
    pub fn members(&self) -> impl Iterator<Item = &Member> + Clone {
        std::iter::once(&self.master).chain(&self.replicas)
    }

    /// Whether the process `run_id` is a member.
    pub fn has_member(&self, run_id: RunId) -> bool {
        self.members().any(|member| member.run_id == run_id)
    }

    /// Whether a member has `dataset_id`.
    pub fn has_dataset(&self, dataset_id: DatasetId) -> bool {
        self.members().any(|member| member.dataset_id == dataset_id)
    }

    /// Whether a voter has `acceptor_id`.
    pub fn has_acceptor(&self, acceptor_id: AcceptorId) -> bool {
        self.voters.iter().any(|voter| voter.acceptor_id == acceptor_id)
    }

    /// The term of the master.
    pub fn term(&self) -> Term {
        Term { epoch: self.epoch, master_run_id: self.master.run_id }
    }

    /// The number of voters that decide the next version.
    pub fn majority_size(&self) -> usize {
        self.voters.len() / 2 + 1
    }

    /// False once protection has been disabled, or the bootstrap aborted.
    pub fn is_enabled(&self) -> bool {
        !self.voters.is_empty()
    }

    /// Whether the master must sync every write, because no other member has it. A shard that has never had a
    /// second member follows `appendfsync`, as a server outside a group does.
    pub fn requires_synced_master(&self) -> bool {
        self.replicas.is_empty() && (self.version.is_active || self.slots.is_none())
    }

    /// A shard's epoch as clients see it. It rises with each failover at once, without a change of the slots.
    pub fn compute_config_epoch(&self) -> u64 {
        let add_failovers = |slots: &ShardSlots| {
            slots.config_epoch.saturating_add(self.epoch.saturating_sub(slots.base_epoch))
        };
        self.slots.as_deref().map_or(self.epoch, add_failovers)
    }

    /// Whether this is a later version than `other`, of the same group.
    pub fn supersedes(&self, other: &GroupConfiguration) -> bool {
        self.group_id == other.group_id && self.version > other.version
    }

    pub(crate) fn has_same_generation(&self, other: &GroupConfiguration) -> bool {
        let get_generation_key = |configuration: &GroupConfiguration| {
            (configuration.group_id, configuration.version.generation, configuration.version.creator_run_id)
        };
        get_generation_key(self) == get_generation_key(other)
    }

    /// A copy with the next sequence number.
    pub fn to_next_version(&self) -> GroupConfiguration {
        GroupConfiguration {
            version: ConfigurationVersion {
                sequence: self.version.sequence.saturating_add(1),
                ..self.version
            },
            ..self.clone()
        }
    }

    /// The configuration that aborts a bootstrap. It supersedes every pending version of this generation, and
    /// no active one.
    pub(crate) fn to_aborted(&self) -> GroupConfiguration {
        GroupConfiguration {
            version: ConfigurationVersion { sequence: u64::MAX, ..self.version },
            voters: Vec::new(),
            ..self.clone()
        }
    }

    /// Starts the next generation, with `voters` and without Paxos.
    pub(crate) fn into_next_generation(
        self,
        creator_run_id: RunId,
        voters: Vec<VoterInfo>,
    ) -> GroupConfiguration {
        let generation = self.version.generation.saturating_add(1);
        GroupConfiguration {
            version: ConfigurationVersion { generation, creator_run_id, ..self.version },
            voters,
            ..self
        }
    }
}
