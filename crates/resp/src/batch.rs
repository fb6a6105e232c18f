//! Parses the bytes of one connection into requests, without copying them.

use bytes::Bytes;

use crate::args::Span;
use crate::{Args, parse_i64, split_args};

/// The maximum length of an inline request and of a length line.
const MAX_LINE_BYTES: usize = 64 * 1024;
/// The maximum number of requests per parse, so that a deep pipeline does not starve other clients.
const MAX_REQUESTS: usize = 256;
const MIN_READ_CAPACITY: usize = 1024;
/// A buffer up to this capacity is retained between requests.
const MAX_RETAINED_CAPACITY: usize = 128 * 1024;
/// A buffer up to this capacity is also retained by [`RequestBatch::release_buffer`].
const MAX_IDLE_CAPACITY: usize = 16 * 1024;
/// Preallocation for a long argument is limited to this multiple of the bytes received, and to
/// `MAX_PREALLOCATION_BYTES`.
const MAX_PREALLOCATION_FACTOR: usize = 64;
const MAX_PREALLOCATION_BYTES: usize = 2 * 1024 * 1024;
/// Below this size, copying a request is cheaper than allocating a new buffer.
const MIN_SHARED_BYTES: usize = 32 * 1024;

/// The limits that the parser enforces on each request.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The maximum length of one argument.
    pub max_bulk_len: usize,
    /// The maximum number of arguments.
    pub max_args: usize,
    /// If false, requests must be small, and are parsed one at a time because any of them may authenticate
    /// the client.
    pub is_authenticated: bool,
}

impl Limits {
    /// The largest limits that the parser supports.
    pub const NONE: Self =
        Self { max_bulk_len: u32::MAX as usize, max_args: i32::MAX as usize, is_authenticated: true };
    /// The minimum memory per argument: six bytes on the wire, and its span.
    pub const MIN_ARG_BYTES: usize = 6 + size_of::<Span>();
}

/// A malformed request. The messages are Redis's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    /// The array length is not an integer, or exceeds [`Limits::max_args`].
    #[error("invalid multibulk length")]
    InvalidCount,
    /// A bulk length is not an integer, is negative, or exceeds [`Limits::max_bulk_len`].
    #[error("invalid bulk length")]
    InvalidLength,
    /// An unauthenticated client sent more than 10 arguments.
    #[error("unauthenticated multibulk length")]
    UnauthenticatedCount,
    /// An unauthenticated client sent an argument of more than 16 KiB.
    #[error("unauthenticated bulk length")]
    UnauthenticatedLength,
    /// The array length line exceeds 64 KiB.
    #[error("too big mbulk count string")]
    CountLineTooLong,
    /// A bulk length line exceeds 64 KiB.
    #[error("too big bulk count string")]
    LengthLineTooLong,
    /// An inline request exceeds 64 KiB.
    #[error("too big inline request")]
    InlineTooLong,
    /// An inline request has an unclosed quote.
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    /// An array element starts with this byte instead of `$`.
    #[error("expected '$', got '{}'", char::from(*.0))]
    ExpectedBulk(u8),
    /// A bulk string does not end in CRLF.
    #[error("invalid CRLF in request")]
    MissingLineEnd,
}

#[derive(Debug, Clone, Copy)]
struct Request {
    args: Span,
    bytes: Span,
    is_inline: bool,
}

/// A request whose last arguments have not arrived.
#[derive(Debug, Clone, Copy)]
struct PartialRequest {
    start: usize,
    first_arg: usize,
    missing_args: usize,
}

/// A connection's read buffer and the requests parsed from it.
///
/// Append to [`RequestBatch::get_input`], call [`RequestBatch::parse`], then [`RequestBatch::get`] requests and
/// [`RequestBatch::consume`] those that are done. The caller keeps [`RequestBatch::buffered_bytes`] under 4 GiB.
#[derive(Debug, Default)]
pub struct RequestBatch {
    buffer: Vec<u8>,
    /// If set, the parsed request is in this buffer and not in `buffer`.
    shared: Option<Bytes>,
    arg_spans: Vec<Span>,
    requests: Vec<Request>,
    consumed_count: usize,
    /// The offset in `buffer` at which parsing resumes.
    position: usize,
    partial: Option<PartialRequest>,
    /// The capacity to allocate for the next buffer, after one was released.
    next_capacity: usize,
}

