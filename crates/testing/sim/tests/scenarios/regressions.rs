//! Regression tests for rare interleavings that random fault injection found.

use std::cmp::Reverse;

use kvd_failover::{Event, FailoverRequest, NodeEvent};
use kvd_sim::ms;

use crate::*;

#[test]
fn group_without_its_voters_and_a_member_advises_force_and_accepts_it() {
    run_scenario(build_default_layout(), |sim| {
        [S0, S1].into_iter().for_each(|node| sim.remove_and_monitor(node, A));
        [A, C].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(10));
        sim.start(A);
        assert_no_writes_for(sim, 4000);
        assert!(sim.sentinels().all(|node| sim.advises_force(node)));
        sim.request_switchover(S0, FORCE).unwrap();
        run_until_protected(sim, 2000);
        assert_eq!(sim.loss_count(), 0);
    });
}

#[test]
fn force_without_the_voters_warns_that_a_member_may_have_been_removed() {
    run_scenario(build_default_layout(), |sim| {
        sim.partition(&[B, S0]);
        sim.run_for(ms(3000));
        sim.request_switchover(S0, FailoverRequest { is_forced: true, target: Some(B.addr()) }).unwrap();
        sim.run_for(ms(1500));
        assert_eq!((sim.loss_count(), sim.count_events("+data-loss")), (1, 1));
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 3000), B);
    });
}

#[test]
fn member_unreachable_by_voters_is_not_promoted() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(B).settings.priority = 1;
        [S1, S2].into_iter().for_each(|node| sim.cut_link(node, B));
        sim.run_for(ms(2000));
        sim.crash(A);
        assert_outage_within(sim, 400);
    });
}

#[test]
fn restart_loop_of_the_master_does_not_abort_failover() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.fault_profile.fsync_time = ms(100);
        for _ in 0..10 {
            sim.crash(A);
            sim.run_for(ms(70));
            sim.start(A);
            sim.run_for(ms(70));
        }
        assert_eq!(sim.count_events("-failover-abort-master-back"), 0);
        assert_ne!(run_until_protected(sim, 2000), A);
    });
}

#[test]
fn stale_bootstrap_ack_does_not_bootstrap_behind_a_partition() {
    run_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(A).settings.is_protection_enabled = false;
        sim.run_for(ms(500));
        sim.partition(&[A]);
        sim.kvd_mut(A).settings.is_protection_enabled = true;
        sim.run_for(ms(3000));
        assert!(sim.get_node(A).configuration().is_none() && sim.configuration().is_some());
        sim.clear_faults();
        assert_ne!(run_until_protected(sim, 2000), A);
    });
}

#[test]
fn late_heartbeat_does_not_seal_the_next_generation() {
    run_lossless_scenario(build_kvd_layout(|settings| settings.max_members = 2), |sim| {
        let member = sim.members()[1];
        let late_replica = if member == B { C } else { B };
        sim.cut_link_one_way(A, late_replica);
        sim.pause(member);
        sim.kvd_mut(A).settings.is_protection_enabled = false;
        sim.run_for(ms(110));
        sim.kvd_mut(A).settings.is_protection_enabled = true;
        sim.resume(member);
        sim.run_until(ms(600), "a sentinel tells the replica of generation 2", |sim| {
            sim.get_node(late_replica).configuration().is_some_and(|current| current.version.generation == 2)
        });
        sim.repair_network();
        sim.run_for(ms(1000));
        sim.check_seals_released();
    });
}

#[test]
fn stalled_sentinel_links_do_not_start_a_generation() {
    run_scenario(build_kvd_layout(|settings| settings.has_aof = false), |sim| {
        [B, C].into_iter().for_each(|node| sim.crash(node));
        sim.run_until(ms(2000), "the master is the only member", |sim| sim.members() == [A]);
        sim.run_for(ms(100));
        sim.kvd_mut(A).settings.is_ineligible = true;
        sim.restart(A);
        sim.wipe_disk(S2);
        sim.start(S2);
        sim.run_for(ms(2750));
        // This link times out first, which leaves one old voter and the new sentinel.
        sim.cut_link(A, S0);
        sim.run_for(ms(350));
        sim.partition(&[A]);
        sim.run_for(ms(5000));
        assert_eq!(sim.get_node(A).configuration().unwrap().version.generation, 1);
    });
}

