//! A group with asynchronous replicas at a second site, and `promote-site`.

use kvd_testkit::Signal;
use kvd_testkit::blocks::read_block;

use super::*;
use crate::failover_group::load::log_in;
use crate::failover_group::{build_sentinel_config, get_master_port, is_replicating_from, start_data_node};

const RUNBOOK: &str = "docs/runbooks/losing-a-site.md";

/// Starts a replica of the group's first master, and waits until the sentinels have enrolled it.
fn start_remote_replica(group: &Group, flags: &[&str]) -> Server {
    let builder = prepare_kvd().args(["--sync-timeout", "2000"]).args(flags);
    let replica = start_data_node(builder, Some(&group.servers[0]));
    wait_until("the replica is enrolled and has caught up", || {
        // It may close its connections when it is enrolled.
        let info = log_in(replica.address()).and_then(|mut client| client.try_call("INFO replication").ok());
        let info = info.as_ref().and_then(|info| info.as_str()).unwrap_or_default();
        ["failover_epoch:", "replica_complete_until_ms:", "master_link_status:up"]
            .iter()
            .all(|field| info.contains(field))
    });
    replica
}

fn start_sentinel_for(replica: &Server) -> Server {
    prepare_kvsentinel(&build_sentinel_config(replica).replace("milliseconds g 1000", "milliseconds g 4000"))
        .start()
}

/// Runs a command that connects to the servers too.
#[track_caller]
fn assert_server_command(sentinel: &Server, args: &str, exit_code: i32, expected_substrings: &[&str]) {
    let (actual_exit_code, text) = run_command(build_command(sentinel, args).env("KVD_PASSWORD", PASSWORD));
    assert!(
        actual_exit_code == exit_code && expected_substrings.iter().all(|substring| text.contains(substring)),
        "{args}: {actual_exit_code}\n{text}"
    );
}

/// Returns the arguments of each `kvgroup` line in a block of the runbook. `servers` has h1, h2 and so on.
fn read_runbook_commands(selector: &str, servers: &[&Server]) -> Vec<String> {
    let substitute = |line: &str| {
        let addresses = servers.iter().enumerate();
        addresses.fold(line.to_owned(), |line, (index, server)| {
            line.replace(&format!("10.77.0.1{}:6379", index + 1), &format_address(server))
        })
    };
    let block = read_block(RUNBOOK, selector);
    block.lines().filter_map(|line| Some(substitute(line.split_once("# kvgroup ")?.1))).collect()
}

fn kill_all(group: &mut Group) {
    group.sentinels.iter_mut().chain(&mut group.servers).for_each(Server::kill);
}

#[test]
fn absent_replica_is_a_warning_and_a_delayed_one_is_hidden_from_clients() {
    let mut group = start_protected_group();
    let mut replica = start_remote_replica(&group, &["--replica-delay", "3600"]);
    let entry = wait_for("status shows the replica's lag", || {
        let status = wait_for_status(&group.sentinels[0], 0, &[]);
        let mut servers = status["servers"].as_array().unwrap().iter();
        servers.find(|entry| entry["lag_ms"].is_u64() && entry["round_trip_ms"].is_f64()).cloned()
    });
    assert_eq!(entry["address"], format_address(&replica));
    assert!(
        entry["asynchronous"] == true && entry["member"] == false && entry["delay_seconds"] == 3600,
        "{entry}"
    );
    assert_output(&group.sentinels[0], "status --wait 30", 0, &["ROUND TRIP", "3600 s"]);
    assert_server_command(&group.sentinels[0], "promote-site", 1, &["the first site is not lost"]);

    for sentinel in &group.sentinels {
        let path = sentinel.dir().join(format!("sentinel-{}.replicas", sentinel.port()));
        wait_until("the sentinel has stored the declaration", || path.exists());
    }
    replica.kill();
    for sentinel in &mut group.sentinels {
        assert!(sentinel.stop().success());
        sentinel.restart();
        assert_eq!(sentinel.connect().call("SENTINEL REPLICAS g").as_list().unwrap().len(), 2);
    }
    let status = wait_for_status(&group.sentinels[0], 0, &["replica-down"]);
    assert_eq!(find_node_entry(&status, &replica)["asynchronous"], true);
    assert_server_command(&group.sentinels[0], "drill", 0, &[]);

    // It has missed a failover, and continues without a full sync.
    let master = &group.servers[group.wait_for_protected_master()];
    master.connect().assert_reply("SET k 1", "OK");
    replica.restart();
    wait_until("the replica follows the new master", || is_replicating_from(&replica, master));
    master.connect().assert_transcript("SET l 1 => OK\nWAIT 3 0 => 3");
    replica.connect().assert_transcript("GET k => nil\nDELAY APPLY ALL => OK\nGET k => '1'");
    assert_eq!(master.connect().get_info_int("sync_full"), 0);
    wait_for_status(&group.sentinels[0], 0, &["delay-paused"]);
}

