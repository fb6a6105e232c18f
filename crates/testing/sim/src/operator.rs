//! A simulated operator, which sees only the sentinels' status and follows only its advice.

use std::time::Duration;

use kvd_failover::{
    Diagnostic, FailoverRequest, ForeignReason, GroupProtectionReason, Member, MonitorError,
    ProtectionReason, ProtectionState, ServerStatus,
};

use crate::address::Address;
use crate::ms;
use crate::simulation::{GROUP, Node, Sim};

/// How long the group has to recover by itself before each of the operator's actions.
const RECOVERY_TIMEOUT: Duration = ms(4000);
const MAX_ROUNDS: usize = 10;
const POLL_INTERVAL: Duration = ms(50);

impl Sim {
    /// The master, if the group has converged, has all the members and voters that it can have, and every
    /// node reports it as protected.
    pub fn find_protected_master(&self) -> Option<Node> {
        let configuration = self
            .configuration()
            .filter(|configuration| configuration.members().count() == self.count_possible_members())?;
        let reports_protected = |node| match node {
            Node::Server(_) => {
                self.get_node(node).configuration() == Some(configuration)
                    && self.get_node(node).get_protection_status().state == ProtectionState::Protected
            }
            Node::Sentinel(_) => {
                let status = self.get_status(node);
                status.protection.state == ProtectionState::Protected
                    && status.configuration == Some(configuration)
                    && configuration.voters.iter().any(|voter| voter.sentinel_id == self.monitor(node).id())
            }
        };
        let is_member_running = |member: &Member| {
            self.is_running(Node::from_addr(&member.addr))
                && self.process(Node::from_addr(&member.addr)).run_id == member.run_id
        };
        let mut running = self.nodes().filter(|&node| self.is_running(node));
        self.find_converged_master()
            .filter(|_| configuration.members().all(is_member_running) && running.all(reports_protected))
    }

    pub fn advises_force(&self, sentinel: Node) -> bool {
        match self.get_status(sentinel).protection.reason {
            GroupProtectionReason::Blocked(obstacle) => obstacle.force_command().is_some(),
            reason => {
                matches!(reason, GroupProtectionReason::Reported(ProtectionReason::ReconfigurationBlocked(_)))
            }
        }
    }

    /// Sends `SENTINEL FAILOVER FORCE` with the target that the status advises.
    pub fn force_advised_failover(&mut self, sentinel: Node) -> Result<(), MonitorError> {
        let target = match self.get_status(sentinel).protection.reason {
            GroupProtectionReason::Blocked(obstacle) => {
                obstacle.force_command().and_then(|command| command.target.clone())
            }
            _ => None,
        };
        self.request_switchover(sentinel, FailoverRequest { is_forced: true, target })
    }

    /// What a Helm chart or a Kubernetes operator does once pods have new addresses. Returns whether any had.
    fn announce_addresses(&mut self) -> bool {
        let has_moved = |sim: &Sim, node| sim.host(node).move_count > 0;
        if !self.nodes().any(|node| has_moved(self, node)) {
            return false;
        }
        let is_enrolled = |node: &Node| self.get_node(*node).configuration().is_some();
        // A master whose protection was disabled is still the group's, unless there is a later configuration.
        let get_version = |node: Node| {
            let configuration = self.kvd(node).disk.persistent_state.configuration.as_ref()?;
            Some((
                self.configuration().is_some_and(|latest| latest.group_id == configuration.group_id),
                configuration.version,
            ))
        };
        let latest = self.servers().filter_map(get_version).max();
        let leader =
            self.list_masters().into_iter().find(|node| latest.is_some() && get_version(*node) == latest);
        let master = leader
            .or(self.servers().find(is_enrolled))
            .or(self.list_masters().pop())
            .unwrap_or(Node::Server(0));
        for server in self.servers().filter(|server| *server != master) {
            if !self.process(server).is_replicating_from(self.get_address(master)) {
                self.replicaof(server, Some(master));
            }
        }
        if leader.is_none() {
            self.replicaof(master, None);
        }
        for sentinel in self.sentinels() {
            let status = self.get_status(sentinel);
            let is_master = |server: &ServerStatus| server.link.addr == self.get_endpoint(master);
            // Without a configuration, a sentinel trusts no group that lacks its presumed master.
            let has_stale_address =
                status.configuration.is_none() && !self.is_current(Address::parse(&status.master.link.addr));
            if has_stale_address || !is_master(&status.master) && !status.replicas.iter().any(is_master) {
                self.remove_and_monitor(sentinel, master);
            } else if self.configuration().is_none() || leader.is_some() {
                self.reset(sentinel);
            }
        }
        true
    }

    pub(crate) fn count_possible_members(&self) -> usize {
        let is_eligible = |&node: &Node| self.is_running(node) && self.kvd(node).settings.priority > 0;
        self.servers()
            .filter(is_eligible)
            .count()
            .min(self.topology.kvd_settings.map_or(0, |settings| settings.max_members))
    }

