//! A private network of hosts, for tests that need fixed ports, several addresses or host names.
//!
//! Each host is a network namespace on one bridge, with no route elsewhere. Names resolve only through the
//! sandbox's own `/etc/hosts`. It needs root and iproute2.
#![allow(dead_code, reason = "each test target uses its own part")]

mod job;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

pub use job::Job;
pub use kvd_testkit::run_program;
use kvd_testkit::{Client, NetworkNamespace, Value};
use nix::sched::{CloneFlags, unshare};

pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

pub struct Sandbox {
    directory: PathBuf,
    host_count: Cell<usize>,
    host_names: RefCell<BTreeMap<String, Ipv4Addr>>,
}

/// Runs `test` on a thread that has network and mount namespaces of its own, and can reach every host.
pub fn run_in_sandbox(test: impl FnOnce(&Sandbox) + Send) {
    let directory = tempfile::TempDir::with_prefix("kvd-sandbox-").unwrap();
    let run_test = || test(&Sandbox::enter(directory.path()));
    if let Err(panic) = thread::scope(|scope| scope.spawn(run_test).join()) {
        std::panic::resume_unwind(panic);
    }
}

/// The path in an environment variable that `.ci/run` sets.
#[track_caller]
pub fn get_tool_path(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set (.ci/run sets it)")).into()
}

/// The status code of a `GET` request. `None` means that the connection failed.
pub fn get_http_status(address: SocketAddr, path: &str) -> Option<u16> {
    let mut stream = TcpStream::connect(address).ok()?;
    let mut response = String::new();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    stream.read_to_string(&mut response).ok()?;
    response.split(' ').nth(1)?.parse().ok()
}

impl Sandbox {
    fn enter(directory: &Path) -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("creating namespaces needs root");
        run_program("mount", "--make-rprivate /");
        for (name, text) in [("hosts", "127.0.0.1 localhost\n"), ("resolv.conf", "nameserver 127.0.0.1\n")] {
            fs::write(directory.join(name), text).unwrap();
            run_program("mount", &format!("--bind {} /etc/{name}", directory.join(name).display()));
        }
        run_program("ip", "link set lo up");
        // Without a fixed MAC address, a bridge changes its own when ports are added or removed.
        run_program("ip", "link add bridge0 address 02:00:00:00:00:01 up type bridge");
        run_program("ip", "address add 10.255.255.254/8 dev bridge0");
        Self { directory: directory.into(), host_count: Cell::new(0), host_names: RefCell::default() }
    }

    pub fn create_directory(&self, name: &str) -> PathBuf {
        let path = self.directory.join(name);
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// Adds a host with an empty home directory. `ip` must be in 10.0.0.0/8.
    pub fn add_host(&self, ip: impl Into<Ipv4Addr>) -> Host {
        let link = format!("host{}", self.host_count.replace(self.host_count.get() + 1));
        let namespace = NetworkNamespace::create();
        let path = namespace.get_path();
        run_program("ip", &format!("link add {link} up master bridge0 type veth peer eth0 netns {path}"));
        let home = self.create_directory(&link);
        let host = Host { ip: ip.into(), home, link, namespace, variables: BTreeMap::new() };
        host.enter(|| {
            run_program("ip", &format!("address add {}/8 dev eth0", host.ip));
            run_program("ip", "link set eth0 up");
            run_program("ip", "link set lo up");
        });
        host
    }

    /// Makes `name` resolve to `ip` on every host.
    pub fn set_host_name(&self, name: &str, ip: Ipv4Addr) {
        let mut names = self.host_names.borrow_mut();
        names.insert(name.into(), ip);
        let lines = String::from_iter(names.iter().map(|(name, ip)| format!("{ip} {name}\n")));
        fs::write(self.directory.join("hosts"), format!("127.0.0.1 localhost\n{lines}")).unwrap();
    }
}

pub struct Host {
    pub ip: Ipv4Addr,
    /// The working directory and `HOME` of its processes.
    pub home: PathBuf,
    link: String,
    namespace: NetworkNamespace,
    variables: BTreeMap<String, String>,
}

impl Host {
    /// The sockets and processes that `action` creates belong to this host.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        self.namespace.enter(action)
    }

    /// While it is disconnected, packets to and from the host are dropped.
    pub fn set_connected(&self, is_connected: bool) {
        let membership = if is_connected { "master bridge0" } else { "nomaster" };
        run_program("ip", &format!("link set {} {membership}", self.link));
    }

    /// Sets an environment variable for the processes that start from now on.
    pub fn set_variable(&mut self, name: &str, value: impl ToString) {
        self.variables.insert(name.into(), value.to_string());
    }

    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.home.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Starts a shell script that ends with `exec`, so that signals reach the daemon.
    pub fn start_daemon(&self, script: &str) -> Job {
        self.spawn_job(Command::new("sh").args(["-ec", script]), script)
    }

    /// Starts a bash script that stops at the first failure. Its descendants are killed when it ends.
    pub fn start_script(&self, script: &str) -> Job {
        // The outer shell is PID 1, so that the script's commands have default signal handling.
        let arguments = ["--pid", "--kill-child", "--mount-proc", "sh", "-c", "bash -ec \"$0\"; exit"];
        self.spawn_job(Command::new("unshare").args(arguments).arg(script), script)
    }

    /// Runs a bash script, asserts that it succeeds, and returns its output.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> String {
        self.start_script(script).wait_for_success()
    }

    /// Sends one command on a new connection from this host. `None` means that the connection failed.
    pub fn try_call(&self, port: u16, password: Option<&str>, command: &str) -> Option<Value> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let mut client = self.enter(|| Client::try_connect(address)).ok()?;
        if let Some(password) = password {
            client.try_call_args(&["AUTH", password]).ok()?;
        }
        client.try_call(command).ok()
    }

    fn spawn_job(&self, command: &mut Command, script: &str) -> Job {
        let binaries = Path::new(env!("CARGO_BIN_EXE_kvd")).parent().unwrap();
        let inherited_path = env::var("PATH").unwrap();
        let path = format!("{}/bin:{}:{inherited_path}", self.home.display(), binaries.display());
        let description = format!("{}: {}", self.ip, script.lines().last().unwrap_or_default());
        command.env_clear().env("PATH", path).env("HOME", &self.home).envs(&self.variables);
        self.enter(|| Job::spawn(command.current_dir(&self.home), description))
    }
}
