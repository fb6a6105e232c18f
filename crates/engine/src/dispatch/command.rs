//! A command's declaration, which drives dispatch, admission, ACL, COMMAND and HELP.

use std::sync::Arc;

use kvd_resp::{Args, parse_i64};

use crate::Context;
use crate::{Engine, ModuleCommand, Result};

// Each handler receives the entire request, including the command name, with its arity checked. It writes one
// reply or returns an error.

/// The handler of a command that needs only keys and settings.
pub type DataHandler = fn(&mut Context, Args) -> Result;
/// The handler of a command that concerns connections, users, scripts or the server.
pub type EngineHandler = fn(&mut Engine, Args) -> Result;
/// The handler of a command that a daemon adds. It also receives the daemon's state.
pub type DaemonHandler<S> = fn(&Arc<S>, &mut Engine, Args) -> Result;
/// A command that a daemon with the state `S` adds. See [`crate::split_commands`].
pub type DaemonCommand<S> = Command<DaemonHandler<S>>;

/// The handler of a command in the command table.
#[derive(Debug, Clone, Copy)]
pub enum Handler {
    /// A built-in command with access to the [`Context`] only.
    Data(DataHandler),
    /// A built-in command with access to the entire engine.
    Engine(EngineHandler),
    /// An index into the daemon's [`crate::DaemonHandlers`].
    Daemon(usize),
    /// A command of a loaded module.
    Module(&'static dyn ModuleCommand),
}

/// Returns the indexes of some of a request's arguments. It must accept any request of valid arity.
pub type ArgumentFinder = fn(Args) -> Vec<usize>;

/// A set of command flags. Each has a builder method of the same name on [`Command`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CommandFlags(u64);

macro_rules! flags {
    ($($(#[$doc:meta])* $bit:literal $flag:ident $method:ident $name:literal,)*) => {
        impl CommandFlags {
            $($(#[$doc])* pub const $flag: Self = Self(1 << $bit);)*
            /// The names that COMMAND INFO prints. It omits flags whose name is empty.
            const NAMES: &[(Self, &str)] = &[$((Self::$flag, $name)),*];
        }

        impl<H: Copy> Command<H> {
            $($(#[$doc])* pub const fn $method(mut self) -> Self {
                self.flags = self.flags.with(CommandFlags::$flag);
                self
            })*
        }
    };
}

flags! {
    /// May modify the dataset.
    0 WRITE writes "write",
    /// Reads keys and modifies none.
    1 READ reads "readonly",
    /// May allocate memory, so it is rejected above `maxmemory`.
    2 DENY_OOM deny_oom "denyoom",
    /// In the `@admin` ACL category, and hidden from MONITOR.
    3 ADMIN admin "admin",
    /// In the `@pubsub` ACL category.
    4 PUBSUB pubsub "pubsub",
    /// Scripts cannot call it.
    5 NO_SCRIPT no_script "noscript",
    /// May block the client.
    6 BLOCKING blocking "blocking",
    /// Allowed while the dataset loads.
    7 LOADING loading "loading",
    /// Allowed on a replica whose link is down, even with `replica-serve-stale-data no`.
    8 STALE stale "stale",
    /// The dispatcher does not send it to MONITOR clients.
    9 SKIP_MONITOR skip_monitor "skip_monitor",
    /// Never recorded in a command log.
    10 SKIP_SLOWLOG skip_slowlog "skip_slowlog",
    /// Takes constant or logarithmic time for each argument.
    11 FAST fast "fast",
    /// Allowed before authentication.
    12 NO_AUTH no_auth "no_auth",
    /// Rejected inside MULTI.
    13 NO_MULTI no_multi "no_multi",
    /// Allowed while a script is busy.
    14 ALLOW_BUSY allow_busy "allow_busy",
    /// Not a write, but may append to the replication stream, so a write pause delays it.
    15 MAY_REPLICATE may_replicate "",
    /// Runs immediately inside MULTI.
    16 NO_QUEUE no_queue "",
    /// Allowed on a RESP2 connection that has subscriptions.
    17 ALLOW_SUBSCRIBED allow_subscribed "",
    /// Also available on a sentinel.
    18 SENTINEL sentinel "",
    /// In the `@dangerous` category, as all admin commands are.
    19 DANGEROUS dangerous "",
    /// Requires `enable-debug-command`.
    20 PROTECTED protected "",
    /// Not `fast` in Redis, but linear in the size of its request and reply. Like `fast` commands, it shares
    /// one clock reading with the adjacent requests of a pipeline.
    21 BATCH_TIMED batch_timed "",
    /// COMMAND does not list it.
    22 HIDDEN hidden "",
    /// Runs a script, whose declared flags refine the command's.
    23 RUNS_SCRIPT runs_script "no_mandatory_keys",
    /// The last argument usually names an element of the key, which is prefetched.
    24 PREFETCH_LAST_ARG prefetch_last_arg "",
    /// The second last argument usually names an element of the key, which is prefetched.
    25 PREFETCH_SECOND_LAST_ARG prefetch_second_last_arg "",
    /// May hold the engine indefinitely, as scripts do. Its connection is not batched with others.
    26 LONG_RUNNING long_running "",
    /// Runs the queued commands, and is admitted with their combined flags.
    27 RUNS_TRANSACTION runs_transaction "",
    /// Provided by a loaded module.
    28 MODULE module "",
    /// Changes nothing that admission depends on, so it can take the fast path. All data commands have it.
    29 PRESERVES_ADMISSION preserves_admission "",
    /// ACL's command check is skipped, and the handler calls [`Engine::require_permission`] instead.
    30 CHECKS_PERMISSIONS checks_permissions "",
    /// `rename-command` has renamed or disabled it.
    31 RENAMED renamed "",
    /// Linear in the size of its request, its reply and the value of its first key. While that value is small, it
    /// shares a clock reading as `batch_timed` commands do.
    32 TIMED_BY_VALUE_SIZE timed_by_value_size "",
}

impl CommandFlags {
    /// Returns the union with `other`.
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Returns the set without the flags of `other`.
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Returns the flags that are also in `other`.
    pub const fn intersect(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether any flag of `other` is set.
    #[inline]
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub(crate) const fn is_batch_timed(self) -> bool {
        self.intersects(Self::FAST.with(Self::BATCH_TIMED))
    }

    pub(crate) fn iter_names(self) -> impl Iterator<Item = &'static str> {
        Self::NAMES
            .iter()
            .filter(move |(flag, name)| self.intersects(*flag) && !name.is_empty())
            .map(|(_, name)| *name)
    }
}

/// How a command uses a key, as the flags of a Redis key specification.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyAccess(pub &'static [&'static str]);

impl KeyAccess {
    /// Returns the value or a part of it.
    pub const READ: Self = Self(&["RO", "access"]);
    /// Returns only the existence, type or size.
    pub const METADATA: Self = Self(&["RO"]);
    /// Adds elements.
    pub const INSERT: Self = Self(&["RW", "insert"]);
    /// Modifies the value.
    pub const UPDATE: Self = Self(&["RW", "update"]);
    /// Modifies the value and returns a part of it.
    pub const READ_UPDATE: Self = Self(&["RW", "access", "update"]);
    /// Deletes elements.
    pub const DELETE: Self = Self(&["RW", "delete"]);
    /// Deletes elements and returns them.
    pub const POP: Self = Self(&["RW", "access", "delete"]);
    /// Replaces the value without reading it.
    pub const OVERWRITE: Self = Self(&["OW", "update"]);
    /// Writes only if the key does not exist.
    pub const CREATE: Self = Self(&["OW", "insert"]);
    /// Deletes the key.
    pub const REMOVE: Self = Self(&["RM", "delete"]);

    fn to_permissions(self) -> KeyPermissions {
        self.0.iter().fold(KeyPermissions::ANY, |permissions, flag| match *flag {
            "access" => permissions.with(KeyPermissions::READ),
            "insert" | "update" | "delete" => permissions.with(KeyPermissions::WRITE),
            _ => permissions,
        })
    }
}

/// The permissions on a key that a request requires, or that an ACL pattern grants.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct KeyPermissions(u8);

impl KeyPermissions {
    /// Either permission is sufficient.
    pub const ANY: Self = Self(0);
    pub const READ: Self = Self(1);
    pub const WRITE: Self = Self(2);
    pub const BOTH: Self = Self(3);

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn contains(self, other: Self) -> bool {
        self.with(other) == self
    }
}

/// Which arguments of a request are channels that ACL checks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ChannelArguments {
    /// The first argument.
    Published,
    /// All arguments.
    Subscribed,
    /// All arguments, as patterns.
    Patterns,
    /// Those that [`ModuleCommand::find_channels`] returns.
    Module,
}

impl ChannelArguments {
    /// Derived from the name, so that a daemon that replaces PUBLISH cannot omit the check.
    pub fn from_command_name(command: &str) -> Option<Self> {
        match command {
            "publish" | "spublish" => Some(Self::Published),
            "subscribe" | "ssubscribe" => Some(Self::Subscribed),
            "psubscribe" => Some(Self::Patterns),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum KeySpec {
    /// A negative `last_index` counts from the end.
    Range {
        first_index: usize,
        last_index: isize,
        step: usize,
    },
    /// The argument at `count_index` is the number of keys that follow it.
    Counted {
        count_index: usize,
    },
    Dynamic(ArgumentFinder),
    /// Each key has its own access. It is the command's only specification.
    Module(&'static dyn ModuleCommand),
}

impl KeySpec {
    /// Returns `None` if the request's key count is invalid.
    fn iter_indexes(self, args: Args) -> Option<impl Iterator<Item = usize> + use<>> {
        let (range, step, dynamic_indexes) = match self {
            Self::Range { first_index, last_index, step } => {
                let last_index = if last_index < 0 {
                    args.len().saturating_add_signed(last_index)
                } else {
                    last_index as usize
                };
                (first_index..args.len().min(last_index + 1), step, Vec::new())
            }
            Self::Counted { count_index } => {
                let key_count = usize::try_from(parse_i64(args.get(count_index)?)?).ok()?;
                (
                    (key_count < args.len() - count_index)
                        .then(|| count_index + 1..count_index + 1 + key_count)?,
                    1,
                    Vec::new(),
                )
            }
            Self::Dynamic(finder) => (0..0, 1, finder(args)),
            Self::Module(command) => {
                (0..0, 1, command.find_keys(args).into_iter().map(|(index, _)| index).collect())
            }
        };
        Some(range.step_by(step).chain(dynamic_indexes))
    }
}

/// The declaration of a command or subcommand.
#[derive(Debug, Clone, Copy)]
pub struct Command<H: 'static = Handler> {
    /// The name, in lower case.
    pub name: &'static str,
    /// `None` for a container.
    pub(crate) handler: Option<H>,
    /// The number of arguments including the name. If negative, the minimum number.
    pub(crate) arity: isize,
    /// The flags that admission, ACL and COMMAND INFO read.
    pub flags: CommandFlags,
    pub(crate) keys: [Option<(KeySpec, KeyAccess)>; 3],
    pub(crate) subcommands: &'static [Self],
    pub(crate) secret_args: Option<ArgumentFinder>,
    pub(crate) access_resolver: Option<fn(Args) -> KeyAccess>,
    pub(crate) syntax: &'static str,
    pub(crate) summary: &'static str,
}

impl Command {
    /// Declares a command that concerns connections, users, scripts or the server.
    pub const fn engine(name: &'static str, arity: isize, handler: EngineHandler) -> Self {
        Self::new(name, arity, Some(Handler::Engine(handler)))
    }

    /// Declares a command that needs only keys and settings.
    pub(crate) const fn data(name: &'static str, arity: isize, handler: DataHandler) -> Self {
        Self::new(name, arity, Some(Handler::Data(handler))).preserves_admission()
    }

    /// Declares a data command that modifies no key.
    pub(crate) const fn read(name: &'static str, arity: isize, handler: DataHandler) -> Self {
        Self::data(name, arity, handler).reads()
    }

    /// Declares a data command that may modify keys.
    pub(crate) const fn write(name: &'static str, arity: isize, handler: DataHandler) -> Self {
        Self::data(name, arity, handler).writes()
    }
}

impl<S> DaemonCommand<S> {
    /// Declares a command that a daemon adds.
    pub const fn daemon(name: &'static str, arity: isize, handler: DaemonHandler<S>) -> Self {
        Self::new(name, arity, Some(handler))
    }
}

impl<H: Copy> Command<H> {
    pub(crate) const fn new(name: &'static str, arity: isize, handler: Option<H>) -> Self {
        Self {
            name,
            handler,
            arity,
            flags: CommandFlags(0),
            keys: [None; 3],
            subcommands: &[],
            secret_args: None,
            access_resolver: None,
            syntax: "",
            summary: "",
        }
    }

    /// Copies the declaration with handlers of another type.
    pub(crate) fn with_handlers<T>(
        &self,
        handler: Option<T>,
        subcommands: &'static [Command<T>],
    ) -> Command<T> {
        let Self { name, arity, flags, keys, secret_args, access_resolver, syntax, summary, .. } = *self;
        Command {
            name,
            handler,
            arity,
            flags,
            keys,
            subcommands,
            secret_args,
            access_resolver,
            syntax,
            summary,
        }
    }

    /// Sets the flags that all subcommands of DEBUG have.
    pub const fn debug_subcommand(self) -> Self {
        self.admin().no_script().allow_loading_and_stale().protected()
    }

    /// Declares a name that only groups `subcommands`. HELP is added automatically.
    pub const fn container(name: &'static str, subcommands: &'static [Self]) -> Self {
        Self::new(name, -2, None).subcommands(subcommands)
    }

    /// Sets the subcommands of a command that also runs without one.
    pub const fn subcommands(mut self, subcommands: &'static [Self]) -> Self {
        self.subcommands = subcommands;
        self
    }

    /// Whether reading the clock would cost about as much as one call.
    #[inline]
    pub(crate) fn is_batch_timed(&self) -> bool {
        self.flags.is_batch_timed()
    }

    /// For a command that needs no data: sets both `loading` and `stale`.
    pub const fn allow_loading_and_stale(self) -> Self {
        self.loading().stale()
    }

    /// `syntax` lists the arguments: `key value [NX | XX] [EX seconds] <LEFT | RIGHT> member [member ...]`.
    /// Capitals are keywords, brackets are optional, and angle brackets are a required choice.
    pub const fn doc(mut self, syntax: &'static str, summary: &'static str) -> Self {
        self.syntax = syntax;
        self.summary = summary;
        self
    }

    /// Declares that the argument at `index` is a key.
    pub const fn key(self, index: usize, access: KeyAccess) -> Self {
        self.keys(index, index as isize, 1, access)
    }

    /// Declares every `step`th argument of a range as a key. A negative `last_index` counts from the end.
    pub const fn keys(self, first_index: usize, last_index: isize, step: usize, access: KeyAccess) -> Self {
        self.with_keys(KeySpec::Range { first_index, last_index, step }, access)
    }

    /// Declares that the argument at `count_index` is the number of keys that follow it.
    pub const fn counted_keys(self, count_index: usize, access: KeyAccess) -> Self {
        self.with_keys(KeySpec::Counted { count_index }, access)
    }

    /// Declares keys whose indexes depend on the request's options.
    pub const fn dynamic_keys(self, finder: ArgumentFinder, access: KeyAccess) -> Self {
        self.with_keys(KeySpec::Dynamic(finder), access)
    }

    pub(crate) const fn with_keys(mut self, keys: KeySpec, access: KeyAccess) -> Self {
        let mut free_index = 0;
        while self.keys[free_index].is_some() {
            free_index += 1;
        }
        self.keys[free_index] = Some((keys, access));
        self
    }

    /// For a command whose options determine how it uses its key. The declared access is the widest.
    pub const fn with_access_resolver(mut self, access: fn(Args) -> KeyAccess) -> Self {
        self.access_resolver = Some(access);
        self
    }

    /// Declares the arguments that MONITOR and the command logs must redact.
    pub const fn secret_args(mut self, finder: ArgumentFinder) -> Self {
        self.secret_args = Some(finder);
        self
    }

    #[inline]
    pub(crate) fn accepts_arg_count(&self, arg_count: usize) -> bool {
        if self.arity < 0 { arg_count >= self.arity.unsigned_abs() } else { arg_count == self.arity as usize }
    }

    /// Returns `None` if the request's key count is invalid.
    pub(crate) fn find_key_indexes(&self, args: Args) -> Option<Vec<(usize, KeyAccess)>> {
        if let Some((KeySpec::Module(command), _)) = self.keys[0] {
            return Some(command.find_keys(args));
        }
        let mut indexes = Vec::new();
        for &(keys, access) in self.keys.iter().flatten() {
            let access = self.access_resolver.map_or(access, |resolve_access| resolve_access(args));
            indexes.extend(keys.iter_indexes(args)?.map(|index| (index, access)));
        }
        Some(indexes)
    }

    /// Yields the index of each key. An invalid key count yields no keys.
    pub(crate) fn iter_key_indexes(&self, args: Args) -> impl Iterator<Item = usize> {
        self.keys.iter().flatten().filter_map(move |(keys, _)| keys.iter_indexes(args)).flatten()
    }

    /// Returns the index of the first key that satisfies `predicate`. An invalid key count yields no keys,
    /// and the handler rejects it.
    pub(crate) fn find_key(
        &self,
        args: Args,
        predicate: impl Fn(&[u8], KeyPermissions) -> bool,
    ) -> Option<usize> {
        self.keys.iter().flatten().find_map(|&(keys, access)| {
            if let KeySpec::Module(command) = keys {
                let mut keys = command.find_keys(args).into_iter();
                return keys
                    .find(|&(index, access)| predicate(&args[index], access.to_permissions()))
                    .map(|key| key.0);
            }
            let permissions =
                self.access_resolver.map_or(access, |resolve_access| resolve_access(args)).to_permissions();
            keys.iter_indexes(args)?.find(|&index| predicate(&args[index], permissions))
        })
    }

    /// Returns the index of the key to prefetch, or 0 if there is none.
    pub(crate) fn get_first_key_index(&self) -> usize {
        match self.keys[0] {
            Some((KeySpec::Range { first_index, .. }, _)) => first_index,
            Some((KeySpec::Counted { count_index }, _)) => count_index + 1,
            _ => 0,
        }
    }
}
