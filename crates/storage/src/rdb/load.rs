//! Builds a keyspace from an RDB.

use std::io::BufRead;
use std::thread::Scope;

use super::worker_pool::WorkerPool;
use super::{AccessStats, ModuleAuxRecord, RdbError, RdbErrorKind, Reader, Record, ValueOptions, Version};
use crate::types::EncodingLimits;
use crate::types::module::ModuleTypes;
use crate::{Entry, Key, KeyLayout, Keyspace};

/// A table is sized by its hint only after `size_hint / SIZE_HINT_DIVISOR` keys have been read.
const SIZE_HINT_DIVISOR: u64 = 16;
const TABLE_BYTES_PER_KEY: usize = 11;

/// Keys are inserted in batches of this many, so that their buckets can be prefetched.
const BATCH_LEN: usize = 256;
/// A table of millions of keys misses the TLB for each one, and those misses overlap only within a burst.
const PREFETCH_BURST_LEN: usize = 64;

/// Worker threads start after this many bytes of input.
const SINGLE_THREAD_BYTES: u64 = if cfg!(test) { 64 } else { 256 * 1024 };
/// The minimum size of a worker's job.
const MIN_JOB_BYTES: usize = if cfg!(test) { 16 } else { 8 * 1024 };

/// Converts a key's access statistics to the eviction policy's bits for [`Entry::set_access`].
#[derive(Debug, Clone, Copy)]
pub struct AccessConverter {
    /// The current time, in Unix milliseconds.
    pub now: u64,
    /// The conversion, which receives `now`.
    pub convert: fn(AccessStats, u64) -> u32,
}

impl AccessConverter {
    /// Returns the access bits for `access_stats`.
    #[inline]
    pub fn to_access_bits(self, access_stats: AccessStats) -> u32 {
        (self.convert)(access_stats, self.now)
    }
}

/// The settings of [`load`].
#[derive(Debug, Clone, Copy)]
pub struct LoadOptions {
    /// The `databases` setting. A higher database number is an error.
    pub database_count: usize,
    /// The layout of the keyspace.
    pub layout: KeyLayout,
    /// The limits for packed encodings.
    pub limits: EncodingLimits,
    /// As [`ValueOptions::drop_expired_at`].
    pub drop_expired_at: Option<u64>,
    /// Sets each key's access bits.
    pub access: AccessConverter,
    /// As [`ValueOptions::module_types`].
    pub module_types: ModuleTypes,
}

impl Default for LoadOptions {
    fn default() -> Self {
        let access = AccessConverter { now: 0, convert: |_, _| 0 };
        Self {
            database_count: 16,
            layout: KeyLayout::Single,
            limits: EncodingLimits::default(),
            drop_expired_at: None,
            access,
            module_types: ModuleTypes::default(),
        }
    }
}

/// The contents of an RDB.
#[derive(Debug)]
pub struct LoadedRdb {
    /// The keys. The values of modules' types are still serialized.
    pub keyspace: Keyspace,
    /// The sources of the function libraries.
    pub functions: Vec<Vec<u8>>,
    /// The auxiliary fields, as names and values.
    pub aux: Vec<(Vec<u8>, Vec<u8>)>,
    /// The auxiliary records of modules, in the order of the file.
    pub module_aux: Vec<ModuleAuxRecord>,
    /// The RDB version.
    pub version: Version,
    /// The number of keys skipped because they had expired.
    pub expired_key_count: u64,
    /// The number of keys skipped because they had no elements.
    pub empty_key_count: u64,
}

impl LoadedRdb {
    /// Returns the value of the auxiliary field `name`.
    pub fn get_aux(&self, name: &str) -> Option<&[u8]> {
        self.aux.iter().find(|field| field.0 == name.as_bytes()).map(|field| &field.1[..])
    }
}

/// Loads an RDB. Consumes exactly its bytes from `source`, and never blocks on bytes after them.
pub fn load(source: impl BufRead, options: LoadOptions) -> Result<LoadedRdb, RdbError> {
    load_with_observer(source, options, &|_| {})
}

