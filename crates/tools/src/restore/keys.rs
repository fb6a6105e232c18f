//! `restore-keys`: copies chosen keys from a snapshot into a running group or cluster.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use kvd_engine::Glob;
use kvd_resp::{encode_request, quote};
use kvd_storage::Entry;
use kvd_storage::rdb::{Reader, Record, ValueOptions, payload};
use serde::Serialize;

use super::RestoreError;
pub(crate) use super::destination::Destination;
use super::destination::{KeyRequest, KeySender};
use crate::Error;
use crate::admin::Output;
use crate::check::to_file_error;
use crate::connect::parse_seconds;

pub const HELP: &str = "\
The whole file is verified first. Each key is then restored atomically, with its expiry time, into the database
that it came from. `kvd restore` writes a snapshot of a past moment.

Exit codes: 0 done, 1 failed, 64 invalid arguments.";

/// A batch ends at either limit, so that other clients wait only briefly.
const MAX_BATCH_KEY_COUNT: usize = 512;
const MAX_BATCH_BYTES: usize = 1 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct KeyOptions {
    /// The snapshot that has the keys
    file: PathBuf,
    /// The keys to restore
    #[arg(value_name = "KEY", required_unless_present = "patterns")]
    keys: Vec<OsString>,
    /// Restore the keys that match this glob pattern, as in KEYS. Repeat it for more
    #[arg(long = "match", value_name = "PATTERN", allow_hyphen_values = true)]
    patterns: Vec<OsString>,
    /// Restore only keys of this database [default: all]
    #[arg(long, value_name = "INDEX")]
    db: Option<u64>,
    /// Overwrite keys that exist, which are otherwise kept
    #[arg(long)]
    replace: bool,
    /// List the selected keys, and connect to nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to retry during a failover or a slot handover
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    wait: Duration,
}

#[derive(Default, Serialize)]
struct KeyCounts {
    #[serde(rename = "selected")]
    selected_count: u64,
    #[serde(rename = "restored")]
    restored_count: u64,
    #[serde(rename = "existing")]
    existing_count: u64,
    #[serde(rename = "expired")]
    expired_count: u64,
}

/// Calls `visit` with the database index of each selected key, its entry, and whether it has expired.
async fn visit_selected_keys(
    mut file: &File,
    options: &KeyOptions,
    mut visit: impl AsyncFnMut(u64, &Entry, bool) -> Result<(), Error>,
) -> Result<(), Error> {
    let path = &options.file;
    let keys = BTreeSet::from_iter(options.keys.iter().map(|key| key.as_encoded_bytes()));
    let globs = Vec::from_iter(options.patterns.iter().map(|pattern| Glob::new(pattern.as_encoded_bytes())));
    file.rewind().map_err(to_file_error(path))?;
    let mut source = BufReader::with_capacity(1 << 20, file);
    let to_error = |cause| RestoreError::Snapshot { path: path.clone(), cause };
    let mut reader = Reader::new(&mut source, ValueOptions::default()).map_err(to_error)?;
    let (mut db, now_ms) = (0, kvd_net::unix_millis());
    loop {
        match reader.next_record().map_err(to_error)? {
            Record::Select(index) => db = index,
            Record::Key(entry, _) if options.db.is_none_or(|index| index == db) => {
                if keys.contains(entry.key()) || globs.iter().any(|glob| glob.matches(entry.key())) {
                    visit(db, &entry, entry.is_expired(now_ms)).await?;
                }
            }
            Record::End => break,
            _ => {}
        }
    }
    drop(reader);
    match source.fill_buf().map_err(to_file_error(path))? {
        [b'*' | b'#', ..] => Err(RestoreError::NotSnapshot(path.clone()).into()),
        _ => Ok(()),
    }
}

/// Verifies the file's checksum, and that it has each named key. Returns the number of selected keys.
async fn verify_file(file: &File, options: &KeyOptions, output: Output) -> Result<u64, Error> {
    let mut missing_keys =
        BTreeSet::from_iter(options.keys.iter().map(|key| key.as_encoded_bytes().to_vec()));
    let mut selected_count = 0;
    let count_key = async |db: u64, entry: &Entry, is_expired: bool| {
        missing_keys.remove(entry.key());
        selected_count += 1;
        if options.dry_run {
            let suffix = if is_expired { ", expired" } else { "" };
            output.print_text(format_args!(
                "{} ({}, database {db}{suffix})",
                quote(entry.key()),
                entry.type_name()
            ));
        }
        Ok(())
    };
    visit_selected_keys(file, options, count_key).await?;
    let path = options.file.clone();
    if !missing_keys.is_empty() {
        Err(RestoreError::MissingKeys { path, keys: missing_keys.iter().map(|key| quote(key)).collect() }
            .into())
    } else if selected_count == 0 {
        Err(RestoreError::NoMatch(path).into())
    } else {
        Ok(selected_count)
    }
}

fn build_request(entry: &Entry, should_replace: bool) -> KeyRequest {
    let (deadline, payload) = (entry.expiry().unwrap_or(0).to_string(), payload::dump(entry, true));
    let args: [&[u8]; 6] = [b"RESTORE", entry.key(), deadline.as_bytes(), &payload, b"ABSTTL", b"REPLACE"];
    let mut bytes = Vec::new();
    encode_request(&mut bytes, &args[..5 + usize::from(should_replace)]);
    KeyRequest { key: entry.key().into(), bytes, is_no_evict: entry.is_no_evict() }
}

pub(crate) async fn run(
    destination: Destination<'_>,
    options: &KeyOptions,
    output: Output,
) -> Result<u8, Error> {
    // A server may replace the file between the two reads.
    let file = File::open(&options.file).map_err(to_file_error(&options.file))?;
    let selected_count = verify_file(&file, options, output).await?;
    if options.dry_run {
        output.print_text(format_args!("Selected {selected_count} keys"));
        output.print_json(KeyCounts { selected_count, ..KeyCounts::default() });
        return Ok(0);
    }
    let mut sender = KeySender::connect(destination, options.wait).await?;
    let (mut batch, mut batch_db, mut batch_bytes) = (Vec::new(), 0, 0);
    let (mut expired_count, mut reported_at) = (0, Instant::now());
    let send_key = async |db: u64, entry: &Entry, is_expired: bool| {
        if is_expired {
            return Ok(expired_count += 1);
        }
        if db != batch_db || batch.len() >= MAX_BATCH_KEY_COUNT || batch_bytes >= MAX_BATCH_BYTES {
            sender.send_batch(batch_db, std::mem::take(&mut batch)).await?;
            (batch_db, batch_bytes) = (db, 0);
            if reported_at.elapsed() >= PROGRESS_INTERVAL {
                reported_at = Instant::now();
                eprintln!("sent {} of {selected_count} keys", sender.restored_count + sender.existing_count);
            }
        }
        let request = build_request(entry, options.replace);
        batch_bytes += request.bytes.len();
        Ok(batch.push(request))
    };
    visit_selected_keys(&file, options, send_key).await?;
    sender.send_batch(batch_db, batch).await?;

    let KeySender { restored_count, existing_count, .. } = sender;
    output.print_text(format_args!("Restored {restored_count} of {selected_count} keys"));
    if existing_count > 0 {
        output.print_text(format_args!("Kept {existing_count} keys that exist; --replace overwrites them"));
    }
    if expired_count > 0 {
        output.print_text(format_args!(
            "Skipped {expired_count} keys that have expired; see `kvd restore --shift-ttls`"
        ));
    }
    output.print_json(KeyCounts { selected_count, restored_count, existing_count, expired_count });
    Ok(0)
}
