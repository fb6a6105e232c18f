//! Why `config` or `user` has refused a change.

use std::path::PathBuf;

use kvd_config::{Endpoint, SetError};

use crate::Error;

/// Why a change of settings or users was not made.
#[derive(Debug, thiserror::Error)]
pub enum ConfigureError {
    #[error("expected {0}")]
    Usage(&'static str),
    #[error("{0} is a secret, and other local users can see arguments; pass --from-file {0}=FILE")]
    SecretArgument(String),
    #[error(
        "{0} cannot be changed in a running group; edit each config file, and restart one node at a time"
    )]
    NeedsRestart(String),
    #[error("{0} belongs to one node; pass --only HOST:PORT")]
    PerNode(String),
    #[error("setting requirepass would lock out the clients; use `user rotate default`")]
    Requirepass,
    #[error(transparent)]
    InvalidValue(SetError),
    #[error("nothing was changed: {address} has no setting {name}; upgrade it, or pass --only HOST:PORT")]
    UnsupportedSetting { address: Endpoint, name: String },
    #[error("{0} is not among the nodes that reply and have this setting")]
    UnknownNode(Endpoint),
    #[error("no node that this applies to replies; {0}")]
    NoNode(String),
    #[error(
        "nothing was changed: with that {name}, {address} would refuse its load: {cause}; --force overrides this"
    )]
    Overload { address: Endpoint, name: String, cause: String },
    #[error(
        "nothing was changed: {clients} log in to {address} as {user}, which would lose {loss}; use `user rotate` for a password, or pass --force"
    )]
    Lockout { address: Endpoint, user: String, clients: &'static str, loss: String },
    #[error("nothing was changed: the new {name} would be rejected by {address}")]
    LoginRejected { name: &'static str, address: Endpoint },
    #[error(
        "the user that sentinel {0} logs in as is unknown, since it has no connection to a server; see `status`"
    )]
    UnknownLogin(Endpoint),
    #[error("user {0} would have no password; pass --new-password-file, or the rule nopass")]
    NoPassword(String),
    #[error(
        "password {number} in {} begins or ends with a space, or has a control character; --force accepts that",
        .path.display()
    )]
    InvisibleCharacter { path: PathBuf, number: usize },
    #[error(
        "nothing was changed: with quorum {quorum} and {sentinel_count} sentinels, no failover could start; --force overrides this"
    )]
    UnreachableQuorum { quorum: u64, sentinel_count: usize },
    #[error("user {user} has no password to rotate on {address}; use `user set` or `config sync`")]
    NothingToRotate { address: Endpoint, user: String },
    #[error("no majority of the nodes agrees on {0}; pass --from HOST:PORT")]
    NoMajority(String),
    #[error("nothing was changed, since a restart would undo it: {0}; --temporary applies it anyway")]
    NotStorable(Box<Error>),
    #[error("the change was undone on all nodes: {0}")]
    Undone(Box<Error>),
    #[error(
        "{cause}; undoing the change failed too ({undo_error}), so repeat the command, or see `config diff`"
    )]
    PartlyApplied { cause: Box<Error>, undo_error: Box<Error> },
}
