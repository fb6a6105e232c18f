//! The daemon around a `Monitor`: a disk, a timer, and the execution of its actions.

use std::collections::BTreeMap;

use kvd_failover::{
    Action, ControlEvent, Event, FailoverRequest, GroupDefinition, GroupStatus, Input, LinkId, Message,
    Monitor, MonitorConfig, MonitorError, NodeEvent, Revision, SentinelId, SentinelState, Time, Vote,
};
use rand::RngExt;

use crate::Mutation;
use crate::address::Address;
use crate::simulation::{GROUP, Node, Sim, SimEvent};
use crate::sockets::{Packet, SocketId};

pub(crate) struct Sentinel {
    pub monitor: Option<Monitor>,
    pub disk: SentinelState,
    id: SentinelId,
    links: BTreeMap<LinkId, SocketId>,
    /// The epoch of its last forced failover, which needs no majority.
    forced_epoch: u64,
}

impl Sentinel {
    pub fn new(id: SentinelId) -> Self {
        Sentinel { monitor: None, disk: SentinelState::new(id), id, links: BTreeMap::new(), forced_epoch: 0 }
    }

    /// A pod with a fixed `sentinel myid` has lost its disk.
    pub fn erase_disk(&mut self) {
        *self = Sentinel::new(self.id);
    }

    pub fn get_running_id(&self) -> Option<SentinelId> {
        self.monitor.as_ref().map(|_| self.id)
    }
}

impl Sim {
    pub fn monitor(&self, node: Node) -> &Monitor {
        self.sentinels[node.index()].monitor.as_ref().expect("the sentinel is running")
    }

