//! Which files a server keeps, and when it removes them.

use std::time::{Duration, SystemTime};

use crate::*;

#[track_caller]
fn wait_for_generations(server: &Server, retained_count: usize) {
    wait_until(&format!("{retained_count} generations are retained"), || {
        [".retained", "base.rdb", "incr.aof"].map(|suffix| list_aof_files(server, suffix).len())
            == [retained_count, retained_count + 1, retained_count + 1]
    });
}

fn start_with_history(builder: ServerBuilder, retained_count: usize) -> Server {
    let server = builder.args(RETENTION_ARGS).start();
    for index in 0..retained_count {
        server.connect().assert_reply(&format!("SET k {index}"), "OK");
        rewrite_aof(&server);
    }
    wait_for_generations(&server, retained_count);
    server
}

#[test]
fn history_is_removed_by_age_by_size_and_with_the_aof() {
    let mut server = start_with_history(prepare_kvd(), 4);
    let assert_start_time = |server: &Server| {
        let modified_at = fs::metadata(&list_aof_files(server, "base.rdb")[0]).unwrap().modified().unwrap();
        let expected = modified_at.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
        assert_eq!(server.connect().get_info_int("aof_history_start_time"), expected as i64);
    };
    assert_start_time(&server);
    server.stop();
    let oldest_manifest = fs::File::open(&list_aof_files(&server, ".retained")[0]).unwrap();
    oldest_manifest.set_modified(SystemTime::now() - Duration::from_hours(25)).unwrap();
    server.restart();
    wait_for_generations(&server, 3);

    let mut client = server.connect();
    let size = client.get_info_int("aof_history_size");
    client.assert_reply(&format!("CONFIG SET aof-retention-max-size {}", size - 1), "OK");
    wait_for_generations(&server, 2);
    server.wait_for_log("aof-retention-max-size allows");
    let writes = list_writes(server.dir(), &["--key", "k"]);
    assert_eq!(Vec::from_iter(writes.iter().map(|write| &write["command"])), ["SET k 2", "SET k 3"]);

    client.assert_reply("CONFIG SET aof-retention 0", "OK");
    wait_for_generations(&server, 0);
    assert_start_time(&server);
    rewrite_aof(&server);
    wait_for_generations(&server, 0);
    assert_start_time(&server);
    client.assert_reply("CONFIG SET aof-retention 1000 aof-retention-max-size 0", "OK");
    rewrite_aof(&server);
    wait_for_generations(&server, 1);
    client.assert_reply("CONFIG SET appendonly no", "OK");
    wait_until("the AOF directory is removed", || !server.dir().join("appendonlydir").exists());
}

#[test]
fn unreadable_retained_manifest_fails_the_start_and_removes_nothing() {
    let mut server = start_with_history(prepare_kvd(), 1);
    server.stop();
    let path = &list_aof_files(&server, ".retained")[0];
    let contents = fs::read(path).unwrap();
    fs::write(path, "damaged\n").unwrap();
    server.respawn();
    assert!(!server.wait().success());
    assert!(server.read_log().contains(".retained: line 1"), "{}", server.read_log());
    fs::write(path, contents).unwrap();
    server.restart();
    wait_for_generations(&server, 1);
}

#[test]
fn history_is_removed_when_the_disk_is_full() {
    let disk = Disk::without_shadow_copies();
    let server = start_with_history(prepare_kvd().disk(&disk), 2);
    disk.set_full(true);
    let mut client = server.connect();
    client.send("SET k last");
    wait_for_generations(&server, 0);
    server.wait_for_log("the disk is full");
    disk.set_full(false);
    client.assert_next_reply("OK");
}

#[test]
fn crash_at_any_step_of_a_rewrite_keeps_the_history() {
    for step in 1.. {
        let disk = Disk::default();
        let mut server =
            prepare_kvd().disk(&disk).args(RETENTION_ARGS).args(["--appendfsync", "always"]).start();
        server.connect().assert_transcript("SET k v => OK\nFLUSHALL => OK");
        let mut client = server.connect();
        disk.kill_at(disk.get_operation_count() + step);
        let _ = client.try_call("BGREWRITEAOF");
        let is_rewritten =
            wait_for("the rewrite or the server ends", || match client.try_call("INFO persistence") {
                Ok(info) => info.as_str().unwrap().contains("aof_rewrite_in_progress:0").then_some(true),
                Err(_) => Some(false),
            });
        server.kill();
        disk.kill_at(u64::MAX);
        disk.simulate_power_loss(
            &mut server,
            [PowerLossMode::Data, PowerLossMode::DataAndMetadata][step as usize % 2],
        );
        server.restart();
        rewrite_aof(&server);
        let [flush] = &list_writes(server.dir(), &["--flushes"])[..] else { panic!("step {step}") };
        assert_eq!(
            Snapshot::restore(server.dir(), &["--until", &flush["offset"].to_string()]).report["keys"],
            1
        );
        if is_rewritten {
            return assert!(step > 5, "the rewrite had only {step} steps");
        }
    }
}
