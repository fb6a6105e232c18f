//! Turns a repository's backup and archive into local snapshots of one point in time.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use kvd_slots::SlotSet;
use kvd_storage::aof::{Annotation, AnnotationLine, Span, SpanKind, Stamp, StreamPosition};
use kvd_storage::rdb::{Reader, Record, ValueOptions};

use super::catalog::{Backup, Catalog, Part, Segment, format_time};
use super::error::BackupError;
use super::repository::{MAX_CONCURRENT_REQUESTS, Repository};
use super::segment::take_frame;
use super::task::{PROGRESS_INTERVAL, Progress, log_line, run_blocking};
use super::verify::read_part;
use crate::check::to_file_error;
use crate::restore::output::OutputFile;
use crate::restore::{ReplayOptions, Until, restore_snapshot};
use crate::{Error, join_with_commas};

const BASE_FILE: &str = "backup.1.base.rdb";
const INCREMENTAL_FILE: &str = "backup.1.incr.aof";
const MANIFEST_FILE: &str = "backup.manifest";

/// A local snapshot, of which only the keys in `slots` count.
pub(super) struct SnapshotFile {
    pub path: PathBuf,
    pub slots: SlotSet,
}

/// What a restore reads from a repository.
pub(super) struct Plan<'a> {
    pub backup: &'a Backup,
    /// For each part.
    chains: Vec<Vec<&'a Segment>>,
    /// The time of the restored data.
    pub unix_micros: u64,
}

fn is_covered(catalog: &Catalog, backup: &Backup, until: Until) -> bool {
    match (until, &backup.parts[..]) {
        (Until::Time(time), _) => {
            (backup.end_micros..=catalog.archive.find_end_micros(backup)).contains(&(time.0 / 1000))
        }
        (Until::Offset(offset), [part]) => {
            (part.position.offset..=catalog.archive.find_end(part).offset).contains(&offset)
        }
        (Until::Offset(_), _) => false,
    }
}

/// Returns the id of one backup for each history that has `offset`. A new group, and a forced promotion, reuse
/// offsets. The backups of one history have chains with the same end.
fn list_histories(catalog: &Catalog, offset: u64) -> Vec<&str> {
    let mut ends = HashSet::new();
    let backups = catalog.backups.iter().rev().filter(|backup| {
        is_covered(catalog, backup, Until::Offset(offset))
            && ends.insert(catalog.archive.find_end(&backup.parts[0]))
    });
    backups.map(|backup| backup.id.as_str()).collect()
}

fn select_backup<'a>(
    catalog: &'a Catalog,
    id: Option<&str>,
    until: Option<Until>,
) -> Result<&'a Backup, BackupError> {
    let build_damage_error = |(id, problem): (&String, &String)| BackupError::UnusableBackup {
        id: id.clone(),
        problem: problem.clone(),
    };
    if let Some(id) = id.filter(|id| catalog.backups.iter().all(|backup| backup.id != *id)) {
        return Err(catalog
            .damaged
            .get_key_value(id)
            .map_or(BackupError::UnknownBackup(id.into()), build_damage_error));
    }
    let mut candidates = catalog.backups.iter().filter(|backup| id.is_none_or(|id| backup.id == id));
    match (until, id) {
        (Some(Until::Offset(_)), _) if candidates.clone().all(|backup| backup.parts.len() > 1) => {
            Err(BackupError::OffsetInCluster)
        }
        (Some(Until::Offset(offset)), None)
            if let ids @ [_, _, ..] = &list_histories(catalog, offset)[..] =>
        {
            Err(BackupError::AmbiguousOffset { offset, ids: join_with_commas(ids) })
        }
        (Some(until), _) => candidates.rfind(|backup| is_covered(catalog, backup, until)).ok_or_else(|| {
            let windows = catalog.list_windows();
            let ranges = windows
                .iter()
                .map(|window| [window.start_micros, window.end_micros].map(format_time).join(" to "));
            BackupError::NotCovered { target: until.to_string(), windows: join_with_commas(ranges) }
        }),
        (None, Some(id)) => candidates.next().ok_or(BackupError::UnknownBackup(id.into())),
        (None, None) => {
            // Restoring an older point than the newest needs `--until` or `--backup`.
            let backup = catalog.find_latest().expect("the caller has checked that there is a backup");
            let end_micros = catalog.archive.find_end_micros(backup);
            let end_id = Backup::build_id(end_micros, 0);
            match catalog.damaged.last_key_value().filter(|(id, _)| **id >= end_id) {
                Some(damaged) => Err(build_damage_error(damaged)),
                None if catalog.archive.has_writes_after(backup) => {
                    Err(BackupError::GapAtEnd(format_time(end_micros)))
                }
                None => Ok(backup),
            }
        }
    }
}

