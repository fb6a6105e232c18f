use kvd_testkit::Signal;

use super::*;

fn start_drill(group: &Group, args: &str) -> RunningCommand {
    RunningCommand::start(build_command(&group.sentinels[0], args).env("KVD_PASSWORD", PASSWORD))
}

#[test]
fn drill_switches_over_and_back_and_deletes_its_key() {
    let group = start_protected_group();
    let mut drill_process = start_drill(
        &group,
        &format!("drill --json --switch-back --to {}", format_address(&group.servers[1])),
    );
    drill_process.assert_exit(0, &[]);
    let result: Value = drill_process.read_output().parse().unwrap();
    assert!(result["passed"] == true && result["switched_back"] == true, "{result}");
    assert_eq!(result["new_master"], format_address(&group.servers[1]));
    let writes = &result["writes"];
    assert!(writes["kept"] == writes["acknowledged"] && writes["kept"].as_u64() >= Some(3), "{result}");
    group.servers[0].connect().assert_transcript("ROLE => ['master', ...]\nDBSIZE => 0");
}

#[test]
fn drill_rejects_unhealthy_group_and_fails_above_max_outage() {
    let group = start_unprotected_group();
    assert_output(&group.sentinels[0], "drill", 2, &["the canary cannot write", "a password is required"]);
    assert_output(&group.sentinels[0], "pause", 0, &[]);
    start_drill(&group, "drill").assert_exit(2, &["did not start", "paused"]);
    assert_output(&group.sentinels[0], "history", 0, &["No failover"]);
    assert_output(&group.sentinels[0], "resume", 0, &[]);
    start_drill(&group, "drill --max-outage 0")
        .assert_exit(1, &[" 0 lost", "FAILED: the outage of ", " ms exceeds --max-outage 0"]);
}

#[test]
fn observe_measures_failover_of_frozen_master() {
    let mut group = start_protected_group();
    let mut drill_process = start_drill(&group, "drill --observe --timeout 600");
    drill_process.wait_for_output("cause the fault now");
    group.servers[0].signal(Signal::SIGSTOP);
    drill_process.assert_exit(0, &[" 0 lost", "PASSED"]);
    let (_, history) = run_json(&group.sentinels[0], "history");
    assert_eq!(collect_field(&history["failovers"], "cause"), ["master-down"], "{history}");
}

#[test]
fn interrupted_drill_counts_lost_writes_and_deletes_its_key() {
    let group = start_unprotected_group();
    let mut drill_process = start_drill(&group, "drill --observe");
    drill_process.wait_for_output("cause the fault now");
    let mut master = group.servers[0].connect();
    let key = master.call_text("RANDOMKEY");
    assert!(master.call_int(&format!("TTL {key}")) > 0);
    master.wait_for_reply(&format!("BITFIELD {key} GET u8 0"), "[255]");
    master.assert_reply(&format!("BITFIELD {key} SET u7 0 0"), "[127]");
    drill_process.process.signal(Signal::SIGINT);
    drill_process.assert_exit(1, &["interrupted", "7 acknowledged writes were lost"]);
    master.assert_reply("DBSIZE", "0");
}
