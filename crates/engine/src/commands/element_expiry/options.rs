//! The arguments of the commands that name their elements after FIELDS or MEMBERS.

use kvd_resp::{Args, parse_i64};

use super::{ExpiringCollection, Vocabulary};
use crate::parse::{self, ExpiryFormat, to_keyword, truncate_for_error};
use crate::{Context, Error, Result, err};

/// The latest element expiry that Redis accepts, in the year 4199. Valkey has no limit, so a master has none.
const MAX_DEADLINE: i64 = (1 << 46) - 1;

const TOO_FEW_ARGUMENTS: Error = Error::new("ERR wrong number of arguments");

/// The names in `key FIELDS numfields field [field ...]`, or in the same with MEMBERS.
pub fn parse_element_names<T: ExpiringCollection>(args: Args) -> Result<Args> {
    let Vocabulary { keyword, noun, .. } = T::VOCABULARY;
    if !args[2].eq_ignore_ascii_case(keyword.as_bytes()) {
        return Err(err!("Mandatory argument {keyword} is missing or not at the right position"));
    }
    match parse_i64(&args[3]) {
        None | Some(..=0) => Err(err!("Number of {noun}s must be a positive integer")),
        Some(element_count) if element_count as usize == args.len() - 4 => Ok(args.skip(4)),
        Some(_) => Err(err!("The `num{noun}s` parameter must match the number of arguments")),
    }
}

/// Removes a count, and `args_per_element` arguments for each element, from the front of `remaining_args`.
fn take_elements<'a>(
    remaining_args: &mut Args<'a>,
    args_per_element: usize,
    make_invalid_count_error: impl FnOnce() -> Error,
) -> Result<Args<'a>> {
    let element_count = remaining_args
        .pop_front()
        .and_then(parse_i64)
        .filter(|element_count| (1..=i32::MAX.into()).contains(element_count));
    let len = element_count.ok_or_else(make_invalid_count_error)? as usize * args_per_element;
    let elements =
        (len <= remaining_args.len()).then(|| remaining_args.slice(0..len)).ok_or(TOO_FEW_ARGUMENTS)?;
    *remaining_args = remaining_args.skip(len);
    Ok(elements)
}

fn parse_deadline(unit: ExpiryFormat, arg: &[u8], cx: &Context, command: &[u8]) -> Result<u64> {
    let amount = parse::parse_int(arg)?;
    if amount < 0 {
        return Err(Error::new("ERR invalid expire time, must be >= 0"));
    }
    let deadline = unit
        .resolve_deadline(amount, cx.db.get_expiry_clock())
        .filter(|&deadline| deadline <= MAX_DEADLINE || cx.is_from_stream());
    deadline.map(|deadline| deadline as u64).ok_or_else(|| ExpiryFormat::build_invalid_time_error(command))
}

fn make_unknown_argument_error(arg: &[u8]) -> Error {
    err!("unknown argument: {}", truncate_for_error(arg))
}

/// NX, XX, GT and LT. The default is satisfied by any expiry.
#[derive(Clone, Copy, Default)]
pub struct ExpiryCondition {
    has_nx: bool,
    has_xx: bool,
    has_gt: bool,
    has_lt: bool,
}

impl ExpiryCondition {
    /// An element without an expiry counts as having an infinite TTL.
    pub fn is_satisfied(self, old: Option<u64>, new: u64) -> bool {
        match old {
            Some(old) => !(self.has_nx || (self.has_gt && new <= old) || (self.has_lt && new >= old)),
            None => !(self.has_xx || self.has_gt),
        }
    }

    fn count_flags(self) -> usize {
        [self.has_nx, self.has_xx, self.has_gt, self.has_lt].into_iter().map(usize::from).sum()
    }
}

/// The arguments of HEXPIRE, HPEXPIRE, HEXPIREAT and HPEXPIREAT, and of their equivalents for sets.
pub struct ExpireArgs<'a> {
    pub deadline: u64,
    pub condition: ExpiryCondition,
    pub names: Args<'a>,
}

