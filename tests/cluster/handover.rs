//! Moving slots with the commands for atomic slot migration, and failures meanwhile.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Once};
use std::thread;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// In a cluster of two shards, the nodes 2 and 3 are their replicas.
pub const SOURCE: usize = 0;
pub const TARGET: usize = 1;
/// The source owns it at first.
pub const SLOT: u16 = 5;
const EMPTY_DIGEST: &str = "0000000000000000000000000000000000000000";

/// Sets `key_count` keys in [`SLOT`], each to its number with leading zeros.
pub fn fill_slot(cluster: &mut Cluster, key_count: usize, value_len: usize) {
    let tag = Cluster::find_key_in_slot(SLOT);
    let master = cluster.find_master(SLOT);
    let commands = (0..key_count).map(|index| format!("SET {tag}data{index} {index:0value_len$}"));
    assert!(cluster.connect(master).call_pipeline(commands).iter().all(|reply| reply.as_str() == Some("OK")));
}

#[track_caller]
pub fn assert_slot_is_filled(cluster: &mut Cluster, key_count: usize) {
    let tag = Cluster::find_key_in_slot(SLOT);
    let keys = Vec::from_iter((0..key_count).map(|index| format!("{tag}data{index}")));
    let reply = cluster.create_client().call(&format!("MGET {}", keys.join(" ")));
    let numbers = reply.as_list().unwrap().iter().map(|value| value.as_str()?.parse().ok());
    assert!(numbers.eq((0..key_count).map(Some)), "some of {key_count} keys are missing");
}

pub fn spawn_writer(cluster: &Cluster) -> ClusterWriter {
    let writer = ClusterWriter::spawn(cluster.create_client(), &Cluster::find_key_in_slot(SLOT));
    writer.wait_for_progress();
    writer
}

/// Asserts that no write is lost, and that none has got an error reply other than `MOVED`.
#[track_caller]
pub fn assert_no_write_has_failed(writer: ClusterWriter) {
    let retried_errors = writer.stop_and_verify();
    assert!(!retried_errors.iter().any(|error| error.starts_with("CLUSTERDOWN")), "{retried_errors:?}");
}

/// Asks the node at `index` to import [`SLOT`], and returns the handover's id.
#[track_caller]
fn start_import(cluster: &Cluster, index: usize) -> String {
    cluster.connect(index).call_text(&format!("CLUSTER MIGRATION IMPORT {SLOT} {SLOT}"))
}

fn read_status_field(client: &mut Client, id: &str, field: &str) -> Option<String> {
    let reply = client.call(&format!("CLUSTER MIGRATION STATUS ID {id}"));
    Some(reply.as_list()?.first()?.get_field(field)?.as_str()?.into())
}

/// Waits until the handover has ended on the node at `index`. Returns its error, which is empty after a success.
#[track_caller]
fn wait_for_end(cluster: &Cluster, index: usize, id: &str) -> String {
    let mut client = cluster.connect(index);
    wait_until("the handover has ended", || {
        read_status_field(&mut client, id, "state")
            .is_some_and(|state| state == "completed" || state == "canceled")
    });
    read_status_field(&mut client, id, "last_error").unwrap()
}

#[track_caller]
fn import_slot(cluster: &Cluster, index: usize) {
    assert_eq!(wait_for_end(cluster, index, &start_import(cluster, index)), "");
}

/// Starts a handover whose target applies no key until it gets `CLIENT UNPAUSE`. The slot must have a key.
#[track_caller]
fn start_stalled_import(cluster: &Cluster) -> String {
    let mut target = cluster.connect(TARGET);
    target.assert_reply("CLIENT PAUSE 600000 WRITE", "OK");
    let id = start_import(cluster, TARGET);
    target.wait_for_reply(&format!("CLUSTER MIGRATION STATUS ID {id}"), "...'accumulate-buffer'...");
    id
}

