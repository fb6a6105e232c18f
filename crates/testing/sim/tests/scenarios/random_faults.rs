//! Random faults in protected groups.

use kvd_sim::{Sim, for_each_seed};

#[test]
fn random_faults_preserve_the_invariants_and_end_in_a_protected_group() {
    for_each_seed(300, |seed| {
        let mut sim = Sim::run_protected_fault_injection(seed, None);
        sim.check_seals_released();
        if seed.is_multiple_of(4) {
            sim.check_role_transfer();
        }
    });
}
