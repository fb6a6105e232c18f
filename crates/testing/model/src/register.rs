//! The configuration as a register: the shipped [`Proposer`] and [`Acceptor`] in every interleaving.
//!
//! A request and its response are one step, unless either is lost or delayed. Any request may be sent again.

use std::time::Duration;

use kvd_failover::{
    Acceptor, AcceptorId, ConfigurationVersion, GroupConfiguration, Member, PaxosRequest, Proposer,
    ProposerStatus,
};
use stateright::{Model, Property};

use crate::shared::Shared;
use crate::{AGREEMENT, Decisions, Report, build_addr, build_checker, build_id, build_voter};

pub const LAST_VERSION_DECIDED: &str = "the last version is decided";
pub const VALUE_ADOPTED: &str = "a proposer adopts another proposer's value";
pub const ACCEPTOR_REPLACED: &str = "a sentinel that has lost its acceptor state becomes a voter again";

#[derive(Clone, Debug)]
pub struct RegisterModel {
    pub proposer_count: usize,
    /// The first configuration has the first of these sets of sentinels as its voters. Proposer `n` proposes
    /// set `n + 1`, modulo their number, at the first change, and the next set at each further one.
    pub voter_sets: &'static [&'static [usize]],
    /// How many versions follow the first.
    pub version_count: u64,
    /// The total number of ballots.
    pub ballot_count: u8,
    /// The total numbers of delayed messages, lost acceptor states and proposer restarts.
    pub delay_count: u8,
    pub wipe_count: u8,
    pub restart_count: u8,
    pub mutation: Option<Mutation>,
}

