//! SORT, over lists, sets and sorted sets.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ops::Range;

use kvd_resp::{Args, parse_f64};
use kvd_slots::{compute_prefix_slot, compute_slot};
use kvd_storage::types::{Element, End, Hash, List, Set, SortedSet, Str, UnexpiredMembers, ValueType};
use kvd_storage::{Entry, Key, Kind, NEVER};
use ref_cast::RefCast;

use crate::acl::AclRequest;
use crate::db::{ExpiryPolicy, PREFETCH_WINDOW};
use crate::{Command, Context, Db, Engine, Error, KeyAccess, Result, parse};

/// Limits the number of elements times the number of GET patterns, which neither the data size nor the
/// request size bounds.
const MAX_VALUES: usize = 1 << 26;
/// Equal elements share one copy of a weight of at least this length, so that the copies cannot far exceed
/// the data.
const MIN_SHARED_WEIGHT_LEN: usize = 256;
/// The maximum length of the common prefix that is skipped when weights are compared.
const MAX_PREFIX_LEN: usize = 256;

pub const COMMANDS: &[Command] = &[
    Command::engine("sort", -2, |engine, args| run_sort(engine, args, true))
        .writes()
        .deny_oom()
        .dangerous()
        .key(1, KeyAccess::READ)
        .dynamic_keys(find_destination_position, KeyAccess::OVERWRITE)
        .doc(
            "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] [ALPHA] \
             [STORE destination]",
            "Sorts the elements of a list, set or sorted set, and may store them as a list.",
        ),
    Command::engine("sort_ro", -2, |engine, args| run_sort(engine, args, false))
        .reads()
        .dangerous()
        .key(1, KeyAccess::READ)
        // BY and GET read keys that the request does not name.
        .dynamic_keys(|_| Vec::new(), KeyAccess::READ)
        .doc(
            "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] [ALPHA]",
            "Sorts the elements of a list, set or sorted set.",
        ),
];

/// Returns the position of the STORE key. An invalid request has none.
fn find_destination_position(args: Args) -> Vec<usize> {
    SortOptions::parse(args, true)
        .ok()
        .and_then(|options| options.store)
        .map(|(index, _)| index)
        .into_iter()
        .collect()
}

/// A BY or GET pattern, which maps an element to a value.
#[derive(Clone, Copy)]
enum Pattern<'a> {
    /// `#`
    Element,
    /// A pattern without `*`, which refers to no key.
    NoKey,
    /// `prefix*suffix->field`
    Key { prefix: &'a [u8], suffix: &'a [u8], field: Option<&'a [u8]> },
}

impl<'a> Pattern<'a> {
    fn parse(arg: &'a [u8]) -> Self {
        let Some(star_index) = arg.iter().position(|&byte| byte == b'*') else {
            return if arg == b"#" { Self::Element } else { Self::NoKey };
        };
        let prefix = &arg[..star_index];
        let remainder = &arg[star_index + 1..];
        match remainder.windows(3).position(|bytes| bytes.starts_with(b"->")) {
            Some(arrow_index) => Self::Key {
                prefix,
                suffix: &remainder[..arrow_index],
                field: Some(&remainder[arrow_index + 2..]),
            },
            None => Self::Key { prefix, suffix: remainder, field: None },
        }
    }
}

/// Calls `visit` with the value of each pattern for each element, element by element.
fn resolve_patterns(
    db: &mut Db,
    patterns: &[Pattern],
    elements: &[Element],
    mut visit: impl FnMut(Option<&[u8]>),
) {
    if let [Pattern::Element] = patterns {
        return elements.iter().for_each(|element| visit(Some(element)));
    }
    let mut lookups =
        elements.iter().flat_map(|element| patterns.iter().map(move |pattern| (element, pattern)));
    let mut key_buffer = Vec::new();
    let mut batch = Vec::new();
    loop {
        // Build the key names in batches and prefetch them, so that their cache misses overlap.
        for (element, pattern) in lookups.by_ref() {
            let start = key_buffer.len();
            if let Pattern::Key { prefix, suffix, .. } = pattern {
                [prefix, &**element, suffix].iter().for_each(|part| key_buffer.extend_from_slice(part));
            }
            batch.push((
                element,
                pattern,
                start..key_buffer.len(),
                db.keyspace().hash_key(&key_buffer[start..]).hash,
            ));
            if batch.len() == PREFETCH_WINDOW || key_buffer.len() > 4096 {
                break;
            }
        }
        if batch.is_empty() {
            return;
        }
        db.prefetch(batch.iter().map(|&(.., hash)| hash));
        for (element, pattern, key_range, hash) in batch.drain(..) {
            let key = Key { bytes: &key_buffer[key_range], hash };
            match *pattern {
                Pattern::Element => visit(Some(element)),
                Pattern::NoKey => visit(None),
                Pattern::Key { field, .. } => {
                    let now = db.get_element_expiry_time();
                    db.cache_key_hash(Some(key));
                    // Replicas execute the command too, and must see the same fields as expired.
                    if field.is_some() && db.expiry_policy == ExpiryPolicy::Remove {
                        db.expire_elements::<Hash>(key.bytes, field.into_iter());
                    }
                    visit(db.lookup(key.bytes).and_then(|entry| get_value(entry, field, now)));
                    db.cache_key_hash(None);
                }
            }
        }
        key_buffer.clear();
    }
}

