//! Reads what a configuration says about commands and users.

use kvd_config::Config;
use kvd_engine::{Command, CommandTable, EngineMode, Users, UsersError};

use crate::StartError;

/// Builds the command table, with `rename-command` applied, and the users. It has no side effects. Each
/// invalid line is added to `errors`, and skipped.
pub(crate) fn load_permissions(
    config: &Config,
    mode: EngineMode,
    commands: &'static [Command],
    errors: &mut Vec<StartError>,
) -> (CommandTable, Users) {
    let mut add_error =
        |cause: &dyn std::fmt::Display| errors.push(StartError::new("use the configuration", cause));
    let settings = &config.settings;
    let mut table = CommandTable::new(mode, commands);
    for (name, reason) in table.rename_commands(&settings.rename_command) {
        add_error(&config.make_directive_error(
            "rename-command",
            &name,
            format!("'rename-command': {reason}"),
        ));
    }
    let acl_file = settings.aclfile.as_ref().and_then(|file| {
        let path = settings.dir.join(file);
        config
            .read_acl_file(&path)
            .map_err(|error| add_error(&format_args!("{}: {error}", path.display())))
            .ok()
    });
    let (users, user_errors) = Users::load_valid_users(&table, settings, &acl_file.unwrap_or_default());
    for error in &user_errors {
        match error {
            UsersError::InConfig { directive, name, .. } => {
                add_error(&config.make_directive_error(directive, name, error))
            }
            UsersError::InAclFile(_) => add_error(error),
        }
    }
    (table, users)
}
