//! `--hotkeys`: measures the load on each key with HOTKEYS, so it needs no scan and no LFU policy.

use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use kvd_resp::{Value, quote};

use super::client::Client;
use super::format::OutputFormat;
use crate::session::Session;
use crate::{Error, NodeError};

const KEY_COUNT: &str = "16";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The field of HOTKEYS GET with a ranking, the field with its total, and the column's title.
const RANKINGS: [(&str, &str, &str); 2] = [
    ("by-cpu-time-us", "all-commands-all-slots-us", "CPU MICROSECONDS"),
    ("by-net-bytes", "net-bytes-all-commands-all-slots", "NETWORK BYTES"),
];

pub(super) async fn find_hot_keys(client: &mut Client, seconds: u32) -> Result<(), Error> {
    let format = client.format;
    let session = client.get_or_connect().await?;
    let report = measure_load(session, seconds).await?;
    let parse_ranking = |&(field, total_field, title): &(&str, &str, &'static str)| {
        let parse_pair = |[key, amount]: &[Value; 2]| Some((key.as_bytes()?.to_vec(), amount.as_i64()?));
        let pairs = report.get_field(field)?.as_list()?.as_chunks().0;
        let keys = pairs.iter().map(parse_pair).collect::<Option<_>>()?;
        Some(Ranking { title, total: report.get_field(total_field)?.as_i64()?, keys })
    };
    let rankings: Option<Vec<Ranking>> = RANKINGS.iter().map(parse_ranking).collect();
    let rankings = rankings.ok_or_else(|| build_reply_error(session))?;
    if matches!(format, OutputFormat::Json) {
        let fields = RANKINGS
            .iter()
            .zip(&rankings)
            .map(|((field, ..), ranking)| (Value::bulk(field), ranking.to_value()));
        return Ok(format.print(&Value::Map(fields.collect()))?);
    }
    let tables =
        Vec::from_iter(rankings.iter().filter(|ranking| !ranking.keys.is_empty()).map(Ranking::format_table));
    let text =
        if tables.is_empty() { format!("No key was used in {seconds} s.") } else { tables.join("\n\n") };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn build_reply_error(session: &Session) -> Error {
    session.build_error(NodeError::UnexpectedReply { command: "HOTKEYS GET".into() })
}

/// Returns the map in the reply of HOTKEYS GET. The server ends the measurement itself, even if this process is
/// interrupted.
async fn measure_load(session: &mut Session, seconds: u32) -> Result<Value, Error> {
    let duration = seconds.to_string();
    session
        .call(&["HOTKEYS", "START", "METRICS", "2", "CPU", "NET", "COUNT", KEY_COUNT, "DURATION", &duration])
        .await?;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let report = session.call_for_array(&["HOTKEYS", "GET"]).await?.pop();
        let report = report.ok_or_else(|| build_reply_error(session))?;
        if report.get_field("tracking-active").and_then(Value::as_i64) != Some(1) {
            // The results would hide those of `hotkeys-top-k`. This fails if another measurement has started.
            session.try_call(&["HOTKEYS", "RESET"]).await?;
            return Ok(report);
        }
    }
}

struct Ranking {
    title: &'static str,
    /// The amount of all keys together.
    total: i64,
    /// Keys and amounts, in descending order of amount.
    keys: Vec<(Vec<u8>, i64)>,
}

impl Ranking {
    fn to_value(&self) -> Value {
        let build_entry = |(key, amount): &(Vec<u8>, i64)| {
            Value::Map(vec![
                (Value::bulk("key"), Value::bulk(key)),
                (Value::bulk("amount"), Value::Int(*amount)),
            ])
        };
        Value::Map(vec![
            (Value::bulk("total"), Value::Int(self.total)),
            (Value::bulk("keys"), Value::Array(self.keys.iter().map(build_entry).collect())),
        ])
    }

    fn format_table(&self) -> String {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header([self.title, "SHARE", "KEY"]);
        for (key, amount) in &self.keys {
            let percentage = 100.0 * *amount as f64 / self.total.max(*amount).max(1) as f64;
            table.add_row([amount.to_string(), format!("{percentage:.1}%"), quote(key)]);
        }
        table.column_iter_mut().take(2).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        table.trim_fmt()
    }
}
