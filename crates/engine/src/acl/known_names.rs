//! Commands and categories that exist elsewhere but that this daemon may lack. A rule that names one is kept
//! and has no effect. Any other unknown name may be a misspelling.

use crate::dispatch::unsupported::find_unsupported_feature;
use crate::{Command, commands as families};

/// Commands of Redis and Valkey that belong to no unsupported data type, and commands that only one of kvd and
/// kvsentinel has.
const KNOWN_COMMAND_NAMES: &str = "\
    backup bgrewriteaof bgsave clusterscan config|info delex delifeq digest failover group increx lastsave migrate \
    psync replconf replicaof restore-asking save sentinel slaveof sync wait waitaof xackdel xcfgset xdelex \
    xidmprecord xnack";

/// The categories of the unsupported data types, and of Redis's bundled modules.
const KNOWN_CATEGORY_NAMES: &str = "array bloom cms cuckoo json pathhash search tdigest timeseries topk";

fn is_listed(list: &str, name: &[u8]) -> bool {
    list.split(' ').any(|listed_name| listed_name.as_bytes() == name)
}

/// `name` is in lower case, and may be `container|subcommand`.
pub fn is_known_command(name: &[u8]) -> bool {
    let is_module_command = name.contains(&b'.');
    let mut parts = name.splitn(2, |&byte| byte == b'|');
    let command_name = parts.next();
    let subcommand_name = parts.next();
    let matches_name = |command: &Command| {
        let has_subcommand =
            |name| command.subcommands.iter().any(|subcommand| subcommand.name.as_bytes() == name);
        command_name == Some(command.name.as_bytes()) && subcommand_name.is_none_or(has_subcommand)
    };
    is_module_command
        || is_listed(KNOWN_COMMAND_NAMES, name)
        || find_unsupported_feature(name).is_some()
        || families::COMMAND_GROUPS.iter().flat_map(|(_, commands)| *commands).any(matches_name)
}

/// Whether Redis has too many subcommands of `name` to list here.
pub fn accepts_any_subcommand(name: &str) -> bool {
    ["cluster", "debug", "module"].contains(&name)
}

pub fn is_known_category(name: &[u8]) -> bool {
    is_listed(KNOWN_CATEGORY_NAMES, name)
}
