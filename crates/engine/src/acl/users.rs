//! The set of users and roles, and its conversion from and to the config file and the ACL file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use kvd_config::{PubsubDefault, Settings};

use super::DEFAULT_USER;
use super::role::{AclRole, Roles};
use super::rule::{self, InvalidRule, RuleContext, RuleError};
use super::user::{User, hash_password};
use crate::CommandTable;
use crate::parse::truncate_for_error;

/// An invalid definition of a user or role, with its location.
#[derive(Debug, thiserror::Error)]
pub enum UsersError {
    /// In a line of the config file.
    #[error("{directive} '{}': {cause}", truncate_for_error(name))]
    InConfig {
        /// `user` or `role`.
        directive: &'static str,
        /// The name of the user or role.
        name: Vec<u8>,
        /// Why the line is invalid.
        cause: DefinitionError,
    },
    /// In a line of the ACL file.
    #[error(transparent)]
    InAclFile(AclFileError),
}

/// An invalid line of the ACL file.
#[derive(Debug, thiserror::Error)]
#[error("{}:{line_number}: {cause}", path.display())]
pub struct AclFileError {
    path: PathBuf,
    line_number: usize,
    cause: DefinitionError,
}

/// Why the definition of a user or role is invalid.
#[derive(Debug, thiserror::Error)]
pub enum DefinitionError {
    #[error("users and roles can be defined in the config file or in the aclfile, but not in both")]
    ConflictingSources,
    #[error("save the file as UTF-8 text with LF or CRLF endings")]
    UnsupportedEncoding,
    #[error("Duplicate {keyword} '{name}' found, first on line {first_line_number}")]
    DuplicateName { keyword: &'static str, name: String, first_line_number: usize },
    #[error("a line should start with 'user' or 'role' and a name")]
    MissingKeyword,
    #[error("'nopass' would let anybody connect without the password of requirepass; remove one of them")]
    NopassWithRequirepass,
    #[error("in the rule '{0}': {1}")]
    InvalidRule(String, InvalidRule),
    #[error(transparent)]
    Malformed(RuleError),
}

impl From<RuleError> for DefinitionError {
    fn from(error: RuleError) -> Self {
        match error {
            RuleError::InvalidRule { rule, reason, .. } => Self::InvalidRule(rule, reason),
            other => Self::Malformed(other),
        }
    }
}

/// What a line defines. Roles are loaded first, so that a user can precede the roles that it holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DefinitionKind {
    Role,
    User,
}

impl DefinitionKind {
    fn keyword(self) -> &'static str {
        if self == Self::Role { "role" } else { "user" }
    }
}

/// A line of the config file or of the ACL file.
struct Definition<'a> {
    kind: DefinitionKind,
    name: &'a [u8],
    rules: Vec<Vec<u8>>,
    /// Its line in the ACL file, or `None` if it is in the config file.
    line_number: Option<usize>,
}

/// All ACL users and roles. The default user always exists.
pub struct Users {
    by_name: BTreeMap<Vec<u8>, Arc<User>>,
    /// The users that modules have created, by id.
    pub(super) module_users: BTreeMap<u64, Arc<User>>,
    pub(super) roles: Roles,
    /// Warnings about the files that the users were loaded from, for the caller to log.
    pub warnings: Vec<String>,
}

impl<'a> RuleContext<'a> {
    pub(super) fn new(table: &'a CommandTable, roles: &'a Roles, settings: &Settings) -> Self {
        Self {
            table,
            roles,
            allows_all_channels: settings.acl_pubsub_default == PubsubDefault::AllChannels,
            unknown_grants: None,
            accepts_unknown_names: table.version == 0 && !settings.loadmodule.is_empty(),
        }
    }
}

impl Users {
    /// Creates only the default user, with all permissions and `requirepass` as its password.
    pub(crate) fn new(table: &CommandTable, settings: &Settings) -> Self {
        let roles = Roles::new();
        let mut user = User::new(DEFAULT_USER, table, true)
            .with_rules(rule::split_tokens(b"on ~* +@all"), &mut RuleContext::new(table, &roles, settings))
            .expect("the default user's rules are constant and valid");
        user.set_password(&settings.requirepass);
        Self {
            by_name: [(user.name.clone(), Arc::new(user))].into(),
            module_users: BTreeMap::new(),
            roles,
            warnings: Vec::new(),
        }
    }

    /// Loads the `user` and `role` lines of `settings`, or the contents of its `aclfile`. Fails with the first error.
    pub fn load(table: &CommandTable, settings: &Settings, acl_file: &[u8]) -> Result<Self, UsersError> {
        let (users, errors) = Self::load_valid_users(table, settings, acl_file);
        errors.into_iter().next().map_or(Ok(users), Err)
    }

