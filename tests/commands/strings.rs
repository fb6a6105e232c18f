//! String commands.

use crate::common::*;

#[test]
fn set_applies_its_options() {
    start_kvd(&[]).connect().assert_transcript(
        "
        SET k a XX => nil
        SET k a NX EX 1000 => OK
        SET k b NX GET => 'a'
        SET k c KEEPTTL GET => 'a'
        EXPIRE k 5 NX => 0
        SET k d PXAT 99999999999999 => OK
        PEXPIRETIME k => 99999999999999
        GETEX k PERSIST => 'd'
        TTL k => -1
        SET k e NX XX => -ERR syntax error
        SET k e EX 1 PX 1 => -ERR syntax error
        SET k e EX 0 => -ERR invalid expire time in 'set' command
        SETEX k 9223372036854775807 e => -ERR invalid expire time in 'setex' command
        GETSET k f => 'd'
        SET k g EXAT 1 => OK
        GETDEL k => nil
        RPUSH list a => 1
        SET list a GET => -WRONGTYPE ...
        SET list a => OK
        ",
    );
}

#[test]
fn multi_key_commands_set_and_get_all_keys() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript(
        "
        MSET a 1 b 2 => OK
        MSET a 1 b => -ERR wrong number of arguments for 'mset' command
        MSETNX c 3 a 9 => 0
        MSETEX 2 a 5 c 3 XX EX 100 => 0
        MSETEX 2 a 5 b 6 XX PXAT 99999999999999 => 1
        MSETEX 2 a 5 b => -ERR wrong number of key-value pairs
        MGET a b c => ['5', '6', nil]
        PEXPIRETIME b => 99999999999999
        ",
    );
    let pairs: String = (0..100).map(|n| format!(" k{n} {n}")).collect();
    client.assert_reply(&format!("MSET{pairs}"), "OK");
    client.assert_reply(&format!("EXISTS{pairs}"), "100");
    client.assert_reply(&format!("MGET{pairs}"), "['0', nil, '1', nil, ...'33', nil, ...'99', nil]");
}

#[test]
fn counters_reject_non_integers_and_overflow() {
    start_kvd(&[]).connect().assert_transcript(
        "
        DECRBY n 3 => -3
        INCRBY n 9223372036854775807 => 9223372036854775804
        INCRBY n 4 => -ERR increment or decrement would overflow
        DECRBY n -9223372036854775808 => -ERR decrement would overflow
        GET n => '9223372036854775804'
        SET n '' => OK
        INCR n => -ERR value is not an integer or out of range
        ",
    );
}

#[test]
fn ranges_grow_strings_up_to_the_limit() {
    start_kvd(&["--proto-max-bulk-len", "1mb"]).connect().assert_transcript(
        r"
        SETRANGE k 5 '' => 0
        EXISTS k => 0
        APPEND k hello => 5
        SETRANGE k 20000 world => 20005
        APPEND k ! => 20006
        GETRANGE k -6 -1 => 'world!'
        GETRANGE k 0 -99999 => 'h'
        GETRANGE k -1 -2 => ''
        SETRANGE k 1048576 x => -ERR string exceeds maximum allowed size (proto-max-bulk-len)
        SETRANGE other 9223372036854775807 x => -ERR string exceeds ...
        STRLEN k => 20006
        DBSIZE => 1
        ",
    );
}

#[test]
fn long_string_kept_in_its_read_buffer_can_be_modified_copied_and_saved() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let value = "0123456789".repeat(10_000);
    for change in ["APPEND k ! => 100001", "SETRANGE k 100000 ! => 100001"] {
        client.assert_reply(&format!("SET k {value} EX 1000"), "OK");
        client.assert_transcript(&format!(
            "COPY k copy REPLACE => 1\n{change}\nDEBUG RELOAD => OK\nPERSIST k => 1"
        ));
        assert!(client.call_text("GET k") == format!("{value}!") && client.call_text("GET copy") == value);
    }
    // A small value must not keep the buffer of its large request alive.
    client.assert_reply(&format!("MSET small {} large {value}", &value[..20_000]), "OK");
    assert!(client.call_int("MEMORY USAGE small") < 30_000);
}

