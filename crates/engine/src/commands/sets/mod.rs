//! Sets.

mod cardinality;
pub mod expiry;
mod operations;
mod random;

use kvd_resp::{Args, Reply};
use kvd_storage::types::{Element, ExpiringElements, Set, UnexpiredMembers};

use super::scan::ScanOptions;
use crate::{Change, Command, Context, Db, KeyAccess, Result, parse};
use operations::{compute_difference, compute_intersection, compute_union};

const MEMBERS_SYNTAX: &str = "key member [member ...]";

pub const COMMANDS: &[Command] = &[
    Command::write("sadd", -3, sadd)
        .prefetch_last_arg()
        .deny_oom()
        .fast()
        .key(1, KeyAccess::INSERT)
        .doc(MEMBERS_SYNTAX, "Adds members to a set."),
    Command::write("srem", -3, srem)
        .prefetch_last_arg()
        .fast()
        .key(1, KeyAccess::DELETE)
        .doc(MEMBERS_SYNTAX, "Removes members from a set."),
    Command::write("smove", 4, smove)
        .fast()
        .key(1, KeyAccess::POP)
        .key(2, KeyAccess::INSERT)
        .doc("source destination member", "Moves a member from one set to another."),
    Command::write("spop", -2, random::spop)
        .fast()
        .key(1, KeyAccess::POP)
        .doc("key [count]", "Pops random members from a set."),
    Command::read("scard", 2, scard)
        .fast()
        .key(1, KeyAccess::METADATA)
        .doc("key", "Counts the members of a set."),
    Command::read("sismember", -3, sismember)
        .prefetch_last_arg()
        .fast()
        .key(1, KeyAccess::METADATA)
        .doc("key member [XX]", "Checks whether a set has a member. With XX, a missing key gives -1."),
    Command::read("smismember", -3, smismember)
        .prefetch_last_arg()
        .fast()
        .key(1, KeyAccess::READ)
        .doc(MEMBERS_SYNTAX, "Checks whether a set has each of several members."),
    Command::read("smembers", 2, smembers)
        .timed_by_value_size()
        .key(1, KeyAccess::READ)
        .doc("key", "Lists the members of a set."),
    Command::read("srandmember", -2, random::srandmember)
        .timed_by_value_size()
        .key(1, KeyAccess::READ)
        .doc("key [count]", "Returns random members of a set; with a negative count, they may repeat."),
    Command::read("sscan", -3, sscan)
        .key(1, KeyAccess::READ)
        .doc("key cursor [MATCH pattern] [COUNT count]", "Iterates over the members of a set."),
    with_read_keys(
        Command::read("sinter", -2, |cx, args| operations::reply_with_result(cx, args, compute_intersection)),
        "Returns the intersection of sets.",
    ),
    with_read_keys(
        Command::read("sunion", -2, |cx, args| operations::reply_with_result(cx, args, compute_union)),
        "Returns the union of sets.",
    ),
    with_read_keys(
        Command::read("sdiff", -2, |cx, args| operations::reply_with_result(cx, args, compute_difference)),
        "Returns the difference of the first set and the others.",
    ),
    with_store_keys(
        Command::write("sinterstore", -3, |cx, args| {
            operations::store_result(cx, args, compute_intersection, u64::min, "sinterstore")
        }),
        "Stores the intersection of sets.",
    ),
    with_store_keys(
        Command::write("sunionstore", -3, |cx, args| {
            operations::store_result(cx, args, compute_union, u64::max, "sunionstore")
        }),
        "Stores the union of sets.",
    ),
    with_store_keys(
        Command::write("sdiffstore", -3, |cx, args| {
            operations::store_result(cx, args, compute_difference, u64::min, "sdiffstore")
        }),
        "Stores the difference of the first set and the others.",
    ),
    Command::read("sintercard", -3, cardinality::sintercard)
        .counted_keys(1, KeyAccess::READ)
        .doc("numkeys key [key ...] [LIMIT limit]", "Returns the size of the intersection of sets."),
    Command::read("sunioncard", -3, cardinality::sunioncard)
        .counted_keys(1, KeyAccess::READ)
        .doc("numkeys key [key ...] [APPROX] [LIMIT limit]", "Returns the size of the union of sets."),
    Command::read("sdiffcard", -3, cardinality::sdiffcard).counted_keys(1, KeyAccess::READ).doc(
        "numkeys key [key ...] [LIMIT limit]",
        "Returns the size of the difference of the first set and the others.",
    ),
];

const fn with_read_keys(command: Command, summary: &'static str) -> Command {
    command.keys(1, -1, 1, KeyAccess::READ).doc("key [key ...]", summary)
}

const fn with_store_keys(command: Command, summary: &'static str) -> Command {
    let command = command.deny_oom().key(1, KeyAccess::OVERWRITE).keys(2, -1, 1, KeyAccess::READ);
    command.doc("destination key [key ...]", summary)
}

/// [`Db::read`] for a set, without its expired members.
#[inline]
fn read_members<'a>(db: &'a mut Db, key: &[u8]) -> Result<Option<UnexpiredMembers<'a>>> {
    let now = db.get_element_expiry_time();
    Ok(db.read(key)?.map(|set| UnexpiredMembers::new(set, now)))
}

