//! Set commands.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::common::*;

fn build_members(range: Range<usize>) -> BTreeSet<String> {
    range.map(|number| format!("m{number}")).collect()
}

fn add_members(client: &mut Client, key: &str, range: Range<usize>) {
    client.call_pipeline(build_members(range).iter().map(|member| format!("SADD {key} {member}")));
}

/// Returns the members in `reply`, and asserts that they are distinct.
fn collect_distinct(reply: &Value) -> BTreeSet<String> {
    let Value::Array(items) = reply else { panic!("not an array: {reply:?}") };
    let to_text = |item: &Value| String::from_utf8_lossy(item.as_bytes().unwrap()).into_owned();
    let members: BTreeSet<_> = items.iter().map(to_text).collect();
    assert_eq!(members.len(), items.len());
    members
}

#[test]
fn members_are_added_moved_and_removed() {
    start_kvd(&[]).connect().assert_transcript(
        "SADD s a 1 01 a => 3
         SCARD s => 3
         SISMEMBER s 01 => 1
         SMISMEMBER s 1 +1 a => [1, 0, 1]
         SREM s 01 z => 1
         SMOVE s s a => 1
         SMOVE s t z => 0
         SMOVE s t a => 1
         SPOP s => '1'
         EXISTS s => 0
         SPOP s => nil
         SRANDMEMBER s => nil
         SRANDMEMBER t -3 => ['a', 'a', 'a']",
    );
}

#[test]
fn small_sets_of_integers_list_in_ascending_order() {
    start_kvd(&[]).connect().with_resp3().assert_transcript(
        "SADD a 300 -9223372036854775808 7 70000 => 4
         SADD b 8 7 300 => 3
         OBJECT ENCODING a => 'intset'
         SMEMBERS a => ~['-9223372036854775808', '7', '300', '70000']
         SSCAN b 0 => ['0', ['7', '8', '300']]
         SUNION b a none => ~['-9223372036854775808', '7', '8', '300', '70000']
         SINTER a b => ~['7', '300']
         SDIFF a none b => ~['-9223372036854775808', '70000']
         SADD mixed x 300 8 => 3
         SINTER b mixed a => ~['300']
         SDIFF b mixed => ~['7']
         SINTERCARD 2 a b LIMIT 1 => 1
         SINTERSTORE c mixed b => 2
         SPOP c 5 => ~['8', '300']",
    );
}

#[test]
fn invalid_requests_change_nothing() {
    start_kvd(&[]).connect().assert_transcript(
        "SADD s a => 1
         SET text x => OK
         SMOVE s text a => -WRONGTYPE ...
         SMOVE none text a => 0
         SINTERSTORE s none text => -WRONGTYPE ...
         SPOP s -1 => -ERR value is out of range, must be positive
         SPOP s 1 1 => -ERR syntax error
         SRANDMEMBER s -9223372036854775807 => -ERR value is out of range...
         SINTERCARD 2 s => -ERR Number of keys can't be greater than number of args
         SINTERCARD 1 s LIMIT -1 => -ERR LIMIT can't be negative
         SRANDMEMBER s 9223372036854775807 => ['a']",
    );
}

#[test]
fn set_operations_work_on_large_and_small_sets() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    add_members(&mut client, "a", 0..3000);
    add_members(&mut client, "b", 2000..6000);
    add_members(&mut client, "c", 1990..2010);
    assert_eq!(collect_distinct(&client.call("SINTER a b c")), build_members(2000..2010));
    assert_eq!(collect_distinct(&client.call("SUNION a b c")), build_members(0..6000));
    assert_eq!(collect_distinct(&client.call("SDIFF a b c")), build_members(0..1990));
    client.assert_transcript(
        "SINTERCARD 2 a b => 1000
         SINTERCARD 2 a b LIMIT 7 => 7
         EXPIRE a 1000 => 1
         SUNIONSTORE a a b => 6000
         TTL a => -1
         SISMEMBER a m5999 => 1
         SDIFFSTORE b b a => 0
         EXISTS b => 0",
    );
}

#[test]
fn random_members_are_distinct_at_every_size() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    for len in [20, 2000] {
        add_members(&mut client, "s", 0..len);
        for sample_count in [0, 2, len / 2, len - 1, len + 1] {
            let sampled_members = collect_distinct(&client.call(&format!("SRANDMEMBER s {sample_count}")));
            assert!(
                sampled_members.len() == sample_count.min(len)
                    && sampled_members.is_subset(&build_members(0..len))
            );
        }
        let mut popped_members = BTreeSet::new();
        for sample_count in [0, 1, len / 2, len] {
            let expected = len.min(popped_members.len() + sample_count);
            popped_members.extend(collect_distinct(&client.call(&format!("SPOP s {sample_count}"))));
            assert_eq!(
                (popped_members.len(), client.call_int("SCARD s") as usize),
                (expected, len - expected)
            );
        }
        assert_eq!(popped_members, build_members(0..len));
    }
}

#[test]
fn sscan_returns_every_match_over_multiple_calls() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    add_members(&mut client, "s", 0..2000);
    let mut scanned_members = BTreeSet::new();
    let mut cursor = 0;
    let mut step_count = 0;
    while step_count == 0 || cursor != 0 {
        let Value::Array(reply) = client.call(&format!("SSCAN s {cursor} MATCH m1??? COUNT 50")) else {
            panic!("SSCAN failed")
        };
        scanned_members.extend(collect_distinct(&reply[1]));
        cursor = reply[0].as_i64().unwrap();
        step_count += 1;
    }
    assert_eq!(scanned_members, build_members(1000..2000));
    assert!(step_count > 10);
}

#[test]
fn cardinality_commands_count_up_to_a_limit() {
    start_kvd(&[]).connect().assert_transcript(
        "
        SADD a 1 2 3 x => 4
        SADD b 3 4 => 2
        SADD c 4 5 x => 3
        SUNIONCARD 4 a b c missing => 6
        SUNIONCARD 3 a b c LIMIT 5 => 5
        SUNIONCARD 3 a b c LIMIT 2 APPROX => 2
        SUNIONCARD 3 a b c APPROX => 6
        SDIFFCARD 2 a b => 3
        SDIFFCARD 4 a b c missing => 2
        SDIFFCARD 2 a b LIMIT 1 => 1
        SDIFFCARD 2 missing a => 0
        SDIFFCARD 2 a b APPROX => -ERR syntax error
        SISMEMBER a 9 XX => 0
        SISMEMBER missing 9 XX => -1
        ",
    );
}
