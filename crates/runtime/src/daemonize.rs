//! `daemonize yes`. The program runs itself again in a new session, and the parent waits until the child
//! listens or fails, so that a startup error still reaches the terminal and the exit status.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvd_config::Settings;
use nix::unistd::{dup2_stderr, setsid};

/// Holds the parent's pid, so that other processes which inherit the variable ignore it.
const PARENT_PID_VARIABLE: &str = "KVD_STARTED_BY";
/// The child writes this to standard error once it listens.
const READY_BYTE: u8 = 0;

static IS_PARENT_WAITING: AtomicBool = AtomicBool::new(false);

/// Starts a new session if this process is the daemonized child. Returns whether it is.
pub(crate) fn detach_if_child() -> bool {
    let is_child =
        std::env::var(PARENT_PID_VARIABLE).is_ok_and(|parent_pid| parent_pid == parent_id().to_string());
    if is_child {
        IS_PARENT_WAITING.store(true, Relaxed);
        let _ = setsid();
    }
    is_child
}

/// Returns once the child listens. If the child fails first, this process prints its standard error and exits
/// with its status.
pub(crate) fn spawn_child(settings: &Settings) -> io::Result<()> {
    if settings.logfile.is_none() && !settings.syslog_enabled {
        let _ = writeln!(
            io::stderr(),
            "note: daemonize is 'yes' without logfile or syslog-enabled, so the log is discarded"
        );
    }
    let mut args = std::env::args_os();
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg0(args.next().unwrap_or_default())
        .args(args)
        .env(PARENT_PID_VARIABLE, std::process::id().to_string());
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut child_stderr = Vec::new();
    child
        .stderr
        .take()
        .map(|pipe| BufReader::new(pipe).read_until(READY_BYTE, &mut child_stderr))
        .transpose()?;
    let is_listening = child_stderr.pop_if(|last_byte| *last_byte == READY_BYTE).is_some();
    let _ = io::stderr().write_all(&child_stderr);
    if is_listening {
        return Ok(());
    }
    let status = child.wait()?;
    status.code().map_or(Err(io::Error::other(status.to_string())), |code| std::process::exit(code))
}

/// Lets the parent exit. Call it once the process listens.
pub(crate) fn notify_parent() {
    if IS_PARENT_WAITING.swap(false, Relaxed) {
        let _ = io::stderr().write_all(&[READY_BYTE]);
        let _ = File::options().write(true).open("/dev/null").map(dup2_stderr);
    }
}
