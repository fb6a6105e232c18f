//! Config files, command lines and commands for a single daemon.

use std::fs;

use kvd_testkit::{Client, Signal, Value, render_reply, wait_until};

use super::group::{PASSWORD, wait_until_listening};
use super::transcript::assert_excerpt;
use crate::sandbox::{Host, Job, REPOSITORY, Sandbox, get_tool_path};

fn start_daemon(host: &Host, command: &str, port: u16) -> Job {
    let job = host.start_daemon(&format!("exec {command}"));
    wait_until_listening(host, port);
    job
}

fn connect_locally(host: &Host, port: u16) -> Client {
    host.enter(|| Client::connect(([127, 0, 0, 1], port).into()))
}

fn wait_for_link(replica: &Host, port: u16) {
    connect_locally(replica, port).wait_for_reply("INFO replication", "'...master_link_status:up...'");
}

pub fn run_command_lines(sandbox: &Sandbox, [example]: [String; 1]) {
    let ports = [Some(6379), Some(6379), Some(6379), Some(6380), Some(26379), None];
    assert_eq!(example.lines().count(), ports.len());
    for ((line, port), index) in example.lines().zip(ports).zip(1..) {
        let host = sandbox.add_host([10, 0, 0, index]);
        host.run_script(&format!("cp -r {REPOSITORY}/configs ."));
        if let Some(port) = port {
            let _daemon = start_daemon(&host, line, port);
            connect_locally(&host, port).assert_reply("PING", "PONG");
        } else {
            host.run_script(line);
        }
    }
}

pub fn load_server_yaml(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 2]);
    host.write_file("kvd.yaml", example);
    let _server = start_daemon(&host, "kvd kvd.yaml", 6380);
    connect_locally(&host, 6380).assert_transcript(
        "CONFIG GET replicaof => ['replicaof', '10.0.0.1 6379']
         CONFIG GET save => ['save', '3600 1 300 100']
         CONFIG GET client-output-buffer-limit => [...pubsub 67108864 16777216 60']",
    );
}

pub fn load_sentinel_configs(sandbox: &Sandbox, [conf, yaml]: [String; 2]) {
    let host = sandbox.add_host([10, 0, 0, 7]);
    for (name, config) in [("first.conf", conf), ("second.yaml", yaml)] {
        host.write_file(name, config);
        let _sentinel = start_daemon(&host, &format!("kvsentinel {name}"), 26379);
        connect_locally(&host, 26379).assert_transcript(
            "SENTINEL CONFIG GET announce-ip => ['announce-ip', '10.0.0.7']
             SENTINEL GET-MASTER-ADDR-BY-NAME orders => ['10.0.0.1', '6379']
             SENTINEL MASTER orders => [...'down-after-milliseconds', '1000'...'quorum', '2'...]",
        );
    }
}

pub fn run_sentinel(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let _server = start_daemon(&host, "kvd --requirepass \"the servers' password\"", 6379);
    host.write_file("sentinel.conf", example);
    let _sentinel = host.start_daemon("exec kvsentinel sentinel.conf");
    let mut client =
        kvd_testkit::wait_for("it listens", || Client::try_connect((host.ip, 26379).into()).ok());
    let run_id = host.run_script("kvd cli -a \"the servers' password\" INFO server | sed -n s/run_id://p");
    client.wait_for_reply("SENTINEL MASTER orders", &format!("[...'runid', '{}'...]", run_id.trim()));
}

pub fn run_replica(sandbox: &Sandbox, [example]: [String; 1]) {
    let [master, replica] = [1, 2].map(|index| sandbox.add_host([10, 0, 0, index]));
    let _master = start_daemon(&master, &format!("kvd --requirepass {PASSWORD}"), 6379);
    let _replica = start_daemon(&replica, &example, 6380);
    wait_for_link(&replica, 6380);
}

pub fn serve_http(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    host.write_file("daemon.conf", example);
    for (program, port, path) in [("kvd", 6379, "/health/master"), ("kvsentinel", 26379, "/health/live")] {
        let _daemon = start_daemon(&host, &format!("{program} daemon.conf"), port);
        wait_until(&format!("{program} answers {path}"), || {
            crate::sandbox::get_http_status((host.ip, 9379).into(), path) == Some(200)
        });
    }
}

