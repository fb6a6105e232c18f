//! The types of settings that are not plain numbers or strings.

use std::fmt;

use crate::Endpoint;

/// An enum whose variants are written as keywords in a config file.
pub(crate) trait Keyword: Copy + 'static {
    const ALL: &[Self];
    fn to_keyword(self) -> &'static str;
}

/// Declares an enum that implements [`Keyword`]. Each variant is documented with its keyword.
macro_rules! keyword_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$default:meta])? $variant:ident = $keyword:literal,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub enum $name { $(#[doc = concat!("`", $keyword, "`")] $(#[$default])? $variant,)* }

        impl $name {
            /// The keyword in a config file.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $keyword,)* }
            }
        }

        impl Keyword for $name {
            const ALL: &[Self] = &[$(Self::$variant),*];
            fn to_keyword(self) -> &'static str {
                self.name()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

keyword_enum! {
    /// Which keys are evicted when `maxmemory` is reached.
    EvictionPolicy {
        VolatileLru = "volatile-lru",
        VolatileLfu = "volatile-lfu",
        VolatileLrm = "volatile-lrm",
        VolatileRandom = "volatile-random",
        VolatileTtl = "volatile-ttl",
        AllKeysLru = "allkeys-lru",
        AllKeysLfu = "allkeys-lfu",
        AllKeysLrm = "allkeys-lrm",
        AllKeysRandom = "allkeys-random",
        #[default]
        NoEviction = "noeviction",
    }
}

keyword_enum! {
    /// The channel permissions of a new user.
    PubsubDefault {
        AllChannels = "allchannels",
        #[default]
        ResetChannels = "resetchannels",
    }
}

keyword_enum! {
    /// The minimum severity that is logged.
    LogLevel {
        Debug = "debug",
        Verbose = "verbose",
        #[default]
        Notice = "notice",
        Warning = "warning",
        Nothing = "nothing",
    }
}

keyword_enum! {
    /// The format of log lines.
    LogFormat {
        #[default]
        Text = "text",
        Json = "json",
        Logfmt = "logfmt",
        Legacy = "legacy",
    }
}

keyword_enum! {
    /// The syslog facility.
    Facility {
        User = "user",
        Daemon = "daemon",
        #[default]
        Local0 = "local0",
        Local1 = "local1",
        Local2 = "local2",
        Local3 = "local3",
        Local4 = "local4",
        Local5 = "local5",
        Local6 = "local6",
        Local7 = "local7",
    }
}

keyword_enum! {
    /// When the AOF is fsynced.
    Fsync {
        #[default]
        EverySecond = "everysec",
        Always = "always",
        No = "no",
    }
}

keyword_enum! {
    /// Whether the daemon notifies systemd of its state.
    Supervision {
        #[default]
        No = "no",
        Systemd = "systemd",
        Auto = "auto",
    }
}

keyword_enum! {
    /// Whether a TLS client must present a certificate. Unless this is `No`, a presented one must be trusted.
    ClientCertificates {
        #[default]
        Yes = "yes",
        No = "no",
        Optional = "optional",
    }
}

keyword_enum! {
    /// The field of a client certificate that contains a user name.
    CertificateField {
        #[default]
        Off = "off",
        CommonName = "CN",
        Uri = "URI",
    }
}

keyword_enum! {
    /// Which clients may use a dangerous feature.
    FeatureAccess {
        #[default]
        No = "no",
        Yes = "yes",
        Local = "local",
    }
}

keyword_enum! {
    /// How replies name a cluster node.
    EndpointType {
        #[default]
        Ip = "ip",
        Hostname = "hostname",
        Unknown = "unknown-endpoint",
    }
}

keyword_enum! {
    /// When a cluster node must not be promoted.
    NoFailover {
        #[default]
        No = "no",
        Yes = "yes",
        IfEmpty = "if-empty",
    }
}

impl FeatureAccess {
    /// Whether a client has access. A local client is one on loopback or the Unix socket.
    pub fn allows(self, is_local_client: bool) -> bool {
        self == Self::Yes || (self == Self::Local && is_local_client)
    }
}

/// A `sentinel known-sentinel` directive.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KnownSentinel {
    /// The sentinel's address.
    pub endpoint: Endpoint,
    /// The sentinel's run ID, if the directive has one.
    pub id: Option<String>,
}

/// The value of `bind`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bind {
    /// Empty after `bind ""`, which turns TCP off.
    pub addresses: Vec<BindAddress>,
    /// Whether `bind` was set, as opposed to having its default.
    pub is_explicit: bool,
}

/// One address of `bind`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BindAddress {
    /// An IP address or a host name; `*` is every IPv4 address and `::*` every IPv6 address.
    pub host: String,
    /// Written with a leading `-`: skipped if this machine lacks the address.
    pub is_optional: bool,
}

/// Save once `seconds` have passed and at least `changes` writes were made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SaveRule {
    /// The minimum time since the last snapshot.
    pub seconds: u64,
    /// The minimum number of changes since the last snapshot.
    pub changes: u64,
}

/// The value of `maxmemory-clients`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemoryLimit {
    /// A size, or 0 for no limit.
    Bytes(u64),
    /// A percentage of `maxmemory`, from 1 to 100.
    Percentage(u8),
}

impl Default for MemoryLimit {
    fn default() -> Self {
        Self::Bytes(0)
    }
}

impl MemoryLimit {
    /// Returns the limit in bytes, or `None` if there is no limit.
    pub fn resolve_bytes(self, maxmemory: u64) -> Option<u64> {
        match self {
            Self::Bytes(bytes) => (bytes > 0).then_some(bytes),
            Self::Percentage(percentage) => {
                (maxmemory > 0).then(|| (u128::from(maxmemory) * u128::from(percentage) / 100) as u64)
            }
        }
    }
}

/// The output buffer limit of one client class. A size of 0 means no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct BufferLimit {
    /// The size above which the client is closed immediately.
    pub hard_bytes: u64,
    /// The size above which the client is closed after `soft_seconds`.
    pub soft_bytes: u64,
    /// How long the buffer may stay above `soft_bytes`.
    pub soft_seconds: u64,
}

impl BufferLimit {
    /// Returns whether a buffer of `bytes` exceeds the limit, and updates `soft_limit_exceeded_at`, which the
    /// caller keeps between calls. Times are in milliseconds.
    pub fn update_and_check(&self, bytes: u64, soft_limit_exceeded_at: &mut Option<u64>, now: u64) -> bool {
        *soft_limit_exceeded_at =
            (self.soft_bytes > 0 && bytes > self.soft_bytes).then(|| soft_limit_exceeded_at.unwrap_or(now));
        (self.hard_bytes > 0 && bytes > self.hard_bytes)
            || soft_limit_exceeded_at
                .is_some_and(|exceeded_at| now.saturating_sub(exceeded_at) / 1000 >= self.soft_seconds)
    }
}

/// The value of `client-output-buffer-limit`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct BufferLimits {
    /// The limit for clients in neither of the other classes.
    pub normal: BufferLimit,
    /// The limit for replicas.
    pub replica: BufferLimit,
    /// The limit for subscribed clients.
    pub pubsub: BufferLimit,
}
