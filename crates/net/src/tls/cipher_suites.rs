//! Protocol versions and cipher suites, selected with OpenSSL's names from those that rustls has.

use std::sync::Arc;

use kvd_config::Settings;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::cipher_suite::*;
use rustls::version::{TLS12, TLS13};
use rustls::{
    ConfigBuilder, ConfigSide, SupportedCipherSuite, SupportedProtocolVersion, WantsVerifier, WantsVersions,
};

use super::TlsError;

/// A suite's name, and the classes that it is in.
type NamedSuite = (&'static str, &'static str, SupportedCipherSuite);

const COMMON_CLASSES: &str = "ALL DEFAULT HIGH PROFILE=SYSTEM TLSv1.2 ECDH ECDHE EECDH kECDHE kEECDH";

#[rustfmt::skip]
static TLS12_SUITES: [NamedSuite; 6] = [
    ("ECDHE-ECDSA-AES256-GCM-SHA384", "aECDSA ECDSA AES AES256 AESGCM", TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-ECDSA-AES128-GCM-SHA256", "aECDSA ECDSA AES AES128 AESGCM", TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-ECDSA-CHACHA20-POLY1305", "aECDSA ECDSA CHACHA20", TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("ECDHE-RSA-AES256-GCM-SHA384", "aRSA AES AES256 AESGCM", TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-RSA-AES128-GCM-SHA256", "aRSA AES AES128 AESGCM", TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-RSA-CHACHA20-POLY1305", "aRSA CHACHA20", TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];

static TLS13_SUITES: [NamedSuite; 3] = [
    ("TLS_AES_256_GCM_SHA384", "", TLS13_AES_256_GCM_SHA384),
    ("TLS_AES_128_GCM_SHA256", "", TLS13_AES_128_GCM_SHA256),
    ("TLS_CHACHA20_POLY1305_SHA256", "", TLS13_CHACHA20_POLY1305_SHA256),
];

/// Returns the cryptography that every TLS connection uses.
#[expect(deprecated, reason = "ring lacks only post-quantum key exchange, and builds far faster than aws-lc")]
pub fn create_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub struct CipherSuites {
    provider: Arc<CryptoProvider>,
    versions: Vec<&'static SupportedProtocolVersion>,
}

impl Default for CipherSuites {
    fn default() -> Self {
        Self { provider: Arc::new(create_provider()), versions: vec![&TLS13, &TLS12] }
    }
}

impl CipherSuites {
    pub fn from_settings(settings: &Settings) -> Result<Self, TlsError> {
        let protocol_list = String::from_utf8_lossy(&settings.tls_protocols);
        let protocols = protocol_list.to_lowercase();
        let protocols: Vec<_> = protocols.split_whitespace().collect();
        if !protocols.iter().all(|name| ["tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"].contains(name)) {
            return Err(TlsError::UnknownProtocol(protocol_list.into()));
        }
        let mut versions = Vec::new();
        let mut cipher_suites = Vec::new();
        for (protocol, version, setting, list, supported) in [
            ("tlsv1.3", &TLS13, "tls-ciphersuites", &settings.tls_ciphersuites, &TLS13_SUITES[..]),
            ("tlsv1.2", &TLS12, "tls-ciphers", &settings.tls_ciphers, &TLS12_SUITES),
        ] {
            if protocols.is_empty() || protocols.contains(&protocol) {
                let list = String::from_utf8_lossy(list);
                let selected = select_suites(&list, supported);
                if selected.is_empty() {
                    let supported = supported.iter().map(|(name, ..)| *name).collect();
                    return Err(TlsError::NoCipherSuite { setting, list: list.into(), supported });
                }
                versions.push(version);
                cipher_suites.extend(selected.iter().map(|(.., suite)| *suite));
            }
        }
        if versions.is_empty() {
            return Err(TlsError::ObsoleteProtocols(protocol_list.into()));
        }
        Ok(Self { provider: Arc::new(CryptoProvider { cipher_suites, ..create_provider() }), versions })
    }

    pub fn create_builder<S: ConfigSide>(
        &self,
        builder: fn(Arc<CryptoProvider>) -> ConfigBuilder<S, WantsVersions>,
    ) -> Result<ConfigBuilder<S, WantsVerifier>, TlsError> {
        builder(self.provider.clone()).with_protocol_versions(&self.versions).map_err(TlsError::Rustls)
    }
}

/// Follows a cipher list: a term adds suites, `-` removes them, `!` bans them and `+` moves them last.
fn select_suites(list: &str, supported: &'static [NamedSuite]) -> Vec<&'static NamedSuite> {
    let mut selected = Vec::<&NamedSuite>::new();
    let mut allowed = Vec::from_iter(supported);
    for term in if list.is_empty() { "ALL" } else { list }.split([':', ',', ' ']) {
        let matches_term = |(name, classes, _): &NamedSuite| {
            let list_aliases = || classes.split_whitespace().chain(COMMON_CLASSES.split(' ')).chain([*name]);
            term.trim_start_matches(['!', '-', '+'])
                .split('+')
                .all(|part| list_aliases().any(|alias| alias == part))
        };
        match term.chars().next() {
            Some('!') => [&mut selected, &mut allowed]
                .into_iter()
                .for_each(|set| set.retain(|suite| !matches_term(suite))),
            Some('-') => selected.retain(|suite| !matches_term(suite)),
            Some('+') => selected.sort_by_key(|suite| matches_term(suite)),
            _ => {
                for suite in allowed.iter().filter(|suite| matches_term(suite)) {
                    selected.extend(selected.iter().all(|other| other.0 != suite.0).then_some(suite));
                }
            }
        }
    }
    selected
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cipher_lists_follow_openssl_semantics() {
        let select_names =
            |list| Vec::from_iter(select_suites(list, &TLS12_SUITES).iter().map(|suite| suite.0)).join(":");
        assert_eq!(select_names("DEFAULT:!MEDIUM"), select_names(""));
        assert_eq!(select_names("HIGH:!aNULL:!MD5:!RSA:@STRENGTH"), select_names(""));
        assert_eq!(select_names("EECDH+aRSA+AESGCM:!AES128:aRSA+AES"), "ECDHE-RSA-AES256-GCM-SHA384");
        assert_eq!(
            select_names("aRSA,-AES256,+AES,ECDHE-ECDSA-CHACHA20-POLY1305"),
            "ECDHE-RSA-CHACHA20-POLY1305:ECDHE-RSA-AES128-GCM-SHA256:ECDHE-ECDSA-CHACHA20-POLY1305"
        );
        assert_eq!(select_names("AES256-SHA:DHE-RSA-AES128-GCM-SHA256"), "");
    }
}
