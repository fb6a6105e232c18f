//! The commands that set and read the expiry of hash fields and of set members. They are replicated with
//! absolute times, or as a removal if the deadline has passed.

mod options;

use kvd_resp::{Args, Reply};
use kvd_storage::types::{ExpiringElements, ValueType};

use self::options::ExpireArgs;
pub use self::options::{ExpiryOptions, ExpiryUpdate, OptionSyntax, parse_element_names};
use crate::parse::ExpiryFormat;
use crate::{Change, Context, Db, Result};

const NO_ELEMENT: i64 = -2;
const NO_EXPIRY: i64 = -1;
const UNCHANGED: i64 = 0;
const CHANGED: i64 = 1;
const DELETED: i64 = 2;

/// The words in which the commands of hashes and of sets differ.
pub struct Vocabulary {
    /// The keyword that precedes the list of elements.
    pub keyword: &'static str,
    /// What error messages call an element.
    pub noun: &'static str,
    /// What error messages call the number of elements.
    pub count_name: &'static str,
    pub remove_command: &'static str,
    /// The command that sets an expiry in Unix milliseconds.
    pub expire_command: &'static str,
    pub remove_event: &'static str,
    pub expire_event: &'static str,
    pub persist_event: &'static str,
}

/// A hash or a set.
pub trait ExpiringCollection: ValueType + ExpiringElements {
    const VOCABULARY: Vocabulary;
}

/// If `parsed` is an error and `key` is not a `T`, returns the type error instead, as Redis does.
pub fn prioritize_type_error<T: ValueType, R>(db: &mut Db, key: &[u8], parsed: Result<R>) -> Result<R> {
    parsed.or_else(|error| db.read_for_write::<T>(key).and(Err(error)))
}

/// Writes an array with one item for each of `names`, and returns whether any element changed. `edit` writes
/// an element's item and returns whether it changed the element. If it returns `None`, `write_missing` writes
/// the item.
pub fn edit_elements<'a, T: ValueType>(
    cx: &mut Context,
    key: &[u8],
    names: Args<'a>,
    event: &'static str,
    write_missing: fn(&mut Reply),
    mut edit: impl FnMut(&mut T, &'a [u8], &mut Reply) -> Option<bool>,
) -> Result<bool> {
    cx.db.expire_elements::<T>(key, names.iter());
    cx.reply.begin_array(names.len());
    let changed_count = cx.db.update(key, |collection: &mut T| {
        let mut changed_count = 0;
        for name in names.iter() {
            match edit(collection, name, &mut cx.reply) {
                Some(has_changed) => changed_count += usize::from(has_changed),
                None => write_missing(&mut cx.reply),
            }
        }
        Ok((changed_count, Change::with_count(event, changed_count)))
    })?;
    if changed_count.is_none() {
        names.iter().for_each(|_| write_missing(&mut cx.reply));
    }
    Ok(changed_count > Some(0))
}

fn write_no_element(reply: &mut Reply) {
    reply.write_int(NO_ELEMENT);
}

/// Replicates `leading_args`, then FIELDS or MEMBERS, `element_count` and `elements`.
pub fn replicate_with_elements<'a, T: ExpiringCollection>(
    db: &mut Db,
    leading_args: &[&[u8]],
    element_count: usize,
    elements: impl Iterator<Item = &'a [u8]> + Clone,
) {
    let mut buffer = itoa::Buffer::new();
    let header = [T::VOCABULARY.keyword, buffer.format(element_count)].map(str::as_bytes);
    #[expect(clippy::map_identity, reason = "it shortens the lifetime to that of the other arguments")]
    db.replicate(leading_args.iter().copied().chain(header).chain(elements.map(|arg| arg)));
}

pub fn replicate_deadline<'a, T: ExpiringCollection>(
    db: &mut Db,
    key: &[u8],
    deadline: u64,
    names: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
) {
    let mut buffer = itoa::Buffer::new();
    let leading_args = [T::VOCABULARY.expire_command.as_bytes(), key, buffer.format(deadline).as_bytes()];
    replicate_with_elements::<T>(db, &leading_args, names.len(), names);
}

