//! Holds a daemon's current TLS context, and reloads it when its files change.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::signal::unix::Signal;

use super::TlsContext;
use super::context::{is_tls_enabled, read_file_versions};

const WATCH_PERIOD: Duration = Duration::from_secs(1);

/// Holds the context for new connections. Its lock is never held while a file is read.
pub struct TlsManager(Mutex<Arc<TlsContext>>);

impl TlsManager {
    /// Creates a manager that starts with `context`.
    pub fn new(context: TlsContext) -> Self {
        Self(Mutex::new(Arc::new(context)))
    }

    /// Returns the context for a new connection.
    pub fn current(&self) -> Arc<TlsContext> {
        self.0.lock().clone()
    }

    /// Replaces the context. Open connections keep the previous one.
    pub fn install(&self, context: TlsContext) {
        context.get_expiry_warning().inspect(|warning| tracing::warn!("{warning}"));
        *self.0.lock() = Arc::new(context);
    }

    /// Reloads the files when they change, and on each SIGHUP.
    pub async fn watch_files(self: Arc<Self>, mut hangup_signal: Signal) {
        loop {
            let is_forced = tokio::time::timeout(WATCH_PERIOD, hangup_signal.recv()).await.is_ok();
            if is_tls_enabled(&self.current().settings) {
                let tls = self.clone();
                let _ = tokio::task::spawn_blocking(move || tls.reload(is_forced)).await;
            }
        }
    }

    fn reload(&self, is_forced: bool) {
        let old_context = self.current();
        let file_versions = read_file_versions(&old_context.settings);
        if file_versions == old_context.file_versions && !is_forced {
            return;
        }
        let load_result = TlsContext::load(&old_context.settings);
        let mut current = self.0.lock();
        // A context that CONFIG SET has installed during the load takes precedence.
        if !Arc::ptr_eq(&current, &old_context) {
            return;
        }
        *current = Arc::new(match load_result {
            Ok(context) => {
                tracing::info!("reloaded the TLS files");
                context.get_expiry_warning().inspect(|warning| tracing::warn!("{warning}"));
                context
            }
            Err(cause) => {
                tracing::warn!(
                    "cannot reload the TLS files, so the previous certificates stay in use: {cause}"
                );
                TlsContext { file_versions, ..TlsContext::clone(&old_context) }
            }
        });
    }
}
