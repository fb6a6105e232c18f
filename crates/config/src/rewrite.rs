//! Writes changed settings back to the config file.
//!
//! A rewrite compares the file's current contents with the desired values and changes only the lines that
//! differ. It loads the result before it replaces the file. Included files may be shared, so they are
//! overridden and never changed.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use crate::directive::{DirectiveKey, Edit, Origin, split_bom};
use crate::error::Cause;
use crate::load::{Loader, is_yaml, read_file};
use crate::sentinel::MONITOR;
use crate::table::{MUTABLE, OMIT_DEFAULT, Setting};
use crate::{
    Config, ConfigError, Endpoint, GroupSettings, LogLevel, ModuleConfigs, SentinelSettings, Settings,
    redis_conf, to_arg, unused, yaml,
};

/// Serializes rewrites, so that concurrent ones do not lose each other's changes.
static REWRITE_LOCK: Mutex<()> = Mutex::new(());

/// These methods block on disk I/O. Each fails if there is no config file, and replaces a file entirely or not
/// at all.
impl Config {
    /// `CONFIG REWRITE`: updates the file and the existing overrides, so that they load as `settings`.
    pub fn rewrite(&self, settings: &Settings) -> Result<(), ConfigError> {
        let mut settings = settings.clone();
        if settings.cluster_enabled {
            // A cluster node's role is in its `cluster-config-file`.
            (settings.replicaof, settings.failover_group) = (None, String::new());
        }
        let settings = &settings;
        self.update_file(
            |file| {
                let mut edits = file.compute_setting_edits(settings);
                edits.extend(file.compute_module_edits(&settings.module_configs));
                let stored = &file.loader.settings.unused;
                for setting in unused::iter_directives()
                    .filter(|setting| stored.get(setting) != settings.unused.get(setting))
                {
                    let lines = vec![vec![settings.unused.get(setting).to_vec()]];
                    edits.push(Edit { key: DirectiveKey::Setting(setting.name.into()), lines });
                }
                // A user, role or module can be defined only once, so those from included files are not repeated here.
                for edit in edits.iter_mut().filter(|edit| {
                    ["user", "role", "loadmodule"].iter().any(|name| edit.key.is_setting(name))
                }) {
                    let lines = file.loader.directives.iter().filter(|line| line.key == edit.key);
                    let included_lines: Vec<_> =
                        lines.filter(|line| line.origin.file() != Some(file.path)).collect();
                    edit.lines
                        .retain(|line| included_lines.iter().all(|other| other.args.first() != line.first()));
                }
                edits
            },
            |loader| loader.check_final_values().into_iter().next().map_or(Ok(()), Err),
        )?;
        self.update_overrides(settings)
    }

    /// Updates only the lines of `changes`. It fails if an included file defines one of their users.
    pub(crate) fn rewrite_changes(&self, changes: &[crate::StoredChange]) -> Result<(), ConfigError> {
        let compute_edits = |file: &ParsedFile| {
            let (mut settings, mut sentinel) = (file.loader.settings.clone(), file.sentinel.clone());
            // The caller reports a change that cannot be applied.
            changes.iter().for_each(|change| _ = change.apply(&mut settings, &mut sentinel));
            let mut edits = file.compute_setting_edits(&settings);
            edits.extend(file.compute_module_edits(&settings.module_configs));
            edits.extend(file.compute_sentinel_edits(&sentinel, true));
            for (stored, group) in file.sentinel.groups.iter().zip(&sentinel.groups) {
                edits.extend((stored.quorum != group.quorum).then(|| make_monitor_edit(group)));
                edits.extend(file.compute_group_edits(stored, group, true));
            }
            edits
        };
        self.update_file(compute_edits, |_| Ok(()))
    }

    /// Updates only a server's `replicaof` and `failover-group` lines.
    pub fn rewrite_role(&self, master: Option<&Endpoint>, group_id: &str) -> Result<(), ConfigError> {
        let compute_edits = |file: &ParsedFile| {
            file.compute_setting_edits(&Settings {
                replicaof: master.cloned(),
                failover_group: group_id.into(),
                ..file.loader.settings.clone()
            })
        };
        self.update_file(compute_edits, |_| Ok(()))
    }

    /// Updates only the address in a group's `sentinel monitor` line, if the file has that group.
    pub fn rewrite_monitor(&self, name: &str, master: &Endpoint) -> Result<(), ConfigError> {
        let compute_edits = |file: &ParsedFile| {
            let outdated_group = file.sentinel.find_group(name).filter(|group| group.master != *master);
            outdated_group
                .iter()
                .map(|&group| make_monitor_edit(&GroupSettings { master: master.clone(), ..group.clone() }))
                .collect()
        };
        self.update_file(compute_edits, |_| Ok(()))
    }

