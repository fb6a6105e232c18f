//! Decides for each slot whether a request runs, waits or fails.

use kvd_config::Settings;
use kvd_slots::{LAST_SLOT, Slot, SlotBitmap, SlotSet};
use rangemap::RangeInclusiveMap;

use super::{NodeAddress, Route, Routing};
use crate::{Admission, AdmissionMode, Client, Error, Role};

const MIN_HOLD_TIMEOUT_MS: u64 = 2000;

/// What a request does in its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SlotAccess {
    Read,
    Write,
    ShardChannel,
}

/// Why a request for a slot does not run.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Refusal<'a> {
    Held,
    Moved(&'a NodeAddress),
    Unassigned,
    Down,
    /// The cluster is down, and serves only reads.
    DownForWrites,
}

impl Refusal<'_> {
    /// Returns the reply to `client`. For [`Refusal::Held`], it is the reply after the hold timeout.
    pub fn to_error(self, slot: Slot, client: &Client, settings: &Settings) -> Error {
        match self {
            Self::Held => HoldCause::Slot(slot).to_error(),
            Self::Moved(master) => {
                let (host, port) =
                    (master.get_endpoint(&client.peer, settings), master.get_port(client.peer.is_tls));
                Error::from_string(format!("MOVED {slot} {host}:{port}"))
            }
            Self::Unassigned => Error::new("CLUSTERDOWN Hash slot not served"),
            Self::Down => Error::new("CLUSTERDOWN The cluster is down"),
            Self::DownForWrites => {
                Error::new("CLUSTERDOWN The cluster is down and only accepts read commands")
            }
        }
    }
}

/// What a held request waits for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum HoldCause {
    Slot(Slot),
    /// A data command without keys waits until this server serves clients.
    Role,
    /// A flush waits until no slot is moving.
    Handover,
}

impl HoldCause {
    /// Returns the reply to a request that cannot wait any longer.
    pub fn to_error(self) -> Error {
        match self {
            Self::Slot(slot) => Error::from_string(format!(
                "CLUSTERDOWN Hash slot {slot} is waiting for a failover or a handover"
            )),
            Self::Role => {
                Error::new("CLUSTERDOWN This node is waiting for its shard. INFO replication says what for.")
            }
            Self::Handover => {
                Error::new("CLUSTERDOWN Keys cannot be flushed until the slot handovers have ended")
            }
        }
    }
}

/// The slots that the running script may access.
#[derive(Debug, Clone, Copy)]
pub(crate) enum ScriptScope {
    /// All that this server serves.
    AnySlot,
    /// One slot: that of its declared keys, or else of the first key that it accesses.
    OneSlot(Option<Slot>),
}

/// The engine's state in cluster mode.
pub(crate) struct Router {
    routes: RangeInclusiveMap<Slot, Route>,
    is_cluster_down: bool,
    has_handover: bool,
    pub(super) blocked_slots: SlotSet,
    /// Replicated slots whose keys the master has deleted, because they have moved.
    trimmed_slots: SlotSet,
    pub(super) hidden_slots: SlotSet,
    /// The slots for which clients may have subscriptions, watches and cached keys.
    pub(super) owned_slots: SlotSet,
    /// The obsolete slots, until this master can write.
    pub(super) pending_deletion: SlotSet,
    /// The slots in which every request runs.
    served_slots: SlotBitmap,
    held_slots: SlotSet,
    /// When held requests fail, in Unix milliseconds. A timeout starts with the first request that waits, and
    /// is shared, so that each request of a pipeline does not wait for its own.
    slot_deadlines: Vec<(SlotSet, u64)>,
    role_deadline: Option<u64>,
    handover_deadline: Option<u64>,
    pub script_scope: ScriptScope,
}

/// Whether the mode lets clients read data.
pub(crate) fn is_serving(admission: &Admission) -> bool {
    matches!(admission.mode(), AdmissionMode::Open | AdmissionMode::PauseWrites)
}

