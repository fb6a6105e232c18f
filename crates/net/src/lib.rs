//! Sockets, TLS, DNS, the RESP client and control links.

#![warn(missing_docs)]

mod client;
mod clock;
mod control;
mod dialer;
mod dns;
mod socket;
mod staggered_connect;
pub mod tls;

pub use self::client::Client;
pub use self::clock::{unix_millis, unix_nanos};
pub use self::control::{CONTROL_VERSION, ControlLink, ErrorReply};
pub use self::dialer::{BlockingSocket, Dialer};
pub use self::dns::resolve_host;
pub use self::socket::Socket;
pub use self::tls::TlsOptions;
