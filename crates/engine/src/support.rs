//! Compares the commands that another server's clients use with a command table.

use std::fmt;

use crate::{CommandFlags, CommandTable, Glob, Users};

/// How the name of a kvsentinel's command connection ends. It distinguishes it from a Redis sentinel's.
pub const KVSENTINEL_NAME_SUFFIX: &str = "kvd-cmd";

/// Containers whose subcommands inspect or tune a server. Applications do not depend on the newer ones: client
/// libraries that send one, such as `CLIENT CAPA`, ignore an error.
const ADMINISTRATIVE_CONTAINERS: &[&str] = &[
    "acl",
    "backup",
    "client",
    "cluster",
    "command",
    "commandlog",
    "config",
    "debug",
    "hotkeys",
    "latency",
    "memory",
    "module",
    "slowlog",
];

/// One line of `INFO commandstats`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CommandUsage {
    /// In lower case, and `container|subcommand` for a subcommand.
    pub name: String,
    /// The number of calls since the server started or last ran `CONFIG RESETSTAT`.
    pub call_count: u64,
}

impl CommandUsage {
    /// Returns the commands that have been called, by name, or `None` if `info` has no such section.
    pub fn parse_info(info: &str) -> Option<Vec<Self>> {
        let (_, section) = info.split_once("# Commandstats")?;
        let parse_line = |line: &str| {
            let (name, fields) = line.strip_prefix("cmdstat_")?.split_once(":calls=")?;
            let call_count = fields.split(',').next()?.parse().ok().filter(|&call_count| call_count > 0)?;
            Some(Self { name: name.to_ascii_lowercase(), call_count })
        };
        let mut usages = Vec::from_iter(section.lines().filter_map(parse_line));
        usages.sort_by(|left, right| left.name.cmp(&right.name));
        Some(usages)
    }

    /// Whether the command only inspects or tunes a server, so that no application fails without it.
    pub fn is_administrative(&self) -> bool {
        let (container, subcommand) = self.name.split_once('|').unwrap_or((&self.name, ""));
        subcommand == "help" || ADMINISTRATIVE_CONTAINERS.contains(&container)
    }

    /// Whether the name matches one of `patterns`, which are globs separated by spaces or commas.
    pub fn matches_any(&self, patterns: &[u8]) -> bool {
        let mut patterns = patterns.split(|byte| b" ,".contains(byte));
        patterns.any(|pattern| Glob::new(&pattern.to_ascii_lowercase()).matches(self.name.as_bytes()))
    }
}

impl fmt::Display for CommandUsage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.to_ascii_uppercase().replace('|', " ");
        let noun = if self.call_count == 1 { "call" } else { "calls" };
        write!(f, "{} ({} {noun})", name.escape_default(), self.call_count)
    }
}

impl CommandTable {
    /// Whether the table has the command `name`, which may be `container|subcommand`.
    pub fn has_command(&self, name: &str) -> bool {
        // A command that parses its subcommands itself has no entries for them.
        let container = self.find_by_canonical_name(name.split('|').next().unwrap_or(name).as_bytes());
        container.is_some_and(|id| self.entry(id).subcommands.is_empty())
            || self.find_by_canonical_name(name.as_bytes()).is_some()
    }

    /// Returns the keywords in the declared syntax of the command `name`. Returns `None` if there is no such
    /// command, or if it is an admin command, which `MONITOR` does not show.
    pub fn list_keywords(&self, name: &str) -> Option<Vec<&'static str>> {
        let command = self.entry(self.find_by_canonical_name(name.as_bytes())?).command;
        let words = command.syntax.split([' ', '[', ']', '<', '>', '|']);
        let is_keyword =
            |word: &&str| !word.is_empty() && !word.bytes().any(|byte| byte.is_ascii_lowercase());
        (!command.flags.intersects(CommandFlags::ADMIN)).then(|| words.filter(is_keyword).collect())
    }
}

impl Users {
    /// Whether `user` exists, and is known to lack the permission for the command `name`.
    pub fn is_denied(&self, table: &CommandTable, user: &[u8], name: &str) -> bool {
        self.get(user).is_some_and(|user| !user.can_run(table, name))
    }

    /// Whether clients can run commands without a password.
    pub fn allows_anonymous_clients(&self) -> bool {
        self.is_passwordless()
    }
}

/// Parses the major and minor version of a release, such as `9.1.0`.
pub fn parse_release(text: &[u8]) -> Option<(u32, u32)> {
    let mut numbers = str::from_utf8(text).ok()?.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::EngineMode;

    #[test]
    fn usage_omits_commands_that_were_only_rejected() {
        let info = "# Commandstats\r\ncmdstat_VADD:calls=2,usec=9,rejected_calls=0\r\n\
                    cmdstat_arset:calls=0,usec=0,rejected_calls=4\r\ncmdstat_client|capa:calls=1,usec=1\r\n";
        let usages = CommandUsage::parse_info(info).unwrap();
        let texts = Vec::from_iter(usages.iter().map(ToString::to_string));
        assert_eq!(texts, ["CLIENT CAPA (1 call)", "VADD (2 calls)"]);
        assert!(usages[0].is_administrative() && !usages[1].is_administrative());
        assert!(usages[1].matches_any(b"ft.*, V*") && !usages[1].matches_any(b"ft.* "));
        assert_eq!(CommandUsage::parse_info("# Server\r\n"), None);
    }

    #[test]
    fn table_reports_commands_and_keywords() {
        let table = CommandTable::new(EngineMode::Server, &[]);
        assert!(["get", "object", "object|encoding"].iter().all(|name| table.has_command(name)));
        assert!(!["json.get", "arset", "vadd", "object|unknown"].iter().any(|name| table.has_command(name)));
        let keywords = table.list_keywords("set").unwrap();
        assert!(keywords.contains(&"KEEPTTL") && !keywords.contains(&"key"));
    }
}
