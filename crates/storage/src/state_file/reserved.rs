//! A JSON state file that can be replaced while its file system is full.
//!
//! The file and a standby file (`.spare`) are both padded with spaces. A write overwrites the standby file in
//! place and then exchanges the two names, so it neither allocates nor frees a block.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

const MIN_CAPACITY: usize = 16 * 1024;

/// A file with preallocated space. Only one process may write to a path at a time.
pub struct ReservedFile {
    path: PathBuf,
    standby_path: PathBuf,
    /// Holds the next standby file: until `path` first exists, and during [`Self::exchange_by_link`].
    next_standby_path: PathBuf,
    /// Until the directory is synced, a power failure could make the standby file the current one again.
    is_directory_synced: Cell<bool>,
}

impl ReservedFile {
    pub fn new(path: PathBuf) -> Self {
        let [standby_path, next_standby_path] =
            ["spare", "spare2"].map(|extension| path.with_added_extension(extension));
        Self { path, standby_path, next_standby_path, is_directory_synced: Cell::new(false) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Allocates the space for later writes. The file keeps its JSON value, or stays absent.
    pub fn reserve(&self) -> io::Result<()> {
        match fs::read(&self.path) {
            Ok(contents) if contents.len() >= get_capacity(contents.trim_ascii_end()) => {
                pad_file(&self.open_standby()?, contents.len())
            }
            Ok(contents) => self.replace(contents.trim_ascii_end()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                pad_file(&self.open_standby()?, MIN_CAPACITY)?;
                pad_file(&open_or_create(&self.next_standby_path)?, MIN_CAPACITY)
            }
            Err(error) => Err(error),
        }
    }

    /// Replaces the file atomically. Returns once `json` would survive a power failure.
    pub fn replace(&self, json: &[u8]) -> io::Result<()> {
        self.replace_with(json, Self::exchange)
    }

    fn replace_with(&self, json: &[u8], exchange: fn(&Self) -> io::Result<()>) -> io::Result<()> {
        let standby = self.open_standby()?;
        let capacity = get_capacity(json);
        // The padding is optional: on a full file system, `json` only has to fit the existing blocks.
        let _ = pad_file(&standby, capacity);
        let mut padded = json.to_vec();
        padded.resize(json.len().max(standby.metadata()?.len() as usize), b' ');
        standby.write_all_at(&padded, 0)?;
        standby.sync_data()?;

        self.is_directory_synced.set(false);
        if self.path.try_exists()? {
            exchange(self)?
        } else {
            fs::rename(&self.standby_path, &self.path)?
        }
        self.sync_directory()?;
        let _ = self.open_standby().and_then(|standby| pad_file(&standby, capacity));
        Ok(())
    }

    fn exchange(&self) -> io::Result<()> {
        match renameat_with(CWD, &self.standby_path, CWD, &self.path, RenameFlags::EXCHANGE) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => self.exchange_by_link(),
            result => Ok(result?),
        }
    }

    /// For file systems without `RENAME_EXCHANGE`, such as NFS. A hard link keeps the old file's blocks
    /// allocated, and [`Self::open_standby`] renames it. Without hard links too, this is a plain rename.
    fn exchange_by_link(&self) -> io::Result<()> {
        let _ = fs::remove_file(&self.next_standby_path);
        let _ = fs::hard_link(&self.path, &self.next_standby_path);
        fs::rename(&self.standby_path, &self.path)
    }

    /// Returns a file that is safe to overwrite.
    fn open_standby(&self) -> io::Result<File> {
        if !self.is_directory_synced.get() {
            self.sync_directory()?;
        }
        if !self.standby_path.try_exists()? && self.next_standby_path.try_exists()? {
            fs::rename(&self.next_standby_path, &self.standby_path)?;
        }
        // The former state file may be a symbolic link, have a hard link in a backup, or be an operator's
        // copy with another mode or owner.
        if let Ok(metadata) = self.standby_path.symlink_metadata()
            && !(metadata.is_file() && metadata.nlink() == 1 && make_private(&self.standby_path, &metadata))
        {
            fs::remove_file(&self.standby_path)?;
        }
        open_or_create(&self.standby_path)
    }

    fn sync_directory(&self) -> io::Result<()> {
        File::open(kvd_atomic_file::get_directory(&self.path))?.sync_all()?;
        self.is_directory_synced.set(true);
        Ok(())
    }
}

/// Returns whether this process can write to the file, after trying to set its mode to 600.
fn make_private(path: &Path, metadata: &fs::Metadata) -> bool {
    if metadata.mode() & 0o777 != 0o600 {
        let _ = rustix::fs::chmod(path, rustix::fs::Mode::from_raw_mode(0o600));
    }
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK) != Err(Errno::ACCESS)
}

/// At least twice the length of `json`.
fn get_capacity(json: &[u8]) -> usize {
    (json.len() * 2).next_multiple_of(MIN_CAPACITY).max(MIN_CAPACITY)
}

fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(!path.try_exists()?).truncate(false).mode(0o600).open(path)
}

fn pad_file(file: &File, capacity: usize) -> io::Result<()> {
    let len = file.metadata()?.len();
    file.write_all_at(&vec![b' '; capacity.saturating_sub(len as usize)], len)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn list_inodes(directory: &Path) -> BTreeSet<(u64, u64)> {
        let metadata = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().metadata().unwrap());
        metadata.map(|metadata| (metadata.ino(), metadata.len())).collect()
    }

    fn read_json(path: &Path) -> String {
        fs::read_to_string(path).unwrap().trim_end().into()
    }

    #[test]
    fn writes_reuse_the_reserved_files_with_and_without_rename_exchange() {
        for exchange in [ReservedFile::exchange, ReservedFile::exchange_by_link] {
            for initial_json in [None, Some("[0]")] {
                let directory = tempfile::tempdir().unwrap();
                let file = ReservedFile::new(directory.path().join("state"));
                initial_json.inspect(|json| fs::write(file.path(), json).unwrap());
                file.reserve().unwrap();
                assert_eq!(file.path().exists().then(|| read_json(file.path())).as_deref(), initial_json);
                let reserved_inodes = list_inodes(directory.path());
                assert_eq!(reserved_inodes.len(), 2);
                for json in ["[1, 2, 3]", "[4, 5]", "[6]", "[]"] {
                    file.replace_with(json.as_bytes(), exchange).unwrap();
                    assert_eq!(read_json(file.path()), json);
                    assert_eq!(list_inodes(directory.path()), reserved_inodes);
                }
            }
        }
    }

    #[test]
    fn a_hard_linked_backup_is_not_overwritten() {
        let directory = tempfile::tempdir().unwrap();
        let file = ReservedFile::new(directory.path().join("state"));
        let backup_path = directory.path().join("backup");
        file.replace(b"[1]").unwrap();
        fs::hard_link(file.path(), &backup_path).unwrap();
        let large_json = format!("[{}1]", "1, ".repeat(MIN_CAPACITY));
        for json in ["[2]", &large_json, "[3]", "[4]"] {
            file.replace(json.as_bytes()).unwrap();
            assert_eq!(read_json(file.path()), json);
        }
        assert_eq!(read_json(&backup_path), "[1]");
    }
}
