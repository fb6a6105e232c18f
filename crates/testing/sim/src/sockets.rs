//! TCP connections, for control links, replication and a cluster's bus.
//!
//! They deliver in order until they close. A packet that meets a partition is retransmitted with exponential
//! backoff.

use std::collections::VecDeque;
use std::time::Duration;

use kvd_cluster::{BusMessage, NodeId};
use kvd_failover::node::LinkInitiator;
use kvd_failover::{LinkId, Message, Time};
use rand::RngExt;

use crate::address::Address;
use crate::kvd::{Frame, TransferFrame};
use crate::ms;
use crate::simulation::{HostState, Node, Sim, SimEvent};

const INITIAL_RETRANSMIT_DELAY: Duration = ms(200);
/// A control link is retried often. Any other connection waits for the kernel's next SYN.
const CONTROL_CONNECT_RETRY_DELAY: Duration = ms(100);
const SYN_RETRANSMIT_DELAY: Duration = ms(1000);
/// Before the first message of either protocol: TCP's handshake, and the login.
const HANDSHAKE_ROUND_TRIPS: u32 = 2;

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SocketId(usize);

impl SocketId {
    fn peer(self) -> SocketId {
        SocketId(self.0 ^ 1)
    }
}

/// What a connection is opened for.
#[derive(Clone, Copy)]
pub(crate) enum Service {
    Replication,
    Control(LinkInitiator),
    Gossip,
    /// A control link from a cluster node's monitor, to the node with this id.
    Voter(NodeId),
    Transfer,
}

pub(crate) enum Packet {
    Connect(Service, Address),
    Accepted,
    Refused,
    Closed,
    Control(Message),
    Replication(Frame),
    Gossip(BusMessage),
    Transfer(TransferFrame),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SocketUsage {
    Listening,
    Control(LinkId),
    Replication,
    /// A link of the cluster's state machine.
    Bus(LinkId),
    Transfer,
    Closed,
}

pub(crate) struct Socket {
    node: Node,
    usage: SocketUsage,
    /// The packets in transit to this socket, each with its earliest arrival time.
    incoming: VecDeque<(Time, Packet)>,
    is_scheduled: bool,
    retransmit_delay: Duration,
    /// When its last queued write has been transmitted.
    busy_until: Time,
}

impl Socket {
    pub fn needs_engine(&self) -> bool {
        match self.incoming.front() {
            Some((
                _,
                Packet::Connect(Service::Replication | Service::Control(_), _) | Packet::Transfer(_),
            )) => true,
            Some((_, Packet::Replication(frame))) => frame.needs_engine(),
            _ => false,
        }
    }
}

impl Sim {
    pub(crate) fn socket(&self, socket_id: SocketId) -> &Socket {
        &self.sockets[socket_id.0]
    }

    pub(crate) fn get_peer_node(&self, socket_id: SocketId) -> Node {
        self.socket(socket_id.peer()).node
    }

    /// Whether every sentinel has a control link to every server, which is open at both ends.
    pub fn has_all_control_links(&self) -> bool {
        let is_open = |socket: &Socket| matches!(socket.usage, SocketUsage::Control(_));
        let links = self.sockets.as_chunks::<2>().0.iter().filter(|ends| ends.iter().all(is_open));
        let linked_nodes = Vec::from_iter(links.map(|[from, to]| (from.node, to.node)));
        self.sentinels()
            .all(|sentinel| self.servers().all(|server| linked_nodes.contains(&(sentinel, server))))
    }

    pub(crate) fn connect(&mut self, from: Node, address: Address, link: Option<LinkId>) -> SocketId {
        let initiator =
            if matches!(from, Node::Sentinel(_)) { LinkInitiator::Sentinel } else { LinkInitiator::Replica };
        match link {
            Some(link) => {
                self.open_socket(from, address, SocketUsage::Control(link), Service::Control(initiator))
            }
            None => self.open_socket(from, address, SocketUsage::Replication, Service::Replication),
        }
    }

    pub(crate) fn open_socket(
        &mut self,
        from: Node,
        address: Address,
        usage: SocketUsage,
        service: Service,
    ) -> SocketId {
        let socket_id = SocketId(self.sockets.len());
        let to = address.node;
        for (node, usage) in [(from, usage), (to, SocketUsage::Listening)] {
            let incoming = VecDeque::new();
            self.sockets.push(Socket {
                node,
                usage,
                incoming,
                is_scheduled: false,
                retransmit_delay: INITIAL_RETRANSMIT_DELAY,
                busy_until: Time::ZERO,
            });
        }
        if self.is_current(address) {
            let handshake = self.get_round_trip(from, to) * HANDSHAKE_ROUND_TRIPS;
            self.send_packet_delayed(socket_id, Packet::Connect(service, address), handshake);
        }
        socket_id
    }

    pub(crate) fn accept(&mut self, socket_id: SocketId, usage: SocketUsage) {
        self.sockets[socket_id.0].usage = usage;
        self.send_packet(socket_id, Packet::Accepted);
    }

    pub(crate) fn refuse(&mut self, socket_id: SocketId) {
        self.sockets[socket_id.0].usage = SocketUsage::Closed;
        self.send_packet(socket_id, Packet::Refused);
    }

    pub(crate) fn send_packet(&mut self, socket_id: SocketId, packet: Packet) {
        self.send_packet_delayed(socket_id, packet, Duration::ZERO);
    }

