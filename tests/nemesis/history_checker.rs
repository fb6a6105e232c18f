//! The linearizability check itself.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::history::*;

/// A value, a start and an end.
type Operation = (u64, Time, Time);

fn is_accepted(writes: &[Operation], reads: &[Operation]) -> bool {
    let to_entry = |&(value, start, end): &Operation| (value, Interval { start, end });
    let writes = writes.iter().map(to_entry).collect();
    let reads = reads.iter().map(to_entry).collect();
    Register { writes, reads }.check_linearizability().is_ok()
}

#[test]
fn overlapping_operations_take_either_order_but_only_one() {
    let writes = [(1, 1, 4), (2, 2, 5)];
    assert!(is_accepted(&writes, &[(INITIAL_VALUE, 3, 9), (1, 6, 7)]));
    assert!(is_accepted(&writes, &[(2, 6, 7)]));
    assert!(!is_accepted(&writes, &[(2, 6, 7), (1, 8, 9)]));
}

#[test]
fn stale_lost_early_and_invented_values_are_caught() {
    let writes = [(1, 1, 2), (2, 5, 6)];
    for read in [(1, 7, 8), (INITIAL_VALUE, 3, 4), (2, 3, 4), (9, 7, 8)] {
        assert!(!is_accepted(&writes, &[read]), "{read:?}");
    }
}

#[test]
fn write_of_unknown_outcome_may_apply_late_or_never_but_is_not_reverted() {
    let writes = [(1, 1, UNKNOWN_END), (2, 3, 4)];
    assert!(is_accepted(&writes, &[(2, 5, 6)]));
    assert!(is_accepted(&writes, &[(2, 5, 6), (1, 7, 8)]));
    assert!(!is_accepted(&writes, &[(1, 5, 6), (2, 7, 8)]));
}

/// The reference implementation: tries every order that respects real time.
fn has_linearization(current_value: u64, writes: &[Operation], reads: &[Operation]) -> bool {
    let may_be_next = |candidate: Operation| {
        writes.iter().chain(reads).all(|other_operation| other_operation.2 >= candidate.1)
    };
    let remove_at =
        |operations: &[Operation], index: usize| [&operations[..index], &operations[index + 1..]].concat();
    let can_write_next =
        |i: usize| may_be_next(writes[i]) && has_linearization(writes[i].0, &remove_at(writes, i), reads);
    let can_read_next = |i: usize| {
        reads[i].0 == current_value
            && may_be_next(reads[i])
            && has_linearization(current_value, writes, &remove_at(reads, i))
    };
    reads.is_empty() || (0..writes.len()).any(can_write_next) || (0..reads.len()).any(can_read_next)
}

#[test]
fn checker_agrees_with_exhaustive_search() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut accepted_count = 0;
    for _ in 0..20_000 {
        let values = [(); 3].map(|()| rng.random_range(0..=3));
        let mut generate_operation = |value, unknown_probability: f64| {
            let start = rng.random_range(1..10);
            (
                value,
                start,
                if rng.random_bool(unknown_probability) {
                    UNKNOWN_END
                } else {
                    start + rng.random_range(0..6)
                },
            )
        };
        let writes = [1, 2, 3].map(|value| generate_operation(value, 0.2));
        let reads = values.map(|value| generate_operation(value, 0.0));
        let expected = has_linearization(INITIAL_VALUE, &writes, &reads);
        assert_eq!(is_accepted(&writes, &reads), expected, "{writes:?} {reads:?}");
        accepted_count += usize::from(expected);
    }
    assert!(
        (2000..18_000).contains(&accepted_count),
        "{accepted_count} of 20000 histories are linearizable, which leaves one result nearly untested"
    );
}

#[test]
fn lock_holds_may_be_adjacent_but_not_overlap() {
    let check_holds = |lock_holds: [(Time, Time); 3]| {
        History {
            lock_holds: lock_holds.map(|(start, end)| Interval { start, end }).into(),
            ..History::default()
        }
        .check_lock()
    };
    assert!(check_holds([(5, 6), (1, 3), (3, 5)]).is_ok());
    assert!(check_holds([(5, 6), (10, 11), (1, 9)]).is_err());
}
