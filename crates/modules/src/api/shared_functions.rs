//! Functions that one module offers to others.

use parking_lot::Mutex;

use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! { "ExportSharedAPI" => export_function, "GetSharedAPI" => import_function },
    check_unload: |_, module| {
        let is_unused = list_users(module).iter().all(|name| *name == module.name);
        is_unused
            .then_some(())
            .ok_or("the module exports APIs used by other modules. Unload them first".into())
    },
    on_unload: |_, module| {
        let mut functions = SHARED_FUNCTIONS.lock();
        functions.retain(|function| function.provider.id != module.id);
        functions.iter_mut().for_each(|function| function.users.retain(|user| user.id != module.id));
    },
    ..Subject::EMPTY
};

struct SharedFunction {
    name: Vec<u8>,
    address: usize,
    provider: &'static Module,
    users: Vec<&'static Module>,
}

static SHARED_FUNCTIONS: Mutex<Vec<SharedFunction>> = Mutex::new(Vec::new());

/// Returns the names of the loaded modules for which some shared function satisfies `predicate`.
fn list_related_modules(predicate: impl Fn(&SharedFunction, u64) -> bool) -> Vec<&'static str> {
    let functions = SHARED_FUNCTIONS.lock();
    let modules = list_modules().into_iter();
    let related_modules =
        modules.filter(|other| functions.iter().any(|function| predicate(function, other.id)));
    related_modules.map(|other| other.name.as_str()).collect()
}

impl SharedFunction {
    fn connects(&self, provider_id: u64, user_id: u64) -> bool {
        self.provider.id == provider_id && self.users.iter().any(|user| user.id == user_id)
    }
}

/// Returns the names of the modules that use a function of `module`.
pub(crate) fn list_users(module: &Module) -> Vec<&'static str> {
    list_related_modules(|function, other_id| function.connects(module.id, other_id))
}

/// Returns the names of the modules whose functions `module` uses.
pub(crate) fn list_providers(module: &Module) -> Vec<&'static str> {
    list_related_modules(|function, other_id| function.connects(other_id, module.id))
}

unsafe extern "C" fn export_function(ctx: &Context, name: *const c_char, address: usize) -> c_int {
    // SAFETY: the ABI contract.
    let name = unsafe { borrow_c_string(name) }.to_vec();
    let mut functions = SHARED_FUNCTIONS.lock();
    let is_new = functions.iter().all(|function| function.name != name);
    functions.extend(is_new.then(|| SharedFunction {
        name,
        address,
        provider: ctx.module(),
        users: Vec::new(),
    }));
    to_status(is_new)
}

/// Returns the function's address, or null.
unsafe extern "C" fn import_function(ctx: &Context, name: *const c_char) -> usize {
    // SAFETY: the ABI contract.
    let name = unsafe { borrow_c_string(name) };
    let mut functions = SHARED_FUNCTIONS.lock();
    let Some(function) = functions.iter_mut().find(|function| function.name == name) else { return 0 };
    if function.users.iter().all(|user| user.id != ctx.module().id) {
        function.users.push(ctx.module());
    }
    function.address
}
