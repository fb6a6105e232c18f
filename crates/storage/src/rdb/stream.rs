//! Streams: their nodes as listpacks, their counters, their groups, then their producers.
//!
//! ```text
//! node  = live entries | deleted entries | name count | names... | 0 | entry...
//! entry = flags | ID less the node's: 2 | (values... or field count, (name, value)...) | elements so far
//! ```

use std::borrow::Borrow;

use super::error::ensure;
use super::format::code;
use super::input::Input;
use super::listpack::{Builder, Reader};
use super::output::DynOutput;
use super::{Corruption, RdbErrorKind};
use crate::types::packed::{self, Items};
use crate::types::stream::{
    ConsumerGroup, EntryLog, FieldNames, Id, Node, PendingEntry, ProducerLimits, Producers,
};
use crate::types::{EncodingLimits, Stream, ValueType};

const DELETED_FLAG: i64 = 1;
const SAME_FIELDS_FLAG: i64 = 2;

/// Encodes an unknown count or time.
const UNKNOWN: u64 = u64::MAX;

/// Reads any of the five stream encodings, each of which extends the previous one.
pub fn read(
    input: &mut Input,
    code: u8,
    key: &[u8],
    limits: &EncodingLimits,
) -> Result<Stream, RdbErrorKind> {
    let mut stream = Stream::empty(key);
    read_entries(input, code, stream.log_mut(), limits)?;
    for _ in 0..input.read_length()? {
        let name = input.read_owned_string()?;
        let group = read_group(input, code, stream.log())?;
        ensure(stream.add_group(&name, group), Corruption::DuplicateGroup)?;
    }
    if code >= code::STREAM_PRODUCERS {
        let producers = read_producers(input)?;
        // Redis stores this state for every stream. Omitting an unused one keeps the stream in the older encoding.
        let is_unused = (producers.id_count(), producers.added_count, producers.duplicate_count) == (0, 0, 0)
            && producers.limits() == limits.producer_limits;
        if !is_unused {
            *stream.producers_mut(limits.producer_limits) = producers;
        }
    }
    Ok(stream)
}

fn read_id(input: &mut Input) -> Result<Id, RdbErrorKind> {
    Ok(Id { ms: input.read_length()?, seq: input.read_length()? })
}

fn read_raw_id(input: &mut Input) -> Result<Id, RdbErrorKind> {
    Ok(u128::from_be_bytes(input.read_array()?).into())
}

fn read_time(input: &mut Input) -> Result<Option<u64>, RdbErrorKind> {
    Ok(input.read_time()?.try_into().ok())
}

fn read_entries(
    input: &mut Input,
    code: u8,
    log: &mut EntryLog,
    limits: &EncodingLimits,
) -> Result<(), RdbErrorKind> {
    let mut items = Vec::new();
    for _ in 0..input.read_length()? {
        let base = input
            .read_string()?
            .try_into()
            .map_err(|_| RdbErrorKind::Corrupt(Corruption::InvalidStreamNodeId))?;
        read_node(
            Reader::new(input.read_string()?)?,
            u128::from_be_bytes(base).into(),
            log,
            &mut items,
            limits,
        )?;
    }
    ensure(input.read_length()? == log.len() as u64, Corruption::StreamLengthMismatch)?;
    let last_id = read_id(input)?;
    ensure(last_id >= log.last_id, Corruption::EntryAfterLastId)?;
    log.last_id = last_id;
    if code >= code::STREAM_COUNTED {
        let _first_id = read_id(input)?;
        log.max_deleted_id = read_id(input)?;
        log.entries_added = input.read_length()?;
    }
    Ok(())
}

fn read_node(
    mut node: Reader,
    base: Id,
    log: &mut EntryLog,
    items: &mut Vec<u8>,
    limits: &EncodingLimits,
) -> Result<(), RdbErrorKind> {
    let live_count = node.read_integer()?;
    let _deleted_count = node.read_integer()?;
    let name_count = node.read_integer()?;
    read_items(&mut node, name_count, items)?;
    let names = FieldNames::new(items);
    let len_before = log.len();
    ensure(node.read_integer()? == 0, Corruption::MalformedStreamNode)?;
    while !node.is_empty() {
        let flags = node.read_integer()?;
        let ms = base.ms.wrapping_add_signed(node.read_integer()?);
        let id = Id { ms, seq: base.seq.wrapping_add_signed(node.read_integer()?) };
        let has_node_names = flags & SAME_FIELDS_FLAG != 0;
        let item_count = if has_node_names { name_count } else { node.read_integer()?.saturating_mul(2) };
        read_items(&mut node, item_count, items)?;
        ensure(
            item_count > 0 && node.read_integer()? == item_count + if has_node_names { 3 } else { 4 },
            Corruption::MalformedStreamNode,
        )?;
        if flags & DELETED_FLAG != 0 {
            continue;
        }
        ensure(id > log.last_id, Corruption::UnorderedStreamEntries)?;
        if has_node_names {
            log.append_values(id, &names, items, limits);
        } else {
            let mut items = Items::new(items);
            let fields: Vec<_> = std::iter::from_fn(|| items.next().zip(items.next())).collect();
            log.append(id, fields.iter().copied(), limits);
        }
    }
    ensure((log.len() - len_before) as i64 == live_count, Corruption::MalformedStreamNode)
}

