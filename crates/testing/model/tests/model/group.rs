use kvd_model::group::Fault::*;
use kvd_model::group::*;

use crate::{assert_invariants_hold, assert_violates, read_extra_depth};

/// A bootstrapped group into which `initial_faults` have just been injected.
fn build_model(
    server_count: usize,
    initial_faults: &[Fault],
    faults: &[Fault],
    fault_budget: u8,
) -> GroupModel {
    GroupModel {
        server_count,
        sentinel_count: 1,
        is_bootstrapped: true,
        initial_faults: initial_faults.into(),
        faults: faults.into(),
        fault_budget: fault_budget + read_extra_depth(),
        tick_count: 3,
        mutation: None,
    }
}

/// Every fault under which the invariants apply.
fn list_all_faults(server_count: usize, sentinel_count: usize) -> Vec<Fault> {
    let mut faults = vec![Stall, Reset, Resume];
    for index in 0..server_count {
        faults.extend([
            Isolate(Actor::Server(index)),
            Pause(index),
            FinalSync(index),
            Promote(index),
            PromoteAsSoleMember(index),
        ]);
        faults.extend([
            Switchover(index),
            RequestRemoval(index),
            Write(index),
            ChangeLease(index),
            ChangeReadLease(index),
            Crash(index, CrashKind::Process),
        ]);
        faults.extend(
            [CrashKind::Process, CrashKind::Power, CrashKind::Disk]
                .map(|crash_kind| Restart(index, crash_kind)),
        );
    }
    faults.extend(
        (0..sentinel_count).flat_map(|index| [Isolate(Actor::Sentinel(index)), LoseAcceptorState(index)]),
    );
    faults
}

#[test]
fn invariants_hold_after_any_single_fault() {
    assert_invariants_hold(
        build_model(3, &[], &list_all_faults(3, 1), 1).check(),
        &[PROMOTION, MEMBER_REMOVAL, MEMBER_ADDITION, LEASE_CHANGE, FORCED_RECONFIGURATION],
    );
}

#[test]
fn promotion_fences_a_live_master() {
    assert_invariants_hold(
        build_model(2, &[Promote(1)], &[Stall, Reset, Write(0)], 2).check(),
        &[PROMOTION, STALE_MASTER],
    );
}

#[test]
fn chained_promotions_keep_acknowledged_writes() {
    let faults = [Promote(1), Promote(2), PromoteAsSoleMember(2), Pause(1)];
    assert_invariants_hold(
        build_model(3, &[Isolate(Actor::Server(0)), Promote(1)], &faults, 2).check(),
        &[CHAINED_PROMOTION, STALE_MASTER],
    );
}

#[test]
fn added_member_has_all_acknowledged_writes() {
    let faults = [Stall, Promote(1), Write(0)];
    assert_invariants_hold(
        build_model(2, &[Restart(1, CrashKind::Power)], &faults, 2).check(),
        &[MEMBER_REMOVAL, MEMBER_ADDITION, PROMOTION],
    );
}

#[test]
fn recovered_member_has_all_acknowledged_writes() {
    let faults = [0, 1]
        .map(|index| [Restart(index, CrashKind::Process), Restart(index, CrashKind::Power), Promote(index)])
        .concat();
    assert_invariants_hold(
        build_model(2, &[Restart(1, CrashKind::Process)], &faults, 2).check(),
        &[RECOVERED_MEMBER_PROMOTION, ALL_MEMBERS_LOSE_WRITES],
    );
}

#[test]
fn switchover_keeps_acknowledged_writes() {
    let faults = [Stall, Promote(2), Restart(0, CrashKind::Process), Restart(1, CrashKind::Power)];
    assert_invariants_hold(
        build_model(3, &[Switchover(0)], &faults, 1).check(),
        &[PROMOTION, CHAINED_PROMOTION],
    );
}

#[test]
fn transfer_from_an_isolated_master_keeps_acknowledged_writes() {
    for server_count in [2, 3] {
        let model = GroupModel { tick_count: 11, ..build_model(server_count, &[LoseReplicas(0)], &[], 0) };
        assert_invariants_hold(model.clone().check(), &[PROMOTION]);
        let faults =
            vec![Stall, Resume, Promote(1), Restart(0, CrashKind::Power), Restart(1, CrashKind::Power)];
        let fault_budget = model.fault_budget + 1;
        assert_invariants_hold(GroupModel { faults, fault_budget, ..model }.check(), &[PROMOTION]);
    }
}

#[test]
fn clean_shutdowns_keep_acknowledged_writes() {
    let faults = [Stall, Shutdown(1), Promote(1), Restart(1, CrashKind::Power)];
    assert_invariants_hold(
        build_model(2, &[Shutdown(0)], &faults, 1).check(),
        &[CLEAN_SHUTDOWN, PROMOTION, MEMBER_REMOVAL],
    );
}

#[test]
fn lease_change_keeps_a_single_master() {
    let faults = [Pause(0), PromoteAsSoleMember(1), ChangeLease(0), ChangeLease(1)];
    assert_invariants_hold(build_model(2, &[ChangeLease(0)], &faults, 2).check(), &[LEASE_CHANGE, PROMOTION]);
}

/// With the longer `sync-timeout`, there is a heartbeat only at every second tick.
#[test]
fn lease_renewals_keep_a_single_master() {
    let faults = [Stall, Pause(0), PromoteAsSoleMember(1), ChangeReadLease(0), Write(0)];
    let model = GroupModel { tick_count: 4, ..build_model(2, &[ChangeLease(0)], &faults, 2) };
    assert_invariants_hold(model.check(), &[LEASE_RENEWAL, PROMOTION]);
}