impl<'a> Plan<'a> {
    /// A backup `id` without `until` is restored without the archive. `catalog` must have a backup.
    pub fn build(catalog: &'a Catalog, id: Option<&str>, until: Option<Until>) -> Result<Self, BackupError> {
        let backup = select_backup(catalog, id, until)?;
        let archive = &catalog.archive;
        let build_chain = |part: &Part| {
            let mut is_complete = match until {
                Some(Until::Time(time)) => {
                    archive.find_end_micros(backup) == backup.end_micros && time.0 / 1000 == backup.end_micros
                }
                Some(Until::Offset(offset)) => offset == part.position.offset,
                None => id.is_some(),
            };
            let segments = archive.iter_chain(&part.position).map(|index| &archive.segments[index]);
            Vec::from_iter(segments.take_while(|segment| {
                let reaches_target = match until {
                    Some(Until::Time(time)) => segment.end_micros >= time.0.div_ceil(1000),
                    Some(Until::Offset(offset)) => segment.end.offset >= offset,
                    None => false,
                };
                !std::mem::replace(&mut is_complete, reaches_target)
            }))
        };
        let chains = Vec::from_iter(backup.parts.iter().map(build_chain));
        let unix_micros = match until {
            Some(Until::Time(time)) => time.0 / 1000,
            _ => chains
                .iter()
                .map(|chain| chain.last().map_or(0, |segment| segment.end_micros))
                .min()
                .unwrap_or(0)
                .max(backup.end_micros),
        };
        Ok(Self { backup, chains, unix_micros })
    }

    /// Writes one snapshot for each part into `directory`. A part with segments is replayed in memory.
    pub async fn fetch_snapshots(
        &self,
        repository: &Repository,
        replay: &ReplayOptions,
        directory: &Path,
    ) -> Result<Vec<SnapshotFile>, Error> {
        let mut snapshots = Vec::new();
        for (part, chain) in self.backup.parts.iter().zip(&self.chains) {
            let part_directory = directory.join(part.index.to_string());
            fs::create_dir(&part_directory).map_err(to_file_error(&part_directory))?;
            let base_path = part_directory.join(BASE_FILE);
            let mut base = File::create(&base_path).map_err(to_file_error(&base_path))?;
            let progress = &Progress::default();
            let write_chunk =
                async |chunk: Vec<u8>| base.write_all(&chunk).map_err(to_file_error(&base_path));
            let read = read_part(repository, &self.backup.id, part, progress, write_chunk);
            progress.report_during("reading the backup", Some(part.size_bytes), read).await?;
            let output_path = directory.join(format!("{}.rdb", part.index));
            let path = if !chain.is_empty() {
                self.write_aof(repository, part, chain, &part_directory).await?;
                replay_source(&part_directory, &output_path, replay.clone()).await?;
                let _ = fs::remove_dir_all(&part_directory);
                output_path
            } else if replay.shift_ttls {
                replay_source(&base_path, &output_path, ReplayOptions { until: None, ..replay.clone() })
                    .await?;
                output_path
            } else {
                base_path
            };
            snapshots.push(SnapshotFile { path, slots: part.slots.clone() });
        }
        Ok(snapshots)
    }

