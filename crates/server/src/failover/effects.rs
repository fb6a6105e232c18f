//! Executes the node's actions on the engine, the AOF and the config file.

use std::sync::Arc;
use std::time::Duration;

use kvd_engine::{AdmissionMode, Engine};
use kvd_failover::node::{ClientAccess, Input, Node, Role, RoleChange};

use crate::Server;

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A rewrite of the config file would compete with the rest of a failover for the CPU and the disk.
const CONFIG_REWRITE_DELAY: Duration = Duration::from_millis(30);

pub async fn apply_role(server: Arc<Server>, role: Role) {
    let driver = &server.failover;
    let replication = &server.replication;
    let mut engine = server.daemon.engine.lock().await;
    // A promotion closes the replica's clients here, and none of those that it pauses afterwards.
    server.apply_access(&mut engine);
    let is_master = engine.role() == kvd_engine::Role::Master;
    let last_master = driver.node_state.lock().last_master.clone();
    match role.plan_change(is_master, engine.settings().replicaof.is_some(), last_master) {
        RoleChange::Keep => {}
        RoleChange::Demote => {
            server.daemon.barrier.discard_held_replies();
            server.detach_from_master(&mut engine);
        }
        RoleChange::Detach => server.detach_from_master(&mut engine),
        RoleChange::Follow(master) => server.follow_master(&mut engine, master),
        RoleChange::Promote => {
            server.promote(&mut engine);
            server.mark_data_loaded(&mut engine);
        }
    }
    server.apply_routing(&mut engine);
    // The role change may have added to the stream, and the node must see that offset.
    engine.flush_effects();
    let state = &mut *driver.node_state.lock();
    let group_id = state.node.group_id();
    engine
        .update_settings(|settings| settings.failover_group = group_id.map(String::from).unwrap_or_default());
    if !role.is_transitional() {
        state.last_master.clone_from(&engine.settings().replicaof);
        driver.config_lines.send_replace(Some((state.last_master.clone(), group_id)));
    }
    server.step_node(state, Input::RoleApplied);
    replication.set_ack_every_batch(matches!(role, Role::Replica(..)));
    server.apply_access(&mut engine);
}

pub async fn run_access_updates(server: Arc<Server>) {
    let mut access = server.failover.access.subscribe();
    loop {
        let mut engine = server.daemon.engine.lock().await;
        server.apply_access(&mut engine);
        // A switchover waits for its pause to take effect, and for the last replies.
        server.sample_engine(&engine);
        let is_draining =
            engine.admission().mode() == AdmissionMode::PauseWrites && engine.has_unsent_replies();
        drop(engine);
        tokio::select! {
            _ = access.changed() => {}
            () = tokio::time::sleep(DRAIN_POLL_INTERVAL), if is_draining => {}
        }
    }
}

/// Failover does not depend on the config file, so a failed rewrite is only logged.
pub async fn run_config_rewrites(server: Arc<Server>) {
    let mut config_lines = server.failover.config_lines.subscribe();
    while config_lines.changed().await.is_ok() && server.daemon.config().file.is_some() {
        server.failover.wait_until(CONFIG_REWRITE_DELAY, Node::is_leaving).await;
        let Some((master, group_id)) = config_lines.borrow_and_update().clone() else { continue };
        let daemon = server.daemon.clone();
        let group_id = group_id.map(String::from).unwrap_or_default();
        let rewrite =
            tokio::task::spawn_blocking(move || daemon.config().rewrite_role(master.as_ref(), &group_id));
        if let Ok(Err(error)) = rewrite.await {
            tracing::info!("cannot write replicaof and failover-group to the config file: {error}");
        }
    }
}

impl Server {
    pub fn apply_access(&self, engine: &mut Engine) {
        let (access, clock_offset_ms) = *self.failover.access.borrow();
        engine.db_mut().set_clock_offset_ms(clock_offset_ms);
        engine.set_admission_mode(match access {
            ClientAccess::Open if self.replication.is_halted() => AdmissionMode::ReplicationHalted,
            ClientAccess::Open => AdmissionMode::Open,
            ClientAccess::PauseWrites => AdmissionMode::PauseWrites,
            ClientAccess::PauseAll => AdmissionMode::PauseAll,
            ClientAccess::Reject => AdmissionMode::Reject,
        });
    }

    /// Returns whether a switchover was in progress.
    pub fn abort_switchover(self: &Arc<Self>) -> bool {
        self.update_node(|state| state.node.abort_switchover())
    }

    pub(super) fn sync_every_write(self: &Arc<Self>, is_enabled: bool) {
        let server = self.clone();
        self.aof.set_sync_every_write(is_enabled);
        if is_enabled {
            self.failover.control_runtime.spawn(async move {
                while server.aof.sync_acknowledged().await.is_err() {
                    tokio::time::sleep(kvd_engine::TICK_INTERVAL).await;
                }
                server.handle_node_input(Input::AofSynced);
            });
        }
    }
}
