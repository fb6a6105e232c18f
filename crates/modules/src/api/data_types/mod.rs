//! The data types that modules register.
//!
//! A type's callbacks are C functions of its module, which cannot be unloaded once it has a type. Each is called with
//! the signature of the ABI, and only with values that the module has stored under that type.

mod digest;
pub(crate) mod io;
mod key_context;
pub(crate) mod persistence;
mod value;

use kvd_storage::Entry;
use kvd_storage::types::module::{KeyLocation, ModuleRecord, ModuleTypeId, ModuleTypeRegistry, ModuleTypes};
use parking_lot::RwLock;

use self::digest::Digest;
pub(super) use self::digest::SUBJECT as DIGEST_SUBJECT;
use self::io::Io;
pub(super) use self::io::SUBJECT as IO_SUBJECT;
pub(crate) use self::key_context::CallbackKey;
use self::key_context::KeyContext;
pub(super) use self::key_context::SUBJECT as KEY_CONTEXT_SUBJECT;
pub(crate) use self::value::ModuleValue;
use super::defrag::DefragContext;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "CreateDataType" => create_data_type,
        "GetTypeMethodVersion" => get_type_method_version,
    },
    on_loaded: activate_types,
    check_unload: |_, module| match list_types().iter().any(|data_type| data_type.module.id == module.id) {
        true => Err("the module exports one or more module-side data types, can't unload".into()),
        false => Ok(()),
    },
    on_unload: remove_types,
    ..Subject::EMPTY
};

/// In the order of their registration.
static TYPES: RwLock<Vec<&'static DataType>> = RwLock::new(Vec::new());

type Value = *mut c_void;
type AuxSave = unsafe extern "C" fn(&Io, c_int);

/// The newest version of the struct of callbacks. A module's struct ends after the fields of its own version.
#[repr(C)]
struct TypeMethods {
    version: u64,
    rdb_load: Option<unsafe extern "C" fn(&Io, c_int) -> Value>,
    rdb_save: Option<unsafe extern "C" fn(&Io, Value)>,
    /// Never called, because the base of an AOF is always an RDB.
    aof_rewrite: usize,
    mem_usage: Option<unsafe extern "C" fn(Value) -> usize>,
    digest: Option<unsafe extern "C" fn(&Digest, Value)>,
    free: Option<unsafe extern "C" fn(Value)>,
    aux_load: Option<unsafe extern "C" fn(&Io, c_int, c_int) -> c_int>,
    aux_save: Option<AuxSave>,
    aux_save_triggers: c_int,
    free_effort: Option<unsafe extern "C" fn(*mut ModuleString, Value) -> usize>,
    unlink: Option<unsafe extern "C" fn(*mut ModuleString, Value)>,
    copy: Option<unsafe extern "C" fn(*mut ModuleString, *mut ModuleString, Value) -> Value>,
    defrag: Option<unsafe extern "C" fn(&DefragContext, *mut ModuleString, &mut Value) -> c_int>,
    mem_usage2: Option<unsafe extern "C" fn(&KeyContext, Value, usize) -> usize>,
    free_effort2: Option<unsafe extern "C" fn(&KeyContext, Value) -> usize>,
    unlink2: Option<unsafe extern "C" fn(&KeyContext, Value)>,
    copy2: Option<unsafe extern "C" fn(&KeyContext, Value) -> Value>,
    aux_save2: Option<AuxSave>,
}

/// The size of [`TypeMethods`] in each version, from 1 on.
const METHODS_SIZES: [usize; 5] = [
    std::mem::offset_of!(TypeMethods, aux_load),
    std::mem::offset_of!(TypeMethods, free_effort),
    std::mem::offset_of!(TypeMethods, mem_usage2),
    std::mem::offset_of!(TypeMethods, aux_save2),
    size_of::<TypeMethods>(),
];

/// A registered type. It is leaked, because modules keep its address.
pub(crate) struct DataType {
    id: ModuleTypeId,
    module: &'static Module,
    methods: TypeMethods,
}

