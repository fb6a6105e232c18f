//! Replicas, sentinels and operators connect to a daemon that is at `maxclients`.

use super::*;

const MAXCLIENTS_ERROR: &str = "-ERR max number of clients reached";

/// Returns the only ordinary client that the daemon now allows, and many idle connections.
fn exhaust_maxclients(daemon: &Server) -> (Client, Vec<Client>) {
    let client = wait_for("the only slot is free", || {
        let mut client = Client::connect(daemon.address());
        client.try_call("AUTH secret").ok()?;
        client.try_call("PING").is_ok_and(|reply| render_reply(&reply) == "PONG").then_some(client)
    });
    (client, Vec::from_iter((0..200).map(|_| Client::connect(daemon.address()))))
}

#[track_caller]
fn wait_for_tool_output(program: &str, args: &str, expected: &str) {
    wait_until(&format!("`{args}` prints {expected:?}"), || {
        let output =
            Command::new(program).args(args.split(' ')).env("KVD_PASSWORD", "secret").output().unwrap();
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains(expected)
    });
}

#[test]
fn a_group_forms_and_the_tools_work_at_maxclients() {
    let prepare_server = || ServerBuilder::server(KVD).password("secret").args(["--masterauth", "secret"]);
    let master = prepare_server().args(["--maxclients", "1"]).start();
    let (mut client, _idle_clients) = exhaust_maxclients(&master);
    // A stall of the machine must cause no failover.
    let config = format!(
        "maxclients 1\nsentinel monitor g 127.0.0.1 {} 2\nsentinel auth-pass g secret\n\
         sentinel down-after-milliseconds g 5000",
        master.port()
    );
    let start_sentinel =
        || ServerBuilder::new(KVSENTINEL).config("sentinel.conf", &config).password("secret").start();
    let sentinel = start_sentinel();
    let _sentinel_clients = exhaust_maxclients(&sentinel);
    let _other_sentinels = [(); 2].map(|()| start_sentinel());
    let _replicas = [(); 2].map(|()| prepare_server().replica_of(&master).start());

    let sentinel_port = sentinel.port();
    wait_for_tool_output(KVD, &format!("cli -p {sentinel_port} SENTINEL MASTER g"), "sync-members\n3\n");
    wait_for_tool_output(KVSENTINEL, &format!("status --sentinel 127.0.0.1:{sentinel_port}"), "healthy");
    client.assert_reply("SET key value", "OK");
    wait_for_tool_output(KVD, &format!("cli -p {} GET key", master.port()), "value");
    for daemon in [&master, &sentinel] {
        for request in ["PING", "GET key", "HELLO 3", "CLIENT SETNAME app", "NONSENSE"] {
            let mut client = Client::connect(daemon.address());
            client.send_raw(format!("AUTH secret\r\n{request}\r\n"));
            let output = String::from_utf8(client.wait_until_closed()).unwrap();
            assert_eq!(output.trim_start_matches("+OK\r\n"), format!("{MAXCLIENTS_ERROR}\r\n"), "{request}");
        }
    }
}

#[test]
fn idle_connections_cannot_exhaust_the_reserve() {
    for setup in ["", "ulimit -n 128"] {
        let server = prepare_with_shell_setup(setup, KVD)
            .args(["--maxclients", if setup.is_empty() { "1" } else { "1000" }])
            .start();
        let _ordinary_clients = Vec::from_iter((0..200).map(|_| server.connect()));
        let connect_as_operator = || {
            wait_for("an operator is admitted", || {
                let mut client = server.connect();
                let reply = client.try_call("CLIENT SETNAME kvd-operator");
                reply.is_ok_and(|reply| render_reply(&reply) == "OK").then_some(client)
            })
        };
        let mut operators = Vec::from_iter((0..200).map(|_| connect_as_operator()));
        operators[199].assert_reply("DBSIZE", "0");
        assert_eq!(operators[0].wait_until_closed(), b"");
        assert_eq!(server.connect().wait_until_closed(), format!("{MAXCLIENTS_ERROR}\r\n").as_bytes());
    }
}

#[test]
fn reserved_connection_requires_authentication() {
    let server = ServerBuilder::server(KVD).password("secret").args(["--maxclients", "1"]).start();
    let _clients = exhaust_maxclients(&server);
    let mut client = Client::connect(server.address());
    client.send_raw("CLIENT SETNAME kvd-operator\r\n");
    let output = String::from_utf8(client.wait_until_closed()).unwrap();
    assert!(output.ends_with(&format!("{MAXCLIENTS_ERROR}\r\n")) && !output.contains("+OK"), "{output}");
}
