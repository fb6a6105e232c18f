//! Commands for keys of any type.

use kvd_resp::{Args, Reply};
use kvd_storage::Entry;
use kvd_storage::types::module::KeyLocation;

use super::databases::parse_database_index;
use crate::parse::{self, to_keyword};
use crate::{Command, Context, Db, Error, KeyAccess, KeyspaceEvent, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("del", -2, del).keys(1, -1, 1, KeyAccess::REMOVE).batch_timed()
        .doc("key [key ...]", "Deletes keys. Large values are freed in the background."),
    Command::write("unlink", -2, del).keys(1, -1, 1, KeyAccess::REMOVE).fast()
        .doc("key [key ...]", "The same as DEL."),
    Command::read("exists", -2, exists).keys(1, -1, 1, KeyAccess::METADATA).fast()
        .doc("key [key ...]", "Counts the keys that exist."),
    Command::read("touch", -2, touch).keys(1, -1, 1, KeyAccess::METADATA).fast()
        .doc("key [key ...]", "Updates the access time of keys, and counts those that exist."),
    Command::read("type", 2, key_type).key(1, KeyAccess::METADATA).fast()
        .doc("key", "Returns the type of a key's value."),
    Command::read("randomkey", 1, randomkey)
        .doc("", "Returns a random key."),
    Command::write("rename", 3, rename).key(1, KeyAccess::POP).key(2, KeyAccess::OVERWRITE).batch_timed()
        .doc("key newkey", "Renames a key, overwriting the destination."),
    Command::write("renamenx", 3, renamenx).key(1, KeyAccess::POP).key(2, KeyAccess::CREATE).fast()
        .doc("key newkey", "Renames a key unless the destination exists."),
    Command::write("move", -3, move_key).key(1, KeyAccess::READ_UPDATE).fast()
        .doc("key db [REPLACE]", "Moves a key to another database."),
    Command::write("copy", -3, copy).key(1, KeyAccess::READ).key(2, KeyAccess::OVERWRITE).deny_oom().batch_timed()
        .doc("source destination [DB destination-db] [REPLACE]", "Copies a key."),
];

const SAME_KEY: Error = Error::new("ERR source and destination objects are the same");

#[inline]
fn count_keys(cx: &mut Context, args: Args, predicate: impl Fn(&mut Db, &[u8]) -> bool) -> Result {
    let keys = args.skip(1);
    let mut key_count = 0;
    cx.db.for_each_key(keys, 1, |db, index| key_count += usize::from(predicate(db, &keys[index])));
    cx.reply.write_count(key_count);
    Ok(())
}

fn del(cx: &mut Context, args: Args) -> Result {
    count_keys(cx, args, |db, key| db.remove(key, KeyspaceEvent::DEL))
}

fn exists(cx: &mut Context, args: Args) -> Result {
    count_keys(cx, args, |db, key| db.lookup_metadata(key).is_some())
}

fn touch(cx: &mut Context, args: Args) -> Result {
    let was_suspended = std::mem::take(&mut cx.db.access_tracker.is_suspended);
    let result = count_keys(cx, args, |db, key| db.lookup(key).is_some());
    cx.db.access_tracker.is_suspended = was_suspended;
    result
}

fn key_type(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_status(&*cx.db.lookup_metadata(&args[1]).map_or("none".into(), Entry::type_name));
    Ok(())
}

fn randomkey(cx: &mut Context, _: Args) -> Result {
    choose_random_key(cx, |reply, key| reply.write_bulk(key)).unwrap_or_else(|| cx.reply.write_null());
    Ok(())
}

