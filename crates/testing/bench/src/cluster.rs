//! Servers that run as a cluster of one node.

use kvd_testkit::{Peer, Server, ServerBuilder};

/// Makes `builder` start a cluster node. `program_name` is a peer's name, or any other name for kvd.
pub fn enable_cluster_mode(program_name: &str, builder: ServerBuilder) -> ServerBuilder {
    match Peer::ALL.into_iter().find(|peer| peer.name() == program_name) {
        Some(peer) => peer.enable_cluster_mode(builder),
        None => builder.cluster_node(),
    }
}

/// Assigns all slots to a new cluster node, and waits until it serves them.
pub fn assign_all_slots(server: &Server) {
    let mut client = server.connect();
    client.assert_reply("CLUSTER ADDSLOTSRANGE 0 16383", "OK");
    client.wait_for_reply("EXISTS key", "0");
}
