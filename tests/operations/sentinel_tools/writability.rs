//! `healthy` means that a write would be acknowledged now.

use kvd_testkit::{Disk, Peer, ServerBuilder, Signal};

use super::*;
use crate::failover_group::{build_sentinel_config, start_data_node};

/// A master, its replica, and a sentinel that does not replace a silent master within a test.
fn start_group(create_server: impl Fn() -> ServerBuilder) -> [Server; 3] {
    let master = start_data_node(create_server(), None);
    let replica = start_data_node(create_server(), Some(&master));
    let sentinel = prepare_kvsentinel(
        &build_sentinel_config(&master).replace(" 2\n", " 1\n").replace("g 1000", "g 600000"),
    )
    .start();
    wait_for_status(&sentinel, 0, &[]);
    [master, replica, sentinel]
}

/// Runs the command that ends a finding's advice.
fn run_advised_command(finding: &Value) {
    let (_, arguments) = finding["advice"].as_str().unwrap().split_once(": kvd ").expect("a command");
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvd"));
    let (exit_code, text) = run_command(command.args(arguments.split(' ')).env("KVD_PASSWORD", PASSWORD));
    assert_eq!(exit_code, 0, "{text}");
}

fn assert_blockers_are_reported_and_fixed(create_server: impl Fn() -> ServerBuilder) {
    let [master, replica, sentinel] = start_group(create_server);
    for (command, blocker_code) in [
        ("CONFIG SET maxmemory 1", "out-of-memory"),
        ("CONFIG SET min-replicas-to-write 2", "too-few-replicas"),
        ("CLIENT PAUSE 600000 WRITE", "paused"),
    ] {
        master.connect().assert_reply(command, "OK");
        let report = wait_for(blocker_code, || {
            let report = wait_for_status(&sentinel, 1, &["writes-blocked"]);
            // The advice has figures from INFO, which may be a second older than the code.
            let has_current_values = !report["findings"][0]["message"].as_str()?.ends_with("maxmemory is 0");
            (report["write_blocker"] == blocker_code && has_current_values).then_some(report)
        });
        assert!(report["writable"] == false && report["findings"][0]["code"] == "writes-blocked", "{report}");
        assert_output(&sentinel, "status", 1, &["NO WRITES", "does not accept writes"]);
        run_advised_command(&report["findings"][0]);
        // Another value on the replica would be drift.
        let reply = master.connect().call("CONFIG GET min-replicas-to-write");
        let replica_count = reply.as_list().unwrap()[1].as_str().unwrap();
        replica.connect().assert_reply(&format!("CONFIG SET min-replicas-to-write {replica_count}"), "OK");
        assert_eq!(wait_for_status(&sentinel, 0, &[])["writable"], true);
        master.connect().assert_transcript("SET key value => OK\nCONFIG SET maxmemory 0 => OK");
    }
}

#[test]
fn write_blocker_is_first_finding_and_advised_command_fixes_it() {
    assert_blockers_are_reported_and_fixed(prepare_kvd);
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn write_blockers_of_redis_and_valkey_are_reported() {
    for peer in Peer::ALL {
        assert_blockers_are_reported_and_fixed(|| peer.prepare_server());
    }
}

#[test]
fn unresponsive_master_is_unhealthy_before_down_after_elapses() {
    let [mut master, _replica, sentinel] = start_group(prepare_kvd);
    master.signal(Signal::SIGSTOP);
    wait_for_status(&sentinel, 2, &["no-master"]);
    assert_output(&sentinel, "status", 2, &["has not replied for"]);
    master.signal(Signal::SIGCONT);
    wait_for_status(&sentinel, 0, &[]);
}

#[test]
fn halted_replica_is_first_finding_and_flagged_as_down() {
    let master = start_data_node(prepare_kvd().args(["--lossless-failover", "no"]), None);
    let replica = start_data_node(prepare_kvd().args(["--databases", "2"]), Some(&master));
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master).replace(" 2\n", " 1\n")).start();
    wait_for_status(&sentinel, 1, &["drift"]);
    master.connect().assert_transcript("SELECT 5 => OK\nSET key value => OK");
    let report = wait_for_status(&sentinel, 1, &["replica-halted"]);
    assert!(
        report["findings"][0]["code"] == "replica-halted"
            && find_node_entry(&report, &replica)["state"] == "halted",
        "{report}"
    );
    let text = run_command(&mut build_command(&sentinel, "status")).1;
    assert!(!text.contains("masterauth") && !text.contains("priority 0"), "{text}");
    sentinel
        .connect()
        .assert_reply("SENTINEL REPLICAS g", "[[...'flags', 's_down,slave', ...'replication-halted'...]]");

    master.connect().assert_reply("FLUSHALL", "OK");
    run_advised_command(&report["findings"][0]);
    wait_for_status(&sentinel, 1, &["drift"]);
    sentinel.connect().assert_reply("SENTINEL REPLICAS g", "[[...'flags', 'slave', ...]]");
}

#[test]
fn disk_faults_and_busy_script_are_first_findings() {
    let disk = Disk::default();
    let master = start_data_node(prepare_kvd().disk(&disk).args(["--busy-reply-threshold", "100"]), None);
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master).replace("g 1000", "g 600000")).start();
    let wait_for_blocker = |blocker_code: Value| {
        wait_for(&format!("write_blocker is {blocker_code}"), || {
            let report = run_json(&sentinel, "status").1["groups"][0].take();
            (report["write_blocker"] == blocker_code && report["writable"] == blocker_code.is_null())
                .then_some(report)
        })
    };
    let faults = [("disk-stalled", Disk::block_writes as fn(&Disk, bool)), ("aof-failed", Disk::set_full)];
    for (blocker_code, set_fault) in faults {
        wait_for_blocker(Value::Null);
        let mut writer = master.connect();
        set_fault(&disk, true);
        writer.send("SET key value");
        assert_eq!(wait_for_blocker(blocker_code.into())["findings"][0]["code"], "writes-blocked");
        set_fault(&disk, false);
    }
    wait_for_blocker(Value::Null);
    let mut script_client = master.connect();
    script_client.send("EVAL 'while true do end' 0");
    run_advised_command(&wait_for_blocker("busy".into())["findings"][0]);
    wait_for_blocker(Value::Null);
}
