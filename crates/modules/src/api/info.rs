//! The sections that modules add to INFO.

use std::fmt::Display;

use kvd_engine::{Info, ModuleInfoSource};
use parking_lot::Mutex;

use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "RegisterInfoFunc" => register_callback,
        "InfoAddSection" => add_section,
        "InfoBeginDictField" => begin_dictionary_field,
        "InfoEndDictField" => end_dictionary_field,
        "InfoAddFieldString" => add_string_field,
        "InfoAddFieldCString" => add_c_string_field,
        "InfoAddFieldDouble" => add_double_field,
        "InfoAddFieldLongLong" => add_integer_field::<i64>,
        "InfoAddFieldULongLong" => add_integer_field::<u64>,
    },
    on_unload: |_, module| CALLBACKS.lock().retain(|(owner, _)| owner.id != module.id),
    ..Subject::EMPTY
};

/// The second argument says whether a crash report is being written.
type InfoCallback = unsafe extern "C" fn(*mut InfoContext, c_int);

static CALLBACKS: Mutex<Vec<(&'static Module, InfoCallback)>> = Mutex::new(Vec::new());

struct InfoContext<'a> {
    module: &'static Module,
    is_selected: &'a dyn Fn(&str) -> bool,
    info: &'a mut Info,
    is_in_section: bool,
    /// The name and the `key=value` items of a field that is not complete yet.
    dictionary_field: Option<(String, Vec<String>)>,
}

impl InfoContext<'_> {
    /// # Safety
    /// `name` is a C string.
    unsafe fn add_field(&mut self, name: *const c_char, value: impl Display) -> c_int {
        // SAFETY: the caller guarantees it.
        let name = String::from_utf8_lossy(unsafe { borrow_c_string(name) });
        match &mut self.dictionary_field {
            _ if !self.is_in_section => return ERR,
            Some((_, items)) => items.push(format!("{name}={value}")),
            None => self.info.add_field(format_args!("{}_{name}", self.module.name), value),
        }
        OK
    }
}

pub(crate) struct InfoCallbacks;

impl ModuleInfoSource for InfoCallbacks {
    fn write_sections(&self, engine: &mut Engine, is_selected: &dyn Fn(&str) -> bool, info: &mut Info) {
        let callbacks = CALLBACKS.lock().clone();
        for (module, callback) in callbacks {
            let mut context =
                InfoContext { module, is_selected, info, is_in_section: false, dictionary_field: None };
            // SAFETY: the module is loaded, and `context` outlives the call.
            lend_engine(engine, || unsafe { callback(&raw mut context, 0) });
            end_dictionary_field(&mut context);
        }
    }

    fn get_external_bytes(&self) -> usize {
        super::memory::EXTERNAL_BYTES.load(std::sync::atomic::Ordering::Relaxed)
    }
}

extern "C" fn register_callback(ctx: &Context, callback: Option<InfoCallback>) -> c_int {
    let module = ctx.module();
    let mut callbacks = CALLBACKS.lock();
    callbacks.retain(|(owner, _)| owner.id != module.id);
    callbacks.extend(callback.map(|callback| (module, callback)));
    OK
}

unsafe extern "C" fn add_section(context: &mut InfoContext, name: *const c_char) -> c_int {
    end_dictionary_field(context);
    let module_name = &context.module.name;
    // SAFETY: `name` is null or a C string.
    let title = match unsafe { borrow_c_string(name) } {
        b"" => module_name.clone(),
        name => format!("{module_name}_{}", String::from_utf8_lossy(name)),
    };
    context.is_in_section = (context.is_selected)(&title) || (context.is_selected)(module_name);
    if context.is_in_section {
        context.info.add_section(&title);
    }
    to_status(context.is_in_section)
}

unsafe extern "C" fn begin_dictionary_field(context: &mut InfoContext, name: *const c_char) -> c_int {
    end_dictionary_field(context);
    // SAFETY: `name` is a C string.
    let name = String::from_utf8_lossy(unsafe { borrow_c_string(name) });
    let full_name = format!("{}_{name}", context.module.name).replace(['#', ':', '\r', '\n'], "_");
    context.dictionary_field = context.is_in_section.then(|| (full_name, Vec::new()));
    to_status(context.is_in_section)
}

extern "C" fn end_dictionary_field(context: &mut InfoContext) -> c_int {
    let Some((name, items)) = context.dictionary_field.take() else { return ERR };
    context.info.add_field(name, items.join(","));
    OK
}

unsafe extern "C" fn add_string_field(
    context: &mut InfoContext,
    name: *const c_char,
    value: &ModuleString,
) -> c_int {
    // SAFETY: `name` is a C string.
    unsafe { context.add_field(name, String::from_utf8_lossy(value.as_bytes())) }
}

unsafe extern "C" fn add_c_string_field(
    context: &mut InfoContext,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    // SAFETY: `name` and `value` are C strings.
    unsafe { context.add_field(name, String::from_utf8_lossy(borrow_c_string(value))) }
}

unsafe extern "C" fn add_double_field(context: &mut InfoContext, name: *const c_char, value: f64) -> c_int {
    // SAFETY: `name` is a C string.
    unsafe { context.add_field(name, kvd_resp::FloatText::new(value).escape_ascii()) }
}

unsafe extern "C" fn add_integer_field<T: Display>(
    context: &mut InfoContext,
    name: *const c_char,
    value: T,
) -> c_int {
    // SAFETY: `name` is a C string.
    unsafe { context.add_field(name, value) }
}
