//! A minimal owner of a `Voter`: its links and its disk, with no failure detection.

use kvd_failover::coordinator::ServerView;
use kvd_failover::voter::{Voter, VoterLink, VoterState};
use kvd_failover::{
    Endpoint, MembershipStatus, Message, NodeStatus, RevisionTracker, SentinelId, SentinelView, Time,
    VoterInfo,
};

use crate::{NODE_COUNT, build_server_address};

pub struct VoterHost {
    pub voter: Voter,
    id: SentinelId,
    address: Endpoint,
    revisions: RevisionTracker,
    seed: u64,
    servers: Vec<ServerLink>,
}

struct ServerLink {
    address: Endpoint,
    voter_link: VoterLink,
    /// `None` once the link has closed.
    status: Option<Box<NodeStatus>>,
    last_probe_id: u64,
}

impl VoterHost {
    pub fn start(index: usize) -> Self {
        let mut seed = 100 + index as u64;
        let mut revisions = RevisionTracker::default();
        let create_link = |server_index| ServerLink {
            address: build_server_address(server_index),
            voter_link: VoterLink::default(),
            status: None,
            last_probe_id: 0,
        };
        VoterHost {
            voter: Voter::restore(Time::ZERO, VoterState::default(), &mut revisions, &mut seed),
            id: SentinelId::generate(&mut seed),
            address: Endpoint::new("10.0.0.2", 1 + index as u16),
            revisions,
            seed,
            servers: (0..NODE_COUNT).map(create_link).collect(),
        }
    }

    pub fn handle_message(&mut self, now: Time, server_index: usize, message: Message) {
        let VoterHost { voter, revisions, seed, .. } = self;
        let server = &mut self.servers[server_index];
        match (message, &server.status) {
            (Message::Configuration(configuration), _)
                if voter.is_newer_configuration(&configuration, true) =>
            {
                voter.apply_configuration(*configuration, revisions, seed);
            }
            (Message::PaxosRequest(request), Some(status)) => {
                voter.handle_paxos_request(&mut server.voter_link, status, *request, revisions);
            }
            (Message::Status(status), _) => {
                voter.handle_status(now, &status, revisions);
                if server_index == 0 && voter.configuration().is_none() && status.group_id.is_none() {
                    voter.acknowledge_bootstrap(status.bootstrap_request.as_deref().cloned(), revisions);
                }
                server.status = Some(status);
            }
            _ => {}
        }
    }

    pub fn handle_link_closed(&mut self, server_index: usize) {
        self.servers[server_index].status = None;
    }

    /// Completes any pending write of the state, and returns a probe and the voter's messages for one server.
    pub fn collect_messages(&mut self, server_index: usize) -> Vec<Message> {
        if let Some(revision) = self.revisions.start_write() {
            self.revisions.finish_write(revision);
        }
        let server = &mut self.servers[server_index];
        let view = SentinelView {
            voter: VoterInfo {
                acceptor_id: self.voter.state().acceptor_id.expect("a restored voter has an acceptor id"),
                sentinel_id: self.id,
                addr: self.address.clone(),
            },
            server_addr: server.address.clone(),
            membership: match self.voter.configuration() {
                Some(_) => MembershipStatus::InGroup,
                None if server_index == 0 => MembershipStatus::BootstrapMaster,
                None => MembershipStatus::Unprotected,
            },
            quorum: NODE_COUNT,
            config_epoch: 0,
            other_sentinels: Vec::new(),
            removed_acceptor_ids: Vec::new(),
            commit_point: None,
            undecided_base_version: None,
            connectivity_query: None,
            reachable_replicas: None,
            down_term: None,
        };
        let mut messages =
            server.voter_link.collect_messages(&self.voter, server.status.as_deref(), view, &self.revisions);
        server.last_probe_id += 1;
        messages.push(Message::Probe(server.last_probe_id));
        messages
    }

    /// A server counts as down if its link has closed.
    pub fn build_server_views(&self) -> Vec<ServerView<'_>> {
        let views = self.servers.iter().enumerate().map(|(index, server)| ServerView {
            address: &server.address,
            link: server.status.is_some().then_some(index as u64),
            link_opened_at: Time::ZERO,
            status: server.status.as_deref(),
            is_status_current: server
                .status
                .as_ref()
                .is_some_and(|status| status.probe_id == server.last_probe_id),
            is_down: server.status.is_none(),
            is_excluded: false,
        });
        views.collect()
    }
}
