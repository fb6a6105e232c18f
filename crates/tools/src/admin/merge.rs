//! Merges the sentinels' views of one group into a report.

use kvd_config::Endpoint;
use kvd_failover::ProtectionState;

use super::diagnosis::diagnose;
use super::fields::{ReplyCode, ReplyFields};
use super::report::{NodeState, Observations, Report, Role, Sentinel, Server};
use super::survey::{GroupView, SentinelResponse, Survey};
use crate::NodeError;

/// Returns `None` if no sentinel monitors the group `name`.
pub(super) fn build_report(survey: &Survey, name: &str) -> Option<Report> {
    let views = survey.responses.iter().filter_map(|response| Some((response, response.views.get(name)?)));
    let mut views = Vec::from_iter(views);
    // The most up-to-date view comes first, and takes precedence where views differ.
    views.sort_by_key(|(response, view)| {
        let reachable_count = view.servers().filter(|server| server.is_usable()).count();
        std::cmp::Reverse((view.epoch(), response.is_kvsentinel(), view.master.is_usable(), reachable_count))
    });
    let best_view = views.first()?.1;
    let master = &best_view.master;
    let sentinels = build_sentinels(survey, name, &views);
    let observer_views = Vec::from_iter(
        views.iter().map(|(response, view)| (find_announced_address(response, &views), *view)),
    );
    let is_protected = master.get_number("voters") > Some(0);
    let quorum = master.get_number("quorum").unwrap_or(1) as usize;
    let voter_count =
        sentinels.iter().filter(|sentinel| sentinel.is_voter).count().max(best_view.voters.len());
    let mut report = Report {
        name: name.into(),
        epoch: best_view.epoch(),
        protection: parse_protection(master),
        protection_reason: match master.get("protection") {
            Some(_) => master.get("protection-reason").map(Into::into),
            None => Some("the sentinels are not kvsentinel".into()),
        },
        is_paused: sentinels.iter().any(|sentinel| sentinel.is_paused),
        quorum,
        required_votes: quorum.max(voter_count / 2 + 1),
        down_after_ms: master.get_number("down-after-milliseconds"),
        member_count: master.get_number("sync-members").filter(|_| is_protected),
        commit_offset: master.get_number("commit-offset").filter(|_| is_protected),
        servers: build_servers(&observer_views, is_protected),
        sentinels,
        ..Report::default()
    };
    diagnose(&mut report);
    Some(report)
}

/// Redis and Valkey sentinels have no `protection` field, and their groups are unprotected.
fn parse_protection(master: &ReplyFields) -> ReplyCode<ProtectionState> {
    use ProtectionState::{Degraded, Protected, Unprotected, Waiting};
    let text = master.get("protection").map_or_else(|| Unprotected.to_string(), String::from);
    ReplyCode::from_candidates(&text, [Unprotected, Protected, Degraded, Waiting])
}

/// Returns the address by which the other sentinels know the sender of `response`.
fn find_announced_address(
    response: &SentinelResponse,
    views: &[(&SentinelResponse, &GroupView)],
) -> Endpoint {
    let existing =
        views.iter().flat_map(|(_, view)| &view.peers).find(|peer| response.is_same_sentinel(peer));
    existing.map_or(response.address.clone(), ReplyFields::get_address)
}

fn build_sentinels(survey: &Survey, group: &str, views: &[(&SentinelResponse, &GroupView)]) -> Vec<Sentinel> {
    let mut nodes = Vec::from_iter(views.iter().map(|(response, view)| Sentinel {
        address: find_announced_address(response, views),
        id: response.id.clone(),
        is_paused: view.is_paused(),
        master: Some(view.master.get_address().to_string()),
        epoch: Some(view.epoch()),
        version: response.info.find_version(),
        connected_address: Some(response.address.clone()),
        view: Some((*view).clone()),
        is_kvsentinel: response.is_kvsentinel(),
        is_tilted: response.info.get_text("sentinel_tilt") == "1",
        ..Sentinel::default()
    }));
    let build_unreachable = |address: Endpoint| Sentinel {
        state: match survey.failures.get(&address) {
            Some(cause) if cause.is_authentication_failure() => NodeState::AuthenticationFailed,
            _ => NodeState::Unreachable,
        },
        error: Some(
            survey.failures.get(&address).cloned().unwrap_or_else(|| NodeError::UnknownGroup(group.into())),
        ),
        address,
        ..Sentinel::default()
    };
    for (response, view) in views {
        for peer in &view.peers {
            let index_by_id =
                nodes.iter().position(|existing| existing.id.as_deref() == Some(peer.get_text("runid")));
            let index = index_by_id
                .or_else(|| nodes.iter().position(|existing| existing.address == peer.get_address()));
            let index = index.unwrap_or_else(|| {
                nodes.push(Sentinel {
                    id: peer.get("runid").map(Into::into),
                    ..build_unreachable(peer.get_address())
                });
                nodes.len() - 1
            });
            nodes[index].observations.0.push((find_announced_address(response, views), peer.clone()));
        }
    }
    let voters = &views[0].1.voters;
    for sentinel in &mut nodes {
        sentinel.is_voter = voters.is_empty() || sentinel.id.as_ref().is_some_and(|id| voters.contains(id));
        if sentinel.view.is_none() && sentinel.observations.compute_state() == NodeState::Down {
            sentinel.state = NodeState::Down;
            sentinel.down_ms = sentinel.observations.max_down_ms();
        }
    }
    for address in survey.seed_addresses.iter().filter(|address| survey.failures.contains_key(address)) {
        if nodes.iter().all(|existing| existing.address != *address) {
            nodes.push(build_unreachable(address.clone()));
        }
    }
    nodes.sort_by(|a, b| a.address.cmp(&b.address));
    nodes
}

