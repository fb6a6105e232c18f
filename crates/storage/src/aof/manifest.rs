//! The manifest, which lists the files of a multi-part AOF.

use std::io;
use std::path::{Path, PathBuf};

use kvd_resp::{parse_u64, quote, split_args};

use super::FORMAT_VERSION;

const FORMAT_COMMENT: &str = "# kvd log format ";
const RETAINED_EXTENSION: &str = "retained";

/// One file of an AOF.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ManifestEntry {
    /// The file name, without a directory.
    pub name: String,
    /// The `seq` number, which orders files of the same type.
    pub sequence: u64,
}

/// The files of an AOF, by type.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Manifest {
    /// The base file: a snapshot, or commands.
    pub base: Option<ManifestEntry>,
    /// The incremental files, oldest first.
    pub incremental_files: Vec<ManifestEntry>,
    /// Files that Redis has replaced and not yet removed.
    pub history_files: Vec<ManifestEntry>,
}

/// The reason why a manifest cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    /// Reading the file failed, or it is not UTF-8.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The line with this one-based number is invalid.
    #[error("line {0}: {1}")]
    Line(usize, ManifestLineError),
    /// There is neither a base file nor an incremental file.
    #[error("the manifest lists no files")]
    Empty,
}

/// The reason why a line of a manifest is invalid. Each `String` is the offending value.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ManifestLineError {
    /// The format comment has another version.
    #[error("AOF format {0:?} is from a newer release of kvd: this one reads format {FORMAT_VERSION}")]
    UnsupportedFormat(String),
    /// The line cannot be split into arguments.
    #[error("unbalanced quotes")]
    UnbalancedQuotes,
    /// The line lacks this key.
    #[error("the key `{0}` is missing")]
    MissingKey(&'static str),
    /// The value of `file` is not UTF-8.
    #[error("file {0:?} is not UTF-8")]
    NameNotUtf8(String),
    /// The value of `file` would refer to a file outside the AOF's directory.
    #[error("file {0:?} must be a file name, not a path")]
    NameIsPath(String),
    /// An earlier line has the same file.
    #[error("file {0:?} is listed twice")]
    DuplicateFile(String),
    /// The value of `seq` is not a number below 2^63 - 1.
    #[error("seq {0:?} is not a valid sequence number")]
    InvalidSequence(String),
    /// An earlier line has a base file too.
    #[error("file {0:?} is a second base file")]
    DuplicateBase(String),
    /// The `seq` of this incremental file is not greater than that of the previous one.
    #[error("incremental file {0:?} is out of order: its seq must be greater than the previous one")]
    OutOfOrder(String),
    /// The value of `type` is unknown.
    #[error("type {0:?} is not b, i or h")]
    InvalidType(String),
}

/// Returns the path under which `manifest` is kept after the file at `manifest_path` has been replaced.
pub fn get_retained_path(manifest_path: &Path, manifest: &Manifest) -> PathBuf {
    manifest_path.with_extension(format!("{}.{RETAINED_EXTENSION}", manifest.get_generation()))
}

/// Lists the existing files that [`get_retained_path`] names, oldest first.
pub fn list_retained_paths(manifest_path: &Path) -> io::Result<Vec<PathBuf>> {
    let directory = manifest_path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let prefix = format!("{}.", manifest_path.file_stem().unwrap_or_default().display());
    let parse_generation = |name: &str| {
        let number = name.strip_prefix(&prefix)?.strip_suffix(RETAINED_EXTENSION)?.strip_suffix('.')?;
        parse_u64(number.as_bytes())
    };
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(directory.unwrap_or(Path::new(".")))? {
        let entry = entry?;
        paths.extend(
            entry.file_name().to_str().and_then(parse_generation).map(|number| (number, entry.path())),
        );
    }
    paths.sort();
    Ok(paths.into_iter().map(|(_, path)| path).collect())
}

