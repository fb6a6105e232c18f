use std::io::Read;
use std::net::TcpStream;

use rcgen::{ExtendedKeyUsagePurpose, date_time_ymd};

use super::*;

#[test]
fn large_values_pipelines_and_messages_work_over_tls() {
    let certificates = Certificates::generate();
    let server = launch_tls_server(&certificates).start();
    let mut client = server.connect();
    let mut subscriber = server.connect();
    // More than the socket buffers hold, so the server has to resume partial writes.
    let value: Vec<u8> = (0..1_000_000u32).map(|index| (index % 251) as u8).collect();
    client.call_args(&[b"SET", b"big", &value[..]]);
    for reply in client.call_pipeline(["GET big"; 12]) {
        assert!(reply.as_bytes() == Some(&value));
    }
    assert_eq!(client.call_pipeline(["INCR n"; 5000]).last().and_then(Value::as_i64), Some(5000));
    subscriber.assert_reply("SUBSCRIBE news", "['subscribe', 'news', 1]");
    client.assert_reply("PUBLISH news hello", "1");
    assert_eq!(render_reply(&subscriber.receive()), "['message', 'news', 'hello']");
    drop(subscriber);
    wait_until("the subscriber has disconnected", || client.get_info_int("connected_clients") == 1);
    assert_eq!(client.get_info_int("tcp_port"), i64::from(server.port()));
    assert!(client.get_info_int("tls_certificate_expires_in_seconds") > 0);
}

#[test]
fn rejected_client_is_logged_with_the_reason() {
    let certificates = Certificates::generate();
    let untrusted_certificates = Certificates::generate();
    let expired_certificate =
        certificates.issue_certificate("expired", |params| params.not_after = date_time_ymd(2001, 1, 1));
    let server_only = certificates.issue_certificate("server", |params| {
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]
    });
    let server = launch_tls_server(&certificates).args(["--loglevel", "verbose"]).start();
    for (client, reason) in
        [(&expired_certificate, "has expired"), (&server_only, "is not valid for its role")]
    {
        assert!(!can_connect(&server, client));
        server.wait_for_log(&format!("the peer's certificate {reason}"));
    }
    assert!(Client::connect(server.address()).try_call("PING").is_err());
    server.wait_for_log("the peer does not use TLS");

    let mut admin = server.connect();
    admin.assert_reply(
        &format!("CONFIG SET tls-ca-cert-file {}", get_certificate_path(&untrusted_certificates, "ca.crt")),
        "OK",
    );
    assert!(!can_connect(&server, certificates.client()));
    server.wait_for_log("is not signed by a trusted CA");
    admin.assert_reply("CONFIG SET tls-auth-clients optional", "OK");
    assert!(!can_connect(&server, certificates.client()));
    admin.assert_reply("CONFIG SET tls-auth-clients no", "OK");
    assert!(can_connect(&server, certificates.client()));
}

#[test]
fn certificate_authenticates_the_enabled_user_that_it_names() {
    let certificates = Certificates::generate();
    let uris = ["spiffe://off", "spiffe://on"].map(|uri| rcgen::SanType::URI(uri.try_into().unwrap()));
    let app_certificate =
        certificates.issue_certificate("app", |params| params.subject_alt_names.extend(uris));
    let server = launch_tls_server(&certificates).password("sesame").start();
    let mut admin = server.connect();
    for user in ["app on", "spiffe://off off", "spiffe://on on"] {
        admin.assert_reply(&format!("ACL SETUSER {user} +acl|whoami"), "OK");
    }
    for (field, user) in [("off", "-NOAUTH ..."), ("URI", "'spiffe://on'"), ("CN", "'app'")] {
        admin.assert_reply(&format!("CONFIG SET tls-auth-clients-user {field}"), "OK");
        Client::connect(server.address()).with_tls(&app_certificate).assert_reply("ACL WHOAMI", user);
    }
    Client::connect(server.address()).with_tls(&app_certificate).assert_reply("FLUSHALL", "-NOPERM ...");
    Client::connect(server.address())
        .with_tls(certificates.client())
        .assert_reply("ACL WHOAMI", "-NOAUTH ...");
    admin.assert_reply("CONFIG SET tls-auth-clients no", "OK");
    Client::connect(server.address()).with_tls(&app_certificate).assert_reply("ACL WHOAMI", "-NOAUTH ...");
}

#[test]
fn idle_handshakes_time_out_under_contention() {
    let certificates = Certificates::generate();
    let server = launch_tls_server(&certificates).start();
    let mut existing_client = server.connect();
    let idle_sockets: Vec<_> = (0..600).map(|_| TcpStream::connect(server.address()).unwrap()).collect();
    existing_client.assert_reply("PING", "PONG");
    server.connect().assert_reply("PING", "PONG");
    idle_sockets[0].set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!((&idle_sockets[0]).read(&mut [0]).unwrap(), 0);
}

#[test]
fn invalid_tls_settings_prevent_startup() {
    let certificates = Certificates::generate();
    certificates.issue_certificate("other", |_| {});
    let other_key = get_certificate_path(&certificates, "other.key");
    for (flags, reason) in [
        (&["--tls-key-file", &other_key][..], "other.key: the key does not match the first certificate"),
        (&["--tls-key-file", "node.crt"], "node.crt: the file has no private key"),
        (&["--tls-cert-file", "node.key"], "node.key: the file has no certificate"),
        (&["--tls-cert-file", "none"], "none: No such file"),
        (&["--tls-cert-file", "."], "must be a regular file"),
        (&["--tls-cert-file", "", "--tls-key-file", ""], "tls-port needs tls-cert-file"),
        (&["--tls-client-cert-file", "node.crt"], "set both tls-client-cert-file and tls-client-key-file"),
        (&["--tls-ca-cert-file", ""], "set tls-ca-cert-file or tls-ca-cert-dir"),
        (&["--tls-ca-cert-file", "", "--tls-ca-cert-dir", "."], "run 'openssl rehash'"),
        (&["--tls-protocols", "TLSv1.1"], "older versions are not supported"),
        (
            &["--tls-ciphers", "RC4-SHA"],
            "tls-ciphers is 'RC4-SHA', which allows none of the supported suites",
        ),
        (&["--port", "7", "--tls-port", "7"], "for TLS alone, set port 0"),
    ] {
        for check_flags in [&[][..], &["--check-config"]] {
            let message =
                launch_tls_server(&certificates).args(flags).args(check_flags).expect_startup_failure();
            assert!(message.contains(reason), "{flags:?}: {message}");
        }
    }
}

#[test]
fn pem_files_with_bom_crlf_and_comments_are_accepted() {
    let certificates = Certificates::generate();
    let read_file = |file| std::fs::read_to_string(certificates.get_path(file)).unwrap();
    let key_and_certificate =
        format!("\u{feff}{}a remark\n{}", read_file("node.key"), read_file("node.crt").trim())
            .replace('\n', "\r\n");
    let builder = launch_tls_server(&certificates)
        .file("node.crt", &key_and_certificate)
        .file("node.key", &key_and_certificate);
    builder.file("ca.crt", format!("\u{feff}{}", read_file("ca.crt").replace('\n', " \n"))).start();
}
