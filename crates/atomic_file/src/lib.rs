//! Atomic replacement of files: after a crash, a file has either its old or its new contents.
#![warn(missing_docs)]

mod cleanup;

use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

pub use self::cleanup::remove_temporary_files;

/// Returns the directory that contains `path`, which is `.` for a bare file name.
pub fn get_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn open_atomic(path: &Path, preserve_mode: bool) -> io::Result<AtomicWriteFile> {
    let file = AtomicWriteFile::options().read(true).mode(0o600).preserve_mode(preserve_mode).open(path)?;
    // The lock only protects the file from `remove_temporary_files`, which also needs locks to work.
    let _ = file.try_lock();
    Ok(file)
}

fn write_and_commit(mut file: AtomicWriteFile, contents: &[u8]) -> io::Result<()> {
    file.write_all(contents)?;
    file.commit()
}

/// Creates a temporary file that replaces `path` on `commit`, which syncs the file and its directory.
/// Dropping it before that removes it. Its mode is 600, whatever the mode of the file that it replaces.
pub fn create_replacement(path: &Path) -> io::Result<AtomicWriteFile> {
    open_atomic(path, false)
}

/// Replaces `path` atomically. Returns once `contents` would survive a power failure.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    write_and_commit(create_replacement(path)?, contents)
}

/// Like [`replace`], for a file that the operator manages. An existing file keeps its mode and owner, and a
/// symbolic link is followed.
pub fn replace_preserving_mode(path: &Path, contents: &[u8]) -> io::Result<()> {
    if !path.try_exists()? {
        return replace(path, contents);
    }
    let target = path.canonicalize()?;
    // Renaming needs only the directory's permission, but a read-only file is meant to stay as it is.
    if std::fs::File::options().append(true).open(&target)?.metadata()?.permissions().readonly() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    write_and_commit(open_atomic(&target, true)?, contents)
}