    pub fn get_status(&self, node: Node) -> GroupStatus<'_> {
        self.monitor(node).get_group_status(self.read_clock(node), GROUP).expect("the group is watched")
    }

    pub fn get_reported_master(&self, sentinel: Node) -> Node {
        Node::from_addr(&self.monitor(sentinel).get_master_address(GROUP).expect("the group is watched"))
    }

    /// `SENTINEL FAILOVER`.
    pub fn fail_over(&mut self, node: Node) -> Result<(), MonitorError> {
        self.request_switchover(node, FailoverRequest::default())
    }

    /// `SENTINEL FAILOVER` with options.
    pub fn request_switchover(&mut self, node: Node, request: FailoverRequest) -> Result<(), MonitorError> {
        let now = self.read_clock(node);
        let outcome = self.monitor_mut(node).request_failover(now, GROUP, request.clone());
        self.trace(format_args!("{node:?} is asked for {request:?}: {outcome:?}"));
        if outcome.is_ok() {
            self.sentinel_mut(node).forced_epoch = self.get_status(node).vote.epoch;
        }
        self.execute_monitor_actions(node);
        outcome
    }

    /// `SENTINEL PAUSE` and `RESUME`.
    pub fn set_paused(&mut self, node: Node, is_paused: bool) {
        self.call_monitor(node, |monitor, now| monitor.set_paused(now, GROUP, is_paused))
            .expect("the group is watched");
    }

    /// `SENTINEL RESET`.
    pub fn reset(&mut self, node: Node) {
        self.call_monitor(node, |monitor, now| monitor.reset_group(now, GROUP))
            .expect("the group is watched");
    }

    /// `SENTINEL FORGET`.
    pub fn forget_sentinel(&mut self, node: Node, removed: Node) -> Result<(), MonitorError> {
        let removed = self.get_endpoint(removed);
        self.call_monitor(node, |monitor, now| monitor.forget_node(now, GROUP, &removed))
    }

    /// `SENTINEL REMOVE`, then `MONITOR`.
    pub fn remove_and_monitor(&mut self, node: Node, master: Node) {
        let config = self.build_group_settings(master);
        self.calls.retain(|_, (caller, _)| *caller != node);
        let outcome = self.call_monitor(node, |monitor, now| {
            monitor.remove_group(GROUP).and(monitor.add_group(now, config))
        });
        outcome.expect("the group is watched");
    }

    /// A fault that the design excludes, to test that the invariant checks detect it.
    pub fn erase_votes_from_disk(&mut self, node: Node) {
        let disk = &mut self.sentinel_mut(node).disk;
        disk.current_epoch = 0;
        disk.groups.values_mut().for_each(|group| group.vote = Vote::default());
    }

    pub(crate) fn boot_sentinel(&mut self, node: Node) {
        // The config file always names the initial master, as if a playbook kept restoring it.
        let config = MonitorConfig {
            groups: vec![self.build_group_settings(Node::Server(0))],
            announce_hostnames: false,
        };
        let now = self.read_clock(node);
        let seed = self.random.random();
        let sentinel = self.sentinel_mut(node);
        let monitor = Monitor::restore(now, config, sentinel.disk.clone(), seed);
        sentinel.monitor = Some(monitor);
        sentinel.links = BTreeMap::new();
        sentinel.forced_epoch = 0;
        self.execute_monitor_actions(node);
    }

    pub(crate) fn step_monitor(&mut self, node: Node, input: Input) {
        self.call_monitor(node, |monitor, now| monitor.handle(now, input));
    }

    pub(crate) fn call_monitor<T>(&mut self, node: Node, call: impl FnOnce(&mut Monitor, Time) -> T) -> T {
        let now = self.read_clock(node);
        let result = call(self.monitor_mut(node), now);
        self.execute_monitor_actions(node);
        result
    }

    pub(crate) fn finish_store(&mut self, node: Node, revision: Revision, state: SentinelState) {
        state.groups.values().for_each(|group| self.record_voter_state(&group.voter_state));
        let skips_acceptor_write = self.mutation == Some(Mutation::SentinelSkipsStateWrite);
        let disk = &mut self.sentinel_mut(node).disk;
        *disk = state;
        if skips_acceptor_write {
            disk.groups.values_mut().for_each(|group| group.voter_state.acceptor = Default::default());
        }
        self.step_monitor(node, Input::Stored(revision));
    }

    pub(crate) fn receive_as_sentinel(&mut self, node: Node, link: LinkId, packet: Packet) {
        let event = match packet {
            Packet::Accepted => ControlEvent::Opened(self.get_endpoint(node)),
            Packet::Control(message) => ControlEvent::Received(message),
            Packet::Refused => ControlEvent::ConnectionRefused,
            _ => ControlEvent::Closed,
        };
        self.step_monitor(node, Input::Control { group: GROUP.into(), link, event });
    }

    pub(crate) fn send_control_message(&mut self, from: Node, port: SocketId, message: Message) {
        let to = self.get_peer_node(port);
        match &message {
            Message::Promote(request) => self.record_promote_request(request, to),
            Message::PaxosResponse(base_version, response) => {
                self.check_paxos_response(from, *base_version, response)
            }
            _ => {}
        }
        if matches!(message, Message::Promote(_) | Message::Switchover(..) | Message::Rejected(_)) {
            self.trace(format_args!("{from:?} tells {to:?} {message:?}"));
        }
        self.send_packet(port, Packet::Control(message));
    }

    fn execute_monitor_actions(&mut self, node: Node) {
        let mut new_configuration = None;
        while let Some(action) = self.monitor_mut(node).poll_action() {
            match action {
                Action::SendRequest(call) => self.send_call(node, call),
                Action::Store(revision, state) => {
                    new_configuration = Some(
                        state.groups.get(GROUP).and_then(|group| group.voter_state.configuration.clone()),
                    );
                    let completes_at = self.now + self.sample_duration(self.fault_profile.fsync_time);
                    self.schedule(completes_at, node, SimEvent::Synced(revision, state));
                }
                Action::StartResolving(name) | Action::StopResolving(name) => {
                    unreachable!("{name} is not an address of the simulation")
                }
                Action::OpenLink { link, address: to, .. } => {
                    let port = self.connect(node, Address::parse(&to), Some(link));
                    self.sentinel_mut(node).links.insert(link, port);
                }
                Action::SendMessage(link, message) => {
                    self.send_control_message(node, self.sentinels[node.index()].links[&link], message)
                }
                Action::CloseLink(link) => self.close(self.sentinels[node.index()].links[&link]),
                Action::MasterSwitched(_) => {}
                Action::Publish(Event::Node(_, NodeEvent::BranchDiscarded { .. }))
                    if self.mutation == Some(Mutation::OmitsBranchLossEvent) => {}
                Action::Publish(event) => {
                    if matches!(event, Event::Node(_, NodeEvent::ElectedLeader))
                        && self.topology.kvd_settings.is_none()
                    {
                        self.check_leader(node);
                    }
                    self.critical_step_count += u64::from(matches!(event, Event::VoteForLeader { .. }));
                    self.trace(format_args!("{node:?} {} {event}", event.name()));
                    self.events.push((node, event));
                }
            }
        }
        if let Some(configuration) = new_configuration {
            self.check_branch_change(node, configuration.as_ref());
        }
        self.set_timer(node, self.monitor(node).next_deadline());
    }

    fn build_group_settings(&self, master: Node) -> GroupDefinition {
        GroupDefinition {
            name: GROUP.into(),
            master: self.get_endpoint(master),
            options: self.topology.tuning,
        }
    }

    fn sentinel_mut(&mut self, node: Node) -> &mut Sentinel {
        &mut self.sentinels[node.index()]
    }

    fn monitor_mut(&mut self, node: Node) -> &mut Monitor {
        self.sentinel_mut(node).monitor.as_mut().expect("the sentinel is running")
    }

    fn check_leader(&mut self, node: Node) {
        let vote = self.get_status(node).vote.clone();
        let sentinel = &self.sentinels[node.index()];
        if vote.epoch != sentinel.forced_epoch {
            self.elections.record_leader(node, vote.epoch);
        }
        self.elections.check_vote(node, &vote, &sentinel.disk);
    }
}
