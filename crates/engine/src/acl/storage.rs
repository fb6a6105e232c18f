//! ACL STORE and STOREROLE, and the users as the drift check compares them.

use kvd_config::{ChangeScope, ServerProfile, StoredChange, UserDefinition};
use kvd_resp::Args;

use super::role::AclRole;
use super::{DEFAULT_USER, User, hash_password};
use crate::maintenance::count_exempt_memory;
use crate::{ClientKind, Engine, Error, Result, err};

/// `ACL STORE [username [password]]`. If the default user no longer accepts `requirepass`, `password` replaces
/// that, or else it is cleared: a config with both would be misleading, or would not load.
pub(super) fn store(engine: &mut Engine, args: Args) -> Result {
    if args.len() > 4 {
        return Err(Error::subcommand_syntax(args));
    }
    let mut changes = Vec::new();
    if args.get(2) == Some(DEFAULT_USER) {
        let user = engine.acl.users.default_user().clone();
        let has_password = |password: &&[u8]| user.password_hashes.contains(&hash_password(password));
        let old_password = engine.cx.settings.requirepass.clone();
        let mut candidates =
            [&old_password[..]].into_iter().chain(args.get(3).filter(|_| !old_password.is_empty()));
        let password = candidates.find(has_password).unwrap_or_default().to_vec();
        engine.update_settings(|settings| settings.requirepass = password.clone());
        changes.push(StoredChange::for_setting(b"requirepass", password));
    }
    changes.extend(args.get(2).map_or_default(|name| engine.list_user_changes(name)));
    engine.store_changes(&changes)
}

/// `ACL STOREROLE rolename`. A deleted role keeps its stored definition, because a stored user may still hold it
/// and would not load without it.
pub(super) fn store_role(engine: &mut Engine, args: Args) -> Result {
    let change = engine.acl.users.roles.get(&args[2]).map(|role| build_role_change(role));
    engine.store_changes(change.as_slice())
}

fn build_role_change(role: &AclRole) -> StoredChange {
    StoredChange {
        scope: ChangeScope::Role,
        name: role.name.clone(),
        args: role.config_rules.clone().unwrap_or_else(|| role.selectors.format_rules()),
    }
}

impl Engine {
    /// Returns the definition of the user `name`, and those of its roles, without which it would not load.
    pub(crate) fn list_user_changes(&self, name: &[u8]) -> Vec<StoredChange> {
        let users = &self.acl.users;
        let user = users.get(name);
        let rules = match self.cx.settings.aclfile {
            Some(_) => user.map(|user| user.format_rules()),
            None => users.to_settings(&self.table, &self.cx.settings).user.remove(name),
        };
        let roles = user.into_iter().flat_map(|user| &user.roles).map(|role| build_role_change(role));
        let change =
            StoredChange { scope: ChangeScope::User, name: name.into(), args: rules.unwrap_or_default() };
        roles.chain([change]).collect()
    }

    /// Makes `changes` last across restarts, and replies `OK`.
    pub fn store_changes(&mut self, changes: &[StoredChange]) -> Result {
        self.platform
            .config
            .store_changes(changes)
            .map_err(|cause| err!("cannot store the change: {cause}"))?;
        Ok(self.cx.reply.write_ok())
    }

    /// Returns the settings and users in which a replica should not differ from its master.
    pub fn build_profile(&self) -> ServerProfile {
        let users = self.acl.users.iter().filter(|user| user.is_enabled);
        ServerProfile::new(
            &self.cx.settings,
            users.map(|user| (user.name.clone(), expand_roles(user))).collect(),
        )
    }

    /// Returns what this server serves now.
    pub fn measure_load(&self) -> kvd_config::Load {
        let exempt_bytes = count_exempt_memory(&self.cx.db, &self.host);
        let clients = self.sessions.clients.iter().filter(|(_, client)| client.kind == ClientKind::Normal);
        kvd_config::Load {
            used_bytes: kvd_storage::memory::used_bytes().saturating_sub(exempt_bytes) as u64,
            client_count: clients.count() as u64,
            replica_count: self.host.replication().map_or(0, |sink| sink.count_good_replicas(u32::MAX.into()))
                as u64,
        }
    }
}

/// Returns the definition of `user`, with the selectors of its roles instead of their names.
fn expand_roles(user: &User) -> UserDefinition {
    let mut definition = UserDefinition::parse(user.format_rules());
    definition.permissions.retain(|rule| !rule.starts_with(b"role="));
    for selector in user.roles.iter().flat_map(|role| role.selectors.iter()) {
        let text = [b"(", &selector.format_rules().join(&b' ')[..], b")"].concat();
        definition.permissions.extend(super::rule::split_tokens(&text).map(Vec::from));
    }
    definition
}
