//! Decides whether the peer's certificate is trusted.
//!
//! webpki verifies chains. Redis deployments also rely on two kinds of certificate that OpenSSL accepts and
//! webpki does not, and these get narrow rules of their own: a self-signed one that is itself among the CA
//! certificates, and one of X.509 version 1 that a CA signed directly.

use std::sync::Arc;

use kvd_config::CertificateField;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage, RawPublicKeyEntity};
use x509_cert::certificate::{CertificateInner, Raw, TbsCertificateInner, Version};
use x509_cert::der::asn1::{AnyRef, BitStringRef, ObjectIdentifier};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{self, BasicConstraints};

use super::PemFileError;

/// A version 1 certificate has no extensions. Nothing longer is parsed before it is known to be trusted.
const MAX_VERSION_1_BYTES: usize = 4096;

/// Redis's own script for certificates marks their purpose with this extension alone.
const NETSCAPE_TYPE: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.113730.1.1");

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct CertificateRejection(String);

fn reject_certificate(reason: impl Into<String>) -> Error {
    CertificateError::Other(OtherError(Arc::new(CertificateRejection(reason.into())))).into()
}

#[derive(Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    parsed: CertificateInner<Raw>,
    key: SubjectPublicKeyInfoDer<'static>,
}

impl Certificate {
    pub fn parse(der: &CertificateDer) -> Result<Self, PemFileError> {
        let to_malformed_error = |_| PemFileError::MalformedCertificate;
        let parsed = CertificateInner::<Raw>::from_der(der).map_err(to_malformed_error)?;
        let key = parsed.tbs_certificate().subject_public_key_info().to_der().map_err(to_malformed_error)?;
        Ok(Self { der: der.clone().into_owned(), parsed, key: key.into() })
    }

    fn parse_peer(der: &CertificateDer) -> Result<Self, Error> {
        Self::parse(der).map_err(|_| CertificateError::BadEncoding.into())
    }

    fn tbs_certificate(&self) -> &TbsCertificateInner<Raw> {
        self.parsed.tbs_certificate()
    }

    /// In Unix seconds.
    pub fn expires_at(&self) -> u64 {
        self.tbs_certificate().validity().not_after.to_unix_duration().as_secs()
    }

    pub fn has_key(&self, key: &SubjectPublicKeyInfoDer) -> bool {
        self.key == *key
    }

    pub fn get_names(&self, field: CertificateField) -> Vec<String> {
        let to_uri = |name| match name {
            GeneralName::UniformResourceIdentifier(uri) => Some(uri.as_str().to_owned()),
            _ => None,
        };
        match field {
            CertificateField::Off => Vec::new(),
            CertificateField::CommonName => Vec::from_iter(
                self.tbs_certificate()
                    .subject()
                    .common_name()
                    .ok()
                    .flatten()
                    .map(|name| name.value().into_owned()),
            ),
            CertificateField::Uri => {
                let names = self.tbs_certificate().get_extension::<pkix::SubjectAltName>().ok().flatten();
                names.into_iter().flat_map(|(_, names)| names.0).filter_map(to_uri).collect()
            }
        }
    }

    /// Compares the subject and issuer names, and does not verify the signature.
    pub fn is_issuer_of(&self, other: &Self) -> bool {
        self.tbs_certificate().subject() == other.tbs_certificate().issuer()
    }

    pub fn is_root(&self) -> bool {
        self.is_issuer_of(self)
    }

    fn check_dates(&self, now: UnixTime) -> Result<(), Error> {
        if now.as_secs() < self.tbs_certificate().validity().not_before.to_unix_duration().as_secs() {
            Err(CertificateError::NotValidYet.into())
        } else if now.as_secs() > self.expires_at() {
            Err(CertificateError::Expired.into())
        } else {
            Ok(())
        }
    }

