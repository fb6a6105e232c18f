//! After a rewind, a deposed master has the same dataset as the new master, also once it has restarted.

use super::audience::Audience;
use super::for_each_seed;
use super::generator::{Determinism, Generator, Request, encode_pipeline, send_pipeline};
use super::replication::{assert_same_dataset, wait_for_replication};
use crate::common::{Server, Signal};
use crate::failover_group::tail::{prepare_tail_server, write_tail};
use crate::failover_group::{Group, is_replicating_from};

/// Each round focuses on another command family.
const ROUND_COUNT: u64 = 7;

/// Returns the settings of `seed` as flags, which outlast a restart.
fn generate_flags(seed: u64) -> Vec<String> {
    let requests = Generator::new(seed, Determinism::Nondeterministic, Audience::OnlyKvd).generate_settings();
    let settings = requests.iter().flat_map(|request| request.args[2..].as_chunks::<2>().0);
    let to_text = |arg: &[u8]| String::from_utf8_lossy(arg).into_owned();
    settings.flat_map(|[name, value]| [format!("--{}", to_text(name)), to_text(value)]).collect()
}

fn generate_requests(generator: &mut Generator, step_count: usize) -> Vec<Request> {
    (0..step_count).flat_map(|_| generator.generate_step()).collect()
}

fn run_requests(master: &Server, requests: Vec<Request>, history: &mut Vec<Request>) {
    send_pipeline(&mut master.connect(), &requests);
    history.extend(requests);
}

#[test]
fn rewound_master_equals_the_new_master() {
    for_each_seed(2, |seed| {
        let mut group = Group::start_with_servers(|_| prepare_tail_server().args(generate_flags(seed)));
        let mut history = Vec::new();
        let mut master = 0;
        for round in 0..ROUND_COUNT {
            let old_master = master;
            let mut generator =
                Generator::new(seed * ROUND_COUNT + round, Determinism::Nondeterministic, Audience::OnlyKvd);
            run_requests(&group.servers[master], generate_requests(&mut generator, 150), &mut history);

            // The generator has few keys, so only a short tail leaves some of them clean.
            let mut tail = vec![Request::from_inline("SET tail 1")];
            tail.extend(generate_requests(&mut generator, [8, 60][(seed + round) as usize % 2]));
            tail.retain(|request| !["FLUSHDB", "FLUSHALL", "SWAPDB"].contains(&&*request.get_command_name()));
            group.block_replicas(master);
            write_tail(&group.servers[master], encode_pipeline(&tail));
            history.extend(tail);
            let is_frozen = round == seed % ROUND_COUNT;
            group.servers[master].signal(if is_frozen { Signal::SIGSTOP } else { Signal::SIGKILL });

            master = group.wait_for_new_master(old_master);
            run_requests(&group.servers[master], generate_requests(&mut generator, 60), &mut history);
            if is_frozen {
                group.servers[old_master].signal(Signal::SIGCONT);
            } else {
                group.servers[old_master].restart();
            }
            // Few writes follow the rewind, since they could hide a difference.
            if !is_replicating_from(&group.servers[old_master], &group.servers[master]) {
                run_requests(&group.servers[master], generate_requests(&mut generator, 10), &mut history);
            }
            group.wait_until_rewound(old_master, master);
            group.allow_replicas(old_master);

            for description in ["the rewound server", "the restarted server"] {
                if description == "the restarted server" {
                    group.servers[old_master].restart();
                }
                group.wait_until_protected();
                let [master, replica] = [master, old_master].map(|index| &group.servers[index]);
                assert_same_dataset(
                    description,
                    master,
                    replica,
                    || wait_for_replication(master, replica),
                    &history,
                );
            }
        }
    });
}
