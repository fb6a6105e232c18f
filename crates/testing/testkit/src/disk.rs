//! Disk fault injection for either daemon: ENOSPC, EIO, blocked calls and power loss.
//!
//! A library that is preloaded into the daemon counts every call that changes a file or directory. It
//! replaces each fsync with a shadow copy of the data that would have become durable. A simulated power loss
//! restores those copies.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::preload::compile_library;
use crate::{Server, ServerBuilder, wait_until};

/// A `u64` in the control file that is shared with `disk.c`, which declares the fields in the same order.
#[derive(Clone, Copy)]
enum ControlField {
    OperationCount,
    FailAtOperation,
    KillAtOperation,
    IsFull,
    FailsSyncs,
    BlocksSyncs,
    BlocksWrites,
    IsReadOnly,
    SkipsCopies,
    BlockedCallCount,
}

/// What a simulated power loss discards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PowerLossMode {
    /// File contents that were not fsynced. Directory entries keep their latest state.
    Data,
    /// Also every create, rename and unlink that was not fsynced.
    DataAndMetadata,
}

/// A simulated disk. It must outlive the daemon that [`ServerBuilder::disk`] attaches to it.
#[derive(Debug)]
pub struct Disk {
    shadow_directory: TempDir,
    control_file: File,
}

static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| compile_library(include_str!("disk.c")));

impl Default for Disk {
    fn default() -> Self {
        let shadow_directory =
            TempDir::with_prefix("kvd-disk-").expect("cannot create a temporary directory");
        fs::write(shadow_directory.path().join("disk.so"), &*LIBRARY).expect("cannot write disk.so");
        let control_file = File::create_new(shadow_directory.path().join("control"))
            .expect("cannot create the control file");
        control_file
            .set_len(8 * (ControlField::BlockedCallCount as u64 + 1))
            .expect("cannot resize the control file");
        Self { shadow_directory, control_file }
    }
}

impl ServerBuilder {
    /// Puts the daemon's files on `disk`, across restarts. Files that already exist count as fsynced.
    pub fn disk(self, disk: &Disk) -> Self {
        disk.mark_as_synced(self.dir());
        self.env("LD_PRELOAD", disk.shadow_directory.path().join("disk.so"))
            .env("KVD_TEST_DISK", disk.shadow_directory.path())
    }
}

/// Maps a file name to `(is_directory, inode)`.
type DirectoryListing = BTreeMap<String, (bool, u64)>;

fn list_directory(dir: &Path) -> DirectoryListing {
    let entries = fs::read_dir(dir).expect("cannot list a directory").map(|entry| {
        let (name, metadata) = entry
            .and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))
            .expect("cannot read a directory entry");
        (name.into_string().expect("file names are UTF-8"), (metadata.is_dir(), metadata.ino()))
    });
    entries.filter(|(name, _)| name != crate::server::LOG_FILE_NAME).collect()
}

impl Disk {
    /// A disk whose fsync makes no shadow copy, so it is fast with large files. It does not support
    /// [`Disk::simulate_power_loss`].
    pub fn without_shadow_copies() -> Self {
        let disk = Self::default();
        disk.write_control_field(ControlField::SkipsCopies, true);
        disk
    }

    fn read_control_field(&self, field: ControlField) -> u64 {
        let mut bytes = [0; 8];
        self.control_file.read_exact_at(&mut bytes, field as u64 * 8).expect("cannot read the control file");
        u64::from_ne_bytes(bytes)
    }

    fn write_control_field(&self, field: ControlField, value: impl Into<u64>) {
        self.control_file
            .write_all_at(&value.into().to_ne_bytes(), field as u64 * 8)
            .expect("cannot write the control file");
    }

    /// Returns the number of creates, writes, fsyncs, renames and unlinks so far.
    pub fn get_operation_count(&self) -> u64 {
        self.read_control_field(ControlField::OperationCount)
    }

    /// Fails the operation `operation_number` (counted from 1) with EIO. 0 disables the fault.
    pub fn fail_at(&self, operation_number: u64) {
        self.write_control_field(ControlField::FailAtOperation, operation_number);
    }

    /// Kills the daemon just before the operation `operation_number`. 0 disables the fault.
    pub fn kill_at(&self, operation_number: u64) {
        self.write_control_field(ControlField::KillAtOperation, operation_number);
    }

