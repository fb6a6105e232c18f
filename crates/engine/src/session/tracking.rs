//! Client-side caching: the keys that each client has read, and their invalidation messages.

use std::collections::{BTreeMap, BTreeSet};

use kvd_resp::Args;

use crate::session::clients::Clients;
use crate::{Client, ClientId, Command, FastMap};

/// The channel on which a RESP2 connection receives invalidations.
const INVALIDATION_CHANNEL: &[u8] = b"__redis__:invalidate";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum TrackingMode {
    #[default]
    Default,
    /// Only the reads that follow CLIENT CACHING YES.
    OptIn,
    /// All reads but those that follow CLIENT CACHING NO.
    OptOut,
    /// Every key with one of the client's prefixes, whether it was read or not.
    Broadcast,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct TrackingOptions {
    pub mode: TrackingMode,
    /// The CLIENT ID that receives the messages instead.
    pub redirect: Option<u64>,
    pub is_redirect_broken: bool,
    /// The client's own writes send it no invalidations.
    pub is_no_loop: bool,
    pub prefixes: BTreeSet<Vec<u8>>,
    /// The number of further requests to which CLIENT CACHING applies, including itself.
    pub caching_request_count: u8,
}

#[derive(Default)]
struct BroadcastState {
    client_numbers: BTreeSet<u64>,
    /// Changed keys that are not yet announced, each with the CLIENT ID that changed it if only one did.
    changed_keys: BTreeMap<Vec<u8>, Option<u64>>,
}

/// Clients are identified by CLIENT ID, so that a disconnect requires no search of `readers`.
#[derive(Default)]
pub(crate) struct Tracking {
    readers: FastMap<Vec<u8>, BTreeSet<u64>>,
    /// The sum of the lengths of the sets in `readers`.
    reader_count: usize,
    prefixes: BTreeMap<Vec<u8>, BroadcastState>,
    pub client_count: usize,
}

impl Tracking {
    #[inline]
    pub fn has_clients(&self) -> bool {
        self.client_count > 0
    }

    /// Returns the numbers of tracked keys, of their readers, and of prefixes.
    pub fn count_entries(&self) -> (usize, usize, usize) {
        (self.readers.len(), self.reader_count, self.prefixes.len())
    }

    /// Enables tracking or changes its options. Prefixes accumulate.
    pub fn enable(&mut self, client: &mut Client, mut options: TrackingOptions) {
        match client.tracking.take() {
            Some(old_options) => options.prefixes.extend(old_options.prefixes),
            None => self.client_count += 1,
        }
        for prefix in &options.prefixes {
            self.prefixes.entry(prefix.clone()).or_default().client_numbers.insert(client.number);
        }
        client.tracking = Some(options);
    }

    pub fn disable(&mut self, client: &mut Client) {
        let Some(options) = client.tracking.take() else { return };
        for prefix in options.prefixes {
            if self.prefixes.get_mut(&prefix).is_some_and(|broadcast| {
                broadcast.client_numbers.remove(&client.number) && broadcast.client_numbers.is_empty()
            }) {
                self.prefixes.remove(&prefix);
            }
        }
        self.client_count -= 1;
        if self.client_count == 0 {
            self.clear_readers();
        }
    }

    fn clear_readers(&mut self) {
        self.readers = FastMap::default();
        self.reader_count = 0;
    }

    /// Records the keys that `client` has read with `command`.
    pub fn track_reads(&mut self, client: &Client, command: &Command, args: Args) {
        let should_track = client.tracking.as_ref().is_some_and(|options| match options.mode {
            TrackingMode::Default => true,
            TrackingMode::OptIn => options.caching_request_count > 0,
            TrackingMode::OptOut => options.caching_request_count == 0,
            TrackingMode::Broadcast => false,
        });
        // A read-only script's keys are tracked as it reads them.
        if should_track && !command.flags.intersects(crate::CommandFlags::NO_SCRIPT) {
            for (key_index, _) in command.find_key_indexes(args).unwrap_or_default() {
                let readers = self.readers.entry(args[key_index].to_vec()).or_default();
                self.reader_count += usize::from(readers.insert(client.number));
            }
        }
    }

    pub fn invalidate_key(&mut self, key: &[u8], origin: Option<ClientId>, clients: &mut Clients) {
        let origin = origin.map(|id| clients[id].number);
        for (_, broadcast) in self.prefixes.iter_mut().filter(|(prefix, _)| key.starts_with(prefix)) {
            let sole_origin = broadcast.changed_keys.entry(key.to_vec()).or_insert(origin);
            sole_origin.take_if(|other| Some(*other) != origin);
        }
        if let Some(readers) = self.readers.remove(key) {
            self.reader_count -= readers.len();
            invalidate_for_readers(key, readers, origin, clients);
        }
    }

    /// Sends the pending broadcast invalidations, and limits the tracked keys to `max_keys` unless that is 0.
    pub fn flush(&mut self, clients: &mut Clients, max_keys: usize) {
        for broadcast in self.prefixes.values_mut().filter(|broadcast| !broadcast.changed_keys.is_empty()) {
            let changed_keys = std::mem::take(&mut broadcast.changed_keys);
            for id in broadcast
                .client_numbers
                .iter()
                .filter_map(|&number| clients.find_by_number(number))
                .collect::<Vec<_>>()
            {
                let excluded_origin = clients[id]
                    .tracking
                    .as_ref()
                    .is_some_and(|options| options.is_no_loop)
                    .then_some(clients[id].number);
                let keys = changed_keys
                    .iter()
                    .filter(|(_, origin)| excluded_origin.is_none() || **origin != excluded_origin);
                let keys: Vec<&[u8]> = keys.map(|(key, _)| key.as_slice()).collect();
                if !keys.is_empty() {
                    send_invalidation(id, Some(&keys), clients);
                }
            }
        }
        if max_keys > 0 && self.readers.len() > max_keys {
            // Evicts slightly more than necessary, because each search starts at the front of the table.
            let excess_count = self.readers.len() - max_keys + max_keys / 1024;
            for (key, readers) in self.readers.extract_if(|_, _| true).take(excess_count) {
                self.reader_count -= readers.len();
                invalidate_for_readers(&key, readers, None, clients);
            }
        }
    }

    pub fn invalidate_all(&mut self, clients: &mut Clients) {
        self.clear_readers();
        let ids: Vec<_> =
            clients.iter().filter(|(_, client)| client.tracking.is_some()).map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| send_invalidation(id, None, clients));
    }
}

