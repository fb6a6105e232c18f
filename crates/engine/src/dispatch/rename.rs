//! `rename-command`.
//!
//! An alias is only for clients. Handlers, ACL rules, the replication stream and the AOF use the canonical
//! name, so a replica or a restart does not need the same directives. A master may use either name.

use std::collections::BTreeMap;

use crate::dispatch::table::{CommandAlias, CommandId};
use crate::parse::truncate_for_error;
use crate::{CommandTable, acl};

/// Why a `rename-command` directive was skipped.
#[derive(Debug, thiserror::Error)]
pub enum RenameError {
    /// No command has the old name.
    #[error("there is no command '{0}'")]
    UnknownCommand(String),
    /// Another command has the new name.
    #[error("the new name belongs to another command")]
    NameInUse,
    /// The new name does not fit in the command table.
    #[error("the new name is longer than 255 bytes")]
    NameTooLong,
}

impl CommandTable {
    /// Applies pairs of an old and a new name, in order. Returns an error for each skipped pair, with the old
    /// name. Errors never contain a new name, which is a secret.
    pub fn rename_commands(&mut self, renames: &[[Vec<u8>; 2]]) -> Vec<(Vec<u8>, RenameError)> {
        let mut errors = Vec::new();
        let mut ids_by_new_name: BTreeMap<Vec<u8>, CommandId> = BTreeMap::new();
        let mut new_names: BTreeMap<u16, Vec<u8>> = BTreeMap::new();
        for rename in renames {
            let [old_name, new_name] = rename.each_ref().map(|name| name.to_ascii_lowercase());
            let mut add_error = |error| errors.push((rename[0].clone(), error));
            let original_id = self.find_by_name(&old_name).filter(|id| !new_names.contains_key(&id.0));
            let Some(id) = ids_by_new_name.remove(&old_name).or(original_id) else {
                if !acl::is_known_command(&old_name) {
                    add_error(RenameError::UnknownCommand(truncate_for_error(&old_name).into_owned()));
                }
                continue;
            };
            let is_taken = self.find_by_name(&new_name).is_some_and(|other_id| other_id != id)
                || (!new_name.is_empty() && ids_by_new_name.insert(new_name.clone(), id).is_some());
            if is_taken {
                add_error(RenameError::NameInUse);
            } else if new_name.len() > u8::MAX.into() {
                add_error(RenameError::NameTooLong);
            } else {
                new_names.insert(id.0, new_name);
            }
        }
        new_names.into_iter().for_each(|(id, name)| self.set_alias(CommandId(id), name));
        errors
    }

    pub(super) fn set_alias(&mut self, id: CommandId, name: Vec<u8>) {
        for id in self.entry(id).subcommands.clone().into_iter().chain([id]) {
            let entry = self.entry_mut(id);
            entry.direct_handler = None;
            entry.alias = Some(CommandAlias { name: name.clone() });
            // The table lasts as long as the process.
            entry.command = Box::leak(Box::new(entry.command.renamed()));
        }
        if !name.is_empty() {
            self.add_name(&name, id, true);
        }
    }
}
