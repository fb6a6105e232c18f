//! Log files, log formats and syslog.

use std::io::{BufRead, BufReader};

use super::*;

#[test]
fn log_file_supports_rotation_truncation_and_format_changes() {
    let server = start_kvd(&["--logfile", "log", "--log-format", "json"]);
    let mut client = server.connect();
    let file = server.dir().join("log");
    let mut log_and_read = |text: &str| {
        client.call_args(&["DEBUG", "LOG", text]);
        let first_line = text.split('\n').next().unwrap();
        wait_for("the line is logged", || {
            fs::read_to_string(&file).ok().filter(|log| log.contains(first_line) && log.ends_with('\n'))
        })
    };
    let log = log_and_read("first\n\"line\"");
    let lines =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()));
    assert_eq!((&lines[0]["pid"], &lines[0]["level"]), (&server.pid().into(), &"notice".into()));
    assert!(lines.iter().any(|line| line["message"].as_str().unwrap().contains("first")));

    fs::rename(&file, server.dir().join("log.1")).unwrap();
    server.connect().assert_reply("CONFIG SET log-format logfmt", "OK");
    let log = log_and_read("second");
    assert!(log.starts_with("pid=") && !log.contains("first"), "{log}");

    fs::write(&file, "").unwrap();
    server.connect().assert_reply("CONFIG SET log-format legacy", "OK");
    let log = log_and_read("third\nforged \x1b[2J");
    assert!(log.starts_with('2') && !log.contains("\nforged") && !log.contains('\x1b'), "{log}");
}

#[test]
fn blocked_log_output_does_not_block_clients_and_reports_dropped_lines() {
    let server = prepare_with_shell_setup("mkfifo pipe; exec 1<>pipe", KVD)
        .args(["--enable-debug-command", "yes"])
        .start();
    let mut client = server.connect();
    client.call_pipeline(vec![format!("DEBUG LOG {}", "x".repeat(100)); 20_000]);
    client.assert_reply("PING", "PONG");
    let pipe = BufReader::new(fs::File::open(server.dir().join("pipe")).unwrap());
    let reader = std::thread::spawn(|| pipe.lines().any(|line| line.unwrap().contains("lines were dropped")));
    wait_until("the loss is reported", || reader.is_finished());
    assert!(reader.join().unwrap());
}

#[test]
#[ignore = "needs namespaces, iproute2, Python and Redis"]
fn syslog_receives_log_lines() {
    let script = r#"
        : >null; mount --bind /dev/null null; mount -t tmpfs none /dev; : >/dev/null; mount --bind null /dev/null
        python3 -c "
import socket
log = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
log.bind('/dev/log')
log.settimeout(30)
print(log.recv(1000).decode())" & reader=$!
        retry test -S /dev/log
        "$KVD" --syslog-enabled yes --syslog-ident orders --syslog-facility local3 --logfile log &
        wait $reader
        retry grep 'is starting' log
    "#;
    let line = run_in_namespaces(script, &[]);
    assert!(line.starts_with("<157>orders[") && line.contains("]: kvd "), "{line}");
}
