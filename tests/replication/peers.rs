//! The real Redis and Valkey as masters and replicas. `tests/compatibility/differential` tries every command
//! on such links.

use crate::*;

/// `%` is a number below 50 that changes with each iteration.
const ALL_TYPE_COMMANDS: &str = "SET string:% v% EX 9999; INCRBYFLOAT float:% 0.5; APPEND text:% x; MSETEX 2 a:% 1 b:% 2 EX 9999
    GETDEL a:%; SET brief v PX 1; LPUSH list:% a b c; LMOVE list:% list LEFT RIGHT; BLPOP list 1
    SADD set:% a b % 7; SPOP set:%; SUNIONSTORE union set:% set:1; HSET hash:% f % g 1; HINCRBYFLOAT hash:% g 1.5
    ZINCRBY zset:% 1.5 a; ZADD zset:% % b; BZPOPMIN zset:% 1; GEOADD geo % 1 place%; SETBIT bits % 1; PFADD hll %
    XADD stream MAXLEN 100 * f %; XREADGROUP GROUP readers r% COUNT 1 STREAMS stream >
    MULTI; INCR counter; SELECT 1; INCR counter; SELECT 0; EXEC; COPY hash:% copy DB 2 REPLACE; PUBLISH news %
    EVAL 'return redis.call([[incr]], KEYS[1])' 1 scripted; FCALL bump 1 called";
const FIELD_TTL_COMMANDS: &str = "; HEXPIRE hash:% 9999 FIELDS 1 g; HSETEX hash:% EX 9999 FIELDS 1 h v";
const LIBRARY: &str =
    "#!lua name=lib\nredis.register_function('bump', function(k) return redis.call('incr', k[1]) end)";
const LARGE_BACKLOG_ARGS: [&str; 4] = ["--repl-backlog-size", "200mb", "--repl-diskless-sync-delay", "0"];

