//! The commands that only a sentinel has.

pub(crate) mod debug;
mod fields;
pub(crate) mod lookup;
mod settings;
mod switchover_check;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::GroupSettings;
use kvd_engine::{Command, DaemonCommand, Engine, Error, Glob, Result, err, parse};
use kvd_failover::{
    Endpoint, FailoverRequest, GroupStatus, HELLO_CHANNEL, Hello, Input, MasterDownRequest,
    MasterDownResponse, MonitorError, SentinelId, ServerStatus, Time,
};
use kvd_resp::{Args, Reply};

use crate::asynchronous_replicas::ReplicaMode;
use crate::conversions::{DEFAULT_DOWN_AFTER, to_group_definition};
use crate::disk_writer::ConfigRewrite;
use crate::loopback::LoopbackMapping;
use crate::password_proof;
use crate::shared_state::{Core, Sentinel};

/// How long the reply to a vote request waits for the vote to be stored. The candidate's timeout is at least
/// 1 s.
const VOTE_STORE_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) const COMMANDS: &[DaemonCommand<Sentinel>] = &[
    Command::container("sentinel", SUBCOMMANDS).admin().doc("", "Inspects and manages the monitored groups."),
    Command::daemon("role", 1, role).allow_loading_and_stale().fast().doc("", "Lists the monitored groups."),
    Command::daemon("publish", 3, publish)
        .allow_loading_and_stale()
        .pubsub()
        .fast()
        .doc("channel message", "Receives another sentinel's hello."),
    Command::daemon("shutdown", -1, shutdown)
        .allow_loading_and_stale()
        .admin()
        .doc("[NOSAVE | SAVE] [NOW] [FORCE]", "Stops the sentinel."),
];

const SUBCOMMANDS: &[DaemonCommand<Sentinel>] = &[
    Command::daemon("asynchronous-replicas", 3, asynchronous_replicas)
        .admin()
        .doc("name", "Describes a group's asynchronous replicas, including those that REPLICAS omits."),
    Command::daemon("ckquorum", 3, ckquorum)
        .admin()
        .doc("name", "Checks that enough sentinels are up for a failover."),
    Command::daemon("config", -4, settings::config)
        .admin()
        .secret_args(settings::find_config_secrets)
        .doc("action parameter [value ...]", "With GET or SET, reads or changes this sentinel's settings."),
    Command::daemon("debug", -2, debug::debug)
        .admin()
        .doc("[period milliseconds ...]", "Lists or changes internal periods."),
    Command::daemon("failover", -3, failover).admin().doc(
        "name [FORCE] [IGNORE-DRIFT] [host:port]",
        "Replaces a group's master, once the new one has all its writes.",
    ),
    Command::daemon("forget", 4, forget)
        .admin()
        .doc("name host:port", "Removes an unreachable replica or sentinel."),
    Command::daemon("get-primary-addr-by-name", 3, lookup::get_master_addr_by_name)
        .admin()
        .doc("name", "An alias of GET-MASTER-ADDR-BY-NAME."),
    Command::daemon("history", 3, history)
        .admin()
        .doc("name", "Lists a group's latest failovers, oldest first."),
    Command::daemon("info-cache", -3, debug::info_cache)
        .admin()
        .doc("name [name ...]", "Returns the last INFO of each server."),
    Command::daemon("is-primary-down-by-addr", 6, is_master_down_by_addr)
        .admin()
        .doc("ip port epoch runid", "An alias of IS-MASTER-DOWN-BY-ADDR."),
    Command::daemon("pause", 3, |sentinel, engine, args| set_paused(sentinel, engine, args, true))
        .admin()
        .doc("name", "Disables this sentinel's automatic failovers, votes and role repairs in a group."),
    Command::daemon("pending-scripts", 2, debug::pending_scripts)
        .admin()
        .doc("", "Lists the running and queued scripts."),
    Command::daemon("primaries", 2, lookup::masters).admin().doc("", "An alias of MASTERS."),
    Command::daemon("primary", 3, lookup::master).admin().doc("name", "An alias of MASTER."),
    Command::daemon("prove", 5, password_proof::prove_password)
        .no_auth()
        .doc("host:port user nonce", "Proves to another sentinel that this one knows the user's password."),
    Command::daemon("resume", 3, |sentinel, engine, args| set_paused(sentinel, engine, args, false))
        .admin()
        .doc("name", "Undoes PAUSE."),
    Command::daemon("simulate-failure", -3, debug::simulate_failure).admin().doc(
        "[CRASH-AFTER-ELECTION] [CRASH-AFTER-PROMOTION] [HELP]",
        "Makes this sentinel exit in the middle of a failover.",
    ),
    Command::daemon("flushconfig", 2, flushconfig)
        .admin()
        .doc("", "Writes the state file and the config file."),
    Command::daemon("get-master-addr-by-name", 3, lookup::get_master_addr_by_name)
        .admin()
        .doc("name", "Returns the master's host and port."),
    Command::daemon("is-master-down-by-addr", 6, is_master_down_by_addr)
        .admin()
        .doc("ip port epoch runid", "Reports to another sentinel whether a master is down, and votes."),
    Command::daemon("master", 3, lookup::master).admin().doc("name", "Describes a group's master."),
    Command::daemon("masters", 2, lookup::masters).admin().doc("", "Describes the master of every group."),
    Command::daemon("monitor", 6, monitor).admin().doc("name host port quorum", "Starts to monitor a group."),
    Command::daemon("myid", 2, myid).admin().doc("", "Returns this sentinel's id."),
    Command::daemon("record", 3, record)
        .admin()
        .doc("name", "Returns a protected group's configuration, as JSON."),
    Command::daemon("remove", 3, remove).admin().doc("name", "Stops monitoring a group."),
    Command::daemon("replicas", 3, replicas).admin().doc("name", "Describes a group's replicas."),
    Command::daemon("reset", 3, reset)
        .admin()
        .doc("pattern", "Removes the known replicas and sentinels of matching groups."),
    Command::daemon("sentinels", 3, sentinels).admin().doc("name", "Describes a group's other sentinels."),
    Command::daemon("set", -5, settings::set)
        .admin()
        .secret_args(settings::find_set_secrets)
        .doc("name option value [option value ...]", "Changes a group's settings."),
    Command::daemon("store", -4, settings::store)
        .admin()
        .doc("name option [option ...]", "Makes the current values of options last across restarts."),
    Command::daemon("slaves", 3, replicas).admin().doc("name", "An alias of REPLICAS."),
];

