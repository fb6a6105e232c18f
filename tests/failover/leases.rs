//! The read lease, which is independent of `sync-timeout`.

use std::time::Duration;

use kvd_testkit::{Signal, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;

/// Its `sync-timeout` is longer than a test, so no member is removed.
fn start_group(read_lease_ms: &str) -> Group {
    Group::start_with_servers(|_| {
        prepare_kvd().args(["--sync-timeout", "60000", "--sync-read-lease", read_lease_ms])
    })
}

#[test]
fn failover_does_not_wait_for_sync_timeout() {
    let mut group = start_group("0");
    // This read renews each member's lease, which shows it that no lease of a previous process is in use.
    group.servers[0].connect().assert_transcript("GET k => nil\nCONFIG SET sync-read-lease 20 => OK");
    let load = WriteLoad::start(&group);
    group.servers[0].kill();
    let new_master = group.wait_for_new_master(0);
    group.servers[new_master].connect().wait_for_reply("SET k v", "OK");
    load.assert_no_lost_writes(&group.servers[new_master]);
}

#[test]
fn read_waits_while_a_member_does_not_renew_the_lease() {
    let mut group = start_group("20");
    let mut client = group.servers[0].connect();
    client.assert_reply("SET k v", "OK");
    group.servers[2].signal(Signal::SIGSTOP);
    wait_until("a read waits for the lease", || {
        client.send("GET k");
        client.receive_with_timeout(Duration::from_millis(500)).is_none()
    });
    group.servers[0].connect().assert_reply("PING", "PONG");
    group.servers[2].signal(Signal::SIGCONT);
    client.assert_next_reply("'v'");
}

#[test]
fn lease_of_zero_confirms_every_read_with_the_members() {
    let mut group = start_group("60000");
    let mut client = group.servers[0].connect();
    client.assert_transcript("SET k v => OK\nCONFIG SET sync-read-lease 0 => OK");
    wait_until("the master reports read_lease_ms:0", || client.get_info_field("read_lease_ms") == "0");
    for expected_count in 1..=50 {
        client.assert_transcript(&format!("INCR count => {expected_count}\nGET count => '{expected_count}'"));
    }
    group.servers[2].signal(Signal::SIGSTOP);
    // The signal stops the process's threads one by one.
    wait_until("a read waits for the stopped member", || {
        client.send("GET k");
        client.receive_with_timeout(Duration::from_millis(500)).is_none()
    });
    group.servers[2].signal(Signal::SIGCONT);
    client.assert_next_reply("'v'");
}
