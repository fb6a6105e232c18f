//! Finds the keys, function libraries and module data that kvd cannot load.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kvd_engine::Libraries;
use kvd_resp::Value;
use kvd_storage::Kind;
use kvd_storage::types::bloom::{REDIS_TYPE_NAME, VALKEY_TYPE_NAME};

use super::nodes::{Node, send_request};
use super::outcome::Findings;
use crate::NodeError;
use crate::admin::fields::ReplyFields;
use crate::admin::survey::into_node_error;
use crate::session::Session;

const SCAN_BATCH_SIZE: &str = "1000";

/// Counts the keys of each type that kvd lacks, in every database.
pub(super) async fn check_keys(
    node: &Node<'_>,
    time_limit: Duration,
    findings: &mut Findings<'_>,
) -> Result<(), NodeError> {
    let started_at = Instant::now();
    let keyspace = node.call_for_text(&["INFO", "keyspace"]).await?;
    let databases = keyspace.lines().filter_map(|line| Some(line.strip_prefix("db")?.split_once(':')?.0));
    let mut session = node.connect().await?;
    for database in databases {
        if database != "0" {
            send_request(&mut session, &["SELECT", database]).await?;
        }
        let mut key_counts = BTreeMap::new();
        let result =
            scan_database(&mut session, &mut key_counts, || started_at.elapsed() >= time_limit).await;
        for (type_name, key_count) in key_counts {
            if is_loadable_module_type(&type_name) {
                findings.add_warning(
                    &type_name,
                    format_args!("{type_name} is a type of a module; keys of that type in database {database}: {key_count}"),
                    "load the same module in every kvd, with loadmodule",
                );
                continue;
            }
            findings.add_blocker(
                &type_name,
                format_args!(
                    "kvd lacks the type {type_name}; keys of that type in database {database}: {key_count}"
                ),
                format_args!("find them with SCAN 0 TYPE {type_name}, delete or convert them, and then send BGREWRITEAOF to every server"),
            );
        }
        if !result? {
            let message = format!("the scan reached --scan-time ({time_limit:?}) in database {database}");
            findings.add_omission(message, "raise --scan-time");
            break;
        }
    }
    Ok(())
}

/// The ABI gives each type a name of nine characters. Vector sets are a module that is compiled into Redis.
fn is_loadable_module_type(name: &str) -> bool {
    name.len() == 9 && name != "vectorset"
}

fn is_built_in_type(name: &str) -> bool {
    [REDIS_TYPE_NAME, VALKEY_TYPE_NAME].contains(&name) || Kind::ALL.iter().any(|kind| kind.name() == name)
}

/// Returns whether the scan is complete.
async fn scan_database(
    session: &mut Session,
    key_counts: &mut BTreeMap<String, u64>,
    has_timed_out: impl Fn() -> bool,
) -> Result<bool, NodeError> {
    let mut cursor = "0".to_owned();
    while !has_timed_out() {
        let reply = send_request(session, &["SCAN", &cursor, "COUNT", SCAN_BATCH_SIZE]).await?;
        let Some([next_cursor, Value::Array(keys)]) = reply.as_list() else {
            return Err(NodeError::UnexpectedReply { command: "SCAN".into() });
        };
        let requests = keys.iter().filter_map(Value::as_bytes).map(|key| [&b"TYPE"[..], key]);
        for type_reply in session.pipeline(requests).await.map_err(into_node_error)? {
            match type_reply {
                Value::Status(name) if name == "none" || is_built_in_type(&name) => {}
                Value::Status(name) => *key_counts.entry(name).or_default() += 1,
                // The rest of the error may quote the key.
                Value::Error(error) => {
                    let code = String::from_iter(error.chars().take_while(char::is_ascii_uppercase));
                    return Err(NodeError::ErrorReply(format!("TYPE failed: {code}")));
                }
                _ => return Err(NodeError::UnexpectedReply { command: "TYPE".into() }),
            }
        }
        cursor = next_cursor.as_str().unwrap_or_default().into();
        if cursor == "0" {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Loads each library as a full sync would.
pub(super) async fn check_functions(node: &Node<'_>, findings: &mut Findings<'_>) -> Result<(), NodeError> {
    if node.is_older_than((7, 0)) {
        return Ok(());
    }
    let reply = node.call(&["FUNCTION", "LIST", "WITHCODE"]).await?;
    for library in reply.as_list().unwrap_or_default() {
        let get_bytes = |field| library.get_field(field).and_then(Value::as_bytes).unwrap_or_default();
        // The error may quote the source, which can contain secrets.
        if Libraries::load(vec![get_bytes("library_code").into()], 0).is_err() {
            let name = String::from_utf8_lossy(get_bytes("library_name"));
            findings.add_blocker(
                &name,
                format_args!("kvd cannot load the function library {name}"),
                "send its source to a kvd with FUNCTION LOAD to see the error, and change or delete the library",
            );
        }
    }
    Ok(())
}

/// A module's commands and keys are the subject of other checks. A search index is in no key.
pub(super) async fn check_modules(node: &Node<'_>, findings: &mut Findings<'_>) -> Result<(), NodeError> {
    let info = node.call_for_text(&["INFO", "modules"]).await?;
    let index_count = ReplyFields::from_pairs(info.lines(), ':').get_number("search_number_of_indexes");
    for name in info.lines().filter_map(|line| line.strip_prefix("module:name=")?.split(',').next()) {
        match (name, index_count) {
            // Valkey's scripting engine, and the module that every Redis 8 has built in.
            ("lua" | "vectorset", _) => {}
            ("search", Some(index_count @ 1..)) => findings.add_blocker(
                name,
                format_args!("kvd lacks the module search; its indexes: {index_count}"),
                "drop them with FT.DROPINDEX, and then send CONFIG RESETSTAT",
            ),
            ("search", None) => findings
                .add_omission("the module search does not report its number of indexes", "check FT._LIST yourself"),
            ("search", Some(0)) => findings.add_warning(
                name,
                "the module search is loaded and has no index, and kvd runs without it",
                "nothing, unless FT.DICTADD has stored a dictionary, which would stop the first sync",
            ),
            _ => findings.add_warning(
                name,
                format_args!("the module {name} is loaded"),
                "load it in every kvd if another finding names its commands or keys, or if it acts on its own, as for logins",
            ),
        }
    }
    Ok(())
}