impl RequestBatch {
    /// Returns the buffer to append to, with spare capacity. The capacity grows with the bytes received, so a
    /// declared length alone cannot cause a large allocation.
    pub fn get_input(&mut self) -> &mut Vec<u8> {
        self.get_input_within(usize::MAX)
    }

    /// Like [`RequestBatch::get_input`], for a caller that stops reading once more than `limit` bytes are buffered.
    #[inline]
    pub fn get_input_within(&mut self, limit: usize) -> &mut Vec<u8> {
        // If the last read filled the buffer, more data is probably available.
        let min_free_bytes = if self.buffer.len() == self.buffer.capacity() {
            (self.buffer.capacity() * 2).clamp(MIN_READ_CAPACITY, MAX_RETAINED_CAPACITY / 2)
        } else {
            MIN_READ_CAPACITY / 2
        };
        if self.is_empty() {
            self.drop_consumed_bytes();
        }
        if self.buffer.capacity() - self.buffer.len() < min_free_bytes {
            let preallocation = self
                .count_missing_bytes()
                .min(MAX_PREALLOCATION_FACTOR * self.buffer.len())
                .min(MAX_PREALLOCATION_BYTES);
            let bytes_until_limit = limit.saturating_sub(self.buffer.len()).saturating_add(min_free_bytes);
            let additional = (min_free_bytes + preallocation)
                .max(std::mem::take(&mut self.next_capacity))
                .min(bytes_until_limit);
            crate::reserve_within(&mut self.buffer, additional, limit);
        }
        &mut self.buffer
    }

    /// Returns the number of bytes that the incomplete argument lacks, according to its declared length.
    #[cold]
    fn count_missing_bytes(&self) -> usize {
        let (Some(_), [b'$', line @ ..]) = (self.partial, &self.buffer[self.position..]) else { return 0 };
        let errors = (ProtocolError::InvalidLength, ProtocolError::LengthLineTooLong);
        let Ok(Some((len, header_len))) = read_number(line, errors) else { return 0 };
        usize::try_from(len).unwrap_or(0).saturating_sub(line.len() - header_len)
    }

    /// Frees a large buffer that has no unconsumed data. An idle connection then uses little memory, and the
    /// next connection to read reuses memory that is still in the CPU cache.
    #[inline]
    pub fn release_buffer(&mut self) {
        let capacity = self.buffer.capacity();
        if self.shared.is_some() && self.is_empty() {
            self.clear_requests();
        } else if capacity > MAX_IDLE_CAPACITY && !self.has_more() && self.partial.is_none() {
            let was_utilized = self.buffer.len() > capacity / 4;
            self.next_capacity =
                MAX_PREALLOCATION_BYTES.min(if was_utilized { capacity } else { capacity / 2 });
            self.clear_requests();
            self.arg_spans.shrink_to(4 * MAX_REQUESTS);
            self.buffer = Vec::new();
            self.position = 0;
        }
    }

    /// If the buffer contains exactly one large request, makes it shareable, so that a stored value can
    /// reference it without a copy.
    #[inline]
    pub fn share_if_large(&mut self) {
        let len = self.buffer.len();
        if let ([request], MIN_SHARED_BYTES..) = (&self.requests[..], len)
            && request.bytes.to_range() == (0..len)
        {
            self.buffer.shrink_to_fit();
            self.shared = Some(std::mem::take(&mut self.buffer).into());
            self.position = 0;
            self.next_capacity = MAX_PREALLOCATION_BYTES.min(len + MIN_READ_CAPACITY);
        }
    }

    /// The buffer that [`Self::share_if_large`] made shareable, if any.
    #[inline]
    pub fn shared(&self) -> Option<&Bytes> {
        self.shared.as_ref()
    }

    #[inline]
    fn get_parsed_buffer(&self) -> &[u8] {
        self.shared.as_deref().unwrap_or(&self.buffer)
    }

    fn drop_consumed_bytes(&mut self) {
        self.clear_requests();
        let consumed_bytes = self.partial.map_or(self.position, |partial| partial.start);
        // Moving a long queue of requests after every few consumed ones would take quadratic time.
        if consumed_bytes == 0
            || (self.buffer.len() - consumed_bytes > consumed_bytes.max(MAX_RETAINED_CAPACITY)
                && self.partial.is_none())
        {
            return;
        }
        self.buffer.drain(..consumed_bytes);
        self.position -= consumed_bytes;
        if let Some(partial) = &mut self.partial {
            partial.start = 0;
            for arg in &mut self.arg_spans {
                *arg =
                    Span { start: arg.start - consumed_bytes as u32, end: arg.end - consumed_bytes as u32 };
            }
        }
        if self.buffer.capacity() > MAX_RETAINED_CAPACITY && self.buffer.is_empty() {
            *self = Self::default();
        }
    }

