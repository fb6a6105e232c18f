//! Planned changes of master.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use kvd_testkit::{Client, Disk, Signal, Value, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;

fn count_full_syncs(group: &Group) -> i64 {
    group.servers.iter().map(|server| server.connect().get_info_int("sync_full")).sum()
}

#[test]
fn switchovers_keep_a_counter_monotonic_without_a_full_sync() {
    let group = Group::start();
    let should_stop = AtomicBool::new(false);
    let initial_full_sync_count = count_full_syncs(&group);
    let sentinel = group.sentinels[0].address();
    let run_counter = || {
        let mut last_value = 0;
        let mut master = None;
        while !should_stop.load(Relaxed) {
            master = master.or_else(|| load::connect_to_master(sentinel));
            match master.as_mut().map(|client: &mut Client| client.try_call("INCR counter")) {
                Some(Ok(Value::Int(value))) => assert!(std::mem::replace(&mut last_value, value) < value),
                _ => master = None,
            }
        }
        last_value
    };
    let last_value = thread::scope(|scope| {
        let counter_thread = scope.spawn(run_counter);
        let _stop_guard = SetOnDrop(&should_stop);
        for (old_master, target) in [(0, 2), (2, 1), (1, 0)] {
            let command = format!("SENTINEL FAILOVER g {}", group.servers[target].address());
            group.sentinels[target].connect().wait_for_reply(&command, "OK");
            assert_eq!(
                [group.wait_for_new_master(old_master), group.wait_for_protected_master()],
                [target; 2]
            );
        }
        should_stop.store(true, Relaxed);
        counter_thread.join().unwrap()
    });
    assert!(last_value > 0 && group.servers[0].connect().call_int("INCR counter") > last_value);
    assert_eq!(count_full_syncs(&group), initial_full_sync_count);
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn failover_on_the_master_closes_idle_blocked_and_subscribed_clients() {
    let group = Group::start();
    let mut clients = [(); 3].map(|()| group.servers[0].connect());
    clients[0].assert_reply("SUBSCRIBE news", "['subscribe', 'news', 1]");
    clients[1].send("BLPOP queue 0");
    group.servers[1].connect().assert_reply("FAILOVER", "-ERR FAILOVER is refused: ...not the master...");
    group.servers[0].connect().assert_transcript(&format!(
        "FAILOVER ABORT => -ERR No failover in progress.
         FAILOVER TO 127.0.0.1 1 => -ERR FAILOVER is refused: 127.0.0.1:1 is not a replica that is in sync
         FAILOVER TO 127.0.0.1 {} TIMEOUT 20000 => OK",
        group.servers[2].port()
    ));
    assert_eq!(group.wait_for_new_master(0), 2);
    clients.iter_mut().for_each(|client| assert_eq!(client.wait_until_closed(), b""));
}

#[test]
fn switchover_promotes_a_non_member_target() {
    let mut group = Group::start();
    group.servers.push(start_data_node(prepare_kvd(), Some(&group.servers[0])));
    let load = WriteLoad::start(&group);
    let command = format!("SENTINEL FAILOVER g {}", group.servers[3].address());
    wait_until("the target is the master", || {
        group.sentinels[0].connect().call(&command);
        get_master_port(&group.sentinels[0]) == group.servers[3].port()
    });
    group.wait_until_master(3);
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[3]);
}

#[test]
fn master_switches_over_before_shutdown() {
    let mut group = Group::start();
    // Now only the master itself can start a switchover.
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    let load = WriteLoad::start(&group);
    assert!(group.servers[0].stop().success());
    let second_master = group.wait_for_new_master(0);
    group.servers[0].restart();
    group.wait_for_protected_master();
    group.servers[second_master].connect().send("SHUTDOWN");
    assert!(group.servers[second_master].wait().success());
    let third_master = group.wait_for_new_master(second_master);
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[third_master]);
}