pub fn replicate_removal<'a, T: ExpiringCollection>(
    db: &mut Db,
    key: &'a [u8],
    names: impl Iterator<Item = &'a [u8]> + Clone,
) {
    db.replicate([T::VOCABULARY.remove_command.as_bytes(), key].into_iter().chain(names));
}

/// HEXPIRE, SEXPIRE and their variants.
pub fn set_expiries<T: ExpiringCollection>(cx: &mut Context, args: Args, unit: ExpiryFormat) -> Result {
    let key = &args[1];
    let parsed = ExpireArgs::parse::<T>(args, unit, cx);
    let ExpireArgs { deadline, condition, names } = prioritize_type_error::<T, _>(&mut cx.db, key, parsed)?;
    let has_passed = cx.db.has_passed(deadline as i64);
    let is_replicating = cx.db.is_replicating();
    let event = if has_passed { T::VOCABULARY.remove_event } else { T::VOCABULARY.expire_event };
    let mut changed_names = Vec::new();
    let encoding_limits = cx.db.encoding_limits;
    edit_elements(cx, key, names, event, write_no_element, |collection: &mut T, name, reply| {
        if !condition.is_satisfied(collection.get_expiry(name)?, deadline) {
            reply.write_int(UNCHANGED);
            return Some(false);
        }
        if has_passed {
            collection.remove_element(name);
            reply.write_int(DELETED);
        } else {
            collection.set_expiry(name, Some(deadline), &encoding_limits);
            reply.write_int(CHANGED);
        }
        changed_names.extend(is_replicating.then_some(name));
        Some(true)
    })?;
    match changed_names.iter().copied() {
        names if names.len() == 0 => {}
        names if has_passed => replicate_removal::<T>(&mut cx.db, key, names),
        names => replicate_deadline::<T>(&mut cx.db, key, deadline, names),
    }
    Ok(())
}

/// HPERSIST and SPERSIST.
pub fn remove_expiries<T: ExpiringCollection>(cx: &mut Context, args: Args) -> Result {
    let names = prioritize_type_error::<T, _>(&mut cx.db, &args[1], parse_element_names::<T>(args))?;
    let encoding_limits = cx.db.encoding_limits;
    let event = T::VOCABULARY.persist_event;
    edit_elements(cx, &args[1], names, event, write_no_element, |collection: &mut T, name, reply| {
        let had_expiry = collection.get_expiry(name)?.is_some();
        collection.set_expiry(name, None, &encoding_limits);
        reply.write_int(if had_expiry { CHANGED } else { NO_EXPIRY });
        Some(had_expiry)
    })
    .map(drop)
}

/// HTTL, STTL and their variants.
pub fn get_expiries<T: ExpiringCollection>(cx: &mut Context, args: Args, unit: ExpiryFormat) -> Result {
    let clock = cx.db.get_expiry_clock();
    let now = cx.db.get_element_expiry_time();
    let collection = cx.db.read::<T>(&args[1])?;
    let names = parse_element_names::<T>(args)?;
    // An element's TTL in seconds is rounded up, unlike a key's.
    let convert_deadline = |deadline: u64| match unit {
        ExpiryFormat::Seconds => deadline.saturating_sub(clock.now).div_ceil(1000) as i64,
        ExpiryFormat::UnixSeconds => clock.convert_to_client(deadline).div_ceil(1000) as i64,
        _ => unit.convert_deadline(deadline, clock),
    };
    cx.reply.begin_array(names.len());
    for name in names.iter() {
        cx.reply.write_int(match collection.and_then(|collection| collection.get_expiry(name)) {
            Some(None) => NO_EXPIRY,
            Some(Some(deadline)) if deadline >= now => convert_deadline(deadline),
            _ => NO_ELEMENT,
        });
    }
    Ok(())
}
