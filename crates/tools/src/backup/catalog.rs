//! What a repository holds, and which points in time it can restore. It does no I/O.
//!
//! A backup has one snapshot, or *part*, for each shard. A part's position in the replication stream links it to a
//! *chain* of archived segments, each of which begins where the one before it ends.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, UNIX_EPOCH};

use kvd_slots::SlotSet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::error::ManifestError;

/// The version of manifests and of segments.
const FORMAT_VERSION: u32 = 1;
const SEGMENT_SUFFIX: &str = ".segment1";
/// A segment's name has half of its SHA-256.
const SEGMENT_CHECKSUM_LEN: usize = 32;

/// A point in a replication stream. The offset counts the bytes before it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Position {
    pub replication_id: String,
    pub offset: u64,
}

/// One snapshot of a backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    /// Its file is `INDEX.rdb`.
    pub index: usize,
    /// The server that it was taken from.
    pub server: String,
    /// Its keys in other slots are ignored.
    pub slots: SlotSet,
    pub position: Position,
    pub size_bytes: u64,
    pub sha256: String,
    pub key_count: u64,
}

/// The contents of a manifest. Times are Unix microseconds on the masters' clocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Backup {
    pub id: String,
    /// It has every write that was acknowledged before this time.
    pub start_micros: u64,
    /// It has no write after this time.
    pub end_micros: u64,
    /// The id of the group, or those of the cluster's nodes.
    pub source_ids: Vec<String>,
    pub parts: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
struct Manifest<T> {
    format: u32,
    /// Of `backup`, as compact JSON with sorted keys.
    #[serde(default)]
    sha256: String,
    #[serde(default)]
    backup: T,
}

pub(crate) fn format_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn format_time(unix_micros: u64) -> String {
    // The formatter fails after the year 9999.
    const MAX_MICROS: u64 = 253_402_300_799_000_000;
    humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_micros(unix_micros.min(MAX_MICROS)))
        .to_string()
}

fn compute_json_checksum(value: &serde_json::Value) -> String {
    let mut value = value.clone();
    value.sort_all_objects();
    format_hex(&Sha256::digest(value.to_string()))
}

impl Backup {
    pub fn build_id(start_micros: u64, random: u32) -> String {
        format!("{}Z-{random:08x}", format_time(start_micros)[..19].replace(['-', ':'], ""))
    }

    pub fn is_id(text: &str) -> bool {
        const PATTERN: &[u8] = b"00000000T000000Z-ffffffff";
        let is_match = |(byte, pattern): (u8, &u8)| match pattern {
            b'0' => byte.is_ascii_digit(),
            b'f' => byte.is_ascii_hexdigit(),
            _ => byte == *pattern,
        };
        text.len() == PATTERN.len() && text.bytes().zip(PATTERN).all(is_match)
    }

    pub fn to_manifest(&self) -> Vec<u8> {
        let backup = serde_json::json!(self);
        let manifest = Manifest { format: FORMAT_VERSION, sha256: compute_json_checksum(&backup), backup };
        format!("{:#}\n", serde_json::json!(manifest)).into()
    }

    /// Parses the manifest in the directory of the backup `id`.
    pub fn from_manifest(id: &str, json: &[u8]) -> Result<Self, ManifestError> {
        let manifest: Manifest<serde_json::Value> = serde_json::from_slice(json)?;
        if manifest.format != FORMAT_VERSION {
            return Err(ManifestError::UnsupportedFormat(manifest.format));
        } else if manifest.sha256 != compute_json_checksum(&manifest.backup) {
            return Err(ManifestError::Checksum);
        }
        let backup: Self = serde_json::from_value(manifest.backup)?;
        if backup.id == id && !backup.parts.is_empty() {
            Ok(backup)
        } else {
            Err(ManifestError::OtherId(backup.id))
        }
    }

    pub fn count_keys(&self) -> u64 {
        self.parts.iter().map(|part| part.key_count).sum()
    }

    pub fn count_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.size_bytes).sum()
    }
}

/// An archived part of one replication stream. Its file name has all of this, so a listing is enough to plan a
/// restore.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Segment {
    /// The time of its last write.
    pub end_micros: u64,
    /// Its id differs from that of `end` if a failover happened exactly here.
    pub start: Position,
    pub end: Position,
    pub checksum: String,
}

impl Segment {
    pub fn compute_checksum(contents: &[u8]) -> String {
        format_hex(&Sha256::digest(contents))[..SEGMENT_CHECKSUM_LEN].into()
    }

