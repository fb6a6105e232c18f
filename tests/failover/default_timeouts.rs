//! Failure detection in a group that does not set `down-after-milliseconds`.

use kvd_testkit::{Signal, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;
use crate::prepare_stable_server;

const DOWN_AFTER: &str = "down-after-milliseconds";

fn start_group_without_down_after() -> Group {
    let group = Group::start_with(
        |_| prepare_stable_server(),
        |_, config| prepare_kvsentinel(&config.replace("sentinel down-after-milliseconds g 1000\n", "")),
    );
    group.sentinels.iter().for_each(|sentinel| assert_eq!(get_group_field(sentinel, DOWN_AFTER), "1000"));
    group
}

#[test]
fn a_frozen_master_is_replaced_and_the_default_is_not_stored() {
    let mut group = start_group_without_down_after();
    let load = WriteLoad::start(&group);
    group.servers[0].signal(Signal::SIGSTOP);
    let new_master = group.wait_for_new_master(0);
    group.servers[0].signal(Signal::SIGCONT);
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[new_master]);

    let sentinel = &group.sentinels[0];
    sentinel.connect().assert_transcript("SENTINEL SET g parallel-syncs 2 => OK\nSENTINEL FLUSHCONFIG => OK");
    assert!(!sentinel.read_file(SENTINEL_CONFIG_FILE).contains(DOWN_AFTER));
    // A stored default would still apply in the unprotected group.
    group.servers[new_master].connect().assert_reply("CONFIG SET lossless-failover no", "OK");
    sentinel.connect().wait_for_reply("SENTINEL MASTER g", &format!("[...'{DOWN_AFTER}', '30000'...]"));
}

#[test]
fn an_explicit_value_is_stored_even_if_it_equals_a_default() {
    let mut group = start_group_without_down_after();
    for value in ["1000", "5000", "30000"] {
        group.sentinels[0].connect().assert_reply(&format!("SENTINEL SET g {DOWN_AFTER} {value}"), "OK");
        group.sentinels[0].restart();
        assert_eq!(get_group_field(&group.sentinels[0], DOWN_AFTER), value);
        assert!(
            group.sentinels[0].read_file(SENTINEL_CONFIG_FILE).contains(&format!("{DOWN_AFTER} g {value}"))
        );
    }
}

#[test]
fn a_script_that_outlasts_busy_reply_threshold_and_down_after_causes_no_failover() {
    let group = start_group_without_down_after();
    let epoch = get_group_field(&group.sentinels[0], "config-epoch");
    let [mut busy_client, mut operator] = [(); 2].map(|()| group.servers[0].connect());
    operator.assert_reply("CONFIG SET busy-reply-threshold 200", "OK");
    busy_client.send("EVAL 'while true do end' 0");
    wait_until("no sentinel has had a valid reply to PING for twice down-after-milliseconds", || {
        let get_age_ms = |sentinel| get_group_field(sentinel, "last-ok-ping-reply").parse::<u64>().unwrap();
        group.sentinels.iter().all(|sentinel| get_age_ms(sentinel) > 2000)
    });
    operator.assert_reply("SCRIPT KILL", "OK");
    assert_eq!(group.wait_for_protected_master(), 0);
    assert_eq!(get_group_field(&group.sentinels[0], "config-epoch"), epoch);
}
