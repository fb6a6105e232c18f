//! Checks of a user's permissions, and entries in ACL LOG.

use kvd_engine::{DenialReason, UserHandle};
use kvd_resp::OwnedArgs;

use super::ModuleUser;
use crate::prelude::*;

const KEY_READ_FLAGS: c_int = 1 << 4;
/// Update, insert and delete.
const KEY_WRITE_FLAGS: c_int = 0b111 << 5;

const CHANNEL_PATTERN: c_int = 1;
const CHANNEL_UNSUBSCRIBE: c_int = 1 << 3;
const CHANNEL_FLAGS: c_int = 0b1111;

/// Indexed by the ABI's code.
const DENIAL_REASONS: [DenialReason; 5] = [
    DenialReason::Authentication,
    DenialReason::Command,
    DenialReason::Key,
    DenialReason::Channel,
    DenialReason::Database,
];

fn check_user(user: &ModuleUser, is_allowed: impl FnOnce(UserHandle) -> bool) -> c_int {
    if user.find_current_version().is_some_and(is_allowed) { OK } else { fail_with(libc::EACCES) }
}

/// Returns `None` if the command is unknown or `db` does not exist.
///
/// # Safety
/// `argv` has `argc` strings.
unsafe fn check_request(
    user: &ModuleUser,
    argv: *const &ModuleString,
    argc: c_int,
    db: Option<usize>,
) -> Option<Result<(), DenialReason>> {
    // SAFETY: the caller guarantees it.
    let args = (0..argc.max(0) as usize).map(|index| unsafe { *argv.add(index) }.as_bytes());
    let request = OwnedArgs::from_iter(args);
    let Some(user) = user.find_current_version() else { return Some(Err(DenialReason::Command)) };
    with_engine(|engine| match db {
        Some(db) if db >= engine.settings().get_database_count() => None,
        _ => engine.check_permissions(&user, request.as_args(), db),
    })?
}

pub(super) unsafe extern "C" fn check_command(
    user: &ModuleUser,
    argv: *const &ModuleString,
    argc: c_int,
) -> c_int {
    // SAFETY: `argv` has `argc` strings.
    match unsafe { check_request(user, argv, argc, None) } {
        Some(Ok(())) => OK,
        Some(Err(_)) => fail_with(libc::EACCES),
        None => fail_with(libc::ENOENT),
    }
}

pub(super) unsafe extern "C" fn check_command_in_database(
    user: &ModuleUser,
    argv: *const &ModuleString,
    argc: c_int,
    db: c_int,
    reason_code: *mut c_int,
) -> c_int {
    // SAFETY: `argv` has `argc` strings.
    match unsafe { check_request(user, argv, argc, Some(db.try_into().unwrap_or(usize::MAX))) } {
        Some(Ok(())) => OK,
        Some(Err(reason)) => {
            let code = DENIAL_REASONS.iter().position(|candidate| *candidate == reason).unwrap_or_default();
            // SAFETY: `reason_code` is null or writable.
            unsafe { write_optional(reason_code, code as c_int) };
            fail_with(libc::EACCES)
        }
        None => fail_with(libc::EINVAL),
    }
}

fn check_key_bytes(user: Option<&ModuleUser>, key: &[u8], is_prefix: bool, flags: c_int) -> c_int {
    match user {
        Some(user) if flags & !(KEY_READ_FLAGS | KEY_WRITE_FLAGS) == 0 => check_user(user, |user| {
            user.can_access_key(key, is_prefix, flags & KEY_READ_FLAGS != 0, flags & KEY_WRITE_FLAGS != 0)
        }),
        _ => fail_with(libc::EINVAL),
    }
}

pub(super) extern "C" fn check_key<const IS_PREFIX: bool>(
    user: Option<&ModuleUser>,
    key: &ModuleString,
    flags: c_int,
) -> c_int {
    check_key_bytes(user, key.as_bytes(), IS_PREFIX, flags)
}

pub(super) unsafe extern "C" fn check_prefix_bytes(
    user: Option<&ModuleUser>,
    prefix: *const c_char,
    len: usize,
    flags: c_int,
) -> c_int {
    // SAFETY: `prefix` has `len` bytes.
    check_key_bytes(user, unsafe { borrow_bytes(prefix, len) }, true, flags)
}

pub(super) extern "C" fn check_channel(user: &ModuleUser, channel: &ModuleString, flags: c_int) -> c_int {
    if flags & !CHANNEL_FLAGS != 0 {
        return fail_with(libc::EINVAL);
    }
    check_user(user, |user| {
        flags & CHANNEL_UNSUBSCRIBE != 0
            || user.can_access_channel(channel.as_bytes(), flags & CHANNEL_PATTERN != 0)
    })
}

fn log_denial(ctx: &Context, user_name: &[u8], object: &ModuleString, reason_code: c_int) -> c_int {
    let Some(&reason) = DENIAL_REASONS.get(reason_code as usize) else { return ERR };
    let result = with_engine(|engine| {
        engine.log_module_denial(ctx.client.get(), reason, object.as_bytes(), user_name)
    });
    to_status(result.is_some())
}

pub(super) extern "C" fn log_denial_of_user(
    ctx: &Context,
    user: &ModuleUser,
    object: &ModuleString,
    reason_code: c_int,
) -> c_int {
    log_denial(ctx, &user.name, object, reason_code)
}

pub(super) extern "C" fn log_denial_of_name(
    ctx: &Context,
    user_name: &ModuleString,
    object: &ModuleString,
    reason_code: c_int,
) -> c_int {
    log_denial(ctx, user_name.as_bytes(), object, reason_code)
}
