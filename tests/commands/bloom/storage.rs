//! Filters in snapshots, replication streams and copies.

use kvd_storage::rdb::payload;
use kvd_storage::types::ValueType;
use kvd_storage::types::bloom::{Bloom, Scheme, build_first_layer};

use super::*;

/// For each peer, a snapshot and the commands that the peer replicated to build its data. See samples/README.md.
pub const PEER_SAMPLES: [(&[u8], &[u8]); 2] = [
    (include_bytes!("samples/redis-snapshot.bin"), include_bytes!("samples/redis-stream.bin")),
    (include_bytes!("samples/valkey-snapshot.bin"), include_bytes!("samples/valkey-stream.bin")),
];

pub fn start_with_snapshot(snapshot: &[u8]) -> Server {
    prepare_kvd().args(["--appendonly", "no", "--rdbcompression", "no"]).file("dump.rdb", snapshot).start()
}

pub fn dump_value(client: &mut Client, key: &str) -> Vec<u8> {
    client.call(&format!("DUMP {key}")).as_bytes().expect("the key exists").to_vec()
}

#[test]
fn filters_of_both_peers_are_read_and_written_unchanged() {
    for ((snapshot, _), type_name) in PEER_SAMPLES.into_iter().zip(["MBbloom--", "bloomfltr"]) {
        let server = start_with_snapshot(snapshot);
        let mut client = server.connect();
        client.assert_reply("TYPE scaled", type_name);
        assert_has_items(&mut client, "scaled", 0..150);
        let keys = client.call("KEYS *");
        assert!(keys.as_list().unwrap().len() >= 6);
        for key in keys.as_list().unwrap().iter().filter_map(Value::as_str) {
            let payload = dump_value(&mut client, key);
            let record = &payload[1..payload.len() - 10];
            assert!(snapshot.windows(record.len()).any(|bytes| bytes == record), "{type_name} {key}");
        }
    }
}

#[test]
fn streams_of_both_peers_set_the_same_bits_as_there() {
    for (snapshot, stream) in PEER_SAMPLES {
        let replayed = prepare_kvd().args(["--appendonly", "yes"]).file("appendonly.aof", stream).start();
        assert_eq!(get_digest(&replayed), get_digest(&start_with_snapshot(snapshot)));
    }
}

#[test]
fn filter_of_redis_is_described_as_redis_describes_it() {
    start_with_snapshot(PEER_SAMPLES[0].0).connect().assert_transcript(
        "BF.INFO default => [Capacity, 100, Size, 240, Number of filters, 1, Number of items inserted, 1, Expansion rate, 2]
         BF.DEBUG default => ['size:1', 'bytes:144 bits:1152 hashes:8 hashwidth:64 capacity:100 size:1 ratio:0.005']
         BF.DEBUG precise => ['size:0', 'bytes:32 bits:256 hashes:18 hashwidth:64 capacity:10 size:0 ratio:5e-06']",
    );
}

/// Creates filters of both schemes, packed and large, with a TTL on one of them.
fn create_filters(client: &mut Client, key_prefix: &str) {
    let seed = "s".repeat(32);
    for (name, options) in [("redis", String::new()), ("valkey", format!("TIGHTENING 0.3 SEED {seed}"))] {
        for (size, capacity) in [("small", 20), ("large", 1_000_000)] {
            let key = format!("{key_prefix}{name}-{size}");
            client.assert_reply(&format!("BF.INSERT {key} CAPACITY {capacity} {options} ITEMS first"), "[1]");
            add_items(client, &key, 0..200);
        }
    }
    client.assert_reply(&format!("EXPIRE {key_prefix}redis-large 1000"), "1");
}

#[test]
fn filters_survive_a_full_sync_the_stream_and_a_restart() {
    let mut master = start_kvd(&["--appendonly", "yes", "--bf-initial-size", "7"]);
    let mut client = master.connect();
    create_filters(&mut client, "synced-");
    let replica = prepare_kvd().replica_of(&master).start();
    replica.wait_for_master_link();
    create_filters(&mut client, "streamed-");
    add_items(&mut client, "sized-by-settings", 0..50);
    client.assert_transcript("BF.INSERT full NONSCALING CAPACITY 1 ITEMS a b => [1, -ERR...]\nWAIT 1 0 => 1");
    let digest = get_digest(&master);
    replica.connect().wait_for_reply("DEBUG DIGEST", &digest);
    master.kill();
    master.restart();
    assert_eq!(get_digest(&master), digest);
    master.connect().assert_reply("BF.ADD synced-redis-large new", "1");
    assert_ne!(get_digest(&master), digest);
}

#[test]
fn copies_are_equal_and_independent() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    create_filters(&mut client, "");
    client.assert_reply("PERSIST redis-large", "1");
    for key in ["redis-small", "redis-large", "valkey-small", "valkey-large"] {
        client.call("DEL copied restored chunked");
        client.assert_reply(&format!("COPY {key} copied"), "1");
        let payload = dump_value(&mut client, key);
        client.call_args(&[&b"RESTORE"[..], b"restored", b"0", &payload]);
        let mut iterator = 0;
        while let [Value::Int(next @ 1..), Value::Bulk(chunk)] =
            client.call(&format!("BF.SCANDUMP {key} {iterator}")).as_list().unwrap()
        {
            iterator = *next;
            client.call_args(&[&b"BF.LOADCHUNK"[..], b"chunked", iterator.to_string().as_bytes(), chunk]);
        }
        let digest = client.call(&format!("DEBUG DIGEST-VALUE {key}"));
        client.assert_reply(&format!("BF.MADD {key} new newer"), "[...1...]");
        for copy in ["copied", "restored", "chunked"] {
            assert_eq!(client.call(&format!("DEBUG DIGEST-VALUE {copy}")), digest, "{key} {copy}");
            assert_has_items(&mut client, copy, 0..200);
        }
    }
    assert!((1_225_000..1_260_000).contains(&client.call_int("MEMORY USAGE redis-large")));
}

#[test]
fn frozen_filter_keeps_its_bits_while_the_original_changes() {
    let scheme = Scheme::new(2, true);
    for capacity in [20_000, 2_000_000] {
        let mut filter =
            Bloom::new(b"f", &scheme, &[build_first_layer(&scheme, capacity, 0.01)], usize::MAX).unwrap();
        let insert_numbers = |filter: &mut Bloom, range: std::ops::Range<u32>| {
            range.for_each(|number| _ = filter.insert(&number.to_le_bytes(), usize::MAX).unwrap())
        };
        insert_numbers(&mut filter, 0..19_900);
        let expected = payload::dump(&filter.clone().into_entry(), false);
        let frozen = filter.clone().into_entry().freeze(0);
        insert_numbers(&mut filter, 19_900..20_500);
        assert!(payload::dump(&frozen, false) == expected, "capacity {capacity}");
        assert!(payload::dump(&filter.into_entry(), false) != expected);
    }
}
