//! The address type that the settings and the failover state machines share.

#![warn(missing_docs)]

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The address on which a server or a sentinel listens.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    /// An IP address or a host name.
    #[serde(deserialize_with = "deserialize_host")]
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

/// Why a text is not `HOST:PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    /// The host or the port is absent.
    #[error("expected HOST:PORT")]
    MissingHostOrPort,
    /// The host contains a colon and is not in brackets.
    #[error("with an IPv6 address, write [ADDRESS]:PORT")]
    UnbracketedIpv6,
    /// The port is not a 16-bit number.
    #[error("the port must be a number up to 65535")]
    InvalidPort,
}

impl Endpoint {
    /// Creates an endpoint without validating `host` or `port`.
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Endpoint { host: host.into(), port }
    }

    /// Parses an address received from the network. Hosts are written to events, hello messages and config
    /// files, so this returns `None` for any `host` that cannot be an IP address or a host name, and for port
    /// 0.
    pub fn parse(host: &str, port: &str) -> Option<Self> {
        let is_valid_host = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte));
        let port = port.parse().ok().filter(|&port| port != 0)?;
        (is_valid_host && (1..=255).contains(&host.len())).then(|| Endpoint::new(host, port))
    }

    /// Parses `host:port` or `[host]:port`, with the checks of [`Endpoint::parse`].
    pub fn parse_host_port(text: &str) -> Option<Self> {
        let (host, port) = Endpoint::split_host_port(text).ok()?;
        Endpoint::parse(host, port)
    }

    /// Splits `HOST:PORT` or `[IPV6]:PORT` into the host and the port, without validating either.
    pub fn split_host_port(text: &str) -> Result<(&str, &str), AddressError> {
        let parts = text.rsplit_once(':').filter(|(host, port)| !host.is_empty() && !port.ends_with(']'));
        let (host, port) = parts.ok_or(AddressError::MissingHostOrPort)?;
        match host.strip_circumfix('[', ']') {
            Some(host) => Ok((host, port)),
            None if host.contains(':') => Err(AddressError::UnbracketedIpv6),
            None => Ok((host, port)),
        }
    }
}

/// Parses `HOST:PORT` or `[IPV6]:PORT` from an operator. The host is not validated.
impl FromStr for Endpoint {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = Endpoint::split_host_port(text)?;
        Ok(Endpoint::new(host, port.parse().or(Err(AddressError::InvalidPort))?))
    }
}

fn deserialize_host<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let host = String::deserialize(deserializer)?;
    if host.contains(|character: char| character.is_control() || character.is_whitespace()) {
        return Err(serde::de::Error::custom(format!(
            "host {host:?} contains white space or a control character"
        )));
    }
    Ok(host)
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Endpoint { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