impl Manifest {
    /// Returns a number that each rewrite increases, and that a rewind leaves unchanged.
    pub fn get_generation(&self) -> u64 {
        self.incremental_files.first().or(self.base.as_ref()).map_or(0, |entry| entry.sequence)
    }

    /// Reads and parses the manifest at `path`.
    pub fn read(path: &Path) -> Result<Self, ManifestError> {
        Self::parse(&std::fs::read_to_string(path)?)
    }

    /// Parses the text of a manifest.
    pub fn parse(text: &str) -> Result<Self, ManifestError> {
        let mut manifest = Self::default();
        for (index, line) in text.lines().enumerate() {
            manifest.parse_line(line.trim()).map_err(|cause| ManifestError::Line(index + 1, cause))?;
        }
        if manifest.entries().next().is_none() { Err(ManifestError::Empty) } else { Ok(manifest) }
    }

    fn parse_line(&mut self, line: &str) -> Result<(), ManifestLineError> {
        use ManifestLineError::*;

        if let Some(version) = line.strip_prefix(FORMAT_COMMENT)
            && version != FORMAT_VERSION.to_string()
        {
            return Err(UnsupportedFormat(version.into()));
        } else if line.is_empty() || line.starts_with('#') {
            return Ok(());
        }
        let tokens = split_args(line.as_bytes()).map_err(|_| UnbalancedQuotes)?;
        let find_value = |key: &'static str| {
            let pair =
                tokens.as_chunks().0.iter().find(|[name, _]| name.eq_ignore_ascii_case(key.as_bytes()));
            pair.map(|[_, value]| &value[..]).ok_or(MissingKey(key))
        };
        let to_text = |value: &[u8]| String::from_utf8_lossy(value).into_owned();

        let name_bytes = find_value("file")?;
        let name = String::from_utf8(name_bytes.into()).map_err(|_| NameNotUtf8(to_text(name_bytes)))?;
        if Path::new(&name).file_name().is_none_or(|file_name| file_name != name.as_str()) {
            return Err(NameIsPath(name));
        } else if self.entries().chain(&self.history_files).any(|entry| entry.name == name) {
            return Err(DuplicateFile(name));
        }
        let sequence_bytes = find_value("seq")?;
        let sequence = parse_u64(sequence_bytes)
            .filter(|&sequence| sequence < i64::MAX as u64)
            .ok_or_else(|| InvalidSequence(to_text(sequence_bytes)))?;
        let entry = ManifestEntry { name, sequence };
        match find_value("type")? {
            b"b" if self.base.is_some() => return Err(DuplicateBase(entry.name)),
            b"b" => self.base = Some(entry),
            b"i" if self.incremental_files.last().is_some_and(|last| last.sequence >= sequence) => {
                return Err(OutOfOrder(entry.name));
            }
            b"i" => self.incremental_files.push(entry),
            b"h" => self.history_files.push(entry),
            file_type => return Err(InvalidType(to_text(file_type))),
        }
        Ok(())
    }

    /// The files that hold the data, in loading order.
    pub fn entries(&self) -> impl Iterator<Item = &ManifestEntry> {
        self.base.iter().chain(&self.incremental_files)
    }

    /// Returns the paths of [`Self::entries`] in `directory`.
    pub fn resolve_paths(&self, directory: &Path) -> Vec<PathBuf> {
        self.entries().map(|entry| directory.join(&entry.name)).collect()
    }

    /// Formats the manifest. History files are omitted.
    pub fn to_text(&self) -> String {
        let typed_entries = self
            .base
            .iter()
            .map(|entry| (entry, 'b'))
            .chain(self.incremental_files.iter().map(|entry| (entry, 'i')));
        let lines = typed_entries.map(|(ManifestEntry { name, sequence }, kind)| {
            format!("file {} seq {sequence} type {kind}\n", quote(name.as_bytes()))
        });
        format!("{FORMAT_COMMENT}{FORMAT_VERSION}\n{}", String::from_iter(lines))
    }
}
