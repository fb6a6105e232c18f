//! Which node serves each slot. `Address` says how to reach a node.

use std::sync::Arc;

use crate::{SlotRange, SlotSet};

/// How requests for a slot are treated.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Route<Address> {
    /// They run if this node is a master that serves clients, and are held otherwise. A demotion turns it into
    /// [`Route::Held`].
    Local,
    /// This node replicates the slot from this master. It serves shard channels and the reads of READONLY
    /// clients, and redirects the rest. If it is a master, it holds them all.
    Replicated(Arc<Address>),
    /// They are redirected to this master. The slot's keys are hidden until it is local or replicated again.
    Remote(Arc<Address>),
    /// They wait for the end of a failover or a handover, and fail after the hold timeout.
    Held,
    /// They fail, because the slot's shard has no master.
    Down,
    /// They fail, because no shard owns the slot.
    Unassigned,
}

/// The routes of all slots.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Routing<Address> {
    /// In ascending order. A slot that is not listed is [`Route::Unassigned`].
    pub routes: Vec<(SlotRange, Route<Address>)>,
    /// Requests with keys fail, except as `cluster-allow-reads-when-down` and
    /// `cluster-allow-pubsubshard-when-down` permit.
    pub is_cluster_down: bool,
    /// Another shard has these slots, so a master deletes their keys. A replica ignores them.
    pub obsolete_slots: SlotSet,
    /// Slots are moving to or from this shard. A flush is held, because it might miss their keys.
    pub has_handover: bool,
}

impl<Address> Routing<Address> {
    /// Removes what only a master may do.
    pub fn revoke_master_routes(&mut self) {
        self.obsolete_slots = SlotSet::default();
        let local_routes = self.routes.iter_mut().filter(|(_, route)| matches!(route, Route::Local));
        local_routes.for_each(|(_, route)| *route = Route::Held);
    }

    /// Applies `convert` to the address in each route.
    pub fn map_addresses<Converted>(self, convert: impl Fn(&Address) -> Converted) -> Routing<Converted> {
        let convert_route = |route: Route<Address>| match route {
            Route::Local => Route::Local,
            Route::Replicated(master) => Route::Replicated(convert(&master).into()),
            Route::Remote(master) => Route::Remote(convert(&master).into()),
            Route::Held => Route::Held,
            Route::Down => Route::Down,
            Route::Unassigned => Route::Unassigned,
        };
        let Self { routes, is_cluster_down, obsolete_slots, has_handover } = self;
        let routes = routes.into_iter().map(|(range, route)| (range, convert_route(route))).collect();
        Routing { routes, is_cluster_down, obsolete_slots, has_handover }
    }
}
