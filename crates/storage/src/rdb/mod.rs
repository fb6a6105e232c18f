//! RDB, the format of snapshot files, full syncs and DUMP payloads.
//!
//! [`Writer`] writes the oldest [`Version`] that can hold the data. [`load()`] and [`Reader`] read any version
//! of Redis and Valkey, and fail at a type that they do not know. They treat the input as untrusted: memory
//! is allocated only for bytes that have been received, or for what they validly expand to.

mod bitmap;
mod bloom;
mod compact;
mod error;
mod format;
mod frozen;
mod hash;
mod hash_template;
mod input;
mod list;
pub mod listpack;
mod load;
mod lzf;
mod module;
mod output;
pub mod payload;
mod reader;
mod record_scanner;
mod set;
mod sorted_set;
mod source;
mod stream;
mod value;
mod version;
mod worker_pool;
mod writer;

pub use error::{Corruption, RdbError, RdbErrorKind, UnsupportedData};
pub use load::{AccessConverter, LoadOptions, LoadedRdb, load, load_with_observer};
pub use module::{AuxPosition, ModuleAuxRecord, decode_module_fields, encode_module_fields};
pub use reader::{AccessStats, Reader, Record, has_signature};
pub use value::ValueOptions;
pub use version::Version;
pub(crate) use version::VersionCounts;
pub use writer::{DatabaseSize, Header, Writer};

#[cfg(test)]
mod sample_tests;
#[cfg(test)]
mod tests;
