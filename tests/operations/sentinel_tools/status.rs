use kvd_testkit::{Certificates, Disk, Peer, Port, ServerBuilder, Signal};

use super::*;
use crate::failover_group::{build_sentinel_config, start_data_node};

#[test]
fn exit_code_reflects_group_health() {
    let mut group = start_protected_group();
    let report = wait_for_status(&group.sentinels[0], 0, &["layout"]);
    assert_eq!(report["master"], format_address(&group.servers[0]));
    assert!(report["can_fail_over"] == true && report["sync_members"] == 3, "{report}");
    assert_eq!(collect_field(&report["servers"], "role"), ["master", "replica", "replica"]);
    assert_eq!(collect_field(&report["servers"], "member"), [true; 3]);
    assert_eq!(collect_field(&report["sentinels"], "voter"), [true; 3]);
    assert_eq!(report["servers"][1]["version"], concat!("kvd ", env!("CARGO_PKG_VERSION")));
    assert_output(&group.sentinels[0], "master", 0, &[&format_address(&group.servers[0])]);
    assert_output(
        &group.sentinels[0],
        "status other",
        2,
        &["no group is named \"other\"; the sentinels monitor g"],
    );
    assert_output(&group.sentinels[0], "status --no-such-flag", 64, &["--no-such-flag"]);

    // Frozen nodes must not delay the command, which would otherwise wait for the 600 s timeout.
    group.servers[2].signal(Signal::SIGSTOP);
    group.sentinels[2].signal(Signal::SIGSTOP);
    for sentinel in &group.sentinels[..2] {
        for node_kind in ["REPLICAS", "SENTINELS"] {
            sentinel.connect().wait_for_reply(&format!("SENTINEL {node_kind} g"), "[...s_down...]");
        }
    }
    let advice = format!("kvsentinel forget g {}", format_address(&group.servers[2]));
    RunningCommand::start(&mut build_command(&group.sentinels[0], "status --timeout 600"))
        .assert_exit(1, &["DEGRADED", &advice]);
    let report = wait_for_status(&group.sentinels[0], 1, &["replica-down", "sentinel-down"]);
    assert!(
        report["can_fail_over"] == true && find_node_entry(&report, &group.servers[1])["linked"] == true,
        "{report}"
    );
    assert_output(&group.sentinels[2], "status --timeout 0.2", 3, &["no sentinel replies"]);
    let args = format!("status --sentinel {}", format_address(&group.sentinels[1]));
    assert_output(&group.sentinels[2], &args, 1, &["DEGRADED"]);

    group.sentinels[1].kill();
    assert_eq!(wait_for_status(&group.sentinels[0], 1, &["no-quorum"])["can_fail_over"], false);
    group.servers[0].kill();
    assert_eq!(wait_for_status(&group.sentinels[0], 2, &["no-master", "no-quorum"])["master"], Value::Null);
    assert_output(&group.sentinels[0], "master", 2, &["no master"]);
    assert_output(&group.sentinels[0], "status --wait 0.3", 2, &["NO MASTER", "NOT POSSIBLE"]);
}

#[test]
fn watch_prints_changes_and_survives_loss_of_seed_sentinel() {
    let mut group = start_unprotected_group();
    let mut watch = RunningCommand::start(&mut build_command(&group.sentinels[0], "status --watch --json"));
    watch.wait_for_output(r#""health":"healthy""#);
    assert_output(&group.sentinels[0], "status --protected", 1, &["lossless-failover is off"]);
    group.sentinels[0].kill();
    watch.wait_for_output(r#""code":"sentinel-down""#);
}

#[test]
fn layout_warning_appears_for_two_hosts_but_not_three() {
    let master = start_data_node(prepare_kvd(), None);
    let build_bind_args = |host: &str| ["--bind", "127.0.0.1", host].map(String::from);
    let _replica = start_data_node(
        prepare_kvd().args(build_bind_args("127.0.0.2")).args(["--replica-announce-ip", "127.0.0.2"]),
        Some(&master),
    );
    let start_sentinel = |host| {
        let config = build_sentinel_config(&master).replace(" 2\n", " 1\n");
        prepare_kvsentinel(&format!("{config}sentinel announce-ip {host}\n"))
            .args(build_bind_args(host))
            .start()
    };
    let sentinels = ["127.0.0.2", "127.0.0.3"].map(start_sentinel);
    wait_until("the layout warning appears", || {
        let (exit_code, text) = run_command(&mut build_command(&sentinels[0], "status"));
        exit_code == 0
            && text.split_whitespace().collect::<Vec<_>>().join(" ").contains("needs 2 of its 2 sentinels")
    });
    let _third_sentinel = start_sentinel("127.0.0.4");
    wait_until("there are no findings", || {
        run_json(&sentinels[0], "status").1["groups"][0]["findings"] == serde_json::json!([])
    });
}

#[test]
fn password_mismatch_and_wrong_announced_address_are_reported() {
    let group = start_unprotected_group();
    group.sentinels[1].connect().assert_reply("SENTINEL SET g auth-pass mistyped", "OK");
    let report = wait_for_status(&group.sentinels[0], 1, &["login-refused"]);
    let findings = report["findings"].to_string();
    assert!(
        findings
            .contains(&format!("credentials of sentinel {}: WRONGPASS", format_address(&group.sentinels[1])))
    );
    assert!(!findings.contains("mistyped") && report["servers"][0]["state"] == "up", "{report}");
    group.sentinels[1].connect().assert_reply(&format!("SENTINEL SET g auth-pass {PASSWORD}"), "OK");
    wait_for_status(&group.sentinels[0], 0, &[]);

    let unused_port = Port::reserve();
    let builder = prepare_kvd().args(["--replica-announce-port", &unused_port.to_string()]);
    let _replica = start_data_node(builder, Some(&group.servers[0]));
    wait_until("the address is flagged", || {
        let findings = wait_for_status(&group.sentinels[0], 1, &[])["findings"].to_string();
        findings.contains(&format!("{} is attached, but was never reached", unused_port.address()))
    });
}

#[test]
fn foreign_server_is_reported_and_removed_by_forget() {
    let mut group = start_protected_group();
    let other_master = start_data_node(prepare_kvd(), None);
    let foreign_server = &mut group.servers[2];
    foreign_server.connect().assert_reply("GROUP LEAVE", "OK");
    foreign_server.connect().assert_reply(&format!("REPLICAOF 127.0.0.1 {}", other_master.port()), "OK");
    let report = wait_for_status(&group.sentinels[0], 1, &["stranger"]);
    assert_eq!(find_node_entry(&report, foreign_server)["state"], "stranger");
    wait_until("the foreign server is removed", || {
        run_command(&mut build_command(
            &group.sentinels[0],
            &format!("forget g {}", format_address(foreign_server)),
        ));
        run_json(&group.sentinels[0], "status").0 == 0
    });
}

#[test]
fn full_disk_is_reported() {
    let master = start_data_node(prepare_kvd(), None);
    let disk = Disk::default();
    let _replica = start_data_node(prepare_kvd().disk(&disk), Some(&master));
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master).replace(" 2\n", " 1\n")).start();
    assert_output(&sentinel, "status --wait 30 --protected", 0, &[]);
    disk.set_full(true);
    master.connect().assert_reply("SET k v", "OK");
    let report = wait_for_status(&sentinel, 1, &["disk", "no-candidate"]);
    assert_eq!(report["can_fail_over"], false);
}

