//! A dataset with every type and encoding, and its comparison between servers.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::encoding::FAR_FUTURE_MS;
use crate::common::*;

pub const DATABASES: [usize; 2] = [0, 9];

/// A query and its reply, for everything that a snapshot must preserve.
pub type DatasetDump = Vec<(String, String)>;

/// Replaces all data, and returns the new contents.
pub fn populate_dataset(server: &Server, has_field_ttls: bool) -> DatasetDump {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut generate_text = |len: usize| (0..len).map(|_| rng.random_range('a'..='z')).collect::<String>();
    let mut commands = vec![
        "FLUSHALL".to_owned(),
        r##"FUNCTION LOAD REPLACE "#!lua name=sample\nredis.register_function('one', function() return 1 end)""##.into(),
        r#"MSET empty "" binary "\x00\xff\r\n" -7 300 padded 007 wide 4294967296"#.into(),
        format!("MSET noise {} repeats {}", generate_text(300_000), generate_text(900).repeat(400)),
        format!("SET expiring x PXAT {FAR_FUTURE_MS}"),
        "PFADD counter a b c".into(),
        "ZADD scores -inf a inf b 1e300 c -0.1 d 3 e 4611686018427387904 f 5e-324 g 1e8 h".into(),
        "XGROUP CREATE no-entries g $ MKSTREAM".into(),
        format!("SELECT {}", DATABASES[1]),
    ];
    // Each length is at a size boundary of some encoding.
    for len in [63, 64, 4095, 4096, 9000, 16_377, 16_378, 70_000] {
        let text = generate_text(len);
        commands.extend(
            ["RPUSH long-list", "SADD long-set", "ZADD long-zset 1"]
                .map(|command_prefix| format!("{command_prefix} {text}")),
        );
        commands.push(format!("HSET long-hash {len} {text}"));
        // The peers disagree on this length, so it has its own test in `peers.rs`.
        if len != 16_378 {
            commands.push(format!("XADD long-stream {len}-1 field {text}"));
        }
    }
    for (size_label, item_count) in [("small", 20), ("large", 1500)] {
        for index in 1..=item_count as i64 {
            let number = (index * [1, -1][index as usize % 2]) << (index % 50);
            let item = if index % 3 == 0 {
                number.to_string()
            } else {
                format!("{index}:{}", generate_text(index as usize % 40))
            };
            commands.extend([
                format!("RPUSH {size_label}-list {item}"),
                format!("SADD {size_label}-set {item}"),
                format!("SADD {size_label}-integers {number}"),
                format!("ZADD {size_label}-zset {} {item}", (index % 17) as f64 / 4.0),
                format!("HSET {size_label}-hash {item} {number}"),
                format!("HSET {size_label}-sessions {index} {item}"),
                format!("XADD {size_label}-stream {}-{index} field{} {item}", index / 2, index % 7 / 6),
            ]);
            if has_field_ttls && index % 2 == 0 {
                commands.push(format!(
                    "HPEXPIREAT {size_label}-sessions {} FIELDS 1 {index}",
                    FAR_FUTURE_MS + index as u64
                ));
            }
        }
        commands.extend([
            format!("PEXPIREAT {size_label}-zset {FAR_FUTURE_MS}"),
            format!("XDEL {size_label}-stream 1-2"),
            format!("XGROUP CREATE {size_label}-stream group 0"),
            format!("XREADGROUP GROUP group reader COUNT 5 STREAMS {size_label}-stream >"),
            format!("XGROUP CREATECONSUMER {size_label}-stream group idle"),
        ]);
    }
    for (command, reply) in commands.iter().zip(server.connect().call_pipeline(&commands)) {
        assert!(!matches!(reply, Value::Error(_)), "{command:.80}: {reply:?}");
    }
    dump_dataset(server)
}

pub fn list_keys(client: &mut Client) -> Vec<String> {
    sort_strings(&client.call("KEYS *"))
}

fn sort_strings(list: &Value) -> Vec<String> {
    let mut items: Vec<_> =
        list.as_list().unwrap().iter().map(|item| item.as_str().unwrap().to_owned()).collect();
    items.sort();
    items
}

pub fn dump_dataset(server: &Server) -> DatasetDump {
    let mut client = server.connect();
    let mut dump = DatasetDump::new();
    let mut queries = vec!["FUNCTION LIST WITHCODE".to_owned()];
    for db in DATABASES {
        queries.push(format!("SELECT {db}"));
        client.call(&format!("SELECT {db}"));
        for key in list_keys(&mut client) {
            queries.push(format!("PEXPIRETIME {key}"));
            match &*client.call_text(&format!("TYPE {key}")) {
                "string" => queries.push(format!("GET {key}")),
                "list" => queries.push(format!("LRANGE {key} 0 -1")),
                "set" => queries.push(format!("SMEMBERS {key}")),
                "zset" => queries.push(format!("ZRANGE {key} 0 -1 WITHSCORES")),
                "hash" => {
                    let names = sort_strings(&client.call(&format!("HKEYS {key}")));
                    queries.push(format!("HMGET {key} {}", names.join(" ")));
                    queries.push(format!("HPEXPIRETIME {key} FIELDS {} {}", names.len(), names.join(" ")));
                }
                _ => queries.extend([
                    format!("XRANGE {key} - +"),
                    format!("XINFO GROUPS {key}"),
                    format!("XPENDING {key} group"),
                ]),
            }
        }
    }
    client.call("SELECT 0");
    for query in queries {
        let reply = match client.call(&query) {
            Value::Error(text) if text.starts_with("NOGROUP") => String::new(),
            members if query.starts_with("SMEMBERS") => sort_strings(&members).join(" "),
            reply => render_reply(&reply),
        };
        dump.push((query, reply));
    }
    dump
}

#[track_caller]
pub fn assert_dataset_equals(server: &Server, expected: &DatasetDump) {
    let actual = dump_dataset(server);
    for ((query, reply), expected) in actual.iter().zip(expected) {
        assert!(
            (query, reply) == (&expected.0, &expected.1),
            "{query:.80} gives {reply:.300}, not {:.300} as {:.80} did",
            expected.1,
            expected.0
        );
    }
    assert_eq!(actual.len(), expected.len());
}

pub fn save_and_read_rdb(server: &Server) -> Vec<u8> {
    assert_eq!(server.connect().call_text("SAVE"), "OK");
    std::fs::read(server.dir().join("dump.rdb")).unwrap()
}
