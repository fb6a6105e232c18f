//! Backups, the archive and restores, with real groups and clusters.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;
#[path = "../support/sandbox/mod.rs"]
mod sandbox;
#[allow(dead_code, reason = "the cluster tests use the remainder")]
#[path = "../cluster/tool_process.rs"]
mod tool_process;

mod archive;
mod clusters;
mod repository;
mod restore;
mod s3;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use common::*;
use failover_group::load::WriteLoad;
use failover_group::{
    Group, PASSWORD, build_sentinel_config, extend_down_after, prepare_stable_kvd, start_data_node,
};
use tempfile::TempDir;
use tool_process::ToolProcess;

/// Runs `kvsentinel` or `kvd cluster` in a new directory, in which the repository is `repository`.
struct Tools {
    directory: TempDir,
    program: &'static [&'static str],
    variables: Vec<(&'static str, String)>,
}

impl Tools {
    fn new(program: &'static [&'static str], variables: Vec<(&'static str, String)>) -> Self {
        Self { directory: TempDir::with_prefix("kvd-backup-").unwrap(), program, variables }
    }

    fn for_sentinel(sentinel: &Server) -> Self {
        let addresses = ("KVSENTINEL_ADDRESSES", sentinel.address().to_string());
        Self::new(&[KVSENTINEL], vec![addresses, ("KVD_PASSWORD", PASSWORD.into())])
    }

    /// Makes the tools log in to `server` as a user with only the commands that docs/backup.md lists.
    fn restrict_user(&mut self, server: &Server) {
        let rules = "+info +dbsize +replconf +psync +dataset|report +dataset|follow +dataset|replace";
        server.connect().assert_reply(&format!("ACL SETUSER backup on >{PASSWORD} {rules}"), "OK");
        self.variables.push(("KVD_USER", "backup".into()));
    }

    fn get_repository(&self) -> PathBuf {
        self.directory.path().join("repository")
    }

    fn spawn_program(&self, program: &[&str], args: &str) -> ToolProcess {
        let mut command = Command::new(program[0]);
        command.args(&program[1..]).args(args.split(' ')).current_dir(&self.directory).env_clear();
        command.env("KVD_REPOSITORY", "repository").env("TMPDIR", self.directory.path());
        ToolProcess::spawn_command(command.envs(self.variables.iter().cloned()))
    }

    /// A stall of the machine causes no timeout.
    fn spawn(&self, args: &str) -> ToolProcess {
        self.spawn_program(self.program, &format!("{args} --timeout 30"))
    }

    #[track_caller]
    fn run_json(&self, args: &str) -> serde_json::Value {
        self.spawn(&format!("{args} --json")).read_json(0)
    }

    /// Returns the backup's id.
    #[track_caller]
    fn take_backup(&self, flags: &str) -> String {
        self.run_json(format!("backup {flags}").trim_end())["backup"]["id"].as_str().unwrap().into()
    }

    #[track_caller]
    fn start_archiver(&self) -> ToolProcess {
        let mut archiver = self.spawn("backup --archive --archive-interval 0.05");
        archiver.wait_for_output("Archiving from");
        archiver
    }

    /// Waits until every write from before the call can be restored. The masters must be writing, or pinging.
    #[track_caller]
    fn wait_until_archived(&self) {
        let now = format_now();
        wait_until("the archive has reached the present", || {
            // Each poll starts a process.
            std::thread::sleep(Duration::from_millis(250));
            let mut list = self.spawn("backup --list --json");
            list.process.wait();
            let list: serde_json::Value = list.read_stdout().parse().unwrap();
            let last_window = list["windows"].as_array().and_then(|windows| windows.last());
            last_window
                .is_some_and(|window| window["end"].as_str() > Some(&now) && window["end"] != window["start"])
        });
    }

    /// Returns a server with the snapshot that `kvd restore` makes from the repository.
    #[track_caller]
    fn load_restored_data(&self, flags: &str) -> Server {
        let args = format!("restore repository --output restored.rdb {flags}");
        self.spawn_program(&[KVD], args.trim_end()).assert_exit(0, "");
        let path = self.directory.path().join("restored.rdb");
        let server = prepare_server().file("dump.rdb", fs::read(&path).unwrap()).start();
        fs::remove_file(path).unwrap();
        server
    }
}

fn format_now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}

fn prepare_server() -> ServerBuilder {
    prepare_stable_kvd().args(["--repl-ping-replica-period", "1", "--enable-debug-command", "yes"])
}

fn start_group(flags: &[&str]) -> (Group, Tools) {
    let group = Group::start_stable(|_| prepare_server().args(flags));
    let tools = Tools::for_sentinel(&group.sentinels[0]);
    (group, tools)
}

/// Returns a master without replicas, and its sentinel.
fn start_single_server(builder: ServerBuilder) -> (Server, Server, Tools) {
    let master = start_data_node(builder, None);
    let sentinel = prepare_kvsentinel(&extend_down_after(&build_sentinel_config(&master))).start();
    let tools = Tools::for_sentinel(&sentinel);
    (master, sentinel, tools)
}

fn compute_digest(server: &Server) -> String {
    server.connect().call_text("DEBUG DIGEST")
}

/// Returns the entries of `directory`, sorted by name.
fn list_paths(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

/// Inverts a bit in the middle of the file. A second call repairs it.
fn flip_bit(path: impl AsRef<Path>) {
    let mut contents = fs::read(&path).unwrap();
    let index = contents.len() / 2;
    contents[index] ^= 1;
    fs::write(path, contents).unwrap();
}

#[track_caller]
fn stop_archiver(mut archiver: ToolProcess) {
    archiver.process.signal(Signal::SIGTERM);
    archiver.assert_exit(0, "");
}
