//! A change of state in the middle of a pipeline applies to the next request.

use crate::common::*;

/// Like `Client::assert_transcript`, but sends all requests in one write.
#[track_caller]
fn assert_pipeline(client: &mut Client, transcript: &str) {
    let steps = Vec::from_iter(transcript.lines().map(|line| line.trim().split_once(" => ").unwrap()));
    client.send_raw(String::from_iter(steps.iter().map(|(command, _)| format!("{command}\r\n"))));
    for (_, expected) in steps.into_iter().filter(|(_, expected)| *expected != "(no reply)") {
        client.assert_next_reply(expected);
    }
}

#[test]
fn server_state_applies_to_the_next_request() {
    let server = start_kvd(&[]);
    assert_pipeline(
        &mut server.connect(),
        "SET k 1 => OK
         CONFIG SET min-replicas-to-write 1 => OK
         GET k => '1'
         SET k 2 => -NOREPLICAS ...
         GET k => '1'
         CONFIG SET min-replicas-to-write 0 => OK
         SET k 3 => OK
         CONFIG SET maxmemory 1 => OK
         GET k => '3'
         SET k 4 => -OOM ...
         CONFIG SET maxmemory 0 => OK
         SET k 5 => OK
         ACL SETUSER default -set => OK
         GET k => '5'
         SET k 6 => -NOPERM ...",
    );
}

#[test]
fn connection_state_applies_to_the_next_request() {
    let server = start_kvd(&[]);
    assert_pipeline(
        &mut server.connect(),
        "INCR k => 1
         INCR k extra => -ERR wrong number of arguments ...
         INCR => -ERR wrong number of arguments ...
         INCR k => 2
         CLIENT REPLY SKIP => (no reply)
         INCR k => (no reply)
         INCR k => 4
         WATCH k => OK
         INCR k => 5
         MULTI => OK
         INCR k => QUEUED
         EXEC => *nil
         INCR k => 6
         SUBSCRIBE channel => ['subscribe', 'channel', 1]
         INCR k => -ERR Can't execute 'incr'...",
    );
}

#[test]
fn write_that_reaches_maxmemory_stops_the_next_one() {
    let server = start_kvd(&["--appendonly", "no"]);
    let mut client = server.connect();
    let maxmemory = client.get_info_int("used_memory") + 10_000_000;
    client.assert_reply(&format!("CONFIG SET maxmemory {maxmemory}"), "OK");
    assert_pipeline(
        &mut client,
        "SET k 1 => OK
         SETRANGE large 20000000 x => 20000001
         SET k 2 => -OOM ...
         GET k => '1'",
    );
}

#[test]
fn blocked_client_is_served_between_two_requests() {
    let server = start_kvd(&[]);
    let (mut client, mut blocked_client) = (server.connect(), server.connect());
    blocked_client.send("BLPOP list 0");
    client.wait_for_reply("INFO clients", "...blocked_clients:1...");
    assert_pipeline(
        &mut client,
        "LLEN list => 0
         RPUSH list a => 1
         LLEN list => 0
         RPUSH list b => 1
         LLEN list => 1",
    );
    blocked_client.assert_next_reply("['list', 'a']");
}

#[test]
fn permissions_apply_to_each_request() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    assert_pipeline(
        &mut client,
        "ACL SETUSER app on >secret ~app:* %R~shared:* &news db=0,1 +@all -del => OK
         AUTH app secret => OK
         SET app:a 1 => OK
         SET other 1 => -NOPERM No permissions to access a key
         GET shared:a => nil
         SET shared:a 1 => -NOPERM No permissions to access a key
         MGET app:a other => -NOPERM No permissions to access a key
         DEL app:a => -NOPERM User app has no permissions to run the 'del' command
         PUBLISH news a => 0
         PUBLISH other a => -NOPERM No permissions to access a channel
         SELECT 2 => -NOPERM No permissions to access database
         ACL SETUSER app alldbs => OK
         GET app:a => '1'
         GET other => -NOPERM No permissions to access a key
         SET shared:a 1 => -NOPERM No permissions to access a key
         RENAME app:a other => -NOPERM No permissions to access a key
         PUBLISH other a => -NOPERM No permissions to access a channel
         MULTI => OK
         INCR app:a => QUEUED
         INCR other => -NOPERM No permissions to access a key
         EXEC => -EXECABORT ...
         GET app:a => '1'",
    );
    assert_eq!(client.get_info_int("acl_access_denied_key"), 7);
}

#[test]
fn unauthenticated_client_gains_nothing_from_earlier_requests() {
    let server = start_kvd(&[]);
    assert_pipeline(
        &mut server.connect(),
        "CONFIG SET requirepass secret => OK
         SET k 1 => OK
         RESET => RESET
         GET k => -NOAUTH ...
         PING => -NOAUTH ...
         MULTI => -NOAUTH ...",
    );
}

#[test]
fn state_that_a_transaction_changes_applies_to_the_next_request() {
    let server = start_kvd(&[]);
    assert_pipeline(
        &mut server.connect(),
        "SET k 1 => OK
         MULTI => OK
         INCR k => QUEUED
         CONFIG SET min-replicas-to-write 1 => QUEUED
         EXEC => [2, OK]
         INCR k => -NOREPLICAS ...
         MULTI => OK
         GET k => QUEUED
         EXEC => ['2']
         MULTI => OK
         INCR k => -NOREPLICAS ...
         EXEC => -EXECABORT ...",
    );
}

#[test]
fn own_notification_precedes_the_next_reply() {
    let server = start_kvd(&["--notify-keyspace-events", "E$"]);
    let mut client = server.connect().with_resp3();
    client.send("SUBSCRIBE __keyevent@0__:set");
    client.receive();
    client.send_raw("SET a 1\r\nSET b 1\r\nPING\r\n");
    let message = |key| format!(">3\r\n$7\r\nmessage\r\n$18\r\n__keyevent@0__:set\r\n$1\r\n{key}\r\n");
    let expected = format!("+OK\r\n{}+OK\r\n{}+PONG\r\n", message("a"), message("b"));
    assert_eq!(String::from_utf8(client.receive_raw(expected.len())).unwrap(), expected);
}

#[test]
fn tracked_items_are_counted() {
    let server = start_kvd(&[]);
    let mut writer = server.connect();
    let mut readers = [(); 2].map(|()| server.connect().with_resp3());
    for reader in &mut readers {
        reader.call_pipeline(["CLIENT TRACKING ON", "GET a", "GET a", "GET b"]);
    }
    assert_eq!(writer.get_info_int("tracking_total_items"), 4);
    writer.assert_reply("SET a 1", "OK");
    assert_eq!(writer.get_info_int("tracking_total_items"), 2);
    writer.assert_reply("FLUSHALL", "OK");
    assert_eq!(writer.get_info_int("tracking_total_items"), 0);
}

#[test]
fn config_get_lists_each_matching_name_once() {
    let server = start_kvd(&[]);
    server.connect().assert_transcript(
        r"CONFIG GET MAXMEMORY => ['maxmemory', '0']
          CONFIG GET maxmemor => []
          CONFIG GET maxmemor\y => ['maxmemory', '0']
          CONFIG GET timeout maxmemor? [m]axmemory timeout => ['maxmemory', '0', 'timeout', '0']",
    );
}
