//! Starts, restarts and stops a daemon in a temporary directory.

use std::ffi::OsString;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use tempfile::TempDir;

use crate::client::Connector;
use crate::{Certificates, Client, Port, Process, Signal, TlsClient, Value, wait_until};

pub(crate) const LOG_FILE_NAME: &str = "output.log";

/// Builds the command `PROGRAM [CONFIG] --port PORT --bind 127.0.0.1 ARGS`, which runs in a new temporary
/// directory. A later flag overrides an earlier one.
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    program: PathBuf,
    config: Option<PathBuf>,
    args: Vec<OsString>,
    env_vars: Vec<(String, OsString)>,
    password: Option<String>,
    tls: Option<TlsClient>,
    port: Port,
    dir: TempDir,
}

impl ServerBuilder {
    pub fn new(program: impl AsRef<Path>) -> Self {
        Self {
            program: std::path::absolute(program).expect("the program path must not be empty"),
            config: None,
            args: Vec::new(),
            env_vars: Vec::new(),
            password: None,
            tls: None,
            port: Port::reserve(),
            dir: TempDir::with_prefix("kvd-test-").expect("cannot create a temporary directory"),
        }
    }

    /// A data server with automatic snapshots disabled and `DEBUG` enabled.
    pub fn server(program: impl AsRef<Path>) -> Self {
        Self::new(program).args(["--save", "", "--enable-debug-command", "yes"])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env_vars.push((name.into(), value.into()));
        self
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Puts a file, such as `dump.rdb`, into the directory.
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.dir.path().join(name), contents).expect("cannot write to the temporary directory");
        self
    }

    /// Writes a config file and starts from it.
    pub fn config(mut self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        self.config = Some(self.dir.path().join(name));
        self.file(name, contents)
    }

    /// Sets `requirepass`. [`Server::connect`] then authenticates.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.into());
        self.args(["--requirepass", password])
    }

    /// Enables mutual TLS on its port and its outgoing links, with copies of `ca.crt`, `node.crt` and
    /// `node.key` in its directory. [`Server::connect`] then uses TLS.
    pub fn tls(mut self, certificates: &Certificates) -> Self {
        self.tls = Some(certificates.client().clone());
        for (flag, name) in [
            ("--tls-ca-cert-file", "ca.crt"),
            ("--tls-cert-file", "node.crt"),
            ("--tls-key-file", "node.key"),
        ] {
            let path = self.dir.path().join(name);
            fs::copy(certificates.get_path(name), &path).expect(name);
            self = self.args([flag.into(), path]);
        }
        self.args(["--tls-replication", "yes"])
    }

    /// Enables cluster mode, on a new port whose bus port is reserved too.
    pub fn cluster_node(self) -> Self {
        self.port(Port::reserve_with_bus()).args(["--cluster-enabled", "yes"])
    }

    pub fn replica_of(self, master: &Server) -> Self {
        self.args(["--replicaof", "127.0.0.1", &master.port().to_string()])
    }

    /// Uses a port that the caller reserved, for example to write it into other config files.
    pub fn port(mut self, port: Port) -> Self {
        self.port = port;
        self
    }

    /// Starts the daemon and waits until it replies.
    #[track_caller]
    pub fn start(self) -> Server {
        let mut server = self.spawn();
        server.wait_until_ready();
        server
    }

    /// Starts the daemon and does not wait.
    pub fn spawn(self) -> Server {
        Server { process: self.spawn_process(), builder: self }
    }

    /// Asserts that the daemon exits with a non-zero status, and returns its output.
    #[track_caller]
    pub fn expect_startup_failure(self) -> String {
        let mut server = self.spawn();
        let status = server.wait();
        assert!(status.code().is_some_and(|code| code != 0), "expected a startup failure, got {status}");
        server.read_log()
    }

    fn apply_tls(&self, client: Client) -> Client {
        self.tls.iter().fold(client, Client::with_tls)
    }

    fn spawn_process(&self) -> Process {
        let open_log = || {
            fs::File::options()
                .create(true)
                .append(true)
                .open(self.dir.path().join(LOG_FILE_NAME))
                .expect(LOG_FILE_NAME)
        };
        let mut command = Command::new(&self.program);
        let port_flags = if self.tls.is_some() { &["--port", "0", "--tls-port"][..] } else { &["--port"] };
        command.args(&self.config).args(port_flags).args([&self.port.to_string(), "--bind", "127.0.0.1"]);
        command
            .args(&self.args)
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .stdout(open_log())
            .stderr(open_log());
        Process::spawn(command.envs(self.env_vars.iter().cloned()))
    }
}

