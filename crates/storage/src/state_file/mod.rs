//! The versioned JSON files in which a server and a sentinel store their failover state.
//!
//! A file is `{"format": VERSION, "state": ...}`, followed by whitespace that reserves disk space.

mod reserved;

use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use self::reserved::ReservedFile;

/// The format of one kind of state file.
#[derive(Debug, Clone, Copy)]
pub struct StateFormat {
    /// The version that is written. Versions from 1 up to this one are read into the same type, so a new
    /// version may only add fields that have defaults.
    pub version: u32,
    /// Whether a newline follows the JSON.
    pub has_trailing_newline: bool,
}

/// The reason why a state file cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The file exists, but reading it failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file is not JSON, or does not match its format version.
    #[error("the file is corrupt ({0})")]
    Corrupt(#[from] serde_json::Error),
    /// The file has a format version that this release does not read.
    #[error("the file has format version {version}, and this release reads versions 1 to {max_version}")]
    UnsupportedVersion {
        /// The version in the file.
        version: u32,
        /// The newest version that this release reads.
        max_version: u32,
    },
}

#[derive(Serialize, Deserialize)]
struct Envelope<State> {
    format: u32,
    state: State,
}

/// A file that stores one `State`. Only one process may write to a path at a time.
pub struct StateFile<State> {
    file: ReservedFile,
    format: StateFormat,
    state_type: PhantomData<fn() -> State>,
}

impl<State: Serialize + DeserializeOwned> StateFile<State> {
    /// Does not access `path`, which need not exist.
    pub fn new(path: PathBuf, format: StateFormat) -> Self {
        Self { file: ReservedFile::new(path), format, state_type: PhantomData }
    }

    /// The path of the file.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Reads the state. Returns `None` if the file does not exist.
    pub fn read(&self) -> Result<Option<State>, ReadError> {
        let json = match std::fs::read(self.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        // Check the version first, so that a newer release's file is not reported as corrupt.
        let version = serde_json::from_slice::<Envelope<IgnoredAny>>(&json)?.format;
        let max_version = self.format.version;
        if !(1..=max_version).contains(&version) {
            return Err(ReadError::UnsupportedVersion { version, max_version });
        }
        Ok(Some(serde_json::from_slice::<Envelope<State>>(&json)?.state))
    }

    /// Replaces the file atomically. Returns once `state` would survive a power failure.
    pub fn write(&self, state: &State) -> io::Result<()> {
        let mut json = serde_json::to_vec_pretty(&Envelope { format: self.format.version, state })?;
        if self.format.has_trailing_newline {
            json.push(b'\n');
        }
        self.file.replace(&json)
    }

    /// Reserves disk space, so that later writes succeed on a full file system. A failure is only logged,
    /// because the next write reports its own error.
    pub fn reserve_space(&self) {
        if let Err(error) = self.file.reserve() {
            tracing::warn!("cannot reserve disk space for {}: {error}", self.path().display());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;
    use std::fs;

    use super::*;

    const FORMAT: StateFormat = StateFormat { version: 2, has_trailing_newline: false };

    fn read_json(json: &str) -> Result<Option<u8>, ReadError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, json).unwrap();
        StateFile::new(file.path().into(), FORMAT).read()
    }

    #[test]
    fn state_round_trips_in_a_versioned_envelope() {
        for (has_trailing_newline, suffix) in [(false, ""), (true, "\n")] {
            let directory = tempfile::tempdir().unwrap();
            let format = StateFormat { has_trailing_newline, ..FORMAT };
            let file = StateFile::<u8>::new(directory.path().join("state"), format);
            assert_eq!(file.read().unwrap(), None);
            file.write(&7).unwrap();
            assert_eq!(file.read().unwrap(), Some(7));
            assert_eq!(
                fs::read_to_string(file.path()).unwrap().trim_end_matches(' '),
                format!("{{\n  \"format\": 2,\n  \"state\": 7\n}}{suffix}")
            );
        }
    }

    #[test]
    fn older_version_is_read() {
        assert_eq!(read_json(r#"{"format": 1, "state": 7}"#).unwrap(), Some(7));
    }

    #[test]
    fn unsupported_version_is_reported_instead_of_corruption() {
        for expected_version in [0, 3] {
            assert_matches!(
                read_json(&format!(r#"{{"format": {expected_version}, "state": []}}"#)),
                Err(ReadError::UnsupportedVersion { version, max_version: 2 }) if version == expected_version
            );
        }
    }

    #[test]
    fn invalid_json_or_state_is_corrupt() {
        for json in ["", r#"{"form"#, r#"{"format": 2}"#, r#"{"format": 2, "state": []}"#] {
            assert_matches!(read_json(json), Err(ReadError::Corrupt(_)), "{json}");
        }
    }
}
