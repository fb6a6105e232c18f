//! The sentinel's commands, files and logins, and common misconfigurations.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;

mod commands;
mod compatibility;
mod dns;
mod hellos;
mod identity;
mod misconfiguration;
mod network;
mod operations;
mod scripts;

use std::process::{Command, Output};

use crate::failover_group::*;
use kvd_testkit::{Client, Peer, Port, Server, Signal, Value, wait_until};

const SENTINEL_ID_A: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
const SENTINEL_ID_B: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";

/// Starts a sentinel whose master is not running, with a `down-after-milliseconds` that outlasts the test.
fn start_without_master() -> (Server, Port) {
    let master = Port::reserve();
    let config =
        format!("sentinel monitor g 127.0.0.1 {master} 2\nsentinel down-after-milliseconds g 600000\n");
    (prepare_kvsentinel(&config).start(), master)
}

fn run_status_command(sentinel: &Server, args: &[&str]) -> (Output, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvsentinel"));
    let output = command.args(["status", "--sentinel", &sentinel.address().to_string()]).args(args).output();
    let output = output.unwrap();
    let text = String::from_utf8_lossy_owned([&output.stdout[..], &output.stderr].concat());
    (output, text)
}

#[test]
fn group_is_described_in_resp2_and_resp3() {
    let group = Group::start();
    let port = group.servers[0].port();
    let run_id = group.servers[0].connect().get_info_field("run_id");
    let mut client = group.sentinels[0].connect();
    client.assert_transcript(&format!(
        "SENTINEL get-master-addr-by-name g => ['127.0.0.1', '{port}']
         SENTINEL get-master-addr-by-name other => *nil
         SENTINEL MASTERS => [['name', 'g', 'ip', '127.0.0.1', 'port', '{port}', 'runid', '{run_id}', 'flags', 'master', ...]]
         SENTINEL SLAVES g => [[...'flags', 'slave', ...'master-port', '{port}'...], [...]]
         SENTINEL SENTINELS g => [[...'flags', 'sentinel', ...], [...]]
         SENTINEL CKQUORUM g => OK 3 usable Sentinels. Quorum and failover authorization can be reached
         ROLE => ['sentinel', ['g']]"
    ));
    assert_eq!(client.get_info_field("redis_mode"), "sentinel");
    let summary = format!("name=g,status=ok,address=127.0.0.1:{port},slaves=2,sentinels=3");
    assert_eq!(client.get_info_fields("")["master0"], summary);
    client.with_resp3().assert_transcript(&format!(
        "HELLO 3 => {{...'mode': 'sentinel'...}}
         SENTINEL get-master-addr-by-name other => nil
         SENTINEL MASTER g => {{'name': 'g', ...'num-slaves': '2', 'num-other-sentinels': '2', 'quorum': '2'...}}
         SENTINEL REPLICAS g => [{{...'master-port': '{port}'...}}, {{...}}]"
    ));
}

#[test]
fn invalid_commands_are_rejected() {
    let (sentinel, _master) = start_without_master();
    let mut client = sentinel.connect();
    for subcommand in ["MASTER", "REPLICAS", "SENTINELS", "CKQUORUM", "FAILOVER", "REMOVE"] {
        client.assert_reply(&format!("SENTINEL {subcommand} other"), "-ERR No such master with that name");
    }
    client.assert_transcript(
        "GET key => -ERR unknown command 'GET'...
         PUBLISH news text => -ERR Only HELLO messages are accepted by Sentinel instances.
         PUBLISH __sentinel__:hello nonsense => 1
         SENTINEL nonsense => -ERR unknown subcommand 'nonsense'. Try SENTINEL HELP.
         SENTINEL HELP => [...GET-MASTER-ADDR-BY-NAME...]
         SENTINEL MASTER => -ERR wrong number of arguments for 'sentinel|master' command
         SENTINEL FAILOVER g => -NOGOODSLAVE No suitable replica to promote
         SENTINEL MONITOR g 127.0.0.1 1 1 => -ERR Duplicate master name.
         SENTINEL MONITOR h 127.0.0.1 1 0 => -ERR Quorum must be 1 or greater.
         SENTINEL MONITOR 'a,b' 127.0.0.1 1 1 => -ERR a group name must be UTF-8 text without spaces or commas
         SENTINEL SET g quorum 0 => -ERR Invalid argument '0' for SENTINEL SET 'quorum'
         SENTINEL SET g quorum 1 parallel-syncs => -ERR Unknown option or number of arguments for SENTINEL SET 'parallel-syncs'
         SENTINEL SET g notification-script /bin/true => -ERR ...denied for security reasons...
         SENTINEL IS-MASTER-DOWN-BY-ADDR 127.0.0.1 1 x * => -ERR value is not an integer or out of range
         SENTINEL MASTER g => [...'quorum', '2'...]",
    );
    let script_config = "sentinel monitor g 127.0.0.1 1 1\nsentinel notification-script g /no/such\n";
    assert!(
        prepare_kvsentinel(script_config)
            .expect_startup_failure()
            .contains("non existing or non executable: /no/such")
    );
}

