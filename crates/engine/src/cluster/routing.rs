//! The daemon's description of which node serves each slot.

use kvd_config::{EndpointType, Settings};

use crate::PeerInfo;

/// Where clients reach a node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeAddress {
    /// Its IP address for clients that do not connect by IPv6.
    pub ip: String,
    /// Its IP address for those that do.
    pub ip_for_ipv6_clients: String,
    /// Its announced host name, or an empty string.
    pub hostname: String,
    /// Its port without TLS, or 0.
    pub port: u16,
    /// Its port with TLS, or 0.
    pub tls_port: u16,
}

impl NodeAddress {
    /// Returns the IP address for the client at `peer`.
    pub fn get_ip(&self, peer: &PeerInfo) -> &str {
        if peer.address.starts_with('[') { &self.ip_for_ipv6_clients } else { &self.ip }
    }

    /// Returns the host that `cluster-preferred-endpoint-type` selects. As in Redis, it is `?` for a missing
    /// host name, and empty for `unknown-endpoint`.
    pub fn get_endpoint(&self, peer: &PeerInfo, settings: &Settings) -> &str {
        match settings.cluster_preferred_endpoint_type {
            EndpointType::Ip => self.get_ip(peer),
            EndpointType::Hostname if self.hostname.is_empty() => "?",
            EndpointType::Hostname => &self.hostname,
            EndpointType::Unknown => "",
        }
    }

    /// Whether `host` and `port`, as a client gives them, name this node.
    pub fn matches(&self, host: &[u8], port: &[u8]) -> bool {
        [&self.ip, &self.ip_for_ipv6_clients, &self.hostname].iter().any(|name| name.as_bytes() == host)
            && [self.port, self.tls_port]
                .iter()
                .any(|&number| kvd_resp::parse_i64(port) == Some(number.into()))
    }

    /// Returns the port for a client whose connection `is_tls`, or the other port if the node has only that.
    pub fn get_port(&self, is_tls: bool) -> u16 {
        if self.port == 0 || is_tls && self.tls_port != 0 { self.tls_port } else { self.port }
    }
}

/// A route that names masters by the addresses that clients are given.
pub type Route = kvd_slots::Route<NodeAddress>;
/// The routes of all slots.
pub type Routing = kvd_slots::Routing<NodeAddress>;
