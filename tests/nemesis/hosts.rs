//! A group with a server and a sentinel on each host.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use kvd_testkit::{Client, Disk, Server, TIMEOUT, Value, erase_data_files, wait_for, wait_until};

use crate::failover_group::{
    PASSWORD, SENTINEL_CONFIG_FILE, SERVER_CONFIG_FILE, build_sentinel_config, prepare_kvd,
    prepare_kvsentinel,
};
use crate::network::{HOSTS, Network, get_ip};

const PUBLIC_BIND_FLAGS: [&str; 4] = ["--bind", "0.0.0.0", "--protected-mode", "no"];

/// A daemon, and the host that it runs on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    Server(usize),
    Sentinel(usize),
}

impl Node {
    pub fn iter_all() -> impl Iterator<Item = Self> {
        HOSTS.map(Self::Server).into_iter().chain(HOSTS.map(Self::Sentinel))
    }

    fn index(self) -> usize {
        Self::iter_all().position(|node| node == self).unwrap()
    }
}

/// What a client needs to reach the daemons.
#[derive(Clone)]
pub struct Connector {
    pub network: Arc<Network>,
    ports: Vec<u16>,
    sentinel_locations: [usize; 3],
}

impl Connector {
    fn get_location(&self, node: Node) -> usize {
        match node {
            Node::Server(host) => host,
            Node::Sentinel(host) => self.sentinel_locations[host],
        }
    }

    pub fn connect(&self, source: usize, node: Node, timeout: Duration) -> Option<Client> {
        let address = SocketAddr::from((get_ip(self.get_location(node)), self.ports[node.index()]));
        let stream =
            self.network.run_in_namespace(source, || TcpStream::connect_timeout(&address, timeout)).ok()?;
        let mut client = Client::new(stream.into());
        client.set_timeout(timeout);
        if let Node::Server(_) = node {
            client.try_call_args(&["AUTH", PASSWORD]).ok()?;
        }
        Some(client)
    }

    /// Returns `None` unless `node` replies within 500 ms.
    pub fn try_call(&self, source: usize, node: Node, command: &str) -> Option<Value> {
        self.connect(source, node, Duration::from_millis(500))?.try_call(command).ok()
    }

    /// The master's host, according to the sentinel on `host`.
    pub fn get_master_host(&self, source: usize, host: usize) -> Option<usize> {
        let reply = self.try_call(source, Node::Sentinel(host), "SENTINEL GET-MASTER-ADDR-BY-NAME g")?;
        find_host_by_ip(reply.as_list()?.first()?.as_str()?)
    }
}

fn find_host_by_ip(address: &str) -> Option<usize> {
    HOSTS.into_iter().find(|&host| get_ip(host).to_string() == address)
}

pub struct Hosts {
    pub connector: Connector,
    daemons: Vec<Server>,
    /// The servers' disks, indexed by host.
    pub disks: [Disk; 3],
    sentinel_config: String,
    /// Only one group runs at a time, so that CPU contention adds no stalls.
    _exclusive_guard: MutexGuard<'static, ()>,
}

impl Hosts {
    /// Host 0 has the master. `settings` are lines for every server's config file.
    pub fn start(down_after_ms: u32, settings: &str) -> Self {
        Self::start_with_sentinels_at(HOSTS, down_after_ms, settings)
    }

    /// Like [`Self::start`], with each sentinel at a location other than its host.
    pub fn start_with_sentinels_at(
        sentinel_locations: [usize; 3],
        down_after_ms: u32,
        settings: &str,
    ) -> Self {
        static EXCLUSIVE_LOCK: Mutex<()> = Mutex::new(());
        let _exclusive_guard = EXCLUSIVE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let network = Arc::new(Network::create());
        let disks = HOSTS.map(|_| Disk::without_shadow_copies());
        let mut daemons: Vec<Server> = Vec::new();
        for host in HOSTS {
            let replicaof_line =
                daemons.first().map(|master| format!("replicaof {} {}", get_ip(0), master.port()));
            let lines =
                format!("masterauth {PASSWORD}\n{settings}\n{}\n", replicaof_line.unwrap_or_default());
            let start_server = || {
                prepare_kvd()
                    .config(SERVER_CONFIG_FILE, lines)
                    .password(PASSWORD)
                    .args(PUBLIC_BIND_FLAGS)
                    .disk(&disks[host])
                    .start()
            };
            daemons.push(network.run_in_namespace(host, start_server));
        }
        let sentinel_config = build_sentinel_config(&daemons[0])
            .replace("127.0.0.1", &get_ip(0).to_string())
            .replace("milliseconds g 1000", &format!("milliseconds g {down_after_ms}"));
        daemons.extend(sentinel_locations.map(|location| {
            network.run_in_namespace(location, || {
                prepare_kvsentinel(&sentinel_config).args(PUBLIC_BIND_FLAGS).start()
            })
        }));
        let connector =
            Connector { network, ports: daemons.iter().map(Server::port).collect(), sentinel_locations };
        Self { connector, daemons, disks, sentinel_config, _exclusive_guard }
    }

