//! Commands that pop the lowest or highest elements, with and without blocking.

use std::ops::Range;

use kvd_resp::{Args, Reply};
use kvd_storage::Kind;
use kvd_storage::types::SortedSet;

use super::ReplyLayout;
use crate::db::BlockOptions;
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Min,
    Max,
}

impl End {
    /// Returns the name of both the pop command and its keyspace event.
    pub fn get_command_name(self) -> &'static str {
        if self == Self::Min { "zpopmin" } else { "zpopmax" }
    }

    /// Returns the ranks of up to `count` members at this end of `set`.
    #[inline]
    pub fn select_ranks(self, set: &SortedSet, count: usize) -> Range<usize> {
        let count = count.min(set.len());
        if self == Self::Min { 0..count } else { set.len() - count..set.len() }
    }

    /// Pops up to `count` elements and writes them after calling `write_header` with their number. Returns
    /// that number, or `None` without writing if the key does not exist.
    #[inline]
    fn pop(
        self,
        cx: &mut Context,
        key: &[u8],
        count: usize,
        layout: ReplyLayout,
        write_header: impl FnOnce(&mut Reply, usize),
    ) -> Result<Option<usize>> {
        cx.db.update(key, |set: &mut SortedSet| {
            let ranks = self.select_ranks(set, count);
            let count = ranks.len();
            write_header(&mut cx.reply, count);
            layout.write_range(&mut cx.reply, set.range(ranks.clone()), self == Self::Max);
            set.remove_range(ranks);
            Ok((count, Change::with_count(self.get_command_name(), count)))
        })
    }
}

pub fn zpop(cx: &mut Context, args: Args, end: End) -> Result {
    let (count, layout) = match args.len() {
        2 => (1, ReplyLayout::Flat),
        3 => (
            parse::parse_count_at_least(&args[2], 0, Error::NOT_POSITIVE)?,
            ReplyLayout::new(&cx.reply, true),
        ),
        _ => return Err(Error::SYNTAX),
    };
    if end.pop(cx, &args[1], count, layout, |reply, count| layout.write_header(reply, count))?.is_none() {
        cx.reply.begin_array(0);
    }
    Ok(())
}

/// Pops from the first key that exists, and returns whether any did. With a `count`, the reply has ZMPOP's
/// format.
fn pop_from_first_set(cx: &mut Context, keys: Args, end: End, count: Option<usize>) -> Result<bool> {
    let layout = if count.is_some() { ReplyLayout::Pairs } else { ReplyLayout::Flat };
    for key in keys.iter() {
        let write_header = |reply: &mut Reply, popped_count| {
            reply.begin_array(if count.is_some() { 2 } else { 3 });
            reply.write_bulk(key);
            if count.is_some() {
                reply.begin_array(popped_count);
            }
        };
        if let Some(popped_count) = end.pop(cx, key, count.unwrap_or(1), layout, write_header)? {
            let mut digit_buffer = itoa::Buffer::new();
            let count = count.map(|_| digit_buffer.format(popped_count).as_bytes());
            cx.db.replicate([end.get_command_name().as_bytes(), key].into_iter().chain(count));
            return Ok(true);
        }
    }
    Ok(false)
}

fn pop_or_block(
    cx: &mut Context,
    request: Args,
    timeout: &[u8],
    keys: Args,
    end: End,
    count: Option<usize>,
) -> Result {
    let deadline = parse::parse_timeout_seconds(timeout, cx.db.now)?;
    match pop_from_first_set(cx, keys, end, count)? {
        true => {}
        false if cx.can_block() => cx.block_on_keys(
            request,
            keys,
            BlockOptions { kind: Kind::SortedSet, unblocks_on_delete: false, deadline },
        ),
        false => cx.reply.write_null_array(),
    }
    Ok(())
}

pub fn bzpop(cx: &mut Context, args: Args, end: End) -> Result {
    let timeout_index = args.len() - 1;
    pop_or_block(cx, args, &args[timeout_index], args.slice(1..timeout_index), end, None)
}

pub fn parse_end(arg: &[u8]) -> Result<End> {
    match &*to_keyword(arg) {
        b"min" => Ok(End::Min),
        b"max" => Ok(End::Max),
        _ => Err(Error::SYNTAX),
    }
}

pub fn zmpop(cx: &mut Context, args: Args) -> Result {
    let (keys, end, count) = parse::parse_multi_pop(args.skip(1), parse_end)?;
    if !pop_from_first_set(cx, keys, end, Some(count))? {
        cx.reply.write_null_array();
    }
    Ok(())
}

pub fn bzmpop(cx: &mut Context, args: Args) -> Result {
    let (keys, end, count) = parse::parse_multi_pop(args.skip(2), parse_end)?;
    pop_or_block(cx, args, &args[1], keys, end, Some(count))
}
