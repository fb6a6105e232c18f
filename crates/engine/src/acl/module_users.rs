//! Users as modules see them: the users that they create, their permission checks, and their authentication of
//! clients.

use std::sync::Arc;

use kvd_resp::Args;

use super::log::{DenialKey, DenialReason};
use super::rule::RuleContext;
use super::{AclRequest, Denial, DenialContext, User};
use crate::dispatch::command::KeyPermissions;
use crate::{ClientId, Engine, Error, UserHandle};

/// Identifies a user across changes of its rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UserKey {
    /// A user of ACL SETUSER.
    Named(Vec<u8>),
    /// A user that a module has created. ACL does not list or store it, and AUTH does not find it.
    Module(u64),
}

/// Is dropped when its client authenticates again, loses its user or disconnects.
pub type AuthenticationGuard = Box<dyn Send + Sync>;

/// What the modules have decided about a user name and a password.
#[derive(Debug)]
pub enum AuthenticationOutcome {
    /// The module of this name has authenticated the client.
    Accepted(String),
    /// The module of this name has denied it, and may have given an error reply.
    Denied(String, Option<Error>),
    /// The client is blocked, until [`Engine::resume_login`].
    Blocked,
    /// The passwords of the ACL user apply.
    NotHandled,
}

/// The authentication callbacks of modules.
pub trait ModuleAuthenticator: Sync {
    /// Is called for the running client. `request` is its AUTH or HELLO.
    fn authenticate(
        &self,
        engine: &mut Engine,
        request: Args,
        user_name: &[u8],
        password: &[u8],
    ) -> AuthenticationOutcome;
}

impl UserHandle {
    /// The name of the user.
    pub fn name(&self) -> &[u8] {
        &self.0.name
    }

    /// Returns its rules, as in ACL LIST.
    pub fn format_rules(&self) -> Vec<Vec<u8>> {
        self.0.format_rules()
    }

    /// Whether it may access `key`, or with `is_prefix` every key that begins with it.
    pub fn can_access_key(&self, key: &[u8], is_prefix: bool, is_read: bool, is_write: bool) -> bool {
        let select = |is_required, permission| if is_required { permission } else { KeyPermissions::ANY };
        let required = select(is_read, KeyPermissions::READ).with(select(is_write, KeyPermissions::WRITE));
        self.0.iter_selectors().any(|selector| selector.allows_key(key, is_prefix, required))
    }

    /// Whether it may use the channel or the channel pattern `name`.
    pub fn can_access_channel(&self, name: &[u8], is_pattern: bool) -> bool {
        self.0.iter_selectors().any(|selector| selector.allows_channel(name, is_pattern))
    }
}

impl Engine {
    /// Creates a disabled user without permissions, which exists until [`Self::remove_module_user`].
    pub fn create_module_user(&mut self, name: &[u8]) -> UserKey {
        let parser_context = RuleContext::new(&self.table, &self.acl.users.roles, &self.cx.settings);
        let mut user = User::new(name, &self.table, parser_context.allows_all_channels);
        self.acl.last_module_user_id += 1;
        user.module_user_id = Some(self.acl.last_module_user_id);
        self.acl.users.insert(user);
        UserKey::Module(self.acl.last_module_user_id)
    }

    /// Removes a user of [`Self::create_module_user`], and closes its connections.
    pub fn remove_module_user(&mut self, id: u64) {
        let user = self.acl.users.module_users.remove(&id);
        self.apply_user_change(user);
    }

    /// A module may have a user for each connection, so the clients are visited only if one holds such a user.
    fn apply_user_change(&mut self, old_user: Option<Arc<User>>) {
        if old_user.is_some_and(|user| user.module_user_id.is_none() || Arc::strong_count(&user) > 1) {
            self.apply_users();
        }
    }

    /// Returns the current version of a user.
    pub fn find_user(&self, key: &UserKey) -> Option<UserHandle> {
        let user = match key {
            UserKey::Named(name) => self.acl.users.get(name),
            UserKey::Module(id) => self.acl.users.module_users.get(id),
        };
        user.cloned().map(UserHandle)
    }

