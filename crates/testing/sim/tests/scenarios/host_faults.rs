//! Faults of disks, links and clocks.

use kvd_failover::{FailoverRequest, ProtectionState, WriteBlocker};
use kvd_sim::{DiskFault, Rollback};

use crate::*;

fn crash_servers(sim: &mut Sim) {
    sim.servers().for_each(|node| sim.crash(node));
}

#[test]
fn aof_that_is_truncated_across_two_failovers_is_not_promoted() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.pause_clients(ms(3000));
        let mut master = A;
        for _ in 0..2 {
            sim.fail_over(S0).unwrap();
            sim.run_for(ms(500));
            master = run_until_protected(sim, 500);
        }
        crash_servers(sim);
        sim.roll_back_disk(master, Rollback::Truncation(3));
        sim.clear_faults();
        assert_ne!(run_until_protected(sim, 3000), master);
    });
}

#[test]
fn intact_dataset_is_promoted_when_a_rolled_back_server_starts_first() {
    for stale_server in [A, B] {
        for rollback in [Rollback::Aof, Rollback::Directory, Rollback::Truncation(3)] {
            run_lossless_scenario(build_default_layout(), |sim| {
                sim.create_backup(stale_server);
                sim.run_for(ms(100));
                crash_servers(sim);
                sim.roll_back_disk(stale_server, rollback);
                sim.start(stale_server);
                assert_no_writes_for(sim, 2500);
                sim.clear_faults();
                run_until_protected(sim, 2000);
            });
        }
    }
}

#[test]
fn restarted_member_is_promoted_alone_if_sentinels_observed_the_final_offset() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.pause_clients(ms(600));
        sim.run_for(ms(500));
        crash_servers(sim);
        sim.start(B);
        sim.run_until(ms(2000), "the remaining server is promoted", |sim| sim.list_masters() == [B]);
    });
}

#[test]
fn rollback_of_the_only_member_is_reported() {
    run_scenario(build_default_layout(), |sim| {
        [B, C].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(500));
        sim.create_backup(A);
        sim.run_for(ms(1200));
        sim.roll_back_disk(A, Rollback::Directory);
        sim.clear_faults();
        run_until_protected(sim, 3000);
        assert_eq!((sim.loss_count(), sim.count_events("+data-loss")), (1, 1));
    });
}

#[test]
fn server_preserves_the_writes_that_force_discards() {
    run_scenario(build_default_layout(), |sim| {
        sim.crash(C);
        sim.run_for(ms(500));
        [A, B].into_iter().for_each(|node| sim.crash(node));
        sim.start(C);
        sim.run_for(ms(500));
        sim.request_switchover(S0, FORCE).unwrap();
        sim.run_until(ms(1000), "the remaining server is promoted", |sim| sim.list_masters() == [C]);
        sim.clear_faults();
        run_until_protected(sim, 2000);
        assert_eq!([A, B, C].map(|node| sim.kvd(node).preserved_copy_count), [1, 1, 0]);
    });
}

#[test]
fn demoted_master_does_not_preserve_uncommitted_writes() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.partition(&[A]);
        sim.run_for(ms(1800));
        sim.clear_faults();
        run_until_protected(sim, 2000);
        let server = sim.kvd(A);
        assert_eq!((server.rewind_count, server.full_sync_count, server.preserved_copy_count), (1, 0, 0));
    });
}

#[test]
fn clone_does_not_join_the_group_and_suggests_group_leave() {
    for (original_server, is_image) in [(A, false), (B, false), (A, true), (B, true)] {
        run_lossless_scenario(build_default_layout(), |sim| {
            let clone = sim.start_clone(original_server, is_image);
            sim.run_for(ms(3000));
            assert!(
                sim.get_node(clone)
                    .get_protection_status()
                    .reason
                    .to_string()
                    .contains("send GROUP LEAVE to run it alone")
            );
            sim.crash(original_server);
            sim.restart(clone);
            sim.run_for(ms(2000));
            assert_eq!(sim.members().len(), 2);
        });
    }
}

#[test]
fn master_with_a_failing_disk_switches_over() {
    for (fault, max_outage_ms) in
        [(DiskFault::Full, 700), (DiskFault::Hung, 1800), (DiskFault::HungWithEngine, 1800)]
    {
        run_lossless_scenario(build_default_layout(), |sim| {
            sim.set_disk_fault(A, Some(fault));
            assert_outage_within(sim, max_outage_ms);
            assert_eq!(
                sim.count_events("-member"),
                3,
                "expected one -member event per sentinel, for the master"
            );
            sim.clear_faults();
            assert_ne!(run_until_protected(sim, 2000), A);
        });
    }
}

#[test]
fn replica_disk_failure_blocks_writes_for_about_sync_timeout() {
    for server_count in [2, 3] {
        for fault in [DiskFault::Full, DiskFault::Hung] {
            run_lossless_scenario(Topology { server_count, ..build_default_layout() }, |sim| {
                sim.set_disk_fault(B, Some(fault));
                assert_outage_within(sim, 450);
                assert!(!sim.members().contains(&B));
            });
        }
    }
}

