//! A module's declaration, the state of the server, clocks and random bytes.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use kvd_engine::{REDIS_VERSION, Role, parse_release};
use kvd_resp::Protocol;
use rand::{Rng, RngExt};

use crate::context::Purpose;
use crate::missing_functions::report_missing_functions;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "SetModuleAttribs" => declare_module,
        "IsModuleNameBusy" => is_name_taken,
        "SetModuleOptions" => set_options,
        "GetModuleOptionsAll" => get_constant::<{ (1 << 7) - 1 }>,
        "UpdateRuntimeArgs" => update_arguments,
        "GetServerVersion" => get_server_version,
        "GetContextFlags" => get_context_flags,
        "GetContextFlagsAll" => get_constant::<{ (1 << 25) - 1 }>,
        "MustObeyClient" => is_from_master,
        "AvoidReplicaTraffic" => are_writes_paused,
        "GetUsedMemoryRatio" => get_memory_ratio,
        "GetUsedMemoryRatioEstimate" => estimate_memory_ratio,
        "GetSelectedDb" => get_selected_db,
        "SelectDb" => select_db,
        "Milliseconds" => get_unix_millis,
        "Microseconds" => get_unix_micros,
        "CachedMicroseconds" => get_cached_unix_micros,
        "MonotonicMicroseconds" => get_monotonic_micros,
        "GetRandomBytes" => fill_random_bytes,
        "GetRandomHexChars" => fill_random_hex_digits,
    },
    ..Subject::EMPTY
};

/// The bit of each context flag.
#[derive(Clone, Copy)]
enum Flag {
    Script = 0,
    Transaction = 1,
    Master = 2,
    Replica = 3,
    ReadOnly = 4,
    Cluster = 5,
    Aof = 6,
    Snapshots = 7,
    MemoryLimit = 8,
    Eviction = 9,
    OutOfMemory = 10,
    MemoryWarning = 11,
    FromMaster = 12,
    Loading = 13,
    Stale = 14,
    Connecting = 15,
    Online = 17,
    TransactionDirty = 19,
    DenyBlocking = 21,
    Resp3 = 22,
    Startup = 24,
}

// What `cache_server_state` has stored, for the threads and callbacks that have no access to the engine.
static SERVER_FLAGS: AtomicI32 = AtomicI32::new(0);
static MAX_MEMORY_BYTES: AtomicU64 = AtomicU64::new(0);
static DATABASE_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static BUSY_NAME_OWNER: Cell<Option<&'static Module>> = const { Cell::new(None) };
}

/// Call it before a module is loaded, and then periodically.
pub(crate) fn cache_server_state(engine: &Engine) {
    SERVER_FLAGS.store(compute_server_flags(engine), Relaxed);
    MAX_MEMORY_BYTES.store(engine.settings().maxmemory, Relaxed);
    DATABASE_COUNT.store(engine.settings().get_database_count(), Relaxed);
}

#[inline]
fn combine_flags<const N: usize>(flags: [(Flag, bool); N]) -> c_int {
    flags.into_iter().map(|(flag, is_set)| c_int::from(is_set) << flag as u8).sum()
}

fn compute_server_flags(engine: &Engine) -> c_int {
    let settings = engine.settings();
    let role = engine.role();
    let is_link_down = role == Role::Replica { is_link_up: false };
    let memory_ratio = engine.compute_memory_ratio();
    combine_flags([
        (Flag::Master, role == Role::Master),
        (Flag::Replica, role != Role::Master),
        (Flag::ReadOnly, role != Role::Master && settings.replica_read_only),
        (Flag::Cluster, settings.cluster_enabled),
        (Flag::Aof, settings.appendonly),
        (Flag::Snapshots, !settings.save.is_empty()),
        (Flag::MemoryLimit, engine.has_memory_limit()),
        (
            Flag::Eviction,
            engine.has_memory_limit() && settings.maxmemory_policy != kvd_config::EvictionPolicy::NoEviction,
        ),
        (Flag::OutOfMemory, memory_ratio > 1.0),
        (Flag::MemoryWarning, memory_ratio > 0.75),
        (Flag::Loading, engine.is_loading()),
        (Flag::Stale, is_link_down),
        (Flag::Connecting, is_link_down),
        (Flag::Online, role == Role::Replica { is_link_up: true }),
    ])
}

extern "C" fn get_context_flags(ctx: Option<&Context>) -> c_int {
    let is_command = ctx.is_some_and(Context::is_command);
    let engine_flags = with_engine(|engine| {
        let state = engine.get_execution_state();
        compute_server_flags(engine)
            | combine_flags([
                (Flag::Script, state.is_in_script),
                (Flag::Transaction, state.is_in_transaction),
                (Flag::FromMaster, is_command && state.is_from_master),
                (Flag::TransactionDirty, is_command && state.is_transaction_dirty),
                (Flag::DenyBlocking, is_command && !engine.can_block()),
            ])
    });
    engine_flags.unwrap_or_else(|| SERVER_FLAGS.load(Relaxed))
        | combine_flags([
            (Flag::Resp3, ctx.is_some_and(|ctx| ctx.get_protocol() == Protocol::Resp3)),
            (Flag::Startup, crate::loader::is_starting()),
        ])
}

