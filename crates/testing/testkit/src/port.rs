//! Port reservations that are exclusive across test processes.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::Mutex;

use socket2::{Domain, Socket, Type};

/// Below the kernel's ephemeral port range, so that no outgoing connection can use a reserved port.
const PORT_RANGE: Range<u16> = 10_000..32_000;

const BUS_PORT_OFFSET: u16 = 10_000;

/// Every port that this process has reserved. None is reserved twice, because sentinels and replicas keep
/// connecting to a stopped server's address, and would reach another test's server there.
static USED_PORTS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// A free loopback TCP port that no other test, in any process, gets while this value lives.
///
/// The reservation is a UDP socket on the same port number: the kernel binds it to one owner, releases it
/// when that process exits, and leaves the TCP port to the server, also across restarts.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _reservation: UdpSocket,
    /// The default port of a cluster node's bus, if that is reserved too.
    bus_port: Option<Box<Port>>,
}

impl Port {
    pub fn reserve() -> Self {
        Self::find_free_port(Self::try_reserve)
    }

    /// Reserves a port for a cluster node, together with the default port of its bus.
    pub fn reserve_with_bus() -> Self {
        Self::find_free_port(|number| {
            let bus_number = Some(number + BUS_PORT_OFFSET).filter(|number| PORT_RANGE.contains(number));
            let bus_port = Self::try_reserve(bus_number.ok_or(std::io::ErrorKind::AddrNotAvailable)?)?;
            Ok(Self { bus_port: Some(Box::new(bus_port)), ..Self::try_reserve(number)? })
        })
    }

    fn find_free_port(try_reserve: impl Fn(u16) -> std::io::Result<Self>) -> Self {
        // Ports are random, so that two test processes are unlikely to use one in turn.
        let hasher = RandomState::new();
        let compute_candidate =
            |attempt| PORT_RANGE.start + (hasher.hash_one(attempt) % PORT_RANGE.len() as u64) as u16;
        (0..10_000)
            .map(compute_candidate)
            .find_map(|number| try_reserve(number).ok())
            .expect("no free loopback port")
    }

    /// Reserves a well-known port. The calling thread must be in a network namespace of its own.
    #[track_caller]
    pub fn reserve_in_namespace(number: u16) -> Self {
        let reservation = UdpSocket::bind((Ipv4Addr::LOCALHOST, number));
        let _reservation =
            reservation.unwrap_or_else(|error| panic!("cannot reserve port {number}: {error}"));
        Self { number, _reservation, bus_port: None }
    }

    fn try_reserve(number: u16) -> std::io::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let reservation = UdpSocket::bind(address)?;
        // The probe does not listen, because a child that another thread forks would inherit it and block the
        // port.
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        probe.set_reuse_address(true)?;
        probe.bind(&address.into())?;
        if !USED_PORTS.lock().unwrap().insert(number) {
            return Err(std::io::ErrorKind::AddrInUse.into());
        }
        Ok(Self { number, _reservation: reservation, bus_port: None })
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// The address of the bus, for a port from [`Self::reserve_with_bus`].
    pub fn get_bus_address(&self) -> SocketAddr {
        self.bus_port.as_ref().expect("the port was reserved without a bus port").address()
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_port_can_be_bound_but_not_reserved_again() {
        let port = Port::reserve();
        assert!(Port::try_reserve(port.number()).is_err());
        std::net::TcpListener::bind(port.address()).unwrap();
    }

    #[test]
    fn released_port_is_not_reserved_again() {
        let number = Port::reserve().number();
        assert!(Port::try_reserve(number).is_err());
    }
}
