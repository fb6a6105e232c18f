//! Redis Sentinel's protocol: a [`Monitor`] watches any number of groups.
//!
//! Each group has a `topology` of servers and sentinels, and runs these components on it:
//!
//! | Module | Its job |
//! |---|---|
//! | `probing` | Sends `PING`, `INFO` and hellos, and diagnoses faults |
//! | `discovery` | Finds replicas, sentinels and newer masters |
//! | `detection` | Decides that a node is down (SDOWN), and that a quorum agrees (ODOWN) |
//! | `election` | Votes for a leader |
//! | `failover` | Runs an attempt: election, selection and promotion |
//! | `reconfiguration` | Points servers at the master |
//! | `protection` | Connects a protected group to its [`voter`](crate::voter) and [`coordinator`](crate::coordinator) |
//!
//! `Group::advance` calls them in order.

mod config;
mod context;
mod detection;
mod discovery;
mod election;
mod error;
mod failover;
mod group;
mod hello;
mod history;
mod io;
mod probing;
mod protection;
mod readiness;
mod reconfiguration;
mod request_timer;
mod server_info;
mod state;
mod status;
mod topology;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use self::config::{GroupDefinition, GroupOptions, MonitorConfig};
use self::context::Context;
pub use self::error::MonitorError;
use self::group::Group;
pub use self::hello::{HELLO_CHANNEL, Hello, HelloPayload};
pub use self::history::{
    FailoverCause, FailoverHistory, FailoverOutcome, FailoverRecord, FailoverStep, ParseHistoryError,
};
pub use self::io::{
    Action, Call, ControlEvent, Input, MasterDownRequest, MasterDownResponse, MasterSwitch, PeerInfo,
    ProcessIdentity, Reply, Request,
};
pub use self::readiness::ReadinessError;
pub use self::server_info::{ServerInfo, Upstream, UpstreamLinkState, infer_write_blocker};
pub use self::state::{GroupState, SentinelState, Vote};
pub use self::status::{
    FailoverState, GroupProtection, GroupProtectionReason, GroupStatus, LinkStatus, PeerStatus, ServerStatus,
};
use crate::coordinator::FailoverRequest;
use crate::time::ms;
use crate::{
    Clock, DnsCache, Endpoint, Event, NodeEvent, Revision, RevisionTracker, SentinelId, Time, Timing,
};

/// The monitor runs at least this often, so a longer gap shows that its process was suspended.
const TICK_PERIOD: Duration = ms(50);

/// The state machine of one sentinel.
///
/// After every call that takes `&mut self`, drain [`Monitor::poll_action`], and schedule [`Input::Deadline`]
/// for [`Monitor::next_deadline`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Monitor {
    cx: Context,
    groups: BTreeMap<String, Group>,
}

impl Monitor {
    /// Creates a monitor for the groups in `config`. A group's master in `state` overrides the configured one.
    pub fn restore(now: Time, config: MonitorConfig, mut state: SentinelState, seed: u64) -> Self {
        let cx = Context {
            id: state.id,
            process: ProcessIdentity { start_time_ms: 0, nonce: crate::next_random(&mut !seed) },
            id_conflict: None,
            seed,
            clock: Clock::new(now),
            unix_time_at_zero: Duration::ZERO,
            timing: Timing::default(),
            histories: BTreeMap::new(),
            current_epoch: state.current_epoch,
            dns_cache: DnsCache::new(config.announce_hostnames),
            tilt_started_at: None,
            revisions: RevisionTracker::default(),
            last_link_id: 0,
            actions: VecDeque::new(),
        };
        let mut monitor = Monitor { cx, groups: BTreeMap::new() };
        for definition in config.groups {
            // Before its first failover, a group that is configured with an unknown server starts anew.
            let group_state = state.groups.remove(&definition.name).filter(|group_state| {
                group_state.config_epoch > 0
                    || group_state.master == definition.master
                    || group_state.replicas.contains(&definition.master)
            });
            monitor.insert_group(definition, group_state);
        }
        monitor
    }