/// Checks a full and a partial sync under load, and then swaps the roles without another full sync.
fn check_sync_resume_and_role_swap(master: ServerBuilder, replica: ServerBuilder) {
    let start_server = |builder: ServerBuilder| {
        builder.args(LARGE_BACKLOG_ARGS).args(["--repl-ping-replica-period", "9999"]).start()
    };
    let master = start_server(master);
    let replica = start_server(replica);
    let mut client = master.connect();
    client.call_args(&["FUNCTION", "LOAD", LIBRARY]);
    client.assert_transcript("XGROUP CREATE stream readers 0 MKSTREAM => OK\nDEBUG POPULATE 20000 => OK");
    let commands = [ALL_TYPE_COMMANDS, FIELD_TTL_COMMANDS].concat();
    let build_batch = |iteration: usize| {
        Vec::from_iter(
            commands.split([';', '\n']).map(|line| line.trim().replace('%', &(iteration % 50).to_string())),
        )
    };
    let check_converged = |master: &Server, replica: &Server| {
        master.connect().call("DEL brief");
        // Valkey's digest leaves field TTLs out, so they are compared here and then removed.
        let build_field_commands =
            |command| (0..50).map(move |n| format!("{command} hash:{n} FIELDS 3 f g h"));
        let get_deadlines =
            |server: &Server| server.connect().call_pipeline(build_field_commands("HPEXPIRETIME"));
        wait_until("the fields' deadlines agree", || get_deadlines(master) == get_deadlines(replica));
        master.connect().call_pipeline(build_field_commands("HPERSIST"));
        master.connect().assert_transcript("SELECT 2 => OK\nHPERSIST copy FIELDS 2 g h => ...");
        wait_until_equal(master, replica);
        let get_pending = |server: &Server| server.connect().call("XPENDING stream readers");
        assert_eq!(get_pending(master), get_pending(replica));
    };
    client.call_pipeline((0..50).flat_map(build_batch));
    run_during_writes(&master, build_batch, || {
        send_replicaof(&replica, &master);
        client.assert_transcript("INCR mark => 1\nWAIT 1 0 => 1\nCLIENT KILL TYPE replica => 1");
        client.assert_transcript("INCR mark => 2\nWAIT 1 0 => 1");
    });
    check_converged(&master, &replica);
    assert_eq!(get_sync_counts(&master), [1, 1]);

    replica.connect().assert_reply("REPLICAOF NO ONE", "OK");
    run_during_writes(&replica, build_batch, || {
        send_replicaof(&master, &replica);
        replica.connect().assert_transcript("INCR mark => 3\nWAIT 1 0 => 1");
    });
    check_converged(&replica, &master);
    assert_eq!(get_sync_counts(&replica), [0, 1]);
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn kvd_replicates_from_redis_and_valkey_and_is_promoted() {
    for peer in Peer::ALL {
        check_sync_resume_and_role_swap(peer.prepare_server(), ServerBuilder::server(KVD));
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn redis_and_valkey_replicate_from_kvd_and_are_promoted() {
    for peer in Peer::ALL {
        check_sync_resume_and_role_swap(ServerBuilder::server(KVD), peer.prepare_server());
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn unsupported_commands_replicate_by_effects_or_halt_replication() {
    let redis_commands =
        "SET a 2 IFEQ 1; SET a 3 IFNE 1 KEEPTTL; SET a 4 IFDNE 0000000000000000; DELEX a IFEQ 4
        INCREX n BYINT 2 EX 9999; XADD x KEEPREF MAXLEN 5 * f v; XTRIM x MAXLEN 0 KEEPREF
        XADD x DELREF MAXLEN 5 * f v";
    let valkey_commands = "SET a 2 IFEQ 1; DELIFEQ a 2; HSETEX h NX FIELDS 1 f v
        HSETEX h KEEPTTL KEEPTTL FIELDS 1 f w; GEOSEARCHSTORE near geo BYPOLYGON 3 0 0 0 3 3 0";
    for (peer, supported_commands, unsupported_command) in [
        (Peer::Redis, redis_commands, "ARSET array 0 v"),
        (Peer::Valkey, valkey_commands, "RENAMED-APPEND a b"),
    ] {
        let master = peer
            .prepare_server()
            .args(LARGE_BACKLOG_ARGS)
            .args(["--rename-command", "APPEND", "RENAMED-APPEND"])
            .start();
        let replica = start_replica(&master);
        let mut client = master.connect();
        for command in
            ["SET a 1", "GEOADD geo 1 1 place"].into_iter().chain(supported_commands.split([';', '\n']))
        {
            assert!(!matches!(client.call(command.trim()), Value::Error(_) | Value::Null), "{command}");
        }
        wait_until_equal(&master, &replica);
        client.call(unsupported_command);
        replica.wait_for_log("replication has stopped");
        assert_eq!((replica.connect().get_info_int("slave_priority"), get_sync_counts(&master)), (0, [1, 0]));
    }
}

#[test]
#[ignore = "needs Redis"]
fn unsupported_type_in_a_full_sync_halts_replication() {
    let master = Peer::Redis.prepare_server().args(LARGE_BACKLOG_ARGS).start();
    master.connect().assert_reply("ARSET array 0 v", "1");
    let replica = ServerBuilder::server(KVD).replica_of(&master).start();
    replica.wait_for_log("replication has stopped");
    assert!(replica.connect().get_info_field("replication_halted").contains("key \"array\""));
}

fn check_failover_to_kvd(peer: Peer) {
    let old_master = peer.prepare_server().args(LARGE_BACKLOG_ARGS).start();
    let new_master = ServerBuilder::server(KVD).replica_of(&old_master).start();
    old_master.connect().assert_transcript("SET k v => OK\nWAIT 1 0 => 1");
    old_master.connect().assert_reply(&format!("FAILOVER TO 127.0.0.1 {}", new_master.port()), "OK");
    new_master.connect().wait_for_reply("APPEND k w", "2");
    old_master.connect().wait_for_reply("GET k", "'vw'");
    assert_eq!(old_master.connect().get_info_field("master_failover_state"), "no-failover");
    assert_eq!(get_sync_counts(&new_master), [0, 1]);
}

#[test]
#[ignore = "needs Redis"]
fn failover_on_redis_promotes_a_kvd_replica() {
    check_failover_to_kvd(Peer::Redis);
}

#[test]
#[ignore = "needs Valkey"]
fn failover_on_valkey_promotes_a_kvd_replica() {
    check_failover_to_kvd(Peer::Valkey);
}

#[test]
#[ignore = "needs Valkey"]
fn field_expiries_that_only_valkey_accepts_are_applied() {
    let master = Peer::Valkey.prepare_server().start();
    let replica = start_replica(&master);
    master.connect().assert_transcript(
        "
        HSET h a 1 b 2 c 3 => 3
        HEXPIREAT h 4000000000 FIELDS 1 a => [1]
        HEXPIREAT h 3000000000 XX LT FIELDS 2 a b => [1, 0]
        HEXPIREAT h 253402300799 FIELDS 1 c => [1]
        ",
    );
    replica.connect().wait_for_reply("HEXPIRETIME h FIELDS 3 a b c", "[3000000000, -1, 253402300799]");
}
