//! Rewind: a replica in a protected group drops the tail that its master lacks, without a full sync.
//!
//! 1. `REPLCONF kvd-branch-points 1` returns the master's replication id, where its history left the
//!    earlier ids, and its offset. The replica finds the last point that both histories have.
//! 2. It sends `PSYNC id offset REWIND-1 id offset db summary`: that point, and the keys that it wrote since.
//! 3. Unless the master can resume the replica as it is, or must send a snapshot, it replies `+REWIND`. Bulk
//!    strings with the patch follow, then the position at the patch's end, then the stream.
//!    If its id has changed since step 1, it replies `-TRYAGAIN` instead of sending a snapshot.
//! 4. The replica stores the patch, and applies all of it under one hold of the engine lock.

mod master;
mod replica;
mod retention;

use kvd_resp::{Value, parse_u64};

pub use self::master::{RewindJob, reply_with_branch_points};
pub use self::replica::{RewindRequest, apply_patch, prepare_rewind, receive_patch};
pub use self::retention::{RetainedStream, TAIL_AUX_FIELD};
use super::Position;

pub const BRANCH_POINTS_OPTION: &str = "kvd-branch-points";
/// The option of PSYNC, with the version of this protocol.
const PSYNC_OPTION: &str = "REWIND-1";

/// The replica holds its engine while it applies a patch, so a larger one is replaced by a full sync.
const MAX_PATCH_BYTES: u64 = 1 << 30;
/// Four times what a master leaves uncommitted.
const MAX_TAIL_BYTES: u64 = 256 << 20;

/// Parses the reply to `REPLCONF kvd-branch-points`: the master's replication id, and its branch points.
pub fn parse_branch_points(reply: &Value, database_count: usize) -> Option<(String, Vec<Position>)> {
    let (master_id, points) = reply.as_list()?.split_first()?;
    let points = points.iter().filter_map(|point| Position::from_reply(point, database_count));
    Some((Position::parse_id(master_id.as_bytes()?)?, points.collect()))
}

impl Position {
    fn to_fields(&self) -> [String; 3] {
        [self.id.clone(), self.offset.to_string(), self.db.to_string()]
    }

    fn from_fields([id, offset, db]: [&[u8]; 3], database_count: usize) -> Option<Self> {
        let db = usize::try_from(parse_u64(db)?).ok().filter(|&db| db < database_count)?;
        Some(Self { id: Self::parse_id(id)?, offset: Self::parse_offset(offset)?, db })
    }

    fn from_reply(reply: &Value, database_count: usize) -> Option<Self> {
        let [id, offset, db] = reply.as_list()? else { return None };
        Self::from_fields([id.as_bytes()?, offset.as_bytes()?, db.as_bytes()?], database_count)
    }
}