#[test]
fn sentinel_votes_once_per_epoch_across_a_crash() {
    let (mut sentinel, master) = start_without_master();
    let format_vote_request =
        |epoch, id| format!("SENTINEL IS-MASTER-DOWN-BY-ADDR 127.0.0.1 {master} {epoch} {id}");
    sentinel.connect().assert_reply(&format_vote_request(7, "*"), "[0, '*', 0]");
    sentinel
        .connect()
        .wait_for_reply(&format_vote_request(7, SENTINEL_ID_A), &format!("[0, '{SENTINEL_ID_A}', 7]"));
    sentinel.restart();
    let mut client = sentinel.connect();
    client.assert_reply(&format_vote_request(7, SENTINEL_ID_B), &format!("[0, '{SENTINEL_ID_A}', 7]"));
    client.wait_for_reply(&format_vote_request(8, SENTINEL_ID_B), &format!("[0, '{SENTINEL_ID_B}', 8]"));
}

#[test]
fn vote_is_withheld_while_the_state_file_is_unwritable() {
    let (sentinel, master) = start_without_master();
    let path = sentinel.dir().join(format!("sentinel-{}.state", sentinel.port()));
    // Waits for the write at startup, which would otherwise recreate the file.
    sentinel.connect().assert_reply("SENTINEL FLUSHCONFIG", "OK");
    // Each write goes to the spare file first.
    let path = path.with_added_extension("spare");
    std::fs::remove_file(&path).unwrap();
    std::fs::create_dir(&path).unwrap();
    let vote_request = format!("SENTINEL IS-MASTER-DOWN-BY-ADDR 127.0.0.1 {master} 7 {SENTINEL_ID_A}");
    let mut client = sentinel.connect();
    client.assert_reply(&vote_request, "[0, '*', 0]");
    sentinel.wait_for_log("cannot write");
    client.assert_reply(&vote_request, "[0, '*', 0]");
    std::fs::remove_dir(&path).unwrap();
    client.wait_for_reply(&vote_request, &format!("[0, '{SENTINEL_ID_A}', 7]"));
}

#[test]
fn hello_with_a_higher_epoch_switches_master_in_every_reply() {
    let (sentinel, old_master) = start_without_master();
    let [peer, new_master, outdated_master] = [(); 3].map(|()| Port::reserve());
    let mut events = subscribe_to_events(&sentinel, "+s[ew]*");
    let format_hello = |master, epoch| {
        format!(
            "PUBLISH __sentinel__:hello 127.0.0.1,{peer},{SENTINEL_ID_A},9,g,127.0.0.1,{master},{epoch} => 1"
        )
    };
    sentinel.connect().assert_transcript(&format!(
        "{}\n{}
         SENTINEL GET-MASTER-ADDR-BY-NAME g => ['127.0.0.1', '{new_master}']
         SENTINEL MASTERS => [[...'port', '{new_master}', ...'config-epoch', '5'...]]
         SENTINEL REPLICAS g => [['name', '127.0.0.1:{old_master}', ...]]
         INFO sentinel => '...address=127.0.0.1:{new_master},...'",
        format_hello(&new_master, 5),
        format_hello(&outdated_master, 4),
    ));
    events.assert_next_reply(&format!(
        "[..., '+sentinel', 'sentinel {SENTINEL_ID_A} 127.0.0.1 {peer} @ g 127.0.0.1 {old_master}']"
    ));
    events.assert_next_reply(&format!(
        "[..., '+switch-master', 'g 127.0.0.1 {old_master} 127.0.0.1 {new_master}']"
    ));
}