/// Like [`load`], but calls `observer` on this thread: with zero before it reads up to 64 KiB more, and with a
/// size in bytes before an allocation that may be much larger than its input.
pub fn load_with_observer(
    mut source: impl BufRead,
    options: LoadOptions,
    observer: &dyn Fn(usize),
) -> Result<LoadedRdb, RdbError> {
    std::thread::scope(|scope| load_from(&mut source, options, observer, scope))
}

fn load_from<'scope>(
    source: &mut dyn BufRead,
    options: LoadOptions,
    observer: &dyn Fn(usize),
    scope: &'scope Scope<'scope, '_>,
) -> Result<LoadedRdb, RdbError> {
    let mut reader = Reader::new(source, options.to_value_options())?
        .with_observer(observer)
        .with_max_expanded_bytes(crate::memory::get_physical_bytes());
    let loaded = LoadedRdb {
        keyspace: Keyspace::with_layout(options.database_count, options.layout),
        functions: Vec::new(),
        aux: Vec::new(),
        module_aux: Vec::new(),
        version: reader.version(),
        expired_key_count: 0,
        empty_key_count: 0,
    };
    let queues = (0..options.database_count).map(|_| InsertQueue::default()).collect();
    let mut loader = Loader { options, observer, loaded, queues, worker_pool: WorkerPool::empty() };
    let result = loader.read(&mut reader, scope);
    // A worker's error is earlier in the file and may have caused this thread's error, so it takes
    // precedence.
    loader.collect_results(true).and(result)?;
    for (db, queue) in loader.queues.iter_mut().enumerate() {
        queue.size_hint = 0;
        queue.insert_into(&mut loader.loaded.keyspace, db)?;
    }
    Ok(loader.loaded)
}

impl LoadOptions {
    fn to_value_options(self) -> ValueOptions {
        ValueOptions {
            limits: self.limits,
            drop_expired_at: self.drop_expired_at,
            module_types: self.module_types,
        }
    }
}

/// The encoded records of some keys of one database.
struct Job {
    db: usize,
    offset: u64,
    bytes: Vec<u8>,
}

/// Decoded keys of one database.
#[derive(Default)]
struct Batch {
    db: usize,
    keys: Vec<QueuedEntry>,
    expired_key_count: u64,
    empty_key_count: u64,
}

impl Batch {
    /// Reads a record, and returns it unless it is a key.
    #[inline]
    fn read(&mut self, reader: &mut Reader, options: &LoadOptions) -> Result<Option<Record>, RdbError> {
        let offset = reader.offset();
        match reader.next_record()? {
            Record::Key(mut entry, access_stats) => {
                entry.set_access(options.access.to_access_bits(access_stats));
                self.keys.push(QueuedEntry {
                    hash: options.layout.hash_key(entry.key()).hash,
                    offset,
                    entry,
                });
            }
            Record::Expired(_) => self.expired_key_count += 1,
            Record::Empty => self.empty_key_count += 1,
            other => return Ok(Some(other)),
        }
        Ok(None)
    }

    fn from_job(
        Job { db, offset, bytes }: Job,
        version: Version,
        options: LoadOptions,
    ) -> Result<Self, RdbError> {
        let mut batch = Self { db, ..Self::default() };
        let mut source = &bytes[..];
        let mut reader = Reader::from_records(&mut source, offset, version, options.to_value_options());
        while reader.offset() < offset + bytes.len() as u64 {
            batch.read(&mut reader, &options)?;
        }
        Ok(batch)
    }
}

struct Loader<'a> {
    options: LoadOptions,
    observer: &'a dyn Fn(usize),
    loaded: LoadedRdb,
    queues: Vec<InsertQueue>,
    worker_pool: WorkerPool<Job, Result<Batch, RdbError>>,
}

