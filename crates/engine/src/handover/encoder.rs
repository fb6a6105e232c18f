//! Encodes keys as commands that each take a short time to run.

use std::ops::Deref;

use kvd_resp::{FloatText, OwnedArgs, encode_request};
use kvd_storage::rdb::payload;
use kvd_storage::types::bloom::Bloom;
use kvd_storage::types::stream::{ConsumerGroup, EntryLog, Id, PendingEntry};
use kvd_storage::types::{ExpiringElements, Hash, List, Set, SortedSet, Str, Stream, ValueType};
use kvd_storage::{Entry, Kind, NEVER, Table};
use ref_cast::RefCast;

use crate::commands::bloom::transfer::read_chunk;
use crate::db::build_bless_request;
use crate::stream_scanner::CommandBuffer;

/// The approximate size of one command, and of each output. A larger value takes several commands.
const CHUNK_BYTES: usize = 64 * 1024;

/// Each argument counts as this many more bytes, because the time to run a command also grows with their number.
const ARG_OVERHEAD_BYTES: usize = 16;

/// A group with more pending entries gets them by XCLAIM, which sets its consumers' idle times to 0.
const MAX_RESTORED_PENDING_COUNT: usize = 4096;

/// Passes its output to `send` in chunks of complete commands.
pub(super) struct Encoder<F> {
    output: CommandBuffer,
    db: usize,
    /// The target converts absolute times, which it can do only in arguments and not in a RESTORE payload.
    has_clock_offset: bool,
    send: F,
}

fn format_deadline(deadline: u64) -> String {
    deadline.clamp(1, i64::MAX as u64).to_string()
}

fn is_small(entry: &Entry) -> bool {
    // The estimate spares the traversal of a value that is clearly large.
    entry.packed().is_some() || [8, usize::MAX].iter().all(|&count| entry.memory_usage(count) <= CHUNK_BYTES)
}

/// Yields the pending entries that XCLAIM can create, each with its owner.
fn iter_claimable<'a>(
    log: &'a EntryLog,
    group: &'a ConsumerGroup,
) -> impl Iterator<Item = (Id, &'a [u8], &'a PendingEntry)> {
    group.pending(Id::ALL).filter_map(|(id, pending)| log.get(id).and(Some((id, pending.owner()?, pending))))
}

impl<E, F: FnMut(&[u8]) -> Result<(), E>> Encoder<F> {
    pub fn new(has_clock_offset: bool, send: F) -> Self {
        Self { output: CommandBuffer::default(), db: 0, has_clock_offset, send }
    }

    /// Sends the remaining output.
    pub fn flush(&mut self) -> Result<(), E> {
        if self.output.is_empty() { Ok(()) } else { (self.send)(&self.output.take_commands()) }
    }

    fn write_command<W: AsRef<[u8]>>(
        &mut self,
        args: impl IntoIterator<Item = W, IntoIter: Clone>,
    ) -> Result<(), E> {
        encode_request(self.output.select_database(self.db), args);
        if self.output.len() >= CHUNK_BYTES { self.flush() } else { Ok(()) }
    }

    /// Writes `prefix` followed by the arguments that `push_args` adds for each item, in as many commands as
    /// their size requires.
    fn write_chunked<T>(
        &mut self,
        prefix: &[&[u8]],
        items: impl Iterator<Item = T>,
        push_args: impl Fn(&mut OwnedArgs, T),
    ) -> Result<(), E> {
        let mut args = OwnedArgs::default();
        let mut items = items.peekable();
        while let Some(item) = items.next() {
            push_args(&mut args, item);
            let size_bytes = args.byte_len() + args.as_args().len() * ARG_OVERHEAD_BYTES;
            if size_bytes >= CHUNK_BYTES || items.peek().is_none() {
                self.write_command(prefix.iter().copied().chain(args.as_args().iter()))?;
                args.clear();
            }
        }
        Ok(())
    }

    /// Writes the keys of one slot in database `db`. That includes expired keys, since the source has yet to delete
    /// them. `module_entries` has the serialized form of those whose values belong to modules.
    pub fn write_table(&mut self, db: usize, table: &Table, module_entries: &[Entry]) -> Result<(), E> {
        self.db = db;
        let mut other_entries = Vec::from_iter(module_entries);
        let mut is_plain_string = |entry| {
            let is_plain = Entry::kind(entry) == Kind::String
                && entry.packed().is_some()
                && entry.expiry().is_none()
                && !entry.is_no_evict();
            other_entries.extend((!is_plain && entry.module_object().is_none()).then_some(entry));
            is_plain
        };
        self.write_chunked(
            &[b"MSET"],
            table.iter().filter(|&entry| is_plain_string(entry)),
            |args, entry| {
                args.push(entry.key());
                args.push(Str::ref_cast(entry).bytes());
            },
        )?;
        other_entries.into_iter().try_for_each(|entry| self.write_entry(entry))
    }

    fn write_entry(&mut self, entry: &Entry) -> Result<(), E> {
        let key = entry.key();
        let deadline = entry.expiry().map(format_deadline);
        let deadline = deadline.as_deref().map(str::as_bytes);
        let has_times_in_payload = match entry.kind() {
            Kind::Stream => Stream::ref_cast(entry).groups().any(|(_, group)| group.pending_count() > 0),
            _ => entry.element_deadline() != NEVER,
        };
        if !is_small(entry) || has_times_in_payload && self.has_clock_offset {
            self.write_elements(entry)?;
            deadline
                .iter()
                .try_for_each(|deadline| self.write_command([&b"PEXPIREAT"[..], key, deadline]))?;
        } else if entry.kind() == Kind::String {
            let options = deadline.into_iter().flat_map(|deadline| [b"PXAT", deadline]);
            self.write_command([b"SET", key, Str::ref_cast(entry).bytes()].into_iter().chain(options))?;
        } else {
            let payload = payload::dump(entry, false);
            self.write_command([b"RESTORE", key, deadline.unwrap_or(b"0"), &payload, b"ABSTTL"])?;
        }
        if entry.is_no_evict() { self.write_command(build_bless_request(key)) } else { Ok(()) }
    }

