//! The resolved addresses of host names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use crate::Endpoint;

/// The last resolved IP address of each host name. The shell resolves names in the background, so no caller
/// waits for DNS.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DnsCache {
    addresses: BTreeMap<String, Option<IpAddr>>,
    announce_hostnames: bool,
}

impl DnsCache {
    pub(crate) fn new(announce_hostnames: bool) -> Self {
        DnsCache { addresses: BTreeMap::new(), announce_hostnames }
    }

    pub(crate) fn set_announce_hostnames(&mut self, is_enabled: bool) {
        self.announce_hostnames = is_enabled;
    }

    /// Adds `host` if it is a name rather than an IP address. Returns whether it is new.
    pub(crate) fn insert_host(&mut self, host: &str) -> bool {
        let is_new = host.parse::<IpAddr>().is_err() && !self.addresses.contains_key(host);
        if is_new {
            self.addresses.insert(host.to_owned(), None);
        }
        is_new
    }

    pub(crate) fn set_address(&mut self, host: String, ip: IpAddr) {
        self.addresses.entry(host).and_modify(|address| *address = Some(ip));
    }

    /// Removes the names that are not in `used_hosts`, and returns them.
    pub(crate) fn retain_hosts(&mut self, used_hosts: &BTreeSet<&str>) -> Vec<String> {
        let unused_hosts =
            Vec::from_iter(self.addresses.keys().filter(|name| !used_hosts.contains(name.as_str())).cloned());
        self.addresses.retain(|name, _| used_hosts.contains(name.as_str()));
        unused_hosts
    }

    pub(crate) fn is_host_name(&self, addr: &Endpoint) -> bool {
        self.addresses.contains_key(&addr.host)
    }

    /// Returns the socket address of `addr`, or `None` if its host name is not resolved yet.
    pub fn get_socket_address(&self, addr: &Endpoint) -> Option<SocketAddr> {
        let ip = addr.host.parse().ok().or_else(|| *self.addresses.get(&addr.host)?)?;
        Some(SocketAddr::new(ip, addr.port))
    }

    /// Whether `a` and `b` are equal, or resolve to the same socket address.
    pub(crate) fn is_same_endpoint(&self, a: &Endpoint, b: &Endpoint) -> bool {
        a == b
            || a.port == b.port
                && self
                    .get_socket_address(a)
                    .is_some_and(|socket_address| self.get_socket_address(b) == Some(socket_address))
    }

    /// Returns `addr` in the form that is announced to clients, servers and other sentinels.
    pub(crate) fn get_announced_address(&self, addr: &Endpoint) -> Endpoint {
        match self.addresses.get(&addr.host) {
            Some(Some(ip)) if !self.announce_hostnames => Endpoint::new(ip.to_string(), addr.port),
            _ => addr.clone(),
        }
    }
}

/// Whether `host` is `localhost` or a loopback IP address.
pub fn is_loopback_host(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
