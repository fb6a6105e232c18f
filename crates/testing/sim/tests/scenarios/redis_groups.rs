//! Groups of Redis servers, which use Redis Sentinel's failover protocol.

use kvd_failover::{FailoverRequest, GroupOptions, MonitorError};
use kvd_sim::{Node, Sim, Topology, for_each_seed, ms};

use crate::{A, B, C, S0, S1, S2, run_scenario};

fn build_tuned_layout(configure: impl FnOnce(&mut GroupOptions)) -> Topology {
    let mut layout = Topology::default();
    configure(&mut layout.tuning);
    layout
}

#[track_caller]
fn run_until_new_master(sim: &mut Sim, old_master: Node, timeout_ms: u64) -> Node {
    sim.run_until(ms(timeout_ms), "a new master", |sim| {
        sim.find_converged_master().is_some_and(|master| master != old_master)
    });
    sim.find_converged_master().unwrap()
}

#[track_caller]
fn assert_master_unchanged(sim: &mut Sim, master: Node, duration_ms: u64) {
    assert!(
        !sim.run_while(ms(duration_ms), |sim| sim.list_masters() == [master]),
        "{master:?} is not the only master"
    );
}

#[test]
fn random_faults_yield_one_leader_per_epoch_and_end_with_one_master() {
    for_each_seed(54, |seed| {
        let server_count = 2 + seed as usize % 3;
        let sentinel_count = 3 + seed as usize / 3 % 3;
        let layout = build_tuned_layout(|tuning| {
            tuning.quorum = 1 + seed as usize / 9 % 3;
            tuning.down_after = ms(500);
            tuning.failover_timeout = ms(3000);
        });
        let mut sim = Sim::new_converged(seed, Topology { server_count, sentinel_count, ..layout });
        sim.inject_classic_faults(ms(12_000));
        sim.clear_faults();
        // Wait for delayed messages to be delivered.
        sim.run_for(ms(4000));
        sim.run_until(ms(30_000), "the group has converged", |sim| sim.find_converged_master().is_some());
        let master = sim.find_converged_master();
        assert!(
            !sim.run_while(ms(2000), |sim| sim.find_converged_master() == master),
            "the master or its replicas changed after convergence"
        );
    });
}

#[test]
fn crashed_master_is_replaced_in_one_election_just_after_down_after() {
    for_each_seed(30, |seed| {
        let mut sim = Sim::new_converged(seed, Topology::default());
        sim.crash(A);
        assert!(!sim.run_while(ms(990), |sim| sim.count_events("+sdown") == 0));
        run_until_new_master(&mut sim, A, 130);
        assert_eq!((sim.count_events("+try-failover"), sim.count_events("+switch-master")), (1, 3));
    });
}

#[test]
fn master_host_failure_causes_failover_shortly_after_down_after() {
    run_scenario(Topology::default(), |sim| {
        sim.partition(&[A, S0]);
        sim.run_until(ms(1300), "the majority switches", |sim| {
            sim.get_reported_master(S1) != A && sim.get_reported_master(S2) != A
        });
        let promoted_server = sim.get_reported_master(S1);
        sim.run_for(ms(3000));
        sim.clear_faults();
        assert_eq!(run_until_new_master(sim, A, 2000), promoted_server);
    });
}

#[test]
fn replica_with_the_most_data_is_promoted() {
    run_scenario(Topology::default(), |sim| {
        sim.cut_link(A, B);
        sim.run_for(ms(40));
        sim.crash(A);
        assert_eq!(run_until_new_master(sim, A, 2000), C);
    });
}

#[test]
fn priority_outranks_offset_and_zero_is_never_promoted() {
    run_scenario(Topology::default(), |sim| {
        sim.server_mut(B).priority = 200;
        sim.server_mut(C).priority = 0;
        sim.cut_link(A, B);
        sim.run_for(ms(100));
        sim.crash(A);
        assert_eq!(run_until_new_master(sim, A, 2000), B);
        sim.crash(B);
        assert!(!sim.run_while(ms(6000), |sim| sim.list_masters().is_empty()));
        assert!(sim.count_events("-failover-abort-no-good-slave") > 0);
        assert_eq!(sim.fail_over(S0), Err(MonitorError::NoGoodReplica));
    });
}

#[test]
fn long_disconnected_replica_is_not_promoted() {
    run_scenario(build_tuned_layout(|tuning| tuning.down_after = ms(200)), |sim| {
        sim.cut_link(A, B);
        sim.crash(C);
        sim.run_for(ms(3000));
        sim.crash(A);
        assert!(!sim.run_while(ms(3000), |sim| sim.list_masters().is_empty()));
    });
}

#[test]
fn restarted_master_is_demoted_immediately() {
    run_scenario(Topology::default(), |sim| {
        sim.crash(A);
        let promoted_server = run_until_new_master(sim, A, 2000);
        sim.start(A);
        assert_eq!(run_until_new_master(sim, A, 400), promoted_server);
    });
}

