//! The command table: lookup of a request's command by name.

use kvd_resp::Args;

use crate::dispatch::admission::routing::SlotArguments;
use crate::dispatch::command::ChannelArguments;
use crate::dispatch::command::{DataHandler, Handler};
use crate::dispatch::unsupported::find_unsupported_feature;
use crate::parse::truncate_for_error;
use crate::{Command, CommandFlags, EngineMode, Error, Result, commands as families, err};

pub(super) const SLOT_COUNT: usize = 2048;

/// An index into a [`CommandTable`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CommandId(pub u16);

/// A command's declaration, with the values that dispatch derives from it.
#[derive(Debug, Clone)]
pub(crate) struct CommandEntry {
    pub command: &'static Command,
    /// Set for a data command that declares keys and has no alias, which the dispatcher calls directly.
    pub direct_handler: Option<DataHandler>,
    /// `container|subcommand` for a subcommand.
    pub full_name: String,
    pub group: &'static str,
    pub subcommands: Vec<CommandId>,
    pub first_key_index: usize,
    pub is_long_running: bool,
    /// Whether it is neither a container nor a subcommand.
    pub is_simple_command: bool,
    /// The index of the element to prefetch, where 1 is the last argument. 0 if there is none.
    pub element_index_from_end: usize,
    pub channels: Option<ChannelArguments>,
    pub slot_arguments: SlotArguments,
    pub alias: Option<CommandAlias>,
}

/// The name that `rename-command` gave to a command or to its container.
#[derive(Debug, Clone)]
pub(crate) struct CommandAlias {
    /// Empty if the command is disabled for clients.
    pub name: Vec<u8>,
}

impl CommandEntry {
    /// The top-level name before any `rename-command`.
    pub fn canonical_name(&self) -> &str {
        self.full_name.split('|').next().unwrap_or_default()
    }

    /// Returns the request's key, if the command always has exactly one.
    #[inline]
    pub fn find_only_key<'a>(&self, args: Args<'a>) -> Option<&'a [u8]> {
        if self.slot_arguments == SlotArguments::OneKey { args.get(self.first_key_index) } else { None }
    }

    /// Whether clients may call the command by `name`, which the entry was found by.
    pub fn is_exposed_as(&self, name: &[u8]) -> bool {
        self.alias.as_ref().is_none_or(|alias| alias.name.eq_ignore_ascii_case(name))
    }

    /// Yields the request's arguments with secrets redacted. An alias is a secret too.
    pub fn iter_redacted_args<'a>(&'a self, args: Args<'a>) -> impl Iterator<Item = &'a [u8]> {
        let mut secret_indexes = self.command.secret_args.map(|finder| finder(args)).unwrap_or_default();
        secret_indexes.sort_unstable();
        args.iter().enumerate().map(move |(index, arg)| match index {
            0 if self.alias.is_some() => self.canonical_name().as_bytes(),
            _ if secret_indexes.binary_search(&index).is_ok() => b"(redacted)",
            _ => arg,
        })
    }
}

/// A hash table slot for a top-level command. A short name is matched without reading the entry.
#[derive(Debug, Clone, Copy)]
struct NameSlot {
    fingerprint: u64,
    id: CommandId,
    len: u8,
    /// No other name of this length has the same fingerprint.
    is_exact: bool,
    /// The name is from `rename-command`. The canonical name keeps its slot, for the master's link.
    is_alias: bool,
}

/// The commands of one daemon.
#[derive(Debug, Clone)]
pub struct CommandTable {
    /// Whether the table is a server's or a sentinel's.
    pub mode: EngineMode,
    /// How many times a module has been loaded or unloaded.
    pub(crate) version: u64,
    /// The ACL categories that modules have added.
    pub(crate) module_categories: Vec<&'static str>,
    pub(super) entries: Vec<CommandEntry>,
    /// Open addressing by fingerprint, for top-level commands.
    slots: Box<[Option<NameSlot>; SLOT_COUNT]>,
}

/// Case-insensitive, and collision-free for names of up to eight letters.
#[inline]
fn compute_fingerprint(name: &[u8]) -> u64 {
    name.iter().take(32).fold(0, |hash: u64, byte| hash.rotate_left(8) ^ u64::from(byte | 0x20))
}

impl CommandTable {
    /// A daemon's command replaces a built-in one of the same name. If both are containers, they merge, and
    /// its subcommands replace those of the same name.
    pub fn new(mode: EngineMode, daemon_commands: &'static [Command]) -> Self {
        let mut table = Self {
            mode,
            version: 0,
            module_categories: Vec::new(),
            entries: Vec::new(),
            slots: Box::new([None; SLOT_COUNT]),
        };
        for &(group, commands) in families::COMMAND_GROUPS {
            let is_available = |command: &&Command| {
                mode == EngineMode::Server || command.flags.intersects(CommandFlags::SENTINEL)
            };
            commands.iter().filter(is_available).for_each(|command| table.add_command(group, command));
        }
        // Only a daemon in cluster mode adds CLUSTER.
        if daemon_commands.iter().any(|command| command.name == "cluster") {
            table.add_command("generic", &families::cluster_scan::COMMAND);
        }
        let group = if mode == EngineMode::Server { "server" } else { "sentinel" };
        daemon_commands.iter().for_each(|command| table.add_command(group, command));
        table
    }

