//! `kvd cli`, the man pages, the completions and the package, as their users meet them.

mod non_interactive;
mod packaging;
mod terminal;

use std::io::{Seek, Write};
use std::process::Command;

use crate::common::*;

/// The exit code, the standard output and the standard error.
type CommandOutput = (i32, String, String);

fn run_with_input(command: &mut Command, input: &[u8]) -> CommandOutput {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
    let output = command.stdin(stdin).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    (output.status.code().unwrap(), stdout, stderr)
}

/// Runs `command`, asserts that it succeeds, and returns its stdout.
#[track_caller]
fn capture_stdout(command: &mut Command) -> String {
    let (exit_code, stdout, stderr) = run_with_input(command, b"");
    assert_eq!(exit_code, 0, "{command:?}: {stdout}{stderr}");
    stdout
}

/// `arguments` are split at spaces.
fn build_cli_command(arguments: &str) -> Command {
    let mut command = Command::new(KVD);
    command.arg("cli").args(arguments.split_whitespace()).env_clear();
    command
}

fn build_cli_command_for(server: &Server, arguments: &str) -> Command {
    build_cli_command(&format!("-h 127.0.0.1 -p {} {arguments}", server.port()))
}
