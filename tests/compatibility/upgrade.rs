//! A rolling upgrade of a protected group from the released binaries, as in docs/runbooks/upgrade.md.
//!
//! Host `i` runs server `i` and sentinel `i`. `KVD_RELEASED_BIN` is the directory with the released `kvd` and
//! `kvsentinel`.

use std::process::Command;

use crate::common::*;
use crate::failover_group::load::WriteLoad;
use crate::failover_group::{
    Group, PASSWORD, SENTINEL_CONFIG_FILE, SERVER_CONFIG_FILE, extend_down_after, get_group_field,
    get_master_port,
};

/// The initial master's host, which is upgraded last.
const LAST_HOST: usize = 0;

/// Its timeouts are long enough that a stall of the machine removes no member and starts no failover.
fn start_released_group() -> Group {
    let [kvd_path, kvsentinel_path] = ["kvd", "kvsentinel"].map(find_released_program);
    let group = Group::start_with(
        |_| ServerBuilder::server(&kvd_path).args(["--sync-timeout", "3000"]),
        |_, config| {
            let config = config.replace("down-after-milliseconds g 1000", "down-after-milliseconds g 10000");
            ServerBuilder::new(&kvsentinel_path).config(SENTINEL_CONFIG_FILE, config)
        },
    );
    assert!(group.is_protected, "the released binaries did not form a protected group");
    group
}

/// Restarts both daemons of `host` on the binaries under test, and runs the runbook's health check.
fn upgrade_host(group: &mut Group, host: usize) {
    println!("upgrading host {host}");
    let mut daemons = [(&mut group.servers[host], KVD), (&mut group.sentinels[host], KVSENTINEL)];
    daemons.iter_mut().for_each(|(daemon, _)| daemon.signal(Signal::SIGTERM));
    for (daemon, program) in daemons {
        let status = daemon.wait();
        assert!(status.success(), "the daemon on port {} ended with {status} on SIGTERM", daemon.port());
        daemon.restart_with_program(program);
    }
    let output = Command::new(KVSENTINEL)
        .args(["status", "g", "--protected", "--wait", &TIMEOUT.as_secs().to_string()])
        .args(["--sentinel", &group.sentinels[host].address().to_string()])
        .env("KVD_PASSWORD", PASSWORD)
        .output()
        .unwrap();
    assert!(output.status.success(), "`kvsentinel status` failed after host {host} was upgraded: {output:?}");
    group.wait_until_discovered();
}

/// Makes server `target` the master through a switchover that sentinel `leader` leads, unless it is already.
fn switch_master_to(group: &Group, load: &WriteLoad, target: usize, leader: usize) {
    println!("switching over to server {target} through sentinel {leader}");
    let command = format!("SENTINEL FAILOVER g {}", group.servers[target].address());
    // A sentinel rejects the command until the previous failover has ended.
    wait_until(&format!("sentinel {leader} reports server {target} as the master"), || {
        let is_master = get_master_port(&group.sentinels[leader]) == group.servers[target].port();
        if !is_master {
            group.sentinels[leader].connect().call(&command);
        }
        is_master
    });
    group.wait_until_master(target);
    group.wait_until_discovered();
    load.wait_for_progress();
}

/// Runs every change of master between `LAST_HOST`, which is still on the release, and `upgraded_host`.
fn exercise_mixed_group(group: &mut Group, load: &mut WriteLoad, upgraded_host: usize) {
    switch_master_to(group, load, LAST_HOST, LAST_HOST);
    for leader in [LAST_HOST, upgraded_host] {
        switch_master_to(group, load, upgraded_host, leader);
        switch_master_to(group, load, LAST_HOST, leader);
    }
    for master in [LAST_HOST, upgraded_host] {
        switch_master_to(group, load, master, master);
        println!("killing the master, server {master}");
        load.crash_master(group, master);
    }
    switch_master_to(group, load, LAST_HOST, upgraded_host);
}

#[test]
#[ignore = "needs the released binaries in KVD_RELEASED_BIN"]
fn rolling_upgrade_with_failovers_between_versions_loses_no_write() {
    let mut group = start_released_group();
    let mut load = WriteLoad::start(&group);
    for host in [2, 1] {
        upgrade_host(&mut group, host);
        exercise_mixed_group(&mut group, &mut load, host);
    }
    // On SIGTERM, the released master switches over to an upgraded replica.
    upgrade_host(&mut group, LAST_HOST);
    load.wait_for_progress();

    let master = group.wait_for_protected_master();
    for sentinel in &group.sentinels {
        let fields = ["protection", "sync-members", "voters"].map(|name| get_group_field(sentinel, name));
        assert_eq!(fields, ["protected", "3", "3"], "the sentinel on port {}", sentinel.port());
    }
    println!("{} writes were acknowledged", load.count_acknowledged());
    load.assert_no_lost_writes(&group.servers[master]);
    group.assert_no_data_loss_event();
    let master_digest = group.servers[master].connect().call_text("DEBUG DIGEST");
    for server in &group.servers {
        server.connect().wait_for_reply("DEBUG DIGEST", &master_digest);
    }
}

#[test]
#[ignore = "needs the released binaries in KVD_RELEASED_BIN"]
fn dry_run_finds_a_setting_that_the_release_lacks_and_stores_nothing() {
    let kvd_path = find_released_program("kvd");
    let group = Group::start_with(
        |index| {
            let builder =
                if index == 2 { ServerBuilder::server(&kvd_path) } else { ServerBuilder::server(KVD) };
            builder.args(["--sync-timeout", "3000"])
        },
        |_, config| ServerBuilder::new(KVSENTINEL).config(SENTINEL_CONFIG_FILE, extend_down_after(config)),
    );
    let run_dry_run = |setting: [&str; 2]| {
        Command::new(KVSENTINEL)
            .args(["config", "set", "--dry-run"])
            .args(setting)
            .args(["--sentinel", &group.sentinels[0].address().to_string()])
            .env("KVD_PASSWORD", PASSWORD)
            .output()
            .unwrap()
    };
    let output = run_dry_run(["sync-read-lease", "30"]);
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && error.contains("sync-read-lease"), "{output:?}");

    let released_server = &group.servers[2];
    released_server.connect().assert_reply("CONFIG SET timeout 77", "OK");
    let output = run_dry_run(["maxmemory", "1gb"]);
    assert!(output.status.success(), "{output:?}");
    let stored_config = std::fs::read_to_string(released_server.dir().join(SERVER_CONFIG_FILE)).unwrap();
    assert!(!stored_config.contains("timeout 77"), "{stored_config}");
}
