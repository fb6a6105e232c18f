use std::fs;

use super::*;

#[test]
fn changed_files_are_reloaded_once_key_and_certificate_match() {
    let old_certificates = Certificates::generate();
    let new_certificates = Certificates::generate();
    let sentinel = ServerBuilder::new(KVSENTINEL).config("sentinel.conf", "").tls(&old_certificates).start();
    for mut daemon in [launch_tls_server(&old_certificates).start(), sentinel] {
        let mut existing_client = daemon.connect();
        let dir = daemon.dir().to_owned();
        let replace_file = |file| fs::copy(new_certificates.get_path(file), dir.join(file)).unwrap();
        daemon.signal(Signal::SIGHUP);
        daemon.wait_for_log("reloaded the TLS files");

        replace_file("node.crt");
        daemon.wait_for_log("the previous certificates stay in use");
        assert!(can_connect(&daemon, old_certificates.client()));
        replace_file("node.key");
        replace_file("ca.crt");
        wait_until("the new files are in use", || can_connect(&daemon, new_certificates.client()));
        assert!(!can_connect(&daemon, old_certificates.client()));
        existing_client.assert_reply("PING", "PONG");
    }
}

#[test]
fn config_set_enables_tls_atomically() {
    let certificates = Certificates::generate();
    let port = Port::reserve();
    let master = start_kvd(&[]);
    let mut admin = master.connect();
    let [ca, cert, key] =
        ["ca.crt", "node.crt", "node.key"].map(|file| get_certificate_path(&certificates, file));
    let connect = || Client::connect(port.address()).with_tls(certificates.client());
    admin.assert_transcript(&format!(
        "CONFIG SET tls-port {port} => -ERR CONFIG SET failed...set tls-ca-cert-file...
         CONFIG SET tls-ca-cert-file {ca} tls-cert-file {cert} tls-key-file {key} tls-port {port} => OK
         CONFIG SET tls-key-file {cert} => -ERR CONFIG SET failed...no private key...
         CONFIG GET tls-key-file => ['tls-key-file', '{key}']"
    ));
    connect().assert_reply("PING", "PONG");

    // Setting a file name again reloads the file, but other settings do not.
    fs::write(&key, "").unwrap();
    admin.assert_reply(
        &format!("CONFIG SET tls-key-file {key}"),
        "-ERR CONFIG SET failed...no private key...",
    );
    admin.assert_reply("CONFIG SET timeout 100", "OK");
    connect().assert_reply("CONFIG SET tls-port 0", "OK");
    assert!(Client::try_connect(port.address()).is_err());
}