fn invalidate_for_readers(key: &[u8], readers: BTreeSet<u64>, origin: Option<u64>, clients: &mut Clients) {
    for number in readers {
        if let Some(id) = clients.find_by_number(number)
            && let Some(options) = &clients[id].tracking
            && options.mode != TrackingMode::Broadcast
            && !(options.is_no_loop && origin == Some(number))
        {
            send_invalidation(id, Some(&[key]), clients);
        }
    }
}

/// `None` for `keys` invalidates all keys.
fn send_invalidation(id: ClientId, keys: Option<&[&[u8]]>, clients: &mut Clients) {
    let redirect = clients[id].tracking.as_ref().and_then(|options| options.redirect);
    let Some(receiver) = redirect.map_or(Some(id), |number| clients.find_by_number(number)) else {
        clients[id].tracking.iter_mut().for_each(|options| options.is_redirect_broken = true);
        let outbox = clients.get_outbox(id);
        if outbox.is_resp3() {
            outbox.begin_push(2);
            outbox.write_bulk("tracking-redir-broken");
            outbox.write_int(redirect.unwrap_or(0) as i64);
        }
        return;
    };
    let is_subscribed = redirect.is_some() && clients[receiver].is_subscribed();
    let outbox = clients.get_outbox(receiver);
    if outbox.is_resp3() {
        outbox.begin_push(2);
        outbox.write_bulk("invalidate");
    } else if is_subscribed {
        outbox.begin_push(3);
        outbox.write_bulk("message");
        outbox.write_bulk(INVALIDATION_CHANNEL);
    } else {
        return;
    }
    match keys {
        Some(keys) => outbox.write_bulk_array(keys),
        None => outbox.write_null(),
    }
}
