//! Dispatches the decoding and encoding of a value by its type code.

use ref_cast::RefCast;

use super::compact::{CompactEncoding, StagingBuffer};
use super::format::code;
use super::hash_template::{self, Templates};
use super::input::Input;
use super::output::DynOutput;
use super::{
    RdbErrorKind, UnsupportedData, Version, bitmap, bloom, frozen, hash, list, module, set, sorted_set,
    stream,
};
use crate::types::bloom::Bloom;
use crate::types::hash::HashBuilder;
use crate::types::module::ModuleTypes;
use crate::types::{EncodingLimits, Hash, List, Set, SortedSet, Str, Stream, ValueType};
use crate::{Entry, Kind};

/// The settings for decoding values.
#[derive(Debug, Clone, Copy, Default)]
pub struct ValueOptions {
    /// The limits for packed encodings.
    pub limits: EncodingLimits,
    /// If set, keys, hash fields and set members that expired before this time are skipped. A replica keeps them, because
    /// its master sends their deletion.
    pub drop_expired_at: Option<u64>,
    /// The module types whose records are accepted.
    pub module_types: ModuleTypes,
}

/// Reads values one after another, reusing its buffers.
pub struct Decoder<'a> {
    pub input: Input<'a>,
    pub version: Version,
    pub options: ValueOptions,
    pub buffer: Vec<u8>,
    pub staged: StagingBuffer,
    pub templates: Templates,
    pub hash_builder: HashBuilder,
}

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>, version: Version, options: ValueOptions) -> Self {
        Self {
            input,
            version,
            options,
            buffer: Vec::new(),
            staged: StagingBuffer::default(),
            templates: Templates::default(),
            hash_builder: HashBuilder::default(),
        }
    }

    /// Returns `None` for a collection without elements.
    #[inline]
    pub fn read(&mut self, code: u8, key: &[u8], expiry: Option<u64>) -> Result<Option<Entry>, RdbErrorKind> {
        if code == code::STRING {
            return self.read_string(key, expiry).map(Some);
        }
        let mut entry = self.read_collection(code, key)?;
        entry.iter_mut().for_each(|entry| entry.set_expiry(expiry));
        Ok(entry)
    }

    fn read_collection(&mut self, code: u8, key: &[u8]) -> Result<Option<Entry>, RdbErrorKind> {
        fn into_nonempty_entry(value: impl ValueType) -> Option<Entry> {
            (!value.should_delete_key()).then(|| value.into_entry())
        }
        if !self.is_code_in_version(code) {
            return Err(self.build_unsupported_error(code));
        }
        match code {
            code::LIST | code::LIST_ZIPLIST | code::LIST_OF_ZIPLISTS | code::LIST_OF_LISTPACKS => {
                list::read(self, code, key).map(into_nonempty_entry)
            }
            code::SET => set::read(self, key).map(into_nonempty_entry),
            code::SET_TTLS | code::SET_TTLS_LISTPACK => {
                set::read_with_ttls(self, code, key).map(into_nonempty_entry)
            }
            code::SET_INTSET => {
                set::read_compact(self, CompactEncoding::Intset, key).map(into_nonempty_entry)
            }
            code::SET_LISTPACK => {
                set::read_compact(self, CompactEncoding::Listpack, key).map(into_nonempty_entry)
            }
            code::SORTED_SET | code::SORTED_SET_TEXT => {
                sorted_set::read(self, code, key).map(into_nonempty_entry)
            }
            code::SORTED_SET_ZIPLIST => {
                sorted_set::read_compact(self, CompactEncoding::Ziplist, key).map(into_nonempty_entry)
            }
            code::SORTED_SET_LISTPACK => {
                sorted_set::read_compact(self, CompactEncoding::Listpack, key).map(into_nonempty_entry)
            }
            code::HASH | code::HASH_TTLS | code::HASH_TTLS_ABSOLUTE => {
                hash::read(self, code, key).map(into_nonempty_entry)
            }
            code::HASH_ZIPMAP => {
                hash::read_compact(self, CompactEncoding::Zipmap, key).map(into_nonempty_entry)
            }
            code::HASH_ZIPLIST => {
                hash::read_compact(self, CompactEncoding::Ziplist, key).map(into_nonempty_entry)
            }
            code::HASH_LISTPACK => {
                hash::read_compact(self, CompactEncoding::Listpack, key).map(into_nonempty_entry)
            }
            code::HASH_TTLS_LISTPACK | code::HASH_TTLS_LISTPACK_PRERELEASE => {
                hash::read_listpack_with_ttls(self, code, key).map(into_nonempty_entry)
            }
            code::HASH_TEMPLATE
            | code::HASH_TEMPLATE_LISTPACK
            | code::HASH_TEMPLATE_REFERENCE
            | code::HASH_TEMPLATE_REFERENCE_LISTPACK => {
                hash_template::read(self, code, key).map(into_nonempty_entry)
            }
            code::MODULE => module::read_value(&mut self.input, key, self.options.module_types).map(Some),
            code::BITMAP => {
                let bytes = bitmap::read(&mut self.input, &mut self.buffer)?;
                Ok(Some(Str::from_vec(key, bytes).into_entry()))
            }
            code::STREAM_PLAIN
            | code::STREAM_COUNTED
            | code::STREAM
            | code::STREAM_PRODUCERS
            | code::STREAM_IDEMPOTENT => {
                stream::read(&mut self.input, code, key, &self.options.limits).map(into_nonempty_entry)
            }
            _ => Err(self.build_unsupported_error(code)),
        }
    }

    /// Valkey, and optional features in Redis's older versions, use the newer codes for other types.
    #[inline]
    fn is_code_in_version(&self, code: u8) -> bool {
        match code {
            ..=code::HASH_TTLS_ABSOLUTE => true,
            code::HASH_TTLS_LISTPACK_PRERELEASE..=code::ARRAY => !self.version.is_valkey(),
            _ => self.version.is_redis_since(Version::for_type_code(code)),
        }
    }

    #[inline]
    fn read_string(&mut self, key: &[u8], expiry: Option<u64>) -> Result<Entry, RdbErrorKind> {
        self.input.read_string_into(&mut self.buffer)?;
        if self.buffer.len() <= Entry::MAX_PACKED {
            return Ok(Str::new(key, &self.buffer, expiry).into_entry());
        }
        let mut string = Str::new(key, b"", expiry);
        self.buffer.shrink_to_fit();
        string.set_owned(std::mem::take(&mut self.buffer));
        Ok(string.into_entry())
    }

    #[cold]
    fn build_unsupported_error(&self, code: u8) -> RdbErrorKind {
        RdbErrorKind::Unsupported(match code {
            code::MODULE_PRERELEASE => UnsupportedData::PrereleaseModuleValue,
            code::ARRAY if !self.version.is_valkey() => UnsupportedData::Array,
            code::PATH_HASH if self.version >= Version::PATH_HASHES => UnsupportedData::PathHash,
            _ => UnsupportedData::UnknownType(code),
        })
    }
}