    /// After `SENTINEL MONITOR` or `SET`: writes a group's `monitor` line and options, but not its state.
    pub fn rewrite_group(&self, group: &GroupSettings) -> Result<(), ConfigError> {
        let compute_edits = |file: &ParsedFile| {
            let default_group = GroupSettings::new("", Endpoint::default(), 0);
            let stored = file.sentinel.find_group(&group.name).unwrap_or(&default_group);
            let monitor_edit = (stored.format_monitor_args() != group.format_monitor_args())
                .then(|| make_monitor_edit(group));
            monitor_edit.into_iter().chain(file.compute_group_edits(stored, group, true)).collect()
        };
        self.update_file(compute_edits, |_| Ok(()))
    }

    /// After `SENTINEL CONFIG SET`: writes the mutable `sentinel` settings and the log level.
    pub fn rewrite_sentinel(
        &self,
        desired: &SentinelSettings,
        loglevel: LogLevel,
    ) -> Result<(), ConfigError> {
        let compute_edits = |file: &ParsedFile| {
            let mut edits =
                file.compute_setting_edits(&Settings { loglevel, ..file.loader.settings.clone() });
            edits.extend(file.compute_sentinel_edits(desired, true));
            edits
        };
        self.update_file(compute_edits, |_| Ok(()))
    }

    /// Updates the state that a Redis sentinel wrote to the file, so that a Redis sentinel can start from the
    /// file again. A file without such state is not changed.
    pub fn rewrite_state(&self, desired: &SentinelSettings) -> Result<(), ConfigError> {
        let compute_edits = |file: &ParsedFile| {
            if file.sentinel.myid.is_none() {
                return Vec::new();
            }
            let mut edits = file.compute_sentinel_edits(desired, false);
            for group in &desired.groups {
                let Some(stored) = file.sentinel.find_group(&group.name) else { continue };
                if stored.master != group.master {
                    edits.push(make_monitor_edit(&GroupSettings {
                        master: group.master.clone(),
                        ..stored.clone()
                    }));
                }
                edits.extend(file.compute_group_edits(stored, group, false));
            }
            edits
        };
        self.update_file(compute_edits, |_| Ok(()))
    }

    /// After `SENTINEL REMOVE`: deletes all of a group's lines.
    pub fn remove_group(&self, name: &str) -> Result<(), ConfigError> {
        let compute_edits = |file: &ParsedFile| {
            let keys = file.loader.directives.iter().map(|directive| &directive.key);
            let keys: BTreeSet<_> = keys
                .filter(|key| matches!(key, DirectiveKey::Group { group, .. } if group == name.as_bytes()))
                .collect();
            keys.into_iter().map(|key| Edit { key: key.clone(), lines: Vec::new() }).collect()
        };
        self.update_file(compute_edits, |_| Ok(()))
    }

    /// `compute_edits` returns the edits that a parsed file still needs. `check` validates the result.
    fn update_file(
        &self,
        compute_edits: impl Fn(&ParsedFile) -> Vec<Edit>,
        check: impl Fn(&Loader) -> Result<(), ConfigError>,
    ) -> Result<(), ConfigError> {
        let path = self.file.as_deref().ok_or_else(|| Origin::CommandLine.make_error(Cause::NoConfigFile))?;
        let origin = Origin::File(path.into());
        let _guard = REWRITE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        // A missing file is not recreated: with only the edited lines, it would start a server without its
        // password.
        let old_contents = read_file(path).map_err(|error| origin.make_error(error))?;
        let parsed_before = self.parse(path, &old_contents)?;
        let pending_edits = compute_edits(&parsed_before);
        if pending_edits.is_empty() {
            return check(&parsed_before.loader);
        }
        let (bom, body) = split_bom(&old_contents);
        let body = if is_yaml(path, body) {
            yaml::apply_edits(path, body, &pending_edits)?
        } else {
            redis_conf::apply_edits(path, body, &parsed_before.loader.directives, &pending_edits)
        };
        let new_contents = [bom, &body].concat();
        let parsed_after = self.parse(path, &new_contents)?;
        if let Some(Edit { key, .. }) = compute_edits(&parsed_after).first() {
            return Err(match parsed_after.find_included_origin(key) {
                Some(origin) => origin.make_error(Cause::SetInIncludedFile(key.clone())),
                None => origin.make_error(Cause::UnwritableValue(key.clone())),
            });
        }
        check(&parsed_after.loader)?;
        kvd_atomic_file::replace_preserving_mode(path, &new_contents)
            .map_err(|error| origin.make_error(error))
    }

