//! Closed connections, which make stock clients ask the sentinels again, and the sentinels' replies.

use kvd_testkit::{Client, Server, Signal, render_reply, wait_until};

use crate::failover_group::{Group, get_group_field, subscribe_to_events};
use crate::start_stable_group;

/// A normal connection and a subscriber.
fn open_connections(server: &Server) -> [Client; 2] {
    ["PING", "SUBSCRIBE news"].map(|command| {
        let mut client = server.connect();
        client.call(command);
        client
    })
}

#[track_caller]
fn assert_closed(connections: impl IntoIterator<Item = Client>) {
    for mut connection in connections {
        assert_eq!(connection.wait_until_closed(), b"");
    }
}

#[test]
fn a_promotion_closes_the_clients_of_the_new_master_only() {
    for is_crash in [true, false] {
        let mut group = start_stable_group(|_, builder| builder);
        let mut connections = vec![open_connections(&group.servers[1]), open_connections(&group.servers[2])];
        if is_crash {
            group.servers[0].kill();
        } else {
            group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g", "OK");
        }
        assert_closed(connections.remove(group.wait_for_new_master(0) - 1));
        connections[0][0].assert_reply("PING", "PONG");
    }
}

#[test]
fn a_demotion_keeps_only_the_connection_that_requested_it() {
    let group = start_stable_group(|_, builder| builder);
    let other_connections = open_connections(&group.servers[0]);
    let mut requester = group.servers[0].connect();
    requester.assert_reply("FAILOVER", "OK");
    group.wait_for_new_master(0);
    group.wait_for_protected_master();
    assert_closed(other_connections);
    requester.assert_reply("ROLE", "['slave', ...]");
}

#[test]
fn a_waiting_server_closes_a_connection_after_a_refusal_and_the_others_once_it_is_a_replica() {
    let mut group = start_stable_group(|_, builder| builder);
    group.servers[2].kill();
    group.servers[0].signal(Signal::SIGSTOP);
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.signal(Signal::SIGSTOP));
    group.servers[2].restart();

    let mut operator = group.servers[2].connect();
    for (command, error) in [
        ("GET k", "-MASTERDOWN ..."),
        ("SET k v", "-READONLY ..."),
        ("EVAL 'return 1' 0", "-MASTERDOWN ..."),
        ("SUBSCRIBE news", "-MASTERDOWN ..."),
        ("PUBLISH news text", "-MASTERDOWN ..."),
    ] {
        let mut client = group.servers[2].connect();
        client.assert_reply(command, error);
        assert_closed([client]);
        operator.assert_reply("INFO replication", "'...protection:waiting...'");
    }
    operator.assert_transcript("PING => PONG\nROLE => ['slave', ...]\nPUBLISH __sentinel__:hello text => 0");

    group.servers[0].signal(Signal::SIGCONT);
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.signal(Signal::SIGCONT));
    wait_until("the restarted server replicates from a master", || {
        group.servers[2].connect().get_info_field("master_link_status") == "up"
    });
    assert_closed([operator]);
}

#[test]
fn psync_failover_is_refused_in_a_protected_group() {
    let group = start_stable_group(|_, builder| builder);
    let mut client = group.servers[1].connect();
    let request = format!("PSYNC {} 1 FAILOVER", client.get_info_field("master_replid"));
    client.assert_reply(&request, "-ERR PSYNC FAILOVER is refused, ...protected group");
    client.assert_reply("ROLE", "['slave', ...]");
}

#[test]
fn replicaof_in_a_group_is_a_switchover_whose_reply_follows_the_change() {
    let group = start_stable_group(|_, builder| builder);
    let mut client = group.servers[2].connect();
    client.assert_transcript("REPLICAOF NO ONE => OK\nROLE => ['master', ...]\nSET k v => OK");
    assert_eq!(group.wait_for_protected_master(), 2);
    let command = format!("REPLICAOF localhost {}", group.servers[0].port());
    client.assert_transcript(&format!("{command} => OK\nROLE => ['slave', ...]"));
    group.servers[0].connect().wait_for_reply("APPEND k w", "2");
}

#[test]
fn former_master_can_request_its_role_back_at_once() {
    let group = start_stable_group(|_, builder| builder);
    let command = format!("REPLICAOF 127.0.0.1 {}", group.servers[1].port());
    group.servers[0]
        .connect()
        .assert_transcript(&format!("{command} => OK\nREPLICAOF NO ONE => OK\nSET k v => OK"));
}

const LOOKUPS: [&str; 3] = ["SENTINEL GET-MASTER-ADDR-BY-NAME g", "SENTINEL MASTER g", "SENTINEL MASTERS"];

/// Returns the reply to each of `LOOKUPS`, which are sent on concurrent connections.
fn send_lookups(clients: &mut [Client; 3]) -> [String; 3] {
    clients.iter_mut().zip(LOOKUPS).for_each(|(client, command)| client.send(command));
    clients.each_mut().map(|client| render_reply(&client.receive()))
}

#[test]
fn a_lookup_during_a_failover_returns_the_new_master() {
    let mut group = start_stable_group(|_, builder| builder);
    // On a busy machine a failover can outlast the delay of the reply, so the test repeats it.
    wait_until("the first lookups after +sdown return the new master", || {
        let old_master = group.wait_for_protected_master();
        let mut clients = LOOKUPS.map(|_| group.sentinels[0].connect());
        let mut subscriber = subscribe_to_events(&group.sentinels[0], "+sdown");
        group.servers[old_master].kill();
        subscriber.receive();
        let replies = send_lookups(&mut clients);
        let new_port = format!("'{}'", group.servers[group.wait_for_new_master(old_master)].port());
        group.servers[old_master].restart();
        replies.iter().all(|reply| reply.contains(&new_port) && !reply.contains("s_down"))
    });
}

#[test]
fn a_lookup_returns_the_failed_master_if_none_replaces_it() {
    let mut group = Group::start();
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    let mut clients = LOOKUPS.map(|_| group.sentinels[0].connect());
    let mut subscriber = subscribe_to_events(&group.sentinels[0], "+sdown");
    group.servers[0].kill();
    subscriber.receive();
    let old_port = format!("'{}'", group.servers[0].port());
    for reply in send_lookups(&mut clients) {
        assert!(reply.contains(&old_port), "{reply}");
    }
    assert!(get_group_field(&group.sentinels[0], "flags").contains("s_down"));
}
