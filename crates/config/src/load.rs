//! Loads settings from the command line and the config files.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::codecs::{self, ArgumentForm};
use crate::directive::{Directive, DirectiveKey, Origin, split_bom};
use crate::error::Cause;
use crate::table::find_setting;
use crate::{Arg, ConfigError, SentinelSettings, Settings, command_line, redis_conf, to_text, unused, yaml};
use crate::{DirectiveError, ModuleConfigs, ValueError, is_module_config_name};

const SENTINEL_PORT: u16 = 26379;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The daemon that a configuration is loaded for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// `kvd`.
    Server,
    /// `kvsentinel`.
    Sentinel,
}

/// A loaded configuration. Its methods rewrite the config file.
#[derive(Debug, Clone)]
pub struct Config {
    /// The settings that both daemons have.
    pub settings: Settings,
    /// The `sentinel` directives. Empty for a server.
    pub sentinel: SentinelSettings,
    /// The absolute path of the config file.
    pub file: Option<PathBuf>,
    /// Whether `dir` was set, as opposed to defaulting to the working directory.
    pub is_dir_explicit: bool,
    /// Whether `appendonly` was set, as opposed to having its default.
    pub is_appendonly_explicit: bool,
    /// Whether the command line has `--check-config`.
    pub is_check_only: bool,
    /// With `is_check_only`, the errors of the directives that were skipped. Otherwise [`load_config`] fails
    /// instead.
    pub errors: Vec<ConfigError>,
    /// Messages to log once at startup.
    pub notices: Vec<String>,
    pub(crate) program: Program,
    pub(crate) overrides: crate::overrides::OverrideSources,
    /// The working directory at startup, against which a relative `dir` is resolved.
    pub(crate) start_dir: PathBuf,
    /// The location of each `user`, `role` and `rename-command` directive.
    directive_locations: Vec<DirectiveLocation>,
}

/// Identifies a directive without its other arguments, which may be secrets.
#[derive(Debug, Clone)]
struct DirectiveLocation {
    key: DirectiveKey,
    first_arg: Arg,
    origin: Origin,
}

impl Config {
    /// Returns an error with the file and line of the `user`, `role` or `rename-command` directive whose first
    /// argument is `subject`.
    pub fn make_directive_error(
        &self,
        directive: &str,
        subject: &[u8],
        reason: impl std::fmt::Display,
    ) -> ConfigError {
        let entry = self
            .directive_locations
            .iter()
            .rfind(|location| location.key.is_setting(directive) && location.first_arg == subject);
        entry
            .map_or(&Origin::CommandLine, |location| &location.origin)
            .make_error(Cause::External(reason.to_string()))
    }
}

/// Loads `[FILE] [--name value ...]`. `args` excludes the program's name. The working directory is not
/// changed.
pub fn load_config(
    program: Program,
    args: impl IntoIterator<Item = impl Into<OsString>>,
) -> Result<Config, ConfigError> {
    let command_line::CommandLine { file, flags, is_check_only } =
        command_line::parse_command_line(args.into_iter().map(Into::into))?;
    let make_absolute =
        |file: PathBuf| std::path::absolute(&file).map_err(|error| Origin::File(file).make_error(error));
    let file = file.map(make_absolute).transpose()?;
    let start_dir = Settings::default().dir;
    let mut loader = Loader::new(program, &start_dir);
    let mut empty_file_notice = None;
    if let Some(file) = &file {
        let contents = read_file(file).map_err(|error| Origin::File(file.clone()).make_error(error))?;
        loader.load_file(file, &contents);
        // A failed copy or template can leave an empty file, with which the server starts without its
        // password.
        empty_file_notice =
            loader.directives.is_empty().then(|| format!("{} has no settings", file.display()));
    }
    let overrides = crate::overrides::OverrideSources::new(&flags);
    flags.into_iter().for_each(|flag| loader.apply(flag, None));
    if is_check_only {
        loader.reject_misspelt_directives();
    }
    loader.resolve_module_configs(&ModuleConfigs::default());
    let final_errors = loader.check_final_values();
    loader.errors.extend(final_errors);
    let sentinel = loader.build_sentinel_settings(file.as_deref());
    if !is_check_only {
        loader.check_errors()?;
    }

    let directive_locations = loader
        .directives
        .iter()
        .filter(|line| ["user", "role", "rename-command"].iter().any(|name| line.key.is_setting(name)));
    let directive_locations = directive_locations.filter_map(|line| {
        Some(DirectiveLocation {
            key: line.key.clone(),
            first_arg: line.args.first()?.clone(),
            origin: line.origin.clone(),
        })
    });
    let module_names = loader.settings.module_configs.list_names();
    let module_notice = (is_check_only && !module_names.is_empty())
        .then(|| format!("Not checked, because only a loaded module can accept them: {module_names}"));
    Ok(Config {
        overrides,
        directive_locations: directive_locations.collect(),
        is_dir_explicit: loader.has_directive("dir"),
        is_appendonly_explicit: loader.has_directive("appendonly"),
        is_check_only,
        notices: empty_file_notice.into_iter().chain(loader.build_notices()).chain(module_notice).collect(),
        errors: loader.errors,
        settings: loader.settings,
        sentinel,
        file,
        program,
        start_dir,
    })
}

