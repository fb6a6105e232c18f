//! Measures the messages between servers, in their encoding as JSON lines.

use serde::Serialize;

use crate::Sim;
use crate::sockets::Packet;

/// The bytes that all servers have sent, without the headers of TCP and without replication streams.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub gossip_bytes: u64,
    /// Between voters and servers, and between a master and its replicas.
    pub control_bytes: u64,
    pub message_count: u64,
    pub connection_count: u64,
}

fn compute_line_len(message: &impl Serialize) -> u64 {
    serde_json::to_vec(message).expect("a message can be encoded").len() as u64 + 1
}

impl Traffic {
    pub(crate) fn record_packet(&mut self, packet: &Packet) {
        match packet {
            Packet::Gossip(message) => self.gossip_bytes += compute_line_len(message),
            Packet::Control(message) => self.control_bytes += compute_line_len(message),
            Packet::Connect(..) => return self.connection_count += 1,
            _ => return,
        }
        self.message_count += 1;
    }
}

impl Sim {
    /// Returns the traffic during `run_steps`.
    pub fn measure_traffic(&mut self, run_steps: impl FnOnce(&mut Sim)) -> Traffic {
        self.cluster.traffic = Some(Traffic::default());
        run_steps(self);
        self.cluster.traffic.take().unwrap_or_default()
    }
}