/// Whether requests for a slot with `route` wait, apart from blocked slots.
fn is_held(route: &Route, admission: &Admission) -> bool {
    let is_master = admission.role() == Role::Master;
    match route {
        Route::Local => !is_master || !is_serving(admission),
        Route::Replicated(_) => is_master || admission.mode() == AdmissionMode::PauseAll,
        Route::Held => true,
        Route::Remote(_) | Route::Down | Route::Unassigned => false,
    }
}

impl Router {
    /// Creates a router that holds every slot.
    pub fn new() -> Self {
        Self {
            routes: RangeInclusiveMap::from_iter([(0..=LAST_SLOT, Route::Held)]),
            is_cluster_down: false,
            has_handover: false,
            blocked_slots: SlotSet::default(),
            trimmed_slots: SlotSet::default(),
            hidden_slots: SlotSet::default(),
            owned_slots: SlotSet::default(),
            pending_deletion: SlotSet::default(),
            served_slots: SlotBitmap::default(),
            held_slots: SlotSet::all(),
            slot_deadlines: Vec::new(),
            role_deadline: None,
            handover_deadline: None,
            script_scope: ScriptScope::AnySlot,
        }
    }

    /// Returns the slots whose route satisfies `predicate`.
    pub fn collect_slots(&self, predicate: impl Fn(&Route) -> bool) -> SlotSet {
        self.routes.iter().filter(|(_, route)| predicate(route)).map(|(range, _)| range.clone()).collect()
    }

    /// Returns the slots of this server's shard.
    pub fn collect_shard_slots(&self) -> SlotSet {
        self.collect_slots(|route| matches!(route, Route::Local | Route::Replicated(_)))
    }

    /// Replaces the routes, and returns the slots that have left this shard. [`Router::refresh`] must follow.
    pub(super) fn set_routes(&mut self, routing: Routing) -> SlotSet {
        let routes = std::iter::once((0..=LAST_SLOT, Route::Unassigned)).chain(routing.routes).collect();
        let old_routes = std::mem::replace(&mut self.routes, routes);
        let is_unchanged = |slot: &Slot| old_routes.get(slot) == self.routes.get(slot);
        self.trimmed_slots = self.trimmed_slots.iter().filter(is_unchanged).collect();
        self.is_cluster_down = routing.is_cluster_down;
        self.has_handover = routing.has_handover;
        // A slot keeps its state while it is held or down, so a failover does not empty SCAN or end subscriptions.
        let shard_slots = self.collect_shard_slots();
        let remote_slots = self.collect_slots(|route| matches!(route, Route::Remote(_)));
        let foreign_slots = remote_slots.union(&self.collect_slots(|route| *route == Route::Unassigned));
        let lost_slots = self.owned_slots.intersection(&foreign_slots);
        self.owned_slots = self.owned_slots.difference(&foreign_slots).union(&shard_slots);
        self.hidden_slots = self.hidden_slots.difference(&shard_slots).union(&remote_slots);
        lost_slots
    }

    /// Discards the routes and deletions that apply only to a master. They may be outdated by the next promotion.
    pub(super) fn handle_demotion(&mut self) {
        for range in self.collect_slots(|route| *route == Route::Local).ranges() {
            self.routes.insert(range, Route::Held);
        }
        self.pending_deletion = SlotSet::default();
    }

    /// Stops serving those of `slots` that are replicated, until their route changes.
    pub fn mark_trimmed(&mut self, slots: &SlotSet) {
        let replicated_slots = self.collect_slots(|route| matches!(route, Route::Replicated(_)));
        self.trimmed_slots = self.trimmed_slots.union(&slots.intersection(&replicated_slots));
    }

    /// Updates what is derived from the routes, the blocked slots and `admission`.
    pub(super) fn refresh(&mut self, admission: &Admission) {
        self.held_slots = self.collect_slots(|route| is_held(route, admission)).union(&self.blocked_slots);
        let local_slots = self.collect_slots(|route| *route == Route::Local && !self.is_cluster_down);
        self.served_slots = SlotBitmap::from(&local_slots.difference(&self.held_slots));
        self.slot_deadlines.retain_mut(|(slots, _)| {
            *slots = slots.intersection(&self.held_slots);
            !slots.is_empty()
        });
        self.role_deadline = self.role_deadline.filter(|_| !is_serving(admission));
        self.handover_deadline = self.handover_deadline.filter(|_| self.has_handover());
    }

