//! Encodes replies directly into a buffer, in the client's protocol version.

use std::fmt::Display;
use std::io::Write;
use std::ops::Range;

use crate::{FloatText, reserve_within, try_reserve_within};

/// The maximum combined length of a bulk string's header and CRLF.
const MAX_FRAMING_LEN: usize = 25;

/// A RESP version.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Protocol {
    /// RESP2, which every connection starts with.
    #[default]
    Resp2,
    /// RESP3, selected by `HELLO 3`.
    Resp3,
}

#[inline(always)]
pub(crate) fn put_header(out: &mut Vec<u8>, kind: u8, count: usize) {
    let to_digit = |number: usize| b'0' + number as u8;
    match count {
        0..10 => out.extend_from_slice(&[kind, to_digit(count), b'\r', b'\n']),
        10..100 => out.extend_from_slice(&[kind, to_digit(count / 10), to_digit(count % 10), b'\r', b'\n']),
        _ => put_line(out, kind, itoa::Buffer::new().format(count).as_bytes()),
    }
}

#[inline]
pub(crate) fn put_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    // Reserve the framing too, or the final CRLF could double a buffer that a large value exactly fills.
    out.reserve(bytes.len() + MAX_FRAMING_LEN);
    put_reserved_bulk(out, bytes);
}

#[inline]
fn put_reserved_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    put_header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

#[inline]
fn put_line(out: &mut Vec<u8>, kind: u8, text: &[u8]) {
    out.push(kind);
    out.extend_from_slice(text);
    out.extend_from_slice(b"\r\n");
}

/// The offset of a header whose count is not known yet.
#[must_use]
pub struct DeferredHeader(usize);

/// The reply buffer of one client. In RESP2, RESP3 types are written in their RESP2 form.
#[derive(Debug)]
pub struct Reply {
    /// The encoded replies.
    pub bytes: Vec<u8>,
    /// The protocol version to encode in.
    pub protocol: Protocol,
    /// Once `bytes` is longer than this, strings and nulls are omitted: see [`Reply::is_truncated`].
    pub max_len: usize,
    /// If an allocation fails, `max_len` is lowered to truncate the reply, but never below this.
    pub min_max_len: usize,
}

impl Default for Reply {
    fn default() -> Self {
        Self::new(Protocol::default())
    }
}

impl Reply {
    /// Creates an empty buffer without a size limit.
    pub fn new(protocol: Protocol) -> Self {
        Self { bytes: Vec::new(), protocol, max_len: usize::MAX, min_max_len: usize::MAX }
    }

    /// Whether the buffer exceeds `max_len`. It may then lack elements, and must not be sent.
    #[inline]
    pub fn is_truncated(&self) -> bool {
        self.bytes.len() > self.max_len
    }

    /// Reserves capacity for an element of `len` bytes and its framing. Returns false if the reply is
    /// truncated, or would be with that element. The caller must then omit the element.
    #[inline]
    pub fn reserve_element(&mut self, len: usize) -> bool {
        !self.is_truncated()
            && (self.bytes.capacity() - self.bytes.len() >= len + MAX_FRAMING_LEN
                || self.grow_or_truncate(len))
    }

    #[cold]
    fn grow_or_truncate(&mut self, len: usize) -> bool {
        let remaining_len = self.max_len - self.bytes.len();
        let additional = len.min(remaining_len) + MAX_FRAMING_LEN;
        let result = try_reserve_within(&mut self.bytes, additional, self.max_len);
        if result.is_err() && self.bytes.len() > self.min_max_len {
            self.max_len = self.bytes.len() - 1;
        } else if len > remaining_len {
            self.bytes.resize(self.max_len + 1, 0);
        }
        !self.is_truncated()
    }

    /// Drops the bytes of a truncated reply beyond `max_len`. The reply stays truncated.
    #[inline]
    pub fn drop_excess(&mut self) {
        self.bytes.truncate(self.max_len.saturating_add(1));
    }

    /// Whether the protocol is RESP3.
    #[inline]
    pub fn is_resp3(&self) -> bool {
        self.protocol == Protocol::Resp3
    }

    /// Writes `+OK`.
    #[inline]
    pub fn write_ok(&mut self) {
        self.write_raw(b"+OK\r\n");
    }

