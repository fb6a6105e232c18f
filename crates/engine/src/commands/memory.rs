//! OBJECT and MEMORY: the encoding and memory usage of values.

use kvd_resp::{Args, Reply};
use kvd_storage::types::{Hash, List, Set, SortedSet, Str, Stream};
use kvd_storage::{Entry, Kind, memory};
use ref_cast::RefCast;

use super::info::format_human_bytes;
use crate::db::AccessTracker;
use crate::dispatch::command::DataHandler;
use crate::parse::{self, to_keyword};
use crate::{ClientKind, Command, Context, Db, Engine, Error, KeyAccess, Result};

/// The average hash table overhead per key.
const SLOT_BYTES: usize = 9;

const fn define_key_inspection_command(name: &'static str, arity: isize, handler: DataHandler) -> Command {
    Command::read(name, arity, handler).key(2, KeyAccess::METADATA)
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::container("object", &[
        define_key_inspection_command("encoding", 3, |cx, args| inspect_key(cx, args, |_, entry, reply| Ok(reply.write_bulk(get_encoding(entry)))))
            .doc("key", "Returns the encoding of a value."),
        define_key_inspection_command("refcount", 3, |cx, args| inspect_key(cx, args, |_, _, reply| Ok(reply.write_int(1))))
            .doc("key", "Returns 1 for any key that exists."),
        define_key_inspection_command("idletime", 3, |cx, args| inspect_key(cx, args, idletime)).doc("key", "Returns the seconds since a key was used."),
        define_key_inspection_command("freq", 3, |cx, args| inspect_key(cx, args, freq)).doc("key", "Returns a key's logarithmic access counter."),
    ]).doc("", "Describes how a value is stored."),
    Command::container("memory", &[
        define_key_inspection_command("usage", -3, usage).doc("key [SAMPLES count]", "Estimates the memory usage of a key in bytes."),
        Command::engine("stats", 2, stats).doc("", "Returns memory usage by category."),
        Command::engine("doctor", 2, doctor).doc("", "Returns a readable report on memory usage."),
        Command::engine("purge", 2, |engine, _| Ok(engine.cx.reply.write_ok())).doc("", "Does nothing: free pages are released automatically."),
        Command::engine("malloc-stats", 2, malloc_stats)
            .doc("", "Returns the allocator's totals."),
    ]).doc("", "Reports memory usage."),
];

pub fn get_encoding(entry: &Entry) -> &'static str {
    match entry.kind() {
        Kind::String => Str::ref_cast(entry).encoding(),
        Kind::List => List::ref_cast(entry).encoding(),
        Kind::Set => Set::ref_cast(entry).encoding(),
        Kind::SortedSet => SortedSet::ref_cast(entry).encoding(),
        Kind::Hash => Hash::ref_cast(entry).encoding(),
        Kind::Stream => Stream::ref_cast(entry).encoding(),
        Kind::Module | Kind::Bloom => "raw",
    }
}

fn inspect_key(
    cx: &mut Context,
    args: Args,
    write: impl FnOnce(&Db, &Entry, &mut Reply) -> Result,
) -> Result {
    cx.db.lookup_metadata(&args[2]);
    match cx.db.peek_entry(&args[2]) {
        Some(entry) => write(&cx.db, entry, &mut cx.reply),
        None => Ok(cx.reply.write_null()),
    }
}

fn idletime(db: &Db, entry: &Entry, reply: &mut Reply) -> Result {
    if db.access_tracker.is_lfu {
        return Err(Error::new("ERR An LFU maxmemory policy is selected, idle time not tracked."));
    }
    Ok(reply.write_int(AccessTracker::decode_idle_seconds(entry.access(), db.now).into()))
}

fn freq(db: &Db, entry: &Entry, reply: &mut Reply) -> Result {
    if !db.access_tracker.is_lfu {
        return Err(Error::new("ERR An LFU maxmemory policy is not selected, access frequency not tracked."));
    }
    Ok(reply.write_int(db.access_tracker.decode_frequency(entry.access(), db.now).into()))
}

fn usage(cx: &mut Context, args: Args) -> Result {
    let mut options = args.skip(3);
    let mut sample_count = 5;
    while let Some(option) = options.pop_front() {
        let count =
            options.pop_front().filter(|_| *to_keyword(option) == *b"samples").ok_or(Error::SYNTAX)?;
        sample_count = usize::try_from(parse::parse_int(count)?).map_err(|_| Error::SYNTAX)?;
    }
    let sample_count = if sample_count == 0 { usize::MAX } else { sample_count };
    inspect_key(cx, args, |db, entry, reply| {
        Ok(reply.write_count(entry.estimate_full_memory(db.index, sample_count).saturating_add(SLOT_BYTES)))
    })
}