    /// Applies all of `rules` to a user or none, as ACL SETUSER does. The error is its message.
    pub fn apply_user_rules(&mut self, key: &UserKey, rules: &[Vec<u8>]) -> Result<(), String> {
        let UserHandle(old_user) = self.find_user(key).ok_or("The user has been deleted")?;
        let mut parser_context = RuleContext::new(&self.table, &self.acl.users.roles, &self.cx.settings);
        let new_user =
            User::clone(&old_user).with_rules(rules.iter().map(Vec::as_slice), &mut parser_context);
        self.acl.users.insert(new_user.map_err(|error| error.to_string())?);
        self.apply_user_change(Some(old_user));
        Ok(())
    }

    /// Checks whether `user` may run `request` in the database `db`, or else in the selected one. Returns `None` for
    /// an unknown command.
    pub fn check_permissions(
        &self,
        UserHandle(user): &UserHandle,
        request: Args,
        db: Option<usize>,
    ) -> Option<Result<(), DenialReason>> {
        let id = (!request.is_empty()).then(|| self.table.find(request))??;
        // The keys of a request with the wrong arity cannot be located. It would not run either.
        let denial = if self.table.check_arity(Some(id), request).is_ok() {
            let request = AclRequest::new(&self.cx, &self.table, id, request);
            user.find_denial(&AclRequest { selected_db: db.unwrap_or(request.selected_db), ..request })
        } else {
            (!user.iter_selectors().any(|selector| selector.allows_command(id))).then_some(Denial::Command)
        };
        Some(match denial {
            None => Ok(()),
            Some(Denial::Database(_)) => Err(DenialReason::Database),
            Some(Denial::Command) => Err(DenialReason::Command),
            Some(Denial::Key(_)) => Err(DenialReason::Key),
            Some(Denial::Channel(_)) => Err(DenialReason::Channel),
        })
    }

    /// Adds a module's entry to ACL LOG, with the details of `client` or else of the running client.
    pub fn log_module_denial(
        &mut self,
        client: Option<ClientId>,
        reason: DenialReason,
        object: &[u8],
        user_name: &[u8],
    ) {
        let client = &self.sessions.clients[client.unwrap_or_else(|| self.cx.client_id())];
        let denial = DenialKey::new(reason, DenialContext::Module, object, user_name);
        self.acl.log.record(&self.cx, &self.table, client, denial);
    }

    /// Returns the user of a client, unless it is a master's link or a module's own client.
    pub fn find_client_user(&self, id: ClientId) -> Option<UserHandle> {
        self.sessions.clients[id].user.clone().map(UserHandle)
    }

    /// Returns the DER certificate that the client with this CLIENT ID has presented.
    pub fn find_client_certificate(&self, client_number: u64) -> Option<&[u8]> {
        self.sessions.clients[self.sessions.clients.find_by_number(client_number)?]
            .peer
            .certificate
            .as_deref()
    }

    /// Authenticates the client with this CLIENT ID without a password. Fails if the user is missing or disabled, or
    /// if the client is no connection that can log in. `create_guard` is called only on success.
    pub fn authenticate_client(
        &mut self,
        client_number: u64,
        key: &UserKey,
        create_guard: impl FnOnce() -> Option<AuthenticationGuard>,
    ) -> bool {
        let user = self.find_user(key).filter(|user| user.0.is_enabled);
        let id = self.sessions.clients.find_by_number(client_number);
        let client = id.map(|id| &mut self.sessions.clients[id]).filter(|client| client.user.is_some());
        let Some((client, UserHandle(user))) = client.zip(user) else { return false };
        client.log_in(user);
        client.authentication_guard = create_guard();
        true
    }

    /// Takes all permissions from the client with this CLIENT ID, and closes it. Returns whether it exists.
    pub fn revoke_authentication(&mut self, client_number: u64) -> bool {
        // A client that is already being closed still has its guard.
        let Some(id) = self.sessions.clients.find_including_closed(client_number) else { return false };
        self.sessions.clients[id].revoke_user(&self.table);
        self.sessions.close_client(&mut self.cx, id);
        true
    }
}