    fn clear_requests(&mut self) {
        self.requests.clear();
        self.consumed_count = 0;
        self.shared = None;
        match &mut self.partial {
            Some(partial) => drop(self.arg_spans.drain(..std::mem::take(&mut partial.first_arg))),
            None => self.arg_spans.clear(),
        }
    }

    /// The number of buffered bytes, including those of consumed requests.
    pub fn buffered_bytes(&self) -> usize {
        self.buffer.len() + self.shared.as_ref().map_or(0, Bytes::len)
    }

    /// The number of buffered bytes that have not been parsed.
    pub fn unparsed_bytes(&self) -> usize {
        self.buffer.len() - self.position
    }

    /// The capacity of the read buffer in bytes.
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// The number of requests that are parsed and not consumed.
    #[inline]
    pub fn len(&self) -> usize {
        self.requests.len() - self.consumed_count
    }

    /// Whether all parsed requests are consumed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether there are unconsumed requests or unparsed bytes.
    #[inline]
    pub fn has_more(&self) -> bool {
        !self.is_empty() || self.position < self.buffer.len()
    }

    /// Returns the unconsumed request at `index`. An empty line or array is a request without arguments.
    #[inline]
    pub fn get(&self, index: usize) -> Args<'_> {
        Args {
            buffer: self.get_parsed_buffer(),
            spans: &self.arg_spans[self.requests[self.consumed_count + index].args.to_range()],
        }
    }

    /// Yields [`Self::get`] and [`Self::get_wire_form`] of each unconsumed request, faster than calling them.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = (Args<'_>, Option<&[u8]>)> {
        let (buffer, arg_spans) = (self.get_parsed_buffer(), &self.arg_spans[..]);
        self.requests[self.consumed_count..].iter().map(move |request| {
            let wire_form = buffer.get(request.bytes.to_range()).filter(|_| !request.is_inline);
            (Args { buffer, spans: &arg_spans[request.args.to_range()] }, wire_form)
        })
    }

    /// Returns the RESP encoding of the request at `index` as received, or `None` for an inline request.
    #[inline]
    pub fn get_wire_form(&self, index: usize) -> Option<&[u8]> {
        (!self.requests[self.consumed_count + index].is_inline).then(|| self.get_raw_bytes(index))
    }

    /// Returns the buffer range that the request at `index` occupied. For an inline request, its unquoted
    /// arguments have overwritten the contents.
    #[inline]
    pub fn get_raw_bytes(&self, index: usize) -> &[u8] {
        &self.get_parsed_buffer()[self.requests[self.consumed_count + index].bytes.to_range()]
    }

    /// Marks the first `count` unconsumed requests as consumed.
    pub fn consume(&mut self, count: usize) {
        self.consumed_count += count;
    }

    /// Parses more requests if all earlier ones are consumed. A malformed request is reported only after
    /// those before it have been consumed.
    pub fn parse(&mut self, limits: Limits) -> Result<(), ProtocolError> {
        if !self.is_empty() {
            return Ok(());
        }
        self.clear_requests();
        let max_requests = if limits.is_authenticated { MAX_REQUESTS } else { 1 };
        while self.requests.len() < max_requests && self.position < self.buffer.len() {
            let is_array = self.partial.is_some() || self.buffer[self.position] == b'*';
            match if is_array { self.parse_array(limits) } else { self.parse_inline() } {
                Ok(true) => {}
                Err(error) if self.requests.is_empty() => return Err(error),
                Ok(false) | Err(_) => break,
            }
        }
        Ok(())
    }

    /// Returns whether the request was complete.
    #[inline(always)]
    fn parse_array(&mut self, limits: Limits) -> Result<bool, ProtocolError> {
        let buffer = &self.buffer[..];
        let mut position = self.position;
        let mut array = match self.partial.take() {
            Some(partial) => partial,
            None => {
                let errors = (ProtocolError::InvalidCount, ProtocolError::CountLineTooLong);
                let Some((count, header_len)) = read_number(&buffer[position + 1..], errors)? else {
                    return Ok(false);
                };
                if count > limits.max_args as i64 {
                    return Err(ProtocolError::InvalidCount);
                } else if count > 10 && !limits.is_authenticated {
                    return Err(ProtocolError::UnauthenticatedCount);
                }
                let start = position;
                position += 1 + header_len;
                PartialRequest { start, first_arg: self.arg_spans.len(), missing_args: count.max(0) as usize }
            }
        };
        while array.missing_args > 0 {
            match read_bulk(buffer, position, limits) {
                Ok(Some(arg)) => {
                    self.arg_spans.push(arg);
                    position = arg.end as usize + 2;
                    array.missing_args -= 1;
                }
                outcome => {
                    self.position = position;
                    self.partial = Some(array);
                    return outcome.map(|_| false);
                }
            }
        }
        self.position = position;
        let args = make_span(array.first_arg, self.arg_spans.len());
        self.requests.push(Request { args, bytes: make_span(array.start, position), is_inline: false });
        Ok(true)
    }

    #[cold]
    fn parse_inline(&mut self) -> Result<bool, ProtocolError> {
        let start = self.position;
        let Some(len) = memchr::memchr(b'\n', &self.buffer[start..]) else {
            return if self.buffer.len() - start > MAX_LINE_BYTES {
                Err(ProtocolError::InlineTooLong)
            } else {
                Ok(false)
            };
        };
        let args =
            split_args(&self.buffer[start..start + len]).map_err(|_| ProtocolError::UnbalancedQuotes)?;
        let first_arg = self.arg_spans.len();
        // The unquoted arguments are never longer than their line, so they can overwrite it.
        let mut end = start;
        for arg in args {
            self.buffer[end..end + arg.len()].copy_from_slice(&arg);
            self.arg_spans.push(make_span(end, end + arg.len()));
            end += arg.len();
        }
        self.position = start + len + 1;
        self.requests.push(Request {
            args: make_span(first_arg, self.arg_spans.len()),
            bytes: make_span(start, self.position),
            is_inline: true,
        });
        Ok(true)
    }
}

