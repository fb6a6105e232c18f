//! The subcommands that describe or delete the keys in slots.

use std::sync::Arc;

use kvd_engine::{Engine, Error, Result, err, parse};
use kvd_resp::{Args, parse_i64};
use kvd_slots::{LAST_SLOT, SLOT_COUNT, Slot, SlotSet, compute_slot};

use super::parse_slot;
use crate::Server;
use crate::cluster::status::get_own_shard;

const KEY_COUNT_METRIC: &[u8] = b"key-count";

fn to_slot(number: i64) -> Option<Slot> {
    Slot::try_from(number).ok().filter(|&slot| slot <= LAST_SLOT)
}

pub fn keyslot(_: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    Ok(engine.reply().write_int(compute_slot(&args[2]).into()))
}

pub fn countkeysinslot(_: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let slot = to_slot(parse::parse_int(&args[2])?).ok_or(Error::new("ERR Invalid slot"))?;
    let key_count = engine.count_keys_in_slot(slot);
    Ok(engine.reply().write_count(key_count))
}

pub fn getkeysinslot(_: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let (slot, max_count) = to_slot(parse::parse_int(&args[2])?)
        .zip(usize::try_from(parse::parse_int(&args[3])?).ok())
        .ok_or(Error::new("ERR Invalid slot or number of keys"))?;
    let keys = engine.list_keys_in_slot(slot, max_count);
    Ok(engine.reply().write_bulk_array(keys))
}

pub fn flushslot(_: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let slot = parse_slot(&args[2])?;
    match (args.len(), args.get(3).map(parse::to_keyword).as_deref()) {
        (3, _) | (4, Some(b"sync" | b"async")) => engine.flush_slot(slot),
        _ => return Err(Error::SYNTAX),
    }
    Ok(engine.reply().write_ok())
}

pub fn slot_stats(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let view = server.build_cluster_view();
    let own_slots = &get_own_shard(&view).slots;
    let count_keys = |slots: &SlotSet| {
        Vec::from_iter(slots.iter().map(|slot| (slot, engine.count_slot_keys_in_all_databases(slot))))
    };
    let rows = match &*parse::to_keyword(&args[2]) {
        b"slotsrange" if args.len() == 5 => {
            let (first, last) = (parse_slot(&args[3])?, parse_slot(&args[4])?);
            if first > last {
                return Err(err!("Start slot number {first} is greater than end slot number {last}"));
            }
            count_keys(&own_slots.intersection(&(first..=last).into()))
        }
        b"orderby" => {
            let (limit, is_descending) = parse_order(args.skip(3))?;
            let mut rows = count_keys(own_slots);
            rows.sort_by(
                |(_, left), (_, right)| if is_descending { right.cmp(left) } else { left.cmp(right) },
            );
            rows.truncate(limit);
            rows
        }
        _ => return Err(Error::subcommand_syntax(args)),
    };
    let reply = engine.reply();
    reply.begin_array(rows.len());
    for (slot, key_count) in rows {
        reply.begin_array(2);
        reply.write_int(slot.into());
        reply.begin_map(1);
        reply.write_bulk(KEY_COUNT_METRIC);
        reply.write_count(key_count);
    }
    Ok(())
}

/// Parses `metric [LIMIT limit] [ASC | DESC]`. Returns the limit, and whether the order is descending.
fn parse_order(mut options: Args) -> Result<(usize, bool)> {
    if !options.pop_front().is_some_and(|metric| metric.eq_ignore_ascii_case(KEY_COUNT_METRIC)) {
        return Err(err!("Unrecognized sort metric for ORDERBY."));
    }
    let (mut limit, mut is_descending) = (None, None);
    while let Some(option) = options.pop_front() {
        let is_repeated = match &*parse::to_keyword(option) {
            b"limit" => {
                let count = parse_i64(parse::take_option_value(&mut options)?)
                    .filter(|count| (1..=SLOT_COUNT as i64).contains(count))
                    .ok_or(err!("Limit has to lie in between 1 and 16384 (maximum number of slots)."))?;
                limit.replace(count as usize).is_some()
            }
            b"asc" => is_descending.replace(false).is_some(),
            b"desc" => is_descending.replace(true).is_some(),
            _ => return Err(Error::SYNTAX),
        };
        if is_repeated {
            return Err(err!("Multiple filters of the same type are disallowed."));
        }
    }
    Ok((limit.unwrap_or(SLOT_COUNT), is_descending.unwrap_or(true)))
}
