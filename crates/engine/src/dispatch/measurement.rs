//! Passes the duration and the sizes of an individually measured command to the statistics.

use kvd_resp::Args;

use super::table::CommandId;
use crate::session::transaction::Transaction;
use crate::stats::command_log::LogKind;
use crate::stats::{FinishedCall, LARGE_MESSAGE_BYTES};
use crate::{CommandFlags, Engine};

/// A long AOF or transaction of commands that take longer than this could exceed systemd's watchdog timeout.
const WATCHDOG_THRESHOLD_NANOS: u64 = 50_000;

impl Engine {
    /// Whether a request whose command is not batch-timed has so little to process that it cannot be slow.
    #[inline(never)]
    pub(super) fn has_small_input(&self, id: CommandId, args: Args) -> bool {
        let entry = self.table.entry(id);
        if entry.command.flags.intersects(CommandFlags::TIMED_BY_VALUE_SIZE) {
            return self.cx.db.is_value_small(&args[entry.first_key_index]);
        }
        entry.command.flags.intersects(CommandFlags::RUNS_TRANSACTION)
            && self.client().transaction.as_ref().is_some_and(Transaction::is_batch_timed)
    }

    /// Counts a call that was timed individually from `started_at`, in Unix nanoseconds.
    pub(crate) fn record_duration(&mut self, id: CommandId, args: Args, started_at: u64) {
        let elapsed_nanos = self.platform.clock.unix_nanos().saturating_sub(started_at);
        self.stats.count_timed_calls(id, 1, elapsed_nanos, self.cx.settings.latency_tracking);
        self.record_if_slow(id, args, elapsed_nanos);
    }

    #[inline]
    pub(super) fn record_if_slow(&mut self, id: CommandId, args: Args, elapsed_nanos: u64) {
        if elapsed_nanos > WATCHDOG_THRESHOLD_NANOS {
            self.platform.scheduler.notify_watchdog();
        }
        let client = &self.sessions.clients[self.cx.call.client];
        let call = FinishedCall { client, entry: self.table.entry(id), args };
        self.stats.record_call_duration(&mut self.cx, &call, elapsed_nanos);
        if self.stats.reports_results {
            self.report_command_result(id, args, elapsed_nanos);
        }
    }

    /// Records the sizes of a client's request, and of the reply that starts at `reply_start`.
    #[inline(never)]
    pub(super) fn record_sizes(
        &mut self,
        id: CommandId,
        args: Args,
        raw_request: Option<&[u8]>,
        reply_start: usize,
    ) {
        if self.cx.is_replaying() {
            return;
        }
        let request_len = raw_request.map_or_else(|| compute_encoded_len(args), <[u8]>::len);
        let attachment = self.cx.call.attachments.last().filter(|last| last.output_offset > reply_start);
        let reply_len = self.cx.reply.bytes.len().saturating_sub(reply_start)
            + attachment.map_or(0, |attachment| attachment.bytes.len());
        let client = &self.sessions.clients[self.cx.call.client];
        let call = FinishedCall { client, entry: self.table.entry(id), args };
        self.stats.record_call_sizes(&mut self.cx, &call, request_len as u64, reply_len as u64);
    }

    /// Runs an admitted command of `transaction`, and records its sizes if they may be of interest.
    #[inline]
    pub(crate) fn execute_queued(&mut self, transaction: &Transaction, id: CommandId, args: Args) {
        let reply_start = self.cx.reply.bytes.len();
        self.execute_nested(id, args);
        // RESP's framing adds less to a request than the transaction's estimate.
        let max_request_len = 2 * transaction.estimate_bytes() as u64;
        if self.stats.is_timing_every_command
            || self.cx.reply.bytes.len() > reply_start + LARGE_MESSAGE_BYTES
            || max_request_len >= LogKind::LargeRequest.get_threshold(&self.cx.settings)
        {
            self.record_sizes(id, args, None, reply_start);
        }
    }
}

/// Returns the length of `args` as a RESP array of bulk strings.
fn compute_encoded_len(args: Args) -> usize {
    let compute_header_len = |number: usize| number.checked_ilog10().unwrap_or(0) as usize + "*0\r\n".len();
    compute_header_len(args.len())
        + args.iter().map(|arg| compute_header_len(arg.len()) + arg.len() + "\r\n".len()).sum::<usize>()
}
