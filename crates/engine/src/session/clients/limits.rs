//! Limits on the memory of one connection's requests and replies.

use kvd_config::{BufferLimit, Settings};
use kvd_resp::Limits;

use crate::acl::Acl;
use crate::dispatch::table::CommandId;
use crate::session::manager::SessionManager;
use crate::{Client, ClientKind, CommandFlags, Context, Pipeline, err};

/// As in Redis, this much output never counts towards `client-output-buffer-limit`.
const EXEMPT_OUTPUT_BYTES: usize = 16 * 1024;
/// Without a hard limit, a client with more unsent output must read some before its next request runs.
const MAX_UNSENT_BYTES: usize = 8 << 20;
const MAX_UNAUTHENTICATED_UNSENT_BYTES: usize = 64 * 1024;
const MAX_UNAUTHENTICATED_INPUT_BYTES: usize = 1 << 20;
/// A read buffer must stay below 4 GiB.
const MAX_MASTER_INPUT_BYTES: usize = u32::MAX as usize / 4 * 3;

pub(super) fn subtract_exempt_bytes(unsent_bytes: usize) -> u64 {
    unsent_bytes.saturating_sub(EXEMPT_OUTPUT_BYTES) as u64
}

/// Returns the maximum reply length if `client-output-buffer-limit normal` has no hard limit. Any string
/// fits.
#[inline]
pub(crate) fn get_max_reply_len(settings: &Settings) -> usize {
    settings.proto_max_bulk_len.saturating_add(EXEMPT_OUTPUT_BYTES).max(1 << 30)
}

/// Sets the maximum length of the replies that start at or before `reply_start`.
#[inline]
pub(crate) fn set_reply_limit(cx: &mut Context, reply_start: usize) {
    let max_len = match cx.settings.client_output_buffer_limit.normal.hard_bytes {
        0 => get_max_reply_len(&cx.settings),
        hard_limit => (hard_limit as usize).saturating_add(EXEMPT_OUTPUT_BYTES),
    };
    cx.reply.max_len = reply_start.saturating_add(max_len);
    cx.reply.min_max_len = reply_start + EXEMPT_OUTPUT_BYTES;
}

impl SessionManager<'_> {
    /// Discards a top-level reply that was truncated at its limit. As in Redis, a hard limit closes the connection.
    #[cold]
    pub(crate) fn reject_oversized_reply(&mut self, id: CommandId, reply_start: usize) {
        if self.cx.settings.client_output_buffer_limit.normal.hard_bytes == 0 || self.cx.is_from_master() {
            return self.replace_truncated_reply(id, reply_start);
        }
        self.cx.reply.bytes.truncate(reply_start);
        self.sessions.clients[self.cx.client_id()].has_output_overflow = true;
        self.cx.close_after_reply();
    }

    /// Replaces the truncated reply at `reply_start` with an error.
    #[cold]
    pub(crate) fn replace_truncated_reply(&mut self, id: CommandId, reply_start: usize) {
        self.cx.reply.bytes.truncate(reply_start);
        self.cx.reply.bytes.shrink_to_fit();
        let is_read = self.table.entry(id).command.flags.intersects(CommandFlags::READ);
        let subject = if is_read { "the reply" } else { "the command has run, but its reply" };
        let max_len = get_max_reply_len(&self.cx.settings);
        let error = if self.cx.reply.max_len < max_len {
            err!("{subject} would exceed the memory that can be allocated")
        } else {
            err!("{subject} would exceed {} MiB", max_len >> 20)
        };
        self.stats.count_failure(id);
        self.stats.count_error(&error);
        self.cx.reply.write_error(error.text());
    }
}

impl Client {
    /// Sets the limits under which `pipeline` reads and parses its next requests.
    #[inline]
    pub(crate) fn update_pipeline_limits(&self, acl: &Acl, settings: &Settings, pipeline: &mut Pipeline) {
        pipeline.key_layout = crate::db::get_key_layout(settings);
        let is_authenticated = acl.is_authenticated(self);
        let queued_bytes = self.transaction.as_ref().map_or(0, |transaction| transaction.estimate_bytes());
        let max_input_bytes = settings.client_query_buffer_limit.min(u32::MAX as usize / 2);
        if self.kind == ClientKind::Master {
            pipeline.limits = Limits::NONE;
            pipeline.max_buffered_bytes = MAX_MASTER_INPUT_BYTES.saturating_sub(queued_bytes);
            pipeline.max_unsent_bytes = usize::MAX;
            return;
        }
        pipeline.limits = Limits {
            max_bulk_len: settings.proto_max_bulk_len,
            max_args: max_input_bytes / Limits::MIN_ARG_BYTES,
            is_authenticated,
        };
        if is_authenticated {
            let has_hard_limit = settings.client_output_buffer_limit.normal.hard_bytes > 0;
            pipeline.max_buffered_bytes = max_input_bytes.saturating_sub(queued_bytes);
            pipeline.max_unsent_bytes = if has_hard_limit { usize::MAX } else { MAX_UNSENT_BYTES };
        } else {
            pipeline.max_buffered_bytes = MAX_UNAUTHENTICATED_INPUT_BYTES;
            pipeline.max_unsent_bytes = MAX_UNAUTHENTICATED_UNSENT_BYTES;
        }
    }

    /// Closes the connection if its pending output plus `added_bytes` exceeds its limit. Returns whether it
    /// did.
    #[inline]
    pub(crate) fn enforce_output_limit(&mut self, settings: &Settings, added_bytes: usize, now: u64) -> bool {
        let limits = &settings.client_output_buffer_limit;
        let limit = match limits.normal {
            _ if self.is_subscribed() || self.is_monitor => limits.pubsub,
            // Invalidation messages accumulate even if the client sends no requests.
            normal @ BufferLimit { hard_bytes: 0, .. } if self.tracking.is_some() => {
                BufferLimit { hard_bytes: (get_max_reply_len(settings) as u64).saturating_mul(2), ..normal }
            }
            normal => normal,
        };
        if (limit.hard_bytes == 0 && limit.soft_bytes == 0 && !self.has_output_overflow)
            || self.is_closed
            || self.kind == ClientKind::Master
        {
            return false;
        }
        let output_bytes = subtract_exempt_bytes(self.mailbox.count_pending_bytes() + added_bytes);
        if !self.has_output_overflow
            && !limit.update_and_check(output_bytes, &mut self.over_soft_limit_since, now)
        {
            return false;
        }
        tracing::warn!(
            "closing connection {}: its unsent output of {output_bytes} bytes exceeds client-output-buffer-limit \
             (hard {} bytes, soft {} bytes)",
            self.peer.address,
            limit.hard_bytes,
            limit.soft_bytes
        );
        self.close();
        true
    }
}
