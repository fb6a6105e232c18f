//! The `db=` rule, and the databases that each command accesses.

use std::collections::BTreeSet;

use kvd_resp::parse_i64;

use super::AclRequest;
use super::category::is_in_category;
use super::rule::InvalidRule;
use crate::CommandFlags;

/// The databases of a selector that does not have `alldbs`.
#[derive(Clone, Default)]
pub(super) struct DatabaseSet(BTreeSet<usize>);

impl DatabaseSet {
    /// Parses the comma-separated indexes after `db=`. They may exceed `databases`, so that an ACL file does
    /// not depend on that setting.
    pub fn parse(list: &[u8]) -> Result<Self, InvalidRule> {
        let parse_index = |text: &[u8]| {
            let index: i128 = String::from_utf8_lossy(text).parse().or(Err(InvalidRule::Syntax))?;
            (0..=i32::MAX.into()).contains(&index).then_some(index as usize).ok_or(InvalidRule::DatabaseRange)
        };
        list.split(|&byte| byte == b',').map(parse_index).collect::<Result<_, _>>().map(Self)
    }

    /// Returns the `db=` rule, or `None` if the set is empty.
    pub fn format_rule(&self) -> Option<Vec<u8>> {
        let indexes = Vec::from_iter(self.0.iter().map(usize::to_string));
        (!indexes.is_empty()).then(|| format!("db={}", indexes.join(",")).into_bytes())
    }

    /// If `request` accesses a database outside the set, returns the index of the argument that names it, or
    /// 0 if no argument does.
    #[inline(never)]
    pub fn find_denied_argument(&self, request: &AclRequest) -> Option<usize> {
        let args = request.args;
        let is_denied_db = |db: usize| !self.0.contains(&db);
        let is_denied_argument = |&index: &usize| request.parse_database(index).is_some_and(is_denied_db);
        let denied_argument = match request.entry().full_name.as_str() {
            "select" => return Some(1).filter(is_denied_argument),
            "swapdb" => return [1, 2].into_iter().find(is_denied_argument),
            // A slot spans all databases.
            "flushall"
            | "trimslots"
            | "cluster|flushslot"
            | "cluster|migration"
            | "cluster|migrateslots"
            | "cluster|cancelslotmigrations" => {
                return (0..request.database_count).any(is_denied_db).then_some(0);
            }
            "move" => Some(2).filter(is_denied_argument),
            "copy" => (4..args.len())
                .filter(|&index| args[index - 1].eq_ignore_ascii_case(b"db"))
                .find(is_denied_argument),
            _ => None,
        };
        denied_argument
            .or_else(|| (is_denied_db(request.selected_db) && request.uses_selected_db()).then_some(0))
    }
}

impl AclRequest<'_> {
    /// Returns the database that the request selects, if it is a valid SELECT.
    pub fn find_newly_selected_db(&self) -> Option<usize> {
        (self.entry().full_name == "select").then(|| self.parse_database(1)).flatten()
    }

    /// Returns `None` for an argument that the command's handler rejects.
    fn parse_database(&self, argument_index: usize) -> Option<usize> {
        usize::try_from(parse_i64(self.args.get(argument_index)?)?)
            .ok()
            .filter(|&db| db < self.database_count)
    }

    fn uses_selected_db(&self) -> bool {
        let command = self.entry().command;
        // The commands of a transaction are checked individually.
        if command.flags.intersects(CommandFlags::RUNS_TRANSACTION) {
            return self.args.len() > 1;
        }
        command.keys[0].is_some()
            || command.flags.intersects(CommandFlags::READ.with(CommandFlags::WRITE))
            || is_in_category(self.entry(), "keyspace")
    }
}
