//! An ACL user: its credentials, selectors and roles.

use std::collections::BTreeSet;
use std::sync::Arc;

use sha2::{Digest as _, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::AclRequest;
use super::role::{AclRole, resolve_role_list};
use super::rule::{self, InvalidRule, RuleContext, RuleError};
use super::selector::{Denial, Selector};
use super::selector_list::SelectorList;
use crate::CommandTable;
use crate::commands::pubsub::HELLO_CHANNEL;
use crate::dispatch::command::ChannelArguments;
use crate::session::pubsub::SubscriptionKind;

/// Publishing on the hello channel, which sentinels trust to identify the master, requires one of these.
/// A user with one of these commands can already redirect a group. The first two are a server's, the others a
/// sentinel's.
const HELLO_PUBLISHER_COMMANDS: [&str; 4] =
    ["replicaof", "slaveof", "sentinel|failover", "sentinel|is-master-down-by-addr"];

const ROLE_PREFIX: &[u8] = b"role=";

/// A password's SHA-256, in hex.
pub type PasswordHash = [u8; 64];

/// Returns the SHA-256 of `password` in lower-case hex, as ACL stores it.
pub fn hash_password(password: &[u8]) -> PasswordHash {
    let bytes = Sha256::digest(password);
    std::array::from_fn(|index| {
        b"0123456789abcdef"[usize::from(bytes[index / 2] >> (4 - index % 2 * 4) & 15)]
    })
}

fn parse_password_hash(hex: &[u8]) -> Result<PasswordHash, InvalidRule> {
    let is_hex = hex.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    PasswordHash::try_from(hex).ok().filter(|_| is_hex).ok_or(InvalidRule::MalformedPasswordHash)
}

#[derive(Clone)]
pub struct User {
    pub name: Vec<u8>,
    /// Set for a user that a module has created. Its name need not be unique.
    pub(super) module_user_id: Option<u64>,
    pub(super) is_enabled: bool,
    accepts_any_password: bool,
    /// Stored only to be reported: payloads are always validated.
    skips_sanitizing: bool,
    pub(super) password_hashes: Vec<PasswordHash>,
    pub(super) selectors: SelectorList,
    /// In the order of the `role=` rule.
    pub(super) roles: Vec<Arc<AclRole>>,
    /// The rules of its `user` line in the config file, until the user is modified.
    pub(super) config_rules: Option<Vec<Vec<u8>>>,
}

impl User {
    /// Creates a disabled user without permissions.
    pub(super) fn new(name: &[u8], table: &CommandTable, allows_all_channels: bool) -> Self {
        Self {
            name: name.to_vec(),
            module_user_id: None,
            is_enabled: false,
            accepts_any_password: false,
            skips_sanitizing: false,
            password_hashes: Vec::new(),
            selectors: SelectorList::new(table, allows_all_channels),
            roles: Vec::new(),
            config_rules: None,
        }
    }

    /// Applies its command rules, and those of its roles, to `table`.
    pub(crate) fn recompile(&mut self, table: &CommandTable) {
        self.selectors.recompile(table);
        self.roles.iter_mut().for_each(|role| Arc::make_mut(role).selectors.recompile(table));
    }

    pub(super) fn with_rules<'a>(
        mut self,
        tokens: impl Iterator<Item = &'a [u8]>,
        parser_context: &mut RuleContext,
    ) -> Result<Self, RuleError> {
        if self.module_user_id.is_none() && (self.name.is_empty() || rule::has_separator(&self.name)) {
            return Err(RuleError::InvalidUserName);
        }
        rule::apply_rules("SETUSER", tokens, |rule| self.apply_rule(rule, parser_context))?;
        self.config_rules = None;
        Ok(self)
    }

    fn apply_rule(&mut self, rule: &[u8], parser_context: &mut RuleContext) -> Result<(), InvalidRule> {
        match (&*crate::parse::to_keyword(rule), rule) {
            (b"on", _) => self.is_enabled = true,
            (b"off", _) => self.is_enabled = false,
            (b"nopass", _) => {
                self.password_hashes.clear();
                self.accepts_any_password = true;
            }
            (b"resetpass", _) => {
                self.password_hashes.clear();
                self.accepts_any_password = false;
            }
            (b"sanitize-payload", _) => self.skips_sanitizing = false,
            (b"skip-sanitize-payload", _) => self.skips_sanitizing = true,
            (b"resetroles", _) => self.roles.clear(),
            (b"reset", _) => {
                let new_user =
                    Self::new(&self.name, parser_context.table, parser_context.allows_all_channels);
                *self = Self { module_user_id: self.module_user_id, ..new_user };
            }
            (_, [b'>', password @ ..]) => self.add_password(hash_password(password)),
            (_, [b'#', hex @ ..]) => self.add_password(parse_password_hash(hex)?),
            (_, [b'<', password @ ..]) => self.remove_password(hash_password(password))?,
            (_, [b'!', hex @ ..]) => self.remove_password(parse_password_hash(hex)?)?,
            _ => match rule.split_at_checked(ROLE_PREFIX.len()) {
                Some((prefix, list)) if prefix.eq_ignore_ascii_case(ROLE_PREFIX) => {
                    self.roles = resolve_role_list(list, parser_context.roles)?
                }
                _ => self.selectors.apply_rule(rule, parser_context)?,
            },
        }
        Ok(())
    }

    fn add_password(&mut self, password_hash: PasswordHash) {
        self.accepts_any_password = false;
        if !self.password_hashes.contains(&password_hash) {
            self.password_hashes.push(password_hash);
        }
    }

    fn remove_password(&mut self, password_hash: PasswordHash) -> Result<(), InvalidRule> {
        let index = self.password_hashes.iter().position(|stored_hash| *stored_hash == password_hash);
        self.password_hashes.remove(index.ok_or(InvalidRule::UnknownPassword)?);
        Ok(())
    }

    /// Replaces all passwords. An empty `password` means `nopass`.
    pub(super) fn set_password(&mut self, password: &[u8]) {
        self.accepts_any_password = password.is_empty();
        self.password_hashes = Vec::from_iter((!password.is_empty()).then(|| hash_password(password)));
        self.config_rules = None;
    }

    pub fn accepts_any_password(&self) -> bool {
        self.accepts_any_password
    }

    pub(super) fn is_passwordless(&self) -> bool {
        self.is_enabled && self.accepts_any_password
    }

    pub(super) fn accepts_password(&self, password_hash: &PasswordHash) -> bool {
        let has_match = self
            .password_hashes
            .iter()
            .fold(Choice::from(0), |has_matched, stored_hash| has_matched | stored_hash.ct_eq(password_hash));
        self.is_enabled && (self.accepts_any_password || has_match.into())
    }

    pub(super) fn has_role(&self, name: &[u8]) -> bool {
        self.roles.iter().any(|role| role.name == name)
    }

    /// Yields its own selectors, then those of its roles.
    #[inline]
    pub(super) fn iter_selectors(&self) -> impl Iterator<Item = &Selector> {
        self.selectors.iter().chain(self.roles.iter().flat_map(|role| role.selectors.iter()))
    }

    pub(super) fn is_unrestricted(&self) -> bool {
        self.iter_selectors().any(Selector::is_unrestricted)
    }

    pub(crate) fn can_run(&self, table: &CommandTable, command: &str) -> bool {
        let id = table.find_by_canonical_name(command.as_bytes());
        id.is_some_and(|id| self.iter_selectors().any(|selector| selector.allows_command(id)))
    }

    /// Returns why the user cannot run `request`, if it cannot.
    #[inline]
    pub(crate) fn find_denial(&self, request: &AclRequest) -> Option<Denial> {
        if self.selectors.iter().next().is_some_and(|root| root.is_plainly_allowed(request)) {
            return None;
        }
        self.find_closest_denial(request)
    }

    #[inline(never)]
    fn find_closest_denial(&self, request: &AclRequest) -> Option<Denial> {
        let AclRequest { table, args, .. } = *request;
        let entry = request.entry();
        let mut closest_denial = Denial::Database(0);
        for selector in self.iter_selectors() {
            match selector.find_denial(request) {
                Some(denial) => closest_denial = closest_denial.max(denial),
                None if entry.channels == Some(ChannelArguments::Published) && &args[1] == HELLO_CHANNEL => {
                    let can_redirect =
                        HELLO_PUBLISHER_COMMANDS.iter().any(|command| self.can_run(table, command));
                    return (!can_redirect).then_some(Denial::Channel(1));
                }
                None => return None,
            }
        }
        Some(closest_denial)
    }

    pub(super) fn can_read_any_key(&self, request: &AclRequest) -> bool {
        self.iter_selectors()
            .any(|selector| selector.can_read_any_key() && selector.find_denial(request).is_none())
    }

    /// `subscriptions` is indexed by [`SubscriptionKind`].
    pub(super) fn allows_subscriptions(&self, subscriptions: &[BTreeSet<Vec<u8>>; 3]) -> bool {
        subscriptions.iter().enumerate().all(|(kind, names)| {
            let is_pattern = kind == SubscriptionKind::Pattern as usize;
            names
                .iter()
                .all(|name| self.iter_selectors().any(|selector| selector.allows_channel(name, is_pattern)))
        })
    }

    pub(super) fn list_flags(&self) -> Vec<&'static str> {
        let state = if self.is_enabled { "on" } else { "off" };
        let sanitize_flag = if self.skips_sanitizing { "skip-sanitize-payload" } else { "sanitize-payload" };
        [Some(state), self.accepts_any_password.then_some("nopass"), Some(sanitize_flag)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Returns whitespace-free tokens that recreate this user from a new one.
    pub(super) fn format_rules(&self) -> Vec<Vec<u8>> {
        let mut tokens: Vec<Vec<u8>> = self.list_flags().into_iter().map(Vec::from).collect();
        tokens.extend(self.password_hashes.iter().map(|password_hash| [b"#", &password_hash[..]].concat()));
        tokens.extend(self.selectors.format_rules());
        if !self.roles.is_empty() {
            let names = Vec::from_iter(self.roles.iter().map(|role| &role.name[..]));
            tokens.push([ROLE_PREFIX, &names.join(&b',')].concat());
        }
        tokens
    }

    /// Formats the user as a line of ACL LIST or of the ACL file.
    pub(super) fn format_line(&self) -> Vec<u8> {
        [vec![b"user".to_vec(), self.name.clone()], self.format_rules()].concat().join(&b' ')
    }
}
