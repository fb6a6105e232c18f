//! AOF compatibility with Redis and Valkey.

use std::process::Command;

use super::*;

#[track_caller]
fn assert_check_aof_passes(peer: Peer, server: &Server) {
    let manifest = server.dir().join(AOF_DIRECTORY).join("appendonly.aof.manifest");
    let output = Command::new(peer.get_tool_path("check-aof")).arg(manifest).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn kvd_and_a_peer_alternate_on_one_aof() {
    for peer in Peer::ALL {
        let mut server = start_kvd(&["--appendonly", "yes", "--aof-timestamp-enabled", "yes"]);
        // The replica adds PING and REPLCONF GETACK to the AOF.
        let replica = ServerBuilder::server(KVD).replica_of(&server).start();
        server.connect().assert_transcript("SET k v => OK\nWAIT 1 0 => 1\nSET k w => OK\nWAIT 1 0 => 1");
        drop(replica);
        for round in 0..6 {
            let mut client = server.connect();
            if round / 2 == 1 {
                rewrite_aof(&mut client);
            }
            write_sample(&mut client, &round.to_string());
            let digest_before = get_digest(&server);
            assert!(server.stop().success());
            // valkey-check-aof does not recognize a base file in Valkey's own RDB format.
            if round < 3 {
                assert_check_aof_passes(peer, &server);
            }
            server.restart_with_program(if round % 2 == 0 {
                peer.get_tool_path("server")
            } else {
                KVD.into()
            });
            assert_eq!(get_digest(&server), digest_before);
            server.connect().assert_reply(&format!("FCALL f{round} 0"), "7");
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peer_truncates_a_torn_tail_and_appends() {
    for peer in Peer::ALL {
        let mut server = start_kvd(&["--appendonly", "yes"]);
        server.connect().call_pipeline(["SET a 1", "SET b 2", "SET c 3"]);
        server.kill();
        edit_file(find_incremental_file(&server), |bytes| bytes.truncate(bytes.len() - 3));
        server.restart_with_program(peer.get_tool_path("server"));
        write_sample(&mut server.connect(), "a");
        let digest_before = get_digest(&server);
        for _ in 0..2 {
            server.restart_with_program(KVD);
            assert_eq!(get_digest(&server), digest_before);
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peer_aof_loads_with_either_base_format_and_as_a_single_file() {
    for (peer, preamble) in Peer::ALL.into_iter().flat_map(|peer| [(peer, "yes"), (peer, "no")]) {
        let mut server = peer.prepare_server().args(["--appendonly", "yes"]).start();
        let mut client = server.connect();
        client.assert_reply(&format!("CONFIG SET aof-use-rdb-preamble {preamble}"), "OK");
        write_sample(&mut client, "a");
        rewrite_aof(&mut client);
        write_sample(&mut client, "b");
        client.assert_reply("SAVE", "OK");
        let digest_before = get_digest(&server);
        assert!(server.stop().success());
        let file_names =
            list_aof_files(&server).into_iter().filter(|name| name.starts_with("appendonly.aof.2."));
        let single_file_aof = Vec::from_iter(
            file_names.flat_map(|name| std::fs::read(server.dir().join(AOF_DIRECTORY).join(name)).unwrap()),
        );
        assert_eq!(
            get_digest(&ServerBuilder::server(KVD).file("appendonly.aof", single_file_aof).start()),
            digest_before
        );
        for _ in 0..2 {
            server.restart_with_program(KVD);
            assert_eq!(get_digest(&server), digest_before);
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn possibly_stale_peer_aof_is_not_preferred_to_its_snapshot() {
    let mut server = Peer::Redis.prepare_server().start();
    let mut client = server.connect();
    client.assert_reply("CONFIG SET appendonly yes", "OK");
    wait_for_rewrite(&mut client);
    client.assert_transcript("CONFIG SET appendonly no => OK\nSET k new => OK\nSAVE => OK");
    server.kill();
    let error_output =
        ServerBuilder::server(KVD).args(["--dir", server.dir().to_str().unwrap()]).expect_startup_failure();
    assert!(error_output.contains("dump.rdb is not known to belong with this AOF"), "{error_output}");
}
