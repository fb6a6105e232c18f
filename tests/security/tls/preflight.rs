//! `kvsentinel preflight`, against a group that accepts only TLS.

use std::process::Command;

use crate::common::*;

#[test]
#[ignore = "needs Redis"]
fn preflight_checks_a_tls_only_group() {
    let certificates = Certificates::generate();
    let port = Port::reserve();
    let mut config = format!("port 0\ntls-port {port}\ntls-replication yes\n");
    for (setting, name) in
        [("tls-ca-cert-file", "ca.crt"), ("tls-cert-file", "node.crt"), ("tls-key-file", "node.key")]
    {
        config += &format!("{setting} {}\n", certificates.get_path(name).display());
    }
    let master =
        Peer::Redis.prepare_server().config("server.conf", config).port(port).tls(&certificates).start();
    let sentinel_config = format!("sentinel monitor g 127.0.0.1 {} 1\n", master.port());
    let sentinel = Peer::Redis.prepare_sentinel(&sentinel_config).tls(&certificates).start();
    let assert_preflight = |expected_exit_code, expected_text: &str| {
        let mut command = Command::new(KVSENTINEL);
        command.env_clear().args(["preflight", "--json", "--sentinel", &sentinel.address().to_string()]);
        let output = command.args(certificates.build_cli_flags()).output().unwrap();
        let text = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
        assert!(output.status.code() == Some(expected_exit_code) && text.contains(expected_text), "{text}");
    };
    assert_preflight(0, r#"{"name":"tls","status":"passed"}"#);
    master.connect().call("ARGET missing 0");
    assert_preflight(1, "kvd lacks ARGET");
}
