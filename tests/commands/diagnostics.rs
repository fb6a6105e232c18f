//! HOTKEYS and COMMANDLOG. `tests/compatibility/administration/` has their syntax and errors.

use crate::common::*;

#[test]
fn hot_keys_include_transactions_scripts_blocked_commands_and_large_values() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut blocked_client = server.connect();
    client.assert_transcript("SETRANGE large 99999 x => 100000\nHOTKEYS START METRICS 2 CPU NET => OK");
    blocked_client.send("BLPOP queue 0");
    wait_until("the client is blocked", || client.get_info_int("blocked_clients") == 1);
    client.call_pipeline(["GET large", "MULTI", "GET queued", "EXEC", "RPUSH queue a", "CONFIG RESETSTAT"]);
    client.assert_reply("EVAL \"return redis.call('get', 'undeclared')\" 1 declared", "nil");
    blocked_client.assert_next_reply("['queue', 'a']");
    client.assert_reply(
        "HOTKEYS GET",
        "[[...'by-cpu-time-us', [...'declared', ...], 'by-net-bytes', ['large', 100035, 'queue', 92, 'declared', 85, 'queued', 30]]]",
    );
    assert_eq!(client.get_info_field("hotkeys-tracking-active"), "1");
}

#[test]
fn hot_key_session_ends_after_its_duration() {
    let server = start_kvd(&[]);
    let mut client = server.connect().with_resp3();
    client.assert_reply("HOTKEYS START METRICS 1 NET DURATION 1", "OK");
    client.wait_for_reply("HOTKEYS GET", "[{'tracking-active': 0, ...}]");
    client.assert_transcript("GET k => nil\nHOTKEYS GET => [{...'by-net-bytes': []}]");
}

#[test]
fn hotkeys_top_k_reports_access_rates_unless_there_is_a_session() {
    let server = start_kvd(&["--hotkeys-top-k", "2", "--hotkeys-sampling-percentage", "100"]);
    let mut client = server.connect();
    wait_until("a window has the ranking", || {
        client.call_pipeline(["SELECT 0", "GET cold", "MGET k k", "SELECT 3", "MGET k k k"]);
        let report = client.call("HOTKEYS GET");
        let entries = report.as_list().unwrap().iter();
        let ranking =
            entries.map(|entry| render_reply(&Value::Array(entry.as_list().unwrap()[..5].to_vec())));
        ranking.eq(["['key', 'k', 'db', 3, 'qps']", "['key', 'k', 'db', 0, 'qps']"])
    });
    client.assert_transcript(
        "HOTKEYS START METRICS 1 CPU => OK
         HOTKEYS GET => [['tracking-active', 1, ...]]
         HOTKEYS STOP => OK
         HOTKEYS RESET => OK
         HOTKEYS GET => []
         CONFIG SET hotkeys-top-k 0 => OK
         HOTKEYS GET => nil",
    );
}

#[test]
fn large_requests_and_replies_are_logged_by_default() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let set_command = format!("SET k {}", "x".repeat(1 << 20));
    client.call_pipeline([
        &set_command,
        "GET k",
        "GET missing",
        "MULTI",
        &set_command,
        "GET k",
        "PING",
        "EXEC",
    ]);
    let request = "1048608, ['SET', 'k', 'xxx... (1048448 more bytes)']";
    let reply = "1048588, ['GET', 'k']";
    for (log, entry) in [("large-request", request), ("large-reply", reply)] {
        client.assert_reply(&format!("COMMANDLOG LEN {log}"), "2");
        client.assert_reply(
            &format!("COMMANDLOG GET 2 {log}"),
            &format!("[[1, ...{entry}...], [0, ...{entry}...]]"),
        );
    }
}

#[test]
fn log_entries_are_abbreviated_as_configured() {
    start_kvd(&["--slowlog-entry-max-argc", "3", "--slowlog-entry-max-string-len", "4"])
        .connect()
        .assert_transcript(
            "CONFIG SET slowlog-log-slower-than 0 => OK
         MGET abcdef b c d => [nil, nil, nil, nil]
         SLOWLOG GET 1 => [[...['MGET', 'abcd... (2 more bytes)', '... (3 more arguments)']...]]",
        );
}