#[test]
fn runbook_promotes_the_second_site_and_returns_to_the_first() {
    let mut group = start_protected_group();
    let mut site = [0; 2].map(|_| start_remote_replica(&group, &["--replica-asynchronous", "yes"]));
    group.servers[0].connect().assert_transcript("SET before 1 => OK\nWAIT 4 0 => 4");
    site.iter_mut().for_each(Server::kill);
    group.servers[0].connect().assert_reply("SET unreplicated 1", "OK");
    kill_all(&mut group);
    site.iter_mut().for_each(Server::restart);

    let servers = Vec::from_iter(group.servers.iter().chain(&site));
    let [dry_run, promotion, declarations, switchover] =
        ["--dry-run", "is the master of main", "asynchronous no", "failover --to"]
            .map(|selector| read_runbook_commands(selector, &servers));
    let mut sentinels = [0; 3].map(|_| start_sentinel_for(&site[0]));
    assert_server_command(&sentinels[0], &dry_run[0], 0, &["MAY BE MISSING", "Nothing was changed"]);
    assert!(site.iter().all(|server| server.connect().get_info_field("role") == "slave"));
    assert_server_command(&sentinels[0], &promotion[0], 0, &["MAY BE MISSING", "is no longer asynchronous"]);
    assert_server_command(&sentinels[0], &promotion[0], 0, &["is already the master"]);
    for sentinel in &sentinels {
        sentinel.connect().wait_for_reply("SENTINEL MASTER g", "[...'sync-members', '2', 'voters', '3'...]");
    }

    // The second site is a protected group: it survives the loss of its master.
    let master_index = usize::from(get_master_port(&sentinels[0]) == site[1].port());
    site[master_index]
        .connect()
        .assert_transcript("MGET before unreplicated => ['1', nil]\nSET after 1 => OK");
    site[master_index].kill();
    let master_port = site[1 - master_index].port();
    wait_until("the second site fails over", || get_master_port(&sentinels[0]) == master_port);
    site[master_index].restart_with_args(&["--replica-asynchronous", "no"]);

    // The first site returns, and is declared asynchronous before it is moved back.
    group.servers.iter_mut().for_each(|server| server.restart_with_args(&["--replica-asynchronous", "yes"]));
    group.sentinels.iter_mut().for_each(Server::restart);
    for server in &group.servers {
        wait_until("the server follows the second site", || {
            is_replicating_from(server, &site[1 - master_index])
        });
        server.connect().wait_for_reply("MGET before unreplicated after", "['1', nil, '1']");
    }
    let copy = prepare_kvd();
    kvd_testkit::copy_data_files(
        group.servers[0].connect().get_info_field("preserved_data_dir").as_ref(),
        copy.dir(),
    );
    copy.start().connect().assert_reply("GET unreplicated", "'1'");

    let send_cli_lines = |lines: &[String], server: &Server| {
        let commands = lines.iter().filter_map(|line| line.strip_prefix("cli "));
        commands.for_each(|command| server.connect().assert_reply(command, "OK"));
    };
    group.servers.iter().for_each(|server| send_cli_lines(&declarations, server));
    assert_output(&sentinels[0], "status --wait 30", 0, &[]);
    assert_output(&sentinels[0], &switchover[0], 0, &[]);
    site.iter().for_each(|server| send_cli_lines(&switchover, server));
    for sentinel in &mut sentinels {
        assert!(sentinel.stop().success());
        let args = format!("forget g {}", format_address(sentinel));
        wait_until("the sentinel is forgotten", || {
            let (exit_code, result) = run_json(&group.sentinels[0], &args);
            exit_code == 0 || result["code"] == "unknown-node"
        });
    }
    group.wait_until_master(0);
    group.sentinels[0]
        .connect()
        .wait_for_reply("SENTINEL MASTER g", "[...'sync-members', '3', 'voters', '3'...]");
    assert_output(&group.sentinels[0], "status --wait 30 --protected", 0, &["ASYNCHRONOUS"]);
    group.servers[0].connect().assert_reply("MGET before after", "['1', '1']");
}

