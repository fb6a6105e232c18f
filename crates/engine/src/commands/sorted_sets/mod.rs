//! Sorted sets.

mod combine;
mod members;
mod moves;
mod pop;
mod range;
mod sample;

use kvd_resp::Reply;
use kvd_storage::types::{ScoredIter, ScoredMember, SortedSet};

use crate::{Command, Context, KeyAccess};
use combine::SetOperation::{Difference, Intersection, Union};
use combine::{Output, combine_sets};
pub use members::AddOptions;
use pop::End;
use range::RangeKind;
pub use range::{resolve_member_range, resolve_score_range};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("zadd", -4, members::zadd).deny_oom().fast().prefetch_last_arg().key(1, KeyAccess::UPDATE)
        .doc("key [NX | XX] [GT | LT] [CH] [INCR] score member [score member ...]", "Adds members or changes their scores."),
    Command::write("zincrby", 4, members::zincrby).deny_oom().fast().prefetch_last_arg().key(1, KeyAccess::READ_UPDATE)
        .doc("key increment member", "Increments a member's score."),
    Command::write("zrem", -3, members::zrem).fast().prefetch_last_arg().key(1, KeyAccess::DELETE)
        .doc("key member [member ...]", "Removes members."),
    Command::read("zcard", 2, members::zcard).fast().key(1, KeyAccess::METADATA)
        .doc("key", "Counts the members."),
    Command::read("zscore", 3, members::zscore).fast().prefetch_last_arg().key(1, KeyAccess::READ)
        .doc("key member", "Returns a member's score."),
    Command::read("zmscore", -3, members::zmscore).fast().prefetch_last_arg().key(1, KeyAccess::READ)
        .doc("key member [member ...]", "Returns the scores of several members."),
    Command::read("zrank", -3, members::zrank::<false>).fast().prefetch_last_arg().key(1, KeyAccess::READ)
        .doc("key member [WITHSCORE]", "Returns a member's rank, from the lowest score."),
    Command::read("zrevrank", -3, members::zrank::<true>).fast().prefetch_last_arg().key(1, KeyAccess::READ)
        .doc("key member [WITHSCORE]", "Returns a member's rank, from the highest score."),
    Command::read("zrange", -4, |cx, args| range::read_range(cx, args, None)).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES] [XX]", "Returns a range by rank, score or lexicographic order."),
    Command::read("zrevrange", -4, |cx, args| range::read_range(cx, args, Some((RangeKind::Rank, true)))).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key start stop [WITHSCORES] [XX]", "Returns a range of ranks, counted from the highest score."),
    Command::read("zrangebyscore", -4, |cx, args| range::read_range(cx, args, Some((RangeKind::Score, false)))).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key min max [WITHSCORES] [LIMIT offset count] [XX]", "Returns a range of scores, lowest first."),
    Command::read("zrevrangebyscore", -4, |cx, args| range::read_range(cx, args, Some((RangeKind::Score, true)))).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key max min [WITHSCORES] [LIMIT offset count] [XX]", "Returns a range of scores, highest first."),
    Command::read("zrangebylex", -4, |cx, args| range::read_range(cx, args, Some((RangeKind::Member, false)))).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key min max [LIMIT offset count] [XX]", "Returns a lexicographic range. All scores must be equal."),
    Command::read("zrevrangebylex", -4, |cx, args| range::read_range(cx, args, Some((RangeKind::Member, true)))).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key max min [LIMIT offset count] [XX]", "Returns a lexicographic range in reverse. All scores must be equal."),
    Command::write("zrangestore", -5, range::zrangestore).deny_oom().key(1, KeyAccess::OVERWRITE).key(2, KeyAccess::READ)
        .doc("destination source start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count]", "Stores a range by rank, score or lexicographic order."),
    Command::read("zcount", 4, |cx, args| range::count_range(cx, args, RangeKind::Score)).fast().key(1, KeyAccess::READ)
        .doc("key min max", "Counts the members in a range of scores."),
    Command::read("zlexcount", 4, |cx, args| range::count_range(cx, args, RangeKind::Member)).fast().key(1, KeyAccess::READ)
        .doc("key min max", "Counts the members in a lexicographic range."),
    Command::write("zremrangebyrank", 4, |cx, args| range::remove_range(cx, args, RangeKind::Rank, "zremrangebyrank")).timed_by_value_size().key(1, KeyAccess::DELETE)
        .doc("key start stop", "Removes a range of ranks."),
    Command::write("zremrangebyscore", 4, |cx, args| range::remove_range(cx, args, RangeKind::Score, "zremrangebyscore")).timed_by_value_size().key(1, KeyAccess::DELETE)
        .doc("key min max", "Removes a range of scores."),
    Command::write("zremrangebylex", 4, |cx, args| range::remove_range(cx, args, RangeKind::Member, "zremrangebylex")).timed_by_value_size().key(1, KeyAccess::DELETE)
        .doc("key min max", "Removes a lexicographic range."),
    Command::read("zunion", -3, |cx, args| combine_sets(cx, args, Union, Output::Reply)).counted_keys(1, KeyAccess::READ)
        .doc("numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]", "Returns the union of sorted sets."),
    Command::read("zinter", -3, |cx, args| combine_sets(cx, args, Intersection, Output::Reply)).counted_keys(1, KeyAccess::READ)
        .doc("numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]", "Returns the intersection of sorted sets."),
    Command::read("zdiff", -3, |cx, args| combine_sets(cx, args, Difference, Output::Reply)).counted_keys(1, KeyAccess::READ)
        .doc("numkeys key [key ...] [WITHSCORES]", "Returns the difference of the first sorted set and the others."),
    Command::read("zintercard", -3, |cx, args| combine_sets(cx, args, Intersection, Output::Count)).counted_keys(1, KeyAccess::READ)
        .doc("numkeys key [key ...] [LIMIT limit]", "Returns the size of the intersection of sorted sets."),
    Command::write("zunionstore", -4, |cx, args| combine_sets(cx, args, Union, Output::Store("zunionstore"))).deny_oom().key(1, KeyAccess::OVERWRITE).counted_keys(2, KeyAccess::READ)
        .doc("destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>]", "Stores the union of sorted sets."),
    Command::write("zinterstore", -4, |cx, args| combine_sets(cx, args, Intersection, Output::Store("zinterstore"))).deny_oom().key(1, KeyAccess::OVERWRITE).counted_keys(2, KeyAccess::READ)
        .doc("destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>]", "Stores the intersection of sorted sets."),
    Command::write("zdiffstore", -4, |cx, args| combine_sets(cx, args, Difference, Output::Store("zdiffstore"))).deny_oom().key(1, KeyAccess::OVERWRITE).counted_keys(2, KeyAccess::READ)
        .doc("destination numkeys key [key ...]", "Stores the difference of the first sorted set and the others."),
    Command::write("zpopmin", -2, |cx, args| pop::zpop(cx, args, End::Min)).fast().key(1, KeyAccess::POP)
        .doc("key [count]", "Pops the members with the lowest scores."),
    Command::write("zpopmax", -2, |cx, args| pop::zpop(cx, args, End::Max)).fast().key(1, KeyAccess::POP)
        .doc("key [count]", "Pops the members with the highest scores."),
    Command::write("zmpop", -4, pop::zmpop).counted_keys(1, KeyAccess::POP)
        .doc("numkeys key [key ...] <MIN | MAX> [COUNT count]", "Pops members from one end of the first key that has any."),
    Command::write("bzpopmin", -3, |cx, args| pop::bzpop(cx, args, End::Min)).blocking().fast().keys(1, -2, 1, KeyAccess::POP)
        .doc("key [key ...] timeout", "Pops the member with the lowest score, or blocks until there is one."),
    Command::write("bzpopmax", -3, |cx, args| pop::bzpop(cx, args, End::Max)).blocking().fast().keys(1, -2, 1, KeyAccess::POP)
        .doc("key [key ...] timeout", "Pops the member with the highest score, or blocks until there is one."),
    Command::write("bzmpop", -5, pop::bzmpop).blocking().counted_keys(2, KeyAccess::POP)
        .doc("timeout numkeys key [key ...] <MIN | MAX> [COUNT count]", "Pops the lowest or highest members of the first non-empty sorted set, or blocks until there is one."),
    Command::write("zmove", -4, moves::zmove).deny_oom().key(1, KeyAccess::POP).key(2, KeyAccess::UPDATE)
        .doc("source destination <MIN | MAX | BYSCORE min max> [COUNT count]", "Moves the lowest or highest members, or a range of scores, to another sorted set."),
    Command::write("bzmove", -5, moves::bzmove).deny_oom().blocking().key(1, KeyAccess::POP).key(2, KeyAccess::UPDATE)
        .doc("source destination <MIN | MAX> timeout [COUNT count]", "Moves the lowest or highest members to another sorted set, or blocks until there is one."),
    Command::write("zmovemember", -6, moves::zmovemember).deny_oom().key(1, KeyAccess::POP).key(2, KeyAccess::UPDATE)
        .doc("source destination [NX | XX] MEMBERS nummembers member [member ...]", "Moves members with their scores to another sorted set."),
    Command::read("zrandmember", -2, sample::zrandmember).timed_by_value_size().key(1, KeyAccess::READ)
        .doc("key [count [WITHSCORES]]", "Returns random members."),
    Command::read("zscan", -3, sample::zscan).key(1, KeyAccess::READ)
        .doc("key cursor [MATCH pattern] [COUNT count] [NOSCORES]", "Iterates over members and their scores."),
];

