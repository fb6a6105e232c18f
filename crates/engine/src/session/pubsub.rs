//! Pub/sub subscriptions and message delivery.

use std::collections::BTreeSet;

use kvd_resp::{Protocol, Reply};

use crate::session::clients::{Clients, estimate_indexed_name_bytes};
use crate::{Client, ClientId, FastMap, Glob, PeerInfo};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SubscriptionKind {
    Channel,
    Pattern,
    Shard,
}

struct SubscriberSet {
    client_ids: BTreeSet<ClientId>,
    pattern: Option<Glob>,
}

#[derive(Default)]
pub(crate) struct Subscribers {
    by_kind: [FastMap<Vec<u8>, SubscriberSet>; 3],
    /// The buffer in which a message is encoded once for all its receivers.
    encoded_message: Reply,
}

impl Subscribers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_kind[SubscriptionKind::Channel as usize].is_empty()
            && self.by_kind[SubscriptionKind::Pattern as usize].is_empty()
    }

    pub fn iter_names(&self, kind: SubscriptionKind) -> impl ExactSizeIterator<Item = &Vec<u8>> {
        self.by_kind[kind as usize].keys()
    }

    pub fn count_subscribers(&self, kind: SubscriptionKind, name: &[u8]) -> usize {
        self.by_kind[kind as usize].get(name).map_or(0, |subscribers| subscribers.client_ids.len())
    }

    pub fn iter_channel_subscribers(&self, name: &[u8]) -> impl Iterator<Item = ClientId> + use<'_> {
        self.by_kind[SubscriptionKind::Channel as usize]
            .get(name)
            .into_iter()
            .flat_map(|subscribers| subscribers.client_ids.iter().copied())
    }

    pub fn subscribe(&mut self, kind: SubscriptionKind, name: &[u8], id: ClientId, client: &mut Client) {
        if client.subscriptions[kind as usize].insert(name.to_vec()) {
            client.subscription_bytes += estimate_indexed_name_bytes(name);
        }
        let create_subscriber_set = || SubscriberSet {
            client_ids: BTreeSet::new(),
            pattern: (kind == SubscriptionKind::Pattern).then(|| Glob::new(name)),
        };
        self.by_kind[kind as usize]
            .entry(name.to_vec())
            .or_insert_with(create_subscriber_set)
            .client_ids
            .insert(id);
    }

    pub fn unsubscribe(&mut self, kind: SubscriptionKind, name: &[u8], id: ClientId, client: &mut Client) {
        if client.subscriptions[kind as usize].remove(name) {
            client.subscription_bytes -= estimate_indexed_name_bytes(name);
        }
        let subscriber_sets = &mut self.by_kind[kind as usize];
        if subscriber_sets.get_mut(name).is_some_and(|subscribers| {
            subscribers.client_ids.remove(&id) && subscribers.client_ids.is_empty()
        }) {
            subscriber_sets.remove(name);
        }
    }

    pub fn unsubscribe_all(&mut self, id: ClientId, client: &mut Client) {
        client.subscription_bytes = 0;
        for kind in [SubscriptionKind::Channel, SubscriptionKind::Pattern, SubscriptionKind::Shard] {
            for name in std::mem::take(&mut client.subscriptions[kind as usize]) {
                self.unsubscribe(kind, &name, id, client);
            }
        }
    }

    /// Returns the number of receivers. Patterns match channel messages, but not shard messages.
    pub fn publish(
        &mut self,
        kind: SubscriptionKind,
        channel: &[u8],
        message: &[u8],
        clients: &mut Clients,
    ) -> usize {
        let mut receiver_count = 0;
        let mut send = |subscribers: &SubscriberSet, parts: &[&[u8]]| {
            self.encoded_message.bytes.clear();
            self.encoded_message.write_bulk_array(parts);
            for &id in &subscribers.client_ids {
                let Some(outbox) = clients.get_subscriber_outbox(id) else { continue };
                let start = outbox.bytes.len();
                outbox.write_raw(&self.encoded_message.bytes);
                if outbox.protocol == Protocol::Resp3 {
                    outbox.bytes[start] = b'>';
                }
            }
            receiver_count += subscribers.client_ids.len();
        };
        if let Some(subscribers) = self.by_kind[kind as usize].get(channel) {
            send(
                subscribers,
                &[if kind == SubscriptionKind::Shard { b"smessage" } else { b"message" }, channel, message],
            );
        }
        for (name, subscribers) in self.by_kind[SubscriptionKind::Pattern as usize]
            .iter()
            .filter(|_| kind == SubscriptionKind::Channel)
        {
            if subscribers.pattern.as_ref().is_some_and(|pattern| pattern.matches(channel)) {
                send(subscribers, &[b"pmessage", name, channel, message]);
            }
        }
        self.encoded_message.bytes.clear();
        self.encoded_message.bytes.shrink_to(64 * 1024);
        receiver_count
    }

    /// Sends each subscriber of `channel` the message that `get_message` returns for its connection.
    pub fn publish_per_connection(
        &self,
        channel: &[u8],
        get_message: impl Fn(&PeerInfo) -> String,
        clients: &mut Clients,
    ) {
        let [channels, patterns, _] = &self.by_kind;
        let channel_match =
            channels.get(channel).map(|subscribers| (vec![&b"message"[..], channel], subscribers));
        let pattern_matches = patterns
            .iter()
            .filter(|(_, subscribers)| {
                subscribers.pattern.as_ref().is_some_and(|pattern| pattern.matches(channel))
            })
            .map(|(name, subscribers)| (vec![&b"pmessage"[..], name, channel], subscribers));
        for (header, subscribers) in channel_match.into_iter().chain(pattern_matches) {
            for &id in &subscribers.client_ids {
                let message = get_message(&clients[id].peer);
                let Some(outbox) = clients.get_subscriber_outbox(id) else { continue };
                outbox.begin_push(header.len() + 1);
                header.iter().for_each(|part| outbox.write_bulk(part));
                outbox.write_bulk(message);
            }
        }
    }
}