    /// Makes `directory`, which has the base file, an AOF directory.
    async fn write_aof(
        &self,
        repository: &Repository,
        part: &Part,
        chain: &[&Segment],
        directory: &Path,
    ) -> Result<(), Error> {
        let manifest = format!("file {BASE_FILE} seq 1 type b\nfile {INCREMENTAL_FILE} seq 1 type i\n");
        fs::write(directory.join(MANIFEST_FILE), manifest).map_err(to_file_error(directory))?;
        let path = directory.join(INCREMENTAL_FILE);
        let file = BufWriter::with_capacity(1 << 20, File::create(&path).map_err(to_file_error(&path))?);
        let mut writer = AofWriter { file, file_offset: 0 };
        // One id stands for the whole chain, which has no dropped write.
        let build_position = |offset| {
            Annotation::Position(StreamPosition {
                replication_id: part.position.replication_id.clone(),
                offset,
                ..StreamPosition::default()
            })
        };
        let mut select = Vec::new();
        kvd_resp::encode_request(
            &mut select,
            [&b"SELECT"[..], &read_selected_db(&directory.join(BASE_FILE))?],
        );
        writer
            .write_line(build_position(part.position.offset), Some(Stamp::at(self.backup.start_micros)), &[])
            .map_err(to_file_error(&path))?;
        writer
            .write_line(Annotation::Span(Span::from_bytes(&select, SpanKind::Local)), None, &select)
            .map_err(to_file_error(&path))?;

        let progress = &Progress::default();
        let copy_segments = async {
            let reads = stream::iter(chain).map(async |segment| {
                repository.read_segment(segment).await.map(|contents| (segment, contents))
            });
            let mut reads = std::pin::pin!(reads.buffered(MAX_CONCURRENT_REQUESTS));
            let mut written_offset = part.position.offset;
            while let Some((segment, contents)) = reads.try_next().await? {
                progress.add_bytes(contents.len());
                let (mut offset, mut remainder) = (segment.start.offset, &contents[..]);
                while let Some(frame) = take_frame(&mut remainder) {
                    // A segment may begin before the base, or before the end of another archiver's segment.
                    let units =
                        frame.units.get(written_offset.saturating_sub(offset) as usize..).unwrap_or_default();
                    offset += frame.units.len() as u64;
                    if units.is_empty() {
                        continue;
                    }
                    let stamp = Stamp::at(frame.unix_micros);
                    if frame.is_time_imprecise {
                        writer
                            .write_line(
                                build_position(written_offset),
                                Some(Stamp { follows_gap: true, ..stamp }),
                                &[],
                            )
                            .map_err(to_file_error(&path))?;
                    }
                    writer
                        .write_line(
                            Annotation::Span(Span::from_bytes(units, SpanKind::Stream)),
                            Some(stamp),
                            units,
                        )
                        .map_err(to_file_error(&path))?;
                    written_offset = offset;
                }
                if written_offset != segment.end.offset {
                    let file = repository.format_path(&repository.get_segment_path(segment));
                    return Err(
                        BackupError::Damaged { file, problem: "its length does not match its name" }.into()
                    );
                }
            }
            writer.file.flush().map_err(to_file_error(&path))
        };
        progress.report_during("reading the archive", None, copy_segments).await
    }
}

struct AofWriter {
    file: BufWriter<File>,
    file_offset: u64,
}

impl AofWriter {
    /// Writes an annotation line, and the `commands` that it describes.
    fn write_line(
        &mut self,
        annotation: Annotation,
        stamp: Option<Stamp>,
        commands: &[u8],
    ) -> io::Result<()> {
        let mut line = Vec::new();
        AnnotationLine { annotation, unsynced_bytes: 0, stamp }.write(self.file_offset, &mut line);
        self.file_offset += (line.len() + commands.len()) as u64;
        self.file.write_all(&line).and_then(|()| self.file.write_all(commands))
    }
}

/// Returns the index of the database that the stream has selected at the snapshot's position, as text.
fn read_selected_db(path: &Path) -> Result<Vec<u8>, Error> {
    let to_error =
        |cause| BackupError::InvalidSnapshot { file: path.display().to_string(), cause: Box::new(cause) };
    let mut source = BufReader::new(File::open(path).map_err(to_file_error(path))?);
    let mut reader = Reader::new(&mut source, ValueOptions::default()).map_err(to_error)?;
    while let Record::Aux(name, value) = reader.next_record().map_err(to_error)? {
        if name == b"repl-stream-db" {
            return Ok(value);
        }
    }
    Ok(b"0".into())
}

/// Writes the snapshot that results from a server's files, or from those of [`Plan::write_aof`].
pub(super) async fn replay_source(source: &Path, output: &Path, replay: ReplayOptions) -> Result<(), Error> {
    let (source, output_file) = (source.to_owned(), OutputFile::create(output)?);
    let report =
        run_blocking(move || restore_snapshot(&source, output_file, &replay, PROGRESS_INTERVAL)).await?;
    report.notes.iter().for_each(log_line);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::catalog::Archive;
    use crate::backup::catalog::tests::{create_backup, create_segment};

    #[test]
    fn offset_that_two_histories_have_needs_a_backup_id() {
        let backups = vec![create_backup('a', 10), create_backup('a', 12), create_backup('b', 20)];
        let segments = vec![create_segment(('a', 10), ('a', 30)), create_segment(('b', 20), ('b', 40))];
        let catalog = Catalog { backups, archive: Archive::new(segments), ..Catalog::default() };
        let ids = Vec::from_iter(catalog.backups.iter().map(|backup| backup.id.as_str()));
        let select_id = |id, offset| {
            let result = select_backup(&catalog, id, Some(Until::Offset(offset)));
            result.map(|backup| backup.id.as_str()).map_err(|error| error.to_string())
        };
        assert_eq!(select_id(None, 15), Ok(ids[1]));
        assert_eq!(select_id(None, 35), Ok(ids[2]));
        assert_eq!(select_id(Some(ids[1]), 25), Ok(ids[1]));
        let error = select_id(None, 25).unwrap_err();
        assert!(error.contains(&format!("{}, {}", ids[2], ids[1])), "{error}");
    }
}
