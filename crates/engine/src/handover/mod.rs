//! Moves the keys of some slots to another master, as ordinary commands.
//!
//! The source encodes one [`SlotSnapshot`] after another, each of a few slots. From the moment at which a slot is
//! copied, a [`WriteFilter`] extracts its writes from the replication stream. The target's [`ImportApplier`] runs
//! both kinds of command and replicates them, so its replicas, its AOF and its rewinds need nothing new.
//!
//! Only [`SlotSnapshot::capture`] and [`ImportApplier::apply_batch`] need the engine.

mod encoder;
mod filter;
mod import;
mod snapshot;

pub use self::filter::{FilterError, WriteFilter};
pub(crate) use self::import::ImportedCommand;
pub use self::import::{ImportApplier, ImportError};
pub use self::snapshot::SlotSnapshot;
