//! The AOF on a disk that is full, fails or hangs.

use std::time::Duration;

use super::*;

const NO_REPLY_TIMEOUT: Duration = Duration::from_millis(150);

fn start_on_test_disk(args: &[&str]) -> (Server, Disk) {
    let disk = Disk::default();
    (ServerBuilder::server(KVD).args(args).disk(&disk).start(), disk)
}

/// Asserts that the write that hit the fault gets no reply, that later writes are rejected, and that other
/// keys can be read.
fn assert_aof_failure(server: &Server, writer: &mut Client) {
    let mut other_client = server.connect();
    wait_until("INFO reports the write error", || {
        other_client.get_info_field("aof_last_write_status") == "err"
    });
    other_client.wait_for_reply("DEL nothing", "-MISCONF Errors writing to the AOF file...");
    other_client.assert_transcript("GET old => '1'\nPING => PONG");
    assert_eq!(writer.receive_with_timeout(NO_REPLY_TIMEOUT), None);
}

#[test]
fn a_full_disk_acknowledges_nothing_until_there_is_space() {
    for policy in ["always", "everysec", "no"] {
        let (mut server, disk) = start_on_test_disk(&["--appendfsync", policy]);
        let mut writer = server.connect();
        writer.assert_reply("SET old 1", "OK");
        disk.set_full(true);
        writer.send("INCR n");
        assert_aof_failure(&server, &mut writer);
        disk.set_full(false);
        writer.assert_next_reply("1");
        writer.wait_for_reply("INCR n", "2");
        server.restart();
        server.connect().assert_reply("MGET old n", "['1', '2']");
    }
}

#[test]
fn a_server_starts_and_stops_on_a_full_disk() {
    let (mut server, disk) = start_on_test_disk(&[]);
    server.connect().assert_reply("SET old 1", "OK");
    disk.set_full(true);
    server.restart();
    server.connect().assert_transcript("GET old => '1'\nINCR n => -MISCONF...");
    assert!(server.stop().success());
    disk.set_full(false);
    server.restart();
    server.connect().assert_transcript("GET old => '1'\nINCR n => 1");
}

#[test]
#[ignore = "needs unshare and user namespaces"]
fn server_recovers_from_a_full_tmpfs() {
    let mount_script = format!("mkdir d && mount -t tmpfs -o size=1m none d && exec {KVD} \"$@\" --dir d");
    let script = format!("exec unshare -rm sh -c '{mount_script}' sh \"$@\"");
    let server = ServerBuilder::server("/bin/sh").config("start.sh", script).start();
    let mut writer = server.connect();
    writer.assert_reply("SET old 1", "OK");
    let filler_path = format!("/proc/{}/root{}/d/filler", server.pid(), server.dir().display());
    std::fs::write(&filler_path, vec![1; 2 << 20]).unwrap_err();
    writer.send_args(&["APPEND", "big", &"x".repeat(100_000)]);
    assert_aof_failure(&server, &mut writer);
    std::fs::remove_file(filler_path).unwrap();
    writer.assert_next_reply("100000");
    writer.assert_transcript("DEBUG LOADAOF => OK\nSTRLEN big => 100000");
}

#[test]
fn failed_fsync_blocks_writes_until_a_rewrite() {
    let (mut server, disk) = start_on_test_disk(&["--appendfsync", "always"]);
    let mut writer = server.connect();
    writer.assert_reply("SET old 1", "OK");
    disk.fail_syncs(true);
    writer.send("INCR n");
    assert_aof_failure(&server, &mut writer);
    disk.fail_syncs(false);
    writer.assert_next_reply("1");
    writer.wait_for_reply("INCR n", "2");
    disk.simulate_power_loss(&mut server, PowerLossMode::DataAndMetadata);
    server.restart();
    server.connect().assert_reply("MGET old n", "['1', '2']");
}

#[test]
fn restart_does_not_append_to_a_file_whose_fsync_failed() {
    let (mut server, disk) = start_on_test_disk(&[]);
    disk.fail_syncs(true);
    server.connect().assert_reply("INCR n", "1");
    wait_until("the file has a discontinuity annotation", || {
        server.read_file(find_incremental_file(&server).to_str().unwrap()).contains("#KVD1 D")
    });
    server.kill();
    disk.fail_syncs(false);
    server.restart();
    disk.simulate_power_loss(&mut server, PowerLossMode::DataAndMetadata);
    server.restart();
    server.connect().assert_reply("GET n", "'1'");
}

