//! The `sentinel` directives.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::codecs::*;
use crate::directive::{Directive, DirectiveKey};
use crate::table::{MUTABLE, OMIT_DEFAULT, SECRET, find_setting, settings_table};
use crate::{
    Arg, ArgList, ConfigError, DirectiveError, Endpoint, KnownSentinel, ScriptError, SetError, ValueError,
    to_arg, to_text,
};

settings_table! {
    /// The settings that a sentinel has in addition to [`crate::Settings`].
    pub struct SentinelSettings {
        /// The monitored groups, in the order of their `monitor` lines.
        pub groups: Vec<GroupSettings>,
    }

    /// Address announced to other sentinels, instead of the source address that the servers see.
    announce_ip: Option<String> = "", Host, MUTABLE | OMIT_DEFAULT;
    /// Port announced to other sentinels; 0 means `port`.
    announce_port: u16 = "0", Int(0, 65535), MUTABLE | OMIT_DEFAULT;
    /// Accepted for compatibility with Redis. Host names are always resolved.
    resolve_hostnames: bool = "no", Boolean, MUTABLE | OMIT_DEFAULT;
    /// Report host names to clients instead of IP addresses, where they are known.
    announce_hostnames: bool = "no", Boolean, MUTABLE | OMIT_DEFAULT;
    /// User for authenticating to other sentinels.
    sentinel_user: Vec<u8> = "", Bytes, MUTABLE | SECRET | OMIT_DEFAULT;
    /// Password for authenticating to other sentinels, instead of `requirepass`.
    sentinel_pass: Vec<u8> = "", Bytes, MUTABLE | SECRET | OMIT_DEFAULT;
    /// Reject a `SENTINEL SET` that changes a script's path.
    deny_scripts_reconfig: bool = "yes", Boolean;
    /// State written by Redis: this sentinel's run ID.
    myid: Option<String> = "", RunId;
    /// State written by Redis: the highest known epoch.
    current_epoch: u64 = "0", Int(0, I64_MAX);
}

settings_table! {
    /// One sentinel's settings for a group: a master and its replicas.
    pub struct GroupSettings {
        /// The name that clients use to look the master up.
        pub name: String,
        /// The address of the master.
        pub master: Endpoint,
        /// The number of sentinels that must consider the master down before a failover starts.
        pub quorum: u32,
    }

    /// Milliseconds without a reply after which a server is considered down. The default is 1000 in a protected group, and otherwise 30000.
    down_after_milliseconds: Option<u64> = "", Optional(Int(1, I32_MAX)), MUTABLE | OMIT_DEFAULT;
    /// Maximum duration of a failover in milliseconds.
    failover_timeout: u64 = "180000", Int(1, I32_MAX), MUTABLE;
    /// Number of replicas that are reconfigured at the same time after a failover.
    parallel_syncs: u32 = "1", Int(1, I32_MAX), MUTABLE;
    /// Password for authenticating to the group's servers.
    auth_pass: Vec<u8> = "", Bytes, MUTABLE | SECRET | OMIT_DEFAULT;
    /// User for authenticating to the group's servers.
    auth_user: Vec<u8> = "", Bytes, MUTABLE | SECRET | OMIT_DEFAULT;
    /// Program to run with the name and text of each important event.
    notification_script: Option<PathBuf> = "", FilePath, MUTABLE | OMIT_DEFAULT;
    /// Program to run when the group has a new master.
    client_reconfig_script: Option<PathBuf> = "", FilePath, MUTABLE | OMIT_DEFAULT;
    /// The name of a renamed command on the group's servers.
    rename_command: Vec<(String, Arg)> = "", GroupRenames, MUTABLE | SECRET | OMIT_DEFAULT;
    /// Milliseconds that a restarted master may spend loading before it is considered down; 0 is no limit.
    master_reboot_down_after_period | "primary-reboot-down-after-period": u64 = "0", Int(0, I64_MAX), MUTABLE | OMIT_DEFAULT;
    /// State written by Redis: the epoch in which the master was promoted.
    config_epoch: u64 = "0", Int(0, I64_MAX);
    /// State written by Redis: the epoch of this sentinel's last vote.
    leader_epoch: u64 = "0", Int(0, I64_MAX);
    /// State written by Redis: a known replica.
    known_replica | "known-slave": Vec<Endpoint> = "", Replicas;
    /// State written by Redis: a known sentinel.
    known_sentinel: Vec<KnownSentinel> = "", Sentinels;
}

