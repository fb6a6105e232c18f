//! The cluster that receives the data.

use std::time::Duration;

use kvd_config::Endpoint;
use kvd_resp::{Value, quote};
use kvd_slots::SlotSet;

use super::error::ImportError;
use super::router::{Batch, Outbox};
use crate::Error;
use crate::admin::fields::ReplyFields;
use crate::cluster::survey::ClusterClient;
use crate::session::Session;

/// Long enough to transfer and restore the largest value.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Target {
    pub cluster: ClusterClient,
    pub masters: Vec<(Endpoint, SlotSet)>,
}

/// The sums over the target's masters.
#[derive(Default)]
pub(super) struct TargetCounters {
    pub key_count: u64,
    pub evicted_count: u64,
    pub expired_count: u64,
}

impl Target {
    pub async fn discover(cluster: &ClusterClient) -> Result<Self, Error> {
        let topology = cluster.fetch_topology().await?;
        let unassigned_slots = topology.find_unassigned_slots();
        if !unassigned_slots.is_empty() {
            return Err(ImportError::UnassignedSlots(unassigned_slots).into());
        }
        let masters = topology
            .nodes
            .iter()
            .filter(|node| node.is_master())
            .map(|node| (node.address.clone(), node.slots.clone()));
        Ok(Self { cluster: cluster.clone(), masters: masters.collect() })
    }

    pub async fn check_unchanged(&self) -> Result<(), Error> {
        match Self::discover(&self.cluster).await?.masters == self.masters {
            true => Ok(()),
            false => Err(ImportError::TargetChanged.into()),
        }
    }

    /// Returns the number of databases that every master has.
    pub async fn fetch_database_count(&self) -> Result<usize, Error> {
        let replies = self.call_masters(&["CONFIG", "GET", "cluster-databases"]).await?;
        let counts =
            replies.iter().map(|reply| reply.get_field("cluster-databases")?.as_i64()?.try_into().ok());
        Ok(counts.min().flatten().unwrap_or(1))
    }

    pub fn build_outbox(&self) -> Outbox {
        Outbox::new(self.masters.iter().map(|(_, slots)| slots))
    }

    /// Returns each master's reply.
    pub async fn call_masters(&self, args: &[impl AsRef<[u8]>]) -> Result<Vec<Value>, Error> {
        let addresses = self.masters.iter().map(|(address, _)| address);
        self.cluster
            .connector
            .with_timeout(REQUEST_TIMEOUT)
            .call_servers(addresses, args)
            .await
            .into_iter()
            .collect()
    }

    pub async fn fetch_counters(&self) -> Result<TargetCounters, Error> {
        let mut counters = TargetCounters::default();
        for info in self.call_masters(&["INFO"]).await?.iter().map(ReplyFields::from_info) {
            let get_count = |name| info.get_number(name).unwrap_or(0);
            counters.key_count += info.count_keys();
            counters.evicted_count += get_count("evicted_keys");
            counters.expired_count += get_count("expired_keys") + get_count("expired_subkeys");
        }
        Ok(counters)
    }

    /// No key expires on the target while the writer lives.
    pub async fn open_writer(&self) -> Result<TargetWriter, Error> {
        let mut sessions = Vec::new();
        for (address, _) in &self.masters {
            let mut session = self.cluster.connector.connect_to_server(address).await?;
            session.timeout = REQUEST_TIMEOUT;
            session.call(&["CLIENT", "IMPORT-SOURCE", "ON"]).await?;
            sessions.push(session);
        }
        Ok(TargetWriter { sessions })
    }
}

/// One connection to each master, in the order of an [`Outbox`]'s batches. It never reconnects, because a
/// request whose reply was lost cannot be repeated.
pub(super) struct TargetWriter {
    pub sessions: Vec<Session>,
}

impl TargetWriter {
    /// Sends all batches, and then waits for their replies.
    pub async fn flush(&mut self, outbox: &mut Outbox) -> Result<(), Error> {
        for (session, batch) in self.sessions.iter_mut().zip(&outbox.batches) {
            session.send_raw(&batch.bytes).await?;
        }
        for (session, batch) in self.sessions.iter_mut().zip(&mut outbox.batches) {
            for index in 0..batch.request_count {
                match session.receive().await? {
                    Value::Error(reply) if reply.starts_with("MOVED") => {
                        return Err(ImportError::TargetChanged.into());
                    }
                    Value::Error(reply) => {
                        let request = describe_request(batch, index).unwrap_or_default();
                        return Err(ImportError::TargetRejected {
                            address: session.address.to_string(),
                            request,
                            reply,
                        }
                        .into());
                    }
                    _ => {}
                }
            }
            *batch = Batch { selected_db: batch.selected_db, ..Batch::default() };
        }
        Ok(())
    }

    /// Detects a closed connection, and keeps the masters' `timeout` from closing one.
    pub async fn send_keepalives(&mut self) -> Result<(), Error> {
        for session in &mut self.sessions {
            session.call(&["PING"]).await?;
        }
        Ok(())
    }
}

/// Returns the command name and the first argument, which is usually the key.
fn describe_request(batch: &Batch, index: usize) -> Option<String> {
    let mut remainder = &batch.bytes[..];
    for _ in 0..index {
        remainder = &remainder[Value::parse(remainder).ok()??.1..];
    }
    let (request, _) = Value::parse(remainder).ok()??;
    let [name, first_arg, ..] = request.as_list()? else { return None };
    Some(format!("{} {}", name.as_str()?, quote(first_arg.as_bytes()?)))
}
