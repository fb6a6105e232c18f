//! The group that the manual's examples assume: three hosts, each with a server and a sentinel.

use std::fs;

use kvd_testkit::{Signal, TIMEOUT, Value, render_reply, wait_for, wait_until};

use super::transcript::{Step, assert_excerpt, find_missing_line, parse_transcript};
use crate::sandbox::{Host, Job, Sandbox};

pub const PASSWORD: &str = "PASSWORD";
pub const SERVER: &str = "kvd";
pub const SENTINEL: &str = "kvsentinel";

/// What docs/runbooks/README.md says that `kvgroup` does.
const KVGROUP_SCRIPT: &str = r#"#!/bin/sh
command=$1
shift
[ "$command" = cli ] && exec kvd cli "$@"
[ "$command" = master-cli ] && exec kvd cli --sentinel "$GROUP_SENTINELS" "$@"
[ "$command" = restore ] && exec kvsentinel "$command" --group "$GROUP_NAME" --sentinel "$GROUP_SENTINELS" "$@"
exec kvsentinel "$command" "$GROUP_NAME" --sentinel "$GROUP_SENTINELS" "$@"
"#;

pub struct Node {
    pub host: Host,
    server: Option<Job>,
    sentinel: Option<Job>,
}

impl Node {
    fn get_job(&mut self, unit: &str) -> &mut Option<Job> {
        match unit {
            SERVER => &mut self.server,
            SENTINEL => &mut self.sentinel,
            _ => panic!("unknown unit {unit:?}"),
        }
    }

    pub fn start_unit(&mut self, unit: &str) {
        *self.get_job(unit) = Some(self.host.start_daemon(&format!("exec {unit} {unit}.conf")));
        wait_until_listening(&self.host, if unit == SERVER { 6379 } else { 26379 });
    }

    /// Sends `signal`, and waits until the daemon has exited.
    pub fn stop_unit(&mut self, unit: &str, signal: Signal) {
        let mut job = self.get_job(unit).take().unwrap_or_else(|| panic!("{unit} is not running"));
        job.process.signal(signal);
        job.process.wait();
    }

    pub fn freeze_server(&mut self) {
        self.server.as_mut().expect("kvd is not running").process.signal(Signal::SIGSTOP);
    }

    pub fn power_off(&mut self) {
        self.host.set_connected(false);
        self.server = None;
        self.sentinel = None;
    }

    pub fn power_on(&mut self) {
        self.host.set_connected(true);
        [SERVER, SENTINEL].into_iter().for_each(|unit| self.start_unit(unit));
    }

    pub fn try_call(&self, command: &str) -> Option<Value> {
        self.host.try_call(6379, Some(PASSWORD), command)
    }

    /// Runs a command of a transcript. There is no systemd, so `systemctl` and `journalctl` are emulated.
    fn run_command(&mut self, command: &str) -> (bool, String) {
        match Vec::from_iter(command.split(' '))[..] {
            ["systemctl", "start", ref units @ ..] => units.iter().for_each(|unit| self.start_unit(unit)),
            ["systemctl", "stop", ref units @ ..] => {
                units.iter().for_each(|unit| self.stop_unit(unit, Signal::SIGTERM));
            }
            ["systemctl", "kill", "--signal", "KILL", unit] => self.stop_unit(unit, Signal::SIGKILL),
            ["journalctl", "-u", unit, ..] => {
                return (true, self.get_job(unit).as_ref().unwrap().read_output());
            }
            ["systemctl", ..] => panic!("cannot emulate {command:?}"),
            _ => {
                let mut job = self.host.start_script(&command.replace("/var/lib/kvd", "$HOME/data"));
                return (job.process.wait().success(), job.read_output());
            }
        }
        (true, String::new())
    }
}

/// A server with a password may still be loading afterwards, since it replies `NOAUTH` first.
pub fn wait_until_listening(host: &Host, port: u16) {
    wait_until_loaded(host, port, None);
}

pub fn wait_until_loaded(host: &Host, port: u16, password: Option<&str>) {
    wait_until(&format!("{}:{port} answers", host.ip), || {
        host.try_call(port, password, "PING")
            .is_some_and(|reply| !render_reply(&reply).starts_with("-LOADING"))
    });
}

pub struct Group {
    pub nodes: [Node; 3],
}

impl Group {
    /// The group `orders` of the reference pages, on 10.0.0.1 to 10.0.0.3.
    pub fn start_orders(sandbox: &Sandbox) -> Self {
        Self::prepare(sandbox, "orders", [10, 0, 0, 1]).start()
    }

    /// The group `main` of the runbooks, on 10.77.0.11 to 10.77.0.13.
    pub fn prepare_main(sandbox: &Sandbox) -> Self {
        Self::prepare(sandbox, "main", [10, 77, 0, 11])
    }

