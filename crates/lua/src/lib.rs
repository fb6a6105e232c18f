//! A sandboxed Lua 5.1 with Redis's scripting API.
//!
//! An [`Interpreter`] compiles scripts or loads function libraries, and runs them. It does not depend on the
//! server: it executes commands and polls for termination through a [`Host`].

#![warn(missing_docs)]

mod api;
mod arguments;
mod convert;
mod error;
mod flags;
mod guards;
mod interpreter;
mod libs;
mod numbers;
mod registration;
mod sandbox;
mod state;
#[cfg(test)]
mod tests;
mod vm;

use kvd_resp::{Args, Reply};
use sha1::{Digest, Sha1};

pub use error::{CompileError, InvalidRequest, LoadLibraryError, StopReason};
pub use flags::Flags;
pub use interpreter::{Call, Interpreter, Kind};
pub use registration::{Function, INVALID_NAME_ERROR, is_valid_name};
pub use state::{CompiledFunction, CompiledId};

/// The interface from a running script to the server.
pub trait Host {
    /// Executes or rejects `request`, and writes one reply.
    fn call(&mut self, request: Args, reply: &mut Reply);

    /// Returns whether the script's user has permission for `request`, or an error if it is not a valid
    /// command.
    fn is_permitted(&mut self, request: Args) -> Result<bool, InvalidRequest>;

    /// Sets whether subsequent writes go to the AOF and the replicas.
    fn set_replicated(&mut self, is_replicated: bool);

    /// Counts an error reply that the script created, as opposed to one returned by `call`.
    fn count_error(&mut self, text: &[u8]);

    /// Called every few microseconds. An error terminates the script and becomes its reply.
    fn poll(&mut self) -> Result<(), StopReason>;
}

/// Returns the SHA-1 of `source` in lower-case hex, which identifies a script.
pub fn compute_sha1_hex(source: &[u8]) -> [u8; 40] {
    let digest = Sha1::digest(source);
    let get_nibble = |index: usize| digest[index / 2] >> (4 - index % 2 * 4) & 15;
    std::array::from_fn(|index| b"0123456789abcdef"[usize::from(get_nibble(index))])
}