    fn add_command(&mut self, group: &'static str, command: &'static Command) {
        let slot = self.find_slot(command.name.as_bytes());
        let is_container = !command.subcommands.is_empty();
        let needs_help =
            is_container && command.subcommands.iter().all(|subcommand| subcommand.name != "help");
        let help = needs_help.then_some(&families::HELP);
        let id = match self.slots[slot] {
            Some(NameSlot { id, .. }) if is_container => id,
            _ => self.push_entry(command.name.into(), group, command),
        };
        self.add_name(command.name.as_bytes(), id, false);
        // CLIENT NO-TOUCH concerns keys, which a sentinel does not have.
        let is_available =
            |subcommand: &&Command| self.mode == EngineMode::Server || subcommand.name != "no-touch";
        for subcommand in Vec::from_iter(command.subcommands.iter().filter(is_available).chain(help)) {
            let subcommand_id =
                self.push_entry(format!("{}|{}", command.name, subcommand.name), group, subcommand);
            match self.find_subcommand(id, subcommand.name.as_bytes()) {
                Some(replaced_id) => _ = self.entries.swap_remove(replaced_id.0.into()),
                None => self.entries[usize::from(id.0)].subcommands.push(subcommand_id),
            }
        }
    }

    /// `name` has at most 255 bytes.
    pub(crate) fn add_name(&mut self, name: &[u8], id: CommandId, is_alias: bool) {
        let is_exact = name.len() <= 8 && name.iter().all(u8::is_ascii_lowercase);
        self.slots[self.find_slot(name)] = Some(NameSlot {
            fingerprint: compute_fingerprint(name),
            id,
            len: name.len() as u8,
            is_exact,
            is_alias,
        });
    }

    pub(super) fn count_names(&self) -> usize {
        self.slots.iter().flatten().count()
    }

    pub(super) fn push_entry(
        &mut self,
        full_name: String,
        group: &'static str,
        command: &'static Command,
    ) -> CommandId {
        let first_key_index = command.get_first_key_index();
        let element_index_from_end =
            [CommandFlags::PREFETCH_LAST_ARG, CommandFlags::PREFETCH_SECOND_LAST_ARG]
                .iter()
                .position(|&flag| command.flags.intersects(flag))
                .map_or(0, |index| index + 1);
        let is_long_running =
            command.flags.intersects(CommandFlags::RUNS_SCRIPT.with(CommandFlags::LONG_RUNNING));
        let direct_handler = match command.handler {
            Some(Handler::Data(handler)) if command.keys[0].is_some() => Some(handler),
            _ => None,
        };
        self.entries.push(CommandEntry {
            direct_handler,
            is_long_running,
            is_simple_command: command.subcommands.is_empty() && !full_name.contains('|'),
            channels: command
                .get_module_command()
                .map(|_| ChannelArguments::Module)
                .or(ChannelArguments::from_command_name(&full_name)),
            slot_arguments: SlotArguments::from_command(&full_name, command),
            alias: None,
            command,
            full_name,
            group,
            subcommands: Vec::new(),
            first_key_index,
            element_index_from_end,
        });
        CommandId(self.entries.len() as u16 - 1)
    }

