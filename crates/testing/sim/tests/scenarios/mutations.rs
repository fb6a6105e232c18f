//! Mutation tests: the invariants must fail when a shell violates the contract of its state machine.

use kvd_sim::{DiskFault, Mutation, Sim, catch_failure, ms};

use crate::{A, B, C, FORCE, S0, build_default_layout};

/// Far more seeds than any mutation needs, so that changes to fault injection do not break these tests.
const MAX_SEED_COUNT: u64 = 2000;

#[track_caller]
fn assert_mutation_detected(mutation: Mutation, expected_messages: &[&str]) {
    let mut failures = (0..MAX_SEED_COUNT).filter_map(|seed| {
        catch_failure(|| drop(Sim::run_protected_fault_injection(seed, Some(mutation))))
            .map(|message| (seed, message))
    });
    let (seed, message) = failures.next().expect("no seed below MAX_SEED_COUNT detects the mutation");
    println!("{mutation:?} is detected at seed {seed}: {message}");
    assert!(expected_messages.iter().any(|expected_message| message.contains(expected_message)), "{message}");
}

const LOST_WRITE_MESSAGE: &str = "an acknowledged write";
pub const STALE_READ_MESSAGES: [&str; 2] = ["answers from stale data", "answers while a later master does"];

#[test]
fn detects_acknowledgement_before_aof_write() {
    assert_mutation_detected(Mutation::AcknowledgesBeforeAofWrite, &[LOST_WRITE_MESSAGE]);
}

#[test]
fn detects_acknowledgement_after_fencing() {
    assert_mutation_detected(Mutation::AcknowledgesAfterFencing, &[LOST_WRITE_MESSAGE]);
}

#[test]
fn detects_ignored_commit_offset() {
    assert_mutation_detected(Mutation::IgnoresCommitOffset, &[LOST_WRITE_MESSAGE]);
}

#[test]
fn detects_ignored_lease() {
    assert_mutation_detected(Mutation::IgnoresLease, &STALE_READ_MESSAGES);
}

#[test]
fn detects_held_replies_sent_after_step_down() {
    assert_mutation_detected(
        Mutation::SendsPendingRepliesAfterDemotion,
        &[LOST_WRITE_MESSAGE, STALE_READ_MESSAGES[0]],
    );
}

#[test]
fn detects_skipped_fsync() {
    assert_mutation_detected(Mutation::SkipsFsync, &[LOST_WRITE_MESSAGE]);
}

#[test]
fn detects_skipped_server_state_write() {
    assert_mutation_detected(Mutation::ServerSkipsStateWrite, &["is not on its disk"]);
}

#[test]
fn detects_skipped_sentinel_state_write() {
    assert_mutation_detected(Mutation::SentinelSkipsStateWrite, &["is not on its disk"]);
}

#[test]
fn detects_replication_id_reuse_after_promotion() {
    assert_mutation_detected(
        Mutation::ReusesReplicationId,
        &["a stream that is not its own", LOST_WRITE_MESSAGE],
    );
}

#[test]
fn detects_unchanged_boot_id() {
    assert_mutation_detected(Mutation::ReusesBootId, &[LOST_WRITE_MESSAGE]);
}

#[test]
fn detects_unchanged_directory_id() {
    assert_mutation_detected(Mutation::ReusesDirectoryId, &["a clone of a directory"]);
}

#[test]
fn detects_stale_offset_after_rollback() {
    assert_mutation_detected(Mutation::ReportsOffsetBeforeRollback, &[LOST_WRITE_MESSAGE]);
}

#[test]
fn detects_discarded_data_without_a_copy() {
    assert_mutation_detected(Mutation::SkipsDataPreservation, &["keeps no copy"]);
}

#[test]
fn detects_unreported_disk_stall() {
    assert_mutation_detected(Mutation::OmitsDiskStall, &["has a healthy member, and does not serve"]);
}

#[test]
fn detects_dropped_peer_messages() {
    assert_mutation_detected(Mutation::DropsPeerMessages, &["every member is back"]);
}

/// Uses a fixed scenario, because random faults rarely end with a slow member and no other fault.
#[test]
fn detects_retained_slow_members() {
    let run_with_slow_member = |mutation| {
        catch_failure(|| {
            let mut sim = Sim::new_converged(0, build_default_layout());
            sim.mutation = mutation;
            sim.set_link(C, ms(100), ms(0));
            sim.check_service();
        })
    };
    assert_eq!(run_with_slow_member(None), None);
    assert_eq!(
        run_with_slow_member(Some(Mutation::KeepsSlowMembers)).as_deref(),
        Some("a slow replica delays writes, although it is not needed")
    );
}

/// Uses a fixed scenario, because under random faults a master with a full disk is rarely master for long.
#[test]
fn detects_unreported_write_blocker() {
    let failure = catch_failure(|| {
        let mut sim = Sim::new_converged(0, build_default_layout());
        sim.mutation = Some(Mutation::OmitsWriteBlocker);
        [B, C].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(500));
        sim.set_disk_fault(A, Some(DiskFault::Full));
        sim.run_for(ms(5000));
    });
    assert_eq!(failure.as_deref(), Some("A reports no write blocker, and acknowledges no write"));
}

#[test]
fn detects_ignored_clock_offset() {
    assert_mutation_detected(Mutation::IgnoresClockOffset, &["every TTL changes"]);
}

/// Uses a fixed scenario, because under random faults a server is rarely selected during its full sync.
#[test]
fn detects_data_dropped_without_permission() {
    let failure = catch_failure(|| {
        let mut sim = Sim::new_converged(0, build_default_layout());
        sim.mutation = Some(Mutation::DropsDataWithoutPermission);
        crate::host_faults::run_until_replica_drops_data(&mut sim);
        sim.crash(A);
        sim.run_for(ms(50));
        sim.request_switchover(S0, FORCE).unwrap();
        sim.run_for(ms(3000));
    });
    assert_eq!(failure.as_deref(), Some("B becomes master without its data"));
}

/// Uses a fixed scenario, because random faults rarely force two promotions at once.
#[test]
fn detects_unreported_loss_of_a_branch() {
    let failure = catch_failure(|| {
        let mut sim = Sim::new_converged(0, build_default_layout());
        sim.mutation = Some(Mutation::OmitsBranchLossEvent);
        crate::regressions::force_two_isolated_sides(&mut sim);
        sim.recover();
    });
    assert!(failure.is_some_and(|message| message.contains("discards a forced master")));
}
