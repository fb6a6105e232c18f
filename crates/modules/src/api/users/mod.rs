//! Users that modules create or look up, and their rules.

mod authentication;
mod callbacks;
mod permissions;

use std::ptr;

use kvd_engine::{UserHandle, UserKey};
use parking_lot::Mutex;

pub(crate) use self::callbacks::AuthenticationCallbacks;
use super::events::wake_scheduler;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "CreateModuleUser" => create_user,
        "GetModuleUserFromUserName" => find_user,
        "FreeModuleUser" => free_user,
        "SetModuleUserACL" => apply_rule,
        "SetModuleUserACLString" => apply_rules,
        "RedisModule_GetModuleUserACLString" => format_rules::<false>,
        "ValkeyModule_GetModuleUserACLString" => format_rules::<true>,
        "GetUserUsername" => get_user_name,
        "GetCurrentUserName" => get_current_user_name,
        "SetContextUser" => set_context_user,
        "GetContextUser" => get_context_user,
        "ACLCheckCommandPermissions" => permissions::check_command,
        "ACLCheckPermissions" => permissions::check_command_in_database,
        "ACLCheckKeyPermissions" => permissions::check_key::<false>,
        "RedisModule_ACLCheckKeyPrefixPermissions" => permissions::check_key::<true>,
        "ValkeyModule_ACLCheckKeyPrefixPermissions" => permissions::check_prefix_bytes,
        "ACLCheckChannelPermissions" => permissions::check_channel,
        "ACLAddLogEntry" => permissions::log_denial_of_user,
        "ACLAddLogEntryByUserName" => permissions::log_denial_of_name,
        "AuthenticateClientWithUser" => authentication::authenticate_with_user,
        "AuthenticateClientWithACLUser" => authentication::authenticate_with_name,
        "DeauthenticateAndCloseClient" => authentication::close_client,
        "RegisterAuthCallback" => callbacks::register_callback,
        "BlockClientOnAuth" => callbacks::block_login,
        "GetClientCertificate" => authentication::get_certificate,
    },
    on_unload: |engine, module| {
        callbacks::remove_module(module);
        authentication::remove_module(engine, module);
    },
    ..Subject::EMPTY
};

/// A module's reference to a user. Once that user is deleted, it has no permissions.
pub(crate) struct ModuleUser {
    pub key: UserKey,
    name: Vec<u8>,
}

impl ModuleUser {
    fn find_current_version(&self) -> Option<UserHandle> {
        with_engine(|engine| engine.find_user(&self.key))?
    }
}

/// The ids of freed users. The scheduler removes those that were freed without access to the engine.
static FREED_USER_IDS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

pub(crate) fn remove_freed_users(engine: &mut Engine) {
    // Closing a user's clients calls their callbacks, which may free more users.
    let take_next_id = || FREED_USER_IDS.lock().pop();
    while let Some(id) = take_next_id() {
        engine.remove_module_user(id);
    }
}

unsafe extern "C" fn create_user(name: *const c_char) -> Option<Box<ModuleUser>> {
    // SAFETY: `name` is a C string.
    let name = unsafe { borrow_c_string(name) };
    let key = with_engine(|engine| engine.create_module_user(name))?;
    Some(Box::new(ModuleUser { key, name: name.into() }))
}

extern "C" fn find_user(name: &ModuleString) -> Option<Box<ModuleUser>> {
    let user = ModuleUser { key: UserKey::Named(name.as_bytes().into()), name: name.as_bytes().into() };
    user.find_current_version().map(|_| Box::new(user))
}

extern "C" fn free_user(user: Option<Box<ModuleUser>>) -> c_int {
    if let Some(UserKey::Module(id)) = user.map(|user| user.key) {
        FREED_USER_IDS.lock().push(id);
        with_engine(remove_freed_users).unwrap_or_else(wake_scheduler);
    }
    OK
}

/// Returns -1 on failure, as Redis and Valkey do.
unsafe extern "C" fn apply_rule(user: &ModuleUser, rule: *const c_char) -> c_int {
    // SAFETY: `rule` is a C string.
    let rule = unsafe { borrow_c_string(rule) }.to_vec();
    match with_engine(|engine| engine.apply_user_rules(&user.key, &[rule])) {
        Some(Ok(())) => OK,
        _ => -fail_with(libc::EINVAL),
    }
}

unsafe extern "C" fn apply_rules(
    ctx: Option<&Context>,
    user: &ModuleUser,
    rules: *const c_char,
    message: *mut *mut ModuleString,
) -> c_int {
    // SAFETY: `rules` is a C string.
    let rules = kvd_resp::split_args(unsafe { borrow_c_string(rules) }).map_err(|error| error.to_string());
    let result = rules.and_then(|rules| {
        with_engine(|engine| engine.apply_user_rules(&user.key, &rules))
            .unwrap_or_else(|| Err("Users can be changed only while the server is locked".into()))
    });
    if let Err(error) = &result
        && !message.is_null()
    {
        // SAFETY: `message` is writable.
        unsafe { message.write(create_string(ctx, error.as_bytes())) };
    }
    to_status(result.is_ok())
}

/// Valkey omits the default flag `sanitize-payload`.
extern "C" fn format_rules<const IS_VALKEY: bool>(user: &ModuleUser) -> *mut ModuleString {
    let mut rules = user.find_current_version().map_or_default(|user| user.format_rules());
    rules.retain(|rule| !IS_VALKEY || rule != b"sanitize-payload");
    ModuleString::create(&rules.join(&b' '))
}

extern "C" fn get_user_name(ctx: Option<&Context>, user: Option<&ModuleUser>) -> *mut ModuleString {
    user.map_or_default(|user| create_string(ctx, &user.name))
}

extern "C" fn get_current_user_name(ctx: Option<&Context>) -> *mut ModuleString {
    let client = ctx.and_then(|ctx| ctx.client.get());
    match client.and_then(|id| with_engine(|engine| engine.find_client_user(id))?) {
        Some(user) => create_string(ctx, user.name()),
        None => {
            set_errno(libc::EINVAL);
            ptr::null_mut()
        }
    }
}

extern "C" fn set_context_user(ctx: &Context, user: Option<&ModuleUser>) {
    ctx.user.replace(user.map(|user| (user.key.clone(), ptr::from_ref(user))));
}

extern "C" fn get_context_user(ctx: &Context) -> *const ModuleUser {
    ctx.user.borrow().as_ref().map_or_default(|(_, pointer)| *pointer)
}