#[test]
fn a_slow_disk_delays_no_health_check() {
    let (server, disk) = start_on_test_disk(&[]);
    let mut writer = server.connect();
    let mut other_client = server.connect();
    disk.block_syncs(true);
    writer.assert_transcript("SET old 1 => OK");
    disk.wait_until_blocked();
    writer.assert_transcript("INCR n => 1\nBGREWRITEAOF => Background...\nBGSAVE => Background...");
    disk.block_writes(true);
    writer.send("INCR n");
    wait_until("aof_disk_wait_ms exceeds 100", || other_client.get_info_int("aof_disk_wait_ms") > 100);
    other_client.assert_transcript("PING => PONG\nGET old => '1'");
    assert_eq!(writer.receive_with_timeout(NO_REPLY_TIMEOUT), None);
    disk.block_writes(false);
    writer.assert_next_reply("2");
    disk.block_syncs(false);
    wait_for_rewrite(&mut other_client);
}

/// In a protected group the master switches over instead, which loses no write.
#[test]
fn a_slow_disk_causes_no_failover_in_an_unprotected_group() {
    let (master, disk) = start_on_test_disk(&["--lossless-failover", "no"]);
    let replica = ServerBuilder::server(KVD).replica_of(&master).start();
    let mut writer = master.connect();
    writer.assert_transcript("SET old 1 => OK\nWAIT 1 0 => 1");
    let port = master.port();
    let sentinel = start_kvsentinel(&format!(
        "sentinel monitor m 127.0.0.1 {port} 1\nsentinel down-after-milliseconds m 2000\n"
    ));
    sentinel.wait_for_log("+slave");
    disk.block_syncs(true);
    writer.assert_reply("INCR n", "1");
    disk.wait_until_blocked();
    disk.block_writes(true);
    writer.send("INCR n");
    // Long enough for a hello message to be published, and for down-after to elapse after it.
    assert_eq!(writer.receive_with_timeout(Duration::from_secs(5)), None);
    assert!(!sentinel.read_log().contains("+sdown master"));
    disk.block_writes(false);
    disk.block_syncs(false);
    writer.assert_next_reply("2");
    replica.connect().wait_for_reply("GET n", "'2'");
}

#[test]
fn writers_share_an_fsync() {
    let (server, disk) = start_on_test_disk(&["--appendfsync", "always"]);
    let mut writers = Vec::from_iter((0..30).map(|_| server.connect()));
    disk.block_syncs(true);
    writers.iter_mut().for_each(|writer| writer.send("INCR n"));
    let mut other_client = server.connect();
    wait_until("all 30 commands are written to the AOF", || {
        let fields = other_client.get_info_fields("persistence");
        fields["rdb_changes_since_last_save"] == "30" && fields["aof_buffer_length"] == "0"
    });
    assert_eq!(writers[0].receive_with_timeout(NO_REPLY_TIMEOUT), None);
    let initial_operation_count = disk.get_operation_count();
    disk.block_syncs(false);
    assert_eq!(
        writers.iter_mut().map(Client::receive).filter(|reply| matches!(reply, Value::Int(_))).count(),
        30
    );
    assert!(disk.get_operation_count() - initial_operation_count <= 2);
}

#[test]
fn everysec_and_clean_shutdown_survive_power_loss() {
    for policy in ["everysec", "no"] {
        let (mut server, disk) = start_on_test_disk(&["--appendfsync", policy]);
        let initial_operation_count = disk.get_operation_count();
        let mut client = server.connect();
        client.assert_reply("SET k v", "OK");
        if policy == "no" {
            assert!(server.stop().success());
        } else {
            wait_until("an fsync completes", || {
                disk.get_operation_count() > initial_operation_count + 1
                    && client.get_info_field("aof_pending_bio_fsync") == "0"
            });
        }
        disk.simulate_power_loss(&mut server, PowerLossMode::DataAndMetadata);
        server.restart();
        server.connect().assert_reply("GET k", "'v'");
    }
}

#[test]
fn forced_shutdown_times_out_on_a_hung_disk() {
    let stopping_servers =
        [("yes", "NOSAVE"), ("yes", "SAVE"), ("no", "SAVE")].map(|(appendonly, save_option)| {
            let (server, disk) = start_on_test_disk(&["--appendonly", appendonly, "--shutdown-timeout", "0"]);
            let mut client = server.connect();
            client.assert_reply("SET k v", "OK");
            disk.block_syncs(true);
            client.send(&format!("SHUTDOWN {save_option} FORCE"));
            (server, disk, client)
        });
    for (mut server, _disk, _client) in stopping_servers {
        assert!(server.wait().success() && server.read_log().contains("the disk has not responded"));
    }
}
