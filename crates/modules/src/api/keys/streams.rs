//! The functions for stream keys.

use std::ops::RangeInclusive;

use kvd_engine::collections::{MAX_STREAM_ENTRY_BYTES, NewId, compute_default_trim_limit, parse_stream_id};
use kvd_storage::Kind;
use kvd_storage::types::Stream;
use kvd_storage::types::stream::{Id, Retention};
use libc::{EBADF, EDOM, EFBIG, EINVAL, ENOENT, ENOTSUP, ERANGE};

use super::handle::{KeyHandle, WRITE_MODE};
use super::report_result;
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "StringToStreamID" => parse_id,
        "CreateStringFromStreamID" => format_id,
        "StreamAdd" => add_entry,
        "StreamDelete" => delete_entry,
        "StreamIteratorStart" => start_iterator,
        "StreamIteratorStop" => stop_iterator,
        "StreamIteratorNextID" => read_next_id,
        "StreamIteratorNextField" => read_next_field,
        "StreamIteratorDelete" => delete_current_entry,
        "StreamTrimByLength" => trim_by_len,
        "StreamTrimByID" => trim_by_id,
    },
    ..Subject::EMPTY
};

const AUTOMATIC_ID_FLAG: c_int = 1;
const EXCLUSIVE_FLAG: c_int = 1;
const REVERSE_FLAG: c_int = 1 << 1;
const APPROXIMATE_FLAG: c_int = 1;

/// The layout of an ID in the ABI: milliseconds, and then the sequence number.
type RawId = [u64; 2];

fn decode_id(&[ms, seq]: &RawId) -> Id {
    Id { ms, seq }
}

extern "C" fn parse_id(string: &ModuleString, output: &mut RawId) -> c_int {
    to_status(parse_stream_id(string.as_bytes(), 0).map(|id| *output = [id.ms, id.seq]).is_ok())
}

extern "C" fn format_id(ctx: Option<&Context>, id: &RawId) -> *mut ModuleString {
    create_string(ctx, &decode_id(id).to_text())
}

pub(super) struct StreamIterator {
    /// `None` once it is exhausted.
    unread_ids: Option<RangeInclusive<Id>>,
    is_reverse: bool,
    current_id: Option<Id>,
    unread_fields: std::vec::IntoIter<[OwnedString; 2]>,
}

fn require_stream(key: Option<&KeyHandle>) -> Result<&KeyHandle, c_int> {
    let key = key.ok_or(EINVAL)?;
    if key.get_state().kind == Some(Kind::Stream) { Ok(key) } else { Err(ENOTSUP) }
}

fn with_iterator(
    key: Option<&KeyHandle>,
    operation: impl FnOnce(&KeyHandle, &mut StreamIterator) -> Result<(), c_int>,
) -> c_int {
    report_result(
        require_stream(key)
            .and_then(|key| operation(key, key.stream_iterator.borrow_mut().as_mut().ok_or(EBADF)?)),
    )
}

unsafe extern "C" fn add_entry(
    key: Option<&KeyHandle>,
    flags: c_int,
    id: *mut RawId,
    strings: *const [&ModuleString; 2],
    field_count: c_long,
) -> c_int {
    let Some(key) = key.filter(|_| field_count > 0 && !strings.is_null()) else { return fail_with(EINVAL) };
    let new_id = match flags {
        AUTOMATIC_ID_FLAG => NewId::Automatic,
        // SAFETY: without that flag, `id` is an input.
        0 if !id.is_null() => NewId::Exact(decode_id(unsafe { &*id })),
        _ => return fail_with(EINVAL),
    };
    // SAFETY: the module passes `field_count` pairs of strings.
    let pairs = unsafe { std::slice::from_raw_parts(strings, field_count as usize) };
    let fields = pairs.iter().map(|[name, value]| (name.as_bytes(), value.as_bytes()));
    if fields.clone().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_STREAM_ENTRY_BYTES {
        return fail_with(ERANGE);
    }
    let now = key.with_db(|db, _| db.expiry_now()).unwrap_or(0);
    let result = key.edit(|stream: &mut Stream, limits| {
        let last_id = stream.log().last_id;
        let id = new_id.resolve(last_id, now).or(Err(if last_id == Id::MAX { EFBIG } else { EDOM }));
        (id.inspect(|&id| stream.log_mut().append(id, fields, limits)), id.is_ok())
    });
    // SAFETY: `id` is null or writable.
    report_result(result.flatten().map(|added_id| unsafe { write_optional(id, [added_id.ms, added_id.seq]) }))
}

fn remove_entry(key: &KeyHandle, id: Id) -> Result<(), c_int> {
    key.edit_existing(|stream: &mut Stream, _| {
        let existed = stream.log_mut().remove(id);
        (existed.then_some(()).ok_or(ENOENT), existed)
    })?
}

