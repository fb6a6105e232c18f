//! A simulated cluster. Each test is named after the invariant that it checks.

mod handovers;
mod membership;
mod mutations;
mod outages;
mod random_faults;
mod scale;

use kvd_sim::{ClusterLayout, MODEL_SLOT_COUNT, Node, Sim, for_each_seed, ms};

// The masters of the default layout, which have the model slots 0 to 1, 2 to 4 and 5 to 7.
const A: Node = Node::Server(0);
const B: Node = Node::Server(1);
const C: Node = Node::Server(2);
// Their replicas.
const D: Node = Node::Server(3);
const E: Node = Node::Server(4);
const F: Node = Node::Server(5);

/// Starts from a converged cluster that has served every slot.
fn run_scenario(layout: ClusterLayout, run_steps: impl Fn(&mut Sim)) {
    for_each_seed(3, |seed| {
        let mut sim = Sim::new_cluster(seed, layout);
        sim.check_slots_served();
        for index in 0..MODEL_SLOT_COUNT {
            sim.take_slot_outage(index);
            sim.take_error_count(index);
        }
        run_steps(&mut sim);
    });
}

/// After the steps, the faults end, and the cluster must converge with no operator and no lost write.
fn run_lossless_scenario(run_steps: impl Fn(&mut Sim)) {
    run_scenario(ClusterLayout::default(), |sim| {
        run_steps(sim);
        assert_recovers(sim);
    });
}

#[track_caller]
fn assert_recovers(sim: &mut Sim) {
    sim.clear_faults();
    sim.run_until_converged(ms(5000));
    sim.check_slots_served();
    assert_eq!(sim.count_exempt_slots(), 0);
}

/// Asserts that writes to each model slot were blocked for at most its limit, and that no client got an error.
#[track_caller]
fn assert_outages_within(sim: &mut Sim, get_limit_ms: impl Fn(usize) -> u64) {
    for index in 0..MODEL_SLOT_COUNT {
        let (outage, limit) = (sim.take_slot_outage(index), ms(get_limit_ms(index)));
        assert!(outage <= limit, "slot {index} acknowledged no write for {outage:?}; the limit is {limit:?}");
        assert_eq!(sim.take_error_count(index), 0, "errors for slot {index}");
    }
}
