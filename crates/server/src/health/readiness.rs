//! The server's `/health/ready`: whether a rolling update may stop the next server.
//!
//! A server that has a master is ready once it has caught up. One that has none must become ready too, since
//! the servers that its group waits for may be in pods that start only then.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_engine::{AdmissionMode, Engine, Role};
use kvd_failover::ProtectionState;
use kvd_net::Client;
use kvd_resp::Value;
use kvd_runtime::Daemon;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{HealthError, lock_engine};
use crate::Server;
use crate::replication::LinkState;

/// A running group finds a restarted server in much less than this.
const MASTER_DISCOVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// A replica that is not a member after this long has too high a latency to become one, or its master lacks a
/// majority of the voters.
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(15);
/// Below the kubelet's default `timeoutSeconds` of 1.
const MASTER_PROBE_TIMEOUT: Duration = Duration::from_millis(700);
const MAX_UNAPPLIED_BYTES: u64 = 1024 * 1024;

/// Why a server is not ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum NotReady {
    #[error("the server is loading its data")]
    Loading,
    #[error("replication is halted")]
    Halted,
    #[error("a full sync from its master is in progress")]
    FullSync,
    #[error("more than {MAX_UNAPPLIED_BYTES} bytes from its master are not yet applied")]
    ApplyLag,
    #[error("its master is up, but the replication link is down")]
    LinkDown,
    #[error("its master refuses the login; see masteruser and masterauth")]
    LoginRefused,
    #[error("the server is discovering its master")]
    DiscoveringMaster,
    #[error("the replica is not a member of its group yet")]
    NotMember,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReadinessState {
    Ready,
    NotReady(NotReady),
    AwaitingMaster,
    AwaitingMembership,
}

/// The state that the last probe found.
struct Observation {
    state: ReadinessState,
    first_seen_at: Instant,
}

pub(super) struct Readiness {
    last_observation: Mutex<Observation>,
}

impl Readiness {
    pub fn new() -> Self {
        let observation =
            Observation { state: ReadinessState::AwaitingMaster, first_seen_at: Instant::now() };
        Readiness { last_observation: Mutex::new(observation) }
    }

    pub async fn probe(&self, server: &Arc<Server>) -> Result<(), HealthError> {
        let (mut state, master, user, password) = {
            let engine = lock_engine(server).await?;
            let settings = engine.settings();
            (
                compute_state(server, &engine),
                settings.replicaof.clone(),
                settings.masteruser.clone(),
                settings.masterauth.clone(),
            )
        };
        if let (ReadinessState::AwaitingMaster, Some(master)) = (state, master)
            && let Ok(Ok(probed_state)) =
                timeout(MASTER_PROBE_TIMEOUT, probe_master(&server.daemon, &master, &user, &password)).await
        {
            state = probed_state;
        }
        let mut last_observation = self.last_observation.lock();
        if last_observation.state != state {
            *last_observation = Observation { state, first_seen_at: Instant::now() };
        }
        let elapsed = last_observation.first_seen_at.elapsed();
        match state {
            ReadinessState::NotReady(reason) => Err(reason.into()),
            ReadinessState::AwaitingMaster if elapsed < MASTER_DISCOVERY_TIMEOUT => {
                Err(NotReady::DiscoveringMaster.into())
            }
            ReadinessState::AwaitingMembership if elapsed < MEMBERSHIP_TIMEOUT => {
                Err(NotReady::NotMember.into())
            }
            _ => Ok(()),
        }
    }
}

fn compute_state(server: &Server, engine: &Engine) -> ReadinessState {
    let settings = engine.settings();
    let link = server.replication.get_link_status(engine);
    let membership = server.failover.get_membership(engine);
    let is_protected =
        matches!(membership.protection, ProtectionState::Protected | ProtectionState::Degraded);
    let could_be_member =
        settings.get_replica_priority() > 0 && membership.member_count < settings.sync_max_members;
    let is_serving_master = engine.role() == Role::Master
        && matches!(engine.admission().mode(), AdmissionMode::Open | AdmissionMode::PauseWrites);
    match link {
        _ if engine.is_loading() => ReadinessState::NotReady(NotReady::Loading),
        Some(link) if link.is_halted => ReadinessState::NotReady(NotReady::Halted),
        Some(link) if link.state == LinkState::Sync => ReadinessState::NotReady(NotReady::FullSync),
        _ if is_serving_master => ReadinessState::Ready,
        Some(link) if link.state == LinkState::Connected => {
            if is_protected && membership.is_member {
                ReadinessState::Ready
            } else if link.unapplied_bytes > MAX_UNAPPLIED_BYTES {
                ReadinessState::NotReady(NotReady::ApplyLag)
            } else if membership.protection == ProtectionState::Waiting || is_protected && could_be_member {
                ReadinessState::AwaitingMembership
            } else {
                ReadinessState::Ready
            }
        }
        _ if is_protected => ReadinessState::NotReady(NotReady::LinkDown),
        _ => ReadinessState::AwaitingMaster,
    }
}

/// Distinguishes a master that is down or waiting from one that this server fails to replicate.
async fn probe_master(
    daemon: &Daemon,
    master: &Endpoint,
    user: &[u8],
    password: &[u8],
) -> io::Result<ReadinessState> {
    let mut client = Client::connect(&daemon.create_dialer(), &master.host, master.port).await?;
    client.authenticate(user, password).await?;
    let role = match client.call(&["ROLE"]).await? {
        Value::Error(error) if error.starts_with("NOAUTH") => {
            return Ok(ReadinessState::NotReady(NotReady::LoginRefused));
        }
        // A replica's minimal permissions do not include ROLE.
        Value::Error(error) if error.starts_with("NOPERM") => {
            client.call(&["HELLO"]).await?.get_field("role").cloned()
        }
        reply => reply.as_list().and_then(<[Value]>::first).cloned(),
    };
    Ok(if role.as_ref().and_then(Value::as_str) == Some("master") {
        ReadinessState::NotReady(NotReady::LinkDown)
    } else {
        ReadinessState::AwaitingMaster
    })
}
