//! The error types. No error contains a value that may be a secret.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use kvd_endpoint::AddressError;
use kvd_resp::UnbalancedQuotes;

use crate::directive::{DirectiveKey, Origin};
use crate::yaml::YamlError;

/// Why a configuration could not be loaded or rewritten, and the file and line of the cause.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct ConfigError {
    origin: Origin,
    cause: Arc<Cause>,
}

impl ConfigError {
    /// Returns the name of the directive that the error is about, if it is known and safe to show.
    pub fn get_directive(&self) -> Option<String> {
        match &*self.cause {
            Cause::InvalidDirective { key, .. }
            | Cause::InvalidValue { key, .. }
            | Cause::TrailingComment { key, .. }
            | Cause::UnknownDirective { key: Some(key), .. } => Some(key.to_string()),
            _ => None,
        }
    }

    /// Whether a path that the directive names is not accessible.
    pub fn is_io_error(&self) -> bool {
        matches!(*self.cause, Cause::InvalidDirective { error: DirectiveError::Io { .. }, .. })
    }
}

impl Origin {
    pub(crate) fn make_error(&self, cause: impl Into<Cause>) -> ConfigError {
        ConfigError { origin: self.clone(), cause: Arc::new(cause.into()) }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("'{key}': {error}")]
    InvalidDirective { key: DirectiveKey, error: DirectiveError },
    #[error("'{key}': {error} (value: {value})")]
    InvalidValue { key: DirectiveKey, error: DirectiveError, value: String },
    #[error("'{key}': {error}; a comment must be on its own line")]
    TrailingComment { key: DirectiveKey, error: DirectiveError },
    /// `key` is `None` if the name may be a secret.
    #[error(
        "unknown directive{}{}",
        format_optional(" '", .key, "'"),
        format_optional("; did you mean '", .suggestion, "'?")
    )]
    UnknownDirective { key: Option<DirectiveKey>, suggestion: Option<&'static str> },
    #[error("write '{0} VALUE', without '=' or ':'")]
    AssignmentSyntax(&'static str),
    /// The message of the component that validates `user`, `role` and `rename-command` directives.
    #[error("{0}")]
    External(String),
    #[error("expected one file, then --name value flags")]
    ExtraFileArgument,
    #[error("the line contains a carriage return; save the file with LF or CRLF line endings")]
    CarriageReturn,
    #[error("the file is not UTF-8 text")]
    NotUtf8,
    #[error("the file includes itself")]
    IncludeCycle,
    #[error("no config file was given")]
    NoConfigFile,
    #[error("'{0}' is in an included file; change it there")]
    SetInIncludedFile(DirectiveKey),
    #[error("the value of '{0}' cannot be written to this file")]
    UnwritableValue(DirectiveKey),
    #[error(transparent)]
    Quoting(#[from] UnbalancedQuotes),
    #[error(transparent)]
    Yaml(#[from] YamlError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn format_optional(prefix: &str, value: &Option<impl Display>, suffix: &str) -> String {
    value.as_ref().map_or_else(String::new, |value| format!("{prefix}{value}{suffix}"))
}

/// Why one directive was rejected.
#[derive(Debug, thiserror::Error)]
pub enum DirectiveError {
    /// The arguments have the expected structure, but one of them is invalid.
    #[error(transparent)]
    Value(#[from] ValueError),
    /// There are too few or too many arguments.
    #[error("wrong number of arguments: expected {expected}")]
    ArgumentCount {
        /// A description of the expected arguments.
        expected: &'static str,
    },
    /// The arguments of `client-output-buffer-limit` are not in groups of four.
    #[error("Wrong number of arguments in buffer limit configuration.")]
    BufferLimitArgumentCount,
    /// A list value has an unclosed quote.
    #[error(transparent)]
    Quoting(#[from] UnbalancedQuotes),
    /// A YAML value is not `HOST:PORT`.
    #[error(transparent)]
    Address(#[from] AddressError),
    /// A YAML key has no value.
    #[error("a value is required (quote a value that is empty or begins with '#')")]
    NullValue,
    /// A YAML list or mapping is given for a setting that takes one value.
    #[error("expected one value (quote a value that begins with '[' or '{{')")]
    NotScalar,
    /// A group in a YAML file lacks this key.
    #[error("the group requires the key '{0}'")]
    MissingGroupKey(&'static str),
    /// A second `user` directive has the same name.
    #[error("Duplicate user: each user can be defined only once")]
    DuplicateUser,
    /// A second `role` directive has the same name.
    #[error("Duplicate role: each role can be defined only once")]
    DuplicateRole,
    /// A `sentinel` directive is in a server's configuration.
    #[error("this directive is for a sentinel; run kvsentinel")]
    SentinelOnly,
    /// A group option has no `sentinel monitor` directive.
    #[error("no 'sentinel monitor' line defines this group")]
    UndefinedGroup,
    /// Two `sentinel monitor` directives of equal precedence differ.
    #[error("group '{name}' is defined differently at {other_origin}")]
    ConflictingGroup {
        /// The group's name.
        name: String,
        /// The location of the other directive.
        other_origin: Origin,
    },
    /// A file or directory that the directive names is not accessible.
    #[error("{}: {error}", path.display())]
    Io {
        /// The resolved path.
        path: PathBuf,
        /// The operating system's error.
        error: io::Error,
    },
    /// `CONFIG SET` names a setting twice.
    #[error("duplicate parameter")]
    Duplicate,
    /// `CONFIG SET` names a setting that cannot change at run time.
    #[error("can't set immutable config")]
    Immutable,
    /// `CONFIG SET` names a protected setting, and `enable-protected-configs` does not allow the client.
    #[error("can't set protected config")]
    Protected,
    /// Why a module's setting does not accept the value.
    #[error("{0}")]
    Module(String),
    /// The name has the form of a module's setting, but no module is configured.
    #[error("Module Configuration detected without loadmodule directive or no ApplyConfig call: aborting")]
    NoModule,
}

/// Why an argument is invalid. Where Redis has the same check, the message is Redis's.
#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    /// Not a boolean.
    #[error("argument must be 'yes' or 'no'")]
    Boolean,
    /// Not an integer.
    #[error("argument couldn't be parsed into an integer")]
    Integer,
    /// Not an integer from 0 to 2^64-1.
    #[error("argument couldn't be parsed as an unsigned number")]
    Unsigned,
    /// A number outside the setting's range.
    #[error("argument must be between {min} and {max} inclusive")]
    OutOfRange {
        /// The smallest allowed value.
        min: i128,
        /// The largest allowed value.
        max: i128,
    },
    /// Not a number above 0 and below 1.
    #[error("argument must be a number above 0 and below 1")]
    Probability,
    /// Not a size.
    #[error("argument must be a memory value")]
    Size,
    /// Neither a size nor a percentage.
    #[error("argument must be a memory or percent value")]
    SizeOrPercentage,
    /// A percentage above 100.
    #[error("percentage argument must be less or equal to 100")]
    Percentage,
    /// Not a file mode.
    #[error("argument must be an octal number between 0 and 777 inclusive")]
    FileMode,
    /// Not one of these keywords.
    #[error("argument(s) must be one of the following: {}", .0.join(", "))]
    Keyword(Vec<&'static str>),
    /// Not a host name or an IP address.
    #[error("argument must be a host name or an IP address")]
    Host,
    /// Not a valid `cluster-announce-human-nodename`.
    #[error("argument must be at most 255 bytes of letters, digits, '.', '-', '_' and '/'")]
    Label,
    /// Not an IP address.
    #[error("argument must be an IP address")]
    IpAddress,
    /// Not a port.
    #[error("the port must be a number up to 65535")]
    Port,
    /// A master's port is 0.
    #[error("Invalid port number.")]
    ZeroPort,
    /// Not a valid `failover-group`.
    #[error("argument must be at most 40 letters and digits")]
    GroupId,
    /// Not a sentinel's run ID.
    #[error("an id must be 40 letters and digits")]
    RunId,
    /// A path where a file name is expected.
    #[error("it can't be a path, just a filename")]
    FileName,
    /// An unknown letter in `notify-keyspace-events`.
    #[error("Invalid event class character. Use 'Ag$lshzxeKEtmdnocab'.")]
    EventClass,
    /// More than 16 `bind` addresses.
    #[error("Too many bind addresses specified.")]
    TooManyBindAddresses,
    /// Not pairs of seconds and changes.
    #[error("Invalid save parameters")]
    SaveRule,
    /// An unknown client class in `client-output-buffer-limit`.
    #[error("Invalid client class specified in buffer limit configuration.")]
    ClientClass,
    /// An invalid size or duration in `client-output-buffer-limit`.
    #[error("Error in hard, soft or soft_seconds setting in buffer limit configuration.")]
    BufferLimit,
    /// A percentile that is not a number.
    #[error("Invalid latency-tracking-info-percentiles parameters")]
    Percentile,
    /// A percentile outside 0 to 100.
    #[error("latency-tracking-info-percentiles parameters should sit between [0.0,100.0]")]
    PercentileOutOfRange,
    /// An invalid group name.
    #[error("a group name must be UTF-8 text without spaces or commas")]
    GroupName,
    /// A quorum that is not a positive integer.
    #[error("Quorum must be 1 or greater.")]
    Quorum,
    /// An `include` argument that is not a valid glob pattern.
    #[error(transparent)]
    Glob(#[from] glob::PatternError),
    /// A value of `replicaof`, `failover-group` or `lossless-failover` that conflicts with `cluster-enabled yes`.
    #[error("not allowed in cluster mode, where every node takes its role from its protected shard")]
    ClusterMode,
    /// A value other than the default, for a feature that kvd lacks.
    #[error("only '{default}' is supported: {reason}")]
    NotDefault {
        /// The only accepted value.
        default: &'static str,
        /// Why other values are not supported.
        reason: &'static str,
    },
}

/// A rejected `CONFIG SET` or `SENTINEL SET`. The messages are Redis's, without the leading `ERR`.
#[derive(Debug, thiserror::Error)]
pub enum SetError {
    /// There is no setting with this name. The name is `***` if it may be part of a secret.
    #[error("Unknown option or number of arguments for CONFIG SET - '{0}'")]
    Unknown(String),
    /// The setting cannot be changed, or not to this value.
    #[error("CONFIG SET failed (possibly related to argument '{name}') - {reason}")]
    Rejected {
        /// The setting's name.
        name: String,
        /// Why it was rejected.
        reason: DirectiveError,
    },
    /// There is no mutable group option with this name, or its value is missing.
    #[error("Unknown option or number of arguments for SENTINEL SET '{0}'")]
    UnknownGroupOption(String),
    /// The value of a group option is invalid.
    #[error("Invalid argument '{value}' for SENTINEL SET '{name}'")]
    InvalidGroupValue {
        /// The option's name.
        name: String,
        /// The rejected value. It is empty if it may be a secret.
        value: String,
    },
}

/// A group's script is missing or not executable. The message is Redis's.
#[derive(Debug, thiserror::Error)]
#[error("{kind} script seems non existing or non executable: {}", path.display())]
pub struct ScriptError {
    pub(crate) kind: &'static str,
    pub(crate) path: PathBuf,
}