pub(crate) const MONITOR: &str = "monitor";

fn iter_group_options() -> impl Iterator<Item = &'static str> {
    GroupSettings::TABLE.iter().map(|setting| setting.name).chain([MONITOR])
}

/// Returns the canonical name of a group option, or `None` if `name` is not one.
pub(crate) fn resolve_group_option(name: &[u8]) -> Option<&'static str> {
    if name.eq_ignore_ascii_case(MONITOR.as_bytes()) {
        return Some(MONITOR);
    }
    find_setting(GroupSettings::TABLE, name).map(|setting| setting.name)
}

fn get_value_count(option: &[u8]) -> usize {
    if option.eq_ignore_ascii_case(b"rename-command") { 2 } else { 1 }
}

fn parse_quorum(arg: &[u8]) -> Option<u32> {
    kvd_resp::parse_i64(arg).and_then(|quorum| u32::try_from(quorum).ok()).filter(|&quorum| quorum > 0)
}

impl GroupSettings {
    /// Creates a group with default options, without validation. Use [`Self::parse`] for user input.
    pub fn new(name: impl Into<String>, master: Endpoint, quorum: u32) -> Self {
        Self { name: name.into(), master, quorum, ..Self::with_defaults() }
    }

    /// Parses the arguments of the `sentinel monitor` directive or the `SENTINEL MONITOR` command.
    pub fn parse(name: &[u8], host: &[u8], port: &[u8], quorum_arg: &[u8]) -> Result<Self, DirectiveError> {
        // The name is delimited by a space in events, and by a comma in hello messages.
        let is_allowed = |c: char| !c.is_whitespace() && !c.is_control() && c != ',';
        let name = str::from_utf8(name).ok().filter(|name| !name.is_empty() && name.chars().all(is_allowed));
        let name = name.ok_or(ValueError::GroupName)?;
        let quorum = parse_quorum(quorum_arg).ok_or(ValueError::Quorum)?;
        match parse_endpoint(&[host.to_vec(), port.to_vec()])? {
            Endpoint { port: 0, .. } => Err(ValueError::ZeroPort.into()),
            master => Ok(Self::new(name, master, quorum)),
        }
    }

    /// Splits the arguments of `SENTINEL SET` into options and their values. The last option may have too few.
    pub fn split_options<W: AsRef<[u8]>>(mut args: &[W]) -> impl Iterator<Item = (&[u8], &[W])> {
        std::iter::from_fn(move || {
            let (option, remainder) = args.split_first()?;
            let value_count = get_value_count(option.as_ref()).min(remainder.len());
            args = &remainder[value_count..];
            Some((option.as_ref(), &remainder[..value_count]))
        })
    }