#[test]
fn second_failover_is_not_delayed_by_the_first() {
    run_scenario(Topology::default(), |sim| {
        sim.crash(A);
        let second_master = run_until_new_master(sim, A, 2000);
        sim.crash(second_master);
        run_until_new_master(sim, second_master, 1200);
    });
}

#[test]
fn minority_promotes_no_replica_with_a_quorum_of_one() {
    run_scenario(build_tuned_layout(|tuning| tuning.quorum = 1), |sim| {
        sim.partition(&[B, S0]);
        assert_master_unchanged(sim, A, 6000);
        assert_eq!(
            (
                sim.count_events("+odown"),
                sim.count_events("+try-failover"),
                sim.count_events("+elected-leader")
            ),
            (1, 1, 0)
        );
    });
}

#[test]
fn leader_crash_after_promotion_creates_no_second_master() {
    run_scenario(Topology::default(), |sim| {
        sim.crash(A);
        sim.run_until(ms(2000), "a promotion", |sim| !sim.list_masters().is_empty());
        let promoted_server = sim.list_masters()[0];
        let leader = sim.events.iter().find(|(_, event)| event.name() == "+elected-leader").unwrap().0;
        sim.crash(leader);
        assert_master_unchanged(sim, promoted_server, 3000);
        assert_eq!(sim.find_converged_master(), Some(promoted_server));
    });
}

#[test]
fn sentinel_that_missed_a_failover_does_not_undo_it() {
    run_scenario(Topology::default(), |sim| {
        sim.crash(S0);
        sim.partition(&[A]);
        sim.run_until(ms(2000), "a failover", |sim| {
            sim.get_reported_master(S1) != A && sim.get_reported_master(S2) != A
        });
        let promoted_server = sim.get_reported_master(S1);
        sim.run_for(ms(100));
        sim.crash(S1);
        sim.crash(S2);
        sim.clear_faults();
        assert_eq!(run_until_new_master(sim, A, 1000), promoted_server);
        assert_eq!(sim.count_events("+promoted-slave"), 1);
    });
}

#[test]
fn paused_sentinels_report_no_sdown() {
    for pause_ms in [1500, 5000] {
        run_scenario(build_tuned_layout(|tuning| tuning.quorum = 1), |sim| {
            // Pause the master first, so that pings are in flight when the sentinels pause.
            sim.pause(A);
            sim.run_for(ms(300));
            sim.sentinels().for_each(|sentinel| sim.pause(sentinel));
            sim.run_for(ms(pause_ms));
            sim.clear_faults();
            assert_master_unchanged(sim, A, 2000);
            assert_eq!(sim.count_events("+sdown"), 0);
        });
    }
}

#[test]
fn authentication_failure_causes_no_sdown() {
    run_scenario(Topology::default(), |sim| {
        sim.server_mut(A).accepts_sentinel_login = false;
        assert_master_unchanged(sim, A, 3000);
        assert_eq!((sim.count_events("+login-refused"), sim.count_events("+sdown")), (3, 0));
        sim.server_mut(A).accepts_sentinel_login = true;
        sim.run_until(ms(600), "authentication succeeds again", |sim| {
            sim.count_events("-login-refused") == 3
        });
    });
}

#[test]
fn slow_disks_delay_an_election_but_do_not_prevent_it() {
    run_scenario(Topology::default(), |sim| {
        sim.fault_profile.fsync_time = ms(2000);
        sim.crash(A);
        run_until_new_master(sim, A, 40_000);
    });
}

#[test]
fn forced_failover_demotes_the_old_master_immediately() {
    run_scenario(Topology::default(), |sim| {
        assert_eq!(sim.fail_over(S1), Ok(()));
        assert_eq!(sim.fail_over(S1), Err(MonitorError::FailoverInProgress));
        run_until_new_master(sim, A, 250);
    });
}

#[test]
fn forced_failover_needs_no_other_sentinel() {
    run_scenario(Topology::default(), |sim| {
        sim.crash(S0);
        sim.crash(S2);
        assert_eq!(sim.fail_over(S1), Ok(()));
        let promoted_server = run_until_new_master(sim, A, 1000);
        sim.clear_faults();
        assert_eq!(run_until_new_master(sim, A, 1000), promoted_server);
    });
}

#[test]
fn replica_reconfiguration_respects_parallel_syncs() {
    run_scenario(
        Topology { server_count: 6, ..build_tuned_layout(|tuning| tuning.parallel_syncs = 2) },
        |sim| {
            sim.servers().for_each(|server| sim.server_mut(server).sync_time = ms(1500));
            sim.run_for(ms(1500));
            sim.crash(A);
            let count_syncing_replicas = |sim: &Sim| {
                let servers = sim.servers().map(|node| sim.server(node));
                servers
                    .filter(|server| server.replicaof.is_some_and(|node| node != A) && !server.is_synced())
                    .count()
            };
            sim.run_until(ms(6000), "all replicas replicate from the new master", |sim| {
                assert!(count_syncing_replicas(sim) <= 2);
                sim.find_converged_master().is_some()
            });
        },
    );
}

