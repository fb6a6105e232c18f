//! A master, its replicas and their sentinels, as real processes.
#![allow(dead_code, unused_imports, reason = "each test target uses its own part")]

pub mod load;
pub mod tail;

use kvd_testkit::{Client, Server, ServerBuilder, Value, wait_for, wait_until};

pub use crate::common::{KVSENTINEL, SENTINEL_CONFIG_FILE, prepare_kvd, prepare_kvsentinel};

pub const PASSWORD: &str = "open-sesame";
pub const SERVER_CONFIG_FILE: &str = "server.conf";

/// A kvd with `lossless-failover no`.
pub fn prepare_unprotected_kvd() -> ServerBuilder {
    prepare_kvd().args(["--lossless-failover", "no"])
}

/// A kvd whose members a stall of the machine does not remove.
pub fn prepare_stable_kvd() -> ServerBuilder {
    prepare_kvd().args(["--sync-timeout", "3000"])
}

/// Returns a config of [`build_sentinel_config`] with which a stall of the machine causes no failover.
pub fn extend_down_after(config: &str) -> String {
    config.replace("milliseconds g 1000", "milliseconds g 20000")
}

/// Returns a sentinel config that monitors `master` as the group `g`.
pub fn build_sentinel_config(master: &Server) -> String {
    format!(
        "# the operator's comment\n\
         sentinel monitor g 127.0.0.1 {} 2\n\
         sentinel auth-pass g {PASSWORD}\n\
         sentinel down-after-milliseconds g 1000\n\
         sentinel failover-timeout g 5000\n",
        master.port()
    )
}

/// Starts a server whose role is in its config file, where a failover can change it.
pub fn start_data_node(builder: ServerBuilder, master: Option<&Server>) -> Server {
    let replicaof_line =
        master.map_or(String::new(), |master| format!("replicaof 127.0.0.1 {}\n", master.port()));
    builder
        .config(SERVER_CONFIG_FILE, format!("masterauth {PASSWORD}\n{replicaof_line}"))
        .password(PASSWORD)
        .start()
}

pub fn get_text_field(value: &Value, field: &str) -> String {
    value
        .get_field(field)
        .and_then(Value::as_str)
        .unwrap_or_else(|| panic!("the reply has no text field {field}: {value:?}"))
        .to_owned()
}

pub fn get_group_field(sentinel: &Server, name: &str) -> String {
    get_text_field(&sentinel.connect().call("SENTINEL MASTER g"), name)
}

/// Returns the master's port according to `sentinel`.
pub fn get_master_port(sentinel: &Server) -> u16 {
    let reply = sentinel.connect().call("SENTINEL GET-MASTER-ADDR-BY-NAME g");
    reply.as_list().and_then(|address| address[1].as_i64()).expect("the reply is a host and a port") as u16
}

/// Returns the group configuration of `sentinel` as JSON, without the keys that only some releases have.
fn get_configuration(sentinel: &Server) -> Option<String> {
    let reply = sentinel.connect().call("SENTINEL RECORD g");
    let configuration: serde_json::Value = serde_json::from_str(reply.as_str()?).ok()?;
    let keys = ["group", "stamp", "epoch", "master", "replicas", "voters", "lease"];
    Some(keys.map(|key| configuration[key].to_string()).join(" "))
}

pub fn subscribe_to_events(sentinel: &Server, pattern: &str) -> Client {
    let mut client = sentinel.connect();
    client.assert_reply(&format!("PSUBSCRIBE {pattern}"), "['psubscribe', ..., 1]");
    client
}

/// Tolerates connection errors, because `replica` closes its connections when it is reconfigured.
pub fn is_replicating_from(replica: &Server, master: &Server) -> bool {
    let info = Client::try_connect(replica.address()).and_then(|mut client| {
        client.try_call_args(&["AUTH", PASSWORD])?;
        client.try_call("INFO replication")
    });
    let expected_lines = [format!("master_port:{}\r", master.port()), "master_link_status:up".into()];
    info.is_ok_and(|info| {
        info.as_str().is_some_and(|info| expected_lines.iter().all(|line| info.contains(line)))
    })
}

pub struct Group {
    /// Index 0 is the initial master.
    pub servers: Vec<Server>,
    pub sentinels: Vec<Server>,
    pub is_protected: bool,
}

impl Group {
    pub fn start() -> Self {
        Self::start_with_servers(|_| prepare_kvd())
    }

    pub fn start_unprotected() -> Self {
        Self::start_with_servers(|_| prepare_unprotected_kvd())
    }

    /// Like [`Self::start_with`], with default kvsentinels.
    pub fn start_with_servers(prepare_server: impl Fn(usize) -> ServerBuilder) -> Self {
        Self::start_with(prepare_server, |_, config| prepare_kvsentinel(config))
    }

    /// Like [`Self::start_with_servers`], with [`extend_down_after`].
    pub fn start_stable(prepare_server: impl Fn(usize) -> ServerBuilder) -> Self {
        Self::start_with(prepare_server, |_, config| prepare_kvsentinel(&extend_down_after(config)))
    }

    /// Starts three servers and three sentinels from builders that get their index, and waits until they have
    /// discovered each other.
    pub fn start_with(
        prepare_server: impl Fn(usize) -> ServerBuilder,
        prepare_sentinel: impl Fn(usize, &str) -> ServerBuilder,
    ) -> Self {
        let master = start_data_node(prepare_server(0), None);
        let replicas = [1, 2].map(|index| start_data_node(prepare_server(index), Some(&master)));
        wait_until("the replicas are synced", || {
            replicas.iter().all(|replica| is_replicating_from(replica, &master))
        });
        let sentinels = Vec::from_iter(
            (0..3).map(|index| prepare_sentinel(index, &build_sentinel_config(&master)).start()),
        );
        let is_kvd = |node: &Server| node.connect().get_info_fields("server").contains_key("kvd_version");
        let is_protected = sentinels.iter().chain([&master]).all(is_kvd)
            && !master.connect().get_info_field("protection_reason").starts_with("lossless-failover is off");
        let group =
            Group { servers: [master].into_iter().chain(replicas).collect(), sentinels, is_protected };
        group.wait_until_discovered();
        group
    }