extern "C" fn delete_entry(key: Option<&KeyHandle>, id: Option<&RawId>) -> c_int {
    let Some(id) = id else { return fail_with(EINVAL) };
    report_result(require_stream(key).and_then(|key| match *key.stream_iterator.borrow() {
        Some(_) => Err(EBADF),
        None => remove_entry(key, decode_id(id)),
    }))
}

extern "C" fn start_iterator(
    key: Option<&KeyHandle>,
    flags: c_int,
    start: Option<&RawId>,
    end: Option<&RawId>,
) -> c_int {
    let resolve_bound =
        |id: Option<&RawId>, default_id, exclude: fn(Id) -> Option<Id>| match id.map(decode_id) {
            Some(id) if flags & EXCLUSIVE_FLAG != 0 => exclude(id).ok_or(EDOM),
            id => Ok(id.unwrap_or(default_id)),
        };
    report_result(require_stream(key.filter(|_| flags & !(EXCLUSIVE_FLAG | REVERSE_FLAG) == 0)).and_then(
        |key| {
            let mut iterator = key.stream_iterator.borrow_mut();
            if iterator.is_some() {
                return Err(EBADF);
            }
            *iterator = Some(Box::new(StreamIterator {
                unread_ids: Some(
                    resolve_bound(start, Id::MIN, Id::next)?..=resolve_bound(end, Id::MAX, Id::previous)?,
                ),
                is_reverse: flags & REVERSE_FLAG != 0,
                current_id: None,
                unread_fields: Default::default(),
            }));
            Ok(())
        },
    ))
}

extern "C" fn stop_iterator(key: Option<&KeyHandle>) -> c_int {
    report_result(require_stream(key).and_then(|key| key.stream_iterator.take().map(drop).ok_or(EBADF)))
}

extern "C" fn read_next_id(
    key: Option<&KeyHandle>,
    id_output: Option<&mut RawId>,
    field_count: Option<&mut c_long>,
) -> c_int {
    with_iterator(key, |key, iterator| {
        (iterator.current_id, iterator.unread_fields) = Default::default();
        let ids = iterator.unread_ids.take().ok_or(ENOENT)?;
        let read = |stream: &Stream| {
            let mut records = stream.log().range(ids.clone());
            let record = if iterator.is_reverse { records.next_back() } else { records.next() }?;
            Some((
                record.id,
                Vec::from_iter(record.fields.map(|(name, value)| [name, value].map(OwnedString::new))),
            ))
        };
        let (id, fields) = key.read(read).flatten().ok_or(ENOENT)?;
        id_output.into_iter().for_each(|output| *output = [id.ms, id.seq]);
        field_count.into_iter().for_each(|output| *output = fields.len() as c_long);
        iterator.unread_ids = match iterator.is_reverse {
            true => id.previous().map(|last_id| *ids.start()..=last_id),
            false => id.next().map(|first_id| first_id..=*ids.end()),
        };
        (iterator.current_id, iterator.unread_fields) = (Some(id), fields.into_iter());
        Ok(())
    })
}

extern "C" fn read_next_field(
    key: Option<&KeyHandle>,
    name: Option<&mut *mut ModuleString>,
    value: Option<&mut *mut ModuleString>,
) -> c_int {
    with_iterator(key, |key, iterator| {
        for (output, string) in [name, value].into_iter().zip(iterator.unread_fields.next().ok_or(ENOENT)?) {
            if let Some(output) = output {
                *output = key.context().adopt_string(string.into_raw());
            }
        }
        Ok(())
    })
}

extern "C" fn delete_current_entry(key: Option<&KeyHandle>) -> c_int {
    with_iterator(key, |key, iterator| {
        if !key.has_mode(WRITE_MODE) {
            return Err(EBADF);
        }
        iterator.unread_fields = Default::default();
        remove_entry(key, iterator.current_id.take().ok_or(ENOENT)?)
    })
}

/// Returns the number of removed entries, or -1.
fn trim_stream(key: Option<&KeyHandle>, flags: c_int, retention: Option<Retention>) -> c_longlong {
    let result = key.zip(retention).filter(|_| flags & !APPROXIMATE_FLAG == 0).ok_or(EINVAL).and_then(
        |(key, retention)| {
            key.edit_existing(|stream: &mut Stream, limits| {
                let removed_count = match flags {
                    0 => stream.log_mut().trim(retention),
                    _ => stream.log_mut().trim_nodes(retention, compute_default_trim_limit(limits)),
                };
                (removed_count as c_longlong, removed_count > 0)
            })
        },
    );
    result.inspect_err(|&errno| set_errno(errno)).unwrap_or(-1)
}

extern "C" fn trim_by_len(key: Option<&KeyHandle>, flags: c_int, max_len: c_longlong) -> c_longlong {
    trim_stream(key, flags, max_len.try_into().ok().map(Retention::MaxLen))
}

extern "C" fn trim_by_id(key: Option<&KeyHandle>, flags: c_int, min_id: Option<&RawId>) -> c_longlong {
    trim_stream(key, flags, min_id.map(decode_id).map(Retention::MinId))
}
