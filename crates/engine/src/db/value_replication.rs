//! Replicates a stored value instead of the request that computed it.

use std::ops::Deref;

use kvd_resp::{FloatText, OwnedArgs};
use kvd_storage::Kind;
use kvd_storage::types::{End, List, SortedSet, Str};
use ref_cast::RefCast;

use super::{Db, Propagation};

/// The approximate size of each command, because a replica limits the size of a request.
const BATCH_BYTES: usize = 64 * 1024;

impl Db {
    /// If the running command has changed a key, replicates the string, list or sorted set that it stored at `key` as a
    /// DEL followed by the contents.
    pub(crate) fn replicate_value(&mut self, key: &[u8]) {
        if !self.is_replicating() || self.stream.propagation == Propagation::Skipped {
            return;
        }
        self.replicate([b"DEL", key]);
        let Some(entry) = self.peek_entry(key).cloned() else { return };
        if entry.kind() == Kind::String {
            self.replicate([b"SET", key, Str::ref_cast(&entry).bytes()]);
        } else if entry.kind() == Kind::List {
            let elements = List::ref_cast(&entry).iter_from(End::Front, 0);
            self.replicate_elements(b"RPUSH", key, elements.map(|element| (element, None)));
        } else {
            let members = SortedSet::ref_cast(&entry).iter();
            self.replicate_elements(b"ZADD", key, members.map(|(member, score)| (member, Some(score))));
        }
        self.replicate_no_evict(key);
    }

    /// Replicates `command key [score] element ...`, in as many commands as the size of `elements` requires.
    pub(crate) fn replicate_elements(
        &mut self,
        command: &[u8],
        key: &[u8],
        elements: impl Iterator<Item = (impl Deref<Target = [u8]>, Option<f64>)>,
    ) {
        let mut batch = OwnedArgs::default();
        let mut elements = elements.peekable();
        while let Some((element, score)) = elements.next() {
            score.inspect(|&score| batch.push(&FloatText::new(score)));
            batch.push(&element);
            let next_len = elements.peek().map(|(next_element, _)| next_element.len());
            if next_len.is_none_or(|len| batch.byte_len() + batch.as_args().len() + len > BATCH_BYTES) {
                self.replicate([command, key].into_iter().chain(batch.as_args().iter()));
                batch.clear();
            }
        }
    }
}
