//! The modules' part in saving and loading an RDB.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_engine::ServerEvent;
use kvd_storage::rdb::payload::{self, Payload};
use kvd_storage::rdb::{AuxPosition, LoadedRdb, ModuleAuxRecord, ValueOptions};
use kvd_storage::types::module::{KeyLocation, ModuleRecord, ModuleTypeId, ModuleTypeRegistry, ModuleTypes};
use kvd_storage::{Entry, Keyspace, Kind};

use super::io::Io;
use super::key_context::CallbackKey;
use super::{DataType, ModuleValue, Registry, collect_keys, find_type, list_types};
use crate::prelude::*;

/// While modules load their values, waiting clients get their `LOADING` error at this interval.
const YIELD_INTERVAL: Duration = Duration::from_millis(50);

/// The modules' types that kvd also implements itself.
const BUILT_IN_TYPE_NAMES: [&str; 2] = ["MBbloom--", "bloomfltr"];

/// A module has refused data that was intact in the RDB.
#[derive(Debug, thiserror::Error)]
pub enum ModuleDataError {
    /// The value of a key.
    #[error(
        "the module of the type {type_id} cannot load the key \"{}\" of database {db}, which has encoding version {}",
        key[..key.len().min(200)].escape_ascii(),
        type_id.version()
    )]
    Value {
        /// The value's type.
        type_id: ModuleTypeId,
        /// The index of the key's database.
        db: usize,
        /// The key.
        key: Box<[u8]>,
    },
    /// An auxiliary record of this type.
    #[error("the module of the type {0} cannot load its auxiliary data, which has encoding version {version}", version = .0.version())]
    AuxRecord(ModuleTypeId),
}

/// Returns the data that modules keep outside their keys, for a snapshot that begins now.
pub fn save_aux_records(engine: &mut Engine) -> Arc<[ModuleAuxRecord]> {
    let mut records = Vec::new();
    for position in [AuxPosition::BeforeKeys, AuxPosition::AfterKeys] {
        for data_type in list_types() {
            let methods = &data_type.methods;
            let is_triggered = methods.aux_save_triggers & position as c_int != 0;
            let Some(save) = methods.aux_save2.or(methods.aux_save).filter(|_| is_triggered) else {
                continue;
            };
            let fields = lend_engine(engine, || {
                let io = Io::new(data_type, CallbackKey::default(), &[]);
                // SAFETY: the callback has this signature.
                unsafe { save(&io, position as c_int) };
                io.into_saved_fields()
            });
            // With the newer callback, a file without such data does not need the module.
            if methods.aux_save2.is_none() || !fields.is_empty() {
                records.push(ModuleAuxRecord {
                    position,
                    record: ModuleRecord { type_id: data_type.id, fields },
                });
            }
        }
    }
    records.into()
}

/// Passes the modules' records in `loaded` to their modules, and replaces each with its value. The engine's keys do
/// not change.
pub fn load_module_data(engine: &mut Engine, loaded: &mut LoadedRdb) -> Result<(), ModuleDataError> {
    if list_types().is_empty() {
        return Ok(());
    }
    let was_loading = engine.is_loading();
    engine.admission_mut().begin_loading();
    let aux_records = std::mem::take(&mut loaded.module_aux);
    let result = load_aux_records(engine, &aux_records, AuxPosition::BeforeKeys)
        .and_then(|()| load_values(engine, &mut loaded.keyspace))
        .and_then(|()| load_aux_records(engine, &aux_records, AuxPosition::AfterKeys));
    if !was_loading {
        engine.admission_mut().finish_loading();
    }
    result
}

fn load_aux_records(
    engine: &mut Engine,
    records: &[ModuleAuxRecord],
    position: AuxPosition,
) -> Result<(), ModuleDataError> {
    for ModuleAuxRecord { record, .. } in records.iter().filter(|aux| aux.position == position) {
        let load_record = || {
            let data_type = find_type(record.type_id)?;
            let io = Io::new(data_type, CallbackKey::default(), &record.fields);
            // SAFETY: the callback has this signature.
            let status = unsafe {
                data_type.methods.aux_load?(&io, record.type_id.version().into(), position as c_int)
            };
            (status == OK && io.is_consumed()).then_some(())
        };
        lend_engine(engine, load_record).ok_or(ModuleDataError::AuxRecord(record.type_id))?;
    }
    Ok(())
}

fn load_values(engine: &mut Engine, keyspace: &mut Keyspace) -> Result<(), ModuleDataError> {
    let mut yielded_at = Instant::now();
    let keys = collect_keys(keyspace, |entry| entry.kind() == Kind::Module);
    let key_count = keys.len();
    for (index, (db, key)) in keys.into_iter().enumerate() {
        let Some((handle, entry)) = keyspace.find(db, keyspace.hash_key(&key)) else { continue };
        let Some(record) = entry.module_record() else { continue };
        let Some(value) = lend_engine(engine, || ModuleValue::load(record, KeyLocation { db, key: &key }))
        else {
            return Err(ModuleDataError::Value { type_id: record.type_id, db, key });
        };
        keyspace.modify(handle, |entry| entry.set_module_object(value));
        if yielded_at.elapsed() >= YIELD_INTERVAL {
            engine.emit_event(ServerEvent::LoadingProgress {
                is_aof: false,
                fraction: index as f64 / key_count as f64,
            });
            engine.yield_while_loading();
            yielded_at = Instant::now();
        }
    }
    Ok(())
}

/// Passes the existing values of the built-in type that `data_type` replaces to its module. A value that the module
/// refuses stays as it is.
pub(super) fn convert_built_in_values(engine: &mut Engine, data_type: &'static DataType) {
    let type_name = data_type.id.name();
    if !BUILT_IN_TYPE_NAMES.contains(&&*type_name) {
        return;
    }
    let is_replaced = |entry: &Entry| entry.kind() == Kind::Bloom && entry.type_name() == type_name;
    let options = ValueOptions { module_types: ModuleTypes::Loaded(&Registry), ..ValueOptions::default() };
    for (db, key) in collect_keys(engine.db().keyspace(), is_replaced) {
        let convert = |entry: &Entry| {
            let payload = payload::dump(entry, false);
            let serialized = Payload::verify(&payload)?.decode_value(&key, options, usize::MAX).ok()??;
            Registry.load(serialized.module_record()?, KeyLocation { db, key: &key })
        };
        match engine.db().keyspace().get(db, &key).and_then(convert) {
            Some(entry) => engine.db_mut().convert_value(db, entry),
            None => tracing::warn!("{}", ModuleDataError::Value { type_id: data_type.id, db, key }),
        }
    }
    let remaining_count = collect_keys(engine.db().keyspace(), |entry| entry.kind() == Kind::Bloom).len();
    if remaining_count > 0 {
        tracing::warn!(
            "the module {} cannot read {remaining_count} existing Bloom filters, which are kept but not converted to the type {type_name}",
            data_type.module.name
        );
    }
}