impl<'a> ExpireArgs<'a> {
    pub fn parse<T: ExpiringCollection>(args: Args<'a>, unit: ExpiryFormat, cx: &Context) -> Result<Self> {
        let Vocabulary { keyword, noun, count_name, .. } = T::VOCABULARY;
        let deadline = parse_deadline(unit, &args[2], cx, &args[0])?;
        let mut remaining_args = args.skip(3);
        let mut names = None;
        let mut condition = ExpiryCondition::default();
        while let Some(arg) = remaining_args.pop_front() {
            match &*to_keyword(arg) {
                b"nx" => condition.has_nx = true,
                b"xx" => condition.has_xx = true,
                b"gt" => condition.has_gt = true,
                b"lt" => condition.has_lt = true,
                _ if !arg.eq_ignore_ascii_case(keyword.as_bytes()) => {
                    return Err(make_unknown_argument_error(arg));
                }
                _ if names.is_some() => return Err(err!("{keyword} keyword specified multiple times")),
                _ if remaining_args.len() < 2 => {
                    return Err(err!("{keyword} requires at least num{noun}s and one {noun} argument"));
                }
                _ => {
                    let make_invalid_count_error =
                        || err!("Parameter `{count_name}` should be greater than 0");
                    names = Some(take_elements(&mut remaining_args, 1, make_invalid_count_error)?);
                }
            }
        }
        let names = names.ok_or_else(|| err!("missing {keyword} argument"))?;
        // Valkey accepts XX together with GT or LT, and replicates them.
        if condition.count_flags() > 1 && !cx.is_from_stream() {
            return Err(Error::new("ERR Multiple condition flags specified"));
        }
        Ok(Self { deadline, condition, names })
    }
}

/// How a command changes an element's expiry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpiryUpdate {
    Keep,
    Persist,
    ExpireAt(u64),
}

/// The commands that [`ExpiryOptions`] parses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OptionSyntax {
    Hgetex,
    Hsetex,
    Saddex,
}

/// The arguments of HGETEX, HSETEX and SADDEX.
pub struct ExpiryOptions<'a> {
    pub expiry_update: Option<ExpiryUpdate>,
    /// FXX and MXX are true, and FNX and MNX false.
    pub must_exist: Option<bool>,
    /// XX is true and NX false.
    pub key_must_exist: Option<bool>,
    /// Element names, or for HSETEX alternating names and values.
    pub elements: Args<'a>,
}

impl<'a> ExpiryOptions<'a> {
    pub fn parse<T: ExpiringCollection>(args: Args<'a>, syntax: OptionSyntax, cx: &Context) -> Result<Self> {
        let Vocabulary { keyword: list_keyword, noun, .. } = T::VOCABULARY;
        let is_hsetex = syntax == OptionSyntax::Hsetex;
        let is_hgetex = syntax == OptionSyntax::Hgetex;
        let mut remaining_args = args.skip(2);
        let mut elements = None;
        let mut expiry_update = None;
        let mut must_exist = None;
        let mut key_must_exist = None;
        let ttl_keyword = if is_hgetex { "PERSIST" } else { "KEEPTTL" };
        while let Some(arg) = remaining_args.pop_front() {
            let keyword = to_keyword(arg);
            let unit = ExpiryFormat::from_keyword(&keyword);
            match &*keyword {
                _ if arg.eq_ignore_ascii_case(list_keyword.as_bytes()) => {
                    if elements.is_some() {
                        return Err(err!("{list_keyword} keyword specified multiple times"));
                    }
                    if remaining_args.is_empty() {
                        return Err(Error::wrong_arity(&truncate_for_error(&args[0]).to_lowercase()));
                    }
                    let args_per_element = 1 + usize::from(is_hsetex);
                    elements = Some(take_elements(&mut remaining_args, args_per_element, || {
                        err!("invalid number of {noun}s")
                    })?);
                }
                // The prefix is F for fields, and M for members.
                [prefix, condition @ (b'n' | b'x'), b'x'] if !is_hgetex && *prefix == noun.as_bytes()[0] => {
                    if must_exist.replace(*condition == b'x').is_some() {
                        return Err(err!(
                            "Only one of {0}XX or {0}NX arguments can be specified",
                            &list_keyword[..1]
                        ));
                    }
                }
                condition @ (b"nx" | b"xx") if is_hsetex => {
                    if key_must_exist.replace(condition == b"xx") == Some(condition == b"nx") {
                        return Err(Error::new("ERR Only one of XX or NX arguments can be specified"));
                    }
                }
                _ if unit.is_none() && !arg.eq_ignore_ascii_case(ttl_keyword.as_bytes()) => {
                    return Err(make_unknown_argument_error(arg));
                }
                // Valkey accepts a repeated option, and replicates it.
                _ if expiry_update.is_some() && !cx.is_from_stream() => {
                    return Err(err!(
                        "Only one of EX, PX, EXAT, PXAT or {ttl_keyword} arguments can be specified"
                    ));
                }
                _ => {
                    expiry_update = Some(match unit {
                        Some(unit) => {
                            let amount =
                                remaining_args.pop_front().ok_or(Error::new("ERR missing expire time"))?;
                            ExpiryUpdate::ExpireAt(parse_deadline(unit, amount, cx, &args[0])?)
                        }
                        None if is_hgetex => ExpiryUpdate::Persist,
                        None => ExpiryUpdate::Keep,
                    });
                }
            }
        }
        let elements = elements.ok_or_else(|| err!("missing {list_keyword} argument"))?;
        Ok(Self { expiry_update, must_exist, key_must_exist, elements })
    }
}