/// Heap usage by category.
pub struct MemoryBreakdown {
    pub used_bytes: usize,
    pub peak_bytes: usize,
    pub startup_bytes: usize,
    pub backlog_bytes: usize,
    pub replica_bytes: usize,
    pub client_bytes: usize,
    pub overhead_bytes: usize,
    pub dataset_bytes: usize,
}

impl MemoryBreakdown {
    pub fn from_engine(engine: &Engine) -> Self {
        let used_bytes = memory::used_bytes();
        let startup_bytes = engine.stats.startup_memory;
        let backlog_bytes = engine.host.replication().map_or(0, |sink| sink.get_backlog_bytes());
        let replica_bytes = engine.host.replication().map_or(0, |sink| sink.get_replica_buffer_bytes());
        let client_bytes = engine
            .sessions
            .clients
            .iter_unordered()
            .filter(|client| client.kind != ClientKind::Replica)
            .map(crate::Client::estimate_memory)
            .sum();
        let table_overhead: usize =
            engine.cx.db.keyspace().databases().iter().map(|database| database.overhead_bytes()).sum();
        let overhead_bytes = startup_bytes + backlog_bytes + replica_bytes + client_bytes + table_overhead;
        let peak_bytes = engine.stats.peak_memory.max(used_bytes);
        let dataset_bytes = used_bytes.saturating_sub(overhead_bytes);
        Self {
            used_bytes,
            peak_bytes,
            startup_bytes,
            backlog_bytes,
            replica_bytes,
            client_bytes,
            overhead_bytes,
            dataset_bytes,
        }
    }

    pub fn compute_peak_percentage(&self) -> f64 {
        100.0 * self.used_bytes as f64 / self.peak_bytes.max(1) as f64
    }

    pub fn compute_dataset_percentage(&self) -> f64 {
        100.0 * self.dataset_bytes as f64 / self.used_bytes.saturating_sub(self.startup_bytes).max(1) as f64
    }
}

fn stats(engine: &mut Engine, _: Args) -> Result {
    let memory = MemoryBreakdown::from_engine(engine);
    let key_count = engine.cx.db.keyspace().key_count();
    let resident = engine.platform.process.get_resident_bytes();
    let counts = [
        ("peak.allocated", memory.peak_bytes),
        ("total.allocated", memory.used_bytes),
        ("startup.allocated", memory.startup_bytes),
        ("replication.backlog", memory.backlog_bytes),
        ("clients.slaves", memory.replica_bytes),
        ("clients.normal", memory.client_bytes),
        ("overhead.total", memory.overhead_bytes),
        ("keys.count", key_count),
        (
            "keys.bytes-per-key",
            memory.used_bytes.saturating_sub(memory.startup_bytes).checked_div(key_count).unwrap_or(0),
        ),
        ("dataset.bytes", memory.dataset_bytes),
        ("fragmentation.bytes", resident.saturating_sub(memory.used_bytes)),
    ];
    let ratios = [
        ("dataset.percentage", memory.compute_dataset_percentage()),
        ("peak.percentage", memory.compute_peak_percentage()),
        ("fragmentation", resident as f64 / memory.used_bytes.max(1) as f64),
    ];
    let databases = engine.cx.db.keyspace().databases().iter().enumerate();
    let databases: Vec<_> = databases.filter(|(_, database)| database.key_count() > 0).collect();
    engine.cx.reply.begin_map(counts.len() + ratios.len() + databases.len());
    for (name, count) in counts {
        engine.cx.reply.write_bulk(name);
        engine.cx.reply.write_count(count);
    }
    for (db, database) in databases {
        engine.cx.reply.write_bulk(format!("db.{db}"));
        engine.cx.reply.begin_map(2);
        for (name, bytes) in
            [("overhead.hashtable.main", database.overhead_bytes()), ("overhead.hashtable.expires", 0)]
        {
            engine.cx.reply.write_bulk(name);
            engine.cx.reply.write_count(bytes);
        }
    }
    for (name, ratio) in ratios {
        engine.cx.reply.write_bulk(name);
        engine.cx.reply.write_double(ratio);
    }
    Ok(())
}

fn malloc_stats(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_text(format!(
        "jemalloc: {} bytes allocated, {} resident\n",
        memory::used_bytes(),
        engine.platform.process.get_resident_bytes()
    ));
    Ok(())
}

fn doctor(engine: &mut Engine, _: Args) -> Result {
    let memory = MemoryBreakdown::from_engine(engine);
    engine.cx.reply.write_text(format!(
        "Resident memory: {}. Used memory: {}. Peak used memory: {}.\n\
         Dataset: {}. Client buffers: {}. Replication buffers: {}.\n",
        format_human_bytes(engine.platform.process.get_resident_bytes()),
        format_human_bytes(memory.used_bytes),
        format_human_bytes(memory.peak_bytes),
        format_human_bytes(memory.dataset_bytes),
        format_human_bytes(memory.client_bytes),
        format_human_bytes(memory.backlog_bytes + memory.replica_bytes),
    ));
    Ok(())
}
