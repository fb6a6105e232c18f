//! A deposed master drops its tail without a full sync, whenever it crashes.

use kvd_sim::{Mutation, catch_failure};

use crate::*;

/// Runs until `A`, whose patch takes a second to commit, has rewound in memory.
fn run_until_rewound(sim: &mut Sim) {
    sim.kvd_mut(A).settings.full_sync_time = ms(4000);
    sim.partition(&[A]);
    sim.run_for(ms(1800));
    sim.repair_network();
    sim.run_until(ms(2000), "the old master has rewound", |sim| sim.kvd(A).rewind_count == 1);
}

#[test]
fn crash_before_the_patch_is_committed_repeats_the_rewind() {
    for (crash_delay_ms, expected_rewind_count) in [(0, 2), (900, 2), (1500, 1)] {
        for stop_server in [Sim::crash, Sim::power_off] {
            run_lossless_scenario(build_default_layout(), |sim| {
                run_until_rewound(sim);
                sim.run_for(ms(crash_delay_ms));
                stop_server(sim, A);
                sim.clear_faults();
                run_until_protected(sim, 4000);
                assert_eq!((sim.kvd(A).rewind_count, sim.kvd(A).full_sync_count), (expected_rewind_count, 0));
            });
        }
    }
}

/// Uses a fixed scenario, because under random faults a patch is rarely committed as late as its server joins.
#[test]
fn detects_acknowledgement_before_patch_commit() {
    let crash_all_servers = |mutation| {
        catch_failure(|| {
            let mut sim = Sim::new_converged(0, build_default_layout());
            sim.mutation = mutation;
            run_until_rewound(&mut sim);
            sim.run_for(ms(900));
            [A, B, C].into_iter().for_each(|node| sim.crash(node));
            sim.start(A);
            sim.run_for(ms(500));
        })
    };
    assert_eq!(crash_all_servers(None), None);
    assert_eq!(
        crash_all_servers(Some(Mutation::AcknowledgesBeforePatchCommit)).as_deref(),
        Some("recovered member A lacks an acknowledged write")
    );
}
