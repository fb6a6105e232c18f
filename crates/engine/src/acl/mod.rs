//! Users and their permissions.
//!
//! A [`User`] is immutable: ACL SETUSER creates a new one and assigns it to the clients of the old one. So a
//! check needs no lookup, and a client whose user has all permissions needs no check.

mod category;
mod commands;
mod databases;
mod known_names;
mod log;
mod module_users;
mod node_login;
mod request;
mod role;
mod rule;
mod selector;
mod selector_list;
mod storage;
mod user;
mod users;

use std::sync::Arc;

use kvd_resp::Args;

pub(crate) use self::category::{iter_categories, iter_category_names};
pub(crate) use self::commands::COMMANDS;
pub(crate) use self::known_names::{is_known_category, is_known_command};
pub(crate) use self::log::DenialContext;
pub use self::log::DenialReason;
use self::log::{AclLog, DenialKey};
pub use self::module_users::{AuthenticationGuard, AuthenticationOutcome, ModuleAuthenticator, UserKey};
pub use self::node_login::NodeLogin;
pub(crate) use self::request::AclRequest;
pub(crate) use self::selector::Denial;
pub(crate) use self::user::User;
pub use self::user::{PasswordHash, hash_password};
pub use self::users::{Users, UsersError};
use crate::dispatch::table::CommandId;
use crate::{Client, ClientKind, CommandTable, Context, Engine, Error, Result};

pub(crate) const DEFAULT_USER: &[u8] = b"default";
pub(crate) const WRONG_PASSWORD_ERROR: Error =
    Error::new("WRONGPASS invalid username-password pair or user is disabled.");

/// A request that ACL has denied.
pub(crate) struct DeniedRequest<'a> {
    pub id: CommandId,
    pub args: Args<'a>,
    pub denial: Denial,
    pub context: DenialContext,
}

/// The users, and the log of denials.
pub(crate) struct Acl {
    pub users: Users,
    log: AclLog,
    last_module_user_id: u64,
}

impl Acl {
    pub fn new(users: Users) -> Self {
        Self { users, log: AclLog::default(), last_module_user_id: 0 }
    }

    /// Gives `client` the authentication state of a new connection. A master's link has no user.
    pub fn reset_authentication(&self, client: &mut Client) {
        let is_master = client.kind == ClientKind::Master;
        client.authentication_guard = None;
        client.is_authenticated = is_master || self.users.is_passwordless();
        client.set_user((!is_master).then(|| self.users.default_user().clone()));
    }

    /// Authenticates a new client as the first enabled user that its certificate names, if there is one.
    pub fn authenticate_by_certificate(&self, client: &mut Client) {
        let names = std::mem::take(&mut client.peer.certificate_user_names);
        if let Some(user) =
            names.iter().filter_map(|name| self.users.get(name.as_bytes())).find(|user| user.is_enabled)
        {
            client.log_in(user.clone());
        }
    }

    /// Whether `client` can run commands other than those with the `no_auth` flag.
    #[inline]
    pub fn is_authenticated(&self, client: &Client) -> bool {
        client.is_authenticated || self.users.is_passwordless()
    }

    /// Authenticates `client` as `user_name`. `command` is AUTH or HELLO as it was sent, for ACL LOG.
    pub fn authenticate(
        &mut self,
        cx: &Context,
        table: &CommandTable,
        client: &mut Client,
        command: &[u8],
        user_name: &[u8],
        password: &[u8],
    ) -> Result {
        // Hashing first makes an unknown user take as long as a known one.
        let password_hash = hash_password(password);
        let user = self.users.get(user_name).cloned();
        let Some(user) = user.clone().filter(|user| user.accepts_password(&password_hash)) else {
            // An unknown name may be a password in the wrong argument.
            let logged_name = if user.is_some() { user_name } else { b"(unknown)" };
            let context = if cx.is_nested() { DenialContext::Multi } else { DenialContext::TopLevel };
            self.log.record(
                cx,
                table,
                client,
                DenialKey::new(DenialReason::Authentication, context, command, logged_name),
            );
            return Err(WRONG_PASSWORD_ERROR);
        };
        client.log_in(user);
        Ok(())
    }

    /// Whether `client` can run `command`, regardless of keys and channels. `command` is a canonical name, such as
    /// `psync` or `client|kill`.
    pub fn can_run(&self, table: &CommandTable, client: &Client, command: &str) -> bool {
        self.is_authenticated(client) && client.user.as_ref().is_none_or(|user| user.can_run(table, command))
    }

