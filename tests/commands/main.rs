//! Tests of the commands of a single server, through real connections.

#[path = "../support/common.rs"]
mod common;

mod bitmaps;
mod bless;
mod bloom;
mod client_eviction;
mod clients;
mod diagnostics;
mod eviction;
mod geo;
mod hashes;
mod hyperloglogs;
mod introspection;
mod keys;
mod keyspace_events;
mod lists;
mod lua_programs;
mod member_expiry;
mod memory;
mod pipelines;
mod protocol;
mod pubsub;
mod scripting;
mod sets;
mod sort;
mod sorted_sets;
mod startup;
mod stream_producers;
mod stream_references;
mod streams;
mod strings;
mod transactions;
