//! The AOF and RDB snapshots.

#[path = "../support/common.rs"]
mod common;

mod aof;
mod rdb;
