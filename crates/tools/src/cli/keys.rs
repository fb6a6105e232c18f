//! `--scan` and `--bigkeys`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use comfy_table::{CellAlignment, Table, presets};
use kvd_resp::{Value, quote};

use super::Options;
use super::client::Client;
use super::format::OutputFormat;
use crate::cluster::survey::query_topology;
use crate::session::Session;
use crate::{Error, NodeError};

/// The number of keys that `--bigkeys` lists for each type.
const MAX_KEYS_PER_TYPE: usize = 3;

/// Each type, the command that returns its size, and the unit of that size.
const SIZE_COMMANDS: [(&str, &str, &str); 6] = [
    ("string", "STRLEN", "bytes"),
    ("list", "LLEN", "items"),
    ("set", "SCARD", "members"),
    ("zset", "ZCARD", "members"),
    ("hash", "HLEN", "fields"),
    ("stream", "XLEN", "entries"),
];

#[derive(Default)]
struct TypeStats {
    key_count: i64,
    total_size: i64,
    /// Sizes and keys, in descending order of size.
    largest_keys: Vec<(i64, Vec<u8>)>,
}

/// By type and unit.
type StatsByType = BTreeMap<(&'static str, &'static str), TypeStats>;

pub(super) async fn scan_keys(client: &mut Client, options: &Options) -> Result<(), Error> {
    let format = client.format;
    let mut stats_by_type = StatsByType::new();
    if options.cluster {
        for master in query_topology(client.get_or_connect().await?).await?.iter_slot_owners() {
            client.switch_server(&master.address);
            scan_server(client, options, &mut stats_by_type).await?;
        }
    } else {
        scan_server(client, options, &mut stats_by_type).await?;
    }
    match (options.bigkeys, format) {
        (false, _) => Ok(()),
        (true, OutputFormat::Json) => Ok(format.print(&build_json_value(&stats_by_type))?),
        (true, _) => Ok(writeln!(io::stdout(), "{}", format_table(&stats_by_type))?),
    }
}

async fn scan_server(
    client: &mut Client,
    options: &Options,
    stats_by_type: &mut StatsByType,
) -> Result<(), Error> {
    let format = client.format;
    let session = client.get_or_connect().await?;
    // Otherwise the scan would update every key's LRU time. Older servers reply with an error.
    session.try_call(&["CLIENT", "NO-TOUCH", "ON"]).await?;
    let pattern = options.pattern.as_deref().map_or(&b"*"[..], OsStrExt::as_bytes);
    let mut cursor = b"0".to_vec();
    let batch_size = options.count.to_string();
    loop {
        let reply =
            session.call(&[b"SCAN", &cursor[..], b"MATCH", pattern, b"COUNT", batch_size.as_bytes()]).await?;
        let Some([Value::Bulk(next_cursor), Value::Array(keys)]) = reply.as_list() else {
            return Err(session.build_error(NodeError::UnexpectedReply { command: "SCAN".into() }));
        };
        if options.bigkeys {
            measure_keys(session, keys, stats_by_type).await?;
        } else {
            keys.iter().try_for_each(|key| format.print(key))?;
        }
        if next_cursor == b"0" {
            return Ok(());
        }
        cursor.clone_from(next_cursor);
        if let Some(interval) = options.interval {
            tokio::time::sleep(interval).await;
        }
    }
}

async fn measure_keys(
    session: &mut Session,
    keys: &[Value],
    stats_by_type: &mut StatsByType,
) -> Result<(), Error> {
    let keys = Vec::from_iter(keys.iter().filter_map(Value::as_bytes));
    let types = session.pipeline(keys.iter().map(|key| [b"TYPE", *key])).await?;
    let typed_keys = Vec::from_iter(keys.iter().zip(&types).filter_map(|(key, kind)| {
        Some((*key, SIZE_COMMANDS.iter().find(|(name, ..)| kind.as_str() == Some(name))?))
    }));
    let sizes =
        session.pipeline(typed_keys.iter().map(|(key, (_, command, _))| [command.as_bytes(), key])).await?;
    for reply in types.iter().chain(&sizes) {
        match reply {
            // The key changed type between TYPE and the size command.
            Value::Error(error) if error.starts_with("WRONGTYPE") => {}
            Value::Error(error) => return Err(session.build_error(NodeError::ErrorReply(error.clone()))),
            _ => {}
        }
    }
    for ((key, &(kind, _, unit)), size) in typed_keys.into_iter().zip(sizes) {
        let Value::Int(size) = size else { continue };
        let stats = stats_by_type.entry((kind, unit)).or_default();
        stats.key_count += 1;
        stats.total_size = stats.total_size.saturating_add(size);
        let index = stats.largest_keys.partition_point(|(other_size, _)| *other_size >= size);
        if index < MAX_KEYS_PER_TYPE && stats.largest_keys.iter().all(|(_, other_key)| other_key != key) {
            stats.largest_keys.insert(index, (size, key.into()));
            stats.largest_keys.truncate(MAX_KEYS_PER_TYPE);
        }
    }
    Ok(())
}

fn build_json_value(stats_by_type: &StatsByType) -> Value {
    fn build_map<'a>(pairs: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
        Value::Map(pairs.into_iter().map(|(name, value)| (Value::bulk(name), value)).collect())
    }
    build_map(stats_by_type.iter().map(|(&(kind, unit), stats)| {
        let largest_keys = stats
            .largest_keys
            .iter()
            .map(|(size, key)| build_map([("key", Value::bulk(key)), ("size", Value::Int(*size))]));
        let fields = [
            ("keys", Value::Int(stats.key_count)),
            ("unit", Value::bulk(unit)),
            ("total", Value::Int(stats.total_size)),
            ("biggest", Value::Array(largest_keys.collect())),
        ];
        (kind, build_map(fields))
    }))
}

fn format_table(stats_by_type: &StatsByType) -> String {
    if stats_by_type.is_empty() {
        return "No keys.".into();
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["TYPE", "KEYS", "UNIT", "TOTAL", "BIGGEST", "KEY"]);
    for ((kind, unit), stats) in stats_by_type {
        let mut summary =
            [kind.to_string(), stats.key_count.to_string(), unit.to_string(), stats.total_size.to_string()];
        for (size, key) in &stats.largest_keys {
            table.add_row(std::mem::take(&mut summary).into_iter().chain([size.to_string(), quote(key)]));
        }
    }
    for (_, column) in table.column_iter_mut().enumerate().filter(|(index, _)| matches!(index, 1 | 3 | 4)) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}
