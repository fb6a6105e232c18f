//! Requests, replies and hello messages in transit.

use std::time::Duration;

use kvd_failover::{Call, CallError, Hello, HelloPayload, Input, Reply, Request, Time};
use rand::RngExt;

use crate::address::Address;
use crate::ms;
use crate::simulation::{GROUP, HostState, Node, Sim, SimEvent};

/// The delays and losses of the network and the disks. Delays are uniformly distributed up to these limits.
#[derive(Clone, Copy, Debug)]
pub struct FaultProfile {
    pub latency: Duration,
    pub fsync_time: Duration,
    /// The fraction of messages that never arrive.
    pub loss_rate: f64,
    /// The fraction of messages that arrive after their sender has timed out.
    pub delay_rate: f64,
}

impl FaultProfile {
    pub const HEALTHY: FaultProfile =
        FaultProfile { latency: ms(2), fsync_time: ms(15), loss_rate: 0.0, delay_rate: 0.0 };
}

/// What a host's own link adds to all of its traffic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HostLink {
    pub round_trip: Duration,
    /// The inverse of its bandwidth. It applies to the replication stream.
    pub time_per_write: Duration,
    /// When it last changed.
    pub changed_at: Time,
}

impl HostLink {
    pub fn is_slow(self) -> bool {
        !(self.round_trip + self.time_per_write).is_zero()
    }
}

impl Sim {
    pub fn set_link(&mut self, node: Node, round_trip: Duration, time_per_write: Duration) {
        self.trace(format_args!(
            "{node:?} has a round trip of {round_trip:?}, and a write takes {time_per_write:?}"
        ));
        self.host_mut(node).link = HostLink { round_trip, time_per_write, changed_at: self.now };
    }

    pub(crate) fn get_round_trip(&self, a: Node, b: Node) -> Duration {
        self.host(a).link.round_trip.max(self.host(b).link.round_trip)
    }

    pub(crate) fn send_call(&mut self, from: Node, call: Call) {
        self.call_count += 1;
        let id = self.call_count;
        let timeout_event = SimEvent::Outcome(id, Err(CallError::Unavailable("timed out".into())));
        self.schedule(self.now + call.timeout, from, timeout_event);
        let request = call.request.clone();
        if self.is_current(Address::parse(&call.address)) {
            self.transmit(from, Node::from_addr(&call.address), SimEvent::Request { from, id, request });
        }
        self.calls.insert(id, (from, call));
    }

    pub(crate) fn serve_request(&mut self, node: Node, from: Node, id: u64, request: Request) {
        let outcome = match node {
            _ if self.host(node).state != HostState::Running => {
                Err(CallError::Unavailable("connection refused".into()))
            }
            Node::Server(_) if self.is_kvd(node) => self.serve_as_kvd(node, from, request),
            Node::Server(_) => self.serve_as_redis(node, from, request),
            Node::Sentinel(_) => Ok(self.serve_as_sentinel(node, from, request)),
        };
        self.transmit(node, from, SimEvent::Outcome(id, outcome));
    }

    /// Notifies each reachable sentinel that its connection to `server` has closed.
    pub(crate) fn close_connections(&mut self, server: Node, except: Option<Node>) {
        for sentinel in self.sentinels().filter(|&sentinel| Some(sentinel) != except) {
            let link_lost = Input::LinkLost { group: GROUP.into(), server: self.get_endpoint(server) };
            self.transmit(server, sentinel, SimEvent::Input(link_lost));
        }
    }

    pub(crate) fn is_reachable(&self, from: Node, to: Node) -> bool {
        !self.cut_links.contains(&(from, to))
            && [from, to].iter().all(|&node| self.host(node).state != HostState::Off)
    }

    pub(crate) fn publish_hello(
        &mut self,
        server: Node,
        from: Node,
        view: HelloPayload,
        listeners: Vec<Node>,
    ) {
        let hello = Input::IndirectHello(Hello { sender: self.get_endpoint(from), payload: view });
        for listener in listeners.into_iter().filter(|&listener| listener != from) {
            self.transmit(server, listener, SimEvent::Input(hello.clone()));
        }
    }

