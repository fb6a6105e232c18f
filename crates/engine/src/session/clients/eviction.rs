//! `maxmemory-clients`: closes the largest clients while all of them together use too much memory.
//!
//! Connections fill and drain their buffers without the engine's lock, so there is no running total. All
//! clients are measured on every tick, and whenever enough traffic has passed to matter.

use std::cmp::Reverse;

use kvd_config::Settings;

use crate::{Client, ClientKind, Engine};

/// A lower limit would leave no way to connect and correct it.
const MIN_LIMIT_BYTES: u64 = 128 * 1024;
/// The clients are measured this many times while traffic of the limit's size passes.
const CHECKS_PER_LIMIT: u64 = 8;

/// Decides when traffic requires a measurement.
#[derive(Default)]
pub(crate) struct EvictionTrigger {
    /// The bytes of requests, replies and messages since the last measurement.
    traffic_bytes: u64,
    /// `u64::MAX` without a limit.
    max_traffic_bytes: u64,
}

impl EvictionTrigger {
    pub fn apply_settings(&mut self, settings: &Settings) {
        self.max_traffic_bytes = resolve_limit(settings).map_or(u64::MAX, |limit| limit / CHECKS_PER_LIMIT);
    }

    #[inline]
    pub fn add_traffic(&mut self, byte_count: usize) {
        self.traffic_bytes = self.traffic_bytes.wrapping_add(byte_count as u64);
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.traffic_bytes > self.max_traffic_bytes
    }
}

fn resolve_limit(settings: &Settings) -> Option<u64> {
    settings.maxmemory_clients.resolve_bytes(settings.maxmemory).map(|limit| limit.max(MIN_LIMIT_BYTES))
}

impl Client {
    /// An exempt client does not count towards the limit either. Otherwise it could cause the eviction of all
    /// others, including the sentinels.
    fn is_evictable(&self) -> bool {
        self.kind == ClientKind::Normal && !self.is_no_evict
    }
}

impl Engine {
    /// Closes clients in descending order of memory until the others are within `maxmemory-clients`.
    #[cold]
    pub(crate) fn evict_clients(&mut self) {
        let Some(limit) = resolve_limit(&self.cx.settings) else { return };
        // The client of an unfinished command must keep its state.
        if self.cx.is_in_command() || self.admission.is_busy() {
            return;
        }
        let clients = &mut self.sessions.clients;
        clients.eviction_trigger.traffic_bytes = 0;
        let evictable_clients = clients.iter().filter(|(_, client)| client.is_evictable());
        let mut candidates = Vec::from_iter(
            evictable_clients.map(|(id, client)| (client.estimate_memory() as u64, client.number, id)),
        );
        let mut total_bytes: u64 = candidates.iter().map(|(client_bytes, ..)| client_bytes).sum();
        if total_bytes <= limit {
            return;
        }
        candidates.sort_unstable_by_key(|&candidate| Reverse(candidate));
        for (client_bytes, number, id) in candidates {
            if total_bytes <= limit {
                break;
            }
            let client = &self.sessions.clients[id];
            tracing::warn!(
                "evicting client id {number} at {} (name '{}'): it uses {client_bytes} of the clients' \
                 {total_bytes} bytes (maxmemory-clients is {limit} bytes)",
                client.peer.address,
                client.name
            );
            self.sessions.close_client(&mut self.cx, id);
            self.stats.evicted_clients += 1;
            total_bytes -= client_bytes;
        }
    }
}