    pub fn to_file_name(&self) -> String {
        let Self { end_micros, start, end, checksum } = self;
        format!(
            "{end_micros}-{}-{}-{}-{}-{checksum}{SEGMENT_SUFFIX}",
            start.replication_id, start.offset, end.replication_id, end.offset
        )
    }

    pub fn from_file_name(name: &str) -> Option<Self> {
        let fields = Vec::from_iter(name.strip_suffix(SEGMENT_SUFFIX)?.split('-'));
        let [time, start_id, start_offset, end_id, end_offset, checksum] = fields[..] else { return None };
        let parse_position = |id: &str, offset: &str| {
            (id.len() == 40).then_some(Position { replication_id: id.into(), offset: offset.parse().ok()? })
        };
        let segment = Self {
            end_micros: time.parse().ok()?,
            start: parse_position(start_id, start_offset)?,
            end: parse_position(end_id, end_offset)?,
            checksum: checksum.into(),
        };
        (segment.start.offset < segment.end.offset && segment.to_file_name() == name).then_some(segment)
    }
}

/// The segments of a repository, indexed by position. Several archivers may have written ones that overlap.
#[derive(Default)]
pub(crate) struct Archive {
    /// Ordered by their end offsets.
    pub segments: Vec<Segment>,
    indexes_by_id: HashMap<String, Vec<usize>>,
    /// The segments that begin with a change of the replication id.
    indexes_by_branch_point: HashMap<Position, usize>,
    /// For each segment, the last one of its chain.
    last_indexes: Vec<usize>,
}

impl Archive {
    pub fn new(mut segments: Vec<Segment>) -> Self {
        segments.sort_by_key(|segment| segment.end.offset);
        let mut archive = Self { last_indexes: Vec::from_iter(0..segments.len()), ..Self::default() };
        for (index, segment) in segments.iter().enumerate() {
            archive.indexes_by_id.entry(segment.end.replication_id.clone()).or_default().push(index);
            if segment.start.replication_id != segment.end.replication_id {
                archive.indexes_by_branch_point.insert(segment.start.clone(), index);
            }
        }
        archive.segments = segments;
        for index in (0..archive.segments.len()).rev() {
            if let Some(next_index) = archive.find_index(&archive.segments[index].end) {
                archive.last_indexes[index] = archive.last_indexes[next_index];
            }
        }
        archive
    }

    /// Returns the indexes of the segments of `position`'s stream that end after it.
    fn get_later_indexes(&self, position: &Position) -> &[usize] {
        let indexes = self.indexes_by_id.get(&position.replication_id).map_or(&[][..], Vec::as_slice);
        &indexes[indexes.partition_point(|&index| self.segments[index].end.offset <= position.offset)..]
    }

    /// Finds a segment that has the byte after `position`.
    fn find_index(&self, position: &Position) -> Option<usize> {
        let mut indexes = self.get_later_indexes(position).iter();
        let index = indexes.find(|&&index| self.segments[index].start.offset <= position.offset);
        index.or_else(|| self.indexes_by_branch_point.get(position)).copied()
    }

    /// Yields the index of each segment of the chain from `position` on.
    pub fn iter_chain(&self, position: &Position) -> impl Iterator<Item = usize> {
        std::iter::successors(self.find_index(position), |&index| self.find_index(&self.segments[index].end))
    }

    pub fn find_last_segment(&self, position: &Position) -> Option<&Segment> {
        self.find_index(position).map(|index| &self.segments[self.last_indexes[index]])
    }

    /// Returns the position at which the chain of `part` ends.
    pub fn find_end<'a>(&'a self, part: &'a Part) -> &'a Position {
        self.find_last_segment(&part.position).map_or(&part.position, |segment| &segment.end)
    }

    /// Returns the last time to which every part of `backup` can be restored.
    pub fn find_end_micros(&self, backup: &Backup) -> u64 {
        let segments = backup.parts.iter().map(|part| self.find_last_segment(&part.position));
        let end_micros = segments.map(|segment| segment.map_or(0, |segment| segment.end_micros)).min();
        end_micros.unwrap_or(0).max(backup.end_micros)
    }

