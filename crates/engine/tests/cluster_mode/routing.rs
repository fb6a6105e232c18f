//! Which requests run, and the errors of those that do not.

use kvd_engine::{Route, Routing};

use crate::node::*;

#[test]
fn request_is_redirected_to_the_preferred_endpoint_and_port() {
    let mut node = Node::new(|_| ());
    node.set_route_of_a(Route::Remote(build_address()));
    node.assert_transcript(2, "GET a => -MOVED 15495 10.0.0.2:8002");
    node.assert_transcript(
        0,
        "
        SET b 1 => OK
        SET a 1 => -MOVED 15495 10.0.0.2:7002
        ASKING => OK
        MGET {a}1 {a}2 => -MOVED 15495 10.0.0.2:7002
        READONLY => OK
        OBJECT ENCODING a => -MOVED 15495 10.0.0.2:7002
        XREAD STREAMS a 0 => -MOVED 15495 10.0.0.2:7002
        CONFIG SET cluster-preferred-endpoint-type hostname => OK
        WATCH a => -MOVED 15495 two.test:7002
        CONFIG SET cluster-preferred-endpoint-type unknown-endpoint => OK
        GET a => -MOVED 15495 :7002
        COMMAND INFO spublish => [['spublish', 3, [pubsub, loading, stale, fast], 1, 1, 1...
        CLUSTER MYID => 'node-id'",
    );
}

#[test]
fn keys_of_one_request_must_share_a_slot() {
    Node::start_master(|_| ()).assert_transcript(
        0,
        "
        MSET {a}1 1 {a}2 2 => OK
        MGET {a}1 {a}2 a => ['1', '2', nil]
        MSET a 1 b 2 => -CROSSSLOT Keys in request don't hash to the same slot
        RENAME {a}1 b => -CROSSSLOT...
        ZUNIONSTORE b 1 a => -CROSSSLOT...
        BLPOP a b 0 => -CROSSSLOT...
        SORT a STORE b => -CROSSSLOT...
        EVAL 'return 1' 2 a b => -CROSSSLOT...
        SSUBSCRIBE a b => -CROSSSLOT...
        EVAL 'return 1' 9 a b => -ERR Number of keys...
        DBSIZE => 2",
    );
}

#[test]
fn cluster_that_is_down_serves_only_what_the_settings_allow() {
    let mut node = Node::new(|_| ());
    node.set_route_of_a(Route::Down);
    node.assert_transcript(0, "GET a => -CLUSTERDOWN The cluster is down\nSET b 1 => OK");
    node.engine.set_routing(Routing { is_cluster_down: true, ..build_routing(Route::Unassigned) });
    node.assert_transcript(0, "
        GET a => -CLUSTERDOWN Hash slot not served
        GET b => -CLUSTERDOWN The cluster is down
        SPUBLISH b 1 => 0
        DBSIZE => 1
        CONFIG SET cluster-allow-reads-when-down yes cluster-allow-pubsubshard-when-down no => OK
        SPUBLISH b 1 => -CLUSTERDOWN The cluster is down
        GET b => '1'
        DEL b => -CLUSTERDOWN The cluster is down and only accepts read commands
        EVAL \"return redis.call('GET', 'b')\" 1 b => '1'
        EVAL \"return redis.call('DEL', 'b')\" 1 b => -ERR Script attempted to execute a write command while...");
}

#[test]
fn transaction_runs_in_one_slot() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(
        0,
        "
        MULTI => OK
        SET a 1 => QUEUED
        SET b 1 => QUEUED
        EXEC => -CROSSSLOT Keys in request don't hash to the same slot
        MULTI => OK
        SET a 1 => QUEUED
        EXEC NX b => -CROSSSLOT...
        MULTI => OK
        SET a 1 => QUEUED
        INCR {a}2 => QUEUED
        EXEC NX a => [OK, 1]
        MULTI => OK
        DEL a => QUEUED",
    );
    node.set_route_of_a(Route::Remote(build_address()));
    node.assert_transcript(
        0,
        "
        EXEC => -MOVED 15495 10.0.0.2:7002
        MULTI => OK
        SET b 1 => QUEUED
        GET a => -MOVED 15495 10.0.0.2:7002
        EXEC => -EXECABORT...
        EXISTS b => 0",
    );
}

#[test]
fn script_is_checked_at_every_key_access() {
    let mut node = Node::new(|_| ());
    node.set_route_of_a(Route::Remote(build_address()));
    node.assert_transcript(0, r##"
        EVAL "return 1" 1 a => -MOVED 15495 10.0.0.2:7002
        EVAL "return redis.call('SET', 'a', 1)" 1 b => -ERR Script attempted to access a non local key...
        EVAL "return redis.call('MGET', 'b', 'c')" 0 => -ERR Command 'mget' in script attempted to access keys...
        EVAL "return redis.call('SET', 'c', 1)" 1 b => OK
        EVAL "#!lua\nreturn redis.call('GET', 'c')" 1 b => -ERR Script attempted to access keys that do not hash...
        EVAL "#!lua\nreturn redis.call('GET', 'c')" 0 => '1'
        EVAL "#!lua\nredis.call('GET', 'c') redis.call('GET', 'b')" 0 => -ERR Script attempted to access keys...
        EVAL "#!lua flags=allow-cross-slot-keys\nreturn redis.call('GET', 'c')" 1 b => '1'
        EVAL "#!lua flags=no-cluster\nreturn 1" 0 => -ERR Can not run script on cluster, 'no-cluster' flag is set."##);
    node.engine.block_slots(&build_slot_set(SLOT_B));
    node.assert_transcript(
        0,
        r#"EVAL "return redis.call('SET', 'b', 1)" 1 c => -ERR Script attempted to access a non local..."#,
    );
}

#[test]
fn replica_serves_the_reads_of_readonly_clients() {
    let mut master = Node::start_master(|_| ());
    master.assert_transcript(0, "SET a 1 => OK");
    let mut replica = Node::start_replica();
    replica.apply_stream(&master.take_stream());
    replica.assert_transcript(
        0,
        r##"
        GET a => -MOVED 15495 10.0.0.2:7002
        SPUBLISH a 1 => 0
        READONLY => OK
        GET a => '1'
        SET a 2 => -MOVED 15495 10.0.0.2:7002
        EVAL "return redis.call('GET', 'a')" 1 a => '1'
        EVAL "return redis.call('DEL', 'a')" 1 a => -ERR Script attempted to access a non local key...
        EVAL "#!lua\nreturn 1" 1 a => -MOVED 15495 10.0.0.2:7002
        MULTI => OK
        GET a => QUEUED
        EXEC => ['1']
        READWRITE => OK
        GET a => -MOVED...
        READONLY => OK
        RESET => RESET
        GET a => -MOVED...
        READONLY => OK
        CONFIG SET replica-serve-stale-data no => OK"##,
    );
    replica.engine.set_role(kvd_engine::Role::Replica { is_link_up: false });
    replica.assert_transcript(0, "GET a => -MOVED 15495 10.0.0.2:7002\nDBSIZE => -CLUSTERDOWN...");
}

#[test]
fn sort_patterns_must_stay_in_the_slot_of_the_key() {
    Node::start_master(|_| ()).assert_transcript(
        0,
        "
        RPUSH a x y => 2
        MSET {a}x 2 {a}y 1 => OK
        SORT a BY {a}* GET # GET {a}* => ['y', '1', 'x', '2']
        SORT a BY nosort => ['x', 'y']
        SORT a BY {b}* => -ERR BY option of SORT denied in Cluster mode...
        SORT a BY *{a} => -ERR BY option of SORT denied in Cluster mode...
        SORT_RO a GET {a*} => -ERR GET option of SORT denied in Cluster mode...",
    );
}

#[test]
fn cluster_databases_limits_the_databases() {
    Node::start_master(|_| ()).assert_transcript(
        0,
        "
        SELECT 0 => OK
        SELECT 1 => -ERR SELECT is not allowed in cluster mode
        MOVE a 1 => -ERR MOVE is not allowed in cluster mode
        COPY a {a}2 DB 1 => -ERR Copying to another database is not allowed in cluster mode",
    );
    Node::start_master(|settings| settings.cluster_databases = 3).assert_transcript(
        0,
        "
        SELECT 3 => -ERR DB index is out of range
        SWAPDB 0 1 => -ERR SWAPDB is not allowed in cluster mode
        SET a 1 => OK
        COPY a {a}2 DB 2 => 1
        MOVE a 2 => 1
        SELECT 2 => OK
        MGET a {a}2 => ['1', '1']",
    );
}

#[test]
fn mode_is_reported() {
    for (is_enabled, mode) in [(true, "cluster"), (false, "standalone")] {
        let mut node = Node::start_master(|settings| settings.cluster_enabled = is_enabled);
        let info = node.call(0, "INFO server cluster");
        assert!(info.contains(&format!("redis_mode:{mode}")), "{info}");
        assert!(info.contains(&format!("cluster_enabled:{}", u8::from(is_enabled))), "{info}");
        assert!(node.call(0, "HELLO").contains(&format!("'mode', '{mode}'")));
        assert_eq!(node.call(0, "READONLY") == "OK", is_enabled);
    }
}
