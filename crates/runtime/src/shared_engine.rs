//! The lock around the engine.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvd_engine::Engine;
use tokio::sync::{Mutex, MutexGuard, OwnedMutexGuard};

use crate::CommitBarrier;
use crate::process::ProcessState;

/// About as long as a full batch holds the engine lock.
const MAX_SPIN_DURATION: Duration = Duration::from_micros(100);

/// Lets other clients get `BUSY` from a long script, or kill it, while the script holds the engine lock.
///
/// The script briefly swaps the engine with a placeholder behind a second lock, and releases that lock. The
/// second lock is held at all other times, and clients that find the engine locked wait for both.
pub(crate) struct ScriptYield {
    lock: Arc<Mutex<Engine>>,
    held_guard: parking_lot::Mutex<Option<OwnedMutexGuard<Engine>>>,
}

impl ScriptYield {
    pub fn new(placeholder: Engine) -> Self {
        let lock = Arc::new(Mutex::new(placeholder));
        Self { held_guard: lock.clone().try_lock_owned().ok().into(), lock }
    }

    /// Blocks until every waiting client has been served.
    pub fn yield_to_clients(&self, engine: &mut Engine) {
        let mut held_guard = self.held_guard.lock();
        held_guard.take().into_iter().for_each(|mut placeholder| std::mem::swap(engine, &mut placeholder));
        std::mem::swap(engine, held_guard.insert(self.lock.clone().blocking_lock_owned()));
    }
}

/// The engine behind its lock.
pub struct SharedEngine {
    engine: Mutex<Engine>,
    script_yield: Arc<ScriptYield>,
    barrier: Arc<CommitBarrier>,
    process: Arc<ProcessState>,
    created_at: Instant,
    /// When clients' commands took the engine, in nanoseconds after `created_at`. 0 while they do not hold it.
    client_hold_start: AtomicU64,
    unlock_hook: UnlockHook,
}

type UnlockHook = OnceLock<Box<dyn Fn() + Send + Sync>>;

/// Calls the hook when it is dropped.
struct HookGuard<'a>(&'a UnlockHook);

impl Drop for HookGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.get().inspect(|hook| hook());
    }
}

/// Calls [`Engine::flush_effects`] when it is dropped.
pub struct EngineGuard<'a> {
    engine: MutexGuard<'a, Engine>,
    /// Dropped after `engine`.
    _hook_guard: HookGuard<'a>,
    shared: &'a SharedEngine,
    locked_at: Instant,
    /// It has set `client_hold_start`.
    is_client_hold: bool,
}

impl EngineGuard<'_> {
    /// Clients that are served during a long script leave that script's start time in place.
    #[inline]
    fn start_client_hold(mut self) -> Self {
        let SharedEngine { client_hold_start, created_at, .. } = self.shared;
        self.is_client_hold = client_hold_start.load(Relaxed) == 0;
        if self.is_client_hold {
            client_hold_start.store((self.locked_at - *created_at).as_nanos() as u64, Relaxed);
        }
        self
    }
}

impl SharedEngine {
    pub(crate) fn new(
        engine: Engine,
        script_yield: Arc<ScriptYield>,
        barrier: Arc<CommitBarrier>,
        process: Arc<ProcessState>,
    ) -> Self {
        Self {
            engine: Mutex::new(engine),
            script_yield,
            barrier,
            process,
            created_at: Instant::now(),
            client_hold_start: 0.into(),
            unlock_hook: OnceLock::new(),
        }
    }

    /// Each thread that unlocks the engine then calls `hook`. Only the first call has an effect.
    pub fn set_unlock_hook(&self, hook: impl Fn() + Send + Sync + 'static) {
        let _ = self.unlock_hook.set(Box::new(hook));
    }

    #[inline]
    fn create_guard<'a>(&'a self, mut engine: MutexGuard<'a, Engine>) -> EngineGuard<'a> {
        // A barrier without limits must not count future writes as committed.
        let committed_offset = self.barrier.committed_offset().min(engine.db().stream().offset());
        engine.db_mut().set_committed_offset(committed_offset, self.barrier.has_members());
        EngineGuard {
            engine,
            _hook_guard: HookGuard(&self.unlock_hook),
            shared: self,
            locked_at: Instant::now(),
            is_client_hold: false,
        }
    }

    /// How long clients' commands have held the engine without a break. It takes no lock.
    pub fn get_client_hold_time(&self) -> Duration {
        match self.client_hold_start.load(Relaxed) {
            0 => Duration::ZERO,
            nanos => self.created_at.elapsed().saturating_sub(Duration::from_nanos(nanos)),
        }
    }

    /// Returns `None` if the engine is locked.
    pub fn try_lock(&self) -> Option<EngineGuard<'_>> {
        self.engine.try_lock().ok().map(|engine| self.create_guard(engine))
    }

    /// Spins for up to `MAX_SPIN_DURATION`, since the engine would be idle while a sleeping thread woke up.
    pub(crate) fn spin_for_lock(&self) -> Option<EngineGuard<'_>> {
        let started_at = Instant::now();
        loop {
            match self.try_lock() {
                None if started_at.elapsed() < MAX_SPIN_DURATION => {
                    (0..16).for_each(|_| std::hint::spin_loop())
                }
                result => return result.map(EngineGuard::start_client_hold),
            }
        }
    }

    /// Waits for the engine. During a long script, it waits until the script ends.
    pub async fn lock(&self) -> EngineGuard<'_> {
        self.create_guard(self.engine.lock().await)
    }

    /// For threads outside the runtime.
    pub fn blocking_lock(&self) -> EngineGuard<'_> {
        self.create_guard(self.engine.blocking_lock())
    }

    /// Also succeeds during a long script, when the engine refuses every command that accesses data.
    #[inline]
    pub(crate) async fn lock_for_client(&self) -> EngineGuard<'_> {
        self.create_guard(match self.engine.try_lock() {
            Ok(guard) => guard,
            Err(_) => Box::pin(self.wait_for_either_lock()).await,
        })
        .start_client_hold()
    }

    async fn wait_for_either_lock(&self) -> MutexGuard<'_, Engine> {
        tokio::select! {
            guard = self.engine.lock() => guard,
            guard = self.script_yield.lock.lock() => guard,
        }
    }
}

impl Deref for EngineGuard<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for EngineGuard<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Drop for EngineGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_client_hold {
            self.shared.client_hold_start.store(0, Relaxed);
        }
        self.engine.deliver_queued_events();
        self.shared.barrier.set_stream_end(self.engine.db().stream().offset());
        self.engine.flush_effects();
        self.shared.process.engine_nanos.fetch_add(self.locked_at.elapsed().as_nanos() as u64, Relaxed);
    }
}
