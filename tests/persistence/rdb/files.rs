//! Loading at startup: every encoding, and the files that are rejected.

use super::dataset;
use super::encoding::*;
use crate::common::*;

/// Returns old and Valkey files, each with its version and a transcript that checks its contents.
fn build_sample_files() -> Vec<(u16, Vec<u8>, &'static str)> {
    let expiry_bytes = &FAR_FUTURE_MS.to_le_bytes()[..];
    let expiry_as_length = &[&[0x81], &FAR_FUTURE_MS.to_be_bytes()[..]].concat()[..];
    let expiring_listpack = &encode_listpack(&[
        b"\x81a",
        b"\x01",
        &[&[0xf4], expiry_bytes].concat(),
        b"\x81b",
        b"\x02",
        b"\0",
    ])[..];
    let integers: [&[u8]; 7] = [
        b"\xf1",
        b"\xfd",
        b"\xfe\x80",
        b"\xc0\x00\x80",
        b"\xf0\x00\x00\x80",
        b"\xd0\x00\x00\x00\x80",
        b"\xe0\0\0\0\0\0\0\0\x80",
    ];
    let build_case =
        |version, records: &[&[u8]], transcript| (version, encode_file(version, records), transcript);
    let build_hash_ttl_case = |version, type_code, parts: &[&[u8]]| {
        let transcript = "HMGET h a b => ['1', '2']\nHPEXPIRETIME h FIELDS 2 a b => [4102444800000, -1]";
        build_case(version, &[&encode_record("h", &encode_value(type_code, parts))], transcript)
    };
    vec![
        build_case(
            2,
            &[
                b"\xfe\0\0\xc0\xff\xc1\x39\x30\0\x01b\xc2\0\0\0\x80\0\x01c\xc3\x07\x0c\x02abc\xe0\0\x02",
                b"\xfd\xff\xff\xff\x7f\0\x05later\x01x\xfd\x01\0\0\0\0\x04past\x01x",
                &encode_record("list", b"\x01\x02\x01a\xc0\x07"),
                &encode_record("set", b"\x02\x01\x01a"),
                &encode_record("zset", b"\x03\x03\x01a\x031.5\x01b\xfe\x01c\xff"),
                &encode_record("hash", b"\x04\x01\x01a\x01b"),
                b"\xfe\x03\0\x05other\0",
            ],
            "MGET -1 b c past other => ['12345', '-2147483648', 'abcabcabcabc', nil, nil]
             EXPIRETIME later => 2147483647
             LRANGE list 0 -1 => ['a', '7']
             SMEMBERS set => ['a']
             ZRANGE zset 0 -1 WITHSCORES => ['c', '-inf', 'a', '1.5', 'b', 'inf']
             HGETALL hash => ['a', 'b']
             SELECT 3 => ...
             GET other => ''",
        ),
        build_case(
            6,
            &[
                &encode_record("zipmap", &encode_value(9, &[&encode_string(b"\x02\x01a\x01\x02bXX\x01c\x02\0de\xff")])),
                &encode_record("list", &encode_value(10, &[&encode_ziplist(&integers)])),
                &encode_record("set", &encode_value(11, &[&encode_string(b"\x04\0\0\0\x02\0\0\0\xff\xff\xff\xff\0\0\x01\0")])),
                &encode_record("zset", &encode_value(12, &[&encode_ziplist(&[b"\x01a", b"\x03-.5", b"\xf2", b"\xf3"])])),
                &encode_record("hash", &encode_value(13, &[&encode_ziplist(&[b"\x40\x01a", b"\x80\0\0\0\x01b"])])),
            ],
            "HGETALL zipmap => ['a', 'b', 'c', 'de']
             LRANGE list 0 -1 => ['0', '12', '-128', '-32768', '-8388608', '-2147483648', '-9223372036854775808']
             SMEMBERS set => ['-1', '65536']
             ZRANGE zset 0 -1 WITHSCORES => ['a', '-0.5', '1', '2']
             HGETALL hash => ['a', 'b']",
        ),
        build_case(
            9,
            &[
                b"\xfa\x07unknown\x01x\xfe\0\xfb\x02\x01\xfc",
                expiry_bytes,
                b"\xf8\x40\x64",
                &encode_record("list", &encode_value(14, &[b"\x03", &encode_ziplist(&[b"\x01a"]), &encode_ziplist(&[]), &encode_ziplist(&[b"\x01b"])])),
                b"\xf9\x09",
                &encode_record("zset", &encode_value(5, &[b"\x81\0\0\0\0\0\0\0\x01\x01a", &0.25f64.to_le_bytes()])),
            ],
            "LRANGE list 0 -1 => ['a', 'b']
             PEXPIRETIME list => 4102444800000
             ZSCORE zset a => '0.25'
             PTTL zset => -1",
        ),
        build_case(
            12,
            &[
                b"\xf4\x05\x02\0",
                &encode_record("list", &encode_value(18, &[b"\x02\x01\x01a\x02", &encode_listpack(&[b"\xdf\xff", b"\xf1\x00\x80"])])),
                &encode_record("set", &encode_value(20, &[&encode_listpack(&[b"\x81a", b"\x07"])])),
            ],
            "LRANGE list 0 -1 => ['a', '-1', '-32768']
             SMISMEMBER set a 7 b => [1, 1, 0]",
        ),
        build_hash_ttl_case(12, 22, &[b"\x02", expiry_as_length, b"\x01a\x011\0\x01b\x012"]),
        build_hash_ttl_case(12, 23, &[expiring_listpack]),
        build_hash_ttl_case(12, 24, &[&(FAR_FUTURE_MS - 5).to_le_bytes(), b"\x02\x06\x01a\x011\0\x01b\x012"]),
        build_hash_ttl_case(14, 25, &[expiry_bytes, expiring_listpack]),
        build_hash_ttl_case(80, 22, &[b"\x02\x01a\x011", expiry_bytes, b"\x01b\x012", &[0xff; 8]]),
        build_case(
            13,
            &[&encode_record("s", &encode_value(26, &[b"\0\0\x05\x01\0\0\0\0\x01\x01\x01g\0\0\0\0\0\x40\x64\x40\x64\0\0\0"]))],
            "XADD s 5-* a b => '5-2'\nXGROUP DESTROY s g => 1",
        ),
        build_case(80, &[b"\xf4\x05\x01\0\0\x01a\x01b"], "GET a => 'b'"),
    ]
}

