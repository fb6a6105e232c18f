//! `kvd check`, on files that servers wrote and the tests then corrupt.

mod aof;
mod snapshots;

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::common::*;
use serde_json::{Value as Json, json};

/// The exit code, and what it printed to stdout and to stderr.
fn run_check(path: &Path, flags: &[&str]) -> (i32, String, String) {
    let output = Command::new(KVD).arg("check").arg(path).args(flags).output().unwrap();
    let decode = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), decode(output.stdout), decode(output.stderr))
}

/// Returns the JSON report for `path`, which must contain exactly one snapshot or AOF.
#[track_caller]
fn get_report(path: &Path, flags: &[&str], expected_code: i32) -> Json {
    let (exit_code, stdout, stderr) = run_check(path, &[flags, &["--json"]].concat());
    assert_eq!(exit_code, expected_code, "{stdout}{stderr}");
    let mut json: Json = serde_json::from_str(&stdout).unwrap();
    assert_eq!((&json["format"], json["checked"].as_array().unwrap().len()), (&json!(1), 1), "{stdout}");
    json["checked"][0].take()
}

fn modify_file(path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, &bytes).unwrap();
    bytes
}

fn start_with_snapshot(commands: &[&str]) -> Server {
    let server = start_kvd(&["--appendonly", "no"]);
    let replies = server.connect().call_pipeline(commands.iter().chain(&["SAVE"]));
    assert_eq!(replies.iter().find(|reply| matches!(reply, Value::Error(_))), None);
    server
}

#[test]
fn path_without_data_files_exits_with_2() {
    let dir = tempfile::tempdir().unwrap();
    for (path, cause) in
        [(dir.path().join("missing.rdb"), "No such file"), (dir.path().into(), "has no .rdb")]
    {
        let (exit_code, stdout, stderr) = run_check(&path, &[]);
        assert!(
            exit_code == 2 && stdout.is_empty() && stderr.contains(cause),
            "{exit_code} {stdout} {stderr}"
        );
        let json: Json = serde_json::from_str(&run_check(&path, &["--json"]).1).unwrap();
        assert!(json["error"].as_str().unwrap().contains(cause));
    }
    for (name, contents) in [("empty.rdb", ""), ("notes.txt", "some other file")] {
        fs::write(dir.path().join(name), contents).unwrap();
        assert_eq!(get_report(&dir.path().join(name), &["--repair"], 1)["problem"]["repairable"], false);
        assert_eq!(fs::read_to_string(dir.path().join(name)).unwrap(), contents);
    }
}
