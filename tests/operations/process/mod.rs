//! The daemons as processes: service managers, logs, files, ports and limits.

mod check_config;
mod listeners;
mod logging;
mod maxclients;
mod memory_limits;
mod namespaces;
mod redis_configs;
mod service_managers;
mod state_files;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::common::*;

fn prepare_sentinel() -> ServerBuilder {
    ServerBuilder::new(KVSENTINEL).config("sentinel.conf", "")
}

/// Starts `program` from a shell that runs `setup` first.
fn prepare_with_shell_setup(setup: &str, program: &str) -> ServerBuilder {
    ServerBuilder::new("/bin/sh").config("start.sh", format!("{setup}\nexec '{program}' \"$@\" --save ''"))
}

fn get_file_mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

/// Runs `script` in new mount, network and PID namespaces, which are destroyed when it exits. Returns its
/// standard output.
#[track_caller]
fn run_in_namespaces(script: &str, args: &[&str]) -> String {
    let prelude = r#"
        ip link set lo up
        retry() { for try in $(seq 600); do "$@" >/dev/null 2>&1 && return; sleep 0.05; done; "$@"; }
    "#;
    let dir = tempfile::tempdir().unwrap();
    let output = Command::new("unshare")
        .args(["--map-root-user", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"])
        .args(["sh", "-ec", &format!("{prelude}{script}"), "sh"])
        .args(args)
        .envs([("KVD", KVD), ("KVSENTINEL", KVSENTINEL)])
        .env("CLI", Peer::Redis.get_tool_path("cli"))
        .current_dir(&dir)
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{args:?}\n{stdout}{stderr}");
    stdout
}
