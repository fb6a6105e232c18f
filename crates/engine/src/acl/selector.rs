//! A selector: one set of permissions for commands, keys, channels and databases. A request must satisfy a single
//! selector completely.

use kvd_resp::Args;

use super::databases::DatabaseSet;
use super::rule::{InvalidRule, RuleContext, has_separator};
use super::{AclRequest, category, known_names};
use crate::dispatch::command::{ChannelArguments, KeyPermissions};
use crate::dispatch::table::CommandId;
use crate::parse::truncate_for_error;
use crate::{CommandFlags, CommandTable, Glob};

/// What a request was denied, with the index of the argument. A greater value passed more checks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Denial {
    /// The index is 0, that of the command name, if no argument names the database.
    Database(usize),
    Command,
    Key(usize),
    Channel(usize),
}

impl Denial {
    pub(super) fn format_message(self, user: &[u8], command: &str, args: Args) -> String {
        let action = match self {
            Self::Database(index) => format!("access database {}", truncate_for_error(&args[index])),
            Self::Command => format!("run the '{command}' command"),
            Self::Key(index) => format!("access the '{}' key", truncate_for_error(&args[index])),
            Self::Channel(index) => format!("access the '{}' channel", truncate_for_error(&args[index])),
        };
        format!("User {} has no permissions to {action}", truncate_for_error(user))
    }
}

#[derive(Clone)]
struct Pattern {
    text: Vec<u8>,
    glob: Glob,
    permissions: KeyPermissions,
}

/// Key patterns or channel patterns. A channel pattern always grants both permissions.
#[derive(Clone, Default)]
struct Patterns {
    /// The only pattern is `*`, with both permissions.
    matches_all: bool,
    patterns: Vec<Pattern>,
}

impl Patterns {
    fn add_pattern(
        &mut self,
        text: &[u8],
        permissions: KeyPermissions,
        after_wildcard_error: InvalidRule,
    ) -> Result<(), InvalidRule> {
        if has_separator(text) {
            return Err(InvalidRule::Syntax);
        } else if self.matches_all && text != b"*" {
            return Err(after_wildcard_error);
        }
        let existing_index = self.patterns.iter().position(|pattern| pattern.text == text);
        let permissions =
            existing_index.map_or(permissions, |index| self.patterns[index].permissions.with(permissions));
        let pattern = Pattern { text: text.to_vec(), glob: Glob::new(text), permissions };
        match existing_index {
            _ if text == b"*" && permissions == KeyPermissions::BOTH => {
                *self = Self { matches_all: true, patterns: vec![pattern] }
            }
            Some(index) => self.patterns[index] = pattern,
            None => self.patterns.push(pattern),
        }
        Ok(())
    }

    #[inline]
    fn allows(&self, name: &[u8], required: KeyPermissions) -> bool {
        self.patterns
            .iter()
            .any(|pattern| pattern.permissions.contains(required) && pattern.glob.matches(name))
    }

    /// Whether `text` is literally one of the patterns.
    fn contains(&self, text: &[u8], required: KeyPermissions) -> bool {
        self.matches_all
            || self
                .patterns
                .iter()
                .any(|pattern| pattern.permissions.contains(required) && pattern.text == text)
    }
}

#[derive(Clone)]
pub struct Selector {
    /// Indexed by [`CommandId`].
    allowed_commands: Vec<bool>,
    /// Commands that are allowed only with a certain first argument, which is in lower case.
    first_args: Vec<(CommandId, Vec<u8>)>,
    /// The rules that produced the two fields above, starting at `+@all` or `-@all`, without overridden ones.
    command_rules: Vec<Vec<u8>>,
    keys: Patterns,
    channels: Patterns,
    /// `None` means `alldbs`.
    databases: Option<DatabaseSet>,
}

impl Selector {
    pub fn new(table: &CommandTable, allows_all_channels: bool) -> Self {
        let build_wildcard =
            || vec![Pattern { text: b"*".into(), glob: Glob::new(b"*"), permissions: KeyPermissions::BOTH }];
        Self {
            allowed_commands: vec![false; table.entries().len()],
            first_args: Vec::new(),
            command_rules: vec![b"-@all".into()],
            keys: Patterns::default(),
            databases: None,
            channels: Patterns {
                matches_all: allows_all_channels,
                patterns: allows_all_channels.then(build_wildcard).unwrap_or_default(),
            },
        }
    }

