//! Directives: the representation that every syntax is parsed into and written from.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::error::Cause;
use crate::table::contains_secret_name;
use crate::{Arg, ArgList, ConfigError, DirectiveError, GroupSettings, SentinelSettings, Settings, to_text};

/// Errors omit a longer value. Generated passwords usually have at least 32 characters.
const MAX_PRINTABLE_VALUE_LEN: usize = 31;

/// The location of a directive or an error.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    /// A command-line flag.
    CommandLine,
    /// A file, at an unknown line.
    File(PathBuf),
    /// A file and a line number, counted from 1.
    Line(PathBuf, usize),
}

impl Origin {
    pub(crate) fn file(&self) -> Option<&Path> {
        match self {
            Self::CommandLine => None,
            Self::File(path) | Self::Line(path, _) => Some(path),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CommandLine => f.write_str("command line"),
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Line(path, line) => write!(f, "{}:{line}", path.display()),
        }
    }
}

/// The setting that a directive applies to, by its canonical name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DirectiveKey {
    Setting(String),
    Sentinel(String),
    Group { group: Arg, option: String },
}

impl DirectiveKey {
    pub fn for_setting(name: &[u8]) -> Self {
        Self::Setting(crate::settings::resolve_name(name))
    }

    pub fn for_group(group: &[u8], option: &str) -> Self {
        Self::Group { group: group.to_vec(), option: option.into() }
    }

    pub fn is_setting(&self, setting: &str) -> bool {
        matches!(self, Self::Setting(name) if name == setting)
    }

    fn is_secret(&self) -> bool {
        match self {
            Self::Setting(name) => Settings::is_secret(name.as_bytes()),
            Self::Sentinel(option) => SentinelSettings::is_secret(option.as_bytes()),
            Self::Group { option, .. } => GroupSettings::is_secret(option.as_bytes()),
        }
    }

    /// Returns the arguments that begin the directive in redis.conf syntax.
    pub fn to_args(&self) -> ArgList {
        match self {
            Self::Setting(name) => vec![name.as_str().into()],
            Self::Sentinel(option) => vec!["sentinel".into(), option.as_str().into()],
            Self::Group { group, option } => vec!["sentinel".into(), option.as_str().into(), group.clone()],
        }
    }
}

impl fmt::Display for DirectiveKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(name) => f.write_str(name),
            Self::Sentinel(option) | Self::Group { option, .. } => write!(f, "sentinel {option}"),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Directive {
    pub key: DirectiveKey,
    pub args: ArgList,
    pub origin: Origin,
}

impl Directive {
    /// Returns `None` if `args` is empty.
    pub fn from_args(args: &[Arg], origin: Origin) -> Option<Self> {
        let (key, args) = match args {
            [] => return None,
            [first, option, remainder @ ..] if first.eq_ignore_ascii_case(b"sentinel") => {
                match (crate::sentinel::resolve_group_option(option), remainder) {
                    (Some(option), [group, args @ ..]) => (DirectiveKey::for_group(group, option), args),
                    // Redis 8.12's name for this setting.
                    _ if option.eq_ignore_ascii_case(b"tls-verify-hostnames") => {
                        (DirectiveKey::for_setting(b"tls-verify-host-name"), remainder)
                    }
                    _ => (DirectiveKey::Sentinel(to_text(option).to_lowercase()), remainder),
                }
            }
            [name, args @ ..] => (DirectiveKey::for_setting(name), args),
        };
        Some(Self { key, args: args.to_vec(), origin })
    }

    /// Returns `error` with the directive's location and name, and with its value where that is safe to show.
    pub fn make_error(&self, error: impl Into<DirectiveError>) -> ConfigError {
        let key = self.key.clone();
        let error = error.into();
        let has_trailing_comment =
            self.origin.file().is_some() && self.args.iter().skip(1).any(|arg| arg.starts_with(b"#"));
        self.origin.make_error(match error {
            _ if has_trailing_comment => Cause::TrailingComment { key, error },
            // For other errors the arguments have an unknown structure, and an extra one may be a password.
            DirectiveError::Value(_) if let Some(value) = self.find_printable_value() => {
                Cause::InvalidValue { key, error, value: format_arg(value) }
            }
            _ => Cause::InvalidDirective { key, error },
        })
    }

    /// Returns the value if it is one short token of a setting that is not secret. Any other value may contain
    /// a password: in a URL, in an extra argument, or from a missing line break or flag value.
    fn find_printable_value(&self) -> Option<&[u8]> {
        let [value] = &self.args[..] else { return None };
        let is_token = value.len() <= MAX_PRINTABLE_VALUE_LEN
            && !value.starts_with(b"--")
            && value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-+/%".contains(byte));
        let text = to_text(value).to_lowercase();
        let has_secret_name = contains_secret_name(Settings::TABLE, &text)
            || contains_secret_name(SentinelSettings::TABLE, &text)
            || contains_secret_name(GroupSettings::TABLE, &text);
        (is_token && !has_secret_name && !self.key.is_secret()).then_some(value)
    }

    /// Returns the error for an unknown directive, suggesting the most similar of `known_names`.
    pub fn make_unknown_error(&self, known_names: impl Iterator<Item = &'static str>) -> ConfigError {
        let (DirectiveKey::Setting(name)
        | DirectiveKey::Sentinel(name)
        | DirectiveKey::Group { option: name, .. }) = &self.key;
        let is_name_char = |c: char| c.is_ascii_alphabetic() || c == '-' || c == '_';
        let stem = name.split(['=', ':']).next().unwrap_or(name);
        let nearest = known_names
            .filter(|candidate| candidate.len().abs_diff(stem.len()) <= 8)
            .map(|candidate| (strsim::osa_distance(stem, candidate), candidate))
            .min()
            .filter(|(distance, _)| *distance <= stem.len() / 3);
        // An unknown name without arguments may be a password that wrapped onto its own line.
        let is_printable = name.chars().all(is_name_char) && (nearest.is_some() || !self.args.is_empty());
        self.origin.make_error(match nearest {
            Some((0, candidate)) if stem != name => Cause::AssignmentSyntax(candidate),
            _ => Cause::UnknownDirective {
                key: is_printable.then(|| self.key.clone()),
                suggestion: nearest.map(|(_, candidate)| candidate),
            },
        })
    }
}

/// One change to a file: the lines of `key` are replaced by `lines`, which may be empty.
pub(crate) struct Edit {
    pub key: DirectiveKey,
    pub lines: Vec<ArgList>,
}

/// Formats `arg` for a config file, quoting it if necessary.
pub(crate) fn format_arg(arg: &[u8]) -> String {
    let is_bare = |byte: &u8| byte.is_ascii_graphic() && !b"\"'\\#".contains(byte);
    if !arg.is_empty() && arg.iter().all(is_bare) { to_text(arg).into_owned() } else { kvd_resp::quote(arg) }
}

pub(crate) fn format_line(args: &[Arg]) -> String {
    args.iter().map(|arg| format_arg(arg)).collect::<Vec<_>>().join(" ")
}

/// Splits `contents` into its byte-order mark, which may be empty, and the remainder.
pub(crate) fn split_bom(contents: &[u8]) -> (&[u8], &[u8]) {
    contents.split_at(if contents.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 })
}

/// Returns the line ending to use for new lines in `contents`.
pub(crate) fn detect_line_ending(contents: &[u8]) -> &'static str {
    if contents.windows(2).any(|pair| pair == b"\r\n") { "\r\n" } else { "\n" }
}
