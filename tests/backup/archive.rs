//! The continuous archive.

use super::*;

#[test]
fn flush_is_undone_after_failovers_rewrites_and_a_restart_of_the_archiver() {
    let (mut group, tools) = start_group(&["--aof-retention", "3600"]);
    let mut load = WriteLoad::start(&group);
    let mut archiver = tools.start_archiver();
    assert_eq!(group.servers[0].connect().get_info_int("connected_slaves"), 2);
    group.servers[0].connect().assert_transcript("SELECT 3 => OK\nRPUSH list a b => 2\nBGREWRITEAOF => ...");
    let master = load.crash_master(&mut group, 0);
    tools.wait_until_archived();
    archiver.process.kill();
    let master = load.switch_over(&group, 0, master, "");
    load.assert_no_lost_writes(&group.servers[master]);
    let expected_digest = compute_digest(&group.servers[master]);
    let until = format_now();
    let mut client = group.servers[master].connect();
    client.assert_transcript("FLUSHALL => OK\nSET after 1 => OK");
    for _ in 0..2 {
        let rewrite_count = client.get_info_int("aof_rewrites");
        client.assert_reply("BGREWRITEAOF", "...");
        wait_until("the AOF is rewritten", || {
            client.get_info_int("aof_rewrites") > rewrite_count
                && client.get_info_int("aof_rewrite_in_progress") == 0
        });
    }

    // The writes keep their own times, although they are archived later.
    let mut archiver = tools.start_archiver();
    tools.wait_until_archived();
    let list = tools.run_json("backup --verify");
    assert_eq!([&list["backups"], &list["windows"]].map(|items| items.as_array().unwrap().len()), [1, 1]);
    tools.load_restored_data("").connect().assert_reply("KEYS *", "['after']");
    tools
        .spawn("restore repository --yes --until 2020-01-01T00:00:00Z")
        .assert_exit(1, "These periods can: 20");
    tools.run_json(&format!("restore repository --yes --until {until}"));
    group.servers.iter().for_each(|server| assert_eq!(compute_digest(server), expected_digest));

    archiver.wait_for_output("GAP");
    tools.wait_until_archived();
    assert_eq!(compute_digest(&tools.load_restored_data("")), expected_digest);
    assert!(group.servers[master].connect().get_info_field("backup_g").contains("gap_time="));
    stop_archiver(archiver);
}

#[test]
fn lost_backlog_is_a_reported_gap_and_a_lost_segment_is_noticed() {
    let flags = ["--appendonly", "no", "--repl-backlog-size", "16kb"];
    let (group, tools) = start_group(&flags);
    let mut client = group.servers[0].connect();
    let archiver = tools.start_archiver();
    client.assert_reply("SET first 1", "OK");
    tools.wait_until_archived();
    stop_archiver(archiver);
    client.call_pipeline((0..40).map(|index| format!("SET large {index}{}", "x".repeat(50_000))));
    // The backlog keeps the stream until it is sent to both replicas, and the link of the archiver has ended.
    wait_until("the backlog is trimmed", || {
        client.assert_reply("SET large 1", "OK");
        client.get_info_int("repl_backlog_histlen") < 1_000_000
    });
    let time_in_gap = format_now();
    let mut archiver = tools.start_archiver();
    archiver.wait_for_output("before the backlog's start");
    let mut offsets = Vec::new();
    for key in ["second", "third"] {
        offsets.push(client.get_info_int("master_repl_offset"));
        client.assert_reply(&format!("SET {key} 1"), "OK");
        tools.wait_until_archived();
    }
    stop_archiver(archiver);
    tools.spawn("backup --list").assert_exit(0, "Gap ");
    tools
        .spawn(&format!("restore repository --dry-run --until {time_in_gap}"))
        .assert_exit(1, "cannot be restored");
    let server = tools.load_restored_data(&format!("--until {}", offsets[1]));
    server.connect().assert_reply("MGET first second third", "['1', '1', nil]");

    let has_second = |path: &PathBuf| String::from_utf8_lossy(&fs::read(path).unwrap()).contains("second");
    let segment = list_paths(tools.get_repository().join("g/archive")).into_iter().find(has_second).unwrap();
    flip_bit(&segment);
    for args in ["backup --verify", "restore repository --yes"] {
        tools.spawn(args).assert_exit(1, "does not match its checksum");
    }
    fs::remove_file(segment).unwrap();
    for args in ["backup --list", "restore repository --yes"] {
        tools.spawn(args).assert_exit(1, "the archive has a gap after");
    }
    assert!(tools.run_json("backup --keep 1")["deleted_segments"].as_u64() > Some(0));
    tools.load_restored_data("").connect().assert_reply("DBSIZE", "4");
}

#[test]
fn stopped_archiver_delays_no_write_and_two_archivers_share_a_repository() {
    // A replica would throttle the writer, or be dropped.
    let (group, tools) =
        start_group(&["--client-output-buffer-limit", "replica 1mb 0 0", "--repl-backlog-size", "1mb"]);
    let mut archivers = [(); 2].map(|()| tools.start_archiver());
    archivers[0].process.signal(Signal::SIGSTOP);
    let mut client = group.servers[0].connect();
    for index in 0..40 {
        client
            .assert_transcript(&format!("SET large {index}{} => OK\nINCR count => ...", "x".repeat(100_000)));
    }
    archivers[0].process.signal(Signal::SIGCONT);
    tools.wait_until_archived();
    archivers.into_iter().for_each(stop_archiver);
    assert_eq!(tools.run_json("backup --verify")["windows"].as_array().unwrap().len(), 1);
    assert_eq!(compute_digest(&tools.load_restored_data("")), compute_digest(&group.servers[0]));
}
