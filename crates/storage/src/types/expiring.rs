//! The interface that hashes and sets share for elements with an expiry.

use ref_cast::RefCast;

use super::{EncodingLimits, Hash, Set};
use crate::{Entry, Kind};

/// A collection whose elements can each have an expiry, in Unix milliseconds. An expired element stays in it
/// until it is removed, because only the caller knows whether expiry applies.
pub trait ExpiringElements {
    /// The number of elements, including expired ones.
    fn element_count(&self) -> usize;

    /// Returns the expiry of the element `name`, if that element exists.
    fn get_expiry(&self, name: &[u8]) -> Option<Option<u64>>;

    /// Sets or removes the expiry of the element `name`. Does nothing if there is no such element.
    fn set_expiry(&mut self, name: &[u8], expiry: Option<u64>, limits: &EncodingLimits);

    /// Removes the element `name`. Returns whether it existed.
    fn remove_element(&mut self, name: &[u8]) -> bool;

    /// Removes the expired elements among about the next thousand, and passes their names to `on_removed`.
    /// Returns false at the end of a pass. To remove them all, repeat while [`Entry::element_deadline`] is
    /// before `now`.
    fn remove_expired(&mut self, now: u64, on_removed: &mut dyn FnMut(&[u8])) -> bool;
}

impl Entry {
    /// The value, if it is a hash or a set.
    pub fn as_expiring_elements(&self) -> Option<&dyn ExpiringElements> {
        match self.kind() {
            Kind::Hash => Some(Hash::ref_cast(self)),
            Kind::Set => Some(Set::ref_cast(self)),
            _ => None,
        }
    }

    /// [`Entry::as_expiring_elements`], for modification.
    pub fn as_expiring_elements_mut(&mut self) -> Option<&mut dyn ExpiringElements> {
        match self.kind() {
            Kind::Hash => Some(Hash::ref_cast_mut(self)),
            Kind::Set => Some(Set::ref_cast_mut(self)),
            _ => None,
        }
    }
}
