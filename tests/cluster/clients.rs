//! Unmodified cluster clients with their default settings, through failovers and resharding.

use std::collections::BTreeMap;

use kvd_testkit::{ClientLibrary, Cluster, Server, wait_until};

use crate::history::{Interval, Register, UNKNOWN_END};
use crate::prepare_node;
use crate::tool_process::ToolProcess;

const PASSWORD: &str = "secret";
const LIBRARIES: [ClientLibrary; 3] =
    [ClientLibrary::RedisPy, ClientLibrary::Ioredis, ClientLibrary::NodeRedis];
/// Each library has a register in each of these slots, so that every fault and every move affects one.
const SLOTS: [u16; 4] = [0, 8191, 8192, 16383];

/// Every client reads all registers, but each register has one writer. A library may send a write twice, which
/// could otherwise overwrite another client's value.
struct Workload {
    clients: Vec<ToolProcess>,
}

impl Workload {
    fn start(seed: &Server) -> Self {
        let hash_tags = SLOTS.map(Cluster::find_key_in_slot);
        let key_lists = LIBRARIES
            .map(|library| hash_tags.each_ref().map(|tag| format!("{tag}{}", library.name())).join(","));
        let spawn_client = |(library, written_keys): (ClientLibrary, &String)| {
            let args = [PASSWORD, &seed.address().to_string(), written_keys, &key_lists.join(",")];
            ToolProcess::spawn_command(library.build_command("cluster_registers").args(args))
        };
        Self { clients: LIBRARIES.into_iter().zip(&key_lists).map(spawn_client).collect() }
    }

    fn read_history(&self) -> BTreeMap<String, Register> {
        let mut registers = BTreeMap::<_, Register>::new();
        for output in self.clients.iter().map(ToolProcess::read_stdout) {
            for line in output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
                let words = Vec::from_iter(line.split(' '));
                let numbers = Vec::from_iter(words[2..].iter().map(|word| word.parse::<u64>().expect(line)));
                let interval =
                    Interval { start: numbers[1], end: numbers.get(2).copied().unwrap_or(UNKNOWN_END) };
                let register = registers.entry(words[1].to_owned()).or_default();
                match words[0] {
                    "read" => register.reads.push((numbers[0], interval)),
                    _ => _ = register.writes.insert(numbers[0], interval),
                }
            }
        }
        registers
    }

    /// Waits until every register has acknowledged two more writes. The second one began after the call.
    #[track_caller]
    fn wait_for_progress(&self, description: &str) {
        let count_acks = || {
            let count_register_acks = |register: Register| {
                register.writes.values().filter(|write| write.end != UNKNOWN_END).count()
            };
            BTreeMap::from_iter(
                self.read_history().into_iter().map(|(key, register)| (key, count_register_acks(register))),
            )
        };
        let initial_counts = count_acks();
        wait_until(&format!("every client writes {description}"), || {
            let counts = count_acks();
            counts.len() == LIBRARIES.len() * SLOTS.len()
                && counts.iter().all(|(key, &count)| count >= initial_counts.get(key).unwrap_or(&0) + 2)
        });
    }
}

#[test]
#[ignore = "needs Node, Python, and the libraries in tests/clients"]
fn clients_stay_linearizable_through_failovers_and_resharding() {
    let prepare_node = || prepare_node().password(PASSWORD).args(["--masterauth", PASSWORD]);
    let mut cluster = Cluster::start(2, 1, |_| prepare_node());
    let mut workload = Workload::start(&cluster.nodes[1]);
    workload.wait_for_progress("at the start");
    let run_tool = |cluster: &Cluster, args: &str| {
        ToolProcess::spawn(&cluster.nodes[1], &format!("cluster {args} -a {PASSWORD}")).assert_exit(0, "");
    };

    let master_index = cluster.find_master(0);
    cluster.nodes[master_index].kill();
    workload.wait_for_progress("after a crash");
    cluster.nodes[master_index].restart();
    cluster.wait_until_stable();
    run_tool(&cluster, &format!("failover {}", cluster.nodes[1].address()));
    workload.wait_for_progress("after a switchover");

    cluster.nodes.push(prepare_node().start());
    run_tool(&cluster, &format!("add-node --new-shard {}", cluster.nodes[4].address()));
    run_tool(&cluster, "rebalance");
    workload.wait_for_progress("after a shard was added");
    run_tool(&cluster, &format!("remove-node --shard {}", cluster.nodes[0].address()));
    workload.wait_for_progress("after a shard was removed");

    workload.clients.iter_mut().for_each(|client| client.process.kill());
    for (key, register) in workload.read_history() {
        assert_eq!(register.check_linearizability(), Ok(()), "{key}");
    }
}
