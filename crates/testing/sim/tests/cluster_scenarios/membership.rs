//! Nodes that join, leave, move or lose their files.

use kvd_cluster::{FailoverMode, Request, RequestError, Route};
use kvd_sim::{
    ClusterLayout, DiskFault, MODEL_SLOT_COUNT, Node, Settings, Sim, for_each_seed, ms, to_slot_set,
};

use crate::{A, B, C, D, E, F, assert_outages_within, assert_recovers, run_lossless_scenario, run_scenario};

#[test]
fn host_names_restore_a_cluster_whose_nodes_all_have_new_addresses() {
    run_scenario(ClusterLayout { announces_hostname: true, ..ClusterLayout::default() }, |sim| {
        sim.restart_all_pods(true);
        assert_recovers(sim);
    });
}

#[test]
fn one_meet_per_node_restores_a_cluster_whose_nodes_all_have_new_addresses() {
    run_lossless_scenario(|sim| {
        sim.restart_all_pods(true);
        for node in sim.servers().skip(1) {
            assert_eq!(sim.run_request(node, Request::Meet(sim.get_bus_endpoint(A))), Ok(()));
        }
    });
}

#[test]
fn cluster_survives_a_restart_of_every_node_right_after_its_creation() {
    for_each_seed(10, |seed| {
        let mut sim = Sim::new_cluster_nodes(seed, ClusterLayout::default());
        sim.create_cluster();
        sim.restart_all_pods(false);
        assert_recovers(&mut sim);
    });
}

#[test]
fn cluster_starts_from_its_data_and_nodes_conf_alone() {
    run_scenario(ClusterLayout::default(), |sim| {
        sim.run_for(ms(500));
        sim.servers().for_each(|node| sim.delete_state_files(node));
        sim.clear_faults();
        sim.run_until_converged(ms(5000));
        for (index, master) in [(0, A), (2, B), (5, C)] {
            assert_eq!(sim.find_slot_master(index), Some(master));
            assert!(sim.has_slot_writes(master, index));
        }
    });
}

#[test]
fn forgotten_node_stays_excluded_until_reset_and_meet() {
    run_lossless_scenario(|sim| {
        let id = sim.get_node_id(D);
        assert_eq!(sim.run_request(B, Request::Forget(id)), Ok(()));
        sim.restart(D);
        sim.run_for(ms(2000));
        assert!(
            [A, B, C, E, F].iter().all(|node| sim.get_cluster(*node).build_view().find_node(id).is_none())
        );
        let meet = Request::Meet(sim.get_bus_endpoint(A));
        assert_eq!(sim.run_request(D, meet.clone()), Err(RequestError::NodeRemoved(id)));
        for request in [Request::Reset { is_hard: false }, meet, Request::Replicate(sim.get_node_id(A))] {
            assert_eq!(sim.run_request(D, request), Ok(()));
        }
    });
}

#[test]
fn forgotten_node_learns_of_its_removal_from_a_meet() {
    run_scenario(ClusterLayout::default(), |sim| {
        let id = sim.get_node_id(D);
        sim.crash(D);
        assert_eq!(sim.run_request(B, Request::Forget(id)), Ok(()));
        sim.run_for(ms(500));
        sim.restart_all_pods(true);
        let meet = Request::Meet(sim.get_bus_endpoint(B));
        sim.run_for(ms(1500));
        assert_eq!(sim.run_request(D, meet), Err(RequestError::NodeRemoved(id)));
        assert!(sim.get_cluster(D).build_view().is_removed);
    });
}

#[test]
fn member_without_a_master_refuses_to_join_another_shard() {
    run_lossless_scenario(|sim| {
        let request = Request::Replicate(sim.get_node_id(B));
        [B, C, E, F, A].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(100));
        assert_eq!(sim.run_request(D, request), Err(RequestError::MayHaveOnlyCopy));
    });
}

#[test]
fn member_does_not_join_another_shard_while_it_is_being_promoted() {
    for delay_ms in (0..30).step_by(6) {
        run_lossless_scenario(|sim| {
            sim.send_request(D, Request::Failover(FailoverMode::Switchover));
            sim.run_for(ms(delay_ms));
            sim.send_request(D, Request::Replicate(sim.get_node_id(B)));
            sim.run_for(ms(200));
        });
    }
}

