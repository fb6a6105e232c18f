//! TLS for clients and links: what is accepted, what is refused and why, and reloads.

mod clients;
mod links;
mod openssl;
mod preflight;
mod reloading;

use crate::common::*;

fn launch_tls_server(certificates: &Certificates) -> ServerBuilder {
    ServerBuilder::server(KVD).tls(certificates)
}

fn can_connect(server: &Server, client: &TlsClient) -> bool {
    Client::connect(server.address()).with_tls(client).try_call("PING").is_ok()
}

fn get_certificate_path(certificates: &Certificates, file: &str) -> String {
    certificates.get_path(file).display().to_string()
}
