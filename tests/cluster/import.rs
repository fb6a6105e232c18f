//! `kvd cluster import`, from clusters of Redis and Valkey, from a Sentinel group, and from single servers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use kvd_testkit::{Client, Cluster, Peer, Server, Signal, Value, render_reply, wait_until};

use crate::common::{prepare_kvd, prepare_kvsentinel, start_kvd};
use crate::failover_group::{Group, PASSWORD};
use crate::tool_process::ToolProcess;
use crate::{prepare_node, start_cluster};

const LIBRARY: &str =
    r##"FUNCTION LOAD "#!lua name=numbers\nredis.register_function('one', function() return 1 end)""##;
const INITIAL_COMMANDS: [&str; 7] = [
    "SET string text PXAT 4000000000000",
    "HSET hash a 1 b 2",
    "SADD set a b",
    "ZADD zset 1.5 a",
    "XADD stream 1-1 a 1",
    "RPUSH {list}a 1 2 3",
    "HPEXPIREAT hash 4000000000000 FIELDS 1 a",
];

/// A thread that writes until the source is fenced. No write is idempotent, so a duplicate also shows.
struct Load {
    round_count: Arc<AtomicUsize>,
    thread: JoinHandle<()>,
}

impl Load {
    fn start(mut call: impl FnMut(&str) -> Value + Send + 'static) -> Self {
        INITIAL_COMMANDS
            .into_iter()
            .for_each(|command| assert!(!matches!(call(command), Value::Error(_)), "{command}"));
        let round_count = Arc::new(AtomicUsize::new(0));
        let thread_round_count = round_count.clone();
        let thread = std::thread::spawn(move || {
            for round in 0.. {
                let index = round % 20;
                for command in [
                    format!("RPUSH rounds {round}"),
                    format!("INCR counter{index}"),
                    format!("SET session{index} {round} EX 3600"),
                    format!("SET temporary{round} 1 PX 20"),
                    format!("XADD stream * round {round}"),
                    "LMOVE {list}a {list}a LEFT RIGHT".into(),
                ] {
                    if let Value::Error(error) = call(&command) {
                        return assert!(error.starts_with("NOREPLICAS"), "{command}: {error}");
                    }
                }
                thread_round_count.store(round + 1, SeqCst);
                sleep(Duration::from_millis(2));
            }
        });
        let load = Self { round_count, thread };
        load.wait_for_progress();
        load
    }

    fn wait_for_progress(&self) {
        let expected_count = self.round_count.load(SeqCst) + 20;
        wait_until("the source acknowledges writes", || self.round_count.load(SeqCst) >= expected_count);
    }

    /// Waits until the source rejects a write, and asserts that `target` has every acknowledged round.
    fn assert_imported(self, target: &Cluster) {
        wait_until("the source rejects a write", || self.thread.is_finished());
        self.thread.join().unwrap();
        let round_count = self.round_count.load(SeqCst) - 1;
        target
            .create_client()
            .assert_reply(&format!("LINDEX rounds {round_count}"), &format!("'{round_count}'"));
    }
}

/// Returns the expiry time and the contents of each key, except those that expire during the test.
fn read_keys(masters: impl IntoIterator<Item = Client>) -> BTreeMap<String, String> {
    let mut contents_by_key = BTreeMap::new();
    for mut client in masters {
        let keys = client.call("KEYS *");
        for key in keys
            .as_list()
            .unwrap()
            .iter()
            .filter_map(Value::as_str)
            .filter(|key| !key.starts_with("temporary"))
        {
            let read_commands = match client.call_text(&format!("TYPE {key}")).as_str() {
                "hash" => ["HMGET KEY a b", "HPEXPIRETIME KEY FIELDS 2 a b"],
                _ => ["DEBUG DIGEST-VALUE KEY", "PEXPIRETIME KEY"],
            };
            let replies =
                read_commands.map(|command| render_reply(&client.call(&command.replace("KEY", key))));
            contents_by_key.insert(key.to_owned(), replies.join(" "));
        }
    }
    contents_by_key
}

fn connect_to_all(nodes: &[Server]) -> Vec<Client> {
    nodes.iter().map(Server::connect).collect()
}

/// The pause has no limit that a slow machine could reach.
fn start_import(target: &Cluster, args: &str) -> ToolProcess {
    ToolProcess::spawn(&target.nodes[0], &format!("cluster import --max-pause 60 {args}"))
}

fn start_following(target: &Cluster, args: &str) -> ToolProcess {
    let mut import = start_import(target, args);
    import.wait_for_output("Press Enter");
    import
}

/// The timeout keeps a loaded machine from causing a failover.
fn start_peer_cluster(peer: Peer, shard_count: usize, replica_count: usize) -> Cluster {
    Cluster::start(shard_count, replica_count, |_| {
        peer.prepare_cluster_node().args(["--cluster-node-timeout", "30000"])
    })
}