    /// Returns the index of the slot that holds `name`, or of the empty slot where it belongs.
    #[inline(always)]
    fn find_slot(&self, name: &[u8]) -> usize {
        let hash = compute_fingerprint(name);
        let mut slot = (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_COUNT.ilog2())) as usize;
        while let Some(entry) = &self.slots[slot] {
            if entry.fingerprint == hash
                && usize::from(entry.len) == name.len()
                && (entry.is_exact || self.get_slot_name(entry).eq_ignore_ascii_case(name))
            {
                break;
            }
            slot = (slot + 1) % SLOT_COUNT;
        }
        slot
    }

    #[inline]
    fn get_slot_name(&self, slot: &NameSlot) -> &[u8] {
        let entry = self.entry(slot.id);
        match &entry.alias {
            Some(alias) if slot.is_alias => &alias.name,
            _ => entry.command.name.as_bytes(),
        }
    }

    pub(crate) fn entry_mut(&mut self, id: CommandId) -> &mut CommandEntry {
        &mut self.entries[usize::from(id.0)]
    }

    #[inline]
    pub(crate) fn entry(&self, id: CommandId) -> &CommandEntry {
        &self.entries[usize::from(id.0)]
    }

    #[inline]
    pub(crate) fn get_flags(&self, id: CommandId) -> CommandFlags {
        self.entry(id).command.flags
    }

    pub(crate) fn entries(&self) -> &[CommandEntry] {
        &self.entries
    }

    pub(crate) fn iter_ids(&self) -> impl Iterator<Item = CommandId> + use<> {
        (0..self.entries.len() as u16).map(CommandId)
    }

    /// Yields the top-level commands that COMMAND lists.
    pub(crate) fn iter_top_level(&self) -> impl Iterator<Item = CommandId> {
        let is_listed = |slot: &&NameSlot| {
            let entry = self.entry(slot.id);
            !entry.command.flags.intersects(CommandFlags::HIDDEN)
                && entry.is_exposed_as(self.get_slot_name(slot))
        };
        self.slots.iter().flatten().filter(is_listed).map(|slot| slot.id)
    }

    /// Yields the commands that COMMAND lists, and their subcommands.
    pub(crate) fn iter_listed(&self) -> impl Iterator<Item = &CommandEntry> {
        let with_subcommands = |id| std::iter::once(id).chain(self.entry(id).subcommands.iter().copied());
        self.iter_top_level().flat_map(with_subcommands).map(|id| self.entry(id))
    }

    #[inline(always)]
    pub(crate) fn find_by_name(&self, name: &[u8]) -> Option<CommandId> {
        self.slots[self.find_slot(name)].map(|slot| slot.id)
    }

    pub(crate) fn find_subcommand(&self, container: CommandId, name: &[u8]) -> Option<CommandId> {
        let matches_name =
            |id: &CommandId| self.entry(*id).command.name.as_bytes().eq_ignore_ascii_case(name);
        self.entry(container).subcommands.iter().copied().find(matches_name)
    }

    /// Finds a command by the name that clients use. `name` may be `container|subcommand`.
    pub(crate) fn find_by_full_name(&self, name: &[u8]) -> Option<CommandId> {
        self.find_by_parts(name, CommandEntry::is_exposed_as)
    }

    /// Like [`Self::find_by_full_name`], but ignores `rename-command`.
    pub(crate) fn find_by_canonical_name(&self, name: &[u8]) -> Option<CommandId> {
        self.find_by_parts(name, |entry, container_name| {
            entry.canonical_name().as_bytes().eq_ignore_ascii_case(container_name)
        })
    }

    fn find_by_parts(
        &self,
        name: &[u8],
        matches_entry: fn(&CommandEntry, &[u8]) -> bool,
    ) -> Option<CommandId> {
        let mut parts = name.splitn(2, |&byte| byte == b'|');
        let container_name = parts.next()?;
        let id =
            self.find_by_name(container_name).filter(|&id| matches_entry(self.entry(id), container_name))?;
        parts.next().map_or(Some(id), |name| self.find_subcommand(id, name))
    }

    /// Finds a request's command or subcommand by its canonical name or its alias. Arity is not checked.
    #[inline(always)]
    pub(crate) fn find(&self, args: Args) -> Option<CommandId> {
        let id = self.find_by_name(args.get(0)?)?;
        if self.entry(id).subcommands.is_empty() || args.len() == 1 {
            Some(id)
        } else {
            // For ACL and `enable-debug-command`, DEBUG is one command with any arguments.
            self.find_subcommand(id, &args[1]).or(self
                .entry(id)
                .command
                .flags
                .intersects(CommandFlags::PROTECTED)
                .then_some(id))
        }
    }

    /// Like [`Self::find`], but only by the name that clients use.
    #[inline]
    pub(crate) fn find_exposed(&self, args: Args) -> Option<CommandId> {
        self.find(args).filter(|&id| self.entry(id).is_exposed_as(&args[0]))
    }

    /// Validates the result of [`Self::find`] for a non-empty request.
    #[inline(always)]
    pub(crate) fn check_arity(&self, command_id: Option<CommandId>, args: Args) -> Result<CommandId> {
        match command_id {
            Some(id) if self.entry(id).command.accepts_arg_count(args.len()) => Ok(id),
            _ => Err(self.build_lookup_error(command_id, args)),
        }
    }

    #[cold]
    #[inline(never)]
    fn build_lookup_error(&self, command_id: Option<CommandId>, args: Args) -> Error {
        match command_id.map(|id| self.entry(id)) {
            Some(entry) if entry.is_exposed_as(&args[0]) => Error::wrong_arity(&entry.full_name),
            _ => self.build_unknown_command_error(args),
        }
    }

    /// Unlike in Redis, the error quotes no arguments, because any of them may be a password.
    #[cold]
    pub(crate) fn build_unknown_command_error(&self, args: Args) -> Error {
        match self
            .find_by_full_name(&args[0])
            .filter(|&id| !self.entry(id).subcommands.is_empty())
            .and(args.get(1))
        {
            Some(_) => Error::unknown_subcommand(args),
            None => {
                let name = truncate_for_error(&args[0]);
                // Clients look for "unknown command" when they probe for a feature.
                match find_unsupported_feature(&args[0]) {
                    Some(feature) => err!("unknown command '{name}': kvd does not support {}", feature.name),
                    None => err!("unknown command '{name}'"),
                }
            }
        }
    }
}
