//! Parameters that are out of range, in requests and in stored filters.

use super::storage::{PEER_SAMPLES, dump_value, start_with_snapshot};
use super::*;

#[test]
fn absurd_parameters_are_rejected_without_allocating() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript(
        "BF.RESERVE f 0.01 0 => -ERR capacity must be in the range [1, 1073741824]
         BF.RESERVE f 0.01 9223372036854775807 => -ERR capacity must be in the range [1, 1073741824]
         BF.RESERVE f 0.01 many => -ERR bad capacity
         BF.RESERVE f 0 100 => -ERR error rate must be in the range (0.000000, 1.000000)
         BF.RESERVE f 1 100 => -ERR error rate must be in the range (0.000000, 1.000000)
         BF.RESERVE f nan 100 => -ERR bad error rate
         BF.RESERVE f 1e-300 100 => -ERR error rate 1e-300 is below the minimum of 1e-30
         BF.RESERVE f 1e-20 1000000000 => -ERR Insufficient memory to create filter: it needs ...
         BF.RESERVE f 0.01 100 EXPANSION 32769 => -ERR expansion must be in the range [0, 32768]
         BF.INSERT f CAPACITY -1 ITEMS a => -Bad capacity
         BF.INSERT f ERROR 2 ITEMS a => -Bad error rate
         BF.INSERT f EXPANSION -1 ITEMS a => -Bad expansion
         BF.INSERT f SEED short ITEMS a => -ERR invalid seed...
         CONFIG SET maxmemory 64mb => OK
         BF.RESERVE f 0.01 100000000 => -ERR Insufficient memory to create filter: it needs ...
         DBSIZE => 0",
    );
    assert!(client.get_info_int("used_memory_peak") < 64 << 20);
}

#[test]
fn filter_that_cannot_scale_keeps_its_items_and_its_replica_equal() {
    let master = start_kvd(&["--maxmemory", "64mb"]);
    let replica = prepare_kvd().replica_of(&master).start();
    replica.wait_for_master_link();
    let mut client = master.connect();
    client.assert_reply("BF.RESERVE f 0.0001 1000 EXPANSION 32768", "OK");
    add_items(&mut client, "f", 0..999);
    client.assert_transcript(
        "BF.MADD f a b c => [1, -ERR Insufficient memory to create filter...]
         BF.ADD f c => -ERR Insufficient memory to create filter...
         BF.INFO f FILTERS => [1]
         WAIT 1 0 => 1",
    );
    assert_has_items(&mut client, "f", 0..999);
    replica.connect().wait_for_reply("DEBUG DIGEST", &get_digest(&master));
}

#[test]
fn header_with_an_absurd_field_is_rejected() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply("BF.RESERVE f 0.01 100", "OK");
    let header = client.call("BF.SCANDUMP f 0").as_list().unwrap()[1].as_bytes().unwrap().to_vec();
    let huge_size = [1u64 << 50, 1 << 53].map(u64::to_le_bytes).concat();
    let cases: [(usize, &[u8], &str); 9] = [
        (0, &[1], "invalid item count"),
        (8, &u32::MAX.to_le_bytes(), "invalid header length"),
        (12, &[0x15], "invalid options"),
        (16, &[0], "invalid expansion"),
        (20, &huge_size, "Insufficient memory"),
        (44, &1e-300f64.to_le_bytes(), "invalid error rate"),
        (60, &u32::MAX.to_le_bytes(), "invalid hash count"),
        (64, &1_000_000u64.to_le_bytes(), "invalid capacity"),
        (72, &[40], "invalid bitmap size"),
    ];
    for (offset, bytes, expected) in cases {
        let mut header = header.clone();
        header[offset..][..bytes.len()].copy_from_slice(bytes);
        let reply = render_reply(&client.call_args(&[&b"BF.LOADCHUNK"[..], b"copy", b"1", &header]));
        assert!(reply.starts_with("-ERR") && reply.contains(expected), "offset {offset}: {reply}");
    }
    client.assert_transcript(
        "EXISTS copy => 0
         BF.LOADCHUNK copy 9 12345678 => -ERR not found
         BF.LOADCHUNK f 0 '' => -ERR received bad data
         BF.LOADCHUNK f 8 12345678 => -ERR invalid offset - no link found
         BF.LOADCHUNK f 99999 12345678 => -ERR invalid offset - no link found
         BF.SCANDUMP f -1 => [0, '']
         BF.LOAD copy garbage => -ERR bloom object decoding failed...",
    );
    let long_chunk = [&b"BF.LOADCHUNK"[..], b"f", b"1001", &[0; 1000]];
    assert!(render_reply(&client.call_args(&long_chunk)).contains("Too big for current filter"));
}

/// Whatever is accepted must also scale within its limits, and load again.
#[test]
fn corrupt_payload_is_rejected_or_gives_a_usable_filter() {
    for (snapshot, _) in PEER_SAMPLES {
        let server = start_with_snapshot(snapshot);
        let mut client = server.connect();
        client.assert_reply("CONFIG SET maxmemory 64mb", "OK");
        let mut payload = dump_value(&mut client, "tiny");
        // A checksum of zero is not verified.
        let body_len = payload.len() - 10;
        payload[body_len + 2..].fill(0);
        let mut rejected_count = 0;
        for (offset, byte) in (10..body_len).flat_map(|offset| [0, 0x3f, 0x81].map(|byte| (offset, byte))) {
            let mut payload = payload.clone();
            payload[offset] = byte;
            if let Value::Error(_) = client.call_args(&[&b"RESTORE"[..], b"copy", b"0", &payload, b"REPLACE"])
            {
                rejected_count += 1;
                continue;
            }
            client.call("BF.MADD copy p q r s t u v w x y z");
            let payload = dump_value(&mut client, "copy");
            let reply = client.call_args(&[&b"RESTORE"[..], b"copy", b"0", &payload, b"REPLACE"]);
            assert_eq!(render_reply(&reply), "OK", "byte {byte} at offset {offset}");
        }
        assert!(rejected_count > 50, "{rejected_count}");
    }
}
