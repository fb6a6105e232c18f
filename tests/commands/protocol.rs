//! Request parsing, protocol errors, HELLO and AUTH.

use std::io::Write;

use crate::common::*;

#[test]
fn inline_and_pipelined_requests_are_answered_in_order_at_any_packet_boundary() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    for byte in b"SET k \"a b\\x21\"\r\n\r\n*0\r\n*2\r\n$3\r\nget\r\n$1\r\nk\r\nPING\n" {
        client.send_raw([*byte]);
    }
    ["OK", "'a b!'", "PONG"].into_iter().for_each(|reply| client.assert_next_reply(reply));

    client.send_raw("INCR n\r\n".repeat(20_000));
    (1..=20_000).for_each(|expected_count| assert_eq!(client.receive(), Value::Int(expected_count)));
}

#[test]
fn keys_and_values_are_binary_safe_at_any_size() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    for len in [0, 1, 254, 255, 256, 16 * 1024, 16 * 1024 + 1, 70_000, 5_000_000] {
        let bytes: Vec<u8> = (0..=255).cycle().take(len).collect();
        client.call_args(&[b"SET", &bytes[..], &bytes]);
        assert!(client.call_args(&[b"GET", &bytes[..]]) == Value::Bulk(bytes), "{len} bytes");
    }
}

#[test]
fn malformed_request_closes_only_its_own_connection() {
    let server = start_kvd(&[]);
    let mut other_client = server.connect();
    for (request, error) in [
        ("*x\r\n", "invalid multibulk length"),
        ("*80000000\r\n", "invalid multibulk length"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$600000000\r\n", "invalid bulk length"),
        ("*1\r\n+PING\r\n", "expected '$', got '+'"),
        ("SET \"k\r\n", "unbalanced quotes in request"),
    ] {
        let mut client = server.connect();
        client.send_raw(format!("PING\r\n{request}"));
        let replies = String::from_utf8(client.wait_until_closed()).unwrap();
        assert_eq!(replies, format!("+PONG\r\n-ERR Protocol error: {error}\r\n"));
        other_client.assert_reply("PING", "PONG");
    }
}

#[test]
fn declared_lengths_allocate_no_memory() {
    let server = start_kvd(&[]);
    let mut observer = server.connect();
    let used_memory_before = observer.get_info_int("used_memory");
    let mut clients: Vec<_> = (0..20).map(|_| server.connect()).collect();
    for client in &mut clients {
        client.send_raw("PING\r\n*70000000\r\n$500000000\r\nabc");
        client.assert_next_reply("PONG");
    }
    assert!(observer.get_info_int("used_memory") < used_memory_before + 2_000_000);
}

#[test]
fn request_over_the_query_buffer_limit_closes_the_connection() {
    let server = start_kvd(&["--client-query-buffer-limit", "1mb"]);
    assert!(server.connect().try_call_args(&["SET", "k", &"v".repeat(2_000_000)]).is_err());
    server.connect().assert_reply("EXISTS k", "0");
}

#[test]
fn half_closed_client_receives_all_replies() {
    let server = start_kvd(&[]);
    let mut socket = std::net::TcpStream::connect(server.address()).unwrap();
    socket.write_all(b"SET k v\r\nSAVE\r\nGET k\r\n").unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(Client::new(socket.into()).wait_until_closed(), b"+OK\r\n+OK\r\n$1\r\nv\r\n");
}

#[test]
fn unsent_replies_count_once_towards_the_output_limit() {
    let server = start_kvd(&["--client-output-buffer-limit", "normal 30mb 0 0"]);
    let mut slow_client = server.connect();
    let mut observer = server.connect();
    observer.call_args(&["SET", "k", &"v".repeat(1 << 20)]);
    slow_client.send_raw(format!("{}SET done yes\r\n", "GET k\r\n".repeat(28)));
    observer.wait_for_reply("GET done", "'yes'");
    assert_eq!(observer.get_info_int("client_output_buffer_limit_disconnections"), 0);
}

#[test]
fn http_request_executes_no_commands() {
    let server = start_kvd(&[]);
    let mut http_client = server.connect();
    http_client.send_raw("POST / HTTP/1.1\r\nHost: localhost\r\n\r\nSET k v\r\n");
    assert_eq!(http_client.wait_until_closed(), b"");
    server.connect().assert_reply("EXISTS k", "0");
}

#[test]
fn errors_quote_input_without_breaking_the_stream() {
    let server = start_kvd(&[]);
    server.connect().assert_transcript(
        r#"
        "a\r\n+OK" secret => -ERR unknown command 'a  +OK'
        GET => -ERR wrong number of arguments for 'get' command
        CLIENT MAINT_NOTIFICATIONS ON => -ERR unknown subcommand 'MAINT_NOTIFICATIONS'. Try CLIENT HELP.
        CLIENT SETNAME => -ERR wrong number of arguments for 'client|setname' command
        READONLY => -ERR This instance has cluster support disabled
        CLUSTER NODES => -ERR This instance has cluster support disabled
        CLUSTER HELP => -ERR This instance has cluster support disabled
        PING => PONG
        "#,
    );
}

#[test]
fn hello_switches_protocol_and_reports_redis_and_kvd_versions() {
    let server = start_kvd(&[]);
    server.connect().assert_transcript(
        "
        HELLO 4 => -NOPROTO unsupported protocol version
        HELLO 3 SETNAME app => {'server': 'redis', 'version': '8.12.0', 'proto': 3, ...'server_name': 'kvd', 'kvd_version': ...}
        CLIENT GETNAME => 'app'
        CONFIG GET databases => {'databases': '16'}
        RESET => RESET
        CONFIG GET databases => ['databases', '16']
        ",
    );
}

#[test]
fn password_is_required_for_all_commands_except_authentication() {
    let server = ServerBuilder::server(KVD).password("sesame").start();
    let mut client = Client::connect(server.address());
    client.assert_transcript(
        "
        GET k => -NOAUTH Authentication required.
        HELLO 3 => -NOAUTH ...
        AUTH sesam => -WRONGPASS ...
        AUTH other sesame => -WRONGPASS ...
        HELLO 3 AUTH default sesame => {...}
        GET k => nil
        RESET => RESET
        GET k => -NOAUTH ...
        ",
    );
    // Requests that follow AUTH in the same packet are not subject to the limits for unauthenticated clients.
    client.send_raw(format!("AUTH sesame\r\n*2\r\n$6\r\nSTRLEN\r\n$20000\r\n{}\r\n", "k".repeat(20_000)));
    ["OK", "0"].into_iter().for_each(|reply| client.assert_next_reply(reply));

    let mut unauthenticated_client = Client::connect(server.address());
    unauthenticated_client.send_raw("*2\r\n$4\r\nAUTH\r\n$20000\r\n");
    unauthenticated_client.assert_next_reply("-ERR Protocol error: unauthenticated bulk length");
}