    pub(crate) fn send_packet_delayed(
        &mut self,
        socket_id: SocketId,
        packet: Packet,
        transfer_time: Duration,
    ) {
        if let Some(traffic) = &mut self.cluster.traffic {
            traffic.record_packet(&packet);
        }
        let retransmit_delay = if self.random.random_bool(self.fault_profile.loss_rate) {
            INITIAL_RETRANSMIT_DELAY
        } else {
            Duration::ZERO
        };
        let from = self.socket(socket_id).node;
        let to = self.get_peer_node(socket_id);
        let mut sent_at = self.now + transfer_time;
        if matches!(packet, Packet::Replication(Frame::Write(_))) {
            let time_per_write = self.host(from).link.time_per_write.max(self.host(to).link.time_per_write);
            let busy_until = &mut self.sockets[socket_id.0].busy_until;
            *busy_until = sent_at.max(*busy_until) + time_per_write;
            sent_at = *busy_until;
        }
        let arrival = sent_at
            + retransmit_delay
            + self.get_round_trip(from, to) / 2
            + self.sample_duration(self.fault_profile.latency);
        self.sockets[socket_id.peer().0].incoming.push_back((arrival, packet));
        self.schedule_arrival(socket_id.peer(), self.now);
    }

    pub(crate) fn close(&mut self, socket_id: SocketId) {
        if std::mem::replace(&mut self.sockets[socket_id.0].usage, SocketUsage::Closed) == SocketUsage::Closed
        {
            return;
        }
        match &mut self.sockets[socket_id.peer().0] {
            other if other.usage == SocketUsage::Listening => other.incoming.clear(),
            _ => self.send_packet(socket_id, Packet::Closed),
        }
    }

    /// The process has exited. Its last packets may be lost, and after a power cut the peers are not
    /// notified.
    pub(crate) fn close_sockets(&mut self, node: Node) {
        let is_off = self.host(node).state == HostState::Off;
        for socket_id in (0..self.sockets.len()).map(SocketId) {
            let Socket { node: owner, usage, .. } = *self.socket(socket_id);
            let is_open = !matches!(usage, SocketUsage::Listening | SocketUsage::Closed);
            if owner == node && (is_off || is_open && self.random.random_bool(0.5)) {
                self.sockets[socket_id.peer().0].incoming.clear();
            }
            match (owner == node && is_open, is_off) {
                (true, true) => self.sockets[socket_id.0].usage = SocketUsage::Closed,
                (true, false) => self.close(socket_id),
                (false, _) => {}
            }
        }
    }

    pub(crate) fn deliver_packet(&mut self, socket_id: SocketId) {
        let node = self.socket(socket_id).node;
        let from = self.get_peer_node(socket_id);
        let is_reachable = self.is_reachable(from, node);
        let is_reverse_reachable = self.is_reachable(node, from);
        let local_address = self.get_address(node);
        let socket = &mut self.sockets[socket_id.0];
        socket.is_scheduled = false;
        let delay = match socket.incoming.front() {
            Some((arrives_at, _)) if *arrives_at > self.now => Some(Duration::ZERO),
            Some((_, Packet::Connect(_, address))) if *address != local_address => {
                return socket.incoming.clear();
            }
            Some((_, Packet::Connect(service, _))) if !is_reachable || !is_reverse_reachable => {
                Some(if matches!(service, Service::Control(_)) {
                    CONTROL_CONNECT_RETRY_DELAY
                } else {
                    SYN_RETRANSMIT_DELAY
                })
            }
            _ if !is_reachable => Some(socket.retransmit_delay).inspect(|_| socket.retransmit_delay *= 2),
            _ => None,
        };
        if let Some(delay) = delay {
            return self.schedule_arrival(socket_id, self.now + delay);
        }
        let Some((_, packet)) = socket.incoming.pop_front() else { return };
        socket.retransmit_delay = INITIAL_RETRANSMIT_DELAY;
        let usage = socket.usage;
        // A large cluster opens millions of connections.
        if socket.incoming.is_empty()
            && (usage == SocketUsage::Closed || matches!(packet, Packet::Refused | Packet::Closed))
        {
            socket.incoming.shrink_to_fit();
        }
        let is_last = matches!(packet, Packet::Refused | Packet::Closed);
        let is_refused = usage == SocketUsage::Listening && self.host(node).state != HostState::Running;
        if is_last || is_refused {
            self.sockets[socket_id.0].usage = SocketUsage::Closed;
        }
        self.schedule_arrival(socket_id, self.now);
        match (usage, node) {
            _ if is_refused => self.send_packet(socket_id, Packet::Refused),
            (SocketUsage::Closed, _) if is_last => {}
            (SocketUsage::Closed, _) => self.send_packet(socket_id, Packet::Closed),
            (SocketUsage::Control(link), Node::Sentinel(_)) => self.receive_as_sentinel(node, link, packet),
            _ => self.receive_as_kvd(node, socket_id, usage, packet),
        }
    }

    fn schedule_arrival(&mut self, socket_id: SocketId, earliest: Time) {
        let socket = &mut self.sockets[socket_id.0];
        if let Some((arrives_at, _)) = socket.incoming.front()
            && !std::mem::replace(&mut socket.is_scheduled, true)
        {
            let arrives_at = earliest.max(*arrives_at);
            let node = socket.node;
            self.schedule(arrives_at, node, SimEvent::Arrival(socket_id));
        }
    }
}
