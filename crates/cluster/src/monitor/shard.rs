//! Monitors one shard: a voter, and a link to each of the shard's servers.

use std::collections::BTreeMap;
use std::time::Duration;

use kvd_failover::voter::{Voter, VoterState};
use kvd_failover::{
    GroupConfiguration, LinkId, MembershipStatus, Message, NodeStatus, Obstacle, SentinelView, Time,
    VoterInfo,
};

use super::failover::Failover;
use super::link::ServerLink;
use crate::context::Context;
use crate::{Action, NodeId, ShardId};

#[derive(Debug)]
pub(super) struct ShardMonitor {
    pub shard_id: ShardId,
    pub voter: Voter,
    pub servers: BTreeMap<NodeId, ServerLink>,
    pub failover: Failover,
    pub master_down_since: Option<Time>,
    /// When this monitor learned of the current term.
    term_started_at: Time,
    /// Since when the shard has not needed it.
    pub unused_since: Option<Time>,
    /// When its rules must run again. An input that concerns it sets this to zero.
    pub deadline: Time,
}

impl ShardMonitor {
    pub fn start(cx: &mut Context, shard_id: ShardId, state: VoterState) -> Self {
        ShardMonitor {
            shard_id,
            voter: Voter::restore(cx.now(), state, &mut cx.state_revisions, &mut cx.seed),
            servers: BTreeMap::new(),
            failover: Failover::default(),
            master_down_since: None,
            term_started_at: cx.now(),
            unused_since: None,
            deadline: Time::ZERO,
        }
    }

    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.failover.obstacle()
    }

    pub fn master_id(&self) -> Option<NodeId> {
        self.voter.configuration()?.master.node_id
    }

    pub fn find_link_owner(&self, link_id: LinkId) -> Option<NodeId> {
        self.servers.iter().find(|(_, server)| server.id() == Some(link_id)).map(|(id, _)| *id)
    }

    pub fn iter_statuses(&self) -> impl Iterator<Item = &NodeStatus> {
        self.servers.values().filter_map(|server| server.status.as_deref())
    }

    /// Takes the shard's servers and configuration from the topology.
    pub fn update_from_topology(&mut self, cx: &mut Context) {
        self.deadline = Time::ZERO;
        let nodes = Vec::from_iter(cx.topology.iter_shard_nodes(self.shard_id).cloned());
        for (_, mut server) in self.servers.extract_if(.., |id, _| nodes.iter().all(|node| node.id != *id)) {
            server.close(cx);
        }
        for node in nodes {
            self.servers
                .entry(node.id)
                .or_insert_with(|| ServerLink::new(cx.now()))
                .update_address(cx, &node);
        }
        if let Some(configuration) = cx.topology.get_configuration(self.shard_id).cloned() {
            self.learn_configuration(cx, &configuration);
        }
        if let Some(configuration) =
            self.voter.configuration().filter(|known| cx.topology.is_newer_configuration(known))
        {
            cx.topology.merge_configuration(configuration.clone().into(), None);
        }
    }

    fn learn_configuration(&mut self, cx: &mut Context, configuration: &GroupConfiguration) {
        if configuration.group_id != self.shard_id
            || !configuration.is_enabled()
            || !self.voter.is_newer_configuration(configuration, true)
        {
            return;
        }
        let is_new_term = self.voter.configuration().is_none_or(|known| known.term() != configuration.term());
        self.voter.apply_configuration(configuration.clone(), &mut cx.state_revisions, &mut cx.seed);
        if cx.topology.is_newer_configuration(configuration) {
            cx.topology.merge_configuration(configuration.clone().into(), None);
        }
        if is_new_term {
            self.term_started_at = cx.now();
            self.master_down_since = None;
            self.failover.reset();
            if let Some(master) = configuration.master.node_id.and_then(|id| self.servers.get_mut(&id)) {
                master.handle_promotion(cx.now());
            }
        }
    }

    pub fn handle_message(&mut self, cx: &mut Context, node_id: NodeId, message: Message) {
        let Some(server) = self.servers.get_mut(&node_id) else { return };
        match (message, &server.status) {
            (Message::Configuration(configuration), _) => self.learn_configuration(cx, &configuration),
            (Message::PaxosRequest(request), Some(status)) => {
                self.voter.handle_paxos_request(
                    &mut server.voter_link,
                    status,
                    *request,
                    &mut cx.state_revisions,
                );
            }
            (Message::Status(status), _) => {
                self.voter.handle_status(cx.now(), &status, &mut cx.state_revisions);
                server.handle_status(cx.now(), status);
            }
            (Message::Rejected(rejection), _) => {
                self.failover.handle_rejection(cx, &self.voter, &server.address, rejection)
            }
            _ => {}
        }
    }

    /// `is_reliable` is false after a stall of this process: the master may have closed the link as idle, and
    /// kept committing.
    pub fn handle_closed(&mut self, now: Time, node_id: NodeId, is_reliable: bool) {
        let is_master = self.master_id() == Some(node_id);
        let has_master_failed = self.has_master_failed();
        let Some(server) = self.servers.get_mut(&node_id) else { return };
        if let Some(status) = server.status.as_ref().filter(|_| is_master && is_reliable) {
            self.voter.handle_master_link_closed(status);
        }
        server.handle_closed(now);
        server.is_refused |= is_master && has_master_failed;
    }

    pub fn extend_timeouts(&mut self, stall: Duration) {
        self.servers.values_mut().for_each(|server| server.extend_timeouts(stall));
    }

    pub fn close_links(&mut self, cx: &mut Context) {
        self.servers.values_mut().for_each(|server| server.close(cx));
    }

    /// Whether the process in the configuration has certainly exited or stopped serving.
    pub fn has_master_failed(&self) -> bool {
        let Some(configuration) = self.voter.configuration() else { return false };
        let Some(master) = self.master_id().and_then(|id| self.servers.get(&id)) else { return false };
        master.is_refused
            || master.status.as_ref().is_some_and(|status| {
                status.run_id != configuration.master.run_id
                    || status.has_failed
                    || !self.voter.is_enrolled(status)
            })
    }

    pub fn advance(&mut self, cx: &mut Context) {
        // A master may make a voter of any monitor that connects. A shard without nodes has ended, or is unknown.
        if !self.voter.is_acceptor_id_stored(&cx.state_revisions) || self.servers.is_empty() {
            return;
        }
        let master_id = self.master_id();
        for (id, server) in &mut self.servers {
            if let Some(node) = cx.topology.get_record(*id).cloned() {
                server.advance(cx, &node, master_id == Some(*id));
            }
        }
        let is_master_down = master_id.is_some_and(|id| match self.servers.get(&id) {
            Some(master) => master.is_down || self.has_master_failed(),
            // It has left the shard, or its record has yet to arrive.
            None => {
                cx.topology.get_record(id).is_some_and(|node| node.version.is_removed)
                    || cx.clock.poll_deadline(self.term_started_at + cx.settings.node_timeout)
            }
        });
        self.master_down_since = is_master_down.then(|| self.master_down_since.unwrap_or(cx.now()));
        self.send_voter_messages(cx);
        self.advance_failover(cx);
    }

    fn send_voter_messages(&mut self, cx: &mut Context) {
        for id in Vec::from_iter(self.servers.keys().copied()) {
            let Some(link_id) = self.servers[&id].open_id() else { continue };
            let (Some(view), Some(server)) = (self.build_view(cx, id), self.servers.get_mut(&id)) else {
                continue;
            };
            let messages = server.voter_link.collect_messages(
                &self.voter,
                server.status.as_deref(),
                view,
                &cx.state_revisions,
            );
            cx.actions.extend(messages.into_iter().map(|message| Action::SendControl(link_id, message)));
        }
    }

    fn build_view(&self, cx: &Context, id: NodeId) -> Option<SentinelView> {
        let server = &self.servers[&id];
        let status = server.status.as_deref();
        let configuration = self.voter.configuration();
        let master_status = self.master_id().and_then(|id| self.servers.get(&id)?.status.as_deref());
        Some(SentinelView {
            voter: VoterInfo {
                acceptor_id: self.voter.state().acceptor_id?,
                sentinel_id: cx.node_id.into(),
                addr: cx.own_record().address.to_client_endpoint(),
            },
            server_addr: server.address.clone(),
            membership: match status {
                Some(status) if status.group_id == Some(self.shard_id) => MembershipStatus::InGroup,
                _ => MembershipStatus::Unknown,
            },
            quorum: configuration.map_or(1, GroupConfiguration::majority_size),
            config_epoch: 0,
            other_sentinels: Vec::new(),
            removed_acceptor_ids: Vec::new(),
            commit_point: status.and_then(|status| self.voter.get_commit_point_for(status)),
            undecided_base_version: (status.filter(|_| self.obstacle().is_some()))
                .and_then(|status| self.voter.find_undecided_base_version(status)),
            connectivity_query: master_status.and_then(|status| status.connectivity_query),
            reachable_replicas: (self.master_id() == Some(id))
                .then(|| self.voter.list_reachable_replicas(self.iter_statuses())),
            down_term: self.master_down_since.and(configuration).map(GroupConfiguration::term),
        })
    }
}
