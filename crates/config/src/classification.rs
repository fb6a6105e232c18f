//! Which settings the servers of a group share, and which can be changed while they run.

use crate::table::{MUTABLE, PROTECTED, find_setting};
use crate::{Settings, unused};

/// A trailing `*` matches any suffix.
#[rustfmt::skip]
const PER_NODE_SETTINGS: &[&str] = &[
    "bind-source-addr", "availability-zone", "replica-priority", "replica-announce*", "replica-asynchronous",
    "replica-delay*", "cluster-announce-*", "cluster-replica-no-failover", "tls-cert-file", "tls-key-file*",
    "tls-client-*", "tls-ca-cert-*", "unixsocket*", "logfile", "pidfile", "syslog-*", "http-*", "daemonize",
    "supervised", "io-threads*", "aclfile", "appenddirname", "appendfilename", "cluster-config-file",
    "cluster-port", "replicaof", "failover-group", "dir", "dbfilename", "bind", "port", "tls-port",
];

/// `CONFIG SET` accepts these, but the other nodes would lose their connections to the server.
const LISTENER_SETTINGS: &[&str] = &["bind", "port", "tls-port", "tls-replication", "tls-cluster"];

impl Settings {
    /// Returns the name of which `name` is an alias, or `name` in lower case.
    pub fn get_canonical_name(name: &[u8]) -> String {
        crate::settings::resolve_name(name)
    }

    /// Whether the servers of a group normally differ in the setting with the canonical `name`.
    pub fn is_per_node(name: &str) -> bool {
        let matches = |pattern: &&str| {
            pattern.strip_suffix('*').map_or(name == *pattern, |prefix| name.starts_with(prefix))
        };
        PER_NODE_SETTINGS.iter().any(matches)
    }

    /// Whether the setting with the canonical `name` must be changed in the config file, with a restart.
    pub fn needs_restart(name: &str) -> bool {
        let setting = find_setting(Self::TABLE, name.as_bytes());
        LISTENER_SETTINGS.contains(&name)
            || setting.is_some_and(|setting| !setting.has_flag(MUTABLE) || setting.has_flag(PROTECTED))
    }

    /// Whether kvd accepts the directive `name`, but does not act on it.
    pub fn has_no_effect(name: &str) -> bool {
        unused::find_directive(name.as_bytes()).is_some()
    }
}