extern "C" fn get_constant<const VALUE: c_int>() -> c_int {
    VALUE
}

unsafe extern "C" fn declare_module(ctx: &Context, name: *const c_char, version: c_int, api_version: c_int) {
    // SAFETY: the ABI contract.
    let name = unsafe { borrow_c_string(name) };
    if let Purpose::Load(request) = &ctx.purpose
        && ctx.module().id == 0
        && !check_name_taken(name)
    {
        ctx.set_module(Module::create(String::from_utf8_lossy(name).into(), version, api_version, request));
        // The module has requested its functions, and may call one in the rest of `OnLoad`.
        report_missing_functions(&ctx.module().name, &super::take_missing_names());
    }
}

unsafe extern "C" fn is_name_taken(name: *const c_char) -> c_int {
    // SAFETY: the ABI contract.
    check_name_taken(unsafe { borrow_c_string(name) }).into()
}

fn check_name_taken(name: &[u8]) -> bool {
    BUSY_NAME_OWNER.set(find_module(name));
    BUSY_NAME_OWNER.get().is_some()
}

/// Returns the loaded module whose name this thread has last asked for, if that is since the last call.
pub(crate) fn take_busy_name_owner() -> Option<&'static Module> {
    BUSY_NAME_OWNER.take()
}

extern "C" fn set_options(ctx: &Context, options: c_int) {
    ctx.module().set_options(options);
}

/// The first argument is the name of the command that calls this, and is not stored.
unsafe extern "C" fn update_arguments(ctx: &Context, argv: *const &ModuleString, argc: c_int) -> c_int {
    // SAFETY: the ABI contract.
    let arguments = unsafe { borrow_slice(argv, argc.try_into().unwrap_or(0)) };
    let arguments = arguments.iter().skip(1).map(|argument| argument.as_bytes().to_vec()).collect();
    to_status(with_engine(|engine| engine.set_module_args(&ctx.module().name, arguments)).is_some())
}

/// Returns `0x00MMmm00` for the major and minor version.
extern "C" fn get_server_version() -> c_int {
    parse_release(REDIS_VERSION.as_bytes()).map_or(0, |(major, minor)| (major << 16 | minor << 8) as c_int)
}

extern "C" fn is_from_master(ctx: Option<&Context>) -> c_int {
    let is_from_master = with_engine(|engine| engine.get_execution_state().is_from_master);
    (ctx.is_some_and(Context::is_command) && is_from_master == Some(true)).into()
}

extern "C" fn are_writes_paused() -> c_int {
    with_engine(|engine| engine.are_writes_paused()).unwrap_or(false).into()
}

extern "C" fn get_memory_ratio() -> f32 {
    with_engine(|engine| engine.compute_memory_ratio() as f32).unwrap_or_else(|| estimate_memory_ratio())
}

/// It needs no lock, and also counts the memory that is exempt from `maxmemory`.
extern "C" fn estimate_memory_ratio() -> f32 {
    match with_engine(|engine| engine.settings().maxmemory).unwrap_or_else(|| MAX_MEMORY_BYTES.load(Relaxed))
    {
        0 => 0.0,
        max_bytes => kvd_storage::memory::used_bytes() as f32 / max_bytes as f32,
    }
}

extern "C" fn get_selected_db(ctx: &Context) -> c_int {
    ctx.db.get() as c_int
}

/// A thread may call it without the lock. In a command, the selection outlasts the command, as that of SELECT does.
extern "C" fn select_db(ctx: &Context, db: c_int) -> c_int {
    let Some(db) = usize::try_from(db).ok().filter(|&db| db < DATABASE_COUNT.load(Relaxed)) else {
        return ERR;
    };
    ctx.db.set(db);
    with_engine(|engine| {
        if ctx.is_command() && ctx.client.get() == Some(engine.get_running_client_id()) {
            engine.select_db_for_client(db);
        }
    });
    OK
}

extern "C" fn get_unix_micros() -> c_longlong {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as c_longlong
}

extern "C" fn get_unix_millis() -> c_longlong {
    get_unix_micros() / 1000
}

/// It is constant during a command.
extern "C" fn get_cached_unix_micros() -> c_longlong {
    with_engine(|engine| engine.db().now() as c_longlong * 1000).unwrap_or_else(|| get_unix_micros())
}

extern "C" fn get_monotonic_micros() -> u64 {
    /// Modules use 0 for "never", and subtract intervals from the current time.
    const INITIAL_MICROS: u64 = 1 << 40;
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    INITIAL_MICROS + ORIGIN.elapsed().as_micros() as u64
}

unsafe extern "C" fn fill_random_bytes(output: *mut u8, len: usize) {
    let mut bytes = vec![0; len];
    rand::rng().fill_bytes(&mut bytes);
    // SAFETY: by the ABI contract, `output` has `len` bytes.
    unsafe { output.copy_from_nonoverlapping(bytes.as_ptr(), len) };
}

unsafe extern "C" fn fill_random_hex_digits(output: *mut u8, len: usize) {
    let mut rng = rand::rng();
    for index in 0..len {
        // SAFETY: by the ABI contract, `output` has `len` bytes.
        unsafe { output.add(index).write(b"0123456789abcdef"[rng.random_range(0..16)]) };
    }
}
