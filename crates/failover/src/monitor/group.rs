//! One monitored group: routes each input to a component, and runs the components in order.
//!
//! An input only records what was learned. [`Group::advance`] then applies every rule to the new state, so each
//! step follows its cause at once, and a lost message costs only a retry.

use std::time::Duration;

use super::context::Context;
use super::detection::{self, FailureDetector};
use super::discovery::{self, Discovery, DuplicateIdDetector, MasterChange};
use super::failover::{Failover, PromotionStep};
use super::protection::{self, ControlLink, ControlLinks};
use super::topology::{NodeKind, Peer, Server, Topology};
use super::{
    Action, Call, ControlEvent, GroupOptions, GroupState, Hello, MasterDownRequest, MasterDownResponse,
    MasterSwitch, MonitorError, Reply, Request, probing, reconfiguration,
};
use crate::coordinator::FailoverRequest;
use crate::voter::Voter;
use crate::{
    CallError, Endpoint, Epoch, Event, GroupConfiguration, LinkId, Message, NodeEvent, NodeStatus, Time,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Group {
    configured_options: GroupOptions,
    topology: Topology,
    discovery: Discovery,
    duplicate_ids: DuplicateIdDetector,
    detector: FailureDetector,
    failover: Failover,
    control_links: ControlLinks,
    /// The last branch whose loss was published.
    reported_branch_id: Option<u64>,
    next_deadline: Time,
}

impl Group {
    pub fn restore(cx: &mut Context, name: String, options: GroupOptions, state: GroupState) -> Self {
        let now = cx.now();
        let servers = state.replicas.into_iter().chain([state.master.clone()]);
        let peers = state.sentinels.into_iter().filter(|(id, _)| *id != cx.id);
        let topology = Topology {
            name: name.clone(),
            options,
            config_epoch: state.config_epoch,
            master_since: now,
            master_replication_id: state.replication_id,
            servers: servers.map(|address| (address, Server::new(now))).collect(),
            peers: peers.map(|(id, address)| (address, Peer::new(id, now))).collect(),
            master_address: state.master,
            pending_hellos: Default::default(),
            voter: Voter::restore(now, state.voter_state, &mut cx.revisions, &mut cx.seed),
        };
        cx.histories.insert(name, state.failover_history.into_restored());
        topology.servers.keys().chain(topology.peers.keys()).for_each(|address| cx.resolve_host(address));
        Group {
            configured_options: options,
            topology,
            discovery: Discovery::default(),
            duplicate_ids: DuplicateIdDetector::default(),
            detector: FailureDetector::default(),
            failover: Failover::new(state.vote, state.is_paused),
            control_links: ControlLinks::default(),
            reported_branch_id: None,
            next_deadline: now,
        }
    }

    pub fn export_state(&self, cx: &Context) -> GroupState {
        let topology = &self.topology;
        GroupState {
            master: topology.master_address.clone(),
            config_epoch: topology.config_epoch,
            vote: self.failover.election().vote().clone(),
            replication_id: topology.master_replication_id.clone(),
            replicas: topology.iter_replicas().map(|(address, _)| address.clone()).collect(),
            sentinels: topology.peers.iter().map(|(address, peer)| (peer.id, address.clone())).collect(),
            is_paused: self.failover.is_paused(),
            failover_history: cx.histories[&topology.name].clone(),
            voter_state: topology.voter.export_state(),
        }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn failover(&self) -> &Failover {
        &self.failover
    }

    pub fn detector(&self) -> &FailureDetector {
        &self.detector
    }

    pub fn duplicate_ids(&self) -> &DuplicateIdDetector {
        &self.duplicate_ids
    }

    pub fn next_deadline(&self) -> Time {
        self.next_deadline
    }

    /// Whether a vote, a Paxos response or a bootstrap may be waiting for a write of the state.
    pub fn may_await_write(&self) -> bool {
        self.failover.is_in_progress()
            || !self.topology.is_protected()
            || self.topology.servers.values().any(|server| server.control.has_pending_response())
    }

    /// Iterates over the hosts that must stay resolved.
    pub fn iter_hosts(&self) -> impl Iterator<Item = &str> {
        let Topology { servers, peers, pending_hellos, .. } = &self.topology;
        let upstreams = servers.values().filter_map(|server| Some(&server.info.upstream()?.master));
        (servers.keys().chain(peers.keys()).chain(upstreams))
            .chain(pending_hellos.iter_addresses())
            .chain(self.duplicate_ids.iter_senders())
            .map(|address| address.host.as_str())
    }

    /// Applies every rule, and computes [`Group::next_deadline`].
    pub fn advance(&mut self, cx: &mut Context) {
        cx.clock.next_deadline = Time::MAX;
        self.discovery.resume_if_expired(cx, &mut self.topology);
        self.follow_initial_replica(cx);
        self.advance_protection(cx);
        protection::update_foreign_servers(cx, &mut self.topology, &self.failover);
        detection::update_sdown(cx, &mut self.topology);
        if !cx.is_tilted() {
            self.advance_failover(cx);
        }
        discovery::verify_hellos(cx, &mut self.topology);
        self.duplicate_ids.advance(cx, &self.topology);
        probing::poll_min_replicas(cx, &mut self.topology);
        probing::check_replication(cx, &mut self.topology);
        self.report_obstacle(cx);
        protection::fetch_configuration(cx, &mut self.topology);
        probing::send_probes(cx, &mut self.topology, self.failover.catch_up_target());
        self.control_links.advance(cx, &mut self.topology, &self.failover);
        self.next_deadline = cx.clock.next_deadline;
    }

    /// A server that was once seen as master, and is now a replica, is failed over instead.
    fn follow_initial_replica(&mut self, cx: &mut Context) {
        if self.topology.master_replication_id.is_none() && self.discovery.can_add_node(&self.topology) {
            let master = discovery::find_upstream_master(cx, &self.topology);
            self.apply_master_change(cx, master.map(MasterChange::Upstream));
        }
    }

    fn advance_protection(&mut self, cx: &mut Context) {
        self.topology.options = self.configured_options.resolve(self.topology.configuration());
        if let Some(configuration) = self.topology.configuration() {
            let master = protection::locate_master(&self.topology, configuration);
            if let Some(master) = master.filter(|master| **master != self.topology.master_address).cloned() {
                self.switch_master(cx, &master, self.topology.config_epoch, false);
            }
        } else if self.topology.is_master_down()
            && let Some(request) = self.topology.voter.state().acknowledged_bootstrap.clone()
        {
            // No configuration becomes active before this voter has stored it, so the abort breaks no guarantee.
            self.apply_configuration(cx, request.abort_configuration);
        } else {
            protection::acknowledge_bootstrap(cx, &mut self.topology, &self.failover);
        }
    }

    /// The steps that act on this sentinel's view, and so are skipped in tilt mode.
    fn advance_failover(&mut self, cx: &mut Context) {
        self.detector.update_odown(cx, &mut self.topology);
        self.failover.advance_election(cx, &mut self.topology, self.detector.odown_since());
        match self.failover.advance_promotion(cx, &mut self.topology) {
            Some(PromotionStep::Send(address, link_id, message)) => {
                protection::send_voter_messages(cx, &mut self.topology, &self.failover, &address, link_id);
                cx.actions.push_back(Action::SendMessage(link_id, *message));
            }
            Some(PromotionStep::Complete(master, epoch)) => self.complete_promotion(cx, &master, epoch),
            None => {}
        }
        self.failover.advance_cleanup(cx, &mut self.topology);
        let Group { topology, failover, detector, .. } = self;
        if !failover.is_paused() {
            let is_excluded =
                |address: &Endpoint| failover.is_in_progress() || failover.is_reconfiguring(address);
            reconfiguration::repair_roles(cx, topology, failover.election(), is_excluded);
            detector.kill_blocking_script(cx, topology);
        }
        detection::poll_peers(cx, topology, failover.candidacy());
    }

    fn report_obstacle(&mut self, cx: &mut Context) {
        if !self.failover.update_obstacle(cx, &self.topology, self.detector.odown_since().is_some()) {
            return;
        }
        self.topology.voter.store_commit_point(cx.now(), &mut cx.revisions);
        if let Some(obstacle) = self.failover.obstacle() {
            self.topology.publish(cx, NodeEvent::FailoverWaiting(obstacle.clone()));
        }
        // Without a master to list it, a member that was forgotten would never be discovered again.
        discovery::add_configured_nodes(cx, &mut self.topology);
    }

    pub fn handle_reply(&mut self, cx: &mut Context, call: &Call, result: Result<Reply, CallError>) {
        let topology = &mut self.topology;
        let address = &call.address;
        probing::record_acl_error(cx, topology, call, &result);
        match &call.request {
            Request::Ping => probing::handle_ping_reply(cx, topology, call, result.err()),
            Request::Info => {
                let replicas = probing::handle_info_reply(cx, topology, address, result.ok());
                self.discovery.add_replicas(cx, topology, &replicas);
            }
            Request::Hello(_) => probing::handle_hello_reply(cx, topology, call),
            Request::IsMasterAuthMissing => probing::handle_master_auth_reply(cx, topology, address, result),
            Request::GetMinReplicas => {
                if let Some(server) = topology.servers.get_mut(address) {
                    server.writability.handle_min_replicas_reply(result);
                }
            }
            Request::IsMasterDown(request) => {
                detection::handle_master_down_reply(cx, topology, call, request, result.ok())
            }
            Request::KillScript => {}
            Request::GetPeerInfo => {
                self.duplicate_ids.handle_reply(cx, topology, address, result.as_ref().ok());
                let change = self.discovery.handle_verification_reply(cx, topology, address, result);
                self.apply_master_change(cx, change);
            }
            Request::PauseWrites(_) => self.failover.handle_pause_reply(cx, topology, call, result),
            Request::UnpauseWrites => self.failover.handle_unpause_reply(cx, topology, call, result),
            Request::ReplicaOf(_) => reconfiguration::handle_role_reply(cx, topology, address, result),
            Request::GetMasterAddress => {
                if let Some(peer) = topology.peers.get_mut(address) {
                    peer.master_address_poll.handle_reply(result.ok());
                }
            }
            Request::GetConfiguration => {
                let Some(peer) = topology.peers.get_mut(address) else { return };
                peer.configuration_fetch.finish(&peer.link);
                if let Ok(Reply::Configuration(configuration)) = result {
                    self.handle_configuration(cx, *configuration, true);
                }
            }
        }
    }

    pub fn handle_link_lost(&mut self, server: &Endpoint) {
        probing::handle_link_lost(&mut self.topology, server);
    }

    pub fn handle_subscription(&mut self, cx: &mut Context, server: &Endpoint, error: Option<String>) {
        probing::handle_subscription(cx, &mut self.topology, server, error);
    }

    /// Handles a hello that was sent to this sentinel (`is_direct`) or published on a server.
    pub fn handle_hello(&mut self, cx: &mut Context, hello: &Hello, is_direct: bool) {
        if hello.payload.id == cx.id {
            return self.duplicate_ids.handle_hello(cx, &self.topology, &hello.sender, is_direct);
        }
        let change = if is_direct {
            self.discovery.handle_hello(cx, &mut self.topology, hello, true)
        } else {
            self.discovery.handle_indirect_hello(cx, &mut self.topology, hello)
        };
        self.apply_master_change(cx, change);
    }

    pub fn handle_master_down_request(
        &mut self,
        cx: &mut Context,
        request: &MasterDownRequest,
    ) -> MasterDownResponse {
        let is_down = self.topology.is_master_down() && !cx.is_tilted();
        // The sender finds the master down too, and may not have when it was last asked.
        let polls = self.topology.peers.values_mut().map(|peer| &mut peer.master_down_poll);
        polls.filter(|poll| is_down && !poll.reports_master_down()).for_each(|poll| poll.expedite());
        let vote = request.candidate.and_then(|candidate| {
            self.failover.handle_vote_request(cx, &self.topology, candidate, request.epoch)
        });
        MasterDownResponse { is_down, vote: vote.cloned().unwrap_or_default() }
    }

    pub fn handle_control_event(&mut self, cx: &mut Context, link_id: LinkId, event: ControlEvent) {
        let topology = &mut self.topology;
        let Some(address) = protection::find_link_owner(topology, link_id).cloned() else { return };
        let ControlEvent::Received(message) = event else {
            return protection::handle_link_event(cx, topology, &address, event);
        };
        match message {
            Message::Status(status) => self.handle_status(cx, &address, status),
            Message::Configuration(configuration) => {
                // A sentinel that has lost its state may be configured with a member that no longer runs.
                let is_sender_trusted = address == topology.master_address
                    || configuration
                        .members()
                        .any(|member| cx.is_same_endpoint(&member.addr, &topology.master_address));
                self.handle_configuration(cx, *configuration, is_sender_trusted);
            }
            Message::PaxosRequest(request) => {
                if let Some(server) = topology.servers.get_mut(&address) {
                    server.control.handle_paxos_request(&mut topology.voter, *request, &mut cx.revisions);
                }
            }
            Message::Rejected(reason) => self.failover.handle_rejection(cx, topology, &address, reason),
            _ => {}
        }
    }

    fn handle_status(&mut self, cx: &mut Context, address: &Endpoint, status: Box<NodeStatus>) {
        self.topology.voter.handle_status(cx.now(), &status, &mut cx.revisions);
        // Servers with new addresses find each other before a master lists them.
        if self.topology.voter.is_enrolled(&status) {
            self.discovery.add_replicas(cx, &mut self.topology, &status.peers);
        }
        protection::record_status(cx, &mut self.topology, address, status);
    }

    fn handle_configuration(
        &mut self,
        cx: &mut Context,
        configuration: GroupConfiguration,
        is_sender_trusted: bool,
    ) {
        if configuration.epoch > cx.compute_max_valid_epoch() {
            return;
        }
        self.report_discarded_branch(cx, &configuration);
        if self.topology.voter.is_newer_configuration(&configuration, is_sender_trusted) {
            self.apply_configuration(cx, configuration);
        }
    }

    /// Publishes the loss if `received` and the current configuration come from different forced promotions.
    fn report_discarded_branch(&mut self, cx: &mut Context, received: &GroupConfiguration) {
        let current = self.topology.voter.state().configuration.as_ref();
        let Some(discarded) = current.and_then(|current| current.find_discarded_branch(received)) else {
            return;
        };
        let branch_id = discarded.version.get_branch_id();
        if self.reported_branch_id.replace(branch_id) != Some(branch_id) {
            let address =
                self.topology.find_server(cx, &discarded.master.addr).unwrap_or(&discarded.master.addr);
            self.topology.publish_for_server(
                cx,
                address,
                NodeEvent::BranchDiscarded { epoch: discarded.epoch },
            );
        }
    }

    fn apply_configuration(&mut self, cx: &mut Context, configuration: GroupConfiguration) {
        let previous = self.topology.configuration().cloned();
        self.topology.voter.apply_configuration(configuration.clone(), &mut cx.revisions, &mut cx.seed);
        cx.raise_epoch(configuration.epoch);
        if let Some(master) =
            protection::find_new_master(cx, &self.topology, previous.as_ref(), &configuration)
        {
            if let Some(server) = self.topology.servers.get_mut(&master) {
                server.control.clear_connection_refused();
            }
            if self.failover.promotion_target() == Some(&master) {
                self.complete_promotion(cx, &master, configuration.epoch);
            } else {
                self.switch_master(cx, &master, configuration.epoch, false);
            }
        }
        if let Some(previous) = &previous {
            protection::remove_former_addresses(cx, &mut self.topology, previous, &configuration);
        }
        discovery::add_configured_nodes(cx, &mut self.topology);
        protection::publish_changes(cx, &self.topology, previous.as_ref(), &configuration);
        if let Some(previous) = previous.filter(|_| configuration.is_enabled()) {
            protection::remove_former_voters(&mut self.topology, &previous, &configuration);
        }
    }

    fn apply_master_change(&mut self, cx: &mut Context, change: Option<MasterChange>) {
        match change {
            Some(MasterChange::Announced(master, epoch)) => self.switch_master(cx, &master, epoch, false),
            Some(MasterChange::Upstream(master)) if !self.failover.is_in_progress() => {
                // This is not a failover, so its events are kept out of the history.
                let history = cx.histories[&self.topology.name].clone();
                self.switch_master(cx, &master, 0, false);
                cx.histories.insert(self.topology.name.clone(), history);
            }
            _ => {}
        }
    }

    fn complete_promotion(&mut self, cx: &mut Context, master: &Endpoint, epoch: Epoch) {
        self.topology.publish_for_server(cx, master, NodeEvent::Promoted);
        self.topology.publish(cx, NodeEvent::ReconfigurationStarted);
        let reachable_old_master =
            self.topology.master().link.is_usable().then(|| self.topology.master_address.clone());
        self.switch_master(cx, master, epoch, true);
        self.failover.start_reconfiguration(cx, &mut self.topology, reachable_old_master.as_ref());
    }

    /// Makes the server at `address` the master, and announces that. `is_leader` if this sentinel has promoted it.
    fn switch_master(&mut self, cx: &mut Context, address: &Endpoint, epoch: Epoch, is_leader: bool) {
        let topology = &mut self.topology;
        let new_master = topology.find_server(cx, address).unwrap_or(address).clone();
        if !topology.servers.contains_key(&new_master) {
            topology.add_server(cx, &new_master);
        }
        let old_master = std::mem::replace(&mut topology.master_address, new_master);
        topology.config_epoch = epoch;
        topology.master_since = cx.now();
        topology.voter.discard_bootstrap();
        cx.mark_dirty();
        if old_master != topology.master_address {
            let info = topology.master().info.current().filter(|info| info.upstream.is_none());
            topology.master_replication_id = info.map(|info| info.replication_id.clone());
            // A configuration that the server sent before it was the master was ignored. A new link resends it.
            if !topology.is_protected() {
                topology.master_mut().control = ControlLink::default();
            }
            publish_switch(cx, topology, &old_master, is_leader);
        }
        self.detector.handle_master_switch();
        self.failover.handle_master_switch();
        self.invalidate();
    }

    /// Cancels the failover, and requests again everything on which a decision depends.
    pub fn invalidate(&mut self) {
        self.failover.cancel();
        for server in self.topology.servers.values_mut() {
            server.role_assignment.clear_misconfiguration();
            server.link.expedite_hello();
            server.info.invalidate();
        }
        for peer in self.topology.peers.values_mut() {
            peer.master_down_poll.discard_report();
            peer.link.expedite_hello();
        }
    }

    /// Excludes a suspension of this process from the timeouts of all nodes.
    pub fn extend_timeouts(&mut self, suspension: Duration) {
        for server in self.topology.servers.values_mut() {
            server.control.extend_timeout(suspension);
            server.link.extend_timeout(suspension);
        }
        self.topology.peers.values_mut().for_each(|peer| peer.link.extend_timeout(suspension));
    }

    pub fn merge_aliases(&mut self, cx: &mut Context) {
        discovery::merge_aliases(cx, &mut self.topology);
    }

    /// Makes this sentinel a new voter, after its id has changed. Its vote in the election stays cast.
    pub fn handle_id_change(&mut self, cx: &mut Context) {
        self.topology.voter.replace_acceptor_id(&mut cx.revisions, &mut cx.seed);
        self.duplicate_ids = DuplicateIdDetector::default();
        // The servers associate these links with the old id.
        self.topology.servers.values_mut().for_each(|server| server.control = ControlLink::default());
        self.invalidate();
    }

    pub fn set_options(&mut self, options: GroupOptions) {
        self.configured_options = options;
    }

    pub fn set_paused(&mut self, cx: &mut Context, is_paused: bool) {
        self.failover.set_paused(cx, &self.topology, is_paused);
    }

    pub fn request_failover(
        &mut self,
        cx: &mut Context,
        request: FailoverRequest,
    ) -> Result<(), MonitorError> {
        self.failover.handle_request(cx, &self.topology, request)
    }

    /// Handles `SENTINEL RESET`.
    pub fn reset(&mut self, cx: &mut Context) {
        let topology = &mut self.topology;
        topology.servers.retain(|address, _| *address == topology.master_address);
        topology.peers.clear();
        topology.pending_hellos.clear();
        topology.master_since = cx.now();
        cx.mark_dirty();
        topology.publish(cx, NodeEvent::Reset);
        self.discovery.suspend(cx.now());
        self.invalidate();
    }

    /// Handles `SENTINEL FORGET`.
    pub fn forget_node(&mut self, cx: &mut Context, address: &Endpoint) -> Result<(), MonitorError> {
        let topology = &mut self.topology;
        let server =
            topology.find_server(cx, address).map(|key| (NodeKind::Server, key, &topology.servers[key].link));
        let find_peer = || {
            topology.find_peer(cx, address).map(|key| (NodeKind::Sentinel, key, &topology.peers[key].link))
        };
        let (kind, address, link) = server.or_else(find_peer).ok_or(MonitorError::UnknownNode)?;
        if *address == topology.master_address {
            return Err(MonitorError::IsMaster);
        }
        if link.down_since.is_none() && !link.is_disconnected() {
            return Err(MonitorError::NodeReachable);
        }
        let address = address.clone();
        topology.publish_for_node(cx, kind, &address, NodeEvent::Forgotten);
        topology.servers.remove(&address);
        if let Some(peer) = topology.peers.remove(&address) {
            topology.voter.request_voter_removal(peer.id);
        }
        cx.mark_dirty();
        Ok(())
    }

    /// Handles `SENTINEL REMOVE`.
    pub fn stop_monitoring(self, cx: &mut Context) {
        self.topology.publish(cx, NodeEvent::MonitoringStopped);
        self.control_links.resign(cx);
        cx.histories.remove(&self.topology.name);
        cx.mark_dirty();
    }
}

fn publish_switch(cx: &mut Context, topology: &Topology, old_master: &Endpoint, is_leader: bool) {
    let group = topology.name.clone();
    let old_master = cx.dns_cache.get_announced_address(old_master);
    let new_master = cx.dns_cache.get_announced_address(&topology.master_address);
    cx.publish(Event::SwitchMaster {
        group: group.clone(),
        old_master: old_master.clone(),
        new_master: new_master.clone(),
    });
    cx.actions.push_back(Action::MasterSwitched(MasterSwitch { group, is_leader, old_master, new_master }));
    for (address, _) in topology.iter_replicas() {
        topology.publish_for_server(cx, address, NodeEvent::ReplicaAdded);
    }
}
