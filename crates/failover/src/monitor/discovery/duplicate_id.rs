//! Detects another running sentinel with this one's id, from a shared `sentinel myid` or a copied state file.
//!
//! The sender of a hello with this id is asked for its process identity. If that differs, both sentinels
//! compute the same ranking, and the lower one changes its id. An address that does not reply is a former
//! address of this sentinel.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{HELLO_TTL_PERIODS, VERIFICATION_PERIOD};
use crate::monitor::context::Context;
use crate::monitor::request_timer::RequestTimer;
use crate::monitor::topology::{NodeKind, Topology};
use crate::monitor::{HelloPayload, Reply, Request};
use crate::{Endpoint, NodeEvent, Time};

const MAX_SENDERS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct DuplicateIdDetector {
    /// The senders of hellos with this sentinel's id, by address.
    senders: BTreeMap<Endpoint, Sender>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Sender {
    last_hello_at: Time,
    /// It has sent a hello to this sentinel directly.
    is_trusted: bool,
    identity: SenderIdentity,
    timer: RequestTimer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum SenderIdentity {
    #[default]
    Unknown,
    /// This process, at another of its addresses.
    ThisProcess,
    Duplicate,
}

/// A duplicate that ranks higher than this sentinel, and so keeps the id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct IdConflict {
    pub address: Endpoint,
    pub is_trusted: bool,
}

impl DuplicateIdDetector {
    /// Handles a hello that has this sentinel's id.
    pub fn handle_hello(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        address: &Endpoint,
        is_direct: bool,
    ) {
        let is_full = self.senders.len() >= MAX_SENDERS && !self.senders.contains_key(address);
        if !is_full && topology.find_server(cx, address).is_none() {
            cx.resolve_host(address);
            let sender = self.senders.entry(address.clone()).or_default();
            sender.last_hello_at = cx.now();
            sender.is_trusted |= is_direct;
        }
    }

    /// Removes the expired senders, and asks the others for their identity.
    pub fn advance(&mut self, cx: &mut Context, topology: &Topology) {
        let ttl = cx.timing.hello_period * HELLO_TTL_PERIODS;
        self.senders.retain(|address, sender| {
            if !sender.timer.is_in_flight() && cx.poll_deadline(sender.last_hello_at + ttl) {
                cx.release_host(address);
                return false;
            }
            if sender.identity != SenderIdentity::ThisProcess
                && cx.dns_cache.get_socket_address(address).is_some()
                && sender.timer.try_start(cx, VERIFICATION_PERIOD)
            {
                topology.send_request(cx, NodeKind::Sentinel, address.clone(), Request::GetPeerInfo);
            }
            true
        });
    }

    pub fn handle_reply(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        address: &Endpoint,
        reply: Option<&Reply>,
    ) {
        let Some(sender) = self.senders.get_mut(address) else { return };
        sender.timer.finish();
        let previous_identity = std::mem::take(&mut sender.identity);
        let Some(Reply::PeerInfo(info)) = reply else { return };
        if info.process == Some(cx.process) {
            sender.identity = SenderIdentity::ThisProcess;
            return;
        }
        if info.id != Some(cx.id) {
            return;
        }
        sender.identity = SenderIdentity::Duplicate;
        if previous_identity != SenderIdentity::Duplicate {
            topology.publish(cx, NodeEvent::DuplicateId(cx.id, address.clone()));
        }
        // A voter ranks first, then the older process. A sentinel that reports no process cannot change its id.
        let local_rank = (topology.voter.is_in_configuration(), Reverse(cx.process));
        if info.process.is_some_and(|process| local_rank > (info.is_voter, Reverse(process))) {
            // A direct hello makes the duplicate trust this sentinel.
            let payload =
                HelloPayload::new(cx, &topology.name, &topology.master_address, topology.config_epoch);
            topology.send_request(cx, NodeKind::Sentinel, address.clone(), Request::Hello(payload));
        } else {
            cx.id_conflict = Some(IdConflict { address: address.clone(), is_trusted: sender.is_trusted });
        }
    }

    pub fn iter_senders(&self) -> impl Iterator<Item = &Endpoint> {
        self.senders.keys()
    }

    pub fn iter_duplicates(&self) -> impl Iterator<Item = &Endpoint> {
        let duplicates =
            self.senders.iter().filter(|(_, sender)| sender.identity == SenderIdentity::Duplicate);
        duplicates.map(|(address, _)| address)
    }
}
