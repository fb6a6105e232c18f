//! The commands for the expiry of members. All but SADDEX share their handlers with hashes.

use kvd_resp::Args;
use kvd_storage::types::{ExpiringElements, Set};

use super::remove_members;
use crate::commands::element_expiry::{
    ExpiringCollection, ExpiryOptions, ExpiryUpdate, OptionSyntax, Vocabulary, get_expiries, remove_expiries,
    replicate_removal, replicate_with_elements, set_expiries,
};
use crate::parse::ExpiryFormat;
use crate::{Change, Command, Context, KeyAccess, Result};

const MEMBERS_SYNTAX: &str = "key MEMBERS nummembers member [member ...]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("saddex", -5, saddex).key(1, KeyAccess::UPDATE).deny_oom().fast().prefetch_last_arg()
        .doc("key [MNX | MXX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL] MEMBERS nummembers member [member ...]",
            "Adds members together with their expiry."),
    Command::write("sexpire", -6, |cx, args| set_expiries::<Set>(cx, args, ExpiryFormat::Seconds)).key(1, KeyAccess::UPDATE).fast().prefetch_last_arg()
        .doc("key seconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]", "Sets the time to live of members in seconds."),
    Command::write("spexpire", -6, |cx, args| set_expiries::<Set>(cx, args, ExpiryFormat::Millis)).key(1, KeyAccess::UPDATE).fast().prefetch_last_arg()
        .doc("key milliseconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]", "Sets the time to live of members in milliseconds."),
    Command::write("sexpireat", -6, |cx, args| set_expiries::<Set>(cx, args, ExpiryFormat::UnixSeconds)).key(1, KeyAccess::UPDATE).fast().prefetch_last_arg()
        .doc("key unix-time-seconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]", "Sets the expiry of members to a Unix time in seconds."),
    Command::write("spexpireat", -6, |cx, args| set_expiries::<Set>(cx, args, ExpiryFormat::UnixMillis)).key(1, KeyAccess::UPDATE).fast().prefetch_last_arg()
        .doc("key unix-time-milliseconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]", "Sets the expiry of members to a Unix time in milliseconds."),
    Command::write("spersist", -5, remove_expiries::<Set>).key(1, KeyAccess::UPDATE).fast().prefetch_last_arg()
        .doc(MEMBERS_SYNTAX, "Removes the expiry of members."),
    Command::read("sttl", -5, |cx, args| get_expiries::<Set>(cx, args, ExpiryFormat::Seconds)).key(1, KeyAccess::READ).fast().prefetch_last_arg()
        .doc(MEMBERS_SYNTAX, "Returns the time to live of members in seconds."),
    Command::read("spttl", -5, |cx, args| get_expiries::<Set>(cx, args, ExpiryFormat::Millis)).key(1, KeyAccess::READ).fast().prefetch_last_arg()
        .doc(MEMBERS_SYNTAX, "Returns the time to live of members in milliseconds."),
    Command::read("sexpiretime", -5, |cx, args| get_expiries::<Set>(cx, args, ExpiryFormat::UnixSeconds)).key(1, KeyAccess::READ).fast().prefetch_last_arg()
        .doc(MEMBERS_SYNTAX, "Returns when members expire, in Unix seconds."),
    Command::read("spexpiretime", -5, |cx, args| get_expiries::<Set>(cx, args, ExpiryFormat::UnixMillis)).key(1, KeyAccess::READ).fast().prefetch_last_arg()
        .doc(MEMBERS_SYNTAX, "Returns when members expire, in Unix milliseconds."),
];

impl ExpiringCollection for Set {
    const VOCABULARY: Vocabulary = Vocabulary {
        keyword: "MEMBERS",
        noun: "member",
        count_name: "numMembers",
        remove_command: "SREM",
        expire_command: "SPEXPIREAT",
        remove_event: "srem",
        expire_event: "sexpire",
        persist_event: "spersist",
    };
}

fn saddex(cx: &mut Context, args: Args) -> Result {
    let ExpiryOptions { expiry_update, must_exist, elements: members, .. } =
        ExpiryOptions::parse::<Set>(args, OptionSyntax::Saddex, cx)?;
    let key = &args[1];
    cx.db.expire_elements::<Set>(key, members.iter());
    if let Some(must_exist) = must_exist {
        let set = cx.db.read_for_write::<Set>(key)?;
        if members.iter().any(|member| set.is_some_and(|set| set.contains(member)) != must_exist) {
            cx.reply.write_flag(false);
            return Ok(());
        }
    }
    let is_changed = match expiry_update.unwrap_or(ExpiryUpdate::Persist) {
        ExpiryUpdate::ExpireAt(deadline) if cx.db.has_passed(deadline as i64) => {
            let is_changed = remove_members(cx, key, members)? > 0;
            if is_changed {
                replicate_removal::<Set>(&mut cx.db, key, members.iter());
            }
            is_changed
        }
        expiry_update => add_members_with_expiry(cx, key, members, expiry_update)?,
    };
    cx.reply.write_flag(is_changed);
    Ok(())
}

/// Returns whether any member was added or its expiry changed.
fn add_members_with_expiry(
    cx: &mut Context,
    key: &[u8],
    members: Args,
    expiry_update: ExpiryUpdate,
) -> Result<bool> {
    let encoding_limits = cx.db.encoding_limits;
    let expiry = if let ExpiryUpdate::ExpireAt(deadline) = expiry_update { Some(deadline) } else { None };
    let mut has_replaced_expiry = false;
    let is_changed = cx.db.upsert(key, |set: &mut Set| {
        let mut changed_count = 0;
        for member in members.iter() {
            let old_expiry = set.get_expiry(member);
            if old_expiry.is_none_or(|old_expiry| old_expiry != expiry && expiry_update != ExpiryUpdate::Keep)
            {
                set.insert_with_expiry(member, expiry, &encoding_limits);
                has_replaced_expiry |= old_expiry.is_some();
                changed_count += 1;
            }
        }
        let change = Change::with_count("sadd", changed_count);
        Ok((changed_count > 0, if expiry.is_some() { change.with_second_event("sexpire") } else { change }))
    })?;
    let mut replicate = |leading_args: &[&[u8]]| {
        replicate_with_elements::<Set>(&mut cx.db, leading_args, members.len(), members.iter())
    };
    match expiry {
        _ if !is_changed => {}
        Some(deadline) => {
            replicate(&[b"SADDEX", key, b"PXAT", itoa::Buffer::new().format(deadline).as_bytes()])
        }
        None if has_replaced_expiry => replicate(&[b"SADDEX", key]),
        None => cx.db.replicate([b"SADD", key].into_iter().chain(members.iter())),
    }
    Ok(is_changed)
}
