//! The head of the replication stream: each write is encoded here, once.
//!
//! A unit is all the effects of one top-level command. If there are several, they are wrapped in MULTI and
//! EXEC. Only complete units are flushed.

use std::collections::TryReserveError;

use kvd_resp::{Args, OwnedArgs, encode_request};

/// How the running command is replicated.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Propagation {
    #[default]
    Skipped,
    Verbatim,
    Replaced,
}

/// The point after a command of the running unit, or its start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct UnitPosition {
    unit_offset: u64,
    command_count: usize,
    len: usize,
    selected_db: Option<usize>,
}

/// What [`ReplicationStream::append_effect`] has appended last.
#[derive(Debug)]
struct LastEffect {
    db: usize,
    request: OwnedArgs,
    start: UnitPosition,
    end: UnitPosition,
}

/// A larger effect is not copied, so it cannot be retracted.
const MAX_RETAINED_BYTES: usize = 64 * 1024;
const MULTI_REQUEST: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";

/// The end of the replication stream that has not been flushed to the daemon.
#[derive(Debug, Default)]
pub struct ReplicationStream {
    /// False until the AOF or a replica consumes the stream, and on a replica.
    pub(super) is_recording: bool,
    /// A script has disabled replication of the running command. Keys that expire during it are still
    /// replicated.
    pub(crate) is_suppressed: bool,
    pub(super) propagation: Propagation,
    bytes: Vec<u8>,
    /// The length of the complete units at the start of `bytes`.
    complete_len: usize,
    /// The stream offset of `bytes[0]`.
    start_offset: u64,
    /// The database that a consumer has selected at the end of `bytes`.
    selected_db: Option<usize>,
    commands_in_unit: usize,
    /// The bytes received so far of a master's unfinished transaction.
    pending_master_bytes: u64,
    /// Set while modules observe keys, for [`ReplicationStream::retract_last_effect`].
    pub(super) retains_last_effect: bool,
    last_effect: Option<Box<LastEffect>>,
}

/// Whether this server's writes are appended to the replication stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamMode {
    /// They are not, because the stream has no consumer or comes from a master.
    Off,
    /// They are.
    Recording,
}

impl ReplicationStream {
    /// Sets whether writes are appended, and returns the previous mode.
    pub fn set_mode(&mut self, mode: StreamMode) -> StreamMode {
        let was_recording = std::mem::replace(&mut self.is_recording, mode == StreamMode::Recording);
        if was_recording { StreamMode::Recording } else { StreamMode::Off }
    }