    /// Appends bytes that are already RESP-encoded.
    #[inline]
    pub fn write_raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Writes a simple string. Line breaks in `text` become spaces.
    pub fn write_status(&mut self, text: impl AsRef<[u8]>) {
        if self.reserve_element(text.as_ref().len()) {
            self.write_sanitized_line(b'+', text.as_ref());
        }
    }

    /// Writes an error, regardless of `max_len`. `text` starts with the error code, such as `ERR`.
    pub fn write_error(&mut self, text: impl AsRef<[u8]>) {
        self.write_sanitized_line(b'-', text.as_ref());
    }

    /// Replaces line breaks by spaces, so that quoted input cannot inject a second reply.
    fn write_sanitized_line(&mut self, kind: u8, text: &[u8]) {
        reserve_within(&mut self.bytes, text.len() + MAX_FRAMING_LEN, self.max_len);
        self.bytes.push(kind);
        self.bytes.extend(text.iter().map(|&byte| if byte == b'\r' || byte == b'\n' { b' ' } else { byte }));
        self.write_raw(b"\r\n");
    }

    /// Writes an integer.
    #[inline]
    pub fn write_int(&mut self, number: i64) {
        match usize::try_from(number) {
            Ok(count) => self.write_count(count),
            Err(_) => put_line(&mut self.bytes, b':', itoa::Buffer::new().format(number).as_bytes()),
        }
    }

    /// Writes a length or a count as an integer.
    #[inline]
    pub fn write_count(&mut self, count: usize) {
        put_header(&mut self.bytes, b':', count);
    }

    /// Writes the integer 1 or 0.
    #[inline]
    pub fn write_flag(&mut self, flag: bool) {
        self.write_count(flag.into());
    }

    /// Writes a RESP3 boolean, or 1 or 0 in RESP2.
    pub fn write_boolean(&mut self, flag: bool) {
        if self.is_resp3() {
            self.write_raw(if flag { b"#t\r\n" } else { b"#f\r\n" })
        } else {
            self.write_flag(flag)
        }
    }

    /// Writes a bulk string.
    #[inline]
    pub fn write_bulk(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        if self.reserve_element(bytes.len()) {
            put_reserved_bulk(&mut self.bytes, bytes);
        }
    }

    /// Writes a bulk string regardless of `max_len`, and returns the range of its contents in `self.bytes`.
    #[inline]
    pub fn write_bulk_with_range(&mut self, bytes: &[u8]) -> Range<usize> {
        reserve_within(&mut self.bytes, bytes.len() + MAX_FRAMING_LEN, self.max_len);
        put_reserved_bulk(&mut self.bytes, bytes);
        let end = self.bytes.len() - "\r\n".len();
        end - bytes.len()..end
    }

    /// Writes the framing of a bulk string of `len` bytes. Returns the offset in `self.bytes` at which the
    /// caller must send the contents.
    pub fn write_bulk_placeholder(&mut self, len: usize) -> usize {
        put_header(&mut self.bytes, b'$', len);
        self.write_raw(b"\r\n");
        self.bytes.len() - "\r\n".len()
    }

    /// Writes `value` as a bulk string. It uses `fmt`, so avoid it on hot paths.
    pub fn write_display(&mut self, value: impl Display) {
        let header = self.defer_header();
        let _ = write!(self.bytes, "{value}");
        let len = self.bytes.len() - header.0;
        self.write_raw(b"\r\n");
        self.finish_header(header, len, |reply, len| put_header(&mut reply.bytes, b'$', len));
    }

    /// Writes a bulk string, or null for `None`.
    #[inline]
    pub fn write_bulk_or_null(&mut self, bytes: Option<impl AsRef<[u8]>>) {
        match bytes {
            Some(bytes) => self.write_bulk(bytes),
            None => self.write_null(),
        }
    }

    /// Writes an array of bulk strings.
    pub fn write_bulk_array<W: AsRef<[u8]>>(
        &mut self,
        items: impl IntoIterator<Item = W, IntoIter: ExactSizeIterator>,
    ) {
        let items = items.into_iter();
        self.begin_array(items.len());
        items.for_each(|item| self.write_bulk(item));
    }

    /// Writes null, which is a null bulk string in RESP2.
    #[inline]
    pub fn write_null(&mut self) {
        if self.reserve_element(0) {
            if self.is_resp3() { self.write_raw(b"_\r\n") } else { self.write_raw(b"$-1\r\n") }
        }
    }

