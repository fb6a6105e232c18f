//! Commands on a range of ranks, scores or members.

use std::ops::Range;

use kvd_resp::{Args, parse_f64};
use kvd_storage::types::{SortedSet, ValueType};

use super::{ReplyLayout, store_result};
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum RangeKind {
    Rank,
    Score,
    Member,
}

/// A position in the sort order: directly before or directly after the elements equal to `value`.
#[derive(Clone, Copy)]
pub struct Boundary<T> {
    value: T,
    is_after: bool,
}

impl<T: PartialOrd> Boundary<T> {
    #[inline]
    fn is_above(&self, value: T) -> bool {
        if self.is_after { value <= self.value } else { value < self.value }
    }
}

#[derive(Clone, Copy)]
pub enum LexBound<'a> {
    NegativeInfinity,
    Member(&'a [u8]),
    PositiveInfinity,
}

fn parse_score_boundary(arg: &[u8], is_max: bool) -> Result<Boundary<f64>> {
    let (number, is_exclusive) = arg.strip_prefix(b"(").map_or((arg, false), |number| (number, true));
    // Redis parses bounds more leniently than scores: they may be empty, have leading spaces or overflow.
    let parse_leniently = || match number {
        [] => Some(0.0),
        _ => {
            str::from_utf8(number.trim_ascii_start()).ok()?.parse().ok().filter(|bound: &f64| !bound.is_nan())
        }
    };
    let value =
        parse_f64(number).or_else(parse_leniently).ok_or(Error::new("ERR min or max is not a float"))?;
    Ok(Boundary { value, is_after: is_exclusive != is_max })
}

fn parse_lex_boundary(arg: &[u8], is_max: bool) -> Result<Boundary<LexBound<'_>>> {
    let (value, is_after) = match arg {
        b"-" => (LexBound::NegativeInfinity, false),
        b"+" => (LexBound::PositiveInfinity, false),
        [b'[', member @ ..] => (LexBound::Member(member), is_max),
        [b'(', member @ ..] => (LexBound::Member(member), !is_max),
        _ => return Err(Error::new("ERR min or max not valid string range item")),
    };
    Ok(Boundary { value, is_after })
}

pub enum Bounds<'a> {
    Ranks(i64, i64),
    Scores([Boundary<f64>; 2]),
    Members([Boundary<LexBound<'a>>; 2]),
}

impl<'a> Bounds<'a> {
    /// With `reverse`, ranks count from the highest score, and for other kinds `start` is the upper bound.
    #[inline]
    pub fn parse(range_kind: RangeKind, start: &'a [u8], stop: &'a [u8], reverse: bool) -> Result<Self> {
        let (min, max) = if reverse { (stop, start) } else { (start, stop) };
        Ok(match range_kind {
            // The bitwise complement of an index is the index of the same element from the other end.
            RangeKind::Rank if reverse => Self::Ranks(!parse::parse_int(min)?, !parse::parse_int(max)?),
            RangeKind::Rank => Self::Ranks(parse::parse_int(min)?, parse::parse_int(max)?),
            RangeKind::Score => {
                Self::Scores([parse_score_boundary(min, false)?, parse_score_boundary(max, true)?])
            }
            RangeKind::Member => {
                Self::Members([parse_lex_boundary(min, false)?, parse_lex_boundary(max, true)?])
            }
        })
    }

    #[inline]
    pub fn resolve_ranks(&self, set: &SortedSet) -> Range<usize> {
        let [start, end] = match self {
            Self::Ranks(start, stop) => return parse::resolve_index_range(*start, *stop, set.len()),
            Self::Scores(boundaries) => {
                boundaries.map(|boundary| set.find_rank_by_score(|score| boundary.is_above(score)))
            }
            Self::Members(boundaries) => boundaries.map(|boundary| match boundary.value {
                LexBound::NegativeInfinity => 0,
                LexBound::Member(value) => set.find_rank_by_member(value, boundary.is_after),
                LexBound::PositiveInfinity => set.len(),
            }),
        };
        start..end.max(start)
    }
}

/// Returns the ranks of the scores from `min` to `max`. Each bound has a flag that excludes it.
pub fn resolve_score_range(set: &SortedSet, min: (f64, bool), max: (f64, bool)) -> Range<usize> {
    let boundaries =
        [Boundary { value: min.0, is_after: min.1 }, Boundary { value: max.0, is_after: !max.1 }];
    Bounds::Scores(boundaries).resolve_ranks(set)
}

/// Returns the ranks of the members between two bounds in the syntax of ZRANGEBYLEX.
pub fn resolve_member_range(set: &SortedSet, min: &[u8], max: &[u8]) -> Result<Range<usize>> {
    Ok(Bounds::parse(RangeKind::Member, min, max, false)?.resolve_ranks(set))
}

/// The bounds and options of ZRANGE and its variants.
struct RangeQuery<'a> {
    bounds: Bounds<'a>,
    reverse: bool,
    with_scores: bool,
    /// XX: the reply is null if the key does not exist.
    must_exist: bool,
    offset: usize,
    limit: usize,
}

