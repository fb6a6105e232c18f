//! Starts the binaries under test.

#![allow(dead_code, unused_imports, reason = "each test target uses its own part")]

pub use kvd_testkit::*;

pub const KVD: &str = env!("CARGO_BIN_EXE_kvd");
pub const KVSENTINEL: &str = env!("CARGO_BIN_EXE_kvsentinel");
pub const SENTINEL_CONFIG_FILE: &str = "sentinel.conf";

/// Returns a builder for a kvd with automatic snapshots disabled and `DEBUG` enabled.
pub fn prepare_kvd() -> ServerBuilder {
    ServerBuilder::server(KVD)
}

/// Returns a builder for a kvsentinel with `config` as its [`SENTINEL_CONFIG_FILE`].
pub fn prepare_kvsentinel(config: &str) -> ServerBuilder {
    ServerBuilder::new(KVSENTINEL).config(SENTINEL_CONFIG_FILE, config)
}

/// Starts a kvd with `args`, in addition to those of [`prepare_kvd`].
#[track_caller]
pub fn start_kvd(args: &[&str]) -> Server {
    prepare_kvd().args(args).start()
}

/// Starts a kvsentinel with `config` as its `sentinel.conf`.
#[track_caller]
pub fn start_kvsentinel(config: &str) -> Server {
    prepare_kvsentinel(config).start()
}

/// Returns the path of a binary of the last release.
pub fn find_released_program(name: &str) -> std::path::PathBuf {
    let directory = std::env::var_os("KVD_RELEASED_BIN")
        .expect("set KVD_RELEASED_BIN to the directory with kvd and kvsentinel of commit 10b4b85");
    let path = std::path::PathBuf::from(directory).join(name);
    let path = path
        .canonicalize()
        .unwrap_or_else(|error| panic!("KVD_RELEASED_BIN: cannot find {}: {error}", path.display()));
    let is_under_test =
        [KVD, KVSENTINEL].iter().any(|program| path == std::fs::canonicalize(program).unwrap());
    assert!(!is_under_test, "KVD_RELEASED_BIN: {} is the binary under test", path.display());
    path
}