/// Replaces `out` with the next `item_count` elements, packed.
fn read_items(node: &mut Reader, item_count: i64, out: &mut Vec<u8>) -> Result<(), RdbErrorKind> {
    out.clear();
    for _ in 0..item_count {
        packed::push(out, node.read_element()?.to_text(&mut itoa::Buffer::new()));
    }
    Ok(())
}

fn read_group(input: &mut Input, code: u8, log: &EntryLog) -> Result<ConsumerGroup, RdbErrorKind> {
    let last_id = read_id(input)?;
    let entries_read = match code {
        code::STREAM_COUNTED.. => {
            Some(input.read_length()?).filter(|&read_count| read_count <= i64::MAX as u64)
        }
        _ => log.count_added_up_to(last_id),
    };
    let mut group = ConsumerGroup::new(last_id, entries_read);

    // The group's pending entries, until the list of a consumer or of the released entries names each.
    let mut unassigned = Vec::new();
    for _ in 0..input.read_length()? {
        unassigned.push((read_raw_id(input)?, Some((read_time(input)?.unwrap_or(0), input.read_length()?))));
    }
    ensure(unassigned.is_sorted_by(|a, b| a.0 < b.0), Corruption::UnorderedPendingEntries)?;
    let mut read_assignment = |input: &mut Input| {
        let id = read_raw_id(input)?;
        let index = unassigned.binary_search_by_key(&id, |delivery| delivery.0).ok();
        let delivery = index.and_then(|index| unassigned[index].1.take());
        delivery.map(|delivery| (id, delivery)).ok_or(RdbErrorKind::Corrupt(Corruption::InvalidConsumerEntry))
    };

    for _ in 0..input.read_length()? {
        let name = input.read_owned_string()?;
        let seen_at = read_time(input)?;
        let active_at = if code >= code::STREAM { read_time(input)? } else { seen_at };
        let (owner, is_new) = group.touch_consumer(&name, seen_at.unwrap_or(0));
        ensure(is_new, Corruption::DuplicateConsumer)?;
        group.set_active_at(&name, active_at);
        for _ in 0..input.read_length()? {
            let (id, (delivered_at, delivery_count)) = read_assignment(input)?;
            group.set_pending(id, PendingEntry::new(owner.clone(), delivered_at, delivery_count));
        }
    }
    if code >= code::STREAM_IDEMPOTENT {
        for _ in 0..input.read_length()? {
            let (id, (_, delivery_count)) = read_assignment(input)?;
            group.release(id, delivery_count);
        }
    }
    ensure(group.pending_count() == unassigned.len(), Corruption::UnassignedPendingEntry)?;
    Ok(group)
}

fn read_producers(input: &mut Input) -> Result<Producers, RdbErrorKind> {
    let limits =
        ProducerLimits { duration_seconds: input.read_length()?, max_id_count: input.read_length()? };
    ensure(
        ProducerLimits::DURATIONS.contains(&limits.duration_seconds)
            && ProducerLimits::ID_COUNTS.contains(&limits.max_id_count),
        Corruption::InvalidProducerLimits,
    )?;
    let mut producers = Producers::new(limits);
    let mut idempotent_id = Vec::new();
    for _ in 0..input.read_length()? {
        let name = input.read_owned_string()?;
        ensure(!producers.contains(&name), Corruption::DuplicateProducer)?;
        for _ in 0..input.read_length()? {
            input.read_string_into(&mut idempotent_id)?;
            ensure(
                producers.get_entry_id(&name, &idempotent_id).is_none(),
                Corruption::DuplicateIdempotentId,
            )?;
            producers.insert(&name, &idempotent_id, read_id(input)?);
        }
    }
    producers.added_count = input.read_length()?;
    producers.duplicate_count = input.read_length()?;
    Ok(producers)
}

