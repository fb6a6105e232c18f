//! Command filters, which see and may change every request before it is looked up.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kvd_resp::{Args, OwnedArgs};
use parking_lot::Mutex;

use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "RegisterCommandFilter" => register_filter,
        "UnregisterCommandFilter" => unregister_filter,
        "CommandFilterArgsCount" => count_arguments,
        "CommandFilterArgGet" => get_argument,
        "CommandFilterArgInsert" => insert_argument,
        "CommandFilterArgReplace" => replace_argument,
        "CommandFilterArgDelete" => delete_argument,
        "CommandFilterGetClientId" => get_client_number,
    },
    on_unload: |engine, module| _ = remove_filters(engine, |filter| filter.module.id == module.id),
    ..Subject::EMPTY
};

/// The filter does not see the calls of its own module.
const SKIPS_OWN_CALLS: c_int = 1;

#[derive(Clone, Copy)]
struct Filter {
    /// The module's handle for it. It is never 0, and increases along [`FILTERS`].
    id: usize,
    module: &'static Module,
    callback: unsafe extern "C" fn(&FilterContext),
    flags: c_int,
}

struct FilterContext {
    arguments: RefCell<Vec<OwnedString>>,
    client_number: u64,
}

static FILTERS: Mutex<Vec<Filter>> = Mutex::new(Vec::new());

pub(crate) fn count_filters(module: &Module) -> usize {
    FILTERS.lock().iter().filter(|filter| filter.module.id == module.id).count()
}

/// A filter may unregister itself or another one, so the list is searched again after each callback.
fn find_next_filter(previous_id: usize) -> Option<Filter> {
    FILTERS.lock().iter().find(|filter| filter.id > previous_id).copied()
}

pub(crate) fn filter_request(engine: &mut Engine, request: Args) -> OwnedArgs {
    let arguments = RefCell::new(request.iter().map(OwnedString::new).collect());
    let context = FilterContext { arguments, client_number: engine.client().number };
    let mut previous_id = 0;
    while let Some(filter) = find_next_filter(previous_id) {
        previous_id = filter.id;
        if filter.flags & SKIPS_OWN_CALLS == 0 || filter.module.call_depth.load(Relaxed) == 0 {
            // SAFETY: the ABI contract. The filter is registered, so its module is loaded.
            lend_engine(engine, || unsafe { (filter.callback)(&context) });
        }
    }
    context.arguments.into_inner().iter().map(|argument| argument.as_bytes()).collect()
}

/// Returns whether it has removed any.
fn remove_filters(engine: &mut Engine, predicate: impl Fn(&Filter) -> bool) -> bool {
    let mut filters = FILTERS.lock();
    let removed_count = filters.extract_if(.., |filter| predicate(filter)).count();
    engine.set_has_command_filters(!filters.is_empty());
    removed_count > 0
}

extern "C" fn register_filter(
    ctx: &Context,
    callback: unsafe extern "C" fn(&FilterContext),
    flags: c_int,
) -> usize {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
    let register = |engine: &mut Engine| {
        let id = NEXT_ID.fetch_add(1, Relaxed);
        FILTERS.lock().push(Filter { id, module: ctx.module(), callback, flags });
        engine.set_has_command_filters(true);
        id
    };
    with_engine(register).unwrap_or(0)
}

extern "C" fn unregister_filter(ctx: &Context, id: usize) -> c_int {
    let is_target = |filter: &Filter| filter.id == id && filter.module.id == ctx.module().id;
    to_status(with_engine(|engine| remove_filters(engine, is_target)) == Some(true))
}

extern "C" fn count_arguments(context: &FilterContext) -> c_int {
    context.arguments.borrow().len() as c_int
}

/// In these functions a negative `index` converts to one that is out of range.
extern "C" fn get_argument(context: &FilterContext, index: c_int) -> *mut ModuleString {
    context.arguments.borrow().get(index as usize).map_or(std::ptr::null_mut(), OwnedString::as_ptr)
}

unsafe extern "C" fn insert_argument(
    context: &FilterContext,
    index: c_int,
    string: *mut ModuleString,
) -> c_int {
    let mut arguments = context.arguments.borrow_mut();
    if index as usize > arguments.len() {
        return ERR;
    }
    // SAFETY: by the ABI contract, the module gives up its reference.
    arguments.insert(index as usize, unsafe { OwnedString::from_raw(string) });
    OK
}

unsafe extern "C" fn replace_argument(
    context: &FilterContext,
    index: c_int,
    string: *mut ModuleString,
) -> c_int {
    let mut arguments = context.arguments.borrow_mut();
    let Some(argument) = arguments.get_mut(index as usize) else { return ERR };
    // SAFETY: as in `insert_argument`.
    *argument = unsafe { OwnedString::from_raw(string) };
    OK
}

extern "C" fn delete_argument(context: &FilterContext, index: c_int) -> c_int {
    let mut arguments = context.arguments.borrow_mut();
    to_status(((index as usize) < arguments.len()).then(|| arguments.remove(index as usize)).is_some())
}

extern "C" fn get_client_number(context: &FilterContext) -> c_ulonglong {
    context.client_number
}
