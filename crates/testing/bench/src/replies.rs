//! Counts and checks replies without allocating them.

use anyhow::{Context, Result, bail};

#[derive(Default)]
pub struct ReplyCounter {
    /// Whether a null or an empty array is a valid reply.
    allows_misses: bool,
    /// Values still to come in the current reply.
    pending_values: usize,
    /// Bytes still to come in the current string.
    pending_bytes: usize,
    /// The number of complete replies so far.
    pub reply_count: usize,
}

impl ReplyCounter {
    pub fn new(allows_misses: bool) -> Self {
        Self { allows_misses, ..Self::default() }
    }

    /// Consumes `input`. Returns its incomplete last line, which the next input must begin with.
    pub fn scan<'a>(&mut self, mut input: &'a [u8]) -> Result<&'a [u8]> {
        loop {
            if self.pending_bytes == 0 {
                let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return Ok(input) };
                self.parse_header(&input[..end])?;
                input = &input[end + 1..];
            }
            let skipped_len = self.pending_bytes.min(input.len());
            self.pending_bytes -= skipped_len;
            input = &input[skipped_len..];
            if self.pending_bytes > 0 {
                return Ok(input);
            }
            self.reply_count += usize::from(self.pending_values == 0);
        }
    }

    fn parse_header(&mut self, line: &[u8]) -> Result<()> {
        let parse_length = |digits| {
            kvd_resp::parse_u64(digits).map(|len| len as usize).context("a reply has an invalid length")
        };
        let is_top_level = self.pending_values == 0;
        self.pending_values = self.pending_values.saturating_sub(1);
        match line {
            [b'+' | b':' | b',' | b'#', ..] => {}
            b"$-1\r" | b"*-1\r" | b"*0\r" | b"_\r" if self.allows_misses || !is_top_level => {}
            b"$-1\r" | b"*-1\r" | b"*0\r" | b"_\r" => bail!("unexpected null or empty reply"),
            [b'$', digits @ .., b'\r'] => self.pending_bytes = parse_length(digits)? + 2,
            [b'*' | b'~' | b'>', digits @ .., b'\r'] => self.pending_values += parse_length(digits)?,
            [b'%', digits @ .., b'\r'] => self.pending_values += 2 * parse_length(digits)?,
            _ => bail!("{}", String::from_utf8_lossy(line).trim_end()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_replies_split_at_any_offset() {
        let input = b"+OK\r\n*3\r\n$3\r\n-\r\n\r\n*1\r\n:1\r\n*0\r\n$0\r\n\r\n";
        for split_offset in 0..input.len() {
            let mut replies = ReplyCounter::new(false);
            let remaining = replies.scan(&input[..split_offset]).unwrap();
            assert!(replies.reply_count < 3);
            assert_eq!(replies.scan(&[remaining, &input[split_offset..]].concat()).unwrap(), b"");
            assert_eq!(replies.reply_count, 3);
        }
    }

    #[test]
    fn errors_and_misses_fail() {
        assert_eq!(ReplyCounter::new(true).scan(b"*1\r\n-ERR no\r\n").unwrap_err().to_string(), "-ERR no");
        assert!(ReplyCounter::new(false).scan(b"$-1\r\n").is_err());
        assert!(ReplyCounter::new(true).scan(b"$-1\r\n").is_ok());
    }
}
