//! Builds small hashes from decoded fields, each in one allocation.

use std::ops::Deref;

use super::Hash;
use super::small::{self, MAX_UNTIMED_HEADER_LEN};
use super::template::{ROOT_ID, Template};
use crate::types::EncodingLimits;
use crate::types::packed::{self, Items};
use crate::{Entry, Kind};

/// Its methods take `field_count` names and values that alternate in `items`. They return `None` if those exceed
/// `limits`.
#[derive(Default)]
pub struct HashBuilder {
    payload: Vec<u8>,
    last_template_id: u16,
}

impl HashBuilder {
    /// `items` has the encoding of [`packed`], and distinct names.
    pub fn build(
        &mut self,
        key: &[u8],
        items: &[u8],
        field_count: usize,
        limits: &EncodingLimits,
    ) -> Option<Hash> {
        self.begin_payload(field_count, limits)?;
        (MAX_UNTIMED_HEADER_LEN + items.len() <= Entry::MAX_PACKED).then_some(())?;
        let mut items = Items::new(items);
        items.clone().all(|item| item.len() <= limits.max_hash_value_len).then_some(())?;
        let fields = std::iter::from_fn(|| items.next().zip(items.next()));
        let template = small::encode_fields(&mut self.payload, Template::get(ROOT_ID), fields);
        self.last_template_id = template.id;
        Some(self.finish_payload(key, template, field_count))
    }

    /// Also returns `None` unless the names are those of the last hash's template. That needs no lookup, and proves
    /// that they are distinct.
    #[inline]
    pub fn build_like_last(
        &mut self,
        key: &[u8],
        mut items: impl Iterator<Item = impl Deref<Target = [u8]>>,
        field_count: usize,
        limits: &EncodingLimits,
    ) -> Option<Hash> {
        let template =
            Some(Template::get(self.last_template_id)).filter(|last| last.name_count() == field_count)?;
        self.begin_payload(field_count, limits)?;
        for name in Items::new(template.names()) {
            (*items.next()? == *name).then_some(())?;
            let value = items.next()?;
            (name.len().max(value.len()) <= limits.max_hash_value_len).then_some(())?;
            packed::push(&mut self.payload, &value);
        }
        let fits = self.payload.len() + template.names().len() <= Entry::MAX_PACKED;
        fits.then(|| self.finish_payload(key, template, field_count))
    }

    fn begin_payload(&mut self, field_count: usize, limits: &EncodingLimits) -> Option<()> {
        self.payload.clear();
        self.payload.extend([0; MAX_UNTIMED_HEADER_LEN]);
        (field_count <= limits.max_hash_entries).then_some(())
    }

    fn finish_payload(&mut self, key: &[u8], template: &Template, field_count: usize) -> Hash {
        let (header, start) = small::build_header(template, field_count);
        self.payload[..header.len()].copy_from_slice(&header);
        Hash(Entry::new(Kind::Hash, key, &self.payload[start..]))
    }
}
