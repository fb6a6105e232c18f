//! The flags that a module declares for a command.

use kvd_engine::CommandFlags;

const NO_FLAGS: CommandFlags = CommandFlags::WRITE.without(CommandFlags::WRITE);

/// Each flag's name in a declaration, its name in COMMAND INFO, and its effect. They are in COMMAND INFO's order.
const FLAGS: &[(&str, &str, CommandFlags)] = &[
    ("write", "write", CommandFlags::WRITE),
    ("readonly", "readonly", CommandFlags::READ),
    ("deny-oom", "denyoom", CommandFlags::DENY_OOM),
    (IMPLICIT, "module", NO_FLAGS),
    ("admin", "admin", CommandFlags::ADMIN),
    ("pubsub", "pubsub", CommandFlags::PUBSUB),
    ("deny-script", "noscript", CommandFlags::NO_SCRIPT),
    ("blocking", "blocking", CommandFlags::BLOCKING),
    ("allow-loading", "loading", CommandFlags::LOADING),
    ("allow-stale", "stale", CommandFlags::STALE),
    ("no-monitor", "skip_monitor", NO_FLAGS),
    ("no-slowlog", "skip_slowlog", CommandFlags::SKIP_SLOWLOG),
    ("no-commandlog", "skip_commandlog", CommandFlags::SKIP_SLOWLOG),
    ("fast", "fast", CommandFlags::FAST),
    ("no-auth", "no_auth", CommandFlags::NO_AUTH),
    ("no-mandatory-keys", "no_mandatory_keys", NO_FLAGS),
    ("allow-busy", "allow_busy", CommandFlags::ALLOW_BUSY),
    ("may-replicate", "", CommandFlags::MAY_REPLICATE),
    // Redis offers such a command only to the other nodes of a cluster.
    ("internal", "", CommandFlags::HIDDEN.with(CommandFlags::ADMIN)),
    ("getkeys-api", "", NO_FLAGS),
    ("getchannels-api", "", NO_FLAGS),
    ("no-cluster", "", NO_FLAGS),
    ("all-dbs", "", NO_FLAGS),
    ("touches-arbitrary-keys", "", NO_FLAGS),
    ("random", "", NO_FLAGS),
];

/// The name of the flag that every command has. It equals no word.
const IMPLICIT: &str = "";

pub(super) fn split_words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b' ').filter(|word| !word.is_empty())
}

/// A bit for each entry of [`FLAGS`].
#[derive(Debug, Clone, Copy)]
pub(super) struct DeclaredFlags(u32);

impl DeclaredFlags {
    /// Returns `None` if a word is unknown.
    pub fn parse(text: &[u8]) -> Option<Self> {
        split_words(text).chain([IMPLICIT.as_bytes()]).try_fold(Self(0), |Self(bits), word| {
            Some(Self(
                bits | 1 << FLAGS.iter().position(|flag| flag.0.as_bytes().eq_ignore_ascii_case(word))?,
            ))
        })
    }

    fn iter(self) -> impl Iterator<Item = &'static (&'static str, &'static str, CommandFlags)> {
        FLAGS.iter().enumerate().filter(move |(index, _)| self.0 & 1 << index != 0).map(|(_, flag)| flag)
    }

    pub fn contains(self, declared_name: &str) -> bool {
        self.iter().any(|flag| flag.0 == declared_name)
    }

    pub fn iter_listed_names(self) -> impl Iterator<Item = &'static str> {
        self.iter().map(|flag| flag.1).filter(|name| !name.is_empty())
    }

    pub fn to_command_flags(self) -> CommandFlags {
        self.iter().fold(NO_FLAGS, |flags, flag| flags.with(flag.2))
    }
}
