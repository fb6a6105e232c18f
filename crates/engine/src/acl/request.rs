//! A request as ACL checks it.

use kvd_resp::Args;

use crate::dispatch::table::{CommandEntry, CommandId};
use crate::{CommandTable, Context};

/// A request of valid arity, and the database in which it would run.
#[derive(Clone, Copy)]
pub(crate) struct AclRequest<'a> {
    pub table: &'a CommandTable,
    pub id: CommandId,
    pub args: Args<'a>,
    pub selected_db: usize,
    pub database_count: usize,
}

impl<'a> AclRequest<'a> {
    /// Describes a request that would run now.
    #[inline]
    pub fn new(cx: &Context, table: &'a CommandTable, id: CommandId, args: Args<'a>) -> Self {
        Self { table, id, args, selected_db: cx.db.index, database_count: cx.settings.get_database_count() }
    }

    #[inline]
    pub fn entry(&self) -> &'a CommandEntry {
        self.table.entry(self.id)
    }
}
