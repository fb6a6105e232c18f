//! LMOVEM and BLMOVEM. They are replicated as a pop and a push, which every replica knows.

use kvd_resp::{Args, Reply};
use kvd_storage::types::{End, List};

use super::pop::{block_or_reply, get_pop_name, parse_end};
use super::{get_push_name, make_push_change};
use crate::commands::moved_elements::MovedElements;
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Db, Error, Result};

struct MoveRequest<'a> {
    source: &'a [u8],
    destination: &'a [u8],
    from: End,
    to: End,
    min_count: usize,
    max_count: usize,
    /// BULK. With OBO, each element is pushed as it is popped.
    preserves_order: bool,
}

impl<'a> MoveRequest<'a> {
    /// Parses the keys and the ends, for a move of one element.
    fn parse(args: Args<'a>) -> Result<Self> {
        Ok(Self {
            source: args.get_required(1),
            destination: args.get_required(2),
            from: parse_end(&args[3])?,
            to: parse_end(&args[4])?,
            min_count: 1,
            max_count: 1,
            preserves_order: true,
        })
    }

    fn with_options(self, options: Args) -> Result<Self> {
        let is_exact = match options.get(0).map(to_keyword).as_deref() {
            None => return Ok(self),
            Some(keyword @ (b"count" | b"exactly")) if options.len() == 3 => keyword == b"exactly",
            Some(_) => return Err(Error::SYNTAX),
        };
        let max_count = parse::parse_positive_count(&options[1])?;
        let preserves_order = match &*to_keyword(&options[2]) {
            b"bulk" => true,
            b"obo" => false,
            _ => return Err(Error::SYNTAX),
        };
        Ok(Self { min_count: if is_exact { max_count } else { 1 }, max_count, preserves_order, ..self })
    }

    /// Moves the elements and replies with them. Returns false if the source has too few.
    fn execute(&self, cx: &mut Context) -> Result<bool> {
        let Self { source, destination, from, to, .. } = *self;
        let Some(source_len) =
            cx.db.read_for_write(source)?.map(List::len).filter(|&len| len >= self.min_count)
        else {
            return Ok(false);
        };
        cx.db.read_for_write::<List>(destination)?;
        let mut elements = MovedElements::default();
        if let Some(list) = cx.db.read_for_write::<List>(source)? {
            list.iter_from(from, 0).take(self.max_count).for_each(|element| elements.push(&element, ()));
        }
        let count = elements.len();
        // The reply has the elements in their order in the destination, from left to right.
        let is_reversed = if self.preserves_order { from == End::Back } else { to == End::Front };
        if is_reversed {
            elements.reverse();
        }
        cx.reply.write_bulk_array(elements.iter().map(|(element, ())| element));
        if to == End::Front {
            elements.reverse();
        }

        let encoding_limits = cx.db.encoding_limits;
        cx.db.upsert(destination, |list: &mut List| {
            let mut change = make_push_change(to, count);
            if source == destination {
                list.discard(from, count);
                change = change.with_second_event(get_pop_name(from));
            }
            elements.iter().for_each(|(element, ())| list.push(to, element, &encoding_limits));
            Ok(((), change))
        })?;
        if source != destination {
            cx.db.update(source, |list: &mut List| {
                Ok((list.discard(from, count), Change::with_count(get_pop_name(from), count)))
            })?;
            // Each element counts once towards the `save` rules.
            cx.db.change_count -= count as u64;
        }
        if cx.db.is_replicating() {
            self.replicate(&mut cx.db, &elements, count == source_len);
        }
        Ok(true)
    }

    /// `elements` are in the order in which they were pushed.
    fn replicate(&self, db: &mut Db, elements: &MovedElements<()>, is_entire_list: bool) {
        let replicate_pop = |db: &mut Db, end| {
            let mut digit_buffer = itoa::Buffer::new();
            db.replicate([
                get_pop_name(end).as_bytes(),
                self.source,
                digit_buffer.format(elements.len()).as_bytes(),
            ]);
        };
        // Popping all elements first would delete the key, and with it its expiry.
        let pushes_first = is_entire_list && self.source == self.destination;
        if !pushes_first {
            replicate_pop(db, self.from);
        }
        let pushed_elements = elements.iter().map(|(element, ())| (element, None));
        db.replicate_elements(get_push_name(self.to).as_bytes(), self.destination, pushed_elements);
        if pushes_first {
            replicate_pop(db, self.to.opposite());
        }
    }
}

pub fn lmovem(cx: &mut Context, args: Args) -> Result {
    if !MoveRequest::parse(args)?.with_options(args.skip(5))?.execute(cx)? {
        cx.reply.write_null_array();
    }
    Ok(())
}

pub fn blmovem(cx: &mut Context, args: Args) -> Result {
    let request = MoveRequest::parse(args)?;
    let deadline = parse::parse_timeout_seconds(&args[5], cx.db.now)?;
    if !request.with_options(args.skip(6))?.execute(cx)? {
        block_or_reply(cx, args, args.slice(1..2), deadline, Reply::write_null_array);
    }
    Ok(())
}
