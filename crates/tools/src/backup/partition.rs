//! Rewrites snapshots as one for each shard of another slot layout. It holds one value at a time.
//!
//! The results have no replication position, so no server mistakes them for a point of its stream.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};

use kvd_slots::{SLOT_COUNT, SlotSet, compute_slot};
use kvd_storage::rdb::{
    DatabaseSize, Header, ModuleAuxRecord, Reader, Record, ValueOptions, Version, Writer,
};

use super::error::BackupError;
use super::fetch::SnapshotFile;
use super::task::{Progress, log_line};
use crate::Error;
use crate::check::to_file_error;

/// Larger indexes get no size hint. The server decides whether it has the database.
const MAX_HINTED_DATABASES: usize = 1024;

/// The snapshot for one shard.
pub(super) struct ShardFile {
    pub path: PathBuf,
    pub key_count: u64,
    /// Those of its keys whose TTL has ended.
    pub expired_count: u64,
}

/// Calls `visit` with each record other than a key outside the file's slots. With a key it passes the database
/// and the slot.
fn read_records(
    file: &SnapshotFile,
    progress: &Progress,
    mut visit: impl FnMut(Record, usize, usize) -> Result<(), Error>,
) -> Result<(), Error> {
    let to_error = |cause| BackupError::InvalidSnapshot {
        file: file.path.display().to_string(),
        cause: Box::new(cause),
    };
    let mut source =
        BufReader::with_capacity(1 << 20, File::open(&file.path).map_err(to_file_error(&file.path))?);
    let mut reader = Reader::new(&mut source, ValueOptions::default()).map_err(to_error)?;
    let (mut db, mut offset) = (0, 0);
    loop {
        let record = reader.next_record().map_err(to_error)?;
        progress.add_bytes((reader.offset() - std::mem::replace(&mut offset, reader.offset())) as usize);
        match &record {
            Record::End => return Ok(()),
            Record::Select(index) => db = *index as usize,
            Record::Key(entry, _) => {
                let slot = compute_slot(entry.key());
                if file.slots.contains(slot) {
                    visit(record, db, slot.into())?;
                }
            }
            _ => visit(record, db, 0)?,
        }
    }
}

fn get_library_name(source: &[u8]) -> &[u8] {
    let first_line = source.split(|&byte| byte == b'\n').next().unwrap_or_default();
    first_line.split(u8::is_ascii_whitespace).find_map(|word| word.strip_prefix(b"name=")).unwrap_or(source)
}

/// `layout` has the slots of each shard, and must cover all slots. Every shard gets all functions, and the
/// modules' global data of the source that has most of its slots. `unix_micros` is the time of the data.
pub(super) fn partition_snapshots(
    sources: &[SnapshotFile],
    layout: &[SlotSet],
    unix_micros: Option<u64>,
    directory: &Path,
    progress: &Progress,
) -> Result<Vec<ShardFile>, Error> {
    let mut shard_by_slot = vec![0; SLOT_COUNT];
    for (index, slots) in layout.iter().enumerate() {
        slots.iter().for_each(|slot| shard_by_slot[usize::from(slot)] = index);
    }
    let create_file = |index| ShardFile {
        path: directory.join(format!("shard-{index}.rdb")),
        key_count: 0,
        expired_count: 0,
    };
    let mut files = Vec::from_iter((0..layout.len()).map(create_file));
    let mut headers =
        vec![Header { is_compressed: true, has_checksum: true, ..Header::default() }; layout.len()];
    let mut libraries = BTreeMap::<Vec<u8>, Vec<u8>>::new();
    let mut module_aux: Vec<Vec<ModuleAuxRecord>> = vec![Vec::new(); sources.len()];
    let now = kvd_net::unix_millis();

    // A header precedes the keys, but depends on them.
    for (source, module_aux) in sources.iter().zip(&mut module_aux) {
        read_records(source, progress, |record, db, slot| {
            match record {
                Record::Key(entry, _) => {
                    let (header, file) = (&mut headers[shard_by_slot[slot]], &mut files[shard_by_slot[slot]]);
                    header.version = header.version.max(Version::for_entry(&entry));
                    file.key_count += 1;
                    file.expired_count += u64::from(entry.is_expired(now));
                    if db < MAX_HINTED_DATABASES {
                        let sizes = &mut header.database_sizes;
                        sizes.resize(sizes.len().max(db + 1), DatabaseSize::default());
                        sizes[db].key_count += 1;
                        sizes[db].expiring_key_count += usize::from(entry.expiry().is_some());
                    }
                }
                Record::Function(code) => {
                    let name = get_library_name(&code);
                    if *libraries.entry(name.into()).or_insert_with(|| code.clone()) != code {
                        log_line(format_args!(
                            "the shards have different versions of the library {}; the first is restored",
                            name.escape_ascii()
                        ));
                    }
                }
                Record::ModuleAux(aux) => module_aux.push(*aux),
                _ => {}
            }
            Ok(())
        })?;
    }

    let mut writers = Vec::new();
    for ((mut header, file), slots) in headers.into_iter().zip(&files).zip(layout) {
        let aux_source =
            sources.iter().zip(&module_aux).max_by_key(|(source, _)| source.slots.intersection(slots).len());
        header.module_aux = aux_source.map(|(_, records)| records.as_slice().into()).unwrap_or_default();
        header.functions = libraries.values().cloned().collect();
        header.push_aux("kvd-ver", kvd_engine::KVD_VERSION);
        header.push_aux("ctime", unix_micros.map_or(now / 1000, |time| time / 1_000_000));
        let writer = File::create(&file.path).and_then(|output| Writer::new(BufWriter::new(output), &header));
        writers.push(writer.map_err(to_file_error(&file.path))?);
    }
    for source in sources {
        read_records(source, progress, |record, db, slot| match (record, shard_by_slot[slot]) {
            (Record::Key(entry, _), index) => {
                writers[index].write_entry(db, &entry).map_err(to_file_error(&files[index].path))
            }
            _ => Ok(()),
        })?;
    }
    for (writer, file) in writers.into_iter().zip(&files) {
        writer.finish().map_err(to_file_error(&file.path))?;
    }
    Ok(files)
}
