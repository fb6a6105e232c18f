//! The subcommands that describe the nodes and their slots.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kvd_cluster::{ClusterView, Health, NodeAddress, NodeRecord, NodeView, ShardView};
use kvd_config::{EndpointType, Settings};
use kvd_engine::{Engine, PeerInfo, Result, err};
use kvd_failover::ProtectionState;
use kvd_net::unix_millis;
use kvd_resp::{Args, Reply};

use super::find_node;
use crate::Server;
use crate::cluster::address::to_client_address;
use crate::cluster::status::{
    ShardAssessor, collect_assigned_slots, count_nodes, count_slots, get_own_shard,
};
use crate::failover::read_clock;

pub fn info(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let (view, driver) = (server.build_cluster_view(), server.cluster());
    let assessor = ShardAssessor::new(&view);
    let has_file_error = driver.file_errors.lock().get_first().is_some();
    let fields: &[(&str, &dyn std::fmt::Display)] = &[
        ("cluster_state", &if view.is_down { "fail" } else { "ok" }),
        ("cluster_slots_assigned", &collect_assigned_slots(&view).len()),
        ("cluster_slots_ok", &count_slots(&view, Health::Up)),
        ("cluster_slots_pfail", &count_slots(&view, Health::Suspected)),
        ("cluster_slots_fail", &count_slots(&view, Health::Failed)),
        ("cluster_known_nodes", &view.iter_nodes().count()),
        ("cluster_size", &view.shards.iter().filter(|shard| !shard.slots.is_empty()).count()),
        ("cluster_current_epoch", &view.compute_current_epoch()),
        ("cluster_my_epoch", &get_own_shard(&view).config_epoch),
        ("cluster_stats_messages_sent", &driver.sent_message_count.load(Relaxed)),
        ("cluster_stats_messages_received", &driver.received_message_count.load(Relaxed)),
        ("total_cluster_links_buffer_limit_exceeded", &driver.publisher.overflow_count.load(Relaxed)),
        ("cluster_nodes_pfail", &count_nodes(&view, Health::Suspected)),
        ("cluster_nodes_fail", &count_nodes(&view, Health::Failed)),
        ("cluster_config_save_status", &if has_file_error { "err" } else { "ok" }),
        ("cluster_shards_protected", &assessor.count_shards(ProtectionState::Protected)),
        ("cluster_shards_degraded", &assessor.count_shards(ProtectionState::Degraded)),
        ("cluster_shards_waiting", &assessor.count_shards(ProtectionState::Waiting)),
        ("cluster_shards_unprotected", &assessor.count_shards(ProtectionState::Unprotected)),
        (
            "cluster_shards_changing_voters",
            &view.shards.iter().filter(|shard| assessor.is_changing_voters(shard)).count(),
        ),
    ];
    let mut text = String::new();
    fields.iter().for_each(|(name, value)| _ = write!(text, "{name}:{value}\r\n"));
    Ok(engine.reply().write_text(text))
}

pub fn status(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    server.sample_engine(engine);
    let json = server.build_cluster_status(engine).to_string();
    Ok(engine.reply().write_bulk(json))
}

pub fn myid(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    Ok(engine.reply().write_bulk(server.build_cluster_view().node_id.as_str()))
}

pub fn myshardid(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    Ok(engine.reply().write_bulk(server.build_cluster_view().shard_id.as_str()))
}

/// Formats a line of `CLUSTER NODES`, with the node's address for clients.
fn format_node_line(engine: &Engine, view: &ClusterView, shard: &ShardView, node: &NodeView) -> String {
    let client_address = to_client_address(&node.record.address);
    let (ip, port, tls_port) =
        (client_address.get_ip(&engine.client().peer).into(), client_address.port, client_address.tls_port);
    let address = NodeAddress { ip, port, tls_port, ..node.record.address.clone() };
    let node = NodeView { record: NodeRecord { address, ..NodeRecord::clone(&node.record) }.into(), ..*node };
    view.format_node(shard, &node, engine.client().peer.is_tls, unix_millis())
}

pub fn nodes(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let view = server.build_cluster_view();
    let mut text = String::new();
    for (shard, node) in view.iter_nodes() {
        text += &format_node_line(engine, &view, shard, node);
        if node.record.id == view.node_id {
            text += &crate::cluster::handover::format_open_slots(server, &view);
        }
        text.push('\n');
    }
    Ok(engine.reply().write_text(text))
}

pub fn replicas(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let view = server.build_cluster_view();
    let (shard, node) = find_node(&view, &args[2])?;
    if !node.is_master {
        return Err(err!("The specified node is not a master"));
    }
    let replicas = shard.nodes.iter().filter(|node| !node.is_master);
    let lines = Vec::from_iter(replicas.map(|replica| format_node_line(engine, &view, shard, replica)));
    Ok(engine.reply().write_bulk_array(lines))
}

pub fn count_failure_reports(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let report_count = find_node(&server.build_cluster_view(), &args[2])?.1.report_count;
    Ok(engine.reply().write_count(report_count))
}

fn write_text_fields(reply: &mut Reply, fields: &[(&str, &str)]) {
    fields.iter().flat_map(|&(name, value)| [name, value]).for_each(|text| reply.write_bulk(text));
}

fn get_zone_field(node: &NodeView) -> Option<(&str, &str)> {
    node.record.address.attributes.get(NodeAddress::ZONE).map(|zone| (NodeAddress::ZONE, zone.as_str()))
}

