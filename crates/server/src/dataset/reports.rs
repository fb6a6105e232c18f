//! The times that the backup tools report, for INFO and the metrics. They survive a restart.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvd_config::Settings;
use kvd_engine::parse::{self, to_keyword, truncate_for_error};
use kvd_engine::{Engine, Error, Info, Result, err};
use kvd_resp::Args;
use kvd_storage::state_file::{StateFile, StateFormat};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Server;

const FORMAT: StateFormat = StateFormat { version: 1, has_trailing_newline: true };
const MAX_NAME_COUNT: usize = 16;
const MAX_NAME_LEN: usize = 128;
/// An archiver reports every few seconds. Its time is stored only once in each period of this length.
const ARCHIVE_STORE_PERIOD_SECONDS: u64 = 60;

/// In Unix seconds.
#[derive(Clone, Default, Serialize, Deserialize)]
struct ReportedTimes {
    backup: Option<u64>,
    archive: Option<u64>,
    gap: Option<u64>,
    /// The first attempt. The alert uses it until `backup` is set.
    backup_expected: Option<u64>,
    /// Likewise for `archive`.
    archive_expected: Option<u64>,
}

type TimesByName = BTreeMap<String, ReportedTimes>;

pub struct Reports {
    times: Mutex<TimesByName>,
    /// Locked during a write.
    file: Mutex<StateFile<TimesByName>>,
}

impl Reports {
    pub fn load(settings: &Settings) -> Self {
        let file = StateFile::new(settings.dir.join(settings.dbfilename.with_extension("backups")), FORMAT);
        let times = file.read().unwrap_or_else(|cause| {
            tracing::warn!("ignoring the backup times in {}: {cause}", file.path().display());
            None
        });
        Self { times: Mutex::new(times.unwrap_or_default()), file: Mutex::new(file) }
    }

    pub fn write_info(&self, info: &mut Info) {
        for (name, times) in &*self.times.lock() {
            let fields = [
                ("backup", times.backup),
                ("archive", times.archive),
                ("gap", times.gap),
                ("backup_expected", times.backup_expected.filter(|_| times.backup.is_none())),
                ("archive_expected", times.archive_expected.filter(|_| times.archive.is_none())),
            ];
            let fields = fields.iter().filter_map(|(kind, time)| Some(format!("{kind}_time={}", (*time)?)));
            info.add_field(format_args!("backup_{name}"), Vec::from_iter(fields).join(","));
        }
    }

    /// It blocks.
    fn store(&self) {
        let file = self.file.lock();
        let times = self.times.lock().clone();
        if let Err(cause) = file.write(&times) {
            tracing::warn!("cannot store the backup times in {}: {cause}", file.path().display());
        }
    }
}

fn parse_name(arg: &[u8]) -> Result<String> {
    let is_valid = (1..=MAX_NAME_LEN).contains(&arg.len())
        && arg.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    is_valid.then(|| String::from_utf8_lossy(arg).into()).ok_or_else(|| {
        err!(
            "the name '{}' is not 1 to {MAX_NAME_LEN} letters, digits, '.', '_' or '-'",
            truncate_for_error(arg)
        )
    })
}

/// Applies the request to `times`, and returns whether the file must be written.
fn apply_report(times: &mut TimesByName, args: Args) -> Result<bool> {
    let name = parse_name(&args[2])?;
    let mut entry = times.get(&name).cloned().unwrap_or_default();
    let event = to_keyword(&args[3]);
    let (field, period) = match (&*event, args.len()) {
        (b"forget", 4) => return Ok(times.remove(&name).is_some()),
        (b"backup", 5) => (&mut entry.backup, 1),
        (b"archive", 5) => (&mut entry.archive, ARCHIVE_STORE_PERIOD_SECONDS),
        (b"gap", 5) => (&mut entry.gap, 1),
        (b"expect-backup", 5) => (&mut entry.backup_expected, 1),
        (b"expect-archive", 5) => (&mut entry.archive_expected, 1),
        _ => return Err(Error::SYNTAX),
    };
    let time = u64::try_from(parse::parse_int(&args[4])?).map_err(|_| Error::NOT_POSITIVE)?;
    if times.len() >= MAX_NAME_COUNT && !times.contains_key(&name) {
        return Err(err!(
            "there are {MAX_NAME_COUNT} names already. Remove one with DATASET REPORT name FORGET"
        ));
    }
    if event.starts_with(b"expect-") && field.is_some() {
        return Ok(false);
    }
    let old_time = field.replace(time);
    times.insert(name, entry);
    Ok(old_time.is_none_or(|old_time| old_time / period != time / period))
}

pub fn report(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    if !apply_report(&mut server.dataset.reports.times.lock(), args)? {
        return Ok(engine.reply().write_ok());
    }
    let server = server.clone();
    crate::reply_when_done(engine, tokio::task::spawn_blocking(move || server.dataset.reports.store()))
}