    /// Makes creates, and writes that extend a file, fail with ENOSPC.
    pub fn set_full(&self, is_full: bool) {
        self.write_control_field(ControlField::IsFull, is_full);
    }

    /// Makes every modification fail with EROFS.
    pub fn set_read_only(&self, is_read_only: bool) {
        self.write_control_field(ControlField::IsReadOnly, is_read_only);
    }

    /// Clears every persistent fault.
    pub fn clear_faults(&self) {
        for field in [
            ControlField::IsFull,
            ControlField::FailsSyncs,
            ControlField::BlocksSyncs,
            ControlField::BlocksWrites,
            ControlField::IsReadOnly,
        ] {
            self.write_control_field(field, false);
        }
    }

    /// Makes fsync fail. After a failed fsync no further data of that file becomes durable, even if later
    /// calls succeed.
    pub fn fail_syncs(&self, should_fail: bool) {
        self.write_control_field(ControlField::FailsSyncs, should_fail);
    }

    pub fn block_syncs(&self, should_block: bool) {
        self.write_control_field(ControlField::BlocksSyncs, should_block);
    }

    pub fn block_writes(&self, should_block: bool) {
        self.write_control_field(ControlField::BlocksWrites, should_block);
    }

    #[track_caller]
    pub fn wait_until_blocked(&self) {
        wait_until("a disk call of the daemon is blocked", || {
            self.read_control_field(ControlField::BlockedCallCount) > 0
        });
    }

    /// Kills the daemon, and reverts its directory to a state that a power loss could leave.
    pub fn simulate_power_loss(&self, server: &mut Server, mode: PowerLossMode) {
        server.kill();
        self.write_control_field(ControlField::BlockedCallCount, false);
        let inode = fs::metadata(server.dir()).expect("cannot stat the daemon's directory").ino();
        self.restore_synced_files(server.dir(), inode, mode);
        self.mark_as_synced(server.dir());
    }

    fn get_shadow_path(&self, inode: u64) -> PathBuf {
        self.shadow_directory.path().join(inode.to_string())
    }

    fn restore_synced_files(&self, dir: &Path, inode: u64, mode: PowerLossMode) {
        let current_entries = list_directory(dir);
        let parse_entry = |line: &str| {
            let (inode, name) = line[2..].split_once(' ').expect("a listing line is `KIND INODE NAME`");
            (name.to_owned(), (line.starts_with('d'), inode.parse().expect("an inode is a number")))
        };
        let synced_entries = fs::read_to_string(self.get_shadow_path(inode))
            .unwrap_or_default()
            .lines()
            .map(parse_entry)
            .collect();
        let surviving_entries: DirectoryListing =
            if mode == PowerLossMode::Data { current_entries.clone() } else { synced_entries };
        for (name, (is_dir, _)) in &current_entries {
            let path = dir.join(name);
            match (is_dir, surviving_entries.contains_key(name)) {
                (true, true) => {}
                (true, false) => fs::remove_dir_all(path).expect(name),
                (false, _) => fs::remove_file(path).expect(name),
            }
        }
        for (name, &(is_dir, inode)) in
            surviving_entries.iter().filter(|(name, _)| *name != crate::server::LOG_FILE_NAME)
        {
            let path = dir.join(name);
            if is_dir {
                fs::create_dir_all(&path).expect(name);
                self.restore_synced_files(&path, inode, mode);
            } else {
                fs::write(path, fs::read(self.get_shadow_path(inode)).unwrap_or_default()).expect(name);
            }
        }
    }

    /// Marks everything in `dir` as fsynced.
    fn mark_as_synced(&self, dir: &Path) {
        let mut listing = String::new();
        for (name, (is_dir, inode)) in list_directory(dir) {
            listing += &format!("{} {inode} {name}\n", if is_dir { 'd' } else { 'f' });
            if is_dir {
                self.mark_as_synced(&dir.join(name));
            } else {
                let _ =
                    fs::hard_link(dir.join(&name), self.shadow_directory.path().join(format!("pin-{inode}")));
                fs::copy(dir.join(&name), self.get_shadow_path(inode)).expect(&name);
            }
        }
        fs::write(self.get_shadow_path(fs::metadata(dir).expect("cannot stat a directory").ino()), listing)
            .expect("cannot write the directory listing");
    }
}