fn get_value<'a>(entry: &'a Entry, field: Option<&[u8]>, now: u64) -> Option<&'a [u8]> {
    match (entry.kind(), field) {
        (Kind::String, None) => Some(Str::ref_cast(entry).bytes()),
        (Kind::Hash, Some(name)) => {
            Hash::ref_cast(entry).get(name).filter(|field| !field.is_expired(now)).map(|field| field.value)
        }
        _ => None,
    }
}

struct SortOptions<'a> {
    by: Pattern<'a>,
    get: Vec<Pattern<'a>>,
    offset: usize,
    count: usize,
    is_descending: bool,
    is_alpha: bool,
    /// The destination key and its position in the request.
    store: Option<(usize, &'a [u8])>,
}

impl<'a> SortOptions<'a> {
    const DEFAULT: Self = Self {
        by: Pattern::Element,
        get: Vec::new(),
        offset: 0,
        count: usize::MAX,
        is_descending: false,
        is_alpha: false,
        store: None,
    };

    fn parse(args: Args<'a>, may_store: bool) -> Result<Self> {
        let mut options = Self::DEFAULT;
        let mut remaining_args = args.skip(2);
        while let Some(arg) = remaining_args.pop_front() {
            match &*parse::to_keyword(arg) {
                b"asc" => options.is_descending = false,
                b"desc" => options.is_descending = true,
                b"alpha" => options.is_alpha = true,
                b"limit" => {
                    let offset = parse::take_option_value(&mut remaining_args)?;
                    let count = parse::take_option_value(&mut remaining_args)?;
                    options.offset = parse::parse_int(offset)?.try_into().unwrap_or(0);
                    options.count = parse::parse_int(count)?.try_into().unwrap_or(usize::MAX);
                }
                b"store" if may_store => {
                    options.store = Some((
                        args.len() - remaining_args.len(),
                        parse::take_option_value(&mut remaining_args)?,
                    ));
                }
                b"get" => options.get.push(Pattern::parse(parse::take_option_value(&mut remaining_args)?)),
                // A BY pattern without `*` disables sorting, even if another BY follows.
                b"by" => {
                    options.by =
                        match (options.by, Pattern::parse(parse::take_option_value(&mut remaining_args)?)) {
                            (Pattern::NoKey, _) | (_, Pattern::Element) => Pattern::NoKey,
                            (_, pattern) => pattern,
                        }
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    /// Returns the range of `len` sorted elements that LIMIT selects.
    fn compute_limit_range(&self, len: usize) -> Range<usize> {
        self.offset.min(len)..self.offset.saturating_add(self.count).min(len)
    }
}

/// BY and GET read keys that the request does not name, so this needs the client as well as the context.
fn run_sort(engine: &mut Engine, args: Args, may_store: bool) -> Result {
    let options = SortOptions::parse(args, may_store)?;
    let mut patterns = options.get.iter().map(|get| ("GET", get)).chain([("BY", &options.by)]);
    if engine.cx.settings.cluster_enabled && !engine.cx.is_from_master() {
        let slot = Some(compute_slot(&args[1]));
        let may_leave_slot = |pattern: &Pattern| matches!(pattern, Pattern::Key { prefix, .. } if compute_prefix_slot(prefix) != slot);
        if let Some((option, _)) = patterns.clone().rfind(|(_, pattern)| may_leave_slot(pattern)) {
            return Err(crate::err!(
                "{option} option of SORT denied in Cluster mode when keys formed by the pattern may be in \
                 different slots."
            ));
        }
    }
    if let Some((option, _)) = patterns.rfind(|(_, pattern)| matches!(pattern, Pattern::Key { .. }))
        && !engine.client().can_read_any_key(&AclRequest::new(
            &engine.cx,
            &engine.table,
            engine.cx.command_id(),
            args,
        ))
    {
        return Err(crate::err!("{option} option of SORT denied due to insufficient ACL permissions."));
    }
    sort_key(&mut engine.cx, &args[1], &options)
}

fn sort_key(cx: &mut Context, key: &[u8], options: &SortOptions) -> Result {
    if options.store.is_some() {
        cx.db.expire_all_elements::<Set>(key);
    }
    let now = cx.db.get_element_expiry_time();
    // The clone is cheap, and ends the borrow of the keyspace before the lookups of BY and GET.
    let source = cx.db.lookup(key).cloned().unwrap_or_else(|| List::empty(b"").into_entry());
    // A set's iteration order differs between servers, so it must not affect stored data or a script.
    let must_be_deterministic = source.kind() == Kind::Set && (options.store.is_some() || cx.is_in_script());
    let mut has_ties = false;
    let elements = match options.by {
        Pattern::NoKey if !must_be_deterministic => collect_elements(&source, options, now)?,
        by => {
            let elements = collect_elements(&source, &SortOptions::DEFAULT, now)?;
            let (by, is_alpha) = match by {
                Pattern::NoKey => (Pattern::Element, true),
                by => (by, options.is_alpha),
            };
            let order = if is_alpha {
                let (order, found_ties) =
                    sort_lexicographically(&mut cx.db, &elements, by, must_be_deterministic, options);
                has_ties = found_ties;
                order
            } else {
                sort_numerically(&mut cx.db, &elements, by, options)?
            };
            order.into_iter().map(|index| elements[index]).collect()
        }
    };
    let get = if options.get.is_empty() { &[Pattern::Element][..] } else { &options.get };
    let len = elements.len() * get.len();
    if get.len() > 1 && len > MAX_VALUES {
        return Err(crate::err!(
            "SORT with several GETs would return {len} values; the limit is {MAX_VALUES}"
        ));
    }
    let Some((_, destination)) = options.store else {
        cx.reply.begin_array(len);
        resolve_patterns(&mut cx.db, get, &elements, |value| cx.reply.write_bulk_or_null(value));
        return Ok(());
    };
    let mut list = List::empty(destination);
    let encoding_limits = cx.db.encoding_limits;
    resolve_patterns(&mut cx.db, get, &elements, |value| {
        list.push(End::Back, value.unwrap_or_default(), &encoding_limits)
    });
    cx.db.store_result(destination, list, "sortstore");
    if has_ties {
        cx.handle_unspecified_result(destination, "SORT with BY, ALPHA, STORE and equal weights");
    } else if source.kind() == Kind::Set
        && source.element_deadline() < if cx.is_from_master() { cx.db.expiry_now } else { NEVER }
    {
        // Redis omits the members that have expired on its clock, and does not replicate which those are.
        cx.handle_unspecified_result(destination, "SORT with STORE on a set with expired members");
        if len == 0 {
            cx.db.replicate([b"DEL", destination]);
        }
    }
    cx.reply.write_count(len);
    Ok(())
}

/// Returns the elements within LIMIT in the collection's order, except those that expired before `now`. DESC
/// reverses a list or a sorted set.
fn collect_elements<'a>(source: &'a Entry, options: &SortOptions, now: u64) -> Result<Vec<Element<'a>>> {
    let SortOptions { offset, count, is_descending, .. } = *options;
    Ok(match source.kind() {
        Kind::List => {
            let start_end = if is_descending { End::Back } else { End::Front };
            List::ref_cast(source).iter_from(start_end, offset).take(count).collect()
        }
        Kind::Set => {
            UnexpiredMembers::new(Set::ref_cast(source), now).iter().skip(offset).take(count).collect()
        }
        Kind::SortedSet => {
            let set = SortedSet::ref_cast(source);
            let Range { start, end } = options.compute_limit_range(set.len());
            let to_element = |(member, _)| Element::Bytes(member);
            if is_descending {
                set.range(set.len() - end..set.len() - start).rev().map(to_element).collect()
            } else {
                set.range(start..end).map(to_element).collect()
            }
        }
        _ => return Err(Error::WRONG_TYPE),
    })
}

/// Returns the indexes within LIMIT, ordered by rank, then by `break_tie`, then by index.
fn sort_indexes(
    ranks: impl Iterator<Item = u64>,
    break_tie: impl Fn(usize, usize) -> Ordering,
    options: &SortOptions,
) -> Vec<usize> {
    let xor_mask = if options.is_descending { u64::MAX } else { 0 };
    let mut items: Vec<(u64, usize)> = ranks.map(|rank| rank ^ xor_mask).zip(0..).collect();
    let compare = |&(rank, index): &(u64, usize), &(right_rank, right): &(u64, usize)| {
        rank.cmp(&right_rank).then_with(|| {
            let tie_order =
                if options.is_descending { break_tie(right, index) } else { break_tie(index, right) };
            tie_order.then(index.cmp(&right))
        })
    };
    let limit_range = options.compute_limit_range(items.len());
    if limit_range.end < items.len() {
        items.select_nth_unstable_by(limit_range.end, compare);
        items.truncate(limit_range.end);
    }
    if limit_range.start > 0 && !limit_range.is_empty() {
        items.select_nth_unstable_by(limit_range.start, compare);
    }
    items[limit_range.clone()].sort_unstable_by(compare);
    items[limit_range].iter().map(|&(_, index)| index).collect()
}

fn sort_numerically(
    db: &mut Db,
    elements: &[Element],
    by: Pattern,
    options: &SortOptions,
) -> Result<Vec<usize>> {
    let mut ranks = Vec::with_capacity(elements.len());
    let mut is_valid = true;
    resolve_patterns(db, &[by], elements, |weight| match weight.map_or(Some(0.0), parse_f64) {
        Some(number) => ranks.push(compute_numeric_rank(number)),
        None => is_valid = false,
    });
    if !is_valid {
        return Err(Error::new("ERR One or more scores can't be converted into double"));
    }
    Ok(sort_indexes(ranks.into_iter(), |left, right| elements[left][..].cmp(&elements[right]), options))
}

/// Maps `number` to an integer with the same ordering.
fn compute_numeric_rank(number: f64) -> u64 {
    // Adding zero turns -0 into 0.
    let bits = (number + 0.0).to_bits();
    if number < 0.0 { !bits } else { bits | 1 << 63 }
}

/// Elements with equal weights keep their order, or are compared by value if `is_total_order` is set. Also
/// returns whether the order of equal weights affects a stored result.
fn sort_lexicographically(
    db: &mut Db,
    elements: &[Element],
    by: Pattern,
    is_total_order: bool,
    options: &SortOptions,
) -> (Vec<usize>, bool) {
    let mut bytes = Vec::new();
    let mut spans = Vec::with_capacity(elements.len());
    let mut long_weight_spans = HashMap::new();
    resolve_patterns(db, &[by], elements, |weight| {
        let mut copy_weight = |weight: &[u8]| {
            bytes.extend_from_slice(weight);
            bytes.len() - weight.len()..bytes.len()
        };
        let element = &elements[spans.len()][..];
        spans.push(weight.map(|weight| match weight.len() {
            ..MIN_SHARED_WEIGHT_LEN => copy_weight(weight),
            _ => long_weight_spans.entry(element).or_insert_with(|| copy_weight(weight)).clone(),
        }));
    });
    let get_weight = |index: usize| spans[index].clone().map(|span| &bytes[span]);
    let iter_weights = || (0..spans.len()).map(get_weight);
    // Weights often share a prefix. The eight bytes after it decide most comparisons.
    let common_prefix = iter_weights().flatten().reduce(|common_prefix, weight| {
        &common_prefix[..common_prefix
            .iter()
            .zip(weight)
            .take(MAX_PREFIX_LEN)
            .take_while(|(left, right)| left == right)
            .count()]
    });
    let ranks = iter_weights().map(|weight| {
        let mut rank = [0; 8];
        let remainder = weight
            .zip(common_prefix)
            .map_or(&[][..], |(weight, common_prefix)| &weight[common_prefix.len()..]);
        rank.iter_mut().zip(remainder).for_each(|(out, byte)| *out = *byte);
        u64::from_be_bytes(rank)
    });
    let compare_weights = |left: usize, right: usize| {
        if spans[left] == spans[right] { Ordering::Equal } else { get_weight(left).cmp(&get_weight(right)) }
    };
    let compare_elements = |left: usize, right: usize| elements[left][..].cmp(&elements[right]);
    let compare = |left, right| match compare_weights(left, right) {
        Ordering::Equal if is_total_order => compare_elements(left, right),
        ordering => ordering,
    };
    let order = sort_indexes(ranks, compare, options);
    let is_tie = |left, right| compare_weights(left, right).is_eq() && compare_elements(left, right).is_ne();
    // The first and the last element may also tie with one outside the LIMIT.
    let has_tie_with =
        |&boundary_index: &usize| (0..elements.len()).any(|index| is_tie(boundary_index, index));
    let has_ties = options.store.is_some()
        && matches!(by, Pattern::Key { .. })
        && (order.array_windows().any(|&[left, right]| is_tie(left, right))
            || order.first().into_iter().chain(order.last()).any(has_tie_with));
    (order, has_ties)
}
