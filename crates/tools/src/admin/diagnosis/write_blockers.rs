//! Why a master does not accept writes, and the command that fixes each cause.

use kvd_failover::{WriteBlocker, infer_write_blocker};

use crate::admin::fields::ReplyCode;
use crate::admin::finding::Advice;
use crate::admin::format::{format_sentinel_command, format_server_command};
use crate::admin::report::{NodeState, Report};

const KNOWN_BLOCKERS: [WriteBlocker; 9] = [
    WriteBlocker::DiskStalled,
    WriteBlocker::AofFailed,
    WriteBlocker::SnapshotFailed,
    WriteBlocker::OutOfMemory,
    WriteBlocker::TooFewReplicas,
    WriteBlocker::Paused,
    WriteBlocker::Busy,
    WriteBlocker::Loading,
    WriteBlocker::NotCommitting,
];

/// Returns the blocker that any sentinel reports, or else the one that the master's `INFO` implies.
pub(super) fn find_write_blocker(report: &Report) -> Option<ReplyCode<WriteBlocker>> {
    let master = report.reported_master();
    if let Some(code) = master.observations.find_field("write-blocker") {
        return Some(ReplyCode::from_candidates(code, KNOWN_BLOCKERS));
    }
    // Only kvsentinel has the `writable` field.
    if master.observations.find_field("writable").is_some() || master.state != NodeState::Up {
        return None;
    }
    let blocker = infer_write_blocker(|name| master.info.get(name))?;
    Some(ReplyCode::new(blocker.as_code(), Some(blocker)))
}

/// Returns a description of `blocker`, and the advice.
pub(super) fn explain_write_blocker(report: &Report, blocker: &ReplyCode<WriteBlocker>) -> (String, Advice) {
    let master = report.reported_master();
    let get_number = |name| master.info.get_number(name).unwrap_or(0);
    let advise_command =
        |text, args: &[&str]| Advice::with_command(text, format_server_command(&master.address, args));
    let advise_waiting = |text: &str| {
        Advice::with_command(text, format_sentinel_command(&["status", &report.name, "--wait", "60"]))
    };
    let advise_disk_repair =
        |repair: &str| match report.replicas().iter().any(|replica| replica.is_candidate()) {
            true => Advice::with_command(
                "switch over to a replica",
                format_sentinel_command(&["failover", &report.name]),
            ),
            false => advise_waiting(&format!("{repair}; writes then resume automatically")),
        };
    match blocker.value {
        Some(WriteBlocker::DiskStalled) => {
            ("its disk does not complete writes".into(), advise_disk_repair("repair the master's disk"))
        }
        Some(WriteBlocker::AofFailed) => (
            "it cannot write its AOF (MISCONF)".into(),
            advise_disk_repair("free space on the master's disk, or repair it"),
        ),
        Some(WriteBlocker::SnapshotFailed) => (
            "its last snapshot failed (MISCONF), and stop-writes-on-bgsave-error is on".into(),
            advise_command("fix the error in the master's log, and save again", &["BGSAVE"]),
        ),
        Some(WriteBlocker::OutOfMemory) => {
            let used_memory = get_number("used_memory");
            let maxmemory = get_number("maxmemory");
            let suggested_limit =
                format!("{}mb", (used_memory.max(maxmemory) / 4).saturating_mul(5).div_ceil(1 << 20) + 1);
            (
                format!(
                    "it is out of memory (OOM): used_memory is {used_memory}, and maxmemory is {maxmemory}"
                ),
                advise_command(
                    "delete keys, or raise maxmemory",
                    &["CONFIG", "SET", "maxmemory", &suggested_limit],
                ),
            )
        }
        Some(WriteBlocker::TooFewReplicas) => {
            let replica_count = get_number("min_slaves_good_slaves").to_string();
            (
                format!(
                    "it has {replica_count} good replicas, fewer than min-replicas-to-write (NOREPLICAS)"
                ),
                advise_command(
                    "start more replicas, or lower the setting",
                    &["CONFIG", "SET", "min-replicas-to-write", &replica_count],
                ),
            )
        }
        Some(WriteBlocker::Paused) => (
            "writes are paused by CLIENT PAUSE, a switchover or a shutdown".into(),
            advise_command("if this persists, run", &["CLIENT", "UNPAUSE"]),
        ),
        Some(WriteBlocker::Busy) => (
            "a long command or script is running (BUSY)".into(),
            advise_command("wait, or kill the script if it has not written", &["SCRIPT", "KILL"]),
        ),
        Some(WriteBlocker::Loading) => {
            ("it is loading its data".into(), advise_waiting("wait until loading finishes"))
        }
        Some(WriteBlocker::NotCommitting) => (
            report.protection_reason.clone().unwrap_or("it is waiting for a member's acknowledgement".into()),
            advise_waiting(
                "restart the nodes that are down; writes resume when the member replies or is removed",
            ),
        ),
        Some(WriteBlocker::Unknown) | None => (
            format!("it reports the write blocker {blocker}"),
            advise_command("see the master's log, and run", &["INFO", "replication"]),
        ),
    }
}