    pub fn has_handover(&self) -> bool {
        self.has_handover || !self.blocked_slots.is_empty()
    }

    pub fn has_held_slots(&self) -> bool {
        !self.held_slots.is_empty()
    }

    pub fn find_blocked_slot(&self) -> Option<Slot> {
        self.blocked_slots.first()
    }

    /// Returns the end of a range from `slot` on whose requests are all treated like those for `slot`, if they run.
    pub fn find_last_equivalent_slot(&self, slot: Slot) -> Slot {
        let last_slot = self.routes.get_key_value(&slot).map_or(slot, |(range, _)| *range.end());
        let refused_slots =
            self.blocked_slots.union(&self.trimmed_slots).intersection(&(slot..=last_slot).into());
        refused_slots.first().map_or(last_slot, |refused_slot| slot.max(refused_slot.saturating_sub(1)))
    }

    /// Whether every request for `slot` runs.
    #[inline]
    pub fn is_served(&self, slot: Slot) -> bool {
        self.served_slots.contains(slot)
    }

    /// Returns why a request of `client` for `slot` does not run now, if it does not.
    pub fn find_refusal(
        &self,
        slot: Slot,
        access: SlotAccess,
        client: &Client,
        admission: &Admission,
        settings: &Settings,
    ) -> Option<Refusal<'_>> {
        let route = self.routes.get(&slot).unwrap_or(&Route::Unassigned);
        let is_allowed_when_down = match access {
            SlotAccess::Read => settings.cluster_allow_reads_when_down,
            SlotAccess::Write => false,
            SlotAccess::ShardChannel => settings.cluster_allow_pubsubshard_when_down,
        };
        let is_served_by_replica = match access {
            SlotAccess::Read => {
                client.reads_from_replicas && is_serving(admission) && !admission.is_stale(settings)
            }
            SlotAccess::Write => false,
            SlotAccess::ShardChannel => true,
        };
        match route {
            Route::Unassigned => Some(Refusal::Unassigned),
            Route::Down => Some(Refusal::Down),
            _ if self.is_cluster_down && !is_allowed_when_down => {
                let serves_reads = access == SlotAccess::Write && settings.cluster_allow_reads_when_down;
                Some(if serves_reads { Refusal::DownForWrites } else { Refusal::Down })
            }
            Route::Remote(master) => Some(Refusal::Moved(master)),
            _ if self.held_slots.contains(slot) => Some(Refusal::Held),
            Route::Replicated(master) if !is_served_by_replica || self.trimmed_slots.contains(slot) => {
                Some(Refusal::Moved(master))
            }
            _ => None,
        }
    }

    /// Returns the time at which a request that waits for `cause` fails, and starts that timeout if necessary.
    pub fn get_hold_deadline(&mut self, cause: HoldCause, now: u64, settings: &Settings) -> u64 {
        let deadline = now + MIN_HOLD_TIMEOUT_MS.max(2 * settings.get_node_timeout().as_millis() as u64);
        match cause {
            HoldCause::Role => *self.role_deadline.get_or_insert(deadline),
            HoldCause::Handover => *self.handover_deadline.get_or_insert(deadline),
            HoldCause::Slot(slot) => {
                if let Some(&(_, deadline)) =
                    self.slot_deadlines.iter().find(|(slots, _)| slots.contains(slot))
                {
                    return deadline;
                }
                let timed_slots = self.slot_deadlines.iter().map(|(slots, _)| slots);
                let new_slots =
                    timed_slots.fold(self.held_slots.clone(), |rest, slots| rest.difference(slots));
                self.slot_deadlines.push((new_slots, deadline));
                deadline
            }
        }
    }
}
