//! Finds the boundaries of key records without decoding their values, so that worker threads can decode them.

use super::format::{code, opcode, prefix};

/// Returns the length of the longest prefix of `bytes` that consists of complete key records in common
/// encodings.
pub fn count_complete_record_bytes(bytes: &[u8]) -> usize {
    let mut scanner = RecordScanner(bytes);
    let mut len = 0;
    while scanner.skip_record().is_some() {
        len = bytes.len() - scanner.0.len();
    }
    len
}

struct RecordScanner<'a>(&'a [u8]);

impl RecordScanner<'_> {
    #[inline]
    fn skip(&mut self, len: u64) -> Option<()> {
        self.0.split_off(..usize::try_from(len).ok()?).map(drop)
    }

    #[inline]
    fn read_byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Returns `None` for a length above 14 bits, which leaves the record to the main reader.
    #[inline]
    fn read_length(&mut self) -> Option<u64> {
        match self.read_byte()? {
            len @ ..prefix::LENGTH_14 => Some(len.into()),
            first @ ..prefix::LENGTH_32 => Some(u16::from_be_bytes([first & 0x3f, self.read_byte()?]).into()),
            _ => None,
        }
    }

    #[inline]
    fn skip_string(&mut self) -> Option<()> {
        let len = match *self.0.first()? {
            prefix::INT_8 => 2,
            prefix::INT_16 => 3,
            prefix::INT_32 => 5,
            prefix::LZF => {
                self.skip(1)?;
                let compressed_len = self.read_length()?;
                self.read_length().map(|_| compressed_len)?
            }
            _ => self.read_length()?,
        };
        self.skip(len)
    }

    #[inline]
    fn skip_elements(&mut self, skip_element: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        (0..self.read_length()?).try_for_each(|_| skip_element(self))
    }

    #[inline]
    fn skip_record(&mut self) -> Option<()> {
        let code = loop {
            match self.read_byte()? {
                opcode::EXPIRY_MS => self.skip(8)?,
                opcode::FREQUENCY => self.skip(1)?,
                opcode::IDLE => _ = self.read_length()?,
                code => break code,
            }
        };
        self.skip_string()?;
        match code {
            code::STRING
            | code::SET_INTSET
            | code::SET_LISTPACK
            | code::HASH_LISTPACK
            | code::SORTED_SET_LISTPACK => self.skip_string(),
            code::SET => self.skip_elements(Self::skip_string),
            code::HASH => {
                self.skip_elements(|scanner| scanner.skip_string().and_then(|()| scanner.skip_string()))
            }
            code::SORTED_SET => {
                self.skip_elements(|scanner| scanner.skip_string().and_then(|()| scanner.skip(8)))
            }
            code::LIST_OF_LISTPACKS => {
                self.skip_elements(|scanner| scanner.read_length().and_then(|_| scanner.skip_string()))
            }
            _ => None,
        }
    }
}
