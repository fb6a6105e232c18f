//! `rename-command`.

use crate::common::*;

const RENAMES: &str = "rename-command SET put\nrename-command flushall \"\"\nrename-command CONFIG c0nfig-with-a-long-name\n\
                       rename-command BLPOP take\nrename-command DEL \"\"\nrename-command FUNCTION fn\n\
                       rename-command MULTI begin\nrename-command SELECT first\nrename-command first use\n";

#[test]
fn clients_and_scripts_accept_only_the_new_names() {
    let yaml = "rename-command:\n  SET: put\n  FLUSHALL: ''\n  CONFIG: c0nfig-with-a-long-name\n";
    for (name, contents) in [("k.conf", RENAMES), ("k.yaml", yaml)] {
        let server = ServerBuilder::server(KVD).config(name, contents).start();
        server.connect().assert_transcript(
            "PUT k v => OK
             SET k w => -ERR unknown command 'SET'
             SET k => -ERR unknown command 'SET'
             FLUSHALL => -ERR unknown command 'FLUSHALL'
             '' => -ERR unknown command ''
             CONFIG GET port => -ERR unknown command 'CONFIG'
             CONFIG NOPE => -ERR unknown command 'CONFIG'
             C0NFIG-WITH-A-LONG-NAME GET rename-command => []
             c0nfig-with-a-long-name REWRITE => OK
             EVAL \"return redis.call('flushall')\" 0 => -ERR Unknown Redis command...
             EVAL \"return redis.call('put', 'k', 'x', 'get')\" 0 => 'v'
             COMMAND INFO set flushall => [nil, nil]
             COMMAND LIST FILTERBY PATTERN flush* => ['flushdb']
             ACL SETUSER app +put => -ERR ...Unknown command...",
        );
        super::create_user_and_log_in(&server, "app", "+set ~k")
            .assert_transcript("PUT k v => OK\nPUT other v => -NOPERM ...");
    }
}

#[test]
fn replication_works_with_renames_on_either_side() {
    let prepare_renamed_server = || ServerBuilder::server(KVD).config("k.conf", RENAMES);
    let master = prepare_renamed_server().start();
    let replicas = [ServerBuilder::server(KVD), prepare_renamed_server()]
        .map(|builder| builder.replica_of(&master).start());
    let mut client = master.connect();
    let mut blocked_client = master.connect();
    client.wait_for_reply("INFO replication", "'...state=online...state=online...'");
    blocked_client.send("take list 0");
    wait_until("the client is blocked", || client.get_info_int("blocked_clients") == 1);
    client.assert_transcript(
        "RPUSH list a b => 2
         put deleted v => OK
         GETDEL deleted => 'v'
         fn LOAD \"#!lua name=l\\nredis.register_function{function_name='f', callback=function() return 7 end, flags={'no-writes'}}\" => 'l'
         begin => OK
         put a 1 => QUEUED
         use 1 => QUEUED
         put b 2 => QUEUED
         EXEC => [OK, OK, OK]
         WAIT 2 0 => 2",
    );
    blocked_client.assert_next_reply("['list', 'a']");
    for replica in &replicas {
        replica.connect().wait_for_reply("DEBUG DIGEST", &client.call_text("DEBUG DIGEST"));
        replica.connect().assert_transcript("DBSIZE => 2\nFCALL_RO f 0 => 7");
    }
}

#[test]
#[ignore = "needs Redis"]
fn a_redis_master_may_send_the_new_names() {
    let master = Peer::Redis
        .prepare_server()
        .args(["--rename-command", "SET", "put", "--repl-diskless-sync-delay", "0"])
        .start();
    let replica =
        ServerBuilder::server(KVD).args(["--rename-command", "SET", "put"]).replica_of(&master).start();
    replica.wait_for_master_link();
    master.connect().assert_reply("put k v", "OK");
    replica.connect().wait_for_reply("GET k", "'v'");
}

#[test]
fn invalid_rename_fails_startup() {
    for (contents, expected_error) in [
        ("\nrename-command FLUSHAL hunter2", "k.conf:2: 'rename-command': there is no command 'flushal'"),
        ("rename-command SET get", "the new name belongs to another command"),
        (
            "rename-command SET hunter2\nrename-command GET hunter2",
            "k.conf:2: 'rename-command': the new name",
        ),
    ] {
        let log = ServerBuilder::server(KVD).config("k.conf", contents).expect_startup_failure();
        assert!(log.contains(expected_error) && !log.contains("hunter2"), "{log}");
    }
}

#[test]
fn a_sentinel_renames_its_own_commands() {
    start_kvsentinel("rename-command SHUTDOWN \"\"\nrename-command SENTINEL s\nrename-command FLUSHALL \"\"")
        .connect()
        .assert_transcript(
            "SHUTDOWN => -ERR unknown command 'SHUTDOWN'
         SENTINEL MASTERS => -ERR unknown command 'SENTINEL'
         s MASTERS => []",
        );
}
