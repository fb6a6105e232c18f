//! Backs up damaged files, and then makes them loadable.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use kvd_atomic_file::get_directory;
use kvd_storage::aof::{self, Manifest};
use kvd_storage::rdb::{Header, Writer};
use serde::Serialize;

use super::report::{RepairAction, Report, format_size, serialize_path};
use super::targets::{BACKUP_DIRECTORY_PREFIX, Target, find_aof_manifests};
use super::{CheckError, Options, snapshot, to_file_error};
use crate::Error;

/// What `--repair` did.
#[derive(Serialize)]
pub struct Repair {
    /// The finding that the repair resolved.
    pub problem: String,
    /// What the repair did to the data.
    #[serde(rename = "outcome")]
    pub description: String,
    /// The directory that holds the original files.
    #[serde(serialize_with = "serialize_path")]
    #[serde(rename = "originals")]
    pub backup_directory: PathBuf,
}

/// Locks the directories of `targets`. No server can start on them until the returned files are closed.
pub fn lock_directories(targets: &[Target]) -> Result<Vec<File>, Error> {
    let mut directories = BTreeSet::new();
    for Target::Snapshot(path) | Target::SingleFileAof(path) | Target::Manifest(path) in targets {
        let directory = get_directory(path).canonicalize().map_err(to_file_error(path))?;
        // A server with an AOF locks only the AOF directory, but writes its snapshots to the parent.
        directories.extend(
            find_aof_manifests(&directory)
                .iter()
                .filter_map(|manifest| get_directory(manifest).canonicalize().ok()),
        );
        directories.insert(directory);
    }
    directories.into_iter().map(lock_directory).collect()
}

fn lock_directory(directory: PathBuf) -> Result<File, Error> {
    let file = File::open(&directory).map_err(to_file_error(&directory))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(CheckError::DirectoryInUse(directory).into()),
        Err(TryLockError::Error(cause)) => Err(Error::File { path: directory, cause }),
    }
}

/// Returns `None` if `report` has no finding, or the finding is not repairable.
pub fn repair_files(report: &Report, options: &Options) -> Result<Option<Repair>, Error> {
    let Some(finding) = &report.finding else { return Ok(None) };
    let path = &finding.file;
    let to_error = to_file_error(&finding.file);
    let (backup_directory, description) = match &finding.repair_action {
        RepairAction::None => return Ok(None),
        RepairAction::TruncateTail(torn_tail) => {
            let backup_directory = back_up_files(&[path])?;
            aof::repair_torn_tail(path, torn_tail).map_err(to_error)?;
            (backup_directory, "the AOF now ends with its last complete write".into())
        }
        RepairAction::TruncateAtOffset { offset, manifest } => {
            let affected_files = Vec::from_iter(report.files.iter().skip_while(|file| file.path != *path));
            let mut modified_paths = Vec::from_iter(affected_files.iter().map(|file| &file.path));
            let manifest = manifest.as_ref().filter(|_| affected_files.len() > 1);
            modified_paths.extend(manifest.map(|_| &report.path));
            let backup_directory = back_up_files(&modified_paths)?;
            // Remove the later files first. Otherwise a crash would leave a loadable AOF with a gap.
            if let Some(manifest) = manifest {
                remove_last_incremental_files(&report.path, manifest.clone(), affected_files.len() - 1)
                    .map_err(to_file_error(&report.path))?;
            }
            aof::truncate_at_corruption(path, *offset).map_err(to_error)?;
            let lost_bytes =
                affected_files.iter().map(|file| file.size_bytes).sum::<u64>().saturating_sub(*offset);
            (
                backup_directory,
                format!(
                    "the last {} of the AOF were removed, with all writes in them",
                    format_size(lost_bytes)
                ),
            )
        }
        RepairAction::Salvage { functions, module_aux, version } => {
            let backup_directory = back_up_files(&[path])?;
            // The header has no replication id, because no master ever had exactly this data set.
            let header = Header {
                functions: functions.clone(),
                module_aux: module_aux[..].into(),
                version: *version,
                is_compressed: true,
                has_checksum: true,
                ..Header::default()
            };
            salvage_snapshot(path, &header, options)?;
            let description =
                "the snapshot now has the readable keys; no checksum verified them, so some may be corrupt";
            (backup_directory, description.into())
        }
    };
    Ok(Some(Repair {
        problem: format!("{}: {}", path.display(), finding.message),
        description,
        backup_directory,
    }))
}

/// Copies `paths` into a new sibling directory, and returns it.
fn back_up_files(paths: &[&PathBuf]) -> Result<PathBuf, Error> {
    let parent = get_directory(paths[0]);
    let mut directories = (1..).map(|suffix| parent.join(format!("{BACKUP_DIRECTORY_PREFIX}{suffix}")));
    let directory = directories
        .find(|directory| directory.symlink_metadata().is_err())
        .expect("the range of suffixes is unbounded");
    let to_error = |cause| CheckError::Backup { directory: directory.clone(), cause };
    fs::create_dir(&directory).map_err(to_error)?;
    let copy_files = || {
        for path in paths {
            let backup_path = directory.join(path.file_name().unwrap_or_default());
            fs::copy(path, &backup_path)?;
            File::open(backup_path)?.sync_all()?;
        }
        [&directory, parent].into_iter().try_for_each(|directory: &Path| File::open(directory)?.sync_all())
    };
    // A partial backup could be mistaken for the original.
    copy_files().inspect_err(|_| _ = fs::remove_dir_all(&directory)).map_err(to_error)?;
    Ok(directory)
}

fn remove_last_incremental_files(path: &Path, mut manifest: Manifest, file_count: usize) -> io::Result<()> {
    let removed_files = manifest.incremental_files.split_off(manifest.incremental_files.len() - file_count);
    kvd_atomic_file::replace(path, manifest.to_text().as_bytes())?;
    removed_files.iter().try_for_each(|entry| fs::remove_file(get_directory(path).join(&entry.name)))
}

fn salvage_snapshot(path: &Path, header: &Header, options: &Options) -> Result<(), Error> {
    // If `path` is a symbolic link, replace its target.
    let file = path.canonicalize().and_then(|path| kvd_atomic_file::create_replacement(&path));
    let mut writer = file.and_then(|file| Writer::new(file, header)).map_err(to_file_error(path))?;
    let mut write_result = Ok(());
    snapshot::read_snapshot(path, options, |db, entry| {
        if write_result.is_ok() {
            write_result = writer.write_entry(db as usize, entry);
        }
    })?;
    write_result.and_then(|()| writer.finish()?.commit()).map_err(to_file_error(path))
}
