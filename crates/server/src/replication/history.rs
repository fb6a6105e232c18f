//! Which stream this server's data follows, and from where a replica can resume it.

use kvd_engine::parse::truncate_for_error;
use kvd_resp::parse_u64;
use kvd_storage::backlog::Backlog;
use kvd_storage::rdb::{Header, LoadedRdb};

const MAX_BRANCH_POINTS: usize = 16;

/// A point in a replication stream. The offset counts the bytes before it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Position {
    pub id: String,
    pub offset: u64,
    /// The database that the stream has selected there.
    pub db: usize,
}

impl Position {
    pub fn write_to_header(&self, header: &mut Header) {
        header.push_aux("repl-stream-db", self.db);
        header.push_aux("repl-id", &self.id);
        header.push_aux("repl-offset", self.offset);
    }

    pub fn from_snapshot(loaded: &LoadedRdb, database_count: usize) -> Option<Self> {
        let id = Self::parse_id(loaded.get_aux("repl-id")?)?;
        Some(Self {
            id,
            offset: Self::parse_offset(loaded.get_aux("repl-offset")?)?,
            db: Self::get_selected_db(loaded, database_count)?,
        })
    }

    pub fn get_selected_db(loaded: &LoadedRdb, database_count: usize) -> Option<usize> {
        Some(loaded.get_aux("repl-stream-db").and_then(parse_u64).unwrap_or(0) as usize)
            .filter(|&db| db < database_count)
    }

    pub fn parse_id(arg: &[u8]) -> Option<String> {
        (arg.len() == 40 && arg.iter().all(u8::is_ascii_alphanumeric))
            .then(|| String::from_utf8_lossy(arg).into())
    }

    pub fn parse_offset(arg: &[u8]) -> Option<u64> {
        kvd_resp::parse_i64(arg)?.try_into().ok()
    }
}

/// Why a replica cannot resume. Offsets count the bytes that the replica has.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FullSyncReason {
    #[error("it requested only a snapshot (rdb-only)")]
    SnapshotOnly,
    #[error("it sent no offset to resume from")]
    NoOffset,
    #[error("requested replication id {requested_id} is not this server's, {current_id}")]
    UnknownId { requested_id: String, current_id: String },
    #[error(
        "requested offset {offset} is after offset {branch_offset}, where this server's stream diverged from it"
    )]
    Diverged { offset: u64, branch_offset: u64 },
    #[error("this server has no replication backlog")]
    NoBacklog,
    #[error("requested offset {offset} is after the stream's end, {end_offset}")]
    AfterEnd { offset: u64, end_offset: u64 },
    #[error(
        "requested offset {offset} is before the backlog's start, {start_offset} (repl-backlog-size is \
         {backlog_size}), and is not in the AOF"
    )]
    BeforeBacklog { offset: u64, start_offset: u64, backlog_size: u64 },
}

/// The ids of this server's stream, and the part of it that is in memory.
#[derive(Debug)]
pub struct History {
    pub id: String,
    /// The id that the stream had before a promotion, and the offset up to which the two agree.
    pub previous: Option<(String, u64)>,
    /// Where this process's history left each of its earlier ids, oldest first.
    pub branch_points: Vec<Position>,
    /// While this is `None`, the stream is not recorded and the offset does not identify the data.
    pub backlog: Option<Backlog>,
}

impl History {
    pub fn new(id: String, backlog_start: Option<u64>) -> Self {
        Self {
            id,
            previous: None,
            branch_points: Vec::new(),
            backlog: backlog_start.map(Backlog::with_start_offset),
        }
    }

    /// Continues under a new `id`. Replicas at or before `offset`, where database `db` is selected, can still
    /// resume with the old id.
    pub fn branch(&mut self, id: String, offset: u64, db: usize) {
        let old_id = std::mem::replace(&mut self.id, id);
        self.branch_points.drain(..self.branch_points.len().saturating_sub(MAX_BRANCH_POINTS - 1));
        self.branch_points.push(Position { id: old_id.clone(), offset, db });
        self.previous = Some((old_id, offset));
    }