#[test]
fn master_fsyncs_its_aof_before_becoming_the_sole_member() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(A).settings.disk_delay = ms(200);
        [B, C].into_iter().for_each(|node| sim.crash(node));
        sim.run_until(ms(1000), "the master is the only member", |sim| sim.members() == [A]);
        sim.power_off(A);
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 4000), A);
    });
}

#[test]
fn member_removed_by_sentinel_forget_is_rediscovered() {
    run_lossless_scenario(build_default_layout(), |sim| {
        [A, B, C].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(100));
        for sentinel in [S0, S1, S2] {
            [B, C].into_iter().for_each(|replica| sim.forget_sentinel(sentinel, replica).unwrap());
        }
        [B, C].into_iter().for_each(|node| sim.start(node));
        sim.run_until(ms(5000), "a recovered member is master", |sim| sim.get_reported_master(S0) != A);
    });
}

#[test]
fn acceptor_ids_are_not_reused_after_protection_ends() {
    run_scenario(build_default_layout(), |sim| {
        let old_configuration = sim.get_status(S0).configuration.unwrap().clone();
        sim.kvd_mut(A).settings.is_protection_enabled = false;
        sim.run_for(ms(1000));
        sim.kvd_mut(A).settings.is_protection_enabled = true;
        run_until_protected(sim, 2000);
        assert!(
            sim.get_status(S0)
                .configuration
                .unwrap()
                .voters
                .iter()
                .all(|voter| !old_configuration.has_acceptor(voter.acceptor_id))
        );
    });
}

/// Restarts the master with no data and its initial config file. It accepts writes until a sentinel reaches
/// it.
fn rebuild_master_behind_partition(sim: &mut Sim) {
    sim.partition(&[A]);
    sim.wipe_disk(A);
    sim.restore_initial_config(A);
    sim.start(A);
    sim.run_for(ms(500));
    sim.repair_network();
}

#[test]
fn advice_names_the_server_if_force_would_pick_none() {
    run_scenario(build_default_layout(), |sim| {
        [B, C].into_iter().for_each(|node| sim.crash(node));
        sim.run_until(ms(1000), "the master is the only member", |sim| sim.members() == [A]);
        rebuild_master_behind_partition(sim);
        // After a restart, it no longer knows that it started with an empty dataset.
        sim.restart(A);
        sim.run_for(ms(4000));
        assert!(
            sim.get_status(S0)
                .protection
                .reason
                .to_string()
                .contains("FORCE 10.0.0.1:6000 (its data is not known")
        );
        sim.force_advised_failover(S0).unwrap();
        sim.run_for(ms(1000));
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 3000), A);
    });
}

#[test]
fn rebuilt_sentinel_of_a_rebuilt_master_fetches_the_configuration_from_peers() {
    let mut layout = build_default_layout();
    layout.tuning.quorum = 3;
    run_scenario(layout, |sim| {
        sim.wipe_disk(S1);
        rebuild_master_behind_partition(sim);
        sim.start(S1);
        sim.run_until(ms(5000), "a member is promoted", |sim| {
            sim.sentinels().all(|node| sim.get_reported_master(node) != A)
        });
        assert_eq!(sim.loss_count(), 0);
    });
}

#[test]
fn master_forces_reconfiguration_during_an_undecided_promotion() {
    run_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(B).settings.priority = 1;
        sim.run_for(ms(200));
        sim.request_switchover(S0, FORCE).unwrap();
        sim.run_until(ms(1000), "a voter has accepted the promotion", Sim::has_undecided_value);
        sim.sentinels().for_each(|node| sim.wipe_disk(node));
        sim.clear_faults();
        assert_eq!((run_until_protected(sim, 3000), sim.loss_count()), (A, 0));
    });
}

#[test]
fn replica_removed_by_sentinel_forget_rejoins_its_group() {
    for is_wiped in [false, true] {
        run_lossless_scenario(build_default_layout(), |sim| {
            if is_wiped {
                sim.wipe_disk(C)
            } else {
                sim.crash(C)
            }
            sim.run_for(ms(200));
            sim.sentinels().for_each(|sentinel| sim.forget_sentinel(sentinel, C).unwrap());
            sim.fail_over(S0).unwrap();
            sim.run_until(ms(1000), "a switchover", |sim| sim.find_protected_master() == Some(B));
            // Without a stored group configuration, it can query only the server in its config file.
            if !is_wiped {
                sim.crash(A);
            }
            sim.start(C);
            sim.run_until(ms(4000), "the replica is a member", |sim| sim.members().contains(&C));
        });
    }
}

