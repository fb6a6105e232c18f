//! Deployments in which Redis Sentinel groups are known to lose data or to miss a failover.

use kvd_failover::{MonitorError, ProtectionState};
use kvd_sim::{Sim, Topology, ms};

use crate::*;

fn run_switchover(sim: &mut Sim) -> Node {
    let old_master = run_until_protected(sim, 2000);
    sim.fail_over(S0).unwrap();
    sim.run_until(ms(1000), "a switchover", |sim| {
        sim.find_protected_master().is_some_and(|master| master != old_master)
    });
    sim.find_protected_master().unwrap()
}

fn get_protection_reason(sim: &Sim) -> String {
    sim.get_status(S0).protection.reason.to_string()
}

#[test]
fn master_in_a_short_partition_acknowledges_nothing_and_rejoins() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.partition(&[A, S0]);
        assert_no_writes_for(sim, 900);
        sim.run_until(ms(400), "a promotion", |sim| sim.list_masters().len() == 2);
        sim.clear_faults();
        assert_ne!(run_until_protected(sim, 2000), A);
    });
}

#[test]
fn consecutive_switchovers_need_no_full_sync() {
    run_lossless_scenario(build_default_layout(), |sim| {
        let initial_full_sync_count = count_full_syncs(sim);
        (0..5).for_each(|_| _ = run_switchover(sim));
        assert_eq!(count_full_syncs(sim), initial_full_sync_count);
    });
}

#[test]
fn switchover_promotes_a_non_member_target() {
    run_lossless_scenario(Topology { server_count: 5, ..build_default_layout() }, |sim| {
        let target = sim.servers().find(|node| !sim.members().contains(node)).unwrap();
        sim.request_switchover(S0, FailoverRequest { is_forced: false, target: Some(target.addr()) })
            .unwrap();
        sim.run_until(ms(500), "the switchover", |sim| sim.find_protected_master() == Some(target));
    });
}

#[test]
fn master_restarted_with_empty_or_stale_data_syncs_from_its_successor() {
    for (has_aof, has_snapshot) in [(true, false), (false, false), (false, true)] {
        run_lossless_scenario(build_kvd_layout(|settings| settings.has_aof = has_aof), |sim| {
            if has_snapshot {
                sim.save(A);
                sim.run_for(ms(100));
            } else if has_aof {
                sim.wipe_disk(A);
            }
            sim.restart(A);
            assert_ne!(run_until_protected(sim, 2000), A);
        });
    }
}

#[test]
fn slow_loading_master_is_replaced_without_extra_delay() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(A).settings.load_time = ms(5000);
        sim.restart(A);
        assert_outage_within(sim, 400);
        assert_ne!(run_until_protected(sim, 6000), A);
    });
}

#[test]
fn cold_start_in_any_order_loses_no_write() {
    for rewrites_config in [true, false] {
        run_lossless_scenario(
            build_kvd_layout(|settings| settings.rewrites_config = rewrites_config),
            |sim| {
                (0..2).for_each(|_| _ = run_switchover(sim));
                sim.nodes().for_each(|node| sim.crash(node));
                while let Some(node) = sim
                    .pick_node(Vec::from_iter(sim.nodes().filter(|&node| !sim.is_running(node))).into_iter())
                {
                    let delay = sim.sample_duration(ms(2000));
                    assert!(!sim.run_while(delay, |sim| sim.list_masters().len() < 2));
                    sim.start(node);
                }
                run_until_protected(sim, 2000);
            },
        );
    }
}

#[test]
fn foreign_server_on_a_member_address_is_neither_promoted_nor_reconfigured() {
    for is_enrolled in [true, false] {
        run_scenario(build_default_layout(), |sim| {
            sim.replace_with_foreign_server(C, is_enrolled);
            let initial_full_sync_count = sim.kvd(C).full_sync_count;
            sim.run_for(ms(500));
            sim.crash(A);
            sim.run_for(ms(3000));
            assert_eq!(
                (sim.members(), sim.kvd(C).full_sync_count, sim.loss_count()),
                (vec![B], initial_full_sync_count, 0)
            );
            let status = sim.get_status(S0);
            let foreign_server =
                status.replicas.iter().find(|replica| replica.link.addr == C.addr()).unwrap();
            assert!(
                foreign_server
                    .link
                    .diagnostics
                    .iter()
                    .any(|diagnostic| matches!(diagnostic, kvd_failover::Diagnostic::Foreign(_)))
            );
        });
    }
}

#[test]
fn nodes_that_are_rebuilt_on_their_addresses_count_once() {
    run_lossless_scenario(build_default_layout(), |sim| {
        for node in [S0, S1, S2, C] {
            sim.wipe_disk(node);
            sim.start(node);
            run_until_protected(sim, 2000);
            assert_eq!(sim.configuration().unwrap().voters.len(), 3);
        }
        sim.crash(A);
        assert_outage_within(sim, 400);
    });
}

