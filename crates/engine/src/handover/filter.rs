//! Extracts the writes to some slots from the replication stream.

use kvd_slots::{SlotSet, compute_slot};

use crate::stream_effect::Effect;
use crate::stream_scanner::{CommandBuffer, StreamScanner};
use crate::{Engine, RewindError};

/// Why the writes to the moving slots cannot be extracted.
#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    /// The stream is not valid RESP.
    #[error("the replication stream is not valid RESP: {0}")]
    Protocol(kvd_resp::ProtocolError),
    /// The command with this name may have used keys both inside and outside the slots.
    #[error("the command {0} ran during the transfer, and its effect is not limited to one slot")]
    UnsupportedCommand(String),
}

/// Collects the commands that write to the slots which have been copied.
///
/// It drops MULTI and EXEC, since no client sees the target's keys before the transfer has ended.
pub struct WriteFilter {
    scanner: StreamScanner,
    slots: SlotSet,
    output: CommandBuffer,
}

impl WriteFilter {
    /// Creates a filter without slots, for the stream of `engine` from its current end on.
    pub fn new(engine: &Engine) -> Self {
        let scanner = StreamScanner::new(engine, engine.db().stream().selected_db().unwrap_or(0));
        Self { scanner, slots: SlotSet::default(), output: CommandBuffer::default() }
    }

    /// Includes `slots` from here on. The filter must have the stream up to the moment at which they were copied.
    pub fn add_slots(&mut self, slots: &SlotSet) {
        slots.ranges().for_each(|range| self.slots.insert(range));
    }

    /// Scans the next bytes of the stream.
    pub fn add_stream(&mut self, bytes: &[u8]) -> Result<(), FilterError> {
        let Self { scanner, slots, output } = self;
        let result = scanner.scan(bytes, |db, request, effect| match effect {
            Effect::None | Effect::Select(_) | Effect::Functions => true,
            Effect::Flush | Effect::Swap(_) => false,
            Effect::Trim(trimmed_slots) => !trimmed_slots.intersects(slots),
            Effect::Keys(keys, _) => {
                let included_count = keys.iter().filter(|key| slots.contains(compute_slot(key.key))).count();
                if included_count > 0 {
                    output.select_database(db).extend_from_slice(request);
                }
                [0, keys.len()].contains(&included_count)
            }
        });
        result.map_err(|error| match error {
            RewindError::Protocol(error) => FilterError::Protocol(error),
            RewindError::UnsupportedCommand(name) => FilterError::UnsupportedCommand(name),
        })
    }

    /// Returns the size of the next [`WriteFilter::take_output`].
    pub fn get_output_len(&self) -> usize {
        self.output.len()
    }

    /// Returns the commands that were collected since the last call.
    pub fn take_output(&mut self) -> Vec<u8> {
        self.output.take_commands()
    }
}
