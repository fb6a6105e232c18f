//! The hellos that wait for their senders to confirm them.

use std::collections::BTreeMap;

use super::{HELLO_TTL_PERIODS, VERIFICATION_PERIOD};
use crate::monitor::HelloPayload;
use crate::monitor::context::Context;
use crate::monitor::request_timer::RequestTimer;
use crate::{CallError, Endpoint, HelloError, Time};

const MAX_PENDING_HELLOS: usize = 64;

/// The latest unverified hello of each sender, by address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct PendingHellos(BTreeMap<Endpoint, PendingHello>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PendingHello {
    payload: HelloPayload,
    /// Why the last request has not confirmed it.
    error: Option<HelloError>,
    first_received_at: Time,
    last_received_at: Time,
    is_unauthenticated: bool,
    timer: RequestTimer,
}

impl PendingHellos {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.len() >= MAX_PENDING_HELLOS
    }

    pub(super) fn contains(&self, sender: &Endpoint) -> bool {
        self.0.contains_key(sender)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn iter_payloads(&self) -> impl Iterator<Item = &HelloPayload> {
        self.0.values().map(|hello| &hello.payload)
    }

    /// Iterates over the senders' addresses and the masters that they announce.
    pub fn iter_addresses(&self) -> impl Iterator<Item = &Endpoint> {
        self.0.iter().flat_map(|(sender, hello)| [sender, &hello.payload.master])
    }

    /// Iterates over the senders whose verification has failed so far.
    pub fn iter_errors(&self) -> impl Iterator<Item = (&Endpoint, &HelloError)> {
        self.0.iter().filter_map(|(sender, hello)| Some((sender, hello.error.as_ref()?)))
    }

    pub(super) fn insert(&mut self, cx: &mut Context, sender: &Endpoint, payload: &HelloPayload) {
        cx.resolve_host(sender);
        cx.resolve_host(&payload.master);
        let hello = self.0.entry(sender.clone()).or_insert_with(|| PendingHello {
            payload: payload.clone(),
            error: None,
            first_received_at: cx.now(),
            last_received_at: cx.now(),
            is_unauthenticated: false,
            timer: RequestTimer::default(),
        });
        if hello.payload.master != payload.master {
            cx.release_host(&hello.payload.master);
        }
        hello.payload = payload.clone();
        hello.last_received_at = cx.now();
    }

    pub(super) fn remove(&mut self, cx: &mut Context, sender: &Endpoint) {
        if let Some(hello) = self.0.remove(sender) {
            cx.release_host(sender);
            cx.release_host(&hello.payload.master);
        }
    }

    /// Call this when `sender` has become a known sentinel, which needs no proof of the password.
    pub(super) fn remove_if_unauthenticated(&mut self, sender: &Endpoint) {
        self.0.retain(|address, hello| address != sender || !hello.is_unauthenticated);
    }

    /// Removes the expired hellos, and returns the senders to which the caller must send a request now.
    pub(super) fn start_requests(&mut self, cx: &mut Context) -> Vec<Endpoint> {
        let ttl = cx.timing.hello_period * HELLO_TTL_PERIODS;
        let mut expired_senders = Vec::new();
        let mut ready_senders = Vec::new();
        for (sender, hello) in &mut self.0 {
            if !hello.timer.is_in_flight() && cx.poll_deadline(hello.last_received_at + ttl) {
                expired_senders.push(sender.clone());
            } else if cx.dns_cache.get_socket_address(sender).is_some()
                && hello.timer.try_start(cx, VERIFICATION_PERIOD)
            {
                ready_senders.push(sender.clone());
            }
        }
        expired_senders.iter().for_each(|sender| self.remove(cx, sender));
        ready_senders
    }

    /// Completes the request to `sender`. Returns the hello, unless the result is to be ignored.
    pub(super) fn finish_request(
        &mut self,
        cx: &Context,
        sender: &Endpoint,
        error: Option<&CallError>,
    ) -> Option<HelloPayload> {
        let hello = self.0.get_mut(sender)?;
        hello.timer.finish();
        hello.is_unauthenticated = error == Some(&CallError::Unauthenticated);
        // Redis cannot prove the password, but logs in here once it has received this sentinel's hello.
        let may_still_log_in =
            hello.is_unauthenticated && cx.now() < hello.first_received_at + 2 * cx.timing.hello_period;
        (!may_still_log_in).then(|| hello.payload.clone())
    }

    /// Returns whether this is the first error for `sender`.
    pub(super) fn set_error(&mut self, sender: &Endpoint, error: HelloError) -> bool {
        self.0.get_mut(sender).is_some_and(|hello| hello.error.replace(error).is_none())
    }
}
