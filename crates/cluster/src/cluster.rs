//! Composes the components. An input only updates the state, and `advance` then applies every rule.

use std::collections::VecDeque;
use std::time::Duration;

use kvd_failover::node::ShardStatus;
use kvd_failover::{Clock, LinkId, Revision, RevisionTracker, RunId, Time};

use crate::context::Context;
use crate::gossip::Gossip;
use crate::membership::Membership;
use crate::monitor::{LinkEnd, Monitors, VoterSelection};
use crate::nodes_file::format_nodes_file;
use crate::persistence::NodesFileWriter;
use crate::routing::Router;
use crate::slots::SlotManager;
use crate::topology::Topology;
use crate::{
    Action, ClusterView, GossipLinkStatus, HandoverError, HandoverStatus, Input, NodeId, NodeRecord,
    NodesFile, PersistentState, Request, RequestError, RequestId, Settings, ShardId, ms,
};

/// An input that is this much later than the deadline shows a stall of this process.
const STALL_THRESHOLD: Duration = ms(100);
/// In a large cluster, other shards' changes are collected for this long per node before the routes are computed.
const ROUTING_INTERVAL_PER_NODE: Duration = Duration::from_micros(50);

/// The cluster state machine of one server process. It runs beside that process's
/// [`Node`](kvd_failover::node::Node).
///
/// After the start and after every input, drain [`Cluster::poll_action`], and schedule [`Input::Deadline`] for
/// [`Cluster::next_deadline`].
pub struct Cluster {
    cx: Context,
    gossip: Gossip,
    membership: Membership,
    monitors: Monitors,
    voter_selection: VoterSelection,
    slots: SlotManager,
    router: Router,
    /// The rules for slots and routes take time in proportion to the cluster, so they have their own timer. A
    /// change that concerns them sets it to zero.
    slots_deadline: Time,
    slots_advanced_at: Time,
    /// False while nodes.conf is all that this process knows.
    is_topology_current: bool,
    writing_state_revision: Revision,
}

impl Cluster {
    /// `nodes_file` is `None` for a new node. The first action is the goal for the `Node`, which must be started
    /// with [`Cluster::shard_id`] as its expected group.
    pub fn start(
        now: Time,
        run_id: RunId,
        settings: Settings,
        nodes_file: Option<NodesFile>,
        mut stored_state: PersistentState,
        mut seed: u64,
    ) -> Self {
        let node_id = nodes_file.as_ref().map_or_else(|| NodeId::generate(&mut seed), |file| file.node_id);
        let mut topology = Topology::default();
        match nodes_file {
            Some(file) => {
                file.records.into_iter().for_each(|record| topology.merge_record(record.into(), None));
                topology.merge_slots(&file.slots);
            }
            None => {
                let record =
                    NodeRecord::new(node_id, 0, ShardId::generate(&mut seed), settings.address.clone());
                topology.merge_record(record.into(), None);
            }
        }
        if stored_state.node_id != Some(node_id) {
            stored_state = PersistentState::default();
        }
        stored_state.removed_nodes.into_iter().for_each(|record| topology.merge_record(record, None));
        // The original of a copied directory may have made further promises.
        if stored_state.directory_id.zip(settings.directory_id).is_some_and(|(stored_id, id)| stored_id != id)
        {
            for voter in stored_state.voters.values_mut() {
                voter.acceptor_id = None;
                voter.acceptor = Default::default();
            }
        }
        let mut cx = Context {
            node_id,
            run_id,
            settings,
            clock: Clock::new(now),
            started_at: now,
            seed,
            topology,
            status: ShardStatus::default(),
            state_revisions: RevisionTracker::default(),
            nodes_file: NodesFileWriter::default(),
            last_link_id: 0,
            actions: VecDeque::new(),
            deferred_actions: Vec::new(),
        };
        let mut cluster = Cluster {
            monitors: Monitors::restore(&mut cx, stored_state.voters),
            cx,
            gossip: Gossip::default(),
            membership: Membership::default(),
            voter_selection: VoterSelection::default(),
            slots: SlotManager::default(),
            router: Router::default(),
            slots_deadline: Time::ZERO,
            slots_advanced_at: Time::ZERO,
            is_topology_current: false,
            writing_state_revision: 0,
        };
        cluster.announce_start();
        cluster
    }

    fn announce_start(&mut self) {
        let cx = &mut self.cx;
        let stored_address = cx.own_record().address.to_bus_endpoint();
        cx.update_own_record(|record| record.version.sequence += 1);
        self.gossip.update_own_address(cx);
        self.membership.update_goal(cx, &mut self.gossip);
        self.membership.store_identity(cx);
        if !cx.is_alone() {
            self.gossip.probe_address(cx, stored_address);
        }
    }

    /// The id from `CLUSTER MYID`.
    pub fn node_id(&self) -> NodeId {
        self.cx.node_id
    }

    /// The shard of which this node is a server.
    pub fn shard_id(&self) -> ShardId {
        self.cx.shard_id()
    }