#[test]
fn delayed_replica_is_promoted_before_a_mistake_by_a_minority_of_the_sentinels() {
    let mut group = start_protected_group();
    let delayed = start_remote_replica(&group, &["--replica-delay", "3600"]);
    let undelayed = start_remote_replica(&group, &["--replica-asynchronous", "yes"]);
    group.sentinels[0].connect().wait_for_reply("SENTINEL ASYNCHRONOUS-REPLICAS g", "[[...], [...]]");
    let mut writer = group.servers[0].connect();
    writer.assert_reply("SET kept 1", "OK");
    let offset = writer.get_info_int("master_repl_offset");
    writer.assert_transcript("FLUSHALL => OK\nSET later 1 => OK\nWAIT 4 0 => 4");
    let args = format!("promote-site --until {offset}");

    group.sentinels[1..].iter_mut().chain(&mut group.servers[..2]).for_each(Server::kill);
    assert_server_command(
        &group.sentinels[0],
        &args,
        1,
        &[&format!("{} replies", format_address(&group.servers[2]))],
    );
    group.servers[2].kill();
    assert_server_command(&group.sentinels[0], &args, 0, &["LEFT OUT", "MAY BE MISSING: writes after 2"]);
    assert_eq!(get_master_port(&group.sentinels[0]), delayed.port());
    delayed.connect().assert_transcript("MGET kept later => ['1', nil]\nSET new 1 => OK");
    delayed.wait_for_log("received writes will not be applied");
    wait_until("the other replica follows", || is_replicating_from(&undelayed, &delayed));
    undelayed.connect().wait_for_reply("MGET kept later new", "['1', nil, '1']");
    undelayed.wait_for_log("a copy is kept in");
}

#[test]
fn frozen_master_is_replaced_before_its_links_have_timed_out() {
    let mut group = start_protected_group();
    group.servers[0].connect().assert_reply("CONFIG SET sync-timeout 3000", "OK");
    let site = [0; 2].map(|_| start_remote_replica(&group, &["--replica-asynchronous", "yes"]));
    group.servers[0].connect().assert_transcript("SET before 1 => OK\nWAIT 4 0 => 4");
    group.sentinels.iter_mut().chain(&mut group.servers[1..]).for_each(Server::kill);
    group.servers[0].signal(Signal::SIGSTOP);
    // It knows only one server of the site, so the other is sent REPLICAOF.
    let sentinel = start_sentinel_for(&site[0]);
    let [first, second] = site.each_ref().map(format_address);
    let args = format!("promote-site --server {first},{second} --to {first}");
    assert_server_command(&sentinel, &args, 0, &["is the master of g"]);
    site[0].connect().wait_for_reply("GET before", "'1'");
}
