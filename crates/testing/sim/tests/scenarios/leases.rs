//! The read lease: its duration, its renewal, and clocks that stop.

use kvd_sim::{Mutation, Sim, catch_failure, ms};

use crate::mutations::STALE_READ_MESSAGES;
use crate::*;

/// Whether `run_steps` makes a master serve a stale read, with any of a few seeds.
fn serves_stale_read(layout: Topology, run_steps: impl Fn(&mut Sim)) -> bool {
    let mut failures =
        (0..20).filter_map(|seed| catch_failure(|| run_steps(&mut Sim::new_converged(seed, layout))));
    failures.next().is_some_and(|message| {
        assert!(STALE_READ_MESSAGES.iter().any(|expected| message.contains(expected)), "{message}");
        true
    })
}

#[test]
fn only_a_lease_of_zero_is_safe_with_a_clock_that_stops() {
    for (read_lease_ms, is_stale_read_expected) in [(0, false), (20, true)] {
        let layout = build_kvd_layout(|settings| settings.read_lease = ms(read_lease_ms));
        let has_stale_read = serves_stale_read(layout, |sim| {
            sim.pause_with_clock(A);
            sim.partition(&[A]);
            sim.run_for(ms(2000));
            sim.resume(A);
            sim.run_for(ms(500));
        });
        assert_eq!(has_stale_read, is_stale_read_expected, "with a lease of {read_lease_ms} ms");
    }
}

#[test]
fn new_master_waits_for_the_lease_that_its_acknowledgements_have_renewed() {
    let mut layout = build_kvd_layout(|settings| {
        settings.sync_timeout = ms(1000);
        settings.read_lease = ms(600);
    });
    layout.tuning.protected_down_after = ms(200);
    for mutation in [None, Some(Mutation::AcknowledgesWithoutLease)] {
        let has_stale_read = serves_stale_read(layout, |sim| {
            sim.mutation = mutation;
            let delay = sim.sample_duration(ms(200));
            sim.run_for(ms(1000) + delay);
            sim.partition(&[A]);
            sim.run_for(ms(1000));
        });
        assert_eq!(has_stale_read, mutation.is_some());
    }
}

#[test]
fn reads_do_not_wait_for_the_lease_at_any_round_trip() {
    for (round_trip_ms, expected_lease_ms) in [(0, 20), (12, 80), (100, 250)] {
        run_lossless_scenario(build_default_layout(), |sim| {
            [B, C].into_iter().for_each(|node| sim.set_link(node, ms(round_trip_ms), ms(0)));
            sim.run_for(ms(2000));
            assert_eq!(sim.get_node(A).get_lease_duration(), Some(ms(expected_lease_ms)));
            let initial_expiry_count = sim.expired_lease_count();
            sim.run_for(ms(1000));
            assert_eq!((sim.expired_lease_count(), sim.members().len()), (initial_expiry_count, 3));
        });
    }
}

#[test]
fn idle_master_renews_its_lease_on_demand() {
    let mut sim = Sim::new_converged(0, build_default_layout());
    sim.pause_clients(ms(70_000));
    sim.run_for(ms(62_000));
    let initial_request_count = sim.lease_request_count();
    sim.run_for(ms(7000));
    assert_eq!(sim.lease_request_count(), initial_request_count);
    sim.run_for(ms(1100));
    sim.pause_clients(ms(1000));
    sim.run_for(ms(10));
    assert_eq!(sim.count_pending_replies(A), 0);
    let initial_request_count = sim.lease_request_count();
    sim.run_for(ms(500));
    assert!(sim.lease_request_count() > initial_request_count);
}

#[test]
fn lease_of_zero_releases_each_read_after_a_round_trip() {
    run_lossless_scenario(build_kvd_layout(|settings| settings.read_lease = ms(0)), |sim| {
        for _ in 0..50 {
            sim.run_for(ms(20));
            sim.pause_clients(ms(10));
            sim.run_for(ms(8));
            assert_eq!(sim.count_pending_replies(A), 0);
        }
        assert!(sim.expired_lease_count() > 0);
    });
}
