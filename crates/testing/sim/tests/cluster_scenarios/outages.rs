//! How long each common fault blocks writes. The node timeout is 1 s.

use kvd_cluster::{FailoverMode, Request};
use kvd_sim::{Sim, ms};

use crate::{A, B, D, E, assert_outages_within, run_lossless_scenario};

/// Each write starts at a random node, and is lost if that node is the faulty one.
const UNAFFECTED_MS: u64 = 40;

/// Asserts that `D` replaces `A` in time, and that the other shards keep serving.
fn assert_failover_within(limit_ms: u64, inject_fault: impl Fn(&mut Sim)) {
    run_lossless_scenario(|sim| {
        inject_fault(sim);
        sim.run_for(ms(limit_ms + 200));
        assert_eq!(sim.find_slot_master(0), Some(D));
        assert_outages_within(sim, |index| if index < 2 { limit_ms } else { UNAFFECTED_MS });
    });
}

#[test]
fn crashed_master_is_replaced_within_100_ms() {
    assert_failover_within(100, |sim| sim.crash(A));
}

#[test]
fn master_that_restarts_empty_is_replaced_within_100_ms() {
    assert_failover_within(100, |sim| {
        sim.wipe_disk(A);
        sim.start(A);
    });
}

#[test]
fn frozen_master_is_replaced_within_the_timeout_and_150_ms() {
    assert_failover_within(1150, |sim| sim.pause(A));
}

#[test]
fn isolated_master_is_replaced_within_the_timeout_and_150_ms() {
    assert_failover_within(1150, |sim| sim.partition(&[A]));
}

#[test]
fn switchover_blocks_writes_for_under_60_ms() {
    assert_failover_within(60, |sim| {
        assert_eq!(sim.run_request(D, Request::Failover(FailoverMode::Switchover)), Ok(()));
    });
}

#[test]
fn forced_failover_replaces_a_frozen_master_before_the_timeout() {
    assert_failover_within(250, |sim| {
        sim.pause(A);
        assert_eq!(sim.run_request(D, Request::Failover(FailoverMode::Force)), Ok(()));
    });
}

#[test]
fn two_of_three_masters_are_replaced_together() {
    run_lossless_scenario(|sim| {
        sim.crash(A);
        sim.crash(B);
        sim.run_for(ms(400));
        assert_eq!((sim.find_slot_master(0), sim.find_slot_master(2)), (Some(D), Some(E)));
        assert_outages_within(sim, |index| if index < 5 { 120 } else { UNAFFECTED_MS });
    });
}

#[test]
fn crashed_replica_blocks_writes_for_under_100_ms() {
    run_lossless_scenario(|sim| {
        sim.crash(D);
        sim.run_for(ms(300));
        assert_outages_within(sim, |index| if index < 2 { 100 } else { UNAFFECTED_MS });
    });
}