/// Returns the oldest encoding that can hold `stream`.
#[inline]
pub fn get_type_code(stream: &Stream) -> u8 {
    match stream.producers() {
        _ if stream.has_released_entries() => code::STREAM_IDEMPOTENT,
        Some(_) => code::STREAM_PRODUCERS,
        None => code::STREAM,
    }
}

/// `code` is the result of [`get_type_code`].
pub fn write(out: &mut DynOutput, code: u8, stream: &Stream) {
    let node_count = stream.log().node_count();
    write_parts(out, code, stream, node_count, stream.log().nodes(0..node_count));
}

/// Writes `nodes`, and everything else from `stream`.
pub fn write_parts(
    out: &mut DynOutput,
    code: u8,
    stream: &Stream,
    node_count: usize,
    nodes: impl Iterator<Item: Borrow<Node>>,
) {
    let log = stream.log();
    let mut builder = Builder::default();
    out.write_length(node_count as u64);
    for node in nodes {
        let node: &Node = node.borrow();
        out.write_string(&encode_raw_id(node.base()));
        out.write_string(build_node(&mut builder, node));
    }
    out.has_ambiguous_length |= builder.has_padded_trailer();
    out.write_length(log.len() as u64);
    [log.last_id, log.first_id(), log.max_deleted_id].into_iter().for_each(|id| write_id(out, id));
    out.write_length(log.entries_added);
    out.write_length(stream.groups().len() as u64);
    for (name, group) in stream.groups() {
        out.write_string(name);
        write_group(out, code, group, log.entries_added);
    }
    if code >= code::STREAM_PRODUCERS {
        write_producers(out, stream.producers().unwrap_or(&Producers::default()));
    }
}

fn write_producers(out: &mut DynOutput, producers: &Producers) {
    out.write_length(producers.limits().duration_seconds);
    out.write_length(producers.limits().max_id_count);
    out.write_length(producers.producer_count() as u64);
    for (name, ids) in producers.iter() {
        out.write_string(name);
        out.write_length(ids.len() as u64);
        for (idempotent_id, entry_id) in ids {
            out.write_string(idempotent_id);
            write_id(out, *entry_id);
        }
    }
    out.write_length(producers.added_count);
    out.write_length(producers.duplicate_count);
}

fn encode_raw_id(id: Id) -> [u8; 16] {
    u128::from(id).to_be_bytes()
}

fn write_id(out: &mut DynOutput, id: Id) {
    out.write_length(id.ms);
    out.write_length(id.seq);
}

fn build_node<'a>(builder: &'a mut Builder, node: &Node) -> &'a [u8] {
    [node.len(), 0, node.names().len()]
        .into_iter()
        .for_each(|item_count| builder.push_integer(item_count as i64));
    node.names().iter().for_each(|name| builder.push(name));
    builder.push_integer(0);
    for record in node.records(0..node.len()) {
        let has_node_names = record.fields.has_node_names();
        let field_count = record.fields.len() as i64;
        builder.push_integer(if has_node_names { SAME_FIELDS_FLAG } else { 0 });
        builder.push_integer(record.id.ms.wrapping_sub(node.base().ms) as i64);
        builder.push_integer(record.id.seq.wrapping_sub(node.base().seq) as i64);
        if !has_node_names {
            builder.push_integer(field_count);
        }
        for (name, value) in record.fields {
            if !has_node_names {
                builder.push(name);
            }
            builder.push(value);
        }
        builder.push_integer(if has_node_names { field_count + 3 } else { 2 * field_count + 4 });
    }
    builder.finish()
}

fn write_group(out: &mut DynOutput, code: u8, group: &ConsumerGroup, entries_added: u64) {
    write_id(out, group.last_id);
    // Redis 8.12 rejects a group that has read more entries than were added.
    out.write_length(group.entries_read.map_or(UNKNOWN, |read_count| read_count.min(entries_added)));
    out.write_length(group.pending_count() as u64);
    for (id, pending) in group.pending(Id::ALL) {
        out.write_raw(&encode_raw_id(id));
        out.write_time(pending.delivered_at());
        out.write_length(pending.delivery_count);
    }
    out.write_length(group.consumers().len() as u64);
    for (name, consumer) in group.consumers() {
        out.write_string(name);
        out.write_time(consumer.seen_at);
        out.write_raw(&consumer.active_at.unwrap_or(UNKNOWN).to_le_bytes());
        out.write_length(consumer.pending_count() as u64);
        consumer.pending(Id::ALL).for_each(|id| out.write_raw(&encode_raw_id(id)));
    }
    if code >= code::STREAM_IDEMPOTENT {
        out.write_length(group.released_count() as u64);
        group.list_released().into_iter().for_each(|id| out.write_raw(&encode_raw_id(id)));
    }
}