    pub fn apply_rule(&mut self, rule: &[u8], parser_context: &mut RuleContext) -> Result<(), InvalidRule> {
        let lowercase_rule = rule.to_ascii_lowercase();
        match (&lowercase_rule[..], rule) {
            (b"allkeys", _) => self.add_keys(b"*", KeyPermissions::BOTH)?,
            (b"resetkeys", _) => self.keys = Patterns::default(),
            (b"allchannels", _) => self.add_channels(b"*")?,
            (b"resetchannels", _) => self.channels = Patterns::default(),
            (b"allcommands" | b"+@all", _) => self.set_all_commands(true),
            (b"nocommands" | b"-@all", _) => self.set_all_commands(false),
            (b"alldbs", _) => self.databases = None,
            (b"resetdbs", _) => self.databases = Some(DatabaseSet::default()),
            ([b'd', b'b', b'=', list @ ..], _) => self.databases = Some(DatabaseSet::parse(list)?),
            (_, [b'~', pattern @ ..]) => self.add_keys(pattern, KeyPermissions::BOTH)?,
            (_, [b'&', pattern @ ..]) => self.add_channels(pattern)?,
            ([b'%', suffix @ ..], _) => {
                let permission_len = suffix
                    .iter()
                    .position(|&byte| byte == b'~')
                    .filter(|&index| index > 0)
                    .ok_or(InvalidRule::Syntax)?;
                let permissions =
                    suffix[..permission_len].iter().try_fold(KeyPermissions::ANY, |permissions, flag| {
                        match flag {
                            b'r' => Ok(permissions.with(KeyPermissions::READ)),
                            b'w' => Ok(permissions.with(KeyPermissions::WRITE)),
                            _ => Err(InvalidRule::Syntax),
                        }
                    })?;
                self.add_keys(&rule[permission_len + 2..], permissions)?;
            }
            ([b'+' | b'-', ..], _) => self.apply_command_rule(lowercase_rule, parser_context)?,
            _ => return Err(InvalidRule::Syntax),
        }
        Ok(())
    }

    fn add_keys(&mut self, pattern: &[u8], permissions: KeyPermissions) -> Result<(), InvalidRule> {
        self.keys.add_pattern(pattern, permissions, InvalidRule::KeyPatternAfterWildcard)
    }

    fn add_channels(&mut self, pattern: &[u8]) -> Result<(), InvalidRule> {
        self.channels.add_pattern(pattern, KeyPermissions::BOTH, InvalidRule::ChannelPatternAfterWildcard)
    }

    fn set_all_commands(&mut self, is_allowed: bool) {
        self.allowed_commands.fill(is_allowed);
        self.first_args.clear();
        self.command_rules = vec![if is_allowed { b"+@all" } else { b"-@all" }.into()];
    }

    /// For a container, it also sets the subcommands.
    fn set_command(&mut self, table: &CommandTable, id: CommandId, is_allowed: bool) {
        self.first_args.retain(|(other_id, _)| *other_id != id);
        for id in table.entry(id).subcommands.iter().chain([&id]) {
            self.allowed_commands[usize::from(id.0)] = is_allowed;
        }
    }

