//! C libraries that are preloaded into a daemon.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::ServerBuilder;

/// Returns the bytes of the shared library.
pub(crate) fn compile_library(source: &str) -> Vec<u8> {
    let directory = TempDir::new().expect("cannot create a temporary directory");
    fs::write(directory.path().join("library.c"), source).expect("cannot write library.c");
    let flags = ["-shared", "-fPIC", "-pthread", "-o", "library.so", "library.c"];
    let status = Command::new("cc").args(flags).current_dir(&directory).status().expect("cannot run cc");
    assert!(status.success(), "cc failed with {status}");
    fs::read(directory.path().join("library.so")).expect("cannot read library.so")
}

impl ServerBuilder {
    /// Sets the daemon's wall clock ahead by `seconds`. It cannot be combined with [`ServerBuilder::disk`].
    pub fn offset_clock(self, seconds: i64) -> Self {
        static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| compile_library(include_str!("clock.c")));
        let path = self.dir().join("clock.so");
        self.file("clock.so", &*LIBRARY)
            .env("LD_PRELOAD", path)
            .env("KVD_TEST_CLOCK_OFFSET", seconds.to_string())
    }
}
