//! Tracks which changes to a persistent state have reached the disk.

/// The version of a persistent state within one run of the process.
pub type Revision = u64;

/// Numbers the changes to a persistent state, and allows one write at a time.
///
/// A component records the revision of a change that it must not act on before it is durable, such as a
/// vote or a promise, and checks it with [`RevisionTracker::is_stored`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RevisionTracker {
    latest: Revision,
    /// The revision of the last write that was started.
    pending: Revision,
    stored: Revision,
}

impl RevisionTracker {
    /// Records a change, and returns the first revision that contains it.
    pub fn mark_dirty(&mut self) -> Revision {
        self.latest += 1;
        self.latest
    }

    /// Whether `revision` has reached the disk.
    pub fn is_stored(&self, revision: Revision) -> bool {
        self.stored >= revision
    }

    /// Whether every change has reached the disk.
    pub fn is_clean(&self) -> bool {
        self.is_stored(self.latest)
    }

    /// Returns the revision to write now, unless nothing has changed or a write is in progress.
    pub fn start_write(&mut self) -> Option<Revision> {
        if self.pending != self.stored || self.pending >= self.latest {
            return None;
        }
        self.pending = self.latest;
        Some(self.pending)
    }

    /// Records that `revision` has reached the disk.
    pub fn finish_write(&mut self, revision: Revision) {
        self.stored = revision;
    }
}
