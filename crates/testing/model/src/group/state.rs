//! The state of the model: its scheduler, fault injection, and the invariant checks after every step.

use std::time::Duration;

use kvd_failover::node::{ClientAccess, CommitWatermark, Input, Shutdown};
use kvd_failover::{GroupConfiguration, Message, PromoteRequest, PromotionMode, Term, Time};

use super::history::*;
use super::network::{Actor, Channel, ChannelKind, DeliveryFault, Job, Network};
use super::sentinel::Sentinel;
use super::server::{Context, Process, Server, Shell};
use super::{CrashKind, Fault, Mutation};

const TICK: Duration = Duration::from_millis(100);
const SYNC_TIMEOUT: Duration = Duration::from_millis(200);
/// It outlasts one tick.
const READ_LEASE: Duration = Duration::from_millis(120);
const PROBE_TICKS: u32 = 10;
/// Once faults are cleared, the group has this long to recover, and as long again after FORCE.
const RECOVERY_TICKS: u32 = 40;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupState {
    pub tick_count: u32,
    servers: Vec<Server>,
    sentinels: Vec<Sentinel>,
    pub network: Network,
    pub history: History,
    /// The latest term in which a master has served, and since when.
    last_serving_term: Option<(Term, Time)>,

    /// The servers that have been told to stop.
    stopping_servers: Vec<usize>,
    has_lost_disk: bool,
    mutation: Option<Mutation>,
}

impl GroupState {
    /// Nothing has started yet. Server 0 is to be the master.
    pub fn new(server_count: usize, sentinel_count: usize, mutation: Option<Mutation>) -> Self {
        let mut network = Network::default();
        (0..server_count)
            .for_each(|index| network.schedule(Actor::Server(index), ChannelKind::Timer, Job::Start));
        GroupState {
            tick_count: 0,
            servers: (0..server_count).map(|index| Server::new(index, SYNC_TIMEOUT, READ_LEASE)).collect(),
            sentinels: (0..sentinel_count)
                .map(|index| Sentinel::new(index, 0, sentinel_count, server_count))
                .collect(),
            network,
            history: History::default(),
            last_serving_term: None,
            stopping_servers: Vec::new(),
            has_lost_disk: false,
            mutation,
        }
    }

    pub fn peek_channel(&self) -> Option<Channel> {
        self.network.find_next_job().map(|index| self.network.jobs[index].0)
    }

    /// Runs the next job. Time advances only when there is none.
    pub fn step(&mut self) {
        let Some((channel, job)) =
            self.network.find_next_job().and_then(|index| self.network.jobs.remove(index))
        else {
            self.tick_count += 1;
            for index in 0..self.servers.len() {
                if self.servers[index].process.is_some() {
                    self.network.schedule(Actor::Server(index), ChannelKind::Timer, Job::Tick);
                }
            }
            for (index, sentinel) in self.sentinels.iter().enumerate() {
                if sentinel.has_missing_link() {
                    self.network.schedule(Actor::Sentinel(index), ChannelKind::Timer, Job::Tick);
                }
                if self.tick_count.is_multiple_of(PROBE_TICKS) {
                    sentinel.send_probes(&mut self.network);
                }
            }
            return;
        };
        match channel.to {
            Actor::Server(index) => self.with_server(index, |server, cx| server.run_job(cx, channel, job)),
            Actor::Sentinel(index) => self.sentinels[index].run_job(&mut self.network, channel, job),
        }
    }

    pub fn run_until_idle(&mut self) {
        while self.network.find_next_job().is_some() {
            self.step();
        }
    }

    fn now(&self) -> Time {
        Time::ZERO + TICK * self.tick_count
    }

    fn with_server(&mut self, index: usize, action: impl FnOnce(&mut Server, &mut Context)) {
        let now = self.now();
        let mutation = self.mutation;
        let was_bootstrapping = self.is_master(index) && !self.is_active_master(index);
        action(
            &mut self.servers[index],
            &mut Context { now, network: &mut self.network, history: &mut self.history, mutation },
        );
        if was_bootstrapping && self.is_active_master(index) {
            let is_unbound = |sentinel: &Sentinel| {
                self.get_configuration(index)
                    .is_some_and(|configuration| configuration.has_acceptor(sentinel.voter.acceptor_id))
                    && sentinel.configuration.as_ref().is_none_or(|configuration| !configuration.is_enabled())
            };
            self.history.record_property(BOOTSTRAP_ACKNOWLEDGED, self.sentinels.iter().any(is_unbound));
        }
        self.check_invariants();
        if self.process(index).is_some_and(|process| process.is_exiting) {
            self.history.record_property(CLEAN_SHUTDOWN, true);
            self.inject(Fault::Restart(index, CrashKind::Power));
        }
    }

