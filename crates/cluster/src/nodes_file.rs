//! `cluster-config-file`, in Redis's format. It records this node's identity, and the nodes that it can contact.
//! Roles and slots count only if no node has a configuration of the shard, as after a change from Redis.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::str::FromStr;

use kvd_failover::{SlotAssignments, SlotOwner};
use kvd_slots::SlotSet;

use crate::record::NODE_ID_LEN;
use crate::{ClusterView, NodeAddress, NodeId, NodeRecord, ShardId};

const FORMAT: u64 = 1;
const FORMAT_VARIABLE: &str = "kvdFormat";
const BUS_PORT_OFFSET: u16 = 10_000;

/// The contents of nodes.conf.
#[derive(Clone, Debug)]
pub struct NodesFile {
    pub(crate) node_id: NodeId,
    pub(crate) records: Vec<NodeRecord>,
    /// With version 0, which every decided assignment supersedes.
    pub(crate) slots: SlotAssignments,
}

/// Why a text is not a nodes.conf.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum NodesFileError {
    #[error("line {line_number}: {field} is missing or invalid")]
    InvalidField { line_number: usize, field: &'static str },
    #[error("line {line_number}: node {id} is listed twice")]
    DuplicateNode { line_number: usize, id: NodeId },
    #[error("line {line_number}: a slot is being moved. Finish that with the server that wrote the file")]
    OpenSlot { line_number: usize },
    #[error("{0} lines have the flag 'myself', and exactly one must")]
    MyselfCount(usize),
    #[error("the 'vars' line is missing, so the file is truncated")]
    Truncated,
    #[error("it has format {0}, and this release reads only format {FORMAT}")]
    UnknownFormat(u64),
}

struct Line {
    record: NodeRecord,
    is_myself: bool,
    master_id: Option<NodeId>,
    slots: SlotSet,
}

impl FromStr for NodesFile {
    type Err = NodesFileError;

    fn from_str(text: &str) -> Result<Self, NodesFileError> {
        let mut lines = BTreeMap::new();
        let mut has_variables = false;
        for (line_number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let words = Vec::from_iter(line.split_whitespace());
            match words[..] {
                [] => {}
                [word, ..] if word.starts_with('#') => {}
                ["vars", ref variables @ ..] => {
                    check_format(variables, line_number)?;
                    has_variables = true;
                }
                [_, _, flags, ..] if flags.contains("handshake") => {}
                _ => {
                    let line = parse_line(&words, line_number)?;
                    if let Some(Line { record, .. }) = lines.insert(line.record.id, line) {
                        return Err(NodesFileError::DuplicateNode { line_number, id: record.id });
                    }
                }
            }
        }
        if !has_variables {
            return Err(NodesFileError::Truncated);
        }
        let own_lines = Vec::from_iter(lines.values().filter(|line| line.is_myself));
        let [own_line] = own_lines[..] else { return Err(NodesFileError::MyselfCount(own_lines.len())) };
        let mut file =
            NodesFile { node_id: own_line.record.id, records: Vec::new(), slots: SlotAssignments::default() };
        for line in lines.values() {
            // Before 7.2, Redis has no shard ids.
            let master = line.master_id.and_then(|id| lines.get(&id)).unwrap_or(line);
            let shard_id = master.record.shard_id;
            file.slots.assign(&line.slots, SlotOwner { version: 0, shard_id: Some(shard_id) });
            file.records.push(NodeRecord { shard_id, ..line.record.clone() });
        }
        Ok(file)
    }
}

fn check_format(variables: &[&str], line_number: usize) -> Result<(), NodesFileError> {
    let Some(index) = variables.iter().position(|name| *name == FORMAT_VARIABLE) else { return Ok(()) };
    match variables.get(index + 1).and_then(|value| value.parse().ok()) {
        Some(FORMAT) => Ok(()),
        Some(format) => Err(NodesFileError::UnknownFormat(format)),
        None => Err(NodesFileError::InvalidField { line_number, field: FORMAT_VARIABLE }),
    }
}