    /// `SENTINEL SET`: applies all the options or none.
    pub fn set(&mut self, args: &[Arg]) -> Result<(), SetError> {
        let mut updated = self.clone();
        let mut is_secret = false;
        for (option, values) in Self::split_options(args) {
            // An argument after a password may be part of that password, if it was not quoted.
            let name = if is_secret { "***".into() } else { to_text(option).into_owned() };
            is_secret |= Self::is_secret(option);
            if values.len() != get_value_count(option) {
                return Err(SetError::UnknownGroupOption(name));
            }
            let displayed_value = if is_secret { "".into() } else { to_text(&values[0]) };
            let make_invalid_value_error =
                || SetError::InvalidGroupValue { name: name.clone(), value: displayed_value.to_string() };
            if option.eq_ignore_ascii_case(b"quorum") {
                updated.quorum = parse_quorum(&values[0]).ok_or_else(make_invalid_value_error)?;
            } else if let Some(setting) =
                find_setting(Self::TABLE, option).filter(|setting| setting.has_flag(MUTABLE))
            {
                setting.apply(&mut updated, values).map_err(|_| make_invalid_value_error())?;
            } else {
                return Err(SetError::UnknownGroupOption(name));
            }
        }
        *self = updated;
        Ok(())
    }

    /// Returns the value of an option that `SENTINEL SET` changes, except for scripts and renamed commands.
    pub fn get(&self, option: &str) -> Option<Vec<u8>> {
        let setting = find_setting(Self::TABLE, option.as_bytes()).filter(|setting| {
            setting.has_flag(MUTABLE) && !option.ends_with("-script") && option != "rename-command"
        });
        setting
            .map(|setting| setting.format_value(self))
            .or_else(|| (option == "quorum").then(|| to_arg(self.quorum)))
    }

    /// Fails if a script is not an executable file. Paths are relative to `dir`.
    pub fn check_scripts(&self, dir: &Path) -> Result<(), ScriptError> {
        self.find_script_errors(dir).next().map_or(Ok(()), Err)
    }

    /// Returns an error for each script that is not an executable file.
    pub fn find_script_errors(&self, dir: &Path) -> impl Iterator<Item = ScriptError> {
        let scripts = [
            ("Notification", &self.notification_script),
            ("Client reconfiguration", &self.client_reconfig_script),
        ];
        scripts.into_iter().filter_map(move |(kind, script)| {
            let script = script.as_ref()?;
            let metadata = dir.join(script).metadata();
            let is_executable = metadata
                .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0);
            (!is_executable).then(|| ScriptError { kind, path: script.clone() })
        })
    }

    /// Whether the value of this option must be hidden in logs and events.
    pub fn is_secret(option: &[u8]) -> bool {
        find_setting(Self::TABLE, option).is_some_and(|setting| setting.has_flag(SECRET))
    }

    pub(crate) fn format_monitor_args(&self) -> ArgList {
        [format_endpoint(&self.master), vec![to_arg(self.quorum)]].concat()
    }
}

impl Default for SentinelSettings {
    fn default() -> Self {
        Self::with_defaults()
    }
}

impl SentinelSettings {
    /// Returns the group with this name.
    pub fn find_group(&self, name: &str) -> Option<&GroupSettings> {
        self.groups.iter().find(|group| group.name == name)
    }

