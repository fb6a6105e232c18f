//! Runs `kvsentinel` subcommands, and the examples of docs/migration.md.

use std::path::Path;
use std::process::Command;

use kvd_testkit::blocks::read_block;
use kvd_testkit::{Peer, Server};

use crate::failover_group::{KVSENTINEL, PASSWORD};

pub struct ToolOutput {
    pub exit_code: i32,
    /// Standard output, and then standard error.
    pub text: String,
}

impl ToolOutput {
    /// Compares with runs of white space collapsed, since the text output is wrapped.
    #[track_caller]
    pub fn assert_matches(&self, exit_code: i32, expected_substrings: &[&str]) {
        let text = collapse_white_space(&self.text);
        let has_substrings =
            expected_substrings.iter().all(|expected| text.contains(&collapse_white_space(expected)));
        assert!(
            self.exit_code == exit_code && has_substrings,
            "expected exit code {exit_code} and {expected_substrings:?}, got {}:\n{}",
            self.exit_code,
            self.text
        );
    }
}

fn collapse_white_space(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// Runs a shell `script` in an environment that points the tools at `sentinel`.
pub fn run_script(sentinel: Option<&Server>, script: &str) -> ToolOutput {
    let mut command = Command::new("/bin/sh");
    command.args(["-ec", script]).env_clear().env("PATH", Path::new(KVSENTINEL).parent().unwrap());
    if let Some(sentinel) = sentinel {
        command.env("KVSENTINEL_ADDRESSES", sentinel.address().to_string()).env("KVD_PASSWORD", PASSWORD);
    }
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!text.contains(PASSWORD), "{text}");
    ToolOutput { exit_code: output.status.code().unwrap(), text }
}

/// Runs the block that contains `selector`, for the group `g`.
pub fn run_example(sentinel: &Server, selector: &str) -> ToolOutput {
    run_script(Some(sentinel), &read_block("docs/migration.md", selector).replace("orders", "g"))
}

/// Returns a request that `peer` counts, that kvd lacks and that is not replicated, and the command's name.
pub fn get_missing_command(peer: Peer) -> (&'static str, &'static str) {
    match peer {
        Peer::Redis => ("ARGET missing 0", "ARGET"),
        Peer::Valkey => ("CLUSTERSCAN 0", "CLUSTERSCAN"),
    }
}