    pub fn daemon_mut(&mut self, node: Node) -> &mut Server {
        &mut self.daemons[node.index()]
    }

    /// Connects with the full `TIMEOUT` from the node's own host, which no partition affects.
    pub fn connect(&self, node: Node) -> Client {
        wait_for(&format!("{node:?} accepts a connection"), || {
            self.connector.connect(self.connector.get_location(node), node, TIMEOUT)
        })
    }

    pub fn try_call(&self, node: Node, command: &str) -> Option<Value> {
        self.connector.try_call(self.connector.get_location(node), node, command)
    }

    pub fn respawn(&mut self, node: Node) {
        self.connector
            .network
            .run_in_namespace(self.connector.get_location(node), || self.daemons[node.index()].respawn());
    }

    /// Kills `node` and erases its data. A server keeps its config file with its `failover-group` line:
    /// without that line, the guarantees do not cover the initial master until a sentinel reaches it.
    pub fn wipe_node(&mut self, node: Node) {
        self.daemon_mut(node).kill();
        let dir = self.daemons[node.index()].dir();
        erase_data_files(dir);
        if let Node::Sentinel(_) = node {
            fs::write(dir.join(SENTINEL_CONFIG_FILE), &self.sentinel_config).unwrap();
        }
    }

    /// A field of `SENTINEL MASTER`, if all sentinels answer and agree on it.
    pub fn get_agreed_field(&self, field: &str) -> Option<String> {
        let [first_value, second_value, third_value] = HOSTS.map(|host| {
            Some(
                self.try_call(Node::Sentinel(host), "SENTINEL MASTER g")?
                    .get_field(field)?
                    .as_str()?
                    .to_owned(),
            )
        });
        if first_value == second_value && second_value == third_value { first_value } else { None }
    }

    pub fn get_agreed_master(&self) -> Option<usize> {
        find_host_by_ip(&self.get_agreed_field("ip")?)
    }

    pub fn has_info_lines(&self, host: usize, lines: &[&str]) -> bool {
        let info = self.try_call(Node::Server(host), "INFO replication");
        let info = info.as_ref().and_then(Value::as_str).unwrap_or_default();
        lines.iter().all(|line| info.lines().any(|info_line| info_line == *line))
    }

    /// A wiped sentinel's old acceptor counts as a voter until the new one has replaced it.
    fn is_voter(&self, host: usize) -> bool {
        let call_text =
            |host, command| Some(self.try_call(Node::Sentinel(host), command)?.as_str()?.to_owned());
        let configuration = call_text((host + 1) % HOSTS.len(), "SENTINEL RECORD g");
        configuration
            .zip(call_text(host, "SENTINEL MYID"))
            .is_some_and(|(configuration, id)| configuration.contains(&id))
    }

    /// Waits until all servers are members and all sentinels vote. Returns the master's host.
    #[track_caller]
    pub fn wait_until_protected(&self) -> usize {
        let expected_fields = [("sync-members", "3"), ("voters", "3"), ("num-other-sentinels", "2")];
        wait_for("all servers are members and all sentinels are voters", || {
            let master = self.get_agreed_master()?;
            let master_host_line = format!("master_host:{}", get_ip(master));
            let has_expected_role = |host| match host == master {
                true => self.has_info_lines(host, &["role:master", "protection:protected", "sync_members:3"]),
                false => {
                    self.has_info_lines(host, &[&master_host_line, "master_link_status:up", "sync_member:1"])
                }
            };
            let is_agreed = |(field, value)| self.get_agreed_field(field).as_deref() == Some(value);
            (HOSTS.into_iter().all(|host| has_expected_role(host) && self.is_voter(host))
                && expected_fields.into_iter().all(is_agreed))
            .then_some(master)
        })
    }

    #[track_caller]
    pub fn wait_until_digests_match(&self) {
        wait_until("DEBUG DIGEST is equal on all servers", || {
            let digests = HOSTS.map(|host| self.connect(Node::Server(host)).try_call("DEBUG DIGEST").ok());
            matches!(digests[0], Some(Value::Status(_))) && digests.iter().all(|digest| *digest == digests[0])
        });
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        let thread = std::thread::current();
        if std::thread::panicking() {
            let name = thread.name().unwrap_or_default().replace("::", "-");
            let log_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
            let _ = fs::create_dir_all(&log_directory);
            for (node, daemon) in Node::iter_all().zip(&self.daemons) {
                let _ = fs::write(log_directory.join(format!("{node:?}.log")), daemon.read_log());
            }
            eprintln!("the complete logs are in {}", log_directory.display());
        }
    }
}
