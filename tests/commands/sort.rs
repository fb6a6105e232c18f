//! SORT and SORT_RO.

use crate::common::*;

fn assert_transcript(lines: &str) {
    start_kvd(&[]).connect().assert_transcript(lines);
}

#[test]
fn sorts_numbers_and_text() {
    assert_transcript(
        "RPUSH l 10 -1.5 0 -0 9 1e1 -inf => 7
         SORT l => ['-inf', '-1.5', '-0', '0', '9', '10', '1e1']
         SORT l DESC LIMIT 1 2 => ['10', '9']
         SORT l LIMIT -5 1 => ['-inf']
         SORT l LIMIT 5 -1 => ['10', '1e1']
         SORT l LIMIT 9223372036854775807 9223372036854775807 => []
         SORT_RO l ALPHA => ['-0', '-1.5', '-inf', '0', '10', '1e1', '9']
         SADD s user:b-long-tail-2 user:b-long-tail-1 user: user:a => 4
         SORT s ALPHA => ['user:', 'user:a', 'user:b-long-tail-1', 'user:b-long-tail-2']
         SORT none => []",
    );
}

#[test]
fn by_and_get_read_other_keys() {
    assert_transcript(
        "RPUSH l a b c => 3
         MSET w:a 3 w:b -1 => OK
         HSET h:a name zoe => 1
         HSET h:c name amy => 1
         SORT l BY w:* => ['b', 'c', 'a']
         SORT l BY h:*->name ALPHA => ['b', 'c', 'a']
         SORT l BY w:* LIMIT 1 2 GET # GET h:*->name GET w:* GET fixed => ['c', 'amy', nil, nil, 'a', 'zoe', '3', nil]
         SORT l BY nosort GET h:* => [nil, nil, nil]
         SORT l BY nosort LIMIT 0 1 GET h:*-> => [nil]",
    );
}

#[test]
fn pattern_without_a_star_keeps_the_order() {
    assert_transcript(
        "RPUSH l c a b => 3
         ZADD z 1 c 2 a 3 b => 3
         SADD s c a b => 3
         SORT l BY nosort DESC LIMIT 1 5 => ['a', 'c']
         SORT z BY nosort DESC LIMIT 1 5 => ['a', 'c']
         SORT z BY nosort LIMIT 0 2 => ['c', 'a']
         # The stored list must be the same on a replica, whose set may have a different order.
         SORT s BY nosort STORE out => 3
         LRANGE out 0 -1 => ['a', 'b', 'c']
         SORT s BY missing:* ALPHA STORE out => 3
         LRANGE out 0 -1 => ['a', 'b', 'c']",
    );
}

#[test]
fn store_replaces_or_removes_its_destination() {
    assert_transcript(
        "SADD s 2 1 => 2
         SET out text EX 100 => OK
         SORT s GET # GET none:* STORE out => 4
         LRANGE out 0 -1 => ['1', '', '2', '']
         TTL out => -1
         COMMAND GETKEYS SORT s BY store STORE first STORE out => ['s', 'out']
         SORT s LIMIT 0 0 STORE out => 0
         EXISTS out => 0",
    );
}

#[test]
fn invalid_requests_change_nothing() {
    assert_transcript(
        "RPUSH l 1 x => 2
         SET out text => OK
         SORT l STORE out => -ERR One or more scores can't be converted into double
         SORT out => -WRONGTYPE ...
         SORT l LIMIT 1 => -ERR syntax error
         SORT l LIMIT a 1 => -ERR value is not an integer or out of range
         SORT_RO l ALPHA STORE out => -ERR syntax error
         GET out => 'text'",
    );
}
