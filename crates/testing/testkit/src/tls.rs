//! Generated certificates and TLS clients.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tempfile::TempDir;

/// The only host name in the certificates. As in many deployments, it differs from the address that clients
/// connect to.
pub const CERTIFICATE_HOST_NAME: &str = "kvd.test";

/// A new certificate authority, and a directory with its `ca.crt` and with a `node.crt` and `node.key` that
/// it signed.
#[derive(Debug)]
pub struct Certificates {
    authority: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
    client: TlsClient,
}

/// A client configuration that trusts one authority and presents a certificate that it signed.
#[derive(Debug, Clone)]
pub struct TlsClient(Arc<ClientConfig>);

impl TlsClient {
    pub fn create_session(&self) -> ClientConnection {
        ClientConnection::new(self.0.clone(), CERTIFICATE_HOST_NAME.try_into().unwrap()).unwrap()
    }
}

fn generate_params_and_key(common_name: &str) -> (CertificateParams, KeyPair) {
    let mut params = CertificateParams::new([CERTIFICATE_HOST_NAME.into()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params, KeyPair::generate().unwrap())
}

impl Certificates {
    pub fn generate() -> Self {
        let dir = TempDir::with_prefix("kvd-certificates-").unwrap();
        let (mut params, key) = generate_params_and_key(&dir.path().file_name().unwrap().to_string_lossy());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, key).unwrap();
        fs::write(dir.path().join("ca.crt"), authority.pem()).unwrap();
        let client = issue_certificate(&authority, dir.path(), "node", |_| {});
        Self { authority, dir, client }
    }

    /// Writes `NAME.crt`, whose common name is `name`, and `NAME.key`.
    pub fn issue_certificate(&self, name: &str, configure: impl FnOnce(&mut CertificateParams)) -> TlsClient {
        issue_certificate(&self.authority, self.dir.path(), name, configure)
    }

    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.dir.path().join(file_name)
    }

    /// The client that presents `node.crt`.
    pub fn client(&self) -> &TlsClient {
        &self.client
    }

    /// Returns the TLS flags for redis-cli and for kvd's subcommands.
    pub fn build_cli_flags(&self) -> Vec<String> {
        let format_path = |file_name| self.get_path(file_name).display().to_string();
        [
            "--tls",
            "--cacert",
            &format_path("ca.crt"),
            "--cert",
            &format_path("node.crt"),
            "--key",
            &format_path("node.key"),
        ]
        .map(String::from)
        .into()
    }
}

fn issue_certificate(
    authority: &CertifiedIssuer<KeyPair>,
    dir: &Path,
    name: &str,
    configure: impl FnOnce(&mut CertificateParams),
) -> TlsClient {
    let (mut params, key) = generate_params_and_key(name);
    configure(&mut params);
    let certificate = params.signed_by(&key, authority).unwrap();
    fs::write(dir.join(format!("{name}.crt")), certificate.pem()).unwrap();
    fs::write(dir.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(authority.der().clone()).unwrap();
    #[expect(deprecated, reason = "only one provider is built")]
    let builder = ClientConfig::builder().with_root_certificates(roots);
    let config = builder
        .with_client_auth_cert(vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
    TlsClient(Arc::new(config.unwrap()))
}