#[cfg(test)]
mod tests {
    use ref_cast::RefCast;

    use super::*;
    use crate::Entry;
    use crate::rdb::ValueOptions;
    use crate::rdb::payload::{Payload, dump};

    /// Dumped by Redis 8.8: three entries read by `c`, the first released by XNACK, and one producer.
    const XNACK_DUMP_HEX: &str = "\
        1b0110000000000000000100000000000000014044440000001400030100010101816102000102010001000181620204\
        010201f450513cd6a201000009dfff0281620204010201f450513cd6a20100000900018162020401ff0381000001a2d6\
        3c515101010100000301016781000001a2d63c5151010303000000000000000100000000000000010000000000000000\
        01000001a2d63c5151000000000000000051513cd6a201000001000001a2d63c5151000000000000000151513cd6a201\
        00000101016351513cd6a201000051513cd6a201000002000001a2d63c51510000000000000000000001a2d63c515100\
        000000000000010100000000000000010000000000000001406440640102703102046969643181000001a2d63c515100\
        046969643281000001a2d63c51510102010e00aa2d91419b3b41de";

    fn decode_xnack_dump() -> Vec<u8> {
        (0..XNACK_DUMP_HEX.len())
            .step_by(2)
            .map(|offset| u8::from_str_radix(&XNACK_DUMP_HEX[offset..offset + 2], 16).unwrap())
            .collect()
    }

    fn restore(payload: &[u8]) -> Result<Option<Entry>, crate::rdb::RdbError> {
        Payload::verify(payload).unwrap().decode_value(b"key", ValueOptions::default(), 1 << 20)
    }

    #[test]
    fn released_entries_and_producers_round_trip() {
        let original = restore(&decode_xnack_dump()).unwrap().unwrap();
        let copy = restore(&dump(&original, true)).unwrap().unwrap();
        for stream in [&original, &copy].map(Stream::ref_cast) {
            let ids =
                [(1, 1), (1_798_890_606_929, 0), (1_798_890_606_929, 1)].map(|(ms, seq)| Id { ms, seq });
            assert!(stream.log().iter().map(|record| record.id).eq(ids));
            let group = stream.get_group(b"g").unwrap();
            let owners = group.pending(Id::ALL).map(|(_, pending)| pending.owner());
            assert!(owners.eq([None, Some(&b"c"[..]), Some(b"c")]));
            assert_eq!((group.consumers().len(), group.list_released()), (1, vec![ids[0]]));
            let producers = stream.producers().unwrap();
            assert_eq!(
                [b"iid1", b"iid2"].map(|id| producers.get_entry_id(b"p1", id)),
                [Some(ids[1]), Some(ids[2])]
            );
            assert_eq!((producers.added_count, producers.duplicate_count), (2, 1));
            assert_eq!((group.last_id, group.entries_read), (ids[2], Some(3)));
        }
    }

    #[test]
    fn invalid_producers_are_rejected_with_the_cause() {
        let mut payload = decode_xnack_dump();
        let checksum_start = payload.len() - 8;
        payload[checksum_start..].fill(0);
        let cases: [(&[u8], &[u8], _); 3] = [
            (b"\x40\x64\x40\x64", b"\x40\x00\x40\x64", Corruption::InvalidProducerLimits),
            (b"\x40\x64\x40\x64", b"\x40\x64\x7f\xff", Corruption::InvalidProducerLimits),
            (b"iid2", b"iid1", Corruption::DuplicateIdempotentId),
        ];
        for (original, replacement, expected) in cases {
            let mut corrupt = payload.clone();
            let start = memchr::memmem::find(&corrupt, original).unwrap();
            corrupt[start..start + original.len()].copy_from_slice(replacement);
            let kind = restore(&corrupt).unwrap_err().kind;
            assert!(matches!(kind, RdbErrorKind::Corrupt(actual) if actual == expected), "{kind}");
        }
    }

    #[test]
    fn corrupt_payload_is_rejected_or_round_trips() {
        let mut payload = decode_xnack_dump();
        let body_len = payload.len() - 10;
        payload[body_len + 2..].fill(0);
        for offset in 0..body_len {
            assert!(restore(&[&payload[..offset], &payload[body_len..]].concat()).is_err());
            for byte in [0, 1, 2, 3, 0x7f, 0x80, 0x81, 0xdf, 0xf4, 0xff] {
                let mut corrupt = payload.clone();
                corrupt[offset] = byte;
                if let Ok(Some(entry)) = restore(&corrupt) {
                    restore(&dump(&entry, false)).unwrap();
                }
            }
        }
    }
}
