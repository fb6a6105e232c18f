//! The examples of docs/cluster.md, and the cluster runbooks.

use std::collections::BTreeMap;

use kvd_testkit::blocks::read_block;

use super::group::{PASSWORD, replay_command, wait_until_listening, wait_until_loaded};
use super::transcript::{assert_excerpt, parse_transcript};
use crate::sandbox::{Host, Job, Sandbox};

const KEY_COUNT: usize = 20;
/// The host index and the port of each node of the first shard, with the master first.
const FIRST_SHARD: [(usize, u16); 2] = [(0, 6379), (1, 6380)];

/// The cluster that the manual assumes: two nodes on each of 10.0.0.1 to 10.0.0.3. Two more hosts are idle.
struct Cluster {
    hosts: [Host; 5],
    nodes: BTreeMap<(usize, u16), Job>,
}

impl Cluster {
    fn start_nodes(sandbox: &Sandbox, config: &str) -> Self {
        let hosts = [1, 2, 3, 4, 5].map(|number| {
            let mut host = sandbox.add_host([10, 0, 0, number]);
            // The timeouts allow for a loaded machine.
            host.write_file("kvd.conf", format!("{config}sync-timeout 2000\ncluster-node-timeout 3000\n"));
            host.set_variable("KVD_PASSWORD", PASSWORD);
            host
        });
        let mut cluster = Self { hosts, nodes: BTreeMap::new() };
        (0..3).flat_map(|index| [(index, 6379), (index, 6380)]).for_each(|node| cluster.start_node(node));
        cluster
    }

    fn create(sandbox: &Sandbox) -> Self {
        let cluster = Self::start_nodes(sandbox, &read_block("docs/cluster.md", "cluster-enabled"));
        cluster.hosts[0].run_script("kvd cluster create 10.0.0.{1,2,3}:{6379,6380}");
        cluster
    }

    fn create_with_keys(sandbox: &Sandbox) -> Self {
        let cluster = Self::create(sandbox);
        cluster.hosts[0].run_script(&format!("seq -f 'SET key%g 1' {KEY_COUNT} | kvd cli -c"));
        cluster
    }

    fn start_node(&mut self, (host_index, port): (usize, u16)) {
        let host = &self.hosts[host_index];
        let job =
            host.start_daemon(&format!("mkdir -p {port}; exec kvd kvd.conf --port {port} --dir {port}"));
        wait_until_listening(host, port);
        self.nodes.insert((host_index, port), job);
    }

    /// The replica stops first, so that it cannot replace the master.
    fn kill_first_shard(&mut self) {
        FIRST_SHARD.iter().rev().for_each(|node| drop(self.nodes.remove(node)));
    }

    fn count_keys(&self) -> usize {
        let output = self.hosts[2].run_script(&format!("seq -f 'EXISTS key%g' {KEY_COUNT} | kvd cli -c"));
        output.matches('1').count()
    }

    #[track_caller]
    fn replay_transcript(&self, transcript: &str) {
        for step in parse_transcript(transcript) {
            replay_command(&step, || {
                let mut job = self.hosts[step.host_index].start_script(&step.command);
                (job.process.wait().success(), job.read_output())
            });
        }
    }
}

pub fn run_setup(sandbox: &Sandbox, [config, transcript]: [String; 2]) {
    Cluster::start_nodes(sandbox, &config).replay_transcript(&transcript);
}

pub fn run_import(sandbox: &Sandbox, [transcript]: [String; 1]) {
    let cluster = Cluster::create(sandbox);
    let source = sandbox.add_host([10, 0, 1, 1]);
    source.write_file("old.conf", "requirepass old\n");
    let _server = source.start_daemon("exec kvd old.conf");
    wait_until_loaded(&source, 6379, Some("old"));
    source.run_script(&format!("seq -f 'SET key%g 1' {KEY_COUNT} | kvd cli -a old"));
    cluster.hosts[0].write_file("old-password", "old\n");
    let [step] = parse_transcript(&transcript).try_into().unwrap();
    assert_excerpt(&cluster.hosts[0].run_script(&format!("echo | {}", step.command)), &step.expected);
    assert_eq!(cluster.count_keys(), KEY_COUNT);
    source.run_script("grep -q '^min-replicas-to-write 1000000' old.conf");
}

pub fn add_shard(sandbox: &Sandbox, blocks: [String; 2]) {
    let mut cluster = Cluster::create_with_keys(sandbox);
    [(3, 6379), (4, 6379)].into_iter().for_each(|node| cluster.start_node(node));
    blocks.iter().for_each(|block| cluster.replay_transcript(block));
    assert_eq!(cluster.count_keys(), KEY_COUNT);
}

pub fn remove_shard(sandbox: &Sandbox, [transcript]: [String; 1]) {
    let mut cluster = Cluster::create_with_keys(sandbox);
    cluster.replay_transcript(&transcript);
    cluster.kill_first_shard();
    assert_eq!(cluster.count_keys(), KEY_COUNT);
}

pub fn restart_lost_shard(sandbox: &Sandbox, [symptom, recovery]: [String; 2]) {
    let mut cluster = Cluster::create_with_keys(sandbox);
    cluster.kill_first_shard();
    cluster.replay_transcript(&symptom);
    FIRST_SHARD.into_iter().for_each(|node| cluster.start_node(node));
    cluster.replay_transcript(&recovery);
    assert_eq!(cluster.count_keys(), KEY_COUNT);
}

pub fn force_surviving_replica(sandbox: &Sandbox, [symptom, force]: [String; 2]) {
    let mut cluster = Cluster::create_with_keys(sandbox);
    cluster.nodes.remove(&FIRST_SHARD[1]);
    // The key is in the first shard, whose master is now its only member.
    cluster.hosts[0].run_script("kvd cli SET b 1");
    cluster.nodes.remove(&FIRST_SHARD[0]);
    cluster.start_node(FIRST_SHARD[1]);
    cluster.replay_transcript(&symptom);
    cluster.replay_transcript(&force);
    assert_eq!(cluster.count_keys(), KEY_COUNT);
}

pub fn discard_lost_shard(sandbox: &Sandbox, [symptom, discard]: [String; 2]) {
    let mut cluster = Cluster::create_with_keys(sandbox);
    let lost_count: usize = cluster.hosts[0].run_script("kvd cli DBSIZE").trim().parse().unwrap();
    cluster.kill_first_shard();
    cluster.replay_transcript(&symptom);
    cluster.replay_transcript(&discard);
    assert_eq!(cluster.count_keys(), KEY_COUNT - lost_count);
}
