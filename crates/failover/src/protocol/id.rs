//! Identifiers. Each kind has its own type, and all have the same text form.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

const MAX_LEN: usize = 40;
const WORD_COUNT: usize = MAX_LEN / 8;

/// The text of an id is not 1 to 40 ASCII letters and digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an id must be 1 to {MAX_LEN} letters and digits")]
pub struct InvalidId;

/// Letters and digits, padded with zero bytes. They are safe in any log line or reply.
#[derive(Clone, Copy, Eq)]
struct IdText([u8; MAX_LEN]);

/// A cluster node compares ids more often than it does anything else, and the derived code calls `memcmp`.
impl PartialEq for IdText {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (0..WORD_COUNT).all(|index| self.get_word(index) == other.get_word(index))
    }
}

impl Ord for IdText {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let mut orderings = (0..WORD_COUNT).map(|index| self.get_word(index).cmp(&other.get_word(index)));
        orderings.find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    }
}

impl PartialOrd for IdText {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for IdText {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

impl IdText {
    /// The words have the order of the bytes.
    #[inline]
    fn get_word(&self, index: usize) -> u64 {
        u64::from_be_bytes(self.0.as_chunks().0[index])
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let mut bytes = [0; MAX_LEN];
        bytes.get_mut(..text.len())?.copy_from_slice(text);
        (!text.is_empty() && text.iter().all(u8::is_ascii_alphanumeric)).then_some(IdText(bytes))
    }

    fn generate(seed: &mut u64) -> Self {
        IdText(std::array::from_fn(|_| b"0123456789abcdef"[crate::next_random(seed) as usize % 16]))
    }

    fn matches(&self, text: &str) -> bool {
        let padding = self.0.strip_prefix(text.as_bytes());
        padding.is_some_and(|padding| padding.first().is_none_or(|byte| *byte == 0))
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }
}

macro_rules! define_ids {
    ($($(#[$doc:meta])* $name:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(IdText);

        impl $name {
            /// Returns `None` unless `text` is 1 to 40 ASCII letters and digits.
            pub fn parse(text: impl AsRef<[u8]>) -> Option<Self> {
                IdText::parse(text.as_ref()).map(Self)
            }

            /// Generates 40 random hex digits, and advances `seed`.
            pub fn generate(seed: &mut u64) -> Self {
                Self(IdText::generate(seed))
            }

            /// Whether `text` is this id. It is faster than a comparison with [`Self::as_str`].
            pub fn matches(&self, text: &str) -> bool {
                self.0.matches(text)
            }

            /// The id as text.
            pub fn as_str(&self) -> &str {
                self.0.as_str()
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                Self::parse(text).ok_or(InvalidId)
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> String {
                id.as_str().into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "{self:.8}")
            }
        }
    )+};
}

define_ids! {
    /// Identifies a server process: `run_id` in `INFO server`.
    RunId,
    /// Identifies a server's data for as long as it has lost no acknowledged write.
    DatasetId,
    /// Identifies a voter's durable Paxos state.
    AcceptorId,
    /// Identifies a sentinel: the reply to `SENTINEL MYID`.
    SentinelId,
    /// Identifies a protected group. A bootstrap attempt is identified by the id that a new group would get.
    GroupId,
    /// Identifies a replication stream: `master_replid` in `INFO replication`.
    ReplicationId,
    /// Identifies an AOF for as long as it has no gap.
    AofId,
    /// Identifies a boot of the kernel.
    BootId,
    /// Identifies a data directory. A copy of the directory has another id.
    DirectoryId,
    /// Identifies an operator's pending `REPLICAOF` command.
    RequestId,
    /// Identifies a node of a cluster: the reply to `CLUSTER MYID`.
    NodeId,
    /// Identifies a move of slots between two shards.
    HandoverId,
}

/// A cluster node votes under its node id.
impl From<NodeId> for SentinelId {
    fn from(id: NodeId) -> Self {
        Self(id.0)
    }
}

impl From<SentinelId> for NodeId {
    fn from(id: SentinelId) -> Self {
        Self(id.0)
    }
}
