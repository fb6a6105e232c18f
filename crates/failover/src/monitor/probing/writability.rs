//! Determines whether the master would acknowledge a write now, and why not.

use std::time::Duration;

use crate::monitor::context::Context;
use crate::monitor::request_timer::RequestTimer;
use crate::monitor::topology::{NodeKind, Server, Topology};
use crate::monitor::{Reply, Request, ServerInfo, infer_write_blocker};
use crate::time::ms;
use crate::{CallError, Time, WriteBlocker};

/// Longer than the maximum ping period plus a round trip.
const RESPONSE_TIMEOUT: Duration = ms(2000);
const MIN_REPLICAS_PERIOD: Duration = ms(2000);

/// What a server's replies show about its ability to accept writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct Writability {
    inferred_blocker: Option<WriteBlocker>,
    has_save_error: bool,
    /// `INFO` has it only while `min-replicas-to-write` is set.
    good_replica_count: Option<u64>,
    min_replica_count: Option<u64>,
    min_replicas_timer: RequestTimer,
    is_config_get_rejected: bool,
    disk_failure_since: Option<Time>,
}

impl Writability {
    pub(super) fn read_info(&mut self, info: &ServerInfo) {
        // A kvd reports its blocker itself, and the control link delivers it sooner than INFO.
        let is_self_reported = info.get_field("write_blocker").is_some();
        self.inferred_blocker =
            infer_write_blocker(|name| info.get_field(name)).filter(|_| !is_self_reported);
        self.has_save_error = info.get_field("rdb_last_bgsave_status") == Some("err");
        let good_replica_count =
            info.get_field("min_slaves_good_slaves").filter(|_| !info.supports_protection);
        self.good_replica_count = good_replica_count.and_then(|count| count.parse().ok());
    }

    pub(super) fn handle_reboot(&mut self) {
        self.is_config_get_rejected = false;
    }

    pub fn handle_min_replicas_reply(&mut self, result: Result<Reply, CallError>) {
        self.min_replicas_timer.finish();
        match result {
            Ok(Reply::Integer(count)) => self.min_replica_count = Some(count),
            // Each retry would add an entry to the server's ACL log.
            Ok(_) => {
                self.min_replica_count = None;
                self.is_config_get_rejected = true;
            }
            Err(_) => {}
        }
    }
}

/// Reads the master's `min-replicas-to-write`, if its `INFO` shows that it is set.
pub(in crate::monitor) fn poll_min_replicas(cx: &mut Context, topology: &mut Topology) {
    let Server { link, writability, .. } = topology.master_mut();
    let is_needed = writability.good_replica_count.is_some() && !writability.is_config_get_rejected;
    if is_needed && link.is_open() && writability.min_replicas_timer.try_start(cx, MIN_REPLICAS_PERIOD) {
        topology.send_request(cx, NodeKind::Server, topology.master_address.clone(), Request::GetMinReplicas);
    }
}

pub(in crate::monitor) fn find_write_blocker(master: &Server) -> Option<WriteBlocker> {
    let Server { link, control, writability, info, .. } = master;
    let status_blocker = control
        .status()
        .and_then(|status| status.write_blocker.or(status.is_hung.then_some(WriteBlocker::Busy)));
    let ping_blocker = link.ping_error().and_then(|error| match error.split_once(' ')? {
        ("MISCONF", message) if message.contains("AOF") => Some(WriteBlocker::AofFailed),
        ("MISCONF", _) => Some(WriteBlocker::SnapshotFailed),
        ("BUSY", _) => Some(WriteBlocker::Busy),
        _ => None,
    });
    let reported_blocker = status_blocker.or(ping_blocker);
    // The inferences below would be stale on a link that is not usable.
    if reported_blocker.is_some() || !link.is_usable() {
        return reported_blocker;
    }
    let replica_counts = writability.good_replica_count.zip(writability.min_replica_count);
    let lacks_replicas = replica_counts.is_some_and(|(good_count, min_count)| good_count < min_count);
    // Redis shows a write pause only by delaying PUBLISH while it replies to PING.
    let is_paused = info.is_not_kvd()
        && link.hello_pending_since.is_some_and(|since| link.last_reply_at > since + RESPONSE_TIMEOUT);
    (writability.inferred_blocker)
        .or(lacks_replicas.then_some(WriteBlocker::TooFewReplicas))
        .or(is_paused.then_some(WriteBlocker::Paused))
}

/// Whether `server` replies to pings. A server that is down for another reason may do so.
pub(in crate::monitor) fn is_responsive(now: Time, server: &Server, down_after: Duration) -> bool {
    let Server { link, control, info, .. } = server;
    let has_recent_reply = now.duration_since(link.last_reply_at) < RESPONSE_TIMEOUT;
    info.latest().is_some()
        && !control.is_connection_refused()
        && !link.is_disconnected()
        && link
            .unanswered_since
            .is_none_or(|since| now.duration_since(since) < down_after && has_recent_reply)
}

/// Returns since when the master has rejected writes with `MISCONF` while a replica could replace it.
///
/// Redis replies to `PING` with that error too, and so is down. A kvd continues to serve reads, and a
/// failover would interrupt those for nothing unless a replica has a working disk.
pub(in crate::monitor) fn track_disk_failure(now: Time, topology: &mut Topology) -> Option<Time> {
    let can_replace_master = |replica: &Server| {
        let status = replica.control.status();
        replica.link.is_usable()
            && replica.info.priority() != 0
            && !replica.writability.has_save_error
            && replica.writability.inferred_blocker.is_none()
            && status.is_none_or(|status| status.ineligible_reason.is_none())
            && (topology.configuration()).is_none_or(|configuration| {
                status.is_some_and(|status| configuration.has_member(status.run_id))
            })
    };
    let blocker = topology.master().control.status().and_then(|status| status.write_blocker);
    let is_failing = matches!(blocker, Some(WriteBlocker::AofFailed | WriteBlocker::SnapshotFailed))
        && topology.iter_replicas().any(|(_, replica)| can_replace_master(replica));
    let master_since = topology.master_since;
    let failure_since = &mut topology.master_mut().writability.disk_failure_since;
    *failure_since = is_failing.then(|| failure_since.unwrap_or(now).max(master_since));
    *failure_since
}
