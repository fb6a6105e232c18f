//! Switchovers, the failover history, `SENTINEL PAUSE` and `SENTINEL FORGET`.

use std::time::SystemTime;

use kvd_testkit::{Value, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;

#[test]
fn switchovers_lose_no_write() {
    let group = Group::start();
    let load = WriteLoad::start(&group);
    let mut client = group.sentinels[0].connect();
    client.assert_transcript(&format!(
        "SENTINEL FAILOVER g {} => -ERR That node is the master
         SENTINEL FAILOVER g 127.0.0.1:1 => -ERR No such replica...
         SENTINEL FAILOVER g TO 127.0.0.1 => -ERR TO takes a host and a port",
        group.servers[0].address()
    ));
    assert_eq!(load.switch_over(&group, 0, 0, &group.servers[2].address().to_string()), 2);
    assert_eq!(load.switch_over(&group, 1, 2, &format!("TO 127.0.0.1 {}", group.servers[1].port())), 1);
    let master = load.switch_over(&group, 2, 1, "COORDINATED");
    load.assert_no_lost_writes(&group.servers[master]);
}

#[test]
fn switchover_to_a_lagging_replica_is_aborted_unless_forced() {
    let group = Group::start_unprotected();
    group.send_to_all_sentinels("SENTINEL SET g failover-timeout 2000");
    let load = WriteLoad::start(&group);
    group.servers[2].connect().assert_reply("CONFIG SET masterauth mistyped", "OK");
    group.servers[2].connect().assert_reply("CLIENT KILL TYPE master", "1");
    load.wait_for_progress();
    let mut client = group.sentinels[0].connect();
    let target = group.servers[2].address();
    client.assert_reply(&format!("SENTINEL FAILOVER g {target}"), "OK");
    let outcome = format!("'outcome', 'aborted: {target} did not sync with the master in time'");
    client.wait_for_reply(
        "SENTINEL HISTORY g",
        &format!("[[...'cause', 'planned', ...{outcome}...'-writes-paused'...]]"),
    );
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[0]);

    client.assert_reply(&format!("SENTINEL FAILOVER g FORCE {target}"), "OK");
    assert_eq!(group.wait_for_new_master(0), 2);
}

#[test]
fn switchover_reports_a_rejected_client_pause() {
    let group = Group::start_unprotected();
    group.servers[0].connect().assert_reply("ACL SETUSER default -client|pause", "OK");
    let mut client = group.sentinels[0].connect();
    client.assert_reply("SENTINEL FAILOVER g", "OK");
    client.wait_for_reply("SENTINEL HISTORY g", "[[...'aborted: the master refused to pause (NOPERM...]]");
    group.servers[0].connect().assert_reply("SET still 1", "OK");
}

#[test]
fn paused_writes_do_not_cause_sdown() {
    let master = start_data_node(prepare_kvd(), None);
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master).replace("g 1000", "g 2000")).start();
    sentinel.connect().assert_reply("SENTINEL DEBUG publish-period 50 min-link-reconnect-period 60000", "OK");
    master.connect().assert_transcript("CLIENT PAUSE 3000 WRITE => OK\nSET after 1 => OK");
    assert!(!sentinel.read_log().contains("+sdown"));
}

#[test]
fn history_lists_each_step_and_survives_a_restart() {
    let mut group = Group::start();
    let get_unix_millis = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let started_at = get_unix_millis();
    let new_master = group.crash_and_restart_master();
    let old_master = group.servers[0].address();
    let new_master = group.servers[new_master].address();
    let leader =
        group.sentinels.iter().position(|sentinel| sentinel.read_log().contains("+promoted-slave")).unwrap();
    let id = group.sentinels[leader].connect().call_text("SENTINEL MYID");
    let summary =
        format!("'old-master', '{old_master}', 'new-master', '{new_master}', ...'outcome', 'switched'");
    for sentinel in &group.sentinels {
        sentinel.connect().assert_reply("SENTINEL HISTORY g", &format!("[...{summary}...]"));
    }
    let sentinel = &mut group.sentinels[leader];
    let steps =
        "'+sdown'...'+odown'...'+elected-leader'...'+promoted-slave'...'+switch-master'...'+failover-end'";
    sentinel.connect().wait_for_reply(
        "SENTINEL HISTORY g",
        &format!("[[...'cause', 'master-down'...'leader', '{id}'...{steps}...]]"),
    );
    let history = sentinel.connect().call("SENTINEL HISTORY g");
    let steps = history.as_list().unwrap()[0].get_field("steps").and_then(Value::as_list).unwrap();
    let mut timestamps = steps.iter().map(|step| step.as_list().unwrap()[0].as_i64().unwrap());
    assert!(timestamps.all(|timestamp| (started_at..=get_unix_millis()).contains(&timestamp)));
    assert!(sentinel.stop().success());
    sentinel.restart();
    assert_eq!(sentinel.connect().call("SENTINEL HISTORY g"), history);
}

#[test]
fn paused_group_fails_over_only_on_request() {
    let mut group = Group::start();
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    group.sentinels[1].restart();
    assert_eq!(get_group_field(&group.sentinels[1], "paused"), "1");
    group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g", "OK");
    let master = group.wait_for_new_master(0);
    group.wait_until_protected();

    group.servers[master].kill();
    for sentinel in &group.sentinels {
        sentinel.connect().wait_for_reply("SENTINEL MASTER g", "[...o_down...]");
    }
    // The resumed sentinel starts an election, and receives no vote.
    group.sentinels[2].connect().assert_reply("SENTINEL RESUME g", "OK");
    group.sentinels[2].wait_for_log("-failover-abort-not-elected");
    assert!(!group.sentinels[1].read_log().contains("+try-failover"));
    group.send_to_all_sentinels("SENTINEL RESUME g");
    group.wait_for_new_master(master);
}

#[test]
fn forget_accepts_only_unreachable_nodes() {
    let mut group = Group::start();
    let forget_commands = [&group.servers[0], &group.servers[2], &group.sentinels[2]]
        .map(|node| format!("SENTINEL FORGET g {}", node.address()));
    let mut client = group.sentinels[0].connect();
    client.assert_reply(&forget_commands[0], "-ERR That node is the master");
    forget_commands[1..]
        .iter()
        .for_each(|command| client.assert_reply(command, "-ERR That node still answers..."));
    group.servers[2].kill();
    group.sentinels[2].kill();
    wait_until("the master has lost the replica", || {
        group.servers[0].connect().get_info_field("connected_slaves") == "1"
    });
    wait_until("the configuration no longer has the replica", || {
        get_group_field(&group.sentinels[0], "sync-members") == "2"
    });
    client.wait_for_reply("SENTINEL REPLICAS g", "[...s_down...]");
    forget_commands[1..].iter().for_each(|command| client.wait_for_reply(command, "OK"));
    client.assert_reply(&forget_commands[1], "-ERR No such replica or sentinel...");
    wait_until("the configuration no longer has the voter", || {
        get_group_field(&group.sentinels[0], "voters") == "2"
    });
    client.assert_reply("SENTINEL FLUSHCONFIG", "OK");
    group.sentinels[0].restart();
    assert_eq!(
        ["num-slaves", "num-other-sentinels"].map(|name| get_group_field(&group.sentinels[0], name)),
        ["1", "1"]
    );
}
