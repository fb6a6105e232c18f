//! Timers, threads, blocked clients and event subscriptions on one server.

use kvd_testkit::{Client, Server, wait_until};

use crate::{build_module, prepare_kvd_with_module};

fn start_server(args: &[&str]) -> Server {
    prepare_kvd_with_module("events").args(args).start()
}

fn wait_for_blocked_clients(client: &mut Client, expected_count: i64) {
    wait_until("the clients are blocked", || client.get_info_int("blocked_clients") == expected_count);
}

/// Returns a connection that has sent `command`, which blocks it.
fn start_blocked_client(server: &Server, command: &str) -> Client {
    let mut client = server.connect();
    client.send(command);
    wait_for_blocked_clients(&mut server.connect(), 1);
    client
}

#[test]
fn timer_fires_once_in_its_database_and_prevents_unloading() {
    let server = start_server(&[]);
    let mut client = server.connect();
    client.assert_transcript(
        "SELECT 3 => OK
         EVENTS.TIMER late 9223372036854775807 => 1
         EVENTS.TIMER early 1 => 2",
    );
    client.wait_for_reply("GET early", "'1'");
    client.assert_transcript(
        "MODULE UNLOAD events => -ERR ...timer that is not fired...
         EVENTS.STOP 2 => 0
         EVENTS.STOP 1 => 1
         MODULE UNLOAD events => OK
         KEYS * => ['early']",
    );
}

#[test]
fn timers_and_threads_wait_while_writes_are_paused() {
    let module_line = format!("loadmodule {} write\n", crate::build_module("events").display());
    let server = crate::prepare_kvd().config("kvd.conf", module_line).start();
    let mut client = server.connect();
    client.wait_for_reply("EXISTS timer-count thread-count", "2");
    client.assert_reply("CLIENT PAUSE 600000 WRITE", "OK");
    let paused_counts = client.call("MGET timer-count thread-count");
    // It lasts for several periods of the timer and of the thread.
    client.assert_reply("WAIT 1 50", "0");
    assert_eq!(client.call("MGET timer-count thread-count"), paused_counts);
    client.assert_reply("CLIENT UNPAUSE", "OK");
    for (key, paused_count) in
        ["timer-count", "thread-count"].into_iter().zip(paused_counts.as_list().unwrap())
    {
        wait_until("the writes resume", || client.call(&format!("GET {key}")) != *paused_count);
    }
}

#[test]
fn blocked_client_gets_the_reply_of_a_thread_before_its_next_request() {
    let mut server = start_server(&["--appendonly", "yes"]);
    let mut client = server.connect();
    ["EVENTS.INCR", "EVENTS.INCR", "GET client-count"].into_iter().for_each(|command| client.send(command));
    ["1", "2", "'2'"].into_iter().for_each(|expected| client.assert_next_reply(expected));
    server.kill();
    server.restart();
    server.connect().assert_reply("GET client-count", "'2'");
}

#[test]
fn blocked_client_is_unblocked_times_out_or_disconnects() {
    let server = start_server(&[]);
    let mut client = server.connect();
    let mut blocked = start_blocked_client(&server, "EVENTS.WAIT 0");
    client.assert_transcript(
        "MODULE UNLOAD events => -ERR ...has blocked clients...
         EVENTS.RELEASE first => OK",
    );
    blocked.assert_next_reply("first");
    blocked.assert_transcript(
        "EVENTS.LOG => free first 0;\nEVENTS.WAIT 1 => TIMEOUT\nEVENTS.RELEASE late => OK",
    );
    client.wait_for_reply("EVENTS.LOG", "free late 1;");

    drop(start_blocked_client(&server, "EVENTS.WAIT 0"));
    client.wait_for_reply("EVENTS.LOG", "disconnect;");
    client.assert_reply("EVENTS.RELEASE gone", "OK");
    client.wait_for_reply("EVENTS.LOG", "free gone 1;");
    client.assert_transcript(
        "MULTI => OK
         EVENTS.WAIT 0 => QUEUED
         EXEC => [-ERR Blocking module command called from transaction]
         EVENTS.RELEASE unused => OK",
    );
    client.wait_for_reply("MODULE UNLOAD events", "OK");
}

