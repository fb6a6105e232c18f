//! REPLICAOF on a server of a group.

use std::sync::Arc;
use std::time::Duration;

use kvd_engine::{Engine, Result, VisibleRole, err};
use kvd_failover::Endpoint;
use kvd_failover::node::{ClientAccess, Node, RoleRequestError};
use kvd_net::resolve_host;

use crate::Server;

/// Longer than the node's timeout for a switchover.
const ROLE_CHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
enum ReplicaofError {
    #[error(
        "REPLICAOF is refused, as this server takes its role from its protected group: {0}. Use SENTINEL FAILOVER \
         to move the master, or GROUP LEAVE to take the server out."
    )]
    Refused(#[from] RoleRequestError),
    #[error("REPLICAOF is refused: {0}")]
    Drift(String),
    #[error(
        "REPLICAOF {arguments} has not taken effect in {ROLE_CHANGE_TIMEOUT:?}. See protection_reason in INFO \
         replication"
    )]
    TimedOut { arguments: String },
}

/// Answers REPLICAOF, unless the server is in no group or has that role already.
pub fn request_role(server: &Arc<Server>, engine: &mut Engine, master: Option<&Endpoint>) -> Option<Result> {
    if !server.failover.is_in_group() {
        return None;
    }
    let is_switchover = matches!(engine.role(), kvd_engine::Role::Replica { .. })
        && engine.settings().get_replica_priority() > 0
        && server.failover.node_state.lock().node.has_live_master();
    if master.is_some() || !is_switchover || !engine.can_block() {
        return pass_request(server, engine, master);
    }
    let server = server.clone();
    tracing::info!("passing REPLICAOF NO ONE from {} to the group", engine.client().peer.address);
    engine.sessions().record_role_request();
    // The task continues if the client disconnects.
    let task = tokio::spawn(async move {
        // If the link stays down, the node rejects the request.
        server.failover.wait_for_master_link().await;
        let refusal = crate::drift::query_switchover_refusal(&server, &*server.daemon.engine.lock().await);
        if let Some(reason) = refusal.await {
            return Err(ReplicaofError::Drift(reason));
        }
        let (outcome, has_live_master) =
            server.update_node(|state| (state.node.request_role(None), state.node.has_live_master()));
        outcome?;
        if has_live_master { wait_for_role(&server, true, "NO ONE".into()).await } else { Ok(()) }
    });
    Some(crate::reply_when_done(engine, async { task.await.expect("the task is not cancelled") }))
}

fn pass_request(server: &Arc<Server>, engine: &mut Engine, master: Option<&Endpoint>) -> Option<Result> {
    let server = server.clone();
    let master = master.cloned();
    if master.is_some()
        && let Err(reason) = server.drift.select_switchover_target(engine, master.clone())
    {
        return Some(Err(err!("{}", ReplicaofError::Drift(reason))));
    }
    let is_promotion = master.is_none();
    let is_configured = engine.settings().replicaof == master;
    let (is_unchanged, outcome, has_live_master) = server.update_node(|state| {
        let node = &mut state.node;
        (
            is_configured && has_role(node, is_promotion),
            node.request_role(master.clone()),
            node.has_live_master(),
        )
    });
    if is_unchanged {
        return None;
    }
    let arguments = master.as_ref().map_or("NO ONE".into(), ToString::to_string);
    tracing::info!("passing REPLICAOF {arguments} from {} to the group", engine.client().peer.address);
    engine.sessions().record_role_request();
    if !has_live_master || !engine.can_block() {
        return Some(
            outcome
                .map(|()| engine.reply().write_ok())
                .map_err(|error| err!("{}", ReplicaofError::Refused(error))),
        );
    }
    Some(crate::reply_when_done(engine, async move {
        if let Err(error) = outcome {
            let lookup = tokio::time::timeout(LOOKUP_TIMEOUT, find_alias(&server, master));
            let Ok(Some(alias)) = lookup.await else { return Err(error.into()) };
            server.update_node(|state| state.node.request_role(Some(alias)))?;
        }
        wait_for_role(&server, is_promotion, arguments).await
    }))
}

async fn wait_for_role(
    server: &Arc<Server>,
    is_promotion: bool,
    arguments: String,
) -> std::result::Result<(), ReplicaofError> {
    server.failover.wait_until(ROLE_CHANGE_TIMEOUT, |node| has_role(node, is_promotion)).await;
    let mut engine = server.daemon.engine.lock().await;
    server.apply_access(&mut engine);
    let expected_role = if is_promotion { VisibleRole::Master } else { VisibleRole::Replica };
    if engine.admission().get_visible_role() == expected_role {
        Ok(())
    } else {
        Err(ReplicaofError::TimedOut { arguments })
    }
}

fn has_role(node: &Node, is_master: bool) -> bool {
    node.client_access() == ClientAccess::Open && node.commit_offset().is_some() == is_master
}

/// The configuration's address for the member at `address`. One may be a host name, and the other its IP.
async fn find_alias(server: &Arc<Server>, address: Option<Endpoint>) -> Option<Endpoint> {
    let address = address?;
    let configuration = server.failover.node_state.lock().node.configuration()?.clone();
    let ips = resolve_host(&address.host).await.ok()?;
    for member in configuration.members().filter(|member| member.addr.port == address.port) {
        if resolve_host(&member.addr.host)
            .await
            .is_ok_and(|member_ips| member_ips.iter().any(|ip| ips.contains(ip)))
        {
            return Some(member.addr.clone());
        }
    }
    None
}