/// Calls `visit` with the reply and a random key of the selected database, if it has any.
pub(crate) fn choose_random_key<R>(
    cx: &mut Context,
    visit: impl FnOnce(&mut Reply, &[u8]) -> R,
) -> Option<R> {
    // If expired keys cannot be removed, as on a replica, the result may be an expired key, as in Redis.
    let mut remaining_attempts = 100;
    while let Some(entry) = cx.db.database().choose_random(&mut cx.rng) {
        if cx.db.is_live(entry) || remaining_attempts == 0 {
            return Some(visit(&mut cx.reply, entry.key()));
        }
        let key = entry.key().to_vec();
        let len = cx.db.database().key_count();
        cx.db.remove_expired_key(&key);
        remaining_attempts -= usize::from(cx.db.database().key_count() == len);
    }
    None
}

/// Returns whether the key now has the new name.
fn rename_key(db: &mut Db, args: Args, should_replace: bool) -> Result<bool> {
    let key = &args[1];
    let new_key = &args[2];
    let renamed_entry = db.lookup_for_write(key).ok_or(Error::NO_SUCH_KEY)?.with_key(new_key);
    if key == new_key || (!should_replace && db.lookup_for_write(new_key).is_some()) {
        return Ok(should_replace);
    }
    let access = renamed_entry.access();
    db.put_as_new(new_key, renamed_entry);
    db.remove(key, KeyspaceEvent::generic("rename_from"));
    db.signal_modified_key(new_key, KeyspaceEvent::generic("rename_to"));
    db.set_access(new_key, access);
    Ok(true)
}

fn rename(cx: &mut Context, args: Args) -> Result {
    rename_key(&mut cx.db, args, true)?;
    cx.reply.write_ok();
    Ok(())
}

fn renamenx(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_flag(rename_key(&mut cx.db, args, false)?);
    Ok(())
}

fn move_key(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let should_replace = parse::parse_trailing_flag(args.skip(3), b"replace")?;
    let target_db = parse_database_index(cx, &args[2], "MOVE")?;
    if target_db == cx.db.index {
        return Err(SAME_KEY);
    }
    let moved_entry: Option<Entry> = cx.db.lookup_for_write(key).cloned();
    let has_conflict =
        moved_entry.is_some() && cx.db.with_database(target_db, |db| db.lookup_for_write(key).is_some());
    let moved_entry = moved_entry.filter(|_| should_replace || !has_conflict);
    cx.reply.write_flag(moved_entry.is_some());
    let Some(entry) = moved_entry else { return Ok(()) };
    cx.db.with_database(target_db, |db| db.put_as_new(key, entry));
    cx.db.remove(key, KeyspaceEvent::generic("move_from"));
    cx.db.with_database(target_db, |db| db.signal_modified_key(key, KeyspaceEvent::generic("move_to")));
    // Not every replica knows REPLACE.
    if should_replace {
        if has_conflict {
            cx.db.with_database(target_db, |db| db.replicate([b"DEL", key]));
        }
        cx.db.replicate([b"MOVE", key, &args[2]]);
    }
    Ok(())
}

fn copy(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let new_key = &args[2];
    let mut options = args.skip(3);
    let mut target_db = cx.db.index;
    let mut should_replace = false;
    while let Some(option) = options.pop_front() {
        match &*to_keyword(option) {
            b"replace" => should_replace = true,
            b"db" => {
                target_db = parse_database_index(
                    cx,
                    parse::take_option_value(&mut options)?,
                    "Copying to another database",
                )?
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    if target_db == cx.db.index && key == new_key {
        return Err(SAME_KEY);
    }
    let can_copy = cx.db.lookup(key).is_some()
        && (should_replace || cx.db.with_database(target_db, |db| db.lookup_for_write(new_key).is_none()));
    let Some(source) = cx.db.peek_entry(key).filter(|_| can_copy) else {
        return Ok(cx.reply.write_flag(false));
    };
    let copy = Db::copy_entry(source, cx.db.index, KeyLocation { db: target_db, key: new_key })?;
    cx.db.with_database(target_db, |db| {
        db.put_as_new(new_key, copy);
        db.signal_modified_key(new_key, KeyspaceEvent::generic("copy_to"));
    });
    Ok(cx.reply.write_flag(true))
}