#[test]
fn demotion_fails_a_blocked_client_only_if_nothing_was_written_meanwhile() {
    let master = start_server(&[]);
    let server = start_server(&[]);
    let mut client = server.connect();
    let mut early_client = start_blocked_client(&server, "EVENTS.WAIT 0");
    client.assert_reply("SET key 1", "OK");
    let mut late_client = server.connect();
    late_client.send("EVENTS.CALL BLPOP list 0");
    wait_for_blocked_clients(&mut client, 2);
    client.assert_reply(&format!("REPLICAOF 127.0.0.1 {}", master.port()), "OK");
    assert_eq!(early_client.wait_until_closed(), b"");
    late_client.assert_next_reply("-UNBLOCKED ...");
}

#[test]
fn client_that_waits_for_a_key_is_served_when_it_is_created() {
    let server = start_server(&[]);
    let mut client = server.connect();
    let mut blocked = start_blocked_client(&server, "EVENTS.POP list 0");
    client.assert_transcript("RPUSH list a b => 2\nLRANGE list 0 -1 => ['b']");
    blocked.assert_next_reply("'a'");
    blocked.assert_reply("EVENTS.POP missing 1", "TIMEOUT");

    let blocked_id = blocked.call_int("CLIENT ID");
    for (reason, expected) in [("TIMEOUT", "TIMEOUT"), ("ERROR", "-UNBLOCKED ...")] {
        blocked.send("EVENTS.POP missing 0");
        wait_for_blocked_clients(&mut client, 1);
        client.assert_reply(&format!("CLIENT UNBLOCK {blocked_id} {reason}"), "1");
        blocked.assert_next_reply(expected);
    }
    client.assert_reply("MODULE UNLOAD events", "OK");
}

#[test]
fn call_of_a_blocking_command_replies_later() {
    let server = start_server(&[]);
    let mut client = server.connect();
    for (command, expected) in [("BLPOP list 0", "['list', 'a']"), ("EVENTS.POP list 0", "'a'")] {
        let mut blocked = start_blocked_client(&server, &format!("EVENTS.CALL {command}"));
        client.assert_transcript("RPUSH list a => 1\nEXISTS list => 0");
        blocked.assert_next_reply(expected);
    }
    client.assert_transcript(
        "EVENTS.CALL BLPOP list 0.001 => *nil
         EVENTS.CALL WAIT 1 1 => 0
         EVENTS.CALL EVENTS.INCR => 1",
    );
}

#[test]
fn writes_of_keyspace_callbacks_and_jobs_replay_to_the_same_data() {
    let mut server = start_server(&["--appendonly", "yes"]);
    let mut client = server.connect();
    client.assert_transcript(
        "EVENTS.SUBSCRIBE keyspace => OK
         SET appended value => OK
         MULTI => OK
         SET job 1 => QUEUED
         GET job-count => QUEUED
         EXEC => [OK, nil]
         EVENTS.LOG => set appended;set job;incrby job-count;
         SET job 1 PX 1 => OK",
    );
    // The events set, expire and expired each add a job.
    client.wait_for_reply("GET job-count", "'4'");
    let expected = "['value+suffix', '4']";
    client.assert_reply("MGET appended job-count", expected);
    server.kill();
    server.restart();
    server.connect().assert_reply("MGET appended job-count", expected);
}

#[test]
fn expiry_and_the_writes_of_its_callbacks_are_one_unit() {
    let server = start_server(&["--appendonly", "yes"]);
    let mut client = server.connect();
    client.assert_transcript("EVENTS.SUBSCRIBE keyspace => OK\nSET job 1 PX 1 => OK");
    client.wait_for_reply("GET job-count", "'3'");
    let aof = server.read_file("appendonlydir/appendonly.aof.1.incr.aof");
    assert!(aof.contains("MULTI\r\n*2\r\n$6\r\nUNLINK\r\n$3\r\njob\r\n*2\r\n$4\r\nINCR\r\n"), "{aof}");
}

