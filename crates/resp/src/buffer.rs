//! Growth of buffers that have a size limit.

use std::collections::TryReserveError;

/// Like [`Vec::reserve`] for a buffer whose length is checked against `limit` afterwards. Plain doubling
/// would allocate twice the limit just before that check fails.
#[inline]
pub fn reserve_within(buffer: &mut Vec<u8>, additional: usize, limit: usize) {
    if try_reserve_within(buffer, additional, limit).is_err() {
        buffer.reserve_exact(additional);
    }
}

/// Like [`reserve_within`], but fails if the allocator does, as under `RLIMIT_AS`.
#[inline]
pub fn try_reserve_within(
    buffer: &mut Vec<u8>,
    additional: usize,
    limit: usize,
) -> Result<(), TryReserveError> {
    if buffer.capacity() - buffer.len() < additional {
        grow_buffer(buffer, additional, limit)
    } else {
        Ok(())
    }
}

#[cold]
fn grow_buffer(buffer: &mut Vec<u8>, additional: usize, limit: usize) -> Result<(), TryReserveError> {
    let required_capacity = buffer.len() + additional;
    // The margin holds what is written between passing the limit and the check.
    let final_capacity = limit.saturating_add(limit / 8);
    // Near the limit, one last step avoids copying a nearly full buffer again.
    if required_capacity <= final_capacity && required_capacity.max(buffer.capacity() * 2) > limit / 4 * 3 {
        buffer.try_reserve_exact(final_capacity - buffer.len())
    } else {
        buffer.try_reserve(additional)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacity_stays_near_the_limit() {
        const LIMIT: usize = 1 << 16;
        for chunk_len in [1, 7, 1000, 4096, 5000] {
            let mut buffer = Vec::new();
            while buffer.len() <= LIMIT {
                reserve_within(&mut buffer, chunk_len, LIMIT);
                buffer.resize(buffer.len() + chunk_len, 0);
            }
            assert_eq!(buffer.capacity(), LIMIT + LIMIT / 8, "chunk_len {chunk_len}");
        }
    }
}
