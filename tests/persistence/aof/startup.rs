//! Startup from the AOF, from a snapshot, or from both.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn a_killed_server_has_all_its_data_across_rewrites() {
    let mut server = start_kvd(&["--aof-timestamp-enabled", "yes"]);
    for tag in ["a", "b", "c"] {
        let mut client = server.connect();
        write_sample(&mut client, tag);
        if tag == "b" {
            rewrite_aof(&mut client);
            client.assert_reply("SET after rewrite", "OK");
        }
        let digest_before = get_digest(&server);
        client.assert_transcript("DEBUG LOADAOF => OK\nPUBLISH a b => 0");
        assert_eq!(get_digest(&server), digest_before);
        server.restart();
        assert_eq!(get_digest(&server), digest_before);
    }
    let mut client = server.connect();
    client.assert_transcript("FCALL fa 0 => 7\nFCALL fc 0 => 7");
    assert_eq!(client.get_info_int("rdb_changes_since_last_save"), 0);
    assert!(!client.get_info_fields("commandstats").contains_key("cmdstat_set"));
    let names = ["2.base.rdb", "2.incr.aof", "manifest", "snapshots"]
        .map(|suffix| format!("appendonly.aof.{suffix}"));
    assert_eq!(list_aof_files(&server), names);
    let get_file_mode = |name: &str| {
        fs::metadata(server.dir().join(AOF_DIRECTORY).join(name)).unwrap().permissions().mode() & 0o777
    };
    assert_eq!((get_file_mode(""), names.map(|name| get_file_mode(&name))), (0o700, [0o600; 4]));
}

#[test]
fn replay_sees_the_same_keys_as_the_original_commands() {
    let mut server = start_kvd(&[]);
    let mut client = server.connect();
    let compute_deadline =
        |client: &mut Client| client.call_int("EVAL \"return redis.call('time')[1] + 2\" 0");
    client.assert_transcript("SET gone 1 => OK\nSET kept 1 => OK");
    let deadline = compute_deadline(&mut client);
    let script = "for _, key in ipairs(KEYS) do redis.call('expireat', key, ARGV[1]); redis.call('incr', key) end \
                  return redis.call('persist', 'kept')";
    client.assert_reply(&format!("EVAL \"{script}\" 2 gone kept {deadline}"), "1");
    server.kill();
    wait_until("the expiry has passed", || {
        std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() > deadline as u64
    });
    server.restart();
    server.connect().assert_transcript("GET gone => nil\nGET kept => '2'\nSADD gone x => 1");
    server.restart();
    server.connect().assert_reply("SMEMBERS gone", "['x']");
}

#[test]
fn replayed_sort_sees_the_same_hash_fields() {
    let mut server = start_kvd(&[]);
    let mut client = server.connect();
    // A hash of this size keeps its expired fields until a command accesses them.
    client.call_pipeline((0..2000).map(|field| format!("HSET large {field} v")));
    client.assert_transcript(
        "DEBUG SET-ACTIVE-EXPIRE 0 => OK
         RPUSH names small large => 2
         HSETEX large PX 1 FIELDS 1 f gone => 1",
    );
    client.wait_for_reply("HGET large f", "nil");
    let store_commands =
        ["MULTI", "HSETEX small PX 50 FIELDS 1 f seen", "SORT names BY nosort GET *->f STORE out", "EXEC"];
    client.call_pipeline(store_commands);
    client.assert_reply("LRANGE out 0 -1", "['seen', '']");
    client.wait_for_reply("HGET small f", "nil");
    server.restart();
    server.connect().assert_reply("LRANGE out 0 -1", "['seen', '']");
}

#[test]
fn lower_limits_do_not_prevent_aof_loading() {
    let mut server = start_kvd(&[]);
    let mut client = server.connect();
    let code = format!(
        "#!lua name=lib\nredis.register_function('f', function() return 7 end) --{}",
        "-".repeat(2 << 20)
    );
    client.call_args(&["FUNCTION", "LOAD", &code]);
    let dump = client.call("FUNCTION DUMP");
    let restore_reply = client.call_args(&[b"FUNCTION", &b"RESTORE"[..], dump.as_bytes().unwrap(), b"FLUSH"]);
    assert_eq!(render_reply(&restore_reply), "OK");
    client.assert_reply("SETRANGE long 2000000 x", "2000001");
    server.restart_with_args(&["--proto-max-bulk-len", "1mb"]);
    server.connect().assert_transcript("FCALL f 0 => 7\nSTRLEN long => 2000001");
}

#[test]
fn messages_are_appended_only_for_replicas_and_not_redelivered() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut subscriber = server.connect();
    client.assert_transcript("PUBLISH news private => 0\nSET k v => OK");
    let _replica = ServerBuilder::server(KVD).replica_of(&server).start();
    client.assert_transcript("SET k w => OK\nWAIT 1 0 => 1\nPUBLISH news shared => 0");
    subscriber.call("SUBSCRIBE news");
    client.assert_transcript("DEBUG LOADAOF => OK\nPUBLISH news fresh => 1");
    subscriber.assert_next_reply("['message', 'news', 'fresh']");
    let aof_contents = server.read_file(find_incremental_file(&server).to_str().unwrap());
    assert!(aof_contents.contains("shared") && !aof_contents.contains("private"));
}

