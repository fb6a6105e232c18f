//! Random faults and requests.

use std::cell::Cell;

use kvd_cluster::HandoverState;
use kvd_sim::{Sim, for_each_seed};

#[test]
fn random_faults_preserve_the_invariants_and_end_in_a_converged_cluster() {
    let [run_count, lossless_count, handover_count] = [(); 3].map(|()| Cell::new(0));
    for_each_seed(100, |seed| {
        let sim = Sim::run_cluster_fault_injection(seed, None);
        let completed =
            sim.get_ended_handovers().iter().filter(|status| status.state == HandoverState::Completed);
        run_count.update(|count| count + 1);
        lossless_count.update(|count| count + usize::from(sim.count_exempt_slots() == 0));
        handover_count.update(|count| count + completed.count());
    });
    let [run_count, lossless_count, handover_count] =
        [run_count, lossless_count, handover_count].map(Cell::into_inner);
    println!(
        "{run_count} runs, {lossless_count} with no exempt slot, {handover_count} completed sides of handovers"
    );
}
