//! An engine with a simulated daemon.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use kvd_config::{FeatureAccess, Settings};
use kvd_engine::*;
use kvd_resp::{Args, Value, encode_request, split_args};
use kvd_slots::{LAST_SLOT, Slot, SlotSet};
use kvd_testkit::render_reply;
use parking_lot::Mutex;

pub const SLOT_A: Slot = 15495;
pub const SLOT_B: Slot = 3300;
pub const REPLICA: Role = Role::Replica { is_link_up: true };
/// What [`Node::call`] returns for a request that has no reply yet.
pub const NO_REPLY: &str = "(no reply)";

#[derive(Default)]
pub struct Daemon {
    unix_millis: AtomicU64,
    traffic: TrafficCounters,
    stream: Mutex<Vec<u8>>,
    /// The calls of the [`EventListener`].
    pub events: Mutex<Vec<String>>,
}

pub struct Node {
    pub engine: Engine,
    pub daemon: Arc<Daemon>,
    table: Arc<CommandTable>,
    /// The tests refer to a client by its index here.
    clients: Vec<(ClientId, Pipeline)>,
}

pub fn build_address() -> Arc<NodeAddress> {
    Arc::new(NodeAddress {
        ip: "10.0.0.2".into(),
        ip_for_ipv6_clients: "fd00::2".into(),
        hostname: "two.test".into(),
        port: 7002,
        tls_port: 8002,
    })
}

/// Returns a routing in which all slots are local, except that of the key `a`.
pub fn build_routing(route_of_a: Route) -> Routing {
    Routing {
        routes: vec![(0..=LAST_SLOT, Route::Local), (SLOT_A..=SLOT_A, route_of_a)],
        ..Routing::default()
    }
}

pub fn build_slot_set(slot: Slot) -> SlotSet {
    (slot..=slot).into()
}

impl Node {
    /// Starts a master without a routing. It has three clients, of which the last uses TLS.
    pub fn new(configure: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings {
            cluster_enabled: true,
            enable_debug_command: FeatureAccess::Yes,
            ..Settings::default()
        };
        configure(&mut settings);
        let daemon = Arc::new(Daemon { unix_millis: 1_700_000_000_000.into(), ..Daemon::default() });
        let (commands, handlers) = split_commands(&[DAEMON_COMMANDS]);
        let table = Arc::new(CommandTable::new(EngineMode::Server, commands));
        let mut engine = Engine::new(settings, table.clone(), Platform::new(daemon.clone()), [7; 32]);
        engine.set_host(Host::new(&daemon, handlers).with_listener(&daemon).with_replication(&daemon));
        engine.db_mut().stream_mut().set_mode(StreamMode::Recording);
        let clients = [false, false, true].map(|is_tls| {
            let peer = PeerInfo { is_local: true, is_tls, ..PeerInfo::default() };
            engine.sessions().register_client(peer, ClientKind::Normal).unwrap()
        });
        Self { engine, daemon, table, clients: clients.into() }
    }

    /// Starts a master that serves all slots.
    pub fn start_master(configure: impl FnOnce(&mut Settings)) -> Self {
        let mut node = Self::new(configure);
        node.set_route_of_a(Route::Local);
        node
    }

    /// Starts a replica of all slots.
    pub fn start_replica() -> Self {
        let mut node = Self::new(|_| ());
        node.engine.set_role(REPLICA);
        node.engine.db_mut().stream_mut().set_mode(StreamMode::Off);
        let routes = vec![(0..=LAST_SLOT, Route::Replicated(build_address()))];
        node.engine.set_routing(Routing { routes, ..Routing::default() });
        node
    }

    pub fn set_route_of_a(&mut self, route: Route) {
        self.engine.set_routing(build_routing(route));
    }

    /// Advances the clock, ends the waits of paused clients as their timers would, and runs one tick.
    pub fn advance_time(&mut self, millis: u64) {
        self.daemon.unix_millis.fetch_add(millis, Relaxed);
        for (id, _) in self.clients.iter().filter(|(_, pipeline)| !pipeline.batch.is_empty()) {
            self.engine.sessions().unblock_client(*id, None);
        }
        while self.engine.run_periodic_tasks() {}
    }

    /// Sends `request`, and returns the client's output.
    pub fn call(&mut self, client_index: usize, request: &str) -> String {
        let input = self.clients[client_index].1.get_input();
        encode_request(input, split_args(request.as_bytes()).unwrap());
        self.receive(client_index)
    }

    /// Runs the client's pending requests, and returns its replies and messages, separated by `; `.
    pub fn receive(&mut self, client_index: usize) -> String {
        self.engine.flush_effects();
        let (id, pipeline) = &mut self.clients[client_index];
        let update = self.engine.get_client(*id).mailbox.take_update().unwrap_or_default();
        assert!(!update.is_closed, "client {client_index} was closed");
        let mut output = update.bytes;
        let is_held = !pipeline.batch.is_empty() && !update.is_resumed;
        if !is_held && pipeline.parse(&self.table).unwrap() {
            self.engine.run_pipeline(*id, pipeline, &mut output);
        }
        self.engine.flush_effects();
        render_values(&output)
    }

