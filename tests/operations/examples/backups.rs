//! The examples of docs/backup.md, and of its runbook.

use kvd_testkit::{Signal, Value, wait_until};

use super::group::Group;
use crate::sandbox::Sandbox;

pub fn run_commands(sandbox: &Sandbox, [transcript]: [String; 1]) {
    Group::start_orders(sandbox).replay_transcript(&transcript);
}

pub fn run_runbook(sandbox: &Sandbox, [backup, verify, restore, take_over]: [String; 4]) {
    let mut group = Group::prepare_main(sandbox).start();
    group.replay_transcript(&backup);
    let host = group.get_host(0);
    let mut archiver = host.start_daemon("exec kvgroup backup --to backups --archive --archive-interval 0.1");
    archiver.wait_for_output("Archiving from");
    let until = host.run_script("kvgroup master-cli SET key value >/dev/null && date -u +%FT%T.%NZ");
    host.run_script("kvgroup master-cli FLUSHALL");
    wait_until("the flush is archived", || {
        host.run_script("grep -rl FLUSHALL backups || true").trim_end().ends_with(".segment1")
    });
    archiver.process.signal(Signal::SIGTERM);
    archiver.wait_for_success();
    group.replay_transcript(&verify);
    group.replay_transcript(&restore.replace("2027-01-08T14:30:00Z", until.trim()));
    assert_eq!(group.nodes[group.find_master()].try_call("GET key"), Some(Value::bulk("value")));
    group.replay_transcript(&take_over);
}
