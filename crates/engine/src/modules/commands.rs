//! The declaration and the dispatch of a module's commands.

use std::fmt::Debug;

use kvd_resp::{Args, Reply};

use crate::dispatch::command::{ArgumentFinder, Handler, KeySpec};
use crate::dispatch::table::CommandId;
use crate::{Command, CommandFlags, Engine, KeyAccess, Result};

/// A command or subcommand of a module.
pub trait ModuleCommand: Debug + Sync {
    /// The name of its module.
    fn get_module_name(&self) -> &str;

    /// Runs `args`, and writes the reply. Returns whether the reply has an error.
    fn run(&self, engine: &mut Engine, args: Args) -> bool;

    /// Whether MONITOR shows it.
    fn is_monitored(&self) -> bool;

    /// Returns the index and the access of each key, for [`ModuleKeys::Computed`].
    fn find_keys(&self, args: Args) -> Vec<(usize, KeyAccess)>;

    /// Whether [`ModuleCommand::find_keys`] may call the module, which needs the engine's lock.
    fn has_key_callback(&self) -> bool;

    /// Returns the index of each channel that ACL checks, and whether it is a pattern.
    fn find_channels(&self, args: Args) -> Vec<(usize, bool)>;

    /// The ACL categories that the module has put it in, in lower case.
    fn list_categories(&self) -> &[&'static str];

    /// Writes the first nine elements of its COMMAND INFO: all except the subcommands.
    fn write_info(&self, reply: &mut Reply, categories: &[String]);

    /// Writes the entries of its COMMAND DOCS except the subcommands, and returns their number.
    fn write_docs(&self, reply: &mut Reply) -> usize;
}

/// Where the keys of a module's command are.
#[derive(Debug, Clone, Copy)]
pub enum ModuleKeys {
    /// It declares none.
    None,
    /// Every `step`th argument of a range. A negative `last_index` counts from the end.
    Range {
        /// The index of the first key.
        first_index: usize,
        /// The index of the last key.
        last_index: isize,
        /// At least 1.
        step: usize,
        /// How it uses them.
        access: KeyAccess,
    },
    /// [`ModuleCommand::find_keys`] finds them.
    Computed,
}

/// Why the keys of a request cannot be determined.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyLookupError {
    /// No command has that name.
    UnknownCommand,
    /// The request has the wrong number of arguments.
    WrongArity,
}

impl Command {
    /// Declares a module's command. `find_secrets` is called after the command has run.
    pub fn for_module(
        name: &'static str,
        arity: isize,
        flags: CommandFlags,
        keys: ModuleKeys,
        find_secrets: ArgumentFinder,
        handler: &'static dyn ModuleCommand,
    ) -> Self {
        let mut command = Self::new(name, arity, Some(Handler::Module(handler))).secret_args(find_secrets);
        // Monitors are fed after the command, when it has marked its secret arguments.
        command.flags = flags.with(CommandFlags::MODULE).with(CommandFlags::SKIP_MONITOR);
        match keys {
            // A command without keys is the kind that may yield to other clients.
            ModuleKeys::None => command.long_running(),
            ModuleKeys::Range { first_index, last_index, step, access } => {
                command.keys(first_index, last_index, step, access)
            }
            ModuleKeys::Computed => command.with_keys(KeySpec::Module(handler), KeyAccess::READ_UPDATE),
        }
    }

    pub(crate) fn get_module_command(&self) -> Option<&'static dyn ModuleCommand> {
        match self.handler {
            Some(Handler::Module(command)) => Some(command),
            _ => None,
        }
    }
}

impl Engine {
    /// A module's error does not halt a replica: many modules replicate a request before they validate it.
    #[inline]
    pub(crate) fn run_module_command(
        &mut self,
        id: CommandId,
        command: &dyn ModuleCommand,
        args: Args,
    ) -> Result {
        // A module's own state can reveal a write to any key.
        self.cx.db.pending_writes.depend_on_all_keys();
        if command.run(self, args) {
            self.stats.count_failure(id);
            self.stats.replication_errors += u64::from(self.cx.is_from_master());
        }
        self.cx.db.finish_module_effects();
        if self.sessions.has_monitors() && command.is_monitored() {
            self.sessions().send_to_monitors(id, args);
        }
        Ok(())
    }

    /// Whether a module cannot add a command called `name`. It can replace a built-in command whose name has a
    /// dot, as those of modules do.
    pub fn is_command_name_taken(&self, name: &str) -> bool {
        self.table.find_by_name(name.as_bytes()).map(|id| self.table.entry(id)).is_some_and(|entry| {
            entry.command.flags.intersects(CommandFlags::MODULE)
                || !entry.full_name.eq_ignore_ascii_case(name)
                || !name.contains('.')
        })
    }

    /// Whether there is a top-level command called `name`.
    pub fn has_command(&self, name: &[u8]) -> bool {
        self.table.find_by_name(name).is_some()
    }

    /// Yields the names of all ACL categories, each with whether a module may add one of the same name.
    pub fn iter_acl_categories(&self) -> impl Iterator<Item = (&'static str, bool)> {
        crate::acl::iter_category_names(&self.table).map(|name| {
            (
                name,
                crate::acl::is_known_category(name.as_bytes())
                    && !self.table.module_categories.contains(&name),
            )
        })
    }

    /// Returns the index and the access of each key of `request`.
    pub fn find_request_keys(
        &self,
        request: Args,
    ) -> std::result::Result<Vec<(usize, KeyAccess)>, KeyLookupError> {
        let command =
            self.table.entry(self.table.find(request).ok_or(KeyLookupError::UnknownCommand)?).command;
        if command.keys[0].is_none() {
            Ok(Vec::new())
        } else if command.accepts_arg_count(request.len()) {
            Ok(command.find_key_indexes(request).unwrap_or_default())
        } else {
            Err(KeyLookupError::WrongArity)
        }
    }

    /// Lets lookups of `copy` use the hash that was computed for the argument `original` while parsing. `copy`
    /// must not change until [`Engine::forget_key_hash`].
    #[inline]
    pub fn share_key_hash(&mut self, original: &[u8], copy: &[u8]) {
        if let Some(key) = self.cx.db.find_cached_key(original) {
            self.cx.db.cache_key_hash(Some(kvd_storage::Key { bytes: copy, hash: key.hash }));
        }
    }

    /// Ends [`Engine::share_key_hash`].
    #[inline]
    pub fn forget_key_hash(&mut self) {
        self.cx.db.cache_key_hash(None);
    }
}
