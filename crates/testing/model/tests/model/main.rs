//! The checks and their bounds. `KVD_MODEL_DEPTH=1` raises them by one, and so on.

mod group;
mod handover;
mod register;

use kvd_model::Report;

fn read_extra_depth() -> u8 {
    std::env::var("KVD_MODEL_DEPTH")
        .map_or(0, |depth| depth.parse().expect("KVD_MODEL_DEPTH is a small number"))
}

#[track_caller]
fn assert_invariants_hold(report: Report, scenarios: &[&str]) {
    println!("{} states", report.state_count);
    assert_eq!(report.violations, []);
    for scenario in scenarios {
        assert!(report.reached_scenarios.contains(scenario), "no path on which {scenario}");
    }
}

#[track_caller]
fn assert_violates(report: Report, invariant: &str) {
    assert!(report.violations.iter().any(|(violated, _)| *violated == invariant), "{report:?}");
}