/// Waits until the node has no key, not even a hidden one.
#[track_caller]
fn wait_until_empty(cluster: &Cluster, index: usize) {
    cluster.connect(index).wait_for_reply("DEBUG DIGEST", EMPTY_DIGEST);
}

#[test]
fn both_commands_move_a_slot_under_writes() {
    let mut cluster = Cluster::start(2, 1, |_| prepare_node().args(["--appendonly", "yes"]));
    let [source_id, target_id] = [SOURCE, TARGET].map(|index| cluster.get_node_id(index));
    fill_slot(&mut cluster, 2000, 100);
    let tag = Cluster::find_key_in_slot(SLOT);
    let [mut source, mut target] = [SOURCE, TARGET].map(|index| cluster.connect(index));
    source.assert_reply(&format!("SET {tag}expiring 1 PXAT 4000000000123"), "OK");
    let mut blocked_client = cluster.connect(SOURCE);
    blocked_client.send(&format!("BLPOP {tag}list 0"));
    let writer = spawn_writer(&cluster);

    let id = start_import(&cluster, TARGET);
    assert_eq!([SOURCE, TARGET].map(|index| wait_for_end(&cluster, index, &id)), ["", ""]);
    let redirect = format!("-MOVED {SLOT} {}", cluster.nodes[TARGET].address());
    blocked_client.assert_next_reply(&redirect);
    source.assert_transcript(&format!("GET {tag} => {redirect}\nDBSIZE => 0"));
    source.assert_reply(
        "CLUSTER MIGRATION STATUS ALL",
        &format!(
            "[['id', '{id}', 'slots', '5-5', 'source', '{source_id}', 'dest', '{target_id}', 'operation', 'migrate', \
             'state', 'completed', 'last_error', '', 'retries', 0, 'create_time', ...]]"
        ),
    );
    target.assert_reply(&format!("PEXPIRETIME {tag}expiring"), "4000000000123");
    [SOURCE, SOURCE + 2].into_iter().for_each(|index| wait_until_empty(&cluster, index));
    writer.wait_for_progress();

    target.assert_reply(&format!("CLUSTER MIGRATESLOTS SLOTSRANGE 5 5 16000 16383 NODE {source_id}"), "OK");
    let expected = format!(
        "[['name', ..., 'operation', 'EXPORT', 'slot_ranges', '5-5 16000-16383', 'target_node', '{source_id}', \
         'source_node', '{target_id}', ..., 'state', 'success', 'message', '', ...], ['name', '{id}', ...]]"
    );
    target.wait_for_reply("CLUSTER GETSLOTMIGRATIONS", &expected);
    assert_no_write_has_failed(writer);
    assert_eq!([SLOT, 16000].map(|slot| cluster.find_master(slot)), [SOURCE; 2]);
    assert_slot_is_filled(&mut cluster, 2000);
    cluster.connect(SOURCE + 2).wait_for_reply("DEBUG DIGEST", &source.call_text("DEBUG DIGEST"));
}

