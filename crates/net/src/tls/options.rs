//! The TLS flags of the command-line tools, named as redis-cli names them.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::cipher_suites::CipherSuites;
use super::context::build_client_config;
use super::verify::{Certificate, Verifier};
use super::{TlsError, files};
use crate::Dialer;

/// How a command-line tool connects with TLS.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "TLS", about = None, long_about = None)]
pub struct TlsOptions {
    /// Connect with TLS. Each of the flags below implies it
    #[arg(long)]
    pub tls: bool,
    /// Trust the CA certificates in this file instead of the system's
    #[arg(long, value_name = "FILE", env = "KVD_TLS_CACERT")]
    pub cacert: Option<PathBuf>,
    /// Trust the CA certificates in this directory, which 'openssl rehash' has prepared
    #[arg(long, value_name = "DIRECTORY")]
    pub cacertdir: Option<PathBuf>,
    /// The client certificate
    #[arg(long, value_name = "FILE", env = "KVD_TLS_CERT")]
    pub cert: Option<PathBuf>,
    /// Its key, if that is in another file. KVD_TLS_KEY_PASS gives a passphrase
    #[arg(long, value_name = "FILE", env = "KVD_TLS_KEY", requires = "cert")]
    pub key: Option<PathBuf>,
    /// The server name to send and verify instead of the host
    #[arg(long, value_name = "NAME")]
    pub sni: Option<String>,
    /// Require the server's name in its certificate. Always on with the system's CA certificates
    #[arg(long)]
    pub verify_host_name: bool,
    /// Accept any certificate, which lets a man in the middle read passwords and data
    #[arg(long, conflicts_with = "verify_host_name")]
    pub insecure: bool,
}

impl TlsOptions {
    /// Returns a plain TCP dialer if no flag was given.
    pub fn create_dialer(&self) -> io::Result<Dialer> {
        let has_file = self.cacert.is_some() || self.cacertdir.is_some() || self.cert.is_some();
        if self.tls || has_file || self.sni.is_some() || self.verify_host_name || self.insecure {
            self.create_tls_dialer().map_err(io::Error::other)
        } else {
            Ok(Dialer::default())
        }
    }

    fn create_tls_dialer(&self) -> Result<Dialer, TlsError> {
        let trusted = files::read_ca_certificates(self.cacert.clone(), self.cacertdir.clone())?;
        let password = std::env::var_os("KVD_TLS_KEY_PASS").unwrap_or_default();
        let identity = self.cert.as_ref().map(|cert| {
            files::read_identity(
                cert,
                self.key.as_ref().unwrap_or(cert),
                password.as_encoded_bytes(),
                &trusted,
            )
        });
        let verifier = if self.insecure {
            Verifier::insecure()
        } else if trusted.is_empty() {
            // A public CA signs certificates for anybody, so here only the host name identifies the server.
            let system_certificates = rustls_native_certs::load_native_certs().certs;
            Verifier::new(system_certificates.iter().filter_map(|der| Certificate::parse(der).ok()).collect())
                .with_name_check(true)
        } else {
            Verifier::new(trusted).with_name_check(self.verify_host_name)
        };
        let config =
            build_client_config(&CipherSuites::default(), Arc::new(verifier), identity.transpose()?)?;
        Ok(Dialer::with_tls_config(config, self.sni.clone()))
    }
}
