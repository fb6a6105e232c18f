//! List commands, the blocking ones included.

use crate::common::*;

/// Sends `command` on a new client, and waits until `expected_blocked_count` clients are blocked.
fn start_blocked_client(server: &Server, command: &str, expected_blocked_count: i64) -> Client {
    let mut client = server.connect();
    let mut observer = server.connect();
    client.send(command);
    wait_until("the client blocks", || observer.get_info_int("blocked_clients") == expected_blocked_count);
    client
}

#[test]
fn pushes_and_pops_work_at_both_ends() {
    start_kvd(&[]).connect().assert_transcript(
        "LPUSHX l a => 0
         RPUSH l c 007 -12 => 3
         LPUSH l b a => 5
         RPUSHX l '' => 6
         LRANGE l 0 -1 => ['a', 'b', 'c', '007', '-12', '']
         LPOP l => 'a'
         RPOP l 2 => ['', '-12']
         LPOP l 0 => []
         LMPOP 2 none l RIGHT => ['l', ['007']]
         LMPOP 1 l left COUNT 9223372036854775807 => ['l', ['b', 'c']]
         EXISTS l => 0
         LPOP l => nil
         LPOP l 1 => *nil
         LMPOP 1 l LEFT => *nil",
    );
}

#[test]
fn elements_are_found_and_edited_in_place() {
    start_kvd(&[]).connect().assert_transcript(
        "RPUSH l a b a c a => 5
         LINDEX l -2 => 'c'
         LINDEX l 5 => nil
         LRANGE l -9223372036854775808 1 => ['a', 'b']
         LRANGE l 3 2 => []
         LPOS l a RANK -2 => 2
         LPOS l a RANK 2 COUNT 0 => [2, 4]
         LPOS l a COUNT 0 MAXLEN 3 => [0, 2]
         LPOS l z => nil
         LPOS none a COUNT 1 => []
         LINSERT l AFTER b x => 6
         LINSERT l BEFORE z x => -1
         LINSERT none BEFORE a x => 0
         LSET l -3 y => OK
         LREM l -1 a => 1
         LRANGE l 0 -1 => ['a', 'b', 'x', 'y', 'c']
         LTRIM l 1 -2 => OK
         LRANGE l 0 -1 => ['b', 'x', 'y']
         LTRIM l 1 0 => OK
         EXISTS l => 0",
    );
}

#[test]
fn invalid_requests_change_nothing() {
    start_kvd(&[]).connect().assert_transcript(
        "RPUSH l a => 1
         SET s x => OK
         LPUSH s a => -WRONGTYPE ...
         LMOVE l s LEFT LEFT => -WRONGTYPE ...
         BLPOP none s l 0 => -WRONGTYPE ...
         LMOVE l m UP LEFT => -ERR syntax error
         LPOP l -1 => -ERR value is out of range, must be positive
         LPOP l 1 1 => -ERR wrong number of arguments for 'lpop' command
         LSET l 1 b => -ERR index out of range
         LSET none 0 b => -ERR no such key
         LPOS l a RANK 0 => -ERR RANK can't be zero...
         LREM l -9223372036854775808 a => -ERR value is out of range...
         LMPOP 0 l LEFT => -ERR numkeys should be greater than 0
         LMPOP 9223372036854775807 l LEFT => -ERR syntax error
         LMPOP 1 l LEFT COUNT 0 => -ERR count should be greater than 0
         BLPOP l -1 => -ERR timeout is negative
         LRANGE l 0 -1 => ['a']",
    );
}

#[test]
fn rotated_list_keeps_its_expiry() {
    start_kvd(&[]).connect().assert_transcript(
        "RPUSH l a => 1
         PEXPIREAT l 99999999999999 => 1
         RPOPLPUSH l l => 'a'
         PEXPIRETIME l => 99999999999999
         LMOVE l m LEFT RIGHT => 'a'
         EXISTS l => 0
         PEXPIRETIME m => -1",
    );
}

#[test]
fn long_list_edits_preserve_order_and_do_not_affect_a_copy() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.call_pipeline((0..20_000).map(|number| format!("RPUSH l job:{number}")));
    client.assert_transcript(
        "OBJECT ENCODING l => 'quicklist'
         COPY l copy => 1
         LINSERT l BEFORE job:12345 new => 20001
         LREM l 0 job:3 => 1
         LRANGE l 12343 12345 => ['job:12344', 'new', 'job:12345']
         LTRIM l 12344 12345 => OK
         OBJECT ENCODING l => 'listpack'
         RPOP l 5 => ['job:12345', 'new']
         LPOS copy job:12345 RANK -1 => 12345
         LLEN copy => 20000",
    );
}

#[test]
fn insertion_beyond_the_maximum_listpack_size_changes_the_encoding() {
    start_kvd(&["--list-max-listpack-size", "4"]).connect().assert_transcript(
        "RPUSH l a b c d => 4
         LINSERT l AFTER a new => 5
         OBJECT ENCODING l => 'quicklist'
         LRANGE l 0 -1 => ['a', 'new', 'b', 'c', 'd']",
    );
}

