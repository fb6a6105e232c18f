//! What the engine records about a connection's endpoints.

use std::io;
use std::os::fd::AsRawFd;

use kvd_engine::PeerInfo;
use kvd_net::Socket;

/// Reads the addresses of `socket`, and the user names in its peer's certificate.
pub fn describe_peer(socket: &Socket) -> io::Result<PeerInfo> {
    if let Socket::Unix(stream) = socket {
        let address = format!("{}:0", stream.local_addr()?.as_pathname().unwrap_or("".as_ref()).display());
        return Ok(PeerInfo {
            local_address: address.clone(),
            address,
            file_descriptor: stream.as_raw_fd(),
            is_local: true,
            is_tls: false,
            certificate_user_names: Vec::new(),
            certificate: None,
        });
    }
    let stream = socket.get_tcp_stream()?;
    let peer_address = stream.peer_addr()?;
    Ok(PeerInfo {
        address: peer_address.to_string(),
        local_address: stream.local_addr()?.to_string(),
        file_descriptor: stream.as_raw_fd(),
        is_local: peer_address.ip().to_canonical().is_loopback(),
        is_tls: matches!(socket, Socket::Tls(_)),
        certificate_user_names: socket.certificate_user_names().to_vec(),
        certificate: socket.get_peer_certificate().map(Box::from),
    })
}
