//! Decides what the engine does with a request for each slot.

use std::collections::BTreeMap;
use std::time::Duration;

use kvd_failover::{GroupConfiguration, Term, Time};
use kvd_slots::{SlotRange, SlotSet};

use crate::context::Context;
use crate::{Action, Health, NodeAddress, ShardId, SlotRules, ms};

/// Requests are held at least this long for a failover, before the shard counts as down.
const MIN_FAILOVER_WAIT: Duration = ms(2000);
/// How often a replica checks whether it has applied an import.
const OFFSET_POLL_PERIOD: Duration = ms(20);

/// A route that names masters by the addresses in their records.
pub type Route = kvd_slots::Route<NodeAddress>;
/// What the engine needs to know about the cluster. Its routes cover every slot.
pub type Routing = kvd_slots::Routing<NodeAddress>;

/// A routing, which may reach the engine after the term for which it was computed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TermRouting {
    /// The term in which this process is master, if it is.
    term: Option<Term>,
    routing: Routing,
}

impl TermRouting {
    /// Omits what only a master may do, unless the routing is for the `Node`'s current `master_term`. Call it
    /// under the engine lock.
    pub fn restrict_to_term(&self, master_term: Option<Term>) -> Routing {
        let mut routing = self.routing.clone();
        if self.term != master_term {
            routing.revoke_master_routes();
        }
        routing
    }
}

#[derive(Debug, Default)]
pub(crate) struct Router {
    current: TermRouting,
    was_serving: bool,
    /// The route to each shard's master, for a node that is not that master.
    shard_routes: BTreeMap<ShardId, Route>,
    /// For each shard whose master is not up: since when.
    down_since: BTreeMap<ShardId, Time>,
}

impl Router {
    pub fn is_cluster_down(&self) -> bool {
        self.current.routing.is_cluster_down
    }

    /// `arriving_slots` may have been released to this master. `is_promoting` is true while it expects to
    /// become master. In both cases a redirect could send the client in a circle.
    /// `is_topology_current` is false while nodes.conf is all that this process knows.
    pub fn update(
        &mut self,
        cx: &mut Context,
        arriving_slots: &SlotSet,
        is_promoting: bool,
        is_topology_current: bool,
    ) {
        let is_starting = !is_topology_current && !cx.clock.poll_deadline(cx.started_at + MIN_FAILOVER_WAIT);
        let unassigned_route = if is_starting { Route::Held } else { Route::Unassigned };
        self.update_shard_routes(cx);
        let shard_routes = &self.shard_routes;
        let shard_id = cx.shard_id();
        let rules = SlotRules { shard_id, slot_map: cx.topology.slots() };
        let own_slots = cx.configuration().and_then(|known| known.slots.clone()).unwrap_or_default();
        let term = cx.master_configuration().map(GroupConfiguration::term).filter(|term| {
            cx.topology.get_configuration(shard_id).is_some_and(|latest| latest.term() == *term)
        });
        let has_imported_keys = cx.status.stream_offset >= Some(own_slots.min_read_offset);
        if term.is_none() && cx.status.stream_offset.is_some() && !has_imported_keys {
            cx.clock.arm_timer(cx.now() + OFFSET_POLL_PERIOD);
        }
        let own_route = shard_routes.get(&shard_id).cloned().unwrap_or(Route::Down);
        let (served_slots, served_route, own_route) = match own_route {
            _ if term.is_some() => (rules.collect_served_slots(&own_slots), Route::Local, Route::Held),
            _ if is_promoting => (SlotSet::default(), Route::Held, Route::Held),
            Route::Remote(ref master) if has_imported_keys => {
                (rules.collect_owned_slots(&own_slots), Route::Replicated(master.clone()), own_route.clone())
            }
            _ => (SlotSet::default(), Route::Held, own_route),
        };
        let mut routes = Vec::new();
        for (range, owner) in rules.slot_map.iter() {
            let (slots, inner_route, outer_route) = match owner.shard_id.and_then(|id| shard_routes.get(&id))
            {
                Some(_) if owner.shard_id == Some(shard_id) => (&served_slots, &served_route, &own_route),
                route => (arriving_slots, &Route::Held, route.unwrap_or(&unassigned_route)),
            };
            if slots.is_empty() {
                routes.push((range, outer_route.clone()));
                continue;
            }
            let inner_slots = SlotSet::from(range.clone()).intersection(slots);
            routes.extend(inner_slots.ranges().map(|range| (range, inner_route.clone())));
            let outer_slots = SlotSet::from(range).difference(&inner_slots);
            routes.extend(outer_slots.ranges().map(|range| (range, outer_route.clone())));
        }
        routes.sort_by_key(|(range, _)| *range.start());
        let is_unserved = |(_, route): &(SlotRange, Route)| matches!(route, Route::Down | Route::Unassigned);
        let is_cluster_down = cx.is_removed()
            || routes.iter().all(is_unserved)
            || cx.settings.requires_full_coverage && routes.iter().any(is_unserved);
        let routing = Routing {
            routes,
            is_cluster_down,
            // Until the engine is master, it would ignore them.
            obsolete_slots: match term.is_some() && cx.status.is_serving {
                true => rules.collect_obsolete_slots(&own_slots),
                false => SlotSet::default(),
            },
            has_handover: term.is_some() && !(own_slots.exports.is_empty() && own_slots.imports.is_empty()),
        };
        let routing = TermRouting { term, routing };
        // A master that succeeds itself steps down first, and the engine then drops its routes.
        let was_serving = std::mem::replace(&mut self.was_serving, cx.status.is_serving);
        if routing != self.current || cx.status.is_serving && !was_serving {
            self.current = routing.clone();
            cx.actions.push_back(Action::SetRouting(routing.into()));
        }
    }

    fn update_shard_routes(&mut self, cx: &mut Context) {
        let failover_wait = cx.settings.node_timeout.max(MIN_FAILOVER_WAIT);
        let mut clock = cx.clock;
        let previous_down_since = std::mem::take(&mut self.down_since);
        let build_route = |&id: &ShardId| {
            let master = cx.topology.find_master(id).filter(|master| master.id != cx.node_id);
            let health = master.map_or(Health::Failed, |master| cx.topology.compute_health(master));
            let is_own_master = id == cx.shard_id() && cx.master_configuration().is_some();
            let is_waiting = health != Health::Up && !is_own_master && {
                let down_since = previous_down_since.get(&id).copied().unwrap_or(clock.now);
                self.down_since.insert(id, down_since);
                !clock.poll_deadline(down_since + failover_wait)
            };
            let route = match master {
                _ if is_waiting => Route::Held,
                Some(master) if health != Health::Failed => match self.shard_routes.get(&id) {
                    Some(Route::Remote(address)) if **address == master.address => {
                        Route::Remote(address.clone())
                    }
                    _ => Route::Remote(master.address.clone().into()),
                },
                _ if is_own_master => Route::Held,
                _ => Route::Down,
            };
            (id, route)
        };
        self.shard_routes = cx.topology.shards().keys().map(build_route).collect();
        cx.clock = clock;
    }
}
