//! Taking, verifying and expiring backups.

use std::os::unix::fs::PermissionsExt;

use failover_group::tail::write_tail;

use super::*;

#[test]
fn backup_comes_from_a_replica_and_has_every_acknowledged_write() {
    let (mut group, tools) = start_group(&[]);
    let load = WriteLoad::start(&group);
    let acknowledged_count = load.count_acknowledged() as i64;
    let backup = tools.run_json("backup")["backup"].take();
    drop(load);
    let replicas = [1, 2].map(|index| group.servers[index].address().to_string());
    assert!(replicas.iter().any(|replica| backup["servers"][0] == *replica), "{backup}");
    assert!(tools.load_restored_data("").connect().call_int("SCARD written") >= acknowledged_count);
    assert_eq!(fs::metadata(tools.get_repository().join("g")).unwrap().permissions().mode() & 0o077, 0);

    let start_time = humantime::parse_rfc3339(backup["start"].as_str().unwrap()).unwrap();
    let expected =
        format!("backup_time={}", start_time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs());
    group.servers[2].kill();
    group.servers[2].restart();
    group.servers.iter().for_each(|server| assert_eq!(server.connect().get_info_field("backup_g"), expected));
    let mut client = group.servers[0].connect();
    client.assert_transcript(
        "DATASET REPORT g FORGET => OK\nDATASET REPORT a:b GAP 1 => -ERR the name 'a:b'...",
    );
    assert!(!client.get_info_fields("persistence").contains_key("backup_g"));
}

#[test]
fn backup_and_archive_lack_the_writes_that_a_failover_drops() {
    let (mut group, tools) = start_group(&[]);
    group.servers[0].connect().assert_reply("SET committed 1", "OK");
    let archiver = tools.start_archiver();
    group.keep_members(0);
    let mut client = group.servers[0].connect();
    // This also closes the archiver's link, which it reopens.
    client.assert_transcript("ACL SETUSER default -psync => OK\nCLIENT KILL TYPE replica => 3");
    write_tail(&group.servers[0], "SET dropped 1\r\n");
    wait_until("the archiver has reconnected", || {
        group.servers[0].read_log().matches("follows the stream").count() >= 2
    });
    let backup = tools.spawn("backup --json");
    group.servers[0].kill();
    let master = group.wait_for_new_master(0);
    let id = backup.read_json(0)["backup"]["id"].take();
    group.servers[master].connect().assert_reply("SET later 1", "OK");
    tools.wait_until_archived();
    stop_archiver(archiver);
    let first_id = tools.run_json("backup --verify")["backups"][0]["id"].take();
    let until = tools.run_json("backup --list")["windows"][0]["end"].take();
    let flags = format!("--backup {} --until {}", first_id.as_str().unwrap(), until.as_str().unwrap());
    tools
        .load_restored_data(&flags)
        .connect()
        .assert_reply("MGET committed dropped later", "['1', nil, '1']");
    let server = tools.load_restored_data(&format!("--backup {}", id.as_str().unwrap()));
    server.connect().assert_reply("MGET committed dropped", "['1', nil]");
}

#[test]
fn damaged_or_interrupted_backup_is_never_used() {
    let (master, _sentinel, tools) = start_single_server(prepare_server());
    master.connect().assert_reply("SET key first", "OK");
    let first_id = tools.take_backup("");
    master.connect().assert_transcript("SET key second => OK\nDEBUG POPULATE 100 => OK");
    let second_id = tools.take_backup("");
    master.connect().assert_reply("SET key current", "OK");
    let directory = tools.get_repository().join("g/backups").join(&second_id);
    for file in ["0.rdb", "manifest.json"] {
        flip_bit(directory.join(file));
        tools.spawn("backup --verify").assert_exit(1, &format!("the backup {second_id} is unusable"));
        tools.spawn("restore repository --yes").assert_exit(1, &second_id);
        flip_bit(directory.join(file));
    }
    tools.spawn("backup --verify").assert_exit(0, "Verified 2 backups");
    fs::write(directory.join("0.rdb"), "REDIS").unwrap();
    tools.spawn("backup --list").assert_exit(1, "0.rdb is missing, or does not have");
    master.connect().assert_reply("GET key", "'current'");

    fs::remove_file(directory.join("manifest.json")).unwrap();
    assert_eq!(tools.run_json("backup --list")["incomplete"][0], *second_id);
    assert_eq!(tools.run_json("restore repository --yes")["backup"], *first_id);
    master.connect().assert_reply("GET key", "'first'");
}

