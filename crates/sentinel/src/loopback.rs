//! Rewrites loopback addresses in replies and events, since a remote client would connect to its own host.

use std::net::SocketAddr;

use kvd_engine::PeerInfo;
use kvd_failover::{Event, is_loopback_host};

/// Replaces loopback hosts for one client.
pub(crate) struct LoopbackMapping {
    /// The address at which the client reaches this host. `None` for a local client.
    external_host: Option<String>,
}

impl LoopbackMapping {
    pub fn new(peer: &PeerInfo, announced_host: Option<&str>) -> Self {
        let parse_ip = |address: &str| Some(address.parse::<SocketAddr>().ok()?.ip().to_canonical());
        let local_ip =
            parse_ip(&peer.local_address).filter(|ip| !peer.is_local && Some(*ip) != parse_ip(&peer.address));
        Self { external_host: local_ip.map(|ip| announced_host.map_or_else(|| ip.to_string(), String::from)) }
    }

    pub fn map_host<'a>(&'a self, host: &'a str) -> &'a str {
        self.external_host.as_deref().filter(|_| is_loopback_host(host)).unwrap_or(host)
    }

    pub fn format_event(&self, event: &Event) -> String {
        event.format_message(|host| self.map_host(host))
    }
}

#[cfg(test)]
mod tests {
    use kvd_failover::Endpoint;

    use super::*;

    #[test]
    fn only_remote_clients_receive_the_external_address() {
        let event = Event::SwitchMaster {
            group: "localhost".into(),
            old_master: Endpoint::new("::1", 1),
            new_master: Endpoint::new("10.0.0.2", 2),
        };
        let format_event = |address: &str, announced_host| {
            let peer = PeerInfo {
                address: address.into(),
                local_address: "10.0.0.1:26379".into(),
                ..PeerInfo::default()
            };
            LoopbackMapping::new(&peer, announced_host).format_event(&event)
        };
        assert_eq!(format_event("10.0.0.9:50000", None), "localhost 10.0.0.1 1 10.0.0.2 2");
        assert_eq!(format_event("10.0.0.9:50000", Some("outside")), "localhost outside 1 10.0.0.2 2");
        assert_eq!(format_event("10.0.0.1:50000", Some("outside")), "localhost ::1 1 10.0.0.2 2");
    }
}
