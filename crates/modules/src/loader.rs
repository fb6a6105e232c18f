//! Loads and unloads modules.

use std::error::Error as _;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvd_engine::{Info, LoadRequest, ModuleHost, ModuleInfo};
use kvd_resp::{Args, OwnedArgs};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::api::{self, SUBJECTS};
use crate::context::Purpose;
use crate::missing_functions::report_missing_functions;
use crate::prelude::*;

type OnLoad = unsafe extern "C" fn(&Context, *mut *mut ModuleString, c_int) -> c_int;
type OnUnload = unsafe extern "C" fn(&Context) -> c_int;

static IS_STARTING: AtomicBool = AtomicBool::new(false);

/// Why the configured modules cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StartupError {
    /// A module has not loaded.
    #[error("loadmodule {path}: {cause}")]
    Load {
        /// The path in the `loadmodule` directive.
        path: String,
        /// Why it has not loaded.
        cause: String,
    },
    /// An ACL rule names a command or category that no module has added.
    #[error("{0}")]
    Users(String),
    /// No module has registered the settings with these names.
    #[error("unknown directive, which no loaded module defines either: {0}")]
    UnknownDirectives(String),
}

struct Host;

impl ModuleHost for Host {
    fn load_module(&self, engine: &mut Engine, request: LoadRequest) -> Result<(), String> {
        let path = String::from_utf8_lossy(&request.path).into_owned();
        load_module(engine, request).inspect_err(|cause| {
            tracing::warn!("cannot load the module {path}: {cause}");
            // The log has the details that the reply lacks.
            kvd_runtime::flush_log();
        })
    }

    fn unload_module(&self, engine: &mut Engine, name: &[u8]) -> Result<(), String> {
        unload_module(engine, find_module(name).ok_or("no such module with that name")?)
    }

    fn filter_request(&self, engine: &mut Engine, request: Args) -> OwnedArgs {
        api::filters::filter_request(engine, request)
    }

    fn run_periodic_tasks(&self, engine: &Engine) {
        if !engine.list_modules().is_empty() {
            api::environment::cache_server_state(engine);
        }
    }

    fn defragment(&self, engine: &mut Engine) -> bool {
        api::defrag::defragment(engine)
    }

    fn write_module_lines(&self, info: &mut Info) {
        list_modules().into_iter().for_each(|module| info.add_field("module", describe_module(module)));
    }
}

/// Lets `engine` load modules.
pub fn install(engine: &mut Engine) {
    engine.set_module_host(&Host);
    engine.set_module_settings(&api::config::RegisteredSettings);
    engine.set_module_info_source(&api::info::InfoCallbacks);
    engine.set_module_authenticator(&api::users::AuthenticationCallbacks);
}

/// Loads the modules of the `loadmodule` setting. Call it before any data is loaded.
pub fn load_configured_modules(engine: &mut Engine) -> Result<(), StartupError> {
    let lines = engine.settings().loadmodule.clone();
    IS_STARTING.store(true, Relaxed);
    for line in &lines {
        let request = LoadRequest { path: line[0].clone(), args: line[1..].to_vec(), configs: Vec::new() };
        let scope = engine.begin_module_scope();
        let result = load_module(engine, request);
        engine.end_module_scope(scope);
        result
            .map_err(|cause| StartupError::Load { path: String::from_utf8_lossy(&line[0]).into(), cause })?;
    }
    IS_STARTING.store(false, Relaxed);
    let unused_configs = &engine.settings().module_configs;
    if !unused_configs.0.is_empty() {
        return Err(StartupError::UnknownDirectives(unused_configs.list_names()));
    }
    if lines.is_empty() { Ok(()) } else { engine.validate_configured_users().map_err(StartupError::Users) }
}

/// Whether the configured modules are being loaded.
pub(crate) fn is_starting() -> bool {
    IS_STARTING.load(Relaxed)
}