#[test]
fn voter_change_preserves_agreement() {
    let faults = [Stall, Promote(1), LoseAcceptorState(1), Restart(0, CrashKind::Power)];
    let model = GroupModel { sentinel_count: 3, ..build_model(2, &[LoseAcceptorState(0)], &faults, 1) };
    assert_invariants_hold(model.check(), &[VOTER_CHANGE, PROMOTION]);
}

#[test]
fn forced_reconfiguration_preserves_invariants() {
    let faults = [Stall, Promote(1), Restart(0, CrashKind::Power), Restart(1, CrashKind::Process)];
    let model = GroupModel {
        sentinel_count: 3,
        tick_count: 7,
        ..build_model(2, &[LoseAcceptorState(0), LoseAcceptorState(1)], &faults, 1)
    };
    assert_invariants_hold(model.check(), &[FORCED_RECONFIGURATION]);
}

#[test]
fn restarted_master_recovers_without_voter_majority() {
    let initial_faults = [LoseAcceptorState(0), LoseAcceptorState(1), Restart(0, CrashKind::Process)];
    let faults = [
        Stall,
        Promote(1),
        Restart(0, CrashKind::Process),
        Restart(0, CrashKind::Disk),
        Restart(1, CrashKind::Power),
    ];
    let model =
        GroupModel { sentinel_count: 3, tick_count: 7, ..build_model(2, &initial_faults, &faults, 1) };
    assert_invariants_hold(model.check(), &[NEW_MASTER_WITHOUT_VOTERS, FORCE_REQUIRED]);
}

#[test]
fn clean_shutdown_succeeds_without_voter_majority() {
    let faults = [Stall, RequestRemoval(1), Switchover(0), Restart(0, CrashKind::Process)];
    let model = GroupModel { sentinel_count: 2, ..build_model(2, &[LoseAcceptorState(1)], &faults, 2) };
    assert_invariants_hold(model.check(), &[MEMBER_REMOVAL, NEW_MASTER_WITHOUT_VOTERS]);
}

#[test]
fn bootstrap_preserves_invariants() {
    let faults = [Stall, Reset, Restart(0, CrashKind::Power), ToggleProtection(0)];
    let model = GroupModel {
        sentinel_count: 2,
        is_bootstrapped: false,
        tick_count: 4,
        ..build_model(2, &[], &faults, 1)
    };
    assert_invariants_hold(
        model.check(),
        &[MEMBER_ADDITION, RECOVERED_MEMBER_PROMOTION, PROTECTION_DISABLED],
    );
}

#[test]
fn aborted_bootstrap_never_becomes_active() {
    let model = GroupModel {
        sentinel_count: 3,
        is_bootstrapped: false,
        tick_count: 4,
        ..build_model(2, &[], &[Stall, AbortBootstrap(0)], 2)
    };
    assert_invariants_hold(model.check(), &[MEMBER_ADDITION, PROTECTION_DISABLED]);
}

#[test]
fn protection_can_be_disabled_and_bootstrapped_again() {
    let faults = [Stall, ToggleProtection(0), Promote(1)];
    assert_invariants_hold(
        build_model(2, &[ToggleProtection(0)], &faults, 2).check(),
        &[PROTECTION_DISABLED, PROMOTION],
    );
}

#[test]
fn forced_promotion_preserves_agreement() {
    let faults = [Stall, Force(1), Force(2), ForceWithoutQuorum(1), ForceWithoutQuorum(2)];
    assert_invariants_hold(build_model(3, &[Restart(1, CrashKind::Disk)], &faults, 1).check(), &[PROMOTION]);
}

#[test]
fn invariants_hold_under_random_fault_sequences() {
    for (server_count, sentinel_count) in [(2, 1), (3, 3)] {
        let faults = list_all_faults(server_count, sentinel_count);
        let model =
            GroupModel { sentinel_count, tick_count: 12, ..build_model(server_count, &[], &faults, 8) };
        let report = model.sample(1, 15_000 * 10usize.pow(read_extra_depth().into()));
        assert_invariants_hold(
            report,
            &[PROMOTION, CHAINED_PROMOTION, RECOVERED_MEMBER_PROMOTION, STALE_MASTER],
        );
    }
}

#[test]
fn mutations_are_detected() {
    let power_cut = |index| Restart(index, CrashKind::Power);
    for (mutation, invariant, initial_faults, faults) in [
        (Mutation::IgnoresLease, SINGLE_MASTER, PromoteAsSoleMember(1), &[Pause(0)][..]),
        (Mutation::KeepsPendingReplies, MEMBERS_IN_SYNC, Isolate(Actor::Server(0)), &[Promote(1)]),
        (
            Mutation::AcknowledgesBeforeAofWrite,
            MEMBERS_IN_SYNC,
            Crash(0, CrashKind::Process),
            &[Restart(1, CrashKind::Process)],
        ),
        (Mutation::ReplicaAcknowledgesBeforeSync, MEMBERS_IN_SYNC, FinalSync(1), &[Pause(0), power_cut(1)]),
        (Mutation::MasterRepliesBeforeSync, MEMBERS_IN_SYNC, Crash(1, CrashKind::Process), &[power_cut(0)]),
        (Mutation::BootIdIsReused, MEMBERS_IN_SYNC, Write(0), &[power_cut(0)]),
    ] {
        println!("{mutation:?}");
        assert_violates(
            GroupModel { mutation: Some(mutation), ..build_model(2, &[initial_faults], faults, 2) }.check(),
            invariant,
        );
    }
}