    /// Like [`Users::load`], but returns the valid users and an error for each invalid line, those of the
    /// config file first.
    pub fn load_valid_users(
        table: &CommandTable,
        settings: &Settings,
        acl_file: &[u8],
    ) -> (Self, Vec<UsersError>) {
        let mut users = Self::new(table, settings);
        let mut errors = Vec::new();
        let path = settings.aclfile.clone().unwrap_or_default();
        let locate_error = |line_number, cause| {
            UsersError::InAclFile(AclFileError { path: path.clone(), line_number, cause })
        };
        let mut definitions = Vec::new();
        for (kind, lines) in [(DefinitionKind::Role, &settings.role), (DefinitionKind::User, &settings.user)]
        {
            definitions.extend(lines.iter().map(|(name, rules)| Definition {
                kind,
                name,
                rules: rules.clone(),
                line_number: None,
            }));
        }
        definitions.extend(parse_acl_file(acl_file, |line_number, cause| {
            errors.push(locate_error(line_number, cause))
        }));
        definitions.sort_by_key(|definition| definition.kind);
        for definition in definitions {
            let Err(cause) = users.add_definition(&definition, table, settings) else { continue };
            errors.push(match definition.line_number {
                Some(line_number) => locate_error(line_number, cause),
                None => UsersError::InConfig {
                    directive: definition.kind.keyword(),
                    name: definition.name.into(),
                    cause,
                },
            });
        }
        errors.sort_by_key(|error| matches!(error, UsersError::InAclFile(_)));
        (users, errors)
    }

    fn add_definition(
        &mut self,
        Definition { kind, name, rules, line_number }: &Definition,
        table: &CommandTable,
        settings: &Settings,
    ) -> Result<(), DefinitionError> {
        let config_rules = line_number.is_none().then(|| rules.clone());
        if config_rules.is_some() && settings.aclfile.is_some() {
            return Err(DefinitionError::ConflictingSources);
        }
        let tokens = rules.iter().map(Vec::as_slice);
        let mut parser_context = RuleContext {
            unknown_grants: Some(Vec::new()),
            ..RuleContext::new(table, &self.roles, settings)
        };
        let unknown_grants;
        if *kind == DefinitionKind::Role {
            let role = AclRole::new(name, &parser_context).with_rules(tokens, &mut parser_context)?;
            unknown_grants = parser_context.unknown_grants;
            self.insert_role(AclRole { config_rules, ..role });
        } else {
            let mut user = User::new(name, table, parser_context.allows_all_channels)
                .with_rules(tokens, &mut parser_context)?;
            unknown_grants = parser_context.unknown_grants;
            self.check_requirepass(&user, settings)?;
            user.config_rules = config_rules;
            self.insert(user);
        }
        if let Some(rules) = unknown_grants.filter(|rules| !rules.is_empty()) {
            self.warnings.push(format!(
                "No effect for {} {}, as there is no such command or category: {}",
                kind.keyword(),
                name.escape_ascii(),
                rules.join(" ")
            ));
        }
        Ok(())
    }

    fn check_requirepass(&mut self, user: &User, settings: &Settings) -> Result<(), DefinitionError> {
        if user.name == DEFAULT_USER && !settings.requirepass.is_empty() {
            // Redis generates such a line, and then ignores a `requirepass` that is added later.
            if user.is_passwordless() {
                return Err(DefinitionError::NopassWithRequirepass);
            } else if !user.accepts_password(&hash_password(&settings.requirepass)) {
                self.warnings.push(
                    "requirepass has no effect, because the rules of the default user replace its password"
                        .into(),
                );
            }
        }
        Ok(())
    }

    /// Returns the lines of ACL LIST and of the ACL file: the roles, then the users.
    pub(super) fn format_lines(&self) -> Vec<Vec<u8>> {
        self.roles.values().map(|role| role.format_line()).chain(self.iter().map(User::format_line)).collect()
    }

    /// Returns the contents of an ACL file.
    pub(super) fn format_acl_file(&self) -> Vec<u8> {
        self.format_lines().into_iter().flat_map(|line| line.into_iter().chain(*b"\n")).collect()
    }

    /// Returns settings that load to these users and roles. The lines of unmodified ones are kept verbatim.
    pub(crate) fn to_settings(&self, table: &CommandTable, settings: &Settings) -> Settings {
        let mut settings = settings.clone();
        if self.is_passwordless() {
            settings.requirepass.clear();
        }
        if settings.aclfile.is_none() {
            let default_line = Self::new(table, &settings).default_user().format_line();
            let stored_users =
                self.iter().filter(|user| user.config_rules.is_some() || user.format_line() != default_line);
            settings.user = stored_users
                .map(|user| {
                    (user.name.clone(), user.config_rules.clone().unwrap_or_else(|| user.format_rules()))
                })
                .collect();
            let format_role =
                |role: &AclRole| role.config_rules.clone().unwrap_or_else(|| role.selectors.format_rules());
            settings.role = self.roles.iter().map(|(name, role)| (name.clone(), format_role(role))).collect();
        }
        settings
    }

    /// Applies all command rules to `table`, after a module has been loaded or unloaded.
    pub(crate) fn recompile(&mut self, table: &CommandTable) {
        self.iter_all_mut().for_each(|user| Arc::make_mut(user).recompile(table));
        for mut role in Vec::from_iter(self.roles.values().map(|role| AclRole::clone(role))) {
            role.selectors.recompile(table);
            self.insert_role(role);
        }
    }

