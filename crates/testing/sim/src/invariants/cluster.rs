//! The invariants of a cluster, checked against replies and decided configurations.
//!
//! If a shard loses writes in a case that the guarantees exclude, its slots are exempt for the rest of the run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kvd_cluster::ShardId;
use kvd_failover::{GroupConfiguration, ShardSlots, SlotOwner, Time};
use kvd_slots::SlotSet;

use crate::cluster::{MODEL_SLOT_COUNT, get_first_slot};
use crate::kvd::{ClientReply, CommandKind};
use crate::simulation::{Node, Sim};
use crate::write_history::Write;

#[derive(Default)]
pub(super) struct ClusterChecker {
    shards: BTreeMap<ShardId, ShardState>,
    slots: [SlotState; MODEL_SLOT_COUNT],
}

struct ShardState {
    /// The latest decided configuration, even if no process knows of the decision.
    configuration: GroupConfiguration,
    /// The last write of the shard that a reply, or an import's report of readiness, has depended on.
    acknowledged: Write,
}

#[derive(Default)]
struct SlotState {
    /// The last write that was acknowledged or shown to a client.
    acknowledged: Write,
    /// The decided owner with the highest version.
    owner: SlotOwner,
    /// When each earlier owner lost the slot.
    released_at: BTreeMap<ShardId, Time>,
    /// Every server that has been master of a shard that had the slot.
    past_masters: BTreeSet<Node>,
    is_exempt: bool,
}

fn get_slot_owner(slots: &ShardSlots, slot_index: usize) -> SlotOwner {
    let slot = get_first_slot(slot_index);
    slots.assignments.iter_within(&(slot..=slot)).next().map(|(_, owner)| owner).unwrap_or_default()
}

impl Sim {
    /// The latest decided configuration of the shard.
    pub fn get_shard_configuration(&self, id: ShardId) -> Option<&GroupConfiguration> {
        self.invariants.cluster.shards.get(&id).map(|shard| &shard.configuration)
    }

    pub(crate) fn iter_shard_configurations(&self) -> impl Iterator<Item = &GroupConfiguration> {
        self.invariants.cluster.shards.values().map(|shard| &shard.configuration)
    }

    /// The master of the shard that owns the model slot, according to the latest decisions.
    pub fn find_slot_master(&self, slot_index: usize) -> Option<Node> {
        let configuration =
            self.get_shard_configuration(self.invariants.cluster.slots[slot_index].owner.shard_id?)?;
        Some(Node::from_addr(&configuration.master.addr))
    }

    pub(crate) fn list_past_masters(&self, slot_index: usize) -> Vec<Node> {
        self.invariants.cluster.slots[slot_index].past_masters.iter().copied().collect()
    }

    pub(crate) fn get_acknowledged_slot_write(&self, slot_index: usize) -> Write {
        self.invariants.cluster.slots[slot_index].acknowledged
    }

    /// How many model slots the invariants no longer cover.
    pub fn count_exempt_slots(&self) -> usize {
        self.invariants.cluster.slots.iter().filter(|slot| slot.is_exempt).count()
    }

    pub(crate) fn is_slot_exempt(&self, slot_index: usize) -> bool {
        self.invariants.cluster.slots[slot_index].is_exempt
    }

    /// Whether the data of `node` has every acknowledged write of the model slot.
    pub fn has_slot_writes(&self, node: Node, slot_index: usize) -> bool {
        let last_write = self.get_slot_data(self.kvd(node).get_last_write())[slot_index];
        self.cluster.slot_history.contains(last_write, self.get_acknowledged_slot_write(slot_index))
    }

    /// Whether the slot may rightly have become unassigned, because its shard has lost its last node.
    pub(crate) fn may_be_orphaned(&self, slot_index: usize) -> bool {
        self.is_slot_exempt(slot_index)
            || self
                .find_slot_master(slot_index)
                .is_some_and(|master| self.cluster.removed_nodes.contains(&master))
    }

    /// After a shard has started a new history, the latest decisions may be on no disk. The expected state is then
    /// that of the running servers.
    pub(crate) fn discard_lost_branches(&mut self) {
        if self.count_exempt_slots() < MODEL_SLOT_COUNT {
            return;
        }
        let configurations = self.servers().filter_map(|node| self.get_node(node).configuration().cloned());
        let mut configurations = Vec::from_iter(configurations);
        configurations.sort_by_key(|configuration| configuration.version);
        let ClusterChecker { shards, slots } = &mut self.invariants.cluster;
        let build_state = |configuration| ShardState { configuration, acknowledged: Write::default() };
        let latest = BTreeMap::from_iter(configurations.into_iter().map(|known| (known.group_id, known)));
        for (index, slot) in slots.iter_mut().enumerate() {
            let owners =
                latest.values().filter_map(|known| Some(get_slot_owner(known.slots.as_ref()?, index)));
            slot.owner = owners.max().unwrap_or_default();
        }
        shards.extend(latest.into_iter().map(|(id, configuration)| (id, build_state(configuration))));
    }