    fn with_shell(&mut self, index: usize, action: impl FnOnce(&mut Shell)) {
        self.with_server(index, |server, cx| _ = server.borrow_shell(cx).as_mut().map(action));
    }

    fn process(&self, index: usize) -> Option<&Process> {
        self.servers[index].process.as_ref()
    }

    fn get_configuration(&self, index: usize) -> Option<&GroupConfiguration> {
        self.process(index)?.node.configuration()
    }

    fn is_master(&self, index: usize) -> bool {
        self.process(index)
            .zip(self.get_configuration(index))
            .is_some_and(|(process, configuration)| configuration.master.run_id == process.run_id)
    }

    fn is_active_master(&self, index: usize) -> bool {
        self.is_master(index)
            && self.get_configuration(index).is_some_and(|configuration| configuration.version.is_active)
    }

    /// Whether it is a member or a recovered member.
    fn is_in_sync(&self, index: usize, configuration: &GroupConfiguration) -> bool {
        self.process(index)
            .and_then(|process| process.dataset_id)
            .is_some_and(|dataset_id| configuration.has_dataset(dataset_id))
    }

    fn check_invariants(&mut self) {
        let Some(latest) =
            self.history.latest_configuration().filter(|configuration| configuration.is_enabled())
        else {
            return;
        };
        let mut observed_properties = Vec::new();
        let now = self.now();
        let mut record_property =
            |property, is_true: bool| observed_properties.extend(is_true.then_some(property));
        for (index, Server { host, process }) in self.servers.iter().enumerate() {
            let Some(process) = process else { continue };
            let Some(configuration) = process.node.configuration() else { continue };
            let is_missing_writes =
                !self.history.is_loss_allowed && !host.data.includes(self.history.visible_writes);
            record_property(MEMBERS_IN_SYNC, is_missing_writes && self.is_in_sync(index, latest));
            if !process.is_master {
                continue;
            }
            record_property(
                STALE_MASTER,
                configuration.epoch < latest.epoch && process.node.client_access() == ClientAccess::Open,
            );
            if process.watermark == CommitWatermark::BLOCKED {
                continue;
            }
            let term = configuration.term();
            let lease_deadline = process.watermark.lease_deadline;
            record_property(NO_STALE_READS, is_missing_writes && now < lease_deadline);
            let (serving_term, serving_since) = *self.last_serving_term.get_or_insert((term, now));
            if term.epoch > serving_term.epoch {
                record_property(PROMOTION, true);
                record_property(CHAINED_PROMOTION, term.epoch > serving_term.epoch + 1);
                self.last_serving_term = Some((term, now));
            } else if term != serving_term {
                record_property(
                    SINGLE_MASTER,
                    serving_since < lease_deadline && !self.history.is_loss_allowed,
                );
            }
        }
        self.history.observed_properties.extend(observed_properties);
    }

