//! The master fails at every step of a bootstrap or a promotion. Protection must never prevent a failover.

use std::cell::Cell;
use std::time::Duration;

use kvd_sim::{Sim, for_each_seed, ms};

use crate::*;

/// Shorter than most message and fsync latencies, so that some seed puts the fault between any two steps.
const FAULT_TIME_STEP: Duration = ms(2);

/// Replays the run from `create_sim`, and calls `inject_fault` one `FAULT_TIME_STEP` later each time, until
/// `is_complete` holds before the fault.
fn sweep_fault_times(
    create_sim: impl Fn(u64) -> Sim,
    is_complete: impl Fn(&Sim) -> bool,
    inject_fault: impl Fn(&mut Sim),
) {
    for_each_seed(2, |seed| {
        for step_index in 0.. {
            let mut sim = create_sim(seed);
            let is_last_step = sim.run_while(FAULT_TIME_STEP * step_index, |sim| !is_complete(sim));
            inject_fault(&mut sim);
            if is_last_step {
                return assert!(
                    step_index > 2,
                    "the change completed within 2 steps, so the sweep tests nothing"
                );
            }
            assert!(step_index < 1000, "the change did not complete within 1000 steps");
        }
    });
}

fn is_protected(sim: &Sim) -> bool {
    sim.find_protected_master().is_some()
}

/// Runs the group unprotected, and returns it just as its master starts the bootstrap.
fn prepare_bootstrap(mut sim: Sim) -> Sim {
    sim.kvd_mut(A).settings.is_protection_enabled = false;
    sim.clear_faults();
    sim.run_for(ms(600));
    sim.kvd_mut(A).settings.is_protection_enabled = true;
    sim
}

/// Asserts that another server accepts writes without an operator, and that the failed nodes rejoin after a
/// restart.
fn assert_fails_over(sim: &mut Sim, old_master: Node) {
    let has_successor = |sim: &Sim| {
        sim.list_masters().iter().any(|&node| node != old_master && sim.get_reported_master(S1) == node)
    };
    sim.run_until(ms(3000), "a failover", has_successor);
    sim.take_outage();
    assert_outage_within(sim, 700);
    sim.clear_faults();
    assert_ne!(run_until_protected(sim, 3000), old_master);
    assert_eq!(sim.loss_count(), 0);
}

#[test]
fn master_failure_during_bootstrap_causes_failover() {
    let faults: [fn(&mut Sim); 4] = [
        |sim| sim.crash(A),
        |sim| sim.pause(A),
        |sim| [A, S0].into_iter().for_each(|node| sim.power_off(node)),
        |sim| sim.partition(&[A, S0]),
    ];
    for inject_fault in faults {
        sweep_fault_times(
            |seed| prepare_bootstrap(Sim::new(seed, build_default_layout())),
            is_protected,
            |sim| {
                inject_fault(sim);
                assert_fails_over(sim, A);
            },
        );
    }
}

#[test]
fn master_of_an_aborted_bootstrap_preserves_its_writes() {
    let abort_count = Cell::new(0);
    let create_sim = |seed| prepare_bootstrap(Sim::new(seed, build_default_layout()));
    sweep_fault_times(create_sim, is_protected, |sim| {
        sim.partition(&[A]);
        sim.run_until(ms(5000), "B and C are the members", |sim| {
            sim.members().len() == 2 && !sim.members().contains(&A)
        });
        sim.run_for(ms(300));
        let generation = sim.configuration().unwrap().version.generation;
        let has_missed_abort =
            sim.get_node(A).configuration().is_some_and(|stale| stale.version.generation < generation);
        sim.clear_faults();
        run_until_protected(sim, 5000);
        if has_missed_abort {
            abort_count.update(|count| count + 1);
            sim.run_until(ms(2000), "A preserves its data", |sim| sim.kvd(A).preserved_copy_count == 1);
        }
    });
    assert!(abort_count.get() > 0, "no partition aborted a bootstrap that A had completed");
}

#[test]
fn master_failure_during_a_second_bootstrap_causes_failover() {
    let create_sim = |seed| prepare_bootstrap(Sim::new_converged(seed, build_default_layout()));
    sweep_fault_times(create_sim, is_protected, |sim| {
        sim.crash(A);
        assert_fails_over(sim, A);
    });
}

#[test]
fn master_failure_right_after_the_first_sync_causes_failover() {
    let create_sim = |seed| {
        let mut sim = Sim::new(seed, build_default_layout());
        sim.kvd_mut(A).settings.full_sync_time = ms(500);
        sim.clear_faults();
        sim.run_until(ms(2000), "a first sync", |sim| count_full_syncs(sim) > 0);
        sim
    };
    sweep_fault_times(create_sim, is_protected, |sim| {
        sim.crash(A);
        assert_fails_over(sim, A);
    });
}

#[test]
fn replica_that_has_not_finished_its_first_sync_is_not_promoted() {
    for_each_seed(5, |seed| {
        let mut sim = Sim::new(seed, build_default_layout());
        sim.kvd_mut(A).settings.full_sync_time = ms(2000);
        sim.clear_faults();
        sim.run_for(ms(1000));
        assert_eq!(sim.get_status(S0).protection.reason.to_string(), "no replica is a member yet");
        sim.power_off(A);
        assert!(!sim.run_while(ms(5000), |sim| sim.list_masters().is_empty()));
        sim.clear_faults();
        assert_eq!(run_until_protected(&mut sim, 4000), A);
    });
}

#[test]
fn master_without_replicas_does_not_bootstrap() {
    for_each_seed(5, |seed| {
        let mut sim = Sim::new(seed, build_default_layout());
        [A, S0, S1, S2].into_iter().for_each(|node| sim.start(node));
        sim.run_for(ms(2000));
        assert_eq!(
            sim.get_status(S0).protection.reason.to_string(),
            "the master has no replica that is a kvd"
        );
        sim.clear_faults();
        assert_eq!(run_until_protected(&mut sim, 1000), A);
    });
}

#[test]
fn successor_failure_during_promotion_causes_another_failover() {
    let failover_triggers: [fn(&mut Sim); 2] = [|sim| sim.crash(A), |sim| sim.fail_over(S0).unwrap()];
    for trigger_failover in failover_triggers {
        let create_sim = |seed| {
            let mut sim = Sim::new_converged(seed, build_default_layout());
            sim.kvd_mut(B).settings.priority = 1;
            sim.run_for(ms(200));
            trigger_failover(&mut sim);
            sim
        };
        sweep_fault_times(
            create_sim,
            |sim| sim.find_protected_master() == Some(B),
            |sim| {
                sim.crash(B);
                assert_fails_over(sim, B);
            },
        );
    }
}
