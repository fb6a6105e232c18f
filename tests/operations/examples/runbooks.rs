//! Each runbook, from its fault to its recovery.

use kvd_testkit::{Signal, Value, wait_until};

use super::group::{Group, SENTINEL, SERVER};
use super::transcript::{assert_excerpt, parse_transcript};
use crate::sandbox::{Sandbox, run_program};

#[track_caller]
fn write_key(group: &Group, key: &str) {
    let reply = group.nodes[group.find_master()].try_call(&format!("SET {key} 1"));
    assert_eq!(reply, Some(Value::Status("OK".into())));
}

#[track_caller]
fn assert_key_exists(group: &Group, key: &str, is_expected: bool) {
    let reply = group.nodes[group.find_master()].try_call(&format!("EXISTS {key}"));
    assert_eq!(reply, Some(Value::Int(is_expected.into())), "EXISTS {key}");
}

pub fn run_failover_drill(sandbox: &Sandbox, [switchover, crash, result_output, switch_back]: [String; 4]) {
    let mut group = Group::prepare_main(sandbox).start();
    group.replay_transcript(&switchover);
    group.wait_until_healthy();

    let [observe, kill] = parse_transcript(&crash).try_into().unwrap();
    let mut drill = group.get_host(observe.host_index).start_script(&observe.command);
    drill.wait_for_output("Ready");
    group.replay_step(&kill);
    assert_excerpt(&drill.wait_for_success(), &(observe.expected + &result_output));
    group.nodes[0].start_unit(SERVER);
    group.replay_transcript(&switch_back);
    assert_eq!(group.find_master(), 0);
}

pub fn run_planned_maintenance(sandbox: &Sandbox, blocks: [String; 6]) {
    let [health_check, switchover, stop, wait, pause, resume] = blocks;
    let mut group = Group::prepare_main(sandbox).start();
    [health_check, switchover, stop].iter().for_each(|block| group.replay_transcript(block));
    write_key(&group, "during-maintenance");
    group.nodes[0].power_on();
    [wait, pause, resume].iter().for_each(|block| group.replay_transcript(block));
    assert_eq!(group.find_master(), 0);
    assert_key_exists(&group, "during-maintenance", true);
}

pub fn run_master_lost(sandbox: &Sandbox, [status, history, rejoin]: [String; 3]) {
    let mut group = Group::prepare_main(sandbox).start();
    write_key(&group, "before");
    group.nodes[0].power_off();
    group.replay_transcript(&status);
    group.replay_transcript(&history);
    group.nodes[0].power_on();
    group.replay_transcript(&rejoin);
    assert_key_exists(&group, "before", true);
}

pub fn undo_flush(sandbox: &Sandbox, blocks: [String; 5]) {
    let mut group = Group::prepare_main(sandbox).start();
    let master = &group.nodes[group.find_master()];
    for command in ["FLUSHDB", "MSET a old b old c old", "FLUSHALL", "SET c new"] {
        assert_eq!(master.try_call(command), Some(Value::Status("OK".into())));
    }
    let listing = group.get_host(0).run_script("kvd check data --flushes --json");
    let offset =
        serde_json::from_str::<serde_json::Value>(&listing).unwrap()["writes"][1]["offset"].to_string();
    for block in blocks {
        let block = block.replace("--until 48211", &format!("--until {offset}")).replace("/var/tmp/", "");
        let command = r#"kvsentinel restore-keys --group main --sentinel "$GROUP_SENTINELS""#;
        group.replay_transcript(&block.replace("kvgroup restore-keys", command));
    }
    let values = ["old", "old", "new"].map(|value| Value::Bulk(value.into()));
    assert_eq!(group.nodes[0].try_call("MGET a b c"), Some(Value::Array(values.into())));
}

pub fn show_lost_host(sandbox: &Sandbox, [status]: [String; 1]) {
    let mut group = Group::prepare_main(sandbox).start();
    group.nodes[0].power_off();
    group.replay_transcript(&status);
}

/// Leaves the first server as the only one with the key `latest`, and down.
fn lose_only_member(sandbox: &Sandbox) -> Group {
    let mut group = Group::prepare_main(sandbox).start();
    write_key(&group, "replicated");
    [1, 2].into_iter().for_each(|index| group.nodes[index].stop_unit(SERVER, Signal::SIGTERM));
    write_key(&group, "latest");
    group.nodes[0].stop_unit(SERVER, Signal::SIGKILL);
    [1, 2].into_iter().for_each(|index| group.nodes[index].start_unit(SERVER));
    group
}

