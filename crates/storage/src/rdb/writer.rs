//! Writes an RDB.

use std::io::{self, Write};
use std::sync::Arc;

use super::format::{code, opcode};
use super::output::Output;
use super::{AuxPosition, ModuleAuxRecord, Version, module, value};
use crate::{Entry, Keyspace, Kind};

/// The size hint of one database.
#[derive(Debug, Clone, Copy, Default)]
pub struct DatabaseSize {
    /// The number of keys.
    pub key_count: usize,
    /// The number of keys with an expiry.
    pub expiring_key_count: usize,
}

/// The data that precedes the keys, and the settings for writing them.
#[derive(Debug, Clone, Default)]
pub struct Header {
    /// At least [`Version::for_entry`] of every key. [`Version::VALKEY`] can replace [`Version::FIELD_TTLS`].
    pub version: Version,
    /// The auxiliary fields, as names and values.
    pub aux: Vec<(Vec<u8>, Vec<u8>)>,
    /// The sources of the function libraries.
    pub functions: Vec<Vec<u8>>,
    /// The auxiliary records of modules, including those that follow the keys.
    pub module_aux: Arc<[ModuleAuxRecord]>,
    /// The size hints, by database number.
    pub database_sizes: Vec<DatabaseSize>,
    /// Whether strings are compressed with LZF.
    pub is_compressed: bool,
    /// Whether the RDB ends with a CRC64 rather than zero.
    pub has_checksum: bool,
}

impl Header {
    /// Creates the header for a snapshot of `keyspace` that begins now, with compression and checksum
    /// enabled.
    pub fn from_keyspace(keyspace: &Keyspace) -> Self {
        let databases = keyspace.databases().iter();
        Self {
            version: keyspace.find_rdb_version(),
            database_sizes: databases
                .map(|db| DatabaseSize {
                    key_count: db.key_count(),
                    expiring_key_count: db.expiring_key_count(),
                })
                .collect(),
            is_compressed: true,
            has_checksum: true,
            ..Self::default()
        }
    }

    /// Adds an auxiliary field.
    pub fn push_aux(&mut self, name: &str, value: impl ToString) {
        self.aux.push((name.into(), value.to_string().into()));
    }
}

/// A buffered RDB writer. It uses a few hundred KiB, whatever the size of a value.
pub struct Writer<W> {
    out: Output<W>,
    version: Version,
    db: Option<usize>,
    /// Each is taken when its database is first selected.
    database_sizes: Vec<Option<DatabaseSize>>,
    module_aux: Arc<[ModuleAuxRecord]>,
}

impl<W: Write> Writer<W> {
    /// Writes `header` to `sink`.
    pub fn new(sink: W, header: &Header) -> io::Result<Self> {
        let mut out = Output::new(sink, header.is_compressed, header.has_checksum);
        let signature = match header.version {
            Version(number) if header.version.is_valkey() => format!("VALKEY{number:03}"),
            Version(number) => format!("REDIS{number:04}"),
        };
        out.write_raw(signature.as_bytes());
        for (name, value) in &header.aux {
            out.write_byte(opcode::AUX);
            out.write_string(name);
            out.write_string(value);
        }
        module::write_aux_records(&mut out, &header.module_aux, AuxPosition::BeforeKeys);
        for source in &header.functions {
            out.write_byte(opcode::FUNCTION);
            out.write_string(source);
        }
        out.check_error()?;
        let database_sizes = header.database_sizes.iter().copied().map(Some).collect();
        Ok(Self {
            out,
            version: header.version,
            db: None,
            database_sizes,
            module_aux: header.module_aux.clone(),
        })
    }

    /// Writes one key of database `db`. Databases may come in any order, and more than once.
    #[inline]
    pub fn write_entry(&mut self, db: usize, entry: &Entry) -> io::Result<()> {
        // Most keys are short strings, which every version can hold.
        if let (Kind::String, Some(value)) = (entry.kind(), entry.packed())
            && self.db == Some(db)
            && !entry.is_no_evict()
        {
            self.write_expiry(entry);
            self.out.write_byte(code::STRING);
            self.out.write_string(entry.key());
            self.out.write_string(value);
            return self.out.check_error();
        }
        self.write_any_entry(db, entry)
    }

    #[inline]
    fn write_expiry(&mut self, entry: &Entry) {
        if let Some(expiry) = entry.expiry() {
            self.out.write_byte(opcode::EXPIRY_MS);
            self.out.write_time(expiry);
        }
    }

    fn write_any_entry(&mut self, db: usize, entry: &Entry) -> io::Result<()> {
        let required_version = Version::for_entry(entry);
        if required_version > if self.version.is_valkey() { Version::FIELD_TTLS } else { self.version } {
            return Err(io::Error::other(format!(
                "a {} needs RDB version {required_version}, but the header has version {}",
                entry.kind().name(),
                self.version
            )));
        }
        if self.db != Some(db) {
            self.write_select(db);
        }
        self.write_expiry(entry);
        if entry.is_no_evict() {
            self.out.write_byte(opcode::NO_EVICT);
        }
        let code = match value::get_type_code(entry) {
            code::HASH_TTLS if self.version.is_valkey() => code::HASH_TTLS_ABSOLUTE,
            code => code,
        };
        self.out.write_byte(code);
        self.out.write_string(entry.key());
        value::write(&mut self.out, code, entry);
        self.out.check_error()
    }

    fn write_select(&mut self, db: usize) {
        self.db = Some(db);
        self.out.write_byte(opcode::SELECT);
        self.out.write_length(db as u64);
        if let Some(size) = self.database_sizes.get_mut(db).and_then(Option::take) {
            self.out.write_byte(opcode::DATABASE_SIZE);
            self.out.write_length(size.key_count as u64);
            self.out.write_length(size.expiring_key_count as u64);
        }
    }

    /// Whether a stream so far has a field or value whose length some patch releases of Redis and Valkey encode
    /// differently. They load it, and crash when it is read.
    pub fn has_ambiguous_length(&self) -> bool {
        self.out.has_ambiguous_length
    }

    /// Ends the RDB and flushes the sink.
    pub fn finish(mut self) -> io::Result<W> {
        module::write_aux_records(&mut self.out, &self.module_aux, AuxPosition::AfterKeys);
        self.out.write_byte(opcode::END);
        self.out.finish()
    }
}
