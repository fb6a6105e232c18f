//! A protected group that has nodes, voters and a coordinator, but no `Monitor`.
//!
//! The test supplies what a failure detector would: the verdict that the master is down. Messages, replication
//! and disks have no delay, and the data is only an offset.

mod server;
mod voter_host;

use std::collections::VecDeque;
use std::time::Duration;

use kvd_failover::coordinator::{Coordinator, CoordinatorAction, GroupView, MasterView};
use kvd_failover::node::{Action, Input, LinkInitiator};
use kvd_failover::{
    AbortReason, Clock, DnsCache, Endpoint, FailoverRequest, GroupConfiguration, LinkId, Message, Obstacle,
    Rejection, Time,
};

use self::server::Server;
use self::voter_host::VoterHost;

const NODE_COUNT: usize = 3;
const TICK_PERIOD: Duration = Duration::from_millis(10);
const MAX_TICK_COUNT: usize = 1000;

/// One end of a control link.
#[derive(Clone, Copy, PartialEq)]
enum LinkEnd {
    /// The index of a server, and its id for the link.
    Server(usize, LinkId),
    /// The index of a voter, and the index of the server at the other end.
    Voter(usize, usize),
}

struct Group {
    now: Time,
    servers: Vec<Server>,
    voters: Vec<VoterHost>,
    links: Vec<[LinkEnd; 2]>,
    /// Each message with the end from which it was sent.
    messages: VecDeque<(LinkEnd, Message)>,
}

fn build_server_address(index: usize) -> Endpoint {
    Endpoint::new("10.0.0.1", 1 + index as u16)
}

fn get_server_index(address: &Endpoint) -> usize {
    usize::from(address.port) - 1
}

impl Group {
    /// Starts a master with two replicas, and waits until all are members and the configuration is active.
    fn bootstrap() -> Self {
        let mut group = Group {
            now: Time::ZERO,
            servers: (0..NODE_COUNT).map(Server::start).collect(),
            voters: (0..NODE_COUNT).map(VoterHost::start).collect(),
            links: Vec::new(),
            messages: VecDeque::new(),
        };
        for (server_index, server) in group.servers.iter_mut().enumerate() {
            for voter_index in 0..NODE_COUNT {
                let link_id = server.node.accept_link(group.now, LinkInitiator::Sentinel);
                group.links.push([
                    LinkEnd::Server(server_index, link_id),
                    LinkEnd::Voter(voter_index, server_index),
                ]);
            }
        }
        group.run_until("every server is a member", |group| {
            let configuration = group.voters[0].voter.configuration();
            configuration.is_some_and(|configuration| {
                configuration.version.is_active && configuration.members().count() == NODE_COUNT
            })
        });
        group
    }

    fn configuration(&self) -> &GroupConfiguration {
        self.voters[0].voter.configuration().expect("the group is protected")
    }

    fn run_until(&mut self, description: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        for _ in 0..MAX_TICK_COUNT {
            self.run_tick();
            if condition(self) {
                return;
            }
        }
        panic!("timed out waiting until {description}");
    }

    fn run_tick(&mut self) {
        self.now = self.now + TICK_PERIOD;
        for index in 0..NODE_COUNT {
            server::replicate(&mut self.servers, index, self.now);
            self.handle_server_input(index, Input::ServerChanged);
        }
        for (voter_index, voter) in self.voters.iter_mut().enumerate() {
            for server_index in 0..NODE_COUNT {
                let sender = LinkEnd::Voter(voter_index, server_index);
                self.messages.extend(
                    voter.collect_messages(server_index).into_iter().map(|message| (sender, message)),
                );
            }
        }
        while let Some((sender, message)) = self.messages.pop_front() {
            match self.find_other_end(sender) {
                Some(LinkEnd::Server(index, link_id)) => {
                    self.handle_server_input(index, Input::Received(link_id, message))
                }
                Some(LinkEnd::Voter(index, server_index)) => {
                    self.voters[index].handle_message(self.now, server_index, message)
                }
                None => {}
            }
        }
    }