pub fn restart_only_member(sandbox: &Sandbox, [symptom_transcript, recovery]: [String; 2]) {
    let mut group = lose_only_member(sandbox);
    group.replay_transcript(&symptom_transcript);
    group.nodes[0].start_unit(SERVER);
    group.replay_transcript(&recovery);
    assert_key_exists(&group, "latest", true);
}

pub fn force_without_member(sandbox: &Sandbox, [symptom_transcript, force, rejoin, inspect]: [String; 4]) {
    let mut group = lose_only_member(sandbox);
    group.replay_transcript(&symptom_transcript);
    group.replay_transcript(&force);
    group.nodes[0].start_unit(SERVER);
    group.replay_transcript(&rejoin);
    assert_key_exists(&group, "replicated", true);
    assert_key_exists(&group, "latest", false);

    run_program("mount", "-t tmpfs tmpfs /var/tmp");
    let host = group.get_host(0);
    let path = inspect.split(' ').find(|word| word.contains("preserved-")).unwrap();
    let _server = host.start_script(&inspect.replace(path, "data/preserved-*"));
    wait_until("the copy has the lost write", || {
        host.try_call(6390, None, "EXISTS latest") == Some(Value::Int(1))
    });
}

pub fn restore_quorum(sandbox: &Sandbox, [degraded_status, no_master_status, recovery]: [String; 3]) {
    let mut group = Group::prepare_main(sandbox).start();
    [1, 2].into_iter().for_each(|index| group.nodes[index].stop_unit(SENTINEL, Signal::SIGKILL));
    group.replay_transcript(&degraded_status);
    write_key(&group, "without-quorum");
    group.nodes[2].stop_unit(SERVER, Signal::SIGKILL);
    group.replay_transcript(&no_master_status);
    group.replay_transcript(&recovery);
    assert_key_exists(&group, "without-quorum", true);
}

/// Only the first host survives.
fn force_without_quorum(mut group: Group, force: &str) {
    write_key(&group, "before");
    [1, 2].into_iter().for_each(|index| group.nodes[index].power_off());
    group.replay_transcript("h1# kvgroup status\nNO MASTER");
    group.replay_transcript(force);
    assert_key_exists(&group, "before", true);
}

pub fn force_surviving_master(sandbox: &Sandbox, [force]: [String; 1]) {
    force_without_quorum(Group::prepare_main(sandbox).start(), &force);
}

pub fn force_surviving_replica(sandbox: &Sandbox, [force]: [String; 1]) {
    let group = Group::prepare_main(sandbox).start();
    group.get_host(0).run_script("kvgroup failover");
    group.wait_until_healthy();
    force_without_quorum(group, &force);
}

pub fn restore_group(sandbox: &Sandbox, [transcript]: [String; 1]) {
    let mut group = Group::prepare_main(sandbox).start();
    write_key(&group, "backed-up");
    group.get_host(0).run_script("kvgroup cli SAVE && cp data/dump.rdb backup.rdb");
    write_key(&group, "unwanted");
    group.replay_transcript(&transcript);
    assert_key_exists(&group, "backed-up", true);
    assert_key_exists(&group, "unwanted", false);
}

pub fn run_disk_full(sandbox: &Sandbox, [aof_status, status, refusal, disk_usage, recovery]: [String; 5]) {
    let group = Group::prepare_main(sandbox);
    for node in &group.nodes {
        run_program("mount", &format!("-t tmpfs -o size=16m tmpfs {}/data", node.host.home.display()));
    }
    let mut group = group.start();
    // The value does not fit into the rest of the AOF's last page. The write's reply may be held.
    let fill_disks = |group: &Group, indexes: &[usize]| {
        let master = group.get_host(group.find_master());
        for &index in indexes {
            group.get_host(index).run_script("! cat /dev/zero >data/filler");
        }
        master.start_script("head -c 100000 /dev/zero | kvd cli -x SET large")
    };

    let _first_writer = fill_disks(&group, &[0]);
    group.replay_transcript(&aof_status);
    group.replay_transcript(&status);
    let _second_writer = fill_disks(&group, &[1, 2]);
    wait_until("every AOF is failing", || {
        let is_failing =
            |info: Value| info.as_str().is_some_and(|text| text.contains("aof_last_write_status:err"));
        group.nodes.iter().all(|node| node.try_call("INFO persistence").is_some_and(is_failing))
    });
    group.replay_transcript(&refusal);
    group.replay_transcript(&disk_usage);
    group.nodes.iter().for_each(|node| drop(node.host.run_script("rm data/filler")));
    group.replay_transcript(&recovery);
}
