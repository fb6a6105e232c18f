//! Connects loadable modules to the server.

use std::sync::Arc;

use kvd_engine::Engine;
use kvd_runtime::StartError;

use crate::Server;

/// Enables MODULE LOAD, and loads the configured modules. Call it before any data is loaded.
pub(crate) fn load_modules(server: &Arc<Server>, engine: &mut Engine) -> Result<(), StartError> {
    kvd_modules::install(engine);
    let owner = server.clone();
    let request_full_sync =
        move |engine: &mut Engine, cause: &str| owner.replication.require_full_sync(engine, cause);
    kvd_modules::start_scheduler(server.daemon.clone(), engine, Box::new(request_full_sync));
    kvd_modules::load_configured_modules(engine)
        .map_err(|error| StartError::new("use the configuration", error))
}
