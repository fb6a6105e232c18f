//! Host names and IPv6, in a private network namespace with its own name server.

use std::collections::HashMap;
use std::net::UdpSocket;
use std::process::Command;
use std::sync::{Arc, Mutex};

use kvd_testkit::{Port, wait_until};

use crate::failover_group::*;

const IN_NAMESPACE_VARIABLE: &str = "KVD_TEST_IN_NAMESPACE";

/// Runs the calling test again in new namespaces. Returns `true` in that child process, and `false` in the
/// parent.
fn enter_network_namespace() -> bool {
    if std::env::var_os(IN_NAMESPACE_VARIABLE).is_some() {
        return true;
    }
    let setup = "ip link set lo up && f=$(mktemp) && echo nameserver 127.0.0.1 > $f \
                 && mount --bind $f /etc/resolv.conf && rm $f && exec \"$@\"";
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount", "sh", "-c", setup, "sh"]);
    command.arg(std::env::current_exe().unwrap()).env(IN_NAMESPACE_VARIABLE, "1");
    let output =
        command.args(["--ignored", "--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let text = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    false
}

#[derive(Clone, Copy)]
enum DnsResponse {
    /// The last byte of a loopback address.
    Address(u8),
    Timeout,
}

/// Starts a name server that responds by the first label of a name, or with NXDOMAIN. Returns a function that
/// sets a label's response.
fn start_name_server() -> impl Fn(&str, DnsResponse) {
    let zone = Arc::new(Mutex::new(HashMap::<Vec<u8>, DnsResponse>::new()));
    let socket = UdpSocket::bind("127.0.0.1:53").unwrap();
    let shared_zone = zone.clone();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            let name_end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap();
            let is_ipv4_query = query[name_end + 2] == 1;
            let mut reply = query[..name_end + 5].to_vec();
            reply[2..12].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 0, 0, 0, 0, 0]);
            match shared_zone.lock().unwrap().get(&query[13..13 + usize::from(query[12])]) {
                Some(DnsResponse::Timeout) => continue,
                Some(&DnsResponse::Address(last_octet)) if is_ipv4_query => {
                    reply[7] = 1;
                    reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, last_octet]);
                }
                Some(_) => {}
                None => reply[3] |= 3,
            }
            socket.send_to(&reply, client).unwrap();
        }
    });
    move |label, response| _ = zone.lock().unwrap().insert(label.into(), response)
}

#[test]
#[ignore = "needs unshare, ip and user namespaces"]
fn dns_failures_timeouts_and_address_changes_do_not_block_failover() {
    if !enter_network_namespace() {
        return;
    }
    let set_dns_response = start_name_server();
    let master = start_data_node(prepare_kvd().args(["--replica-announce-ip", "a.test"]), None);
    let replicas = [("b.test", "0"), ("c.test", "10")].map(|(name, priority)| {
        start_data_node(
            prepare_kvd().args(["--replica-announce-ip", name, "--replica-priority", priority]),
            Some(&master),
        )
    });
    let config =
        build_sentinel_config(&master).replace("127.0.0.1", "a.test") + "sentinel announce-hostnames yes\n";
    let sentinels = (0..3).map(|_| prepare_kvsentinel(&config).start()).collect();
    let mut group =
        Group { servers: [master].into_iter().chain(replicas).collect(), sentinels, is_protected: true };

    group.sentinels[0].wait_for_log("cannot resolve a.test");
    ["a", "b", "c"].into_iter().for_each(|name| set_dns_response(name, DnsResponse::Address(1)));
    group.wait_until_discovered();

    // The only eligible replica moves to a new address, and the test itself keeps using the old one.
    set_dns_response("b", DnsResponse::Timeout);
    set_dns_response("c", DnsResponse::Address(3));
    group.servers[2].restart_with_args(&["--bind", "127.0.0.1", "127.0.0.3"]);
    wait_until("each sentinel uses the new address", || {
        // The server closes client connections when it gets its role.
        let Ok(reply) = group.servers[2].connect().try_call("CLIENT LIST") else { return false };
        let clients = reply.as_str().unwrap_or_default();
        clients.lines().filter(|line| line.contains("laddr=127.0.0.3:") && line.contains("-cmd ")).count()
            == 3
    });
    group.wait_until_replicating(2, 0);
    group.wait_until_discovered();
    set_dns_response("a", DnsResponse::Timeout);
    group.servers[0].kill();
    assert_eq!(group.wait_for_new_master(0), 2);
    for sentinel in &group.sentinels {
        sentinel.connect().assert_reply("SENTINEL GET-MASTER-ADDR-BY-NAME g", "['c.test', ...]");
        assert!(!sentinel.read_log().contains("+tilt"));
    }
}

#[test]
#[ignore = "needs unshare, ip and user namespaces"]
fn group_works_over_ipv6() {
    if !enter_network_namespace() {
        return;
    }
    let bind = ["--bind", "127.0.0.1", "::1"];
    let port = Port::reserve();
    let replica_config = format!("masterauth {PASSWORD}\nreplicaof ::1 {port}\n");
    let master = start_data_node(prepare_kvd().args(bind).port(port), None);
    let replicas = [(); 2]
        .map(|()| prepare_kvd().args(bind).config("server.conf", &replica_config).password(PASSWORD).start());
    let config = build_sentinel_config(&master).replace("127.0.0.1", "::1");
    let sentinels = (0..3).map(|_| prepare_kvsentinel(&config).args(bind).start()).collect();
    let mut group =
        Group { servers: [master].into_iter().chain(replicas).collect(), sentinels, is_protected: true };
    group.wait_until_discovered();
    let new_master = group.crash_and_restart_master();
    group.wait_until_discovered();
    let mut client = group.sentinels[0].connect();
    let first_port = group.servers[0].port();
    client.assert_reply("SENTINEL SENTINELS g", "[[...'ip', '::1'...], [...'ip', '::1'...]]");
    client.assert_reply(&format!("SENTINEL FAILOVER g [::1]:{first_port}"), "OK");
    assert_eq!(group.wait_for_new_master(new_master), 0);
    client.assert_reply("SENTINEL GET-MASTER-ADDR-BY-NAME g", &format!("['::1', '{first_port}']"));
}
