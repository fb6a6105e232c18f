//! Gives a master an uncommitted tail that no replica has.

use kvd_testkit::{Server, ServerBuilder, wait_until};

use super::{Group, prepare_kvd};

/// A stall of the machine removes no member.
pub fn prepare_tail_server() -> ServerBuilder {
    prepare_kvd().args(["--sync-timeout", "1500"])
}

/// Waits until `master` has run `requests` and written them to its AOF, without waiting for their replies.
pub fn write_tail(master: &Server, requests: impl AsRef<[u8]>) {
    let mut writer = master.connect();
    writer.send_raw([b"CLIENT REPLY OFF\r\n", requests.as_ref(), b"CLIENT SETNAME tail-end\r\n"].concat());
    let mut client = master.connect();
    wait_until("the master has run the tail", || client.call_text("CLIENT LIST").contains("name=tail-end"));
    wait_until("the tail is in the AOF", || {
        client.get_info_fields("persistence").get("aof_buffer_length").is_none_or(|length| length == "0")
    });
}

impl Group {
    /// Makes `master` keep its members for longer than a test takes, even if they do not replicate.
    pub fn keep_members(&self, master: usize) {
        // The group may still have the long timeout of the previous master, which this one is about to lower.
        for seconds in [2, 60] {
            let command = format!("CONFIG SET sync-timeout {seconds}000");
            self.servers[master].connect().assert_transcript(&format!("{command} => OK\nEXISTS none => 0"));
            let mut sentinel = self.sentinels[0].connect();
            wait_until("the group has the new sync-timeout", || {
                let record = sentinel.call_text("SENTINEL RECORD g");
                serde_json::from_str::<serde_json::Value>(&record).unwrap()["lease"]["secs"] == seconds
            });
        }
    }

    /// Closes the replication links of `master`, and makes it refuse new ones until [`Self::allow_replicas`].
    pub fn block_replicas(&self, master: usize) {
        self.keep_members(master);
        let transcript = "ACL SETUSER default -psync => OK\nCLIENT KILL TYPE replica => 2";
        self.servers[master].connect().assert_transcript(transcript);
    }

    pub fn allow_replicas(&self, index: usize) {
        let transcript = "ACL SETUSER default +psync => OK\nCONFIG SET sync-timeout 1500 => OK";
        self.servers[index].connect().assert_transcript(transcript);
    }

    /// Waits until server `index` replicates from `master`, and asserts that it needed a rewind for that.
    #[track_caller]
    pub fn wait_until_rewound(&self, index: usize, master: usize) {
        self.wait_until_replicating(index, master);
        assert_eq!(self.servers[index].connect().get_info_int("total_rewinds"), 1);
    }
}