    fn handle_server_input(&mut self, index: usize, input: Input) {
        if !self.servers[index].is_running {
            return;
        }
        self.servers[index].handle(self.now, input);
        while let Some(action) = self.servers[index].node.poll_action() {
            let input = match action {
                Action::Connect(link_id, address) => self.connect(index, link_id, get_server_index(&address)),
                Action::Store(_) => Input::Stored,
                Action::SyncEveryWrite(true) => Input::AofSynced,
                Action::SetRole(role) => {
                    self.servers[index].apply_role(role);
                    Input::RoleApplied
                }
                Action::Send(link_id, message) => {
                    self.messages.push_back((LinkEnd::Server(index, link_id), message));
                    continue;
                }
                Action::Close(link_id) => {
                    self.close_link(LinkEnd::Server(index, link_id));
                    continue;
                }
                _ => continue,
            };
            self.servers[index].handle(self.now, input);
        }
    }

    fn connect(&mut self, index: usize, link_id: LinkId, target_index: usize) -> Input {
        let target = &mut self.servers[target_index];
        if !target.is_running {
            return Input::Closed(link_id);
        }
        let target_link_id = target.node.accept_link(self.now, LinkInitiator::Replica);
        self.links.push([LinkEnd::Server(index, link_id), LinkEnd::Server(target_index, target_link_id)]);
        Input::Opened(link_id, build_server_address(index))
    }

    fn find_other_end(&self, end: LinkEnd) -> Option<LinkEnd> {
        self.links.iter().find(|link| link.contains(&end))?.iter().copied().find(|other| *other != end)
    }

    fn close_link(&mut self, end: LinkEnd) {
        let other_end = self.find_other_end(end);
        self.links.retain(|link| !link.contains(&end));
        match other_end {
            Some(LinkEnd::Server(index, link_id)) => self.handle_server_input(index, Input::Closed(link_id)),
            Some(LinkEnd::Voter(index, server_index)) => self.voters[index].handle_link_closed(server_index),
            None => {}
        }
    }

    fn close_links(&mut self, predicate: impl Fn(&LinkEnd) -> bool) {
        for end in Vec::from_iter(self.links.iter().flatten().copied().filter(predicate)) {
            self.close_link(end);
        }
    }

    /// Writes on the server at `index`, and waits until the write may be acknowledged.
    fn commit_write(&mut self, index: usize) {
        self.servers[index].offset += 1;
        self.run_until("the write is committed", |group| group.servers[index].is_committed(group.now));
    }

    fn crash_server(&mut self, index: usize) {
        self.servers[index].is_running = false;
        self.close_links(|end| matches!(end, LinkEnd::Server(server_index, _) if *server_index == index));
    }

    /// Runs a coordinator beside the first voter, with the verdict that the master is down. Returns the index
    /// of the new master.
    fn fail_over(&mut self) -> Result<usize, AbortReason> {
        let old_configuration = self.configuration().clone();
        let down_since = self.now;
        let mut coordinator = Coordinator::default();
        coordinator.start(self.now, old_configuration.epoch + 1, None);
        let mut abort_reason = None;
        self.run_until("the failover ends", |group| {
            if group.configuration().term() != old_configuration.term() {
                return true;
            }
            for action in group.advance_coordinator(&mut coordinator, group.configuration(), down_since) {
                match action {
                    CoordinatorAction::Selected(_, data_loss) => assert_eq!(data_loss, None),
                    CoordinatorAction::Send(address, _, message) => {
                        group.messages.push_back((LinkEnd::Voter(0, get_server_index(&address)), *message));
                    }
                    CoordinatorAction::Aborted(reason) => abort_reason = Some(reason),
                }
            }
            abort_reason.is_some()
        });
        abort_reason.map_or(Ok(get_server_index(&self.configuration().master.addr)), Err)
    }

