//! TLS for incoming and outgoing connections.

mod cipher_suites;
mod context;
mod error;
mod files;
mod handshakes;
mod manager;
mod options;
mod stream;
#[cfg(test)]
mod tests;
mod verify;

pub use self::cipher_suites::create_provider;
pub use self::context::TlsContext;
pub use self::error::{PemFileError, TlsError, TlsErrors};
pub use self::handshakes::HandshakeLimiter;
pub use self::manager::TlsManager;
pub use self::options::TlsOptions;
pub use self::stream::TlsStream;
pub(crate) use self::stream::describe_tls_error;
