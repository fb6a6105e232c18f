//! The bytes that are not yet written to a socket: a buffer, and long strings that are sent without a copy.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::Buf;
use kvd_engine::Attachment;

/// The pool keeps this many buffers, each of up to `MAX_POOLED_CAPACITY` bytes.
const MAX_POOLED_BUFFERS: usize = 64;
const MAX_POOLED_CAPACITY: usize = 128 * 1024;
const ATTACHMENTS_PER_CALL: usize = 16;

thread_local! {
    /// The buffer that was sent last is still in the CPU cache, and idle connections need no buffer.
    static BUFFER_POOL: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Positions are indexes into `buffer`. An attachment lies strictly inside its reply, so none is at the edge
/// of a range.
#[derive(Default)]
pub struct OutputBuffer {
    buffer: Vec<u8>,
    sent_len: usize,
    attachments: VecDeque<Attachment>,
    attached_len: usize,
}

impl OutputBuffer {
    #[inline]
    pub fn len(&self) -> usize {
        self.buffer.len() - self.sent_len + self.attached_len
    }

    #[inline]
    pub fn end_position(&self) -> usize {
        self.buffer.len()
    }

    /// The count of bytes from a position on.
    #[inline]
    pub fn len_from(&self, position: usize) -> usize {
        let later_attachments =
            self.attachments.iter().rev().take_while(|attachment| attachment.output_offset > position);
        self.end_position() - position
            + later_attachments.map(|attachment| attachment.bytes.len()).sum::<usize>()
    }

    /// Returns the buffer to append to.
    #[inline]
    pub fn buffer_mut(&mut self) -> &mut Vec<u8> {
        if self.buffer.capacity() == 0 {
            self.buffer = BUFFER_POOL.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        &mut self.buffer
    }

    pub fn attach(&mut self, attachment: Attachment) {
        self.attached_len += attachment.bytes.len();
        self.attachments.push_back(attachment);
    }

    /// Removes the sent bytes, so that the buffer of a client that never catches up stays bounded. Returns by
    /// how much the positions have decreased, if they have.
    #[inline]
    pub fn compact(&mut self) -> Option<usize> {
        (self.sent_len > MAX_POOLED_CAPACITY && self.sent_len > self.end_position() - self.sent_len).then(
            || {
                self.buffer.drain(..self.sent_len);
                self.attachments.iter_mut().for_each(|attachment| attachment.output_offset -= self.sent_len);
                std::mem::take(&mut self.sent_len)
            },
        )
    }

    /// Ready once every byte before the position `end` is sent.
    #[inline]
    pub fn poll_send(
        &mut self,
        context: &mut Context,
        end: usize,
        mut send: impl FnMut(&mut Context, &[IoSlice]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<()>> {
        while self.sent_len < end {
            if self.attachments.is_empty() {
                self.sent_len += ready!(send(context, &[IoSlice::new(&self.buffer[self.sent_len..end])]))?;
            } else {
                let len = ready!(send(context, &self.build_slices(end)))?;
                self.advance(len);
            }
        }
        Poll::Ready(Ok(()))
    }

    fn build_slices(&self, end: usize) -> Vec<IoSlice<'_>> {
        let mut slices = Vec::with_capacity(2 * ATTACHMENTS_PER_CALL + 1);
        let mut start = self.sent_len;
        let mut sendable = self.attachments.iter().take_while(|attachment| attachment.output_offset < end);
        for Attachment { output_offset, bytes } in sendable.by_ref().take(ATTACHMENTS_PER_CALL) {
            slices.extend([&self.buffer[start..*output_offset], bytes].map(IoSlice::new));
            start = *output_offset;
        }
        slices
            .push(IoSlice::new(&self.buffer[start..sendable.next().map_or(end, |next| next.output_offset)]));
        slices
    }

    fn advance(&mut self, mut len: usize) {
        while let Some(first) = self.attachments.front_mut()
            && self.sent_len + len > first.output_offset
        {
            len -= first.output_offset - std::mem::replace(&mut self.sent_len, first.output_offset);
            let consumed_len = len.min(first.bytes.len());
            first.bytes.advance(consumed_len);
            len -= consumed_len;
            self.attached_len -= consumed_len;
            if first.bytes.is_empty() {
                self.attachments.pop_front();
            }
        }
        self.sent_len += len;
    }

    /// Returns the buffer to the pool. Call it once everything is sent.
    #[inline]
    pub fn recycle(&mut self) {
        let mut buffer = std::mem::take(self).buffer;
        if (1..=MAX_POOLED_CAPACITY).contains(&buffer.capacity()) {
            buffer.clear();
            BUFFER_POOL
                .with_borrow_mut(|pool| pool.extend((pool.len() < MAX_POOLED_BUFFERS).then_some(buffer)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::task::Waker;

    use super::*;

    #[test]
    fn attachments_keep_their_positions_across_partial_writes() {
        for (padding, max_write_len) in
            [(0, 1), (0, 7), (0, 1000), (0, usize::MAX), (MAX_POOLED_CAPACITY / 8, 50_001)]
        {
            let mut output = OutputBuffer::default();
            let mut expected = Vec::new();
            let mut reply_ends = Vec::new();
            for index in 1..=3 * ATTACHMENTS_PER_CALL {
                let head = vec![b'<'; 1 + padding];
                let body = vec![index as u8; index];
                expected.extend([&head[..], &body, b">"].concat());
                output.buffer_mut().extend(head);
                output.attach(Attachment { output_offset: output.end_position(), bytes: body.into() });
                output.buffer_mut().push(b'>');
                reply_ends.push((output.end_position(), expected.len()));
            }
            let mut received = Vec::new();
            let mut removed_bytes = 0;
            for (end, len) in
                [reply_ends[0], reply_ends[reply_ends.len() - 5], reply_ends[reply_ends.len() - 1]]
            {
                removed_bytes += output.compact().unwrap_or(0);
                let send = |_: &mut Context, slices: &[IoSlice]| {
                    let mut write_buffer = Vec::new();
                    let len = write_buffer.write_vectored(slices).map(|len| len.min(max_write_len));
                    received.extend(write_buffer.into_iter().take(max_write_len));
                    Poll::Ready(len)
                };
                let context = &mut Context::from_waker(Waker::noop());
                assert!(matches!(output.poll_send(context, end - removed_bytes, send), Poll::Ready(Ok(()))));
                assert!(received == expected[..len]);
                assert_eq!([output.len(), output.len_from(end - removed_bytes)], [expected.len() - len; 2]);
            }
            assert_eq!(removed_bytes > 0, padding > 0);
        }
    }
}
