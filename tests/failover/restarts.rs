//! Servers that restart with all, some or none of their data.

use std::fs;
use std::time::{Duration, Instant};

use kvd_testkit::{Server, Signal, erase_data_files, render_reply, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;
use crate::{wait_for_event, wait_for_reason};

/// How long a server that is in no group waits to be enrolled before it serves clients.
const ENROLMENT_DELAY: Duration = Duration::from_millis(250);

/// Failover is paused during the restart, so the sentinels see the new process before any failover.
///
/// Returns false if the server executed a write because no sentinel reached it within `ENROLMENT_DELAY`, as
/// can happen on an overloaded machine. The guarantee does not cover that case.
fn restart_master_with_failover_paused(group: &mut Group, modify_files: impl FnOnce(&Group)) -> bool {
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    group.servers[0].kill();
    modify_files(group);
    let restarted_at = Instant::now();
    group.servers[0].restart();
    // When a sentinel enrols the server, the server closes its connections.
    wait_until("the restarted master rejects writes", || {
        let reply = load::log_in(group.servers[0].address())
            .and_then(|mut client| client.try_call("SET probe 1").ok());
        let Some(reply) = reply.as_ref().map(render_reply) else { return false };
        let is_rejected = reply.starts_with("-READONLY");
        assert!(is_rejected || reply == "OK" && restarted_at.elapsed() >= ENROLMENT_DELAY, "{reply}");
        is_rejected
    });
    let stats = group.servers[0].connect().get_info_fields("commandstats");
    let has_executed = |command| stats.get(command).is_some_and(|stats| !stats.starts_with("calls=0,"));
    group.send_to_all_sentinels("SENTINEL RESUME g");
    group.wait_for_new_master(0);
    !has_executed("cmdstat_set") && !has_executed("cmdstat_sadd")
}

#[test]
fn master_restarted_empty_or_with_a_stale_snapshot_syncs_from_a_replica() {
    for (appendonly, is_enrolled, has_snapshot) in
        [("yes", true, false), ("no", false, false), ("yes", false, true)]
    {
        // An enrolled server never serves by itself, so it has no timeout that could expire.
        let max_attempts = if is_enrolled { 1 } else { 5 };
        let is_verified = (0..max_attempts).any(|_| {
            let mut group = Group::start_with_servers(|_| prepare_kvd().args(["--appendonly", appendonly]));
            let load = WriteLoad::start(&group);
            group.servers[0].connect().assert_reply("SAVE", "OK");
            load.wait_for_progress();
            let is_enrolled_in_time = restart_master_with_failover_paused(&mut group, |group| {
                let dir = group.servers[0].dir();
                let snapshot = fs::read(dir.join("dump.rdb")).unwrap();
                erase_data_files(dir);
                if !is_enrolled {
                    fs::write(dir.join(SERVER_CONFIG_FILE), format!("masterauth {PASSWORD}\n")).unwrap();
                }
                if has_snapshot {
                    fs::write(dir.join("dump.rdb"), snapshot).unwrap();
                }
            });
            if is_enrolled_in_time {
                load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
            }
            is_enrolled_in_time
        });
        assert!(is_verified, "the restarted master executed writes in all {max_attempts} attempts");
    }
}

#[test]
fn a_master_that_is_still_loading_is_replaced() {
    let mut group = Group::start();
    group.send_to_all_sentinels("SENTINEL SET g down-after-milliseconds 600000");
    group.servers[0].connect().assert_reply("SET kept 1", "OK");
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    group.servers[0].kill();
    // The snapshot is a FIFO, so loading blocks for the rest of the test.
    fs::remove_dir_all(group.servers[0].dir().join("appendonlydir")).unwrap();
    nix::unistd::mkfifo(&group.servers[0].dir().join("dump.rdb"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    group.servers[0].respawn();
    wait_until("the loading server accepts connections", || {
        load::log_in(group.servers[0].address()).is_some()
    });
    group.servers[0].connect().assert_reply("GET kept", "-LOADING ...");
    group.send_to_all_sentinels("SENTINEL RESUME g");
    group.servers[group.wait_for_new_master(0)].connect().assert_reply("GET kept", "'1'");
}

#[test]
fn a_cold_start_in_any_order_keeps_every_write() {
    let mut group = Group::start();
    let load = WriteLoad::start(&group);
    let second_master = load.switch_over(&group, 0, 0, "");
    load.switch_over(&group, 1, second_master, "");
    for (order, is_clean) in
        [([0, 3, 1, 4, 2, 5], false), ([5, 4, 3, 2, 1, 0], true), ([2, 1, 0, 4, 5, 3], false)]
    {
        let mut daemons = Vec::from_iter(group.servers.iter_mut().chain(&mut group.sentinels));
        for index in order {
            if is_clean { assert!(daemons[index].stop().success()) } else { daemons[index].kill() }
        }
        order.into_iter().for_each(|index| daemons[index].restart());
        group.wait_for_protected_master();
        load.wait_for_progress();
    }
    group.assert_no_data_loss_event();
    load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
}

#[test]
fn sentinels_that_start_late_promote_a_member() {
    let mut group = Group::start();
    // Pause failover, because any stall of the machine would exceed this timeout.
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    group.send_to_all_sentinels("SENTINEL SET g down-after-milliseconds 50");
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.kill());
    group.servers[0].connect().assert_reply("SET kept 1", "OK");
    group.servers[0].kill();
    wait_until("ten times down-after has passed", || {
        group.servers[1]
            .connect()
            .get_info_fields("replication")
            .get("master_link_down_since_seconds")
            .is_some_and(|downtime_seconds| downtime_seconds != "0")
    });
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.restart());
    group.send_to_all_sentinels("SENTINEL RESUME g");
    group.servers[group.wait_for_new_master(0)].connect().wait_for_reply("GET kept", "'1'");
}

#[test]
fn loss_of_all_member_data_promotes_the_best_replica_and_reports_data_loss() {
    let mut group = Group::start_with_servers(|_| prepare_kvd().args(["--appendonly", "no"]));
    group.send_to_all_sentinels("SENTINEL SET g failover-timeout 600000");
    group.servers[0].connect().assert_reply("SET old 1", "OK");
    group.servers[2].signal(Signal::SIGSTOP);
    wait_until("the replica is removed from the members", || {
        get_group_field(&group.sentinels[0], "sync-members") == "2"
    });
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    for server in &mut group.servers[..2] {
        server.kill();
    }
    group.servers[..2].iter_mut().for_each(|server| server.restart());
    group.send_to_all_sentinels("SENTINEL RESUME g");
    wait_for_reason(&group.sentinels[0], "waiting", &format!("{} may have more", group.servers[2].address()));
    group.servers[2].signal(Signal::SIGCONT);
    assert_eq!(group.wait_for_protected_master(), 2);
    wait_for_event(&group, "+data-loss");
    group.servers[0].connect().wait_for_reply("GET old", "'1'");
}

#[test]
fn starting_server_waits_for_a_sentinel_only_if_a_group_can_have_its_data() {
    const NO_WAIT_LOG: &str = "no group can be waiting for this server";
    let restart_and_check = |server: &mut Server, is_wait_expected: bool, case: &str| {
        let old_count = server.read_log().matches(NO_WAIT_LOG).count();
        let restarted_at = Instant::now();
        server.restart();
        server.connect().assert_reply("SET key 1", "OK");
        if is_wait_expected {
            assert!(restarted_at.elapsed() >= ENROLMENT_DELAY, "{case}");
        } else {
            wait_until(case, || server.read_log().matches(NO_WAIT_LOG).count() > old_count);
        }
    };
    for appendonly in ["yes", "no"] {
        let mut server = prepare_kvd().args(["--appendonly", appendonly, "--save", "3600 1"]).start();
        server.connect().assert_reply("DBSIZE", "0");
        server.stop();
        restart_and_check(&mut server, true, "an empty server may be a rebuilt master");
        for _ in 0..2 {
            server.stop();
            if appendonly == "yes" {
                restart_and_check(&mut server, true, "the AOF may be a backup from before the group existed");
            } else {
                restart_and_check(&mut server, false, "the snapshot has no replication id");
            }
        }
        if appendonly == "yes" {
            server.kill();
            restart_and_check(&mut server, true, "the AOF does not show whether there was a replica");
        }
        let mut replica = prepare_kvd().replica_of(&server).start();
        replica.wait_for_master_link();
        replica.stop();
        server.stop();
        restart_and_check(&mut server, true, "a replica has had the data");
    }
}
