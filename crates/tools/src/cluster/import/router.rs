//! Turns one source master's snapshot and stream into requests for the target's masters. It does no I/O.
//!
//! No shard can replay a command whose keys are in several slots or databases. The keys that it writes are
//! *deferred*: later commands that use them are omitted too, and their values are copied at the cutover.

use std::collections::{BTreeSet, VecDeque};

use kvd_engine::stream_effect::{Effect, Inputs, KeyUse};
use kvd_engine::{CommandTable, EngineMode};
use kvd_resp::{Args, Limits, RequestBatch, encode_request};
use kvd_slots::{SLOT_COUNT, SlotSet, compute_slot};
use kvd_storage::rdb::{AccessStats, payload};
use kvd_storage::types::Str;
use kvd_storage::{Entry, Kind};
use ref_cast::RefCast;

use super::error::SourceError;

/// The number of keys that are verified, both from the snapshot and from the end of the stream.
const SAMPLE_KEY_COUNT: usize = 128;
const MAX_NAME_BYTES: usize = 64;

/// Encoded requests for one master of the target.
#[derive(Clone, Default)]
pub(super) struct Batch {
    pub bytes: Vec<u8>,
    pub request_count: usize,
    /// The database that the connection has selected at the end of `bytes`.
    pub selected_db: usize,
}

/// One batch for each master of the target.
pub(super) struct Outbox {
    pub batches: Vec<Batch>,
    batch_index_by_slot: Vec<usize>,
}

impl Outbox {
    /// `slots_by_master` must cover every slot.
    pub fn new<'a>(slots_by_master: impl Iterator<Item = &'a SlotSet>) -> Self {
        let mut outbox = Self { batches: Vec::new(), batch_index_by_slot: vec![0; SLOT_COUNT] };
        for (index, slots) in slots_by_master.enumerate() {
            slots.iter().for_each(|slot| outbox.batch_index_by_slot[usize::from(slot)] = index);
            outbox.batches.push(Batch::default());
        }
        outbox
    }

    pub fn get_batch_index(&self, key: &[u8]) -> usize {
        self.batch_index_by_slot[usize::from(compute_slot(key))]
    }

    /// Returns the buffer for one more request that uses `key` in the target's database `db`.
    fn begin_request(&mut self, db: usize, key: &[u8]) -> &mut Vec<u8> {
        let index = self.get_batch_index(key);
        let batch = &mut self.batches[index];
        if std::mem::replace(&mut batch.selected_db, db) != db {
            encode_request(&mut batch.bytes, ["SELECT", &db.to_string()]);
            batch.request_count += 1;
        }
        batch.request_count += 1;
        &mut batch.bytes
    }

    /// The first argument after the command name must be the key.
    pub fn add_request(&mut self, db: usize, args: &[&[u8]]) {
        encode_request(self.begin_request(db, args[1]), args);
    }

    /// Adds the requests that create `entry`.
    fn add_value(&mut self, db: usize, entry: &Entry, access: AccessStats) {
        let key = entry.key();
        let deadline = entry.expiry().map(|expiry| expiry.max(1).to_string());
        let access_option = match access {
            AccessStats::Unknown => None,
            AccessStats::IdleSeconds(seconds) => Some(("IDLETIME", seconds.to_string())),
            AccessStats::Frequency(frequency) => Some(("FREQ", frequency.to_string())),
        };
        // SET saves both sides the encoding and the checksum of a payload.
        if entry.kind() == Kind::String && access_option.is_none() {
            let value: &[u8] = Str::ref_cast(entry).bytes();
            match &deadline {
                Some(deadline) => self.add_request(db, &[b"SET", key, value, b"PXAT", deadline.as_bytes()]),
                None => self.add_request(db, &[b"SET", key, value]),
            }
        } else {
            let payload = payload::dump(entry, false);
            let mut args =
                vec![b"RESTORE", key, deadline.as_deref().unwrap_or("0").as_bytes(), &payload, b"ABSTTL"];
            args.extend(access_option.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]));
            self.add_request(db, &args);
        }
        if entry.is_no_evict() {
            encode_request(self.begin_request(db, key), [b"BLESS", &b"SET"[..], key, b"NO-EVICT"]);
        }
    }
}

/// Maps the source's databases to the target's.
#[derive(Clone, Copy)]
pub(super) enum DatabaseMap {
    /// Every database keeps its index, which must be below `target_count`.
    All { target_count: usize },
    /// Only the database with this index is imported, as database 0.
    Only(usize),
}

impl DatabaseMap {
    /// Returns `None` if `db` is not imported.
    pub fn find_target_db(self, db: usize) -> Result<Option<usize>, SourceError> {
        match self {
            Self::All { target_count } if db >= target_count => Err(SourceError::OtherDatabase(db)),
            Self::All { .. } => Ok(Some(db)),
            Self::Only(index) => Ok((db == index).then_some(0)),
        }
    }

    pub fn is_imported(self, db: usize) -> bool {
        matches!(self.find_target_db(db), Ok(Some(_)))
    }
}

/// A key, with the indexes of its database in the source and in the target.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ImportedKey {
    pub source_db: usize,
    pub target_db: usize,
    pub name: Vec<u8>,
}