    /// Handles an input, and applies every rule that it may have enabled.
    pub fn handle(&mut self, now: Time, input: Input) {
        self.advance_clock(now);
        match input {
            Input::CallCompleted(call, result) => {
                self.update_group(&call.group, |group, cx| group.handle_reply(cx, &call, result));
            }
            Input::LinkLost { group, server } => {
                self.update_group(&group, |group, _| group.handle_link_lost(&server));
            }
            Input::DirectHello(hello) => {
                self.update_group(&hello.payload.group, |group, cx| group.handle_hello(cx, &hello, true));
            }
            Input::IndirectHello(hello) => {
                self.update_group(&hello.payload.group, |group, cx| group.handle_hello(cx, &hello, false));
            }
            Input::Subscribed { group, server, error } => {
                self.update_group(&group, |group, cx| group.handle_subscription(cx, &server, error));
            }
            Input::Control { group, link, event } => {
                self.update_group(&group, |group, cx| group.handle_control_event(cx, link, event));
            }
            Input::Stored(revision) => {
                self.cx.revisions.finish_write(revision);
                self.advance_groups(Group::may_await_write);
            }
            Input::Resolved(host, ip) => {
                self.cx.dns_cache.set_address(host, ip);
                self.groups.values_mut().for_each(|group| group.merge_aliases(&mut self.cx));
                self.advance_groups(|_| true);
            }
            Input::Deadline => self.advance_groups(|group| group.next_deadline() <= now),
        }
        self.resolve_id_conflict();
    }

    /// When the shell must pass [`Input::Deadline`].
    pub fn next_deadline(&self) -> Time {
        self.groups.values().map(Group::next_deadline).fold(self.cx.now() + TICK_PERIOD, Time::min)
    }

    /// Returns the next action for the shell to execute.
    pub fn poll_action(&mut self) -> Option<Action> {
        let Some(revision) = self.cx.revisions.start_write() else { return self.cx.actions.pop_front() };
        // Every removal of a node marks the state as dirty, so this is when host names become unused.
        let unused_hosts =
            self.cx.dns_cache.retain_hosts(&self.groups.values().flat_map(Group::iter_hosts).collect());
        self.cx.actions.extend(unused_hosts.into_iter().map(Action::StopResolving));
        Some(Action::Store(revision, self.export_state()))
    }

    /// Handles `SENTINEL IS-MASTER-DOWN-BY-ADDR`. A vote is withheld until it is on disk, since it could be cast
    /// twice after a crash. Call this again once [`Monitor::get_vote_revision`] is stored.
    pub fn handle_master_down_request(
        &mut self,
        now: Time,
        request: &MasterDownRequest,
    ) -> MasterDownResponse {
        self.advance_clock(now);
        let mut responses = Vec::new();
        for group in self.groups.values_mut() {
            if self.cx.is_same_endpoint(&group.topology().master_address, &request.master) {
                responses.push(group.handle_master_down_request(&mut self.cx, request));
                group.advance(&mut self.cx);
            }
        }
        // The request does not name a group, so the vote is granted only if every group of this master grants it.
        let is_granted = |response: &MasterDownResponse| {
            response.vote == Vote { epoch: request.epoch, leader: request.candidate }
        };
        responses.into_iter().min_by_key(is_granted).unwrap_or_default()
    }

    /// Returns the first revision that contains the latest vote in any group of `master`.
    pub fn get_vote_revision(&self, master: &Endpoint) -> Revision {
        let groups = self
            .groups
            .values()
            .filter(|group| self.cx.is_same_endpoint(&group.topology().master_address, master));
        groups.map(|group| group.failover().election().vote_revision()).max().unwrap_or(0)
    }

    /// Whether `address` is a sentinel of the group, rather than only the sender of an unverified hello.
    pub fn is_known_sentinel(&self, name: &str, address: &Endpoint) -> bool {
        self.groups.get(name).is_some_and(|group| group.topology().find_peer(&self.cx, address).is_some())
    }

