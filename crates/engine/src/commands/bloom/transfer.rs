//! Copies a filter in chunks.
//!
//! The first chunk is the header, with the iterator 1. The others are parts of the concatenated bitmaps, and the
//! iterator of each is one more than the offset of its end.

use kvd_resp::{Args, parse_i64};
use kvd_storage::types::ValueType;
use kvd_storage::types::bloom::{Bloom, BloomError};

use super::{NOT_FOUND, RESERVE_EVENT, get_max_bytes};
use crate::{Change, Context, Error, Result, err};

const MAX_CHUNK_LEN: usize = 16 << 20;

const BAD_DATA: Error = Error::new("ERR received bad data");

/// Returns the index of the layer that has the byte at `offset` of the concatenated bitmaps, and the range from that
/// byte to the end of the layer's bitmap.
fn locate_offset(filter: &Bloom, mut offset: u64) -> Option<(usize, std::ops::Range<usize>)> {
    for (index, (layer, _)) in filter.iter_layers().enumerate() {
        match offset.checked_sub(layer.byte_len) {
            Some(next_offset) => offset = next_offset,
            None => return Some((index, offset as usize..layer.byte_len as usize)),
        }
    }
    None
}

/// Returns the chunk after `iterator`, with its own iterator. It has at most `max_len` bytes, unless it is the header.
pub(crate) fn read_chunk(filter: &Bloom, iterator: u64, max_len: usize) -> Option<(u64, Vec<u8>)> {
    let Some(offset) = iterator.checked_sub(1) else { return Some((1, filter.encode_header())) };
    let (layer_index, range) = locate_offset(filter, offset)?;
    let len = range.len().min(max_len);
    let (_, bitmap) = filter.iter_layers().nth(layer_index)?;
    let mut chunk = Vec::with_capacity(len);
    bitmap.read(range.start..range.start + len, |bytes| chunk.extend_from_slice(bytes));
    Some((iterator + len as u64, chunk))
}

pub fn scan_dump(cx: &mut Context, args: Args) -> Result {
    let filter = cx.db.read::<Bloom>(&args[1])?.ok_or(NOT_FOUND)?;
    let iterator = parse_i64(&args[2]).ok_or(Error::new("Second argument must be numeric"))?;
    // A negative iterator is beyond the end.
    let (iterator, chunk) = read_chunk(filter, iterator as u64, MAX_CHUNK_LEN).unwrap_or_default();
    cx.reply.begin_array(2);
    cx.reply.write_int(iterator as i64);
    Ok(cx.reply.write_bulk(chunk))
}

pub fn load_chunk(cx: &mut Context, args: Args) -> Result {
    let iterator = parse_i64(&args[2]).ok_or(Error::new("ERR Second argument must be numeric"))?;
    let (key, chunk) = (&args[1], &args[3]);
    let write_chunk = |filter: &mut Bloom| {
        let end = u64::try_from(iterator).ok().filter(|&end| end > 0);
        let start = end.and_then(|end| end.checked_sub(chunk.len() as u64)).ok_or(BAD_DATA)?;
        let (layer_index, range) = start
            .checked_sub(1)
            .and_then(|offset| locate_offset(filter, offset))
            .ok_or(Error::new("ERR invalid offset - no link found"))?;
        if chunk.len() > range.len() {
            return Err(Error::new("ERR invalid chunk - Too big for current filter"));
        }
        filter.write_bitmap(layer_index, range.start, chunk);
        Ok(((), Change::without_event()))
    };
    if cx.db.update(key, write_chunk)?.is_none() {
        if iterator != 1 {
            return Err(NOT_FOUND);
        }
        let filter = Bloom::from_header(key, chunk, get_max_bytes(cx)).map_err(|error| match error {
            BloomError::TooLarge { .. } => error.into(),
            _ => err!("received bad data: {error}"),
        })?;
        cx.db.put_entry(key, filter.into_entry(), RESERVE_EVENT);
    }
    Ok(cx.reply.write_ok())
}

pub fn load(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    if cx.db.read_for_write::<Bloom>(key)?.is_some() {
        return Err(Error::new("BUSYKEY Target key name already exists."));
    }
    let filter = Bloom::from_valkey_payload(key, &args[2]);
    let filter = filter.map_err(|error| err!("bloom object decoding failed: {error}"))?;
    cx.db.put_entry(key, filter.into_entry(), RESERVE_EVENT);
    Ok(cx.reply.write_ok())
}