#[test]
fn retention_deletes_only_our_own_expired_files() {
    let (master, _sentinel, tools) = start_single_server(prepare_server());
    let ids = [(); 3].map(|()| tools.take_backup(""));
    tools.take_backup("--name other");
    let backups = tools.get_repository().join("g/backups");
    let foreign_paths = [backups.join("notes.txt"), backups.join(&ids[0]).join("notes.txt")];
    foreign_paths.iter().for_each(|path| fs::write(path, "").unwrap());
    let [abandoned, running] =
        ["20200101T000000Z-00000000", "20200101T000000Z-00000001"].map(|id| backups.join(id));
    for (directory, age) in [(&abandoned, Duration::from_hours(25)), (&running, Duration::ZERO)] {
        fs::create_dir(directory).unwrap();
        fs::write(directory.join("0.rdb#1"), "").unwrap();
        fs::File::create(directory.join("started")).unwrap().set_modified(SystemTime::now() - age).unwrap();
    }
    assert_eq!(tools.run_json("backup --keep 1 --keep-for 1d")["deleted"], serde_json::json!([]));
    assert!(!abandoned.exists() && running.exists());
    assert_eq!(tools.run_json("backup --keep 3")["deleted"], serde_json::json!(ids[..2]));
    assert!(foreign_paths.iter().all(|path| path.exists()) && !backups.join(&ids[1]).exists());
    tools.spawn("backup --verify").assert_exit(1, "under the names g, other");
    tools.spawn("backup g --verify").assert_exit(0, "Verified 3 backups");
    tools.spawn("backup --name other --verify").assert_exit(0, "Verified 1 backups");

    master.connect().assert_reply("ACL SETUSER default -psync", "OK");
    tools.spawn("backup --keep 1").assert_exit(1, "NOPERM");
    let list = tools.run_json("backup g --list");
    assert_eq!([&list["backups"], &list["incomplete"]].map(|ids| ids.as_array().unwrap().len()), [3, 1]);
    tools.spawn("backup --keep 0").assert_exit(64, "--keep");
    tools.spawn("backup --name ../g").assert_exit(1, "--name");
    tools.spawn("backup --to gs://bucket").assert_exit(1, "neither a directory nor s3://");
}

#[test]
fn first_attempt_is_reported_until_one_succeeds() {
    let (mut master, _sentinel, tools) = start_single_server(prepare_server());
    let get_times = |master: &Server| master.connect().get_info_field("backup_g");
    assert_eq!(get_times(&master), "");
    master.connect().assert_reply("DATASET REPORT g EXPECT-ARCHIVE 7", "OK");
    for args in ["backup", "backup --archive"] {
        tools.spawn(&format!("{args} --to gs://bucket")).assert_exit(1, "neither a directory nor s3://");
    }
    master.kill();
    master.restart();
    let times = get_times(&master);
    assert!(
        times.starts_with("backup_expected_time=") && times.ends_with(",archive_expected_time=7"),
        "{times}"
    );

    // The archiver ignores SIGHUP, like any program under nohup.
    let args = "backup --archive --archive-interval 0.05 --timeout 30";
    let mut archiver = tools.spawn_program(&["/usr/bin/nohup", KVSENTINEL], args);
    archiver.wait_for_output("Archiving from");
    archiver.process.signal(Signal::SIGHUP);
    for _ in 0..2 {
        let old_times = get_times(&master);
        wait_until("the archiver reports progress", || {
            master.connect().assert_reply("INCR count", "...");
            std::thread::sleep(Duration::from_millis(20));
            get_times(&master) != old_times
        });
    }
    assert!(!get_times(&master).contains("expected"), "{}", get_times(&master));
    stop_archiver(archiver);
}

#[test]
#[ignore = "needs the last release"]
fn released_server_is_backed_up_but_not_restored() {
    let (master, _sentinel, tools) = start_single_server(ServerBuilder::server(find_released_program("kvd")));
    master.connect().assert_reply("SET key value", "OK");
    assert_eq!(tools.run_json("backup")["backup"]["keys"], 1);
    for args in ["restore repository --yes", "backup --archive"] {
        tools.spawn(args).assert_exit(1, "is not kvd 0.2.0 or later");
    }
}
