//! Computes the commands that turn a diverged replica's data into its master's.
//!
//! The two had the same data at the divergence point. The keys that the replica's tail wrote since then are
//! dirty. The patch is the master's stream from that point, without the commands that use a dirty key; the
//! keys that such a command writes become dirty too. Once the patch has reached the end of the stream, it
//! restores the dirty keys to the master's current values, which makes them clean.

use std::collections::{BTreeMap, HashSet};

use kvd_resp::{ProtocolError, encode_request};
use kvd_storage::Entry;
use kvd_storage::rdb::payload;

use crate::Engine;
use crate::db::build_bless_request;
use crate::stream_effect::{Effect, Inputs, KeyUse};
use crate::stream_scanner::{CommandBuffer, StreamScanner};

/// Values are copied under the engine lock, so a batch is limited to this many bytes for each key that it may have.
const FETCH_BYTES_PER_KEY: usize = 1024;

const KEYS_PER_DEL: usize = 1024;

type KeySet = HashSet<Box<[u8]>, foldhash::fast::RandomState>;

/// Why a stream cannot be rewound.
#[derive(Debug, thiserror::Error)]
pub enum RewindError {
    /// The stream is not valid RESP.
    #[error("the stream is not valid RESP: {0}")]
    Protocol(#[from] ProtocolError),
    /// The command with this name does not declare the keys that it writes, or has invalid arguments.
    #[error("the stream has the command {0}, which cannot be rewound")]
    UnsupportedCommand(String),
}

/// The data in which a replica may differ from its master.
#[derive(Default)]
struct DirtyData {
    keys_by_db: BTreeMap<usize, KeySet>,
    has_functions: bool,
}

impl DirtyData {
    fn contains(&self, key: &KeyUse) -> bool {
        self.keys_by_db.get(&key.db).is_some_and(|keys| keys.contains(key.key))
    }

    fn add_written_keys(&mut self, keys: &[KeyUse]) {
        for key in keys.iter().filter(|key| key.is_written) {
            if !self.contains(key) {
                self.keys_by_db.entry(key.db).or_default().insert(key.key.into());
            }
        }
    }

    fn swap_databases(&mut self, [first, second]: [usize; 2]) {
        let removed = [(second, self.keys_by_db.remove(&first)), (first, self.keys_by_db.remove(&second))];
        self.keys_by_db.extend(removed.into_iter().filter_map(|(db, keys)| Some((db, keys?))));
    }

    fn count_keys(&self) -> usize {
        self.keys_by_db.values().map(KeySet::len).sum()
    }
}

/// Collects the data that a tail wrote.
pub struct TailScanner {
    scanner: StreamScanner,
    dirty: DirtyData,
}

impl TailScanner {
    /// Creates a scanner for a tail that starts with database `db` selected.
    pub fn new(engine: &Engine, db: usize) -> Self {
        Self { scanner: StreamScanner::new(engine, db), dirty: DirtyData::default() }
    }

    /// Scans the next bytes of the tail.
    pub fn scan(&mut self, bytes: &[u8]) -> Result<(), RewindError> {
        self.scanner.scan(bytes, |_, _, effect| {
            match effect {
                Effect::None | Effect::Select(_) => {}
                Effect::Functions => self.dirty.has_functions = true,
                Effect::Keys(_, Inputs::Unknown) => return false,
                Effect::Keys(keys, _) => self.dirty.add_written_keys(&keys),
                Effect::Flush | Effect::Trim(_) | Effect::Swap(_) => return false,
            }
            true
        })
    }

    /// Returns the number of keys that the tail wrote.
    pub fn count_keys(&self) -> usize {
        self.dirty.count_keys()
    }

    /// Returns a tail that writes the same keys and has no values, for the master to scan.
    pub fn build_summary(&self) -> Vec<u8> {
        let mut summary = Vec::new();
        if self.dirty.has_functions {
            encode_request(&mut summary, ["FUNCTION", "FLUSH"]);
        }
        for (db, keys) in &self.dirty.keys_by_db {
            encode_request(&mut summary, ["SELECT", &db.to_string()]);
            for keys in Vec::from_iter(keys.iter().map(|key| &**key)).chunks(KEYS_PER_DEL) {
                encode_request(&mut summary, [&b"DEL"[..]].iter().chain(keys));
            }
        }
        summary
    }