    /// Returns the last point that this history, which ends at `end`, shares with one that has `other_points`.
    pub fn find_common_point(&self, end: &Position, other_points: &[Position]) -> Option<Position> {
        let find_shared_point = |other: &Position| {
            match self.branch_points.iter().chain([end]).find(|point| point.id == other.id) {
                Some(point) if point.offset <= other.offset => Some(point.clone()),
                Some(_) => Some(other.clone()),
                // The AOF does not record which database was selected at `previous`.
                None => {
                    let is_shared = |(id, offset): &(String, u64)| *id == other.id && *offset >= other.offset;
                    self.previous.as_ref().is_some_and(is_shared).then(|| other.clone())
                }
            }
        };
        other_points.iter().filter_map(find_shared_point).max_by_key(|point| point.offset)
    }

    /// Checks that a rewind can start at `point`. Returns the backlog's start offset.
    pub fn check_rewind_point(&self, point: &Position) -> Result<u64, FullSyncReason> {
        let is_shared = |other: &Position| other.id == point.id && other.offset >= point.offset;
        let id = if self.branch_points.iter().any(is_shared) { &self.id } else { &point.id };
        self.check_position(id.as_bytes(), point.offset)
    }

    /// Checks that `id` and `offset` name a position in this stream. Returns the backlog's start offset, which
    /// may be after `offset`.
    pub fn check_position(&self, id: &[u8], offset: u64) -> Result<u64, FullSyncReason> {
        match &self.previous {
            _ if id == self.id.as_bytes() => {}
            Some((previous_id, branch_offset)) if id == previous_id.as_bytes() => {
                if offset > *branch_offset {
                    return Err(FullSyncReason::Diverged { offset, branch_offset: *branch_offset });
                }
            }
            _ => {
                let requested_id = truncate_for_error(id).to_string();
                return Err(FullSyncReason::UnknownId { requested_id, current_id: self.id.clone() });
            }
        }
        let backlog = self.backlog.as_ref().ok_or(FullSyncReason::NoBacklog)?;
        if offset > backlog.end() {
            return Err(FullSyncReason::AfterEnd { offset, end_offset: backlog.end() });
        }
        Ok(backlog.start())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn previous_id_resumes_only_up_to_the_branch_offset() {
        let mut history = History::new("old".into(), Some(100));
        history.backlog.as_mut().unwrap().append(&mut vec![0; 50]);
        history.branch("new".into(), 120, 0);
        let list_resumable_offsets = |id: &str| {
            Vec::from_iter([99, 100, 120, 121, 150, 151].into_iter().filter(|&offset| {
                history.check_position(id.as_bytes(), offset).is_ok_and(|start_offset| start_offset <= offset)
            }))
        };
        assert_eq!(
            (list_resumable_offsets("old"), list_resumable_offsets("new"), list_resumable_offsets("other")),
            (vec![100, 120], vec![100, 120, 121, 150], vec![])
        );
    }

    #[test]
    fn common_point_is_the_last_one_in_both_histories() {
        let create_point = |id: &str, offset, db| Position { id: id.into(), offset, db };
        let mut history = History::new("a".into(), Some(0));
        history.branch("b".into(), 100, 1);
        let end = create_point("b", 200, 2);
        let find_point = |history: &History, points: &[(&str, u64)]| {
            let points = Vec::from_iter(points.iter().map(|&(id, offset)| create_point(id, offset, 9)));
            history.find_common_point(&end, &points)
        };
        assert_eq!(
            find_point(&history, &[("a", 100), ("b", 150), ("c", 300)]),
            Some(create_point("b", 150, 9))
        );
        assert_eq!(find_point(&history, &[("b", 250), ("c", 300)]), Some(end.clone()));
        assert_eq!(find_point(&history, &[("a", 90)]), Some(create_point("a", 90, 9)));
        assert_eq!(find_point(&history, &[("a", 110)]), Some(create_point("a", 100, 1)));
        assert_eq!(find_point(&history, &[("c", 10)]), None);

        // After a restart.
        history.branch_points.clear();
        assert_eq!(find_point(&history, &[("a", 90)]), Some(create_point("a", 90, 9)));
        assert_eq!(find_point(&history, &[("a", 110)]), None);
    }
}