    /// Iterates over the names and values that `SENTINEL CONFIG GET` returns.
    pub fn iter_mutable_values(&self) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
        Self::TABLE
            .iter()
            .filter(|setting| setting.has_flag(MUTABLE))
            .map(|setting| (setting.name, setting.format_value(self)))
    }

    /// Applies one setting of `SENTINEL CONFIG SET`. Returns `None` if `name` is not a mutable setting, and
    /// otherwise whether `value` was valid.
    pub fn set(&mut self, name: &[u8], value: &[u8]) -> Option<bool> {
        let setting = find_setting(Self::TABLE, name).filter(|setting| setting.has_flag(MUTABLE))?;
        Some(setting.apply(self, &[value.to_vec()]).is_ok())
    }

    /// Whether the value of this setting must be hidden in logs and events.
    pub fn is_secret(name: &[u8]) -> bool {
        find_setting(Self::TABLE, name).is_some_and(|setting| setting.has_flag(SECRET))
    }

    /// Applies the `sentinel` directives among `directives`, in any order. An invalid one adds to `errors`.
    pub(crate) fn from_directives(
        directives: &[Directive],
        main_file: Option<&Path>,
        errors: &mut Vec<ConfigError>,
    ) -> Self {
        let mut settings =
            Self { groups: collect_monitored_groups(directives, main_file, errors), ..Self::default() };
        errors.extend(
            directives.iter().filter_map(|directive| settings.apply_directive(directive, directives).err()),
        );
        settings
    }

    fn apply_directive(
        &mut self,
        directive: &Directive,
        directives: &[Directive],
    ) -> Result<(), ConfigError> {
        let outcome = match &directive.key {
            DirectiveKey::Setting(_) => Ok(()),
            DirectiveKey::Group { option, .. } if option == MONITOR => Ok(()),
            DirectiveKey::Sentinel(option) => match find_setting(Self::TABLE, option.as_bytes()) {
                Some(setting) => setting.apply(self, &directive.args),
                None if resolve_group_option(option.as_bytes()).is_some() => {
                    Err(DirectiveError::ArgumentCount { expected: "a group name" })
                }
                None => {
                    return Err(directive.make_unknown_error(
                        Self::TABLE.iter().map(|setting| setting.name).chain(iter_group_options()),
                    ));
                }
            },
            DirectiveKey::Group { group: name, option } => {
                let group = match self.groups.iter_mut().find(|candidate| candidate.name.as_bytes() == name) {
                    Some(group) => group,
                    // The group's `monitor` line is invalid and already reported. Validate the option anyway.
                    None if directives
                        .iter()
                        .any(|other| other.key == DirectiveKey::for_group(name, MONITOR)) =>
                    {
                        &mut GroupSettings::new("", Endpoint { host: String::new(), port: 0 }, 1)
                    }
                    // Do not print the name: if it was omitted, that argument may be a password.
                    None => return Err(directive.make_error(DirectiveError::UndefinedGroup)),
                };
                match find_setting(GroupSettings::TABLE, option.as_bytes()) {
                    Some(setting) => setting.apply(group, &directive.args),
                    None => {
                        return Err(
                            directive.make_unknown_error(iter_group_options().chain(["master", "quorum"]))
                        );
                    }
                }
            }
        };
        outcome.map_err(|reason| directive.make_error(reason))
    }
}

/// If two `monitor` directives for one group differ, a flag overrides a file, and the main file overrides an
/// included one, which rewrites rely on. With equal precedence, the difference is an error.
fn collect_monitored_groups(
    directives: &[Directive],
    main_file: Option<&Path>,
    errors: &mut Vec<ConfigError>,
) -> Vec<GroupSettings> {
    let get_precedence =
        |directive: &Directive| (directive.origin.file().is_none(), directive.origin.file() == main_file);
    let mut groups: Vec<(GroupSettings, &Directive)> = Vec::new();
    for directive in directives {
        let DirectiveKey::Group { group: name, option } = &directive.key else { continue };
        if option != MONITOR {
            continue;
        }
        let [host, port, quorum] = &directive.args[..] else {
            errors.push(
                directive
                    .make_error(DirectiveError::ArgumentCount { expected: "a name, host, port and quorum" }),
            );
            continue;
        };
        let Ok(group) = GroupSettings::parse(name, host, port, quorum)
            .map_err(|reason| errors.push(directive.make_error(reason)))
        else {
            continue;
        };
        match groups.iter_mut().find(|(candidate, _)| candidate.name == group.name) {
            None => groups.push((group, directive)),
            Some(candidate) if get_precedence(directive) > get_precedence(candidate.1) => {
                *candidate = (group, directive)
            }
            Some((candidate, first_directive))
                if get_precedence(directive) == get_precedence(first_directive) && *candidate != group =>
            {
                errors.push(directive.make_error(DirectiveError::ConflictingGroup {
                    name: group.name,
                    other_origin: first_directive.origin.clone(),
                }));
            }
            Some(_) => {}
        }
    }
    groups.into_iter().map(|(group, _)| group).collect()
}
