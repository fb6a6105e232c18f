//! The files in `configs/scaling`, with only their addresses and passwords changed.

use std::path::{Path, PathBuf};

use kvd_testkit::{Client, Port, Signal, Value};

use super::*;
use crate::failover_group::start_data_node;

fn get_config_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("configs/scaling").join(name)
}

fn adapt_config(name: &str, replacements: &[(String, String)]) -> String {
    let text = fs::read_to_string(get_config_path(name)).unwrap().replace("change-me", PASSWORD);
    let text = replacements.iter().fold(text, |text, (from, to)| text.replace(from, to));
    assert!(!text.contains("10.0.0."), "{text}");
    text
}

fn get_program_path(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable} (.ci/run installs it)")).into()
}

/// The library directory of the unpacked package that contains `program`.
fn get_library_directory(program: &Path) -> PathBuf {
    program.with_file_name(format!("../lib/{}-linux-gnu", std::env::consts::ARCH))
}

/// One command on a new connection.
fn call_via_proxy(proxy: &Port, command: &str) -> Option<Value> {
    let mut client = Client::try_connect(proxy.address()).ok()?;
    client.try_call_args(&["AUTH", PASSWORD]).ok()?;
    client.try_call(command).ok().filter(|reply| !matches!(reply, Value::Error(_)))
}

const KEY_COUNT: usize = 20;

/// The hash puts keys that differ only at their end close together.
fn format_key(index: usize) -> String {
    format!("{index}:profile")
}

fn write_all_keys(proxy: &Port, value: &str) {
    (0..KEY_COUNT).for_each(|n| {
        drop(wait_for("a write succeeds", || {
            call_via_proxy(proxy, &format!("SET {} {value}", format_key(n)))
        }))
    });
}

fn assert_all_keys(proxy: &Port, value: &str) {
    for index in 0..KEY_COUNT {
        assert_eq!(
            wait_for("a read succeeds", || call_via_proxy(proxy, &format!("GET {}", format_key(index)))),
            Value::bulk(value)
        );
    }
}

/// Stops the script with SIGTERM on drop, so that it stops its child even if the test fails.
struct ScriptGuard(RunningCommand);

impl Drop for ScriptGuard {
    fn drop(&mut self) {
        if self.0.process.try_wait().is_none() {
            self.0.process.signal(Signal::SIGTERM);
            self.0.process.wait();
        }
    }
}

#[test]
#[ignore = "needs twemproxy"]
fn twemproxy_shards_over_two_groups_and_follows_their_failovers() {
    let mut masters = [(); 2].map(|()| start_data_node(prepare_kvd(), None));
    let replicas = masters.each_ref().map(|master| start_data_node(prepare_kvd(), Some(master)));
    let port = Port::reserve();
    let stats_port = Port::reserve();
    let replacements = [
        ("10.0.0.1 6379".into(), format!("127.0.0.1 {}", masters[0].port())),
        ("10.0.0.2 6380".into(), format!("127.0.0.1 {}", masters[1].port())),
        ("bind 10.0.0.1".into(), String::new()),
        ("22121".into(), port.to_string()),
    ];
    let sentinels =
        [(); 3].map(|()| prepare_kvsentinel(&adapt_config("sentinel.conf", &replacements)).start());
    let addresses = sentinels.each_ref().map(format_address).join(",");
    let wait_until_healthy = || {
        assert_output(&sentinels[0], &format!("status --wait 30 --protected --sentinel {addresses}"), 0, &[])
    };
    wait_until_healthy();

    let template = sentinels[0].dir().join("nutcracker.yml");
    fs::write(&template, adapt_config("nutcracker.yml", &replacements)).unwrap();
    let programs = [get_program_path("KVD_NUTCRACKER"), KVSENTINEL.into()];
    let search_path =
        programs.iter().filter_map(|path| path.parent()).chain(["/usr/bin", "/bin"].map(Path::new));
    let mut script = Command::new(get_config_path("follow-masters"));
    script.arg(template).args(["-a", "127.0.0.1", "-s", &stats_port.to_string(), "-o", "/dev/stderr"]);
    script.arg("-p").arg(sentinels[0].dir().join("nutcracker.pid"));
    script.env("PATH", std::env::join_paths(search_path).unwrap()).env("KVSENTINEL_ADDRESSES", &addresses);
    script.env("LD_LIBRARY_PATH", get_library_directory(&programs[0]));
    let script_guard = ScriptGuard(RunningCommand::start(&mut script));

    write_all_keys(&port, "first");
    let key_counts = masters.each_ref().map(|master| master.connect().call_int("DBSIZE") as usize);
    assert!(
        key_counts[0] > 0 && key_counts[1] > 0 && key_counts[0] + key_counts[1] == KEY_COUNT,
        "{key_counts:?}"
    );
    wait_until_healthy();
    masters[0].kill();
    assert_all_keys(&port, "first");
    assert_output(&sentinels[0], "failover shard2", 0, &[]);
    write_all_keys(&port, "second");
    assert_all_keys(&port, "second");
    assert_eq!(replicas.each_ref().map(|master| master.connect().call_int("DBSIZE") as usize), key_counts);
    drop(script_guard);
    assert!(Client::try_connect(port.address()).is_err());
}

#[test]
#[ignore = "needs HAProxy"]
fn haproxy_follows_switchover_and_disconnects_clients_of_frozen_master() {
    let http_ports = [(); 3].map(|()| Port::reserve());
    let create_server = |index: usize| prepare_kvd().args(["--http-port", &http_ports[index].to_string()]);
    let mut group = Group::start_with(create_server, |_, config| prepare_kvsentinel(config));
    let wait_until_healthy =
        |group: &Group| assert_output(&group.sentinels[0], "status --wait 30 --protected", 0, &[]);
    wait_until_healthy(&group);
    let master_port = Port::reserve();
    let replica_port = Port::reserve();
    let mut replacements =
        vec![(":6400".into(), format!(":{master_port}")), (":6401".into(), format!(":{replica_port}"))];
    for (index, server) in group.servers.iter().enumerate() {
        let replacement = format!("{} port {}", format_address(server), http_ports[index]);
        replacements.push((format!("10.0.0.{}:6379 port 9379", index + 1), replacement));
    }
    let file = group.sentinels[0].dir().join("haproxy.cfg");
    fs::write(&file, adapt_config("haproxy.cfg", &replacements)).unwrap();
    let haproxy = get_program_path("KVD_HAPROXY");
    let _proxy = RunningCommand::start(
        Command::new(&haproxy)
            .arg("-db")
            .arg("-f")
            .arg(file)
            .env("LD_LIBRARY_PATH", get_library_directory(&haproxy)),
    );

    write_all_keys(&master_port, "first");
    assert_output(
        &group.sentinels[0],
        &format!("failover --to {}", format_address(&group.servers[1])),
        0,
        &[],
    );
    write_all_keys(&master_port, "second");
    wait_until_healthy(&group);
    let mut client = wait_for("a client is on the master", || {
        let mut client = Client::try_connect(master_port.address()).ok()?;
        client.try_call_args(&["AUTH", PASSWORD]).ok()?;
        client.try_call("INCR n").ok()?.as_i64().map(|_| client)
    });
    group.servers[1].signal(Signal::SIGSTOP);
    client.wait_until_closed();
    wait_for("a write succeeds", || call_via_proxy(&master_port, "INCR n")?.as_i64());
    assert_all_keys(&master_port, "second");
    wait_until("the other port leads to a replica", || {
        call_via_proxy(&replica_port, "HELLO")
            .is_some_and(|hello| hello.get_field("role") == Some(&Value::bulk("replica")))
    });
}
