//! The callbacks with which modules decide AUTH and HELLO, at once or after blocking the client.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kvd_engine::{AuthenticationOutcome, Error, ModuleAuthenticator};
use kvd_resp::{Args, OwnedArgs};
use parking_lot::Mutex;

use super::authentication::LAST_LOGIN;
use crate::api::events::blocked_clients::{BlockOptions, BlockedClient, FreeCallback, block_client};
use crate::api::events::{CallbackKind, PrivateData};
use crate::prelude::*;

/// What a callback returns if it has decided, or has blocked the client.
const HANDLED: c_int = 0;

/// Receives the user name and the password, and may return an error message.
type AuthenticationCallback =
    unsafe extern "C" fn(&Context, *mut ModuleString, *mut ModuleString, *mut *mut ModuleString) -> c_int;

#[derive(Clone, Copy)]
struct Registration {
    /// Increases with each registration. The newest callback is asked first.
    id: u64,
    module: &'static Module,
    callback: AuthenticationCallback,
}

/// A login that a callback is asked about.
#[derive(Clone)]
struct Attempt {
    registration: Registration,
    request: OwnedArgs,
    /// The user name and the password.
    credentials: [OwnedString; 2],
}

static REGISTRATIONS: Mutex<Vec<Registration>> = Mutex::new(Vec::new());
static LAST_REGISTRATION_ID: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Set while a callback runs, until it blocks the client.
    static RUNNING_ATTEMPT: RefCell<Option<Attempt>> = const { RefCell::new(None) };
    /// While a blocked request runs again: the id of the registration that has blocked it, and its outcome.
    static RESUMED_OUTCOME: Cell<Option<(u64, AuthenticationOutcome)>> = const { Cell::new(None) };
}

pub(super) extern "C" fn register_callback(ctx: &Context, callback: AuthenticationCallback) {
    let id = LAST_REGISTRATION_ID.fetch_add(1, Relaxed) + 1;
    REGISTRATIONS.lock().push(Registration { id, module: ctx.module(), callback });
}

pub(super) fn remove_module(module: &Module) {
    REGISTRATIONS.lock().retain(|registration| registration.module.id != module.id);
}

impl Attempt {
    /// Asks `callback` about the running client. `blocked` is set for the callback of `BlockClientOnAuth`.
    fn run(
        &self,
        engine: &mut Engine,
        callback: AuthenticationCallback,
        blocked: Option<&BlockedClient>,
    ) -> AuthenticationOutcome {
        let module = self.registration.module;
        let (client, client_number, db) =
            (engine.get_running_client_id(), engine.client().number, engine.client().db);
        let protocol = engine.reply().protocol;
        run_callback(engine, module, |ctx| {
            blocked.inspect(|blocked| blocked.bind_context(ctx, CallbackKind::Reply));
            ctx.client.set(Some(client));
            ctx.client_number.set(client_number);
            ctx.db.set(db);
            // It receives the error if the client cannot be blocked.
            ctx.reply.replace(ReplyTarget::Owned(ReplyBuffer::new(protocol)));
            LAST_LOGIN.set(None);
            let outer_attempt = RUNNING_ATTEMPT.replace(Some(self.clone()));
            let [user_name, password] = self.credentials.each_ref().map(OwnedString::as_ptr);
            let mut message = ptr::null_mut();
            // SAFETY: the module is loaded, the strings outlive the call, and it passes the ownership of `message`.
            let (result, message) = unsafe {
                (callback(ctx, user_name, password, &mut message), take_error_message(Some(ctx), message))
            };
            let has_blocked = RUNNING_ATTEMPT.replace(outer_attempt).is_none();
            let error_reply = ctx.with_reply(|buffer| {
                let line = buffer.reply.bytes.split(|&byte| byte == b'\r').next()?;
                line.starts_with(b"-").then(|| String::from_utf8_lossy(line).into_owned())
            });
            match (result, error_reply.flatten()) {
                (_, None) if has_blocked => AuthenticationOutcome::Blocked,
                (HANDLED, _) if LAST_LOGIN.get() == Some(client_number) && !has_blocked => {
                    AuthenticationOutcome::Accepted(module.name.clone())
                }
                (HANDLED, error_reply) => AuthenticationOutcome::Denied(
                    module.name.clone(),
                    message.or(error_reply).map(build_error),
                ),
                _ => AuthenticationOutcome::NotHandled,
            }
        })
    }
}

/// A message has its own error code only after a `-`.
fn build_error(message: String) -> Error {
    Error::from_string(message.strip_prefix('-').map_or_else(|| format!("ERR {message}"), String::from))
}

pub(super) extern "C" fn block_login(
    ctx: &Context,
    on_reply: Option<AuthenticationCallback>,
    free_data: Option<FreeCallback>,
) -> *const BlockedClient {
    let Some(attempt) = RUNNING_ATTEMPT.with_borrow(Clone::clone) else {
        let error = "ERR Module blocking client on auth when not currently undergoing module authentication";
        ctx.with_reply(|buffer| {
            buffer.reply.write_error(error);
            buffer.record_error(error.as_bytes(), false);
        });
        return ptr::null();
    };
    let resume = move |engine: &mut Engine, blocked: &BlockedClient, data: Option<PrivateData>| {
        let outcome = match on_reply.filter(|_| data.is_some()) {
            Some(callback) => attempt.run(engine, callback, Some(blocked)),
            None => AuthenticationOutcome::NotHandled,
        };
        RESUMED_OUTCOME.set(Some((attempt.registration.id, outcome)));
        let has_error = engine.resume_login(attempt.request.as_args());
        // The request may have failed before it reached the modules.
        RESUMED_OUTCOME.set(None);
        has_error
    };
    let blocked = block_client(
        ctx,
        BlockOptions { continuation: Some(Box::new(resume)), free_data, ..BlockOptions::default() },
    );
    if !blocked.is_null() {
        RUNNING_ATTEMPT.set(None);
    }
    blocked
}

pub(crate) struct AuthenticationCallbacks;

impl ModuleAuthenticator for AuthenticationCallbacks {
    fn authenticate(
        &self,
        engine: &mut Engine,
        request: Args,
        user_name: &[u8],
        password: &[u8],
    ) -> AuthenticationOutcome {
        let (mut last_id, mut outcome) =
            RESUMED_OUTCOME.take().unwrap_or((u64::MAX, AuthenticationOutcome::NotHandled));
        let find_next =
            |last_id| REGISTRATIONS.lock().iter().rfind(|registration| registration.id < last_id).copied();
        while matches!(outcome, AuthenticationOutcome::NotHandled)
            && let Some(registration) = find_next(last_id)
        {
            let credentials = [user_name, password].map(OwnedString::new);
            let attempt = Attempt { registration, request: request.into(), credentials };
            outcome = attempt.run(engine, registration.callback, None);
            last_id = registration.id;
        }
        outcome
    }
}
