//! The values of modules' data types.
//!
//! An entry of [`Kind::Module`] holds a [`ModuleObject`], which only its module can interpret, or a [`ModuleRecord`],
//! which is the serialized form. Files, snapshots and tools have only records, so they need no module.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;

use ref_cast::RefCast;
use smallvec::SmallVec;

use super::bloom::Bloom;
use crate::keyspace::value::{LargeRef, StoredObject};
use crate::{Entry, Keyspace, Kind, LargeValue, memory};

const NAME_ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const NAME_LEN: usize = 9;
const VERSION_BITS: u32 = 10;

/// The features of the types whose names do not identify them.
const FEATURES: [(&str, &str); 13] = [
    ("ft_index0", "search indexes"),
    ("Vk-Search", "search indexes"),
    ("scdtype00", "search dictionaries"),
    ("trietype0", "search suggestions"),
    ("TSDB-TYPE", "time series"),
    ("ReJSON-RL", "JSON"),
    ("MBbloom--", "Bloom filters"),
    ("bloomfltr", "Bloom filters"),
    ("MBbloomCF", "cuckoo filters"),
    ("CMSk-TYPE", "count-min sketches"),
    ("TopK-TYPE", "top-k"),
    ("TDIS-TYPE", "t-digests"),
    ("GearsType", "triggers and functions"),
];

/// The id of a module's type: nine characters of six bits each, then a ten-bit version.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ModuleTypeId(pub u64);

impl ModuleTypeId {
    /// Returns `None` unless `name` has nine letters, digits, `-` or `_`, and `version` is below 1,024.
    pub const fn new(name: &[u8], version: u16) -> Option<Self> {
        if name.len() != NAME_LEN || version >> VERSION_BITS != 0 {
            return None;
        }
        let (mut bits, mut index) = (0, 0);
        while index < NAME_LEN {
            let digit = match name[index] {
                byte @ b'A'..=b'Z' => byte - b'A',
                byte @ b'a'..=b'z' => byte - b'a' + 26,
                byte @ b'0'..=b'9' => byte - b'0' + 52,
                b'-' => 62,
                b'_' => 63,
                _ => return None,
            };
            bits = bits << 6 | digit as u64;
            index += 1;
        }
        Some(Self(bits << VERSION_BITS | version as u64))
    }

    /// The type's name, which TYPE returns.
    pub fn name(self) -> String {
        (0..NAME_LEN)
            .map(|index| char::from(NAME_ALPHABET[(self.0 >> (58 - 6 * index)) as usize % 64]))
            .collect()
    }

    /// The version of the type's encoding.
    pub const fn version(self) -> u16 {
        (self.0 % (1 << VERSION_BITS)) as u16
    }

    /// Whether both are versions of one type.
    pub const fn has_same_name(self, other: Self) -> bool {
        self.0 >> VERSION_BITS == other.0 >> VERSION_BITS
    }
}

impl fmt::Display for ModuleTypeId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name();
        match FEATURES.iter().find(|(type_name, _)| *type_name == name) {
            Some((_, feature)) => write!(f, "{name} ({feature})"),
            None => f.write_str(&name),
        }
    }
}

/// One item that a module has saved.
#[derive(Debug, Clone, PartialEq)]
pub enum ModuleField {
    /// A signed or unsigned integer.
    Integer(u64),
    /// A single-precision number.
    Float(f32),
    /// A double-precision number.
    Double(f64),
    /// A byte string.
    String(Box<[u8]>),
}

/// A serialized value of a module's type.
#[derive(Debug, Clone, PartialEq)]
pub struct ModuleRecord {
    /// The type, and the version of its encoding.
    pub type_id: ModuleTypeId,
    /// The fields, in the order in which they were saved.
    pub fields: Vec<ModuleField>,
}

