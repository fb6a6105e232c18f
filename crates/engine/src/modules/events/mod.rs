//! What modules do outside their own commands: event callbacks, blocked clients, timers and threads.

mod background;
mod blocking;
mod command_results;
mod notifications;
mod server_events;

use std::collections::VecDeque;

use kvd_config::EventClasses;

pub use self::background::BackgroundScope;
pub(crate) use self::blocking::ModuleWait;
pub use self::blocking::{BlockError, BlockRequest, DEMOTION_REPLY, WaitResult};
pub use self::command_results::{CommandOutcome, CommandResult};
use self::notifications::DeferredRequest;
pub use self::notifications::{KeyNotification, PostNotificationJob};
pub use self::server_events::{
    LoadingPhase, LoadingSource, PersistencePhase, RemovalCause, ReplicationState, ServerEvent,
};
use crate::{ClientId, Engine, FastMap};

/// Calls modules' callbacks on the engine's behalf. A `handle` is that of a [`BlockRequest`].
pub trait ModuleEventHandler: Sync {
    /// Calls the subscribers of `event`.
    fn handle_server_event(&self, engine: &mut Engine, event: &ServerEvent);

    /// Calls the subscribers of a command's result.
    fn handle_command_result(&self, engine: &mut Engine, result: &CommandResult);

    /// Calls the subscribers of a keyspace event.
    fn handle_notification(&self, engine: &mut Engine, notification: KeyNotification);

    /// Lets the module try to serve a blocked client, because `key` is ready.
    fn handle_ready_key(&self, engine: &mut Engine, handle: u64, key: &[u8]);

    /// Schedules the timeout of a blocked client, for CLIENT UNBLOCK.
    fn schedule_timeout(&self, handle: u64);

    /// Reports that a client is no longer blocked, perhaps because it has disconnected.
    fn handle_wait_end(&self, engine: &mut Engine, handle: u64);

    /// Passes on the `reply` of a call that had blocked the internal `client`.
    fn handle_call_reply(&self, engine: &mut Engine, client: ClientId, reply: Vec<u8>);
}

/// The events that some module has subscribed to. The engine collects no others.
#[derive(Debug, Clone, Copy, Default)]
pub struct EventInterest {
    /// Any [`ServerEvent`] or keyspace event.
    pub has_subscribers: bool,
    /// The classes of keyspace events.
    pub key_classes: EventClasses,
    /// [`ServerEvent::KeyRemoved`].
    pub has_removals: bool,
    /// [`CommandResult`].
    pub has_command_results: bool,
    /// [`ServerEvent::Iteration`].
    pub has_iterations: bool,
}

/// An event that has occurred where no callback could run.
enum QueuedEvent {
    Server(ServerEvent),
    WaitEnded(u64),
}

/// The modules' subscriptions, and the callbacks that are pending.
#[derive(Default)]
pub(crate) struct ModuleEvents {
    pub handler: Option<&'static dyn ModuleEventHandler>,
    pub interest: EventInterest,
    /// A subscriber needs the journal.
    pub observes_keys: bool,
    /// The blocked client of each handle.
    pub waiting_clients: FastMap<u64, ClientId>,
    queue: VecDeque<QueuedEvent>,
    jobs: VecDeque<PostNotificationJob>,
    deferred_requests: Vec<DeferredRequest>,
    /// A timer or a thread is running on a read-only replica.
    forbids_writes: bool,
    /// For each depth of commands, the change count when the last result was reported.
    reported_change_counts: [u64; 4],
}

impl ModuleEvents {
    /// Records that the client of `handle` is no longer blocked.
    pub fn end_wait(&mut self, handle: u64) {
        self.waiting_clients.remove(&handle);
        self.queue.push_back(QueuedEvent::WaitEnded(handle));
    }
}

impl Engine {
    /// Enables modules' event callbacks and blocked clients.
    pub fn set_module_event_handler(&mut self, handler: &'static dyn ModuleEventHandler) {
        self.sessions.module_events.handler = Some(handler);
    }

    /// Sets the events to collect for modules.
    pub fn set_event_interest(&mut self, interest: EventInterest) {
        let events = &mut self.sessions.module_events;
        events.interest = interest;
        events.observes_keys = interest.has_removals || !interest.key_classes.is_empty();
        events.reported_change_counts.fill(self.cx.db.change_count);
        self.stats.reports_results = interest.has_command_results;
        self.stats.last_failed_command = None;
        self.stats.update_timing_mode(&self.cx.settings);
        self.cx.db.set_module_interest(interest.key_classes, interest.has_removals, &self.cx.settings);
        self.sessions.update_journal_state(&mut self.cx);
    }

    /// Runs the callbacks of the queued events. Call it before [`Engine::flush_effects`], with no other lock held.
    #[inline]
    pub fn deliver_queued_events(&mut self) {
        let events = &self.sessions.module_events;
        if !events.queue.is_empty() || events.interest.has_iterations {
            self.drain_event_queue();
        }
    }

    #[cold]
    fn drain_event_queue(&mut self) {
        // While a script or a module is busy, its unit is incomplete.
        let handler = self.sessions.module_events.handler.filter(|_| !self.admission.is_busy());
        let Some(handler) = handler else { return };
        if self.sessions.module_events.interest.has_iterations {
            self.emit_event(ServerEvent::Iteration);
        }
        while let Some(event) = self.sessions.module_events.queue.pop_front() {
            match event {
                QueuedEvent::Server(event) => handler.handle_server_event(self, &event),
                QueuedEvent::WaitEnded(handle) => handler.handle_wait_end(self, handle),
            }
        }
    }
}