fn open_library(engine: &Engine, path: &[u8]) -> Result<Library, String> {
    // As for `dlopen`, a name without a slash is looked up in the library search path.
    let name = OsStr::from_bytes(path);
    let path = if path.contains(&b'/') { engine.settings().dir.join(name) } else { PathBuf::from(name) };
    // SAFETY: a module is trusted code, including its initializers.
    unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

/// # Safety
///
/// `F` is the type of the entry point `name`, and the result is not called after `library` is dropped.
unsafe fn find_entry_point<F: Copy>(library: &Library, name: &str) -> Option<F> {
    api::PREFIXES.iter().find_map(|prefix| {
        // SAFETY: the caller's guarantee.
        unsafe { library.get::<F>(format!("{prefix}{name}").as_bytes()) }.ok().map(|symbol| *symbol)
    })
}

/// Call it in a command or a scope.
fn load_module(engine: &mut Engine, request: LoadRequest) -> Result<(), String> {
    let library = open_library(engine, &request.path)?;
    // SAFETY: the ABI defines the signature, and `library` outlives the call.
    let on_load = unsafe { find_entry_point::<OnLoad>(&library, "OnLoad") }
        .ok_or("the library exports neither ValkeyModule_OnLoad nor RedisModule_OnLoad")?;
    let args = request.args.clone();
    let mut argv = Vec::from_iter(args.iter().map(|arg| OwnedString::new(arg)));
    api::take_missing_names();
    api::environment::take_busy_name_owner();
    api::environment::cache_server_state(engine);
    let scope = engine.begin_module_scope();
    let (status, module) = lend_engine(engine, || {
        let ctx = Context::with_purpose(Module::get_placeholder(), Purpose::Load(Box::new(request)));
        // SAFETY: `argv` has that many strings, and an `OwnedString` has the layout of a pointer.
        (unsafe { on_load(&ctx, argv.as_mut_ptr().cast(), argv.len() as c_int) }, ctx.module())
    });
    engine.end_module_scope(scope);
    if module.id == 0 {
        let Some(other) = api::environment::take_busy_name_owner() else {
            return Err("module initialization failed".into());
        };
        tracing::warn!(
            "Module name is busy: '{}' is already loaded from {}",
            other.name,
            String::from_utf8_lossy(&other.path)
        );
        return Err("module initialization failed, module name is busy".into());
    }
    report_missing_functions(&module.name, &api::take_missing_names());
    let result = match status {
        ERR => Err("module initialization failed".into()),
        _ => register_module(engine, module, args),
    };
    if result.is_err() {
        SUBJECTS.iter().for_each(|subject| (subject.on_unload)(engine, module));
        module.mark_unloaded();
        return result;
    }
    *module.library.lock() = Some(library);
    module.mark_loaded();
    tracing::info!("Module '{}' loaded from {}", module.name, String::from_utf8_lossy(&module.path));
    SUBJECTS.iter().for_each(|subject| (subject.on_loaded)(engine, module));
    Ok(())
}

fn register_module(engine: &mut Engine, module: &'static Module, args: Vec<Vec<u8>>) -> Result<(), String> {
    SUBJECTS.iter().try_for_each(|subject| (subject.check_loaded)(engine, module))?;
    let (commands, categories) = api::commands::build_commands(module);
    let (name, path) = (module.name.clone(), module.path.clone());
    engine.register_module(ModuleInfo { name, version: module.version, path, args, commands, categories })
}

fn unload_module(engine: &mut Engine, module: &'static Module) -> Result<(), String> {
    SUBJECTS.iter().try_for_each(|subject| (subject.check_unload)(engine, module))?;
    if module.call_depth.load(Relaxed) > 0 {
        return Err("the module is running a command".into());
    } else if engine.has_rule_for_module(&module.name) {
        return Err(
            "one or more ACL users reference commands from this module. Remove those rules first".into()
        );
    }
    // SAFETY: the ABI defines the signature, and the library is closed only below.
    let on_unload = module
        .library
        .lock()
        .as_ref()
        .and_then(|library| unsafe { find_entry_point::<OnUnload>(library, "OnUnload") });
    // SAFETY: as above.
    if on_unload.is_some_and(|on_unload| run_callback(engine, module, |ctx| unsafe { on_unload(ctx) }) == ERR)
    {
        return Err("operation not possible: the module's OnUnload has failed".into());
    }
    module.mark_unloaded();
    engine.unregister_module(&module.name);
    SUBJECTS.iter().for_each(|subject| (subject.on_unload)(engine, module));
    drop(module.library.lock().take());
    tracing::info!("Module {} unloaded", module.name);
    Ok(())
}

/// Returns the value of its line in INFO.
fn describe_module(module: &Module) -> String {
    const OPTION_NAMES: [(c_int, &str); 4] = [
        (1, "handle-io-errors"),
        (1 << 2, "handle-repl-async-load"),
        (1 << 1, "no-implicit-signal-modified"),
        (1 << 5, "handle-atomic-slot-migration"),
    ];
    let options = OPTION_NAMES.iter().filter(|(option, _)| module.has_option(*option)).map(|(_, name)| *name);
    format!(
        "name={},ver={},api={},filters={},usedby=[{}],using=[{}],options=[{}]",
        module.name,
        module.version,
        module.api_version,
        api::filters::count_filters(module),
        api::shared_functions::list_users(module).join("|"),
        api::shared_functions::list_providers(module).join("|"),
        Vec::from_iter(options).join("|"),
    )
}