    fn write_elements(&mut self, entry: &Entry) -> Result<(), E> {
        let key = entry.key();
        match entry.kind() {
            Kind::String => {
                // The last chunk comes first, so that the target allocates the string once.
                let mut chunks = Str::ref_cast(entry).bytes().chunks(CHUNK_BYTES).enumerate();
                let last_chunk = chunks.next_back();
                if last_chunk.is_none() {
                    return self.write_command([b"SET", key, b""]);
                }
                last_chunk.into_iter().chain(chunks).try_for_each(|(index, chunk)| {
                    let offset = (index * CHUNK_BYTES).to_string();
                    self.write_command([b"SETRANGE", key, offset.as_bytes(), chunk])
                })
            }
            Kind::List => {
                let elements = List::ref_cast(entry).iter();
                self.write_chunked(&[b"RPUSH", key], elements, |args, element| args.push(&element))
            }
            Kind::SortedSet => {
                let members = SortedSet::ref_cast(entry).iter();
                self.write_chunked(&[b"ZADD", key], members, |args, (member, score)| {
                    args.push(&FloatText::new(score));
                    args.push(member);
                })
            }
            Kind::Set => {
                let set = Set::ref_cast(entry);
                self.write_chunked(&[b"SADD", key], set.iter(), |args, member| args.push(&member))?;
                let deadlines = set.iter().filter_map(|member| Some((set.get_expiry(&member)??, member)));
                self.write_deadlines(["SPEXPIREAT", "MEMBERS"], entry, deadlines)
            }
            Kind::Hash => {
                let hash = Hash::ref_cast(entry);
                self.write_chunked(&[b"HSET", key], hash.iter(), |args, field| {
                    args.push(field.name);
                    args.push(field.value);
                })?;
                let deadlines = hash.iter().filter_map(|field| Some((field.expiry?, field.name)));
                self.write_deadlines(["HPEXPIREAT", "FIELDS"], entry, deadlines)
            }
            Kind::Stream => self.write_stream(key, Stream::ref_cast(entry)),
            Kind::Bloom => {
                let mut iterator = 0;
                while let Some((next_iterator, chunk)) =
                    read_chunk(Bloom::ref_cast(entry), iterator, CHUNK_BYTES)
                {
                    iterator = next_iterator;
                    // The header creates zeroed bitmaps.
                    if chunk.iter().any(|&byte| byte != 0) {
                        self.write_command([b"BF.LOADCHUNK", key, iterator.to_string().as_bytes(), &chunk])?;
                    }
                }
                Ok(())
            }
            Kind::Module => self.write_command([b"RESTORE", key, b"0", &payload::dump(entry, false)]),
        }
    }

    fn write_deadlines(
        &mut self,
        keywords: [&str; 2],
        entry: &Entry,
        mut deadlines: impl Iterator<Item = (u64, impl Deref<Target = [u8]>)>,
    ) -> Result<(), E> {
        if entry.element_deadline() == NEVER {
            return Ok(());
        }
        let [command, keyword] = keywords.map(str::as_bytes);
        deadlines.try_for_each(|(deadline, name)| {
            let deadline = format_deadline(deadline);
            self.write_command([command, entry.key(), deadline.as_bytes(), keyword, b"1", &name])
        })
    }

    /// Restores the groups and the producers without any entry, and then adds the entries.
    fn write_stream(&mut self, key: &[u8], stream: &Stream) -> Result<(), E> {
        let log = stream.log();
        let entries_added = log.entries_added.clamp(log.len() as u64, i64::MAX as u64);
        let max_restored_count = if self.has_clock_offset { 0 } else { MAX_RESTORED_PENDING_COUNT };
        let claimed_groups =
            Vec::from_iter(stream.groups().filter(|(_, group)| group.pending_count() > max_restored_count));
        let mut metadata = stream.clone();
        *metadata.log_mut() = EntryLog::default();
        metadata.log_mut().entries_added = entries_added;
        for (name, group) in &claimed_groups {
            metadata.update_group(name, |_, copy| {
                iter_claimable(log, group).for_each(|(id, ..)| _ = copy.acknowledge(id))
            });
        }
        self.write_command([b"RESTORE", key, b"0", &payload::dump(&metadata.into_entry(), false)])?;

        let mut fields = OwnedArgs::default();
        for record in log.iter() {
            fields.clear();
            for (name, value) in record.fields {
                fields.push(name);
                fields.push(value);
            }
            self.write_command(
                [b"XADD", key, &record.id.to_text()].into_iter().chain(fields.as_args().iter()),
            )?;
        }
        self.write_command([
            b"XSETID",
            key,
            &log.last_id.to_text(),
            b"ENTRIESADDED",
            entries_added.to_string().as_bytes(),
            b"MAXDELETEDID",
            &log.max_deleted_id.min(log.last_id).to_text(),
        ])?;

        for (name, group) in claimed_groups {
            for (id, owner, pending) in iter_claimable(log, group) {
                let [time, count] = [pending.delivered_at(), pending.delivery_count]
                    .map(|number| number.min(i64::MAX as u64).to_string());
                let options =
                    [b"TIME", time.as_bytes(), b"RETRYCOUNT", count.as_bytes(), b"FORCE", b"JUSTID"];
                self.write_command(
                    [b"XCLAIM", key, name, owner, b"0", &id.to_text()].into_iter().chain(options),
                )?;
            }
        }
        Ok(())
    }
}
