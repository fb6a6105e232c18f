//! The subcommands that assign and unassign slots.

use std::sync::Arc;

use kvd_cluster::{ClusterView, Request, RequestError};
use kvd_engine::{Engine, Error, Result, err};
use kvd_resp::Args;
use kvd_slots::SlotSet;
use tokio::sync::Notify;

use super::{merge_distinct_ranges, parse_slot, parse_slot_ranges, run_request};
use crate::Server;
use crate::cluster::status::{collect_assigned_slots, get_own_shard};

/// The net effect of the commands in transactions, which cannot wait for a decision.
///
/// `--cluster fix` sends `DELSLOTS`, `ADDSLOTS` and `BUMPEPOCH` in one transaction for each slot. The first two
/// cancel out for a slot that this shard owns, so it stays in service.
#[derive(Default)]
pub struct QueuedSlotChanges {
    deleted_slots: SlotSet,
    added_slots: SlotSet,
    bumps_epoch: bool,
    change_added: Arc<Notify>,
}

impl QueuedSlotChanges {
    fn add_slots(&mut self, view: &ClusterView, slots: &SlotSet) -> std::result::Result<(), RequestError> {
        check_is_master(view)?;
        let busy_slots =
            collect_assigned_slots(view).difference(&self.deleted_slots).union(&self.added_slots);
        if let Some(slot) = slots.intersection(&busy_slots).first() {
            return Err(RequestError::SlotBusy(slot));
        }
        self.added_slots = self.added_slots.union(&slots.difference(&self.deleted_slots));
        self.deleted_slots = self.deleted_slots.difference(slots);
        Ok(())
    }

    fn delete_slots(&mut self, view: &ClusterView, slots: &SlotSet) -> std::result::Result<(), RequestError> {
        check_is_master(view)?;
        let own_slots = &get_own_shard(view).slots;
        let deletable_slots = own_slots.difference(&self.deleted_slots).union(&self.added_slots);
        if let Some(slot) = slots.difference(&deletable_slots).first() {
            let is_foreign = !own_slots.contains(slot) && collect_assigned_slots(view).contains(slot);
            return Err(if is_foreign {
                RequestError::SlotNotOwned(slot)
            } else {
                RequestError::SlotUnassigned(slot)
            });
        }
        self.deleted_slots = self.deleted_slots.union(&slots.difference(&self.added_slots));
        self.added_slots = self.added_slots.difference(slots);
        Ok(())
    }

    fn take_requests(&mut self) -> Vec<Request> {
        let [deleted_slots, added_slots] =
            [&mut self.deleted_slots, &mut self.added_slots].map(std::mem::take);
        let requests = [
            (!deleted_slots.is_empty()).then_some(Request::DeleteSlots(deleted_slots)),
            (!added_slots.is_empty()).then_some(Request::AddSlots(added_slots)),
            std::mem::take(&mut self.bumps_epoch).then_some(Request::BumpEpoch),
        ];
        requests.into_iter().flatten().collect()
    }
}

fn check_is_master(view: &ClusterView) -> std::result::Result<(), RequestError> {
    let master = get_own_shard(view).master();
    if master.is_some_and(|master| master.record.id == view.node_id) {
        Ok(())
    } else {
        Err(RequestError::NotMaster)
    }
}

pub async fn submit_queued_slot_changes(server: Arc<Server>) {
    let queue = &server.cluster().queued_slot_changes;
    let change_added = queue.lock().change_added.clone();
    loop {
        change_added.notified().await;
        let requests = {
            // The lock is free once the transaction has ended.
            let _engine = server.daemon.engine.lock().await;
            queue.lock().take_requests()
        };
        for request in requests {
            if let Err(error) = server.submit_cluster_request(request).await {
                tracing::warn!("a CLUSTER command in a transaction has failed: {error}");
            }
        }
    }
}

fn change_slots(server: &Arc<Server>, engine: &mut Engine, slots: SlotSet, is_added: bool) -> Result {
    if engine.can_block() {
        let request = if is_added { Request::AddSlots(slots) } else { Request::DeleteSlots(slots) };
        return run_request(server, engine, request);
    }
    let view = server.build_cluster_view();
    let queue = &mut *server.cluster().queued_slot_changes.lock();
    let result = if is_added { queue.add_slots(&view, &slots) } else { queue.delete_slots(&view, &slots) };
    result.map_err(|error| err!("{error}"))?;
    queue.change_added.notify_one();
    Ok(engine.reply().write_ok())
}

fn parse_slot_list(args: Args) -> Result<SlotSet> {
    merge_distinct_ranges(args.skip(2).iter().map(|arg| parse_slot(arg).map(|slot| slot..=slot)))
}

fn parse_range_list(args: Args, command: &str) -> Result<SlotSet> {
    if args.len().is_multiple_of(2) {
        parse_slot_ranges(args.skip(2))
    } else {
        Err(Error::wrong_arity(command))
    }
}

pub fn addslots(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    change_slots(server, engine, parse_slot_list(args)?, true)
}

pub fn addslotsrange(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    change_slots(server, engine, parse_range_list(args, "cluster|addslotsrange")?, true)
}

pub fn delslots(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    change_slots(server, engine, parse_slot_list(args)?, false)
}

pub fn delslotsrange(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    change_slots(server, engine, parse_range_list(args, "cluster|delslotsrange")?, false)
}

pub fn flushslots(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    if engine.db().keyspace().key_count() > 0 {
        return Err(err!("DB must be empty to perform CLUSTER FLUSHSLOTS."));
    }
    let view = server.build_cluster_view();
    match &get_own_shard(&view).slots {
        slots if slots.is_empty() || check_is_master(&view).is_err() => Ok(engine.reply().write_ok()),
        slots => change_slots(server, engine, slots.clone(), false),
    }
}

pub fn bumpepoch(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let view = server.build_cluster_view();
    let (previous_epoch, current_epoch) = (get_own_shard(&view).config_epoch, view.compute_current_epoch());
    let format_result =
        move |epoch| format!("{} {epoch}", if epoch == previous_epoch { "STILL" } else { "BUMPED" });
    if !engine.can_block() {
        let queue = &mut *server.cluster().queued_slot_changes.lock();
        queue.bumps_epoch = true;
        queue.change_added.notify_one();
        let is_highest = previous_epoch == current_epoch && current_epoch > 0;
        return Ok(engine
            .reply()
            .write_status(format_result(current_epoch.saturating_add((!is_highest).into()))));
    }
    let (response, server) = (server.submit_cluster_request(Request::BumpEpoch), server.clone());
    engine.defer_reply(|mut reply| {
        Box::pin(async move {
            match response.await {
                Ok(()) => reply
                    .write_status(format_result(get_own_shard(&server.build_cluster_view()).config_epoch)),
                Err(error) => reply.write_error(err!("{error}").text()),
            }
            reply
        })
    });
    Ok(())
}
