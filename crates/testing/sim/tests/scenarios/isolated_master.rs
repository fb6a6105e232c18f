//! A master that loses its replicas, but not its sentinels.

use kvd_sim::{Mutation, catch_failure};

use crate::*;

const D: Node = Node::Server(3);
const E: Node = Node::Server(4);

fn cut_master_from(sim: &mut Sim, replicas: &[Node]) {
    replicas.iter().for_each(|replica| sim.cut_link(A, *replica));
}

/// Asserts that `expected_members` have replaced `A` with one change of master, and that they keep the role.
#[track_caller]
fn assert_role_moved_to(sim: &mut Sim, expected_members: &[Node]) {
    sim.run_for(ms(2500));
    let mut members = sim.members();
    members.sort();
    assert_eq!(members, expected_members);
    let switch_counts = sim.sentinels().map(|sentinel| {
        sim.events
            .iter()
            .filter(|(node, event)| *node == sentinel && event.name() == "+switch-master")
            .count()
    });
    assert_eq!(switch_counts.max(), Some(1));
}

#[track_caller]
fn assert_master_continues_alone(sim: &mut Sim, max_outage_ms: u64) {
    assert_outage_within(sim, max_outage_ms);
    sim.run_for(ms(2000));
    assert_eq!((sim.members(), sim.count_events("+switch-master")), (vec![A], 0));
}

#[test]
fn role_moves_to_the_connected_replicas_and_the_group_survives_the_old_master() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.kvd_mut(C).settings.priority = 1;
        sim.run_for(ms(200));
        cut_master_from(sim, &[B, C]);
        assert_outage_within(sim, 1000);
        assert_role_moved_to(sim, &[B, C]);
        sim.take_outage();
        sim.power_off(A);
        assert_outage_within(sim, 60);
        sim.clear_faults();
        assert_eq!(run_until_protected(sim, 4000), C);
    });
}

#[test]
fn role_moves_after_losses_in_one_direction() {
    for links in [[(A, B), (A, C)], [(B, A), (C, A)], [(A, B), (C, A)]] {
        run_lossless_scenario(build_default_layout(), |sim| {
            links.into_iter().for_each(|(from, to)| sim.cut_link_one_way(from, to));
            assert_outage_within(sim, 1200);
            assert_role_moved_to(sim, &[B, C]);
        });
    }
}

#[test]
fn role_moves_if_the_replicas_are_lost_one_after_the_other() {
    for max_members in [2, 3] {
        for interval in [50, 120, 200, 270, 400, 1500].map(ms) {
            run_lossless_scenario(build_kvd_layout(|settings| settings.max_members = max_members), |sim| {
                let [first, second] = if sim.members().contains(&B) { [B, C] } else { [C, B] };
                sim.cut_link(A, first);
                sim.run_for(interval);
                sim.cut_link(A, second);
                assert_outage_within(sim, 1600);
                assert_role_moved_to(sim, &[B, C]);
            });
        }
    }
}

#[test]
fn role_moves_if_a_minority_of_the_sentinels_is_affected_too() {
    let link_sets =
        [&[(S0, B), (S0, C)][..], &[(S0, A)], &[(S0, B), (S0, C), (S2, A)], &[(S0, A), (S0, B), (S0, C)]];
    for links in link_sets {
        run_lossless_scenario(build_default_layout(), |sim| {
            cut_master_from(sim, &[B, C]);
            links.iter().for_each(|(sentinel, server)| sim.cut_link(*sentinel, *server));
            assert_outage_within(sim, 1000);
            assert_role_moved_to(sim, &[B, C]);
        });
    }
}

#[test]
fn role_moves_if_only_the_sentinels_return_after_a_partition() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.partition(&[A]);
        sim.run_for(ms(450));
        sim.repair_network();
        cut_master_from(sim, &[B, C]);
        assert_role_moved_to(sim, &[B, C]);
    });
}

#[test]
fn role_moves_across_long_round_trips() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.nodes().for_each(|node| sim.set_link(node, ms(100), ms(0)));
        sim.run_for(ms(1000));
        cut_master_from(sim, &[B, C]);
        assert_role_moved_to(sim, &[B, C]);
    });
}

#[test]
fn role_moves_to_the_members_that_reach_each_other() {
    let layout = Topology { server_count: 5, ..build_kvd_layout(|settings| settings.max_members = 5) };
    run_lossless_scenario(layout, |sim| {
        sim.kvd_mut(B).settings.priority = 1;
        sim.run_for(ms(200));
        cut_master_from(sim, &[B, C, D, E]);
        [C, D, E].into_iter().for_each(|replica| sim.cut_link(B, replica));
        assert_outage_within(sim, 1000);
        assert_role_moved_to(sim, &[C, D, E]);
    });
}