#[test]
fn effect_follows_the_writes_of_its_callbacks_unless_they_use_its_key() {
    let mut server = start_server(&["--appendonly", "yes"]);
    let mut client = server.connect();
    client.assert_transcript(
        "EVENTS.SUBSCRIBE keyspace => OK
         MULTI => OK
         SET other 1 => QUEUED
         SELECT 1 => QUEUED
         SET counted 1 PX 1 => QUEUED
         SET appended value EX 100000 => QUEUED
         EXEC => [OK, OK, OK, OK]",
    );
    client.wait_for_reply("GET event-count", "'3'");
    let aof = server.read_file("appendonlydir/appendonly.aof.1.incr.aof");
    let names =
        aof.lines().filter(|line| !line.is_empty() && line.bytes().all(|byte| byte.is_ascii_uppercase()));
    let names = Vec::from_iter(names.skip_while(|name| *name != "MULTI"));
    assert_eq!(
        names.join(" "),
        "MULTI SELECT SET SELECT INCR INCR SET PXAT SET PXAT APPEND EXEC MULTI INCR UNLINK EXEC"
    );
    assert!(client.get_info_fields("stats").contains_key("expired_stale_perc"));
    server.kill();
    server.restart();
    server.connect().assert_transcript(
        "GET other => '1'\nSELECT 1 => OK\nMGET counted event-count appended => [nil, '3', 'value+suffix']",
    );
}

#[test]
fn reloading_the_aof_counts_no_calls() {
    start_server(&["--appendonly", "yes"]).connect().assert_transcript(
        "SET key 1 => OK
         DEBUG LOADAOF => OK
         INFO commandstats => '...cmdstat_set:calls=1,...'",
    );
}

#[test]
fn removal_events_cause_no_additional_evictions() {
    let server = start_server(&["--appendonly", "no", "--maxmemory-policy", "allkeys-random"]);
    let mut client = server.connect();
    client.call_pipeline((0..8).map(|index| format!("SETRANGE key{index} 8000000 x")));
    client.assert_reply("EVENTS.SUBSCRIBE removals", "OK");
    let max_bytes = client.get_info_int("used_memory") - 4_000_000;
    client.assert_reply(&format!("CONFIG SET maxmemory {max_bytes}"), "OK");
    client.wait_for_reply("DBSIZE", "7");
    client.assert_reply("EVENTS.LOG", "removal 2 key... 8000001;");
}

#[test]
fn removal_event_sees_the_old_value() {
    start_server(&[]).connect().assert_transcript(
        "EVENTS.SUBSCRIBE removals => OK
         SET key abc => OK
         SET key abcde => OK
         GET key => 'abcde'
         RPUSH list a b => 2
         DEL key list => 2
         DBSIZE => 0
         EVENTS.LOG => removal 3 key 3;removal 0 key 5;removal 0 list 2;",
    );
}

#[test]
fn server_events_describe_saving_loading_and_roles() {
    let master = start_server(&[]);
    master.connect().assert_reply("SET replicated 1", "OK");
    let server = start_server(&[]);
    let mut client = server.connect();
    client.assert_transcript(
        "SET key 1 => OK
         EVENTS.SUBSCRIBE server => OK
         EVENTS.SUBSCRIBE keyspace => OK
         DEBUG RELOAD => OK
         EVENTS.LOG => persistence 2;persistence 3;flush 0;flush 1;loading 0;loaded key;loading 3;
         FLUSHDB => OK
         EVENTS.LOG => flush 0;flush 1;",
    );
    client.assert_reply(&format!("REPLICAOF 127.0.0.1 {}", master.port()), "OK");
    server.wait_for_master_link();
    server.connect().assert_reply("EVENTS.LOG", "role 1;...loading 2;loaded replicated;loading 3;...");
}

#[test]
fn loading_by_a_module_has_the_same_events() {
    let server = prepare_kvd_with_module("counters")
        .args(["1", "0", "--loadmodule"])
        .args([build_module("events")])
        .start();
    server.connect().assert_transcript(
        "SET key 1 => OK
         COUNTER.FILE save other.rdb => OK
         EVENTS.SUBSCRIBE server => OK
         EVENTS.SUBSCRIBE keyspace => OK
         COUNTER.FILE load other.rdb => OK
         EVENTS.LOG => flush 0;flush 1;loading 0;loaded key;loading 3;",
    );
}

#[test]
fn yielding_command_lets_other_clients_get_busy() {
    let server = start_server(&["--busy-reply-threshold", "5"]);
    let (mut busy_client, mut client) = (server.connect(), server.connect());
    busy_client.send("EVENTS.BUSY");
    client.wait_for_reply("PING", "-BUSY the module is busy");
    client.assert_reply("EVENTS.RESUME", "OK");
    busy_client.assert_next_reply("OK");
    client.assert_reply("PING", "PONG");
}

#[test]
fn descriptor_callback_runs_until_its_pipe_is_empty() {
    start_server(&[]).connect().assert_reply("EVENTS.PIPE abc", "a;b;c;");
}
