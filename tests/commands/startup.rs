//! Config files, startup and shutdown.

use crate::common::*;

#[test]
fn both_syntaxes_load_and_keep_their_comments_through_a_rewrite() {
    for (name, text) in [
        ("kvd.conf", "# mine\nmaxmemory 1gb\ntimeout 5\n"),
        ("kvd.yaml", "# mine\nmaxmemory: 1gb\ntimeout: 5\n"),
    ] {
        let mut server = ServerBuilder::new(KVD).config(name, text).args(["--timeout", "700"]).start();
        server.connect().assert_transcript(
            r#"
            CONFIG GET maxmemory TIMEOUT => ['maxmemory', '1073741824', 'timeout', '700']
            CONFIG SET maxmemory 2gb timeout invalid => -ERR CONFIG SET failed (possibly related to argument 'timeout')...
            CONFIG SET dir / => -ERR CONFIG SET failed ...protected config
            CONFIG SET masterauth "x\nport 1" maxmemory-policy allkeys-lru => OK
            CONFIG REWRITE => OK
            "#,
        );
        server.restart();
        assert!(server.read_file(name).starts_with("# mine\n"));
        server.connect().assert_reply(
            "CONFIG GET maxmemory maxmemory-policy",
            "['maxmemory', '1073741824', 'maxmemory-policy', 'allkeys-lru']",
        );
        assert_eq!(
            server.connect().call("CONFIG GET masterauth").get_field("masterauth").unwrap().as_str(),
            Some("x\nport 1")
        );
    }
}

#[test]
fn invalid_config_error_names_file_line_setting_and_value() {
    let message = ServerBuilder::new(KVD)
        .config("kvd.conf", "timeout 5\n\nmaxmemory invalid\n")
        .expect_startup_failure();
    assert!(message.contains("kvd.conf:3: 'maxmemory'") && message.contains("(value: invalid)"), "{message}");
}

#[test]
fn port_in_use_is_reported() {
    let first_server = start_kvd(&[]);
    let output = std::process::Command::new(KVD)
        .args(["--bind", "127.0.0.1", "--port", &first_server.port().to_string()])
        .output()
        .unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success()
            && message.contains(&format!("port {}: Address already in use", first_server.port())),
        "{message}"
    );
}

#[test]
fn socket_and_pid_files_are_created_and_removed() {
    let mut server = start_kvd(&["--unixsocket", "kvd.sock", "--pidfile", "kvd.pid"]);
    server.restart();
    Client::connect_unix(server.dir().join("kvd.sock")).assert_reply("CLIENT INFO", "'...flags=U ...'");
    assert_eq!(server.read_file("kvd.pid").trim(), server.pid().to_string());
    assert!(server.stop().success());
    assert!(!server.dir().join("kvd.sock").exists() && !server.dir().join("kvd.pid").exists());
}

#[test]
fn graceful_shutdown_saves_when_there_are_save_rules() {
    let mut server = start_kvd(&["--save", "3600 1", "--appendonly", "no"]);
    server.connect().assert_reply("SET kept v", "OK");
    assert!(server.stop().success());
    server.restart();
    let mut client = server.connect();
    client.assert_reply("SET dropped v", "OK");
    client.send("SHUTDOWN NOSAVE");
    assert!(server.wait().success());
    server.restart();
    server.connect().assert_reply("KEYS *", "['kept']");
}

#[test]
fn flushall_saves_a_snapshot_when_there_are_save_rules() {
    let mut server = start_kvd(&["--save", "3600 1"]);
    let mut client = server.connect();
    client.assert_transcript("SET k v => OK\nSAVE => OK\nFLUSHALL => OK");
    wait_until("the empty snapshot is saved", || client.get_info_int("rdb_saves") == 2);
    server.restart();
    server.connect().assert_reply("DBSIZE", "0");
}

#[test]
fn failing_save_blocks_writes_and_shutdown_until_it_succeeds() {
    let server = start_kvd(&["--save", "3600 1"]);
    let mut client = server.connect();
    let snapshot_path = server.dir().join("dump.rdb");
    std::fs::create_dir(&snapshot_path).unwrap();
    client.assert_transcript(
        "
        SET k v => OK
        SAVE => -ERR cannot save ...dump.rdb...
        SHUTDOWN => -ERR Errors trying to SHUTDOWN...
        SET k w => -MISCONF ...
        GET k => 'v'
        ",
    );
    std::fs::remove_dir(&snapshot_path).unwrap();
    client.assert_transcript("SAVE => OK\nSET k w => OK");
}

/// Runs kvd and a client in a network namespace of their own, which has an address that is not loopback.
#[test]
#[ignore = "needs root, iproute2 and the peers"]
fn without_a_password_only_loopback_is_served() {
    let script = r#"
        ip link set lo up; ip address add 10.77.0.1/32 dev lo
        "$1" --save '' >/dev/null & trap "kill $!" EXIT
        for attempt in $(seq 600); do "$2" ping >/dev/null 2>&1 && break; sleep 0.05; done
        "$2" -h 10.77.0.1 ping 2>&1 | head -1
        "$2" config set requirepass sesame
        "$2" -h 10.77.0.1 -a sesame --no-auth-warning config set requirepass '' protected-mode no
        "$2" -h 10.77.0.1 ping
    "#;
    let dir = tempfile::tempdir().unwrap();
    let mut command = std::process::Command::new("unshare");
    command
        .args(["--net", "sh", "-c", script, "sh", KVD])
        .arg(Peer::Redis.get_tool_path("cli"))
        .current_dir(dir.path());
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(output.starts_with("DENIED ") && output.ends_with("\nOK\nOK\nPONG\n"), "{output}");
}

#[test]
fn debug_reload_loses_no_concurrent_write() {
    let server = start_kvd(&[]);
    let mut admin = server.connect();
    let mut writer = server.connect();
    admin.assert_reply("DEBUG POPULATE 20000", "OK");
    admin.send("DEBUG RELOAD");
    for expected_count in 1.. {
        assert_eq!(writer.call_int("INCR n"), expected_count);
        if admin.receive_with_timeout(std::time::Duration::from_millis(1)).is_some() {
            return assert_eq!(writer.call_int("INCR n"), expected_count + 1);
        }
    }
}

#[test]
fn cancelled_background_save_leaves_no_file_and_no_failure() {
    let mut server = start_kvd(&[]);
    let mut client = server.connect();
    // The snapshot cannot begin before the transaction ends.
    client.assert_transcript(
        "SET k v => OK
         MULTI => OK
         BGSAVE => QUEUED
         BGSAVE CANCEL => QUEUED
         EXEC => [Background saving scheduled, Background saving cancelled]",
    );
    wait_until("the save has ended", || client.get_info_int("rdb_bgsave_in_progress") == 0);
    assert_eq!(client.get_info_field("rdb_last_bgsave_status"), "ok");
    assert!(!server.dir().join("dump.rdb").exists());
    client.assert_reply("BGSAVE", "Background saving started");
    wait_until("the next save has succeeded", || client.get_info_int("rdb_saves") == 1);
    client.send("SHUTDOWN SAFE");
    assert!(server.wait().success());
}
