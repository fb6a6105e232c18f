//! Pods: servers have volumes, sentinels have none, and addresses change.

use kvd_sim::Rollback;

use crate::*;

#[test]
fn group_recovers_when_all_pods_restart_on_their_addresses() {
    run_lossless_scenario(build_default_layout(), |sim| {
        for _ in 0..2 {
            sim.restart_all_pods(false);
            run_until_protected(sim, 3000);
        }
    });
}

#[test]
fn members_recover_without_any_sentinel() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.nodes().for_each(|node| sim.crash(node));
        sim.roll_back_disk(A, Rollback::Truncation(5));
        sim.servers().for_each(|node| sim.start(node));
        sim.run_until(ms(2000), "a server is promoted", |sim| !sim.list_masters().is_empty());
        assert_ne!(sim.list_masters(), [A]);
        sim.clear_faults();
        run_until_protected(sim, 3000);
    });
}

#[test]
fn recovery_waits_for_every_member() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.restart_all_pods(false);
        sim.crash(C);
        assert_no_writes_for(sim, 4000);
        sim.start(C);
        run_until_protected(sim, 3000);
    });
}

#[test]
fn power_loss_on_all_pods_recovers_without_force_and_is_reported() {
    run_scenario(build_default_layout(), |sim| {
        sim.servers().for_each(|node| sim.power_off(node));
        sim.restart_all_pods(false);
        run_until_protected(sim, 4000);
        assert_eq!(sim.count_events("+data-loss"), 1);
    });
}

#[test]
fn replicaof_reconnects_servers_on_new_addresses() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.pause_clients(ms(200));
        sim.run_for(ms(100));
        sim.restart_all_pods(true);
        sim.run_for(ms(2000));
        assert!(sim.replicaof(B, None) && sim.replicaof(A, Some(B)) && sim.replicaof(C, Some(B)));
        sim.run_until(ms(1500), "server B is master", |sim| sim.list_masters() == [B]);
        assert_eq!(run_until_protected(sim, 4000), B);
    });
}

#[test]
fn replicaof_in_a_serving_group_is_a_switchover() {
    run_lossless_scenario(build_default_layout(), |sim| {
        assert!(!sim.replicaof(C, Some(B)));
        assert!(sim.replicaof(B, None));
        assert_outage_within(sim, 150);
        assert_eq!(run_until_protected(sim, 1000), B);
        assert!(sim.replicaof(B, Some(C)));
        assert_outage_within(sim, 150);
        assert_eq!(run_until_protected(sim, 1000), C);
    });
}

#[test]
fn departed_voters_are_removed_after_their_replacements_join() {
    run_lossless_scenario(build_default_layout(), |sim| {
        for _ in 0..2 {
            let new_sentinel = sim.add_sentinel();
            sim.start(new_sentinel);
        }
        sim.run_until(ms(2000), "there are five voters", |sim| {
            sim.configuration().unwrap().voters.len() == 5
        });
        [S0, S1].into_iter().for_each(|node| sim.crash(node));
        sim.run_until(ms(11_000), "there are three voters", |sim| {
            sim.configuration().unwrap().voters.len() == 3
        });
    });
}

#[test]
fn clean_stop_of_one_of_two_pods_leaves_a_master() {
    for (stopped_server, remaining_server) in [(A, B), (B, A)] {
        run_lossless_scenario(
            Topology { server_count: 2, sentinel_count: 2, ..build_default_layout() },
            |sim| {
                sim.stop(stopped_server);
                let delay = sim.sample_duration(ms(30));
                sim.run_for(delay);
                sim.crash(S1);
                sim.run_until(ms(1000), "the server has stopped", |sim| !sim.is_running(stopped_server));
                assert_outage_within(sim, 300);
                assert_eq!(sim.members(), [remaining_server]);
                sim.replace_sentinel(S1, false);
                sim.clear_faults();
                run_until_protected(sim, 4000);
            },
        );
    }
}

#[test]
fn master_that_lost_its_members_and_its_voters_can_be_forced() {
    run_scenario(build_default_layout(), |sim| {
        [B, C, S1, S2].into_iter().for_each(|node| sim.power_off(node));
        assert_no_writes_for(sim, 3000);
        sim.request_switchover(S0, FORCE).unwrap();
        sim.run_for(ms(1500));
        sim.take_outage();
        assert_outage_within(sim, 100);
        assert_eq!((sim.members(), sim.loss_count()), (vec![A], 0));
    });
}

#[test]
fn first_server_that_lost_its_volume_with_the_sentinels_stops_serving() {
    run_scenario(build_default_layout(), |sim| {
        sim.wipe_disk(A);
        sim.restore_initial_config(A);
        sim.restart_all_pods(false);
        sim.run_for(ms(700));
        assert_no_writes_for(sim, 2000);
        sim.force_advised_failover(S0).unwrap();
        assert_ne!(run_until_protected(sim, 3000), A);
        assert_eq!(sim.loss_count(), 0);
    });
}

/// Stops C, B and A in that order, which leaves A as the sole member.
fn stop_servers_sequentially(sim: &mut Sim) {
    for node in [C, B, A] {
        sim.stop(node);
        sim.run_until(ms(1000), "the server has stopped", |sim| !sim.is_running(node));
    }
}

#[test]
fn sole_member_truncated_after_a_clean_stop_waits_for_former_members() {
    run_scenario(build_default_layout(), |sim| {
        sim.pause_clients(ms(1000));
        sim.run_for(ms(100));
        stop_servers_sequentially(sim);
        sim.roll_back_disk(A, Rollback::Truncation(5));
        sim.restart_all_pods(false);
        [B, C].into_iter().for_each(|node| sim.crash(node));
        assert_no_writes_for(sim, 4000);
        sim.clear_faults();
        assert_ne!(run_until_protected(sim, 3000), A);
        assert_eq!(sim.loss_count(), 0);
    });
}

#[test]
fn replicaof_no_one_on_any_server_lets_the_only_member_recover_without_sentinels() {
    run_lossless_scenario(build_default_layout(), |sim| {
        stop_servers_sequentially(sim);
        sim.restart_all_pods(true);
        sim.sentinels().for_each(|node| sim.crash(node));
        sim.run_for(ms(100));
        assert!(sim.replicaof(B, None) && sim.replicaof(A, Some(B)) && sim.replicaof(C, Some(B)));
        sim.run_until(ms(2500), "one server is master", |sim| sim.list_masters().len() == 1);
    });
}