pub fn check_prometheus_config(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    host.write_file("prometheus.yml", example);
    let promtool = get_tool_path("KVD_PROMTOOL");
    let script = format!(
        "cp {REPOSITORY}/monitoring/alerts.yml .; {} check config prometheus.yml",
        promtool.display()
    );
    assert_excerpt(&host.run_script(&script), "SUCCESS: 1 rule files found");
}

pub fn load_users(sandbox: &Sandbox, [conf, yaml]: [String; 2]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    for (name, config) in [("kvd.conf", conf), ("kvd.yaml", yaml)] {
        host.write_file(name, config);
        let _server = start_daemon(&host, &format!("kvd {name}"), 6379);
        connect_locally(&host, 6379).assert_transcript(
            "AUTH app secret => OK
             SET app:1 x => OK
             GET shared:1 => nil
             SET shared:1 x => -NOPERM ...
             PUBLISH app:news x => 0
             FLUSHALL => -NOPERM ...",
        );
    }
}

pub fn run_scripts(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let _server = start_daemon(&host, "kvd", 6379);
    let mut client = connect_locally(&host, 6379);
    client.assert_reply("MSET lock token item:17 5", "OK");
    let replies =
        example.lines().filter(|line| !line.is_empty()).map(|line| render_reply(&client.call(line)));
    assert_eq!(Vec::from_iter(replies), ["1", "'stock'", "4"]);
}

pub fn migrate_keys(sandbox: &Sandbox, [example]: [String; 1]) {
    let [source, target] = [1, 7].map(|index| sandbox.add_host([10, 0, 0, index]));
    let _servers =
        [start_daemon(&source, "kvd", 6379), start_daemon(&target, "kvd --requirepass secret", 6379)];
    wait_until("the target has loaded", || {
        target.try_call(6379, Some("secret"), "DBSIZE") == Some(Value::Int(0))
    });
    connect_locally(&source, 6379)
        .assert_transcript(&format!("MSET cart:17 a cart:18 b => OK\n{} => OK\nDBSIZE => 0", example.trim()));
    assert_eq!(target.try_call(6379, Some("secret"), "EXISTS cart:17 cart:18"), Some(Value::Int(2)));
}

pub fn restore_backup(sandbox: &Sandbox, [example]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let mut server = start_daemon(&host, "kvd", 6379);
    host.run_script("kvd cli SET key old && kvd cli SAVE && cp dump.rdb backup.rdb && kvd cli SET key new");
    server.process.signal(Signal::SIGTERM);
    server.wait_for_success();
    host.run_script(&example);
    let _server = start_daemon(&host, "kvd", 6379);
    connect_locally(&host, 6379).assert_reply("GET key", "'old'");
}

/// The output of a server that refuses to start, as if its directory were `/var/lib/kvd`.
fn capture_refusal(host: &Host) -> String {
    host.run_script("! kvd").replace(host.home.to_str().unwrap(), "/var/lib/kvd")
}

pub fn refuse_damaged_aof(sandbox: &Sandbox, [message]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let mut server = start_daemon(&host, "kvd --appendfsync always", 6379);
    connect_locally(&host, 6379)
        .assert_transcript("SET first intact => OK\nSET second 2 => OK\nSET third 3 => OK");
    server.process.signal(Signal::SIGTERM);
    server.wait_for_success();
    host.run_script("sed -i s/intact/broken/ appendonlydir/*.incr.aof");
    assert_excerpt(&capture_refusal(&host), &message);
}

pub fn refuse_unsupported_snapshot(sandbox: &Sandbox, [message]: [String; 1]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let redis = get_tool_path("KVD_REDIS_PREFIX").join("bin/redis-server");
    let server = start_daemon(&host, redis.to_str().unwrap(), 6379);
    connect_locally(&host, 6379).assert_transcript("ARSET a 0 value => 1\nSAVE => OK");
    drop(server);
    let snapshot = fs::read(host.home.join("dump.rdb")).unwrap();
    assert_excerpt(&capture_refusal(&host), &message);
    assert_eq!(fs::read(host.home.join("dump.rdb")).unwrap(), snapshot);
}
