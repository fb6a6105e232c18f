//! A module's identity, and the list of loaded modules.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize, Ordering::Relaxed};

use kvd_engine::LoadRequest;
use parking_lot::Mutex;

/// In load order. It changes only under the engine's lock.
static LOADED_MODULES: Mutex<Vec<&'static Module>> = Mutex::new(Vec::new());

/// One load of a module. It is never freed, so a callback that outlives its module can still identify it.
#[derive(Debug, Default)]
pub(crate) struct Module {
    /// It is never reused. 0 for [`Module::get_placeholder`].
    pub id: u64,
    pub name: String,
    pub version: i32,
    pub api_version: i32,
    pub path: Vec<u8>,
    /// The `CONFIG` options of MODULE LOADEX that have not been applied yet.
    pub load_configs: Mutex<Vec<(Vec<u8>, Vec<u8>)>>,
    /// The number of its `Call`s that are running.
    pub call_depth: AtomicUsize,
    /// Set once the module has loaded.
    pub library: Mutex<Option<libloading::os::unix::Library>>,
    options: AtomicI32,
    is_loading: AtomicBool,
    is_unloaded: AtomicBool,
}

impl Module {
    pub fn create(name: String, version: i32, api_version: i32, request: &LoadRequest) -> &'static Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Box::leak(Box::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            name,
            version,
            api_version,
            path: request.path.clone(),
            load_configs: request.configs.clone().into(),
            is_loading: true.into(),
            ..Self::default()
        }))
    }

    /// Stands for a module that has not declared its name yet.
    pub fn get_placeholder() -> &'static Self {
        static PLACEHOLDER: LazyLock<Module> =
            LazyLock::new(|| Module { name: "module".into(), ..Module::default() });
        &PLACEHOLDER
    }

    /// Whether its `OnLoad` is running or has failed.
    pub fn is_loading(&self) -> bool {
        self.is_loading.load(Relaxed)
    }

    pub fn is_unloaded(&self) -> bool {
        self.is_unloaded.load(Relaxed)
    }

    /// The bits that it has passed to `SetModuleOptions`.
    #[inline]
    pub fn options(&self) -> c_int {
        self.options.load(Relaxed)
    }

    #[inline]
    pub fn has_option(&self, option: c_int) -> bool {
        self.options() & option != 0
    }

    pub fn set_options(&self, options: c_int) {
        self.options.store(options, Relaxed);
    }

    pub fn mark_loaded(&'static self) {
        self.is_loading.store(false, Relaxed);
        LOADED_MODULES.lock().push(self);
    }

    pub fn mark_unloaded(&self) {
        self.is_unloaded.store(true, Relaxed);
        LOADED_MODULES.lock().retain(|module| module.id != self.id);
    }
}

/// Returns the loaded modules, in load order.
pub(crate) fn list_modules() -> Vec<&'static Module> {
    LOADED_MODULES.lock().clone()
}

/// Ignores case.
pub(crate) fn find_module(name: &[u8]) -> Option<&'static Module> {
    LOADED_MODULES.lock().iter().copied().find(|module| module.name.as_bytes().eq_ignore_ascii_case(name))
}
