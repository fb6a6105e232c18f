//! `--check-config`.

use super::*;

/// Checks a file without an extension, like Ansible's temporary copies. Returns whether it is valid, and the
/// output.
fn run_check_config(program: &str, contents: &str) -> (bool, String) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("source"), contents).unwrap();
    fs::write(dir.path().join("bad.acl"), "user app on nonsense\n").unwrap();
    let output = Command::new(program).args(["--check-config", "source"]).current_dir(&dir).output().unwrap();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2, "a check made a file");
    assert_eq!(fs::read_to_string(dir.path().join("source")).unwrap(), contents);
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn check_config_passes_beside_a_running_server_without_side_effects() {
    let running_server = start_kvd(&[]);
    let port = running_server.port();
    let path_settings = "logfile log\npidfile pid\nunixsocket socket\ndaemonize yes\nbind 127.0.0.1";
    for (program, contents) in [
        (KVD, format!("port {port}\n{path_settings}")),
        (KVD, format!("# YAML\n\nport: {port}")),
        (KVSENTINEL, format!("{path_settings}\nsentinel monitor g 127.0.0.1 {port} 2")),
        (KVSENTINEL, format!("---\ngroups:\n  g: {{master: 127.0.0.1 {port}, quorum: 2}}")),
    ] {
        let (is_valid, output) = run_check_config(program, &contents);
        assert!(is_valid && output.contains("the configuration is valid"), "{output}");
    }
    assert!(run_check_config(KVD, "").1.contains("source has no settings"));
    let (is_valid, output) = run_check_config(KVD, "hz 20\npidfile none/pid");
    assert!(
        is_valid && output.contains("No effect") && output.contains("none/pid cannot be created now"),
        "{output}"
    );
}

#[test]
fn check_config_reports_startup_errors() {
    for (program, contents, expected_error) in [
        (KVD, "\nmaxmemroy 1", "source:2: unknown directive 'maxmemroy'; did you mean 'maxmemory'?"),
        (KVD, "maxmemory: lots", "source:1: 'maxmemory'"),
        (KVD, "import-mode yes", "does not have this mode"),
        (KVD, "user app on nonsense", "source:1"),
        (KVD, "aclfile bad.acl", "bad.acl"),
        (KVD, "rename-command nonsense x", "source:1"),
        (KVD, "logfile none/log", "none/log: No such file"),
        (KVD, "port 0", "leave no address"),
        (KVSENTINEL, "port 0\nunixsocket socket", "needs a TCP port"),
        (KVSENTINEL, "port 0\ntls-port 7", "tls-replication"),
        (KVSENTINEL, "sentinel monitor g 127.0.0.1 1 1\nsentinel notification-script g ./none", "./none"),
    ] {
        let (is_valid, output) = run_check_config(program, contents);
        assert!(!is_valid && output.contains(expected_error), "{contents}: {output}");
    }
}

#[test]
fn check_config_reports_every_error_once() {
    let server_conf = "maxmemroy 1\nport 'unclosed\nmaxmemory lots\ninclude none.conf\nimport-mode yes\n\
                       user a nonsense\nuser b nonsense\nrename-command first x\nrename-command second y\n\
                       logfile none/log\ntls-port 7\ntls-ca-cert-file none.ca\ntls-cert-file none.crt";
    let sentinel_conf = "sentinel monitor g 127.0.0.1 0 1\nsentinel down-after-milliseconds g 100\n\
                         sentinel failover-timeout g soon\nsentinel auth-pass other x\nnonsense 1";
    let sentinel_yaml = "port: many\nrequirepass:\ngroups:\n  g:\n    quorum: 1\n    failover-timeout: soon";
    for (program, contents, expected_errors) in [
        (
            KVD,
            server_conf,
            &[
                ":1:",
                ":2:",
                ":3:",
                ":4:",
                ":5:",
                ":6:",
                ":7:",
                ":8:",
                ":9:",
                "none/log",
                "none.ca",
                "tls-key-file",
            ][..],
        ),
        (KVSENTINEL, sentinel_conf, &[":1:", ":3:", ":4:", ":5:"]),
        (KVSENTINEL, sentinel_yaml, &[":1:", ":2:", ":4:", ":6:"]),
    ] {
        let (is_valid, output) = run_check_config(program, contents);
        assert!(!is_valid && expected_errors.iter().all(|error| output.contains(error)), "{output}");
        assert!(output.contains(&format!("it has {} errors", expected_errors.len())), "{output}");
    }
}