    /// An end-entity certificate in the CA file must not be able to sign others.
    fn can_sign(&self) -> bool {
        let (Ok(constraints), Ok(usage)) = (
            self.tbs_certificate().get_extension::<BasicConstraints>(),
            self.tbs_certificate().get_extension::<pkix::KeyUsage>(),
        ) else {
            return false;
        };
        let is_legacy_root =
            self.is_root() && (self.tbs_certificate().version() == Version::V1 || usage.is_some());
        constraints.map_or(is_legacy_root, |(_, constraints)| constraints.ca)
            && usage.is_none_or(|(_, usage)| usage.key_cert_sign())
    }

    fn is_valid_for(&self, side: Side) -> bool {
        let mut extensions = self.tbs_certificate().extensions().into_iter().flatten();
        extensions.find(|extension| extension.extn_id == NETSCAPE_TYPE).is_none_or(|extension| {
            let bits = BitStringRef::from_der(extension.extn_value.as_bytes());
            bits.is_ok_and(|bits| bits.bits().nth(side as usize) == Some(true))
        })
    }

    fn verify_signed_by(&self, issuer: &Self, algorithms: &WebPkiSupportedAlgorithms) -> Option<bool> {
        let tbs_certificate = self.tbs_certificate().to_der().ok()?;
        let signature = self.parsed.signature().as_bytes()?;
        let algorithm_id = self.tbs_certificate().signature().to_der().ok()?;
        let algorithm_id = AnyRef::from_der(&algorithm_id).ok()?.value();
        let key = RawPublicKeyEntity::try_from(&issuer.key).ok()?;
        let mut matching_algorithms = algorithms
            .all
            .iter()
            .filter(|algorithm| *algorithm.signature_alg_id() == *algorithm_id)
            .peekable();
        matching_algorithms.peek()?;
        Some(
            matching_algorithms
                .any(|algorithm| key.verify_signature(*algorithm, &tbs_certificate, signature).is_ok()),
        )
    }
}

/// In the order of the bits of [`NETSCAPE_TYPE`].
#[derive(Clone, Copy)]
enum Side {
    Client,
    Server,
}

#[derive(Debug)]
pub struct Verifier {
    /// Each trusted certificate, with its trust anchor if it may sign others.
    trusted: Vec<(Certificate, Option<TrustAnchor<'static>>)>,
    algorithms: WebPkiSupportedAlgorithms,
    checks_names: bool,
    is_client_cert_optional: bool,
    trusts_any_server: bool,
}

impl Verifier {
    pub fn new(trusted: Vec<Certificate>) -> Self {
        let with_anchor = |ca: Certificate| {
            let anchor = webpki::anchor_from_trusted_cert(&ca.der).ok().filter(|_| ca.can_sign());
            let anchor = anchor.map(|anchor| anchor.to_owned());
            (ca, anchor)
        };
        Self {
            trusted: trusted.into_iter().map(with_anchor).collect(),
            algorithms: super::cipher_suites::create_provider().signature_verification_algorithms,
            checks_names: false,
            is_client_cert_optional: false,
            trusts_any_server: false,
        }
    }

    pub fn insecure() -> Self {
        Self { trusts_any_server: true, ..Self::new(Vec::new()) }
    }

    pub fn with_name_check(self, checks_names: bool) -> Self {
        Self { checks_names, ..self }
    }

    pub fn with_optional_clients(self, is_client_cert_optional: bool) -> Self {
        Self { is_client_cert_optional, ..self }
    }

    fn find_valid_signers(
        &self,
        now: UnixTime,
    ) -> impl Iterator<Item = (&Certificate, &TrustAnchor<'static>)> {
        let unexpired = self.trusted.iter().filter(move |(ca, _)| ca.check_dates(now).is_ok());
        unexpired.filter_map(|(ca, anchor)| Some((ca, anchor.as_ref()?)))
    }

