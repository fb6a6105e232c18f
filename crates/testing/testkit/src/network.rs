//! Three hosts and one external location: network namespaces on one bridge, with no route elsewhere. The
//! namespaces are anonymous, so they are destroyed when the test process exits.

use std::net::Ipv4Addr;

use crate::{NetworkNamespace, run_program};

pub const HOSTS: [usize; 3] = [0, 1, 2];
pub const EXTERNAL_LOCATION: usize = 3;
pub const LOCATIONS: [usize; 4] = [0, 1, 2, EXTERNAL_LOCATION];

pub fn get_ip(location: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, 1 + location as u8)
}

/// Returns the `(source, destination)` links between `host` and all other locations.
pub fn list_links(host: usize) -> Vec<(usize, usize)> {
    LOCATIONS
        .into_iter()
        .filter(|&other_location| other_location != host)
        .flat_map(|other_location| [(host, other_location), (other_location, host)])
        .collect()
}

pub struct Network([NetworkNamespace; 4]);

impl Network {
    pub fn create() -> Self {
        let network = Self(LOCATIONS.map(|_| NetworkNamespace::create()));
        network.run_program(EXTERNAL_LOCATION, "ip", "link add eth0 type bridge");
        for host in HOSTS {
            let namespace = network.0[host].get_path();
            let add_veth_command =
                format!("link add host{host} up master eth0 type veth peer eth0 netns {namespace}");
            network.run_program(EXTERNAL_LOCATION, "ip", &add_veth_command);
        }
        for location in LOCATIONS {
            network.run_program(location, "ip", &format!("address add {}/24 dev eth0", get_ip(location)));
            network.run_program(location, "ip", "link set eth0 up");
            network.run_program(location, "ip", "link set lo up");
            let chain = "add chain ip faults input { type filter hook input priority 0 ; }";
            network.run_program(location, "nft", &format!("add table ip faults ; {chain}"));
        }
        network
    }

    /// Runs `action` in the namespace of `location`. The sockets, threads and processes that it creates stay
    /// there.
    pub fn run_in_namespace<T>(&self, location: usize, action: impl FnOnce() -> T) -> T {
        self.0[location].enter(action)
    }

    fn run_program(&self, location: usize, program: &str, args: &str) {
        self.run_in_namespace(location, || run_program(program, args));
    }

    /// Drops packets at the destination, so that the sender gets no error.
    pub fn cut_links(&self, links: &[(usize, usize)]) {
        for location in LOCATIONS {
            let rules: Vec<_> = (links.iter().filter(|link| link.1 == location))
                .map(|link| format!("add rule ip faults input ip saddr {} drop", get_ip(link.0)))
                .collect();
            if !rules.is_empty() {
                self.run_program(location, "nft", &rules.join(" ; "));
            }
        }
    }

    pub fn restore_links(&self) {
        LOCATIONS
            .into_iter()
            .for_each(|location| self.run_program(location, "nft", "flush chain ip faults input"));
    }
}
