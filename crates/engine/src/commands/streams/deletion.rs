//! XDELEX and XACKDEL. They are replicated as XACK and XDEL, which every replica has.

use kvd_resp::Args;
use kvd_storage::types::Stream;
use kvd_storage::types::stream::{Id, IdText, Name};
use smallvec::SmallVec;

use super::consumer_context::replicate_with_ids;
use super::ids;
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Db, Error, Result};

const NOT_FOUND: i64 = -1;
const DELETED: i64 = 1;
const STILL_REFERENCED: i64 = 2;

/// How a removal treats an entry that consumer groups refer to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReferencePolicy {
    /// KEEPREF: the entry is removed, and its ID stays in the pending lists.
    #[default]
    KeepReferences,
    /// DELREF: the entry is removed, and so is its ID from the pending lists.
    DeleteReferences,
    /// ACKED: the entry stays until every group has read and acknowledged it.
    RequireAcknowledged,
}

impl ReferencePolicy {
    #[inline]
    pub fn from_keyword(keyword: &[u8]) -> Option<Self> {
        match keyword {
            b"keepref" => Some(Self::KeepReferences),
            b"delref" => Some(Self::DeleteReferences),
            b"acked" => Some(Self::RequireAcknowledged),
            _ => None,
        }
    }
}

/// The IDs that DELREF has removed from pending lists, each with its group.
#[derive(Default)]
pub struct RemovedReferences(Vec<(Name, Id)>);

impl RemovedReferences {
    /// Removes `id` from all pending lists of `stream`, and records that.
    pub fn remove_from(&mut self, stream: &mut Stream, id: Id) {
        stream.remove_references(id, |group| self.0.push((group, id)));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn replicate(mut self, db: &mut Db, key: &[u8]) {
        self.0.sort_unstable();
        for references in self.0.chunk_by(|a, b| a.0 == b.0) {
            let ids: SmallVec<IdText, 2> = references.iter().map(|(_, id)| id.to_text()).collect();
            replicate_with_ids(db, &[b"XACK", key, &references[0].0], &ids);
        }
    }
}

/// Returns the policy and the unparsed IDs.
fn parse_options(mut options: Args) -> Result<(ReferencePolicy, Args)> {
    const INVALID_COUNT: Error = Error::new("ERR Number of IDs must be a positive integer");
    let mut policy = None;
    let mut id_args = None;
    while let Some(option) = options.pop_front() {
        let keyword = to_keyword(option);
        if *keyword == *b"ids" {
            let id_count =
                parse::parse_count_at_least(parse::take_option_value(&mut options)?, 1, INVALID_COUNT)?;
            if id_count > options.len() {
                return Err(Error::new("ERR The `numids` parameter must match the number of arguments"));
            }
            id_args = Some(options.slice(0..id_count));
            options = options.skip(id_count);
        } else {
            policy = Some(
                ReferencePolicy::from_keyword(&keyword).filter(|_| policy.is_none()).ok_or(Error::SYNTAX)?,
            );
        }
    }
    Ok((policy.unwrap_or_default(), id_args.ok_or(Error::new("ERR IDS option is required"))?))
}

/// The effects of one command.
#[derive(Default)]
struct Deletion {
    acknowledged_ids: SmallVec<IdText, 2>,
    references: RemovedReferences,
    deleted_ids: SmallVec<IdText, 2>,
}

impl Deletion {
    /// Acknowledges `id` in `group` if there is one, and then deletes it. Returns the reply for `id`.
    fn delete_entry(
        &mut self,
        stream: &mut Stream,
        group: Option<&[u8]>,
        policy: ReferencePolicy,
        id: Id,
    ) -> i64 {
        if let Some(group) = group {
            if stream.update_group(group, |_, group| group.acknowledge(id)) != Some(true) {
                return NOT_FOUND;
            }
            self.acknowledged_ids.push(id.to_text());
        }
        match policy {
            ReferencePolicy::RequireAcknowledged if stream.is_referenced(id) => return STILL_REFERENCED,
            ReferencePolicy::DeleteReferences => self.references.remove_from(stream, id),
            _ => {}
        }
        let is_deleted = stream.log_mut().remove(id);
        self.deleted_ids.extend(is_deleted.then(|| id.to_text()));
        // XACKDEL also succeeds for a pending entry that was deleted earlier.
        if is_deleted || group.is_some() { DELETED } else { NOT_FOUND }
    }

    fn to_change(&self) -> Change {
        match self.deleted_ids.len() {
            0 => Change::unobserved(self.acknowledged_ids.len() + self.references.0.len()),
            deleted_count => Change::with_count("xdel", deleted_count),
        }
    }
}

fn delete_entries(cx: &mut Context, key: &[u8], group: Option<&[u8]>, options: Args) -> Result {
    // A wrong type is reported first.
    let (policy, id_args) =
        parse_options(options).or_else(|error| cx.db.read_for_write::<Stream>(key).and(Err(error)))?;
    let reply = &mut cx.reply;
    let mut deletion = Deletion::default();
    let is_found = cx.db.update(key, |stream: &mut Stream| {
        if group.is_some_and(|group| stream.get_group(group).is_none()) {
            return Ok((false, Change::NONE));
        }
        let ids = ids::parse_list(id_args)?;
        reply.begin_array(ids.len());
        ids.iter().for_each(|&id| reply.write_int(deletion.delete_entry(stream, group, policy, id)));
        Ok((true, deletion.to_change()))
    })?;
    if is_found != Some(true) {
        reply.begin_array(id_args.len());
        (0..id_args.len()).for_each(|_| reply.write_int(NOT_FOUND));
    }
    replicate_with_ids(&mut cx.db, &[b"XACK", key, group.unwrap_or_default()], &deletion.acknowledged_ids);
    deletion.references.replicate(&mut cx.db, key);
    replicate_with_ids(&mut cx.db, &[b"XDEL", key], &deletion.deleted_ids);
    Ok(())
}

pub fn xdelex(cx: &mut Context, args: Args) -> Result {
    delete_entries(cx, &args[1], None, args.skip(2))
}

pub fn xackdel(cx: &mut Context, args: Args) -> Result {
    delete_entries(cx, &args[1], Some(&args[2]), args.skip(3))
}
