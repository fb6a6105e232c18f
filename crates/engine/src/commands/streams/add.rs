//! XADD.

use kvd_resp::Args;
use kvd_storage::types::stream::Id;
use kvd_storage::types::{EncodingLimits, Stream};

use super::idempotency::{IdempotencyOption, hash_fields, replicate_limits};
use super::ids::NewId;
use super::trim::{Trim, TrimEffects, TrimOptions};
use crate::parse::to_keyword;
use crate::{Change, Context, Db, Error, Result, err};

/// An entry must fit one listpack in a snapshot.
pub const MAX_ENTRY_BYTES: usize = 1 << 30;

struct AddRequest<'a> {
    key: &'a [u8],
    may_create: bool,
    idempotency: Option<IdempotencyOption<'a>>,
    trim: Option<Trim>,
    new_id: NewId,
    fields: Args<'a>,
}

impl<'a> AddRequest<'a> {
    #[inline]
    fn parse(cx: &Context, args: Args<'a>) -> Result<Self> {
        let mut remaining_args = args.skip(2);
        let mut options = TrimOptions::default();
        let mut may_create = true;
        let mut idempotency = None;
        let new_id = loop {
            if options.parse_option(&mut remaining_args)? {
                continue;
            }
            match remaining_args.pop_front() {
                Some(arg @ [b'A'..=b'z', ..]) => match &*to_keyword(arg) {
                    b"nomkstream" => may_create = false,
                    keyword
                        if IdempotencyOption::parse_into(&mut idempotency, keyword, &mut remaining_args)? => {
                    }
                    _ => break Some(NewId::parse(arg)?),
                },
                arg => break arg.map(NewId::parse).transpose()?,
            }
        };
        if idempotency.is_some() && new_id.is_some_and(|id| id != NewId::Automatic) && !cx.is_from_stream() {
            return Err(err!("syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs"));
        }
        let trim = options.finish(cx, false)?;
        let fields = remaining_args;
        let new_id = new_id.filter(|_| !fields.is_empty() && fields.len().is_multiple_of(2));
        let new_id = new_id.ok_or_else(|| Error::wrong_arity("xadd"))?;
        if new_id == NewId::Exact(Id::MIN) {
            return Err(err!("The ID specified in XADD must be greater than 0-0"));
        }
        if fields.iter().map(<[u8]>::len).sum::<usize>() > MAX_ENTRY_BYTES {
            return Err(err!("Elements are too large to be stored"));
        }
        Ok(Self { key: args.get_required(1), may_create, idempotency, trim, new_id, fields })
    }

    /// Applies `edit` to the stream. Returns `None` if it does not exist and must not be created.
    #[inline]
    fn edit_stream<R>(
        &self,
        db: &mut Db,
        edit: impl FnOnce(&mut Stream) -> Result<(R, Change)>,
    ) -> Result<Option<R>> {
        if self.may_create { db.upsert(self.key, edit).map(Some) } else { db.update(self.key, edit) }
    }

    /// Appends the entry, and trims the stream.
    #[inline]
    fn append(
        &self,
        stream: &mut Stream,
        now: u64,
        limits: &EncodingLimits,
    ) -> Result<((Id, TrimEffects), Change)> {
        let entry_log = stream.log_mut();
        let id = self.new_id.resolve(entry_log.last_id, now)?;
        entry_log.append(id, self.fields.iter_pairs(), limits);
        let trim_effects = self.trim.map(|trim| trim.apply(stream)).unwrap_or_default();
        let change = Change::new("xadd");
        let change = if trim_effects.removed_count > 0 { change.with_second_event("xtrim") } else { change };
        Ok(((id, trim_effects), change))
    }

    /// Replicates XADD with `options`, which end with the entry's ID.
    #[inline]
    fn replicate(&self, db: &mut Db, options: &[&[u8]]) {
        #[expect(clippy::map_identity, reason = "it shortens the lifetime to that of the other arguments")]
        let fields = self.fields.iter().map(|arg| arg);
        db.replicate([b"XADD", self.key].into_iter().chain(options.iter().copied()).chain(fields));
    }
}

pub fn xadd(cx: &mut Context, args: Args) -> Result {
    let request = AddRequest::parse(cx, args)?;
    if let Some(option) = request.idempotency {
        return add_idempotently(cx, &request, option);
    }
    let now = cx.db.expiry_now;
    let limits = cx.db.encoding_limits;
    let Some((id, trim_effects)) =
        request.edit_stream(&mut cx.db, |stream| request.append(stream, now, &limits))?
    else {
        cx.reply.write_null();
        return Ok(());
    };
    let id = id.to_text();
    match trim_effects.to_max_len() {
        Some(len) => {
            request.replicate(&mut cx.db, &[b"MAXLEN", itoa::Buffer::new().format(len).as_bytes(), &id])
        }
        None => {
            request.replicate(&mut cx.db, &[&id]);
            if trim_effects.removed_count > 0 {
                trim_effects.replicate(&mut cx.db, request.key);
            }
        }
    }
    cx.reply.write_bulk(id);
    Ok(())
}

enum IdempotentOutcome {
    Added {
        id: Id,
        trim_effects: TrimEffects,
        has_new_limits: bool,
    },
    /// The ID of the original entry, if this server still has it.
    Duplicate(Option<Id>),
}

#[inline(never)]
fn add_idempotently(cx: &mut Context, request: &AddRequest, option: IdempotencyOption) -> Result {
    let IdempotencyOption { producer, idempotent_id } = option;
    let field_hash = if idempotent_id.is_none() { hash_fields(request.fields) } else { [0; _] };
    let idempotent_id = idempotent_id.unwrap_or(&field_hash);
    let now = cx.db.expiry_now;
    let limits = cx.db.encoding_limits;
    let is_from_stream = cx.is_from_stream();
    let outcome = request.edit_stream(&mut cx.db, |stream| {
        // A master has decided: it replicates a new entry with its ID, and Redis replicates a duplicate with `*`.
        if request.new_id == NewId::Automatic {
            let original_id =
                stream.producers().and_then(|producers| producers.get_entry_id(producer, idempotent_id));
            if original_id.is_some() || is_from_stream {
                let producers = stream.producers_mut(limits.producer_limits);
                producers.duplicate_count = producers.duplicate_count.wrapping_add(1);
                return Ok((IdempotentOutcome::Duplicate(original_id), Change::NONE));
            }
        }
        let has_new_limits = stream.producers().is_none();
        let ((id, trim_effects), change) = request.append(stream, now, &limits)?;
        stream.producers_mut(limits.producer_limits).insert(producer, idempotent_id, id);
        Ok((IdempotentOutcome::Added { id, trim_effects, has_new_limits }, change))
    })?;
    match outcome {
        None => cx.reply.write_null(),
        Some(IdempotentOutcome::Duplicate(id)) => cx.reply.write_bulk_or_null(id.map(Id::to_text)),
        Some(IdempotentOutcome::Added { id, trim_effects, has_new_limits }) => {
            let id = id.to_text();
            // With IDMP, Redis 8.8.0 would drop the entry if it had not yet expired the idempotent ID itself.
            request.replicate(&mut cx.db, &[&id]);
            if has_new_limits {
                // XCFGSET needs the key to exist, and may remove the idempotent IDs that precede it.
                replicate_limits(&mut cx.db, request.key, limits.producer_limits);
            }
            cx.db.replicate([b"XIDMPRECORD", request.key, producer, idempotent_id, &id]);
            trim_effects.replicate(&mut cx.db, request.key);
            cx.reply.write_bulk(id);
        }
    }
    Ok(())
}
