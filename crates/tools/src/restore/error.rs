//! Why a restore fails.

use std::fmt::Write;
use std::path::PathBuf;

use kvd_storage::aof::{AofError, ManifestError};
use kvd_storage::rdb::RdbError;

use super::time::{CoveredRange, Moment, Until};
use crate::{Error, join_with_commas};

/// Why `--until` names no moment, or several.
#[derive(Debug, thiserror::Error)]
pub enum UntilProblem {
    #[error("is not in the history")]
    NotCovered,
    #[error("is inside the command or transaction from offset {} to {}; pass one of those", .0[0], .0[1])]
    InsideUnit([u64; 2]),
    #[error(
        "is inside a second for which the AOF has only Redis's timestamp; pass a whole second, or a time or offset \
         that `kvd check` lists"
    )]
    Imprecise,
    #[error("occurs more than once, because the clock stepped back; pass the offset of one of {}", join_with_commas(.0))]
    RepeatedTime(Vec<Moment>),
    #[error("occurs in several replication streams; pass the time of one of {}", join_with_commas(.0))]
    RepeatedOffset(Vec<Moment>),
}

/// Why a snapshot cannot be restored from an AOF, or keys from a snapshot.
#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("SOURCE has several data sets; pass one of {}", join_with_commas(.0.iter().map(|path| path.display())))]
    AmbiguousSource(Vec<PathBuf>),
    #[error("{}: {cause}", path.display())]
    Manifest { path: PathBuf, cause: ManifestError },
    #[error(transparent)]
    Aof(#[from] AofError),
    #[error("{}: the stream continues at offset {offset} instead of {expected_offset}", path.display())]
    MissingWrites { path: PathBuf, offset: u64, expected_offset: u64 },
    #[error("--until {until} {problem}. {}", describe_history(ranges, problems))]
    Until { until: Until, problem: UntilProblem, ranges: Vec<CoveredRange>, problems: Vec<RestoreError> },
    #[error("the end of the AOF cannot be restored, so pass --until. {}", describe_history(ranges, problems))]
    DamagedEnd { ranges: Vec<CoveredRange>, problems: Vec<RestoreError> },
    #[error("{} was truncated while it was being read", .0.display())]
    FileChanged(PathBuf),
    #[error("the AOF has the module command {0}; pass each of the server's modules with --loadmodule")]
    MissingModule(String),
    #[error("--loadmodule {0:?}: expected a path, and optionally arguments")]
    InvalidModuleLine(String),
    #[error("the server that replays the AOF with --loadmodule has exited: {0}")]
    ModuleServer(String),
    #[error("{0}")]
    FunctionLibrary(String),
    #[error("--shift-ttls needs the time of the restored moment, and the AOF has no timestamp there")]
    UnknownTime,
    #[error("--output {} exists; remove it, or choose another name", .0.display())]
    OutputExists(PathBuf),
    #[error("{}: {cause}", path.display())]
    Snapshot { path: PathBuf, cause: RdbError },
    #[error("{} is an AOF; `kvd restore` writes a snapshot from it", .0.display())]
    NotSnapshot(PathBuf),
    #[error("{} has no key {}, so nothing was restored", path.display(), join_with_commas(keys))]
    MissingKeys { path: PathBuf, keys: Vec<String> },
    #[error("no key of {} matches --match", .0.display())]
    NoMatch(PathBuf),
    #[error("cannot restore the key {key}: {cause}")]
    KeyRejected { key: String, cause: Box<Error> },
    #[error("no node serves slot {0}")]
    UnassignedSlot(kvd_slots::Slot),
    #[error(
        "{cause}. At least {restored_count} keys were restored before that, and the command can be repeated"
    )]
    Interrupted { restored_count: u64, cause: Box<Error> },
}

fn describe_history(ranges: &[CoveredRange], problems: &[RestoreError]) -> String {
    let mut text =
        String::from(if ranges.is_empty() { "The history is empty" } else { "The history covers:" });
    for range in ranges {
        let _ = write!(text, "\n  {range}");
    }
    for problem in problems {
        let _ = write!(text, "\nA part cannot be read: {problem}");
    }
    text
}