/// Writes `[endpoint, port, id, metadata]`. The metadata has the addresses that the endpoint is not.
fn write_slot_node(reply: &mut Reply, node: &NodeView, settings: &Settings, peer: &PeerInfo) {
    let address = to_client_address(&node.record.address);
    let endpoint_type = settings.cluster_preferred_endpoint_type;
    let has_hostname = endpoint_type != EndpointType::Hostname && !address.hostname.is_empty();
    let metadata = [
        (endpoint_type != EndpointType::Ip).then_some(("ip", address.get_ip(peer))),
        has_hostname.then_some(("hostname", address.hostname.as_str())),
        get_zone_field(node),
    ];
    let metadata = Vec::from_iter(metadata.into_iter().flatten());
    reply.begin_array(4);
    reply.write_bulk_or_null(
        (endpoint_type != EndpointType::Unknown).then(|| address.get_endpoint(peer, settings)),
    );
    reply.write_int(address.get_port(peer.is_tls).into());
    reply.write_bulk(node.record.id.as_str());
    reply.begin_map(metadata.len());
    write_text_fields(reply, &metadata);
}

pub fn slots(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let view = server.build_cluster_view();
    let protocol = engine.reply().protocol;
    // A shard's nodes are encoded once, however many ranges it has.
    let encode_nodes = |shard: &ShardView| {
        let mut reply = Reply::new(protocol);
        let nodes = shard.nodes.iter().filter(|node| node.is_master || node.health != Health::Failed);
        let node_count = nodes
            .map(|node| write_slot_node(&mut reply, node, engine.settings(), &engine.client().peer))
            .count();
        (node_count, reply.bytes)
    };
    let shards = view.shards.iter().filter(|shard| shard.master().is_some() && !shard.slots.is_empty());
    let encoded_shards = Vec::from_iter(shards.map(|shard| (shard, encode_nodes(shard))));
    let mut ranges = Vec::from_iter(
        encoded_shards
            .iter()
            .flat_map(|(shard, nodes)| shard.slots.ranges().map(move |range| (range, nodes))),
    );
    ranges.sort_unstable_by_key(|(range, _)| *range.start());
    let reply = engine.reply();
    reply.begin_array(ranges.len());
    for (range, (node_count, bytes)) in ranges {
        reply.begin_array(2 + node_count);
        reply.write_int((*range.start()).into());
        reply.write_int((*range.end()).into());
        reply.write_raw(bytes);
    }
    Ok(())
}

/// `own_offset` is set if `node` is this one. The offsets of other nodes are not gossiped.
fn write_shard_node(engine: &mut Engine, node: &NodeView, own_offset: Option<u64>) {
    let address = to_client_address(&node.record.address);
    let health = match node.health {
        _ if own_offset.is_some() && engine.is_loading() => "loading",
        Health::Failed if own_offset.is_none() => "fail",
        _ => "online",
    };
    let ports = [("port", address.port), ("tls-port", address.tls_port)];
    let ports = Vec::from_iter(ports.into_iter().filter(|&(_, port)| port != 0));
    let peer = &engine.client().peer;
    let mut text_fields =
        vec![("ip", address.get_ip(peer)), ("endpoint", address.get_endpoint(peer, engine.settings()))];
    text_fields.extend((!address.hostname.is_empty()).then_some(("hostname", address.hostname.as_str())));
    text_fields.push(("role", if node.is_master { "master" } else { "replica" }));
    let final_fields = Vec::from_iter([("health", health)].into_iter().chain(get_zone_field(node)));
    let reply = engine.reply();
    reply.begin_map(2 + ports.len() + text_fields.len() + final_fields.len());
    write_text_fields(reply, &[("id", node.record.id.as_str())]);
    for (name, port) in ports {
        reply.write_bulk(name);
        reply.write_int(port.into());
    }
    write_text_fields(reply, &text_fields);
    reply.write_bulk("replication-offset");
    reply.write_int(own_offset.unwrap_or(0) as i64);
    write_text_fields(reply, &final_fields);
}

pub fn shards(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let view = server.build_cluster_view();
    let offset = server.replication.get_status().received_offset;
    let mut shards = Vec::from_iter(&view.shards);
    shards.sort_by_key(|shard| (shard.slots.is_empty(), shard.slots.first()));
    engine.reply().begin_array(shards.len());
    for shard in shards {
        let reply = engine.reply();
        reply.begin_map(2);
        reply.write_bulk("slots");
        reply.begin_array(2 * shard.slots.ranges().count());
        let bounds = shard.slots.ranges().flat_map(|range| [*range.start(), *range.end()]);
        bounds.for_each(|slot| reply.write_int(slot.into()));
        reply.write_bulk("nodes");
        reply.begin_array(shard.nodes.len());
        for node in &shard.nodes {
            write_shard_node(engine, node, (node.record.id == view.node_id).then_some(offset));
        }
    }
    Ok(())
}

pub fn links(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let links = server.cluster().state.lock().core.list_links();
    let reply = engine.reply();
    reply.begin_array(links.len());
    for link in links {
        let age_ms = read_clock().duration_since(link.opened_at).as_millis() as u64;
        reply.begin_map(6);
        let direction = if link.is_outgoing { "to" } else { "from" };
        write_text_fields(reply, &[("direction", direction), ("node", link.node_id.as_str())]);
        reply.write_bulk("create-time");
        reply.write_int(unix_millis().saturating_sub(age_ms) as i64);
        write_text_fields(reply, &[("events", "r")]);
        // A link keeps no buffer: its messages go to the socket at once, or it closes.
        for name in ["send-buffer-allocated", "send-buffer-used"] {
            reply.write_bulk(name);
            reply.write_int(0);
        }
    }
    Ok(())
}
