//! The server's HTTP health paths.

mod readiness;

use std::sync::Arc;
use std::time::Duration;

use kvd_engine::{AdmissionMode, Engine, WriteRejection};
use kvd_runtime::EngineGuard;
use kvd_runtime::http::{ENGINE_TIMEOUT, HttpHandler, HttpResponse, Metrics};
use tokio::time::timeout;

use self::readiness::Readiness;
use crate::Server;
use crate::replication::LinkState;

/// An idle master sends a ping every `repl-ping-replica-period`. By default the ping may be this much late.
const PING_GRACE_SECONDS: u64 = 5;
const COMMIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Why a health path answers 503.
#[derive(Debug, thiserror::Error)]
enum HealthError {
    #[error("the engine is busy: its lock was not free within {ENGINE_TIMEOUT:?}")]
    EngineBusy,
    #[error(transparent)]
    RejectsWrites(#[from] WriteRejection),
    #[error("a member has not responded to the master within sync-timeout")]
    UnresponsiveMember,
    #[error("writes have waited {ENGINE_TIMEOUT:?} for the disk or for replicas")]
    CommitTimeout,
    #[error("the server is loading its data")]
    Loading,
    #[error("the server is waiting for its group")]
    WaitingForGroup,
    #[error("the server is not a replica")]
    NotReplica,
    #[error("the server is a delayed replica (replica-delay)")]
    Delayed,
    #[error("the link to the master is down")]
    LinkDown,
    #[error("the master has sent nothing for {idle_seconds} s (max-lag is {max_seconds})")]
    MasterIdle { idle_seconds: u64, max_seconds: u64 },
    #[error("{unapplied_bytes} bytes are not yet applied (max-lag-bytes is {max_bytes})")]
    ApplyLag { unapplied_bytes: u64, max_bytes: u64 },
    #[error("cluster-enabled is no")]
    NotClusterNode,
    #[error("cluster_state is fail; kvd cluster status shows the cause")]
    ClusterDown,
    #[error(transparent)]
    NotReady(#[from] readiness::NotReady),
}

/// Serves `/health/ready`, `/health/master`, `/health/replica` and `/health/cluster`.
pub struct HealthEndpoints {
    server: Arc<Server>,
    readiness: Readiness,
}

/// The query parameters of `/health/replica`.
#[derive(Default)]
struct MaxLag {
    seconds: Option<u64>,
    bytes: Option<u64>,
}

impl HttpHandler for HealthEndpoints {
    fn add_metrics(&self, metrics: &mut Metrics) {
        self.server.add_cluster_metrics(metrics);
    }

    fn add_engine_metrics(&self, engine: &mut Engine, metrics: &mut Metrics) {
        let is_writable = check_master(&self.server, engine).is_ok();
        metrics.add_gauge("writable", "Whether it is a master that accepts writes.", &[], is_writable);
    }

    async fn handle_request(&self, path: &str, query: &str) -> Option<HttpResponse> {
        Some(match path {
            "/" => HttpResponse::new(
                "text/plain",
                "/metrics\n/health/live\n/health/ready\n/health/master\n/health/replica\n/health/cluster\n",
            ),
            "/health/ready" => HttpResponse::from_health(self.readiness.probe(&self.server).await),
            "/health/master" => HttpResponse::from_health(self.probe_writes().await),
            "/health/cluster" => HttpResponse::from_health(check_cluster(&self.server)),
            "/health/replica" => match parse_max_lag(query) {
                Some(max_lag) => HttpResponse::from_health(self.probe_replica(max_lag).await),
                None => HttpResponse::from_bad_request(
                    "the parameters are max-lag=SECONDS and max-lag-bytes=BYTES, as non-negative integers",
                ),
            },
            _ => return None,
        })
    }
}

fn parse_max_lag(query: &str) -> Option<MaxLag> {
    let mut max_lag = MaxLag::default();
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=')? {
            ("max-lag", value) => max_lag.seconds = Some(value.parse().ok()?),
            ("max-lag-bytes", value) => max_lag.bytes = Some(value.parse().ok()?),
            _ => return None,
        }
    }
    Some(max_lag)
}

fn check_cluster(server: &Server) -> Result<(), HealthError> {
    match server.cluster {
        None => Err(HealthError::NotClusterNode),
        Some(_) if server.is_cluster_down() => Err(HealthError::ClusterDown),
        Some(_) => Ok(()),
    }
}

fn check_master(server: &Server, engine: &mut Engine) -> Result<(), HealthError> {
    engine.check_accepts_writes()?;
    if server.failover.has_responsive_members() { Ok(()) } else { Err(HealthError::UnresponsiveMember) }
}

/// Locks the engine within [`ENGINE_TIMEOUT`], and brings the failover state up to date with it.
async fn lock_engine(server: &Arc<Server>) -> Result<EngineGuard<'_>, HealthError> {
    let engine =
        timeout(ENGINE_TIMEOUT, server.daemon.engine.lock()).await.or(Err(HealthError::EngineBusy))?;
    server.sample_engine(&engine);
    Ok(engine)
}

impl HealthEndpoints {
    pub fn new(server: Arc<Server>) -> Self {
        HealthEndpoints { server, readiness: Readiness::new() }
    }

    /// Checks that a write would be accepted now, and acknowledged within [`ENGINE_TIMEOUT`].
    async fn probe_writes(&self) -> Result<(), HealthError> {
        let daemon = &self.server.daemon;
        let mut timeout_error = HealthError::EngineBusy;
        let probe = async {
            check_master(&self.server, &mut *daemon.engine.lock().await)?;
            let stream_end = daemon.barrier.stream_end();
            timeout_error = HealthError::CommitTimeout;
            while daemon.barrier.committed_offset() < stream_end || !daemon.barrier.can_accept_writes() {
                tokio::time::sleep(COMMIT_POLL_INTERVAL).await;
            }
            Ok(())
        };
        let result = timeout(ENGINE_TIMEOUT, probe).await;
        result.unwrap_or(Err(timeout_error))
    }

    async fn probe_replica(&self, max_lag: MaxLag) -> Result<(), HealthError> {
        let engine = lock_engine(&self.server).await?;
        if engine.is_loading() {
            return Err(HealthError::Loading);
        }
        if engine.admission().mode() == AdmissionMode::Reject {
            return Err(HealthError::WaitingForGroup);
        }
        let link = self.server.replication.get_link_status(&engine).ok_or(HealthError::NotReplica)?;
        if self.server.replication.delay.is_active() {
            return Err(HealthError::Delayed);
        }
        if link.state != LinkState::Connected {
            return Err(HealthError::LinkDown);
        }
        let idle_seconds = link.idle_time.as_secs();
        let max_seconds =
            max_lag.seconds.unwrap_or(engine.settings().repl_ping_replica_period + PING_GRACE_SECONDS);
        if idle_seconds > max_seconds {
            return Err(HealthError::MasterIdle { idle_seconds, max_seconds });
        }
        match max_lag.bytes {
            Some(max_bytes) if link.unapplied_bytes > max_bytes => {
                Err(HealthError::ApplyLag { unapplied_bytes: link.unapplied_bytes, max_bytes })
            }
            _ => Ok(()),
        }
    }
}
