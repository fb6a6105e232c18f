//! Addresses. The port identifies the node, and the IP changes when its pod is replaced.

use kvd_failover::Endpoint;

use crate::simulation::{Node, Sim};

/// A cluster node uses it until it knows its own IP. No other host reaches it there.
const LOOPBACK_HOST: &str = "127.0.0.1";
const LOOPBACK_MOVE_COUNT: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub node: Node,
    /// How often the node's IP had changed.
    pub move_count: u8,
}

impl Address {
    pub fn initial(node: Node) -> Self {
        Address { node, move_count: 0 }
    }

    pub fn parse(addr: &Endpoint) -> Self {
        let digit = addr.host.bytes().next_back().expect("a host");
        let move_count = if addr.host == LOOPBACK_HOST { LOOPBACK_MOVE_COUNT } else { digit - b'1' };
        Address { node: Node::from_addr(addr), move_count }
    }

    pub fn to_endpoint(self) -> Endpoint {
        let mut addr = self.node.addr();
        if self.move_count == LOOPBACK_MOVE_COUNT {
            return Endpoint::new(LOOPBACK_HOST, addr.port);
        }
        addr.host.pop();
        addr.host.push(char::from(b'1' + self.move_count));
        addr
    }
}

impl Sim {
    pub fn get_endpoint(&self, node: Node) -> Endpoint {
        self.get_address(node).to_endpoint()
    }

    pub(crate) fn get_address(&self, node: Node) -> Address {
        Address { node, move_count: self.host(node).move_count }
    }

    /// Packets to any other address are dropped.
    pub(crate) fn is_current(&self, address: Address) -> bool {
        address == self.get_address(address.node)
    }

    /// Kills the process. The next one has a new IP.
    pub fn change_address(&mut self, node: Node) {
        self.crash(node);
        self.trace(format_args!("{node:?} gets a new address"));
        let host = self.host_mut(node);
        host.move_count = (host.move_count + 1).min(8);
    }
}