pub(crate) fn decode_argument<'a>(args: Args<'a>, index: usize) -> Cow<'a, str> {
    String::from_utf8_lossy(args.get_required(index))
}

pub(crate) fn to_command_error(error: MonitorError) -> Error {
    Error::from_string(error.to_string())
}

fn reply_with_group(
    sentinel: &Arc<Sentinel>,
    engine: &mut Engine,
    args: Args,
    write_reply: impl FnOnce(&mut Reply, &GroupStatus, &LoopbackMapping) -> Result,
) -> Result {
    let (core, now) = sentinel.lock();
    let mapping = core.create_loopback_mapping(engine);
    write_reply(
        engine.reply(),
        &core.monitor.get_group_status(now, &decode_argument(args, 2)).map_err(to_command_error)?,
        &mapping,
    )
}

/// Runs `apply` at once, and replies when the change is on disk: with the count that `apply` returns, or else
/// with OK.
pub(crate) fn apply_and_persist(
    sentinel: &Arc<Sentinel>,
    engine: &mut Engine,
    apply: impl FnOnce(&mut Core, Time) -> Result<(ConfigRewrite, Option<usize>)>,
) -> Result {
    let (save_result, count) = sentinel.update(|core, now| {
        let (rewrite, count) = apply(core, now)?;
        Ok::<_, Error>((sentinel.disk.save(core.monitor.checkpoint(), rewrite), count))
    })?;
    engine.defer_reply(move |mut reply| {
        Box::pin(async move {
            match (save_result.await, count) {
                (Ok(()), Some(count)) => reply.write_count(count),
                (Ok(()), None) => reply.write_ok(),
                (Err(cause), _) => reply
                    .write_error(format!("ERR Failed to save config, so a restart will undo this: {cause}")),
            }
            reply
        })
    });
    Ok(())
}

fn role(sentinel: &Arc<Sentinel>, engine: &mut Engine, _: Args) -> Result {
    engine.reply().begin_array(2);
    engine.reply().write_bulk("sentinel");
    engine.reply().write_bulk_array(sentinel.lock().0.groups.keys());
    Ok(())
}

fn publish(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    if args.get_required(1) != HELLO_CHANNEL.as_bytes() {
        return Err(err!("Only HELLO messages are accepted by Sentinel instances."));
    }
    if let Some(hello) = Hello::parse(&decode_argument(args, 2)) {
        sentinel.update(|core, now| core.monitor.handle(now, Input::DirectHello(hello)));
    }
    engine.reply().write_int(1);
    Ok(())
}

fn shutdown(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    if !args
        .skip(1)
        .iter()
        .all(|argument| matches!(&*parse::to_keyword(argument), b"nosave" | b"save" | b"now" | b"force"))
    {
        return Err(Error::SYNTAX);
    }
    sentinel.shutdown_notifier.notify_one();
    // As in Redis, there is no reply: the connection closes.
    engine.defer_reply(|_| Box::pin(std::future::pending()));
    Ok(())
}