    /// Takes the next action to execute.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// When [`Input::Deadline`] is next needed.
    pub fn next_deadline(&self) -> Time {
        self.cx.clock.next_deadline
    }

    /// Registers a gossip link that another node has opened to the address `local_ip`.
    pub fn accept_link(&mut self, now: Time, local_ip: String) -> LinkId {
        self.gossip.accept_link(&mut self.cx, now, local_ip)
    }

    /// The cluster as this node knows it. It takes time in proportion to the number of nodes.
    pub fn build_view(&self) -> ClusterView {
        ClusterView::build(&self.cx, &self.monitors, self.router.is_cluster_down())
    }

    /// The last thousand handovers of this process that have ended, and then those in progress.
    pub fn iter_handovers(&self) -> impl Iterator<Item = &HandoverStatus> {
        self.slots.handovers.iter_statuses()
    }

    /// The gossip links.
    pub fn list_links(&self) -> Vec<GossipLinkStatus> {
        self.gossip.list_links()
    }

    /// Processes `input`, and applies every rule that it may have enabled.
    pub fn handle(&mut self, now: Time, status: ShardStatus, input: Input) {
        let stall = now.duration_since(self.cx.clock.next_deadline.max(self.cx.now()));
        self.cx.clock.now = self.cx.now().max(now);
        if stall > STALL_THRESHOLD {
            self.gossip.extend_timeouts(stall);
            self.monitors.extend_timeouts(now, stall);
        }
        if status.has_changed_since(&self.cx.status) {
            self.slots_deadline = Time::ZERO;
        }
        self.cx.status = status;
        self.dispatch_input(input);
        self.advance();
    }

    fn dispatch_input(&mut self, input: Input) {
        let Cluster { cx, gossip, monitors, slots, .. } = self;
        let now = cx.now();
        let mut concerns_slots = matches!(
            input,
            Input::Request(..)
                | Input::TransferOffered(_)
                | Input::TransferReady(_)
                | Input::TransferFailed(..)
                | Input::SettingsChanged(_)
        );
        match input {
            Input::Opened(id, local_ip) if gossip.has_link(id) => gossip.handle_opened(cx, id, local_ip),
            Input::Opened(id, _) => monitors.handle_opened(now, id),
            Input::Closed(id) | Input::Refused(id) if gossip.has_link(id) => gossip.handle_closed(now, id),
            Input::Closed(id) => monitors.handle_link_end(now, id, LinkEnd::Closed),
            Input::Refused(id) => monitors.handle_link_end(now, id, LinkEnd::Refused),
            Input::Denied(id, reason) if gossip.has_link(id) => gossip.handle_denied(cx, id, reason),
            Input::Denied(id, _) => monitors.handle_link_end(now, id, LinkEnd::Denied),
            Input::Received(id, message) => {
                if let Some((sender, message)) = gossip.handle_message(cx, id, message) {
                    slots.handle_message(cx, gossip, sender, message);
                    concerns_slots = true;
                }
            }
            Input::ReceivedControl(id, message) => monitors.handle_message(cx, id, message),
            Input::Loaded(loaded_slots) => self.membership.handle_loaded(loaded_slots),
            Input::Request(id, request) => {
                if let Err(error) = self.start_request(id, request) {
                    self.cx.respond(id, Err(error));
                }
            }
            Input::TransferOffered(offer) => slots.handovers.handle_offer(cx, *offer),
            Input::TransferReady(id) => slots.handovers.handle_ready(now, id),
            Input::TransferFailed(id, reason) => {
                slots.handovers.fail(now, Some(id), &HandoverError::Transfer(reason))
            }
            Input::NodesStored => cx.nodes_file.finish_write(),
            Input::StateStored => {
                cx.state_revisions.finish_write(self.writing_state_revision);
                monitors.invalidate();
            }
            Input::SettingsChanged(settings) => {
                cx.settings = *settings;
                monitors.invalidate();
                gossip.update_own_address(cx);
            }
            Input::ShardChanged | Input::Deadline => {}
        }
        if concerns_slots {
            self.slots_deadline = Time::ZERO;
        }
    }

    /// An error is the response. Otherwise the component responds.
    fn start_request(&mut self, id: RequestId, request: Request) -> Result<(), RequestError> {
        let Cluster { cx, gossip, membership, monitors, slots, .. } = self;
        match request {
            Request::Meet(_) if cx.is_removed() => return Err(RequestError::NodeRemoved(cx.node_id)),
            Request::Meet(address) => gossip.start_meet(cx.now(), id, address),
            Request::Forget(node_id) => membership.forget(cx, id, node_id)?,
            Request::Reset { is_hard } => membership.reset(cx, id, is_hard)?,
            Request::Replicate(node_id) => membership.replicate(cx, id, node_id)?,
            Request::LeaveShard => membership.leave_shard(cx, id)?,
            Request::SaveConfig => membership.save(cx, id),
            Request::Failover(mode) => monitors.request_failover(cx, id, mode)?,
            Request::AddSlots(added_slots) => slots.claims.add_request(cx.now(), id, added_slots, true),
            Request::DeleteSlots(deleted_slots) => {
                slots.claims.add_request(cx.now(), id, deleted_slots, false)
            }
            Request::SetConfigEpoch(epoch) => slots.epochs.request_epoch(cx, id, epoch)?,
            Request::BumpEpoch => slots.epochs.request_bump(cx, id)?,
            Request::Export(handover_id, moved_slots, target_id) => {
                let result = slots.handovers.start_export(cx, handover_id, moved_slots, target_id);
                cx.respond(id, result);
            }
            Request::Import(handover_id, moved_slots) => {
                let result = slots.handovers.start_import(cx, handover_id, moved_slots);
                cx.respond(id, result);
            }
            Request::CancelHandovers(handover_id) => {
                slots.handovers.fail(cx.now(), handover_id, &HandoverError::Cancelled);
                cx.respond(id, Ok(()));
            }
        }
        Ok(())
    }

