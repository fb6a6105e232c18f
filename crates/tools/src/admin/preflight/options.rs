//! Finds the options in use that kvd lacks, in a sample of a server's requests.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvd_engine::CommandTable;
use tokio::time::timeout;

use super::commands::Usages;
use super::grammar::{Argument, find_used_tokens, list_keywords, parse_arguments};
use super::nodes::{Node, send_request};
use super::outcome::Findings;
use crate::{NodeError, join_with_commas};

/// `MONITOR` slows a busy server, so a sample ends early at either limit.
const MAX_SAMPLE_REQUESTS: usize = 100_000;
const MAX_SAMPLE_BYTES: usize = 16 << 20;

/// A command in use that has more options on the server than in kvd.
struct PartialCommand {
    arguments: Vec<Argument>,
    missing_keywords: BTreeSet<String>,
    sampled_call_count: usize,
    used_keywords: BTreeSet<String>,
}

/// By the command's name in `INFO commandstats`.
type PartialCommands = BTreeMap<String, PartialCommand>;

pub(super) async fn check_options(
    node: &Node<'_>,
    table: &CommandTable,
    usages: &Usages,
    sample_time: Duration,
    findings: &mut Findings<'_>,
) -> Result<(), NodeError> {
    // Such a server has no COMMAND DOCS, and kvd has all of its options.
    if node.is_older_than((7, 0)) {
        return Ok(());
    }
    let mut commands = fetch_partial_commands(node, table, usages).await?;
    if !commands.is_empty() {
        sample_requests(node, &mut commands, sample_time).await?;
    }
    for (name, command) in commands {
        let name = name.to_uppercase().replace('|', " ");
        for keyword in &command.used_keywords {
            findings.add_blocker(
                &format!("{name} {keyword}").to_lowercase(),
                format_args!("kvd lacks the option {keyword} of {name}, which is in use"),
                "stop using it",
            );
        }
        let unseen_keywords = join_with_commas(command.missing_keywords.difference(&command.used_keywords));
        if !unseen_keywords.is_empty() {
            findings.add_warning(
                &name.to_lowercase(),
                format_args!(
                    "{name} is in use, and kvd lacks its options {unseen_keywords}; the {} sampled calls had none",
                    command.sampled_call_count
                ),
                "search the application for them, or raise --sample-time",
            );
        }
    }
    Ok(())
}

async fn fetch_partial_commands(
    node: &Node<'_>,
    table: &CommandTable,
    usages: &Usages,
) -> Result<PartialCommands, NodeError> {
    let names = usages.commands.iter().filter(|usage| !usage.is_administrative()).map(|usage| &*usage.name);
    // Without any name, the reply would describe every command.
    let reply = node.call(&Vec::from_iter(["COMMAND", "DOCS", "ping"].into_iter().chain(names))).await?;
    let entries = reply.as_list().unwrap_or_default().as_chunks().0.iter().filter_map(|[name, docs]| {
        let name = name.as_str()?.to_ascii_lowercase();
        let supported_keywords = table.list_keywords(&name)?;
        let arguments = parse_arguments(docs);
        let keywords = list_keywords(&arguments).into_iter();
        let missing_keywords = BTreeSet::from_iter(
            keywords.filter(|keyword| !supported_keywords.contains(keyword)).map(String::from),
        );
        let command =
            PartialCommand { arguments, missing_keywords, sampled_call_count: 0, used_keywords: [].into() };
        (!command.missing_keywords.is_empty()).then_some((name, command))
    });
    Ok(entries.collect())
}

async fn sample_requests(
    node: &Node<'_>,
    commands: &mut PartialCommands,
    duration: Duration,
) -> Result<(), NodeError> {
    let mut session = node.connect().await?;
    send_request(&mut session, &["MONITOR"]).await?;
    let read_lines = async {
        let mut byte_count = 0;
        for _ in 0..MAX_SAMPLE_REQUESTS {
            let message = session.receive_message().await?;
            let line = message.as_str().unwrap_or_default();
            record_request(commands, line);
            byte_count += line.len();
            if byte_count >= MAX_SAMPLE_BYTES {
                break;
            }
        }
        Ok::<_, NodeError>(())
    };
    timeout(duration, read_lines).await.unwrap_or(Ok(()))
}

/// `line` has the form `1700000000.000000 [0 10.0.0.1:50000] "SET" "key" "value"`.
fn record_request(commands: &mut PartialCommands, line: &str) -> Option<()> {
    let words = kvd_resp::split_args(&line.as_bytes()[line.find("] \"")? + 2..]).ok()?;
    let format_name =
        |word_count| Some(String::from_utf8_lossy(&words.get(..word_count)?.join(&b'|')).to_lowercase());
    let (name, name_word_count) = [1, 2].into_iter().find_map(|word_count| {
        format_name(word_count).filter(|name| commands.contains_key(name)).map(|name| (name, word_count))
    })?;
    let command = commands.get_mut(&name)?;
    command.sampled_call_count += 1;
    let tokens = find_used_tokens(&command.arguments, &words[name_word_count..]).into_iter();
    command.used_keywords.extend(tokens.filter_map(|token| command.missing_keywords.get(token).cloned()));
    Some(())
}