fn myid(sentinel: &Arc<Sentinel>, engine: &mut Engine, _: Args) -> Result {
    engine.reply().write_bulk(sentinel.lock().0.monitor.id().as_str());
    Ok(())
}

/// Describes the replicas that satisfy `predicate`.
fn reply_with_replicas(
    sentinel: &Arc<Sentinel>,
    engine: &mut Engine,
    args: Args,
    predicate: impl Fn(&ServerStatus, Option<ReplicaMode>) -> bool,
) -> Result {
    let (core, now) = sentinel.lock();
    let mapping = core.create_loopback_mapping(engine);
    let group = &core.monitor.get_group_status(now, &decode_argument(args, 2)).map_err(to_command_error)?;
    let replicas =
        group.replicas.iter().map(|replica| (replica, core.replica_modes.get_mode(group, replica)));
    let replicas = Vec::from_iter(replicas.filter(|&(replica, mode)| predicate(replica, mode)));
    engine.reply().begin_array(replicas.len());
    for (replica, mode) in replicas {
        fields::write_replica(engine.reply(), group, replica, mode, &mapping);
    }
    Ok(())
}

fn replicas(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_with_replicas(sentinel, engine, args, fields::is_announced)
}

fn asynchronous_replicas(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_with_replicas(sentinel, engine, args, |_, mode| mode.is_some())
}

fn sentinels(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_with_group(sentinel, engine, args, |reply, group, mapping| {
        reply.begin_array(group.sentinels.len());
        group.sentinels.iter().for_each(|peer| fields::write_sentinel(reply, group, peer, mapping));
        Ok(())
    })
}

fn record(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_with_group(sentinel, engine, args, |reply, group, _| {
        match group.configuration.and_then(|configuration| serde_json::to_string(configuration).ok()) {
            Some(json) => reply.write_bulk(json),
            None => reply.write_null(),
        }
        Ok(())
    })
}

fn ckquorum(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_with_group(sentinel, engine, args, |reply, group, _| {
        let usable_count = group.usable_voter_count;
        let requirements = [
            (group.options.quorum, "the specified quorum for this master"),
            (group.majority_size, "the majority and authorize a failover"),
        ];
        let unmet_requirements =
            requirements.iter().filter(|(required_count, _)| usable_count < *required_count);
        let unmet_requirements: Vec<_> = unmet_requirements
            .map(|(_, description)| format!("Not enough available Sentinels to reach {description}"))
            .collect();
        if !unmet_requirements.is_empty() {
            return Err(Error::from_string(format!(
                "NOQUORUM {usable_count} usable Sentinels. {}",
                unmet_requirements.join(". ")
            )));
        }
        reply.write_status(format!(
            "OK {usable_count} usable Sentinels. Quorum and failover authorization can be reached"
        ));
        Ok(())
    })
}

fn is_master_down_by_addr(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let port = u16::try_from(parse::parse_int(args.get_required(3))?).map_err(|_| Error::NOT_INTEGER)?;
    let epoch = u64::try_from(parse::parse_int(args.get_required(4))?).map_err(|_| Error::NOT_INTEGER)?;
    let candidate = match &*decode_argument(args, 5) {
        "*" => None,
        id => Some(SentinelId::parse(id).ok_or_else(|| err!("Invalid sentinel id"))?),
    };
    let request =
        MasterDownRequest { master: Endpoint::new(decode_argument(args, 2), port), epoch, candidate };
    let sentinel = sentinel.clone();
    let (response, new_vote_revision) = sentinel.update(|Core { monitor, .. }, now| {
        let old_revision = monitor.get_vote_revision(&request.master);
        let response = monitor.handle_master_down_request(now, &request);
        (
            response,
            Some(monitor.get_vote_revision(&request.master)).filter(|revision| *revision > old_revision),
        )
    });
    // Only the request that causes a vote waits, so a failing disk blocks the connection once per epoch.
    let Some(revision) = new_vote_revision.filter(|_| engine.can_block()) else {
        write_master_down_response(engine.reply(), &response);
        return Ok(());
    };
    engine.defer_reply(move |mut reply| {
        Box::pin(async move {
            let mut stored_revision = sentinel.applied_revision.subscribe();
            let _ = tokio::time::timeout(
                VOTE_STORE_TIMEOUT,
                stored_revision.wait_for(|stored_revision| *stored_revision >= revision),
            )
            .await;
            write_master_down_response(
                &mut reply,
                &sentinel.update(|core, now| core.monitor.handle_master_down_request(now, &request)),
            );
            reply
        })
    });
    Ok(())
}