#[test]
fn operator_changes_are_written_to_the_config_file() {
    let (mut sentinel, _master) = start_without_master();
    let original_config = sentinel.read_file(SENTINEL_CONFIG_FILE);
    let other_master = Port::reserve();
    let mut events = subscribe_to_events(&sentinel, "+set");
    sentinel.connect().assert_transcript(&format!(
        "SENTINEL MONITOR h 127.0.0.1 {other_master} 1 => OK
         SENTINEL SET h quorum 3 auth-pass 'two words' => OK
         SENTINEL FLUSHCONFIG => OK"
    ));
    events.assert_next_reply(&format!("[..., 'master h 127.0.0.1 {other_master} quorum 3']"));
    events.assert_next_reply(&format!("[..., 'master h 127.0.0.1 {other_master} auth-pass ******']"));
    sentinel.restart();
    sentinel
        .connect()
        .assert_transcript("SENTINEL MASTER h => [...'quorum', '3'...]\nSENTINEL REMOVE h => OK");
    assert_eq!(
        sentinel.read_file(SENTINEL_CONFIG_FILE).lines().filter(|line| line.starts_with("sentinel")).count(),
        2
    );
    assert!(sentinel.read_file(SENTINEL_CONFIG_FILE).starts_with(&original_config));
    sentinel.restart();
    sentinel.connect().assert_reply("ROLE", "['sentinel', ['g']]");
    sentinel.connect().send("SHUTDOWN");
    assert!(sentinel.wait().success());
}

#[test]
fn redis_sentinel_state_is_imported_once() {
    let [master, replica, peer] = [(); 3].map(|()| Port::reserve());
    let mut sentinel = prepare_kvsentinel(&format!(
        "dir /tmp
         sentinel monitor g 127.0.0.1 {master} 2
         sentinel myid {SENTINEL_ID_B}
         sentinel config-epoch g 4
         sentinel leader-epoch g 6
         sentinel current-epoch 6
         sentinel known-replica g 127.0.0.1 {replica}
         sentinel known-sentinel g 127.0.0.1 {peer} {SENTINEL_ID_A}"
    ))
    .start();
    assert!(sentinel.read_file(&format!("sentinel-{}.state", sentinel.port())).contains("\"format\": 2"));
    sentinel.connect().assert_transcript(&format!(
        "SENTINEL MYID => '{SENTINEL_ID_B}'
         SENTINEL MASTER g => [...'config-epoch', '4', 'num-slaves', '1', 'num-other-sentinels', '1'...]
         SENTINEL IS-MASTER-DOWN-BY-ADDR 127.0.0.1 {master} 6 {SENTINEL_ID_A} => [0, '*', 6]
         SENTINEL RESET other* => 0
         SENTINEL RESET g* => 1"
    ));
    sentinel.restart();
    assert_eq!(
        [get_group_field(&sentinel, "num-slaves"), get_group_field(&sentinel, "num-other-sentinels")],
        ["0", "0"]
    );
}

#[test]
fn yaml_config_monitors_several_groups() {
    let masters = [(); 2].map(|()| prepare_kvd().start());
    let replica = prepare_kvd().replica_of(&masters[1]).start();
    let [first_port, second_port] = masters.each_ref().map(Server::port);
    let yaml = format!(
        "groups:\n  a:\n    master: 127.0.0.1 {first_port}\n    quorum: 1\n  b:\n    master: 127.0.0.1 {second_port}\n    quorum: 1\n"
    );
    let sentinel = prepare_kvsentinel("").config("sentinel.yaml", yaml).start();
    let mut client = sentinel.connect();
    client.wait_for_reply("SENTINEL REPLICAS b", &format!("[['name', '{}', ...]]", replica.address()));
    client.assert_reply("SENTINEL REPLICAS a", "[]");
}

#[test]
fn missing_group_and_non_server_master_are_reported() {
    let sentinel = prepare_kvsentinel("").start();
    sentinel.wait_for_log("no group is monitored");
    sentinel.connect().assert_reply(&format!("SENTINEL MONITOR g 127.0.0.1 {} 1", sentinel.port()), "OK");
    assert!(run_status_command(&sentinel, &[]).1.contains("has not replied to INFO yet"));
}