#[test]
fn master_that_restarts_as_a_replica_is_replaced() {
    run_scenario(Topology::default(), |sim| {
        sim.servers().for_each(|server| sim.server_mut(server).rewrites_config = server == A);
        sim.fail_over(S0).unwrap();
        let promoted_server = run_until_new_master(sim, A, 1000);
        sim.crash(promoted_server);
        sim.start(promoted_server);
        assert_eq!(sim.list_masters(), []);
        sim.run_until(ms(8000), "a master", |sim| sim.find_converged_master().is_some());
    });
}

/// Two sentinels elect one of themselves and crash. The voter then restarts and elects the third sentinel.
fn run_two_elections(sim: &mut Sim, modify_voter: impl Fn(&mut Sim, Node)) {
    sim.crash(S2);
    sim.crash(A);
    sim.run_until(ms(2000), "an election", |sim| sim.count_events("+elected-leader") == 1);
    let leader = sim.events.iter().find(|(_, event)| event.name() == "+elected-leader").unwrap().0;
    let voter = if leader == S0 { S1 } else { S0 };
    sim.crash(leader);
    sim.crash(voter);
    modify_voter(sim, voter);
    sim.start(voter);
    sim.start(S2);
    run_until_new_master(sim, A, 3000);
}

#[test]
fn vote_persists_across_a_restart() {
    run_scenario(Topology::default(), |sim| run_two_elections(sim, |_, _| {}));
}

#[test]
#[should_panic(expected = "in epoch 1")]
fn invariants_detect_erased_votes() {
    run_scenario(Topology::default(), |sim| run_two_elections(sim, Sim::erase_votes_from_disk));
}

#[test]
fn two_forced_failovers_in_one_epoch_end_with_one_master() {
    run_scenario(Topology::default(), |sim| {
        sim.partition(&[S0, B]);
        sim.cut_link(S1, S2);
        sim.crash(A);
        sim.run_for(ms(10));
        assert_eq!((sim.fail_over(S0), sim.fail_over(S1)), (Ok(()), Ok(())));
        sim.run_until(ms(4000), "both sides promote", |sim| {
            (sim.get_reported_master(S0), sim.get_reported_master(S1)) == (B, C)
        });
        sim.clear_faults();
        run_until_new_master(sim, A, 3000);
    });
}

#[test]
fn switchover_waits_for_a_lagging_target() {
    run_scenario(Topology::default(), |sim| {
        sim.cut_link(A, C);
        sim.run_for(ms(200));
        assert_eq!(
            sim.request_switchover(S0, FailoverRequest { is_forced: false, target: Some(C.addr()) }),
            Ok(())
        );
        assert_master_unchanged(sim, A, 2000);
        let master_offset = sim.server(A).offset;
        assert!(sim.server(C).offset < master_offset);
        sim.clear_faults();
        sim.run_until(ms(500), "the promotion", |sim| sim.list_masters().contains(&C));
        assert_eq!((sim.server(A).offset, sim.server(C).offset), (master_offset, master_offset));
        assert_eq!(run_until_new_master(sim, A, 500), C);
    });
}

#[test]
fn aborted_switchover_resumes_writes() {
    run_scenario(Topology::default(), |sim| {
        sim.cut_link(A, C);
        sim.run_for(ms(200));
        sim.request_switchover(S0, FailoverRequest { is_forced: false, target: Some(C.addr()) }).unwrap();
        assert_master_unchanged(sim, A, 5200);
        assert_eq!(
            (sim.count_events("-failover-abort-slave-behind"), sim.count_events("-writes-paused")),
            (1, 1)
        );
        sim.request_switchover(S0, FailoverRequest { is_forced: true, target: Some(C.addr()) }).unwrap();
        sim.run_until(ms(200), "the forced promotion", |sim| sim.list_masters() == [C]);
    });
}

#[test]
fn pause_persists_across_a_restart_and_blocks_failover() {
    run_scenario(Topology::default(), |sim| {
        sim.set_paused(S0, true);
        sim.set_paused(S1, true);
        sim.run_for(ms(100));
        sim.crash(S0);
        sim.start(S0);
        sim.crash(A);
        assert!(!sim.run_while(ms(5000), |sim| sim.list_masters().is_empty()));
        sim.set_paused(S0, false);
        run_until_new_master(sim, A, 12_000);
    });
}

#[test]
fn partitioned_sentinel_discovers_a_failover_through_the_servers() {
    run_scenario(Topology::default(), |sim| {
        for other_sentinel in [S1, S2] {
            sim.cut_link(S0, other_sentinel);
            sim.cut_link(other_sentinel, S0);
        }
        sim.fail_over(S1).unwrap();
        let promoted_server = run_until_new_master(sim, A, 3000);
        assert_master_unchanged(sim, promoted_server, 12_000);
    });
}
