//! Hosts whose wall clocks differ.

use kvd_testkit::{Client, Server, wait_until};

use crate::start_stable_group;

const HOUR_MS: i64 = 3_600_000;
/// Far less than the clocks differ by, and far more than a test takes.
const TOLERANCE_MS: i64 = HOUR_MS / 6;

#[track_caller]
fn assert_near(actual_ms: i64, expected_ms: i64) {
    assert!(
        (actual_ms - expected_ms).abs() < TOLERANCE_MS,
        "expected about {expected_ms} ms, got {actual_ms}"
    );
}

fn get_first_integer(client: &mut Client, command: &str) -> i64 {
    let reply = client.call(command);
    reply.as_list().map_or(&reply, |items| &items[0]).as_i64().expect(command)
}

/// Sets an absolute deadline one hour ahead on the key `name` and on the hash field `name`.
fn set_absolute_deadlines(master: &Server, name: &str) {
    let mut client = master.connect();
    let deadline = get_first_integer(&mut client, "TIME") * 1000 + HOUR_MS;
    client.assert_transcript(&format!(
        "SET {name} v PXAT {deadline} => OK
         PEXPIRETIME {name} => {deadline}
         HSETEX hash PXAT {deadline} FIELDS 1 {name} v => 1
         HPEXPIRETIME hash FIELDS 1 {name} => [{deadline}]"
    ));
}

#[track_caller]
fn assert_deadlines(server: &Server, name: &str) {
    let mut client = server.connect();
    client.wait_for_reply(&format!("HEXISTS hash {name}"), "1");
    let deadline = get_first_integer(&mut client, "TIME") * 1000 + HOUR_MS;
    assert_near(client.call_int(&format!("PTTL {name}")), HOUR_MS);
    assert_near(client.call_int(&format!("PEXPIRETIME {name}")), deadline);
    assert_near(get_first_integer(&mut client, &format!("HPTTL hash FIELDS 1 {name}")), HOUR_MS);
    assert_near(get_first_integer(&mut client, &format!("HPEXPIRETIME hash FIELDS 1 {name}")), deadline);
}

fn assert_ttls_survive_clock_skew(offset_seconds: i64) {
    let mut group = start_stable_group(|index, builder| match index {
        1 => builder.offset_clock(offset_seconds),
        2 => builder.args(["--replica-priority", "0"]),
        _ => builder,
    });
    let lock_command = format!("SET lock token NX PX {HOUR_MS}");
    group.servers[0].connect().assert_transcript(&format!(
        "{lock_command} => OK
         XGROUP CREATE jobs workers 0 MKSTREAM => OK
         XADD jobs 1-1 f v => '1-1'
         XREADGROUP GROUP workers first STREAMS jobs > => [...]"
    ));
    set_absolute_deadlines(&group.servers[0], "before");
    group.servers[0].kill();
    assert_eq!(group.wait_for_new_master(0), 1);

    let mut client = group.servers[1].connect();
    client.assert_reply(&lock_command, "nil");
    client.assert_reply(&format!("XCLAIM jobs workers second {TOLERANCE_MS} 1-1 JUSTID"), "[]");
    client.assert_transcript("SET brief v PX 1 => OK\nBLPOP missing 0.01 => *nil");
    wait_until("a key with a new TTL expires", || client.call_int("EXISTS brief") == 0);
    set_absolute_deadlines(&group.servers[1], "after");
    for (server, name) in [(1, "before"), (1, "after"), (2, "before"), (2, "after")] {
        assert_deadlines(&group.servers[server], name);
    }

    group.servers.iter_mut().for_each(Server::kill);
    group.servers.iter_mut().for_each(Server::restart);
    group.wait_for_protected_master();
    group.servers.iter().for_each(|server| assert_deadlines(server, "after"));
}

#[test]
fn a_ttl_keeps_its_remaining_time_on_a_master_whose_clock_is_ahead() {
    assert_ttls_survive_clock_skew(2 * 3600);
}

#[test]
fn a_ttl_keeps_its_remaining_time_on_a_master_whose_clock_is_behind() {
    assert_ttls_survive_clock_skew(-2 * 3600);
}
