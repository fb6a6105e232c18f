//! Files, payloads and full syncs, to and from the real Redis and Valkey.

use std::process::Command;

use super::{dataset, newer_encodings};
use crate::common::*;

/// Valkey does not load version 12, which field TTLs need.
const PEER_CASES: [(Peer, bool); 3] = [(Peer::Redis, false), (Peer::Redis, true), (Peer::Valkey, false)];

/// A peer that validates every listpack and intset that it loads.
fn prepare_sanitizing_peer(peer: Peer) -> ServerBuilder {
    peer.prepare_server().args(["--sanitize-dump-payload", "yes"])
}

fn get_version(server: &Server) -> [u32; 3] {
    let fields = server.connect().get_info_fields("server");
    let version = fields.get("valkey_version").unwrap_or(&fields["redis_version"]);
    Vec::from_iter(version.split('.').map(|number| number.parse().unwrap())).try_into().unwrap()
}

pub fn wait_until_replicated(master: &Server, replica: &Server) {
    let offset = master.connect().get_info_int("master_repl_offset");
    wait_until("the replica reaches the master's offset", || {
        replica.connect().get_info_int("master_repl_offset") >= offset
    });
}

fn copy_by_payloads(source: &Server, target: &Server) {
    let mut source = source.connect();
    let mut target = target.connect();
    let functions = source.call("FUNCTION DUMP");
    assert_eq!(
        target.call_args(&[b"FUNCTION", &b"RESTORE"[..], functions.as_bytes().unwrap()]).as_str(),
        Some("OK")
    );
    for db in dataset::DATABASES {
        for client in [&mut source, &mut target] {
            client.assert_reply(&format!("SELECT {db}"), "OK");
        }
        for key in dataset::list_keys(&mut source) {
            let expiry = source.call_int(&format!("PEXPIRETIME {key}")).max(0).to_string();
            let payload = source.call(&format!("DUMP {key}"));
            let request =
                [b"RESTORE", key.as_bytes(), expiry.as_bytes(), payload.as_bytes().unwrap(), b"ABSTTL"];
            assert_eq!(target.call_args(&request), Value::Status("OK".into()), "{key}");
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_validate_and_load_kvd_files() {
    for (peer, has_field_ttls) in PEER_CASES {
        let kvd_server = start_kvd(&[]);
        let contents = dataset::populate_dataset(&kvd_server, has_field_ttls);
        let peer_server =
            prepare_sanitizing_peer(peer).file("dump.rdb", dataset::save_and_read_rdb(&kvd_server)).start();
        dataset::assert_dataset_equals(&peer_server, &contents);
        assert_eq!(
            peer_server.connect().call_text("DEBUG DIGEST"),
            kvd_server.connect().call_text("DEBUG DIGEST")
        );
        let check_output = Command::new(peer.get_tool_path("check-rdb"))
            .arg(kvd_server.dir().join("dump.rdb"))
            .output()
            .unwrap();
        assert!(check_output.status.success(), "{}", String::from_utf8_lossy(&check_output.stdout));
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn kvd_loads_peer_files_and_payloads() {
    for peer in Peer::ALL {
        let peer_server = peer.prepare_server().start();
        let contents = dataset::populate_dataset(&peer_server, true);
        dataset::assert_dataset_equals(
            &ServerBuilder::server(KVD).file("dump.rdb", dataset::save_and_read_rdb(&peer_server)).start(),
            &contents,
        );
        let kvd_server = start_kvd(&[]);
        copy_by_payloads(&peer_server, &kvd_server);
        dataset::assert_dataset_equals(&kvd_server, &contents);
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_restore_kvd_payloads() {
    for (peer, has_field_ttls) in PEER_CASES {
        let kvd_server = start_kvd(&[]);
        let peer_server = prepare_sanitizing_peer(peer).start();
        let contents = dataset::populate_dataset(&kvd_server, has_field_ttls);
        copy_by_payloads(&kvd_server, &peer_server);
        dataset::assert_dataset_equals(&peer_server, &contents);
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_full_sync_from_kvd() {
    for has_field_ttls in [false, true] {
        let master = start_kvd(&[]);
        let contents = dataset::populate_dataset(&master, has_field_ttls);
        for replica in Peer::ALL.map(|peer| prepare_sanitizing_peer(peer).replica_of(&master).start()) {
            replica.wait_for_master_link();
            dataset::assert_dataset_equals(&replica, &contents);
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn kvd_full_syncs_from_peers() {
    for peer in Peer::ALL {
        for diskless in ["yes", "no"] {
            let master = peer.prepare_server().args(["--repl-diskless-sync", diskless]).start();
            let contents = dataset::populate_dataset(&master, true);
            let replica = ServerBuilder::server(KVD).replica_of(&master).start();
            replica.wait_for_master_link();
            dataset::assert_dataset_equals(&replica, &contents);
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn payload_of_one_peer_replicates_through_kvd_to_the_other() {
    for (source, replica_peer) in [(Peer::Redis, Peer::Valkey), (Peer::Valkey, Peer::Redis)] {
        let source = source.prepare_server().start();
        let master = start_kvd(&[]);
        let replica = replica_peer.prepare_server().replica_of(&master).start();
        replica.wait_for_master_link();
        let contents = dataset::populate_dataset(&source, true);
        copy_by_payloads(&source, &master);
        wait_until_replicated(&master, &replica);
        dataset::assert_dataset_equals(&replica, &contents);
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn keys_migrate_to_a_peer_and_back() {
    for peer in Peer::ALL {
        let kvd_server = start_kvd(&[]);
        let peer_server = prepare_sanitizing_peer(peer).start();
        dataset::populate_dataset(&kvd_server, false);
        let digest = kvd_server.connect().call_text("DEBUG DIGEST");
        for (source, target) in [(&kvd_server, &peer_server), (&peer_server, &kvd_server)] {
            let mut client = source.connect();
            for db in dataset::DATABASES {
                client.call(&format!("SELECT {db}"));
                let keys = dataset::list_keys(&mut client).join(" ");
                assert_eq!(
                    client
                        .call_text(&format!("MIGRATE 127.0.0.1 {} '' {db} 30000 KEYS {keys}", target.port())),
                    "OK"
                );
                client.assert_reply("DBSIZE", "0");
            }
            assert_eq!(target.connect().call_text("DEBUG DIGEST"), digest);
        }
    }
}

/// A value of 16,378 bytes is a listpack element of 16,383, whose back-length has two encodings.
#[test]
#[ignore = "needs Redis and Valkey"]
fn stream_value_at_a_back_length_boundary_is_exchanged() {
    for peer in Peer::ALL {
        let peer_server = prepare_sanitizing_peer(peer).start();
        let kvd_server = start_kvd(&[]);
        peer_server.connect().assert_reply(&format!("XADD s 1-1 f {} g v", "x".repeat(16_378)), "'1-1'");
        let expected = dataset::dump_dataset(&peer_server);
        copy_by_payloads(&peer_server, &kvd_server);
        dataset::assert_dataset_equals(&kvd_server, &expected);

        let version = get_version(&peer_server);
        if let (Peer::Redis, [8, 8, ..=4] | [8, 10, ..=3]) | (Peer::Valkey, [8, 0, 8] | [9, 1, ..=2]) =
            (peer, version)
        {
            println!("{peer:?} {version:?} reads only its own back-length, so kvd's payload is not restored");
            continue;
        }
        peer_server.connect().assert_reply("DEL s", "1");
        copy_by_payloads(&kvd_server, &peer_server);
        dataset::assert_dataset_equals(&peer_server, &expected);
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn kvd_loads_the_newest_encodings_of_the_peers() {
    let redis_args = &["--hash-min-template-entries", "1", "--bitmap-default-roaring", "yes"][..];
    let valkey_args = &["--rdbcompression", "lz4"][..];
    let expected = newer_encodings::build_expected_dataset();
    for (peer, min_version, args) in
        [(Peer::Redis, [8, 12, 0], redis_args), (Peer::Valkey, [9, 2, 0], valkey_args)]
    {
        if get_version(&peer.prepare_server().start()) < min_version {
            println!("{peer:?} is older than {min_version:?}, so only the sample files cover {args:?}");
            continue;
        }
        let master = peer.prepare_server().args(args).start();
        newer_encodings::run_sample_commands(&master);
        let file = dataset::save_and_read_rdb(&master);
        dataset::assert_dataset_equals(&prepare_kvd().file("dump.rdb", file).start(), &expected);

        let target = start_kvd(&[]);
        copy_by_payloads(&master, &target);
        dataset::assert_dataset_equals(&target, &expected);

        // The restart loads the AOF base that the full sync has written.
        let mut replica = prepare_kvd().replica_of(&master).start();
        replica.wait_for_master_link();
        dataset::assert_dataset_equals(&replica, &expected);
        // The base is committed after the link is up.
        replica.connect().wait_for_reply(
            "INFO persistence",
            "'...aof_rewrite_in_progress:0...aof_rewrite_scheduled:0...'",
        );
        replica.restart();
        dataset::assert_dataset_equals(&replica, &expected);
        replica.wait_for_master_link();

        if peer == Peer::Redis {
            master
                .connect()
                .assert_transcript("HIMPORT PREPARE user a b => OK\nHIMPORT SET k user 1 2 => OK");
            replica.connect().wait_for_reply("HMGET k a b", "['1', '2']");
        } else {
            master.connect().assert_reply("PHSET paths /a FIELDS 1 f v", "OK");
            let new_replica = prepare_kvd().replica_of(&master).start();
            new_replica.wait_for_log("the path hash type is not supported");
        }
    }
}
