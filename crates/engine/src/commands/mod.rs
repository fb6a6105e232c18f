//! The commands: one module for each family, with its table entries and its handlers.

mod bitmaps;
mod bless;
pub(crate) mod bloom;
pub mod client;
mod client_filter;
mod client_tracking;
pub mod cluster;
pub mod cluster_scan;
mod config;
mod connection;
mod databases;
mod debug;
pub(crate) mod digest;
mod dump;
mod element_expiry;
mod expire;
mod geo;
mod hashes;
mod hyperloglogs;
pub mod info;
mod introspection;
pub(crate) mod keys;
mod lcs;
mod lists;
pub(crate) mod long_double;
mod memory;
mod moved_elements;
pub mod pubsub;
pub mod scan;
mod server;
mod sets;
mod sort;
mod sorted_sets;
mod streams;
mod strings;
mod transactions;

use crate::Command;
use crate::stats::{command_log, hot_keys, latency};
pub use hashes::import::Fieldsets;
pub use introspection::HELP;

/// The rules of the collection commands that the key API of modules shares.
pub mod collections {
    pub use super::sorted_sets::{AddOptions, resolve_member_range, resolve_score_range};
    pub use super::streams::{
        MAX_ENTRY_BYTES as MAX_STREAM_ENTRY_BYTES, NewId, compute_default_trim_limit,
        parse_bound as parse_stream_id,
    };
}

/// The table entries of each family, with the group name that COMMAND DOCS reports.
pub const COMMAND_GROUPS: &[(&str, &[Command])] = &[
    ("bloom", bloom::COMMANDS),
    ("bitmap", bitmaps::COMMANDS),
    ("connection", client::COMMANDS),
    ("connection", client_tracking::COMMANDS),
    ("connection", connection::COMMANDS),
    ("generic", bless::COMMANDS),
    ("generic", dump::COMMANDS),
    ("generic", expire::COMMANDS),
    ("generic", keys::COMMANDS),
    ("generic", scan::COMMANDS),
    ("generic", sort::COMMANDS),
    ("geo", geo::COMMANDS),
    ("list", lists::COMMANDS),
    ("hash", hashes::COMMANDS),
    ("hash", hashes::import::COMMANDS),
    ("hyperloglog", hyperloglogs::COMMANDS),
    ("pubsub", pubsub::COMMANDS),
    ("scripting", crate::scripting::COMMANDS),
    ("server", crate::acl::COMMANDS),
    ("server", cluster::COMMANDS),
    ("server", config::COMMANDS),
    ("server", databases::COMMANDS),
    ("server", debug::COMMANDS),
    ("server", introspection::COMMANDS),
    ("server", info::COMMANDS),
    ("server", latency::COMMANDS),
    ("server", memory::COMMANDS),
    ("server", server::COMMANDS),
    ("server", command_log::COMMANDS),
    ("server", hot_keys::COMMANDS),
    ("sorted-set", sorted_sets::COMMANDS),
    ("stream", streams::COMMANDS),
    ("set", sets::COMMANDS),
    ("set", sets::expiry::COMMANDS),
    ("string", lcs::COMMANDS),
    ("string", strings::COMMANDS),
    ("transactions", transactions::COMMANDS),
];
