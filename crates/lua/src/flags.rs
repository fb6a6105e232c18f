//! The flags of scripts and functions.

/// The flags that a script's shebang line or a function's registration declares.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Flags(u8);

/// Indexed by bit. The last two flags apply only to a cluster.
const FLAG_NAMES: [&str; 5] =
    ["no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"];

impl Flags {
    /// Returns these flags plus the flag `name`, or `None` if `name` is unknown.
    pub fn with_flag(self, name: &[u8]) -> Option<Self> {
        FLAG_NAMES
            .iter()
            .position(|known_name| known_name.as_bytes() == name)
            .map(|bit| Self(self.0 | 1 << bit))
    }

    /// Iterates over the names of the flags that are set.
    pub fn iter_names(self) -> impl Iterator<Item = &'static str> {
        FLAG_NAMES
            .into_iter()
            .enumerate()
            .filter(move |(bit, _)| self.0 >> bit & 1 == 1)
            .map(|(_, name)| name)
    }

    /// Whether `no-writes` is set.
    pub fn forbids_writes(self) -> bool {
        self.0 & 1 != 0
    }

    /// Whether `allow-oom` is set.
    pub fn allows_oom(self) -> bool {
        self.0 & 2 != 0
    }

    /// Whether `allow-stale` is set.
    pub fn allows_stale(self) -> bool {
        self.0 & 4 != 0
    }

    /// Whether `no-cluster` is set.
    pub fn forbids_cluster(self) -> bool {
        self.0 & 8 != 0
    }

    /// Whether `allow-cross-slot-keys` is set.
    pub fn allows_cross_slot_keys(self) -> bool {
        self.0 & 16 != 0
    }
}