#[test]
fn master_stays_if_another_replica_can_join_it() {
    run_lossless_scenario(Topology { server_count: 4, ..build_default_layout() }, |sim| {
        let members = sim.members();
        let other_replica = sim.servers().find(|server| !members.contains(server)).unwrap();
        cut_master_from(sim, &members[1..]);
        assert_outage_within(sim, 450);
        sim.run_for(ms(2000));
        assert_eq!(sim.members(), [A, other_replica]);
    });
}

#[test]
fn role_does_not_move_back_and_forth_between_two_pairs() {
    let layout = Topology { server_count: 4, ..build_kvd_layout(|settings| settings.max_members = 2) };
    run_lossless_scenario(layout, |sim| {
        let member = sim.members()[1];
        let others = Vec::from_iter(sim.servers().filter(|server| ![A, member].contains(server)));
        // Neither of them can join a master before its own timeout.
        sim.servers().for_each(|server| sim.kvd_mut(server).settings.full_sync_time = ms(3000));
        for server in &others {
            sim.wipe_disk(*server);
            sim.start(*server);
        }
        for near_server in [A, others[0]] {
            [member, others[1]].into_iter().for_each(|far_server| sim.cut_link(near_server, far_server));
        }
        sim.run_for(ms(4000));
        let mut expected_members = [member, others[1]];
        expected_members.sort();
        assert_role_moved_to(sim, &expected_members);
    });
}

#[test]
fn loss_of_500_ms_does_not_move_the_role() {
    run_lossless_scenario(build_default_layout(), |sim| {
        for _ in 0..5 {
            cut_master_from(sim, &[B, C]);
            sim.run_for(ms(500));
            sim.repair_network();
            let interval = ms(500) + sim.sample_duration(ms(100));
            sim.run_for(interval);
        }
        assert_eq!((run_until_protected(sim, 15_000), sim.count_events("+switch-master")), (A, 0));
    });
}

#[test]
fn master_continues_alone_at_once_if_the_replicas_have_crashed() {
    run_lossless_scenario(build_default_layout(), |sim| {
        // The view of this sentinel still lists them.
        sim.pause(S2);
        [B, C].into_iter().for_each(|replica| sim.crash(replica));
        assert_master_continues_alone(sim, 100);
    });
}

#[test]
fn master_continues_alone_after_sync_timeout_if_no_pair_is_connected() {
    let faults: [fn(&mut Sim); 6] = [
        |sim| [B, C].into_iter().for_each(|replica| sim.power_off(replica)),
        |sim| [B, C].into_iter().for_each(|replica| sim.pause(replica)),
        |sim| sim.pause(B),
        |sim| sim.cut_link(B, C),
        |sim| sim.cut_link_one_way(B, C),
        |sim| sim.partition(&[B, C]),
    ];
    for inject_fault in faults {
        run_lossless_scenario(build_default_layout(), |sim| {
            cut_master_from(sim, &[B, C]);
            inject_fault(sim);
            assert_master_continues_alone(sim, 400);
        });
    }
}

#[test]
fn master_continues_alone_if_the_pair_lacks_a_majority_of_the_sentinels() {
    run_lossless_scenario(build_default_layout(), |sim| {
        cut_master_from(sim, &[B, C]);
        for sentinel in [S0, S1] {
            [B, C].into_iter().for_each(|replica| sim.cut_link(sentinel, replica));
        }
        assert_master_continues_alone(sim, 1100);
    });
}

#[test]
fn master_continues_alone_if_the_pair_fails_before_the_transfer() {
    for delay in [150, 350, 550].map(ms) {
        run_lossless_scenario(build_default_layout(), |sim| {
            cut_master_from(sim, &[B, C]);
            sim.run_for(delay);
            [B, C].into_iter().for_each(|replica| sim.power_off(replica));
            assert_master_continues_alone(sim, 1100);
        });
    }
}

#[test]
fn master_continues_alone_while_the_sentinels_are_paused() {
    run_lossless_scenario(build_default_layout(), |sim| {
        sim.sentinels().for_each(|sentinel| sim.set_paused(sentinel, true));
        cut_master_from(sim, &[B, C]);
        assert_master_continues_alone(sim, 400);
    });
}

#[test]
fn liveness_check_detects_replicas_that_do_not_report_each_other() {
    let run_check = |mutation| {
        catch_failure(|| {
            let mut sim = Sim::new_converged(0, build_default_layout());
            sim.mutation = mutation;
            sim.check_role_transfer();
        })
    };
    assert_eq!(run_check(None), None);
    assert!(
        run_check(Some(Mutation::DropsPeerMessages))
            .is_some_and(|message| message.contains("replace their master"))
    );
}
