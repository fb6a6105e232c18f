//! The ACL categories of each command.

use crate::dispatch::table::CommandEntry;
use crate::{CommandFlags, CommandTable};

/// In the order in which Redis lists them.
#[rustfmt::skip]
pub const CATEGORY_NAMES: &[&str] = &[
    "keyspace", "read", "write", "set", "sortedset", "list", "hash", "string", "bitmap", "hyperloglog", "geo",
    "stream", "pubsub", "admin", "fast", "slow", "blocking", "dangerous", "connection", "transaction", "scripting",
    "bloom",
];

/// Yields the built-in categories, and then those that modules have added.
pub fn iter_category_names(table: &CommandTable) -> impl Iterator<Item = &'static str> {
    let added_names = table.module_categories.iter().filter(|name| !CATEGORY_NAMES.contains(name));
    CATEGORY_NAMES.iter().chain(added_names).copied()
}

pub fn find_category(table: &CommandTable, name: &[u8]) -> Option<&'static str> {
    iter_category_names(table).find(|category| name.eq_ignore_ascii_case(category.as_bytes()))
}

/// Yields a command's categories in the order in which Redis lists them.
pub fn iter_categories(table: &CommandTable, entry: &CommandEntry) -> impl Iterator<Item = &'static str> {
    iter_category_names(table).filter(|category| is_in_category(entry, category))
}

/// Whether `-@category` also denies a module's command that has no categories, because of its flags.
pub fn is_denied_by_flags(entry: &CommandEntry, category: &str) -> bool {
    let flag = match category {
        "write" => CommandFlags::WRITE,
        "admin" | "dangerous" => CommandFlags::ADMIN,
        _ => return false,
    };
    entry.command.flags.intersects(flag)
        && entry.command.get_module_command().is_some_and(|command| command.list_categories().is_empty())
}

pub fn is_in_category(entry: &CommandEntry, category: &str) -> bool {
    if let Some(command) = entry.command.get_module_command() {
        return command.list_categories().contains(&category);
    }
    let flags = entry.command.flags;
    let name = entry.canonical_name();
    match category {
        // Redis treats DEBUG as one command, so `+@write` must not grant any of its subcommands.
        _ if name == "debug" => ["admin", "slow", "dangerous"].contains(&category),
        "read" => flags.intersects(CommandFlags::READ) && entry.group != "scripting",
        "write" => flags.intersects(CommandFlags::WRITE),
        "pubsub" => flags.intersects(CommandFlags::PUBSUB),
        "admin" => flags.intersects(CommandFlags::ADMIN) || ["lastsave", "role"].contains(&name),
        "fast" => flags.intersects(CommandFlags::FAST),
        "slow" => !flags.intersects(CommandFlags::FAST),
        "blocking" => flags.intersects(CommandFlags::BLOCKING),
        "dangerous" => flags.intersects(CommandFlags::ADMIN.with(CommandFlags::DANGEROUS)),
        _ if name.starts_with("sort") => ["set", "sortedset", "list"].contains(&category),
        _ => get_group_category(entry, name) == category,
    }
}

fn get_group_category<'a>(entry: &'a CommandEntry, name: &str) -> &'a str {
    match (entry.group, name) {
        _ if !entry.subcommands.is_empty() && !["command", "himport"].contains(&name) => "",
        (_, "bless") if entry.command.flags.intersects(CommandFlags::WRITE) => "",
        (_, "command" | "wait" | "waitaof" | "asking" | "readonly" | "readwrite") => "connection",
        ("generic", _)
        | (_, "dbsize" | "flushdb" | "flushall" | "swapdb" | "trimslots" | "object" | "migrate") => {
            "keyspace"
        }
        ("sorted-set", _) => "sortedset",
        ("transactions", _) => "transaction",
        (group, _) => group,
    }
}
