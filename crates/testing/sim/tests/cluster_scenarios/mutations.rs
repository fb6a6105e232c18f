//! Mutation tests: the invariants must fail when a shell violates the contract of the cluster's state machine.

use kvd_cluster::Request;
use kvd_sim::{ClusterLayout, Mutation, Sim, catch_failure, ms};

use crate::{A, B, E};

/// Far more seeds than any mutation needs, so that changes to fault injection do not break these tests.
const MAX_SEED_COUNT: u64 = 2000;

#[track_caller]
fn assert_mutation_detected(mutation: Mutation, expected_message: &str) {
    let run_seed = |seed| catch_failure(|| drop(Sim::run_cluster_fault_injection(seed, Some(mutation))));
    let seed = (0..MAX_SEED_COUNT)
        .find(|seed| run_seed(*seed).is_some_and(|message| message.contains(expected_message)));
    println!(
        "{mutation:?} is detected at seed {}",
        seed.expect("no seed below MAX_SEED_COUNT detects the mutation")
    );
}

/// For a mutation that would take long to detect in random runs.
#[track_caller]
fn assert_scenario_detects(mutation: Mutation, expected_message: &str, run_steps: impl FnOnce(&mut Sim)) {
    let mut sim = Sim::new_cluster(0, ClusterLayout::default());
    sim.check_slots_served();
    sim.mutation = Some(mutation);
    let message = catch_failure(|| {
        run_steps(&mut sim);
        sim.run_for(ms(200));
        sim.run_until_converged(ms(300));
    });
    assert!(message.as_ref().is_some_and(|message| message.contains(expected_message)), "{message:?}");
}

#[test]
fn detects_write_that_a_transfer_omits() {
    assert_mutation_detected(Mutation::OmitsWritesFromTransfer, "an acknowledged write");
}

#[test]
fn detects_read_of_a_blocked_slot() {
    assert_mutation_detected(Mutation::ReadsBlockedSlots, "which its shard does not own");
}

#[test]
fn detects_skipped_voter_state_write() {
    assert_mutation_detected(Mutation::SentinelSkipsStateWrite, "is not on its disk");
}

#[test]
fn detects_readiness_before_commit() {
    assert_scenario_detects(
        Mutation::ReportsReadyBeforeCommit,
        "is made master without an acknowledged write",
        |sim| {
            sim.cut_link(B, E);
            sim.export_slot(0, B);
            sim.run_until(ms(200), "the slot is released", |sim| sim.find_slot_master(0) == Some(B));
            sim.crash(B);
        },
    );
}

#[test]
fn detects_obsolete_keys() {
    assert_scenario_detects(Mutation::KeepsObsoleteKeys, "keeps the keys of another shard's slot", |sim| {
        sim.export_slot(0, B);
    });
}

#[test]
fn detects_replica_that_follows_its_former_master_into_another_shard() {
    assert_mutation_detected(Mutation::OmitsShardId, "replicates to another shard");
}

#[test]
fn detects_dropped_gossip() {
    assert_mutation_detected(Mutation::DropsGossipedConfigurations, "does not converge");
}

#[test]
fn detects_unanswered_request() {
    assert_scenario_detects(Mutation::OmitsResponses, "has not answered a request", |sim| {
        sim.send_request(A, Request::Forget(sim.get_node_id(A)));
    });
}
