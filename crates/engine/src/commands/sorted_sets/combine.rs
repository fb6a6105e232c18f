//! Unions, intersections and differences. Each member of an unsorted set has the score 1.

use kvd_resp::{Args, parse_f64};
use kvd_storage::types::{Element, Set, SortedSet};
use kvd_storage::{Entry, Kind};
use ref_cast::RefCast;

use super::{ReplyLayout, store_result};
use crate::parse::{self, to_keyword};
use crate::{Context, Error, FastMap, Result, err};

#[derive(Clone, Copy, PartialEq)]
pub enum SetOperation {
    Union,
    Intersection,
    Difference,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Reply,
    /// Store the result, with this keyspace event.
    Store(&'static str),
    Count,
}

#[derive(Clone, Copy, PartialEq)]
enum Aggregate {
    Sum,
    /// The sum of the weights of the inputs that have the member.
    Count,
    Min,
    Max,
}

/// Infinity minus infinity, and infinity times zero, count as zero.
fn replace_nan_with_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

impl Aggregate {
    fn apply(self, total: f64, score: f64) -> f64 {
        match self {
            Self::Sum | Self::Count => replace_nan_with_zero(total + score),
            Self::Min if score < total => score,
            Self::Max if score > total => score,
            _ => total,
        }
    }
}

/// One input key: a sorted set, a set, or neither if the key is missing.
struct Input<'a> {
    sorted_set: Option<&'a SortedSet>,
    set: Option<&'a Set>,
    weight: f64,
    /// Every score counts as 1.
    ignores_scores: bool,
}

impl<'a> Input<'a> {
    fn new(entry: Option<&'a Entry>) -> Self {
        let get_entry_of_kind = |kind| entry.filter(|entry| entry.kind() == kind);
        Self {
            sorted_set: get_entry_of_kind(Kind::SortedSet).map(SortedSet::ref_cast),
            set: get_entry_of_kind(Kind::Set).map(Set::ref_cast),
            weight: 1.0,
            ignores_scores: false,
        }
    }

    fn len(&self) -> usize {
        self.sorted_set.map_or(0, SortedSet::len) + self.set.map_or(0, Set::len)
    }

    fn apply_weight(&self, score: f64) -> f64 {
        if self.ignores_scores { self.weight } else { score * self.weight }
    }

    fn get_weighted_score(&self, member: &[u8]) -> Option<f64> {
        let score = match self.sorted_set {
            Some(set) => set.get_score(member)?,
            None => self.set?.contains(member).then_some(1.0)?,
        };
        Some(self.apply_weight(score))
    }

    fn iter(&self) -> impl Iterator<Item = (Element<'a>, f64)> {
        let sorted = self.sorted_set.into_iter().flat_map(SortedSet::iter);
        let sorted = sorted
            .map(|(member, score)| (Element::Bytes(member), replace_nan_with_zero(self.apply_weight(score))));
        sorted.chain(self.set.into_iter().flat_map(Set::iter).map(|member| (member, self.weight)))
    }
}

struct CombineOptions {
    aggregate: Aggregate,
    with_scores: bool,
    limit: usize,
}