/// Loads another server's reply to `CONFIG GET *`. Returns an error for each value that kvd rejects. The reply
/// includes every default, so unknown names and empty values are not errors.
pub fn load_reported_settings<'a>(
    pairs: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
) -> (Settings, Vec<ConfigError>) {
    let mut loader = Loader::new(Program::Server, &Settings::default().dir);
    for (name, value) in pairs.into_iter().filter(|(name, _)| Settings::is_known(name) && *name != b"dir") {
        let origin = Origin::File("CONFIG GET".into());
        let directive = Directive { key: DirectiveKey::for_setting(name), args: vec![value.into()], origin };
        let result = loader.try_apply(directive, None);
        loader.errors.extend(result.err().filter(|_| !value.is_empty()));
    }
    let final_errors = loader.check_final_values();
    loader.errors.extend(final_errors);
    (loader.settings, loader.errors)
}

/// Reads a config file or an ACL file, which must be smaller than 16 MiB.
pub fn read_file(path: &Path) -> std::io::Result<Vec<u8>> {
    use std::io::Read;
    let mut contents = Vec::new();
    if std::fs::File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut contents)? as u64 == MAX_FILE_BYTES {
        return Err(std::io::Error::other("a config file must be smaller than 16 MiB"));
    }
    Ok(contents)
}

/// Detects the syntax from the file's extension. Without a known extension, as in a temporary copy, the first
/// token decides: no redis.conf directive ends in a colon or begins with punctuation.
pub(crate) fn is_yaml(path: &Path, contents: &[u8]) -> bool {
    match &path.extension().unwrap_or_default().as_encoded_bytes().to_ascii_lowercase()[..] {
        b"yaml" | b"yml" => true,
        b"conf" => false,
        _ => {
            let mut lines = contents.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
            let line = lines.find(|line| !line.is_empty() && !line.starts_with(b"#")).unwrap_or_default();
            let first_token = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
            matches!(first_token, [b'-' | b'{' | b'%', ..] | [.., b':'])
        }
    }
}

pub(crate) struct Loader {
    program: Program,
    pub settings: Settings,
    /// Every directive applied so far, in order, including those of included files.
    pub directives: Vec<Directive>,
    errors: Vec<ConfigError>,
    /// The unknown directives that may be a module's, each with the index of its error.
    module_candidates: Vec<(usize, Directive)>,
    /// The files being read, outermost first.
    include_stack: Vec<PathBuf>,
    /// The first `save` line replaces the default rules, and later ones add to it.
    has_save_directive: bool,
}

impl Loader {
    pub fn new(program: Program, start_dir: &Path) -> Self {
        let mut settings = Settings { dir: start_dir.into(), ..Settings::default() };
        if program == Program::Sentinel {
            settings.port = SENTINEL_PORT;
        }
        Self {
            program,
            settings,
            directives: Vec::new(),
            errors: Vec::new(),
            module_candidates: Vec::new(),
            include_stack: Vec::new(),
            has_save_directive: false,
        }
    }

