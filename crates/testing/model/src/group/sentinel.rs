//! A sentinel as a voter: the shipped [`Acceptor`], and the messages to each server. It detects no failures.

use kvd_failover::{
    Acceptor, BootstrapRequest, ConfigurationVersion, ConnectivityQuery, ConnectivityReport,
    GroupConfiguration, GroupId, MembershipStatus, Message, ReachableReplica, RunId, SentinelView, Time,
    VoterInfo,
};

use super::network::{Actor, Channel, ChannelKind, ConnectionId, Job, Network, Packet};
use crate::{build_addr, build_voter};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sentinel {
    index: usize,
    incarnation: u8,
    pub voter: VoterInfo,
    /// All sentinels must acknowledge a bootstrap.
    quorum: usize,
    pub configuration: Option<GroupConfiguration>,
    acceptor: Acceptor,
    pub bootstrap_request: Option<BootstrapRequest>,
    /// Sent in every view.
    reachable_replicas: Option<Vec<ReachableReplica>>,
    /// By server.
    links: Vec<Option<Link>>,
}

/// A link, and the state that has been sent on it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Link {
    connection: ConnectionId,
    version: Option<ConfigurationVersion>,
    membership: Option<MembershipStatus>,
    acknowledged_attempt_id: Option<GroupId>,
}

impl Sentinel {
    pub fn new(index: usize, incarnation: u8, quorum: usize, server_count: usize) -> Self {
        let acceptor = Acceptor::default();
        let links = vec![None; server_count];
        Sentinel {
            index,
            incarnation,
            voter: build_voter(index, incarnation),
            quorum,
            configuration: None,
            acceptor,
            bootstrap_request: None,
            reachable_replicas: None,
            links,
        }
    }

    /// Restarts it at once, without its state file.
    pub fn wipe_state(&mut self, network: &mut Network) {
        for (server, link) in self.links.iter().enumerate() {
            link.iter()
                .for_each(|link| network.send(self.get_channel(server), link.connection, Packet::Close));
        }
        *self = Sentinel::new(self.index, self.incarnation + 1, self.quorum, self.links.len());
    }

    pub fn abort_bootstrap(&mut self, network: &mut Network) {
        self.configuration =
            self.bootstrap_request.take().map(|bootstrap_request| bootstrap_request.abort_configuration);
        (0..self.links.len()).for_each(|server| self.send_updates(network, server));
    }

    /// Reports that the replicas of `configuration` reach each other and one more replica. The reports never
    /// expire.
    pub fn report_connected_replicas(&mut self, network: &mut Network, configuration: &GroupConfiguration) {
        let run_ids =
            configuration.replicas.iter().map(|member| member.run_id).chain(RunId::parse("nonmember"));
        let report = ConnectivityReport {
            query: ConnectivityQuery { term: configuration.term(), sent_at: Time::MAX },
            peers: run_ids.clone().map(|run_id| (run_id, Time::MAX)).collect(),
            is_promotable: true,
        };
        self.reachable_replicas =
            Some(run_ids.map(|run_id| ReachableReplica { run_id, report: Some(report.clone()) }).collect());
        self.links.iter_mut().flatten().for_each(|link| link.membership = None);
        (0..self.links.len()).for_each(|server| self.send_updates(network, server));
    }

    pub fn run_job(&mut self, network: &mut Network, channel: Channel, job: Job) {
        match (channel.from, job) {
            (Actor::Server(server), Job::Packet(connection, packet)) => {
                if self.links[server].as_ref().is_some_and(|link| link.connection == connection) {
                    self.receive(network, server, packet);
                }
            }
            _ => {
                for server in 0..self.links.len() {
                    if self.links[server].is_none() {
                        let connection = network.open(self.get_channel(server), Packet::Open);
                        self.links[server] = Some(Link {
                            connection,
                            version: None,
                            membership: None,
                            acknowledged_attempt_id: None,
                        });
                    }
                }
            }
        }
        (0..self.links.len()).for_each(|server| self.send_updates(network, server));
    }

    pub fn has_missing_link(&self) -> bool {
        self.links.contains(&None)
    }