fn list_types() -> Vec<&'static DataType> {
    TYPES.read().clone()
}

/// Whether any value may have a `defrag` callback.
pub(crate) fn has_defrag_callbacks() -> bool {
    value::has_values() && TYPES.read().iter().any(|data_type| data_type.methods.defrag.is_some())
}

fn find_type(type_id: ModuleTypeId) -> Option<&'static DataType> {
    TYPES.read().iter().copied().find(|data_type| data_type.id.has_same_name(type_id))
}

unsafe extern "C" fn create_data_type(
    ctx: &Context,
    name: *const c_char,
    encoding_version: c_int,
    methods: *const u64,
) -> Option<&'static DataType> {
    // SAFETY: the name is a C string, and the struct of callbacks starts with its version.
    let (name, version) = unsafe { (borrow_c_string(name), *methods.as_ref()?) };
    // The id 0 is reserved.
    let id = ModuleTypeId::new(name, encoding_version.try_into().ok()?).filter(|id| id.0 != 0)?;
    if !ctx.module().is_loading() || version == 0 || find_type(id).is_some() {
        return None;
    }
    let size = METHODS_SIZES[version.min(METHODS_SIZES.len() as u64) as usize - 1];
    // SAFETY: zero is a valid value of every field, and the module's struct has the `size` of its version.
    let methods = unsafe {
        let mut copy: TypeMethods = std::mem::zeroed();
        (&raw mut copy).cast::<u8>().copy_from_nonoverlapping(methods.cast(), size);
        copy
    };
    let data_type = &*Box::leak(Box::new(DataType { id, module: ctx.module(), methods }));
    TYPES.write().push(data_type);
    Some(data_type)
}

extern "C" fn get_type_method_version() -> c_int {
    METHODS_SIZES.len() as c_int
}

fn activate_types(engine: &mut Engine, module: &'static Module) {
    for data_type in list_types().into_iter().filter(|data_type| data_type.module.id == module.id) {
        engine.db_mut().set_module_types(ModuleTypes::Loaded(&Registry));
        persistence::convert_built_in_values(engine, data_type);
    }
}

/// After a failed load. Removes the values that the module has stored meanwhile, while its code is still mapped.
fn remove_types(engine: &mut Engine, module: &'static Module) {
    let removed_count = TYPES.write().extract_if(.., |data_type| data_type.module.id == module.id).count();
    if removed_count == 0 || !Registry.has_objects() {
        return;
    }
    let is_owned = |entry: &Entry| {
        ModuleValue::from_entry(entry).is_some_and(|value| value.data_type.module.id == module.id)
    };
    for (db, key) in collect_keys(engine.db().keyspace(), is_owned) {
        engine.db_mut().with_database(db, |db| db.replace_module_key(&key, None, false));
    }
    while Registry.free_dropped_objects() {}
}

/// Returns the database and the name of each key that satisfies `predicate`.
fn collect_keys(
    keyspace: &kvd_storage::Keyspace,
    predicate: impl Fn(&Entry) -> bool,
) -> Vec<(usize, Box<[u8]>)> {
    let databases = keyspace.databases().iter().enumerate();
    let entries = databases.flat_map(|(db, database)| database.iter().map(move |entry| (db, entry)));
    entries.filter(|(_, entry)| predicate(entry)).map(|(db, entry)| (db, entry.key().into())).collect()
}

/// The engine's view of [`TYPES`].
#[derive(Debug)]
struct Registry;

impl ModuleTypeRegistry for Registry {
    fn contains(&self, type_id: ModuleTypeId) -> bool {
        find_type(type_id).is_some()
    }

    fn load(&self, record: &ModuleRecord, location: KeyLocation) -> Option<Entry> {
        Some(Entry::from_module_object(location.key, ModuleValue::load(record, location)?))
    }

    fn has_objects(&self) -> bool {
        value::has_values()
    }

    fn free_dropped_objects(&self) -> bool {
        value::free_dropped_values()
    }
}
