//! Resolves a path to the snapshots and AOFs to check.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use kvd_atomic_file::get_directory;
use kvd_storage::aof::Manifest;

use super::{CheckError, to_file_error};
use crate::Error;

/// The name prefix of the directories in which a repair backs up the original files.
pub const BACKUP_DIRECTORY_PREFIX: &str = "before-repair-";

/// A snapshot or AOF that gets one report.
pub enum Target {
    Snapshot(PathBuf),
    SingleFileAof(PathBuf),
    Manifest(PathBuf),
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|actual| actual == extension)
}

fn list_directory(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Skips the temporary files that a crash can leave behind.
fn filter_by_extension<'a>(paths: &'a [PathBuf], extension: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
    let is_temporary = |path: &Path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"temp-") || name.starts_with(b".")
    };
    paths
        .iter()
        .filter(move |path| has_extension(path, extension) && path.is_file() && !is_temporary(path))
        .cloned()
}

/// Returns none if `directory` is unreadable, as `lost+found` is.
fn find_manifests(directory: &Path) -> Vec<PathBuf> {
    filter_by_extension(&list_directory(directory).unwrap_or_default(), "manifest").collect()
}

/// Returns the manifests in the subdirectories of a server's data directory.
pub fn find_aof_manifests(directory: &Path) -> Vec<PathBuf> {
    let is_not_backup = |path: &PathBuf| {
        !path
            .file_name()
            .unwrap_or_default()
            .as_encoded_bytes()
            .starts_with(BACKUP_DIRECTORY_PREFIX.as_bytes())
    };
    list_directory(directory)
        .unwrap_or_default()
        .into_iter()
        .filter(is_not_backup)
        .flat_map(|path| find_manifests(&path))
        .collect()
}

/// Returns at least one target.
pub fn find_targets(path: &Path) -> Result<Vec<Target>, Error> {
    let metadata = fs::metadata(path).map_err(to_file_error(path))?;
    if metadata.is_file() {
        return Ok(vec![classify_file(path).map_err(to_file_error(path))?]);
    }
    if !metadata.is_dir() {
        return Err(CheckError::UnsupportedFileType(path.into()).into());
    }
    let targets = find_directory_targets(path).map_err(to_file_error(path))?;
    if targets.is_empty() {
        return Err(CheckError::NoDataFiles(path.into()).into());
    }
    Ok(targets)
}

fn find_directory_targets(directory: &Path) -> io::Result<Vec<Target>> {
    let paths = list_directory(directory)?;
    let mut targets = Vec::from_iter(filter_by_extension(&paths, "manifest").map(Target::Manifest));
    // In an AOF directory, the other files are current or obsolete parts of that AOF.
    if targets.is_empty() {
        let aof_files = filter_by_extension(&paths, "aof");
        let snapshots = filter_by_extension(&paths, "rdb");
        targets.extend(find_aof_manifests(directory).into_iter().map(Target::Manifest));
        targets.extend(aof_files.map(Target::SingleFileAof).chain(snapshots.map(Target::Snapshot)));
    }
    Ok(targets)
}

fn classify_file(path: &Path) -> io::Result<Target> {
    // A file of a multi-part AOF is checked with its manifest: repairing it alone would leave a gap in the
    // AOF.
    let lists_file = |manifest: &PathBuf| {
        Manifest::read(manifest).is_ok_and(|manifest| {
            manifest.entries().any(|entry| path.file_name() == Some(entry.name.as_ref()))
        })
    };
    if let Some(manifest) = find_manifests(get_directory(path)).into_iter().find(lists_file) {
        return Ok(Target::Manifest(manifest));
    }
    let mut prefix = Vec::new();
    let path = path.to_owned();
    File::open(&path)?.take(16).read_to_end(&mut prefix)?;
    Ok(
        if has_extension(&path, "manifest")
            || prefix.starts_with(b"file ")
            || prefix.starts_with(b"# kvd log")
        {
            Target::Manifest(path)
        } else if has_extension(&path, "aof")
            || matches!(prefix[..], [b'*' | b'#', ..]) && !has_extension(&path, "rdb")
        {
            Target::SingleFileAof(path)
        } else {
            Target::Snapshot(path)
        },
    )
}