    fn advance_coordinator(
        &self,
        coordinator: &mut Coordinator,
        configuration: &GroupConfiguration,
        down_since: Time,
    ) -> Vec<CoordinatorAction> {
        let view = GroupView {
            name: "g",
            voter: &self.voters[0].voter,
            configuration,
            master: MasterView {
                address: &configuration.master.addr,
                down_since: Some(down_since),
                unanswered_since: Some(down_since),
                has_failed: true,
                replication_id: None,
            },
            servers: self.voters[0].build_server_views(),
            dns_cache: &DnsCache::default(),
            down_after: Duration::from_secs(1),
            failover_timeout: Duration::from_secs(10),
        };
        coordinator.advance(&mut Clock::new(self.now), &view, Coordinator::INITIAL_PROMOTION_TIMEOUT)
    }
}

#[test]
fn coordinator_promotes_the_preferred_member_with_every_committed_write() {
    let mut group = Group::bootstrap();
    group.servers[2].priority = 1;
    group.commit_write(0);
    let old_epoch = group.configuration().epoch;
    group.crash_server(0);

    assert_eq!(group.fail_over(), Ok(2));
    assert!(group.configuration().epoch > old_epoch);
    assert_eq!(group.servers[2].offset, 1);
    group.commit_write(2);
    assert_eq!(group.servers[1].offset, 2);
    for host in &group.voters {
        assert_eq!(host.voter.configuration(), group.servers[2].node.configuration());
    }
}

#[test]
fn coordinator_promotes_no_server_without_a_majority_of_the_voters() {
    let mut group = Group::bootstrap();
    group.commit_write(0);
    group.crash_server(0);
    group.close_links(|end| matches!(end, LinkEnd::Voter(1.., _)));

    let result = group.fail_over();
    assert!(
        matches!(
            result,
            Err(AbortReason::Blocked(Obstacle::TooFewVoters { voter_count: 1, majority_size: 2, .. }))
        ),
        "{result:?}"
    );
}

#[test]
fn operator_request_is_repeated_on_the_configuration_that_caused_its_rejection() {
    let mut group = Group::bootstrap();
    let old_configuration = group.configuration().clone();
    group.crash_server(1);
    group.run_until("the crashed replica is removed", |group| group.configuration().members().count() == 2);
    group.crash_server(0);
    group.run_tick();
    let target = build_server_address(2);
    let request_promotion = |coordinator: &mut Coordinator, configuration| {
        let actions = group.advance_coordinator(coordinator, configuration, group.now);
        actions.into_iter().find_map(|action| match action {
            CoordinatorAction::Send(_, _, message) => match *message {
                Message::Promote(request) => Some(request.base_version),
                message => panic!("unexpected {message:?}"),
            },
            CoordinatorAction::Selected(..) => None,
            CoordinatorAction::Aborted(reason) => panic!("aborted: {reason}"),
        })
    };
    let mut coordinator = Coordinator::default();
    let request = FailoverRequest { is_forced: true, target: Some(target.clone()) };
    coordinator.start(group.now, old_configuration.epoch + 1, Some(request));

    assert_eq!(request_promotion(&mut coordinator, &old_configuration), Some(old_configuration.version));
    // A control link carries only the text of a rejection.
    let rejection = Rejection::from(Rejection::MembersChanged.to_string());
    let handle_rejection = |coordinator: &mut Coordinator| {
        coordinator.handle_rejection(group.now, Some(group.configuration()), &target, rejection.clone())
    };
    assert_eq!(handle_rejection(&mut coordinator), None);
    let new_version = group.configuration().version;
    assert_eq!(request_promotion(&mut coordinator, group.configuration()), Some(new_version));
    assert_eq!(handle_rejection(&mut coordinator), Some(AbortReason::Rejected(rejection.clone())));
}

#[test]
fn switchover_to_another_replica_is_rejected_while_one_is_in_progress() {
    let mut group = Group::bootstrap();
    group.commit_write(0);
    let mut start_switchover =
        |index| group.servers[0].node.start_switchover(Some(&build_server_address(index)), None);
    assert_eq!([1, 1, 2].map(&mut start_switchover), [Ok(()), Ok(()), Err(Rejection::OtherSwitchover)]);
}
