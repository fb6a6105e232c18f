//! ZRANDMEMBER and ZSCAN.

use kvd_resp::{Args, FloatText};
use kvd_storage::types::SortedSet;

use super::ReplyLayout;
use crate::commands::scan::ScanOptions;
use crate::parse::SampleCount;
use crate::{Context, Result};

pub fn zrandmember(cx: &mut Context, args: Args) -> Result {
    if args.len() == 2 {
        let sampled = cx.db.read::<SortedSet>(&args[1])?.and_then(|set| set.choose_random(&mut cx.rng));
        cx.reply.write_bulk_or_null(sampled.map(|(member, _)| member));
        return Ok(());
    }
    let (sample_mode, with_scores) = SampleCount::parse_with_option(args.skip(2), b"withscores")?;
    let layout = ReplyLayout::new(&cx.reply, with_scores);
    let reply = &mut cx.reply;
    match (cx.db.read::<SortedSet>(&args[1])?, sample_mode) {
        (None, _) => reply.begin_array(0),
        (Some(set), SampleCount::Distinct(count)) if count >= set.len() => {
            layout.write_all(reply, set.iter().rev())
        }
        (Some(set), SampleCount::Distinct(count)) => {
            layout.write_header(reply, count);
            for rank in rand::seq::index::sample(&mut cx.rng, set.len(), count) {
                layout.write_range(reply, set.range(rank..rank + 1), false);
            }
        }
        (Some(set), SampleCount::WithRepeats(count)) => {
            layout.write_header(reply, count);
            for element in std::iter::from_fn(|| set.choose_random(&mut cx.rng)).take(count) {
                layout.write_element(reply, element);
            }
        }
    }
    Ok(())
}

pub fn zscan(cx: &mut Context, args: Args) -> Result {
    let cursor = ScanOptions::parse_cursor(&args[2])?;
    let set = cx.db.read::<SortedSet>(&args[1])?;
    // If the key does not exist, Redis does not validate the options.
    let scan = ScanOptions::parse(args.skip(set.map_or(args.len(), |_| 3)), b"noscores")?;
    scan.write_reply(&mut cx.reply, cursor, |cursor, page| {
        set.map_or(0, |set| {
            set.scan(cursor, |(member, score)| page.add(member, Some(&FloatText::new(score))))
        })
    });
    Ok(())
}
