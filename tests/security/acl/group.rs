//! Permissions in a group: who may reconfigure it, and the minimum that its nodes need.

use super::{create_user_and_log_in, log_in};
use crate::common::*;

/// Returns the code block that follows `marker` in docs/security.md.
fn read_documented_config(marker: &str) -> &'static str {
    let manual = include_str!("../../../docs/security.md");
    let remainder = manual.split_once(&format!("<!-- tested: {marker} -->\n```\n")).expect(marker).1;
    remainder.split_once("```").expect(marker).0
}

#[test]
fn hello_channel_requires_reconfiguration_permission() {
    let expected_error = "No permissions to access a channel";
    let server = start_kvd(&[]);
    let script = "EVAL \"return redis.call('publish', '__sentinel__:hello', 'x')\" 0";
    create_user_and_log_in(&server, "app", "allchannels +@all -@dangerous").assert_transcript(&format!(
        "PUBLISH news x => 0
         PUBLISH __sentinel__:hello x => -NOPERM {expected_error}
         {script} => -ERR ACL failure in script: {expected_error}...
         MULTI => OK
         PUBLISH __sentinel__:hello x => -NOPERM {expected_error}"
    ));
    for permission in ["+slaveof", "+replicaof", "(+replicaof)"] {
        create_user_and_log_in(&server, "app", &format!("allchannels +publish {permission}"))
            .assert_reply("PUBLISH __sentinel__:hello x", "0");
    }
    create_user_and_log_in(&server, "app", "+publish +slaveof")
        .assert_reply("PUBLISH __sentinel__:hello x", "-NOPERM ...");

    let sentinel = start_kvsentinel("");
    for (permission, is_refused) in [
        ("+sentinel|masters", true),
        ("+sentinel|failover", false),
        ("+sentinel|is-master-down-by-addr", false),
    ] {
        let reply = create_user_and_log_in(&sentinel, "app", &format!("allchannels +publish {permission}"))
            .call("PUBLISH __sentinel__:hello x");
        assert_eq!(render_reply(&reply).contains(expected_error), is_refused, "{permission}: {reply:?}");
    }
}

/// Starts a protected group whose users have only the documented permissions. Returns its master, replicas
/// and sentinels.
fn start_least_privilege_group() -> (Server, [Server; 2], [Server; 3]) {
    let admin_config = "user admin on >admin-pass ~* &* +@all\n";
    let start_server = |master: Option<&Server>| {
        let replicaof_line =
            master.map_or(String::new(), |master| format!("replicaof 127.0.0.1 {}\n", master.port()));
        ServerBuilder::server(KVD)
            .config("k.conf", format!("{}{admin_config}{replicaof_line}", read_documented_config("server")))
            .start()
    };
    let master = start_server(None);
    let replicas = [start_server(Some(&master)), start_server(Some(&master))];
    log_in(&master, "admin").wait_for_reply("INFO replication", "'...state=online...state=online...'");
    let monitor_config = format!(
        "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1000\n",
        master.port()
    );
    let config = format!(
        "{monitor_config}sentinel failover-timeout main 5000\n{}{admin_config}",
        read_documented_config("sentinel")
    );
    let sentinels = [(); 3].map(|()| start_kvsentinel(&config));
    for sentinel in &sentinels {
        let mut app = log_in(sentinel, "app");
        let synced_pattern = "...'master-link-status', 'ok'...";
        app.wait_for_reply("SENTINEL MASTER main", "[...'num-other-sentinels', '2'...]");
        app.wait_for_reply("SENTINEL REPLICAS main", &format!("[[{synced_pattern}], [{synced_pattern}]]"));
        app.wait_for_reply(
            "SENTINEL MASTER main",
            "[...'protection', 'protected'...'sync-members', '3', 'voters', '3'...]",
        );
        app.assert_reply("SENTINEL FAILOVER main", "-NOPERM ...");
    }
    (master, replicas, sentinels)
}

