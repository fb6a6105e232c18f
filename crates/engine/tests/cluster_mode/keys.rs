//! Hidden keys, and the deletion of slots.

use kvd_engine::{AdmissionMode, Role, Route, Routing, StreamMode, TailScanner};

use crate::node::*;

#[test]
fn keys_of_a_remote_slot_are_hidden_until_it_is_local() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "SET a 1 EX 100 => OK\nBLESS SET a NO-EVICT => 1\nSET b 1 => OK");
    node.set_route_of_a(Route::Held);
    node.assert_transcript(0, "DBSIZE => 2");
    let digest = node.call(0, "DEBUG DIGEST");
    for route in [Route::Remote(build_address()), Route::Held] {
        node.set_route_of_a(route);
        node.assert_transcript(
            0,
            r"
            DBSIZE => 1
            KEYS * => ['b']
            KEYS a => []
            KEYS {a}* => []
            SCAN 0 => ['0', ['b']]
            BLESS SCAN 0 NO-EVICT => ['0', []]
            INFO keyspace => '# Keyspace\r\ndb0:keys=1,expires=0,avg_ttl=0,subexpiry=0\r\n'",
        );
        (0..20).for_each(|_| node.assert_transcript(0, "RANDOMKEY => 'b'"));
        assert_eq!(
            (node.engine.count_keys_in_slot(SLOT_A), node.call(0, "DEBUG DIGEST")),
            (0, digest.clone())
        );
    }
    node.set_route_of_a(Route::Local);
    node.assert_transcript(0, "DBSIZE => 2\nTTL a => 100\nBLESS SCAN 0 NO-EVICT => ['0', ['a']]");
    assert_eq!(node.engine.list_keys_in_slot(SLOT_A, 10), [b"a"]);
}

#[test]
fn pattern_with_a_hash_tag_scans_one_slot() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(
        0,
        "
        SET x{c}1 1 => OK
        DEBUG POPULATE 300 {a} => OK
        DEBUG POPULATE 300 {b} => OK
        SCAN 0 MATCH x{c}* COUNT 1 => ['0', ['x{c}1']]
        KEYS x{c}* => ['x{c}1']
        KEYS ?{c}1 => ['x{c}1']
        SCAN 0 MATCH *{c}1 COUNT 1000 => ['0', ['x{c}1']]",
    );
}

#[test]
fn keys_do_not_expire_in_a_hidden_or_blocked_slot() {
    let mut node = Node::start_master(|_| ());
    for key in ["a", "b"] {
        node.assert_transcript(
            0,
            &format!("SET {key} 1 PX 10 => OK\nHSETEX {{{key}}}h PX 10 FIELDS 1 f v => 1"),
        );
    }
    node.set_route_of_a(Route::Remote(build_address()));
    node.engine.block_slots(&build_slot_set(SLOT_B));
    node.take_stream();
    node.advance_time(100);
    node.assert_transcript(0, "SCAN 0 => ['0', ['{b}h']]\nRANDOMKEY => '{b}h'");
    assert_eq!(node.take_stream(), b"");
    node.set_route_of_a(Route::Local);
    node.advance_time(100);
    assert_eq!(node.engine.find_slots_with_keys(), build_slot_set(SLOT_B));
    node.engine.unblock_slots(&build_slot_set(SLOT_B));
    node.advance_time(100);
    node.assert_transcript(0, "DBSIZE => 0");
}

#[test]
fn keys_are_not_evicted_from_a_hidden_or_blocked_slot() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(
        0,
        "
        SET a 1 => OK
        SET b 1 => OK
        DEBUG POPULATE 1000 {c} 1000 => OK",
    );
    node.set_route_of_a(Route::Remote(build_address()));
    node.engine.block_slots(&build_slot_set(SLOT_B));
    node.assert_transcript(0, "CONFIG SET maxmemory 1 maxmemory-policy allkeys-lru => OK");
    (0..20).for_each(|_| node.advance_time(100));
    assert_eq!(node.engine.find_slots_with_keys().to_string(), "3300 15495");
    node.engine.unblock_slots(&build_slot_set(SLOT_B));
    node.assert_transcript(0, "SET c 1 => -OOM...");
    assert_eq!(node.engine.find_slots_with_keys(), build_slot_set(SLOT_A));
}