fn import_peer_cluster(peer: Peer) {
    let source = start_peer_cluster(peer, 3, 0);
    let target = start_cluster(2, 0);
    source.connect(1).assert_reply(LIBRARY, "'numbers'");
    let mut client = source.create_client();
    let load = Load::start(move |command| client.call(command));
    let mut import = start_following(&target, &format!("--from {} --json", source.nodes[0].address()));
    load.wait_for_progress();
    import.send_line("");
    let result = import.read_json(0);
    assert!(result["replayed_writes"].as_u64() > Some(100) && result["verified_values"].as_u64() > Some(20));
    load.assert_imported(&target);
    assert_eq!(read_keys(connect_to_all(&target.nodes)), read_keys(connect_to_all(&source.nodes)));
    connect_to_all(&target.nodes).iter_mut().for_each(|client| client.assert_reply("FCALL one 0", "1"));
}

#[test]
#[ignore = "needs Redis"]
fn redis_cluster_is_imported_under_load() {
    import_peer_cluster(Peer::Redis);
}

#[test]
#[ignore = "needs Valkey"]
fn valkey_cluster_is_imported_under_load() {
    import_peer_cluster(Peer::Valkey);
}

#[test]
#[ignore = "needs Redis"]
fn resharding_or_failover_of_the_source_fails_the_import() {
    let source = start_peer_cluster(Peer::Redis, 2, 1);
    let target = start_cluster(1, 0);
    let args = format!("--from {} --flush-target", source.nodes[1].address());
    source.create_client().assert_reply("SET b 1", "OK");

    let mut import = start_following(&target, &args);
    source
        .connect(0)
        .assert_reply(&format!("CLUSTER SETSLOT 3300 MIGRATING {}", source.get_node_id(1)), "OK");
    import.send_line("");
    import.assert_exit(1, "is moving slots");
    source.connect(0).assert_reply("CLUSTER SETSLOT 3300 STABLE", "OK");

    let import = start_following(&target, &args);
    source.connect(2).assert_reply("CLUSTER FAILOVER TAKEOVER", "OK");
    import.assert_exit(1, "Keep using the source");
    source.connect(2).assert_reply("INCR b", "2");
}

#[test]
fn sentinel_group_is_imported_under_load_and_stays_fenced_after_a_failover() {
    // The timeouts keep a loaded machine from causing a failover.
    let mut group = Group::start_with(
        |_| prepare_kvd().args(["--sync-timeout", "3000"]),
        |_, config| prepare_kvsentinel(&config.replace("milliseconds g 1000", "milliseconds g 10000")),
    );
    group.wait_until_protected();
    let target = start_cluster(2, 1);
    let args = format!("--from-sentinel {}", group.sentinels[0].address());
    start_import(&target, &format!("{args} --yes")).assert_exit(1, "--source-password-file");
    let mut client = group.servers[0].connect();
    let load = Load::start(move |command| client.call(command));
    let mut import = start_following(&target, &format!("{args} --source-password {PASSWORD}"));
    // No shard can replay these. The last one reads a key that an earlier one has written.
    group.servers[0].connect().assert_transcript(
        "MSET a 1 b 2 c 3 => OK
         RENAME a renamed => OK
         DEL b c => 2
         SUNIONSTORE {set}copy set missing => 2
         SMOVE {set}copy set a => 1",
    );
    load.wait_for_progress();
    import.send_line("");
    import.assert_exit(0, "clients send RENAME, SUNIONSTORE with keys in several slots");
    load.assert_imported(&target);
    assert_eq!(read_keys(connect_to_all(&target.nodes[..2])), read_keys([group.servers[0].connect()]));

    group.servers[0].kill();
    group.servers[group.wait_for_new_master(0)].connect().wait_for_reply("SET a 1", "-NOREPLICAS ...");
}

#[test]
fn crash_of_a_master_on_either_side_loses_nothing_and_the_import_can_be_repeated() {
    let (mut source, mut target) = (start_cluster(1, 2), start_cluster(1, 2));
    let args = format!("cluster import --max-pause 60 --flush-target --from {}", source.nodes[1].address());
    let mut client = source.create_client();
    for (count, is_source_killed) in [("1", false), ("2", true)] {
        let mut import = ToolProcess::spawn(&target.nodes[1], &args);
        import.wait_for_output("Press Enter");
        let cluster = if is_source_killed { &mut source } else { &mut target };
        cluster.nodes[0].kill();
        import.assert_exit(1, "Keep using the source");
        cluster.wait_until_stable();
        client.assert_reply("INCR counter", count);
    }
    let expected = format!("{} is down and not fenced", source.nodes[0].address());
    ToolProcess::spawn(&target.nodes[1], &format!("{args} --yes")).assert_exit(0, &expected);
    target.create_client().assert_reply("INCR counter", "3");
}