    /// Whether there are later writes than the chains of `backup` reach, as after the loss of a segment.
    pub fn has_writes_after(&self, backup: &Backup) -> bool {
        let last_segments = backup.parts.iter().filter_map(|part| self.find_last_segment(&part.position));
        let end_micros = last_segments.map(|segment| segment.end_micros).fold(backup.end_micros, u64::max);
        backup.parts.iter().any(|part| !self.get_later_indexes(self.find_end(part)).is_empty())
            || self.segments.iter().any(|segment| segment.end_micros > end_micros)
    }
}

/// A period in which every point in time can be restored.
#[derive(Debug, PartialEq)]
pub(crate) struct Window {
    pub start_micros: u64,
    pub end_micros: u64,
}

/// Everything that a repository has under one name.
#[derive(Default)]
pub(crate) struct Catalog {
    /// Those with a valid manifest and files of the right size, oldest first.
    pub backups: Vec<Backup>,
    /// Why each of the other backups with a manifest is unusable, by id.
    pub damaged: BTreeMap<String, String>,
    /// The backups without a manifest, by id, with the Unix microseconds of their last change.
    pub incomplete: BTreeMap<String, u64>,
    pub archive: Archive,
}

impl Catalog {
    /// Returns the windows in ascending order. No point between two of them can be restored.
    pub fn list_windows(&self) -> Vec<Window> {
        let mut windows: Vec<Window> = Vec::new();
        for backup in &self.backups {
            let end_micros = self.archive.find_end_micros(backup);
            match windows.last_mut().filter(|window| window.end_micros >= backup.end_micros) {
                Some(window) => window.end_micros = window.end_micros.max(end_micros),
                None => windows.push(Window { start_micros: backup.end_micros, end_micros }),
            }
        }
        windows
    }

    /// Returns the backup whose chains reach furthest.
    pub fn find_latest(&self) -> Option<&Backup> {
        self.backups.iter().max_by_key(|backup| self.archive.find_end_micros(backup))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    fn create_position(id: char, offset: u64) -> Position {
        Position { replication_id: id.to_string().repeat(40), offset }
    }

    /// Times equal offsets.
    pub fn create_segment((start_id, start): (char, u64), (end_id, end): (char, u64)) -> Segment {
        let (start, end) = (create_position(start_id, start), create_position(end_id, end));
        Segment { end_micros: end.offset, start, end, checksum: Segment::compute_checksum(b"") }
    }

    pub fn create_backup(id: char, offset: u64) -> Backup {
        let part = Part {
            index: 0,
            server: "server:1".into(),
            slots: SlotSet::all(),
            position: create_position(id, offset),
            size_bytes: 1,
            sha256: String::new(),
            key_count: 1,
        };
        let id = Backup::build_id(offset, offset as u32);
        Backup { id, start_micros: offset, end_micros: offset, source_ids: Vec::new(), parts: vec![part] }
    }

    #[test]
    fn chain_crosses_failovers_and_overlaps_and_ends_at_a_gap() {
        let segments = vec![
            create_segment(('a', 10), ('a', 20)),
            create_segment(('a', 15), ('a', 30)),
            create_segment(('a', 30), ('b', 40)),
            // Another history with the same offsets.
            create_segment(('c', 40), ('c', 45)),
            create_segment(('b', 50), ('b', 60)),
        ];
        let backups = vec![create_backup('a', 12), create_backup('b', 35), create_backup('b', 55)];
        let catalog = Catalog { backups, archive: Archive::new(segments), ..Catalog::default() };
        let windows = catalog.list_windows();
        assert_eq!(
            Vec::from_iter(windows.iter().map(|window| (window.start_micros, window.end_micros))),
            [(12, 40), (55, 60)]
        );
        assert_eq!(catalog.archive.iter_chain(&create_position('a', 12)).count(), 3);
        assert_eq!(catalog.archive.iter_chain(&create_position('a', 9)).count(), 0);
        assert!(catalog.archive.has_writes_after(&catalog.backups[1]));
        assert!(!catalog.archive.has_writes_after(catalog.find_latest().unwrap()));
    }

    #[test]
    fn no_changed_byte_of_a_manifest_changes_the_backup_unnoticed() {
        let backup = create_backup('a', 12);
        let manifest = backup.to_manifest();
        assert!(Backup::is_id(&backup.id) && Backup::from_manifest(&backup.id, &manifest).is_ok());
        for index in 0..manifest.len() {
            let mut damaged = manifest.clone();
            damaged[index] ^= 1;
            assert!(Backup::from_manifest(&backup.id, &damaged).is_err(), "byte {index}");
        }
    }
}