fn build_servers(views: &[(Endpoint, &GroupView)], is_protected: bool) -> Vec<Server> {
    let mut nodes: Vec<Observations> = Vec::new();
    for (observer, view) in views {
        for node in view.servers() {
            let observation = (observer.clone(), node.clone());
            match nodes.iter_mut().find(|existing| existing.0[0].1.is_same_server(node)) {
                Some(existing) => existing.0.push(observation),
                None => nodes.push(Observations(vec![observation])),
            }
        }
    }
    let mut servers: Vec<Server> = Vec::new();
    for observations in nodes {
        let node = observations.0[0].1.clone();
        let mut infos = views.iter().flat_map(|(_, view)| &view.infos);
        let info = infos.find(|info| node.get("runid").is_some_and(|id| id == info.get_text("run_id")));
        let state = observations.compute_state();
        let mut server = Server {
            address: node.get_address(),
            role: Role::Master,
            state,
            down_ms: observations.max_down_ms().filter(|_| state == NodeState::Down),
            reported_role: node.get("runid").map(|_| match node.get_text("role-reported") {
                "master" => Role::Master,
                _ => Role::Replica,
            }),
            offset: info.and_then(|info| info.get_number("master_repl_offset")),
            is_member: is_protected.then(|| servers.is_empty() || node.get_text("member") == "1"),
            version: info.and_then(ReplyFields::find_version),
            observations,
            info: info.cloned().unwrap_or_default(),
            ..Server::default()
        };
        if server.state == NodeState::Up {
            if servers.is_empty()
                && (parse_protection(&node) == ProtectionState::Waiting
                    || node.has_flag("s_down") && node.is_reachable())
            {
                server.state = NodeState::Waiting;
            } else if !servers.is_empty() && server.get_halt_cause().is_some() {
                server.state = NodeState::Halted;
            }
        }
        if let Some(master) = servers.first() {
            fill_replica_fields(&mut server, &node, master);
        }
        servers.push(server);
    }
    // `replica-announced no` keeps a replica out of the sentinels' lists, but it can be promoted.
    let best_view = views[0].1;
    if best_view.master.get_number("num-slaves") > Some(best_view.replicas.len() as u64) {
        let unannounced = servers[0].iter_attached_replicas().filter(|replica_entry| {
            servers.iter().all(|server| server.address != replica_entry.get_address())
        });
        let unannounced = Vec::from_iter(unannounced.map(|replica_entry| Server {
            address: replica_entry.get_address(),
            role: Role::Replica,
            reported_role: Some(Role::Replica),
            upstream: Some(servers[0].address.to_string()),
            is_linked: replica_entry.get_text("state") == "online",
            offset: replica_entry.get_number("offset"),
            lag_bytes: compute_lag(&servers[0], replica_entry.get_number("offset")),
            is_asynchronous: replica_entry.get("mode").is_some(),
            ..Server::default()
        }));
        servers.extend(unannounced);
    }
    servers[1..].sort_by(|a, b| a.address.cmp(&b.address));
    servers
}

fn compute_lag(master: &Server, offset: Option<u64>) -> Option<u64> {
    Some(master.offset?.saturating_sub(offset?))
}

fn fill_replica_fields(replica: &mut Server, node: &ReplyFields, master: &Server) {
    replica.role = Role::Replica;
    replica.priority = node.get_number("slave-priority");
    replica.is_asynchronous =
        replica.observations.find_field("mode").or(replica.info.get("replica_asynchronous")).is_some();
    replica.delay_seconds = replica.info.get_number("replica_delay");
    if replica.state == NodeState::Up {
        replica.lag_ms = replica.info.get_number("replica_lag_ms");
        replica.round_trip_ms = replica.info.get_text("master_round_trip_ms").parse().ok();
    }
    let upstream = node.get_endpoint("master-host", "master-port");
    // A server that waits for its role reports a master on port 0.
    if replica.reported_role != Some(Role::Replica) || upstream.port == 0 {
        return;
    }
    // The replica may know the master by another name, so compare replication ids.
    let has_same_replication_id = upstream.port == master.address.port
        && replica.info.get("master_replid").is_some_and(|id| id == master.info.get_text("master_replid"));
    let upstream = if has_same_replication_id { &master.address } else { &upstream };
    replica.upstream = Some(upstream.to_string());
    replica.offset = node.get_number("slave-repl-offset");
    replica.is_linked = replica.state == NodeState::Up
        && *upstream == master.address
        && node.get_text("master-link-status") == "ok";
    if replica.is_linked {
        // The master samples both offsets at the same time, unlike the INFO of two servers.
        let replica_entry = master
            .iter_attached_replicas()
            .find(|replica_entry| replica_entry.get_address() == replica.address);
        replica.lag_bytes = compute_lag(
            master,
            replica_entry.and_then(|replica_entry| replica_entry.get_number("offset")).or(replica.offset),
        );
    }
}