#[test]
fn promoted_replica_fails_the_import_although_the_old_master_still_serves() {
    let source = start_kvd(&[]);
    let replica = prepare_kvd().replica_of(&source).start();
    replica.wait_for_master_link();
    let target = start_cluster(1, 0);
    let mut import = start_following(&target, &format!("--from {}", source.address()));
    replica.connect().assert_transcript("REPLICAOF NO ONE => OK\nSET key 1 => OK");
    import.send_line("");
    import.assert_exit(1, "has been promoted");
    source.connect().assert_reply("SET key 2", "OK");
}

#[test]
fn key_survives_a_deadline_that_the_source_has_extended_in_time() {
    let source = start_kvd(&[]);
    let target = start_cluster(1, 0);
    source.connect().assert_transcript("SET string a => OK\nHSET hash field a => 1");
    let mut import = start_following(&target, &format!("--from {}", source.address()));
    import.process.signal(Signal::SIGSTOP);
    let script = "redis.call('PEXPIRE', 'string', 1) redis.call('HPEXPIRE', 'hash', 1, 'FIELDS', 1, 'field') \
                  redis.call('APPEND', 'string', 'b') redis.call('PERSIST', 'string') \
                  return redis.call('HPERSIST', 'hash', 'FIELDS', 1, 'field')";
    source.connect().assert_reply(&format!("EVAL \"{script}\" 0"), "[1]");
    sleep(Duration::from_millis(10));
    import.process.signal(Signal::SIGCONT);
    import.send_line("");
    import.assert_exit(0, "Imported 2 keys");
    target.connect(0).assert_transcript("GET string => 'ab'\nHGET hash field => 'a'");
}

#[test]
fn import_source_suspends_expiry_until_it_disconnects() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript("CLIENT IMPORT-SOURCE ON => OK\nSET key 1 PXAT 1 => OK");
    // Several cycles of active expiry.
    sleep(Duration::from_millis(300));
    client.assert_reply("GET key", "'1'");
    drop(client);
    server.connect().wait_for_reply("DBSIZE", "0");
}

#[test]
fn failed_import_leaves_the_source_writable_and_can_be_repeated() {
    let source = start_kvd(&["--min-replicas-max-lag", "0", "--min-replicas-to-write", "2"]);
    let target = start_cluster(1, 0);
    let args = format!("--from {}", source.address());
    let mut client = source.connect();
    client.assert_reply("SET key 1", "OK");
    start_import(&target, &format!("--from {} --yes", target.nodes[0].address()))
        .assert_exit(1, "both the source and the target");
    let mut import = start_import(&target, &args);
    import.close_stdin();
    import.assert_exit(1, "pass --yes");

    let flush_args = format!("{args} --flush-target");
    let import = start_following(&target, &flush_args);
    client.assert_transcript("FLUSHALL => OK\nSET key 1 => OK");
    import.assert_exit(1, "ran FLUSHALL");
    // The first difference shows in the key count, and the second only after the fence is set.
    for (command, expected) in [("SET extra 1", "the target has 2"), ("SET key 0", "the key \"key\" differs")]
    {
        let mut import = start_following(&target, &flush_args);
        target.connect(0).assert_reply(command, "OK");
        import.send_line("");
        import.assert_exit(1, expected);
        client.assert_reply("SET key 2", "OK");
    }
    start_import(&target, &format!("{args} --yes")).assert_exit(1, "--flush-target");

    start_import(&target, &format!("{flush_args} --yes")).assert_exit(0, "Imported 1 keys");
    client.assert_reply("SET key 3", "-NOREPLICAS ...");
    start_import(&target, &format!("{flush_args} --yes")).assert_exit(1, "--unfence");
    target.connect(0).assert_reply("GET key", "'2'");
    start_import(&target, &format!("{args} --unfence")).assert_exit(0, "accepts writes again");
    client.assert_reply("SET key 3", "OK");
}

#[test]
fn other_databases_need_a_selection_or_a_target_that_has_them() {
    let source = start_kvd(&[]);
    let args = format!("--from {}", source.address());
    let mut client = source.connect();
    client.assert_transcript("MSET a 0 b 0 => OK\nSELECT 2 => OK\nSET a 2 => OK");
    let target = start_cluster(1, 0);
    start_import(&target, &format!("{args} --yes")).assert_exit(1, "keys in database 2");
    start_import(&target, &format!("{args} --yes --db 2")).assert_exit(0, "Imported 1 keys");
    target.connect(0).assert_transcript("GET a => '2'\nGET b => nil");
    start_import(&target, &format!("{args} --unfence")).assert_exit(0, "");

    let target = Cluster::start(1, 0, |_| prepare_node().args(["--cluster-databases", "3"]));
    let mut import = start_following(&target, &args);
    client.assert_transcript("INCR a => 3\nSELECT 0 => OK\nMOVE b 1 => 1");
    import.send_line("");
    import.assert_exit(0, "Imported 3 keys");
    target.connect(0).assert_transcript(
        "MGET a {a} => ['0', nil]\nGET b => nil\nSELECT 1 => OK\nGET b => '0'\nSELECT 2 => OK\nGET a => '3'",
    );
}
