//! A small hash, packed into its entry. It changes to the timed layout when a field first gets an expiry. A
//! small set with expiries has the timed layout too, with empty values.
//!
//! ```text
//! plain:                          count: 2 | name | value | ...
//! templated:    template id: 2 | count: 2 | value | ... | name | value | ...
//! timed:     earliest expiry: 8 | count: 2 | name | value | expiry, or an empty item | ...
//! ```
//!
//! A [`Template`] has the names of the first fields, and the others follow as in the plain layout. Its id has
//! `TEMPLATE_FLAG` set, which no count has.

use std::ops::Range;

use super::Field;
use super::template::{self, Template};
use crate::memory::{prefetch, round_to_size_class};
use crate::types::packed::{self, Items};
use crate::{Entry, LargeValue, NEVER};

pub const COUNT_BYTES: usize = 2;
const TIME_BYTES: usize = 8;
const TEMPLATE_ID_BYTES: usize = 2;
pub const MAX_UNTIMED_HEADER_LEN: usize = TEMPLATE_ID_BYTES + COUNT_BYTES;
const TEMPLATE_FLAG: u16 = template::MAX_TEMPLATE_COUNT as u16;
const MAX_FIELD_COUNT: usize = TEMPLATE_FLAG as usize - 1;

/// Above this size, copying or shifting the bytes would stall the server.
const MAX_SPILLED_BYTES: usize = 1 << 20;

/// A payload that is too large for its entry. Users who raise the encoding limits this far rely on
/// fields staying in insertion order.
#[derive(Clone)]
pub struct SpilledPayload(Vec<u8>);

impl LargeValue for SpilledPayload {
    fn drop_cost(&self) -> usize {
        1
    }

    fn memory_usage(&self, _sample_count: usize) -> usize {
        round_to_size_class(self.0.capacity())
    }
}

/// Empty for a large hash.
#[inline]
fn get_payload(entry: &Entry) -> &[u8] {
    entry.packed().unwrap_or_else(|| entry.large::<SpilledPayload>().map_or(&[], |spilled| &spilled.0))
}

/// As [`Entry::splice`], at any size.
#[inline]
fn splice(entry: &mut Entry, range: Range<usize>, len: usize) -> &mut [u8] {
    if entry.packed().is_some_and(|payload| payload.len() - range.len() + len <= Entry::MAX_PACKED) {
        entry.splice(range, len)
    } else {
        splice_spilled(entry, range, len)
    }
}

#[cold]
fn splice_spilled(entry: &mut Entry, range: Range<usize>, len: usize) -> &mut [u8] {
    if let Some(payload) = entry.packed() {
        entry.set_large(SpilledPayload(payload.to_vec()));
    }
    let SpilledPayload(bytes) = entry.large_mut().expect("the payload was spilled");
    let start = range.start;
    bytes.splice(range, std::iter::repeat_n(0, len));
    &mut bytes[start..start + len]
}

#[inline]
fn replace(entry: &mut Entry, range: Range<usize>, items: &[&[u8]]) {
    let out = splice(entry, range, items.iter().map(|item| packed::encoded_len(item)).sum());
    items.iter().fold(out, |out, item| packed::write(out, item));
}

/// A payload, with what its header says about the layout.
#[derive(Clone, Copy)]
struct Layout<'a> {
    payload: &'a [u8],
    header_len: usize,
    /// The id of the template, or [`template::ROOT_ID`] if there is none.
    template_id: u16,
}

impl<'a> Layout<'a> {
    #[inline(always)]
    fn new(entry: &'a Entry) -> Self {
        let payload = get_payload(entry);
        let (prefix_len, template_id) =
            match payload.first_chunk().map_or(0, |&bytes| u16::from_le_bytes(bytes)) {
                _ if entry.has_expiry_header() => (TIME_BYTES, template::ROOT_ID),
                flagged_id @ TEMPLATE_FLAG.. => (TEMPLATE_ID_BYTES, flagged_id ^ TEMPLATE_FLAG),
                _ => (0, template::ROOT_ID),
            };
        Self { payload, header_len: prefix_len + COUNT_BYTES, template_id }
    }

    #[inline]
    fn field_count(self) -> usize {
        self.payload[..self.header_len].last_chunk().map_or(0, |&bytes| u16::from_le_bytes(bytes).into())
    }

    #[inline]
    fn template(self) -> &'static Template {
        Template::get(self.template_id)
    }
}

/// Returns the header of the plain or the templated layout, as bytes and the index at which it starts in them.
#[inline]
pub(super) fn build_header(template: &Template, field_count: usize) -> ([u8; MAX_UNTIMED_HEADER_LEN], usize) {
    let header = u32::from(template.id | TEMPLATE_FLAG) | (field_count as u32) << 16;
    (header.to_le_bytes(), if template.id == template::ROOT_ID { TEMPLATE_ID_BYTES } else { 0 })
}

