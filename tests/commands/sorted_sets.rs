//! Sorted sets, through a real server.

use std::collections::BTreeSet;

use crate::common::*;

/// Runs `transcript` with the listpack encoding, and again with the skiplist encoding.
fn assert_in_both_encodings(transcript: &str) {
    for max_listpack_entries in ["128", "0"] {
        start_kvd(&["--zset-max-listpack-entries", max_listpack_entries])
            .connect()
            .assert_transcript(transcript);
    }
}

fn render_items(reply: &Value) -> Vec<String> {
    let Value::Array(items) = reply else { panic!("not an array: {reply:?}") };
    items.iter().map(render_reply).collect()
}

#[test]
fn zadd_applies_its_options() {
    assert_in_both_encodings(
        "ZADD z XX 1 a => 0
        EXISTS z => 0
        ZADD z 1 a 2 b 3 a => 2
        ZADD z NX 9 a 4 c => 1
        ZADD z XX CH 2 b 5 c 1 d => 1
        ZADD z GT CH 1 a 6 c 0 e => 2
        ZADD z LT CH 1 a 7 c => 1
        ZMSCORE z a b c d e => ['1', '2', '6', nil, '0']
        ZADD z INCR 0.5 a => '1.5'
        ZADD z INCR GT -1 a => nil
        ZADD z INCR NX 1 a => nil
        ZINCRBY z 0 a => '1.5'
        ZINCRBY z inf new => 'inf'
        ZRANK z a => 1
        ZREVRANK z a WITHSCORE => [3, '1.5']
        ZRANK z d WITHSCORE => *nil
        ZREM z a d new => 2
        ZCARD z => 3",
    );
}

#[test]
fn error_changes_nothing() {
    assert_in_both_encodings(
        "ZADD z inf a => 1
        SET text x => OK
        ZADD z 1 b nan c => -ERR value is not a valid float
        ZADD z 1 b 2 => -ERR syntax error
        ZADD z NX XX 1 b => -ERR XX and NX ...
        ZADD z NX GT 1 b => -ERR GT, LT, and/or NX ...
        ZADD z INCR 1 b 2 c => -ERR INCR option supports ...
        ZINCRBY z -inf a => -ERR resulting score is not a number (NaN)
        ZREMRANGEBYSCORE z x 1 => -ERR min or max is not a float
        ZREMRANGEBYLEX z a + => -ERR min or max not valid string range item
        ZRANGESTORE z z 0 1 LIMIT 0 1 => -ERR syntax error, LIMIT ...
        ZRANGESTORE z text 0 1 => -WRONGTYPE ...
        ZUNIONSTORE z 2 z text => -WRONGTYPE ...
        ZUNIONSTORE z 0 z => -ERR at least 1 input key is needed for 'zunionstore' command
        ZINTERSTORE z 9223372036854775807 z => -ERR syntax error
        ZINTERSTORE z 1 z WEIGHTS nan => -ERR weight value is not a float
        ZPOPMIN z -1 => -ERR value is out of range, must be positive
        BZPOPMIN z -1 => -ERR timeout is negative
        ZRANDMEMBER z -4000000000000000000 => -ERR value is out of range...
        ZRANGE z 0 -1 WITHSCORES => ['a', 'inf']",
    );
}

