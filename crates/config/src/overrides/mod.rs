//! Makes single live changes last across restarts.
//!
//! A change goes to the config file or the ACL file if that can hold it. Otherwise it goes to the overrides
//! file, which is applied after the config file and the flags. Each entry there records its **base**: what the
//! config said at that time. An entry whose base has changed is stale, so the later edit wins.

mod entry;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

pub use self::entry::{ChangeScope, StoredChange};
use crate::directive::{Directive, Origin, format_line};
use crate::error::Cause;
use crate::load::Loader;
use crate::{Config, ConfigError, SentinelSettings, SetError, Settings, read_file, to_text};

const HEADER: &str =
    "# Live changes that the config file cannot hold: scope, name, the config's text, value.\n";
const FORMAT_LINE: &str = "format 1";

/// What is needed to load the configuration again.
#[derive(Clone)]
pub(crate) struct OverrideSources {
    flags: Vec<Directive>,
    path: OnceLock<PathBuf>,
}

impl OverrideSources {
    pub fn new(flags: &[Directive]) -> Self {
        Self { flags: flags.into(), path: OnceLock::new() }
    }
}

/// Omits the flags, which may be secrets.
impl std::fmt::Debug for OverrideSources {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

#[derive(Clone, PartialEq)]
struct Entry {
    change: StoredChange,
    base: Vec<u8>,
}

/// The config file, its includes, the flags and the ACL file as they are now, without the overrides.
struct BaseConfig {
    loader: Loader,
    sentinel: SentinelSettings,
    acl_file: Vec<u8>,
}

impl BaseConfig {
    fn format_base(&self, change: &StoredChange) -> Vec<u8> {
        change.format_base(&self.loader.directives, &self.acl_file)
    }

    fn is_current(&self, entry: &Entry) -> bool {
        entry.base == self.format_base(&entry.change)
    }

    /// Whether a restart would apply `change` without an override.
    fn has_change(&self, change: &StoredChange) -> Result<bool, SetError> {
        let (mut settings, mut sentinel) = (self.loader.settings.clone(), self.sentinel.clone());
        change.apply(&mut settings, &mut sentinel)?;
        Ok(settings == self.loader.settings
            && sentinel == self.sentinel
            && (settings.aclfile.is_none() || change.edit_acl_file(&self.acl_file) == self.acl_file))
    }
}

/// These methods block on disk I/O.
impl Config {
    /// Sets the path of the overrides file, unless it has been set.
    pub fn set_overrides_path(&self, path: PathBuf) {
        let _ = self.overrides.path.set(path);
    }

    /// Applies the overrides file at `path`, if it exists, and removes its stale entries.
    pub fn load_overrides(&mut self, path: PathBuf) -> Result<(), ConfigError> {
        self.set_overrides_path(path.clone());
        let entries = read_entries(&path)?;
        if entries.is_empty() || !self.errors.is_empty() {
            return Ok(());
        }
        let base = self.load_base()?;
        let (current, stale): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| base.is_current(entry));
        for Entry { change, .. } in &current {
            let result = change.apply(&mut self.settings, &mut self.sentinel);
            result
                .map_err(|error| Origin::File(path.clone()).make_error(Cause::External(error.to_string())))?;
            self.is_appendonly_explicit |=
                change.scope == ChangeScope::Setting && change.name == b"appendonly";
        }
        let groups = [
            (&current, "overrides the config for"),
            (&stale, "no longer applies, as the config has changed, to"),
        ];
        for (entries, predicate) in groups.into_iter().filter(|(entries, _)| !entries.is_empty()) {
            let names = entries
                .iter()
                .map(|Entry { change, .. }| format!("{} {}", change.scope, to_text(&change.name)));
            self.notices.push(format!(
                "{} {predicate}: {}",
                path.display(),
                Vec::from_iter(names).join(", ")
            ));
        }
        if !stale.is_empty() && !self.is_check_only {
            self.notices.extend(write_entries(&path, &current).err().map(|error| error.to_string()));
        }
        Ok(())
    }

    /// Returns the contents of the ACL file at `path`, with the users and roles of the overrides file.
    pub fn read_acl_file(&self, path: &Path) -> io::Result<Vec<u8>> {
        let contents = read_file(path)?;
        let entries = self.overrides.path.get().map_or(Ok(Vec::new()), |path| read_entries(path));
        let entries = entries.map_err(io::Error::other)?;
        let current_entries =
            entries.iter().filter(|entry| entry.base == entry.change.format_base(&[], &contents));
        Ok(current_entries.fold(contents.clone(), |edited, entry| entry.change.edit_acl_file(&edited)))
    }

    /// Makes `changes` last, and removes stale overrides. Without `changes`, it fails if none could be stored.
    pub fn store_changes(&self, changes: &[StoredChange]) -> Result<(), ConfigError> {
        let path =
            self.overrides.path.get().ok_or_else(|| Origin::CommandLine.make_error(Cause::NoConfigFile))?;
        // A sentinel stores changes on two threads.
        static STORE_LOCK: Mutex<()> = Mutex::new(());
        let _guard = STORE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let origin = Origin::File(path.clone());
        let old_entries = read_entries(path)?;
        if changes.is_empty() {
            drop(kvd_atomic_file::create_replacement(path).map_err(|error| origin.make_error(error))?);
        }
        // A file that cannot be written is normal. What a file has not taken becomes an override below.
        let _ = self.rewrite_changes(changes);
        let _ = self.rewrite_acl_file(changes);
        let base = self.load_base()?;
        let mut entries = old_entries.clone();
        entries.retain(|entry| {
            base.is_current(entry) && !changes.iter().any(|change| change.has_same_subject(&entry.change))
        });
        for change in changes {
            if !base
                .has_change(change)
                .map_err(|cause| origin.make_error(Cause::External(cause.to_string())))?
            {
                entries.push(Entry { change: change.clone(), base: base.format_base(change) });
            }
        }
        if entries == old_entries { Ok(()) } else { write_entries(path, &entries) }
    }