/// Replaces the header of the plain or the templated layout, which has `old_len` bytes.
#[inline]
fn set_header(entry: &mut Entry, old_len: usize, template: &Template, field_count: usize) {
    let (header, start) = build_header(template, field_count);
    splice(entry, 0..old_len, header.len() - start).copy_from_slice(&header[start..]);
}

/// The fields of a small hash; none for a large one.
#[derive(Clone)]
pub struct Fields<'a> {
    template_names: Items<'a>,
    /// The payload, from the next field on.
    items: Items<'a>,
    has_expiries: bool,
}

impl<'a> Fields<'a> {
    #[inline]
    pub fn new(entry: &'a Entry) -> Self {
        let layout = Layout::new(entry);
        Self {
            template_names: Items::new(layout.template().names()),
            items: Items::from_offset(layout.payload, layout.header_len),
            has_expiries: entry.has_expiry_header(),
        }
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        if let Some(name) = self.template_names.next() {
            return Some(Field::new(name, self.items.next()?));
        }
        let name = self.items.next()?;
        let value = self.items.next()?;
        let expiry = if self.has_expiries { self.items.next()?.try_into().ok() } else { None };
        Some(Field { name, value, expiry: expiry.map(u64::from_le_bytes) })
    }
}

/// Appends `fields` to `out`: only the values of those that extend `template`, and then names and values. Returns
/// the extended template.
#[inline]
pub(super) fn encode_fields<'a>(
    out: &mut Vec<u8>,
    mut template: &'static Template,
    fields: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> &'static Template {
    let mut can_extend = true;
    for (name, value) in fields {
        match can_extend.then(|| template.find_extension(name)).flatten() {
            Some(extension) => template = extension,
            None => {
                can_extend = false;
                packed::push(out, name);
            }
        }
        packed::push(out, value);
    }
    template
}

/// Returns the field and its byte range in the payload, or else the empty range at the end.
#[inline]
pub fn find<'a>(entry: &'a Entry, name: &[u8]) -> (Range<usize>, Option<Field<'a>>) {
    // Each offset depends on the previous length, so without a prefetch the cache lines would load serially.
    get_payload(entry).iter().step_by(64).take(16).for_each(|byte| prefetch(byte));
    let mut fields = Fields::new(entry);
    loop {
        let start = fields.items.offset();
        let Some(field) = fields.next() else { return (start..start, None) };
        // Names often share a prefix, so comparing the last byte first avoids most `memcmp` calls.
        if field.name.len() == name.len() && field.name.last() == name.last() && field.name == name {
            return (start..fields.items.offset(), Some(field));
        }
    }
}

#[inline]
pub fn len(entry: &Entry) -> usize {
    Layout::new(entry).field_count()
}

/// Whether `field` fits, including a conversion to the timed layout if it needs one.
#[inline]
pub fn has_capacity(entry: &Entry, field: Field) -> bool {
    let layout = Layout::new(entry);
    let field_count = layout.field_count();
    // The size in the plain layout counts, so that the encoding does not depend on the templates that exist.
    let plain_size = match layout.template_id {
        template::ROOT_ID => layout.payload.len(),
        _ => layout.payload.len() - TEMPLATE_ID_BYTES + layout.template().names().len(),
    };
    let size = plain_size + packed::encoded_len(field.name) + packed::encoded_len(field.value);
    match (entry.has_expiry_header(), field.expiry) {
        (false, None) => size <= MAX_SPILLED_BYTES && field_count < MAX_FIELD_COUNT,
        // At worst it gains the header, an item for each field, and this field's expiry.
        _ => size + TIME_BYTES + (field_count + 1) + TIME_BYTES <= Entry::MAX_PACKED,
    }
}

/// Writes `field` at the `range` that [`find`] returned. The caller has checked [`has_capacity`].
#[inline]
pub fn store(entry: &mut Entry, range: Range<usize>, field: Field) {
    let is_new = range.is_empty();
    if entry.has_expiry_header() {
        let old_expiry = Items::new(&get_payload(entry)[range.clone()]).nth(2);
        let old_expiry = old_expiry.and_then(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes);
        let expiry = field.expiry.map(u64::to_le_bytes);
        replace(entry, range, &[field.name, field.value, expiry.as_ref().map_or(&[], |bytes| bytes)]);
        update_deadline(entry, old_expiry, field.expiry);
        if is_new {
            update_count(entry, 1);
        }
    } else if field.expiry.is_some() {
        store_first_expiry(entry, field);
    } else if is_new {
        append(entry, field);
    } else {
        // The first item is the name, unless it is the only one.
        let first_len = Items::new(&get_payload(entry)[range.clone()]).next().map_or(0, packed::encoded_len);
        let name_len = if first_len < range.len() { first_len } else { 0 };
        replace(entry, range.start + name_len..range.end, &[field.value]);
    }
}