fn write_master_down_response(reply: &mut Reply, response: &MasterDownResponse) {
    reply.begin_array(3);
    reply.write_flag(response.is_down);
    reply.write_bulk(response.vote.leader.as_ref().map_or("*", SentinelId::as_str));
    reply.write_int(response.vote.epoch.try_into().unwrap_or(i64::MAX));
}

fn parse_node_address(argument: &str) -> Result<Endpoint> {
    Endpoint::parse_host_port(argument).ok_or_else(|| {
        err!("Invalid address '{}': expected host:port", parse::truncate_for_error(argument.as_bytes()))
    })
}

fn failover(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let mut request = FailoverRequest::default();
    let mut ignores_drift = false;
    let mut options = (3..args.len()).map(|index| decode_argument(args, index));
    while let Some(argument) = options.next() {
        match &*argument.to_ascii_lowercase() {
            "ignore-drift" => ignores_drift = true,
            "force" => request.is_forced = true,
            // Valkey's option for the behaviour that is the default here.
            "coordinated" => {}
            "to" if request.target.is_none() => {
                let target =
                    options.next().zip(options.next()).and_then(|(host, port)| Endpoint::parse(&host, &port));
                request.target = Some(target.ok_or_else(|| err!("TO takes a host and a port"))?);
            }
            _ if request.target.is_none() && argument.contains(':') => {
                request.target = Some(parse_node_address(&argument)?)
            }
            _ => return Err(err!("Unknown failover option specified")),
        }
    }
    let name = decode_argument(args, 2);
    sentinel.update(|core, now| {
        switchover_check::check_switchover(&core.monitor, now, &name, &request)?;
        if !ignores_drift {
            switchover_check::check_drift(&core.monitor, now, &name, &mut request)?;
        }
        core.monitor.request_failover(now, &name, request).map_err(to_command_error)
    })?;
    engine.reply().write_ok();
    Ok(())
}

fn history(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_with_group(sentinel, engine, args, |reply, group, _| {
        reply.begin_array(group.failover_history.records().len());
        group.failover_history.records().iter().for_each(|record| fields::write_failover(reply, record));
        Ok(())
    })
}

fn set_paused(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args, is_paused: bool) -> Result {
    apply_and_persist(sentinel, engine, |core, now| {
        core.monitor.set_paused(now, &decode_argument(args, 2), is_paused).map_err(to_command_error)?;
        Ok((ConfigRewrite::Groups(Vec::new()), None))
    })
}

fn forget(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let address = parse_node_address(&decode_argument(args, 3))?;
    apply_and_persist(sentinel, engine, |core, now| {
        core.monitor.forget_node(now, &decode_argument(args, 2), &address).map_err(to_command_error)?;
        Ok((ConfigRewrite::Groups(Vec::new()), None))
    })
}

fn monitor(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let mut group = GroupSettings::parse(
        args.get_required(2),
        args.get_required(3),
        args.get_required(4),
        args.get_required(5),
    )
    .map_err(|reason| err!("{reason}"))?;
    apply_and_persist(sentinel, engine, |core, now| {
        let down_after = Some(core.default_down_after).filter(|duration| *duration != DEFAULT_DOWN_AFTER);
        group.down_after_milliseconds = down_after.map(|duration| duration.as_millis() as u64);
        group.failover_timeout = core.default_failover_timeout.as_millis() as u64;
        core.monitor.add_group(now, to_group_definition(&group)).map_err(to_command_error)?;
        core.groups.insert(group.name.clone(), group.clone());
        Ok((ConfigRewrite::Groups(vec![group]), None))
    })
}

fn remove(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let name = decode_argument(args, 2).into_owned();
    apply_and_persist(sentinel, engine, |core, _| {
        core.monitor.remove_group(&name).map_err(to_command_error)?;
        core.groups.remove(&name);
        Ok((ConfigRewrite::RemoveGroup(name), None))
    })
}

fn reset(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let pattern = Glob::new(args.get_required(2));
    apply_and_persist(sentinel, engine, |core, now| {
        let matching_names: Vec<_> =
            core.groups.keys().filter(|name| pattern.matches(name.as_bytes())).collect();
        matching_names
            .iter()
            .try_for_each(|name| core.monitor.reset_group(now, name))
            .map_err(to_command_error)?;
        Ok((ConfigRewrite::Groups(Vec::new()), Some(matching_names.len())))
    })
}

fn flushconfig(sentinel: &Arc<Sentinel>, engine: &mut Engine, _: Args) -> Result {
    let settings = Box::new(engine.build_settings_to_store());
    apply_and_persist(sentinel, engine, |core, _| {
        Ok((ConfigRewrite::All(core.groups.values().cloned().collect(), settings), None))
    })
}
