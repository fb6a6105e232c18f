//! Checks a node's running settings and its config file with kvd's parser.

use std::path::{Path, PathBuf};

use kvd_config::{Config, ConfigError, LogFormat, Program, Settings};
use kvd_engine::Users;
use kvd_net::tls::TlsContext;

use super::DaemonCommands;
use super::nodes::Node;
use super::outcome::{Check, Findings, Outcome};
use crate::admin::report::Role;
use crate::{NodeError, join_with_commas};

/// The settings whose default in kvd is not that of Redis or Valkey, with the effect of kvd's.
const DIFFERENT_DEFAULTS: &[(&str, &str)] = &[
    ("appendonly", "kvd writes every change to an AOF in `dir`, which needs disk space and bandwidth"),
    ("activedefrag", "kvd defragments memory in the background"),
    ("active-defrag-ignore-bytes", "kvd starts to defragment earlier"),
    ("io-threads", "kvd uses up to half of the cores under load"),
    ("repl-backlog-size", "the backlog takes that much memory"),
    ("syslog-ident", "syslog lines have another program name"),
];
/// Redis Sentinel's default `down-after-milliseconds`, which it never writes to its config file.
const PEER_DOWN_AFTER_MS: u64 = 30_000;

/// Returns the running settings, and an error for each value that kvd rejects.
pub(super) async fn fetch_settings(node: &Node<'_>) -> Result<(Settings, Vec<ConfigError>), NodeError> {
    let reply = node.call(&["CONFIG", "GET", "*"]).await?;
    let pairs = reply.as_list().unwrap_or_default().as_chunks().0.iter();
    Ok(kvd_config::load_reported_settings(
        pairs.filter_map(|[name, value]| name.as_bytes().zip(value.as_bytes())),
    ))
}

pub(super) fn report_config_errors(errors: &[ConfigError], findings: &mut Findings) {
    for error in errors {
        match error.get_directive().as_deref() {
            // The file may be a copy from another host. The node runs, so its `dir` exists there.
            Some("dir") if error.is_io_error() => {}
            _ if error.is_io_error() => {
                findings.add_omission(error, "run `kvd --check-config` on the node's host")
            }
            directive => {
                findings.add_blocker(directive.unwrap_or_default(), error, "change or remove the setting")
            }
        }
    }
}

/// Checks `copies`, or else the node's own file. Returns the files that could be read.
pub(super) fn check_config_files(
    node: &Node,
    copies: &[PathBuf],
    daemon_commands: DaemonCommands,
    outcome: &mut Outcome,
) -> Vec<Config> {
    let paths = match node.info.get("config_file") {
        _ if !copies.is_empty() => copies.to_vec(),
        Some(path) if node.is_local => vec![path.into()],
        Some(path) => {
            let flag = if node.role == Role::Sentinel { "--sentinel-config-file" } else { "--config-file" };
            for check in [Check::ConfigFiles, Check::Tls] {
                let advice = format!("pass a copy to {flag}");
                outcome.record(check, node).add_omission(format_args!("{path} is on another host"), advice);
            }
            Vec::new()
        }
        None => Vec::new(),
    };
    paths.iter().filter_map(|path| check_config_file(node, path, daemon_commands, outcome)).collect()
}

