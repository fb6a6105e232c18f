//! `kvsentinel demo` and `kvd cluster demo`, with their real processes.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use kvd_testkit::{Client, Process, Signal, wait_until};
use tempfile::TempDir;

const KVSENTINEL: &str = env!("CARGO_BIN_EXE_kvsentinel");

struct Demo {
    process: Process,
    directory: TempDir,
}

impl Demo {
    fn start(program: impl AsRef<Path>, args: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        // The demo must work in a directory whose name needs quoting.
        let temp_directory = directory.path().join("it's scratch");
        fs::create_dir(&temp_directory).unwrap();
        let output = File::create(directory.path().join("output")).unwrap();
        let mut command = Command::new(program.as_ref());
        command.args(args).env("TMPDIR", temp_directory).stderr(output.try_clone().unwrap()).stdout(output);
        Demo { process: Process::spawn(&mut command), directory }
    }

    fn read_output(&self) -> String {
        fs::read_to_string(self.directory.path().join("output")).unwrap()
    }

    fn wait_for_output(&mut self, text: &str) {
        wait_until(text, || {
            let has_exited = self.process.try_wait().is_some();
            assert!(!has_exited || self.read_output().contains(text), "{}", self.read_output());
            self.read_output().contains(text)
        });
    }

    /// The number just before `label`.
    fn parse_count(&self, label: &str) -> usize {
        let output = self.read_output();
        output
            .split_once(label)
            .and_then(|(prefix, _)| prefix.split(' ').next_back()?.parse().ok())
            .expect(&output)
    }

    fn parse_pids(&self) -> Vec<u32> {
        let output = self.read_output();
        let tokens = output
            .split("pid ")
            .skip(1)
            .map(|remainder| remainder.split(|c: char| !c.is_ascii_digit()).next());
        tokens.filter_map(|token| token?.parse().ok()).collect()
    }

    fn assert_cleaned_up(&self) {
        assert_eq!(fs::read_dir(self.directory.path().join("it's scratch")).unwrap().count(), 0);
        for pid in self.parse_pids() {
            let pid = nix::unistd::Pid::from_raw(pid.cast_signed());
            assert!(nix::sys::signal::kill(pid, None).is_err(), "{pid} still runs");
        }
    }
}

#[test]
fn demo_fails_over_counts_the_writes_and_cleans_up() {
    let mut demo = Demo::start(KVSENTINEL, &["demo"]);
    assert!(demo.process.wait().success(), "{}", demo.read_output());
    for step in ["SIGKILL", "+sdown", "+odown", "+elected-leader", "+switch-master"] {
        assert!(demo.read_output().contains(step), "{}", demo.read_output());
    }
    assert!(demo.parse_count(" kept") > 0);
    assert_eq!(demo.parse_count(" acknowledged,"), demo.parse_count(" kept"));
    assert!(demo.read_output().contains("protected: 3 members"), "{}", demo.read_output());
    assert!(demo.parse_pids().len() >= 6);
    demo.assert_cleaned_up();
}

#[test]
fn cluster_demo_fails_over_without_loss_and_cleans_up() {
    let mut demo = Demo::start(crate::common::KVD, &["cluster", "demo"]);
    assert!(demo.process.wait().success(), "{}", demo.read_output());
    assert!(demo.read_output().contains("healthy: 3 shards, 6 nodes"), "{}", demo.read_output());
    assert_eq!(demo.read_output().matches(" kept, 0 lost").count(), 3, "{}", demo.read_output());
    assert!(demo.parse_count(" kept") > 0);
    demo.assert_cleaned_up();
}

#[test]
fn demo_keeps_running_until_it_is_interrupted() {
    let mut demo = Demo::start(KVSENTINEL, &["demo", "--keep-running"]);
    demo.wait_for_output("Ctrl-C");
    let output = demo.read_output();
    let (_, remainder) = output.split_once("status --sentinel ").unwrap();
    let sentinel: SocketAddr = remainder.split_whitespace().next().unwrap().parse().unwrap();
    Client::connect(sentinel).wait_for_reply("SENTINEL CKQUORUM demo", "OK 3 usable...");
    demo.process.signal(Signal::SIGINT);
    assert!(demo.process.wait().success());
    demo.assert_cleaned_up();
}

#[test]
fn demo_cleans_up_when_interrupted_midway() {
    let mut demo = Demo::start(KVSENTINEL, &["demo", "--keep-running"]);
    demo.wait_for_output("pid ");
    demo.process.signal(Signal::SIGTERM);
    assert!(demo.process.wait().code().is_some());
    demo.assert_cleaned_up();
}

#[test]
fn killed_demo_leaves_no_processes_or_files() {
    let mut demo = Demo::start(KVSENTINEL, &["demo", "--keep-running"]);
    wait_until("six processes run", || demo.parse_pids().len() >= 6);
    demo.process.kill();
    // A zombie, which waits for init, has no command line.
    let has_exited = |pid| fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty();
    wait_until("the processes have exited", || demo.parse_pids().into_iter().all(has_exited));
    let temp_directory = demo.directory.path().join("it's scratch");
    wait_until("the files are removed", || fs::read_dir(&temp_directory).unwrap().count() == 0);
}

#[test]
fn demo_reports_missing_kvd_binary() {
    let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = directory.path().join("kvsentinel");
    fs::hard_link(KVSENTINEL, &program).unwrap();
    let mut demo = Demo::start(program, &["demo"]);
    assert_eq!(demo.process.wait().code(), Some(1));
    assert!(demo.read_output().contains("kvd must be in the same directory"), "{}", demo.read_output());
    demo.assert_cleaned_up();
}

#[test]
fn demo_suggests_tmpdir_when_directory_is_unwritable() {
    let output = Command::new(KVSENTINEL).arg("demo").env("TMPDIR", "/dev/null").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("set TMPDIR"));
}
