//! Common misconfigurations: duplicate lines, wrong passwords, renamed commands, forwarded ports.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::{io, thread};

use kvd_testkit::{Peer, Port, ServerBuilder, wait_until};

use crate::failover_group::*;

#[test]
fn duplicate_lines_and_host_aliases_count_once_across_failover_and_restart() {
    let mut group = Group::start();
    let ports = [0, 1].map(|index| group.servers[index].port());
    let known_replica_lines = ports.map(|port| {
        format!("sentinel known-replica g localhost {port}\nsentinel known-replica g 127.0.0.1 {port}\n")
    });
    let duplicated_config =
        (build_sentinel_config(&group.servers[0]) + &known_replica_lines.concat()).repeat(2);
    group.sentinels.clear();
    group.sentinels = (0..3).map(|_| prepare_kvsentinel(&duplicated_config).start()).collect();
    group.wait_until_discovered();
    let new_master = group.crash_and_restart_master();
    for sentinel in &mut group.sentinels {
        sentinel.connect().assert_reply("SENTINEL FLUSHCONFIG", "OK");
        sentinel.restart();
        assert_eq!(get_master_port(sentinel), group.servers[new_master].port());
    }
    group.wait_until_discovered();
}

#[test]
fn missing_masterauth_is_reported_before_and_after_a_failover() {
    let mut group = Group::start_with(
        |index| if index == 0 { prepare_kvd().args(["--masterauth", ""]) } else { prepare_kvd() },
        |_, config| prepare_kvsentinel(config),
    );
    let mut client = group.sentinels[0].connect();
    client.wait_for_reply("SENTINEL MASTER g", "[...'trouble', 'masterauth is not set...]");
    group.servers[0].kill();
    let new_master = group.wait_for_new_master(0);
    group.servers[0].restart();
    client.wait_for_reply(
        "SENTINEL REPLICAS g",
        "[...'flags', 'slave', ...cannot connect or log in to the master...]",
    );
    group.servers[0].connect().assert_reply(&format!("CONFIG SET masterauth {PASSWORD}"), "OK");
    group.wait_until_replicating(0, new_master);
    wait_until("the diagnostic is cleared", || {
        !kvd_testkit::render_reply(&client.call("SENTINEL REPLICAS g")).contains("trouble")
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn missing_masterauth_is_detected_on_redis_and_valkey() {
    for peer in Peer::ALL {
        let master = peer.prepare_server().password(PASSWORD).start();
        let sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).start();
        sentinel
            .connect()
            .wait_for_reply("SENTINEL PRIMARIES", "[[...'trouble', 'masterauth is not set...]]");
        master.connect().assert_reply(&format!("CONFIG SET masterauth {PASSWORD}"), "OK");
        sentinel.wait_for_log("-trouble master");
    }
}

#[test]
fn missing_acl_permissions_are_reported_until_granted() {
    let master = start_data_node(prepare_kvd(), None);
    master.connect().assert_reply(&format!("ACL SETUSER watcher on >{PASSWORD} +ping +client"), "OK");
    let sentinel =
        prepare_kvsentinel(&format!("{}sentinel auth-user g watcher", build_sentinel_config(&master)))
            .start();
    let expected_errors =
        "INFO is refused: NOPERM...PUBLISH is refused: NOPERM...SUBSCRIBE is refused: NOPERM...";
    sentinel.connect().wait_for_reply(
        "SENTINEL MASTER g",
        &format!("[...'flags', 'master', ...'trouble', '{expected_errors}]"),
    );
    master.connect().assert_reply("ACL SETUSER watcher +info +publish +subscribe +slaveof allchannels", "OK");
    wait_until("each diagnostic is cleared", || sentinel.read_log().matches("-trouble master").count() == 3);
}

#[test]
fn wrong_sentinel_pass_is_reported_until_corrected() {
    let master = start_data_node(prepare_kvd(), None);
    let misconfigured_sentinel =
        prepare_kvsentinel(&format!("{}sentinel sentinel-pass mistyped", build_sentinel_config(&master)))
            .password("ours")
            .start();
    let _other_sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).password("ours").start();
    let mut client = misconfigured_sentinel.connect();
    client.wait_for_reply(
        "SENTINEL SENTINELS g",
        "[[...'flags', 'sentinel,disconnected', ...'login-refused', 'WRONGPASS...]]",
    );
    client.assert_reply("SENTINEL CKQUORUM g", "-NOQUORUM...");
    client.assert_reply("SENTINEL CONFIG SET sentinel-pass ours", "OK");
    client.wait_for_reply("SENTINEL CKQUORUM g", "OK 2 usable...");
}

/// No server can persist its role, so the sentinels must assign the roles again after each restart.
fn check_config_disabled(create_server: impl Fn() -> ServerBuilder) {
    let mut group = Group::start_with(
        |_| create_server().args(["--rename-command", "CONFIG", ""]),
        |_, config| prepare_kvsentinel(config),
    );
    let new_master = group.crash_and_restart_master();
    for index in [0, 3 - new_master] {
        group.servers[index].restart();
        group.wait_until_replicating(index, new_master);
    }
    group.servers[new_master]
        .connect()
        .assert_transcript("GET later => '2'\nSET last 3 => OK\nWAIT 2 0 => 2");
    group.servers[new_master].restart();
    wait_until("the master has two replicas", || {
        let master =
            group.servers.iter().find(|server| server.port() == get_master_port(&group.sentinels[0]));
        master.is_some_and(|master| {
            group.servers.iter().filter(|other| is_replicating_from(other, master)).count() == 2
        })
    });
    group.servers.iter().for_each(|server| server.connect().assert_reply("GET last", "'3'"));
}

#[test]
fn group_fails_over_with_config_command_disabled() {
    check_config_disabled(prepare_kvd);
}

#[test]
#[ignore = "needs Redis"]
fn redis_group_fails_over_with_config_command_disabled() {
    check_config_disabled(|| Peer::Redis.prepare_server());
}

#[test]
fn renamed_commands_are_used_by_their_new_names() {
    let commands = ["CONFIG", "SLAVEOF", "CLIENT", "PUBLISH", "SUBSCRIBE"];
    let create_server = |_| {
        prepare_kvd().args(
            commands
                .iter()
                .flat_map(|name| ["--rename-command".into(), name.to_string(), format!("my-{name}")]),
        )
    };
    let lines: String =
        commands[1..].iter().map(|name| format!("sentinel rename-command g {name} my-{name}\n")).collect();
    let mut group =
        Group::start_with(create_server, |_, config| prepare_kvsentinel(&format!("{config}{lines}")));
    group.send_to_all_sentinels("SENTINEL SET g rename-command config my-CONFIG");
    group.sentinels[0].restart();
    group.wait_until_discovered();
    group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g", "OK");
    let line = format!("replicaof 127.0.0.1 {}", group.servers[group.wait_for_new_master(0)].port());
    wait_until("the old master has stored its role", || {
        group.servers[0].read_file("server.conf").contains(&line)
    });
    assert!(group.sentinels.iter().all(|sentinel| !sentinel.read_log().contains("my-")));
}

/// Forwards connections to `target` for as long as the test runs. Returns the listening port.
fn start_port_forwarder(target: SocketAddr) -> u16 {
    let port = Port::reserve();
    let listener = TcpListener::bind(port.address()).unwrap();
    let port_number = port.number();
    thread::spawn(move || {
        let _reserved = port;
        for client in listener.incoming().flatten() {
            let Ok(target) = TcpStream::connect(target) else { continue };
            for (source, destination) in [(&client, &target), (&target, &client)] {
                let mut source = source.try_clone().unwrap();
                let mut destination = destination.try_clone().unwrap();
                thread::spawn(move || {
                    let _ =
                        destination.set_nodelay(true).and_then(|()| io::copy(&mut source, &mut destination));
                    let _ = destination.shutdown(Shutdown::Both);
                });
            }
        }
    });
    port_number
}

#[test]
fn only_announced_addresses_are_used_behind_port_forwarders() {
    let internal_ports = [(); 6].map(|()| Port::reserve());
    let external_ports = internal_ports.each_ref().map(|port| start_port_forwarder(port.address()));
    let internal_port_numbers = internal_ports.each_ref().map(Port::number);
    let mut nodes = internal_ports.into_iter().zip(external_ports).enumerate().map(
        |(index, (internal_port, external_port))| {
            let master = external_ports[0];
            if index < 3 {
                let role = if index == 0 { String::new() } else { format!("replicaof 127.0.0.1 {master}\n") };
                let config =
                    format!("replica-announce-ip 127.0.0.1\nreplica-announce-port {external_port}\n{role}");
                return prepare_kvd().config("server.conf", config).port(internal_port).start();
            }
            let config = format!(
                "sentinel monitor g 127.0.0.1 {master} 2\nsentinel down-after-milliseconds g 1000
             sentinel announce-ip 127.0.0.1\nsentinel announce-port {external_port}"
            );
            prepare_kvsentinel(&config).port(internal_port).start()
        },
    );
    let mut group =
        Group { servers: nodes.by_ref().take(3).collect(), sentinels: nodes.collect(), is_protected: true };
    group.wait_until_discovered();
    let mut events = subscribe_to_events(&group.sentinels[0], "*");
    group.servers[0].kill();
    wait_until("every sentinel reports another master", || {
        group.sentinels.iter().all(|sentinel| external_ports[1..3].contains(&get_master_port(sentinel)))
    });
    group.servers[0].restart();
    group.wait_until_discovered();
    let line = format!("replicaof 127.0.0.1 {}", get_master_port(&group.sentinels[0]));
    wait_until("the old master follows the announced address", || {
        group.servers[0].read_file("server.conf").contains(&line)
    });

    let mut client = group.sentinels[0].connect();
    for (subcommand, expected_count) in [("MASTERS", 1), ("REPLICAS g", 2), ("SENTINELS g", 2)] {
        let reply = client.call(&format!("SENTINEL {subcommand}"));
        let ports = reply.as_list().unwrap().iter().map(|node| get_text_field(node, "port").parse().unwrap());
        let ports: Vec<u16> = ports.collect();
        assert!(
            ports.len() == expected_count && ports.iter().all(|port| external_ports.contains(port)),
            "{ports:?}"
        );
    }
    while let Some(event) = events.receive_with_timeout(std::time::Duration::from_millis(50)) {
        let event = kvd_testkit::render_reply(&event);
        assert!(internal_port_numbers.iter().all(|port| !event.contains(&format!(" {port}"))), "{event}");
    }

    let unused_port = Port::reserve();
    let _unreachable_replica = prepare_kvd()
        .args(["--replica-announce-port", &unused_port.to_string(), "--replicaof", "127.0.0.1"])
        .args([get_master_port(&group.sentinels[0]).to_string()])
        .start();
    client.wait_for_reply(
        "SENTINEL REPLICAS g",
        &format!("[...'port', '{unused_port}', ...s_down...'link-error', '...refused...]"),
    );
}