#[test]
fn sentinel_disagreement_is_reported() {
    let masters = [(); 2].map(|()| start_data_node(prepare_kvd(), None));
    let sentinels =
        masters.each_ref().map(|master| prepare_kvsentinel(&build_sentinel_config(master)).start());
    let (_, status) =
        run_json(&sentinels[0], &format!("status --sentinel {}", format_address(&sentinels[1])));
    let report = &status["groups"][0];
    assert!(collect_field(&report["findings"], "code").contains(&"disagreement".into()), "{report}");
    assert_eq!(find_node_entry(report, &sentinels[1])["master"], format_address(&masters[1]));
}

#[test]
fn group_names_are_escaped_and_each_group_has_one_row() {
    let unused_port = Port::reserve();
    let sentinel = prepare_kvsentinel(&format!("sentinel monitor a;b$c 127.0.0.1 {unused_port} 1\n")).start();
    assert_output(&sentinel, "status", 2, &["kvsentinel failover 'a;b$c' --force"]);
    assert_output(&sentinel, "status x\x1b[2J", 2, &["x\\u{1b}[2J"]);
    sentinel.connect().assert_reply(&format!("SENTINEL MONITOR second 127.0.0.1 {unused_port} 1"), "OK");
    assert_output(&sentinel, "status", 2, &["\na;b$c ", "\nsecond "]);
    assert_output(&sentinel, "pause", 64, &["pass one of them as GROUP: a;b$c, second"]);
}

#[test]
fn status_authenticates_with_password_file_over_tls() {
    let certificates = Certificates::generate();
    let unused_port = Port::reserve();
    let builder = prepare_kvsentinel(&format!("sentinel monitor g 127.0.0.1 {unused_port} 1\n"));
    let sentinel = builder.password(PASSWORD).tls(&certificates).start();
    let build_status_command = || {
        let mut command = build_command(&sentinel, "status");
        command.args(certificates.build_cli_flags());
        command
    };
    let (exit_code, text) = run_command(&mut build_status_command());
    assert!(exit_code == 3 && text.contains("a password is required"), "{text}");
    let (exit_code, text) = run_command(build_status_command().args(["--sentinel-password", "mistyped"]));
    assert!(
        exit_code == 3 && text.contains("reject the credentials") && !text.contains("no sentinel replies"),
        "{text}"
    );
    let file = sentinel.dir().join("password");
    assert_eq!(run_command(build_status_command().env("KVSENTINEL_PASSWORD_FILE", &file)).0, 64);
    fs::write(&file, format!("{PASSWORD}\r\n")).unwrap();
    assert_eq!(run_command(build_status_command().env("KVSENTINEL_PASSWORD_FILE", &file)).0, 2);
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn commands_support_redis_and_valkey_sentinels() {
    for peer in Peer::ALL {
        let sentinel = |_, config: &str| -> ServerBuilder { peer.prepare_sentinel(config) };
        let mut group = Group::start_with(|_| peer.prepare_server(), sentinel);
        let report = wait_for_status(&group.sentinels[0], 0, &["unprotected"]);
        assert!(report["can_fail_over"] == true && report["servers"][1]["lag_bytes"].is_u64(), "{report}");
        for node_kind in ["servers", "sentinels"] {
            let versions = collect_field(&report[node_kind], "version");
            assert!(
                versions.iter().all(|version| version.as_str().unwrap().starts_with(peer.name())),
                "{report}"
            );
        }
        let first_sentinel = &group.sentinels[0];
        assert_output(first_sentinel, "pause", 1, &["only kvsentinel"]);
        assert_output(first_sentinel, "history", 1, &["only kvsentinel"]);
        assert_output(first_sentinel, "failover", 1, &["--force"]);
        assert_output(first_sentinel, "failover --force", 0, &["Warning: writes", "is the master of g"]);
        group.sentinels[2].kill();
        wait_for_status(&group.sentinels[0], 1, &["sentinel-down"]);
    }
}
