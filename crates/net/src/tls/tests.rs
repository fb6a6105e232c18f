//! Handshakes that the daemons' integration tests cannot produce.

use std::sync::Arc;
use std::time::Duration;

use kvd_config::Settings;
use kvd_testkit::{CERTIFICATE_HOST_NAME, Certificates};
use rustls::sign::CertifiedKey;
use tokio::net::TcpListener;

use super::cipher_suites::CipherSuites;
use super::context::{build_client_config, build_server_config};
use super::verify::Verifier;
use super::*;
use crate::Dialer;

fn build_settings(certificates: &Certificates, protocol: &str) -> Settings {
    let get_path = |file| Some(certificates.get_path(file));
    Settings {
        tls_port: 1,
        tls_protocols: protocol.into(),
        tls_ca_cert_file: get_path("ca.crt"),
        tls_cert_file: get_path("node.crt"),
        tls_key_file: get_path("node.key"),
        ..Settings::default()
    }
}

fn build_options(certificates: &Certificates) -> TlsOptions {
    let [cacert, cert, key] =
        ["ca.crt", "node.crt", "node.key"].map(|file| Some(certificates.get_path(file)));
    TlsOptions { cacert, cert, key, ..TlsOptions::default() }
}

/// Whether both sides complete the handshake.
async fn can_connect(tls_context: TlsContext, dialer: Dialer) -> bool {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let accept = async {
        HandshakeLimiter::new(4).accept(Arc::new(tls_context), listener.accept().await.unwrap().0).await
    };
    let (server, client) =
        tokio::join!(accept, dialer.connect("127.0.0.1", listener.local_addr().unwrap().port()));
    server.is_some() && client.is_ok()
}

#[tokio::test]
async fn flags_determine_which_servers_a_tool_trusts() {
    let certificates = Certificates::generate();
    let untrusted_certificates = Certificates::generate();
    let trusted_options = build_options(&certificates);
    let sni = Some(CERTIFICATE_HOST_NAME.to_owned());
    let untrusted_ca = Some(untrusted_certificates.get_path("ca.crt"));
    assert!(!TlsOptions::default().create_dialer().unwrap().uses_tls());
    for (options, expected) in [
        (trusted_options.clone(), true),
        (TlsOptions { verify_host_name: true, ..trusted_options.clone() }, false),
        (TlsOptions { verify_host_name: true, sni: sni.clone(), ..trusted_options.clone() }, true),
        (TlsOptions { cacert: None, sni, ..trusted_options.clone() }, false),
        (TlsOptions { cacert: untrusted_ca.clone(), ..trusted_options.clone() }, false),
        (TlsOptions { cacert: untrusted_ca, insecure: true, ..trusted_options.clone() }, true),
        (TlsOptions { cert: None, ..trusted_options }, false),
    ] {
        let tls_context = TlsContext::load(&build_settings(&certificates, "")).unwrap();
        assert_eq!(can_connect(tls_context, options.create_dialer().unwrap()).await, expected, "{options:?}");
    }
}

#[tokio::test]
async fn trusted_certificate_is_rejected_without_its_key() {
    let certificates = Certificates::generate();
    certificates.issue_certificate("other", |_| {});
    let read_identity = |name: &str| {
        let [cert, key] =
            ["crt", "key"].map(|extension| certificates.get_path(&format!("{name}.{extension}")));
        files::read_identity(&cert, &key, b"", &[]).unwrap()
    };
    let valid_identity = read_identity("node");
    let wrong_key =
        Arc::new(CertifiedKey::new(valid_identity.cert.clone(), read_identity("other").key.clone()));
    let verifier = Arc::new(Verifier::new(
        files::read_ca_certificates(Some(certificates.get_path("ca.crt")), None).unwrap(),
    ));
    for protocol in ["TLSv1.2", "TLSv1.3"] {
        let settings = build_settings(&certificates, protocol);
        let suites = CipherSuites::from_settings(&settings).unwrap();
        for (server, client, expected) in [
            (&valid_identity, &valid_identity, true),
            (&wrong_key, &valid_identity, false),
            (&valid_identity, &wrong_key, false),
        ] {
            let server = build_server_config(&settings, &suites, verifier.clone(), server.clone()).unwrap();
            let client = build_client_config(&suites, verifier.clone(), Some(client.clone())).unwrap();
            let tls_context = TlsContext { server: Some(server), ..TlsContext::load(&settings).unwrap() };
            assert_eq!(
                can_connect(tls_context, Dialer::with_tls_config(client, None)).await,
                expected,
                "{protocol}"
            );
        }
    }
}

#[test]
fn expired_ca_certificate_is_not_trusted() {
    use rustls::pki_types::UnixTime;
    use rustls::server::danger::ClientCertVerifier;

    let certificates = Certificates::generate();
    certificates.issue_certificate("long-lived", |params| {
        params.not_after = params.not_after.replace_year(9000).unwrap()
    });
    let read_certificates =
        |file| files::read_ca_certificates(Some(certificates.get_path(file)), None).unwrap();
    let leaf = read_certificates("long-lived.crt").remove(0);
    let expires_at = read_certificates("ca.crt")[0].expires_at();
    let is_trusted = |unix_seconds| {
        let now = UnixTime::since_unix_epoch(Duration::from_secs(unix_seconds));
        Verifier::new(read_certificates("ca.crt")).verify_client_cert(&leaf.der, &[], now).is_ok()
    };
    assert!(is_trusted(expires_at) && !is_trusted(expires_at + 1));
}
