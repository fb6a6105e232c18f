//! Write downtime and time to full redundancy of a protected group, for each common fault.

use kvd_sim::{FaultProfile, Node, Sim, Topology, for_each_seed, ms};

use crate::*;

#[test]
fn new_group_is_protected_within_a_second_of_its_last_process() {
    for_each_seed(20, |seed| {
        let mut sim = Sim::new(seed, build_default_layout());
        while let Some(node) =
            sim.pick_node(Vec::from_iter(sim.nodes().filter(|&node| !sim.is_running(node))).into_iter())
        {
            let delay = sim.sample_duration(ms(1000));
            sim.run_for(delay);
            sim.start(node);
        }
        assert_eq!(run_until_protected(&mut sim, 1000), A);
    });
}

#[test]
fn crashed_master_is_replaced_in_100_ms_regardless_of_down_after() {
    for server_count in [2, 3, 5] {
        let mut layout = Topology { server_count, ..build_default_layout() };
        layout.tuning = layout.tuning.with_down_after(Some(ms(30_000)));
        run_lossless_scenario(layout, |sim| {
            let initial_full_sync_count = count_full_syncs(sim);
            sim.crash(A);
            assert_outage_within(sim, 100);
            assert!(server_count > 3 || count_full_syncs(sim) == initial_full_sync_count);
            sim.clear_faults();
            assert_ne!(run_until_protected(sim, 2000), A);
        });
    }
}

fn assert_unresponsive_master_is_replaced(inject_fault: impl Fn(&mut Sim)) {
    run_lossless_scenario(build_default_layout(), |sim| {
        inject_fault(sim);
        assert_outage_within(sim, 1000 + 250);
        let fault_duration = sim.sample_duration(ms(10_000));
        sim.run_for(fault_duration);
        sim.clear_faults();
        assert_ne!(run_until_protected(sim, 2000), A);
    });
}

#[test]
fn frozen_master_is_replaced_250_ms_after_down_after() {
    assert_unresponsive_master_is_replaced(|sim| sim.pause(A));
}

#[test]
fn partitioned_master_is_replaced_250_ms_after_down_after() {
    assert_unresponsive_master_is_replaced(|sim| sim.partition(&[A]));
}

#[test]
fn master_partitioned_with_a_sentinel_is_replaced_250_ms_after_down_after() {
    assert_unresponsive_master_is_replaced(|sim| sim.partition(&[A, S0]));
}

#[test]
fn master_without_power_is_replaced_250_ms_after_down_after() {
    assert_unresponsive_master_is_replaced(|sim| [A, S0].into_iter().for_each(|node| sim.power_off(node)));
}

fn assert_switchover(trigger_switchover: impl Fn(&mut Sim)) {
    run_lossless_scenario(build_default_layout(), |sim| {
        let initial_full_sync_count = count_full_syncs(sim);
        trigger_switchover(sim);
        assert_outage_within(sim, 100);
        sim.kvd_mut(A).settings.is_ineligible = false;
        sim.clear_faults();
        assert_ne!(run_until_protected(sim, 2000), A);
        assert_eq!(count_full_syncs(sim), initial_full_sync_count);
    });
}

#[test]
fn switchover_takes_100_ms_and_no_full_sync() {
    assert_switchover(|sim| sim.fail_over(S1).unwrap());
}

#[test]
fn master_switches_over_before_shutdown() {
    assert_switchover(|sim| sim.stop(A));
}

#[test]
fn master_switches_over_on_disk_failure() {
    assert_switchover(|sim| sim.kvd_mut(A).settings.is_ineligible = true);
}

#[test]
fn empty_master_restart_blocks_writes_for_at_most_100_ms() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.wipe_disk(A);
        sim.restore_initial_config(A);
        sim.start(A);
        assert_outage_within(sim, 100);
        assert_ne!(run_until_protected(sim, 1200), A);
    });
}

#[test]
fn group_accepts_writes_a_second_after_all_nodes_restart() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.nodes().for_each(|node| sim.crash(node));
        sim.run_for(ms(1000));
        sim.clear_faults();
        sim.take_outage();
        assert_outage_within(sim, 1000);
        run_until_protected(sim, 700);
    });
}

#[test]
fn power_loss_on_all_nodes_promotes_the_highest_offset_and_reports_data_loss() {
    run_scenario(build_default_layout(), |sim| {
        sim.nodes().for_each(|node| sim.power_off(node));
        sim.clear_faults();
        sim.take_outage();
        assert_outage_within(sim, 1000);
        assert!(sim.count_events("+data-loss") > 0);
        run_until_protected(sim, 700);
    });
}

#[test]
fn power_loss_after_a_clean_stop_loses_no_write() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.servers().for_each(|node| sim.stop(node));
        sim.run_until(ms(6000), "all servers have stopped", |sim| {
            sim.servers().all(|node| !sim.is_running(node))
        });
        sim.nodes().for_each(|node| sim.power_off(node));
        sim.clear_faults();
        run_until_protected(sim, 2000);
    });
}

#[test]
fn frozen_replica_blocks_writes_for_at_most_400_ms() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.pause(C);
        assert_outage_within(sim, 400);
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 2000), A);
    });
}

#[test]
fn busy_group_does_not_flap() {
    run_lossless_scenario(build_default_layout(), |sim| {
        let configuration = sim.configuration().cloned();
        sim.fault_profile = FaultProfile { latency: ms(40), fsync_time: ms(2000), ..FaultProfile::HEALTHY };
        for round in 0..12 {
            let node = sim.pick_node(sim.nodes()).unwrap();
            let clock_rate = [96, 104][round % 2];
            sim.skew_clock(node, ms(0), clock_rate);
            sim.pause(node);
            sim.run_for(ms(100));
            sim.resume(node);
            sim.run_for(ms(400));
        }
        for server in [A, B] {
            sim.run_script(server, ms(3000));
            sim.run_for(ms(3500));
        }
        // The machine that runs all nodes stalls.
        sim.nodes().for_each(|node| sim.pause(node));
        sim.run_for(ms(1500));
        sim.nodes().for_each(|node| sim.resume(node));
        sim.run_for(ms(2000));
        assert_eq!((sim.configuration(), sim.count_events("+odown")), (configuration.as_ref(), 0));
    });
}

#[test]
fn group_serves_without_its_sentinels() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.sentinels().for_each(|node: Node| sim.crash(node));
        for _ in 0..50 {
            let initial_write_count = sim.acknowledged_write_count();
            sim.run_until(ms(100), "a write", |sim| sim.acknowledged_write_count() > initial_write_count);
            sim.run_for(ms(100));
        }
    });
}
