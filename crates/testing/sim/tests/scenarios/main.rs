//! Each test is named after the invariant that it checks. Times are simulated, so they are exact.

mod bootstrap;
mod containers;
mod default_timeouts;
mod deployments;
mod host_faults;
mod isolated_master;
mod leases;
mod mutations;
mod outages;
mod random_faults;
mod redis_groups;
mod regressions;
mod rewinds;

use kvd_failover::FailoverRequest;
use kvd_sim::{Node, Settings, Sim, Topology, for_each_seed, ms};

const A: Node = Node::Server(0);
const B: Node = Node::Server(1);
const C: Node = Node::Server(2);
const S0: Node = Node::Sentinel(0);
const S1: Node = Node::Sentinel(1);
const S2: Node = Node::Sentinel(2);

const FORCE: FailoverRequest = FailoverRequest { is_forced: true, target: None };

/// Three kvd servers and three sentinels, with a down-after of 1 s.
fn build_kvd_layout(configure: impl FnOnce(&mut Settings)) -> Topology {
    let mut settings = Settings::default();
    configure(&mut settings);
    Topology { kvd_settings: Some(settings), ..Topology::default() }
}

fn build_default_layout() -> Topology {
    build_kvd_layout(|_| {})
}

/// Like `run_scenario`, but asserts that no write is lost, even where the invariants allow a loss.
fn run_lossless_scenario(layout: Topology, run_steps: impl Fn(&mut Sim)) {
    run_scenario(layout, |sim| {
        run_steps(sim);
        assert_eq!(
            (sim.loss_count(), sim.unprotected_write_count(), sim.count_events("+data-loss")),
            (0, 0, 0)
        );
    });
}

fn run_scenario(layout: Topology, run_steps: impl Fn(&mut Sim)) {
    for_each_seed(5, |seed| {
        let mut sim = Sim::new_converged(seed, layout);
        sim.take_outage();
        run_steps(&mut sim);
    });
}

/// Returns the master.
#[track_caller]
fn run_until_protected(sim: &mut Sim, timeout_ms: u64) -> Node {
    sim.run_until(ms(timeout_ms), "the group is protected", |sim| sim.find_protected_master().is_some());
    sim.find_protected_master().unwrap()
}

/// Asserts that writes are blocked for at most `max_outage_ms`, in a run that is 300 ms longer.
#[track_caller]
fn assert_outage_within(sim: &mut Sim, max_outage_ms: u64) {
    sim.run_for(ms(max_outage_ms + 300));
    let outage = sim.take_outage();
    assert!(
        outage <= ms(max_outage_ms),
        "no write was acknowledged for {outage:?}; the limit is {max_outage_ms} ms"
    );
}

#[track_caller]
fn assert_no_writes_for(sim: &mut Sim, duration_ms: u64) {
    sim.run_for(ms(10));
    sim.take_outage();
    sim.run_for(ms(duration_ms));
    assert_eq!(sim.take_outage(), ms(duration_ms), "a write was acknowledged");
}

fn count_full_syncs(sim: &Sim) -> usize {
    sim.servers().map(|node| sim.kvd(node).full_sync_count).sum()
}
