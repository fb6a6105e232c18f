//! HyperLogLogs.

use crate::common::*;

fn add_range(client: &mut Client, key: &str, ids: std::ops::Range<usize>) {
    let elements: String = ids.map(|id| format!(" element-{id}")).collect();
    client.call_int(&format!("PFADD {key}{elements}"));
}

#[test]
fn small_sets_are_counted_and_merged() {
    start_kvd(&[]).connect().assert_transcript(
        r"PFADD p => 1
          PFADD p => 0
          PFADD p a b c => 1
          PFADD p a => 0
          PFDEBUG DECODE p => 'Z:8436 v:1,1 Z:4274 v:2,1 Z:3068 v:1,1 Z:603'
          PFCOUNT p => 3
          GETRANGE p 0 15 => 'HYLL\x01\x00\x00\x00\x03\x00\x00\x00\x00\x00\x00\x00'
          PFADD q c d => 1
          PFCOUNT p q missing => 4
          PFMERGE p q missing => OK
          PFCOUNT p => 4
          PFDEBUG TODENSE q => 1
          PFMERGE p q => OK
          PFDEBUG ENCODING p => dense
          PFCOUNT p => 4",
    );
}

#[test]
fn large_set_becomes_dense_and_keeps_its_expiry() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    add_range(&mut client, "p", 0..100);
    client.assert_reply("EXPIREAT p 4000000000", "1");
    add_range(&mut client, "p", 100..20_000);
    client.assert_transcript(
        "STRLEN p => 12304
         EXPIRETIME p => 4000000000",
    );
    assert!(client.call_int("PFCOUNT p").abs_diff(20_000) < 500);
}

#[test]
fn invalid_and_corrupt_values_are_rejected() {
    start_kvd(&[]).connect().assert_transcript(
        "SET s hello => OK
         PFADD s a => -WRONGTYPE Key is not a valid HyperLogLog string value.
         PFADD p a b c => 1
         APPEND p hello => 32
         PFCOUNT p => -INVALIDOBJ Corrupted HLL object detected
         PFMERGE out p => -INVALIDOBJ ...
         PFDEBUG GETREG p => -INVALIDOBJ ...
         EXISTS out => 0",
    );
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn values_match_the_peers_byte_for_byte() {
    for peer in Peer::ALL {
        let servers = [start_kvd(&[]), peer.prepare_server().start()];
        let mut clients = servers.each_ref().map(|server| server.connect());
        for round in 0..100 {
            let [actual, expected] = clients.each_mut().map(|client| {
                add_range(client, ["a", "b"][round % 2], round * round..(round + 1) * (round + 1));
                client.call_pipeline(["PFMERGE both a b", "GET a", "GET both", "PFCOUNT both", "PFCOUNT a"])
            });
            assert_eq!(actual, expected, "{} in round {round}", peer.name());
        }
    }
}