#[inline]
fn make_span(start: usize, end: usize) -> Span {
    Span { start: start as u32, end: end as u32 }
}

#[inline(always)]
fn read_bulk(buffer: &[u8], position: usize, limits: Limits) -> Result<Option<Span>, ProtocolError> {
    let line = match &buffer[position..] {
        [] => return Ok(None),
        [b'$', line @ ..] => line,
        [other, ..] => return Err(ProtocolError::ExpectedBulk(*other)),
    };
    let errors = (ProtocolError::InvalidLength, ProtocolError::LengthLineTooLong);
    let Some((len, header_len)) = read_number(line, errors)? else { return Ok(None) };
    if len as u64 > limits.max_bulk_len as u64 {
        return Err(ProtocolError::InvalidLength);
    } else if len > 16384 && !limits.is_authenticated {
        return Err(ProtocolError::UnauthenticatedLength);
    }
    let start = position + 1 + header_len;
    let end = start + len as usize;
    match buffer.get(end..end + 2) {
        Some(b"\r\n") => Ok(Some(make_span(start, end))),
        Some(_) => Err(ProtocolError::MissingLineEnd),
        None => Ok(None),
    }
}

/// Returns the number at the start of `line`, and its length including the CRLF.
#[inline(always)]
fn read_number(
    line: &[u8],
    (invalid_error, too_long_error): (ProtocolError, ProtocolError),
) -> Result<Option<(i64, usize)>, ProtocolError> {
    let parse_digit = |digit: &u8| i64::from(digit - b'0');
    match line {
        [ones @ b'0'..=b'9', b'\r', b'\n', ..] => Ok(Some((parse_digit(ones), 3))),
        [tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            Ok(Some((parse_digit(tens) * 10 + parse_digit(ones), 4)))
        }
        _ => read_long_number(line, (invalid_error, too_long_error)),
    }
}

