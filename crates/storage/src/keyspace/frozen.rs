//! Point-in-time views of large values, which a snapshot reads while writers modify the originals in place.

use std::sync::{Mutex, PoisonError};

use crate::LargeValue;
use crate::keyspace::table::TableView;
use crate::memory::shared_slice::SliceView;
use crate::types::bloom::BloomView;
use crate::types::stream::StreamView;
use crate::types::{SetView, StringView};

/// A point-in-time view of a large value. Only the RDB writer reads it.
pub enum FrozenValue {
    String(StringView),
    Hash { fields: TableView, earliest_deadline: u64 },
    Set(SetView),
    SortedSet(TableView),
    Stream(Box<StreamView>),
    Bloom(Box<BloomView>),
}

impl LargeValue for FrozenValue {
    fn drop_cost(&self) -> usize {
        usize::MAX
    }

    fn memory_usage(&self, _sample_count: usize) -> usize {
        0
    }

    fn earliest_deadline(&self) -> u64 {
        match self {
            Self::Hash { earliest_deadline, .. } => *earliest_deadline,
            Self::Set(members) => members.earliest_deadline,
            _ => crate::NEVER,
        }
    }
}

/// The views of a collection's slices. They can be read once, and each is dropped as soon as it has been
/// read.
pub struct SliceViews<T>(Mutex<Vec<SliceView<T>>>);

impl<T> FromIterator<SliceView<T>> for SliceViews<T> {
    fn from_iter<I: IntoIterator<Item = SliceView<T>>>(views: I) -> Self {
        Self(Mutex::new(Vec::from_iter(views)))
    }
}

impl<T: Clone> SliceViews<T> {
    /// Visits every item. `prefetch` is called on an item before `visit` is. `visit` runs without a lock, so
    /// it may be slow.
    pub fn drain(&self, prefetch: impl Fn(&T), mut visit: impl FnMut(&T)) {
        const BATCH_LEN: usize = 8;
        let mut copies = Vec::with_capacity(BATCH_LEN);
        for view in std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner)) {
            for start in (0..view.len()).step_by(BATCH_LEN) {
                view.read(start + BATCH_LEN..start + 2 * BATCH_LEN, |items| items.iter().for_each(&prefetch));
                view.read(start..start + BATCH_LEN, |items| copies.extend_from_slice(items));
                copies.drain(..).for_each(|item| visit(&item));
            }
        }
    }
}