    /// Gives each override its value in `settings`, so that none undoes a rewrite of the config file at the next start.
    pub(crate) fn update_overrides(&self, settings: &Settings) -> Result<(), ConfigError> {
        let Some(path) = self.overrides.path.get() else { return Ok(()) };
        let mut changes = Vec::new();
        for Entry { change, .. } in read_entries(path)? {
            let args = find_live_args(&change, settings).filter(|args| *args != change.args);
            changes.extend(args.map(|args| StoredChange { args, ..change }));
        }
        if changes.is_empty() { Ok(()) } else { self.store_changes(&changes) }
    }

    fn rewrite_acl_file(&self, changes: &[StoredChange]) -> io::Result<()> {
        let Some(path) = self.settings.aclfile.as_ref().map(|file| self.settings.dir.join(file)) else {
            return Ok(());
        };
        let contents = read_file(&path)?;
        let edited = changes.iter().fold(contents.clone(), |edited, change| change.edit_acl_file(&edited));
        if edited == contents { Ok(()) } else { kvd_atomic_file::replace_preserving_mode(&path, &edited) }
    }

    fn load_base(&self) -> Result<BaseConfig, ConfigError> {
        let read_contents =
            |path: &Path| read_file(path).map_err(|error| Origin::File(path.into()).make_error(error));
        let mut loader = Loader::new(self.program, &self.start_dir);
        if let Some(path) = &self.file {
            loader.load_file(path, &read_contents(path)?);
        }
        self.overrides.flags.iter().for_each(|flag| loader.apply(flag.clone(), None));
        loader.resolve_module_configs(&self.settings.module_configs);
        let sentinel = loader.build_sentinel_settings(self.file.as_deref());
        loader.check_errors()?;
        let settings = &loader.settings;
        let acl_file = settings.aclfile.as_ref().map(|file| read_contents(&settings.dir.join(file)));
        Ok(BaseConfig { acl_file: acl_file.transpose()?.unwrap_or_default(), loader, sentinel })
    }
}

/// Returns the value in `settings` of the subject of `change`, or `None` if `settings` cannot hold it.
fn find_live_args(change: &StoredChange, settings: &Settings) -> Option<Vec<Vec<u8>>> {
    let name = to_text(&change.name);
    match change.scope {
        ChangeScope::Setting => {
            let module_value = settings.module_configs.0.get(&*name).cloned();
            let builtin_value = settings.get(|candidate| candidate == &*name).pop().map(|(_, value)| value);
            Some(vec![module_value.or(builtin_value)?])
        }
        ChangeScope::User | ChangeScope::Role if settings.aclfile.is_some() => None,
        ChangeScope::User => Some(settings.user.get(&change.name).cloned().unwrap_or_default()),
        ChangeScope::Role => Some(settings.role.get(&change.name).cloned().unwrap_or_default()),
        ChangeScope::Sentinel | ChangeScope::Group(_) => None,
    }
}

/// In a directory such as /tmp, another user could have created the file to give itself a login.
fn check_owner(path: &Path) -> io::Result<()> {
    let is_directory_public = kvd_atomic_file::get_directory(path).metadata()?.mode() & 0o002 != 0;
    match path.symlink_metadata()?.uid() {
        owner if is_directory_public && owner != 0 && owner != nix::unistd::geteuid().as_raw() => {
            Err(io::Error::other(format!(
                "it belongs to user {owner}, and every user can write to its directory"
            )))
        }
        _ => Ok(()),
    }
}

fn read_entries(path: &Path) -> Result<Vec<Entry>, ConfigError> {
    // A directory that cannot be searched is reported when the daemon opens its other files there.
    if !path.exists() {
        return Ok(Vec::new());
    }
    let contents = check_owner(path).and_then(|()| read_file(path));
    let contents = contents.map_err(|error| Origin::File(path.into()).make_error(error))?;
    let make_error = |line_number, expected: &str| {
        Origin::Line(path.into(), line_number).make_error(Cause::External(format!("expected {expected}")))
    };
    let lines = contents.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).zip(1..);
    let mut lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with(b"#"));
    let (first_line, line_number) = lines.next().unwrap_or((b"", 1));
    if first_line != FORMAT_LINE.as_bytes() {
        return Err(make_error(line_number, "'format 1'; the file is damaged, or from a newer release"));
    }
    let parse_entry = |line: &[u8]| {
        let [scope, name, base, args @ ..] = &kvd_resp::split_args(line).ok()?[..] else { return None };
        let scope = ChangeScope::parse(&to_text(scope)).filter(|scope| scope.is_acl() || args.len() == 1)?;
        Some(Entry {
            change: StoredChange { scope, name: name.clone(), args: args.into() },
            base: base.clone(),
        })
    };
    let expected = "a scope, a name, the config's text and a value";
    lines
        .map(|(line, line_number)| parse_entry(line).ok_or_else(|| make_error(line_number, expected)))
        .collect()
}

fn write_entries(path: &Path, entries: &[Entry]) -> Result<(), ConfigError> {
    let mut text = format!("{HEADER}{FORMAT_LINE}\n");
    for Entry { change, base } in entries {
        let subject = [change.scope.to_string().into(), change.name.clone(), base.clone()];
        text += &(format_line(&[&subject[..], &change.args].concat()) + "\n");
    }
    kvd_atomic_file::replace(path, text.as_bytes())
        .map_err(|error| Origin::File(path.into()).make_error(error))
}
