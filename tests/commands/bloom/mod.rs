//! Bloom filters.

mod accuracy;
mod limits;
mod storage;

use crate::common::*;

/// Adds the items `item0` and so on with the numbers in `range`.
fn add_items(client: &mut Client, key: &str, range: std::ops::Range<usize>) {
    let items = String::from_iter(range.map(|number| format!(" item{number}")));
    let reply = render_reply(&client.call(&format!("BF.MADD {key}{items}")));
    assert!(reply.starts_with('[') && !reply.contains('-'), "{reply}");
}

fn assert_has_items(client: &mut Client, key: &str, range: std::ops::Range<usize>) {
    let items = String::from_iter(range.clone().map(|number| format!(" item{number}")));
    assert_eq!(
        client.call(&format!("BF.MEXISTS {key}{items}")),
        Value::Array(vec![Value::Int(1); range.len()])
    );
}

fn get_digest(server: &Server) -> String {
    server.connect().call_text("DEBUG DIGEST")
}

#[test]
fn items_are_added_and_found() {
    start_kvd(&[]).connect().assert_transcript(
        "BF.EXISTS f a => 0
         BF.MEXISTS f a b => [0, 0]
         BF.CARD f => 0
         BF.INFO f => -ERR not found
         BF.ADD f a => 1
         BF.ADD f a => 0
         BF.MADD f a b b '' => [0, 1, 0, 1]
         BF.INSERT f CAPACITY 5 ITEMS c items => [1, 1]
         BF.EXISTS f b => 1
         BF.MEXISTS f a z '' => [1, 0, 1]
         BF.CARD f => 5
         BF.INFO f => [Capacity, 100, Size, ..., Number of filters, 1, Number of items inserted, 5, Expansion rate, 2]
         BF.INFO f items => [5]
         BF.INFO f color => -Invalid information value
         BF.INFO f items size => -ERR wrong number of arguments for 'bf.info' command
         TYPE f => MBbloom--
         SCAN 0 TYPE mbbloom-- => ['0', ['f']]
         OBJECT ENCODING f => 'raw'
         GET f => -WRONGTYPE...
         EVAL \"return redis.call('BF.MADD', KEYS[1], 'a', 'd')\" 1 f => [0, 1]
         SET s v => OK
         BF.EXISTS s a => 0
         BF.ADD s a => -WRONGTYPE...
         BF.MADD s a => -WRONGTYPE...
         BF.CARD s => -WRONGTYPE...
         BF.RESERVE s 0.1 10 => -WRONGTYPE...",
    );
}

#[test]
fn resp3_replies_have_booleans_and_maps() {
    start_kvd(&[]).connect().with_resp3().assert_transcript(
        "BF.RESERVE f 0.01 10 NONSCALING => OK
         BF.ADD f a => true
         BF.MADD f a b => [false, true]
         BF.EXISTS f a => true
         BF.MEXISTS f b c => [true, false]
         BF.INFO f CAPACITY => {Capacity: 10}
         BF.INFO f => {Capacity: 10, Size: ..., Number of filters: 1, Number of items inserted: 2, Expansion rate: nil}",
    );
}

#[test]
fn options_and_settings_shape_a_new_filter() {
    start_kvd(&["--bf-initial-size", "2"]).connect().assert_transcript(
        "BF.MADD scaling a b c => [1, 1, 1]
         BF.INFO scaling => [Capacity, 6, Size, ..., Number of filters, 2, Number of items inserted, 3, Expansion rate, 2]
         BF.RESERVE scaling 0.1 10 => -ERR item exists
         BF.INSERT triple EXPANSION 3 ITEMS a b c => [1, 1, 1]
         BF.INFO triple CAPACITY => [8]
         BF.INSERT missing NOCREATE ITEMS a => -ERR not found
         BF.INSERT fixed NONSCALING ITEMS a b c a => [1, 1, -ERR non scaling filter is full]
         BF.ADD fixed c => -ERR non scaling filter is full
         BF.ADD fixed a => 0
         CONFIG SET bf-error-rate 1 => -ERR ...bf-error-rate...
         CONFIG SET bf-error-rate 0.001 bf-expansion-factor 0 => OK
         CONFIG GET bf-error-rate => ['bf-error-rate', '0.001']
         BF.ADD configured a => 1
         BF.INFO configured EXPANSION => [nil]
         BF.DEBUG configured => ['size:1', 'bytes:... hashwidth:64 capacity:2 size:1 ratio:0.001']
         BF.RESERVE capped 0.9 1000 EXPANSION 0 => OK
         BF.DEBUG capped => ['size:0', 'bytes:... hashes:2 hashwidth:64 capacity:1000 size:0 ratio:0.25']
         BF.RESERVE f 0.01 10 EXPANSION 2 NONSCALING => -Nonscaling filters cannot expand
         BF.RESERVE f 0.01 10 EXPANSION => -ERR no expansion
         BF.INSERT f COLOR red ITEMS a => -Unknown argument received
         BF.INSERT f CAPACITY 10 ITEMS => -ERR wrong number of arguments for 'bf.insert' command
         EXISTS f missing => 0",
    );
}

#[test]
fn writes_notify_watchers_and_subscribers() {
    let server = start_kvd(&["--notify-keyspace-events", "Kg"]);
    let [mut client, mut watcher, mut subscriber] = [(); 3].map(|()| server.connect());
    subscriber.call("SUBSCRIBE __keyspace@0__:f");
    client.assert_reply("BF.ADD f a", "1");
    watcher.assert_reply("WATCH f", "OK");
    client.assert_transcript("BF.ADD f a => 0\nBF.ADD f b => 1");
    watcher.assert_transcript("MULTI => OK\nBF.ADD f c => QUEUED\nEXEC => *nil\nDEL f => 1");
    for event in ["bloom.reserve", "bloom.add", "bloom.add", "del"] {
        subscriber.assert_next_reply(&format!("['message', '__keyspace@0__:f', '{event}']"));
    }
}

#[test]
fn acl_category_covers_the_commands() {
    start_kvd(&[]).connect().assert_transcript(
        "ACL SETUSER reader on nopass ~* +@bloom -@write => OK
         AUTH reader any => OK
         BF.EXISTS f a => 0
         BF.ADD f a => -NOPERM...
         GET f => -NOPERM...",
    );
}