    fn verify_chain(
        &self,
        der: &CertificateDer,
        chain: &[CertificateDer],
        side: Side,
        now: UnixTime,
    ) -> Result<(), Error> {
        if let Some((trusted_root, _)) = self.trusted.iter().find(|(ca, _)| ca.der == *der && ca.is_root()) {
            return trusted_root.check_dates(now);
        }
        let leaf = match EndEntityCert::try_from(der) {
            Err(webpki::Error::UnsupportedCertVersion) if der.len() <= MAX_VERSION_1_BYTES => {
                return self.check_version_1(&Certificate::parse_peer(der)?, now);
            }
            leaf => leaf.map_err(convert_webpki_error)?,
        };
        let anchors: Vec<_> = self.find_valid_signers(now).map(|(_, anchor)| anchor.clone()).collect();
        let usage = match side {
            Side::Client => KeyUsage::client_auth(),
            Side::Server => KeyUsage::server_auth(),
        };
        leaf.verify_for_usage(self.algorithms.all, &anchors, chain, now, usage, None, None)
            .map_err(convert_webpki_error)?;
        if Certificate::parse_peer(der)?.is_valid_for(side) {
            Ok(())
        } else {
            Err(CertificateError::InvalidPurpose.into())
        }
    }

    fn check_version_1(&self, leaf: &Certificate, now: UnixTime) -> Result<(), Error> {
        if leaf.tbs_certificate().version() != Version::V1 || leaf.tbs_certificate().extensions().is_some() {
            return Err(CertificateError::BadEncoding.into());
        }
        leaf.check_dates(now)?;
        // Only webpki can enforce a CA's name constraints.
        let signers = self.find_valid_signers(now).filter(|(_, anchor)| anchor.name_constraints.is_none());
        for (ca, _) in signers.filter(|(ca, _)| ca.is_issuer_of(leaf)) {
            if leaf.verify_signed_by(ca, &self.algorithms).ok_or_else(create_unsupported_signature_error)? {
                return Ok(());
            }
        }
        Err(reject_certificate(
            "is of X.509 version 1, and not signed directly by a trusted CA without name \
             constraints; list its issuer as a CA, or reissue it as version 3",
        ))
    }

    fn check_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let certificate = Certificate::parse_peer(der)?;
        let key = RawPublicKeyEntity::try_from(&certificate.key).map_err(convert_webpki_error)?;
        let matching_algorithms =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = matching_algorithms.flat_map(|(_, algorithms)| *algorithms);
        if algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }
}

fn create_unsupported_signature_error() -> Error {
    reject_certificate(
        "is signed by an algorithm that is not supported, such as SHA-1; reissue it with SHA-256",
    )
}

fn convert_webpki_error(error: webpki::Error) -> Error {
    use webpki::Error::*;
    match error {
        UnknownIssuer => CertificateError::UnknownIssuer.into(),
        CertExpired { .. } => CertificateError::Expired.into(),
        CertNotValidYet { .. } => CertificateError::NotValidYet.into(),
        InvalidSignatureForPublicKey => CertificateError::BadSignature.into(),
        RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose.into(),
        UnsupportedSignatureAlgorithmContext(_) | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            create_unsupported_signature_error()
        }
        CaUsedAsEndEntity => {
            reject_certificate("is a CA certificate (CA:TRUE), and not a trusted self-signed one")
        }
        EndEntityUsedAsCa => reject_certificate("is signed by a certificate that is not a CA"),
        other => reject_certificate(format!("is not valid ({other})")),
    }
}

/// The methods that both traits have. They use the raw public key, which a certificate of any version has.
macro_rules! check_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            der: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.check_tls12_signature(message, der, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            der: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = Certificate::parse_peer(der)?.key;
            verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.trusts_any_server {
            self.verify_chain(der, chain, Side::Server, now)?;
        }
        let has_name = || EndEntityCert::try_from(der)?.verify_is_valid_for_subject_name(name);
        if self.checks_names && has_name().is_err() {
            return Err(reject_certificate(format!(
                "does not list {} as a subject alternative name",
                name.to_str()
            )));
        }
        Ok(ServerCertVerified::assertion())
    }

    check_handshake_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        !self.is_client_cert_optional
    }

    /// No CA names are sent, as in Redis: some clients would withhold a certificate that does not match them.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        der: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify_chain(der, chain, Side::Client, now).map(|()| ClientCertVerified::assertion())
    }

    check_handshake_signatures!();
}