#[test]
fn group_fails_over_with_least_privilege() {
    let (mut master, replicas, sentinels) = start_least_privilege_group();
    let mut writer = log_in(&master, "admin");
    log_in(&master, "app")
        .assert_transcript("SET app:kept 1 => OK\nWAIT 2 0 => 2\nREPLICAOF NO ONE => -NOPERM ...");
    // The only denied command is the application's REPLICAOF.
    assert_eq!(writer.call("ACL LOG").as_list().map(<[Value]>::len), Some(1), "{:?}", writer.call("ACL LOG"));

    master.kill();
    let new_master = wait_for("all sentinels name one new master", || {
        let reported_addresses = sentinels
            .each_ref()
            .map(|sentinel| log_in(sentinel, "app").call("SENTINEL GET-MASTER-ADDR-BY-NAME main"));
        let is_reported_master = |replica: &&Server| {
            reported_addresses
                .iter()
                .all(|address| address.as_list().unwrap()[1].as_i64() == Some(replica.port().into()))
        };
        replicas.iter().find(is_reported_master)
    });
    master.restart();
    // The promotion may come after the sentinels' reports, and closes the server's connections.
    wait_until("the new master reports role:master", || {
        Client::connect(new_master.address())
            .try_call_pipeline(["AUTH admin admin-pass", "INFO replication"])
            .is_ok_and(|replies| render_reply(&replies[1]).contains("role:master"))
    });
    let mut writer = log_in(new_master, "admin");
    writer.wait_for_reply("INFO replication", "'...state=online...state=online...'");
    log_in(new_master, "app").assert_transcript("GET app:kept => '1'\nSET app:later 2 => OK\nWAIT 2 0 => 2");
    wait_until("the old master's file has its new role", || master.read_file("k.conf").contains("replicaof"));
    writer.assert_reply("ACL LOG", "[]");
    for sentinel in &sentinels {
        let log = log_in(sentinel, "admin").call("ACL LOG");
        assert!(
            log.as_list()
                .unwrap()
                .iter()
                .all(|entry| entry.get_field("username") == Some(&Value::bulk("app"))),
            "{}",
            render_reply(&log)
        );
    }
}

#[test]
fn isolated_sentinel_discovers_a_switchover_only_with_the_documented_permissions() {
    let (_master, [target, _other_replica], [mut isolated_sentinel, peers @ ..]) =
        start_least_privilege_group();
    log_in(&isolated_sentinel, "admin").assert_reply("SENTINEL SET main auth-pass mistyped", "OK");
    // An open link stays authenticated, so restart the sentinel.
    isolated_sentinel.restart();
    let mut isolated_client = log_in(&isolated_sentinel, "admin");
    let mut peer_clients = peers.each_ref().map(|peer| log_in(peer, "admin"));
    peer_clients.iter_mut().for_each(|peer| peer.assert_reply("ACL SETUSER peer -sentinel|record", "OK"));
    peer_clients[0].wait_for_reply(&format!("SENTINEL FAILOVER main {}", target.address()), "OK");
    isolated_client.wait_for_reply("SENTINEL SENTINELS main", "[...'SENTINEL RECORD is refused: NOPERM...]");

    let rules =
        read_documented_config("sentinel").lines().find_map(|line| line.strip_prefix("user peer ")).unwrap();
    peer_clients
        .iter_mut()
        .for_each(|peer| peer.assert_reply(&format!("ACL SETUSER peer -@all {rules}"), "OK"));
    let address = format!("['127.0.0.1', '{}']", target.port());
    isolated_client.wait_for_reply("SENTINEL GET-MASTER-ADDR-BY-NAME main", &address);
    wait_until("no peer is reported as refusing SENTINEL RECORD", || {
        !render_reply(&isolated_client.call("SENTINEL SENTINELS main")).contains("refused")
    });
}
