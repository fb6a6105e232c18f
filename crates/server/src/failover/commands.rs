//! GROUP and FAILOVER.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use kvd_engine::{AdmissionMode, ClientKind, Command, DaemonCommand, Engine, Error, Result, err, parse};
use kvd_failover::Endpoint;
use kvd_failover::node::LinkInitiator;
use kvd_net::{CONTROL_VERSION, ControlLink};
use kvd_resp::Args;
use kvd_runtime::DetachedConnection;

use crate::Server;

const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[
    Command::container("group", &[
        Command::daemon("link", 4, link).admin().no_script().no_multi().allow_loading_and_stale().allow_busy().checks_permissions()
            .doc("version <SENTINEL | REPLICA>", "Turns this connection into a control link."),
        Command::daemon("drift", 3, crate::drift::check_sender_drift).admin().no_script().checks_permissions().secret_args(|_| vec![2])
            .doc("profile", "Tells a replica why a switchover to it must be refused."),
        Command::daemon("leave", 2, leave).admin().no_script().no_multi().stale()
            .doc("", "Takes this server out of its protected group."),
    ]).admin().doc("", "Takes part in a protected group."),
    Command::daemon("failover", -1, failover).admin().no_script().stale()
        .doc("[TO host port [FORCE]] [ABORT] [TIMEOUT milliseconds] [IGNORE-DRIFT]", "Starts a switchover to a replica."),
];

/// A control link can change the group as REPLICAOF or PSYNC changes a server, so it needs the same
/// permission.
fn link(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let (initiator, required_commands): (_, &[&str]) = match &*parse::to_keyword(&args[3]) {
        b"sentinel" if server.cluster.is_some() => {
            return Err(err!("A sentinel cannot monitor a server in cluster mode"));
        }
        b"sentinel" => (LinkInitiator::Sentinel, &["replicaof", "slaveof"]),
        b"replica" => (LinkInitiator::Replica, &["psync"]),
        _ => return Err(Error::SYNTAX),
    };
    engine.require_permission(args, required_commands)?;
    if args[2] != *CONTROL_VERSION.as_bytes() {
        return Err(err!("this server supports only version {CONTROL_VERSION} of the failover protocol"));
    } else if !engine.can_block() {
        return Err(err!("this connection cannot become a control link"));
    }
    // A server that has just received data must not be enrolled as an empty one.
    server.sample_engine(engine);
    engine.sessions().set_client_kind(ClientKind::Control);
    engine.reply().write_ok();
    let (daemon, server) = (&server.daemon, server.clone());
    daemon.detach_connection(engine, move |DetachedConnection { socket, mailbox, .. }| {
        let closed = poll_fn(move |context| mailbox.poll_closed(context));
        let link_future =
            server.clone().serve_link(ControlLink { socket, buffered_input: Vec::new() }, initiator, closed);
        let link_task = server.failover.control_runtime.spawn(link_future);
        Box::pin(async { drop(link_task.await) })
    });
    Ok(())
}

fn leave(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    if server.cluster.is_some() {
        return Err(err!("GROUP LEAVE not allowed in cluster mode. Use CLUSTER RESET instead."));
    }
    let server = server.clone();
    // Leaving would release the pending replies, although the group may promote a member that lacks those
    // writes.
    if server.failover.count_member_replicas().is_some_and(|replica_count| replica_count > 0)
        && engine.admission().mode() != AdmissionMode::Reject
    {
        return Err(err!(
            "This server is its group's master. Move that role first with FAILOVER, or end the protection \
             with CONFIG SET lossless-failover no"
        ));
    }
    let group_id = server.update_node(|state| state.node.group_id().inspect(|_| state.node.leave_group()));
    let group_id = group_id.ok_or(err!("This server is in no protected group"))?;
    tracing::warn!("leaving group {group_id:.8} after GROUP LEAVE from {}", engine.client().peer.address);
    engine.sessions().record_role_request();
    engine.defer_reply(|mut reply| {
        Box::pin(async move {
            if server.failover.wait_until(LEAVE_TIMEOUT, |node| node.is_unmanaged()).await {
                reply.write_ok();
            } else {
                reply.write_error(format!("ERR The group state file was not written within {LEAVE_TIMEOUT:?}, so a restart may undo GROUP LEAVE"));
            }
            reply
        })
    });
    Ok(())
}

fn failover(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if server.cluster.is_some() {
        return Err(err!("FAILOVER not allowed in cluster mode. Use CLUSTER FAILOVER command instead."));
    }
    let mut remaining_args = args.skip(1).iter();
    let mut target = None;
    let mut timeout = None;
    let mut ignores_drift = false;
    while let Some(option) = remaining_args.next() {
        let mut next_arg = || remaining_args.next().ok_or(Error::SYNTAX);
        match &*parse::to_keyword(option) {
            b"to" if target.is_none() => {
                let host = String::from_utf8_lossy(next_arg()?);
                let port = String::from_utf8_lossy(next_arg()?);
                target = Some(
                    Endpoint::parse(&host, &port)
                        .ok_or(err!("FAILOVER target HOST and PORT is not a replica."))?,
                );
            }
            b"timeout" if timeout.is_none() => {
                let millis = parse::parse_count_at_least(
                    next_arg()?,
                    1,
                    err!("FAILOVER timeout must be greater than 0"),
                )?;
                timeout = Some(Duration::from_millis(millis as u64));
            }
            b"abort" if args.len() == 2 => {
                return server
                    .abort_switchover()
                    .then(|| engine.reply().write_ok())
                    .ok_or(err!("No failover in progress."));
            }
            b"ignore-drift" => ignores_drift = true,
            b"force" => {
                return Err(err!(
                    "FAILOVER does not support FORCE, which can lose writes. Use SENTINEL FAILOVER with FORCE."
                ));
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    if !ignores_drift {
        target = server
            .drift
            .select_switchover_target(engine, target)
            .map_err(|reason| err!("FAILOVER is refused: {reason}"))?;
    }
    server
        .update_node(|state| state.node.start_switchover(target.as_ref(), timeout))
        .map_err(|reason| err!("FAILOVER is refused: {reason}"))?;
    engine.sessions().record_role_request();
    engine.reply().write_ok();
    Ok(())
}
