//! Servers of a protected group that must drop their data for a full sync.

use kvd_testkit::{Signal, render_reply, wait_for, wait_until};

use crate::failover_group::*;
use crate::{start_from_preserved_data, start_stable_group};

const DROP_MESSAGE: &str = "so the old data is dropped";

/// Each server has 10 MB of data, and `limited_index` has no room for that twice.
fn start_group_with_limited_server(limited_index: usize) -> Group {
    let group = start_stable_group(|_, builder| builder);
    group.servers[0].connect().assert_reply("DEBUG POPULATE 1000 key 10000", "OK");
    group.wait_until_protected();
    group.servers[limited_index].connect().assert_reply("CONFIG SET maxmemory 17mb", "OK");
    group
}

#[test]
fn member_is_removed_before_it_drops_its_data() {
    let group = start_group_with_limited_server(1);
    let [master, replica, _] = &group.servers[..] else { unreachable!() };
    let mut events = subscribe_to_events(&group.sentinels[0], "-member");
    master.connect().assert_transcript("DEBUG CHANGE-REPL-ID => OK\nCLIENT KILL TYPE replica => 2");
    replica.wait_for_log(DROP_MESSAGE);
    let subject = format!("slave 127.0.0.1:{}", replica.port());
    while !render_reply(&events.receive()).contains(&subject) {}
    group.wait_until_replicating(1, 0);
    group.wait_until_protected();
    assert_eq!(replica.connect().call_text("DEBUG DIGEST"), master.connect().call_text("DEBUG DIGEST"));
    group.assert_no_data_loss_event();
}

#[test]
fn acknowledged_writes_are_preserved_before_they_are_dropped() {
    let mut group = start_group_with_limited_server(0);
    group.servers[1..].iter_mut().for_each(|server| server.kill());
    group.servers[0].connect().wait_for_reply("SET unreplicated v", "OK");
    group.servers[0].signal(Signal::SIGSTOP);
    group.servers[1].restart();
    let force_command = format!("SENTINEL FAILOVER g FORCE 127.0.0.1:{}", group.servers[1].port());
    wait_until("the replica is promoted", || {
        group.sentinels[0].connect().call(&force_command);
        get_master_port(&group.sentinels[0]) == group.servers[1].port()
    });
    let mut client = wait_for("the new master accepts writes", || {
        let mut client = load::log_in(group.servers[1].address())?;
        (render_reply(&client.try_call("SET new v").ok()?) == "OK").then_some(client)
    });
    // Without a common history, the old master cannot rewind.
    client.assert_reply("DEBUG CHANGE-REPL-ID", "OK");
    group.servers[0].signal(Signal::SIGCONT);
    group.servers[0].wait_for_log(DROP_MESSAGE);
    group.wait_until_replicating(0, 1);
    start_from_preserved_data(&group.servers[0])
        .connect()
        .assert_transcript("GET unreplicated => 'v'\nDBSIZE => 1001");
}