fn read_long_number(
    line: &[u8],
    (invalid_error, too_long_error): (ProtocolError, ProtocolError),
) -> Result<Option<(i64, usize)>, ProtocolError> {
    match line.iter().position(|&byte| byte == b'\r').map(|end| (end, line.get(end + 1))) {
        Some((end, Some(b'\n'))) => Ok(Some((parse_i64(&line[..end]).ok_or(invalid_error)?, end + 2))),
        Some((_, Some(_))) => Err(invalid_error),
        None if line.len() > MAX_LINE_BYTES => Err(too_long_error),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::encode_request;

    type RequestArgs = Vec<Vec<u8>>;

    fn read_all(bytes: &[u8], chunk_len: usize, limits: Limits) -> (Vec<RequestArgs>, Option<ProtocolError>) {
        let mut batch = RequestBatch::default();
        let mut requests = Vec::new();
        for chunk in bytes.chunks(chunk_len) {
            batch.get_input().extend_from_slice(chunk);
            loop {
                match batch.parse(limits) {
                    Err(error) => return (requests, Some(error)),
                    Ok(()) if batch.is_empty() => break,
                    Ok(()) => requests.push(batch.get(0).iter().map(<[u8]>::to_vec).collect()),
                }
                batch.consume(1);
            }
        }
        (requests, None)
    }

    #[test]
    fn requests_before_malformed_request_are_parsed() {
        let (requests, error) = read_all(b"get \"a b\"\r\n*1\r\n$1\r\nx\r\n*1\r\n:1\r\n", 100, Limits::NONE);
        assert_eq!(requests, [vec![b"get".to_vec(), b"a b".to_vec()], vec![b"x".to_vec()]]);
        assert_eq!(error, Some(ProtocolError::ExpectedBulk(b':')));
    }

    #[test]
    fn declared_lengths_do_not_cause_large_allocations() {
        let mut batch = RequestBatch::default();
        batch.get_input().extend_from_slice(b"*2000000000\r\n$500000000\r\nabc");
        batch.parse(Limits::NONE).unwrap();
        assert!(batch.get_input().capacity() + batch.arg_spans.capacity() < 4096);
        batch.get_input().resize(100_000, b'x');
        batch.parse(Limits::NONE).unwrap();
        assert!((1 << 20..3 << 20).contains(&batch.get_input().capacity()));
    }

    #[test]
    fn large_buffer_is_released_only_after_consumption() {
        let mut batch = RequestBatch::default();
        let mut request = Vec::new();
        encode_request(&mut request, [&[b'x'; 50_000][..], b"y"]);
        for (chunk, is_complete) in [(&request[..50_014], false), (&request[50_014..], true)] {
            batch.get_input().extend_from_slice(chunk);
            batch.parse(Limits::NONE).unwrap();
            batch.release_buffer();
            assert_eq!(batch.len(), usize::from(is_complete));
            batch.consume(batch.len());
            batch.release_buffer();
            assert_eq!(batch.capacity() == 0, is_complete);
        }
        assert!(batch.get_input().capacity() >= request.len());
    }

    #[test]
    fn shared_request_is_not_overwritten_by_next_request() {
        let mut batch = RequestBatch::default();
        let value = [b'x'; MIN_SHARED_BYTES];
        encode_request(batch.get_input(), [&value]);
        batch.parse(Limits::NONE).unwrap();
        batch.share_if_large();
        encode_request(batch.get_input(), ["PING"]);
        assert!(batch.shared().is_some() && batch.get(0)[0] == value);
        batch.consume(1);
        batch.release_buffer();
        batch.parse(Limits::NONE).unwrap();
        assert_eq!((batch.shared(), &batch.get(0)[0]), (None, &b"PING"[..]));
    }

    #[test]
    fn unauthenticated_requests_have_size_limits() {
        let limits = Limits { is_authenticated: false, ..Limits::NONE };
        assert_eq!(read_all(b"*11\r\n", 9, limits).1, Some(ProtocolError::UnauthenticatedCount));
        assert_eq!(read_all(b"*1\r\n$16385\r\n", 9, limits).1, Some(ProtocolError::UnauthenticatedLength));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn parsing_is_independent_of_chunk_boundaries(requests in vec(vec(vec(any::<u8>(), 0..150), 0..5), 0..9), chunk_len in 1..400usize) {
            let mut bytes = Vec::new();
            requests.iter().for_each(|args| encode_request(&mut bytes, args));
            prop_assert_eq!(read_all(&bytes, chunk_len, Limits::NONE), (requests, None));
        }

        #[test]
        fn malformed_input_parsing_is_independent_of_chunk_boundaries(input in "([*$][-0-3]{0,2}\r\n|[a\"' \r\n]{1,3}){0,12}", chunk_len in 1..9usize) {
            let read = |chunk_len| read_all(input.as_bytes(), chunk_len, Limits::NONE);
            prop_assert_eq!(read(chunk_len), read(1000));
        }
    }
}
