//! HGETEX and HSETEX, and what the expiry commands that hashes share with sets need to know about hashes.

use kvd_resp::{Args, Reply};
use kvd_storage::types::{ExpiringElements, Field, Hash};

use super::{delete_fields, get_and_delete, get_values};
use crate::commands::element_expiry::{
    ExpiringCollection, ExpiryOptions, ExpiryUpdate, OptionSyntax, Vocabulary, edit_elements,
    prioritize_type_error, replicate_deadline, replicate_removal, replicate_with_elements,
};
use crate::{Change, Context, Result};

impl ExpiringCollection for Hash {
    const VOCABULARY: Vocabulary = Vocabulary {
        keyword: "FIELDS",
        noun: "field",
        count_name: "numFields",
        remove_command: "HDEL",
        expire_command: "HPEXPIREAT",
        remove_event: "hdel",
        expire_event: "hexpire",
        persist_event: "hpersist",
    };
}

pub fn hgetex(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let parsed = ExpiryOptions::parse::<Hash>(args, OptionSyntax::Hgetex, cx);
    let ExpiryOptions { expiry_update, elements: names, .. } =
        prioritize_type_error::<Hash, _>(&mut cx.db, key, parsed)?;
    let (event, expiry) = match expiry_update.unwrap_or(ExpiryUpdate::Keep) {
        ExpiryUpdate::Keep => return get_values(cx, key, names),
        ExpiryUpdate::ExpireAt(deadline) if cx.db.has_passed(deadline as i64) => {
            return get_and_delete(cx, key, names);
        }
        ExpiryUpdate::ExpireAt(deadline) => ("hexpire", Some(deadline)),
        ExpiryUpdate::Persist => ("hpersist", None),
    };
    let encoding_limits = cx.db.encoding_limits;
    let has_changed =
        edit_elements::<Hash>(cx, key, names, event, Reply::write_null, |hash, name, reply| {
            let field = hash.get(name)?;
            let has_changed = field.expiry.or(expiry).is_some();
            reply.write_bulk(field.value);
            hash.set_expiry(name, expiry, &encoding_limits);
            Some(has_changed)
        })?;
    match expiry {
        _ if !has_changed => {}
        Some(deadline) => replicate_deadline::<Hash>(&mut cx.db, key, deadline, names.iter()),
        None => replicate_with_elements::<Hash>(&mut cx.db, &[b"HPERSIST", key], names.len(), names.iter()),
    }
    Ok(())
}

pub fn hsetex(cx: &mut Context, args: Args) -> Result {
    let ExpiryOptions { expiry_update, must_exist, key_must_exist, elements: fields } =
        ExpiryOptions::parse::<Hash>(args, OptionSyntax::Hsetex, cx)?;
    let key = &args[1];
    let expiry_update = expiry_update.unwrap_or(ExpiryUpdate::Persist);
    let encoding_limits = cx.db.encoding_limits;
    let names = fields.iter_pairs().map(|(name, _)| name);
    let has_passed =
        matches!(expiry_update, ExpiryUpdate::ExpireAt(deadline) if cx.db.has_passed(deadline as i64));
    let expiry = match expiry_update {
        ExpiryUpdate::ExpireAt(deadline) if !has_passed => Some(deadline),
        _ => None,
    };
    cx.db.expire_elements::<Hash>(key, names.clone());
    let is_set = cx.db.upsert(key, |hash: &mut Hash| {
        if key_must_exist == Some(hash.is_empty())
            || must_exist
                .is_some_and(|expected| names.clone().any(|name| hash.get(name).is_some() != expected))
        {
            return Ok((false, Change::NONE));
        }
        for (name, value) in fields.iter_pairs() {
            let expiry = if expiry_update == ExpiryUpdate::Keep {
                hash.get(name).and_then(|old_field| old_field.expiry)
            } else {
                expiry
            };
            hash.insert(Field { name, value, expiry }, &encoding_limits);
        }
        let change = Change::with_count("hset", names.len());
        Ok((true, if expiry.is_some() { change.with_second_event("hexpire") } else { change }))
    })?;
    cx.reply.write_flag(is_set);
    let mut replicate = |leading_args: &[&[u8]]| {
        replicate_with_elements::<Hash>(&mut cx.db, leading_args, names.len(), fields.iter())
    };
    match expiry_update {
        _ if !is_set => {}
        _ if has_passed => {
            delete_fields(&mut cx.db, key, names.clone())?;
            replicate_removal::<Hash>(&mut cx.db, key, names);
        }
        ExpiryUpdate::ExpireAt(deadline) => {
            replicate(&[b"HSETEX", key, b"PXAT", itoa::Buffer::new().format(deadline).as_bytes()])
        }
        ExpiryUpdate::Keep => replicate(&[b"HSETEX", key, b"KEEPTTL"]),
        ExpiryUpdate::Persist => replicate(&[b"HSETEX", key]),
    }
    Ok(())
}