    fn parse<'a>(&self, path: &'a Path, contents: &[u8]) -> Result<ParsedFile<'a>, ConfigError> {
        let mut loader = Loader::new(self.program, &self.start_dir);
        loader.load_file(path, contents);
        loader.resolve_module_configs(&self.settings.module_configs);
        let sentinel = loader.build_sentinel_settings(Some(path));
        loader.check_errors()?;
        Ok(ParsedFile { path, sentinel, loader })
    }
}

/// The settings of a config file and its includes, without command-line flags.
struct ParsedFile<'a> {
    path: &'a Path,
    loader: Loader,
    sentinel: SentinelSettings,
}

impl ParsedFile<'_> {
    /// Returns the location at which an included file sets `key`.
    fn find_included_origin(&self, key: &DirectiveKey) -> Option<&Origin> {
        let origins = self.loader.directives.iter().filter(|directive| directive.key == *key);
        origins.map(|directive| &directive.origin).find(|origin| origin.file() != Some(self.path))
    }

    fn compute_setting_edits(&self, desired: &Settings) -> Vec<Edit> {
        let defaults = Settings::default();
        let settings_to_write =
            Settings::TABLE.iter().filter(|setting| !(setting.is_equal)(&self.loader.settings, desired));
        settings_to_write
            .map(|setting| {
                self.make_edit(DirectiveKey::Setting(setting.name.into()), setting, desired, &defaults)
            })
            .collect()
    }

    /// The lines of a module that is no longer loaded are removed, because they would prevent the next start.
    fn compute_module_edits(&self, desired: &ModuleConfigs) -> Vec<Edit> {
        let stored = &self.loader.settings.module_configs;
        let names = BTreeSet::from_iter(stored.0.keys().chain(desired.0.keys()));
        let changed_names = names.into_iter().filter(|name| stored.0.get(*name) != desired.0.get(*name));
        let make_edit = |name: &String| Edit {
            key: DirectiveKey::Setting(name.clone()),
            lines: Vec::from_iter(desired.0.get(name).map(|value| vec![value.clone()])),
        };
        changed_names.map(make_edit).collect()
    }

    /// Returns the edits for the mutable settings if `selects_mutable` is set, and otherwise for the state.
    fn compute_sentinel_edits(&self, desired: &SentinelSettings, selects_mutable: bool) -> Vec<Edit> {
        let defaults = SentinelSettings::default();
        let is_state = |name| ["myid", "current-epoch"].contains(&name);
        let settings_to_write = SentinelSettings::TABLE.iter().filter(|setting| {
            if selects_mutable { setting.has_flag(MUTABLE) } else { is_state(setting.name) }
        });
        let changed_settings =
            settings_to_write.filter(|setting| !(setting.is_equal)(&self.sentinel, desired));
        changed_settings
            .map(|setting| {
                self.make_edit(DirectiveKey::Sentinel(setting.name.into()), setting, desired, &defaults)
            })
            .collect()
    }

    /// Returns the edits for a group's mutable options if `selects_mutable` is set, and otherwise for its state.
    fn compute_group_edits(
        &self,
        stored: &GroupSettings,
        desired: &GroupSettings,
        selects_mutable: bool,
    ) -> Vec<Edit> {
        let defaults = GroupSettings::new("", Endpoint::default(), 0);
        GroupSettings::TABLE
            .iter()
            .filter(|setting| {
                setting.has_flag(MUTABLE) == selects_mutable && !(setting.is_equal)(stored, desired)
            })
            .map(|setting| {
                let key = DirectiveKey::for_group(desired.name.as_bytes(), setting.name);
                self.make_edit(key, setting, desired, &defaults)
            })
            .collect()
    }

    fn make_edit<S>(&self, key: DirectiveKey, setting: &Setting<S>, desired: &S, defaults: &S) -> Edit {
        let can_omit = setting.has_flag(OMIT_DEFAULT) && (setting.is_equal)(desired, defaults);
        let lines = match (can_omit, self.find_included_origin(&key)) {
            (true, None) => Vec::new(),
            (true, Some(_)) if key.is_setting("replicaof") => vec![vec![to_arg("no"), to_arg("one")]],
            _ => (setting.format)(desired),
        };
        Edit { key, lines }
    }
}

fn make_monitor_edit(group: &GroupSettings) -> Edit {
    Edit {
        key: DirectiveKey::for_group(group.name.as_bytes(), MONITOR),
        lines: vec![group.format_monitor_args()],
    }
}