    /// Whether the fault could change anything.
    pub fn is_fault_enabled(&self, fault: Fault) -> bool {
        let is_new = |delivery_fault| !self.network.delivery_faults.contains(&delivery_fault);
        let is_running =
            |index| self.process(index).is_some() && is_new(DeliveryFault::Paused(Actor::Server(index)));
        match fault {
            Fault::Stall => self.peek_channel().is_some(),
            Fault::Reset => self.peek_channel().is_some_and(|channel| !channel.is_local()),
            Fault::Resume => !self.network.delivery_faults.is_empty(),
            Fault::Isolate(actor) => is_new(DeliveryFault::Isolated(actor)),
            Fault::Pause(index) | Fault::FinalSync(index) => {
                is_running(index) && !self.stopping_servers.contains(&index)
            }
            Fault::Shutdown(index) => {
                is_running(index) && self.process(index).is_some_and(|process| process.shutdown.is_none())
            }
            Fault::Crash(index, _) | Fault::Restart(index, _) => self.process(index).is_some(),
            Fault::Promote(index)
            | Fault::PromoteAsSoleMember(index)
            | Fault::Force(index)
            | Fault::ForceWithoutQuorum(index) => {
                is_running(index) && self.get_configuration(index).is_some() && !self.is_master(index)
            }
            Fault::Switchover(index)
            | Fault::LoseReplicas(index)
            | Fault::Write(index)
            | Fault::ChangeLease(index)
            | Fault::ChangeReadLease(index) => is_running(index) && self.is_master(index),
            Fault::ToggleProtection(index) | Fault::RequestRemoval(index) => is_running(index),
            Fault::LoseAcceptorState(_) => self.history.latest_configuration().is_some(),
            Fault::AbortBootstrap(index) => self.sentinels[index].bootstrap_request.is_some(),
        }
    }

    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Stall => {
                self.network.delivery_faults.extend(self.peek_channel().map(DeliveryFault::Channel))
            }
            Fault::Reset => {
                if let Some(&(channel, Job::Packet(connection, _))) =
                    self.network.find_next_job().map(|index| &self.network.jobs[index])
                {
                    self.network.reset(channel, connection);
                }
            }
            Fault::Resume => _ = self.network.delivery_faults.remove(0),
            Fault::Isolate(actor) => self.network.delivery_faults.push(DeliveryFault::Isolated(actor)),
            Fault::LoseReplicas(index) => self.lose_replicas(index),
            Fault::Pause(index) => {
                self.network.delivery_faults.push(DeliveryFault::Paused(Actor::Server(index)))
            }
            Fault::Crash(index, crash_kind) => {
                self.inject(Fault::Restart(index, crash_kind));
                let local_actor = Actor::Server(index);
                self.network.delivery_faults.push(DeliveryFault::Channel(Channel {
                    kind: ChannelKind::Timer,
                    from: local_actor,
                    to: local_actor,
                }));
            }
            Fault::Restart(index, crash_kind) => {
                self.has_lost_disk |= crash_kind == CrashKind::Disk;
                self.stopping_servers.retain(|other| *other != index);
                self.with_server(index, |server, cx| server.crash(cx, crash_kind));
            }
            Fault::Shutdown(index) => {
                let now = self.now();
                self.with_shell(index, |shell| {
                    shell.process.shutdown = Some(Shutdown::leave_members(&mut shell.process.node, now));
                    shell.handle(Input::ServerChanged);
                });
            }
            Fault::FinalSync(index) => {
                self.stopping_servers.push(index);
                let now = self.now();
                self.with_shell(index, |shell| {
                    Shutdown::sync_data(&mut shell.process.node, now);
                    shell.handle(Input::ServerChanged);
                });
            }
            Fault::RequestRemoval(index) => self.with_shell(index, |shell| {
                shell.process.node.request_removal();
                shell.handle(Input::ServerChanged);
            }),
            Fault::Promote(index) => self.request_promotion(index, PromotionMode::InSync, true),
            Fault::PromoteAsSoleMember(index) => self.request_promotion(index, PromotionMode::InSync, false),
            Fault::Force(index) => {
                self.history.is_loss_allowed |= self
                    .get_configuration(index)
                    .is_some_and(|configuration| !self.is_in_sync(index, configuration));
                self.request_promotion(index, PromotionMode::Forced, true);
            }
            Fault::ForceWithoutQuorum(index) => {
                self.history.is_loss_allowed = true;
                self.request_promotion(index, PromotionMode::ForcedWithoutQuorum, true);
            }
            Fault::Switchover(index) => self.with_shell(index, |shell| {
                _ = shell.process.node.start_switchover(None, None);
                shell.handle(Input::ServerChanged);
            }),
            Fault::Write(index) => self.with_shell(index, |shell| shell.write()),
            Fault::ChangeLease(index) => {
                let timeout = &mut self.servers[index].host.sync_timeout;
                *timeout = if *timeout == SYNC_TIMEOUT { 3 * SYNC_TIMEOUT } else { SYNC_TIMEOUT };
                self.with_shell(index, |shell| shell.handle(Input::ServerChanged));
            }
            Fault::ChangeReadLease(index) => {
                let lease = &mut self.servers[index].host.read_lease;
                *lease = match *lease {
                    READ_LEASE => 3 * SYNC_TIMEOUT,
                    Duration::ZERO => READ_LEASE,
                    _ => Duration::ZERO,
                };
                self.with_shell(index, |shell| shell.handle(Input::ServerChanged));
            }
            Fault::ToggleProtection(index) => {
                self.servers[index].host.is_protection_enabled ^= true;
                self.with_shell(index, |shell| shell.handle(Input::ServerChanged));
            }
            Fault::LoseAcceptorState(index) => self.sentinels[index].wipe_state(&mut self.network),
            Fault::AbortBootstrap(index) => self.sentinels[index].abort_bootstrap(&mut self.network),
        }
    }

    fn lose_replicas(&mut self, master_index: usize) {
        let Some(configuration) = self.get_configuration(master_index).cloned() else { return };
        for other_index in (0..self.servers.len()).filter(|index| *index != master_index) {
            for kind in [ChannelKind::Control, ChannelKind::Stream] {
                let channel =
                    Channel { kind, from: Actor::Server(master_index), to: Actor::Server(other_index) };
                self.network
                    .delivery_faults
                    .extend([channel, channel.reversed()].map(DeliveryFault::Channel));
            }
        }
        for sentinel in &mut self.sentinels {
            sentinel.report_connected_replicas(&mut self.network, &configuration);
        }
    }

    /// The request matches the server's own configuration, so that it is never rejected as outdated.
    fn request_promotion(&mut self, index: usize, mode: PromotionMode, keeps_others: bool) {
        let Some(configuration) = self.get_configuration(index) else { return };
        let run_ids = self.servers.iter().filter_map(|server| Some(server.process.as_ref()?.run_id));
        let live_run_ids = run_ids.filter(|_| keeps_others).collect();
        let request = PromoteRequest {
            term: configuration.term(),
            base_version: configuration.version,
            epoch: 0,
            mode,
            live_run_ids,
        };
        self.with_shell(index, |shell| shell.inject_sentinel_message(Message::Promote(request)));
    }

    /// Clears all faults, and acts as the sentinels and an operator would until the group has recovered.
    pub fn clear_faults_and_recover(&mut self) {
        self.network.delivery_faults.clear();
        self.servers.iter_mut().for_each(|server| server.host.is_protection_enabled = true);
        for process in self.servers.iter_mut().filter_map(|server| server.process.as_mut()) {
            process.node.cancel_shutdown();
            process.shutdown = None;
        }
        for elapsed_ticks in 0..2 * RECOVERY_TICKS {
            self.run_until_idle();
            self.replace_lost_master(elapsed_ticks);
            self.run_until_idle();
            let visible_writes = self.history.visible_writes;
            self.step();
            self.run_until_idle();
            let is_member = |index, configuration: &GroupConfiguration| {
                self.process(index).is_some_and(|process| configuration.has_member(process.run_id))
            };
            let is_fully_recovered = |configuration: &GroupConfiguration| {
                configuration.version.is_active
                    && (0..self.servers.len()).all(|index| is_member(index, configuration))
                    && self
                        .sentinels
                        .iter()
                        .all(|sentinel| configuration.has_acceptor(sentinel.voter.acceptor_id))
            };
            if self.history.visible_writes != visible_writes
                && self.find_latest_configuration().is_some_and(is_fully_recovered)
            {
                return;
            }
        }
        // With every disk lost, there is no group left to recover.
        self.history
            .record_property(RECOVERY, !self.has_lost_disk || self.find_latest_configuration().is_some());
    }

    /// The latest configuration that any process has. A later one may have been on a lost disk.
    fn find_latest_configuration(&self) -> Option<&GroupConfiguration> {
        let on_servers = (0..self.servers.len()).filter_map(|index| self.get_configuration(index));
        let on_sentinels = self.sentinels.iter().filter_map(|sentinel| sentinel.configuration.as_ref());
        on_servers
            .chain(on_sentinels)
            .max_by_key(|configuration| configuration.version)
            .filter(|configuration| configuration.is_enabled())
    }

    fn replace_lost_master(&mut self, elapsed_ticks: u32) {
        let Some(configuration) = self.find_latest_configuration().cloned() else {
            return;
        };
        let is_master = |index: &usize| {
            self.process(*index).is_some_and(|process| process.run_id == configuration.master.run_id)
        };
        let (master_indexes, replica_indexes): (Vec<_>, Vec<_>) =
            (0..self.servers.len()).partition(is_master);
        let has_configuration = |index: &usize| {
            self.get_configuration(*index) == Some(&configuration)
                && self.process(*index).is_some_and(|process| process.dataset_id.is_some())
        };
        if !replica_indexes.iter().all(has_configuration) {
            return;
        }
        let is_eligible = |index: &usize| self.process(*index).is_some_and(|process| process.is_eligible);
        let get_rank = |index: &usize| {
            (
                self.is_in_sync(*index, &configuration),
                is_eligible(index),
                self.servers[*index].host.data.offset(),
            )
        };
        let Some(best_index) = replica_indexes.iter().copied().max_by_key(get_rank) else { return };
        let acceptor_count = self
            .sentinels
            .iter()
            .filter(|sentinel| configuration.has_acceptor(sentinel.voter.acceptor_id))
            .count();
        // These are the two cases for which the manual prescribes FORCE.
        if elapsed_ticks >= RECOVERY_TICKS
            && elapsed_ticks.is_multiple_of(PROBE_TICKS)
            && (acceptor_count < configuration.majority_size() || !is_eligible(&best_index))
        {
            self.history.record_property(FORCE_REQUIRED, true);
            self.inject(Fault::ForceWithoutQuorum(best_index));
        } else if master_indexes.is_empty() && self.is_in_sync(best_index, &configuration) {
            self.inject(Fault::Promote(best_index));
        } else if master_indexes.is_empty() {
            let is_loss_expected =
                self.has_lost_disk || self.history.is_loss_allowed || !configuration.replicas.is_empty();
            self.history.record_property(
                if is_loss_expected { ALL_MEMBERS_LOSE_WRITES } else { SOLE_MEMBER_IS_DURABLE },
                true,
            );
            self.history.is_loss_allowed = true;
            self.request_promotion(best_index, PromotionMode::BestEffort, true);
        }
    }
}
