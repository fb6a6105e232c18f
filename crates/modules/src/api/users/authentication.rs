//! Authentication of clients by modules.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr;

use kvd_engine::{AuthenticationGuard, UserKey};
use parking_lot::Mutex;

use super::ModuleUser;
use crate::prelude::*;

/// Receives the client's number and the module's private data.
type UserChangeCallback = unsafe extern "C" fn(u64, *mut c_void);

/// The id of the module that has a [`UserChangeNotifier`] on each client, by client number.
static NOTIFIED_MODULES: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The number of the client that a module has last authenticated.
    pub(super) static LAST_LOGIN: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Calls the module when the authentication that it has granted ends.
struct UserChangeNotifier {
    client_number: u64,
    callback: UserChangeCallback,
    /// The address of the module's private data.
    private_data: usize,
}

impl Drop for UserChangeNotifier {
    fn drop(&mut self) {
        NOTIFIED_MODULES.lock().remove(&self.client_number);
        // SAFETY: `remove_module` drops a module's notifiers before its library is closed.
        unsafe { (self.callback)(self.client_number, ptr::with_exposed_provenance_mut(self.private_data)) }
    }
}

pub(super) fn remove_module(engine: &mut Engine, module: &'static Module) {
    let notified_modules = NOTIFIED_MODULES.lock().clone();
    for (client_number, _) in notified_modules.into_iter().filter(|(_, module_id)| *module_id == module.id) {
        engine.revoke_authentication(client_number);
    }
}

/// # Safety
/// `client_number_output` is null or writable.
unsafe fn authenticate_client(
    ctx: &Context,
    key: &UserKey,
    callback: Option<UserChangeCallback>,
    private_data: *mut c_void,
    client_number_output: *mut u64,
) -> c_int {
    let client_number = ctx.client_number.get();
    let create_guard = || {
        let notifier = UserChangeNotifier {
            client_number,
            callback: callback?,
            private_data: private_data.expose_provenance(),
        };
        NOTIFIED_MODULES.lock().insert(client_number, ctx.module().id);
        Some(Box::new(notifier) as AuthenticationGuard)
    };
    if with_engine(|engine| engine.authenticate_client(client_number, key, create_guard)) != Some(true) {
        return ERR;
    }
    LAST_LOGIN.set(Some(client_number));
    // SAFETY: the caller guarantees it.
    unsafe { write_optional(client_number_output, client_number) };
    OK
}

pub(super) unsafe extern "C" fn authenticate_with_user(
    ctx: &Context,
    user: &ModuleUser,
    callback: Option<UserChangeCallback>,
    private_data: *mut c_void,
    client_number: *mut u64,
) -> c_int {
    // The callback of the previous login may free `user`.
    let key = user.key.clone();
    // SAFETY: `client_number` is null or writable.
    unsafe { authenticate_client(ctx, &key, callback, private_data, client_number) }
}

pub(super) unsafe extern "C" fn authenticate_with_name(
    ctx: &Context,
    name: *const c_char,
    len: usize,
    callback: Option<UserChangeCallback>,
    private_data: *mut c_void,
    client_number: *mut u64,
) -> c_int {
    // SAFETY: `name` has `len` bytes, and `client_number` is null or writable.
    unsafe {
        let key = UserKey::Named(borrow_bytes(name, len).into());
        authenticate_client(ctx, &key, callback, private_data, client_number)
    }
}

pub(super) extern "C" fn close_client(_: Option<&Context>, client_number: u64) -> c_int {
    to_status(with_engine(|engine| engine.revoke_authentication(client_number)) == Some(true))
}

/// Returns the certificate that a client has presented, as PEM.
pub(super) extern "C" fn get_certificate(ctx: Option<&Context>, client_number: u64) -> *mut ModuleString {
    let certificate = with_engine(|engine| engine.find_client_certificate(client_number).map(Vec::from));
    certificate.flatten().map_or_default(|der| {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        create_string(ctx, pem::encode_config(&pem::Pem::new("CERTIFICATE", der), config).as_bytes())
    })
}