#[test]
fn rebuilt_sentinel_does_not_count_its_predecessor() {
    run_scenario(build_default_layout(), |sim| {
        sim.partition(&[A, S2]);
        sim.wipe_disk(S2);
        sim.start(S2);
        sim.run_for(ms(2000));
        sim.crash(A);
        sim.run_for(ms(3000));
        sim.clear_faults();
        run_until_protected(sim, 3000);
        assert_eq!(sim.get_status(S2).sentinels.len(), 2);
    });
}

#[test]
fn group_recovers_when_a_forced_partition_is_rebuilt() {
    run_scenario(build_default_layout(), |sim| {
        sim.partition(&[B, S0]);
        sim.run_for(ms(3000));
        sim.request_switchover(S0, FailoverRequest { is_forced: true, target: Some(B.addr()) }).unwrap();
        sim.run_until(ms(2000), "the forced partition has a group configuration", |sim| sim.members() == [B]);
        [B, S0].into_iter().for_each(|node| sim.wipe_disk(node));
        sim.recover();
        assert_eq!(sim.find_protected_master(), Some(A));
    });
}

#[test]
fn replica_resumes_replication_if_protection_ends_while_it_loads() {
    run_scenario(build_default_layout(), |sim| {
        sim.crash(C);
        sim.run_for(ms(300));
        sim.kvd_mut(A).settings.is_protection_enabled = false;
        sim.run_for(ms(300));
        sim.kvd_mut(C).settings.load_time = ms(500);
        sim.start(C);
        sim.run_until(ms(550), "the replica resumes replication without a command", |sim| {
            sim.find_converged_master() == Some(A)
        });
    });
}

#[test]
fn recovered_master_on_a_new_address_notifies_a_connected_member() {
    run_lossless_scenario(Topology { server_count: 2, ..build_default_layout() }, |sim| {
        sim.pause_clients(ms(200));
        sim.run_for(ms(100));
        sim.change_address(A);
        sim.sentinels().for_each(|node| sim.crash(node));
        sim.start(A);
        sim.run_until(ms(2000), "the servers have converged on a master", |sim| {
            sim.find_converged_master().is_some()
        });
        assert_eq!(sim.members(), [A, B]);
    });
}

#[test]
fn member_added_just_before_a_master_crash_is_promoted() {
    run_lossless_scenario(Topology { server_count: 2, ..build_default_layout() }, |sim| {
        sim.crash(B);
        sim.run_until(ms(1000), "the replica is removed from the members", |sim| sim.members() == [A]);
        sim.start(B);
        sim.run_until(ms(1000), "the voters have accepted the new member", |sim| sim.members() == [A, B]);
        sim.crash(A);
        sim.run_until(ms(2500), "the remaining server is promoted", |sim| sim.list_masters() == [B]);
    });
}

#[test]
fn loss_of_an_only_member_without_an_aof_is_reported_by_new_sentinels() {
    run_scenario(
        Topology { server_count: 2, ..build_kvd_layout(|settings| settings.has_aof = false) },
        |sim| {
            sim.stop(B);
            sim.run_until(ms(1000), "the replica is removed from the members", |sim| sim.members() == [A]);
            sim.run_for(ms(200));
            sim.restart_all_pods(false);
            run_until_protected(sim, 5000);
            assert_eq!(sim.count_events("+data-loss"), 1);
        },
    );
}

/// Isolates `B` with `S0` and `C` with `S1`, forces both at once, and lets both acknowledge writes. Returns the
/// server and the sentinel of the side that wins, and then those of the side that loses.
pub fn force_two_isolated_sides(sim: &mut Sim) -> [(Node, Node); 2] {
    let mut sides = [(B, S0), (C, S1)];
    [A, S2].into_iter().for_each(|node| sim.crash(node));
    sim.partition(&[B, S0]);
    sim.run_for(ms(3000));
    for (server, sentinel) in sides {
        sim.request_switchover(sentinel, FailoverRequest { is_forced: true, target: Some(server.addr()) })
            .unwrap();
    }
    sim.run_until(ms(4000), "both sides have a master", |sim| sim.list_masters() == [B, C]);
    sim.run_for(ms(1000));
    assert_eq!(sim.count_events("+data-loss"), 2);
    sides.sort_by_key(|(server, _)| Reverse(sim.get_node(*server).configuration().unwrap().version));
    sides
}

