//! Child processes that never outlive the test.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

/// A child process that is killed when this value is dropped, or when the test process dies.
#[derive(Debug)]
pub struct Process {
    child: Child,
    /// Kills the child when its standard input closes. `PR_SET_PDEATHSIG` is unsuitable, because it fires
    /// when the spawning thread exits.
    watchdog: Child,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let watchdog = Command::new("sh")
            .args(["-c", "read -r line; kill -KILL $0", &child.id().to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("cannot run sh");
        Self { child, watchdog }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert_eq!(self.try_wait(), None, "cannot send {signal}: the process has exited");
        kill(Pid::from_raw(self.pid().cast_signed()), signal).expect("cannot signal the process");
        // Signal delivery is asynchronous, so the process could still reply until all its threads have
        // stopped.
        if signal == Signal::SIGSTOP {
            let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            waitid(Id::Pid(Pid::from_raw(self.pid().cast_signed())), flags)
                .expect("cannot wait for the process to stop");
        }
    }

    /// Returns the exit status, or `None` while the process runs.
    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().expect("cannot wait for the process")?;
        // The pid can now be reused by another process, which the watchdog must not kill.
        kill_and_reap(&mut self.watchdog);
        Some(status)
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        crate::wait_for("the process exits", || self.try_wait())
    }

    /// Sends SIGKILL, unless the process has exited, and waits.
    pub fn kill(&mut self) {
        kill_and_reap(&mut self.watchdog);
        kill_and_reap(&mut self.child);
    }
}

/// Runs `program` in the calling thread's namespaces, and asserts that it succeeds. `args` are separated by
/// spaces.
#[track_caller]
pub fn run_program(program: &str, args: &str) {
    let output = Command::new(program).args(args.split(' ')).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    assert!(output.status.success(), "{program} {args}: {}", String::from_utf8_lossy(&output.stderr));
}

fn kill_and_reap(child: &mut Child) {
    let _ = child.kill();
    let _ = child.wait();
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn child_is_killed_when_the_watchdog_pipe_closes() {
        let mut process = Process::spawn(Command::new("sleep").arg("100"));
        drop(process.watchdog.stdin.take());
        assert_eq!(process.wait().signal(), Some(Signal::SIGKILL as i32));
    }
}
