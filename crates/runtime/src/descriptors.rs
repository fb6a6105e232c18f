//! Divides the open file limit, so that clients cannot use the descriptors that files and links need.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kvd_engine::EngineMode;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Requested in addition to `maxclients`: the largest reserve, plus connections that are not registered yet.
const EXTRA_DESCRIPTORS: usize = 4096 + 1024;

/// A permit to keep one accepted socket open.
pub(crate) type SocketPermit = Option<OwnedSemaphorePermit>;

pub(crate) struct DescriptorBudget {
    mode: EngineMode,
    permits: Arc<Semaphore>,
    socket_limit: AtomicUsize,
}

impl DescriptorBudget {
    pub fn new(mode: EngineMode) -> Self {
        Self { mode, permits: Arc::new(Semaphore::new(0)), socket_limit: AtomicUsize::new(0) }
    }

    /// Raises the open file limit as far as `max_clients` needs and the system allows. Returns how many
    /// clients fit.
    pub fn reserve_for_clients(&self, max_clients: usize) -> usize {
        let file_limit =
            raise_open_file_limit((max_clients + EXTRA_DESCRIPTORS) as u64).min(u32::MAX.into()) as usize;
        // A sentinel keeps two links to each server that it monitors.
        let reserved_count = match self.mode {
            EngineMode::Server => (file_limit / 8).clamp(48, 160),
            _ => (file_limit / 2).clamp(48, 4096),
        };
        let socket_count = file_limit.saturating_sub(reserved_count).max(2);
        self.permits
            .add_permits(socket_count.saturating_sub(self.socket_limit.fetch_max(socket_count, Relaxed)));
        // The remainder is for reserved connections, and for sending the maxclients error.
        max_clients.min(socket_count - (socket_count / 4).clamp(1, 64))
    }

    /// How many accepted sockets may be open.
    pub fn socket_limit(&self) -> usize {
        self.socket_limit.load(Relaxed)
    }

    /// While this waits, further connections stay in the kernel's accept queue.
    pub async fn acquire_permit(&self) -> SocketPermit {
        self.permits.clone().acquire_owned().await.ok()
    }
}

fn raise_open_file_limit(requested_limit: u64) -> u64 {
    let Ok((soft_limit, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) else { return requested_limit };
    let new_limit = requested_limit.clamp(soft_limit, hard_limit);
    if setrlimit(Resource::RLIMIT_NOFILE, new_limit, hard_limit).is_ok() { new_limit } else { soft_limit }
}

/// Call it before there are threads. Once there are, Linux pauses the caller for many milliseconds each
/// time that it doubles the table of descriptors.
pub(crate) fn grow_descriptor_table(size: usize) {
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), size.min(1 << 16) as i32);
}