#[test]
fn stalled_promotion_falls_back_to_the_next_member() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(B).settings.priority = 1;
        sim.crash(A);
        sim.run_until(ms(500), "a replica is selected", |sim| sim.count_events("+selected-slave") > 0);
        sim.set_disk_fault(B, Some(DiskFault::Hung));
        assert_outage_within(sim, 2600);
        assert_eq!(sim.list_masters(), [C]);
    });
}

#[test]
fn master_serves_reads_and_keeps_its_members_while_all_disks_are_full() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.servers().for_each(|node| sim.set_disk_fault(node, Some(DiskFault::Full)));
        sim.run_for(ms(8000));
        assert_eq!((sim.list_masters(), sim.members().len()), (vec![A], 3));
        assert_eq!(sim.get_node(A).get_write_blocker(), Some(WriteBlocker::AofFailed));
        sim.set_disk_fault(C, None);
        sim.run_until(ms(1500), "the server with free disk space is promoted", |sim| {
            sim.list_masters() == [C]
        });
    });
}

#[test]
fn idle_member_is_promoted_before_a_busy_one() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(B).settings.priority = 1;
        sim.run_script(B, ms(9000));
        sim.run_for(ms(300));
        sim.crash(A);
        assert_outage_within(sim, 700);
        assert_eq!(sim.list_masters(), [C]);
    });
}

#[test]
fn distant_or_slow_replica_stays_asynchronous() {
    for (round_trip_ms, write_time_ms) in [(60, 0), (300, 0), (600, 0), (0, 20)] {
        run_lossless_scenario(Topology { server_count: 2, ..build_default_layout() }, |sim| {
            let distant_replica = sim.add_server();
            sim.set_link(distant_replica, ms(round_trip_ms), ms(write_time_ms));
            sim.start(distant_replica);
            assert_outage_within(sim, 60);
            sim.run_for(ms(6000));
            assert_outage_within(sim, 60);
            assert_eq!((sim.members(), sim.find_converged_master()), (vec![A, B], Some(A)));
        });
    }
}

#[test]
fn slower_replica_is_a_member_only_while_required() {
    run_lossless_scenario(build_default_layout(), |sim| {
        let wait_for_members = |sim: &mut Sim, expected_members: &[Node]| {
            sim.run_until(ms(3500), "the members change", |sim| sim.members() == expected_members);
        };
        sim.set_link(C, ms(60), ms(0));
        wait_for_members(sim, &[A, B]);
        sim.crash(B);
        wait_for_members(sim, &[A, C]);
        sim.start(B);
        wait_for_members(sim, &[A, B]);
        sim.kvd_mut(A).settings.min_members = 3;
        wait_for_members(sim, &[A, B, C]);
    });
}

#[test]
fn member_whose_round_trip_exceeds_the_lease_is_removed() {
    for round_trip_ms in [200, 240, 300, 600] {
        run_lossless_scenario(Topology { server_count: 2, ..build_default_layout() }, |sim| {
            sim.set_link(B, ms(round_trip_ms), ms(0));
            assert_outage_within(sim, 800);
            sim.run_for(ms(2000));
            let protection = sim.get_node(A).get_protection_status();
            assert_eq!((sim.members(), protection.state), (vec![A], ProtectionState::Degraded));
            assert!(protection.reason.to_string().contains("round trip"), "{}", protection.reason);
        });
    }
}

#[test]
fn switchover_across_slow_links_keeps_the_members() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.nodes().for_each(|node| sim.set_link(node, ms(100), ms(0)));
        sim.run_for(ms(1000));
        sim.request_switchover(S0, FailoverRequest::default()).unwrap();
        sim.run_for(ms(4000));
        assert_ne!(run_until_protected(sim, 1), A);
        assert_eq!(sim.count_events("-member"), 0);
    });
}

#[test]
fn expiry_clock_is_preserved_across_wall_clock_skew() {
    for_each_seed(5, |seed| {
        let mut sim = Sim::new(seed, build_default_layout());
        sim.set_wall_clock_offset(B, 60_000);
        sim.set_wall_clock_offset(C, -60_000);
        sim.clear_faults();
        run_until_protected(&mut sim, 2000);
        crash_servers(&mut sim);
        [B, C].into_iter().for_each(|node| sim.start(node));
        sim.run_until(ms(2000), "a server is promoted", |sim| !sim.list_masters().is_empty());
        assert!([B, C].iter().all(|node| sim.get_expiry_clock_error_ms(*node).abs() < 60));
    });
}

