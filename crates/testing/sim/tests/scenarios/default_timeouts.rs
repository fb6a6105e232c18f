//! Failure detection in a group that does not set `down-after-milliseconds`.

use std::time::Duration;

use crate::*;

fn build_layout_without_down_after() -> Topology {
    let mut layout = build_default_layout();
    layout.tuning = layout.tuning.with_down_after(None);
    layout
}

/// Stalls `nodes` for up to 500 ms, and then runs them for as little as one round trip.
fn stall_nodes(sim: &mut Sim, nodes: &[Node], round_trip: Duration) {
    nodes.iter().for_each(|node| sim.pause(*node));
    let stall_duration = sim.sample_duration(ms(1000)).min(ms(500));
    sim.run_for(stall_duration);
    nodes.iter().for_each(|node| sim.resume(*node));
    let max_interval = sim.sample_duration(ms(600));
    let interval = ms(5) + round_trip + sim.sample_duration(max_interval);
    sim.run_for(interval);
}

#[track_caller]
fn assert_master_was_never_down(sim: &Sim) {
    let is_master_down = |(_, event): &&(Node, kvd_failover::Event)| {
        event.name() == "+sdown" && event.to_string().starts_with("master")
    };
    assert_eq!(sim.events.iter().find(is_master_down), None);
    assert_eq!((sim.members()[0], sim.count_events("+switch-master")), (A, 0));
}

#[test]
fn master_that_sends_no_reset_is_replaced_in_1200_ms() {
    let faults: [fn(&mut Sim); 4] = [
        |sim| sim.pause(A),
        |sim| sim.partition(&[A, S0]),
        |sim| sim.power_off(A),
        |sim| {
            sim.run_script(A, ms(3000));
            sim.run_for(ms(1500));
            sim.take_outage();
            sim.power_off(A);
        },
    ];
    for inject_fault in faults {
        run_lossless_scenario(build_layout_without_down_after(), |sim| {
            inject_fault(sim);
            assert_outage_within(sim, 1200);
        });
    }
}

#[test]
fn repeated_stalls_of_500_ms_cause_no_failover() {
    for round_trip in [0, 40, 120].map(ms) {
        run_lossless_scenario(build_layout_without_down_after(), |sim| {
            sim.nodes().for_each(|node| sim.set_link(node, round_trip, ms(0)));
            let all_nodes = Vec::from_iter(sim.nodes());
            let node_sets = [&[A][..], &[S0, S1, S2], &all_nodes, &[A, S0], &[B, C], &[A], &[A], &[S1]];
            for nodes in node_sets.into_iter().cycle().take(40) {
                stall_nodes(sim, nodes, round_trip);
            }
            assert_master_was_never_down(sim);
        });
    }
}

#[test]
fn script_of_9_seconds_causes_no_failover_even_with_stalls() {
    run_lossless_scenario(build_layout_without_down_after(), |sim| {
        sim.run_script(A, ms(9000));
        for nodes in [&[A][..], &[S0, S1, S2]].into_iter().cycle().take(24) {
            stall_nodes(sim, nodes, ms(0));
        }
        sim.run_for(ms(5000));
        assert_master_was_never_down(sim);
    });
}

#[test]
fn master_in_an_endless_script_is_replaced_5_seconds_after_busy_reply_threshold() {
    run_lossless_scenario(build_layout_without_down_after(), |sim| {
        sim.run_script(A, ms(60_000));
        assert_outage_within(sim, 10_500);
    });
}

#[test]
fn master_is_not_down_for_distant_sentinels() {
    run_lossless_scenario(build_layout_without_down_after(), |sim| {
        sim.sentinels().for_each(|node| sim.set_link(node, ms(700), ms(0)));
        sim.sentinels().for_each(|node| sim.restart(node));
        (0..10).for_each(|_| stall_nodes(sim, &[A], ms(700)));
        assert_master_was_never_down(sim);
        sim.power_off(A);
        sim.run_until(ms(5500), "the master is down", |sim| {
            sim.get_status(S0).master.link.sdown_duration.is_some()
        });
    });
}

#[test]
fn explicit_down_after_applies_to_busy_and_frozen_masters() {
    let mut layout = build_default_layout();
    layout.tuning = layout.tuning.with_down_after(Some(ms(3000)));
    run_lossless_scenario(layout, |sim| {
        sim.pause(A);
        assert_no_writes_for(sim, 2800);
        assert_outage_within(sim, 500);
    });
    run_lossless_scenario(layout, |sim| {
        sim.run_script(A, ms(60_000));
        assert_outage_within(sim, 5000 + 3500);
    });
}

#[test]
fn unprotected_group_waits_30_seconds() {
    let mut layout = Topology::default();
    layout.tuning = layout.tuning.with_down_after(None);
    run_scenario(layout, |sim| {
        sim.power_off(A);
        sim.run_for(ms(29_000));
        assert_master_is_reported(sim, A);
        sim.run_until(ms(3000), "a replica is promoted", |sim| sim.get_reported_master(S0) != A);
    });
}

#[test]
fn pending_configuration_waits_5_seconds() {
    for_each_seed(5, |seed| {
        let mut sim = Sim::new(seed, build_layout_without_down_after());
        // With this round trip, a replica cannot become a member.
        [B, C].into_iter().for_each(|node| sim.set_link(node, ms(200), ms(0)));
        sim.nodes().for_each(|node| sim.start(node));
        sim.run_for(ms(5000));
        assert!(
            sim.get_status(S0).configuration.is_some_and(|configuration| !configuration.version.is_active)
        );
        sim.power_off(A);
        sim.run_for(ms(4400));
        assert_master_is_reported(&sim, A);
        sim.run_until(ms(3000), "a replica is promoted", |sim| sim.get_reported_master(S0) != A);
    });
}

#[test]
fn member_that_restarts_alone_waits_5_seconds_for_the_others() {
    run_lossless_scenario(build_layout_without_down_after(), |sim| {
        sim.pause_clients(ms(600));
        sim.run_for(ms(500));
        sim.servers().for_each(|node| sim.crash(node));
        sim.start(B);
        assert_no_writes_for(sim, 4900);
        sim.run_until(ms(1500), "the remaining server is promoted", |sim| sim.list_masters() == [B]);
    });
}

#[track_caller]
fn assert_master_is_reported(sim: &Sim, expected_master: Node) {
    for sentinel in sim.sentinels() {
        let is_down = sim.get_status(sentinel).master.link.sdown_duration.is_some();
        assert_eq!((sim.get_reported_master(sentinel), is_down), (expected_master, false));
    }
}
