//! Handovers and claims.

use std::cell::RefCell;
use std::collections::BTreeSet;

use kvd_cluster::{Request, RequestError};
use kvd_sim::{ClusterLayout, Node, Sim, for_each_seed, ms, to_slot_set};

use crate::{A, B, C, assert_outages_within, assert_recovers, run_lossless_scenario, run_scenario};

#[test]
fn handover_holds_writes_for_under_100_ms_and_causes_no_error() {
    run_lossless_scenario(|sim| {
        sim.export_slot(0, B);
        sim.run_for(ms(300));
        assert_eq!(sim.find_slot_master(0), Some(B));
        assert_outages_within(sim, |index| if index == 0 { 100 } else { 30 });
    });
}

/// Injects the fault at every step of a handover from `A` to `B`. Each side must get the slot in some run.
fn assert_handover_survives(inject_fault: impl Fn(&mut Sim)) {
    let outcomes = RefCell::new(BTreeSet::new());
    for_each_seed(20, |seed| {
        let mut sim = Sim::new_cluster(seed, ClusterLayout { shard_count: 2, ..ClusterLayout::default() });
        sim.export_slot(0, B);
        sim.run_for(ms(seed % 20 * 7));
        inject_fault(&mut sim);
        assert_recovers(&mut sim);
        outcomes.borrow_mut().insert(sim.find_slot_master(0) == sim.find_slot_master(7));
    });
    assert_eq!(outcomes.into_inner().len(), 2);
}

fn crash_for_a_while(sim: &mut Sim, node: Node) {
    sim.crash(node);
    sim.run_for(ms(150));
}

#[test]
fn handover_survives_a_crash_of_the_source_at_every_step() {
    assert_handover_survives(|sim| crash_for_a_while(sim, A));
}

#[test]
fn handover_survives_a_crash_of_the_target_at_every_step() {
    assert_handover_survives(|sim| crash_for_a_while(sim, B));
}

#[test]
fn handover_survives_a_restart_of_every_node_at_every_step() {
    assert_handover_survives(|sim| sim.servers().for_each(|node| sim.crash(node)));
}

#[test]
fn handover_can_be_cancelled_at_every_step() {
    assert_handover_survives(|sim| assert_eq!(sim.run_request(A, Request::CancelHandovers(None)), Ok(())));
}

#[test]
fn at_most_one_of_two_competing_claims_succeeds() {
    let layout =
        ClusterLayout { unassigned_slot_count: 1, requires_full_coverage: false, ..ClusterLayout::default() };
    run_scenario(layout, |sim| {
        let claim = Request::AddSlots(to_slot_set([7]));
        let ids = [A, B].map(|node| sim.send_request(node, claim.clone()));
        let results = ids.map(|id| sim.wait_for_response(id));
        let busy = Err(RequestError::SlotBusy(14336));
        assert!(results.contains(&busy), "{results:?}");
        assert_recovers(sim);
        assert_eq!(sim.run_request(C, claim), if results.contains(&Ok(())) { busy } else { Ok(()) });
        assert_recovers(sim);
    });
}