/// An injected bug in the code around the state machines, which a check must detect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mutation {
    RespondsBeforeStoring,
    AcceptorIdIsReused,
    RunIdIsReused,
    ResponseIgnoresVersion,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    servers: Vec<Shared<Server>>,
    sentinels: Vec<Shared<Sentinel>>,
    delayed_messages: Vec<Shared<DelayedMessage>>,
    decisions: Shared<Decisions>,
    has_conflict: bool,
    ballot_count: u8,
    delay_count: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Server {
    incarnation: u8,
    /// The sequence number of the latest configuration that it knows.
    version: u64,
    proposer: Proposer,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Sentinel {
    incarnation: u8,
    version: u64,
    acceptor: Acceptor,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum DelayedMessage {
    Request { from: usize, to: usize, request: PaxosRequest },
    Response { from: usize, to: usize, response: Box<Sentinel> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Prepare(usize),
    /// A proposer sends its request to a sentinel.
    SendRequest(usize, usize, Delivery),
    DeliverDelayed(usize),
    WipeAcceptor(usize),
    Restart(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delivery {
    Delivered,
    /// This also models a crash of the sentinel after its store.
    ResponseLost,
    DeliveredWithoutStore,
    RequestDelayed,
    ResponseDelayed,
}

impl RegisterModel {
    pub fn check(self) -> Report {
        Report::from_checker(build_checker(self).spawn_dfs())
    }

    fn build_configuration(&self, state: &State, server: usize, version: u64) -> GroupConfiguration {
        let run_id = build_id("run", server, state.servers[server].incarnation);
        let set_index = if version == 0 { 0 } else { (server + version as usize) % self.voter_sets.len() };
        let get_incarnation = |index: usize| {
            if self.mutation == Some(Mutation::AcceptorIdIsReused) {
                0
            } else {
                state.sentinels[index].incarnation
            }
        };
        GroupConfiguration {
            group_id: build_id("group", 0, 0),
            version: ConfigurationVersion {
                generation: 0,
                is_active: true,
                creator_run_id: build_id("run", 0, 0),
                sequence: version,
            },
            epoch: 0,
            master: Member {
                run_id,
                dataset_id: build_id("data", server, state.servers[server].incarnation),
                addr: build_addr(server),
                node_id: None,
            },
            replicas: Vec::new(),
            voters: self.voter_sets[set_index]
                .iter()
                .map(|index| build_voter(*index, get_incarnation(*index)))
                .collect(),
            sync_timeout: Duration::ZERO,
            recovery_epoch: 0,
            slots: None,
        }
    }

    fn build_acceptor_id(&self, sentinel: usize, incarnation: u8) -> AcceptorId {
        build_id(
            "acceptor",
            sentinel,
            if self.mutation == Some(Mutation::AcceptorIdIsReused) { 0 } else { incarnation },
        )
    }

    /// The state that the sentinel would store and respond with. The configuration is always sent before a
    /// request.
    fn handle_request(&self, state: &State, index: usize, request: PaxosRequest) -> Sentinel {
        let mut sentinel = Sentinel::clone(&state.sentinels[index]);
        let version = request.base_version().sequence;
        if sentinel.version < version {
            sentinel.version = version;
            sentinel.acceptor = Acceptor::default();
        }
        if sentinel.version == version
            && state
                .get_configuration(version)
                .has_acceptor(self.build_acceptor_id(index, sentinel.incarnation))
        {
            sentinel.acceptor.handle_request(request);
        }
        sentinel
    }

    fn handle_response(&self, state: &mut State, index: usize, from: usize, response: Sentinel) {
        let mut server = Server::clone(&state.servers[index]);
        if response.version == server.version || self.mutation == Some(Mutation::ResponseIgnoresVersion) {
            server.proposer.handle_response(
                self.build_acceptor_id(from, response.incarnation),
                response.acceptor.to_response(),
            );
        } else if response.version > server.version {
            server.version = response.version;
            server.proposer = Proposer::default();
        }
        match server.proposer.advance(state.get_configuration(server.version)) {
            ProposerStatus::Prepared => {
                server.proposer.propose(self.build_configuration(state, index, server.version + 1))
            }
            ProposerStatus::Decided(configuration) => {
                let mut decisions = Decisions::clone(&state.decisions);
                state.has_conflict |= !decisions.insert_if_consistent(&configuration);
                state.decisions = decisions.into();
                server.version += 1;
                server.proposer = Proposer::default();
            }
            ProposerStatus::Idle | ProposerStatus::Waiting | ProposerStatus::Preempted => {}
        }
        if server != *state.servers[index] {
            state.servers[index] = server.into();
        }
    }

    fn send_request(
        &self,
        state: &mut State,
        from: usize,
        to: usize,
        request: PaxosRequest,
        delivery: Delivery,
    ) {
        if delivery == Delivery::RequestDelayed {
            state.delay_count += 1;
            return state.delayed_messages.push(DelayedMessage::Request { from, to, request }.into());
        }
        let response = self.handle_request(state, to, request);
        if delivery != Delivery::DeliveredWithoutStore && response != *state.sentinels[to] {
            state.sentinels[to] = response.clone().into();
        }
        match delivery {
            Delivery::ResponseDelayed => {
                state.delay_count += 1;
                state
                    .delayed_messages
                    .push(DelayedMessage::Response { from: to, to: from, response: response.into() }.into());
            }
            Delivery::Delivered | Delivery::DeliveredWithoutStore => {
                self.handle_response(state, from, to, response)
            }
            Delivery::ResponseLost | Delivery::RequestDelayed => {}
        }
    }
}

impl State {
    fn get_configuration(&self, version: u64) -> &GroupConfiguration {
        &self.decisions.0[version as usize]
    }
}

impl Model for RegisterModel {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        let sentinel_count =
            self.voter_sets.iter().copied().flatten().max().map_or(0, |max_index| max_index + 1);
        let server = Server { incarnation: 0, version: 0, proposer: Proposer::default() };
        let mut state = State {
            servers: vec![server.into(); self.proposer_count],
            sentinels: vec![Sentinel::default().into(); sentinel_count],
            delayed_messages: Vec::new(),
            decisions: Decisions::default().into(),
            has_conflict: false,
            ballot_count: 0,
            delay_count: 0,
        };
        state.decisions = Decisions(vec![self.build_configuration(&state, 0, 0)]).into();
        vec![state]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        let mut deliveries = vec![Delivery::Delivered, Delivery::ResponseLost];
        // A correct sentinel that crashes before its store is equivalent to one that got no request.
        deliveries.extend(
            (self.mutation == Some(Mutation::RespondsBeforeStoring))
                .then_some(Delivery::DeliveredWithoutStore),
        );
        if state.delay_count < self.delay_count {
            deliveries.extend([Delivery::RequestDelayed, Delivery::ResponseDelayed]);
        }
        for (index, server) in state.servers.iter().enumerate() {
            let is_idle = server.proposer.request().is_none();
            if is_idle && state.ballot_count < self.ballot_count && server.version < self.version_count {
                steps.push(Step::Prepare(index));
            }
            if !is_idle {
                let voters =
                    state.get_configuration(server.version).voters.iter().map(|voter| voter.addr.port.into());
                steps.extend(voters.flat_map(|to| {
                    deliveries.iter().map(move |delivery| Step::SendRequest(index, to, *delivery))
                }));
            }
        }
        steps.extend((0..state.delayed_messages.len()).map(Step::DeliverDelayed));
        if state.sentinels.iter().map(|sentinel| sentinel.incarnation).sum::<u8>() < self.wipe_count {
            steps.extend((0..state.sentinels.len()).map(Step::WipeAcceptor));
        }
        if state.servers.iter().map(|server| server.incarnation).sum::<u8>() < self.restart_count {
            steps.extend((0..state.servers.len()).map(Step::Restart));
        }
    }

    fn next_state(&self, previous: &State, step: Step) -> Option<State> {
        let mut state = previous.clone();
        match step {
            Step::Prepare(index) => {
                state.ballot_count += 1;
                let mut server = Server::clone(&state.servers[index]);
                let incarnation =
                    if self.mutation == Some(Mutation::RunIdIsReused) { 0 } else { server.incarnation };
                server
                    .proposer
                    .prepare(previous.get_configuration(server.version), build_id("run", index, incarnation));
                state.servers[index] = server.into();
            }
            Step::SendRequest(from, to, delivery) => self.send_request(
                &mut state,
                from,
                to,
                previous.servers[from].proposer.request()?.clone(),
                delivery,
            ),
            Step::DeliverDelayed(index) => match DelayedMessage::clone(&state.delayed_messages.remove(index))
            {
                DelayedMessage::Request { from, to, request } => {
                    self.send_request(&mut state, from, to, request, Delivery::Delivered)
                }
                DelayedMessage::Response { from, to, response } => {
                    self.handle_response(&mut state, to, from, *response)
                }
            },
            Step::WipeAcceptor(index) => {
                state.sentinels[index] =
                    Sentinel { incarnation: previous.sentinels[index].incarnation + 1, ..Sentinel::default() }
                        .into()
            }
            // It may not have stored the last configuration that it learned.
            Step::Restart(index) => {
                let incarnation = previous.servers[index].incarnation + 1;
                let version = previous.servers[index].version.saturating_sub(1);
                state.servers[index] = Server { incarnation, version, proposer: Proposer::default() }.into();
            }
        }
        (state != *previous).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(AGREEMENT, |_, state: &State| !state.has_conflict),
            Property::sometimes(LAST_VERSION_DECIDED, |model: &Self, state: &State| {
                state.decisions.0.len() as u64 > model.version_count
            }),
            Property::sometimes(VALUE_ADOPTED, |_, state: &State| {
                let mut requests = state.servers.iter().filter_map(|server| server.proposer.request());
                requests.any(|request| {
                    matches!(request, PaxosRequest::Accept { ballot, value, .. } if value.master.run_id != ballot.run_id)
                })
            }),
            Property::sometimes(ACCEPTOR_REPLACED, |_, state: &State| {
                let mut voters = state.decisions.0.iter().flat_map(|configuration| &configuration.voters);
                voters.any(|voter| voter.acceptor_id.as_str().ends_with('b'))
            }),
        ]
    }
}