#[test]
fn wrong_auth_pass_is_reported_until_corrected() {
    let master = start_data_node(prepare_kvd(), None);
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master).replace(PASSWORD, "mistyped")).start();
    let mut client = sentinel.connect();
    client.wait_for_reply(
        "SENTINEL MASTER g",
        "[...'flags', 'master,disconnected', ...'login-refused', 'WRONGPASS...]",
    );
    sentinel.wait_for_log("+login-refused master g");
    assert!(run_status_command(&sentinel, &[]).1.contains("auth failed"));

    // A second group, with no server, shows when down-after has passed.
    let unused_port = Port::reserve();
    client.assert_reply(&format!("SENTINEL MONITOR clock 127.0.0.1 {unused_port} 2"), "OK");
    client.assert_reply("SENTINEL SET clock down-after-milliseconds 1500", "OK");
    sentinel.wait_for_log("+sdown master clock");
    assert_eq!(get_group_field(&sentinel, "flags"), "master,disconnected");

    client.assert_reply(&format!("SENTINEL SET g auth-pass {PASSWORD}"), "OK");
    wait_until("the sentinel has the master's INFO", || {
        get_group_field(&sentinel, "runid") == master.connect().get_info_field("run_id")
    });
    assert!(!sentinel.read_log().contains("mistyped") && !sentinel.read_log().contains(PASSWORD));
}

#[test]
fn sentinels_log_in_to_each_other() {
    let mut group =
        Group::start_with(|_| prepare_kvd(), |_, config| prepare_kvsentinel(config).password("between-us"));
    let reply = Client::connect(group.sentinels[0].address()).call("SENTINEL MASTERS");
    assert_eq!(reply, Value::Error("NOAUTH Authentication required.".into()));
    let (output, text) = run_status_command(&group.sentinels[0], &[]);
    assert!(!output.status.success() && text.contains("--password"), "{text}");
    assert!(
        run_status_command(&group.sentinels[0], &["--password", "between-us", "--wait", "30"])
            .0
            .status
            .success()
    );
    group.crash_and_restart_master();
}

#[test]
fn suspended_sentinel_marks_no_node_down() {
    let master = start_data_node(prepare_kvd(), None);
    let mut sentinel =
        prepare_kvsentinel(&build_sentinel_config(&master).replace("g 1000", "g 2000")).start();
    wait_until("the sentinel has the master's INFO", || !get_group_field(&sentinel, "runid").is_empty());
    sentinel.signal(Signal::SIGSTOP);
    std::thread::sleep(std::time::Duration::from_millis(2500));
    sentinel.signal(Signal::SIGCONT);
    sentinel.wait_for_log("-tilt");
    assert!(!sentinel.read_log().contains("+sdown"));
}

#[test]
#[ignore = "needs Redis"]
fn replies_start_with_the_fields_of_redis() {
    let create_sentinel = |index, config: &str| {
        if index == 0 { prepare_kvsentinel(config) } else { Peer::Redis.prepare_sentinel(config) }
    };
    let group = Group::start_with(|_| Peer::Redis.prepare_server(), create_sentinel);
    for command in ["SENTINEL MASTERS", "SENTINEL REPLICAS g", "SENTINEL SENTINELS g"] {
        let [actual, expected] = [0, 1].map(|index| {
            let reply = group.sentinels[index].connect().with_resp3().call(command);
            let Some([Value::Map(fields), ..]) = reply.as_list() else { panic!("{reply:?}") };
            assert!(fields.iter().all(|(_, value)| matches!(value, Value::Bulk(_))));
            fields.iter().map(|(name, _)| name.as_str().unwrap().to_owned()).collect::<Vec<_>>()
        });
        assert!(actual.starts_with(&expected), "{command}: {actual:?} does not start with {expected:?}");
    }
}

#[test]
#[ignore = "needs Redis"]
fn password_echoed_by_a_server_is_not_logged() {
    let master = Peer::Redis.prepare_server().args(["--rename-command", "AUTH", ""]).start();
    master.connect().assert_reply("CONFIG SET requirepass another", "OK");
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).start();
    for node in [sentinel, start_data_node(prepare_kvd(), Some(&master))] {
        node.wait_for_log("unknown command 'AUTH'");
        assert!(!node.read_log().contains(PASSWORD));
    }
}
