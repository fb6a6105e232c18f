use super::*;

#[test]
fn cli_prints_raw_readable_and_json_formats() {
    let server = start_kvd(&[]);
    server.connect().call_pipeline(["HSET h a 1", "RPUSH l x \"\\xff\\x1b\"", "ZADD z 1.5 m inf n"]);
    for (arguments, expected) in [
        ("INCRBY n -5", "-5"),
        ("HGETALL h", "a\n1"),
        ("GET nothing", ""),
        ("-3 HGETALL h", "a 1"),
        ("-n 2 -r 2 INCR n", "1\n2"),
        ("--no-raw GET nothing", "(nil)"),
        ("--no-raw LRANGE l 0 -1", "1) \"x\"\n2) \"\\xff\\x1b\""),
        ("--no-raw -3 HGETALL h", "1# \"a\" => \"1\""),
        ("--no-raw EVAL return{1,{2,{}}} 0", "1) (integer) 1\n2) 1) (integer) 2\n   2) (empty array)"),
        ("--json HGETALL h", r#"{"a":"1"}"#),
        ("--json -2 HGETALL h", r#"["a","1"]"#),
        ("--json LRANGE l 0 -1", r#"["x",{"hex":"ff1b"}]"#),
        ("--json ZMSCORE z m n o", r#"[1.5,"inf",null]"#),
        ("--json EVAL return{map={[1]=2}} 0", "[[1,2]]"),
    ] {
        assert_eq!(
            capture_stdout(&mut build_cli_command_for(&server, arguments)),
            format!("{expected}\n"),
            "{arguments}"
        );
    }
    assert!(
        capture_stdout(&mut build_cli_command_for(&server, "--no-raw INFO server"))
            .starts_with("# Server\nredis_version:")
    );
}

#[test]
fn exit_code_identifies_error_class() {
    let mut server = start_kvd(&[]);
    let run_cli = |arguments, input: &str| {
        run_with_input(&mut build_cli_command_for(&server, arguments), input.as_bytes())
    };
    let (exit_code, stdout, stderr) = run_cli("LPUSH l", "");
    assert!((exit_code, stdout.as_str()) == (1, "") && stderr.starts_with("ERR wrong number"), "{stderr}");
    assert!(run_cli("--json LPUSH l", "").1.starts_with(r#"{"error":"ERR wrong number"#));
    assert_eq!(run_cli("", "SET a b\nMULTI\nINCR a\nEXEC").0, 1);
    assert_eq!(run_cli("--pattern x", "").0, 2);
    assert_eq!(run_cli("CLIENT REPLY OFF", "").0, 2);
    assert_eq!(
        run_cli("", "PING\nSET \"a\nPING"),
        (2, "PONG\n".into(), "kvd cli: line 2: unbalanced quotes\n".into())
    );
    assert_eq!(run_cli("-t 0.05 BLPOP empty 0", "").0, 3);
    assert_eq!(run_cli("-n 99 PING", "").0, 3);
    assert_eq!(run_cli("SHUTDOWN", ""), (0, String::new(), String::new()));
    server.wait();
    assert_eq!(run_with_input(&mut build_cli_command_for(&server, "PING"), b"").0, 3);
}

#[test]
fn reads_commands_and_values_from_standard_input() {
    let server = start_kvd(&[]);
    let script =
        "\u{feff}SET a \"x y\"\r\n\r\n# it's a comment\r\nUNSUBSCRIBE p q\r\nSELECT 1\r\nQUIT\r\nEXISTS a";
    let expected = "OK\nunsubscribe\np\n0\nunsubscribe\nq\n0\nOK\nOK\n0\n";
    assert_eq!(run_with_input(&mut build_cli_command_for(&server, ""), script.as_bytes()).1, expected);
    server.connect().assert_reply("GET a", "'x y'");
    assert_eq!(run_with_input(&mut build_cli_command_for(&server, "-x SET b"), b"\0\xff\r\n").0, 0);
    assert_eq!(server.connect().call("GET b"), Value::bulk(b"\0\xff\r\n"));
    server.connect().call("SETRANGE long 70000000 x");
    assert_eq!(capture_stdout(&mut build_cli_command_for(&server, "GET long")).len(), 70_000_002);
}

#[test]
fn cli_reads_password_from_flag_environment_or_file() {
    let builder = ServerBuilder::server(KVD)
        .password("-secret")
        .file("password", "\u{feff}-secret\r\n")
        .file("empty", "");
    let server = builder.args(["--unixsocket", "socket"]).start();
    server.connect().call("ACL SETUSER ada on >hers +@all");
    assert_eq!(capture_stdout(&mut build_cli_command_for(&server, "-a -secret PING")), "PONG\n");
    assert_eq!(
        capture_stdout(build_cli_command_for(&server, "--user ada ACL WHOAMI").env("KVD_PASSWORD", "hers")),
        "ada\n"
    );
    assert_eq!(
        capture_stdout(
            build_cli_command("-s socket --password-file password PING").current_dir(server.dir())
        ),
        "PONG\n"
    );
    assert_eq!(
        run_with_input(
            build_cli_command("-s socket --password-file empty PING").current_dir(server.dir()),
            b""
        )
        .0,
        2
    );
    assert_eq!(run_with_input(&mut build_cli_command_for(&server, "--user ada PING"), b"").0, 2);
    let (exit_code, _, stderr) = run_with_input(&mut build_cli_command_for(&server, "-a guess PING"), b"");
    assert!(exit_code == 3 && stderr.contains("WRONGPASS") && !stderr.contains("guess"), "{stderr}");
}

#[test]
fn cli_connects_over_tls() {
    let certificates = Certificates::generate();
    let server = ServerBuilder::server(KVD).tls(&certificates).start();
    assert_eq!(
        capture_stdout(build_cli_command_for(&server, "").args(certificates.build_cli_flags()).arg("PING")),
        "PONG\n"
    );
    assert_eq!(run_with_input(&mut build_cli_command_for(&server, "PING"), b"").0, 3);
}

#[test]
fn scan_lists_keys_and_bigkeys_reports_largest() {
    let server = start_kvd(&[]);
    server.connect().call_pipeline((1..=30).map(|size| format!("SET key:{size} {}", "x".repeat(size))));
    server.connect().call("RPUSH queue a b");
    assert_eq!(
        capture_stdout(&mut build_cli_command_for(&server, "--scan --count 3 --pattern key:1?"))
            .lines()
            .count(),
        10
    );
    let report: serde_json::Value =
        capture_stdout(&mut build_cli_command_for(&server, "--bigkeys --count 3 --json")).parse().unwrap();
    let largest_keys =
        [30, 29, 28].map(|size| serde_json::json!({ "key": format!("key:{size}"), "size": size }));
    assert_eq!(
        report["string"],
        serde_json::json!({ "keys": 30, "unit": "bytes", "total": 465, "biggest": largest_keys })
    );
    let table = capture_stdout(&mut build_cli_command_for(&server, "--bigkeys"));
    assert!(
        table.lines().any(|row| row.split_whitespace().eq(["list", "1", "items", "2", "2", "\"queue\""])),
        "{table}"
    );
}

#[test]
fn hotkeys_ranks_the_keys_in_use() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut capture_under_load = |arguments| {
        let mut command = build_cli_command_for(&server, arguments);
        let cli_thread = std::thread::spawn(move || capture_stdout(&mut command));
        wait_until("the measurement ends", || {
            client.call_pipeline(["GET hot", "GET hot", "GET hot", "GET 'a\nb'"]);
            cli_thread.is_finished()
        });
        cli_thread.join().unwrap()
    };
    let report: serde_json::Value = capture_under_load("--hotkeys 1 --json").parse().unwrap();
    assert_eq!(report["by-net-bytes"]["keys"][0]["key"], "hot", "{report}");
    let text = capture_under_load("--hotkeys 1");
    let (_, network_table) = text.split_once("NETWORK BYTES").unwrap();
    let keys = Vec::from_iter(network_table.lines().filter_map(|row| row.split_whitespace().last()));
    assert_eq!(keys, ["KEY", "\"hot\"", "\"a\\nb\""], "{text}");

    client.assert_transcript("HOTKEYS GET => nil\nHOTKEYS START METRICS 1 CPU => OK");
    let (exit_code, _, stderr) = run_with_input(&mut build_cli_command_for(&server, "--hotkeys"), b"");
    assert!(exit_code != 0 && stderr.contains("already in progress"), "{stderr}");
}

#[test]
fn subscribe_and_monitor_stream_until_server_exits() {
    let mut server = start_kvd(&[]);
    let spawn_cli = |arguments, file| {
        Process::spawn(
            build_cli_command_for(&server, arguments)
                .stdout(std::fs::File::create(server.dir().join(file)).unwrap()),
        )
    };
    let mut subscriber = spawn_cli("--json SUBSCRIBE a b", "messages");
    let _monitor = spawn_cli("MONITOR", "commands");
    wait_until("both listen", || {
        server.read_file("messages").lines().count() == 2 && !server.read_file("commands").is_empty()
    });
    server.connect().assert_reply("PUBLISH b hello", "1");
    wait_until("the message is shown", || {
        server.read_file("messages").ends_with("[\"message\",\"b\",\"hello\"]\n")
    });
    wait_until("the command is shown", || {
        server.read_file("commands").contains("\"PUBLISH\" \"b\" \"hello\"")
    });
    server.kill();
    assert_eq!(subscriber.wait().code(), Some(3));
}

#[test]
fn cli_discovers_master_through_any_reachable_sentinel() {
    let master = ServerBuilder::server(KVD).password("data").start();
    let config = format!("sentinel monitor g 127.0.0.1 {} 2\nsentinel auth-pass g data\n", master.port());
    let unused_port = Port::reserve();
    let open_sentinel = start_kvsentinel(&config);
    let authenticated_sentinel =
        ServerBuilder::new(KVSENTINEL).config("sentinel.conf", &config).password("watch").start();
    let run_via_sentinels = |sentinels: String, arguments| {
        run_with_input(
            &mut build_cli_command(&format!("-a data -t 30 --sentinel {sentinels} {arguments}")),
            b"",
        )
    };
    assert_eq!(
        run_via_sentinels(format!("{},{}", unused_port.address(), open_sentinel.address()), "ECHO a").1,
        "a\n"
    );
    assert_eq!(
        run_via_sentinels(
            authenticated_sentinel.address().to_string(),
            "--sentinel-password watch --group g ECHO b"
        )
        .1,
        "b\n"
    );
    let (exit_code, _, stderr) = run_via_sentinels(open_sentinel.address().to_string(), "--group other PING");
    assert!(exit_code == 3 && stderr.contains("no group named \"other\""), "{stderr}");

    let mut status_command = Command::new(KVSENTINEL);
    status_command.args([
        "status",
        "--json",
        "--password",
        "watch",
        "--sentinel",
        &authenticated_sentinel.address().to_string(),
    ]);
    let report: serde_json::Value = serde_json::from_slice(&status_command.output().unwrap().stdout).unwrap();
    assert_eq!(report["groups"][0]["servers"][0]["address"], master.address().to_string());
}
