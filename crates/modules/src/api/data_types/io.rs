//! The functions with which a type's callbacks save and load fields.

use std::cell::{Cell, OnceCell, RefCell};

use kvd_storage::rdb::{decode_module_fields, encode_module_fields};
use kvd_storage::types::module::ModuleField;

use super::key_context::CallbackKey;
use super::{DataType, Value};
use crate::api::{log, memory};
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "SaveUnsigned" => save_integer,
        "SaveSigned" => save_integer,
        "SaveFloat" => save_float,
        "SaveDouble" => save_double,
        "SaveString" => save_string,
        "SaveStringBuffer" => save_string_buffer,
        "LoadUnsigned" => load_integer,
        "LoadSigned" => load_integer,
        "LoadFloat" => load_float,
        "LoadDouble" => load_double,
        "LoadString" => load_string,
        "LoadStringBuffer" => load_string_buffer,
        "IsIOError" => is_io_error,
        "LogIOError" => log_io_error,
        "EmitAOF" => emit_aof,
        "GetContextFromIO" => get_context,
        "GetKeyNameFromIO" => get_key_name,
        "GetDbIdFromIO" => get_db,
        "SaveDataTypeToString" => save_value_to_string,
        "LoadDataTypeFromString" => load_value_from_string,
        "LoadDataTypeFromStringEncver" => load_versioned_value_from_string,
    },
    ..Subject::EMPTY
};

const HANDLE_IO_ERRORS_OPTION: c_int = 1;

/// The fields that one callback saves or loads.
pub(crate) struct Io<'a> {
    data_type: &'static DataType,
    key: CallbackKey<'a>,
    context: OnceCell<Box<Context>>,
    saved_fields: RefCell<Vec<ModuleField>>,
    unread_fields: Cell<&'a [ModuleField]>,
    has_error: Cell<bool>,
}

impl<'a> Io<'a> {
    pub(super) fn new(data_type: &'static DataType, key: CallbackKey<'a>, fields: &'a [ModuleField]) -> Self {
        Self {
            data_type,
            key,
            context: OnceCell::new(),
            saved_fields: RefCell::default(),
            unread_fields: Cell::new(fields),
            has_error: Cell::new(false),
        }
    }

    pub(super) fn into_saved_fields(self) -> Vec<ModuleField> {
        self.saved_fields.into_inner()
    }

    /// Whether the module has asked for a field that is missing or has another type.
    pub(super) fn has_error(&self) -> bool {
        self.has_error.get()
    }

    /// Whether the module has read exactly the fields that it was given.
    pub(super) fn is_consumed(&self) -> bool {
        !self.has_error() && self.unread_fields.get().is_empty()
    }

    fn save_field(&self, field: ModuleField) {
        self.saved_fields.borrow_mut().push(field);
    }

    /// Reads the next field, if `convert` accepts it. After a failure, every read fails.
    fn load_field<T>(&self, convert: impl FnOnce(&'a ModuleField) -> Option<T>) -> Option<T> {
        let mut fields = self.unread_fields.take();
        let value = fields.split_off_first().and_then(convert);
        match value {
            Some(_) => self.unread_fields.set(fields),
            None => self.has_error.set(true),
        }
        value
    }

    pub fn save_string(&self, bytes: &[u8]) {
        self.save_field(ModuleField::String(bytes.into()));
    }

    /// A module that does not handle errors never checks for null, because Redis would have exited. It gets an empty
    /// string instead, and its result is discarded.
    pub fn load_string(&self) -> Option<&'a [u8]> {
        let bytes = self
            .load_field(|field| if let ModuleField::String(bytes) = field { Some(&**bytes) } else { None });
        bytes.or_else(|| (!self.data_type.module.has_option(HANDLE_IO_ERRORS_OPTION)).then_some(&[]))
    }
}