impl CombineOptions {
    /// Also stores the WEIGHTS and the effect of AGGREGATE COUNT in `inputs`.
    fn parse(
        mut remaining_args: Args,
        inputs: &mut [Input],
        operation: SetOperation,
        output: Output,
    ) -> Result<Self> {
        let mut options = Self { aggregate: Aggregate::Sum, with_scores: false, limit: usize::MAX };
        let computes_scores = operation != SetOperation::Difference && output != Output::Count;
        while let Some(arg) = remaining_args.pop_front() {
            match &*to_keyword(arg) {
                b"weights" if computes_scores && remaining_args.len() >= inputs.len() => {
                    for input in &mut *inputs {
                        let weight = remaining_args.pop_front().and_then(parse_f64);
                        input.weight = weight.ok_or(Error::new("ERR weight value is not a float"))?;
                    }
                }
                b"aggregate" if computes_scores => {
                    options.aggregate = match &*to_keyword(parse::take_option_value(&mut remaining_args)?) {
                        b"sum" => Aggregate::Sum,
                        b"count" => Aggregate::Count,
                        b"min" => Aggregate::Min,
                        b"max" => Aggregate::Max,
                        _ => return Err(Error::SYNTAX),
                    }
                }
                b"withscores" if output == Output::Reply => options.with_scores = true,
                b"limit" if output == Output::Count => {
                    let error = Error::new("ERR LIMIT can't be negative");
                    options.limit = match parse::parse_count_at_least(
                        parse::take_option_value(&mut remaining_args)?,
                        0,
                        error,
                    )? {
                        0 => usize::MAX,
                        limit => limit,
                    }
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        inputs.iter_mut().for_each(|input| input.ignores_scores = options.aggregate == Aggregate::Count);
        Ok(options)
    }
}

fn compute_union<'a>(inputs: &[Input<'a>], aggregate: Aggregate) -> Vec<(Element<'a>, f64)> {
    let mut totals = FastMap::default();
    totals.reserve(inputs.iter().map(Input::len).max().unwrap_or(0));
    for input in inputs {
        input.iter().for_each(|(member, score)| {
            totals.entry(member).and_modify(|total| *total = aggregate.apply(*total, score)).or_insert(score);
        });
    }
    totals.into_iter().collect()
}

fn compute_intersection<'a>(
    inputs: &[Input<'a>],
    aggregate: Aggregate,
) -> impl Iterator<Item = (Element<'a>, f64)> {
    inputs[0].iter().filter_map(move |(member, score)| {
        let add = |total, other: &Input| Some(aggregate.apply(total, other.get_weighted_score(&member)?));
        Some((member, inputs[1..].iter().try_fold(score, add)?))
    })
}

/// Probes `others` for each member of `first`, unless one pass over all inputs is cheaper.
fn compute_difference<'a>(first: &Input<'a>, others: &[Input<'a>]) -> Vec<(Element<'a>, f64)> {
    let total_len = first.len() + others.iter().map(Input::len).sum::<usize>();
    if first.len().saturating_mul(others.len()) / 2 <= total_len {
        return first
            .iter()
            .filter(|(member, _)| others.iter().all(|other| other.get_weighted_score(member).is_none()))
            .collect();
    }
    let mut remaining_members: FastMap<_, _> = first.iter().collect();
    others.iter().flat_map(Input::iter).for_each(|(member, _)| _ = remaining_members.remove(&member));
    remaining_members.into_iter().collect()
}

pub fn combine_sets(cx: &mut Context, args: Args, operation: SetOperation, output: Output) -> Result {
    let mut remaining_args = args.skip(if matches!(output, Output::Store(_)) { 2 } else { 1 });
    let keys = match parse::parse_int(parse::take_option_value(&mut remaining_args)?)? {
        ..1 => {
            let name = parse::truncate_for_error(&args[0]).to_lowercase();
            return Err(err!("at least 1 input key is needed for '{name}' command"));
        }
        count if count > remaining_args.len() as i64 => return Err(Error::SYNTAX),
        count => remaining_args.slice(0..count as usize),
    };
    for key in keys.iter() {
        match cx.db.lookup(key).map(|entry| (entry.kind(), entry)) {
            Some((Kind::Set, entry)) if Set::ref_cast(entry).has_expiries() => {
                return Err(err!("operation not supported on a set with member expirations"));
            }
            None | Some((Kind::SortedSet | Kind::Set, _)) => {}
            Some(_) => return Err(Error::WRONG_TYPE),
        }
    }
    let mut inputs: Vec<_> = keys.iter().map(|key| Input::new(cx.db.peek_entry(key))).collect();
    let options = CombineOptions::parse(remaining_args.skip(keys.len()), &mut inputs, operation, output)?;
    if operation != SetOperation::Difference {
        // An intersection iterates over the smallest input. Sums are rounded as in Redis only in this order.
        inputs.sort_by_key(Input::len);
    }
    if output == Output::Count {
        cx.reply.write_count(compute_intersection(&inputs, options.aggregate).take(options.limit).count());
        return Ok(());
    }
    let mut result = match operation {
        SetOperation::Union => compute_union(&inputs, options.aggregate),
        SetOperation::Intersection => compute_intersection(&inputs, options.aggregate).collect(),
        SetOperation::Difference => compute_difference(&inputs[0], &inputs[1..]),
    };
    SortedSet::sort(&mut result);
    let result = result.iter().map(|(member, score)| (&**member, *score));
    match output {
        Output::Store(event) => {
            store_result(
                cx,
                &args[1],
                SortedSet::from_sorted(&args[1], result, &cx.db.encoding_limits),
                event,
            );
            // Not every replica knows AGGREGATE COUNT.
            if options.aggregate == Aggregate::Count {
                cx.db.replicate_value(&args[1]);
            }
        }
        _ => ReplyLayout::new(&cx.reply, options.with_scores).write_all(&mut cx.reply, result),
    }
    Ok(())
}