impl<'a> RangeQuery<'a> {
    /// `fixed_options` is the range kind and the reverse flag, for commands whose name determines them.
    #[inline]
    fn parse(
        remaining_args: Args<'a>,
        fixed_options: Option<(RangeKind, bool)>,
        is_store: bool,
    ) -> Result<Self> {
        let (mut range_kind, mut reverse) = fixed_options.unzip();
        let mut with_scores = false;
        let mut must_exist = false;
        let mut offset = 0;
        let mut limit = -1;
        let mut options = remaining_args.skip(2);
        while let Some(option) = options.pop_front() {
            match &*to_keyword(option) {
                b"withscores" if !is_store => with_scores = true,
                b"xx" if !is_store => must_exist = true,
                b"limit" if options.len() >= 2 => {
                    offset = parse::parse_int(&options[0])?;
                    limit = parse::parse_int(&options[1])?;
                    options = options.skip(2);
                }
                b"rev" if reverse.is_none() => reverse = Some(true),
                b"byscore" if range_kind.is_none() => range_kind = Some(RangeKind::Score),
                b"bylex" if range_kind.is_none() => range_kind = Some(RangeKind::Member),
                _ => return Err(Error::SYNTAX),
            }
        }
        let range_kind = range_kind.unwrap_or(RangeKind::Rank);
        let reverse = reverse.unwrap_or(false);
        if range_kind == RangeKind::Rank && limit != -1 {
            return Err(Error::new(
                "ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            ));
        }
        if range_kind == RangeKind::Member && with_scores {
            return Err(Error::new("ERR syntax error, WITHSCORES not supported in combination with BYLEX"));
        }
        // A negative offset skips everything, and a negative count takes everything.
        let offset =
            if range_kind == RangeKind::Rank { 0 } else { usize::try_from(offset).unwrap_or(usize::MAX) };
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        let bounds = Bounds::parse(
            range_kind,
            remaining_args.get_required(0),
            remaining_args.get_required(1),
            reverse,
        )?;
        Ok(Self { bounds, reverse, with_scores, must_exist, offset, limit })
    }

    #[inline]
    fn resolve_ranks(&self, set: &SortedSet) -> Range<usize> {
        let matching_ranks = self.bounds.resolve_ranks(set);
        let offset = self.offset.min(matching_ranks.len());
        let len = self.limit.min(matching_ranks.len() - offset);
        let start =
            if self.reverse { matching_ranks.end - offset - len } else { matching_ranks.start + offset };
        start..start + len
    }
}

pub fn read_range(cx: &mut Context, args: Args, fixed_options: Option<(RangeKind, bool)>) -> Result {
    let query = RangeQuery::parse(args.skip(2), fixed_options, false)?;
    let layout = ReplyLayout::new(&cx.reply, query.with_scores);
    match cx.db.read::<SortedSet>(&args[1])? {
        Some(set) => {
            let ranks = query.resolve_ranks(set);
            layout.write_header(&mut cx.reply, ranks.len());
            layout.write_range(&mut cx.reply, set.range(ranks), query.reverse);
        }
        None if query.must_exist => cx.reply.write_null_array(),
        None => cx.reply.begin_array(0),
    }
    Ok(())
}

pub fn zrangestore(cx: &mut Context, args: Args) -> Result {
    let query = RangeQuery::parse(args.skip(3), None, true)?;
    let encoding_limits = cx.db.encoding_limits;
    let result = match cx.db.read::<SortedSet>(&args[2])? {
        Some(set) => SortedSet::from_sorted(&args[1], set.range(query.resolve_ranks(set)), &encoding_limits),
        None => SortedSet::empty(&args[1]),
    };
    store_result(cx, &args[1], result, "zrangestore");
    Ok(())
}

pub fn count_range(cx: &mut Context, args: Args, range_kind: RangeKind) -> Result {
    let bounds = Bounds::parse(range_kind, args.get_required(2), args.get_required(3), false)?;
    cx.reply.write_count(cx.db.read(&args[1])?.map_or(0, |set| bounds.resolve_ranks(set).len()));
    Ok(())
}

pub fn remove_range(cx: &mut Context, args: Args, range_kind: RangeKind, event: &'static str) -> Result {
    let bounds = Bounds::parse(range_kind, args.get_required(2), args.get_required(3), false)?;
    let removed_count = cx.db.update(&args[1], |set: &mut SortedSet| {
        let ranks = bounds.resolve_ranks(set);
        set.remove_range(ranks.clone());
        Ok((ranks.len(), Change::with_count(event, ranks.len())))
    })?;
    cx.reply.write_count(removed_count.unwrap_or(0));
    Ok(())
}