    /// Starts the patch for this tail. The master's stream has database `db` selected at the divergence point.
    pub fn into_patch_builder(self, db: usize) -> PatchBuilder {
        let scanner = self.scanner.restart(db);
        PatchBuilder { scanner, dirty: self.dirty, output: CommandBuffer::default() }
    }
}

/// The master's current version of some dirty data. Large values share their memory with the keyspace.
pub struct FetchedValue {
    source: ValueSource,
    /// An estimate of the value's size in memory.
    pub size_bytes: usize,
}

enum ValueSource {
    Functions(Vec<Vec<u8>>),
    Missing { db: usize, key: Box<[u8]> },
    Present { db: usize, entry: Entry },
}

/// Builds a patch on the master. Only [`PatchBuilder::fetch_values`] needs the engine.
pub struct PatchBuilder {
    scanner: StreamScanner,
    dirty: DirtyData,
    output: CommandBuffer,
}

impl PatchBuilder {
    /// Adds the next bytes of the master's stream, except for the commands that depend on dirty data.
    pub fn add_stream(&mut self, bytes: &[u8]) -> Result<(), RewindError> {
        let Self { scanner, dirty, output } = self;
        scanner.scan(bytes, |db, request, effect| {
            let is_replayable = match effect {
                Effect::None | Effect::Select(_) => false,
                Effect::Functions => !dirty.has_functions,
                Effect::Flush | Effect::Trim(_) | Effect::Keys(_, Inputs::None) => true,
                // Once no key is dirty, the replica has the same state as the master had.
                Effect::Keys(_, Inputs::Unknown) if dirty.count_keys() == 0 => true,
                Effect::Keys(_, Inputs::Unknown) => return false,
                Effect::Swap(indexes) => {
                    dirty.swap_databases(indexes);
                    true
                }
                Effect::Keys(keys, Inputs::DeclaredKeys) if !keys.iter().any(|key| dirty.contains(key)) => {
                    true
                }
                Effect::Keys(keys, _) => {
                    dirty.add_written_keys(&keys);
                    false
                }
            };
            if is_replayable {
                output.select_database(db).extend_from_slice(request);
            }
            true
        })
    }

    /// Returns the current values of up to `max_key_count` dirty keys, which become clean, or of fewer if they
    /// are large. The builder must have the entire stream of `engine`. Pass each value to [`PatchBuilder::add_value`] before more of the stream.
    pub fn fetch_values(&mut self, engine: &Engine, max_key_count: usize) -> Vec<FetchedValue> {
        let mut values = Vec::new();
        if std::mem::take(&mut self.dirty.has_functions) {
            let sources = engine.collect_library_sources();
            let size_bytes = sources.iter().map(Vec::len).sum();
            values.push(FetchedValue { source: ValueSource::Functions(sources), size_bytes });
        }
        let mut remaining_bytes = max_key_count.saturating_mul(FETCH_BYTES_PER_KEY);
        let keys = self.dirty.keys_by_db.iter_mut();
        for (db, key) in keys
            .flat_map(|(&db, keys)| keys.extract_if(|_| true).map(move |key| (db, key)))
            .take(max_key_count)
        {
            // An expired key is included, since the stream has yet to delete it.
            values.push(match engine.db().keyspace().get(db, &key) {
                Some(entry) => {
                    let copy = entry.freeze(db);
                    // A module's value has a size only once it is serialized.
                    let size_bytes = entry.memory_usage(1).max(copy.memory_usage(1));
                    FetchedValue { size_bytes, source: ValueSource::Present { db, entry: copy } }
                }
                None => FetchedValue { size_bytes: key.len(), source: ValueSource::Missing { db, key } },
            });
            remaining_bytes = remaining_bytes.saturating_sub(values[values.len() - 1].size_bytes);
            if remaining_bytes == 0 {
                break;
            }
        }
        values
    }

    /// Adds the commands that restore `value`.
    pub fn add_value(&mut self, value: FetchedValue) {
        match value.source {
            ValueSource::Functions(sources) => {
                let payload = payload::dump_functions(sources);
                encode_request(
                    self.output.get_bytes_mut(),
                    [&b"FUNCTION"[..], b"RESTORE", &payload, b"FLUSH"],
                );
            }
            ValueSource::Missing { db, key } => {
                encode_request(self.output.select_database(db), [b"DEL", &*key])
            }
            ValueSource::Present { db, entry } => {
                let deadline = entry.expiry().map_or(0, |expiry| expiry.max(1)).to_string();
                let payload = payload::dump(&entry, false);
                let output = self.output.select_database(db);
                // REPLACE would keep the replica's exemption from eviction.
                encode_request(output, [b"DEL", entry.key()]);
                encode_request(output, [b"RESTORE", entry.key(), deadline.as_bytes(), &payload, b"ABSTTL"]);
                if entry.is_no_evict() {
                    encode_request(output, build_bless_request(entry.key()));
                }
            }
        }
    }

    /// Returns the number of keys that have yet to be fetched.
    pub fn count_dirty_keys(&self) -> usize {
        self.dirty.count_keys()
    }

    /// Returns the database that is selected at the end of the added stream.
    pub fn get_selected_db(&self) -> usize {
        self.scanner.get_selected_db()
    }

    /// Returns the size of the next [`PatchBuilder::take_output`].
    pub fn get_output_len(&self) -> usize {
        self.output.len()
    }

    /// Returns the complete commands that were added since the last call.
    pub fn take_output(&mut self) -> Vec<u8> {
        self.output.take_commands()
    }
}