    /// Records `request` in ACL LOG, and returns its error reply, which names no key or channel.
    #[cold]
    pub fn deny_request(
        &mut self,
        cx: &Context,
        table: &CommandTable,
        client: &Client,
        request: DeniedRequest,
    ) -> Error {
        let DeniedRequest { id, args, denial, context } = request;
        let user_name = client.user_name();
        let command = &table.entry(id).full_name;
        let (reason, object, text) = match denial {
            Denial::Database(index) => {
                let object = if index == 0 { command.as_bytes() } else { &args[index] };
                (DenialReason::Database, object, "No permissions to access database".into())
            }
            Denial::Command => {
                (DenialReason::Command, command.as_bytes(), denial.format_message(user_name, command, args))
            }
            Denial::Key(index) => (DenialReason::Key, &args[index], "No permissions to access a key".into()),
            Denial::Channel(index) => {
                (DenialReason::Channel, &args[index], "No permissions to access a channel".into())
            }
        };
        self.log.record(cx, table, client, DenialKey::new(reason, context, object, user_name));
        let prefix = if context == DenialContext::Script { "ERR ACL failure in script:" } else { "NOPERM" };
        Error::from_string(format!("{prefix} {text}"))
    }

    /// Gives `client` the current version of its user. Returns false if the connection must be closed.
    pub fn refresh_user(&self, table: &CommandTable, client: &mut Client) -> bool {
        let Some(old_user) = &client.user else { return true };
        match self.users.find_current_version(old_user) {
            Some(new_user) if Arc::ptr_eq(old_user, new_user) => true,
            Some(new_user) => {
                client.set_user(Some(new_user.clone()));
                new_user.allows_subscriptions(&client.subscriptions)
            }
            None => {
                client.revoke_user(table);
                false
            }
        }
    }

    pub fn get_password_hashes(&self, user_name: &[u8]) -> &[PasswordHash] {
        self.users.get(user_name).map_or(&[], |user| &user.password_hashes)
    }

    /// The numbers of denied authentications, commands, keys, channels and databases.
    pub fn denial_counts(&self) -> [u64; 5] {
        self.log.denial_counts
    }

    pub fn reset_stats(&mut self) {
        self.log.denial_counts = [0; 5];
    }
}

impl Engine {
    /// Call it after a change to the users.
    pub(crate) fn apply_users(&mut self) {
        self.sessions().apply_users();
        if let Some(listener) = self.host.listener() {
            listener.on_users_changed(self);
        }
    }
}

impl Client {
    fn log_in(&mut self, user: Arc<User>) {
        self.authentication_guard = None;
        self.is_authenticated = true;
        self.set_user(Some(user));
    }

    /// For a client that is being closed: the remaining commands of its running transaction must have no
    /// permissions either.
    fn revoke_user(&mut self, table: &CommandTable) {
        self.authentication_guard = None;
        let mut user = User::new(self.user_name(), table, false);
        // No user has this id, so a later refresh cannot restore the permissions.
        user.module_user_id = Some(0);
        self.set_user(Some(Arc::new(user)));
    }

    fn set_user(&mut self, user: Option<Arc<User>>) {
        self.user = user;
        self.update_unrestricted();
    }

    /// Whether it has a connection slot and has authenticated, so that only its user's rules restrict it.
    #[inline]
    pub(crate) fn is_logged_in(&self) -> bool {
        self.is_authenticated && self.slot.is_admitted()
    }

    pub(crate) fn update_unrestricted(&mut self) {
        self.is_unrestricted =
            self.is_logged_in() && self.user.as_ref().is_none_or(|user| user.is_unrestricted());
    }

    /// Returns why its user cannot run `request`, if it cannot.
    #[inline]
    pub(crate) fn find_denial(&self, request: &AclRequest) -> Option<Denial> {
        if self.is_unrestricted { None } else { self.user.as_ref()?.find_denial(request) }
    }

    /// Whether a request can also read keys that it does not name.
    pub(crate) fn can_read_any_key(&self, request: &AclRequest) -> bool {
        self.is_unrestricted || self.user.as_ref().is_none_or(|user| user.can_read_any_key(request))
    }

    pub(crate) fn user_name(&self) -> &[u8] {
        self.user.as_ref().map_or(b"(superuser)", |user| &user.name)
    }
}
