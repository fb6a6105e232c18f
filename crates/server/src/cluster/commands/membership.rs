//! The subcommands that change the nodes of the cluster, and their roles.

use std::sync::Arc;

use kvd_cluster::{ClusterView, FailoverMode, Health, NodeId, Request, RequestError};
use kvd_config::{BUS_PORT_OFFSET, Endpoint};
use kvd_engine::{Engine, Error, Result, err, parse};
use kvd_resp::{Args, parse_i64};
use kvd_slots::SlotSet;

use super::{build_unknown_node_error, find_node, run_request, run_request_then};
use crate::Server;
use crate::cluster::status::get_own_shard;

const REMOVED_MASTER_ADVICE: &str = ". This node was removed, and may have their only copy. To reuse it, stop it \
                                     and move the files in its dir elsewhere";

fn is_listed_as_master(view: &ClusterView) -> bool {
    view.find_node(view.node_id).is_none_or(|(_, node)| node.is_master)
}

fn has_keys(engine: &Engine) -> bool {
    engine.db().keyspace().key_count() > 0
}

pub fn meet(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if args.len() > 5 {
        return Err(Error::subcommand_syntax(args));
    }
    let [host, port_text] = [&args[2], &args[3]].map(parse::truncate_for_error);
    let port = parse_i64(&args[3]).ok_or_else(|| err!("Invalid base port specified: {port_text}"))?;
    let bus_port = match args.get(4) {
        Some(arg) => parse_i64(arg)
            .ok_or_else(|| err!("Invalid bus port specified: {}", parse::truncate_for_error(arg)))?,
        None => port.saturating_add(BUS_PORT_OFFSET.into()),
    };
    let address = Endpoint::parse(&String::from_utf8_lossy(&args[2]), &bus_port.to_string())
        .filter(|address| address.port != 0 && (1..=65535).contains(&port))
        .ok_or_else(|| err!("Invalid node address specified: {host}:{port_text}"))?;
    run_request(server, engine, Request::Meet(address))
}

pub fn forget(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let node_id = NodeId::parse(&args[2]).ok_or_else(|| build_unknown_node_error(&args[2]))?;
    run_request(server, engine, Request::Forget(node_id))
}

pub fn reset(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let is_hard = match args.get(2).map(parse::to_keyword).as_deref() {
        _ if args.len() > 3 => return Err(Error::subcommand_syntax(args)),
        None | Some(b"soft") => false,
        Some(b"hard") => true,
        Some(_) => return Err(Error::SYNTAX),
    };
    let view = server.build_cluster_view();
    if !is_listed_as_master(&view) {
        run_request_and_delete_keys(server, engine, Request::Reset { is_hard })
    } else if has_keys(engine) {
        // A removed node refuses FLUSHALL too.
        let advice = if view.is_removed { REMOVED_MASTER_ADVICE } else { "" };
        Err(err!("CLUSTER RESET can't be called with master nodes containing keys{advice}"))
    } else {
        run_request(server, engine, Request::Reset { is_hard })
    }
}

/// For a `request` that turns a replica into a master without slots.
fn run_request_and_delete_keys(server: &Arc<Server>, engine: &mut Engine, request: Request) -> Result {
    let daemon = server.daemon.clone();
    run_request_then(server, engine, request, async move {
        daemon.engine.lock().await.delete_slots(&SlotSet::all());
    })
}

fn replicate_no_one(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if args.len() > 4 || !args[2].eq_ignore_ascii_case(b"no") || !args[3].eq_ignore_ascii_case(b"one") {
        Err(Error::subcommand_syntax(args))
    } else if is_listed_as_master(&server.build_cluster_view()) {
        Ok(engine.reply().write_ok())
    } else {
        run_request_and_delete_keys(server, engine, Request::LeaveShard)
    }
}

pub fn replicate(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if args.len() > 3 {
        return replicate_no_one(server, engine, args);
    }
    let view = server.build_cluster_view();
    let (_, master) = find_node(&view, &args[2])?;
    if master.is_master && master.record.id != view.node_id && is_listed_as_master(&view) && has_keys(engine)
    {
        return Err(err!("{}", RequestError::NotEmpty));
    }
    run_request(server, engine, Request::Replicate(master.record.id))
}

pub fn failover(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let mode = match args.get(2).map(parse::to_keyword).as_deref() {
        _ if args.len() > 3 => return Err(Error::subcommand_syntax(args)),
        None if engine.can_block() => return run_switchover(server, engine, true),
        Some(b"ignore-drift") if engine.can_block() => return run_switchover(server, engine, false),
        None | Some(b"ignore-drift") => FailoverMode::Switchover,
        Some(b"force") => FailoverMode::Force,
        Some(b"takeover") => FailoverMode::Takeover,
        Some(_) => return Err(Error::SYNTAX),
    };
    run_request(server, engine, Request::Failover(mode))
}

/// Requests a switchover to this replica, once its replication link is up. If `checks_drift`, its master first
/// checks that it would accept the load and the users.
fn run_switchover(server: &Arc<Server>, engine: &mut Engine, checks_drift: bool) -> Result {
    let view = server.build_cluster_view();
    let other_master = get_own_shard(&view).master().filter(|master| master.record.id != view.node_id);
    // On a master, or without one, the core rejects the request at once with Redis's error.
    let is_master_up = other_master.is_some_and(|master| master.health == Health::Up);
    if is_master_up && engine.settings().get_replica_priority() == 0 {
        return Err(err!(
            "CLUSTER FAILOVER is refused: this node has cluster-replica-no-failover yes, or replica-priority 0"
        ));
    }
    let server = server.clone();
    // The task continues if the client disconnects.
    let task = tokio::spawn(async move {
        if is_master_up && !server.failover.wait_for_master_link().await {
            return Err("CLUSTER FAILOVER is refused: this replica is not in sync with its master".to_owned());
        }
        if checks_drift {
            let refusal =
                crate::drift::query_switchover_refusal(&server, &*server.daemon.engine.lock().await);
            if let Some(reason) = refusal.await {
                return Err(format!("CLUSTER FAILOVER is refused: {reason}"));
            }
        }
        let response = server.submit_cluster_request(Request::Failover(FailoverMode::Switchover));
        response.await.map_err(|error| error.to_string())
    });
    crate::reply_when_done(engine, async { task.await.expect("the task is not cancelled") })
}

pub fn set_config_epoch(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let epoch = parse::parse_int(&args[2])?;
    let epoch = u64::try_from(epoch).map_err(|_| err!("Invalid config epoch specified: {epoch}"))?;
    run_request(server, engine, Request::SetConfigEpoch(epoch))
}

pub fn saveconfig(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let (response, server) = (server.submit_cluster_request(Request::SaveConfig), server.clone());
    if !engine.can_block() {
        return Ok(engine.reply().write_ok());
    }
    crate::reply_when_done(engine, async move {
        response.await.map_err(|error| {
            let cause = server.cluster().file_errors.lock().get_first().unwrap_or_else(|| error.to_string());
            format!("error saving the cluster node config: {cause}")
        })
    })
}