    /// Keeps servers from closing its links as idle.
    pub fn send_probes(&self, network: &mut Network) {
        (0..self.links.len()).for_each(|server| self.send_message(network, server, Message::Probe(0)));
    }

    fn receive(&mut self, network: &mut Network, server: usize, packet: Packet) {
        match packet {
            Packet::Message(Message::Configuration(configuration))
                if self.configuration.as_ref().is_none_or(|existing| configuration.supersedes(existing)) =>
            {
                self.configuration = Some(*configuration);
                self.acceptor = Acceptor::default();
                self.bootstrap_request = None;
            }
            Packet::Message(Message::PaxosRequest(request)) => {
                let base_version = request.base_version();
                if self.configuration.as_ref().is_some_and(|configuration| {
                    configuration.version == base_version
                        && configuration.has_acceptor(self.voter.acceptor_id)
                }) {
                    self.acceptor.handle_request(*request);
                    self.send_message(
                        network,
                        server,
                        Message::PaxosResponse(base_version, self.acceptor.to_response().into()),
                    );
                }
            }
            Packet::Message(Message::Status(status))
                if self.get_membership(server) == MembershipStatus::BootstrapMaster =>
            {
                self.bootstrap_request = status.bootstrap_request.map(|request| *request)
            }
            Packet::Close => self.links[server] = None,
            _ => {}
        }
    }

    fn get_membership(&self, server: usize) -> MembershipStatus {
        match &self.configuration {
            Some(configuration) if configuration.is_enabled() => MembershipStatus::InGroup,
            Some(disabled) if disabled.master.addr == build_addr(server) => MembershipStatus::BootstrapMaster,
            None if server == 0 && self.incarnation == 0 => MembershipStatus::BootstrapMaster,
            _ => MembershipStatus::Unprotected,
        }
    }

    fn send_updates(&mut self, network: &mut Network, server: usize) {
        let membership = self.get_membership(server);
        let version = self.configuration.as_ref().map(|configuration| configuration.version);
        let Some(link) = &mut self.links[server] else { return };
        let acknowledged_attempt_id =
            self.bootstrap_request.as_ref().map(|bootstrap_request| bootstrap_request.attempt_id);
        let updated_link = Link {
            connection: link.connection,
            version,
            membership: Some(membership),
            acknowledged_attempt_id,
        };
        let previous_link = std::mem::replace(link, updated_link);
        if let Some(configuration) = self.configuration.as_ref().filter(|_| previous_link.version != version)
        {
            self.send_message(network, server, Message::Configuration(configuration.clone().into()));
        }
        if previous_link.membership != Some(membership) {
            let view = SentinelView {
                voter: self.voter.clone(),
                server_addr: build_addr(server),
                membership,
                quorum: self.quorum,
                config_epoch: 0,
                other_sentinels: Vec::new(),
                removed_acceptor_ids: Vec::new(),
                commit_point: None,
                undecided_base_version: None,
                connectivity_query: (self.reachable_replicas.iter().flatten())
                    .find_map(|replica| Some(replica.report.as_ref()?.query)),
                reachable_replicas: self.reachable_replicas.clone(),
                down_term: None,
            };
            self.send_message(network, server, Message::SentinelView(view.into()));
        }
        if let Some(acknowledged_attempt_id) = acknowledged_attempt_id
            .filter(|_| previous_link.acknowledged_attempt_id != acknowledged_attempt_id)
        {
            self.send_message(network, server, Message::BootstrapAck(acknowledged_attempt_id));
        }
        if let Some(version) =
            version.filter(|version| previous_link.version != Some(*version) && !version.is_active)
        {
            self.send_message(
                network,
                server,
                Message::PaxosResponse(version, self.acceptor.to_response().into()),
            );
        }
    }

    fn send_message(&self, network: &mut Network, server: usize, message: Message) {
        if let Some(link) = &self.links[server] {
            network.send(self.get_channel(server), link.connection, Packet::Message(message));
        }
    }

    fn get_channel(&self, server: usize) -> Channel {
        Channel { kind: ChannelKind::Control, from: Actor::Sentinel(self.index), to: Actor::Server(server) }
    }
}