#[test]
fn master_switches_over_on_disk_failure_and_rejoins_after_repair() {
    for set_fault in [Disk::set_full, Disk::fail_syncs] {
        let disk = Disk::default();
        let group =
            Group::start_with_servers(
                |index| if index == 0 { prepare_kvd().disk(&disk) } else { prepare_kvd() },
            );
        let load = WriteLoad::start(&group);
        set_fault(&disk, true);
        group.wait_for_new_master(0);
        load.wait_for_progress();
        set_fault(&disk, false);
        load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
    }
}

#[test]
fn shutdown_switchover_handles_abort_and_a_second_signal() {
    let mut group = Group::start();
    let (mut writer, mut shutdown_client, mut admin) = [(); 3].map(|()| group.servers[0].connect()).into();
    admin.assert_reply("CONFIG SET sync-timeout 60000 shutdown-timeout 600", "OK");
    group.sentinels[0].connect().wait_for_reply("SENTINEL RECORD g", "'...\"secs\":60,...'");
    group.wait_until_protected();
    group.servers[1..].iter_mut().for_each(|replica| replica.signal(Signal::SIGSTOP));
    // A write that cannot be committed keeps the switchover from completing.
    writer.send("SET k v");
    wait_until("the master has executed SET", || admin.get_info_int("rdb_changes_since_last_save") > 0);
    let wait_for_switchover = |master: &kvd_testkit::Server, previous_count: usize| {
        wait_until("the master has started a switchover", || {
            master.connect().get_info_field("master_failover_state") == "failover-in-progress"
                || master.read_log().matches("switchover").count() > previous_count
        })
    };
    shutdown_client.send("SHUTDOWN");
    wait_for_switchover(&group.servers[0], 0);
    admin.assert_reply("SHUTDOWN ABORT", "OK");
    shutdown_client.assert_next_reply("-ERR Errors trying to SHUTDOWN...");
    assert_eq!(admin.get_info_field("master_failover_state"), "no-failover");

    let previous_count = group.servers[0].read_log().matches("switchover").count();
    group.servers[0].signal(Signal::SIGTERM);
    wait_for_switchover(&group.servers[0], previous_count);
    group.servers[0].signal(Signal::SIGTERM);
    assert!(group.servers[0].wait().success());
}

#[test]
fn member_stops_fsyncing_every_write_after_a_failed_shutdown() {
    let disk = Disk::default();
    let group =
        Group::start_with_servers(|index| if index == 2 { prepare_kvd().disk(&disk) } else { prepare_kvd() });
    disk.fail_syncs(true);
    group.servers[0].connect().assert_reply("SET k v", "OK");
    let mut client = group.servers[2].connect();
    wait_until("the replica's AOF write fails", || client.get_info_field("aof_last_write_status") == "err");
    client.assert_reply("SHUTDOWN NOSAVE", "-ERR Errors trying to SHUTDOWN...");
    disk.fail_syncs(false);
    group.wait_for_protected_master();
    wait_until("the replica is a member that does not fsync every write", || {
        client.get_info_field("sync_member") == "1"
            && group.servers[2].read_file("dump.group").contains("\"is_synced\": false")
    });
}

#[test]
fn master_acknowledges_no_write_that_its_group_or_a_restart_would_lose() {
    let disk = Disk::default();
    let group =
        Group::start_with_servers(|index| if index == 0 { prepare_kvd().disk(&disk) } else { prepare_kvd() });
    let mut client = group.servers[0].connect();
    client.assert_reply("GROUP LEAVE", "-ERR This server is its group's master...");
    // Until the state file is replaced, it claims that the AOF is complete.
    disk.block_syncs(true);
    client.assert_reply("CONFIG SET appendonly no", "OK");
    client.send("SET k v");
    assert_eq!(client.receive_with_timeout(std::time::Duration::from_millis(200)), None);
    disk.block_syncs(false);
    client.assert_next_reply("OK");
}
