//! systemd notifications, `daemonize` and file modes.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::sys::signal::kill;
use nix::unistd::{Pid, getsid};

use super::*;

/// The receiving socket for `sd_notify` messages.
struct MockServiceManager {
    socket: UnixDatagram,
    dir: tempfile::TempDir,
}

impl MockServiceManager {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let socket = UnixDatagram::bind(dir.path().join("notify")).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self { socket, dir }
    }

    fn prepare_daemon(&self, program: &str) -> ServerBuilder {
        let setup =
            format!("export NOTIFY_SOCKET='{}/notify' WATCHDOG_USEC=100000", self.dir.path().display());
        prepare_with_shell_setup(&setup, program).args([
            "--supervised",
            "auto",
            "--daemonize",
            "yes",
            "--enable-debug-command",
            "yes",
        ])
    }

    fn receive_message(&self) -> std::io::Result<String> {
        let mut buffer = [0; 1024];
        self.socket.recv(&mut buffer).map(|len| String::from_utf8_lossy(&buffer[..len]).into_owned())
    }

    #[track_caller]
    fn wait_for_message(&self, text: &str) -> String {
        wait_for(text, || self.receive_message().ok().filter(|message| message.contains(text)))
    }

    /// Drops the messages that have arrived.
    fn drain_messages(&self) {
        self.socket.set_nonblocking(true).unwrap();
        while self.receive_message().is_ok() {}
        self.socket.set_nonblocking(false).unwrap();
    }
}

#[test]
fn systemd_is_notified_of_startup_and_shutdown() {
    for program in [KVD, KVSENTINEL] {
        let manager = MockServiceManager::new();
        let mut daemon = manager.prepare_daemon(program).spawn();
        assert!(manager.wait_for_message("READY=1").contains("STATUS="));
        let mut client = daemon.connect();
        client.assert_reply("PING", "PONG");
        assert_eq!(client.get_info_field("process_supervised"), "systemd");
        assert_eq!(client.get_info_int("process_id"), i64::from(daemon.pid()));
        manager.wait_for_message("WATCHDOG=1");
        manager.drain_messages();
        daemon.signal(Signal::SIGTERM);
        manager.wait_for_message("STOPPING=1");
        assert!(daemon.wait().success());
    }
}

#[test]
fn systemd_is_notified_on_an_abstract_socket() {
    let mut manager = MockServiceManager::new();
    // The temporary directory's path is a unique name.
    let name = manager.dir.path().display().to_string();
    manager.socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    manager.socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let setup = format!("export NOTIFY_SOCKET='@{name}'");
    let _daemon = prepare_with_shell_setup(&setup, KVD).args(["--supervised", "systemd"]).spawn();
    assert!(manager.wait_for_message("READY=1").contains("STATUS="));
}

#[test]
fn slow_load_and_slow_shutdown_extend_the_systemd_timeout() {
    let manager = MockServiceManager::new();
    let source = start_kvd(&[]);
    source.connect().assert_transcript("SET k v => OK\nSAVE => OK");
    let pipe = manager.dir.path().join("dump.rdb");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let master = manager.prepare_daemon(KVD).args(["--dir".as_ref(), manager.dir.path()]).spawn();
    for _ in 0..3 {
        let message = manager.receive_message().unwrap();
        assert!(message.contains("EXTEND_TIMEOUT_USEC=") && !message.contains("READY"), "{message}");
    }
    fs::write(&pipe, fs::read(source.dir().join("dump.rdb")).unwrap()).unwrap();
    manager.wait_for_message("READY=1");
    let mut client = master.connect();
    client.assert_reply("GET k", "'v'");

    let mut replica = ServerBuilder::server(KVD).replica_of(&master).start();
    client.assert_transcript("SET k w => OK\nWAIT 1 0 => 1");
    replica.signal(Signal::SIGSTOP);
    client.assert_transcript("CONFIG SET shutdown-timeout 1000 => OK\nSET k x => OK");
    client.send("SHUTDOWN");
    manager.wait_for_message("EXTEND_TIMEOUT_USEC=");
    master.connect().assert_reply("SHUTDOWN ABORT", "OK");
    manager.wait_for_message("STATUS=Serving as a master");
}

#[test]
fn slow_aof_replay_extends_the_systemd_timeout() {
    let manager = MockServiceManager::new();
    let mut aof_contents = Vec::new();
    // The commands are few enough to be replayed under one acquisition of the engine lock.
    (0..1500).for_each(|_| kvd_resp::encode_request(&mut aof_contents, ["DEBUG", "SLEEP", "0.1"]));
    fs::write(manager.dir.path().join("appendonly.aof"), aof_contents).unwrap();
    let _server = manager.prepare_daemon(KVD).args(["--dir".as_ref(), manager.dir.path()]).spawn();
    (0..10).for_each(|_| _ = manager.wait_for_message("EXTEND_TIMEOUT_USEC="));
}

#[test]
fn watchdog_is_notified_during_a_long_script_but_not_a_hang() {
    let manager = MockServiceManager::new();
    let server = manager.prepare_daemon(KVD).args(["--busy-reply-threshold", "50"]).start();
    let mut client = server.connect();
    let mut other_client = server.connect();
    client.send("EVAL 'while true do end' 0");
    wait_until("the script runs", || render_reply(&other_client.call("GET k")).starts_with("-BUSY"));
    manager.drain_messages();
    (0..3).for_each(|_| _ = manager.wait_for_message("WATCHDOG=1"));
    other_client.assert_reply("SCRIPT KILL", "OK");

    client.receive();
    client.send("DEBUG SLEEP 1000");
    manager.socket.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    wait_until("the watchdog notifications stop", || manager.receive_message().is_err());
}

/// Kills a daemonized process if the test fails.
struct Orphan(Pid);

impl Drop for Orphan {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = kill(self.0, Signal::SIGKILL);
        }
    }
}

#[test]
fn daemonize_returns_once_the_daemon_listens_or_has_failed() {
    let flags = ["--daemonize", "yes", "--pidfile", "pid", "--logfile", "log"];
    for builder in [ServerBuilder::server(KVD), prepare_sentinel()] {
        let mut parent_process = builder.args(flags).spawn();
        assert!(parent_process.wait().success());
        let daemon = Orphan(Pid::from_raw(parent_process.read_file("pid").trim().parse().unwrap()));
        assert_eq!(parent_process.connect().get_info_int("process_id"), i64::from(daemon.0.as_raw()));
        assert_eq!(getsid(Some(daemon.0)), Ok(daemon.0));

        let second_server =
            ServerBuilder::server(KVD).args(flags).args(["--port", &parent_process.port().to_string()]);
        assert!(second_server.expect_startup_failure().contains("Address already in use"));
        kill(daemon.0, Signal::SIGTERM).unwrap();
        wait_until("the daemon has exited", || {
            parent_process.read_file("log").contains("exiting") && !parent_process.dir().join("pid").exists()
        });
    }
}

#[test]
fn data_is_private_and_a_config_keeps_its_mode() {
    let setup = "umask 0; : >kvd.conf; chmod 640 kvd.conf; set -- kvd.conf \"$@\"";
    let server = prepare_with_shell_setup(setup, KVD).args(["--logfile", "log"]).start();
    let mut client = server.connect();
    fs::write(server.dir().join("dump.rdb"), "").unwrap();
    client.assert_transcript("SAVE => OK\nCONFIG REWRITE => OK");
    assert_eq!(
        ["dump.rdb", "kvd.conf", "log"].map(|name| get_file_mode(server.dir().join(name))),
        [0o600, 0o640, 0o640]
    );
}
