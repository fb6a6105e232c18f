use super::*;

#[test]
fn snapshot_is_summarised() {
    let server = start_with_snapshot(&[
        "DEBUG SET-ACTIVE-EXPIRE 0",
        "DEBUG POPULATE 100",
        "SET gone v PX 1",
        r#"SETRANGE "big\xff\n" 99999 x"#,
        "RPUSH list a b c",
        "PEXPIREAT list 99999999999000",
        "SELECT 3",
        "HSET hash a 1 b 2",
        "HEXPIRE hash 1000 FIELDS 1 a",
        "SADD set 1",
        "ZADD zset 1 a",
        "XADD stream * a 1",
        r##"FUNCTION LOAD "#!lua name=lib\nredis.register_function('f', function() return 1 end)""##,
        "DEBUG SLEEP 0.01",
    ]);
    let report = get_report(server.dir(), &["--top", "2"], 0);
    let summary = &report["summary"];
    assert_eq!(
        (&report["status"], &report["kind"], &report["rdb_version"]),
        (&json!("sound"), &json!("snapshot"), &json!("12"))
    );
    assert_eq!(
        (&summary["databases"], &summary["function_libraries"]),
        (&json!({"0": 102, "3": 4}), &json!(1))
    );
    for (kind, key_count, element_count) in [
        ("list", 1, 3),
        ("hash", 1, 2),
        ("set", 1, 1),
        ("zset", 1, 1),
        ("stream", 1, 1),
        ("string", 101, 100_790),
    ] {
        assert_eq!(
            (&summary["types"][kind]["keys"], &summary["types"][kind]["elements"]),
            (&json!(key_count), &json!(element_count))
        );
    }
    let expiry_ms = 99_999_999_999_000u64;
    let expiries = json!({"keys": 1, "earliest": expiry_ms, "latest": expiry_ms, "expired_keys": 1, "hashes_with_expiring_fields": 1});
    assert_eq!(summary["expiries"], expiries);
    assert_eq!(
        (&summary["largest_keys"][0]["key_hex"], summary["largest_keys"].as_array().unwrap().len()),
        (&json!("626967ff0a"), 2)
    );

    let (exit_code, text, stderr) = run_check(&server.dir().join("dump.rdb"), &[]);
    assert_eq!(exit_code, 0, "{stderr}");
    for substring in [
        "the snapshot is valid",
        "106: 102 in database 0, 4 in database 3",
        r#""big\xff\n""#,
        "written by kvd",
    ] {
        assert!(text.contains(substring), "{text}");
    }
}

#[test]
fn repair_backs_up_snapshot_and_keeps_keys_before_corruption() {
    let mut server = start_with_snapshot(&["DEBUG POPULATE 30000"]);
    server.kill();
    let path = server.dir().join("dump.rdb");
    let (_, _, progress) = run_check(&path, &["--progress", "0.0001"]);
    assert!(progress.contains("dump.rdb: ") && progress.contains("% of "), "{progress}");
    for repair_number in 1..=2 {
        let damaged_bytes = modify_file(&path, |bytes| bytes.truncate(bytes.len() / 2));
        let damaged_report = get_report(&path, &[], 1);
        assert!(damaged_report["problem"]["message"].as_str().unwrap().contains("unexpected end of data"));
        assert_eq!(fs::read(&path).unwrap(), damaged_bytes);
        let repaired_report = get_report(&path, &["--repair"], 0);
        let key_count = damaged_report["summary"]["keys"].as_i64().unwrap();
        assert_eq!((&repaired_report["summary"]["keys"], key_count > 5000), (&json!(key_count), true));
        assert_eq!(
            fs::read(server.dir().join(format!("before-repair-{repair_number}/dump.rdb"))).unwrap(),
            damaged_bytes
        );
        server.restart();
        assert_eq!(server.connect().call_int("DBSIZE"), key_count);
        server.kill();
    }
    assert_eq!(get_report(server.dir(), &["--repair"], 0)["repair"], Json::Null);
}

#[test]
fn check_fails_on_snapshots_that_server_rejects() {
    let dir = tempfile::tempdir().unwrap();
    let build_rdb = |body: &[u8], checksum: u8| [b"REDIS0011", body, b"\xff", &[checksum; 8]].concat();
    for (contents, status, cause) in [
        (build_rdb(b"\0\x01k\x01v\0\x01k\x01w", 0), "damaged", "duplicate key"),
        (build_rdb(b"\0\x01k\x01v", 7), "damaged", "checksum mismatch"),
        (build_rdb(b"\0\x01k\x80\xff\xff\xff\xf0v", 0), "damaged", "unexpected end of data"),
        (build_rdb(b"\x1c\x01k", 0), "unsupported", "the array type"),
        (build_rdb(b"\xf5\x03bad", 0), "unsupported", "a function library"),
    ] {
        fs::write(dir.path().join("dump.rdb"), &contents).unwrap();
        let report = get_report(dir.path(), &[], 1);
        assert!(
            report["status"] == status && report["problem"]["message"].as_str().unwrap().contains(cause),
            "{report}"
        );
        assert!(
            ServerBuilder::server(KVD).file("dump.rdb", contents).expect_startup_failure().contains(cause)
        );
    }
}
