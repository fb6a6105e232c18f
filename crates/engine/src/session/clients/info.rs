//! A client's line in CLIENT LIST, CLIENT INFO and ACL LOG.

use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

use crate::session::tracking::TrackingMode;
use crate::{Client, ClientKind, CommandTable};

impl Client {
    /// Appends its line of CLIENT LIST to `text`. `now` is in Unix milliseconds.
    pub(crate) fn write_info(&self, table: &CommandTable, now: u64, text: &mut String) {
        let Client { number, peer, name, db, library_name, library_version, command_count, .. } = self;
        let [age, idle] =
            [self.connected_at, self.last_active_at].map(|time| now.saturating_sub(time) / 1000);
        let [sub, psub, ssub] = self.subscriptions.each_ref().map(|names| names.len());
        let (multi, multi_mem) = self
            .transaction
            .as_ref()
            .map_or((-1, 0), |transaction| (transaction.len() as i64, transaction.estimate_bytes()));
        let input_len = self.input_len;
        let output_len = self.mailbox.count_pending_bytes();
        let [bytes_read, bytes_written] =
            [&self.mailbox.traffic.bytes_read, &self.mailbox.traffic.bytes_written]
                .map(|bytes| bytes.load(Relaxed));
        let command = self.last_command.map_or("NULL", |id| &table.entry(id).full_name);
        let user = String::from_utf8_lossy(self.user_name());
        let _ = writeln!(
            text,
            "id={number} addr={} laddr={} fd={} name={name} age={age} idle={idle} flags={} db={db} sub={sub} psub={psub} \
         ssub={ssub} multi={multi} watch={} qbuf={input_len} qbuf-free={} argv-mem=0 multi-mem={multi_mem} rbs=0 rbp=0 \
         obl=0 oll={} omem={output_len} tot-mem={} events={} cmd={command} user={user} redir={} resp={} \
         lib-name={library_name} lib-ver={library_version} tot-net-in={bytes_read} tot-net-out={bytes_written} \
         tot-cmds={command_count}",
            peer.address,
            peer.local_address,
            peer.file_descriptor,
            self.format_flags(),
            self.watched.len(),
            self.input_capacity - input_len,
            u8::from(output_len > 0),
            self.estimate_memory(),
            if output_len > 0 { "rw" } else { "r" },
            self.get_tracking_redirect(),
            if self.outbox.is_resp3() { 3 } else { 2 },
        );
    }

    pub(crate) fn format_flags(&self) -> String {
        let tracking = self.tracking.as_ref();
        let flag_letters = [
            ('O', self.is_monitor),
            ('S', self.kind == ClientKind::Replica),
            ('G', self.kind == ClientKind::Control),
            ('M', self.kind == ClientKind::Master),
            ('P', self.is_subscribed()),
            ('x', self.transaction.is_some()),
            ('b', self.is_waiting()),
            ('t', tracking.is_some()),
            ('R', tracking.is_some_and(|options| options.is_redirect_broken)),
            ('B', tracking.is_some_and(|options| options.mode == TrackingMode::Broadcast)),
            ('d', self.watched.is_dirty),
            ('U', self.peer.is_unix()),
            ('r', self.reads_from_replicas),
            ('e', self.is_no_evict),
            ('T', self.is_no_touch),
        ];
        let flags: String =
            flag_letters.into_iter().filter_map(|(letter, is_set)| is_set.then_some(letter)).collect();
        if flags.is_empty() { "N".into() } else { flags }
    }
}