    /// Writes each host's `kvd.conf` and `kvsentinel.conf`. The timeouts allow for a loaded machine.
    pub fn prepare(sandbox: &Sandbox, name: &str, [a, b, c, d]: [u8; 4]) -> Self {
        let hosts = [0, 1, 2].map(|index| sandbox.add_host([a, b, c, d + index]));
        let master_ip = hosts[0].ip;
        let sentinels = hosts.each_ref().map(|host| format!("{}:26379", host.ip)).join(",");
        let nodes = hosts.map(|mut host| {
            let role =
                if host.ip == master_ip { String::new() } else { format!("replicaof {master_ip} 6379") };
            let server_config = format!(
                "dir data\nrequirepass {PASSWORD}\nmasterauth {PASSWORD}\nsync-timeout 2000\n{role}\n"
            );
            let sentinel_config = format!(
                "requirepass {PASSWORD}\nsentinel monitor {name} {master_ip} 6379 2\n\
                 sentinel auth-pass {name} {PASSWORD}\nsentinel down-after-milliseconds {name} 3000\n"
            );
            fs::create_dir(host.home.join("data")).unwrap();
            host.write_file("kvd.conf", server_config);
            host.write_file("kvsentinel.conf", sentinel_config);
            host.write_file("bin/kvgroup.sh", KVGROUP_SCRIPT);
            // A child process makes the executable copy. If this process wrote it, a concurrent fork could
            // hold it open and cause ETXTBSY.
            host.run_script("install bin/kvgroup.sh bin/kvgroup");
            host.set_variable("KVD_PASSWORD", PASSWORD);
            host.set_variable("GROUP_NAME", name);
            host.set_variable("GROUP_SENTINELS", &sentinels);
            Node { host, server: None, sentinel: None }
        });
        Self { nodes }
    }

    pub fn start(mut self) -> Self {
        for unit in [SERVER, SENTINEL] {
            self.nodes.iter_mut().for_each(|node| node.start_unit(unit));
        }
        self.wait_until_healthy();
        self
    }

    pub fn get_host(&self, index: usize) -> &Host {
        &self.nodes[index].host
    }

    /// Waits until all three servers are members, and all three sentinels vote.
    #[track_caller]
    pub fn wait_until_healthy(&self) {
        let mut output = String::new();
        let is_complete = || {
            output = self.get_host(0).run_script("kvgroup status --protected --json || true");
            let status: serde_json::Value = serde_json::from_str(&output).unwrap_or_default();
            let group = &status["groups"][0];
            group["health"] == "healthy" && group["sync_members"] == 3 && group["votes_available"] == 3
        };
        assert!(poll_until(is_complete), "the group is not healthy: {output}");
    }

    /// Waits until a server acknowledges a write, and returns its index.
    pub fn find_master(&self) -> usize {
        wait_for("a server acknowledges a write", || {
            self.nodes
                .iter()
                .position(|node| node.try_call("SET probe 1") == Some(Value::Status("OK".into())))
        })
    }

    /// Runs each command of a transcript, and compares its output with the excerpt.
    #[track_caller]
    pub fn replay_transcript(&mut self, transcript: &str) {
        for step in parse_transcript(transcript) {
            self.replay_step(&step);
        }
    }

    #[track_caller]
    pub fn replay_step(&mut self, step: &Step) {
        replay_command(step, || {
            let (is_success, mut output) = self.nodes[step.host_index].run_command(&step.command);
            for node in &self.nodes {
                output = output.replace(&format!("{}/data", node.host.home.display()), "/var/lib/kvd");
            }
            (is_success, output)
        });
    }
}

/// Calls `run_command`, which returns its success and output, and compares those with the step. A read-only
/// command is repeated until it matches, because the nodes may still be converging.
#[track_caller]
pub fn replay_command(
    Step { command, expected, .. }: &Step,
    mut run_command: impl FnMut() -> (bool, String),
) {
    let read_only_commands = ["status", "history", "journalctl", "cli", "master-cli"];
    let is_repeatable = command.split(' ').any(|word| read_only_commands.contains(&word));
    let mut is_success = false;
    let mut output = String::new();
    poll_until(|| {
        (is_success, output) = run_command();
        !is_repeatable || find_missing_line(&output, expected).is_none()
    });
    assert_excerpt(&output, expected);
    // A read-only command's exit status reports the problem that the excerpt shows.
    assert!(is_success || is_repeatable && !expected.is_empty(), "{command} failed:\n{output}");
}

/// Returns whether `condition` became true before the timeout. It polls slowly, as each try starts processes.
fn poll_until(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = std::time::Instant::now() + TIMEOUT;
    while !condition() {
        if std::time::Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    true
}
