//! The errors that the interpreter and its host exchange. The reply texts are Redis's where it has one.

/// A script does not compile. The text is Lua's message.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CompileError(pub(crate) String);

/// A function library could not be loaded. The text is an error reply, including its code.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LoadLibraryError {
    /// The library's source does not compile.
    #[error("ERR Error compiling function: {0}")]
    Compile(#[from] CompileError),
    /// The library's code raised an error with this text.
    #[error("ERR Error registering functions: {0}")]
    Runtime(String),
}

/// Why a script is terminated. The script cannot catch it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.to_reply_text())]
pub enum StopReason {
    /// A client sent `SCRIPT KILL` or `FUNCTION KILL`.
    Killed,
    /// A library did not load within its timeout.
    LoadTimeout,
    /// The script's live values approach the interpreter's memory limit.
    OutOfMemory,
}

impl StopReason {
    pub(crate) fn to_reply_text(self) -> &'static str {
        match self {
            Self::Killed => "ERR Script killed by user with SCRIPT KILL...",
            Self::LoadTimeout => "ERR FUNCTION LOAD timeout",
            Self::OutOfMemory => "ERR Script exceeded the memory limit of the Lua interpreter",
        }
    }
}

/// Why the arguments of `redis.acl_check_cmd` are not a valid request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.to_reply_text())]
pub enum InvalidRequest {
    /// The command does not exist.
    UnknownCommand,
    /// The command does not accept this number of arguments.
    WrongArity,
}

impl InvalidRequest {
    pub(crate) fn to_reply_text(self) -> &'static str {
        match self {
            Self::UnknownCommand => "ERR Invalid command passed to redis.acl_check_cmd()",
            Self::WrongArity => "ERR Wrong number of args for redis.acl_check_cmd()",
        }
    }
}