#[test]
fn sentinel_on_a_new_address_replaces_an_absent_voter() {
    run_lossless_scenario(build_default_layout(), |sim| {
        for old_sentinel in [S0, S1, S2] {
            sim.crash(old_sentinel);
            let new_sentinel = sim.add_sentinel();
            sim.start(new_sentinel);
            sim.run_for(ms(2000));
            assert_eq!(
                (sim.get_status(new_sentinel).majority_size, sim.get_status(new_sentinel).usable_voter_count),
                (2, 3)
            );
        }
        sim.crash(A);
        assert_outage_within(sim, 400);
    });
}

#[test]
fn partition_never_shrinks_the_majority() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.partition(&[S1, S2]);
        sim.run_for(ms(5000));
        sim.reset(S0);
        sim.run_for(ms(5000));
        assert_eq!((sim.configuration().unwrap().voters.len(), sim.get_status(S0).majority_size), (3, 2));
    });
}

#[test]
fn group_is_force_reconfigured_when_all_sentinels_are_rebuilt() {
    run_lossless_scenario(build_default_layout(), |sim| {
        let master = run_switchover(sim);
        sim.sentinels().for_each(|node| sim.wipe_disk(node));
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 3000), master);
        sim.crash(master);
        sim.take_outage();
        assert_outage_within(sim, 400);
    });
}

#[test]
fn late_sentinels_promote_a_member_regardless_of_link_downtime() {
    run_lossless_scenario(build_default_layout(), |sim| {
        [S0, S1, S2, A].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(15_000));
        sim.sentinels().for_each(|node| sim.start(node));
        sim.take_outage();
        assert_outage_within(sim, 400);
    });
}

#[test]
fn group_without_members_reports_the_reason_and_waits_for_force() {
    run_scenario(build_default_layout(), |sim| {
        sim.partition(&[B, C]);
        sim.run_for(ms(1000));
        sim.power_off(A);
        sim.repair_network();
        assert_no_writes_for(sim, 15_000);
        assert!(
            get_protection_reason(sim).contains("only 10.0.0.1:6000 is known to hold")
                && sim.advises_force(S0)
        );
        assert_eq!(sim.fail_over(S0), Err(MonitorError::NoGoodReplica));
        sim.request_switchover(S0, FORCE).unwrap();
        assert_outage_within(sim, 400);
        assert_eq!((sim.loss_count(), sim.count_events("+data-loss")), (1, 1));
        sim.clear_faults();
        assert_ne!(run_until_protected(sim, 2000), A);
    });
}

#[test]
fn sole_member_loses_no_write_on_power_loss() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.partition(&[B, C]);
        sim.run_for(ms(1000));
        sim.power_off(A);
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 3000), A);
    });
}

#[test]
fn two_hosts_do_not_fail_over_without_a_majority() {
    let mut layout = Topology { server_count: 2, sentinel_count: 2, ..build_default_layout() };
    layout.tuning.quorum = 1;
    run_scenario(layout, |sim| {
        [A, S1].into_iter().for_each(|node| sim.power_off(node));
        assert_no_writes_for(sim, 10_000);
        assert!(
            get_protection_reason(sim).contains("only 1 of the voting sentinels can be reached"),
            "{}",
            get_protection_reason(sim)
        );
        sim.request_switchover(S0, FORCE).unwrap();
        assert_outage_within(sim, 1500);
        assert_eq!(sim.loss_count(), 0);
    });
}

#[test]
fn initial_config_files_do_not_revert_a_failover() {
    run_lossless_scenario(build_default_layout(), |sim| {
        run_switchover(sim);
        for nodes in sim.nodes().map(|node| vec![node]).chain([sim.nodes().collect()]) {
            sim.servers().for_each(|node| sim.restore_initial_config(node));
            nodes.into_iter().for_each(|node| sim.restart(node));
            run_until_protected(sim, 2000);
        }
    });
}

#[test]
fn unresponsive_replica_is_removed_and_not_promoted() {
    for inject_fault in [Sim::pause, |sim: &mut Sim, node| sim.cut_link(A, node)] {
        run_lossless_scenario(build_default_layout(), |sim| {
            sim.kvd_mut(C).settings.priority = 1;
            inject_fault(sim, C);
            assert_outage_within(sim, 400);
            assert!(sim.count_pending_replies(A) < 20);
            sim.crash(A);
            sim.resume(C);
            sim.run_until(ms(400), "a promotion", |sim| !sim.list_masters().is_empty());
            assert_eq!(sim.list_masters(), [B]);
        });
    }
}

#[test]
fn disabling_and_enabling_protection_loses_no_write() {
    run_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(A).settings.is_protection_enabled = false;
        sim.run_until(ms(1000), "protection ends", |sim| {
            sim.find_converged_master() == Some(A)
                && sim
                    .sentinels()
                    .all(|node| sim.get_status(node).protection.state == ProtectionState::Unprotected)
        });
        sim.run_for(ms(500));
        sim.kvd_mut(A).settings.is_protection_enabled = true;
        assert_eq!(run_until_protected(sim, 1000), A);
        assert_outage_within(sim, 100);
    });
}
