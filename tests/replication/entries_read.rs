//! A consumer group's `entries-read`, which only some releases limit to the stream's `entries-added`.

use super::*;

/// Each request asks for a count above `entries-added`.
const XGROUP_TRANSCRIPT: &str = "XGROUP CREATE s created $ ENTRIESREAD 1 MKSTREAM => OK
    XADD s 1 f v => '1-0'
    XADD s 2 f v => '2-0'
    XGROUP CREATE s moved 0 => OK
    XGROUP SETID s moved 1 ENTRIESREAD 7 => OK";

fn list_entries_read(server: &Server) -> Vec<i64> {
    let groups = server.connect().call("XINFO GROUPS s");
    let get_count = |group: &Value| group.get_field("entries-read").and_then(Value::as_i64).unwrap();
    groups.as_list().unwrap().iter().map(get_count).collect()
}

/// Runs `transcript`, and checks a replica of `master`, that replica's replica, and its AOF.
fn assert_counts_replicate(master: &Server, transcript: &str, expected_counts: &[i64]) {
    let mut replica = start_replica(master);
    let chained_replica = start_replica(&replica);
    master.connect().assert_transcript(transcript);
    assert_eq!(list_entries_read(master), expected_counts);
    for server in [&replica, &chained_replica] {
        wait_until_equal(master, server);
        assert_eq!(list_entries_read(server), expected_counts);
    }
    master.connect().assert_transcript("SET last 1 => OK\nWAIT 1 0 => 1");
    replica.restart();
    wait_until_equal(master, &replica);
    assert_eq!(list_entries_read(&replica), expected_counts);
    assert_eq!(get_sync_counts(master)[0], 1);
}

#[test]
fn count_stays_within_entries_added_on_kvd() {
    let transcript = format!("{XGROUP_TRANSCRIPT}\nXREADGROUP GROUP moved c STREAMS s > => [...'2-0'...]");
    assert_counts_replicate(&start_kvd(&[]), &transcript, &[0, 2]);
}

#[test]
#[ignore = "needs Redis"]
fn replica_of_redis_limits_the_count_as_its_master_does() {
    assert_counts_replicate(&Peer::Redis.prepare_server().start(), XGROUP_TRANSCRIPT, &[0, 2]);
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn replica_has_the_counts_of_either_peer() {
    for peer in Peer::ALL {
        let master = peer.prepare_server().start();
        let replica = start_replica(&master);
        for transcript in [XGROUP_TRANSCRIPT, "XDEL s 1 => 1\nXSETID s 2 ENTRIESADDED 1 => OK"] {
            master.connect().assert_transcript(transcript);
            wait_until_equal(&master, &replica);
            assert_eq!(list_entries_read(&replica), list_entries_read(&master), "{peer:?}");
        }
    }
}
