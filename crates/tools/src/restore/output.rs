//! Writes the restored data to a new snapshot file.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use kvd_atomic_file::get_directory;
use kvd_engine::{KVD_VERSION, REDIS_VERSION};
use kvd_storage::rdb::{Header, Writer};
use kvd_storage::types::{EncodingLimits, Hash, Set};
use kvd_storage::{Entry, Kind, NEVER};
use ref_cast::RefCast;
use tempfile::{NamedTempFile, TempDir};

use super::RestoreError;
use crate::Error;
use crate::check::to_file_error;
use crate::replay::Replayer;

/// A file that gets its name only when it is complete, and never replaces another.
pub struct OutputFile {
    path: PathBuf,
    file: NamedTempFile,
    /// It has `file`, and is beside `path`.
    temporary_directory: TempDir,
}

/// Returns a copy of `entry` in which the key and its elements expire `shift_ms` later.
fn shift_deadlines(entry: &Entry, shift_ms: u64) -> Entry {
    let shift = |deadline: u64| deadline.saturating_add(shift_ms).min(i64::MAX as u64);
    let mut copy = entry.clone();
    copy.set_expiry(entry.expiry().map(shift));
    if entry.element_deadline() != NEVER
        && let Some(elements) = copy.as_expiring_elements_mut()
    {
        let limits = EncodingLimits::default();
        let mut shift_element = |name: &[u8], expiry: Option<u64>| {
            expiry.into_iter().for_each(|expiry| elements.set_expiry(name, Some(shift(expiry)), &limits))
        };
        if entry.kind() == Kind::Hash {
            Hash::ref_cast(entry).iter().for_each(|field| shift_element(field.name, field.expiry));
        } else {
            let original = entry.as_expiring_elements();
            for member in Set::ref_cast(entry).iter() {
                shift_element(&member, original.and_then(|original| original.get_expiry(&member)?));
            }
        }
    }
    copy
}

impl OutputFile {
    pub fn create(path: &Path) -> Result<Self, Error> {
        if path.symlink_metadata().is_ok() {
            return Err(RestoreError::OutputExists(path.into()).into());
        }
        let directory = get_directory(path);
        let mut builder = tempfile::Builder::new();
        builder.prefix(".kvd-restore.").permissions(Permissions::from_mode(0o700));
        let temporary_directory = builder.tempdir_in(directory).map_err(to_file_error(directory))?;
        let file = NamedTempFile::new_in(&temporary_directory).map_err(to_file_error(directory))?;
        Ok(Self { path: path.into(), file, temporary_directory })
    }

    /// Returns a private directory on the output's file system. It is removed when this value is dropped.
    pub fn get_temporary_directory(&self) -> &Path {
        self.temporary_directory.path()
    }

    /// The snapshot has no replication id, so no server that loads it resumes the old stream.
    pub fn write_snapshot(
        self,
        replayer: &Replayer,
        created_at_ms: u64,
        ttl_shift_ms: u64,
    ) -> Result<(), Error> {
        let keyspace = replayer.engine.db().keyspace();
        let mut header = Header {
            functions: replayer.engine.collect_library_sources(),
            module_aux: replayer.module_aux[..].into(),
            ..Header::from_keyspace(keyspace)
        };
        header.push_aux("redis-ver", REDIS_VERSION);
        header.push_aux("kvd-ver", KVD_VERSION);
        header.push_aux("ctime", created_at_ms / 1000);
        let write_file = || -> io::Result<()> {
            let mut writer = Writer::new(self.file.as_file(), &header)?;
            for (db, database) in keyspace.databases().iter().enumerate() {
                for entry in database.iter() {
                    if ttl_shift_ms > 0 && (entry.expiry().is_some() || entry.element_deadline() != NEVER) {
                        writer.write_entry(db, &shift_deadlines(entry, ttl_shift_ms))?;
                    } else {
                        writer.write_entry(db, entry)?;
                    }
                }
            }
            writer.finish()?.sync_all()
        };
        write_file().map_err(to_file_error(&self.path))?;
        self.persist()
    }

    /// Writes a copy of the snapshot at `source`.
    pub fn copy_from(mut self, source: &Path) -> Result<(), Error> {
        let mut source = File::open(source).map_err(to_file_error(source))?;
        let file = self.file.as_file_mut();
        io::copy(&mut source, file).and_then(|_| file.sync_all()).map_err(to_file_error(&self.path))?;
        self.persist()
    }

    fn persist(self) -> Result<(), Error> {
        match self.file.persist_noclobber(&self.path).map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(RestoreError::OutputExists(self.path).into())
            }
            result => result
                .and_then(|_| File::open(get_directory(&self.path))?.sync_all())
                .map_err(to_file_error(&self.path)),
        }
    }
}