/// Returns each sentinel that has published the loss of a forced master's writes.
fn list_branch_loss_reporters(sim: &Sim) -> Vec<Node> {
    let is_report = |event: &Event| matches!(event, Event::Node(_, NodeEvent::BranchDiscarded { .. }));
    sim.events.iter().filter(|(_, event)| is_report(event)).map(|(sentinel, _)| *sentinel).collect()
}

#[test]
fn conflicting_forced_promotions_report_and_preserve_the_losing_side() {
    run_scenario(build_default_layout(), |sim| {
        let [(winner, _), (loser, losing_sentinel)] = force_two_isolated_sides(sim);
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 5000), winner);
        assert!(list_branch_loss_reporters(sim).contains(&losing_sentinel));
        assert_eq!(sim.kvd(loser).preserved_copy_count, 1);
    });
}

#[test]
fn later_generation_does_not_change_which_forced_promotion_wins() {
    run_scenario(build_default_layout(), |sim| {
        let [(winner, _), (loser, losing_sentinel)] = force_two_isolated_sides(sim);
        let get_generation = |sim: &Sim| sim.get_node(loser).configuration().unwrap().version.generation;
        let generation = get_generation(sim);
        sim.remove_and_monitor(losing_sentinel, loser);
        sim.run_until(ms(5000), "the losing side replaces its voter", |sim| get_generation(sim) > generation);
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 5000), winner);
        assert!(list_branch_loss_reporters(sim).contains(&losing_sentinel));
        assert_eq!(sim.kvd(loser).preserved_copy_count, 1);
    });
}

#[test]
fn losing_side_is_reported_although_its_sentinel_is_down() {
    run_scenario(build_default_layout(), |sim| {
        let [(_, winning_sentinel), (loser, losing_sentinel)] = force_two_isolated_sides(sim);
        sim.crash(losing_sentinel);
        sim.repair_network();
        sim.run_until(ms(5000), "the loser preserves its data", |sim| {
            sim.kvd(loser).preserved_copy_count == 1
        });
        assert_eq!(list_branch_loss_reporters(sim), [winning_sentinel]);
    });
}

#[test]
fn losing_side_is_preserved_although_the_winner_has_ended_protection() {
    run_scenario(build_default_layout(), |sim| {
        let [(winner, winning_sentinel), (loser, losing_sentinel)] = force_two_isolated_sides(sim);
        sim.crash(losing_sentinel);
        sim.kvd_mut(winner).settings.is_protection_enabled = false;
        sim.run_until(ms(1000), "protection ends", |sim| sim.get_node(winner).configuration().is_none());
        sim.repair_network();
        sim.run_until(ms(15_000), "the loser preserves its data", |sim| {
            sim.kvd(loser).preserved_copy_count == 1
        });
        sim.run_for(ms(2000));
        assert_eq!(list_branch_loss_reporters(sim), [winning_sentinel]);
        assert!(!sim.get_node(loser).must_preserve_data());
    });
}

#[test]
fn control_link_is_reopened_soon_after_a_power_cut_during_its_handshake() {
    for delay in (0..100).step_by(10).map(ms) {
        run_lossless_scenario(build_default_layout(), |sim| {
            sim.set_link(B, ms(30), ms(0));
            sim.restart(B);
            sim.run_for(delay);
            sim.power_off(B);
            sim.start(B);
            sim.run_until(ms(2200), "the sentinels have reconnected", Sim::has_all_control_links);
        });
    }
}

#[test]
fn master_that_freezes_during_an_unprotected_switchover_is_unpaused() {
    let mut layout = build_kvd_layout(|settings| settings.is_protection_enabled = false);
    layout.server_count = 2;
    for_each_seed(5, |seed| {
        let mut sim = Sim::new(seed, layout);
        sim.clear_faults();
        sim.run_for(ms(3000));
        sim.pause(A);
        sim.run_for(ms(700));
        sim.fail_over(S0).unwrap();
        sim.run_until(ms(3000), "B is promoted", |sim| sim.count_events("+switch-master") > 0);
        sim.resume(A);
        sim.run_until(ms(5000), "A is no longer paused", |sim| {
            !sim.has_paused_writes(A) && sim.count_events("+convert-to-slave") > 0
        });
        sim.run_for(ms(100));
        assert!(!sim.has_paused_writes(A));
    });
}