#[test]
fn replica_leaves_its_shard_unless_it_may_have_the_only_copy() {
    run_lossless_scenario(|sim| {
        assert_eq!(sim.run_request(D, Request::LeaveShard), Ok(()));
        assert!(sim.get_node(D).get_master_term().is_some());
        assert!((0..MODEL_SLOT_COUNT).all(|index| matches!(sim.get_route(D, index), Route::Remote(_))));
        assert_eq!(sim.run_request(D, Request::Replicate(sim.get_node_id(A))), Ok(()));
        [A, C, D, F, B].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(100));
        assert_eq!(sim.run_request(E, Request::LeaveShard), Err(RequestError::MayHaveOnlyCopy));
    });
}

#[test]
fn member_that_left_its_shard_and_returns_is_not_promoted_with_other_data() {
    run_lossless_scenario(|sim| {
        let [leave, rejoin] = [B, A].map(|master| Request::Replicate(sim.get_node_id(master)));
        sim.pause(A);
        assert_eq!(sim.run_request(D, leave.clone()), Err(RequestError::MayHaveOnlyCopy));
        assert_eq!(sim.run_request(D, Request::Reset { is_hard: false }), Ok(()));
        assert_eq!(sim.run_request(D, Request::Meet(sim.get_bus_endpoint(B))), Ok(()));
        sim.run_for(ms(300));
        assert_eq!(sim.run_request(D, leave), Ok(()));
        sim.run_for(ms(300));
        assert!(matches!(sim.run_request(D, rejoin), Err(RequestError::TimedOut(_))));
    });
}

#[test]
fn replica_that_has_lost_its_dropped_data_can_be_reset() {
    let settings = Settings {
        has_aof: false,
        lacks_sync_memory: true,
        can_write_snapshot_copy: false,
        full_sync_time: ms(200),
        ..Settings::default()
    };
    run_scenario(ClusterLayout { settings, ..ClusterLayout::default() }, |sim| {
        sim.send_request(D, Request::Replicate(sim.get_node_id(B)));
        sim.run_until(ms(1000), "the replica drops its data", |sim| sim.is_data_dropped(D));
        assert_eq!(sim.run_request(D, Request::Reset { is_hard: false }), Ok(()));
        assert!(!sim.is_data_dropped(D));
    });
}

#[test]
fn replica_does_not_follow_its_former_master_into_another_shard() {
    let layout = ClusterLayout { node_timeout: ms(300), ..ClusterLayout::default() };
    run_scenario(layout, |sim| {
        sim.pause(A);
        sim.run_for(ms(50));
        sim.partition(&[D]);
        sim.run_for(ms(600));
        assert_eq!(sim.run_request(B, Request::Forget(sim.get_node_id(A))), Ok(()));
        sim.resume(A);
        sim.run_until(ms(2000), "A learns of its removal", |sim| sim.get_cluster(A).build_view().is_removed);
        sim.run_for(ms(100));
        assert_eq!(sim.run_request(A, Request::Reset { is_hard: false }), Ok(()));
        [B, C, E, F].into_iter().for_each(|node| sim.pause(node));
        sim.repair_network();
        sim.run_for(ms(2000));
        assert!(sim.has_slot_writes(D, 0));
    });
}

#[test]
fn successive_removals_leave_each_shard_a_majority_of_voters() {
    run_scenario(ClusterLayout::default(), |sim| {
        for node in [D, E, F] {
            assert_eq!(sim.run_request(A, Request::Forget(sim.get_node_id(node))), Ok(()));
            sim.crash(node);
        }
        sim.run_until_converged(ms(1000));
        sim.check_slots_served();
    });
}

#[test]
fn node_whose_reset_is_interrupted_takes_no_slot() {
    for_each_seed(20, |seed| {
        let mut sim = Sim::new_cluster(seed, ClusterLayout::default());
        sim.send_request(D, Request::Reset { is_hard: seed.is_multiple_of(2) });
        sim.run_for(ms(seed % 20 * 5));
        sim.restart(D);
        sim.run_for(ms(400));
        assert!((0..MODEL_SLOT_COUNT).all(|index| *sim.get_route(D, index) != Route::Local));
    });
}

#[test]
fn slots_of_a_lost_shard_can_be_assigned_after_its_nodes_are_forgotten() {
    run_scenario(ClusterLayout::default(), |sim| {
        let ids = [A, D].map(|node| sim.get_node_id(node));
        for node in [A, D] {
            sim.erase_identity(node);
        }
        sim.run_for(ms(100));
        for id in ids {
            assert_eq!(sim.run_request(B, Request::Forget(id)), Ok(()));
        }
        assert_eq!(sim.run_request(B, Request::AddSlots(to_slot_set([0, 1]))), Ok(()));
        sim.run_until_converged(ms(2000));
        sim.check_slots_served();
        assert_eq!(sim.count_exempt_slots(), 2);
    });
}