pub fn prepare_server_with_rdb(file: &[u8]) -> ServerBuilder {
    ServerBuilder::server(KVD).file("dump.rdb", file)
}

#[test]
fn every_encoding_loads_and_survives_a_save() {
    for (_, file, transcript) in build_sample_files() {
        let mut server = prepare_server_with_rdb(&file).start();
        server.connect().call("SAVE");
        server.restart();
        server.connect().assert_transcript(transcript);
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_load_the_sample_files_identically() {
    for (version, file, transcript) in build_sample_files() {
        let peer = if version < 80 { Peer::Redis } else { Peer::Valkey };
        peer.prepare_server().file("dump.rdb", file).start().connect().assert_transcript(transcript);
    }
}

#[test]
fn cluster_slot_import_record_is_skipped() {
    let file = encode_file(80, &[b"\xf3\x03job\x02\0\x05\x07\x09\0\x01a\x01b"]);
    prepare_server_with_rdb(&file).start().connect().assert_reply("GET a", "'b'");
}

#[test]
fn newer_version_loads_if_it_has_only_known_types() {
    for version in [15, 16, 17, 18, 81, 82] {
        let mut client_transcript = String::from("GET a => 'b'");
        let payload = quote_bytes(&encode_payload(version, b"\0\x01c"));
        client_transcript.push_str(&format!("\nRESTORE k 0 {payload} => OK\nGET k => 'c'"));
        let server = prepare_server_with_rdb(&encode_file(version, &[b"\0\x01a\x01b"])).start();
        server.connect().assert_transcript(&client_transcript);
    }
}

#[test]
fn every_type_survives_a_restart() {
    for compression in ["yes", "no"] {
        let mut server = start_kvd(&["--rdbcompression", compression, "--rdbchecksum", compression]);
        for (has_field_ttls, magic) in [(false, "REDIS0011"), (true, "REDIS0012")] {
            let dump_before = dataset::populate_dataset(&server, has_field_ttls);
            assert!(dataset::save_and_read_rdb(&server).starts_with(magic.as_bytes()));
            server.restart();
            dataset::assert_dataset_equals(&server, &dump_before);
        }
    }
}

#[test]
fn empty_collections_and_expired_data_are_skipped() {
    let mut records: Vec<_> =
        build_empty_values().iter().map(|value| encode_record("empty", value)).collect();
    let past_expiry = &1000u64.to_le_bytes()[..];
    records.push(encode_record("gone", &encode_value(24, &[past_expiry, b"\x01\x01\x01a\x011"])));
    records.push(encode_record("kept", &encode_value(24, &[past_expiry, b"\x02\x01\x01a\x011\0\x01b\x012"])));
    records.push([b"\xfc", &(-5i64).to_le_bytes()[..], b"\0\x03old\x01x"].concat());
    let server = prepare_server_with_rdb(&encode_file(12, &[&records.concat()])).start();
    server.connect().assert_transcript("HGETALL kept => ['b', '2']\nKEYS * => ['kept']");
}

#[test]
fn corrupt_value_fails_startup_with_key_and_offset() {
    for (value, expected_error) in build_corrupt_values() {
        let log =
            prepare_server_with_rdb(&encode_file(12, &[b"\0\x04fine\x01x", &encode_record("bad", &value)]))
                .expect_startup_failure();
        assert!(
            [expected_error, "dump.rdb", "at offset", "key \"bad\""].iter().all(|part| log.contains(part)),
            "{log}"
        );
    }
}

#[test]
fn incomplete_or_unsupported_file_fails_startup() {
    let valid_file = encode_file(11, &[b"\0\x01a\x01b"]);
    let mut corrupt_file = valid_file.clone();
    corrupt_file[13] = b'c';
    let vector_set = b"\x81\xbd\xe7\x2d\xa2\xbb\x1e\xb4\x00";
    for (file, expected_error) in [
        (Vec::new(), "unexpected end of data (at offset 0)"),
        (b"*1\r\n$4\r\nPING\r\n".to_vec(), "not an RDB file"),
        (valid_file[..valid_file.len() - 1].to_vec(), "unexpected end of data (at offset 15)"),
        (corrupt_file, "checksum mismatch: the stored checksum is"),
        (b"REDIS0080\xff".to_vec(), "RDB version 80 is not supported"),
        (encode_file(18, &[b"\xf0\xc4"]), "the unknown type 240 is not supported (at offset 10)"),
        (encode_file(14, &[b"\x1d\x01a\x01"]), "the unknown type 29 is not supported"),
        (
            encode_file(81, &[b"\x17\x01a\x01"]),
            "the path hash type is not supported (at offset 12, key \"a\")",
        ),
        (encode_file(11, &[b"\0\x01a\x01b\0\x01a\x01c"]), "duplicate key (at offset 14, key \"a\")"),
        (
            encode_file(11, &[b"\xfe\x10\0\x01a\x01b"]),
            "database 16 is out of range: the `databases` setting is 16",
        ),
        (encode_file(14, &[b"\x1c\x01a\x01"]), "the array type is not supported (at offset 12, key \"a\")"),
        (
            encode_file(14, &[b"\x07\x01v", vector_set]),
            "the type vectorset needs a module that is not loaded; see the `loadmodule` setting (at offset 21, key \"v\")",
        ),
        (encode_file(14, &[b"\xf7", vector_set, b"\x02\x01\x02\x01\0"]), "the type vectorset needs a module"),
    ] {
        let log = prepare_server_with_rdb(&file).expect_startup_failure();
        assert!(log.contains(expected_error), "{expected_error} is not in {log}");
    }
}

#[test]
fn loaded_keys_keep_their_idle_time_or_frequency() {
    let file =
        encode_file(11, &[b"\xf8\x80\0\x01\x86\xa0\0\x04idle\x01x\xf9\x64\0\x04used\x01x\0\x05plain\x01x"]);
    let server = prepare_server_with_rdb(&file).start();
    assert!((100_000..101_000).contains(&server.connect().call_int("OBJECT IDLETIME idle")));
    assert!(server.connect().call_int("OBJECT IDLETIME plain") < 1000);
    let server = prepare_server_with_rdb(&file)
        .args(["--maxmemory-policy", "allkeys-lfu", "--lfu-decay-time", "0"])
        .start();
    server.connect().assert_transcript("OBJECT FREQ used => 100\nOBJECT FREQ plain => 5");
}
