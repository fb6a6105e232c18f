use std::path::PathBuf;

use kvd_resp::{encode_request, split_args};
use kvd_storage::aof::{Annotation, AnnotationLine, Span, SpanKind};
use tempfile::TempDir;

use super::*;

fn encode_commands(commands: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    commands.iter().for_each(|command| encode_request(&mut bytes, split_args(command.as_bytes()).unwrap()));
    bytes
}

/// Each command in a span of its own, and synced.
fn encode_spans(commands: &[&str]) -> Vec<u8> {
    let mut file = Vec::new();
    for bytes in commands.iter().map(|command| encode_commands(&[command])) {
        AnnotationLine {
            annotation: Annotation::Span(Span::from_bytes(&bytes, SpanKind::Stream)),
            unsynced_bytes: 0,
            stamp: None,
        }
        .write(file.len() as u64, &mut file);
        file.extend(bytes);
    }
    file
}

/// Creates a data directory. The paths are the AOF's base file, two incremental files and manifest.
fn create_aof() -> (TempDir, [PathBuf; 4]) {
    let dir = tempfile::tempdir().unwrap();
    let paths = ["a.1.base.rdb", "a.1.incr.aof", "a.2.incr.aof", "a.manifest"]
        .map(|name| dir.path().join("log").join(name));
    // The snapshot has the key even if the TTL ends before it is saved.
    let base =
        start_with_snapshot(&["DEBUG SET-ACTIVE-EXPIRE 0", "DEBUG POPULATE 10", "SET prolonged v PX 500"]);
    let contents = [
        fs::read(base.dir().join("dump.rdb")).unwrap(),
        encode_spans(&[
            "PERSIST prolonged",
            "REPLCONF GETACK *",
            "DEL key:0",
            "SELECT 20",
            "RPUSH list a b",
            "SET brief v PXAT 5",
        ]),
        encode_spans(&["DEL key:1", "SADD set a"]),
        b"file a.1.base.rdb seq 1 type b\nfile a.1.incr.aof seq 1 type i\nfile a.2.incr.aof seq 2 type i\n"
            .into(),
    ];
    fs::create_dir(dir.path().join("log")).unwrap();
    paths.iter().zip(contents).for_each(|(path, contents)| fs::write(path, contents).unwrap());
    wait_until("the base's key has expired", || base.connect().call_int("EXISTS prolonged") == 0);
    (dir, paths)
}

fn read_backup(path: &Path) -> Vec<u8> {
    fs::read(path.with_file_name("before-repair-1").join(path.file_name().unwrap())).unwrap()
}

#[test]
fn every_path_of_an_aof_reports_the_same_data_set() {
    let (dir, paths) = create_aof();
    for path in paths.iter().chain(&[dir.path().into(), dir.path().join("log")]) {
        let report = get_report(path, &[], 0);
        assert_eq!(
            (&report["kind"], &report["summary"]["databases"]),
            (&json!("log"), &json!({"0": 10, "20": 1}))
        );
        assert_eq!(report["summary"]["expiries"]["expired_keys"], 1);
        assert_eq!(report["notes"], json!(["a server needs its `databases` setting to be above 20"]));
    }
    fs::write(dir.path().join("dump.rdb"), "REDIS0011").unwrap();
    let (exit_code, text, _) = run_check(dir.path(), &[]);
    assert!(
        exit_code == 1 && text.contains("the AOF is valid") && text.contains("the snapshot is damaged"),
        "{text}"
    );
}

#[test]
fn torn_tail_exits_with_3_and_repair_requires_the_lock() {
    let (dir, [.., last_file, _]) = create_aof();
    let torn_bytes = modify_file(&last_file, |bytes| bytes.truncate(bytes.len() - 3));
    assert_eq!(get_report(dir.path(), &[], 3)["summary"]["keys"], 10);
    let lock = fs::File::open(dir.path().join("log")).unwrap();
    lock.lock().unwrap();
    let (exit_code, _, stderr) = run_check(dir.path(), &["--repair"]);
    assert!(
        exit_code == 2 && stderr.contains("a server is using") && fs::read(&last_file).unwrap() == torn_bytes,
        "{stderr}"
    );
    lock.unlock().unwrap();
    assert_eq!(get_report(dir.path(), &["--repair"], 0)["summary"]["keys"], 10);
    assert_eq!(read_backup(&last_file), torn_bytes);
}

