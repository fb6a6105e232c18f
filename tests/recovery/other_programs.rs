//! The AOFs of Redis, Valkey and kvd 0.1.0, and those programs on kvd's files.

use kvd_resp::encode_request;

use crate::*;

/// A line that starts with `#` is an annotation.
fn write_redis_aof(lines: &[&str]) -> TempDir {
    let mut bytes = Vec::new();
    for line in lines {
        if line.starts_with('#') {
            bytes.extend(format!("{line}\r\n").bytes());
        } else {
            encode_request(&mut bytes, line.split(' '));
        }
    }
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("appendonly.aof"), bytes).unwrap();
    directory
}

#[test]
fn redis_timestamps_select_whole_seconds_or_listed_writes() {
    let source = write_redis_aof(&[
        "#TS:1798761610",
        "INCR n",
        "MULTI",
        "INCR n",
        "#TS:1798761611",
        "INCR n",
        "EXEC",
        "#TS:1798761620",
        "INCR n",
        "FLUSHALL",
    ]);
    assert_restores(source.path(), "2027-01-01T00:00:10Z", "GET n => nil");
    assert_restores(source.path(), "2027-01-01T00:00:15Z", "GET n => '3'");
    assert_restore_fails(source.path(), &["--until", "2027-01-01T00:00:10.5Z"], "has only Redis's timestamp");
    for until in get_until_values(&list_writes(source.path(), &["--flushes"])[0]) {
        assert_restores(source.path(), &until, "GET n => '4'");
    }
}

#[test]
fn aof_without_timestamps_is_restored_by_offset() {
    let source = write_redis_aof(&["INCR n", "FLUSHALL", "JSON.SET n $ 1"]);
    let writes = list_writes(source.path(), &["--key", "n"]);
    assert_eq!(Vec::from_iter(writes.iter().map(|write| write["offset"].as_u64())), [0, 21, 39].map(Some));
    assert_restores(source.path(), "21", "GET n => '1'");
    assert_restore_fails(source.path(), &["--until", "2027-01-01T00:00:10Z"], "offset 0 to offset");
    assert_restore_fails(source.path(), &["--until", "21", "--shift-ttls"], "has no timestamp there");
    assert_restore_fails(source.path(), &[], "the module command JSON.SET; pass");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peer_history_is_restored_after_a_migration() {
    for peer in Peer::ALL {
        let args = ["--appendonly", "yes", "--aof-timestamp-enabled", "yes"];
        let mut server = peer.prepare_server().args(args).start();
        server.connect().assert_transcript("RPUSH list a b => 2\nFLUSHALL => OK\nSET later 1 => OK");
        assert!(server.stop().success());
        server.restart_with_program(KVD);
        server.connect().assert_reply("CONFIG SET aof-retention 1000", "OK");
        rewrite_aof(&server);
        let [time, _] = get_until_values(&list_writes(server.dir(), &["--flushes"])[0]);
        let snapshot = Snapshot::restore(server.dir(), &["--until", &time]);
        let restored = peer.prepare_server().file("dump.rdb", fs::read(&snapshot.path).unwrap()).start();
        restored.connect().assert_reply("LRANGE list 0 -1", "['a', 'b']");

        // The peer ignores the history.
        assert!(server.stop().success());
        server.restart_with_program(peer.get_tool_path("server"));
        server.connect().assert_reply("KEYS *", "['later']");
    }
}

#[test]
#[ignore = "needs the last release"]
fn last_release_continues_an_aof_with_stamps() {
    let mut server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript("CONFIG SET aof-retention 1000 => OK\nINCR n => 1");
    rewrite_aof(&server);
    client.assert_reply("INCR n", "2");
    assert!(server.stop().success());
    server.restart_with_program(find_released_program("kvd"));
    server.connect().assert_transcript("INCR n => 3\nFLUSHALL => OK");
    assert!(server.stop().success());
    server.restart_with_program(KVD);
    let [flush] = &list_writes(server.dir(), &["--flushes"])[..] else { panic!("expected one flush") };
    assert_eq!(flush["time"], Json::Null);
    assert_restores(server.dir(), &flush["offset"].to_string(), "GET n => '3'");
}
