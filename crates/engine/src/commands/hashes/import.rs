//! HIMPORT, which creates hashes from values alone: the client names the fields once, in a fieldset.

use kvd_resp::{Args, OwnedArgs};
use kvd_storage::types::{Field, Hash};

use crate::{Command, Engine, Error, FastMap, KeyAccess, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("himport", &[
    Command::engine("prepare", -4, prepare).deny_oom()
        .doc("fieldset field [field ...]", "Defines a fieldset for this connection."),
    Command::engine("set", -5, set).writes().key(2, KeyAccess::OVERWRITE).deny_oom().batch_timed()
        .doc("key fieldset value [value ...]", "Replaces a hash with the fields of a fieldset and their values."),
    Command::engine("discard", 3, discard).doc("fieldset", "Removes a fieldset."),
    Command::engine("discardall", 2, discard_all).doc("", "Removes all fieldsets, and counts them."),
]).doc("", "Creates hashes that have the same fields.")];

/// The fieldsets of a connection, or of the running script.
#[derive(Default)]
pub struct Fieldsets {
    fields_by_name: FastMap<Vec<u8>, OwnedArgs>,
    estimated_bytes: usize,
}

fn estimate_fieldset_bytes(name: &[u8], fields: &OwnedArgs) -> usize {
    size_of::<(Vec<u8>, OwnedArgs)>() + name.len() + fields.byte_len() + 8 * fields.as_args().len()
}

impl Fieldsets {
    pub fn estimate_bytes(&self) -> usize {
        self.estimated_bytes
    }

    fn insert(&mut self, name: &[u8], fields: OwnedArgs) {
        self.remove(name);
        self.estimated_bytes += estimate_fieldset_bytes(name, &fields);
        self.fields_by_name.insert(name.to_vec(), fields);
    }

    fn remove(&mut self, name: &[u8]) -> bool {
        let fields = self.fields_by_name.remove(name);
        fields.inspect(|fields| self.estimated_bytes -= estimate_fieldset_bytes(name, fields)).is_some()
    }
}

fn get_fieldsets(engine: &mut Engine) -> &mut Option<Box<Fieldsets>> {
    if engine.cx.is_in_script() {
        &mut engine.scripting.fieldsets
    } else {
        &mut engine.client_mut().fieldsets
    }
}

fn prepare(engine: &mut Engine, args: Args) -> Result {
    let fields = args.skip(3);
    let mut sorted_fields = Vec::from_iter(fields.iter());
    sorted_fields.sort_unstable();
    if sorted_fields.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(Error::new("ERR duplicate field name in fieldset"));
    }
    get_fieldsets(engine).get_or_insert_default().insert(&args[2], fields.into());
    engine.cx.reply.write_ok();
    Ok(())
}

fn set(Engine { cx, sessions, scripting, .. }: &mut Engine, args: Args) -> Result {
    let key = &args[2];
    let values = args.skip(4);
    let exists = cx.db.read_for_write::<Hash>(key)?.is_some();
    let fieldsets =
        if cx.is_in_script() { &scripting.fieldsets } else { &sessions.clients[cx.client_id()].fieldsets };
    let names = fieldsets.as_ref().and_then(|fieldsets| fieldsets.fields_by_name.get(&args[3]));
    let names = names.ok_or(Error::new("ERR no such fieldset"))?.as_args();
    if names.len() != values.len() {
        return Err(Error::new("ERR value count does not match fieldset field count"));
    }
    let pairs = names.iter().zip(values.iter());
    let mut hash = Hash::with_capacity(key, names.len(), &cx.db.encoding_limits);
    pairs.clone().for_each(|(name, value)| _ = hash.insert(Field::new(name, value), &cx.db.encoding_limits));
    cx.db.store_result(key, hash, "hset");
    cx.reply.write_ok();
    // A replica does not have the fieldset.
    if cx.db.is_replicating() {
        if exists {
            cx.db.replicate([b"DEL", key]);
        }
        cx.db.replicate([b"HSET", key].into_iter().chain(pairs.flat_map(<[&[u8]; 2]>::from)));
        cx.db.replicate_no_evict(key);
    }
    Ok(())
}

fn discard(engine: &mut Engine, args: Args) -> Result {
    let is_removed = get_fieldsets(engine).as_mut().is_some_and(|fieldsets| fieldsets.remove(&args[2]));
    engine.cx.reply.write_flag(is_removed);
    Ok(())
}

fn discard_all(engine: &mut Engine, _: Args) -> Result {
    let fieldset_count = get_fieldsets(engine).take().map_or(0, |fieldsets| fieldsets.fields_by_name.len());
    engine.cx.reply.write_count(fieldset_count);
    Ok(())
}
