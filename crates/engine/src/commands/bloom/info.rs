//! The commands that describe a filter.

use kvd_resp::Args;
use kvd_storage::types::bloom::Bloom;

use super::NOT_FOUND;
use crate::{Context, Error, Result};

pub fn card(cx: &mut Context, args: Args) -> Result {
    let item_count =
        cx.db.read::<Bloom>(&args[1])?.map_or(0, |filter| filter.sum_layers(|layer| layer.item_count));
    Ok(cx.reply.write_int(item_count as i64))
}

pub fn info(cx: &mut Context, args: Args) -> Result {
    if args.len() > 3 {
        return Err(Error::wrong_arity("bf.info"));
    }
    let filter = cx.db.read::<Bloom>(&args[1])?.ok_or(NOT_FOUND)?;
    let fields = [
        ("capacity", "Capacity", Some(filter.sum_layers(|layer| layer.capacity))),
        // Redis reports the same for the same filter. MEMORY USAGE has kvd's own overhead instead.
        ("size", "Size", Some(32 + filter.sum_layers(|layer| 64 + layer.byte_len))),
        ("filters", "Number of filters", Some(filter.count_layers() as u64)),
        ("items", "Number of items inserted", Some(filter.sum_layers(|layer| layer.item_count))),
        ("expansion", "Expansion rate", filter.scheme().expansion().map(u64::from)),
    ];
    let selected_fields = match args.get(2) {
        None => &fields[..],
        Some(name) => std::slice::from_ref(
            fields
                .iter()
                .find(|(keyword, ..)| name.eq_ignore_ascii_case(keyword.as_bytes()))
                .ok_or(Error::new("Invalid information value"))?,
        ),
    };
    let has_labels = cx.reply.is_resp3() || args.len() == 2;
    if has_labels {
        cx.reply.begin_map(selected_fields.len())
    } else {
        cx.reply.begin_array(1)
    }
    for &(_, label, value) in selected_fields {
        if has_labels {
            cx.reply.write_status(label);
        }
        match value {
            Some(number) => cx.reply.write_int(number as i64),
            None => cx.reply.write_null(),
        }
    }
    Ok(())
}

pub fn debug(cx: &mut Context, args: Args) -> Result {
    let filter = cx.db.read::<Bloom>(&args[1])?.ok_or(NOT_FOUND)?;
    cx.reply.begin_array(1 + filter.count_layers());
    cx.reply.write_bulk(format!("size:{}", filter.sum_layers(|layer| layer.item_count)));
    for (layer, _) in filter.iter_layers() {
        cx.reply.write_bulk(format!(
            "bytes:{} bits:{} hashes:{} hashwidth:{} capacity:{} size:{} ratio:{}",
            layer.byte_len,
            layer.byte_len * 8,
            layer.hash_count,
            filter.scheme().hash_width(),
            layer.capacity,
            layer.item_count,
            format_rate(layer.error_rate),
        ));
    }
    Ok(())
}

/// Formats a number between 0 and 1 as C's `%g` does.
fn format_rate(rate: f64) -> String {
    let rounded: f64 = format!("{rate:.5e}").parse().unwrap_or(rate);
    match format!("{rounded:e}").split_once("e-") {
        Some((mantissa, exponent)) if rounded < 1e-4 => format!("{mantissa}e-{exponent:0>2}"),
        _ => rounded.to_string(),
    }
}
