//! Conditions on a string's value or digest, and the commands that delete a string conditionally.

use kvd_resp::Args;
use kvd_storage::types::Str;
use xxhash_rust::xxh3::xxh3_64;

use crate::parse::to_keyword;
use crate::{Context, Error, KeyAccess, KeyspaceEvent, Result};

/// IFEQ, IFNE, IFDEQ or IFDNE.
#[derive(Clone, Copy, PartialEq)]
pub struct Comparison {
    uses_digest: bool,
    expects_equal: bool,
}

impl Comparison {
    /// `keyword` is in lower case.
    pub fn from_keyword(keyword: &[u8]) -> Option<Self> {
        matches!(keyword, b"ifeq" | b"ifne" | b"ifdeq" | b"ifdne").then(|| Self {
            uses_digest: keyword.starts_with(b"ifd"),
            expects_equal: keyword.ends_with(b"eq"),
        })
    }
}

#[derive(Clone, Copy)]
pub struct Condition<'a> {
    pub comparison: Comparison,
    /// A value, or a digest in hexadecimal.
    pub operand: &'a [u8],
}

impl Condition<'_> {
    /// A missing `value` is unequal to every operand.
    pub fn is_satisfied(self, value: Option<&[u8]>) -> Result<bool> {
        let is_equal = match value {
            None => false,
            Some(value) if !self.comparison.uses_digest => value == self.operand,
            Some(value) if self.operand.len() == 16 => {
                compute_digest(value).eq_ignore_ascii_case(self.operand)
            }
            Some(_) => return Err(Error::new("ERR must be exactly 16 hexadecimal characters")),
        };
        Ok(is_equal == self.comparison.expects_equal)
    }
}

fn compute_digest(value: &[u8]) -> [u8; 16] {
    let hash = xxh3_64(value);
    std::array::from_fn(|index| b"0123456789abcdef"[(hash >> (60 - 4 * index)) as usize & 0xf])
}

/// Whether any of `options` is the keyword of a condition.
pub fn has_condition(options: Args) -> bool {
    options.iter().any(|arg| Comparison::from_keyword(&to_keyword(arg)).is_some())
}

pub fn get_delex_key_access(args: Args) -> KeyAccess {
    if has_condition(args.skip(2)) { KeyAccess::DELETE } else { KeyAccess::REMOVE }
}

pub fn digest(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_bulk_or_null(cx.db.read::<Str>(&args[1])?.map(|string| compute_digest(string.bytes())));
    Ok(())
}

/// Deletes `key` if `should_delete`, and replies whether a key was deleted.
fn delete_and_reply(cx: &mut Context, key: &[u8], should_delete: bool) {
    let is_deleted = should_delete && cx.db.remove(key, KeyspaceEvent::DEL);
    if is_deleted {
        cx.db.replicate([b"DEL", key]);
    }
    cx.reply.write_flag(is_deleted);
}

pub fn delex(cx: &mut Context, args: Args) -> Result {
    let should_delete = match args.len() {
        2 => true,
        // If the key does not exist, Redis does not validate the condition.
        4 => match cx.db.read::<Str>(&args[1]) {
            Ok(None) => false,
            Ok(Some(string)) => {
                let comparison = Comparison::from_keyword(&to_keyword(&args[2]))
                    .ok_or(Error::new("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE"))?;
                Condition { comparison, operand: &args[3] }.is_satisfied(Some(string.bytes()))?
            }
            Err(_) => return Err(Error::new("ERR Key should be of string type if conditions are specified")),
        },
        _ => return Err(Error::wrong_arity("delex")),
    };
    delete_and_reply(cx, &args[1], should_delete);
    Ok(())
}

pub fn delifeq(cx: &mut Context, args: Args) -> Result {
    let is_equal = cx.db.read_for_write::<Str>(&args[1])?.is_some_and(|string| *string.bytes() == args[2]);
    delete_and_reply(cx, &args[1], is_equal);
    Ok(())
}
