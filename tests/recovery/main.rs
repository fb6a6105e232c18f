//! Point-in-time recovery: the AOF's history, `kvd restore`, the lists of `kvd check`, and `restore-keys`.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;

mod groups;
mod keys;
mod moments;
mod other_programs;
mod retention;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;
use serde_json::Value as Json;
use tempfile::TempDir;

const RETENTION_ARGS: [&str; 2] = ["--aof-retention", "86400"];

/// Returns the exit code, and what it printed to stdout and to stderr.
fn run_command(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let decode = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), decode(output.stdout), decode(output.stderr))
}

#[track_caller]
fn run_for_json(command: &mut Command) -> Json {
    let (exit_code, stdout, stderr) = run_command(command.arg("--json"));
    assert_eq!(exit_code, 0, "{stdout}{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

#[track_caller]
fn assert_fails(command: &mut Command, expected_error: &str) -> String {
    let (exit_code, stdout, stderr) = run_command(command);
    assert!(exit_code == 1 && stderr.contains(expected_error), "exit code {exit_code}: {stdout}{stderr}");
    stderr
}

#[track_caller]
fn list_history(source: &Path, args: &[&str]) -> Json {
    run_for_json(Command::new(KVD).arg("check").arg(source).args(args))
}

#[track_caller]
fn list_writes(source: &Path, args: &[&str]) -> Vec<Json> {
    list_history(source, args)["writes"].as_array().unwrap().clone()
}

/// Returns the time and the offset of a listed write, or of one end of a range, as `--until` takes them.
fn get_until_values(moment: &Json) -> [String; 2] {
    [moment["time"].as_str().unwrap().into(), moment["offset"].to_string()]
}

fn get_current_time() -> String {
    run_command(Command::new("date").args(["-u", "+%FT%T.%NZ"])).1.trim().into()
}

fn prepare_restore(source: &Path, output: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(KVD);
    command.arg("restore").arg(source).arg("--output").arg(output).args(args);
    command
}

/// A snapshot that `kvd restore` has written.
struct Snapshot {
    path: PathBuf,
    report: Json,
    _directory: TempDir,
}

impl Snapshot {
    #[track_caller]
    fn restore(source: &Path, args: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("restored.rdb");
        Self { report: run_for_json(&mut prepare_restore(source, &path, args)), path, _directory: directory }
    }

    fn start_server(&self) -> Server {
        prepare_kvd().args(["--appendonly", "no"]).file("dump.rdb", fs::read(&self.path).unwrap()).start()
    }
}

/// Restores `source`, and checks the result with `transcript`.
#[track_caller]
fn assert_restores(source: &Path, until: &str, transcript: &str) {
    Snapshot::restore(source, &["--until", until]).start_server().connect().assert_transcript(transcript);
}

/// Returns the error.
#[track_caller]
fn assert_restore_fails(source: &Path, args: &[&str], expected_error: &str) -> String {
    let directory = TempDir::new().unwrap();
    let error =
        assert_fails(&mut prepare_restore(source, &directory.path().join("a.rdb"), args), expected_error);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0, "a failed restore has left a file");
    error
}

fn get_digest(server: &Server) -> String {
    server.connect().call_text("DEBUG DIGEST")
}

fn rewrite_aof(server: &Server) {
    let mut client = server.connect();
    wait_until("no rewrite runs", || client.get_info_int("aof_rewrite_in_progress") == 0);
    let rewrite_count = client.get_info_int("aof_rewrites");
    client.assert_reply("BGREWRITEAOF", "Background ...");
    wait_until("the AOF is rewritten", || client.get_info_int("aof_rewrites") > rewrite_count);
}

/// Lists the files of the AOF directory whose names end with `suffix`, in the order of their names.
fn list_aof_files(server: &Server, suffix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(server.dir().join("appendonlydir")).into_iter().flatten();
    let paths = entries.map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(paths.filter(|path| path.to_str().unwrap().ends_with(suffix)));
    paths.sort();
    paths
}
