//! The limits on the reply of XREAD and XREADGROUP: COUNT for each stream, and MAXCOUNT and MAXSIZE for all.

use kvd_resp::Reply;

use crate::{Result, err};

/// The options, as the client gave them.
#[derive(Clone, Copy, Default)]
pub struct ReadLimits {
    pub count: Option<usize>,
    pub max_count: Option<usize>,
    pub max_size: Option<usize>,
}

impl ReadLimits {
    #[inline]
    pub fn validate(self) -> Result {
        match (self.count, self.max_count) {
            (Some(count), Some(max_count)) if max_count < count => {
                Err(err!("MAXCOUNT must be greater than or equal to COUNT"))
            }
            _ => Ok(()),
        }
    }

    /// Whether the reply may end before the last stream.
    #[inline]
    pub fn has_total_limit(self) -> bool {
        self.max_count.or(self.max_size).is_some()
    }
}

/// What remains of the limits while a reply is written.
pub struct ReadBudget {
    limits: ReadLimits,
    /// The length of the output at which MAXSIZE is reached.
    max_output_len: usize,
    written_count: usize,
    /// The value of `written_count` at which the current stream ends.
    stream_end_count: usize,
    /// The current stream has an entry to return, even if MAXSIZE excluded it.
    has_entries: bool,
}

impl ReadBudget {
    #[inline]
    pub fn new(limits: ReadLimits, reply: &Reply) -> Self {
        let max_output_len =
            limits.max_size.map_or(usize::MAX, |size| size.saturating_add(reply.bytes.len()));
        Self { limits, max_output_len, written_count: 0, stream_end_count: 0, has_entries: false }
    }

    /// The first entry is returned whatever its size, so that a reader always makes progress.
    #[inline]
    fn is_size_reached(&self, reply: &Reply) -> bool {
        reply.bytes.len() >= self.max_output_len && self.written_count > 0
    }

    /// Begins the next stream. Returns false if the reply is complete.
    #[inline]
    pub fn begin_stream(&mut self, reply: &Reply) -> bool {
        let stream_end_count = self.written_count.saturating_add(self.limits.count.unwrap_or(usize::MAX));
        self.stream_end_count = stream_end_count.min(self.limits.max_count.unwrap_or(usize::MAX));
        self.has_entries = false;
        self.written_count < self.stream_end_count && !self.is_size_reached(reply)
    }

    /// Whether [`ReadBudget::write_entries`] has received an entry of the current stream.
    #[inline]
    pub fn has_entries(&self) -> bool {
        self.has_entries
    }

    /// Writes as many of `entries` as the limits allow, and returns their number.
    #[inline]
    pub fn write_entries<T>(
        &mut self,
        reply: &mut Reply,
        entries: impl Iterator<Item = T>,
        mut write_entry: impl FnMut(&mut Reply, T),
    ) -> usize {
        let initial_count = self.written_count;
        _ = entries.take(self.stream_end_count - initial_count).try_for_each(|entry| {
            self.has_entries = true;
            (!self.is_size_reached(reply)).then(|| {
                write_entry(reply, entry);
                self.written_count += 1;
            })
        });
        self.written_count - initial_count
    }
}
