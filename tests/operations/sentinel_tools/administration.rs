use kvd_testkit::{Peer, Signal};

use super::*;

#[test]
fn failover_waits_for_completion_and_history_survives_restart() {
    for mut group in [start_protected_group(), start_unprotected_group()] {
        let [old_master, _, new_master] = [0, 1, 2].map(|index| format_address(&group.servers[index]));
        let sentinel = &group.sentinels[0];
        assert_output(sentinel, "history", 0, &["No failover of g"]);
        assert_output(
            sentinel,
            "failover --to 127.0.0.1:1",
            1,
            &["nothing was changed", "not among the replicas"],
        );
        let (exit_code, result) = run_json(sentinel, &format!("failover g --to {new_master}"));
        assert!(
            exit_code == 0 && result["old_master"] == old_master && result["new_master"] == new_master,
            "{result}"
        );
        assert_eq!(result["data_loss"], Value::Null);
        group.servers[2].connect().assert_reply("SET k v", "OK");
        let (exit_code, repeated_result) = run_json(sentinel, &format!("failover g --to {new_master}"));
        assert!(exit_code == 0 && repeated_result["changed"] == false, "{repeated_result}");

        wait_for_status(sentinel, 0, &[]);
        group.send_to_all_sentinels("SENTINEL FLUSHCONFIG");
        group.sentinels.iter_mut().for_each(Server::restart);
        let (_, history) = run_json(&group.sentinels[1], "history");
        assert_eq!(collect_field(&history["failovers"], "cause"), ["planned"], "{history}");
        assert!(
            collect_field(&history["failovers"][0]["steps"], "event").contains(&"+elected-leader".into())
        );
        assert_output(
            &group.sentinels[1],
            "history",
            0,
            &[&format!("{old_master}  {new_master}"), "switched", "ms  +switch-master"],
        );
    }
}

#[test]
fn forced_failover_reports_data_loss() {
    let mut group = start_protected_group();
    group.servers[2].kill();
    group.servers[1].kill();
    wait_for_status(&group.sentinels[0], 1, &["no-candidate"]);
    group.servers[0].connect().wait_for_reply("INFO replication", "...sync_members:1...");
    group.servers[0].connect().assert_reply("SET only here", "OK");
    group.servers[0].kill();
    group.servers[1].restart();
    wait_until("the old replica is up", || {
        let report = wait_for_status(&group.sentinels[0], 2, &["no-master", "no-candidate"]);
        find_node_entry(&report, &group.servers[1])["state"] == "up"
    });
    assert_output(&group.sentinels[0], "failover", 1, &["nothing was changed"]);
    let expected_line = format!("{} is the master of g", format_address(&group.servers[1]));
    wait_until("the old replica is promoted", || {
        let (exit_code, text) = run_command(&mut build_command(&group.sentinels[0], "failover --force"));
        assert!(text.contains("permanently lost"), "{text}");
        exit_code == 0 && text.contains("+data-loss") && text.contains(&expected_line)
    });
    assert_output(&group.sentinels[0], "history", 0, &["forced", "DATA LOSS"]);
}

#[test]
fn pause_and_resume_reach_every_sentinel() {
    let mut group = start_protected_group();
    assert_eq!(run_json(&group.sentinels[0], "pause").1["changed"], true);
    assert_eq!(run_json(&group.sentinels[1], "pause").1["changed"], false);
    let report = wait_for_status(&group.sentinels[2], 1, &["paused"]);
    assert!(collect_field(&report["sentinels"], "paused") == [true; 3] && report["can_fail_over"] == false);

    group.sentinels[2].kill();
    assert_output(
        &group.sentinels[0],
        "resume",
        1,
        &[&format!("Not applied on {}", format_address(&group.sentinels[2]))],
    );
    group.sentinels[2].restart();
    wait_for_status(&group.sentinels[0], 1, &["paused"]);
    assert_output(
        &group.sentinels[0],
        "resume",
        0,
        &["already resumed", "Automatic failover of g is enabled"],
    );
    wait_for_status(&group.sentinels[0], 0, &[]);
}

#[test]
fn forget_removes_only_stopped_nodes() {
    let mut group = start_protected_group();
    let format_forget_args = |node: &Server| format!("forget g {}", format_address(node));
    assert_output(&group.sentinels[0], &format_forget_args(&group.servers[0]), 1, &["is the master"]);
    assert_output(&group.sentinels[0], &format_forget_args(&group.servers[2]), 1, &["stop it first"]);
    assert_output(&group.sentinels[0], "forget g 127.0.0.1:1", 1, &["no sentinel of g lists"]);
    assert_eq!(run_json(&group.sentinels[0], "forget g 127.0.0.1:1").1["code"], "unknown-node");
    assert_eq!(run_json(&group.sentinels[0], &format_forget_args(&group.servers[2])).1["code"], Value::Null);
    group.servers[2].kill();
    group.sentinels[2].kill();
    wait_until("both nodes are removed", || {
        for node in [&group.sentinels[2], &group.servers[2]] {
            run_command(&mut build_command(&group.sentinels[0], &format_forget_args(node)));
        }
        run_json(&group.sentinels[1], "status").0 == 0
    });
    let report = wait_for_status(&group.sentinels[1], 0, &[]);
    assert_eq!(
        [collect_field(&report["servers"], "state"), collect_field(&report["sentinels"], "state")],
        [["up"; 2]; 2]
    );
}

#[test]
fn forced_failover_to_same_address_succeeds() {
    let mut group = start_protected_group();
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    group.servers.iter_mut().rev().for_each(Server::kill);
    group.servers[0].restart();
    let sentinel = &group.sentinels[0];
    let master = format_address(&group.servers[0]);
    wait_until("the master is shown as waiting", || {
        find_node_entry(&wait_for_status(sentinel, 2, &["no-master"]), &group.servers[0])["state"]
            == "waiting"
    });
    assert_output(sentinel, "failover --force --wait 30", 0, &[&format!("{master} is the master of g")]);
    assert_output(sentinel, "history", 0, &[&format!("{master}  {master}"), "switched"]);
}

#[test]
#[ignore = "needs Redis"]
fn failover_to_a_redis_replica_is_refused_with_the_reason() {
    let group = Group::start_with(
        |index| if index == 2 { Peer::Redis.prepare_server() } else { prepare_kvd() },
        |_, config| prepare_kvsentinel(config),
    );
    let args = format!("failover --to {}", format_address(&group.servers[2]));
    assert_output(&group.sentinels[0], &args, 1, &["runs redis", "`kvsentinel rollback`"]);
}

#[test]
fn history_includes_the_time_to_detect_the_failure() {
    let mut group = start_protected_group();
    group.servers[0].signal(Signal::SIGSTOP);
    group.wait_for_new_master(0);
    let (_, history) = run_json(&group.sentinels[0], "history");
    let [detection_ms, duration_ms] =
        ["detection_ms", "duration_ms"].map(|name| history["failovers"][0][name].as_u64().unwrap());
    // The master is down only after down-after-milliseconds.
    assert!(detection_ms >= 4000, "{history}");
    let expected_duration = match detection_ms + duration_ms {
        millis @ ..10_000 => format!("{millis} ms"),
        millis => format!("{} s", millis / 1000),
    };
    assert_output(&group.sentinels[0], "history", 0, &[&format!("{expected_duration:<8}  switched")]);
}
