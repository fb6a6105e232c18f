//! Derives the command table that includes the commands of modules.
//!
//! Queued and blocked requests hold a [`CommandId`], so an id always keeps its name. The entry of an unloaded
//! command stays, without a slot.

use super::table::{CommandId, SLOT_COUNT};
use crate::{Command, CommandFlags, CommandTable, ModuleInfo};

const UNLOADED_GROUP: &str = "unloaded";
const UNLOADED_COMMAND: Command =
    Command::engine("", -1, |engine, args| Err(engine.table.build_unknown_command_error(args))).hidden();

impl CommandTable {
    /// Whether `commands` fit, each with an alias, and leave enough free slots for short probe sequences.
    pub(crate) fn has_capacity_for(&self, commands: &[Command]) -> bool {
        let entry_count: usize = commands.iter().map(|command| 1 + command.subcommands.len()).sum();
        self.count_names() + 2 * commands.len() < SLOT_COUNT * 7 / 8
            && self.entries.len() + entry_count < u16::MAX.into()
    }

    pub(crate) fn is_unloaded(&self, id: CommandId) -> bool {
        self.entry(id).group == UNLOADED_GROUP
    }

    /// Returns this built-in table with the commands of `modules`, as the successor of `previous`.
    pub(crate) fn with_modules(
        &self,
        previous: &Self,
        modules: &[ModuleInfo],
        renames: &[[Vec<u8>; 2]],
    ) -> Self {
        let mut table = self.clone();
        table.version = previous.version + 1;
        // A queued request may have the arity of a command that is now replaced, which only an indirect call checks.
        for (entry, previous_entry) in table.entries.iter_mut().zip(&previous.entries) {
            entry.direct_handler = entry.direct_handler.and(previous_entry.direct_handler);
        }
        for entry in &previous.entries[self.entries.len()..] {
            table.push_entry(entry.full_name.clone(), UNLOADED_GROUP, &UNLOADED_COMMAND);
        }
        table.module_categories = modules.iter().flat_map(|module| module.categories.clone()).collect();
        for command in modules.iter().flat_map(|module| module.commands) {
            let id = table.put_module_entry(command.name.into(), command);
            for subcommand in command.subcommands {
                let subcommand_id =
                    table.put_module_entry(format!("{}|{}", command.name, subcommand.name), subcommand);
                table.entry_mut(id).subcommands.push(subcommand_id);
            }
            if let Some(alias) = self.entries.get(usize::from(id.0)).and_then(|entry| entry.alias.as_ref()) {
                table.set_alias(id, alias.name.clone());
            }
            table.add_name(command.name.as_bytes(), id, false);
        }
        let is_for_module = |[name, _]: &&[Vec<u8>; 2]| {
            self.find_by_name(name).is_none()
                && table
                    .find_by_name(name)
                    .is_some_and(|id| table.get_flags(id).intersects(CommandFlags::MODULE))
        };
        let module_renames = Vec::from_iter(renames.iter().filter(is_for_module).cloned());
        for (name, error) in table.rename_commands(&module_renames) {
            tracing::warn!("rename-command {} has no effect: {error}", name.escape_ascii());
        }
        table
    }

    /// Replaces the entry called `full_name`, or adds one.
    fn put_module_entry(&mut self, full_name: String, command: &'static Command) -> CommandId {
        let old_id = self.iter_ids().find(|&id| self.entry(id).full_name.eq_ignore_ascii_case(&full_name));
        let new_id = self.push_entry(full_name, "module", command);
        old_id.inspect(|id| drop(self.entries.swap_remove(id.0.into()))).unwrap_or(new_id)
    }
}