/// [`read_members`] for several keys at once.
fn read_all_members<'a>(db: &'a mut Db, keys: Args) -> Result<Vec<Option<UnexpiredMembers<'a>>>> {
    let now = db.get_element_expiry_time();
    Ok(db.read_all(keys)?.into_iter().map(|set| set.map(|set| UnexpiredMembers::new(set, now))).collect())
}

/// Returns the number of members removed.
#[inline]
fn remove_members(cx: &mut Context, key: &[u8], members: Args) -> Result<usize> {
    let removed_count = cx.db.update(key, |set: &mut Set| {
        let removed_count = members.iter().filter(|member| set.remove(member)).count();
        Ok((removed_count, Change::with_count("srem", removed_count)))
    });
    Ok(removed_count?.unwrap_or(0))
}

fn sadd(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let members = args.skip(2);
    let encoding_limits = cx.db.encoding_limits;
    cx.db.expire_elements::<Set>(key, members.iter());
    let added_count = cx.db.upsert(key, |set: &mut Set| {
        let added_count = members.iter().filter(|member| set.insert(member, &encoding_limits)).count();
        Ok((added_count, Change::with_count("sadd", added_count)))
    })?;
    cx.reply.write_count(added_count);
    Ok(())
}

fn srem(cx: &mut Context, args: Args) -> Result {
    cx.db.expire_elements::<Set>(&args[1], args.skip(2).iter());
    remove_members(cx, &args[1], args.skip(2)).map(|removed_count| cx.reply.write_count(removed_count))
}

fn smove(cx: &mut Context, args: Args) -> Result {
    let source = &args[1];
    let destination = &args[2];
    let member = &args[3];
    cx.db.expire_elements::<Set>(source, [member].into_iter());
    cx.db.expire_elements::<Set>(destination, [member].into_iter());
    let is_member = match cx.db.read_for_write::<Set>(source)?.map(|set| set.get_expiry(member)) {
        None => false,
        Some(expiry) if source == destination => expiry.is_some(),
        Some(expiry) => {
            cx.db.read_for_write::<Set>(destination)?;
            if let Some(expiry) = expiry {
                remove_members(cx, source, args.skip(3))?;
                add_moved_member(&mut cx.db, destination, member, expiry)?;
            }
            expiry.is_some()
        }
    };
    cx.reply.write_flag(is_member);
    Ok(())
}

/// The member has its `expiry` from the source, even if the destination had it with another.
fn add_moved_member(db: &mut Db, key: &[u8], member: &[u8], expiry: Option<u64>) -> Result {
    let encoding_limits = db.encoding_limits;
    db.upsert(key, |set: &mut Set| {
        let is_new = set.insert(member, &encoding_limits);
        let change = match (expiry, is_new) {
            (None, true) => return Ok(((), Change::new("sadd"))),
            (None, false) if set.get_expiry(member) == Some(None) => return Ok(((), Change::NONE)),
            (None, false) => Change::new("spersist"),
            (Some(_), true) => Change::new("sadd").with_second_event("sexpire"),
            (Some(_), false) => Change::new("sexpire"),
        };
        set.set_expiry(member, expiry, &encoding_limits);
        Ok(((), change))
    })
}

fn scard(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_count(cx.db.read(&args[1])?.map_or(0, Set::len));
    Ok(())
}

fn sismember(cx: &mut Context, args: Args) -> Result {
    let must_exist = parse::parse_trailing_flag(args.skip(3), b"xx")?;
    match read_members(&mut cx.db, &args[1])? {
        None if must_exist => cx.reply.write_int(-1),
        set => cx.reply.write_flag(set.is_some_and(|set| set.contains(&args[2]))),
    }
    Ok(())
}

fn smismember(cx: &mut Context, args: Args) -> Result {
    let set = read_members(&mut cx.db, &args[1])?;
    cx.reply.begin_array(args.len() - 2);
    args.skip(2).iter().for_each(|member| cx.reply.write_flag(set.is_some_and(|set| set.contains(member))));
    Ok(())
}

fn write_members(reply: &mut Reply, set: Option<&Set>) {
    reply.begin_set(set.map_or(0, Set::len));
    set.inspect(|set| set.for_each(|member| reply.write_bulk(member)));
}

fn smembers(cx: &mut Context, args: Args) -> Result {
    match read_members(&mut cx.db, &args[1])? {
        Some(members) if members.as_complete_set().is_none() => {
            cx.reply.begin_set(members.count_up_to(usize::MAX));
            members.iter().for_each(|member| cx.reply.write_bulk(member));
        }
        members => write_members(&mut cx.reply, members.and_then(UnexpiredMembers::as_complete_set)),
    }
    Ok(())
}

fn sscan(cx: &mut Context, args: Args) -> Result {
    let cursor = ScanOptions::parse_cursor(&args[2])?;
    let set = read_members(&mut cx.db, &args[1])?;
    // If the key does not exist, Redis does not validate the options.
    ScanOptions::parse(args.skip(if set.is_some() { 3 } else { args.len() }), b"")?.write_reply(
        &mut cx.reply,
        cursor,
        |cursor, page| {
            let visit = |member: Option<Element>| match member {
                Some(member) => page.add(&member, None),
                None => page.skip(),
            };
            set.map_or(0, |set| set.scan(cursor, visit))
        },
    );
    Ok(())
}
