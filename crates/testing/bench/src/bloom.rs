//! The modules that give the peers their Bloom filters.

use std::path::PathBuf;

use kvd_testkit::ServerBuilder;

/// Returns the path in `KVD_REDIS_BLOOM_MODULE` or `KVD_VALKEY_BLOOM_MODULE`, for the peer `program_name`.
pub fn find_module(program_name: &str) -> Option<PathBuf> {
    std::path::absolute(std::env::var_os(format!("KVD_{}_BLOOM_MODULE", program_name.to_uppercase()))?).ok()
}

/// Makes the server load its module, if it has one.
pub fn add_module(program_name: &str, builder: ServerBuilder) -> ServerBuilder {
    builder.args(find_module(program_name).into_iter().flat_map(|path| ["--loadmodule".into(), path]))
}
