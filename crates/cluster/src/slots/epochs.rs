//! The epoch that clients and tools see for a shard. No rule depends on it, but some clients take the slot map with
//! the highest epoch, and tools expect the epochs to differ.

use std::time::Duration;

use kvd_failover::{GroupConfiguration, ShardSlots, Time};

use crate::context::Context;
use crate::request::REQUEST_TIMEOUT;
use crate::{RequestError, RequestId, ms};

/// An epoch that is outdated or not unique is changed after this time, so that the change delays no failover.
const REPAIR_DELAY: Duration = ms(500);

#[derive(Debug, Default)]
pub(crate) struct Epochs {
    /// Each request with the lowest epoch that satisfies it, and its start.
    requests: Vec<(RequestId, u64, Time)>,
    invalid_since: Option<Time>,
}

fn compute_highest_other_epoch(cx: &Context) -> u64 {
    let other_ids = cx.topology.shards().keys().filter(|id| **id != cx.shard_id());
    other_ids.map(|id| cx.topology.get_config_epoch(*id)).max().unwrap_or(0)
}

impl Epochs {
    pub fn request_epoch(&mut self, cx: &Context, id: RequestId, epoch: u64) -> Result<(), RequestError> {
        if !cx.is_alone() {
            return Err(RequestError::NotAlone);
        } else if cx.topology.get_config_epoch(cx.shard_id()) != 0 {
            return Err(RequestError::EpochAlreadySet);
        }
        self.requests.push((id, epoch, cx.now()));
        Ok(())
    }

    pub fn request_bump(&mut self, cx: &Context, id: RequestId) -> Result<(), RequestError> {
        cx.is_listed_as_master().ok_or(RequestError::NotMaster)?;
        self.requests.push((id, compute_highest_other_epoch(cx).saturating_add(1), cx.now()));
        Ok(())
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let current_epoch = cx.master_configuration().map(GroupConfiguration::compute_config_epoch);
        self.requests.retain(|&(id, epoch, started_at)| {
            let is_done = current_epoch >= Some(epoch);
            let has_ended = is_done || cx.clock.poll_deadline(started_at + REQUEST_TIMEOUT);
            if has_ended {
                cx.respond(
                    id,
                    is_done.ok_or(RequestError::TimedOut("the shard's voters have decided nothing")),
                );
            }
            !has_ended
        });
    }

    pub fn update_slots(
        &mut self,
        cx: &mut Context,
        configuration: &GroupConfiguration,
        next: &mut ShardSlots,
        has_gained_slots: bool,
    ) {
        let current_epoch = configuration.compute_config_epoch();
        // The shards with one epoch take different new ones, so one round is enough.
        let lower_shards = cx.topology.shards().range(..configuration.group_id);
        let lower_configurations = lower_shards.filter_map(|(_, shard)| shard.configuration.as_ref());
        let rank =
            lower_configurations.filter(|other| other.compute_config_epoch() == current_epoch).count() as u64;
        let is_invalid = rank > 0 || next.base_epoch != configuration.epoch && !cx.is_alone();
        self.invalid_since = is_invalid.then(|| self.invalid_since.unwrap_or(cx.now()));
        let is_due = self.invalid_since.is_some_and(|since| cx.clock.poll_deadline(since + REPAIR_DELAY));
        let repaired_epoch = (is_due || has_gained_slots).then(|| {
            let highest_epoch = compute_highest_other_epoch(cx).saturating_add(rank.max(1));
            highest_epoch.max(current_epoch.saturating_add(has_gained_slots.into()))
        });
        let requested_epochs =
            self.requests.iter().map(|(_, epoch, _)| *epoch).filter(|epoch| *epoch > current_epoch);
        if let Some(epoch) = requested_epochs.chain(repaired_epoch).max() {
            next.config_epoch = epoch;
            next.base_epoch = configuration.epoch;
        }
    }
}
