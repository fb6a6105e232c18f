//! Lists: a count of nodes, each a listpack or one long element.

use super::compact::CompactEncoding;
use super::format::code;
use super::output::DynOutput;
use super::value::Decoder;
use super::{Corruption, RdbErrorKind};
use crate::types::{List, ListBuilder, ListIter};

const PLAIN_NODE: u64 = 1;
const LISTPACK_NODE: u64 = 2;

/// Redis and Valkey keep nodes as they load them, so nodes are no larger than their default size.
const MAX_NODE_BYTES: usize = 8 * 1024 - 8;
const NODES_PER_YIELD: usize = 8;

pub fn read(decoder: &mut Decoder, code: u8, key: &[u8]) -> Result<List, RdbErrorKind> {
    let Decoder { input, options, buffer, .. } = decoder;
    let mut list = ListBuilder::new(key, &options.limits, buffer);
    let node_count = if code == code::LIST_ZIPLIST { 1 } else { input.read_length()? };
    for _ in 0..node_count {
        let encoding = match code {
            code::LIST => None,
            code::LIST_OF_LISTPACKS => match input.read_length()? {
                PLAIN_NODE => None,
                LISTPACK_NODE => Some(CompactEncoding::Listpack),
                _ => return Err(RdbErrorKind::Corrupt(Corruption::InvalidListNode)),
            },
            _ => Some(CompactEncoding::Ziplist),
        };
        let node = input.read_string()?;
        match encoding {
            Some(encoding) => {
                encoding.visit(node, |element| list.push(element.to_text(&mut itoa::Buffer::new())))?
            }
            None => list.push(node),
        }
    }
    Ok(list.finish())
}

/// Returns the element count of each node. Zero means one element that is too long for a listpack node.
fn compute_node_lens(out: &mut DynOutput, elements: ListIter) -> Vec<u16> {
    let mut lens = Vec::new();
    let mut free_bytes = 0;
    for element in elements {
        let size = element.len() + if element.len() < 64 { 2 } else { 7 };
        match lens.last_mut() {
            Some(len) if size <= free_bytes => *len += 1,
            _ => {
                lens.push((size <= MAX_NODE_BYTES).into());
                free_bytes = MAX_NODE_BYTES;
                if lens.len().is_multiple_of(NODES_PER_YIELD) {
                    out.yield_to_sink();
                }
            }
        }
        free_bytes = free_bytes.saturating_sub(size);
    }
    lens
}

/// Like [`write()`], in one pass: a packed list always fits one node.
pub fn write_packed(out: &mut DynOutput, list: &List) {
    out.write_length(1);
    out.write_length(LISTPACK_NODE);
    out.write_listpack(|node| list.iter().for_each(|element| node.push(&element)));
}

/// In the layout of [`code::LIST_OF_LISTPACKS`].
pub fn write(out: &mut DynOutput, list: &List) {
    let lens = compute_node_lens(out, list.iter());
    let mut elements = list.iter();
    out.write_length(lens.len() as u64);
    for (node_number, len) in (1usize..).zip(lens) {
        if node_number.is_multiple_of(NODES_PER_YIELD) {
            out.yield_to_sink();
        }
        if len > 0 {
            out.write_length(LISTPACK_NODE);
            out.write_listpack(|node| {
                elements.by_ref().take(len.into()).for_each(|element| node.push(&element))
            });
        } else if let Some(element) = elements.next() {
            out.write_length(PLAIN_NODE);
            out.write_string(&element);
        }
    }
}