    /// Whether a user or role has a rule for a top-level command whose name satisfies `predicate`.
    pub(crate) fn has_command_rule(&self, predicate: impl Fn(&[u8]) -> bool) -> bool {
        let selector_lists =
            self.iter().map(|user| &user.selectors).chain(self.roles.values().map(|role| &role.selectors));
        let mut rules =
            selector_lists.flat_map(|list| list.iter()).flat_map(|selector| selector.command_rules());
        rules.any(|rule| rule[1..].split(|&byte| byte == b'|').next().is_some_and(&predicate))
    }

    /// Yields the users in name order.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &User> {
        self.by_name.values().map(|user| &**user)
    }

    pub(crate) fn get(&self, name: &[u8]) -> Option<&Arc<User>> {
        self.by_name.get(name)
    }

    /// Yields the users that hold the role `name`, including those of modules.
    pub(super) fn iter_role_members(&self, name: &[u8]) -> impl Iterator<Item = &Arc<User>> {
        self.by_name.values().chain(self.module_users.values()).filter(|user| user.has_role(name))
    }

    fn iter_all_mut(&mut self) -> impl Iterator<Item = &mut Arc<User>> {
        self.by_name.values_mut().chain(self.module_users.values_mut())
    }

    pub(super) fn find_current_version(&self, user: &User) -> Option<&Arc<User>> {
        user.module_user_id.map_or_else(|| self.get(&user.name), |id| self.module_users.get(&id))
    }

    pub(super) fn insert(&mut self, user: User) {
        match user.module_user_id {
            Some(id) => self.module_users.insert(id, Arc::new(user)),
            None => self.by_name.insert(user.name.clone(), Arc::new(user)),
        };
    }

    /// Replaces the users and roles. The users of modules stay, with those of their roles that still exist.
    pub(crate) fn replace_with(&mut self, users: Self) {
        self.module_users = std::mem::replace(self, users).module_users;
        for user in self.module_users.values_mut() {
            let roles = user.roles.iter().filter_map(|role| self.roles.get(&role.name).cloned()).collect();
            Arc::make_mut(user).roles = roles;
        }
    }

    /// Adds or replaces a role, also in the users that hold it.
    pub(super) fn insert_role(&mut self, role: AclRole) {
        let role = Arc::new(role);
        for user in self.iter_all_mut() {
            if let Some(index) = user.roles.iter().position(|held_role| held_role.name == role.name) {
                Arc::make_mut(user).roles[index] = role.clone();
            }
        }
        self.roles.insert(role.name.clone(), role);
    }

    /// Returns whether the user existed. `name` must not be the default user.
    pub(super) fn remove(&mut self, name: &[u8]) -> bool {
        self.by_name.remove(name).is_some()
    }

    pub(crate) fn default_user(&self) -> &Arc<User> {
        &self.by_name[DEFAULT_USER]
    }

    pub(crate) fn set_default_password(&mut self, password: &[u8]) {
        let mut user = User::clone(self.default_user());
        user.set_password(password);
        self.insert(user);
    }

    /// Whether clients can run commands without authenticating.
    pub(crate) fn is_passwordless(&self) -> bool {
        self.default_user().is_passwordless()
    }
}

/// Splits an ACL file into definitions. `add_error` receives the number of each line that is not one.
fn parse_acl_file(contents: &[u8], mut add_error: impl FnMut(usize, DefinitionError)) -> Vec<Definition<'_>> {
    let mut definitions = Vec::new();
    let mut line_by_name = BTreeMap::new();
    let contents = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(contents);
    for (line, line_number) in contents.split(|&byte| byte == b'\n').zip(1..) {
        // With other line endings or encodings, the file could parse as one comment and leave the server
        // without a password.
        if line.trim_ascii().contains(&b'\r') || line.contains(&0) {
            add_error(line_number, DefinitionError::UnsupportedEncoding);
            break;
        }
        let mut tokens = rule::split_tokens(line);
        let Some(keyword) = tokens.next().filter(|token| !token.starts_with(b"#")) else { continue };
        let kind = [DefinitionKind::Role, DefinitionKind::User]
            .into_iter()
            .find(|kind| keyword.eq_ignore_ascii_case(kind.keyword().as_bytes()));
        let Some((kind, name)) = kind.zip(tokens.next()) else {
            add_error(line_number, DefinitionError::MissingKeyword);
            continue;
        };
        if let Some(first_line_number) = line_by_name.insert((kind, name), line_number) {
            let name = truncate_for_error(name).into_owned();
            add_error(
                line_number,
                DefinitionError::DuplicateName { keyword: kind.keyword(), name, first_line_number },
            );
        } else {
            let rules = tokens.map(Vec::from).collect();
            definitions.push(Definition { kind, name, rules, line_number: Some(line_number) });
        }
    }
    definitions
}