/// Returns the type code of the encoding that [`write()`] uses for `entry`.
#[inline]
pub fn get_type_code(entry: &Entry) -> u8 {
    if let Some(value) = entry.large() {
        return frozen::get_type_code(value);
    }
    let is_packed = entry.packed().is_some();
    match entry.kind() {
        Kind::String => code::STRING,
        Kind::List => code::LIST_OF_LISTPACKS,
        Kind::Set if Set::ref_cast(entry).has_expiries() => code::SET_TTLS,
        Kind::Set if Set::ref_cast(entry).integers().is_some() => code::SET_INTSET,
        Kind::Set if is_packed => code::SET_LISTPACK,
        Kind::Set => code::SET,
        Kind::SortedSet if is_packed => code::SORTED_SET_LISTPACK,
        Kind::SortedSet => code::SORTED_SET,
        Kind::Hash if Hash::ref_cast(entry).has_expiries() => code::HASH_TTLS,
        Kind::Hash if is_packed => code::HASH_LISTPACK,
        Kind::Hash => code::HASH,
        Kind::Stream => stream::get_type_code(Stream::ref_cast(entry)),
        Kind::Module | Kind::Bloom => code::MODULE,
    }
}

#[inline]
pub fn write(out: &mut DynOutput, code: u8, entry: &Entry) {
    if let Some(value) = entry.large() {
        return frozen::write(out, code, value);
    }
    match entry.kind() {
        Kind::String => out.write_string(Str::ref_cast(entry).bytes()),
        Kind::List if entry.packed().is_some() => list::write_packed(out, List::ref_cast(entry)),
        Kind::List => list::write(out, List::ref_cast(entry)),
        Kind::Set => set::write(out, code, Set::ref_cast(entry)),
        Kind::SortedSet => sorted_set::write(out, code, SortedSet::ref_cast(entry)),
        Kind::Hash => hash::write(out, code, Hash::ref_cast(entry)),
        Kind::Stream => stream::write(out, code, Stream::ref_cast(entry)),
        Kind::Module => module::write_value(out, entry),
        Kind::Bloom => {
            let filter = Bloom::ref_cast(entry);
            bloom::write(out, &filter.scheme(), filter.iter_layers())
        }
    }
}
