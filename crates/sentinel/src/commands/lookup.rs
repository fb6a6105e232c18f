//! The commands with which clients look up a master, and the delay of their replies during a failover.
//!
//! A client that gets the address of a failed master, or finds it flagged as down, backs off: node-redis and
//! Predis sleep for 1 s. A protected group usually has a new master much sooner, so the reply waits for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvd_engine::{Engine, Result};
use kvd_failover::{Endpoint, GroupProtectionReason, GroupStatus, Monitor, ProtectionState, Time};
use kvd_resp::{Args, Reply};
use tokio::sync::watch;

use super::{decode_argument, fields};
use crate::loopback::LoopbackMapping;
use crate::shared_state::{Core, Sentinel};

/// The limit applies to a failover and not to each request, so a group that stays down delays no more replies.
const MAX_DELAY: Duration = Duration::from_millis(250);

/// Both kvsentinel and Redis Sentinel give their connections a name with this prefix.
const PEER_NAME_PREFIX: &str = "sentinel-";

/// The groups that were looked up while their master was changing, by name.
#[derive(Default)]
pub(crate) struct DelayedLookups(BTreeMap<String, Delay>);

struct Delay {
    deadline: Time,
    /// Dropping it wakes the requests that wait.
    release_sender: watch::Sender<()>,
}

impl DelayedLookups {
    /// Releases the replies for the groups whose master is no longer changing.
    pub fn release_finished(&mut self, monitor: &Monitor, now: Time) {
        self.0.retain(|name, _| {
            monitor.get_group_status(now, name).is_ok_and(|group| is_master_changing(&group))
        });
    }

    /// Returns the timeout and the release signal of a lookup of `group`, or `None` to reply at once.
    fn start_delay(&mut self, group: &GroupStatus, now: Time) -> Option<(Duration, watch::Receiver<()>)> {
        if !is_master_changing(group) {
            return None;
        }
        let delay = self.0.entry(group.name.into()).or_insert_with(|| Delay {
            deadline: now + MAX_DELAY.saturating_sub(group.master.link.sdown_duration.unwrap_or_default()),
            release_sender: watch::Sender::new(()),
        });
        (now < delay.deadline).then(|| (delay.deadline.duration_since(now), delay.release_sender.subscribe()))
    }
}

fn is_master_changing(group: &GroupStatus) -> bool {
    // Clients notice a crash as early as the control link does, which is before the master counts as down.
    group.count_members() > 1
        && (group.failover_state.is_some()
            || group.is_successor_pending
            || group.protection.state == ProtectionState::Waiting
            || group.protection.reason == GroupProtectionReason::NoControlLink)
}

type WriteLookupReply = fn(&mut Reply, &Core, Time, &str, &LoopbackMapping);

/// Calls `write_reply` once the group `name` has its new master, or its delay has expired.
fn reply_after_failover(
    sentinel: &Arc<Sentinel>,
    engine: &mut Engine,
    name: &str,
    write_reply: WriteLookupReply,
) -> Result {
    let (mut guard, now) = sentinel.lock();
    let core = &mut *guard;
    let mapping = core.create_loopback_mapping(engine);
    // A delayed reply to another sentinel would also delay the votes on its connection.
    let can_delay = engine.can_block() && !engine.client().name().starts_with(PEER_NAME_PREFIX);
    let group = can_delay.then(|| core.monitor.get_group_status(now, name).ok()).flatten();
    let Some((timeout, mut release_receiver)) =
        group.and_then(|group| core.delayed_lookups.start_delay(&group, now))
    else {
        write_reply(engine.reply(), core, now, name, &mapping);
        return Ok(());
    };
    drop(guard);
    let (sentinel, name) = (sentinel.clone(), name.to_owned());
    engine.defer_reply(move |mut reply| {
        Box::pin(async move {
            let _ = tokio::time::timeout(timeout, release_receiver.changed()).await;
            let (core, now) = sentinel.lock();
            write_reply(&mut reply, &core, now, &name, &mapping);
            reply
        })
    });
    Ok(())
}

pub(super) fn get_master_addr_by_name(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_after_failover(sentinel, engine, &decode_argument(args, 2), |reply, core, _, name, mapping| {
        match core.monitor.get_master_address(name) {
            Some(Endpoint { host, port }) => {
                reply.write_bulk_array([mapping.map_host(&host), &port.to_string()])
            }
            None => reply.write_null_array(),
        }
    })
}

pub(super) fn master(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    reply_after_failover(sentinel, engine, &decode_argument(args, 2), |reply, core, now, name, mapping| {
        match core.monitor.get_group_status(now, name) {
            Ok(group) => fields::write_master(reply, &group, &core.groups[group.name], mapping),
            Err(error) => reply.write_error(error.to_string()),
        }
    })
}

/// Waits only on a sentinel with one group, so that a failover delays no client of another group.
pub(super) fn masters(sentinel: &Arc<Sentinel>, engine: &mut Engine, _: Args) -> Result {
    let (core, now) = sentinel.lock();
    if let Some(name) = core.groups.keys().next().filter(|_| core.groups.len() == 1).cloned() {
        drop(core);
        return reply_after_failover(sentinel, engine, &name, |reply, core, now, _, mapping| {
            write_masters(reply, core, now, mapping)
        });
    }
    let mapping = core.create_loopback_mapping(engine);
    write_masters(engine.reply(), &core, now, &mapping);
    Ok(())
}

fn write_masters(reply: &mut Reply, core: &Core, now: Time, mapping: &LoopbackMapping) {
    let groups = core.monitor.iter_group_statuses(now);
    reply.begin_array(groups.len());
    groups.for_each(|group| fields::write_master(reply, &group, &core.groups[group.name], mapping));
}
