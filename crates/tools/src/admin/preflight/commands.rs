//! Finds the commands in use that kvd lacks.

use std::collections::BTreeMap;

use kvd_engine::{CommandTable, CommandUsage, find_unsupported_feature};
use kvd_resp::Value;

use super::nodes::Node;
use super::outcome::Findings;
use crate::admin::report::Role;
use crate::{NodeError, join_with_commas};

pub(super) struct Usages {
    pub commands: Vec<CommandUsage>,
    /// If false, `commands` has only the latest command of each connected client.
    is_complete: bool,
}

pub(super) async fn fetch_usages(node: &Node<'_>) -> Result<Usages, NodeError> {
    match CommandUsage::parse_info(&node.call_for_text(&["INFO", "commandstats"]).await?) {
        Some(commands) => Ok(Usages { commands, is_complete: true }),
        // Redis and Valkey sentinels do not report that section.
        None if node.role == Role::Sentinel => {
            let mut call_counts = BTreeMap::new();
            for client in node.fetch_clients().await? {
                if let Some(name) = client.get("cmd").filter(|name| *name != "NULL") {
                    *call_counts.entry(name.to_owned()).or_default() += 1;
                }
            }
            let commands =
                call_counts.into_iter().map(|(name, call_count)| CommandUsage { name, call_count });
            Ok(Usages { commands: commands.collect(), is_complete: false })
        }
        None => Err(NodeError::UnexpectedReply { command: "INFO commandstats".into() }),
    }
}

pub(super) async fn check_commands(
    node: &Node<'_>,
    table: &CommandTable,
    usages: &Usages,
    ignored_patterns: &str,
    findings: &mut Findings<'_>,
) -> Result<(), NodeError> {
    let program = if node.role == Role::Sentinel { "kvsentinel" } else { "kvd" };
    for usage in usages.commands.iter().filter(|usage| !table.has_command(&usage.name)) {
        let feature = find_unsupported_feature(usage.name.as_bytes());
        // The search modules do not run on kvd.
        if usage.name.contains('.') && feature.is_none_or(|feature| feature.name != "search") {
            let message = format!("{usage} is a command of a module");
            findings.add_warning(&usage.name, message, "load the same module in every kvd, with loadmodule");
            continue;
        }
        let message = match feature {
            Some(feature) => format!("{program} lacks {usage}, as it does not support {}", feature.name),
            None => format!("{program} lacks {usage}"),
        };
        if usage.is_administrative() || usage.matches_any(ignored_patterns.as_bytes()) {
            findings.add_warning(&usage.name, message, "make sure that its callers tolerate an error");
        } else if usages.is_complete {
            let advice = "stop using it, and then send BGREWRITEAOF and CONFIG RESETSTAT to every server";
            findings.add_blocker(&usage.name, message, advice);
        } else {
            findings.add_blocker(&usage.name, message, "stop using it, and close the connection that did");
        }
    }
    if !usages.is_complete {
        let missing_names = fetch_missing_commands(node, table).await?;
        if !missing_names.is_empty() {
            findings.add_warning(
                "",
                format_args!(
                    "the sentinel does not count calls, and has commands that {program} lacks: {}",
                    join_with_commas(missing_names)
                ),
                "make sure that no client depends on them",
            );
        }
    }
    Ok(())
}

/// Returns the node's commands that `table` lacks, except administrative ones.
async fn fetch_missing_commands(node: &Node<'_>, table: &CommandTable) -> Result<Vec<String>, NodeError> {
    const SUBCOMMANDS_INDEX: usize = 9;
    let reply = node.call(&["COMMAND"]).await?;
    let entries = reply.as_list().unwrap_or_default().iter().filter_map(Value::as_list).flat_map(|entry| {
        let subcommands = entry.get(SUBCOMMANDS_INDEX).and_then(Value::as_list).unwrap_or_default();
        subcommands.iter().filter_map(Value::as_list).chain([entry])
    });
    let usages = entries
        .filter_map(|entry| Some(CommandUsage { name: entry.first()?.as_str()?.into(), call_count: 0 }));
    let missing = usages.filter(|usage| !table.has_command(&usage.name) && !usage.is_administrative());
    let mut names = Vec::from_iter(missing.map(|usage| usage.name));
    names.sort();
    Ok(names)
}
