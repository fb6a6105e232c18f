//! The README's group, and the command-line tools.

use std::fs;

use kvd_testkit::{Signal, Value, wait_until};

use super::group::{Group, PASSWORD, SERVER, wait_until_listening};
use super::transcript::{assert_excerpt, parse_transcript};
use crate::sandbox::{Sandbox, get_tool_path, run_program};

pub fn run_readme_group(sandbox: &Sandbox, [start_script, cleanup]: [String; 2]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let temporary_directory = sandbox.create_directory("tmp");
    // Listening sockets show that the clean-up works, before the end of the script kills what is left.
    let script = format!(
        "export TMPDIR={}\n{start_script}{cleanup}while ss -Hltn | grep -q .; do sleep 0.1; done",
        temporary_directory.display()
    );
    let output = host.run_script(&script);
    assert_excerpt(
        &output,
        "mymaster: healthy\nprotected: 3 members\n3 sentinels can vote\nOK\nis the master",
    );
    assert!(output.ends_with("hello\n"), "{output}");
    for directory in [&temporary_directory, &host.home] {
        assert_eq!(fs::read_dir(directory).unwrap().count(), 0, "files are left in {directory:?}");
    }
}

pub fn run_operations(sandbox: &Sandbox, [variables, status, failover, history]: [String; 4]) {
    let mut group = Group::start_orders(sandbox);
    // The application's host has no sentinel of its own, and no password but the example's.
    let host = sandbox.add_host([10, 0, 0, 9]);
    host.write_file(".kvsentinel-password", PASSWORD);
    assert_eq!(host.run_script(&format!("{variables}kvsentinel master")), "10.0.0.1:6379\n");

    group.replay_transcript(&failover);
    assert_eq!(group.find_master(), 1);
    group.wait_until_healthy();
    // The example shows the time to detect the failure, which for a crash may be under a millisecond.
    group.nodes[1].freeze_server();
    group.replay_transcript(&history);
    group.nodes[1].stop_unit(SERVER, Signal::SIGKILL);
    group.nodes[1].start_unit(SERVER);
    group.wait_until_healthy();
    group.get_host(0).run_script("kvsentinel failover --to 10.0.0.1:6379 && kvsentinel status --wait 30");
    // The sentinel stays reachable, while the server is silent.
    group.nodes[2].freeze_server();
    group.replay_transcript(&status);
}

pub fn run_drills(sandbox: &Sandbox, [example]: [String; 1]) {
    let mut group = Group::start_orders(sandbox);
    let [switchover, observation] = Vec::from_iter(example.lines()).try_into().unwrap();
    group.get_host(1).write_file("FILE", PASSWORD);
    // A loaded machine may exceed --max-outage, so the exit status is not asserted.
    let output = group.get_host(1).run_script(&format!("{switchover} || true"));
    assert_excerpt(&output, "is the master of orders\n0 lost.\nOutage:");
    assert_eq!(group.find_master(), 0);
    group.wait_until_healthy();

    let mut drill = group.get_host(1).start_script(observation);
    drill.wait_for_output("Ready");
    group.nodes[0].stop_unit(SERVER, Signal::SIGKILL);
    assert_excerpt(&drill.wait_for_success(), "0 lost.\nPASSED");
}

pub fn run_cli(sandbox: &Sandbox, [example]: [String; 1]) {
    run_program("mount", "-t tmpfs tmpfs /run");
    fs::create_dir("/run/kvd").unwrap();
    let group = Group::prepare(sandbox, "orders", [10, 0, 0, 1]);
    group.get_host(0).run_script("echo unixsocket /run/kvd/kvd.sock >>kvd.conf");
    let group = group.start();
    let host = group.get_host(0);
    host.run_script("kvd cli -n 2 HSET user:7 name ada && kvd cli SET user:8 grace");
    host.write_file("photo.jpg", b"\xff\xd8\0\n");
    host.write_file("commands.txt", "SET word text\nGET word\n");

    let expected_outputs = [
        "",
        "name\nada\n",
        "1\n",
        "OK\n",
        "OK\ntext\n",
        "[\"message\",\"news\",\"text\"]",
        "user:8\n",
        "user:8",
    ];
    assert_eq!(example.lines().count(), expected_outputs.len());
    for (line, expected) in example.lines().zip(expected_outputs) {
        let mut job = host.start_script(line);
        if line.contains("SUBSCRIBE") {
            wait_until("it subscribes", || {
                group.nodes[0].try_call("PUBLISH news text") == Some(Value::Int(1))
            });
            job.wait_for_output(expected);
        } else {
            let output = job.wait_for_success();
            assert!(output.contains(expected), "{line} printed {output:?}, expected {expected:?}");
        }
    }
    assert_eq!(group.nodes[0].try_call("GET photo"), Some(Value::bulk(b"\xff\xd8\0\n")));
}

pub fn install_completions(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    host.run_script(&example);
    let check_script =
        "source ~/.local/share/bash-completion/completions/kvd; complete -p kvd; ls ~/.local/share/man/man1";
    assert_excerpt(&host.run_script(check_script), "complete ... kvd\nkvd-cli.1");
}

pub fn check_snapshot(sandbox: &Sandbox, [transcript]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let _server = host.start_daemon("exec kvd");
    wait_until_listening(&host, 6379);
    host.write_file(
        "commands.txt",
        "EVAL \"for n = 1, 5000 do redis.call('SET', 'user:' .. n, 'name:' .. n) end\" 0
         SETRANGE visits 2000000 x\nHSET h a 1 b 2\nRPUSH l a b c\nSET a 1 EX 3600\nSET b 1 EX 86400\nSAVE\n",
    );
    host.run_script("kvd cli <commands.txt");
    let [step] = parse_transcript(&transcript).try_into().unwrap();
    assert_excerpt(&host.run_script(&step.command), &step.expected);
}

pub fn run_example_module(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    host.write_file("target/debug/libsummary.so", fs::read(get_tool_path("KVD_EXAMPLE_MODULE")).unwrap());
    let steps = parse_transcript(&example);
    let script = String::from_iter(steps.iter().map(|step| format!("{}\n", step.command)));
    assert_eq!(host.run_script(&script), String::from_iter(steps.iter().map(|step| &*step.expected)));
}
