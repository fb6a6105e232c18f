//! The address that this node announces, and the one that clients are given for any node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use kvd_cluster::NodeAddress;
use kvd_config::Settings;
use kvd_failover::DirectoryId;

// The attributes have the names that Redis and Valkey use in nodes.conf.
pub const NODE_NAME: &str = "nodename";
const CLIENT_IPV4: &str = "client-ipv4";
const CLIENT_IPV6: &str = "client-ipv6";
const CLIENT_PORT: &str = "client-tcp-port";
const CLIENT_TLS_PORT: &str = "client-tls-port";

/// `directory_id` is that of `dir` at the start, since the node's files stay there.
pub fn build_core_settings(settings: &Settings, directory_id: Option<DirectoryId>) -> kvd_cluster::Settings {
    let select_port = |announced_port, port| if announced_port != 0 { announced_port } else { port };
    let format_port = |port: u16| (port != 0).then(|| port.to_string());
    let (port, tls_port) = match (settings.cluster_announce_port, settings.cluster_announce_tls_port) {
        // As in Redis, `cluster-announce-port` alone stands for the port that the cluster uses.
        (port @ 1.., 0) if settings.tls_cluster => (settings.port, port),
        (port, tls_port) => (select_port(port, settings.port), select_port(tls_port, settings.tls_port)),
    };
    let attributes = [
        (NODE_NAME, settings.cluster_announce_human_nodename.clone()),
        (NodeAddress::ZONE, format_zone(&settings.availability_zone)),
        (CLIENT_IPV4, settings.cluster_announce_client_ipv4.map(|ip| ip.to_string())),
        (CLIENT_IPV6, settings.cluster_announce_client_ipv6.map(|ip| ip.to_string())),
        (CLIENT_PORT, format_port(settings.cluster_announce_client_port)),
        (CLIENT_TLS_PORT, format_port(settings.cluster_announce_client_tls_port)),
    ];
    kvd_cluster::Settings {
        address: NodeAddress {
            ip: settings.cluster_announce_ip.clone().unwrap_or_default(),
            hostname: settings.cluster_announce_hostname.clone().unwrap_or_default(),
            port,
            tls_port,
            bus_port: select_port(settings.cluster_announce_bus_port, settings.get_bus_port().unwrap_or(0)),
            attributes: BTreeMap::from_iter(
                attributes.into_iter().filter_map(|(name, value)| Some((name.into(), value?))),
            ),
        },
        replication_port: if settings.tls_replication && tls_port != 0 { tls_port } else { port },
        node_timeout: settings.get_node_timeout(),
        requires_full_coverage: settings.cluster_require_full_coverage,
        directory_id,
    }
}

/// The setting takes any text, but a field of nodes.conf cannot have separators.
fn format_zone(zone: &[u8]) -> Option<String> {
    let zone = String::from_utf8_lossy(zone);
    let zone = &zone[..zone.floor_char_boundary(255)];
    let is_separator = |character: char| !NodeAddress::is_valid_field(character.encode_utf8(&mut [0; 4]));
    (!zone.is_empty()).then(|| zone.replace(is_separator, "_"))
}

/// Applies the node's `cluster-announce-client-` settings.
pub fn to_client_address(address: &NodeAddress) -> kvd_engine::NodeAddress {
    let attributes = &address.attributes;
    let get_ip = |name| attributes.get(name).filter(|ip| !ip.is_empty()).unwrap_or(&address.ip).clone();
    let get_port = |name| attributes.get(name).and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    kvd_engine::NodeAddress {
        ip: get_ip(CLIENT_IPV4),
        ip_for_ipv6_clients: get_ip(CLIENT_IPV6),
        hostname: address.hostname.clone(),
        port: get_port(CLIENT_PORT).unwrap_or(address.port),
        tls_port: get_port(CLIENT_TLS_PORT).unwrap_or(address.tls_port),
    }
}

/// Returns the IP address to announce, given the source address of an outgoing link. The kernel selects that by
/// its routes, so the node may not listen on it.
pub fn select_listening_ip(source_ip: IpAddr, settings: &Settings) -> IpAddr {
    let parse_host = |host: &str| match host {
        "*" => Some(IpAddr::from([0; 4])),
        "::*" => Some(IpAddr::from([0; 16])),
        host => host.parse().ok(),
    };
    let bound_ips: Option<Vec<_>> =
        settings.bind.addresses.iter().map(|bind| parse_host(&bind.host)).collect();
    // A host name in `bind` may stand for the source address.
    let bound_ips =
        bound_ips.unwrap_or_default().into_iter().filter(|ip| ip.is_ipv4() == source_ip.is_ipv4());
    let best_ip = bound_ips.min_by_key(|ip| {
        (!ip.is_unspecified() && *ip != source_ip, ip.is_loopback() != source_ip.is_loopback())
    });
    best_ip.filter(|ip| !ip.is_unspecified()).unwrap_or(source_ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn announced_ip_is_one_that_the_node_listens_on() {
        for (bind, source_ip, expected_ip) in [
            ("* -::*", "10.0.0.1", "10.0.0.1"),
            ("10.0.0.2 10.0.0.1", "10.0.0.1", "10.0.0.1"),
            ("127.0.0.1 ::1 10.0.0.2", "10.0.0.1", "10.0.0.2"),
            ("127.0.0.2", "127.0.0.1", "127.0.0.2"),
            ("127.0.0.1 node.example", "10.0.0.1", "10.0.0.1"),
        ] {
            let mut settings = Settings::default();
            settings.set(&[(b"bind", bind.as_bytes())]).unwrap();
            assert_eq!(select_listening_ip(source_ip.parse().unwrap(), &settings).to_string(), expected_ip);
        }
    }
}