    /// The voters may have decided a release that no node has learned of. Once the operator has removed the source's
    /// last node, nothing completes that decision, so the slot is orphaned like any other of that shard.
    pub(crate) fn discard_unlearned_releases(&mut self) {
        let views = Vec::from_iter(self.servers().map(|node| self.get_cluster(node).build_view()));
        let known_shards = || views.iter().flat_map(|view| &view.shards);
        for index in 0..MODEL_SLOT_COUNT {
            let SlotState { owner, released_at, .. } = &self.invariants.cluster.slots[index];
            let Some((&source_id, _)) = released_at.iter().max_by_key(|(_, time)| **time) else { continue };
            let target = owner.shard_id.and_then(|id| self.get_shard_configuration(id)?.slots.as_ref());
            let is_unlearned = target.is_some_and(|slots| get_slot_owner(slots, index) != *owner)
                && known_shards().all(|shard| !shard.slots.contains(get_first_slot(index)));
            if is_unlearned && known_shards().all(|shard| shard.id != source_id) {
                let source = SlotOwner { version: owner.version - 1, shard_id: Some(source_id) };
                self.invariants.cluster.slots[index].owner = source;
            }
        }
    }

    /// Exempts the slots that the shard owns or imports.
    fn exempt_shard_slots(&mut self, id: ShardId) {
        let ClusterChecker { shards, slots } = &mut self.invariants.cluster;
        let shard_slots = shards.get(&id).and_then(|shard| shard.configuration.slots.as_deref());
        let imported_slots = shard_slots.map(ShardSlots::collect_imported_slots).unwrap_or_default();
        for (index, slot) in slots.iter_mut().enumerate() {
            slot.is_exempt |=
                slot.owner.shard_id == Some(id) || imported_slots.contains(get_first_slot(index));
        }
        self.trace(format_args!("the slots of shard {id:.8} are exempt"));
    }

    pub(crate) fn check_slot_reply(
        &mut self,
        node: Node,
        ClientReply { command, last_write, visible_write }: ClientReply,
    ) {
        let shard_id = self.get_node(node).group_id().expect("a cluster node is in a shard");
        self.record_shard_write(shard_id, visible_write);
        let index = command.slot_index;
        let slot_write = self.get_slot_data(last_write)[index];
        let has_lease =
            command.kind == CommandKind::Write || command.sent_at >= self.invariants.leases_invalid_until;
        let slot = &mut self.invariants.cluster.slots[index];
        if slot.is_exempt {
            return;
        }
        let history = &self.cluster.slot_history;
        if has_lease {
            let was_owner =
                slot.released_at.get(&shard_id).is_some_and(|released_at| command.sent_at <= *released_at);
            assert!(
                slot.owner.shard_id == Some(shard_id) || was_owner,
                "{node:?} serves model slot {index}, which its shard does not own"
            );
            assert!(
                history.contains(slot_write, command.last_acknowledged),
                "{node:?} answers for model slot {index} without an acknowledged write"
            );
        }
        if command.kind != CommandKind::ReadUnmodified && !history.contains(slot.acknowledged, slot_write) {
            assert!(
                history.contains(slot_write, slot.acknowledged),
                "{node:?} loses an acknowledged write of model slot {index}"
            );
            slot.acknowledged = slot_write;
        }
    }

    /// Another shard's stream would replace or delete the keys of a replica in the shard with `shard_id`. Until
    /// a master serves its new shard, its engine has only the writes of the old one.
    pub(crate) fn check_replica_shard(&self, master: Node, shard_id: Option<ShardId>) {
        let node = self.get_node(master);
        assert!(
            node.shard_id() == shard_id || !node.build_shard_status().is_serving,
            "{master:?} replicates to another shard"
        );
    }

    /// The source may remove its keys from now on, so the target's writes up to `offset` must last.
    pub(crate) fn record_committed_import(&mut self, node: Node, offset: u64) {
        let write = self.write_history.find_ancestor(self.process(node).data.last_write, offset);
        self.get_node(node).group_id().into_iter().for_each(|id| self.record_shard_write(id, write));
    }

    fn record_shard_write(&mut self, id: ShardId, write: Write) {
        if let Some(shard) = self.invariants.cluster.shards.get_mut(&id)
            && self.write_history.contains(write, shard.acknowledged)
        {
            shard.acknowledged = write;
        }
    }

