//! The demo's processes and files, which are removed on drop.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use kvd_config::Endpoint;
use tempfile::TempDir;

use super::DemoError;
use crate::cleanup_process::CleanupProcess;
use crate::{Error, print_line};

pub(super) const GROUP_NAME: &str = "demo";
/// Below the ephemeral port range, so that no outgoing connection takes the master's port while it is down.
pub(super) const PORTS: Range<u16> = 7100..10_000;

pub(crate) struct Node {
    pub endpoint: Endpoint,
    program: PathBuf,
    directory: PathBuf,
    child: Option<Child>,
    /// The process group of the cleanup process.
    process_group: i32,
}

impl Node {
    pub fn start(&mut self, label: &str) -> Result<(), Error> {
        let log_file = File::options().create(true).append(true).open(self.directory.join("log"))?;
        let mut command = Command::new(&self.program);
        command
            .arg("node.conf")
            .current_dir(&self.directory)
            .process_group(self.process_group)
            .stdin(Stdio::null())
            .stderr(log_file.try_clone()?)
            .stdout(log_file);
        let child = command.spawn().map_err(|cause| Error::File { path: self.program.clone(), cause })?;
        print_line(format_args!("  {label:<10} {}  pid {}", self.endpoint, child.id()));
        self.child = Some(child);
        Ok(())
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Fails if the process has exited.
    fn check_running(&mut self) -> Result<(), Error> {
        let Some(status) = self.child.as_mut().map(Child::try_wait).transpose()?.flatten() else {
            return Ok(());
        };
        let log = String::from_utf8_lossy_owned(fs::read(self.directory.join("log"))?);
        Err(DemoError::NodeExited { address: self.endpoint.clone(), status, log }.into())
    }
}

pub(crate) struct Group {
    /// The first is the initial master.
    pub servers: Vec<Node>,
    pub sentinels: Vec<Node>,
    directory: TempDir,
    cleanup_process: CleanupProcess,
    /// The UDP ports with the numbers of its TCP ports, held so that a concurrent demo does not choose those.
    port_locks: Vec<UdpSocket>,
}

impl Drop for Group {
    /// Kills all nodes before releasing any port. Otherwise a sentinel could adopt another demo's server.
    fn drop(&mut self) {
        self.sentinels.iter_mut().chain(&mut self.servers).for_each(Node::kill);
    }
}

impl Group {
    fn create_empty() -> Result<Self, Error> {
        let directory = TempDir::with_prefix("kvd-demo-").map_err(DemoError::TemporaryDirectory)?;
        let cleanup_process = CleanupProcess::start(directory.path())?;
        Ok(Group {
            servers: Vec::new(),
            sentinels: Vec::new(),
            directory,
            cleanup_process,
            port_locks: Vec::new(),
        })
    }

    fn reserve_port(&mut self) -> Result<u16, DemoError> {
        let free_port = { PORTS }.find_map(|port| {
            let port_lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok().map(|_| (port, port_lock))
        });
        let (port, port_lock) = free_port.ok_or(DemoError::NoFreePort)?;
        self.port_locks.push(port_lock);
        Ok(port)
    }

    /// Chooses a port, and writes the config file.
    fn create_node(&mut self, program: &Path, config: &str) -> Result<Node, Error> {
        let port = self.reserve_port()?;
        let directory = self.directory.path().join(port.to_string());
        fs::create_dir(&directory)?;
        fs::write(directory.join("node.conf"), format!("bind 127.0.0.1\nport {port}\n{config}"))?;
        let endpoint = Endpoint { host: Ipv4Addr::LOCALHOST.to_string(), port };
        let process_group = self.cleanup_process.get_process_group();
        Ok(Node { endpoint, program: program.into(), directory, child: None, process_group })
    }

    /// Prepares a master, two replicas and three sentinels.
    pub fn prepare() -> Result<Self, Error> {
        let kvsentinel = std::env::current_exe()?;
        let kvd = kvsentinel.with_file_name("kvd");
        if !kvd.is_file() {
            return Err(DemoError::MissingBinary(kvd).into());
        }
        let mut group = Self::create_empty()?;
        let master = group.create_node(&kvd, "save \"\"\n")?;
        let port = master.endpoint.port;
        let replica_config = format!("save \"\"\nreplicaof 127.0.0.1 {port}\n");
        let sentinel_config = format!("sentinel monitor {GROUP_NAME} 127.0.0.1 {port} 2\n");
        group.servers = vec![
            master,
            group.create_node(&kvd, &replica_config)?,
            group.create_node(&kvd, &replica_config)?,
        ];
        group.sentinels =
            (0..3).map(|_| group.create_node(&kvsentinel, &sentinel_config)).collect::<Result<_, _>>()?;
        Ok(group)
    }

    /// Prepares `node_count` cluster nodes, which run this program.
    pub fn prepare_cluster(node_count: usize) -> Result<Self, Error> {
        let kvd = std::env::current_exe()?;
        let mut group = Self::create_empty()?;
        for _ in 0..node_count {
            let config = format!("save \"\"\ncluster-enabled yes\ncluster-port {}\n", group.reserve_port()?);
            let node = group.create_node(&kvd, &config)?;
            group.servers.push(node);
        }
        Ok(group)
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn sentinel_endpoints(&self) -> Vec<Endpoint> {
        self.sentinels.iter().map(|node| node.endpoint.clone()).collect()
    }

    pub fn check_running(&mut self) -> Result<(), Error> {
        self.servers.iter_mut().chain(&mut self.sentinels).try_for_each(Node::check_running)
    }
}
