//! `restore-keys`, and the history of cluster nodes.

use crate::*;

pub fn prepare_restore_keys(file: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(KVSENTINEL);
    command.arg("restore-keys").arg(file).args(args).env_clear();
    command
}

#[test]
fn chosen_keys_are_restored_and_existing_ones_are_kept() {
    let source = prepare_kvd().offset_clock(-7200).start();
    source.connect().assert_transcript(
        "MSET cart:1 old cart:2 old other old => OK
        SET cart:expired v EX 3600 => OK
        SET cart:expiring v PXAT 99999999999999 => OK
        BLESS SET cart:2 NO-EVICT => 1
        SELECT 5 => OK
        SADD cart:1 member => 1",
    );
    let snapshot = Snapshot::restore(source.dir(), &[]);
    let server = start_kvd(&[]);
    let address = server.address().to_string();
    let prepare =
        |args: &[&str]| prepare_restore_keys(&snapshot.path, &[&["--server", &address], args].concat());
    let mut client = server.connect();
    client.assert_reply("SET cart:1 new", "OK");

    assert_fails(&mut prepare(&["other", "typo"]), r#"has no key "typo", so nothing was restored"#);
    assert_fails(&mut prepare(&["--match", "typo*"]), "matches --match");
    assert_eq!(run_command(&mut prepare(&[])).0, 64);
    let (_, stdout, _) = run_command(&mut prepare(&["--match", "cart:1", "--db", "5", "--dry-run"]));
    assert_eq!(stdout, "\"cart:1\" (set, database 5)\nSelected 1 keys\n");
    client.assert_reply("DBSIZE", "1");

    let counts = run_for_json(&mut prepare(&["--match", "cart:*"]));
    assert_eq!(
        ["selected", "restored", "existing", "expired"].map(|name| counts[name].clone()),
        [5, 3, 1, 1]
    );
    client.assert_transcript(
        "MGET cart:1 cart:2 other => ['new', 'old', nil]
        PEXPIRETIME cart:expiring => 99999999999999
        BLESS SET cart:2 NO-EVICT => 0
        SELECT 5 => OK
        SMEMBERS cart:1 => ['member']
        SELECT 0 => OK",
    );
    run_for_json(&mut prepare(&["cart:1", "--db", "0", "--replace"]));
    client.assert_transcript("GET cart:1 => 'old'\nFLUSHALL => OK\nCONFIG SET maxmemory 1 => OK");
    assert_fails(&mut prepare(&["other"]), r#"cannot restore the key "other""#);
    client.assert_reply("CONFIG SET maxmemory 0", "OK");

    let mut bytes = fs::read(&snapshot.path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&snapshot.path, bytes).unwrap();
    assert_fails(&mut prepare(&["--match", "*"]), "checksum");
    client.assert_reply("DBSIZE", "0");
}

#[test]
fn keys_are_sent_again_once_the_server_is_a_master() {
    let source = start_kvd(&[]);
    let server = prepare_kvd().replica_of(&source).start();
    source.connect().call_pipeline((0..1500).map(|index| format!("SET key:{index} {index}")));
    let (snapshot, digest) = (Snapshot::restore(source.dir(), &[]), get_digest(&source));
    source.connect().assert_transcript("FLUSHALL => OK\nWAIT 1 0 => 1");
    let address = server.address().to_string();
    let mut tool =
        Process::spawn(&mut prepare_restore_keys(&snapshot.path, &["--server", &address, "--match", "*"]));
    let mut client = server.connect();
    client.wait_for_reply("INFO errorstats", "'...errorstat_READONLY...'");
    client.assert_reply("REPLICAOF NO ONE", "OK");
    assert!(tool.wait().success());
    assert_eq!(get_digest(&server), digest);
}

#[test]
fn cluster_keys_are_restored_to_the_shards_that_serve_them_now() {
    let mut cluster = Cluster::start(2, 0, |_| prepare_kvd().cluster_node().args(RETENTION_ARGS));
    let [moved_first, moved_later, staying] = [1, 2, 3].map(Cluster::find_key_in_slot);
    let move_slot = |cluster: &mut Cluster, slot: u16| {
        cluster.connect(1).call_text(&format!("CLUSTER MIGRATION IMPORT {slot} {slot}"));
        wait_until("the slot has moved", || cluster.find_master(slot) == 1);
        cluster.wait_until_stable();
    };
    let mut client = cluster.create_client();
    for key in [&moved_first, &moved_later, &staying] {
        client.assert_reply(&format!("SET {key} old"), "OK");
    }
    move_slot(&mut cluster, 1);
    wait_until("the slot is trimmed", || {
        let writes = list_writes(cluster.nodes[0].dir(), &["--key", &moved_first]);
        writes.last().is_some_and(|write| write["command"] == "TRIMSLOTS RANGES 1 1 1")
    });
    cluster.connect(0).assert_reply("FLUSHALL", "OK");
    move_slot(&mut cluster, 2);

    let source = cluster.nodes[0].dir();
    let flush = list_writes(source, &["--flushes"]).into_iter().find(|write| write["command"] == "FLUSHALL");
    let snapshot = Snapshot::restore(source, &["--until", &flush.unwrap()["offset"].to_string()]);
    assert_eq!(snapshot.report["keys"], 2);
    assert_eq!(Snapshot::restore(cluster.nodes[1].dir(), &[]).report["keys"], 1);
    let mut command = Command::new(KVD);
    command
        .args(["cluster", "restore-keys"])
        .arg(&snapshot.path)
        .args(["--match", "*", "--node"])
        .env_clear();
    assert_eq!(run_for_json(command.arg(cluster.nodes[0].address().to_string()))["restored"], 2);
    for key in [&moved_first, &moved_later, &staying] {
        client.assert_reply(&format!("GET {key}"), "'old'");
    }
}