#[test]
fn invalid_requests_start_nothing() {
    let cluster = start_cluster(2, 0);
    let [source_id, target_id] = [SOURCE, TARGET].map(|index| cluster.get_node_id(index));
    cluster.connect(SOURCE).assert_transcript(&format!(
        "CLUSTER MIGRATION IMPORT 1 2 => -ERR slot 1 already belongs to the target
         CLUSTER MIGRATION IMPORT 9000 9001 9002 => -ERR wrong number of arguments...
         CLUSTER MIGRATION IMPORT 9001 9000 => -ERR start slot number 9001 is greater than end slot number 9000
         CLUSTER MIGRATION IMPORT 9000 16384 => -ERR Invalid or out of range slot
         CLUSTER MIGRATION STATUS ID => -ERR wrong number of arguments...
         CLUSTER MIGRATION STATUS NONE => -ERR unknown argument
         CLUSTER MIGRATION STATUS ID abc => []
         CLUSTER MIGRATION CANCEL ALL => 0
         CLUSTER MIGRATESLOTS SLOTSRANGE 1 NODE {target_id} => -ERR No end slot for final slot range
         CLUSTER MIGRATESLOTS SLOTSRANGE 1 9000 NODE {target_id} => -ERR Slots are not served by this node.
         CLUSTER MIGRATESLOTS SLOTSRANGE 1 2 NODE {source_id} => -ERR Target node can not be this node.
         CLUSTER MIGRATESLOTS SLOTSRANGE 1 2 NODE abc => -ERR Unknown node name: abc
         CLUSTER MIGRATESLOTS SLOTSRANGE 1 2 NODE {target_id} AUTH user => -ERR syntax error
         CLUSTER MIGRATESLOTS SLOTSRANGE 1 2 NODE {target_id} SLOTSRANGE 2 3 NODE {target_id} => -ERR Slot ranges in migrations overlap
         CLUSTER CANCELSLOTMIGRATIONS => -ERR No migrations ongoing
         CLUSTER SETSLOT 9000 MIGRATING {target_id} => -ERR I'm not the owner of hash slot 9000
         CLUSTER SETSLOT 1 IMPORTING {target_id} => -ERR I'm already the owner of hash slot 1
         CLUSTER SETSLOT 1 MIGRATING abc => -ERR I don't know about node abc
         CLUSTER SETSLOT 1 NODE abc => -ERR Unknown node abc
         CLUSTER SETSLOT 1 STABLE now => -ERR Invalid CLUSTER SETSLOT action...
         SET b 1 => OK
         CLUSTER SETSLOT 3300 NODE {target_id} => -ERR Can't assign hashslot 3300...
         CLUSTER GETSLOTMIGRATIONS => []"
    ));
}

#[test]
fn cancelled_or_stalled_handover_leaves_the_slot_with_the_source() {
    let mut cluster = start_cluster(2, 0);
    fill_slot(&mut cluster, 100, 1);
    let writer = spawn_writer(&cluster);
    let [mut source, mut target] = [SOURCE, TARGET].map(|index| cluster.connect(index));

    let id = start_stalled_import(&cluster);
    target.assert_reply(
        &format!("CLUSTER MIGRATION IMPORT {SLOT} {SLOT}"),
        "-ERR slot 5 is already being moved",
    );
    target.assert_reply(&format!("CLUSTER MIGRATION CANCEL ID {id}"), "1");
    assert_eq!([SOURCE, TARGET].map(|index| wait_for_end(&cluster, index, &id)), ["it was cancelled"; 2]);

    let id = start_stalled_import(&cluster);
    source.assert_reply("CLUSTER CANCELSLOTMIGRATIONS", "OK");
    source.wait_for_reply(
        "CLUSTER GETSLOTMIGRATIONS",
        &format!("[['name', '{id}', ..., 'cancelled', ...], [...]]"),
    );
    assert_ne!(wait_for_end(&cluster, TARGET, &id), "");

    source.assert_reply("CONFIG SET repl-timeout 1", "OK");
    let id = start_import(&cluster, TARGET);
    assert!(wait_for_end(&cluster, SOURCE, &id).contains("no progress for 1s (repl-timeout)"));
    assert_ne!(wait_for_end(&cluster, TARGET, &id), "");
    assert_eq!(cluster.find_master(SLOT), SOURCE);

    source.assert_reply("CONFIG SET repl-timeout 60", "OK");
    target.assert_reply("CLIENT UNPAUSE", "OK");
    import_slot(&cluster, TARGET);
    assert_no_write_has_failed(writer);
    assert_slot_is_filled(&mut cluster, 100);
}

#[test]
fn revoking_the_user_of_the_transfer_link_undoes_the_handover() {
    let mut cluster = Cluster::start(2, 0, |_| {
        prepare_node().args("--user node on >n +@all ~* &* --masteruser node --masterauth n".split(' '))
    });
    fill_slot(&mut cluster, 10, 1);
    let id = start_stalled_import(&cluster);
    let mut target = cluster.connect(TARGET);
    target.assert_transcript("ACL SETUSER node off => OK\nACL SETUSER node on => OK");
    let error = wait_for_end(&cluster, TARGET, &id);
    assert!(error.contains("the ACL user of the transfer link"), "{error}");
    assert_slot_is_filled(&mut cluster, 10);
    assert_eq!(cluster.find_master(SLOT), SOURCE);
}

