//! Runs `kvd cluster` and other programs, with their output captured.

use std::fs::{self, File};
use std::io::{PipeWriter, Write};
use std::process::Command;

use kvd_testkit::{Process, Server, wait_for, wait_until};
use tempfile::NamedTempFile;

use crate::common::KVD;

/// Its output is printed if the test fails.
pub struct ToolProcess {
    pub process: Process,
    stdin: Option<PipeWriter>,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl ToolProcess {
    pub fn spawn_command(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::with_prefix("kvd-tool-").unwrap());
        let (reader, stdin) = std::io::pipe().unwrap();
        command.stdin(reader).stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Self { process: Process::spawn(command), stdin: Some(stdin), stdout, stderr }
    }

    /// Starts `kvd ARGS`, with `seed` as the cluster's node.
    pub fn spawn(seed: &Server, args: &str) -> Self {
        let mut command = Command::new(KVD);
        command.args(args.split(' ')).env_clear().env("KVD_CLUSTER_NODES", seed.address().to_string());
        Self::spawn_command(&mut command)
    }

    pub fn read_stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    fn read_output(&self) -> String {
        self.read_stdout() + &fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn send_line(&mut self, line: &str) {
        writeln!(self.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.stdin = None;
    }

    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        wait_until(&format!("the output contains {text:?}"), || {
            let exit_status = self.process.try_wait();
            let is_found = self.read_output().contains(text);
            assert!(is_found || exit_status.is_none(), "the process ended without printing {text:?}");
            is_found
        });
    }

    /// Each new line of output restarts the timeout, so a tool may take any number of steps.
    #[track_caller]
    fn wait_for_exit_code(&mut self) -> Option<i32> {
        loop {
            let output_len = self.read_output().len();
            let exit_status =
                wait_for("the tool exits or reports progress", || match self.process.try_wait() {
                    None => (self.read_output().len() > output_len).then_some(None),
                    exit_status => Some(exit_status),
                });
            if let Some(exit_status) = exit_status {
                return exit_status.code();
            }
        }
    }

    /// Waits for the exit, and asserts that the output contains `expected_text`.
    #[track_caller]
    pub fn assert_exit(mut self, expected_code: i32, expected_text: &str) {
        assert_eq!(self.wait_for_exit_code(), Some(expected_code));
        assert!(self.read_output().contains(expected_text), "the output lacks {expected_text:?}");
    }

    /// Waits for the exit, and parses the standard output.
    #[track_caller]
    pub fn read_json(mut self, expected_code: i32) -> serde_json::Value {
        assert_eq!(self.wait_for_exit_code(), Some(expected_code));
        let value: serde_json::Value = serde_json::from_str(&self.read_stdout()).unwrap();
        assert_eq!(value["format"], 1);
        value
    }
}

impl Drop for ToolProcess {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = self.read_output();
            eprintln!(
                "---- tool output\n{}",
                &output[output.ceil_char_boundary(output.len().saturating_sub(6 << 10))..]
            );
        }
    }
}
