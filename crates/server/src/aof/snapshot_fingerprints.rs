//! Records which snapshot files this server wrote beside its AOF, so that a foreign snapshot is detected.
//!
//! The file has a line for each: a fingerprint, or `-` for no file, and the `dbfilename`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use kvd_storage::aof::compute_checksum;

use super::Aof;
use super::directory::{AofDirectory, add_path_context};

const HEADER: &str = "# kvd snapshot list format 1\n";
pub const FINGERPRINTS_SUFFIX: &str = "snapshots";

/// Combines the length with checksums of the first and last 4 KiB, which hold an RDB's creation time and its
/// checksum.
fn compute_fingerprint(file: &File) -> io::Result<String> {
    let len = file.metadata()?.len();
    let mut buffer = vec![0; len.min(4096) as usize];
    let mut read_checksum =
        |offset| file.read_exact_at(&mut buffer, offset).map(|()| compute_checksum(&buffer));
    Ok(format!("{len}-{:08x}{:08x}", read_checksum(0)?, read_checksum(len.saturating_sub(4096))?))
}

fn format_line(fingerprint: &str, snapshot: &Path) -> String {
    format!(
        "{fingerprint} {}\n",
        kvd_resp::quote(snapshot.file_name().unwrap_or_default().as_encoded_bytes())
    )
}

fn format_current_line(snapshot: &Path) -> io::Result<String> {
    let fingerprint =
        snapshot.is_file().then(|| File::open(snapshot).and_then(|file| compute_fingerprint(&file)));
    Ok(format_line(
        fingerprint.transpose().map_err(add_path_context("read", snapshot))?.as_deref().unwrap_or("-"),
        snapshot,
    ))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotStatus {
    /// There is no fingerprint file, so no kvd has used this AOF.
    NoRecord,
    /// The server that used it had another `dbfilename`.
    OtherServer,
    /// The snapshot's fingerprint is not recorded.
    Foreign,
    /// The snapshot's fingerprint is recorded, or there is no snapshot.
    Known,
}

fn read_fingerprints(path: &Path) -> io::Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => Ok(Some(result.map_err(add_path_context("read", path))?)),
    }
}

pub fn classify_snapshot(fingerprint_path: &Path, snapshot: &Path) -> io::Result<SnapshotStatus> {
    let Some(text) = read_fingerprints(fingerprint_path)? else { return Ok(SnapshotStatus::NoRecord) };
    let current_line = format_current_line(snapshot)?;
    Ok(if !text.contains(&format_line("", snapshot)) {
        SnapshotStatus::OtherServer
    } else if current_line.starts_with('-') || text.contains(&format!("\n{current_line}")) {
        SnapshotStatus::Known
    } else {
        SnapshotStatus::Foreign
    })
}

impl AofDirectory {
    /// Records the fingerprints of the file at `snapshot`, and of `new_snapshot`, which is about to replace
    /// it.
    pub fn record_fingerprints(&self, snapshot: &Path, new_snapshot: Option<&File>) -> io::Result<()> {
        let _manifest_guard = self.manifest.lock();
        let fingerprint_path = self.get_file_path(FINGERPRINTS_SUFFIX);
        let old_text = read_fingerprints(&fingerprint_path)?.unwrap_or_default();
        let line_suffix = format_line("", snapshot);
        let current_line = format_current_line(snapshot)?;
        if new_snapshot.is_none() && old_text.contains(&format!("\n{current_line}")) {
            return Ok(());
        }
        let other_lines = old_text.split_inclusive('\n').skip(1).filter(|line| !line.ends_with(&line_suffix));
        let new_line = new_snapshot
            .map(compute_fingerprint)
            .transpose()?
            .map(|fingerprint| format_line(&fingerprint, snapshot))
            .unwrap_or_default();
        let text = format!("{HEADER}{}{current_line}{new_line}", String::from_iter(other_lines));
        kvd_atomic_file::replace(&fingerprint_path, text.as_bytes())
            .map_err(add_path_context("write", &fingerprint_path))
    }
}

/// The AOF's state when a snapshot began.
#[derive(Clone, Copy)]
pub struct AofVersion {
    generation: u64,
    is_enabled: bool,
}

impl Aof {
    pub fn get_version(&self) -> AofVersion {
        let state = self.state.lock();
        AofVersion { generation: state.generation, is_enabled: state.is_enabled }
    }

    /// Call it before `new_snapshot` is renamed to `path`, and again with `None` afterwards.
    pub fn record_snapshot(&self, path: &Path, new_snapshot: Option<&File>) -> io::Result<()> {
        let directory = self.state.lock().directory.clone();
        directory.map_or(Ok(()), |directory| directory.record_fingerprints(path, new_snapshot))
    }

    /// Removes a disabled AOF once a newer snapshot is saved.
    pub fn handle_snapshot_saved(&self, version: AofVersion) -> io::Result<()> {
        let Some(directory) = self.state.lock().directory.clone().filter(|_| !version.is_enabled) else {
            return Ok(());
        };
        let mut manifest = directory.manifest.lock();
        if self.state.lock().current.is_none() {
            directory.remove_aof(&mut manifest)?;
        }
        let mut state = self.state.lock();
        if state.generation == version.generation && !state.is_enabled {
            state.directory = None;
            drop(state);
            // The directory stays if it has other files.
            let _ = fs::remove_file(directory.get_file_path(FINGERPRINTS_SUFFIX))
                .and_then(|()| fs::remove_dir(&directory.path));
        }
        Ok(())
    }

    /// Whether the AOF is disabled, but a restart would still load it.
    pub fn is_awaiting_snapshot(&self) -> bool {
        let state = self.state.lock();
        !state.is_enabled && state.directory.is_some()
    }
}