/// The format of the elements in a reply.
#[derive(Clone, Copy, PartialEq)]
enum ReplyLayout {
    Members,
    /// Alternating members and scores.
    Flat,
    /// An array of member and score for each element.
    Pairs,
}

impl ReplyLayout {
    #[inline]
    fn new(reply: &Reply, with_scores: bool) -> Self {
        match (with_scores, reply.is_resp3()) {
            (false, _) => Self::Members,
            (true, false) => Self::Flat,
            (true, true) => Self::Pairs,
        }
    }

    #[inline]
    fn write_header(self, reply: &mut Reply, count: usize) {
        reply.begin_array(if self == Self::Flat { 2 * count } else { count });
    }

    #[inline]
    fn write_element(self, reply: &mut Reply, (member, score): ScoredMember) {
        if self == Self::Pairs {
            reply.begin_array(2);
        }
        reply.write_bulk(member);
        if self != Self::Members {
            reply.write_double(score);
        }
    }

    /// Writes `elements` without an array header.
    fn write_range(self, reply: &mut Reply, mut elements: ScoredIter, reverse: bool) {
        while let Some(element) = if reverse { elements.next_back() } else { elements.next() } {
            self.write_element(reply, element);
        }
    }

    /// Writes an array header and `elements`.
    fn write_all<'a>(self, reply: &mut Reply, elements: impl ExactSizeIterator<Item = ScoredMember<'a>>) {
        self.write_header(reply, elements.len());
        elements.for_each(|element| self.write_element(reply, element));
    }
}

/// Stores `result` at `key` and replies with its size.
pub(super) fn store_result(cx: &mut Context, key: &[u8], result: SortedSet, event: &'static str) {
    cx.reply.write_count(result.len());
    cx.db.store_result(key, result, event);
}
