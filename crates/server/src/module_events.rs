//! Tells modules about the server's loading, saving and shutdown.

use std::time::Duration;

use kvd_engine::{PersistencePhase, ServerEvent};
pub use kvd_modules::{clear_keyspace, report_loading};

use crate::Server;

/// A forced shutdown must not wait for an engine that a disk has blocked.
const SHUTDOWN_LOCK_TIMEOUT: Duration = Duration::from_secs(1);

impl Server {
    /// For the snapshot thread, before and after each snapshot.
    pub fn report_persistence(&self, phase: PersistencePhase) {
        self.daemon.engine.blocking_lock().emit_event(ServerEvent::Persistence(phase));
    }

    /// Ends the process. No module's timer or thread gets the engine after the event.
    pub async fn report_shutdown_and_exit(&self) -> ! {
        let mut engine = tokio::time::timeout(SHUTDOWN_LOCK_TIMEOUT, self.daemon.engine.lock()).await;
        if let Ok(engine) = &mut engine {
            engine.emit_event(ServerEvent::Shutdown);
        }
        self.daemon.exit()
    }
}