    /// Fails with the first error so far.
    pub fn check_errors(&self) -> Result<(), ConfigError> {
        self.errors.first().cloned().map_or(Ok(()), Err)
    }

    pub fn load_file(&mut self, path: &Path, contents: &[u8]) {
        let canonical_path = path.canonicalize().unwrap_or_else(|_| path.into());
        if self.include_stack.contains(&canonical_path) {
            return self.errors.push(Origin::File(path.into()).make_error(Cause::IncludeCycle));
        }
        let (_, contents) = split_bom(contents);
        let is_yaml = is_yaml(path, contents);
        let read_directives = if is_yaml { yaml::read_directives } else { redis_conf::read_directives };
        let directives = match read_directives(path, contents, &mut self.errors) {
            Ok(directives) => directives,
            Err(error) => return self.errors.push(error),
        };
        self.include_stack.push(canonical_path);
        directives.into_iter().for_each(|directive| self.apply(directive, path.parent().filter(|_| is_yaml)));
        self.include_stack.pop();
    }

    pub fn apply(&mut self, directive: Directive, base_directory: Option<&Path>) {
        let result = self.try_apply(directive, base_directory);
        self.errors.extend(result.err());
    }

    /// Include paths are relative to `base_directory`, or to `dir` if it is `None`. A YAML mapping is
    /// unordered, so it has no preceding `dir`.
    fn try_apply(&mut self, directive: Directive, base_directory: Option<&Path>) -> Result<(), ConfigError> {
        self.directives.push(directive.clone());
        let args = &directive.args[..];
        let outcome = match &directive.key {
            DirectiveKey::Setting(name) if name == "include" => {
                return self.load_include(&directive, base_directory);
            }
            DirectiveKey::Setting(name) if name != "sentinel" => {
                self.apply_setting(name, args).ok_or_else(|| self.report_unknown(name, &directive))?
            }
            _ if self.program == Program::Server => Err(DirectiveError::SentinelOnly),
            DirectiveKey::Setting(_) => Err(DirectiveError::ArgumentCount { expected: "an option" }),
            _ => Ok(()),
        };
        outcome.map_err(|reason| directive.make_error(reason))
    }

    /// Returns the error for an unknown directive. [`Self::resolve_module_configs`] may withdraw it.
    fn report_unknown(&mut self, name: &str, directive: &Directive) -> ConfigError {
        if self.program == Program::Server && is_module_config_name(name) && !directive.args.is_empty() {
            self.module_candidates.push((self.errors.len(), directive.clone()));
            if name.starts_with(char::is_alphabetic) && name.contains('.') {
                return directive.make_error(DirectiveError::NoModule);
            }
        }
        directive.make_unknown_error(iter_directive_names())
    }

    /// Keeps the errors of the unknown directives that resemble a built-in one. A check loads no module that could
    /// decide.
    fn reject_misspelt_directives(&mut self) {
        self.module_candidates
            .retain(|(_, directive)| find_intended_name(&directive.key.to_string()).is_none());
    }

    /// Leaves the unknown directives to the modules, if there is a `loadmodule` directive. Those in
    /// `accepted_configs` need none. Call it after the last directive.
    pub fn resolve_module_configs(&mut self, accepted_configs: &ModuleConfigs) {
        for (error_index, directive) in std::mem::take(&mut self.module_candidates).into_iter().rev() {
            let name = directive.key.to_string();
            if !self.settings.loadmodule.is_empty() || accepted_configs.0.contains_key(&name) {
                self.errors.remove(error_index);
                self.settings.module_configs.0.entry(name).or_insert(directive.args.join(&b' '));
            }
        }
    }

    /// Returns `None` if `name` is unknown.
    fn apply_setting(&mut self, name: &str, args: &[Arg]) -> Option<Result<(), DirectiveError>> {
        if let Some(setting) = unused::find_directive(name.as_bytes()) {
            return Some(self.settings.unused.set(setting, args));
        }
        let setting = find_setting(Settings::TABLE, name.as_bytes())?;
        if name != "save" {
            return Some(if args.is_empty() {
                Err(DirectiveError::ArgumentCount { expected: "a value" })
            } else {
                setting.apply(&mut self.settings, args)
            });
        }
        let mut previous_rules = std::mem::take(&mut self.settings.save);
        let outcome = setting.apply(&mut self.settings, args);
        if std::mem::replace(&mut self.has_save_directive, true) && !self.settings.save.is_empty() {
            previous_rules.append(&mut self.settings.save);
            self.settings.save = previous_rules;
        }
        Some(outcome)
    }

