//! Finds the files of an AOF and of its history.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};

use kvd_atomic_file::get_directory;
use kvd_storage::aof::{Manifest, ManifestError, list_retained_paths};

use super::RestoreError;
use crate::Error;
use crate::check::targets::{Target, find_targets};
use crate::check::to_file_error;

/// A base file, and the incremental files that follow it.
pub struct Generation {
    pub paths: Vec<PathBuf>,
    /// The index of the first incremental file. A single-file AOF counts as one.
    pub first_incremental_index: usize,
    /// Empty for a retained generation, so that a server can still free its space.
    open_files: Vec<File>,
}

impl Generation {
    fn new(paths: Vec<PathBuf>, has_base: bool) -> Self {
        Self { paths, first_incremental_index: has_base.into(), open_files: Vec::new() }
    }

    pub fn from_snapshot(path: &Path) -> Self {
        Self::new(vec![path.into()], true)
    }

    fn from_manifest(path: &Path, manifest: &Manifest) -> Self {
        Self::new(manifest.resolve_paths(get_directory(path)), manifest.base.is_some())
    }

    /// Keeps the files readable after a rewrite has removed them.
    fn keep_open(self) -> Result<Self, Error> {
        let open_files = self.paths.iter().map(|path| File::open(path).map_err(to_file_error(path)));
        Ok(Self { open_files: open_files.collect::<Result<_, _>>()?, ..self })
    }

    /// Returns the file, positioned at its start. All results for one index may share that position.
    pub fn open_file(&self, index: usize) -> io::Result<File> {
        let mut file =
            self.open_files.get(index).map_or_else(|| File::open(&self.paths[index]), File::try_clone)?;
        file.rewind().map(|()| file)
    }

    /// Returns the total size of the files that exist, from `first_index` on.
    pub fn count_bytes(&self, first_index: usize) -> u64 {
        let get_size = |index| Some(self.open_file(index).ok()?.metadata().ok()?.len());
        (first_index..self.paths.len()).filter_map(get_size).sum()
    }
}

/// The generations of one AOF.
pub struct Source {
    /// Oldest first. The last is the current one.
    pub generations: Vec<Generation>,
    /// The retained manifests that cannot be read.
    pub problems: Vec<RestoreError>,
}

fn read_manifest(path: &Path) -> Result<Manifest, RestoreError> {
    Manifest::read(path).map_err(|cause| RestoreError::Manifest { path: path.into(), cause })
}

/// A running server may replace the manifest before its files are open.
fn open_current_generation(path: &Path) -> Result<(Generation, Manifest), Error> {
    loop {
        let manifest = read_manifest(path)?;
        match Generation::from_manifest(path, &manifest).keep_open() {
            Err(_) if read_manifest(path)? != manifest => {}
            result => return Ok((result?, manifest)),
        }
    }
}

impl Source {
    /// Prefers the AOF if `path` is a directory that also has snapshots.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut targets = find_targets(path)?;
        if targets.iter().any(|target| matches!(target, Target::Manifest(_))) {
            targets.retain(|target| matches!(target, Target::Manifest(_)));
        } else if targets.iter().any(|target| matches!(target, Target::SingleFileAof(_))) {
            targets.retain(|target| matches!(target, Target::SingleFileAof(_)));
        }
        let generation = match &targets[..] {
            [Target::Manifest(path)] => return Self::open_manifest(path),
            [Target::Snapshot(path)] if path.extension().is_some_and(|extension| extension == "rdb") => {
                Generation::from_snapshot(path)
            }
            [Target::Snapshot(path) | Target::SingleFileAof(path)] => {
                Generation::new(vec![path.clone()], false)
            }
            _ => {
                let paths = targets.into_iter().map(
                    |(Target::Manifest(path) | Target::Snapshot(path) | Target::SingleFileAof(path))| path,
                );
                return Err(RestoreError::AmbiguousSource(paths.collect()).into());
            }
        };
        Ok(Self { generations: vec![generation.keep_open()?], problems: Vec::new() })
    }

    fn open_manifest(path: &Path) -> Result<Self, Error> {
        let (current, current_manifest) = open_current_generation(path)?;
        let mut source = Self { generations: Vec::new(), problems: Vec::new() };
        for retained_path in list_retained_paths(path).map_err(to_file_error(get_directory(path)))? {
            match read_manifest(&retained_path) {
                Ok(manifest) if manifest.get_generation() < current_manifest.get_generation() => {
                    source.generations.push(Generation::from_manifest(path, &manifest))
                }
                // A rewrite has begun to replace the current generation.
                Ok(_) => {}
                Err(RestoreError::Manifest { cause: ManifestError::Io(cause), .. })
                    if cause.kind() == ErrorKind::NotFound => {}
                Err(error) => source.problems.push(error),
            }
        }
        source.generations.push(current);
        Ok(source)
    }
}