    /// Returns the reply to another sentinel's [`Request::GetPeerInfo`].
    pub fn get_peer_info(&self, now: Time, name: &str) -> Result<PeerInfo, MonitorError> {
        let GroupStatus { master, config_epoch, process, is_voter, .. } = self.get_group_status(now, name)?;
        Ok(PeerInfo {
            id: Some(self.cx.id),
            master: master.link.addr,
            config_epoch,
            process: Some(process),
            is_voter,
        })
    }

    /// Checks that a rolling update may stop the next sentinel. The error includes the name of the group.
    pub fn check_ready(&self, now: Time) -> Result<(), (&str, ReadinessError)> {
        (self.groups.iter()).try_for_each(|(name, group)| {
            readiness::check_ready(now, group.topology()).map_err(|error| (&**name, error))
        })
    }

    /// Handles `SENTINEL MONITOR`.
    pub fn add_group(&mut self, now: Time, definition: GroupDefinition) -> Result<(), MonitorError> {
        self.advance_clock(now);
        if self.groups.contains_key(&definition.name) {
            return Err(MonitorError::DuplicateGroup);
        }
        self.insert_group(definition, None);
        self.cx.mark_dirty();
        Ok(())
    }

    /// Handles `SENTINEL REMOVE`.
    pub fn remove_group(&mut self, name: &str) -> Result<(), MonitorError> {
        self.groups.remove(name).ok_or(MonitorError::UnknownGroup)?.stop_monitoring(&mut self.cx);
        Ok(())
    }

    /// Handles `SENTINEL SET`. Each of `changes` is the name and value of an option, for the `+set` event.
    pub fn set_options(
        &mut self,
        now: Time,
        name: &str,
        options: GroupOptions,
        changes: &[String],
    ) -> Result<(), MonitorError> {
        self.run_command(now, name, |group, cx| {
            group.set_options(options);
            changes
                .iter()
                .for_each(|change| group.topology().publish(cx, NodeEvent::OptionChanged(change.clone())));
        })
    }

    /// Handles `SENTINEL RESET`: removes a group's replicas and sentinels. Running ones are discovered again.
    pub fn reset_group(&mut self, now: Time, name: &str) -> Result<(), MonitorError> {
        self.run_command(now, name, Group::reset)
    }

    /// Handles `SENTINEL FAILOVER`: starts to replace a group's master, whether or not it is down.
    pub fn request_failover(
        &mut self,
        now: Time,
        name: &str,
        request: FailoverRequest,
    ) -> Result<(), MonitorError> {
        self.run_command(now, name, |group, cx| group.request_failover(cx, request))?
    }

    /// Handles `SENTINEL PAUSE` and `RESUME`. While paused, this sentinel starts no election, casts no vote and
    /// repairs no role. [`Monitor::request_failover`] still works.
    pub fn set_paused(&mut self, now: Time, name: &str, is_paused: bool) -> Result<(), MonitorError> {
        self.run_command(now, name, |group, cx| group.set_paused(cx, is_paused))
    }

    /// Handles `SENTINEL FORGET`: removes one unreachable replica or sentinel.
    pub fn forget_node(&mut self, now: Time, name: &str, address: &Endpoint) -> Result<(), MonitorError> {
        self.run_command(now, name, |group, cx| group.forget_node(cx, address))?
    }

    /// Sets the Unix time that corresponds to `now`.
    pub fn set_wall_clock(&mut self, now: Time, unix_time: Duration) {
        self.cx.unix_time_at_zero = unix_time.saturating_sub(now.duration_since(Time::ZERO));
        if self.cx.process.start_time_ms == 0 {
            self.cx.process.start_time_ms = self.cx.unix_time_at_zero.as_millis() as u64;
        }
    }

    /// The periods that all groups share.
    pub fn timing(&self) -> Timing {
        self.cx.timing
    }

    /// Handles `SENTINEL DEBUG`.
    pub fn set_timing(&mut self, now: Time, timing: Timing) {
        self.advance_clock(now);
        self.cx.timing = timing;
        self.advance_groups(|_| true);
    }

