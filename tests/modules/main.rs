//! Loadable modules, tested with the C modules in `c/`.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;

mod background_writes;
mod commands;
mod data_types;
mod events;
mod example;
mod info;
mod keys;
mod loading;
mod membership;
mod recovery;
mod replication;
mod settings;
mod users;
mod utilities;

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{ServerBuilder, prepare_kvd};

/// Compiles `c/NAME.c`, unless an earlier run has compiled the same source, and returns the library's path.
fn build_module(name: &str) -> PathBuf {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/modules/c");
    let source_path = source_directory.join(format!("{name}.c"));
    let mut hasher = DefaultHasher::new();
    for path in [&source_path, &source_directory.join("api.h")] {
        fs::read(path)
            .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
            .hash(&mut hasher);
    }
    let output_directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let library_path = output_directory.join(format!("{name}-{:016x}.so", hasher.finish()));
    // Tests run in parallel, and none may load a partial file.
    let lock_file = fs::File::create(output_directory.join(format!("{name}.lock"))).unwrap();
    lock_file.lock().unwrap();
    if !library_path.exists() {
        let temporary_path = library_path.with_extension("tmp");
        let flags = ["-shared", "-fPIC", "-pthread", "-g", "-o"];
        let status = Command::new("cc")
            .args(flags)
            .args([&temporary_path, &source_path])
            .status()
            .expect("cannot run cc");
        assert!(status.success(), "cc failed for {name}.c with {status}");
        fs::rename(temporary_path, &library_path).unwrap();
    }
    library_path
}

/// Returns a builder for a kvd that loads the module `name` at startup, and allows MODULE LOAD.
fn prepare_kvd_with_module(name: &str) -> ServerBuilder {
    prepare_kvd().args(["--enable-module-command", "yes", "--loadmodule"]).args([build_module(name)])
}
