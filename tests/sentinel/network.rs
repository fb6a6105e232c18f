//! Long round trips, and clients on other hosts.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use kvd_testkit::{Client, Port, wait_until};

use crate::failover_group::*;

/// Forwards connections to `target`, and delays each direction by `delay`. Returns its port.
fn start_delay_proxy(target: SocketAddr, delay: Duration) -> u16 {
    let port = Port::reserve();
    let listener = TcpListener::bind(port.address()).unwrap();
    let port_number = port.number();
    thread::spawn(move || {
        let _reserved = port;
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(target) else { continue };
            for (source, destination) in [(&client, &server), (&server, &client)] {
                let mut source = source.try_clone().unwrap();
                let mut destination = destination.try_clone().unwrap();
                let (sender, chunks) = mpsc::channel::<(Instant, Vec<u8>)>();
                thread::spawn(move || {
                    let mut buffer = [0; 16384];
                    while let Ok(length @ 1..) = source.read(&mut buffer) {
                        let _ = sender.send((Instant::now() + delay, buffer[..length].into()));
                    }
                });
                thread::spawn(move || {
                    for (delivery_time, chunk) in chunks {
                        thread::sleep(delivery_time.saturating_duration_since(Instant::now()));
                        let _ = destination.write_all(&chunk);
                    }
                    let _ = destination.shutdown(Shutdown::Both);
                });
            }
        }
    });
    port_number
}

#[test]
fn server_is_monitored_at_a_600_ms_round_trip() {
    let master = start_data_node(prepare_kvd(), None);
    let port = start_delay_proxy(master.address(), Duration::from_millis(300));
    // Each reply then has 1.5 s, which is less than the login and the first call take together.
    let config = build_sentinel_config(&master)
        .replace(&master.port().to_string(), &port.to_string())
        .replace("g 1000", "g 3000");
    let sentinel = prepare_kvsentinel(&config).start();
    let run_id = master.connect().get_info_field("run_id");
    sentinel.connect().wait_for_reply(
        "SENTINEL MASTER g",
        &format!("[...'runid', '{run_id}', 'flags', 'master', ...'writable', '1'...]"),
    );
}

#[test]
fn unprotected_group_fails_over_at_a_600_ms_round_trip() {
    let ports = [(); 6].map(|()| Port::reserve());
    let proxy_ports =
        ports.each_ref().map(|port| start_delay_proxy(port.address(), Duration::from_millis(300)));
    let master_port = proxy_ports[0];
    let mut nodes = Vec::from_iter(ports.into_iter().zip(proxy_ports).enumerate().map(|(index, (port, proxy_port))| {
        let builder = match index {
            0 => prepare_unprotected_kvd(),
            1 | 2 => prepare_unprotected_kvd().config("server.conf", format!("replicaof 127.0.0.1 {master_port}\nreplica-announce-port {proxy_port}")),
            _ => prepare_kvsentinel(&format!(
                "sentinel monitor g 127.0.0.1 {master_port} 2\nsentinel down-after-milliseconds g 3000\nsentinel announce-port {proxy_port}"
            )),
        };
        builder.port(port).start()
    }));
    for sentinel in &nodes[3..] {
        let link_up_pattern = "...'master-link-status', 'ok'...";
        sentinel
            .connect()
            .wait_for_reply("SENTINEL REPLICAS g", &format!("[[{link_up_pattern}], [{link_up_pattern}]]"));
        sentinel.connect().wait_for_reply("SENTINEL CKQUORUM g", "OK 3 usable...");
    }
    nodes[0].kill();
    nodes[3].wait_for_log("+sdown master");
    wait_until("every sentinel reports a former replica as master", || {
        nodes[3..].iter().all(|sentinel| proxy_ports[1..3].contains(&get_master_port(sentinel)))
    });
}

#[test]
#[ignore = "needs unshare and ip, with user namespaces"]
fn remote_client_receives_no_loopback_address() {
    const IS_IN_NAMESPACE: &str = "KVD_TEST_IS_IN_NAMESPACE";
    if std::env::var_os(IS_IN_NAMESPACE).is_none() {
        // Connections to 10.9.0.1 come from 10.9.0.2, as from another host.
        let script = "PATH=$PATH:/usr/sbin && ip link set lo up && ip address add 10.9.0.1/32 dev lo \
                      && ip address add 10.9.0.2/32 dev lo \
                      && ip route replace local 10.9.0.1 dev lo table local src 10.9.0.2 && exec \"$@\"";
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--net", "sh", "-c", script, "sh"])
            .arg(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", thread::current().name().unwrap()]).env(IS_IN_NAMESPACE, "1");
        let output = command.output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    let group = Group::start_with(
        |_| prepare_kvd(),
        |_, config| prepare_kvsentinel(config).args(["--bind", "0.0.0.0"]),
    );
    let connect_remotely = || Client::connect(([10, 9, 0, 1], group.sentinels[0].port()).into());
    let port = group.servers[0].port();
    connect_remotely().assert_transcript(&format!(
        "SENTINEL GET-MASTER-ADDR-BY-NAME g => ['10.9.0.1', '{port}']
         SENTINEL MASTERS => [['name', 'g', 'ip', '10.9.0.1', ...]]"
    ));
    for command in ["SENTINEL REPLICAS g", "SENTINEL SENTINELS g"] {
        let reply = kvd_testkit::render_reply(&connect_remotely().call(command));
        assert!(reply.contains("10.9.0.1") && !reply.contains("127.0.0.1"), "{reply}");
    }
    let mut local_client = group.sentinels[0].connect();
    local_client.assert_reply("SENTINEL GET-MASTER-ADDR-BY-NAME g", "['127.0.0.1', ...]");
    let mut subscriber = connect_remotely();
    subscriber.assert_reply("SUBSCRIBE +switch-master", "['subscribe', ...]");
    local_client.assert_reply("SENTINEL FAILOVER g", "OK");
    subscriber.assert_next_reply(&format!("['message', '+switch-master', 'g 10.9.0.1 {port} 10.9.0.1 ...']"));
}