#[test]
fn slot_that_only_a_nodes_conf_records_can_be_assigned_again() {
    let layout =
        ClusterLayout { unassigned_slot_count: 1, requires_full_coverage: false, ..ClusterLayout::default() };
    run_scenario(layout, |sim| {
        let last_index = MODEL_SLOT_COUNT - 1;
        sim.run_for(ms(500));
        sim.crash(D);
        sim.run_for(ms(1500));
        assert_eq!(sim.run_request(A, Request::AddSlots(to_slot_set([last_index]))), Ok(()));
        sim.run_for(ms(1500));
        // Only D has a configuration of the shard, which is from before the assignment.
        [A, B, C, E, F].into_iter().for_each(|node| sim.delete_state_files(node));
        sim.recover_cluster();
        assert_eq!(*sim.get_route(A, last_index), Route::Unassigned);
        assert_eq!(sim.run_request(A, Request::AddSlots(to_slot_set([last_index]))), Ok(()));
        sim.run_until_converged(ms(2000));
        sim.check_slots_served();
    });
}

#[test]
fn master_that_fails_with_all_its_voters_is_found_down() {
    run_scenario(ClusterLayout { shard_count: 2, replica_count: 0, ..ClusterLayout::default() }, |sim| {
        let id = sim.get_node_id(B);
        sim.crash(B);
        sim.run_until(ms(6000), "the slot is down", |sim| *sim.get_route(A, 7) == Route::Down);
        assert_eq!(sim.run_request(A, Request::Forget(id)), Ok(()));
    });
}

#[test]
fn removed_node_announces_its_new_address_after_a_reset() {
    run_lossless_scenario(|sim| {
        let id = sim.get_node_id(D);
        assert_eq!(sim.run_request(A, Request::Forget(id)), Ok(()));
        sim.run_for(ms(200));
        sim.change_address(D);
        sim.start(D);
        sim.run_for(ms(1100));
        for request in [Request::Reset { is_hard: false }, Request::Meet(sim.get_bus_endpoint(A))] {
            assert_eq!(sim.run_request(D, request), Ok(()));
        }
    });
}

#[test]
fn master_that_has_lost_its_replica_and_its_voters_serves_after_a_takeover() {
    run_scenario(ClusterLayout::default(), |sim| {
        [B, C, D, E, F].into_iter().for_each(|node| sim.crash(node));
        sim.run_for(ms(3000));
        assert_eq!(sim.run_request(A, Request::Failover(FailoverMode::Takeover)), Ok(()));
        sim.run_until(ms(1000), "the slot is routed to its master", |sim| {
            *sim.get_route(A, 0) == Route::Local
        });
        assert!(sim.has_slot_writes(A, 0));
    });
}

#[test]
fn master_that_has_lost_its_data_does_not_replace_voters_that_are_only_unreachable() {
    let settings = Settings { has_aof: false, ..Settings::default() };
    run_scenario(ClusterLayout { shard_count: 2, settings, ..ClusterLayout::default() }, |sim| {
        let get_generation =
            |sim: &Sim| sim.get_node(A).configuration().map(|known| known.version.generation);
        let voters = sim.get_node(A).configuration().unwrap().voters.clone();
        let generation = get_generation(sim);
        sim.crash(C);
        sim.run_for(ms(200));
        // A keeps one voter, and monitors itself.
        let is_voter = |node: &Node| voters.iter().any(|voter| voter.addr == node.addr());
        let companion = [B, D].into_iter().find(|node| is_voter(node) && !is_voter(&A));
        sim.partition(&Vec::from_iter([A].into_iter().chain(companion)));
        sim.restart(A);
        sim.run_for(ms(4000));
        assert_eq!(get_generation(sim), generation);
    });
}

#[test]
fn unwritable_nodes_conf_fails_the_command_and_names_the_cause() {
    run_lossless_scenario(|sim| {
        sim.pause_clients(ms(5500));
        sim.set_disk_fault(A, Some(DiskFault::Full));
        let error = sim.run_request(A, Request::SaveConfig).unwrap_err();
        assert!(error.to_string().contains("nodes.conf"), "{error}");
    });
}

#[test]
fn second_process_with_a_node_id_exits() {
    for is_image in [false, true] {
        run_lossless_scenario(|sim| {
            let clone = sim.start_clone(A, is_image);
            sim.run_for(ms(300));
            assert!(!sim.is_running(clone));
            assert_outages_within(sim, |_| 30);
        });
    }
}