fn parse_line(words: &[&str], line_number: usize) -> Result<Line, NodesFileError> {
    let build_error = |field| NodesFileError::InvalidField { line_number, field };
    let id = NodeId::parse(words[0])
        .filter(|id| id.as_str().len() == NODE_ID_LEN)
        .ok_or(build_error("the node id"))?;
    let [_, address, flags, master_id, _, _, epoch, _, slots @ ..] = words else {
        return Err(build_error("one of the first eight fields"));
    };
    let mut address = parse_address(address).ok_or(build_error("the address"))?;
    let shard_id = address.attributes.remove("shard-id");
    let shard_id =
        ShardId::parse(shard_id.as_deref().unwrap_or(id.as_str())).ok_or(build_error("shard-id"))?;
    let generation = address.attributes.remove("generation").map_or(Ok(0), |text| text.parse());
    let mut record =
        NodeRecord::new(id, generation.map_err(|_| build_error("generation"))?, shard_id, address);
    let has_flag = |name| flags.split(',').any(|flag| flag == name);
    let epoch = epoch.parse().map_err(|_| build_error("the epoch"))?;
    record.stored_master_epoch = has_flag("master").then_some(epoch);
    if slots.iter().any(|word| word.starts_with('[')) {
        return Err(NodesFileError::OpenSlot { line_number });
    }
    Ok(Line {
        record,
        is_myself: has_flag("myself"),
        master_id: NodeId::parse(master_id),
        slots: slots.join(" ").parse().map_err(|_| build_error("a slot range"))?,
    })
}

/// Parses `ip:port[@bus_port][,hostname[,name=value]...]`.
fn parse_address(text: &str) -> Option<NodeAddress> {
    let mut parts = text.split(',');
    let endpoint = parts.next()?;
    let (endpoint, bus_port) =
        endpoint.split_once('@').map_or((endpoint, None), |(left, right)| (left, Some(right)));
    let (ip, port) = endpoint.rsplit_once(':')?;
    let port: u16 = port.parse().ok()?;
    let hostname = parts.next().unwrap_or_default().into();
    let attributes = parts.map(|part| part.split_once('=').map(|(name, value)| (name.into(), value.into())));
    let mut attributes: BTreeMap<String, String> = attributes.collect::<Option<_>>()?;
    let mut take_port = |name| attributes.remove(name).map(|text| text.parse::<u16>()).transpose().ok();
    // Redis leaves out the attribute of the port that it puts in the address.
    let (tcp_port, tls_port) = (take_port("tcp-port")?, take_port("tls-port")?);
    let address = NodeAddress {
        ip: ip.into(),
        hostname,
        port: tcp_port.unwrap_or(port),
        tls_port: tls_port.or(tcp_port.map(|_| port)).unwrap_or(0),
        bus_port: bus_port.map_or(port.checked_add(BUS_PORT_OFFSET), |text| text.parse().ok())?,
        attributes,
    };
    address.is_valid().then_some(address)
}

pub(crate) fn format_nodes_file(view: &ClusterView) -> String {
    let mut text = String::new();
    for (shard, node) in view.iter_nodes() {
        let NodeAddress { hostname, port, tls_port, attributes, .. } = &node.record.address;
        let generation = node.record.version.generation;
        let mut suffix = format!(",{hostname},tcp-port={port},tls-port={tls_port},shard-id={}", shard.id);
        let _ = write!(suffix, ",generation={generation}");
        attributes.iter().for_each(|(name, value)| _ = write!(suffix, ",{name}={value}"));
        text += &view.format_line(shard, node, node.record.address.get_client_port(false), &suffix, 0);
        text.push('\n');
    }
    let epoch = view.compute_current_epoch();
    text + &format!("vars currentEpoch {epoch} lastVoteEpoch 0 {FORMAT_VARIABLE} {FORMAT}\n")
}