pub(super) struct Router {
    pub outbox: Outbox,
    pub deferred_keys: BTreeSet<ImportedKey>,
    /// The names of the commands that a cluster rejects with `CROSSSLOT`.
    pub cross_slot_commands: BTreeSet<String>,
    pub key_count: u64,
    pub write_count: u64,
    table: CommandTable,
    source_slots: SlotSet,
    databases: DatabaseMap,
    selected_db: usize,
    /// Every `sample_stride`-th key of the snapshot.
    sampled_keys: Vec<ImportedKey>,
    sample_stride: u64,
    recent_keys: VecDeque<ImportedKey>,
}

fn format_name(args: Args) -> String {
    let name = &args[0];
    name[..name.len().min(MAX_NAME_BYTES)].to_ascii_uppercase().escape_ascii().to_string()
}

impl Router {
    pub fn new(outbox: Outbox, source_slots: SlotSet, databases: DatabaseMap) -> Self {
        Self {
            outbox,
            deferred_keys: BTreeSet::new(),
            cross_slot_commands: BTreeSet::new(),
            key_count: 0,
            write_count: 0,
            table: CommandTable::new(EngineMode::Server, &[]),
            source_slots,
            databases,
            selected_db: 0,
            sampled_keys: Vec::new(),
            sample_stride: 1,
            recent_keys: VecDeque::new(),
        }
    }

    /// The keys whose values are worth verifying.
    pub fn collect_sample(&self) -> BTreeSet<&ImportedKey> {
        self.sampled_keys.iter().chain(&self.recent_keys).collect()
    }

    /// Returns `None` if the key's database is not imported.
    fn map_key(&self, source_db: usize, name: &[u8]) -> Result<Option<ImportedKey>, SourceError> {
        // Two masters' streams have no common order, so a key must come from only one.
        if !self.source_slots.contains(compute_slot(name)) {
            return Err(SourceError::ForeignKey(name.into()));
        }
        Ok(self.databases.find_target_db(source_db)?.map(|target_db| ImportedKey {
            source_db,
            target_db,
            name: name.into(),
        }))
    }

    /// Adds a key of the snapshot, even if it has expired: the stream may still extend its TTL.
    pub fn add_entry(&mut self, db: usize, entry: &Entry, access: AccessStats) -> Result<(), SourceError> {
        let Some(imported_key) = self.map_key(db, entry.key())? else { return Ok(()) };
        self.outbox.add_value(imported_key.target_db, entry, access);
        if self.key_count.is_multiple_of(self.sample_stride) {
            self.sampled_keys.push(imported_key);
            if self.sampled_keys.len() == SAMPLE_KEY_COUNT {
                self.sampled_keys = self.sampled_keys.drain(..).step_by(2).collect();
                self.sample_stride *= 2;
            }
        }
        self.key_count += 1;
        Ok(())
    }

    /// Consumes the complete commands in `stream`.
    pub fn add_stream(&mut self, stream: &mut RequestBatch) -> Result<(), SourceError> {
        loop {
            stream.parse(Limits::NONE)?;
            if stream.is_empty() {
                return Ok(());
            }
            for index in (0..stream.len()).filter(|&index| !stream.get(index).is_empty()) {
                self.add_command(stream.get(index), stream.get_raw_bytes(index))?;
            }
            stream.consume(stream.len());
        }
    }

    fn add_command(&mut self, args: Args, raw_request: &[u8]) -> Result<(), SourceError> {
        let is_named = |name: &str| args[0].eq_ignore_ascii_case(name.as_bytes());
        // The table has only the engine's commands.
        if is_named("replconf") || is_named("script") {
            return Ok(());
        } else if is_named("cluster") {
            return Err(SourceError::Resharding);
        }
        match self.table.classify_command(args, self.selected_db, usize::MAX) {
            Some(Effect::Select(db)) => self.selected_db = db,
            Some(Effect::Keys(keys, inputs)) => self.add_write(args, raw_request, &keys, inputs)?,
            Some(Effect::Trim(_)) => return Err(SourceError::Resharding),
            Some(Effect::Flush) if is_named("flushall") || self.databases.is_imported(self.selected_db) => {
                return Err(SourceError::DatabaseReplaced(format_name(args)));
            }
            Some(Effect::Swap(indexes)) if indexes.iter().any(|&db| self.databases.is_imported(db)) => {
                return Err(SourceError::DatabaseReplaced(format_name(args)));
            }
            // The functions are copied at the cutover.
            Some(_) => {}
            None if self.databases.find_target_db(self.selected_db)?.is_none() => {}
            None => return Err(SourceError::UnsupportedCommand(format_name(args))),
        }
        Ok(())
    }

