//! The hooks through which the failover protocol controls replication.

use kvd_config::Endpoint;
use kvd_failover::{GroupId, RunId};

use super::{LinkState, Replica, Replication};

/// The REPLCONF option in which two kvd servers exchange their run ids.
pub(super) const RUN_ID_OPTION: &str = "kvd-run-id";
/// The REPLCONF option in which a cluster node names its shard.
pub(super) const SHARD_ID_OPTION: &str = "kvd-shard-id";

/// One connection of a replica, as its master sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReplicaLink {
    /// Never reused. A replica's new link may begin before its old one has ended.
    pub client_number: u64,
    pub host: String,
    pub port: u16,
    /// `None` unless it is a kvd.
    pub run_id: Option<RunId>,
    /// `None` unless it is a kvd in cluster mode.
    pub shard_id: Option<GroupId>,
}

/// Whether a replica may sync from this server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ReplicaAdmission {
    /// Yes, unless this server is a replica whose own link is down.
    Allow,
    /// Yes, even while this server's own link is down, but then only by a partial sync.
    AllowWithoutMasterLink,
    /// No, with the complete error reply, such as `NOMASTERLINK ...`.
    Refuse(String),
}

/// Its methods are called on any thread, some under the engine's lock but none under replication's own.
/// They must not block.
pub trait FailoverHooks: Send + Sync {
    fn admit_replica(&self, replica: &ReplicaLink) -> ReplicaAdmission;

    /// Called when `replica` has resumed, or has been sent its snapshot.
    fn handle_replica_online(&self, replica: &ReplicaLink);

    fn handle_replica_ack(&self, replica: &ReplicaLink, offset: u64);

    /// Called for every replica that was admitted, online or not.
    fn handle_replica_disconnect(&self, replica: &ReplicaLink);

    /// Called before PSYNC is sent. Returns whether to replicate from `master`. Only a kvd gives its run id.
    fn accept_master(&self, master: &Endpoint, run_id: Option<RunId>) -> bool;

    /// Called before each acknowledgement, which renews the lease. Acknowledged bytes are applied even if the link then fails.
    fn permit_acknowledgement(&self) -> bool;
}

/// The replication state that can be read without the engine lock.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReplicationStatus {
    pub id: String,
    /// The id before the last promotion, and the offset up to which the two streams agree.
    pub previous: Option<(String, u64)>,
    /// The end of the stream here. A replica may have yet to apply the last of it.
    pub received_offset: u64,
    pub master: Option<Endpoint>,
    pub replicas: Vec<Endpoint>,
    pub link_state: LinkState,
    /// Why replication has halted. Such a replica is ineligible for promotion.
    pub halt_reason: Option<String>,
}

impl Replication {
    pub(super) fn hooks(&self) -> &dyn FailoverHooks {
        &**self.hooks.get().expect("set_hooks is called before the server listens")
    }

    /// Installs `hooks`. Later calls have no effect.
    pub fn set_hooks(&self, hooks: std::sync::Arc<dyn FailoverHooks>) {
        let _ = self.hooks.set(hooks);
    }

    /// Makes a replica acknowledge every batch, rather than once a second and when asked. Each call
    /// also sends one acknowledgement at once.
    pub fn set_ack_every_batch(&self, acks_every_batch: bool) {
        self.state.lock().upstream.acks_every_batch = acks_every_batch;
        self.ack_signal.notify_one();
    }

    pub fn get_end_offset(&self) -> u64 {
        self.state.lock().end_offset()
    }

    pub fn is_halted(&self) -> bool {
        self.state.lock().upstream.halt_reason.is_some()
    }

    pub fn get_status(&self) -> ReplicationStatus {
        let state = self.state.lock();
        let received_offset = state.end_offset();
        ReplicationStatus {
            id: state.history.id.clone(),
            previous: state.history.previous.clone(),
            received_offset,
            master: self.master.borrow().clone(),
            replicas: state.replicas.values().map(Replica::get_endpoint).collect(),
            link_state: state.upstream.state,
            halt_reason: state.upstream.halt_reason.clone(),
        }
    }
}