#[test]
fn writes_that_wait_for_the_target_are_sent_later_up_to_a_limit() {
    let certificates = Certificates::generate();
    let mut cluster =
        Cluster::start(2, 0, |_| prepare_node().tls(&certificates).args(["--tls-cluster", "yes"]));
    let [mut source, mut target] = [SOURCE, TARGET].map(|index| cluster.connect(index));
    source
        .assert_reply("CONFIG SET repl-backlog-size 1mb client-output-buffer-limit 'replica 2mb 0 0'", "OK");
    let mut write_during_stall = |key_count| {
        wait_until_empty(&cluster, TARGET);
        fill_slot(&mut cluster, 400, 1);
        let id = start_stalled_import(&cluster);
        source.wait_for_reply(&format!("CLUSTER MIGRATION STATUS ID {id}"), "...'send-stream'...");
        fill_slot(&mut cluster, key_count, 10_000);
        target.assert_reply("CLIENT UNPAUSE", "OK");
        let [error, _] = [SOURCE, TARGET].map(|index| wait_for_end(&cluster, index, &id));
        assert_slot_is_filled(&mut cluster, 400);
        error
    };
    let error = write_during_stall(400);
    assert!(error.contains("the unsent writes exceed 2097152 bytes"), "{error}");
    assert_eq!(write_during_stall(100), "");
    target.assert_reply(&format!("STRLEN {}data99", Cluster::find_key_in_slot(SLOT)), "10000");
}

/// Forwards connections to `address`, and returns its own port. It waits twice for `barrier` before it forwards the
/// first end marker.
fn start_marker_proxy(address: SocketAddr, barrier: Arc<Barrier>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let first_marker = Arc::new(Once::new());
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (mut client, mut server) = (listener.accept()?.0, TcpStream::connect(address)?);
            let (mut reply_source, mut reply_sink) = (server.try_clone()?, client.try_clone()?);
            thread::spawn(move || io::copy(&mut reply_source, &mut reply_sink));
            let (barrier, first_marker) = (barrier.clone(), first_marker.clone());
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 20];
                while let len @ 1.. = client.read(&mut buffer)? {
                    if String::from_utf8_lossy(&buffer[..len]).contains(r#""is_end_marker":true"#) {
                        first_marker.call_once(|| (0..2).for_each(|_| _ = barrier.wait()));
                    }
                    server.write_all(&buffer[..len])?;
                }
                server.shutdown(Shutdown::Both)
            });
        }
    });
    port
}

#[test]
fn slot_is_served_again_while_the_target_does_not_confirm_the_end_marker() {
    let mut cluster = start_cluster(2, 0);
    let barrier = Arc::new(Barrier::new(2));
    let port = start_marker_proxy(cluster.nodes[TARGET].get_bus_address(), barrier.clone());
    let [mut source, mut target] = [SOURCE, TARGET].map(|index| cluster.connect(index));
    target.assert_reply(&format!("CONFIG SET cluster-announce-bus-port {port}"), "OK");
    source.wait_for_reply("CLUSTER NODES", &format!("...@{port} ..."));
    fill_slot(&mut cluster, 10, 1);
    let id = start_import(&cluster, TARGET);
    let marker_arrival = thread::spawn(move || {
        barrier.wait();
        barrier
    });
    wait_until("the source has sent the end marker", || marker_arrival.is_finished());
    let mut socket = TcpStream::connect(cluster.nodes[SOURCE].address()).unwrap();
    write!(socket, "PING\r\nGET {}data7\r\n", Cluster::find_key_in_slot(SLOT)).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let replies = Client::new(socket.into()).wait_until_closed();
    assert_eq!(replies, b"+PONG\r\n$1\r\n7\r\n", "a client that half-closes gets its held reply");
    fill_slot(&mut cluster, 20, 1);
    marker_arrival.join().unwrap().wait();
    assert_eq!([SOURCE, TARGET].map(|index| wait_for_end(&cluster, index, &id)), ["", ""]);
    target.assert_reply("DBSIZE", "20");
}