    /// Returns the offset after the last complete unit.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.start_offset + self.complete_len as u64
    }

    /// Returns the offset that covers every write so far. During a busy script it is inside the script's
    /// unit.
    #[inline]
    pub(crate) fn get_dependency_offset(&self) -> u64 {
        self.offset() + u64::from(self.commands_in_unit > 0)
    }

    pub(super) fn restart_at(&mut self, offset: u64) {
        let Self { is_recording, retains_last_effect, .. } = *self;
        *self = Self { is_recording, retains_last_effect, start_offset: offset, ..Self::default() };
    }

    /// Returns the database that a consumer of the entire stream has selected.
    pub fn selected_db(&self) -> Option<usize> {
        self.selected_db
    }

    /// Makes the next command emit a SELECT, for a consumer that starts at this offset.
    pub fn reset_selected_db(&mut self) {
        self.selected_db = None;
    }

    /// Appends a command that belongs to no database, as a separate unit or as part of the running one.
    pub fn append_control_command(&mut self, args: &[&str]) {
        if self.is_recording {
            encode_request(&mut self.bytes, args);
            if self.commands_in_unit == 0 {
                self.complete_len = self.bytes.len();
            }
        }
    }

    #[inline]
    fn begin_command(&mut self, db: usize) {
        self.commands_in_unit += 1;
        if self.commands_in_unit == 2 {
            self.bytes.splice(self.complete_len..self.complete_len, MULTI_REQUEST.iter().copied());
        }
        if self.selected_db.replace(db) != Some(db) {
            encode_request(&mut self.bytes, ["SELECT", itoa::Buffer::new().format(db)]);
        }
    }

    #[inline]
    pub(crate) fn append_command<W: AsRef<[u8]>>(
        &mut self,
        db: usize,
        args: impl IntoIterator<Item = W, IntoIter: Clone>,
    ) {
        if self.is_recording {
            self.begin_command(db);
            encode_request(&mut self.bytes, args);
        }
    }

    /// Appends a command that describes a change to keys.
    #[inline]
    pub(super) fn append_effect<W: AsRef<[u8]>>(
        &mut self,
        db: usize,
        args: impl IntoIterator<Item = W, IntoIter: Clone>,
    ) {
        if self.retains_last_effect && self.is_recording {
            std::hint::cold_path();
            self.append_retained_effect(db, args.into_iter());
        } else {
            self.append_command(db, args);
        }
    }

    #[inline(never)]
    fn append_retained_effect<W: AsRef<[u8]>>(&mut self, db: usize, args: impl Iterator<Item = W> + Clone) {
        let start = self.get_position();
        self.append_command(db, args.clone());
        if args.clone().map(|arg| arg.as_ref().len()).sum::<usize>() <= MAX_RETAINED_BYTES {
            let mut request = OwnedArgs::default();
            args.for_each(|arg| request.push(arg.as_ref()));
            self.last_effect = Some(Box::new(LastEffect { db, request, start, end: self.get_position() }));
        }
    }

    fn get_position(&self) -> UnitPosition {
        UnitPosition {
            unit_offset: self.offset(),
            command_count: self.commands_in_unit,
            len: self.get_unit_len(),
            selected_db: self.selected_db,
        }
    }

    /// Removes the running unit's last command, if it is an effect that `can_retract` accepts. Returns its database
    /// and its request, which the caller must append again before the unit ends.
    pub(crate) fn retract_last_effect(
        &mut self,
        can_retract: impl FnOnce(Args) -> bool,
    ) -> Option<(usize, OwnedArgs)> {
        let LastEffect { db, request, start, end } = *self.last_effect.take()?;
        if end != self.get_position() || !can_retract(request.as_args()) {
            return None;
        }
        if start.command_count == 1 {
            self.bytes.drain(self.complete_len..self.complete_len + MULTI_REQUEST.len());
        }
        self.bytes.truncate(self.complete_len + start.len);
        self.commands_in_unit = start.command_count;
        self.selected_db = start.selected_db;
        Some((db, request))
    }

    #[inline]
    pub(crate) fn replace_propagation(&mut self, propagation: Propagation) -> Propagation {
        std::mem::replace(&mut self.propagation, propagation)
    }

    /// Returns the length of the running unit.
    #[inline]
    pub(crate) fn get_unit_len(&self) -> usize {
        self.bytes.len() - self.complete_len
    }

    /// Reserves capacity for `request` in the running unit. Returns false if the unit would exceed `max_len`
    /// bytes.
    #[cold]
    pub(crate) fn reserve_request(&mut self, request: Args, max_len: usize) -> Result<bool, TryReserveError> {
        /// An upper bound on the framing of one argument.
        const FRAMING_LEN: usize = 16;
        /// For a SELECT, an EXEC, and arguments that the replicated form adds.
        const MARGIN_LEN: usize = 256;
        let len = request.iter().map(|arg| arg.len() + FRAMING_LEN).sum::<usize>() + MARGIN_LEN;
        let is_within_limit = self.get_unit_len() + len <= max_len;
        if is_within_limit {
            kvd_resp::try_reserve_within(&mut self.bytes, len, self.complete_len + max_len)?;
        }
        Ok(is_within_limit)
    }

    /// Appends the request if it changed something and did not replicate effects instead.
    #[inline]
    pub(crate) fn end_command(&mut self, db: usize, args: Args, raw_request: Option<&[u8]>) {
        if std::mem::take(&mut self.propagation) == Propagation::Verbatim
            && self.is_recording
            && !self.is_suppressed
        {
            self.begin_command(db);
            match raw_request {
                Some(bytes) => self.bytes.extend_from_slice(bytes),
                None => encode_request(&mut self.bytes, args.iter()),
            }
        }
    }

    /// Completes the running unit. Returns whether it has any commands.
    #[inline]
    pub fn end_unit(&mut self) -> bool {
        let command_count = std::mem::take(&mut self.commands_in_unit);
        if command_count > 1 {
            self.bytes.extend_from_slice(b"*1\r\n$4\r\nEXEC\r\n");
        }
        if command_count > 0 {
            self.complete_len = self.bytes.len();
        }
        command_count > 0
    }

    /// Advances the offset by a master's bytes once `ends_unit` is true. The daemon appends those bytes
    /// itself.
    #[inline]
    pub(crate) fn count_master_bytes(&mut self, len: usize, ends_unit: bool) {
        self.pending_master_bytes += len as u64;
        if ends_unit {
            self.start_offset += std::mem::take(&mut self.pending_master_bytes);
        }
    }

    /// Discards the byte count of a master's transaction that will not be completed.
    pub(crate) fn discard_partial_transaction(&mut self) {
        self.pending_master_bytes = 0;
    }

    /// Passes the complete units to `append`, which must leave the buffer empty.
    #[inline]
    pub(crate) fn flush_complete_units(&mut self, append: impl FnOnce(&mut Vec<u8>)) {
        if self.complete_len > 0 {
            let partial_unit = self.bytes.split_off(self.complete_len);
            self.start_offset += std::mem::take(&mut self.complete_len) as u64;
            append(&mut self.bytes);
            self.bytes.extend_from_slice(&partial_unit);
        }
    }
}
