//! The limits on one connection, in a server whose address space is capped.

use std::io::Write;
use std::net::{Shutdown, TcpStream};

use crate::common::*;

const MIB: usize = 1 << 20;
const FAILING_SCRIPTS: &str = "EVAL 'error(1)' 0\nEVAL 'return {err = \"no\"}' 0\nEVAL 'return \"\"' 0\n";

/// Starts a server whose address space is limited to `limit_mib`, with a 1 MiB value in the key `big`.
fn start_memory_limited_server(limit_mib: usize, settings: &str) -> Server {
    // The C library would reserve 64 MiB of addresses for each thread.
    let script = format!("ulimit -v {} && MALLOC_ARENA_MAX=1 exec '{KVD}' k.conf \"$@\"", limit_mib * 1024);
    let server = ServerBuilder::server("/bin/sh").config("start.sh", script).file("k.conf", settings).start();
    server.connect().assert_reply(&format!("SETRANGE big {} x", MIB - 1), &MIB.to_string());
    server
}

/// Sends `prefix` and then `repeated_text` until the server closes the connection. Panics after 8 GiB.
fn send_until_closed(server: &Server, prefix: &str, repeated_text: &str) {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    let chunk = repeated_text.repeat(1 + MIB / repeated_text.len());
    socket.set_write_timeout(Some(TIMEOUT)).unwrap();
    socket.write_all(prefix.as_bytes()).unwrap();
    let error = (0..8192)
        .find_map(|_| socket.write_all(chunk.as_bytes()).err())
        .expect("the server closes the connection within 8 GiB");
    assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn unbounded_input_closes_the_connection() {
    let server = start_memory_limited_server(768, "client-query-buffer-limit 4mb");
    send_until_closed(&server, "*2\r\n$4\r\nECHO\r\n$500000000\r\n", "x");
    server.wait_for_log("unprocessed requests exceed its limit of 4194304 bytes");
    send_until_closed(&server, "MULTI\r\n", &format!("SET k {}\r\n", "v".repeat(1000)));
    send_until_closed(&server, "BLPOP none 0\r\n", "PING\r\n");
    send_until_closed(&server, "", "GET big\r\n");
    let mut client = server.connect();
    assert_eq!(client.get_info_int("client_query_buffer_limit_disconnections"), 4);
    client.send_raw("*300000\r\n");
    client.assert_next_reply("-ERR Protocol error: invalid multibulk length");
}

#[test]
fn unauthenticated_requests_have_small_limits() {
    let server = start_memory_limited_server(768, "");
    server.connect().assert_reply("CONFIG SET requirepass secret", "OK");
    for (request, error) in [("*11\r\n", "multibulk"), ("*1\r\n$16385\r\n", "bulk")] {
        let mut client = server.connect();
        client.send_raw(request);
        client.assert_next_reply(&format!("-ERR Protocol error: unauthenticated {error} length"));
    }
    send_until_closed(&server, "", "x");
    send_until_closed(&server, "", &format!("{}\r\n", "x".repeat(100)));
    server.connect().assert_reply("AUTH secret", "OK");
}

#[test]
fn non_reading_client_gets_backpressure_and_all_replies() {
    let server = start_memory_limited_server(768, "");
    let mut socket = TcpStream::connect(server.address()).unwrap();
    let mut other_client = server.connect();
    socket.write_all("INCR n\r\nGET big\r\n".repeat(1000).as_bytes()).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    wait_until("the first requests have run", || other_client.call("GET n").as_i64() >= Some(8));
    other_client.call_pipeline(["PING"; 100]);
    assert!(other_client.call_int("GET n") < 100);
    let fixed_reply_len = "$1048576\r\n\r\n:\r\n".len() + MIB;
    let counter_lengths = (1..=1000).map(|n| n.to_string().len());
    let bytes_read = std::io::copy(&mut socket, &mut std::io::sink()).unwrap();
    assert_eq!(bytes_read as usize, fixed_reply_len * 1000 + counter_lengths.sum::<usize>());
}

#[test]
fn client_can_send_a_complete_pipeline_before_reading() {
    let server = start_memory_limited_server(768, "");
    let mut client = server.connect();
    let text = "v".repeat(MIB);
    (0..40).for_each(|_| client.send_args(&["ECHO", &text]));
    (0..40).for_each(|_| assert_eq!(client.receive_raw(MIB + 12).len(), MIB + 12));
}

#[test]
fn a_reply_stops_growing_at_the_hard_limit() {
    let server = start_memory_limited_server(768, "client-output-buffer-limit normal 8mb 0 0");
    let mut other_client = server.connect();
    let repeat_args = |args: &str| args.repeat(5000);
    other_client.assert_transcript(
        "EVAL \"return redis.call('rpush', 'list', redis.call('get', 'big'))\" 0 => 1\nSADD set 1 => 1",
    );
    let requests = [
        format!("MGET {}", repeat_args("big ")),
        format!("XREAD STREAMS {} {}", repeat_args("entries "), repeat_args("0 ")),
        format!("SORT set {}", repeat_args("GET * ")),
        format!("MULTI\n{}INCR n\n{FAILING_SCRIPTS}EXEC", repeat_args("GET big\n")),
        format!("MULTI\n{}EXEC", "LMOVE list list LEFT RIGHT\n".repeat(1000)),
    ];
    other_client.assert_reply("COPY big 1", "1");
    other_client
        .assert_reply("EVAL \"for i = 1, 20000 do redis.call('xadd', 'entries', '*', 'a', 1) end\" 0", "nil");
    for subcommand in ["INFO", "DOCS"] {
        let mut client = server.connect();
        client.send_args(&[vec!["COMMAND", subcommand], vec!["client"; 1_000_000]].concat());
        assert_eq!(client.wait_until_closed(), b"");
    }
    for request in &requests {
        let mut client = server.connect();
        client.send_raw(format!("{request}\nINCR n\n"));
        assert!(client.wait_until_closed().len() < MIB);
    }
    let mut blocked_client = server.connect();
    blocked_client.send(&format!("XREAD BLOCK 0 STREAMS {} {}", repeat_args("stream "), repeat_args("$ ")));
    wait_until("the client is blocked", || other_client.get_info_int("blocked_clients") == 1);
    other_client.call_args(&["XADD", "stream", "*", "field", &"v".repeat(MIB)]);
    assert_eq!(blocked_client.wait_until_closed(), b"");
    // A transaction runs to completion, and the commands after it do not run.
    other_client.assert_transcript("GET n => '1'\nEVAL \"return #redis.call('lpop', 'list')\" 0 => 1048576");
    assert_eq!(other_client.get_info_int("client_output_buffer_limit_disconnections"), 8);
}

#[test]
fn oversized_reply_is_an_error_by_default() {
    let server = start_memory_limited_server(6144, "");
    let mut client = server.connect();
    client.set_timeout(TIMEOUT * 10);
    client.assert_reply(&format!("MGET {}", "big ".repeat(10_000)), "-ERR the reply would exceed 1024 MiB");
    client.assert_transcript(
        "EVAL \"local keys = {} for i = 1, 7000 do keys[i] = 'big' end return redis.call('mget', unpack(keys))\" 0 \
         => -ERR the reply would exceed 1024 MiB...
         SRANDMEMBER set -16777217 => -ERR value is out of range...
         EVAL \"for i = 1, 10000 do redis.call('rpush', 'list', i) end\" 0 => nil",
    );
    client.assert_reply(
        &format!("SORT list {}", "GET # ".repeat(10_000)),
        "-ERR SORT with several GETs would return ... values; the limit is 67108864",
    );
}

#[test]
fn non_reading_subscribers_and_monitors_are_disconnected() {
    let server = start_memory_limited_server(768, "client-output-buffer-limit pubsub 4mb 0 0");
    let [mut subscriber, mut monitor, mut other_client] = [(); 3].map(|()| server.connect());
    subscriber.assert_reply("SUBSCRIBE c", "['subscribe', 'c', 1]");
    let script =
        "local big = redis.call('get', 'big') for i = 1, 1000 do redis.call('publish', 'c', big) end";
    other_client.assert_reply(&format!("EVAL \"{script}\" 0"), "nil");
    assert_eq!(subscriber.wait_until_closed(), b"");

    monitor.assert_reply("MONITOR", "OK");
    let text = "v".repeat(MIB / 4);
    wait_until("the MONITOR client is disconnected", || {
        other_client.call_args(&["EXISTS", &text, &text]);
        other_client.get_info_int("client_output_buffer_limit_disconnections") == 2
    });
}

#[test]
fn deep_nesting_in_a_script_is_an_error() {
    let nested_table_script = "local t = {} for i = 1, 100000 do t = {t} end";
    start_memory_limited_server(768, "").connect().assert_transcript(&format!(
        r#"EVAL "return cjson.decode(string.rep('[', 1000000))" 0 => -ERR ...nested...
           EVAL "cjson.decode_max_depth(1e9) return cjson.decode(string.rep('[', 1000000))" 0 => -ERR ...nested...
           EVAL "{nested_table_script} return cjson.encode(t)" 0 => -ERR ...nesting...
           EVAL "{nested_table_script} cjson.encode_max_depth(1e9) return cjson.encode(t)" 0 => -ERR ...nest...
           EVAL "return cmsgpack.unpack(string.rep(string.char(145), 1000000))" 0 => -ERR ...too deeply nested...
           EVAL "return cmsgpack.unpack(string.char(221, 255, 255, 255, 255))" 0 => -ERR ...
           EVAL "{nested_table_script} return #cmsgpack.pack(t)" 0 => 17
           PING => PONG"#
    ));
}
