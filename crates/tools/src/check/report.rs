//! The result of a check, as text and as JSON.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use comfy_table::{CellAlignment, Table, presets};
use kvd_resp::{parse_u64, quote};
use kvd_storage::aof::{Manifest, TornTail};
use kvd_storage::rdb::{ModuleAuxRecord, Version};
use serde::Serialize;

use super::repair::Repair;
use super::summary::Summary;
use crate::Error;

/// The version of the JSON format. Adding a field does not increment it.
const JSON_FORMAT_VERSION: u32 = 1;
const DEFAULT_DATABASE_COUNT: u64 = 16;
const MAX_DISPLAYED_KEY_BYTES: usize = 80;

/// Ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[serde(rename = "sound")]
    Valid,
    #[serde(rename = "torn")]
    TornTail,
    Unsupported,
    Damaged,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    Snapshot,
    #[serde(rename = "log")]
    Aof,
}

/// What `--repair` does about a finding.
pub enum RepairAction {
    None,
    TruncateTail(TornTail),
    /// Truncates the file at `offset`, and removes the files that follow it in `manifest`.
    TruncateAtOffset {
        offset: u64,
        manifest: Option<Manifest>,
    },
    /// Writes a new snapshot of the keys before the damage.
    Salvage {
        functions: Vec<Vec<u8>>,
        module_aux: Vec<ModuleAuxRecord>,
        version: Version,
    },
}

/// The first problem in a snapshot or AOF.
#[derive(Serialize)]
pub struct Finding {
    #[serde(skip)]
    pub status: Status,
    #[serde(serialize_with = "serialize_path")]
    pub file: PathBuf,
    pub offset: Option<u64>,
    pub message: String,
    #[serde(rename = "repairable", serialize_with = "serialize_is_repairable")]
    pub repair_action: RepairAction,
}

/// Unlike serde's implementation for `Path`, this accepts a path that is not UTF-8.
pub fn serialize_path<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

fn serialize_is_repairable<S: serde::Serializer>(
    repair_action: &RepairAction,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(!matches!(repair_action, RepairAction::None))
}

impl Finding {
    /// Creates a finding with no offset and no repair action.
    pub fn for_file(status: Status, file: &Path, message: impl Display) -> Self {
        Self {
            status,
            file: file.into(),
            offset: None,
            message: message.to_string(),
            repair_action: RepairAction::None,
        }
    }
}

/// The header fields of a snapshot, or of an AOF's base file.
#[derive(Default, Serialize)]
pub struct RdbMetadata {
    pub rdb_version: Option<String>,
    written_by: Option<String>,
    /// Unix milliseconds.
    written_at: Option<u64>,
}

impl RdbMetadata {
    pub fn apply_aux_field(&mut self, name: &[u8], value: &[u8]) {
        let format_version =
            |product| Some(format!("{product} {}", value[..value.len().min(40)].escape_ascii()));
        match name {
            b"kvd-ver" => self.written_by = format_version("kvd"),
            b"valkey-ver" => self.written_by = format_version("Valkey"),
            b"redis-ver" if self.written_by.is_none() => self.written_by = format_version("Redis"),
            b"ctime" => self.written_at = parse_u64(value).and_then(|seconds| seconds.checked_mul(1000)),
            _ => {}
        }
    }
}

#[derive(Serialize)]
pub struct FileInfo {
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    #[serde(rename = "bytes")]
    pub size_bytes: u64,
}

/// The result of checking one snapshot or AOF.
#[derive(Serialize)]
pub struct Report {
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    pub kind: FileKind,
    pub files: Vec<FileInfo>,
    #[serde(flatten)]
    pub metadata: RdbMetadata,
    #[serde(rename = "problem")]
    pub finding: Option<Finding>,
    pub repair: Option<Repair>,
    pub notes: Vec<String>,
    /// Covers only the data before the finding, if there is one.
    pub summary: Summary,
}

impl Report {
    pub fn new(path: &Path, kind: FileKind, files: Vec<(PathBuf, u64)>, summary: Summary) -> Self {
        let highest_db = summary.databases.keys().next_back().filter(|&&db| db >= DEFAULT_DATABASE_COUNT);
        let notes = Vec::from_iter(
            highest_db.map(|db| format!("a server needs its `databases` setting to be above {db}")),
        );
        let files = files.into_iter().map(|(path, size_bytes)| FileInfo { path, size_bytes }).collect();
        Self {
            path: path.into(),
            kind,
            files,
            metadata: RdbMetadata::default(),
            finding: None,
            repair: None,
            notes,
            summary,
        }
    }

    pub fn status(&self) -> Status {
        self.finding.as_ref().map_or(Status::Valid, |finding| finding.status)
    }

    fn get_advice(&self, finding: &Finding) -> &'static str {
        match (&finding.repair_action, finding.status, self.kind) {
            (RepairAction::TruncateTail(_), ..) => {
                "This is normal after a crash, and while a server is writing. A server truncates the tail at startup."
            }
            (RepairAction::TruncateAtOffset { .. }, ..) => {
                "A server will not load this AOF. --repair discards all writes from the damage onwards; a replica or a backup may have more."
            }
            (RepairAction::Salvage { .. }, ..) => {
                "A server will not load this snapshot. --repair keeps the keys counted below; a replica or a backup may have more."
            }
            (_, Status::Unsupported, _) => "kvd cannot load this data, even after --repair.",
            (_, _, FileKind::Aof) => {
                "The AOF cannot be repaired: use a replica or a backup. A copy of a base .rdb in another directory can be repaired as a snapshot."
            }
            (_, _, FileKind::Snapshot) => "The snapshot cannot be repaired: use a replica or a backup.",
        }
    }
}

