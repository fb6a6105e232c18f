//! Reads certificates and keys from PEM files.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::sign::CertifiedKey;

use super::verify::Certificate;
use super::{PemFileError, TlsError};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_CHAIN_LENGTH: usize = 8;

/// Changes when a file is written or replaced, or its link points to another.
#[derive(Clone, PartialEq)]
pub struct FileVersion {
    device: u64,
    inode: u64,
    len: u64,
    ctime_seconds: i64,
    ctime_nanos: i64,
}

/// Returns `None` if the file's metadata cannot be read.
pub fn read_file_version(path: PathBuf) -> Option<FileVersion> {
    let file = path.metadata().ok()?;
    Some(FileVersion {
        device: file.dev(),
        inode: file.ino(),
        len: file.len(),
        ctime_seconds: file.ctime(),
        ctime_nanos: file.ctime_nsec(),
    })
}

fn read_pem_file(path: &Path) -> Result<String, TlsError> {
    let read_text = || {
        // Reading a pipe or a device could block the engine forever.
        if path.metadata().map(|file| !file.is_file() || file.len() > MAX_FILE_BYTES)? {
            return Err(PemFileError::NotRegularFile);
        }
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
    };
    read_text().map_err(|error| error.with_path(path))
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    match CertificateDer::pem_slice_iter(read_pem_file(path)?.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        Ok(_) => Err(PemFileError::NoCertificate.with_path(path)),
        Err(_) => Err(PemFileError::InvalidPem.with_path(path)),
    }
}

/// Lists the files that OpenSSL would read in a CA directory: those named like `1a2b3c4d.0`.
pub fn list_hashed_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let is_hashed = |name: &str| {
        name.split_once('.').is_some_and(|(hash, number)| {
            hash.len() == 8 && u32::from_str_radix(hash, 16).is_ok() && number.parse::<u32>().is_ok()
        })
    };
    let entries = directory.read_dir()?.collect::<io::Result<Vec<_>>>()?.into_iter();
    let entries = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_hashed));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path.exists()).collect();
    paths.sort();
    Ok(paths)
}

pub fn read_ca_certificates(
    file: Option<PathBuf>,
    directory: Option<PathBuf>,
) -> Result<Vec<Certificate>, TlsError> {
    let mut paths = Vec::from_iter(file);
    if let Some(directory) = directory {
        paths.extend(
            list_hashed_files(&directory).map_err(|error| PemFileError::Io(error).with_path(&directory))?,
        );
        if paths.is_empty() {
            return Err(PemFileError::NoHashedFile.with_path(&directory));
        }
    }
    let mut certificates = Vec::new();
    for path in paths {
        for der in read_certificates(&path)? {
            certificates.push(Certificate::parse(&der).map_err(|cause| cause.with_path(&path))?);
        }
    }
    Ok(certificates)
}

/// Reads a certificate with its chain and its key.
pub fn read_identity(
    cert_path: &Path,
    key_path: &Path,
    password: &[u8],
    trusted: &[Certificate],
) -> Result<Arc<CertifiedKey>, TlsError> {
    let mut chain = read_certificates(cert_path)?;
    let leaf = Certificate::parse(&chain[0]).map_err(|cause| cause.with_path(cert_path))?;
    let signer = parse_private_key(&read_pem_file(key_path)?, password)
        .and_then(|der| any_supported_type(&der).or(Err(PemFileError::UnsupportedKey)));
    let signer = signer.map_err(|cause| cause.with_path(key_path))?;
    if signer.public_key().is_some_and(|public_key| !leaf.has_key(&public_key)) {
        return Err(PemFileError::KeyMismatch(cert_path.into()).with_path(key_path));
    }
    // Like OpenSSL, complete a single certificate with the intermediates from the CA file.
    if chain.len() == 1 {
        let find_issuer =
            |child: &&Certificate| trusted.iter().find(|ca| ca.is_issuer_of(child) && !ca.is_root());
        let issuers = std::iter::successors(find_issuer(&&leaf), find_issuer).take(MAX_CHAIN_LENGTH);
        chain.extend(issuers.map(|ca| ca.der.clone()));
    }
    Ok(Arc::new(CertifiedKey::new(chain, signer)))
}

fn parse_private_key(pem: &str, password: &[u8]) -> Result<PrivateKeyDer<'static>, PemFileError> {
    const ENCRYPTED_LABEL: &str = "ENCRYPTED PRIVATE KEY";
    if pem.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(PemFileError::LegacyEncryption);
    }

    if !pem.contains(ENCRYPTED_LABEL) {
        return PrivateKeyDer::from_pem_slice(pem.as_bytes()).or(Err(PemFileError::NoPrivateKey));
    }
    if password.is_empty() {
        return Err(PemFileError::NoPassphrase);
    }
    // The PEM reader skips labels that it does not know.
    let encrypted_der =
        PrivatePkcs8KeyDer::from_pem_slice(pem.replace(ENCRYPTED_LABEL, "PRIVATE KEY").as_bytes());
    let encrypted_der = encrypted_der.or(Err(PemFileError::NoPrivateKey))?;
    let key = EncryptedPrivateKeyInfoRef::try_from(encrypted_der.secret_pkcs8_der())
        .or(Err(PemFileError::UnsupportedEncryption))?
        .decrypt(password)
        .or(Err(PemFileError::WrongPassphrase))?;
    Ok(PrivatePkcs8KeyDer::from(key.as_bytes().to_vec()).into())
}
