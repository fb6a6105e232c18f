//! The command feed for MONITOR clients.

use std::fmt::Write;

use kvd_resp::{Args, quote};

use super::Sessions;
use super::manager::SessionManager;
use crate::ClientId;
use crate::dispatch::table::CommandId;

impl Sessions {
    #[inline]
    pub fn has_monitors(&self) -> bool {
        !self.monitors.is_empty()
    }

    /// Returns false if client `id` is already a monitor.
    pub fn add_monitor(&mut self, id: ClientId) -> bool {
        let is_new = !std::mem::replace(&mut self.clients[id].is_monitor, true);
        if is_new {
            self.monitors.push(id);
        }
        is_new
    }
}

impl SessionManager<'_> {
    /// Sends the running request to the monitors. It is for a handler with the `skip_monitor` flag, which
    /// determines its order relative to the commands that it runs.
    #[inline]
    pub(crate) fn send_running_command_to_monitors(&mut self, args: Args) {
        if self.sessions.has_monitors() {
            self.send_to_monitors(self.cx.command_id(), args);
        }
    }

    #[cold]
    pub(crate) fn send_to_monitors(&mut self, id: CommandId, args: Args) {
        if self.cx.is_replaying() {
            return;
        }
        let Sessions { clients, monitors, .. } = &mut *self.sessions;
        let micros = self.platform.clock.unix_nanos() / 1000;
        let source = match &clients[self.cx.client_id()] {
            _ if self.cx.is_in_script() => "lua",
            client if client.is_internal => "module",
            client => &client.peer.address,
        };
        let mut line =
            format!("{}.{:06} [{} {source}]", micros / 1_000_000, micros % 1_000_000, self.cx.db.index);
        for arg in self.table.entry(id).iter_redacted_args(args) {
            let _ = write!(line, " {}", quote(arg));
        }
        for &monitor in monitors.iter() {
            if let Some(outbox) = clients.get_subscriber_outbox(monitor) {
                outbox.write_status(&line);
            }
        }
    }
}
