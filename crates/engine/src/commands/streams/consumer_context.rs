//! Changes to a consumer group on behalf of one consumer. They depend on the clock, so they are replicated as
//! their effects.

use kvd_storage::types::Stream;
use kvd_storage::types::stream::{ConsumerGroup, EntryLog, Id, IdText, Name, PendingEntry};

use crate::{Change, Db, Result};

const MAX_IDS_PER_COMMAND: usize = 1024;

/// Identifies a consumer.
#[derive(Clone, Copy)]
pub struct ConsumerRef<'a> {
    pub key: &'a [u8],
    pub group: &'a [u8],
    pub consumer: &'a [u8],
}

/// Changes a group on behalf of one consumer, and records the effects for replication.
pub struct ConsumerContext<'a> {
    pub entry_log: &'a EntryLog,
    pub group: &'a mut ConsumerGroup,
    pub now: u64,
    consumer: Name,
    change_count: usize,
    /// `None` while nothing is replicated.
    effects: Option<Effects>,
}

/// An entry that was assigned to the consumer.
struct Delivery {
    id: IdText,
    delivered_at: u64,
    delivery_count: u64,
}

#[derive(Default)]
struct Effects {
    is_new_consumer: bool,
    deliveries: Vec<Delivery>,
    removed_ids: Vec<IdText>,
    position: Option<(Id, Option<u64>)>,
}

impl ConsumerRef<'_> {
    /// Runs `operation` and replicates its effects. Creates the consumer if it is missing. Returns `None` if
    /// the key or the group does not exist.
    #[inline]
    pub fn with_context<R>(
        self,
        db: &mut Db,
        operation: impl FnOnce(&mut ConsumerContext) -> R,
    ) -> Result<Option<R>> {
        let now = db.expiry_now;
        let effects = db.is_replicating().then(Effects::default);
        let edit = |entry_log: &EntryLog, group: &mut ConsumerGroup| {
            let get_position = |group: &ConsumerGroup| (group.last_id, group.entries_read);
            let start_position = get_position(group);
            let (consumer, is_new) = group.touch_consumer(self.consumer, now);
            let mut context = ConsumerContext { entry_log, group, now, consumer, change_count: 0, effects };
            let result = operation(&mut context);
            let position = Some(get_position(context.group)).filter(|end| *end != start_position);
            let change =
                Change::unobserved(usize::from(is_new) + context.change_count.max(position.is_some().into()));
            let change = if is_new { change.with_second_event("xgroup-createconsumer") } else { change };
            let effects =
                context.effects.map(|effects| Effects { is_new_consumer: is_new, position, ..effects });
            (Some((result, effects)), change)
        };
        let outcome = db.update(self.key, |stream: &mut Stream| {
            Ok(stream.update_group(self.group, edit).unwrap_or((None, Change::NONE)))
        })?;
        let Some((result, effects)) = outcome.flatten() else { return Ok(None) };
        if let Some(effects) = effects {
            self.replicate(db, &effects);
        }
        Ok(Some(result))
    }

    fn replicate(self, db: &mut Db, effects: &Effects) {
        let Self { key, group, consumer } = self;
        if effects.is_new_consumer {
            db.replicate([b"XGROUP", &b"CREATECONSUMER"[..], key, group, consumer]);
        }
        let equal_deliveries = effects
            .deliveries
            .chunk_by(|a, b| a.delivered_at == b.delivered_at && a.delivery_count == b.delivery_count);
        for batch in equal_deliveries.flat_map(|batch| batch.chunks(MAX_IDS_PER_COMMAND)) {
            let mut time_buffer = itoa::Buffer::new();
            let mut count_buffer = itoa::Buffer::new();
            let time = time_buffer.format(batch[0].delivered_at).as_bytes();
            let count = count_buffer.format(batch[0].delivery_count).as_bytes();
            let leading_args = [b"XCLAIM", key, group, consumer, b"0"].into_iter();
            let options = [b"TIME", time, b"RETRYCOUNT", count, b"FORCE", b"JUSTID"];
            db.replicate(leading_args.chain(batch.iter().map(|delivery| &*delivery.id)).chain(options));
        }
        replicate_with_ids(db, &[b"XACK", key, group], &effects.removed_ids);
        if let Some(position) = effects.position {
            replicate_position(db, [b"SETID", key, group], position, None);
        }
    }
}

/// Replicates `leading_args` followed by `ids`, in as many commands as their number requires.
pub fn replicate_with_ids(db: &mut Db, leading_args: &[&[u8]], ids: &[IdText]) {
    for batch in ids.chunks(MAX_IDS_PER_COMMAND) {
        db.replicate(leading_args.iter().copied().chain(batch.iter().map(|id| &**id)));
    }
}

/// Replicates XGROUP CREATE or SETID with the group's last ID and its count of entries read.
pub fn replicate_position(
    db: &mut Db,
    [subcommand, key, group]: [&[u8]; 3],
    (last_id, entries_read): (Id, Option<u64>),
    flag: Option<&[u8]>,
) {
    let id = last_id.to_text();
    let mut digit_buffer = itoa::Buffer::new();
    let count = digit_buffer
        .format(entries_read.and_then(|count| i64::try_from(count).ok()).unwrap_or(-1))
        .as_bytes();
    db.replicate([b"XGROUP", subcommand, key, group, &id, b"ENTRIESREAD", count].into_iter().chain(flag));
}

impl ConsumerContext<'_> {
    /// Makes an entry that exists in the stream pending for this consumer.
    #[inline]
    pub fn assign(&mut self, id: Id, delivered_at: u64, delivery_count: u64) {
        let delivery_count = delivery_count.min(i64::MAX as u64);
        self.group.set_pending(id, PendingEntry::new(self.consumer.clone(), delivered_at, delivery_count));
        self.change_count += 1;
        if let Some(effects) = &mut self.effects {
            effects.deliveries.push(Delivery { id: id.to_text(), delivered_at, delivery_count });
        }
    }

    /// Assigns a pending entry to this consumer now, and counts the delivery.
    pub fn redeliver(&mut self, id: Id) {
        let delivery_count = self.group.get_pending(id).map_or(0, |pending| pending.delivery_count);
        self.assign(id, self.now, delivery_count.saturating_add(1));
    }

    /// Removes a pending entry that has been deleted from the stream.
    pub fn remove_pending(&mut self, id: Id) {
        if self.group.acknowledge(id) {
            self.change_count += 1;
            if let Some(effects) = &mut self.effects {
                effects.removed_ids.push(id.to_text());
            }
        }
    }

    /// Sets the consumer's active time to `now`.
    #[inline]
    pub fn mark_active(&mut self) {
        self.group.set_active_at(&self.consumer, Some(self.now));
    }
}
