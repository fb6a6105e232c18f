//! Error replies.

use std::borrow::Cow;

/// The result of a command handler.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// The text of an error reply, starting with its code. It replaces any output that the handler has written.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(Cow<'static, str>);

/// An [`Error`] with the code `ERR`, from a format string.
#[macro_export]
macro_rules! err {
    ($($format:tt)*) => { $crate::Error::from_string(format!("ERR {}", format_args!($($format)*))) };
}

impl Error {
    /// An unknown option, or options that conflict.
    pub const SYNTAX: Self = Self::new("ERR syntax error");
    /// The key holds a value of another type.
    pub const WRONG_TYPE: Self =
        Self::new("WRONGTYPE Operation against a key holding the wrong kind of value");
    /// An argument or a value is not a 64-bit integer.
    pub const NOT_INTEGER: Self = Self::new("ERR value is not an integer or out of range");
    /// An argument or a value is not a floating-point number.
    pub const NOT_FLOAT: Self = Self::new("ERR value is not a valid float");
    /// A count is negative.
    pub const NOT_POSITIVE: Self = Self::new("ERR value is out of range, must be positive");
    /// The result does not fit in a 64-bit integer.
    pub const OVERFLOW: Self = Self::new("ERR increment or decrement would overflow");
    /// The command requires an existing key.
    pub const NO_SUCH_KEY: Self = Self::new("ERR no such key");
    /// Memory use is above `maxmemory`, and no key can be evicted.
    pub const OUT_OF_MEMORY: Self = Self::new("OOM command not allowed when used memory > 'maxmemory'.");
    /// A write was sent to a read-only replica.
    pub const READ_ONLY: Self = Self::new("READONLY You can't write against a read only replica.");
    /// A command of cluster mode was sent to a server without it.
    pub const CLUSTER_DISABLED: Self = Self::new("ERR This instance has cluster support disabled");
    pub(crate) const LOADING: Self = Self::new("LOADING Redis is loading the dataset in memory");

    /// Creates an error from `text`, which starts with its code.
    pub const fn new(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
    }

    /// Like [`Error::new`], for text that is built at run time.
    pub fn from_string(text: String) -> Self {
        Self(Cow::Owned(text))
    }

    /// Creates the error for a request to `command` with the wrong number of arguments.
    pub fn wrong_arity(command: &str) -> Self {
        err!("wrong number of arguments for '{command}' command")
    }

    pub(crate) fn unknown_subcommand(args: kvd_resp::Args) -> Self {
        let [container, name] =
            [0, 1].map(|index| crate::parse::truncate_for_error(args.get_required(index)));
        err!("unknown subcommand '{name}'. Try {} HELP.", container.to_uppercase())
    }

    /// Creates the error for invalid subcommand arguments that the arity check does not detect.
    pub fn subcommand_syntax(args: kvd_resp::Args) -> Self {
        let [container, name] =
            [0, 1].map(|index| crate::parse::truncate_for_error(args.get_required(index)));
        err!(
            "unknown subcommand or wrong number of arguments for '{name}'. Try {} HELP.",
            container.to_uppercase()
        )
    }

    /// Creates the reply to an EXEC that fails with this error.
    pub(crate) fn to_exec_abort(&self) -> Self {
        let cause = self.text().strip_prefix("ERR ").unwrap_or(self.text());
        Self::from_string(format!("EXECABORT Transaction discarded because of: {cause}"))
    }

    /// The full text, including the code.
    pub fn text(&self) -> &str {
        &self.0
    }

    /// The first word of the text, such as `ERR` or `WRONGTYPE`.
    pub fn code(&self) -> &str {
        self.0.split_once(' ').map_or("ERR", |(code, _)| code)
    }
}
