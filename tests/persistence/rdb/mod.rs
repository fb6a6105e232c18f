//! Snapshot files, DUMP, RESTORE and MIGRATE.

mod commands;
mod dataset;
mod encoding;
mod files;
mod migrate;
mod newer_encodings;
mod peers;
mod replica_versions;