    pub(super) fn record_shard_decision(&mut self, new: &GroupConfiguration) {
        self.end_rollbacks(new);
        let old = self.get_shard_configuration(new.group_id).cloned();
        let is_bootstrap = (new.version.generation, new.version.sequence) == (1, 1);
        let replaces_lost_generation = old.as_ref().is_some_and(|old| self.is_lost_generation(old, new));
        match &old {
            Some(_) if replaces_lost_generation => self.exempt_all_slots(),
            // The new branch may undo any decision of the old one, which may go on deciding.
            Some(old) if is_bootstrap || old.version.get_branch_id() != new.version.get_branch_id() => {
                assert!(
                    if is_bootstrap { self.cluster.has_lost_files } else { self.has_sent_takeover() },
                    "shard {:.8} starts a new history, although it has lost no file and got no TAKEOVER",
                    new.group_id
                );
                self.exempt_all_slots();
            }
            Some(old) if new.supersedes(old) && old.term() != new.term() => self.check_shard_master(old, new),
            _ => {}
        }
        let may_be_orphaned: [bool; MODEL_SLOT_COUNT] =
            std::array::from_fn(|index| self.may_be_orphaned(index));
        let old_slots = old.as_ref().and_then(|old| old.slots.clone());
        // The only shard of a cluster takes a slot without a claim.
        let is_claimable = |index| {
            old_slots.as_deref().is_some_and(|slots| {
                slots.claims.contains(get_first_slot(index))
                    || get_slot_owner(slots, index).shard_id.is_none()
            })
        };
        let ClusterChecker { shards, slots } = &mut self.invariants.cluster;
        if old.is_none_or(|old| new.supersedes(&old) || is_bootstrap || replaces_lost_generation) {
            let acknowledged = shards.get(&new.group_id).map(|shard| shard.acknowledged).unwrap_or_default();
            shards.insert(new.group_id, ShardState { configuration: new.clone(), acknowledged });
        }
        let shard_slots = new.slots.as_deref().expect("a shard's configuration has slots");
        let imported_slots = shard_slots.collect_imported_slots();
        for (index, slot) in slots.iter_mut().enumerate() {
            let owner = get_slot_owner(shard_slots, index);
            if owner.shard_id == Some(new.group_id) || imported_slots.contains(get_first_slot(index)) {
                slot.past_masters.insert(Node::from_addr(&new.master.addr));
            }
            // The version of an orphaned slot may have been lost with the nodes that knew it.
            let is_reclaimed =
                may_be_orphaned[index] && owner.shard_id == Some(new.group_id) && is_claimable(index);
            if owner > slot.owner || is_reclaimed {
                // A release is in the configuration of the previous owner, and a claim in that of the next.
                slot.is_exempt |= may_be_orphaned[index] && owner.shard_id == Some(new.group_id);
                slot.released_at.extend(slot.owner.shard_id.map(|id| (id, self.now)));
                slot.owner = owner;
            }
        }
    }

    /// Whether voters that never knew the generation of `old` promote a server, after every member of that
    /// generation has lost its state file.
    fn is_lost_generation(&self, old: &GroupConfiguration, new: &GroupConfiguration) -> bool {
        let has_generation = |node: Node| {
            let stored = self.kvd(node).disk.persistent_state.configuration.as_ref();
            stored.is_some_and(|stored| {
                stored.group_id == old.group_id && stored.version.generation >= old.version.generation
            })
        };
        new.version.generation < old.version.generation
            && new.term() != old.term()
            && !old.members().any(|member| has_generation(Node::from_addr(&member.addr)))
    }

    fn exempt_all_slots(&mut self) {
        self.trace(format_args!("every slot is exempt"));
        self.invariants.cluster.slots.iter_mut().for_each(|slot| slot.is_exempt = true);
    }

    fn check_shard_master(&mut self, old: &GroupConfiguration, new: &GroupConfiguration) {
        self.speed_up_clients();
        let acknowledged = self.invariants.cluster.shards[&new.group_id].acknowledged;
        let retained_write =
            self.write_history.find_common_ancestor(self.get_last_write_of(&new.master), acknowledged);
        if retained_write == acknowledged {
            return;
        }
        let mut members = old.members().map(|member| Node::from_addr(&member.addr));
        let in_sync_member = members.find(|&member| self.could_prevent_loss(member, old, acknowledged));
        assert!(
            in_sync_member.is_none() || self.is_forced(new),
            "{:?} is made master without an acknowledged write that {in_sync_member:?} has",
            Node::from_addr(&new.master.addr)
        );
        self.invariants.loss_count += 1;
        self.exempt_shard_slots(new.group_id);
        self.invariants
            .cluster
            .shards
            .entry(new.group_id)
            .and_modify(|shard| shard.acknowledged = retained_write);
    }

    fn has_sent_takeover(&self) -> bool {
        !self.invariants.forced_promotions.is_empty()
    }
}

/// Shows model slots in place of hash slots.
pub(super) fn format_slots(f: &mut fmt::Formatter, slots: &ShardSlots) -> fmt::Result {
    let to_indexes = |slots: &SlotSet| {
        Vec::from_iter((0..MODEL_SLOT_COUNT).filter(|index| slots.contains(get_first_slot(*index))))
    };
    write!(f, ", revision {}:", slots.revision)?;
    for index in 0..MODEL_SLOT_COUNT {
        match get_slot_owner(slots, index) {
            SlotOwner { version, shard_id: Some(id) } => write!(f, " {index}={id:.4}/{version}")?,
            SlotOwner { version: 0, .. } => {}
            SlotOwner { version, .. } => write!(f, " {index}=none/{version}")?,
        }
    }
    for (kind, handovers) in [("exports", &slots.exports), ("imports", &slots.imports)] {
        for handover in handovers {
            write!(f, ", {kind} {:?} as {:.8}", to_indexes(&handover.slots), handover.id)?;
        }
    }
    if slots.claims.is_empty() { Ok(()) } else { write!(f, ", claims {:?}", to_indexes(&slots.claims)) }
}