    /// Ends all faults, after which the group must become protected and take writes.
    pub fn recover(&mut self) {
        for round in 0..MAX_ROUNDS {
            let deadline = self.now + RECOVERY_TIMEOUT;
            self.clear_faults();
            while self.now < deadline {
                let was_protected = self.find_protected_master();
                let acknowledged = self.invariants.acknowledged;
                self.run_for(POLL_INTERVAL);
                // A server that was shutting down may have exited only now.
                self.servers().for_each(|server| self.start(server));
                if was_protected.is_some()
                    && self.find_protected_master().is_some()
                    && self.invariants.acknowledged != acknowledged
                {
                    return;
                }
            }
            self.discard_lost_generation();
            self.trace_states();
            // Announcing addresses comes before any action that could lose data.
            if round % 2 == 1 || !self.announce_addresses() {
                self.apply_operator_actions();
            }
        }
        let reasons =
            Vec::from_iter(self.sentinels().map(|sentinel| self.get_status(sentinel).protection.reason));
        panic!("the group does not recover: {reasons:?}");
    }

    /// With all faults cleared, FORCE may be advised only if nothing else can recover the group.
    fn check_advice(&self, sentinel: Node) {
        let status = self.get_status(sentinel);
        let (Some(configuration), reason) = (
            status.configuration.filter(|configuration| configuration.is_enabled()),
            &status.protection.reason,
        ) else {
            return;
        };
        let stored_groups = self.sentinels.iter().filter_map(|sentinel| sentinel.disk.groups.get(GROUP));
        let acceptor_ids = stored_groups
            .filter_map(|group| group.voter_state.acceptor_id)
            .filter(|acceptor_id| configuration.has_acceptor(*acceptor_id));
        let has_voter_majority = acceptor_ids.count() >= configuration.majority_size();
        let has_sealed_generation = |node: Node| {
            self.kvd(node).disk.persistent_state.seal
                == Some((configuration.version.generation, configuration.term()))
        };
        let is_running =
            |member: &Member| self.process(Node::from_addr(&member.addr)).run_id == member.run_id;
        assert!(
            !has_voter_majority
                || self.servers().any(has_sealed_generation)
                || !configuration.members().any(is_running),
            "FORCE is advised although the voters can promote a member: {reason}"
        );
        let has_returned =
            |member: &Member| {
                let node = Node::from_addr(&member.addr);
                let persistent_state = &self.kvd(Node::from_addr(&member.addr)).disk.persistent_state;
                persistent_state.configuration.as_ref().is_some_and(|existing| {
                    existing.group_id == configuration.group_id && existing.is_enabled()
                }) && member
                    .shares_directory_with(persistent_state.dataset_id, &persistent_state.former_dataset_ids)
                    && !self.is_rolled_back(node)
            };
        let proposed_members =
            &self.kvd(Node::from_addr(&configuration.master.addr)).disk.persistent_state.proposed_members;
        // A master that serves needs FORCE only to get new voters.
        let is_serving = status.protection.state != ProtectionState::Waiting;
        assert!(
            is_serving
                || !configuration.version.is_active
                || !configuration.members().chain(proposed_members).all(has_returned),
            "every member is back, and the group needs FORCE: {reason}"
        );
    }

    /// Whether the server belongs to another group than the sentinel's, or to one whose configuration is on
    /// no disk.
    fn is_in_lost_group(&self, server: Node, sentinel: Node) -> bool {
        let group_id = self.get_node(server).group_id();
        let has_configuration = |node: Node| self.get_node(node).configuration().is_some();
        match self.get_status(sentinel).configuration {
            Some(configuration) => {
                configuration.is_enabled()
                    && group_id.is_some_and(|group_id| group_id != configuration.group_id)
            }
            None => group_id.is_some() && !self.servers().any(has_configuration),
        }
    }

    fn trace_states(&self) {
        for node in self.nodes() {
            match node {
                Node::Server(_) => {
                    self.trace(format_args!("{node:?} is {:?}", self.get_node(node).get_protection_status()))
                }
                _ => self.trace(format_args!(
                    "{node:?} reports the master {:?}, {:?}",
                    self.get_reported_master(node),
                    self.get_status(node).protection
                )),
            }
        }
    }

    fn apply_operator_actions(&mut self) {
        if let Some(sentinel) = self.sentinels().find(|&sentinel| self.advises_force(sentinel)) {
            self.check_advice(sentinel);
            _ = self.force_advised_failover(sentinel);
        }
        for sentinel in self.sentinels() {
            if let GroupProtectionReason::Reported(
                ProtectionReason::UnlinkedSentinel(addr) | ProtectionReason::UnconfirmedVoter(addr),
            ) = self.get_status(sentinel).protection.reason
            {
                let addr = addr.clone();
                _ = self.call_monitor(sentinel, |monitor, now| monitor.forget_node(now, GROUP, &addr));
            }
        }
        let servers = self.servers();
        for (sentinel, server) in
            self.sentinels().flat_map(|sentinel| servers.clone().map(move |server| (sentinel, server)))
        {
            let status = self.get_status(sentinel);
            let master = self.get_reported_master(sentinel);
            let known_replica =
                status.replicas.iter().find(|replica| replica.link.addr == self.get_endpoint(server));
            let has_reason = |replica: &ServerStatus, reason| {
                replica.link.diagnostics.contains(&&Diagnostic::Foreign(reason))
            };
            match known_replica {
                Some(replica) if has_reason(replica, ForeignReason::OtherGroup) => self.leave_group(server),
                Some(replica) if has_reason(replica, ForeignReason::UnrelatedData) => {
                    _ = self.replicaof(server, Some(master))
                }
                // As in Redis, sentinels do not look for the replicas of a replica.
                _ if self.is_in_lost_group(server, sentinel) => self.leave_group(server),
                None if server != master => _ = self.replicaof(server, Some(master)),
                _ => {}
            }
        }
    }
}