pub fn format_json(reports: &[Report], error: Option<&Error>) -> String {
    #[derive(Serialize)]
    struct JsonReport<'a> {
        status: Status,
        #[serde(flatten)]
        report: &'a Report,
    }
    let json_reports =
        Vec::from_iter(reports.iter().map(|report| JsonReport { status: report.status(), report }));
    format!(
        "{:#}",
        serde_json::json!({ "format": JSON_FORMAT_VERSION, "error": error.map(Error::to_string), "checked": json_reports })
    )
}

pub fn format_size(bytes: u64) -> String {
    match bytes.max(1).ilog10() as usize / 3 {
        0 => format!("{bytes} B"),
        exponent => format!(
            "{:.1} {}B",
            bytes as f64 / 1e3f64.powi(exponent as i32),
            &"kMGTPE"[exponent - 1..exponent]
        ),
    }
}

/// Formats a duration such as `3.5 h`.
fn format_duration(millis: u64) -> String {
    let units = [(86_400_000, "days"), (3_600_000, "h"), (60_000, "min")];
    let (unit, name) = units.into_iter().find(|unit| millis >= 2 * unit.0).unwrap_or((1000, "s"));
    format!("{:.1} {name}", millis as f64 / unit as f64)
}

/// Left-aligns the first `text_column_count` columns, and right-aligns the others.
fn write_table<const N: usize>(
    f: &mut fmt::Formatter,
    header: [&str; N],
    text_column_count: usize,
    rows: Vec<[String; N]>,
) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table
        .column_iter_mut()
        .skip(text_column_count)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    writeln!(f)?;
    table.lines().try_for_each(|line| write!(f, "\n {}", line.trim_end()))
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (kind, metadata_label) = match self.kind {
            FileKind::Snapshot => ("snapshot", "Format"),
            FileKind::Aof => ("AOF", "Base"),
        };
        let status = match self.status() {
            Status::Valid if self.repair.is_some() => "has been repaired",
            Status::Valid => "is valid",
            Status::TornTail => "has a torn tail",
            Status::Unsupported => "is not supported",
            Status::Damaged => "is damaged",
        };
        write!(f, "{}: the {kind} {status}", self.path.display())?;
        let mut write_line = |name: &str, text: &dyn Display| write!(f, "\n  {name:<10} {text}");
        if let Some(repair) = &self.repair {
            write_line("Resolved", &repair.problem)?;
            write_line("Repair", &repair.description)?;
            write_line("Backup", &repair.backup_directory.display())?;
        }
        if let Some(finding) = &self.finding {
            write_line("Problem", &format_args!("{}: {}", finding.file.display(), finding.message))?;
            write_line("", &self.get_advice(finding))?;
        }
        self.notes.iter().try_for_each(|note| write_line("Note", note))?;
        for FileInfo { path, size_bytes } in &self.files {
            write_line(
                "File",
                &format_args!(
                    "{}, {}",
                    path.file_name().unwrap_or_default().display(),
                    format_size(*size_bytes)
                ),
            )?;
        }
        let RdbMetadata { rdb_version, written_by, written_at } = &self.metadata;
        let summary = &self.summary;
        if let Some(version) = rdb_version {
            let writer_text =
                written_by.as_ref().map(|program| format!(", written by {program}")).unwrap_or_default();
            let age_text = written_at
                .map(|timestamp_ms| {
                    format!(", {} old", format_duration(summary.now.saturating_sub(timestamp_ms)))
                })
                .unwrap_or_default();
            write_line(metadata_label, &format_args!("RDB {version}{writer_text}{age_text}"))?;
        }
        let databases = Vec::from_iter(
            summary.databases.iter().map(|(db, key_count)| format!("{key_count} in database {db}")),
        );
        let qualifier = if self.status() > Status::TornTail { " before the problem" } else { "" };
        write_line(
            "Keys",
            &format_args!(
                "{}{qualifier}{}{}",
                summary.key_count,
                if databases.is_empty() { "" } else { ": " },
                databases.join(", ")
            ),
        )?;
        let expiries = &summary.expiries;
        if let Some((earliest, latest)) = expiries.earliest.zip(expiries.latest) {
            let [earliest_ttl, latest_ttl] =
                [earliest, latest].map(|timestamp_ms| format_duration(timestamp_ms - summary.now));
            write_line(
                "Expiring",
                &format_args!(
                    "{}: the first in {earliest_ttl}, the last in {latest_ttl}",
                    expiries.key_count
                ),
            )?;
        }
        for (name, item_count, text) in [
            ("Expired", expiries.expired_key_count, " more keys, which a master does not load"),
            ("Field TTLs", expiries.hashes_with_expiring_fields, " of the hashes"),
            ("Libraries", summary.library_count as u64, ""),
        ] {
            if item_count > 0 {
                write_line(name, &format_args!("{item_count}{text}"))?;
            }
        }
        let types = summary.types.iter().map(|(name, totals)| {
            [
                name.to_string(),
                totals.key_count.to_string(),
                totals.element_count.to_string(),
                format_size(totals.memory_bytes),
            ]
        });
        write_table(f, ["Type", "Keys", "Elements", "Memory"], 1, types.collect())?;
        let largest_keys = summary.largest_keys().into_iter().map(|key| {
            let (prefix, suffix) = key.key_bytes.split_at(key.key_bytes.len().min(MAX_DISPLAYED_KEY_BYTES));
            let name = format!("{}{}", quote(prefix), if suffix.is_empty() { "" } else { "..." });
            [
                name,
                key.kind.to_string(),
                key.database.to_string(),
                key.element_count.to_string(),
                format_size(key.memory_bytes),
            ]
        });
        write_table(f, ["Largest keys", "Type", "Database", "Elements", "Memory"], 2, largest_keys.collect())
    }
}
