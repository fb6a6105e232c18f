//! Builds rustls configurations from the `tls-` settings and their files.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::{ClientCertificates, Settings};
use rustls::client::Resumption;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};

use super::cipher_suites::CipherSuites;
use super::verify::{Certificate, Verifier};
use super::{TlsError, TlsErrors, files};

const EXPIRY_WARNING_PERIOD: Duration = Duration::from_secs(14 * 24 * 3600);

/// The rustls configurations built from the `tls-` settings and their files. A connection keeps the context
/// that it was opened with.
#[derive(Clone)]
pub struct TlsContext {
    pub(crate) settings: Arc<Settings>,
    pub(crate) server: Option<Arc<ServerConfig>>,
    pub(crate) client: Option<Arc<ClientConfig>>,
    /// The earliest expiry of this node's certificates, in Unix seconds.
    pub expires_at: Option<u64>,
    pub(super) file_versions: Vec<Option<files::FileVersion>>,
}

impl TlsContext {
    /// Reads the files that `settings` name. Returns every independent error, not only the first.
    pub fn load(settings: &Settings) -> Result<Self, TlsErrors> {
        let mut context = Self {
            settings: Arc::new(settings.clone()),
            server: None,
            client: None,
            expires_at: None,
            file_versions: read_file_versions(settings),
        };
        if !is_tls_enabled(settings) {
            return Ok(context);
        }
        let accepts_tls = settings.tls_port != 0;
        let connects_with_tls = settings.tls_replication || settings.tls_cluster;
        let resolve_path = |path: &Option<PathBuf>| path.as_ref().map(|path| settings.dir.join(path));
        let mut errors = Vec::new();
        let trusted = files::read_ca_certificates(
            resolve_path(&settings.tls_ca_cert_file),
            resolve_path(&settings.tls_ca_cert_dir),
        );
        let trusted = trusted.map_err(|error| errors.push(error)).unwrap_or_default();
        if errors.is_empty()
            && trusted.is_empty()
            && (connects_with_tls || settings.tls_auth_clients != ClientCertificates::No)
        {
            errors.push(TlsError::NoCaCertificate);
        }
        let load_identity =
            |prefix: &'static str, cert, key, password| match (resolve_path(cert), resolve_path(key)) {
                (Some(cert), Some(key)) => files::read_identity(&cert, &key, password, &trusted).map(Some),
                (None, None) => Ok(None),
                _ => Err(TlsError::IncompleteIdentity(prefix)),
            };
        let server_identity = load_identity(
            "tls",
            &settings.tls_cert_file,
            &settings.tls_key_file,
            &settings.tls_key_file_pass,
        );
        let client_identity = load_identity(
            "tls-client",
            &settings.tls_client_cert_file,
            &settings.tls_client_key_file,
            &settings.tls_client_key_file_pass,
        );
        let [server_identity, client_identity] = [server_identity, client_identity]
            .map(|result| result.map_err(|error| errors.push(error)).unwrap_or_default());
        let suites = CipherSuites::from_settings(settings).map_err(|error| errors.push(error));
        let (Ok(suites), true) = (suites, errors.is_empty()) else {
            return Err(TlsErrors(errors));
        };
        let leaf_certificates =
            server_identity.iter().chain(&client_identity).filter_map(|identity| identity.cert.first());
        context.expires_at =
            leaf_certificates.filter_map(|leaf| Some(Certificate::parse(leaf).ok()?.expires_at())).min();

        let verifier = Arc::new(
            Verifier::new(trusted)
                .with_name_check(settings.tls_verify_host_name)
                .with_optional_clients(settings.tls_auth_clients == ClientCertificates::Optional),
        );
        if accepts_tls {
            let server_identity =
                server_identity.clone().ok_or(TlsError::NoServerIdentity(settings.tls_port))?;
            context.server = Some(build_server_config(settings, &suites, verifier.clone(), server_identity)?);
        }
        if connects_with_tls {
            context.client =
                Some(build_client_config(&suites, verifier, client_identity.or(server_identity))?);
        }
        Ok(context)
    }

    /// Returns a warning if one of this node's certificates has expired or is about to.
    pub fn get_expiry_warning(&self) -> Option<String> {
        match self.expires_at?.checked_sub(crate::unix_millis() / 1000) {
            None => Some("this node's TLS certificate has expired".into()),
            Some(remaining_seconds) if remaining_seconds < EXPIRY_WARNING_PERIOD.as_secs() => Some(format!(
                "this node's TLS certificate expires within {} hours",
                remaining_seconds.div_ceil(3600)
            )),
            Some(_) => None,
        }
    }
}

pub(super) fn is_tls_enabled(settings: &Settings) -> bool {
    settings.tls_port != 0 || settings.tls_replication || settings.tls_cluster
}

pub(super) fn read_file_versions(settings: &Settings) -> Vec<Option<files::FileVersion>> {
    if !is_tls_enabled(settings) {
        return Vec::new();
    }
    let configured_paths = [
        &settings.tls_cert_file,
        &settings.tls_key_file,
        &settings.tls_client_cert_file,
        &settings.tls_client_key_file,
        &settings.tls_ca_cert_file,
    ];
    let directory = settings.tls_ca_cert_dir.iter().map(|directory| settings.dir.join(directory));
    let hashed_files =
        directory.flat_map(|directory| files::list_hashed_files(&directory).unwrap_or_default());
    configured_paths
        .into_iter()
        .flatten()
        .map(|path| settings.dir.join(path))
        .chain(hashed_files)
        .map(files::read_file_version)
        .collect()
}

/// Sessions are never resumed, so each connection is verified against the current CA certificates.
pub(super) fn build_server_config(
    settings: &Settings,
    suites: &CipherSuites,
    verifier: Arc<Verifier>,
    identity: Arc<CertifiedKey>,
) -> Result<Arc<ServerConfig>, TlsError> {
    let builder = suites.create_builder(ServerConfig::builder_with_provider)?;
    let builder = match settings.tls_auth_clients {
        ClientCertificates::No => builder.with_no_client_auth(),
        _ => builder.with_client_cert_verifier(verifier),
    };
    let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    config.ignore_client_order = settings.tls_prefer_server_ciphers;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

pub(super) fn build_client_config(
    suites: &CipherSuites,
    verifier: Arc<Verifier>,
    identity: Option<Arc<CertifiedKey>>,
) -> Result<Arc<ClientConfig>, TlsError> {
    let builder = suites.create_builder(ClientConfig::builder_with_provider)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}