    /// Writes null, which is a null array in RESP2.
    pub fn write_null_array(&mut self) {
        if self.is_resp3() { self.write_raw(b"_\r\n") } else { self.write_raw(b"*-1\r\n") }
    }

    /// Writes a double, which is a bulk string in RESP2.
    pub fn write_double(&mut self, number: f64) {
        // Fast path: most scores are small integers.
        if f64::from(number as u32).to_bits() == number.to_bits() {
            self.write_double_text(itoa::Buffer::new().format(number as u32).as_bytes());
        } else {
            self.write_double_text(&FloatText::new(number));
        }
    }

    /// Like [`Reply::write_double`], for a number that is already formatted.
    #[inline]
    pub fn write_double_text(&mut self, text: &[u8]) {
        if !self.is_resp3() {
            self.write_bulk(text);
        } else if self.reserve_element(text.len()) {
            put_line(&mut self.bytes, b',', text);
        }
    }

    /// Writes a big number, which is a bulk string in RESP2.
    pub fn write_big_number(&mut self, digits: &[u8]) {
        if self.is_resp3() { self.write_sanitized_line(b'(', digits) } else { self.write_bulk(digits) }
    }

    /// Writes human-readable text, such as INFO, as a verbatim string of format `txt`.
    pub fn write_text(&mut self, text: impl AsRef<[u8]>) {
        self.write_verbatim(b"txt", text.as_ref());
    }

    /// Writes a verbatim string, which is a bulk string without `format` in RESP2.
    pub fn write_verbatim(&mut self, format: &[u8; 3], text: &[u8]) {
        if !self.is_resp3() || !self.reserve_element(text.len() + 4) {
            return self.write_bulk(text);
        }
        put_header(&mut self.bytes, b'=', text.len() + 4);
        self.write_raw(format);
        put_line(&mut self.bytes, b':', text);
    }

    /// Writes the header of an array. The caller writes its `len` elements next.
    #[inline]
    pub fn begin_array(&mut self, len: usize) {
        put_header(&mut self.bytes, b'*', len);
    }

    /// Writes the header of a map, which is an array of alternating keys and values in RESP2.
    pub fn begin_map(&mut self, pair_count: usize) {
        if self.is_resp3() {
            put_header(&mut self.bytes, b'%', pair_count)
        } else {
            self.begin_array(pair_count * 2)
        }
    }

    /// Writes the header of a set, which is an array in RESP2.
    pub fn begin_set(&mut self, len: usize) {
        let kind = if self.is_resp3() { b'~' } else { b'*' };
        put_header(&mut self.bytes, kind, len);
    }

    /// Writes the header of a push message, which is an array in RESP2.
    pub fn begin_push(&mut self, len: usize) {
        let kind = if self.is_resp3() { b'>' } else { b'*' };
        put_header(&mut self.bytes, kind, len);
    }

    /// Records the offset of a header that [`Reply::finish_header`] inserts once its count is known. Nested
    /// headers must be finished innermost first.
    pub fn defer_header(&self) -> DeferredHeader {
        DeferredHeader(self.bytes.len())
    }

    /// Inserts a deferred header, for example `reply.finish_header(header, count, Reply::begin_array)`.
    pub fn finish_header(
        &mut self,
        deferred: DeferredHeader,
        count: usize,
        write_header: impl FnOnce(&mut Self, usize),
    ) {
        let end = self.bytes.len();
        write_header(self, count);
        let header_len = self.bytes.len() - end;
        self.bytes[deferred.0..].rotate_right(header_len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_sample_reply(protocol: Protocol) -> String {
        let mut reply = Reply::new(protocol);
        let header = reply.defer_header();
        reply.write_display(123);
        reply.write_double(1.5);
        reply.write_error("ERR a\r\nb");
        reply.write_null();
        reply.finish_header(header, 2, Reply::begin_map);
        String::from_utf8(reply.bytes).unwrap()
    }

    #[test]
    fn resp3_types_fall_back_in_resp2() {
        assert_eq!(encode_sample_reply(Protocol::Resp3), "%2\r\n$3\r\n123\r\n,1.5\r\n-ERR a  b\r\n_\r\n");
        assert_eq!(
            encode_sample_reply(Protocol::Resp2),
            "*4\r\n$3\r\n123\r\n$3\r\n1.5\r\n-ERR a  b\r\n$-1\r\n"
        );
    }
}