    fn add_write(
        &mut self,
        args: Args,
        raw_request: &[u8],
        keys: &[KeyUse],
        inputs: Inputs,
    ) -> Result<(), SourceError> {
        let mut written_keys = Vec::new();
        // A shard can replay the command if it has the current value of each key, under the same database index.
        let is_renumbered = matches!(self.databases, DatabaseMap::Only(1..));
        let mut is_replayable = !(is_renumbered && args[0].eq_ignore_ascii_case(b"copy") && args.len() > 4);
        for key in keys {
            let imported_key = self.map_key(key.db, key.key)?;
            is_replayable &= key.db == self.selected_db
                && imported_key.as_ref().is_some_and(|key| !self.deferred_keys.contains(key));
            written_keys.extend(imported_key.filter(|_| key.is_written));
        }
        let Some(first_key) = written_keys.first().cloned() else { return Ok(()) };
        let is_cross_slot = keys[1..].iter().any(|key| compute_slot(key.key) != compute_slot(keys[0].key));
        match inputs {
            // DEL, UNLINK and MSET, which cluster clients also split by slot.
            Inputs::None => {
                let all_args = Vec::from_iter(args.skip(1).iter());
                for (key, key_args) in written_keys.iter().zip(all_args.chunks(all_args.len() / keys.len())) {
                    self.deferred_keys.remove(key);
                    self.outbox.add_request(key.target_db, &[&[&args[0]], key_args].concat());
                }
            }
            Inputs::DeclaredKeys if is_replayable && !is_cross_slot => {
                self.outbox
                    .begin_request(first_key.target_db, &first_key.name)
                    .extend_from_slice(raw_request);
            }
            _ => {
                self.deferred_keys.extend(written_keys);
                self.cross_slot_commands.extend(is_cross_slot.then(|| format_name(args)));
            }
        }
        self.write_count += 1;
        if self.recent_keys.len() == SAMPLE_KEY_COUNT {
            self.recent_keys.pop_front();
        }
        self.recent_keys.push_back(first_key);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE_DATABASE: DatabaseMap = DatabaseMap::All { target_count: 1 };

    fn list_deferred_keys(router: &Router) -> Vec<&str> {
        router.deferred_keys.iter().map(|key| str::from_utf8(&key.name).unwrap()).collect()
    }

    /// The slots of `a`, `b` and `c` are 15495, 3300 and 7365.
    fn route_commands(
        databases: DatabaseMap,
        source_slots: &str,
        commands: &str,
    ) -> Result<(Router, Vec<String>), String> {
        let outbox = Outbox::new([(0..=8191).into(), (8192..=16383).into()].iter());
        let mut router = Router::new(outbox, source_slots.parse().unwrap(), databases);
        let mut stream = RequestBatch::default();
        commands.split(", ").for_each(|command| encode_request(stream.get_input(), command.split(' ')));
        router.add_stream(&mut stream).map_err(|error| error.to_string())?;
        let format_batch = |batch: &Batch| {
            let lines = str::from_utf8(&batch.bytes).unwrap().lines();
            Vec::from_iter(lines.filter(|line| !line.starts_with(['*', '$']))).join(" ")
        };
        let batches = router.outbox.batches.iter().map(format_batch).collect();
        Ok((router, batches))
    }

    #[test]
    fn independent_keys_are_split_and_dependent_ones_deferred() {
        let commands =
            "MULTI, MSET a 1 b 2, EXEC, PING, RENAME {b}x {b}y, RENAME a c, INCR c, COPY c {c}x, DEL a";
        let (router, batches) = route_commands(ONE_DATABASE, "0-16383", commands).unwrap();
        assert_eq!(batches, ["MSET b 2 RENAME {b}x {b}y", "MSET a 1 DEL a"]);
        assert_eq!(list_deferred_keys(&router), ["c", "{c}x"]);
        assert_eq!(router.cross_slot_commands, BTreeSet::from(["RENAME".into()]));
    }

    #[test]
    fn only_the_selected_database_is_imported() {
        let commands = "SET a 0, FLUSHDB, VADD v, MOVE c 2, SELECT 2, SET b 2";
        let (router, batches) = route_commands(DatabaseMap::Only(2), "0-16383", commands).unwrap();
        assert_eq!(batches, ["SET b 2", ""]);
        assert_eq!(list_deferred_keys(&router), ["c"]);
    }

    #[test]
    fn databases_keep_their_indexes_if_the_target_has_them() {
        let commands = "SELECT 1, SET b 1, SET a 1, SELECT 0, SET b 0";
        let (_, batches) = route_commands(DatabaseMap::All { target_count: 2 }, "0-16383", commands).unwrap();
        assert_eq!(batches, ["SELECT 1 SET b 1 SELECT 0 SET b 0", "SELECT 1 SET a 1"]);
    }

    #[test]
    fn commands_that_cannot_be_followed_are_errors() {
        for (commands, expected) in [
            ("SELECT 1, SET b 1", "database 1"),
            ("MOVE b 3", "database 3"),
            ("SELECT 1, FLUSHALL", "ran FLUSHALL"),
            ("SWAPDB 1 0", "ran SWAPDB"),
            ("vadd b", "the command VADD"),
            ("SET a 1", "a slot that it does not own"),
            ("CLUSTER SYNCSLOTS CONF", "moving slots"),
        ] {
            let error = route_commands(ONE_DATABASE, "0-8191", commands).map(drop).unwrap_err();
            assert!(error.contains(expected), "{commands}: {error}");
        }
    }
}
