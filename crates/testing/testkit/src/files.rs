//! File operations that operators perform on a data directory.

use std::fs;
use std::path::Path;

/// Copies the files in `source` over those in `target`, in place, as `cp -r` does. It skips log and
/// config files, and files that a running daemon removes during the copy.
pub fn copy_data_files(source: &Path, target: &Path) {
    fs::create_dir_all(target).expect("cannot create the target directory");
    let Ok(entries) = fs::read_dir(source) else { return };
    for path in entries.flatten().map(|entry| entry.path()) {
        let target_path = target.join(path.file_name().expect("an entry has a name"));
        if path.is_dir() {
            copy_data_files(&path, &target_path);
        } else if is_data_file(&path)
            && let Err(error) = fs::copy(&path, &target_path)
        {
            assert!(!path.exists(), "cannot copy {}: {error}", path.display());
        }
    }
}

/// Removes everything in `directory` except its log and config files.
pub fn erase_data_files(directory: &Path) {
    for entry in fs::read_dir(directory).expect("cannot list the data directory") {
        let path = entry.expect("cannot read a directory entry").path();
        if path.is_dir() {
            fs::remove_dir_all(path).expect("cannot remove a subdirectory");
        } else if is_data_file(&path) {
            fs::remove_file(path).expect("cannot remove a data file");
        }
    }
}

fn is_data_file(path: &Path) -> bool {
    path.extension().is_none_or(|extension| extension != "conf" && extension != "log")
}