fn build_routing_without_a() -> Routing {
    Routing { obsolete_slots: (15000..=16000).into(), ..build_routing(Route::Remote(build_address())) }
}

#[test]
fn master_deletes_obsolete_slots_in_all_databases_once_it_can_write() {
    let mut node = Node::start_master(|settings| settings.cluster_databases = 2);
    node.assert_transcript(0, "SET a 1 => OK\nSELECT 1 => OK\nSET a 1 => OK\nSET b 1 => OK");
    node.take_stream();
    node.engine.set_admission_mode(AdmissionMode::PauseWrites);
    node.engine.set_routing(build_routing_without_a());
    assert_eq!(node.take_stream(), b"");
    node.engine.set_admission_mode(AdmissionMode::Open);
    node.advance_time(100);
    assert_eq!(render_values(&node.take_stream()), "['TRIMSLOTS', 'RANGES', '1', '15495', '15495']");
    assert_eq!(node.engine.find_slots_with_keys(), build_slot_set(SLOT_B));
    node.engine.set_routing(build_routing_without_a());
    assert_eq!(node.take_stream(), b"");
}

#[test]
fn promoted_server_does_not_delete_slots_by_an_earlier_routing() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "SET a 1 => OK");
    node.engine.set_write_hold(true);
    node.engine.set_routing(build_routing_without_a());
    node.engine.set_role(REPLICA);
    node.engine.set_write_hold(false);
    node.advance_time(100);
    node.engine.set_routing(build_routing_without_a());
    node.engine.set_role(Role::Master);
    node.advance_time(100);
    assert_eq!(node.engine.find_slots_with_keys(), build_slot_set(SLOT_A));
}

#[test]
fn replica_stops_serving_a_trimmed_slot_until_its_route_changes() {
    let mut master = Node::start_master(|_| ());
    master.assert_transcript(0, "SET a 1 => OK\nSET b 1 => OK");
    master.engine.set_routing(build_routing_without_a());
    let stream = master.take_stream();
    let mut replica = Node::start_replica();
    replica.apply_stream(&stream);
    replica.assert_transcript(0, "READONLY => OK\nGET b => '1'\nGET a => -MOVED...\nDBSIZE => 1");
    replica.set_route_of_a(Route::Replicated(build_address()));
    replica.assert_transcript(0, "GET a => -MOVED...");
    replica.set_route_of_a(Route::Remote(build_address()));
    replica.set_route_of_a(Route::Replicated(build_address()));
    replica.assert_transcript(0, "GET a => nil");

    let mut standalone = Node::new(|settings| settings.cluster_enabled = false);
    standalone.engine.db_mut().stream_mut().set_mode(StreamMode::Off);
    standalone.apply_stream(&stream);
    standalone.assert_transcript(0, "KEYS * => ['b']");
}

#[test]
fn rewind_replays_a_trim_of_the_master_but_cannot_undo_one() {
    let mut master = Node::start_master(|_| ());
    master.assert_transcript(0, "SET a 1 => OK");
    master.take_stream();
    master.engine.set_routing(build_routing_without_a());
    let stream = master.take_stream();
    assert!(TailScanner::new(&master.engine, 0).scan(&stream).is_err());
    let mut patch = TailScanner::new(&master.engine, 0).into_patch_builder(0);
    patch.add_stream(&stream).unwrap();
    assert!(patch.take_output().ends_with(&stream));
}