/// Adds a new field in the plain or the templated layout.
#[inline]
fn append(entry: &mut Entry, field: Field) {
    let layout @ Layout { header_len, .. } = Layout::new(entry);
    let end = layout.payload.len();
    let field_count = layout.field_count();
    let template = layout.template();
    let extension =
        (template.name_count() == field_count).then(|| template.find_extension(field.name)).flatten();
    match extension {
        Some(extension) if field_count == 0 => {
            let (header, _) = build_header(extension, 1);
            let out = splice(entry, 0..end, header.len() + packed::encoded_len(field.value));
            out[..header.len()].copy_from_slice(&header);
            packed::write(&mut out[header.len()..], field.value);
            return;
        }
        Some(_) => replace(entry, end..end, &[field.value]),
        None => replace(entry, end..end, &[field.name, field.value]),
    }
    set_header(entry, header_len, extension.unwrap_or(template), field_count + 1);
}

#[cold]
fn store_first_expiry(entry: &mut Entry, field: Field) {
    let mut items = Vec::with_capacity(2 * get_payload(entry).len());
    Fields::new(entry).for_each(|field| push_timed_field(&mut items, field.name, field.value));
    assert!(set_timed_payload(entry, len(entry), &items), "the caller checked the capacity");
    store(entry, find(entry, field.name).0, field);
}

/// Appends a field without an expiry to `items`, in the timed layout.
pub fn push_timed_field(items: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    [name, value, b""].into_iter().for_each(|item| packed::push(items, item));
}

/// Replaces the value with the `field_count` fields that [`push_timed_field`] has appended to `items`. Returns
/// false, and changes nothing, if they do not fit.
pub fn set_timed_payload(entry: &mut Entry, field_count: usize, items: &[u8]) -> bool {
    let fits = TIME_BYTES + COUNT_BYTES + items.len() <= Entry::MAX_PACKED;
    if fits {
        entry.set_packed(&[&NEVER.to_le_bytes()[..], &(field_count as u16).to_le_bytes(), items].concat());
        entry.set_expiry_header_flag();
    }
    fits
}

/// Returns whether there was such a field.
#[inline]
pub fn remove(entry: &mut Entry, name: &[u8]) -> bool {
    let (range, Some(Field { value, expiry, .. })) = find(entry, name) else { return false };
    if range.len() == packed::encoded_len(value) {
        remove_templated(entry, range);
        return true;
    }
    splice(entry, range, 0);
    update_count(entry, -1);
    update_deadline(entry, expiry, None);
    true
}

/// Removes the field whose value is at `range`, and whose name is in the template.
fn remove_templated(entry: &mut Entry, range: Range<usize>) {
    let layout @ Layout { header_len, .. } = Layout::new(entry);
    let end = layout.payload.len();
    let field_count = layout.field_count();
    let mut fields = Fields::new(entry);
    let mut index = 0;
    while fields.next().is_some() && fields.items.offset() < range.end {
        index += 1;
    }
    let mut following_items = Vec::new();
    if range.end < end {
        following_items.reserve(end - range.end + layout.template().names().len());
    }
    let following_fields = fields.map(|field| (field.name, field.value));
    let template =
        encode_fields(&mut following_items, layout.template().find_prefix(index), following_fields);
    splice(entry, range.start..end, following_items.len()).copy_from_slice(&following_items);
    set_header(entry, header_len, template, field_count - 1);
}

pub fn remove_expired(entry: &mut Entry, now: u64, mut on_removed: impl FnMut(&[u8])) {
    if !entry.has_expiry_header() {
        return;
    }
    let mut fields = Fields::new(entry);
    let header_size = TIME_BYTES + COUNT_BYTES;
    let payload = get_payload(entry);
    let mut retained = Vec::new();
    let mut count_delta = 0;
    let mut start = header_size;
    while let Some(field) = fields.next() {
        let end = fields.items.offset();
        if field.is_expired(now) {
            on_removed(field.name);
            count_delta -= 1;
        } else {
            retained.extend_from_slice(&payload[start..end]);
        }
        start = end;
    }
    splice(entry, header_size..start, retained.len()).copy_from_slice(&retained);
    update_count(entry, count_delta);
    update_deadline(entry, Some(entry.element_deadline()), None);
}

#[inline]
fn update_count(entry: &mut Entry, count_delta: isize) {
    let layout @ Layout { header_len: end, .. } = Layout::new(entry);
    let field_count = layout.field_count().wrapping_add_signed(count_delta) as u16;
    splice(entry, end - COUNT_BYTES..end, COUNT_BYTES).copy_from_slice(&field_count.to_le_bytes());
}

/// Updates the earliest expiry after one field's expiry changed from `old` to `new`.
#[inline]
fn update_deadline(entry: &mut Entry, old: Option<u64>, new: Option<u64>) {
    if entry.has_expiry_header() && old != new {
        let earliest_expiry = match entry.element_deadline() {
            earliest_expiry if old != Some(earliest_expiry) => earliest_expiry.min(new.unwrap_or(NEVER)),
            _ => Fields::new(entry).filter_map(|field| field.expiry).min().unwrap_or(NEVER),
        };
        splice(entry, 0..TIME_BYTES, TIME_BYTES).copy_from_slice(&earliest_expiry.to_le_bytes());
    }
}