#[test]
fn rebuilt_master_is_enrolled_after_a_partition_heals() {
    run_scenario(build_default_layout(), |sim| {
        sim.partition(&[A]);
        sim.wipe_disk(A);
        sim.restore_initial_config(A);
        sim.start(A);
        sim.run_for(ms(2000));
        assert_eq!(sim.list_masters().len(), 2);
        sim.repair_network();
        sim.run_until(ms(300), "the rebuilt master is fenced", |sim| !sim.list_masters().contains(&A));
        run_until_protected(sim, 3000);
        assert_eq!((sim.loss_count(), sim.kvd(A).preserved_copy_count), (0, 1));
    });
}

/// Makes `B` miss more writes than the backlog holds, and runs until it has dropped its data for a slow full sync.
/// `A` is then the only member.
pub fn run_until_replica_drops_data(sim: &mut Sim) {
    sim.crash(C);
    sim.kvd_mut(A).settings.full_sync_time = ms(5000);
    sim.kvd_mut(B).settings.lacks_sync_memory = true;
    sim.kvd_mut(B).settings.load_time = ms(2000);
    sim.partition(&[B]);
    let min_write_count = sim.acknowledged_write_count() + 1100;
    sim.run_until(ms(60_000), "the backlog is exceeded", |sim| {
        sim.acknowledged_write_count() > min_write_count
    });
    sim.repair_network();
    sim.run_until(ms(15_000), "the replica drops its data", |sim| sim.is_data_dropped(B));
    assert_eq!(sim.members(), [A]);
}

#[test]
fn replica_that_drops_its_data_becomes_a_member_after_the_full_sync() {
    run_lossless_scenario(build_default_layout(), |sim| {
        run_until_replica_drops_data(sim);
        assert_eq!(run_until_protected(sim, 7000), A);
    });
}

#[test]
fn force_promotes_a_replica_only_after_it_has_reloaded_its_dropped_data() {
    run_scenario(build_default_layout(), |sim| {
        run_until_replica_drops_data(sim);
        sim.crash(A);
        sim.run_for(ms(50));
        _ = sim.request_switchover(S0, FORCE);
        sim.run_for(ms(3000));
        _ = sim.request_switchover(S1, FORCE);
        sim.run_until(ms(3000), "the replica is promoted", |sim| sim.list_masters() == [B]);
        assert!(sim.acknowledged_write_count() > 0, "the old data is lost");
    });
}

#[test]
fn replica_that_has_lost_its_dropped_data_is_not_promoted_even_by_force() {
    run_scenario(build_kvd_layout(|settings| settings.has_aof = false), |sim| {
        sim.kvd_mut(B).settings.can_write_snapshot_copy = false;
        run_until_replica_drops_data(sim);
        sim.crash(A);
        sim.run_for(ms(2000));
        _ = sim.request_switchover(S0, FailoverRequest { is_forced: true, target: Some(B.addr()) });
        assert_no_writes_for(sim, 8000);
        assert!(sim.is_data_dropped(B));
        sim.kvd_mut(A).settings.full_sync_time = ms(20);
        sim.recover();
    });
}

#[test]
fn member_is_removed_before_it_drops_its_data() {
    run_lossless_scenario(build_kvd_layout(|settings| settings.lacks_sync_memory = true), |sim| {
        sim.kvd_mut(C).settings.can_rewind = false;
        sim.kvd_mut(B).settings.priority = 1;
        sim.kvd_mut(B).settings.full_sync_time = ms(2000);
        sim.run_for(ms(200));
        // Writes that only `C` receives make it diverge from `B`, which cannot fetch them.
        sim.cut_link(A, B);
        sim.cut_link(B, C);
        sim.run_for(ms(100));
        sim.crash(A);
        sim.run_until(ms(2000), "the other member is promoted", |sim| sim.list_masters() == [B]);
        sim.repair_network();
        sim.run_until(ms(5000), "the member drops its data", |sim| sim.is_data_dropped(C));
        assert!(!sim.members().contains(&C));
        assert_eq!(run_until_protected(sim, 5000), B);
    });
}

#[test]
fn unprotected_group_promotes_a_replica_after_it_has_reloaded_its_dropped_data() {
    let mut layout = build_kvd_layout(|settings| settings.lacks_sync_memory = true);
    layout.server_count = 2;
    layout.tuning = layout.tuning.with_down_after(Some(ms(10_000)));
    run_scenario(layout, |sim| {
        sim.kvd_mut(A).settings.is_protection_enabled = false;
        sim.kvd_mut(A).settings.full_sync_time = ms(5000);
        sim.run_for(ms(500));
        sim.crash(B);
        sim.run_for(ms(30_000));
        sim.start(B);
        sim.kvd_mut(B).settings.load_time = ms(15_000);
        sim.run_until(ms(15_000), "the replica drops its data", |sim| sim.is_data_dropped(B));
        sim.crash(A);
        sim.run_until(ms(16_000), "the replica reloads its data", |sim| !sim.is_data_dropped(B));
        sim.run_until(ms(3000), "the replica is promoted", |sim| sim.list_masters() == [B]);
    });
}
