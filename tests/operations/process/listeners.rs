//! Listeners, source addresses and the limit on open files.

use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::*;

#[test]
fn config_set_rebinds_listeners_atomically() {
    let server = start_kvd(&[]);
    let other_server = start_kvd(&[]);
    let port = Port::reserve();
    let mut client = server.connect();
    client.assert_reply(
        &format!("CONFIG SET port {}", other_server.port()),
        "-ERR CONFIG SET failed...Address already in use...",
    );
    client.assert_reply("CONFIG SET port 0", "-ERR CONFIG SET failed...leave no address");
    server.connect().assert_reply("CONFIG GET port", &format!("['port', '{}']", server.port()));

    client.assert_reply(&format!("CONFIG SET port {port}"), "OK");
    assert!(Client::try_connect(server.address()).is_err());
    Client::connect(port.address()).assert_reply("CONFIG SET bind 127.0.0.2", "OK");
    assert!(Client::try_connect(port.address()).is_err());
    Client::connect((Ipv4Addr::new(127, 0, 0, 2), port.number()).into()).assert_reply("PING", "PONG");
    client.assert_reply("PING", "PONG");
}

#[test]
fn outgoing_connections_use_bind_source_addr() {
    let master = start_kvd(&[]);
    let _replica =
        ServerBuilder::server(KVD).args(["--bind-source-addr", "127.0.0.9"]).replica_of(&master).start();
    wait_until("the replica is connected", || {
        master.connect().call_text("INFO replication").contains("ip=127.0.0.9,")
    });
}

#[test]
fn unix_socket_gets_its_mode_and_group_and_is_exclusive() {
    let group = nix::unistd::Group::from_gid(nix::unistd::getgid()).unwrap().unwrap();
    let server =
        start_kvd(&["--unixsocket", "s", "--unixsocketperm", "660", "--unixsocketgroup", &group.name]);
    let path = server.dir().join("s");
    assert_eq!((get_file_mode(&path), path.metadata().unwrap().gid()), (0o660, group.gid.as_raw()));
    assert!(
        ServerBuilder::server(KVD)
            .args(["--unixsocket".as_ref(), &*path])
            .expect_startup_failure()
            .contains("already in use")
    );
    Client::connect_unix(&path).assert_reply("PING", "PONG");
    let message = ServerBuilder::server(KVD)
        .args(["--unixsocket", "s", "--unixsocketgroup", "no such"])
        .expect_startup_failure();
    assert!(message.contains("there is no group no such"), "{message}");
}

#[test]
fn ten_thousand_clients_are_served_and_idle_ones_take_little_memory() {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    assert!(hard_limit >= 12_000, "this test needs a hard limit of 12000 open files");
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit.min(20_000), hard_limit).unwrap();
    let server = prepare_with_shell_setup("ulimit -Sn 1024", KVD).start();
    let mut admin = server.connect();
    let used_memory_before = admin.get_info_int("used_memory");
    let connect = |expected_count| {
        let mut client = server.connect();
        assert_eq!(client.call_int("INCR n"), expected_count);
        client
    };
    let mut clients = Vec::from_iter((1..10_000).map(connect));
    assert_eq!(render_reply(&server.connect().receive()), "-ERR max number of clients reached");
    clients.iter_mut().for_each(|client| client.send("PING"));
    clients.iter_mut().for_each(|client| assert_eq!(render_reply(&client.receive()), "PONG"));
    let bytes_per_client = (admin.get_info_int("used_memory") - used_memory_before) / 10_000;
    assert!(bytes_per_client < 8192, "{bytes_per_client} bytes for each client");
}

#[test]
fn excess_clients_leave_descriptors_for_files_and_replication() {
    let master = start_kvd(&[]);
    let flags = ["--logfile", "log", "--enable-debug-command", "yes"];
    let server = prepare_with_shell_setup("ulimit -n 128", KVD).args(flags).start();
    let mut admin = server.connect();
    admin.assert_reply(
        "CONFIG SET maxclients 1000",
        "-ERR CONFIG SET failed...the limit on open files allows only...",
    );
    // While the engine is locked, connections are accepted and not yet rejected.
    admin.send_raw("DEBUG SLEEP 0.3\r\nSAVE\r\n");
    let idle_connections = Vec::from_iter((0..300).map(|_| TcpStream::connect(server.address()).unwrap()));
    assert_eq!([(); 2].map(|()| render_reply(&admin.receive())), ["OK", "OK"]);
    assert_eq!(render_reply(&server.connect().receive()), "-ERR max number of clients reached");
    admin.assert_transcript(&format!("SAVE => OK\nREPLICAOF 127.0.0.1 {} => OK", master.port()));
    wait_until("the link is up", || admin.get_info_field("master_link_status") == "up");
    wait_until("the log is written", || server.read_file("log").contains("full sync"));
    assert!(
        server.read_file("log").contains("lowers maxclients")
            && !server.read_file("log").contains("cannot accept")
    );
    drop(idle_connections);
    wait_until("a client slot is free", || {
        server.connect().try_call("PING").is_ok_and(|reply| render_reply(&reply) == "PONG")
    });
}
