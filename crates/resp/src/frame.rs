//! Finds the end of a reply that arrives in several reads, scanning each byte once.

use crate::parse_i64;

/// An incremental scanner for the end of a reply. Parsing from the start after each read would take quadratic
/// time.
#[derive(Debug, Default)]
pub struct FrameScanner {
    /// The offset at which the next value starts.
    offset: usize,
    /// The number of values that follow the one at `offset`.
    remaining_values: usize,
}

impl FrameScanner {
    /// Returns whether `input` starts with a complete or a malformed reply. Until it returns true, each
    /// call's `input` must start with the previous call's `input`.
    pub fn scan_for_end(&mut self, input: &[u8]) -> bool {
        while let Some(len) = memchr::memchr(b'\n', &input[self.offset..]) {
            let [kind, line @ .., b'\r'] = &input[self.offset..][..len] else { return self.finish_frame() };
            let parse_count = || parse_i64(line).and_then(|count| usize::try_from(count).ok());
            let (payload_len, nested_count) = match kind {
                b'$' | b'=' | b'!' => (parse_count().map_or(0, |count| count + 2), 0),
                b'*' | b'~' | b'>' => (0, parse_count().unwrap_or(0)),
                b'%' => (0, parse_count().unwrap_or(0) * 2),
                b'|' => (0, parse_count().unwrap_or(0) * 2 + 1),
                _ => (0, 0),
            };
            if input.len() - (self.offset + len + 1) < payload_len {
                return false;
            }
            let Some(remaining_values) = self.remaining_values.saturating_add(nested_count).checked_sub(1)
            else {
                return self.finish_frame();
            };
            self.offset = self.offset + len + 1 + payload_len;
            self.remaining_values = remaining_values;
        }
        false
    }

    fn finish_frame(&mut self) -> bool {
        *self = Self::default();
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reply_is_complete_at_its_last_byte() {
        let mut scanner = FrameScanner::default();
        for reply in [
            "+OK\r\n",
            "$-1\r\n",
            "*0\r\n",
            "|1\r\n+a\r\n:1\r\n%1\r\n$2\r\n\r\n\r\n*2\r\n*-1\r\n_\r\n",
            "junk\n",
        ] {
            for len in 0..=reply.len() {
                assert_eq!(
                    scanner.scan_for_end(&reply.as_bytes()[..len]),
                    len == reply.len(),
                    "{reply:?} at {len}"
                );
            }
        }
    }
}