#[test]
fn ranges_select_by_rank_score_or_lex_in_both_directions() {
    assert_in_both_encodings(
        "ZADD z -inf a 1 b 1 c 2.5 d inf e => 5
        ZRANGE z 1 -2 => ['b', 'c', 'd']
        ZRANGE z -9223372036854775808 9223372036854775807 REV => ['e', 'd', 'c', 'b', 'a']
        ZREVRANGE z 1 2 WITHSCORES => ['d', '2.5', 'c', '1']
        ZRANGE z 3 1 => []
        ZRANGEBYSCORE z (-inf (2.5 => ['b', 'c']
        ZRANGE z +inf 1 BYSCORE REV LIMIT 1 2 => ['d', 'c']
        ZRANGEBYSCORE z -inf +inf LIMIT 3 -1 => ['d', 'e']
        ZREVRANGEBYSCORE z +inf -inf LIMIT -1 2 => []
        ZCOUNT z (1 1e999 => 2
        ZCOUNT z 2 1 => 0
        ZRANGESTORE copy z 1 3 BYSCORE LIMIT 1 5 => 2
        ZRANGE copy 0 -1 WITHSCORES => ['c', '1', 'd', '2.5']
        ZRANGESTORE copy z 7 8 => 0
        ZREMRANGEBYSCORE z 1 1 => 2
        ZREMRANGEBYRANK z 0 -1 => 3
        EXISTS copy z => 0
        ZADD names 0 a 0 ab 0 b 0 b-with-a-very-long-name 0 c => 5
        ZRANGEBYLEX names (a [b => ['ab', 'b']
        ZREVRANGEBYLEX names + (b LIMIT 1 1 => ['b-with-a-very-long-name']
        ZLEXCOUNT names + - => 0
        ZREMRANGEBYLEX names [b (c => 2
        ZRANGE names - + BYLEX => ['a', 'ab', 'c']",
    );
}

#[test]
fn set_operations_accept_sorted_sets_and_sets() {
    assert_in_both_encodings(
        "ZADD x 1 a 2 b inf 7 => 3
        ZADD y 5 b -inf 7 3 c => 3
        SADD numbers 7 8 => 2
        ZUNION 3 x y missing WITHSCORES => ['7', '0', 'a', '1', 'c', '3', 'b', '7']
        ZUNION 2 x numbers WEIGHTS 0 2 AGGREGATE MAX WITHSCORES => ['a', '0', 'b', '0', '7', '2', '8', '2']
        ZINTER 2 x y AGGREGATE MIN WITHSCORES => ['7', '-inf', 'b', '2']
        ZINTER 2 x missing => []
        ZINTERCARD 2 x y LIMIT 1 => 1
        ZINTERCARD 2 x y LIMIT 0 => 2
        ZDIFF 2 numbers x WITHSCORES => ['8', '1']
        ZDIFF 9 x none none none none none none none y => ['a']
        EXPIRE x 100 => 1
        ZUNIONSTORE x 2 x x => 3
        TTL x => -1
        ZSCORE x b => '4'
        ZDIFFSTORE x 2 x x => 0
        EXISTS x => 0",
    );
}

#[test]
fn pops_remove_lowest_or_highest_scores() {
    assert_in_both_encodings(
        "ZADD z 1 a 2 b 3 c 4 d 5 e 6 f 7 g => 7
        ZPOPMIN z => ['a', '1']
        ZPOPMAX z 2 => ['g', '7', 'f', '6']
        ZPOPMIN z 0 => []
        BZPOPMAX missing z 0 => ['z', 'e', '5']
        ZMPOP 2 missing z MIN => ['z', [['b', '2']]]
        BZMPOP 0 1 z MAX COUNT 9223372036854775807 => ['z', [['d', '4'], ['c', '3']]]
        ZPOPMIN z => []
        ZMPOP 1 z MIN => *nil
        BZPOPMIN z 0.01 => *nil
        MULTI => OK
        BZMPOP 0 1 z MIN => QUEUED
        EXEC => [*nil]",
    );
}

#[test]
fn resp3_pairs_members_with_doubles() {
    start_kvd(&[]).connect().with_resp3().assert_transcript(
        "ZADD z 1 a 2.5 b 3 c => 3
        ZSCORE z b => 2.5
        ZRANGE z 0 1 WITHSCORES => [['a', 1.0], ['b', 2.5]]
        ZSCAN z 0 MATCH b => ['0', ['b', '2.5']]
        ZPOPMIN z => ['a', 1.0]
        ZPOPMIN z 1 => [['b', 2.5]]
        ZRANDMEMBER z -2 WITHSCORES => [['c', 3.0], ['c', 3.0]]",
    );
}

#[test]
fn blocked_clients_are_served_in_fifo_order() {
    let server = start_kvd(&[]);
    let mut producer = server.connect();
    let mut blocked_count = 0;
    let [mut first_waiter, mut second_waiter] =
        ["BZPOPMAX other z 0", "BZMPOP 0 1 z MIN COUNT 5"].map(|command| {
            let mut client = server.connect();
            client.send(command);
            blocked_count += 1;
            wait_until("the client blocks", || producer.get_info_int("blocked_clients") == blocked_count);
            client
        });
    producer.assert_reply("SET other not-a-sorted-set", "OK");
    producer.assert_reply("DEL other", "1");
    producer.assert_reply("ZADD z 1 a 2 b 3 c", "3");
    first_waiter.assert_next_reply("['z', 'c', '3']");
    second_waiter.assert_next_reply("['z', [['a', '1'], ['b', '2']]]");
    producer.assert_reply("EXISTS z", "0");
}

#[test]
fn samples_and_scans_cover_a_large_set() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.call_pipeline(
        (0..1000).map(|number| format!("ZADD z {number} member-{number:0width$}", width = number % 12)),
    );
    client.assert_reply("OBJECT ENCODING z", "'skiplist'");
    let all_members = BTreeSet::from_iter(render_items(&client.call("ZRANGE z 0 -1")));
    for (sample_count, expected) in [(0, 0), (10, 10), (900, 900), (5000, 1000)] {
        let sampled_members = render_items(&client.call(&format!("ZRANDMEMBER z {sample_count}")));
        let distinct_members = BTreeSet::from_iter(sampled_members.iter().cloned());
        assert!(
            sampled_members.len() == expected
                && distinct_members.len() == expected
                && distinct_members.is_subset(&all_members)
        );
    }
    assert_eq!(render_items(&client.call("ZRANDMEMBER z -2000")).len(), 2000);

    let mut scanned_members = BTreeSet::new();
    let mut cursor = "0".to_owned();
    loop {
        let Value::Array(page) = client.call(&format!("ZSCAN z {cursor}")) else {
            panic!("ZSCAN did not return an array")
        };
        scanned_members.extend(render_items(&page[1]).into_iter().step_by(2));
        cursor = render_reply(&page[0]).replace('\'', "");
        if cursor == "0" {
            break;
        }
    }
    assert_eq!(scanned_members, all_members);
}

#[test]
fn writes_emit_keyspace_events() {
    let server = start_kvd(&["--notify-keyspace-events", "KA"]);
    let mut client = server.connect();
    let mut subscriber = server.connect();
    subscriber.call("SUBSCRIBE __keyspace@0__:z");
    client.call_pipeline([
        "ZADD z 1 a 2 b 3 c",
        "ZADD z 1 a",
        "ZINCRBY z 1 a",
        "ZREM z none",
        "ZUNIONSTORE z 1 z",
    ]);
    client.call_pipeline(["ZREMRANGEBYRANK z 0 0", "ZREM z b", "BZPOPMAX z 0"]);
    for event in ["zadd", "zincr", "zunionstore", "zremrangebyrank", "zrem", "zpopmax", "del"] {
        subscriber.assert_next_reply(&format!("['message', '__keyspace@0__:z', '{event}']"));
    }
}

#[test]
fn members_move_with_their_scores() {
    start_kvd(&[]).connect().assert_transcript(
        "
        ZADD a 1 m1 2 m2 3 m3 4 m4 5 m5 6 m6 7 m7 => 7
        ZADD b 9 m3 9 m4 => 2
        ZMOVE a a MIN => *nil
        ZMOVE a b MAX COUNT 2 => [['m7', '7'], ['m6', '6']]
        ZMOVE a b BYSCORE (1 3 COUNT 1 => [['m2', '2']]
        ZMOVE a b BYSCORE 8 9 => *nil
        ZMOVEMEMBER a b NX MEMBERS 4 m3 m5 m5 none => [['m5', '5']]
        ZMOVEMEMBER a b MEMBERS 3 m1 m3 m3 XX => [['m3', '3']]
        ZMOVEMEMBER a c XX MEMBERS 1 m1 => *nil
        ZMOVEMEMBER a b MEMBERS 2 m1 => -ERR The `num-members` parameter must match the number of arguments
        SET text a => OK
        ZMOVE a text MIN => -WRONGTYPE ...
        BZMOVE a b MIN 0 COUNT 5 => [['m1', '1'], ['m4', '4']]
        EXISTS a c => 0
        BZMOVE a a MIN 0 => *nil
        ZRANGE b 0 -1 => ['m1', 'm2', 'm3', 'm4', 'm5', 'm6', 'm7']
        ",
    );
}

#[test]
fn bzmove_waits_for_a_member() {
    let server = start_kvd(&[]);
    let [mut client, mut mover] = [(); 2].map(|()| server.connect());
    mover.send("BZMOVE a b MAX 0");
    wait_until("the move blocks", || client.get_info_int("blocked_clients") == 1);
    client.assert_reply("ZADD a 1 low 2 high", "2");
    mover.assert_next_reply("[['high', '2']]");
    client.assert_reply("ZRANGE b 0 -1", "['high']");
}

#[test]
fn aggregate_count_and_valkey_options_are_applied() {
    start_kvd(&[]).connect().assert_transcript(
        "
        ZADD a 5 x inf y => 2
        SADD b y z => 2
        ZUNION 2 a b AGGREGATE COUNT WITHSCORES => ['x', '1', 'z', '1', 'y', '2']
        ZINTERSTORE c 2 a b WEIGHTS 2 0.5 AGGREGATE COUNT => 1
        ZSCORE c y => '2.5'
        ZSCAN a 0 NOSCORES => ['0', ['x', 'y']]
        ZRANGE a 5 9 XX => []
        ZRANGEBYSCORE missing 0 9 XX => *nil
        ZRANGESTORE c a 0 9 XX => -ERR syntax error
        ",
    );
}