/// A data server or a sentinel. It keeps its port and directory until it is dropped, which kills it.
#[derive(Debug)]
pub struct Server {
    process: Process,
    builder: ServerBuilder,
}

impl Server {
    pub fn port(&self) -> u16 {
        self.builder.port.number()
    }

    pub fn address(&self) -> SocketAddr {
        self.builder.port.address()
    }

    /// The address of a cluster node's bus.
    pub fn get_bus_address(&self) -> SocketAddr {
        self.builder.port.get_bus_address()
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn dir(&self) -> &Path {
        self.builder.dir.path()
    }

    /// Reads a text file in its directory, such as its config file.
    #[track_caller]
    pub fn read_file(&self, name: &str) -> String {
        let contents = fs::read(self.dir().join(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        String::from_utf8_lossy_owned(contents)
    }

    /// Reads its standard output and standard error, across restarts.
    pub fn read_log(&self) -> String {
        self.read_file(LOG_FILE_NAME)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log contains {text:?}"), || self.read_log().contains(text));
    }

    /// Waits until this replica reports `master_link_status:up`.
    #[track_caller]
    pub fn wait_for_master_link(&self) {
        wait_until(&format!("the replica on port {} has master_link_status:up", self.port()), || {
            self.connect().get_info_field("master_link_status") == "up"
        });
    }

    /// Opens a new connection, which is authenticated if [`ServerBuilder::password`] was used.
    #[track_caller]
    pub fn connect(&self) -> Client {
        self.create_connector().connect()
    }

    pub(crate) fn create_connector(&self) -> Connector {
        let ServerBuilder { tls, password, .. } = &self.builder;
        Connector { address: self.address(), tls: tls.clone(), password: password.clone() }
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Sends SIGKILL and waits.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    /// Waits until the process exits.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().is_none()
    }

    /// Kills it if it still runs, starts it as before and waits until it replies.
    #[track_caller]
    pub fn restart(&mut self) {
        self.restart_with_args(&[]);
    }

    /// Like [`Self::restart`], but does not wait.
    pub fn respawn(&mut self) {
        self.kill();
        self.process = self.builder.spawn_process();
    }

    /// Like [`Self::restart`], but runs `program` from now on.
    #[track_caller]
    pub fn restart_with_program(&mut self, program: impl AsRef<Path>) {
        self.builder.program = program.as_ref().into();
        self.restart();
    }

    /// Like [`Self::restart`], but appends `args` to its flags from now on.
    #[track_caller]
    pub fn restart_with_args(&mut self, args: &[&str]) {
        self.builder.args.extend(args.iter().map(Into::into));
        self.respawn();
        self.wait_until_ready();
    }

    /// Like [`Self::restart`], but listens on `port` from now on. Returns the previous port.
    #[track_caller]
    pub fn restart_on_port(&mut self, port: Port) -> Port {
        let previous_port = std::mem::replace(&mut self.builder.port, port);
        self.restart();
        previous_port
    }

    /// Waits until it replies and has loaded its data.
    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        wait_until("the server replies to PING", || {
            assert_eq!(self.process.try_wait(), None, "the server exited before it replied to PING");
            let Ok(client) = Client::try_connect(self.address()) else { return false };
            let mut client = self.builder.apply_tls(client);
            if let Some(password) = &self.builder.password {
                let _ = client.try_call_args(&["AUTH", password]);
            }
            match client.try_call("PING") {
                Ok(Value::Error(error)) => !error.starts_with("LOADING"),
                reply => reply.is_ok(),
            }
        });
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read(self.dir().join(LOG_FILE_NAME)).unwrap_or_default();
            let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(16 << 10)..]);
            let state = self.process.try_wait().map_or("running".into(), |status| status.to_string());
            eprintln!("---- {} on port {} ({state})\n{tail}", self.builder.program.display(), self.port());
        }
    }
}
