//! One stored change: what it applies to, and how it changes the loaded configuration.

use std::fmt;

use crate::directive::{Directive, DirectiveKey, format_line};
use crate::sentinel::MONITOR;
use crate::{ArgList, SentinelSettings, SetError, Settings, to_text};

const QUORUM: &[u8] = b"quorum";

/// What a [`StoredChange`] names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangeScope {
    /// A setting of `CONFIG SET`.
    Setting,
    /// An ACL user.
    User,
    /// An ACL role.
    Role,
    /// A setting of `SENTINEL CONFIG SET`.
    Sentinel,
    /// An option of `SENTINEL SET`, for the group with this name.
    Group(String),
}

impl ChangeScope {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let scopes = [Self::Setting, Self::User, Self::Role, Self::Sentinel];
        let group = text.strip_prefix("group:").map(|name| Self::Group(name.into()));
        group.or_else(|| scopes.into_iter().find(|scope| scope.to_string() == text))
    }

    pub(super) fn is_acl(&self) -> bool {
        matches!(self, Self::User | Self::Role)
    }
}

impl fmt::Display for ChangeScope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Setting => f.write_str("setting"),
            Self::User => f.write_str("user"),
            Self::Role => f.write_str("role"),
            Self::Sentinel => f.write_str("sentinel"),
            Self::Group(name) => write!(f, "group:{name}"),
        }
    }
}

/// A live value that must last across restarts.
#[derive(Clone, PartialEq)]
pub struct StoredChange {
    /// The kind of `name`.
    pub scope: ChangeScope,
    /// The canonical name of the setting, or the name of the user or role.
    pub name: Vec<u8>,
    /// The setting's value, or the rules. It is empty for a user without a definition.
    pub args: Vec<Vec<u8>>,
}

impl StoredChange {
    /// Creates the change of the setting `name`, which may be an alias.
    pub fn for_setting(name: &[u8], value: Vec<u8>) -> Self {
        Self {
            scope: ChangeScope::Setting,
            name: Settings::get_canonical_name(name).into(),
            args: vec![value],
        }
    }

    pub(super) fn has_same_subject(&self, other: &Self) -> bool {
        self.scope == other.scope && self.name == other.name
    }

    /// Changes `settings` or `sentinel`. A user or role of an ACL file is left to [`Self::edit_acl_file`].
    pub(crate) fn apply(
        &self,
        settings: &mut Settings,
        sentinel: &mut SentinelSettings,
    ) -> Result<(), SetError> {
        let value = self.args.concat();
        match &self.scope {
            ChangeScope::Setting if Settings::is_known(&self.name) => {
                let pairs = [(&self.name[..], &value[..])];
                settings.check_protected(&pairs, false)?;
                settings.set(&pairs)?;
            }
            ChangeScope::Setting if settings.loadmodule.is_empty() => {}
            ChangeScope::Setting => _ = settings.module_configs.0.insert(to_text(&self.name).into(), value),
            ChangeScope::User | ChangeScope::Role if settings.aclfile.is_some() => {}
            ChangeScope::User | ChangeScope::Role => {
                let is_user = self.scope == ChangeScope::User;
                let definitions = if is_user { &mut settings.user } else { &mut settings.role };
                definitions.remove(&self.name);
                definitions.extend((!self.args.is_empty()).then(|| (self.name.clone(), self.args.clone())));
            }
            ChangeScope::Sentinel if sentinel.set(&self.name, &value) == Some(true) => {}
            ChangeScope::Sentinel => return Err(SetError::Unknown(to_text(&self.name).into())),
            ChangeScope::Group(name) => {
                if let Some(group) = sentinel.groups.iter_mut().find(|group| group.name == *name) {
                    group.set(&[self.name.clone(), value])?;
                }
            }
        }
        Ok(())
    }

    fn is_acl_line(&self, line: &[u8]) -> bool {
        let (_, line) = crate::directive::split_bom(line);
        let mut tokens = line.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty());
        tokens.next().is_some_and(|keyword| keyword.eq_ignore_ascii_case(self.scope.to_string().as_bytes()))
            && tokens.next() == Some(&self.name)
    }

    /// Returns the ACL file `contents` with this user or role. All other lines stay as they are.
    pub(super) fn edit_acl_file(&self, contents: &[u8]) -> Vec<u8> {
        if !self.scope.is_acl() {
            return contents.into();
        }
        let tokens = [vec![self.scope.to_string().into(), self.name.clone()], self.args.clone()].concat();
        let mut new_line = (!self.args.is_empty()).then(|| [tokens.join(&b' '), b"\n".into()].concat());
        let mut edited = Vec::new();
        for line in contents.split_inclusive(|&byte| byte == b'\n') {
            edited.extend(if self.is_acl_line(line) {
                new_line.take().unwrap_or_default()
            } else {
                line.into()
            });
        }
        if new_line.is_some() && edited.last().is_some_and(|&byte| byte != b'\n') {
            edited.push(b'\n');
        }
        edited.extend(new_line.unwrap_or_default());
        edited
    }

    /// Returns what the config says about the subject of this change. It is the operator's text, so it does
    /// not depend on a release's defaults.
    pub(super) fn format_base(&self, directives: &[Directive], acl_file: &[u8]) -> Vec<u8> {
        let name = to_text(&self.name);
        let key = match &self.scope {
            ChangeScope::Setting => DirectiveKey::Setting(name.into()),
            ChangeScope::User | ChangeScope::Role => DirectiveKey::Setting(self.scope.to_string()),
            ChangeScope::Sentinel => DirectiveKey::Sentinel(name.into()),
            ChangeScope::Group(group) if self.name == QUORUM => {
                DirectiveKey::for_group(group.as_bytes(), MONITOR)
            }
            ChangeScope::Group(group) => DirectiveKey::for_group(group.as_bytes(), &name),
        };
        let mut matching = Vec::from_iter(directives.iter().filter(|directive| {
            directive.key == key && (!self.scope.is_acl() || directive.args.first() == Some(&self.name))
        }));
        // A flag overrides the files, so a change to those must not bring the flag's value back.
        if matching.iter().any(|directive| directive.origin.file().is_none()) {
            matching.retain(|directive| directive.origin.file().is_none());
        }
        // A failover rewrites the address in a `monitor` line.
        let skipped_count = if self.name == QUORUM && !self.scope.is_acl() { 2 } else { 0 };
        let format_args =
            |args: &ArgList| format_line(args.get(skipped_count..).unwrap_or_default()).into_bytes();
        let mut lines = Vec::from_iter(matching.iter().map(|directive| format_args(&directive.args)));
        if skipped_count > 0 {
            lines.dedup();
        }
        let acl_lines = acl_file.split(|&byte| byte == b'\n').filter(|line| self.is_acl_line(line));
        lines.extend(acl_lines.map(|line| line.trim_ascii().to_vec()));
        lines.join(&b'\n')
    }
}