    fn advance(&mut self) {
        let cx = &mut self.cx;
        cx.clock.next_deadline = Time::MAX;
        if let Some(configuration) =
            cx.configuration().filter(|known| cx.topology.is_newer_configuration(known))
        {
            cx.topology.merge_configuration(configuration.clone().into(), None);
        }
        self.apply_topology_changes();
        let Cluster { cx, gossip, membership, monitors, .. } = self;
        gossip.advance(cx);
        let is_topology_current = cx.is_alone() || !gossip.synced_node_ids().is_empty();
        if std::mem::replace(&mut self.is_topology_current, is_topology_current) != is_topology_current {
            monitors.invalidate();
            self.slots_deadline = Time::ZERO;
        }
        if gossip.is_identity_confirmed() {
            let was_promoting = monitors.is_promoting();
            monitors.advance(cx, is_topology_current);
            monitors.publish_verdicts(cx, gossip.iter_unreachable_ids(cx));
            if was_promoting != monitors.is_promoting() {
                self.slots_deadline = Time::ZERO;
            }
        }
        membership.advance_requests(cx, gossip, monitors);
        self.voter_selection.advance(cx);
        membership.update_goal(cx, gossip);
        // The rules above may need to run again on their own changes.
        if self.apply_topology_changes() {
            self.cx.clock.arm_timer(self.cx.now());
        }
        self.advance_slots();
        self.gossip.flood_changes(&mut self.cx);
        self.store_files();
        self.cx.actions.extend(self.cx.deferred_actions.drain(..));
    }

    /// Returns whether there were any.
    fn apply_topology_changes(&mut self) -> bool {
        let has_changes = self.cx.topology.has_changes();
        while self.cx.topology.has_changes() {
            let changes = self.cx.topology.take_changes();
            self.gossip.handle_changes(&changes);
            self.monitors.handle_changes(&mut self.cx, &changes.shard_ids);
            if changes.has_membership_change {
                self.voter_selection.invalidate();
                self.monitors.invalidate();
            }
            if changes.has_membership_change || changes.has_slot_change || !changes.configurations.is_empty()
            {
                self.cx.nodes_file.mark_dirty();
            }
            if changes.has_removal {
                self.cx.state_revisions.mark_dirty();
            }
            let interval = ROUTING_INTERVAL_PER_NODE * self.cx.topology.node_count() as u32;
            let is_urgent = interval < ms(1) || changes.shard_ids.contains(&self.cx.shard_id());
            let deadline = if is_urgent { Time::ZERO } else { self.slots_advanced_at + interval };
            self.slots_deadline = self.slots_deadline.min(deadline);
        }
        has_changes
    }

    fn advance_slots(&mut self) {
        let Cluster { cx, gossip, slots, .. } = self;
        if cx.clock.poll_deadline(self.slots_deadline) {
            let other_deadline = std::mem::replace(&mut cx.clock.next_deadline, Time::MAX);
            slots.advance(cx, gossip);
            self.router.update(
                cx,
                &slots.collect_arriving_slots(cx),
                self.monitors.is_promoting(),
                self.is_topology_current,
            );
            self.slots_deadline = cx.clock.next_deadline;
            self.slots_advanced_at = cx.now();
            cx.clock.arm_timer(other_deadline);
        }
    }

    fn store_files(&mut self) {
        let Cluster { cx, monitors, .. } = self;
        if let Some(revision) = cx.state_revisions.start_write() {
            self.writing_state_revision = revision;
            let state = PersistentState {
                node_id: Some(cx.node_id),
                directory_id: cx.settings.directory_id,
                voters: monitors.export_voters(),
                removed_nodes: cx
                    .topology
                    .iter_records()
                    .filter(|record| record.version.is_removed)
                    .cloned()
                    .collect(),
            };
            cx.actions.push_back(Action::StoreState(state.into()));
        }
        if cx.nodes_file.start_write(&mut cx.clock, cx.topology.node_count()) {
            let text = format_nodes_file(&ClusterView::build(cx, monitors, false));
            cx.actions.push_back(Action::StoreNodes(text));
        }
    }
}
