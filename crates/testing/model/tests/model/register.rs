use kvd_model::AGREEMENT;
use kvd_model::register::{ACCEPTOR_REPLACED, LAST_VERSION_DECIDED, Mutation, RegisterModel, VALUE_ADOPTED};

use crate::{assert_invariants_hold, assert_violates, read_extra_depth};

const COMPETING_PROPOSERS: RegisterModel = RegisterModel {
    proposer_count: 2,
    voter_sets: &[&[0, 1, 2]],
    version_count: 1,
    ballot_count: 2,
    delay_count: 0,
    wipe_count: 0,
    restart_count: 0,
    mutation: None,
};

#[test]
fn competing_proposers_agree() {
    assert_invariants_hold(
        RegisterModel { ballot_count: 2 + read_extra_depth(), ..COMPETING_PROPOSERS }.check(),
        &[LAST_VERSION_DECIDED, VALUE_ADOPTED],
    );
}

#[test]
fn proposers_agree_despite_delayed_messages() {
    assert_invariants_hold(
        RegisterModel {
            voter_sets: if read_extra_depth() > 0 { &[&[0, 1, 2]] } else { &[&[0, 1]] },
            delay_count: 1,
            ..COMPETING_PROPOSERS
        }
        .check(),
        &[LAST_VERSION_DECIDED, VALUE_ADOPTED],
    );
}

#[test]
fn proposers_agree_despite_acceptor_loss_and_restart() {
    let register =
        RegisterModel { wipe_count: 1, restart_count: read_extra_depth().min(1), ..COMPETING_PROPOSERS };
    assert_invariants_hold(register.check(), &[LAST_VERSION_DECIDED, VALUE_ADOPTED, ACCEPTOR_REPLACED]);
}

#[test]
fn proposers_agree_across_voter_changes() {
    let version_count = 2 + read_extra_depth();
    let register = RegisterModel {
        voter_sets: &[&[0, 1, 2], &[2, 3], &[3]],
        version_count: version_count.into(),
        ballot_count: version_count + 1,
        ..COMPETING_PROPOSERS
    };
    assert_invariants_hold(register.check(), &[LAST_VERSION_DECIDED, VALUE_ADOPTED]);
}

#[test]
fn mutations_are_detected() {
    for (mutation, register) in [
        (Mutation::RespondsBeforeStoring, COMPETING_PROPOSERS),
        (
            Mutation::AcceptorIdIsReused,
            RegisterModel { voter_sets: &[&[0]], wipe_count: 1, ..COMPETING_PROPOSERS },
        ),
        (
            Mutation::RunIdIsReused,
            RegisterModel {
                voter_sets: &[&[0]],
                proposer_count: 1,
                restart_count: 2,
                delay_count: 1,
                ballot_count: 3,
                ..COMPETING_PROPOSERS
            },
        ),
        (
            Mutation::ResponseIgnoresVersion,
            RegisterModel {
                voter_sets: &[&[0]],
                version_count: 2,
                ballot_count: 4,
                delay_count: 1,
                ..COMPETING_PROPOSERS
            },
        ),
    ] {
        println!("{mutation:?}");
        assert_violates(RegisterModel { mutation: Some(mutation), ..register }.check(), AGREEMENT);
    }
}