    fn load_include(
        &mut self,
        directive: &Directive,
        base_directory: Option<&Path>,
    ) -> Result<(), ConfigError> {
        let pattern = ArgumentForm::Text
            .normalize_args(&directive.args)
            .map_err(|reason| directive.make_error(reason))?
            .concat();
        let base = base_directory.unwrap_or(&self.settings.dir);
        let files = if pattern.iter().any(|byte| b"*?[".contains(byte)) {
            let pattern =
                Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(&*to_text(&pattern));
            let options =
                glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
            let matches = glob::glob_with(&pattern.to_string_lossy(), options)
                .map_err(|error| directive.make_error(ValueError::Glob(error)))?;
            matches.collect::<Result<_, _>>().map_err(|error| {
                let path = error.path().into();
                directive.make_error(DirectiveError::Io { path, error: error.into() })
            })?
        } else {
            vec![base.join(codecs::to_path(&pattern))]
        };
        for path in files {
            match read_file(&path) {
                Ok(contents) => self.load_file(&path, &contents),
                Err(error) => self.errors.push(directive.make_error(DirectiveError::Io { path, error })),
            }
        }
        Ok(())
    }

    pub fn build_sentinel_settings(&mut self, main_file: Option<&Path>) -> SentinelSettings {
        // For a server, each `sentinel` directive has already been reported as an error.
        let directives = if self.program == Program::Sentinel { &self.directives[..] } else { &[] };
        SentinelSettings::from_directives(directives, main_file, &mut self.errors)
    }

    /// Returns the errors that depend on a setting's final value, each located at the last directive for that
    /// setting.
    pub fn check_final_values(&self) -> Vec<ConfigError> {
        let mut seen_names = std::collections::BTreeSet::new();
        let errors = self.directives.iter().rev().filter_map(|directive| {
            let DirectiveKey::Setting(name) = &directive.key else { return None };
            if !seen_names.insert(name) {
                return None;
            } else if self.settings.conflicts_with_cluster_mode(name) {
                return Some(directive.make_error(ValueError::ClusterMode));
            }
            let setting = unused::find_directive(name.as_bytes())?;
            self.settings.unused.check(setting).err().map(|reason| directive.make_error(reason))
        });
        errors.collect()
    }

    fn has_directive(&self, name: &str) -> bool {
        self.directives.iter().any(|directive| directive.key.is_setting(name))
    }

    fn build_notices(&self) -> Vec<String> {
        let build_notice = |(reason, settings): &(&str, &[unused::UnusedDirective])| {
            let names: Vec<_> =
                settings.iter().map(|setting| setting.name).filter(|name| self.has_directive(name)).collect();
            (!names.is_empty()).then(|| format!("No effect, because {reason}: {}", names.join(", ")))
        };
        unused::IGNORED.iter().filter_map(build_notice).collect()
    }
}

fn iter_directive_names() -> impl Iterator<Item = &'static str> {
    let settings = Settings::TABLE.iter().flat_map(|setting| setting.iter_names());
    let other_names = ["include", "sentinel", "groups"];
    settings.chain(unused::iter_directives().flat_map(|setting| setting.iter_names())).chain(other_names)
}

/// Returns the built-in directive that `name` is almost certainly a misspelling of. The settings of Bloom filters do
/// not count, because those of the modules that replace them differ by one letter.
pub(crate) fn find_intended_name(name: &str) -> Option<&'static str> {
    let max_distance = if name.contains('.') { 0 } else { (name.len() / 4).min(2) };
    let candidates = iter_directive_names().filter(|candidate| !candidate.starts_with("bf-"));
    let nearest = candidates.map(|candidate| (strsim::osa_distance(name, candidate), candidate)).min();
    nearest.filter(|(distance, _)| (1..=max_distance).contains(distance)).map(|(_, candidate)| candidate)
}