#[test]
fn keys_keep_their_ttl_if_the_clocks_differ() {
    let cluster = Cluster::start(2, 0, |index| prepare_node().offset_clock(index as i64 * 86_400));
    let key = Cluster::find_key_in_slot(SLOT);
    cluster.connect(SOURCE).assert_reply(&format!("SET {key} value EX 3600"), "OK");
    import_slot(&cluster, TARGET);
    let ttl = cluster.connect(TARGET).call_int(&format!("TTL {key}"));
    assert!(ttl.abs_diff(3600) < 300, "the TTL is {ttl}");
}

#[test]
fn flushall_cancels_a_handover_and_leaves_no_key() {
    let mut cluster = start_cluster(2, 0);
    fill_slot(&mut cluster, 100, 1);
    let id = start_stalled_import(&cluster);
    cluster.connect(SOURCE).assert_reply("FLUSHALL", "OK");
    assert_eq!(wait_for_end(&cluster, SOURCE, &id), "it was cancelled");
    assert_ne!(wait_for_end(&cluster, TARGET, &id), "");
    cluster.connect(TARGET).assert_reply("CLIENT UNPAUSE", "OK");

    // These flushes run at any step. The slot ends up on one side, and no flushed key returns.
    for flushed_index in [SOURCE, TARGET, SOURCE, TARGET] {
        fill_slot(&mut cluster, 5000, 100);
        let importer = 1 - cluster.find_master(SLOT);
        let id = start_import(&cluster, importer);
        let mut client = cluster.connect(importer);
        wait_until("the transfer has started", || {
            read_status_field(&mut client, &id, "state").unwrap() != "connecting"
        });
        cluster.connect(flushed_index).assert_reply("FLUSHALL", "OK");
        [SOURCE, TARGET].into_iter().for_each(|index| _ = wait_for_end(&cluster, index, &id));
        wait_until_empty(&cluster, flushed_index);
        if cluster.find_master(SLOT) == flushed_index {
            wait_until_empty(&cluster, 1 - flushed_index);
        } else {
            assert_slot_is_filled(&mut cluster, 5000);
        }
    }
}

#[test]
fn target_without_enough_memory_fails_the_handover_and_drops_what_it_has() {
    let mut cluster = start_cluster(2, 1);
    fill_slot(&mut cluster, 1000, 20_000);
    let mut target = cluster.connect(TARGET);
    let limit_bytes = target.get_info_int("used_memory") + 5_000_000;
    target.assert_reply(&format!("CONFIG SET maxmemory {limit_bytes}"), "OK");
    let id = start_import(&cluster, TARGET);
    for index in [SOURCE, TARGET] {
        let error = wait_for_end(&cluster, index, &id);
        assert!(error.contains("the target accepts no writes: OOM"), "{error}");
    }
    [TARGET, TARGET + 2].into_iter().for_each(|index| wait_until_empty(&cluster, index));
    assert_eq!(cluster.find_master(SLOT), SOURCE);
    assert_slot_is_filled(&mut cluster, 1000);
}

