//! The engine's side of loadable modules: safe hooks and operations for `kvd-modules`, which has the C ABI.

mod call;
mod clients;
mod commands;
mod dataset;
pub mod events;
mod filter;
mod registry;
mod scope;
mod settings;

use std::sync::Arc;

use kvd_resp::{Args, OwnedArgs};

pub use self::call::{CallError, CallErrorKind, CallOptions, CallOutcome, CallUser};
pub use self::clients::ClientDetails;
pub use self::commands::{KeyLookupError, ModuleCommand, ModuleKeys};
pub use self::registry::ModuleInfo;
pub(crate) use self::registry::{MODULE_COMMAND, write_module_list};
pub use self::scope::{ExecutionState, ModuleScope};
pub use self::settings::ModuleSettings;
use crate::acl::User;
pub use crate::acl::{
    AuthenticationGuard, AuthenticationOutcome, DenialReason, ModuleAuthenticator, UserKey,
};
pub use crate::commands::info::ModuleInfoSource;
use crate::{CommandTable, Engine, Info};

/// A module to load.
#[derive(Debug, Clone, Default)]
pub struct LoadRequest {
    /// The path of its shared library, as the user wrote it.
    pub path: Vec<u8>,
    /// The arguments of its `OnLoad` function.
    pub args: Vec<Vec<u8>>,
    /// The names and values of the `CONFIG` options of MODULE LOADEX.
    pub configs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Loads modules, and calls them on the engine's behalf.
pub trait ModuleHost: Sync {
    /// Loads a module, and registers it with [`Engine::register_module`]. The error is the cause.
    fn load_module(&self, engine: &mut Engine, request: LoadRequest) -> Result<(), String>;

    /// Unloads the module `name`. The error is the cause.
    fn unload_module(&self, engine: &mut Engine, name: &[u8]) -> Result<(), String>;

    /// Returns `request` as the command filters have changed it.
    fn filter_request(&self, engine: &mut Engine, request: Args) -> OwnedArgs;

    /// Called on each tick, in any state of the server.
    fn run_periodic_tasks(&self, engine: &Engine);

    /// Runs one time slice of the modules' defragmentation, if it is due. Returns whether more remains.
    fn defragment(&self, engine: &mut Engine) -> bool;

    /// Adds a line for each module to the `modules` section of INFO.
    fn write_module_lines(&self, info: &mut Info);
}

/// A version of an ACL user, which need not be one of the server's users.
#[derive(Clone)]
pub struct UserHandle(pub(crate) Arc<User>);

/// The loaded modules.
#[derive(Default)]
pub(crate) struct ModuleState {
    pub host: Option<&'static dyn ModuleHost>,
    pub settings: Option<&'static dyn ModuleSettings>,
    pub info_source: Option<&'static dyn ModuleInfoSource>,
    pub authenticator: Option<&'static dyn ModuleAuthenticator>,
    pub has_filters: bool,
    /// In load order.
    pub loaded: Vec<ModuleInfo>,
    /// The table without module commands. It is set when the first module is registered.
    builtin_table: Option<Arc<CommandTable>>,
}

impl Engine {
    /// Enables MODULE LOAD.
    pub fn set_module_host(&mut self, host: &'static dyn ModuleHost) {
        self.modules.host = Some(host);
    }

    /// Lets CONFIG use the settings of modules.
    pub fn set_module_settings(&mut self, settings: &'static dyn ModuleSettings) {
        self.modules.settings = Some(settings);
    }

    /// Lets modules add sections to INFO.
    pub fn set_module_info_source(&mut self, source: &'static dyn ModuleInfoSource) {
        self.modules.info_source = Some(source);
    }

    /// Lets modules decide AUTH and HELLO.
    pub fn set_module_authenticator(&mut self, authenticator: &'static dyn ModuleAuthenticator) {
        self.modules.authenticator = Some(authenticator);
    }

    /// The current commands, including those of modules.
    pub fn command_table(&self) -> &Arc<CommandTable> {
        &self.table
    }

    /// Reports an event of `millis` to the latency monitor.
    pub fn record_module_latency(&mut self, event: &'static str, millis: u64) {
        self.stats.record_latency(&self.cx, event, millis.saturating_mul(1_000_000));
    }

    /// Counts an error reply of a module in INFO `errorstats`.
    pub fn count_module_error(&mut self, error: &crate::Error) {
        self.stats.count_error(error);
    }
}
