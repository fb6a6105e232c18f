//! Access control and TLS.

#[path = "../support/common.rs"]
mod common;

mod acl;
mod tls;