    /// Changes [`MonitorConfig::announce_hostnames`].
    pub fn set_announce_hostnames(&mut self, is_enabled: bool) {
        self.cx.dns_cache.set_announce_hostnames(is_enabled);
    }

    /// Requests a write of the state, even if it is unchanged. Returns the revision to wait for.
    pub fn checkpoint(&mut self) -> Revision {
        self.cx.mark_dirty()
    }

    /// This sentinel's id.
    pub fn id(&self) -> SentinelId {
        self.cx.id
    }

    /// The addresses of the host names in use.
    pub fn dns_cache(&self) -> &DnsCache {
        &self.cx.dns_cache
    }

    /// `None` unless the sentinel is in tilt mode.
    pub fn tilt_started_at(&self) -> Option<Time> {
        self.cx.tilt_started_at
    }

    /// Returns the address of a group's master, as it is announced to clients.
    pub fn get_master_address(&self, name: &str) -> Option<Endpoint> {
        self.groups
            .get(name)
            .map(|group| self.cx.dns_cache.get_announced_address(&group.topology().master_address))
    }

    /// Returns this sentinel's view of a group.
    pub fn get_group_status(&self, now: Time, name: &str) -> Result<GroupStatus<'_>, MonitorError> {
        self.groups
            .get(name)
            .map(|group| GroupStatus::new(now, &self.cx, group))
            .ok_or(MonitorError::UnknownGroup)
    }

    /// Iterates over all groups, in the order of their names.
    pub fn iter_group_statuses(&self, now: Time) -> impl ExactSizeIterator<Item = GroupStatus<'_>> {
        self.groups.values().map(move |group| GroupStatus::new(now, &self.cx, group))
    }

    /// Returns the state to persist.
    pub fn export_state(&self) -> SentinelState {
        let groups =
            self.groups.iter().map(|(name, group)| (name.clone(), group.export_state(&self.cx))).collect();
        SentinelState { id: self.cx.id, current_epoch: self.cx.current_epoch, groups }
    }

    fn insert_group(
        &mut self,
        GroupDefinition { name, master, options }: GroupDefinition,
        state: Option<GroupState>,
    ) {
        let cx = &mut self.cx;
        let state = state.unwrap_or_else(|| GroupState::new(master, cx.current_epoch));
        cx.raise_epoch(state.config_epoch.max(state.vote.epoch));
        let mut group = Group::restore(cx, name.clone(), options, state);
        group.topology().publish(cx, NodeEvent::MonitoringStarted { quorum: options.quorum });
        group.advance(cx);
        self.groups.insert(name, group);
    }

    fn run_command<T>(
        &mut self,
        now: Time,
        name: &str,
        command: impl FnOnce(&mut Group, &mut Context) -> T,
    ) -> Result<T, MonitorError> {
        self.advance_clock(now);
        self.update_group(name, command).ok_or(MonitorError::UnknownGroup)
    }

    fn update_group<T>(
        &mut self,
        name: &str,
        update: impl FnOnce(&mut Group, &mut Context) -> T,
    ) -> Option<T> {
        let group = self.groups.get_mut(name)?;
        let result = update(group, &mut self.cx);
        group.advance(&mut self.cx);
        Some(result)
    }

    fn advance_groups(&mut self, predicate: impl Fn(&Group) -> bool) {
        self.groups
            .values_mut()
            .filter(|group| predicate(group))
            .for_each(|group| group.advance(&mut self.cx));
    }

    /// Sets the time, and compensates for a suspension of this process.
    fn advance_clock(&mut self, now: Time) {
        let elapsed = now.duration_since(self.cx.now());
        self.cx.clock.now = self.cx.now().max(now);
        if elapsed > 2 * TICK_PERIOD {
            self.groups.values_mut().for_each(|group| group.extend_timeouts(elapsed - TICK_PERIOD));
        }
        let Timing { tilt_trigger, tilt_period, .. } = self.cx.timing;
        if elapsed >= tilt_trigger.max(2 * TICK_PERIOD) {
            self.cx.tilt_started_at = Some(now);
            self.cx.publish(Event::TiltEntered);
            self.groups.values_mut().for_each(Group::invalidate);
        } else if self.cx.tilt_started_at.take_if(|started_at| now >= *started_at + tilt_period).is_some() {
            self.cx.publish(Event::TiltExited);
            self.advance_groups(|_| true);
        }
    }

    /// Generates a new id, and new acceptor ids too, since a copied state file duplicates those as well.
    fn resolve_id_conflict(&mut self) {
        let Some(conflict) = self.cx.id_conflict.take() else { return };
        // A hello that any client of a server could have published must not remove a voter.
        if !conflict.is_trusted
            && self.groups.values().any(|group| group.topology().voter.is_in_configuration())
        {
            return;
        }
        let new_id = SentinelId::generate(&mut self.cx.seed);
        let old_id = std::mem::replace(&mut self.cx.id, new_id);
        self.cx.publish(Event::NewId { new_id, old_id, duplicate: conflict.address });
        self.groups.values_mut().for_each(|group| group.handle_id_change(&mut self.cx));
        self.advance_groups(|_| true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_monitor(host: &str) -> Monitor {
        let options = GroupOptions {
            quorum: 1,
            down_after: ms(1000),
            failover_timeout: ms(5000),
            parallel_syncs: 1,
            protected_down_after: ms(1000),
            extended_down_after: ms(1000),
            reboot_down_after: None,
        };
        let group = GroupDefinition { name: "g".into(), master: Endpoint::new(host, 1), options };
        let config = MonitorConfig { groups: vec![group], announce_hostnames: false };
        Monitor::restore(Time::ZERO, config, SentinelState::new(SentinelId::parse("local").unwrap()), 0)
    }

    fn receive_hello(monitor: &mut Monitor, hello: &str) {
        monitor.handle(monitor.cx.now(), Input::DirectHello(Hello::parse(hello).unwrap()));
    }

    /// Drains the actions, and completes each write at once.
    fn drain_dns_actions(monitor: &mut Monitor) -> Vec<String> {
        let mut changes = Vec::new();
        while let Some(action) = monitor.poll_action() {
            match action {
                Action::Store(revision, _) => monitor.handle(Time::ZERO, Input::Stored(revision)),
                Action::StartResolving(name) => changes.push(format!("+{name}")),
                Action::StopResolving(name) => changes.push(format!("-{name}")),
                _ => {}
            }
        }
        changes
    }

    #[test]
    fn host_name_is_resolved_only_while_a_node_uses_it() {
        let mut monitor = create_monitor("master");
        receive_hello(&mut monitor, "peer,2,alice,0,g,master,1,0");
        assert_eq!(drain_dns_actions(&mut monitor), ["+master", "+peer"]);
        monitor.reset_group(Time::ZERO, "g").unwrap();
        assert_eq!(drain_dns_actions(&mut monitor), ["-peer"]);
        monitor.handle(Time::ZERO + ms(500), Input::Resolved("peer".into(), [127, 0, 0, 1].into()));
        receive_hello(&mut monitor, "peer,2,alice,0,g,master,1,0");
        assert_eq!(drain_dns_actions(&mut monitor), ["+peer"]);
        monitor.remove_group("g").unwrap();
        assert_eq!(drain_dns_actions(&mut monitor), ["-master", "-peer"]);
    }

    #[test]
    fn full_group_ignores_unknown_nodes_but_accepts_hellos_from_known_ones() {
        let mut monitor = create_monitor("::1");
        for port in 2..400 {
            receive_hello(&mut monitor, &format!("::2,{port},id{port},0,g,::1,{port},{port}"));
        }
        let group = &monitor.export_state().groups["g"];
        assert_eq!((group.replicas.len(), group.sentinels.len()), (128, 128));
        receive_hello(&mut monitor, "::2,2,id2,0,g,::1,1,500");
        assert_eq!(monitor.get_master_address("g"), Some(Endpoint::new("::1", 1)));
    }
}
