//! Why TLS cannot be set up. An error names the file or the setting, and never quotes a file's contents.

use std::io;
use std::path::{Path, PathBuf};

/// An invalid TLS setting or file.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// A certificate or key file, or a CA directory, cannot be used.
    #[error("{}: {cause}", .path.display())]
    File {
        /// The file or directory.
        path: PathBuf,
        /// What is wrong with it.
        cause: PemFileError,
    },
    /// Peers must be verified, but no CA certificate is configured.
    #[error("set tls-ca-cert-file or tls-ca-cert-dir: a CA certificate is needed to verify peers")]
    NoCaCertificate,
    /// Only one of the two settings with this prefix is set.
    #[error("set both {0}-cert-file and {0}-key-file")]
    IncompleteIdentity(&'static str),
    /// `tls-port` has this value, but there is no certificate to present.
    #[error("tls-port needs tls-cert-file and tls-key-file (tls-port is {0})")]
    NoServerIdentity(u16),
    /// `tls-protocols` has this value, which names an unknown version.
    #[error("tls-protocols is '{0}'; it takes TLSv1.2 and TLSv1.3, separated by a space")]
    UnknownProtocol(String),
    /// `tls-protocols` has this value, which allows only versions before TLS 1.2.
    #[error("tls-protocols is '{0}', but must include TLSv1.2 or TLSv1.3: older versions are not supported")]
    ObsoleteProtocols(String),
    /// A cipher list selects no supported suite.
    #[error("{setting} is '{list}', which allows none of the supported suites: {}", .supported.join(", "))]
    NoCipherSuite {
        /// `tls-ciphers` or `tls-ciphersuites`.
        setting: &'static str,
        /// The setting's value.
        list: String,
        /// The suites that the setting can select.
        supported: Vec<&'static str>,
    },
    /// rustls rejects the combination of versions and suites.
    #[error(transparent)]
    Rustls(#[from] rustls::Error),
}

/// What is wrong with a certificate or key file.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum PemFileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("must be a regular file of at most 16 MiB")]
    NotRegularFile,
    #[error("the file has no certificate in PEM format")]
    NoCertificate,
    #[error("the PEM text is corrupt or truncated")]
    InvalidPem,
    #[error("a certificate is malformed")]
    MalformedCertificate,
    #[error("the directory has no file that is named by its hash; run 'openssl rehash' on it")]
    NoHashedFile,
    #[error("the file has no private key in PEM format")]
    NoPrivateKey,
    #[error("the key must be RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519")]
    UnsupportedKey,
    #[error("the key does not match the first certificate in {}", .0.display())]
    KeyMismatch(PathBuf),
    #[error("the key is encrypted in OpenSSL's legacy format; convert it with 'openssl pkcs8 -topk8'")]
    LegacyEncryption,
    #[error("the key's encryption is not supported; convert it with 'openssl pkcs8 -topk8'")]
    UnsupportedEncryption,
    #[error("the key is encrypted, and no passphrase is set")]
    NoPassphrase,
    #[error("the passphrase does not decrypt the key")]
    WrongPassphrase,
}

impl PemFileError {
    pub(super) fn with_path(self, path: &Path) -> TlsError {
        TlsError::File { path: path.into(), cause: self }
    }
}

/// One or more independent errors in a daemon's TLS settings.
#[derive(Debug, thiserror::Error)]
#[error("{}", Vec::from_iter(.0.iter().map(TlsError::to_string)).join("; also: "))]
pub struct TlsErrors(pub Vec<TlsError>);

impl From<TlsError> for TlsErrors {
    fn from(error: TlsError) -> Self {
        Self(vec![error])
    }
}
