//! Users and their permissions, renamed commands, secrets, limits and fuzzed input, on both daemons.

mod files;
mod fuzzing;
mod group;
mod limits;
mod permissions;
mod renames;
mod roles;
mod secrets;

use crate::common::{Client, Server};

/// Authenticates as `name`, whose password is `NAME-pass`.
#[track_caller]
fn log_in(server: &Server, name: &str) -> Client {
    let mut client = Client::connect(server.address());
    client.assert_reply(&format!("AUTH {name} {name}-pass"), "OK");
    client
}

/// Creates or resets the user `name` with `rules` and the password `NAME-pass`, and authenticates as it.
#[track_caller]
fn create_user_and_log_in(server: &Server, name: &str, rules: &str) -> Client {
    server.connect().assert_reply(&format!("ACL SETUSER {name} reset on >{name}-pass {rules}"), "OK");
    log_in(server, name)
}
