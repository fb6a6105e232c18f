use super::*;

#[test]
fn master_is_healthy_only_while_writable() {
    let node = HttpNode::start(ServerBuilder::server(KVD));
    let mut client = node.server.connect();
    node.wait_for_response("/health/replica", "503 the server is not a replica");
    let unused_port = Port::reserve();
    for (fault_command, reason, recovery_command) in [
        ("CONFIG SET min-replicas-to-write 1", "NOREPLICAS", "CONFIG SET min-replicas-to-write 0"),
        ("CONFIG SET maxmemory 1", "OOM", "CONFIG SET maxmemory 0"),
        ("CLIENT PAUSE 100000 WRITE", "writes are paused", "CLIENT UNPAUSE"),
        (&format!("REPLICAOF 127.0.0.1 {unused_port}"), "it is not a master", "REPLICAOF NO ONE"),
    ] {
        client.assert_reply(fault_command, "OK");
        node.wait_for_response("/health/master", &format!("503 {reason}"));
        node.wait_for_response("/metrics", "\nkvd_writable 0\n");
        client.assert_reply(recovery_command, "OK");
        node.wait_for_response("/health/master", "200 ok");
    }
}

#[test]
fn isolated_protected_master_is_unhealthy() {
    let [master, mut replica, mut sentinel] = start_group();
    sentinel.wait_for_response("/metrics", &format_sample("protected", 1));
    sentinel.wait_for_response("/", ">Protected<");
    master.wait_for_response("/metrics", "\nkvd_members 2\n");
    master.wait_for_response("/health/master", "200 ok");
    sentinel.server.signal(Signal::SIGSTOP);
    replica.server.signal(Signal::SIGSTOP);
    master.wait_for_response("/health/master", "503 ");
    replica.server.signal(Signal::SIGCONT);
    sentinel.server.signal(Signal::SIGCONT);
    master.wait_for_response("/health/master", "200 ok");
}

#[test]
fn replica_is_healthy_only_while_master_link_is_active() {
    let mut master = start_kvd(&[]);
    let replica = HttpNode::start(ServerBuilder::server(KVD).replica_of(&master));
    replica.wait_for_response("/health/replica?max-lag=100&max-lag-bytes=0", "200 ok");
    for query in ["max-lag=-1", "max-lag", "maxlag=1"] {
        assert!(replica.get(&format!("/health/replica?{query}")).starts_with("400"));
    }
    master.signal(Signal::SIGSTOP);
    replica.wait_for_response("/health/replica?max-lag=0", "503 the master has sent nothing");
    master.kill();
    replica.wait_for_response("/health/replica", "503 the link to the master is down");
}

#[test]
fn http_responds_while_engine_is_busy() {
    let node = HttpNode::start(ServerBuilder::server(KVD));
    let mut blocked_client = node.server.connect();
    blocked_client.send("DEBUG SLEEP 1000");
    node.wait_for_response("/health/master", "503 the engine is busy");
    assert_eq!(node.get("/health/live"), "200 ok\n");
    assert!(node.get("/metrics").contains("\nkvd_engine_responsive 0\n"));
}

#[test]
fn http_survives_malformed_requests_and_idle_connections() {
    let node = HttpNode::start(ServerBuilder::server(KVD));
    let _idle_connections =
        Vec::from_iter((0..100).map(|_| TcpStream::connect(node.http_port.address()).unwrap()));
    for (request, status) in [
        ("OPTIONS /health/live HTTP/1.0", "200"),
        ("HEAD /metrics HTTP/1.1", "200"),
        ("POST /metrics HTTP/1.1", "405"),
        ("GET /../dump.rdb HTTP/1.1", "404"),
        ("PING", "400"),
    ] {
        assert_eq!(
            node.send_request(&format!("{request}\r\n\r\n")).split(' ').nth(1),
            Some(status),
            "{request}"
        );
    }
    assert!(
        !node
            .send_request(&format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(100_000)))
            .contains("200 OK")
    );
    assert_eq!(node.get("/health/live"), "200 ok\n");
}

#[test]
fn http_is_disabled_by_default_and_binds_to_loopback() {
    assert!(!start_kvd(&[]).read_log().contains("HTTP"));
    let node = HttpNode::start(ServerBuilder::server(KVD));
    node.server.wait_for_log(&format!("serving HTTP on 127.0.0.1:{}", node.http_port));
    let error_output = ServerBuilder::server(KVD)
        .args(["--http-port", &node.http_port.to_string()])
        .expect_startup_failure();
    assert!(error_output.contains("cannot serve HTTP on 127.0.0.1"), "{error_output}");
}

#[test]
fn sentinel_reports_write_blocker() {
    let [master, _replica, sentinel] = start_group();
    sentinel.wait_for_response("/metrics", &format_sample("master_writable", 1));
    master.server.connect().assert_reply("CONFIG SET maxmemory 1", "OK");
    assert!(
        sentinel
            .wait_for_response("/metrics", ",cause=\"out-of-memory\"} 1\n")
            .contains(&format_sample("master_writable", 0))
    );
    assert!(
        sentinel.wait_for_response("/", ">No writes<").contains("The master takes no writes: out-of-memory.")
    );
}

#[test]
fn delayed_replica_reports_its_lag_and_is_not_offered_to_readers() {
    let master = start_kvd(&[]);
    let replica =
        HttpNode::start(ServerBuilder::server(KVD).replica_of(&master).args(["--replica-delay", "60"]));
    let metrics = replica.wait_for_response("/metrics", "\nkvd_replication_lag_seconds 0\n");
    assert!(
        metrics.contains("\nkvd_delay_seconds 60\n") && metrics.contains("\nkvd_master_round_trip_seconds ")
    );
    replica.wait_for_response("/health/replica", "503 the server is a delayed replica");
    replica.wait_for_response("/health/ready", "200 ok");
}
