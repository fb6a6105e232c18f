//! Splits a master's stream into units, each a command or a transaction, without the engine.

use kvd_resp::{Limits, ProtocolError, RequestBatch};

/// The parser counts positions in 32 bits.
const MAX_UNIT_BYTES: usize = u32::MAX as usize / 4 * 3;
const MAX_RETAINED_CAPACITY: usize = 256 * 1024;

/// Replaces the `*` of `REPLCONF GETACK`, which Redis does not read, to request an fsync.
pub const SYNC_REQUEST: &str = "fsync";

/// Why a master's stream cannot be split.
#[derive(Debug, thiserror::Error)]
pub enum SplitError {
    #[error("the master's stream is not valid RESP: {0}")]
    Protocol(#[from] ProtocolError),
    #[error("a command or transaction in the master's stream is larger than 3 GiB")]
    UnitTooLarge,
}

/// Buffers a master's stream, and passes on only complete commands and transactions.
#[derive(Default)]
pub struct UnitSplitter {
    batch: RequestBatch,
    /// Complete units that the caller has not consumed.
    pub complete_units: Vec<u8>,
    /// The start of a transaction.
    open_transaction: Vec<u8>,
    /// The master has asked for an acknowledgement.
    pub is_ack_requested: bool,
    /// The master has asked for the AOF to be synced first.
    pub is_sync_requested: bool,
}

impl UnitSplitter {
    pub fn input_mut(&mut self) -> &mut Vec<u8> {
        self.batch.get_input()
    }

    /// Moves the complete units from the input to `complete_units`.
    pub fn split_input(&mut self) -> Result<(), SplitError> {
        self.complete_units.shrink_to(MAX_RETAINED_CAPACITY);
        while self.batch.has_more() {
            self.batch.parse(Limits::NONE)?;
            if self.batch.is_empty() {
                break;
            }
            for index in 0..self.batch.len() {
                let name = self.batch.get(index).get(0).unwrap_or_default();
                let bytes = self.batch.get_raw_bytes(index);
                if name.eq_ignore_ascii_case(b"replconf") {
                    self.is_ack_requested = true;
                    self.is_sync_requested |= self.batch.get(index).get(2) == Some(SYNC_REQUEST.as_bytes());
                }
                if self.open_transaction.is_empty() && !name.eq_ignore_ascii_case(b"multi") {
                    self.complete_units.extend_from_slice(bytes);
                    continue;
                }
                self.open_transaction.extend_from_slice(bytes);
                if name.eq_ignore_ascii_case(b"exec") || name.eq_ignore_ascii_case(b"discard") {
                    self.complete_units.append(&mut self.open_transaction);
                    self.open_transaction.shrink_to(MAX_RETAINED_CAPACITY);
                }
            }
            self.batch.consume(self.batch.len());
        }
        // Frees the buffer of a large value before that is copied again.
        self.batch.get_input();
        if self.open_transaction.len() + self.batch.buffered_bytes() > MAX_UNIT_BYTES {
            return Err(SplitError::UnitTooLarge);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_complete_commands_and_transactions_are_emitted() {
        let mut stream = Vec::new();
        let mut ends = vec![0];
        for unit in [&["PING"][..], &["multi", "DEL exec", "SET multi v", "EXEC"], &["REPLCONF GETACK *"]] {
            unit.iter().for_each(|line| kvd_resp::encode_request(&mut stream, line.split(' ')));
            ends.push(stream.len());
        }
        let mut splitter = UnitSplitter::default();
        for len in 1..=stream.len() {
            splitter.input_mut().push(stream[len - 1]);
            splitter.split_input().unwrap();
            assert_eq!(splitter.complete_units, stream[..*ends.iter().rfind(|&&end| end <= len).unwrap()]);
            assert_eq!(splitter.is_ack_requested, len == stream.len());
        }
    }
}