#[test]
fn aof_moves_with_dir() {
    let mut server = start_kvd(&["--enable-protected-configs", "yes"]);
    fs::create_dir(server.dir().join("new")).unwrap();
    let mut client = server.connect();
    client.assert_transcript("INCR n => 1\nCONFIG SET dir new dbfilename new.rdb => OK");
    wait_until("the AOF is rewritten", || client.get_info_int("aof_rewrites") == 2);
    client.assert_reply("INCR n", "2");
    server.restart_with_args(&["--dir", "new", "--dbfilename", "new.rdb"]);
    server.connect().assert_reply("GET n", "'2'");
}

#[test]
fn aof_is_rewritten_automatically_as_it_grows() {
    let mut server = start_kvd(&["--auto-aof-rewrite-min-size", "10kb"]);
    let mut client = server.connect();
    client.call_pipeline(["INCR n"; 2000]);
    wait_until("the AOF is at most 10 KiB", || client.get_info_int("aof_current_size") <= 10 << 10);
    server.restart();
    server.connect().assert_reply("GET n", "'2000'");
}

#[test]
fn torn_tail_is_truncated_and_corruption_is_rejected() {
    let mut server = start_kvd(&[]);
    server.connect().assert_reply("SET a first", "OK");
    server.connect().call_pipeline(["SET b 2", "MULTI", "SET c 3", "SET d 4", "EXEC"]);
    server.kill();
    edit_file(find_incremental_file(&server), |bytes| bytes.truncate(bytes.len() - 3));
    server.restart();
    server.wait_for_log("has a torn tail");
    server.connect().assert_transcript("MGET a b c d => ['first', '2', nil, nil]\nSET e 5 => OK");
    server.kill();
    edit_file(find_incremental_file(&server), |bytes| bytes.extend([0; 5000]));
    server.restart();
    server.connect().assert_transcript("DBSIZE => 3\nSET f 6 => OK");
    server.restart_with_args(&["--aof-load-truncated", "no"]);
    server.kill();
    edit_file(find_incremental_file(&server), |bytes| bytes.extend(b"*2\r"));
    assert_restart_fails(&mut server, "aof-load-truncated is 'no'");
    edit_file(find_incremental_file(&server), |bytes| {
        let offset = bytes.windows(5).position(|window| window == b"first").unwrap();
        bytes[offset] = b'F';
    });
    assert_restart_fails(&mut server, "appendonly.aof.1.incr.aof: corrupt data at offset ");
    fs::remove_file(server.dir().join(AOF_DIRECTORY).join("appendonly.aof.manifest")).unwrap();
    assert_restart_fails(&mut server, "but no appendonly.aof.manifest");
}

#[test]
fn replaced_snapshot_is_detected_and_loads_once_the_aof_is_removed() {
    let mut server = start_kvd(&[]);
    let dump = server.dir().join("dump.rdb");
    server.connect().assert_transcript("SET k backup => OK\nSAVE => OK");
    let backup = fs::read(&dump).unwrap();
    server.connect().assert_transcript("SET k 2 => OK\nSAVE => OK\nSET k 3 => OK\nSAVE => OK\nSET k 4 => OK");
    server.restart();
    server.connect().assert_reply("GET k", "'4'");
    server.kill();
    fs::write(&dump, backup).unwrap();
    assert_restart_fails(&mut server, "dump.rdb is not known to belong with this AOF");
    fs::remove_dir_all(server.dir().join(AOF_DIRECTORY)).unwrap();
    server.restart();
    server.connect().assert_reply("APPEND k !", "7");
    server.restart();
    server.connect().assert_reply("GET k", "'backup!'");
}

#[test]
fn toggling_appendonly_never_loads_stale_data() {
    let mut server = start_kvd(&[]);
    server.connect().assert_transcript("SAVE => OK\nINCR n => 1");
    server.restart_with_args(&["--appendonly", "no"]);
    assert!(!server.dir().join(AOF_DIRECTORY).exists());
    server.connect().assert_transcript("INCR n => 2\nSAVE => OK\nBGREWRITEAOF => -ERR There is no AOF...");
    server.restart();
    let mut client = server.connect();
    client.assert_transcript("INCR n => 3\nCONFIG SET appendonly yes => OK\nINCR n => 4");
    wait_for_rewrite(&mut client);
    client.assert_reply("INCR n", "5");
    server.restart_with_args(&["--appendonly", "yes"]);
    server.connect().assert_transcript("INCR n => 6\nCONFIG SET appendonly no => OK\nINCR n => 7");
    server.connect().wait_for_reply("SAVE", "OK");
    server.restart();
    server.connect().assert_transcript(
        "INCR n => 8\nCONFIG SET appendonly no => OK\nCONFIG SET appendonly yes => OK\nINCR n => 9",
    );
    assert!(server.stop().success());
    server.restart();
    server.connect().assert_reply("GET n", "'9'");
}

