//! Validates a configuration without opening a port or changing a file.

use std::io::{self, Write};
use std::path::Path;

use kvd_config::Config;
use kvd_engine::{Command, CommandTable, EngineMode, Users};
use kvd_net::tls::TlsContext;
use nix::unistd::{AccessFlags, access};

use crate::{StartError, listeners, logging, permissions};

pub(crate) struct ValidatedConfig {
    pub table: CommandTable,
    pub users: Users,
    pub tls: TlsContext,
    /// Problems that do not prevent a start.
    pub warnings: Vec<String>,
}

/// Reads and validates the files that `config` names, for both a start and `--check-config`. An `Err` holds
/// at least one error.
pub(crate) fn validate_config(
    config: &Config,
    mode: EngineMode,
    commands: &'static [Command],
) -> Result<ValidatedConfig, Vec<StartError>> {
    let mut errors = Vec::new();
    if mode == EngineMode::Sentinel && config.settings.get_link_port() == 0 {
        let cause = "a sentinel needs a TCP port so that other sentinels can connect: port, or tls-port with tls-replication";
        errors.push(StartError::new("start", cause));
    }
    for group in &config.sentinel.groups {
        let to_start_error = |cause| StartError::new(format_args!("monitor group {}", group.name), cause);
        errors.extend(group.find_script_errors(&config.settings.dir).map(to_start_error));
    }
    let (table, users) = permissions::load_permissions(config, mode, commands, &mut errors);
    match TlsContext::load(&config.settings) {
        Ok(tls) if errors.is_empty() => {
            let warnings = config
                .notices
                .iter()
                .chain(&users.warnings)
                .cloned()
                .chain(tls.get_expiry_warning())
                .collect();
            return Ok(ValidatedConfig { table, users, tls, warnings });
        }
        Ok(_) => {}
        Err(causes) => errors.extend(causes.0.into_iter().map(|cause| StartError::new("set up TLS", cause))),
    }
    Err(errors)
}

/// Implements `--check-config`. Prints every error.
pub(crate) fn run_config_check(
    config: &Config,
    mode: EngineMode,
    commands: &'static [Command],
) -> Result<(), StartError> {
    let settings = &config.settings;
    let (mut warnings, mut errors) = match validate_config(config, mode, commands) {
        Ok(validated) => (validated.warnings, Vec::new()),
        Err(errors) => (Vec::new(), errors),
    };
    errors.extend(listeners::resolve_listen_addresses(settings).err());
    errors.extend(
        listeners::find_socket_group(settings)
            .err()
            .map(|error| StartError::new("use unixsocketgroup", error)),
    );
    let log_error = logging::get_log_path(settings).and_then(|file| check_writable(&file).err());
    errors.extend(log_error.map(|error| logging::to_start_error(settings, error)));
    let messages =
        config.errors.iter().map(ToString::to_string).chain(errors.iter().map(ToString::to_string));
    let error_count = messages.inspect(|message| _ = writeln!(io::stderr(), "error: {message}")).count();
    if error_count > 0 {
        let noun = if error_count == 1 { "error" } else { "errors" };
        return Err(StartError::new("use the configuration", format_args!("it has {error_count} {noun}")));
    }
    // Only a warning: a service manager creates the directories under /run as it starts the service.
    for path in settings.pidfile.iter().chain(&settings.unixsocket).map(|path| settings.dir.join(path)) {
        warnings.extend(
            check_writable(&path)
                .err()
                .map(|error| format!("{} cannot be created now: {error}", path.display())),
        );
    }
    warnings.iter().for_each(|warning| _ = writeln!(io::stderr(), "note: {warning}"));
    let _ = writeln!(io::stdout(), "the configuration is valid");
    Ok(())
}

fn check_writable(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    Ok(access(path.parent().filter(|_| !path.exists()).unwrap_or(path), AccessFlags::W_OK)?)
}
