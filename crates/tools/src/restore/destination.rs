//! Sends RESTORE commands to the masters that serve their keys, across failovers and slot handovers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_resp::{Value, quote};
use kvd_slots::{SlotSet, compute_slot};

use super::RestoreError;
use crate::admin::POLL_INTERVAL;
use crate::admin::survey::SentinelClient;
use crate::cluster::ClusterError;
use crate::cluster::survey::ClusterClient;
use crate::connect::Connector;
use crate::session::Session;
use crate::{Error, NodeError};

/// A reply waits until a large value is decoded and committed.
const MIN_REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// The codes of the errors that a failover or a handover causes.
const TRANSIENT_ERROR_CODES: [&str; 8] =
    ["MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "READONLY", "LOADING", "MASTERDOWN", "NOREPLICAS"];

/// Where keys are restored.
pub enum Destination<'a> {
    Server(&'a Connector, &'a Endpoint),
    Group(&'a SentinelClient, Option<&'a str>),
    Cluster(&'a ClusterClient),
}

/// An encoded RESTORE.
pub struct KeyRequest {
    pub key: Vec<u8>,
    pub bytes: Vec<u8>,
    pub is_no_evict: bool,
}

struct Master {
    slots: SlotSet,
    session: Session,
    db: u64,
}

pub struct KeySender<'a> {
    destination: Destination<'a>,
    /// Empty after an error.
    masters: Vec<Master>,
    /// How long a batch is retried.
    retry_timeout: Duration,
    pub restored_count: u64,
    pub existing_count: u64,
}

fn is_transient(error: &Error) -> bool {
    match error {
        Error::Node { cause: NodeError::ErrorReply(reply), .. } => {
            reply.split(' ').next().is_some_and(|code| TRANSIENT_ERROR_CODES.contains(&code))
        }
        Error::Node { cause, .. } => !cause.is_authentication_failure(),
        Error::MasterDiscovery(_)
        | Error::Cluster(ClusterError::NoNode(_))
        | Error::Restore(RestoreError::UnassignedSlot(_)) => true,
        _ => false,
    }
}

impl Destination<'_> {
    async fn connect_to_masters(&self) -> Result<Vec<Master>, Error> {
        let create_master = |slots, mut session: Session| {
            session.timeout = session.timeout.max(MIN_REPLY_TIMEOUT);
            Master { slots, session, db: 0 }
        };
        let session = match self {
            Self::Server(connector, address) => connector.connect_to_server(*address).await?,
            Self::Group(sentinels, name) => {
                sentinels.connector.connect_to_master(&sentinels.seed_addresses, *name).await?
            }
            Self::Cluster(cluster) => {
                let mut masters = Vec::new();
                for node in cluster.fetch_topology().await?.iter_slot_owners() {
                    let session = cluster.connector.connect_to_server(&node.address).await?;
                    masters.push(create_master(node.slots.clone(), session));
                }
                return Ok(masters);
            }
        };
        Ok(vec![create_master((0..=kvd_slots::LAST_SLOT).into(), session)])
    }
}

impl<'a> KeySender<'a> {
    pub async fn connect(destination: Destination<'a>, retry_timeout: Duration) -> Result<Self, Error> {
        let masters = destination.connect_to_masters().await?;
        Ok(Self { destination, masters, retry_timeout, restored_count: 0, existing_count: 0 })
    }

    /// Restores `requests` in database `db`. RESTORE is idempotent, so those without a reply are sent again.
    pub async fn send_batch(&mut self, db: u64, requests: Vec<KeyRequest>) -> Result<(), Error> {
        let mut pending = BTreeMap::from_iter(requests.into_iter().enumerate());
        let mut failed_at = None;
        loop {
            match self.send_pending(db, &mut pending).await {
                Ok(()) => return Ok(()),
                Err(error)
                    if is_transient(&error)
                        && failed_at.get_or_insert_with(Instant::now).elapsed() < self.retry_timeout =>
                {
                    self.masters.clear();
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
                Err(error) => {
                    let restored_count = self.restored_count;
                    return Err(RestoreError::Interrupted { restored_count, cause: error.into() }.into());
                }
            }
        }
    }

    /// Removes each request from `pending` that has taken effect.
    async fn send_pending(
        &mut self,
        db: u64,
        pending: &mut BTreeMap<usize, KeyRequest>,
    ) -> Result<(), Error> {
        if self.masters.is_empty() {
            self.masters = self.destination.connect_to_masters().await?;
        }
        let mut slots =
            Vec::from_iter(pending.iter().map(|(&index, request)| (index, compute_slot(&request.key))));
        for master in &mut self.masters {
            let own_slots = slots.extract_if(.., |(_, slot)| master.slots.contains(*slot));
            let indexes = Vec::from_iter(own_slots.map(|(index, _)| index));
            if indexes.is_empty() {
                continue;
            }
            // After a SELECT that has failed, pipelined keys would go to another database.
            if master.db != db {
                master.session.call(&["SELECT", &db.to_string()]).await?;
                master.db = db;
            }
            let session = &mut master.session;
            session
                .send_raw(&Vec::from_iter(indexes.iter().map(|index| &pending[index].bytes[..])).concat())
                .await?;
            let (mut first_error, mut no_evict_keys) = (None, Vec::new());
            for index in indexes {
                match session.receive().await? {
                    Value::Error(reply) if reply.starts_with("BUSYKEY") => {
                        self.existing_count += 1;
                        pending.remove(&index);
                    }
                    Value::Error(reply) => {
                        let error = session.build_error(NodeError::ErrorReply(reply));
                        first_error.get_or_insert_with(|| match is_transient(&error) {
                            true => error,
                            false => RestoreError::KeyRejected {
                                key: quote(&pending[&index].key),
                                cause: error.into(),
                            }
                            .into(),
                        });
                    }
                    _ => {
                        self.restored_count += 1;
                        no_evict_keys.extend(pending.remove(&index).filter(|request| request.is_no_evict));
                    }
                }
            }
            for request in no_evict_keys {
                session.call(&[&b"BLESS"[..], b"SET", &request.key, b"NO-EVICT"]).await?;
            }
            first_error.map_or(Ok(()), Err)?;
        }
        slots.first().map_or(Ok(()), |&(_, slot)| Err(RestoreError::UnassignedSlot(slot).into()))
    }
}
