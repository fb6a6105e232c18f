//! Notification and reconfiguration scripts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use kvd_testkit::{Port, Server, wait_until};

use crate::failover_group::*;

/// Installs a script that appends its arguments to the file `calls`, each in brackets, and then runs
/// `script_body`.
fn install_script(sentinel: &Server, script_body: &str) {
    let temporary_path = sentinel.dir().join("draft");
    let script = sentinel.dir().join("a script");
    fs::write(
        &temporary_path,
        format!("#!/bin/sh\necho \"$(printf '[%s]' \"$@\")\" >> calls\n{script_body}\n"),
    )
    .unwrap();
    fs::set_permissions(&temporary_path, fs::Permissions::from_mode(0o755)).unwrap();
    // If this process wrote the script, a child of another test could inherit the open file, and exec would
    // fail with ETXTBSY.
    assert!(Command::new("cp").args([temporary_path, script]).status().unwrap().success());
    fs::write(sentinel.dir().join("calls"), "").unwrap();
}

/// Starts a sentinel that has just published `+set`, and publishes no further event by itself.
fn start_with_notification_script(name: &str, periods: &str, script_body: &str) -> (Server, Port) {
    let master = Port::reserve();
    let sentinel = prepare_kvsentinel(&format!(
        "sentinel deny-scripts-reconfig no
         sentinel monitor {name} 127.0.0.1 {master} 2
         sentinel down-after-milliseconds {name} 600000"
    ))
    .start();
    install_script(&sentinel, script_body);
    sentinel.connect().assert_transcript(&format!(
        "SENTINEL DEBUG {periods} => OK
         SENTINEL SET {name} notification-script calls => -ERR Notification script seems non existing or non executable...
         SENTINEL SET {name} notification-script 'a script' => OK"
    ));
    (sentinel, master)
}

#[test]
fn script_arguments_are_not_interpreted_by_a_shell() {
    let name = "$(id);`id`*";
    let (sentinel, master) = start_with_notification_script(name, "script-retry-delay 1", "");
    let expected_call = format!("[+set][master {name} 127.0.0.1 {master} notification-script a script]\n");
    wait_until("the script has run", || sentinel.read_file("calls") == expected_call);
    sentinel.connect().assert_reply("SENTINEL MASTERS", "[[...'notification-script', 'a script'...]]");
}

#[test]
fn exit_code_1_is_retried_and_exit_code_2_is_not() {
    for (exit_code, expected_run_count) in [(1, 10), (2, 1)] {
        let (sentinel, _master) =
            start_with_notification_script("g", "script-retry-delay 1", &format!("exit {exit_code}"));
        sentinel.wait_for_log(&format!("-script-error a script 0 {exit_code}"));
        assert_eq!(sentinel.read_file("calls").lines().count(), expected_run_count);
        sentinel.connect().assert_reply("SENTINEL PENDING-SCRIPTS", "[]");
    }
}

#[test]
fn timed_out_script_is_killed_and_rescheduled() {
    let (sentinel, _master) = start_with_notification_script("g", "script-max-runtime 100", "exec sleep 60");
    sentinel.wait_for_log("-script-timeout a script");
    sentinel.connect().wait_for_reply(
        "SENTINEL PENDING-SCRIPTS",
        "[['argv', ['a script', '+set', ...], 'flags', 'scheduled', 'pid', '0', 'run-delay', ..., 'retry-num', '1']]",
    );
}

#[test]
fn queue_and_running_scripts_are_bounded() {
    let (sentinel, _master) =
        start_with_notification_script("g", "script-retry-delay 600000", "exec sleep 60");
    let mut client = sentinel.connect();
    client.assert_reply(&format!("SENTINEL SET g{}", " quorum 2".repeat(300)), "OK");
    wait_until("the queue is full", || {
        [
            client.get_info_int("sentinel_running_scripts"),
            client.get_info_int("sentinel_scripts_queue_length"),
        ] == [16, 256]
    });
    // Terminates the running scripts.
    fs::remove_file(sentinel.dir().join("a script")).unwrap();
    client.assert_reply("SENTINEL DEBUG script-max-runtime 1", "OK");
    wait_until("no script is running", || client.get_info_int("sentinel_running_scripts") == 0);
}

#[test]
fn each_sentinel_runs_the_reconfiguration_script_once_with_its_role() {
    let group = Group::start_with(
        |_| prepare_kvd(),
        |_, config| prepare_kvsentinel(&format!("{config}sentinel deny-scripts-reconfig no")),
    );
    group.sentinels.iter().for_each(|sentinel| install_script(sentinel, ""));
    group.send_to_all_sentinels("SENTINEL SET g client-reconfig-script 'a script'");
    group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g", "OK");
    let old_port = group.servers[0].port();
    let new_port = group.servers[group.wait_for_new_master(0)].port();
    for (sentinel, role) in group.sentinels.iter().zip(["leader", "observer", "observer"]) {
        let expected_call = format!("[g][{role}][start][127.0.0.1][{old_port}][127.0.0.1][{new_port}]\n");
        wait_until("the script has run", || sentinel.read_file("calls") == expected_call);
    }
}
