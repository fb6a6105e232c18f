//! The operator's commands of `kvsentinel`, against real groups.

mod administration;
mod changes;
mod drill;
mod proxies;
mod sites;
mod status;
mod writability;

use std::fs;
use std::process::Command;

use crate::failover_group::{Group, KVSENTINEL, PASSWORD, prepare_kvd, prepare_kvsentinel};
use kvd_testkit::{Process, Server, wait_for, wait_until};
use serde_json::Value;
use tempfile::NamedTempFile;

/// Builds `kvsentinel ARGS --sentinel ADDRESS`.
fn build_command(sentinel: &Server, args: &str) -> Command {
    let mut command = Command::new(KVSENTINEL);
    command.args(args.split(' ')).args(["--sentinel", &sentinel.address().to_string()]);
    command.env_clear();
    command
}

/// Returns the exit code, and stdout followed by stderr.
fn run_command(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!text.contains(PASSWORD), "{text}");
    (output.status.code().unwrap(), text)
}

#[track_caller]
fn assert_output(sentinel: &Server, args: &str, exit_code: i32, expected_substrings: &[&str]) {
    let (actual_exit_code, text) = run_command(&mut build_command(sentinel, args));
    assert!(
        actual_exit_code == exit_code && expected_substrings.iter().all(|substring| text.contains(substring)),
        "{args}: {actual_exit_code}\n{text}"
    );
}

fn run_json(sentinel: &Server, args: &str) -> (i32, Value) {
    let output = build_command(sentinel, args).arg("--json").output().unwrap();
    let value: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(value["format"], 1);
    (output.status.code().unwrap(), value)
}

/// Waits until `status` exits with `exit_code` and reports all of `findings`, and returns the group's report.
#[track_caller]
fn wait_for_status(sentinel: &Server, exit_code: i32, findings: &[&str]) -> Value {
    wait_for(&format!("status exits with {exit_code} and finds {findings:?}"), || {
        // Each poll starts a process and queries every sentinel.
        std::thread::sleep(std::time::Duration::from_millis(50));
        let (actual_exit_code, mut status) = run_json(sentinel, "status g");
        let finding_codes = collect_field(&status["groups"][0]["findings"], "code");
        let is_match = actual_exit_code == exit_code
            && findings
                .iter()
                .all(|finding_code| finding_codes.iter().any(|found_code| found_code == finding_code));
        is_match.then(|| status["groups"][0].take())
    })
}

fn collect_field(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().into_iter().flatten().map(|item| item[field].clone()).collect()
}

/// The entry of a node among a group's `servers` or `sentinels`.
fn find_node_entry<'a>(group: &'a Value, node: &Server) -> &'a Value {
    let mut nodes = ["servers", "sentinels"].iter().flat_map(|kind| group[kind].as_array().unwrap());
    nodes.find(|entry| entry["address"] == format_address(node)).unwrap_or_else(|| panic!("{group}"))
}

fn format_address(node: &Server) -> String {
    node.address().to_string()
}

/// Starts a healthy group whose timeouts tolerate a loaded machine.
fn start_stable_group(flags: &'static [&'static str]) -> Group {
    let group = Group::start_with(
        |_| prepare_kvd().args(["--sync-timeout", "2000"]).args(flags),
        |_, config| prepare_kvsentinel(&config.replace("milliseconds g 1000", "milliseconds g 4000")),
    );
    wait_for_status(&group.sentinels[0], 0, &[]);
    group
}

fn start_protected_group() -> Group {
    let group = start_stable_group(&[]);
    assert_output(&group.sentinels[0], "status --wait 30 --protected", 0, &[]);
    group
}

fn start_unprotected_group() -> Group {
    start_stable_group(&["--lossless-failover", "no"])
}

/// A command that is still running.
struct RunningCommand {
    process: Process,
    output: NamedTempFile,
}

impl RunningCommand {
    fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let clone_file = || output.as_file().try_clone().unwrap();
        Self { process: Process::spawn(command.stdout(clone_file()).stderr(clone_file())), output }
    }

    fn read_output(&self) -> String {
        fs::read_to_string(self.output.path()).unwrap()
    }

    #[track_caller]
    fn wait_for_output(&mut self, text: &str) {
        wait_until(text, || {
            let has_exited = self.process.try_wait().is_some();
            let output = self.read_output();
            assert!(!has_exited || output.contains(text), "{output}");
            output.contains(text)
        });
    }

    #[track_caller]
    fn assert_exit(&mut self, exit_code: i32, expected_substrings: &[&str]) {
        let status = self.process.wait();
        let text = self.read_output();
        assert!(
            status.code() == Some(exit_code)
                && expected_substrings.iter().all(|substring| text.contains(substring)),
            "{text}"
        );
    }
}
