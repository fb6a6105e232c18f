use kvd_model::handover::{
    HandoverModel, IMPORT_IS_ABORTED, Mutation, NO_LOST_WRITE, NO_REPAIR, NO_STALE_READ, ONE_SHARD_SERVES,
    RELEASE_IS_FORCED, SLOT_RETURNS, SUCCESSOR_ADOPTS,
};

use crate::{assert_invariants_hold, assert_violates, read_extra_depth};

const ONE_HANDOVER: HandoverModel = HandoverModel {
    handover_count: 1,
    write_count: 1,
    failover_count: 0,
    reconfiguration_count: 0,
    mutation: None,
};

#[test]
fn handover_survives_failovers() {
    let model = HandoverModel { failover_count: 1 + read_extra_depth(), ..ONE_HANDOVER };
    assert_invariants_hold(model.check(), &[SUCCESSOR_ADOPTS, IMPORT_IS_ABORTED]);
}

#[test]
fn handover_survives_a_forced_reconfiguration() {
    let model =
        HandoverModel { reconfiguration_count: 1, failover_count: read_extra_depth(), ..ONE_HANDOVER };
    assert_invariants_hold(model.check(), &[RELEASE_IS_FORCED, IMPORT_IS_ABORTED]);
}

#[test]
fn second_handover_survives_the_messages_of_the_first() {
    let model = HandoverModel { handover_count: 2, failover_count: read_extra_depth(), ..ONE_HANDOVER };
    assert_invariants_hold(model.check(), &[SLOT_RETURNS, IMPORT_IS_ABORTED]);
}

#[test]
fn mutations_are_detected() {
    let with_failover = HandoverModel { failover_count: 1, ..ONE_HANDOVER };
    let with_reconfiguration = HandoverModel { reconfiguration_count: 1, ..ONE_HANDOVER };
    for (mutation, model, invariant) in [
        (Mutation::ReadsBlockedSlot, ONE_HANDOVER, ONE_SHARD_SERVES),
        (
            Mutation::SourceTimesOutAfterProposingRelease,
            HandoverModel { write_count: 0, ..ONE_HANDOVER },
            ONE_SHARD_SERVES,
        ),
        (Mutation::ProposesBeforeFencing, with_failover, NO_STALE_READ),
        (Mutation::ReportsReadyBeforeCommit, ONE_HANDOVER, NO_LOST_WRITE),
        (Mutation::TargetEndsImportByItself, ONE_HANDOVER, NO_LOST_WRITE),
        (Mutation::FailoverEndsExport, with_reconfiguration, NO_LOST_WRITE),
        (
            Mutation::ReconfigurationDropsProposal,
            HandoverModel { write_count: 0, ..with_reconfiguration },
            ONE_SHARD_SERVES,
        ),
        (Mutation::DropsGossipAfterExport, ONE_HANDOVER, NO_REPAIR),
    ] {
        println!("{mutation:?}");
        assert_violates(HandoverModel { mutation: Some(mutation), ..model }.check(), invariant);
    }
}