#[test]
fn repair_truncates_aof_at_first_corruption() {
    let (dir, paths @ [_, first_file, last_file, _]) = &create_aof();
    let find_rpush_offset = |bytes: &[u8]| bytes.windows(5).position(|window| window == b"RPUSH").unwrap();
    let offset = find_rpush_offset(&modify_file(first_file, |bytes| {
        let offset = find_rpush_offset(bytes);
        bytes[offset + 11] ^= 1;
    }));
    let original_contents = paths.each_ref().map(|path| fs::read(path).unwrap());
    let problem = get_report(dir.path(), &[], 1)["problem"].take();
    assert!(
        problem["file"] == first_file.to_str().unwrap()
            && (offset - 60..offset).contains(&(problem["offset"].as_u64().unwrap() as usize))
    );
    let repaired_report = get_report(dir.path(), &["--repair"], 0);
    assert_eq!(repaired_report["summary"]["databases"], json!({"0": 10}));
    assert!(
        repaired_report["notes"][0].as_str().unwrap().contains("writes may be missing")
            && !last_file.exists()
    );
    assert!(paths.iter().zip(original_contents).skip(1).all(|(path, bytes)| read_backup(path) == bytes));
}

#[test]
fn invalid_base_manifest_or_command_is_reported_and_not_modified() {
    type Corruption = fn(&[PathBuf; 4]);
    let corruptions: [(Corruption, _); 4] = [
        (|paths| drop(modify_file(&paths[0], |bytes| bytes.truncate(150))), "unexpected end of data"),
        (|paths| fs::remove_file(&paths[1]).unwrap(), "does not exist"),
        (|paths| fs::write(&paths[2], encode_commands(&["NOSUCH a 1"])).unwrap(), "NOSUCH"),
        (|paths| fs::write(&paths[3], "file ../x seq 1 type i").unwrap(), "line 1"),
    ];
    for (index, (corrupt, cause)) in corruptions.into_iter().enumerate() {
        let (dir, paths) = create_aof();
        corrupt(&paths);
        let problem = get_report(dir.path(), &["--repair"], 1)["problem"].take();
        assert!(
            problem["file"] == paths[index].to_str().unwrap()
                && problem["message"].as_str().unwrap().contains(cause),
            "{problem}"
        );
        assert!(!dir.path().join("log/before-repair-1").exists());
    }
}

#[test]
fn single_file_aof_with_rdb_preamble_is_detected_by_content() {
    let server = start_with_snapshot(&["SET old v"]);
    let commands = encode_commands(&["MULTI", "SET a 1", "SET b 2", "EXEC"]);
    let preamble_aof = [fs::read(server.dir().join("dump.rdb")).unwrap(), commands.clone()].concat();
    for name in ["appendonly.aof", "appendonly.bak"] {
        for (contents, key_count) in [(&commands, 2), (&preamble_aof, 3)] {
            let path = server.dir().join(name);
            fs::write(&path, contents).unwrap();
            assert_eq!(get_report(&path, &[], 0)["summary"]["keys"], key_count);
            modify_file(&path, |bytes| bytes.truncate(bytes.len() - 14));
            assert_eq!(get_report(&path, &[], 3)["summary"]["keys"], key_count - 2);
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn redis_and_valkey_aofs_are_summarised() {
    for peer in Peer::ALL {
        let mut server = peer.prepare_server().args(["--appendonly", "yes"]).start();
        let mut client = server.connect();
        client.assert_transcript("DEBUG POPULATE 100 => OK\nBGREWRITEAOF => ...");
        wait_until("the rewrite ends", || client.get_info_field("aof_rewrite_in_progress") == "0");
        client.assert_transcript("DEL key:1 => 1\nSELECT 2 => OK\nHSET h a 1 => 1\nSETEX s 1000 v => OK");
        server.stop();
        assert_eq!(get_report(server.dir(), &[], 0)["summary"]["databases"], json!({"0": 99, "2": 2}));
    }
}

#[test]
fn server_aof_is_summarised_and_repair_fails_while_server_runs() {
    for appendonly in ["yes", "no"] {
        let mut server = start_kvd(&["--appendonly", appendonly]);
        server.connect().assert_transcript("MSET a 1 b 2 => OK\nSAVE => OK\nSELECT 1 => OK\nSADD s x => 1");
        let (exit_code, _, stderr) = run_check(server.dir(), &["--repair"]);
        assert!(exit_code == 2 && stderr.contains("a server is using"), "{stderr}");
        server.stop();
        assert_eq!(get_report(&server.dir().join("dump.rdb"), &["--repair"], 0)["summary"]["keys"], 2);
        if appendonly == "yes" {
            let summary = get_report(&server.dir().join("appendonlydir"), &[], 0)["summary"].take();
            assert_eq!(summary["databases"], json!({"0": 2, "1": 1}));
        }
    }
}