    fn serve_as_redis(&mut self, node: Node, from: Node, request: Request) -> Result<Reply, CallError> {
        match request {
            _ if !self.server(node).accepts_sentinel_login => {
                return Err(CallError::LoginRefused("WRONGPASS".into()));
            }
            Request::Ping => {}
            Request::Info => return Ok(Reply::Info(Box::new(self.build_report(node)))),
            Request::Hello(view) => self.publish_hello(node, from, view, self.sentinels().collect()),
            Request::ReplicaOf(master) => {
                let now = self.now;
                let master = master.as_ref().map(Node::from_addr);
                let id = self.generate_id();
                assert_ne!(master, Some(node), "{node:?} was sent REPLICAOF with its own address");
                self.trace(format_args!("{node:?} is sent REPLICAOF {master:?} by {from:?}"));
                self.server_mut(node).replicate_from(now, master, id);
                self.close_connections(node, Some(from));
            }
            Request::PauseWrites(duration) => {
                self.server_mut(node).writes_paused_until = self.now + duration;
                return Ok(Reply::Info(Box::new(self.build_report(node))));
            }
            Request::UnpauseWrites => self.server_mut(node).writes_paused_until = Time::ZERO,
            Request::KillScript | Request::IsMasterAuthMissing | Request::GetMinReplicas => {}
            Request::IsMasterDown(_)
            | Request::GetMasterAddress
            | Request::GetPeerInfo
            | Request::GetConfiguration => {
                panic!("{request:?} was sent to a server")
            }
        }
        Ok(Reply::Ok)
    }

    fn serve_as_sentinel(&mut self, node: Node, from: Node, request: Request) -> Reply {
        match request {
            Request::Ping => Reply::Ok,
            Request::Hello(view) => {
                self.step_monitor(
                    node,
                    Input::DirectHello(Hello { sender: self.get_endpoint(from), payload: view }),
                );
                Reply::Ok
            }
            Request::IsMasterDown(question) => {
                let reply = self
                    .call_monitor(node, |monitor, now| monitor.handle_master_down_request(now, &question));
                // A protected group's sentinels may lose their disks, and its safety does not depend on their
                // votes.
                if self.topology.kvd_settings.is_none() {
                    self.elections.check_vote(node, &reply.vote, &self.sentinels[node.index()].disk);
                }
                Reply::MasterDown(reply)
            }
            Request::GetMasterAddress => Reply::MasterAddress(self.monitor(node).get_master_address(GROUP)),
            Request::GetPeerInfo => self
                .monitor(node)
                .get_peer_info(self.read_clock(node), GROUP)
                .map_or(Reply::Ok, Reply::PeerInfo),
            Request::GetConfiguration => self
                .get_status(node)
                .configuration
                .map_or(Reply::Ok, |configuration| Reply::Configuration(configuration.clone().into())),
            _ => panic!("{request:?} was sent to a sentinel"),
        }
    }

    /// Messages between two nodes keep their order, except for delayed ones, whose connection has timed out.
    fn transmit(&mut self, from: Node, to: Node, message: SimEvent) {
        if !self.is_reachable(from, to) || self.random.random_bool(self.fault_profile.loss_rate) {
            return;
        }
        let arrival = if self.random.random_bool(self.fault_profile.delay_rate) {
            self.now + ms(1000) + self.sample_duration(ms(2000))
        } else {
            let earliest_arrival = self.now
                + self.get_round_trip(from, to) / 2
                + self.sample_duration(self.fault_profile.latency);
            let last_arrival = self.last_arrival.entry((from, to)).or_insert(Time::ZERO);
            *last_arrival = earliest_arrival.max(*last_arrival);
            *last_arrival
        };
        self.schedule(arrival, to, message);
    }
}