#[test]
fn blocked_clients_are_served_in_fifo_order() {
    let server = start_kvd(&[]);
    let mut first_waiter = start_blocked_client(&server, "BRPOP other jobs 0", 1);
    let mut second_waiter = start_blocked_client(&server, "BLMPOP 0 1 jobs LEFT COUNT 5", 2);
    let mut third_waiter = start_blocked_client(&server, "BLPOP jobs 0", 3);
    server.connect().assert_reply("RPUSH jobs a b c", "3");
    first_waiter.assert_next_reply("['jobs', 'c']");
    second_waiter.assert_next_reply("['jobs', ['a', 'b']]");
    server.connect().assert_transcript("SET jobs text => OK\n DEL jobs => 1\n RPUSH jobs d => 1");
    third_waiter.assert_next_reply("['jobs', 'd']");
}

#[test]
fn moved_element_wakes_the_next_waiter() {
    let server = start_kvd(&[]);
    let mut final_waiter = start_blocked_client(&server, "BLPOP c 0", 1);
    let mut wrong_type_waiter = start_blocked_client(&server, "BRPOPLPUSH a text 0", 2);
    let mut blocked_clients = [
        start_blocked_client(&server, "BLMOVE b c LEFT LEFT 0", 3),
        start_blocked_client(&server, "BRPOPLPUSH a b 0", 4),
    ];
    server.connect().assert_transcript("SET text x => OK\n LPUSH a job => 1\n EXISTS a b c => 0");
    wrong_type_waiter.assert_next_reply("-WRONGTYPE ...");
    blocked_clients.iter_mut().for_each(|blocked_client| blocked_client.assert_next_reply("'job'"));
    final_waiter.assert_next_reply("['c', 'job']");
}

#[test]
fn blocking_commands_time_out_and_never_block_in_a_transaction() {
    start_kvd(&[]).connect().assert_transcript(
        "BLPOP l 0.001 => *nil
         BLMOVE l m LEFT LEFT 0.001 => *nil
         MULTI => OK
         BRPOP l 0 => QUEUED
         BRPOPLPUSH l m 0 => QUEUED
         BLMPOP 0 1 l LEFT => QUEUED
         EXEC => [*nil, nil, *nil]",
    );
}

#[test]
fn writes_emit_keyspace_events() {
    let server = start_kvd(&[]);
    let mut subscriber = server.connect();
    subscriber.assert_transcript(
        "CONFIG SET notify-keyspace-events Elg => OK\n PSUBSCRIBE * => ['psubscribe', ...]",
    );
    server.connect().call_pipeline(["RPUSH l a b", "LPOP l 0", "LTRIM l 0 -1", "BLPOP l 0", "RPOPLPUSH l m"]);
    for (event, key) in
        [("rpush", "l"), ("ltrim", "l"), ("lpop", "l"), ("lpush", "m"), ("rpop", "l"), ("del", "l")]
    {
        subscriber.assert_next_reply(&format!("['pmessage', '*', '__keyevent@0__:{event}', '{key}']"));
    }
}

#[test]
fn lmovem_moves_elements_in_the_requested_order() {
    start_kvd(&[]).connect().assert_transcript(
        "
        RPUSH a 1 2 3 4 5 6 7 => 7
        LMOVEM a b LEFT LEFT EXACTLY 8 BULK => *nil
        LMOVEM a b LEFT LEFT COUNT 2 OBO => ['2', '1']
        LMOVEM a b RIGHT LEFT EXACTLY 2 BULK => ['6', '7']
        LMOVEM a b RIGHT RIGHT => ['5']
        LMOVEM a b RIGHT RIGHT COUNT 9 OBO => ['4', '3']
        EXISTS a => 0
        PEXPIREAT b 99999999999999 => 1
        LMOVEM b b LEFT LEFT COUNT 9 OBO => ['3', '4', '5', '1', '2', '7', '6']
        LRANGE b 0 -1 => ['3', '4', '5', '1', '2', '7', '6']
        PEXPIRETIME b => 99999999999999
        SET text a => OK
        LMOVEM b text LEFT LEFT => -WRONGTYPE ...
        LMOVEM b a LEFT LEFT COUNT 0 OBO => -ERR count should be greater than 0
        LMOVEM b a LEFT LEFT COUNT 1 => -ERR syntax error
        LLEN b => 7
        ",
    );
}

#[test]
fn blmovem_waits_for_the_exact_count_without_holding_up_others() {
    let server = start_kvd(&[]);
    let [mut client, mut mover, mut popper] = [(); 3].map(|()| server.connect());
    mover.send("BLMOVEM a b LEFT RIGHT 0 EXACTLY 3 BULK");
    wait_until("the move blocks", || client.get_info_int("blocked_clients") == 1);
    popper.send("BLPOP a 0");
    wait_until("the pop blocks", || client.get_info_int("blocked_clients") == 2);
    client.assert_reply("RPUSH a 1 2", "2");
    popper.assert_next_reply("['a', '1']");
    client.assert_transcript("RPUSH a 3 => 2\nEXISTS b => 0\nRPUSH a 4 5 => 4");
    mover.assert_next_reply("['2', '3', '4']");
    mover.assert_reply("BLMOVEM a b LEFT RIGHT 0.01 EXACTLY 2 BULK", "*nil");
}
