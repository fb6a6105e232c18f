//! What each command of a replication stream changes, according to the command table.

use kvd_resp::{Args, parse_i64};

use crate::{CommandFlags, CommandTable};

/// A key that a command uses.
pub struct KeyUse<'a> {
    /// The index of its database.
    pub db: usize,
    /// Its name.
    pub key: &'a [u8],
    /// False if the command only reads it.
    pub is_written: bool,
}

/// Which keys determine what a command writes.
#[derive(Clone, Copy)]
pub enum Inputs {
    /// No key, as for DEL and MSET.
    None,
    /// The keys in its arguments.
    DeclaredKeys,
    /// The patterns of SORT.
    AnyKey,
    /// A module's command may also use undeclared keys, and state outside the keys.
    Unknown,
}

/// What a command in a stream changes.
pub enum Effect<'a> {
    /// No data.
    None,
    /// The selected database.
    Select(usize),
    /// The function libraries.
    Functions,
    /// All keys of one or all databases.
    Flush,
    /// All keys of these slots, in all databases.
    Trim(kvd_slots::SlotSet),
    /// The indexes of two databases.
    Swap([usize; 2]),
    /// Some of these keys.
    Keys(Vec<KeyUse<'a>>, Inputs),
}

impl CommandTable {
    /// Returns the effect of a stream's command in database `db`, or `None` if it is unknown.
    pub fn classify_command<'a>(
        &self,
        args: Args<'a>,
        db: usize,
        database_count: usize,
    ) -> Option<Effect<'a>> {
        let entry = self.entry(self.find(args)?);
        let command = entry.command;
        if !command.accepts_arg_count(args.len()) || command.flags.intersects(CommandFlags::RUNS_SCRIPT) {
            return None;
        }
        // This may run without the engine's lock, so it cannot call a module.
        if command.get_module_command().is_some_and(|command| command.has_key_callback()) {
            return None;
        }
        let parse_db =
            |index| usize::try_from(parse_i64(args.get(index)?)?).ok().filter(|&db| db < database_count);
        let name = entry.full_name.as_str();
        if command.keys[0].is_none() || name == "exec" {
            return Some(match name {
                // A patch is applied atomically, so it needs no transactions.
                "multi" | "exec" | "ping" | "replconf" | "publish" | "spublish" => Effect::None,
                "select" => Effect::Select(parse_db(1)?),
                "flushdb" | "flushall" => Effect::Flush,
                "trimslots" => Effect::Trim(crate::commands::cluster::parse_trimmed_slots(args).ok()?),
                "swapdb" => Effect::Swap([parse_db(1)?, parse_db(2)?]),
                _ if name.starts_with("function|") => Effect::Functions,
                _ => return None,
            });
        }
        let mut keys = Vec::from_iter(command.find_key_indexes(args)?.into_iter().map(|(index, access)| {
            KeyUse { db, key: args.get_required(index), is_written: access.0[0] != "RO" }
        }));
        // XREADGROUP declares its keys as read-only.
        if keys.iter().all(|key| !key.is_written) {
            keys.iter_mut().for_each(|key| key.is_written = true);
        }
        let mut inputs = Inputs::DeclaredKeys;
        match name {
            _ if command.flags.intersects(CommandFlags::MODULE) => inputs = Inputs::Unknown,
            "move" => keys.push(KeyUse { db: parse_db(2)?, ..keys[0] }),
            "copy" => {
                if let Some(index) = (3..args.len()).rfind(|&index| args[index].eq_ignore_ascii_case(b"db")) {
                    keys[1].db = parse_db(index + 1)?;
                }
            }
            "sort" => inputs = Inputs::AnyKey,
            "del" | "unlink" | "mset" => inputs = Inputs::None,
            _ => {}
        }
        Some(Effect::Keys(keys, inputs))
    }
}
