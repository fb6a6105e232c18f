//! INFO, MONITOR, SLOWLOG, LATENCY and COMMAND.

use crate::common::*;

#[test]
fn info_reports_command_and_keyspace_counters() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.call_pipeline(["CONFIG RESETSTAT", "SET k v", "GET k", "GET k", "GET missing", "INCR k", "GET"]);
    let fields = client.get_info_fields("EVERYTHING");
    for (name, value) in [
        ("redis_version", "8.12.0"),
        ("kvd_version", env!("CARGO_PKG_VERSION")),
        ("role", "master"),
        ("loading", "0"),
        ("keyspace_hits", "2"),
        ("keyspace_misses", "1"),
        ("errorstat_ERR", "count=2"),
        ("rdb_changes_since_last_save", "1"),
        ("db0", "keys=1,expires=0,avg_ttl=0,subexpiry=0"),
    ] {
        assert_eq!(fields[name], value, "{name}");
    }
    assert!(
        fields["cmdstat_get"].starts_with("calls=3,")
            && fields["cmdstat_get"].ends_with("rejected_calls=1,failed_calls=0")
    );
    assert!(fields["cmdstat_incr"].ends_with("failed_calls=1"));
    client.assert_reply("LATENCY HISTOGRAM get", "['get', ['calls', 3, 'histogram_usec', [...3]]]");
}

#[test]
fn monitor_and_slowlog_show_commands_but_no_passwords() {
    let server =
        ServerBuilder::server(KVD).password("sesame").args(["--slowlog-log-slower-than", "0"]).start();
    let mut monitor = server.connect();
    let mut client = server.connect();
    monitor.assert_reply("MONITOR", "OK");
    client.call_pipeline([
        "AUTH sesame",
        "HELLO 2 AUTH default sesame",
        "CONFIG SET masterauth sesame",
        r#"SET k "a\nb""#,
    ]);
    let lines = [(); 3].map(|()| monitor.receive_line());
    assert!(
        lines[0].ends_with(r#"] "AUTH" "(redacted)""#) && lines[2].ends_with(r#"] "SET" "k" "a\nb""#),
        "{lines:?}"
    );
    let log = render_reply(&client.call("SLOWLOG GET -1"));
    assert!(log.contains("['CONFIG', 'SET', 'masterauth', '(redacted)']"), "{log}");
    assert!(!format!("{lines:?}{log}{}", server.read_log()).contains("sesame"));
}

#[test]
fn slow_command_in_a_pipeline_is_recorded() {
    let server = start_kvd(&["--latency-monitor-threshold", "20"]);
    let mut client = server.connect();
    client.call_pipeline(["GET a", "DEBUG SLEEP 0.03", "GET b"]);
    client.assert_reply("SLOWLOG GET -1", "[...['DEBUG', 'SLEEP', '0.03']...]");
    client.assert_reply("LATENCY LATEST", "[['command', ...]...]");
}

#[test]
fn command_subcommands_return_metadata() {
    start_kvd(&[]).connect().assert_transcript(
        "
        COMMAND INFO get nope => [['get', 2, [readonly, fast], 1, 1, 1, [@read, @string, @fast], ...], nil]
        COMMAND INFO dbsize => [['dbsize', ..., ['request_policy:all_shards', 'response_policy:agg_sum'], [], []]]
        COMMAND INFO migrate => [['migrate', -6, [write, movablekeys], 3, 3, 1, ...['keyword', 'KEYS', 'startfrom', -2]...
        COMMAND GETKEYS MSETEX 2 a 1 b 2 EX 5 => ['a', 'b']
        COMMAND GETKEYSANDFLAGS SET k v => [['k', [OW, update]]]
        COMMAND GETKEYS PING => -ERR The command has no key arguments
        COMMAND DOCS get => ['get', ['summary', 'Returns a string.', 'group', 'string', 'arguments', [['name', 'key', ...]]]]
        COMMAND LIST FILTERBY PATTERN config|g* => ['config|get']
        OBJECT HELP => [OBJECT <subcommand>...ENCODING key...]
        ",
    );
}

#[test]
fn debug_protocol_replies_in_the_protocol_of_the_client() {
    let server = start_kvd(&[]);
    server.connect().with_resp3().assert_transcript(
        "DEBUG PROTOCOL map => {0: false, 1: true, 2: false}
         DEBUG PROTOCOL double => 3.141",
    );
    server.connect().assert_transcript(
        "DEBUG PROTOCOL map => [0, 0, 1, 1, 2, 0]
         DEBUG PROTOCOL attrib => 'Some real reply following the attribute'
         DEBUG PROTOCOL push => -ERR RESP2 is not supported by this command
         DEBUG PROTOCOL other => -ERR Wrong protocol type name...",
    );
}

#[test]
fn debug_is_off_by_default() {
    ServerBuilder::new(KVD)
        .start()
        .connect()
        .assert_reply("DEBUG SLEEP 0", "-ERR DEBUG command not allowed...");
}

#[test]
fn commands_of_missing_types_are_refused_by_name() {
    start_kvd(&[]).connect().assert_transcript(
        "
        json.SET k $ 1 => -ERR unknown command 'json.SET': kvd does not support JSON
        VADD k => -ERR unknown command 'VADD': kvd does not support vector sets
        VADDX k => -ERR unknown command 'VADDX'
        COMMAND INFO json.set => [nil]
        ",
    );
}

/// docs/compatibility.md lists these as missing. An error keeps a client from relying on them.
#[test]
fn field_notifications_and_import_mode_are_refused() {
    start_kvd(&[]).connect().assert_transcript(
        "
        CONFIG SET notify-keyspace-events hS => -ERR ...Invalid event class character...
        CONFIG SET notify-keyspace-events hT => -ERR ...Invalid event class character...
        CONFIG SET notify-keyspace-events hI => -ERR ...Invalid event class character...
        CONFIG SET notify-keyspace-events hV => -ERR ...Invalid event class character...
        CONFIG SET import-mode yes => -ERR ...
        ",
    );
}
