//! Hash templates, compressed bitmaps, compressed snapshots, and the records of unused modules.

use super::dataset;
use super::encoding::*;
use super::files::prepare_server_with_rdb;
use crate::common::*;

macro_rules! include_sample {
    ($name:literal) => {
        include_bytes!(concat!("../../../crates/storage/src/rdb/samples/", $name))
    };
}

const SAMPLES: [&[u8]; 3] = [
    include_sample!("redis-templates-bitmaps.bin"),
    include_sample!("valkey-lz4.bin"),
    include_sample!("valkey-zstd.bin"),
];

pub fn run_sample_commands(server: &Server) {
    let commands = str::from_utf8(include_sample!("commands.txt")).unwrap();
    for reply in server.connect().call_pipeline(commands.lines()) {
        assert!(!matches!(reply, Value::Error(_)), "{reply:?}");
    }
}

/// Returns what the samples' commands produce on kvd.
pub fn build_expected_dataset() -> dataset::DatasetDump {
    let server = start_kvd(&[]);
    run_sample_commands(&server);
    dataset::dump_dataset(&server)
}

#[test]
fn sample_loads_as_a_snapshot_and_as_an_aof_base() {
    let expected = build_expected_dataset();
    for sample in SAMPLES {
        dataset::assert_dataset_equals(&prepare_server_with_rdb(sample).start(), &expected);
        let aof = [sample, b"*3\r\n$3\r\nSET\r\n$5\r\nafter\r\n$1\r\n1\r\n"].concat();
        let server = prepare_kvd().args(["--appendonly", "yes"]).file("appendonly.aof", aof).start();
        server.connect().assert_reply("GETDEL after", "'1'");
        dataset::assert_dataset_equals(&server, &expected);
    }
}

#[test]
fn check_accepts_each_sample_and_reports_a_wrong_checksum() {
    let directory = tempfile::tempdir().unwrap();
    let run_check = |file: &[u8]| {
        let path = directory.path().join("dump.rdb");
        std::fs::write(&path, file).unwrap();
        let output = std::process::Command::new(KVD).arg("check").arg(path).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    for sample in SAMPLES {
        let (exit_code, report) = run_check(&[sample, b"xyz"].concat());
        assert!(exit_code == 0 && report.contains("3 bytes follow the snapshot's end"), "{report}");
        let mut damaged = sample.to_vec();
        *damaged.last_mut().unwrap() ^= 1;
        let (exit_code, report) = run_check(&damaged);
        assert!(exit_code == 1 && report.contains("checksum"), "{report}");
    }
}

#[test]
fn payload_with_a_template_is_restored_as_a_hash() {
    let server = start_kvd(&[]);
    let names_listpack = [&[0], &encode_listpack(&[b"\x81a", b"\x07"])[..]].concat();
    let values_listpack = encode_listpack(&[b"\x05", b"\x81x", b"\x09"]);
    for names in [&names_listpack[..], b"\x01\x02\x01a\x017"] {
        for value in [encode_value(29, &[names, &values_listpack]), encode_value(31, &[names, b"\x01x\x019"])]
        {
            server.connect().assert_transcript(&format!(
                "RESTORE k 0 {} => OK\nHGETALL k => ['a', 'x', '7', '9']\nDEL k => 1",
                quote_bytes(&encode_payload(15, &value))
            ));
        }
    }
}

/// Encodes a bitmap of `len` bytes with one array container, which has the bits at `offsets`.
fn encode_bitmap(len: &[u8], offsets: &[u8]) -> Vec<u8> {
    let header = b"\x01\0\0\0\0\0\0\0\0\0\0\0\x3a\x30\0\0\x01\0\0\0\0\0";
    let array = Vec::from_iter(offsets.iter().flat_map(|&offset| [offset, 0]));
    let roaring = [header, &[offsets.len() as u8 - 1, 0, 16, 0, 0, 0][..], &array].concat();
    encode_value(33, &[len, &encode_string(roaring)])
}

#[test]
fn corrupt_template_or_bitmap_is_rejected_with_the_cause() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut restore = |value: &[u8]| {
        render_reply(&client.call_args(&[b"RESTORE", &b"k"[..], b"0", &encode_payload(17, value)]))
    };
    let one_name = b"\x01\x01\x01a";
    for (value, expected_error) in [
        (encode_value(31, &[b"\x02\x01\x01a\x01b"]), "a hash template has no fields, or an unknown encoding"),
        (encode_value(31, &[b"\x01\0"]), "a hash template has no fields, or an unknown encoding"),
        (encode_value(31, &[b"\x01\x02\x01a\x01a\x01b\x01c"]), "a hash has a duplicate field"),
        (encode_value(31, &[b"\x01\x81\x7f\xff\xff\xff\xff\xff\xff\xff\x01a"]), "unexpected end of data"),
        (encode_value(29, &[one_name, &encode_listpack(&[b"\0"])]), "a listpack has too few elements"),
        (
            encode_value(29, &[one_name, &encode_listpack(&[b"\0", b"\x01", b"\x02"])]),
            "more values than its template",
        ),
        (encode_value(32, &[b"\0\x01a"]), "a template that is not defined"),
        (encode_bitmap(b"\x02", &[9, 9]), "a compressed bitmap is malformed"),
        (encode_bitmap(b"\x02", &[16]), "a bit beyond its length"),
        (encode_bitmap(b"\x80\x20\0\0\x01", &[1]), "exceeds the limit of 536870912 bytes"),
    ] {
        let reply = restore(&value);
        assert!(reply.starts_with("-ERR Bad data format: ") && reply.contains(expected_error), "{reply}");
    }
    assert_eq!(restore(&encode_bitmap(b"\x02", &[1, 7, 9, 14])), "OK");
    client.assert_reply("GET k", "'AB'");
}

/// Encodes a module's auxiliary record. `position` is 1 before the keys, and 2 after them.
fn encode_module_record(type_name: &str, position: u8, fields: &[u8]) -> Vec<u8> {
    let alphabet = String::from_iter(('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['-', '_']));
    let name_bits =
        type_name.chars().fold(0, |bits, letter| bits << 6 | alphabet.find(letter).unwrap() as u64);
    [b"\xf7\x81", &(name_bits << 10 | 1).to_be_bytes()[..], &[2, position], fields, &[0]].concat()
}

#[test]
fn module_record_is_skipped_only_if_it_holds_no_data() {
    // The records of an unused RediSearch 2.
    let file = encode_file(
        12,
        &[
            &encode_module_record("scdtype00", 1, b""),
            &encode_module_record("ft_index0", 1, b"\x02\0"),
            b"\0\x01a\x01b",
            &encode_module_record("scdtype00", 2, b"\x02\0"),
        ],
    );
    prepare_server_with_rdb(&file).start().connect().assert_reply("GET a", "'b'");

    for (type_name, fields, expected_name) in [
        ("ft_index0", &b"\x02\x01\x05\x04idx\0"[..], "ft_index0 (search indexes)"),
        ("ft_index0", b"\x02\0\x02\0", "ft_index0 (search indexes)"),
        ("scdtype00", b"\x02\x01\x05\x02d\0\x02\0", "scdtype00 (search dictionaries)"),
        ("counter00", b"\x02\0", "counter00"),
    ] {
        let file = encode_file(12, &[&encode_module_record(type_name, 2, fields)]);
        let log = prepare_server_with_rdb(&file).expect_startup_failure();
        assert!(
            log.contains(&format!("the type {expected_name} needs a module that is not loaded")),
            "{log}"
        );
    }
}