    /// Returns the client's messages, which must not wait for a commit.
    pub fn receive_without_dependency(&mut self, client_index: usize) -> String {
        self.engine.flush_effects();
        let update = self.engine.get_client(self.clients[client_index].0).mailbox.take_update().unwrap();
        assert_eq!(update.dependency, None);
        render_values(&update.bytes)
    }

    /// Asserts each line of the form `REQUEST => EXPECTED`. A trailing `...` matches any text.
    #[track_caller]
    pub fn assert_transcript(&mut self, client_index: usize, lines: &str) {
        for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (request, expected) = line.split_once(" => ").unwrap();
            let reply = self.call(client_index, request);
            let is_match =
                expected.strip_suffix("...").map_or(reply == expected, |prefix| reply.starts_with(prefix));
            assert!(is_match, "{request}\n  actual: {reply}\nexpected: {expected}");
        }
    }

    /// Returns the replication stream since the last call.
    pub fn take_stream(&mut self) -> Vec<u8> {
        self.engine.flush_effects();
        std::mem::take(&mut self.daemon.stream.lock())
    }

    pub fn apply_stream(&mut self, stream: &[u8]) {
        self.engine.apply_stream(&mut StreamApplier::default(), stream).unwrap();
    }
}

pub fn render_values(mut bytes: &[u8]) -> String {
    let mut texts = Vec::new();
    while let Some((value, len)) = Value::parse(bytes).unwrap() {
        texts.push(render_reply(&value));
        bytes = &bytes[len..];
    }
    if texts.is_empty() { NO_REPLY.into() } else { texts.join("; ") }
}

const DAEMON_COMMANDS: &[DaemonCommand<Daemon>] =
    &[Command::container("cluster", &[Command::daemon("myid", 2, reply_with_node_id)])];

fn reply_with_node_id(_: &Arc<Daemon>, engine: &mut Engine, _: Args) -> Result {
    engine.reply().write_bulk("node-id");
    Ok(())
}

impl InfoSource for Daemon {
    fn write_info(self: Arc<Self>, _: &Engine, _: &str, _: &mut Info) {}
}

impl EventListener for Daemon {
    fn on_settings_changed(self: Arc<Self>, _: &mut Engine) {}

    fn on_flush_all(&self, _: &Engine) {}

    fn on_publish(&self, _: &Engine, is_sharded: bool, channel: &[u8], message: &[u8]) {
        let command = if is_sharded { "spublish" } else { "publish" };
        self.events.lock().push(format!("{command} {} {}", channel.escape_ascii(), message.escape_ascii()));
    }

    fn on_flush_held(self: Arc<Self>) {
        self.events.lock().push("flush held".into());
    }
}

impl ReplicationSink for Daemon {
    fn append_stream(&self, bytes: &mut Vec<u8>) {
        self.stream.lock().append(bytes);
    }

    fn is_stream_shared(&self) -> bool {
        true
    }

    fn get_backlog_bytes(&self) -> usize {
        0
    }

    fn get_replica_buffer_bytes(&self) -> usize {
        0
    }

    fn count_good_replicas(&self, _: u64) -> usize {
        0
    }
}

impl Clock for Daemon {
    fn unix_nanos(&self) -> u64 {
        self.unix_millis.load(Relaxed) * 1_000_000
    }
}

impl Scheduler for Daemon {
    fn drop_in_background(&self, _: Box<dyn Send>) -> Task<()> {
        Box::pin(async {})
    }

    fn enter_blocking_section(&self) {}

    fn yield_to_clients(&self, _: &mut Engine) {}

    fn notify_watchdog(&self) {}
}

impl ProcessStats for Daemon {
    fn write_info(&self, _: &str, _: &mut Info) {}

    fn get_resident_bytes(&self) -> usize {
        0
    }

    fn get_cpu_times(&self) -> [Duration; 2] {
        Default::default()
    }

    fn get_socket_limit(&self) -> usize {
        usize::MAX
    }

    fn traffic(&self) -> &TrafficCounters {
        &self.traffic
    }

    fn reset_stats(&self) {}
}

impl ConfigStore for Daemon {
    fn apply_settings(
        &self,
        _: &Settings,
        _: &Settings,
        _: &[(&[u8], &[u8])],
    ) -> std::result::Result<(), ApplySettingsError> {
        Ok(())
    }

    fn rewrite_config(&self, _: &Settings) -> std::result::Result<(), RewriteConfigError> {
        Err(RewriteConfigError::NoConfigFile)
    }

    fn read_file(&self, _: &Path) -> io::Result<Vec<u8>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn replace_file(&self, _: &Path, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
