//! The invariants of forced promotions that do not know of each other.
//!
//! Neither side can report that it supersedes the other before they meet. So each promotion must be announced by
//! `+data-loss`, and a sentinel must publish it again when it leaves a branch for one that does not descend from it.

use std::collections::{BTreeMap, BTreeSet};

use kvd_failover::{Event, GroupConfiguration, GroupId, NodeEvent, RunId};

use crate::simulation::{GROUP, Node, Sim};

/// The ancestry of the branches, as observed from outside.
#[derive(Default)]
pub(super) struct BranchHistory {
    parent_ids: BTreeMap<(GroupId, u64), u64>,
    /// The branch that each server process was last seen on.
    process_branch_ids: BTreeMap<RunId, u64>,
    /// Each running sentinel's incarnation, its configuration, and the count of events when it reached that branch.
    sentinel_views: BTreeMap<Node, (u32, GroupConfiguration, usize)>,
    /// The servers for whose forced promotion `+data-loss` has been published.
    pub announced_targets: BTreeSet<Node>,
}

impl BranchHistory {
    /// Call it when `configuration` is first seen.
    pub fn record_decision(&mut self, configuration: &GroupConfiguration) {
        let branch_id = configuration.version.get_branch_id();
        let creator_branch_id = self.process_branch_ids.get(&configuration.version.creator_run_id);
        if let Some(&parent_id) = creator_branch_id.filter(|&&parent_id| parent_id < branch_id) {
            self.parent_ids.entry((configuration.group_id, branch_id)).or_insert(parent_id);
        }
    }

    pub fn record_process(&mut self, run_id: RunId, branch_id: u64) {
        self.process_branch_ids.insert(run_id, branch_id);
    }

    fn is_descendant(&self, later: &GroupConfiguration, earlier: &GroupConfiguration) -> bool {
        let get_parent = |branch_id: &u64| self.parent_ids.get(&(later.group_id, *branch_id)).copied();
        std::iter::successors(Some(later.version.get_branch_id()), get_parent)
            .any(|branch_id| branch_id == earlier.version.get_branch_id())
    }
}

/// Whether `event` announces a promotion that may lose writes.
pub(super) fn is_data_loss(event: &Event) -> bool {
    matches!(event, Event::Node(_, NodeEvent::DataLoss(_)))
}

impl Sim {
    /// Call it when the sentinel has begun to store `current`, after it has published the events of that step.
    pub(crate) fn check_branch_change(&mut self, sentinel: Node, current: Option<&GroupConfiguration>) {
        let incarnation = self.host(sentinel).incarnation;
        let get_key = |configuration: &GroupConfiguration| {
            (configuration.group_id, configuration.version.get_branch_id())
        };
        let branches = &mut self.invariants.branches;
        let previous = branches.sentinel_views.get(&sentinel).filter(|view| view.0 == incarnation);
        if previous.map(|view| get_key(&view.1)) == current.map(get_key) {
            return;
        }
        if let Some(((_, previous, event_index), current)) = previous.zip(current)
            && previous.group_id == current.group_id
            && !branches.is_descendant(current, previous)
        {
            assert!(
                self.events[*event_index..].iter().any(|(node, event)| *node == sentinel
                    && matches!(event, Event::Node(_, NodeEvent::BranchDiscarded { .. }))),
                "{sentinel:?} discards a forced master of {GROUP}, and +data-loss is not published"
            );
        }
        match current {
            Some(current) => {
                branches.sentinel_views.insert(sentinel, (incarnation, current.clone(), self.events.len()))
            }
            None => branches.sentinel_views.remove(&sentinel),
        };
    }
}