    /// `rule` is in lower case.
    fn apply_command_rule(
        &mut self,
        rule: Vec<u8>,
        parser_context: &mut RuleContext,
    ) -> Result<(), InvalidRule> {
        let is_allowed = rule[0] == b'+';
        let name = &rule[1..];
        if has_separator(name) {
            return Err(InvalidRule::UnknownName);
        }
        let is_known = match name.strip_prefix(b"@") {
            Some(name) => self.set_category(parser_context.table, name, is_allowed),
            None => self.set_command_by_name(parser_context.table, name, is_allowed)?,
        };
        if !is_known && !parser_context.accepts_unknown_names {
            let is_name = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"@|_-".contains(byte));
            let unknown_grants =
                parser_context.unknown_grants.as_mut().filter(|_| is_allowed && is_name && !name.is_empty());
            unknown_grants.ok_or(InvalidRule::UnknownName)?.push(truncate_for_error(&rule).into_owned());
        }
        let is_overridden =
            |old_rule: &[u8]| matches!(old_rule[1..].strip_prefix(name), Some([] | [b'|', ..]));
        self.command_rules.retain(|old_rule| !is_overridden(old_rule));
        self.command_rules.push(rule);
        Ok(())
    }

    /// Returns whether the category is known.
    fn set_category(&mut self, table: &CommandTable, name: &[u8], is_allowed: bool) -> bool {
        let Some(category) = category::find_category(table, name) else {
            return known_names::is_known_category(name);
        };
        let is_affected = |&id: &CommandId| {
            category::is_in_category(table.entry(id), category)
                || (!is_allowed && category::is_denied_by_flags(table.entry(id), category))
        };
        for id in table.iter_ids().filter(is_affected) {
            self.set_command(table, id, is_allowed);
        }
        true
    }

    /// Returns whether the command is known.
    fn set_command_by_name(
        &mut self,
        table: &CommandTable,
        name: &[u8],
        is_allowed: bool,
    ) -> Result<bool, InvalidRule> {
        if let Some(id) = table.find_by_canonical_name(name) {
            self.set_command(table, id, is_allowed);
            return Ok(true);
        }
        let Some(separator_index) = name.iter().rposition(|&byte| byte == b'|') else {
            return Ok(known_names::is_known_command(name));
        };
        let command = &name[..separator_index];
        let argument = &name[separator_index + 1..];
        let Some(id) = table.find_by_canonical_name(command) else {
            return Ok(known_names::is_known_command(command));
        };
        let entry = table.entry(id);
        if entry.full_name.contains('|') {
            Err(InvalidRule::SubcommandFirstArg)
        } else if argument.is_empty() {
            Err(InvalidRule::Syntax)
        } else if is_allowed
            && (entry.subcommands.is_empty() || entry.command.flags.intersects(CommandFlags::PROTECTED))
        {
            self.first_args.retain(|(other_id, token)| (*other_id, &token[..]) != (id, argument));
            self.first_args.push((id, argument.to_vec()));
            Ok(true)
        } else {
            Ok(known_names::accepts_any_subcommand(&entry.full_name) || known_names::is_known_command(name))
        }
    }

    /// Applies the command rules to `table`. A rule that names nothing in it is kept, and has no effect.
    pub fn recompile(&mut self, table: &CommandTable) {
        let rules = std::mem::take(&mut self.command_rules);
        self.allowed_commands = vec![rules[0] == b"+@all"; table.entries().len()];
        self.first_args.clear();
        for rule in &rules[1..] {
            let is_allowed = rule[0] == b'+';
            match rule[1..].strip_prefix(b"@") {
                Some(name) => _ = self.set_category(table, name, is_allowed),
                None => _ = self.set_command_by_name(table, &rule[1..], is_allowed),
            }
        }
        self.command_rules = rules;
    }

    pub fn is_unrestricted(&self) -> bool {
        self.keys.matches_all
            && self.channels.matches_all
            && self.allows_all_databases()
            && !self.allowed_commands.contains(&false)
    }

    pub fn allows_all_databases(&self) -> bool {
        self.databases.is_none()
    }

    #[inline]
    pub fn allows_command(&self, id: CommandId) -> bool {
        // The user of a client that is being closed is not recompiled.
        self.allowed_commands.get(usize::from(id.0)) == Some(&true)
    }

    /// With `is_prefix`, a pattern must match every key that begins with `key`.
    pub fn allows_key(&self, key: &[u8], is_prefix: bool, required: KeyPermissions) -> bool {
        self.keys.patterns.iter().any(|pattern| {
            let ends_with_wildcard = pattern.text.strip_suffix(b"*").is_some_and(|start| {
                let escape_count = start.iter().rev().take_while(|&&byte| byte == b'\\').count();
                // In an unclosed class, `*` is a literal.
                escape_count % 2 == 0 && start.iter().rfind(|byte| b"[]".contains(byte)) != Some(&b'[')
            });
            (ends_with_wildcard || !is_prefix)
                && pattern.permissions.contains(required)
                && pattern.glob.matches(key)
        })
    }

    pub fn can_read_any_key(&self) -> bool {
        self.keys.contains(b"*", KeyPermissions::READ)
    }

    /// A pattern subscription requires the identical ACL pattern, because it may match more channels than an
    /// ACL pattern that matches its text.
    pub fn allows_channel(&self, name: &[u8], is_pattern: bool) -> bool {
        if is_pattern {
            self.channels.contains(name, KeyPermissions::ANY)
        } else {
            self.channels.allows(name, KeyPermissions::ANY)
        }
    }

    /// A quick test that is sufficient, but not necessary, for [`Self::find_denial`] to return `None`.
    #[inline]
    pub fn is_plainly_allowed(&self, request: &AclRequest) -> bool {
        let entry = request.entry();
        let allows_keys = || {
            let key = entry.find_only_key(request.args);
            key.is_some_and(|key| self.keys.allows(key, KeyPermissions::BOTH))
        };
        self.allows_command(request.id)
            && self.allows_all_databases()
            && entry.channels.is_none()
            && (self.keys.matches_all || allows_keys())
    }

    #[inline]
    pub fn find_denial(&self, request: &AclRequest) -> Option<Denial> {
        if let Some(index) =
            self.databases.as_ref().and_then(|databases| databases.find_denied_argument(request))
        {
            return Some(Denial::Database(index));
        }
        let AclRequest { id, args, .. } = *request;
        let entry = request.entry();
        let command = entry.command;
        let matches_first_arg = |(other_id, token): &(CommandId, Vec<u8>)| {
            *other_id == id && args.get(1).is_some_and(|first_arg| first_arg.eq_ignore_ascii_case(token))
        };
        if !self.allows_command(id)
            && !command.flags.intersects(CommandFlags::NO_AUTH.with(CommandFlags::CHECKS_PERMISSIONS))
            && !self.first_args.iter().any(matches_first_arg)
        {
            return Some(Denial::Command);
        }
        if !self.keys.matches_all
            && let Some(index) = command.find_key(args, |key, required| !self.keys.allows(key, required))
        {
            return Some(Denial::Key(index));
        }
        let kind = entry.channels.filter(|_| !self.channels.matches_all)?;
        if let Some(command) = command.get_module_command() {
            let mut channels = command.find_channels(args).into_iter();
            let denied_channel =
                channels.find(|&(index, is_pattern)| !self.allows_channel(&args[index], is_pattern));
            return denied_channel.map(|(index, _)| Denial::Channel(index));
        }
        let end_index = if kind == ChannelArguments::Published { 2 } else { args.len() };
        (1..end_index)
            .find(|&index| !self.allows_channel(&args[index], kind == ChannelArguments::Patterns))
            .map(Denial::Channel)
    }

    pub fn format_key_rules(&self) -> Vec<Vec<u8>> {
        let get_prefix = |permissions| match permissions {
            KeyPermissions::READ => &b"%R~"[..],
            KeyPermissions::WRITE => b"%W~",
            _ => b"~",
        };
        self.keys
            .patterns
            .iter()
            .map(|pattern| [get_prefix(pattern.permissions), &pattern.text].concat())
            .collect()
    }

    pub fn format_channel_rules(&self) -> Vec<Vec<u8>> {
        self.channels.patterns.iter().map(|pattern| [b"&", &pattern.text[..]].concat()).collect()
    }

    /// Returns the `databases` field of ACL GETUSER.
    pub fn describe_databases(&self) -> Vec<u8> {
        self.databases
            .as_ref()
            .map_or(b"alldbs".into(), |databases| databases.format_rule().unwrap_or_default())
    }

    pub fn command_rules(&self) -> &[Vec<u8>] {
        &self.command_rules
    }

    /// Returns rules that recreate this selector under any `acl-pubsub-default`.
    pub fn format_rules(&self) -> Vec<Vec<u8>> {
        let reset_rule = Vec::from_iter((!self.channels.matches_all).then(|| b"resetchannels".to_vec()));
        let database_rule = Vec::from_iter(
            self.databases.iter().map(|databases| databases.format_rule().unwrap_or(b"resetdbs".into())),
        );
        [
            self.format_key_rules(),
            reset_rule,
            self.format_channel_rules(),
            database_rule,
            self.command_rules.clone(),
        ]
        .concat()
    }
}
