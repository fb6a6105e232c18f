//! A large cluster. `KVD_NODES` sets its size, and the test prints what each node sends and computes.

use std::time::Duration;

use kvd_cluster::Health;
use kvd_sim::{ClusterLayout, Node, Sim, ms};
use nix::time::{ClockId, clock_gettime};

fn read_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("the thread has a CPU clock").into()
}

/// The CPU time includes the simulator's own, and the encoding of messages, but not their decoding.
fn measure_phase(sim: &mut Sim, name: &str, run_steps: impl FnOnce(&mut Sim)) {
    let (started_at, cpu_time_before) = (sim.get_time(), read_cpu_time());
    let traffic = sim.measure_traffic(run_steps);
    let duration = sim.get_time().duration_since(started_at);
    let node_seconds = duration.as_secs_f64() * sim.servers().count() as f64;
    println!(
        "{name}: {duration:.2?}; per node and second: {:.1} kB of gossip, {:.1} kB on control links, {:.0} messages, \
         {:.1} connections, {:.2} ms of CPU",
        traffic.gossip_bytes as f64 / 1000.0 / node_seconds,
        traffic.control_bytes as f64 / 1000.0 / node_seconds,
        traffic.message_count as f64 / node_seconds,
        traffic.connection_count as f64 / node_seconds,
        (read_cpu_time() - cpu_time_before).as_secs_f64() * 1000.0 / node_seconds,
    );
}

/// Kills the masters. Each replica must serve within 200 ms, and every node must know that within a second.
fn fail_over(sim: &mut Sim, name: &str, masters: &[Node], shard_count: usize) {
    measure_phase(sim, name, |sim| {
        masters.iter().for_each(|master| sim.crash(*master));
        sim.run_for(ms(200));
        for master in masters {
            let Node::Server(index) = master else { unreachable!("{master:?} is a server") };
            let replica = sim.get_node(Node::Server(index + shard_count));
            assert!(replica.build_shard_status().is_serving, "{master:?} has not been replaced");
        }
        sim.run_for(ms(800));
    });
    for node in sim.servers().filter(|node| sim.is_running(*node)) {
        let view = sim.get_cluster(node).build_view();
        let mut master_views = view.shards.iter().map(|shard| shard.master().map(|master| master.health));
        assert!(master_views.all(|health| health == Some(Health::Up)), "{node:?} has an outdated master");
    }
    sim.clear_faults();
    sim.run_until_converged(ms(10_000));
    sim.check_slots_served();
}

#[test]
fn large_cluster_converges_and_fails_over() {
    let node_count =
        std::env::var("KVD_NODES").map_or(40, |text| text.parse().expect("KVD_NODES is a number"));
    let shard_count = node_count / 2;
    let mut sim = Sim::new_cluster_nodes(0, ClusterLayout { shard_count, ..ClusterLayout::default() });
    sim.set_client_interval(ms(40));
    measure_phase(&mut sim, "creation", |sim| {
        sim.create_cluster();
        sim.run_until_converged(ms(30_000));
    });
    sim.run_for(ms(2000));
    measure_phase(&mut sim, "idle", |sim| sim.run_for(ms(2000)));
    fail_over(&mut sim, "one master dies", &[Node::Server(0)], shard_count);
    let masters = Vec::from_iter((1..=shard_count / 10).map(Node::Server));
    fail_over(&mut sim, &format!("{} masters die", masters.len()), &masters, shard_count);
    assert_eq!(sim.count_exempt_slots(), 0);
}