#[test]
fn aof_directory_is_exclusive_to_one_server() {
    let mut first_server = start_kvd(&[]);
    first_server.connect().assert_reply("SET k v", "OK");
    let dir = first_server.dir().to_owned();
    let prepare_second_server =
        |args: &[&str]| ServerBuilder::server(KVD).args(["--dir", dir.to_str().unwrap()]).args(args);
    assert!(prepare_second_server(&[]).expect_startup_failure().contains("another process is using"));
    assert!(
        prepare_second_server(&["--appenddirname", "a"])
            .expect_startup_failure()
            .contains("dump.rdb: another server saves to it")
    );
    prepare_second_server(&["--dbfilename", "b.rdb", "--appenddirname", "b"])
        .start()
        .connect()
        .assert_reply("DBSIZE", "0");
    first_server.kill();
    assert!(
        prepare_second_server(&["--dbfilename", "c.rdb"])
            .expect_startup_failure()
            .contains("another dbfilename")
    );
    prepare_second_server(&["--dbfilename", "c.rdb", "--appendonly", "no"])
        .start()
        .connect()
        .assert_transcript("DBSIZE => 0\nSAVE => OK");
    first_server.restart();
    first_server.connect().assert_reply("GET k", "'v'");
}

#[test]
fn legacy_single_file_aof_is_migrated() {
    let commands = b"*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n*2\r\n$4\r\nINCR\r\n$1\r\nn\r\n";
    let source = start_kvd(&[]);
    source.connect().assert_transcript("SET n 10 => OK\nSAVE => OK");
    for (preamble, expected_count) in
        [(Vec::new(), 2), (fs::read(source.dir().join("dump.rdb")).unwrap(), 12)]
    {
        let mut server =
            ServerBuilder::server(KVD).file("appendonly.aof", [&preamble[..], commands].concat()).start();
        server.connect().assert_reply("INCR n", &expected_count.to_string());
        assert!(server.dir().join("appendonly.aof.old").exists());
        server.restart();
        assert_eq!(server.connect().call_text("GET n"), expected_count.to_string());
    }
    let unknown_command_aof = [&commands[..], b"*1\r\n$4\r\nNOPE\r\n"].concat();
    assert!(
        ServerBuilder::server(KVD)
            .file("appendonly.aof", unknown_command_aof)
            .expect_startup_failure()
            .contains("appendonly.aof: ")
    );
}

#[test]
fn snapshot_finished_after_enabling_the_aof_is_accepted() {
    let disk = kvd_testkit::Disk::default();
    let mut server = ServerBuilder::server(KVD).args(["--appendonly", "no"]).disk(&disk).start();
    let mut client = server.connect();
    disk.block_syncs(true);
    client.assert_transcript("SET k v => OK\nBGSAVE => Background saving started");
    disk.wait_until_blocked();
    client.assert_reply("CONFIG SET appendonly yes", "OK");
    wait_until("the rewrite creates a file in the AOF directory", || {
        std::fs::read_dir(server.dir().join(AOF_DIRECTORY)).is_ok_and(|mut entries| entries.next().is_some())
    });
    disk.block_syncs(false);
    wait_for_rewrite(&mut client);
    client.assert_reply("SET k w", "OK");
    server.kill();
    server.restart_with_args(&["--appendonly", "yes"]);
    server.connect().assert_reply("GET k", "'w'");
}

#[test]
fn server_refuses_to_start_from_a_moved_aof() {
    let mut server = start_kvd(&["--enable-protected-configs", "yes"]);
    let old_directory = server.dir().to_owned();
    let new_directory = server.dir().join("new");
    fs::create_dir(&new_directory).unwrap();
    let move_aof = |server: &Server, dir: &PathBuf| {
        let mut client = server.connect();
        let rewrite_count = client.get_info_int("aof_rewrites");
        client.assert_reply(&format!("CONFIG SET dir {}", dir.display()), "OK");
        wait_until("the AOF has moved", || client.get_info_int("aof_rewrites") > rewrite_count);
        client.call_int("INCR n");
    };
    move_aof(&server, &new_directory);
    assert_eq!(list_aof_files(&server), ["appendonly.aof.moved", "appendonly.aof.snapshots"]);
    assert_restart_fails(&mut server, "CONFIG SET dir moved the AOF");
    server.restart_with_args(&["--dir", new_directory.to_str().unwrap()]);
    move_aof(&server, &old_directory);
    server.restart_with_args(&["--dir", old_directory.to_str().unwrap()]);
    server.connect().assert_reply("GET n", "'2'");
    assert!(!list_aof_files(&server).iter().any(|name| name.ends_with("moved")));
}
