//! The hash slots of a cluster, sets of them, and their routes.

#![warn(missing_docs)]

mod bitmap;
mod routing;
mod set;

use crc::{CRC_16_XMODEM, Crc, Table};

pub use self::bitmap::SlotBitmap;
pub use self::routing::{Route, Routing};
pub use self::set::{InvalidSlotRange, SlotRange, SlotSet};

/// The number of hash slots.
pub const SLOT_COUNT: usize = 16384;

/// The number of a hash slot, below [`SLOT_COUNT`].
pub type Slot = u16;

/// The highest slot.
pub const LAST_SLOT: Slot = SLOT_COUNT as Slot - 1;

const BLOCK_LEN: usize = 16;

static CHECKSUM: Crc<u16, Table<BLOCK_LEN>> = Crc::<u16, Table<BLOCK_LEN>>::new(&CRC_16_XMODEM);

/// Returns the slot of `key`: that of its first `{tag}` if that is not empty, and otherwise of the whole key.
#[inline]
pub fn compute_slot(key: &[u8]) -> Slot {
    compute_checksum(find_hash_tag(key).unwrap_or(key)) & LAST_SLOT
}

/// Returns the slot of all keys that start with `prefix`, if `prefix` contains their entire hash tag.
pub fn compute_prefix_slot(prefix: &[u8]) -> Option<Slot> {
    find_hash_tag(prefix).map(|tag| compute_checksum(tag) & LAST_SLOT)
}

/// The library processes a partial block bytewise, and each lookup then depends on the previous one. Leading
/// zeros do not change this CRC, so the partial block comes first here, and its lookups are independent.
#[inline]
fn compute_checksum(bytes: &[u8]) -> u16 {
    let (head, blocks) = bytes.split_at(bytes.len() % BLOCK_LEN);
    let lookups = head.iter().rev().zip(CHECKSUM.table());
    let mut digest =
        CHECKSUM.digest_with_initial(lookups.fold(0, |crc, (&byte, table)| crc ^ table[usize::from(byte)]));
    digest.update(blocks);
    digest.finalize()
}

#[inline]
fn find_hash_tag(key: &[u8]) -> Option<&[u8]> {
    let suffix = &key[memchr::memchr(b'{', key)? + 1..];
    Some(&suffix[..memchr::memchr(b'}', suffix)?]).filter(|tag| !tag.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_depends_on_the_first_non_empty_tag() {
        assert_eq!(compute_slot(b"123456789"), 0x31c3);
        assert_eq!(compute_slot(b"foo"), 12182);
        assert_eq!(compute_slot(b"a{foo}b{c}"), 12182);
        assert_eq!(compute_slot(b"{{foo}}"), compute_slot(b"{foo"));
        assert_ne!(compute_slot(b"{}{foo}"), 12182);
        assert_eq!(compute_prefix_slot(b"a{foo}"), Some(12182));
        assert_eq!([&b"foo"[..], b"{foo", b"{}{foo}"].map(compute_prefix_slot), [None; 3]);
    }

    #[test]
    fn checksum_equals_the_bytewise_one_at_every_length() {
        let bytes = Vec::from_iter((0..100u8).map(|index| index.wrapping_mul(167) ^ 0x5a));
        let reference = Crc::<u16, Table<1>>::new(&CRC_16_XMODEM);
        for len in 0..bytes.len() {
            assert_eq!(compute_checksum(&bytes[..len]), reference.checksum(&bytes[..len]), "length {len}");
        }
    }
}
