//! Waiting for replicas: WAIT, WAITAOF and shutdown.

use std::sync::Arc;
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_engine::{Engine, Error, Result, Role, err, parse};
use kvd_resp::{Args, Reply};
use tokio::sync::oneshot;

use super::unit_splitter::SYNC_REQUEST;
use super::{Replica, Replication, ReplicationState};
use crate::Server;
use crate::aof::Aof;

impl Replication {
    /// Asks the replicas to acknowledge now. Otherwise they do so only once a second.
    pub fn request_acknowledgements(&self, engine: &mut Engine) {
        self.request_acks_at_level(engine, AckLevel::Written);
    }

    fn request_acks_at_level(&self, engine: &mut Engine, level: AckLevel) {
        let mut state = self.state.lock();
        if state.ack_requested_offsets[level as usize] < engine.db().stream().offset()
            && !state.replicas.is_empty()
        {
            let request = if level == AckLevel::Synced { SYNC_REQUEST } else { "*" };
            engine.db_mut().stream_mut().append_control_command(&["REPLCONF", "GETACK", request]);
            state.ack_requested_offsets[..=level as usize].fill(engine.db().stream().offset());
        }
    }

    async fn wait_until(&self, condition: impl Fn(&ReplicationState) -> bool) {
        loop {
            let notified = self.replica_progress.notified();
            if condition(&self.state.lock()) {
                return;
            }
            notified.await;
        }
    }

    /// Waits until every replica has acknowledged `offset`. That includes those in a full sync, since one may
    /// have its snapshot before it is listed as online. It excludes the asynchronous ones.
    pub async fn wait_for_all_replicas(&self, offset: u64) {
        self.wait_until(|state| {
            state
                .replicas
                .values()
                .all(|replica| replica.acknowledged_offset >= Some(offset) || replica.mode.is_asynchronous())
        })
        .await;
    }

    /// Lists the replicas that have not acknowledged `offset`, each with the offset that it has acknowledged.
    pub fn list_lagging_replicas(&self, offset: u64) -> Vec<(Endpoint, u64)> {
        let state = self.state.lock();
        let lagging_replicas =
            state.replicas.values().filter(|replica| replica.acknowledged_offset < Some(offset));
        lagging_replicas
            .map(|replica| (replica.get_endpoint(), replica.acknowledged_offset.unwrap_or(0)))
            .collect()
    }

    pub fn count_good_replicas(&self, max_lag: u64) -> usize {
        self.state
            .lock()
            .iter_online_replicas()
            .filter(|replica| replica.last_received_at.elapsed().as_secs() <= max_lag)
            .count()
    }
}

/// `None` without a complete AOF.
pub(super) fn get_synced_offset(aof: &Aof) -> Option<u64> {
    Some(aof.synced_offset())
        .filter(|&offset| offset > 0 || (aof.written_offset() != u64::MAX && aof.continuity_id().is_some()))
}

/// WAIT needs `Written`, and WAITAOF needs `Synced`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AckLevel {
    Written,
    Synced,
}

/// The condition that a client waits for.
#[derive(Clone, Copy)]
struct WaitTarget {
    offset: u64,
    level: AckLevel,
    replica_count: i64,
    includes_local: bool,
}

impl WaitTarget {
    fn count_replicas(self, state: &ReplicationState) -> usize {
        let get_offset = |replica: &Replica| match self.level {
            AckLevel::Written => replica.acknowledged_offset,
            AckLevel::Synced => replica.synced_offset,
        };
        state.iter_online_replicas().filter(|replica| get_offset(replica) >= Some(self.offset)).count()
    }

    fn has_enough_replicas(self, state: &ReplicationState) -> bool {
        self.count_replicas(state) as i64 >= self.replica_count
    }

    fn is_synced(self, aof: &Aof) -> bool {
        get_synced_offset(aof) >= Some(self.offset)
    }

    async fn wait_until_reached(self, replication: &Replication) {
        if self.includes_local && !self.is_synced(&replication.aof) {
            replication.aof.sync_now();
            replication.aof.wait_until(|aof| self.is_synced(aof)).await;
        }
        replication.wait_until(|state| self.has_enough_replicas(state)).await;
    }

    fn write_reply(self, replication: &Replication, reply: &mut Reply) {
        if self.level == AckLevel::Synced {
            reply.begin_array(2);
            reply.write_flag(self.is_synced(&replication.aof));
        }
        reply.write_count(self.count_replicas(&replication.state.lock()));
    }

    fn wait(self, server: &Arc<Server>, engine: &mut Engine, deadline: Option<u64>) {
        let server = server.clone();
        let replication = &server.replication;
        let has_enough_replicas = self.has_enough_replicas(&replication.state.lock());
        if (has_enough_replicas && (!self.includes_local || self.is_synced(&replication.aof)))
            || !engine.can_block()
        {
            return self.write_reply(replication, engine.reply());
        } else if !has_enough_replicas {
            replication.request_acks_at_level(engine, self.level);
        }
        let wait_timeout =
            deadline.map_or(Duration::MAX, |deadline| Duration::from_millis(deadline - engine.db().now()));
        let (unblock, unblocked) = oneshot::channel();
        engine.client_mut().unblock = Some(Box::new(|error| unblock.send(error).is_ok()));
        engine.defer_reply(|mut reply| {
            Box::pin(async move {
                let error = tokio::select! {
                    _ = tokio::time::timeout(wait_timeout, self.wait_until_reached(&server.replication)) => None,
                    error = unblocked => error.ok().flatten(),
                };
                match error {
                    Some(error) => reply.write_error(error.text()),
                    None => self.write_reply(&server.replication, &mut reply),
                }
                reply
            })
        });
    }
}

fn check_master(engine: &Engine, command: &str) -> Result {
    if engine.role() == Role::Master {
        Ok(())
    } else {
        Err(err!("{command} cannot be used with replica instances."))
    }
}

pub fn wait(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    check_master(engine, "WAIT")?;
    let replica_count = parse::parse_int(&args[1])?;
    let deadline = parse::parse_timeout_millis(&args[2], engine.db().now())?;
    WaitTarget {
        offset: engine.client().write_offset,
        level: AckLevel::Written,
        replica_count,
        includes_local: false,
    }
    .wait(server, engine, deadline);
    Ok(())
}

pub fn waitaof(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let includes_local = parse::parse_int_in_range(&args[1], 0..=1)? == 1;
    let replica_count = parse::parse_count_at_least(&args[2], 0, Error::NOT_POSITIVE)? as i64;
    let deadline = parse::parse_timeout_millis(&args[3], engine.db().now())?;
    check_master(engine, "WAITAOF")?;
    if includes_local && !engine.settings().appendonly {
        return Err(Error::new(
            "ERR WAITAOF cannot be used when numlocal is set but appendonly is disabled.",
        ));
    }
    WaitTarget {
        offset: engine.client().write_offset,
        level: AckLevel::Synced,
        replica_count,
        includes_local,
    }
    .wait(server, engine, deadline);
    Ok(())
}
