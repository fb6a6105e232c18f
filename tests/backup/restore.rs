//! Replacing a group's data.

use super::*;

/// Returns a snapshot in which `key` is `new`.
fn create_snapshot(commands: &str) -> Vec<u8> {
    let server = prepare_server().start();
    server.connect().assert_transcript(&format!("SET key new => OK\n{commands}\nSAVE => OK"));
    fs::read(server.dir().join("dump.rdb")).unwrap()
}

/// Returns a link on which `master` has loaded `snapshot`, and waits for `COMMIT`.
fn load_snapshot(master: &Server, snapshot: &[u8]) -> Client {
    let mut link = master.connect();
    link.assert_reply("DATASET REPLACE", "READY");
    link.send_raw([format!("${}\r\n", snapshot.len()).as_bytes(), snapshot].concat());
    link.receive_until(b"+LOADED\r\n");
    link
}

fn count_preserved_copies(server: &Server) -> usize {
    list_paths(server.dir()).iter().filter(|path| path.to_string_lossy().contains("/preserved-")).count()
}

#[test]
fn new_group_is_restored_keeps_what_it_had_and_survives_crashes() {
    let (old_group, old_tools) = start_group(&[]);
    old_group.servers[0].connect().assert_transcript(
        r##"HSET hash a 1 b 2 => 2
           HEXPIRE hash 1000 FIELDS 1 a => [1]
           XADD stream 1-1 a b => '1-1'
           FUNCTION LOAD "#!lua name=library\nredis.register_function('one', function() return 1 end)" => 'library'
           SELECT 5 => OK
           SET expiring value EX 1000 => OK"##,
    );
    let expected_digest = compute_digest(&old_group.servers[0]);
    old_tools.take_backup("");
    drop(old_group);

    let (mut group, mut tools) = start_group(&[]);
    tools.directory = old_tools.directory;
    tools.spawn("backup --keep 1").assert_exit(1, "--take-over");
    group.servers[0].connect().assert_reply("SET replaced 1", "OK");
    tools.spawn("restore repository").assert_exit(1, "--yes");
    tools.spawn("restore repository --dry-run").assert_exit(0, "Source  3 keys");
    group.servers[0].connect().assert_reply("KEYS *", "['replaced']");
    let result = tools.run_json("restore repository --yes");
    assert_eq!(list_paths(&tools.directory), [tools.get_repository()]);
    for server in &group.servers {
        assert_eq!(
            (compute_digest(server), server.connect().get_info_int("sync_member")),
            (expected_digest.clone(), 1)
        );
    }
    tools.take_backup("--take-over");
    tools.take_backup("");

    group.wait_until_protected();
    group.servers.iter_mut().for_each(Server::kill);
    group.servers.iter_mut().for_each(Server::restart);
    let master = &group.servers[group.wait_for_protected_master()];
    assert_eq!(compute_digest(master), expected_digest);
    master.connect().assert_reply("FCALL one 0", "1");
    group.assert_no_data_loss_event();

    tools.run_json(&format!("restore {} --yes", result["preserved"][0]["directory"].as_str().unwrap()));
    master.connect().assert_transcript("KEYS * => ['replaced']\nFUNCTION LIST => []");
}

#[test]
fn failover_during_a_restore_leaves_the_old_or_the_new_data() {
    let snapshot = create_snapshot("SET other new => OK");
    let (mut group, _) = start_group(&[]);
    group.servers[0].connect().assert_reply("SET key old", "OK");

    // The master has replaced its data, but no member can sync it.
    group.block_replicas(0);
    let mut link = load_snapshot(&group.servers[0], &snapshot);
    link.send_raw("COMMIT\r\n");
    group.servers[0].wait_for_log("restored 2 keys");
    group.servers[0].kill();
    assert!(!String::from_utf8_lossy(&link.wait_until_closed()).contains("REPLACED"));
    let master = group.wait_for_new_master(0);
    group.servers[0].restart();
    group.wait_until_replicating(0, master);
    group.wait_until_protected();
    group.servers.iter().for_each(|server| server.connect().assert_reply("MGET key other", "['old', nil]"));

    // Once it has replied, even an immediate crash keeps the new data.
    let mut link = load_snapshot(&group.servers[master], &snapshot);
    link.send_raw("COMMIT\r\n");
    assert!(String::from_utf8_lossy(&link.wait_until_closed()).contains("+REPLACED"));
    group.servers[master].kill();
    group.servers[master].restart();
    group.wait_for_protected_master();
    group.servers.iter().for_each(|server| server.connect().assert_reply("MGET key other", "['new', 'new']"));
    group.assert_no_data_loss_event();
}

#[test]
fn refused_or_interrupted_restore_changes_nothing() {
    let (master, _sentinel, tools) = start_single_server(prepare_server().args(["--databases", "4"]));
    let mut client = master.connect();
    client.assert_reply("SET key old", "OK");
    let link = load_snapshot(&master, &create_snapshot("PING => PONG"));
    master.connect().assert_reply("DATASET REPLACE", "-ERR another restore is in progress");
    client.assert_reply("GET key", "'old'");
    wait_until("INFO shows the pause", || client.get_info_field("write_blocker") == "paused");
    client.send("INCR count");
    drop(link);
    client.assert_next_reply("1");
    master.wait_for_log("the restore has failed");
    assert_eq!(count_preserved_copies(&master), 0);

    client.assert_reply("CONFIG SET maxmemory 20mb maxmemory-policy allkeys-lru", "OK");
    let mut damaged_snapshot = create_snapshot("PING => PONG");
    *damaged_snapshot.last_mut().unwrap() ^= 1;
    for (snapshot, expected) in [
        (damaged_snapshot, "is no valid snapshot"),
        (create_snapshot("SELECT 9 => OK\nSET key 9 => OK"), "No data was replaced"),
        (create_snapshot("SETRANGE large 25000000 x => ..."), "and maxmemory is 20971520"),
    ] {
        fs::write(tools.directory.path().join("source.rdb"), snapshot).unwrap();
        tools.spawn("restore source.rdb --yes").assert_exit(1, expected);
        client.assert_transcript("INCR count => ...\nGET key => 'old'");
    }
}