fn check_config_file(
    node: &Node,
    path: &Path,
    daemon_commands: DaemonCommands,
    outcome: &mut Outcome,
) -> Option<Config> {
    let program = if node.role == Role::Sentinel { Program::Sentinel } else { Program::Server };
    let config = match kvd_config::load_config(program, [path.as_os_str(), "--check-config".as_ref()]) {
        Ok(config) => config,
        Err(error) => {
            for check in [Check::ConfigFiles, Check::Tls] {
                outcome
                    .record(check, node)
                    .add_omission(&error, "run the preflight as a user who can read it");
            }
            return None;
        }
    };
    let mut findings = outcome.record(Check::ConfigFiles, node);
    report_config_errors(&config.errors, &mut findings);
    let mut table = daemon_commands.build_table(node.role);
    for (name, reason) in table.rename_commands(&config.settings.rename_command) {
        let error =
            config.make_directive_error("rename-command", &name, format_args!("'rename-command': {reason}"));
        findings.add_blocker("rename-command", error, "change or remove the line");
    }
    let settings = &config.settings;
    let (users, user_errors) = Users::load_valid_users(&table, settings, &[]);
    for error in user_errors {
        findings.add_blocker("user", format_args!("{}: {error}", path.display()), "change the line");
    }
    for notice in &config.notices {
        findings.add_warning("", notice, "nothing, unless you depend on these settings");
    }
    let has_no_password = users.allows_anonymous_clients() && settings.aclfile.is_none();
    if node.role == Role::Sentinel && has_no_password && settings.protected_mode && !settings.bind.is_explicit
    {
        outcome.record(Check::Defaults, node).add_warning(
            "protected-mode",
            "the config file has no password and no bind, so kvsentinel would serve only local clients",
            "set requirepass, bind or `protected-mode no`",
        );
    }
    // The cause may be that this user or host cannot read the certificates.
    for error in TlsContext::load(&config.settings).err().into_iter().flat_map(|errors| errors.0) {
        outcome.record(Check::Tls, node).add_omission(error, "run `kvd --check-config` on the node's host");
    }
    Some(config)
}

/// Reports the settings that change when kvd starts from the node's config file.
pub(super) fn check_defaults(
    node: &Node,
    running_settings: Option<&Settings>,
    config: Option<&Config>,
    findings: &mut Findings,
) {
    if node.role == Role::Sentinel {
        return check_sentinel_defaults(node, config, findings);
    }
    let Some(running_settings) = running_settings else { return };
    let default_settings = Settings::default();
    let next_settings = config.map_or(&default_settings, |config| &config.settings);
    let mut unstored_names = Vec::new();
    for name in running_settings.list_differences(next_settings).filter(|name| *name != "dir") {
        let get_value = |settings: &Settings| {
            let values = settings.get(|candidate| candidate == name);
            String::from_iter(values.iter().map(|(_, value)| String::from_utf8_lossy(value)))
        };
        match DIFFERENT_DEFAULTS.iter().find(|(candidate, _)| *candidate == name) {
            Some((_, effect)) if get_value(next_settings) == get_value(&default_settings) => {
                let [running_value, default_value] = [running_settings, next_settings].map(get_value);
                findings.add_warning(
                    name,
                    format_args!("{name} is {running_value}, and kvd's default is {default_value}: {effect}"),
                    format_args!(
                        "to keep the value, make sure that the config file has `{name} {running_value}`"
                    ),
                );
            }
            // Valkey's name for kvd's default.
            _ if name == "log-format" && running_settings.log_format == LogFormat::Legacy => {}
            _ => unstored_names.push(name),
        }
    }
    if config.is_some() && !unstored_names.is_empty() {
        findings.add_warning(
            "",
            format_args!("the config file lacks the running values of {}", join_with_commas(unstored_names)),
            "add them to the file, or start kvd with the same flags",
        );
    }
}

fn check_sentinel_defaults(node: &Node, config: Option<&Config>, findings: &mut Findings) {
    let group = config.and_then(|config| config.sentinel.find_group(node.group_fields.get_text("name")));
    if node.group_fields.get_number("down-after-milliseconds") == Some(PEER_DOWN_AFTER_MS)
        && group.is_none_or(|group| group.down_after_milliseconds.is_none())
    {
        findings.add_warning(
            "down-after-milliseconds",
            "down-after-milliseconds is 30000, and kvsentinel's default is 1000 once the group is protected",
            "set it in the config file if your hosts can stall for a second, and you prefer that to a failover",
        );
    }
}