/// A signed integer is passed and stored as the unsigned one with the same bits.
extern "C" fn save_integer(io: &Io, number: u64) {
    io.save_field(ModuleField::Integer(number));
}

extern "C" fn save_float(io: &Io, number: f32) {
    io.save_field(ModuleField::Float(number));
}

extern "C" fn save_double(io: &Io, number: f64) {
    io.save_field(ModuleField::Double(number));
}

extern "C" fn save_string(io: &Io, string: &ModuleString) {
    io.save_string(string.as_bytes());
}

unsafe extern "C" fn save_string_buffer(io: &Io, bytes: *const c_char, len: usize) {
    // SAFETY: the module passes `len` readable bytes.
    io.save_string(unsafe { borrow_bytes(bytes, len) });
}

extern "C" fn load_integer(io: &Io) -> u64 {
    io.load_field(|field| if let ModuleField::Integer(number) = *field { Some(number) } else { None })
        .unwrap_or(0)
}

extern "C" fn load_float(io: &Io) -> f32 {
    io.load_field(|field| if let ModuleField::Float(number) = *field { Some(number) } else { None })
        .unwrap_or(0.0)
}

extern "C" fn load_double(io: &Io) -> f64 {
    io.load_field(|field| if let ModuleField::Double(number) = *field { Some(number) } else { None })
        .unwrap_or(0.0)
}

extern "C" fn load_string(io: &Io) -> *mut ModuleString {
    io.load_string().map_or(std::ptr::null_mut(), ModuleString::create)
}

unsafe extern "C" fn load_string_buffer(io: &Io, len: *mut usize) -> *mut u8 {
    let Some(bytes) = io.load_string() else { return std::ptr::null_mut() };
    let buffer = memory::allocate(bytes.len()).cast::<u8>();
    // SAFETY: the new buffer has that length, and `len` is null or writable.
    unsafe {
        buffer.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        write_optional(len, bytes.len());
    }
    buffer
}

extern "C" fn is_io_error(io: &Io) -> c_int {
    io.has_error().into()
}

unsafe extern "C" fn log_io_error(io: &Io, level: *const c_char, format: *const c_char, args: ...) {
    // SAFETY: the module passes two C strings, and the arguments that `format` describes.
    unsafe { log::log_message(Some(io.data_type.module), level, format, args) };
}

/// It is valid only in `aof_rewrite`, which is never called.
extern "C" fn emit_aof(io: &Io) {
    tracing::warn!(
        "the type {} has called EmitAOF outside aof_rewrite, which has no effect",
        io.data_type.id
    );
}

extern "C" fn get_context(io: &Io) -> *const Context {
    &**io.context.get_or_init(|| Box::new(Context::new(io.data_type.module)))
}

extern "C" fn get_key_name(io: &Io) -> *mut ModuleString {
    io.key.get_name()
}

extern "C" fn get_db(io: &Io) -> c_int {
    io.key.get_db()
}

unsafe extern "C" fn save_value_to_string(
    ctx: Option<&Context>,
    value: Value,
    data_type: &'static DataType,
) -> *mut ModuleString {
    // SAFETY: the module passes a value of that type.
    let fields = unsafe { data_type.save_fields(value, CallbackKey::default()) };
    let should_compress = with_engine(|engine| engine.settings().rdbcompression).unwrap_or(true);
    create_string(ctx, &encode_module_fields(&fields, should_compress))
}

extern "C" fn load_value_from_string(string: &ModuleString, data_type: &'static DataType) -> Value {
    load_versioned_value_from_string(string, data_type, 0)
}

extern "C" fn load_versioned_value_from_string(
    string: &ModuleString,
    data_type: &'static DataType,
    encoding_version: c_int,
) -> Value {
    let fields = decode_module_fields(string.as_bytes());
    let value = data_type.load_value(&Io::new(data_type, CallbackKey::default(), &fields), encoding_version);
    value.and_then(|value| value.take_pointer()).unwrap_or_default()
}