    /// Waits until each sentinel knows the other two, and two replicas that are synced.
    pub fn wait_until_discovered(&self) {
        for sentinel in &self.sentinels {
            let mut client = sentinel.connect();
            client.wait_for_reply("SENTINEL MASTER g", "[...'num-other-sentinels', '2'...]");
            let synced_pattern = "...'master-link-status', 'ok'...";
            client
                .wait_for_reply("SENTINEL REPLICAS g", &format!("[[{synced_pattern}], [{synced_pattern}]]"));
        }
        if self.is_protected {
            self.wait_until_protected();
        }
    }

    /// Waits until all sentinels are voters and have the same group configuration, which lists every eligible
    /// server.
    pub fn wait_until_protected(&self) {
        let get_member_id = |server: &Server| {
            let info = load::log_in(server.address())?.try_call("INFO").ok()?.as_str()?.to_owned();
            let get_field = |name| info.lines().find_map(|line| line.strip_prefix(name)).map(String::from);
            let is_exempt =
                get_field("protection:").is_none() || get_field("slave_priority:").as_deref() == Some("0");
            let is_protected = get_field("protection:").as_deref() == Some("protected");
            if is_exempt { Some(String::new()) } else { get_field("run_id:").filter(|_| is_protected) }
        };
        wait_until("the group is protected", || {
            let voter_ids =
                self.sentinels.iter().map(|sentinel| Some(sentinel.connect().call_text("SENTINEL MYID")));
            let ids: Option<Vec<_>> = self.servers.iter().map(get_member_id).chain(voter_ids).collect();
            ids.zip(get_configuration(&self.sentinels[0])).is_some_and(|(ids, first_configuration)| {
                ids.iter().all(|id| first_configuration.contains(id))
                    && self.sentinels.iter().all(|sentinel| {
                        get_configuration(sentinel).as_ref() == Some(&first_configuration)
                            && get_group_field(sentinel, "protection") == "protected"
                    })
            })
        });
    }

    /// Waits until all sentinels report the same new master and all servers except `old_master` replicate
    /// from it. Returns its index.
    pub fn wait_for_new_master(&self, old_master: usize) -> usize {
        wait_for("the group has a new master", || {
            let port = get_master_port(&self.sentinels[0]);
            let new_master = self
                .servers
                .iter()
                .position(|server| server.port() == port)
                .filter(|&new_master| new_master != old_master)?;
            let mut other_replicas =
                (0..self.servers.len()).filter(|&index| index != old_master && index != new_master);
            let has_converged = self.sentinels.iter().all(|sentinel| get_master_port(sentinel) == port)
                && other_replicas
                    .all(|index| is_replicating_from(&self.servers[index], &self.servers[new_master]));
            has_converged.then_some(new_master)
        })
    }

    /// Waits until all servers are members, and returns the master's index.
    pub fn wait_for_protected_master(&self) -> usize {
        self.wait_until_protected();
        wait_for("the reported master is one of the servers", || {
            let master_port = get_master_port(&self.sentinels[0]);
            self.servers.iter().position(|server| server.port() == master_port)
        })
    }

    /// Waits until all sentinels report the server `index` as the master, and it has that role. The role change
    /// may come later, and closes its connections.
    pub fn wait_until_master(&self, index: usize) {
        let port = self.servers[index].port();
        wait_until(&format!("all sentinels report server {index} as the master"), || {
            self.sentinels.iter().all(|sentinel| get_master_port(sentinel) == port)
        });
        wait_until(&format!("server {index} reports role:master"), || {
            load::log_in(self.servers[index].address())
                .and_then(|mut client| client.try_call("INFO replication").ok())
                .is_some_and(|info| info.as_str().is_some_and(|text| text.contains("role:master")))
        });
    }

    #[track_caller]
    pub fn assert_no_data_loss_event(&self) {
        for sentinel in &self.sentinels {
            let has_event = sentinel.read_log().contains("+data-loss");
            assert!(!has_event, "the sentinel on port {} logged +data-loss", sentinel.port());
        }
    }

    /// Sends a command to every sentinel, and expects `OK`.
    pub fn send_to_all_sentinels(&self, command: &str) {
        self.sentinels.iter().for_each(|sentinel| sentinel.connect().assert_reply(command, "OK"));
    }

    pub fn wait_until_replicating(&self, replica: usize, master: usize) {
        wait_until(&format!("server {replica} replicates from server {master}"), || {
            is_replicating_from(&self.servers[replica], &self.servers[master])
        });
    }

    /// Writes a key, kills server 0, and asserts that the group fails over and that the server rejoins.
    /// Returns the new master's index.
    pub fn crash_and_restart_master(&mut self) -> usize {
        self.servers[0].connect().assert_transcript("SET kept 1 => OK\nWAIT 2 0 => 2");
        self.servers[0].kill();
        let new_master = self.wait_for_new_master(0);
        self.servers[new_master].connect().assert_transcript("GET kept => '1'\nSET later 2 => OK");
        self.servers[0].restart();
        self.wait_until_replicating(0, new_master);
        if self.is_protected {
            self.wait_until_protected();
        }
        new_master
    }
}