#[test]
fn unsent_long_reply_keeps_its_value_without_copying_it() {
    let server = start_kvd(&["--appendonly", "no"]);
    let mut writer = server.connect();
    let len = 20_000_000;
    writer.assert_reply(&format!("SETRANGE k {} a", len - 1), &len.to_string());
    let used_memory_before = writer.get_info_int("used_memory");
    let mut readers = [(); 4].map(|()| server.connect());
    readers.iter_mut().for_each(|reader| reader.send_raw("GET k\r\nPING\r\n"));
    wait_until("all GETs have executed", || writer.get_info_field("cmdstat_get").starts_with("calls=4,"));
    assert!(writer.get_info_int("used_memory") < used_memory_before + len / 2);
    writer.assert_reply(&format!("SETRANGE k {} b", len - 1), &len.to_string());
    writer.assert_reply("DEL k", "1");
    for mut reader in readers {
        let expected = format!("${len}\r\n{}a\r\n+PONG\r\n", "\0".repeat(len as usize - 1));
        assert!(reader.receive_raw(expected.len()) == expected.as_bytes());
    }
}

#[test]
fn long_replies_stay_ordered_with_other_replies() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let value = "0123456789".repeat(2000);
    client.assert_reply(&format!("SET k {value}"), "OK");
    let requests = "GET k\r\nCLIENT REPLY SKIP\r\nGET k\r\nMULTI\r\nGET k\r\nEXEC\r\nGET k\r\n\
                    EVAL \"return #redis.call('GET', 'k')\" 0\r\nGET none\r\n";
    let bulk = format!("$20000\r\n{value}\r\n");
    let expected = format!("{bulk}+OK\r\n+QUEUED\r\n*1\r\n{bulk}{bulk}:20000\r\n$-1\r\n").repeat(50);
    client.send_raw(requests.repeat(50));
    assert!(client.receive_raw(expected.len()) == expected.as_bytes());
}

#[test]
fn conditions_compare_the_value_or_its_digest() {
    start_kvd(&[]).connect().assert_transcript(
        "
        SET lock a IFEQ a => nil
        SET lock a IFNE b PXAT 99999999999999 => OK
        SET lock b IFEQ b GET => 'a'
        SET lock hello IFEQ a KEEPTTL => OK
        PEXPIRETIME lock => 99999999999999
        DIGEST lock => '9555e8555c62dcfd'
        DIGEST missing => nil
        SET lock c IFDNE 9555E8555C62DCFD => nil
        SET lock c IFDEQ 9555 GET => -ERR must be exactly 16 hexadecimal characters
        SET lock c IFEQ hello NX => -ERR syntax error
        SET lock c IFEQ hello IFNE c => -ERR syntax error
        DELEX lock IFNE hello => 0
        DELEX lock IF hello => -ERR Invalid condition...
        DELEX lock IFEQ => -ERR wrong number of arguments for 'delex' command
        DELEX lock IFDEQ 9555e8555c62dcfd => 1
        DELEX lock IFNE a => 0
        SET lock a => OK
        DELIFEQ lock b => 0
        DELIFEQ lock a => 1
        RPUSH list a => 1
        SET list a IFNE b => -WRONGTYPE ...
        DELIFEQ list a => -WRONGTYPE ...
        DELEX list IFEQ a => -ERR Key should be of string type if conditions are specified
        DELEX list => 1
        ",
    );
}

#[test]
fn increx_applies_bounds_and_expiry() {
    start_kvd(&[]).connect().assert_transcript(
        "
        INCREX n XX => [0, 0]
        INCREX n BYINT 11 UBOUND 10 => [0, 0]
        EXISTS n => 0
        INCREX n BYINT 4 UBOUND 10 PXAT 99999999999999 ENX => [4, 4]
        INCREX n BYINT 7 UBOUND 10 SATURATE EX 5 ENX => [10, 6]
        PEXPIRETIME n => 99999999999999
        INCREX n NX => [10, 0]
        INCREX n BYINT 9223372036854775807 SATURATE PERSIST => [9223372036854775807, 9223372036854775797]
        TTL n => -1
        INCREX n UBOUND -9 SATURATE => -ERR applied increment would overflow
        INCREX n LBOUND 2 UBOUND 1 => -ERR LBOUND can't be greater than UBOUND
        INCREX n LBOUND 0.5 => -ERR LBOUND is not an integer or out of range
        INCREX n ENX => -ERR ENX flag requires an expiration
        INCREX n BYINT -7 EXAT 1 => [9223372036854775800, -7]
        INCREX n BYFLOAT 0.1 => ['0.1', '0.1']
        INCREX n BYFLOAT -5 LBOUND -0.4 SATURATE => ['-0.4', '-0.5']
        INCREX n BYFLOAT inf => -ERR BYFLOAT increment cannot be Infinity
        INCREX n => -ERR value is not an integer or out of range
        ",
    );
}
