//! Removes the temporary files of replacements that a killed process did not finish.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

/// Removes the temporary files of `path`, and of its target if it is a symbolic link. A replacement in
/// progress holds a lock on its temporary file, which is then kept.
pub fn remove_temporary_files(path: &Path) {
    let target = path.is_symlink().then(|| path.canonicalize().ok()).flatten();
    for path in target.as_deref().into_iter().chain([path]) {
        let (Some(name), Ok(entries)) = (path.file_name(), fs::read_dir(super::get_directory(path))) else {
            continue;
        };
        let entries = entries.flatten().filter(|entry| {
            is_temporary_name(&entry.file_name(), name) && entry.file_type().is_ok_and(|kind| kind.is_file())
        });
        for path in entries.map(|entry| entry.path()) {
            match remove_if_unlocked(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    tracing::warn!("cannot remove the temporary file {}: {error}", path.display());
                }
                _ => {}
            }
        }
    }
}

fn remove_if_unlocked(path: &Path) -> io::Result<()> {
    // NFS grants a read-only descriptor only a shared lock.
    let file = File::open(path)?;
    match file.try_lock_shared() {
        Err(fs::TryLockError::WouldBlock) => return Ok(()),
        result => result?,
    }
    fs::remove_file(path)?;
    tracing::info!("removed {}, the temporary file of an interrupted write", path.display());
    Ok(())
}

/// `atomic_write_file` uses `.NAME.` and six random letters or digits. An operator's copy with the suffix
/// `backup` or a date has that form too, and is excluded.
fn is_temporary_name(candidate: &OsStr, name: &OsStr) -> bool {
    let prefix = [b".", name.as_encoded_bytes(), b"."].concat();
    candidate.as_encoded_bytes().strip_prefix(&prefix[..]).is_some_and(|suffix| {
        suffix.len() == 6
            && suffix.iter().all(u8::is_ascii_alphanumeric)
            && !suffix.iter().all(u8::is_ascii_digit)
            && !suffix.eq_ignore_ascii_case(b"backup")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_in_progress_keeps_its_temporary_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("dump.rdb");
        let replacement = crate::create_replacement(&path).unwrap();
        fs::write(directory.path().join(".dump.rdb.aB3dE9"), "abandoned").unwrap();
        remove_temporary_files(&path);
        replacement.commit().unwrap();
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