impl ModuleRecord {
    /// Creates an entry without an expiry.
    pub fn into_entry(mut self, key: &[u8]) -> Entry {
        let mut entry = Entry::new(Kind::Module, key, b"");
        self.fields.shrink_to_fit();
        entry.set_large(self);
        entry
    }
}

impl LargeValue for ModuleRecord {
    fn drop_cost(&self) -> usize {
        self.fields.len()
    }

    fn memory_usage(&self, _sample_count: usize) -> usize {
        let get_len = |field: &_| if let ModuleField::String(bytes) = field { bytes.len() } else { 0 };
        self.fields.capacity() * size_of::<ModuleField>() + self.fields.iter().map(get_len).sum::<usize>()
    }
}

/// A key and its database, which a module's callbacks can query.
#[derive(Debug, Clone, Copy)]
pub struct KeyLocation<'a> {
    /// The index of the database.
    pub db: usize,
    /// The key's name.
    pub key: &'a [u8],
}

/// Why a [`ModuleObject`] was not copied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModuleCopyError {
    /// Its type has no callback for that.
    Unsupported,
    /// The callback returned no value.
    Failed,
}

/// A value that a loaded module owns, and changes in place. Call its methods only under the engine lock. It may be
/// dropped on any thread.
pub trait ModuleObject: Any + Send + Sync {
    /// The type, and the version of the encoding that [`ModuleObject::save`] produces.
    fn module_type_id(&self) -> ModuleTypeId;

    /// The address that the module has stored as the value, for prefetching.
    fn get_address(&self) -> usize;

    /// Serializes the value.
    fn save(&self, location: KeyLocation) -> ModuleRecord;

    /// Returns the module's checksum of the value, if it computes one.
    fn compute_digest(&self, location: KeyLocation) -> Option<[u8; 20]>;

    /// Returns the module's estimate of the value's heap bytes.
    fn estimate_memory(&self, location: KeyLocation, sample_count: usize) -> usize;

    /// Returns an independent copy under the key of `target`.
    fn copy(&self, source: KeyLocation, target: KeyLocation) -> Result<Entry, ModuleCopyError>;

    /// Notifies the module that the value was removed from this key.
    fn unlink(&self, location: KeyLocation);

    /// If the module allows another thread to free the value, moves it into the returned owner. No other method may
    /// be called after that.
    fn detach_if_large(&self, location: KeyLocation, max_inline_effort: usize) -> Option<DetachedValue>;

    /// Frees the value. No other method may be called after that.
    fn free(&self);
}

/// A module's value that is freed by dropping `owner`, on any thread.
pub struct DetachedValue {
    /// Owns the value.
    pub owner: Box<dyn Send>,
    /// The module's estimate of its size.
    pub byte_count: usize,
}

/// These methods also run without the engine lock, so they cannot ask the module.
impl<T: ModuleObject> LargeValue for StoredObject<T> {
    fn drop_cost(&self) -> usize {
        1
    }

    fn memory_usage(&self, _sample_count: usize) -> usize {
        0
    }
}

impl Keyspace {
    /// Starts loading the modules' values of `keys`, each a database and a hash whose entry has been prefetched.
    #[inline(never)]
    pub fn prefetch_module_values(&self, keys: impl Iterator<Item = (usize, u64)>) {
        // Comparing the key is unnecessary for a prefetch.
        let find_entry = |(db, hash)| Some(self.find_table(db, hash)?.find_by(hash, |_| true)?.1);
        let objects: SmallVec<_, 32> = keys.filter_map(|key| find_entry(key)?.module_object()).collect();
        if !objects.is_empty() {
            objects.iter().for_each(|&object| memory::prefetch(std::ptr::from_ref(object).cast::<u8>()));
            memory::module_prefetch::prefetch_values(objects.iter().map(|object| object.get_address()));
        }
    }
}

impl Entry {
    /// Creates an entry of [`Kind::Module`] without an expiry.
    pub fn from_module_object(key: &[u8], object: impl ModuleObject) -> Self {
        let mut entry = Self::new(Kind::Module, key, b"");
        entry.set_module_object(object);
        entry
    }