impl Loader<'_> {
    /// Submits records to the workers while they have capacity, and decodes the others on this thread.
    fn read<'scope>(
        &mut self,
        reader: &mut Reader,
        scope: &'scope Scope<'scope, '_>,
    ) -> Result<(), RdbError> {
        let options = self.options;
        let version = reader.version();
        let mut batch = Batch::default();
        let mut next_submit_offset = SINGLE_THREAD_BYTES;
        let mut is_single_threaded = true;
        loop {
            let offset = reader.offset();
            if offset >= next_submit_offset {
                if std::mem::take(&mut is_single_threaded) {
                    self.worker_pool =
                        WorkerPool::spawn(scope, move |job| Batch::from_job(job, version, options));
                }
                self.collect_results(false)?;
                match self.worker_pool.has_capacity().then(|| reader.count_complete_record_bytes()) {
                    Some(len @ MIN_JOB_BYTES..) => {
                        self.worker_pool.submit(Job {
                            db: batch.db,
                            offset,
                            bytes: reader.take_raw_bytes(len),
                        });
                        continue;
                    }
                    available_len => {
                        next_submit_offset = offset + available_len.unwrap_or(MIN_JOB_BYTES) as u64
                    }
                }
            }
            let Some(record) = batch.read(reader, &options)? else {
                if batch.keys.len() >= BATCH_LEN {
                    self.enqueue_batch(&mut batch)?;
                }
                continue;
            };
            self.enqueue_batch(&mut batch)?;
            match record {
                Record::Select(db) if db < options.database_count as u64 => batch.db = db as usize,
                Record::Select(db) => {
                    let setting =
                        if options.layout == KeyLayout::Slotted { "cluster-databases" } else { "databases" };
                    let kind = RdbErrorKind::DatabaseOutOfRange {
                        db,
                        setting,
                        database_count: options.database_count,
                    };
                    return Err(RdbError { offset, key: None, kind });
                }
                Record::SizeHint(key_count) => self.queues[batch.db].size_hint = key_count,
                Record::Aux(name, value) => self.loaded.aux.push((name, value)),
                Record::Function(source) => self.loaded.functions.push(source),
                Record::ModuleAux(aux) => self.loaded.module_aux.push(*aux),
                Record::End => return Ok(()),
                Record::Key(..) | Record::Expired(_) | Record::Empty => {}
            }
        }
    }

    fn collect_results(&mut self, should_block: bool) -> Result<(), RdbError> {
        while let Some(batch) = self.worker_pool.receive(should_block) {
            // Discard the results that follow an error.
            let mut batch = batch.inspect_err(|_| self.worker_pool = WorkerPool::empty())?;
            self.enqueue_batch(&mut batch)?;
        }
        Ok(())
    }

    /// Leaves the batch empty.
    fn enqueue_batch(&mut self, batch: &mut Batch) -> Result<(), RdbError> {
        self.loaded.expired_key_count += std::mem::take(&mut batch.expired_key_count);
        self.loaded.empty_key_count += std::mem::take(&mut batch.empty_key_count);
        let queue = &mut self.queues[batch.db];
        queue.keys.append(&mut batch.keys);
        if queue.keys.len() >= BATCH_LEN && queue.is_size_hint_plausible() {
            (self.observer)(queue.size_hint as usize * TABLE_BYTES_PER_KEY);
            queue.insert_into(&mut self.loaded.keyspace, batch.db)?;
        }
        Ok(())
    }
}

/// The keys of one database that are read but not yet in its table.
#[derive(Default)]
struct InsertQueue {
    keys: Vec<QueuedEntry>,
    /// Zero once it has been used.
    size_hint: u64,
}

struct QueuedEntry {
    hash: u64,
    offset: u64,
    entry: Entry,
}

impl InsertQueue {
    fn is_size_hint_plausible(&self) -> bool {
        self.keys.len() as u64 >= self.size_hint / SIZE_HINT_DIVISOR
    }

    fn insert_into(&mut self, keyspace: &mut Keyspace, db: usize) -> Result<(), RdbError> {
        keyspace.reserve(db, self.keys.len().max(std::mem::take(&mut self.size_hint) as usize));
        let mut keys = self.keys.drain(..);
        for index in 0usize.. {
            if index.is_multiple_of(PREFETCH_BURST_LEN) {
                let burst = keys.as_slice().iter().take(PREFETCH_BURST_LEN);
                keyspace.prefetch_tables(burst.clone().map(|key| (db, key.hash)));
                burst.clone().for_each(|key| keyspace.prefetch_bucket(db, key.hash));
                burst.for_each(|key| key.entry.prefetch());
            }
            let Some(QueuedEntry { hash, offset, entry }) = keys.next() else { break };
            if keyspace.find(db, Key { bytes: entry.key(), hash }).is_some() {
                return Err(RdbError::duplicate_key(offset, entry.key()));
            }
            keyspace.insert_new(db, hash, entry);
        }
        Ok(())
    }
}
