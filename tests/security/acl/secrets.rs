//! No reply, report or log contains a password.

use crate::common::*;

const SECRET: &str = "hunter2";

/// Valid and invalid requests that contain a password. `TARGET` is a port on which nothing listens.
const REQUESTS: &str = "\
    AUTH hunter2
    AUTH default hunter2
    AUTH hunter2 default
    AUTH a b hunter2
    AUHT hunter2
    HELLO 2 AUTH nobody hunter2
    HELLO 2 AUTH hunter2
    HELLO 2 AUTH nobody two hunter2
    login default hunter2
    hunter2-config SET masterauth hunter2 maxmemory 0
    hunter2-config SET tls-key-file-pass hunter2
    hunter2-config SET masterauth hunter2 maxmemory many
    hunter2-config SET masterauth hunter2 hunter2
    hunter2-config SET masterauth two hunter2 hunter2
    hunter2-config SET reqirepass hunter2
    CONFIG SET requirepass hunter2
    ACL SETUSER app on >hunter2
    ACL SETUSER app hunter2
    ACL SETUSER app <hunter2x
    ACL SETUSER app #hunter2
    ACL SETUSER app (>hunter2)
    ACL SETUSER app (>hunter2
    ACL SETUSER >hunter2 nope
    ACL DRYRUN app login hunter2
    ACL SETUSR app >hunter2
    MIGRATE 127.0.0.1 TARGET k 0 1 AUTH hunter2
    MIGRATE 127.0.0.1 TARGET k 0 1 AUTH2 user hunter2 nope
    MIGRATE 127.0.0.1 TARGET k 0 1 AUTH2 hunter2
    COMMAND GETKEYS MIGRATE 127.0.0.1 TARGET k 0 1 AUTH hunter2
    SENTINEL SET g auth-pass hunter2
    SENTINEL SET g auth-pass hunter2 quorum none
    SENTINEL SET g auth-pass two hunter2
    ACL SETROLE reader >hunter2
    SENTINEL SET g auth-pas hunter2
    SENTINEL CONFIG SET sentinel-pass hunter2
    SENTINEL CONFIG SET sentinel-pass two hunter2";

const SETTINGS: &str = "loglevel debug\nslowlog-log-slower-than 0\nslowlog-max-len 1000\ncommandlog-request-larger-than 0\n\
     commandlog-large-request-max-len 1000\ncommandlog-reply-larger-than 0\ncommandlog-large-reply-max-len 1000\n\
     rename-command AUTH login\n";

/// Sends each request alone and in a transaction, and then checks the replies to `report_commands` and the
/// log.
fn assert_no_secret_leak(server: &Server, target_port: &Port, report_commands: &[&str]) {
    let mut client = server.connect();
    let requests = REQUESTS.replace("TARGET", &target_port.number().to_string());
    // An error quotes the name of an unknown command, and the sentinel has no CONFIG.
    let is_unknown = render_reply(&client.call("hunter2-config HELP")).starts_with('-');
    for request in requests.lines().filter(|line| !(is_unknown && line.contains("-config"))) {
        let replies = render_reply(&Value::Array(client.call_pipeline([
            request,
            "MULTI",
            request,
            "CLIENT LIST",
            "EXEC",
        ])));
        assert!(!replies.contains(SECRET), "{request}: {replies}");
    }
    for report_command in ["INFO everything", "ACL LOG 100", "ACL LIST"].iter().chain(report_commands) {
        let text = render_reply(&client.call(report_command));
        assert!(text.len() > 100 && !text.contains(SECRET), "{report_command}: {text}");
    }
    assert!(!server.read_log().contains(SECRET), "{}", server.read_log());
}

#[test]
fn server_output_contains_no_password() {
    let server = ServerBuilder::server(KVD)
        .config("k.conf", format!("{SETTINGS}rename-command CONFIG hunter2-config"))
        .start();
    let mut monitor = server.connect();
    monitor.assert_reply("MONITOR", "OK");
    assert_no_secret_leak(
        &server,
        &Port::reserve(),
        &["SLOWLOG GET -1", "COMMANDLOG GET -1 large-request", "COMMANDLOG GET -1 large-reply"],
    );
    server.connect().assert_reply("ECHO last", "'last'");
    let lines = std::iter::repeat_with(|| render_reply(&monitor.receive()));
    let monitor_output: String = lines.take_while(|line| !line.contains("\"last\"")).collect();
    assert!(
        monitor_output.contains(r#""auth" "(redacted)""#) && !monitor_output.contains(SECRET),
        "{monitor_output}"
    );
}

#[test]
fn sentinel_output_contains_no_password() {
    let master_port = Port::reserve();
    let sentinel =
        start_kvsentinel(&format!("{SETTINGS}sentinel monitor g 127.0.0.1 {} 2", master_port.number()));
    assert_no_secret_leak(&sentinel, &master_port, &["SENTINEL MASTERS"]);
}