#[test]
fn client_can_trim_only_the_slots_of_other_shards() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "SET a 1 => OK");
    node.set_route_of_a(Route::Unassigned);
    node.assert_transcript(
        0,
        "
        TRIMSLOTS RANGES 1 15495 15496 => -ERR the slot 15496 is served by this node
        TRIMSLOTS RANGES 2 15495 15495 => -ERR invalid number of ranges
        TRIMSLOTS RANGES 1 2 1 => -ERR start slot number 2 is greater than end slot number 1
        TRIMSLOTS RANGES 1 0 16384 => -ERR Invalid or out of range slot
        DBSIZE => 1
        TRIMSLOTS RANGES 1 15495 15495 => OK
        DBSIZE => 0",
    );
}

/// Runs CLUSTERSCAN from `cursor` until it ends or is redirected. Returns the keys, and the last cursor.
fn scan_cluster(node: &mut Node, mut cursor: String, options: &str) -> (Vec<String>, String) {
    let mut keys = Vec::new();
    loop {
        let reply = node.call(0, &format!("CLUSTERSCAN {cursor} {options}"));
        if reply.starts_with("-MOVED") {
            return (keys, cursor);
        }
        let mut texts = reply.split('\'').skip(1).step_by(2).map(String::from);
        cursor = texts.next().expect(&reply);
        keys.extend(texts);
        if cursor == "0" {
            return (keys, cursor);
        }
    }
}

#[test]
fn cluster_scan_continues_on_the_node_of_the_next_slot() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "DEBUG POPULATE 200 => OK\nDEBUG POPULATE 100 {a} => OK");
    node.set_route_of_a(Route::Remote(build_address()));
    let (mut keys, cursor) = scan_cluster(&mut node, "0".into(), "");
    assert_eq!(kvd_slots::compute_slot(cursor.as_bytes()), SLOT_A);
    node.set_route_of_a(Route::Local);
    keys.extend(scan_cluster(&mut node, cursor, "COUNT 7").0);
    assert_eq!((keys.len(), std::collections::BTreeSet::from_iter(keys).len()), (300, 300));

    for (cursor, options, key_count) in [
        ("0", "SLOT 15495 TYPE string", 100),
        ("0", "MATCH {a}:1?", 10),
        ("0", "MATCH {a}* SLOT 1", 0),
        ("0-{b}-0", "MATCH {a}*", 100),
        // A position from another process is not valid here.
        ("other-{a}-999999999", "SLOT 15495", 100),
    ] {
        assert_eq!(scan_cluster(&mut node, cursor.into(), options).0.len(), key_count, "{options}");
    }
    node.assert_transcript(
        0,
        "
        CLUSTERSCAN 7 => -ERR Invalid cursor
        CLUSTERSCAN 0-{a}-0 SLOT 1 => -ERR Cursor slot mismatch with SLOT argument
        SCAN 0 SLOT 1 => -ERR syntax error",
    );
}

#[test]
fn hot_keys_are_ranked_in_the_selected_slots() {
    let mut node = Node::new(|_| ());
    node.set_route_of_a(Route::Remote(build_address()));
    node.assert_transcript(
        0,
        "
        HOTKEYS START METRICS 1 NET SLOTS 1 15495 => -ERR slot 15495 not handled by this node
        HOTKEYS START METRICS 1 NET SLOTS 2 1 1 => -ERR duplicate slot number
        HOTKEYS START METRICS 1 NET SLOTS 2 1 => -ERR not enough slot numbers provided
        HOTKEYS START METRICS 1 NET SLOTS 3 3300 2 1 COUNT 5 => OK
        GET b => nil
        GET c => nil",
    );
    let report = node.call(0, "HOTKEYS GET");
    for expected in [
        "'selected-slots', [[1, 2], [3300]]",
        "'net-bytes-all-commands-selected-slots', 25, 'net-bytes-all-commands-all-slots', 50",
        "'by-net-bytes', ['b', 25]",
    ] {
        assert!(report.contains(expected), "{report}");
    }
}
