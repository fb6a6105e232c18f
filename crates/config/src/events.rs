//! The letters of `notify-keyspace-events`.

use std::fmt::{self, Write};
use std::ops::BitOr;

/// A set of keyspace event classes and the channel types to publish them on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EventClasses(u32);

/// In output order. A letter's index is its bit number. `d`, `b` and `a` are for types that kvd does not have.
const LETTERS: &[u8] = b"g$lshzxetdbanocKEm";

impl EventClasses {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// `g`: commands for any type, such as DEL and EXPIRE.
    pub const GENERIC: Self = Self(1);
    /// `$`: string commands.
    pub const STRING: Self = Self(1 << 1);
    /// `l`: list commands.
    pub const LIST: Self = Self(1 << 2);
    /// `s`: set commands.
    pub const SET: Self = Self(1 << 3);
    /// `h`: hash commands.
    pub const HASH: Self = Self(1 << 4);
    /// `z`: sorted set commands.
    pub const ZSET: Self = Self(1 << 5);
    /// `x`: a key expired.
    pub const EXPIRED: Self = Self(1 << 6);
    /// `e`: a key was evicted.
    pub const EVICTED: Self = Self(1 << 7);
    /// `t`: stream commands.
    pub const STREAM: Self = Self(1 << 8);
    /// `d`: the commands of modules' types.
    pub const MODULE: Self = Self(1 << 9);
    /// `n`: a key was created.
    pub const NEW: Self = Self(1 << 12);
    /// `o`: a key's entire value was replaced.
    pub const OVERWRITTEN: Self = Self(1 << 13);
    /// `c`: a key's value was replaced by one of another type.
    pub const TYPE_CHANGED: Self = Self(1 << 14);
    /// `K`: publish on `__keyspace@<db>__` channels.
    pub const KEYSPACE: Self = Self(1 << 15);
    /// `E`: publish on `__keyevent@<db>__` channels.
    pub const KEYEVENT: Self = Self(1 << 16);
    /// `m`: a lookup missed.
    pub const KEY_MISS: Self = Self(1 << 17);
    /// `A`: every class but `NEW`, `OVERWRITTEN`, `TYPE_CHANGED` and `KEY_MISS`.
    pub const ALL: Self = Self((1 << 12) - 1);

    /// Whether no class is set.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether all classes of `other` are set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Parses the value of `notify-keyspace-events`. Returns `None` if a letter is unknown.
    pub fn parse(letters: &[u8]) -> Option<Self> {
        letters.iter().try_fold(Self::NONE, |classes, letter| match letter {
            b'A' => Some(classes | Self::ALL),
            _ => Some(classes | Self(1 << LETTERS.iter().position(|candidate| candidate == letter)?)),
        })
    }
}

impl BitOr for EventClasses {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for EventClasses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut remaining_bits = self.0;
        if self.contains(Self::ALL) {
            f.write_char('A')?;
            remaining_bits &= !Self::ALL.0;
        }
        let mut set_letters = LETTERS.iter().enumerate().filter(|(bit, _)| remaining_bits & 1 << bit != 0);
        set_letters.try_for_each(|(_, &letter)| f.write_char(letter.into()))
    }
}
