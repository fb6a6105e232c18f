//! Runs another master's commands on this master, for a slot handover.

use kvd_resp::RequestBatch;
use kvd_storage::SlotHint;

use super::reentry::run_reentrant;
use crate::db::ExpiryPolicy;
use crate::handover::ImportedCommand;
use crate::{ApplyError, ClientKind, Engine, PeerInfo};

impl Engine {
    /// Runs `commands` as a replica would, but replicates each as a unit of this server's stream. It notifies no
    /// observer, since the keys are hidden.
    pub(crate) fn run_imported_commands(
        &mut self,
        batch: &RequestBatch,
        commands: &[ImportedCommand],
        clock_offset_ms: i64,
    ) -> Result<(), ApplyError> {
        self.stats.start_timer(&mut self.cx.db, &*self.platform.clock);
        let client_id = self.sessions().add_client(PeerInfo::default(), ClientKind::Master);
        // It is no connection.
        self.stats.connection_count -= 1;
        let result = run_reentrant(self, |engine| {
            let cx = &mut engine.cx;
            cx.call.client = client_id;
            cx.call.client_kind = ClientKind::Master;
            cx.db.expiry_policy = ExpiryPolicy::Keep;
            cx.db.import_clock_offset_ms = clock_offset_ms;
            cx.db.hint = SlotHint::NONE;
            cx.db.journal.is_observed = false;
            commands.iter().try_for_each(|&ImportedCommand { index, id, db }| {
                engine.cx.db.index = db;
                engine.execute_command(id, batch.get(index), batch.get_wire_form(index));
                engine.cx.db.stream.end_unit();
                engine.cx.reply.bytes.clear();
                engine.cx.call.failure.take().map_or(Ok(()), Err)
            })
        });
        self.cx.db.import_clock_offset_ms = 0;
        self.sessions.update_journal_state(&mut self.cx);
        self.sessions().unregister_client(client_id);
        result
    }
}
