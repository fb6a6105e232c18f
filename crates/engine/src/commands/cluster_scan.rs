//! Valkey's CLUSTERSCAN, which iterates over the keys of all nodes.
//!
//! A cursor is `fingerprint-{tag}-position`. Clients and the routing check treat it as a key, so its tag takes
//! the scan to the node that serves the next slot. The position is valid only in the process with that
//! fingerprint. Any other one starts the slot again.

use std::sync::LazyLock;

use kvd_resp::{Args, Reply};
use kvd_slots::{LAST_SLOT, SLOT_COUNT, Slot, compute_prefix_slot, compute_slot};

use super::scan::{ScanOptions, scan_keys};
use crate::{Command, Engine, Error, Result};

pub const COMMAND: Command = Command::engine("clusterscan", -2, clusterscan).reads().doc(
    "cursor [MATCH pattern] [COUNT count] [TYPE type] [SLOT slot]",
    "Iterates over the keys of all nodes of a cluster.",
);

const FINGERPRINT_LEN: usize = 6;

/// For each slot, the lowest number whose decimal form is in it.
static SLOT_TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![u32::MAX; SLOT_COUNT];
    let mut missing_count = SLOT_COUNT;
    let mut number = 0;
    while missing_count > 0 {
        let tag = &mut tags[usize::from(compute_slot(itoa::Buffer::new().format(number).as_bytes()))];
        missing_count -= usize::from(*tag == u32::MAX);
        *tag = number.min(*tag);
        number += 1;
    }
    tags
});

/// Writes the cursor for the start of `slot`, or for the end of the scan.
fn write_slot_cursor(reply: &mut Reply, slot: Option<Slot>) {
    reply.write_bulk(slot.map_or("0".into(), |slot| format!("0-{{{}}}-0", SLOT_TAGS[usize::from(slot)])));
}

/// Returns the slot of `cursor`, and its position if it has `fingerprint`.
fn parse_cursor(cursor: &[u8], fingerprint: &str) -> Option<(Slot, Option<u64>)> {
    let (cursor_fingerprint, remainder) = str::from_utf8(cursor).ok()?.split_once('-')?;
    let position: u64 = remainder.split_once('-')?.1.parse().ok()?;
    Some((compute_prefix_slot(cursor)?, (cursor_fingerprint == fingerprint).then_some(position)))
}

fn clusterscan(engine: &mut Engine, args: Args) -> Result {
    let router = engine.router.as_ref().ok_or(Error::CLUSTER_DISABLED)?;
    let scan = ScanOptions::parse(args.skip(2), b"slot")?;
    let fingerprint = engine.run_id()[..FINGERPRINT_LEN].to_owned();
    let pattern_slot = scan.find_pattern_slot();
    let only_slot = scan.slot.or(pattern_slot);
    let cursor = (&args[1] != b"0")
        .then(|| parse_cursor(&args[1], &fingerprint).ok_or(Error::new("ERR Invalid cursor")));
    let cursor = cursor.transpose()?;
    if cursor.zip(scan.slot).is_some_and(|((cursor_slot, _), slot)| cursor_slot != slot) {
        return Err(Error::new("ERR Cursor slot mismatch with SLOT argument"));
    }
    let Some((slot, position)) =
        cursor.filter(|&(slot, _)| pattern_slot.is_none_or(|pattern_slot| pattern_slot == slot))
    else {
        let next_slot = Some(only_slot.unwrap_or(0)).filter(|&next_slot| {
            pattern_slot.is_none_or(|slot| slot == next_slot)
                && cursor.is_none_or(|(slot, _)| slot < next_slot)
        });
        engine.cx.reply.begin_array(2);
        write_slot_cursor(&mut engine.cx.reply, next_slot);
        return Ok(engine.cx.reply.begin_array(0));
    };
    let last_slot = only_slot.unwrap_or_else(|| router.find_last_equivalent_slot(slot));
    let write_cursor = |reply: &mut Reply, position: u64| match position {
        0 => write_slot_cursor(reply, (only_slot.is_none() && last_slot < LAST_SLOT).then(|| last_slot + 1)),
        _ => reply.write_bulk(format!(
            "{fingerprint}-{{{}}}-{position}",
            SLOT_TAGS[position as usize % SLOT_COUNT]
        )),
    };
    scan_keys(&mut engine.cx, &scan, position.unwrap_or(0), slot..=last_slot, write_cursor);
    Ok(())
}