    /// Replaces the value of an entry of [`Kind::Module`].
    pub fn set_module_object(&mut self, object: impl ModuleObject) {
        assert_eq!(self.kind(), Kind::Module);
        self.set_large(StoredObject(object));
    }

    /// The value, if a loaded module owns it.
    #[inline]
    pub fn module_object(&self) -> Option<&dyn ModuleObject> {
        if self.kind() != Kind::Module {
            return None;
        }
        if let LargeRef::ModuleObject(object) = self.large_value()?.as_large_ref() {
            Some(object)
        } else {
            None
        }
    }

    /// The value, if it is a module's value in serialized form.
    pub fn module_record(&self) -> Option<&ModuleRecord> {
        self.large()
    }

    /// If a module owns the value, returns a copy of the entry, which is in database `db`, with the value serialized.
    #[inline]
    pub fn serialize_module_object(&self, db: usize) -> Option<Self> {
        let mut record = self.module_object()?.save(KeyLocation { db, key: self.key() });
        record.fields.shrink_to_fit();
        let mut copy = self.clone();
        copy.set_large(record);
        Some(copy)
    }

    /// Returns the entry, which is in database `db`, in a form that the RDB writer accepts.
    #[inline]
    pub fn to_serializable(&self, db: usize) -> Cow<'_, Self> {
        self.serialize_module_object(db).map_or(Cow::Borrowed(self), Cow::Owned)
    }

    /// The name that TYPE returns.
    pub fn type_name(&self) -> Cow<'static, str> {
        let type_id = self.module_object().map(ModuleObject::module_type_id);
        match type_id.or_else(|| Some(self.module_record()?.type_id)) {
            Some(type_id) => type_id.name().into(),
            None if self.kind() == Kind::Bloom => Bloom::ref_cast(self).scheme().type_name().into(),
            None => self.kind().name().into(),
        }
    }

    /// [`Entry::memory_usage`], including what a module reports for its value in database `db`. Call it only under
    /// the engine lock.
    pub fn estimate_full_memory(&self, db: usize, sample_count: usize) -> usize {
        let location = KeyLocation { db, key: self.key() };
        let object_bytes =
            self.module_object().map_or(0, |object| object.estimate_memory(location, sample_count));
        self.memory_usage(sample_count).saturating_add(object_bytes)
    }
}

/// The data types of the loaded modules.
pub trait ModuleTypeRegistry: fmt::Debug + Sync {
    /// Whether a module has registered a type with the name of `type_id`.
    fn contains(&self, type_id: ModuleTypeId) -> bool;

    /// Has the module build the value of `record`. Returns `None` if it fails. Call it only under the engine lock.
    fn load(&self, record: &ModuleRecord, location: KeyLocation) -> Option<Entry>;

    /// Whether any [`ModuleObject`] exists.
    fn has_objects(&self) -> bool;

    /// Frees a few of the objects that were dropped without [`ModuleObject::free`]. Returns whether any remain. Call
    /// it only under the engine lock.
    fn free_dropped_objects(&self) -> bool;
}

/// Which module records a reader accepts.
#[derive(Debug, Clone, Copy, Default)]
pub enum ModuleTypes {
    /// All, for a tool that does not interpret them.
    #[default]
    Any,
    /// Only those of built-in types.
    BuiltIn,
    /// Those of built-in types and of these, which take precedence.
    Loaded(&'static dyn ModuleTypeRegistry),
}

impl ModuleTypes {
    /// The loaded types, if there are any.
    #[inline]
    pub fn registry(self) -> Option<&'static dyn ModuleTypeRegistry> {
        if let Self::Loaded(registry) = self { Some(registry) } else { None }
    }

    /// Whether any [`ModuleObject`] exists.
    pub fn has_objects(self) -> bool {
        self.registry().is_some_and(ModuleTypeRegistry::has_objects)
    }
}