#[test]
fn huge_hash_moves_in_short_commands_and_survives_a_restart() {
    let mut cluster = Cluster::start(2, 0, |_| {
        prepare_node().args(["--appendonly", "yes", "--auto-aof-rewrite-percentage", "0"])
    });
    let key = Cluster::find_key_in_slot(SLOT);
    let [mut source, mut target] = [SOURCE, TARGET].map(|index| cluster.connect(index));
    let script =
        "local value = string.rep('x', 1000) for i = 1, 30000 do redis.call('HSET', KEYS[1], i, value) end";
    source.assert_reply(&format!("EVAL \"{script}\" 1 {key}"), "nil");
    let digest = source.call_text("DEBUG DIGEST");
    import_slot(&cluster, TARGET);
    let aof = String::from_utf8_lossy_owned(read_incremental_files(&cluster.nodes[TARGET]));
    assert!(aof.matches("\r\nHSET\r\n").count() > 300);
    assert_eq!(target.call_text("DEBUG DIGEST"), digest);
    cluster.nodes[TARGET].kill();
    cluster.nodes[TARGET].restart();
    cluster.create_client().assert_reply(&format!("HLEN {key}"), "30000");
}

fn read_incremental_files(node: &Server) -> Vec<u8> {
    let paths =
        std::fs::read_dir(node.dir().join("appendonlydir")).unwrap().map(|entry| entry.unwrap().path());
    let incremental_paths = paths.filter(|path| path.to_string_lossy().ends_with(".incr.aof"));
    incremental_paths.flat_map(|path| std::fs::read(path).unwrap()).collect()
}

/// Kills one side before the transfer, at some step of it, and right after it.
fn kill_master_at_each_step(kills_source: bool) {
    let mut cluster = start_cluster(2, 1);
    fill_slot(&mut cluster, 5000, 100);
    let writer = spawn_writer(&cluster);
    for awaited_state in ["stalled", "transferring", "completed"] {
        let source = cluster.find_master(SLOT);
        let target = [0, 16383]
            .map(|slot| cluster.find_master(slot))
            .into_iter()
            .find(|&index| index != source)
            .unwrap();
        let mut client = cluster.connect(target);
        if awaited_state == "stalled" {
            start_stalled_import(&cluster);
        } else {
            let id = start_import(&cluster, target);
            wait_until(awaited_state, || {
                let state = read_status_field(&mut client, &id, "state").unwrap();
                state == awaited_state || awaited_state == "transferring" && state != "connecting"
            });
        }
        let killed_index = if kills_source { source } else { target };
        cluster.nodes[killed_index].kill();
        writer.wait_for_progress();
        cluster.wait_until_stable();
        if kills_source {
            client.assert_reply("CLIENT UNPAUSE", "OK");
        }
        cluster.nodes[killed_index].restart();
        cluster.wait_until_stable();
        assert_slot_is_filled(&mut cluster, 5000);
        let owner = cluster.find_master(SLOT);
        match awaited_state {
            "stalled" => assert_eq!(owner % 2, source % 2),
            "completed" => assert_eq!(owner % 2, target % 2),
            _ => {}
        }
        (0..4).filter(|index| index % 2 != owner % 2).for_each(|index| wait_until_empty(&cluster, index));
    }
    writer.stop_and_verify();
}

#[test]
fn source_can_be_killed_at_any_step() {
    kill_master_at_each_step(true);
}

#[test]
fn target_can_be_killed_at_any_step() {
    kill_master_at_each_step(false);
}

#[test]
fn damaged_transfer_input_closes_the_link() {
    let cluster = start_cluster(1, 0);
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..100 {
        let mut link = Client::connect(cluster.nodes[0].get_bus_address());
        link.assert_reply("KVDBUS 1 transfer '' '' ''", "OK");
        let payload_len = rng.random_range(0..64u32);
        let declared_len =
            if rng.random_bool(0.8) { payload_len } else { rng.random_range(1 << 24..=u32::MAX) };
        let mut frame = vec![[b'M', b'C', rng.random()][rng.random_range(0..3)]];
        frame.extend(declared_len.to_le_bytes());
        frame.extend((0..4 + payload_len).map(|_| rng.random::<u8>()));
        link.send_raw(frame);
        let reply = String::from_utf8_lossy_owned(link.wait_until_closed());
        assert!(reply.contains("a frame on the transfer link has"), "{reply}");
    }
    cluster.connect(0).assert_transcript("DBSIZE => 0\nCLUSTER GETSLOTMIGRATIONS => []");
}
